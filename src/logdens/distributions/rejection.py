"""Rejection sampling from a distribution that is restricted to a subset of its support."""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from logdens.distributions.arguments import Shape
from logdens.distributions.base import Family

# Sufficient for an acceptance probability down to about 1e-4.
_MAX_PROPOSAL_COUNT = 200_000


def sample_by_rejection(
    family: Family, is_accepted: Callable[[jax.Array], jax.Array], key: jax.Array, shape: Shape
) -> jax.Array:
    """Draw from `family` until `is_accepted` holds in each row. The result is shaped `shape + event_shape`.

    A row with no accepted proposal is NaN, or -1 if the values are integers.
    """

    def keep_accepted(x: jax.Array, replacement: jax.Array | float) -> jax.Array:
        return jnp.where(is_accepted(x).reshape(shape + (1,) * family.event_dim), x, replacement)

    def draw_proposals(state: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        count, x = state
        return count + 1, keep_accepted(x, family._draw_samples(jax.random.fold_in(key, count), shape))

    def is_unfinished(state: tuple[jax.Array, jax.Array]) -> jax.Array:
        return ~is_accepted(state[1]).all() & (state[0] < _MAX_PROPOSAL_COUNT)

    first = family._draw_samples(jax.random.fold_in(key, 0), shape)
    x = jax.lax.while_loop(is_unfinished, draw_proposals, (jnp.asarray(1), first))[1]
    return keep_accepted(x, jnp.nan if jnp.issubdtype(x.dtype, jnp.floating) else -1)
