"""The fast path that computes a likelihood's value and gradient in one pass over the rows."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from logdens.compiler.blocked_reduction import ROWS_PER_LANE, BlockedRows, reduce_rows
from logdens.compiler.design import DesignColumns, LinearDesign, are_finite, concatenate_features, count_columns
from logdens.compiler.fused_families import FusedFamily, match_fused_family
from logdens.compiler.graph import EquationGraph
from logdens.compiler.predictor_components import (
    IdentityMatrix,
    PredictorComponent,
    RowMajorMatrix,
    SparseMatrix,
    TransposedMatrix,
)
from logdens.compiler.row_layout import build_blocked_rows, merge_duplicates
from logdens.compiler.summand import Summand, SummandObservations
from logdens.core.aliases import PyTree
from logdens.tracing.interpreter import AtomReader

# Smaller blocks do not fill the vector registers, and larger ones are no faster.
_MIN_BLOCK_SIZE, _MAX_BLOCK_SIZE = 64, 256
# From this element count XLA calls a library for a sum, which takes three times as long as its own tiled loop.
_MAX_TILED_SIZE = 4096
# A block of this many elements stays in the L2 cache between the predictor and the gradient.
_MAX_CACHED_SIZE = 1 << 15
# For a design of this many elements (32 MB), a transposed copy saves only a tenth of the time, so none is made.
_MIN_UNCOPIED_SIZE = 1 << 22
# Consecutive updates of one group form a dependency chain, so rows are interleaved from this many segments.
_INTERLEAVED_SEGMENTS = 8


class _FusedData[T](NamedTuple):
    observations: SummandObservations
    columns: dict[str, T]
    design: DesignColumns[T] | None


class _FusedSummary(NamedTuple):
    rows: BlockedRows
    distinct_counts: BlockedRows | None
    row_count: ArrayLike
    constant: ArrayLike


def match_fused(graph: EquationGraph, summand: Summand, use_blocks: bool) -> "FusedPath | None":
    """Return the fused path of a summand that has a row kernel and at least one block of rows."""
    family = match_fused_family(graph, summand) if summand.row_count >= _MIN_BLOCK_SIZE else None
    return FusedPath(graph, summand, family, use_blocks) if family else None


def _is_design_profitable(design: LinearDesign, row_count: int, use_blocks: bool) -> bool:
    """Return whether `design` computes the predictor faster than the model's own equations."""
    width = count_columns(design.dense_features)
    # A design too wide for tiled loops is fastest as one matrix product, as long as it stays in the cache.
    prefers_product = (
        use_blocks and width * _MIN_BLOCK_SIZE >= _MAX_TILED_SIZE and width * row_count < _MIN_UNCOPIED_SIZE
    )
    return design.column_count * row_count <= 2 * (design.cost + row_count) and not prefers_product


def _choose_block_size(row_count: int, tiled_width: int, width: int) -> int:
    """Return the largest size that fits and gives at least three blocks, which limits the last block's overlap."""
    size = _MAX_BLOCK_SIZE
    while size > _MIN_BLOCK_SIZE and (
        size * tiled_width >= _MAX_TILED_SIZE or size * width > _MAX_CACHED_SIZE or 3 * size > row_count
    ):
        size //= 2
    return size


class FusedPath:
    """With a design, the predictor is computed inside the reduction and duplicate rows are merged."""

    def __init__(self, graph: EquationGraph, summand: Summand, family: FusedFamily, use_blocks: bool) -> None:
        self._summand, self._family = summand, family
        design = None if family.predictor is None else LinearDesign(graph, summand, family.predictor)
        self._design = design if design and _is_design_profitable(design, summand.row_count, use_blocks) else None
        self._precomputed_predictor = family.predictor if self._design is None else None
        self._dense_features = self._design.dense_features if self._design else []
        self._lookup_features = self._design.lookup_features if self._design else []
        width = count_columns(self._dense_features)
        is_copied = use_blocks and width * summand.row_count < _MIN_UNCOPIED_SIZE
        self._copied_features = [each for each in self._dense_features if is_copied or each.column_count == 1]
        self._uncopied_features = [each for each in self._dense_features if each not in self._copied_features]
        tiled_width = count_columns(self._copied_features)
        self._block_size = _choose_block_size(summand.row_count, tiled_width, width) if use_blocks else None

    def collect_data(self, read: AtomReader) -> _FusedData[jax.Array]:
        design = self._design.collect_columns(read) if self._design else None
        return _FusedData(self._summand.read_observations(read), self._family.compute_columns(read), design)

    def summarize_data(self, data: _FusedData[np.ndarray]) -> tuple[str, _FusedSummary] | None:
        summand, row_count = self._summand, self._summand.row_count
        row_mask = summand.get_row_mask(data.observations)
        columns = {name: summand.broadcast_to_rows(values) for name, values in data.columns.items()}
        if summand.mask is not None:
            columns = {name: np.where(row_mask, values, 0) for name, values in columns.items()}
        row_weights = summand.get_row_weights(data.observations)
        constant = np.sum(row_weights * columns.pop("constant", 0.0))
        if not are_finite([constant, *columns.values()]) or not row_mask.any():
            return None
        distinct_counts = None
        if self._family.count_kernel:
            counts, weights = self._merge_duplicates({"count": columns["count"]}, row_weights)
            distinct_counts = build_blocked_rows(weights, row_count, counts, (), self._block_size and ROWS_PER_LANE)
        design: DesignColumns[np.ndarray] = DesignColumns(None, [], [], [])
        if self._design and data.design:
            if (arranged := self._design.arrange_by_row(data.design, row_mask)) is None:
                return None
            columns |= {} if arranged.offset is None else {"offset": arranged.offset}
            design = arranged._replace(offset=None)
        weights = row_weights
        if self._precomputed_predictor is None:
            (columns, design), weights = self._merge_duplicates((columns, design), row_weights)
        is_merged = len(weights) < row_count
        if design.group_indices and self._block_size and not self._uncopied_features and not is_merged:
            order = np.argsort(np.arange(row_count) % -(-row_count // _INTERLEAVED_SEGMENTS), kind="stable")
            columns, design, weights = jax.tree.map(lambda array: array[order], (columns, design, weights))
        rows = build_blocked_rows(weights, row_count, columns, self._build_components(design), self._block_size)
        description = "fused, one pass" if self._precomputed_predictor is None else "fused"
        description += f", {row_count} rows merged to {len(weights)}" if is_merged else ""
        return description, _FusedSummary(rows, distinct_counts, row_weights.sum(), constant)

    def compute_total(self, summary: _FusedSummary, read: AtomReader) -> jax.Array:
        coefficients = [concatenate_features(self._copied_features, read)] if self._copied_features else []
        coefficients += [feature.compute_value(read) for feature in self._uncopied_features]
        coefficients += [feature.compute_value(read).ravel() for feature in self._lookup_features]
        if self._precomputed_predictor is not None:
            predictor, mask = read(self._precomputed_predictor), self._summand.mask
            predictor = predictor if mask is None else jnp.where(read(mask), predictor, 0.0)
            predictor = jnp.broadcast_to(predictor, self._summand.batch_shape)
            # Fused with the flattening, a matrix's arithmetic would need a division to find each element's row.
            coefficients.append((lax.optimization_barrier(predictor) if predictor.ndim > 1 else predictor).ravel())

        def sum_rows(shared: PyTree) -> jax.Array:
            total = reduce_rows(self._family.kernel, (coefficients, shared), summary.rows)
            if self._family.count_kernel is None:
                return total
            return total + reduce_rows(self._family.count_kernel, ([], shared), summary.distinct_counts)

        return self._family.compute_total(sum_rows, jnp.asarray(summary.row_count), read) + summary.constant

    def _merge_duplicates[T](self, tree: T, row_weights: np.ndarray) -> tuple[T, np.ndarray]:
        return merge_duplicates(tree, row_weights) if self._block_size else (tree, row_weights)

    def _build_components(self, design: DesignColumns[np.ndarray]) -> list[PredictorComponent]:
        """Return the components in the order of the coefficients in `compute_total`."""
        matrices = dict(zip(self._dense_features, design.matrices, strict=True))
        components: list[PredictorComponent] = []
        if self._copied_features:
            components.append(TransposedMatrix(np.concatenate([matrices[each].T for each in self._copied_features])))
        components += [RowMajorMatrix(matrices[feature]) for feature in self._uncopied_features]
        for feature, group_indices, slopes in zip(
            self._lookup_features, design.group_indices, design.slopes, strict=True
        ):
            indices = np.arange(0, feature.size, feature.group_count, dtype=np.int32)[:, None] + group_indices
            # An element that no row reads may be NaN, so rows with a zero slope point to one that is read.
            is_read = slopes.T != 0
            components.append(SparseMatrix(np.where(is_read, indices, indices.flat[np.argmax(is_read)]), slopes.T))
        return components if self._precomputed_predictor is None else [*components, IdentityMatrix()]
