"""Shared plotting utilities. Matplotlib is optional, and is imported only here, when a figure is created."""

import math
import re
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from logdens.core.errors import DataError, suggest_name
from logdens.core.scalar_names import group_by_array, select_round_robin

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

# A colour-blind-safe palette: blue for draws, orange for the reference and grey for context.
DRAWS, REFERENCE, CONTEXT = "#3274a1", "#d9730d", "#8c8c8c"
# More panels than this are illegible on one page.
MAX_PANELS = 12
_PANEL_INCHES = (3.6, 2.4)
# A tick label has up to 9 characters under `_FIXED_POINT_EXPONENTS`, and needs this width with its spacing.
_FIXED_POINT_EXPONENTS, _TICK_INCHES = (-3, 5), 1.0
_MAX_LABEL_LINES = 4


def create_panels(
    count: int, columns: int = 3, size: tuple[float, float] = _PANEL_INCHES
) -> tuple["Figure", list["Axes"]]:
    """Return a new figure and its `count` axes in row-major order. `size` is each panel's (width, height) in inches."""
    try:
        from matplotlib import pyplot
    except ImportError as error:
        raise ImportError("Plotting requires Matplotlib: pip install matplotlib.") from error
    columns = min(columns, count)
    rows = math.ceil(count / columns)
    figure = pyplot.figure(figsize=(size[0] * columns, size[1] * rows), layout="constrained")
    axes = [figure.add_subplot(rows, columns, index + 1) for index in range(count)]
    for panel in axes:
        panel.spines[["top", "right"]].set_visible(False)
        # Matplotlib's default spacing assumes labels of about four characters.
        panel.locator_params(axis="x", nbins=max(2, int(size[0] / _TICK_INCHES)), steps=[1, 2, 5, 10])
        # The label of the axis goes below its offset, such as "+1e6".
        panel.xaxis.labelpad = 14
        panel.ticklabel_format(scilimits=_FIXED_POINT_EXPONENTS)
    return figure, axes


def format_label(text: str, width: int = 32) -> str:
    """Wrap `text` at `width` characters, omit its middle if it is still too long, and escape it from mathtext."""
    # Names have few spaces, so a line also ends after a separator or before an index.
    lines = [line.strip() for line in re.findall(rf".{{1,{width}}}(?:$|(?<=[ _./])|(?=\[))|.{{1,{width}}}", text)]
    if len(lines) > _MAX_LABEL_LINES:
        lines = [lines[0], "…", *lines[2 - _MAX_LABEL_LINES :]]
    return "\n".join(lines).replace("$", r"\$")


def select_scalars(available: Sequence[str], names: str | Iterable[str] | None) -> list[int]:
    """Return the indices in `available` (`"mu"`, `"beta[0]"`, ...) of the scalars to plot.

    A name selects one scalar or a whole array. If `names` is None, up to `MAX_PANELS` are selected round-robin.
    """
    if names is None:
        return select_round_robin(available, MAX_PANELS)
    arrays = group_by_array(available)
    known = arrays | {label: [index] for index, label in enumerate(available)}
    indices = []
    for name in [names] if isinstance(names, str) else names:
        if name not in known:
            raise DataError(f"There is no {name!r} to plot. {suggest_name(name, arrays)}")
        indices += known[name]
    if not 0 < len(indices) <= 10 * MAX_PANELS:
        raise DataError(
            f"names must select 1 to {10 * MAX_PANELS} scalars; got {len(indices)}. Name individual elements."
        )
    return indices


def get_plot_range(values: np.ndarray) -> tuple[float, float]:
    """Return the range of the finite `values`, clipped at 5 interquartile ranges beyond the quartiles."""
    low, lower_quartile, upper_quartile, high = np.quantile(values, [0, 0.25, 0.75, 1])
    if upper_quartile > lower_quartile:
        low, high = (
            max(low, lower_quartile - 5 * (upper_quartile - lower_quartile)),
            min(high, upper_quartile + 5 * (upper_quartile - lower_quartile)),
        )
    margin = 0.0 if high - low > 1e-12 * abs(high) else max(abs(high), 1.0) / 2
    return low - margin, high + margin


def plot_histogram(panel: "Axes", values: np.ndarray, low: float, high: float, label: str, **style: Any) -> None:
    """Plot the density of `values` between `low` and `high`, normalized by the count of all values."""
    bin_count = min(50, math.ceil(math.sqrt(values.size)))
    if np.array_equal(values, np.round(values), equal_nan=True) and max(-low, high) < 2**50 and high - low >= 1:
        # Bins with unequal numbers of integers would show gaps and spikes that the distribution does not have.
        integer_count = math.floor(high) - math.ceil(low) + 1
        bin_width = math.ceil(integer_count / bin_count)
        low, bin_count = math.ceil(low) - 0.5, math.ceil(integer_count / bin_width)
        high = low + bin_width * bin_count
        panel.locator_params("x", integer=True, min_n_ticks=1)
    counts, edges = np.histogram(values, bins=bin_count, range=(low, high))
    style = style or {"color": DRAWS, "alpha": 0.55, "fill": True, "linewidth": 0}
    panel.stairs(counts / (values.size * np.diff(edges)), edges, label=label, **style)
    panel.set_yticks([])
    panel.spines["left"].set_visible(False)


def add_legend(figure: "Figure") -> None:
    """Add one legend for all panels at the top of `figure`."""
    pairs = (zip(*panel.get_legend_handles_labels(), strict=True) for panel in figure.axes)
    entries = {label: handle for pair in pairs for handle, label in pair}
    if entries:
        figure.legend(entries.values(), entries, loc="outside upper right", ncols=3, frameon=False)
