"""The sufficient statistics of a Gaussian integral: its matrix as a panel and a dense border.

A panel has the same few components in each group. Its groups are independent given the border, or form a series in
which each is coupled to the next few.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from logdens.marginalization.errors import UnsupportedStructureError
from logdens.marginalization.summarized.basis import GramMatrices, compute_gram_matrices
from logdens.marginalization.summarized.expansion import ExpandedQuadratic, Product
from logdens.marginalization.summarized.polynomials import ONE

type Shape = tuple[int, ...]

# More components than this are taken to be levels of another factor.
_MAX_COMPONENT_COUNT = 8
# A band that spans more than the inverse of this fraction of the groups is treated as dense.
_MIN_GROUPS_PER_LAG = 4
# This many rows of each product give a lower bound on its lag, before any is reduced.
_SAMPLED_ROW_COUNT = 1000
# A transport map factorizes the same blocks up to these sizes, and Schur complements of up to this many products.
_MAX_MAP_BORDER, _MAX_MAP_FRONT, _MAX_MAP_PRODUCTS = 64, 32, 2**19
# Data that would lose more than this to rounding at their own scale are not summarized.
_MAX_ROUNDING_ERROR = 1e-5
# Nanoseconds for a value and its derivative: of an update within a loop, of one in a matrix product, of one row of a
# panel with its logarithm, and of one gathered element.
_UPDATE_COST, _PRODUCT_COST, _ROW_COST, _GATHER_COST = 0.8, 0.15, 15.0, 3.0
_COST_LIMIT_MESSAGE = "The estimated cost of the integral exceeds that of sampling its effects."


class PanelShape(NamedTuple):
    """For each component the most groups by which it follows a coupled element. The border includes the constant."""

    lag_counts: tuple[int, ...]
    group_count: int
    border_size: int

    @property
    def component_count(self) -> int:
        return len(self.lag_counts)

    @property
    def front_size(self) -> int:
        """The most elements of the panel that one row is coupled to during the elimination."""
        return self.component_count + sum(self.lag_counts)

    @property
    def is_banded(self) -> bool:
        return _MIN_GROUPS_PER_LAG * max(self.lag_counts, default=0) <= self.group_count

    @property
    def band_cost(self) -> float:
        """The estimated nanoseconds to factorize the panel alone, with the gradient."""
        return self.component_count * self.group_count * (_ROW_COST + _UPDATE_COST * self.front_size**2)

    @property
    def cost(self) -> float:
        """The same with the border."""
        row_cost = self.border_size * (_UPDATE_COST * (self.front_size + 2) + 2 * _PRODUCT_COST * self.border_size)
        border_cost = self.border_size**2 * (2 * _GATHER_COST + _PRODUCT_COST * self.border_size)
        return self.band_cost + self.component_count * self.group_count * row_cost + border_cost


class CostLimit(NamedTuple):
    """What sampling the effects would cost: `gradient_ratio` times the gradients, each of `step_cost` nanoseconds."""

    step_cost: float
    gradient_ratio: float

    def compute_margin(self, shape: PanelShape) -> float:
        """Return the nanoseconds per gradient that an integral of this `shape` saves."""
        product_count = shape.component_count * shape.group_count * shape.border_size**2
        has_map_border = shape.border_size <= _MAX_MAP_BORDER and product_count <= _MAX_MAP_PRODUCTS
        map_cost = 0.0 if shape.front_size > _MAX_MAP_FRONT else shape.cost if has_map_border else shape.band_cost
        return self.gradient_ratio * (self.step_cost + map_cost) - shape.cost


class Combination[Array](NamedTuple):
    """The array `(monomials[indices] * values).sum(0)`. Without `indices`, the leading monomials are used in order."""

    indices: Array | None
    values: Array


class GaussianSummary[Array](NamedTuple):
    """The matrix of `GramMatrices`, with the columns of the border and then those of the origins last.

    Attributes:
        factors: The result of `MonomialTable.build_factor_indices`.
        panel: Its rows, as `GroupFactor` or `SeriesFactor` takes them.
        columns: As `SeriesFactor` takes them; empty if the groups are independent.
        border: Its rows, without the panel's columns.
        corner: For each monomial, the diagonal entry of each origin.
        positions: The index of each effect among the panel's elements, group by group, and the border's.
        loadings: The further contribution of each of the last columns to each effect: null vectors, then origins.
        opaque_weights: As in `ExpandedQuadratic`.
    """

    factors: Array
    panel: Combination[Array]
    columns: Array
    border: Combination[Array]
    corner: Array
    positions: Array
    loadings: Array
    opaque_weights: Sequence[Array]


def may_meet_cost_limit(shapes: Sequence[Shape], limit: CostLimit, products: Sequence[Product] = ()) -> bool:
    """Return whether the integral over arrays with `shapes` may be within `limit`, given some rows of `products`."""
    rows = [each.right.map_arrays(lambda array: array[:: len(array) // _SAMPLED_ROW_COUNT + 1]) for each in products]
    for group, component in _list_panels(shapes):
        lag_counts = np.zeros(component.max() + 1, int)
        for product, (coefficient, variable, _) in zip(products, rows, strict=True):
            if product.is_square and len(lag_counts):
                groups = np.where(coefficient != 0, np.r_[-1, group][variable], -1)
                spans = groups.max(axis=1) - groups.min(axis=1, where=groups >= 0, initial=len(group))
                lag_counts[0] = max(lag_counts[0], spans.max())
        shape = _describe_panel(group, lag_counts)
        if shape.is_banded and limit.compute_margin(shape) > 0:
            return True
    return False


def summarize_quadratic(
    quadratic: ExpandedQuadratic, shapes: Sequence[Shape], limit: CostLimit
) -> GaussianSummary[np.ndarray]:
    """Return the summary of `quadratic`, whose variables are the elements of arrays with `shapes`.

    Raises `UnsupportedStructureError` if it would be inaccurate, or if its gradient would exceed `limit`.
    """
    if not may_meet_cost_limit(shapes, limit, quadratic.products):
        raise UnsupportedStructureError(_COST_LIMIT_MESSAGE)
    size = sum(map(math.prod, shapes))
    gram = compute_gram_matrices(quadratic, size)
    shape, group, component = min(_fit_panels(gram, shapes), key=lambda each: each[0].cost)
    # The monomials that multiply an effect come first, and unused ones are dropped.
    in_matrix = np.union1d(ONE, gram.monomial[gram.row < size])
    used, matrix_monomial_count = np.r_[in_matrix, np.setdiff1d(gram.monomial, in_matrix)], len(in_matrix)
    factors, renumbered = quadratic.table.build_factor_indices(used), np.zeros(used.max() + 1, int)
    renumbered[used] = np.arange(len(used))
    remaining_cost = limit.compute_margin(shape) - _GATHER_COST * factors.size
    if remaining_cost < 0:
        raise UnsupportedStructureError(_COST_LIMIT_MESSAGE)

    origin_count, row_count = gram.origins.shape[1], shape.component_count * shape.group_count
    border = np.r_[np.setdiff1d(np.flatnonzero(group < 0), gram.pinned), gram.pinned]
    column_count, first_origin = len(border) + origin_count, row_count + len(border)
    positions = np.r_[group * shape.component_count + component, first_origin + np.arange(origin_count)]
    positions[border] = row_count + np.arange(len(border))
    # The element of the panel that a pinned effect leaves becomes an independent standard normal.
    vacant = np.setdiff1d(np.arange(row_count), positions)
    row, column = (np.r_[positions[each], vacant] for each in (gram.row, gram.column))
    monomial, value = (
        np.r_[renumbered[gram.monomial], np.full(len(vacant), ONE)],
        np.r_[gram.value, np.ones(len(vacant))],
    )

    def pack_entries(
        is_selected: np.ndarray, coordinates: Sequence[np.ndarray], sizes: Shape, rank: int
    ) -> Combination:
        indices = np.ravel_multi_index([each[is_selected] for each in coordinates], sizes) if all(sizes) else row[:0]
        entries = indices, monomial[is_selected], value[is_selected]
        return _pack_entries(entries, matrix_monomial_count, sizes, rank, remaining_cost)

    # Each component cycles through its own columns, one for each group that it can be coupled to.
    periods, width = np.array(shape.lag_counts, int) + 1, shape.front_size + column_count
    columns = np.cumsum(periods) - periods + np.arange(shape.group_count)[:, None] % periods
    panel_column = np.r_[columns.ravel(), shape.front_size + np.arange(column_count)][column]
    if is_series := any(shape.lag_counts):
        panel = pack_entries((row < row_count) & (column >= row), [row, panel_column], (row_count, width), 0)
    else:
        groups, components = np.divmod(row, max(shape.component_count, 1))
        sizes = shape.component_count, width, shape.group_count
        panel = pack_entries(row < row_count, [components, panel_column, groups], sizes, 2)
    is_border = (row >= row_count) & (row < first_origin) & (column >= row_count)
    is_corner = (row >= first_origin) & (row == column)
    corner = np.zeros((factors.shape[-1], origin_count))
    np.add.at(corner, (monomial[is_corner], row[is_corner] - first_origin), value[is_corner])
    corner[ONE] -= size * math.log(2 * math.pi)
    summary = GaussianSummary(
        factors,
        panel,
        (columns if is_series else columns[:0]).astype(np.int32),
        pack_entries(is_border, [row - row_count, column - row_count], (len(border), column_count), 2),
        corner,
        positions[:size].astype(np.int32),
        np.c_[gram.null_basis, gram.origins],
        quadratic.opaque_weights,
    )
    _require_accuracy(summary, gram.noise_scale)
    return summary


def _list_panels(shapes: Sequence[Shape]) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield each effect's group and component, for each candidate for the panel. The border has the group -1."""
    starts = np.cumsum([0, *map(math.prod, shapes)])
    candidates: list[dict[int, int]] = [{}]  # By index into `shapes`, the axis of the groups.
    for length in sorted({length for shape in shapes for length in shape if length > 1}):
        axes = {index: shape.index(length) for index, shape in enumerate(shapes) if length in shape}
        candidates += [{index: axis} for index, axis in axes.items()] + [axes] * (len(axes) > 1)
    for axes in candidates:
        group, component = np.full((2, starts[-1]), -1)
        for index, axis in axes.items():
            elements = np.moveaxis(np.arange(*starts[index : index + 2]).reshape(shapes[index]), axis, -1)
            elements = elements.reshape(-1, elements.shape[-1])
            component[elements] = component.max() + 1 + np.arange(len(elements))[:, None]
            group[elements] = np.arange(elements.shape[1])
        if component.max() < _MAX_COMPONENT_COUNT:
            yield group, component


def _describe_panel(group: np.ndarray, lag_counts: np.ndarray, pinned_count: int = 0) -> PanelShape:
    border_size = int(np.count_nonzero(group < 0)) + pinned_count + 1
    return PanelShape(tuple(lag_counts.tolist()), int(group.max()) + 1, border_size)


def _fit_panels(gram: GramMatrices, shapes: Sequence[Shape]) -> Iterator[tuple[PanelShape, np.ndarray, np.ndarray]]:
    for group, component in _list_panels(shapes):
        unpinned = np.r_[group, np.full(gram.origins.shape[1], -1)]
        unpinned[gram.pinned] = -1
        first, second = unpinned[gram.row], unpinned[gram.column]
        is_lagged, lag_counts = (first >= 0) & (second > first), np.zeros(component.max() + 1, int)
        np.maximum.at(lag_counts, component[gram.column[is_lagged]], (second - first)[is_lagged])
        shape = _describe_panel(group, lag_counts, int(np.count_nonzero(group[gram.pinned] >= 0)))
        if shape.is_banded:
            yield shape, unpinned[: len(group)], component


def _pack_entries(
    entries: tuple[np.ndarray, np.ndarray, np.ndarray], monomial_count: int, shape: Shape, rank: int, max_cost: float
) -> Combination[np.ndarray]:
    """Return the array of `shape` that is the sum of `entries`: flat indices, monomials and values.

    Each index along the first `rank` axes may list monomials of its own.
    """
    flat_indices, monomial, value = entries
    line_count, length, size = math.prod(shape[:rank]), math.prod(shape[rank:]), math.prod(shape)
    keys, key_indices = np.unique(flat_indices // max(length, 1) * monomial_count + monomial, return_inverse=True)
    lines = keys // monomial_count
    layers = np.arange(len(keys)) - np.searchsorted(lines, lines)
    depth = int(layers.max(initial=0)) + 1
    dense_cost = monomial_count * size * 2 * _PRODUCT_COST
    sparse_cost = depth * line_count * (2 * _GATHER_COST + _UPDATE_COST * length)
    if min(dense_cost, sparse_cost) > max_cost + size * _UPDATE_COST:
        raise UnsupportedStructureError(_COST_LIMIT_MESSAGE)
    indices = None
    if dense_cost < sparse_cost:
        depth, entry_layers = monomial_count, monomial
    else:
        indices, entry_layers = (
            np.zeros((depth, *shape[:rank], *[1] * (len(shape) - rank)), np.int32),
            layers[key_indices],
        )
        indices.reshape(depth, line_count)[layers, lines] = keys % monomial_count
    values = np.bincount(entry_layers * size + flat_indices, value, depth * size)
    return Combination(indices, values.astype(float).reshape(depth, *shape))


def _require_accuracy(summary: GaussianSummary[np.ndarray], noise_scale: float) -> None:
    """Raise unless the border is well conditioned and the corner is small, when every atom is `noise_scale`.

    This excludes collinear flat coefficients, and observations that are far more precise than their variation.
    """
    numerator, denominator = np.count_nonzero(summary.factors, axis=1)
    monomials = np.float64(noise_scale) ** (numerator - denominator)
    indices, values = summary.border
    weights = monomials[: len(values), None, None] if indices is None else monomials[indices]
    border = (weights * values).sum(axis=0)[:, : values.shape[1]]
    scale = border.diagonal() ** -0.5
    normalized, error = border * scale * scale[:, None], np.finfo(float).eps / _MAX_ROUNDING_ERROR
    is_finite = all(np.isfinite(each).all() for each in (normalized, summary.panel.values, *summary.opaque_weights))
    if not (
        is_finite
        and np.linalg.eigvalsh(normalized).min(initial=1) > error
        and (monomials @ np.abs(summary.corner)).min() * error < 1
    ):
        raise UnsupportedStructureError("The sufficient statistics would lose too many digits.")
