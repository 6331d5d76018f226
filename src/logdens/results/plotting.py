"""The plots of a fit: each scalar's trace beside its prior and posterior, and pairs of scalars."""

import itertools
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
from scipy.special import ndtr

from logdens.core.errors import DataError
from logdens.core.plotting import (
    CONTEXT,
    DRAWS,
    MAX_PANELS,
    REFERENCE,
    add_legend,
    create_panels,
    format_label,
    get_plot_range,
    plot_histogram,
)
from logdens.core.scalar_names import select_round_robin
from logdens.model.bound import Model
from logdens.model.draws import Draws, flatten_elements
from logdens.model.trees import expand_names
from logdens.results.elements import AxisLabels, Element, find_element, get_row_names
from logdens.results.evaluate import sample_prior

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

# More traces than this hide each other.
MAX_TRACES = 8
_DEFAULT_PAIR_SCALARS = 6
# More points than this fill a scatter plot. Every divergence is shown nevertheless.
_MAX_POINT_COUNT = 4000
# The number of characters that fit above a trace, and beside a scatter plot.
_TITLE_WIDTH, _PAIR_LABEL_WIDTH = 40, 18
_DIVERGENCE_COLOR = "#c1272d"
_PRIOR_PROBABILITIES = ndtr(np.linspace(-2.8, 2.8, 29))


def plot_draws(
    draws: Draws,
    labels: Mapping[str, AxisLabels],
    diverging: np.ndarray | None,
    model: Model | None,
    names: str | Iterable[str] | None,
) -> "Figure":
    """Draw the figure of `Fit.plot` for the scalars `names` of `draws`, with the priors of `model` if it is known."""
    elements, caption = _select_elements(draws, labels, names, MAX_PANELS, range(1, 10 * MAX_PANELS + 1))
    indices: dict[str, tuple[int, ...]] = {}
    for name, index, _ in elements:
        indices[name] = (*indices.get(name, ()), index)

    figure, axes = create_panels(2 * len(elements), columns=2, size=(4.6, 1.8))
    priors = {} if model is None else sample_prior(model, indices)
    for (name, index, title), left, right in zip(elements, axes[::2], axes[1::2], strict=True):
        values = flatten_elements(draws[name])[..., index].astype(float)
        _plot_trace(left, values, diverging)
        _plot_density(right, values, priors[name][:, indices[name].index(index)] if name in priors else None)
        left.set_title(format_label(title, _TITLE_WIDTH), fontsize="medium")
    axes[-2].set_xlabel("draw")
    return _annotate_figure(figure, caption)


def plot_pairs(
    draws: Draws, labels: Mapping[str, AxisLabels], diverging: np.ndarray | None, names: str | Iterable[str] | None
) -> "Figure":
    """Draw the figure of `Fit.plot_pairs` for the scalars `names` of `draws`."""
    elements, caption = _select_elements(draws, labels, names, _DEFAULT_PAIR_SCALARS, range(2, MAX_PANELS + 1))
    columns = [flatten_elements(draws[name])[..., index].ravel().astype(float) for name, index, _ in elements]
    count, draw_count = len(columns), len(columns[0])
    divergent = np.flatnonzero([] if diverging is None else diverging)
    shown = np.linspace(0, draw_count - 1, min(draw_count, _MAX_POINT_COUNT)).astype(int)
    ranges = [_get_pair_range(column, divergent) for column in columns]

    figure, axes = create_panels(count**2, columns=count, size=(2.0, 2.0))
    for (row, column), panel in zip(np.ndindex(count, count), axes, strict=True):
        x, y = columns[column], columns[row]
        if column > row:
            panel.remove()
            continue
        if column == row:
            plot_histogram(panel, x, *ranges[column], label="")
        else:
            style: dict[str, Any] = {"linestyle": "", "marker": "o", "markeredgewidth": 0, "rasterized": True}
            panel.plot(x[shown], y[shown], color=DRAWS, alpha=0.25, markersize=2.2, **style)
            if divergent.size:
                style |= {"color": _DIVERGENCE_COLOR, "markersize": 3.5, "label": "divergence"}
                panel.plot(x[divergent], y[divergent], **style)
            panel.set_ylim(*ranges[row])
        panel.set_xlim(*ranges[column])
        if row == count - 1:
            panel.set_xlabel(format_label(elements[column].title, _PAIR_LABEL_WIDTH))
        else:
            panel.set_xticklabels([])
        if column == 0 < row:
            panel.set_ylabel(format_label(elements[row].title, _PAIR_LABEL_WIDTH))
        elif column < row:
            panel.set_yticklabels([])
    figure.align_labels()
    return _annotate_figure(figure, caption)


def _select_elements(
    draws: Draws,
    labels: Mapping[str, AxisLabels],
    names: str | Iterable[str] | None,
    default_count: int,
    allowed_counts: range,
) -> tuple[list[Element], str]:
    """Return the scalars that `names` selects, or up to `default_count` that vary, and a caption if that omits any."""

    def list_elements(name: str) -> list[Element]:
        if name not in draws:
            return [find_element(name, draws, labels)]
        titles = get_row_names(name, draws[name].shape[2:], labels.get(name, ()))
        return [Element(name, index, title) for index, title in enumerate(titles)]

    requested = draws if names is None else expand_names(names, draws)
    try:
        elements, caption = [element for name in requested for element in list_elements(name)], ""
    except KeyError as error:
        raise DataError(error.args[0]) from None
    if names is None:
        varies = np.concatenate([np.any(array != array[0, 0], axis=(0, 1)).ravel() for array in draws.values()])
        candidates = list(itertools.compress(elements, varies)) or elements
        elements = [
            candidates[index] for index in select_round_robin([each.name for each in candidates], default_count)
        ]
        if len(elements) < len(candidates):
            caption = f"{len(elements)} of {len(candidates):,} scalars; name others to see them"
    if len(elements) not in allowed_counts:
        raise DataError(
            f"The plot takes {allowed_counts[0]} to {allowed_counts[-1]} scalars; got {len(elements):,}. Select them "
            'with names, such as ["beta[0]", "sigma"].'
        )
    return elements, caption


def _annotate_figure(figure: "Figure", caption: str) -> "Figure":
    add_legend(figure)
    if caption:
        figure.supxlabel(caption, size=9, color=CONTEXT)
    return figure


def _get_pair_range(values: np.ndarray, divergent: np.ndarray) -> tuple[float, float]:
    """Return the axis limits for `values`, which omit far outliers unless their index is in `divergent`."""
    is_finite = np.isfinite(values)
    low, high = get_plot_range(values[is_finite] if is_finite.any() else np.zeros(1))
    marked = np.take(values, divergent)
    limits = np.append(np.extract(np.isfinite(marked), marked), (low, high))
    low, high = float(limits.min()), float(limits.max())
    margin = 0.03 * (high - low)
    return low - margin, high + margin


def _plot_trace(panel: "Axes", values: np.ndarray, diverging: np.ndarray | None) -> None:
    panel.set_prop_cycle(color=[DRAWS, "#3a923a", "#9372b2", "#2eabb8", "#845b53", "#d684bd", "#a9aa35", CONTEXT])
    panel.plot(values[:MAX_TRACES].T, linewidth=0.5, alpha=0.7)
    panel.margins(x=0)
    if diverging is not None and diverging.any():
        draw_indices = np.flatnonzero(diverging.any(axis=0))
        bottom = panel.get_xaxis_transform()
        panel.plot(
            draw_indices,
            np.full(draw_indices.size, 0.02),
            "|",
            color=_DIVERGENCE_COLOR,
            transform=bottom,
            label="divergence",
        )


def _plot_density(panel: "Axes", values: np.ndarray, prior: np.ndarray | None) -> None:
    values = values[np.isfinite(values)]
    if not values.size:
        return
    low, high = get_plot_range(values)
    plot_histogram(panel, values, low, high, "posterior")
    if prior is None or np.unique(prior := prior[np.isfinite(prior)]).size < prior.size / 2 + 1:
        return
    # Bins of known probability resolve a prior of any width, also one that is flat across the whole posterior.
    edges = np.quantile(prior, _PRIOR_PROBABILITIES)
    with np.errstate(all="ignore"):
        density = np.diff(_PRIOR_PROBABILITIES) / np.diff(edges)
    top = panel.get_ylim()[1]
    panel.plot((edges[1:] + edges[:-1]) / 2, density, color=REFERENCE, label="prior")
    width, (start, stop) = high - low, np.quantile(prior, [0.02, 0.98])
    panel.set_xlim(np.clip(start, low - width, low), np.clip(stop, high, high + width))
    panel.set_ylim(0, np.clip(1.05 * np.nanmax(density), top, 1.5 * top))
