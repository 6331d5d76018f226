"""NumPyro's NUTS with its own warm-up. The kernel is stepped under `jit`, as `MCMC.run` would compile at every call."""

import jax
import numpyro
from numpyro.infer import MCMC, NUTS

from benchmarks.measure import time_call
from benchmarks.models.hierarchical_peers import PUBLISHED
from benchmarks.samplers import CHAINS, DRAWS, WARMUP
from benchmarks.samplers.threaded import Threaded, get_model


class Adapter(Threaded):
    @staticmethod
    def run_chain(key, potential, start, metric, warmup=WARMUP, draws=DRAWS):
        kernel = NUTS(potential_fn=potential, dense_mass=metric == "dense")

        def step(state, _):
            state = kernel.sample(state, (), {})
            return state, (state.z, state.num_steps, state.diverging)

        _, (positions, steps, diverging) = jax.lax.scan(step, kernel.init(key, warmup, start), length=warmup + draws)
        return positions[warmup:], steps.sum(), diverging[warmup:].sum()


def time_mcmc_run(model: str, data: dict) -> float:
    """The seconds of a first `MCMC.run` on the published form of a hierarchical model, with a CPU device per chain."""
    numpyro.enable_x64()
    numpyro.set_host_device_count(CHAINS)
    options = {"num_warmup": WARMUP, "num_samples": DRAWS, "num_chains": CHAINS, "progress_bar": False}
    mcmc = MCMC(NUTS(get_model(model, PUBLISHED)), **options)
    return time_call(lambda: (mcmc.run(jax.random.key(0), **data), mcmc.get_samples()))[0]
