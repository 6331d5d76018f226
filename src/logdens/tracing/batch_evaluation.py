"""Evaluation of a function of one point at any number of points, by one compiled program and in bounded memory."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from logdens.core.cache import BoundProgram, Cache, Program, cache_per_object
from logdens.core.compiler_options import HOT_LOOP, SINGLE_THREADED
from logdens.core.devices import CORE_COUNT, get_default_device, get_host_device
from logdens.core.jaxpr_size import JaxprSize, measure_jaxpr
from logdens.core.precision import in_float64
from logdens.core.workers import run_in_parallel
from logdens.tracing.staging import Staged

# The largest batch of points that is vectorized, and the most elements that any array may then hold: on a CPU it
# should fit the cache, and on an accelerator a small part of the memory.
_CPU_LIMITS, _ACCELERATOR_LIMITS = (64, 2**16), (2**14, 2**25)
# One call transfers at most this many points, and this many elements in each direction.
_MAX_POINTS_PER_CALL, _MAX_ELEMENTS_PER_CALL = 2**13, 2**18
# Costs are numbers of array elements that are read or written. This cost exceeds the overhead of a thread.
_MIN_COST_PER_THREAD = 600_000
# On an accelerator, the time of a cheaper function is dominated by kernel launches.
_MIN_ACCELERATOR_COST = 5000
# A cheaper function has no matrix product that XLA's threads would speed up.
_MIN_MULTITHREADED_COST = 1000

_jaxpr_sizes: Cache[JaxprSize] = Cache(256)


@in_float64
def evaluate_at_points(function: Staged, points: np.ndarray) -> np.ndarray:
    """The `(n, ...)` values of `function`, which returns one array, at the rows of the `(n, dim)` `points`."""
    count, dim = points.shape
    plan = _plan_evaluation(function, dim, get_default_device())
    batch_size, capacity = plan.batch_size, plan.batch_count * plan.batch_size
    results = np.empty((count, *plan.result_shape))
    worker_count = max(1, min(plan.max_workers, count * plan.cost // _MIN_COST_PER_THREAD, count // batch_size))

    def run_worker(worker_index: int) -> None:
        stop = count * (worker_index + 1) // worker_count
        for start in range(count * worker_index // worker_count, stop, capacity):
            chunk = points[start : min(start + capacity, stop)]
            size, buffer = len(chunk), np.empty((capacity, dim))
            used_batches = -(-size // batch_size)
            buffer[:size], buffer[size : used_batches * batch_size] = chunk, chunk[-1]
            batches = buffer.reshape(plan.batch_count, batch_size, dim)
            results[start : start + size] = plan.program(batches, used_batches)[:size]

    with jax.default_device(plan.device):
        if worker_count > 1 and not plan.program.is_compiled:
            plan.program(np.empty((plan.batch_count, batch_size, dim)), 0)
        run_in_parallel(run_worker, range(worker_count), worker_count)
    return results


class _EvaluationPlan(NamedTuple):
    """A call of `program` takes up to `batch_count` batches of `batch_size` points."""

    program: BoundProgram
    device: jax.Device
    batch_count: int
    batch_size: int
    result_shape: tuple[int, ...]
    cost: int
    max_workers: int


@cache_per_object
def _plan_evaluation(function: Staged, dim: int, default_device: jax.Device) -> _EvaluationPlan:
    """The plan for `function`. `default_device` is part of the cache key."""
    device, (cost, max_array_size, _), result = select_device(function), _measure_function(function), function.shapes
    is_cpu = device.platform == "cpu"
    max_batch_size, max_elements = _CPU_LIMITS if is_cpu else _ACCELERATOR_LIMITS
    batch_size = max(1, min(max_batch_size, max_elements // max_array_size))
    batch_count = max(1, min(_MAX_POINTS_PER_CALL, _MAX_ELEMENTS_PER_CALL // max(1, dim, result.size)) // batch_size)
    program = _single_threaded_program if cost < _MIN_MULTITHREADED_COST else _multithreaded_program
    with jax.default_device(device):
        bound = BoundProgram(program, function, np.empty((batch_count, batch_size, dim)), 0)
    return _EvaluationPlan(bound, device, batch_count, batch_size, result.shape, cost, CORE_COUNT if is_cpu else 1)


def select_device(function: Staged) -> jax.Device:
    """The default device, or the CPU for a cheap `function`."""
    return (estimate_cost(function) < _MIN_ACCELERATOR_COST and get_host_device()) or get_default_device()


def estimate_cost(function: Staged) -> int:
    """The approximate number of elements that one evaluation accesses. Unlike a timing, it is reproducible."""
    return _measure_function(function).element_count


def _evaluate_batches(function: Staged, batches: jax.Array, used_batches: jax.Array) -> jax.Array:
    def evaluate_batch(index: jax.Array, results: jax.Array) -> jax.Array:
        points = lax.dynamic_index_in_dim(batches, index, keepdims=False, allow_negative_indices=False)
        values = jax.vmap(function)(points).astype(float)
        return lax.dynamic_update_index_in_dim(results, values, index, 0, allow_negative_indices=False)

    shape, (batch_count, batch_size, _) = function.shapes.shape, batches.shape
    results = lax.fori_loop(0, used_batches, evaluate_batch, jnp.zeros((batch_count, batch_size, *shape)))
    return results.reshape(batch_count * batch_size, *shape)


_single_threaded_program = Program(_evaluate_batches, compiler_options=HOT_LOOP | SINGLE_THREADED)
_multithreaded_program = Program(_evaluate_batches, compiler_options=HOT_LOOP)


def _measure_function(function: Staged) -> JaxprSize:
    return _jaxpr_sizes.get(hash(function.code), lambda: measure_jaxpr(function.code.jaxpr))
