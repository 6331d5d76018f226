"""The host loop that completes runs, in slices short enough for progress reports, checkpoints and Ctrl-C."""

import time
from collections.abc import Callable, Sequence
from typing import Protocol

from logdens.sampling.execution.run import SamplerRun

# The target duration of a slice.
_SLICE_SECONDS = 0.25
# This bounds a slice in case the chains slow down.
MAX_SLICE_ITERATIONS = 2**15
# The number of steps per transition that is assumed before any has been measured.
_INITIAL_NUM_STEPS = 7


class ChainExecutor(Protocol):
    """A strategy for running chains.

    Attributes:
        name: The value of `fit.settings["placement"]`.
        max_iterations: The largest iteration count that `advance_runs` accepts.
    """

    name: str
    max_iterations: int

    def wait_until_compiled(self) -> None:
        """Block until the loop, which compiles in the background, is ready."""

    def synchronize_duration(self, seconds: float) -> float:
        """Return one measurement common to all processes of a cluster, whose slices must match."""

    def advance_runs(
        self, runs: Sequence[SamplerRun], iteration_counts: Sequence[int], expected_seconds: float
    ) -> None:
        """Store `iteration_counts` more iterations in `runs`, which should take one core `expected_seconds`."""


def complete_runs(
    runs: Sequence[SamplerRun], executor: ChainExecutor, after_slice: Callable[[], None] = lambda: None
) -> None:
    """Warm up all `runs` and then sample them, calling `after_slice` between slices. Slicing changes no draw."""
    seconds_per_step = sum(run.warmup_config.estimator.step_cost * run.options.chains for run in runs) * 1e-9
    seconds_per_iteration = seconds_per_step * _INITIAL_NUM_STEPS
    while True:
        is_warming_up = any(not run.is_sampling for run in runs)
        remaining = [0 if is_warming_up and run.is_sampling else run.length - run.completed_count for run in runs]
        if not any(remaining):
            return
        time_limit = max(1, int(_SLICE_SECONDS / seconds_per_iteration))
        slice_length = min(max(remaining), executor.max_iterations, MAX_SLICE_ITERATIONS, time_limit)
        iteration_counts = [min(slice_length, count) for count in remaining]
        start_time = time.perf_counter()
        executor.advance_runs(runs, iteration_counts, seconds_per_iteration * slice_length)
        elapsed = executor.synchronize_duration(time.perf_counter() - start_time)
        measured_run = runs[iteration_counts.index(slice_length)]
        num_steps = measured_run.average_num_steps(slice_length)
        measured = elapsed / (slice_length * num_steps)
        # A short slice is mostly overhead, so it gives only an upper bound.
        seconds_per_step = measured if elapsed > _SLICE_SECONDS / 100 else min(seconds_per_step, measured)
        was_truncated = measured_run.warmup.is_truncated
        for run, count in zip(runs, iteration_counts, strict=True):
            if count:
                run.complete_iterations(count)
        if was_truncated and not measured_run.warmup.is_truncated:
            # Trajectories may now reach their full length.
            num_steps = (measured_run.transition.max_num_steps + 1) / 4
        seconds_per_iteration = seconds_per_step * num_steps
        after_slice()
