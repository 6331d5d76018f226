"""The names of the scalars in a fit, such as `beta[0]` and `effect[voiced]`, and their selection by name."""

import itertools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from logdens.core.errors import suggest_name
from logdens.model.draws import Draws


class Labels(NamedTuple):
    """The labels along one axis of a quantity, and the name of the data that they come from."""

    name: str
    levels: tuple[str | int | float, ...]


type AxisLabels = Sequence[Labels | None]


class Element(NamedTuple):
    """One scalar: its quantity's `name`, its `flat_index` in C order, and its `title`, as in a summary."""

    name: str
    flat_index: int
    title: str


def get_row_names(name: str, shape: tuple[int, ...], labels: AxisLabels = ()) -> list[str]:
    """`beta[0]`, `beta[1]`, ... in C order, with an axis's labels in place of its numbers where it has them."""
    if not shape:
        return [name]
    axes = [axis.levels if axis else range(size) for size, axis in itertools.zip_longest(shape, labels)]
    return [f"{name}[{', '.join(map(str, coordinates))}]" for coordinates in itertools.product(*axes)]


def find_element(title: str, draws: Draws, labels: Mapping[str, AxisLabels]) -> Element:
    """Return the scalar that `title` names by its labels, or else by its indices. Raises `KeyError`."""
    for name, array in draws.items():
        if isinstance(title, str) and title.startswith(f"{name}[") and array.ndim > 2:
            shape = array.shape[2:]
            titles = get_row_names(name, shape, labels.get(name, ()))
            for candidates in (titles, get_row_names(name, shape)):
                for spelling in (title, title.replace(", ", ",").replace(",", ", ")):
                    if spelling in candidates:
                        return Element(name, index := candidates.index(spelling), titles[index])
            extent = f", from {titles[0]!r} to {titles[-1]!r}" if titles else ""
            raise KeyError(f"The fit has no {title!r}. {name!r} has shape {shape}{extent}.")
    raise KeyError(f"The fit has no {title!r}. {suggest_name(str(title), draws)}")
