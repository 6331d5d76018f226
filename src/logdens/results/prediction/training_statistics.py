"""Evaluating a model on new rows with its statistics over rows held at their training values.

The model is traced on both sets of rows. The two jaxprs are matched from their outputs backwards, and wherever the
training jaxpr uses a statistic or a row count, the other receives the training value.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from numbers import Number
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var, jaxprs_in_params

from logdens.core.errors import ModelError, format_names
from logdens.distributions.base import Family
from logdens.distributions.wrappers import unwrap_distribution
from logdens.model import calls
from logdens.model.bound import Model
from logdens.model.data import is_same_data
from logdens.model.scope import Inputs, Scope
from logdens.model.structure import Structure
from logdens.model.terms import Term
from logdens.results.prediction.conditioning import get_moments, trace_without_effects
from logdens.results.prediction.row_dependence import CALL_PRIMITIVES, Dependence, RowAnalysis, is_ode_solver
from logdens.tracing.interpreter import apply_equation
from logdens.tracing.jaxprs import Atom, extract_jaxpr, filter_variables, find_ancestors
from logdens.tracing.primitives import get_dtype, get_shape, get_size, is_broadcast_or_reshape
from logdens.tracing.staging import Code, Staged, stage_function


@jax.tree_util.register_static
@dataclass(frozen=True)
class TermShapes:
    """The axes along which a distribution's values are independent, and those along which they are not."""

    batch: tuple[int, ...]
    event: tuple[int, ...]


def _is_numeric(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array | np.ndarray | np.generic | Number)


def _compute_term_outputs(scope: Scope, parameters: Mapping[str, jax.Array]) -> dict[str, dict[str, Any]]:
    """By term: the numeric `arguments` of its distribution, or its reported value; and `moments` for conditioning."""
    structure, outputs = scope.set_parameters(parameters).structure, {}
    for term in structure.summands:
        if not term.raw:
            distribution = scope.get_distribution(term)
            arguments = [jnp.asarray(leaf) for leaf in jax.tree.leaves(distribution) if _is_numeric(leaf)]
            base = unwrap_distribution(distribution)
            shapes = TermShapes(distribution.shape()[: len(distribution.shape()) - base.event_dim], base.event_shape)
            outputs[term.name] = {"arguments": arguments, "moments": get_moments(distribution) or (), "shapes": shapes}
    for name in structure.derived:
        if not name.startswith("_"):
            outputs[name] = {"arguments": [jnp.asarray(scope.get_value(name))], "moments": ()}
    return outputs


def _trace_terms(model: Model) -> Staged:
    """Trace `_compute_term_outputs` without wrappers such as `jax.checkpoint`, which would hide a statistic."""
    function = trace_without_effects(model, _compute_term_outputs, model.example)
    if not any(equation.primitive.name in CALL_PRIMITIVES for equation in function.code.jaxpr.eqns):
        return function

    def evaluate_outputs(*arguments: Any) -> Any:
        outputs = _evaluate_inline(function.code.jaxpr, [], [*function.arrays, *jax.tree.leaves(arguments)])
        return jax.tree.unflatten(function.code.result, outputs)

    return stage_function(evaluate_outputs, model.inputs, model.example)


def _evaluate_inline(
    jaxpr: Jaxpr, constants: Sequence[jax.Array], arguments: Sequence[jax.Array]
) -> Sequence[jax.Array]:
    """Evaluate `jaxpr`, replacing each call but an ODE solver's by its body."""
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*constants, *arguments], strict=True))

    def read_atom(atom: Atom) -> jax.Array:
        return atom.val if isinstance(atom, Literal) else values[atom]

    for equation in jaxpr.eqns:
        operands = [read_atom(atom) for atom in equation.invars]
        if equation.primitive.name in CALL_PRIMITIVES and not is_ode_solver(equation):
            body = equation.params.get("jaxpr") or equation.params["call_jaxpr"]
            outputs = _evaluate_inline(getattr(body, "jaxpr", body), getattr(body, "consts", ()), operands)
        else:
            outputs = apply_equation(equation, operands)
        values.update(zip(equation.outvars, outputs, strict=True))
    return [read_atom(atom) for atom in jaxpr.outvars]


class TermTrace:
    """The outputs of every term of `model`, as one jaxpr of its inputs and parameters."""

    def __init__(self, model: Model) -> None:
        self.model = model
        self.function = model.cache_per_shape(TermTrace, lambda: _trace_terms(model))
        self.jaxpr, constant_count = self.function.code.jaxpr, len(self.function.arrays)
        self.constants = dict(zip(self.jaxpr.invars, self.function.arrays, strict=False))
        tree = jax.tree.structure((model.inputs, model.example))
        inputs, self.parameters = jax.tree.unflatten(tree, self.jaxpr.invars[constant_count:])
        self.data: dict[str, Var] = inputs.data
        self.outputs = jax.tree.unflatten(self.function.code.result, self.jaxpr.outvars)
        self.producers: dict[Atom, int] = {
            var: index for index, eqn in enumerate(self.jaxpr.eqns) for var in eqn.outvars
        }

    def get_arguments(self, name: str) -> list[Atom]:
        return self.outputs[name]["arguments"]

    def evaluate_from_data(self, atoms: Sequence[Atom]) -> list[np.ndarray]:
        """The values of `atoms`, which must not depend on parameters."""
        arrays = [*self.function.arrays, *jax.tree.leaves(self.model.inputs)]
        needed = find_ancestors(self.jaxpr.eqns, atoms)
        inputs = {var: array for var, array in zip(self.jaxpr.invars, arrays, strict=False) if var in needed}
        function = Staged.from_jaxpr(extract_jaxpr(self.jaxpr.eqns, list(inputs), atoms), list(inputs.values()))
        return [np.asarray(value) for value in calls.compute_value(function)]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class FrozenTerms:
    """Term outputs with training statistics substituted.

    Attributes:
        function: Maps `(inputs, parameters)` to the outputs of every term.
        names: The terms whose outputs the substitution changed.
        position_dependent: The terms that use row indices, as in `arange(len(x))`, or a row count that cannot be
            substituted, since it is an integer or lies inside a loop body.
    """

    function: Staged
    names: frozenset[str] = field(metadata={"static": True})
    position_dependent: frozenset[str] = field(metadata={"static": True})


class _Operand(NamedTuple):
    """An atom of the training jaxpr, and the operand of the target jaxpr that corresponds to it.

    Attributes:
        old: The training atom.
        consumer: The index of the target's equation, or None for the jaxpr's outputs.
        position: The index among the consumer's operands.
        is_index: Whether it serves to compute an index, whose bounds must follow the new rows.
    """

    old: Atom
    consumer: int | None
    position: int
    is_index: bool = False


class _Substitution:
    """Matches the jaxpr of `target` with that of `training`, and records which operands take training values."""

    def __init__(
        self, training: TermTrace, analysis: RowAnalysis, target: TermTrace, count_names: Collection[str]
    ) -> None:
        self.training, self.analysis, self.target, self.count_names = training, analysis, target, count_names
        # By consumer and position, as in `_Operand`.
        self.operands: dict[tuple[int | None, int], Atom] = {}
        self.names: set[str] = set()
        self.position_dependent: set[str] = set()

    def match_term(self, name: str) -> None:
        target = self.target
        positions = jax.tree.unflatten(target.function.code.result, range(len(target.jaxpr.outvars)))[name]
        old_outputs, new_positions = jax.tree.leaves(self.training.outputs[name]), jax.tree.leaves(positions)
        if len(old_outputs) != len(new_positions):
            self._require_no_statistic(name, old_outputs)
            return
        pending = [_Operand(old, None, position) for old, position in zip(old_outputs, new_positions, strict=True)]
        visited = set()
        while pending:
            operand = pending.pop()
            if (key := (id(operand.old), *operand[1:])) not in visited:
                visited.add(key)
                pending += self._match_operand(name, operand)

    def _match_operand(self, name: str, operand: _Operand) -> list[_Operand]:
        """Compare one operand of the target with its training atom. Returns the operands that remain to be compared."""
        training, target = self.training, self.target
        old, consumer, position, is_index = operand
        new = (target.jaxpr.outvars if consumer is None else target.jaxpr.eqns[consumer].invars)[position]
        is_statistic = self.analysis[old].is_statistic
        if is_statistic and get_size(old) == get_size(new):
            self._substitute_operand(name, operand)
            return []
        old_value, new_value = _get_constant(training, old), _get_constant(target, new)
        if old_value is not None and new_value is not None:
            if old_value.size == new_value.size and not is_same_data(old_value, new_value):
                self._match_count(name, operand, new)
            elif old_value.size != new_value.size and len(np.unique(np.append(old_value, new_value))) > 1:
                self.position_dependent.add(name)
            return []
        old_equation = training.jaxpr.eqns[training.producers[old]] if _is_computed(training, old) else None
        new_equation = target.jaxpr.eqns[target.producers[new]] if _is_computed(target, new) else None
        if old_equation and new_equation and old_equation.primitive is new_equation.primitive:
            if _depends_on_position(old_equation, new_equation):
                self.position_dependent.add(name)
            is_reduction = is_statistic and any(self.analysis[atom].axes for atom in old_equation.invars)
            if len(old_equation.invars) == len(new_equation.invars) and not is_reduction:
                return [
                    _Operand(
                        old_equation.invars[index],
                        target.producers[new],
                        index,
                        is_index or _is_index(old_equation, index),
                    )
                    for index in self._select_operands(old_equation)
                ]
        # JAX omits some broadcasts and reshapes when there is a single row.
        elif new_equation and is_broadcast_or_reshape(new_equation):
            return [operand._replace(consumer=target.producers[new], position=0)]
        elif old_equation and is_broadcast_or_reshape(old_equation):
            return [operand._replace(old=old_equation.invars[0])]
        self._require_no_statistic(name, [old])
        return []

    def _substitute_operand(self, name: str, operand: _Operand) -> None:
        self.operands[operand.consumer, operand.position] = operand.old
        self.names.add(name)

    def _match_count(self, name: str, operand: _Operand, new: Atom) -> None:
        """Handle a constant that differs between the jaxprs, and is therefore computed from a row count."""
        result = new if operand.consumer is None else self.target.jaxpr.eqns[operand.consumer].outvars[0]
        if not jnp.issubdtype(get_dtype(result), jnp.floating):
            if not operand.is_index:
                self.position_dependent.add(name)
            return
        structure = self.target.model.structure
        term = structure.terms[name]
        if changed := sorted(structure.get_dependencies(term).intersection(self.count_names)):
            raise ModelError(
                f"The {term.label} uses a row count in arithmetic, and the new data change {format_names(changed)}, so "
                "it is ambiguous whether the count keeps its training value. Bind the count that enters the arithmetic "
                "as a float under another name."
            )
        self._substitute_operand(name, operand)

    def _select_operands(self, equation: JaxprEqn) -> list[int]:
        """The operands to match. A summary of the new rows, such as `mean(b * x)`, keeps its own denominator."""
        operands = [self.analysis[atom] for atom in equation.invars]
        if not self.analysis[equation.outvars[0]].mixed_by:
            return list(range(len(operands)))
        if equation.primitive.name == "concatenate":
            # A single row that is joined to the others, as in `jnp.roll`, is a row and not a statistic.
            return [index for index, operand in enumerate(operands) if operand.axes]
        if equation.primitive.name == "div" and operands[0].mixed_by and self._is_row_total(equation.invars[1]):
            return [0]
        return [index for index, operand in enumerate(operands) if operand.reads_rows]

    def _is_row_total(self, atom: Atom) -> bool:
        """Whether `atom` is a sum of data over rows, perhaps scaled or shifted, as `w.mean()` and `w.sum() - 1` are."""
        if not (self.analysis[atom].is_statistic and _is_computed(self.training, atom)):
            return False
        equation = self.training.jaxpr.eqns[self.training.producers[atom]]
        if equation.primitive.name in ("add", "sub", "mul", "div", "convert_element_type", "broadcast_in_dim"):
            return self._is_row_total(next(each for each in equation.invars if self.analysis[each].reads_rows))
        return equation.primitive.name == "reduce_sum"

    def _require_no_statistic(self, name: str, atoms: Sequence[Atom]) -> None:
        if any(self.analysis[var].is_statistic for var in find_ancestors(self.training.jaxpr.eqns, atoms)):
            raise ModelError(
                f"The {self.target.model.structure.terms[name].label} uses a statistic over the rows of its data, but "
                "computes it differently for the new data, so its training value cannot be kept. Compute the statistic "
                "outside the model and bind it as data."
            )

    def build_function(self) -> Staged:
        """The target's function with the recorded operands replaced by arrays of training values."""
        jaxpr, function = self.target.jaxpr, self.target.function
        if not self.operands:
            return function
        values = self.training.evaluate_from_data(list(self.operands.values()))
        equations, outputs, arrays = list(jaxpr.eqns), list(jaxpr.outvars), {}
        for (consumer, position), value in zip(self.operands, values, strict=True):
            atoms = outputs if consumer is None else list(equations[consumer].invars)
            atoms[position] = var = Var(atoms[position].aval)
            arrays[var] = value.reshape(get_shape(var)).astype(get_dtype(var))
            if consumer is not None:
                equations[consumer] = equations[consumer].replace(invars=atoms)
        code = Code(extract_jaxpr(equations, [*arrays, *jaxpr.invars], outputs), function.code.result)
        return Staged(code, ()).bind(list(arrays.values()), function.arrays)


def _is_index(equation: JaxprEqn, position: int) -> bool:
    """Whether operand `position` of `equation` is an index."""
    name = equation.primitive.name
    if name == "gather" or name.startswith("scatter"):
        return position == 1
    return position >= {"dynamic_slice": 1, "dynamic_update_slice": 2}.get(name, len(equation.invars))


def _depends_on_position(old: JaxprEqn, new: JaxprEqn) -> bool:
    """Whether two matched equations enumerate different numbers of rows, or have different counts in their bodies."""
    if old.primitive.name == "iota":
        old_shape, new_shape, axis = get_shape(old.outvars[0]), get_shape(new.outvars[0]), old.params["dimension"]
        return old_shape != new_shape and old_shape[axis] != new_shape[axis]
    return _collect_body_literals(old) != _collect_body_literals(new)


def _collect_body_literals(equation: JaxprEqn) -> set[bytes]:
    """The literals in the jaxprs that are nested in `equation`, other than those that serve only to compute indices."""
    literals: set[bytes] = set()
    for body in jaxprs_in_params(equation.params):
        needed = set(filter_variables(body.outvars))
        for inner in reversed(body.eqns):
            if not needed.isdisjoint(inner.outvars):
                atoms = [atom for position, atom in enumerate(inner.invars) if not _is_index(inner, position)]
                needed.update(filter_variables(atoms))
                literals.update(np.asarray(atom.val).tobytes() for atom in atoms if isinstance(atom, Literal))
                literals |= _collect_body_literals(inner)
    return literals


def _get_constant(trace: TermTrace, atom: Atom) -> np.ndarray | None:
    value = atom.val if isinstance(atom, Literal) else trace.constants.get(atom)
    return None if value is None or jax.dtypes.issubdtype(get_dtype(atom), jax.dtypes.extended) else np.asarray(value)


def _is_computed(trace: TermTrace, atom: Atom) -> bool:
    return isinstance(atom, Var) and atom in trace.producers


def freeze_statistics(
    training: TermTrace, analysis: RowAnalysis, target: TermTrace, names: Collection[str], count_names: Collection[str]
) -> FrozenTerms:
    """The terms `names` of `target`, with the statistics that `analysis` found in `training` at their values there.

    A row count that enters floating-point arithmetic, as in `x / len(x)`, is a statistic too. Raises `ModelError` if a
    statistic has no counterpart in `target`, or if such a count may be one of the changed integers in `count_names`.
    """
    substitution = _Substitution(training, analysis, target, count_names)
    for name in names:
        substitution.match_term(name)
    function = substitution.build_function()
    return FrozenTerms(function, frozenset(substitution.names), frozenset(substitution.position_dependent))


def analyze_rows(
    trace: TermTrace,
    row_axes: Mapping[str, Sequence[int]],
    simulated: Collection[str],
    row_counts: Collection[int],
    *,
    follow_lookups: bool = True,
) -> RowAnalysis:
    """Analyze `trace` for the data and parameters in `row_axes`. Data in `simulated` count as random."""
    inputs = {}
    for name, var in (trace.data | trace.parameters).items():
        is_random = name in simulated or name in trace.parameters
        axes = frozenset((axis, name) for axis in row_axes.get(name, ()))
        inputs[var] = Dependence(axes, bool(axes) and not is_random, name in trace.data, is_random)
    return RowAnalysis(trace.jaxpr, inputs, row_counts, follow_lookups=follow_lookups)


class PredictionScope(Scope):
    """A scope whose distributions and reported quantities take their numbers from `frozen`, if it is not None."""

    def __init__(self, structure: Structure, inputs: Inputs, frozen: FrozenTerms | None) -> None:
        super().__init__(structure, inputs, {})
        self._frozen = frozen
        self._distributions: dict[str, Family] = {}

    def get_distribution(self, term: Term) -> Family:
        distribution = super().get_distribution(term)
        if self._frozen is None or term.name not in self._frozen.names:
            return distribution
        if term.name not in self._distributions:
            leaves, tree = jax.tree.flatten(distribution)
            arguments = iter(self._compute_arguments(term.name))
            leaves = [next(arguments) if _is_numeric(leaf) else leaf for leaf in leaves]
            self._distributions[term.name] = jax.tree.unflatten(tree, leaves)
        return self._distributions[term.name]

    def compute_frozen_derived(self) -> dict[str, jax.Array]:
        """The public derived quantities that use a training statistic."""
        names = self._frozen.names.intersection(self.structure.derived) if self._frozen else ()
        return {name: self._compute_arguments(name)[0] for name in sorted(names)}

    def _compute_arguments(self, name: str) -> list[jax.Array]:
        assert self._frozen is not None
        function, names = self._frozen.function, sorted(self.structure.parameters)
        variables = function.code.jaxpr.invars[len(function.code.jaxpr.invars) - len(names) :]
        # Parameters that have no value yet are not upstream of this term, so their placeholders are never read.
        parameters = {
            each: jnp.asarray(self.values[each], float) if each in self.values else jnp.zeros(get_shape(var))
            for each, var in zip(names, variables, strict=True)
        }
        data = {each: jnp.asarray(self.values[each], array.dtype) for each, array in self.inputs.data.items()}
        return function(replace(self.inputs, data=data), parameters)[name]["arguments"]
