"""Cholesky factors and triangular solves, unrolled for small matrices.

A LAPACK call stops XLA from compiling a CPU loop to one kernel, which costs more than a small matrix's arithmetic.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.linalg import solve_triangular

from logdens.distributions.arguments import as_operand

# The unrolled forms compile in a time that grows as the cube of the size.
_MAX_UNROLLED_SIZE = 5


def compute_cholesky(matrix: jax.Array) -> jax.Array:
    """The lower factor of `(..., n, n)` matrices; it holds NaN for one that is not positive definite."""
    size = matrix.shape[-1]
    if size > _MAX_UNROLLED_SIZE:
        return jnp.linalg.cholesky(matrix)
    remainder, columns = (matrix + jnp.swapaxes(matrix, -1, -2)) / 2, []
    for index in range(size):
        column = jnp.where(np.arange(size) >= index, remainder[..., index], 0.0) / jnp.sqrt(
            remainder[..., index, index, None]
        )
        remainder = remainder - column[..., :, None] * column[..., None, :]
        columns.append(column)
    return jnp.stack(columns, -1)


def compute_squared_mahalanobis(factor: jax.Array, x: jax.Array) -> jax.Array:
    """|inverse(factor) x|^2 for lower factors `(..., n, n)` and vectors `(..., n)`."""
    size = x.shape[-1]
    if size <= _MAX_UNROLLED_SIZE:
        solved: list[jax.Array] = []
        for row in range(size):
            partial_sum = sum(factor[..., row, column] * solved[column] for column in range(row))
            solved.append((x[..., row] - partial_sum) / factor[..., row, row])
        return as_operand(sum(jnp.square(part) for part in solved))
    # Rows that share a factor go through one solve.
    batch_shape = np.broadcast_shapes(factor.shape[:-2], x.shape[:-1])
    factor_batch = factor.shape[:-2]
    shared_batch = batch_shape[: len(batch_shape) - len(factor_batch)]
    x = jnp.broadcast_to(x, (*batch_shape, size)).reshape(
        int(np.prod(shared_batch)), *batch_shape[len(shared_batch) :], size
    )
    factor = jnp.broadcast_to(factor, (*batch_shape[len(shared_batch) :], size, size))
    whitened = solve_triangular(factor, jnp.moveaxis(x, 0, -1), lower=True)
    return jnp.moveaxis(jnp.square(whitened).sum(-2), -1, 0).reshape(batch_shape)


def multiply_vector(matrix: jax.Array, x: jax.Array) -> jax.Array:
    """Matrices `(..., n, n)` times vectors `(..., n)`. In float32, an accelerator would round the inputs by default."""
    return jnp.einsum("...ij,...j->...i", matrix, x, precision=None if x.dtype == np.float64 else "highest")


def get_diagonal(matrix: jax.Array) -> jax.Array:
    """The diagonals of `(..., n, n)` matrices, without the gather whose gradient would be a scatter."""
    return jnp.where(np.eye(matrix.shape[-1], dtype=bool), matrix, 0.0).sum(-1)
