"""The mode search that every algorithm shares: maximize from the prior's draws, cluster the results, weigh by mass."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy import special

from logdens.core.errors import LogdensError
from logdens.core.precision import in_float64
from logdens.model.density import Density
from logdens.model.target import Target
from logdens.optimization.concavity import find_nonconcave_parameters
from logdens.optimization.lbfgs import TerminationStatus
from logdens.optimization.local_approximation import (
    GAIN_TOLERANCE,
    LEVEL_TOLERANCE,
    LOCAL_FIRST_STEP,
    Mode,
    approximate_mode,
    estimate_log_correction,
)
from logdens.optimization.mode_finder import (
    MaximizationResults,
    StartMap,
    compute_values_and_gradients,
    find_initial_points,
    find_modes,
    get_centre,
)
from logdens.optimization.starting_points import draw_prior_starts, get_batch_size

# A mode with a smaller fraction of the largest mode's approximate mass changes no result.
MIN_RELATIVE_MASS = 1e-4
# The search ends at this many such modes, or at this many modes of any mass.
MAX_SIGNIFICANT_MODES, _MAX_MODES = 48, 256
# The centre and random points around it serve where the prior is diffuse.
_CENTRAL_START_COUNT, _CENTRAL_RADIUS = 4, 2.0
# A hierarchical model often has no mode, so only the best few unfinished maximizations are continued, a few times.
_MAX_STEPS, _TOLERANCE, _CONTINUED_COUNT, _MAX_CONTINUATIONS = 200, 1e-4, 4, 2
# More prior draws are used, up to this many batches, while a larger fraction of them found a maximum that no other
# did. That fraction estimates the prior mass of the basins that are still unseen (Good 1953).
_MAX_BATCH_COUNT, _MAX_UNSEEN_MASS = 8, 0.015
# A maximum gets no approximation if its log-density and its rough log mass are both below the best mode's by this
# many nats plus one for each dimension.
_NEGLIGIBLE_LOG_RATIO = 15.0
# After this many points have given no new mode, as in a funnel, only converged maximizations are examined.
_MAX_REJECTIONS = 3
# A point belongs to a mode if the density has no barrier at these fractions of the segment to it, tested in stages.
_SEGMENT_FRACTIONS = np.array([0.5]), np.array([0.003, 0.03, 0.2, 0.8, 0.97])
# A batch of maximizations is abandoned after this many have raised, since JAX logs each exception.
_MAX_FAILURES = 8
_UNASSIGNED, _DISCARDED = -1, -2


@dataclass(frozen=True, eq=False)
class ModeSearch:
    """The result of `search_modes`, in the target's coordinates.

    Attributes:
        modes: The distinct modes by descending mass. It is empty for a density without one, such as a funnel.
        maxima: The result of each maximization.
        is_complete: False if new modes with mass were still appearing when the search ended.
        is_central: Whether only one maximum was found, and all initial points near the origin converged to it.
        gradient_calls: The number of gradient evaluations.
    """

    modes: tuple[Mode, ...]
    maxima: MaximizationResults
    is_complete: bool
    is_central: bool
    gradient_calls: int

    @property
    def significant_modes(self) -> tuple[Mode, ...]:
        """The leading `modes`, whose approximate mass is at least `MIN_RELATIVE_MASS` times the largest."""
        return _select_significant(self.modes)

    @property
    def is_multimodal(self) -> bool:
        """Whether several modes have mass."""
        return len(self.significant_modes) > 1

    @property
    def weights(self) -> np.ndarray:
        """The approximate probability of each of `significant_modes`."""
        return special.softmax([mode.log_mass for mode in self.significant_modes]) if self.modes else np.zeros(0)


@in_float64
def search_modes(density: Density, target: Target | None = None, map_starts: StartMap = np.asarray) -> ModeSearch:
    """Find the modes of `target`, which is by default that of `density`.

    If `target` has other coordinates than `density`, `map_starts` maps initial points to them. The search has a fixed
    seed, and its result is kept with the model's data for each `target.log_density` object.

    Raises:
        LogdensError: No point with a finite log-density is found.
    """
    searched = density.target if target is None else target
    return density.model.cache_per_binding(
        ("modes", searched.log_density), lambda: _run_search(density, searched, map_starts)
    )


@np.errstate(all="ignore")
def _run_search(density: Density, target: Target, map_starts: StartMap) -> ModeSearch:
    rng, nonconcave_names = np.random.default_rng(0), find_nonconcave_parameters(density.model)

    def draw_batch() -> np.ndarray:
        return draw_prior_starts(density.model, get_batch_size(target.dim), rng)

    offsets = rng.uniform(-_CENTRAL_RADIUS, _CENTRAL_RADIUS, (_CENTRAL_START_COUNT, target.dim))
    offsets[0] = 0
    # This call compiles the maximizer, after which the prior's draws are shared among threads.
    maxima = _maximize_from(target, get_centre(density) + offsets[: 2 if nonconcave_names == () else None])
    if nonconcave_names is None:
        maxima += _maximize_where_defined(target, map_starts(draw_batch()))
    elif nonconcave_names:
        maxima += _maximize_from_extremes(target, draw_batch(), nonconcave_names, map_starts)
    if not np.isfinite(maxima.log_density).any():
        maxima += _maximize_from(target, find_initial_points(density, _CENTRAL_START_COUNT, rng, target, map_starts))
    clusters = ModeClusters(target, maxima)
    if nonconcave_names and clusters.modes and not clusters.has_one_maximum:
        clusters.add_starts(map_starts(draw_batch()))
    for _ in range(_MAX_BATCH_COUNT - 1):
        if len(clusters.modes) < 2 or clusters.is_full or clusters.estimate_unseen_mass() <= _MAX_UNSEEN_MASS:
            break
        clusters.add_starts(map_starts(draw_batch()))
    return clusters.summarize_search()


@in_float64
@np.errstate(all="ignore")
def extend_search(search: ModeSearch, target: Target, starts: np.ndarray) -> ModeSearch:
    """The result of `search` on `target`, with the modes that the `(n, dim)` `starts` lead to, whatever their mass."""
    first_step = LOCAL_FIRST_STEP * search.modes[0].conditional_sds if search.modes else 1.0
    maxima = search.maxima + _maximize_from(target, starts, first_step)
    return ModeClusters(target, maxima, screened_count=len(search.maxima.position)).summarize_search()


def _is_near(mode: Mode, points: np.ndarray) -> np.ndarray:
    """Whether each of the `(n, dim)` `points` is within a tenth of an sd of `mode`."""
    return np.square(mode.whiten_points(points)).sum(axis=1) < 0.01


def _select_significant(modes: Sequence[Mode]) -> tuple[Mode, ...]:
    threshold = max((mode.log_mass for mode in modes), default=0.0) + np.log(MIN_RELATIVE_MASS)
    return tuple(mode for mode in modes if mode.log_mass >= threshold)


def _maximize_from(target: Target, starts: np.ndarray, first_step: np.ndarray | float = 1.0) -> MaximizationResults:
    return find_modes(target, starts, max_steps=_MAX_STEPS, tolerance=_TOLERANCE, first_step=first_step)


def _maximize_from_extremes(
    target: Target, draws: np.ndarray, names: Sequence[str], map_starts: StartMap
) -> MaximizationResults:
    """Maximize from the lowest and the highest draw of each element of `names`, given which `target` is log-concave.

    The other parameters start at their one conditional mode, so these points lead to the outermost modes.
    """
    is_given = target.layout.build_mask(names)
    rows = np.union1d(draws.argmin(axis=0)[is_given], draws.argmax(axis=0)[is_given])
    conditional = _maximize_from(target, map_starts(draws[rows]), 1.0 * ~is_given)
    maxima = _maximize_from(target, conditional.position, LOCAL_FIRST_STEP)
    return replace(maxima, gradient_calls=maxima.gradient_calls + conditional.gradient_calls)


def _maximize_where_defined(
    target: Target, starts: np.ndarray, first_step: np.ndarray | float = 1.0
) -> MaximizationResults:
    """`_maximize_from`, without the starts where a callback raises, as an ODE solver may far from the posterior."""
    if not target.log_density.has_callbacks:
        return _maximize_from(target, starts, first_step)
    maxima, failure_count = _maximize_from(target, starts[:0]), 0
    for start in starts:
        try:
            maxima += _maximize_from(target, start, first_step)
        except (RuntimeError, ValueError, LogdensError):
            if (failure_count := failure_count + 1) == _MAX_FAILURES:
                break
    return maxima


class ModeClusters:
    """Maximizations of `target`, each labelled with the index of its mode.

    Among the first `screened_count` rows, a maximum that is `negligible_log_ratio` below the best mode is ignored.
    """

    def __init__(
        self,
        target: Target,
        maxima: MaximizationResults,
        negligible_log_ratio: float = _NEGLIGIBLE_LOG_RATIO,
        screened_count: float = math.inf,
    ) -> None:
        self.modes: list[Mode] = []
        self._margin, self._screened_count = negligible_log_ratio + target.dim, screened_count
        self._target, self.maxima, self._labels = target, maxima, np.zeros(0, int)
        self._gradient_calls = self._rejection_count = 0
        self._label_new_rows()

    @property
    def is_full(self) -> bool:
        """Whether no further mode is added."""
        return len(self.modes) >= _MAX_MODES or len(_select_significant(self.modes)) >= MAX_SIGNIFICANT_MODES

    @property
    def has_one_maximum(self) -> bool:
        """Whether every converged maximization ended at the only mode."""
        return len(self.modes) == 1 and not self._labels[self.maxima.converged].any()

    def add_starts(self, starts: np.ndarray, first_step: np.ndarray | float = 1.0) -> None:
        """Maximize from the `(n, dim)` `starts`, and cluster the results."""
        self.maxima += _maximize_where_defined(self._target, starts, first_step)
        self._label_new_rows()

    def estimate_unseen_mass(self) -> float:
        """The fraction of the maximizations that ended at a maximum which no other reached."""
        # Negligible maxima are not clustered, so their values distinguish them.
        values = np.sort(self.maxima.log_density[self.maxima.converged & (self._labels == _UNASSIGNED)])
        is_gap = np.diff(values, prepend=-np.inf, append=np.inf) > GAIN_TOLERANCE
        return ((self._count_hits() == 1).sum() + (is_gap[1:] & is_gap[:-1]).sum()) / len(self._labels)

    def summarize_search(self) -> ModeSearch:
        """The modes found so far."""
        maxima = self.maxima
        modes = [replace(mode, hit_count=int(hits)) for mode, hits in zip(self.modes, self._count_hits(), strict=True)]
        modes.sort(key=lambda mode: -mode.log_mass)
        if len(significant := _select_significant(modes)) > 1 and self._is_flat_ridge(significant):
            return ModeSearch(significant[:1], maxima, True, False, maxima.gradient_calls + self._gradient_calls)
        is_central = self.has_one_maximum and bool(maxima.converged[:_CENTRAL_START_COUNT].all())
        search = ModeSearch(tuple(modes), maxima, True, is_central, maxima.gradient_calls + self._gradient_calls)
        # The mass of the modes that were reached once estimates that of the modes that were not reached.
        is_single = np.array([mode.hit_count == 1 for mode in search.significant_modes], bool)
        is_saturated = is_single.sum() < 2 or search.weights[is_single].sum() < _MAX_UNSEEN_MASS
        is_truncated = self.is_full and len(self._select_candidates()) > 0
        return replace(search, is_complete=bool(is_saturated and not is_truncated))

    def _is_flat_ridge(self, modes: Sequence[Mode]) -> bool:
        """Whether `modes` are points of a continuum of maxima, along which a sampler moves freely."""
        if any(mode.is_isolated for mode in modes) or np.ptp([mode.log_density for mode in modes]) > LEVEL_TOLERANCE:
            return False
        midpoints = [(mode.position + modes[0].position) / 2 for mode in modes]
        return bool(np.isfinite(compute_values_and_gradients(self._target, midpoints)[0]).all())

    def _count_hits(self) -> np.ndarray:
        return np.bincount(self._labels[self._labels >= 0], minlength=len(self.modes))

    def _label_new_rows(self) -> None:
        for continuation in range(_MAX_CONTINUATIONS + 1):
            first_row = len(self._labels)
            is_valid = np.isfinite(self.maxima.log_density[first_row:])
            self._labels = np.append(self._labels, np.where(is_valid, _UNASSIGNED, _DISCARDED))
            for index in range(len(self.modes)):
                self._assign_rows(index, first_row)
            self._create_modes(require_convergence=True)
            maxima = self.maxima
            rows = np.flatnonzero((self._labels == _UNASSIGNED) & (maxima.outcome == TerminationStatus.OUT_OF_STEPS))
            rows = rows[np.argsort(-maxima.log_density[rows])[:_CONTINUED_COUNT]]
            if not len(rows) or continuation == _MAX_CONTINUATIONS:
                break
            self._labels[rows] = _DISCARDED
            self.maxima += _maximize_from(self._target, maxima.position[rows])
        self._create_modes(require_convergence=False)

    def _select_candidates(self) -> np.ndarray:
        """The unassigned rows that could have mass, by descending log-density."""
        values, rows = self.maxima.log_density, np.flatnonzero(self._labels == _UNASSIGNED)
        if self.modes:
            best = max(range(len(self.modes)), key=lambda index: self.modes[index].log_mass)
            rough_masses = values + np.log(self.maxima.scale).sum(axis=1)
            is_lighter = rough_masses[rows] < np.median(rough_masses[self._labels == best]) - self._margin
            is_lower = values[rows] < self.modes[best].log_density - self._margin
            rows = rows[~(is_lighter & is_lower & (rows < self._screened_count))]
        return rows[np.argsort(-values[rows])]

    def _create_modes(self, require_convergence: bool) -> None:
        while not self.is_full:
            rows = self._select_candidates()
            if require_convergence or self._rejection_count >= _MAX_REJECTIONS:
                rows = rows[self.maxima.converged[rows]]
            if not len(rows) or self._rejection_count >= MAX_SIGNIFICANT_MODES:
                return
            mode, gradient_calls = approximate_mode(self._target, self.maxima, rows[0])
            self._gradient_calls += gradient_calls
            if mode is None:
                self._labels[rows[0]] = _DISCARDED
                self._rejection_count += 1
            elif (index := self._find_duplicate(mode, rows[0])) is not None:
                self._labels[rows[0]] = index
                self._rejection_count += not self.maxima.converged[rows[0]]
            else:
                self._labels[rows[0]] = len(self.modes)
                self._append_mode(mode)
                self._assign_rows(len(self.modes) - 1, 0)

    def _append_mode(self, mode: Mode) -> None:
        self.modes.append(mode)
        # The mass of a single mode is compared with nothing.
        for index in {1: (), 2: (0, 1)}.get(len(self.modes), (-1,)):
            log_correction, gradient_calls = estimate_log_correction(self._target, self.modes[index])
            self.modes[index] = replace(self.modes[index], log_correction=log_correction)
            self._gradient_calls += gradient_calls

    def _find_duplicate(self, mode: Mode, row: int) -> int | None:
        """The index of the known mode that `mode`, the refinement of an unassigned `row`, equals."""
        if _is_near(mode, self.maxima.position[row, None])[0]:
            return None  # The row has been tested against every known mode.
        point, value = mode.position[None], np.array([mode.log_density])
        return next(
            (index for index, known in enumerate(self.modes) if self._is_in_basin(known, point, value)[0]), None
        )

    def _assign_rows(self, index: int, first_row: int) -> None:
        rows = first_row + np.flatnonzero(self._labels[first_row:] == _UNASSIGNED)
        is_member = self._is_in_basin(self.modes[index], self.maxima.position[rows], self.maxima.log_density[rows])
        self._labels[rows[is_member]] = index

    def _is_in_basin(self, mode: Mode, points: np.ndarray, values: np.ndarray) -> np.ndarray:
        """Whether each point is not above `mode`, and either next to it or joined to it without a barrier."""
        is_member = values < mode.log_density + 10 * GAIN_TOLERANCE
        is_near = _is_near(mode, points)
        for fractions in _SEGMENT_FRACTIONS:
            if not len(rows := np.flatnonzero(is_member & ~is_near)):
                break
            segments = points[rows, None] + fractions[:, None] * (mode.position - points[rows, None])
            heights = compute_values_and_gradients(self._target, segments.reshape(-1, self._target.dim))[0]
            self._gradient_calls += len(heights)
            limits = np.minimum(values[rows], mode.log_density) - GAIN_TOLERANCE
            is_member[rows] = heights.reshape(len(rows), -1).min(axis=1) >= limits
        return is_member
