"""From a bound model to the functions that algorithms compile, at the current precision."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from logdens.compiler.plan import FastPathPlan
from logdens.compiler.summand import Summand
from logdens.core.cache import Cache
from logdens.core.devices import has_accelerator
from logdens.model import queries
from logdens.model.bound import Model
from logdens.model.missing import guard_gradient
from logdens.model.parameter_layout import ParameterLayout
from logdens.model.scope import Scope
from logdens.tracing.staging import Staged

# A log-density, and by name the likelihoods in it that might have a fast path.
type _Collected = tuple[jax.Array, dict[str, Summand | None]]

# A plan holds a few jaxprs and no data. They are shared by models that are rebuilt from fresh functions.
_plans: Cache[FastPathPlan] = Cache(32)


def lower_log_density(model: Model, *, blocked: bool | None = None) -> Staged:
    """The log-density of a flat unconstrained vector, with the Jacobian.

    With `blocked` false there is no loop over blocks of rows, so rows can be sharded. It is true by default on a CPU.
    """
    assert not model.discrete_names, "Use the model of `Kernel.summed`."
    if model.is_traced:
        return model.stage_differentiable(queries.log_density, model.unconstrained_example, layout=model.layout)
    return _lower_function(
        model, blocked, _collect_unconstrained_summands, model.unconstrained_example, layout=model.layout
    )


def stage_summands(model: Model) -> Staged:
    """The trace that `lower_log_density` starts from, with no fast path: the log-density and its `Summand`s."""
    return model.stage_query(_collect_unconstrained_summands, model.unconstrained_example, layout=model.layout)


class FactoredDensity(NamedTuple):
    """A log-density in parts. Each is a function of a flat unconstrained vector, and keeps the fast paths.

    `weighted` takes the vector and one weight for each of the model's summands, of which `is_likelihood` flags the
    likelihoods. A prior's weight also multiplies the log-Jacobian of the parameters that it declares. Weights are
    arguments, so all the parts and all temperatures share one compiled function.
    """

    weighted: Staged
    is_likelihood: np.ndarray

    def compute_log_prior(self, z: ArrayLike) -> jax.Array:
        """The log-prior, with the log-Jacobian."""
        return self.compute_tempered(z, 0.0)

    def compute_log_likelihood(self, z: ArrayLike) -> jax.Array:
        """The log-likelihood."""
        return self.weighted(z, jnp.asarray(self.is_likelihood, float))

    def compute_tempered(self, z: ArrayLike, inverse_temperature: ArrayLike) -> jax.Array:
        """The log-prior plus `inverse_temperature` times the log-likelihood, from one pass over the data."""
        return self.weighted(z, jnp.where(self.is_likelihood, inverse_temperature, 1.0))


def lower_factored_density(model: Model) -> FactoredDensity:
    """The log-density as a separate log-prior and log-likelihood. The model's inputs must be concrete."""
    assert not model.discrete_names, "Use the model of `Kernel.summed`."
    is_likelihood = np.array([term.kind == "likelihood" for term in model.structure.summands])
    example = model.unconstrained_example, jax.ShapeDtypeStruct(is_likelihood.shape, np.float64)
    weighted = _lower_function(model, None, _collect_weighted_summands, example, layout=model.layout)
    return FactoredDensity(weighted, is_likelihood)


def lower_log_kernel(model: Model) -> Staged:
    """Log kappa of a dict of constrained parameters."""
    if model.is_traced:
        return model.stage_differentiable(queries.log_kernel, model.example)
    return _lower_function(model, None, _collect_summands, model.example)


def get_computation_paths(model: Model) -> dict[str, str]:
    """How each summand is computed."""
    paths: Mapping[str, str] = {}
    if not model.is_traced:
        example = model.unconstrained_example
        paths = _plan_fast_paths(model, None, _collect_unconstrained_summands, example, layout=model.layout).paths
    return {term.name: paths.get(term.name, "general") for term in model.structure.summands}


class _BoundPlan(NamedTuple):
    """A plan, the arrays that it reads, and by term the fast path that they allow and its summary of them."""

    plan: FastPathPlan
    arrays: Sequence[jax.Array]
    paths: dict[str, str]
    summaries: dict[str, Any]


def _lower_function(
    model: Model, blocked: bool | None, query: Callable[..., _Collected], example: object, **static: Hashable
) -> Staged:
    bound = _plan_fast_paths(model, blocked, query, example, **static)
    return bound.plan.bind_data(bound.arrays, bound.summaries, guard_gradient if model.has_missing else None)


def _plan_fast_paths(
    model: Model, blocked: bool | None, query: Callable[..., _Collected], example: object, **static: Hashable
) -> _BoundPlan:
    use_blocks = not has_accelerator() if blocked is None else blocked

    def summarize_data() -> _BoundPlan:
        traced = model.stage_query(query, example, **static)
        key = traced.code, len(traced.arrays), use_blocks
        plan = _plans.get(key, lambda: FastPathPlan(*key))
        return _BoundPlan(plan, traced.arrays, *plan.summarize_data(traced.arrays))

    return model.cache_per_binding((query, use_blocks), summarize_data)


def _compute_totals(scope: Scope) -> tuple[dict[str, jax.Array], dict[str, Summand | None]]:
    """Each summand's total, and the likelihoods that might have a fast path."""
    totals, summands = {}, {}
    for term in scope.structure.summands:
        if term.observes:
            total = jnp.sum(scope.compute_log_probs(term))
            distribution, observations = scope.get_distribution(term), scope.get_observations(term)
            summands[term.name] = Summand.from_distribution(distribution, observations, total)
        totals[term.name] = scope.apply_weight(term, total) if term.observes else scope.compute_total(term)
    return totals, summands


def _collect_summands(scope: Scope, parameters: Mapping[str, jax.Array]) -> _Collected:
    totals, summands = _compute_totals(scope.set_parameters(parameters))
    return scope.sum_totals(totals), summands


def _collect_unconstrained_summands(scope: Scope, z: jax.Array, *, layout: ParameterLayout) -> _Collected:
    return _collect_summands(scope.set_unconstrained(z, layout), {})


def _collect_weighted_summands(
    scope: Scope, point: tuple[jax.Array, jax.Array], *, layout: ParameterLayout
) -> _Collected:
    z, weights = point
    totals, summands = _compute_totals(scope.set_unconstrained(z, layout))
    for name, log_jacobian in scope.log_jacobians.items():
        owner = scope.structure.owners[name].name
        # A raw prior inside an integral is no summand of its own.
        key = owner if owner in totals else next(iter(scope.structure.integrals))
        totals[key] += log_jacobian
    # At weight 0 a term is absent, also where it is -inf.
    return jnp.sum(weights * jnp.where(weights == 0, 0.0, jnp.stack(list(totals.values())))), summands
