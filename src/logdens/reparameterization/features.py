"""The functions of the hyperparameters on which a transport map depends."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from logdens.distributions.wrappers import unwrap_distribution
from logdens.model import calls
from logdens.model.bound import Model
from logdens.model.parameter_layout import ParameterLayout
from logdens.model.scope import Scope
from logdens.reparameterization import banded
from logdens.reparameterization.arrays import Array
from logdens.reparameterization.multipliers import stage_multipliers
from logdens.reparameterization.partition import Partition
from logdens.tracing.staging import Staged, stage_function


def stage_features(model: Model, partition: Partition) -> Staged:
    """The features by name, as a function of the unconstrained vector.

    A positive hyperparameter's feature is its log, and any other's is its unconstrained value. A latent parameter
    with a multivariate normal prior has the precision matrix of that prior, and a non-centred one has
    its multiplier. A traced prior has its gradient, stacked on its products with `Partition.build_directions`.
    """
    example = model.unconstrained_example
    features = model.stage_query(_compute_features, example, layout=model.layout, partition=partition)
    if not partition.multiplied:
        return features
    parts = features, stage_multipliers(model, [segment.name for segment in partition.multiplied])
    key = "features", *(part.code for part in parts)
    return model.cache_per_shape(key, lambda: stage_function(_merge_features, parts, example)).bind(parts)


def evaluate_features(model: Model, partition: Partition, point: Array) -> dict[str, np.ndarray]:
    """The features at the unconstrained vector `point`."""
    return jax.tree.map(np.asarray, calls.compute_value(stage_features(model, partition), point))


def has_shared_precision(model: Model, name: str) -> bool:
    """Whether the parameter `name` has a multivariate normal prior: a vector, or rows with one covariance."""
    if model.term_metadata[name].family != "MultivariateNormal" or model.get_weight(name) != 1:
        return False
    shape, factor = model.layout.shapes[name], model.trace_query(_get_scale_tril, model.example, name=name).shapes
    return len(shape) <= 2 and shape[0] >= shape[-1] and factor.size == shape[-1] ** 2


def _merge_features(parts: tuple[Staged, Staged], z: jax.Array) -> dict[str, jax.Array]:
    return parts[0](z) | parts[1](z)


def _get_scale_tril(scope: Scope, parameters: dict[str, jax.Array], *, name: str) -> jax.Array:
    prior = unwrap_distribution(scope.set_parameters(parameters).get_prior(name))
    return jnp.asarray(prior.scale_tril)


def _compute_features(
    scope: Scope, z: jax.Array, *, layout: ParameterLayout, partition: Partition
) -> dict[str, jax.Array]:
    values, features = partition.split_vector(z), {}
    scope.set_unconstrained(z, layout)
    for segment in partition.scales:
        value = jnp.log(scope.get_value(segment.name)) if segment.name in partition.log_scaled else values[segment.name]
        features[segment.name] = jnp.reshape(value, segment.shape)
    for name in (group.terms[0] for group in partition.groups if group.has_shared_precision):
        *row_counts, size = layout.shapes[name]
        factor = _get_scale_tril(scope, {}, name=name).reshape(size, size)
        if row_counts:  # The factor is small, and the sampler's loop stays free of LAPACK calls.
            inverse = banded.solve_lower(banded.convert_to_band(factor.T), jnp.eye(size)[..., None])[..., 0]
        else:
            inverse = lax.linalg.triangular_solve(factor, jnp.eye(size), left_side=True, lower=True)
        features[name] = inverse.T @ inverse
    for group in (group for group in partition.groups if group.is_traced):
        gradient, pull_back = jax.vjp(jax.grad(functools.partial(_compute_prior, scope, layout, group.terms[0])), z)
        features[group.terms[0]] = jnp.vstack([gradient, *jax.vmap(pull_back)(-partition.build_directions(group))])
    return features


def _compute_prior(outer: Scope, layout: ParameterLayout, name: str, z: jax.Array) -> jax.Array:
    """The term `name` at `z`, with the log-Jacobians of the parameters that it declares."""
    scope = Scope(outer.structure, outer.inputs, outer.verified).set_unconstrained(z, layout)
    term = scope.structure.terms[name]
    return scope.compute_total(term) + sum(scope.log_jacobians.get(each, 0.0) for each in term.declares)
