"""Chains that advance in lockstep under `vmap`: for accelerators, and for several devices."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.experimental.multihost_utils import process_allgather
from jax.sharding import Mesh, NamedSharding

from logdens.core.cache import Program
from logdens.core.compiler_options import HOT_LOOP
from logdens.core.workers import submit_task
from logdens.model.target import Target
from logdens.sampling.adaptation.warmup_state import MAX_TRACED_CHAINS
from logdens.sampling.adaptation.whitening import Whitening
from logdens.sampling.execution.loops import LoopRecords, advance_vectorized
from logdens.sampling.execution.memory import require_device_memory
from logdens.sampling.execution.packing import CONFIG_WIDTH, STATISTICS_WIDTH, get_draw_packer, get_row_packer
from logdens.sampling.execution.run import SamplerRun
from logdens.sampling.execution.sharding import create_partition_spec, put_on_mesh, shard_data_rows
from logdens.sampling.transitions.protocol import Transition

# One call's records hold at most this many iterations and values (128 MB), which bounds the device memory.
_MAX_ITERATIONS, _MAX_VALUE_COUNT = 64, 2**24
# On an accelerator a loop costs more than a matrix of this size, so whitenings are applied whole or in large blocks.
_MAX_MATRIX_DIM, _WHITENING_BLOCK_SIZE = 256, 64
# The leading axes of the packed rows.
_POSTERIOR_AXIS, _CHAIN_AXIS = 0, 1


@functools.partial(Program, compiler_options=HOT_LOOP)
def _advance_on_mesh(
    *arguments: Any, transition: Transition, capacity: int, is_stacked: bool, mesh: Mesh | None, axis: int | None
) -> tuple[jax.Array, LoopRecords]:
    """Run `advance_vectorized` with `axis` of the rows sharded over `mesh`, and replicate the results."""
    loop: Callable[..., tuple[jax.Array, LoopRecords]] = functools.partial(
        advance_vectorized, transition=transition, capacity=capacity, is_stacked=is_stacked
    )
    if axis is not None:
        # Each device loops independently, with no communication until the call ends.
        posterior_spec = create_partition_spec(0 if axis == _POSTERIOR_AXIS else None)
        chain_spec = create_partition_spec(0 if axis == _CHAIN_AXIS else None)
        row_spec = create_partition_spec(axis)
        in_specs = posterior_spec, posterior_spec, row_spec, posterior_spec, chain_spec
        loop = jax.shard_map(loop, mesh=mesh, in_specs=in_specs, out_specs=row_spec, check_vma=False)
    results = loop(*arguments)
    if mesh is None:
        return results
    return lax.with_sharding_constraint(results, NamedSharding(mesh, create_partition_spec(None)))


class VectorizedExecutor:
    """A `ChainExecutor` for `chain_count` chains of each of `targets`, which differ only in their data's values.

    On a `mesh` it shards the data's rows if `shard_rows`, otherwise the targets if there are several, and otherwise
    the chains.
    """

    name = "vectorized"

    def __init__(
        self,
        targets: Sequence[Target],
        transition: Transition,
        chain_count: int,
        mesh: Mesh | None,
        shard_rows: bool = False,
    ) -> None:
        target, is_stacked = targets[0], len(targets) > 1
        shard_count = 1 if mesh is None or shard_rows else mesh.size
        # Padding to a power of two lets a few programs serve any number of data sets.
        self._posterior_count = _round_up(1 << (len(targets) - 1).bit_length(), shard_count) if is_stacked else 1
        self._chain_count = chain_count if is_stacked else _round_up(chain_count, shard_count)
        values_per_iteration = self._posterior_count * (
            self._chain_count * (STATISTICS_WIDTH + get_draw_packer(target).width)
            + min(self._chain_count, MAX_TRACED_CHAINS * shard_count) * 2 * target.dim
        )
        self.max_iterations = max(1, min(_MAX_ITERATIONS, _MAX_VALUE_COUNT // values_per_iteration))
        self._mesh = mesh
        self._axis = None if mesh is None or shard_rows else _POSTERIOR_AXIS if is_stacked else _CHAIN_AXIS
        if is_stacked:
            target = _stack_trees([*targets, *[target] * (self._posterior_count - len(targets))])
        self._target = shard_data_rows(target, mesh) if mesh is not None and shard_rows else self._put_on_device(target)
        self._whitenings: list[Whitening] = []
        self._set_whitenings([Whitening.from_diagonal(np.zeros(target.dim), np.ones(target.dim))])
        rows = np.zeros((self._posterior_count, self._chain_count, get_row_packer(transition, target.dim).width))
        examples = self._get_arguments(rows, np.zeros((self._posterior_count, CONFIG_WIDTH)))
        self._loop = _advance_on_mesh.get_jitted(
            *examples,
            transition=transition,
            capacity=self.max_iterations,
            is_stacked=is_stacked,
            mesh=mesh,
            axis=self._axis,
        )
        self._compilation = submit_task(self._loop.lower(*examples).compile)

    def wait_until_compiled(self) -> None:
        """Block until the loop is compiled. Raises `OptionError` if it exceeds the device's memory."""
        device = jax.local_devices()[0] if self._mesh is None else self._mesh.local_devices[0]
        require_device_memory(self._compilation.result(), device, self._posterior_count * self._chain_count)

    def synchronize_duration(self, seconds: float) -> float:
        if self._mesh is None or not self._mesh.is_multi_process:
            return seconds
        return float(np.max(process_allgather(np.float64(seconds))))

    def advance_runs(
        self, runs: Sequence[SamplerRun], iteration_counts: Sequence[int], expected_seconds: float
    ) -> None:
        self._set_whitenings([run.warmup.whitening for run in runs])
        chain_count, padded_chains = runs[0].options.chains, range(self._chain_count)
        # Padding repeats real chains, so that it does not lengthen the longest trajectory.
        run_indices = np.arange(self._posterior_count) % len(runs)
        rows = np.stack([run.rows for run in runs])[run_indices][:, np.arange(self._chain_count) % chain_count]
        configs = [run.pack_loop_config(padded_chains, 0, n) for run, n in zip(runs, iteration_counts, strict=True)]
        rows, records = self._loop(*self._get_arguments(rows, np.stack(configs)[run_indices]))
        values = records.draws if all(run.is_sampling for run in runs) else records.trace
        rows, statistics, values = jax.device_get((rows, records.statistics, values))
        for index, (run, count) in enumerate(zip(runs, iteration_counts, strict=True)):
            if count:
                run.store_records(0, 0, statistics[index, :chain_count, :count], values[index, :chain_count, :count])
                run.rows[...] = rows[index, :chain_count]

    def _get_arguments(self, rows: np.ndarray, configs: np.ndarray) -> tuple[object, ...]:
        return self._target, self._device_whitening, rows, configs, np.arange(self._chain_count)

    def _set_whitenings(self, whitenings: list[Whitening]) -> None:
        if whitenings != self._whitenings:
            self._whitenings = whitenings
            forms = [whitening.to_device_form(_MAX_MATRIX_DIM, _WHITENING_BLOCK_SIZE) for whitening in whitenings]
            padded = [forms[index % len(forms)] for index in range(self._posterior_count)]
            self._device_whitening = self._put_on_device(_stack_trees(padded))

    def _put_on_device[Tree](self, tree: Tree) -> Tree:
        if self._mesh is None:
            return jax.device_put(tree)
        return put_on_mesh(tree, self._mesh, 0 if self._axis == _POSTERIOR_AXIS else None)


def _stack_trees[Tree](trees: Sequence[Tree]) -> Tree:
    return jax.tree.map(lambda *leaves: np.stack(leaves), *trees)


def _round_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple
