"""Distributions on the positive reals."""

import math

import jax
import jax.numpy as jnp
import numpyro.distributions as dist
from jax import lax
from numpyro.distributions import constraints
from numpyro.distributions.transforms import ExpTransform, PowerTransform, Transform

from logdens.distributions.arguments import ArrayInput, Numeric, Shape
from logdens.distributions.base import CONVERTERS
from logdens.distributions.bijection import ConstrainedPoint
from logdens.distributions.conditions import Violations, find_constraint_violations
from logdens.distributions.derivatives import attach_derivatives
from logdens.distributions.gaussian import normal_log_tails, normal_quantile
from logdens.distributions.incomplete import gamma_log_tails
from logdens.distributions.location import Normal
from logdens.distributions.special import (
    LOG_2,
    LOG_SQRT_2PI,
    clip_exponent,
    clipped_exp,
    evaluate_polynomial,
    get_finfo,
    hazard_log_tails,
    log1p_square,
    log_hazard,
    poisson_deviance,
    stirling_remainder,
)
from logdens.distributions.univariate import Univariate

# Below this value of rate * high, this many terms of the series of exp(-rate x) reach float64's rounding error.
_SERIES_THRESHOLD, _SERIES_TERM_COUNT = 1e-4, 4


class _NonNegativeFamily(Univariate):
    """A family whose density is finite at 0, so that 0 is a valid observation."""

    def _find_value_violations(self, x: jax.Array, strict: bool) -> Violations:
        return find_constraint_violations("value", constraints.nonnegative, x)


def _refine_truncated_gamma(
    log_density: jax.Array,
    point: ConstrainedPoint,
    shape: jax.Array | None,
    rate: jax.Array,
    low: jax.Array | None,
    high: jax.Array | None,
) -> jax.Array:
    """Replace a truncated gamma's `log_density` by a series where `rate * high` is small. A `shape` of None is 1.

    The density and its mass share the factor rate^shape, whose derivatives cancel with an error of eps / rate.
    """
    if high is None:
        return log_density
    is_small = (high > 0) & (rate * high < _SERIES_THRESHOLD)
    high = jnp.where(is_small, high, 1.0)
    exponent = jnp.where(is_small, rate, 0.0) * high
    powers = [(1.0 if shape is None else shape) + order for order in range(_SERIES_TERM_COUNT)]
    moments = [1 / power for power in powers]
    if low is not None:
        has_low = is_small & (low > 0) & (low < high)
        low = jnp.where(has_low, low, high)
        log_ratio = -jnp.log1p((high - low) / low)
        moments = [jnp.where(has_low, -jnp.expm1(power * log_ratio), 1.0) / power for power in powers]
    mass = evaluate_polynomial([moment / math.factorial(order) for order, moment in enumerate(moments)], -exponent)
    series = -rate * point.value - jnp.log(high * mass)
    if shape is not None:
        series = series + (shape - 1) * (point.compute_log_value() - jnp.log(high))
    return jnp.where(is_small, series, log_density)


class HalfNormal(_NonNegativeFamily, dist.HalfNormal, numpyro_class=dist.HalfNormal):
    """The absolute value of a normal variable with mean 0.

    The support is x >= 0. The event shape is `()`, and the batch shape is the broadcast shape of the arguments.

    Args:
        scale: The standard deviation of the normal variable, positive.
        validate_args: Ignored, since arguments are always checked.

    Raises:
        ModelError: An argument is not numeric, or the shapes do not broadcast.
    """

    def __init__(self, scale: ArrayInput = 1.0, *, validate_args: bool | None = None) -> None:
        self._set_arguments(scale=scale)

    def _compute_log_density(self, point: ConstrainedPoint) -> jax.Array:
        return -0.5 * (point.value / self.scale) ** 2 - (jnp.log(self.scale) + (LOG_SQRT_2PI - LOG_2))

    def _compute_interior_log_tails(self, x: jax.Array) -> tuple[jax.Array, jax.Array]:
        z = x / self.scale
        return jnp.log(lax.erf(z * math.sqrt(0.5))), LOG_2 + normal_log_tails(z)[1]

    def _compute_quantile(self, log_p: jax.Array, log_q: jax.Array) -> jax.Array:
        is_lower = log_p < log_q
        lower_quantile = math.sqrt(2) * lax.erf_inv(jnp.exp(jnp.where(is_lower, log_p, -1.0)))
        return self.scale * jnp.where(is_lower, lower_quantile, -normal_quantile(log_q - LOG_2))

    def _draw_samples(self, key: jax.Array, shape: Shape) -> jax.Array:
        return self.scale * jnp.abs(jax.random.normal(key, shape))


class HalfCauchy(_NonNegativeFamily, dist.HalfCauchy, numpyro_class=dist.HalfCauchy):
    """The absolute value of a Cauchy variable with median 0.

    The support is x >= 0. The event shape is `()`, and the batch shape is the broadcast shape of the arguments.

    Args:
        scale: The median, positive.
        validate_args: Ignored, since arguments are always checked.

    Raises:
        ModelError: An argument is not numeric, or the shapes do not broadcast.
    """

    def __init__(self, scale: ArrayInput = 1.0, *, validate_args: bool | None = None) -> None:
        self._set_arguments(scale=scale)

    def _compute_log_density(self, point: ConstrainedPoint) -> jax.Array:
        return -log1p_square(point.value / self.scale) - (jnp.log(self.scale) + math.log(math.pi / 2))

    def _compute_interior_log_tails(self, x: jax.Array) -> tuple[jax.Array, jax.Array]:
        z = x / self.scale
        return jnp.log(jnp.arctan(z) * (2 / math.pi)), jnp.log(jnp.arctan2(1.0, z) * (2 / math.pi))

    def _compute_quantile(self, log_p: jax.Array, log_q: jax.Array) -> jax.Array:
        return self.scale * jnp.sin(math.pi / 2 * jnp.exp(log_p)) / jnp.sin(math.pi / 2 * jnp.exp(log_q))

    def _get_search_start(self) -> Numeric:
        return self.scale


class Exponential(_NonNegativeFamily, dist.Exponential, numpyro_class=dist.Exponential):
    """The exponential distribution.

    The support is x >= 0. The event shape is `()`, and the batch shape is the broadcast shape of the arguments.

    Args:
        rate: The inverse of the mean, positive.
        validate_args: Ignored, since arguments are always checked.

    Raises:
        ModelError: An argument is not numeric, or the shapes do not broadcast.
    """

    def __init__(self, rate: ArrayInput = 1.0, *, validate_args: bool | None = None) -> None:
        self._set_arguments(rate=rate)

    def _compute_log_density(self, point: ConstrainedPoint) -> jax.Array:
        return jnp.log(self.rate) - self.rate * point.value

    def _compute_interior_log_tails(self, x: jax.Array) -> tuple[jax.Array, jax.Array]:
        return hazard_log_tails(jnp.log(self.rate) + jnp.log(x))[0], -self.rate * x

    def _compute_quantile(self, log_p: jax.Array, log_q: jax.Array) -> jax.Array:
        return jnp.exp(log_hazard(log_p, log_q)) / self.rate

    def _refine_truncated_density(
        self, log_density: jax.Array, point: ConstrainedPoint, low: jax.Array | None, high: jax.Array | None
    ) -> jax.Array:
        return _refine_truncated_gamma(log_density, point, None, self.rate, low, high)


class Weibull(Univariate, dist.Weibull, numpyro_class=dist.Weibull):
    """The Weibull distribution, with P(X > x) = exp(-(x / scale)^concentration).

    The support is x > 0. The event shape is `()`, and the batch shape is the broadcast shape of the arguments.

    Args:
        scale: The scale, positive.
        concentration: The shape parameter, positive.
        validate_args: Ignored, since arguments are always checked.

    Raises:
        ModelError: An argument is not numeric, or the shapes do not broadcast.
    """

    def __init__(self, scale: ArrayInput, concentration: ArrayInput, *, validate_args: bool | None = None) -> None:
        self._set_arguments(scale=scale, concentration=concentration)

    def _compute_log_hazard(self, log_x: jax.Array) -> jax.Array:
        return self.concentration * (log_x - jnp.log(self.scale))

    def _compute_log_density(self, point: ConstrainedPoint) -> jax.Array:
        log_x = point.compute_log_value()
        exponent = clip_exponent(self._compute_log_hazard(log_x))
        return exponent - jnp.exp(exponent) - log_x + jnp.log(self.concentration)

    def _compute_interior_log_tails(self, x: jax.Array) -> tuple[jax.Array, jax.Array]:
        return hazard_log_tails(self._compute_log_hazard(jnp.log(x)))

    def _compute_quantile(self, log_p: jax.Array, log_q: jax.Array) -> jax.Array:
        return clipped_exp(jnp.log(self.scale) + log_hazard(log_p, log_q) / self.concentration)

    def _get_search_start(self) -> Numeric:
        return self.scale


class LogNormal(Univariate, dist.LogNormal, numpyro_class=dist.LogNormal):
    """The distribution of exp(X) for a normal X.

    The support is x > 0. The event shape is `()`, and the batch shape is the broadcast shape of the arguments.

    Args:
        loc: The mean of X.
        scale: The standard deviation of X, positive.
        validate_args: Ignored, since arguments are always checked.

    Raises:
        ModelError: An argument is not numeric, or the shapes do not broadcast.
    """

    def __init__(self, loc: ArrayInput = 0.0, scale: ArrayInput = 1.0, *, validate_args: bool | None = None) -> None:
        self._set_arguments(loc=loc, scale=scale)

    @property
    def base_dist(self) -> Normal:
        return Normal(self.loc, self.scale)

    @property
    def transforms(self) -> list[Transform]:
        return [ExpTransform()]

    def _compute_log_density(self, point: ConstrainedPoint) -> jax.Array:
        log_x = point.compute_log_value()
        return self.base_dist._compute_log_density(ConstrainedPoint(log_x)) - log_x

    def _compute_interior_log_tails(self, x: jax.Array) -> tuple[jax.Array, jax.Array]:
        return self.base_dist._compute_interior_log_tails(jnp.log(x))

    def _compute_quantile(self, log_p: jax.Array, log_q: jax.Array) -> jax.Array:
        return clipped_exp(self.base_dist._compute_quantile(log_p, log_q))

    def _draw_samples(self, key: jax.Array, shape: Shape) -> jax.Array:
        return clipped_exp(self.base_dist._draw_samples(key, shape))

    def _get_search_start(self) -> Numeric:
        return jnp.exp(self.loc)


class _GammaLike(Univariate):
    """A family in which some function of the value, which `_standardize_value` gives, is a gamma variable of rate 1."""

    # The power of the value in that function.
    _value_power = 1.0

    def __init__(self, concentration: ArrayInput, rate: ArrayInput = 1.0, *, validate_args: bool | None = None) -> None:
        self._set_arguments(concentration=concentration, rate=rate)

    def _standardize_value(self, x: jax.Array, log_x: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Return the gamma variable minus its mean, and the log of its ratio to its mean."""
        raise NotImplementedError

    def _compute_log_density(self, point: ConstrainedPoint) -> jax.Array:
        shape, log_x = self.concentration, point.compute_log_value()
        residual, log_ratio = self._standardize_value(point.value, log_x)
        deviance = poisson_deviance(shape, residual, log_ratio)
        derivatives = (shape, -log_ratio), (self.rate, residual / self.rate), (log_x, self._value_power * residual)
        return (jnp.log(shape) - stirling_remainder(shape)) - attach_derivatives(deviance, *derivatives) - log_x


class Gamma(_GammaLike, dist.Gamma, numpyro_class=dist.Gamma):
    """The gamma distribution, with mean concentration / rate.

    The support is x > 0. The event shape is `()`, and the batch shape is the broadcast shape of the arguments.

    Args:
        concentration: The shape parameter, positive.
        rate: The inverse scale, positive.
        validate_args: Ignored, since arguments are always checked.

    Raises:
        ModelError: An argument is not numeric, or the shapes do not broadcast.
    """

    def _standardize_value(self, x: jax.Array, log_x: jax.Array) -> tuple[jax.Array, jax.Array]:
        return self.rate * x - self.concentration, log_x + (jnp.log(self.rate) - jnp.log(self.concentration))

    def _compute_interior_log_tails(self, x: jax.Array) -> tuple[jax.Array, jax.Array]:
        return gamma_log_tails(self.concentration, *self._standardize_value(x, jnp.log(x)))

    def _draw_samples(self, key: jax.Array, shape: Shape) -> jax.Array:
        return clipped_exp(jax.random.loggamma(key, self.concentration, shape) - jnp.log(self.rate))

    def _refine_truncated_density(
        self, log_density: jax.Array, point: ConstrainedPoint, low: jax.Array | None, high: jax.Array | None
    ) -> jax.Array:
        return _refine_truncated_gamma(log_density, point, self.concentration, self.rate, low, high)


class InverseGamma(_GammaLike, dist.InverseGamma, numpyro_class=dist.InverseGamma):
    """The distribution of 1 / X for X ~ Gamma(concentration, rate).

    The support is x > 0. The event shape is `()`, and the batch shape is the broadcast shape of the arguments.

    Args:
        concentration: The shape parameter, positive.
        rate: The rate of X, positive, which is this distribution's scale.
        validate_args: Ignored, since arguments are always checked.

    Raises:
        ModelError: An argument is not numeric, or the shapes do not broadcast.
    """

    _value_power = -1.0

    @property
    def base_dist(self) -> Gamma:
        return Gamma(self.concentration, self.rate)

    @property
    def transforms(self) -> list[Transform]:
        return [PowerTransform(-1.0)]

    def _standardize_value(self, x: jax.Array, log_x: jax.Array) -> tuple[jax.Array, jax.Array]:
        log_ratio = (jnp.log(self.rate) - jnp.log(self.concentration)) - log_x
        # A small shape has mass where x overflows, and the derivative of 1 / x would be NaN there.
        is_extreme = jnp.abs(log_x) > math.log(get_finfo(log_x).max) / 4
        inverse = jnp.where(is_extreme, jnp.exp(clip_exponent(-log_x)), 1 / jnp.where(is_extreme, 1.0, x))
        return self.rate * inverse - self.concentration, log_ratio

    def _compute_interior_log_tails(self, x: jax.Array) -> tuple[jax.Array, jax.Array]:
        return gamma_log_tails(self.concentration, *self._standardize_value(x, jnp.log(x)))[::-1]

    def _draw_samples(self, key: jax.Array, shape: Shape) -> jax.Array:
        return clipped_exp(jnp.log(self.rate) - jax.random.loggamma(key, self.concentration, shape))

    def _get_search_start(self) -> Numeric:
        return self.rate / self.concentration


CONVERTERS[dist.Chi2] = Gamma._from_numpyro
