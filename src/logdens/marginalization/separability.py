"""Dependency analysis: which group each element of each intermediate array depends on.

The model's equations are interpreted on group indices instead of the effects. Only allow-listed primitives keep groups
separate; for any other, each output element depends on all input elements.
"""

import functools
import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Jaxpr, JaxprEqn, Literal

import logdens.distributions
from logdens.marginalization.algebra import find_scan_carry
from logdens.tracing.interpreter import apply_equation
from logdens.tracing.jaxprs import Atom, filter_variables, find_descendants, flatten_jaxpr
from logdens.tracing.primitives import ELEMENTWISE, get_dtype, get_shape

NO_GROUP, MULTIPLE_GROUPS = -1, -2

# Primitives that only rearrange elements, with the number of leading operands that hold elements (None for all).
# The remaining operands are indices.
_REARRANGEMENTS = {
    **dict.fromkeys(("broadcast_in_dim", "reshape", "squeeze", "transpose", "rev", "tile"), 1),
    **dict.fromkeys(("slice", "split", "unstack"), 1),
    **{"gather": 1, "dynamic_slice": 1, "dynamic_update_slice": 2, "pad": 2, "concatenate": None, "stack": None},
}
_REDUCTIONS = {f"reduce_{name}" for name in ("sum", "prod", "max", "min", "and", "or")} | {"argmax", "argmin"}
_CUMULATIVE_REDUCTIONS = {"cumsum", "cumprod", "cummax", "cummin", "cumlogsumexp"}
_CUSTOM_DERIVATIVES = {"custom_jvp_call", "custom_vjp_call"}
_DISTRIBUTIONS_DIRECTORY = os.path.dirname(logdens.distributions.__file__) + os.sep
_MAX_INDEX = np.iinfo(np.int32).max


@dataclass(frozen=True, eq=False)
class GroupDependence:
    """For each element of an array: a group index, `NO_GROUP` or `MULTIPLE_GROUPS`.

    `is_proved` means that no element is `MULTIPLE_GROUPS`, for any data.
    """

    indices: jax.Array
    is_proved: bool = True


type _Operand = jax.Array | GroupDependence


def propagate_dependence(jaxpr: Jaxpr, inputs: Sequence[_Operand]) -> list[_Operand]:
    """Interpret a flat `jaxpr`. An output that depends on a `GroupDependence` among `inputs` is one too."""
    values = dict(zip(jaxpr.invars, inputs, strict=True))

    def read_atom(atom: Atom) -> _Operand:
        return atom.val if isinstance(atom, Literal) else values[atom]

    for eqn in jaxpr.eqns:
        if eqn.outvars:
            values.update(zip(eqn.outvars, _propagate_equation(eqn, list(map(read_atom, eqn.invars))), strict=True))
    return list(map(read_atom, jaxpr.outvars))


def _propagate_equation(eqn: JaxprEqn, operands: list[_Operand]) -> Sequence[_Operand]:
    name, params = eqn.primitive.name, eqn.params
    dependent = [operand for operand in operands if isinstance(operand, GroupDependence)]
    if not dependent:
        return apply_equation(eqn, cast(list[jax.Array], operands))
    if name == "select_n" and len(set(dependent)) > 1 and not isinstance(predicate := operands[0], GroupDependence):
        return _propagate_rearrangement(lambda *cases: [lax.select_n(predicate, *cases)], eqn.invars[1:], operands[1:])
    if name in ELEMENTWISE or is_special_function(eqn):
        return [_join_dependence(dependent, get_shape(var)) for var in eqn.outvars]
    if name in _REARRANGEMENTS:
        count = _REARRANGEMENTS[name] or len(operands)
        if not any(isinstance(operand, GroupDependence) for operand in operands[count:]):
            index_eqn = eqn.replace(params=params | {"fill_value": NO_GROUP}) if name == "gather" else eqn
            indices = cast(list[jax.Array], operands[count:])
            return _propagate_rearrangement(
                lambda *arrays: apply_equation(index_eqn, [*arrays, *indices]), eqn.invars[:count], operands[:count]
            )
    if name == "gather":
        return [_propagate_lookup(eqn, operands[0], cast(GroupDependence, operands[1]))]
    if name in _REDUCTIONS:
        return [_reduce_dependence(dependent[0], params["axes"])]
    if name in _CUMULATIVE_REDUCTIONS:
        reduced = _reduce_dependence(dependent[0], [params["axis"]], keepdims=True)
        return [_join_dependence([reduced], get_shape(eqn.outvars[0]))]
    if name == "dot_general":
        return [_propagate_dot(eqn, operands)]
    if name.startswith("scatter") and not isinstance(operands[1], GroupDependence):
        return [_propagate_scatter(eqn, operands[0], operands[1], operands[2])]
    if name in _CUSTOM_DERIVATIVES:
        inner, constants = flatten_jaxpr(params["call_jaxpr"])
        return propagate_dependence(inner, [*constants, *operands])
    if name == "scan":
        return _propagate_scan(eqn, operands)
    overall = _join_dependence([_reduce_dependence(each, range(each.indices.ndim)) for each in dependent], ())
    return [_join_dependence([overall], get_shape(var)) for var in eqn.outvars]


def is_special_function(eqn: JaxprEqn) -> bool:
    """The distributions' special functions are elementwise, although their loops test all elements for convergence."""
    if eqn.primitive.name != "custom_jvp_call":
        return False
    source_path = eqn.params["jvp_jaxpr_fun"].debug_info.func_src_info.partition(" at ")[2]
    return bool(source_path.startswith(_DISTRIBUTIONS_DIRECTORY))


def _get_indices(atom: Atom, operand: _Operand) -> jax.Array:
    return operand.indices if isinstance(operand, GroupDependence) else jnp.full(get_shape(atom), NO_GROUP, jnp.int32)


def _propagate_rearrangement(
    rearrange: Callable[..., Sequence[jax.Array]], atoms: Sequence[Atom], operands: Sequence[_Operand]
) -> list[GroupDependence]:
    is_proved = all(operand.is_proved for operand in operands if isinstance(operand, GroupDependence))
    return [GroupDependence(indices, is_proved) for indices in rearrange(*map(_get_indices, atoms, operands))]


def _join_dependence(operands: Sequence[GroupDependence], shape: tuple[int, ...]) -> GroupDependence:
    """Return the dependence of an elementwise function of `operands` whose output has `shape`."""

    def join_pair(first: GroupDependence, second: GroupDependence) -> GroupDependence:
        keeps_first = (first.indices == second.indices) | (second.indices == NO_GROUP)
        otherwise = jnp.where(first.indices == NO_GROUP, second.indices, MULTIPLE_GROUPS)
        return GroupDependence(jnp.where(keeps_first, first.indices, otherwise), False)

    joined = functools.reduce(join_pair, dict.fromkeys(operands))
    if joined.indices.shape == shape:
        return joined
    return GroupDependence(jnp.broadcast_to(joined.indices, shape), joined.is_proved)


def _join_range(minimum: jax.Array, maximum: jax.Array) -> GroupDependence:
    """Return the dependence on a set of elements, given the extremes of their group indices."""
    return GroupDependence(jnp.where(minimum >= maximum, maximum, MULTIPLE_GROUPS), False)


def _exclude_from_minimum(indices: jax.Array) -> jax.Array:
    return jnp.where(indices == NO_GROUP, _MAX_INDEX, indices)


def _reduce_dependence(operand: GroupDependence, axes: Iterable[int], keepdims: bool = False) -> GroupDependence:
    axes = tuple(axes)
    minimum = jnp.min(_exclude_from_minimum(operand.indices), axes, keepdims=keepdims, initial=_MAX_INDEX)
    return _join_range(minimum, jnp.max(operand.indices, axes, keepdims=keepdims, initial=NO_GROUP))


def _propagate_lookup(eqn: JaxprEqn, table: _Operand, indices: GroupDependence) -> GroupDependence:
    """A `gather` at unknown indices reads them, and any element of `table` along the indexed axes."""
    dimensions, shape = eqn.params["dimension_numbers"], get_shape(eqn.outvars[0])
    batch_axes = [axis for axis in range(len(shape)) if axis not in dimensions.offset_dims]
    sides = [GroupDependence(lax.broadcast_in_dim(_reduce_dependence(indices, [-1]).indices, shape, batch_axes), False)]
    if isinstance(table, GroupDependence):
        reduced = _reduce_dependence(table, dimensions.start_index_map, keepdims=True).indices
        origin = jnp.zeros(indices.indices.shape, get_dtype(eqn.invars[1]))
        index_eqn = eqn.replace(params=eqn.params | {"fill_value": NO_GROUP})
        (gathered,) = apply_equation(index_eqn, [jnp.broadcast_to(reduced, table.indices.shape), origin])
        sides.append(GroupDependence(gathered, False))
    return _join_dependence(sides, shape)


def _propagate_dot(eqn: JaxprEqn, operands: Sequence[_Operand]) -> GroupDependence:
    """The output has the batch axes, then the left operand's free axes, then the right operand's."""
    (contracted, batch), shape = eqn.params["dimension_numbers"], get_shape(eqn.outvars[0])
    sides, start = [], len(batch[0])
    for side, operand in enumerate(operands):
        axes = range(len(get_shape(eqn.invars[side])))
        free_axes = [axis for axis in axes if axis not in (*contracted[side], *batch[side])]
        if isinstance(operand, GroupDependence):
            transposed = GroupDependence(operand.indices.transpose(*batch[side], *free_axes, *contracted[side]))
            indices = _reduce_dependence(transposed, axes[len(batch[side]) + len(free_axes) :]).indices
            output_axes = (*range(len(batch[side])), *range(start, start + len(free_axes)))
            sides.append(GroupDependence(lax.broadcast_in_dim(indices, shape, output_axes), False))
        start += len(free_axes)
    return _join_dependence(sides, shape)


def _propagate_scatter(eqn: JaxprEqn, target: _Operand, indices: jax.Array, updates: _Operand) -> GroupDependence:
    old, new = _get_indices(eqn.invars[0], target), _get_indices(eqn.invars[2], updates)
    dimensions, mode = eqn.params["dimension_numbers"], eqn.params["mode"]
    return _join_range(
        lax.scatter_min(_exclude_from_minimum(old), indices, _exclude_from_minimum(new), dimensions, mode=mode),
        lax.scatter_max(old, indices, new, dimensions, mode=mode),
    )


def _propagate_scan(eqn: JaxprEqn, operands: Sequence[_Operand]) -> list[_Operand]:
    """Run the loop on group indices. A carried value that never depends on the effects, such as a counter, is kept."""
    body, constants = flatten_jaxpr(eqn.params["jaxpr"])
    carry_start, carry_stop = find_scan_carry(eqn, body)
    carry_count = carry_stop - carry_start
    variables = body.invars[len(constants) :]
    dependents = {var for var, operand in zip(variables, operands, strict=True) if isinstance(operand, GroupDependence)}
    for _ in range(carry_count + 1):
        dependents = find_descendants(body.eqns, dependents)
        pairs = zip(variables[carry_start:carry_stop], body.outvars, strict=False)
        dependents.update([var for var, output in pairs if not dependents.isdisjoint(filter_variables([output]))])
    is_input_dependent = [var in dependents for var in variables[carry_start:]]
    is_output_dependent = [
        *is_input_dependent[:carry_count],
        *(not dependents.isdisjoint(filter_variables([output])) for output in body.outvars[carry_count:]),
    ]

    def unwrap_operands(atoms: Sequence[Atom], values: Sequence[_Operand], flags: Sequence[bool]) -> list[jax.Array]:
        triples = zip(atoms, values, flags, strict=True)
        return [_get_indices(atom, value) if flag else cast(jax.Array, value) for atom, value, flag in triples]

    def wrap_arrays(arrays: Sequence[jax.Array], flags: Sequence[bool]) -> list[_Operand]:
        return [GroupDependence(array, False) if flag else array for array, flag in zip(arrays, flags, strict=True)]

    def step(carry: list[jax.Array], slices: list[jax.Array]) -> tuple[list[jax.Array], list[jax.Array]]:
        inputs = [*constants, *operands[:carry_start], *wrap_arrays([*carry, *slices], is_input_dependent)]
        outputs = unwrap_operands(body.outvars, propagate_dependence(body, inputs), is_output_dependent)
        return outputs[:carry_count], outputs[carry_count:]

    arrays = unwrap_operands(eqn.invars[carry_start:], operands[carry_start:], is_input_dependent)
    final, stacked = lax.scan(
        step, arrays[:carry_count], arrays[carry_count:], length=eqn.params["length"], reverse=eqn.params["reverse"]
    )
    return wrap_arrays([*final, *stacked], is_output_dependent)
