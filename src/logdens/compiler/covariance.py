"""The fast path for normal vectors whose covariance depends on the parameters, as in a Gaussian process.

The gradient in the covariance has a closed form, which is about twice as fast as differentiating its Cholesky factor.
"""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax.scipy.linalg import solve_triangular

from logdens.compiler.graph import EquationGraph
from logdens.compiler.predictor_components import multiply_matrices
from logdens.compiler.summand import Summand
from logdens.distributions.matrices import compute_cholesky, get_diagonal
from logdens.distributions.scoring import find_violations
from logdens.distributions.special import LOG_SQRT_2PI
from logdens.tracing.interpreter import AtomReader
from logdens.tracing.primitives import get_shape

# For a smaller matrix, the overhead of the LAPACK calls exceeds the saving.
_MIN_DIM = 16


def match_covariance(graph: EquationGraph, summand: Summand, use_blocks: bool) -> "CovariancePath | None":
    """Match an unmasked MultivariateNormal with one `covariance_matrix` that depends on the parameters."""
    matrix = summand.arguments.get("covariance_matrix")
    if (
        summand.family_name != "MultivariateNormal"
        or matrix is None
        or summand.mask is not None
        or summand.weights is not None
    ):
        return None
    shape = get_shape(matrix)
    return CovariancePath(summand) if graph.is_varying(matrix) and len(shape) == 2 and shape[0] >= _MIN_DIM else None


@dataclass(frozen=True)
class CovariancePath:
    """The general value with a closed-form gradient. It needs no summary of the data."""

    summand: Summand

    def collect_data(self, read: AtomReader) -> tuple[()]:
        return ()

    def summarize_data(self, data: tuple[()]) -> tuple[str, tuple[()]]:
        return "closed-form gradient", ()

    def compute_total(self, summary: tuple[()], read: AtomReader) -> jax.Array:
        loc, matrix = (read(self.summand.arguments[name]) for name in ("loc", "covariance_matrix"))
        residuals = jnp.reshape(read(self.summand.value) - loc, (-1, len(matrix)))
        is_asymmetric = find_violations(self.summand.family(loc, matrix))["covariance_matrix must be symmetric"]
        return jnp.where(is_asymmetric, -jnp.inf, _sum_log_densities(matrix, residuals))


def _sum_from_factor(factor: jax.Array, whitened: jax.Array) -> jax.Array:
    log_determinant = jnp.log(get_diagonal(factor)).sum()
    total = -0.5 * jnp.sum(jnp.square(whitened)) - whitened.shape[1] * log_determinant - whitened.size * LOG_SQRT_2PI
    return jnp.where(jnp.isfinite(log_determinant), total, -jnp.inf)


@jax.custom_jvp
def _sum_log_densities(matrix: jax.Array, residuals: jax.Array) -> jax.Array:
    factor = compute_cholesky(matrix)
    return _sum_from_factor(factor, solve_triangular(factor, residuals.T, lower=True))


@_sum_log_densities.defjvp
def _sum_log_densities_jvp(
    primals: tuple[jax.Array, jax.Array], tangents: tuple[jax.Array, jax.Array]
) -> tuple[jax.Array, jax.Array]:
    (matrix, residuals), factor = primals, compute_cholesky(primals[0])
    # For an ill-conditioned matrix, solving for the residuals is more accurate than multiplying them by the inverse.
    solution = solve_triangular(factor, jnp.hstack([jnp.eye(len(matrix)), residuals.T]), lower=True)
    inverse, whitened = solution[:, : len(matrix)], solution[:, len(matrix) :]
    weights = multiply_matrices(whitened.T, inverse)
    gradient = 0.5 * (multiply_matrices(weights.T, weights) - len(residuals) * multiply_matrices(inverse.T, inverse))
    return _sum_from_factor(factor, whitened), jnp.sum(gradient * tangents[0]) - jnp.sum(weights * tangents[1])
