"""Initial points for modes whose basins are too small for any prior draw to fall in, from around a known mode.

An evaluation costs a hundredth of a maximization, so many of them along lines show where to start one.
"""

import numpy as np

from logdens.model.target import Target
from logdens.optimization.standardizing_transforms import StandardizingTransform
from logdens.tracing.batch_evaluation import evaluate_at_points

# Each ray is evaluated at these distances, in sds. A mode of half the width dominates at two or three of them.
_RAY_DISTANCES = np.geomspace(2.5, 300, 19)
_RAYS_PER_CHUNK = 1024
# One ray in so many has a drift towards the prior's centre, in this range of sds of its standard normal direction.
_DRIFT_PERIOD, _DRIFT_RANGE = 4, (1.0, 20.0)
# For a single mode, the second differences of the log energy along a ray do not alternate by more than this.
_INFLECTION_THRESHOLD = 0.01
# Each axis is evaluated at these distances, in sds, which are close together near the mode.
_AXIS_DISTANCES = np.sinh(np.linspace(-14, 14, 601))


def probe_for_modes(
    target: Target,
    transform: StandardizingTransform,
    prior_centre: np.ndarray,
    count: int,
    budget: float,
    rng: np.random.Generator,
) -> np.ndarray:
    """A few times `count` initial points, from about `budget` evaluations around the mode of `transform`."""
    mode = transform.mode
    # The spike of a spike-and-slab prior is at zero.
    projections = mode * (1 - np.eye(target.dim))
    return np.vstack(
        [
            projections,
            _scan_axes(target, transform)[:count],
            _scan_rays(target, transform, prior_centre, count, budget, rng),
        ]
    )


def _scan_axes(target: Target, transform: StandardizingTransform) -> np.ndarray:
    """The other local maxima along each axis of `transform`, best first."""
    lines = transform.mode + _AXIS_DISTANCES[:, None] * transform.root.T[:, None]
    values = evaluate_at_points(target.log_density, lines.reshape(-1, target.dim)).reshape(target.dim, -1)
    is_maximum = values[:, 1:-1] > np.maximum(values[:, :-2], values[:, 2:]) + 1e-6
    is_maximum &= np.abs(_AXIS_DISTANCES[1:-1]) > 0.5
    return lines[:, 1:-1][is_maximum][np.argsort(-values[:, 1:-1][is_maximum])]


def _scan_rays(
    target: Target,
    transform: StandardizingTransform,
    prior_centre: np.ndarray,
    count: int,
    budget: float,
    rng: np.random.Generator,
) -> np.ndarray:
    """Up to `count` points of random rays where the density increases outwards, and as many where it has an inflection.

    Each dimension quadruples the number of rays that is needed to intersect a mode. A mode that the prior covers
    tends to lie beyond `prior_centre`, so some rays have a drift towards that point.
    """
    dim, heading = target.dim, transform.inverse_root @ (prior_centre - transform.mode)
    heading = np.nan_to_num(heading / np.linalg.norm(heading))
    ray_count = int(min(budget / len(_RAY_DISTANCES), 4 ** (dim + 1))) if dim > 1 else 0
    increases = inflections = np.empty((0, 1 + dim))
    for start in range(0, ray_count, _RAYS_PER_CHUNK):
        directions = rng.normal(size=(min(_RAYS_PER_CHUNK, ray_count - start), dim))
        drifting = directions[::_DRIFT_PERIOD]
        drifting += rng.permutation(np.geomspace(*_DRIFT_RANGE, len(drifting)))[:, None] * heading
        directions = directions / np.linalg.norm(directions, axis=1, keepdims=True) @ transform.root.T
        points = transform.mode + directions[:, None] * _RAY_DISTANCES[:, None]
        log_densities = evaluate_at_points(target.log_density, points.reshape(-1, dim)).reshape(len(points), -1)
        is_increasing = log_densities[:, 1:] > log_densities[:, :-1] + 1e-6
        increases = _merge_candidates(increases, points[:, 1:], log_densities[:, 1:], is_increasing)[: count**2]
        # The log energy of one mode is nearly linear in the log distance. Where another mode begins to dominate, it is
        # concave and then convex.
        curvatures = np.diff(np.log(transform.mode_log_density - log_densities), 2)
        scores = np.minimum(-curvatures[:, :-1], curvatures[:, 1:])
        inflections = _merge_candidates(inflections, points[:, 2:-1], scores, scores > _INFLECTION_THRESHOLD)[:count]
    # The highest points may all lie on a curved ridge of the known mode, so the ranks are spaced geometrically.
    ranks = np.unique(np.geomspace(1, max(1, len(increases)), count).astype(int) - 1)[: len(increases)]
    return np.vstack([increases[ranks], inflections])[:, 1:]


def _merge_candidates(candidates: np.ndarray, points: np.ndarray, scores: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """The rows, each a score and a point, of `candidates` and `points[mask]`, by descending score."""
    rows = np.vstack([candidates, np.column_stack([scores[mask], points[mask]])])
    return rows[np.argsort(-rows[:, 0])]
