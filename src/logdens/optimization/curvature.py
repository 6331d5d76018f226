"""The negative Hessian of a log-density: exact, or from finite differences of an already compiled gradient."""

import numpy as np
from numpy.typing import ArrayLike

from logdens.core.precision import in_float64
from logdens.model import calls
from logdens.model.target import Target
from logdens.optimization.mode_finder import compute_values_and_gradients

# The finite-difference step in sds: the truncation error (its square) and rounding are then both near 1e-8.
_RELATIVE_STEP = 1e-4


@in_float64
def compute_curvature(target: Target, position: ArrayLike) -> np.ndarray:
    """The `(dim, dim)` negative Hessian at `position`: exact where the model has second derivatives."""
    try:
        hessian = np.asarray(calls.compute_hessian(target.log_density, np.asarray(position, float)))
    except (NotImplementedError, TypeError, ValueError):
        # JAX's errors for a derivative rule that cannot itself be differentiated: a callback, or a `while_loop`.
        return estimate_curvature_by_differences(target, position)
    return -(hessian + hessian.T) / 2


def estimate_curvature_by_differences(
    target: Target, position: ArrayLike, scale: np.ndarray | float = 1.0
) -> np.ndarray:
    """The negative Hessian to about 7 digits, from `2 * dim` gradients of the program that `find_modes` compiles.

    `scale` approximates the sd along each axis, as a maximizer estimates it; an axis where it is far off costs more
    gradients. Entries are NaN where the density is not finite on both sides.
    """
    point = np.asarray(position, float)
    steps = _RELATIVE_STEP * np.broadcast_to(scale, point.shape)
    matrix = np.empty((len(point), len(point)))
    axes = np.arange(len(point))
    for _ in range(4):
        steps = np.maximum(steps, 4 * np.spacing(np.abs(point)))
        steps = (point + steps) - point  # The step after rounding.
        shifts = np.zeros((len(axes), len(point)))
        shifts[np.arange(len(axes)), axes] = steps[axes]
        values, gradients = compute_values_and_gradients(target, point + np.concatenate([shifts, -shifts]))
        forward, backward = np.split(np.where(np.isfinite(values)[:, None], gradients, np.nan), 2)
        matrix[axes] = (backward - forward) / (2 * steps[axes, None])
        relative_steps = np.nan_to_num(steps * np.sqrt(np.abs(np.diag(matrix))), nan=1.0)
        axes = np.flatnonzero((relative_steps > 30 * _RELATIVE_STEP) | (relative_steps < _RELATIVE_STEP / 100))
        if not len(axes):
            break
        steps[axes] *= _RELATIVE_STEP / np.maximum(relative_steps[axes], _RELATIVE_STEP**2.5)
    return (matrix + matrix.T) / 2
