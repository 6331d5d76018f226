import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from scipy import special, stats

import logdens as ld
from logdens.distributions.scoring import (
    compute_log_prob,
    compute_unconstrained_log_prob,
    find_violations,
    has_known_constant,
)


def draw_samples(family, key):
    return family.sample(key, (500,))


def build_covariance(size, seed=0):
    root = np.random.default_rng(seed).normal(size=(size, size))
    return root @ root.T + np.eye(size)


@pytest.mark.parametrize("size", [3, 7])
def test_matrix_parameterizations_match_scipy(size, traced):
    matrices = np.stack([build_covariance(size), build_covariance(size, 1)])
    loc, x = np.arange(size), np.random.default_rng(2).normal(size=(4, 2, size))
    families = [
        ld.MultivariateNormal(loc, matrices),
        ld.MultivariateNormal(loc, precision_matrix=np.linalg.inv(matrices)),
        ld.MultivariateNormal(loc, scale_tril=np.linalg.cholesky(matrices)),
        ld.MultivariateStudentT(4, loc, np.linalg.cholesky(matrices)),
    ]
    *normals, student = traced(lambda families: [family.log_prob(x) for family in families], families)
    for row in range(2):
        expected = stats.multivariate_normal(loc, matrices[row]).logpdf(x[:, row])
        np.testing.assert_allclose(np.array(normals)[..., row], [expected] * 3, rtol=1e-12)
        np.testing.assert_allclose(student[:, row], stats.multivariate_t(loc, matrices[row], 4).logpdf(x[:, row]))


def test_invalid_covariance_gives_negative_infinity_and_violation(traced):
    family = ld.MultivariateNormal(0, [[[1, 2], [2, 1]], [[1, 0.5], [0, 1]], [[1, 0], [0, 1]]])
    log_probs, violations = traced(
        lambda family: (compute_log_prob(family, np.zeros(2)), find_violations(family)), family
    )
    assert np.isneginf(log_probs).tolist() == [True, True, False]
    assert violations["covariance_matrix must be positive definite"].tolist() == [True, False, False]
    assert violations["covariance_matrix must be symmetric"].tolist() == [False, True, False]


@pytest.mark.parametrize(
    "prior",
    [
        ld.Dirichlet([0.1, 0.1, 0.1]),
        ld.LKJCholesky(2, 0.1),
        ld.Ordered(ld.Normal(0, 1).expand([2])),
        ld.Ordered(ld.Beta([2, 2], 3)),
    ],
    ids=repr,
)
def test_vector_prior_integrates_to_one(prior, traced):
    t, dim = np.linspace(-7, 7, 561), 1 if prior.event_dim == 2 else 2
    grid = np.stack(np.meshgrid(*[t] * dim), -1).reshape(-1, dim)
    _, log_density, log_jacobian = traced(jax.vmap(lambda u: compute_unconstrained_log_prob(prior, u)), np.sinh(grid))
    mass = np.exp(log_density + log_jacobian) * np.cosh(grid).prod(-1)
    assert mass.sum() * (t[1] - t[0]) ** dim == pytest.approx(1, abs=1e-6)


def test_multinomial_probabilities_sum_to_one(traced):
    counts = np.stack(np.meshgrid(*[np.arange(7)] * 3), -1).reshape(-1, 3)
    assert special.logsumexp(traced(compute_log_prob, ld.Multinomial(6, [0.2, 0, 0.8]), counts)) == pytest.approx(
        0, abs=1e-13
    )


def test_dominant_logit_gradient_keeps_precision(traced):
    compute_total = lambda v: compute_log_prob(ld.Multinomial(1e12, logits=v), np.array([1e12 - 3, 3]))  # noqa: E731
    expected = 1e12 * special.expit(-27) - 3
    np.testing.assert_allclose(traced(jax.grad(compute_total), np.array([27.0, 0])), [expected, -expected], rtol=1e-12)


def test_gradients_off_simplex_match_direct_formulas(traced):
    probs, counts = np.array([0.2, 0.3, 0.5]), np.array([1.0, 4, 2])
    compute_total = lambda p, x: ld.Multinomial(7, p).log_prob(counts) + ld.Dirichlet(counts).log_prob(x)  # noqa: E731
    gradients = traced(jax.grad(compute_total, (0, 1)), probs, probs)
    np.testing.assert_allclose(gradients, [counts / probs, (counts - 1) / probs], atol=1e-13)


@pytest.mark.parametrize(
    ("family", "statistic", "reference"),
    [
        (ld.Dirichlet([1, 2, 3]), lambda x: x[:, 1], stats.beta(2, 4)),
        (ld.MultivariateNormal([1, 2], [[2, 1], [1, 3]]), lambda x: x.sum(1), stats.norm(3, 7**0.5)),
        (ld.MultivariateStudentT(3, [1, 2], [[1, 0], [2, 4]]), lambda x: x.sum(1), stats.t(3, 3, 5)),
        (ld.LKJCholesky(3, 2), lambda x: (x[:, 1] * x[:, 2]).sum(1), stats.beta(2.5, 2.5, -1, 2)),
        (ld.Ordered(ld.Uniform(0, 1).expand([3])), lambda x: x[:, 1], stats.beta(2, 2)),
        (ld.Multinomial(1e6, logits=[0, 0, 0]), lambda x: x[:, 2], stats.norm(1e6 / 3, (2e6 / 9) ** 0.5)),
    ],
    ids=lambda value: getattr(value, "name", ""),
)
def test_draws_match_known_marginals(family, statistic, reference, traced):
    draws = traced(lambda key: family.sample(key, (3000,)), jax.random.key(0))
    assert stats.kstest(statistic(draws), reference.cdf).pvalue > 1e-3


def test_ordered_constant_is_known_only_for_identical_elements():
    known = [ld.Normal(0, 1).expand([3]), dist.Normal(0, 1).expand([3]).to_event(1), ld.Normal(np.zeros(3), 1)]
    unknown = [ld.Normal([0, 1, 2], 1), ld.MultivariateNormal(np.zeros(3), build_covariance(3))]
    assert [has_known_constant(ld.Ordered(base)) for base in known + unknown] == [True] * 3 + [False] * 2
    with pytest.raises(ld.ModelError, match="expand"):
        ld.Ordered(ld.Normal(0, 1))


def test_mixture_parameterizations_match_scipy(traced):
    x = np.array([-50.0, 0.3, 4])

    def evaluate_mixtures(size):
        loc, weights = jnp.arange(float(size)), np.arange(1, size + 1) / (size * (size + 1) / 2)
        return [
            compute_log_prob(ld.Mixture(weights, ld.Normal(loc, 2)), x),
            compute_log_prob(ld.Mixture(ld.Categorical(logits=np.log(weights)), [ld.Normal(m, 2) for m in loc]), x),
            compute_log_prob(dist.MixtureSameFamily(dist.Categorical(weights), dist.Normal(loc, 2.0)), x),
        ]

    for size, actual in zip((2, 7), traced(lambda: [evaluate_mixtures(2), evaluate_mixtures(7)]), strict=True):
        weights = np.arange(1, size + 1) / (size * (size + 1) / 2)
        expected = special.logsumexp(stats.norm.logpdf(x[:, None], np.arange(size), 2), 1, weights)
        np.testing.assert_allclose(actual, [expected] * 3, rtol=1e-13)


def test_gradient_is_finite_outside_one_component(traced):
    def compute_total(scale, x):
        return compute_log_prob(ld.Mixture([0.5, 0.5], [ld.LogNormal(0, scale), ld.Normal(0, scale)]), x)

    value, gradient = traced(jax.value_and_grad(compute_total), 2.0, -1.0)
    assert (value, gradient) == pytest.approx((np.log(0.5) + stats.norm.logpdf(-1, 0, 2), 1 / 8 - 1 / 2))


def test_mixture_of_delta_and_poisson_is_zero_inflated(traced):
    actual = traced(lambda: compute_log_prob(ld.Mixture([0.3, 0.7], [dist.Delta(0.0), ld.Poisson(2)]), np.arange(3)))
    np.testing.assert_allclose(np.exp(actual), 0.7 * stats.poisson.pmf(np.arange(3), 2) + [0.3, 0, 0])


@pytest.mark.parametrize(
    ("base", "difference"),
    [
        (ld.Normal([-0.5, 0.5], 2), stats.norm(1, 8**0.5)),
        (ld.Normal([2, -2], 1), stats.norm(-4, 2**0.5)),
        (ld.MultivariateNormal([0.5, 0], [[2, 1], [1, 2]]), stats.norm(-0.5, 2**0.5)),
    ],
)
def test_ordered_draws_follow_base_conditioned_on_order(base, difference, traced):
    differences = np.diff(traced(draw_samples, ld.Ordered(base), jax.random.key(0)))[:, 0]
    assert stats.kstest(np.exp(difference.logsf(differences) - difference.logsf(0)), "uniform").pvalue > 1e-3


def test_ordered_likelihood_with_unknown_constant_is_refused():
    model = ld.prior(b=ld.Normal()) + ld.likelihood(y=lambda b: ld.Ordered(ld.Normal(b * np.arange(2), 1)))
    with pytest.raises(ld.ModelError, match="cannot be a likelihood"):
        model.given(y=[0.0, 1.0])(b=0.0)


def test_dirichlet_multinomial_has_multinomial_limit(traced):
    actual = traced(
        lambda total: compute_log_prob(dist.DirichletMultinomial(total * np.array([0.3, 0.7]), 9), [4, 5]), 1e15
    )
    assert actual == pytest.approx(stats.binom.logpmf(4, 9, 0.3), rel=1e-12)


def test_ordered_draws_of_many_elements_have_exact_differences(traced):
    rates = np.linspace(0.5, 3, 8)
    draws = traced(lambda key: ld.Ordered(ld.Exponential(rates)).sample(key, (50,)), jax.random.key(0))
    # Each difference is exponential, with the sum of the rates from that element on.
    differences = np.diff(draws, prepend=0) * rates[::-1].cumsum()[::-1]
    assert stats.kstest(differences.ravel(), "expon").pvalue > 1e-3
