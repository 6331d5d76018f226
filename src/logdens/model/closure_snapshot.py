"""The values that a term captures, fixed when the term is built.

A function is traced again for each query, data shape and precision. Without a snapshot, changing a variable or an
attribute between two traces would give one kernel two densities.
"""

import contextlib
import inspect
import pickle
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import numpy as np
from jax.typing import ArrayLike

from logdens.core.code_inspection import get_package_name
from logdens.core.errors import ModelError
from logdens.model.array_types import Array
from logdens.model.captured_arrays import copy_array, is_rounded, warn_rounded, widen_array
from logdens.model.closure_copier import SCALARS, Binding, ClosureCopier

# A function from one of these can be a term, but the package holds no state of the user's.
_FRAMEWORKS = frozenset({"jax", "jaxlib", "numpy", "numpyro", "scipy", "logdens", "functools", "builtins"})


class Snapshot:
    """A `function` and further `values` that it reads, as they were at construction. `term` is named in messages.

    Names that are still undefined then, such as a helper function further down the file, are fixed at first use.
    `scalars` holds the captured numbers by name.
    """

    def __init__(self, function: Any, term: str, values: Any = None) -> None:
        self._function, self._term, self._has_warned = function, term, False
        definition = inspect.unwrap(getattr(function, "func", function))
        definition = getattr(definition, "__func__", definition)
        package = get_package_name(definition if inspect.isfunction(definition) else type(definition))
        self._user_packages = {package} - _FRAMEWORKS
        copier = ClosureCopier(copy_array, self._user_packages)
        self._copy = copier.copy_value(function, "self"), copier.copy_value(values, "arguments")
        copier.resolve_names()
        self.scalars: Mapping[str, ArrayLike] = copier.scalars
        self._shared_state = copier.monitor.bindings
        self._initial_copier: ClosureCopier | None = copier

    @contextlib.contextmanager
    def restore_copy(self) -> Iterator[tuple[Any, Any]]:
        """Yield a new copy of `(function, values)` for one call, whose side effects then reach no other call.

        Raises:
            ModelError: If state that could not be copied, such as a class attribute, has changed, or if the call
                draws from NumPy's global random state.
        """
        if initial := self._initial_copier:
            initial.resolve_names()
        copier = ClosureCopier(self._convert_array, self._user_packages)
        try:
            restored = copier.copy_value(self._copy[0], "self"), copier.copy_value(self._copy[1], "arguments")
            copier.resolve_names()
            for key, binding in copier.monitor.bindings.items():
                if key[1] not in copier.usage.assigned and _has_changed(self._shared_state.get(key, binding), binding):
                    raise ModelError(
                        f"{binding.path!r} has changed since the term {self._term!r} was built. The term reads it "
                        "through a class, an import statement or a library object, so it cannot be copied. Build the "
                        "term again, or pass the value as data or in a variable that the function reads directly."
                    )
        finally:
            copier.release_graph()
        # Other threads may draw too, so the state is compared only around code that names a way to do so.
        state = None if copier.usage.attributes.isdisjoint({"random", "rvs"}) else _get_global_random_state()
        yield restored
        if state is not None and state != _get_global_random_state():
            raise ModelError(
                f"The term {self._term!r} draws from NumPy's global random state, so each trace would have another "
                "density. Draw the values outside the function, or use np.random.default_rng(seed)."
            )
        if initial:
            initial.release_graph()
            self._initial_copier = None

    def _convert_array(self, array: Array) -> Array:
        if not self._has_warned and is_rounded(array):
            self._has_warned = True
            warn_rounded(self._term)
        return widen_array(array)

    def __deepcopy__(self, memo: dict[int, object]) -> "Snapshot":
        return self

    def __reduce__(self) -> tuple[object, ...]:
        # Pickle stores a module-level function by name, so the loaded one reads that process's globals.
        by_name = inspect.isroutine(self._function) and "<" not in self._function.__qualname__
        function = self._function if by_name else self._copy[0]
        return _load_snapshot, (function, self._term, self._copy[1], dict(self.scalars))


def _get_global_random_state() -> bytes:
    return pickle.dumps(np.random.get_state(legacy=False))


def _load_snapshot(function: object, term: str, values: object, scalars: Mapping[str, ArrayLike]) -> Snapshot:
    snapshot = Snapshot(function, term, values)
    for path, expected in scalars.items():
        if not _is_equal(expected, actual := snapshot.scalars.get(path, expected)):
            raise ModelError(
                f"The term {term!r} was built with {path} = {expected}, but its function now reads {actual}. "
                "Restore that value before unpickling, or bind it as data."
            )
    return snapshot


def _has_changed(old: Binding, new: Binding) -> bool:
    if isinstance(old.copy, (*SCALARS, list, tuple, dict, set, np.ndarray, jax.Array)):
        return not _is_equal(old.copy, new.copy)
    return old.original is not new.original or not _is_equal(old.copy, new.copy)


def _is_equal(old: Any, new: Any) -> bool:
    """Compare two copies. The attributes of other objects are separate bindings, and are compared as such."""
    if old is new or type(old) is not type(new) or isinstance(old, jax.core.Tracer):
        return old is new
    if isinstance(old, np.ndarray | jax.Array):
        return old.shape == new.shape and bool(((old == new) | ((old != old) & (new != new))).all())
    if isinstance(old, (*SCALARS, set)):
        return bool(old == new or (old != old and new != new))
    if isinstance(old, list | tuple):
        return len(old) == len(new) and all(map(_is_equal, old, new))
    if isinstance(old, dict):  # A memoizing method adds keys without changing its results.
        return all(key in new and _is_equal(value, new[key]) for key, value in old.items() if isinstance(key, SCALARS))
    return bool(old.equals(new)) if hasattr(type(old), "equals") else True
