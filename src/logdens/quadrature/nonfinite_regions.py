"""Bounds on the mass in regions where the log-density could not be computed.

`-inf` is a density of zero, unless a parameter has rounded onto its bound or has overflowed there. That case, NaN and
`+inf` are failures of the computation.
"""

import functools
import itertools
from collections.abc import Sequence

import numpy as np

from logdens.model.density import Density
from logdens.optimization.nonfinite_boundaries import BatchLogDensity, bracket_boundaries, is_saturated
from logdens.optimization.standardizing_transforms import StandardizingTransform
from logdens.quadrature.integrand import Integrand
from logdens.tracing.batch_evaluation import evaluate_at_points

# Boundaries are located towards this many of the nearest non-finite points, and about as many of the others.
_BOUNDARY_COUNT = 16
# A boundary whose log mass is this far below the mode's is ignored.
_NEGLIGIBLE_LOG_FRACTION = -80.0
# Undefined factors beyond this number get an infinite error.
_MAX_UNDEFINED_FACTORS = 48


def bound_lost_mass(
    density: Density, integrand: Integrand, transforms: Sequence[StandardizingTransform]
) -> tuple[np.ndarray, np.ndarray | None]:
    """A bound on what each integral omits where `integrand` was not finite, and the point where most mass is lost."""
    lost_mass, worst_point = np.zeros(integrand.size), None
    log_density = functools.partial(evaluate_at_points, density.target.log_density)
    recorded = filter(None, (integrand.zero_points, integrand.nonfinite_points))
    for transform, points in itertools.product(transforms, recorded):
        inside, outside, log_masses = _bound_mass_beyond(log_density, transform, points)
        is_zero = log_density(outside) == -np.inf
        log_masses[is_zero] = np.where(is_saturated(density, outside[is_zero]), log_masses[is_zero], -np.inf)
        if (log_masses > -np.inf).any():
            losses = np.abs(integrand.compute_terms(inside, log_masses - integrand.log_reference))
            worst_point = outside[log_masses.argmax()] if losses[0].max() > lost_mass[0] else worst_point
            lost_mass = np.maximum(lost_mass, losses.max(1))
    for count, (row, points) in enumerate(integrand.undefined_points.items()):

        def compute_log_product(points: np.ndarray, row: int = row) -> np.ndarray:
            assert integrand.factors is not None
            return log_density(points) + np.log1p(np.abs(integrand.factors(points)[row]))

        log_bounds = (
            _bound_mass_beyond(compute_log_product, transform, points)[2].max(initial=-np.inf)
            for transform in transforms
        )
        is_bounded = count < _MAX_UNDEFINED_FACTORS
        lost_mass[1 + row] += np.exp(max(log_bounds) - integrand.log_reference) if is_bounded else np.inf
    return lost_mass, worst_point


def _bound_mass_beyond(
    log_density: BatchLogDensity, transform: StandardizingTransform, nonfinite_points: list[np.ndarray]
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The points inside and outside each boundary between the mode and `nonfinite_points`, and the log mass beyond."""
    points, mode = np.concatenate(nonfinite_points), transform.mode
    points = points[np.argsort(np.abs(transform.whiten_points(points)).max(0))]
    points = np.concatenate([points[:_BOUNDARY_COUNT], points[_BOUNDARY_COUNT :: 1 + len(points) // _BOUNDARY_COUNT]])
    min_log_density = transform.mode_log_density + 5 * _NEGLIGIBLE_LOG_FRACTION
    inside, outside = bracket_boundaries(log_density, mode, points, min_log_density)
    at_boundary, before_boundary = np.split(log_density(np.concatenate([inside, mode + 0.9 * (inside - mode)])), 2)
    distances = np.linalg.norm(transform.whiten_points(inside), axis=0)
    # The tail is extrapolated at its last decay rate, over a cross-section as wide as its distance from the mode.
    decay_lengths = np.where(before_boundary > at_boundary, 0.1 * distances / (before_boundary - at_boundary), 1e6)
    volumes = 10 * (1 + decay_lengths) * (1 + distances * (len(mode) > 1))
    log_fractions = at_boundary - transform.mode_log_density + np.log(volumes)
    has_mass = ~(log_fractions < _NEGLIGIBLE_LOG_FRACTION)
    return inside[has_mass], outside[has_mass], np.fmin(log_fractions[has_mass], 50) + transform.log_mass
