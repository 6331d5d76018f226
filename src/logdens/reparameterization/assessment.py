"""Measurements of a fitted transport map: whether it repays its cost, and the geometry that it leaves."""

from dataclasses import replace

import numpy as np

from logdens.model.density import Density
from logdens.model.target import Target
from logdens.optimization.mode_finder import compute_values_and_gradients
from logdens.reparameterization.features import evaluate_features
from logdens.reparameterization.partition import Partition, list_indices
from logdens.reparameterization.transport import Transport
from logdens.reparameterization.warping import PROFILE_OFFSETS, Warp, fit_warp
from logdens.tracing.cost import estimate_leapfrog_cost

# A map is rejected if its gradient error at so many draws is as large as the gradient of a standard normal.
_TEST_DRAW_COUNT, _MAX_GRADIENT_ERROR = 8, 1.0
# A hyperparameter's posterior sd is read from gradients this far from the mode, and is at most this large.
_CURVATURE_STEP, _MAX_SD = 0.1, 2.0
# If one sd of a hyperparameter changes the log of a conditional sd by this much, no single step size suits the model.
_FUNNEL_THRESHOLD = 0.15
# NUTS takes its longest steps on a nearly normal posterior. The map gives one up to this gradient error, and the model
# as written is one up to this ratio of a hyperparameter's marginal variance to its conditional variance.
_NEARLY_NORMAL_ERROR, _NEARLY_NORMAL_RATIO = 0.25, 1.13
# The map's small operations and loops take about this many times as long as the cost model estimates.
_COST_FACTOR = 2.0
# The extreme of so many draws with this sd lies 4.5 sds out, as far as a default run's trajectories reach.
_TAIL_DRAW_COUNT, _TAIL_SD = 16, 2.5
_POWER_ITERATIONS, _DIFFERENCE_STEP = 4, 1e-3


def assess_transport(density: Density, target: Target, transport: Transport, mode: np.ndarray) -> Transport | None:
    """`transport` with its warp and stiffness, or None if it does not help. `mode` is that of its `target`."""
    partition = transport.partition
    if not (error := _measure_gradient_error(target, partition, mode)) < _MAX_GRADIENT_ERROR:
        return None
    if partition.hyperparameters:
        steps = estimate_steps(target, partition, mode)
        if not _has_net_speedup(density, target, transport, mode, steps, error < _NEARLY_NORMAL_ERROR):
            return None
        transport = replace(transport, warp=fit_marginals(target, partition, mode, steps))
    return replace(transport, stiffness=_measure_stiffness(target, partition, mode))


def _measure_stiffness(target: Target, partition: Partition, mode: np.ndarray) -> float:
    """The largest factor by which a panel's greatest curvature grows with the other panels in their tails.

    The map does not remove that funnel, as between a mean and a noise scale that are both latent. It causes too few
    divergences for warm-up to see.
    """
    rng, stiffness = np.random.default_rng(0), 1.0
    indices = [panel.indices.ravel() for panel in partition.panels]
    for inside in indices if len(indices) > 1 else ():
        points, vectors = np.tile(mode, (1 + _TAIL_DRAW_COUNT, 1)), np.zeros((1 + _TAIL_DRAW_COUNT, len(mode)))
        outside = np.setdiff1d(np.concatenate(indices), inside)
        points[1:, outside] += _TAIL_SD * rng.standard_normal((_TAIL_DRAW_COUNT, len(outside)))
        gradients, products = compute_values_and_gradients(target, points)[1], rng.standard_normal(len(inside))
        for _ in range(_POWER_ITERATIONS):
            vectors[:, inside] = _DIFFERENCE_STEP * products / np.linalg.norm(products, axis=-1, keepdims=True)
            products = (gradients - compute_values_and_gradients(target, points + vectors)[1])[:, inside]
        curvatures = np.sum(products * vectors[:, inside], axis=1)
        ratios = curvatures / curvatures[0]
        stiffness = np.max(ratios, initial=stiffness, where=np.isfinite(ratios))
    return float(stiffness)


def _measure_gradient_error(target: Target, partition: Partition, mode: np.ndarray) -> float:
    """How far the gradient in the standardized coordinates is from a standard normal's: a median RMS over draws."""
    indices, noise = list_indices(partition.standardized), np.zeros((_TEST_DRAW_COUNT, len(mode)))
    noise[:, indices] = np.random.default_rng(0).standard_normal((_TEST_DRAW_COUNT, len(indices)))
    values, gradients = compute_values_and_gradients(target, mode + noise)
    residuals = np.where(np.isfinite(values)[:, None], gradients + noise, 0)[:, indices]
    # The metric removes one stiff direction, such as that of a soft sum-to-zero constraint.
    stiffest = np.linalg.svd(residuals, full_matrices=False)[2][0]
    errors = np.sqrt(np.mean(np.square(residuals - np.outer(residuals @ stiffest, stiffest)), axis=1))
    return float(np.median(np.where(np.isfinite(values), errors, np.inf)))


def estimate_steps(target: Target, partition: Partition, mode: np.ndarray) -> np.ndarray:
    """For each hyperparameter, a step from `mode` of one marginal sd, with the others at their conditional means."""
    axes = 1.0 * (np.arange(len(mode)) == list_indices(partition.hyperparameters)[:, None])
    below, above = (compute_values_and_gradients(target, mode + s * _CURVATURE_STEP * axes)[1] for s in (-1, 1))
    precision = (below - above) @ axes.T / (2 * _CURVATURE_STEP)
    curvatures, directions = np.linalg.eigh(np.nan_to_num(precision + precision.T, posinf=0, neginf=0) / 2)
    covariance = directions / np.maximum(curvatures, _MAX_SD**-2) @ directions.T
    return covariance / np.sqrt(covariance.diagonal())[:, None] @ axes


def fit_marginals(target: Target, partition: Partition, mode: np.ndarray, steps: np.ndarray) -> Warp:
    """The warp for each hyperparameter's profile: the larger log-density along its step and along its own axis."""
    indices, profiles = list_indices(partition.hyperparameters), []
    for index, step in zip(indices, steps, strict=True):
        lines = PROFILE_OFFSETS[:, None, None] * np.stack([step, step * (np.arange(len(mode)) == index)])
        values = compute_values_and_gradients(target, mode + lines.reshape(-1, len(mode)))[0]
        profiles.append(values.reshape(-1, 2).max(axis=1))
    return fit_warp(mode[indices], steps[:, indices].diagonal(), np.array(profiles))


def _has_net_speedup(
    density: Density,
    transported: Target,
    transport: Transport,
    mode: np.ndarray,
    steps: np.ndarray,
    is_nearly_normal: bool,
) -> bool:
    """Whether the model as written has a funnel, or loses more effective draws than the map costs in time.

    Suppose that one posterior sd of a hyperparameter changes the log of each conditional sd by `d`. Its variance
    given the latent variables is then smaller than its marginal one by `1 + 2 sum(d^2)`, and a chain in the written
    coordinates takes about that many transitions to cross it. If it moves the conditional mean of a non-centred
    element by `m` sds, along a curve that no metric follows, the factor also includes `sum(m^2)`.
    """
    partition = transport.partition
    if any(group.local_scale for group in partition.groups):
        return True
    multiplied = list_indices(partition.multiplied)

    def describe_conditional(vector: np.ndarray) -> np.ndarray:
        """The log of each element's conditional sd, stacked on its conditional mean if any is non-centred."""
        features = evaluate_features(density.model, partition, transport.hold_latent_values(vector))
        mean = np.asarray(transport.map_vector(vector, features)[0]) if len(multiplied) else vector
        return np.stack([-np.log(transport.compute_diagonal(features)) / 2, mean])

    above, below = (np.array([describe_conditional(mode + size * step) for step in steps]) for size in (2, -2))
    changes, shifts = np.abs(above - below).swapaxes(0, 1) / 4
    if changes.max() > _FUNNEL_THRESHOLD:
        return True
    shifts = (shifts * np.exp(-(above + below)[:, 0] / 2))[:, multiplied]
    gain = 1 + np.max(2 * np.sum(changes**2, axis=1) + np.sum(shifts**2, axis=1))
    if is_nearly_normal and gain > _NEARLY_NORMAL_RATIO:
        gain *= max(1, density.dim**0.25 / 2)  # Any other posterior's step size falls with this power of the dimension.
    costs = [estimate_leapfrog_cost(target.log_density, density.dim) for target in (density.target, transported)]
    return bool(gain > 1 + _COST_FACTOR * (costs[1] / costs[0] - 1))
