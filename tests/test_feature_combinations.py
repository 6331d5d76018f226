"""Features that are tested separately elsewhere, used together, against one-dimensional integrals."""

import numpy as np
import pytest
from sampling.algorithms import build_random_walk
from scipy import stats

import logdens as ld

pytestmark = pytest.mark.slow


def assert_mean(fit, name, expected):
    row = fit.summary(name)[name, "mean"], fit.summary(name)[name, "mcse"]
    assert abs(row[0] - expected) < 4 * row[1]


def test_prefixed_discrete_parameters():
    occupancy = ld.prior(p=ld.Beta(2, 2), z=ld.Bernoulli(0.5).expand(["site"])) + ld.likelihood(
        seen=lambda z, p, site: ld.Bernoulli(z[site] * p)
    )
    north = occupancy.given(site=list("aaabbbccd"), seen=[1, 0, 1, 0, 0, 0, 0, 1, 0]).add_prefix("north", shared=["p"])
    south = occupancy.given(site=list("xxyyzz"), seen=[0, 0, 1, 1, 0, 0]).add_prefix("south", shared=["p"])
    kernel = north + south
    p = (np.arange(4000) + 0.5) / 4000
    q = 1 - p
    sites = 0.5 * np.array([p * p * q, q**3 + 1, p * q, q + 1, q * q + 1, p * p, q * q + 1])
    density = 6 * p * q * sites.prod(axis=0)

    fit = ld.sample(kernel, seed=0, thin=2).extend(1000)
    assert_mean(fit, "p", np.average(p, weights=density))
    assert_mean(fit, "north_z[b]", np.average(q**3 / (1 + q**3), weights=density))
    assert ld.check(kernel, fit).passed
    for evidence in (ld.normalize(kernel), ld.bridge(kernel, fit, seed=0)):
        assert evidence.log_z == pytest.approx(np.log(density.mean()), abs=0.003)
    by_site = ld.loo(kernel, fit, terms="north_seen", groups="north_site")
    np.testing.assert_allclose(by_site.pointwise, np.log(density.sum() / (density / sites[:4]).sum(1)), atol=0.06)


def test_weighted_rows_with_integrated_effects_and_another_sampler():
    rng, group = np.random.default_rng(0), np.repeat(np.arange(6), 3)
    y, weights = rng.normal(rng.normal(size=6)[group]), np.tile([0.0, 1.0, 2.5], 6)
    kernel = (
        ld.prior(hyper={"mu": ld.Normal(0, 2), "tau": ld.HalfNormal(1)})
        + ld.prior(a=lambda hyper: ld.Normal(hyper["mu"], hyper["tau"]).expand(["group"]))
        + ld.likelihood(y=lambda a, group, weights: ld.Weighted(ld.Normal(a[group], 1), weights))
    ).given(group=np.array(list("abcdef"))[group], y=np.where(weights, y, np.nan), weights=weights)
    tau, group_means = (np.arange(600) + 0.5) / 100, np.bincount(group, weights * y) / 3.5
    density = stats.halfnorm.pdf(tau) * [
        stats.multivariate_normal(cov=4 + (each**2 + 1 / 3.5) * np.eye(6)).pdf(group_means) for each in tau
    ]

    fit = ld.sample(kernel, seed=0, sampler=build_random_walk, thin=2, min_ess=3000)
    assert fit.ok and list(fit.settings["integrated"]) == ["hyper.mu", "a"]
    assert_mean(fit, "hyper.tau", np.average(tau, weights=density))
    assert_mean(fit, "hyper.mu", np.average(group_means.sum() / (6 + (tau**2 + 1 / 3.5) / 4), weights=density))


def test_tempered_tree_survives_saving(tmp_path):
    model = ld.prior(net={"w": ld.Normal(0.5, 2)}) + ld.likelihood(y=lambda net: ld.Normal(net["w"] ** 2, 0.3))
    w = np.linspace(-4, 4, 8001)
    density = stats.norm(0.5, 2).pdf(w) * stats.norm(w**2, 0.3).pdf(4)
    ld.sample(model.given(y=4.0).add_prefix("first"), seed=0).save(tmp_path / "fit.npz")
    fit = ld.load(tmp_path / "fit.npz")
    assert fit.ok and fit["first_net"]["w"].shape == (4, 1000)
    assert_mean(fit, "first_net.w", np.average(w, weights=density))
    assert abs(fit.evidence.log_z - np.log(np.trapezoid(density, w))) < 4 * fit.evidence.error
