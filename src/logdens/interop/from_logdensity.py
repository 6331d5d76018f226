"""Conversion of a plain log-density function to a kernel."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from logdens.core.aliases import PyTree
from logdens.core.errors import ModelError
from logdens.distributions.domains import real
from logdens.model import calls
from logdens.model.constructors import from_terms
from logdens.model.functions import UserFunction
from logdens.model.kernel import Kernel
from logdens.model.terms import Term
from logdens.model.trees import is_node, is_scalar_list, split_tree

_NAME = "position"


def from_logdensity(fn: Callable[[PyTree], ArrayLike], position: PyTree) -> Kernel:
    """Convert a JAX function of one array or pytree, such as BlackJAX takes, to a kernel.

    Args:
        fn: The log-density, up to a constant. It returns a scalar.
        position: The initial point, which also gives the structure and the shapes. Each number, array or list of
            numbers in it is a real parameter. Other leaves are constants, and so are the integers of a module.

    Returns:
        A kernel with the one parameter `position`.

    Raises:
        ModelError: If `fn` is not callable, or `position` has no numbers or is not finite.
    """
    if not callable(fn):
        raise ModelError(f"ld.from_logdensity takes a function and then a position; got {fn!r} as the function.")
    leaves, trees = {_NAME: position}, {}
    if is_node(position) and not is_scalar_list(position):
        floats = jax.tree.map(_convert_integers, position, is_leaf=callable)  # A module is callable.
        leaves, trees[_NAME] = split_tree(_NAME, floats, _is_inexact, is_scalar_list)
    values = {name: np.array(calls.as_floats(name, leaf)) for name, leaf in leaves.items()}
    if not values:
        raise ModelError(f"position must hold a number or an array; got {position!r}.")
    for name, value in values.items():
        if not np.isfinite(value).all():
            raise ModelError(f"The initial value of {name!r} must be finite; got {value}.")

    def compute_log_density(position: PyTree) -> ArrayLike:
        log_density = fn(position)
        if isinstance(log_density, tuple) or np.shape(log_density):
            shapes = jax.tree.map(np.shape, log_density)
            raise ModelError(f"fn must return one scalar, but its result has the shape {shapes}. Sum it.")
        return log_density

    domains = {name: real(*value.shape) for name, value in values.items()}
    term = Term(_NAME, "prior", UserFunction(compute_log_density, _NAME), True, domains, initial_values=values)
    return from_terms([term], trees)


def _has_dtype(leaf: Any, kind: type) -> bool:
    if not (isinstance(leaf, int | float | complex | list) or hasattr(leaf, "__array__")):
        return False
    return jnp.issubdtype(leaf.dtype if isinstance(leaf, jax.Array) else np.asarray(leaf).dtype, kind)


def _is_inexact(leaf: Any) -> bool:
    return _has_dtype(leaf, jnp.inexact)


def _convert_integers(leaf: Any) -> Any:
    return np.asarray(leaf, np.float64)[()] if _has_dtype(leaf, jnp.integer) else leaf
