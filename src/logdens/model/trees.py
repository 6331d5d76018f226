"""Pytrees of parameters and data. A model holds their leaves, named by path, as in `net.layers.0.weight`."""

import collections
import contextlib
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from logdens.core.aliases import JSONValue, PyTree, TreeStructure
from logdens.core.errors import ModelError
from logdens.model.captured_arrays import copy_array, widen_array

type Trees = Mapping[str, TreeSpec]


@dataclass(frozen=True, eq=False)
class TreeSpec:
    """The structure of a pytree, without the values of its variable leaves.

    Attributes:
        structure: The tree's `PyTreeDef`.
        paths: For each leaf, the suffix that follows the tree's name, such as `".layers.0"`.
        constants: By path, the leaves that are not variables, such as activation functions.
    """

    structure: TreeStructure
    paths: tuple[str, ...]
    constants: Mapping[str, Any]

    def __hash__(self) -> int:
        return hash(self.paths)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, TreeSpec) or (self.paths, [*self.constants]) != (other.paths, [*other.constants]):
            return False
        pairs = zip(self.constants.values(), other.constants.values(), strict=True)
        return self.structure == other.structure and all(_is_same_constant(*pair) for pair in pairs)

    def get_leaf_names(self, name: str) -> list[str]:
        """The names of the variable leaves of the tree called `name`."""
        return [name + path for path in self.paths if path not in self.constants]

    def build_argument(self, name: str, values: Mapping[str, Any]) -> PyTree:
        """The tree as a term's function receives it, with the leaves in `values` and all constants."""
        constants = {
            path: jnp.asarray(widen_array(value)) if _is_array(value) else value
            for path, value in self.constants.items()
        }
        return self.structure.unflatten(
            constants[path] if path in constants else values[name + path] for path in self.paths
        )

    def build_result(self, name: str, values: Mapping[str, Any]) -> PyTree:
        """The tree of results, with None for each constant array and for each leaf that `values` lacks."""
        constants = {path: value for path, value in self.constants.items() if not _is_array(value)}
        return self.structure.unflatten(
            values[name + path] if name + path in values else constants.get(path) for path in self.paths
        )

    def to_json(self) -> JSONValue:
        """The description that `from_json` reads. It holds no code, so constants other than JSON scalars are None."""
        return _encode_node(self.build_result("", dict.fromkeys(self.get_leaf_names(""), ...)), is_root=True)

    @staticmethod
    def from_json(description: JSONValue) -> "TreeSpec":
        """A spec with the saved paths. A module or a dataclass becomes a named tuple with the same attributes."""
        return split_tree("", _decode_node(description), lambda leaf: leaf is ...)[1]


@jax.tree_util.register_pytree_node_class
class TreeValues(dict[str, Any]):
    """Values by name, in which the name of a tree also gives that tree, built from the values of its leaves."""

    def __init__(self, values: Mapping[str, Any], trees: Trees) -> None:
        super().__init__(values)
        self.trees = trees

    def __missing__(self, name: str) -> PyTree:
        return self.trees[name].build_result(name, self)

    def __reduce__(self) -> tuple[object, ...]:
        """A module may hold functions, so a pickle keeps what a saved file does."""
        return restore_trees, (dict(self), describe_trees(self.trees))

    def tree_flatten(self) -> tuple[list[dict[str, Any]], tuple[tuple[str, TreeSpec], ...]]:
        return [dict(self)], tuple(self.trees.items())

    @classmethod
    def tree_unflatten(cls, trees: Iterable[tuple[str, TreeSpec]], children: list[dict[str, Any]]) -> "TreeValues":
        return cls(children[0], dict(trees))


def select_trees(trees: Trees, names: Collection[str]) -> dict[str, TreeSpec]:
    """Those of `trees` that have a leaf among `names`."""
    return {name: spec for name, spec in trees.items() if any(leaf in names for leaf in spec.get_leaf_names(name))}


def attach_trees[V](values: dict[str, V], trees: Trees) -> dict[str, V]:
    """`values`, as `TreeValues` if they hold a leaf of any of `trees`."""
    return TreeValues(values, selected) if (selected := select_trees(trees, values)) else values


def describe_trees(trees: Trees) -> dict[str, JSONValue]:
    """`trees` as JSON values."""
    return {name: spec.to_json() for name, spec in trees.items()}


def restore_trees[V](values: dict[str, V], descriptions: Mapping[str, JSONValue]) -> dict[str, V]:
    """`attach_trees`, for the result of `describe_trees`."""
    return attach_trees(values, {name: TreeSpec.from_json(each) for name, each in descriptions.items()})


def nest_values(values: Mapping[str, Any], trees: Trees) -> dict[str, PyTree]:
    """`values`, with each of `trees` in place of its leaves."""
    roots = {leaf: name for name, spec in trees.items() for leaf in spec.get_leaf_names(name)}
    names = dict.fromkeys(roots.get(name, name) for name in values)
    return {name: trees[name].build_result(name, values) if name in trees else values[name] for name in names}


def select_leaves(name: str, names: Iterable[str]) -> list[str]:
    """Those of `names` that lie in the tree or subtree called `name`."""
    prefix = f"{name}."
    return [each for each in names if each.startswith(prefix)]


def expand_names(requested: str | Iterable[str], names: Collection[str]) -> list[str]:
    """`requested`, with each tree or subtree replaced by its leaves among `names`. Unknown names are kept."""
    requested = [requested] if isinstance(requested, str) else requested
    return [leaf for name in requested for leaf in ([name] if name in names else select_leaves(name, names) or [name])]


def is_node(value: object) -> bool:
    """Whether `value` is a container that JAX flattens. None, which has no leaves, does not count."""
    return value is not None and jax.tree_util.is_tree_node(type(value))


def split_tree(
    name: str, tree: PyTree, is_variable: Callable[[Any], bool], is_leaf: Callable[[Any], bool] | None = None
) -> tuple[dict[str, Any], TreeSpec]:
    """The variable leaves of `tree` by name, and its spec. `is_leaf` marks containers that are not to be flattened.

    Raises:
        ModelError: If two leaves have the same path, as in `{"a.b": x, "a": {"b": y}}`.
    """

    def list_leaves(path: str, node: PyTree) -> Iterator[tuple[str, Any]]:
        if is_node(node) and not is_nested_leaf(node):
            for child_path, child in _list_named_children(path, node, is_root=node is tree):
                yield from list_leaves(child_path, child)
        elif node is not None:
            yield path, node

    def is_nested_leaf(node: PyTree) -> bool:
        return node is not tree and is_leaf is not None and is_leaf(node)

    leaves = list(list_leaves("", tree))
    for path, count in collections.Counter(path for path, _ in leaves).items():
        if count > 1:
            raise ModelError(f"{count} leaves of {name!r} have the path {name + path!r}. Rename a key that has a dot.")
    constants = {path: copy_array(leaf) if _is_array(leaf) else leaf for path, leaf in leaves if not is_variable(leaf)}
    spec = TreeSpec(jax.tree.structure(tree, is_nested_leaf), tuple(path for path, _ in leaves), constants)
    return {name + path: leaf for path, leaf in leaves if path not in constants}, spec


def is_array_tree(value: object) -> bool:
    """Whether `value` is a tree of arrays. A list or tuple that can form one array is not."""
    if not isinstance(value, list | tuple) or hasattr(value, "_fields"):
        return is_node(value)
    if not value or np.isscalar(value[0]):
        return False
    has_array_shapes = all(hasattr(item, "shape") for item in value)
    return len({item.shape for item in value}) > 1 if has_array_shapes else any(map(is_array_tree, value))


def split_array_tree(name: str, tree: PyTree) -> tuple[dict[str, Any], TreeSpec]:
    """`split_tree` for data or draws: arrays, frames, floats and lists of scalars are variables."""

    def is_variable(leaf: Any) -> bool:
        is_key = isinstance(leaf, jax.Array) and jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)
        return not is_key and (isinstance(leaf, float | list) or hasattr(leaf, "__array__"))

    return split_tree(name, tree, is_variable, is_scalar_list)


def is_scalar_list(value: object) -> bool:
    """Whether `value` is a list of numbers or labels, or a list of such lists."""
    if type(value) is not list or not value:
        return False
    return all(item is None or np.isscalar(item) or is_scalar_list(item) for item in value)


def flatten_values(values: Mapping[str, Any], names: Collection[str]) -> Mapping[str, Any]:
    """`values`, with each tree or subtree replaced by its leaves, where `names` holds the names of leaves.

    A scalar in place of a tree applies to all of its leaves. Leaves that are None are omitted.
    """
    unknown = [key for key in values if key not in names]
    paths = [name for name in names if "." in name] if unknown else []
    subtrees = {key: leaves for key in unknown if (leaves := select_leaves(key, paths))}
    if not subtrees:
        return values
    flat: dict[str, Any] = {}
    for key, value in values.items():
        if key in subtrees and is_node(value):
            children = {path: _unwrap_variable(child) for path, child in _list_named_children(key, value)}
            children = {path: child for path, child in children.items() if jax.tree.leaves(child)}
            flat.update(flatten_values(children, frozenset(subtrees[key])))
        elif key in subtrees and np.ndim(value) == 0:
            flat.update(dict.fromkeys(subtrees[key], value))
        else:
            flat[key] = value
    return flat


def _unwrap_variable(value: PyTree) -> PyTree:
    """The contents of a node that only wraps one value, as a Flax `Param` does; otherwise `value` itself."""
    children = _list_children(value) if is_node(value) and not isinstance(value, list | tuple | dict) else []
    return children[0][1] if len(children) == 1 and children[0][0] == jax.tree_util.GetAttrKey("value") else value


def _list_children(node: PyTree) -> list[tuple[Any, PyTree]]:
    return [(path[0], child) for path, child in jax.tree.leaves_with_path(node, lambda each: each is not node)]


def _list_named_children(path: str, node: PyTree, is_root: bool = False) -> list[tuple[str, PyTree]]:
    if not is_root and (value := _unwrap_variable(node)) is not node:
        return [(path, value)]
    return [(f"{path}.{_format_key(key)}", child) for key, child in _list_children(node)]


def _format_key(key: Any) -> str:
    return jax.tree_util.keystr((key,), simple=True)


def _is_array(value: object) -> bool:
    return isinstance(value, np.ndarray | jax.Array)


def _is_same_constant(first: object, second: object) -> bool:
    if first is second or type(first) is not type(second):
        return first is second
    if isinstance(first, np.ndarray) and isinstance(second, np.ndarray):
        return np.array_equal(first, second)
    return isinstance(first, int | float | str) and first == second


def _encode_node(node: PyTree, is_root: bool = False) -> JSONValue:
    """A variable leaf, marked by `...`, is `["leaf"]`. Any other node is a list of its kind and its contents."""
    node = node if is_root else _unwrap_variable(node)
    if node is ...:
        return ["leaf"]
    if not is_node(node):
        return ["constant", node if isinstance(node, int | float | str) else None]
    is_builtin = isinstance(node, Mapping | list | tuple)
    # A module's children without leaves, such as Flax's bookkeeping, are omitted.
    children = {
        _format_key(key): _encode_node(child)
        for key, child in _list_children(node)
        if is_builtin or child is None or jax.tree.leaves(child)
    }
    if isinstance(node, Mapping):
        keys = {str(key): key for key in node if isinstance(key, int)}
        return [
            "dict",
            [[keys.get(key, key) if len(keys) == len(node) else key, child] for key, child in children.items()],
        ]
    if all(key.isdecimal() for key in children):
        indices = range(max(map(int, children), default=-1) + 1)
        return ["tuple" if type(node) is tuple else "list", [children.get(str(i), ["constant", None]) for i in indices]]
    return ["record", list(children.items())]


def _decode_node(description: JSONValue) -> PyTree:
    match description:
        case ["leaf"]:
            return ...
        case ["constant", value]:
            return value
        case ["list" | "tuple" as kind, children]:
            return (list if kind == "list" else tuple)(map(_decode_node, children))
        case ["dict" | "record" as kind, children]:
            fields = {key: _decode_node(child) for key, child in children}
            with contextlib.suppress(ValueError):  # A named tuple has no field that starts with an underscore.
                return collections.namedtuple("Record", fields)(**fields) if kind == "record" else fields
            return fields
    raise ValueError(f"invalid tree description {description!r}")
