"""Adapters between the names that a model uses and the arguments that a term's function takes."""

from collections.abc import Mapping, Sequence
from typing import Any

from logdens.distributions.named_axes import rename_axes
from logdens.model.array_types import Array
from logdens.model.functions import Function, get_axis_names, get_static_data
from logdens.model.trees import Trees


class WrappedFunction:
    """A function that calls `function`. By default it has the same arguments."""

    def __init__(self, function: Function) -> None:
        self.function, self.names, self.optional = function, function.names, function.optional
        self.axis_names, self.static_data = get_axis_names(function), get_static_data(function)

    def __call__(self, arguments: Mapping[str, Any], constants: Sequence[Array]) -> Any:
        return self.function(arguments, constants)


class RenamedFunction(WrappedFunction):
    """`function` in a model that calls its arguments and axes by `new_names`."""

    def __init__(self, function: Function, new_names: Mapping[str, str]) -> None:
        super().__init__(function)
        self._new_names = new_names
        self.names = tuple(new_names.get(name, name) for name in self.names)
        self.optional = frozenset(new_names.get(name, name) for name in self.optional)
        self.axis_names = frozenset(new_names.get(name, name) for name in self.axis_names)
        self.static_data = {new_names.get(name, name): value for name, value in self.static_data.items()}

    def __call__(self, arguments: Mapping[str, Any], constants: Sequence[Array]) -> Any:
        pairs = zip(self.function.names, self.names, strict=True)
        with rename_axes(self._new_names):
            return self.function({old: arguments[new] for old, new in pairs if new in arguments}, constants)


class TreeFunction(WrappedFunction):
    """`function`, whose arguments in `trees` are built from their leaves. Its `names` list those leaves."""

    def __init__(self, function: Function, trees: Trees) -> None:
        super().__init__(function)
        self.trees = trees
        self.names = tuple(
            leaf for name in self.names for leaf in (trees[name].get_leaf_names(name) if name in trees else [name])
        )

    def __call__(self, arguments: Mapping[str, Any], constants: Sequence[Array]) -> Any:
        values = {name: arguments[name] for name in self.function.names if name in arguments}
        trees = {name: spec.build_argument(name, arguments) for name, spec in self.trees.items()}
        return self.function(values | trees, constants)


def bind_trees(function: Function, trees: Trees) -> Function:
    """`function` in a model with `trees`. It is returned unchanged if it already takes exactly those that it names."""
    declared = remove_trees(function)
    used = {name: trees[name] for name in declared.names if name in trees} if trees else {}
    if isinstance(function, TreeFunction) and function.trees == used:
        return function
    return TreeFunction(declared, used) if used else declared


def get_trees(function: Function) -> Trees:
    """The trees that `bind_trees` gave to `function`."""
    return function.trees if isinstance(function, TreeFunction) else {}


def remove_trees(function: Function) -> Function:
    """The inverse of `bind_trees`: a function whose `names` list trees, not leaves."""
    return function.function if isinstance(function, TreeFunction) else function


def unwrap_function(function: Function) -> Function:
    """The function that a term was built with."""
    while isinstance(function, WrappedFunction):
        function = function.function
    return function
