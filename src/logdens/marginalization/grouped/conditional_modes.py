"""The mode and curvature of each group's density, by Newton's method vectorized over groups."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from logdens.distributions.matrices import compute_cholesky, get_diagonal
from logdens.marginalization.grouped.conditional import ConditionalDensity

# The quadrature estimates its own error, so a mode is needed only to a few hundredths of a standard deviation.
_DECREMENT_TOLERANCE = 1e-3
_MAX_ITERATIONS = 100
# The initial trust radius and the distance of the outer starting points, in prior standard deviations where it has any.
_INITIAL_RADIUS = 3.0
# The weight of the prior in the search for the likelihood's mode.
_WEAK_PRIOR_WEIGHT = 1e-6
# A gain above this multiple of the predicted one indicates exponential growth, where Newton steps do not lengthen.
_EXPONENTIAL_GAIN_RATIO = 1.15


class GroupGaussians(NamedTuple):
    """A normal approximation for each group, with standardized coordinates `x`: `u = mode + scale_factor @ x`."""

    mode: jax.Array
    scale_factor: jax.Array
    mode_log_density: jax.Array

    @property
    def log_determinant(self) -> jax.Array:
        return jnp.log(get_diagonal(self.scale_factor)).sum(-1)

    @property
    def log_integral(self) -> jax.Array:
        """The Laplace approximation of each group's log integral."""
        return self.mode_log_density + self.log_determinant + self.mode.shape[-1] / 2 * math.log(2 * math.pi)

    def to_effects(self, x: jax.Array) -> jax.Array:
        return self.mode + _multiply_vector(self.scale_factor, x)

    def to_standardized(self, u: jax.Array) -> jax.Array:
        return _multiply_vector(_invert_upper_triangular(self.scale_factor), u - jnp.broadcast_to(self.mode, u.shape))


class _NewtonState(NamedTuple):
    iteration: ArrayLike
    best: GroupGaussians
    direction: jax.Array
    squared_decrement: jax.Array
    step: jax.Array
    trust_radius: jax.Array
    step_scale: jax.Array
    is_running: ArrayLike


def solve_quadratic(log_density: Callable[[jax.Array], jax.Array], group_count: int, dim: int) -> GroupGaussians:
    """Return the exact, differentiable mean and scale of groups whose `log_density` is quadratic."""
    _, gradient, scale_factor = _expand_quadratically(log_density, jnp.zeros((group_count, dim)))
    mode = _compute_newton_step(scale_factor, gradient)
    return GroupGaussians(mode, scale_factor, log_density(mode))


def find_modes(
    conditional: ConditionalDensity, operands: Sequence[jax.Array]
) -> tuple[GroupGaussians, GroupGaussians | None]:
    """Return each group's mode of largest mass and, unless the density is concave, the results of all searches.

    The searches start at the prior's centre, on both sides of it, and at the mode of the likelihood.
    """
    origin = jnp.zeros((conditional.group_count, conditional.dim))
    if conditional.is_concave:
        return _maximize_log_density(conditional, operands, origin, 1.0), None
    offsets, zeros = _INITIAL_RADIUS * np.eye(conditional.dim), np.zeros(conditional.dim)
    # A NaN starting point continues from the previous search, here with the full prior.
    starts = np.vstack([zeros, np.full_like(zeros, np.nan), zeros, offsets, -offsets])
    prior_weights = np.array([_WEAK_PRIOR_WEIGHT] + [1.0] * (len(starts) - 1))

    def run_search(previous: jax.Array, setting: tuple[ArrayLike, ArrayLike]) -> tuple[jax.Array, GroupGaussians]:
        start, prior_weight = setting
        result = _maximize_log_density(
            conditional, operands, jnp.where(jnp.isnan(start), previous, start), prior_weight
        )
        return result.mode, result

    candidates = jax.tree.map(lambda leaf: leaf[1:], lax.scan(run_search, origin, (starts, prior_weights))[1])
    best_indices = jnp.argmax(jnp.nan_to_num(candidates.log_integral, nan=-jnp.inf), axis=0)
    return jax.tree.map(lambda leaf: leaf[best_indices, jnp.arange(len(origin))], candidates), candidates


def _multiply_vector(matrix: jax.Array, vector: jax.Array) -> jax.Array:
    return jnp.multiply(*jnp.broadcast_arrays(matrix, vector[..., None, :])).sum(-1)


def _invert_upper_triangular(matrix: jax.Array) -> jax.Array:
    """Invert a batch of small upper triangular matrices by back substitution."""
    size = matrix.shape[-1]
    identity = np.eye(size).reshape(size, *[1] * (matrix.ndim - 2), size)
    rows: dict[int, jax.Array] = {}
    for row in reversed(range(size)):
        partial_sum = sum(matrix[..., row, column, None] * solved for column, solved in rows.items())
        rows[row] = (jnp.asarray(identity[row]) - partial_sum) / matrix[..., row, row, None]
    return jnp.stack([rows[row] for row in range(size)], -2)


def _compute_newton_step(scale_factor: jax.Array, gradient: jax.Array) -> jax.Array:
    return _multiply_vector(scale_factor, _multiply_vector(jnp.swapaxes(scale_factor, -1, -2), gradient))


def compute_group_derivatives(
    log_density: Callable[[jax.Array], jax.Array], u: jax.Array
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Return each group's value, gradient and negated Hessian at `u`, which is shaped `(group_count, dim)`."""

    def compute_gradient(u: jax.Array) -> tuple[jax.Array, jax.Array]:
        value, pullback = jax.vjp(log_density, u)
        return pullback(jnp.ones_like(value))[0], value

    # Groups are independent, so one pullback gives the same row of every group's Hessian.
    gradient, pullback, value = jax.vjp(compute_gradient, u, has_aux=True)
    rows = [pullback(jnp.broadcast_to(-axis, u.shape).astype(u.dtype))[0] for axis in np.eye(u.shape[-1])]
    return value, gradient, jnp.stack(rows, -2)


def _expand_quadratically(
    log_density: Callable[[jax.Array], jax.Array], u: jax.Array
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Return each group's value, gradient and scale factor. The factor is finite only where the group is concave."""
    value, gradient, curvature = compute_group_derivatives(log_density, u)
    return value, gradient, _invert_upper_triangular(jnp.swapaxes(compute_cholesky(curvature), -1, -2))


def _maximize_log_density(
    conditional: ConditionalDensity, operands: Sequence[jax.Array], start: jax.Array, prior_weight: ArrayLike
) -> GroupGaussians:
    """Run a trust-region Newton method from `start`. Where a group is not concave, it follows the gradient."""
    group_count, dim = start.shape
    identity = jnp.broadcast_to(jnp.eye(dim), (group_count, dim, dim))

    def step(state: _NewtonState) -> _NewtonState:
        trial = state.best.mode + state.step
        value, gradient, scale_factor = conditional.apply_fast_path(
            lambda density: _expand_quadratically(lambda u: density(operands, u, prior_weight), trial), operands, trial
        )
        is_concave = jnp.isfinite(scale_factor).all((-2, -1))
        is_accepted = (value > state.best.mode_log_density) & jnp.isfinite(gradient).all(-1)
        scale_factor = jnp.where(is_concave[:, None, None], scale_factor, identity)
        direction = jnp.where(is_concave[:, None], _compute_newton_step(scale_factor, gradient), gradient)
        gain = value - state.best.mode_log_density
        is_too_short = ~is_concave | (gain > _EXPONENTIAL_GAIN_RATIO * state.squared_decrement / 2)
        step_scale = jnp.where(is_accepted & jnp.greater(state.iteration, 0) & is_too_short, 2 * state.step_scale, 1.0)
        step_length = jnp.linalg.norm(state.step, axis=-1)
        trust_radius = jnp.where(is_accepted, jnp.maximum(state.trust_radius, 4 * step_length), step_length / 4)
        best, direction, squared_decrement = jax.tree.map(
            lambda new, old: jnp.where(is_accepted.reshape(-1, *[1] * (new.ndim - 1)), new, old),
            (GroupGaussians(trial, scale_factor, value), direction, (direction * gradient).sum(-1)),
            (state.best, state.direction, state.squared_decrement),
        )
        fraction = jnp.fmin(step_scale, trust_radius / jnp.linalg.norm(direction, axis=-1))
        is_running = jnp.any(jnp.minimum(fraction, 1.0) * squared_decrement > _DECREMENT_TOLERANCE)
        next_step = fraction[:, None] * direction
        return _NewtonState(
            state.iteration + 1, best, direction, squared_decrement, next_step, trust_radius, step_scale, is_running
        )

    zeros, ones = jnp.zeros_like(start), jnp.ones(group_count)
    best = GroupGaussians(start, identity, -jnp.inf * ones)
    initial = _NewtonState(0, best, zeros, 0 * ones, zeros, _INITIAL_RADIUS * ones, ones, True)
    return lax.while_loop(
        lambda state: jnp.less(state.iteration, _MAX_ITERATIONS) & state.is_running, step, initial
    ).best
