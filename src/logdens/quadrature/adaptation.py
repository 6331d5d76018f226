"""Standardizing transforms fitted to the mass, which in a hierarchical model is far from the mode."""

import functools
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from scipy import special

from logdens.optimization.standardizing_transforms import (
    AxisCoupling,
    StandardizingTransform,
    build_reflection,
    fit_warps,
)
from logdens.quadrature.integrand import Integrand
from logdens.quadrature.sobol import TransformProposal, draw_weighted_points

_POINTS_PER_ROUND, _MAX_ROUNDS = 2**12, 20
# The positions on the conditioning axis, in sds, at which conditionals are fitted.
_CONDITIONING_GRID = np.linspace(-12, 12, 145)
_Z_SCORES = np.arange(-2.5, 2.6, 0.5)
# Weights are tempered until the effective sample size is this fraction of the points.
_MIN_EFFICIENCY = 0.1
# Axes are coupled if that is predicted to reduce the variance of the weights by about this much.
_MIN_COUPLING_GAIN = 0.03
# An efficiency that is estimated from another transform's points is noisy, and is multiplied by this.
_CROSS_EFFICIENCY_MARGIN = 1.1


def fit_coupling(integrand: Integrand, transform: StandardizingTransform) -> StandardizingTransform:
    """A coupled transform if the density is nearly normal given one parameter, as a regression is given its scale.

    Otherwise `transform` itself. Parabolas along the other axes give their means and sds, with no sampling noise.
    """
    mode = transform.mode
    roots = np.array([transform.root @ build_reflection(row / np.sqrt(row @ row)) for row in transform.root])
    _, means, log_sds = _fit_conditionals(integrand, mode, roots, np.array([-1.5, 0, 1.5]))
    gains = (means @ [1, -2, 1]) ** 2 / 10 + (log_sds[..., 2] - log_sds[..., 0]) ** 2 / 4
    gains = gains.sum(1, where=~np.isnan(gains))
    if gains.max() < _MIN_COUPLING_GAIN / 10:
        return transform
    root = roots[gains.argmax()]
    conditionals = _fit_conditionals(integrand, mode, root[None], _CONDITIONING_GRID)
    log_marginal, means, log_sds = (array[0] for array in conditionals)
    is_finite = np.isfinite(log_marginal + means.sum(0))
    weights = special.softmax(np.where(is_finite, log_marginal, -np.inf))
    if not (weights > 1e-3).sum() > 10:
        return transform
    median, scale, skew, tail_weight = fit_warps(_Z_SCORES, _compute_quantiles(_CONDITIONING_GRID[None], weights))
    zeros = np.zeros(len(means))
    coupled = replace(
        transform,
        center=mode + root[:, 0] * median,
        root=root * np.append(scale, zeros + 1),
        log_volume=transform.log_volume + np.log(scale[0]),
        skew=np.append(skew, zeros),
        tail_weight=np.append(tail_weight, zeros + 0.02),
    )
    x = (_CONDITIONING_GRID[is_finite] - median) / scale
    regressions = zip(AxisCoupling.compute_features(coupled.invert_warp(x[None])[0], x), (means, log_sds), strict=True)
    mean_coefficients, log_sd_coefficients = (
        _solve_least_squares(features, values[:, is_finite], weights[is_finite] ** 0.3)
        for features, values in regressions
    )
    coupled = replace(coupled, coupling=AxisCoupling(mean_coefficients, log_sd_coefficients, zeros))

    u = _draw_test_points(len(mode))
    points, log_weights = map(np.concatenate, zip(transform.map_normal(u), coupled.map_normal(u), strict=True))
    uncoupled_sd, coupled_sd = (integrand.compute_log_densities(points) + log_weights).reshape(2, -1).std(1)
    return coupled if coupled_sd < uncoupled_sd / 2 else transform


@functools.cache
def _draw_test_points(dim: int) -> np.ndarray:
    return 1.3 * np.random.default_rng(0).normal(size=(dim, 64))


def _fit_conditionals(
    integrand: Integrand, mode: np.ndarray, roots: np.ndarray, grid: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For each of `roots`, at `grid` on its first axis: the log marginal, and the other axes' means and log sds."""
    dim, axes = len(mode), roots.transpose(0, 2, 1)
    steps = np.concatenate([0 * axes[:, :1], axes[:, 1:], -axes[:, 1:]], axis=1)
    points = mode + steps[:, :, None] + grid[:, None] * axes[:, :1, None]
    log_densities = integrand.compute_log_densities(points.reshape(-1, dim)).reshape(points.shape[:-1])
    center, forward, backward = log_densities[:, :1], log_densities[:, 1:dim], log_densities[:, dim:]
    precisions = 2 * center - forward - backward
    means, log_sds = (forward - backward) / (2 * precisions), -np.log(precisions) / 2
    return center[:, 0] + (precisions * means**2 / 2 + log_sds).sum(1), means, log_sds


def adapt_transforms(
    integrand: Integrand, transforms: Sequence[StandardizingTransform], budget: float
) -> list[StandardizingTransform]:
    """Alternate importance sampling and refitting for `budget` evaluations. Returns the most efficient transforms."""
    best, best_efficiency, stall_count = list(transforms), 0.0, 0
    count = _POINTS_PER_ROUND if budget >= 4 * _POINTS_PER_ROUND * len(transforms) else _POINTS_PER_ROUND // 4
    for round_index in range(int(np.clip(budget // (count * len(transforms)), 1, _MAX_ROUNDS))):
        points, log_weights = draw_weighted_points(integrand, TransformProposal(transforms), round_index, 0, count)
        split_points, split_log_weights = np.split(points, len(transforms)), np.split(log_weights, len(transforms))
        samples = list(zip(transforms, split_points, split_log_weights, strict=True))
        log_masses = np.array([np.logaddexp.reduce(row) for row in split_log_weights])
        efficiency = np.nansum(special.softmax(log_masses) * [_compute_efficiency(row) for row in split_log_weights])
        if best_efficiency:
            # A transform that omits part of the mass appears efficient until another's points cover that part.
            estimates = [_estimate_cross_efficiency(*sample, old) for sample, old in zip(samples, best, strict=True)]
            best_efficiency = min(best_efficiency, special.softmax(log_masses) @ estimates)
        stall_count = 0 if efficiency > 1.03 * best_efficiency or best_efficiency < 0.3 else stall_count + 1
        if efficiency > best_efficiency:
            best, best_efficiency = list(transforms), efficiency
        if best_efficiency > 0.95 or stall_count == 2 or not np.isfinite(log_masses).all():
            break
        log_masses += integrand.log_reference - np.log(count)
        try:
            transforms = [
                replace(_refit_transform(*sample), log_mass=log_mass)
                for sample, log_mass in zip(samples, log_masses, strict=True)
            ]
        except np.linalg.LinAlgError:  # A few points have all the weight, so the covariance is singular.
            break
    return best


def _compute_efficiency(log_weights: np.ndarray) -> float:
    """The effective sample size as a fraction of the number of points."""
    return float(1 / (len(log_weights) * (special.softmax(log_weights) ** 2).sum()))


def _estimate_cross_efficiency(
    transform: StandardizingTransform, points: np.ndarray, log_weights: np.ndarray, other: StandardizingTransform
) -> float:
    """The efficiency of `other`, estimated from the weighted `points` of `transform`."""
    ratios = np.exp(transform.widen_tails().log_density(points) - other.widen_tails().log_density(points))
    return float(_CROSS_EFFICIENCY_MARGIN / (len(log_weights) * np.nansum(special.softmax(log_weights) ** 2 * ratios)))


def _refit_transform(
    transform: StandardizingTransform, points: np.ndarray, log_weights: np.ndarray
) -> StandardizingTransform:
    points, log_weights = points[log_weights > -np.inf], log_weights[log_weights > -np.inf]
    powers = (power for power in 0.7 ** np.arange(60) if _compute_efficiency(power * log_weights) > _MIN_EFFICIENCY)
    weights = special.softmax(next(powers, 0.0) * log_weights)
    x = _winsorize_and_center(transform.whiten_points(points), weights)
    root = _compute_covariance_root(x, weights)
    transform, x = transform.change_basis(root), np.linalg.solve(root, x)

    # Third moments identify the parameter, if any, on which the means or the sds of the others depend.
    normals = transform.root / np.linalg.norm(transform.root, axis=1, keepdims=True)
    gains = []
    for normal in normals:
        projection = normal @ x
        residuals = x - np.outer(normal, projection)
        sd_effects, mean_effects = residuals**2 @ (weights * projection), residuals @ (weights * projection**2)
        gains.append(np.sum(sd_effects**2 + mean_effects**2) / 2)
    is_independent = max(gains) < _MIN_COUPLING_GAIN
    if not is_independent:
        transform = transform.change_basis(build_reflection(normals[np.argmax(gains)]))
    transform = transform.fit_quantiles(_Z_SCORES, _compute_quantiles(transform.whiten_points(points), weights))
    return transform if is_independent else _regress_coupling(transform, points, weights)


def _regress_coupling(
    transform: StandardizingTransform, points: np.ndarray, weights: np.ndarray
) -> StandardizingTransform:
    """`transform` with the means and log sds of the other axes regressed on the first axis."""
    x = transform.whiten_points(points)
    mean_features, sd_features = AxisCoupling.compute_features(transform.invert_warp(x[:1])[0], x[0])
    residuals = x[1:] - _solve_least_squares(mean_features, x[1:], weights) @ mean_features
    root = np.eye(len(x))
    root[1:, 1:] = _compute_covariance_root(_winsorize_and_center(residuals, weights), weights)
    transform, dependent = transform.change_basis(root), np.linalg.solve(root[1:, 1:], x[1:])
    log_sds = np.zeros((len(dependent), len(sd_features)))
    for _ in range(4):
        precisions = weights * np.exp(-2 * (log_sds @ sd_features).clip(-15, 15))
        means = np.array([_solve_least_squares(mean_features, *row) for row in zip(dependent, precisions, strict=True)])
        z_scores = (dependent - means @ mean_features) * np.exp(-log_sds @ sd_features)
        # The log of a residual's magnitude has light tails, whereas its square may have no mean.
        typical_magnitudes = np.abs(_compute_quantiles(z_scores, weights)[:, [3, 7]]).mean(1, keepdims=True)
        log_magnitudes = np.log(np.abs(z_scores) + 0.3 * typical_magnitudes)
        centered = log_magnitudes - (log_magnitudes @ weights)[:, None]
        log_sds += 1.3 * _solve_least_squares(sd_features, centered, weights)
    z_scores = (dependent - means @ mean_features) * np.exp(-log_sds @ sd_features)
    median, scale, skew, tail_weight = fit_warps(_Z_SCORES, _compute_quantiles(z_scores, weights))
    log_sds[:, 0] += np.log(scale)
    return replace(
        transform,
        coupling=AxisCoupling(means, log_sds, median / scale),
        skew=np.append(transform.skew[0], skew),
        tail_weight=np.append(transform.tail_weight[0], tail_weight),
    )


def _solve_least_squares(features: np.ndarray, values: np.ndarray, weights: np.ndarray) -> np.ndarray:
    gram = (features * weights) @ features.T
    return np.linalg.solve(gram * (1 + 1e-6 * np.eye(len(gram))), (features * weights) @ values.T).T


def _winsorize_and_center(x: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """The rows of `x`, clipped to their extreme quantiles and centred: a heavy tail may have no covariance."""
    quantiles = _compute_quantiles(x, weights)
    x = np.clip(x, quantiles[:, :1], quantiles[:, -1:])
    return x - (x @ weights)[:, None]


def _compute_covariance_root(x: np.ndarray, weights: np.ndarray) -> np.ndarray:
    covariance = (x * weights) @ x.T
    return np.linalg.cholesky(covariance + 1e-8 * np.diag(np.diag(covariance)))


def _compute_quantiles(x: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """The weighted quantiles of each row of `x` at `_Z_SCORES`."""
    orders, probabilities = np.argsort(x), special.ndtr(_Z_SCORES)
    rows = ((weights[order], row[order]) for row, order in zip(x, orders, strict=True))
    return np.array([np.interp(probabilities, np.cumsum(masses) - masses / 2, values) for masses, values in rows])
