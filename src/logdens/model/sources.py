"""Where each bound column came from, and the checks that columns from different sources belong together."""

import itertools
from collections import defaultdict
from collections.abc import Collection, Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any

import narwhals as nw

from logdens.core.errors import DataError, format_names
from logdens.model.frames import DataFrameColumns, count_rows, find_key_candidates, get_indexes, get_matrix_columns
from logdens.model.levels import format_labels


@dataclass(frozen=True, eq=False)
class SourceTable:
    """The table, or the keywords, of one call to `given`.

    `row_count` is None unless all columns are equally long. `keys` holds the columns that may identify the rows.
    """

    column_names: frozenset[Hashable]
    row_count: int | None
    keys: Mapping[Hashable, Any]
    is_frame: bool
    is_keywords: bool


@dataclass(frozen=True, eq=False)
class Source:
    """The origin of one bound column."""

    table: SourceTable
    indexes: tuple[Any, ...] = ()  # The pandas index of each axis.
    column_names: tuple[str, ...] = ()  # Of a data frame that is bound as a matrix.
    is_replacement: bool = False  # The name was bound before, so the levels may already be in use.
    row_keys: Mapping[int, tuple[Hashable, ...]] = field(default_factory=dict)  # By aligned axis, in the current order.
    is_reordered: bool = False  # Alignment has moved rows of this column, or of the one that it replaces.


def describe_table(table: Mapping[Any, Any], observed: Collection[str], *, is_keywords: bool = False) -> SourceTable:
    """Record what later bindings need to know of `table`. `observed` names the data that likelihoods score."""
    is_frame = isinstance(table, DataFrameColumns)
    if isinstance(table, DataFrameColumns):
        vectors, row_counts = table, {table.row_count}
    else:
        vectors = {name: value for name, value in table.items() if count_rows(value) is not None}  # type: ignore[assignment]
        row_counts = set(map(count_rows, vectors.values()))  # type: ignore[arg-type]
    row_count = row_counts.pop() if len(row_counts) == 1 else None
    keys = find_key_candidates(vectors) if row_count else {}
    # Outside a frame, distinct values beside observations may be a positional index that happens not to repeat.
    has_observations = not is_frame and any(name in table for name in observed)
    if is_keywords and has_observations:
        keys = {}
    elif is_keywords or has_observations:
        keys = {name: key for name, key in keys.items() if isinstance(next(iter(key)), str)}
    return SourceTable(frozenset(table), row_count, keys, is_frame, is_keywords)


def require_complete_replacement(
    before: Mapping[str, Source], after: Mapping[str, Source], table: SourceTable, optional: Collection[str]
) -> None:
    """Raise if binding `table` replaced some columns of an earlier table, and is probably meant to replace the others.

    The evidence is a column that neither the model nor the earlier table has, or another row count. `before` and
    `after` hold the sources around that binding, and `optional` names the columns that need not be replaced.
    """
    bound = {name for name, source in after.items() if source.table is table}
    for earlier in dict.fromkeys(before[name].table for name in sorted(bound & before.keys())):
        missing = sorted(name for name, source in after.items() if source.table is earlier and name not in optional)
        if earlier.is_keywords or not missing:
            continue
        # A table with one row for each level shares its key, and nothing else, with the table of observations.
        shares_only_keys = all(name in earlier.keys for name in bound & before.keys() if before[name].table is earlier)
        if shares_only_keys and (bound - before.keys() or all(after[name].row_keys for name in missing)):
            continue
        unused = sorted(table.column_names.difference(earlier.column_names, after), key=str)
        if unused:
            evidence = f"has the new column {unused[0]!r}, which no term uses"
        elif earlier.is_frame and table.is_frame and earlier.row_count != table.row_count:
            evidence = f"has {table.row_count} rows in place of {earlier.row_count}"
        else:
            continue
        raise DataError(
            f"The new table lacks {format_names(missing)}, which the earlier table supplied, and {evidence}. The "
            f"earlier values of {missing[0]!r} would be paired with the new rows. Add or rename the column, or, to "
            "keep those values, bind the other columns as keywords."
        )


def match_matrix_columns(name: str, value: Any, previous: Source | None, is_prediction: bool) -> Any:
    """`value`, with its columns in their `previous` order if it is a data frame that replaces one for a prediction.

    Raises a `DataError` if a coefficient could otherwise multiply a column of another name.
    """
    # Alignment has put keyed columns in the order of their levels, and does so again.
    if previous is None or not previous.column_names or 1 in previous.row_keys:
        return value
    expected, actual = previous.column_names, get_matrix_columns(value)
    if not actual or actual == expected or (len(actual) != len(expected) and not is_prediction):
        return value
    indexes = get_indexes(value)
    if (indexes and set(indexes[0]) == set(actual)) or (len(actual) != len(expected) and set(expected) - set(actual)):
        return value  # Both axes have the same labels, or the model takes another number of columns.
    if is_prediction:
        return select_matrix_columns(name, value, expected)
    if any(new != old and new in expected for new, old in zip(actual, expected, strict=True)):
        raise _create_column_error(name, expected, actual)
    return value


def select_matrix_columns(name: str, frame: Any, expected: tuple[str, ...]) -> Any:
    """The columns `expected` of `frame`, in that order. Raises a `DataError` if it lacks any."""
    if not set(expected).issubset(actual := get_matrix_columns(frame)):
        raise _create_column_error(name, expected, actual)
    return nw.from_native(frame).select(expected).to_native()


def _create_column_error(name: str, expected: tuple[str, ...], actual: tuple[str, ...]) -> DataError:
    return DataError(
        f"Data {name!r} had the columns {format_labels(expected)} and now have {format_labels(actual)}, but "
        "columns are matched by position. Select the same columns in the same order, or bind .to_numpy()."
    )


def require_consistent_indexes(sources: Mapping[str, Source]) -> None:
    """Raise if two pandas objects that are matched by position hold the same index labels in different orders."""
    distinct: dict[int, dict[str, Any]] = defaultdict(dict)
    for name, source in sources.items():
        if source.indexes and 0 not in source.row_keys:
            index = source.indexes[0]
            if not any(index.equals(other) for other in distinct[len(index)].values()):
                distinct[len(index)][name] = index
    for indexes in distinct.values():
        for (first_name, first), (second_name, second) in itertools.combinations(indexes.items(), 2):
            if first.isin(second).all() and second.isin(first).all():
                row = int((first.to_numpy() != second.to_numpy()).argmax())
                raise DataError(
                    f"Data {first_name!r} and {second_name!r} have the same pandas index in different orders, first at "
                    f"row {row}, and rows are matched by position. Bind both from one frame or call .sort_index() on "
                    "each; to match them by position, pass .to_numpy()."
                )
