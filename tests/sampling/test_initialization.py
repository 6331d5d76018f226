"""Initialization and warm-up together: a missing or inaccurate Laplace approximation affects only the run time."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from sampling.posteriors import SCHOOLS, assert_means, assert_moments, build_normal
from scipy.special import digamma, polygamma

import logdens as ld

ROOT = np.array([[1.0, 0, 0], [0.999, 0.01, 0], [-2, 1, 0.05]])


def build_univariate(
    *,
    centers=(0.0, 0.0),
    scales=(1.0, 1.0),
    mixture=0.0,
    log_tail=0.0,
    softplus=0.0,
    exponential=0.0,
    slope=0.0,
    absolute=0.0,
):
    """Return a log-density of one variable: a weighted sum of fixed components, so that all share a compilation."""

    def sum_components(x, centers, scales, weights):
        log_mixture = jax.nn.logsumexp(-(((x - centers) / scales) ** 2) / 2 - jnp.log(scales))
        exponential = jnp.exp(jnp.minimum(x, 700.0))
        return weights @ jnp.stack(
            [log_mixture, -jnp.log1p(x**2) / 2, -jax.nn.softplus(x), -exponential, x, -jnp.abs(x)]
        )

    weights = [mixture, log_tail, softplus, exponential, slope, absolute]
    return ld.log_prior(sum_components, x=ld.real()).given(centers=centers, scales=scales, weights=weights)


@pytest.mark.parametrize("has_distant_init", [False, True])
@pytest.mark.parametrize(
    ("scales", "offset"), [((1, 1, 1), 0), ((1e-8, 1e-8, 1e-8), 0), ((1e8, 1e8, 1e8), 0), ((1e-6, 1, 1e6), 1e3)]
)
def test_extreme_scales_and_correlations_are_whitened(scales, offset, has_distant_init):
    root = np.array(scales, float)[:, None] * ROOT
    mean = offset * np.array(scales, float)
    fit = ld.sample(build_normal(mean, root), seed=1, init={"x": np.ones(3)} if has_distant_init else None)
    assert_moments((fit["x"] - mean) @ np.linalg.inv(ROOT).T if scales[0] == 1 else fit["x"], *get_moments(mean, root))
    assert fit.stats["num_steps"].mean() < 8
    assert has_distant_init or fit.settings["warmup"] <= 50


def get_moments(mean, root):
    return (0.0, 1.0) if root[0, 0] == 1 else (mean, np.linalg.norm(root, axis=1))


@pytest.mark.parametrize("init", [None, {"x": np.ones(70)}])
def test_high_dimensional_posterior_gets_a_low_rank_metric(init):
    directions = np.linalg.qr(np.random.default_rng(0).normal(size=(70, 3)))[0]
    root = np.eye(70) + directions * [10.0, 5.0, -0.6] @ directions.T
    fit = ld.sample(build_normal(np.zeros(70), root), seed=0, init=init)
    assert_moments(fit["x"] @ np.linalg.inv(root), 0.0, 1.0)
    assert fit.settings["metric"] == "low_rank"
    assert fit.stats["num_steps"].mean() < 16


@pytest.mark.filterwarnings("ignore::logdens.core.errors.LogdensWarning")
@pytest.mark.parametrize("shape", [0.3, 1.0, 30.0])
def test_skewed_density_has_expected_moments(shape):
    fit = ld.sample(build_univariate(exponential=1.0, slope=shape), seed=0, draws=4000)
    assert_moments(fit["x"], digamma(shape), np.sqrt(polygamma(1, shape)))


def test_nondifferentiable_mode_has_expected_moments():
    assert_moments(ld.sample(build_univariate(absolute=1.0), seed=0, draws=4000)["x"], 0.0, np.sqrt(2))


def test_cauchy_has_expected_quartiles():
    draws = ld.sample(build_univariate(log_tail=2.0), seed=0, draws=4000)["x"]
    assert_means((draws[..., None] < [-1, 0, 1]).astype(float), [0.25, 0.5, 0.75])


@pytest.mark.filterwarnings("ignore::logdens.core.errors.LogdensWarning")
def test_chains_leave_a_narrow_mixture_component():
    draws = ld.sample(build_univariate(mixture=1.0, scales=(0.1, 1.0)), seed=0, draws=10_000)["x"]
    assert_moments(draws, 0.0, np.sqrt((0.1**2 + 1) / 2))


def test_separated_modes_raise_one_rhat_warning():
    with pytest.warns(ld.LogdensWarning, match="R-hat") as caught:
        fit = ld.sample(build_univariate(mixture=1.0, centers=(-30.0, 30.0)), seed=0, chains=8, tempering=False)
    assert len(caught) == 1
    assert caught[0].filename == __file__
    assert not fit.ok


def test_no_chain_starts_at_a_negligible_mode():
    fit = ld.sample(
        build_univariate(mixture=1.0, centers=(-30.0, 30.0), scales=(0.3, 0.3), slope=2.0), seed=0, chains=8
    )
    assert_moments(fit["x"], 30 + 2 * 0.3**2, 0.3)


@pytest.mark.filterwarnings("ignore::logdens.core.errors.LogdensWarning")
@pytest.mark.parametrize("weights", [{}, {"log_tail": 1.0}, {"softplus": 5.0}, {"slope": 1.0}], ids=str)
def test_improper_posterior_is_never_ok(weights):
    """The cases are a constant, a 1/|x| tail, separated logistic data, and an unbounded increase."""
    assert not ld.sample(build_univariate(**weights), seed=0, draws=200).ok


def test_centered_eight_schools_as_written_is_flagged_and_has_the_reference_median():
    kernel = (
        ld.prior(mu=ld.Normal(0, 5), tau=ld.HalfCauchy(5), theta=lambda mu, tau: ld.Normal(mu, tau).expand([8]))
        + ld.likelihood(y=lambda theta, se: ld.Normal(theta, se))
    ).given(SCHOOLS)
    with pytest.warns(ld.LogdensWarning):
        fits = [
            ld.sample(kernel, seed=seed, init={"mu": 0.0} if seed else None, reparameterize=False) for seed in range(4)
        ]
    assert not any(fit.ok for fit in fits)
    # posteriordb's reference draws have a median tau of 2.7.
    assert 2.2 < np.median([fit["tau"] for fit in fits]) < 3.6
    assert np.median([fit.stats["diverging"].mean() for fit in fits]) < 0.01
