"""The `Marginalization` over group effects, which `marginalize` adds to a kernel."""

import functools
from collections.abc import Iterable, Mapping
from typing import cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Literal
from jax.typing import ArrayLike

from logdens.core.errors import LogdensError, ModelError, NormalizationError, format_names, suggest_name
from logdens.core.precision import in_float64, to_numpy
from logdens.core.tables import format_count
from logdens.marginalization.batches import map_sequentially
from logdens.marginalization.errors import UnsupportedStructureError, format_point
from logdens.marginalization.grouped.conditional_modes import GroupGaussians, solve_quadratic
from logdens.marginalization.grouped.conjugate_pairs import ConjugateEvaluation, match_conjugate_pair
from logdens.marginalization.grouped.derivatives import get_log_integrals, sum_log_integrals
from logdens.marginalization.grouped.draws import draw_by_rejection
from logdens.marginalization.grouped.layout import MAX_DIM, GroupLayout
from logdens.marginalization.grouped.rule import GroupQuadrature, choose_rule
from logdens.marginalization.grouped.separation import GroupSeparation
from logdens.marginalization.grouped.smoothness import has_discontinuity
from logdens.marginalization.separability import MULTIPLE_GROUPS
from logdens.model import calls
from logdens.model.bound import Model
from logdens.model.data import locate_first_true
from logdens.model.functions import Function
from logdens.model.integrals import Marginalization
from logdens.model.parameter_layout import ParameterLayout
from logdens.model.scope import Scope
from logdens.model.terms import Term
from logdens.tracing.jaxprs import filter_variables, find_ancestors


class GroupedIntegral(Marginalization[Model, Scope]):
    """The integral over `effects`, group by group. `index_names` are the data that the user declares to index them."""

    def __init__(self, effects: Iterable[str], covers: Iterable[Function], index_names: Iterable[str]) -> None:
        super().__init__(effects, covers)
        self.index_names = tuple(index_names)

    def count_factors(self, joint: Model) -> int:
        return self._build_layout(joint).group_count

    def compute_log_factors(self, scope: Scope) -> jax.Array:
        return _create_evaluation(scope, self.effects).compute_log_integral(by_group=True)

    def compute_log_integral(self, scope: Scope) -> jax.Array:
        return _create_evaluation(scope, self.effects).compute_log_integral(by_group=False)

    def estimate_error(self, scope: Scope) -> jax.Array:
        return jnp.sum(_create_evaluation(scope, self.effects).estimate_errors())

    def draw_effects(self, scope: Scope, key: jax.Array) -> Mapping[str, jax.Array]:
        return _create_evaluation(scope, self.effects).draw_effects(key)

    def validate_model(self, model: Model) -> None:
        z = np.zeros(model.dim)
        traced = model.trace_query(_compute_group_indices, z, layout=model.layout, effects=self.effects)
        jaxpr = traced.code.jaxpr
        inputs = jax.tree.unflatten(jax.tree.structure(model.inputs), jaxpr.invars[len(traced.arrays) : -1])
        _, data_dependent = jax.tree.unflatten(traced.code.result, jaxpr.outvars)
        if filter_variables(jax.tree.leaves(data_dependent)):
            indices_by_term = calls.compute_value(traced.bind(model.resident_inputs), z)[1]
            for name in filter(indices_by_term.__contains__, model.structure.terms):
                for indices in indices_by_term[name]:
                    if np.any(is_coupled := np.asarray(indices) == MULTIPLE_GROUPS):
                        raise self._build_coupling_error(model, name, locate_first_true(is_coupled)[1])
        sources = find_ancestors(jaxpr.eqns, jaxpr.outvars)
        actual_names = [name for name, var in inputs.data.items() if var in sources]
        for name in self.index_names:
            # JAX emits no gather for empty indices.
            if name not in actual_names and np.size(model.inputs.data.get(name, 0)):
                hint = (
                    f"It is indexed by {format_names(actual_names)}."
                    if actual_names
                    else "No data index it; omit groups=."
                )
                suggestion = "" if name in inputs.data else f" {suggest_name(name, inputs.data)}"
                raise ModelError(
                    f"The data {name!r} do not give the groups of {format_names(self.effects)}.{suggestion} {hint}"
                )

    @in_float64
    def explain_nan(self, model: Model, parameters: Mapping[str, ArrayLike]) -> LogdensError | None:
        point = {name: np.asarray(parameters[name]) for name in model.structure.parameters}
        diagnose = model.stage_query(_diagnose_integral, model.example, effects=self.effects)
        value, errors, has_jump, has_corner = to_numpy(calls.compute_value(diagnose, point))
        if any(np.isnan(each).any() for each in point.values()) or value == -np.inf:
            return None
        location, subject = format_point(point), f"The integral over {format_names(self.effects)}"
        if has_jump:
            return ModelError(
                f"{subject} has no gradient by quadrature at {location}, because a term is discontinuous in the "
                "effects (where, sign, floor) at a position that depends on the parameters. Replace the step with a "
                "sigmoid, or sample the kernel without ld.marginalize."
            )
        if not np.isnan(value):
            if not has_corner:
                return None
            return ModelError(
                f"{subject} has no second derivative by quadrature at {location}, because a term has a corner (a "
                "Laplace likelihood, abs, maximum, where). Use finite differences of the gradient."
            )
        group_index = int(np.argmax(np.nan_to_num(errors, nan=np.inf)))
        if not np.isfinite(errors[group_index]):
            return NormalizationError(
                f"{subject} is undefined for group {group_index} at {location}: its density is zero or NaN at every "
                "node, or has no finite integral. Give the effects a proper prior on which all terms are valid."
            )
        return NormalizationError(
            f"{subject} did not converge at {location}: its error is about {errors.sum():.1g}, and is largest in group "
            f"{group_index}. That group's density may be improper, jump to zero, or have very steep edges. Use a "
            "smoother model, or sample the kernel without ld.marginalize.",
            error=float(errors.sum()),
        )

    def describe_method(self, model: Model) -> str:
        layout = self._build_layout(model.joint)
        (is_exact,) = model.trace_query(_is_exact, model.example, effects=self.effects).code.jaxpr.outvars
        method = "exact" if cast(Literal, is_exact).val else "adaptive Gauss-Hermite"
        return f"{method}, {format_count(layout.group_count, 'group')}" + (
            f" of {layout.dim}" if layout.dim > 1 else ""
        )

    def find_unproved_terms(self, joint: Model) -> list[Term]:
        """Return the terms that are not proved to separate by group for all data of these shapes."""
        traced = joint.trace_query(
            _compute_group_indices, joint.unconstrained_example, layout=joint.layout, effects=self.effects
        )
        return [joint.structure.terms[name] for name, indices in traced.shapes[1].items() if indices]

    def _build_layout(self, joint: Model) -> GroupLayout:
        shapes = {block.name: block.unconstrained_shape for block in joint.layout}
        return GroupLayout({name: shapes[name] for name in self.effects})

    def _build_coupling_error(self, model: Model, term_name: str, location: str) -> ModelError:
        term = model.structure.terms[term_name]
        requirement = (
            "A prior must be independent between groups"
            if term.kind == "prior"
            else "Each row may read one group, as in b[group], with no sum, mean or matrix product over groups"
        )
        return UnsupportedStructureError(
            f"The groups of {format_names(self.effects)} do not separate: the {term.label} depends on several groups"
            f"{location}. {requirement}, and a group has at most {MAX_DIM} effects."
        )


class _GroupedEvaluation:
    """The integral at the parameters of one scope, inside a trace."""

    def __init__(self, scope: Scope, effects: tuple[str, ...]) -> None:
        self._separation = GroupSeparation(scope, effects)
        self._conditional, self._operands = self._separation.build_conditional()

    @functools.cached_property
    def _exact_gaussians(self) -> GroupGaussians:
        conditional = self._conditional
        return solve_quadratic(functools.partial(conditional, self._operands), conditional.group_count, conditional.dim)

    @functools.cached_property
    def _rule(self) -> GroupQuadrature:
        return map_sequentially(functools.partial(choose_rule, self._conditional))(
            jax.lax.stop_gradient(self._operands)
        )

    def compute_log_integral(self, by_group: bool) -> jax.Array:
        if self._conditional.is_quadratic:
            values = self._exact_gaussians.log_integral
            values = jnp.where(values < jnp.inf, values, jnp.nan)
            values = jnp.where(jnp.isneginf(self._exact_gaussians.mode_log_density), -jnp.inf, values)
            value = values if by_group else jnp.sum(values)
        else:
            value = (get_log_integrals if by_group else sum_log_integrals)(
                self._conditional, self._rule, self._operands
            )
        # Data that the caller is tracing have not been checked for separability.
        value = jnp.where(self._separation.has_coupled_groups(), jnp.nan, value)
        return jnp.where(self._separation.has_invalid_argument(), -jnp.inf, value)

    def estimate_errors(self) -> jax.Array:
        """Return each group's error; NaN where its integral is undefined."""
        return 0 * self._exact_gaussians.log_determinant if self._conditional.is_quadratic else self._rule.error

    def detect_discontinuities(self) -> tuple[ArrayLike, ArrayLike]:
        """Return whether the density has a jump, and whether it has a corner."""
        conditional = self._conditional
        has_jump, has_corner = (
            has_discontinuity(conditional, self._rule, self._operands, order) if atoms else False
            for order, atoms in enumerate((conditional.outputs.jumps, conditional.outputs.corners))
        )
        return has_jump, has_corner | conditional.has_corner

    def draw_effects(self, key: jax.Array) -> Mapping[str, jax.Array]:
        if self._conditional.is_quadratic:
            u = self._exact_gaussians.to_effects(jax.random.normal(key, self._exact_gaussians.mode.shape))
        else:
            u = map_sequentially(functools.partial(draw_by_rejection, self._conditional))(self._operands, key)
        return self._separation.constrain_effects(u)


def _create_evaluation(scope: Scope, effects: tuple[str, ...]) -> ConjugateEvaluation | _GroupedEvaluation:
    return match_conjugate_pair(scope, effects) or _GroupedEvaluation(scope, effects)


def _compute_group_indices(
    scope: Scope, z: jax.Array, *, layout: ParameterLayout, effects: tuple[str, ...]
) -> tuple[dict[str, list[jax.Array]], ...]:
    """Return, by term, the group indices that are proved separable for any data, and those that depend on the data."""
    dependence = GroupSeparation(scope.set_unconstrained(z, layout), effects).get_dependence()
    return tuple(
        {name: [each.indices for each in arrays if each.is_proved == is_proved] for name, arrays in dependence.items()}
        for is_proved in (True, False)
    )


def _diagnose_integral(
    scope: Scope, parameters: Mapping[str, jax.Array], *, effects: tuple[str, ...]
) -> tuple[ArrayLike, ...]:
    evaluation = _GroupedEvaluation(scope.set_parameters(parameters), effects)
    value = evaluation.compute_log_integral(by_group=False)
    return value, evaluation.estimate_errors(), *evaluation.detect_discontinuities()


def _is_exact(scope: Scope, parameters: Mapping[str, jax.Array], *, effects: tuple[str, ...]) -> bool:
    if match_conjugate_pair(scope.set_parameters(parameters), effects):
        return True
    return GroupSeparation(scope, effects).build_conditional()[0].is_quadratic
