"""NumPy implementations of JAX primitives, with XLA's semantics. Each takes an equation's operands and parameters."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from jax import lax
from scipy import special

type Rule = Callable[..., Any]
type _Axes = Sequence[int]


def _ignore_parameters(function: Rule) -> Rule:
    return lambda *operands, **_: function(*operands)


def _create_reduction(function: np.ufunc) -> Rule:
    return lambda operand, *, axes, **_: function.reduce(operand, tuple(axes))


def _compute_quotient(dividend: np.ndarray, divisor: np.ndarray) -> np.ndarray:
    if dividend.dtype.kind == "f":
        return dividend / divisor
    quotient = (dividend - np.fmod(dividend, divisor)) // divisor
    return np.where(divisor == 0, np.array(-1).astype(dividend.dtype), quotient)


def _compute_remainder(dividend: np.ndarray, divisor: np.ndarray) -> np.ndarray:
    return np.where((divisor == 0) & (dividend.dtype.kind != "f"), dividend, np.fmod(dividend, divisor))


def _convert_type(operand: np.ndarray, *, new_dtype: np.dtype, **_: object) -> np.ndarray:
    converted = operand.astype(new_dtype)
    if operand.dtype.kind != "f" or converted.dtype.kind not in "iu":
        return converted
    limits = np.iinfo(new_dtype)
    conditions = [np.isnan(operand), operand <= limits.min, operand >= limits.max]
    return np.select(conditions, list(np.array([0, limits.min, limits.max], new_dtype)), converted)


def _reduce_precision(operand: np.ndarray, *, exponent_bits: int, mantissa_bits: int) -> np.ndarray:
    mantissa, exponent = np.frexp(operand)
    rounded = np.ldexp(np.rint(np.ldexp(mantissa, mantissa_bits + 1)), exponent - mantissa_bits - 1)
    exponent, max_exponent = np.frexp(rounded)[1], 2 ** (exponent_bits - 1)
    return rounded * np.select([exponent > max_exponent, exponent < 3 - max_exponent], [np.inf, 0], 1)


def _select_case(index: np.ndarray, *cases: np.ndarray) -> np.ndarray:
    return np.where(index, cases[1], cases[0]) if index.dtype == bool else np.choose(index, cases, mode="clip")


def _broadcast_in_dim(operand: np.ndarray, *, shape: _Axes, broadcast_dimensions: _Axes, **_: object) -> np.ndarray:
    sizes = dict(zip(broadcast_dimensions, operand.shape, strict=True))
    result = np.empty(shape, operand.dtype)
    ordered = operand.transpose(sorted(range(operand.ndim), key=broadcast_dimensions.__getitem__))
    result[...] = ordered.reshape([sizes.get(axis, 1) for axis in range(len(shape))])
    return result


def _create_iota(*, dtype: np.dtype, shape: _Axes, dimension: int, **_: object) -> np.ndarray:
    return _broadcast_in_dim(np.arange(shape[dimension], dtype=dtype), shape=shape, broadcast_dimensions=[dimension])


def _evaluate_reshape(operand: np.ndarray, *, new_sizes: _Axes, dimensions: _Axes | None, **_: object) -> np.ndarray:
    return (operand if dimensions is None else operand.transpose(dimensions)).reshape(new_sizes)


def _evaluate_slice(
    operand: np.ndarray, *, start_indices: _Axes, limit_indices: _Axes, strides: _Axes | None
) -> np.ndarray:
    return operand[tuple(map(slice, start_indices, limit_indices, strides or [1] * operand.ndim))]


def _slice_dynamically(operand: np.ndarray, *starts: np.ndarray, slice_sizes: _Axes) -> np.ndarray:
    clamped = np.clip(starts, 0, np.subtract(operand.shape, slice_sizes))
    return operand[tuple(map(slice, clamped, clamped + slice_sizes))]


def _accumulate_axis(function: np.ufunc, operand: np.ndarray, *, axis: int, reverse: bool) -> np.ndarray:
    flipped_axes = (axis,) if reverse else ()
    return np.flip(function.accumulate(np.flip(operand, flipped_axes), axis), flipped_axes)


def _evaluate_pad(
    operand: np.ndarray, value: np.ndarray, *, padding_config: Sequence[tuple[int, int, int]]
) -> np.ndarray:
    for axis, (low, high, interior) in enumerate(padding_config):
        positions = low + (1 + interior) * np.arange(operand.shape[axis])
        size = positions[-1] + 1 + high
        padded = np.full((*operand.shape[:axis], size, *operand.shape[axis + 1 :]), value)
        is_kept = (positions >= 0) & (positions < size)
        np.moveaxis(padded, axis, 0)[positions[is_kept]] = np.moveaxis(operand, axis, 0)[is_kept]
        operand = padded
    return operand


def _shift_right(operand: np.ndarray, count: np.ndarray) -> np.ndarray:
    unsigned = f"u{operand.itemsize}"
    return (operand.astype(unsigned) >> count.astype(unsigned)).astype(operand.dtype)


def _reinterpret_bits(operand: np.ndarray, *, new_dtype: np.dtype) -> np.ndarray:
    if operand.itemsize < new_dtype.itemsize:
        return np.ascontiguousarray(operand).view(new_dtype)[..., 0]
    return operand.view(new_dtype) if operand.itemsize == new_dtype.itemsize else operand[..., None].view(new_dtype)


def _evaluate_dot_general(
    left: np.ndarray, right: np.ndarray, *, dimension_numbers: Any, preferred_element_type: Any, **_: object
) -> np.ndarray:
    (left_summed, right_summed), (left_batch, right_batch) = dimension_numbers
    paired = dict(zip((*right_summed, *right_batch), (*left_summed, *left_batch), strict=True))
    left_labels = list(range(left.ndim))
    right_labels = [paired.get(axis, left.ndim + axis) for axis in range(right.ndim)]
    free_labels = [label for label in left_labels + right_labels if label not in paired.values()]
    dtype = preferred_element_type or np.result_type(left, right)
    return np.einsum(left.astype(dtype), left_labels, right.astype(dtype), right_labels, [*left_batch, *free_labels])


def _locate_windows(
    operand_shape: _Axes, indices: np.ndarray, window_shape: _Axes, numbers: lax.GatherDimensionNumbers
) -> tuple[tuple[np.ndarray, ...], np.ndarray]:
    """The operand's index of each element of a gather's result, and whether its window lay within the bounds.

    A window that exceeds the bounds is shifted to fit.
    """
    batch_shape, rank = indices.shape[:-1], len(operand_shape)
    starts = np.zeros((*batch_shape, rank), np.int64)
    starts[..., list(numbers.start_index_map)] = indices
    for axis, batch_axis in zip(numbers.operand_batching_dims, numbers.start_indices_batching_dims, strict=True):
        starts[..., axis] = np.indices(batch_shape)[batch_axis]
    clamped = np.clip(starts, 0, np.subtract(operand_shape, window_shape))
    dropped_axes = {*numbers.collapsed_slice_dims, *numbers.operand_batching_dims}
    kept_shape = [size for axis, size in enumerate(window_shape) if axis not in dropped_axes]
    offsets = np.indices(window_shape).reshape(rank, *kept_shape)

    def arrange_axes(by_window: np.ndarray, offset: np.ndarray) -> np.ndarray:
        return np.moveaxis(np.add.outer(by_window, offset), range(-len(kept_shape), 0), numbers.offset_dims)

    is_valid = arrange_axes((starts == clamped).all(-1), np.zeros(kept_shape, bool))
    return tuple(arrange_axes(clamped[..., axis], offsets[axis]) for axis in range(rank)), is_valid


def _evaluate_gather(
    operand: np.ndarray,
    indices: np.ndarray,
    *,
    dimension_numbers: lax.GatherDimensionNumbers,
    slice_sizes: _Axes,
    mode: lax.GatherScatterMode,
    fill_value: float | None,
    **_: object,
) -> np.ndarray:
    index, is_valid = _locate_windows(operand.shape, indices, slice_sizes, dimension_numbers)
    if mode != lax.GatherScatterMode.FILL_OR_DROP:
        return operand[index]
    return np.where(is_valid, operand[index], np.array(fill_value).astype(operand.dtype))


def _evaluate_scatter(
    update_at: Callable[[np.ndarray, Any, np.ndarray], None],
    operand: np.ndarray,
    indices: np.ndarray,
    updates: np.ndarray,
    *,
    dimension_numbers: lax.ScatterDimensionNumbers,
    mode: lax.GatherScatterMode,
    **_: object,
) -> np.ndarray:
    numbers = lax.GatherDimensionNumbers(*dimension_numbers)  # type: ignore[arg-type]
    dropped_axes = {*numbers.collapsed_slice_dims, *numbers.operand_batching_dims}
    kept_sizes = (updates.shape[axis] for axis in numbers.offset_dims)
    window_shape = [1 if axis in dropped_axes else next(kept_sizes) for axis in range(operand.ndim)]
    index, is_valid = _locate_windows(operand.shape, indices, window_shape, numbers)
    is_valid = is_valid | (mode == lax.GatherScatterMode.CLIP)
    result = np.array(operand)
    update_at(result, tuple(part[is_valid] for part in index), updates[is_valid])
    return result


_ELEMENTWISE: dict[str, Rule] = {
    **{"add": np.add, "add_any": np.add, "sub": np.subtract, "mul": np.multiply, "neg": np.negative},
    **{"div": _compute_quotient, "rem": _compute_remainder, "pow": np.power, "square": np.square, "sqrt": np.sqrt},
    **{"exp": np.exp, "expm1": np.expm1, "log": np.log, "log1p": np.log1p, "logistic": special.expit},
    **{name: getattr(np, name) for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh", "nextafter")},
    **{name: getattr(np, name) for name in ("asin", "acos", "atan", "atan2", "asinh", "acosh", "atanh")},
    **{"lgamma": special.gammaln, "erf": special.erf, "erfc": special.erfc, "erf_inv": special.erfinv},
    **{"abs": np.abs, "sign": np.sign, "max": np.maximum, "min": np.minimum, "floor": np.floor, "ceil": np.ceil},
    **{"eq": np.equal, "ne": np.not_equal, "lt": np.less, "le": np.less_equal, "gt": np.greater},
    **{"ge": np.greater_equal, "and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor, "not": np.invert},
    **{"is_finite": np.isfinite, "select_n": _select_case, "copy": np.asarray, "stop_gradient": np.asarray},
    "shift_right_logical": _shift_right,
    "rsqrt": lambda operand: 1 / np.sqrt(operand),
    "clamp": lambda low, operand, high: np.minimum(np.maximum(operand, low), high),
    "optimization_barrier": lambda *operands: operands,
}
_REDUCTIONS = {
    **{"reduce_sum": np.add, "reduce_prod": np.multiply, "reduce_max": np.maximum, "reduce_min": np.minimum},
    **{"reduce_and": np.bitwise_and, "reduce_or": np.bitwise_or},
}
NUMPY_RULES: dict[str, Rule] = {
    **{name: _ignore_parameters(function) for name, function in _ELEMENTWISE.items()},
    **{name: _create_reduction(function) for name, function in _REDUCTIONS.items()},
    "integer_pow": lambda operand, *, y: operand**y,
    "convert_element_type": _convert_type,
    "reduce_precision": _reduce_precision,
    "broadcast_in_dim": _broadcast_in_dim,
    "iota": _create_iota,
    "reshape": _evaluate_reshape,
    "squeeze": lambda operand, *, dimensions: operand.squeeze(tuple(dimensions)),
    "transpose": lambda operand, *, permutation: operand.transpose(permutation),
    "rev": lambda operand, *, dimensions: np.flip(operand, tuple(dimensions)),
    "slice": _evaluate_slice,
    "dynamic_slice": _slice_dynamically,
    "concatenate": lambda *operands, dimension: np.concatenate(operands, dimension),
    "stack": lambda *operands, axis: np.stack(operands, axis),
    "split": lambda operand, *, sizes, axis: np.split(operand, np.cumsum(sizes)[:-1], axis),
    "unstack": lambda operand, *, axis: np.unstack(operand, axis=axis),
    "pad": _evaluate_pad,
    "argmax": lambda operand, *, axes, index_dtype: operand.argmax(*axes),
    "bitcast_convert_type": _reinterpret_bits,
    "cumsum": functools.partial(_accumulate_axis, np.add),
    "cumprod": functools.partial(_accumulate_axis, np.multiply),
    "cumlogsumexp": functools.partial(_accumulate_axis, np.logaddexp),
    "dot_general": _evaluate_dot_general,
    "gather": _evaluate_gather,
    "scatter": functools.partial(_evaluate_scatter, np.ndarray.__setitem__),
    "scatter-add": functools.partial(_evaluate_scatter, np.add.at),
}
