"""Labelled data as a term's function receives them: integer codes that compare equal to their labels.

JAX accepts only true arrays and tracers as indices, so the codes are not wrapped. They get a subclass of their own
type, which overrides the comparisons and the operations that only select or rearrange elements.
"""

import functools
import operator
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import CodeType
from typing import Any, Self, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from logdens.core.errors import DataError
from logdens.core.precision import has_tracer
from logdens.model.levels import Levels

# The name scope of the equations that compare labels, as opposed to those that compare codes as numbers.
COMPARISON_SCOPE = "label_comparison"

_REARRANGING_METHODS = ("copy", "flatten", "ravel", "repeat", "reshape", "squeeze", "swapaxes", "take", "transpose")


class UnknownLevels(Levels):
    """A placeholder for any levels of its length while a model's structure is analysed: every label is accepted."""


def _define_comparison(name: str, primitive: Callable[..., jax.Array]) -> Callable[..., Any]:
    def compare_labels(self: "Labelled", other: object) -> Any:
        is_equality = name in ("eq", "ne")
        codes = self.get_codes()
        with jax.named_scope(COMPARISON_SCOPE):
            other_codes = None if self.levels is None else _encode_operand(self.levels, other, is_equality)
            if other_codes is not None:
                codes = jnp.asarray(codes)
                return primitive(*jnp.broadcast_arrays(codes, jnp.asarray(other_codes, codes.dtype)))
        return getattr(operator, name)(codes, other.get_codes() if isinstance(other, Labelled) else other)

    return compare_labels


def _define_rearrangement(name: str) -> Callable[..., Any]:
    def rearrange_codes(self: "Labelled", *args: object, **kwargs: object) -> Any:
        codes = jnp.asarray(self.get_codes()) if has_tracer(args) else self.get_codes()
        return attach_levels(getattr(codes, name)(*args, **kwargs), self.levels)

    return rearrange_codes


class Labelled:
    """The behaviour that labelled arrays and labelled tracers have in common."""

    levels: Levels | None = None

    def get_codes(self) -> Any:
        """The codes, as a plain array or tracer."""
        raise NotImplementedError

    __eq__ = _define_comparison("eq", jax.lax.eq)
    __ne__ = _define_comparison("ne", jax.lax.ne)
    __lt__ = _define_comparison("lt", jax.lax.lt)
    __le__ = _define_comparison("le", jax.lax.le)
    __gt__ = _define_comparison("gt", jax.lax.gt)
    __ge__ = _define_comparison("ge", jax.lax.ge)
    __getitem__ = _define_rearrangement("__getitem__")

    def __iter__(self) -> Iterator[Any]:
        return (attach_levels(row, self.levels) for row in self.get_codes())

    @property
    def T(self) -> Any:
        return attach_levels(self.get_codes().T, self.levels)


for _name in _REARRANGING_METHODS:
    setattr(Labelled, _name, _define_rearrangement(_name))


class LabelArray(Labelled, np.ndarray):
    """Concrete `codes` into `levels`. `Kernel.given` binds one as the labels that it stands for."""

    def __new__(cls, codes: ArrayLike, levels: Levels) -> Self:
        array = np.asarray(codes).view(cls)
        array.levels = levels
        return array

    def get_codes(self) -> np.ndarray:
        return self.view(np.ndarray)

    def __repr__(self) -> str:
        return f"LabelArray({self.get_codes()}, {self.levels})"

    __str__ = __repr__


@functools.cache
def _define_tracer_class(base: type) -> type:
    def get_codes(self: Any) -> jax.Array:
        return self._codes

    return type("LabelTracer", (Labelled, base), {"get_codes": get_codes, "__hash__": base.__hash__})


def attach_levels(codes: Any, levels: Levels | None) -> Any:
    """`codes`, as an array or tracer that compares equal to labels. Without `levels`, `codes` themselves."""
    if levels is None or isinstance(codes, int):
        return codes
    if not isinstance(codes, jax.core.Tracer):
        return LabelArray(codes, levels)
    codes = codes.get_codes() if isinstance(codes, Labelled) else codes
    base: Any = type(codes)
    labelled: Any = object.__new__(_define_tracer_class(base))
    attributes, slots = cast(tuple[Any, Any], object.__getstate__(codes))
    for name, value in {**(attributes or {}), **slots, "_codes": codes, "levels": levels}.items():
        setattr(labelled, name, value)
    return labelled


def _encode_operand(levels: Levels, other: object, is_equality: bool) -> ArrayLike | None:
    """The codes into `levels` of a comparison's other operand, or None if the operand is not labels."""
    if isinstance(other, Labelled) and other.levels is not None:
        return _translate_codes(levels, other, other.levels, is_equality)
    if other is None or other is Ellipsis or isinstance(other, slice) or has_tracer(other):
        return None
    labels = np.asarray(other, object)
    items = labels.ravel().tolist()
    # JAX's indexing orders codes against integers, so only equality can treat an integer as a label.
    if not is_equality and not any(isinstance(item, str) for item in items):
        return None
    if isinstance(levels, UnknownLevels):
        return np.zeros(labels.shape, np.int64)
    if not is_equality:
        _require_declared_order(levels)
    codes = levels.find_codes(items)
    # An inferred code depends on which labels occur. An array of codes is a one-hot encoding, which acts as an index.
    accepts_codes = not levels.hides_numbers and (levels.is_declared or levels.allows_arithmetic or labels.size > 1)
    for position in np.flatnonzero(codes < 0):
        item = items[position]
        if not (accepts_codes and type(item) is int and 0 <= item < len(levels)):
            raise DataError(f"Labels are compared with {item!r}, which is not a level. {levels.suggest_label(item)}")
        codes[position] = item
    return codes.reshape(labels.shape)


def _translate_codes(levels: Levels, other: Labelled, other_levels: Levels, is_equality: bool) -> ArrayLike:
    """The codes of `other` in terms of `levels`, with -1 for a label that is not among them."""
    codes = other.get_codes()
    if isinstance(levels, UnknownLevels):
        return codes
    if not is_equality:
        _require_declared_order(levels)
    if other_levels == levels:
        return codes
    translation = levels.find_codes(other_levels)
    if np.any(translation < 0) and (not is_equality or (codes.ndim == 0 and len(other_levels) == 1)):
        label = other_levels[int(np.argmin(translation))]
        raise DataError(f"Labels are compared with {label!r}, which is not a level. {levels.suggest_label(label)}")
    return jnp.asarray(translation)[codes]


def _require_declared_order(levels: Levels) -> None:
    if not levels.is_declared:
        raise DataError(
            "Labels are compared with <, <=, > or >=, but have no declared order. "
            "Bind them as pd.Categorical(values, categories, ordered=True) or as a polars Enum."
        )


class _TextComparisonMonitor:
    """Raises when a plain integer tracer is compared with a string, for which Python would return False.

    JAX has no hook for that, so `sys.monitoring` watches the one function that implements a tracer's operators.
    """

    def __init__(self) -> None:
        self._code = jax.core.Tracer.__eq__.__code__
        self._lock = threading.Lock()
        self._threads: list[int] = []
        self._tool_id = 0

    @contextmanager
    def monitor_thread(self) -> Iterator[None]:
        """Monitor the current thread."""
        monitoring, start = sys.monitoring, sys.monitoring.events.PY_START
        with self._lock:
            if not self._threads:
                self._tool_id = next(tool_id for tool_id in (4, 3, 5, 2) if monitoring.get_tool(tool_id) is None)
                monitoring.use_tool_id(self._tool_id, "logdens")
                monitoring.register_callback(self._tool_id, start, self._check_operands)
                monitoring.set_local_events(self._tool_id, self._code, start)
            self._threads.append(threading.get_ident())
        try:
            yield
        finally:
            with self._lock:
                self._threads.remove(threading.get_ident())
                if not self._threads:
                    monitoring.set_local_events(self._tool_id, self._code, 0)
                    monitoring.free_tool_id(self._tool_id)

    def _check_operands(self, code: CodeType, offset: int) -> None:
        if threading.get_ident() not in self._threads:
            return
        match sys._getframe(1).f_locals:
            case {"name": "eq" | "ne", "self": tracer, "args": (str() as text,)} if tracer.dtype.kind in "biu":
                if not sys._getframe(2).f_globals.get("__name__", "").startswith("jax."):
                    raise DataError(
                        f"An array without labels is compared with {text!r}. Bind the column as labels, and compare "
                        "the column itself, before it passes through a jax.numpy function, vmap, scan or jit."
                    )


forbid_text_comparison = _TextComparisonMonitor().monitor_thread
