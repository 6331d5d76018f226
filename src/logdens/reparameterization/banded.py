"""Cholesky factors and triangular solves of banded matrices, for NumPy and JAX arrays alike.

A band has shape `(n, width, batch)`, and `band[i, j]` is the matrix entry `(i + j, i)`. Diagonal and block-diagonal
matrices are special cases. A LAPACK call would take XLA's CPU loops off their single-kernel path.
"""

from collections.abc import Callable
from types import ModuleType
from typing import Any

import numpy as np
from jax import lax

from logdens.reparameterization.arrays import Array, get_namespace, replace_value

# Up to this many rows a loop is unrolled.
_MAX_UNROLLED_ROWS = 3
# A pivot under this fraction of its diagonal entry is rounding error.
_MIN_RELATIVE_PIVOT = 1e-13


def clamp_pivot(pivot: Array, diagonal: Array) -> Array:
    """`pivot`, made positive. `diagonal` is its value before any elimination."""
    xp = get_namespace(pivot)
    return replace_value(pivot, xp.maximum(xp.abs(pivot), _MIN_RELATIVE_PIVOT * diagonal))


def factorize_band(band: Array) -> Array:
    """The band of the lower Cholesky factor, which is invertible even where `band` is not positive definite."""
    xp, (_, width, batch) = get_namespace(band), band.shape
    if width == 1:
        return xp.sqrt(band)
    if xp is np and batch == 1:
        factor, failed_row = _import_lapack().dpbtrf(band[..., 0].T, lower=True)
        if not failed_row:
            return factor.T[..., None]

    def eliminate_row(update: Array, row: Array) -> tuple[Array, Array]:
        pivot, below = xp.split(row - _pad_end(update[0], 0), [1])
        root = xp.sqrt(clamp_pivot(pivot, row[:1]))
        below = below / root
        return _pad_end(update[1:, 1:], 0, 1) + below[:, None] * below[None], xp.concatenate([root, below])

    return _scan_rows(eliminate_row, xp.zeros((width - 1, width - 1, batch)), band)


def solve_lower(factor: Array, right: Array) -> Array:
    """`inverse(L) @ right`, for `right` shaped `(n, columns, batch)`."""
    xp, width = get_namespace(factor), factor.shape[1]
    if width == 1:
        return right / factor
    if xp is np and factor.shape[2] == 1:
        return _import_lapack().dtbtrs(factor[..., 0].T, right[..., 0], uplo="L")[0][..., None]

    def substitute_row(update: Array, column: Array, row: Array) -> tuple[Array, Array]:
        solved = (row - update[0]) / column[:1]
        contribution = xp.multiply(column[1:, None], solved[None])
        return _pad_end(update[1:], 0) + contribution, solved

    return _scan_rows(substitute_row, xp.zeros((width - 1, *right.shape[1:])), factor, right)


def solve_upper(factor: Array, right: Array) -> Array:
    """`inverse(L.T) @ right`, for `right` shaped `(n, batch)`."""
    xp, width = get_namespace(factor), factor.shape[1]
    if width == 1:
        return right / factor[:, 0]
    if xp is np and factor.shape[2] == 1:
        return _import_lapack().dtbtrs(factor[..., 0].T, right, uplo="L", trans="T")[0]

    def substitute_row(later: Array, column: Array, row: Array) -> tuple[Array, Array]:
        solved = (row - xp.sum(column[1:] * later, axis=0)) / column[0]
        return xp.concatenate([solved[None], later[:-1]]), solved

    return _scan_rows(substitute_row, xp.zeros((width - 1, right.shape[1])), factor, right, reverse=True)


def multiply_upper(factor: Array, vector: Array) -> Array:
    """`L.T @ vector`, for `vector` shaped `(n, batch)`."""
    return (factor * stack_windows(vector, factor.shape[1])).sum(axis=1)


def stack_windows(vector: Array, width: int) -> Array:
    """The `(n, width, batch)` array whose entry `(i, j)` is `vector[i + j]`, or 0 past the end."""
    xp = get_namespace(vector)
    padded = xp.pad(vector, ((0, width - 1), (0, 0)))
    return xp.stack([padded[offset : offset + len(vector)] for offset in range(width)], axis=1)


def convert_to_band(matrix: Array) -> Array:
    """The band, shaped `(n, n, 1)`, whose entry `(i, j)` is `matrix[i, i + j]`, of an `(n, n)` matrix."""
    xp, size = get_namespace(matrix), len(matrix)
    # Reading the padded rows with a stride that is longer by one shifts row i left by i.
    flat = xp.pad(xp.pad(matrix, ((0, 0), (0, size))).ravel(), (0, size))
    return flat.reshape(size, 2 * size + 1, 1)[:, :size]


def _import_lapack() -> ModuleType:
    """LAPACK, for one long series on the host, where a Python loop would take longer than sampling."""
    from scipy.linalg import lapack

    return lapack


def _pad_end(array: Array, *axes: int) -> Array:
    return get_namespace(array).pad(array, [(0, int(axis in axes)) for axis in range(array.ndim)])


def _scan_rows(step: Callable[..., tuple[Array, Array]], carry: Array, *arrays: Array, reverse: bool = False) -> Array:
    """`lax.scan` over the rows of `arrays`, returning the stacked outputs."""
    xp, count = get_namespace(carry), len(arrays[0])
    if xp is not np and count > _MAX_UNROLLED_ROWS:
        return lax.scan(lambda carry, rows: step(carry, *rows), carry, arrays, reverse=reverse)[1]
    outputs: list[Any] = [None] * count
    rows = list(zip(*map(xp.unstack, arrays), strict=True))
    for index in reversed(range(count)) if reverse else range(count):
        carry, outputs[index] = step(carry, *rows[index])
    return xp.stack(outputs)
