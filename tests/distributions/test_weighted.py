import numpy as np
import pytest
from scipy import special, stats

import logdens as ld

RNG = np.random.default_rng(0)
X, WEIGHTS = RNG.normal(size=200), RNG.choice([0, 0.5, 1, 3], 200)
COUNTS = RNG.poisson(2, 200)
PRIOR = ld.prior(b=ld.Flat())


@pytest.mark.parametrize(
    ("create_distribution", "y", "score_rows", "path"),
    [
        (
            lambda eta: ld.LogNormal(eta, 2.0),
            COUNTS + 1.0,
            lambda y, eta: stats.lognorm.logpdf(y, 2, 0, np.exp(eta)),
            "QR",
        ),
        (
            lambda eta: ld.Binomial(9, logits=eta),
            COUNTS,
            lambda y, eta: stats.binom.logpmf(y, 9, special.expit(eta)),
            "fused",
        ),
        (lambda eta: ld.Gumbel(eta, 2.0), COUNTS, lambda y, eta: stats.gumbel_r.logpdf(y, eta, 2), "general"),
    ],
)
def test_rows_are_weighted_on_every_path(create_distribution, y, score_rows, path):
    model = PRIOR + ld.likelihood(y=lambda b, x, w: ld.Weighted(create_distribution(b * x), w))
    kernel = model.given(x=X, y=np.where(WEIGHTS > 0, y, np.nan), w=WEIGHTS)
    below, expected, above = (WEIGHTS @ score_rows(y, b * X) for b in (0.3 - 1e-6, 0.3, 0.3 + 1e-6))
    value, gradient = kernel.value_and_grad(b=0.3)
    assert (value, gradient["b"]) == (
        pytest.approx(expected, rel=1e-12),
        pytest.approx((above - below) / 2e-6, rel=1e-6),
    )
    assert path in repr(kernel)


def test_weights_apply_to_whole_events_and_not_to_draws():
    distribution = ld.Weighted(ld.Normal(np.zeros(2), 1).to_event(1), [2.0, 0.0, 1.0])
    np.testing.assert_allclose(distribution.log_prob(np.ones((3, 2))), np.array([4, 0, 2]) * stats.norm.logpdf(1))
    kernel = ld.likelihood(y=ld.Weighted(ld.Normal(0, 1), np.full(3, 100.0)))
    assert ld.simulate(kernel, n=1000, seed=0)["y"].std() == pytest.approx(1, abs=0.05)


def test_invalid_weights_are_refused():
    model = ld.prior(b=ld.Normal(0, 1)) + ld.likelihood(y=lambda b, w: ld.Weighted(ld.Normal(b, 1), w))
    with pytest.raises(ld.DataError, match=r"weights must be finite and not negative.*'w'.*row 1"):
        model.given(y=X[:2], w=[1.0, -1.0])(b=0.0)
    with pytest.raises(ld.ModelError, match="Weighted"):
        ld.Weighted(ld.Normal(np.zeros(3), 1), np.ones(2))
    with pytest.raises(ld.LogdensError, match="different weights"):
        ld.compare({"equal": model.given(y=X[:2], w=[1.0, 1.0]), "unequal": model.given(y=X[:2], w=[1.0, 2.0])})
