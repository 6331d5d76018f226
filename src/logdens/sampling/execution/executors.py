"""The construction of a run's executor, and the switch from warm-up to a user's sampler."""

import functools
from collections.abc import Hashable, Sequence

import jax
import numpy as np
from jax import lax

from logdens.core.cache import compiled_programs, get_signature, program
from logdens.core.devices import CORE_COUNT
from logdens.model.target import Target
from logdens.sampling.adaptation.whitening import MAX_SMALL_DIM, DeviceWhitening, Whitening
from logdens.sampling.execution.driver import ChainExecutor
from logdens.sampling.execution.loops import WhitenedPotential
from logdens.sampling.execution.placement import Placement
from logdens.sampling.execution.run import SamplerRun
from logdens.sampling.execution.threads import ThreadExecutor
from logdens.sampling.execution.vectorized import VectorizedExecutor
from logdens.sampling.options import SamplerOptions
from logdens.sampling.transitions.external import ExternalTransition
from logdens.sampling.transitions.protocol import Transition
from logdens.sampling.transitions.splitmix import create_key
from logdens.tracing.staging import Staged

# Initial states are computed for this many chains in one call, so that one program serves any number of chains.
_INIT_BATCH_SIZE = 4
# The arguments of `Whitening.to_device_form`. Any would do, since `init` runs once.
_WHITENING_FORM = MAX_SMALL_DIM, 4


def create_executor(
    targets: Sequence[Target],
    transition: Transition,
    options: SamplerOptions,
    placement: Placement,
    worker_count: int = CORE_COUNT,
) -> ChainExecutor:
    """Return the executor that runs `transition`, and after warm-up `options.sampler` if there is one.

    It starts compiling in the background. Only a vectorized placement takes several `targets`.
    """

    def create_for_transition(transition: Transition) -> ChainExecutor:
        if placement.vectorized:
            return VectorizedExecutor(targets, transition, options.chains, placement.mesh, placement.shard_rows)
        return ThreadExecutor(targets[0], transition, worker_count, placement.chain_device)

    external = options.get_external_transition(targets[0].dim)
    if external is None or external == transition:
        return create_for_transition(transition)
    return _SwitchingExecutor(create_for_transition(transition), create_for_transition(external), external, targets[0])


class ExecutorCache:
    """The executors of one run, whose target may change while its coordinates are chosen.

    A thread executor compiles its loop in the background, and serves every target of one structure.
    """

    def __init__(self, transition: Transition, options: SamplerOptions, placement: Placement) -> None:
        self._arguments, self._executors = (transition, options, placement), dict[Hashable, ChainExecutor]()

    def get_executor(self, target: Target) -> ChainExecutor:
        """Return the executor for `target`, which is created at the first call with a target of its structure."""
        if (signature := get_signature(target)) not in self._executors:
            self._executors[signature] = create_executor([target], *self._arguments)
        return self._executors[signature]

    def wait_until_compiled(self) -> None:
        """Join all compilations. An unused one would otherwise outlive the call, and be lowered again by the next."""
        for executor in self._executors.values():
            executor.wait_until_compiled()


class _SwitchingExecutor:
    """A `ChainExecutor` that uses `warmup` until every run has ended its warm-up, and then `sampling`."""

    def __init__(
        self, warmup: ChainExecutor, sampling: ChainExecutor, transition: ExternalTransition, target: Target
    ) -> None:
        self._warmup, self._sampling, self._transition, self._target = warmup, sampling, transition, target
        self.name, self.max_iterations = warmup.name, min(warmup.max_iterations, sampling.max_iterations)

    def wait_until_compiled(self) -> None:
        # The sampler's `init` compiles on this thread, while the loops do so in the background.
        positions = np.zeros((_INIT_BATCH_SIZE, self._target.dim))
        whitening = Whitening.from_diagonal(positions[0], positions[0] + 1).to_device_form(*_WHITENING_FORM)
        examples = self._target.log_density, whitening, np.zeros(_INIT_BATCH_SIZE, np.uint64), positions
        if (init := _init_batch.get_jitted(*examples, transition=self._transition)) not in compiled_programs:
            init.lower(*examples).compile()
            compiled_programs.add(init)
        self._warmup.wait_until_compiled()
        self._sampling.wait_until_compiled()

    def synchronize_duration(self, seconds: float) -> float:
        return self._warmup.synchronize_duration(seconds)

    def advance_runs(
        self, runs: Sequence[SamplerRun], iteration_counts: Sequence[int], expected_seconds: float
    ) -> None:
        if not all(run.is_sampling for run in runs):
            return self._warmup.advance_runs(runs, iteration_counts, expected_seconds)
        for run in runs:
            if run.transition != self._transition:
                run.switch_transition(self._transition, _init_auxiliary(run, self._transition))
        return self._sampling.advance_runs(runs, iteration_counts, expected_seconds)


def _init_auxiliary(run: SamplerRun, transition: ExternalTransition) -> list[np.ndarray]:
    """Run the sampler's `init` at the position of each chain."""
    positions, chain_count = run.warmup.chains.state.position, run.options.chains
    whitening = run.warmup.whitening.to_device_form(*_WHITENING_FORM)
    seeds = np.random.default_rng(run.seed).integers(2**64, size=chain_count, dtype=np.uint64)
    init_batch = functools.partial(_init_batch, run.target.log_density, whitening, transition=transition)
    batches = np.resize(np.arange(chain_count), (-(-chain_count // _INIT_BATCH_SIZE), _INIT_BATCH_SIZE))
    results = [jax.device_get(init_batch(seeds[indices], positions[indices])) for indices in batches]
    return [np.concatenate(parts)[:chain_count] for parts in zip(*results, strict=True)]


@program
def _init_batch(
    log_density: Staged,
    whitening: DeviceWhitening,
    seeds: jax.Array,
    positions: jax.Array,
    *,
    transition: ExternalTransition,
) -> list[jax.Array]:
    def init_chain(inputs: tuple[jax.Array, jax.Array]) -> list[jax.Array]:
        return transition.init_auxiliary(create_key(inputs[0]), inputs[1], WhitenedPotential(log_density, whitening))

    return lax.map(init_chain, (seeds, positions))
