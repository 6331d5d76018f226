"""Count distributions with no upper bound."""

from typing import ClassVar

import jax
import jax.numpy as jnp
import numpyro.distributions as dist
from numpyro.distributions import constraints

from logdens.distributions.arguments import ArrayInput, Shape, replace_infinity
from logdens.distributions.base import register_converter
from logdens.distributions.bijection import ConstrainedPoint
from logdens.distributions.derivatives import attach_derivatives
from logdens.distributions.incomplete import beta_log_tails, gamma_log_tails
from logdens.distributions.scope import compiled_property
from logdens.distributions.special import (
    log_or_zero,
    poisson_deviance,
    ratio_deviance,
    safe_divide,
    safe_log,
    stirling_remainder,
)
from logdens.distributions.univariate import Univariate

# JAX draws Poisson counts in float32, which distorts them at large rates. Above this rate, a corrected normal quantile
# has the Poisson's cdf to within 1e-6.
_NORMAL_APPROXIMATION_RATE = 1000.0


def _draw_poisson(key: jax.Array, rate: jax.Array, shape: Shape) -> jax.Array:
    small_key, large_key = jax.random.split(key)
    is_large = rate > _NORMAL_APPROXIMATION_RATE
    z, sd = jax.random.normal(large_key, shape), jnp.sqrt(jnp.maximum(rate, _NORMAL_APPROXIMATION_RATE))
    corrected = jnp.floor(rate + sd * z + (2 + z**2) / 6 - z * (2 + z**2) / (72 * sd))
    return jnp.where(is_large, corrected, jax.random.poisson(small_key, jnp.where(is_large, 1.0, rate), shape)).astype(
        int
    )


def _divide_by_rate(concentration: jax.Array, rate: jax.Array) -> jax.Array:
    """Compute `concentration / rate`, from the operands of `rate` if it was traced as a quotient.

    NumPyro stores only `rate = concentration / mean`. At a mean of 0 that division has an infinite derivative, which
    makes the gradient of every function of `rate` NaN.
    """
    equation = getattr(rate, "parent", None)
    while equation is not None and equation.primitive is jax.lax.reshape_p:
        equation = getattr(equation.in_tracers[0], "parent", None)
    if equation is None or equation.primitive is not jax.lax.div_p:
        return concentration / rate
    operands = jnp.broadcast_arrays(*equation.in_tracers)
    numerator, denominator = (operand.reshape(rate.shape) for operand in operands)
    return denominator * (concentration / numerator)


class Poisson(Univariate, dist.Poisson, numpyro_class=dist.Poisson):
    """The Poisson distribution.

    The support is the integers from 0. The event shape is `()`, and the batch shape is the broadcast shape of
    the arguments.

    Args:
        rate: The mean, non-negative.
        is_sparse: Ignored; accepted for compatibility with NumPyro.
        validate_args: Ignored, since arguments are always checked.

    Raises:
        ModelError: An argument is not numeric, or the shapes do not broadcast.
    """

    arg_constraints: ClassVar[dict[str, constraints.Constraint]] = {"rate": constraints.nonnegative}
    is_sparse = False

    def __init__(self, rate: ArrayInput, *, is_sparse: bool = False, validate_args: bool | None = None) -> None:
        self._set_arguments(rate=rate)

    def _compute_log_density(self, point: ConstrainedPoint) -> jax.Array:
        count = point.value
        value = -stirling_remainder(count) - ratio_deviance(count, self.rate)
        return attach_derivatives(value, (self.rate, safe_divide(count, self.rate) - 1))

    def _compute_interior_log_tails(self, x: jax.Array) -> tuple[jax.Array, jax.Array]:
        return gamma_log_tails(x + 1, self.rate - (x + 1), safe_log(self.rate) - jnp.log(x + 1))[::-1]

    def _draw_samples(self, key: jax.Array, shape: Shape) -> jax.Array:
        return _draw_poisson(key, self.rate, shape)


class NegativeBinomial2(Univariate, dist.NegativeBinomial2, numpyro_class=dist.NegativeBinomial2):
    """The negative binomial distribution, with variance mean + mean^2 / concentration.

    The support is the integers from 0. The event shape is `()`, and the batch shape is the broadcast shape of
    the arguments.

    Args:
        mean: The mean, non-negative.
        concentration: The inverse overdispersion, positive. At inf the distribution is Poisson.
        validate_args: Ignored, since arguments are always checked.

    Raises:
        ModelError: An argument is not numeric, or the shapes do not broadcast.
    """

    arg_constraints: ClassVar[dict[str, constraints.Constraint]] = {
        "mean": constraints.nonnegative,
        "concentration": constraints.positive,
    }

    def __init__(self, mean: ArrayInput, concentration: ArrayInput, *, validate_args: bool | None = None) -> None:
        self._set_arguments(
            mean=mean, concentration=replace_infinity(concentration, "NegativeBinomial2's concentration")
        )

    @classmethod
    def _from_numpyro(cls, other: dist.Distribution) -> "NegativeBinomial2":
        return cls(_divide_by_rate(other.concentration, other.rate), other.concentration)

    @compiled_property
    def rate(self) -> jax.Array:
        return self.concentration / self.mean

    def _compute_log_density(self, point: ConstrainedPoint) -> jax.Array:
        # The binomial probability of `concentration` successes and `count` failures, times P(a success is last).
        mean, concentration, count = self.mean, self.concentration, point.value
        log_total = jnp.log(concentration + count)
        log_ratio = log_total - jnp.log(concentration + mean)
        residual = (count - mean) * (concentration / (concentration + mean))
        deviance = poisson_deviance(concentration, residual, log_ratio, exact_gradient=True) + poisson_deviance(
            count, -residual, log_ratio + safe_log(mean) - log_or_zero(count)
        )
        remainder = (stirling_remainder(concentration + count) - log_total) - (
            stirling_remainder(concentration) - jnp.log(concentration)
        )
        return remainder - stirling_remainder(count) - deviance

    def _compute_interior_log_tails(self, x: jax.Array) -> tuple[jax.Array, jax.Array]:
        mean, concentration = self.mean, self.concentration
        total, log_total = concentration + mean, jnp.log(concentration + mean)
        log_probs = jnp.log(concentration) - log_total, safe_log(mean) - log_total
        return beta_log_tails(concentration, x + 1, (concentration / total, mean / total), log_probs)

    def _draw_samples(self, key: jax.Array, shape: Shape) -> jax.Array:
        rate_key, count_key = jax.random.split(key)
        rate = jax.random.gamma(rate_key, self.concentration, shape) * self.mean / self.concentration
        return _draw_poisson(count_key, rate, shape)


def _convert_negative_binomial(other: dist.Distribution) -> NegativeBinomial2:
    odds = other.probs / (1 - other.probs) if isinstance(other, dist.NegativeBinomialProbs) else jnp.exp(other.logits)
    return NegativeBinomial2(other.total_count * odds, other.total_count)


register_converter(NegativeBinomial2._from_numpyro, "GammaPoisson")
register_converter(_convert_negative_binomial, "NegativeBinomialProbs", "NegativeBinomialLogits")
