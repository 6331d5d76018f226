"""The labels of the axes of a model's reported quantities: the levels of a column, or the columns of a matrix."""

from collections.abc import Mapping
from typing import NamedTuple

from logdens.model.label_flow import Indexer, trace_label_flow
from logdens.model.levels import Levels
from logdens.model.scope import Inputs
from logdens.model.sources import Source
from logdens.model.structure import Structure


class AxisLabels(NamedTuple):
    """The labels along one axis, and the name of the data that they come from."""

    name: str
    levels: Levels


def find_axis_labels(
    structure: Structure, inputs: Inputs, sources: Mapping[str, Source]
) -> dict[str, tuple[AxisLabels | None, ...]]:
    """For each reported quantity with a labelled axis, the labels of each of its axes, or None.

    Of several columns that share an axis, the first in alphabetical order names it. Matrices label an axis only if
    they agree on its labels.
    """
    levels = {name: each for name, each in inputs.levels if name in inputs.data}
    matrices = {name: source.column_names for name, source in sorted(sources.items()) if source.column_names}
    if not levels and not matrices:
        return {}
    structure, flow = structure.joint if structure.integrals else structure, trace_label_flow(structure, inputs)
    labels: dict[tuple[str, int], AxisLabels] = {}
    for members in flow.matrix_axes:
        names = [name for name in matrices if (name, 1) in members and 1 not in sources[name].row_keys]
        if len({matrices[name] for name in names}) == 1:
            labels |= dict.fromkeys(members, AxisLabels(names[0], Levels(matrices[names[0]])))
    for group in flow.groups:
        names = [name for name in levels if Indexer(name, 0) in group.indexers]
        names = [name for name in names if name in group.size_columns] or names
        if names and len(levels[names[0]]) == group.size:
            labels |= dict.fromkeys(group.members, AxisLabels(names[0], levels[names[0]]))
    reported = {*structure.parameters, *(name for name in structure.derived if not name.startswith("_"))}
    return {
        name: tuple(labels.get((name, axis)) for axis in range(flow.ranks[name]))
        for name in sorted(reported.intersection(name for name, _ in labels))
    }
