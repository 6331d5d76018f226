"""The chains' initial points, and the initial whitening."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import ArrayLike

from logdens.core.errors import DataError, suggest_name
from logdens.model.density import Density
from logdens.model.target import Target
from logdens.optimization.curvature import estimate_curvature_by_differences
from logdens.optimization.local_approximation import MAX_DENSE_DIM, Mode
from logdens.optimization.mode_finder import StartMap, compute_values_and_gradients, find_initial_points
from logdens.optimization.mode_search import ModeSearch, search_modes
from logdens.reparameterization.composition import standardize_points
from logdens.reparameterization.transport import Transport
from logdens.sampling.adaptation.metric import MetricEstimator
from logdens.sampling.adaptation.whitening import Whitening, get_max_rank
from logdens.sampling.options import OptionError

type InitialValues = Mapping[str, ArrayLike] | Sequence[Mapping[str, ArrayLike]]

# The Laplace approximation is tested at this many draws, and the chains start at them. They are overdispersed so that
# R-hat can detect a failure to mix.
_PROBE_COUNT, _OVERDISPERSION = 16, 1.5
# The approximation is accepted if the log-density falls at the probes by the predicted amount to within this factor,
# and if the residuals, trimmed at each end, span less than this multiple of 1 + sqrt(dim).
_LAPLACE_TOLERANCE, _TRIMMED_COUNT = 3.0, 2
# Maximizations that take fewer gradients than this imply mild correlations. A large Hessian would then cost more
# time than it saves.
_SLOW_CONVERGENCE = 100
# The entropy, for each dimension, of the uniform distribution on (-2, 2).
_BOX_ENTROPY = np.log(4)
# A draw that is still outside the support after this many halvings is replaced by the mode.
_MAX_HALVINGS = 8


@dataclass(frozen=True, eq=False)
class InitialPoints:
    """Points in unconstrained coordinates at which chains start.

    Attributes:
        position: Shape `(points, dim)`.
        log_density: Shape `(points,)`.
        gradient: The gradient of the log-density, shape `(points, dim)`.
        whitening: The initial whitening.
        is_gaussian: Whether all points are draws from an accepted Laplace approximation with a full Hessian.
        gradient_calls: The number of gradient evaluations spent on finding them.
    """

    position: np.ndarray
    log_density: np.ndarray
    gradient: np.ndarray
    whitening: Whitening
    is_gaussian: bool
    gradient_calls: int


def initialize_at_random(density: Density, target: Target, count: int, rng: np.random.Generator) -> InitialPoints:
    """Return `count` random points with a finite log-density, without a mode search."""
    return _evaluate_points(target, find_initial_points(density, count, rng, target))


def search_sampled_modes(density: Density, target: Target, transport: Transport | None) -> ModeSearch:
    """Return the mode search on `target`, whose coordinates are standardized by `transport`. It runs only once."""
    return search_modes(density, target, _get_start_map(density, transport))


@np.errstate(all="ignore")
def initialize_near_modes(
    density: Density,
    target: Target,
    count: int,
    estimator: MetricEstimator,
    rng: np.random.Generator,
    transport: Transport | None = None,
) -> InitialPoints:
    """Return `count` points near the modes that have mass, or random points where those serve as well."""
    search = search_sampled_modes(density, target, transport)
    points, gradient_calls = _draw_from_laplace(target, search, count, estimator, rng)
    if search.is_multimodal:
        # The chains start in different modes, so that R-hat can reveal them.
        modes = search.significant_modes
        positions = [_draw_near_mode(target, modes[chain % len(modes)], 1, rng)[0] for chain in range(count)]
        dispersed = _evaluate_points(target, np.array(positions))
        points = replace(dispersed, whitening=(points or dispersed).whitening)
    elif points is None:
        origins = find_initial_points(density, count, rng, target, _get_start_map(density, transport))
        points = _evaluate_points(target, origins)
        # The mode of a hierarchical model can lie in a funnel's neck, so it is used only where random points may lead
        # elsewhere, and if it gives the larger evidence lower bound.
        if search.modes and not search.is_central:
            mode = search.modes[0]
            near = _evaluate_points(target, _draw_near_mode(target, mode, count, rng))
            entropy_gain = mode.log_volume + target.dim * (0.5 - _BOX_ENTROPY)
            if np.median(near.log_density) + entropy_gain > np.median(points.log_density) or np.abs(origins).max() > 2:
                sds = mode.root if mode.root.ndim == 1 else np.linalg.norm(mode.root, axis=1)
                points = replace(near, whitening=Whitening.from_diagonal(mode.position, sds))
    return replace(points, gradient_calls=points.gradient_calls + gradient_calls + search.gradient_calls)


def _get_start_map(density: Density, transport: Transport | None) -> StartMap:
    return np.asarray if transport is None else functools.partial(standardize_points, density.model, transport)


def _draw_near_mode(target: Target, mode: Mode, count: int, rng: np.random.Generator) -> np.ndarray:
    """Return draws from the Gaussian of `mode`, each shrunk until its log-density is plausible for that Gaussian."""
    noise = rng.standard_normal((count, target.dim))
    for _ in range(_MAX_HALVINGS):
        drops = mode.log_density - compute_values_and_gradients(target, mode.unwhiten_points(noise))[0]
        if not (is_far := drops > _LAPLACE_TOLERANCE * (1 + target.dim / 2)).any():
            return mode.unwhiten_points(noise)
        noise[is_far] /= 2
    return mode.unwhiten_points(noise * ~is_far[:, None])


def initialize_from_values(
    density: Density,
    target: Target,
    transport: Transport | None,
    init: InitialValues,
    chain_count: int,
    rng: np.random.Generator,
) -> InitialPoints:
    """Return the points of `init`: one mapping of constrained values, or one per chain. Omitted values are random.

    Raises `OptionError` for a wrong type, name or shape, and `DataError` where the log-density is not finite.
    """
    values = [init] if isinstance(init, Mapping) else init
    if not isinstance(values, Sequence) or not all(isinstance(value, Mapping) for value in values):
        raise OptionError(f"init must be a dict of parameter values, or a list of one dict per chain; got {init!r}.")
    if values is init and len(values) != chain_count:
        raise OptionError(f"init has {len(values)} dicts for {chain_count} chains. Pass one dict, or one per chain.")
    # The chains have no coordinates for integrated effects, so values for those are ignored.
    shapes, values = target.layout.shapes, [density.model.structure.flatten_values(value) for value in values]
    reported = {*density.target.constrain.shapes, *density.model.structure.marginalized_names}
    if unknown := [name for value in values for name in value if name not in reported]:
        raise OptionError(f"init has the unknown parameter {unknown[0]!r}. {suggest_name(str(unknown[0]), shapes)}")
    if not all(name in value for value in values for name in shapes):
        defaults = density.constrain(find_initial_points(density, len(values), rng))
        values = [
            {name: defaults[name][chain] for name in defaults} | dict(value) for chain, value in enumerate(values)
        ]
    positions = density.unconstrain(
        {name: np.stack([_broadcast_value(name, value[name], shapes[name]) for value in values]) for name in shapes}
    )
    for chain, position in enumerate(positions):
        if outside := [block.name for block in target.layout if not np.isfinite(position[block.span]).all()]:
            raise DataError(f"init for chain {chain} puts {outside[0]!r} outside its domain, or on its boundary.")
    points = _evaluate_points(
        target, standardize_points(density.model, transport, positions) if transport else positions
    )
    if (is_invalid := ~np.isfinite(points.log_density)).any():
        raise DataError(
            f"Chain {is_invalid.argmax()} cannot start at its init. {density.explain_nonfinite(positions[is_invalid])}"
        )
    return points


def _broadcast_value(name: str, value: ArrayLike, shape: tuple[int, ...]) -> np.ndarray:
    if np.shape(value) not in ((), shape):
        raise OptionError(f"init[{name!r}] must be a scalar or have shape {shape}; got shape {np.shape(value)}.")
    return np.broadcast_to(value, shape)


def _evaluate_points(target: Target, positions: np.ndarray) -> InitialPoints:
    values, gradients = compute_values_and_gradients(target, positions)
    # One unit from a normal's mean, the gradient equals the precision. The scale is at most 1, because too large a
    # scale costs more warm-up than too small a one.
    scale = np.maximum(np.abs(gradients).mean(axis=0), 1.0) ** -0.5
    whitening = Whitening.from_diagonal(positions.mean(axis=0), scale)
    return InitialPoints(positions, values, gradients, whitening, False, len(positions))


def _draw_from_laplace(
    target: Target, search: ModeSearch, count: int, estimator: MetricEstimator, rng: np.random.Generator
) -> tuple[InitialPoints | None, int]:
    """Return draws from the Laplace approximation, or None if it does not fit, and the gradient evaluations used."""
    maxima, gradient_calls = search.maxima, 0
    if search.modes:
        mode = search.modes[0]
    elif target.dim > MAX_DENSE_DIM:
        # The search has computed no Hessian, without which it cannot complete an ill-conditioned maximization.
        best = maxima.log_density.argmax()
        mode = Mode(maxima.position[best], maxima.log_density[best], maxima.scale[best])
    else:
        return None, 0
    curvature, is_slow = mode.curvature, maxima.gradient_calls >= _SLOW_CONVERGENCE * len(maxima.position)
    if is_slow and MAX_DENSE_DIM < target.dim <= get_max_rank(target.dim):
        curvature, gradient_calls = estimate_curvature_by_differences(target, mode.position, mode.root), 2 * target.dim
    whitenings: tuple[Whitening, Whitening] | None = None
    if curvature is not None:
        whitenings = estimator.estimate_from_hessian(mode.position, curvature)
    elif target.dim > MAX_DENSE_DIM:
        whitenings = (Whitening.from_diagonal(mode.position, mode.root),) * 2
    if whitenings is None:
        return None, gradient_calls
    exact, whitening = whitenings
    newton_step = exact.whiten_points(mode.position, compute_values_and_gradients(target, mode.position)[1][0])[1]
    noise = _OVERDISPERSION * rng.standard_normal((_PROBE_COUNT, target.dim))
    probes = exact.unwhiten_position(newton_step + noise)
    values, gradients = compute_values_and_gradients(target, probes)
    gradient_calls += _PROBE_COUNT + 1
    expected_drop = (noise**2).sum(axis=1) / 2
    residuals = mode.log_density + newton_step @ newton_step / 2 - values - expected_drop
    low, high = np.sort(residuals)[[_TRIMMED_COUNT, -1 - _TRIMMED_COUNT]]
    drop_ratio = 1 + (low + high) / 2 / expected_drop.mean()
    max_range = _LAPLACE_TOLERANCE * (1 + np.sqrt(target.dim))
    if not (1 / _LAPLACE_TOLERANCE < drop_ratio < _LAPLACE_TOLERANCE and high - low < max_range):
        return None, gradient_calls
    rows = np.flatnonzero(np.isfinite(values))[:count]
    return InitialPoints(
        probes[rows], values[rows], gradients[rows], whitening, curvature is not None, 0
    ), gradient_calls
