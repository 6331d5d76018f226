"""The terms that involve the effects, as one function of a flat vector that is proved to be quadratic."""

import contextlib
import math
from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np

from logdens.core.errors import format_names
from logdens.core.precision import has_tracer
from logdens.marginalization.algebra import EffectAlgebra
from logdens.marginalization.effects import EffectScope, compute_unconstrained_shapes
from logdens.marginalization.errors import UnsupportedStructureError
from logdens.marginalization.gaussian.form import QuadraticForm
from logdens.marginalization.partial_evaluation import evaluate_partially, expand_inner_products
from logdens.marginalization.separability import MULTIPLE_GROUPS, GroupDependence, propagate_dependence
from logdens.model.parameter_layout import ParameterLayout
from logdens.model.scope import Scope
from logdens.tracing.interpreter import LazyEvaluator
from logdens.tracing.jaxprs import Atom, extract_jaxpr, filter_variables, find_descendants
from logdens.tracing.primitives import get_shape, get_size

# One factorization of this order takes about a second.
MAX_DENSE_SIZE = 2000
# The covariance factor has a row for each dense effect and a column for every effect. This many elements are 160 MB.
MAX_FACTOR_ELEMENTS = 20_000_000


class QuadraticTerms:
    """The terms that involve `effects`, at the parameters of `scope`. Construct it inside a trace.

    Raises `UnsupportedStructureError` unless every term is proved to have degree 2 or less in the standardized effects.
    """

    def __init__(self, scope: Scope, effects: tuple[str, ...]) -> None:
        self._scope, shapes = scope, compute_unconstrained_shapes(scope, effects)
        self._terms = {term.name: term for term in scope.structure.get_dependent_terms(effects)}

        def evaluate_terms(*arrays: jax.Array) -> tuple[dict[str, jax.Array], dict[str, jax.Array], list[jax.Array]]:
            inner = EffectScope(scope, dict(zip(effects, arrays, strict=True)), effects)
            results = {name: inner.evaluate_term(term) for name, term in self._terms.items()}
            totals = {name: jnp.sum(result.log_densities) for name, result in results.items()}
            return totals, inner.log_jacobians, [flag for result in results.values() for flag in result.invalid_flags]

        self._residual = residual = evaluate_partially(
            expand_inner_products(evaluate_terms) if any(term.raw for term in self._terms.values()) else evaluate_terms,
            *(jax.ShapeDtypeStruct(shapes[name], jnp.result_type(float)) for name in effects),
        )
        self._equations, inputs = residual.jaxpr.eqns, residual.jaxpr.invars
        self._constants = dict(zip(inputs, residual.operands, strict=False))
        self._effect_vars = dict(zip(effects, inputs[len(residual.operands) :], strict=True))
        self._totals: dict[str, Atom] = residual.outputs[0]
        self._log_jacobians: dict[str, Atom] = residual.outputs[1]
        self._algebra = EffectAlgebra(self._equations, list(self._effect_vars.values()), fold_finiteness=True)
        self._require_quadratic()

        by_size = sorted(effects, key=lambda name: -math.prod(shapes[name]))
        # The dense block must not be empty.
        diagonal_name = next(filter(self._has_diagonal_hessian, by_size), None) if len(effects) > 1 else None
        ordered = sorted(effects, key=lambda name: name != diagonal_name)
        self._layout = ParameterLayout.from_shapes((name, shapes[name], shapes[name]) for name in ordered)
        self._diagonal_size = 0 if diagonal_name is None else math.prod(shapes[diagonal_name])
        self._is_tridiagonal = len(effects) == 1 and self._has_tridiagonal_hessian(effects[0])
        self.size = self._layout.dim
        self.dense_size = 0 if self._is_tridiagonal else self.size - self._diagonal_size
        if not self._is_tridiagonal:
            self._require_supported_size()

    def build_form(self) -> tuple[QuadraticForm, list[jax.Array]]:
        """Return the weighted sum of the terms, and the operands to call it with."""

        def sum_terms(vector: jax.Array) -> jax.Array:
            effects = {self._effect_vars[name]: value for name, value in self._layout.unpack_vector(vector).items()}
            read = LazyEvaluator(self._equations, self._constants | effects)
            totals = [self._scope.apply_weight(self._terms[name], read(total)) for name, total in self._totals.items()]
            return sum([*totals, *map(read, self._log_jacobians.values())], jnp.zeros(()))

        residual = evaluate_partially(sum_terms, jax.ShapeDtypeStruct((self._layout.dim,), jnp.result_type(float)))
        return QuadraticForm(residual.jaxpr, self._diagonal_size, self._is_tridiagonal), residual.operands

    def has_invalid_argument(self) -> jax.Array | bool:
        """Return whether some distribution has an invalid argument that does not depend on the effects."""
        read = LazyEvaluator(self._equations, self._constants)
        varying = find_descendants(self._equations, self._effect_vars.values())
        values = [read(flag) for flag in self._residual.outputs[2] if varying.isdisjoint(filter_variables([flag]))]
        return jnp.any(jnp.stack(values)) if values else False

    def constrain_effects(self, vector: jax.Array) -> Mapping[str, jax.Array]:
        """Return the constrained effects, by name, for an argument of the form."""
        return EffectScope(self._scope, self._layout.unpack_vector(vector), self._effect_vars).values

    def _require_quadratic(self) -> None:
        owners = self._scope.structure.owners
        totals = [(self._terms[name], total) for name, total in self._totals.items()]
        for term, total in [*totals, *((owners[name], total) for name, total in self._log_jacobians.items())]:
            if self._algebra.get_degree(total) > 2:
                raise UnsupportedStructureError(
                    f"An exact integral needs terms that are normal and linear in {format_names(self._effect_vars)}, "
                    f"and the {term.label} is not proved to be."
                )

    def _require_supported_size(self) -> None:
        limit = min(MAX_DENSE_SIZE, MAX_FACTOR_ELEMENTS // max(self._layout.dim, 1))
        if not 0 < self.dense_size <= limit:
            raise UnsupportedStructureError(
                f"An exact integral over {format_names(self._effect_vars)} needs a dense matrix of order "
                f"{self.dense_size:,}, and the supported orders are 1 to {limit:,}."
            )

    def _has_diagonal_hessian(self, name: str) -> bool:
        """Return whether, for any data, the terms are a sum of functions of one element of the effect `name` each."""
        indices = np.arange(get_size(self._effect_vars[name]))
        return all(each.is_proved for each in self._propagate_groups(name, indices))

    def _has_tridiagonal_hessian(self, name: str) -> bool:
        """Return whether, for any data, the terms are a sum of functions of two adjacent elements of `name` each."""
        indices = np.arange(get_size(self._effect_vars[name]))
        # Adjacent elements share a group in one of the two partitions into pairs.
        partitions = (self._propagate_groups(name, (indices + offset) // 2, is_eager=True) for offset in (0, 1))
        for even, odd in zip(*partitions, strict=True):
            if not even.is_proved and (
                has_tracer([even.indices, odd.indices])
                or np.any((np.asarray(even.indices) == MULTIPLE_GROUPS) & (np.asarray(odd.indices) == MULTIPLE_GROUPS))
            ):
                return False
        return True

    def _propagate_groups(self, name: str, indices: np.ndarray, is_eager: bool = False) -> list[GroupDependence]:
        """Return the dependence of each summed array on the groups `indices` of the elements of the effect `name`.

        With `is_eager`, the resulting indices are concrete unless they depend on the data. Others must not be read.
        """
        target = self._effect_vars[name]
        algebra = EffectAlgebra(self._equations, [target], fold_finiteness=True)
        totals = [*self._totals.values(), *self._log_jacobians.values()]
        summands = [summand for total in totals for summand in algebra.find_summands(total)]
        others = [var for var in self._residual.jaxpr.invars if var is not target]
        jaxpr, results = extract_jaxpr(self._equations, [*others, target], summands), list[GroupDependence]()

        def record_dependence(*arrays: jax.Array) -> None:
            with jax.ensure_compile_time_eval() if is_eager else contextlib.nullcontext():
                groups = GroupDependence(jnp.asarray(indices.astype(np.int32).reshape(get_shape(target))))
                outputs = propagate_dependence(jaxpr, [*arrays, groups])
            results.extend(output for output in outputs if isinstance(output, GroupDependence))

        jax.make_jaxpr(record_dependence)(*(var.aval for var in others))
        return results
