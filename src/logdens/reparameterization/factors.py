"""Cholesky factors `L` of banded and dense precision matrices, behind one interface, for NumPy and JAX arrays alike.

Vectors are shaped `(n, batch)`, and matrices of right-hand sides `(n, columns, batch)`.
"""

import functools

import jax
import numpy as np
from jax import lax

from logdens.reparameterization import banded
from logdens.reparameterization.arrays import Array, get_namespace


class BandFactor:
    """The factor of a batch of matrices that are given as a `band`, shaped `(n, width, batch)`."""

    def __init__(self, band: Array) -> None:
        self._band = banded.factorize_band(band)
        self.log_determinant = get_namespace(band).log(self._band[:, 0]).sum()

    def solve_lower(self, right: Array) -> Array:
        """`inverse(L) @ right`, for a matrix."""
        return banded.solve_lower(self._band, right)

    def solve_upper(self, vector: Array) -> Array:
        """`inverse(L.T) @ vector`."""
        return banded.solve_upper(self._band, vector)

    def multiply_upper(self, vector: Array) -> Array:
        """`L.T @ vector`."""
        return banded.multiply_upper(self._band, vector)


class DenseFactor:
    """The factor of one `matrix`, shaped `(n, n)`, with the methods of `BandFactor`. The batch size is 1."""

    def __init__(self, matrix: Array) -> None:
        xp = get_namespace(matrix)
        self._inverse = _invert_factor(matrix) if xp is np else _invert_traced_factor(matrix)
        self.log_determinant = -xp.log((self._inverse * np.eye(len(matrix))).sum(axis=1)).sum()

    def solve_lower(self, right: Array) -> Array:
        return (self._inverse @ right[..., 0])[..., None]

    def solve_upper(self, vector: Array) -> Array:
        return (vector[:, 0] @ self._inverse)[:, None]

    def multiply_upper(self, vector: Array) -> Array:
        return get_namespace(vector).linalg.solve(self._inverse.T, vector)


type Factor = BandFactor | DenseFactor


def _invert_factor(matrix: Array) -> Array:
    """The inverse of the lower Cholesky factor. It is regular even where `matrix` is not positive definite.

    Gaussian elimination stores its multipliers in the entries that it zeroes. At these sizes that is faster than two
    LAPACK calls, which would also take XLA's CPU loops off their single-kernel path.
    """
    xp, size = get_namespace(matrix), len(matrix)
    indices, identity = xp.arange(size), np.eye(size)
    diagonal = (matrix * identity).sum(axis=1)

    def eliminate_column(index: Array | int, work: Array) -> Array:
        row = work[index]
        multipliers = xp.where(indices > index, row / banded.clamp_pivot(row[index], diagonal[index]), 0)
        if xp is not np:  # Copies of the two vectors let XLA update the matrix in place.
            row, multipliers = lax.optimization_barrier((row, multipliers))
        is_zeroed = (indices == index)[None] & (indices > index)[:, None]
        return xp.where(is_zeroed, -multipliers[:, None], work - multipliers[:, None] * row[None])

    if xp is np:
        work = functools.reduce(lambda work, index: eliminate_column(index, work), range(size - 1), matrix)
    else:
        work = lax.fori_loop(0, size - 1, eliminate_column, matrix)
    pivots = banded.clamp_pivot((work * identity).sum(axis=1), diagonal)
    return xp.where(np.tri(size, k=-1, dtype=bool), work, identity) / xp.sqrt(pivots)[:, None]


_invert_traced_factor = jax.custom_jvp(_invert_factor)


@_invert_traced_factor.defjvp
def _differentiate_inverse_factor(primals: tuple[jax.Array], tangents: tuple[jax.Array]) -> tuple[Array, Array]:
    # Three matrix products cost less, to compile and to run, than differentiating the elimination.
    inverse, size = _invert_traced_factor(*primals), len(primals[0])
    lower_half = np.tri(size) - np.eye(size) / 2
    return inverse, -(lower_half * (inverse @ tangents[0] @ inverse.T)) @ inverse
