"""Continuing chains after their planned draws: `min_ess` and `Fit.extend`."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from logdens.core.devices import CORE_COUNT
from logdens.core.precision import in_float64
from logdens.model.target import Target
from logdens.results.fit import Fit
from logdens.sampling.adaptation.metric import MetricEstimator
from logdens.sampling.adaptation.warmup_state import WarmupState
from logdens.sampling.execution.blas import limit_blas_threads
from logdens.sampling.execution.driver import ChainExecutor, complete_runs
from logdens.sampling.execution.executors import create_executor
from logdens.sampling.execution.memory import get_max_draw_count, require_host_memory
from logdens.sampling.execution.placement import Placement
from logdens.sampling.execution.progress import ProgressBar
from logdens.sampling.execution.run import SamplerRun
from logdens.sampling.fit_builder import CompletedRun, build_fit
from logdens.sampling.options import SamplerOptions
from logdens.sampling.transitions.protocol import Transition

# The next length targets this multiple of `min_ess`, since the estimate of the ESS has an error of about 10%.
_ESS_MARGIN = 1.15
# One round lengthens the chains by at most this factor, since a low ESS is a poor estimate.
_MAX_GROWTH = 4
# Sampling stops early if `min_ess` is projected to need this many times the limit on the draws.
_MAX_PROJECTION_RATIO = 2


def collect_fits(
    outcomes: Sequence[CompletedRun], executor: ChainExecutor, placement: Placement, after_slice: Callable[[], None]
) -> list[Fit]:
    """Complete the runs of `outcomes`, lengthening each until it reaches `min_ess`, and return their fits."""
    fits: dict[int, Fit] = {}
    while len(fits) < len(outcomes):
        complete_runs([outcome.run for outcome in outcomes], executor, after_slice)
        for index, outcome in enumerate(outcomes):
            if index not in fits:
                fit = build_fit(outcome, _ChainContinuation.from_outcome(outcome, placement))
                if (draw_count := _plan_draw_count(fit, outcome.run)) > fit.shape[1]:
                    outcome.run.lengthen_chains(draw_count)
                else:
                    fits[index] = fit
    return [fits[index] for index in range(len(outcomes))]


def _plan_draw_count(fit: Fit, run: SamplerRun) -> int:
    """Return the number of draws per chain at which `min_ess` is tested next, or at most the current one to stop."""
    options = run.options
    if options.min_ess is None or (ess := fit.find_lowest_ess()[1]) >= options.min_ess:
        return options.draws
    projected = options.draws * options.min_ess / ess
    # Lengthening copies the buffers, so the old and the new ones must both fit in memory.
    limit = min(options.draw_limit, get_max_draw_count(run.target, options) / 2)
    if projected > _MAX_PROJECTION_RATIO * limit:
        return options.draws
    return math.ceil(min(_ESS_MARGIN * projected, _MAX_GROWTH * options.draws, limit))


@dataclass(frozen=True, eq=False)
class _ChainContinuation:
    """The `Continuation` of a fit: the final `state` of its chains, and what runs them. It holds no draws."""

    describe_run: Callable[[SamplerRun], CompletedRun]
    placement: Placement
    target: Target
    transition: Transition
    options: SamplerOptions
    estimator: MetricEstimator
    state: WarmupState
    seed: int

    @staticmethod
    def from_outcome(outcome: CompletedRun, placement: Placement) -> "_ChainContinuation":
        run = outcome.run
        state = run.get_current_state()._replace(iteration=run.next_iteration, gradient_calls=0)
        settings = run.target, run.transition, run.options, run.warmup_config.estimator
        description = outcome[1:]
        return _ChainContinuation(lambda run: CompletedRun(run, *description), placement, *settings, state, run.seed)

    @in_float64
    def extend_fit(self, fit: Fit, draw_count: int, progress: bool | None) -> Fit:
        total_options = replace(self.options, draws=fit.shape[1] + draw_count, min_ess=None)
        require_host_memory(self.target, total_options)
        options = replace(total_options, draws=draw_count)
        run = SamplerRun(self.target, self.transition, options, self.estimator, self.state, self.seed)
        executor = create_executor([self.target], self.transition, options, self.placement)
        with limit_blas_threads(CORE_COUNT // options.chains), ProgressBar(progress, "it") as bar:
            executor.wait_until_compiled()
            bar.restart_delay()
            (added,) = collect_fits(
                [self.describe_run(run)],
                executor,
                self.placement,
                lambda: bar.report_progress("Sampling", run.completed_count, run.length),
            )
        return replace(
            fit,
            draws={name: np.concatenate([array, added[name]], axis=1) for name, array in fit.items()},
            stats={name: np.concatenate([array, added.stats[name]], axis=1) for name, array in fit.stats.items()},
            gradient_calls=fit.gradient_calls + added.gradient_calls,
            settings={**fit.settings, "draws": total_options.draws},
            superchains=total_options.superchains,
            continuation=added.continuation,
        )
