"""Posterior moments with error bounds, and the test of whether they exist."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from logdens.optimization.improper import RAY_DISTANCES, has_divergent_tail, is_nondecreasing
from logdens.quadrature.integrate import MAX_ACCEPTED_ERROR, compute_integral
from logdens.quadrature.quantities import Quantity
from logdens.quadrature.region import IntegrationRegion
from logdens.quadrature.rules import IntegrationProblem, RuleConfig
from logdens.tracing.batch_evaluation import evaluate_at_points

_EPSILON = float(np.finfo(float).eps)


class MomentEstimates(NamedTuple):
    """Flat arrays. A moment that does not exist, or whose error exceeds 1% of `scale`, is NaN with infinite error."""

    mean: np.ndarray
    mean_error: np.ndarray
    sd: np.ndarray
    sd_error: np.ndarray
    scale: np.ndarray


def compute_moments(
    region: IntegrationRegion, quantity: Quantity, tolerance: float, configs: Sequence[RuleConfig], with_sd: bool
) -> MomentEstimates:
    """Each element's mean and, if `with_sd`, its sd: to `tolerance` times its scale, where the budget allows."""
    center, scale = _estimate_location_and_scale(region, quantity)
    rounding = 4 * _EPSILON * np.abs(center) / scale
    has_mean, has_sd = _check_moment_tails(region, quantity, center, scale)
    is_requested = np.array([has_mean, has_mean, has_sd & with_sd])

    def compute_factors(points: np.ndarray) -> np.ndarray:
        x = (quantity(points) - center[:, None]) / scale[:, None]
        squares = x**2
        # The two tails of a mean that does not exist may cancel. The integral of this smooth bound on |x| diverges.
        return np.concatenate([x[is_requested[0]], np.sqrt(16 + squares[is_requested[1]]), squares[is_requested[2]]])

    element_tolerance = np.maximum(tolerance, 16 * rounding)
    factor_tolerances = np.array(
        [element_tolerance, np.maximum(element_tolerance, MAX_ACCEPTED_ERROR), element_tolerance]
    )
    values, errors = np.full(is_requested.shape, np.nan), np.full(is_requested.shape, np.inf)
    if is_requested.any():
        integrand = region.create_integrand(compute_factors, int(is_requested.sum()))
        tolerances = np.append(tolerance, factor_tolerances[is_requested])
        result = compute_integral(
            IntegrationProblem(region, integrand, tolerances, quantity.switching_functions), configs
        )
        values[is_requested], errors[is_requested] = result.value[1:], result.error[1:]
    (mean, magnitude, square), (mean_error, magnitude_error, square_error) = values, errors + rounding

    variance, variance_error = square - mean**2, square_error + (2 * np.abs(mean) + mean_error) * mean_error
    sd = np.sqrt(variance.clip(0))
    max_sd, min_sd = np.sqrt(variance + variance_error), np.sqrt((variance - variance_error).clip(0))
    sd_error = np.maximum(max_sd - sd, sd - min_sd) + rounding
    is_constant = (square == 0) & (mean == 0)
    max_mean_error = MAX_ACCEPTED_ERROR * np.fmax(1, np.fmax(sd, magnitude - 3)) + 2 * rounding
    has_mean = (magnitude_error < 10 * MAX_ACCEPTED_ERROR * magnitude) & (mean_error < max_mean_error)
    has_sd = has_mean & ((sd_error < MAX_ACCEPTED_ERROR * np.maximum(1, sd) + 2 * rounding) | is_constant)
    return MomentEstimates(
        np.where(has_mean, center + scale * mean, np.nan),
        np.where(has_mean, scale * mean_error, np.inf),
        np.where(has_sd, scale * sd, np.nan),
        np.where(has_sd, scale * sd_error, np.inf),
        scale,
    )


def _estimate_location_and_scale(region: IntegrationRegion, quantity: Quantity) -> tuple[np.ndarray, np.ndarray]:
    """An approximate median and a positive scale for each element, so that one relative tolerance serves all."""
    points, log_weights = region.draw_points(128)
    log_weights = region.create_integrand().compute_log_densities(points) + log_weights
    weights, values = np.exp(log_weights - np.logaddexp.reduce(log_weights)), quantity(points)
    values = np.where(np.isfinite(values), values, np.nan)
    order = np.argsort(values)
    median_rank = (np.cumsum(weights[order], axis=1) < 0.5).sum(1, keepdims=True).clip(max=len(points) - 1)
    median = np.nan_to_num(np.take_along_axis(values, np.take_along_axis(order, median_rank, 1), 1)[:, 0])
    deviation = np.nansum(np.abs(values - median[:, None]) * weights, axis=1)
    # The mean absolute deviation of a rare event's indicator is nearly zero.
    is_degenerate = ((values == median[:, None]) @ weights > 0.5) | (deviation == 0)
    return median, np.where(is_degenerate, np.maximum(deviation, np.abs(median) + (median == 0)), deviation)


def _check_moment_tails(
    region: IntegrationRegion, quantity: Quantity, center: np.ndarray, scale: np.ndarray
) -> np.ndarray:
    """Whether the integrands of each element's first and second moment decay along every axis: `(2, size)`.

    No grid detects a divergent tail that begins only at a very low density.
    """
    transform, may_exist = region.transforms[0], np.ones((2, quantity.size), bool)
    origin, rows = transform.mode + transform.root @ np.full(region.dim, 0.1), np.arange(quantity.size)
    rays = origin + RAY_DISTANCES[:, None] * np.concatenate([np.eye(region.dim), -np.eye(region.dim)])[:, None]
    log_densities = evaluate_at_points(region.density.target.log_density, rays.reshape(-1, region.dim)).reshape(
        len(rays), -1
    )
    for ray, log_density in zip(rays, log_densities, strict=True):
        log_magnitudes = np.log1p(np.abs(quantity(ray) - center[:, None]) / scale[:, None])
        log_integrands = log_density + np.array([log_magnitudes, 2 * log_magnitudes])
        overflow = (log_magnitudes == np.inf).argmax(1)
        is_increasing = is_nondecreasing(log_integrands[:, rows, overflow - 2], log_integrands[:, rows, overflow - 1])
        # A function that grows exponentially is extrapolated past its overflow.
        last, previous = log_magnitudes[rows, overflow - 1], log_magnitudes[rows, overflow - 2]
        spacing = RAY_DISTANCES[overflow - 1] - RAY_DISTANCES[overflow - 2]
        growth_rate = np.where(last > 2 * previous, (last - previous) / spacing, 0)
        extrapolated = log_density[-4] + np.array([growth_rate, 2 * growth_rate]) * RAY_DISTANCES[-4]
        is_increasing |= extrapolated > log_density.max()
        overflows_far = (overflow > 1) & (RAY_DISTANCES[overflow] > 30)
        may_exist &= ~(has_divergent_tail(log_integrands) | (is_increasing & overflows_far))
    return may_exist
