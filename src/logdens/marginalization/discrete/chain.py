"""The forward algorithm, and backward sampling, in log space."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from logdens.distributions.special import get_finite_shift, safe_log


class ChainTables(NamedTuple):
    """The log-potentials of independent chains, which are on the last axis. Any of that axis's lengths may be 1.

    `states` is `(steps, K, chains)`. `transition` is `(K, K, chains)`, with the previous state first, and `pairs` adds
    to it at each step after the first: `(steps - 1, K, K, chains)`.
    """

    states: jax.Array
    transition: jax.Array
    pairs: jax.Array | None

    def get_pair_potentials(self, pair: jax.Array | None) -> jax.Array:
        """Return the log-potentials between two steps, given that slice of `pairs`."""
        return self.transition if pair is None else self.transition + pair


def sum_states(log_terms: jax.Array, axis: int) -> jax.Array:
    """Return the log of the sum of `exp(log_terms)` along `axis`, with a finite gradient where all are -inf."""
    shift = get_finite_shift(log_terms.max(axis, keepdims=True))
    return jnp.squeeze(shift, axis) + safe_log(jnp.exp(log_terms - shift).sum(axis))


def draw_states(key: jax.Array, log_weights: jax.Array) -> jax.Array:
    """Draw an index along the first axis of `log_weights`, by inversion."""
    return _invert_cdf(jax.random.uniform(key, log_weights.shape[1:], log_weights.dtype), log_weights)


def _invert_cdf(uniform: jax.Array, log_weights: jax.Array) -> jax.Array:
    cumulative = jnp.cumsum(jnp.exp(log_weights - log_weights.max(0)), 0)
    return jnp.sum(cumulative <= uniform * cumulative[-1], 0)


def _filter_forward(tables: ChainTables) -> tuple[jax.Array, jax.Array]:
    """The log-weight of each state given the steps up to it: at the last step, and at all earlier ones."""

    def update_weights(weights: jax.Array, step: tuple[jax.Array, jax.Array | None]) -> tuple[jax.Array, jax.Array]:
        return sum_states(weights[:, None] + tables.get_pair_potentials(step[1]), 0) + step[0], weights

    return lax.scan(update_weights, tables.states[0], (tables.states[1:], tables.pairs))


def sum_paths(tables: ChainTables) -> jax.Array:
    """Return the log of the sum over all paths, shaped `(chains,)`."""
    return sum_states(_filter_forward(tables)[0], 0)


def draw_paths(key: jax.Array, tables: ChainTables) -> jax.Array:
    """Draw one path of each chain, shaped `(steps, chains)`."""
    last_weights, earlier_weights = _filter_forward(tables)
    uniform = jax.random.uniform(key, tables.states.shape[::2], tables.states.dtype)

    def draw_previous_state(
        following: jax.Array, step: tuple[jax.Array, jax.Array, jax.Array | None]
    ) -> tuple[jax.Array, jax.Array]:
        potentials = jnp.take_along_axis(tables.get_pair_potentials(step[2]), following[None, None], 1)[:, 0]
        state = _invert_cdf(step[0], step[1] + potentials)
        return state, state

    last = _invert_cdf(uniform[-1], last_weights)
    earlier = lax.scan(draw_previous_state, last, (uniform[:-1], earlier_weights, tables.pairs), reverse=True)[1]
    return jnp.concatenate([earlier, last[None]])
