"""Counts of successes and failures in independent trials."""

import math
from typing import cast

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from numpyro.distributions import constraints

from logdens.distributions.arguments import Array, ArrayInput, Shape, as_operand, require_one_option
from logdens.distributions.base import Family
from logdens.distributions.bijection import ConstrainedPoint
from logdens.distributions.bounded import Beta
from logdens.distributions.conditions import Violations, find_constraint_violations
from logdens.distributions.derivatives import attach_derivatives
from logdens.distributions.incomplete import beta_log_tails
from logdens.distributions.scope import compiled_property
from logdens.distributions.special import (
    binomial_deviance,
    binomial_stirling_remainder,
    fast_expm1,
    get_finfo,
    log1mexp,
    log_sigmoid_pair,
    ratio_deviance,
    safe_divide,
    safe_log,
    safe_log1m,
    sigmoid_pair,
    stirling_remainder,
)
from logdens.distributions.univariate import Univariate


class _SuccessProbs(Family):
    """A family parameterized by the probability of a success."""

    def _compute_prob_pair(self) -> tuple[jax.Array, jax.Array]:
        return self.probs, 1 - self.probs

    def _compute_log_prob_pair(self) -> tuple[jax.Array, jax.Array]:
        return safe_log(self.probs), safe_log1m(self.probs)

    @compiled_property
    def logits(self) -> jax.Array:
        return jnp.subtract(*self._compute_log_prob_pair())


class LogitsFamily(Family):
    """A family parameterized by logits. An infinite logit is valid, and gives a probability of 0 or 1."""

    def _compute_prob_pair(self) -> tuple[jax.Array, jax.Array]:
        return sigmoid_pair(self.logits)

    def _compute_log_prob_pair(self) -> tuple[jax.Array, jax.Array]:
        return log_sigmoid_pair(self.logits)

    def _find_argument_violations(self, strict: bool) -> Violations:
        violations = super()._find_argument_violations(strict)
        if violations.pop("logits must be finite", None) is not None:
            axes = tuple(range(-self.arg_constraints["logits"].event_dim, 0))
            violations["logits must not be NaN"] = (self.logits != self.logits).any(axes)
        return violations


class _Bernoulli(Family):
    def _draw_samples(self, key: jax.Array, shape: Shape) -> jax.Array:
        return jax.random.bernoulli(key, self.probs, shape).astype(int)


class BernoulliProbs(_Bernoulli, _SuccessProbs, dist.BernoulliProbs, numpyro_class=dist.BernoulliProbs):
    def __init__(self, probs: ArrayInput, *, validate_args: bool | None = None) -> None:
        self._set_arguments(probs=probs)

    def _compute_log_density(self, point: ConstrainedPoint) -> jax.Array:
        if self.probs.size < point.value.size:
            return jnp.where(point.value > 0, *self._compute_log_prob_pair())
        # With a probability for each row, choosing first halves the logs.
        return safe_log(jnp.where(point.value > 0, *self._compute_prob_pair()))


class BernoulliLogits(_Bernoulli, LogitsFamily, dist.BernoulliLogits, numpyro_class=dist.BernoulliLogits):
    def __init__(self, logits: ArrayInput, *, validate_args: bool | None = None) -> None:
        self._set_arguments(logits=logits)

    def _compute_log_density(self, point: ConstrainedPoint) -> jax.Array:
        if self.logits.size < point.value.size:
            return jnp.where(point.value > 0, *self._compute_log_prob_pair())
        return log_sigmoid_pair((2 * point.value - 1) * self.logits)[0]


def Bernoulli(
    probs: ArrayInput | None = None, logits: ArrayInput | None = None, *, validate_args: bool | None = None
) -> Family:
    """The distribution of one trial: 1 for a success and 0 for a failure.

    The support is {0, 1}. The event shape is `()`, and the batch shape is the broadcast shape of the arguments.

    Args:
        probs: The probability of a success, from 0 to 1.
        logits: The log-odds of a success, in place of `probs`.
        validate_args: Ignored, since arguments are always checked.

    Raises:
        ModelError: Both or neither of `probs` and `logits` are given.
    """
    require_one_option("Bernoulli", probs=probs, logits=logits)
    return BernoulliProbs(probs) if probs is not None else BernoulliLogits(cast(ArrayInput, logits))


class _BoundedCount(Family):
    """A count from 0 to `total_count`."""

    def _find_value_violations(self, x: jax.Array, strict: bool) -> Violations:
        above_total = {"value must be at most total_count": x > self.total_count}
        return find_constraint_violations("value", constraints.nonnegative_integer, x) | above_total

    def enumerate_support(self, expand: bool = True) -> Array:
        """Every count, along a new first axis. `total_count` must be concrete and the same in every row."""
        (total,) = np.unique(self.total_count)
        values = np.arange(int(total) + 1).reshape((-1,) + (1,) * len(self.batch_shape))
        return np.broadcast_to(values, values.shape[:1] + self.batch_shape) if expand else values


class _Binomial(_BoundedCount, Univariate):
    def _compute_interior_log_tails(self, x: jax.Array) -> tuple[jax.Array, jax.Array]:
        return beta_log_tails(
            x + 1, jnp.maximum(self.total_count - x, 1.0), self._compute_prob_pair(), self._compute_log_prob_pair()
        )[::-1]

    def _draw_samples(self, key: jax.Array, shape: Shape) -> jax.Array:
        p, q = self._compute_prob_pair()
        minority_count = jax.random.binomial(key, self.total_count, jnp.minimum(p, q), shape)
        return jnp.where(p < q, minority_count, self.total_count - minority_count).astype(int)


class BinomialProbs(_Binomial, _SuccessProbs, dist.BinomialProbs, numpyro_class=dist.BinomialProbs):
    def __init__(self, probs: ArrayInput, total_count: ArrayInput = 1, *, validate_args: bool | None = None) -> None:
        self._set_arguments(probs=probs, total_count=total_count)

    def _compute_log_density(self, point: ConstrainedPoint) -> jax.Array:
        counts, probs, total = (
            (point.value, self.total_count - point.value),
            self._compute_prob_pair(),
            self.total_count,
        )
        deviance = sum(ratio_deviance(count, total * prob) for count, prob in zip(counts, probs, strict=True))
        derivative = safe_divide(counts[1], probs[1]) - safe_divide(counts[0], probs[0])
        return binomial_stirling_remainder(*counts) - attach_derivatives(as_operand(deviance), (self.probs, derivative))


class BinomialLogits(_Binomial, LogitsFamily, dist.BinomialLogits, numpyro_class=dist.BinomialLogits):
    def __init__(self, logits: ArrayInput, total_count: ArrayInput = 1, *, validate_args: bool | None = None) -> None:
        self._set_arguments(logits=logits, total_count=total_count)

    def _compute_log_density(self, point: ConstrainedPoint) -> jax.Array:
        # The log-probability near the empirical frequency, which depends only on data, plus the change from there.
        total, is_flipped = self.total_count, 2 * point.value > self.total_count
        minority_count = jnp.where(is_flipped, total - point.value, point.value)
        prob = (minority_count + 0.5) / (total + 1)
        reference_log_prob = BinomialProbs(prob, total)._compute_log_density(ConstrainedPoint(minority_count))
        sign, log_odds = jnp.where(is_flipped, -1.0, 1.0), jnp.log(prob / (1 - prob))
        shift = sign * self.logits - log_odds
        # Above this the other outcome's probability is below rounding error, and the square of the odds would overflow.
        cap = -2.3 * math.log(get_finfo(shift).eps)
        clipped_shift = jnp.where(shift > cap, cap, shift)
        # The coefficient of the term that is linear in `shift`. If it is 0, the logit may be infinite.
        linear_coefficient = jnp.where(shift > clipped_shift, minority_count - total, minority_count)
        nonlinear_part = (
            reference_log_prob
            + (minority_count - linear_coefficient) * jnp.maximum(clipped_shift, 0)
            - total * jnp.log1p(prob * fast_expm1(clipped_shift))
        )
        value = jnp.where(linear_coefficient == 0, nonlinear_part, nonlinear_part + linear_coefficient * shift)
        tilted_prob = prob * jnp.exp(clipped_shift)
        derivative = (sign * (minority_count * (1 - prob) - (total - minority_count) * tilted_prob)) / (
            1 - prob + tilted_prob
        )
        return attach_derivatives(value, (self.logits, derivative))


def Binomial(
    total_count: ArrayInput = 1,
    probs: ArrayInput | None = None,
    logits: ArrayInput | None = None,
    *,
    validate_args: bool | None = None,
) -> Family:
    """The distribution of the number of successes in `total_count` independent trials.

    The support is the integers from 0 to `total_count`. The event shape is `()`, and the batch shape is the
    broadcast shape of the arguments.

    Args:
        total_count: The number of trials, a non-negative integer.
        probs: The probability of a success, from 0 to 1.
        logits: The log-odds of a success, in place of `probs`.
        validate_args: Ignored, since arguments are always checked.

    Raises:
        ModelError: Both or neither of `probs` and `logits` are given, or the shapes do not broadcast.
    """
    require_one_option("Binomial", probs=probs, logits=logits)
    return (
        BinomialProbs(probs, total_count)
        if probs is not None
        else BinomialLogits(cast(ArrayInput, logits), total_count)
    )


class BetaBinomial(_BoundedCount, dist.BetaBinomial, numpyro_class=dist.BetaBinomial):
    """The binomial distribution whose probability of success follows Beta(concentration1, concentration0).

    The support is the integers from 0 to `total_count`. The event shape is `()`, and the batch shape is the
    broadcast shape of the arguments.

    Args:
        concentration1: The first shape parameter, positive.
        concentration0: The second shape parameter, positive.
        total_count: The number of trials, a non-negative integer.
        validate_args: Ignored, since arguments are always checked.

    Raises:
        ModelError: An argument is not numeric, or the shapes do not broadcast.
    """

    def __init__(
        self,
        concentration1: ArrayInput,
        concentration0: ArrayInput,
        total_count: ArrayInput = 1,
        *,
        validate_args: bool | None = None,
    ) -> None:
        self._set_arguments(concentration1=concentration1, concentration0=concentration0, total_count=total_count)

    @property
    def _beta(self) -> Beta:
        return Beta(self.concentration1, self.concentration0)

    def _compute_log_density(self, point: ConstrainedPoint) -> jax.Array:
        # Likelihood times prior over posterior, all at the posterior mean, where the posterior's deviance is 0.
        a, b, n = self.concentration1, self.concentration0, self.total_count
        successes, failures, total = point.value, n - point.value, a + b + n
        log_total = jnp.log(total)
        log_p, log_q = jnp.log(a + successes) - log_total, jnp.log(b + failures) - log_total
        residual = (a * failures - b * successes) / total
        log_prior_total, log_a, log_b = jnp.log(a + b), jnp.log(a), jnp.log(b)
        likelihood = binomial_stirling_remainder(successes, failures) - binomial_deviance(
            successes, failures, residual, log_p, log_q
        )
        prior = (binomial_stirling_remainder(a, b) + log_a + log_b - log_prior_total) - binomial_deviance(
            a, b, -residual, log_p, log_q, exact_gradient=True
        )
        posterior = stirling_remainder(total) - stirling_remainder(a + successes) - stirling_remainder(b + failures)
        return likelihood + prior - (posterior + log_p + log_q + log_total)

    def _draw_samples(self, key: jax.Array, shape: Shape) -> jax.Array:
        probs_key, count_key = jax.random.split(key)
        probs = jax.random.beta(probs_key, self.concentration1, self.concentration0, shape)
        return BinomialProbs(probs, self.total_count)._draw_samples(count_key, shape)


class _Geometric(Univariate):
    def _compute_log_density(self, point: ConstrainedPoint) -> jax.Array:
        log_p, log_q = self._compute_log_prob_pair()
        return log_p + point.value * jnp.where(point.value > 0, log_q, 0.0)

    def _compute_interior_log_tails(self, x: jax.Array) -> tuple[jax.Array, jax.Array]:
        log_sf = (x + 1) * self._compute_log_prob_pair()[1]
        return log1mexp(log_sf), log_sf

    def _draw_samples(self, key: jax.Array, shape: Shape) -> jax.Array:
        return jnp.floor(jax.random.exponential(key, shape) / -self._compute_log_prob_pair()[1]).astype(int)


class GeometricProbs(_Geometric, _SuccessProbs, dist.GeometricProbs, numpyro_class=dist.GeometricProbs):
    def __init__(self, probs: ArrayInput, *, validate_args: bool | None = None) -> None:
        self._set_arguments(probs=probs)

    def _find_argument_violations(self, strict: bool) -> Violations:
        return {"probs must be above 0 and at most 1": ~((self.probs > 0) & (self.probs <= 1))}


class GeometricLogits(_Geometric, LogitsFamily, dist.GeometricLogits, numpyro_class=dist.GeometricLogits):
    def __init__(self, logits: ArrayInput, *, validate_args: bool | None = None) -> None:
        self._set_arguments(logits=logits)


def Geometric(
    probs: ArrayInput | None = None, logits: ArrayInput | None = None, *, validate_args: bool | None = None
) -> Family:
    """The distribution of the number of failures before the first success.

    The support is the integers from 0. The event shape is `()`, and the batch shape is the broadcast shape of
    the arguments.

    Args:
        probs: The probability of a success, above 0 and at most 1.
        logits: The log-odds of a success, in place of `probs`.
        validate_args: Ignored, since arguments are always checked.

    Raises:
        ModelError: Both or neither of `probs` and `logits` are given.
    """
    require_one_option("Geometric", probs=probs, logits=logits)
    return GeometricProbs(probs) if probs is not None else GeometricLogits(cast(ArrayInput, logits))
