"""Monotone maps that make each hyperparameter's marginal posterior nearly normal.

The log of a scale has a long left tail and a steep right one, and that of a length scale ends in a cliff. The steepest
part sets the step size, and trajectories that overshoot it diverge.
"""

from statistics import NormalDist
from typing import NamedTuple

import numpy as np

from logdens.reparameterization.arrays import Array, get_namespace

# The slope is matched to the quantile function's at these normal scores, and changes smoothly between them.
_SCORES = np.linspace(-3, 3, 5)
_KNOTS, _KNOT_WIDTH = (_SCORES[1:] + _SCORES[:-1]) / 2, 0.6
# A profile only approximates the marginal, so no slope differs from the central one by more than this factor.
_MAX_SLOPE_RATIO = 5.0
# The distances from the mode, in sds, at which a profile is evaluated.
PROFILE_OFFSETS = np.sinh(np.linspace(-3.4, 3.4, 35))
_BISECTION_COUNT = 56


class Warp(NamedTuple):
    """An elementwise bijection of `n` reals that fixes `centre`, with a slope near 1 there."""

    centre: Array  # (n,)
    unit: Array  # (n,), the sd that `_SCORES` count in
    slopes: Array  # (len(_SCORES), n), positive

    @staticmethod
    def create_identity(size: int) -> "Warp":
        return Warp(np.zeros(size), np.ones(size), np.ones((len(_SCORES), size)))

    def map_values(self, values: Array) -> tuple[Array, Array]:
        """The images of `values`, shaped `(..., n)`, and the log-Jacobian. The map is a sum of hyperbolas."""
        xp, score = get_namespace(values), (values - self.centre) / self.unit
        distances, jumps = score[..., None, :] - _KNOTS[:, None], (self.slopes[1:] - self.slopes[:-1]) / 2
        roots, mean_slope = xp.sqrt(distances**2 + _KNOT_WIDTH**2), (self.slopes[0] + self.slopes[-1]) / 2
        image = mean_slope * score + (jumps * (roots - np.hypot(_KNOTS, _KNOT_WIDTH)[:, None])).sum(axis=-2)
        return self.centre + self.unit * image, xp.log(mean_slope + (jumps * distances / roots).sum(axis=-2)).sum()

    def invert_values(self, images: np.ndarray) -> np.ndarray:
        """The values that `map_values` takes to `images`."""
        low, high = np.min(self.slopes, axis=0), np.max(self.slopes, axis=0)
        if np.all(low == high):
            return self.centre + (images - self.centre) / low
        radius, values = np.abs(images - self.centre) / low, np.asarray(self.centre)
        for _ in range(_BISECTION_COUNT):
            values = values + radius * np.sign(images - self.map_values(values)[0])
            radius = radius / 2
        return values


def fit_warp(modes: np.ndarray, sds: np.ndarray, profiles: np.ndarray) -> Warp:
    """The warp for `n` log-densities, each a row of `profiles` at its mode plus `PROFILE_OFFSETS` times its sd."""
    grid = np.interp(
        np.linspace(0, 1, 20 * len(PROFILE_OFFSETS)), np.linspace(0, 1, len(PROFILE_OFFSETS)), PROFILE_OFFSETS
    )
    probabilities = [NormalDist().cdf(score) for score in (0, *(_SCORES - 0.5), *(_SCORES + 0.5))]
    quantiles = np.empty((len(probabilities), len(modes)))
    for index, profile in enumerate(profiles):
        # The floor keeps the interpolation finite where the density is zero.
        log_density = np.interp(grid, PROFILE_OFFSETS, np.maximum(profile - profile.max(), -100))
        mass = np.exp(log_density) * np.gradient(grid)
        quantiles[:, index] = np.interp(probabilities, (np.cumsum(mass) - mass / 2) / mass.sum(), grid)
    lower, upper = np.split(quantiles[1:], 2)
    slopes, unit = upper - lower, (upper - lower)[len(_SCORES) // 2]
    # The slope at a score is a weighted mean of all the `Warp.slopes`, which this solves for.
    distances = _SCORES[:, None] - _KNOTS
    weights = -np.diff(distances / np.hypot(distances, _KNOT_WIDTH), prepend=1, append=-1) / 2
    slopes = np.clip(np.linalg.solve(weights, slopes / unit), 1 / _MAX_SLOPE_RATIO, _MAX_SLOPE_RATIO)
    return Warp(modes + sds * quantiles[0], sds * unit, slopes)
