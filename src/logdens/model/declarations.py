"""Reading the distributions and domains that a constructor is given, which may be pytrees."""

import contextlib
import dis
import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from numpyro.distributions import Distribution
from numpyro.distributions.constraints import Constraint

from logdens.core.aliases import PyTree
from logdens.core.code_inspection import is_installed
from logdens.core.errors import ModelError
from logdens.core.precision import has_tracer
from logdens.distributions.domains import Domain
from logdens.distributions.named_axes import NamedExpansion, resolve_axes
from logdens.model.array_types import Array
from logdens.model.functions import FixedDistribution, Function, UserFunction
from logdens.model.trees import TreeSpec, is_node, split_tree
from logdens.model.wrapped_functions import WrappedFunction

# A function that uses one of these names, or ends with one of these operations, may return a tree.
_TREE_FUNCTIONS = frozenset({"dict", "map", "map_with_path", "tree_at", "tree_map", "unflatten"})
_TREE_OPERATIONS = ("BUILD_", "END_FOR", "POP_ITER")


def build_functions(kind: str, name: str, definition: Any) -> tuple[Mapping[str, Function], TreeSpec | None]:
    """By name, the function of each term that the keyword `name=definition` declares, and the spec if it is a tree."""
    if _is_distribution_tree(kind, definition):
        leaves, spec = split_declaration(name, definition, _is_distribution_leaf, "distribution")
        return {leaf_name: _build_function(leaf_name, leaf) for leaf_name, leaf in leaves.items()}, spec
    if not (callable(definition) or _is_distribution(definition)):
        raise ModelError(
            f"The {kind} {name!r} needs a distribution such as ld.Normal(0, 1), or a function that returns one, "
            f"not a {type(definition).__name__}. Data are bound with .given(), and ld.Flat(domain) is a flat prior."
        )
    function = _build_function(name, definition)
    if _may_return_tree(definition) and (result_spec := _trace_result_tree(function, name)):
        names = result_spec.get_leaf_names(name)
        return {each: _LeafFunction(function, result_spec, each.removeprefix(name)) for each in names}, result_spec
    return {name: function}, None


def _build_function(name: str, definition: Any) -> Function:
    return FixedDistribution(definition, name) if _is_distribution(definition) else UserFunction(definition, name)


def _may_return_tree(function: object) -> bool:
    """Whether the bytecode suggests a tree. Calling every function to find out would slow down every model."""
    function = getattr(function, "func", function)
    if not inspect.isfunction(function):
        return False
    operations = [dis.opname[code] for code in function.__code__.co_code[::2] if code != dis.opmap["CACHE"]]
    is_container = any(
        operation.startswith(_TREE_OPERATIONS)
        and "RETURN_VALUE" in operations[index + 1 : index + 5]
        and not any(each.startswith("CALL") for each in operations[index + 1 : index + 5])
        for index, operation in enumerate(operations)
    )
    return is_container or not _TREE_FUNCTIONS.isdisjoint(function.__code__.co_names)


def _trace_result_tree(function: Function, name: str) -> TreeSpec | None:
    """The spec of the tree of distributions that `function` returns for placeholder arguments, if it does."""
    specs = []

    def record_spec(vector: jax.Array, is_size: bool) -> None:
        arguments = dict.fromkeys(set(function.names) - function.optional, 1 if is_size else vector)
        result = function(arguments, ())
        if is_node(result) and not _is_distribution(result):
            spec = split_declaration(name, result, _is_distribution, "distribution")[1]
            specs.extend([] if has_tracer(spec.constants) else [spec])

    for is_size in (False, True):
        # The function may fail in any way on placeholders. Its first real call then reports what it returns.
        with contextlib.suppress(Exception):
            jax.eval_shape(functools.partial(record_spec, is_size=is_size), np.ones(1, np.float32))
            break
    return specs[0] if specs else None


class _LeafFunction(WrappedFunction):
    """The distribution at `path` in the tree that `function` returns."""

    def __init__(self, function: Function, spec: TreeSpec, path: str) -> None:
        super().__init__(function)
        self._paths, self._index = spec.paths, spec.paths.index(path)

    def __call__(self, arguments: Mapping[str, Any], constants: Sequence[Array]) -> Any:
        with resolve_axes(None):  # Only this leaf's named axes belong to the term.
            leaves = jax.tree.leaves(self.function(arguments, constants), _is_distribution)
        if len(leaves) != len(self._paths):
            raise ModelError("The structure of the tree depends on the function's arguments. Build it outside.")
        leaf = leaves[self._index]
        return leaf.base.expand(leaf.axes) if isinstance(leaf, NamedExpansion) else leaf


def split_declaration(
    name: str, tree: PyTree, is_declaration: Callable[[Any], bool], noun: str
) -> tuple[dict[str, Any], TreeSpec]:
    """The leaves of `tree` that declare a parameter or a likelihood, and its spec."""

    def is_leaf(node: object) -> bool:
        return _is_distribution(node) or is_domain(node) or isinstance(node, functools.partial)

    leaves, spec = split_tree(name, tree, is_declaration, is_leaf)
    for path, constant in spec.constants.items():
        if (
            _is_distribution(constant)
            or is_domain(constant)
            or getattr(constant, "__module__", "") == Domain.__module__
        ):
            raise ModelError(
                f"{name + path!r} must be a {noun}, as the other leaves of {name!r} are; got {constant!r}."
            )
    if not leaves:
        example = "ld.real(*w.shape)" if noun == "domain" else "ld.Normal(0, 1).expand(w.shape)"
        raise ModelError(
            f"{name!r} needs a {noun}, or a tree of them, but this {type(tree).__name__} holds none. Replace its "
            f"arrays, as in jax.tree.map(lambda w: {example} if hasattr(w, 'shape') else w, tree). "
            "Data are bound with .given()."
        )
    return leaves, spec


def is_domain(value: object) -> bool:
    return isinstance(value, Domain | Constraint)


def _is_distribution(value: object) -> bool:
    return isinstance(value, Distribution | NamedExpansion)


def _is_distribution_tree(kind: str, definition: object) -> bool:
    """A module is both a tree and a function. It is a prior's function only if it takes a model's names itself."""
    if not is_node(definition) or _is_distribution(definition) or isinstance(definition, functools.partial):
        return False
    if not callable(definition):
        return True
    leaves = jax.tree.leaves(definition, _is_distribution)
    return kind == "prior" and (any(map(_is_distribution_leaf, leaves)) or not _is_distribution_leaf(definition))


def _is_distribution_leaf(leaf: Any) -> bool:
    """Whether `leaf` is a distribution or a function that returns one, as opposed to, say, an activation function.

    A function is called on abstract vectors. If that fails, only a function of the user's counts.
    """
    if _is_distribution(leaf) or not callable(leaf) or isinstance(leaf, type) or is_domain(leaf):
        return _is_distribution(leaf)
    results = []
    try:
        parameters = inspect.signature(leaf).parameters.values()
        count = sum(each.default is each.empty and each.kind <= each.POSITIONAL_OR_KEYWORD for each in parameters)
        jax.eval_shape(lambda x: results.append(_is_distribution(leaf(*[x] * count))), np.ones(1, np.float32))
    except Exception:
        function = getattr(leaf, "func", leaf)
        return not is_installed(function if inspect.isfunction(function) else type(function))
    return results[0]
