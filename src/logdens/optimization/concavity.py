"""A proof that a posterior is log-concave, and so has a single mode, given a few of its parameters or none."""

import math

import jax
import jax.numpy as jnp
from jax.extend.core import Var
from numpyro.distributions import constraints

from logdens.distributions.base import convert_distribution
from logdens.distributions.domains import get_base_constraint
from logdens.distributions.truncation import Truncated
from logdens.distributions.wrappers import unwrap_distribution
from logdens.model.bound import Model
from logdens.model.scope import Scope
from logdens.tracing.jaxprs import filter_variables, find_descendants
from logdens.tracing.primitives import find_linear_operands

# The log-density of each family is concave jointly in its value and this argument, or for a rate in its log.
_CONCAVE_ARGUMENTS = {
    **dict.fromkeys(("Normal", "MultivariateNormal", "Laplace", "Logistic", "Gumbel"), "loc"),
    **dict.fromkeys(("Bernoulli", "Binomial", "Categorical", "Multinomial"), "logits"),
    "Poisson": "rate",
    "Flat": "",
}
# With those, the priors that have one mode in unconstrained coordinates, also when they are truncated.
_UNIMODAL_PRIORS = {
    *_CONCAVE_ARGUMENTS,
    *("StudentT", "Cauchy", "HalfNormal", "HalfCauchy", "Exponential", "Gamma", "InverseGamma", "LogNormal"),
    *("Uniform", "Beta"),
}
# A search from both ends of each coordinate covers only so many of them.
_MAX_NONCONCAVE_SIZE = 8


def is_log_concave(model: Model) -> bool:
    """Whether all parameters are real, and enter only the affine predictors of log-concave families.

    That covers generalized linear models with known scales. Integrating parameters out preserves the property.
    """
    return find_nonconcave_parameters(model) == ()


def find_nonconcave_parameters(model: Model) -> tuple[str, ...] | None:
    """The few parameters given which `model` is log-concave, or None if that is not proved.

    They are bounded or have a heavy-tailed prior, and enter the model only through sums, products and square roots.
    That covers generalized linear and mixed models with unknown scales.
    """
    joint = model.joint
    for name, metadata in joint.term_metadata.items():
        is_prior = joint.structure.terms[name].kind == "prior"
        if metadata.family is None or not (is_prior or metadata.family in _CONCAVE_ARGUMENTS):
            return None
    names = None if joint.discrete_names else joint.cache_per_shape("concavity", lambda: _prove_concavity(joint))
    return None if names is None or not model.structure.marginalized_names.isdisjoint(names) else names


def _prove_concavity(model: Model) -> tuple[str, ...] | None:
    if (traced := model.trace_query(_collect_arguments, model.example)).shapes is None:
        return None
    jaxpr = traced.code.jaxpr
    given, *groups = jax.tree.unflatten(traced.code.result, jaxpr.outvars)
    if sum(math.prod(model.layout.shapes[name]) for name in given) > _MAX_NONCONCAVE_SIZE:
        return None
    parameters = dict(zip(sorted(model.example), jaxpr.invars[len(jaxpr.invars) - len(model.example) :], strict=True))
    varying = find_descendants(jaxpr.eqns, parameters.values())
    linear = find_descendants(jaxpr.eqns, [var for name, var in parameters.items() if name not in given])
    # An affine value is linear in the other parameters, with coefficients that are algebraic in the given ones.
    affine, exponential = set(parameters.values()), set[Var]()
    for eqn in jaxpr.eqns:
        name, operands = eqn.primitive.name, varying.intersection(filter_variables(eqn.invars))
        is_linear = [isinstance(atom, Var) and atom in linear for atom in eqn.invars]
        is_varying = [isinstance(atom, Var) and atom in varying for atom in eqn.invars]
        if name == "mul":
            is_affine = not all(is_linear)
        else:
            is_affine = (name == "sqrt" and not any(is_linear)) or find_linear_operands(eqn, is_varying) is not None
        if operands <= affine and is_affine:
            affine.update(eqn.outvars)
        elif (operands <= affine and name == "exp") or (
            operands <= exponential and name in ("mul", "broadcast_in_dim", "reshape")
        ):
            exponential.update(eqn.outvars)
    pairs = zip(groups, (affine, exponential, affine - linear), strict=True)
    is_proved = all(varying.intersection(filter_variables(atoms)) <= allowed for atoms, allowed in pairs)
    return tuple(given) if is_proved else None


def _collect_arguments(scope: Scope, parameters: dict[str, jax.Array]) -> tuple[object, ...] | None:
    """The parameters that are not concave, then the predictors, the rates and the other arguments of all terms."""
    scope.set_parameters(parameters)
    given: dict[str, jax.Array] = {}
    predictors: list[jax.Array] = []
    rates: list[jax.Array] = []
    constants: list[jax.Array] = []
    for name in scope.structure.parameters:
        prior = convert_distribution(scope.get_prior(name))
        family = unwrap_distribution(prior)
        if get_base_constraint(prior.support) is not constraints.real or family.name not in _CONCAVE_ARGUMENTS:
            given[name] = parameters[name]
        if (
            unwrap_distribution(family.base_dist) if isinstance(family, Truncated) else family
        ).name not in _UNIMODAL_PRIORS:
            return None
    for term in scope.structure.summands:
        distribution = convert_distribution(scope.get_distribution(term))
        family, leaves = unwrap_distribution(distribution), jax.tree.leaves(distribution)
        name = _CONCAVE_ARGUMENTS.get(family.name, "")
        indices = [index for index, leaf in enumerate(leaves) if leaf is vars(family).get(name)]
        if indices:
            (rates if name == "rate" else predictors).append(jnp.asarray(leaves.pop(indices[0])))
        constants += [leaf for leaf in leaves if isinstance(leaf, jax.Array)]
    return given, predictors, rates, constants
