"""Finding the indices in a jaxpr that can be checked before any parameter is known.

JAX clamps an index that is out of range, and wraps a negative one, without an error.
"""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from types import CodeType

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var, jaxprs_in_params
from jax.lax import GatherScatterMode

from logdens.tracing.jaxprs import (
    Atom,
    extract_jaxpr,
    filter_variables,
    find_ancestors,
    find_descendants,
    flatten_jaxpr,
)
from logdens.tracing.primitives import get_dtype, get_shape
from logdens.tracing.subcomputations import get_subcomputations

_RESHAPE_PRIMITIVES = ("broadcast_in_dim", "convert_element_type", "reshape")


@dataclass(frozen=True)
class IndexUse:
    """One index into an axis of length `size`: `read(*operands)` gives its values, and `result` depends on it.

    With `wraps`, the values are those before JAX wraps negative ones around, which is an error only in data.
    """

    operands: Sequence[Atom]
    read: Callable[..., jax.Array]
    size: int
    wraps: bool
    result: Var


def find_index_uses(jaxpr: Jaxpr, varying: set[Var]) -> Iterator[IndexUse]:
    """The uses of indices that do not depend on the variables in `varying`."""
    producers = {var: eqn for eqn in jaxpr.eqns for var in eqn.outvars}
    # jnp.nonzero and similar functions drop indices intentionally, in scatters that depend on no parameter.
    constant_scatters = [
        eqn for eqn in jaxpr.eqns if eqn.primitive.name.startswith("scatter") and eqn.outvars[0] not in varying
    ]
    exempt = {
        var
        for eqn in constant_scatters
        for var in filter_variables([eqn.outvars[0], _strip_reshapes(eqn.invars[1], producers)])
    }
    consumed = set(filter_variables([*jaxpr.outvars, *(atom for eqn in jaxpr.eqns for atom in eqn.invars)]))
    clamped_index_sources = find_ancestors(
        jaxpr.eqns, [eqn.invars[1] for eqn in jaxpr.eqns if _handles_out_of_range(eqn)]
    )
    for eqn in jaxpr.eqns:
        if not exempt.isdisjoint(eqn.outvars):
            continue
        for use in (*_find_direct_uses(eqn, producers), *_find_nested_uses(eqn, varying, consumed)):
            if use.wraps and use.result in clamped_index_sources:  # JAX wraps a negative index in every mode.
                use = replace(use, read=partial(_read_clipped, use))
            if varying.isdisjoint(filter_variables(use.operands)):
                yield use


def _handles_out_of_range(eqn: JaxprEqn) -> bool:
    """Whether the code handles an index out of range, with `mode="clip"` or an explicit `fill_value`."""
    mode, fill_value = eqn.params.get("mode"), eqn.params.get("fill_value")
    if mode == GatherScatterMode.FILL_OR_DROP and fill_value is not None:
        return jnp.issubdtype(get_dtype(eqn.outvars[0]), np.floating) and not np.isnan(fill_value)
    # `vmap` turns a plain scalar index into a clipping gather or scatter too, but one that collapses no axis.
    dimension_numbers = eqn.params.get("dimension_numbers")
    collapsed = getattr(dimension_numbers, "collapsed_slice_dims", ()) or getattr(
        dimension_numbers, "inserted_window_dims", ()
    )
    if collapsed:
        return mode == GatherScatterMode.CLIP
    return eqn.primitive.name in ("dynamic_slice", "gather") and _has_clip_mode_in_source(eqn)


def _has_clip_mode_in_source(eqn: JaxprEqn) -> bool:
    """`x.at[i].get(mode="clip")` with a scalar `i` traces like `x[i]`, so only the calling code shows the mode."""
    codes: list[CodeType] = eqn.source_info.traceback.raw_frames()[0] if eqn.source_info.traceback else []
    return any(
        callee.co_qualname == "_IndexUpdateRef.get" and "clip" in caller.co_consts
        for callee, caller in itertools.pairwise(codes)
    )


def _read_clipped(use: IndexUse, *operands: jax.Array) -> jax.Array:
    return jnp.minimum(use.read(*operands), use.size - 1)


def _strip_reshapes(index: Atom, producers: dict[Var, JaxprEqn]) -> Atom:
    """Return `index` without the reshapes and casts that JAX inserts before a scatter."""
    while isinstance(index, Var) and index in producers and producers[index].primitive.name in _RESHAPE_PRIMITIVES:
        index = producers[index].invars[0]
    return index


def _find_direct_uses(eqn: JaxprEqn, producers: dict[Var, JaxprEqn]) -> Iterator[IndexUse]:
    name, parameters = eqn.primitive.name, eqn.params
    if _handles_out_of_range(eqn) or not eqn.outvars:
        return
    use = partial(IndexUse, read=jnp.asarray, wraps=False, result=eqn.outvars[0])
    if name == "select_n" and (size := _get_wrapped_size(eqn, producers)) is not None:
        yield use([eqn.invars[1]], size=size, wraps=True)
    elif name == "dynamic_slice":
        operand, *starts = eqn.invars
        for start, length, slice_size in zip(starts, get_shape(operand), parameters["slice_sizes"], strict=True):
            yield use([start], size=length - slice_size + 1)
    elif name == "dynamic_update_slice":
        operand, update, *starts = eqn.invars
        for start, length, update_length in zip(starts, get_shape(operand), get_shape(update), strict=True):
            yield use([start], size=length - update_length + 1)
    elif name == "gather":
        for column, axis in enumerate(parameters["dimension_numbers"].start_index_map):
            size = get_shape(eqn.invars[0])[axis] - parameters["slice_sizes"][axis] + 1
            yield use([eqn.invars[1]], read=partial(_get_column, column), size=size)
    elif name.startswith("scatter"):
        for column, axis in enumerate(parameters["dimension_numbers"].scatter_dims_to_operand_dims):
            yield use([eqn.invars[1]], read=partial(_get_column, column), size=get_shape(eqn.invars[0])[axis])


def _get_column(column: int, indices: jax.Array) -> jax.Array:
    return indices[..., column]


def _get_wrapped_size(eqn: JaxprEqn, producers: dict[Var, JaxprEqn]) -> int | None:
    """The n of `where(i < 0, i + n, i)`, which is how JAX wraps an index."""
    if (
        len(eqn.invars) != 3
        or len(filter_variables(eqn.invars)) != 3
        or not jnp.issubdtype(get_dtype(eqn.invars[1]), np.integer)
    ):
        return None
    predicate, index, wrapped = filter_variables(eqn.invars)
    comparison, shifted = producers.get(predicate), producers.get(wrapped)

    def get_literal_operand(producer: JaxprEqn | None, primitive: str) -> int | None:
        if producer is None or producer.primitive.name != primitive or producer.invars[0] is not index:
            return None
        return int(producer.invars[1].val) if isinstance(producer.invars[1], Literal) else None

    return get_literal_operand(shifted, "add") if get_literal_operand(comparison, "lt") == 0 else None


class _NestedJaxpr:
    """A nested jaxpr. `operands` maps its inputs to outer atoms, and in a loop `carry` maps them to their updates."""

    def __init__(self, eqn: JaxprEqn | None, closed: Jaxpr, operands: Sequence[Atom], varying: set[Var]) -> None:
        self.jaxpr, constants = flatten_jaxpr(closed)
        self._constants = dict(zip(self.jaxpr.invars, constants, strict=False))
        inputs = self.jaxpr.invars[len(constants) :]
        self.operands = dict(zip(inputs, operands, strict=True))
        # Scanned inputs and stacked outputs have one more axis outside than inside. The carry precedes both.
        self.scanned = [var for var, outer in self.operands.items() if len(get_shape(outer)) > len(get_shape(var))]
        self.carry: dict[Var, Atom] = {}
        if eqn and eqn.primitive.name in ("scan", "while"):
            outputs = zip(eqn.outvars, self.jaxpr.outvars, strict=True)
            updates = [atom for outer, atom in outputs if len(get_shape(outer)) == len(get_shape(atom))]
            end = len(inputs) - len(self.scanned)
            self.carry = dict(zip(inputs[end - len(updates) : end], updates, strict=True))
        self.varying = {var for var, outer in self.operands.items() if isinstance(outer, Var) and outer in varying}
        self.varying.update(var for var, value in self._constants.items() if isinstance(value, jax.core.Tracer))
        self.mark_varying([])

    def mark_varying(self, sources: Iterable[Var]) -> None:
        """Add `sources` to `varying`, and their descendants in this or a later iteration."""
        self.varying = find_descendants(self.jaxpr.eqns, [*self.varying, *sources])
        carried = {var for var, update in self.carry.items() if isinstance(update, Var) and update in self.varying}
        if not carried <= self.varying:
            self.mark_varying(carried)

    def find_inputs(self, atoms: Sequence[Atom]) -> list[Var]:
        """The inputs that `atoms` depend on, in this or an earlier iteration."""
        required = find_ancestors(self.jaxpr.eqns, atoms)
        updates = set(filter_variables(update for var, update in self.carry.items() if var in required))
        if updates <= required:
            return [var for var in self.operands if var in required]
        return self.find_inputs([*atoms, *updates])

    def evaluate_atoms(self, atoms: Sequence[Atom], values: Mapping[Var, jax.Array]) -> list[jax.Array]:
        """The values of `atoms`, given `values` of the inputs that they depend on."""
        values = self._constants | dict(values)
        return jax.core.eval_jaxpr(extract_jaxpr(self.jaxpr.eqns, list(values), atoms), (), *values.values())

    def evaluate_iteration(
        self, use: IndexUse, values: Mapping[Var, jax.Array]
    ) -> tuple[dict[Var, jax.Array], jax.Array]:
        """Run one iteration on `values`. Returns the next values of those that are carried, and the index."""
        carried = [var for var in values if var in self.carry]
        results = self.evaluate_atoms([*map(self.carry.__getitem__, carried), *use.operands], values)
        return dict(zip(carried, results, strict=False)), use.read(*results[len(carried) :])


def _find_nested_uses(eqn: JaxprEqn, varying: set[Var], consumed: set[Var]) -> Iterator[IndexUse]:
    """The uses inside a wrapper, branch or loop, as functions of the operands of `eqn`."""
    name = eqn.primitive.name
    for branch, (closed, operands) in enumerate(get_subcomputations(eqn)):
        if not _has_indexing(closed):
            continue
        body = _NestedJaxpr(eqn, closed, operands, varying)
        condition = _analyze_condition(eqn, body, varying) if name == "while" else None
        for use in find_index_uses(body.jaxpr, body.varying):
            inputs = body.find_inputs(use.operands)
            controls: Sequence[Atom] = []
            if name == "scan":
                read = partial(_read_in_scan, body, use, inputs, eqn.params["length"], eqn.params["reverse"])
            elif condition:
                carry_mapping = dict(zip(reversed(condition.operands), reversed(body.carry), strict=False))
                required = condition.find_inputs(condition.jaxpr.outvars)
                inputs = body.find_inputs(
                    [*use.operands, *(carry_mapping[var] for var in required if var in carry_mapping)]
                )
                constants = [var for var in required if var not in carry_mapping]
                controls = [condition.operands[var] for var in constants]
                read = partial(_read_in_while, body, use, inputs, condition, carry_mapping, constants)
            elif name == "cond" and varying.isdisjoint(filter_variables(controls := eqn.invars[:1])):
                read = partial(_read_in_branch, body, use, inputs, branch)
            else:
                controls, read = [], partial(_read_in_call, body, use, inputs)
            descendants = find_descendants(body.jaxpr.eqns, [use.result])
            results = {var: atom for var, atom in zip(eqn.outvars, body.jaxpr.outvars, strict=True) if var in consumed}
            dependent_results = [var for var, atom in results.items() if isinstance(atom, Var) and atom in descendants]
            for result in dependent_results[:1] or list(results)[:1]:
                yield replace(
                    use, operands=[*map(body.operands.__getitem__, inputs), *controls], read=read, result=result
                )


def _has_indexing(jaxpr: Jaxpr) -> bool:
    return any(
        eqn.primitive.name.startswith(("gather", "scatter", "dynamic_"))
        or any(map(_has_indexing, jaxprs_in_params(eqn.params)))
        for eqn in jaxpr.eqns
    )


def _analyze_condition(eqn: JaxprEqn, body: _NestedJaxpr, varying: set[Var]) -> _NestedJaxpr | None:
    """The condition of a `while_loop`, if it is known. If not, the whole carry of `body` is marked as varying."""
    operands = [*eqn.invars[: eqn.params["cond_nconsts"]], *map(body.operands.__getitem__, body.carry)]
    condition = _NestedJaxpr(None, eqn.params["cond_jaxpr"], operands, varying)
    pairs = zip(reversed(condition.operands), reversed(body.carry), strict=False)
    condition.mark_varying(inner for inner, var in pairs if var in body.varying)
    (predicate,) = condition.jaxpr.outvars
    if get_shape(predicate) == () and condition.varying.isdisjoint(filter_variables([predicate])):
        return condition
    body.mark_varying(body.carry)
    return None


def _read_in_call(body: _NestedJaxpr, use: IndexUse, inputs: Sequence[Var], *operands: jax.Array) -> jax.Array:
    return use.read(*body.evaluate_atoms(use.operands, dict(zip(inputs, operands, strict=True))))


def _read_in_branch(
    body: _NestedJaxpr, use: IndexUse, inputs: Sequence[Var], branch: int, *operands: jax.Array
) -> jax.Array:
    return jnp.where(operands[-1] == branch, _read_in_call(body, use, inputs, *operands[:-1]), 0)


def _read_in_scan(
    body: _NestedJaxpr, use: IndexUse, inputs: Sequence[Var], length: int, reverse: bool, *operands: jax.Array
) -> jax.Array:
    """The index in each iteration, or once if it is the same in all."""
    values = dict(zip(inputs, operands, strict=True))
    carried, scanned = ([var for var in inputs if var in group] for group in (body.carry, body.scanned))
    if not carried and not scanned:
        return _read_in_call(body, use, inputs, *operands)

    def run_iteration(carry: list[jax.Array], row: list[jax.Array]) -> tuple[list[jax.Array], jax.Array]:
        updates, index = body.evaluate_iteration(
            use, values | dict(zip([*carried, *scanned], [*carry, *row], strict=True))
        )
        return [updates[var] for var in carried], index

    initial, rows = [values[var] for var in carried], [values[var] for var in scanned]
    return jax.lax.scan(run_iteration, initial, rows, length, reverse)[1]


def _read_in_while(
    body: _NestedJaxpr,
    use: IndexUse,
    inputs: Sequence[Var],
    condition: _NestedJaxpr,
    carry_mapping: Mapping[Var, Var],
    constants: Sequence[Var],
    *operands: jax.Array,
) -> jax.Array:
    """The first index out of range, or else the last. `carry_mapping` maps the condition's carry to the body's."""
    values = dict(zip([*inputs, *constants], operands, strict=True))
    carried = [var for var in inputs if var in body.carry]

    def get_inputs(carry: list[jax.Array]) -> dict[Var, jax.Array]:
        return {var: values[var] for var in inputs} | dict(zip(carried, carry, strict=True))

    def evaluate_condition(state: tuple[list[jax.Array], jax.Array]) -> jax.Array:
        current = get_inputs(state[0])
        carried_values = {inner: current[var] for inner, var in carry_mapping.items() if var in current}
        return condition.evaluate_atoms(
            condition.jaxpr.outvars, carried_values | {var: values[var] for var in constants}
        )[0]

    def run_iteration(state: tuple[list[jax.Array], jax.Array]) -> tuple[list[jax.Array], jax.Array]:
        (updates, index), previous = body.evaluate_iteration(use, get_inputs(state[0])), state[1]
        return [updates[var] for var in carried], jnp.where((previous < 0) | (previous >= use.size), previous, index)

    initial = [values[var] for var in carried]
    index = jax.eval_shape(lambda: body.evaluate_iteration(use, get_inputs(initial))[1])
    return jax.lax.while_loop(evaluate_condition, run_iteration, (initial, jnp.zeros(index.shape, index.dtype)))[1]
