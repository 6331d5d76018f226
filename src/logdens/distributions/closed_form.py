"""NumPyro's other univariate families with a closed-form cdf, with their tails computed in logs."""

import math
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpyro.distributions as dist
from numpyro.distributions import constraints

from logdens.distributions.arguments import ArrayInput, Numeric, Shape
from logdens.distributions.base import register_converter
from logdens.distributions.bijection import ConstrainedPoint
from logdens.distributions.conditions import Violations, find_constraint_violations, is_integer
from logdens.distributions.location import LocationScale
from logdens.distributions.scales import HalfNormal
from logdens.distributions.special import (
    LOG_2,
    LOG_SQRT_2PI,
    clip_exponent,
    clipped_exp,
    get_finfo,
    hazard_log_tails,
    log1mexp,
    log_hazard,
    log_sigmoid_pair,
)
from logdens.distributions.univariate import Univariate


class AsymmetricLaplace(Univariate, dist.AsymmetricLaplace, numpyro_class=dist.AsymmetricLaplace):
    """Exponential tails with scale `scale * asymmetry` below `loc`, and `scale / asymmetry` above it."""

    def __init__(self, loc: ArrayInput, scale: ArrayInput, asymmetry: ArrayInput) -> None:
        self._set_arguments(loc=loc, scale=scale, asymmetry=asymmetry)

    @property
    def left_scale(self) -> jax.Array:
        return self.scale * self.asymmetry

    @property
    def right_scale(self) -> jax.Array:
        return self.scale / self.asymmetry

    def _get_kink(self) -> jax.Array:
        return self.loc

    def _compute_exponent(self, x: jax.Array) -> jax.Array:
        return (x - self.loc) / jnp.where(x < self.loc, self.left_scale, -self.right_scale)

    def _compute_log_side_masses(self) -> tuple[jax.Array, jax.Array]:
        return log_sigmoid_pair(2 * jnp.log(self.asymmetry))

    def _compute_log_density(self, point: ConstrainedPoint) -> jax.Array:
        return self._compute_exponent(point.value) - jnp.log(self.left_scale + self.right_scale)

    def _compute_interior_log_tails(self, x: jax.Array) -> tuple[jax.Array, jax.Array]:
        is_left = x < self.loc
        log_tail = self._compute_exponent(x) + jnp.where(is_left, *self._compute_log_side_masses())
        log_complement = log1mexp(log_tail)
        return jnp.where(is_left, log_tail, log_complement), jnp.where(is_left, log_complement, log_tail)

    def _compute_quantile(self, log_p: jax.Array, log_q: jax.Array) -> jax.Array:
        log_left, log_right = self._compute_log_side_masses()
        left, right = self.left_scale * (log_p - log_left), self.right_scale * (log_right - log_q)
        return self.loc + jnp.where(log_p < log_left, left, right)


def _convert_quantile_form(other: dist.Distribution) -> AsymmetricLaplace:
    asymmetry = (other.quantile / (1 - other.quantile)) ** 0.5
    return AsymmetricLaplace(other.loc, other.scale * asymmetry / other.quantile, asymmetry)


register_converter(_convert_quantile_form, "AsymmetricLaplaceQuantile")


class SoftLaplace(LocationScale, dist.SoftLaplace, numpyro_class=dist.SoftLaplace):
    """The hyperbolic secant distribution, whose standard density is 1 / (pi cosh(z))."""

    def _compute_standard_log_density(self, z: jax.Array) -> jax.Array:
        return math.log(2 / math.pi) + 0.5 * jnp.add(*log_sigmoid_pair(2 * z))

    def _compute_standard_log_tails(self, z: jax.Array) -> tuple[jax.Array, jax.Array]:
        exponent = jnp.where(z > 0, -z, z)
        # arctan(t) / t is 1 long before t underflows.
        tangent = jnp.exp(jnp.maximum(exponent, math.log(get_finfo(z).eps)))
        log_tail = math.log(2 / math.pi) + exponent + jnp.log(jnp.arctan(tangent) / tangent)
        log_complement = log1mexp(log_tail)
        return jnp.where(z > 0, log_complement, log_tail), jnp.where(z > 0, log_tail, log_complement)

    def _compute_standard_quantile(self, log_p: jax.Array) -> jax.Array:
        angle = math.pi / 2 * jnp.exp(jnp.maximum(log_p, math.log(get_finfo(log_p).eps)))
        return math.log(math.pi) - LOG_2 + log_p + jnp.log(jnp.tan(angle) / angle)


class Gompertz(Univariate, dist.Gompertz, numpyro_class=dist.Gompertz):
    """The distribution whose cumulative hazard is concentration * (exp(rate * x) - 1)."""

    def __init__(self, concentration: ArrayInput, rate: ArrayInput) -> None:
        self._set_arguments(concentration=concentration, rate=rate)

    def _compute_log_density(self, point: ConstrainedPoint) -> jax.Array:
        exponent = clip_exponent(self.rate * point.value)
        return jnp.log(self.concentration) + jnp.log(self.rate) + exponent - self.concentration * jnp.expm1(exponent)

    def _compute_interior_log_tails(self, x: jax.Array) -> tuple[jax.Array, jax.Array]:
        return hazard_log_tails(jnp.log(self.concentration) + self.rate * x + log1mexp(-self.rate * x))

    def _compute_quantile(self, log_p: jax.Array, log_q: jax.Array) -> jax.Array:
        return jax.nn.softplus(log_hazard(log_p, log_q) - jnp.log(self.concentration)) / self.rate

    def _get_search_start(self) -> Numeric:
        return 1 / self.rate

    def _find_value_violations(self, x: jax.Array, strict: bool) -> Violations:
        return find_constraint_violations("value", constraints.nonnegative, x)


def _log_softplus(z: jax.Array) -> jax.Array:
    """log(log(1 + exp(z))), also where exp(z) underflows."""
    is_small = z < math.log(get_finfo(z).eps)
    return jnp.where(is_small, z, jnp.log(jax.nn.softplus(jnp.where(is_small, 0.0, z))))


class Dagum(Univariate, dist.Dagum, numpyro_class=dist.Dagum):
    """The distribution whose cdf is (1 + (x / scale)^-sharpness)^-concentration."""

    def __init__(self, concentration: ArrayInput, sharpness: ArrayInput, scale: ArrayInput) -> None:
        self._set_arguments(concentration=concentration, sharpness=sharpness, scale=scale)

    def _compute_log_density(self, point: ConstrainedPoint) -> jax.Array:
        log_p, log_q = log_sigmoid_pair(self.sharpness * (point.compute_log_value() - jnp.log(self.scale)))
        return (
            jnp.log(self.sharpness * self.concentration)
            + self.concentration * log_p
            + log_q
            - point.compute_log_value()
        )

    def _compute_interior_log_tails(self, x: jax.Array) -> tuple[jax.Array, jax.Array]:
        exponent = _log_softplus(self.sharpness * (jnp.log(self.scale) - jnp.log(x)))
        return hazard_log_tails(jnp.log(self.concentration) + exponent)[::-1]

    def _compute_quantile(self, log_p: jax.Array, log_q: jax.Array) -> jax.Array:
        log_complement_power, log_power = hazard_log_tails(log_hazard(log_q, log_p) - jnp.log(self.concentration))
        return clipped_exp(jnp.log(self.scale) + (log_power - log_complement_power) / self.sharpness)

    def _get_search_start(self) -> Numeric:
        return self.scale


class Kumaraswamy(Univariate, dist.Kumaraswamy, numpyro_class=dist.Kumaraswamy):
    """The distribution that exceeds x with probability (1 - x^concentration1)^concentration0, from 0 to 1."""

    def __init__(self, concentration1: ArrayInput, concentration0: ArrayInput) -> None:
        self._set_arguments(concentration1=concentration1, concentration0=concentration0)

    def _compute_log_density(self, point: ConstrainedPoint) -> jax.Array:
        a, b, x = self.concentration1, self.concentration0, point.value
        if point.log_lower_distance is None:
            log_x = jnp.log(jnp.where((x == 0) & (a == 1), get_finfo(x).tiny, x))
            log_complement = jnp.where((x == 1) & (b == 1), 0.0, log1mexp(a * log_x))
        else:
            log_x = point.log_lower_distance
            log_complement = hazard_log_tails(jnp.log(a) + _log_softplus(point.log_distances[1] - log_x))[0]
        return jnp.log(a * b) + (a - 1) * log_x + (b - 1) * log_complement

    def _compute_interior_log_tails(self, x: jax.Array) -> tuple[jax.Array, jax.Array]:
        log_power = self.concentration1 * jnp.log(x)
        return hazard_log_tails(jnp.log(self.concentration0) + _log_softplus(log_power - log1mexp(log_power)))

    def _compute_quantile(self, log_p: jax.Array, log_q: jax.Array) -> jax.Array:
        log_power = hazard_log_tails(log_hazard(log_p, log_q) - jnp.log(self.concentration0))[0]
        return jnp.minimum(clipped_exp(log_power / self.concentration1), 1 - get_finfo(log_p).epsneg)

    def _find_value_violations(self, x: jax.Array, strict: bool) -> Violations:
        is_singular = ((x == 0) & (self.concentration1 != 1)) | ((x == 1) & (self.concentration0 != 1))
        on_boundary = {"value must lie strictly between 0 and 1": is_singular} if strict else {}
        return super()._find_value_violations(x, strict) | on_boundary


class Levy(Univariate, dist.Levy, numpyro_class=dist.Levy):
    """The distribution of loc + scale / Z^2, for a standard normal Z."""

    def __init__(self, loc: ArrayInput, scale: ArrayInput) -> None:
        self._set_arguments(loc=loc, scale=scale)

    @constraints.dependent_property(is_discrete=False, event_dim=0)
    def support(self) -> constraints.Constraint:
        return constraints.greater_than(self.loc)

    def _compute_log_density(self, point: ConstrainedPoint) -> jax.Array:
        log_distance = jnp.log(point.value - self.loc) if point.log_lower_distance is None else point.log_lower_distance
        log_ratio = jnp.log(self.scale) - log_distance
        return 0.5 * (log_ratio - jnp.exp(clip_exponent(log_ratio))) - log_distance - LOG_SQRT_2PI

    def _compute_interior_log_tails(self, x: jax.Array) -> tuple[jax.Array, jax.Array]:
        return HalfNormal()._compute_interior_log_tails(jnp.sqrt(self.scale / (x - self.loc)))[::-1]

    def _compute_quantile(self, log_p: jax.Array, log_q: jax.Array) -> jax.Array:
        return self.loc + self.scale / HalfNormal()._compute_quantile(log_q, log_p) ** 2

    def _get_search_start(self) -> Numeric:
        return self.loc + self.scale


class DiscreteUniform(Univariate, dist.DiscreteUniform, numpyro_class=dist.DiscreteUniform):
    """Equal probabilities on the integers from `low` to `high`, both included."""

    arg_constraints: ClassVar[dict[str, constraints.Constraint]] = {"low": constraints.real, "high": constraints.real}

    def __init__(self, low: ArrayInput, high: ArrayInput) -> None:
        self._set_arguments(low=low, high=high)

    @constraints.dependent_property(is_discrete=True, event_dim=0)
    def support(self) -> constraints.Constraint:
        return constraints.integer_interval(self.low, self.high)

    def _compute_log_density(self, point: ConstrainedPoint) -> jax.Array:
        return -jnp.log(self.high - self.low + 1)

    def _compute_interior_log_tails(self, x: jax.Array) -> tuple[jax.Array, jax.Array]:
        count = self.high - self.low + 1
        return jnp.log((x - self.low + 1) / count), jnp.log((self.high - x) / count)

    def _draw_samples(self, key: jax.Array, shape: Shape) -> jax.Array:
        return jax.random.randint(key, shape, self.low.astype(int), self.high.astype(int) + 1)

    def _find_argument_violations(self, strict: bool) -> Violations:
        return {
            "low and high must be whole numbers": ~(is_integer(self.low) & is_integer(self.high)),
            "low must not exceed high": self.low > self.high,
        }

    def _get_feasible_argument(self, name: str) -> Numeric:
        return float(name == "high")
