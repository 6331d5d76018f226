"""SMC along one path: a pilot run that chooses the temperatures and tunes the moves, and runs that follow them.

Only the pilot adapts. Given its schedule the other runs are independent, and their estimates of Z are unbiased.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from logdens.sampling.tempering.mover import ParticleMover, TemperingPath, TemperingStage
from logdens.sampling.tempering.moves import Particles
from logdens.sampling.tempering.weights import find_next_temperature, resample_runs

PILOT_SIZE = 512
# Each increase of the temperature keeps this fraction of the effective sample size.
_ESS_FRACTION = 0.7
# Rejections fall on the moves that change the log-likelihood most, so this is higher than suits a Markov chain.
_TARGET_ACCEPT = 0.88
# A trajectory of this length, a quarter of a period, makes an independent draw of a standard normal.
_MIN_TRAJECTORY_LENGTH, _MAX_STEP_COUNT = math.pi / 2, 24
# The particles have mixed once another move increases their squared displacement by less than this factor.
_MIXED_RATIO, _MAX_MOVE_COUNT = 1.35, 8
# The step size is retuned before it counts as a move if the acceptance rate is below this, at most this often.
_MIN_ACCEPT, _MAX_RETUNINGS = 0.6, 12
# One stage widens the metric by at most this factor, since a flat region has no gradient to bound it.
_MAX_WIDENING = 2.0


class ParticlePopulation(NamedTuple):
    """Particles at the end of a path. Each field leads with `(runs, size)`, and relatives are adjacent.

    The first three fields are as in `Particles`. The mean of `exp(log_weight)` over a run is its estimate of the
    path's normalizing constant.
    """

    position: np.ndarray
    log_ratio: np.ndarray
    log_density: np.ndarray
    log_weight: np.ndarray


def join_populations(populations: Sequence[ParticlePopulation]) -> ParticlePopulation:
    """Return the population in which each run holds the particles of that run in all `populations`."""
    return ParticlePopulation(*(np.concatenate(arrays, axis=1) for arrays in zip(*populations, strict=True)))


class Pilot(NamedTuple):
    """A `path`, its `schedule`, and the result of the run that chose it: None and `-inf` if that did not end."""

    path: TemperingPath
    schedule: Sequence[TemperingStage]
    particles: Particles | None = None
    log_z: float = -math.inf


def run_pilot(
    mover: ParticleMover, path: TemperingPath, max_stages: int, rng: np.random.Generator, report: Callable[[], None]
) -> Pilot:
    """Run adaptive SMC along `path` for at most `max_stages`, calling `report` after each."""
    particles, log_z = _start_particles(mover, path, PILOT_SIZE, rng), np.array([path.log_weight])
    stage = TemperingStage(0.0, path.whitener, min(0.9, len(path.whitener) ** -0.25), 0, 0)
    schedule: list[TemperingStage] = []
    length = _MIN_TRAJECTORY_LENGTH
    while (previous := stage.inverse_temperature) < 1:
        if len(schedule) == max_stages or not np.isfinite(particles.log_ratio).any():
            return Pilot(path, schedule)
        beta = find_next_temperature(particles.log_ratio, previous, _ESS_FRACTION)
        # The solver resolves 2**-100, which the likelihoods under a diffuse prior can exceed.
        beta = beta if beta > previous else previous + 2.0**-100 + 1e-12 * previous
        ancestors, increments = resample_runs((beta - previous) * particles.log_ratio[None], rng)
        stage = stage._replace(inverse_temperature=beta, move_count=0)
        particles = mover.move_particles(path, stage, particles.position[ancestors], rng)
        stage = stage._replace(whitener=_estimate_whitener(stage.whitener, particles.gradient))
        stage, particles = _tune_moves(mover, path, stage, length, particles, rng)
        # Slow mixing means that the curvature understates the extent, as in a curved ridge.
        length = min(1.5 * length, _MAX_STEP_COUNT * stage.step_size) if stage.move_count > 3 else length / 1.2
        length = max(length, _MIN_TRAJECTORY_LENGTH)
        log_z += increments
        schedule.append(stage)
        report()
    # The last moves separate the copies that resampling made, and the estimate of Z does not depend on them.
    schedule[-1] = stage._replace(move_count=stage.move_count + 1)
    return Pilot(path, schedule, particles, float(log_z[0]))


def run_schedule(
    mover: ParticleMover, pilot: Pilot, run_count: int, size: int, rng: np.random.Generator, report: Callable[[], None]
) -> ParticlePopulation:
    """Follow the schedule of `pilot` with `run_count` runs of `size` particles, calling `report` after each stage."""
    path, previous = pilot.path, 0.0
    particles, log_z = _start_particles(mover, path, run_count * size, rng), np.full(run_count, path.log_weight)
    for stage in pilot.schedule:
        log_weights = (stage.inverse_temperature - previous) * particles.log_ratio
        ancestors, increments = resample_runs(log_weights.reshape(run_count, size), rng)
        particles = mover.move_particles(path, stage, particles.position[ancestors], rng)
        log_z, previous = log_z + increments, stage.inverse_temperature
        report()
    arrays = particles.position, particles.log_ratio, particles.log_density, log_z.repeat(size)
    return ParticlePopulation(*(array.reshape(run_count, size, *array.shape[1:]) for array in arrays))


def _start_particles(mover: ParticleMover, path: TemperingPath, count: int, rng: np.random.Generator) -> Particles:
    # At inverse temperature 0 the likelihood would not be evaluated.
    return mover.move_particles(path, TemperingStage(1.0, path.whitener, 0.0, 0, 0), path.draw_start(count, rng), rng)


def _tune_moves(
    mover: ParticleMover,
    path: TemperingPath,
    stage: TemperingStage,
    length: float,
    particles: Particles,
    rng: np.random.Generator,
) -> tuple[TemperingStage, Particles]:
    """Move `particles` along trajectories of `length` until they have mixed. Returns the stage that does so."""
    origins, step_size = particles.position, stage.step_size
    displacement, move_count, retuning_count = 0.0, 0, 0
    while move_count < _MAX_MOVE_COUNT:
        step_count = min(_MAX_STEP_COUNT, max(1, round(length / step_size)))
        particles = mover.move_particles(
            path, stage._replace(step_size=step_size, step_count=step_count, move_count=1), particles.position, rng
        )
        accept_rate = particles.accept_prob.mean()
        step_size *= math.exp(2 * (accept_rate - _TARGET_ACCEPT))
        if accept_rate < _MIN_ACCEPT and retuning_count < _MAX_RETUNINGS:
            retuning_count += 1
            continue
        # The median ignores the few particles that change modes.
        previous, displacement = (
            displacement,
            np.median(np.square((particles.position - origins) @ stage.whitener).sum(1)),
        )
        move_count += 1
        if displacement < _MIXED_RATIO * previous:
            break
    step_count = min(_MAX_STEP_COUNT, max(1, round(length / step_size)))
    return stage._replace(step_size=step_size, step_count=step_count, move_count=move_count), particles


def _estimate_whitener(whitener: np.ndarray, gradients: np.ndarray) -> np.ndarray:
    """Update `whitener` so that the mass matrix is the covariance of the `(n, dim)` `gradients`.

    That is the mean curvature within the modes. The positions' covariance would measure the distance between them.
    """
    whitened = np.linalg.solve(whitener, gradients.T).T
    (count, dim), norms = whitened.shape, np.hypot.reduce(whitened, axis=1, initial=0)
    # A few particles in a funnel's neck would otherwise set the scale.
    whitened *= np.minimum(1, 2 * np.quantile(norms, 0.9) / np.maximum(norms, 1e-300))[:, None]
    scales = np.maximum(np.sqrt(np.square(whitened).mean(axis=0)), 1 / _MAX_WIDENING)
    standard = whitened / scales
    correlations = standard.T @ standard / count * (1 - np.eye(dim))
    # Ledoit-Wolf shrinkage, counting each particle as half an independent one.
    noise = 2 * (np.square(standard).sum(axis=1) ** 2 - (standard**4).sum(axis=1)).mean() / count
    correlations *= max(0.0, 1 - noise / max(np.square(correlations).sum(), 1e-300))
    eigenvalues, eigenvectors = np.linalg.eigh(correlations + np.eye(dim))
    return whitener * scales @ (eigenvectors * np.sqrt(np.maximum(eigenvalues, _MAX_WIDENING**-2)) @ eigenvectors.T)
