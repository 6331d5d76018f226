"""The compiled Hamiltonian moves of particles. One program serves every path, temperature and number of particles.

With `p` the unnormalized posterior, a path's density at the inverse temperature `beta` is either

    prior * likelihood**beta,    or    q_k * (p / q)**beta,

where `q_k` is one component of the mixture `q`. The second ends at `p * q_k / q`, so the paths of all components
partition the posterior. A particle's random numbers depend only on the seed and on its index.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.custom_batching import sequential_vmap

from logdens.core.aliases import PyTree
from logdens.model.lowering import FactoredDensity
from logdens.sampling.tempering.mixture import ReferenceMixture, compute_log_kernel, compute_log_kernel_and_gradient
from logdens.sampling.transitions.splitmix import create_key, draw_normals, generate_word
from logdens.tracing.staging import Staged

# Each move's step size is uniform between these multiples of the nominal one. This breaks periodic orbits, and lets
# particles move in a mode that is narrower than the others.
_MIN_JITTER, _MAX_JITTER = 0.4, 1.4


class MoveSettings(NamedTuple):
    """The moves of one call. `component` is an index into a mixture of `component_count`, which is 0 for the prior."""

    inverse_temperature: float
    step_size: float
    step_count: int
    move_count: int
    component: int
    component_count: int


class Particles(NamedTuple):
    """Points on a path. Each field leads with the particles' axes.

    Attributes:
        position: Unconstrained coordinates.
        gradient: The gradient of the path's log-density.
        log_ratio: The derivative of that log-density by `beta`; `-inf` where the posterior density is zero.
        log_density: The log of `p`.
        accept_prob: The acceptance probability of the last move.
    """

    position: PyTree
    gradient: PyTree
    log_ratio: PyTree
    log_density: PyTree
    accept_prob: PyTree


def unpack_particles(rows: np.ndarray) -> Particles:
    """Return the particles in the `(n, 2 * dim + 3)` output of `move_batches`."""
    position, gradient = np.split(rows[:, :-3], 2, axis=1)
    return Particles(position, gradient, *rows[:, -3:].T)


def move_batches(
    density: FactoredDensity,
    mixture: ReferenceMixture,
    metric: jax.Array,
    settings: jax.Array,
    seed: jax.Array,
    batch_count: jax.Array,
    indices: jax.Array,
    positions: jax.Array,
    *,
    is_sequential: bool,
) -> jax.Array:
    """Move the first `batch_count` batches of `positions`, shaped `(batches, batch_size, dim)`.

    `metric` stacks the inverse mass matrix and a root of the mass matrix, `settings` holds a `MoveSettings`, and
    `indices` is shaped `(batches, batch_size)`. Returns rows for `unpack_particles`. If `is_sequential`, the model is
    evaluated at one particle of a batch at a time, which on a CPU keeps its arrays in the cache.
    """
    unpacked = MoveSettings(*settings[:2], *settings[2:].astype(int))
    differentiate = sequential_vmap(_differentiate_model) if is_sequential else _differentiate_model

    def move_particle(index: jax.Array, position: jax.Array) -> jax.Array:
        stream = generate_word(seed, index.astype(np.uint64))
        return jnp.hstack(_move_particle(differentiate, density, mixture, metric, unpacked, stream, position))

    def move_batch(batch: jax.Array, rows: jax.Array) -> jax.Array:
        return lax.dynamic_update_index_in_dim(
            rows, jax.vmap(move_particle)(indices[batch], positions[batch]), batch, 0
        )

    return lax.fori_loop(0, batch_count, move_batch, jnp.zeros((*indices.shape, 2 * positions.shape[-1] + 3)))


def _differentiate_model(weighted: Staged, z: jax.Array, weights: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The gradient, and the derivatives by the `weights`, which are the model's summands."""
    return jax.grad(weighted, (0, 1))(z, weights)


def _move_particle(
    differentiate: Callable[..., tuple[jax.Array, jax.Array]],
    density: FactoredDensity,
    mixture: ReferenceMixture,
    metric: jax.Array,
    settings: MoveSettings,
    stream: jax.Array,
    position: jax.Array,
) -> Particles:
    beta, uses_mixture = settings.inverse_temperature, settings.component_count > 0
    is_tempered = uses_mixture | density.is_likelihood
    weights, inverse_mass = jnp.where(is_tempered, beta, 1.0), metric[0]
    center, whitener = mixture.centers[settings.component], mixture.whiteners[settings.component]
    precision, zero = whitener @ whitener.T, jnp.zeros(())

    def evaluate_point(z: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
        """The gradient, each summand of the model, and the log-kernel of the path's component."""
        gradient, summands = differentiate(density.weighted, z, weights)
        log_kernel, force = lax.cond(
            uses_mixture, lambda: compute_log_kernel_and_gradient(z - center, precision), lambda: (zero, 0 * center)
        )
        # The force takes `q` to be `q_k`. The acceptance test is exact, and is valid for any force.
        gradient += (1 - beta) * force
        return jnp.where(jnp.isfinite(gradient), gradient, 0.0), summands, log_kernel

    def compute_log_mixture(z: jax.Array) -> jax.Array:
        def add_component(index: jax.Array, total: jax.Array) -> jax.Array:
            log_kernel = compute_log_kernel((z - mixture.centers[index]) @ mixture.whiteners[index])
            return jnp.logaddexp(total, mixture.log_heights[index] + log_kernel)

        return lax.fori_loop(0, settings.component_count, add_component, jnp.where(uses_mixture, -jnp.inf, 0.0))

    def apply_move(move: jax.Array, state: tuple[Particles, jax.Array]) -> tuple[Particles, jax.Array]:
        # Move 0 has step size 0 and only evaluates the start, so that the program holds one copy of the model.
        (current, current_value), is_start = state, move == 0
        normal_key, uniform_key = jax.random.split(create_key(generate_word(stream, move.astype(np.uint64))))
        jitter, threshold = jax.random.uniform(uniform_key, (2,))
        step_size = jnp.where(is_start, 0.0, settings.step_size * (_MIN_JITTER + jitter * (_MAX_JITTER - _MIN_JITTER)))
        noise = draw_normals(normal_key, len(position))

        def take_step(_: jax.Array, point: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
            z, momentum, gradient, *_values = point
            momentum += step_size / 2 * gradient
            z += step_size * (momentum @ inverse_mass)
            gradient, *values = evaluate_point(z)
            return z, momentum + step_size / 2 * gradient, gradient, *values

        start = current.position, noise @ metric[1], current.gradient, jnp.zeros_like(weights), zero
        step_count = jnp.where(is_start, 1, settings.step_count)
        z, momentum, gradient, summands, log_kernel = lax.fori_loop(0, step_count, take_step, start)
        log_density = summands.sum()
        log_ratio = jnp.where(is_tempered, summands, 0.0).sum() - compute_log_mixture(z)
        log_ratio = jnp.where(jnp.isfinite(log_density + log_ratio), log_ratio, -jnp.inf)
        value = jnp.where(is_tempered, 0.0, summands).sum() + log_kernel + beta * log_ratio
        log_accept = value - current_value + (noise @ noise - momentum @ inverse_mass @ momentum) / 2
        accept_prob = jnp.where(jnp.isnan(log_accept), 0.0, jnp.exp(jnp.minimum(log_accept, 0.0)))
        proposal = Particles(z, gradient, log_ratio, log_density, accept_prob), value
        rejection = current._replace(accept_prob=accept_prob), current_value
        return jax.tree.map(lambda a, b: jnp.where(is_start | (threshold < accept_prob), a, b), proposal, rejection)

    initial = Particles(position, jnp.zeros_like(position), zero, zero, zero), zero
    return lax.fori_loop(0, settings.move_count + 1, apply_move, initial)[0]
