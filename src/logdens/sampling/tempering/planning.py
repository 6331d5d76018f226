"""The pilot runs of a posterior, which divide it among the paths.

The path from a known mode is short, and gives that mode its true weight however narrow it is. It cannot reach an
unknown mode, where the ratio of the posterior to the modes' mixture is far above its usual values. So a mode's path
answers for the points where that ratio is below a limit, and the global path for all other points.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from logdens.model.target import Target
from logdens.optimization.local_approximation import Mode
from logdens.optimization.mode_search import ModeSearch, extend_search
from logdens.sampling.tempering.errors import TemperingError
from logdens.sampling.tempering.mixture import ReferenceMixture
from logdens.sampling.tempering.mover import ParticleMover, get_component_capacity
from logdens.sampling.tempering.moves import Particles
from logdens.sampling.tempering.paths import GlobalStart, build_component_paths, build_global_path, build_mode_mixture
from logdens.sampling.tempering.runs import ParticlePopulation, Pilot, run_pilot

# A path gets at most this many stages, and fewer if it only verifies a complete search.
_MAX_STAGES, _MAX_VERIFYING_STAGES = 1000, 100
# A mode gets a path if its approximate log mass is within this many nats of the largest, plus this many per dimension:
# a Gaussian approximation understates the mass of a Student-t mode in 50 dimensions by 20 nats.
_LOG_MASS_MARGIN, _LOG_MASS_MARGIN_PER_DIM = 15.0, 0.5
# A component whose path takes more stages than this is refitted to its particles, at most this often.
_MAX_FITTED_STAGES, _MAX_REFITS = 3, 2
# A mode with a smaller fraction of the mass, as its pilot measures it, gets no further runs.
_MIN_MODE_FRACTION = 1e-5
# The known modes of an incomplete search get no paths if they hold less than this fraction of the mass.
_MIN_KNOWN_FRACTION = 0.05
# A mode's limit is above the median log-ratio of its particles by this many nats, plus this many interquartile ranges.
_LIMIT_NATS, _LIMIT_RANGES = 3.0, 4.0
# Beyond this fraction of the mass outside the limits, the global path gets runs. Less is added to the error of log Z.
MAX_UNEXPLAINED_FRACTION = 0.01
# The search is extended, at most this often, from this many of the global pilot's particles outside the limits.
_MAX_EXTENSIONS, _EXTENSION_START_COUNT = 2, 16


@dataclass(frozen=True, eq=False)
class ModePaths:
    """The paths from known modes.

    Attributes:
        mixture: The mixture of their approximations.
        pilots: The pilots that reached the end with some mass.
        limits: For each component, the largest log-ratio that its path answers for; `-inf` if it is not in `pilots`.
    """

    mixture: ReferenceMixture
    pilots: Sequence[Pilot]
    limits: np.ndarray

    @property
    def log_masses(self) -> np.ndarray:
        """The estimate of each of `pilots`."""
        return np.array([pilot.log_z for pilot in self.pilots])

    def compute_unexplained_fractions(self, particles: Particles | ParticlePopulation) -> np.ndarray:
        """Return the fraction of the posterior density at each particle that no mode's path answers for."""
        log_components = self.mixture.compute_log_components(
            particles.position.reshape(-1, particles.position.shape[-1])
        )
        log_mixture = np.logaddexp.reduce(log_components, axis=0)
        is_outside = particles.log_density.ravel() - log_mixture > self.limits[:, None]
        fractions = (np.exp(log_components - log_mixture) * is_outside).sum(axis=0)
        return np.nan_to_num(fractions).reshape(particles.log_density.shape)


@dataclass(frozen=True, eq=False)
class TemperingPlan:
    """The paths that get runs.

    Attributes:
        search: The mode search, extended from the global pilot's particles.
        modes: The paths from known modes, if any.
        global_pilot: The global path, unless the modes explain the posterior or it did not reach the end.
        is_complete: Whether every mode that is thought to have mass has a path.
        omitted_fraction: The estimated fraction of the mass that no path answers for.
    """

    search: ModeSearch
    modes: ModePaths | None
    global_pilot: Pilot | None
    is_complete: bool
    omitted_fraction: float = 0.0


def plan_paths(
    mover: ParticleMover,
    target: Target,
    start: GlobalStart,
    search: ModeSearch,
    rng: np.random.Generator,
    report: Callable[[], None],
) -> TemperingPlan:
    """Run the pilots of `target`, calling `report` after each stage. Raises `TemperingError` if none ends."""
    max_stages = _MAX_VERIFYING_STAGES if search.is_complete and search.modes else _MAX_STAGES
    pilot = run_pilot(mover, build_global_path(mover, start, search.significant_modes), max_stages, rng, report)
    for extension in range(_MAX_EXTENSIONS + 1):
        modes, is_complete = _run_mode_pilots(mover, search, pilot.log_z, rng, report)
        if pilot.particles is None:
            if modes is None:
                raise TemperingError(
                    f"Tempering stopped after {len(pilot.schedule):,} stages without reaching the posterior, which may "
                    "be improper, or zero at almost all draws of the prior."
                )
            return TemperingPlan(search, modes, None, is_complete)
        if modes is None:
            break
        fractions = modes.compute_unexplained_fractions(pilot.particles)
        if extension == _MAX_EXTENSIONS or fractions.mean() <= MAX_UNEXPLAINED_FRACTION:
            break
        rows = np.unique(rng.choice(len(fractions), _EXTENSION_START_COUNT, p=fractions / fractions.sum()))
        extended = extend_search(search, target, pilot.particles.position[rows])
        if len(extended.modes) == len(search.modes):
            break
        search = extended
    if modes is None or not is_complete:
        return TemperingPlan(search, modes, pilot, False)
    log_unexplained = pilot.log_z + math.log(fractions.mean()) if fractions.any() else -math.inf
    fraction = math.exp(log_unexplained - np.logaddexp.reduce([log_unexplained, *modes.log_masses]))
    if fraction > MAX_UNEXPLAINED_FRACTION:
        return TemperingPlan(search, modes, pilot, True)
    return TemperingPlan(search, modes, None, True, fraction)


def select_candidate_modes(modes: Sequence[Mode]) -> list[Mode]:
    """Return those of `modes`, which are in descending order of approximate mass, that could have real mass."""
    margin = _LOG_MASS_MARGIN + _LOG_MASS_MARGIN_PER_DIM * len(modes[0].position) if modes else 0.0
    return [mode for mode in modes if mode.log_mass > modes[0].log_mass - margin]


def _run_mode_pilots(
    mover: ParticleMover, search: ModeSearch, global_log_z: float, rng: np.random.Generator, report: Callable[[], None]
) -> tuple[ModePaths | None, bool]:
    """Return the paths from the modes of `search`, if any are useful, and whether they are all that have mass."""
    if not search.modes:
        return None, False
    modes = select_candidate_modes(search.modes)[: get_component_capacity(len(search.modes[0].position))]
    is_complete = search.is_complete and len(modes) >= len(search.significant_modes)
    known_log_z = np.logaddexp.reduce([mode.log_mass for mode in modes])
    if not is_complete and known_log_z < global_log_z + math.log(_MIN_KNOWN_FRACTION):
        return None, False
    mixture = build_mode_mixture(modes)
    pilots = [run_pilot(mover, path, _MAX_STAGES, rng, report) for path in build_component_paths(mover, mixture)]
    for refit in range(_MAX_REFITS + 1):
        min_log_z = max(pilot.log_z for pilot in pilots) + math.log(_MIN_MODE_FRACTION)
        slow = [pilot for pilot in pilots if len(pilot.schedule) > _MAX_FITTED_STAGES and pilot.log_z > min_log_z]
        if not slow or refit == _MAX_REFITS:
            break
        for pilot in slow:
            assert pilot.particles is not None
            mixture = mixture.refit_component(pilot.path.component, pilot.particles.position)
        paths = build_component_paths(mover, mixture)
        pilots = [pilot._replace(path=path) for pilot, path in zip(pilots, paths, strict=True)]
        for index in (pilot.path.component for pilot in slow):
            pilots[index] = run_pilot(mover, paths[index], _MAX_STAGES, rng, report)
    limits = np.full(len(pilots), -np.inf)
    for index, pilot in enumerate(pilots):
        if pilot.particles is None:
            is_complete = False
        elif pilot.log_z > min_log_z:
            low, median, high = np.quantile(pilot.particles.log_ratio, [0.25, 0.5, 0.75])
            limits[index] = median + _LIMIT_NATS + _LIMIT_RANGES * (high - low)
    kept = [pilot for pilot, limit in zip(pilots, limits, strict=True) if limit > -np.inf]
    return ModePaths(mixture, kept, limits) if kept else None, is_complete
