"""The decomposition of the terms that involve the effects into one log-density per group."""

import math
from collections.abc import Mapping, Sequence
from typing import cast

import jax
import jax.numpy as jnp
from jax.extend.core import Var

from logdens.marginalization.algebra import EffectAlgebra, ScaledGather
from logdens.marginalization.effects import EffectScope, TermArrays, compute_unconstrained_shapes
from logdens.marginalization.grouped import intercepts
from logdens.marginalization.grouped.conditional import ConditionalDensity, ConditionalOutputs
from logdens.marginalization.grouped.layout import GroupLayout
from logdens.marginalization.partial_evaluation import evaluate_partially, expand_inner_products
from logdens.marginalization.separability import MULTIPLE_GROUPS, GroupDependence, propagate_dependence
from logdens.model.scope import Scope
from logdens.tracing.interpreter import AtomReader, LazyEvaluator
from logdens.tracing.jaxprs import Atom, extract_jaxpr
from logdens.tracing.primitives import COMPARISONS, get_dtype, get_shape, get_size

_CORNER_PRIMITIVES = {"abs", "max", "min", "clamp"}
_POSSIBLE_JUMPS = COMPARISONS | {"sign", "floor", "ceil", "round", "rem", "argmax", "argmin", "cond", "scan", "while"}
# A custom derivative may contain a corner, as `jax.nn.relu` does.
_POSSIBLE_CORNERS = _POSSIBLE_JUMPS | {"custom_jvp_call", "custom_vjp_call", "reduce_max", "reduce_min"}


class GroupSeparation:
    """The terms that involve `effects`, split by group at the parameters of `scope`. Construct it inside a trace."""

    def __init__(self, scope: Scope, effects: tuple[str, ...]) -> None:
        self._scope = scope
        self.layout = layout = GroupLayout(compute_unconstrained_shapes(scope, effects))
        self._terms = {term.name: term for term in scope.structure.get_dependent_terms(effects)}

        def evaluate_terms(*unconstrained: jax.Array) -> tuple[dict[str, jax.Array], dict[str, TermArrays[jax.Array]]]:
            inner = self._create_scope(unconstrained)
            return inner.log_jacobians, {name: inner.evaluate_term(term) for name, term in self._terms.items()}

        has_raw_term = any(term.raw for term in self._terms.values())
        residual = evaluate_partially(
            expand_inner_products(evaluate_terms) if has_raw_term else evaluate_terms,
            *(jax.ShapeDtypeStruct(effect.shape, jnp.result_type(float)) for effect in layout.effects),
        )
        self._equations, inputs = residual.jaxpr.eqns, residual.jaxpr.invars
        self._constants = dict(zip(inputs, residual.operands, strict=False))
        self._effect_vars = inputs[len(residual.operands) :]
        self._algebra = EffectAlgebra(self._equations, self._effect_vars)
        self._log_jacobians: dict[str, Atom] = residual.outputs[0]
        self._term_atoms: dict[str, TermArrays[Atom]] = residual.outputs[1]
        self._term_inputs = [atom for atoms in self._term_atoms.values() for atom in atoms.inputs]
        totals = [*(atoms.log_densities for atoms in self._term_atoms.values()), *self._log_jacobians.values()]
        # A scalar separates only if it is a sum over groups.
        self._summands = {
            total: self._algebra.find_summands(total) if get_size(total) == 1 else [total]
            for total in totals
            if self._algebra.get_degree(total)
        }
        self._effect_layouts = {GroupDependence(effect.build_group_indices()): effect for effect in layout.effects}
        self._intercepts = {
            name: gather for name, atoms in self._term_atoms.items() if (gather := self._match_intercept(atoms))
        }
        tracked = [summand for summands in self._summands.values() for summand in summands]
        tracked += [gather.eqn.invars[0] for gather in self._intercepts.values()]
        dependence = propagate_dependence(
            extract_jaxpr(self._equations, inputs, tracked), [*residual.operands, *self._effect_layouts]
        )
        self._dependence = dict(zip(tracked, cast(list[GroupDependence], dependence), strict=True))

    def get_dependence(self) -> dict[str, list[GroupDependence]]:
        """Return, for each term, the group dependence of the arrays that it sums."""
        totals = {name: [atoms.log_densities] for name, atoms in self._term_atoms.items()}
        for name, log_jacobian in self._log_jacobians.items():
            totals[self._scope.structure.owners[name].name].append(log_jacobian)
        return {
            name: [
                self._dependence[summand]
                for total in filter(self._algebra.get_degree, term_totals)
                for summand in self._summands[total]
            ]
            for name, term_totals in totals.items()
        }

    def has_coupled_groups(self) -> jax.Array | bool:
        """Return whether, with these data, some element depends on more than one group."""
        flags = [jnp.any(each.indices == MULTIPLE_GROUPS) for each in self._dependence.values() if not each.is_proved]
        return jnp.any(jnp.stack(flags)) if flags else False

    def has_invalid_argument(self) -> jax.Array | bool:
        """Return whether some distribution has an invalid argument that does not depend on the effects."""
        flags = [flag for atoms in self._term_atoms.values() for flag in atoms.invalid_flags]
        read = LazyEvaluator(self._equations, self._constants)
        values = [read(flag) for flag in flags if not self._algebra.get_degree(flag)]
        return jnp.any(jnp.stack(values)) if values else False

    def constrain_effects(self, u: jax.Array) -> Mapping[str, jax.Array]:
        """Return the constrained effects, by name, for `u` shaped `(group_count, dim)`."""
        return self._create_scope(self.layout.unpack_effects(u)).values

    def build_conditional(self) -> tuple[ConditionalDensity, list[jax.Array]]:
        """Return the groups' log-density, and the operands to call it with."""
        shape, algebra = (self.layout.group_count, self.layout.dim), self._algebra
        residual = evaluate_partially(self._evaluate_groups, jax.ShapeDtypeStruct(shape, jnp.result_type(float)))
        has_affine_jacobian = all(algebra.get_degree(total) <= 1 for total in self._log_jacobians.values())
        conditional = ConditionalDensity(
            residual.jaxpr,
            residual.outputs,
            *shape,
            is_quadratic=all(algebra.get_degree(total) <= 2 for total in self._summands),
            is_concave=has_affine_jacobian and all(map(self._is_concave, self._term_atoms.values())),
            has_corner=bool(algebra.find_applications(_CORNER_PRIMITIVES, self._term_inputs)),
        )
        return conditional, residual.operands

    def _create_scope(self, unconstrained: Sequence[jax.Array]) -> EffectScope:
        effects = self.layout.effects
        arrays = {effect.name: array for effect, array in zip(effects, unconstrained, strict=True)}
        return EffectScope(self._scope, arrays, [effect.name for effect in effects if effect.group_axis == 0])

    def _is_concave(self, atoms: TermArrays[Atom]) -> bool:
        get_degree = self._algebra.get_degree
        if atoms.linear_argument is not None:
            is_concave = get_degree(atoms.linear_argument) <= 1
        elif atoms.exponential_argument is not None:
            is_concave = self._algebra.is_log_affine(atoms.exponential_argument)
        else:
            is_concave = get_degree(atoms.log_densities) <= 2 and all(get_degree(atom) <= 1 for atom in atoms.inputs)
        return is_concave and not any(map(get_degree, atoms.other_arguments))

    def _match_intercept(self, atoms: TermArrays[Atom]) -> ScaledGather | None:
        """Return the gather in the logits of a Bernoulli term, if the blocked computation of `intercepts` applies."""
        logits, row_count = atoms.linear_argument, get_size(atoms.log_densities)
        if atoms.binary_outcomes is None or logits is None or self._algebra.get_degree(logits) != 1:
            return None
        if self.layout.dim > 1 or not intercepts.is_profitable(row_count, self.layout.group_count):
            return None
        gather = self._algebra.match_gather(logits)
        if gather is None or get_shape(gather.eqn.invars[0]) != (self.layout.group_count,):
            return None
        return gather if get_shape(gather.eqn.outvars[0]) == get_shape(atoms.log_densities) == (row_count,) else None

    def _evaluate_groups(self, u: jax.Array) -> ConditionalOutputs[jax.Array]:
        effects = dict(zip(self._effect_vars, self.layout.unpack_effects(u), strict=True))
        read = LazyEvaluator(self._equations, self._constants | effects)
        log_likelihood = fast_log_likelihood = zeros = jnp.zeros(self.layout.group_count)
        log_prior = sum((self._split_by_group(total, read) for total in self._log_jacobians.values()), zeros)
        validity_flags = []
        for name, term in self._terms.items():
            by_group = fast_by_group = self._split_by_group(self._term_atoms[name].log_densities, read)
            gather = self._intercepts.get(name)
            if gather and self._dependence[gather.eqn.invars[0]] in self._effect_layouts:
                fast_by_group, is_valid = self._sum_binary_rows(self._term_atoms[name], gather, read)
                validity_flags.append(is_valid)
            if term.kind == "prior":
                log_prior = log_prior + self._scope.apply_weight(term, by_group)
            else:
                log_likelihood = log_likelihood + self._scope.apply_weight(term, by_group)
                fast_log_likelihood = fast_log_likelihood + self._scope.apply_weight(term, fast_by_group)
        fast_path = (fast_log_likelihood, jnp.all(jnp.stack(validity_flags))) if validity_flags else None
        jumps, corners = (
            list(map(read, self._algebra.find_applications(names, self._term_inputs)))
            for names in (_POSSIBLE_JUMPS, _POSSIBLE_CORNERS)
        )
        return ConditionalOutputs(log_prior, log_likelihood, fast_path, jumps, corners)

    def _sum_binary_rows(
        self, atoms: TermArrays[Atom], gather: ScaledGather, read: AtomReader
    ) -> tuple[jax.Array, jax.Array]:
        assert atoms.linear_argument is not None and atoms.binary_outcomes is not None
        gathered = gather.eqn.outvars[0]
        read_without_effects = LazyEvaluator(
            self._equations, self._constants | {gathered: jnp.zeros(get_shape(gathered))}
        )
        return intercepts.sum_binary_rows(
            read_without_effects(atoms.linear_argument),
            math.prod(map(read, gather.factors), start=read(gather.eqn.invars[0])),
            jnp.maximum(self._dependence[atoms.log_densities].indices, 0),
            *map(read, atoms.binary_outcomes),
        )

    def _split_by_group(self, total: Atom, read: AtomReader) -> jax.Array:
        """Return each group's part of the sum of `total`. A part that depends on no group is divided equally."""
        divisor = max(self.layout.group_count, 1)
        if not self._algebra.get_degree(total):
            return jnp.full(self.layout.group_count, jnp.sum(read(total)) / divisor)
        summands = self._summands[total]
        if summands == [total]:
            return self._sum_by_group(read(total), self._dependence[total])

        def compute_total(*values: jax.Array) -> jax.Array:
            inputs = self._constants | dict(zip(cast(list[Var], summands), values, strict=True))
            return jnp.sum(LazyEvaluator(self._equations, inputs)(total))

        zeros = [jnp.zeros(get_shape(summand), get_dtype(summand)) for summand in summands]
        offset, weights = jax.value_and_grad(compute_total, range(len(summands)))(*zeros)
        by_group = offset / divisor
        for summand, weight in zip(summands, weights, strict=True):
            # An element that a `where` discards may be NaN.
            values = jnp.where((weight == 0) & ~jnp.isfinite(read(summand)), 0.0, read(summand))
            by_group = by_group + self._sum_by_group(weight * values, self._dependence[summand])
        return by_group

    def _sum_by_group(self, values: jax.Array, dependence: GroupDependence) -> jax.Array:
        if dependence in self._effect_layouts:
            return self._effect_layouts[dependence].sum_by_group(values)
        indices = jnp.maximum(dependence.indices.ravel(), 0)  # A row that has no effect can be assigned to any group.
        return jax.ops.segment_sum(values.ravel(), indices, self.layout.group_count, mode="promise_in_bounds")
