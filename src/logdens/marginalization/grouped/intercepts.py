"""Binary rows whose logits are an offset plus their group's intercept, without an `exp` or a `log` per row.

With the odds `exp(offset)` precomputed, a row's normalizer is `1 + odds * exp(intercept)`. The rows of a group are
arranged in blocks, and a block's normalizers are multiplied before one log is taken.
"""

import functools
import math
import operator

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero

# With fewer rows, or fewer per group, blocks save less time than their compilation or their padding costs.
_MIN_ROW_COUNT, _MIN_ROWS_PER_GROUP = 2000, 4
_MIN_BLOCK_SIZE, _MAX_BLOCK_SIZE = 6, 12


def is_profitable(row_count: int, group_count: int) -> bool:
    """Return whether `sum_binary_rows` is faster than the general computation."""
    return row_count >= max(_MIN_ROW_COUNT, _MIN_ROWS_PER_GROUP * group_count)


def sum_binary_rows(
    offsets: jax.Array, intercepts: jax.Array, group_indices: jax.Array, outcomes: jax.Array, mask: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Return each group's log-likelihood of the rows where `mask` is true, and whether no block can overflow."""
    group_count = len(intercepts)
    block_size = min(max(math.ceil(1.2 * len(group_indices) / group_count), _MIN_BLOCK_SIZE), _MAX_BLOCK_SIZE)
    max_logit = 0.9 * math.log(jnp.finfo(offsets.dtype).max) / block_size
    row_indices, block_groups = _assign_blocks(group_indices, group_count, block_size)
    offsets = jnp.where(mask, offsets, 0.0)
    odds = mask.astype(offsets.dtype) * jnp.exp(jnp.where(offsets < max_logit, offsets, max_logit))
    block_odds = jnp.append(odds, 0.0).at[row_indices].get(mode="promise_in_bounds")
    successes = jnp.where(mask, outcomes, 0).astype(offsets.dtype)
    offset_sums = jax.ops.segment_sum(jnp.where(successes > 0, offsets, 0.0), group_indices, group_count)
    success_counts = jax.ops.segment_sum(successes, group_indices, group_count)
    block_factors = jnp.exp(intercepts).at[block_groups].get(mode="promise_in_bounds")
    log_products = _compute_log_product(block_odds, block_factors[None], 0)
    log_normalizers = jax.ops.segment_sum(log_products, block_groups, group_count, mode="promise_in_bounds")
    is_valid = jnp.all(jnp.maximum(intercepts, 0.0) < max_logit - jnp.max(offsets, initial=0.0))
    return offset_sums + success_counts * intercepts - log_normalizers, is_valid


def _assign_blocks(group_indices: jax.Array, group_count: int, block_size: int) -> tuple[jax.Array, jax.Array]:
    """Return the row indices, shaped `(block_size, block_count)` and padded with the row count, and each block's group.

    The block count suffices for any group sizes, so that new data need no compilation.
    """
    row_count = len(group_indices)
    sizes = jnp.bincount(group_indices, length=group_count).astype(jnp.int32)
    row_stops, block_stops = jnp.cumsum(sizes), jnp.cumsum((sizes + block_size - 1) // block_size)
    block_indices = jnp.arange((row_count + group_count * (block_size - 1)) // block_size, dtype=jnp.int32)
    block_groups = jnp.minimum(jnp.searchsorted(block_stops, block_indices, side="right"), group_count - 1)
    starts = (row_stops - sizes)[block_groups] + block_size * (block_indices - jnp.append(0, block_stops)[block_groups])
    positions = starts[None] + jnp.arange(block_size, dtype=jnp.int32)[:, None]
    sorted_rows = jnp.argsort(group_indices)[jnp.minimum(positions, row_count - 1)]
    return jnp.where(positions < row_stops[block_groups][None], sorted_rows, row_count).astype(jnp.int32), block_groups


@functools.partial(jax.custom_jvp, nondiff_argnums=(2,))
def _compute_log_product(odds: jax.Array, factor: jax.Array, order: int) -> jax.Array:
    """Return the log of each block's product of `1 + odds * factor`, or its derivative of this `order` in `factor`.

    `factor` is shaped `(1, block_count)`.
    """
    if order == 0:
        return jnp.log(functools.reduce(operator.mul, (1 + row * factor[0] for row in odds)))
    powers = (odds * (1 / (1 + odds * factor))) ** order
    return (-1) ** (order - 1) * math.factorial(order - 1) * functools.reduce(operator.add, powers)


@functools.partial(_compute_log_product.defjvp, symbolic_zeros=True)
def _compute_log_product_jvp(
    order: int, primals: tuple[jax.Array, jax.Array], tangents: tuple[jax.Array, jax.Array]
) -> tuple[jax.Array, jax.Array]:
    # Automatic differentiation of the product would store every partial product.
    odds, factor = primals
    inverse = 1 / (1 + odds * factor)
    tangent = jnp.zeros_like(factor[0])
    if not isinstance(tangents[0], SymbolicZero):
        by_odds = math.factorial(order) * (-odds * inverse) ** (order - 1) * inverse**2 if order else factor * inverse
        tangent += (tangents[0] * by_odds).sum(0)
    if not isinstance(tangents[1], SymbolicZero):
        tangent += tangents[1][0] * _compute_log_product(odds, factor, order + 1)
    return _compute_log_product(odds, factor, order), tangent
