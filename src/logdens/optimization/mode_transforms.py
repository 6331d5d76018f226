"""A standardizing transform for every mode that matters to the last digits of an integral."""

import numpy as np

from logdens.core.errors import ImproperError, LogdensError, NormalizationError
from logdens.model.density import Density
from logdens.model.target import Target
from logdens.optimization.concavity import is_log_concave
from logdens.optimization.improper import find_divergence, format_improper_message, is_generative
from logdens.optimization.local_approximation import LOCAL_FIRST_STEP, Mode
from logdens.optimization.mode_finder import MaximizationResults
from logdens.optimization.mode_probes import probe_for_modes
from logdens.optimization.mode_search import MAX_SIGNIFICANT_MODES, ModeClusters, search_modes
from logdens.optimization.standardizing_transforms import (
    StandardizingTransform,
    estimate_covariance_root,
    fit_profile_transform,
)
from logdens.optimization.starting_points import draw_prior_starts, get_batch_size
from logdens.tracing.batch_evaluation import evaluate_at_points

# A mode whose log mass is this far below the largest changes no digit of log Z.
_NEGLIGIBLE_LOG_MASS = 45.0
# Each new mode is probed for others, in at most this many rounds. Each kind of probe gives this many initial points.
_MAX_ROUNDS, _PROBE_START_COUNT = 6, 32
# Above this dimension rays are sparse, so the prior gives one more draw for every so many evaluations of the budget.
_MAX_DIM_OF_FEW_DRAWS, _BUDGET_PER_DRAW = 6, 500


def find_mode_transforms(density: Density, budget: float) -> list[StandardizingTransform]:
    """A transform for each mode, by descending mass. About `budget` evaluations probe for modes with small basins.

    Raises `ImproperError` if Z is zero or infinite, and `NormalizationError` if there are too many modes.
    """
    target, rng, maxima = density.target, np.random.default_rng(0), _find_maxima(density)
    clusters, best = ModeClusters(target, maxima, _NEGLIGIBLE_LOG_MASS), int(maxima.log_density.argmax())
    if clusters.modes and target.dim > _MAX_DIM_OF_FEW_DRAWS and not is_log_concave(density.model):
        clusters.add_starts(draw_prior_starts(density.model, max(1, int(budget / _BUDGET_PER_DRAW)), rng))
    transforms = new_transforms = [_fit_transform(target, mode) for mode in clusters.modes]
    # Without a mode, or with a higher point that is none, the density may still be integrable.
    if maxima.log_density[best] > max((mode.log_density + 1 for mode in clusters.modes), default=-np.inf):
        highest = _fit_transform(
            target, Mode(maxima.position[best], float(maxima.log_density[best]), maxima.get_sds(best))
        )
        _require_proper(density, highest, maxima)
        if not transforms:
            return [highest]
    else:
        _require_proper(density, transforms[0], maxima)
    for _ in range(_MAX_ROUNDS):
        min_log_mass = max(transform.log_mass for transform in transforms) - _NEGLIGIBLE_LOG_MASS
        kept = sorted((each for each in transforms if each.log_mass >= min_log_mass), key=lambda each: -each.log_mass)
        if clusters.is_full or len(kept) > MAX_SIGNIFICANT_MODES:
            break
        probed = [transform for transform in new_transforms if transform.log_mass >= min_log_mass]
        if not probed or is_log_concave(density.model):
            return kept
        count = max(4, _PROBE_START_COUNT // len(probed))
        centre = np.median(draw_prior_starts(density.model, get_batch_size(target.dim), rng), axis=0)
        starts = [probe_for_modes(target, transform, centre, count, budget / len(kept), rng) for transform in probed]
        clusters.add_starts(np.concatenate(starts), LOCAL_FIRST_STEP / np.hypot.reduce(kept[0].inverse_root, axis=0))
        new_transforms = [_fit_transform(target, mode) for mode in clusters.modes[len(transforms) :]]
        transforms = transforms + new_transforms
    raise NormalizationError(
        "The search keeps finding new modes, or the points of a curved ridge, which may be improper. Remove the "
        "symmetry that causes them, for example with ld.ordered, or use tighter priors on the parameters in which "
        "they differ."
    )


def _find_maxima(density: Density) -> MaximizationResults:
    try:
        return search_modes(density).maxima
    except LogdensError as error:
        points = np.geomspace(1e-3, 30, 256)[:, None] * np.random.default_rng(0).normal(size=(256, density.dim))
        if (evaluate_at_points(density.target.log_density, points) == -np.inf).all():
            raise ImproperError(f"The kernel is zero at every point tried, so there is no posterior. {error}") from None
        raise


def _fit_transform(target: Target, mode: Mode) -> StandardizingTransform:
    root = estimate_covariance_root(target, mode.position, mode.conditional_sds)
    log_volume = float(np.log(np.abs(root.diagonal())).sum())
    return fit_profile_transform(target, mode.position, float(mode.log_density), root, log_volume)


def _require_proper(density: Density, transform: StandardizingTransform, maxima: MaximizationResults) -> None:
    best = maxima.log_density.argmax()
    if maxima.converged[best] and is_generative(density.model):
        return
    start = maxima.start[np.isfinite(maxima.log_density).argmax()]
    oblique = np.vstack([transform.root.T, maxima.position[best] - maxima.start[best], maxima.position[best]])
    # A maximization that diverged ends where the density can hardly be computed.
    for origin in [transform.mode, start][: 1 + (np.abs(transform.mode).max() > 10 or not maxima.converged[best])]:
        if reason := find_divergence(density, origin, maxima.scale[best], oblique):
            raise ImproperError(format_improper_message(reason))
