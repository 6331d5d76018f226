"""A marginalized kernel is an ordinary kernel. The models here are normal, so each has a closed form."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import integrate, stats

import logdens as ld
from logdens.marginalization.marginalize import estimate_marginalization_error, get_joint_kernel

Y = np.array([28.0, 8, -3, 7, -1, 1, 18, 12])
SE = np.array([15.0, 10, 16, 11, 9, 11, 10, 18])
POINT = {"mu": 2.0, "tau": 3.0}


def build_effect_prior(mu, tau, se):
    return ld.Normal(mu, tau).expand(se.shape)


def build_likelihood(theta, se):
    return ld.Normal(theta, se)


HYPERPRIOR = ld.prior(mu=ld.Normal(0, 5), tau=ld.HalfCauchy(5))
CENTRED = HYPERPRIOR + ld.prior(theta=build_effect_prior) + ld.likelihood(y=build_likelihood)
SCHOOLS = ld.marginalize(CENTRED + ld.derived(best=lambda theta: theta.max()), "theta").given(y=Y, se=SE)


def compute_log_marginal(mu, tau, y=Y):
    prior = stats.norm(0, 5).logpdf(mu) + stats.halfcauchy(0, 5).logpdf(tau)
    return prior + stats.norm(mu, np.hypot(tau, SE)).logpdf(y).sum()


@pytest.mark.parametrize("tau", [1e-200, 1e-12, 0.3, 3.0, 1e8])
def test_normal_effects_are_exact_at_any_scale(tau):
    value, gradient = SCHOOLS.value_and_grad(mu=2.0, tau=tau)
    assert value == pytest.approx(compute_log_marginal(2.0, tau), rel=1e-14)
    assert gradient["mu"] == pytest.approx(-2 / 25 + np.sum((Y - 2) / (tau**2 + SE**2)), abs=1e-13)


def test_value_outside_domain_is_negative_infinity():
    assert SCHOOLS(mu=0.0, tau=-1.0) == -np.inf


def test_parameters_repr_and_pointwise_values():
    assert SCHOOLS.parameters == {"mu": (), "tau": ()}
    assert all(part in repr(SCHOOLS) for part in ("theta[8] ~ Normal", "inside the integral", "exact, 8 groups"))
    by_group = SCHOOLS.pointwise(POINT)["integral over theta"]
    np.testing.assert_allclose(by_group, stats.norm(2, np.hypot(3, SE)).logpdf(Y), rtol=1e-14)


def test_new_data_do_not_recompile(compiles_nothing):
    SCHOOLS.given(y=Y)(POINT)
    with compiles_nothing():
        assert SCHOOLS.given(y=-Y)(POINT) == pytest.approx(compute_log_marginal(2, 3, -Y), rel=1e-14)


def test_fix_and_add_terms():
    fixed = SCHOOLS.fix(tau=3.0) + ld.likelihood(w=lambda mu: ld.Normal(mu, 1)).given(w=0.5)
    expected = compute_log_marginal(2, 3) - stats.halfcauchy(0, 5).logpdf(3) + stats.norm(2).logpdf(0.5)
    assert fixed(mu=2.0) == pytest.approx(expected, rel=1e-14)


def test_tempering_before_and_after_marginalization():
    tempered = ld.marginalize((0.5 * CENTRED).given(y=Y, se=SE), "theta")

    def integrate_group(y, se):
        return integrate.quad(lambda t: (stats.norm.pdf(t, 2, 3) * stats.norm.pdf(y, t, se)) ** 0.5, -60, 60)[0]

    prior = stats.norm(0, 5).logpdf(2) + stats.halfcauchy(0, 5).logpdf(3)
    assert tempered(POINT) == pytest.approx(prior / 2 + np.log(list(map(integrate_group, Y, SE))).sum(), abs=1e-9)
    assert (0.3 * tempered)(POINT) == pytest.approx(0.3 * tempered(POINT), rel=1e-14)
    with pytest.raises(ld.ModelError, match="tempered as a whole"):
        get_joint_kernel(0.3 * tempered)


def test_grad_and_jit_with_respect_to_data():
    gradient = jax.jit(jax.grad(lambda y: SCHOOLS.given(y=y)(POINT)))(jnp.asarray(Y, float))
    np.testing.assert_allclose(gradient, (2 - Y) / (9 + SE**2), rtol=1e-5)


def test_log_z_matches_joint_model():
    def integrate_over_mu(tau):
        covariance = 25 + np.diag(tau**2 + SE**2)
        return stats.multivariate_normal(np.zeros(8), covariance).pdf(Y) * stats.halfcauchy.pdf(tau, 0, 5)

    posterior = ld.normalize(SCHOOLS)
    assert posterior.log_z == pytest.approx(np.log(integrate.quad(integrate_over_mu, 0, np.inf, epsabs=0)[0]), abs=1e-7)
    assert estimate_marginalization_error(SCHOOLS, np.zeros((1, 2))) == 0


def test_compare_checks_data_inside_integral():
    assert ld.compare({"a": SCHOOLS, "b": SCHOOLS.given(y=Y)}).log_bayes_factor("a", "b") == pytest.approx(0, abs=1e-7)
    with pytest.raises(ld.ModelError, match="different observed data"):
        ld.compare({"a": SCHOOLS, "b": SCHOOLS.given(y=-Y)})


@pytest.mark.slow
def test_fit_holds_exact_effects_and_derived_quantities():
    fit = ld.sample(SCHOOLS, seed=0, progress=False)
    assert not fit.stats["diverging"].any() and fit.parameters == ("mu", "tau")
    point = {name: fit[name][0, 0] for name in POINT}
    assert fit.stats["log_density"][0, 0] == pytest.approx(compute_log_marginal(**point) + np.log(point["tau"]))
    mu, tau = fit["mu"][..., None], fit["tau"][..., None]
    precision = tau**-2 + SE**-2
    standardized = (fit["theta"] - (mu / tau**2 + Y / SE**2) / precision) * np.sqrt(precision)
    assert stats.kstest(standardized.ravel(), "norm").pvalue > 0.01
    np.testing.assert_array_equal(fit["best"], fit["theta"].max(-1))


def test_correlated_slopes_with_masks_empty_groups_and_two_likelihoods():
    rng = np.random.default_rng(0)
    group, other = rng.choice([0, 1, 1, 1, 3], 20), np.array([0, 3, 4])
    x, y, w = rng.normal(size=20), rng.normal(size=20), rng.normal(size=3)
    mask = np.arange(20) % 7 > 0
    model = (
        ld.prior(L=ld.Flat(ld.real(2, 2)), b=lambda L: ld.MultivariateNormal(np.ones(2), L @ L.T).expand([5]))
        + ld.derived(_mean=lambda b, group, x: b[group, 0] + b[group, 1] * x)
        + ld.likelihood(y=lambda _mean, mask: ld.Normal(_mean, 0.5).mask(mask))
        + ld.likelihood(w=lambda b, other: ld.Normal(b[other].sum(1), 2))
    ).given(y=np.where(mask, y, np.nan), x=np.where(mask, x, np.nan), group=group, mask=mask, w=w, other=other)
    L = np.array([[1.0, 0.2], [-0.7, 0.8]])
    rows = np.vstack([np.column_stack([np.ones(20), x])[mask], np.ones((3, 2))])
    groups = np.append(group[mask], other)
    noise = np.diag([0.25] * mask.sum() + [4.0] * 3)
    dense = stats.multivariate_normal(rows.sum(1), rows @ L @ L.T @ rows.T * (groups[:, None] == groups) + noise)
    assert ld.marginalize(model, "b", "group")(L=L) == pytest.approx(dense.logpdf(np.append(y[mask], w)), rel=1e-13)


def test_raw_terms_separate_through_sums():
    def score_prior(z, mu):
        return -0.5 * z @ z - mu**2

    def score_rows(z, mu):
        return -0.5 * jnp.sum(((Y - mu - 3 * z) / SE) ** 2) + mu * z.sum()

    model = ld.log_prior(score_prior, z=ld.real(8), mu=ld.real()) + ld.log_likelihood(score_rows)
    marginal = ld.marginalize(model, "z")
    precision, shift = 1 + 9 / SE**2, 3 * (Y - 2) / SE**2 + 2
    expected = -4 + np.sum(shift**2 / precision - ((Y - 2) / SE) ** 2 + np.log(2 * np.pi / precision)) / 2
    assert marginal(mu=2.0) == pytest.approx(expected, rel=1e-13)
    assert not marginal.model.term_metadata["integral over z"].constant_known


def test_effects_sharing_term_are_integrated_together():
    model = ld.prior(a=ld.Normal(0, 1).expand([8]), c=ld.Normal(0, 2).expand([8]), mu=ld.Flat(ld.real()))
    model = (model + ld.likelihood(y=lambda mu, a, c, se: ld.Normal(mu + a + c * se, 1))).given(y=Y, se=SE)
    marginal = ld.marginalize(ld.marginalize(model, "a"), "c")
    assert marginal(mu=1.0) == pytest.approx(stats.norm(1, np.sqrt(2 + 4 * SE**2)).logpdf(Y).sum(), rel=1e-13)


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (lambda: (SCHOOLS + ld.log_likelihood(lambda theta: -theta.sum()))(POINT), "integrated out before"),
        (lambda: SCHOOLS.without("theta")(POINT), "theta"),
        (lambda: SCHOOLS.fix(theta=0.0), "integrated out"),
        (lambda: SCHOOLS.given(se=-SE)(POINT), "scale"),
        (lambda: ld.marginalize(SCHOOLS, "theta"), "already"),
        (lambda: ld.marginalize(CENTRED, "thetas"), "Did you mean 'theta'"),
        (lambda: ld.marginalize(CENTRED, "theta", groups=np.arange(8)), "by name"),
        (lambda: ld.marginalize(CENTRED, "mu"), "prior 'theta' depends on 'mu'"),
        (lambda: ld.marginalize(CENTRED + ld.derived(d=lambda theta: 2 * theta), "d"), "is derived"),
    ],
)
def test_invalid_use_raises(action, message):
    with pytest.raises(ld.LogdensError, match=message):
        action()


def test_unknown_noise_scale_is_exact():
    joint = ld.prior(sigma=ld.HalfNormal(1), b=ld.Normal(0, 1).expand([2]))
    joint += ld.likelihood(y=lambda b, sigma, group: ld.Normal(b[group], sigma))
    y, group = np.array([0.1, 0.5, -1.0]), np.array([0, 0, 1])
    marginal = ld.marginalize(joint.given(y=y, group=group), "b", "group")
    assert "exact, 2 groups" in repr(marginal)
    for sigma in (0.05, 0.7, 30.0):
        covariance = (group[:, None] == group) + sigma**2 * np.eye(3)
        expected = stats.halfnorm.logpdf(sigma) + stats.multivariate_normal(cov=covariance).logpdf(y)
        assert marginal(sigma=sigma) == pytest.approx(expected, rel=1e-12)
