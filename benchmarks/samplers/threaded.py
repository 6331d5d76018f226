"""What makes a JAX sampler fast on a CPU: a flat position, a whole chain in one `jit`, and a thread per chain."""

import functools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import numpyro
from jax.flatten_util import ravel_pytree
from numpyro.infer.util import initialize_model

from benchmarks.models import in_numpyro
from benchmarks.models.hierarchical_peers import write_model
from benchmarks.models.numpyro_writer import NumPyroWriter
from benchmarks.samplers import CHAINS, Sampler, SamplerRun
from logdens.core.compiler_options import NO_TREE_REDUCTION


def get_model(name: str, form: str | None) -> Callable:
    return functools.partial(write_model, NumPyroWriter, name, form) if form else getattr(in_numpyro, name)


def flatten_model(model: Callable, data: dict, key) -> tuple[jax.Array, Callable, Callable]:
    """A NumPyro model on flat vectors: a random start, the potential, and the map to constrained values."""
    info = initialize_model(key, model, model_kwargs=data, dynamic_args=True)
    start, unravel = ravel_pytree(info.param_info.z)
    return start, lambda z: info.potential_fn(**data)(unravel(z)), lambda z: info.postprocess_fn(**data)(unravel(z))


class Threaded(Sampler):
    """`run_chain(key, potential, start, metric)` returns one chain's kept positions, gradient calls and divergences."""

    run_chain: Callable

    def compile_model(self, metric):
        def run_whole_chain(seed):
            start_key, key = jax.random.split(jax.random.key(seed))
            start, potential, constrain = flatten_model(get_model(self.model, self.form), self.data, start_key)
            positions, *counts = self.run_chain(key, potential, start, metric)
            return jax.vmap(constrain)(positions), *counts

        numpyro.enable_x64()
        numpyro.enable_validation(False)
        self.compiled = jax.jit(run_whole_chain).lower(0).compile(NO_TREE_REDUCTION)

    def run_sampler(self, seed, timeout):
        seeds = range(CHAINS * seed, CHAINS * (seed + 1))
        with ThreadPoolExecutor(CHAINS) as pool:
            return list(pool.map(lambda seed: jax.block_until_ready(self.compiled(seed)), seeds))

    def collect_run(self, chains):
        draws, gradients, divergences = jax.tree.map(lambda *leaves: np.stack(leaves), *chains)
        return SamplerRun(self.restore_parameters(draws), int(gradients.sum()), int(divergences.sum()))
