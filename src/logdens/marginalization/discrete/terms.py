"""The terms that read discrete parameters, traced once as a function of all parameters."""

import math
from collections.abc import Collection, Iterator, Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpyro.distributions as dist
from jax.extend.core import Literal, Var
from numpyro.distributions.constraints import Constraint

from logdens.compiler.links import score_with_link
from logdens.distributions.base import Family
from logdens.distributions.conditions import union_violations
from logdens.distributions.domains import get_bounds
from logdens.distributions.markov import MarkovChain
from logdens.distributions.scoring import find_violations, get_element_mask, get_prior_support
from logdens.distributions.wrappers import unwrap_distribution
from logdens.marginalization.discrete.lookups import (
    CategoricalLookup,
    CategoricalRows,
    describe_categorical,
    match_lookup,
)
from logdens.marginalization.effects import strip_wrappers
from logdens.model.bound import Model
from logdens.model.functions import find_tracers
from logdens.model.scope import Scope
from logdens.model.terms import Term
from logdens.tracing.jaxprs import Atom, filter_variables, find_descendants
from logdens.tracing.primitives import get_dtype, get_shape, get_size, is_broadcast_or_reshape


class TermOutputs[T](NamedTuple):
    """The outputs for one term: arrays while it is traced, and atoms of the jaxpr afterwards.

    `rows` are its log-densities, and `elements` are those before the sum over an event. `chain` holds the initial and
    the transition log-probabilities of a `MarkovChain` prior. `supports` holds, for each parameter that the term
    declares, its bounds if it is discrete and its support's traced arrays otherwise.
    """

    rows: T
    elements: T
    supports: dict[str, tuple[T, ...]]
    chain: tuple[T, T] | None = None
    categorical: CategoricalRows[T] | None = None


class Addend(NamedTuple):
    """`coefficient * prod(scalars) * sum(array)`, as a part of a term's total. `lookup` computes `array` faster."""

    array: Atom
    coefficient: float = 1.0
    scalars: tuple[Atom, ...] = ()
    lookup: CategoricalLookup | None = None

    @property
    def operands(self) -> tuple[Atom, ...]:
        """The atoms from which `compute_elements` computes the addend."""
        return (*self.scalars, *(self.lookup.atoms if self.lookup else [self.array]))

    def compute_elements(self, *operands: jax.Array) -> jax.Array:
        """Return the flat elements of the addend, given the values of `operands`, whose broadcasts may be delayed."""
        scalars, arrays = operands[: len(self.scalars)], operands[len(self.scalars) :]
        array = self.lookup.compute_log_probs(*arrays) if self.lookup else arrays[0]
        array = jnp.broadcast_to(jnp.asarray(array, float), get_shape(self.array)).ravel()
        return math.prod(scalars, start=array if self.coefficient == 1 else self.coefficient * array)


class DiscreteTerms:
    """The flat `jaxpr` of the terms that read the discrete parameters `names` of a `joint` model.

    Its inputs are `constants`, the leaves of the model's inputs, and then the variables in `parameters`.
    """

    def __init__(self, joint: Model, names: tuple[str, ...]) -> None:
        traced = joint.trace_query(_score_terms, joint.example, names=names)
        self.code, self.jaxpr, self.constants = traced.code, traced.code.jaxpr, traced.arrays
        self.parameters = dict(zip(sorted(joint.example), self.jaxpr.invars[-len(joint.layout) :], strict=True))
        self.outputs: dict[str, TermOutputs[Atom]] = jax.tree.unflatten(traced.code.result, self.jaxpr.outvars)
        self.dependents = {name: find_descendants(self.jaxpr.eqns, [self.parameters[name]]) for name in names}
        self.discrete_dependents: set[Var] = set().union(*self.dependents.values())
        self._producers = {var: eqn for eqn in self.jaxpr.eqns for var in eqn.outvars}

    def find_discrete_sources(self, *atoms: Atom) -> list[str]:
        """Return the discrete parameters from which any of `atoms` is computed."""
        variables = filter_variables(atoms)
        return [name for name, dependents in self.dependents.items() if not dependents.isdisjoint(variables)]

    def get_addends(self, term_name: str, is_split: bool) -> list[Addend]:
        """Return the term's rows, or if `is_split` the arrays that it sums, which may each read fewer elements."""
        outputs = self.outputs[term_name]
        if is_split:
            return list(self._split_sum(Addend(outputs.elements)))
        return [Addend(outputs.rows, lookup=match_lookup(outputs.categorical, self._producers))]

    def _split_sum(self, addend: Addend) -> Iterator[Addend]:
        pending = [addend]
        while pending:
            operands = self._split_once(addend := pending.pop())
            pending += operands
            if not operands:
                yield addend

    def _split_once(self, addend: Addend) -> list[Addend]:
        """The addends of the linear equation that computes `addend.array`; none if there is no such equation."""
        array, coefficient, scalars, _ = addend
        if isinstance(array, Literal) or array not in self.discrete_dependents or array not in self._producers:
            return []
        eqn = self._producers[array]
        name = eqn.primitive.name

        def create_addend(operand: Atom, sign: int = 1, *factors: Atom) -> Addend:
            repeat_count = get_size(array) // max(get_size(operand), 1)
            return Addend(operand, coefficient * sign * repeat_count, scalars + factors)

        if name == "reduce_sum":
            return [Addend(eqn.invars[0], coefficient, scalars)]
        if name in ("add", "sub"):
            return [create_addend(eqn.invars[0]), create_addend(eqn.invars[1], 1 if name == "add" else -1)]
        if name == "neg":
            return [create_addend(eqn.invars[0], -1)]
        if name == "mul":
            for factor, operand in (eqn.invars, eqn.invars[::-1]):
                if not get_shape(factor) and not self.find_discrete_sources(factor):
                    return [create_addend(operand, 1, factor)]
        if is_broadcast_or_reshape(eqn) or (name == "convert_element_type" and get_dtype(array).kind == "f"):
            return [create_addend(eqn.invars[0])]
        return []


def _score_terms(
    scope: Scope, parameters: Mapping[str, jax.Array], *, names: tuple[str, ...]
) -> dict[str, TermOutputs[jax.Array]]:
    # With a source, a raw prior is not masked by its domain, which would hide the sum that it computes.
    scope.source = parameters.__getitem__
    return {term.name: _score_term(scope, term, names) for term in scope.structure.get_dependent_terms(names)}


def _score_term(scope: Scope, term: Term, names: tuple[str, ...]) -> TermOutputs[jax.Array]:
    supports = {name: _get_support_arrays(get_prior_support(scope.get_prior(name))) for name in term.declares}
    if term.raw:
        rows = scope.compute_log_probs(term)
        return TermOutputs(rows, rows, supports)
    distribution = scope.get_distribution(term)
    value = scope.get_observations(term) if term.observes else scope.get_value(term.name)
    verified = scope.verified.get(term.name, ())
    base, mask = strip_wrappers(distribution, dist.Independent), get_element_mask(distribution)
    with scope.annotate_errors(term):
        rows = _score_with_finite_gradient(distribution, value, verified)
        if term.name in names and isinstance(chain := strip_wrappers(base, dist.ExpandedDistribution), MarkovChain):
            return TermOutputs(rows, chain.compute_step_log_probs(value), supports, chain.compute_log_tables())
        elements = rows if base is distribution and mask is None else _score_elements(distribution, value, verified)
        is_verified = term.observes and all(
            rule in verified for rule in find_violations(distribution, value) if rule.startswith("value")
        )
        categorical = describe_categorical(distribution, value) if is_verified else None
        return TermOutputs(rows, elements, supports, None, categorical)


def _get_support_arrays(support: Constraint) -> tuple[jax.Array, ...]:
    return tuple(map(jnp.asarray, get_bounds(support) or ()) if support.is_discrete else find_tracers(support))


def _score_elements(distribution: Family, value: jax.Array, verified: Collection[str]) -> jax.Array:
    """The log-densities before any sum over an event. Here a mask is not reduced over shared arguments."""
    base, mask = unwrap_distribution(distribution), get_element_mask(distribution)
    if mask is None:
        return _score_with_finite_gradient(base, value, verified)
    log_probs = _score_with_finite_gradient(base, jnp.where(mask, value, base._get_feasible_value()), verified)
    return jnp.where(mask.reshape(mask.shape[: mask.ndim - base.event_dim]), log_probs, 0.0)


def _score_with_finite_gradient(distribution: Family, value: jax.Array, verified: Collection[str]) -> jax.Array:
    """Rows outside the support are -inf for some states only, so their gradient must not be NaN."""
    violations = {rule: flags for rule, flags in find_violations(distribution, value).items() if rule not in verified}
    is_outside = union_violations(flags for rule, flags in violations.items() if rule.startswith("value"))
    if is_outside is None:
        log_probs = score_with_link(distribution, value, verified)
    else:
        is_replaced = is_outside.reshape(is_outside.shape + (1,) * distribution.event_dim)
        inside = jnp.where(is_replaced, distribution._get_feasible_value(), value)
        log_probs = jnp.where(is_outside, -jnp.inf, score_with_link(distribution, inside, verified))
    return jnp.broadcast_to(log_probs, value.shape[: value.ndim - distribution.event_dim])
