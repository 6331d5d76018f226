"""Calls that join the caller's trace, and otherwise run compiled in float64 and return NumPy values."""

import functools
from collections.abc import Callable, Hashable
from typing import Self, overload

import jax

from logdens.core.cache import program
from logdens.core.precision import create_views, float64_scope, has_tracer, is_tracing, standard_promotion, to_numpy


class Opaque:
    """Marks a pytree node that `call_compiled` does not trace, since third-party code may need it concrete."""


def _is_opaque(node: object) -> bool:
    return isinstance(node, Opaque)


def _copy_views[T](tree: T) -> T:
    """Apply `create_views` to `tree`, but keep `Opaque` nodes as they are."""
    return jax.tree.map(lambda leaf: leaf if _is_opaque(leaf) else create_views(leaf), tree, is_leaf=_is_opaque)


@program
def _call_function[T](*args: object, function: Callable[..., T], static: tuple[Hashable, ...]) -> T:
    return function(*args, *static)


def call_compiled[T](function: Callable[..., T], *args: object, static: tuple[Hashable, ...] = ()) -> T:
    """`function(*args, *static)`, for a module-level function or method and pytrees `args`."""
    if is_tracing() or has_tracer(args):
        with standard_promotion():
            return function(*_copy_views(args), *static)
    with float64_scope():
        if any(map(_is_opaque, jax.tree.leaves(args, is_leaf=_is_opaque))):
            return to_numpy(function(*_copy_views(args), *static))
        return to_numpy(_call_function(*args, function=function, static=static))


class compiled_property:
    """A property evaluated by `call_compiled`. An instance attribute of the same name takes precedence."""

    def __init__(self, function: Callable[..., jax.Array]) -> None:
        self.function = function
        functools.update_wrapper(self, function)  # type: ignore[arg-type]

    @overload
    def __get__(self, instance: None, owner: type | None = None) -> Self: ...

    @overload
    def __get__(self, instance: object, owner: type | None = None) -> jax.Array: ...

    def __get__(self, instance: object, owner: type | None = None) -> Self | jax.Array:
        return self if instance is None else call_compiled(self.function, instance)
