import jax.numpy as jnp
import mpmath
import numpy as np
import numpyro.distributions as dist
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import special, stats

import logdens as ld

RNG = np.random.default_rng(0)
COIN = ld.prior(p=lambda a, b: ld.Beta(a, b)) + ld.likelihood(heads=lambda p, tosses: ld.Binomial(tosses, p))
PINE = ld.prior(
    tau=ld.Gamma(3, 180000),
    a=lambda tau: ld.Normal(3000, (0.06 * tau) ** -0.5),
    b=lambda tau: ld.Normal(185, 1 / jnp.sqrt(6 * tau)),
) + ld.likelihood(y=lambda a, b, tau, c: ld.Normal(a + b * c, tau**-0.5))
C = RNG.normal(2, 5, 42)
STRENGTH = RNG.normal(3000 + 185 * C, 300)


def build_coin_kernel(heads, tosses, a=1.0, b=1.0):
    return COIN.given(heads=float(heads), tosses=float(tosses), a=a, b=b)


@given(st.integers(0, 10**9), st.integers(0, 10**9), st.floats(1e-3, 1e4), st.floats(1e-3, 1e4))
def test_beta_binomial_posterior_and_log_z(heads, tails, a, b):
    found = ld.conjugate(build_coin_kernel(heads, heads + tails, a, b))
    with mpmath.workdps(40):
        a, b = mpmath.mpf(a), mpmath.mpf(b)
        z = mpmath.binomial(heads + tails, heads) * mpmath.beta(a + heads, b + tails) / mpmath.beta(a, b)
        assert found.log_z == pytest.approx(float(mpmath.log(z)), abs=1e-10, rel=1e-11)
    posterior = found.posterior["p"]
    assert (posterior.concentration1, posterior.concentration0) == pytest.approx((float(a + heads), float(b + tails)))


def test_sequential_updates_match_batch_update():
    first = ld.conjugate(
        ld.prior(p=dist.Uniform(0, 1)) + ld.likelihood(y=lambda p: dist.Bernoulli(p)).given(y=[1, 0, 1])
    )
    second = ld.conjugate(ld.prior(p=first.posterior["p"]) + ld.likelihood(y=lambda p: ld.Bernoulli(p)).given(y=[1, 1]))
    assert first.log_z + second.log_z == pytest.approx(special.betaln(5, 2), abs=1e-12)
    assert "p ~ Beta(concentration1=5, concentration0=2)" in repr(second)


def test_counts_include_masks_weights_groups_and_all_likelihoods():
    y, group, exposure = np.array([2, np.nan, 6, 0, 3]), np.array([0, 1, 2, 2, 0]), np.array([1, np.nan, 2, 0.5, 4])
    kernel = (
        ld.prior(rate=ld.Gamma([1.0, 2, 3], 2), mean=ld.InverseGamma(3, 2), p=ld.Flat(ld.interval(0, 1)))
        + ld.likelihood(y=lambda rate, group, exposure, y: ld.Poisson(exposure * rate[group]).mask(~jnp.isnan(y)))
        + 0.5 * ld.likelihood(wait=lambda rate: ld.Exponential(rate[1]))
        + ld.likelihood(life=lambda mean: ld.Gamma(2, 1 / mean), misses=lambda p: ld.Geometric(p))
        + ld.log_likelihood(lambda: -1e5)
    ).given(y=y, group=group, exposure=exposure, wait=[1.0, 2], life=[3.0, 5], misses=[4, 0])
    found = ld.conjugate(kernel)
    rate, mean, p = found.posterior.values()
    np.testing.assert_allclose([rate.concentration, rate.rate], [[6, 3, 9], [7, 3.5, 4.5]])
    assert (mean.concentration, mean.rate, p.concentration1, p.concentration0) == (7, 10, 3, 5)

    def log_gamma_integral(a, b):
        return np.sum(special.gammaln(a) - a * np.log(b))

    counts = np.nansum(y * np.log(exposure) - special.gammaln(y + 1))
    rates = log_gamma_integral(np.array([6, 3, 9]), [7, 3.5, 4.5]) - log_gamma_integral(np.array([1, 2, 3]), 2)
    lives = log_gamma_integral(7, 10) - log_gamma_integral(3, 2) + np.log(15)
    assert found.log_z == pytest.approx(counts + rates + lives + special.betaln(3, 5) - 1e5, abs=1e-9, rel=0)


def test_dirichlet_accumulates_categorical_and_multinomial_counts():
    kernel = (
        ld.prior(w=ld.Dirichlet([0.5, 1, 2]).expand([2]))
        + ld.likelihood(y=lambda w, g: ld.Categorical(w[g]), counts=lambda w: ld.Multinomial(4, w[1]))
    ).given(y=[0, 2, 2, 1], g=[0, 0, 0, 1], counts=[1, 0, 3])
    found = ld.conjugate(kernel)
    np.testing.assert_array_equal(found.posterior["w"].concentration, [[1.5, 1, 4], [1.5, 2, 5]])
    first = 0.5 / 3.5 * 2 / 4.5 * 3 / 5.5
    second = 1 / 3.5 * stats.dirichlet_multinomial.pmf([1, 0, 3], [0.5, 2, 2], 4)
    assert found.log_z == pytest.approx(np.log(first * second), abs=1e-12)


def test_known_scale_hierarchy_is_multivariate_normal():
    X, y, se = RNG.normal(size=(7, 2)), RNG.normal(size=7), RNG.uniform(0.5, 2, 7)
    spread = np.array([[2, 0.5], [0.5, 1]])
    kernel = (
        ld.prior(mu=ld.Normal(1, 3), beta=lambda mu: ld.MultivariateNormal(mu * jnp.ones(2), covariance_matrix=spread))
        + ld.likelihood(y=lambda beta, X, se: dist.Normal(X @ beta + 2, se).to_event(1))
    ).given(X=X, y=y, se=se)
    found = ld.conjugate(kernel)
    before = spread + 9
    predictive = X @ before @ X.T + np.diag(se**2)
    assert found.log_z == pytest.approx(stats.multivariate_normal(X.sum(1) + 2, predictive).logpdf(y), abs=1e-11)
    gain, beta = before @ X.T @ np.linalg.inv(predictive), found.posterior["beta"]
    np.testing.assert_allclose(beta.loc, 1 + gain @ (y - 2 - X.sum(1)), rtol=1e-11)
    np.testing.assert_allclose(beta.scale_tril @ beta.scale_tril.T, before - gain @ X @ before, rtol=1e-11)


def test_normal_gamma_log_z_and_joint_update():
    design = np.column_stack([np.ones(42), C])
    shape = 60000 * (np.eye(42) + design @ np.diag([1 / 0.06, 1 / 6]) @ design.T)
    expected = stats.multivariate_t(design @ [3000, 185], shape, df=6).logpdf(STRENGTH)
    whole = ld.conjugate(PINE.given(y=STRENGTH, c=C))
    assert whole.log_z == pytest.approx(expected, abs=1e-9)
    first = ld.conjugate(PINE.given(y=STRENGTH[:21], c=C[:21]))
    second = ld.conjugate(first.as_prior() + PINE.without("a", "b", "tau").given(y=STRENGTH[21:], c=C[21:]))
    assert first.log_z + second.log_z == pytest.approx(expected, abs=1e-9)
    assert second.posterior["b"].scale == pytest.approx(whole.posterior["b"].scale, rel=1e-10)


def test_radiata_pine_log_z(reference_data, compiles_nothing):
    table = np.genfromtxt(reference_data / "radiata.csv", delimiter=",", names=True)
    ld.conjugate(PINE.given(y=STRENGTH, c=C))
    with compiles_nothing():
        found = [ld.conjugate(PINE.given(y=table["y"], c=table[c] - table[c].mean())).log_z for c in "xz"]
    assert found == pytest.approx([-310.1282855367, -301.7046021344], abs=1e-9)


@pytest.mark.parametrize(
    "kernel", [build_coin_kernel(7, 10, 2.0, 3.0), PINE.given(y=STRENGTH, c=C)], ids=["coin", "normal-gamma"]
)
@pytest.mark.slow
def test_closed_form_matches_quadrature_and_nuts(kernel):
    exact, numeric, fit = ld.conjugate(kernel), ld.normalize(kernel), ld.sample(kernel, seed=0)
    assert numeric.log_z == pytest.approx(exact.log_z, abs=1e-7)
    for name, posterior in exact.posterior.items():
        mean, sd = posterior.mean, np.sqrt(posterior.variance)
        assert (numeric.mean[name], numeric.sd[name]) == pytest.approx((mean, sd), rel=1e-5)
        assert (fit[name].mean(), fit[name].std()) == pytest.approx((mean, sd), abs=0.1 * sd)


UNIT, RATE, REAL = ld.prior(t=ld.Beta(2, 2)), ld.prior(t=ld.Gamma(2, 2)), ld.prior(t=ld.Normal(0, 1))


class Doubled(dist.Poisson):
    def log_prob(self, value):
        return 2 * super().log_prob(value)


@pytest.mark.parametrize(
    ("prior", "likelihood"),
    [
        (UNIT, lambda t: ld.Binomial(3, t**2)),
        (UNIT, lambda t: ld.Binomial(3, t / 2)),
        (UNIT, lambda t: ld.Binomial(3, logits=t)),
        (UNIT, lambda t: ld.Poisson(t)),
        (ld.prior(t=ld.Uniform(0, 0.5)), lambda t: ld.Binomial(3, t)),
        (RATE, lambda t: ld.Poisson(t + 1)),
        (RATE, lambda t: ld.Poisson(jnp.where(t > 1, t, 2 * t))),
        (RATE, lambda t: ld.Poisson(jnp.ceil(t))),
        (RATE, lambda t: ld.Exponential(1 / t)),
        (RATE, lambda t: ld.Gamma(t, 1)),
        (RATE, lambda t: ld.Normal(0, t)),
        (RATE, lambda t: Doubled(t)),
        (REAL, lambda t: ld.Normal(jnp.abs(t), 1)),
        (REAL, lambda t: ld.Truncated(ld.Normal(t, 1), low=0)),
        (REAL + ld.prior(tau=ld.Gamma(2, 2)), lambda t, tau: ld.Normal(t, tau**-0.5)),
        (ld.prior(t=ld.StudentT(3.0)), lambda t: ld.Normal(t, 1)),
        (ld.log_prior(lambda: 0.0, t=ld.real()), lambda t: ld.Normal(t, 1)),
    ],
)
def test_rejects_nonconjugate_kernels(prior, likelihood):
    with pytest.raises(ld.ModelError, match=r"no closed form.*ld\.normalize.*ld\.sample"):
        ld.conjugate((prior + ld.likelihood(y=likelihood)).given(y=[1, 2]))


def test_flat_prior_raises_only_if_posterior_is_improper():
    model = ld.prior(beta=ld.Flat(ld.real(2))) + ld.likelihood(y=lambda beta, X: ld.Normal(X @ beta, 1))
    x = 1e9 + np.arange(4.0)
    found = ld.conjugate(model.given(X=np.column_stack([np.ones(4), x]), y=[0, 1, 2, 5.0]))
    assert found.posterior["beta"].loc[1] == pytest.approx(1.6, rel=1e-6)
    with pytest.raises(ld.ImproperError, match=r"flat along 'beta\["):
        ld.conjugate(model.given(X=np.column_stack([x, 2 * x]), y=[0, 1, 2, 5.0]))
