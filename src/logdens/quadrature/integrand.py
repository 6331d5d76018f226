"""The vector that quadrature rules integrate: the density, and its products with functions of the parameters."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Literal, Var

from logdens.model.target import Target
from logdens.tracing.batch_evaluation import evaluate_at_points
from logdens.tracing.jaxprs import extract_jaxpr
from logdens.tracing.primitives import get_dtype, get_size
from logdens.tracing.staging import Staged, stage_function

# Points are generated and summed in chunks of this size, which bounds memory.
CHUNK_SIZE = 2**14
COMPARISON_PRIMITIVES = ("lt", "le", "gt", "ge")
# A factor may overflow, or be undefined, at a point whose weight is below this.
_NEGLIGIBLE_WEIGHT = 1e-60
# About this many non-finite points are recorded from each chunk.
_RECORDED_POINT_COUNT = 8
_MAX_SWITCHING_FUNCTIONS = 32

# Maps `(n, dim)` points to `(factor_count, n)` values.
type FactorFunction = Callable[[np.ndarray], np.ndarray]


class IntegralEstimate(NamedTuple):
    """A vector of integrals and a bound on the absolute error of each. An integral that diverges is NaN."""

    value: np.ndarray
    error: np.ndarray


class Integrand:
    """The density divided by `exp(log_reference)`, and its product with each row of `factors(points)`.

    A density or product that is not finite counts as zero. A subsample of such points is recorded for
    `bound_lost_mass`: in `zero_points` (`-inf`), `nonfinite_points` (NaN, `+inf`) and, by factor, `undefined_points`.
    """

    def __init__(
        self, target: Target, log_reference: float, factors: FactorFunction | None = None, factor_count: int = 0
    ) -> None:
        self.target, self.log_reference, self.factors, self.size = target, log_reference, factors, 1 + factor_count
        self.chunk_size = int(np.clip(64 * CHUNK_SIZE // self.size, 1, CHUNK_SIZE))
        self.evaluation_count = 0
        self.zero_points: list[np.ndarray] = []
        self.nonfinite_points: list[np.ndarray] = []
        self.undefined_points: dict[int, list[np.ndarray]] = {}

    def compute_log_densities(self, points: np.ndarray) -> np.ndarray:
        """The `(n,)` log-densities at `points`, less `log_reference`."""
        self.evaluation_count += len(points)
        log_densities = evaluate_at_points(self.target.log_density, points) - self.log_reference
        if not np.isfinite(log_densities.sum()):
            self.zero_points += _subsample_points(points, log_densities == -np.inf)
            self.nonfinite_points += _subsample_points(points, ~(log_densities < np.inf))
            log_densities[~(log_densities < np.inf)] = -np.inf
        return log_densities

    def compute_terms(self, points: np.ndarray, log_weights: np.ndarray) -> np.ndarray:
        """`exp(log_weights)`, which include the density, and their product with each factor: `(size, n)`."""
        weights = np.exp(log_weights)[None]
        if self.factors is None:
            return weights
        products = self.factors(points) * weights
        if not np.isfinite(products.sum()):
            is_undefined = ~np.isfinite(products)
            products[is_undefined] = 0
            is_undefined &= weights > _NEGLIGIBLE_WEIGHT
            for row in np.flatnonzero(is_undefined.any(1)):
                self.undefined_points.setdefault(int(row), []).extend(_subsample_points(points, is_undefined[row]))
        return np.concatenate([weights, products])

    def compute_weighted_sum(self, points: np.ndarray, log_weights: np.ndarray) -> np.ndarray:
        """The `(size,)` sum of the integrand over `points`, with the quadrature weights `exp(log_weights)`."""
        log_terms = self.compute_log_densities(points) + log_weights
        chunks = (slice(start, start + self.chunk_size) for start in range(0, len(points), self.chunk_size))
        return sum(
            (self.compute_terms(points[chunk], log_terms[chunk]).sum(1) for chunk in chunks), np.zeros(self.size)
        )


def _subsample_points(points: np.ndarray, mask: np.ndarray) -> list[np.ndarray]:
    rows = np.flatnonzero(mask)
    return [points[rows[:: len(rows) // _RECORDED_POINT_COUNT | 1]]] if len(rows) else []


def stage_switching_functions(function: Staged, dim: int) -> Staged | None:
    """The difference of the operands of each comparison in `function` of one point, or None if it has no comparison.

    `function` may be discontinuous where a difference changes sign. This reveals intervals that contain no node.
    """
    jaxpr, count = function.code.jaxpr, 0
    operands: list[Var | Literal] = []
    for eqn in reversed(jaxpr.eqns):
        if eqn.primitive.name in COMPARISON_PRIMITIVES and get_dtype(eqn.invars[0]).kind == "f":
            size = get_size(eqn.outvars[0])
            if 0 < size <= _MAX_SWITCHING_FUNCTIONS - count:
                operands, count = [*operands, *eqn.invars], count + size
    if not operands:
        return None

    def subtract_operands(compute_operands: Staged, point: jax.Array) -> jax.Array:
        values = compute_operands(point)
        return jnp.concatenate([jnp.ravel(left - right) for left, right in zip(values[::2], values[1::2], strict=True)])

    compute_operands = Staged.from_jaxpr(extract_jaxpr(jaxpr.eqns, jaxpr.invars, operands), function.arrays)
    return stage_function(subtract_operands, compute_operands, np.zeros(dim)).bind(compute_operands)
