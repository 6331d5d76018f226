"""How each variable of a jaxpr depends on the rows of given inputs: row by row, as a statistic, or by mixing rows.

The rules are an allow-list. A primitive without a rule mixes rows.
"""

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var, jaxprs_in_params

from logdens.tracing.jaxprs import Atom
from logdens.tracing.primitives import ELEMENTWISE, get_shape

CALL_PRIMITIVES = frozenset({"jit", "closed_call", "custom_jvp_call", "custom_vjp_call", "remat2", "checkpoint"})
_MATRIX_OPERATIONS = frozenset({"cholesky", "triangular_solve", "lu", "eigh", "qr", "svd"})

# A row axis, and the name of the input whose rows it indexes.
type RowAxis = tuple[int, str]


@dataclass(frozen=True)
class Dependence:
    """What one variable is computed from.

    Attributes:
        axes: The axes that index rows.
        reads_rows: Whether it depends on the rows of replaced data.
        reads_data: Whether it depends on any bound data.
        is_random: Whether it depends on parameters or on simulated data.
        mixed_by: The first primitive that made one row depend on other rows or on its index, if any.
        needs_origin: Whether it depends on an ODE solution whose time origin is the first row.
    """

    axes: frozenset[RowAxis] = frozenset()
    reads_rows: bool = False
    reads_data: bool = False
    is_random: bool = False
    mixed_by: str | None = None
    needs_origin: bool = False

    @property
    def is_statistic(self) -> bool:
        """Whether it is a function of data alone, in which every row axis has been reduced."""
        return self.reads_rows and not (self.axes or self.is_random or self.mixed_by)


def merge_dependences(dependences: Sequence[Dependence]) -> Dependence:
    """The dependence of a variable that is computed elementwise from variables with these `dependences`."""
    return Dependence(
        frozenset(axis for each in dependences for axis in each.axes),
        any(each.reads_rows for each in dependences),
        any(each.reads_data for each in dependences),
        any(each.is_random for each in dependences),
        next((each.mixed_by for each in dependences if each.mixed_by), None),
        any(each.needs_origin for each in dependences),
    )


class RowAnalysis:
    """The `Dependence` of every variable of `jaxpr`, propagated from those of its `inputs`.

    A reduction whose result has an axis of a length in `row_counts` is a product with a matrix of row weights, and so
    mixes rows. With `follow_lookups`, `table[index]` has the rows of `table` along the axes of `index`. Inside a nested
    jaxpr a statistic cannot be substituted, so with `is_nested` every reduction mixes rows.
    """

    def __init__(
        self,
        jaxpr: Jaxpr,
        inputs: Mapping[Var, Dependence],
        row_counts: Collection[int],
        *,
        follow_lookups: bool = True,
        is_nested: bool = False,
    ) -> None:
        self._row_counts, self._follow_lookups, self._is_nested = row_counts, follow_lookups, is_nested
        self._dependences = dict(inputs)
        for equation in jaxpr.eqns:
            self._dependences.update(zip(equation.outvars, self._propagate_equation(equation), strict=True))

    def __getitem__(self, atom: Atom) -> Dependence:
        return Dependence() if isinstance(atom, Literal) else self._dependences.get(atom, Dependence())

    def _propagate_equation(self, equation: JaxprEqn) -> list[Dependence]:
        name, operands = equation.primitive.name, [self[atom] for atom in equation.invars]
        merged = merge_dependences(operands)
        if not merged.axes or name in ELEMENTWISE or name in ("lt_to", "le_to", "device_put"):
            return [merged] * len(equation.outvars)
        if name in CALL_PRIMITIVES:
            return self._propagate_call(equation, operands)
        if name == "cond":
            branches = [self._analyze_nested(body, operands[1:]) for body in jaxprs_in_params(equation.params)]
            return [merge_dependences([operands[0], *outputs]) for outputs in zip(*branches, strict=True)]
        if name == "while":
            # The predicate of a batched loop reduces over rows, but each row's result is that of its own loop.
            body_operands = operands[equation.params["cond_nconsts"] :]
            count = len(equation.outvars)
            return self._analyze_loop(equation.params["body_jaxpr"], body_operands, len(body_operands) - count, count)
        if name == "scan":
            return self._propagate_scan(equation, operands)
        if name == "gather":
            return [self._propagate_gather(equation, *operands)]
        return self._map_axes(equation, operands)

    def _map_axes(self, equation: JaxprEqn, operands: Sequence[Dependence]) -> list[Dependence]:
        """Propagate through an equation that carries, reduces or mixes each row axis."""
        name, merged = equation.primitive.name, merge_dependences(operands)
        axes, is_reduced, is_mixed = set(), False, False
        for position, operand in enumerate(operands):
            for axis, source in operand.axes:
                try:
                    output_axis, is_independent = _map_axis(equation, position, axis)
                except NotImplementedError:
                    return _mix_all_axes(equation, merged)
                is_reduced |= output_axis is None
                is_mixed |= not is_independent
                if output_axis is not None:
                    axes.add((output_axis, source))
        result = replace(merged, axes=frozenset(axes), mixed_by=merged.mixed_by or (name if is_mixed else None))
        return [self._reduce_rows(equation, result) if is_reduced else result] * len(equation.outvars)

    def _reduce_rows(self, equation: JaxprEqn, result: Dependence) -> Dependence:
        """`result` after `equation` has removed a row axis: a statistic if possible, and otherwise mixed."""
        has_rows = bool(result.axes) or any(
            size > 1 and size in self._row_counts for size in get_shape(equation.outvars[0])
        )
        if not (has_rows or result.is_random or self._is_nested):
            return replace(result, mixed_by=None, needs_origin=False)
        if has_rows and not result.axes:
            return _mix_all_axes(equation, merge_dependences([self[atom] for atom in equation.invars]))[0]
        return replace(result, mixed_by=result.mixed_by or equation.primitive.name)

    def _propagate_gather(self, equation: JaxprEqn, table: Dependence, index: Dependence) -> Dependence:
        numbers, output_shape = equation.params["dimension_numbers"], get_shape(equation.outvars[0])
        table_shape, merged = get_shape(equation.invars[0]), merge_dependences([table, index])
        batch_axes = [axis for axis in range(len(output_shape)) if axis not in numbers.offset_dims]
        dropped = (*numbers.collapsed_slice_dims, *numbers.operand_batching_dims)
        offset_axes = [axis for axis in range(len(table_shape)) if axis not in dropped]
        if any(axis >= len(batch_axes) for axis, _ in index.axes):
            return _mix_all_axes(equation, merged)[0]
        axes, is_reduced, mixed_by = {(batch_axes[axis], source) for axis, source in index.axes}, False, merged.mixed_by
        for axis, source in table.axes:
            if axis in numbers.operand_batching_dims:
                index_axis = numbers.start_indices_batching_dims[numbers.operand_batching_dims.index(axis)]
                axes.add((batch_axes[index_axis], source))
            elif axis in offset_axes and equation.params["slice_sizes"][axis] == table_shape[axis]:
                axes.add((numbers.offset_dims[offset_axes.index(axis)], source))
            elif axis in offset_axes and equation.params["slice_sizes"][axis] > 1:
                return _mix_all_axes(equation, merged)[0]
            elif not index.axes and (table.mixed_by == "sort" or all(output_shape[each] == 1 for each in batch_axes)):
                is_reduced = True  # An order statistic, or one selected row.
            elif self._follow_lookups:
                axes.update((each, source) for each in batch_axes)
                # An index that comes from no data selects rows by position, as a lag does.
                mixed_by = mixed_by or (None if index.reads_data else "gather")
        result = replace(merged, axes=frozenset(axes), mixed_by=mixed_by)
        return self._reduce_rows(equation, result) if is_reduced else result

    def _propagate_call(self, equation: JaxprEqn, operands: Sequence[Dependence]) -> list[Dependence]:
        body = next(iter(jaxprs_in_params(equation.params)))
        outputs, merged = self._analyze_nested(body, operands), merge_dependences(operands)
        row_shapes = [get_shape(atom) for atom, each in zip(equation.invars, operands, strict=True) if each.axes]
        is_ode = is_ode_solver(equation) and row_shapes == [get_shape(equation.outvars[0])[:1]]
        # Up to the solver's tolerance, the solution at one time depends on no other time but the first.
        return [replace(merged, needs_origin=True)] if is_ode and outputs[0].mixed_by else outputs

    def _propagate_scan(self, equation: JaxprEqn, operands: Sequence[Dependence]) -> list[Dependence]:
        body = equation.params["jaxpr"].jaxpr
        # Scanned inputs and stacked outputs have one more axis outside than inside, and the carry precedes them.
        start = sum(len(get_shape(a)) == len(get_shape(b)) for a, b in zip(equation.invars, body.invars, strict=True))
        count = sum(len(get_shape(a)) == len(get_shape(b)) for a, b in zip(equation.outvars, body.outvars, strict=True))
        scanned_rows = {(0, source) for each in operands[start:] for axis, source in each.axes if axis == 0}
        if scanned_rows and count:
            return _mix_all_axes(equation, merge_dependences(operands))
        inner = [*operands[:start], *(_shift_axes(each, -1) for each in operands[start:])]
        outputs = self._analyze_loop(body, inner, start - count, count)
        stacked = [_shift_axes(each, 1) for each in outputs[count:]]
        return [*outputs[:count], *(replace(each, axes=each.axes | scanned_rows) for each in stacked)]

    def _analyze_loop(self, body: Any, operands: Sequence[Dependence], start: int, count: int) -> list[Dependence]:
        """The outputs of a loop whose first `count` outputs are carried to the operands from `start` on."""
        operands = list(operands)
        while True:
            outputs, carry = self._analyze_nested(body, operands), operands[start : start + count]
            updated = [merge_dependences(pair) for pair in zip(carry, outputs, strict=False)]
            if updated == carry:
                return [*carry, *outputs[count:]]
            operands[start : start + count] = updated

    def _analyze_nested(self, body: Any, operands: Sequence[Dependence]) -> list[Dependence]:
        jaxpr = getattr(body, "jaxpr", body)
        inputs = dict(zip(jaxpr.invars, operands, strict=True))
        analysis = RowAnalysis(jaxpr, inputs, self._row_counts, follow_lookups=self._follow_lookups, is_nested=True)
        return [analysis[atom] for atom in jaxpr.outvars]


def is_ode_solver(equation: JaxprEqn) -> bool:
    """Whether `equation`, one of `CALL_PRIMITIVES`, is JAX's `odeint`."""
    return next(iter(jaxprs_in_params(equation.params))).debug_info.func_name == "_odeint"


def _shift_axes(dependence: Dependence, offset: int) -> Dependence:
    axes = frozenset((axis + offset, source) for axis, source in dependence.axes if axis + offset >= 0)
    return replace(dependence, axes=axes)


def _mix_all_axes(equation: JaxprEqn, merged: Dependence) -> list[Dependence]:
    """The conservative result: any output axis may index rows, and rows are mixed."""
    sources = {source for _, source in merged.axes}
    return [
        replace(
            merged,
            axes=frozenset((axis, source) for axis in range(len(get_shape(var))) for source in sources),
            mixed_by=merged.mixed_by or equation.primitive.name,
        )
        for var in equation.outvars
    ]


def _drop_axes(axis: int, dropped: Iterable[int]) -> int | None:
    """The index of `axis` once the axes in `dropped` are removed, or None if it is among them."""
    dropped = list(dropped)
    return None if axis in dropped else axis - sum(other < axis for other in dropped)


def _map_axis(equation: JaxprEqn, position: int, axis: int) -> tuple[int | None, bool]:
    """The output axis for `axis` of operand `position`, or None if it is reduced; and whether rows stay independent.

    Raises `NotImplementedError` if there is no rule.
    """
    name, params = equation.primitive.name, equation.params
    before, after = get_shape(equation.invars[position]), get_shape(equation.outvars[0])
    match name:
        case "broadcast_in_dim":
            return params["broadcast_dimensions"][axis], True
        case "transpose":
            return list(params["permutation"]).index(axis), True
        case "squeeze":
            return _drop_axes(axis, params["dimensions"]), True
        case "unstack":
            return _drop_axes(axis, [params["axis"]]), True
        case "stack":
            return axis + (axis >= params["axis"]), True
        case _ if name.startswith(("reduce_", "arg")) and "axes" in params:
            return _drop_axes(axis, params["axes"]), True
        case _ if name.startswith("cum"):
            return axis, axis != params["axis"]
        case "sort" | "concatenate":
            return axis, axis != params["dimension"]
        case "rev":
            return axis, axis not in params["dimensions"]
        case "slice" | "dynamic_slice" if after[axis] == 1 < before[axis]:
            return None, True
        case "slice" | "dynamic_slice" | "split" | "tile" | "dynamic_update_slice" if len(before) == len(after):
            return axis, after[axis] == before[axis]
        case "pad":
            return axis, not any(params["padding_config"][axis])
        case "reshape" if params["dimensions"] is None:
            for index, size in enumerate(after):
                if size == before[axis] and math.prod(after[:index]) == math.prod(before[:axis]):
                    return index, True
        case "dot_general":
            contracted, batch = params["dimension_numbers"]
            if axis in batch[position]:
                return list(batch[position]).index(axis), True
            free = _drop_axes(axis, [*contracted[position], *batch[position]])
            offset = len(get_shape(equation.invars[0])) - len(contracted[0]) if position else len(batch[0])
            return None if free is None else free + offset, True
        case _ if name in _MATRIX_OPERATIONS and axis < len(before) - 2:
            return axis, True
        case _ if name.startswith("scatter") and position == 0:
            return axis, axis not in params["dimension_numbers"].scatter_dims_to_operand_dims
        case _ if name.startswith("scatter") and position == 2:
            numbers = params["dimension_numbers"]
            dropped = (*numbers.inserted_window_dims, *numbers.operand_batching_dims)
            if axis in numbers.update_window_dims:
                window_axes = [index for index in range(len(after)) if index not in dropped]
                index = window_axes[numbers.update_window_dims.index(axis)]
                return index, after[index] == before[axis]
    raise NotImplementedError(name)
