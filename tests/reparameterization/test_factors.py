import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from logdens.reparameterization.factors import DenseFactor


def build_matrix(size, seed):
    root = np.random.default_rng(seed).normal(size=(size, size))
    return root @ root.T + np.eye(size)


@given(st.integers(1, 12), st.integers(0, 1000))
def test_dense_factor_matches_lapack(size, seed):
    matrix, vector = build_matrix(size, seed), np.arange(1.0, size + 1)[:, None]
    factor, root = DenseFactor(matrix), np.linalg.cholesky(matrix)
    np.testing.assert_allclose(factor.solve_lower(vector[:, None])[:, 0], np.linalg.solve(root, vector), atol=1e-10)
    np.testing.assert_allclose(factor.solve_upper(vector), np.linalg.solve(root.T, vector), atol=1e-10)
    np.testing.assert_allclose(factor.multiply_upper(vector), root.T @ vector, atol=1e-9)
    assert factor.log_determinant == pytest.approx(np.linalg.slogdet(root)[1])


def test_compiled_gradient_matches_differences_of_lapack():
    matrix, vector, step = build_matrix(6, 0), np.arange(6.0)[:, None], 1e-6

    def compute_actual(scale):
        factor = DenseFactor(matrix * jnp.outer(scale, scale) + np.eye(6))
        return factor.solve_upper(vector).sum() + factor.log_determinant

    def compute_expected(scale):
        root = np.linalg.cholesky(matrix * np.outer(scale, scale) + np.eye(6))
        return np.linalg.solve(root.T, vector).sum() + np.linalg.slogdet(root)[1]

    scale = np.linspace(-1, 2, 6)
    with jax.enable_x64(True):
        value, gradient = jax.jit(jax.value_and_grad(compute_actual))(scale)
    differences = [compute_expected(scale + axis) - compute_expected(scale - axis) for axis in step * np.eye(6)]
    assert float(value) == pytest.approx(compute_expected(scale))
    np.testing.assert_allclose(gradient, np.divide(differences, 2 * step), atol=1e-7)


@pytest.mark.parametrize("coupling", [1.0, 3.0])
def test_singular_or_indefinite_matrix_gets_a_regular_factor(coupling):
    assert np.isfinite(DenseFactor(np.array([[1.0, coupling], [coupling, 1.0]])).log_determinant)
