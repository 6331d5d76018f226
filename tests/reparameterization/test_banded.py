import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from logdens.reparameterization import banded


def build_problem(size, width, seed):
    """A positive definite matrix, its band with a batch axis, and a vector."""
    rng = np.random.default_rng(seed)
    root = np.triu(np.tril(rng.normal(size=(size, size))), 1 - width) + 4 * np.eye(size)
    matrix = root @ root.T
    band = np.stack([np.pad(np.diagonal(matrix, offset), (0, offset)) for offset in range(width)], axis=1)
    return matrix, band[..., None], rng.normal(size=size)


def solve_both_ways(band, vector):
    factor = banded.factorize_band(band)
    lower = banded.solve_lower(factor, vector[:, None, None])[:, 0, 0]
    return (
        lower,
        banded.solve_upper(factor, vector[:, None])[:, 0],
        banded.multiply_upper(factor, vector[:, None])[:, 0],
    )


def solve_densely(matrix, vector):
    root = np.linalg.cholesky(matrix)
    return np.linalg.solve(root, vector), np.linalg.solve(root.T, vector), root.T @ vector


@given(st.integers(1, 9), st.integers(1, 9), st.integers(0, 1000))
def test_numpy_solves_match_lapack(size, width, seed):
    matrix, band, vector = build_problem(size, min(width, size), seed)
    np.testing.assert_allclose(solve_both_ways(band, vector), solve_densely(matrix, vector), atol=1e-11)


@pytest.mark.parametrize(("size", "width"), [(3, 3), (12, 4)])
def test_compiled_solves_match_lapack(size, width):
    matrix, band, vector = build_problem(size, width, 0)
    with jax.enable_x64(True):
        actual = jax.jit(solve_both_ways)(band, vector)
    np.testing.assert_allclose(actual, solve_densely(matrix, vector), atol=1e-12)


def test_dense_matrix_converts_to_its_band():
    matrix, band, _ = build_problem(5, 5, 0)
    np.testing.assert_array_equal(banded.convert_to_band(matrix), band)


@pytest.mark.parametrize("coupling", [1.0, 3.0])
def test_singular_or_indefinite_matrix_gets_an_invertible_factor(coupling):
    factor = banded.factorize_band(banded.convert_to_band(np.array([[1.0, coupling], [coupling, 1.0]])))
    assert np.all(np.isfinite(factor))
    assert np.all(factor[:, 0] > 0)
