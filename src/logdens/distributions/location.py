"""Families on the real line with a location and a scale."""

import math
from collections.abc import Collection

import jax
import jax.numpy as jnp
import numpyro.distributions as dist

from logdens.distributions.arguments import ArrayInput, Numeric, Shape, replace_infinity
from logdens.distributions.bijection import ConstrainedPoint
from logdens.distributions.conditions import Violations, union_violations
from logdens.distributions.gaussian import normal_log_tails, normal_quantile
from logdens.distributions.incomplete import compute_log_beta_fraction
from logdens.distributions.special import (
    LOG_2,
    LOG_SQRT_2PI,
    clip_exponent,
    get_finfo,
    hazard_log_tails,
    log1p_square,
    log_gamma_ratio,
    log_hazard,
    log_sigmoid_pair,
)
from logdens.distributions.univariate import Univariate


class LocationScale(Univariate):
    """A location-scale family. A subclass defines the standard distribution, with location 0 and scale 1."""

    def __init__(self, loc: ArrayInput = 0.0, scale: ArrayInput = 1.0, *, validate_args: bool | None = None) -> None:
        self._set_arguments(loc=loc, scale=scale)

    def _compute_standard_log_density(self, z: jax.Array) -> jax.Array:
        raise NotImplementedError

    def _compute_standard_log_tails(self, z: jax.Array) -> tuple[jax.Array, jax.Array]:
        raise NotImplementedError

    def _compute_standard_quantile(self, log_p: jax.Array) -> jax.Array:
        """The quantile of a probability up to 1/2; symmetry gives the rest."""
        raise NotImplementedError

    def _standardize_value(self, x: jax.Array) -> jax.Array:
        return (x - self.loc) / self.scale

    def _compute_log_density(self, point: ConstrainedPoint) -> jax.Array:
        return self._compute_standard_log_density(self._standardize_value(point.value)) - jnp.log(self.scale)

    def _compute_interior_log_tails(self, x: jax.Array) -> tuple[jax.Array, jax.Array]:
        return self._compute_standard_log_tails(self._standardize_value(x))

    def _compute_quantile(self, log_p: jax.Array, log_q: jax.Array) -> jax.Array:
        is_lower = log_p < log_q
        z = self._compute_standard_quantile(jnp.where(is_lower, log_p, log_q))
        return self.loc + self.scale * jnp.where(is_lower, z, -z)

    def _get_search_start(self) -> Numeric:
        return self.loc


def _complete_symmetric_tails(z: jax.Array, log_small: jax.Array) -> tuple[jax.Array, jax.Array]:
    log_large = jnp.log1p(-jnp.exp(log_small))
    return jnp.where(z > 0, log_large, log_small), jnp.where(z > 0, log_small, log_large)


def _abs_one_sided(z: jax.Array) -> jax.Array:
    """|z|, whose derivative at 0 agrees with the side that `_complete_symmetric_tails` takes there."""
    return jnp.where(z > 0, z, -z)


class Normal(LocationScale, dist.Normal, numpyro_class=dist.Normal):
    """The normal distribution.

    The support is the real line. The event shape is `()`, and the batch shape is the broadcast shape of the
    arguments.

    Args:
        loc: The mean.
        scale: The standard deviation, positive.
        validate_args: Ignored, since arguments are always checked.

    Raises:
        ModelError: An argument is not numeric, or the shapes do not broadcast.
    """

    def _compute_log_density(self, point: ConstrainedPoint) -> jax.Array:
        return -0.5 * self._standardize_value(point.value) ** 2 - (jnp.log(self.scale) + LOG_SQRT_2PI)

    def _compute_standard_log_tails(self, z: jax.Array) -> tuple[jax.Array, jax.Array]:
        return normal_log_tails(z)

    def _compute_standard_quantile(self, log_p: jax.Array) -> jax.Array:
        return normal_quantile(log_p)

    def _draw_samples(self, key: jax.Array, shape: Shape) -> jax.Array:
        return self.loc + self.scale * jax.random.normal(key, shape)


class Cauchy(LocationScale, dist.Cauchy, numpyro_class=dist.Cauchy):
    """The Cauchy distribution.

    The support is the real line. The event shape is `()`, and the batch shape is the broadcast shape of the
    arguments.

    Args:
        loc: The median.
        scale: Half the interquartile range, positive.
        validate_args: Ignored, since arguments are always checked.

    Raises:
        ModelError: An argument is not numeric, or the shapes do not broadcast.
    """

    def _compute_standard_log_density(self, z: jax.Array) -> jax.Array:
        return -math.log(math.pi) - log1p_square(z)

    def _compute_standard_log_tails(self, z: jax.Array) -> tuple[jax.Array, jax.Array]:
        return _complete_symmetric_tails(z, jnp.log(jnp.arctan2(1.0, _abs_one_sided(z)) / math.pi))

    def _compute_standard_quantile(self, log_p: jax.Array) -> jax.Array:
        return -1 / jnp.tan(math.pi * jnp.exp(log_p))


class _InexpensiveLocationScale(LocationScale):
    """A density so cheap that masking each row is significant, so a scalar `scale` is checked once instead."""

    def _compute_checked_log_density(
        self, point: ConstrainedPoint, value_violations: Violations, verified: Collection[str] = ()
    ) -> jax.Array:
        unchecked = {
            rule: is_invalid
            for rule, is_invalid in self._find_argument_violations(False).items()
            if rule not in verified
        }
        if self.scale.ndim or (is_invalid := union_violations(unchecked.values())) is None:
            return super()._compute_checked_log_density(point, value_violations, verified)
        sanitized = self._replace_attributes(scale=jnp.where(is_invalid, 1.0, self.scale))
        return sanitized._compute_checked_log_density(point, value_violations, [*verified, *unchecked]) + jnp.where(
            is_invalid, -jnp.inf, 0.0
        )


class Laplace(_InexpensiveLocationScale, dist.Laplace, numpyro_class=dist.Laplace):
    """The Laplace distribution, with density exp(-|x - loc| / scale) / (2 scale).

    The support is the real line. The event shape is `()`, and the batch shape is the broadcast shape of the
    arguments.

    Args:
        loc: The mean.
        scale: The scale, positive.
        validate_args: Ignored, since arguments are always checked.

    Raises:
        ModelError: An argument is not numeric, or the shapes do not broadcast.
    """

    def _get_kink(self) -> jax.Array:
        return self.loc

    def _compute_log_density(self, point: ConstrainedPoint) -> jax.Array:
        return -jnp.log(2 * self.scale) - jnp.abs(point.value - self.loc) / self.scale

    def _compute_standard_log_tails(self, z: jax.Array) -> tuple[jax.Array, jax.Array]:
        return _complete_symmetric_tails(z, -_abs_one_sided(z) - LOG_2)

    def _compute_standard_quantile(self, log_p: jax.Array) -> jax.Array:
        return log_p + LOG_2


class Logistic(LocationScale, dist.Logistic, numpyro_class=dist.Logistic):
    """The logistic distribution, with cdf sigmoid((x - loc) / scale).

    The support is the real line. The event shape is `()`, and the batch shape is the broadcast shape of the
    arguments.

    Args:
        loc: The mean.
        scale: The scale, positive.
        validate_args: Ignored, since arguments are always checked.

    Raises:
        ModelError: An argument is not numeric, or the shapes do not broadcast.
    """

    def _compute_standard_log_density(self, z: jax.Array) -> jax.Array:
        return jnp.add(*log_sigmoid_pair(z))

    def _compute_standard_log_tails(self, z: jax.Array) -> tuple[jax.Array, jax.Array]:
        return log_sigmoid_pair(z)

    def _compute_quantile(self, log_p: jax.Array, log_q: jax.Array) -> jax.Array:
        return self.loc + self.scale * (log_p - log_q)


class Gumbel(_InexpensiveLocationScale, dist.Gumbel, numpyro_class=dist.Gumbel):
    """The Gumbel distribution of maxima, with cdf exp(-exp(-(x - loc) / scale)).

    The support is the real line. The event shape is `()`, and the batch shape is the broadcast shape of the
    arguments.

    Args:
        loc: The mode.
        scale: The scale, positive.
        validate_args: Ignored, since arguments are always checked.

    Raises:
        ModelError: An argument is not numeric, or the shapes do not broadcast.
    """

    def _compute_standard_log_density(self, z: jax.Array) -> jax.Array:
        exponent = clip_exponent(-z)
        return exponent - jnp.exp(exponent)

    def _compute_standard_log_tails(self, z: jax.Array) -> tuple[jax.Array, jax.Array]:
        return hazard_log_tails(-z)[::-1]

    def _compute_quantile(self, log_p: jax.Array, log_q: jax.Array) -> jax.Array:
        return self.loc - self.scale * log_hazard(log_q, log_p)


class StudentT(LocationScale, dist.StudentT, numpyro_class=dist.StudentT):
    """Student's t distribution.

    The support is the real line. The event shape is `()`, and the batch shape is the broadcast shape of the
    arguments.

    Args:
        df: The degrees of freedom, positive. At inf the distribution is normal.
        loc: The median.
        scale: The scale, positive.
        validate_args: Ignored, since arguments are always checked.

    Raises:
        ModelError: An argument is not numeric, or the shapes do not broadcast.
    """

    def __init__(
        self, df: ArrayInput, loc: ArrayInput = 0.0, scale: ArrayInput = 1.0, *, validate_args: bool | None = None
    ) -> None:
        self._set_arguments(df=replace_infinity(df, "StudentT's df"), loc=loc, scale=scale)

    def _compute_log_density(self, point: ConstrainedPoint) -> jax.Array:
        return self._compute_residual_log_density(point.value - self.loc, self.scale)

    def _compute_residual_log_density(self, residual: jax.Array, scale: Numeric) -> jax.Array:
        constant = log_gamma_ratio(self.df / 2, 0.5) - LOG_SQRT_2PI - jnp.log(scale)
        return constant - (self.df + 1) / 2 * log1p_square(residual / (scale * jnp.sqrt(self.df)))

    def _compute_standard_log_tails(self, z: jax.Array) -> tuple[jax.Array, jax.Array]:
        # The fraction is smooth in z^2, so clipping |z| away from 0 changes nothing, and keeps its log finite.
        log_abs_z = jnp.log(jnp.maximum(jnp.abs(z), get_finfo(z).eps * jnp.minimum(self.df, 1.0)))
        is_central, log_fraction = compute_log_beta_fraction(
            self.df / 2, jnp.asarray(0.5), jnp.log(self.df) - 2 * log_abs_z
        )
        # Times |z|, this is the mass between 0 and z where `is_central`, and beyond z elsewhere.
        log_mass = self._compute_residual_log_density(z, 1.0) - log_fraction - LOG_2
        log_central_tail = jnp.log(0.5 - jnp.where(is_central, _abs_one_sided(z), 0.0) * jnp.exp(log_mass))
        return _complete_symmetric_tails(z, jnp.where(is_central, log_central_tail, log_mass + log_abs_z))

    _compute_quantile = Univariate._compute_quantile

    def _draw_samples(self, key: jax.Array, shape: Shape) -> jax.Array:
        return self.loc + self.scale * jax.random.t(key, self.df, shape)
