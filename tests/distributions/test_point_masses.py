import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.distributions import transforms
from scipy import stats

import logdens as ld
from logdens.distributions.base import convert_distribution
from logdens.distributions.scoring import compute_log_prob, find_violations, is_point_mass

X = np.array([0.0, 0.4, 1.0])
NORMAL, BETA = stats.norm.pdf(X), stats.beta.pdf(0.4, 0.5, 2)


def build_mixture(first, second):
    return ld.Mixture([0.3, 0.7], [first, second])


@pytest.mark.parametrize(
    ("build", "expected", "is_atom"),
    [
        (lambda: build_mixture(dist.Delta(0.0), ld.Normal()), [0.3, *0.7 * NORMAL[1:]], [1, 0, 0]),
        (lambda: build_mixture(ld.Bernoulli(0.2), ld.Normal()), [0.24, 0.7 * NORMAL[1], 0.06], [1, 0, 1]),
        (lambda: build_mixture(dist.Delta(0.0), dist.Delta(1.0)), [0.3, 0, 0.7], [1, 0, 1]),
        (lambda: ld.Mixture([0.3, 0.7], dist.Delta(np.array([0.0, 1.0]))), [0.3, 0, 0.7], [1, 0, 1]),
        (
            lambda: build_mixture(dist.Delta(0.0), build_mixture(dist.Delta(1.0), ld.Beta(0.5, 2))),
            [0.3, 0.49 * BETA, 0.21],
            [1, 0, 1],
        ),
        (
            lambda: build_mixture(dist.Delta(1.0), dist.HurdleProbs(ld.Beta(0.5, 2), 0.3)),
            [0.21, 0.49 * BETA, 0.3],
            [1, 0, 1],
        ),
        (
            lambda: dist.HurdleProbs(dist.HurdleProbs(ld.Normal(), 0.9), 0.3),
            [0.3, *0.7 * NORMAL[1:]],
            [1, 0, 0],
        ),
        (lambda: build_mixture(ld.Censored(ld.Normal(), low=0), ld.Normal()), [0.15, *NORMAL[1:]], [1, 0, 0]),
        (
            lambda: ld.Mixture([0.3, 0.7], ld.Censored(ld.Normal(), low=[0, -1])),
            [0.15, *NORMAL[1:]],
            [1, 0, 0],
        ),
        (
            lambda: dist.TransformedDistribution(ld.Bernoulli(0.2), transforms.AffineTransform(0.0, 0.4)),
            [0.8, 0.2, 0],
            [1, 1, 0],
        ),
        (
            lambda: dist.TransformedDistribution(dist.HurdleGamma(0.3, 1.0), transforms.AffineTransform(0.0, 2.0)),
            [0.3, *0.7 * stats.expon.pdf(X[1:], scale=2)],
            [1, 0, 0],
        ),
    ],
)
def test_point_mass_excludes_densities_at_its_position(build, expected, is_atom, traced):
    log_probs, flags = traced(lambda x: (compute_log_prob(build(), x), is_point_mass(build(), x)), X)
    np.testing.assert_allclose(np.exp(log_probs), expected, rtol=1e-13)
    np.testing.assert_array_equal(flags, is_atom)


def test_vector_component_with_most_point_masses_dominates(traced):
    def evaluate_family(x):
        hurdle = dist.HurdleProbs(ld.Normal(), 0.2).expand([2]).to_event(1)
        components = [dist.Delta(np.zeros(2), event_dim=1), hurdle, ld.Normal().expand([2]).to_event(1)]
        return compute_log_prob(ld.Mixture([0.5, 0.3, 0.2], components), x)

    expected = [0.5 + 0.3 * 0.04, 0.3 * 0.16 * NORMAL[2], (0.3 * 0.64 + 0.2) * NORMAL[2] ** 2]
    np.testing.assert_allclose(
        np.exp(traced(evaluate_family, np.array([[0.0, 0], [0, 1], [1, 1]]))), expected, rtol=1e-13
    )


def test_hurdle_mixture_has_exact_gradient_in_model():
    model = ld.prior(p=ld.Flat(ld.interval(0, 1)), rate=ld.Flat(ld.positive()))
    model += ld.likelihood(y=lambda p, rate: ld.Mixture([p, 1 - p], [dist.Delta(0.0), ld.Gamma(0.5, rate)]))
    value, gradient = model.given(y=[0.0, 0.4]).value_and_grad(p=0.3, rate=2.0)
    assert value == pytest.approx(np.log(0.21) + stats.gamma.logpdf(0.4, 0.5, scale=0.5))
    assert gradient == pytest.approx({"p": 1 / 0.3 - 1 / 0.7, "rate": 0.25 - 0.4})


def test_component_log_probs_and_cdf_include_point_mass(traced):
    mixture = build_mixture(ld.Censored(ld.Normal(), low=0), ld.Exponential(1))
    components, cdf = traced(lambda d: (d.component_log_probs(0.0), d.cdf(0.0)), mixture)
    np.testing.assert_allclose([*np.exp(components), cdf], [0.15, 0, 0.15])


def test_value_outside_every_component_is_a_violation(traced):
    violations = traced(
        lambda x: find_violations(build_mixture(dist.Delta(0.0), ld.Beta(2, 2)), x), np.array([0.0, 0.4, 1, 2])
    )
    assert violations["value must be in the support of some component"].tolist() == [False, False, True, True]


def test_latent_site_with_point_mass_is_refused():
    with pytest.raises(ld.ModelError, match="point mass"):
        ld.from_numpyro(lambda: numpyro.sample("b", dist.HurdleGamma(0.3, 2.0)))


@pytest.mark.parametrize(
    ("build", "expected"),
    [
        (lambda mean: dist.NegativeBinomial2(mean, 4.0), -1),
        (lambda mean: dist.GammaPoisson(4.0, 4.0 / mean), -1),
        (lambda mean: dist.NegativeBinomialProbs(4.0, mean), -4),
        (lambda mean: dist.ZeroInflatedPoisson(0.3, mean), -0.7),
        (lambda mean: dist.ZeroInflatedNegativeBinomial2(mean, 4.0, gate=np.full(1, 0.3)), -0.7),
        (lambda mean: dist.LeftCensoredDistribution(dist.NegativeBinomial2(mean, 4.0), np.zeros(1, bool)), -1),
    ],
)
def test_zero_count_at_zero_mean_has_exact_gradient(build, expected, traced):
    # A model traces its terms before it differentiates them.
    result = traced(jax.value_and_grad(jax.jit(lambda mean: compute_log_prob(build(mean), 0).sum())), 0.0)
    assert result == pytest.approx((0, expected), abs=1e-14)


def test_zero_inflated_draws_keep_variance_at_large_rate(traced):
    draws = traced(
        lambda key: convert_distribution(dist.ZeroInflatedPoisson(0.1, 1e7)).sample(key, (20_000,)), jax.random.key(0)
    )
    assert (np.mean(draws == 0), draws[draws > 0].var()) == pytest.approx((0.1, 1e7), rel=0.05)


@pytest.mark.parametrize("base", [ld.Poisson(1e-12), ld.Bernoulli(0.1)], ids=repr)
def test_hurdle_draws_condition_base_on_nonzero(base, traced):
    draws = traced(
        lambda key: convert_distribution(dist.HurdleProbs(base, 0.3)).sample(key, (4000,)), jax.random.key(0)
    )
    assert np.bincount(draws) / 4000 == pytest.approx([0.3, 0.7], abs=0.03)


@pytest.mark.parametrize("wrapper", [dist.ZeroInflatedProbs, dist.HurdleProbs])
def test_tails_and_moments_match_probabilities(wrapper, traced):
    def evaluate_family(counts):
        family = convert_distribution(wrapper(ld.Poisson(2.0), 0.3))
        return jnp.exp(family.log_prob(counts)), family.cdf(counts), family.mean, family.variance

    counts = np.arange(-1.0, 40)
    probabilities, cdf, mean, variance = traced(evaluate_family, counts)
    np.testing.assert_allclose(cdf, probabilities.cumsum(), rtol=1e-13)
    assert (mean, variance) == pytest.approx((probabilities @ counts, probabilities @ (counts - mean) ** 2))
