"""The Gaussian approximation of a density at a local maximum, which may lie on a kink or a boundary."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy import linalg, special

from logdens.model.target import Target
from logdens.optimization.boundary_search import maximize_along_boundary
from logdens.optimization.curvature import estimate_curvature_by_differences
from logdens.optimization.mode_finder import MaximizationResults, compute_values_and_gradients, find_modes
from logdens.optimization.standardizing_transforms import estimate_covariance_root, triangularize_root

# Up to this dimension, a Hessian and its decomposition take a few milliseconds.
MAX_DENSE_DIM = 200
# Above it, the sd along each axis is estimated from this many gradients.
_DIAGONAL_PROBE_COUNT = 8
# A point is a maximum if no step gains this many nats. A point that is not is improved at most this often.
GAIN_TOLERANCE, _MAX_ASCENTS = 0.05, 3
# Each such ascent takes at most this many steps. The first is this many sds, so that it stays in its basin.
_MAX_STEPS, LOCAL_FIRST_STEP = 300, 3e-3
# At a smooth mode the squared gradient, in nats per sd, is below the first of these, and no measured width differs
# from the Hessian's by the second. At a kink or a boundary the gradient does not vanish.
_STATIONARY_GRADIENT, _MAX_WIDTH_RATIO = 1e-9, 5.0
# Any other maximum is restarted from this many pairs of points, at this many sds on each axis, until no restart gains
# this much, and at most this often.
_RESTART_PAIR_COUNT, _RESTART_DISTANCE, _MIN_RESTART_GAIN, _MAX_RESTART_ROUNDS = 6, 0.5, 1e-5, 30
# They are shifted by these multiples of the last improvement, which then grows along a long, narrow ridge.
_MOMENTUM_FACTORS = np.array([0, 0, 1, 3])
# A point just inside a boundary is at most this many nats below the maximum on it.
_MAX_BOUNDARY_GAIN = 1.0
# Log-densities that differ by less than this lie on one level ridge.
LEVEL_TOLERANCE = 1e-7
# One sd from a normal's mode the log-density has decreased by 0.5. A step is rescaled until its decrease is in this
# range, by at most this factor at a time, and at most this often.
_MIN_DECREASE, _MAX_DECREASE, _MAX_RESCALING, _MAX_RESCALINGS = 0.2, 1.25, 30.0, 12
# A width this many times smaller than its coordinate is rounding, as at the end of a funnel's neck.
_MAX_POSITION_TO_WIDTH = 1e14
# A mode's mass is integrated along this many pairs of opposite rays. The density is evaluated at these multiples of a
# normal's typical radius, and interpolated to the second grid.
_RAY_PAIR_COUNT, _RAY_RADII, _INTEGRATION_RADII = (
    8,
    np.append(0, np.geomspace(0.3, 12, 15)),
    np.geomspace(0.01, 12, 400),
)


@dataclass(frozen=True, eq=False)
class Mode:
    """A local maximum, and the Gaussian approximation of the density around it.

    Attributes:
        position: Shape `(dim,)`.
        log_density: The value at `position`.
        root: The lower Cholesky factor of the covariance, `(dim, dim)`. Above `MAX_DENSE_DIM`, the sds, `(dim,)`.
        curvature: The negative Hessian, if it is positive definite and `root` is a matrix.
        is_isolated: False for a point of a level ridge, as on a ring.
        hit_count: The number of maximizations that ended here.
        log_correction: The log of the ratio of the mode's mass to the Gaussian's, if it has been estimated.
    """

    position: np.ndarray
    log_density: float
    root: np.ndarray
    curvature: np.ndarray | None = None
    is_isolated: bool = True
    hit_count: int = 1
    log_correction: float = 0.0

    @cached_property
    def log_volume(self) -> float:
        """The log of the integral of the Gaussian whose maximum is 1."""
        diagonal = self.root if self.root.ndim == 1 else self.root.diagonal()
        return float(np.log(np.sqrt(2 * np.pi) * diagonal).sum())

    @property
    def log_mass(self) -> float:
        """The approximate log of the density's integral around the mode."""
        return self.log_density + self.log_volume + self.log_correction

    @property
    def conditional_sds(self) -> np.ndarray:
        """The sd of each coordinate given the others."""
        if self.root.ndim == 1:
            return self.root
        return 1 / np.linalg.norm(linalg.solve_triangular(self.root, np.eye(len(self.root)), lower=True), axis=0)

    def whiten_points(self, points: np.ndarray) -> np.ndarray:
        """Map `(n, dim)` points to the coordinates in which the approximation is standard normal."""
        offsets = points - self.position
        if self.root.ndim == 1:
            return offsets / self.root
        return linalg.solve_triangular(self.root, offsets.T, lower=True, check_finite=False).T

    def unwhiten_points(self, points: np.ndarray) -> np.ndarray:
        """The inverse of `whiten_points`."""
        return self.position + (points * self.root if self.root.ndim == 1 else points @ self.root.T)


def approximate_mode(target: Target, maxima: MaximizationResults, row: int) -> tuple[Mode | None, int]:
    """The mode at or just beyond `maxima[row]`, or None if there is none, and the gradient evaluations used.

    A funnel's neck, an asymptote, a saddle and a point on a rising ridge are not modes: a further step still gains.
    """
    position, value, scale = maxima.position[row], float(maxima.log_density[row]), maxima.get_sds(row)
    if target.dim > MAX_DENSE_DIM:
        if not maxima.converged[row]:
            return None, 0
        return Mode(position, value, _estimate_diagonal(target, position, scale)), _DIAGONAL_PROBE_COUNT
    gradient_calls = 0
    for _ in range(_MAX_ASCENTS):
        # At a loose tolerance L-BFGS stops anywhere along a narrow, curved ridge.
        ascent = find_modes(target, position, max_steps=_MAX_STEPS, first_step=LOCAL_FIRST_STEP * scale)
        position, value = ascent.position[0], float(ascent.log_density[0])
        curvature = estimate_curvature_by_differences(target, position, scale)
        axes = _invert_curvature(curvature)
        is_definite, axes = axes is not None, np.diag(scale) if axes is None else axes
        widths, best_point, gain, probe_count = _measure_widths(target, position, value, axes)
        # A Newton step completes a maximization that was converging slowly in an ill-conditioned direction.
        newton_step = ascent.gradient[0] @ axes
        candidates = np.array([position + axes @ newton_step, best_point])
        values = compute_values_and_gradients(target, candidates)[0]
        gradient_calls += ascent.gradient_calls + 2 * target.dim + probe_count + 2
        if max(gain, values[0] - value) > GAIN_TOLERANCE:
            position = candidates[values.argmax()]
            continue
        if not np.isfinite(widths).all():
            break
        is_quadratic = is_definite and np.abs(np.log(widths)).max() < np.log(_MAX_WIDTH_RATIO)
        mode = Mode(position, value, _compute_cholesky(axes * widths), curvature if is_definite else None)
        if is_quadratic and newton_step @ newton_step < _STATIONARY_GRADIENT:
            return mode, gradient_calls
        refined, restart_calls = _refine_by_restarts(target, mode)
        return refined, gradient_calls + restart_calls
    return None, gradient_calls


def _refine_by_restarts(target: Target, mode: Mode) -> tuple[Mode | None, int]:
    """Maximize from random points around `mode` until none gains, and count the gradient evaluations.

    L-BFGS stops at any point of a kinked ridge or of a boundary, so the best of several restarts moves along it.
    """
    rng, gradient_calls, momentum = np.random.default_rng(0), 0, np.zeros(target.dim)
    for round_index in range(_MAX_RESTART_ROUNDS):
        # A secant measures the width that a kink gives the density, where the Hessian does not.
        axes = estimate_covariance_root(target, mode.position, mode.root.diagonal())
        widths, _, _, probe_count = _measure_widths(target, mode.position, mode.log_density, axes)
        mode = replace(mode, root=_compute_cholesky(axes * widths))
        if not _is_resolved(mode):
            break
        offsets = rng.standard_normal((_RESTART_PAIR_COUNT, target.dim)) * _RESTART_DISTANCE
        starts, first_step = mode.unwhiten_points(np.concatenate([offsets, -offsets])), mode.root.diagonal()
        starts += np.resize(_MOMENTUM_FACTORS, len(starts))[:, None] * momentum
        restarts = find_modes(target, starts, max_steps=_MAX_STEPS, first_step=LOCAL_FIRST_STEP * first_step)
        gradient_calls += 2 * target.dim + probe_count + restarts.gradient_calls
        gains = restarts.log_density - mode.log_density
        if np.isinf(gains).any():
            inside, boundary_calls = _refine_on_boundary(target, mode)
            return inside, gradient_calls + boundary_calls
        if gains.max() < _MIN_RESTART_GAIN:
            distances = np.linalg.norm(mode.whiten_points(restarts.position), axis=1)
            is_level = (np.abs(gains) < LEVEL_TOLERANCE) & (distances > _RESTART_DISTANCE / 4)
            return replace(mode, is_isolated=is_level.sum() < _RESTART_PAIR_COUNT), gradient_calls
        momentum = restarts.position[gains.argmax()] - mode.position
        mode = Mode(restarts.position[gains.argmax()], float(restarts.log_density.max()), mode.root)
        if gains.max() < GAIN_TOLERANCE / 10 and round_index == _MAX_RESTART_ROUNDS - 1:
            return mode, gradient_calls
    return None, gradient_calls


def _refine_on_boundary(target: Target, mode: Mode) -> tuple[Mode | None, int]:
    """The maximum on the boundary near `mode`, and the gradient evaluations used."""
    position, value, axes, count = maximize_along_boundary(target, mode.position, mode.log_density, mode.root)
    widths, _, gain, probe_count = _measure_widths(target, position, value, axes)
    refined = Mode(position, value, _compute_cholesky(axes * widths))
    return refined if gain < _MAX_BOUNDARY_GAIN and _is_resolved(refined) else None, count + probe_count


def _is_resolved(mode: Mode) -> bool:
    return bool((np.abs(mode.position) < _MAX_POSITION_TO_WIDTH * np.nan_to_num(mode.root.diagonal(), posinf=0)).all())


def _compute_cholesky(axes: np.ndarray) -> np.ndarray:
    """The Cholesky factor of `axes @ axes.T`."""
    root = triangularize_root(axes)
    return root * np.sign(root.diagonal())


def estimate_log_correction(target: Target, mode: Mode) -> tuple[float, int]:
    """The log of the ratio of the mass of `mode` to its Gaussian's, and the gradient evaluations used.

    Tails change a mass by tens of nats in high dimensions. The integral along random rays is exact for any elliptical
    density. A ray ends where the density starts to increase towards another mode.
    """
    directions = np.random.default_rng(0).standard_normal((_RAY_PAIR_COUNT, target.dim))
    directions *= np.sqrt(target.dim) / np.linalg.norm(directions, axis=1, keepdims=True)
    points = np.concatenate([directions, -directions])[:, None] * _RAY_RADII[:, None]
    values = compute_values_and_gradients(target, mode.unwhiten_points(points.reshape(-1, target.dim)))[0]
    values = values.reshape(-1, len(_RAY_RADII)) - mode.log_density
    has_ended = np.logical_or.accumulate(~(np.diff(values, prepend=np.inf) < GAIN_TOLERANCE) | np.isinf(values), axis=1)
    # A normal's log-density is linear in the squared radius, and it replaces the values beyond the end of a ray.
    squares, normal = _INTEGRATION_RADII**2, -target.dim / 2 * _RAY_RADII**2
    profiles = [
        np.interp(squares, _RAY_RADII[~is_past] ** 2, (ray - normal)[~is_past]) if not is_past[0] else 0 * squares
        for ray, is_past in zip(values, has_ended, strict=True)
    ]
    log_weights = special.log_softmax(target.dim * (np.log(_INTEGRATION_RADII) - squares / 2))
    return float(special.logsumexp(profiles + log_weights) - np.log(len(profiles))), values.size


def _invert_curvature(curvature: np.ndarray) -> np.ndarray | None:
    """Principal axes as columns, each one sd long, or None unless `curvature` is positive definite."""
    if not (np.isfinite(curvature).all() and (curvature.diagonal() > 0).all()):
        return None
    sds = curvature.diagonal() ** -0.5
    eigenvalues, eigenvectors = np.linalg.eigh(curvature * sds * sds[:, None])
    return sds[:, None] * eigenvectors / np.sqrt(eigenvalues) if eigenvalues[0] > 0 else None


def _measure_widths(
    target: Target, position: np.ndarray, value: float, axes: np.ndarray
) -> tuple[np.ndarray, np.ndarray, float, int]:
    """The multiple of each column of `axes` at which the log-density has decreased as a normal's does at one sd.

    It is the mean over both directions, and infinite if the density does not decrease. Also returns the best point
    that was evaluated, its gain, and the number of evaluations.
    """
    steps = np.concatenate([axes.T, -axes.T])
    lengths, low, high = np.ones(len(steps)), np.zeros(len(steps)), np.full(len(steps), np.inf)
    rows, best_point, gain, count = np.arange(len(steps)), position, 0.0, 0
    for _ in range(_MAX_RESCALINGS):
        points = position + lengths[rows, None] * steps[rows]
        decreases = value - compute_values_and_gradients(target, points)[0]
        count += len(rows)
        if -decreases.min() > gain:
            best_point, gain = points[decreases.argmin()], -decreases.min()
        is_short, is_long = decreases < _MIN_DECREASE, decreases > _MAX_DECREASE
        low[rows[is_short]], high[rows[is_long]] = lengths[rows[is_short]], lengths[rows[is_long]]
        factors = np.clip(np.sqrt(0.5 / np.maximum(decreases, 1e-300)), 1 / _MAX_RESCALING, _MAX_RESCALING)
        high[rows[~is_short & ~is_long]] = 0
        rows, factors = rows[is_short | is_long], factors[is_short | is_long]
        if not len(rows) or gain > 1:
            break
        is_bracketed = (low[rows] > 0) & (high[rows] < np.inf)
        lengths[rows] = np.where(is_bracketed, np.sqrt(low[rows] * high[rows]), lengths[rows] * factors)
    return np.where(high < np.inf, lengths, np.inf).reshape(2, -1).mean(axis=0), best_point, gain, count


def _estimate_diagonal(target: Target, position: np.ndarray, scale: np.ndarray) -> np.ndarray:
    """The sds that match the gradients at random points, which are exact for independent normal coordinates."""
    signs = np.random.default_rng(0).choice([-1.0, 1.0], (_DIAGONAL_PROBE_COUNT, target.dim))
    values, gradients = compute_values_and_gradients(target, position + scale * signs)
    sds = np.sqrt(scale / np.sqrt(np.square(gradients[np.isfinite(values)]).sum(axis=0) / np.isfinite(values).sum()))
    return np.where(np.isfinite(sds) & (sds > 0), sds, scale)
