import pickle

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from scipy import stats

import logdens as ld

NOISE = 1e-9
TRIALS = {"speaker": ["al", "bo", "cy", "bo"], "y": np.zeros(4)}
LIKELIHOOD = ld.likelihood(y=lambda b, speaker: ld.Normal(b[speaker], NOISE))
TAU = ld.prior(tau=ld.HalfNormal(1))
NAMED = (TAU + ld.prior(b=lambda tau: ld.Normal(5, tau).expand(["speaker"])) + LIKELIHOOD).given(TRIALS)
COVARIATE = TAU + ld.prior(b=lambda tau, age: ld.Normal(age, tau)) + LIKELIHOOD
COVARIATE = COVARIATE.given(TRIALS).given(age=pd.Series({"cy": 30.0, "al": 10.0, "bo": 20.0}))
DRAWS = {"tau": np.repeat([[0.5], [2.0]], 500, 1), "b": np.tile([1.0, 2, 3], (2, 500, 1))}


def is_normal(values, mean, sd):
    return stats.kstest(((values - mean) / sd).ravel(), "norm", method="asymp").pvalue > 1e-3


@pytest.mark.parametrize(
    "kernel",
    [NAMED, NAMED.without("b") + ld.prior(b=lambda tau: ld.Normal(5, tau).expand([3]).to_event())],
    ids=["named size", "fixed size"],
)
def test_known_groups_keep_their_draws_and_new_ones_follow_the_prior(kernel):
    y = ld.simulate(kernel, DRAWS, data={"speaker": ["ed", "cy", "di", "ed", "al"]}, seed=0)["y"]
    np.testing.assert_allclose(y[..., [1, 4]], np.broadcast_to([3, 1], (2, 500, 2)), atol=1e-7)
    np.testing.assert_allclose(y[..., 0], y[..., 3], atol=1e-7)
    assert is_normal(y[..., [0, 2]], 5, DRAWS["tau"][..., None])
    assert abs(np.corrcoef(y[1, :, 0], y[1, :, 2])[0, 1]) < 0.15


@pytest.mark.slow
def test_new_groups_may_be_nested_and_beside_a_fixed_element():
    kernel = ld.prior(r=ld.Normal(0, 1).expand(["region"]), b=lambda r, region: ld.Normal(r[region], NOISE))
    speakers = pd.DataFrame({"speaker": ["al", "bo", "cy"], "region": ["x", "x", "y"]})
    kernel = (kernel + LIKELIHOOD).given(speakers).given(TRIALS).fix({"r[x]": 10.0})
    data = pd.DataFrame({"speaker": ["di", "ed", "bo"], "region": ["y", "new", "x"]})
    y = ld.simulate(kernel, DRAWS | {"r": np.tile([10.0, 20], (2, 500, 1))}, data=data, seed=0)["y"]
    np.testing.assert_allclose(y[..., [0, 2]], np.broadcast_to([20, 2], (2, 500, 2)), atol=1e-7)
    assert is_normal(y[..., 1], 0, 1)


def test_new_group_takes_its_covariate_from_the_frame():
    fit = pickle.loads(pickle.dumps(ld.Fit(DRAWS, kernel=COVARIATE)))
    frame = pd.DataFrame({"speaker": ["di", "bo", "di"], "age": [70, 20, 70]})
    y = ld.simulate(COVARIATE, fit, data=frame, seed=0)["y"]
    assert is_normal(y[..., 0], 70, DRAWS["tau"])
    np.testing.assert_allclose(y[..., 1], 2, atol=1e-7)
    np.testing.assert_allclose(ld.simulate(COVARIATE, fit, data=frame[1:2])["y"], 2, atol=1e-7)


@pytest.mark.parametrize(
    ("kernel", "data", "message"),
    [
        (NAMED, {"speaker": ["Al "]}, "differs from the level 'al' only in case"),
        (NAMED, {"speaker": ["di", None]}, "missing label"),
        (COVARIATE, {"speaker": ["di"]}, "'age' have one row for each level.*none for the unseen label 'di'"),
        (COVARIATE, {"speaker": ["di", "di"], "age": [1.0, 2.0]}, "rows of 'di' hold different ones"),
        (NAMED.without("b") + ld.prior(b=ld.ZeroSumNormal(1.0, (3,))), {"speaker": ["di"]}, "joint over the groups"),
        (
            NAMED.without("y") + ld.likelihood(y=lambda b, speaker: ld.Normal((b - b.mean())[speaker], 1)),
            {"speaker": ["di"]},
            "would change the likelihood 'y' on the training data",
        ),
    ],
)
def test_ambiguous_new_group_is_rejected(kernel, data, message):
    with pytest.raises(ld.DataError, match=message):
        ld.simulate(kernel, DRAWS, data=data)


def test_apply_uses_training_statistics_and_new_groups():
    kernel = NAMED.without("y") + ld.derived(_mean=lambda b, speaker, x: b[speaker] + x - x.mean())
    kernel = (kernel + ld.log_likelihood(lambda _mean, y: -((y - _mean) ** 2))).given(x=[1.0, 2, 3, 6])
    fit = ld.Fit(DRAWS, kernel=kernel)
    data = {"speaker": ["cy", "di"], "x": [10.0, 3.0], "weight": [2.0, 1.0]}
    result = fit.apply(lambda _mean, weight, x: {"mean": weight * _mean, "x": x.mean()}, data=data, seed=0)
    np.testing.assert_allclose(result["mean"][..., 0], 2 * (3 + 10 - 3))
    assert is_normal(result["mean"][..., 1], 5, DRAWS["tau"])
    np.testing.assert_allclose(result["x"], 6.5)
    with pytest.raises(ld.DataError, match="Did you mean 'speaker'"):
        fit.apply(lambda _mean: _mean, data={"speakr": ["al"]})
    with pytest.raises(ld.DataError, match="labels that the model does not have"):
        fit.apply(lambda b, who: b[who], data={"who": ["cy"]})
    with pytest.raises(ld.DataError, match="needs the kernel"):
        ld.Fit(DRAWS, chains=2).apply(lambda b: b, data={})


def test_design_columns_are_matched_by_name():
    design = pd.DataFrame({"a": [1.0, 0, 2], "b": [0.0, 1, 5]})
    model = ld.prior(w=ld.Normal(0, 1).expand(["X"])) + ld.likelihood(y=lambda w, X: ld.Normal(X @ w, NOISE))
    fit = ld.Fit({"w": np.tile([1.0, 10], (1, 4, 1))}, kernel=model.given(X=design, y=np.zeros(3)))
    new = pd.DataFrame({"b": [3.0], "id": [0], "a": [2.0]})
    np.testing.assert_allclose(fit.apply(lambda w, X: X @ w, data={"X": new}), 32)
    for draws in fit, pickle.loads(pickle.dumps(fit)):
        np.testing.assert_allclose(ld.simulate(model, draws, data={"X": new})["y"], 32, atol=1e-6)
        np.testing.assert_allclose(ld.simulate(model.given(X=new[["b", "a"]]), draws)["y"], 32, atol=1e-6)
        with pytest.raises(ld.DataError, match="columns"):
            ld.simulate(model, draws, data={"X": new[["b", "id"]]})


@pytest.mark.parametrize("is_quasiseparable", [False, True])
@pytest.mark.slow
def test_tinygp_process_is_conditioned(is_quasiseparable):
    tinygp = pytest.importorskip("tinygp")
    family = tinygp.kernels.quasisep.Exp if is_quasiseparable else tinygp.kernels.Exp
    x, y, new_x = np.array([0.0, 1, 2]), np.array([1.0, -1, 2]), np.array([0.4, 1.7])
    kernel = ld.prior(length=ld.LogNormal(0, 1)) + ld.likelihood(
        y=lambda length, x: tinygp.GaussianProcess(family(length), x, diag=0.1, mean=0.5).numpyro_dist()
    )
    actual = ld.simulate(kernel.given(x=x, y=y), {"length": np.full((1, 1000), 2.0)}, data={"x": new_x}, seed=0)["y"]
    cross = np.exp(-abs(new_x[:, None] - x) / 2)
    weights = cross @ np.linalg.inv(np.exp(-abs(x[:, None] - x) / 2) + 0.1 * np.eye(3))
    assert is_normal(actual, 0.5 + weights @ (y - 0.5), np.sqrt(1.1 - (weights * cross).sum(1)))


def compute_covariance(x):
    return jnp.exp(-abs(x[:, None] - x))


CENTRED = ld.prior(f=lambda x: ld.MultivariateNormal(jnp.zeros(len(x)), compute_covariance(x)))
NON_CENTRED = ld.prior(z=ld.Normal(0, 1).expand([2])) + ld.derived(
    f=lambda z, x: jnp.linalg.cholesky(compute_covariance(x)) @ z
)


@pytest.mark.parametrize("prior", [CENTRED, NON_CENTRED], ids=["centred", "non-centred"])
@pytest.mark.slow
def test_latent_process_is_conditioned(prior):
    kernel = (prior + ld.likelihood(y=lambda f: ld.Normal(f, NOISE))).given(x=[0.0, 1], y=[1, 4])
    values = {"f": [0.0, 2.0], "z": [0.0, 2 / np.sqrt(1 - np.exp(-2))]}
    fit = ld.Fit({name: np.tile(values[name], (1, 1000, 1)) for name in kernel.parameters}, kernel=kernel)
    applied = fit.apply(lambda f, x: f + x, data={"x": [2.0]}, seed=0) - 2
    for actual in applied, ld.simulate(kernel, fit, data={"x": [2.0]}, seed=0)["y"]:
        assert actual.shape == (1, 1000, 1)
        assert is_normal(actual, 2 / np.e, np.sqrt(1 - np.exp(-2)))


@pytest.mark.slow
def test_process_keeps_its_draws_at_the_training_rows():
    kernel = NON_CENTRED + ld.likelihood(y=lambda f, dose: ld.Normal(f + dose, NOISE))
    kernel, draws = kernel.given(x=[0.0, 1], dose=[0.0, 0], y=[0.0, 0]), {"z": np.tile([1.0, 0], (1, 4, 1))}
    y = ld.simulate(kernel, draws, data={"dose": [5.0, 7]})["y"]
    np.testing.assert_allclose(y[0, 0], [6, 7 + 1 / np.e], atol=1e-7)
    indexed = (NON_CENTRED + ld.likelihood(y=lambda f, site: ld.Normal(f[site], 1))).given(x=[0.0, 1], site=[1], y=[0])
    with pytest.raises(ld.ModelError, match="Cholesky factor"):
        ld.simulate(indexed, draws, data={"x": [3.0, 4], "site": [0]})
