"""Binding data to a model, and joining the inputs of two kernels."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from logdens.core.errors import DataError, suggest_name
from logdens.core.precision import has_tracer
from logdens.model.alignment import Columns, align_columns, encode_axis_columns, needs_alignment, trace_columns
from logdens.model.array_types import DataValue
from logdens.model.data import convert_data
from logdens.model.frames import get_indexes, get_matrix_columns, read_table
from logdens.model.functions import get_static_data
from logdens.model.scope import Inputs
from logdens.model.sources import (
    Source,
    SourceTable,
    describe_table,
    match_matrix_columns,
    require_complete_replacement,
)
from logdens.model.structure import Structure
from logdens.model.trees import is_array_tree, is_node, split_array_tree


class KernelState(NamedTuple):
    """The parts from which a kernel is built. `columns` holds the data, and takes precedence over those of `inputs`."""

    structure: Structure
    inputs: Inputs
    columns: Columns


def declare_trees(structure: Structure, values: Mapping[Any, Any]) -> tuple[Structure, Mapping[Any, Any]]:
    """The structure whose data are trees or arrays as they are in `values`, and `values` with trees flattened."""
    trees, flat = dict(structure.trees), {}
    for name, value in values.items():
        if not structure.owners.keys().isdisjoint(structure.get_leaf_names(name)):
            raise DataError(f"{name!r} is a parameter, so it cannot be bound as data. Fix it with .fix({name}=...).")
        if is_node(value) if name in trees else name in structure.data_names and is_array_tree(value):
            if name in structure.observed:
                raise DataError(
                    f"The likelihood {name!r} scores one array, but its data are a {type(value).__name__} of several. "
                    "Give ld.likelihood a tree of distributions, or use ld.log_likelihood."
                )
            leaves, trees[name] = split_array_tree(name, value)
            flat.update(leaves)
        else:
            trees.pop(name, None)
            flat[name] = value
    return structure.replace_trees(trees), flat


def bind_trees_and_data(state: KernelState, data: object, keywords: Mapping[str, object]) -> KernelState:
    """The kernel after `given(data, **keywords)`. A tree replaces all that was bound under its name."""
    structure, inputs, columns = state
    given_names = [*keywords, *(data if isinstance(data, Mapping) else ())]
    if isinstance(data, Mapping):
        structure, data = declare_trees(structure, data)
    structure, keywords = declare_trees(structure, keywords)
    for name in given_names if structure is not state.structure else ():
        old_names, new_names = (
            each.get_leaf_names(name) if name in each.trees else [name] for each in (state.structure, structure)
        )
        for stale in set(old_names).difference(new_names):
            columns.remove_column(stale)
    return KernelState(structure, bind_data(structure, inputs, columns, data, keywords), columns)


def get_all_data(inputs: Inputs) -> dict[str, Any]:
    """The bound data, static integers included."""
    return {**inputs.data, **dict(inputs.integers)}


def replace_data(structure: Structure, inputs: Inputs, data: Mapping[str, Any]) -> Inputs:
    """`inputs` with other data, of which the Python ints that are arguments of a term are static."""
    static_names = structure.argument_names | structure.axis_names
    integers = {name: value for name, value in data.items() if isinstance(value, int) and name in static_names}
    arrays = {
        name: np.array(value) if isinstance(value, int) else value
        for name, value in data.items()
        if name not in integers
    }
    return replace(inputs, data=arrays, integers=tuple(sorted(integers.items())))


def bind_data(
    structure: Structure,
    inputs: Inputs,
    columns: Columns,
    data: object,
    keywords: Mapping[str, object],
    *,
    optional: Collection[str] | None = None,
) -> Inputs:
    """The inputs after `given(data, **keywords)`. `columns`, which holds the data of `inputs`, is updated in place.

    With `optional`, `data` hold new rows: all of their columns are bound, and they may lack those that it names.
    """
    table = {} if data is None else read_table(data)
    table = structure.flatten_values(table) if optional is not None else table
    used = [name for name in _select_used_columns(structure, list(table), list(keywords)) if name not in keywords]
    source_table = describe_table(table, structure.observed)
    keyword_table = describe_table(keywords, structure.observed, is_keywords=True)
    previous_sources = dict(columns.sources)
    # A column of distinct values may replace the bound column of its name, or be the key of a table of groups.
    deferred = [name for name in used if name in source_table.keys and name in columns.data and optional is None]
    for name in used:
        if name not in deferred:
            _bind_column(columns, name, table[name], source_table, is_prediction=optional is not None)
    for name, value in keywords.items():
        _bind_column(columns, name, value, keyword_table)
    key = next((name for name in deferred if _is_group_key(structure, inputs, columns, name, used)), None)
    for name in deferred:
        if name != key:
            _bind_column(columns, name, table[name], source_table)
    _require_concrete_static_data(structure, {name: columns.data[name] for name in [*used, *keywords]})
    inputs = build_aligned_inputs(structure, inputs, columns)
    require_complete_replacement(previous_sources, columns.sources, source_table, optional or ())
    return inputs


def _select_used_columns(structure: Structure, column_names: list[str], keywords: list[str]) -> list[str]:
    for name in [*column_names, *keywords]:
        if name in structure.owners:
            kind = "a derived quantity" if name in structure.derived else "a parameter"
            hint = "Drop or rename the column" if name in column_names else "Rename the data"
            alternative = "" if name in structure.derived else f", or fix the parameter with .fix({name}=...)"
            raise DataError(f"{name!r} is {kind}, so it cannot be bound as data. {hint}{alternative}.")
    for name in keywords:
        if name not in structure.bindable_names:
            raise DataError(f"No term uses data called {name!r}. {suggest_name(name, structure.bindable_names)}")
    used = [name for name in column_names if name in structure.bindable_names]
    # Ignoring a whole table would silently keep the old data.
    if column_names and not used and not keywords and structure.data_names:
        raise DataError(
            f"No term uses any of these columns. {suggest_name(str(column_names[0]), structure.data_names)}"
        )
    return used


def _require_concrete_static_data(structure: Structure, data: Mapping[str, DataValue]) -> None:
    for term in structure.terms.values():
        for name in get_static_data(term.function):
            if has_tracer(data.get(name)):
                raise DataError(
                    f"The {term.label} reads the values of {name!r} with NumPy or Python, so {name!r} cannot be traced "
                    "by jit, grad or vmap. Use jax.numpy on it in the model, or bind it outside the transformation."
                )


def _bind_column(
    columns: Columns, name: str, value: object, table: SourceTable, *, is_prediction: bool = False
) -> None:
    previous = columns.sources.get(name)
    value = match_matrix_columns(name, value, previous, is_prediction)
    columns.sources[name] = Source(
        table,
        get_indexes(value),
        get_matrix_columns(value),
        is_replacement=name in columns.data,
        is_reordered=previous is not None and previous.is_reordered,
    )
    columns.data[name], levels = convert_data(name, value, columns.levels.get(name))
    if levels is None:
        columns.levels.pop(name, None)
    else:
        columns.levels[name] = levels


def _is_group_key(structure: Structure, inputs: Inputs, columns: Columns, key: str, used: list[str]) -> bool:
    """Whether all other `used` columns of a table lie along an axis that the bound column `key` indexes."""
    others = {name for name in used if name != key and np.ndim(columns.data[name])}
    if not others or key not in columns.sources or not np.ndim(columns.data[key]):
        return False
    if (key_table := columns.sources[key].table).row_count and others <= key_table.column_names:
        return False
    flow = trace_columns(structure, build_inputs(structure, inputs, columns), columns)
    for group in flow.groups:
        is_indexed = any(indexer.name == key for indexer in group.indexers) and (key, 0) not in group.members
        if is_indexed and all((name, 0) in group.members for name in others):
            return True
    # Until the model can be traced, new covariates beside a shorter key are taken to describe its groups.
    new_names = {name for name, source in columns.sources.items() if not source.is_replacement}
    is_new = others <= new_names.difference(structure.observed)
    row_count = max(len(columns.data[name]) for name in others)
    return not flow.is_complete and is_new and np.shape(columns.data[key])[:1] > (row_count,)


def build_inputs(structure: Structure, inputs: Inputs, columns: Columns) -> Inputs:
    """`inputs` with the data and levels of `columns`."""
    return replace(replace_data(structure, inputs, columns.data), levels=tuple(sorted(columns.levels.items())))


def build_aligned_inputs(structure: Structure, inputs: Inputs, columns: Columns) -> Inputs:
    """Like `build_inputs`, after sharing the levels and aligning the rows of `columns` in place."""
    if encode_axis_columns(structure, columns) or needs_alignment(columns):
        align_columns(columns, trace_columns(structure, build_inputs(structure, inputs, columns), columns))
    return build_inputs(structure, inputs, columns)
