"""Copies of the arrays that a term captures, and their precision."""

import weakref
from collections.abc import Hashable

import jax
import jax.numpy as jnp
import numpy as np

from logdens.core.errors import warn
from logdens.model.array_types import Array

# Enough values to distinguish rounded numbers from exact ones such as zeros and counts.
_INSPECTED_COUNT = 256
_copies: weakref.WeakValueDictionary[Hashable, np.ndarray] = weakref.WeakValueDictionary()


def copy_array(array: Array) -> Array:
    """A copy that writes to `array` do not change. Terms that capture one unchanged array share one copy."""
    if isinstance(array, jax.Array | np.memmap):  # The first is immutable, and the second may not fit in memory.
        return array
    if type(array) is not np.ndarray or array.dtype.kind not in "biuf" or array.itemsize > 8:
        return array.copy()
    key = array.ctypes.data, array.shape, array.strides, array.dtype
    copy, bits = _copies.get(key), f"u{array.itemsize}"  # Comparing bits makes NaN equal to itself.
    if copy is None or not np.array_equal(copy.view(bits), array.view(bits)):
        copy = _copies[key] = array.copy()
    return copy


def widen_array(array: Array) -> Array:
    """A new view of `array`, or a copy if its floats are narrower than those of the current precision."""
    is_float = jax.dtypes.issubdtype(array.dtype, np.floating)
    if type(array) is np.ndarray:
        return np.asarray(array, np.float64 if is_float else None).view()
    if not is_float or isinstance(array, np.ndarray | jax.core.Tracer):
        return array
    with jax.core.eval_context():  # It remains a concrete JAX array, which a traced index can subscript.
        return jnp.asarray(np.asarray(array, jax.dtypes.canonicalize_dtype(np.float64)))


def is_rounded(value: object) -> bool:
    """Whether `value` is a float32 JAX array whose values appear to have been rounded."""
    if isinstance(value, jax.core.Tracer) or not isinstance(value, jax.Array) or value.dtype != np.float32:
        return False
    sample = np.asarray(value).ravel()[:_INSPECTED_COUNT]
    return not np.array_equal(sample.astype(str).astype(np.float64), sample, equal_nan=True)


def warn_rounded(term: str) -> None:
    warn(
        f"Term {term!r} holds a float32 JAX array, whose digits past the seventh were lost when it was created. "
        "Build it with NumPy or an ld.* distribution, or inside the term's function."
    )
