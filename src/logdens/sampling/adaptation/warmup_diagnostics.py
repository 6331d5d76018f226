"""Tests, on one warm-up window, of the posterior's shape and of the chains' convergence."""

import math

import numpy as np

# A posterior is nearly a standard normal if its Fisher divergence from one is below these, on average over the axes
# and on the worst axis.
_MAX_MEAN_DIVERGENCE, _MAX_AXIS_DIVERGENCE = 0.04, 0.12
# Below this variance a small divergence shows only that the chains have hardly moved.
_MIN_VARIANCE = 0.25
# A posterior is nearly normal, with any covariance, if the trapezoid rule's residual has a smaller sd than this.
_MAX_QUADRATIC_RESIDUAL = 0.25
# This fraction of the chains may appear to drift by chance.
_MAX_DRIFTING_FRACTION = 0.01


def is_standard_normal(position: np.ndarray, gradient: np.ndarray) -> bool:
    """Return whether centered draws `(n, dim)` equal the potential's gradients at them, as for a standard normal."""
    divergences = ((position - gradient) ** 2).mean(axis=0) / 2
    has_moved = np.vdot(position, position) > _MIN_VARIANCE * position.size
    return bool(has_moved and divergences.mean() < _MAX_MEAN_DIVERGENCE and divergences.max() < _MAX_AXIS_DIVERGENCE)


def is_quadratic(trace: np.ndarray, potential: np.ndarray) -> bool:
    """Return whether the trapezoid rule gives the potential's change between draws, as it does for any normal.

    `trace` and `potential` are those of a `WarmupWindow`.
    """
    position, gradient = np.split(trace, 2, axis=2)
    predicted = np.einsum("cnd,cnd->cn", gradient[:, 1:] + gradient[:, :-1], np.diff(position, axis=1)) / 2
    return bool(np.std(np.diff(potential[: len(trace)]) - predicted) < _MAX_QUADRATIC_RESIDUAL)


def is_drifting(potential: np.ndarray, dim: int) -> bool:
    """Return whether `potential`, shaped `(chains, length)`, differs between its halves more than at stationarity."""
    half = potential.shape[1] // 2
    change = np.abs(potential[:, half:].mean(axis=1) - potential[:, :half].mean(axis=1))
    # The potential of a normal posterior has variance dim / 2.
    return bool(np.count_nonzero(change > 5 + 3 * math.sqrt(dim)) / len(change) > _MAX_DRIFTING_FRACTION)


def estimate_autocorrelation_time(position: np.ndarray, chain_count: int) -> float:
    """Return the largest autocorrelation time over the axes, from the correlation at lag 1.

    `position`, shaped `(length * chain_count, dim)`, is in order of iteration and centered on the pooled mean, so
    chains that disagree give a long time.
    """
    increments = position[chain_count:] - position[:-chain_count]
    ratio = ((increments**2).mean(axis=0) / (position**2).mean(axis=0)).min()
    return float(4 / ratio - 1) if ratio > 0 else math.inf
