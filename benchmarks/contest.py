"""One sampler's fits of one target: its forms and metrics in turn, within limits of time."""

import contextlib
import functools
import math
import os
import statistics
import sys
from collections.abc import Callable
from dataclasses import dataclass

from benchmarks.samplers import CHAINS, DRAWS
from benchmarks.worker import IMPORT_TIMEOUT, Worker

SAMPLERS = {"logdens": "logdens", "numpyro": "NumPyro", "blackjax": "BlackJAX", "nutpie": "nutpie", "stan": "Stan"}
CORRELATED_METRICS = {
    "numpyro": ["dense"],
    "blackjax": ["dense", "low-rank"],
    "nutpie": ["low-rank"],
    "stan": ["dense"],
}
COMPILE_TIMEOUT = 180.0
# Up to this dimension a correlated metric usually wins, and a diagonal one may take minutes, so it goes first.
CORRELATED_FIRST = 30
# Beyond these dimensions a peer's warm-up holds too few draws to estimate the metric.
MAX_DIMENSION = {"dense": 100, "low-rank": 200}
# The smallest tail ESS of a fit barely exceeds its draws, which bounds how long a better fit can take.
BEST_ESS = 1.25 * CHAINS * DRAWS
# A pilot this close to the leading metric may be behind by chance, so its other seeds are run too.
CLOSE = 0.75


@dataclass(frozen=True)
class Limits:
    """The seed count; the seconds of one fit; the seconds of one metric's fits, beyond which no seed is started."""

    seeds: int
    fit: float
    metric: float


@dataclass(frozen=True)
class Problem:
    """A model's name, its data, its dimension, and the forms in which a peer may write it."""

    model: str
    data: dict
    dim: int
    forms: tuple[str | None, ...] = (None,)


def list_metrics(sampler: str, dim: int) -> list[str]:
    """The metrics to try, the likelier first."""
    correlated = [metric for metric in CORRELATED_METRICS[sampler] if dim <= MAX_DIMENSION[metric]]
    return [*correlated, "diagonal"] if dim <= CORRELATED_FIRST else ["diagonal", *correlated]


def compute_ess_rate(fits: list[dict]) -> float:
    """The median ESS per second, in which a fit that fails counts as zero."""
    return statistics.median([0.0 if fit["failure"] else fit["ess"] / fit["seconds"] for fit in fits] or [0.0])


def measure_sampler(sampler: str, problem: Problem, judge: Callable, limits: Limits, scratch_directory: str) -> dict:
    """The fits by configuration, the best `metric`, the first call, and the `problems` that cut a configuration short.

    A peer tries every metric on the first form of the model, and the best one so far on each other form.
    """
    record: dict = {"fits": {}, "problems": {}, "prepare_seconds": {}}
    is_peer, best = sampler != "logdens", 0.0
    metrics = list_metrics(sampler, problem.dim) if is_peer else ["automatic"]
    for form in problem.forms if is_peer else [None]:
        worker, best_metric = None, metrics[0]
        try:
            for metric in metrics:
                name = f"{form}, {metric}" if form else metric
                fits = record["fits"][name] = []
                timeout = min(limits.fit, max(1.0, BEST_ESS / best)) if best else limits.fit
                try:
                    if worker is None:
                        worker = _start_worker(sampler, scratch_directory)
                        request = "load", sampler, problem.model, problem.data, scratch_directory, form
                        record["versions"] = worker.send_request(IMPORT_TIMEOUT, *request)
                    record["prepare_seconds"][name] = worker.send_request(COMPILE_TIMEOUT, "prepare", metric)
                    while _needs_more_fits(fits, limits, best):
                        fits.append(
                            _measure_fit(worker, len(fits) + 1, timeout, functools.partial(judge, sampler, name))
                        )
                except ModuleNotFoundError as error:
                    return {"skipped": f"{error.name} is not installed"}
                except (TimeoutError, RuntimeError, EOFError) as error:
                    stopped = isinstance(error, TimeoutError)
                    record["problems"][name] = f"stopped after {timeout:.3g} s" if stopped else str(error) or "crashed"
                    worker.close()
                    worker = None
                if compute_ess_rate(fits) > best:
                    best, best_metric = compute_ess_rate(fits), metric
        finally:
            if worker is not None:
                worker.close()
        metrics = [best_metric]
    record["metric"] = max(
        record["fits"], key=lambda name: (compute_ess_rate(record["fits"][name]), len(record["fits"][name]))
    )
    return record | {"first_call": _compute_first_call_seconds(sampler, record)}


def measure_mcmc_run(problem: Problem, timeout: float) -> float | None:
    """The seconds of NumPyro's first `MCMC.run` on a hierarchical model, or None if it takes over `timeout`."""
    with contextlib.closing(Worker()) as worker, contextlib.suppress(TimeoutError):
        worker.send_request(IMPORT_TIMEOUT, "load", "numpyro", problem.model, {}, "", None)
        keywords = {"model": problem.model, "data": problem.data}
        return worker.send_request(timeout, "call", "benchmarks.samplers.numpyro", "time_mcmc_run", keywords)


def _start_worker(sampler: str, scratch_directory: str) -> Worker:
    python = os.environ.get("LOGDENS_PEER_PYTHON", sys.executable) if sampler in ("nutpie", "stan") else sys.executable
    # PyTensor's cache starts empty and serves every target, as for a user who has run other models.
    return Worker(python, PYTENSOR_FLAGS=f"{os.environ.get('PYTENSOR_FLAGS', '')},base_compiledir={scratch_directory}")


def _measure_fit(worker: Worker, seed: int, timeout: float, judge: Callable) -> dict:
    seconds, megabytes = worker.send_request(timeout, "run", seed, timeout)
    run = worker.send_request(IMPORT_TIMEOUT, "collect")
    counts = {"gradients": run.gradients, "divergences": run.divergences, "is_ok": run.is_ok}
    return {"seconds": seconds, "megabytes": megabytes, **counts, **judge(run.draws)}


def _needs_more_fits(fits: list[dict], limits: Limits, best: float) -> bool:
    if not fits:
        return True
    in_time = sum(fit["seconds"] for fit in fits) + fits[-1]["seconds"] <= limits.metric
    is_competitive = max(compute_ess_rate([fit]) for fit in fits) >= CLOSE * best
    return len(fits) < limits.seeds and in_time and is_competitive


def _compute_first_call_seconds(sampler: str, record: dict) -> float | None:
    """What the fresh process took to compile, plus the quickest first fit; logdens's `compile_model` holds both."""
    pilot = min((fits[0]["seconds"] for fits in record["fits"].values() if fits), default=math.inf)
    if pilot == math.inf:
        return None
    return next(iter(record["prepare_seconds"].values())) + (0.0 if sampler == "logdens" else pilot)
