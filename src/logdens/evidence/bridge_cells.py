"""The division of posterior draws among the known modes, so that bridge sampling covers each of them.

Z is the sum of the masses of the cells, so the fraction of the draws in each cell need not be right.
"""

import contextlib
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from logdens.core.errors import LogdensError, NormalizationError
from logdens.optimization.concavity import is_log_concave
from logdens.optimization.local_approximation import Mode
from logdens.optimization.mode_search import extend_search
from logdens.results.diagnostics import mcse_mean
from logdens.sampling.tempering.posterior import SampledPosterior

MIN_DRAWS = 200
# The search is extended from this many draws, in case they lie in a mode that it has missed.
_START_COUNT = 8
# The draws of one cell are split into this many chains, for R-hat and the standard error.
_CHAIN_COUNT = 4
# Modes with too few draws for a bridge are missed if their approximate mass exceeds their fraction of the draws by
# this factor, and then by this much.
_MASS_FACTOR, _MAX_MISSED_MASS = 2.0, 0.01


@dataclass(frozen=True, eq=False)
class ModeCell:
    """The points where the Gaussian of `modes[index]` is the highest, and the `(chains, draws, dim)` draws there."""

    modes: Sequence[Mode]
    index: int
    draws: np.ndarray

    def contains_points(self, points: np.ndarray) -> np.ndarray:
        """Whether each row of `points` lies in the cell."""
        return _label_points(self.modes, points) == self.index


class CellPartition(NamedTuple):
    """The cells with enough draws, and the log of Z over their mass, with its standard error."""

    sampled: list[ModeCell]
    log_correction: float = 0.0
    correction_error: float = 0.0


def divide_draws(posterior: SampledPosterior, draws: np.ndarray) -> CellPartition:
    """Divide `(chains, draws, dim)` draws among the modes. Raises `NormalizationError` if they miss one with mass."""
    target, points = posterior.search_target, draws.reshape(-1, draws.shape[2])
    search = None
    # Initial points can all miss a small support, in which the draws nonetheless lie.
    with contextlib.suppress(LogdensError):
        if not is_log_concave(posterior.sampled.model):
            search = extend_search(posterior.search_modes(), target, points[:: len(points) // _START_COUNT])
    if search is None or len(search.modes) < 2:
        return CellPartition([ModeCell((), 0, draws)])
    modes, weights = search.significant_modes, search.weights
    labels = _label_points(search.modes, points)
    is_sampled = np.bincount(labels, minlength=len(search.modes)) >= MIN_DRAWS
    is_elsewhere, other_mass = ~is_sampled[labels], weights[~is_sampled[: len(modes)]].sum()
    fraction = float(is_elsewhere.mean())
    if not search.is_complete or fraction > 0.5:
        raise NormalizationError(
            f"The posterior has {len(modes)} modes or more, too many for bridge sampling on {len(points):,} draws. Use "
            "the .evidence of a fit from ld.sample(kernel, tempering=True)."
        )
    if other_mass > _MASS_FACTOR * fraction + _MAX_MISSED_MASS:
        missed = modes[int(np.argmin(is_sampled))]
        offsets = np.abs(missed.position - np.median(points, axis=0)) / missed.conditional_sds
        raise NormalizationError(
            f"The draws miss modes that hold about {other_mass:.0%} of the mass, and that differ from them most in "
            f"{target.names[offsets.argmax()]!r}. Pass a fit from ld.sample at its defaults, which covers them."
        )
    cells = []
    for index in np.flatnonzero(is_sampled).tolist():
        rows = np.flatnonzero(labels == index)
        chains = points[rows[: len(rows) - len(rows) % _CHAIN_COUNT]].reshape(_CHAIN_COUNT, -1, target.dim)
        cells.append(ModeCell(search.modes, index, draws if len(rows) == len(points) else chains))
    # The other cells get their fraction of the draws, with an error that reaches their approximate mass.
    noise = float(mcse_mean(is_elsewhere.reshape(draws.shape[:2]).astype(float))) if fraction else 0.0
    return CellPartition(cells, -math.log1p(-fraction), max(noise, abs(other_mass - fraction)) / (1 - fraction))


def _label_points(modes: Sequence[Mode], points: np.ndarray) -> np.ndarray:
    scores = [mode.log_mass - mode.log_volume - np.square(mode.whiten_points(points)).sum(1) / 2 for mode in modes]
    return np.argmax(scores, axis=0) if modes else np.zeros(len(points), int)
