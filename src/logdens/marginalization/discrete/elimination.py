"""The execution of a plan inside a trace: tabulation, variable elimination and backward sampling."""

import math
from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from logdens.marginalization.discrete.broadcasting import evaluate_unbroadcast
from logdens.marginalization.discrete.chain import ChainTables, draw_paths, draw_states, sum_paths, sum_states
from logdens.marginalization.discrete.plan import EliminationPlan, EliminationStep, FactorAxis, LogFactor
from logdens.marginalization.discrete.terms import Addend, DiscreteTerms
from logdens.marginalization.discrete.variables import Plate
from logdens.marginalization.separability import NO_GROUP
from logdens.model.bound import Model
from logdens.model.scope import Scope
from logdens.tracing.jaxprs import Atom, extract_jaxpr, filter_variables
from logdens.tracing.primitives import get_dtype, get_shape

# The sum of this many nats and a few hundred more does not underflow.
_MAX_ROW_RANGE = 600.0


class Elimination:
    """The tables of `plan` at the continuous parameters of `scope`."""

    def __init__(self, plan: EliminationPlan, scope: Scope) -> None:
        self._plan, self._scope = plan, scope
        joint = Model(scope.structure.joint if scope.structure.integrals else scope.structure, scope.inputs, {})
        joint.verified = scope.verified
        self._traced = traced = DiscreteTerms(joint, tuple(plan.plates))
        addends = [traced.get_addends(name, is_split)[index] for name, is_split, index in plan.sources]
        self._evaluate_invariants([atom for addend in addends for atom in addend.operands])
        self._tables = [
            self._apply_weight(source.term_name, self._tabulate_addend(addend, factor))
            for source, addend, factor in zip(plan.sources, addends, plan.factors, strict=False)
        ]

    def compute_log_factors(self, tables: Sequence[jax.Array] | None = None) -> jax.Array:
        """Return the logs of the sum's independent parts."""
        results = self._eliminate_plate(self._tables if tables is None else tables)[0]
        return jnp.concatenate([results[index] for index in self._plan.roots])

    def draw_parameters(self, key: jax.Array) -> dict[str, jax.Array]:
        """Return one exact draw of the discrete parameters, in the reverse order of their elimination."""
        plan, states = self._plan, dict[str, jax.Array]()
        for index, (step, potentials) in enumerate(reversed(self._eliminate_plate(self._tables)[1].items())):
            plate, result, step_key = plan.plates[step.name], plan.factors[step.result], jax.random.fold_in(key, index)
            parents = [
                states[axis.name][np.repeat(np.maximum(result.indices[axis.name] - axis.lag, 0), plate.step_count)]
                for axis in result.axes
            ]
            unary, pairs = (table if table is None else _select_parent_states(table, parents) for table in potentials)
            assert unary is not None
            if plate.time_axis is None:
                states[step.name] = draw_states(step_key, unary)
            else:
                states[step.name] = draw_paths(step_key, self._build_chain(plate, unary, pairs)).T.ravel()
        return {
            name: jnp.broadcast_to(plate.decode_states(plate.arrange_variables(states[name])), plate.shape)
            for name, plate in plan.plates.items()
        }

    def compute_held_out_log_probs(self, index: int) -> jax.Array:
        """Return the log-probability of each element of factor `index`, given all other elements and factors.

        Its reciprocal is the posterior mean of `exp(-table)`, and the posterior is the gradient of the log of the sum.
        A floor on the table keeps the states that an element rules out. The result is NaN if that changes the sum.
        """
        table, tables = self._tables[index], self._tables
        state_axes = tuple(range(table.ndim - 1))
        maximum = table.max(state_axes)

        def compute_log_sum(replaced: jax.Array) -> jax.Array:
            return self.compute_log_factors([*tables[:index], replaced, *tables[index + 1 :]]).sum()

        floored = jnp.maximum(table, maximum - _MAX_ROW_RANGE)
        log_sum, posterior = jax.value_and_grad(compute_log_sum)(floored)
        log_probs = maximum - jnp.log(jnp.sum(posterior * jnp.exp(maximum - floored), state_axes))
        return jnp.where(jnp.isclose(log_sum, compute_log_sum(table), rtol=1e-12), log_probs, jnp.nan)

    def _evaluate_invariants(self, atoms: Sequence[Atom]) -> None:
        """Evaluate, once for all states, the operands that depend on no discrete parameter."""
        traced, plan, scope = self._traced, self._plan, self._scope
        chain_atoms = [atom for name in plan.chain_priors for atom in traced.outputs[name].chain or ()]
        equations = extract_jaxpr(traced.jaxpr.eqns, traced.jaxpr.invars, atoms).eqns
        operands = [atom for eqn in equations if eqn.outvars[0] in traced.discrete_dependents for atom in eqn.invars]
        required = dict.fromkeys(filter_variables([*operands, *atoms, *chain_atoms]))
        invariants = [var for var in required if var not in traced.discrete_dependents]
        inputs = dict(zip(traced.jaxpr.invars, [*traced.constants, *jax.tree.leaves(scope.inputs)], strict=False))
        inputs |= {var: scope.get_value(name) for name, var in traced.parameters.items() if name not in plan.plates}
        jaxpr = extract_jaxpr(traced.jaxpr.eqns, list(inputs), invariants)
        values = evaluate_unbroadcast(jaxpr, list(map(jnp.asarray, inputs.values())))
        self._invariants = dict(zip(invariants, values, strict=True))

    def _evaluate_atoms(self, atoms: Sequence[Atom], states: Mapping[FactorAxis, jax.Array]) -> list[jax.Array]:
        """The values of `atoms` with all variables of each plate in one state, or alternating between two."""
        inputs = dict(self._invariants)
        for name, plate in self._plan.plates.items():
            state = jnp.reshape(states.get(FactorAxis(name), 0), (1,) * len(plate.shape))
            if FactorAxis(name, 1) in states:
                is_odd = plate.arrange_variables(jnp.arange(plate.count) % plate.step_count % 2 == 1)
                state = jnp.where(is_odd, states[FactorAxis(name, 1)], state)
            variable = self._traced.parameters[name]
            inputs[variable] = plate.decode_states(state).astype(get_dtype(variable))
        return evaluate_unbroadcast(extract_jaxpr(self._traced.jaxpr.eqns, list(inputs), atoms), list(inputs.values()))

    def _tabulate_addend(self, addend: Addend, factor: LogFactor) -> jax.Array:
        """The table of `factor`, shaped `(*state_counts, size)`."""

        def evaluate_addend(*states: jax.Array) -> jax.Array:
            return addend.compute_elements(
                *self._evaluate_atoms(addend.operands, dict(zip(factor.axes, states, strict=True)))
            )

        function = evaluate_addend
        for position in reversed(range(len(factor.axes))):
            function = jax.vmap(function, tuple(0 if other == position else None for other in range(len(factor.axes))))
        table = function(*(jnp.arange(self._plan.plates[axis.name].state_count) for axis in factor.axes))
        for position, axis in enumerate(factor.axes):
            if axis.lag:  # So far the two axes hold the states of the even and of the odd steps.
                is_odd = factor.indices[axis.name] % self._plan.plates[axis.name].step_count % 2 == 1
                table = jnp.where(is_odd, table.swapaxes(position, position - 1), table)
        return table

    def _apply_weight(self, term_name: str, log_probs: jax.Array) -> jax.Array:
        return self._scope.apply_weight(self._scope.structure.terms[term_name], log_probs)

    def _eliminate_plate(
        self, source_tables: Sequence[jax.Array]
    ) -> tuple[dict[int, jax.Array], dict[EliminationStep, tuple[jax.Array, jax.Array | None]]]:
        """Every factor's table, and for each step the potentials of its variables and of consecutive pairs of them."""
        plan, tables, potentials = self._plan, dict(enumerate(source_tables)), {}
        for step in plan.steps:
            plate, parent_axes = plan.plates[step.name], plan.factors[step.result].axes
            sums: dict[bool, jax.Array] = {}
            for index in step.inputs:
                factor, table = plan.factors[index], tables[index]
                has_lag = FactorAxis(step.name, 1) in factor.axes
                axes = [*parent_axes, *[FactorAxis(step.name, 1)] * has_lag, FactorAxis(step.name)]
                total = _align_axes(_sum_by_variable(table, factor.indices[step.name], plate.count), factor.axes, axes)
                sums[has_lag] = sums[has_lag] + total if has_lag in sums else total
                if index in step.remainders:
                    first_state = tuple(0 if axis.name == step.name else slice(None) for axis in factor.axes)
                    is_kept = factor.indices[step.name] == NO_GROUP
                    tables[step.remainders[index]] = jnp.where(is_kept, table[first_state], 0.0)
            shape = [plan.plates[axis.name].state_count for axis in parent_axes]
            unary = jnp.broadcast_to(sums.get(False, 0.0), (*shape, plate.state_count, plate.count))
            pairs = (
                jnp.broadcast_to(sums[True], (*shape, plate.state_count, *unary.shape[-2:])) if True in sums else None
            )
            potentials[step] = unary, pairs
            if plate.time_axis is None:
                tables[step.result] = sum_states(unary, -2)
            else:
                tables[step.result] = sum_paths(self._build_chain(plate, unary, pairs)).reshape(*shape, -1)
        return tables, potentials

    def _build_chain(self, plate: Plate, unary: jax.Array, pairs: jax.Array | None) -> ChainTables:
        """One chain for each state of the leading axes of `unary` and each chain of `plate`."""
        state_count, chain_count = plate.state_count, plate.count // plate.step_count

        def move_steps_first(table: jax.Array, state_shape: tuple[int, ...]) -> jax.Array:
            table = table.reshape(-1, math.prod(state_shape), chain_count, plate.step_count)
            return table.transpose(3, 1, 0, 2).reshape(plate.step_count, *state_shape, -1)

        def move_chains_last(table: jax.Array, rank: int) -> jax.Array:
            state_shape = (state_count,) * rank
            if table.size == state_count**rank:
                return table.reshape(*state_shape, 1)
            table = jnp.broadcast_to(table, (*unary.shape[:-2], *plate.shape[:-1], *state_shape))
            return jnp.moveaxis(table.reshape(-1, *state_shape), 0, -1)

        states, transition = move_steps_first(unary, (state_count,)), jnp.zeros((state_count, state_count, 1))
        if plate.name in self._plan.chain_priors:
            atoms = self._traced.outputs[plate.name].chain or ()
            initial, transition = (
                move_chains_last(self._apply_weight(plate.name, jnp.broadcast_to(table, get_shape(atom))), rank)
                for rank, atom, table in zip((1, 2), atoms, self._evaluate_atoms(atoms, {}), strict=True)
            )
            states = states.at[0].add(initial)
        if pairs is None:
            return ChainTables(states, transition, None)
        pairs = move_steps_first(pairs, (state_count, state_count))
        return ChainTables(states.at[0].add(pairs[0, 0]), transition, pairs[1:])


def _sum_by_variable(table: jax.Array, indices: np.ndarray, count: int) -> jax.Array:
    """Sum the last axis of `table` into `count` variables. Elements whose index is `NO_GROUP` are dropped."""
    run_length = int(np.argmax(indices != indices[0])) or len(indices)
    if len(indices) % (count * run_length) == 0 and np.all(indices.reshape(-1, count, run_length) == np.c_[:count]):
        return table.reshape(*table.shape[:-1], -1, count, run_length).sum((-3, -1))
    return jnp.moveaxis(jax.ops.segment_sum(jnp.moveaxis(table, -1, 0), indices, count), 0, -1)


def _align_axes(table: jax.Array, own_axes: Sequence[FactorAxis], axes: Sequence[FactorAxis]) -> jax.Array:
    """Return `table` with the state axes `axes`, of which those not in `own_axes` have length 1."""
    table = table.transpose(*(own_axes.index(axis) for axis in axes if axis in own_axes), table.ndim - 1)
    return jnp.expand_dims(table, [position for position, axis in enumerate(axes) if axis not in own_axes])


def _select_parent_states(table: jax.Array, parents: Sequence[jax.Array]) -> jax.Array:
    """Index the leading axes of `table` by `parents`, which hold one state for each element of its last axis."""
    if not parents:
        return table
    return jnp.moveaxis(jnp.moveaxis(table, -1, 0)[jnp.arange(table.shape[-1]), *parents], 0, -1)
