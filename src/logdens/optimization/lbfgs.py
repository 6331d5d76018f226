"""Compiled L-BFGS maximization: Optax's direction, a running diagonal preconditioner and a weak Wolfe line search.

Optax's own line searches inline the density several times. Here it has one call site, so the program compiles quickly,
and with a limit of zero steps it also serves as the value and gradient.
"""

import enum
import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from logdens.tracing.staging import Staged

if TYPE_CHECKING:
    import optax

# With fewer than a few curvature pairs per dimension, collinear regressions take ten times the steps.
_MIN_MEMORY, _MAX_MEMORY, _MAX_MEMORY_ELEMENTS = 10, 100, 2**15
# The diagonal preconditioner averages over about the last three steps.
_DECAY = 0.7
# Curvature that is this many times the current one is discarded, since it would prevent steps in its direction.
_STALE_CURVATURE_RATIO = 1e8
# The Wolfe constants of Nocedal and Wright, Numerical Optimization, section 3.1.
_ARMIJO_CONSTANT, _CURVATURE_CONSTANT = 1e-4, 0.9
# This many trials shrink a step by at least 12 orders of magnitude, and can grow it by more.
_MAX_TRIALS = 40
# A relative decrease in the value below this is rounding.
_RELATIVE_ROUNDING = 1e-14
# An absolute decrease, or a predicted gain, below this may also be rounding where large terms cancel.
_ABSOLUTE_ROUNDING = 1e-6
# Near a mode the steps vanish with the gains. Towards an asymptote only the gains do.
_RELATIVE_STEP_TOLERANCE, _MAX_STALL_COUNT = 1e-3, 10
# No mode lies beyond this position, and no step near a mode gains this much.
_MAX_POSITION, _MAX_LOCAL_GAIN = 1e30, 1e4
# An sd this many times smaller than its coordinate is below the spacing of floats, as in the neck of a funnel.
_MAX_POSITION_TO_SD = 1e16

type ValueAndGradient = Callable[[jax.Array], tuple[jax.Array, jax.Array]]


class TerminationStatus(enum.IntEnum):
    """Why a maximization ended."""

    OUT_OF_STEPS = 0
    CONVERGED = 1
    UNBOUNDED = 2  # The value keeps increasing as the position diverges.
    STALLED = 3  # No step along the gradient improves: a boundary, the neck of a funnel, or a wrong gradient.
    BAD_START = 4


class _Iterate(NamedTuple):
    position: jax.Array
    value: jax.Array
    gradient: jax.Array


class _LineSearchState(NamedTuple):
    """The last `trial`, and the next `step` with its bracket from `low` to `high`."""

    trial: _Iterate
    is_accepted: jax.Array
    trial_count: jax.Array
    step: jax.Array
    low: jax.Array
    high: jax.Array


class _InverseHessian(NamedTuple):
    """A diagonal `variance`, from running sums of squares, and Optax's curvature pairs in units of `scale`."""

    step_squares: jax.Array
    gradient_squares: jax.Array
    variance: jax.Array
    scale: jax.Array
    memory: "optax.ScaleByLBFGSState"

    @property
    def has_curvature(self) -> jax.Array:
        return (self.step_squares > 0) & (self.gradient_squares > 0)


class _LbfgsState(NamedTuple):
    iterate: _Iterate
    evaluation_count: jax.Array
    status: jax.Array
    inverse_hessian: _InverseHessian
    direction: jax.Array
    stall_count: jax.Array


def _select_tree[T](condition: jax.Array, on_true: T, on_false: T) -> T:
    return jax.tree.map(lambda a, b: lax.select(condition, a, b), on_true, on_false)


def _search_line(
    value_and_gradient: ValueAndGradient, origin: _Iterate, direction: jax.Array, is_first: jax.Array
) -> _LineSearchState:
    """Search from `origin` until a trial satisfies the Wolfe conditions. If `is_first`, evaluate only once."""
    derivative = jnp.sum(origin.gradient * direction)

    def try_step(state: _LineSearchState) -> _LineSearchState:
        step, position = state.step, origin.position + state.step * direction
        value, gradient = value_and_gradient(position)
        gain, new_derivative = value - origin.value, jnp.sum(gradient * direction)
        is_finite = lax.is_finite(value) & lax.is_finite(new_derivative)
        meets_armijo = gain >= _ARMIJO_CONSTANT * step * derivative - _RELATIVE_ROUNDING * (1 + lax.abs(origin.value))
        # Once gains are lost in the value's rounding, the derivative decides (Hager and Zhang's approximate test).
        meets_approximate = (gain > -_ABSOLUTE_ROUNDING) & (lax.abs(new_derivative) <= _CURVATURE_CONSTANT * derivative)
        is_sufficient = is_finite & (meets_armijo | meets_approximate)
        meets_curvature = new_derivative <= _CURVATURE_CONSTANT * derivative
        is_accepted = is_sufficient & (meets_curvature | (step > 0.9 * state.high) | is_first)
        low, high = lax.select(is_sufficient, step, state.low), lax.select(is_sufficient, state.high, step)
        vertex = lax.select(is_finite, 0.5 * derivative * step / (derivative * step - gain), jnp.zeros_like(step))
        bracketed_step = lax.select(low > 0, lax.sqrt(low * high), step * lax.clamp(0.1, vertex, 0.5))
        step = lax.select(lax.is_finite(high), bracketed_step, step * (3 + lax.sqrt(step)))
        return _LineSearchState(
            _Iterate(position, value, gradient), is_accepted, state.trial_count + 1, step, low, high
        )

    def is_searching(state: _LineSearchState) -> jax.Array:
        return ~state.is_accepted & (state.trial_count < lax.select(is_first, 1, _MAX_TRIALS))

    initial = _LineSearchState(origin, *map(jnp.asarray, (False, 0, 1.0, 0.0, jnp.inf)))
    return lax.while_loop(is_searching, try_step, initial)


def _update_inverse_hessian(
    estimate: _InverseHessian,
    old: _Iterate,
    new: _Iterate,
    gain: jax.Array,
    is_first: jax.Array,
    first_step: jax.Array,
) -> tuple[_InverseHessian, jax.Array, jax.Array]:
    """The `estimate` after a step, the next direction, and the curvature `step @ gradient_change`."""
    import optax

    zeros = jnp.zeros_like(new.position)
    step, gradient_change = new.position - old.position, old.gradient - new.gradient
    curvature = jnp.sum(step * gradient_change)
    # A parabola gains half its curvature. Far less means that the step left a steep region, such as that of exp().
    reset = is_first | ((gain > _MAX_LOCAL_GAIN) & (gain < curvature / 16))
    is_concave = ~reset & (curvature > 0)
    step, gradient_change = _select_tree(is_concave, (step, gradient_change), (zeros, zeros))

    # Each axis is scaled by its step per change of its gradient; L-BFGS alone fails on mixed scales.
    weight = lax.select(is_concave, 1 / curvature, 0.0)
    # In this order, the products do not overflow.
    step_square, gradient_square = weight * step * step, weight * gradient_change * gradient_change
    decay = jnp.minimum(_DECAY, _STALE_CURVATURE_RATIO * gradient_square / estimate.gradient_squares)
    decay = lax.select(is_concave & (estimate.gradient_squares > 0), decay, zeros + ~reset)
    estimate = estimate._replace(
        step_squares=decay * estimate.step_squares + step_square,
        gradient_squares=decay * estimate.gradient_squares + gradient_square,
    )
    # An axis with no measured curvature starts with `first_step`, and its steps then grow geometrically.
    default_variance = lax.select(reset, first_step / lax.abs(new.gradient), 16 * estimate.variance)
    default_variance = lax.select(new.gradient != 0, default_variance, estimate.variance)
    measured_variance = lax.sqrt(estimate.step_squares) / lax.sqrt(estimate.gradient_squares)
    variance = lax.select(estimate.has_curvature, measured_variance, default_variance)
    scale = lax.sqrt(variance * lax.select(is_concave, 1 / jnp.sum(variance * gradient_square), 1.0))

    weights = estimate.memory.weights_memory
    memory = estimate.memory._replace(
        diff_params_memory=estimate.memory.diff_params_memory * (estimate.scale / scale),
        diff_updates_memory=estimate.memory.diff_updates_memory * (scale / estimate.scale),
        weights_memory=weights * (~reset & (weights * _STALE_CURVATURE_RATIO * jnp.maximum(curvature, 1) > 1)),
        # Optax minimizes, and forms its next pair by subtracting these two from its arguments.
        params=-step / scale,
        updates=-(new.gradient + gradient_change) * scale,
    )
    lbfgs = optax.scale_by_lbfgs(len(weights), scale_init_precond=False)
    update, memory = lbfgs.update(-new.gradient * scale, memory, zeros)
    memory = memory._replace(params=zeros, updates=zeros)
    return estimate._replace(variance=variance, scale=scale, memory=memory), -update * scale, curvature


# This is most of the program and does not depend on the density, so `jit` traces it once for each dimension.
@functools.partial(jax.jit, inline=True)
def _update_state(
    state: _LbfgsState, search: _LineSearchState, start: jax.Array, tolerance: jax.Array, first_step: jax.Array
) -> _LbfgsState:
    """Move to the result of `search`, choose the next direction, and test for termination."""
    old, is_first = state.iterate, state.evaluation_count == 0
    new, is_accepted, trial_count, *_ = search
    gain = lax.select(lax.is_finite(new.value), new.value - old.value, 0.0)
    new = _select_tree(is_accepted | (gain > _ABSOLUTE_ROUNDING), new, old)
    estimate, direction, curvature = _update_inverse_hessian(
        state.inverse_hessian, old, new, gain, is_first, first_step
    )

    magnitudes, predicted_gain = lax.abs(new.position), jnp.sum(new.gradient * direction)
    is_scaled = jnp.all(estimate.has_curvature | (lax.abs(new.gradient) * magnitudes < _RELATIVE_ROUNDING))
    # Stale curvature from a steep region also makes `predicted_gain` small, so the last step must agree with it.
    loose_tolerance = jnp.maximum(tolerance, _ABSOLUTE_ROUNDING)
    has_small_gain = predicted_gain <= lax.select(is_accepted, tolerance, loose_tolerance)
    is_stationary = has_small_gain & (curvature <= 100 * loose_tolerance) & is_scaled
    position_norm, step_norm, position_to_sd = jnp.stack(
        [magnitudes + lax.abs(start), lax.abs(direction), magnitudes / estimate.scale]
    ).max(axis=1)
    has_no_gain = is_stationary | ~is_accepted | (gain <= 2 * _RELATIVE_ROUNDING * (1 + lax.abs(new.value)))
    stall_count = state.stall_count
    stall_count = lax.select(has_no_gain, stall_count + 1 + trial_count // 8, jnp.maximum(stall_count - 1, 0))
    is_stalled = stall_count > _MAX_STALL_COUNT
    is_in_funnel = (position_to_sd > _MAX_POSITION_TO_SD) & (curvature > 0)
    is_in_funnel &= curvature + lax.abs(new.value) < _STALE_CURVATURE_RATIO
    is_converged = is_stationary | (is_stalled & (predicted_gain <= loose_tolerance))
    is_converged &= step_norm <= _RELATIVE_STEP_TOLERANCE * position_norm
    is_unbounded = (is_stalled & is_stationary) | (position_norm > _MAX_POSITION)
    is_unbounded |= ~is_accepted & (gain > _ABSOLUTE_ROUNDING)
    # Later conditions take precedence.
    status: ArrayLike = TerminationStatus.OUT_OF_STEPS.value
    status = lax.select(is_stalled | is_in_funnel, TerminationStatus.STALLED.value, status)
    status = lax.select(is_unbounded, TerminationStatus.UNBOUNDED.value, status)
    status = lax.select(is_converged, TerminationStatus.CONVERGED.value, status)
    status = lax.select(is_first & ~is_accepted, TerminationStatus.BAD_START.value, status)
    return _LbfgsState(new, state.evaluation_count + trial_count, status, estimate, direction, stall_count)


def _run_lbfgs(
    value_and_gradient: ValueAndGradient,
    start: jax.Array,
    max_steps: jax.Array,
    tolerance: jax.Array,
    first_step: jax.Array,
) -> _LbfgsState:
    import optax

    memory_size = max(_MIN_MEMORY, min(4 * len(start), _MAX_MEMORY, _MAX_MEMORY_ELEMENTS // len(start)))

    def evaluate_free_axes(position: jax.Array) -> tuple[jax.Array, jax.Array]:
        value, gradient = value_and_gradient(position)
        return value, lax.select(first_step == 0, jnp.zeros_like(gradient), gradient)

    def take_step(state: _LbfgsState) -> _LbfgsState:
        search = _search_line(evaluate_free_axes, state.iterate, state.direction, state.evaluation_count == 0)
        return _update_state(state, search, start, tolerance, first_step)

    def is_running(state: _LbfgsState) -> jax.Array:
        return (state.evaluation_count <= max_steps) & (state.status == TerminationStatus.OUT_OF_STEPS.value)

    zero, zeros, ones = jnp.asarray(0), jnp.zeros_like(start), jnp.ones_like(start)
    estimate = _InverseHessian(zeros, zeros, ones, ones, optax.scale_by_lbfgs(memory_size).init(start))
    initial = _LbfgsState(_Iterate(start, jnp.asarray(-jnp.inf), zeros), zero, zero, estimate, zeros, zero)
    return lax.while_loop(is_running, take_step, initial)


def maximize_log_density(log_density: Staged, starts: jax.Array, settings: jax.Array) -> jax.Array:
    """Maximize from the leading rows of the `(n, dim)` `starts`.

    `settings` holds the number of those rows, the maximum number of steps, the tolerance, and the first step on each
    axis, where 0 fixes the coordinate. A row of the result holds the position, the gradient and an approximate sd for
    each axis, then the value, the number of evaluations and the `TerminationStatus`.
    """

    def maximize_row(state: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        row, results = state
        # Without the barrier XLA hoists every loop invariant, each as a separate kernel to compile and launch.
        row, function, points, options = lax.optimization_barrier((row, log_density, starts, settings))
        start = lax.dynamic_index_in_dim(points, row, keepdims=False, allow_negative_indices=False)
        final = _run_lbfgs(jax.value_and_grad(function), start, options[1], options[2], options[3:])
        position, value, gradient = final.iterate
        packed = jnp.hstack(
            [position, gradient, final.inverse_hessian.scale, value, final.evaluation_count, final.status]
        )
        return row + 1, lax.dynamic_update_index_in_dim(results, packed, row, 0, allow_negative_indices=False)

    results = jnp.zeros((len(starts), 3 * starts.shape[1] + 3))
    return lax.while_loop(lambda state: state[0] < settings[0], maximize_row, (jnp.asarray(0), results))[1]
