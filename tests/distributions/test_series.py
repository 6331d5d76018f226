import jax
import numpy as np
import numpyro.distributions as dist
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import linalg, stats

import logdens as ld
from logdens.distributions.base import convert_distribution
from tests.distributions.normal_assertions import assert_normal_draws


def compute_stationary_covariance(coefficients, scale, num_steps):
    order = len(coefficients)
    companion = np.vstack([coefficients, np.eye(order)[:-1]])
    state = linalg.solve_discrete_lyapunov(companion, np.diag([scale**2] + [0.0] * (order - 1)), "direct")
    return linalg.toeplitz([(np.linalg.matrix_power(companion, lag) @ state)[0, 0] for lag in range(num_steps)])


def compute_walk_covariance(scale, num_steps):
    return scale**2 * (1 + np.minimum.outer(np.arange(num_steps), np.arange(num_steps)))


def test_random_walk_matches_dense_normal():
    x = np.random.default_rng(0).normal(size=(2, 5))
    expected = [
        stats.multivariate_normal.logpdf(row, cov=compute_walk_covariance(scale, 5))
        for row, scale in zip(x, [0.5, 2], strict=True)
    ]
    np.testing.assert_allclose(ld.GaussianRandomWalk([0.5, 2.0], 5).log_prob(x), expected, rtol=1e-13)
    assert ld.GaussianRandomWalk([-0.5, 0.0], 5).log_prob(x).tolist() == [-np.inf] * 2
    walk = convert_distribution(dist.GaussianRandomWalk(0.5, 5))
    assert isinstance(walk, ld.GaussianRandomWalk)
    assert_normal_draws(walk.sample(jax.random.key(0), 20_000), 0, compute_walk_covariance(0.5, 5))


@pytest.mark.parametrize(("order", "num_steps"), [(1, 5), (3, 7), (3, 2)])
@given(seed=st.integers(0, 2**32 - 1))
def test_stationary_autoregression_matches_dense_normal(order, num_steps, seed):
    rng = np.random.default_rng(seed)
    root = 0.9 * rng.uniform() * np.exp(1j * rng.uniform(0, np.pi))
    coefficients = -np.poly([rng.uniform(-0.9, 0.9), root, root.conjugate()][:order])[1:].real
    scale, (loc, x) = rng.lognormal(), rng.normal(size=(2, num_steps))
    expected = stats.multivariate_normal.logpdf(x, loc, compute_stationary_covariance(coefficients, scale, num_steps))
    assert ld.AutoRegressive(coefficients, scale, num_steps, loc=loc).log_prob(x) == pytest.approx(expected, rel=1e-9)


def test_batched_autoregression_draws_and_variance_are_stationary():
    coefficients = np.array([[0.5, -0.7], [1.1, -0.3]])
    series = ld.AutoRegressive(coefficients, 0.5, 5, loc=[[1.0], [-2.0]])
    draws, variance = series.sample(jax.random.key(0), 20_000), series.variance
    for index, loc in enumerate([1, -2]):
        covariance = compute_stationary_covariance(coefficients[index], 0.5, 5)
        np.testing.assert_allclose(variance[index], np.diag(covariance), rtol=1e-12)
        assert_normal_draws(draws[:, index], loc, covariance)


def test_initial_scale_allows_nonstationary_coefficients():
    differences = np.eye(5) - 2 * np.eye(5, k=-1) + np.eye(5, k=-2)
    differences[1, 0] = 0
    factor = np.linalg.inv(differences) * [3, 3, 0.5, 0.5, 0.5]
    x, series = np.random.default_rng(0).normal(size=5), ld.AutoRegressive([2, -1], 0.5, 5, initial_scale=3)
    assert series.log_prob(x) == pytest.approx(stats.multivariate_normal.logpdf(x, cov=factor @ factor.T), rel=1e-11)
    assert_normal_draws(series.sample(jax.random.key(0), 20_000), 0, factor @ factor.T)
    assert ld.AutoRegressive([[2, -1], [0.6, 0.5], [0, 1.5]], 0.5, 5).log_prob(x).tolist() == [-np.inf] * 3


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: ld.GaussianRandomWalk(1, 0), "at least 1"),
        (lambda: ld.GaussianRandomWalk(1, 2.5), "num_steps"),
        (lambda: ld.AutoRegressive([], 1, 3), "at least one lag"),
        (lambda: ld.AutoRegressive(0.5, 1, 3, loc=[1, 2]), "last axis"),
        (lambda: ld.prior(x=ld.AutoRegressive(1.0, 1, 3)).model, "must be stationary"),
    ],
)
def test_invalid_arguments_raise(build, message):
    with pytest.raises(ld.ModelError, match=message):
        build()
