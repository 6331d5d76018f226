"""The paths of a posterior: one from each known mode, and a global one from the prior or a wide reference."""

import functools
import itertools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np

from logdens.model.bound import Model
from logdens.model.lowering import FactoredDensity, lower_factored_density
from logdens.model.target import Target
from logdens.optimization.local_approximation import Mode
from logdens.optimization.starting_points import draw_exact_prior
from logdens.sampling.tempering.mixture import ReferenceMixture, build_mixture
from logdens.sampling.tempering.mover import ParticleMover, TemperingPath
from logdens.sampling.tempering.runs import PILOT_SIZE
from logdens.tracing.staging import Staged, stage_function

# A normal's interquartile range, in sds.
_NORMAL_IQR = 1.349
# A wide reference's scale reaches this many sds beyond every mode.
_MODE_MARGIN = 3.0


class GlobalStart(NamedTuple):
    """Where the global path starts.

    Attributes:
        density: The log-density to temper.
        points: `(n, dim)` finite points that show the prior's location and scale.
        prior_model: The model whose prior is the start, or None to start from a wide reference around `points`.
    """

    density: FactoredDensity
    points: np.ndarray
    prior_model: Model | None


def create_prior_start(model: Model, rng: np.random.Generator) -> GlobalStart | None:
    """Return the start at the prior of `model`, or None unless that is normalized and has exact draws."""
    summands, owners = model.structure.summands, {model.structure.owners[block.name] for block in model.layout}
    points = draw_exact_prior(model, PILOT_SIZE, rng) if owners.issubset(summands) else None
    if points is None:
        return None
    # The prior of a fixed parameter is tempered like a likelihood.
    is_tempered = np.array([term not in owners for term in summands])
    return GlobalStart(lower_factored_density(model)._replace(is_likelihood=is_tempered), points, model)


def create_reference_start(target: Target, points: np.ndarray) -> GlobalStart:
    """Return the start at a wide reference around the finite rows of `points`, for any `target`."""
    weighted = stage_function(_compute_tempered_log_density, target.log_density, points[0], np.ones(1)).bind(
        target.log_density
    )
    return GlobalStart(FactoredDensity(weighted, np.ones(1, bool)), points[np.isfinite(points).all(axis=1)], None)


def build_global_path(mover: ParticleMover, start: GlobalStart, modes: Sequence[Mode]) -> TemperingPath:
    """Return the path from `start`. A wide reference also covers `modes`."""
    low, center, high = np.quantile(start.points, [0.25, 0.5, 0.75], axis=0)
    scale = np.where(high > low, (high - low) / _NORMAL_IQR, 1.0)
    if start.prior_model is None:
        for mode in modes:
            sds = np.hypot.reduce(_get_root(mode), axis=1)
            scale = np.maximum(scale, np.abs(mode.position - center) + _MODE_MARGIN * np.abs(sds))
    (path,) = build_component_paths(mover, build_mixture(center[None], np.diag(scale)[None], np.zeros(1)))
    if start.prior_model is None:
        return path
    return path._replace(component_count=0, draw_start=functools.partial(_draw_prior, start.prior_model))


def build_mode_mixture(modes: Sequence[Mode]) -> ReferenceMixture:
    """Return the mixture with one component for the Gaussian approximation of each of `modes`."""
    columns = zip(*((mode.position, _get_root(mode), mode.log_mass) for mode in modes), strict=True)
    return build_mixture(*map(np.array, columns))


def build_component_paths(mover: ParticleMover, mixture: ReferenceMixture) -> list[TemperingPath]:
    """Return the path from each component of `mixture`."""
    on_device, count = mover.transfer_mixture(mixture), len(mixture.centers)
    return [
        TemperingPath(on_device, count, index, functools.partial(mixture.draw_component, index), log_weight, whitener)
        for index, (log_weight, whitener) in enumerate(zip(mixture.log_weights, mixture.whiteners, strict=True))
    ]


def _draw_prior(model: Model, count: int, rng: np.random.Generator) -> np.ndarray:
    # One batch has succeeded, so a draw that rounds onto a bound is rare, and its batch is replaced.
    batches = (draw_exact_prior(model, PILOT_SIZE, rng) for _ in itertools.count())
    exact = itertools.islice((batch for batch in batches if batch is not None), -(-count // PILOT_SIZE))
    return np.concatenate(list(exact))[:count]


def _get_root(mode: Mode) -> np.ndarray:
    return np.diag(mode.root) if mode.root.ndim == 1 else mode.root


def _compute_tempered_log_density(log_density: Staged, position: jax.Array, weights: jax.Array) -> jax.Array:
    return weights[0] * log_density(position)
