"""A random-walk Metropolis transition, which exercises the sampler without NUTS."""

from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from logdens.sampling.transitions.protocol import ChainState, TransitionInfo
from logdens.sampling.transitions.step_size import StepSizeRule


class WalkCounters(NamedTuple):
    iteration_count: jax.Array


@dataclass(frozen=True)
class RandomWalk:
    """It reports its iteration counter as the energy, so that tests can observe the auxiliary state."""

    step_size_rule = StepSizeRule(target_accept=0.3, error_scale=0.5, error_order=1.0, min_accept=0.05)
    max_num_steps = 1

    def init(self, position, gradient, potential):
        return ChainState(position, gradient, potential, WalkCounters(np.zeros(len(position), int)))

    def step(self, keys, state, potential, parameters):
        position = state.position + parameters.step_size * jax.random.normal(keys.proposal, state.position.shape)
        value, gradient = potential.value_and_grad(position)
        accept_prob = jnp.nan_to_num(jnp.exp(jnp.minimum(state.potential - value, 0.0)))
        is_accepted = jax.random.uniform(keys.acceptance) < accept_prob
        proposal = ChainState(position, gradient, value, state.auxiliary)
        state = jax.tree.map(lambda new, old: jnp.where(is_accepted, new, old), proposal, state)
        counters = WalkCounters(state.auxiliary.iteration_count + 1)
        info = TransitionInfo(counters.iteration_count, parameters.step_size, accept_prob, 1, False)
        return state._replace(auxiliary=counters), info
