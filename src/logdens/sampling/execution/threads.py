"""Chains on CPU threads. A compiled call releases the GIL, so no XLA flag is needed."""

import functools
from collections.abc import Sequence

import jax
import numpy as np

from logdens.core.cache import compiled_programs
from logdens.core.devices import CORE_COUNT
from logdens.core.workers import DISPATCH_SECONDS, run_in_parallel, submit_task
from logdens.model.target import Target
from logdens.sampling.adaptation.whitening import MAX_SMALL_DIM, Whitening
from logdens.sampling.execution.loops import advance_sequentially
from logdens.sampling.execution.packing import CONFIG_WIDTH, get_draw_packer, get_row_packer
from logdens.sampling.execution.run import SamplerRun
from logdens.sampling.transitions.protocol import Transition

# One call takes up to this many chains, since a call costs as much as a hundred transitions of a small model.
_MAX_CHAINS_PER_CALL = 4
# A call returns at most this many records and values, so that they stay in the CPU's cache.
_MAX_RECORD_COUNT, _MAX_VALUE_COUNT = 1024, 2**16
# The directions of a large whitening are applied this many at a time.
_WHITENING_BLOCK_SIZE = 4


class ThreadExecutor:
    """A `ChainExecutor` for one run, on `worker_count` threads and on `device` (None for the default device)."""

    name = "threads"
    max_iterations = 2**62

    def __init__(
        self, target: Target, transition: Transition, worker_count: int = CORE_COUNT, device: jax.Device | None = None
    ) -> None:
        self._worker_count, self._device = worker_count, device
        self._packer = get_row_packer(transition, target.dim)
        record_width = self._packer.width + get_draw_packer(target).width
        self._capacity = max(1, min(_MAX_RECORD_COUNT, _MAX_VALUE_COUNT // record_width))
        self._set_whitening(Whitening.from_diagonal(np.zeros(target.dim), np.ones(target.dim)))
        rows = np.zeros((_MAX_CHAINS_PER_CALL, self._packer.width))
        examples = target, self._device_whitening, rows, np.zeros(CONFIG_WIDTH)
        self._loop = advance_sequentially.get_jitted(*examples, transition=transition, capacity=self._capacity)
        # Compilation releases the GIL, so it overlaps with the mode search, which compiles its own program.
        # A single worker may itself be the pool's last thread, and would deadlock waiting for another.
        skip_compilation = worker_count == 1 or self._loop in compiled_programs
        self._compilation = None if skip_compilation else submit_task(self._loop.lower(*examples).compile)

    def wait_until_compiled(self) -> None:
        if self._compilation is not None:
            self._compilation.result()
            compiled_programs.add(self._loop)

    def synchronize_duration(self, seconds: float) -> float:
        return seconds

    def advance_runs(
        self, runs: Sequence[SamplerRun], iteration_counts: Sequence[int], expected_seconds: float
    ) -> None:
        (run,), (iteration_count,) = runs, iteration_counts
        if run.warmup.whitening is not self._whitening:
            self._set_whitening(run.warmup.whitening)
        chains = range(run.options.chains)
        worker_count = self._worker_count if expected_seconds > DISPATCH_SECONDS else 1
        group_size = max(1, min(_MAX_CHAINS_PER_CALL, self._capacity // iteration_count, len(chains) // worker_count))
        groups = [chains[first : first + group_size] for first in chains[::group_size]]
        run_in_parallel(functools.partial(self._advance_chains, run, iteration_count), groups, worker_count)

    def _set_whitening(self, whitening: Whitening) -> None:
        self._whitening = whitening
        self._device_whitening = whitening.to_device_form(MAX_SMALL_DIM, _WHITENING_BLOCK_SIZE)
        # A committed argument selects the call's device, and a large one is then not copied for every call.
        if self._device is not None or len(whitening.shift) > MAX_SMALL_DIM:
            self._device_whitening = jax.device_put(self._device_whitening, self._device)

    def _advance_chains(self, run: SamplerRun, iteration_count: int, chains: range) -> None:
        rows, packer = run.rows[chains.start : chains.stop], self._packer
        for offset in range(0, iteration_count, self._capacity):
            length = min(self._capacity, iteration_count - offset)
            padded_rows = np.zeros((_MAX_CHAINS_PER_CALL, packer.width))
            padded_rows[: len(chains)] = rows
            config = run.pack_loop_config(chains, offset, length)
            records = np.asarray(self._loop(run.target, self._device_whitening, padded_rows, config))
            records = records[: len(chains) * length].reshape(len(chains), length, -1)
            values = records[..., packer.width :] if run.is_sampling else records[..., packer.trace_columns]
            run.store_records(chains.start, offset, records[..., packer.statistics_columns], values)
            rows[...] = records[:, -1, : packer.width]
