"""Log increments as coordinates for an increasing vector with a lower bound.

The model's own coordinates are the logs of the differences of the logs. As the first element tends to the bound, they
follow a curved ridge, whereas the other increments stay fixed.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from logdens.model.density import Density
from logdens.reparameterization.partition import Segment
from logdens.tracing.host_evaluation import evaluate_on_host


def find_increasing_segments(density: Density, segments: tuple[Segment, ...]) -> tuple[Segment, ...]:
    """Those of `segments` whose values at the origin show such a vector. The map is a bijection for any other too."""
    if not (vectors := [each for each in segments if len(each.shape) == 1 and each.size > 1]):
        return ()
    rng = np.random.default_rng(0)
    values = evaluate_on_host(density.target.constrain, np.zeros(density.dim), rng=rng, max_iterations=0)
    return tuple(
        each
        for each in vectors
        if values[each.name].shape == each.shape
        and np.allclose(np.diff(values[each.name]), np.diff(np.exp(np.arange(each.size))))
    )


def map_increments(values: ArrayLike) -> tuple[jax.Array, jax.Array]:
    """The model's unconstrained vector for the log increments `values`, and the log-Jacobian."""
    log_increments = jnp.asarray(values)
    log_value, coordinates, log_jacobian = log_increments[0], [log_increments[0]], jnp.zeros(())
    for log_increment in log_increments[1:]:
        difference = jax.nn.softplus(log_increment - log_value)
        coordinates.append(jnp.log(difference))
        log_value += difference
        log_jacobian += log_increment - log_value - coordinates[-1]
    return jnp.stack(coordinates), log_jacobian


def compute_log_increments(points: np.ndarray) -> np.ndarray:
    """The inverse of `map_increments`, for each row of `points`."""
    differences = np.exp(points[:, 1:])
    log_values = np.cumsum(np.c_[points[:, 0], differences], axis=1)
    return np.c_[points[:, 0], log_values[:, 1:] + np.log(-np.expm1(-differences))]
