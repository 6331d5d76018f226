"""A model's target in the standardized coordinates of a transport map."""

import jax
import jax.numpy as jnp
import numpy as np

from logdens.core.cache import BoundProgram, Cache, get_signature, program
from logdens.model.bound import Model
from logdens.model.target import Target
from logdens.reparameterization.features import stage_features
from logdens.reparameterization.increments import compute_log_increments
from logdens.reparameterization.partition import list_indices
from logdens.reparameterization.transport import Transport
from logdens.tracing.staging import Staged, stage_function

# A transported target reports the map's log-Jacobian under this name. No reported quantity begins with an underscore.
LOG_JACOBIAN_KEY = "_log_jacobian"

_compositions: Cache[list[Staged]] = Cache(32)


def transport_target(model: Model, target: Target, transport: Transport) -> Target:
    """`target`, a lowering of `model`, as a function of the standardized vector. Call this in float64."""
    features = stage_features(model, transport.partition) if transport.partition.panels else None
    arguments, example = (target, features, transport), np.zeros(target.dim)
    functions = _compositions.get(
        get_signature(arguments),
        lambda: [stage_function(function, *arguments, example) for function in (_evaluate_density, _constrain_vector)],
    )
    log_density, constrain = (function.bind(*arguments) for function in functions)
    return Target(log_density, constrain, target.layout)


def standardize_points(model: Model, transport: Transport, points: np.ndarray) -> np.ndarray:
    """The standardized vectors of the unconstrained `points`, shaped `(count, dim)`. Call this in float64."""
    vectors, indices = np.array(points), list_indices(transport.partition.hyperparameters)
    if transport.partition.panels and len(points):
        standardize = BoundProgram(_map_backward, (stage_features(model, transport.partition), transport), points[0])
        vectors = np.array([*map(standardize, points)])
    for segment in transport.partition.increasing:
        vectors[:, segment.indices] = compute_log_increments(vectors[:, segment.indices])
    vectors[:, indices] = transport.warp.invert_values(vectors[:, indices])
    return vectors


@program
def _map_backward(functions: tuple[Staged, Transport], point: jax.Array) -> jax.Array:
    features, transport = functions
    return jnp.asarray(transport.map_vector(point, features(transport.hold_latent_values(point)), inverse=True)[0])


def _map_forward(features: Staged | None, transport: Transport, vector: jax.Array) -> tuple[jax.Array, jax.Array]:
    warped, warp_log_jacobian = transport.warp_vector(vector)
    if features is None:
        return jnp.asarray(warped), jnp.asarray(warp_log_jacobian)
    point, log_jacobian = transport.map_vector(warped, features(transport.hold_latent_values(warped)))
    return jnp.asarray(point), jnp.asarray(warp_log_jacobian + log_jacobian)


def _evaluate_density(target: Target, features: Staged | None, transport: Transport, vector: jax.Array) -> jax.Array:
    point, log_jacobian = _map_forward(features, transport, vector)
    return target.log_density(point) + log_jacobian


def _constrain_vector(
    target: Target, features: Staged | None, transport: Transport, vector: jax.Array
) -> dict[str, jax.Array]:
    point, log_jacobian = _map_forward(features, transport, vector)
    return target.constrain(point) | {LOG_JACOBIAN_KEY: log_jacobian}
