"""Host-side preparation of rows for `reduce_rows`: merging duplicates, and padding to blocks."""

import functools
from collections.abc import Mapping, Sequence

import jax
import numpy as np

from logdens.compiler.blocked_reduction import BlockedRows
from logdens.compiler.predictor_components import PredictorComponent

# A weighted row needs a log of its own and costs up to twice as much, so merging must divide the row count by this.
_MIN_COMPRESSION_RATIO = 3
# The number of rows that are compared at a time, to avoid a full copy of the data.
_CHUNK_SIZE = 1 << 15
# XLA on a CPU reads a buffer in place if it has this alignment in bytes, and copies it otherwise.
_ALIGNMENT = 64


def merge_duplicates[T](tree: T, row_weights: np.ndarray) -> tuple[T, np.ndarray]:
    """Merge the duplicate rows of a pytree of arrays, keeping their shapes. Return it with one weight per used row."""
    weights = row_weights.astype(np.float64, copy=False)
    distinct = _find_distinct_rows(jax.tree.leaves(tree), weights)
    if distinct is None:
        return tree, weights
    return jax.tree.map(lambda array: _compact_rows(array, distinct[0]), tree), distinct[1]


def build_blocked_rows(
    weights: np.ndarray,
    row_count: int,
    columns: Mapping[str, np.ndarray],
    components: Sequence[PredictorComponent],
    block_size: int | None,
) -> BlockedRows:
    """Arrange `row_count` rows, of which the first `len(weights)` are used, in blocks of at most `row_count` rows."""
    size = block_size or row_count
    last_start = (row_count - 1) // size * size
    padded = np.zeros(last_start + size)
    padded[: min(last_start, len(weights))] = weights[:last_start]
    padded[len(padded) - (row_count - last_start) :][: len(weights[last_start:])] = weights[last_start:]
    block_count, has_binary_weights = np.int32(-(-len(weights) // size)), np.all((weights == 0) | (weights == 1))
    return BlockedRows(padded, block_count, has_binary_weights, columns, tuple(components), block_size)


def _find_distinct_rows(arrays: Sequence[np.ndarray], weights: np.ndarray) -> tuple[np.ndarray, np.ndarray] | None:
    """Return an index and the summed weight of each distinct row of `arrays`; None if too few rows are duplicates."""
    matrices = [array.reshape(len(weights), -1) for array in arrays]
    stops = np.cumsum([matrix.shape[1] for matrix in matrices])
    multipliers = np.split(_get_hash_multipliers(int(stops[-1])), stops[:-1])
    hashes = sum(np.einsum("ij,j", matrix, factors) for matrix, factors in zip(matrices, multipliers, strict=True))
    if np.count_nonzero(np.diff(np.sort(hashes))) >= len(weights) // _MIN_COMPRESSION_RATIO:
        return None
    # The hash only makes duplicates adjacent. Equality is tested on the rows themselves.
    order = np.argsort(hashes, kind="stable")
    is_first = np.zeros(len(order), bool)
    is_first[0] = True
    for start in range(0, len(order), _CHUNK_SIZE):
        for matrix in matrices:
            rows = matrix[order[start : start + _CHUNK_SIZE + 1]]
            is_first[start + 1 : start + _CHUNK_SIZE + 1] |= (rows[1:] != rows[:-1]).any(1)
    starts = np.flatnonzero(is_first)
    return order[starts], np.add.reduceat(weights[order], starts)


@functools.lru_cache(maxsize=64)
def _get_hash_multipliers(count: int) -> np.ndarray:
    return np.random.default_rng(0).uniform(1, 2, count)


def _compact_rows(array: np.ndarray, indices: np.ndarray) -> np.ndarray:
    """Return `array[indices]`, padded to the shape of `array` with zeros, which occupy no memory until written."""
    buffer = np.zeros(array.nbytes + _ALIGNMENT, np.uint8)
    start = -buffer.ctypes.data % _ALIGNMENT
    result = buffer[start : start + array.nbytes].view(array.dtype).reshape(array.shape)
    result[: len(indices)] = array[indices]
    return result
