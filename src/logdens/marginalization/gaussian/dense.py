"""The Cholesky factorization of the Schur complement of the diagonal block of a precision matrix H.

One Cholesky factorization loses `eps * cond(H)`, which is every digit once two scales differ by 1e8. The factorization
is then repeated in the basis that the previous one whitened, as in shifted CholeskyQR3 (Fukaya et al. 2020). The
products go through the model's own residuals, so this loses only `eps * sqrt(cond(H))`.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.scipy.linalg import solve_triangular

from logdens.marginalization.gaussian.form import (
    ROUNDING_ULPS,
    TOLERANCE_EXPONENT,
    Operands,
    PrecisionFactorization,
    QuadraticForm,
    get_epsilon,
)

# This power of the machine epsilon, 1e-11 in float64, exceeds the rounding of a unit-diagonal sum over many rows.
_SHIFT_EXPONENT = 0.7
# Three shifted factorizations reach the largest usable condition number, and two more must agree.
_MAX_FACTORIZATIONS = 6


class SchurFactor(NamedTuple):
    """The inverse of H, as `basis.T @ basis` plus `1 / diagonal` on the diagonal of the leading block.

    The columns of `basis` after that block form a lower triangular matrix.
    """

    diagonal: jax.Array
    basis: jax.Array

    @property
    def log_determinant(self) -> jax.Array:
        return jnp.log(self.diagonal).sum() - 2 * jnp.log(jnp.diagonal(self.basis, len(self.diagonal))).sum()

    def whiten_gradient(self, gradient: jax.Array) -> jax.Array:
        leading = gradient[: len(self.diagonal)] * lax.rsqrt(self.diagonal)
        return jnp.concatenate([leading, self.basis @ gradient])

    def scale_noise(self, noise: jax.Array) -> jax.Array:
        leading, trailing = jnp.split(noise, [len(self.diagonal)])
        return jnp.pad(leading * lax.rsqrt(self.diagonal), (0, len(trailing))) + trailing @ self.basis

    def recompute_factor(self, form: QuadraticForm, operands: Operands) -> "SchurFactor":
        return _factorize_precision(form, operands, self.basis, 0.0)[0]


def _factorize_precision(
    form: QuadraticForm, operands: Operands, basis: jax.Array, shift: float
) -> tuple[SchurFactor, jax.Array, jax.Array]:
    """Factorize H in the coordinates of `basis`, scaled to a unit diagonal, to which `shift` is added.

    Returns the factor, the diagonal before scaling, and the trace of the inverse of the matrix that was factorized.
    """
    count, identity = form.diagonal_size, jnp.eye(len(basis))
    products = form.multiply_precision(operands, jnp.vstack([jnp.arange(form.size) < count, basis]))
    diagonal, products = products[0, :count], products[1:]
    gram, multipliers = basis @ products.T, products[:, :count] / diagonal
    scale = lax.rsqrt(jnp.diagonal(gram))[:, None]
    schur_complement = (gram - multipliers @ products[:, :count].T) * scale * scale.T
    inverse = solve_triangular(jnp.linalg.cholesky(schur_complement + shift * identity), identity, lower=True)
    eliminated = basis - jnp.pad(multipliers, ((0, 0), (0, len(basis))))
    return SchurFactor(diagonal, inverse @ (eliminated * scale)), jnp.diagonal(gram), jnp.square(inverse).sum()


class _FactorizationState(NamedTuple):
    """`error` is that of `log_determinant`, and `precision_diagonal` is the diagonal of H."""

    iteration: jax.Array
    factor: SchurFactor
    precision_diagonal: jax.Array
    log_determinant: jax.Array
    error: jax.Array
    is_finished: jax.Array


def factorize_dense(form: QuadraticForm, operands: Operands) -> PrecisionFactorization:
    """Factorize H once if it is well conditioned, and otherwise until two successive determinants agree."""
    eps, count = get_epsilon(), form.diagonal_size
    shift, tolerance = eps**_SHIFT_EXPONENT, eps**TOLERANCE_EXPONENT

    def refine_once(state: _FactorizationState) -> _FactorizationState:
        factor, gram_diagonal, trace = _factorize_precision(form, operands, state.factor.basis, shift)
        is_first = state.iteration == 0
        diagonal = jnp.where(is_first, jnp.concatenate([factor.diagonal, gram_diagonal]), state.precision_diagonal)
        log_determinant = factor.log_determinant - shift * trace  # The shift is removed to first order.
        factorization_error = ROUNDING_ULPS * eps * trace + jnp.square(shift * trace)
        product_error = ROUNDING_ULPS * eps * jnp.sqrt(jnp.sum(jnp.square(factor.basis) * diagonal))
        # A term that multiplies by an explicit precision matrix exceeds `product_error`, which the change reveals.
        change = jnp.where(is_first, 0.0, jnp.abs(log_determinant - state.log_determinant))
        error = factorization_error + product_error + change
        has_converged = (factorization_error <= tolerance) & (change <= tolerance + product_error)
        is_finished = has_converged | ~jnp.isfinite(error) | (state.iteration + 1 == _MAX_FACTORIZATIONS)
        return _FactorizationState(state.iteration + 1, factor, diagonal, log_determinant, error, is_finished)

    identity, zero = SchurFactor(jnp.ones(count), jnp.eye(form.size - count, form.size, count)), jnp.zeros(())
    initial = _FactorizationState(jnp.array(0), identity, jnp.zeros(form.size), zero, zero, jnp.array(False))
    final = lax.while_loop(lambda state: ~state.is_finished, refine_once, initial)
    return PrecisionFactorization(final.factor, final.precision_diagonal, final.log_determinant, final.error)
