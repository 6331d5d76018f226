"""Location of the boundary at which a log-density stops being finite, and whether floating point causes it."""

from collections.abc import Callable

import numpy as np

from logdens.model.density import Density
from logdens.model.flat_values import stage_from_unconstrained
from logdens.tracing.batch_evaluation import evaluate_at_points

# Maps `(n, dim)` points to `(n,)` log-densities.
type BatchLogDensity = Callable[[np.ndarray], np.ndarray]

# The fractions of a bracket that are evaluated: geometric at first, since the boundary may be at any scale.
_FIRST_FRACTIONS, _FRACTIONS = np.append(0, 1e-3 ** np.arange(25.0, -1, -1)), np.linspace(0, 1, 9)
_BRACKETING_ROUNDS = 16
# Saturation is tested on this many coordinates, those of largest magnitude.
_MAX_TESTED_AXES = 16
# The fourth power of a value beyond this, or of its inverse, overflows.
_OVERFLOW_MAGNITUDE = 1e75


def bracket_boundaries(
    log_density: BatchLogDensity, inside: np.ndarray, outside: np.ndarray, min_log_density: float = -np.inf
) -> tuple[np.ndarray, np.ndarray]:
    """Narrow each segment from `inside` to `outside` around the first point where `log_density` is not finite.

    A segment is no longer narrowed once its finite end is below `min_log_density`.
    """
    inside, outside, rows = np.array(np.broadcast_to(inside, outside.shape)), outside.copy(), np.arange(len(outside))
    for round_index in range(_BRACKETING_ROUNDS):
        fractions = _FRACTIONS if round_index else _FIRST_FRACTIONS
        points = inside[rows, None] + fractions[:, None] * (outside - inside)[rows, None]
        points[:, -1] = outside[rows]
        log_densities = log_density(points.reshape(-1, inside.shape[1])).reshape(len(rows), -1)
        last_finite = np.clip(count_leading_finite(log_densities) - 1, 0, len(fractions) - 2)
        indices = np.arange(len(rows))
        inside[rows], outside[rows] = points[indices, last_finite], points[indices, last_finite + 1]
        rows = rows[log_densities[indices, last_finite] > min_log_density]
        if not len(rows):
            break
    return inside, outside


def count_leading_finite(values: np.ndarray) -> np.ndarray:
    """The number of entries in each row that precede its first non-finite one."""
    return np.logical_and.accumulate(np.isfinite(values), axis=1).sum(1)


def is_saturated(density: Density, points: np.ndarray) -> np.ndarray:
    """Whether, at each point, a constrained parameter has rounded onto a bound or is close to overflow."""
    saturated = np.zeros(len(points), bool)
    far_rows = np.flatnonzero(np.abs(points).max(1) > 10)
    if len(far_rows):
        z, dim = points[far_rows], points.shape[1]
        axes = np.argsort(-np.abs(z).max(0))[:_MAX_TESTED_AXES]
        perturbed = z[:, None] * (1 + 1e-6 * (np.append(axes, -1)[:, None] == np.arange(dim)))
        constrain = stage_from_unconstrained(density.model, [block.name for block in density.model.layout])
        values = evaluate_at_points(constrain, perturbed.reshape(-1, dim)).reshape(len(z), len(axes) + 1, -1)
        is_constant = ((values[:, :-1] == values[:, -1:]).all(-1) & (np.abs(z[:, axes]) > 10)).any(1)
        magnitudes = np.abs(values[:, -1])
        is_extreme = ~(magnitudes < _OVERFLOW_MAGNITUDE) | ((magnitudes > 0) & (magnitudes < 1 / _OVERFLOW_MAGNITUDE))
        saturated[far_rows] = is_constant | is_extreme.any(1)
    return saturated
