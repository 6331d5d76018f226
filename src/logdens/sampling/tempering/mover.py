"""Execution of particle moves: on threads, vectorized on an accelerator, or sharded across devices."""

import functools
import math
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import lax
from jax.sharding import Mesh, NamedSharding

from logdens.core.aliases import PyTree
from logdens.core.cache import Program, compiled_programs
from logdens.core.compiler_options import HOT_LOOP, NO_TREE_REDUCTION, SINGLE_THREADED
from logdens.core.devices import CORE_COUNT
from logdens.core.jaxpr_size import measure_jaxpr
from logdens.core.workers import DISPATCH_SECONDS, run_in_parallel
from logdens.model.lowering import FactoredDensity
from logdens.sampling.execution.placement import Placement
from logdens.sampling.execution.sharding import create_partition_spec, put_on_mesh
from logdens.sampling.tempering.mixture import ReferenceMixture
from logdens.sampling.tempering.moves import MoveSettings, Particles, move_batches, unpack_particles
from logdens.tracing.cost import estimate_direction_cost, estimate_leapfrog_cost

# On a thread, particles move in batches of this size. A model with a larger array than this is evaluated at one of them
# at a time, which XLA compiles to a faster loop.
_THREAD_BATCH_SIZE, _MAX_BATCHED_ARRAY_SIZE = 64, 64
# A vectorized batch has at most this many particles, and this many elements in any array on one device.
_MAX_BATCH_SIZE, _MAX_BATCH_ELEMENTS = 2**13, 2**25
# One call on a thread transfers at most this many coordinates, and should return within this time, for Ctrl-C.
_MAX_CALL_ELEMENTS, _MAX_CALL_SECONDS = 2**14, 0.25
# Mixtures are padded to one size, so that the number of modes compiles nothing.
_MAX_COMPONENT_COUNT, _MAX_MIXTURE_ELEMENTS = 32, 2**23


def get_component_capacity(dim: int) -> int:
    """Return the largest number of components of a mixture in `dim` dimensions."""
    return min(_MAX_COMPONENT_COUNT, _MAX_MIXTURE_ELEMENTS // dim**2)


class TemperingPath(NamedTuple):
    """A tempering path from `component` of a mixture, or from the prior. See `moves`.

    Attributes:
        mixture: The result of `ParticleMover.transfer_mixture`.
        component_count: The number of components, or 0 for a path from the prior.
        component: The index of the component.
        draw_start: Returns `(count, dim)` exact draws at inverse temperature 0.
        log_weight: The log of the component's weight, by which the path's normalizing constant is multiplied.
        whitener: A `(dim, dim)` matrix that roughly standardizes those draws.
    """

    mixture: ReferenceMixture
    component_count: int
    component: int
    draw_start: Callable[[int, np.random.Generator], np.ndarray]
    log_weight: float
    whitener: np.ndarray


class TemperingStage(NamedTuple):
    """The moves at one temperature. The mass matrix is `whitener @ whitener.T`."""

    inverse_temperature: float
    whitener: np.ndarray
    step_size: float
    step_count: int
    move_count: int

    @property
    def gradient_count(self) -> int:
        """The number of gradient evaluations per particle."""
        return 1 + self.step_count * self.move_count


def _move_on_mesh(*arguments: Any, mesh: Mesh | None, is_sequential: bool) -> jax.Array:
    """Run `move_batches` with each batch sharded over `mesh`, and replicate the result."""
    move = functools.partial(move_batches, is_sequential=is_sequential)
    if mesh is None:
        return move(*arguments)
    shared, sharded = create_partition_spec(None), create_partition_spec(1)
    in_specs = (*[shared] * (len(arguments) - 2), sharded, sharded)
    rows = jax.shard_map(move, mesh=mesh, in_specs=in_specs, out_specs=sharded, check_vma=False)(*arguments)
    return lax.with_sharding_constraint(rows, NamedSharding(mesh, shared))


_thread_program = Program(_move_on_mesh, compiler_options=HOT_LOOP | NO_TREE_REDUCTION | SINGLE_THREADED)
_vectorized_program = Program(_move_on_mesh, compiler_options=HOT_LOOP)


class ParticleMover:
    """Moves particles of `density`, in `dim` dimensions, where `placement` says.

    Attributes:
        gradient_calls: The number of gradient evaluations so far.
        step_seconds: The estimated time of one leapfrog step of one particle on one core.
    """

    def __init__(self, density: FactoredDensity, dim: int, placement: Placement) -> None:
        self._dim, self._placement, self.gradient_calls = dim, placement, 0
        self._density = self._put_on_device(density)
        self.step_seconds = 1e-9 * (estimate_leapfrog_cost(density.weighted, dim) + dim * estimate_direction_cost(dim))
        # Sizing calls by a timing changes no draw. The estimate can be far too low, as for a host callback.
        self._measured_seconds = self.step_seconds
        array_size, mesh = measure_jaxpr(density.weighted.code.jaxpr).max_array_size, placement.mesh
        self._program, self._batch_size = _thread_program, _THREAD_BATCH_SIZE
        if placement.vectorized:
            device_count = 1 if mesh is None else mesh.size
            max_size = max(1, min(_MAX_BATCH_SIZE // device_count, _MAX_BATCH_ELEMENTS // array_size))
            # A power of two divides the usual numbers of particles.
            self._program, self._batch_size = _vectorized_program, device_count << (max_size.bit_length() - 1)
        self._batch_capacity = max(1, _MAX_CALL_ELEMENTS // max(dim, 16) // self._batch_size)
        self._is_sequential = not placement.vectorized and array_size > _MAX_BATCHED_ARRAY_SIZE

    def transfer_mixture(self, mixture: ReferenceMixture) -> ReferenceMixture:
        """Return `mixture` on the device, padded with copies of its components."""
        rows = np.arange(get_component_capacity(self._dim)) % len(mixture.centers)
        return self._put_on_device(ReferenceMixture(*(array[rows] for array in mixture)))

    def move_particles(
        self, path: TemperingPath, stage: TemperingStage, positions: np.ndarray, rng: np.random.Generator
    ) -> Particles:
        """Return the particles that `stage` makes of the `(count, dim)` `positions`."""
        (count, dim), batch_size, root = positions.shape, self._batch_size, np.linalg.inv(stage.whitener)
        settings = MoveSettings(stage.inverse_temperature, *stage[2:], path.component, path.component_count)
        metric, seed = np.stack([root.T @ root, stage.whitener.T]), rng.integers(2**64, dtype=np.uint64)
        shared = self._density, path.mixture, metric, np.array(settings, float), seed
        offsets = np.arange(self._batch_capacity * batch_size).reshape(-1, batch_size)
        jitted = self._program.get_jitted(
            *shared,
            np.int64(0),
            offsets,
            np.empty((*offsets.shape, dim)),
            mesh=self._placement.mesh,
            is_sequential=self._is_sequential,
        )

        total_batches = -(-count // batch_size)
        batch_seconds = batch_size * stage.gradient_count * self._measured_seconds
        # Concurrent first calls would each compile the program.
        is_parallel = not self._placement.vectorized and jitted in compiled_programs
        worker_count = CORE_COUNT if is_parallel and total_batches * batch_seconds > 2 * DISPATCH_SECONDS else 1
        max_batches = min(self._batch_capacity, math.ceil(_MAX_CALL_SECONDS / batch_seconds))
        call_size = batch_size * min(max_batches, -(-total_batches // worker_count))
        rows = np.empty((count, 2 * dim + 3))

        def move_chunk(start: int) -> None:
            size, indices = min(call_size, count - start), start + offsets
            batches = positions.take(indices, axis=0, mode="clip")
            result = jitted(*shared, np.int64(-(-size // batch_size)), indices, batches)
            rows[start : start + size] = np.asarray(result).reshape(offsets.size, -1)[:size]

        start_time = time.perf_counter()
        run_in_parallel(move_chunk, range(0, count, call_size), worker_count)
        if is_parallel:
            self._measured_seconds = (time.perf_counter() - start_time) * worker_count / (count * stage.gradient_count)
        compiled_programs.add(jitted)
        self.gradient_calls += count * stage.gradient_count
        return unpack_particles(rows)

    def _put_on_device(self, tree: PyTree) -> PyTree:
        mesh = self._placement.mesh
        return jax.device_put(tree, self._placement.chain_device) if mesh is None else put_on_mesh(tree, mesh)
