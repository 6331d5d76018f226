"""Errors for the exceptions and shape mismatches that occur while a term is traced."""

from collections.abc import Collection, Mapping
from typing import Any

import jax

from logdens.core.errors import DataError, LogdensError, ModelError, format_names
from logdens.model.terms import Term
from logdens.model.wrapped_functions import get_trees

_ERROR_HINTS: dict[type[Exception], str] = {
    jax.errors.TracerBoolConversionError: (
        "applies a Python `if`, `and`, `or`, `min` or `max` to a parameter or to data. Use jnp.where or jnp.minimum; "
        "or keep a NumPy function, with ld.from_callback"
    ),
    jax.errors.TracerArrayConversionError: (
        "applies NumPy to a parameter or to data. Use jax.numpy, and wrap an array that they index in jnp.asarray; or "
        "keep a NumPy or SciPy function, with ld.from_callback"
    ),
    jax.errors.NonConcreteBooleanIndexError: (
        "indexes with a boolean array. Use jnp.where or .mask() to select rows, and .astype(int) to index by 0 and 1"
    ),
    jax.errors.TracerIntegerConversionError: "uses an array as a Python integer. Bind a size or count as a Python int",
    jax.errors.ConcretizationTypeError: (
        "needs the value of a parameter or of data while it is traced, as `math`, `float` and shapes do. "
        "Use jax.numpy, and bind a size as a Python int; or keep a NumPy function, with ld.from_callback"
    ),
}


def broadcasts_to(shape: tuple[int, ...], target: tuple[int, ...]) -> bool:
    """Whether `shape` broadcasts to `target` without enlarging it."""
    pairs = zip(reversed(shape), reversed(target), strict=False)
    return len(shape) <= len(target) and all(size in (1, target_size) for size, target_size in pairs)


def _format_shapes(arguments: Mapping[str, object]) -> str:
    shapes = ", ".join(f"{name} {value.shape}" for name, value in arguments.items() if hasattr(value, "shape"))
    return f" Its arguments have shapes: {shapes}." if shapes else ""


def create_shape_error(
    term: Term, shape: tuple[int, ...], data: tuple[int, ...], arguments: Mapping[str, object]
) -> DataError:
    """The error for a distribution that does not broadcast to its data."""
    shapes = [shape, data, *(getattr(value, "shape", ()) for value in arguments.values())]
    has_column = any(len(each) > 1 and each[-1] == 1 for each in shapes)
    hint = "Flatten the column, of shape (n, 1), with .ravel()." if has_column else "Give both one entry per row."
    return DataError(
        f"The {term.label} has a distribution of shape {shape}, but its data have shape {data}. The distribution "
        f"must broadcast to the data, never enlarge them.{_format_shapes(arguments)} {hint}"
    )


def explain_failure(term: Term, error: Exception, arguments: Mapping[str, Any], data: Collection[str]) -> LogdensError:
    """The error for an exception that a term's function or distribution raised."""
    for kind, hint in _ERROR_HINTS.items():
        if isinstance(error, kind):
            return ModelError(f"The {term.label} {hint}.")
    message = str(error).strip().partition("\n")[0].rstrip(".")
    data_names = [name for name in arguments if name in data]
    if data_names and "integer or boolean type" in message:
        floats = ", ".join(repr(name) for name in data_names if arguments[name].dtype.kind == "f")
        return DataError(
            f"The {term.label} indexes with floats, among {floats or 'its arguments'}. Convert the index with "
            ".astype(int), after dropping rows where it is missing, or bind labels."
        )
    if "concrete values of integer type" in message or "static start/stop/step" in message or "be static" in message:
        return ModelError(f"The {term.label} takes a shape or a slice from an array. Bind that size as a Python int.")
    if data_names and any(word in message.lower() for word in ("shape", "dimension", "broadcast")):
        return DataError(
            f"Shapes do not match in the {term.label}: {message}.{_format_shapes(arguments)} "
            "Give each one entry per row."
        )
    hint = ""
    if isinstance(error, TypeError) and "dict" in message and (trees := get_trees(term.function)):
        hint = f" A dict is a pytree, as {format_names(trees)} is here. Bind one value for each label as a Series."
    return ModelError(f"The {term.label} raised {type(error).__name__}: {message}.{_format_shapes(arguments)}{hint}")
