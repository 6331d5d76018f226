"""Families on an interval or a simplex."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import lax
from numpyro.distributions import constraints

from logdens.distributions.arguments import ArrayInput, Numeric, Shape, as_operand
from logdens.distributions.base import CONVERTERS, Family
from logdens.distributions.bijection import ConstrainedPoint
from logdens.distributions.conditions import Violations, find_constraint_violations
from logdens.distributions.incomplete import beta_log_tails
from logdens.distributions.special import (
    beta_stirling_remainder,
    binomial_deviance,
    get_finfo,
    poisson_deviance,
    safe_log,
    stirling_remainder,
)
from logdens.distributions.univariate import Univariate


def _compute_boundary_term(concentration: jax.Array, is_zero: jax.Array) -> jax.Array:
    """log x^(concentration - 1) where x has reached 0, and 0 elsewhere."""
    return jnp.where(is_zero & (concentration != 1), jnp.where(concentration < 1, jnp.inf, -jnp.inf), 0.0)


def _clip_to_open_unit_interval(x: jax.Array) -> jax.Array:
    return jnp.clip(x, get_finfo(x).tiny, 1 - get_finfo(x).epsneg)


class Uniform(Univariate, dist.Uniform, numpyro_class=dist.Uniform):
    """The uniform distribution on an interval.

    The support is low <= x <= high. The event shape is `()`, and the batch shape is the broadcast shape of the
    arguments.

    Args:
        low: The lower bound, finite.
        high: The upper bound, finite and above `low`.
        validate_args: Ignored, since arguments are always checked.

    Raises:
        ModelError: An argument is not numeric, or the shapes do not broadcast.
    """

    def __init__(self, low: ArrayInput = 0.0, high: ArrayInput = 1.0, *, validate_args: bool | None = None) -> None:
        self._set_arguments(low=low, high=high)

    @constraints.dependent_property(is_discrete=False, event_dim=0)
    def support(self) -> constraints.Constraint:
        return constraints.interval(self.low, self.high)

    def _compute_log_density(self, point: ConstrainedPoint) -> jax.Array:
        return -safe_log(self.high - self.low)

    def _compute_interior_log_tails(self, x: jax.Array) -> tuple[jax.Array, jax.Array]:
        width = self.high - self.low
        return jnp.log((x - self.low) / width), jnp.log((self.high - x) / width)

    def _compute_quantile(self, log_p: jax.Array, log_q: jax.Array) -> jax.Array:
        width = self.high - self.low
        return jnp.where(log_p < log_q, self.low + width * jnp.exp(log_p), self.high - width * jnp.exp(log_q))

    def _find_argument_violations(self, strict: bool) -> Violations:
        non_finite = find_constraint_violations("low", constraints.real, self.low) | find_constraint_violations(
            "high", constraints.real, self.high
        )
        return non_finite | {"low must be below high": self.low >= self.high}

    def _find_value_violations(self, x: jax.Array, strict: bool) -> Violations:
        outside = {"value must lie between low and high": (x < self.low) | (x > self.high)}
        return find_constraint_violations("value", constraints.real, x) | outside

    def _get_feasible_argument(self, name: str) -> Numeric:
        return float(name == "high")


class Beta(Univariate, dist.Beta, numpyro_class=dist.Beta):
    """The beta distribution, with density proportional to x^(concentration1 - 1) (1 - x)^(concentration0 - 1).

    The support is 0 < x < 1. The event shape is `()`, and the batch shape is the broadcast shape of the
    arguments.

    Args:
        concentration1: The first shape parameter, positive.
        concentration0: The second shape parameter, positive.
        validate_args: Ignored, since arguments are always checked.

    Raises:
        ModelError: An argument is not numeric, or the shapes do not broadcast.
    """

    def __init__(
        self, concentration1: ArrayInput, concentration0: ArrayInput, *, validate_args: bool | None = None
    ) -> None:
        self._set_arguments(concentration1=concentration1, concentration0=concentration0)

    def _compute_log_density(self, point: ConstrainedPoint) -> jax.Array:
        a, b, x = self.concentration1, self.concentration0, point.value
        if point.log_lower_distance is not None:
            log_x, log_y = point.log_distances
            y = jnp.exp(log_y)
            remainder = -log_x - log_y
        else:
            log_x, log_y, y = jnp.log(jnp.where(x == 0, 1.0, x)), jnp.log1p(-jnp.where(x == 1, 0.0, x)), 1 - x
            remainder = _compute_boundary_term(a, x == 0) + _compute_boundary_term(b, x == 1) - (log_x + log_y)
        return beta_stirling_remainder(a, b) - binomial_deviance(a, b, b * x - a * y, log_x, log_y) + remainder

    def _compute_interior_log_tails(self, x: jax.Array) -> tuple[jax.Array, jax.Array]:
        return beta_log_tails(self.concentration1, self.concentration0, (x, 1 - x), (jnp.log(x), jnp.log1p(-x)))

    def _compute_point_log_tails(self, point: ConstrainedPoint) -> tuple[jax.Array, jax.Array]:
        if point.log_lower_distance is None:
            return self._compute_log_tails(point.value)
        log_distances = point.log_distances
        return beta_log_tails(
            self.concentration1, self.concentration0, (point.value, jnp.exp(log_distances[1])), log_distances
        )

    def _draw_samples(self, key: jax.Array, shape: Shape) -> jax.Array:
        return _clip_to_open_unit_interval(jax.random.beta(key, self.concentration1, self.concentration0, shape))

    def _find_value_violations(self, x: jax.Array, strict: bool) -> Violations:
        on_boundary = {"value must lie strictly between 0 and 1": (x == 0) | (x == 1)} if strict else {}
        return {"value must lie between 0 and 1": ~((x >= 0) & (x <= 1))} | on_boundary


class Dirichlet(Family, dist.Dirichlet, numpyro_class=dist.Dirichlet):
    """The Dirichlet distribution on vectors of K positive numbers that sum to 1.

    Args:
        concentration: Positive numbers, shaped `(*batch_shape, K)`. The event shape is `(K,)`.
        validate_args: Ignored, since arguments are always checked.

    Raises:
        ModelError: `concentration` is a scalar, or is not numeric.
    """

    def __init__(self, concentration: ArrayInput, *, validate_args: bool | None = None) -> None:
        self._set_arguments(concentration=concentration)
        self._event_shape = self.concentration.shape[-1:]

    def _compute_log_density(self, point: ConstrainedPoint) -> jax.Array:
        concentration, x = self.concentration, point.value
        total = concentration.sum(-1, keepdims=True)
        log_x = jnp.log(jnp.where(x == 0, 1.0, x)) if point.log_lower_distance is None else point.log_lower_distance
        log_mean = jnp.log(concentration) - jnp.log(total)
        # The residuals sum to 0. Without their derivative, the gradient off the simplex is that of the usual formula.
        remainder = (
            -poisson_deviance(concentration, lax.stop_gradient(total * x - concentration), log_x - log_mean) - log_x
        )
        if point.log_lower_distance is None:
            remainder = remainder + _compute_boundary_term(concentration, x == 0)
        constant = (stirling_remainder(total) - jnp.log(total))[..., 0] - (
            stirling_remainder(concentration) - jnp.log(concentration)
        ).sum(-1)
        return constant + remainder.sum(-1)

    def _draw_samples(self, key: jax.Array, shape: Shape) -> jax.Array:
        return _clip_to_open_unit_interval(jax.random.dirichlet(key, self.concentration, shape))

    def _find_value_violations(self, x: jax.Array, strict: bool) -> Violations:
        on_boundary = {"value must have no element of exactly 0": (x == 0).any(-1)} if strict else {}
        return super()._find_value_violations(x, strict) | on_boundary

    def _get_feasible_value(self) -> Numeric:
        return as_operand(np.full(self.event_shape, 1 / self.event_shape[0]))


CONVERTERS[dist.BetaProportion] = Beta._from_numpyro
