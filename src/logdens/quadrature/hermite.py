"""Gauss-Hermite rules of increasing order: product grids in few dimensions, and Smolyak's sparse grids in more."""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence

import numpy as np
from numpy.polynomial import polynomial
from scipy import special

from logdens.optimization.standardizing_transforms import StandardizingTransform, compute_log_responsibility
from logdens.quadrature.integrand import CHUNK_SIZE, IntegralEstimate

MAX_PRODUCT_DIM = 3
# Odd and even orders alternate, because all even rules agree on a discontinuity between their central nodes.
_ORDERS = (5, 8, 11, 14, 19, 24, 31, 40, 51, 66, 85, 110, 143, 186)
_MAX_LEVEL = 14
# Two rules can agree by chance, so the error is this multiple of the larger of the last two differences.
_SAFETY_FACTOR = 10.0
# No estimate is given for modes that overlap in more than this fraction of the mass.
_MAX_OVERLAP = 1e-5

# Maps points and the logs of their weights to the vector of weighted sums of the integrands.
type WeightedSum = Callable[[np.ndarray, np.ndarray], np.ndarray]
# Yields a grid's points under a transform, and the logs of their weights, in chunks.
type GridGenerator = Callable[[StandardizingTransform], Iterator[tuple[np.ndarray, np.ndarray]]]


def generate_hermite_estimates(
    weighted_sum: WeightedSum,
    transforms: Sequence[StandardizingTransform],
    budget: float,
    growth_powers: np.ndarray | int = 0,
    tolerance: float = 1.0,
) -> Iterator[IntegralEstimate]:
    """Estimates of increasing order, until the next rule would exceed `budget` points.

    Each integrand may grow like the distance from the mode raised to its entry in `growth_powers`. Orders that cannot
    contribute to an estimate with a relative error of `tolerance` may be skipped.
    """
    axis_count, budget = transforms[0].root.shape[1], budget / len(transforms)

    def sum_grid(generate_grid: GridGenerator) -> np.ndarray:
        sums = (
            weighted_sum(points, log_weights + compute_log_responsibility(transforms, index, points))
            for index, transform in enumerate(transforms)
            for points, log_weights in generate_grid(transform)
        )
        return functools.reduce(np.add, sums)

    if axis_count <= MAX_PRODUCT_DIM:
        # The dependent axes of a coupled transform are nearly normal, and need a lower order than the first.
        order_offset = int(transforms[0].coupling is not None)
        sums, min_rule_count = _generate_product_sums(sum_grid, axis_count, order_offset, budget, tolerance), 3
    else:
        # The lowest sparse rules can agree with each other and all be wrong.
        sums, min_rule_count = _generate_sparse_sums(sum_grid, axis_count, budget), 4
    history, overlap = [], _estimate_overlap(transforms)
    for value, radius in sums if overlap < _MAX_OVERLAP else ():
        history.append(value)
        if len(history) >= min_rule_count:
            omitted_fraction = overlap + _bound_tail_fraction(radius) * (1 + radius) ** growth_powers
            yield IntegralEstimate(value, _bound_error(*history[-3:]) + omitted_fraction * np.abs(value).max())
    if 0 < len(history) < min_rule_count:
        yield IntegralEstimate(value, np.full_like(value, np.inf))


def _bound_tail_fraction(radius: float) -> float:
    """The fraction of the mass beyond `radius` sds, where a truncation or a kink changes no rule."""
    return 4 * special.ndtr(-radius)


def _estimate_overlap(transforms: Sequence[StandardizingTransform]) -> float:
    """The fraction of the mass where modes overlap. A wide mode's grid may not resolve its responsibility there."""
    if len(transforms) == 1:
        return 0.0
    log_z = np.logaddexp.reduce([transform.log_mass for transform in transforms])
    u = 2 * np.random.default_rng(0).normal(size=(transforms[0].root.shape[1], 256))
    u[:, 0] = 0
    log_weights = -3 / 8 * (u**2).sum(0)
    log_weights -= np.logaddexp.reduce(log_weights)
    return sum(
        np.exp(transform.log_mass - log_z + log_weights)
        @ -np.expm1(compute_log_responsibility(transforms, index, transform.map_normal(u)[0]))
        for index, transform in enumerate(transforms)
    )


def _bound_error(first: np.ndarray, second: np.ndarray, third: np.ndarray) -> np.ndarray:
    """A bound on the error of `third`, the last of three successive estimates."""
    previous, last = second - first, third - second
    # Differences of one sign that decay slowly sum to many times the last one.
    ratio = np.divide(last, previous, out=np.zeros_like(last), where=previous != 0).clip(0, 0.95)
    return _SAFETY_FACTOR * np.maximum(np.abs(previous), np.abs(last)) + 3 * np.abs(last) * ratio / (1 - ratio)


@functools.cache
def _compute_rule(order: int) -> tuple[np.ndarray, np.ndarray]:
    """The nodes and log weights for a standard normal."""
    nodes, weights = special.roots_hermitenorm(order)
    return nodes, np.log(weights / weights.sum())


def _get_radius(order: int) -> float:
    """The outermost node less half a spacing: a truncation just inside that node hardly changes the sum."""
    return max(0.0, _compute_rule(order)[0][-1] - 0.4 * (order > 3))


def _generate_product_sums(
    sum_grid: Callable[[GridGenerator], np.ndarray], axis_count: int, order_offset: int, budget: float, tolerance: float
) -> Iterator[tuple[np.ndarray, float]]:
    """Each product rule's sum and radius in sds. The first axis is `order_offset` entries ahead in `_ORDERS`."""
    orders = list(zip(_ORDERS[order_offset:], _ORDERS, strict=False))
    costs = itertools.accumulate(first_order * order ** (axis_count - 1) for first_order, order in orders)
    orders = orders[: max(1, sum(cost <= budget for cost in costs))]
    # An error bound takes three rules, so the first with a sufficient radius needs the two before it.
    sufficient = (
        index for index, (_, order) in enumerate(orders) if _bound_tail_fraction(_get_radius(order)) < tolerance
    )
    for first_order, order in orders[max(0, next(sufficient, len(orders) - 1) - 2) :]:
        yield sum_grid(functools.partial(_generate_product_grid, first_order, order)), _get_radius(order)


def _generate_product_grid(
    first_order: int, order: int, transform: StandardizingTransform
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """The grid with `first_order` nodes on the first axis, and `order` nodes on the others."""
    nodes, rule_log_weights = np.concatenate([_compute_rule(order), _compute_rule(first_order)], axis=1)
    x, log_weights = transform.apply_warp(nodes[None])
    step = max(1, CHUNK_SIZE // order ** (len(x) - 1))
    for start in range(order, order + first_order, step):
        yield transform.map_product_grid(x, log_weights + rule_log_weights, slice(start, start + step), slice(order))


def _generate_indexed_grid(
    indices: np.ndarray, transform: StandardizingTransform
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """The grid of the `(axes, n)` `indices` into the nodes of `_tabulate_levels`."""
    nodes, rule_log_weights, _ = _tabulate_levels()
    x, log_weights = transform.apply_warp(nodes[None])
    for start in range(0, indices.shape[1], CHUNK_SIZE):
        flat = indices[:, start : start + CHUNK_SIZE] + len(nodes) * np.arange(len(x))[:, None]
        yield transform.map_warped(np.take(x, flat), np.take(log_weights + rule_log_weights, flat).sum(0))


def _generate_sparse_sums(
    sum_grid: Callable[[GridGenerator], np.ndarray], axis_count: int, budget: float
) -> Iterator[tuple[np.ndarray, float]]:
    """The sum and radius of Smolyak's rules on the orders 1, 3, 5, ..., which are the levels 0, 1, 2, ...

    A point has `nonzero_count` nonzero coordinates, whose levels sum to its `depth`. Its weight at a level is the
    product of those coordinates' weights and a factor that depends only on `nonzero_count` and `level - depth`. So each
    point is evaluated once, and only a sum is stored for each such class.
    """
    central_weights = _tabulate_levels()[2]
    point_counts = polynomial.polypow([1, *range(2, 2 * _MAX_LEVEL + 1, 2)], axis_count, maxpower=axis_count)
    differences = polynomial.polypow([1, -1], axis_count - 1, axis_count)
    factors = [
        polynomial.polymul(differences, polynomial.polypow(central_weights, axis_count - nonzero_count, axis_count))
        for nonzero_count in range(axis_count + 1)
    ]
    class_sums = {}
    for level in range(_MAX_LEVEL + 1):
        budget -= point_counts[level]
        if budget < 0 and level:
            return
        for nonzero_count in range(bool(level), min(level, axis_count) + 1):
            indices = _enumerate_class(axis_count, level, nonzero_count)
            class_sums[level, nonzero_count] = sum_grid(functools.partial(_generate_indexed_grid, indices))
        terms = [
            factors[nonzero_count][level - depth] * class_sum
            for (depth, nonzero_count), class_sum in class_sums.items()
            if level - depth < len(factors[nonzero_count])
        ]
        diagonal = np.hypot.reduce([_get_radius(2 * ((level + axis) // axis_count) + 1) for axis in range(axis_count)])
        yield np.sum(terms, axis=0), min(_get_radius(2 * level + 1), float(diagonal))


@functools.cache
def _tabulate_levels() -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Zero followed by the nonzero nodes of each level, their log weights, and each level's weight at zero."""
    rules = [np.array(_compute_rule(2 * level + 1)) for level in range(_MAX_LEVEL + 1)]
    nodes, log_weights = np.hstack([np.zeros((2, 1)), *(np.delete(rule, level, 1) for level, rule in enumerate(rules))])
    return nodes, log_weights, np.exp([rule[1, level] for level, rule in enumerate(rules)])


def _enumerate_class(axis_count: int, depth: int, nonzero_count: int) -> np.ndarray:
    """The `(axis_count, n)` indices into the nodes of `_tabulate_levels` of one class of points."""

    @functools.cache
    def build_indices(axis_count: int, depth: int, nonzero_count: int) -> np.ndarray:
        if not 0 < nonzero_count <= min(axis_count, depth):
            return np.zeros((axis_count, int(depth == nonzero_count == 0)), np.uint8)
        blocks = []
        for level in range(depth + 1):
            first = np.array(range(level * (level - 1) + 1, level * (level + 1) + 1) if level else [0], np.uint8)
            others = build_indices(axis_count - 1, depth - level, nonzero_count - bool(level))
            blocks.append(np.vstack([np.repeat(first, others.shape[1]), np.tile(others, len(first))]))
        return np.hstack(blocks)

    indices = build_indices(axis_count, depth, nonzero_count)
    build_indices.cache_clear()
    return indices
