"""Closed forms for beta effects of binomial or Bernoulli rows, and for gamma effects of Poisson rows."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpyro.distributions as dist
from jax.extend.core import JaxprEqn, Var
from jax.scipy.special import gammaln

from logdens.distributions import Beta, Gamma
from logdens.distributions.scoring import compute_log_prob, get_element_mask
from logdens.distributions.special import log_gamma_ratio
from logdens.marginalization.effects import strip_wrappers
from logdens.marginalization.partial_evaluation import evaluate_partially
from logdens.marginalization.separability import GroupDependence, propagate_dependence
from logdens.model.scope import Scope
from logdens.model.terms import Term
from logdens.tracing.jaxprs import Atom, extract_jaxpr, filter_variables, find_descendants
from logdens.tracing.primitives import is_broadcast_or_reshape

_SELECTIONS = frozenset({"gather", "slice", "transpose"})
# The assumed rounding error of one log-density, in units of the machine epsilon.
_ROUNDING_ULPS = 16


class _Rows(NamedTuple):
    """A likelihood `term`, and the group index of each of its observations."""

    term: Term
    groups: jax.Array


class ConjugateEvaluation:
    """The integral over the vector `effect` at the parameters of `scope`, inside a trace. See `match_conjugate_pair`.

    Each group's integral is the joint density over the posterior density, both at the posterior mean. A difference of
    log-beta or log-gamma functions would cancel at large counts.
    """

    def __init__(self, scope: Scope, effect: str, likelihoods: Sequence[_Rows]) -> None:
        self._scope, self._effect, self._likelihoods = scope, effect, likelihoods
        self._prior = _create_scope(scope, effect, None).get_prior(effect)
        base, ones = strip_wrappers(self._prior, dist.ExpandedDistribution), jnp.ones(self._prior.shape())
        self._is_beta = is_beta = isinstance(base, dist.Beta)
        self._arguments = (base.concentration1, base.concentration0) if is_beta else (base.concentration, base.rate)
        # The sufficient statistics: each group's count, and its failures or its exposure.
        self._statistics, unit_scope = [0 * ones, 0 * ones], _create_scope(scope, effect, ones)
        for rows in likelihoods:
            distribution, counts = unit_scope.get_distribution(rows.term), unit_scope.get_observations(rows.term)
            family, mask = _get_family(distribution), get_element_mask(distribution)
            complement = getattr(family, "total_count", 1) - counts if is_beta else family.rate
            for index, values in enumerate((counts, complement)):
                self._statistics[index] += self._sum_by_group(
                    rows, values if mask is None else jnp.where(mask, values, 0)
                )
        first, second = map(jnp.add, self._arguments, self._statistics)
        self._posterior = (Beta if is_beta else Gamma)(first, second)
        limits = jnp.finfo(ones.dtype)
        mean = jnp.minimum(first / (first + second), 1 - limits.eps) if is_beta else first / second
        # The ratio is the same at every point, so the point needs no derivative.
        self._mean = jax.lax.stop_gradient(jnp.maximum(mean, jnp.sqrt(limits.tiny)))

    def compute_log_integral(self, by_group: bool) -> jax.Array:
        log_prior, log_posterior, log_likelihood = self._compute_log_densities()
        # The densities' derivatives cancel at large concentrations, and those of this equivalent form do not.
        ratio = self._compute_log_density_ratio(self._mean)
        ratio = jax.lax.stop_gradient(log_prior - log_posterior) + (ratio - jax.lax.stop_gradient(ratio))
        values = jnp.where(jnp.isneginf(log_prior) | jnp.isneginf(log_likelihood), -jnp.inf, ratio + log_likelihood)
        return values if by_group else jnp.sum(values)

    def compute_from_statistics(self) -> jax.Array:
        """Return the log integral at a point that depends only on the statistics, so that the rows are hoisted.

        Its rounding error is the machine epsilon times the counts.
        """
        count, complement = self._statistics
        point = jax.lax.stop_gradient((count + 0.5) / (complement + 1 + (count if self._is_beta else 0)))
        return jnp.sum(self._compute_log_density_ratio(point)) + jnp.sum(self._compute_log_likelihoods(point))

    def describe_posterior(self) -> tuple[jax.Array, jax.Array, jax.Array]:
        """Return the two arguments of each group's posterior, and the sum of their log normalizing constants."""
        first, second = map(jnp.add, self._arguments, self._statistics)
        rest = gammaln(second) - gammaln(first + second) if self._is_beta else -first * jnp.log(second)
        return first, second, jnp.sum(gammaln(first) + rest)

    def estimate_errors(self) -> jax.Array:
        """Return each group's rounding error."""
        magnitudes = sum(map(jnp.abs, self._compute_log_densities()), jnp.ones_like(self._mean))
        return magnitudes * _ROUNDING_ULPS * float(jnp.finfo(self._mean.dtype).eps)

    def draw_effects(self, key: jax.Array) -> Mapping[str, jax.Array]:
        return {self._effect: jnp.asarray(self._posterior.sample(key))}

    def _compute_log_densities(self) -> tuple[jax.Array, jax.Array, jax.Array]:
        """Return each group's log-prior, log-posterior and log-likelihood at the posterior mean."""
        log_prior, log_posterior = (compute_log_prob(each, self._mean) for each in (self._prior, self._posterior))
        return jnp.asarray(log_prior), jnp.asarray(log_posterior), self._compute_log_likelihoods(self._mean)

    def _compute_log_likelihoods(self, point: jax.Array) -> jax.Array:
        scope = _create_scope(self._scope, self._effect, point)
        by_term = (self._sum_by_group(rows, scope.compute_log_probs(rows.term)) for rows in self._likelihoods)
        return sum(by_term, jnp.zeros_like(point))

    def _compute_log_density_ratio(self, point: jax.Array) -> jax.Array:
        """Return the log-prior less the log-posterior at `point`, from rising factorials."""
        (a, b), (count, complement) = self._arguments, self._statistics
        ratio = _compute_log_rising_factorial(a, count) - count * jnp.log(point)
        if self._is_beta:
            ratio += _compute_log_rising_factorial(b, complement) - complement * jnp.log1p(-point)
            return ratio - _compute_log_rising_factorial(a + b, count + complement)
        return ratio - a * jnp.log1p(complement / b) - count * jnp.log(b + complement) + complement * point

    def _sum_by_group(self, rows: _Rows, values: jax.Array) -> jax.Array:
        values = jnp.broadcast_to(values, rows.groups.shape).astype(float).ravel()
        return self._scope.apply_weight(
            rows.term, jax.ops.segment_sum(values, rows.groups.ravel(), self._prior.shape()[0])
        )


def match_conjugate_pair(scope: Scope, effects: tuple[str, ...]) -> ConjugateEvaluation | None:
    """Return the closed form if `effects` is one vector that is proved conjugate to all terms that read it.

    Each probability must be one element of the vector, and each rate a multiple of one element.
    """
    effect, owner = effects[0], scope.structure.owners[effects[0]]
    if len(effects) > 1 or owner.name in scope.inputs.weights:
        return None
    prior = _create_scope(scope, effect, None).get_prior(effect)
    base = strip_wrappers(prior, dist.ExpandedDistribution)
    if not isinstance(base, dist.Beta | dist.Gamma) or len(prior.shape()) != 1:
        return None
    likelihoods = []
    for term in scope.structure.get_dependent_terms(effects):
        if term is not owner:
            if (groups := _find_row_groups(scope, effect, prior, term) if term.observes else None) is None:
                return None
            likelihoods.append(_Rows(term, groups))
    return ConjugateEvaluation(scope, effect, likelihoods)


def _create_scope(outer: Scope, effect: str, value: jax.Array | None) -> Scope:
    """Return a scope of the joint model, with `effect` at `value` and the other parameters as in `outer`."""
    scope = Scope(outer.structure.joint, outer.inputs, outer.verified)
    scope.source = outer.get_value
    return scope if value is None else scope.set_parameters({effect: value})


def _compute_log_rising_factorial(start: jax.Array, count: jax.Array) -> jax.Array:
    return log_gamma_ratio(start, count) + count * jnp.log(start)


def _get_family(distribution: dist.Distribution) -> dist.Distribution:
    return strip_wrappers(distribution, dist.ExpandedDistribution, dist.MaskedDistribution)


def _find_row_groups(scope: Scope, effect: str, prior: dist.Distribution, term: Term) -> jax.Array | None:
    """Return the index into `effect` of each observation of `term`, or None unless `term` is conjugate to `prior`."""
    is_beta = isinstance(_get_family(prior), dist.Beta)
    families, name = ((dist.BinomialProbs, dist.BernoulliProbs), "probs") if is_beta else ((dist.Poisson,), "rate")

    def get_arguments(value: jax.Array) -> tuple[jax.Array, list[object]] | None:
        inner = _create_scope(scope, effect, value)
        distribution = inner.get_distribution(term)
        if not isinstance(family := _get_family(distribution), families):
            return None
        arguments = family.get_args()
        argument = jnp.broadcast_to(arguments.pop(name), inner.get_observations(term).shape)
        return argument, [*arguments.values(), get_element_mask(distribution)]

    residual = evaluate_partially(get_arguments, jax.ShapeDtypeStruct(prior.shape(), jnp.result_type(float)))
    if residual.outputs is None:
        return None
    (argument, others), equations, inputs = residual.outputs, residual.jaxpr.eqns, residual.jaxpr.invars
    varying = find_descendants(equations, inputs[-1:])
    if not varying.isdisjoint(filter_variables(jax.tree.leaves(others))):
        return None
    if not _is_selection(equations, varying, argument, allow_factors=not is_beta):
        return None
    indices = GroupDependence(jnp.arange(prior.shape()[0], dtype=jnp.int32))
    (dependence,) = propagate_dependence(extract_jaxpr(equations, inputs, [argument]), [*residual.operands, indices])
    return dependence.indices if isinstance(dependence, GroupDependence) else None


def _is_selection(equations: Sequence[JaxprEqn], varying: set[Var], output: Atom, allow_factors: bool) -> bool:
    """Return whether each element of `output` is one element of the input, or with `allow_factors` a multiple of it."""
    for eqn in reversed(equations):
        if any(var is output for var in eqn.outvars):
            operands, name = [var for var in filter_variables(eqn.invars) if var in varying], eqn.primitive.name
            if len(operands) != 1:
                return False
            is_first = operands[0] is eqn.invars[0]
            is_scaling = allow_factors and (name == "mul" or (name == "div" and is_first))
            if not (is_scaling or (is_first and (name in _SELECTIONS or is_broadcast_or_reshape(eqn)))):
                return False
            output = operands[0]
    return True
