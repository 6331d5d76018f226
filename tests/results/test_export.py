"""The parts of `to_arviz` that ArviZ's sensitivity analysis needs, and results that exceed the memory."""

import arviz
import numpy as np
import pytest
from scipy import stats

import logdens as ld
from logdens.core import resources

RNG = np.random.default_rng(0)
MODEL = ld.prior(mu=ld.Normal(0, 0.3)) + ld.likelihood(y=lambda mu: ld.Normal(mu, 1))


def test_log_prior_has_every_prior_term_with_labels():
    kernel = (
        ld.prior(scale=ld.HalfNormal(2), b=lambda scale: ld.Normal(0, scale).expand([2]), p=ld.Dirichlet(np.ones(3)))
        + 0.5 * ld.log_prior(lambda scale: -scale, name="penalty")
        + ld.likelihood(y=lambda b, site: ld.Normal(b[site], 1))
    ).given(y=[0.0, 1.0], site=["north", "south"])
    draws = {"scale": RNG.gamma(2, size=(2, 9)), "b": RNG.normal(size=(2, 9, 2)), "p": RNG.dirichlet([1] * 3, (2, 9))}
    log_prior = ld.Fit(draws, kernel=kernel).to_arviz()["log_prior"]
    np.testing.assert_allclose(log_prior["scale"], stats.halfnorm(0, 2).logpdf(draws["scale"]))
    np.testing.assert_allclose(
        log_prior["b"].sel(site="south"), stats.norm(0, draws["scale"]).logpdf(draws["b"][..., 1])
    )
    np.testing.assert_allclose(log_prior["p"], np.full((2, 9), np.log(2)))
    np.testing.assert_allclose(log_prior["penalty"], -draws["scale"] / 2)


@pytest.mark.parametrize("y", [np.full(10, 3.0), 3.0], ids=["rows", "scalar"])
def test_psense_detects_prior_data_conflict(y):
    precision = 0.3**-2 + np.size(y)
    fit = ld.Fit({"mu": RNG.normal(np.sum(y) / precision, precision**-0.5, (4, 500))}, kernel=MODEL.given(y=y))
    assert arviz.psense_summary(fit.to_arviz()).loc["mu", "diagnosis"] == "potential prior-data conflict"


def test_scalar_likelihood_beside_rows_needs_no_var_name():
    kernel = MODEL.given(y=[0.1, 0.4, -0.2]) + ld.likelihood(extra=lambda mu: ld.Normal(mu, 0.1)).given(extra=1.0)
    fit = ld.Fit({"mu": RNG.normal(0.88, 0.094, (4, 500))}, kernel=kernel)
    data = fit.to_arviz()
    assert arviz.loo(data).elpd == pytest.approx(ld.loo(kernel, fit, terms="y").elpd, abs=1e-3)
    np.testing.assert_allclose(data["scalar_log_likelihood"]["extra"], stats.norm(fit["mu"], 0.1).logpdf(1.0))
    row_sensitivity = arviz.psense_summary(data).loc["mu", "likelihood"]
    data["log_likelihood"].update(data["scalar_log_likelihood"].data_vars)
    assert arviz.psense_summary(data).loc["mu", "likelihood"] > 2 * row_sensitivity


def test_tree_depth_is_exported_only_for_nuts():
    steps = np.array([[1, 2, 3, 4, 7, 8, 1023]])
    fit, other = (
        ld.Fit({"x": steps}, {"num_steps": steps}, settings={"max_tree_depth": 10, "sampler": name})
        for name in (None, "mala")
    )
    np.testing.assert_array_equal(fit.to_arviz()["sample_stats"]["tree_depth"], [[1, 2, 2, 3, 3, 4, 10]])
    assert "tree_depth" not in other.to_arviz()["sample_stats"]


def test_results_beyond_the_memory_are_refused_with_size_and_option(monkeypatch):
    monkeypatch.setattr(resources, "get_host_bytes", lambda: 10**9)
    kernel = MODEL.given(y=np.zeros(50_000))
    fit = ld.Fit({"mu": RNG.normal(size=(4, 1000))}, kernel=kernel)
    with pytest.raises(ld.LogdensError, match=r"50,000 rows at 4,000 draws take 1\.6 GB.*log_likelihood=False"):
        fit.to_arviz()
    with pytest.raises(ld.LogdensError, match=r"take 1\.6 GB.* n="):
        ld.simulate(kernel, fit)
    assert "log_prior" in fit.to_arviz(log_likelihood=False)
