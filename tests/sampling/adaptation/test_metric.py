import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import logdens as ld
from logdens.sampling.adaptation.lanczos import find_outlying_axes
from logdens.sampling.adaptation.metric import MAX_LOW_RANK, MetricEstimator
from logdens.sampling.adaptation.whitening import Whitening


def compute_covariance(whitening):
    images = whitening.unwhiten_position(np.eye(len(whitening.shift))) - whitening.shift
    return images.T @ images


def build_spiked_covariance(dim, spikes, rng):
    """Return the identity, except for random directions whose variances are `spikes`."""
    directions = np.linalg.qr(rng.normal(size=(dim, len(spikes))))[0]
    return np.eye(dim) + directions * (np.array(spikes) - 1) @ directions.T


def compute_condition_number(whitening, covariance):
    values = np.linalg.eigvals(np.linalg.solve(compute_covariance(whitening), covariance)).real
    return values.max() / values.min()


@given(st.integers(0, 10**6), st.integers(1, 6), st.integers(0, 6))
def test_whitening_is_invertible_and_preserves_directional_derivatives(seed, dim, rank):
    rng = np.random.default_rng(seed)
    basis = np.linalg.qr(rng.normal(size=(dim, dim)))[0][:rank]
    whitening = Whitening(
        rng.normal(size=dim), rng.lognormal(size=dim), basis, rng.lognormal(size=len(basis)), rng.lognormal(size=dim)
    )
    points, gradients = rng.normal(size=(2, 2, dim))
    position, gradient = whitening.whiten_points(points, gradients)
    np.testing.assert_allclose(whitening.unwhiten_points(position, gradient), (points, gradients), atol=1e-9)
    assert (position[1] - position[0]) @ gradient[0] == pytest.approx((points[1] - points[0]) @ gradients[0])


@given(st.integers(0, 10**6), st.integers(2, 8))
def test_fisher_estimate_of_a_normal_is_exact_from_arbitrary_points(seed, dim):
    rng = np.random.default_rng(seed)
    covariance = build_spiked_covariance(dim, [50.0, 0.02], rng)
    points = rng.uniform(3, 30, size=(90, dim))
    whitening = MetricEstimator("dense", 1e3).estimate_from_draws(points, points @ np.linalg.inv(covariance))
    assert compute_condition_number(whitening, covariance) < 1.01


def test_estimate_ignores_spurious_correlations():
    draws = np.random.default_rng(0).standard_t(5, size=(200, 60))
    whitening = MetricEstimator("auto", 1e3).estimate_from_draws(draws, 6 * draws / (5 + draws**2))
    assert len(whitening.stretch) <= 2


def test_estimate_finds_extreme_directions_in_high_dimensions():
    rng = np.random.default_rng(1)
    covariance = build_spiked_covariance(300, [2000.0, 1000.0, 0.01], rng)
    draws = rng.multivariate_normal(np.zeros(300), covariance, 400)
    whitening = MetricEstimator("auto", 1e4).estimate_from_draws(draws, draws @ np.linalg.inv(covariance))
    assert whitening.kind == "low_rank"
    assert compute_condition_number(whitening, covariance) < np.linalg.cond(covariance) / 1000


def test_rank_depends_on_step_cost_and_metric_kind():
    hessian = np.linalg.inv(build_spiked_covariance(150, np.geomspace(0.4, 2.5, 150), np.random.default_rng(2)))

    def get_rank(kind, cost):
        return len(MetricEstimator(kind, cost).estimate_from_hessian(np.zeros(150), hessian)[1].stretch)

    assert get_rank("auto", 1e3) < 10 < 100 < get_rank("auto", 1e7)
    assert (get_rank("diagonal", 1e7), get_rank("low_rank", 1e7), get_rank("dense", 1e3)) == (0, MAX_LOW_RANK, 150)


@pytest.mark.parametrize("hessian", [[[1, 2], [2, 1]], [[1, 1], [1, 1]], [[1, 0], [0, 0]], [[np.nan, 0], [0, 1]]])
def test_hessian_that_is_not_positive_definite_gives_no_whitening(hessian):
    assert MetricEstimator("auto", 1e3).estimate_from_hessian(np.zeros(2), np.array(hessian, float)) is None


def test_lanczos_finds_exactly_the_outlying_axes():
    rng = np.random.default_rng(0)
    eigenvalues = np.r_[0.002, 0.03, 40.0, rng.uniform(0.6, 1.6, 3000)]
    axes = find_outlying_axes(lambda vector: eigenvalues * vector, rng.normal(size=len(eigenvalues)))
    np.testing.assert_allclose(np.abs(axes), np.eye(3, len(eigenvalues)), atol=1e-6)


@pytest.mark.parametrize("factor", [0.0, 1.0, np.nan])
def test_lanczos_finds_no_axis_in_a_degenerate_matrix(factor):
    assert find_outlying_axes(lambda vector: factor * vector, np.ones(100)).shape == (0, 100)


def test_few_draws_and_hessian_products_whiten_the_ridge_of_an_intercept():
    dim, rng = 601, np.random.default_rng(0)
    model = ld.prior(m=ld.Normal(0, 1), a=ld.Normal(0, 1).expand([dim - 1]))
    kernel = (model + ld.likelihood(y=lambda m, a: ld.Normal(m + a, 0.1))).given(y=np.zeros(dim - 1))
    design = np.c_[np.ones(dim - 1), np.eye(dim - 1)] / 0.1
    precision = np.eye(dim) + design.T @ design
    draws = np.linalg.solve(np.linalg.cholesky(precision).T, rng.normal(size=(dim, 150))).T
    with jax.enable_x64(True):
        estimator = MetricEstimator.from_target(kernel.unconstrained().target, "auto")
    whitening = estimator.estimate_from_draws(draws, draws @ precision)
    # It is 400 with a diagonal metric, and 12 with directions from the draws alone.
    assert compute_condition_number(whitening, np.linalg.inv(precision)) < 7
