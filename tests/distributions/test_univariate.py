import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from numpyro.distributions import transforms
from scipy import integrate, stats

import logdens as ld
from logdens.distributions.scoring import compute_unconstrained_log_prob

GRID = np.linspace(-28, 28, 11201)
COUNTS = np.arange(-1, 3000)
DRAW_COUNT = 4000
# The Kolmogorov-Smirnov statistic exceeds this with probability 0.001.
MAX_KS_DISTANCE = 1.95 / np.sqrt(DRAW_COUNT)
PROBABILITIES = np.array([1e-12, 0.01, 0.3, 0.5, 0.9, 1 - 1e-6])
# Their quantiles are slow to compile, and have a test of their own.
ITERATIVE_QUANTILE_FAMILIES = ("Gamma", "Beta", "StudentT")

CONTINUOUS = [
    ld.Normal(1, 2),
    ld.HalfNormal(2),
    ld.LogNormal(0.5, 0.7),
    ld.StudentT(2.5, 1, 2),
    ld.Cauchy(1, 2),
    ld.HalfCauchy(2),
    ld.Logistic(1, 2),
    ld.Gumbel(1, 2),
    ld.Exponential(2),
    ld.Gamma(2.5, 2),
    ld.InverseGamma(2.5, 2),
    ld.Weibull(2, 0.7),
    ld.Uniform(-1, 3),
    ld.Beta(0.7, 3),
    ld.Truncated(ld.Normal(0, 1), low=40),
    ld.Truncated(ld.Weibull(2, 1.5), low=1, high=4),
    ld.Truncated(ld.Laplace(0, 1), high=-900),
    ld.Mixture([0.3, 0.7], ld.Normal([-1, 2], [1, 0.5])),
]


def list_draw_cases(families, slow_names):
    """Pairs (family, with_draws). A sampler that is slow to compile is only traced, except in the slow run."""
    cases = [pytest.param(family, family.name not in slow_names, id=repr(family)) for family in families]
    slow = [family for family in families if family.name in slow_names]
    return cases + [pytest.param(family, True, id=f"{family!r}-draws", marks=pytest.mark.slow) for family in slow]


def draw_samples(family, key):
    return family.sample(key, (DRAW_COUNT,))


def evaluate_counts(family):
    return family.log_prob(COUNTS)


def assert_draw_shape(family, dtype_kind):
    with jax.enable_x64(True):
        draws = jax.eval_shape(draw_samples, family, jax.random.key(0))
    assert (draws.shape, draws.dtype.kind) == ((DRAW_COUNT,), dtype_kind)


def compute_grid_density(prior):
    """The values on a sinh grid, and the prior's mass per unit of that grid."""
    x, log_density, log_jacobian = jax.vmap(lambda u: compute_unconstrained_log_prob(prior, u))(jnp.sinh(GRID))
    return x, jnp.exp(log_density + log_jacobian) * jnp.cosh(GRID)


@pytest.mark.parametrize(("family", "with_draws"), list_draw_cases(CONTINUOUS, ("StudentT", "Beta", "InverseGamma")))
def test_density_is_normalized_and_matches_draws_and_quantiles(family, with_draws, traced):
    def evaluate_all(family, key):
        quantiles = None if family.name in ITERATIVE_QUANTILE_FAMILIES else family.icdf(PROBABILITIES)
        return compute_grid_density(family), draw_samples(family, key) if with_draws else None, quantiles

    (x, weights), draws, quantiles = traced(evaluate_all, family, jax.random.key(0))
    cdf = integrate.cumulative_simpson(weights, x=GRID, initial=0)
    assert integrate.trapezoid(weights, GRID) == pytest.approx(1, abs=1e-10)
    if with_draws:
        assert stats.kstest(draws, lambda v: np.interp(v, x, cdf)).statistic < MAX_KS_DISTANCE
    else:
        assert_draw_shape(family, "f")
    if quantiles is not None:
        np.testing.assert_allclose(np.interp(quantiles, x, cdf)[1:], PROBABILITIES[1:], rtol=2e-3)


@pytest.mark.parametrize(
    "prior",
    [
        ld.Beta(0.1, 0.1),
        ld.Gamma(0.001, 0.001),
        ld.InverseGamma(0.001, 0.001),
        ld.Weibull(1, 0.005),
        ld.LogNormal(0, 500),
        ld.Truncated(ld.Gamma(0.001, 1), high=2),
        ld.Mixture([0.5, 0.5], [ld.Beta(0.1, 0.1), ld.Uniform(0, 1)]),
        dist.Beta(np.float64(0.125), np.float64(0.125)),
        dist.TransformedDistribution(ld.Beta(0.1, 0.2), transforms.AffineTransform(3.0, -2.0)),
        dist.TransformedDistribution(dist.Normal(), [transforms.ExpTransform(), transforms.AffineTransform(1.0, 2.0)]),
    ],
    ids=lambda prior: type(prior).__name__,
)
def test_prior_with_mass_at_rounded_bound_integrates_to_one(prior, traced):
    assert integrate.trapezoid(traced(compute_grid_density, prior)[1], GRID) == pytest.approx(1, abs=1e-7)


DISCRETE = [
    ld.Bernoulli(0.3),
    ld.Binomial(30, logits=0.4),
    ld.Poisson(4.5),
    ld.Poisson(2500),
    ld.NegativeBinomial2(6, 1.5),
    ld.BetaBinomial(0.7, 2, 25),
    ld.Geometric(logits=-1),
    ld.Categorical(np.arange(1, 11) / 55),
    ld.OrderedLogistic(0.3, [-1, 0, 2]),
    ld.Truncated(ld.Poisson(3), low=40.5),
    ld.Censored(ld.Geometric(0.2), low=1, high=6),
]


@pytest.mark.parametrize(("family", "with_draws"), list_draw_cases(DISCRETE, ("BetaBinomial",)))
def test_probabilities_sum_to_one_and_match_draws(family, with_draws, traced):
    cdf = np.exp(traced(evaluate_counts, family)).cumsum()
    assert cdf[-1] == pytest.approx(1, abs=1e-12)
    assert_draw_shape(family, "i")
    if with_draws:
        draws = traced(draw_samples, family, jax.random.key(0))
        assert np.abs(np.searchsorted(np.sort(draws), COUNTS, "right") / DRAW_COUNT - cdf).max() < MAX_KS_DISTANCE


@pytest.mark.parametrize(
    ("family", "reference"),
    [
        (ld.Gamma([[0.05], [3], [1e5]], 2), stats.gamma([[0.05], [3], [1e5]], scale=0.5)),
        (ld.Beta([[0.2], [2e6]], [[5], [3e6]]), stats.beta([[0.2], [2e6]], [[5], [3e6]])),
        (ld.StudentT([[0.5], [1e7]], 1, 2), stats.t([[0.5], [1e7]], 1, 2)),
        (ld.NegativeBinomial2([[4], [300]], 2), stats.nbinom(2, [[2 / 6], [2 / 302]])),
    ],
    ids=["Gamma", "Beta", "StudentT", "NegativeBinomial2"],
)
def test_iterative_quantiles_match_scipy(family, reference, traced):
    np.testing.assert_allclose(
        traced(lambda family: family.icdf(PROBABILITIES), family), reference.ppf(PROBABILITIES), rtol=1e-9
    )


def test_quantile_is_bound_at_zero_and_one_and_nan_outside():
    np.testing.assert_array_equal(ld.Exponential(2).icdf([0, 1, -0.1, 1.1]), [0, np.inf, np.nan, np.nan])


def test_binomial_cdf_matches_scipy_inside_and_outside_support(traced):
    k = np.array([-1, 0, 2.5, 9, 10, np.inf])
    np.testing.assert_allclose(traced(lambda: ld.Binomial(10, 0.3).cdf(k)), stats.binom.cdf(k, 10, 0.3), rtol=1e-12)


LIMITS = [
    (lambda df: ld.StudentT(df, 1, 2), stats.norm(1, 2)),
    (lambda concentration: ld.NegativeBinomial2(3, concentration), stats.poisson(3)),
]


@pytest.mark.parametrize(("build", "limit"), LIMITS)
def test_infinite_shape_argument_gives_limiting_distribution(build, limit, traced):
    def evaluate_family(argument):
        family = build(argument)
        return family.log_prob(x), family.log_cdf(x), family.log_sf(x)

    x = np.array([0.0, 1, 3, 6, 60])
    expected = [(getattr(limit, "logpmf", None) or limit.logpdf)(x), limit.logcdf(x), limit.logsf(x)]
    np.testing.assert_allclose(traced(evaluate_family, np.inf), expected, rtol=1e-11, atol=1e-13)


@pytest.mark.parametrize(("build", "limit"), [pytest.param(*LIMITS[0], marks=pytest.mark.slow), LIMITS[1]])
def test_infinite_shape_argument_gives_limiting_draws(build, limit, traced):
    draws = traced(draw_samples, build(np.inf), jax.random.key(0))
    assert (draws.mean(), draws.var()) == pytest.approx(limit.stats(), rel=0.1)
