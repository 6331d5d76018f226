import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special, stats

import logdens as ld

RNG = np.random.default_rng(0)
X = np.column_stack([np.ones(30), RNG.normal(3, 1, (30, 2))])
Y = RNG.normal(X @ [1, 2, -1])
REGRESSION = ld.prior(beta=lambda sd: ld.Normal(0, sd)) + ld.likelihood(y=lambda beta, X: ld.Normal(X @ beta, 1))
PRECISION = X.T @ X + np.eye(3) / 100
MEAN = np.linalg.solve(PRECISION, X.T @ Y)
LOG_Z = stats.multivariate_normal(np.zeros(30), np.eye(30) + 100 * X @ X.T).logpdf(Y)
RATE = ld.prior(rate=lambda a: ld.Gamma(a, 1)) + ld.derived(wait=lambda rate: 1 / rate)
ANY_UNITS = pytest.mark.parametrize("units", [np.ones(3), np.array([1e-8, 1, 1e8])])


def build_regression(units):
    return REGRESSION.given(X=X / units, y=Y, sd=10 * units)


@ANY_UNITS
def test_laplace_is_exact_for_normal_posterior(units):
    fit = ld.laplace(build_regression(units))
    assert fit.log_z == pytest.approx(LOG_Z, abs=1e-9)
    np.testing.assert_allclose(fit.location / units, MEAN, rtol=1e-10)
    np.testing.assert_allclose(fit.covariance / np.outer(units, units), np.linalg.inv(PRECISION), rtol=1e-9)
    assert fit.pareto_k < 0.5
    assert fit.error < 0.03


@pytest.mark.parametrize("a", [1.0, 3.0, 50.0])
def test_laplace_on_gamma_matches_stirling_within_error(a):
    fit = ld.laplace(RATE.given(a=a))
    assert fit.log_z == pytest.approx((a - 0.5) * np.log(a) - a + np.log(2 * np.pi) / 2 - special.gammaln(a), abs=1e-10)
    assert abs(fit.log_z) < fit.error < abs(fit.log_z) + 0.05


def test_draws_are_constrained_and_reproducible():
    fit = ld.laplace(RATE.given(a=4.0))
    draws = fit.sample(5000, seed=1)
    assert draws["rate"].shape == (5000,)
    assert draws["rate"].dtype == np.float64
    assert stats.kstest(np.log(draws["rate"]), stats.norm(np.log(4), 0.5).cdf).pvalue > 0.01
    np.testing.assert_allclose(draws["wait"], 1 / draws["rate"])
    np.testing.assert_array_equal(draws["rate"], fit.sample(5000, seed=1)["rate"])
    with pytest.raises(ValueError, match="n must be at least 1"):
        fit.sample(0)


def test_laplace_rejects_kink_and_flags_heavy_tails():
    model = ld.log_prior(lambda x, kink: -jnp.log1p(x**2) - kink * jnp.abs(x), x=ld.real())
    with pytest.raises(ld.ModelError, match="kink"):
        ld.laplace(model.given(kink=1.0))
    assert "misses much of the posterior" in repr(ld.laplace(model.given(kink=0.0)))


@ANY_UNITS
def test_full_rank_advi_recovers_normal_posterior(units):
    fit = ld.advi(build_regression(units), seed=0, full_rank=True)
    assert fit.elbo == pytest.approx(LOG_Z, abs=0.005)
    np.testing.assert_allclose(fit.covariance / np.outer(units, units), np.linalg.inv(PRECISION), atol=0.02)
    assert fit.pareto_k < 0.5


@ANY_UNITS
def test_mean_field_advi_reaches_known_optimum_with_high_pareto_k(units):
    fit = ld.advi(build_regression(units), seed=0)
    sds = np.diag(PRECISION) ** -0.5
    np.testing.assert_allclose((fit.location / units - MEAN) / sds, 0, atol=0.2)
    np.testing.assert_allclose(np.sqrt(np.diag(fit.covariance)) / units, sds, rtol=0.05)
    divergence = -np.linalg.slogdet(PRECISION * np.outer(sds, sds))[1] / 2
    assert fit.elbo == pytest.approx(LOG_Z - divergence, abs=4 * fit.elbo_error + 0.01)
    assert fit.pareto_k > 0.6


def test_advi_finds_optimum_of_skewed_density(compiles_nothing):
    # For log Gamma(a, 1) the best normal has variance 1 / a and mean log(a) - 1 / (2 a).
    first = ld.advi(RATE.given(a=1.0), seed=0)
    with compiles_nothing():
        fits = {1.0: first, 2.0: ld.advi(RATE.given(a=2.0), seed=1)}
    for a, fit in fits.items():
        assert fit.location[0] == pytest.approx(np.log(a) - 0.5 / a, abs=0.05)
        assert np.sqrt(fit.covariance[0, 0] * a) == pytest.approx(1, abs=0.05)
    assert first.location == ld.advi(RATE.given(a=1.0), seed=0).location


def test_advi_rejects_normal_outside_support():
    kernel = ld.log_prior(lambda x: jnp.where(x > -1, -(x**2) / 2, -jnp.inf), x=ld.real())
    with pytest.raises(ld.ModelError, match=r"ELBO is -inf|did not converge"):
        ld.advi(kernel, seed=0)


def test_advi_raises_without_convergence():
    with pytest.raises(ld.ModelError, match=r"did not converge.*'rate'"):
        ld.advi(RATE.given(a=1.0), seed=0, tol=1e-6, max_steps=500)
    with pytest.raises(ld.ModelError, match=r"did not converge.*'beta\[2\]'"):
        ld.advi(REGRESSION.given(X=X * [1, 1, 0], y=Y, sd=[1, 1, 1e200]), seed=0)
