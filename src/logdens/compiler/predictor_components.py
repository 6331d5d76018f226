"""The additive components of a linear predictor, evaluated and differentiated one block of rows at a time."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from logdens.compiler.lookups import add_at, take_elements

# The number of rows that are summed in registers before the accumulator is updated.
_TILE_SIZE = 8


def multiply_matrices(left: jax.Array, right: jax.Array) -> jax.Array:
    """Return `left @ right` in full precision. A GPU rounds float32 to ten bits; in float64 the flag slows a CPU."""
    return jnp.dot(left, right, precision=lax.Precision.HIGHEST if left.dtype == jnp.float32 else None)


@dataclass(frozen=True)
class RowSlice:
    """`size` rows from `start`, or the last `size` rows if that range exceeds the array."""

    start: jax.Array | int
    size: int

    def select_from(self, array: jax.Array | np.ndarray, axis: int = -1) -> jax.Array:
        return lax.dynamic_slice_in_dim(array, self.start, self.size, axis % array.ndim, allow_negative_indices=False)


class PredictorComponent(ABC):
    """A linear map from `coefficients` to the rows' predictors. `is_tiled` selects loops instead of matrix products."""

    @abstractmethod
    def compute_predictor(self, coefficients: jax.Array, rows: RowSlice, is_tiled: bool) -> jax.Array:
        """Return this component of the predictor for `rows`."""

    @abstractmethod
    def add_gradient(self, accumulator: jax.Array, derivative: jax.Array, rows: RowSlice, is_tiled: bool) -> jax.Array:
        """Add the gradient for `rows`, given the `derivative` with respect to each row's predictor."""

    def create_accumulator(self, coefficients: jax.Array, block_size: int, is_tiled: bool) -> jax.Array:
        """Return the initial accumulator of the gradient."""
        return jnp.zeros_like(coefficients)

    def finalize_gradient(self, accumulator: jax.Array, is_tiled: bool) -> jax.Array:
        """Return the gradient, shaped like the coefficients."""
        return accumulator


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class TransposedMatrix(PredictorComponent):
    """A design shaped `(columns, rows)`. XLA copies a block before a matrix product; tiled loops read it in place."""

    matrix: jax.Array | np.ndarray

    def compute_predictor(self, coefficients: jax.Array, rows: RowSlice, is_tiled: bool) -> jax.Array:
        block = rows.select_from(self.matrix)
        return (coefficients[:, None] * block).sum(0) if is_tiled else multiply_matrices(coefficients, block)

    def add_gradient(self, accumulator: jax.Array, derivative: jax.Array, rows: RowSlice, is_tiled: bool) -> jax.Array:
        block = rows.select_from(self.matrix)
        if is_tiled:
            return accumulator + (block * derivative[None]).reshape(len(block), _TILE_SIZE, -1).sum(1)
        return accumulator + multiply_matrices(block, derivative)

    def create_accumulator(self, coefficients: jax.Array, block_size: int, is_tiled: bool) -> jax.Array:
        shape = (len(coefficients), block_size // _TILE_SIZE) if is_tiled else len(coefficients)
        return jnp.zeros(shape, coefficients.dtype)

    def finalize_gradient(self, accumulator: jax.Array, is_tiled: bool) -> jax.Array:
        return accumulator.sum(1) if is_tiled else accumulator


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class RowMajorMatrix(PredictorComponent):
    """A design shaped `(rows, columns)`, which is the bound data with no copy."""

    matrix: jax.Array | np.ndarray

    def compute_predictor(self, coefficients: jax.Array, rows: RowSlice, is_tiled: bool) -> jax.Array:
        return multiply_matrices(rows.select_from(self.matrix, 0), coefficients)

    def add_gradient(self, accumulator: jax.Array, derivative: jax.Array, rows: RowSlice, is_tiled: bool) -> jax.Array:
        return accumulator + multiply_matrices(derivative, rows.select_from(self.matrix, 0))


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class SparseMatrix(PredictorComponent):
    """Each row's `indices` into a flat table of group effects, and its `slopes`, both shaped `(effects, rows)`."""

    indices: jax.Array | np.ndarray
    slopes: jax.Array | np.ndarray

    def compute_predictor(self, coefficients: jax.Array, rows: RowSlice, is_tiled: bool) -> jax.Array:
        effects = take_elements(coefficients, rows.select_from(self.indices).ravel())
        return (effects.reshape(-1, rows.size) * rows.select_from(self.slopes)).sum(0)

    def add_gradient(self, accumulator: jax.Array, derivative: jax.Array, rows: RowSlice, is_tiled: bool) -> jax.Array:
        updates = derivative[None] * rows.select_from(self.slopes)
        return add_at(accumulator, rows.select_from(self.indices).ravel(), updates.ravel(), use_loop=is_tiled)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class IdentityMatrix(PredictorComponent):
    """The coefficients are the predictor itself, which is precomputed because it has no narrow design."""

    def compute_predictor(self, coefficients: jax.Array, rows: RowSlice, is_tiled: bool) -> jax.Array:
        return rows.select_from(coefficients)

    def add_gradient(self, accumulator: jax.Array, derivative: jax.Array, rows: RowSlice, is_tiled: bool) -> jax.Array:
        updated = rows.select_from(accumulator) + derivative
        return lax.dynamic_update_slice(accumulator, updated, [rows.start], allow_negative_indices=False)
