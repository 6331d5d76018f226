"""`sample_many`: one model, fitted to many data sets."""

import threading
from collections import defaultdict
from collections.abc import Callable, Mapping
from concurrent.futures import CancelledError
from typing import Any

from jax.sharding import Mesh

from logdens.core.cache import get_signature
from logdens.core.devices import CORE_COUNT
from logdens.core.errors import LogdensError, warn
from logdens.core.precision import in_float64
from logdens.core.workers import run_in_parallel
from logdens.marginalization.automatic import select_sampled_kernel
from logdens.model.kernel import Kernel, require_kernel
from logdens.optimization.concavity import is_log_concave
from logdens.reparameterization.transport import Transport
from logdens.results.fit import Fit
from logdens.sampling.adaptation.metric import MetricEstimator
from logdens.sampling.batch_data import DataSets
from logdens.sampling.execution.blas import limit_blas_threads
from logdens.sampling.execution.driver import ChainExecutor
from logdens.sampling.execution.executors import create_executor
from logdens.sampling.execution.memory import require_host_memory
from logdens.sampling.execution.placement import Placement, choose_placement, select_mesh
from logdens.sampling.execution.progress import ProgressBar
from logdens.sampling.execution.run import SamplerRun, start_run
from logdens.sampling.execution.sharding import DeviceSelection
from logdens.sampling.extension import collect_fits
from logdens.sampling.fit_builder import CompletedRun, FailedRun, build_fit
from logdens.sampling.initialization import initialize_at_random, initialize_near_modes
from logdens.sampling.options import OptionError, SamplerOptions
from logdens.sampling.sample import choose_transport, get_sampled_density
from logdens.sampling.tempering.posterior import SampledPosterior
from logdens.sampling.tempering.selection import report_known_modes
from logdens.sampling.transitions.external import SamplerFactory, wrap_sampler
from logdens.sampling.transitions.nuts import NutsTransition
from logdens.sampling.transitions.protocol import Transition

# At most this many chains, summed over data sets, advance in lockstep on each device.
_MAX_CHAINS_PER_DEVICE = 4096


@in_float64
def sample_many(
    model: Kernel,
    data: Mapping[str, Any],
    *,
    seed: int | None = None,
    chains: int = 4,
    draws: int = 1000,
    warmup: int | None = None,
    target_accept: float | None = None,
    max_tree_depth: int = 10,
    metric: str = "auto",
    placement: str = "auto",
    devices: DeviceSelection | None = None,
    precision: str = "float64",
    reparameterize: bool = True,
    sampler: SamplerFactory | None = None,
    thin: int = 1,
    min_ess: float | None = None,
    progress: bool | None = None,
) -> list[Fit]:
    """Fit `model` to each of many data sets, with one compiled program.

    Args:
        model: The kernel. Bind the data that all data sets share beforehand, with `given`.
        data: Arrays or lists by name, whose first axis indexes the data sets.
        devices: As in `sample`, but the data sets are split among them.
        seed, chains, draws, warmup, target_accept, max_tree_depth, metric, placement, precision, reparameterize,
            sampler, thin, min_ess, progress: As in `sample`. Each data set has its own transport map, warm-up, random
            streams and, with `min_ess`, number of draws.

    Returns:
        One `Fit` per data set, shaped as from `sample`. A data set that cannot be fitted gives NaN draws, with the
        reason in its `problems`.

    Raises:
        DataError: `data` is not a mapping of arrays with equally long first axes.
        LogdensError: An option is invalid, or no data set can be fitted, in which case this is the first one's error.

    Warns:
        LogdensWarning: Once, with the number of fits that have problems.
    """
    options = SamplerOptions(
        seed,
        chains,
        draws,
        warmup,
        target_accept,
        max_tree_depth,
        metric,
        placement,
        "auto",
        precision,
        reparameterize,
        sampler=wrap_sampler(sampler),
        thin=thin,
        min_ess=min_ess,
    )
    mesh = select_mesh(options, devices, seed)
    with limit_blas_threads(1), ProgressBar(progress, "fit") as bar:
        data_sets = DataSets(require_kernel(model, "sample_many"), data)
        batch = _BatchSampler(data_sets, NutsTransition(options.max_tree_depth), options, bar)
        batch.sample_data_sets(mesh)
    fits = batch.collect_fits()
    if indices := sorted(batch.problem_indices):
        warn(
            f"{len(indices):,} of {len(fits):,} fits have problems, the first at index {indices[0]}: "
            f"{' '.join(fits[indices[0]].quick_problems())} See each fit's problems for the full diagnostics."
        )
    return fits


class _BatchSampler:
    """Samples `data_sets`, and keeps the fit or the error of each."""

    def __init__(self, data_sets: DataSets, transition: Transition, options: SamplerOptions, bar: ProgressBar) -> None:
        self._data_sets, self._transition, self._options, self._bar = data_sets, transition, options, bar
        self._count = len(data_sets)
        self._fits: dict[int, Fit] = {}
        self._errors: dict[int, LogdensError] = {}
        self._lock, self._is_stopped = threading.Lock(), False
        self.problem_indices: set[int] = set()

    def sample_data_sets(self, mesh: Mesh | None) -> None:
        """Sample every data set. The first valid one determines the placement."""
        for first in range(self._count):
            if (kernel := self._bind_data_set(first)) is not None:
                break
        else:
            return
        require_host_memory(kernel.unconstrained().target, self._options, self._count)
        placement = choose_placement(self._get_sampled_kernel(kernel).unconstrained(), self._options, mesh, self._count)
        sample_indices = self._sample_vectorized if placement.vectorized else self._sample_on_threads
        try:
            sample_indices(placement, range(first, self._count))
        finally:
            self._is_stopped = True

    def collect_fits(self) -> list[Fit]:
        """Return a fit for every data set, or raise the first error if all have failed."""
        fits = dict(self._fits)
        if self._errors:
            if not fits:
                raise self._errors[min(self._errors)]
            template = fits[min(fits)]
            for index, error in self._errors.items():
                fits[index] = build_fit(FailedRun(f"Data set {index} could not be sampled. {error}", template))
        return [fits[index] for index in range(self._count)]

    def _sample_on_threads(self, placement: Placement, indices: range) -> None:
        """Give each thread whole data sets, after the first has compiled the programs."""

        def sample_data_set(index: int, worker_count: int = 1) -> None:
            if (kernel := self._bind_data_set(index)) is not None:
                target = placement.get_target(
                    self._get_sampled_kernel(kernel).unconstrained(),
                    self._options.precision,
                    self._get_transport(kernel),
                )
                executor = create_executor([target], self._transition, self._options, placement, worker_count)
                if run := self._start_run(index, kernel, placement):
                    self._complete_runs([(index, kernel, run)], executor, placement)

        sample_data_set(indices[0], CORE_COUNT)
        run_in_parallel(sample_data_set, indices[1:], CORE_COUNT)

    def _sample_vectorized(self, placement: Placement, indices: range) -> None:
        """Advance together the data sets that share a compiled program."""
        device_count = 1 if placement.mesh is None else placement.mesh.size
        batch_size = max(1, _MAX_CHAINS_PER_DEVICE // self._options.chains) * device_count
        for first in range(0, len(indices), batch_size):
            groups = defaultdict(list)
            for index in indices[first : first + batch_size]:
                if (kernel := self._bind_data_set(index)) and (run := self._start_run(index, kernel, placement)):
                    groups[get_signature(run.target)].append((index, kernel, run))
            for group in groups.values():
                targets = [run.target for _, _, run in group]
                executor = create_executor(targets, self._transition, self._options, placement)
                self._complete_runs(group, executor, placement)

    def _bind_data_set(self, index: int) -> Kernel | None:
        def bind_and_validate() -> Kernel:
            kernel = self._data_sets.build_kernel(index)
            get_sampled_density(kernel)
            return kernel

        return self._call_or_record_error(index, bind_and_validate)

    def _get_sampled_kernel(self, kernel: Kernel) -> Kernel:
        return select_sampled_kernel(kernel, self._options.reparameterize)

    def _get_transport(self, kernel: Kernel) -> Transport | None:
        return choose_transport(self._get_sampled_kernel(kernel).unconstrained(), self._options)

    def _describe_run(self, run: SamplerRun, kernel: Kernel, executor: ChainExecutor) -> CompletedRun:
        return CompletedRun(run, kernel, self._get_sampled_kernel(kernel), executor.name, self._get_transport(kernel))

    def _start_run(self, index: int, kernel: Kernel, placement: Placement) -> SamplerRun | None:
        def initialize_run() -> SamplerRun:
            options, transport = self._options, self._get_transport(kernel)
            density = self._get_sampled_kernel(kernel).unconstrained()
            target, rng = placement.get_target(density, options.precision, transport), options.create_rng(index)
            search_target, count = placement.get_search_target(density, transport), options.initial_point_count
            estimator = MetricEstimator.from_target(search_target, options.metric)
            if placement.vectorized and is_log_concave(density.model):
                # A mode search for each data set in turn leaves the device idle, and this posterior needs none.
                points = initialize_at_random(density, search_target, count, rng)
            else:
                points = initialize_near_modes(density, search_target, count, estimator, rng, transport)
            return start_run(target, self._transition, options, estimator, points, rng, transport)

        return self._call_or_record_error(index, initialize_run)

    def _call_or_record_error[Result](self, index: int, function: Callable[[], Result]) -> Result | None:
        """Return `function()`, or None after an error that concerns only data set `index`."""
        try:
            return function()
        except OptionError:
            raise
        except LogdensError as error:
            self._errors[index] = error
            self.problem_indices.add(index)
            return None

    def _complete_runs(
        self, group: list[tuple[int, Kernel, SamplerRun]], executor: ChainExecutor, placement: Placement
    ) -> None:
        executor.wait_until_compiled()
        if not self._fits:
            self._bar.restart_delay()
        outcomes = [self._describe_run(run, kernel, executor) for _, kernel, run in group]
        fits = collect_fits(outcomes, executor, placement, self._report_progress)
        for (index, _, _), outcome, fit in zip(group, outcomes, fits, strict=True):
            posterior = SampledPosterior(outcome.kernel, outcome.sampled, outcome.transport, placement)
            fit = self._fits[index] = report_known_modes(fit, posterior, "Use ld.sample, which tempers.")
            if fit.quick_problems():
                self.problem_indices.add(index)
        self._report_progress()

    def _report_progress(self) -> None:
        """Update the bar. Raises `CancelledError` in a worker once the calling thread has stopped."""
        with self._lock:
            if self._is_stopped:
                raise CancelledError
            self._bar.report_progress("Sampling", len(self._fits) + len(self._errors), self._count)
