"""How a traced model uses its integer and labelled data: which axes they index, and where they act as numbers.

Two axes belong to one group if an operation pairs their elements. Equal length alone proves nothing: there may be as
many items, or coefficients, as speakers.
"""

import contextlib
import itertools
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Jaxpr, Var
from numpyro.distributions import Distribution

from logdens.core.aliases import PyTree
from logdens.core.cache import get_signature
from logdens.core.errors import LogdensError
from logdens.core.precision import float64_scope
from logdens.distributions.scoring import get_row_mask
from logdens.model.affine_indices import AffineIndex, IndexDigit, list_digits
from logdens.model.axis_graph import Axis, Operation, find_axis_roots, list_operations
from logdens.model.functions import find_tracers
from logdens.model.label_array import UnknownLevels
from logdens.model.scope import Inputs, Scope
from logdens.model.structure import Structure
from logdens.tracing.jaxprs import Atom, filter_variables, flatten_jaxpr
from logdens.tracing.primitives import COMPARISONS, get_shape
from logdens.tracing.staging import get_abstract_values

# These return elements of their first operand, which the others only select.
_SELECTING = {"gather", "dynamic_slice"}
# Each element of their result is an element of an operand.
_REARRANGING = {
    *("alias", "broadcast_in_dim", "convert_element_type", "copy", "reshape", "rev", "slice", "squeeze", "transpose"),
    *("concatenate", "pad", "split", "stack", "tile", "unstack", "max", "min", "clamp", "select_n", "stop_gradient"),
}

# Repeated sums of selections have exponentially many affine forms. Beyond this count, an index counts as not affine.
_MAX_INDEX_COUNT = 256


class Indexer(NamedTuple):
    """An index that is the data `name` plus `offset`."""

    name: str
    offset: int


@dataclass
class AxisGroup:
    """Axes of length `size` whose elements correspond. `members` holds pairs of a quantity's name and an axis."""

    size: int
    members: set[tuple[str, int]] = field(default_factory=set)
    indices: set[AffineIndex] = field(default_factory=set)
    non_affine: set[str] = field(default_factory=set)  # The columns that enter an index in any other way.
    index_dependencies: set[frozenset[str]] = field(default_factory=set)  # The columns of each index.
    size_columns: set[str] = field(default_factory=set)  # The labelled columns that a prior's shape names for it.

    @property
    def indexers(self) -> set[Indexer]:
        return _select_indexers(self.indices)

    @property
    def digits(self) -> set[IndexDigit]:
        return set(list_digits(self.indices, self.size))


def _select_indexers(indices: set[AffineIndex]) -> set[Indexer]:
    """Those of `indices` that are one column plus an offset."""
    single = [(*terms[0], offset) for terms, offset in indices if len(terms) == 1]
    return {Indexer(name, offset) for stride, name, offset in single if name and stride == 1}


@dataclass
class LabelFlow:
    """The groups of axes that data index, and for each kind of use the name of a term for each column so used."""

    groups: list[AxisGroup]
    ranks: dict[str, int]  # The number of axes of each quantity.
    compared_columns: list[tuple[set[str], str]] = field(default_factory=list)  # Compared with each other as codes.
    arithmetic: dict[str, str] = field(default_factory=dict)
    code_comparisons: dict[str, str] = field(default_factory=dict)  # Codes, not labels, are compared with a number.
    masks: dict[str, str] = field(default_factory=dict)
    matrix_axes: list[set[tuple[str, int]]] = field(default_factory=list)  # What pairs with a data matrix's columns.
    factor_axes: list[set[tuple[str, int]]] = field(default_factory=list)  # And with the rows of a Cholesky factor.
    is_complete: bool = True  # Whether every term could be traced.


def trace_label_flow(
    structure: Structure, inputs: Inputs, placeholder_size: int = 2, axis_sizes: Mapping[str, int] | None = None
) -> LabelFlow:
    """Analyse a model, once for each data shape. Of the levels it uses only their count, which `axis_sizes` overrides.

    The model may be incomplete: the integer `placeholder_size` stands in for unbound data, which are often sizes, and
    terms that cannot be traced with it are left out.
    """
    joint = structure.joint if structure.integrals else structure
    required = {name for term in joint.terms.values() for name in {*term.function.names} - term.function.optional}
    unbound = required.difference(joint.owners, inputs.data, dict(inputs.integers))
    inputs = replace(
        inputs,
        integers=(*inputs.integers, *((name, placeholder_size) for name in sorted(unbound))),
        levels=tuple(
            (name, UnknownLevels(range((axis_sizes or {}).get(name, len(each))))) for name, each in inputs.levels
        ),
    )
    with float64_scope():
        flow = joint.traces.get((trace_label_flow, get_signature(inputs)), lambda: _analyze_model(joint, inputs))
    return replace(flow, is_complete=False) if unbound else flow


def _analyze_model(structure: Structure, inputs: Inputs) -> LabelFlow:
    failed_terms = []
    named_axes: list[tuple[str, int, str]] = []

    def evaluate_terms(inputs: Inputs, scalar: jax.Array) -> dict[str, PyTree]:
        scope = Scope(structure, inputs, {})
        scope.source = lambda name: jnp.broadcast_to(scalar, scope.get_prior(name).shape())
        results, masks, scores, products = {}, {}, {}, {}
        for name, term in structure.terms.items():
            try:
                results[name] = find_tracers(scope.get_result(term))
                if term in structure.summands and (not term.observes or name in inputs.data):
                    scores[name] = scope.compute_log_probs(term)
                    masks[name] = [] if term.raw else find_tracers(get_row_mask(scope.get_distribution(term)))
                    if not term.raw:
                        products[name] = _multiply_by_scale(scope.get_distribution(term), scope.get_value(name))
            except LogdensError:  # Validation reports it, once the model is complete.
                failed_terms.append(name)
        quantities = dict(inputs.data)
        for name in structure.owners:
            with contextlib.suppress(LogdensError):
                if isinstance(value := scope.get_value(name), jax.core.Tracer):
                    quantities[name] = value
        named_axes.extend(_list_named_axes(scope, quantities))
        # A named axis counts as indexed by its column, whether or not a term indexes it.
        lookups = [
            jnp.take(quantities[name], inputs.data[column], axis)
            for name, axis, column in named_axes
            if column in dict(inputs.levels)
        ]
        return {"quantities": quantities, "results": results, "masks": masks, "scores": (scores, products, lookups)}

    closed, shapes = jax.make_jaxpr(evaluate_terms, return_shape=True)(*get_abstract_values((inputs, 0.0)))
    jaxpr, _ = flatten_jaxpr(closed)
    outputs = jax.tree.unflatten(jax.tree.structure(shapes), jaxpr.outvars)
    quantities = {name: atom for name, atom in outputs["quantities"].items() if isinstance(atom, Var)}
    columns = {quantities[name]: name for name in inputs.data if _is_integer(quantities[name])}
    operations = list(list_operations(jaxpr))
    tracker = _CodeTracker(operations, columns)
    ranks = {name: len(get_shape(var)) for name, var in quantities.items()}
    roots = find_axis_roots(operations)
    flow = LabelFlow(_group_axes(roots, tracker, quantities), ranks, is_complete=not failed_terms)
    members: dict[Axis, set[tuple[str, int]]] = defaultdict(set)
    for name, var in quantities.items():
        for axis in range(ranks[name]):
            members[roots.get((var, axis), (var, axis))].add((name, axis))
    for name, axis, column in named_axes:
        if column in dict(inputs.levels):
            for group in flow.groups:
                group.size_columns |= {column} if (name, axis) in group.members else set()
        else:
            members[roots.get((quantities[name], axis), (quantities[name], axis))].add((column, 1))
    matrix_axes = {(name, 1) for name in inputs.data if ranks[name] == 2}
    flow.matrix_axes = [each for each in members.values() if not each.isdisjoint(matrix_axes)]
    factor_rows = [
        (each.outputs[0], len(get_shape(each.outputs[0])) - 2) for each in operations if each.name == "cholesky"
    ]
    flow.factor_axes = [members[root] for root in dict.fromkeys(roots[axis] for axis in factor_rows if axis in roots)]
    for name, atoms in outputs["results"].items():
        _record_uses(flow, tracker, name, atoms, may_return_codes=structure.terms[name].kind == "derived")
    for name, atoms in outputs["masks"].items():
        for operation in tracker.find_comparisons(atoms):
            # A mask that is not boolean is converted to floats, and then compared with 0.
            if operation.name == "ne" and not _is_integer(operation.inputs[0]):
                flow.masks |= {indexer.name: name for indexer in tracker.get_indexers(operation.inputs[0])}
    return flow


def _list_named_axes(scope: Scope, quantities: Mapping[str, jax.Array]) -> Iterator[tuple[str, int, str]]:
    """Each parameter and axis that its prior's shape names after bound data, with the name of those data."""
    for name, (axes, shape) in scope.named_shapes.items():
        if name in scope.structure.parameters and name in quantities and quantities[name].shape[: len(shape)] == shape:
            yield from (
                (name, axis, each)
                for axis, each in enumerate(axes)
                if isinstance(each, str) and each in scope.inputs.data
            )


def _multiply_by_scale(distribution: Distribution, value: jax.Array) -> jax.Array | None:
    """`value` times a multivariate scale. This pairs their axes, which an unrolled triangular solve does not."""
    while hasattr(distribution, "base_dist"):
        distribution = distribution.base_dist
    scale = getattr(distribution, "scale_tril", None) if distribution.event_dim == 1 else None
    if scale is None or jnp.shape(value)[-1:] != scale.shape[-1:]:
        return None
    return jnp.tensordot(jnp.asarray(value, float), scale, ([jnp.ndim(value) - 1], [scale.ndim - 2]))


def trace_function_flow(jaxpr: Jaxpr, columns: Mapping[Var, str], name: str) -> LabelFlow:
    """How the flat jaxpr of the function called `name` uses its inputs `columns`."""
    operations = list(list_operations(jaxpr))
    tracker = _CodeTracker(operations, columns)
    flow = LabelFlow(_group_axes(find_axis_roots(operations), tracker, {}), {})
    _record_uses(flow, tracker, name, list(jaxpr.outvars), may_return_codes=True)
    return flow


def _record_uses(
    flow: LabelFlow, tracker: "_CodeTracker", name: str, results: list[Atom], *, may_return_codes: bool
) -> None:
    """Add to `flow` how the `results` of the function called `name` depend on codes."""
    numbers = [atom for atom in results if not (may_return_codes and _is_integer(atom))]
    flow.arithmetic |= dict.fromkeys(tracker.get_dependencies(numbers) - flow.arithmetic.keys(), name)
    for operation in tracker.find_comparisons(results):
        names = [{indexer.name for indexer in tracker.get_indexers(atom)} for atom in operation.inputs]
        if all(names):
            flow.compared_columns.append((set.union(*names), name))
        elif tracker.positions.isdisjoint(filter_variables(operation.inputs)):
            flow.code_comparisons |= dict.fromkeys(tracker.get_dependencies(operation.inputs), name)


def _is_integer(atom: Atom) -> bool:
    return jnp.issubdtype(getattr(atom.aval, "dtype", bool), np.integer)


def _is_integer_zero(atom: Atom) -> bool:
    return not isinstance(atom, Var) and _is_integer(atom) and atom.val == 0


class _CodeTracker:
    """Follows integer columns through a list of operations.

    Each element of `var` equals one of `indices[var]`, where those are known. `dependencies[var]` holds the columns
    that it depends on other than through an index or a comparison. `positions` holds the variables that count from 0.
    """

    def __init__(self, operations: list[Operation], columns: Mapping[Var, str]) -> None:
        self._operations = operations
        self._producers: dict[Atom, Operation] = {
            var: operation for operation in operations for var in operation.outputs
        }
        self._writers: dict[Var, set[int]] = defaultdict(set)  # The result of a branch has several.
        for position, operation in enumerate(operations):
            for var in operation.outputs:
                self._writers[var].add(position)
        self.indices: dict[Var, set[AffineIndex]] = defaultdict(set)
        self.dependencies: dict[Var, set[str]] = defaultdict(set)
        self.positions: set[Var] = set()
        for var, name in columns.items():
            self.indices[var].add(AffineIndex(((1, name),)))
            self.dependencies[var].add(name)
        for operation in operations:
            operands = self._get_value_operands(operation)
            is_rearranging = operation.name in _REARRANGING
            for var in operation.outputs:
                self.dependencies[var] |= self.get_dependencies(operands)
                self.indices[var] |= self._propagate_indices(operation, operands)
                if operation.name == "iota" or (
                    is_rearranging and self.positions.intersection(filter_variables(operands))
                ):
                    self.positions.add(var)

    def get_indexers(self, atom: Atom) -> set[Indexer]:
        return _select_indexers(self.get_indices(atom))

    def get_indices(self, atom: Atom) -> set[AffineIndex]:
        return self.indices[atom] if isinstance(atom, Var) else set()

    def get_dependencies(self, atoms: list[Atom]) -> set[str]:
        return {name for var in filter_variables(atoms) for name in self.dependencies[var]}

    def find_comparisons(self, outputs: list[Atom]) -> Iterator[Operation]:
        """The comparisons of codes that `outputs` depend on, except those of labels and of JAX's index wrapping."""
        pending, visited = filter_variables(outputs), set[int]()
        while pending:
            for index in self._writers[pending.pop()] - visited:
                visited.add(index)
                operation = self._operations[index]
                pending += filter_variables(operation.inputs[1:2] if self._wraps_index(operation) else operation.inputs)
        for operation in map(self._operations.__getitem__, sorted(visited, reverse=True)):
            if operation.name in COMPARISONS and not operation.compares_labels:
                yield operation

    def find_indexed_axes(self) -> Iterator[tuple[Axis, Atom]]:
        """Each axis that an operation indexes, with the index."""
        for operation in self._operations:
            name, inputs, parameters = operation.name, operation.inputs, operation.parameters
            if name == "gather" or name.startswith("scatter"):
                numbers = parameters["dimension_numbers"]
                axes = numbers.start_index_map if name == "gather" else numbers.scatter_dims_to_operand_dims
                producer = self._producers.get(inputs[1]) if isinstance(inputs[1], Var) else None
                if len(axes) == 1:
                    indices = inputs[1:2]
                elif producer and producer.name == "concatenate" and len(producer.inputs) == len(axes):
                    indices = producer.inputs
                else:
                    continue
                if not operation.compares_labels:
                    yield from (((inputs[0], i), x) for i, x in zip(axes, indices, strict=True))
            elif name == "dynamic_slice":
                yield from (((inputs[0], axis), start) for axis, start in enumerate(inputs[1:]))
            elif name == "eq":  # One-hot encoding compares codes with the positions along an axis.
                for codes, positions in (inputs, inputs[::-1]):
                    axes = [axis for axis, size in enumerate(get_shape(positions)) if size > 1]
                    if isinstance(positions, Var) and positions in self.positions and len(axes) == 1:
                        yield (positions, axes[0]), codes

    def _get_value_operands(self, operation: Operation) -> list[Atom]:
        """The operands whose values, as opposed to the selection that they make, enter the result."""
        name, inputs = operation.name, operation.inputs
        if name == "ne" and not operation.compares_labels and _is_integer_zero(inputs[1]):
            return inputs  # This is how JAX converts a condition to booleans.
        if name in COMPARISONS or name == "is_finite":
            return []
        if name in _SELECTING or self._wraps_index(operation):
            return inputs[:1] if name in _SELECTING else inputs[1:2]
        if name.startswith("scatter"):
            return [inputs[0], inputs[2]]
        if name == "select_n" and _is_integer(inputs[0]):
            return inputs[1:]
        return inputs[:2] if name == "dynamic_update_slice" else inputs

    def _propagate_indices(self, operation: Operation, operands: list[Atom]) -> set[AffineIndex]:
        if operation.name in _REARRANGING | _SELECTING:
            return {index for atom in operands for index in self.get_indices(atom)}
        if operation.name not in ("add", "sub", "mul") or not _is_integer(operands[0]):
            return set()
        results = set()
        for left, right in itertools.product(*map(self._get_operand_indices, operands)):
            if operation.name != "mul":
                results.add(left.add_index(right.multiply_by(1 if operation.name == "add" else -1)))
            elif not left.terms or not right.terms:
                results.add(left.multiply_by(right.offset) if left.terms else right.multiply_by(left.offset))
        return {index for index in results if index.is_mixed_radix} if len(results) <= _MAX_INDEX_COUNT else set()

    def _get_operand_indices(self, atom: Atom) -> set[AffineIndex]:
        """Like `get_indices`, with a constant for a literal and an unnamed column for any other array."""
        while isinstance(atom, Var) and not self.indices[atom]:
            producer = self._producers.get(atom)
            if producer is None or producer.name not in ("broadcast_in_dim", "convert_element_type"):
                return {AffineIndex(((1, ""),))}
            atom = producer.inputs[0]
        return self.indices[atom] if isinstance(atom, Var) else {AffineIndex((), int(atom.val))}

    def _wraps_index(self, operation: Operation) -> bool:
        """Whether the operation is the `where(i < 0, i + n, i)` with which JAX wraps a negative index."""
        if operation.name != "select_n" or len(filter_variables(operation.inputs)) != 3 or len(operation.inputs) != 3:
            return False
        test, index, shifted = operation.inputs
        return all(
            (producer := self._producers.get(var)) and producer.name == name and producer.inputs[0] is index
            for var, name in ((test, "lt"), (shifted, "add"))
        )


def _group_axes(roots: Mapping[Axis, Axis], tracker: _CodeTracker, quantities: Mapping[str, Var]) -> list[AxisGroup]:
    groups: dict[Axis, AxisGroup] = {}
    for (atom, axis), index in tracker.find_indexed_axes():
        if (columns := tracker.get_dependencies([index])) and isinstance(atom, Var):
            group = groups.setdefault(roots.get((atom, axis), (atom, axis)), AxisGroup(get_shape(atom)[axis]))
            indices = tracker.get_indices(index)
            group.indices |= indices
            group.non_affine |= columns.difference(name for terms, _ in indices for _, name in terms)
            group.index_dependencies.add(frozenset(columns))
    for name, var in quantities.items():
        for axis in range(len(get_shape(var))):
            if (root := roots.get((var, axis), (var, axis))) in groups:
                groups[root].members.add((name, axis))
    return list(groups.values())
