"""Tests that ranks are uniform: of their location, of their spread, and of every bin of their histogram."""

from typing import NamedTuple

import numpy as np

# A rank among 99 draws takes 100 values, which split evenly into bins.
RANKED_DRAW_COUNT = 99
# The probability that uniform ranks fail, over all quantities and tests together.
SIGNIFICANCE_LEVEL = 0.01
_TEST_COUNT = 3


class UniformityTest(NamedTuple):
    """Two z-scores, the smallest Bonferroni-adjusted p-value, and the deviation from uniformity that it indicates."""

    location: float
    spread: float
    p_value: float
    diagnosis: str


def choose_bin_count(rank_count: int) -> int:
    """The number of histogram bins that gives each about 20 of `rank_count` ranks."""
    return next((bin_count for bin_count in (20, 10) if rank_count >= 20 * bin_count), 5)


def compute_bin_limits(rank_count: int, quantity_count: int) -> tuple[int, int]:
    """The minimum and maximum number of ranks in a bin that passes."""
    passing = np.flatnonzero(
        _compute_bin_p_values(np.arange(rank_count + 1), rank_count) * _TEST_COUNT * quantity_count
        >= SIGNIFICANCE_LEVEL
    )
    return int(passing[0]), int(passing[-1])


def compute_uniformity_tests(ranks: np.ndarray) -> list[UniformityTest]:
    """Test each column of `(simulations, quantities)` ranks."""
    from scipy.special import ndtr

    rank_count, quantity_count = ranks.shape
    centered_ranks = np.arange(RANKED_DRAW_COUNT + 1) - RANKED_DRAW_COUNT / 2
    ranks = ranks.astype(int)
    # Both scores are symmetric under uniform ranks, so their means are near normal even far into the tails.
    location, spread = (
        (score[ranks].mean(0) - score.mean()) / score.std() * np.sqrt(rank_count)
        for score in (centered_ranks, np.abs(centered_ranks))
    )
    bins = ranks * choose_bin_count(rank_count) // (RANKED_DRAW_COUNT + 1)
    counts = np.array([np.sum(bins == index, axis=0) for index in range(choose_bin_count(rank_count))])
    p_values = np.array(
        [2 * ndtr(-np.abs(location)), 2 * ndtr(-np.abs(spread)), _compute_bin_p_values(counts, rank_count).min(0)]
    )
    adjusted = np.minimum(1, _TEST_COUNT * quantity_count * p_values)

    def diagnose_column(column: int) -> str:
        if adjusted[:2, column].min() > max(adjusted[2, column], 10 * SIGNIFICANCE_LEVEL):
            return "the ranks are uneven"
        if abs(location[column]) > abs(spread[column]):
            return f"the draws are too {'low' if location[column] > 0 else 'high'}"
        return f"the draws are too {'narrow' if spread[column] > 0 else 'wide'}"

    return [
        UniformityTest(location[column], spread[column], adjusted[:, column].min(), diagnose_column(column))
        for column in range(quantity_count)
    ]


def _compute_bin_p_values(counts: np.ndarray, rank_count: int) -> np.ndarray:
    """Two-sided binomial p-values, times the number of bins."""
    from scipy.special import bdtr

    bin_count = choose_bin_count(rank_count)
    return (
        2
        * bin_count
        * np.minimum(bdtr(counts, rank_count, 1 / bin_count), bdtr(rank_count - counts, rank_count, 1 - 1 / bin_count))
    )
