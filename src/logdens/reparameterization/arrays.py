"""One implementation of a transport map runs in JAX inside a sampler, and in NumPy while it is fitted."""

from types import ModuleType

import jax
import jax.numpy as jnp
import numpy as np

type Array = np.ndarray | jax.Array


def get_namespace(array: Array) -> ModuleType:
    """`jax.numpy` for a JAX array or tracer, and otherwise `numpy`."""
    return jnp if isinstance(array, jax.Array) else np


def replace_value(original: Array, replacement: Array) -> Array:
    """`replacement` with the derivative of `original`, for a guard that changes the value only in degenerate cases.

    Differentiating the guard would multiply the operations to compile. A leapfrog is valid with any force.
    """
    return _replace_traced_value(original, replacement) if isinstance(original, jax.Array) else replacement


@jax.custom_jvp
def _replace_traced_value(original: jax.Array, replacement: jax.Array) -> jax.Array:
    return replacement


_replace_traced_value.defjvp(lambda values, tangents: (_replace_traced_value(*values), tangents[0]))
