"""Custom derivatives, for accurate formulas whose automatic derivatives would be slow."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero

from logdens.distributions.arguments import Numeric


def attach_derivatives(value: jax.Array, *pairs: tuple[Numeric, Numeric]) -> jax.Array:
    """Return `value`, with the elementwise derivatives given by `pairs` of (operand, derivative).

    Higher derivatives come from differentiating each derivative, so it must be correct as a function too.
    """
    return _attach_derivatives(jax.lax.stop_gradient(value), *pairs)


@jax.custom_jvp
def _attach_derivatives(value: jax.Array, *pairs: tuple[Numeric, Numeric]) -> jax.Array:
    return value


@functools.partial(_attach_derivatives.defjvp, symbolic_zeros=True)
def _attach_derivatives_jvp(primals: tuple[Any, ...], tangents: tuple[Any, ...]) -> tuple[jax.Array, jax.Array]:
    value, *pairs = primals
    pairs_with_tangents = zip(pairs, tangents[1:], strict=True)
    terms = [
        derivative * tangent
        for (_, derivative), (tangent, _) in pairs_with_tangents
        if not isinstance(tangent, SymbolicZero)
    ]
    total = functools.reduce(jnp.add, terms) if terms else 0.0
    return _attach_derivatives(*primals), jnp.broadcast_to(total, value.shape).astype(value.dtype)


@jax.custom_jvp
def mask_invalid(is_invalid: jax.Array, log_density: Numeric) -> jax.Array:
    """Return -inf where `is_invalid`. The gradient is unused there and is not masked, which saves a pass."""
    return jnp.where(is_invalid, -jnp.inf, log_density)


@mask_invalid.defjvp
def _mask_invalid_jvp(
    primals: tuple[jax.Array, jax.Array], tangents: tuple[jax.Array, jax.Array]
) -> tuple[jax.Array, jax.Array]:
    value = mask_invalid(*primals)
    return value, jnp.broadcast_to(tangents[1], value.shape).astype(value.dtype)
