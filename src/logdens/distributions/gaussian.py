"""The standard normal's tails in logs, and their inverse."""

import functools
import math

import jax
import jax.numpy as jnp
from jax.scipy.special import ndtri
from numpy.polynomial import chebyshev
from scipy.special import erfcx

from logdens.distributions.derivatives import attach_derivatives
from logdens.distributions.special import LOG_2, LOG_SQRT_2PI, evaluate_polynomial, get_finfo

# The first terms of the asymptotic series for Mills' ratio.
_MILLS_SERIES = (1.0, -1.0, 3.0, -15.0, 105.0)
# Times z + _PIVOT, that ratio is so smooth in (z - _PIVOT) / (z + _PIVOT) that this degree gives 15 digits for z >= 0.
_PIVOT, _DEGREE = 5.0, 21


@jax.jit
def normal_log_tails(z: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Return log P(Z <= z) and log P(Z > z) for a standard normal Z."""
    ratio, log_density = _compute_mills_ratio(jnp.where(z > 0, z, -z)), -0.5 * z * z - LOG_SQRT_2PI
    density = jnp.exp(log_density)

    def compute_log_tail(is_large: jax.Array, sign: float) -> jax.Array:
        mass = jnp.where(is_large, 1 - ratio * density, ratio)
        # Adding back the rounding error of the larger mass saves a log1p.
        correction = jnp.where(is_large, (1 - mass) - ratio * density, log_density)
        value = jnp.where(z == 0, -LOG_2, jnp.log(mass) + correction)  # The median is exact.
        return attach_derivatives(value, (z, sign * jnp.where(is_large, density, 1.0) / mass))

    return compute_log_tail(z > 0, 1.0), compute_log_tail(~(z > 0), -1.0)


@functools.cache
def _fit_mills_coefficients() -> list[float]:
    # Many more points than coefficients average out the rounding in each.
    points = chebyshev.chebpts1(256)
    z = _PIVOT * (1 + points) / (1 - points)
    scaled = (z + _PIVOT) * erfcx(z / math.sqrt(2)) * math.sqrt(math.pi / 2)
    return chebyshev.cheb2poly(chebyshev.chebfit(points, scaled, _DEGREE)).tolist()


def _compute_mills_ratio(z: jax.Array) -> jax.Array:
    """Return P(Z > z) divided by the density at `z`, for z >= 0."""
    return evaluate_polynomial(_fit_mills_coefficients(), 1 - 2 * _PIVOT / (z + _PIVOT)) / (z + _PIVOT)


def normal_quantile(log_p: jax.Array) -> jax.Array:
    """The standard normal quantile of a probability up to 1/2, from its log."""
    underflows = (log_p < math.log(get_finfo(log_p).tiny) + 1) & (log_p > -jnp.inf)
    # Where the probability underflows, each fixed-point iteration of the asymptotic form gains two digits or more.
    leading_term = -2 * (jnp.where(underflows, log_p, -100.0) + LOG_SQRT_2PI)
    square = leading_term
    for _ in range(4):
        square = leading_term - jnp.log(square / evaluate_polynomial(_MILLS_SERIES, 1 / square) ** 2)
    return jnp.where(underflows, -jnp.sqrt(square), ndtri(jnp.exp(jnp.where(underflows, -1.0, log_p))))
