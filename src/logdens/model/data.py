"""Converting a user's data to read-only arrays and label codes."""

import itertools
import numbers
from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import narwhals as nw
import numpy as np
from numpy.typing import DTypeLike

from logdens.core.errors import DataError
from logdens.core.precision import has_tracer
from logdens.model.array_types import Array
from logdens.model.frames import get_category_codes, read_categories, read_frame, read_table
from logdens.model.label_array import LabelArray
from logdens.model.levels import Levels, infer_levels

# Rounding to this fraction of a covariate's standard deviation attenuates its coefficient by about 1e-5.
_MAX_RELATIVE_ROUNDING = 0.01
# With fewer rows, the columns of a matrix are pooled, since a column's variance could be small by chance.
_MIN_ROWS_PER_COLUMN = 8
# XLA on a CPU reads a buffer in place if it starts on such a boundary, and copies it otherwise.
_ALIGNMENT = 64
_MIN_ALIGNED_BYTES = 1 << 15


def get_column_names(table: object) -> list[Hashable]:
    """The column names of a mapping or a data frame."""
    return list(read_table(table))


def convert_data(name: str, value: Any, levels: Levels | None = None) -> tuple[Any, Levels | None]:
    """A read-only bool, int64 or float64 copy of `value`, with NaN for missing numbers, and its levels if it has any.

    Python ints and tracers are returned as they are. Labels become codes into `levels`, where those are given.
    """
    if isinstance(value, int | jax.core.Tracer):
        return value, levels
    if isinstance(value, LabelArray) and value.levels is not None:
        levels = value.levels if levels is None else levels
        return recode_labels(name, _copy_aligned(value.get_codes(), np.int64), value.levels, levels), levels
    categories = None
    if not isinstance(value, np.ndarray | list | tuple | float):
        if (frame := read_frame(value)) is not None:
            value = frame.to_native()
            for column in frame.iter_columns():
                if column.dtype == nw.Float32:
                    _require_resolution(f"{name}.{column.name}", column.to_numpy())
        elif (categories := read_categories(value)) is not None:
            levels = levels or _declare_levels(*categories)
            if (positions := get_category_codes(value)) is not None:  # -1 marks a missing label.
                return _lookup_codes(name, [*categories[0], None], positions, levels), levels
    try:
        array = _as_array(value)
    except jax.errors.TracerArrayConversionError:
        return jnp.asarray(value), levels
    except ValueError as error:
        raise DataError(f"Data {name!r} do not form a rectangular array: {error}") from error
    if categories is not None:
        return _encode_labels(name, array.ravel().tolist(), array.shape, levels)
    if array.dtype.kind in "OUT" and array.size:
        items = array.ravel().tolist()
        if array.dtype.kind == "U" or all(issubclass(kind, str) for kind in set(map(type, items))):
            return _encode_labels(name, items, array.shape, levels)
        array = _parse_numbers(name, array)
    elif array.dtype.kind in "OUT":
        return _copy_aligned(array, np.int64), levels
    if array.dtype.kind not in "biuf" and not jax.dtypes.issubdtype(array.dtype, np.floating):
        raise DataError(f"Data {name!r} have dtype {array.dtype}. Convert them to real numbers or to string labels.")
    # An empty list has no dtype, and integers serve both as numbers and as indices.
    is_integer = array.dtype.kind in "iu" or (array.size == 0 and not hasattr(value, "dtype"))
    if levels is not None and (not levels.is_text or (is_integer and levels.hides_numbers)):
        return _encode_labels(name, array.ravel().tolist(), array.shape, levels)
    if array.dtype == np.uint64 and array.size and array.max() > np.iinfo(np.int64).max:
        is_integer = False
    if array.dtype in (np.float32, np.float16):
        _require_resolution(name, array)
    dtype = bool if array.dtype.kind == "b" else np.int64 if is_integer else np.float64
    # Integers that replace string labels are their codes; other numbers are no longer labels.
    return _copy_aligned(array, dtype), levels if is_integer else None


def recode_labels(name: str, codes: Array, levels: Levels, new_levels: Levels) -> Array:
    """Codes into `levels` as codes into `new_levels`. Raises a `DataError` if a label in use has no new code."""
    if levels == new_levels:
        return codes
    translation = new_levels.find_codes(levels)
    if has_tracer(codes):
        return jnp.asarray(translation)[codes]
    codes = np.asarray(codes)
    # An integer that is no code, as in a masked row, stays out of range.
    is_code = (codes >= 0) & (codes < len(levels))
    new_codes = np.where(is_code, translation.take(codes, mode="clip"), -1)
    if np.any(is_unseen := is_code & (new_codes < 0)):
        raise _create_unseen_label_error(name, levels[codes[is_unseen][0]], is_unseen, new_levels)
    return _copy_aligned(new_codes, np.int64)


def take_rows(array: Array, rows: np.ndarray, axis: int) -> Array:
    """The entries `rows` along `axis` of converted data."""
    taken = array.take(rows, axis)
    return taken if has_tracer(taken) else _copy_aligned(np.asarray(taken), taken.dtype)


def is_same_data(first: Any, second: Any) -> bool:
    """Whether two converted values hold the same numbers."""
    return first is second or (not has_tracer((first, second)) and np.array_equal(first, second, equal_nan=True))


def format_index(index: Sequence[int]) -> str:
    """The location of an element, for a message: ` at row 3`."""
    if len(index) == 0:
        return ""
    return f" at row {index[0]}" + (f" (index {tuple(map(int, index))})" if len(index) > 1 else "")


def locate_first_true(flags: np.ndarray) -> tuple[tuple[int, ...], str]:
    """The index of the first true element, and its description with a count of the others."""
    index = tuple(map(int, np.unravel_index(np.argmax(flags), flags.shape)))
    other_count = int(np.sum(flags)) - 1
    return index, format_index(index) + (f" (and {other_count} more)" if other_count else "")


def _as_array(value: Any) -> np.ndarray:
    if np.ma.is_masked(value):
        return np.where(np.ma.getmaskarray(value), np.array(None), np.ma.getdata(value))
    if isinstance(value, list | tuple) and value and isinstance(value[0], str):
        return np.asarray(value, object)
    if nw.dependencies.is_polars_series(value):
        return value.to_numpy()  # np.asarray would copy a polars column of strings once more, to a fixed width.
    array = np.asarray(value)
    # NumPy turns the numbers of a mixed list into text.
    return np.asarray(value, object) if array.dtype.kind == "U" and not hasattr(value, "dtype") else array


def _declare_levels(categories: list[Any], is_ordered: bool) -> Levels:
    """pandas sorts the categories that it infers, so only another order, or `ordered=True`, is a declaration."""
    try:
        return Levels(categories, is_declared=is_ordered or categories != sorted(categories))
    except TypeError:
        return Levels(categories)


def _require_resolution(name: str, array: np.ndarray) -> None:
    """Raise if the rounding of narrow floats is large beside the standard deviation of a column."""
    is_table = array.ndim > 1 and len(array) >= _MIN_ROWS_PER_COLUMN
    values = array.reshape(len(array), -1) if is_table else array.reshape(-1, 1)
    if not values.size:
        return
    is_finite = np.isfinite(values)
    magnitude = np.abs(values).max(0, where=is_finite, initial=0)
    spacing = np.spacing(magnitude).astype(np.float64)
    count = np.maximum(is_finite.sum(0), 1)
    deviations = values - values.sum(0, np.float64, where=is_finite) / count
    deviation = np.sqrt(np.square(deviations, out=deviations).sum(0, where=is_finite) / count)
    for column in np.flatnonzero(spacing > _MAX_RELATIVE_ROUNDING * deviation):
        finite = values[is_finite[:, column], column]
        # Where every integer is representable, integers are exact and a constant is assumed to be intended.
        if spacing[column] <= 1 and (np.all(finite == np.round(finite)) or np.all(finite == finite[0])):
            continue
        raise DataError(
            f"Data {name!r}{f' in column {column}' if is_table else ''} are {array.dtype}, which near "
            f"{magnitude[column]:.6g} rounds to multiples of {spacing[column]:.3g}, while their standard deviation "
            f"is {deviation[column]:.3g}. Load them as float64, or subtract an offset before they are rounded."
        )


def _is_missing(item: object) -> bool:
    return item is None or type(item).__name__ == "NAType" or (isinstance(item, float | np.floating) and item != item)


def _create_missing_label_error(name: str, index: Sequence[int]) -> DataError:
    return DataError(
        f"Data {name!r} have a missing label{format_index(index)}. Drop the row, or give it a label of its own."
    )


def _parse_numbers(name: str, objects: np.ndarray) -> np.ndarray:
    """An object array that is not all strings as numbers, with NaN for missing values."""
    items = objects.ravel().tolist()
    text = next((item for item in items if isinstance(item, str)), None)
    for position, item in enumerate(items):
        if _is_missing(item) and text is None:
            items[position] = np.nan
        elif isinstance(item, numbers.Number | np.bool_) and text is None:
            items[position] = item if isinstance(item, numbers.Integral | np.bool_ | complex) else float(item)  # type: ignore[arg-type]
        elif not isinstance(item, str):
            index = tuple(map(int, np.unravel_index(position, objects.shape)))
            if _is_missing(item):
                raise _create_missing_label_error(name, index)
            context = "" if text is None else f" beside the text {text!r}"
            raise DataError(
                f"Data {name!r} hold a {type(item).__name__}{format_index(index)}{context}. "
                "Convert them to numbers throughout, or to string labels."
            )
    return np.array(items).reshape(objects.shape)


def _encode_labels(
    name: str, items: list[Hashable], shape: tuple[int, ...], levels: Levels | None
) -> tuple[np.ndarray, Levels]:
    """Codes of `items` into `levels`, which default to the sorted items. Each item is hashed once."""
    positions_by_label: dict[Hashable, int] = defaultdict(itertools.count().__next__)
    positions = np.fromiter(map(positions_by_label.__getitem__, items), np.int64, len(items)).reshape(shape)
    levels = infer_levels(positions_by_label) if levels is None else levels
    return _lookup_codes(name, list(positions_by_label), positions, levels), levels


def _lookup_codes(name: str, labels: Sequence[Hashable], positions: np.ndarray, levels: Levels) -> np.ndarray:
    """The codes into `levels` of `labels[positions]`."""
    codes = levels.find_codes(labels)[positions]
    if np.any(is_unseen := np.asarray(codes < 0)):
        label = labels[positions[is_unseen][0]]
        if _is_missing(label):
            raise _create_missing_label_error(name, locate_first_true(is_unseen)[0])
        raise _create_unseen_label_error(name, label, is_unseen, levels)
    return _copy_aligned(codes, np.int64)


def _create_unseen_label_error(name: str, label: Hashable, is_unseen: np.ndarray, levels: Levels) -> DataError:
    return DataError(
        f"Data {name!r} have the unseen label {label!r}{locate_first_true(is_unseen)[1]}. "
        f"{levels.suggest_label(label)} To start from new labels, bind the data to the model that has none yet."
    )


def _copy_aligned(array: np.ndarray, dtype: DTypeLike) -> np.ndarray:
    size = array.size * np.dtype(dtype).itemsize
    if size < _MIN_ALIGNED_BYTES:
        copy = np.array(array, dtype, order="C")
    else:
        buffer = np.empty(size + _ALIGNMENT, np.uint8)
        offset = -buffer.ctypes.data % _ALIGNMENT
        copy = buffer[offset : offset + size].view(dtype).reshape(array.shape)
        copy[...] = array
    copy.flags.writeable = False
    return copy
