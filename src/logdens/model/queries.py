"""The functions of a model that get traced. Each takes a `Scope`, for `Model.stage_query`."""

from collections.abc import Mapping

import jax
import jax.numpy as jnp

from logdens.distributions.bijection import unconstrain
from logdens.model.parameter_layout import ParameterLayout
from logdens.model.scope import Scope


def compute_term_totals(scope: Scope, parameters: Mapping[str, jax.Array]) -> dict[str, jax.Array]:
    """Each summand's value."""
    scope.set_parameters(parameters)
    return {term.name: scope.compute_total(term) for term in scope.structure.summands}


def log_kernel(scope: Scope, parameters: Mapping[str, jax.Array]) -> jax.Array:
    """Log kappa of constrained parameters."""
    return scope.sum_totals(compute_term_totals(scope, parameters))


def log_density(scope: Scope, z: jax.Array, *, layout: ParameterLayout) -> jax.Array:
    """Log kappa at an unconstrained vector, with the Jacobian."""
    return scope.sum_totals(compute_term_totals(scope.set_unconstrained(z, layout), {}))


def compute_pointwise(scope: Scope, parameters: Mapping[str, jax.Array]) -> dict[str, jax.Array]:
    """Each likelihood's values, row by row."""
    scope.set_parameters(parameters)
    likelihoods = [term for term in scope.structure.summands if term.kind == "likelihood"]
    return {term.name: scope.apply_weight(term, scope.compute_log_probs(term)) for term in likelihoods}


def get_reported_values(scope: Scope, parameters: Mapping[str, jax.Array]) -> dict[str, jax.Array]:
    """The parameters and the public derived quantities."""
    scope.set_parameters(parameters)
    names = [*scope.structure.parameters, *(name for name in scope.structure.derived if not name.startswith("_"))]
    return {name: jnp.asarray(scope.get_value(name)) for name in names}


def constrain_vector(scope: Scope, z: jax.Array, *, layout: ParameterLayout) -> dict[str, jax.Array]:
    """What `get_reported_values` gives, at an unconstrained vector."""
    return get_reported_values(scope.set_unconstrained(z, layout), {})


def unconstrain_point(
    scope: Scope, parameters: Mapping[str, jax.Array], *, layout: ParameterLayout
) -> tuple[jax.Array, dict[str, jax.Array]]:
    """The flat vector of a constrained point, and for each parameter whether it lies outside its domain."""
    scope.set_parameters(parameters)
    supports = {name: scope.get_prior(name).support for name in scope.structure.parameters}
    unconstrained = {name: unconstrain(support, parameters[name]) for name, support in supports.items()}
    # A value that has rounded onto an open bound is accepted, and maps to an infinity.
    is_outside = {
        name: ~jnp.all(supports[name](parameters[name])) & ~jnp.any(jnp.isinf(z)) for name, z in unconstrained.items()
    }
    return layout.pack_values(unconstrained), is_outside
