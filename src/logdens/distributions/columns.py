"""Unrolled reductions over a short last axis, for which XLA would make a separate, slow pass."""

import functools
import operator

import jax
import jax.numpy as jnp
import numpy as np

from logdens.distributions.arguments import as_operand

# Longer axes use an ordinary reduction, since compilation time grows with the unrolled length.
MAX_UNROLLED_COLUMNS = 8


def split_columns(array: jax.Array) -> list[jax.Array]:
    """Return the slices of `array` along the last axis."""
    return [array[..., column] for column in range(array.shape[-1])]


def sum_columns(array: jax.Array) -> jax.Array:
    """Sum `array` along the last axis."""
    return (
        functools.reduce(operator.add, split_columns(array))
        if 0 < array.shape[-1] <= MAX_UNROLLED_COLUMNS
        else array.sum(-1)
    )


def all_columns(flags: jax.Array) -> jax.Array:
    """Whether all `flags` along the last axis are true."""
    return (
        functools.reduce(operator.and_, split_columns(flags))
        if 0 < flags.shape[-1] <= MAX_UNROLLED_COLUMNS
        else flags.all(-1)
    )


def select_column(table: jax.Array, index: jax.Array) -> jax.Array:
    """`table[..., index]` row by row, for a floating-point index. Comparisons avoid a gather's gradient, a scatter."""
    size = table.shape[-1]
    if size <= MAX_UNROLLED_COLUMNS:
        return as_operand(
            sum(
                jnp.where(index == column_index, column, 0.0)
                for column_index, column in enumerate(split_columns(table))
            )
        )
    if table.ndim == 1:
        return jnp.asarray(table)[jnp.clip(index, 0, size - 1).astype(int)]
    return jnp.where(index[..., None] == np.arange(size), table, 0.0).sum(-1)
