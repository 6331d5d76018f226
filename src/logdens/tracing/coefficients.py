"""The coefficients of an affine decomposition, computed by propagating basis vectors through its linear equations."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.extend.core import JaxprEqn, Var

from logdens.tracing.features import OFFSET, Feature, FeatureAxes, LinearStep, TableLookup
from logdens.tracing.interpreter import AtomReader, apply_equation
from logdens.tracing.jaxprs import Atom
from logdens.tracing.primitives import get_dtype, get_shape, get_size, is_broadcast_or_reshape

# An intermediate value may be much larger than the result, as in `(X * beta).sum(1)`. If all its columns together would
# exceed this element count, they are propagated one at a time.
_MAX_BATCHED_SIZE = 1 << 22


class Coefficients(NamedTuple):
    """Each feature's coefficients, shaped `(*value.shape, column_count)`, and each lookup's group by row, as floats."""

    by_feature: dict[Feature, jax.Array]
    group_indices: dict[TableLookup, jax.Array]


def compute_coefficients(
    steps: Sequence[LinearStep], get_features: Callable[[Atom], FeatureAxes], value: Atom, read: AtomReader
) -> Coefficients:
    """Return the coefficients of `value`, which `steps` compute. `get_features` gives the features of any atom."""
    features = get_features(value)
    column_count = max(feature.column_count for feature in features)
    sizes = (get_size(step.eqn.outvars[0]) for step in steps if not is_broadcast_or_reshape(step.eqn))
    max_size = max(sizes, default=0)
    if max_size <= get_size(value) or max_size * column_count <= _MAX_BATCHED_SIZE:
        return _propagate_basis(steps, get_features, value, read, None)
    # `read` memoizes its results, which would leak tracers if it first computed them inside the loop.
    for step in steps:
        for atom in step.eqn.invars:
            if list(get_features(atom)) == [OFFSET]:
                read(atom)

    def compute_column(index: jax.Array) -> list[jax.Array]:
        by_feature = _propagate_basis(steps, get_features, value, read, index).by_feature
        return [by_feature[feature][..., 0] for feature in features]

    stacked = zip(features, jax.lax.map(compute_column, jnp.arange(column_count)), strict=True)
    group_indices = _propagate_basis(steps, get_features, value, read, 0).group_indices
    by_feature = {feature: jnp.moveaxis(columns[: feature.column_count], 0, -1) for feature, columns in stacked}
    return Coefficients(by_feature, group_indices)


def _propagate_basis(
    steps: Sequence[LinearStep],
    get_features: Callable[[Atom], FeatureAxes],
    value: Atom,
    read: AtomReader,
    column_index: jax.Array | int | None,
) -> Coefficients:
    """Compute the column at `column_index` of each feature, or all columns if that is None."""
    computed: dict[Atom, Mapping[Feature, jax.Array]] = {}
    group_indices: dict[TableLookup, jax.Array] = {}

    def build_basis(size: int) -> jax.Array:
        return jnp.eye(size) if column_index is None else (jnp.arange(size) == column_index)[:, None]

    def get_coefficients(atom: Atom) -> Mapping[Feature, jax.Array]:
        if list(get_features(atom)) == [OFFSET]:
            return {OFFSET: jnp.asarray(read(atom), get_dtype(atom))[..., None]}
        if atom in computed:
            return computed[atom]
        basis = build_basis(get_size(atom)).astype(get_dtype(atom))
        return dict.fromkeys(get_features(atom), basis.reshape(*get_shape(atom), basis.shape[1]))

    for step in steps:
        eqn, output = step.eqn, step.eqn.outvars[0]
        if step.lookup_feature and (lookup := step.lookup_feature.lookup):
            basis = build_basis(step.lookup_feature.column_count)
            coefficient, group_indices[lookup] = _propagate_lookup(eqn, lookup.axis, read, basis)
            computed[output] = {step.lookup_feature: coefficient}
        elif step.factor:
            computed[output] = {
                feature.scale_by(step.factor): _broadcast_columns(columns, output)
                for feature, columns in get_coefficients(eqn.invars[step.operand_indices[0]]).items()
            }
        elif column_index is None and _is_matrix_vector_product(step) and eqn.invars[1] not in computed:
            # The matrix is its own coefficient, which avoids a copy of what may be most of the data.
            computed[output] = dict.fromkeys(get_features(output), read(eqn.invars[0]))
        else:
            operands = {index: get_coefficients(eqn.invars[index]) for index in step.operand_indices}
            results = {
                feature: _apply_linear(eqn, {index: operand.get(feature) for index, operand in operands.items()}, read)
                for feature in get_features(output)
            }
            for index, var in enumerate(eqn.outvars):
                computed[var] = {feature: outputs[index] for feature, outputs in results.items()}
    return Coefficients(dict(get_coefficients(value)), group_indices)


def _is_matrix_vector_product(step: LinearStep) -> bool:
    """Return whether `step` contracts the last axis of data with a varying vector."""
    if step.eqn.primitive.name != "dot_general" or step.operand_indices != (1,):
        return False
    (left_axes, right_axes), (batch_axes, _) = step.eqn.params["dimension_numbers"]
    matrix, vector = step.eqn.invars
    is_aligned = (tuple(left_axes), tuple(right_axes)) == ((len(get_shape(matrix)) - 1,), (0,)) and not batch_axes
    return is_aligned and len(get_shape(vector)) == 1 and get_dtype(matrix) == get_dtype(vector)


def _broadcast_columns(coefficient: jax.Array, var: Var) -> jax.Array:
    if coefficient.shape[:-1] == get_shape(var):
        return coefficient
    return jax.vmap(lambda column: jnp.broadcast_to(column, get_shape(var)), -1, -1)(coefficient)


def _apply_linear(eqn: JaxprEqn, coefficients: Mapping[int, jax.Array | None], read: AtomReader) -> Sequence[jax.Array]:
    """Apply a linear equation to one feature's `coefficients`, keyed by operand index. None represents zeros."""
    nonzero = {index: value for index, value in coefficients.items() if value is not None}
    if eqn.primitive.name == "add" and len(nonzero) == 1:
        return [_broadcast_columns(value, eqn.outvars[0]) for value in nonzero.values()]

    def apply_to_column(columns: Mapping[int, jax.Array]) -> Sequence[jax.Array]:
        def get_operand(index: int, atom: Atom) -> jax.Array:
            if index in columns:
                return columns[index]
            return jnp.zeros(get_shape(atom), get_dtype(atom)) if index in coefficients else read(atom)

        return apply_equation(eqn, [get_operand(index, atom) for index, atom in enumerate(eqn.invars)])

    return jax.vmap(apply_to_column, -1, -1)(nonzero)


def _propagate_lookup(eqn: JaxprEqn, axis: int, read: AtomReader, basis: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Return a lookup's coefficients and group indices, by applying its gather to `basis` and to an iota on `axis`."""
    shape, dtype = get_shape(eqn.invars[0]), get_dtype(eqn.invars[0])

    def gather_from(table: jax.Array) -> jax.Array:
        return eqn.primitive.bind(jnp.broadcast_to(table, shape), read(eqn.invars[1]), **eqn.params)

    basis_tables = basis.T.reshape(-1, *shape[:axis], 1, *shape[axis + 1 :]).astype(dtype)
    group_indices = gather_from(jax.lax.broadcasted_iota(dtype, shape, axis))
    return jax.vmap(gather_from, 0, -1)(basis_tables), group_indices.max(eqn.params["dimension_numbers"].offset_dims)
