"""The integral of exp(f) over all effects, for a concave quadratic f that is given as a jaxpr."""

import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from logdens.marginalization.gaussian.dense import factorize_dense
from logdens.marginalization.gaussian.form import (
    ROUNDING_ULPS,
    TOLERANCE_EXPONENT,
    CovarianceFactor,
    Operands,
    QuadraticForm,
    get_epsilon,
)
from logdens.marginalization.gaussian.tridiagonal import factorize_tridiagonal

# A log integral whose error exceeds this power of the machine epsilon, 7e-4 in float64, is NaN.
_MAX_ERROR_EXPONENT = 0.2
# Newton steps after the first only remove rounding error, at least 3 digits each.
_MAX_NEWTON_STEPS = 8


class GaussianSolution(NamedTuple):
    """The normalized exp(f), its log integral, and an estimate of that value's rounding error.

    `log_integral` is NaN if H is not positive definite to working precision, or if `error` is too large.
    """

    mode: jax.Array
    factor: CovarianceFactor
    log_integral: jax.Array
    error: jax.Array


@jax.default_matmul_precision("highest")
def solve_gaussian(form: QuadraticForm, operands: Operands) -> GaussianSolution:
    """Return the solution at `operands`. It has no derivative; see `compute_log_integral`."""
    operands, eps = lax.stop_gradient(operands), get_epsilon()
    result = (factorize_tridiagonal if form.is_tridiagonal else factorize_dense)(form, operands)
    mode, value, decrement = _find_mode(form, operands, result.factor)
    log_integral = value + (decrement - result.log_determinant + form.size * math.log(2 * math.pi)) / 2
    # A residual is rounded at the magnitude of the effects in it, which may be many standard deviations.
    magnitude = jnp.abs(value) + decrement + form.size + jnp.sqrt(result.precision_diagonal @ jnp.square(mode))
    error = result.error * (0.5 + decrement) + ROUNDING_ULPS * eps * magnitude
    max_error = eps**_MAX_ERROR_EXPONENT
    is_accurate = (result.error <= max_error) & (error <= max_error + eps**TOLERANCE_EXPONENT * jnp.abs(log_integral))
    return GaussianSolution(mode, result.factor, jnp.where(is_accurate, log_integral, jnp.nan), error)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def compute_log_integral(form: QuadraticForm, operands: Operands) -> jax.Array:
    """Return the log integral, which is differentiable in `operands` to any order."""
    return solve_gaussian(form, operands).log_integral


@compute_log_integral.defjvp
def _compute_log_integral_jvp(
    form: QuadraticForm, primals: tuple[Operands], tangents: tuple[Operands]
) -> tuple[jax.Array, jax.Array]:
    solution = solve_gaussian(form, *primals)

    @jax.default_matmul_precision("highest")
    def expand_at_solution(operands: Operands) -> jax.Array:
        # The formula holds at any point and in any basis, so the solution's are constants here.
        factor = solution.factor.recompute_factor(form, operands)
        value, gradient = jax.value_and_grad(form, 1)(operands, solution.mode)
        value += (jnp.square(factor.whiten_gradient(gradient)).sum() - factor.log_determinant) / 2
        return solution.log_integral + (value - lax.stop_gradient(value))

    return jax.jvp(expand_at_solution, primals, tangents)


def _find_mode(
    form: QuadraticForm, operands: Operands, factor: CovarianceFactor
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Return the mode, f just before the last Newton step, and twice the increase in f that this step predicts.

    Predicting the maximum from f(0) instead would cancel when the data are far from 0.
    """
    type State = tuple[jax.Array, jax.Array, jax.Array, jax.Array]

    def take_step(state: State) -> State:
        value, gradient = jax.value_and_grad(form, 1)(operands, state[1])
        whitened = factor.whiten_gradient(gradient)
        return state[0] + 1, state[1] + factor.scale_noise(whitened), value, whitened @ whitened

    def is_unfinished(state: State) -> jax.Array:
        return (state[0] < _MAX_NEWTON_STEPS) & (state[3] > get_epsilon() ** TOLERANCE_EXPONENT)

    initial = jnp.array(0), jnp.zeros(form.size), jnp.zeros(()), jnp.full((), jnp.inf, float)
    return lax.while_loop(is_unfinished, take_step, initial)[1:]
