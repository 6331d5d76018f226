"""The terms that read Gaussian effects, traced once for each shape, and the choice of those effects."""

import math
from collections.abc import Collection, Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Var

from logdens.marginalization.algebra import EffectAlgebra
from logdens.marginalization.effects import EffectScope
from logdens.marginalization.errors import UnsupportedStructureError
from logdens.marginalization.summarized.expansion import QuadraticExpansion
from logdens.marginalization.summarized.summary import CostLimit, GaussianSummary, summarize_quadratic
from logdens.model.bound import Model
from logdens.model.scope import Inputs, Scope
from logdens.model.structure import Structure
from logdens.model.terms import Term
from logdens.tracing.jaxprs import extract_jaxpr, filter_variables, find_descendants

# Only these likelihoods can be quadratic in a parameter. None stands for a raw term.
_GAUSSIAN_FAMILIES = {None, "Normal", "LogNormal", "MultivariateNormal", "GaussianRandomWalk", "AutoRegressive"}
_GAUSSIAN_FAMILIES |= {f"Weighted({family})" for family in ("Normal", "LogNormal", "MultivariateNormal")}


class _TracedTerms:
    """The weighted sum of the terms that read `effects`, as a jaxpr of data, parameters and standard effects."""

    def __init__(self, model: Model, effects: tuple[str, ...]) -> None:
        structure, shapes = model.structure, {block.name: block.unconstrained_shape for block in model.layout}
        self.shapes = [shapes[name] for name in effects]
        terms = structure.get_dependent_terms(effects)
        self.parameters = [name for name in _list_arguments(structure, terms) if name in shapes and name not in effects]
        examples = [jax.ShapeDtypeStruct(shape, np.float64) for shape in self.shapes]
        parameters = {name: model.example[name] for name in self.parameters}
        self.staged = model.trace_query(_sum_terms, parameters, examples, effects=effects)
        self.jaxpr = jaxpr = self.staged.code.jaxpr
        self.total, *self.invalid_flags = jaxpr.outvars
        self.effect_vars = dict(zip(effects, jaxpr.invars[-len(effects) :], strict=True))

    def analyze_degrees(self, names: Collection[str]) -> EffectAlgebra:
        return EffectAlgebra(self.jaxpr.eqns, [self.effect_vars[name] for name in names], fold_finiteness=True)


class GaussianTerms:
    """The terms of a joint `model` that read `effects`. It holds no data, and serves all data of the same shapes.

    Raises `UnsupportedStructureError` unless the terms are a quadratic with a sparse expansion.
    """

    def __init__(self, model: Model, effects: tuple[str, ...]) -> None:
        self._traced = traced = _TracedTerms(model, effects)
        if traced.analyze_degrees(effects).get_degree(traced.total) != 2:
            raise UnsupportedStructureError("The terms are not proved to be quadratic in the effects.")
        self.effects, self.shapes, equations = effects, traced.shapes, traced.jaxpr.eqns
        inputs, effect_vars = traced.jaxpr.invars[: -len(effects)], list(traced.effect_vars.values())
        data = inputs[: len(inputs) - len(traced.parameters)]
        self._expansion = expansion = QuadraticExpansion(traced.jaxpr, data, effect_vars, traced.total)
        with_effects = find_descendants(equations, effect_vars)
        flags = [var for var in filter_variables(traced.invalid_flags) if var not in with_effects]
        outputs, self._output_structure = jax.tree.flatten([expansion.atom_arrays, expansion.opaque_arrays, flags])
        self._remainder = extract_jaxpr(equations, inputs, outputs)

    def summarize_data(self, inputs: Inputs, limit: CostLimit) -> GaussianSummary[np.ndarray]:
        """Return the sufficient statistics. Raises `UnsupportedStructureError` if inaccurate or above `limit`."""
        with np.errstate(all="ignore"):
            quadratic = self._expansion.expand_total([*self._traced.staged.arrays, *jax.tree.leaves(inputs)])
            return summarize_quadratic(quadratic, self.shapes, limit)

    def evaluate_atoms(self, scope: Scope, inputs: Inputs) -> tuple[jax.Array, list[jax.Array], list[jax.Array]]:
        """Return the vector of atoms, the opaque arrays, and flags for an invalid prior, at the values of `scope`."""
        parameters = {name: scope.get_value(name) for name in self._traced.parameters}
        outputs = jax.core.eval_jaxpr(
            self._remainder, (), *self._traced.staged.arrays, *jax.tree.leaves((inputs, parameters))
        )
        atoms, opaque_arrays, flags = jax.tree.unflatten(self._output_structure, outputs)
        return jnp.concatenate([jnp.ones(1), *map(jnp.ravel, atoms)]), opaque_arrays, flags


def find_gaussian_effects(model: Model) -> tuple[str, ...]:
    """Return parameters in which the log-density is jointly quadratic, if they include a latent block; else none.

    A latent block is an array whose prior reads, or which is multiplied by, a parameter that is not among them.
    """
    structure, sizes = model.structure, {block.name: math.prod(block.unconstrained_shape) for block in model.layout}

    def has_gaussian_likelihoods(name: str) -> bool:
        terms = (term for term in structure.get_dependent_terms([name]) if term.kind == "likelihood")
        return all(model.term_metadata[term.name].family in _GAUSSIAN_FAMILIES for term in terms)

    candidates = sorted(filter(has_gaussian_likelihoods, filter(sizes.get, sizes)), key=lambda name: -sizes[name])
    if not candidates or not 1 < sizes[candidates[0]] < model.dim:
        return ()
    traced, selected = _TracedTerms(model, tuple(sizes)), list[str]()
    for name in candidates:
        if traced.analyze_degrees([*selected, name]).get_degree(traced.total) <= 2:
            selected.append(name)
    # A prior that is sampled cannot read an integrated parameter.
    while blocked := set(selected).intersection(
        name
        for other in sizes
        if other not in selected and not structure.owners[other].raw
        for name in _list_arguments(structure, [structure.owners[other]])
    ):
        selected = [name for name in selected if name not in blocked]
    arrays, others = [name for name in selected if sizes[name] > 1], sizes.keys() - selected
    priors = [term for term in structure.get_dependent_terms(arrays) if term.kind == "prior"]
    is_centred = not others.isdisjoint(_list_arguments(structure, priors))
    is_latent = is_centred or _has_product(
        traced, *([traced.effect_vars[n] for n in each] for each in (arrays, others))
    )
    return tuple(name for name in sizes if name in selected) if is_latent else ()


def _has_product(traced: _TracedTerms, first: Sequence[Var], second: Sequence[Var]) -> bool:
    """Return whether a linear function of `first` is multiplied by a function of only `second`."""
    equations = traced.jaxpr.eqns
    algebra, with_second = EffectAlgebra(equations, first), find_descendants(equations, second)
    return any(
        sorted(map(algebra.get_degree, eqn.invars)) == [0, 1]
        and any(var in with_second and not algebra.get_degree(var) for var in filter_variables(eqn.invars))
        for eqn in equations
        if eqn.primitive.name in ("mul", "dot_general")
    )


def _list_arguments(structure: Structure, terms: Sequence[Term]) -> list[str]:
    return sorted({name for term in terms for name in structure.get_dependencies(term)})


def _sum_terms(
    scope: Scope, parameters: Mapping[str, jax.Array], arrays: Sequence[jax.Array], *, effects: tuple[str, ...]
) -> list[jax.Array]:
    """Return the total, and then the priors' invalid flags: a standardized prior does not score its arguments."""
    inner = EffectScope(scope.set_parameters(parameters), dict(zip(effects, arrays, strict=True)), effects)
    total, flags = jnp.zeros(()), list[jax.Array]()
    for term in scope.structure.get_dependent_terms(effects):
        result = inner.evaluate_term(term)
        total += scope.inputs.weights.get(term.name, 1.0) * jnp.sum(result.log_densities)
        flags += result.invalid_flags if term.kind == "prior" else ()
    return [sum(inner.log_jacobians.values(), total), *flags]
