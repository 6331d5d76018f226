"""Factorizations of the blocks of a precision matrix, with the second moments that are the gradient of its deviance.

The columns of a panel end with its coupling to the border, of which the constant is the last element. Small blocks
avoid LAPACK, because a custom call takes XLA's CPU loops off their single-kernel path.
"""

from typing import cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy.linalg import cho_solve

# Above this order LAPACK is faster than a loop of rank-one updates.
_MAX_SWEPT_SIZE = 32
# More pivots than this compile faster as a loop.
_MAX_UNROLLED_PIVOTS = 2
# With a border of up to this size, a product is faster as a fused sum.
_MAX_FUSED_SIZE = 4


class BorderFactor:
    """A symmetric `matrix` whose last row and column belong to the constant."""

    def __init__(self, matrix: jax.Array) -> None:
        size = len(matrix) - 1
        if size <= _MAX_SWEPT_SIZE:
            swept, self.pivots, rows = _sweep_pivots(matrix, size)
            self._covariance, solution, residual = -swept[:-1, :-1], swept[-1, :-1], swept[-1, -1]
            self._root = jnp.triu(rows[:, :-1]) * lax.rsqrt(self.pivots)[:, None]
        else:
            self._root = jnp.linalg.cholesky(matrix[:-1, :-1]).T
            solved = cho_solve((self._root.T, True), jnp.column_stack([jnp.eye(size), matrix[-1, :-1]]))
            self.pivots, self._covariance, solution = jnp.diagonal(self._root) ** 2, solved[:, :-1], solved[:, -1]
            residual = matrix[-1, -1] - solution @ matrix[-1, :-1]
        self.residual, self._mean = residual, jnp.append(-solution, 1.0)

    def compute_moments(self) -> jax.Array:
        return jnp.pad(self._covariance, (0, 1)) + self._mean * self._mean[:, None]

    def transform_noise(self, noise: jax.Array) -> jax.Array:
        """Return a draw of the border, followed by 1."""
        return self._mean + jnp.pad(self._covariance @ (noise @ self._root), (0, 1))


class GroupFactor:
    """A `panel` of independent groups, shaped `(components, components + border, groups)`."""

    def __init__(self, panel: jax.Array) -> None:
        size = len(panel)
        swept, self.pivots, self._rows = _sweep_pivots(panel, size)
        self._covariance, self._solved = -swept[:, :size], swept[:, size:]
        self.diagonal = jnp.stack([panel[index, index] for index in range(size)])
        self._is_fused = panel.shape[1] - size <= _MAX_FUSED_SIZE
        if self._is_fused:
            self.schur_update = (panel[:, size:, None] * self._solved[:, None]).sum(axis=3).sum(axis=0)
        else:
            self.schur_update = jnp.einsum("kig,kjg->ij", panel[:, size:], self._solved)

    def compute_gradient(self, border_moments: jax.Array) -> jax.Array:
        """Return the derivative of the deviance with respect to the panel."""
        if self._is_fused:
            products = [row[:, None] * self._solved[:, index, None] for index, row in enumerate(border_moments)]
            cross = -sum(products[1:], products[0])
        else:
            cross = -jnp.einsum("ij,kjg->kig", border_moments, self._solved)
        return jnp.concatenate([self._covariance - (cross[:, None] * self._solved).sum(axis=2), 2 * cross], axis=1)

    def transform_noise(self, noise: jax.Array, border: jax.Array) -> jax.Array:
        """Return a draw given the `border`. It is flat like `noise`, with the components of a group adjacent."""
        size = len(self._rows)
        upper = jnp.where(np.tri(size, dtype=bool).T[..., None], self._rows[:, :size], 0.0)
        gradient = (upper * (noise.reshape(-1, size).T * lax.rsqrt(self.pivots))[:, None]).sum(axis=0)
        return ((self._covariance * gradient).sum(axis=1) - (self._solved * border[:, None]).sum(axis=1)).T.ravel()


class SeriesFactor:
    """The upper triangle of a banded `panel`, shaped `(groups * components, front_size + border)`.

    `columns`, shaped `(groups, components)`, holds the column of each element among the first `front_size`. It passes
    to a later element once that element is eliminated, so no step shifts an array.
    """

    def __init__(self, panel: jax.Array, columns: jax.Array, front_size: int) -> None:
        component_count, self._columns, self._front_size = columns.shape[1], columns.ravel(), front_size
        # An element is coupled to at most this many earlier ones.
        depth = component_count * (front_size - component_count + 1) - 1

        def eliminate_row(history: tuple[jax.Array, jax.Array], inputs: tuple[jax.Array, ...]) -> tuple[tuple, tuple]:
            (rows, weights), (row, column, index) = history, inputs
            row -= (_get_slice(rows, column, 1) * weights) @ rows
            pivot = _get_slice(row, column, 0)
            rows = _set_slice(_set_slice(rows, row, index, 0), jnp.zeros(depth), column, 1)
            return (rows, _set_slice(weights, 1 / pivot, index, 0)), (row, pivot)

        initial = jnp.zeros((depth, panel.shape[1])), jnp.zeros(depth)
        inputs = panel, self._columns, jnp.arange(len(panel)) % depth
        rows, self.pivots = lax.scan(eliminate_row, initial, inputs)[1]
        self._is_pivot = jnp.arange(panel.shape[1]) == self._columns[:, None]
        self._multipliers = jnp.where(self._is_pivot, 0.0, rows / self.pivots[:, None])
        self.diagonal = jnp.where(self._is_pivot, panel, 0.0).sum(axis=1)
        self.schur_update = rows[:, front_size:].T @ self._multipliers[:, front_size:]

    def compute_gradient(self, border_moments: jax.Array) -> jax.Array:
        """Return the derivative of the deviance with respect to the panel, by the Takahashi recurrence."""

        def invert_row(moments: jax.Array, inputs: tuple[jax.Array, ...]) -> tuple[jax.Array, jax.Array]:
            multipliers, pivot, column = inputs
            row = -(multipliers @ moments)
            row = _set_slice(row, 1 / pivot - multipliers @ row, column, 0)
            return _set_slice(_set_slice(moments, row, column, 0), row, column, 1), row

        initial, inputs = (
            jnp.pad(border_moments, (self._front_size, 0)),
            (self._multipliers, self.pivots, self._columns),
        )
        return lax.scan(invert_row, initial, inputs, reverse=True)[1] * jnp.where(self._is_pivot, 1.0, 2.0)

    def transform_noise(self, noise: jax.Array, border: jax.Array) -> jax.Array:
        """Return a draw given the `border`."""

        def solve_row(front: jax.Array, inputs: tuple[jax.Array, ...]) -> tuple[jax.Array, jax.Array]:
            multipliers, right, column = inputs
            value = right - multipliers @ front
            return _set_slice(front, value, column, 0), value

        initial = jnp.pad(border, (self._front_size, 0))
        inputs = self._multipliers, noise * lax.rsqrt(self.pivots), self._columns
        return lax.scan(solve_row, initial, inputs, reverse=True)[1]


def _sweep_pivots(rows: jax.Array, count: int) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Apply the sweep operator to the first `count` of the leading `rows` of symmetric matrices, batched last.

    The swept block becomes its negative inverse. Also returns the pivots, and each pivot's row before its sweep.
    """

    def sweep_pivot(swept: jax.Array, index: jax.Array | int) -> tuple[jax.Array, tuple[jax.Array, jax.Array]]:
        row = _get_slice(swept, index, 0)
        positions = np.arange(len(row)).reshape(-1, *[1] * (row.ndim - 1))
        pivot, is_pivot = _get_slice(row, index, 0), cast(jax.Array, index == positions)
        vector, is_replaced = jnp.where(is_pivot, -1.0, row), is_pivot | is_pivot[: len(swept), None]
        return jnp.where(is_replaced, 0.0, swept) - vector[: len(swept), None] * (vector / pivot), (pivot, row)

    if not 0 < count <= _MAX_UNROLLED_PIVOTS:
        swept, stacked = lax.scan(sweep_pivot, rows, jnp.arange(count))
        return swept, stacked[0], stacked[1]
    outputs = []
    for index in range(count):
        rows, output = sweep_pivot(rows, index)
        outputs.append(output)
    pivots, pivot_rows = map(jnp.stack, zip(*outputs, strict=True))
    return rows, pivots, pivot_rows


def _get_slice(array: jax.Array, index: jax.Array | int, axis: int) -> jax.Array:
    if isinstance(index, int):
        return lax.index_in_dim(array, index, axis, keepdims=False)
    return lax.dynamic_index_in_dim(array, index, axis, keepdims=False, allow_negative_indices=False)


def _set_slice(array: jax.Array, value: jax.Array, index: jax.Array, axis: int) -> jax.Array:
    return lax.dynamic_update_index_in_dim(array, value, index, axis, allow_negative_indices=False)
