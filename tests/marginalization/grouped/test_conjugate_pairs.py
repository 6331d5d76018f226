"""Beta-binomial and gamma-Poisson effects in closed form."""

import mpmath
import numpy as np
import pytest
from scipy import special, stats

import logdens as ld
from logdens.marginalization.marginalize import add_effect_draws

SUCCESSES, TRIALS = np.array([0, 3, 10, 40]), np.array([5, 9, 10, 200])
POSITIVE = ld.Flat(ld.positive())
BETA_PRIOR = ld.prior(a=POSITIVE, b=POSITIVE, p=lambda a, b: ld.Beta(a, b).expand([4]))
RATES = ld.marginalize(BETA_PRIOR + ld.likelihood(y=lambda p, n: ld.Binomial(n, p)), "p").given(y=SUCCESSES, n=TRIALS)


@pytest.mark.parametrize(("a", "b"), [(2.0, 5.0), (1e-30, 1e-20), (3e12, 1e13), (1e40, 3e40), (1e-3, 1e9)])
def test_beta_binomial_matches_mpmath(a, b):
    def compute_expected(a, b):
        rows = zip(SUCCESSES.tolist(), TRIALS.tolist(), strict=True)
        ratios = (mpmath.binomial(n, y) * mpmath.rf(a, y) * mpmath.rf(b, n - y) / mpmath.rf(a + b, n) for y, n in rows)
        return sum(map(mpmath.log, ratios))

    value, gradient = RATES.value_and_grad(a=a, b=b)
    with mpmath.workdps(100):
        expected = float(compute_expected(mpmath.mpf(a), mpmath.mpf(b)))
        derivative = float(mpmath.diff(lambda t: compute_expected(a * mpmath.exp(t), mpmath.mpf(b)), 0))
    assert value == pytest.approx(expected, rel=1e-12)
    assert a * gradient["a"] == pytest.approx(derivative, rel=1e-9)


def test_invalid_concentration_is_negative_infinity():
    assert RATES(a=-1.0, b=2.0) == -np.inf


def test_draws_follow_beta_posterior():
    draws = add_effect_draws(RATES, {"a": np.full((1, 1000), 2.0), "b": np.full((1, 1000), 5.0)}, 0)["p"]
    assert stats.kstest(stats.beta(2 + SUCCESSES, 5 + TRIALS - SUCCESSES).cdf(draws).ravel(), "uniform").pvalue > 0.01


def test_gamma_poisson_with_groups_exposures_masks_and_weights():
    group, mask = np.array([0, 0, 2, 2, 2]), np.array([True, True, True, False, True])
    y, exposure = np.array([0, 4, 7, np.nan, 300]), np.array([0.5, 2, 1, np.nan, 30])
    model = ld.prior(k=POSITIVE, c=POSITIVE, rate=lambda k: ld.Gamma(k, 0.5).expand([3]))
    model += 0.5 * ld.likelihood(y=lambda rate, c, group, e, mask: ld.Poisson(e * rate[group] / c).mask(mask))
    marginal = ld.marginalize(model.given(y=y, e=exposure, group=group, mask=mask), "rate", "group")

    def compute_expected(k, c):
        counts, factors = y[mask], exposure[mask] / c
        shape, rate = k + np.bincount(group[mask], counts) / 2, 0.5 + np.bincount(group[mask], factors) / 2
        constant = np.sum(counts * np.log(factors) - special.gammaln(counts + 1)) / 2
        return constant + np.sum(special.gammaln(shape) - special.gammaln(k) + k * np.log(0.5) - shape * np.log(rate))

    value, gradient = marginal.value_and_grad(k=2.0, c=3.0)
    assert "exact, 3 groups" in repr(marginal) and value == pytest.approx(compute_expected(2, 3), rel=1e-12)
    assert gradient["c"] == pytest.approx((compute_expected(2, 3.0001) - compute_expected(2, 2.9999)) / 2e-4, rel=1e-6)


@pytest.mark.parametrize(
    "likelihood",
    [lambda p: ld.Binomial(TRIALS, 0.5 * p), lambda p: ld.Binomial(TRIALS, logits=p), lambda p: ld.Poisson(p)],
)
def test_non_conjugate_rows_use_quadrature(likelihood):
    assert "Gauss-Hermite" in repr(ld.marginalize((BETA_PRIOR + ld.likelihood(y=likelihood)).given(y=SUCCESSES), "p"))
