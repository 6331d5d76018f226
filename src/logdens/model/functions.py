"""The functions inside terms, whose arguments are resolved by name."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

import jax
import numpy as np
from jax.typing import ArrayLike
from numpyro.distributions import Distribution
from numpyro.distributions.constraints import Constraint

from logdens.core.aliases import PyTree
from logdens.core.errors import ModelError
from logdens.distributions.named_axes import NamedExpansion
from logdens.model.array_types import Array
from logdens.model.axis_names import find_axis_names
from logdens.model.captured_arrays import is_rounded, warn_rounded
from logdens.model.closure_snapshot import Snapshot


class Function(Protocol):
    """What a term computes: a distribution, a log-density or a derived value."""

    @property
    def names(self) -> tuple[str, ...]:
        """The names of its arguments."""

    @property
    def optional(self) -> frozenset[str]:
        """The names of the arguments that have defaults."""

    def __call__(self, arguments: Mapping[str, Any], constants: Sequence[Array]) -> Any: ...


def get_axis_names(function: Function) -> frozenset[str]:
    """The columns that `function` is known to name in a shape, as in `expand(["speaker"])`."""
    return getattr(function, "axis_names", frozenset())


def get_static_data(function: Function) -> Mapping[str, np.ndarray]:
    """The data whose values `function` read when it was built, and which must therefore keep them."""
    return getattr(function, "static_data", {})


class UserFunction:
    """A Python function, called with the values that its arguments name. Its captured values are fixed here."""

    def __init__(self, function: Callable[..., Any], term: str) -> None:
        try:
            parameters = inspect.signature(function).parameters.values()
        except (TypeError, ValueError) as error:
            raise ModelError(f"Term {term!r} needs a function with named arguments, not {function!r}.") from error
        self.snapshot = Snapshot(function, term)
        self._named = [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
        self.names = tuple(p.name for p in self._named)
        self.optional = frozenset(p.name for p in self._named if p.default is not p.empty)
        self.axis_names = find_axis_names(function)

    def __call__(self, arguments: Mapping[str, Any], constants: Sequence[Array]) -> Any:
        keywords = dict(arguments)
        positional = [keywords.pop(p.name, p.default) for p in self._named if p.kind is p.POSITIONAL_ONLY]
        with self.snapshot.restore_copy() as (function, _):
            result = function(*positional, **keywords)
        return result.base.expand(result.axes) if isinstance(result, NamedExpansion) else result


class FixedDistribution:
    """A distribution written directly in a term. Its arguments are inputs, so changing them compiles nothing."""

    names: tuple[str, ...] = ()
    optional: frozenset[str] = frozenset()

    def __init__(self, distribution: Distribution | NamedExpansion, term: str) -> None:
        self._axes = distribution.axes if isinstance(distribution, NamedExpansion) else ()
        self.axis_names = frozenset(axis for axis in self._axes if isinstance(axis, str))
        distribution = distribution.base if isinstance(distribution, NamedExpansion) else distribution
        leaves, self._tree = jax.tree.flatten(distribution, is_leaf=_is_opaque)
        if any(map(is_rounded, leaves)):
            warn_rounded(term)
        self._static = {index: leaf for index, leaf in enumerate(leaves) if not _is_number(leaf)}
        opaque = {index: leaf for index, leaf in self._static.items() if isinstance(leaf, Distribution)}
        self._opaque = Snapshot(None, term, opaque) if opaque else None
        self.constants = tuple(_copy_constant(leaf) for leaf in leaves if _is_number(leaf))

    def __call__(self, arguments: Mapping[str, Any], constants: Sequence[Array]) -> Distribution:
        supplied, static = iter(constants), self._static
        if self._opaque:
            with self._opaque.restore_copy() as (_, opaque):
                static = static | opaque
        leaves = [
            static[index] if index in static else next(supplied) for index in range(len(static) + len(self.constants))
        ]
        distribution = jax.tree.unflatten(self._tree, leaves)
        return distribution.expand(self._axes) if self._axes else distribution

    def is_like(self, other: object) -> bool:
        """Whether `other` gives the same distribution for the same constants."""
        if not isinstance(other, FixedDistribution) or self._static or other._static:
            return False
        return (self._tree, self._axes) == (other._tree, other._axes)


def _copy_constant(leaf: ArrayLike) -> Array:
    """A NumPy copy, with floats in 64 bits. Tracers and JAX integers, which may be random keys, are not converted."""
    array = leaf if isinstance(leaf, jax.Array) else np.asarray(leaf)
    if jax.dtypes.issubdtype(array.dtype, np.floating) and not isinstance(array, jax.core.Tracer):
        return np.array(array, np.float64)
    return array.copy() if isinstance(array, np.ndarray) else array


def find_tracers(tree: PyTree) -> list[jax.core.Tracer]:
    """The tracers in `tree`. Other libraries' distributions are searched by attribute, since some cannot flatten."""
    tracers = []
    for leaf in jax.tree.leaves(tree, is_leaf=_is_foreign_distribution):
        if isinstance(leaf, jax.core.Tracer):
            tracers.append(leaf)
        elif _is_foreign_distribution(leaf):
            tracers += find_tracers(vars(leaf))
    return tracers


def _is_foreign_distribution(node: object) -> bool:
    return isinstance(node, Distribution) and not type(node).__module__.startswith(("numpyro.", "logdens."))


def _is_opaque(node: object) -> bool:
    """A user's own distribution may flatten incorrectly, and a constraint's bounds stay static."""
    return isinstance(node, Constraint) or _is_foreign_distribution(node)


def _is_number(leaf: object) -> bool:
    return isinstance(leaf, int | float | np.number | np.ndarray | jax.Array) and not isinstance(leaf, bool)
