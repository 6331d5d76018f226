"""Adaptive Clenshaw-Curtis panels along many lines at once: for kinks, discontinuities and very heavy tails.

Each line is integrated in `t`, where `x = 3 sinh(t)` is the distance from the first mode in its sds. A panel is
bisected until the polynomial through its nodes fits, and panels are appended until the tails are negligible.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from logdens.core.chebyshev import NODE_COUNT, NODES, TO_COEFFICIENTS, WEIGHTS
from logdens.quadrature.ridge_detection import (
    gather_neighbor_log_values,
    has_log_residual,
    has_unresolved_maximum,
    is_steep,
)
from logdens.quadrature.tail_bounds import bound_tail, extrapolate_tail, forecast_tail

# The initial panels end at these numbers of sds from each mode.
BREAKPOINTS = np.array([-20.0, -3.2, 0.0, 3.2, 20.0])
# The largest `t`. Beyond 1e100 sds, the arithmetic of a user's density overflows.
MAX_COORDINATE = 230.0
# `x` is nearly linear in `t` within this many sds.
_LINEAR_RANGE = 3.0
# A line that needs more panels than this in one round is refining rounding noise.
_MAX_ACTIVE_PANELS = 2048
_MIN_RELATIVE_WIDTH = 1e-14
# Beyond this `t`, a ridge may be narrower than the narrowest panel.
_RESOLUTION_LIMIT = 18.0
# A line whose indivisible panels leave this relative error is too noisy to show the decay of the outer integrand.
_MAX_ROUNDING_FRACTION = 0.1
_TO_LAST_COEFFICIENTS = TO_COEFFICIENTS[:, -4:]


class PanelValues(NamedTuple):
    """The integrands at the nodes of `p` panels: `(integrands, p, 17)` `values`, and `(p, 17)` logs of the first.

    If the values are inner integrals, they have `errors`, and `is_unresolved` marks those whose line crosses a ridge
    too narrow for floating point. Otherwise they may have `switching_values`, which change sign at discontinuities.
    """

    log_values: np.ndarray
    values: np.ndarray
    errors: np.ndarray | None = None
    switching_values: np.ndarray | None = None
    is_unresolved: np.ndarray | None = None


class LineIntegrals(NamedTuple):
    """The `(integrands, lines)` integrals and errors, each line's largest log value, and which lines are unresolved.

    For a single line, each row of `panels` holds a panel's two endpoints and the first integrand at its nodes.
    """

    value: np.ndarray
    error: np.ndarray
    max_log_value: np.ndarray
    is_unresolved: np.ndarray
    panels: np.ndarray


def to_distance(t: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """`x(t)` and the log of its derivative."""
    return _LINEAR_RANGE * np.sinh(t), np.log(_LINEAR_RANGE * np.cosh(t))


def to_coordinate(x: np.ndarray | np.floating) -> np.ndarray:
    """`t(x)`."""
    return np.arcsinh(x / _LINEAR_RANGE)


def integrate_lines(
    evaluate_panels: Callable[[np.ndarray, np.ndarray], PanelValues],
    breakpoints: np.ndarray,
    tolerance: np.ndarray,
    min_scale: np.ndarray,
    has_budget: Callable[[], bool],
    resolve_ridges: bool = False,
) -> LineIntegrals:
    """Integrate `evaluate_panels(line, t)` over all `t`, from panels between the sorted `(lines, b)` `breakpoints`.

    Each integrand's error is reduced to its `tolerance` times the sum of its magnitude and its `min_scale`, while
    `has_budget()`. With `resolve_ridges`, every local maximum of the log-density is resolved, however low it appears.
    """
    line_count, integrand_count = len(breakpoints), len(tolerance)
    value, error = np.zeros((2, integrand_count, line_count))
    max_log_value, rounding_error = np.full(line_count, -np.inf), np.zeros(line_count)
    is_unresolved, accepted_panels = np.zeros(line_count, bool), [np.empty((0, 2 + NODE_COUNT))]

    # These arrays have an entry for each panel of the current round.
    line, index = np.nonzero(np.diff(breakpoints) > 0)
    low, high = breakpoints[line, index], breakpoints[line, index + 1]
    side = (high == breakpoints[line, -1]).astype(int) - (low == breakpoints[line, 0])
    neighbors, parent_bound = np.full((len(line), 2), np.inf), np.full((integrand_count, len(line)), np.inf)
    parent_forecast = np.zeros((2, *parent_bound.shape))
    while len(line):
        half_width, midpoint = (high - low) / 2, (high + low) / 2
        nodes = evaluate_panels(line, midpoint[:, None] + half_width[:, None] * NODES)
        allowed_error = tolerance[:, None] * (np.abs(nodes.values) @ WEIGHTS * half_width / 4 + min_scale[:, line] / 50)
        inner_error = 0.0 if nodes.errors is None else nodes.errors @ WEIGHTS * half_width
        np.maximum.at(max_log_value, line, nodes.log_values.max(1))
        is_divisible = half_width > _MIN_RELATIVE_WIDTH * (1 + np.abs(midpoint))
        is_far = np.abs(midpoint) > _RESOLUTION_LIMIT
        # Near the modes, an apparent maximum inside the narrowest panel is a discontinuity perturbed by rounding.
        fit_error = _estimate_fit_error(nodes, half_width, max_log_value[line], is_divisible | is_far)

        can_refine = has_budget() and len(line) < _MAX_ACTIVE_PANELS * line_count
        tail, is_divergent, is_increasing = bound_tail(nodes.values, nodes.log_values, side, half_width)
        has_ridge = np.zeros(len(line), bool)
        if resolve_ridges:
            neighbors = gather_neighbor_log_values(nodes.log_values, line, low, high, neighbors)
            has_ridge = has_unresolved_maximum(nodes.log_values, neighbors)
            is_limited = ~is_divisible & is_far
            is_unresolved[line[has_ridge & is_limited & is_steep(nodes.log_values)]] = True
            np.add.at(rounding_error, line[is_limited], fit_error[0, is_limited])
            # A panel that increases to the line's end is bisected too, to be adjacent to its extension next round.
            has_ridge |= is_increasing & (np.abs(midpoint) < MAX_COORDINATE / 2)
            fit_error += min_scale[:, line] * (has_ridge & is_divisible & (not can_refine))
            if nodes.errors is None:
                has_ridge |= has_log_residual(nodes.log_values, _TO_LAST_COEFFICIENTS, tolerance[0])
        integral, panel_error = nodes.values @ WEIGHTS * half_width, fit_error + inner_error
        is_extrapolated = np.zeros(len(line), bool)
        if nodes.is_unresolved is not None:
            # Where the inner integrals may miss the ridge, the line ends with the tail of the preceding panel.
            is_extrapolated = (parent_bound[0] < np.inf) & nodes.is_unresolved.any(1)
            start = nodes.values[:, np.arange(len(line)), np.where(side > 0, 0, -1)]
            extrapolation = extrapolate_tail(
                parent_forecast, parent_bound, start, 2 * half_width, integral, panel_error
            )
            integral, panel_error = np.where(is_extrapolated, extrapolation, (integral, panel_error))
        is_refinable = can_refine & ~is_extrapolated
        split = ((fit_error > allowed_error + 4 * inner_error).any(0) | has_ridge) & is_divisible & is_refinable
        end = np.where(side > 0, high, low)
        is_at_limit = side * end >= MAX_COORDINATE
        # A curved support may lie far along the line, and zeros do not indicate the direction.
        is_empty = (side != 0) & (max_log_value[line] == -np.inf)
        extend = ((tail > allowed_error).any(0) | is_increasing | is_empty) & ~is_at_limit & is_refinable
        extension_bound = np.where(is_increasing | is_empty, np.inf, tail)[:, extend]
        tail = np.where(extend, 0, tail)
        integral[:, split] = panel_error[:, split] = 0
        integral[is_at_limit & is_divergent & (tail > 0)] = np.nan
        np.add.at(value.T, line, integral.T)
        np.add.at(error.T, line, (panel_error + np.where(is_extrapolated, 0, tail)).T)
        if line_count == 1:
            accepted_panels.append(np.column_stack([low, high, nodes.values[0]])[~split & ~is_extrapolated])

        child_count = 2 * split.sum()
        stride = np.maximum(1.5, 2 * half_width + np.abs(end) / 4)
        if nodes.is_unresolved is not None and nodes.errors is not None:
            # A long stride could pass the resolution limit, and its resolved part would be extrapolated too.
            stride = np.where(np.abs(end) < _RESOLUTION_LIMIT, 1.5, stride)
            forecast = forecast_tail(nodes.values, nodes.errors, side, half_width)[..., extend]
            parent_forecast = np.concatenate([np.zeros((2, integrand_count, child_count)), forecast], axis=-1)
        new_end = np.clip(end + side * stride, -MAX_COORDINATE, MAX_COORDINATE)
        line = np.concatenate([line[split], line[split], line[extend]])
        low = np.concatenate([low[split], midpoint[split], np.minimum(end, new_end)[extend]])
        high = np.concatenate([midpoint[split], high[split], np.maximum(end, new_end)[extend]])
        side = np.concatenate([np.zeros(child_count, int), side[extend]])
        neighbors = np.concatenate([neighbors[split], neighbors[split], np.full((extend.sum(), 2), np.inf)])
        parent_bound = np.hstack([np.full((integrand_count, child_count), np.inf), extension_bound])
    is_unresolved |= rounding_error > _MAX_ROUNDING_FRACTION * value[0]
    return LineIntegrals(value, error, max_log_value, is_unresolved, np.concatenate(accepted_panels))


def _estimate_fit_error(
    nodes: PanelValues, half_width: np.ndarray, line_maxima: np.ndarray, may_hold_ridge: np.ndarray
) -> np.ndarray:
    """The `(integrands, panels)` error of integrating each panel's interpolant."""
    # The last coefficients also bound the error at a kink or a discontinuity, which two rules' difference does not.
    error = 2 * half_width * np.abs(nodes.values @ _TO_LAST_COEFFICIENTS).sum(-1)
    panel_maxima = nodes.log_values.max(1)
    ridge_heights = _bound_maximum_between_nodes(nodes.log_values, panel_maxima >= line_maxima - 1)
    error += ridge_heights * np.where(may_hold_ridge, half_width, 0)
    if nodes.switching_values is not None:
        # A panel whose nodes all lie outside the support gives no information on the density inside.
        heights = np.where(panel_maxima > -np.inf, np.abs(nodes.values).max((0, 2)), 1.0)
        error += _may_switch_twice(nodes.switching_values) * heights * half_width
    return error


def _bound_maximum_between_nodes(log_values: np.ndarray, is_highest_panel: np.ndarray) -> np.ndarray:
    """The possible height of a ridge between nodes, from a parabola through `log_values`, which do not underflow."""
    argmax = log_values.argmax(1)
    stencil = np.clip(argmax, 1, NODE_COUNT - 2)[:, None] + [-1, 0, 1]
    heights, positions = np.take_along_axis(log_values, stencil, 1).T, NODES[stencil].T
    spacings = np.diff(positions, axis=0)
    derivatives = np.diff(heights, axis=0) / spacings
    curvature = 2 * (derivatives[0] - derivatives[1]) / spacings.sum(0)
    vertex, excess = positions[:2].mean(0) + derivatives[0] / curvature, curvature * spacings.max(0) ** 2 / 2
    is_inside = (argmax == stencil[:, 1]) | (is_highest_panel & (np.abs(vertex) < 1.01))
    return np.where(is_inside & (excess > 2) & (excess < np.inf), np.exp(np.minimum(heights.max(0) + excess, 50)), 0)


def _may_switch_twice(switching_values: np.ndarray) -> np.ndarray:
    """Whether two sign changes, of one switching function or of two, may lie between adjacent nodes of each panel."""
    is_positive, magnitudes = switching_values > 0, np.abs(switching_values)
    sign_changes = is_positive[..., 1:] != is_positive[..., :-1]
    nearest = np.clip(magnitudes.argmin(-1, keepdims=True), 1, NODE_COUNT - 2)
    left, center, right = (np.take_along_axis(magnitudes, nearest + offset, -1)[..., 0] for offset in (-1, 0, 1))
    # A derivative that halves within one spacing indicates a minimum, which may precede a panel's first inner node.
    spacings = np.diff(NODES)[nearest[..., 0] - 1], np.diff(NODES)[nearest[..., 0]]
    left_derivative, right_derivative = (center - left) / spacings[0], (right - center) / spacings[1]
    max_derivative = np.maximum(np.abs(left_derivative), np.abs(right_derivative))
    has_minimum = right_derivative - left_derivative > max_derivative / 2
    may_reach_zero = magnitudes.min(-1) < max_derivative * np.maximum(*spacings)
    return (has_minimum & may_reach_zero & ~sign_changes.any(-1)).any(0) | (sign_changes.sum(0) > 1).any(-1)
