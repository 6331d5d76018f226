"""Detection of an infinite integral: a tube of fixed width along which the integral diverges.

One ray is not sufficient, since the density may increase without limit along the neck of a proper funnel. A divergent
tube is a proof, within the range of floating point. The absence of one proves nothing.
"""

import functools
from collections.abc import Mapping

import numpy as np

from logdens.core.errors import LogdensError
from logdens.core.precision import in_float64
from logdens.model.bound import Model
from logdens.model.density import Density
from logdens.model.kernel import Kernel
from logdens.optimization.mode_finder import find_modes
from logdens.optimization.nonfinite_boundaries import bracket_boundaries, count_leading_finite, is_saturated
from logdens.optimization.standardizing_transforms import estimate_covariance_root
from logdens.tracing.batch_evaluation import evaluate_at_points

# Distances along a ray. The last three are so large that any proper tail is in its asymptotic regime.
RAY_DISTANCES = np.concatenate([3.0 ** np.arange(-4, 19), [1e30, 1e50, 1e70]])
# A ridge is followed from this many widths. One that is constant for 1e8 widths has zero curvature in float64.
_RIDGE_START, _RIDGE_DECADES = 100.0, 7
_LOG_TOLERANCE = 1e-6
# A tube is sampled by this many parallel rays.
_RAYS_PER_TUBE = 6
# In a large model, only this many coordinates are tested: those whose draws have the largest sds.
_MAX_AXES = 32
_MAX_ELEMENTS_PER_CHUNK = 2**20


def is_generative(model: Model) -> bool:
    """Whether every term is a proper density, so that Z is finite for all data but a set of probability zero."""
    return all(
        facts.proper and facts.constant_known and model.get_weight(name) == 1
        for name, facts in model.term_metadata.items()
    )


def is_nondecreasing(before: np.ndarray, after: np.ndarray) -> np.ndarray:
    """Whether the log value `after` is at least `before`. Equality that rounding alone could cause does not count."""
    return after - before > 1e-15 * np.abs(before) - _LOG_TOLERANCE


def has_divergent_tail(log_values: np.ndarray, power: int = 1) -> np.ndarray:
    """Whether `exp(log_values)`, at `RAY_DISTANCES` on the last axis, decays no faster than `distance**-power`."""
    scaled = log_values[..., -3:] + power * np.log(RAY_DISTANCES[-3:])
    return np.isfinite(scaled).all(-1) & is_nondecreasing(scaled[..., :-1], scaled[..., 1:]).all(-1)


def find_divergence(
    density: Density, origin: np.ndarray, scale: np.ndarray, oblique: np.ndarray, axes: np.ndarray | slice = slice(None)
) -> str | None:
    """A description of a direction in which the integral diverges, or None.

    Rays start at `origin`, and run both ways along the coordinates `axes` and along each row of `oblique`. `scale`
    approximates each coordinate's conditional sd.
    """
    dim, rng = len(origin), np.random.default_rng(0)
    indices = np.arange(dim)[axes]
    basis = np.zeros((len(indices), dim))
    scale = np.where(scale > 0, scale, 1).clip(1e-15, 1)
    basis[np.arange(len(indices)), indices] = scale[indices]
    axial = np.concatenate([basis, -basis])
    log_densities = _evaluate_rays(density, origin, axial, np.append(0, RAY_DISTANCES))
    # A coordinate's width is the distance that it can move alone before the log-density changes by 1.
    changes = np.abs(log_densities[:, 1:-3] - log_densities[:, :1]).reshape(2, len(indices), -1)
    widths = np.full(dim, RAY_DISTANCES[0])
    widths[indices] = RAY_DISTANCES[np.logical_and.accumulate((changes < 1).all(0), axis=1).sum(1).clip(1) - 1]
    widths *= scale
    tube_radii = np.clip(widths / 3, 1e-9 * np.abs(origin), None).clip(max=1)
    tube_origins = origin + tube_radii * rng.normal(size=(_RAYS_PER_TUBE, dim))

    oblique = oblique / np.abs(oblique / widths).max(1, keepdims=True, initial=0)
    oblique = oblique[np.isfinite(oblique).all(1) & ((oblique != 0).sum(1) > 1)]
    oblique = np.concatenate([oblique, -oblique])
    log_densities = np.concatenate([log_densities[:, 1:], _evaluate_rays(density, origin, oblique, RAY_DISTANCES)])
    for direction in np.concatenate([axial, oblique])[_may_diverge(log_densities)]:
        if 2 * _find_divergent_rays(density, tube_origins, direction).sum() >= _RAYS_PER_TUBE:
            return _describe_direction(density, direction / widths)
    for direction in _follow_ridges(density, origin, oblique, tube_origins - origin):
        return _describe_direction(density, direction / widths)
    if dim > 1:
        radial = _evaluate_rays(density, origin, widths * rng.normal(size=(_RAYS_PER_TUBE, dim)), RAY_DISTANCES[-3:])
        if 2 * has_divergent_tail(radial, dim).sum() >= _RAYS_PER_TUBE:
            names = _format_names(density.names)
            return f"the density decays no faster than distance**-{dim} as {names} move outwards together"
    return None


@in_float64
@np.errstate(all="ignore")
def diagnose_improper_posterior(kernel: Kernel, draws: Mapping[str, np.ndarray]) -> str | None:
    """A message if a search from the `(chains, draws, ...)` arrays `draws` shows that Z is infinite, or else None.

    It costs a few thousand evaluations in any dimension, and none if every term is known to be a proper density.
    """
    model = kernel.summed.model
    if is_generative(model):
        return None
    density = kernel.unconstrained()
    rows = np.linspace(0, np.prod(draws[model.layout.blocks[0].name].shape[:2]) - 1, 64).astype(int)
    try:
        subsample = {block.name: np.reshape(draws[block.name], (-1, *block.shape))[rows] for block in model.layout}
        z = density.unconstrain(subsample)
    except LogdensError:  # The draws have overflowed, or come from another model.
        z = np.empty((0, model.dim))
    z = z[np.isfinite(z).all(1)]
    z = z if len(z) else np.zeros((1, model.dim))
    origin, mean, sds = z[np.abs(z).max(1).argmin()], z.mean(0), z.std(0)
    oblique = [mean[None], np.linalg.svd(np.clip(z - mean, -1e100, 1e100), full_matrices=False)[2][:2]]
    if model.dim <= _MAX_AXES:
        oblique.append(estimate_covariance_root(density.target, origin, np.ones(model.dim)).T)
    axes = np.argsort(-sds)[:_MAX_AXES]
    # Diverging draws may all lie where the density can no longer be computed.
    for start in [origin, np.clip(origin, -2, 2)][: 1 + (np.abs(origin).max() > 10)]:
        if reason := find_divergence(density, start, sds, np.concatenate(oblique), axes):
            return format_improper_message(reason)
    return None


def format_improper_message(reason: str) -> str:
    """The error message for a `reason` from `find_divergence`."""
    return f"The posterior is improper: {reason}, so Z is infinite. Use a proper prior there, or data that bound it."


def _evaluate_rays(density: Density, origins: np.ndarray, directions: np.ndarray, distances: np.ndarray) -> np.ndarray:
    """The `(rays, distances)` log-densities. Either `origins` or `directions` may be a single row for all rays."""
    origins, directions = np.broadcast_arrays(origins, directions)
    log_densities = np.empty((len(origins), len(distances)))
    step = max(1, _MAX_ELEMENTS_PER_CHUNK // (len(distances) * density.dim))
    for rays in (slice(start, start + step) for start in range(0, len(origins), step)):
        points = (origins[rays, None] + distances[:, None] * directions[rays, None]).reshape(-1, density.dim)
        log_densities[rays] = evaluate_at_points(density.target.log_density, points).reshape(-1, len(distances))
    return log_densities


def _follow_ridges(density: Density, origin: np.ndarray, directions: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    """The directions of ridges whose height and width do not decrease over `_RIDGE_DECADES` decades of distance.

    Rounding moves an oblique ray off even a constant ridge, so each step ends with a maximization back onto it.
    """
    target = density.target
    points = origin + _RIDGE_START * directions
    log_densities = evaluate_at_points(target.log_density, np.vstack([origin, points]))
    points, previous = points[log_densities[1:] > log_densities[0] - 50], np.full((1, 1 + len(offsets)), -np.inf)
    tolerances = np.append(0, np.full(len(offsets), 0.01))
    for decade in range(1, 2 * _RIDGE_DECADES):
        if not len(points):
            break
        maxima = find_modes(target, points, max_steps=100).position
        tube = maxima[:, None] + np.vstack([0 * origin, offsets])
        log_densities = evaluate_at_points(target.log_density, tube.reshape(-1, len(origin))).reshape(tube.shape[:2])
        is_high = (previous == -np.inf) | is_nondecreasing(previous - tolerances, log_densities)
        stays_far = ((maxima - origin) * (points - origin)).sum(1) > ((points - origin) ** 2).sum(1) / 2
        is_ridge = (np.isfinite(log_densities) & is_high).all(1) & stays_far
        # From an origin far from a proper mode, a ridge increases for many decades before it reaches that mode.
        is_asymptotic = (log_densities[:, 0] < previous[:, 0] + 1) | (
            np.abs(maxima).max(1) > 100 * np.abs(origin).max()
        )
        if decade >= _RIDGE_DECADES and (is_ridge & is_asymptotic).any():
            return maxima[is_ridge & is_asymptotic] - origin
        points, previous = origin + 10 * (maxima[is_ridge] - origin), log_densities[is_ridge]
    return points[:0]


def _may_diverge(log_densities: np.ndarray) -> np.ndarray:
    """Whether each ray has a divergent tail, or has not begun to decay when its values stop being finite."""
    rows, finite_count = np.arange(len(log_densities)), count_leading_finite(log_densities)
    is_truncated = (finite_count > 1) & (finite_count < len(RAY_DISTANCES))
    is_flat = log_densities[rows, finite_count - 1] > log_densities[rows, finite_count - 2] - 1
    return has_divergent_tail(log_densities) | (is_truncated & is_flat)


def _find_divergent_rays(density: Density, origins: np.ndarray, direction: np.ndarray) -> np.ndarray:
    """Whether the integral diverges along `direction` from each of `origins`."""
    log_densities = _evaluate_rays(density, origins, direction, RAY_DISTANCES)
    diverges, finite_count = has_divergent_tail(log_densities), count_leading_finite(log_densities)
    truncated = np.flatnonzero(~diverges & (finite_count > 0) & (finite_count < len(RAY_DISTANCES)))
    if len(truncated):
        log_density, starts = functools.partial(evaluate_at_points, density.target.log_density), origins[truncated]
        ends = starts + RAY_DISTANCES[finite_count[truncated], None] * direction
        inside, outside = bracket_boundaries(log_density, starts, ends)
        # Rounding corrupts the values next to the boundary, so the trend is measured well before it.
        lengths = np.minimum(*(np.abs(x * (direction != 0)).max(1) for x in (inside, inside - starts)))
        backwards = -lengths[:, None] * direction / np.abs(direction).max()
        first, second, third = _evaluate_rays(density, inside, backwards, np.array([0.65, 0.45, 0.2])).T
        has_no_decay = is_nondecreasing(first, second) & is_nondecreasing(second - 0.01, third)
        is_undefined = ~(log_density(outside) <= 0) & (np.abs(inside).max(1) > 10)
        diverges[truncated] = has_no_decay & (is_saturated(density, outside) | (is_undefined & (third < first + 0.01)))
    return diverges


def _format_names(names: list[str]) -> str:
    return ", ".join(map(repr, names[:6])) + (" and others" if len(names) > 6 else "")


def _describe_direction(density: Density, direction: np.ndarray) -> str:
    is_large = np.abs(direction) > 0.05 * np.abs(direction).max()
    clauses = [
        f"{_format_names(names)} {verb}{'s' * (len(names) == 1)}"
        for verb, sign in (("increase", 1), ("decrease", -1))
        if (names := [density.names[axis] for axis in np.flatnonzero(is_large & (sign * direction > 0))])
    ]
    return f"its integral diverges as {' and '.join(clauses)}"
