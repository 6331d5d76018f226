"""Which axes of a jaxpr's variables correspond, element by element."""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Var

from logdens.model.label_array import COMPARISON_SCOPE
from logdens.tracing.jaxprs import Atom, flatten_jaxpr
from logdens.tracing.primitives import ELEMENTWISE, get_shape

type Axis = tuple[Atom, int]

# These leave every axis that keeps its length in position and in order.
_AXIS_PRESERVING = {*ELEMENTWISE, "slice", "split", "concatenate", "pad"}
_BODY_PARAMETERS = ("jaxpr", "call_jaxpr", "body_jaxpr")


class Operation(NamedTuple):
    """An equation, or an "alias" that passes a value into or out of a nested jaxpr."""

    name: str
    inputs: list[Atom]
    outputs: list[Var]
    parameters: Mapping[str, Any]
    compares_labels: bool = False


def list_operations(jaxpr: Jaxpr) -> Iterator[Operation]:
    """The equations of a flat jaxpr, with the bodies of its calls, loops and branches inlined once each."""
    for eqn in jaxpr.eqns:
        bodies = _get_bodies(eqn)
        if not bodies:
            compares_labels = COMPARISON_SCOPE in str(eqn.source_info.name_stack)
            yield Operation(eqn.primitive.name, list(eqn.invars), list(eqn.outvars), eqn.params, compares_labels)
        for closed in bodies:
            body, constants = flatten_jaxpr(closed)
            # A body takes the equation's last operands; a branch index or a condition's constants come before them.
            arguments = zip(reversed(eqn.invars), reversed(body.invars[len(constants) :]), strict=False)
            yield from (Operation("alias", [outer], [inner], {}) for outer, inner in arguments)
            yield from list_operations(body)
            results = zip(body.outvars, eqn.outvars, strict=True)
            yield from (Operation("alias", [inner], [outer], {}) for inner, outer in results)


def _get_bodies(eqn: JaxprEqn) -> list[ClosedJaxpr]:
    bodies = [*eqn.params.get("branches", ()), *(eqn.params[key] for key in _BODY_PARAMETERS if key in eqn.params)]
    return [body for body in bodies if hasattr(body, "consts") and len(body.jaxpr.outvars) == len(eqn.outvars)]


def find_axis_roots(operations: Sequence[Operation]) -> dict[Axis, Axis]:
    """For each axis that corresponds to another, one representative of all the axes that correspond to it."""
    neighbours: dict[Axis, list[Axis]] = defaultdict(list)
    for operation in [*operations, *_alias_duplicate_results(operations)]:
        for (first, i), (second, j) in _pair_axes(operation):
            if isinstance(first, Var) and isinstance(second, Var) and get_shape(first)[i] == get_shape(second)[j] > 1:
                neighbours[first, i].append((second, j))
                neighbours[second, j].append((first, i))
    roots: dict[Axis, Axis] = {}
    for root in neighbours:
        stack = [root]
        while stack:
            if (axis := stack.pop()) not in roots:
                roots[axis] = root
                stack += neighbours[axis]
    return roots


def _alias_duplicate_results(operations: Sequence[Operation]) -> Iterator[Operation]:
    """Aliases between the results of equal operations on equal arrays, such as two calls of `b.ravel()`."""
    first_results: dict[Hashable, list[Var]] = {}
    originals: dict[Var, Var] = {}
    for name, inputs, outputs, parameters, _ in operations:
        # Arrays that are built from scalars alone can be equal without being related.
        if name == "alias" or not any(isinstance(atom, Var) and get_shape(atom) for atom in inputs):
            continue
        operands = tuple(originals.get(atom, atom) if isinstance(atom, Var) else repr(atom.val) for atom in inputs)
        results = first_results.setdefault((name, operands, tuple(parameters.items())), outputs)
        for original, duplicate in zip(results, outputs, strict=True):
            if original is not duplicate:
                originals[duplicate] = original
                yield Operation("alias", [original], [duplicate], {})


def _list_axes(atom: Atom, excluded: Sequence[int] = ()) -> list[Axis]:
    return [(atom, axis) for axis in range(len(get_shape(atom))) if axis not in excluded]


def _pair_axes(operation: Operation) -> Iterator[tuple[Axis, Axis]]:
    """Pairs of axes that correspond if their lengths are equal."""
    name, inputs, outputs, parameters, _ = operation
    if not inputs or not outputs:
        return
    first, result = inputs[0], outputs[0]
    if name in _AXIS_PRESERVING or name == "alias":  # A scanned operand loses its leading axis.
        for atom in inputs:
            for output in outputs:
                yield from zip(reversed(_list_axes(atom)), reversed(_list_axes(output)), strict=False)
    elif name == "dynamic_slice" or name.startswith("scatter"):
        yield from zip(_list_axes(first), _list_axes(result), strict=True)
    elif name == "broadcast_in_dim":
        yield from (((first, i), (result, j)) for i, j in enumerate(parameters["broadcast_dimensions"]))
    elif name == "squeeze" or (name == "reshape" and parameters["dimensions"] is None):
        before, after = ([i for i, size in enumerate(get_shape(atom)) if size != 1] for atom in (first, result))
        if [get_shape(first)[i] for i in before] == [get_shape(result)[j] for j in after]:
            yield from (((first, i), (result, j)) for i, j in zip(before, after, strict=True))
    elif name == "transpose":
        yield from (((first, i), (result, j)) for j, i in enumerate(parameters["permutation"]))
    elif name.startswith("reduce_") and "axes" in parameters:
        yield from zip(_list_axes(first, parameters["axes"]), _list_axes(result), strict=True)
    elif name == "unstack":
        for output in outputs:
            yield from zip(_list_axes(first, [parameters["axis"]]), _list_axes(output), strict=True)
    elif name == "stack":
        for atom in inputs:
            yield from zip(_list_axes(atom), _list_axes(result, [parameters["axis"]]), strict=True)
    elif name == "dot_general":
        yield from _pair_product_axes(operation)
    elif name == "gather":
        yield from _pair_gather_axes(operation)
    elif name in ("cholesky", "triangular_solve"):
        *_, rows, columns = _list_axes(first)
        yield from zip(_list_axes(inputs[-1]), _list_axes(result), strict=True)
        yield rows, columns
        yield rows, _list_axes(result)[-2 if parameters.get("left_side", True) else -1]


def _pair_product_axes(operation: Operation) -> Iterator[tuple[Axis, Axis]]:
    (left, right), (contracted, batched) = operation.inputs, operation.parameters["dimension_numbers"]
    for left_axes, right_axes in (contracted, batched):
        yield from (((left, i), (right, j)) for i, j in zip(left_axes, right_axes, strict=True))
    sources = [(left, axis) for axis in batched[0]]
    sources += _list_axes(left, [*contracted[0], *batched[0]]) + _list_axes(right, [*contracted[1], *batched[1]])
    yield from zip(sources, _list_axes(operation.outputs[0]), strict=True)


def _pair_gather_axes(operation: Operation) -> Iterator[tuple[Axis, Axis]]:
    (operand, indices), result = operation.inputs, operation.outputs[0]
    numbers = operation.parameters["dimension_numbers"]
    sliced = _list_axes(operand, [*numbers.collapsed_slice_dims, *numbers.operand_batching_dims])
    yield from zip(sliced, [(result, axis) for axis in numbers.offset_dims], strict=True)
    yield from zip(_list_axes(indices)[:-1], _list_axes(result, numbers.offset_dims), strict=True)
    for i, j in zip(numbers.operand_batching_dims, numbers.start_indices_batching_dims, strict=True):
        yield (operand, i), (indices, j)
