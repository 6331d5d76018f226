"""The progress of one posterior through warm-up and sampling, independent of what executes its chains."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from logdens.model.target import Target
from logdens.reparameterization.transport import Transport
from logdens.sampling.adaptation.metric import MetricEstimator
from logdens.sampling.adaptation.warmup import init_warmup, update_warmup
from logdens.sampling.adaptation.warmup_state import (
    MAX_TRACED_CHAINS,
    WarmupConfig,
    WarmupPhase,
    WarmupState,
    WarmupWindow,
)
from logdens.sampling.execution.packing import (
    NUM_STEPS_COLUMN,
    SEED_LIMIT,
    STATISTICS_WIDTH,
    LoopConfig,
    get_draw_packer,
    get_row_packer,
    pack_config,
    unpack_statistics,
)
from logdens.sampling.initialization import InitialPoints
from logdens.sampling.options import SamplerOptions
from logdens.sampling.transitions.protocol import Transition

# An upper bound on the relative rounding error of a log-density in float32.
_FLOAT32_RELATIVE_ERROR = 1e-6


class SamplerRun:
    """The chains of one posterior, and the buffers of the current window. Sampling is the last window.

    Attributes:
        warmup: The state at the start of the window. `get_current_state` has the chains' current values.
        rows: The packed chains, shaped `(chains, width)`, which an executor updates in place.
        length: The number of iterations in the window.
        completed_count: How many of them the buffers hold.
        statistics: The packed statistics, shaped `(chains, length, STATISTICS_WIDTH)`.
        trace: See `WarmupWindow`. It has no chains during sampling.
        draws: Arrays shaped `(chains, options.draws, ...)` by name, from every `options.thin`-th iteration. It is empty
            during warm-up.
        discarded_count: The number of iterations by which `rows` are ahead of the buffers, after a checkpoint was
            resumed with fewer draws than it holds.
    """

    def __init__(
        self,
        target: Target,
        transition: Transition,
        options: SamplerOptions,
        estimator: MetricEstimator,
        warmup: WarmupState,
        seed: int,
    ) -> None:
        self.target, self.transition, self.options, self.seed = target, transition, options, seed
        self.warmup_config = _create_warmup_config(target, transition, options, estimator)
        self._row_packer, self._draw_packer = get_row_packer(transition, target.dim), get_draw_packer(target)
        self.discarded_count = 0
        self._start_window(warmup)

    def _start_window(self, warmup: WarmupState) -> None:
        chain_count, draw_count = self.options.chains, self.options.draws
        self.warmup, self.rows = warmup, self._row_packer.pack_chains(warmup.chains)
        self.is_sampling = warmup.phase is WarmupPhase.DONE
        self.completed_count = 0
        self.length = draw_count * self.options.thin if self.is_sampling else warmup.window_length
        # In this memory order each statistic unpacks to a contiguous view.
        self.statistics = np.empty((STATISTICS_WIDTH, chain_count, self.length)).transpose(1, 2, 0)
        traced_count = 0 if self.is_sampling else min(chain_count, MAX_TRACED_CHAINS)
        self.trace = np.empty((traced_count, self.length, 2 * self.target.dim))
        shapes = self.target.constrain.shapes if self.is_sampling else {}
        self.draws = {
            name: np.empty((chain_count, draw_count, *aval.shape), aval.dtype) for name, aval in shapes.items()
        }

    @property
    def next_iteration(self) -> int:
        """The index, counted from the start of warm-up, of the first iteration whose random numbers are unused."""
        return self.warmup.iteration + self.completed_count + self.discarded_count

    def lengthen_chains(self, draw_count: int) -> None:
        """Raise `options.draws` to `draw_count` during sampling, keeping the records."""
        statistics, draws, count = self.statistics, self.draws, self.completed_count
        self.options = replace(self.options, draws=draw_count)
        self._start_window(self.get_current_state())
        self.restore_records(count, statistics, draws)

    def restore_records(self, count: int, statistics: np.ndarray, draws: Mapping[str, np.ndarray]) -> None:
        """Copy the records of the window's first `count` iterations, as far as the buffers reach."""
        self.completed_count = min(count, self.length)
        self.discarded_count = count - self.completed_count
        self.statistics[:, : self.completed_count] = statistics[:, : self.completed_count]
        draw_count = self.completed_count // self.options.thin
        for name, array in self.draws.items():
            array[:, :draw_count] = draws[name][:, :draw_count]

    def switch_transition(self, transition: Transition, auxiliary: list[np.ndarray]) -> None:
        """Continue with `transition`, whose `auxiliary` state leads with an axis of chains."""
        chains = self.get_current_state().chains
        chains = chains._replace(state=chains.state._replace(auxiliary=auxiliary))
        self.transition, self._row_packer = transition, get_row_packer(transition, self.target.dim)
        self.rows = self._row_packer.pack_chains(chains)

    def get_current_state(self) -> WarmupState:
        """Return `warmup` with the chains as they are after `completed_count` iterations of the window."""
        return self.warmup._replace(chains=self._row_packer.unpack_rows(self.rows.copy()))

    def pack_loop_config(self, chains: range, offset: int, iteration_count: int) -> np.ndarray:
        """Return the packed `LoopConfig` that advances `chains`, starting `offset` past the completed iterations."""
        warmup = self.warmup
        config = LoopConfig(
            seed=self.seed,
            first_chain=chains.start,
            chain_count=len(chains),
            first_iteration=warmup.iteration + self.completed_count + offset,
            iteration_count=iteration_count,
            window_start=warmup.iteration,
            adaptation_gain=warmup.adaptation_gain,
            target_accept=warmup.target_accept,
            is_truncated=warmup.is_truncated,
            curvature=warmup.curvature,
        )
        return pack_config(config)

    def store_records(self, first_chain: int, offset: int, statistics: np.ndarray, values: np.ndarray) -> None:
        """Store a loop's packed output, shaped `(chains, iterations, ...)`, `offset` past the completed iterations.

        `values` holds the draws during sampling, and the trace during warm-up.
        """
        start = self.completed_count + offset
        index = slice(first_chain, first_chain + len(statistics)), slice(start, start + statistics.shape[1])
        self.statistics[index] = statistics
        if self.is_sampling:
            thin = self.options.thin
            kept = index[0], slice(start // thin, index[1].stop // thin)
            for name, value in self._draw_packer.unpack_tree(values[:, (-start - 1) % thin :: thin]).items():
                self.draws[name][kept] = value
        else:
            trace = self.trace[index]
            trace[...] = values[: len(trace)]

    def average_num_steps(self, iteration_count: int) -> float:
        """Return the mean `num_steps` of the `iteration_count` stored iterations that follow the completed ones."""
        num_steps = self.statistics[:, self.completed_count : self.completed_count + iteration_count, NUM_STEPS_COLUMN]
        # A user's sampler need not evaluate the log-density.
        return max(1.0, float(num_steps.sum()) / num_steps.size)

    def complete_iterations(self, iteration_count: int) -> None:
        """Count iterations that every chain has stored. At the end of a warm-up window, start the next window."""
        self.completed_count += iteration_count
        if self.completed_count == self.length and not self.is_sampling:
            window = WarmupWindow(self.trace, *unpack_statistics(self.statistics))
            self._start_window(update_warmup(self.warmup_config, self.get_current_state(), window))


def start_run(
    target: Target,
    transition: Transition,
    options: SamplerOptions,
    estimator: MetricEstimator,
    points: InitialPoints,
    rng: np.random.Generator,
    transport: Transport | None = None,
) -> SamplerRun:
    """Return a run before its first iteration. Chain `c` starts at point `c % len(points.position)`."""
    position, gradient = points.whitening.whiten_points(points.position, -points.gradient)
    potential = -points.log_density
    if options.precision == "float32":
        # The initial value is exact, and a chain would never leave it if float32 rounded all other densities down.
        potential = potential + _FLOAT32_RELATIVE_ERROR * np.abs(potential)
    indices = np.arange(options.chains) % len(position)
    chains = transition.init(position[indices], gradient[indices], potential[indices])
    config = _create_warmup_config(target, transition, options, estimator)
    stiffness = transport.stiffness if transport else 1.0
    warmup = init_warmup(config, chains, points.whitening, points.is_gaussian, points.gradient_calls, stiffness)
    return SamplerRun(target, transition, options, estimator, warmup, int(rng.integers(SEED_LIMIT)))


def _create_warmup_config(
    target: Target, transition: Transition, options: SamplerOptions, estimator: MetricEstimator
) -> WarmupConfig:
    rule = transition.step_size_rule
    return WarmupConfig(target.dim, options.chains, estimator, rule, options.warmup, options.target_accept)
