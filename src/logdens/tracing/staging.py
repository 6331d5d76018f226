"""Functions that are traced once, and then identified by the fingerprint of their jaxpr."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import jax
import numpy as np
from jax.extend.core import Jaxpr

from logdens.core.aliases import PyTree, TreeStructure
from logdens.core.precision import create_views, standard_promotion
from logdens.tracing.fingerprint import compute_fingerprint, mentions_callback
from logdens.tracing.jaxprs import flatten_jaxpr


class Code:
    """A flat jaxpr and the structure of its result. Two are equal if they compute the same function."""

    def __init__(self, jaxpr: Jaxpr, result: TreeStructure) -> None:
        self.jaxpr = jaxpr
        self.result = result
        self._key = (compute_fingerprint(jaxpr), result)
        self._hash = hash(self._key)

    @cached_property
    def has_callbacks(self) -> bool:
        """Whether the function or a derivative rule in it calls back to Python."""
        return mentions_callback(self._key)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Code) or self._hash != other._hash:
            return False
        if self._key is other._key or self._key == other._key:
            self._key = other._key  # The next comparison is by identity.
            return True
        return False


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Staged:
    """A traced function as a pytree: its code is static, and the arrays that it closes over are the leaves.

    Pass one to a `program` to compile once for all functions with equal code, regardless of the values of their arrays.
    The jaxpr's inputs are `arrays`, then the leaves of the call's arguments.
    """

    code: Code = field(metadata={"static": True})
    arrays: tuple[jax.Array, ...]

    def __call__(self, *args: PyTree) -> PyTree:
        outputs = jax.core.eval_jaxpr(self.code.jaxpr, (), *create_views([*self.arrays, *jax.tree.leaves(args)]))
        return jax.tree.unflatten(self.code.result, outputs)

    def bind(self, *args: PyTree) -> "Staged":
        """Fix the leading arguments."""
        return Staged(self.code, (*self.arrays, *jax.tree.leaves(args)))

    @property
    def shapes(self) -> PyTree:
        """The result, with an abstract value (`.shape`, `.dtype`) in place of each array."""
        return jax.tree.unflatten(self.code.result, [atom.aval for atom in self.code.jaxpr.outvars])

    @property
    def has_callbacks(self) -> bool:
        """Whether a program must rewrite this function's host callbacks. See `core.callbacks`."""
        return self.code.has_callbacks

    @staticmethod
    def from_jaxpr(jaxpr: Jaxpr, arrays: Sequence[jax.Array] = ()) -> "Staged":
        """Wrap a flat jaxpr; the call returns the list of its outputs."""
        return Staged(Code(jaxpr, jax.tree.structure([0] * len(jaxpr.outvars))), tuple(arrays))


def get_abstract_values(tree: PyTree) -> PyTree:
    """The shapes and dtypes of a tree's leaves, at the current precision."""

    def get_abstract_value(leaf: PyTree) -> jax.ShapeDtypeStruct:
        leaf = leaf if hasattr(leaf, "dtype") else np.asarray(leaf)
        is_extended = jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.extended)
        return jax.ShapeDtypeStruct(
            leaf.shape, leaf.dtype if is_extended else jax.dtypes.canonicalize_dtype(leaf.dtype)
        )

    return jax.tree.map(get_abstract_value, tree)


def stage_function(
    function: Callable[..., PyTree], *examples: PyTree, rewrite: Callable[[Jaxpr], Jaxpr] | None = None
) -> Staged:
    """Trace `function` at the current precision, for arguments shaped like `examples`.

    `rewrite` is applied to the flat jaxpr before its fingerprint is computed, which takes seconds for an ODE solver.
    """
    # JAX caches traces by function identity, and would miss a rebound global without the new wrapper.
    with standard_promotion():
        closed, shapes = jax.make_jaxpr(lambda *args: function(*args), return_shape=True)(
            *get_abstract_values(examples)
        )
    jaxpr, constants = flatten_jaxpr(closed, keep_effects=True)
    # Without a copy, JAX would keep the converted dtype of the user's array cached.
    arrays = tuple(value if isinstance(value, jax.Array) else np.array(value) for value in constants)
    return Staged(Code(rewrite(jaxpr) if rewrite else jaxpr, jax.tree.structure(shapes)), arrays)
