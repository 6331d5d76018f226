"""Unconstrained points from which to search: draws from the prior, or dispersed points where it has no draws."""

import jax
import jax.numpy as jnp
import numpy as np

from logdens.core.errors import ModelError
from logdens.core.precision import in_float64
from logdens.distributions.base import Family, convert_distribution
from logdens.distributions.bijection import constrain, unconstrain
from logdens.distributions.domains import get_bounds
from logdens.distributions.rejection import sample_by_rejection
from logdens.distributions.truncation import Truncated
from logdens.distributions.wrappers import unwrap_distribution
from logdens.model.bound import Model
from logdens.model.parameter_layout import ParameterLayout
from logdens.model.scope import Scope
from logdens.tracing.host_evaluation import evaluate_on_host

# A basin that holds 5% of the prior's mass contains none of 104 draws with a probability below 1 in 200.
_BATCH_SIZE, _MIN_BATCH_SIZE, _MAX_BATCH_ELEMENTS = 104, 2, 2**18
# Dispersed points are normal, with an sd between these two.
_MIN_RADIUS, _MAX_RADIUS = 1.0, 1000.0
# A draw that rejection sampling has not produced after this many proposals is replaced by a dispersed point.
_MAX_PROPOSAL_COUNT = 100


def get_batch_size(dim: int) -> int:
    """The number of prior draws in one round of a search. It is smaller above 2,500 dimensions, to bound the cost."""
    return max(_MIN_BATCH_SIZE, min(_BATCH_SIZE, _MAX_BATCH_ELEMENTS // dim))


@in_float64
def draw_prior_starts(model: Model, count: int, rng: np.random.Generator) -> np.ndarray:
    """`(count, dim)` finite unconstrained points, drawn from the prior in NumPy so that nothing is compiled.

    A parameter with a flat or raw prior gets dispersed values, and one whose draw has rounded onto a bound gets a
    value near the origin. The points are therefore not exact draws.
    """
    noise = rng.standard_normal((count, model.dim))
    radii = rng.permutation(np.geomspace(_MIN_RADIUS, _MAX_RADIUS, count))
    points = _draw_points(model, noise * radii[:, None], rng)
    return np.where(np.isfinite(points), points, noise)


@in_float64
def draw_exact_prior(model: Model, count: int, rng: np.random.Generator) -> np.ndarray | None:
    """`(count, dim)` unconstrained draws from the normalized density of the prior terms, with the Jacobian.

    The result is None if a prior is flat, raw, tempered or unnormalized, or if a draw has rounded onto a bound.
    """
    structure = model.structure
    if any(structure.owners[name] not in structure.summands for name in structure.parameters):
        return None
    for term in structure.summands:
        metadata = model.term_metadata[term.name]
        is_density = not term.raw and metadata.proper and metadata.constant_known and model.get_weight(term.name) == 1
        if term.kind == "prior" and not is_density:
            return None
    points = _draw_points(model, np.full((count, model.dim), np.nan), rng)
    return points if np.isfinite(points).all() else None


def _draw_points(model: Model, dispersed: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """A draw for each row of `dispersed`, which supplies the values of the parameters that have no draws."""
    size, batch_count = get_batch_size(model.dim), -(-len(dispersed) // get_batch_size(model.dim))
    seeds, batches = np.zeros((size, 2), np.uint32), np.resize(dispersed, (batch_count, size, model.dim))
    draw_batch = model.trace_query(_draw_batch, seeds, batches[0], layout=model.layout).bind(model.inputs)
    draws = [evaluate_on_host(draw_batch, seeds, each, rng=rng, max_iterations=_MAX_PROPOSAL_COUNT) for each in batches]
    return np.concatenate(draws)[: len(dispersed)]


def _draw_batch(outer: Scope, seeds: jax.Array, dispersed: jax.Array, *, layout: ParameterLayout) -> jax.Array:
    def draw_point(seed: jax.Array, vector: jax.Array) -> jax.Array:
        scope, unconstrained = Scope(outer.structure.joint, outer.inputs, {}), layout.unpack_vector(vector)
        key = jax.random.wrap_key_data(seed, impl="threefry2x32")

        def draw_parameter(name: str) -> jax.Array:
            prior = convert_distribution(scope.get_prior(name))
            try:
                # Host evaluation ignores the key, so all parameters can share it.
                value = jnp.broadcast_to(_draw_value(prior, key), prior.shape())
            except (ModelError, NotImplementedError):
                if name not in unconstrained:
                    return jnp.broadcast_to(prior._get_feasible_value(), prior.shape())
                # Most other domains are reached through exp(), which a large coordinate would overflow.
                if (bounds := get_bounds(prior.support)) is None or not all(map(_is_infinite, bounds)):
                    unconstrained[name] = jnp.arcsinh(unconstrained[name])
                return constrain(prior.support, unconstrained[name])[0]
            if name in unconstrained:
                unconstrained[name] = unconstrain(prior.support, jnp.where(_is_clipped(value), jnp.nan, value))
            return value

        scope.source = draw_parameter
        for block in layout:
            scope.get_value(block.name)
        return layout.pack_values(unconstrained)

    return jax.vmap(draw_point)(seeds, dispersed)


def _draw_value(prior: Family, key: jax.Array) -> jax.Array:
    family = unwrap_distribution(prior)
    if isinstance(family, Truncated):
        # Its own sampler inverts the cdf by root finding, which takes long to trace and has no NumPy rule.
        return sample_by_rejection(family.base_dist, family.support, key, prior.shape())
    return prior._draw_samples(key, prior.batch_shape)


def _is_clipped(value: jax.Array) -> jax.Array:
    """Whether a sampler has clipped each element so that it does not round onto 0, 1 or infinity."""
    limits = np.finfo(float)
    is_below_one = (value >= 1 - limits.eps) & (value < 1)
    return ((value > 0) & (value < 2 * limits.tiny)) | is_below_one | (value > 0.5 / limits.tiny)


def _is_infinite(bound: object) -> bool:
    return isinstance(bound, float) and bool(np.isinf(bound))
