"""Imputation of the unconstrained coordinates of draws that have rounded onto a bound of their domain.

A draw of Beta(12, 0.1) equals 1.0 in float64 about 3% of the time. Its logit is then censored: it is known only to
exceed 37. Dropping or clipping such draws would bias log Z by their probability, so each censored coordinate is drawn
from the density restricted to the values that round to the bound, given the draw's other coordinates.
"""

import numpy as np

from logdens.model.density import Density
from logdens.tracing.batch_evaluation import evaluate_at_points

# exp(-x) underflows beyond 745, so a coordinate of this magnitude rounds onto any bound.
_SATURATED_MAGNITUDE = 1024.0
_BISECTION_STEPS = 20
# Cell edges beyond the censoring threshold. They resolve exponential tails with rates from 1e-4 to 10.
_EDGES = np.concatenate([[0.0], np.geomspace(1e-2, 1e5, 96)])


def impute_censored(density: Density, points: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return unconstrained `points`, shaped `(n, dim)`, with a conditional draw for each infinite coordinate."""
    affected = np.isinf(points).any(axis=1)
    if not affected.any():
        return points
    signs = np.where(np.isinf(points[affected]), np.sign(points[affected]), 0.0)
    imputed = _find_thresholds(density, points[affected], signs)
    # One Gibbs sweep suffices: a coordinate at its bound no longer changes the value that other terms read.
    for column in np.flatnonzero(signs.any(axis=0)).tolist():
        rows = np.flatnonzero(signs[:, column])
        imputed[rows, column] += signs[rows, column] * _sample_offsets(
            density, imputed[rows], column, signs[rows, column], rng
        )
    result = points.copy()
    result[affected] = imputed
    return result


def _find_thresholds(density: Density, points: np.ndarray, signs: np.ndarray) -> np.ndarray:
    """Replace each infinite coordinate by the value of least magnitude that rounds onto the bound, by bisection."""
    inner, outer = np.zeros(points.shape), _SATURATED_MAGNITUDE * signs
    for _ in range(_BISECTION_STEPS):
        middle = (inner + outer) / 2
        is_censored = ~np.isfinite(density.unconstrain(density.constrain(np.where(signs, middle, points))))
        inner, outer = np.where(is_censored, inner, middle), np.where(is_censored, middle, outer)
    return np.where(signs, outer, points)


def _sample_offsets(
    density: Density, points: np.ndarray, column: int, signs: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """Draw how far beyond its threshold each point's `column` lies, from a piecewise constant conditional density."""
    widths, trial = np.diff(_EDGES), points.copy()
    log_masses = np.empty((len(points), len(widths)))
    for cell, midpoint in enumerate(_EDGES[:-1] + widths / 2):
        trial[:, column] = points[:, column] + signs * midpoint
        log_masses[:, cell] = evaluate_at_points(density.target.log_density, trial) + np.log(widths[cell])
    cells = np.argmax(np.where(np.isnan(log_masses), -np.inf, log_masses) + rng.gumbel(size=log_masses.shape), axis=1)
    return _EDGES[cells] + widths[cells] * rng.random(len(points))
