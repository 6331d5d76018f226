"""Evaluation of the terms inside an integral, at standardized effects."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpyro.distributions as dist

from logdens.compiler.links import score_with_link
from logdens.distributions.bijection import constrain, get_unconstrained_shape
from logdens.distributions.location import LocationScale
from logdens.distributions.matrices import multiply_vector
from logdens.distributions.scoring import (
    compute_log_prob,
    compute_unconstrained_log_prob,
    find_violations,
    get_element_mask,
)
from logdens.model.scope import Scope
from logdens.model.terms import Term

# Families that are log-concave in one argument, or in its log, with the others held fixed.
_CONCAVE_ARGUMENTS = {dist.BernoulliLogits: "logits", dist.BinomialLogits: "logits", dist.Logistic: "loc"}
_LOG_CONCAVE_ARGUMENTS = {dist.Poisson: "rate", dist.NegativeBinomial2: "mean"}
# A product with a matrix up to this order is faster as fused elementwise arithmetic.
_MAX_FUSED_SIZE = 3


class TermArrays[T](NamedTuple):
    """The intermediate values of one term: arrays while it is traced, and atoms of the jaxpr afterwards.

    `log_densities` are smooth in `inputs`. They are concave if `linear_argument` is affine or `exponential_argument`
    is log-affine, and `other_arguments` are constant. `invalid_flags` are true where an argument is invalid.
    `binary_outcomes` holds the value and the mask of a Bernoulli likelihood.
    """

    log_densities: T
    invalid_flags: Sequence[T] = ()
    inputs: Sequence[T] = ()
    linear_argument: T | None = None
    exponential_argument: T | None = None
    other_arguments: Sequence[T] = ()
    binary_outcomes: tuple[T, T] | None = None


class EffectScope:
    """The joint model at the parameters of `outer` and at `unconstrained` effects, one array for each.

    A location-scale prior is evaluated in non-centred form. The centred form would lose the effects to rounding when
    the scale is small relative to the location. So is a multivariate normal prior, for the effects
    in `vector_names`.
    """

    def __init__(self, outer: Scope, unconstrained: Mapping[str, jax.Array], vector_names: Collection[str]) -> None:
        self._outer, self._unconstrained, self._vector_names = outer, unconstrained, vector_names
        self._scope = Scope(outer.structure.joint, outer.inputs, outer.verified)
        self._scope.source = self._resolve_parameter
        self._log_priors: dict[str, jax.Array] = {}
        self.log_jacobians: dict[str, jax.Array] = {}
        # The log Jacobian from the standardized effects to the unconstrained values of the joint model.
        self.log_scale: jax.Array | float = 0.0
        self.values = {name: self._scope.get_value(name) for name in unconstrained}

    def evaluate_term(self, term: Term) -> TermArrays[jax.Array]:
        """Return the log-densities of `term`, with the values that determine their concavity and smoothness."""
        scope, verified = self._scope, self._scope.verified.get(term.name, ())
        if term.raw:
            log_densities = scope.compute_log_probs(term)
            return TermArrays(log_densities, inputs=[log_densities])
        distribution = strip_wrappers(scope.get_distribution(term), dist.Independent)
        invalid_flags = [
            jnp.any(flags) for rule, flags in find_violations(distribution).items() if rule not in verified
        ]
        if term.name in self._log_priors:
            return TermArrays(self._log_priors[term.name], invalid_flags)
        with scope.annotate_errors(term):
            log_densities = score_with_link(distribution, scope.get_observations(term), verified)
        base = strip_wrappers(distribution, dist.ExpandedDistribution, dist.MaskedDistribution, dist.Independent)
        inputs = [log_densities] if "Laplace" in base.name else jax.tree.leaves(base)
        arrays = TermArrays(log_densities, invalid_flags, [each for each in inputs if isinstance(each, jax.Array)])
        if isinstance(base, dist.BernoulliLogits) and all(
            rule in verified for rule in find_violations(base, 0) if "value" in rule
        ):
            mask = get_element_mask(distribution)
            mask = jnp.broadcast_to(True if mask is None else mask, log_densities.shape)
            arrays = arrays._replace(binary_outcomes=(scope.get_observations(term), mask))
        for family, name in (_CONCAVE_ARGUMENTS | _LOG_CONCAVE_ARGUMENTS).items():
            if isinstance(base, family):
                others = base.get_args()
                argument = others.pop(name)
                arrays = arrays._replace(other_arguments=list(others.values()))
                if family in _CONCAVE_ARGUMENTS:
                    return arrays._replace(linear_argument=argument)
                return arrays._replace(exponential_argument=argument)
        return arrays

    def _resolve_parameter(self, name: str) -> jax.Array:
        if name not in self._unconstrained:
            return self._outer.get_value(name)
        term, prior, u = self._scope.structure.owners[name], self._scope.get_prior(name), self._unconstrained[name]
        with self._scope.annotate_errors(term):
            if term.raw:
                value, self.log_jacobians[name] = constrain(prior.support, u)
            elif (non_centred := _transform_non_centred(prior, u, name in self._vector_names)) is None:
                value, self._log_priors[name], self.log_jacobians[name] = compute_unconstrained_log_prob(
                    strip_wrappers(prior, dist.Independent), u, self._scope.verified.get(name, ())
                )
            else:
                value, self._log_priors[name], log_scale, log_value = non_centred
                self.log_scale += jnp.sum(jnp.broadcast_to(log_scale, u.shape))
                if name in self._scope.inputs.weights:  # Untempered, the density's scale factor cancels the Jacobian.
                    log_jacobian = log_scale + log_value
                    self._log_priors[name] = self._log_priors[name] - log_jacobian
                    self.log_jacobians[name] = jnp.sum(jnp.broadcast_to(log_jacobian, self._log_priors[name].shape))
        return value


def compute_unconstrained_shapes(scope: Scope, names: tuple[str, ...]) -> dict[str, tuple[int, ...]]:
    """Return the unconstrained shape of each effect in `names`."""
    shapes: dict[str, tuple[int, ...]] = {}

    def record_shapes() -> None:
        inner = Scope(scope.structure.joint, scope.inputs, scope.verified)
        inner.source = lambda name: jnp.ones(inner.get_prior(name).shape()) if name in names else scope.get_value(name)
        shapes.update(
            {
                name: get_unconstrained_shape(inner.get_prior(name).support, inner.get_prior(name).shape())
                for name in names
            }
        )

    jax.make_jaxpr(record_shapes)()
    return shapes


def strip_wrappers(distribution: dist.Distribution, *wrappers: type[dist.Distribution]) -> dist.Distribution:
    """Return the distribution inside any nesting of `wrappers`."""
    while isinstance(distribution, wrappers):
        distribution = distribution.base_dist
    return distribution


def _transform_non_centred(
    prior: dist.Distribution, u: jax.Array, whiten_vectors: bool
) -> tuple[jax.Array, jax.Array, jax.Array, jax.Array | float] | None:
    """Return the effects for standardized `u`, and the log-density of `u`; None for other priors.

    The other two results are the log Jacobians from `u` to the unconstrained value, and from that to the effects.
    """
    base = strip_wrappers(prior, dist.ExpandedDistribution, dist.Independent)
    if isinstance(base, LocationScale):
        family: Callable[..., dist.Distribution] = type(base)
        standard = family(**(base.get_args() | {"loc": 0.0, "scale": 1.0}))
        return (
            base.loc + base.scale * u,
            compute_log_prob(standard, u, find_violations(standard, u)),
            jnp.log(base.scale),
            0.0,
        )
    if isinstance(base, dist.LogNormal):
        log_value = base.loc + base.scale * u
        return jnp.exp(log_value), _score_standard_normal(u), jnp.log(base.scale), log_value
    if isinstance(base, dist.MultivariateNormal) and whiten_vectors:
        if u.shape[-1] <= _MAX_FUSED_SIZE:
            value = base.loc + (base.scale_tril * u[..., None, :]).sum(-1)
        else:
            value = base.loc + multiply_vector(base.scale_tril, u)
        return value, _score_standard_normal(u), jnp.log(jnp.diagonal(base.scale_tril, axis1=-2, axis2=-1)), 0.0
    return None


def _score_standard_normal(u: jax.Array) -> jax.Array:
    return -0.5 * jnp.square(u) - 0.5 * math.log(2 * math.pi)
