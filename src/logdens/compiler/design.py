"""A linear predictor as the design matrix of a regression."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Var
from jax.typing import ArrayLike

from logdens.compiler.graph import EquationGraph
from logdens.compiler.summand import Summand
from logdens.tracing.affine import AffineDecomposition
from logdens.tracing.features import OFFSET, Feature
from logdens.tracing.interpreter import AtomReader
from logdens.tracing.jaxprs import Atom, find_ancestors
from logdens.tracing.primitives import get_shape


class DesignColumns[T](NamedTuple):
    """The predictor `offset + sum(matrix @ feature) + sum((slopes * table[:, group_indices].T).sum(1))`."""

    offset: T | None
    matrices: list[T]
    group_indices: list[T]
    slopes: list[T]


class LinearDesign:
    """The affine decomposition of `predictor`, arranged by the rows of `summand`.

    Every predictor is affine in itself, so a design is useful only if its `column_count` is small.
    """

    def __init__(self, graph: EquationGraph, summand: Summand, predictor: Atom) -> None:
        self._graph, self._summand = graph, summand
        candidates = (
            AffineDecomposition(graph.equations, graph.parameters, predictor, use_lookups=use_lookups)
            for use_lookups in (True, False)
        )
        self._decomposition = min(candidates, key=lambda candidate: count_columns(candidate.features))
        self.dense_features = [feature for feature in self._decomposition.features if not feature.lookup]
        self.lookup_features = [feature for feature in self._decomposition.features if feature.lookup]
        self.column_count = count_columns(self._decomposition.features)
        self.cost = self._decomposition.cost

    def find_index_inputs(self, feature: Feature) -> frozenset[Var]:
        """Return the inputs that the indices of a lookup `feature` depend on."""
        assert feature.lookup
        intermediates = {var for eqn in self._graph.equations for var in eqn.outvars}
        return frozenset(find_ancestors(self._graph.equations, [feature.lookup.indices]) - intermediates)

    def collect_columns(self, read: AtomReader) -> DesignColumns[jax.Array]:
        """Return the coefficients, before they are broadcast to the rows."""
        coefficients, group_indices = self._decomposition.compute_coefficients(read)
        return DesignColumns(
            coefficients.get(OFFSET),
            [coefficients[feature] for feature in self.dense_features],
            [group_indices[feature.lookup] for feature in self.lookup_features if feature.lookup],
            [coefficients[feature] for feature in self.lookup_features],
        )

    def arrange_by_row(
        self, columns: DesignColumns[np.ndarray], row_mask: np.ndarray
    ) -> DesignColumns[np.ndarray] | None:
        """Broadcast `columns` to the rows, with zeros where `row_mask` is false; None if another row is not finite."""
        axes = range(len(get_shape(self._decomposition.value)))

        def broadcast_and_mask(values: np.ndarray) -> np.ndarray:
            values = self._summand.broadcast_to_rows(values, values.shape[-1])
            return values if self._summand.mask is None else np.where(row_mask[:, None], values, 0)

        group_indices = []
        for feature, indices in zip(self.lookup_features, columns.group_indices, strict=True):
            other_axes = [axis for axis in axes if axis != self._decomposition.feature_axes[feature]]
            group_indices.append(broadcast_and_mask(np.expand_dims(indices, other_axes)[..., None])[:, 0])
        matrices, slopes = (
            list(map(broadcast_and_mask, columns.matrices)),
            list(map(broadcast_and_mask, columns.slopes)),
        )
        offset = None if columns.offset is None else broadcast_and_mask(columns.offset)[:, 0]
        if not are_finite([offset, *matrices, *group_indices, *slopes]):
            return None
        return DesignColumns(offset, matrices, [indices.astype(np.int32) for indices in group_indices], slopes)


def count_columns(features: Iterable[Feature]) -> int:
    """Return the number of coefficients that `features` have per row."""
    return sum(feature.column_count for feature in features)


def are_finite(arrays: Iterable[ArrayLike | None]) -> bool:
    """Return whether the sum of each array is finite, and hence each element. None counts as finite."""
    return all(array is None or np.isfinite(np.sum(array)) for array in arrays)


def concatenate_features(features: Sequence[Feature], read: AtomReader) -> jax.Array:
    """Return the values of `features` as one vector."""
    return jnp.concatenate([feature.compute_value(read).ravel() for feature in features]) if features else jnp.zeros(0)
