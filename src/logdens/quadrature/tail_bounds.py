"""Bounds on, and extrapolation of, the integral beyond the outermost panel of a line.

`values` and `errors` are `(integrands, panels, NODE_COUNT)`. `side` is -1 or 1 for a panel at the lower or the upper
end of its line, and 0 for the others. A polynomial tail in `x` is an exponential tail in the panels' coordinate `t`.
"""

import numpy as np

from logdens.core.chebyshev import NODE_COUNT, NODES

# A tail's bound is this multiple of its integral at a constant decay rate.
_SAFETY_FACTOR = 4
# A tail that is no lighter than 1 / x**(1 + this) counts as divergent.
_MIN_DECAY_RATE = 1e-2


def bound_tail(
    values: np.ndarray, log_values: np.ndarray, side: np.ndarray, half_width: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """A bound on the integral beyond each panel, whether it diverges, and whether the density increases outwards."""
    rows, last = np.arange(len(side)), np.where(side > 0, NODE_COUNT - 1, 0)
    outer, inner = np.abs(values[:, rows, last]), np.abs(values[:, rows, last - 2 * side])
    rate = np.log(inner / outer) / ((NODES[2] - NODES[0]) * half_width)
    bound = np.where((side != 0) & (outer > 0), _SAFETY_FACTOR * outer / np.fmax(rate, _MIN_DECAY_RATE), 0)
    return bound, rate < _MIN_DECAY_RATE, log_values[rows, last] > log_values[rows, last - side]


def forecast_tail(values: np.ndarray, errors: np.ndarray, side: np.ndarray, half_width: np.ndarray) -> np.ndarray:
    """The mass beyond each panel under exponential decay in `t`, and the relative error of that model, stacked.

    The decay rates are measured across the two halves of the panel: between adjacent nodes the rounding noise of the
    inner integrals is as large as the decay. A relative error of 1 covers any lighter tail. A rate that may be
    changing adds to it, up to the factor that `bound_tail` assumes with no knowledge of the change.
    """
    columns = NODE_COUNT // 2 * (1 + side[:, None] * np.array([-1, 0, 1]))
    magnitudes = np.abs(np.take_along_axis(values, columns[None], -1))
    log_errors = np.take_along_axis(errors, columns[None], -1) / magnitudes
    inner_rate, outer_rate = np.moveaxis(-np.diff(np.log(magnitudes)), -1, 0) / half_width
    outer_rate = np.fmax(outer_rate, _MIN_DECAY_RATE)
    rate_change = np.abs(inner_rate - outer_rate) + log_errors @ [1, 2, 1] / half_width
    # To first order, a rate with derivative -d multiplies the tail's mass by 1 + d / rate**2.
    relative_error = 1 + _SAFETY_FACTOR * rate_change / (half_width * outer_rate**2)
    return np.array([magnitudes[..., -1] / outer_rate, np.fmin(relative_error, _SAFETY_FACTOR - 1)])


def extrapolate_tail(
    forecast: np.ndarray,
    bound: np.ndarray,
    start: np.ndarray,
    width: np.ndarray,
    measured: np.ndarray,
    measured_error: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """The integral and error of a tail that begins at the value `start`, and whose first `width` holds `measured`.

    `forecast` and `bound` are the results of `forecast_tail` and `bound_tail` for the preceding panel.
    """
    mass, relative_error = forecast
    integral = np.sign(start) * mass
    remainder = integral * np.exp(-width * start / integral)
    mismatch = np.abs(integral - remainder - measured)
    error = relative_error * np.abs(remainder) + _SAFETY_FACTOR * mismatch + measured_error
    return integral, np.fmin(error, np.maximum(bound - mass, mass))
