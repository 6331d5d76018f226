"""Distributions over categories that are indexed from 0."""

from typing import ClassVar, cast

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import lax
from numpyro.distributions import constraints

from logdens.distributions.arguments import ArrayInput, Numeric, Shape, as_operand, require_one_option
from logdens.distributions.base import Family
from logdens.distributions.bijection import ConstrainedPoint
from logdens.distributions.columns import MAX_UNROLLED_COLUMNS, select_column, split_columns, sum_columns
from logdens.distributions.conditions import Violations, find_constraint_violations, is_integer, reduce_over_event
from logdens.distributions.derivatives import attach_derivatives
from logdens.distributions.scope import compiled_property
from logdens.distributions.special import (
    get_finite_shift,
    log_or_zero,
    poisson_deviance,
    ratio_deviance,
    safe_divide,
    safe_log,
    stirling_remainder,
)
from logdens.distributions.trials import LogitsFamily


class _CategoryProbs(Family):
    def _compute_category_log_probs(self) -> jax.Array:
        return safe_log(self.probs)

    @compiled_property
    def logits(self) -> jax.Array:
        return self._compute_category_log_probs()


class _CategoryLogits(LogitsFamily):
    def _compute_category_log_probs(self) -> jax.Array:
        # With the derivative of the shift kept, that of a dominant category is minus the others', and does not cancel.
        centered = self.logits - self.logits.max(-1, keepdims=True)
        return centered - jnp.log(jnp.exp(centered).sum(-1, keepdims=True))


class CategoricalFamily(Family):
    """A distribution on the integers from 0 to `size - 1`."""

    @property
    def size(self) -> int:
        return next(iter(self.get_args().values())).shape[-1]

    @constraints.dependent_property(is_discrete=True, event_dim=0)
    def support(self) -> constraints.Constraint:
        return constraints.integer_interval(0, self.size - 1)

    def _draw_samples(self, key: jax.Array, shape: Shape) -> jax.Array:
        return jax.random.categorical(key, self._compute_category_log_probs(), shape=shape).astype(int)

    def _find_value_violations(self, x: jax.Array, strict: bool) -> Violations:
        is_valid = is_integer(x) & (x >= 0) & (x < self.size)
        return {f"value must be a category index from 0 to {self.size - 1}": ~is_valid}


class CategoricalProbs(CategoricalFamily, _CategoryProbs, dist.CategoricalProbs, numpyro_class=dist.CategoricalProbs):
    def __init__(self, probs: ArrayInput, *, validate_args: bool | None = None) -> None:
        self._set_arguments(probs=probs)

    def _compute_log_density(self, point: ConstrainedPoint) -> jax.Array:
        if self.probs.size < point.value.size:
            return select_column(self._compute_category_log_probs(), point.value)
        return safe_log(select_column(self.probs, point.value))


class CategoricalLogits(
    CategoricalFamily, _CategoryLogits, dist.CategoricalLogits, numpyro_class=dist.CategoricalLogits
):
    def __init__(self, logits: ArrayInput, *, validate_args: bool | None = None) -> None:
        self._set_arguments(logits=logits)

    def _compute_log_density(self, point: ConstrainedPoint) -> jax.Array:
        centered = self.logits - get_finite_shift(self.logits.max(-1, keepdims=True))
        return select_column(centered, point.value) - jnp.log(jnp.exp(centered).sum(-1))


def Categorical(
    probs: ArrayInput | None = None, logits: ArrayInput | None = None, *, validate_args: bool | None = None
) -> Family:
    """The distribution of one category index, from 0 to K - 1.

    Args:
        probs: Probabilities that sum to 1, shaped `(*batch_shape, K)`.
        logits: Unnormalized log-probabilities of the same shape, in place of `probs`.
        validate_args: Ignored, since arguments are always checked.

    Returns:
        A distribution with event shape `()`.

    Raises:
        ModelError: Both or neither of `probs` and `logits` are given, or the one given is a scalar.
    """
    require_one_option("Categorical", probs=probs, logits=logits)
    return CategoricalProbs(probs) if probs is not None else CategoricalLogits(cast(ArrayInput, logits))


class OrderedLogistic(CategoricalFamily, dist.OrderedLogistic, numpyro_class=dist.OrderedLogistic):
    """The distribution of the number of `cutpoints` below `predictor` plus standard logistic noise.

    The support is the integers from 0 to K - 1, and the event shape is `()`.

    Args:
        predictor: A real number that broadcasts with `batch_shape`.
        cutpoints: Increasing real numbers, shaped `(*batch_shape, K - 1)`.
        validate_args: Ignored, since arguments are always checked.

    Raises:
        ModelError: `cutpoints` is a scalar, or the shapes do not broadcast.
    """

    arg_constraints: ClassVar[dict[str, constraints.Constraint]] = {
        "predictor": constraints.real,
        "cutpoints": constraints.ordered_vector,
    }

    def __init__(self, predictor: ArrayInput, cutpoints: ArrayInput, *, validate_args: bool | None = None) -> None:
        self._set_arguments(predictor=predictor, cutpoints=cutpoints)

    @property
    def size(self) -> int:
        return self.cutpoints.shape[-1] + 1

    @compiled_property
    def logits(self) -> jax.Array:
        return self._compute_category_log_probs()

    @compiled_property
    def probs(self) -> jax.Array:
        return jnp.exp(self._compute_category_log_probs())

    def _compute_category_log_probs(self) -> jax.Array:
        categories = np.arange(float(self.size)).reshape((-1,) + (1,) * len(self.batch_shape))
        return jnp.moveaxis(self._compute_log_density(ConstrainedPoint(as_operand(categories))), 0, -1)

    def _compute_log_density(self, point: ConstrainedPoint) -> jax.Array:
        # sigmoid(b) - sigmoid(a) cancels, but equals sigmoid(b) sigmoid(-a) (1 - exp(a - b)).
        category, cutpoints = point.value, self.cutpoints
        has_high, has_low = category < self.size - 1, category > 0
        above = jnp.where(has_high, select_column(cutpoints, category) - self.predictor, jnp.inf)
        below = jnp.where(has_low, self.predictor - select_column(cutpoints, category - 1), jnp.inf)
        widths = -jnp.expm1(cutpoints[..., :-1] - cutpoints[..., 1:])
        width = jnp.where(has_high & has_low, select_column(widths, category - 1), 1.0)
        odds = [jnp.exp(jnp.where(z > 0, -z, z)) for z in (above, below)]
        value = jnp.minimum(above, 0) + jnp.minimum(below, 0) + jnp.log(width / ((1 + odds[0]) * (1 + odds[1])))
        width_derivative = safe_divide(1 - width, width)
        # These are `sigmoid_pair`, from `odds`: recomputing them takes 50% longer.
        upper_derivative, lower_derivative = (
            jnp.where(z > 0, small, 1.0) / (1 + small) for z, small in zip((above, below), odds, strict=True)
        )
        if self.size - 1 > MAX_UNROLLED_COLUMNS:
            derivatives = [
                (select_column(cutpoints, category), upper_derivative + width_derivative),
                (select_column(cutpoints, category - 1), -lower_derivative - width_derivative),
            ]
        else:
            derivatives = [
                (
                    cutpoint,
                    jnp.where(
                        category == index,
                        upper_derivative + width_derivative,
                        jnp.where(category == index + 1, -lower_derivative - width_derivative, 0.0),
                    ),
                )
                for index, cutpoint in enumerate(split_columns(cutpoints))
            ]
        return attach_derivatives(value, (self.predictor, lower_derivative - upper_derivative), *derivatives)

    def _find_argument_violations(self, strict: bool) -> Violations:
        if strict:
            return super()._find_argument_violations(strict)
        # Equal cutpoints, which rounding can produce, only give one category a probability of 0.
        return {"cutpoints must be increasing": (self.cutpoints[..., 1:] < self.cutpoints[..., :-1]).any(-1)}


class _Multinomial(Family):
    def _compute_log_density(self, point: ConstrainedPoint) -> jax.Array:
        counts = point.value
        return (stirling_remainder(self.total_count) - stirling_remainder(counts).sum(-1)) - self._compute_deviance(
            counts
        )

    def _compute_deviance(self, counts: jax.Array) -> jax.Array:
        """The sum of the Poisson deviances of `counts`. The residuals sum to 0, and are not differentiated."""
        raise NotImplementedError

    def _draw_samples(self, key: jax.Array, shape: Shape) -> jax.Array:
        size, probs = jnp.broadcast_to(self.total_count, shape), jnp.broadcast_to(self.probs, shape + self.event_shape)
        return jax.random.multinomial(key, size, probs).astype(int)

    def _find_value_violations(self, x: jax.Array, strict: bool) -> Violations:
        counts = reduce_over_event(find_constraint_violations("value", constraints.nonnegative_integer, x), 1)
        return counts | {"value must sum to total_count": x.sum(-1) != self.total_count}

    def _get_feasible_value(self) -> Numeric:
        return self.total_count[..., None] * np.eye(1, self.event_shape[0])[0]


class MultinomialProbs(_Multinomial, _CategoryProbs, dist.MultinomialProbs, numpyro_class=dist.MultinomialProbs):
    def __init__(self, probs: ArrayInput, total_count: ArrayInput = 1, *, validate_args: bool | None = None) -> None:
        self._set_arguments(probs=probs, total_count=total_count)
        self._event_shape = self.probs.shape[-1:]

    def _compute_deviance(self, counts: jax.Array) -> jax.Array:
        deviance = ratio_deviance(counts, self.total_count[..., None] * self.probs)
        gradient_term = attach_derivatives(
            jnp.zeros(deviance.shape, deviance.dtype), (self.probs, -safe_divide(counts, self.probs))
        )
        return sum_columns(deviance) + gradient_term.sum(-1)


class MultinomialLogits(_Multinomial, _CategoryLogits, dist.MultinomialLogits, numpyro_class=dist.MultinomialLogits):
    def __init__(self, logits: ArrayInput, total_count: ArrayInput = 1, *, validate_args: bool | None = None) -> None:
        self._set_arguments(logits=logits, total_count=total_count)
        self._event_shape = self.logits.shape[-1:]

    def _compute_deviance(self, counts: jax.Array) -> jax.Array:
        size = self.total_count[..., None]
        residual = lax.stop_gradient(size * self.probs - counts)
        return poisson_deviance(
            counts, residual, self._compute_category_log_probs() + (log_or_zero(size) - log_or_zero(counts))
        ).sum(-1)


def Multinomial(
    total_count: ArrayInput = 1,
    probs: ArrayInput | None = None,
    logits: ArrayInput | None = None,
    *,
    total_count_max: int | None = None,
    validate_args: bool | None = None,
) -> Family:
    """The distribution of the counts in K categories after `total_count` independent trials.

    Args:
        total_count: The number of trials, a non-negative integer that broadcasts with `batch_shape`.
        probs: Probabilities that sum to 1, shaped `(*batch_shape, K)`.
        logits: Unnormalized log-probabilities of the same shape, in place of `probs`.
        total_count_max: Ignored; accepted for compatibility with NumPyro.
        validate_args: Ignored, since arguments are always checked.

    Returns:
        A distribution with event shape `(K,)`.

    Raises:
        ModelError: Both or neither of `probs` and `logits` are given, or the shapes do not broadcast.
    """
    require_one_option("Multinomial", probs=probs, logits=logits)
    return (
        MultinomialProbs(probs, total_count)
        if probs is not None
        else MultinomialLogits(cast(ArrayInput, logits), total_count)
    )
