"""The posterior probabilities of the values of a discrete parameter."""

from typing import NamedTuple

import numpy as np

from logdens.model.draws import flatten_elements

# Draws are counted in blocks of about this many, which bounds the memory.
_BLOCK_SIZE = 2**20
_MAX_SHOWN_VALUES = 3


class StateProbabilities(NamedTuple):
    """The fraction of draws in which each scalar takes each of `values`, shaped `(scalars, values)`."""

    values: np.ndarray
    probabilities: np.ndarray

    def format_scalar(self, index: int) -> str:
        """Return the most probable values of one scalar, as in `2: 0.81, 0: 0.19`."""
        row = self.probabilities[index]
        order = [column for column in np.argsort(-row, kind="stable") if row[column]]
        shown = [f"{self.values[column]}: {row[column]:.2f}" for column in order[:_MAX_SHOWN_VALUES]]
        return ", ".join([*shown, *["..."] * (len(order) > len(shown))])


def count_states(draws: np.ndarray) -> StateProbabilities:
    """Return the probabilities of the values that occur in integer `draws`, shaped `(chains, draws, ...)`."""
    flat = flatten_elements(draws)
    flat = flat.reshape(flat.shape[0] * flat.shape[1], flat.shape[2])
    low, high = (int(flat.min()), int(flat.max())) if flat.size else (0, 0)
    counts, step = np.zeros((flat.shape[1], high - low + 1)), max(1, _BLOCK_SIZE // len(flat))
    for start in range(0, len(counts), step):
        block = counts[start : start + step]
        cells = flat[:, start : start + step] - low + block.shape[1] * np.arange(len(block))
        block.flat = np.bincount(cells.ravel(), minlength=block.size)
    (occurring,) = counts.any(0).nonzero()
    return StateProbabilities(low + occurring, counts[:, occurring] / len(flat))
