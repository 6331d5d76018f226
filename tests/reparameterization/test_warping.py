import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from logdens.reparameterization.warping import PROFILE_OFFSETS, Warp, fit_warp


@given(st.integers(0, 1000))
def test_warp_has_an_inverse_and_the_stated_jacobian(seed):
    rng, step = np.random.default_rng(seed), 1e-6
    warp, values = Warp(rng.normal(size=3), rng.lognormal(size=3), rng.uniform(0.2, 5, (5, 3))), rng.normal(0, 4, 3)
    images, log_jacobian = warp.map_values(values)
    slopes = (warp.map_values(values + step)[0] - warp.map_values(values - step)[0]) / (2 * step)
    assert log_jacobian == pytest.approx(np.log(slopes).sum(), abs=1e-6)
    np.testing.assert_allclose(warp.invert_values(images[None]), [values], atol=1e-11)


def test_normal_profile_gives_the_identity():
    warp = fit_warp(np.array([3.0]), np.array([0.5]), -(PROFILE_OFFSETS[None] ** 2) / 2)
    values = np.linspace(1.5, 4.5, 7)[:, None]
    np.testing.assert_allclose(warp.map_values(values)[0], values, atol=0.06)


def test_log_of_half_normal_becomes_nearly_normal():
    points = 0.7 * PROFILE_OFFSETS
    warp = fit_warp(np.zeros(1), np.array([0.7]), (points - np.exp(2 * points) / 2)[None])
    scores = np.linspace(-3, 3, 13)
    quantiles = np.log(stats.halfnorm.ppf(stats.norm.cdf(scores)))
    actual = (warp.invert_values(quantiles[:, None]) - warp.centre) / warp.unit
    np.testing.assert_allclose(actual[:, 0], scores, atol=0.25)
