import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import logdens as ld

REGRESSION = (
    ld.prior(a=ld.Normal(1, 2), b=lambda a: ld.Normal(a, 1))
    + ld.derived(mean=lambda a, b, x: a + b * x)
    + ld.likelihood(y=lambda mean: ld.Normal(mean, 0.5))
)
X = np.array([0.0, 1, 2])
BOUND_KERNEL = REGRESSION.given(x=X, y=np.zeros(3))
DRAWS = {"a": np.full((2, 1500), 1.0), "b": np.full((2, 1500), 10.0)}
GROUPS = (
    ld.prior(tau=ld.HalfNormal(1), z=lambda groups: ld.Normal(0, 1).expand([groups]))
    + ld.likelihood(y=lambda tau, z, speaker: ld.Normal((tau * z)[speaker], 0.01))
).given(groups=3, speaker=["ann", "bo", "cy", "bo"], y=np.zeros(4))
EFFECTS = {"tau": np.full((1, 3000), 2.0), "z": np.tile([1.0, 2, 3], (1, 3000, 1))}
MU = ld.prior(mu=ld.Normal(0, 1))


def is_normal(values, mean, sd):
    return stats.kstest((values.ravel() - mean) / sd, "norm", method="asymp").pvalue > 1e-3


def test_prior_predictive_matches_closed_form(compiles_nothing):
    result = ld.simulate(REGRESSION.given(x=X), n=3000, seed=0)
    assert {name: array.shape for name, array in result.items()} == {
        "a": (3000,),
        "b": (3000,),
        "mean": (3000, 3),
        "y": (3000, 3),
    }
    assert is_normal(result["y"][:, 2], 3, np.sqrt(9 * 4 + 4 + 0.25))
    assert is_normal(result["y"] - result["mean"], 0, 0.5)
    assert abs(np.corrcoef((result["y"] - result["mean"]).T, result["a"]) - np.eye(4)).max() < 0.07
    with compiles_nothing():
        np.testing.assert_array_equal(ld.simulate(REGRESSION.given(x=X), n=3000, seed=0)["y"], result["y"])
        assert ld.simulate(REGRESSION.given(x=X + 1), n=7)["y"].shape == (7, 3)


def test_posterior_predictive_at_training_and_new_covariates():
    assert is_normal(ld.simulate(BOUND_KERNEL, DRAWS, seed=0)["y"] - 10 * X, 1, 0.5)
    result = ld.simulate(BOUND_KERNEL, DRAWS, seed=0, data={"x": [5.0]})
    assert result["y"].shape == (2, 1500, 1)
    assert is_normal(result["y"], 51, 0.5)
    assert ld.simulate(BOUND_KERNEL, DRAWS, n=5)["y"].shape == (5, 3)
    with pytest.raises(ld.DataError, match="Did you mean 'x'"):
        ld.simulate(BOUND_KERNEL, DRAWS, data={"xx": X, "y": X})
    with pytest.raises(ld.DataError, match="row 0"):
        ld.simulate(BOUND_KERNEL, DRAWS, data={"x": [np.nan]})


def test_resample_draws_new_groups():
    old = ld.simulate(GROUPS, EFFECTS, seed=0, data={"speaker": ["cy", "ann", "cy"]})["y"]
    np.testing.assert_allclose(old.mean((0, 1)), [6, 2, 6], atol=0.001)
    new = ld.simulate(GROUPS, EFFECTS, seed=0, data={"speaker": ["di", "ed", "di"]}, resample="z")["y"][0]
    assert is_normal(new[:, :2], 0, 2)
    np.testing.assert_allclose(new[:, 0], new[:, 2], atol=0.1)
    with pytest.raises(ld.DataError, match="index 3"):
        ld.simulate(GROUPS, EFFECTS, data={"speaker": ["d", "e", "f", "g"]}, resample="z")


def test_chained_likelihoods_and_masked_rows():
    kernel = (
        MU
        + ld.likelihood(y=lambda x, y, w: ld.Normal(x * w, 1e-6).mask(~jnp.isnan(y)), x=lambda mu: ld.Normal(mu, 1))
        + ld.derived(residual=lambda x, mu: x - mu)
    ).given(x=np.full(3, 99.0), y=[1, np.nan, np.nan], w=[1, 2, np.nan])
    result = ld.simulate(kernel, seed=0)
    np.testing.assert_allclose(result["y"], result["x"] * [1, 2, np.nan], atol=1e-4)
    assert is_normal(result["residual"], 0, 1)


NORMAL = ld.likelihood(y=lambda mu: ld.Normal(mu, 1))


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (MU + ld.log_likelihood(lambda mu, y: -((y - mu) ** 2)), "raw function"),
        (MU + NORMAL + ld.log_prior(lambda mu: -(mu**4)), "raw function"),
        (MU + 0.5 * NORMAL, "tempered by 0.5"),
        (ld.prior(mu=ld.Flat()) + NORMAL, "flat"),
        (MU + ld.likelihood(y=lambda mu, y: ld.Normal(mu * jnp.roll(y, 1), 1)), "reads the observed 'y'"),
        (ld.prior(mu=lambda y: ld.Normal(y.mean(), 1)) + NORMAL, "prior 'mu' reads the observed 'y'"),
        (MU + ld.likelihood(y=lambda mu: ld.Normal(0, mu)), "scale must be positive"),
    ],
)
def test_invalid_model_is_rejected(model, message):
    with pytest.raises(ld.ModelError, match=message):
        ld.simulate(model.given(y=X), seed=0)


def test_posterior_predictive_accepts_flat_prior():
    kernel = (ld.prior(mu=ld.Flat()) + NORMAL).given(y=X)
    assert is_normal(ld.simulate(kernel, {"mu": DRAWS["b"]}, seed=0)["y"], 10, 1)


@pytest.mark.parametrize(
    ("name", "message"), [("a", "resample it too"), ("mean", "derived"), ("c", "no parameter 'c'")]
)
def test_invalid_resample_is_rejected(name, message):
    with pytest.raises(ld.ModelError, match=message):
        ld.simulate(BOUND_KERNEL, DRAWS, resample=[name])
