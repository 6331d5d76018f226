"""Samplers with BlackJAX's interface, for `sampler=`."""

from types import SimpleNamespace

import jax
import jax.numpy as jnp


def build_random_walk(log_density, scale=2.4):
    def step(key, state):
        proposal_key, acceptance_key = jax.random.split(key)
        position = state[0] + scale / log_density.dim**0.5 * jax.random.normal(proposal_key, state[0].shape)
        proposal = position, log_density(position)
        is_accepted = jnp.log(jax.random.uniform(acceptance_key)) < proposal[1] - state[1]
        return jax.tree.map(lambda new, old: jnp.where(is_accepted, new, old), proposal, state), None

    return SimpleNamespace(init=lambda position: (position, log_density(position)), step=step)


def build_unadjusted_langevin(log_density, step_size=0.5):
    """On a standard normal its stationary variance is `1 / (1 - step_size / 2)`."""

    def step(key, position):
        noise = (2 * step_size) ** 0.5 * jax.random.normal(key, position.shape)
        return position + step_size * jax.grad(log_density)(position) + noise, None

    return SimpleNamespace(init=lambda position: position, step=step)
