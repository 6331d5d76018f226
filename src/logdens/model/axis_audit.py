"""Rejecting models in which it is ambiguous which element of an axis a label or an integer key selects."""

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import replace

import numpy as np

from logdens.core.errors import DataError, format_names
from logdens.core.precision import in_float64, to_numpy
from logdens.model import calls, queries
from logdens.model.alignment import find_sharing_columns, is_custom_index
from logdens.model.bound import Model
from logdens.model.label_flow import LabelFlow, trace_label_flow
from logdens.model.levels import Levels, format_labels
from logdens.model.sources import Source


def check_axes(model: Model, sources: Mapping[str, Source]) -> None:
    """Raise a `DataError` if a label or key of `model`, with data from `sources`, may select the wrong element."""
    _check_row_order(model, sources)
    _check_unaligned_indexes(model, sources)
    _check_integer_keys(model, sources)
    _check_unused_elements(model)
    _check_matrix_columns(model, sources)


def _check_matrix_columns(model: Model, sources: Mapping[str, Source]) -> None:
    """Raise a `DataError` if two frames that multiply the same coefficients have their columns in different orders."""
    names = [name for name, source in sources.items() if source.column_names and 1 not in source.row_keys]
    for first, second in itertools.combinations(sorted(names), 2):
        expected, actual = sources[first].column_names, sources[second].column_names
        if expected == actual or set(expected) != set(actual):
            continue
        if any(
            {(first, 1), (second, 1)} <= each for each in trace_label_flow(model.structure, model.inputs).matrix_axes
        ):
            raise DataError(
                f"Data {first!r} have the columns {format_labels(expected)} and {second!r} {format_labels(actual)}, "
                "but the model pairs them by position. Select the columns in the same order, or bind .to_numpy()."
            )


def check_computed_indices(flow: LabelFlow, levels: Mapping[str, Levels]) -> None:
    """Raise a `DataError` if an index that is computed from labelled columns can confuse their levels."""
    for group in flow.groups:
        for digit in sorted(group.digits):
            if not digit.is_leading and len(levels.get(digit.name, ())) > digit.radix:
                raise DataError(
                    f"Data {digit.name!r} have {len(levels[digit.name])} levels, but the index that is computed from "
                    f"them reserves {digit.radix} codes, so different labels select the same element. Correct the "
                    "multiplier, or index a matrix, as in b[row, column]."
                )
        indexing = set().union(*group.index_dependencies) & levels.keys()
        for first, second in itertools.product(sorted(group.non_affine & indexing), sorted(indexing)):
            if levels[first] == levels[second] or (levels[first].is_declared and levels[second].is_declared):
                continue
            is_crossed = any({first, second} <= names for names in group.index_dependencies)
            if not is_crossed or not set(levels[first]).isdisjoint(levels[second]):
                raise DataError(
                    f"Data {first!r} and {second!r} index one axis and have different levels, which cannot be shared "
                    f"because the index is not affine in {first!r}. Declare the categories of both, or bind each "
                    "multiplier and offset in the index as a Python int."
                )


def _check_unused_elements(model: Model) -> None:
    """Raise a `DataError` if an axis has more elements than inferred levels, unless its elements are exchangeable.

    A label that no row has shifts the codes of all later labels, and it is unknown where that label would sort.
    """
    levels = {name: each for name, each in model.levels.items() if name in model.inputs.data and each}
    if not levels:
        return
    flow = trace_label_flow(model.structure, model.inputs)
    sharing = find_sharing_columns(flow, levels)
    for names in [*sharing, *({name} for name in sorted(set(levels).difference(*sharing)))]:
        name = min(names)
        if levels[name].is_declared or levels[name].has_numeric_codes or names.intersection(model.structure.observed):
            continue
        radix = min((digit.radix for group in flow.groups for digit in group.digits if digit.name in names), default=0)
        if radix > len(levels[name]) and not _is_shift_invariant(model, flow, names):
            raise DataError(
                f"Data {format_names(sorted(names))} have {len(levels[name])} levels ({format_labels(levels[name])}) "
                f"but select among {radix} elements that the model treats differently, so it is unknown which element "
                "belongs to which label. Declare all levels with pd.Categorical(values, categories, ordered=True) or "
                "a polars Enum, or index an array with one element per level."
            )


@in_float64
def _is_shift_invariant(model: Model, flow: LabelFlow, names: set[str]) -> bool:
    """Whether each term keeps its value when the columns `names` gain a first level and parameters shift with it."""
    z = model.create_test_vector()
    values = to_numpy(calls.compute_value(model.stage_query(queries.constrain_vector, z, layout=model.layout), z))
    point = {name: values[name] for name in model.structure.parameters}
    shifted_point = dict(point)
    for group in flow.groups:
        shift = max((digit.stride for digit in group.digits if digit.name in names), default=0)
        for name, axis in group.members:
            if name in point:
                shifted_point[name] = np.roll(shifted_point[name], shift, axis)
    levels = {**model.levels, **{name: Levels(["", *model.levels[name]], is_declared=False) for name in names}}
    data = model.inputs.data | {name: np.asarray(model.inputs.data[name] + 1) for name in names}
    shifted = Model(model.structure, replace(model.inputs, data=data, levels=tuple(sorted(levels.items()))), levels)
    expected, actual = (
        to_numpy(calls.compute_value(each.stage_query(queries.compute_term_totals, model.example), parameters))
        for each, parameters in ((model, point), (shifted, shifted_point))
    )
    return all(np.isclose(actual[name], expected[name], rtol=1e-9, equal_nan=True) for name in expected)


def _check_row_order(model: Model, sources: Mapping[str, Source]) -> None:
    """Raise a `DataError` if data without a key lie along an axis whose order they cannot be assumed to follow."""
    if not model.levels and not any(source.is_reordered for source in sources.values()):
        return
    for group in trace_label_flow(model.structure, model.inputs).groups:
        members = sorted((name, axis) for name, axis in group.members if name in sources)
        positional = [name for name, axis in members if axis not in sources[name].row_keys]
        if not positional or not group.indexers:
            continue
        indexers = sorted({indexer.name for indexer in group.indexers})
        subject = f"Data {positional[0]!r} are indexed by {format_names(indexers)} and have no key"
        hint = f"Bind them as a Series indexed by {indexers[0]!r}, or in a table with the column {indexers[0]!r}."
        for name in sorted(group.size_columns & sources.keys()):
            codes = np.asarray(model.inputs.data[name])
            is_permutation = np.array_equal(np.sort(codes, None), np.arange(group.size)) and np.any(np.diff(codes) < 0)
            if is_permutation and any(sources[each].table is sources[name].table for each in positional):
                raise DataError(f"{subject}, and the rows of {name!r} are not in the order of its levels. {hint}")
        if any(sources[name].is_reordered for name, _ in members):
            raise DataError(f"{subject}, while other rows for that axis were reordered by their key. {hint}")
        for name, offset in sorted(group.indexers):
            levels = model.levels.get(name)
            is_inferred = levels is not None and offset == 0 and not levels.is_declared
            if levels and is_inferred and len(levels) < group.size and not levels.has_numeric_codes:
                raise DataError(f"{subject}, and their {group.size} rows exceed the {len(levels)} levels. {hint}")


def _check_unaligned_indexes(model: Model, sources: Mapping[str, Source]) -> None:
    """Raise a `DataError` if a pandas index that alignment did not apply lists a column's levels in another order."""
    for name, source in sources.items():
        for (axis, index), (column, levels) in itertools.product(enumerate(source.indexes), model.levels.items()):
            if axis in source.row_keys or len(index) != len(levels) or not levels.is_text:
                continue
            codes = levels.find_codes(index)
            if not np.array_equal(np.sort(codes), np.arange(len(levels))) or np.all(np.diff(codes) > 0):
                continue
            # With one row for each level, the index also labels the rows of `column` itself.
            if column in model.inputs.data and not np.array_equal(codes, model.inputs.data[column]):
                raise DataError(
                    f"Axis {axis} of data {name!r} has the labels of {column!r} in another order than its levels "
                    f"({format_labels(levels)}), and is matched by position. Reorder it with .reindex(kernel.levels"
                    f"[{column!r}], axis={axis}); if positions are intended, bind .to_numpy()."
                )


def _check_integer_keys(model: Model, sources: Mapping[str, Source]) -> None:
    """Raise a `DataError` if an integer index could be either a row number or a value of an unused integer key.

    Such a key cannot be applied, since a column of ranks looks the same. One named like the index is applied earlier.
    """
    data = {name: np.asarray(value) for name, value in model.inputs.data.items() if name in sources}
    integers = [name for name, value in data.items() if value.dtype.kind == "i" and name not in model.levels]
    for indexer, name in itertools.product(integers, data):
        source, values = sources[name], data[indexer]
        is_same_table = source.table is sources[indexer].table and not source.table.is_keywords
        if name == indexer or is_same_table or 0 in source.row_keys or not values.ndim:
            continue
        keys = {
            description: key for description, key in _list_integer_keys(source, model) if np.isin(values, key).all()
        }
        if not keys:
            continue
        groups = trace_label_flow(model.structure, model.inputs).groups
        indexers = {each for group in groups if (name, 0) in group.members for each in group.indexers}
        rows = [values + offset for column, offset in indexers if column == indexer]
        # A key that agrees with the row numbers shows that the table was sorted for this index.
        pairs = itertools.product(keys.values(), rows)
        if rows and not any(np.array_equal(key.take(each, mode="clip"), values) for key, each in pairs):
            description = next(iter(keys))
            raise DataError(
                f"Data {name!r} are indexed by {indexer!r}, whose values could be row numbers or values of "
                f"{description}, and the two select different rows. To match by key, rename {description} to "
                f"{indexer!r}; to match by row number, bind {name!r} as a NumPy array."
            )


def _list_integer_keys(source: Source, model: Model) -> Iterator[tuple[str, np.ndarray]]:
    """The description and values of the integer index and key columns of `source` that the model does not read."""
    for index in source.indexes[:1]:
        if index.dtype.kind in "iu" and is_custom_index(index) and index.is_unique:
            yield "their pandas index", np.asarray(index)
    for name, column in source.table.keys.items():
        if name not in model.inputs.data and (key := np.asarray(column)).dtype.kind in "iu":
            yield f"the column {name!r}", key
