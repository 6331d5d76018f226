"""Array type aliases, and conversion of user arguments to arrays and shapes without running JAX."""

import operator
from collections.abc import Sequence
from types import ModuleType
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
import numpy.typing as npt

from logdens.core.errors import ModelError
from logdens.core.precision import has_tracer

# The result of a public method: float64 NumPy for concrete inputs, and a JAX array under a trace.
Array = jax.Array | np.ndarray
# An operand of a formula. Formulas run under a trace, where a NumPy constant stands for a `jax.Array`.
Numeric = jax.Array | float
# What a user may pass as an argument or a value: also a list, or a pandas object.
ArrayInput = jax.typing.ArrayLike | npt.ArrayLike | Sequence[jax.typing.ArrayLike]
Shape = tuple[int, ...]
ShapeLike = int | Sequence[int]

# Finite in float32, and large enough that corrections of order 1 / value are below float64's rounding error.
_EFFECTIVE_INFINITY = 1e30


def as_operand(constant: jax.typing.ArrayLike) -> jax.Array:
    """Type `constant` as a `jax.Array` without converting it, so that it stays concrete and float64 under a trace."""
    return cast(jax.Array, constant)


def as_real_array(value: Any, name: str) -> jax.Array:
    """Return `value` as an operand of a formula: a float64 NumPy copy if it is concrete, or a floating-point tracer.

    `value` is any object that a user passed. Raises a `ModelError` that refers to `name` unless it holds real numbers.
    """
    if isinstance(value, list | tuple) and has_tracer(value):
        value = jnp.asarray(value)
    if isinstance(value, jax.core.Tracer):
        return value if jnp.issubdtype(value.dtype, jnp.floating) else value.astype(float)
    if np.ma.isMaskedArray(value):
        value = value.astype(np.float64).filled(np.nan)
    if value is None or isinstance(value, str | bytes):
        raise ModelError(f"{name} must be a number or an array of numbers, not {value!r}.")
    if callable(value):
        raise ModelError(
            f"{name} must be a number or an array, not a {type(value).__name__}. To make a distribution depend on a "
            "parameter, put all of it in a function: `lambda mu: ld.Normal(mu, 1)`."
        )
    try:
        array = np.asarray(value)
        if array.dtype.kind not in "cmMSU":
            return as_operand(array.astype(np.float64)[()])
    except (TypeError, ValueError) as error:
        raise ModelError(f"{name} must be a number or an array of numbers: {error}.") from None
    raise ModelError(f"{name} must hold real numbers, not {array.dtype}.")


def replace_infinity(value: ArrayInput, name: str) -> ArrayInput:
    """`value`, with +inf replaced by a number at which a density equals its limit to rounding error."""
    array = as_real_array(value, name)
    if not is_concrete(array):
        return jnp.where(array == np.inf, _EFFECTIVE_INFINITY, array)
    return np.where(array == np.inf, _EFFECTIVE_INFINITY, array) if np.any(array == np.inf) else value


def as_shape(sizes: ShapeLike, name: str) -> Shape:
    """Convert one size, or a sequence of sizes, to a tuple. Errors refer to `name`."""
    try:
        shape = tuple(map(operator.index, sizes if np.iterable(sizes) else (sizes,)))
    except TypeError:
        raise ModelError(
            f"{name} takes a shape made of Python ints, not {sizes!r}. Bind a size as an int: `given(n=8)`."
        ) from None
    if any(size < 0 for size in shape):
        raise ModelError(f"{name} got the shape {shape}, which has a negative size.")
    return shape


def broadcast_named_shapes(owner_name: str, **shapes: Shape) -> Shape:
    """Return the broadcast of `shapes`, or raise a `ModelError` that lists them by name."""
    try:
        return np.broadcast_shapes(*shapes.values())
    except ValueError:
        description = ", ".join(f"{name} has shape {shape}" for name, shape in shapes.items())
        raise ModelError(f"The shapes in {owner_name} do not broadcast: {description}.") from None


def require_one_option(owner_name: str, **options: object) -> str:
    """Return the name of the only option that is not None, or raise `ModelError`."""
    given = [name for name, value in options.items() if value is not None]
    if len(given) != 1:
        raise ModelError(f"{owner_name} takes exactly one of {' or '.join(f'{name}=' for name in options)}.")
    return given[0]


def is_concrete(value: object) -> bool:
    """Whether `value` is not a tracer, so that its contents can be read."""
    return not isinstance(value, jax.core.Tracer)


def get_array_module(*values: object) -> ModuleType:
    """Return NumPy if all `values` are concrete, so that a result is concrete too, and otherwise `jax.numpy`."""
    return np if all(map(is_concrete, values)) else jnp
