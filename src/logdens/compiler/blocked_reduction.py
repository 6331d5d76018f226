"""A weighted sum over rows with its gradient, in one pass over blocks that fit in the cache.

The block count is a run-time value, not a shape, so any number of rows can be merged without recompilation.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from logdens.compiler.predictor_components import PredictorComponent, RowSlice
from logdens.core.aliases import PyTree

# A block is summed into several lanes, because XLA does not vectorize a sum into one scalar.
ROWS_PER_LANE = 16


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class BlockedRows:
    """The data of `reduce_rows`. Only the first `block_count` blocks have nonzero weights.

    The last block ends at the last row, so it overlaps the previous one. Only `weights` is padded to whole blocks, with
    zeros for the repeated rows. If `block_size` is None, all rows form one block, which suits an accelerator.
    """

    weights: jax.Array | np.ndarray
    block_count: ArrayLike
    has_binary_weights: ArrayLike
    columns: Mapping[str, jax.Array | np.ndarray]
    components: tuple[PredictorComponent, ...]
    block_size: int | None = field(metadata={"static": True})


@dataclass(frozen=True)
class RowBlock:
    """One block of rows. `has_binary_weights` is None where the optimizations for a CPU loop must not be used."""

    weights: jax.Array
    has_binary_weights: ArrayLike | None
    columns: Mapping[str, jax.Array]
    lane_count: int

    def sum_lanes(self, values: jax.Array) -> jax.Array:
        """Reduce the last axis of `values` to `lane_count` partial sums."""
        return values.reshape(*values.shape[:-1], -1, self.lane_count).sum(-2)

    def sum_weighted(self, values: jax.Array) -> jax.Array:
        """Return the weighted sum, by lane. A row of weight 0 may be infinite."""
        return self.sum_lanes(self.materialize_values(jnp.where(self.weights > 0, self.weights * values, 0.0)))

    def materialize_values(self, values: jax.Array) -> jax.Array:
        """Prevent the fusion of expensive arithmetic into its consumers, which XLA would then vectorize poorly."""
        return values if self.has_binary_weights is None else lax.optimization_barrier(values)

    def sum_log1p(self, values: jax.Array) -> jax.Array:
        """Return the weighted sum of `log1p(values)`, for values in [0, 100]. Binary weights need one log per lane."""
        if self.has_binary_weights is None:
            return self.sum_lanes(self.weights * jnp.log1p(values))
        return lax.cond(
            self.has_binary_weights,
            lambda: jnp.log((1 + self.weights * values).reshape(-1, self.lane_count).prod(0)),
            lambda: self.sum_lanes(self.weights * jnp.log(1 + values)),
        )


# A block's weighted sum by lane, its derivative in each row's predictor, and a pytree of its derivatives in the shared
# parameters, each with a last axis of lanes.
type BlockResult = tuple[jax.Array, jax.Array | float, PyTree]
# A function of a block, its predictor, and the pytree of parameters that all rows share.
type RowKernel = Callable[[RowBlock, jax.Array, PyTree], BlockResult]
# The coefficients of each predictor component, and the shared parameters.
type RowParameters = tuple[Sequence[jax.Array], PyTree]
type _Arguments = tuple[RowParameters, BlockedRows]
# The value by lane, and the gradient's accumulators, which are empty if no gradient is computed.
type _Accumulators = tuple[jax.Array, RowParameters]


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def reduce_rows(kernel: RowKernel, parameters: RowParameters, rows: BlockedRows) -> jax.Array:
    """Return the sum of `kernel` over `rows`, differentiable in `parameters`."""
    return _loop_over_blocks(kernel, parameters, rows, has_gradient=False)[0]


@reduce_rows.defjvp
def _reduce_rows_jvp(kernel: RowKernel, primals: _Arguments, tangents: _Arguments) -> tuple[jax.Array, jax.Array]:
    value, gradient = _compute_value_and_gradient(kernel, *primals)
    products = jax.tree.map(lambda derivative, tangent: jnp.sum(derivative * tangent), gradient, tangents[0])
    return value, jnp.asarray(sum(jax.tree.leaves(products)))


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _compute_value_and_gradient(
    kernel: RowKernel, parameters: RowParameters, rows: BlockedRows
) -> tuple[jax.Array, RowParameters]:
    if rows.block_size is None:
        return _loop_over_blocks(kernel, parameters, rows)
    compute_tiled = jax.custom_batching.custom_vmap(partial(_loop_over_blocks, kernel, is_tiled=True))

    # Tiled loops are the fastest for one point, but several times slower than matrix products for a batch.
    @compute_tiled.def_vmap
    def compute_batched(batch_size: int, is_batched: Sequence[PyTree], *arguments: PyTree) -> tuple[PyTree, PyTree]:
        axes = jax.tree.map(lambda flag: 0 if flag else None, tuple(is_batched))
        result = jax.vmap(partial(_loop_over_blocks, kernel), axes)(*arguments)
        return result, jax.tree.map(lambda _: True, result)

    return compute_tiled(parameters, rows)


@_compute_value_and_gradient.defjvp
def _compute_value_and_gradient_jvp(
    kernel: RowKernel, primals: _Arguments, tangents: _Arguments
) -> tuple[PyTree, PyTree]:
    # Reverse mode needs a static trip count, so higher derivatives visit every block.
    return jax.jvp(partial(_loop_over_blocks, kernel, rows=primals[1], is_static=True), primals[:1], tangents[:1])


def _loop_over_blocks(
    kernel: RowKernel,
    parameters: RowParameters,
    rows: BlockedRows,
    *,
    has_gradient: bool = True,
    is_tiled: bool = False,
    is_static: bool = False,
) -> tuple[jax.Array, RowParameters]:
    """Return the sum over `rows`, and its gradient, which is empty unless `has_gradient`."""
    coefficients, shared = parameters
    components = list(zip(rows.components, coefficients, strict=True))
    block_size = rows.block_size or len(rows.weights)
    lane_count = block_size // ROWS_PER_LANE if rows.block_size else 1
    has_binary_weights = rows.has_binary_weights if rows.block_size and not is_static else None

    def add_block(index: jax.Array | int, accumulators: _Accumulators) -> _Accumulators:
        total, (component_sums, shared_sums) = accumulators
        block_rows = RowSlice(index * block_size, block_size)
        weights, columns = jax.tree.map(block_rows.select_from, (rows.weights, rows.columns))
        addends = (component.compute_predictor(values, block_rows, is_tiled) for component, values in components)
        predictor = sum(addends, columns.get("offset", 0.0))
        block = RowBlock(weights, has_binary_weights, columns, lane_count)
        value, derivative, shared_gradient = kernel(block, predictor, shared)
        if has_gradient:
            component_sums = [
                component.add_gradient(accumulator, jnp.asarray(derivative), block_rows, is_tiled)
                for component, accumulator in zip(rows.components, component_sums, strict=True)
            ]
            shared_sums = jax.tree.map(jnp.add, shared_sums, shared_gradient)
        return total + value, (component_sums, shared_sums)

    gradient: RowParameters = [], ()
    if has_gradient:
        gradient = (
            [component.create_accumulator(values, block_size, is_tiled) for component, values in components],
            jax.tree.map(lambda leaf: jnp.zeros((*leaf.shape, lane_count), leaf.dtype), shared),
        )
    initial = jnp.zeros(lane_count, rows.weights.dtype), gradient
    if rows.block_size is None:
        total, gradient = add_block(0, initial)
    elif is_static:
        # Without the checkpoint, reverse mode would store a copy of every block.
        body = jax.checkpoint(add_block, prevent_cse=False)
        total, gradient = lax.fori_loop(0, len(rows.weights) // block_size, body, initial)
    else:
        total, gradient = lax.fori_loop(0, rows.block_count, add_block, initial)
    pairs = zip(rows.components, gradient[0], strict=has_gradient)
    by_component = [component.finalize_gradient(accumulator, is_tiled) for component, accumulator in pairs]
    return total.sum(), (by_component, jax.tree.map(lambda leaf: leaf.sum(-1), gradient[1]))
