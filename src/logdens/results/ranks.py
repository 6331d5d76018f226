"""Order statistics and normal scores of many quantities, from one sort of each."""

import functools
from collections.abc import Sequence

import numpy as np
from scipy.special import ndtri


class SortedRows:
    """The float64 `values`, shaped `(rows, count)` in C order, with each row sorted."""

    def __init__(self, values: np.ndarray) -> None:
        # NumPy's sort is several times as fast as its argsort, so each index is stored in its value's lowest bits.
        index_mask = (1 << (values.shape[1] - 1).bit_length()) - 1
        keys = values.view(np.int64) & ~index_mask
        keys |= np.arange(values.shape[1])
        keys.view(np.float64).sort(axis=1)
        keys &= index_mask
        keys += np.arange(0, values.size, values.shape[1])[:, None]
        self._values, self._order, self._sorted = values, keys, values.take(keys)
        # Values that differ only in those bits may be out of order.
        for row in np.flatnonzero((self._sorted[:, 1:] < self._sorted[:, :-1]).any(axis=1)):
            correction = self._sorted[row].argsort(kind="stable")
            self._order[row], self._sorted[row] = self._order[row, correction], self._sorted[row, correction]

    def get_quantiles(self, probabilities: Sequence[float]) -> np.ndarray:
        """Return the linearly interpolated quantiles, shaped `(probabilities, rows)`."""
        fraction, index = np.modf(np.multiply(probabilities, self._sorted.shape[1] - 1))
        lower, upper = (self._sorted.take(index.astype(int) + step, axis=1, mode="clip") for step in (0, 1))
        return (lower + (upper - lower) * fraction).T

    def compute_normal_scores(self) -> np.ndarray:
        """Return the standard normal quantile at each value's rank, shaped like `values`. Ties share a mean rank."""
        shape, count = self._sorted.shape, self._sorted.shape[1]
        table, scores = _get_score_table(count), np.empty(self._order.size)
        scores[self._order.ravel()] = np.tile(table[::2], shape[0])
        equals_next = np.zeros(shape, bool)
        np.equal(self._sorted[:, :-1], self._sorted[:, 1:], out=equals_next[:, :-1])
        # The flag changes at the first and at the last element of each group of ties.
        first, last = np.flatnonzero(np.diff(equals_next.ravel(), prepend=False)).reshape(-1, 2).T
        sizes = last - first + 1
        tied = np.arange(sizes.sum()) + np.repeat(last + 1 - sizes.cumsum(), sizes)
        scores[self._order.take(tied)] = np.repeat(table[first % count + last % count], sizes)
        return scores.reshape(shape)

    def compute_folded_scores(self) -> np.ndarray:
        """Return the normal scores of the distances from each row's median."""
        count = self._sorted.shape[1]
        distances = self._values - self._sorted[:, (count - 1) // 2 : count // 2 + 1].mean(axis=1, keepdims=True)
        return SortedRows(np.abs(distances, out=distances)).compute_normal_scores()


@functools.lru_cache(maxsize=1)
def _get_score_table(count: int) -> np.ndarray:
    """Return Blom's scores for the ranks 1, 1.5, ..., `count`."""
    return ndtri((np.arange(2, 2 * count + 1) / 2 - 3 / 8) / (count + 1 / 4))
