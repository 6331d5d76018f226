"""The choice of temperatures and the resampling, on BlackJAX's SMC components. Neither depends on the model."""

import jax
import jax.numpy as jnp
import numpy as np
from blackjax.smc import ess, resampling, solver

from logdens.core.cache import program
from logdens.core.devices import get_host_device
from logdens.sampling.transitions.splitmix import create_key

# Runs are resampled together in blocks of this many particles, so that one program serves every size of run.
_BLOCK_SIZE = 2**13


def find_next_temperature(log_ratios: np.ndarray, inverse_temperature: float, ess_fraction: float) -> float:
    """Return the inverse temperature, at most 1, at which the weights' ESS is `ess_fraction` of the finite ones."""
    remainder, is_finite = 1 - inverse_temperature, np.isfinite(log_ratios)
    with jax.default_device(get_host_device()):
        increment = float(_solve_increment(log_ratios - log_ratios.max(), ess_fraction * is_finite.mean(), remainder))
    return 1.0 if increment == remainder else inverse_temperature + increment


def resample_runs(log_weights: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Resample within each row of the `(runs, size)` `log_weights`.

    Returns the flat indices of the ancestors in ascending order, and the log of each run's mean weight.
    """
    run_count, size = log_weights.shape
    maxima = log_weights.max(axis=1, keepdims=True)
    with np.errstate(invalid="ignore"):
        weights = np.where(maxima > -np.inf, np.exp(log_weights - maxima), 1.0)
    means = weights.mean(axis=1, keepdims=True)
    # With a mean weight of 1 in each run, systematic resampling gives each run `size` of its own particles.
    weights /= means
    block_size = max(_BLOCK_SIZE, 1 << (size - 1).bit_length())
    ancestors = np.empty((run_count, size), int)
    for first in range(0, run_count, block_size // size):
        rows = slice(first, first + block_size // size)
        block = np.ones(block_size)
        block[: weights[rows].size] = weights[rows].ravel()
        with jax.default_device(get_host_device()):
            selected = np.asarray(_draw_ancestors(rng.integers(2**64, dtype=np.uint64), block))
        ancestors[rows] = first * size + selected[: weights[rows].size].reshape(-1, size)
    starts = size * np.arange(run_count)[:, None]
    return ancestors.clip(starts, starts + size - 1).ravel(), (maxima + np.log(means))[:, 0]


@program
def _solve_increment(log_ratios: jax.Array, ess_fraction: jax.Array, max_increment: jax.Array) -> jax.Array:
    return jnp.asarray(ess.ess_solver(lambda values: values, log_ratios, ess_fraction, max_increment, solver.dichotomy))


@program
def _draw_ancestors(seed: jax.Array, weights: jax.Array) -> jax.Array:
    return resampling.systematic(create_key(seed), weights / len(weights), len(weights))
