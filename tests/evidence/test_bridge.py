import jax.numpy as jnp
import numpy as np
import pytest
from scipy import signal, special, stats

import logdens as ld

# Proper priors alone integrate to one, so log Z is the constant that is added.
SKEWED = ld.prior(x=lambda a: ld.Gamma(a, 1)) + ld.log_likelihood(lambda: -1e5)
SHAPES = np.array([0.7, 1, 2, 2, 5])
KERNEL = SKEWED.given(a=SHAPES)


def draw_chains(seed, shapes=SHAPES, length=500, correlation=0.0):
    """Exact gamma draws, whose normal scores follow an autoregression."""
    noise = np.random.default_rng(seed).normal(size=(4, length + 100, len(shapes)))
    scores = signal.lfilter([np.sqrt(1 - correlation**2)], [1, -correlation], noise, axis=1)[:, 100:]
    return {"x": special.gammaincinv(shapes, special.ndtr(scores))}


@pytest.mark.slow
@pytest.mark.parametrize("correlation", [0.0, 0.8])
def test_standard_error_has_nominal_coverage(correlation):
    results = [ld.bridge(KERNEL, draw_chains(seed, correlation=correlation), seed=seed) for seed in range(150)]
    scores = np.array([(result.log_z + 1e5) / result.error for result in results])
    assert 0.85 < scores.std() < 1.15
    assert abs(scores.mean()) < 0.25
    assert np.mean(np.abs(scores) < 1.96) > 0.9
    assert max(result.error for result in results) < 0.04


def test_dimension_above_draw_count():
    shapes = np.full(600, 20.0)
    result = ld.bridge(SKEWED.given(a=shapes), {"x": np.random.default_rng(0).gamma(shapes, size=(4, 250, 600))})
    assert result.log_z == pytest.approx(-1e5, abs=3 * result.error, rel=0)
    assert "one standard error" in repr(result)


def test_poor_overlap_raises_with_estimate():
    shapes = np.full(600, 0.5)
    with pytest.raises(ld.NormalizationError, match="overlap") as raised:
        ld.bridge(SKEWED.given(a=shapes), {"x": np.random.default_rng(0).gamma(shapes, size=(4, 250, 600))})
    assert raised.value.error > 0.2
    assert np.isfinite(raised.value.estimate)


def test_biased_or_unconverged_draws_are_rejected():
    with pytest.raises(ld.NormalizationError, match="disagree with this kernel"):
        ld.bridge(KERNEL, draw_chains(0, SHAPES + 1))
    with pytest.raises(ld.NormalizationError, match="R-hat"):
        ld.bridge(KERNEL, {"x": draw_chains(0)["x"] * np.array([1, 1, 1, 4])[:, None, None]})


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (np.log, "constrained values"),
        (lambda x: x[:, :30], "needs 200 draws"),
        (lambda x: x[0], "shape"),
        (np.ones_like, "do not move"),
    ],
)
def test_invalid_draws_are_rejected(change, message):
    with pytest.raises(ld.DataError, match=message):
        ld.bridge(KERNEL, {"x": change(draw_chains(0)["x"])})


@pytest.mark.parametrize(("columns", "log_z"), [([1, 2, 5, 6], -257.2326), ([1, 2, 5, 6, 7], -259.8576)])
@pytest.mark.slow
def test_pima(reference_data, columns, log_z):
    table = np.loadtxt(reference_data / "pima.dat")
    X = np.column_stack([np.ones(len(table)), table[:, columns]])
    kernel = (
        ld.prior(beta=ld.Normal(0, 10).expand([X.shape[1]]))
        + ld.likelihood(y=lambda beta, X: ld.Bernoulli(logits=X @ beta))
    ).given(X=X, y=table[:, 0])
    result = ld.bridge(kernel, ld.sample(kernel, seed=0, draws=2000), seed=0)
    assert result.error < 0.003
    assert result.log_z == pytest.approx(log_z, abs=3 * result.error + 1e-4)


def test_draws_rounded_onto_upper_bound():
    kernel = (ld.prior(p=ld.Beta(0.1, 0.03)) + ld.likelihood(y=lambda p: ld.Binomial(12, p))).given(y=np.array(12))
    log_complement = stats.loggamma(0.03).rvs((4, 1000), random_state=0) - stats.loggamma(12.1).rvs(
        (4, 1000), random_state=1
    )
    draws = {"p": special.expit(-log_complement)}
    assert np.mean(draws["p"] == 1) > 0.25
    result = ld.bridge(kernel, draws)
    assert result.log_z == pytest.approx(special.betaln(12.1, 0.03) - special.betaln(0.1, 0.03), abs=3 * result.error)
    assert result.error < 0.02


def test_draws_rounded_onto_lower_bound_in_several_coordinates():
    shapes = np.array([0.002, 0.003, 2, 0.002, 5])
    draws = {"x": np.exp(stats.loggamma(shapes).rvs((4, 1000, 5), random_state=0))}
    assert (draws["x"] == 0).sum(axis=2).max() == 3
    result = ld.bridge(SKEWED.given(a=shapes), draws)
    assert result.log_z == pytest.approx(-1e5, abs=3 * result.error, rel=0)
    assert result.error < 0.03


@pytest.mark.slow
def test_centred_hierarchy_uses_standardized_coordinates():
    y = np.array([3, 0, 5, 2, 1, 4, 2, 7, 3, 1, 2, 2])
    priors = ld.prior(tau=ld.HalfNormal(1.0), theta=lambda tau: ld.Normal(1.0, tau).expand([len(y)]))
    kernel = (priors + ld.likelihood(y=lambda theta: ld.Poisson(jnp.exp(theta)))).given(y=y)
    (tau, step), (z, weights) = np.linspace(0.001, 4.999, 2500, retstep=True), special.roots_hermitenorm(200)
    likelihoods = stats.poisson.pmf(y[:, None, None], np.exp(1 + np.outer(tau, z))) @ weights / weights.sum()
    result = ld.bridge(kernel, ld.sample(kernel, seed=0))
    assert result.error < 0.01
    assert result.log_z == pytest.approx(
        np.log(likelihoods.prod(0) @ stats.halfnorm.pdf(tau) * step), abs=4 * result.error
    )
