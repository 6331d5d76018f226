"""Estimation of a whitening from a Hessian, or from draws and their gradients.

The estimate from draws minimizes the Fisher divergence from a standard normal (Seyboldt, Carlson and Carpenter, arXiv
2603.18845): it is the geometric mean of the draws' covariance and the inverse of the gradients' covariance. For a
normal posterior it is exact from any points that span the space, however badly the chains have mixed.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from logdens.model.target import Target
from logdens.optimization.mode_finder import compute_values_and_gradients
from logdens.sampling.adaptation.lanczos import PRODUCT_COUNT, find_outlying_axes
from logdens.sampling.adaptation.whitening import MAX_SMALL_DIM, Whitening, get_max_rank
from logdens.sampling.options import OptionError
from logdens.tracing.cost import estimate_direction_cost, estimate_leapfrog_cost

# `metric="low_rank"` keeps at most this many directions.
MAX_LOW_RANK = 32
# Above this dimension a full eigendecomposition would take longer than sampling, so only the `MAX_LOW_RANK` widest
# and narrowest directions are examined.
_MAX_FULL_DECOMPOSITION_DIM = 128
# The leading directions are computed from at most this many draws.
_MAX_SKETCH_SIZE = 256
# From this dimension, directions are also sought in the Hessian, by gradients that are this many sds apart.
_MIN_LANCZOS_DIM, _DIFFERENCE_STEP = 2 * _MAX_SKETCH_SIZE, 1e-3
# A direction is stretched only if its log variance is this many standard errors from 0, and this far from 0.
_MIN_Z_SCORE, _MIN_LOG_VARIANCE = 3.0, 0.1
# From this condition number on, a finite-difference correlation matrix has no correct digit in its least eigenvalue.
_MAX_CONDITION_NUMBER = 1e12
# Correlations whose absolute sum along each row is below this change the eigenvalues negligibly.
_MIN_CORRELATION_SUM = 0.05


class MetricUpdate(NamedTuple):
    """The result of refitting a whitening.

    Attributes:
        whitening: The new whitening.
        improvement: The factor by which it lowers the Fisher divergence.
        non_gaussianity: The largest over the whitened axes: 0 for a normal posterior, and near 1 far from one.
        curvature: The potential's whitened curvature, averaged over draws and axes; 0 outside the typical set.
    """

    whitening: Whitening
    improvement: float
    non_gaussianity: float
    curvature: float


@dataclass(frozen=True)
class MetricEstimator:
    """Estimates whitenings of one `kind`, for a model whose leapfrog step takes about `step_cost` nanoseconds.

    Given a `target`, each estimate from draws also evaluates its gradient, at most `gradient_calls` times.
    """

    kind: str
    step_cost: float
    target: Target | None = None

    @property
    def gradient_calls(self) -> int:
        return 0 if self.target is None else 1 + PRODUCT_COUNT

    @staticmethod
    def from_target(target: Target, kind: str) -> "MetricEstimator":
        """Return the estimator for a float64 `target`. Raises `OptionError` if a dense metric would be too large."""
        if kind == "dense" and get_max_rank(target.dim) < target.dim:
            raise OptionError(f'{target.dim:,} dimensions are too many for metric="dense". Use metric="low_rank".')
        uses_hessian = target.dim >= _MIN_LANCZOS_DIM and kind in ("auto", "low_rank")
        step_cost = estimate_leapfrog_cost(target.log_density, target.dim)
        return MetricEstimator(kind, step_cost, target if uses_hessian else None)

    def estimate_from_hessian(self, mode: np.ndarray, hessian: np.ndarray) -> tuple[Whitening, Whitening] | None:
        """Return the exact whitening for the potential's `hessian` at `mode`, and its approximation of this `kind`.

        The result is None unless `hessian`, shaped `(dim, dim)`, is positive definite.
        """
        diagonal = hessian.diagonal()
        if not (np.isfinite(hessian).all() and (diagonal > 0).all()):
            return None
        scale = diagonal**-0.5
        correlation = hessian * scale * scale[:, None]
        if np.abs(correlation).sum(axis=0).max() < 1 + _MIN_CORRELATION_SUM:
            return (Whitening.from_diagonal(mode, scale),) * 2
        try:
            np.linalg.cholesky(correlation)  # This rejects a saddle point ten times faster than `eigh`.
        except np.linalg.LinAlgError:
            return None
        precisions, directions = np.linalg.eigh(correlation)
        if precisions[0] * _MAX_CONDITION_NUMBER < precisions[-1]:
            return None
        exact = Whitening(mode, scale, directions.T, precisions**-0.5, np.ones(len(mode)))
        if self.kind == "diagonal":
            return exact, Whitening.from_diagonal(mode, scale * (directions**2 @ (1 / precisions)) ** 0.25)
        return exact, self._truncate_rank(mode, scale, directions.T, -np.log(precisions), np.ones(len(mode), bool))

    def refit_whitening(self, current: Whitening, position: np.ndarray, gradient: np.ndarray) -> MetricUpdate:
        """Choose between a new estimate and `current` rescaled, given draws `(n, dim)` whitened by `current`."""
        unconstrained = current.unwhiten_points(position, gradient)
        candidates = [
            self.estimate_from_draws(*unconstrained),
            current.rescale_axes(estimate_axis_scales(*_center_draws(position, gradient))),
        ]
        # The comparison uses the last third, which is held out when the new directions are computed.
        split = 2 * len(position) // 3
        held_out = unconstrained[0][split:], unconstrained[1][split:]
        losses = [_compute_fisher_divergence(*candidate.whiten_points(*held_out)) for candidate in candidates]
        best = int(losses[1] < losses[0])
        improvement = _compute_fisher_divergence(position[split:], gradient[split:]) / losses[best]
        position, gradient = candidates[best].whiten_points(*unconstrained)
        # Without force scaling a leapfrog loses energy as it descends, which brings distant chains to the typical set.
        is_in_typical_set = np.mean(gradient.mean(axis=0) ** 2) < 1
        position, gradient = _center_draws(position, gradient)
        curvature = float(np.vdot(gradient, gradient) / np.vdot(position, gradient))
        curvature = curvature if is_in_typical_set and 0 < curvature < np.inf else 0.0
        return MetricUpdate(
            candidates[best], improvement, _compute_non_gaussianity(position, gradient).max(), curvature
        )

    def estimate_from_draws(self, position: np.ndarray, gradient: np.ndarray) -> Whitening:
        """Return the whitening for draws and the potential's gradients, shaped `(n, dim)` in order of iteration."""
        shift = position.mean(axis=0)
        position, gradient = position - shift, gradient - gradient.mean(axis=0)
        scale = estimate_axis_scales(position, gradient)
        if self.kind == "diagonal" or len(shift) == 1:
            return Whitening.from_diagonal(shift, scale)
        position, gradient = position / scale, gradient * scale
        # The variances are measured on the held-out last third, where directions fitted to noise have unit variance.
        split = 2 * len(position) // 3
        if self.target is None:
            basis = self._compute_principal_axes(position[:split], gradient[:split])
        else:
            exact = _find_hessian_axes(self.target, shift, scale, position[0] + gradient[0])
            remainders = (part[:split] - part[:split] @ exact.T @ exact for part in (position, gradient))
            basis = np.linalg.qr(np.concatenate([exact, self._compute_principal_axes(*remainders)]).T)[0].T
        projected = position[split:] @ basis.T, gradient[split:] @ basis.T
        log_variance = 2 * np.log(estimate_axis_scales(*projected))
        standard_error = np.sqrt(2 * _compute_non_gaussianity(*projected) / (len(position) - split))
        is_significant = np.abs(log_variance) > _MIN_Z_SCORE * standard_error
        whitening = self._truncate_rank(shift, scale, basis, log_variance, is_significant)
        if not len(whitening.stretch):
            return Whitening.from_diagonal(shift, scale)
        whitened = whitening.whiten_points(shift + position * scale, gradient / scale)
        return whitening.rescale_axes(estimate_axis_scales(*whitened))

    def _compute_principal_axes(self, position: np.ndarray, gradient: np.ndarray) -> np.ndarray:
        """Return the eigenvectors of the Fisher estimate, as rows."""
        draw_count, dim = position.shape
        subspace = None
        if dim > _MAX_FULL_DECOMPOSITION_DIM and self.kind != "dense":
            subspace = np.linalg.qr(np.concatenate([_sketch_leading_axes(position), _sketch_leading_axes(gradient)]).T)[
                0
            ]
            position, gradient = position @ subspace, gradient @ subspace
        # The ridge regularizes directions that few draws leave undetermined. It vanishes given enough draws.
        size = position.shape[1]
        ridge = (1e-10 + 0.1 * (size / draw_count) ** 2 * (size > draw_count / 2)) * np.vdot(position, position) / size
        position_scatter, gradient_scatter = (part.T @ part + ridge * np.eye(size) for part in (position, gradient))
        eigenvalues, eigenvectors = np.linalg.eigh(gradient_scatter)
        root = eigenvectors * np.sqrt(np.maximum(eigenvalues, ridge))
        eigenvalues, eigenvectors = np.linalg.eigh(root.T @ position_scatter @ root)
        factor = (root / (root**2).sum(axis=0)) @ (eigenvectors * np.maximum(eigenvalues, ridge**2) ** 0.25)
        axes = np.linalg.eigh(factor @ factor.T)[1]
        return (axes if subspace is None else subspace @ axes).T

    def _truncate_rank(
        self,
        shift: np.ndarray,
        scale: np.ndarray,
        basis: np.ndarray,
        log_variance: np.ndarray,
        is_significant: np.ndarray,
    ) -> Whitening:
        """Keep the most extreme directions of `basis`, as many as save more time than they cost."""
        dim = len(shift)
        log_variance = np.where(is_significant, log_variance, 0.0)
        if self.kind == "dense" or (self.kind == "auto" and dim <= MAX_SMALL_DIM):
            kept = np.arange(len(basis) if is_significant.any() else 0)
            return Whitening(shift, scale, basis[kept], np.exp(log_variance[kept] / 2), np.ones(dim))
        baseline = np.median(log_variance) if len(basis) == dim else 0.0
        order = np.argsort(-np.abs(log_variance - baseline))
        excess = np.concatenate([log_variance[order] - baseline, np.zeros(dim + 1 - len(order))])
        rank = min(int(np.count_nonzero(np.abs(excess) > _MIN_LOG_VARIANCE)), get_max_rank(dim))
        if self.kind == "low_rank":
            rank = min(rank, MAX_LOW_RANK)
        else:
            # The widest remaining direction sets a trajectory's length, and the narrow ones set its step size.
            ranks = np.arange(rank + 1)
            max_log_variance = np.maximum.accumulate(excess[::-1])[::-1][ranks]
            squared_precision_sum = np.cumsum(np.exp(-2 * excess[::-1]))[::-1][ranks] + ranks
            step_costs = self.step_cost + ranks * estimate_direction_cost(dim)
            rank = int(np.argmin(step_costs * np.exp(max_log_variance / 2) * squared_precision_sum**0.25))
        inner_scale = np.full(dim, np.exp(baseline / 2))
        return Whitening(shift, scale, basis[order[:rank]], np.exp(excess[:rank] / 2), inner_scale)


def estimate_axis_scales(position: np.ndarray, gradient: np.ndarray, max_ratio: float = 30.0) -> np.ndarray:
    """Return the Fisher scale of each axis from centered draws `(n, ...)`, or 1 where they are constant.

    A nearly constant gradient would give an arbitrary scale, so none exceeds `max_ratio` times the draws' sd.
    """
    position_variance, gradient_variance = _average_product(position, position), _average_product(gradient, gradient)
    scale = np.sqrt(position_variance) / (position_variance * gradient_variance + max_ratio**-4) ** 0.25
    return np.where(np.isfinite(scale) & (scale > 0), scale, 1.0)


def _compute_non_gaussianity(position: np.ndarray, gradient: np.ndarray) -> np.ndarray:
    """Return, for each axis of centered draws, 1 minus their correlation with the potential's gradient.

    It is 0 for an uncorrelated normal posterior, and approaches 1 as the posterior departs from one.
    """
    position_variance, gradient_variance = _average_product(position, position), _average_product(gradient, gradient)
    correlation = _average_product(position, gradient) / np.sqrt(position_variance * gradient_variance)
    return np.where(correlation > 0, np.abs(1 - correlation), 1.0)


def _compute_fisher_divergence(position: np.ndarray, gradient: np.ndarray) -> float:
    """Return a monotone function, at least 1, of the Fisher divergence of whitened draws at their best common scale."""
    position, gradient = _center_draws(position, gradient)
    value = np.sqrt(np.vdot(position, position) * np.vdot(gradient, gradient)) / len(position) / position.shape[1]
    return float(value) if value > 0 else np.inf


def _center_draws(position: np.ndarray, gradient: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    # On arrays this small, `mean` takes twice as long as `sum`.
    return position - position.sum(axis=0) / len(position), gradient - gradient.sum(axis=0) / len(gradient)


def _average_product(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    return np.einsum("n...,n...->...", left, right) / len(left)


def _find_hessian_axes(target: Target, point: np.ndarray, scale: np.ndarray, start: np.ndarray) -> np.ndarray:
    """Return the outlying eigenvectors of the potential's Hessian at `point`, with each axis in units of `scale`."""

    def compute_gradient(offset: np.ndarray | float) -> np.ndarray:
        return -scale * compute_values_and_gradients(target, point + _DIFFERENCE_STEP * scale * offset)[1][0]

    base = compute_gradient(0.0)
    return find_outlying_axes(lambda vector: (compute_gradient(vector) - base) / _DIFFERENCE_STEP, start)


def _sketch_leading_axes(vectors: np.ndarray) -> np.ndarray:
    """Return rows that span the leading principal axes of `vectors`."""
    vectors = vectors[:: -(-len(vectors) // _MAX_SKETCH_SIZE)]
    return np.linalg.eigh(vectors @ vectors.T)[1][:, -MAX_LOW_RANK:].T @ vectors
