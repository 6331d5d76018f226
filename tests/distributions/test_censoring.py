import jax
import jax.numpy as jnp
import mpmath as mp
import numpy as np
import numpyro.distributions as dist
import pytest
from numpyro.distributions import constraints, transforms
from scipy import stats

import logdens as ld
from logdens.distributions.base import convert_distribution
from logdens.distributions.scoring import compute_log_prob


@pytest.mark.parametrize(
    ("build", "reference"),
    [
        (lambda: dist.AsymmetricLaplace(1.0, 3.0, 2.0), stats.laplace_asymmetric(2, 1, 3)),
        (lambda: dist.SoftLaplace(1.0, 2.0), stats.hypsecant(1, 2)),
        (lambda: dist.Gompertz(0.5, 2.0), stats.gompertz(0.5, scale=0.5)),
        (lambda: dist.Dagum(2.0, 3.0, 1.5), stats.burr(3, 2, scale=1.5)),
        (lambda: dist.Kumaraswamy(1.0, 30.0), stats.beta(1, 30)),
        (lambda: dist.Levy(0.0, 2.0), stats.levy(0, 2)),
        (lambda: dist.Pareto(2.0, 3.0), stats.pareto(3, scale=2)),
        (lambda: dist.LogUniform(1.0, 50.0), stats.loguniform(1, 50)),
        (lambda: dist.DoublyTruncatedPowerLaw(1.5, 0.0, 2.0), stats.powerlaw(2.5, scale=2)),
        (lambda: dist.FoldedDistribution(dist.Normal(0.0, 2.0)), stats.halfnorm(scale=2)),
        (lambda: dist.TransformedDistribution(dist.Logistic(0.0, 0.5), transforms.ExpTransform()), stats.fisk(2)),
        (
            lambda: dist.TransformedDistribution(dist.Gumbel(), transforms.AffineTransform(0.0, -1.0)),
            stats.gumbel_l(),
        ),
    ],
    ids=lambda value: value.dist.name if hasattr(value, "dist") else "",
)
def test_censored_rows_match_scipy_tails(build, reference, traced):
    def evaluate_log_prob(x):
        wrappers = dist.LeftCensoredDistribution, dist.RightCensoredDistribution
        return [compute_log_prob(wrapper(build(), True), x) for wrapper in wrappers]

    smallest = 1e-20 if np.isinf(reference.support()[1]) else 1e-3
    upper_tails = np.array([0.9999, 0.7, 0.2, smallest])
    x, expected = reference.isf(upper_tails), [1 - upper_tails, upper_tails]
    np.testing.assert_allclose(np.exp(traced(evaluate_log_prob, x)), expected, rtol=1e-9)


def test_right_censoring_has_exact_gradient_in_tail():
    model = ld.prior(rate=ld.Flat(ld.positive()))
    model += ld.likelihood(y=lambda rate, censored: dist.RightCensoredDistribution(dist.Exponential(rate), censored))
    value, gradient = model.given(y=[50.0, 0.0, 2.0], censored=[1, 1, 0]).value_and_grad(rate=1.0)
    assert (value, gradient["rate"]) == pytest.approx((-52, -51))


def test_interval_censoring_matches_mpmath_for_every_flag(traced):
    pairs = np.array([[9, 10], [-40, -39], [1, 1 + 1e-12], [2, 2], [np.nan, -40], [40, np.inf], [-9, 10]])
    is_left, is_right = np.array([0, 0, 0, 0, 1, 0, 1]), np.array([0, 0, 0, 0, 0, 1, 1])

    def evaluate_log_prob(loc):
        return compute_log_prob(dist.IntervalCensoredDistribution(dist.Normal(loc, 1.0), is_left, is_right), pairs)

    def compute_expected(loc, row):
        lower, upper = (mp.mpf(bound) - loc for bound in pairs[row])
        if is_left[row] or is_right[row]:
            below, above = (lower, upper) if is_left[row] and is_right[row] else (upper, lower)
            return mp.log((mp.ncdf(below) if is_left[row] else 0) + (mp.ncdf(-above) if is_right[row] else 0))
        return mp.log(mp.npdf(lower) if lower == upper else mp.ncdf(upper) - mp.ncdf(lower))

    with mp.workdps(80):
        expected = [mp.taylor(lambda loc, row=row: compute_expected(loc, row), 0, 1) for row in range(len(pairs))]
    actual = traced(lambda loc: (evaluate_log_prob(loc), jax.jacrev(evaluate_log_prob)(loc)), 0.0)
    np.testing.assert_allclose(np.transpose(actual), np.array(expected, float), rtol=1e-11)


def test_censored_counts_exclude_lower_bound(traced):
    def evaluate_log_prob():
        interval = dist.IntervalCensoredDistribution(dist.Poisson(3.0), False, False)
        return compute_log_prob(interval, np.array([2, 5])), compute_log_prob(
            dist.RightCensoredDistribution(dist.Poisson(3.0), True), 60
        )

    reference = stats.poisson(3)
    assert traced(evaluate_log_prob) == pytest.approx(
        (np.log(reference.pmf([3, 4, 5]).sum()), reference.logsf(60)), rel=1e-12
    )


def test_interval_draws_are_exact_observations(traced):
    family = convert_distribution(dist.IntervalCensoredDistribution(ld.Normal(3, 1), False, False))
    draws = traced(lambda key: family.sample(key, (1000,)), jax.random.key(0))
    np.testing.assert_array_equal(draws[:, 0], draws[:, 1])
    assert stats.kstest(draws[:, 0], stats.norm(3).cdf).pvalue > 1e-3


class UserExponential(dist.Distribution):
    """A class whose pytree flattening raises."""

    support = constraints.positive

    def __init__(self, rate):
        self.rate = rate
        super().__init__()

    def log_prob(self, value):
        return jnp.log(self.rate) - self.rate * value

    def tree_flatten(self):
        return self, None

    def cdf(self, value):
        return -jnp.expm1(-self.rate * value)

    def sample(self, key, sample_shape=()):
        return jax.random.exponential(key, sample_shape) / self.rate


def test_user_cdf_gives_nan_where_upper_tail_is_unresolved(traced):
    tails = traced(convert_distribution(UserExponential(2.0))._compute_log_tails, np.array([1.0, 50.0]))
    np.testing.assert_allclose(tails[1], [-2, np.nan])


def test_user_distribution_is_flattened_by_its_attributes(traced):
    family = convert_distribution(UserExponential(np.array(2.0))).expand([2])
    assert jax.tree.map(lambda rate: 2 * rate, family).log_prob(0.25) == pytest.approx([np.log(4) - 1] * 2)
    np.testing.assert_allclose(family.log_prob(1.0), np.log(2) - 2)
    assert traced(lambda key: family.sample(key, (1000,)), jax.random.key(0)).mean() == pytest.approx(0.5, abs=0.05)
