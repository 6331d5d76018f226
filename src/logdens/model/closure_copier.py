"""Copying a function together with the variables, attributes and helper functions that it can reach.

Functions, containers, arrays, frames and the user's own modules and instances are copied. Classes and library objects
must keep their identity, so they are shared, and the values that they hold are recorded for a later comparison.
"""

import argparse
import collections
import contextlib
import copy
import functools
import random
import sys
import types
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from numpyro.distributions import Distribution

from logdens.core.code_inspection import (
    APPEND_METHODS,
    CONSTRUCTORS,
    NameUsage,
    get_name_usage,
    get_package_name,
    is_installed,
)
from logdens.model.array_types import Array
from logdens.model.captured_arrays import copy_array

SCALARS = (bool, int, float, complex, str, bytes, type(None), np.generic)
_COPIED_LIBRARY_TYPES = (types.SimpleNamespace, argparse.Namespace, collections.UserDict, dict, list, Distribution)
_RANDOM_GENERATORS = (np.random.Generator, np.random.RandomState, random.Random)
# `copy.copy` of their frames takes no time per row, and is copy-on-write.
_FRAME_PACKAGES = ("pandas", "polars")
# Code that uses one of these can read any attribute.
_REFLECTION = frozenset({"getattr", "vars", "__dict__", "asdict", "astuple"})
_JITTED_FUNCTION = type(jax.jit(abs))


@dataclass(frozen=True)
class Binding:
    """The value of a variable or attribute, and its copy. `path` is the expression for it, such as `config.scale`."""

    path: str
    original: object
    copy: object


@dataclass
class _Namespace:
    """The variables or attributes of `owner`. Each is copied once it is defined and `select` returns its name."""

    owner: object
    prefix: str
    read: Callable[[], Mapping[str, object]]
    select: Callable[[Mapping[str, object]], Iterable[str]]
    write: Callable[[str, object], None] = lambda name, value: None
    usage: NameUsage | None = None  # Of the function, if these are its variables.
    is_library: bool = False
    copied: set[str] = field(default_factory=set)


class ClosureCopier:
    """Copies object graphs, with `convert` applied to each array. Code in `user_packages` is never a library's.

    `copy_value` returns a copy whose variables and attributes are complete after `resolve_names`. `scalars` then holds
    the numbers that the code reads, by path. `monitor.bindings` holds the state that it reads through shared objects.
    """

    def __init__(
        self, convert: Callable[[Array], Array], user_packages: Collection[str], parent: "ClosureCopier | None" = None
    ) -> None:
        self._convert, self._user_packages, self._root = convert, user_packages, parent or self
        self._copies: dict[int, tuple[object, object]] = {}  # Holding the original prevents the reuse of its id.
        self._namespaces: list[_Namespace] = []
        self._namespace_keys: set[tuple[int, str]] = set()
        self.usage = NameUsage()
        self.scalars: dict[str, ArrayLike] = {}
        self.bindings: dict[tuple[int, str], Binding] = {}
        self.monitor: ClosureCopier = self if parent else ClosureCopier(copy_array, user_packages, self)

    def resolve_names(self) -> None:
        """Copy the variables and attributes that are used, defined and not yet copied."""
        while self._copy_selected_names() | self.monitor._copy_selected_names():
            pass

    def release_graph(self) -> None:
        """Drop the references to the graph. They form cycles, which would keep large arrays alive."""
        for copier in (self, self.monitor):
            copier._copies, copier._namespaces, copier._namespace_keys, copier.bindings = {}, [], set(), {}

    def copy_value(self, value: Any, path: str) -> Any:
        """The copy of `value`, or `value` itself if it is immutable or shared."""
        if isinstance(value, SCALARS):
            return value
        if id(value) not in self._copies:
            self._copies[id(value)] = value, value  # The result for a container that contains itself.
            self._copies[id(value)] = value, self._create_copy(value, path)
        return self._copies[id(value)][1]

    def _create_copy(self, value: Any, path: str) -> Any:
        kind = type(value)
        if isinstance(value, np.ndarray | jax.Array):
            return self._convert(value)
        if kind in (list, tuple, set, collections.deque) or (isinstance(value, tuple) and hasattr(kind, "_make")):
            items = self._copy_items(value, path)
            return kind._make(items) if hasattr(kind, "_make") else kind(items)
        if kind is dict:
            return self._copy_entries(value, path)
        if isinstance(value, functools.partial):
            keywords = {name: self._copy_named_value(item, name) for name, item in value.keywords.items()}
            return kind(self.copy_value(value.func, path), *self._copy_items(value.args, path), **keywords)
        if kind is types.MethodType:
            return types.MethodType(self.copy_value(value.__func__, path), self.copy_value(value.__self__, "self"))
        if kind is types.BuiltinMethodType:
            reads_container = type(value.__self__) in (dict, list, np.ndarray) and value.__name__ not in APPEND_METHODS
            return getattr(self.copy_value(value.__self__, path), value.__name__) if reads_container else value
        if kind is types.FunctionType:
            return self._copy_function(value) if self._calls_user_code(value) else value
        if kind is _JITTED_FUNCTION:
            return self._copy_jitted_function(value, path) if self._calls_user_code(value) else value
        if isinstance(value, types.ModuleType):
            return self._copy_module(value, path)
        if isinstance(value, type):
            self.monitor._monitor_class(value, is_constructed=True)
            return value
        if isinstance(value, _RANDOM_GENERATORS):
            return copy.deepcopy(value)
        if get_package_name(kind) in _FRAME_PACKAGES and hasattr(kind, "__copy__"):
            return copy.copy(value)
        return self._copy_instance(value, path)

    def _copy_items(self, items: Collection[Any], path: str) -> list[Any]:
        if all(issubclass(kind, SCALARS) for kind in set(map(type, items))):  # No Python loop over a long list.
            return list(items)
        return [self.copy_value(item, f"{path}[{index}]") for index, item in enumerate(items)]

    def _copy_entries(self, entries: Mapping[Any, Any], path: str) -> dict[Any, Any]:
        copied = dict(zip(self._copy_items(entries, path), self._copy_items(entries.values(), path), strict=True))
        for key in self._root.usage.attributes & copied.keys():
            self._record_scalar(copied[key], f"{path}[{key!r}]")
        return copied

    def _copy_function(self, function: types.FunctionType) -> types.FunctionType:
        code, is_library = function.__code__, not self._is_user_code(function)
        usage = NameUsage() if is_library else get_name_usage(code)
        self._root.usage |= usage
        for name in usage.imports & sys.modules.keys() if usage.imports else ():  # An import finds the original.
            self.monitor._monitor_attributes(sys.modules[name], name, not self._is_user_code(sys.modules[name]))
        variables = function.__globals__
        if not is_library:
            variables = {name: value for name, value in variables.items() if name.startswith("__")}
        old_cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
        cells = {name: types.CellType() for name in old_cells}
        copied = types.FunctionType(code, variables, function.__name__, None, tuple(cells.values()))
        copied.__qualname__ = function.__qualname__
        vars(copied).update(vars(function))
        self._copies[id(function)] = function, copied
        defaults = function.__defaults__ or ()
        names = code.co_varnames[code.co_argcount - len(defaults) : code.co_argcount]
        copy_value = (lambda value, name: value) if is_library else self._copy_named_value
        copied.__defaults__ = tuple(map(copy_value, defaults, names)) or None
        copied.__kwdefaults__ = {
            name: copy_value(value, name) for name, value in (function.__kwdefaults__ or {}).items()
        }

        def read_variables() -> dict[str, object]:
            defined = {name: function.__globals__[name] for name in usage.globals if name in function.__globals__}
            return defined | _read_cells(function)

        def write_variable(name: str, value: object) -> None:
            if name in cells:
                cells[name].cell_contents = value
            if name in usage.globals or name not in cells:
                variables[name] = value

        self._add_namespace(_Namespace(function, "", read_variables, list, write_variable, usage, is_library))
        if not is_library:
            self._add_attributes(function, copied, function.__name__)
        return copied

    def _copy_jitted_function(self, function: Any, path: str) -> Any:
        # `jit` does not export its options. Only these two change what the function can compute.
        options = {name: getattr(function._jit_info, name) for name in ("static_argnums", "static_argnames")}
        return jax.jit(self.copy_value(function.__wrapped__, path), **options)

    def _copy_module(self, module: types.ModuleType, path: str) -> types.ModuleType:
        if not self._is_user_code(module):
            self.monitor._monitor_attributes(module, path, is_library=True)
            return module
        copied = types.ModuleType(module.__name__)
        vars(copied).update(vars(module))
        self._add_attributes(module, copied, path)
        return copied

    def _copy_instance(self, instance: Any, path: str) -> Any:
        kind = type(instance)
        is_data = self._is_user_code(kind) or isinstance(instance, _COPIED_LIBRARY_TYPES)
        self.monitor._monitor_class(kind, is_constructed=False)
        copied = instance
        # A finalizer would release the original's resources. `copy.copy` runs arbitrary hooks, which may fail.
        if (is_data or self._calls_user_code(instance)) and not hasattr(kind, "__del__"):
            with contextlib.suppress(Exception):
                copied = copy.copy(instance)
        if copied is instance:
            self.monitor._monitor_attributes(instance, path, is_library=not is_data)
            return instance
        self._copies[id(instance)] = instance, copied
        self._copies[id(copied)] = copied, copied  # `__setstate__` may have bound methods to the copy.
        if isinstance(copied, dict):
            for key, item in self._copy_entries(instance, path).items():
                dict.__setitem__(copied, key, item)
        elif isinstance(copied, list):
            copied[:] = self._copy_items(instance, path)
        self._add_attributes(instance, copied, path, is_library=not is_data)
        return copied

    def _add_attributes(self, original: object, copied: object, path: str, is_library: bool = False) -> None:
        """Attributes that no code names are bound but not copied, so an unused large array costs nothing."""
        # The monitor reads only the original, since `__setstate__` may create new attributes for each copy.
        kind, frozen = type(original), _read_attributes(copied) if self is self._root else {}
        # A library reads these attributes, in code that is not scanned.
        selects_all = is_library or jax.tree_util.is_tree_node(kind) or isinstance(original, collections.UserDict)

        def select_names(attributes: Mapping[str, object]) -> Iterable[str]:
            usage = self._root.usage
            reflects = not _REFLECTION.isdisjoint(usage.globals | usage.attributes) and kind is not types.ModuleType
            return list(attributes) if selects_all or reflects else usage.attributes & attributes.keys()

        def write_attribute(name: str, value: object) -> None:
            if isinstance(getattr(kind, name, None), types.MemberDescriptorType):
                object.__setattr__(copied, name, value)
            else:
                vars(copied)[name] = value

        def read_attributes() -> dict[str, object]:
            return _read_attributes(original) | frozen

        namespace = _Namespace(original, f"{path}.", read_attributes, select_names, write_attribute, None, is_library)
        self._add_namespace(namespace)

    def _monitor_attributes(self, owner: object, path: str, is_library: bool) -> None:
        def select_names(attributes: Mapping[str, object]) -> Iterable[str]:
            names = (self._root.usage.attributes | {"__wrapped__"}) & attributes.keys()
            return [name for name in names if not is_library or self._is_model_input(attributes[name])]

        read = functools.partial(vars if isinstance(owner, types.ModuleType) else _read_attributes, owner)
        self._add_namespace(_Namespace(owner, f"{path}.", read, select_names, is_library=is_library))

    def _monitor_class(self, kind: type, is_constructed: bool) -> None:
        user_classes = list(filter(self._is_user_code, kind.__mro__))
        has_library_base = len(user_classes) < len(kind.__mro__) - 1  # Which may call any method.

        def select_names(attributes: Mapping[str, object]) -> Iterable[str]:
            for name, value in attributes.items():
                is_implicit = isinstance(value, types.FunctionType) and (has_library_base or name.startswith("__"))
                if (is_constructed or name not in CONSTRUCTORS) and (
                    is_implicit or name in self._root.usage.attributes
                ):
                    yield name

        for owner in user_classes:
            read = functools.partial(_read_class_attributes, owner)
            self._add_namespace(_Namespace(owner, f"{owner.__name__}.", read, select_names), str(is_constructed))

    def _add_namespace(self, namespace: _Namespace, variant: str = "") -> None:
        if (key := (id(namespace.owner), namespace.prefix + variant)) not in self._namespace_keys:
            self._namespace_keys.add(key)
            self._namespaces.append(namespace)

    def _copy_selected_names(self) -> bool:
        """Make one pass over the namespaces, and return whether it copied anything."""
        has_copied, start = False, 0
        # The pass includes the namespaces that it adds, or a linked list would take one pass for each node.
        while batch := self._namespaces[start:]:
            start += len(batch)
            for namespace in batch:
                values = namespace.read()
                for name in sorted(set(namespace.select(values)) - namespace.copied):
                    self._copy_name(namespace, name, values[name])
                    has_copied = True
        return has_copied

    def _copy_name(self, namespace: _Namespace, name: str, value: object) -> None:
        namespace.copied.add(name)
        path = namespace.prefix + name
        if type(value) in (list, set, collections.deque) and (namespace.usage or self._root.usage).is_append_only(name):
            namespace.write(name, value)
            return
        is_internal = namespace.is_library and not isinstance(value, np.ndarray)
        copied = value if is_internal and not self._calls_user_code(value) else self.copy_value(value, path)
        namespace.write(name, copied)
        self.bindings[id(namespace.owner), name] = Binding(path, value, copied)
        if not namespace.is_library and (namespace.usage or name in self._root.usage.attributes):
            self._record_scalar(copied, path)

    def _copy_named_value(self, value: object, name: str) -> Any:
        self._record_scalar(copied := self.copy_value(value, name), name)
        return copied

    def _record_scalar(self, value: Any, path: str) -> None:
        is_array = isinstance(value, np.generic | np.ndarray | jax.Array) and not isinstance(value, jax.core.Tracer)
        if isinstance(value, int | float) or (is_array and value.ndim == 0 and _is_real(value.dtype)):
            self._root.scalars.setdefault(path, value)

    def _is_user_code(self, definition: Callable[..., object] | types.ModuleType) -> bool:
        return not is_installed(definition) or get_package_name(definition) in self._user_packages

    def _is_model_input(self, value: object) -> bool:
        return isinstance(value, int | float | np.number | np.ndarray | jax.Array) or self._calls_user_code(value)

    def _calls_user_code(self, value: Any, visited: set[int] | None = None) -> bool:
        """Whether `value` is a user's callable, or a wrapper around one such as `jax.vmap` or `custom_jvp` returns."""
        is_wrapped, visited = visited is not None, visited or set()
        if id(value) in visited or isinstance(value, type) or not (callable(value) or type(value) is tuple):
            return False
        visited.add(id(value))
        if is_wrapped and _is_generated(value):
            return False
        if self._is_user_code(value if isinstance(value, types.FunctionType) else type(value)):
            return True
        if isinstance(value, types.FunctionType):
            wrapped: Iterable[Any] = _read_cells(value).values()
        elif isinstance(value, types.MethodType):
            wrapped = value.__func__, value.__self__
        elif isinstance(value, functools.partial):
            wrapped = value.func, *value.args, *value.keywords.values()
        else:
            wrapped = value if type(value) is tuple else _read_attributes(value).values()
        return any(self._calls_user_code(inner, visited) for inner in wrapped)


def _is_generated(value: object) -> bool:
    """Whether `value` is a stateless function of no module, such as SciPy's distributions create with `exec`."""
    if not isinstance(value, types.FunctionType) or "__name__" in value.__globals__:
        return False
    return not value.__closure__ and not get_name_usage(value.__code__).globals


def _is_real(dtype: np.dtype) -> bool:
    return jnp.issubdtype(dtype, np.floating) or (jnp.issubdtype(dtype, np.integer) and dtype.kind != "m")


def _read_cells(function: types.FunctionType) -> dict[str, object]:
    """The closure variables that have been assigned."""
    variables = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):
            variables[name] = cell.cell_contents
    return variables


def _read_attributes(instance: object) -> dict[str, object]:
    """The contents of `__dict__` and `__slots__`, without running any hook of the class."""
    attributes: dict[str, object] = {}
    with contextlib.suppress(AttributeError):
        attributes.update(object.__getattribute__(instance, "__dict__"))
    for owner in type(instance).__mro__:
        for name, member in vars(owner).items() if "__slots__" in vars(owner) else ():
            if isinstance(member, types.MemberDescriptorType):
                with contextlib.suppress(AttributeError):
                    attributes[name] = member.__get__(instance)
    return attributes


def _read_class_attributes(owner: type) -> dict[str, object]:
    """The attributes of a class, with the underlying function in place of each property or decorated method."""

    def unwrap_descriptor(value: object) -> object:
        if isinstance(value, staticmethod | classmethod):
            return value.__func__
        if isinstance(value, functools.cached_property):
            return value.func
        return value.fget if isinstance(value, property) else value

    return {name: unwrap_descriptor(value) for name, value in vars(owner).items()}
