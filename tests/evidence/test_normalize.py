import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import integrate, special, stats

import logdens as ld
from benchmarks.quadrature import RADIATA_LOG_Z, build_radiata_kernel
from logdens.quadrature.rules import MAX_DIM

COIN = ld.prior(p=lambda a, b: ld.Beta(a, b)) + ld.likelihood(heads=lambda p, tosses: ld.Binomial(tosses, p))
LOGISTIC = ld.prior(b=lambda X: ld.Normal(0, 10).expand([X.shape[1]])) + ld.likelihood(
    y=lambda b, X: ld.Bernoulli(logits=X @ b)
)


def build_closure_kernel(shift=0.0):
    prior = ld.log_prior(lambda theta: -2 * jnp.log1p(theta**2 / 3), theta=ld.real())
    return (prior + ld.log_likelihood(lambda theta, shift: shift - 2 * (theta - 0.5) ** 2)).given(shift=shift)


def assert_within_error(posterior, log_z, accuracy, rounding=0.0):
    assert abs(posterior.log_z - log_z) <= posterior.error + rounding
    assert posterior.error <= accuracy


def test_closure_duration_is_reproduced_to_ten_digits_with_x64_off():
    assert not jax.config.jax_enable_x64
    posterior = ld.normalize(build_closure_kernel())
    assert_within_error(posterior, np.log(0.983863573206143571), 1e-10)
    assert posterior.mean["theta"] == pytest.approx(0.393140698936079, abs=1e-10)
    assert posterior.sd["theta"] == pytest.approx(0.447002964402904, abs=1e-10)
    assert posterior.expect(lambda theta: theta > 0) == pytest.approx(0.811205701438115, abs=1e-10)
    assert posterior.marginal("theta").cdf(0) == pytest.approx(1 - 0.811205701438115, abs=1e-10)
    assert isinstance(posterior.log_z, np.float64)


def test_additive_constant_shifts_log_z_without_recompiling(compiles_nothing):
    unshifted = ld.normalize(build_closure_kernel())
    unshifted.mean["theta"], unshifted.marginal("theta")
    with compiles_nothing():
        shifted = ld.normalize(build_closure_kernel(-1e5))
        assert shifted.mean["theta"] == pytest.approx(unshifted.mean["theta"], abs=1e-9)
        assert shifted.marginal("theta").quantile(0.1) == pytest.approx(
            unshifted.marginal("theta").quantile(0.1), abs=1e-9
        )
    assert shifted.log_z + 1e5 == pytest.approx(unshifted.log_z, abs=1e-10)


@pytest.mark.parametrize(
    ("a", "b", "heads", "tosses"),
    [(1, 1, 7, 10), (1, 1, 0, 10), (1, 1, 10, 10), (20, 20, 3, 4), (0.1, 0.1, 0, 0), (0.5, 0.5, 0, 3000)],
)
def test_binomial_posterior_matches_beta(a, b, heads, tosses):
    posterior = ld.normalize(COIN.given(a=float(a), b=float(b), heads=float(heads), tosses=float(tosses)))
    expected, probabilities = stats.beta(a + heads, b + tosses - heads), np.array([0.001, 0.3, 0.6])
    assert_within_error(posterior, stats.betabinom(tosses, a, b).logpmf(heads), 1e-10, rounding=1e-11)
    assert (posterior.mean["p"], posterior.sd["p"]) == pytest.approx((expected.mean(), expected.std()), rel=1e-10)
    marginal, x = posterior.marginal("p"), expected.ppf(probabilities)
    np.testing.assert_allclose(marginal.cdf(x), probabilities, atol=1e-10)
    np.testing.assert_allclose(marginal.quantile(probabilities), x, rtol=1e-7)
    np.testing.assert_allclose(marginal.pdf([*x, 1e-20, -1, 2]), expected.pdf([*x, 1e-20, -1, 2]), rtol=1e-7)


def test_agreement_of_two_low_orders_does_not_stop_refinement():
    model = ld.prior(rate=ld.Exponential(1.0)) + ld.likelihood(y=lambda rate: ld.Poisson(rate))
    assert ld.normalize(model.given(y=[2, 6, 6, 5, 3, 5, 7, 5, 4, 5])).log_z == pytest.approx(-23.3195359552, abs=1e-9)


@pytest.mark.parametrize("column", ["x", "z"])
def test_radiata_pine(reference_data, column):
    data = np.genfromtxt(reference_data / "radiata.csv", delimiter=",", names=True)
    assert_within_error(ld.normalize(build_radiata_kernel(data["y"], data[column])), RADIATA_LOG_Z[column], 1e-8, 1e-10)


@pytest.mark.parametrize(("columns", "log_z"), [([0, 1, 2, 5, 6], -257.2326), ([0, 1, 2, 5, 6, 7], -259.8576)])
def test_pima(reference_data, columns, log_z):
    data = np.loadtxt(reference_data / "pima.dat")
    design = np.column_stack([np.ones(len(data)), data[:, 1:]])[:, columns]
    assert_within_error(ld.normalize(LOGISTIC.given(y=data[:, 0], X=design), tol=1e-4), log_z, 1e-4, rounding=1e-4)


def test_sleep_bayes_factors_under_improper_prior():
    model = ld.log_prior(lambda variance: -jnp.log(variance), variance=ld.positive()) + ld.likelihood(
        d=lambda delta, variance: ld.Normal(delta * jnp.sqrt(variance), jnp.sqrt(variance))
    )
    model = model.given(d=[1.2, 2.4, 1.3, 1.3, 0, 1, 1.8, 0.8, 4.6, 1.4])
    two_sided, one_sided = (model + ld.prior(delta=prior) for prior in (ld.Cauchy(0, 2**-0.5), ld.HalfCauchy(2**-0.5)))
    null = ld.normalize(two_sided.fix(delta=0.0)).log_z
    factors = [np.exp(ld.normalize(kernel).log_z - null) for kernel in (two_sided, one_sided)]
    assert factors == pytest.approx([17.258880, 34.416936], abs=1e-6)


@pytest.mark.slow
def test_twelve_parameter_regression_has_three_digits():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(100, 11))
    y = X @ rng.normal(size=11) + rng.normal(size=100)
    model = ld.prior(b=lambda tau: ld.Normal(0, tau**-0.5).expand([11]), tau=ld.Gamma(2.0, 2.0))
    kernel = (model + ld.likelihood(y=lambda b, tau, X: ld.Normal(X @ b, tau**-0.5))).given(X=X, y=y)
    posterior = ld.normalize(kernel, tol=1e-3)
    assert_within_error(posterior, stats.multivariate_t(np.zeros(100), np.eye(100) + X @ X.T, df=4).logpdf(y), 1e-3)
    mean = np.linalg.solve(X.T @ X + np.eye(11), X.T @ y)
    tau, marginal = stats.gamma(52, scale=1 / (2 + y @ (y - X @ mean) / 2)), posterior.marginal("tau")
    assert np.abs(marginal.cdf(tau.ppf([0.05, 0.5, 0.9])) - [0.05, 0.5, 0.9]).max() <= marginal.error
    assert marginal.pdf(tau.mean()) == pytest.approx(tau.pdf(tau.mean()), rel=0.03)


def test_disc_indicator_integrates_to_pi():
    disc = ld.log_prior(lambda x: jnp.where(jnp.sum(x**2) < 1, 0.0, -jnp.inf), x=ld.real(2))
    assert_within_error(ld.normalize(disc, tol=3e-8), np.log(np.pi), 3e-8)


def test_mass_lost_to_rounding_in_raw_term_is_in_error():
    beta = ld.log_prior(lambda p, a: (a - 1) * (jnp.log(p) + jnp.log1p(-p)), p=ld.interval(0, 1))
    assert_within_error(ld.normalize(beta.given(a=0.4)), special.betaln(0.4, 0.4), 1e-4)
    with pytest.raises(ld.NormalizationError, match="stops being finite as 'p' increases") as excinfo:
        ld.normalize(beta.given(a=0.1))
    assert abs(excinfo.value.estimate - special.betaln(0.1, 0.1)) < excinfo.value.error


def test_nan_is_ignored_only_where_density_is_negligible():
    kernel = ld.log_prior(lambda x, power: power * jnp.log(x) - x, x=ld.real())
    assert_within_error(ld.normalize(kernel.given(power=2.0)), np.log(2), 1e-8)
    with pytest.raises(ld.NormalizationError, match="stops being finite as 'x' decreases"):
        ld.normalize(kernel.given(power=0.0))


def test_mode_in_corner_of_data_dependent_support():
    priors = ld.prior(middle=ld.Normal(0, 5), half=ld.HalfNormal(5))
    y = np.random.default_rng(2).normal(2, size=20)
    kernel = (priors + ld.likelihood(y=lambda middle, half: ld.Uniform(middle - half, middle + half))).given(y=y)

    def compute_marginal_density(half):
        probability = stats.norm.cdf(y.min() + half, 0, 5) - stats.norm.cdf(y.max() - half, 0, 5)
        return probability * stats.halfnorm.pdf(half, 0, 5) * (2 * half) ** -20

    expected = integrate.quad(compute_marginal_density, np.ptp(y) / 2, 40, epsabs=0, epsrel=1e-12, limit=200)[0]
    assert_within_error(ld.normalize(kernel, 1e-6), np.log(expected), 1e-6)


def test_oblique_constraint_that_excludes_mode():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(20, 5)) + rng.normal(size=(20, 1))
    y = X @ np.linspace(0, 0.5, 5) + rng.normal(size=20)
    constraint = ld.log_prior(lambda b: jnp.where(b.sum() < 0, 0.0, -jnp.inf))
    kernel = ld.prior(b=ld.Normal(np.zeros(5), 5)) + constraint + ld.likelihood(y=lambda b, X: ld.Normal(X @ b, 1))
    covariance = np.linalg.inv(X.T @ X + np.eye(5) / 25)
    log_probability = stats.norm.logcdf(0, (covariance @ X.T @ y).sum(), covariance.sum() ** 0.5)
    unconstrained_log_z = stats.multivariate_normal(cov=np.eye(20) + 25 * X @ X.T).logpdf(y)
    assert_within_error(ld.normalize(kernel.given(X=X, y=y), 8e-3), unconstrained_log_z + log_probability, 8e-3)


def test_unmet_tolerance_raises_with_estimate():
    with pytest.raises(ld.NormalizationError, match="Rounding") as excinfo:
        ld.normalize(build_closure_kernel(-1e5), tol=1e-13)
    assert excinfo.value.estimate == pytest.approx(np.log(0.983863573206143571) - 1e5, abs=1e-9)


def test_kernel_without_parameters_returns_its_value():
    posterior = ld.normalize(COIN.given(a=1.0, b=1.0, heads=7.0, tosses=10.0).fix(p=0.5))
    assert_within_error(posterior, stats.binom(10, 0.5).logpmf(7), 1e-12)
    assert posterior.expect(lambda p: 2 * p) == 1
    assert "log Z" in repr(posterior)


def test_too_many_parameters_are_refused_without_compiling(compiles_nothing):
    kernel = ld.prior(x=ld.Normal(0, 1).expand([MAX_DIM + 1]))
    kernel.unconstrained()
    with compiles_nothing(), pytest.raises(ld.NormalizationError, match=r"marginalize.*bridge"):
        ld.normalize(kernel)


@pytest.mark.parametrize("options", [{"tol": 0}, {"tol": "tight"}, {"tol": np.nan}, {"budget": 5}, {"budget": "all"}])
def test_invalid_option_error_names_option(options):
    with pytest.raises(ld.DataError, match=next(iter(options))):
        ld.normalize(build_closure_kernel(), **options)


@pytest.mark.slow
def test_extreme_value_evidence():
    """Its support depends on the parameters, and rounding makes many small maxima near xi = 0."""

    def score_maxima(mu, sigma, xi, y):
        base = 1 + xi * (y - mu) / sigma
        log_base = jnp.log(jnp.where(base > 0, base, 1.0))
        return jnp.where(base > 0, -jnp.log(sigma) - (1 + 1 / xi) * log_base - jnp.exp(-log_base / xi), -jnp.inf)

    model = ld.prior(mu=ld.Normal(300, 100), sigma=ld.HalfNormal(100), xi=ld.Normal(0, 0.3))
    kernel = (model + ld.log_likelihood(score_maxima)).given(y=stats.genextreme(0.2, 300, 40).rvs(50, random_state=0))
    assert ld.normalize(kernel).log_z == pytest.approx(-261.411, abs=0.01)
