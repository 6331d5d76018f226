"""Every algorithm on a mixture with discrete assignments, against a grid over its one continuous parameter."""

import numpy as np
import pytest
from scipy import stats

import logdens as ld

Y = np.array([-0.5, 0.3, 1.6, 2.9, 3.4, 3.1, 12.0, 2.2])
MODEL = (
    ld.prior(mu=ld.Normal(4, 1), z=ld.Bernoulli(0.4).expand([len(Y)]))
    + ld.derived(count=lambda z: z.sum())
    + ld.likelihood(y=lambda mu, z: ld.Normal(mu * z, 1 + z))
)
KERNEL = MODEL.given(y=Y)

GRID, STEP = np.linspace(-4, 12, 2001, retstep=True)
PRESENT = 0.4 * stats.norm.pdf(Y, GRID[:, None], 2)
ROWS = PRESENT + 0.6 * stats.norm.pdf(Y)
JOINT = stats.norm.pdf(GRID, 4, 1) * ROWS.prod(1)
LOG_Z, POSTERIOR = np.log(JOINT.sum() * STEP), JOINT / JOINT.sum()


@pytest.fixture(scope="module")
def fit():
    return ld.sample(KERNEL, seed=0)


def test_summary_shows_probabilities_of_exact_draws():
    kernel = MODEL.fix(mu=3.0).given(y=Y)
    fit, present = ld.sample(kernel, seed=0), 0.4 * stats.norm.pdf(Y, 3, 2)
    summary, expected = fit.summary(), present / (present + 0.6 * stats.norm.pdf(Y))
    assert fit.ok
    np.testing.assert_array_equal(fit["count"], fit["z"].sum(-1))
    np.testing.assert_allclose(summary.probabilities["z"][1], expected, atol=4 * 0.5 / np.sqrt(4000))
    assert "| 1: 1.00" in " ".join(repr(summary).split())


@pytest.mark.slow
def test_fit_holds_conditional_draws(fit, tmp_path):
    assert fit.ok and fit["z"].dtype.kind == "i" and (fit["z"][..., 6] == 1).all()
    np.testing.assert_allclose(fit["z"].mean((0, 1)), POSTERIOR @ (PRESENT / ROWS), atol=0.03)
    fit.save(tmp_path / "fit.npz")
    loaded = ld.load(tmp_path / "fit.npz", KERNEL)
    assert repr(loaded.summary()) == repr(fit.summary())
    assert loaded.to_arviz().posterior["z"].shape == (4, 1000, 8)
    assert len(loaded.plot(["mu", "z[2]", "z[6]"]).axes) == 6
    np.testing.assert_array_equal(fit.apply(lambda z, y: y[z]), Y[fit["z"]])
    assert fit.extend(10)["z"].shape == (4, 1010, 8)


@pytest.mark.slow
def test_evidence_includes_the_sum(fit):
    assert ld.normalize(KERNEL).log_z == pytest.approx(LOG_Z, abs=1e-10)
    assert ld.bridge(KERNEL, fit).log_z == pytest.approx(LOG_Z, abs=0.01)
    assert ld.optimize(KERNEL).params["mu"] == pytest.approx(GRID[JOINT.argmax()], abs=STEP)
    assert ld.advi(KERNEL, seed=0).sample(2000, seed=0)["mu"].mean() == pytest.approx(POSTERIOR @ GRID, abs=0.1)
    approximation = ld.laplace(KERNEL)
    assert approximation.log_z == pytest.approx(LOG_Z, abs=0.02)
    assert approximation.sample(5, seed=0)["z"].shape == (5, 8)
    null = ld.likelihood(y=ld.Normal(3, 4)).given(y=Y)
    assert f"{LOG_Z - stats.norm.logpdf(Y, 3, 4).sum():.4f}" in repr(ld.compare({"mixture": KERNEL, "null": null}))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Pareto k")
def test_checks_sum_the_assignments_out(fit):
    assert ld.check(KERNEL, fit).passed
    np.testing.assert_allclose(ld.loo(KERNEL, fit).pointwise, -np.log(POSTERIOR @ (1 / ROWS)), atol=0.15)
    prior, replicated = ld.simulate(MODEL, n=4000, seed=0), ld.simulate(KERNEL, fit, seed=0)
    assert prior["y"].mean() == pytest.approx(0.4 * 4, abs=0.1)
    assert replicated["y"][fit["z"] == 0].std() == pytest.approx(1, abs=0.05)
    assert ld.simulate(KERNEL, {"mu": fit["mu"]}, seed=0)["z"][..., 6].all()
    assert ld.calibrate(KERNEL, n=20, seed=0).passed
