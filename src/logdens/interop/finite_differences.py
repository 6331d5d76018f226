"""Central differences of a NumPy function, with a step that adapts to each coordinate's scale."""

from collections.abc import Callable

import numpy as np

# The step that balances truncation and rounding errors, relative to the coordinate or to 1.
_RELATIVE_STEP = float(np.finfo(np.float64).eps) ** (1 / 3)
# The step shrinks while the second difference exceeds this fraction of the first. The error is about its square.
_MAX_NONLINEARITY = 1e-4
# A second difference below this fraction of the value is accepted, since at a maximum the first difference vanishes.
_NEGLIGIBLE_DIFFERENCE = 1e-9
_SHRINK_FACTOR, _MAX_SHRINK_COUNT = 16, 6


def estimate_vjp(
    function: Callable[[np.ndarray], np.ndarray], point: np.ndarray, value: np.ndarray, cotangent: np.ndarray
) -> np.ndarray:
    """Return the gradient of `sum(cotangent * function(point))`, shaped like `point`. `value` is `function(point)`.

    Elements of `value` that are not finite contribute nothing. An exception at a displaced point counts as leaving the
    function's domain, so the step shrinks.
    """
    is_used, gradient = np.isfinite(value) & (cotangent != 0), np.zeros(point.shape)
    for index in np.ndindex(point.shape) if is_used.any() else ():

        def evaluate_at(coordinate: float, index: tuple[int, ...] = index) -> np.ndarray:
            moved = point.copy()
            moved[index] = coordinate
            try:
                return function(moved)[is_used]
            except (ArithmeticError, ValueError):
                return np.full(np.count_nonzero(is_used), np.nan)

        gradient[index] = cotangent[is_used] @ _estimate_derivative(evaluate_at, float(point[index]), value[is_used])
    return gradient


def _estimate_derivative(function: Callable[[float], np.ndarray], x: float, value: np.ndarray) -> np.ndarray:
    step = _RELATIVE_STEP * max(abs(x), 1.0)
    negligible = _NEGLIGIBLE_DIFFERENCE * np.abs(value).max()
    for _ in range(_MAX_SHRINK_COUNT + 1):
        low, high = x - step, x + step
        below, above = function(low), function(high)
        curvature = np.abs(above + below - 2 * value).max()
        if np.isfinite(curvature) and curvature <= _MAX_NONLINEARITY * np.abs(above - below).max() + negligible:
            break
        step /= _SHRINK_FACTOR
    # On a bound of the domain, only one side is finite.
    one_sided = np.where(np.isfinite(above), (above - value) / (high - x), (value - below) / (x - low))
    return np.where(np.isfinite(above) & np.isfinite(below), (above - below) / (high - low), one_sided)
