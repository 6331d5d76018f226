"""Row kernels: the value and the derivatives of a block of rows, from one `exp` per row.

What depends only on a row's data is in its columns, or is added by the caller. `where` replaces `abs` and `minimum`, so
that second derivatives are correct at a predictor of exactly 0.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp

from logdens.compiler.blocked_reduction import BlockResult, RowBlock
from logdens.core.aliases import PyTree
from logdens.distributions.special import log1p_square, poisson_deviance


def _sum_log_sigmoids(block: RowBlock, margin: jax.Array, factor: jax.Array | float) -> tuple[jax.Array, jax.Array]:
    """Return the weighted sum of `log(sigmoid(margin))`, and its derivatives multiplied by `factor`."""
    is_negative, weighted = margin < 0, block.weights * margin
    odds = jnp.exp(jnp.where(is_negative, margin, -margin))
    value = block.sum_lanes(jnp.where(weighted < 0, weighted, 0.0)) - block.sum_log1p(odds)
    return value, jnp.where(is_negative, 1.0, odds) * (factor * block.weights) / (1 + odds)


def reduce_bernoulli(block: RowBlock, predictor: jax.Array, shared: tuple[()]) -> BlockResult:
    """The column `sign` is 1 for a success and -1 for a failure."""
    return *_sum_log_sigmoids(block, block.columns["sign"] * predictor, block.columns["sign"]), ()


def reduce_ordinal(block: RowBlock, predictor: jax.Array, cutpoints: Sequence[jax.Array]) -> BlockResult:
    """Sum the log-probabilities of lying below the upper and above the lower cutpoint of the category `count`."""
    category = block.columns["count"]
    values, derivatives = [], []
    for is_lower, sign in enumerate((1.0, -1.0)):
        bound = sum(jnp.where(category == index + is_lower, point, 0.0) for index, point in enumerate(cutpoints))
        has_bound = category > 0 if is_lower else category < len(cutpoints)
        margin = block.materialize_values(sign * (bound - predictor))
        value, derivative = _sum_log_sigmoids(replace(block, weights=has_bound * block.weights), margin, sign)
        values.append(value)
        derivatives.append(derivative)
    by_cutpoint = [
        block.sum_lanes((category == index) * derivatives[0] + (category == index + 1) * derivatives[1])
        for index in range(len(cutpoints))
    ]
    return values[0] + values[1], -(derivatives[0] + derivatives[1]), by_cutpoint


def reduce_binomial(block: RowBlock, predictor: jax.Array, shared: tuple[()]) -> BlockResult:
    """Sum the negated deviance of `first` successes and `second` failures. `*_shift` is log(trials / count)."""
    first, second = block.columns["first"], block.columns["second"]
    is_positive = predictor > 0
    odds = jnp.exp(jnp.where(is_positive, -predictor, predictor))
    log_normalizer = jnp.log(1 + odds)
    excess = jnp.where(is_positive, second - first * odds, second * odds - first) / (1 + odds)
    first_log_ratio = jnp.where(is_positive, 0.0, predictor) - log_normalizer + block.columns["first_shift"]
    second_log_ratio = jnp.where(is_positive, -predictor, 0.0) - log_normalizer + block.columns["second_shift"]
    deviances = poisson_deviance(first, excess, first_log_ratio) + poisson_deviance(second, -excess, second_log_ratio)
    return -block.sum_weighted(deviances), -excess * block.weights, ()


def reduce_poisson(block: RowBlock, predictor: jax.Array, shared: tuple[()]) -> BlockResult:
    """Sum the negated deviance of `count` from `exposure * exp(predictor)`. `shift` is log(exposure / count)."""
    count = block.columns["count"]
    excess = block.columns.get("exposure", 1.0) * jnp.exp(predictor) - count
    deviances = poisson_deviance(count, excess, predictor + block.columns["shift"])
    return -block.sum_weighted(deviances), -excess * block.weights, ()


def reduce_negative_binomial(block: RowBlock, predictor: jax.Array, concentration: jax.Array) -> BlockResult:
    """Sum the log-probability minus its value at a mean equal to `count`. The columns are those of `reduce_poisson`."""
    count, mean = block.columns["count"], block.columns.get("exposure", 1.0) * jnp.exp(predictor)
    inverse = 1 / (concentration + mean)
    excess = concentration * ((mean - count) * inverse)
    log_ratio = jnp.log((concentration + count) * inverse)
    concentration_deviances = poisson_deviance(concentration, -excess, log_ratio)
    deviances = concentration_deviances + poisson_deviance(
        count, excess, predictor + block.columns["shift"] + log_ratio
    )
    value = -block.sum_weighted(jnp.where(mean == jnp.inf, jnp.inf, deviances))
    return value, -excess * block.weights, -block.sum_weighted(concentration_deviances) / concentration


def reduce_student_t(block: RowBlock, predictor: jax.Array, inverse_scale: jax.Array) -> BlockResult:
    """Sum log(1 + z^2), where z is `(value - predictor) * inverse_scale`, multiplied by any column `precision`."""
    factor = inverse_scale * block.columns.get("precision", 1.0)
    z = (block.columns["value"] - predictor) * factor
    derivative = 2 * block.weights * z / (1 + z * z)
    return block.sum_weighted(log1p_square(z)), -derivative * factor, block.sum_lanes(derivative * z) / inverse_scale


def reduce_normal_mixture(block: RowBlock, predictor: jax.Array, shared: Sequence[jax.Array]) -> BlockResult:
    """Score the column `value`. `shared` holds two components' weighted log-density at the mean, mean and 1 / scale."""
    value, (log_peak, loc, inverse_scale) = block.columns["value"], shared
    first, second = (log_peak[i] - 0.5 * jnp.square((value - loc[i]) * inverse_scale[i]) for i in range(2))
    log_odds = block.materialize_values(first - second)
    is_first = log_odds > 0
    odds = jnp.exp(jnp.where(is_first, -log_odds, log_odds))
    major = block.weights / (1 + odds)
    responsibilities = jnp.stack([jnp.where(is_first, major, major * odds), jnp.where(is_first, major * odds, major)])
    moments = [block.sum_lanes(responsibilities * (value[None] - loc[:, None]) ** power) for power in range(3)]
    gradient = moments[0], moments[1] * jnp.square(inverse_scale)[:, None], -moments[2] * inverse_scale[:, None]
    return block.sum_weighted(jnp.where(is_first, first, second)) + block.sum_log1p(odds), 0.0, gradient


@dataclass(frozen=True)
class AutodiffKernel:
    """The row kernel of any `score_rows(columns, shared)` that has no predictor, for blocks with one lane."""

    score_rows: Callable[[Mapping[str, jax.Array], PyTree], jax.Array]

    def __call__(self, block: RowBlock, predictor: jax.Array, shared: PyTree) -> BlockResult:
        def sum_rows(shared: PyTree) -> jax.Array:
            return block.sum_weighted(self.score_rows(block.columns, shared))[0]

        value, gradient = jax.value_and_grad(sum_rows)(shared)
        return value[None], 0.0, jax.tree.map(lambda leaf: leaf[..., None], gradient)
