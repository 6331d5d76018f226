import jax
import numpy as np
import numpyro.distributions as dist
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse, stats

import logdens as ld
from logdens.distributions.base import convert_distribution
from logdens.distributions.bijection import unconstrain
from logdens.distributions.graphs import parse_adjacency
from logdens.distributions.scoring import compute_unconstrained_log_prob
from tests.distributions.normal_assertions import assert_normal_draws

# Two interleaved components, one with cycles, and node 3 with no neighbours.
EDGES = np.array([[0, 2], [2, 4], [4, 7], [7, 0], [2, 7], [1, 6], [5, 6]])
UPPER = sparse.coo_array(([1, 2, 0.5, 1, 3, 1, 4], EDGES.T), shape=(8, 8))
ADJACENCY = (UPPER + UPPER.T).toarray()


def compute_icar_covariance(adjacency, scale):
    return scale**2 * np.linalg.pinv(np.diag(adjacency.sum(1)) - adjacency, 1e-12, hermitian=True)


def test_zero_sum_normal_matches_singular_normal():
    covariance = 0.49 * np.kron(np.eye(2) - 1 / 2, np.eye(3) - 1 / 3)
    family = convert_distribution(dist.ZeroSumNormal(0.7, (2, 3)))
    assert isinstance(family, ld.ZeroSumNormal)
    draws = family.sample(jax.random.key(0), 20_000)
    assert_normal_draws(draws.reshape(-1, 6), 0, covariance)
    np.testing.assert_allclose(family.variance.ravel(), np.diag(covariance), rtol=1e-14)
    expected = stats.multivariate_normal.logpdf(draws[0].ravel(), cov=covariance, allow_singular=True)
    scores = family.log_prob([draws[0], draws[0].astype(np.float32), draws[0] + [1, -1, 0]])
    assert scores.tolist() == [pytest.approx(expected, rel=1e-13), pytest.approx(expected, rel=1e-6), -np.inf]


@given(seed=st.integers(0, 2**32 - 1))
def test_graph_determinant_and_factor_match_dense_laplacian(seed):
    rng = np.random.default_rng(seed)
    size = rng.integers(2, 15)
    upper = np.triu(rng.lognormal(size=(size, size)) * (rng.uniform(size=(size, size)) < rng.uniform(0.05, 0.6)), 1)
    upper[0, 1] = 1
    graph, laplacian = parse_adjacency(upper + upper.T, None), np.diag((upper + upper.T).sum(1)) - upper - upper.T
    eigenvalues = np.linalg.eigvalsh(laplacian)
    assert graph.rank == np.sum(eigenvalues > 1e-9)
    assert graph.log_determinant == pytest.approx(np.log(eigenvalues[-graph.rank :]).sum(), abs=1e-10)
    factor = np.diag(graph.inverse_root_pivots)
    for (row, column), value in zip(graph.factor_indices, graph.factor_values, strict=True):
        factor[column] -= value * factor[row]
    np.testing.assert_allclose(laplacian @ factor @ factor.T @ laplacian, laplacian, atol=1e-10)


def test_icar_matches_singular_normal():
    family, covariance = ld.ICAR(0.7, sparse.csr_matrix(ADJACENCY)), compute_icar_covariance(ADJACENCY, 0.7)
    draws = family.sample(jax.random.key(0), 20_000)
    assert_normal_draws(draws, 0, covariance)
    expected = stats.multivariate_normal.logpdf(draws[0], cov=covariance, allow_singular=True)
    scores = family.log_prob([draws[0], draws[0] + np.eye(8)[0] - np.eye(8)[1]])
    assert scores.tolist() == [pytest.approx(expected, rel=1e-12), -np.inf]


def test_icar_prior_is_normalized_in_unconstrained_coordinates(traced):
    family = ld.ICAR(0.7, ADJACENCY)

    def evaluate_density(u):
        x, log_density, log_jacobian = compute_unconstrained_log_prob(family, u)
        return x, log_density + log_jacobian, unconstrain(family.support, x)

    u = np.random.default_rng(0).normal(size=(5, 5))
    x, log_density, restored = traced(jax.vmap(evaluate_density), u)
    np.testing.assert_allclose(restored, u, atol=1e-14)
    basis = np.linalg.solve(u, x)
    np.testing.assert_allclose(basis @ basis.T, np.eye(5), atol=1e-12)
    expected = stats.multivariate_normal.logpdf(u, cov=basis @ compute_icar_covariance(ADJACENCY, 0.7) @ basis.T)
    np.testing.assert_allclose(log_density, expected, rtol=1e-11)


def test_edge_list_and_adjacency_give_the_same_graph():
    from_edges = ld.ICAR(1, edges=np.vstack([EDGES, EDGES[:, ::-1]]), num_nodes=8)
    assert from_edges.support == ld.ICAR(1, ADJACENCY > 0).support


def test_large_cycle_has_closed_form_constant():
    size = 50_000
    family = ld.ICAR(1, edges=np.column_stack([np.arange(size), np.roll(np.arange(size), 1)]))
    expected = np.log(size) - (size - 1) / 2 * np.log(2 * np.pi)
    assert family.log_prob(np.zeros(size)) == pytest.approx(expected, rel=1e-12)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: ld.ZeroSumNormal(1, ()), "positive sizes"),
        (lambda: ld.ICAR(1), "exactly one"),
        (lambda: ld.ICAR(1, EDGES), "square"),
        (lambda: ld.ICAR(1, UPPER), r"symmetric, but adjacency\[0, 2\]"),
        (lambda: ld.ICAR(1, -ADJACENCY), "non-negative"),
        (lambda: ld.ICAR(1, ADJACENCY + np.eye(8)), "zero diagonal"),
        (lambda: ld.ICAR(1, np.zeros((3, 3))), "at least one edge"),
        (lambda: ld.ICAR(1, edges=EDGES.T), "column_stack"),
        (lambda: ld.ICAR(1, edges=[[1, 2], [2, 3]]), "Node 0 .* subtract 1"),
        (lambda: ld.ICAR(1, edges=[[1, 2], [2, 3]], num_nodes=3), r"row 1 is \(2, 3\)"),
        (lambda: ld.ICAR(1, edges=[[0, 1], [1, 1]]), "different nodes"),
        (lambda: ld.prior(x=lambda edges: ld.ICAR(1, edges=edges)).given(edges=EDGES).model, "must be a constant"),
    ],
)
def test_invalid_arguments_raise(build, message):
    with pytest.raises(ld.ModelError, match=message):
        build()
