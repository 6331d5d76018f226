"""Reading tables: mappings, and the data frames that Narwhals reads."""

import copy
from collections.abc import Collection, Hashable, Iterator, Mapping
from typing import Any

import jax
import narwhals as nw
import numpy as np

from logdens.core.errors import DataError

# A column with a duplicate among its first rows is no key. That rules out most columns without reading them.
_KEY_PREFIX_LENGTH = 64


class DataFrameColumns(Mapping[Hashable, Any]):
    """An eager data frame as a mapping from names to its library's own series."""

    def __init__(self, frame: nw.DataFrame[Any]) -> None:
        self._frame = frame
        self.row_count = len(frame)

    def __getitem__(self, name: Any) -> Any:
        if name not in self._frame.columns:
            raise KeyError(name)
        return self._frame.get_column(name).to_native()

    def __iter__(self) -> Iterator[Hashable]:
        return iter(self._frame.columns)

    def __len__(self) -> int:
        return len(self._frame.columns)


def read_table(table: Any) -> Mapping[Any, Any]:
    """The columns of a mapping, or of a pandas, polars or PyArrow frame. A lazy frame is collected."""
    if isinstance(table, Mapping):
        return table
    if (frame := read_frame(table)) is not None:
        return DataFrameColumns(frame)
    if hasattr(table, "columns"):  # Narwhals refuses duplicate names, which may be those of unused columns.
        return {name: table[name] for name in table.columns}
    raise DataError(
        f"Expected a mapping or a data frame, not {type(table).__name__}. Name the data, as in .given(y=values)."
    )


def drop_columns(table: Mapping[Any, Any], names: Collection[str]) -> Mapping[Any, Any]:
    """`table` without those of the columns `names` that it has."""
    if isinstance(table, DataFrameColumns):
        return DataFrameColumns(table._frame.drop([name for name in names if name in table])) if names else table
    return {name: column for name, column in table.items() if name not in names}


def read_frame(value: object) -> nw.DataFrame[Any] | None:
    """`value` as an eager Narwhals frame, or None if it is not a data frame with distinct column names."""
    frame = _wrap_frame(value)
    return frame.collect() if isinstance(frame, nw.LazyFrame) else frame


def _wrap_frame(value: Any) -> nw.DataFrame[Any] | nw.LazyFrame[Any] | None:
    try:
        frame = nw.from_native(value, pass_through=True)
    except nw.exceptions.DuplicateError:
        return None
    return frame if isinstance(frame, nw.DataFrame | nw.LazyFrame) else None


def read_categories(value: Any) -> tuple[list[Any], bool] | None:
    """The categories of a categorical column that lists them, and whether their order is marked as meaningful."""
    dtype = getattr(value, "dtype", None)
    if hasattr(dtype, "ordered"):  # Narwhals does not read pd.Categorical, which is not a series.
        return dtype.categories.tolist(), bool(dtype.ordered)  # type: ignore[union-attr]
    series = nw.from_native(value, series_only=True, pass_through=True)
    if not isinstance(series, nw.Series):
        return None
    if isinstance(series.dtype, nw.Enum):
        return list(series.dtype.categories), True
    if isinstance(series.dtype, nw.Categorical) and not series.implementation.is_polars():
        categories, is_ordered = series.cat.get_categories().to_list(), nw.is_ordered_categorical(series)
        # An unordered Arrow dictionary lists its values in order of appearance.
        return categories if is_ordered else sorted(categories), is_ordered
    return None


def get_category_codes(value: object) -> np.ndarray | None:
    """The positions of a pandas categorical's elements among its categories; None for any other column."""
    return getattr(getattr(value, "array", value), "codes", None)


def get_indexes(value: Any) -> tuple[Any, ...]:
    """The index of each axis of a pandas series or frame; empty for anything else."""
    return tuple(value.axes) if hasattr(value, "iloc") else ()


def get_matrix_columns(value: object) -> tuple[str, ...]:
    """The column names of a data frame, if all are strings; empty for anything else."""
    frame = None if isinstance(value, np.ndarray | list | int | float | jax.Array) else _wrap_frame(value)
    names = () if frame is None else tuple(frame.collect_schema().names())
    return names if all(isinstance(name, str) for name in names) else ()


def count_rows(value: object) -> int | None:
    """The length of an array, series or list; None for a scalar."""
    if isinstance(value, list | tuple):
        return len(value)
    shape = getattr(value, "shape", None)
    if shape is None:
        return len(value) if hasattr(value, "__len__") and not isinstance(value, str) else None
    return shape[0] if shape else None


def find_key_candidates(table: Mapping[Any, Any]) -> dict[Hashable, Any]:
    """Copies of the string and integer columns that may identify the rows of `table`."""
    candidates = {}
    for name, column in table.items():
        if isinstance(column, jax.Array | Mapping | set) or len(getattr(column, "shape", ())) > 1:
            continue
        if getattr(getattr(column, "dtype", None), "kind", "O") in "fbcmM":
            continue
        try:
            prefix = list_values(getattr(column, "iloc", column)[:_KEY_PREFIX_LENGTH])
        except (TypeError, ValueError):  # An unused column may hold anything, such as a ragged list.
            continue
        if all(isinstance(item, str | int) for item in prefix) and len(set(prefix)) == len(prefix) > 1:
            candidates[name] = copy.copy(column)
    return candidates


def list_values(column: object) -> list[Any]:
    """The elements of a column as Python objects."""
    return np.asarray(column).tolist()
