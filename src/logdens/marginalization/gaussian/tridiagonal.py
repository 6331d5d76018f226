"""The factorization H = L D L' of a tridiagonal precision matrix, in linear time.

The usual recurrence for the pivots cancels when a random walk's step is small, because the diagonal then nearly equals
the sum of the off-diagonal magnitudes. This one works on the row sums (Grassmann, Taksar and Heyman 1985), which a
product with a constant vector gives without cancellation.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from logdens.marginalization.gaussian.form import (
    ROUNDING_ULPS,
    Operands,
    PrecisionFactorization,
    QuadraticForm,
    get_epsilon,
)

# Row sums are read from two constant vectors. The second is no power of 2, so that it is rounded differently.
_SECOND_CONSTANT = 0.7


class TridiagonalFactor(NamedTuple):
    """The diagonal of D, and the subdiagonal of L followed by a zero."""

    pivots: jax.Array
    multipliers: jax.Array

    @property
    def log_determinant(self) -> jax.Array:
        return jnp.log(self.pivots).sum()

    def whiten_gradient(self, gradient: jax.Array) -> jax.Array:
        return _solve_bidiagonal(jnp.roll(self.multipliers, 1), gradient, reverse=False) * lax.rsqrt(self.pivots)

    def scale_noise(self, noise: jax.Array) -> jax.Array:
        return _solve_bidiagonal(self.multipliers, noise * lax.rsqrt(self.pivots), reverse=True)

    def recompute_factor(self, form: QuadraticForm, operands: Operands) -> "TridiagonalFactor":
        _, superdiagonal, row_sums, _ = _read_bands(form, operands)
        return _eliminate_rows(superdiagonal, row_sums)


def factorize_tridiagonal(form: QuadraticForm, operands: Operands) -> PrecisionFactorization:
    """Factorize H. The error is that of each input of the recurrence times the derivative of the log-determinant."""
    diagonal, superdiagonal, row_sums, row_sum_errors = _read_bands(form, operands)

    def compute_log_determinant(superdiagonal: jax.Array, row_sums: jax.Array) -> tuple[jax.Array, TridiagonalFactor]:
        factor = _eliminate_rows(superdiagonal, row_sums)
        return factor.log_determinant, factor

    # The derivative with respect to a row sum is that effect's variance.
    (derivatives, variances), factor = jax.grad(compute_log_determinant, (0, 1), has_aux=True)(superdiagonal, row_sums)
    magnitudes = jnp.abs(row_sums) + jnp.abs(factor.pivots + superdiagonal)
    condition = variances @ magnitudes + jnp.abs(derivatives * superdiagonal).sum() + jnp.sqrt(variances @ diagonal)
    error = ROUNDING_ULPS * get_epsilon() * condition + variances @ row_sum_errors
    return PrecisionFactorization(factor, diagonal, factor.log_determinant, jnp.abs(error))


def _read_bands(form: QuadraticForm, operands: Operands) -> tuple[jax.Array, jax.Array, jax.Array, jax.Array]:
    """Return the diagonal of H, its superdiagonal followed by a zero, its row sums, and their rounding errors."""
    # A row has one nonzero element in each class of columns modulo 3.
    classes = jnp.arange(form.size) % 3 == jnp.arange(3)[:, None]
    ones = jnp.ones(form.size)
    products = form.multiply_precision(operands, jnp.vstack([classes, ones, _SECOND_CONSTANT * ones]))
    diagonal, superdiagonal = (jnp.where(jnp.roll(classes, shift, 0), products[:3], 0).sum(0) for shift in (0, 1))
    return diagonal, superdiagonal, products[3], jnp.abs(products[3] - products[4] / _SECOND_CONSTANT)


def _eliminate_rows(superdiagonal: jax.Array, row_sums: jax.Array) -> TridiagonalFactor:
    def eliminate_row(update: jax.Array, row: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        element, row_sum = row[0], row[1] + update
        pivot = row_sum - element
        return -element / pivot * row_sum, pivot

    pivots = lax.scan(eliminate_row, jnp.zeros(()), (superdiagonal, row_sums))[1]
    return TridiagonalFactor(pivots, superdiagonal / pivots)


def _solve_bidiagonal(multipliers: jax.Array, values: jax.Array, reverse: bool) -> jax.Array:
    """Solve a unit bidiagonal system, in which `multipliers` multiply the previously solved element."""

    def solve_row(previous: jax.Array, row: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        solved = row[1] - row[0] * previous
        return solved, solved

    return lax.scan(solve_row, jnp.zeros(()), (multipliers, values), reverse=reverse)[1]
