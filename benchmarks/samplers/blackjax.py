"""BlackJAX's NUTS after its window adaptation, on the NumPyro models."""

import functools

import blackjax
import jax

from benchmarks.samplers import DRAWS, WARMUP
from benchmarks.samplers.threaded import Threaded

_ADAPTATIONS = {
    "diagonal": blackjax.window_adaptation,
    "dense": functools.partial(blackjax.window_adaptation, is_mass_matrix_diagonal=False),
    "low-rank": functools.partial(blackjax.window_adaptation_low_rank, gradient_based_init=True),
}


class Adapter(Threaded):
    @staticmethod
    def run_chain(key, potential, start, metric):
        def log_density(position):
            return -potential(position)

        warmup_key, key = jax.random.split(key)
        (state, settings), trace = _ADAPTATIONS[metric](blackjax.nuts, log_density).run(warmup_key, start, WARMUP)
        kernel = blackjax.nuts(log_density, **settings)

        def step(state, key):
            state, info = kernel.step(key, state)
            return state, (state.position, info.num_integration_steps, info.is_divergent)

        _, (positions, steps, diverging) = jax.lax.scan(step, state, jax.random.split(key, DRAWS))
        return positions, trace.info.num_integration_steps.sum() + steps.sum(), diverging.sum()
