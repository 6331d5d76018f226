"""Draws from the prior are computed in NumPy, and follow their distributions."""

import numpy as np
import numpyro.distributions as dist
import pytest
from scipy import special, stats

import logdens as ld
from logdens.optimization.starting_points import draw_exact_prior, draw_prior_starts

# Each prior, and the distribution and inverse link of its first unconstrained coordinate.
CASES = {
    "normal": (ld.Normal(3, 2), stats.norm(3, 2), np.asarray),
    "student": (ld.StudentT(3.0, 1, 2), stats.t(3, 1, 2), np.asarray),
    "half_cauchy": (ld.HalfCauchy(5), stats.halfcauchy(0, 5), np.exp),
    "gamma": (ld.Gamma(0.3, 2).expand([2]), stats.gamma(0.3, scale=0.5), np.exp),
    "beta": (ld.Beta(2, 5), stats.beta(2, 5), special.expit),
    "dirichlet": (ld.Dirichlet([2.0, 3]), stats.beta(2, 3), special.expit),
    "vector": (ld.MultivariateNormal(np.ones(2), np.array([[4.0, 1], [1, 1]])), stats.norm(1, 2), np.asarray),
    "truncated": (ld.Truncated(ld.Normal(0, 1), low=0.0), stats.halfnorm(), np.exp),
    "correlation": (ld.LKJCholesky(3, 2.0), stats.beta(2.5, 2.5, -1, 2), np.tanh),
    "angle": (dist.VonMises(0.0, 2.0), stats.vonmises(2), lambda u: np.pi * np.tanh(u / 2)),
}


def test_draws_follow_priors_and_compile_nothing(compiles_nothing):
    priors = {name: prior for name, (prior, _, _) in CASES.items()}
    model = ld.prior(**priors, child=lambda normal, beta: ld.Normal(normal, beta)).model
    with compiles_nothing():
        draws = draw_exact_prior(model, 1000, np.random.default_rng(0))
    first = {block.name: draws[:, block.start] for block in model.layout}
    for name, (_, expected, constrain) in CASES.items():
        assert stats.kstest(constrain(first[name]), expected.cdf).pvalue > 1e-3, name
    assert stats.kstest((first["child"] - first["normal"]) / special.expit(first["beta"]), stats.norm.cdf).pvalue > 1e-3


@pytest.mark.parametrize("prior", [ld.Flat(), ld.Flat(ld.positive()), ld.Gamma(0.001, 0.001)])
def test_prior_without_exact_draws_gets_finite_dispersed_points(prior):
    model, rng = ld.prior(x=prior).model, np.random.default_rng(0)
    starts = draw_prior_starts(model, 104, rng)
    assert np.isfinite(starts).all()
    assert np.abs(starts).min() < 1 < 5 < np.abs(starts).max()
    assert draw_exact_prior(model, 104, rng) is None
