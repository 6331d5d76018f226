"""The term that sums a kernel's discrete parameters out."""

from collections.abc import Hashable, Mapping

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from logdens.core.errors import ModelError, format_names
from logdens.core.precision import has_tracer
from logdens.core.tables import format_count
from logdens.marginalization.discrete.elimination import Elimination
from logdens.marginalization.discrete.plan import AddendIndex, EliminationPlan, plan_sum
from logdens.marginalization.discrete.variables import Plate
from logdens.model import calls
from logdens.model.audit import evaluate_conditions
from logdens.model.bound import Model
from logdens.model.integrals import Marginalization
from logdens.model.kernel import Kernel
from logdens.model.label_flow import trace_label_flow
from logdens.model.scope import Scope
from logdens.model.structure import Structure
from logdens.model.terms import Term
from logdens.tracing.fingerprint import compute_array_key


class DiscreteSum(Marginalization[Model, Scope]):
    """The exact sum over discrete parameters. Its `plan` holds for one binding of the index data."""

    def __init__(self, structure: Structure, plan: EliminationPlan) -> None:
        super().__init__(plan.plates, (term.function for term in structure.get_dependent_terms(plan.plates)))
        self.plan = plan

    def count_factors(self, joint: Model) -> int:
        return sum(self.plan.factors[index].size for index in self.plan.roots)

    def compute_log_factors(self, scope: Scope) -> jax.Array:
        return Elimination(self.plan, scope).compute_log_factors()

    def estimate_error(self, scope: Scope) -> jax.Array:
        return jnp.zeros(())

    def draw_effects(self, scope: Scope, key: jax.Array) -> Mapping[str, jax.Array]:
        return Elimination(self.plan, scope).draw_parameters(key)

    def validate_model(self, model: Model) -> None:
        if _get_plan_key(_get_plan(model.joint)) != _get_plan_key(self.plan):
            raise ModelError(
                f"The sum over {format_names(self.effects)} was planned for other data. Bind the new data to the "
                "kernel that declares these parameters, not to its .summed."
            )

    def explain_nan(self, model: Model, parameters: Mapping[str, ArrayLike]) -> ModelError | None:
        if has_tracer(parameters):
            return None
        joint, violated = model.joint, []
        for end in (0, -1):
            states = {name: np.full(each.shape, float(each.values[end])) for name, each in self.plan.plates.items()}
            point = {name: states[name] if name in states else parameters[name] for name in joint.example}
            conditions = calls.run_program(
                calls.compute_value, lambda: joint.stage_query(evaluate_conditions, joint.example), point
            )
            violated.append(
                {
                    (name, rule)
                    for name, each in conditions.items()
                    for rule, flags in each.violations.items()
                    if flags.any()
                }
            )
        for name, rule in sorted(violated[0] ^ violated[1]):
            if not rule.startswith("value"):
                return ModelError(
                    f"In the {joint.structure.terms[name].label}, the {rule}, which some values of the discrete "
                    f"{format_names(self.effects)} violate. Keep it valid for every value, with jnp.where."
                )
        return None

    def describe_method(self, model: Model) -> str:
        return "; ".join(_describe_plate(self.plan.plates[step.name]) for step in self.plan.steps)


def sum_discrete_parameters(kernel: Kernel) -> Kernel:
    """Return `kernel` with all its discrete parameters summed out. `Kernel.summed` caches the result.

    Raises:
        ModelError: If a support is infinite, the sum does not factor, or another integral shares a term with it.
    """
    model, names = kernel.model, kernel.model.discrete_names
    terms = set(kernel.structure.get_dependent_terms(names))
    for integral in kernel.structure.integrals.values():
        if shared := [term for term in kernel.structure.get_dependent_terms(integral.effects) if term in terms]:
            raise ModelError(
                f"The {shared[0].label} reads {format_names(integral.effects)} and the discrete {format_names(names)}, "
                "which cannot both be integrated out. Use the kernel without ld.marginalize."
            )
    plan = _get_plan(model.joint)

    def create_structure() -> Structure:
        term = Term(f"sum over {', '.join(names)}", "likelihood", DiscreteSum(kernel.structure, plan), True, {}, True)
        structure = Structure([*kernel.structure.terms.values(), term], kernel.structure.fixed, kernel.structure.trees)
        vars(structure)["joint"] = model.joint.structure
        return structure

    # Only the latest structure is kept for each data shape, since its plan holds an index for every row.
    latest: dict[Hashable, Structure] = model.cache_per_shape(sum_discrete_parameters, dict)
    if (structure := latest.get(key := _get_plan_key(plan))) is None:
        latest.clear()
        structure = latest[key] = create_structure()
    # The joint model is already validated.
    summed, summed_model = (
        Kernel(structure, kernel.inputs, kernel._levels),
        Model(structure, model.inputs, model.levels),
    )
    vars(summed_model).update(_joint=model.joint, verified=model.verified)
    vars(summed).update(model=summed_model, _sources=kernel._sources)
    return summed


Kernel._sum_discrete_parameters = sum_discrete_parameters


def find_discrete_names(kernel: Kernel) -> set[str]:
    """Return the discrete parameters of `kernel`, whose data need not be bound."""
    structure = kernel.structure
    trace_label_flow(structure, kernel.inputs)  # It traces every prior that it can, which records them.
    return (structure.joint if structure.integrals else structure).discrete_names


def score_held_out_rows(scope: Scope, name: str, plan: EliminationPlan | None) -> jax.Array:
    """Return the log-probability of each row of the likelihood `name`, for leave-one-out cross-validation.

    With `plan` from `get_row_plan`, the discrete parameters are summed out given all other rows. Conditioning on draws
    of them would give heavy-tailed importance weights, and would miss every state that the row rules out.
    """
    rows = scope.compute_log_probs(scope.structure.terms[name])
    if plan is None:
        return rows
    index = plan.sources.index(AddendIndex(name, False, 0))
    return Elimination(plan, scope).compute_held_out_log_probs(index).reshape(rows.shape)


def get_row_plan(joint: Model, name: str) -> EliminationPlan | None:
    """Return the plan of the sum if it has one factor with the untempered rows of the likelihood `name`."""
    if not joint.discrete_names or joint.get_weight(name) != 1:
        return None
    plan = _get_plan(joint)
    return plan if AddendIndex(name, False, 0) in plan.sources else None


def _get_plan(joint: Model) -> EliminationPlan:
    """Return the plan of the sum over the discrete parameters of `joint`, which is made once for its data."""

    def create_plan() -> EliminationPlan:
        with calls.get_precision_scope(), jax.core.eval_context():
            return plan_sum(joint, joint.discrete_names)

    return joint.cache_per_binding(plan_sum, create_plan)


def _get_plan_key(plan: EliminationPlan) -> Hashable:
    factors = tuple(
        (factor.axes, factor.size, tuple(map(compute_array_key, factor.indices.values())))
        for factor in plan.factors[: len(plan.sources)]
    )
    return tuple(plan.plates.values()), tuple(plan.sources), factors


def _describe_plate(plate: Plate) -> str:
    states = format_count(plate.state_count, "state")
    if plate.time_axis is not None:
        return f"{plate.name}: forward algorithm, {format_count(plate.step_count, 'step')} of {states}"
    return f"{plate.name}: {format_count(plate.count, 'sum')} of {states}"
