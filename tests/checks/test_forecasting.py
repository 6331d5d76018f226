import jax.numpy as jnp
import numpy as np
import pytest
from scipy import linalg

import logdens as ld
from tests.distributions.normal_assertions import assert_normal_draws

HISTORY = np.array([0.3, -1.0, 0.5, 2.0])
DRAW_COUNT = 4000
NOISE_SCALE = 1e-9
WALK = ld.prior(s=ld.HalfNormal(1), x=lambda s, n: ld.GaussianRandomWalk(s, n))
DRAWS = {"s": np.full((1, DRAW_COUNT), 0.5), "x": np.tile(HISTORY, (1, DRAW_COUNT, 1))}
LOCAL_LEVEL = (WALK + ld.likelihood(y=lambda x: ld.Normal(x, NOISE_SCALE))).given(n=4, y=HISTORY)
TREND = (
    ld.prior(s=ld.HalfNormal(1))
    + ld.likelihood(y=lambda s, t: ld.AutoRegressive([0.5, -0.3], s, len(t), loc=t - t.mean()))
).given(t=np.arange(4.0), y=HISTORY)


def test_latent_walk_continues_each_draw_and_observations_follow():
    x = np.random.default_rng(0).normal(size=(1, DRAW_COUNT, 4))
    result = ld.simulate(LOCAL_LEVEL, DRAWS | {"x": x}, data={"n": 7}, seed=0)
    np.testing.assert_array_equal(result["x"][..., :4], x)
    assert_normal_draws(np.diff(result["x"][0, :, 3:]), 0, 0.25 * np.eye(3))
    np.testing.assert_allclose(result["y"], result["x"], atol=1e-7)


def test_observed_autoregression_matches_dense_conditional_with_training_statistic():
    autocorrelations = [1, 0.5 / 1.3]
    for _ in range(5):
        autocorrelations.append(0.5 * autocorrelations[-1] - 0.3 * autocorrelations[-2])
    covariance = linalg.toeplitz(autocorrelations) * 0.25 / (1 - np.dot([0.5, -0.3], autocorrelations[1:3]))
    loc, gain = np.arange(7) - 1.5, covariance[4:, :4] @ np.linalg.inv(covariance[:4, :4])
    y = ld.simulate(TREND, {"s": DRAWS["s"]}, data={"t": np.arange(7.0)}, seed=0)["y"][0]
    assert (y[:, :4] == HISTORY).all()
    assert_normal_draws(y[:, 4:], loc[4:] + gain @ (HISTORY - loc[:4]), covariance[4:, 4:] - gain @ covariance[:4, 4:])


def test_new_rows_index_a_longer_batch_of_series():
    kernel = ld.prior(x=lambda n: ld.AutoRegressive(0.5, NOISE_SCALE, n).expand([2])) + ld.likelihood(
        y=lambda x, day: ld.Normal(x[1, day], NOISE_SCALE)
    )
    draws = {"x": np.stack([HISTORY, -HISTORY])[None, None]}
    result = ld.simulate(kernel.given(n=4, day=np.arange(4), y=HISTORY), draws, data={"n": 6, "day": [5]}, seed=0)
    np.testing.assert_allclose(result["x"][0, 0, :, 4:], [[1, 0.5], [-1, -0.5]], atol=1e-7)
    np.testing.assert_allclose(result["y"], [[[-0.5]]], atol=1e-7)


def test_each_observed_series_of_a_panel_is_continued():
    kernel = ld.prior(rho=ld.Uniform(-1, 1)) + ld.likelihood(y=lambda rho, n: ld.AutoRegressive(rho, NOISE_SCALE, n))
    result = ld.simulate(kernel.given(n=4, y=[HISTORY, -HISTORY]), {"rho": [[0.5]]}, data={"n": 6}, seed=0)
    np.testing.assert_allclose(result["y"][0, 0, :, 3:], [[2, 1, 0.5], [-2, -1, -0.5]], atol=1e-7)


def test_length_follows_observations_with_missing_values():
    kernel = ld.prior(x=lambda y: ld.GaussianRandomWalk(NOISE_SCALE, len(y))) + ld.likelihood(
        y=lambda x, t, y: ld.Normal(x + t, NOISE_SCALE).mask(~jnp.isnan(y))
    )
    kernel = kernel.given(t=np.arange(4.0), y=[1, np.nan, 2, 3])
    y = ld.simulate(kernel, {"x": HISTORY[None, None]}, data={"t": np.arange(6.0)}, seed=0)["y"]
    np.testing.assert_allclose(y[0, 0], np.r_[HISTORY, 2, 2] + np.arange(6), atol=1e-7)


@pytest.mark.parametrize(
    ("kernel", "data", "message"),
    [
        (LOCAL_LEVEL, {"n": 3}, "falls from 4 to 3"),
        (TREND, {"t": np.arange(4.0, 8.0)}, "training rows followed by the new ones"),
        (TREND, {"t": np.arange(4.0, 11.0)}, "training rows followed by the new ones"),
        (
            (WALK + ld.likelihood(y=lambda x: ld.Normal(x - x.mean(), 1))).given(n=4, y=HISTORY),
            {"n": 8},
            "'y' would change at the training steps",
        ),
    ],
)
def test_ambiguous_forecast_raises(kernel, data, message):
    with pytest.raises(ld.ModelError, match=message):
        ld.simulate(kernel, {name: DRAWS[name] for name in kernel.parameters}, data=data)


def test_subclass_of_a_series_family_is_continued():
    class Drift(ld.GaussianRandomWalk):
        pass

    kernel = ld.prior(s=ld.HalfNormal(1)) + ld.likelihood(y=lambda s, n: Drift(s, n))
    result = ld.simulate(kernel.given(n=4, y=HISTORY), {"s": [[NOISE_SCALE]]}, data={"n": 6}, seed=0)
    np.testing.assert_allclose(result["y"][0, 0], [*HISTORY, 2, 2], atol=1e-7)


TRANSITION = np.array([[0.7, 0.3, 0.0], [0.1, 0.5, 0.4], [0.2, 0.0, 0.8]])
STATES = np.random.default_rng(0).integers(3, size=(1, 3 * DRAW_COUNT, 4))
CHAIN = ld.prior(z=lambda t: ld.MarkovChain(np.full(3, 1 / 3), TRANSITION, len(t)))


def test_markov_chain_continues_from_each_last_state():
    kernel = (CHAIN + ld.likelihood(y=lambda z: ld.Normal(z, NOISE_SCALE))).given(t=np.arange(4), y=HISTORY)
    result = ld.simulate(kernel, {"z": STATES}, data={"t": np.arange(6)}, seed=0)
    np.testing.assert_array_equal(result["z"][..., :4], STATES)
    np.testing.assert_allclose(result["y"], result["z"], atol=1e-7)
    for horizon in (1, 2):
        counts = np.histogram2d(STATES[0, :, -1], result["z"][0, :, 3 + horizon], 3)[0]
        expected = np.linalg.matrix_power(TRANSITION, horizon)
        np.testing.assert_allclose(counts / counts.sum(1, keepdims=True), expected, atol=0.03)


@pytest.mark.slow
def test_markov_chain_forecast_that_changes_training_steps_is_refused():
    kernel = (CHAIN + ld.likelihood(y=lambda z, t: ld.Normal(z[::-1], 1))).given(t=np.arange(4), y=HISTORY)
    with pytest.raises(ld.ModelError, match="would change at the training steps"):
        ld.simulate(kernel, {"z": STATES}, data={"t": np.arange(8)}, seed=0)


@pytest.mark.slow
def test_observed_markov_chain_is_continued():
    kernel = ld.prior(p=ld.Dirichlet(np.ones((3, 3)))) + ld.likelihood(z=lambda p, n: ld.MarkovChain(p[0], p, n))
    draws = {"p": np.tile(0.97 * TRANSITION + 0.01, (1, DRAW_COUNT, 1, 1))}
    z = ld.simulate(kernel.given(n=3, z=[0, 2, 1]), draws, data={"n": 4}, seed=0)["z"][0]
    assert (z[:, :3] == [0, 2, 1]).all()
    np.testing.assert_allclose(np.bincount(z[:, 3].astype(int)) / DRAW_COUNT, draws["p"][0, 0, 1], atol=0.03)
