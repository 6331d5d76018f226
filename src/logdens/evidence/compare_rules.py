"""When a ratio of two kernels' integrals is a Bayes factor.

A term that is not normalized shifts log Z by an unknown constant, which cancels only if it is the same in every model:

- A prior's constant is an integral over its parameters. It depends on the term, on the values of the data and fixed
  parameters that the term reads, and on the priors of the free parameters that it reads.
- A likelihood's constant is by definition independent of the parameters. It may depend on the data, and on any argument
  that no model treats as a function of its free parameters.
"""

import itertools
from collections.abc import Collection, Hashable, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from logdens.core.errors import ModelError, format_names
from logdens.evidence.observations import describe_mismatch, get_observations
from logdens.model import calls
from logdens.model.binding import get_all_data
from logdens.model.bound import Model
from logdens.model.data import is_same_data
from logdens.model.kernel import Kernel
from logdens.model.scope import Scope
from logdens.model.terms import Term
from logdens.tracing.fingerprint import compute_array_key, compute_fingerprint
from logdens.tracing.jaxprs import extract_jaxpr, find_ancestors


class _TermFingerprint(NamedTuple):
    """A term as a function of the named `arguments`, with all other values that it reads among its `constants`."""

    arguments: tuple[str, ...]
    code: Hashable
    constants: tuple[Hashable, ...]


def require_comparable(kernels: Mapping[str, Kernel]) -> None:
    """Raise `ModelError` unless each log Z is a marginal likelihood of the same data, up to one shared constant."""
    models = {name: kernel.model for name, kernel in kernels.items()}
    varying = {
        name for model in models.values() for name in model.structure.get_dependent_names(model.structure.parameters)
    }
    unnormalized = {
        name: [term for term in model.structure.summands if _explain_unknown_constant(model, term)]
        for name, model in models.items()
    }
    for (name, model), (other_name, other) in itertools.permutations(models.items(), 2):
        unmatched = list(unnormalized[other_name])
        for term in unnormalized[name]:
            match = next((each for each in unmatched if has_same_constant(model, term, other, each, varying)), None)
            if match is None:
                inputs = sorted(model.structure.get_dependencies(term).difference(term.declares))
                condition = f", with the same values or priors of {format_names(inputs)}" if inputs else ""
                raise ModelError(
                    f"In model {name!r}, the {term.label} {_explain_unknown_constant(model, term)} It would cancel if "
                    f"every model had the identical term{condition}, but model {other_name!r} does not."
                )
            unmatched.remove(match)
    observations = {name: get_observations(model, model.structure.terms) for name, model in models.items()}
    first, *others = models
    for other_name in others:
        if mismatch := describe_mismatch(observations[first], observations[other_name]):
            raise ModelError(
                f"Models {first!r} and {other_name!r} are of different observed data: {mismatch}. A Bayes factor "
                "compares probabilities of the same observations."
            )


def _explain_unknown_constant(model: Model, term: Term) -> str | None:
    """Return why `term` is not known to be normalized, with the fix, or None if it is."""
    metadata, weight = model.term_metadata[term.name], model.get_weight(term.name)
    if weight != 1:
        return f"is tempered by {weight:g}, so it is not normalized. Use the untempered term."
    if not metadata.constant_known:
        fix = "Pass normalized=True if it keeps every constant." if term.raw else "Use one that is normalized."
        return f"has an unknown constant, which would shift log Z by any amount. {fix}"
    if not metadata.proper:
        return "is improper or not normalized, so its scale, and with it Z, is arbitrary. Use a proper prior."
    if not model.structure.fixed.isdisjoint(term.declares):
        return "is no longer normalized, since some of its parameters are fixed. Write the prior of the others."
    return None


def has_same_constant(model: Model, term: Term, other: Model, other_term: Term, varying: Collection[str]) -> bool:
    """Whether two terms provably lack the same constant. `varying` names what some model makes depend on parameters."""
    if _get_metadata(model, term) != _get_metadata(other, other_term):
        return False
    pairs = (model, term), (other, other_term)
    if term.kind == "prior":
        return _fingerprint_prior(*pairs[0]) == _fingerprint_prior(*pairs[1])
    if term.raw and term.function is other_term.function:
        # One function may serve arguments of different shapes, whose traces differ.
        first, second = (_evaluate_constant_arguments(*pair, varying) for pair in pairs)
        if first is not None and second is not None:
            return first.keys() == second.keys() and all(is_same_data(first[name], second[name]) for name in first)
    return _fingerprint_term(*pairs[0], varying) == _fingerprint_term(*pairs[1], varying)


def _get_metadata(model: Model, term: Term) -> Hashable:
    declared = sorted((name, model.example[name].shape) for name in term.declares if name in model.example)
    return term.kind, model.get_weight(term.name), model.term_metadata[term.name].shape, tuple(declared)


def _fingerprint_prior(model: Model, term: Term) -> Hashable:
    """Fingerprint a prior term together with the priors of all free parameters upstream of it."""
    fingerprints, pending = {}, [term]
    while pending:
        current = pending.pop()
        fingerprints[current] = _fingerprint_term(model, current, ())
        owners = {model.structure.owners[name] for name in fingerprints[current].arguments}
        pending += owners.difference(fingerprints, pending)
    return fingerprints[term], frozenset((_get_metadata(model, each), value) for each, value in fingerprints.items())


def _fingerprint_term(model: Model, term: Term, varying: Collection[str]) -> _TermFingerprint:
    """Fingerprint `term` as a function of the free parameters and of those of its arguments that are in `varying`."""
    names = tuple(name for name in term.function.names if name in varying and name in model.structure.owners)
    examples = model.example | model.trace_query(_get_array_values, model.example, names=names).shapes
    function = model.stage_query(_score_term, examples, name=term.name)
    jaxpr, array_count = function.code.jaxpr, len(function.arrays)
    used = find_ancestors(jaxpr.eqns, jaxpr.outvars)
    constants = {var: array for var, array in zip(jaxpr.invars, function.arrays, strict=False) if var in used}
    variables = zip(sorted(examples), jaxpr.invars[array_count:], strict=True)
    arguments = {name: var for name, var in variables if var in used}
    code = compute_fingerprint(extract_jaxpr(jaxpr.eqns, [*constants, *arguments.values()], jaxpr.outvars))
    return _TermFingerprint(tuple(arguments), code, tuple(map(compute_array_key, constants.values())))


def _evaluate_constant_arguments(model: Model, term: Term, varying: Collection[str]) -> dict[str, Any] | None:
    """Return the data and the other constant arguments of `term`, or None if one of them is not an array."""
    values = {name: value for name, value in get_all_data(model.inputs).items() if name in term.function.names}
    names = tuple(name for name in term.function.names if name in model.structure.owners and name not in varying)
    if names:
        point = {name: np.ones(example.shape) for name, example in model.example.items()}
        values |= calls.compute_value(model.stage_query(_get_array_values, model.example, names=names), point)
    return values if values.keys() >= set(names) else None


def _get_array_values(
    scope: Scope, parameters: Mapping[str, jax.Array], *, names: tuple[str, ...]
) -> dict[str, jax.Array | np.ndarray]:
    """Return the arrays among the values of `names`. A derived size or a helper object stays part of the term."""
    values = {name: scope.set_parameters(parameters).get_value(name) for name in names}
    return {name: value for name, value in values.items() if isinstance(value, jax.Array | np.ndarray)}


def _score_term(scope: Scope, values: Mapping[str, jax.Array], *, name: str) -> jax.Array:
    return scope.set_parameters(values).compute_log_probs(scope.structure.terms[name])
