"""Giving the columns that index one axis the same levels, and ordering the data along that axis by their keys."""

from collections import Counter
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from logdens.core.errors import DataError, format_names
from logdens.core.precision import has_tracer
from logdens.model.data import convert_data, recode_labels, take_rows
from logdens.model.frames import list_values
from logdens.model.label_flow import AxisGroup, LabelFlow, trace_label_flow
from logdens.model.levels import Levels, format_labels, infer_levels, merge_levels
from logdens.model.scope import Inputs
from logdens.model.sources import Source
from logdens.model.structure import Structure


@dataclass
class Columns:
    """The bound data by name, with the levels of those that are labels, and their sources where those are known."""

    data: dict[str, Any]
    levels: dict[str, Levels]
    sources: dict[str, Source]

    def set_levels(self, name: str, levels: Levels) -> None:
        """Recode the labelled column `name` to `levels`."""
        if name in self.data:
            self.data[name] = recode_labels(name, self.data[name], self.levels[name], levels)
        self.levels[name] = levels

    def remove_column(self, name: str) -> None:
        """Remove all that is held for `name`."""
        for values in (self.data, self.levels, self.sources):
            values.pop(name, None)


class _Key(NamedTuple):
    """The labels of a column's rows. Among keys that match equally many levels, the lowest `rank` is used."""

    description: str
    values: tuple[Hashable, ...]
    rank: int


_ALIGNED, _NAMED_AS_INDEXER, _PANDAS_INDEX, _OTHER_COLUMN, _INDEXER_ITSELF = range(5)


def trace_columns(structure: Structure, inputs: Inputs, columns: Columns) -> LabelFlow:
    """The label flow of `inputs`, which hold `columns`. A size that is not bound yet is assumed to count the levels."""
    table_sizes = [source.table.row_count or 0 for source in columns.sources.values() if source.table.keys]
    level_count = max([2, *map(len, columns.levels.values())])
    placeholder_size = min((n for n in table_sizes if n >= level_count), default=level_count)
    axis_sizes = {name: _estimate_axis_size(columns, name) for name in structure.axis_names & columns.levels.keys()}
    return trace_label_flow(structure, inputs, placeholder_size, axis_sizes)


def _estimate_axis_size(columns: Columns, column: str) -> int:
    """The size with which an axis named after `column` can be traced: that of a group-level table, if there is one."""
    levels, own_source = columns.levels[column], columns.sources.get(column)
    for name, source in columns.sources.items():
        is_other_table = own_source is None or source.table is not own_source.table or source.table.is_keywords
        for key in _list_keys(columns, name, 0, {column}) if is_other_table and name != column else ():
            is_key = key.rank <= _NAMED_AS_INDEXER or levels.is_text
            if is_key and not levels.codes.keys().isdisjoint(key.values):
                return len(key.values)
    return len(levels)


def encode_axis_columns(structure: Structure, columns: Columns) -> bool:
    """Make labels of the integer columns that size an axis. Returns whether any such column has integer labels."""
    names = structure.axis_names & columns.data.keys()
    for name in names:
        _encode_integers(columns, name)
        levels, codes = columns.levels.get(name), columns.data[name]
        # A column that no term reads, with one row for each level, labels the rows of its table.
        is_row_label = name not in structure.data_names and isinstance(codes, np.ndarray) and codes.ndim == 1
        if levels and is_row_label and not levels.is_declared and len(np.unique(codes)) == len(codes) == len(levels):
            columns.set_levels(name, Levels(levels[code] for code in codes))
    return any(not columns.levels[name].is_text for name in names & columns.levels.keys())


def _encode_integers(columns: Columns, name: str) -> None:
    values = columns.data[name]
    if name not in columns.levels and isinstance(values, np.ndarray) and values.ndim == 1 and values.dtype.kind == "i":
        columns.levels[name] = infer_levels(np.unique(values).tolist())
        columns.data[name] = convert_data(name, values, columns.levels[name])[0]


def needs_alignment(columns: Columns) -> bool:
    """Whether `align_columns` could change anything. If not, the model need not be traced."""
    if len(columns.levels) > 1:
        return True
    for source in columns.sources.values():
        if source.row_keys or source.is_reordered:
            return True
        if columns.levels and (source.table.keys or any(map(is_custom_index, source.indexes))):
            return True
        if any(index.name in columns.data for index in source.indexes):
            return True
        if any(_is_foreign_key(name, source, columns) for name in source.table.keys):
            return True
    return False


def align_columns(columns: Columns, flow: LabelFlow) -> None:
    """Share levels and reorder rows, in place. Doing so again changes nothing."""
    keys: dict[tuple[str, int], tuple[_Key, str, int]] = {}
    for group in flow.groups:
        if any(not columns.levels[name].is_text for name in group.size_columns):
            for indexer in group.indexers:
                _encode_integers(columns, indexer.name)
        for member in sorted(group.members):
            if member[0] in columns.sources and (choice := _choose_key(columns, group, *member)) is not None:
                keys[member] = choice
                _add_key_levels(columns, flow, group, member[0], *choice)
    for names in find_sharing_columns(flow, columns.levels):
        merged = merge_levels({f"column {name!r}": columns.levels[name] for name in sorted(names)})
        for name in names:
            columns.set_levels(name, merged)
    for (name, axis), choice in keys.items():
        _reorder_rows(columns, name, axis, *choice)


def find_sharing_columns(flow: LabelFlow, levels: Mapping[str, Levels]) -> list[set[str]]:
    """The sets of labelled columns that index one axis, or whose codes are compared, closed under overlap."""
    linked = [names for names, _ in flow.compared_columns]
    for group in flow.groups:
        for selection in {(digit.stride, digit.block) for digit in group.digits}:
            linked.append({digit.name for digit in group.digits if (digit.stride, digit.block) == selection})
    components: list[set[str]] = []
    for names in linked:
        names = names & levels.keys()
        merged = names.union(*(component for component in components if component & names))
        components = [*(component for component in components if not component & names), merged]
    return [names for names in components if len(names) > 1]


def is_custom_index(index: object) -> bool:
    """Whether a pandas index is other than a `RangeIndex`, which only counts rows."""
    return not hasattr(index, "step")


def _is_foreign_key(name: Any, source: Source, columns: Columns) -> bool:
    """Whether the column `name` of the table of `source` is a key to data of that name that came from elsewhere."""
    other, table = columns.sources.get(name), source.table
    if other is None or other.table is table or name not in table.keys:
        return False
    # Integers of the table's own length may be a permutation that replaces an earlier one.
    is_other_table = table.is_frame and other.table.is_frame and len(other.table.column_names) > 1
    is_other_length = np.shape(columns.data[name])[:1] != (table.row_count,)
    return name in columns.levels or is_other_table or is_other_length


def _list_keys(columns: Columns, name: str, axis: int, indexers: set[str]) -> Iterator[_Key]:
    source = columns.sources[name]
    if axis in source.row_keys:
        yield _Key("their key", source.row_keys[axis], _ALIGNED)
        return
    if axis < len(source.indexes):
        index = source.indexes[axis]
        if index.name in indexers:
            yield _Key("their index", tuple(index.tolist()), _NAMED_AS_INDEXER)
        elif is_custom_index(index):
            yield _Key("their index", tuple(index.tolist()), _PANDAS_INDEX)
    for key_name, key in source.table.keys.items() if axis == 0 else ():
        is_indexer = key_name in indexers
        if is_indexer and (_is_foreign_key(key_name, source, columns) or source.is_reordered):
            rank = _NAMED_AS_INDEXER
        elif source.table.is_keywords or (key_name == name and not is_indexer):
            continue
        else:
            rank = _INDEXER_ITSELF if key_name in columns.data else _OTHER_COLUMN
        yield _Key(f"column {key_name!r} of their table", tuple(list_values(key)), rank)


def _choose_key(columns: Columns, group: AxisGroup, name: str, axis: int) -> tuple[_Key, str, int] | None:
    """The key of one axis of a column, and the name and offset of an indexer; None if the axis is positional."""
    indexers = sorted(group.indexers)
    keys = [key for key in _list_keys(columns, name, axis, {indexer.name for indexer in indexers}) if key.values]
    labelled = [indexer.name for indexer in indexers if indexer.name in columns.levels and indexer.offset == 0]
    if not labelled:
        # Any column of distinct integers could be mistaken for a key, so only one with the indexer's name counts.
        keys = [key for key in keys if key.rank <= _NAMED_AS_INDEXER and isinstance(key.values[0], int)]
        integer_indexers = [indexer for indexer in indexers if indexer.name not in columns.levels]
        return (keys[0], *integer_indexers[0]) if keys and integer_indexers else None
    labels = {label for indexer in labelled for label in columns.levels[indexer]}
    scored = []
    for key in keys:
        match_count, is_text = len(labels.intersection(key.values)), isinstance(key.values[0], str)
        is_certain = key.rank <= _NAMED_AS_INDEXER or (key.rank == _PANDAS_INDEX and is_text)
        if is_certain or match_count >= (1 if is_text else len(labels)):
            scored.append(((key.rank > _NAMED_AS_INDEXER, -match_count, key.rank), key))
    if not scored:
        return None
    best_score, best = min(scored, key=lambda item: item[0])
    for score, key in scored:
        if score == best_score and key.values != best.values:
            raise DataError(
                f"Data {name!r} have one row for each level of {format_names(labelled)}, and either "
                f"{best.description} or {key.description} could be the key. Bind {name!r} as a Series indexed by label."
            )
    return best, labelled[0], 0


def _add_key_levels(
    columns: Columns, flow: LabelFlow, group: AxisGroup, name: str, key: _Key, indexer: str, offset: int
) -> None:
    """Make levels of the keys that no row uses, and labels of integer identifiers that are not row numbers."""
    label, count = Counter(key.values).most_common(1)[0]
    if count > 1:
        raise DataError(
            f"Data {name!r} must have one row for each level of {indexer!r}, but {key.description} holds {label!r} "
            f"{count} times. Drop the duplicates."
        )
    if indexer in columns.levels:
        levels = columns.levels[indexer]
        may_add_levels = not levels.is_declared and not columns.sources[name].is_replacement
        # If a shorter axis has no elements for the unused keys, their rows are dropped instead.
        fits_all_axes = all(other.size >= group.size for other in flow.groups if (indexer, 0) in other.indexers)
        if may_add_levels and fits_all_axes and 0 < len(levels.codes.keys() & key.values) < len(key.values):
            sources = {f"column {indexer!r}": levels, f"the key of {name!r}": Levels(key.values, is_declared=False)}
            columns.set_levels(indexer, merge_levels(sources))
    elif offset == 0 and set(key.values) != set(range(group.size)):
        levels = infer_levels(key.values)
        for column, _ in group.indexers:
            if column not in columns.levels and not has_tracer(columns.data[column]):
                columns.data[column], columns.levels[column] = (
                    convert_data(column, columns.data[column], levels)[0],
                    levels,
                )


def _reorder_rows(columns: Columns, name: str, axis: int, key: _Key, indexer: str, offset: int) -> None:
    expected = columns.levels.get(indexer) or tuple(range(-offset, len(key.values) - offset))
    rows = Levels(key.values).find_codes(expected)
    if np.any(rows < 0):
        raise DataError(
            f"Data {name!r} are indexed by {indexer!r}, but have no row for {expected[int(np.argmin(rows))]!r}: "
            f"{key.description} holds {format_labels(key.values)}. Add the row, or drop that level."
        )
    source = columns.sources[name]
    is_permuted = not np.array_equal(rows, np.arange(len(key.values)))
    if is_permuted:
        columns.data[name] = take_rows(columns.data[name], rows, axis)
    row_keys = {**source.row_keys, axis: tuple(expected)}
    columns.sources[name] = replace(source, row_keys=row_keys, is_reordered=source.is_reordered or is_permuted)
