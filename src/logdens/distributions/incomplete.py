"""The logs of the incomplete beta and gamma functions, with derivatives of any order in every argument.

Each tail is a density divided by one continued fraction: that of DiDonato and Morris (1992) for the beta, of which the
gamma's two are limits. It is written in the distance from the mean, so it does not cancel at large shapes.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import SymbolicZero

from logdens.distributions.special import (
    beta_stirling_remainder,
    binomial_deviance,
    clip_exponent,
    get_finfo,
    log1mexp,
    poisson_deviance,
    sigmoid_pair,
    stirling_remainder,
)

# At the mean, the terms needed grow as the cube root of the shape. This limit suffices for shapes beyond 1e15.
_MAX_TERMS = 1_000_000


def gamma_log_tails(shape: jax.Array, residual: jax.Array, log_ratio: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Return log P(X <= x) and log P(X > x) for X ~ Gamma(shape, 1), from x - shape and log(x / shape)."""
    # A difference of logs has too few digits near the mean of a large shape.
    is_near = jnp.abs(residual) < shape / 2
    u = jnp.where(
        is_near, jnp.log1p(jnp.where(is_near, residual, 0.0) / shape), -clip_exponent(-clip_exponent(log_ratio))
    )
    is_upper = residual > _get_switch_offset(shape)
    log_prefactor = jnp.log(shape) - stirling_remainder(shape) - poisson_deviance(shape, residual, log_ratio)
    return _add_complementary_tail(is_upper, log_prefactor - _gamma_fraction(is_upper, shape, u))


def beta_log_tails(
    a: jax.Array, b: jax.Array, probs: tuple[jax.Array, jax.Array], log_probs: tuple[jax.Array, jax.Array]
) -> tuple[jax.Array, jax.Array]:
    """Return log P(X <= x) and log P(X > x) for X ~ Beta(a, b), from `probs` = (x, 1 - x) and their logs."""
    is_upper, log_fraction = compute_log_beta_fraction(a, b, log_probs[0] - log_probs[1])
    log_prefactor = beta_stirling_remainder(a, b) - binomial_deviance(a, b, b * probs[0] - a * probs[1], *log_probs)
    return _add_complementary_tail(is_upper, log_prefactor - log_fraction)


def compute_log_beta_fraction(a: jax.Array, b: jax.Array, logit: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Whether the upper tail was chosen, and the log of x^a (1 - x)^b / B(a, b) over the mass of the chosen tail."""
    logit = -clip_exponent(-clip_exponent(logit))
    x, y = sigmoid_pair(logit)
    is_upper = (b + _get_switch_offset(b)) * x > (a + _get_switch_offset(a)) * y
    return is_upper, _beta_fraction(is_upper, a, b, logit)


def _get_switch_offset(shape: jax.Array) -> jax.Array:
    """The offset above the mean up to which the lower fraction is used: it is faster, and loses under two digits."""
    return 1 + 2 * jnp.minimum(shape, 1.0)


def _add_complementary_tail(is_upper: jax.Array, log_tail: jax.Array) -> tuple[jax.Array, jax.Array]:
    log_complement = log1mexp(log_tail)
    return jnp.where(is_upper, log_complement, log_tail), jnp.where(is_upper, log_tail, log_complement)


def _compute_beta_parameters(
    is_upper: jax.Array, a: jax.Array, b: jax.Array, logit: jax.Array
) -> tuple[jax.Array, ...]:
    a, b = jnp.where(is_upper, b, a), jnp.where(is_upper, a, b)
    x, y = sigmoid_pair(jnp.where(is_upper, -logit, logit))
    return 1 / a, b * x, x, a * y - b * x


def _compute_gamma_parameters(is_upper: jax.Array, shape: jax.Array, u: jax.Array) -> tuple[jax.Array, ...]:
    residual = shape * jnp.expm1(u)
    mean = shape * jnp.exp(jnp.where(is_upper, 0.0, u))
    return (
        jnp.where(is_upper, 0.0, 1 / shape),
        mean,
        is_upper.astype(residual.dtype),
        jnp.where(is_upper, residual, -residual),
    )


def _evaluate_log_fraction(
    for_derivative: bool, w: jax.Array, bx: jax.Array, x: jax.Array, distance: jax.Array
) -> jax.Array:
    """The beta's fraction by Steed's method, in terms of w = 1 / a, b x, x and a (1 - x) - b x."""

    def compute_terms(m: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
        before, after = 1 / (1 + (2 * m - 1) * w), 1 / (1 + (2 * m + 1) * w)
        weight = m * (1 + (m - 1) * w) * before * (x + (bx + (m - 1) * x) * w) * before
        factor = bx - m * x
        return weight, factor, m + m * factor * w * before + (1 + m * w) * after * (distance + 1 + m * (2 - x))

    def get_magnitude(factor: jax.Array) -> jax.Array:
        # At an integer b the fraction ends early, but its derivative does not.
        return jnp.maximum(jnp.abs(factor), x) if for_derivative else jnp.abs(factor)

    def is_unconverged(state: tuple[jax.Array, ...]) -> jax.Array:
        _, total, _, _, error_bound = state
        return error_bound > get_finfo(total).eps / 4 * jnp.abs(total)

    def add_term(state: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        m, total, increment, inverse, error_bound = state
        weight, factor, denominator = compute_terms(m + 1)
        next_inverse = 1 / (denominator + weight * factor * inverse)
        ratio = weight * inverse * next_inverse
        increment = -ratio * factor * increment
        return (
            m + 1,
            total + increment,
            increment,
            next_inverse,
            lax.stop_gradient(error_bound * jnp.abs(ratio) * get_magnitude(factor)),
        )

    first = jnp.ones((), distance.dtype)
    weight, factor, denominator = compute_terms(first)
    increment = weight * factor / denominator
    error_bound = lax.stop_gradient(jnp.abs(weight / denominator) * get_magnitude(factor))
    state: tuple[jax.Array, ...] = (
        first,
        (distance + 1) / (1 + w) + increment,
        increment,
        1 / denominator,
        error_bound,
    )
    state = lax.while_loop(lambda state: is_unconverged(state).any() & (state[0] < _MAX_TERMS), add_term, state)
    return jnp.where(is_unconverged(state), jnp.nan, jnp.log(state[1]))


def _differentiate_argument(function: Callable[..., jax.Array], index: int, *args: jax.Array) -> jax.Array:
    restricted = lambda value: function(*args[:index], value, *args[index + 1 :])  # noqa: E731
    return jax.jvp(restricted, (args[index],), (jnp.ones_like(args[index]),))[1]


def _define_partials(
    function: Callable[..., jax.Array], compute_partial: Callable[..., jax.Array]
) -> Callable[..., jax.Array]:
    """Give `function(flag, *arrays)` the elementwise derivatives `compute_partial(index, value, *args)`."""
    differentiable = jax.custom_jvp(function)

    def compute_jvp(args: tuple[jax.Array, ...], tangents: tuple[jax.Array, ...]) -> tuple[jax.Array, jax.Array]:
        value = differentiable(*args)
        active_indices = [index for index in range(1, len(args)) if not isinstance(tangents[index], SymbolicZero)]
        return value, sum(
            (compute_partial(index, value, *args) * tangents[index] for index in active_indices), jnp.zeros_like(value)
        )

    differentiable.defjvp(compute_jvp, symbolic_zeros=True)
    return differentiable


def _compute_forward_partial(function: Callable[..., jax.Array], index: int, *args: jax.Array) -> jax.Array:
    """A partial derivative that can be differentiated again in reverse mode, which a `while_loop` alone cannot."""
    derivative = functools.partial(_differentiate_argument, function, index)
    return _define_partials(derivative, lambda index, _, *args: _compute_forward_partial(derivative, index, *args))(
        *args
    )


def _build_log_fraction(compute_parameters: Callable[..., tuple[jax.Array, ...]]) -> Callable[..., jax.Array]:
    def evaluate_fraction(*args: jax.Array, for_derivative: bool = False) -> jax.Array:
        return _evaluate_log_fraction(for_derivative, *compute_parameters(*args))

    def compute_partial(index: int, value: jax.Array, *args: jax.Array) -> jax.Array:
        if index < len(args) - 1:
            return _compute_forward_partial(functools.partial(evaluate_fraction, for_derivative=True), index, *args)
        # A tail's derivative in x is the density, so this one needs no loop.
        return jnp.where(args[0], -1.0, 1.0) * (compute_parameters(*args)[-1] - jnp.exp(value))

    differentiable = _define_partials(lambda *args: evaluate_fraction(*args), compute_partial)
    return jax.jit(lambda is_upper, *args: differentiable(is_upper, *(arg.astype(args[-1].dtype) for arg in args)))


_beta_fraction = _build_log_fraction(_compute_beta_parameters)
_gamma_fraction = _build_log_fraction(_compute_gamma_parameters)
