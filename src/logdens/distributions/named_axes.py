"""Shapes that name a column, as in `expand(["speaker"])`. Only a model that holds the column knows their sizes."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, NoReturn

from numpyro.distributions import Distribution

from logdens.core.errors import ModelError

type NamedShape = tuple[int | str, ...]

_shape_resolver: ContextVar[Callable[[NamedShape], tuple[int, ...]] | None] = ContextVar("resolver", default=None)


@dataclass(frozen=True, eq=False)
class NamedExpansion:
    """`base.expand(axes)` outside a model. A term that holds it expands `base` once the columns are bound."""

    base: Distribution
    axes: NamedShape

    def __repr__(self) -> str:
        return f"{self.base!r}.expand({list(self.axes)})"

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_") or not hasattr(Distribution, name):
            raise AttributeError(name)
        raise ModelError(
            f"The shape of {self!r} is known only inside a model, so it has no .{name}. Write the whole expression "
            "in a function, as in ld.prior(b=lambda: ...)."
        )


def as_named_shape(sizes: object) -> NamedShape | None:
    """`sizes` as a tuple if any of them is the name of a column, and otherwise None."""
    sizes = (sizes,) if isinstance(sizes, str) else sizes
    return tuple(sizes) if isinstance(sizes, Sequence) and any(isinstance(size, str) for size in sizes) else None


def expand_named(base: Distribution, axes: NamedShape) -> Any:
    """`base` expanded to the sizes of `axes` inside a term, and a `NamedExpansion` elsewhere."""
    resolve_shape = _shape_resolver.get()
    return NamedExpansion(base, axes) if resolve_shape is None else base.expand(resolve_shape(axes))


@contextmanager
def resolve_axes(resolve_shape: Callable[[NamedShape], tuple[int, ...]] | None) -> Iterator[None]:
    """Let `resolve_shape` give the sizes of the named shapes inside this context."""
    token = _shape_resolver.set(resolve_shape)
    try:
        yield
    finally:
        _shape_resolver.reset(token)


@contextmanager
def rename_axes(new_names: Mapping[str, str]) -> Iterator[None]:
    """Apply `new_names` to each named shape inside this context, before the enclosing context resolves it."""
    resolve_shape = _shape_resolver.get()

    def resolve_renamed(axes: NamedShape) -> tuple[int, ...]:
        assert resolve_shape is not None
        return resolve_shape(tuple(new_names.get(axis, axis) if isinstance(axis, str) else axis for axis in axes))

    with resolve_axes(None if resolve_shape is None else resolve_renamed):
        yield
