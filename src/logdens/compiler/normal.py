"""The fast path for normal rows with an affine mean: the R factor of the regression's QR decomposition.

An orthogonal transformation of the rows preserves the sum of squared residuals, and makes all but a few of them zero.
Each group of the largest grouping is transformed separately first, so that the cost is linear in the group count.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from logdens.compiler.design import DesignColumns, LinearDesign, are_finite, concatenate_features, count_columns
from logdens.compiler.graph import EquationGraph, Factorization
from logdens.compiler.predictor_components import multiply_matrices
from logdens.compiler.summand import Summand, SummandObservations
from logdens.core.aliases import PyTree
from logdens.distributions import Normal
from logdens.distributions.scoring import compute_log_prob
from logdens.tracing.features import Feature
from logdens.tracing.interpreter import AtomReader

# The general path's cost per row given the mean, in the units of `LinearDesign.cost`.
_ROW_COST = 6
# The factorization may cost as much as this many gradients; a default fit takes over 20,000.
_MAX_SETUP_GRADIENTS = 2000
# The design may be materialized up to this element count, or up to this multiple of the general path's cost.
_MAX_DESIGN_SIZE, _MAX_DESIGN_RATIO = 1 << 22, 4
# The number of rows that are factorized at a time, so that they fit in the cache and the data are not copied in full.
_CHUNK_SIZE = 4096


class _RegressionData[T](NamedTuple):
    observations: SummandObservations
    design: DesignColumns[T]
    row_scales: T | float


def match_normal_regression(graph: EquationGraph, summand: Summand, use_blocks: bool) -> "NormalRegressionPath | None":
    """Match a Normal or LogNormal whose scales are data up to one factor, if the factorization saves time."""
    if summand.family_name not in ("Normal", "LogNormal"):
        return None
    scale = graph.factor_out_data(summand.arguments["scale"])
    if not scale.has_scalar_core:
        return None
    design = LinearDesign(graph, summand, summand.arguments["loc"])
    groupings: dict[object, list[Feature]] = {None: []}
    for feature in design.lookup_features:
        groupings.setdefault((feature.group_count, design.find_index_inputs(feature)), []).append(feature)
    candidates = (NormalRegressionPath(summand, design, scale, features) for features in groupings.values())
    best = min(candidates, key=lambda candidate: candidate.cost)
    general_cost, column_count = design.cost + _ROW_COST * summand.row_count, best.width + best.effect_count
    design_size = summand.row_count * column_count
    fits_in_memory = design_size <= max(_MAX_DESIGN_SIZE, _MAX_DESIGN_RATIO * general_cost)
    is_amortized = design_size * column_count <= _MAX_SETUP_GRADIENTS * general_cost
    return best if best.cost < general_cost and fits_in_memory and is_amortized else None


class NormalRegressionPath:
    """The `grouped_features` are lookups with the same groups. Every other feature gets one column per element."""

    def __init__(
        self, summand: Summand, design: LinearDesign, scale: Factorization, grouped_features: Sequence[Feature]
    ) -> None:
        self._summand, self._design, self._scale, self._grouped_features = summand, design, scale, grouped_features
        self._features = [*design.dense_features, *(f for f in design.lookup_features if f not in grouped_features)]
        self._group_count = grouped_features[0].group_count if grouped_features else 0
        # A column of ones, the features' columns and the response.
        self.width = sum(feature.size for feature in self._features) + 2
        self.effect_count = count_columns(grouped_features)
        self.cost = self.width**2 + self._group_count * self.effect_count * (self.effect_count + self.width)

    def collect_data(self, read: AtomReader) -> _RegressionData[jax.Array]:
        observations = self._summand.read_observations(read)
        return _RegressionData(observations, self._design.collect_columns(read), self._scale.compute_coefficient(read))

    def summarize_data(self, data: _RegressionData[np.ndarray]) -> tuple[str, dict[str, PyTree]] | None:
        summand, row_mask = self._summand, self._summand.get_row_mask(data.observations)
        columns = self._design.arrange_by_row(data.design, row_mask)
        if columns is None:
            return None
        response = summand.broadcast_to_rows(np.asarray(data.observations.value)).astype(np.float64, copy=False)
        weights = summand.broadcast_to_rows(1 / np.asarray(data.row_scales, np.float64))
        row_weights = summand.get_row_weights(data.observations)
        constant = row_weights[row_mask] @ np.log(weights[row_mask])
        if summand.family_name == "LogNormal":
            response = np.log(response)
            constant -= row_weights[row_mask] @ response[row_mask]
        if columns.offset is not None:
            response = response - columns.offset
        if summand.mask is not None or summand.weights is not None:
            response, weights = np.where(row_mask, response, 0), np.where(row_mask, weights * np.sqrt(row_weights), 0)
        summary = self._factorize_design(columns, response, weights)
        if summary is None or not are_finite([constant, *summary.values()]):
            return None
        description = "sufficient statistics (QR" + (
            f", {self._group_count} groups)" if self._grouped_features else ")"
        )
        return description, summary | {"row_count": row_weights.sum(), "constant": constant}

    def compute_total(self, summary: Mapping[str, jax.Array], read: AtomReader) -> jax.Array:
        means, factor, scale = summary["column_means"], summary["factor"], self._scale.read_core(read)
        # An element that no row reads may be NaN.
        is_read = (means[:-1] != 0) | (factor[1:-1] != 0).any(1)
        features = jnp.where(is_read, concatenate_features(self._features, read), 0.0)
        intercept = jnp.sum(means[:-1] * features) - means[-1]
        residuals = multiply_matrices(jnp.concatenate([intercept[None], features, -jnp.ones(1)]), factor)
        has_overflow = jnp.any(jnp.isinf(features))
        if self._grouped_features:
            tables = jnp.concatenate([feature.compute_value(read) for feature in self._grouped_features])
            tables = jnp.where((summary["group_factors"] != 0).any(1), tables, 0.0)
            residuals += jnp.pad((summary["group_factors"] * tables[:, None]).sum(0).ravel(), (self.width, 0))
            has_overflow |= jnp.any(jnp.isinf(tables))
        log_peak = compute_log_prob(Normal(0.0, scale), 0.0)
        total = summary["row_count"] * log_peak - 0.5 * jnp.sum(jnp.square(residuals / scale)) + summary["constant"]
        # An infinite mean multiplies the factor's zeros, which gives NaN where the rows give -inf.
        return jnp.where(
            (log_peak == -jnp.inf) | has_overflow, jnp.where(summary["row_count"] > 0, -jnp.inf, 0.0), total
        )

    def _factorize_design(
        self, columns: DesignColumns[np.ndarray], response: np.ndarray, weights: np.ndarray
    ) -> dict[str, np.ndarray] | None:
        lookups = list(zip(self._design.lookup_features, columns.group_indices, columns.slopes, strict=True))
        grouped = [(indices, slopes) for feature, indices, slopes in lookups if feature in self._grouped_features]

        def build_matrix(rows: slice) -> np.ndarray:
            """Return the transposed design of `rows` with the response, shaped `(width, row count)`."""
            indicators = [
                (slopes[rows].T[:, None] * (indices[rows] == np.arange(feature.group_count)[:, None])).reshape(
                    feature.size, -1
                )
                for feature, indices, slopes in lookups
                if feature not in self._grouped_features
            ]
            values = response[None, rows]
            return np.concatenate(
                [np.ones_like(values), *(each[rows].T for each in columns.matrices), *indicators, values]
            )

        # Centring prevents cancellation for data near 1e9. Any centre gives the same sum, so a sample of rows suffices.
        sample = slice(None, None, len(response) // _CHUNK_SIZE + 1)
        precisions = np.square(weights[sample])
        means = build_matrix(sample) @ (precisions / (precisions.sum() or 1))
        means[0] = 0

        def build_whitened(rows: slice) -> np.ndarray:
            return (build_matrix(rows) - means[:, None]) * weights[rows]

        summary = {"column_means": means[1:]}
        projections = np.zeros((self.width, 0))
        row_slices = [slice(start, start + _CHUNK_SIZE) for start in range(0, len(response), _CHUNK_SIZE)]
        chunks = (build_whitened(rows) for rows in row_slices)
        if grouped:
            group_indices = grouped[0][0]
            if not all(np.array_equal(group_indices, indices) for indices, _ in grouped[1:]):
                return None
            matrix = np.concatenate([*(slopes.T * weights for _, slopes in grouped), build_whitened(slice(None))])
            factor = _orthogonalize_groups(matrix, self.effect_count, group_indices, self._group_count)
            summary["group_factors"] = factor[: self.effect_count]
            projections = factor[self.effect_count :].reshape(self.width, -1)
            chunks = (matrix[self.effect_count :, rows] for rows in row_slices)
        lower = np.zeros((self.width, self.width))
        for chunk in chunks:
            lower = np.linalg.qr(np.concatenate([lower, chunk], 1).T, mode="r").T
        return summary | {"factor": np.concatenate([lower, projections], 1)}


def _orthogonalize_groups(
    columns: np.ndarray, pivot_count: int, group_indices: np.ndarray, group_count: int
) -> np.ndarray:
    """Apply `pivot_count` steps of modified Gram-Schmidt within each group, in place, to `(width, rows)` `columns`.

    Returns those rows of each group's R factor, shaped `(width, pivot_count, group_count)`.
    """
    factor = np.zeros((len(columns), pivot_count, group_count))
    for pivot in range(pivot_count):
        factor[pivot, pivot] = norms = np.sqrt(np.bincount(group_indices, np.square(columns[pivot]), group_count))
        unit = columns[pivot] / np.where(norms > 0, norms, 1)[group_indices]
        for index in range(pivot + 1, len(columns)):
            factor[index, pivot] = np.bincount(group_indices, unit * columns[index], group_count)
            columns[index] -= unit * factor[index, pivot][group_indices]
    return factor
