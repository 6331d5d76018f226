"""Finding the coordinates that need an `EdgeWarp`, from the density along each axis through its main mode."""

import jax
import numpy as np
from numpyro.distributions import constraints
from scipy import special

from logdens.core.errors import LogdensError
from logdens.distributions.domains import get_base_constraint
from logdens.model.bound import Model
from logdens.model.density import Density
from logdens.model.scope import Scope
from logdens.model.target import Target
from logdens.optimization.local_approximation import Mode
from logdens.optimization.mode_finder import compute_values_and_gradients
from logdens.optimization.mode_search import search_modes
from logdens.reparameterization.detection import list_segments
from logdens.reparameterization.edge_warping import EdgeWarp
from logdens.reparameterization.partition import Partition
from logdens.reparameterization.transport import Transport

# Each tested axis takes some tens of points, so the memory grows with the square of the dimension.
_MAX_DIM = 1000
# At these logits a parameter is at the ends of its interval. If the interval is a circle, the log-densities there
# differ only by the log-Jacobian, to within this tolerance.
_END_LOGITS, _END_TOLERANCE = np.array([-21.0, -20, 20, 21]), 1e-2
# The circle is cut where the density is lowest among these fractions of a turn. None is the image of a start at 0.
_TURN_FRACTIONS = (np.arange(32) + 0.4) / 32
# A log-gamma density with a concentration of 0.25 has this sd at its mode. Narrower coordinates need no warp.
_MIN_SD = 2.0
# The long tail takes this many times the short tail's distance to decrease by 1, and this many times its own to
# decrease by 4. For a normal tail the second factor would be 2.
_MIN_DISTANCE_RATIO = 2.5
# Both ends of a stretched coordinate remain double-exponential tails, so its steps must be smaller than a normal's.
_STIFFNESS = 12.0
_DISTANCES = np.geomspace(0.5, 1e7, 150)


def learn_edge_transport(density: Density, target: Target) -> Transport | None:
    """The transport that applies an `EdgeWarp` to `target`, a lowering of `density`, or None if it needs none."""
    if density.dim > _MAX_DIM or not _list_bounded_parameters(density.model):
        return None
    return density.model.cache_per_binding("edge transport", lambda: _learn_edge_transport(density, target))


def _list_bounded_parameters(model: Model) -> list[str]:
    """The parameters whose domain is not all real numbers."""
    return list(model.trace_query(_select_bounded, model.example).shapes)


def _select_bounded(scope: Scope, parameters: dict[str, jax.Array]) -> dict[str, jax.Array]:
    supports = {name: scope.set_parameters(parameters).get_prior(name).support for name in scope.structure.parameters}
    return {name: parameters[name] for name in supports if get_base_constraint(supports[name]) is not constraints.real}


@np.errstate(all="ignore")
def _learn_edge_transport(density: Density, target: Target) -> Transport | None:
    axes = np.flatnonzero(target.layout.build_mask(_list_bounded_parameters(density.model)))
    try:
        search = search_modes(density, target)
    except LogdensError:
        return None
    if not search.modes:
        return None
    mode = search.modes[0]
    rotations = _find_rotations(target, mode, axes) if search.is_multimodal else np.zeros(target.dim)
    warp = EdgeWarp(rotations, *_find_edges(target, mode, axes[mode.conditional_sds[axes] > _MIN_SD]))
    if not (warp.rotation.any() or warp.unit.any()):
        return None
    segments = tuple(list_segments(density.model).values())
    partition = Partition(segments, (), (), segments, frozenset(), (), False)
    warp = warp._replace(unit=np.where(warp.rotation > 0, 0.0, warp.unit))
    return Transport(
        partition, partition.split_vector(mode.position), {}, (), warp, _STIFFNESS if warp.unit.any() else 1.0
    )


def _find_rotations(target: Target, mode: Mode, axes: np.ndarray) -> np.ndarray:
    """For each periodic coordinate, the fraction of a turn at which its density is lowest; 0 for the others."""
    rotations = np.zeros(target.dim)
    ends = _evaluate_axes(target, mode, axes, _END_LOGITS)[0] + np.abs(_END_LOGITS)
    axes = axes[np.ptp(ends, axis=1) < _END_TOLERANCE]
    profiles = _evaluate_axes(target, mode, axes, special.logit(_TURN_FRACTIONS))[0]
    profiles -= np.log(_TURN_FRACTIONS * (1 - _TURN_FRACTIONS))
    rotations[axes] = np.where(np.ptp(profiles, axis=1) > _END_TOLERANCE, _TURN_FRACTIONS[profiles.argmin(axis=1)], 0)
    return rotations


def _find_edges(target: Target, mode: Mode, axes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each coordinate with one long tail, where its short side falls off, and over what length; 0 for the others.

    The length is positive if the long tail is the upper one.
    """
    edges, units = np.zeros((2, target.dim))
    coordinates = mode.position[axes, None, None] + np.outer([-1, 1], _DISTANCES)
    values, derivatives = _evaluate_axes(target, mode, axes, coordinates.reshape(len(axes), 2 * len(_DISTANCES)))
    decreases = mode.log_density - values.reshape(coordinates.shape)
    for row, axis in enumerate(axes):
        indices, far_indices = ((decreases[row] > level).argmax(axis=1) for level in (1, 4))
        short_side = indices.argmin()
        distances = _DISTANCES[[indices[short_side], indices[1 - short_side], far_indices[1 - short_side]]]
        if (distances[1:] > _MIN_DISTANCE_RATIO * distances[:-1]).all():
            index = short_side * len(_DISTANCES) + indices[short_side]
            # A double-exponential tail rises by the factor e over this length.
            unit = (mode.log_density - values[row, index]) / derivatives[row, index]
            if np.isfinite(unit) and (unit > 0) == (short_side == 0):
                edges[axis], units[axis] = coordinates[row].flat[index], unit
    return edges, units


def _evaluate_axes(
    target: Target, mode: Mode, axes: np.ndarray, coordinates: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The `(axes, n)` log-densities and derivatives at `mode`, with each of `axes` set to its `coordinates`."""
    coordinates = np.broadcast_to(coordinates, (len(axes), coordinates.shape[-1]))
    values, derivatives = np.empty((2, *coordinates.shape))
    for row, axis in enumerate(axes):
        points = np.where(np.arange(target.dim) == axis, coordinates[row, :, None], mode.position)
        values[row], gradients = compute_values_and_gradients(target, points)
        derivatives[row] = gradients[:, axis]
    return values, derivatives
