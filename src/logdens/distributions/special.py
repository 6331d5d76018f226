"""Special functions and formulas that avoid cancellation and overflow.

Automatic derivatives of every order are correct, also where a formula switches branches. For this, a branch that is
not selected receives valid inputs, and `where` replaces `abs`, `minimum` and `maximum`, whose derivatives at a tie are
arbitrary.
"""

import functools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax

from logdens.distributions.arguments import Numeric, as_operand
from logdens.distributions.derivatives import attach_derivatives

LOG_2 = math.log(2)
LOG_SQRT_2PI = 0.5 * math.log(2 * math.pi)

# From this threshold up, these terms of Stirling's series give 15 digits.
_STIRLING_THRESHOLD = 8.0
_STIRLING_SERIES = (1 / 12, -1 / 360, 1 / 1260, -1 / 1680, 1 / 1188, -691 / 360360, 1 / 156)
_STIRLING_DERIVATIVE_SERIES = tuple((2 * order + 1) * term for order, term in enumerate(_STIRLING_SERIES))
# Multiplied in pairs from both ends, (n + 1) ... (n + 8) is the product of n (n + 9) plus each of these.
_PAIR_OFFSETS = (8, 14, 18, 20)
# Below this relative residual, these terms of atanh give 15 digits; above it, the direct formula loses under three.
_DEVIANCE_THRESHOLD = 1 / 16
_ATANH_SERIES = (2 / 3, 2 / 5, 2 / 7, 2 / 9, 2 / 11)
_EXPM1_THRESHOLD, _EXPM1_SERIES = 1 / 16, tuple(1 / math.factorial(order) for order in range(1, 9))


def get_finfo(x: Numeric) -> jnp.finfo:
    """The `finfo` of the type that `x` is computed in."""
    return jnp.finfo(jnp.result_type(x, float))


def evaluate_polynomial(coefficients: Sequence[Numeric], x: Numeric) -> jax.Array:
    """Horner's rule, lowest order first."""
    total = as_operand(coefficients[-1])
    for coefficient in coefficients[-2::-1]:
        total = total * x + coefficient
    return total


@jax.custom_jvp
def safe_log(x: Numeric) -> jax.Array:
    """`log`, with a finite derivative at 0, so that a -inf that is not used leaves no NaN in the gradient."""
    return jnp.log(x)


@safe_log.defjvp
def _safe_log_jvp(primals: tuple[Numeric], tangents: tuple[Numeric]) -> tuple[jax.Array, jax.Array]:
    (x,), (dx,) = primals, tangents
    return safe_log(x), safe_divide(dx, x)


def safe_log1m(p: Numeric) -> jax.Array:
    """log(1 - p), with a finite derivative at 1."""
    is_one = p == 1
    return jnp.where(is_one, -jnp.inf, jnp.log1p(-jnp.where(is_one, 0.0, p)))


def clip_exponent(exponent: Numeric) -> jax.Array:
    """Clip `exponent` from above, so that `exp` and its derivatives stay finite. The density beyond is negligible."""
    cap = 0.95 * math.log(get_finfo(exponent).max)
    return jnp.where(exponent > cap, cap, exponent)


def clipped_exp(log_x: jax.Array) -> jax.Array:
    """exp(log_x), clipped to the positive finite range where it would underflow or overflow."""
    return jnp.clip(jnp.exp(log_x), get_finfo(log_x).tiny, get_finfo(log_x).max)


def fast_expm1(x: Numeric) -> jax.Array:
    """exp(x) - 1 to 14 digits, from `exp` and a short series, which a CPU vectorizes."""
    is_near = jnp.abs(x) < _EXPM1_THRESHOLD
    small = jnp.where(is_near, x, 0.0)
    return jnp.where(is_near, small * evaluate_polynomial(_EXPM1_SERIES, small), jnp.exp(x) - 1)


def log_sigmoid_pair(z: Numeric) -> tuple[jax.Array, jax.Array]:
    """log sigmoid(z) and log sigmoid(-z), from one `exp` and one `log1p`."""
    is_positive = z > 0
    log_normalizer = jnp.log1p(jnp.exp(jnp.where(is_positive, -z, z)))
    return jnp.where(is_positive, 0.0, z) - log_normalizer, jnp.where(is_positive, -z, 0.0) - log_normalizer


def sigmoid_pair(z: Numeric) -> tuple[jax.Array, jax.Array]:
    """sigmoid(z) and sigmoid(-z), each to full relative precision."""
    is_positive = z > 0
    odds = jnp.exp(jnp.where(is_positive, -z, z))
    large = 1 / (1 + odds)
    small = odds * large
    return jnp.where(is_positive, large, small), jnp.where(is_positive, small, large)


def log_add_exp(a: Numeric, b: Numeric) -> jax.Array:
    """log(exp(a) + exp(b)), where either or both may be -inf."""
    is_a_larger = a > b
    high, low = jnp.where(is_a_larger, a, b), jnp.where(is_a_larger, b, a)
    return high + jnp.log1p(jnp.exp(jnp.where(low == -jnp.inf, -jnp.inf, low - high)))


def log1mexp(log_p: Numeric) -> jax.Array:
    """log(1 - exp(log_p)), which is -inf with a zero derivative from 0 up."""
    is_one, is_large = log_p >= 0, log_p > -LOG_2
    near_one = jnp.log(-jnp.expm1(jnp.where(is_large & ~is_one, log_p, -1.0)))
    near_zero = jnp.log1p(-jnp.exp(jnp.where(is_large, -1.0, log_p)))
    return jnp.where(is_one, -jnp.inf, jnp.where(is_large, near_one, near_zero))


@jax.custom_jvp
def log1p_square(z: Numeric) -> jax.Array:
    """log(1 + z^2), also where z^2 overflows."""
    is_huge = jnp.abs(z) > 1 / get_finfo(z).eps
    return jnp.where(is_huge, 2.0, 1.0) * jnp.log1p(jnp.where(is_huge, jnp.abs(z), z * z))


@log1p_square.defjvp
def _log1p_square_jvp(primals: tuple[Numeric], tangents: tuple[Numeric]) -> tuple[jax.Array, jax.Array]:
    (z,), (dz,) = primals, tangents
    numerator = jnp.where(jnp.abs(z) > 1 / get_finfo(z).eps, 1.0, z)
    return log1p_square(z), 2 * numerator / (1 + numerator * z) * dz


def hazard_log_tails(exponent: Numeric) -> tuple[jax.Array, jax.Array]:
    """log(1 - exp(-H)) and -H, for a cumulative hazard H = exp(exponent)."""
    hazard = jnp.exp(clip_exponent(exponent))
    # H underflows long before its log does.
    is_tiny = hazard < get_finfo(hazard).eps
    return jnp.where(is_tiny, exponent, log1mexp(-jnp.where(is_tiny, 1.0, hazard))), -hazard


def log_hazard(log_p: Numeric, log_q: Numeric) -> jax.Array:
    """The inverse of `hazard_log_tails`."""
    is_tiny = log_p < math.log(get_finfo(log_p).eps)
    is_small = log_p < log_q
    log_complement = jnp.where(is_small, jnp.log1p(-jnp.exp(jnp.where(is_small & ~is_tiny, log_p, -1.0))), log_q)
    return jnp.where(is_tiny, log_p, jnp.log(-log_complement))


@jax.custom_jvp
@jax.jit
def stirling_remainder(n: Numeric) -> jax.Array:
    """log n! - (n log n - n), for real n >= 0. It grows only as log n, so sums of it do not cancel."""
    is_small, shifted, pair = _shift_argument(n)
    inverse = 1 / shifted
    rising = jnp.where(is_small, math.prod(pair + offset for offset in _PAIR_OFFSETS) * inverse**8, 1.0)
    series = (
        LOG_SQRT_2PI
        + 0.5 * jnp.log(shifted / rising**2)
        + inverse * evaluate_polynomial(_STIRLING_SERIES, inverse * inverse)
    )
    shift_correction = -n * _compute_log_ratio(n, inverse) - _STIRLING_THRESHOLD
    return jnp.where(n == 0, 0.0, series + jnp.where(is_small, shift_correction, 0.0))


@stirling_remainder.defjvp
def _stirling_remainder_jvp(primals: tuple[Numeric], tangents: tuple[Numeric]) -> tuple[jax.Array, jax.Array]:
    return stirling_remainder(*primals), _compute_stirling_derivative(*primals) * tangents[0]


@jax.jit
def _compute_stirling_derivative(n: Numeric) -> jax.Array:
    is_small, shifted, pair = _shift_argument(n)
    inverse = 1 / shifted
    derivative = inverse * (0.5 - inverse * evaluate_polynomial(_STIRLING_DERIVATIVE_SERIES, inverse * inverse))
    first, second = ((pair + a) * (pair + b) for a, b in (_PAIR_OFFSETS[:2], _PAIR_OFFSETS[2:]))
    rising = ((2 * pair + sum(_PAIR_OFFSETS[:2])) * second + (2 * pair + sum(_PAIR_OFFSETS[2:])) * first) / (
        first * second
    )
    shift_correction = -_compute_log_ratio(n, inverse) - (2 * n + 9) * rising
    return derivative + jnp.where(is_small & (n > 0), shift_correction, 0.0)


def _compute_log_ratio(n: Numeric, inverse: Numeric) -> jax.Array:
    ratio = n * inverse
    return jnp.log(jnp.where(ratio > 0, ratio, get_finfo(ratio).tiny))


def _shift_argument(n: Numeric) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Return whether `n` is too small for Stirling's series, `n` plus 8 if so, and n (n + 9) if so."""
    is_small = as_operand(n < _STIRLING_THRESHOLD)
    low = jnp.where(is_small, n, 0.0)
    return is_small, jnp.where(is_small, n + _STIRLING_THRESHOLD, n), low * (low + 9)


def log_or_zero(count: Numeric) -> jax.Array:
    """Return log(count), or 0 where `count` is 0."""
    return jnp.log(jnp.where(count > 0, count, 1.0))


@functools.partial(jax.jit, static_argnames="exact_gradient")
def poisson_deviance(count: Numeric, residual: Numeric, log_ratio: Numeric, exact_gradient: bool = False) -> jax.Array:
    """mean - count - count log(mean / count), given `residual` = mean - count and `log_ratio` = log(mean / count).

    The terms cancel where a large count is near its mean, so a series in `residual` is used there. By default the
    derivative is that of the direct formula, which is cheaper. Set `exact_gradient` if the deviance tends to 0 as a
    parameter in `count` grows. `log_ratio` is ignored where `count` is 0. Loader (2000) splits a log-probability into
    this and `stirling_remainder`.
    """
    direct = residual - count * jnp.where(count > 0, log_ratio, 0.0)
    count, residual, far = (count, residual, direct) if exact_gradient else lax.stop_gradient((count, residual, direct))
    total = 2 * count + residual
    is_near = jnp.abs(residual) < _DEVIANCE_THRESHOLD * total
    relative = (
        jnp.where(is_near, residual, 0.0) / jnp.where(is_near, total, 1.0) if exact_gradient else residual / total
    )
    square = relative * relative
    accurate = jnp.where(
        is_near, relative * (residual - count * square * evaluate_polynomial(_ATANH_SERIES, square)), far
    )
    return accurate if exact_gradient else attach_derivatives(accurate, (direct, 1.0))


def ratio_deviance(count: Numeric, mean: Numeric) -> jax.Array:
    """`poisson_deviance`, computed from `mean` itself. The result has no derivative.

    Both terms come from one rounded ratio, so its rounding error cancels, and no series is needed.
    """
    is_positive = count > 0
    scale = jnp.where(is_positive, count, 1.0)
    # Without the maximum, a fused multiply-add could take 1 from the ratio before it is rounded.
    ratio = jnp.maximum(mean / scale, 0.0)
    return lax.stop_gradient(scale * ((ratio - is_positive) - jnp.log(jnp.where(is_positive, ratio, 1.0))))


def safe_divide(numerator: Numeric, denominator: Numeric) -> jax.Array:
    """Return numerator / denominator, or `numerator` where `denominator` is 0."""
    return numerator / jnp.where(denominator == 0, 1.0, denominator)


def binomial_deviance(
    first: Numeric, second: Numeric, residual: Numeric, log_p: Numeric, log_q: Numeric, exact_gradient: bool = False
) -> jax.Array:
    """The deviance of two counts from the probabilities p and q; `residual` is second * p - first * q."""
    log_total = log_or_zero(first + second)
    # The two residuals cancel, and so would their derivatives.
    residual = residual if exact_gradient else lax.stop_gradient(residual)
    ratios = log_p + (log_total - log_or_zero(first)), log_q + (log_total - log_or_zero(second))
    return poisson_deviance(first, residual, ratios[0], exact_gradient) + poisson_deviance(
        second, -residual, ratios[1], exact_gradient
    )


def binomial_stirling_remainder(first: Numeric, second: Numeric) -> jax.Array:
    """The log binomial probability of two counts at p = first / (first + second)."""
    return stirling_remainder(first + second) - stirling_remainder(first) - stirling_remainder(second)


def beta_stirling_remainder(first: Numeric, second: Numeric) -> jax.Array:
    """log(p^first q^second / B(first, second)) at p = first / (first + second) and q = 1 - p."""
    return binomial_stirling_remainder(first, second) + jnp.log(first) + jnp.log(second) - jnp.log(first + second)


def log_gamma_ratio(a: Numeric, step: Numeric, end: Numeric | None = None) -> jax.Array:
    """log(Gamma(a + step) / (Gamma(a) a^step)), which tends to 0 while its parts grow with `a`.

    `end` is a + step, if that is the same for many.
    """
    end = a + step if end is None else end
    return stirling_remainder(end) - stirling_remainder(a) + (end - 1) * jnp.log1p(step / a) - step


def log_sum_exp(terms: Sequence[Numeric]) -> jax.Array:
    """The log of a sum of a few exponentials, any of which may be -inf."""
    if len(terms) <= 2:
        return log_add_exp(*terms) if len(terms) == 2 else as_operand(terms[0])
    shift = get_finite_shift(functools.reduce(jnp.maximum, terms))
    return shift + safe_log(sum(jnp.exp(term - shift) for term in terms))


def get_finite_shift(maximum: Numeric) -> jax.Array:
    """Return `maximum` as a constant to subtract before `exp`, or 0 if it is infinite."""
    maximum = lax.stop_gradient(maximum)
    return jnp.where(jnp.isfinite(maximum), maximum, 0.0)
