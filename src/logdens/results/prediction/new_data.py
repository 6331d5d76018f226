"""Binding new data with the levels and the matrix columns of a fit."""

from collections.abc import Collection, Hashable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from logdens.core.errors import DataError, format_names
from logdens.model.array_types import DataValue
from logdens.model.binding import build_inputs, get_all_data, replace_data
from logdens.model.data import is_same_data, take_rows
from logdens.model.frames import drop_columns, get_matrix_columns, read_table
from logdens.model.kernel import Kernel, rebind_data
from logdens.model.label_array import LabelArray
from logdens.model.label_flow import trace_label_flow
from logdens.model.levels import Levels, format_labels
from logdens.model.sources import select_matrix_columns
from logdens.results.prediction import new_groups
from logdens.results.prediction.new_groups import GroupAxis
from logdens.results.prediction.placeholders import build_model, fill_observations, replace_kernel_data
from logdens.results.provenance import find_changed_data, get_provenance

_SIZE_HINT = 'Give each group-level parameter independent elements, sized as in ld.Normal(0, tau).expand(["group"]).'


@dataclass(frozen=True)
class NewData:
    """A kernel before and after new data are bound, and how those relate to the training data.

    Attributes:
        old: The caller's kernel, with the levels of the fit and any new groups.
        new: `old` with the new data.
        training: The data that the draws belong to, by name.
        unavailable: The names for which `training` holds only a placeholder of the training shape.
        offered: The names whose values the caller gave.
        relabelled: By column, the training levels that were discarded because every group is drawn anew.
        grown: The training shape of each parameter that has gained elements for new groups.
    """

    old: Kernel
    new: Kernel
    training: Mapping[str, DataValue]
    unavailable: frozenset[str]
    offered: frozenset[str]
    relabelled: Mapping[str, Levels] = field(default_factory=dict)
    grown: Mapping[str, tuple[int, ...]] = field(default_factory=dict)


def bind_new_data(
    kernel: Kernel, draws: object, data: object, drawn: Collection[str], optional: Collection[str]
) -> NewData:
    """Bind `data` to `kernel` with the levels of `draws`. A frame may lack the columns in `optional`.

    An unseen label adds a level. If all the parameters that a column indexes are in `drawn`, it resets the levels.
    """
    structure = kernel.structure
    table = {} if data is None else structure.flatten_values(read_table(data))
    if isinstance(data, Mapping):
        # Unlike a frame's extra column, an unused key is a misspelling that would leave the old covariate in place.
        unused = [name for name in table if isinstance(name, str) and name not in structure.bindable_names]
        if unused:
            kernel.given(**dict.fromkeys(unused, 0))
    kernel, table = _order_matrix_columns(kernel, draws, table)
    offered, fit_levels = structure.bindable_names.intersection(table), _get_fit_levels(kernel, draws)
    levels = {name: each for name, each in {**kernel._levels, **fit_levels}.items() if name not in structure.observed}
    # Labels that the caller bound to the kernel are new data too.
    bound = {
        name: LabelArray(kernel.inputs.data[name], kernel._levels[name])
        for name in fit_levels.keys() & kernel._levels.keys() & kernel.inputs.data.keys()
    }
    columns = bound | {name: table[name] for name in offered}
    new_labels = {
        name: labels
        for name in levels.keys() & columns.keys()
        if (labels := new_groups.find_new_labels(name, columns[name], levels[name]))
    }
    axes = _find_group_axes(kernel, draws, levels, new_labels) if new_labels or (len(offered) > 1 and levels) else []
    relabelled = {
        name: axis.levels
        for axis in axes
        if axis.new_labels and drawn and all(each in drawn for each, _ in axis.list_members(structure.parameters))
        for name in axis.columns
    }
    axes = [axis for axis in axes if axis.groups and axis.columns.isdisjoint(relabelled)]
    axes = [axis for axis in axes if not axis.list_members(structure.observed)]  # Otherwise the rows are the groups.
    if moved := {
        name for axis in axes for name in axis.columns if name in bound and name not in table and axis.new_labels
    }:
        table, offered = {**table, **{name: bound[name] for name in moved}}, offered | moved
    outdated = {name for axis in axes for name in axis.columns if name in bound and axis.new_labels}
    kernel = _remove_columns(
        kernel, {name for name in outdated if new_groups.find_new_labels(name, bound[name], levels[name])}
    )
    if fit_levels := {name: labels for name, labels in fit_levels.items() if name not in relabelled}:
        # Integers that were bound without levels may be the fit's labels.
        uncoded = {
            name: kernel.inputs.data[name] for name in fit_levels.keys() & kernel.inputs.data - kernel._levels.keys()
        }
        kernel = rebind_data(kernel, uncoded, levels=fit_levels, optional=structure.data_names)
    result = NewData(kernel, kernel, *_get_training_data(kernel, draws), offered, relabelled)
    if axes:
        result, table = _add_groups(result, axes, table)
    if not table or (offered and offered.isdisjoint(table)):
        return result
    reset = offered.intersection(relabelled)
    optional = {*optional, *offered.difference(table)}
    return replace(result, new=rebind_data(result.new, table, reset=reset, optional=optional))


def _remove_columns(kernel: Kernel, names: Collection[str]) -> Kernel:
    if not names:
        return kernel
    columns = kernel._copy_columns()
    for name in names:
        columns.remove_column(name)
    inputs = build_inputs(kernel.structure, kernel.inputs, columns)
    return Kernel(kernel.structure, inputs, columns.levels, columns.sources)


def _find_group_axes(
    kernel: Kernel, draws: object, levels: Mapping[str, Levels], new_labels: Mapping[str, tuple[Hashable, ...]]
) -> list[GroupAxis]:
    """The labelled axes of the model on its training data."""
    data = get_all_data(kernel.inputs) | _get_training_data(kernel, draws)[0]
    inputs = replace_data(kernel.structure, kernel.inputs, data)
    flow = trace_label_flow(
        kernel.structure, replace(inputs, levels=tuple(sorted({**kernel._levels, **levels}.items())))
    )
    return new_groups.find_group_axes(flow, levels, new_labels)


def _add_groups(
    new_data: NewData, axes: list[GroupAxis], table: Mapping[str, Any]
) -> tuple[NewData, Mapping[str, Any]]:
    """Add the new labels of `axes` to the model, and move the group-level data in `table` to their groups' rows."""
    kernel, structure, training = new_data.old, new_data.old.structure, dict(new_data.training)
    columns, overrides, consumed = kernel._copy_columns(), {}, set()
    columns.levels |= {name: axis.extended_levels for axis in axes for name in axis.columns}
    sizes: dict[str, dict[int, int]] = {}
    for axis in axes:
        new_groups.require_distinct_labels(axis)
        size = len(axis.extended_levels)
        for name, position in axis.list_members(structure.parameters) if axis.new_labels else ():
            sizes.setdefault(name, {})[position] = size
            # An integer that sizes the prior counts the groups.
            for count in structure.owners[name].function.names:
                if isinstance(training.get(count), int) and training[count] == len(axis.levels):
                    columns.data[count] = training[count] = size
                    consumed.add(count)
        for name, position in axis.list_members(training):
            known = np.asarray(training[name])
            given = (
                None
                if position
                else new_groups.read_group_values(name, axis, table, len(known), columns.levels.get(name))
            )
            if given is None and not axis.new_labels:
                continue
            if name in new_data.unavailable or not is_same_data(columns.data.get(name, 0), training[name]):
                raise DataError(f"Data {name!r} lack the values of the fit's groups. Pass the kernel that was sampled.")
            columns.data[name] = training[name] = new_groups.extend_group_data(name, axis, known, given)
            columns.sources.pop(name, None)
            assert given is not None
            overrides[name] = np.array(columns.data[name], np.result_type(columns.data[name], given[1]))
            overrides[name][given[0]] = given[1]
            consumed.add(name)
    extended = new_groups.resize_priors(kernel, sizes) if sizes else structure
    old = Kernel(extended, build_inputs(extended, kernel.inputs, columns), columns.levels, columns.sources)
    new = replace(old, inputs=replace_data(extended, old.inputs, get_all_data(old.inputs) | overrides))
    grown = {}
    if any(axis.new_labels for axis in axes):
        # The caller's data may hold columns that only the function of `Fit.apply` reads.
        unbound = dict.fromkeys(new_data.offered.difference(training, structure.observed), np.zeros(()))
        filled = fill_observations(kernel, unbound | dict(new_data.training))
        original = build_model(filled)
        resized = build_model(replace_kernel_data(old, get_all_data(filled.inputs) | training))
        labels = format_labels(tuple(label for axis in axes for label in axis.new_labels))
        names = format_names(sorted(name for axis in axes if axis.new_labels for name in axis.columns))
        subject = f"Data {names} have the unseen label {labels}, but the model cannot take a new group"
        new_groups.require_same_training_terms(original, resized, subject, _SIZE_HINT)
        grown = {name: shape for name, shape in original.layout.shapes.items() if shape != resized.layout.shapes[name]}
    return replace(new_data, old=old, new=new, training=training, grown=grown), drop_columns(table, consumed)


def _order_matrix_columns(kernel: Kernel, draws: object, table: Mapping[str, Any]) -> tuple[Kernel, Mapping[str, Any]]:
    """Put the columns of each frame that is bound as a matrix, in `kernel` or `table`, in the order of the fit."""
    provenance = get_provenance(draws)
    if provenance is None or provenance.kernel is kernel:
        return kernel, table
    for name, expected in provenance.matrix_columns.items():
        if name in table and get_matrix_columns(table[name]):
            table = {**table, name: select_matrix_columns(name, table[name], expected)}
        source = kernel._sources.get(name)
        if source is None or source.column_names in ((), expected) or 1 in source.row_keys:
            continue
        if set(source.column_names) != set(expected):
            raise DataError(
                f"The fit was sampled with the columns {format_labels(expected)} of {name!r}, but the kernel holds "
                f"{format_labels(source.column_names)}. Select the same columns, or bind .to_numpy()."
            )
        columns, order = kernel._copy_columns(), Levels(source.column_names).find_codes(expected)
        columns.data[name] = take_rows(columns.data[name], order, 1)
        columns.sources[name] = replace(source, column_names=expected, indexes=source.indexes[:1])
        inputs = build_inputs(kernel.structure, kernel.inputs, columns)
        kernel = Kernel(kernel.structure, inputs, columns.levels, columns.sources)
    return kernel, table


def _get_fit_levels(kernel: Kernel, draws: object) -> dict[str, Levels]:
    """The levels that a fit was sampled with, for the columns of `kernel`. Empty for other draws."""
    provenance = get_provenance(draws)
    if provenance is None or provenance.kernel is kernel:
        return {}
    levels = provenance.restore_levels(kernel)
    if not provenance.has_signature:  # Such a file records only the levels that label an axis.
        levels = {
            axis.name: Levels(axis.levels) for axes in getattr(draws, "labels", {}).values() for axis in axes if axis
        }
    for name in sorted(kernel._levels.keys() - levels.keys()) if provenance.has_signature else ():
        are_codes = kernel._levels[name] == tuple(range(len(kernel._levels[name])))
        if not are_codes and name not in kernel.structure.observed and name in find_changed_data(draws, kernel):
            raise DataError(
                f"Data {name!r} are labels, but the fit was sampled with numbers, so the labels have no known "
                f"codes. Bind {name!r} as the numbers that the fit used."
            )
    return {name: labels for name, labels in levels.items() if name in kernel.structure.bindable_names}


def _get_training_data(kernel: Kernel, draws: object) -> tuple[dict[str, DataValue], frozenset[str]]:
    """The data that the draws belong to, and the names for which these are only placeholders."""
    data, provenance = get_all_data(kernel.inputs), get_provenance(draws)
    if provenance is None:
        return data, frozenset()
    if provenance.kernel is not None:
        return data | get_all_data(provenance.kernel.inputs), frozenset()
    changed = {*find_changed_data(draws, kernel), *(provenance.data_digests.keys() - data.keys())}
    if changed and provenance.has_signature:
        placeholders = provenance.synthesize_data() | provenance.integers
        data |= {name: placeholders[name] for name in changed}
    unavailable = changed - set(kernel.structure.observed)
    # Observations that a saved fit records only as a hash cannot be conditioned on.
    return {name: value for name, value in data.items() if name not in changed - unavailable}, frozenset(unavailable)
