"""What the bound data imply for discrete parameters: their supports, and the elements that each array reads."""

import itertools
import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Var

from logdens.core.errors import ModelError, format_names
from logdens.core.precision import has_tracer
from logdens.marginalization.discrete.terms import DiscreteTerms
from logdens.marginalization.separability import NO_GROUP, GroupDependence, propagate_dependence
from logdens.model.bound import Model
from logdens.tracing.indices import find_index_uses
from logdens.tracing.interpreter import Precomputation
from logdens.tracing.jaxprs import Atom, extract_jaxpr, filter_variables, find_ancestors, find_descendants
from logdens.tracing.primitives import get_dtype, get_shape, get_size
from logdens.tracing.staging import stage_function

# The bounds of a parameter are evaluated at every joint value of the discrete parameters that they depend on.
_MAX_BOUND_EVALUATIONS = 2**14


class DiscreteAnalysis:
    """Evaluates the parts of `traced` that depend on no continuous parameter, and on no data that the caller traces."""

    def __init__(self, joint: Model, traced: DiscreteTerms) -> None:
        self._joint, self._traced, self._equations = joint, traced, traced.jaxpr.eqns
        inputs = zip(traced.jaxpr.invars, [*traced.constants, *jax.tree.leaves(joint.inputs)], strict=False)
        self._known = {var: value for var, value in inputs if not has_tracer(value)}
        self._discrete = {name: traced.parameters[name] for name in traced.dependents}
        unknown = set(traced.jaxpr.invars) - self._known.keys() - set(self._discrete.values())
        self._unknown_dependents = find_descendants(self._equations, unknown)
        self._supports = {name: atoms for term in traced.outputs.values() for name, atoms in term.supports.items()}
        self._ranges: dict[str, range] = {}

    def get_bound_sources(self, name: str) -> list[str]:
        """Return the discrete parameters on which the support of the parameter `name` depends."""
        return self._traced.find_discrete_sources(*self._supports[name])

    def compute_range(self, name: str) -> range:
        """Return the integers that contain the support of every element of `name`. Raises if they are not finite."""
        if name not in self._ranges:
            self._ranges[name] = self._evaluate_range(name)
        return self._ranges[name]

    def _evaluate_range(self, name: str) -> range:
        bounds, family = self._supports[name], self._joint.term_metadata[self._joint.structure.owners[name].name].family
        summary = f"The parameter {name!r} is discrete{f' ({family})' if family else ''}, so it must be summed out, but"
        if not bounds:
            raise ModelError(f"{summary} its support is not a range of integers. Use Categorical, one index at a time.")
        if not self._unknown_dependents.isdisjoint(filter_variables(bounds)):
            raise ModelError(f"{summary} its bounds depend on a continuous parameter or a traced value. Use constants.")
        sources = {source: self.compute_range(source) for source in self.get_bound_sources(name)}
        if math.prod(map(len, sources.values())) > _MAX_BOUND_EVALUATIONS:
            raise ModelError(
                f"{summary} its bounds depend on over {_MAX_BOUND_EVALUATIONS:,} values of {format_names(sources)}."
            )
        evaluate = self._compile_state_function(("bounds", name), bounds, lambda *arrays: arrays)
        extremes = [evaluate(dict(zip(sources, state, strict=True))) for state in itertools.product(*sources.values())]
        low, high = min(np.min(pair[0]) for pair in extremes), max(np.max(pair[1]) for pair in extremes)
        if not np.isfinite([low, high]).all():
            raise ModelError(
                f"{summary} its support is infinite. Bound it, as in ld.Truncated(ld.Poisson(rate), high=100), or hold "
                "it at a value with .fix()."
            )
        return range(math.ceil(low), math.floor(high) + 1)

    def require_fixed_supports(self) -> None:
        """Raise if the support of a continuous parameter, and so its bijection, depends on a discrete one."""
        for name in self._supports:
            if name not in self._discrete and (sources := self.get_bound_sources(name)):
                raise ModelError(
                    f"The support of {name!r} depends on the discrete {format_names(sources)}, which therefore cannot "
                    f"be summed out. Give {name!r} a fixed support, and rescale it with ld.derived."
                )

    def require_indices_in_range(self) -> None:
        """Raise if an index is too large with every discrete parameter at one of its bounds. JAX would clamp it."""
        traced = self._traced
        uses = self._joint.cache_per_shape(
            (traced.code, "index uses", tuple(self._known)),
            lambda: [
                use
                for use in find_index_uses(traced.jaxpr, self._unknown_dependents)
                if traced.find_discrete_sources(*use.operands)
            ],
        )

        def compute_maxima(*operands: jax.Array) -> list[jax.Array]:
            remaining = iter(operands)
            return [jnp.max(use.read(*itertools.islice(remaining, len(use.operands))), initial=0) for use in uses]

        evaluate = self._compile_state_function(
            "indices", [atom for use in uses for atom in use.operands], compute_maxima
        )
        for end in (0, -1) if uses else ():
            maxima = evaluate({name: self.compute_range(name)[end] for name in self._discrete})
            for use, maximum in zip(uses, maxima, strict=True):
                if maximum >= use.size:
                    term = next(
                        self._joint.structure.terms[name]
                        for name, outputs in traced.outputs.items()
                        if use.result in find_ancestors(self._equations, jax.tree.leaves(outputs))
                    )
                    raise ModelError(
                        f"In the {term.label}, the discrete {format_names(traced.find_discrete_sources(*use.operands))}"
                        f" gives the index {maximum} on an axis of length {use.size}. Match its support to that axis."
                    )

    def propagate_labels(self, name: str, labels: np.ndarray, atoms: Sequence[Atom]) -> list[np.ndarray]:
        """For each element of `atoms`, return the one of `labels` that it reads, `NO_GROUP` or `MULTIPLE_GROUPS`.

        `labels` has the shape of the parameter `name`. The results are flat, and hold at any values of the parameters.
        """
        dependents = self._traced.dependents[name]
        outputs = [var for var in dict.fromkeys(filter_variables(atoms)) if var in dependents]
        if labels.size and labels.min() == labels.max():
            results = [np.full(get_size(var), labels.flat[0]) for var in outputs]
        else:
            key = self._traced.code, name, tuple(outputs), tuple(self._known)
            constants, propagate = self._joint.cache_per_shape(key, lambda: self._trace_propagation(name, outputs))
            operands: list[Any] = [*constants, *self._known.values(), labels.astype(np.int32)]
            results = list(map(np.asarray, propagate(operands)))
        by_variable = dict(zip(outputs, results, strict=True))
        return [
            np.ravel(by_variable[atom])
            if isinstance(atom, Var) and atom in by_variable
            else np.full(get_size(atom), NO_GROUP)
            for atom in atoms
        ]

    def _trace_propagation(self, name: str, outputs: Sequence[Var]) -> tuple[Sequence[jax.Array], Precomputation]:
        dependents = self._traced.dependents[name]
        varying = self._unknown_dependents | self._traced.discrete_dependents
        operands = [
            var for eqn in self._equations if eqn.outvars[0] in dependents for var in filter_variables(eqn.invars)
        ]
        # These read no element of `name`, but have no known value either.
        opaque = [var for var in dict.fromkeys(operands) if var in varying and var not in dependents]
        jaxpr = extract_jaxpr(self._equations, [*self._known, self._discrete[name], *opaque], outputs)

        def evaluate_labels(known: Sequence[jax.Array], labels: jax.Array) -> list[jax.Array]:
            unread = [GroupDependence(jnp.full(get_shape(var), NO_GROUP, jnp.int32)) for var in opaque]
            results = propagate_dependence(jaxpr, [*known, GroupDependence(labels), *unread])
            return [
                result.indices if isinstance(result, GroupDependence) else jnp.full(jnp.shape(result), NO_GROUP)
                for result in results
            ]

        example = jax.ShapeDtypeStruct(get_shape(self._discrete[name]), np.int32)
        return _build_precomputation(evaluate_labels, [var.aval for var in self._known], example)

    def _compile_state_function(
        self, key: Hashable, atoms: Sequence[Atom], function: Callable[..., Sequence[jax.Array]]
    ) -> Callable[[Mapping[str, int]], list[np.ndarray]]:
        """`function(*atoms)` as a function of one state for each discrete parameter, which all its elements take."""
        inputs = [*self._known, *self._discrete.values()]

        def evaluate_atoms(*arrays: jax.Array) -> Sequence[jax.Array]:
            return function(*jax.core.eval_jaxpr(extract_jaxpr(self._equations, inputs, atoms), (), *arrays))

        constants, evaluate = self._joint.cache_per_shape(
            (self._traced.code, key, tuple(self._known)),
            lambda: _build_precomputation(evaluate_atoms, *(var.aval for var in inputs)),
        )

        def evaluate_at(states: Mapping[str, int]) -> list[np.ndarray]:
            values: list[Any] = [
                np.full(get_shape(var), states.get(name, 0), get_dtype(var)) for name, var in self._discrete.items()
            ]
            return list(map(np.asarray, evaluate([*constants, *self._known.values(), *values])))

        return evaluate_at


def _build_precomputation(
    function: Callable[..., object], *examples: object
) -> tuple[Sequence[jax.Array], Precomputation]:
    """Return the constants of `function`, and a compiled function of those and of the leaves of its arguments."""
    staged = stage_function(function, *examples)
    jaxpr = staged.code.jaxpr
    return staged.arrays, Precomputation(jaxpr.eqns, jaxpr.invars, jaxpr.outvars)
