"""A kernel's terms as `conjugate` reads them: each one's family, and what is proved of its arguments."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax.extend.core import Jaxpr, JaxprEqn, Literal
from numpyro.distributions import constraints

from logdens.core.errors import ModelError, format_names
from logdens.distributions.domains import get_base_constraint
from logdens.distributions.flat import Flat
from logdens.distributions.scoring import get_element_mask
from logdens.distributions.wrappers import unwrap_distribution
from logdens.model import calls
from logdens.model.bound import Model
from logdens.model.scope import Scope
from logdens.model.terms import Term
from logdens.tracing.jaxprs import Atom
from logdens.tracing.primitives import find_linear_operands
from logdens.tracing.proofs import compute_affine_map, find_dependencies
from logdens.tracing.staging import Staged

_FAMILIES = (
    *("Normal", "MultivariateNormal", "Beta", "Uniform", "Dirichlet", "Gamma", "InverseGamma", "Exponential"),
    *("Poisson", "BernoulliProbs", "BinomialProbs", "GeometricProbs", "CategoricalProbs", "MultinomialProbs"),
)
_FLAT = {
    "FlatReal": constraints.real,
    "FlatPositive": constraints.positive,
    "FlatUnit": constraints.unit_interval,
    "FlatSimplex": constraints.simplex,
}
# Each element of these primitives' results is one element of an operand.
_DATA_MOVEMENT = {
    *("broadcast_in_dim", "reshape", "squeeze", "copy", "convert_element_type", "transpose", "rev", "tile"),
    *("slice", "dynamic_slice", "gather", "split", "unstack", "concatenate", "stack", "select_n"),
}
_ROOTS = {"sqrt": 0.5, "rsqrt": -0.5, "square": 2.0}


def build_conjugacy_error(reason: str) -> ModelError:
    return ModelError(
        f"ld.conjugate found no closed form: {reason}. Use ld.normalize for log Z and moments, or ld.sample for draws."
    )


@dataclass(frozen=True)
class ArgumentProof:
    """One argument's index in the traced outputs, the parameters it depends on, and its power of them, if proved."""

    output: int
    parameters: tuple[str, ...]
    power: float | None


class ConjugacyAnalysis:
    """A model's terms, with the elements of its parameters indexed consecutively from 0."""

    def __init__(self, model: Model) -> None:
        self.model = model
        self.shapes = model.layout.shapes
        self.size = 0
        self.elements: dict[str, np.ndarray] = {}
        for name, shape in self.shapes.items():
            self.elements[name] = np.arange(self.size, self.size + math.prod(shape)).reshape(shape)
            self.size += self.elements[name].size
        self.function = model.stage_query(_collect_arguments, model.example)
        self.proofs = model.cache_per_shape("conjugate", lambda: _prove_arguments(self.function, sorted(self.shapes)))

    @property
    def factors(self) -> list["ConjugateFactor"]:
        """The terms that depend on a parameter."""
        every = (ConjugateFactor(self, term, *self.proofs[term.name]) for term in self.model.structure.summands)
        return [factor for factor in every if factor.parameters]

    @cached_property
    def values_at_one(self) -> list[np.ndarray]:
        return self._evaluate_at({name: np.ones(shape) for name, shape in self.shapes.items()})

    @cached_property
    def values_at_index(self) -> list[np.ndarray]:
        return self._evaluate_at({name: np.asarray(numbers + 1.0) for name, numbers in self.elements.items()})

    def _evaluate_at(self, point: Mapping[str, np.ndarray]) -> list[np.ndarray]:
        return [np.asarray(leaf) for leaf in jax.tree.leaves(calls.compute_value(self.function, point))]


@dataclass(frozen=True)
class ConjugateFactor:
    """One term. Its arguments are those of its distribution, plus `value`, which it scores, and `mask`."""

    analysis: ConjugacyAnalysis
    term: Term
    family: str
    proofs: Mapping[str, ArgumentProof]

    @property
    def parameters(self) -> set[str]:
        return {name for proof in self.proofs.values() for name in proof.parameters}

    @cached_property
    def weights(self) -> np.ndarray:
        """The weight of each element of the value, including masks and tempering."""
        shape = self.analysis.values_at_one[self.proofs["value"].output].shape
        return np.broadcast_to(self.analysis.model.get_weight(self.term.name) * self.get_constant("mask"), shape)

    def build_argument_error(self, argument: str, requirement: str) -> ModelError:
        names = format_names(self.proofs[argument].parameters)
        return build_conjugacy_error(
            f"in the {self.term.label}, {argument} depends on {names} but is not proved to be {requirement}"
        )

    def get_constant(self, argument: str) -> np.ndarray:
        """The value of `argument`, which must not depend on a parameter."""
        if self.proofs[argument].parameters:
            raise self.build_argument_error(argument, "known")
        return self.analysis.values_at_one[self.proofs[argument].output]

    def get_monomial(
        self, argument: str, powers: tuple[float, ...], requirement: str
    ) -> tuple[np.ndarray, np.ndarray, float]:
        """`(c, j, k)`, such that each element of the argument is `c * theta[j] ** k`. `j` is 0 wherever `c` is."""
        proof = self.proofs[argument]
        if proof.power not in powers or proof.power is None:
            raise self.build_argument_error(argument, requirement)
        factor, indexed_values = self.analysis.values_at_one[proof.output], self.analysis.values_at_index[proof.output]
        with np.errstate(all="ignore"):
            numbers = np.nan_to_num((indexed_values / factor) ** (1 / proof.power), nan=1)
        return factor, np.rint(numbers).astype(int) - 1, proof.power

    def get_affine_map(self, argument: str) -> tuple[np.ndarray, dict[str, np.ndarray]]:
        """The argument's offset and, for each parameter in it, its matrix, `(*argument.shape, parameter.size)`."""
        proof = self.proofs[argument]
        if not proof.parameters:
            return self.get_constant(argument), {}
        found = compute_affine_map(self.analysis.function, proof.output)
        if found is None:
            raise self.build_argument_error(argument, "linear in them")
        matrices = dict(zip(sorted(self.analysis.shapes), found[1], strict=True))
        return found[0], {name: matrices[name] for name in proof.parameters}


def _collect_arguments(scope: Scope, parameters: Mapping[str, jax.Array]) -> dict[str, dict[str, dict[str, jax.Array]]]:
    """By term, one entry that is named for its family and holds its arguments."""
    scope.set_parameters(parameters)
    found = {}
    for term in scope.structure.summands:
        distribution = None if term.raw else scope.get_distribution(term)
        base = None if distribution is None else unwrap_distribution(distribution)
        family = _get_family(base)
        if base is None or family == "other":
            declared = [scope.get_value(name).sum() for name in term.declares]
            found[term.name] = {family: {"value": scope.compute_total(term) + sum(declared)}}
            continue
        mask = get_element_mask(distribution)
        value = scope.get_observations(term) if term.observes else scope.get_value(term.name)
        arguments = base.get_args() | {"value": value, "mask": True if mask is None else mask}
        found[term.name] = {family: {name: jnp.asarray(array) for name, array in arguments.items()}}
    return found


def _get_family(base: dist.Distribution | None) -> str:
    if isinstance(base, Flat):
        return next((name for name, support in _FLAT.items() if get_base_constraint(base.support) is support), "other")
    # Match the exact class: a subclass may be another density, as NumPyro's Chi2 and LogNormal are.
    is_builtin = type(base).__module__.startswith("logdens.") and isinstance(base, dist.Distribution)
    return type(base).__name__ if is_builtin and type(base).__name__ in _FAMILIES else "other"


def _prove_arguments(function: Staged, names: list[str]) -> dict[str, tuple[str, dict[str, ArgumentProof]]]:
    jaxpr = function.code.jaxpr
    powers = _propagate_powers(jaxpr, len(function.arrays))

    def prove_output(output: int) -> ArgumentProof:
        parameters = tuple(names[position] for position in find_dependencies(function, output))
        return ArgumentProof(output, parameters, powers[jaxpr.outvars[output]] if parameters else None)

    proofs = jax.tree.unflatten(function.code.result, map(prove_output, range(len(jaxpr.outvars))))
    return {term: next(iter(entry.items())) for term, entry in proofs.items()}


def _propagate_powers(jaxpr: Jaxpr, data_count: int) -> dict[Atom, float | None]:
    """Map each variable that depends on a parameter to k if it has the form `data * parameter**k`, else to None.

    The first `data_count` inputs of `jaxpr` are data, and the rest are parameters.
    """
    powers: dict[Atom, float | None] = dict.fromkeys(jaxpr.invars[data_count:], 1.0)
    for eqn in jaxpr.eqns:
        varying = [not isinstance(atom, Literal) and atom in powers for atom in eqn.invars]
        if any(varying):
            found = {powers[atom] for atom, varies in zip(eqn.invars, varying, strict=True) if varies}
            power, change = found.pop(), _get_exponent(eqn, varying)
            proved = None if found or power is None or change is None else power * change
            powers.update(dict.fromkeys(eqn.outvars, proved))
    return powers


def _get_exponent(eqn: JaxprEqn, varying: list[bool]) -> float | None:
    """The power to which an equation raises its varying operand, if it otherwise only scales and rearranges it."""
    name = eqn.primitive.name
    if name in _DATA_MOVEMENT:
        linear = find_linear_operands(eqn, varying)
        return 1.0 if linear is not None and all(varying[position] for position in linear) else None
    if name in ("mul", "div") and sum(varying) == 1:
        return -1.0 if name == "div" and varying[1] else 1.0
    if name == "pow" and isinstance(eqn.invars[1], Literal):
        return float(eqn.invars[1].val)
    return float(eqn.params["y"]) if name == "integer_pow" else _ROOTS.get(name)
