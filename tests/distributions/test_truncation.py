import jax
import jax.numpy as jnp
import mpmath as mp
import numpy as np
import numpyro.distributions as dist
import pytest
from scipy import special, stats

import logdens as ld
from benchmarks import exact_densities as exact
from logdens.distributions.scoring import compute_log_prob, compute_unconstrained_log_prob, find_violations


def test_hessian_is_exact_at_integer_shape(traced):
    points = np.array([[2.0, 0.5], [2.0, 9.0]])
    evaluate_log_prob = lambda p: ld.Censored(ld.Gamma(p[0], p[1]), high=1.0).log_prob(1.0)  # noqa: E731
    actual = traced(jax.vmap(jax.jacrev(jax.grad(evaluate_log_prob))), points)
    tail = lambda a, rate: mp.log(exact.compute_gamma_tails(a, rate)[1])  # noqa: E731
    with mp.workdps(30):
        expected = [
            [float(mp.diff(tail, p, order)) for order in ((2, 0), (1, 1), (1, 1), (0, 2))] for p in points.tolist()
        ]
    np.testing.assert_allclose(actual.reshape(2, 4), expected, rtol=1e-10)


def test_tails_are_accurate_at_large_mean(traced):
    rate, k = 1e10, 1e10 + np.array([-3e5, -2, 0, 5, 3e5])
    np.testing.assert_allclose(traced(lambda: ld.Poisson(rate).cdf(k)), special.gammaincc(k + 1, rate), rtol=1e-9)


@pytest.mark.parametrize("wrap", [ld.Truncated, ld.Censored])
@pytest.mark.parametrize(
    "base", [ld.Gumbel, *(pytest.param(base, marks=pytest.mark.slow) for base in (ld.Weibull, ld.LogNormal))]
)
def test_infinite_and_distant_bounds_do_not_change_density_or_gradient(wrap, base, traced):
    low, high = np.array([-np.inf, -1e4, -np.inf]), np.array([np.inf, np.inf, 1e200])

    def evaluate_both(p, low, high):
        wrapped = lambda p, low, high: wrap(base(*p), low, high).log_prob(1.5).mean()  # noqa: E731
        plain = jax.value_and_grad(lambda p: base(*p).log_prob(1.5))(p)
        return jax.value_and_grad(wrapped, (0, 1, 2))(p, low, high), plain

    (value, (gradient, *bound_gradients)), plain = traced(evaluate_both, np.array([1.0, 2.0]), low, high)
    np.testing.assert_allclose([value, *gradient], [plain[0], *plain[1]], rtol=1e-13)
    np.testing.assert_array_equal(bound_gradients, 0)


def test_narrow_interval_keeps_precision(traced):
    widths = np.array([1e-2, 1.1e-3, 1e-3, 1e-5, 1e-9, 1e-13])
    high = 2 + widths
    actual = traced(lambda: ld.Truncated(ld.Normal(0, 1), 2, high).log_prob(2.0))
    with mp.workdps(50):
        expected = [float(mp.log(mp.npdf(2) / (mp.ncdf(end) - mp.ncdf(2)))) for end in high]
    np.testing.assert_allclose(actual, expected, rtol=1e-11)


def test_narrow_interval_has_accurate_rate_gradient(traced):
    shape, rate, low, high = 9313.856, 2.387e-05, 384313419.8, 384315063.7
    evaluate_log_prob = lambda rate: ld.Truncated(ld.Gamma(shape, rate), low, high).log_prob(low)  # noqa: E731
    weight = lambda x: (1 + x / low) ** (shape - 1) * mp.exp(-rate * x)  # noqa: E731
    with mp.workdps(30):
        mean = mp.quad(lambda x: x * weight(x), [0, high - low]) / mp.quad(weight, [0, high - low])
    assert traced(jax.grad(evaluate_log_prob), rate) == pytest.approx(float(mean), rel=1e-9)


def test_narrow_interval_with_kink_is_accurate(traced):
    actual = traced(lambda: ld.Truncated(ld.Laplace(0, 1), -1e-4, 3e-4).log_prob(0.0))
    assert actual == pytest.approx(-np.log(-np.expm1(-1e-4) - np.expm1(-3e-4)), rel=1e-12)


def test_censoring_composes_with_left_truncation(traced):
    time, entry, censored = np.array([2.0, 3.0, 0.0]), np.array([1.0, 0.5, 0.0]), np.array([False, True, True])
    family = ld.Censored(ld.Truncated(ld.Weibull(2, 1.5), low=entry), high=np.where(censored, time, np.inf))
    lifetime = stats.weibull_min(1.5, scale=2)
    expected = np.where(censored, lifetime.logsf(time), lifetime.logpdf(time)) - lifetime.logsf(entry)
    np.testing.assert_allclose(traced(compute_log_prob, family, time), expected, rtol=1e-13)


def test_float32_value_matches_censoring_bound():
    log_probs = ld.Censored(ld.Normal(0, 1), low=0.1, high=0.7).log_prob(np.float32([0.1, 0.7, 0.8]))
    np.testing.assert_allclose(log_probs, [stats.norm.logcdf(0.1), stats.norm.logsf(0.7), -np.inf])


def test_numpyro_truncated_normal_has_accurate_tail(traced):
    actual = traced(lambda low: compute_log_prob(dist.TruncatedNormal(0.0, 1.0, low=low), 40.5), 40.0)
    assert actual == pytest.approx(stats.truncnorm.logpdf(40.5, 40, np.inf), rel=1e-12)


def test_empty_interval_is_violation(traced):
    family = ld.Truncated(ld.Exponential(1), low=[2, -3, 0], high=[1, -1, 1])
    violations, log_probs = traced(lambda family: (find_violations(family), compute_log_prob(family, 0.5)), family)
    assert violations["low must be below high, with some of the support between them"].tolist() == [True, True, False]
    assert np.isneginf(log_probs).tolist() == [True, True, False]


@pytest.mark.parametrize("base", [ld.Dirichlet([1, 1]), ld.Flat(), dist.VonMises(1.0, 2.0), ld.Normal().mask([True])])
def test_base_without_accurate_tails_is_rejected(base):
    with pytest.raises(ld.ModelError, match="tails"):
        ld.Truncated(base, low=0)


def test_censored_prior_is_rejected():
    with pytest.raises(ld.ModelError, match="cannot be a prior"):
        compute_unconstrained_log_prob(ld.Censored(ld.Normal(), low=0).expand([2]), jnp.zeros(2))


@pytest.mark.parametrize("shape", [None, 0.5])
def test_truncated_gamma_gradient_is_accurate_at_small_rate(shape, traced):
    rates, lows, high, x = np.array([3e-13, 3e-13, 0.99, 1.01]), np.array([0, 5e-6, 0, 0]), 1e-4, 1e-5

    def evaluate_log_prob(rate, low):
        return ld.Truncated(ld.Gamma(shape, rate) if shape else ld.Exponential(rate), low, high).log_prob(x)

    def compute_expected(rate, low):
        power = shape or 1
        return mp.log(rate**power * mp.mpf(x) ** (power - 1) / mp.gammainc(power, rate * low, rate * high)) - rate * x

    with mp.workdps(80):
        expected = [
            mp.taylor(lambda rate, low=low: compute_expected(rate, low), mp.mpf(rate), 1)
            for rate, low in zip(rates, lows.tolist(), strict=True)
        ]
    actual = traced(jax.vmap(jax.value_and_grad(evaluate_log_prob)), rates, lows)
    np.testing.assert_allclose(np.transpose(actual), np.array(expected, float), rtol=1e-9)


@pytest.mark.parametrize(
    "build",
    [lambda loc: ld.Laplace(loc - 1, 1), lambda loc: ld.Mixture([0.3, 0.7], ld.Normal(loc + np.array([0, 2]), 1))],
)
def test_very_narrow_truncation_of_nonsmooth_base_is_uniform(build, traced):
    high = 1 + 1e-12
    result = traced(jax.value_and_grad(lambda loc: ld.Truncated(build(loc), 1, high).log_prob(1.0)), 0.3)
    assert result == pytest.approx((-np.log(high - 1), 0), abs=1e-11)
