"""A fit with effects integrated out looks like a fit of the user's kernel."""

import shutil
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest
from scipy import integrate, stats

import logdens as ld
from logdens.marginalization.automatic import restore_draws, select_sampled_kernel

Y = np.array([28.0, 8, -3, 7, -1, 1, 18, 12])
SE = np.array([15.0, 10, 16, 11, 9, 11, 10, 18])
MODEL = (
    ld.prior(mu=ld.Normal(0, 5), tau=ld.HalfCauchy(5), theta=lambda mu, tau: ld.Normal(mu, tau).expand([8]))
    + ld.likelihood(y=lambda theta, se: ld.Normal(theta, se))
    + ld.derived(best=lambda theta: theta.max())
).given(se=SE)
SCHOOLS = MODEL.given(y=Y)
POSITIVE = ld.Flat(ld.positive())


def integrate_over_tau(function):
    """The integral over the joint density of a `function` of tau and of the posterior mean of mu given tau."""

    def compute_integrand(tau):
        weights = 1 / (tau**2 + SE**2)
        density = stats.multivariate_normal(cov=25 + np.diag(1 / weights)).pdf(Y) * stats.halfcauchy.pdf(tau, 0, 5)
        return function(tau, weights @ Y / (weights.sum() + 1 / 25)) * density

    return integrate.quad(compute_integrand, 0, np.inf, epsabs=0, epsrel=1e-7)[0]


@pytest.fixture(scope="module")
def fit():
    return ld.sample(SCHOOLS, seed=0, progress=False)


@pytest.fixture(scope="module")
def expected_means():
    mass = integrate_over_tau(lambda tau, mu: 1.0)
    return {"tau": integrate_over_tau(lambda tau, mu: tau) / mass, "mu": integrate_over_tau(lambda tau, mu: mu) / mass}


def assert_means_match(fit, expected_means):
    summary = fit.summary(list(expected_means))
    for name, expected in expected_means.items():
        assert abs(summary[name, "mean"] - expected) < 4 * summary[name, "mcse"]


def test_fit_matches_quadrature(fit, expected_means):
    assert fit.ok
    assert_means_match(fit, expected_means)


def test_fit_describes_users_kernel(fit):
    assert fit.kernel is SCHOOLS and fit.parameters == ("mu", "tau", "theta") and list(fit)[3:] == ["best"]
    assert list(fit.settings["integrated"]) == ["mu", "theta"] and "mu, theta" in fit.summary().to_text()
    np.testing.assert_array_equal(fit["best"], fit["theta"].max(-1))
    mu, tau, theta = fit["mu"], fit["tau"], fit["theta"]
    expected = stats.norm.logpdf(mu, 0, 5) + stats.halfcauchy.logpdf(tau, 0, 5) + np.log(tau)
    expected += (stats.norm.logpdf(theta, mu[..., None], tau[..., None]) + stats.norm.logpdf(Y, theta, SE)).sum(-1)
    np.testing.assert_allclose(fit.stats["log_density"], expected, rtol=1e-9)


def test_new_data_and_float32_compile_nothing(fit, compiles_nothing):
    ld.sample(MODEL.given(y=Y), seed=0, progress=False)
    with compiles_nothing():
        mirrored = ld.sample(MODEL.given(y=-Y), seed=0, precision="float32", progress=False)
    assert mirrored["mu"].mean() == pytest.approx(-fit["mu"].mean(), abs=0.3)


def test_checkpoint_resumes_with_init_for_an_effect(fit, tmp_path):
    options = {"seed": 1, "init": {"theta": 1.0, "tau": 2.0}, "progress": False}
    ld.sample(SCHOOLS, draws=300, checkpoint=tmp_path / "run", **options)
    resumed, whole = ld.sample(SCHOOLS, checkpoint=tmp_path / "run", **options), ld.sample(SCHOOLS, **options)
    np.testing.assert_array_equal(resumed["theta"], whole["theta"])
    with pytest.raises(ld.DataError, match="reparameterize=True, not False"):
        ld.sample(SCHOOLS, checkpoint=tmp_path / "run", reparameterize=False, **options)


def test_reparameterize_false_keeps_kernel():
    assert select_sampled_kernel(SCHOOLS, reparameterize=False) is SCHOOLS


def test_beta_binomial_value_draws_and_density():
    successes, trials = np.array([0, 3, 10, 40]), np.array([5, 9, 10, 200])
    model = ld.prior(a=POSITIVE, p=lambda a: ld.Beta(a, 5.0).expand([4]))
    kernel = (model + ld.likelihood(y=lambda p, n: ld.Binomial(n, p))).given(y=successes, n=trials)
    sampled = select_sampled_kernel(kernel)
    assert sampled(a=2.0) == pytest.approx(stats.betabinom(trials, 2, 5).logpmf(successes).sum(), rel=1e-12)
    draws, log_density = restore_draws(kernel, sampled, {"a": np.full((1, 1000), 2.0)}, np.zeros((1, 1000)), 0)
    p, posterior = draws["p"], stats.beta(2 + successes, 5 + trials - successes)
    assert stats.kstest(posterior.cdf(p).ravel(), "uniform").pvalue > 0.01
    np.testing.assert_allclose(log_density, (posterior.logpdf(p) + np.log(p * (1 - p))).sum(-1), atol=1e-10)


def test_gamma_poisson_with_sampled_exposure():
    counts, x = np.array([0, 4, 7, 300]), np.array([-1.0, 0.0, 0.5, 3.0])
    model = ld.prior(k=POSITIVE, b=ld.Flat(), rate=lambda k: ld.Gamma(k, 0.5).expand([4]))
    kernel = (model + ld.likelihood(y=lambda rate, b: ld.Poisson(rate * jnp.exp(b * x)))).given(y=counts)
    sampled = select_sampled_kernel(kernel)
    assert sampled(k=2.0, b=1.0) == pytest.approx(stats.nbinom(2, 0.5 / (0.5 + np.exp(x))).logpmf(counts).sum())
    point = {"k": np.full((1, 1000), 2.0), "b": np.ones((1, 1000))}
    draws, log_density = restore_draws(kernel, sampled, point, np.zeros((1, 1000)), 0)
    rate, posterior = draws["rate"], stats.gamma(2 + counts, scale=1 / (0.5 + np.exp(x)))
    assert stats.kstest(posterior.cdf(rate).ravel(), "uniform").pvalue > 0.01
    np.testing.assert_allclose(log_density, (posterior.logpdf(rate) + np.log(rate)).sum(-1), atol=1e-10)


def test_other_latent_block_keeps_kernel_whole():
    counts = ld.prior(c=lambda tau: ld.Normal(0, tau).expand([8])) + ld.likelihood(n=lambda c: ld.Poisson(jnp.exp(c)))
    kernel = SCHOOLS + counts.given(n=np.arange(8))
    assert select_sampled_kernel(kernel) is kernel


@pytest.mark.slow
def test_vectorized_chains_and_batches(expected_means):
    assert_means_match(ld.sample(SCHOOLS, seed=0, placement="vectorized", progress=False), expected_means)
    for placement in ("threads", "vectorized"):
        fits = ld.sample_many(MODEL, {"y": [Y, -Y]}, seed=0, placement=placement, progress=False)
        assert_means_match(fits[0], expected_means)
        assert_means_match(fits[1], expected_means | {"mu": -expected_means["mu"]})


@pytest.mark.slow
def test_later_steps_accept_fit(fit, tmp_path):
    bridge = ld.bridge(SCHOOLS, fit, seed=0)
    assert abs(bridge.log_z - np.log(integrate_over_tau(lambda tau, mu: 1.0))) < 4 * bridge.error
    assert ld.loo(SCHOOLS, fit).elpd == pytest.approx(-30.7, abs=0.3)
    assert ld.simulate(SCHOOLS, fit, seed=0)["y"].shape == (4, 1000, 8)
    fit.save(tmp_path / "fit")
    assert ld.load(tmp_path / "fit").settings["integrated"] == fit.settings["integrated"]


def build_crossed():
    rng, g, h = np.random.default_rng(0), np.arange(60) % 12, np.arange(60) % 5
    scale = ld.HalfNormal(1)
    model = ld.prior(sa=scale, sb=scale, s=scale, mu=ld.Normal(0, 5))
    model += ld.prior(a=lambda mu, sa: ld.Normal(mu, sa).expand([12]), b=lambda sb: ld.Normal(0, sb).expand([5]))
    model += ld.likelihood(y=lambda a, b, s: ld.Normal(a[g] + b[h], s))
    return model.given(y=rng.normal(rng.normal(size=12)[g] + rng.normal(size=5)[h], 0.5))


def build_local_level():
    rng = np.random.default_rng(0)
    model = ld.prior(step=ld.HalfNormal(1), s=ld.HalfNormal(1), level=lambda step: ld.GaussianRandomWalk(step, 100))
    model += ld.likelihood(y=lambda level, s: ld.Normal(level, s))
    return model.given(y=rng.normal(rng.normal(0, 0.3, 100).cumsum(), 0.5))


@pytest.mark.slow
@pytest.mark.parametrize("build", [lambda: SCHOOLS, build_crossed, build_local_level])
def test_check_passes_against_general_integral(build):
    kernel = build()
    fit, posterior = ld.sample(kernel, seed=0, progress=False), ld.normalize(kernel)
    assert fit.ok and fit.settings["integrated"] and np.isfinite(posterior.log_z)
    assert ld.check(kernel, fit, posterior).passed


@pytest.mark.filterwarnings("ignore::logdens.core.errors.LogdensWarning")
def test_checkpoint_of_format_2_resumes_as_written(tmp_path):
    """Release 0.3.0 wrote the file, whose 20 draws per chain ended at these values of tau."""
    path = shutil.copy(Path(__file__).with_name("checkpoint-v2-schools.npz"), tmp_path)
    fit = ld.sample(SCHOOLS, chains=2, draws=30, checkpoint=path)
    np.testing.assert_array_equal(fit["tau"][:, 19], [6.575032204787038, 1.053193579854632])
    assert (fit["theta"].shape, fit.settings["integrated"], fit.settings["transported"]) == ((2, 30, 8), {}, {})
