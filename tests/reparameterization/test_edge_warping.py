"""Angles near pi, and probabilities with tiny concentrations."""

import numpy as np
import numpyro.distributions as dist
import pytest
from scipy import special, stats

import logdens as ld
from logdens.reparameterization.edge_warping import EdgeWarp
from logdens.results.angles import unwrap_angles

ANGLES = np.array([3.0, -3.05, 2.8, -2.9, 3.1, 2.95, -3.1, 2.9])


def test_warp_has_inverse_and_exact_log_jacobian():
    warp = EdgeWarp(np.array([0.3, 0, 0, 0]), np.array([0, 2.0, -1, 0]), np.array([0, 1.5, -0.5, 0]))
    for values in np.random.default_rng(0).normal(0, 3, (20, 4)):
        images, log_jacobian = warp.map_values(values)
        slopes = (warp.map_values(values + 1e-7)[0] - warp.map_values(values - 1e-7)[0]) / 2e-7
        assert log_jacobian == pytest.approx(np.log(np.abs(slopes)).sum(), abs=1e-5)
        assert warp.invert_values(images) == pytest.approx(values, abs=1e-9)


def test_unwrapped_angles_differ_by_whole_turns():
    unwrapped = unwrap_angles(np.stack([ANGLES, ANGLES / 10], -1)[None])[0]
    assert unwrapped[:, 0] == pytest.approx(ANGLES % (2 * np.pi))
    assert unwrapped[:, 1] == pytest.approx(ANGLES / 10)


@pytest.mark.parametrize("is_declared", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_angle_near_pi_wraps(is_declared, tmp_path):
    prior = dist.VonMises(0.0, 0.5) if is_declared else ld.Uniform(-np.pi, np.pi)
    kernel = (ld.prior(mu=prior) + ld.likelihood(y=lambda mu: dist.VonMises(mu, 10.0))).given(y=ANGLES)
    resultant = 0.5 * is_declared + 10 * np.exp(1j * ANGLES).sum()
    expected = stats.vonmises(abs(resultant), np.angle(resultant))
    fit = ld.sample(kernel, seed=0, checkpoint=tmp_path / "run")
    assert fit.ok and not fit.settings.get("tempered")
    assert (fit["mu"] > 0).mean() == pytest.approx(expected.cdf(np.pi) - expected.cdf(0), abs=0.03)
    np.testing.assert_array_equal(ld.sample(kernel, checkpoint=tmp_path / "run")["mu"], fit["mu"])
    if is_declared:
        row = fit.summary()["mu"]
        assert [row["mean"], row["sd"]] == pytest.approx([np.angle(resultant), abs(resultant) ** -0.5], abs=0.01)


@pytest.mark.slow
@pytest.mark.parametrize("counts", [[30, 20, 10, 0, 0], [0, 0, 30, 0, 2000]])
def test_sparse_dirichlet(counts):
    model = ld.prior(p=ld.Dirichlet(np.full(5, 0.002))) + ld.likelihood(y=lambda p: ld.Categorical(p))
    kernel, shapes = model.given(y=np.repeat(np.arange(5), counts)), np.add(counts, 0.002)
    for seed in range(3):
        fit = ld.sample(kernel, seed=seed)
        assert fit.ok
        assert fit["p"].mean(axis=(0, 1)) == pytest.approx(shapes / shapes.sum(), abs=0.01)
        assert (fit["p"][..., 3] < 1e-100).mean() == pytest.approx(
            special.betainc(0.002, shapes.sum(), 1e-100), abs=0.05
        )


@pytest.mark.slow
def test_rate_with_tiny_concentration_and_no_events():
    kernel = ld.prior(rate=ld.Gamma(0.01, 0.01)) + ld.log_likelihood(lambda rate: -5 * rate)
    fit = ld.sample(kernel, seed=0)
    assert fit.ok
    assert (fit["rate"] < 1e-20).mean() == pytest.approx(stats.gamma(0.01, scale=1 / 5.01).cdf(1e-20), abs=0.05)
