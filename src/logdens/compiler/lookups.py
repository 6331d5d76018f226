"""Table lookups whose gradient is a plain loop on a CPU.

The gradient of a gather is a scatter. If the sampler's loop contains one, XLA compiles all of it to code that is up to
twice as slow.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn, Primitive
from jax.interpreters import ad, batching, mlir

from logdens.tracing.interpreter import AtomReader
from logdens.tracing.primitives import get_dtype, get_shape, get_size

# A scatter adds longer slices as vectors, which is faster than the loop.
_MAX_SLICE_SIZE = 8
# From this output size XLA splits the computation into several kernels anyway, so a scatter costs nothing extra.
_MAX_OUTPUT_SIZE = 4096

# Each is linear in its first operand, and is the transpose of the other.
_take_primitive, _segment_sum_primitive = Primitive("take"), Primitive("add_at")


def take_elements(table: jax.Array, indices: jax.Array) -> jax.Array:
    """Return `table[indices]`, for two vectors. Every index must be in range."""
    return _take_primitive.bind(table, indices, length=len(indices))


def add_at(total: jax.Array, indices: jax.Array, updates: jax.Array, use_loop: bool) -> jax.Array:
    """Return `total.at[indices].add(updates)`, for three vectors, as a loop or as a scatter."""
    if not use_loop:
        return total.at[indices].add(updates, mode="promise_in_bounds", wrap_negative_indices=False)

    def add_update(position: jax.Array, total: jax.Array) -> jax.Array:
        index, update = _slice_element(indices, position)[0], _slice_element(updates, position)
        return lax.dynamic_update_slice(
            total, _slice_element(total, index) + update, [index], allow_negative_indices=False
        )

    return lax.fori_loop(0, len(indices), add_update, total)


def is_lookup(eqn: JaxprEqn) -> bool:
    """Return whether `eqn` is a gather that is faster through `evaluate_lookup`."""
    if eqn.primitive.name != "gather" or not jnp.issubdtype(get_dtype(eqn.invars[0]), jnp.floating):
        return False
    has_short_slices = math.prod(eqn.params["slice_sizes"]) <= _MAX_SLICE_SIZE
    return has_short_slices and 0 < get_size(eqn.outvars[0]) < _MAX_OUTPUT_SIZE and 0 < get_size(eqn.invars[0]) < 2**31


def evaluate_lookup(eqn: JaxprEqn, read: AtomReader) -> jax.Array:
    """Return the output of the gather `eqn`, through flat indices that do not depend on the table's values."""
    table, indices = eqn.invars
    positions = jnp.arange(get_size(table), dtype=jnp.int32).reshape(get_shape(table))
    flat_indices = eqn.primitive.bind(positions, read(indices), **eqn.params | {"fill_value": -1})
    values = take_elements(jnp.ravel(read(table)), jnp.maximum(flat_indices, 0).ravel()).reshape(flat_indices.shape)
    if eqn.params["mode"] != lax.GatherScatterMode.FILL_OR_DROP:
        return values
    return jnp.where(flat_indices < 0, eqn.params["fill_value"], values)


def _slice_element(vector: jax.Array, index: jax.Array) -> jax.Array:
    return lax.dynamic_slice(vector, [index], [1], allow_negative_indices=False)


def _gather_elements(table: jax.Array, indices: jax.Array, *, length: int) -> jax.Array:
    return table.at[indices].get(mode="promise_in_bounds", wrap_negative_indices=False)


def _sum_segments(updates: jax.Array, indices: jax.Array, *, length: int, use_loop: bool = False) -> jax.Array:
    return add_at(jnp.zeros(length, updates.dtype), indices, updates, use_loop)


def _register_rules(primitive: Primitive, transpose: Primitive, function: Callable[..., jax.Array]) -> None:
    def apply_transpose(
        cotangent: jax.Array, operand: ad.UndefinedPrimal, indices: jax.Array, *, length: int
    ) -> list[jax.Array | None]:
        return [transpose.bind(ad.instantiate_zeros(cotangent), indices, length=operand.aval.shape[0]), None]

    def apply_batched(
        operands: Sequence[jax.Array], axes: Sequence[int | None], *, length: int
    ) -> tuple[jax.Array, int]:
        return jax.vmap(partial(function, length=length), tuple(axes))(*operands), 0

    primitive.def_impl(function)
    primitive.def_abstract_eval(lambda operand, indices, *, length: jax.core.ShapedArray((length,), operand.dtype))
    ad.defjvp(primitive, lambda tangent, _, indices, *, length: primitive.bind(tangent, indices, length=length), None)
    ad.primitive_transposes[primitive] = apply_transpose
    batching.primitive_batchers[primitive] = apply_batched
    mlir.register_lowering(primitive, mlir.lower_fun(function, multiple_results=False))


_register_rules(_take_primitive, _segment_sum_primitive, _gather_elements)
_register_rules(_segment_sum_primitive, _take_primitive, _sum_segments)
mlir.register_lowering(
    _segment_sum_primitive, mlir.lower_fun(partial(_sum_segments, use_loop=True), multiple_results=False), "cpu"
)
