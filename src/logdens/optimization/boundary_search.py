"""Maximization along a boundary of the support, where every gradient points outside and L-BFGS stalls.

A population moves to the mean of its better half and learns that half's covariance, as in an evolution strategy. Its
scale is kept where the log-density varies by a fraction of a nat, so it stays inside and does not reach another mode.
"""

import numpy as np

from logdens.model.target import Target
from logdens.optimization.mode_finder import compute_values_and_gradients

# The log-densities of the better half span this many nats.
_TARGET_RANGE = 0.2
# The population has converged once its mean has gained less than this in this many generations for each dimension.
_MIN_GAIN, _MAX_STALLED_GENERATIONS, _MAX_GENERATIONS = 0.01, 7, 500
# The largest learning rate of the covariance, and the decay of the path of recent steps.
_MAX_LEARNING_RATE, _PATH_DECAY = 0.5, 0.7


def maximize_along_boundary(
    target: Target, position: np.ndarray, value: float, root: np.ndarray
) -> tuple[np.ndarray, float, np.ndarray, int]:
    """A point just inside the nearest maximum, its log-density, a root of the population's covariance, and the cost.

    The population starts at `position`, whose log-density is `value`, with the covariance `root @ root.T`.
    """
    dim, rng, parent_count = target.dim, np.random.default_rng(0), 4 * (target.dim + 2)
    weights = np.log((parent_count + 0.5) / np.arange(1, parent_count + 1))
    weights /= weights.sum()
    learning_rate = _MAX_LEARNING_RATE * min(1, parent_count / dim**2)
    mean, path, best_value, stall_count, evaluation_count = position, np.zeros(dim), -np.inf, 0, 0
    for _ in range(_MAX_GENERATIONS):
        noise = rng.standard_normal((parent_count, dim))
        noise = np.vstack([np.zeros(dim), noise, -noise])
        values = compute_values_and_gradients(target, mean + noise @ root.T)[0]
        evaluation_count += len(values)
        if values[0] > -np.inf:
            position, value = mean, float(values[0])
        best_value, stall_count = (value, 0) if value > best_value + _MIN_GAIN else (best_value, stall_count + 1)
        if stall_count >= _MAX_STALLED_GENERATIONS * (dim + 2):
            break
        order = 1 + np.argsort(-values[1:])[:parent_count]
        parents, parent_values = noise[order], values[order][values[order] > -np.inf]
        step = weights @ parents
        path = _PATH_DECAY * path + np.sqrt((1 - _PATH_DECAY**2) / (weights @ weights)) * step
        covariance = 0.8 * parents.T * weights @ parents + 0.2 * np.outer(path, path)
        growth = np.clip((_TARGET_RANGE / np.ptp(parent_values)) ** 0.2 if len(parent_values) > 1 else 0, 0.7, 1.5)
        update = growth * np.linalg.cholesky((1 - learning_rate) * np.eye(dim) + learning_rate * covariance)
        mean, root, path = mean + root @ step, root @ update, np.linalg.solve(update, path)
    return position, value, root, evaluation_count
