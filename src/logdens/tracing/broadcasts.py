"""Finding accidental outer products: a column of shape (n, 1) that is broadcast against a vector of shape (n,).

The pairing is intended if the code inserts the column's axis (`x[:, None] - y`), shapes the other operand as a row
(`x - y.T`), or computes both operands from the same arrays (`x[:, :1] - x[:, 0]`).
"""

import itertools
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from enum import IntEnum

import jax
from jax.extend.core import Jaxpr, JaxprEqn, Var

from logdens.tracing.fingerprint import compute_array_key
from logdens.tracing.jaxprs import Atom, filter_variables, find_ancestors, flatten_jaxpr
from logdens.tracing.primitives import ELEMENTWISE, get_shape, get_size
from logdens.tracing.subcomputations import get_subcomputations

_LAYOUT_PRIMITIVES = frozenset({"broadcast_in_dim", "reshape", "squeeze", "transpose"})


class _AxisOrigin(IntEnum):
    """The origin of a column's axis of length 1. In a combination of columns, the largest value applies."""

    IMPLICIT = 0  # Data, a parameter, a slice or a matrix product has that shape.
    AMBIGUOUS = 1  # `reshape`, `keepdims`, or a captured array, on which NumPy evaluates `[:, None]` before tracing.
    EXPLICIT = 2


@dataclass(frozen=True)
class _BroadcastLayout:
    """`shape` has 1 on each axis along which a value is only repeated. `sources` are the arrays that it depends on."""

    shape: tuple[int, ...]
    sources: frozenset[Var] = frozenset()
    origin: _AxisOrigin = _AxisOrigin.IMPLICIT
    is_rank_promoted: bool = False

    @property
    def is_column(self) -> bool:
        return any(first > 1 and second == 1 for first, second in itertools.combinations(self.shape, 2))


@dataclass(frozen=True)
class OuterProduct:
    """`result` pairs a column, computed from `column_sources`, with a vector. Both have `row_count` elements."""

    row_count: int
    column_sources: frozenset[Var]
    result: Var


def find_outer_products(jaxpr: Jaxpr, constants: Sequence[jax.Array]) -> Iterator[OuterProduct]:
    """The accidental outer products in a flat `jaxpr`, whose leading inputs have the values `constants`."""
    captured = dict(zip(jaxpr.invars, constants, strict=False))
    inputs = [
        _BroadcastLayout(get_shape(var), frozenset([var] if get_size(var) > 1 else []), _AxisOrigin(var in captured))
        for var in jaxpr.invars
    ]
    products: list[OuterProduct] = []
    _propagate_layouts(jaxpr, inputs, captured, products)
    return iter(products)


def _propagate_layouts(
    jaxpr: Jaxpr, inputs: Sequence[_BroadcastLayout], captured: Mapping[Var, jax.Array], products: list[OuterProduct]
) -> list[_BroadcastLayout]:
    """The layouts of the outputs. Accidental outer products are appended to `products`."""
    layouts = dict(zip(jaxpr.invars, inputs, strict=True))
    reduced = {var for eqn in jaxpr.eqns if eqn.primitive.name.startswith("reduce_") for var in eqn.outvars}

    def get_layout(atom: Atom) -> _BroadcastLayout:
        return layouts[atom] if isinstance(atom, Var) else _BroadcastLayout(get_shape(atom))

    for eqn in jaxpr.eqns:
        operands = list(map(get_layout, eqn.invars))
        layouts.update({var: _infer_layout(eqn, operands, get_shape(var), reduced) for var in eqn.outvars})
        for column, vector in itertools.permutations(operands, 2) if eqn.primitive.name in ELEMENTWISE else ():
            row_count = _count_paired_rows(column, vector)
            if (
                row_count
                and _get_source_keys(column, captured) != _get_source_keys(vector, captured)
                and (column.origin is _AxisOrigin.IMPLICIT or _is_only_summed(jaxpr, eqn.outvars[0]))
            ):
                products.append(OuterProduct(row_count, column.sources, eqn.outvars[0]))
        for closed, atoms in get_subcomputations(eqn):
            body, constants = flatten_jaxpr(closed)
            inner = [
                _BroadcastLayout(get_shape(var), origin=_AxisOrigin.AMBIGUOUS) for var in body.invars[: len(constants)]
            ]
            for var, outer in zip(body.invars[len(constants) :], map(get_layout, atoms), strict=True):
                shape = outer.shape[len(outer.shape) - len(get_shape(var)) :]  # A scan removes the leading axis.
                inner.append(_BroadcastLayout(shape, outer.sources, outer.origin, outer.is_rank_promoted))
            nested: list[OuterProduct] = []
            outputs = _propagate_layouts(body, inner, captured, nested)
            products += [
                OuterProduct(each.row_count, each.column_sources, var) for each in nested for var in eqn.outvars
            ]
            for var, output in zip(eqn.outvars, outputs, strict=True):
                shape = get_shape(var)[: len(get_shape(var)) - len(output.shape)] + output.shape
                if eqn.primitive.name in ("cond", "while", "scan"):  # Another branch or iteration may vary more.
                    shape = get_shape(var)
                layouts[var] = _BroadcastLayout(shape, layouts[var].sources, output.origin, output.is_rank_promoted)
    return list(map(get_layout, jaxpr.outvars))


def _infer_layout(
    eqn: JaxprEqn, operands: Sequence[_BroadcastLayout], shape: tuple[int, ...], reduced: set[Var]
) -> _BroadcastLayout:
    name = eqn.primitive.name
    sources = frozenset().union(*(operand.sources for operand in operands))
    # The indices of a gather always end in an axis of length 1, which does not reach the result.
    data_operands = operands[:1] if name == "gather" and len(operands[0].shape) > 1 else operands
    origin = max((operand.origin for operand in data_operands if operand.is_column), default=_AxisOrigin.IMPLICIT)
    is_rank_promoted = False
    if name == "broadcast_in_dim":
        lengths = dict(zip(eqn.params["broadcast_dimensions"], operands[0].shape, strict=True))
        shape = tuple(lengths.get(axis, 1) for axis in range(len(shape)))
        first_axis = min(lengths, default=len(shape))
        is_rank_promoted = operands[0].is_rank_promoted or first_axis > 0
        if first_axis + len(lengths) < len(shape):
            origin = _AxisOrigin.AMBIGUOUS if eqn.invars[0] in reduced else _AxisOrigin.EXPLICIT
    elif name in ELEMENTWISE:
        shapes = [operand.shape for operand in operands if len(operand.shape) == len(shape)]
        shape = tuple(map(max, zip(*shapes, strict=True)))
        is_rank_promoted = any(each.is_rank_promoted and max(each.shape, default=1) > 1 for each in operands)
    elif name == "reshape":
        origin = max(origin, _AxisOrigin.AMBIGUOUS)
    elif name == "transpose" and not operands[0].is_column:
        origin = _AxisOrigin.EXPLICIT
    return _BroadcastLayout(shape, sources, origin, is_rank_promoted)


def _count_paired_rows(column: _BroadcastLayout, vector: _BroadcastLayout) -> int:
    """n, if `column` and `vector` vary along two different axes of length n, without an explicit axis; otherwise 0."""
    if column.origin is _AxisOrigin.EXPLICIT or not (vector.is_rank_promoted and column.sources and vector.sources):
        return 0
    if len(column.shape) == len(vector.shape):
        for first, second in itertools.combinations(zip(column.shape, vector.shape, strict=True), 2):
            if first == second[::-1] and first[0] > first[1] == 1:
                return first[0]
    return 0


def _get_source_keys(layout: _BroadcastLayout, captured: Mapping[Var, jax.Array]) -> set[Hashable]:
    """Captured arrays are identified by their elements, since `x` and `x[:, None]` are separate constants."""
    return {compute_array_key(captured[var].ravel()) if var in captured else var for var in layout.sources}


def _is_only_summed(jaxpr: Jaxpr, pairs: Var) -> bool:
    """Whether the elements of `pairs` are transformed elementwise and summed, unlike in a mixture or a covariance."""
    matrices, size = {pairs}, get_size(pairs)
    required = find_ancestors(jaxpr.eqns, jaxpr.outvars)
    for eqn in jaxpr.eqns:
        if matrices.isdisjoint(filter_variables(eqn.invars)) or required.isdisjoint(eqn.outvars):
            continue
        name = eqn.primitive.name
        if name == "reduce_sum" and get_size(eqn.outvars[0]) == 1:
            continue
        is_elementwise = name in ELEMENTWISE or name in _LAYOUT_PRIMITIVES or name == "custom_jvp_call"
        if not is_elementwise or get_size(eqn.outvars[0]) != size:
            return False
        matrices.update(eqn.outvars)
    return True
