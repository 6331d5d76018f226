"""Draws and log Z from independent runs of a plan, with more particles until both are precise."""

import itertools
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from logdens.results.diagnostics import ess_mean
from logdens.sampling.tempering.errors import TemperingError
from logdens.sampling.tempering.mover import ParticleMover
from logdens.sampling.tempering.planning import MAX_UNEXPLAINED_FRACTION, TemperingPlan
from logdens.sampling.tempering.runs import ParticlePopulation, Pilot, join_populations, run_schedule

# Errors come from the scatter between runs. With 31 degrees of freedom, 98% of estimates lie within 2.5 errors.
RUN_COUNT = 32
# A run has at least this many particles, and this many for each draw that it contributes, so that few draws repeat.
_MIN_RUN_SIZE, _PARTICLES_PER_DRAW = 256, 2
# A mode's fraction of a run's particles is its weight, or if that is larger this multiple of its weight's root.
_MINOR_MODE_FACTOR = 0.25
# Runs get more particles while the standard error of log Z is above this, by at most this factor in all,
# and while their estimated time on one core is below this.
_TARGET_ERROR, _MAX_SIZE_FACTOR, _MAX_SECONDS = 0.04, 16, 120.0
# They then get this multiple of the number that should just suffice.
_SIZE_MARGIN = 1.2
# Beyond these standard errors, of log Z and of one path's part of it, a few runs hold most of the weight, and their
# scatter understates the error.
_MAX_ERROR, _MAX_PATH_ERROR = 0.2, 0.3
# The global path has missed known modes if it underestimates their log mass by this much, plus this many errors.
_MAX_DEFICIT, _MAX_DEFICIT_ERRORS = 0.25, 4.0


class PosteriorEstimate(NamedTuple):
    """The result of tempering, in the target's coordinates.

    Attributes:
        position: Equally weighted draws, shaped `(chains, draws, dim)`, in the order of the runs.
        log_density: The target's value at each, shaped `(chains, draws)`.
        run: The index of each draw's run, shaped `(chains, draws)`.
        log_z: The estimate of log Z.
        error: Its standard error.
        mode_weights: The probability that each known mode's path answers for.
        particle_count: The number of particles in each run.
        failure: Why the weights cannot be trusted, or None.
    """

    position: np.ndarray
    log_density: np.ndarray
    run: np.ndarray
    log_z: float
    error: float
    mode_weights: np.ndarray
    particle_count: int
    failure: str | None


def estimate_posterior(
    mover: ParticleMover,
    plan: TemperingPlan,
    shape: tuple[int, int],
    min_ess: float,
    rng: np.random.Generator,
    report: Callable[[int, int], None],
) -> PosteriorEstimate:
    """Run `plan` for `shape` chains and draws, aiming at `min_ess`. `report` takes the stages done and their total."""
    base_size = size = max(_MIN_RUN_SIZE, math.ceil(_PARTICLES_PER_DRAW * math.prod(shape) / RUN_COUNT))
    first_call, rounds = mover.gradient_calls, [_run_paths(mover, plan, size, rng, report)]
    max_size = base_size * min(
        _MAX_SIZE_FACTOR, _MAX_SECONDS / (mover.gradient_calls - first_call) / mover.step_seconds
    )
    while True:
        estimate = _combine_paths(plan, [join_populations(each) for each in zip(*rounds, strict=True)], shape, rng)
        sizes = np.nan_to_num(ess_mean(estimate.position, estimate.run), nan=np.inf)
        shortfall = max((estimate.error / _TARGET_ERROR) ** 2, min_ess / sizes.min(), 3 if estimate.failure else 0)
        increase = int(min(size * (_SIZE_MARGIN * shortfall - 1), max_size - size))
        if shortfall <= 1 or max_size - size < base_size:
            return estimate
        rounds.append(_run_paths(mover, plan, max(increase, base_size), rng, report))
        size += max(increase, base_size)


def _run_paths(
    mover: ParticleMover, plan: TemperingPlan, size: int, rng: np.random.Generator, report: Callable[[int, int], None]
) -> list[ParticlePopulation]:
    """Return the runs of each mode's path, which divide `size` particles by mass, and then of the global path."""
    jobs: list[tuple[Pilot, int]] = []
    if plan.modes:
        fractions = np.exp(plan.modes.log_masses - np.logaddexp.reduce(plan.modes.log_masses))
        fractions = np.maximum(fractions, _MINOR_MODE_FACTOR * np.sqrt(fractions))
        jobs += zip(plan.modes.pilots, np.ceil(size * fractions).astype(int).tolist(), strict=True)
    if plan.global_pilot:
        jobs.append((plan.global_pilot, size))
    total, stages = sum(len(pilot.schedule) for pilot, _ in jobs), itertools.count(1)
    return [
        run_schedule(mover, pilot, RUN_COUNT, each, rng, lambda: report(next(stages), total)) for pilot, each in jobs
    ]


def _combine_paths(
    plan: TemperingPlan, populations: list[ParticlePopulation], shape: tuple[int, int], rng: np.random.Generator
) -> PosteriorEstimate:
    offset = max(population.log_weight.max() for population in populations)
    if not math.isfinite(offset):
        raise TemperingError("The posterior density is zero at every particle.")
    weights = [np.exp(each.log_weight - offset) / each.log_weight.shape[1] for each in populations]
    last_masses = weights[-1].sum(axis=1)
    if plan.modes and plan.global_pilot:
        for weight, pilot, population in zip(weights, plan.modes.pilots, populations, strict=False):
            weight *= population.log_ratio <= plan.modes.limits[pilot.path.component]
        weights[-1] *= plan.modes.compute_unexplained_fractions(populations[-1])
    totals = np.array([weight.sum(axis=1) for weight in weights])
    log_z, error = _summarize_runs(totals.sum(axis=0))
    joined = join_populations(populations)
    selected = _select_draws(weights, math.prod(shape), rng).reshape(shape)
    runs, columns = np.unravel_index(selected, joined.log_weight.shape)
    return PosteriorEstimate(
        position=joined.position[runs, columns],
        log_density=joined.log_density[runs, columns],
        run=runs,
        log_z=float(offset + log_z),
        error=math.hypot(error, plan.omitted_fraction),
        mode_weights=totals[: len(plan.modes.pilots) if plan.modes else 0].sum(axis=1) / totals.sum(),
        particle_count=joined.log_weight.shape[1],
        failure=_find_failure(plan, totals, last_masses),
    )


def _find_failure(plan: TemperingPlan, totals: np.ndarray, last_masses: np.ndarray) -> str | None:
    """Return why the weights cannot be trusted, or None.

    `totals` holds the mass that each path answers for in each run, and `last_masses` all that the last path found.
    """
    error = _summarize_runs(totals.sum(axis=0))[1]
    if plan.global_pilot and not plan.is_complete:
        error = max(error, _summarize_runs(last_masses)[1])
    if error > _MAX_ERROR:
        return f"the runs disagree, with a standard error of {error:.2g} in log Z"
    for masses in totals[totals.sum(axis=1) > MAX_UNEXPLAINED_FRACTION * totals.sum()]:
        if (error := _summarize_runs(masses)[1]) > _MAX_PATH_ERROR:
            return f"the runs disagree on the weight of one region, with a relative standard error of {error:.2g}"
    if plan.is_complete:
        return None
    if not plan.global_pilot:
        return "the search could not list all the modes, and tempering from the prior did not reach them"
    if plan.modes:
        known, found = _summarize_runs(totals[:-1].sum(axis=0)), _summarize_runs(last_masses - totals[-1])
        if not known[0] - found[0] < _MAX_DEFICIT + _MAX_DEFICIT_ERRORS * math.hypot(known[1], found[1]):
            return "the search could not list all the modes, and tempering from the prior misses some that it did list"
    return None


def _summarize_runs(masses: np.ndarray) -> tuple[float, float]:
    """Return the log of the mean of the runs' `masses`, and its standard error."""
    if not (mean := masses.mean()) > 0:
        return -math.inf, 1.0
    return math.log(mean), float(masses.std(ddof=1) / math.sqrt(len(masses)) / mean)


def _select_draws(weights: list[np.ndarray], count: int, rng: np.random.Generator) -> np.ndarray:
    """Return `count` flat indices into the paths' `(runs, size)` `weights`, once they are joined side by side.

    Runs stay in order, and so does each path within a run, so that shared ancestry appears as autocorrelation. The
    paths are interleaved at random, so that any slice of the draws holds all the modes.
    """
    keys = np.hstack([np.sort(rng.random(weight.shape), axis=1) for weight in weights]) + np.arange(RUN_COUNT)[:, None]
    # Systematic resampling, one path after another, adds no noise to the modes' weights.
    paths = np.hstack([np.full(weight.shape, index) for index, weight in enumerate(weights)])
    order = paths.argsort(axis=None, kind="stable")
    cumulative = np.hstack(weights).ravel()[order].cumsum()
    selected = order[cumulative.searchsorted((np.arange(count) + 1 - rng.random()) / count * cumulative[-1])]
    return selected[keys.ravel()[selected].argsort()]
