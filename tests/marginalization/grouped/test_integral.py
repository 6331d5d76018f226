"""Integrals that need quadrature, against SciPy, dense grids and closed forms."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import integrate, special, stats

import logdens as ld
from logdens.marginalization.marginalize import add_effect_draws, estimate_marginalization_error

FLAT = ld.prior(mu=ld.Flat(ld.real()), sd=ld.Flat(ld.positive()))


def build_binary_model():
    effects = ld.prior(b=lambda mu, sd, count: ld.Normal(mu, sd).expand([count]))
    rows = ld.likelihood(y=lambda b, x, group: ld.Bernoulli(logits=x + b[group]))
    return ld.marginalize(FLAT + effects + rows, "b", groups="group")


BINARY = build_binary_model()
SMALL_DATA = {
    "y": np.array([1, 0, 0, 1, 1, 1, 0]),
    "x": np.linspace(-1, 1, 7),
    "group": np.array([0, 1, 1, 2, 2, 4, 4]),
}
SMALL_KERNEL = BINARY.given(SMALL_DATA, count=5)


def score_group(group, b, data=SMALL_DATA):
    """A group's likelihood at each of `b`."""
    is_member = data["group"] == group
    return special.log_expit((2 * data["y"][is_member] - 1) * np.add.outer(b, data["x"][is_member])).sum(-1)


def integrate_with_scipy(mu, sd, derivative=lambda z: 1.0):
    """Each group's integral of `derivative` of the standardized effect."""
    points = np.unique(np.clip([-12, 12, *((np.array([-40, -5, 0, 5, 40]) - mu) / sd)], -12, 12))

    def integrate_group(group):
        def compute_density(z):
            return derivative(z) * np.exp(score_group(group, mu + sd * z) - z * z / 2) / np.sqrt(2 * np.pi)

        return integrate.quad(compute_density, -12, 12, points=points[1:-1], epsabs=1e-13, epsrel=1e-12)[0]

    return np.array([integrate_group(group) for group in range(5)])


@pytest.mark.parametrize("sd", [0.01, 0.5, 2.0, 5.0, 30.0, 1e3, 1e6])
@pytest.mark.parametrize("mu", [0.3, -6.0])
def test_small_binary_groups_match_scipy_at_any_variance(mu, sd):
    value, gradient = SMALL_KERNEL.value_and_grad(mu=mu, sd=sd)
    masses = integrate_with_scipy(mu, sd)
    assert value == pytest.approx(np.log(masses).sum(), abs=1e-8)
    assert gradient["mu"] == pytest.approx(np.sum(integrate_with_scipy(mu, sd, lambda z: z) / masses) / sd, abs=1e-7)
    assert gradient["sd"] == pytest.approx(
        np.sum(integrate_with_scipy(mu, sd, lambda z: z * z - 1) / masses) / sd, abs=1e-7
    )


def test_zero_variance_limit_is_pooled_model():
    pooled = sum(score_group(group, 0.3) for group in range(5))
    assert SMALL_KERNEL.value_and_grad(mu=0.3, sd=1e-300)[0] == pytest.approx(pooled, abs=1e-12)


def test_new_group_indices_do_not_recompile(compiles_nothing):
    expected = SMALL_KERNEL.given(SMALL_DATA).value_and_grad(mu=0.0, sd=1.0)[0]
    with compiles_nothing():
        assert SMALL_KERNEL.given(group=4 - SMALL_DATA["group"]).value_and_grad(mu=0.0, sd=1.0)[0] == pytest.approx(
            expected
        )


def test_rebuilt_model_does_not_recompile(compiles_nothing):
    expected = SMALL_KERNEL.given(SMALL_DATA).value_and_grad(mu=0.0, sd=1.0)[0]
    with compiles_nothing():
        assert build_binary_model().given(SMALL_DATA, count=5).value_and_grad(mu=0.0, sd=1.0)[0] == expected


def test_hessian_matches_finite_differences():
    for sd in (0.7, 20.0):
        above, below = (SMALL_KERNEL.value_and_grad(mu=0.3, sd=sd + step)[1] for step in (1e-4, -1e-4))
        for name, entry in SMALL_KERNEL.hessian(mu=0.3, sd=sd)["sd"].items():
            assert entry == pytest.approx((above[name] - below[name]) / 2e-4, rel=1e-5)


def test_non_normal_effect_draws_are_exact():
    sds = np.repeat([[1.5], [25.0]], 1024, axis=1)
    draws = add_effect_draws(SMALL_KERNEL, {"mu": np.zeros_like(sds), "sd": sds}, seed=0)["b"]
    for sd, effects in zip(sds[:, 0], draws, strict=True):
        grid = np.linspace(-8 * sd, 8 * sd, 20_001)
        cdfs = [np.cumsum(np.exp(score_group(group, grid) - (grid / sd) ** 2 / 2)) for group in range(5)]
        ranks = [np.interp(effects[:, group], grid, cdf / cdf[-1]) for group, cdf in enumerate(cdfs)]
        assert stats.kstest(np.ravel(ranks), "uniform").pvalue > 0.01


@pytest.mark.slow
def test_cbpp_matches_published_estimates(reference_data):
    herd, incidence, size, period = np.loadtxt(reference_data / "cbpp.csv", delimiter=",", skiprows=1, dtype=float).T
    model = ld.prior(beta=ld.Flat(ld.real(4)), sd=ld.Flat(ld.positive()), b=lambda sd: ld.Normal(0, sd).expand([15]))
    model += ld.likelihood(incidence=lambda beta, b, X, herd, size: ld.Binomial(size, logits=X @ beta + b[herd]))
    X = np.column_stack([np.ones(len(herd)), period[:, None] == [2, 3, 4]])
    kernel = model.given(incidence=incidence, size=size, X=X, herd=herd.astype(int) - 1)
    best = ld.optimize(ld.marginalize(kernel, "b", groups="herd"))
    assert best.value == pytest.approx(-91.983369, abs=1e-6)
    np.testing.assert_allclose(best.params["beta"], [-1.39923, -0.99140, -1.12782, -1.57947], atol=1e-5)
    assert best.params["sd"] == pytest.approx(0.64752, abs=1e-5)


def generate_rows():
    rng = np.random.default_rng(1)
    group = np.minimum(rng.geometric(0.1, 2000), 49)
    x = rng.normal(size=2000)
    return {"y": (rng.logistic(size=2000) < x + rng.normal(size=50)[group]).astype(int), "x": x, "group": group}


def integrate_on_grid(data, mu, sd):
    grid = np.linspace(mu - 10, mu + 10, 1001)
    log_densities = [score_group(group, grid, data) + stats.norm(mu, sd).logpdf(grid) for group in range(50)]
    return special.logsumexp(log_densities, axis=1, b=0.02).sum()


def test_blocked_binary_rows_with_masks_and_overflow():
    data, mask = generate_rows(), np.arange(2000) % 9 > 0
    model = FLAT + ld.prior(z=ld.Normal(0, 1).expand([50]))
    model += ld.likelihood(y=lambda mu, sd, z, x, group, mask: ld.Bernoulli(logits=x + sd * z[group] + mu).mask(mask))
    observed = {name: column[mask] for name, column in data.items()}
    expected_gradient = (integrate_on_grid(observed, 0.2, 0.8001) - integrate_on_grid(observed, 0.2, 0.7999)) / 2e-4
    # Successes with a logit of 800 contribute nothing, but overflow the odds of their blocks.
    is_saturated = ~mask & (data["y"] == 1)
    marginal = ld.marginalize(model, "z", "group").given(data)
    for logit, row_mask in [(np.nan, mask), (800.0, mask | is_saturated)]:
        kernel = marginal.given(x=np.where(mask, data["x"], np.where(is_saturated, logit, np.nan)), mask=row_mask)
        value, gradient = kernel.value_and_grad(mu=0.2, sd=0.8)
        assert value == pytest.approx(integrate_on_grid(observed, 0.2, 0.8), abs=1e-8)
        assert gradient["sd"] == pytest.approx(expected_gradient, rel=1e-5)
        shifted = (integrate_on_grid(observed, 0.2001, 0.8) - integrate_on_grid(observed, 0.1999, 0.8)) / 2e-4
        assert gradient["mu"] == pytest.approx(shifted, rel=1e-5)


@pytest.mark.slow
def test_gamma_poisson_matches_negative_binomial():
    y = np.array([0, 1, 7, 3000])
    model = ld.prior(k=ld.Flat(ld.positive()), b=lambda k: ld.Gamma(k, 0.5).expand([4]))
    marginal = ld.marginalize((model + ld.likelihood(y=lambda b: ld.Poisson(b + 0.0))).given(y=y), "b")
    assert "Gauss-Hermite" in repr(marginal)  # The addition excludes the closed form.
    for k in (0.05, 2.0, 1e4):
        assert marginal(k=k) == pytest.approx(stats.nbinom(k, 1 / 3).logpmf(y).sum(), abs=1e-8)


def test_distant_modes_and_corners_converge_and_truncation_raises():
    def score_rows(b, power, bound):
        return jnp.where(b > bound, -jnp.inf, -(jnp.abs(b**2 - 4) ** power) / 0.02) + jax.nn.log_sigmoid(b)

    model = ld.prior(power=ld.Flat(ld.real()), bound=ld.Flat(ld.real()), b=ld.Normal(0.1, 1).expand([2]))
    marginal = ld.marginalize(model + ld.log_likelihood(score_rows), "b")
    for power in (2.0, 1.0):

        def compute_density(b, power=power):
            return stats.norm.pdf(b, 0.1) * np.exp(-(abs(b**2 - 4) ** power) / 0.02) * special.expit(b)

        mass = integrate.quad(compute_density, -3, 3, points=[-2.2, -2, -1.8, 1.8, 2, 2.2], epsabs=1e-14, epsrel=1e-12)[
            0
        ]
        assert marginal(power=power, bound=99.0) == pytest.approx(2 * np.log(mass), abs=1e-8)
    with pytest.raises(ld.NormalizationError, match="integral over 'b' did not converge at"):
        marginal(power=2.0, bound=2.0)


def test_correlated_binary_slopes_match_grid():
    model = ld.prior(L=ld.Flat(ld.real(2, 2)), z=ld.Normal(0, 1).expand([2, 5]))
    model += ld.derived(b=lambda L, z: (L @ z).T)
    model += ld.likelihood(y=lambda b, x, group: ld.Bernoulli(logits=b[group, 0] + b[group, 1] * x))
    L, signs = np.array([[2.0, 0.0], [-1.0, 1.5]]), 2 * SMALL_DATA["y"] - 1
    z = np.stack(np.meshgrid(*[np.linspace(-8, 8, 161)] * 2)).reshape(2, -1)
    rows = special.log_expit(signs[:, None] * (np.column_stack([np.ones(7), SMALL_DATA["x"]]) @ L @ z))
    log_densities = np.eye(5)[SMALL_DATA["group"]].T @ rows + stats.norm.logpdf(z).sum(0)
    expected = special.logsumexp(log_densities, axis=1, b=0.01).sum()
    assert ld.marginalize(model.given(SMALL_DATA), "z")(L=L) == pytest.approx(expected, abs=1e-7)


@pytest.mark.slow
def test_stated_error_bounds_true_error():
    points = np.random.default_rng(0).uniform([-5, -3], [5, 6], (60, 2))
    for (mu, log_sd), error in zip(points, estimate_marginalization_error(SMALL_KERNEL, points), strict=True):
        value = SMALL_KERNEL.value_and_grad(mu=mu, sd=np.exp(log_sd))[0]
        assert abs(value - np.log(integrate_with_scipy(mu, np.exp(log_sd))).sum()) <= error + 1e-11 < 2e-8


@pytest.mark.slow
def test_float32_hessian_and_pointwise_gradient():
    expected = SMALL_KERNEL.hessian(mu=0.3, sd=2.0)["sd"]["sd"]
    assert jax.hessian(lambda sd: SMALL_KERNEL(mu=0.3, sd=sd))(2.0) == pytest.approx(expected, rel=1e-3)
    expected_gradient = jax.grad(lambda mu: SMALL_KERNEL.pointwise(mu=mu, sd=2.0)["integral over b"][1])(0.3)
    assert expected_gradient == pytest.approx(
        (integrate_with_scipy(0.3, 2.0, lambda z: z) / integrate_with_scipy(0.3, 2.0))[1] / 2, rel=1e-3
    )


@pytest.mark.slow
def test_blocked_binary_hessian_matches_finite_differences():
    kernel = BINARY.given(generate_rows(), count=50)
    above, below = (kernel.value_and_grad(mu=0.3, sd=0.8 + step)[1] for step in (1e-4, -1e-4))
    for name, entry in kernel.hessian(mu=0.3, sd=0.8)["sd"].items():
        assert entry == pytest.approx((above[name] - below[name]) / 2e-4, rel=1e-5)
