"""Detection of ridges that a line crosses between two nodes.

Far along a banana the density underflows at every node, and only the log-densities show the crossing. They do not show
its height: on a heavy tail, a ridge of any mass may raise the nodes by only one nat.
"""

import numpy as np

# A local maximum is resolved once the log-density falls by less than this to its two neighbours in total. A Student-t
# of 0.3 degrees of freedom between two nodes gives twice as much.
_RESOLVED_DECREASE = 0.7
# Log-densities below minus this many nats are compared by their ratio. A tail that falls so far is light, and a ridge
# on it leaves a residual above `_MAX_LOG_RESIDUAL`.
_LINEAR_LOG_RANGE, _MAX_LOG_RESIDUAL = 40.0, 0.02


def gather_neighbor_log_values(
    log_values: np.ndarray, line: np.ndarray, low: np.ndarray, high: np.ndarray, default: np.ndarray
) -> np.ndarray:
    """The `(panels, 2)` log values at the nodes just outside each panel, or `default` where no panel is adjacent."""
    order = np.lexsort((low, line))
    is_adjacent = (line[order[:-1]] == line[order[1:]]) & (high[order[:-1]] == low[order[1:]])
    left, right = order[:-1][is_adjacent], order[1:][is_adjacent]
    neighbors = default.copy()
    neighbors[left, 1], neighbors[right, 0] = log_values[right, 1], log_values[left, -2]
    return neighbors


def has_unresolved_maximum(log_values: np.ndarray, neighbors: np.ndarray) -> np.ndarray:
    """Whether each panel holds a local maximum of `log_values` that its nodes do not resolve."""
    padded = np.column_stack([neighbors[:, 0], log_values, neighbors[:, 1]])
    left, right = log_values - padded[:, :-2], log_values - padded[:, 2:]
    is_maximum = (left >= 0) & (right >= 0)
    # The interval outside an endpoint belongs to the adjacent panel.
    left[:, 0], right[:, -1] = right[:, 0], left[:, -1]
    # Next to a zero density, only the difference on the other side indicates how high the maximum may be.
    left, right = np.where(np.isinf(left), right, left), np.where(np.isinf(right), left, right)
    return (is_maximum & (left + right > _RESOLVED_DECREASE + 1e-13 * np.abs(log_values))).any(1)


def is_steep(log_values: np.ndarray) -> np.ndarray:
    """Whether each panel's `log_values` vary inside the support, which tells a ridge from a boundary of the support."""
    return log_values.max(1) - log_values.min(1, where=log_values > -np.inf, initial=np.inf) > _RESOLVED_DECREASE


def has_log_residual(log_values: np.ndarray, to_last_coefficients: np.ndarray, tolerance: float) -> np.ndarray:
    """Whether no polynomial fits each panel's `log_values`: the only sign of a ridge on the tail of a higher one."""
    residuals = np.abs(_LINEAR_LOG_RANGE * np.arcsinh(log_values / _LINEAR_LOG_RANGE) @ to_last_coefficients).sum(1)
    is_light_tail = np.ptp(log_values, axis=1) > _LINEAR_LOG_RANGE
    limits = np.where(is_light_tail, _MAX_LOG_RESIDUAL, np.clip(np.sqrt(tolerance), 1e-5, _MAX_LOG_RESIDUAL))
    return np.isfinite(residuals) & (residuals > limits)
