import pickle

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pandas as pd
import pytest
from jax.experimental.ode import odeint
from scipy import stats

import logdens as ld

X = np.random.default_rng(0).normal(3, 2, size=12)
DESIGN = np.c_[X, np.random.default_rng(1).normal(size=12)]
GROUP = np.arange(12) % 3
NEW_ROWS = {"one": np.array([9.0]), "fewer": np.array([2.0, 9, 4]), "same": X[::-1] * 2 + 1}
SLOPE = ld.prior(b=ld.Normal(0, 10))
DRAWS = {"b": np.full((1, 2), 2.0)}
NOISE_SCALE = 1e-9


def build_regression(compute_mean, **data):
    """A point mass makes predictions exact, and compiles several times faster than a random number generator."""
    likelihood = ld.likelihood(y=lambda b, x: dist.Delta(compute_mean(b, x)))
    return (SLOPE + likelihood).given({"x": X, "y": np.zeros(12)} | data)


def predict_y(kernel, draws=DRAWS, **data):
    return ld.simulate(kernel, draws, data=data or None, seed=0)["y"][0, 0]


def compute_features(x, rows, library):
    """Features of `x` that use statistics of `rows`."""
    return library.stack(
        [
            (x - rows.mean()) / rows.std(ddof=1),
            x / rows.var(),
            (x - rows.min()) / (rows.max() - rows.min()),
            x - library.median(abs(rows - library.median(rows))),
            x / library.diff(library.quantile(rows, np.array([0.25, 0.75])))[0],
            x - rows.sum() / len(rows),
            x / len(rows) ** 0.5,
            x / library.linalg.norm(rows),
            x / (rows @ rows),
            x - rows[0] + rows[-1],
            x - library.average(rows, weights=rows**2),
        ],
        axis=1,
    )


FEATURES = (
    SLOPE
    + ld.derived(features=jax.jit(lambda x: compute_features(x, x, jnp)), center=lambda x: x.mean())
    + ld.derived(average=lambda b, x: jnp.mean(b * x), weighted=lambda b, x: jnp.average(b * x, weights=x))
    + ld.derived(subgroup=lambda b, x: jnp.sum(b * x * (x > 3)) / jnp.sum(x > 3))
    + ld.derived(ratio=lambda b, x: jnp.mean(b * x**2) / x.mean())
    + ld.likelihood(y=lambda b, features: ld.Normal(b * features.sum(1), NOISE_SCALE))
).given(x=X, y=np.zeros(12))


@pytest.mark.parametrize("x", NEW_ROWS.values(), ids=NEW_ROWS)
def test_statistics_keep_training_values(x, compiles_nothing):
    actual = ld.simulate(FEATURES, DRAWS, data={"x": x}, seed=0)
    expected = compute_features(x, X, np)
    np.testing.assert_allclose(actual["features"][0, 0], expected, rtol=1e-12)
    np.testing.assert_allclose(actual["y"][0, 0], 2 * expected.sum(1), atol=1e-7)
    np.testing.assert_allclose(actual["center"], X.mean())
    # A summary that involves parameters describes the new rows.
    np.testing.assert_allclose(actual["average"], 2 * x.mean())
    np.testing.assert_allclose(actual["weighted"], 2 * np.average(x, weights=x))
    np.testing.assert_allclose(actual["subgroup"], 2 * x[x > 3].mean())
    np.testing.assert_allclose(actual["ratio"], 2 * np.average(x, weights=x))
    with compiles_nothing():
        shifted = predict_y(FEATURES, x=x + 1)
    np.testing.assert_allclose(shifted, 2 * compute_features(x + 1, X, np).sum(1), atol=1e-7)


@pytest.mark.parametrize("row_count", [1, 12])
def test_column_means_are_frozen_and_row_means_are_not(row_count):
    center = jax.checkpoint(lambda x: x - x.mean(0))

    def compute_mean(b, x):
        return center(x) @ jnp.array([b, 1.0]) + x.mean(1) + jax.nn.softmax(b * x)[:, 0] + jnp.cumsum(x, 1)[:, 1]

    x = DESIGN[:row_count] + 5
    expected = (x - DESIGN.mean(0)) @ [2, 1] + x.mean(1) + 1 / (1 + np.exp(2 * (x[:, 1] - x[:, 0]))) + x.sum(1)
    np.testing.assert_allclose(predict_y(build_regression(compute_mean, x=DESIGN), x=x), expected, atol=1e-7)


def test_statistic_in_prior_with_one_new_row():
    model = ld.prior(b=lambda x: ld.Normal(x.mean(), NOISE_SCALE / x.std()))
    kernel = (model + ld.likelihood(y=lambda b, x: dist.Delta(b * x))).given(x=X)
    np.testing.assert_allclose(ld.simulate(kernel, n=2, data={"x": [2.0]})["y"], 2 * X.mean(), atol=1e-7)
    with pytest.raises(ld.DataError, match="row 0"):
        ld.simulate(kernel, n=2, data={"x": [np.nan]})


def test_prior_scaled_by_observations_with_one_new_row():
    model = ld.prior(b=lambda y: ld.Normal(0, y.std())) + ld.likelihood(y=lambda b, x: dist.Delta(b * x))
    np.testing.assert_allclose(predict_y(model.given(x=X, y=X), x=[9.0]), [18], atol=1e-7)


def test_data_without_rows_take_new_values():
    likelihood = ld.likelihood(y=lambda b, x, w, dose: dist.Delta(b * (x - x.mean(0)) @ (w / w.sum()) + dose))
    kernel = (SLOPE + likelihood).given(x=DESIGN, w=[1.0, 1.0], dose=0.0)
    actual = predict_y(kernel, x=DESIGN[:3], w=[1.0, 3.0], dose=5.0)
    np.testing.assert_allclose(actual, 2 * (DESIGN[:3] - DESIGN.mean(0)) @ [0.25, 0.75] + 5, atol=1e-7)


AMBIGUOUS = {
    "cumsum": lambda b, x: b * jnp.cumsum(x),
    "rank": lambda b, x: b * jnp.argsort(jnp.argsort(x)),
    "softmax": lambda b, x: jax.nn.softmax(b * x),
    "centered_mean": lambda b, x: b * x - jnp.mean(b * x),
    "lag": lambda b, x: b * jnp.roll(x, 1),
    "group_mean": lambda b, x: b * jax.ops.segment_sum(x, GROUP[: len(x)], 3)[GROUP[: len(x)]],
    "smoother": lambda b, x: b * (np.tril(np.ones((len(x), len(x)))) @ x),
    "recursion": lambda b, x: jax.lax.scan(lambda state, row: (0.1 * b * state + row,) * 2, 0.0, x)[1],
}


@pytest.mark.parametrize(("name", "rows"), list(zip(AMBIGUOUS, ["fewer", "same"] * 4, strict=True)))
def test_dependence_between_rows_is_rejected(name, rows):
    with pytest.raises(ld.ModelError, match="ambiguous"):
        predict_y(build_regression(AMBIGUOUS[name]), x=NEW_ROWS[rows])


def test_dependence_beyond_a_parameter_threshold_is_rejected():
    with pytest.raises(ld.ModelError, match="ambiguous"):
        predict_y(build_regression(lambda b, x: jnp.maximum(b - 1, 0) * jnp.cumsum(x)), x=NEW_ROWS["fewer"])


def test_dependence_between_unbound_observations_is_rejected():
    model = SLOPE + ld.likelihood(y=lambda b, x: ld.Normal(b * x, 1)) + ld.derived(centered=lambda y: y - y.mean())
    with pytest.raises(ld.ModelError, match="ambiguous"):
        predict_y(model.given(x=X), x=NEW_ROWS["fewer"])


def test_series_continues_after_training_rows():
    kernel = build_regression(lambda b, x: b * jnp.cumsum(x - x.mean()) + jnp.arange(len(x)))
    x = np.r_[X, 7, 8]
    np.testing.assert_allclose(predict_y(kernel, x=x), 2 * np.cumsum(x - X.mean()) + np.arange(14), atol=1e-7)
    with pytest.raises(ld.ModelError, match="row index"):
        predict_y(build_regression(lambda b, x: b * x + jnp.arange(len(x))), x=[7.0, 8])


def test_continuation_rejects_value_anchored_to_last_row():
    with pytest.raises(ld.ModelError, match="ambiguous"):
        predict_y(build_regression(lambda b, x: b * x + jnp.linspace(0, 1, len(x))), x=np.r_[X, 7, 8])


@pytest.mark.parametrize(
    "compute_mean",
    [
        lambda b, x: jax.lax.map(lambda row: b * row / len(x), x),
        lambda b, x: jax.lax.cond(b > 0, lambda: b * x / len(x), lambda: x),
        lambda b, x: b * (x.astype(int) - len(x) // 2),
    ],
    ids=["scan", "cond", "integer"],
)
def test_row_count_that_cannot_be_substituted_is_rejected(compute_mean):
    with pytest.raises(ld.ModelError, match="row count"):
        predict_y(build_regression(compute_mean), x=NEW_ROWS["fewer"])


def test_row_count_keeps_training_value_when_integers_change():
    model = SLOPE + ld.prior(u=lambda group_count: ld.Normal(0, 1).expand([group_count]))
    model += ld.likelihood(y=lambda b, u, x, power: dist.Delta(b * x**power / len(x) + u.mean()))
    kernel, draws = model.given(x=X, group_count=3, power=1), DRAWS | {"u": np.zeros((1, 2, 3))}
    actual = ld.simulate(kernel, draws, data={"x": [3.0, 6], "group_count": 5, "power": 2}, resample="u", seed=0)
    np.testing.assert_allclose(actual["y"][0, 0], np.array([1.5, 6]) + actual["u"][0, 0].mean(), atol=1e-7)


def test_mean_over_resized_parameter_uses_new_size():
    model = SLOPE + ld.prior(e=lambda x: ld.Normal(0, 1).expand([len(x)]))
    model += ld.likelihood(y=lambda b, e, x: dist.Delta(b * x / len(x) + e.mean()))
    actual = ld.simulate(model.given(x=X), DRAWS, data={"x": [3.0, 6]}, resample="e", seed=0)
    np.testing.assert_allclose(actual["y"][0, 0], np.array([0.5, 1]) + actual["e"][0, 0].mean(), atol=1e-7)


def test_replaced_row_count_in_arithmetic_is_rejected():
    model = SLOPE + ld.likelihood(y=lambda b, x, n: dist.Delta(b * x / n))
    with pytest.raises(ld.ModelError, match="change 'n'"):
        predict_y(model.given(x=X, n=12), x=[3.0, 6], n=2)


@pytest.mark.parametrize(("old", "new"), [(np.arange(12), [12.5, 14]), (np.arange(12.0), [12, 14])])
def test_statistics_are_kept_between_integers_and_floats(old, new):
    kernel = build_regression(lambda b, x: b * (x - x.min()) / jnp.ptp(x), x=old)
    np.testing.assert_allclose(predict_y(kernel, x=new), 2 * np.array(new) / 11, atol=1e-7)


@pytest.mark.parametrize("rows", ["fewer", "same"])
@pytest.mark.parametrize(
    "compute_value", [lambda b, x: jnp.cumsum(b * x), lambda b, x, y: y.mean() + b * x], ids=["cumsum", "outcome"]
)
def test_derived_column_that_mixes_rows_is_rejected(compute_value, rows):
    kernel = build_regression(lambda b, x: b * x, y=np.sin(X)) + ld.derived(value=compute_value)
    with pytest.raises(ld.ModelError, match=r"ambiguous.*without\('value'\)"):
        predict_y(kernel, x=NEW_ROWS[rows])


def test_row_wise_loops_and_indexing_are_accepted():
    def compute_mean(b, x):
        root = jax.lax.fori_loop(0, 40, lambda _, value: (value + x**2 / value) / 2, jnp.ones(len(x)))
        return b * root + jnp.stack([x, -x], 1)[jnp.arange(len(x)), (x > 3).astype(int)] + np.ones(len(x))

    np.testing.assert_allclose(predict_y(build_regression(compute_mean), x=[2.0, 9]), [7, 10], atol=1e-7)


def test_ode_keeps_its_time_origin():
    kernel = build_regression(lambda b, x: odeint(lambda y, t, b: b, 1.0, x, b), x=np.arange(12.0))
    np.testing.assert_allclose(predict_y(kernel, x=[0.0, 0.5, 20]), [1, 2, 41], atol=1e-6)
    with pytest.raises(ld.DataError, match="Start the new 'x'"):
        predict_y(kernel, x=[12.0, 13, 14])


def test_data_read_only_through_statistic_are_rejected():
    with pytest.raises(ld.ModelError, match="no effect"):
        predict_y(build_regression(lambda b, x: b * x.mean()), x=X + 1)


# Joint distributions over rows


def compute_covariance(b, x, center, library=jnp):
    return library.exp(-0.5 * ((x[:, None] - x) / b) ** 2) + 0.1 * library.outer(x - center, x - center)


def add_noise(matrix):
    return matrix + 0.01 * np.eye(len(matrix))


JOINT = {
    "normal": lambda b, x: ld.MultivariateNormal(0.3 * x, add_noise(compute_covariance(b, x, x.mean()))),
    "student": lambda b, x: ld.MultivariateStudentT(
        3.0, 0.3 * x, jnp.linalg.cholesky(add_noise(compute_covariance(b, x, x.mean())))
    ),
}


@pytest.mark.parametrize(
    ("family", "rows", "is_latent"), [("normal", "same", False), ("student", "one", False), ("normal", "fewer", True)]
)
def test_new_rows_are_conditioned_on_training_rows(family, rows, is_latent):
    x, y, draws = NEW_ROWS[rows], np.sin(X), {"b": np.full((1, 4000), 2.0)}
    if is_latent:
        model = SLOPE + ld.prior(f=JOINT[family]) + ld.likelihood(y=lambda f: dist.Delta(f))
        draws["f"] = np.tile(y, (1, 4000, 1))
    else:
        model = SLOPE + ld.likelihood(y=JOINT[family])
    actual = ld.simulate(model.given(x=X, y=y), draws, data={"x": x}, seed=0)["y"][0]
    joint = add_noise(compute_covariance(2.0, np.r_[X, x], X.mean(), np))
    weights, residual = np.linalg.solve(joint[:12, :12], joint[:12, 12:]), y - 0.3 * X
    factor = np.linalg.cholesky(joint[12:, 12:] - joint[12:, :12] @ weights)
    whitened = np.linalg.solve(factor, (actual - 0.3 * x - residual @ weights).T).ravel()
    scale = np.sqrt((3 + residual @ np.linalg.solve(joint[:12, :12], residual)) / 15)
    expected = stats.t(15, scale=scale) if family == "student" else stats.norm()
    assert stats.kstest(whitened, expected.cdf).pvalue > 1e-3


@pytest.mark.parametrize(
    ("likelihood", "message"),
    [
        (lambda b, x: ld.Dirichlet(jnp.exp(b * x)), "only for"),
        (lambda b, x: ld.MultivariateNormal(b * x, np.eye(12) + 1), "fixed size"),
        (
            lambda b, x: ld.MultivariateNormal(b * x, 0.5 ** abs(jnp.arange(len(x))[:, None] - jnp.arange(len(x)))),
            "order",
        ),
    ],
)
def test_joint_rows_without_exact_conditional_are_rejected(likelihood, message):
    kernel = (SLOPE + ld.likelihood(y=likelihood)).given(x=X, y=np.full(12, 1 / 12))
    with pytest.raises(ld.ModelError, match=message):
        predict_y(kernel, x=X + 1)


def test_multivariate_rows_stay_independent():
    likelihood = ld.likelihood(y=lambda b, x: ld.MultivariateNormal(b * x, NOISE_SCALE**2 * np.eye(2)))
    kernel = (SLOPE + likelihood).given(x=DESIGN, y=DESIGN)
    np.testing.assert_allclose(predict_y(kernel, x=DESIGN[:2] + 1), 2 * DESIGN[:2] + 2, atol=1e-7)


def test_parameter_for_each_row_must_be_resampled():
    model = SLOPE + ld.prior(e=ld.Normal(0, NOISE_SCALE).expand([12]))
    draws = DRAWS | {"e": np.ones((1, 2, 12))}
    kernel = (model + ld.likelihood(y=lambda b, x, e: dist.Delta(b * x + e))).given(x=X)
    for x in X + 1, [1.0]:
        with pytest.raises(ld.ModelError, match="resample='e'"):
            predict_y(kernel, draws, x=x)
    actual = ld.simulate(kernel, draws, data={"x": X + 1}, resample="e")["y"][0, 0]
    np.testing.assert_allclose(actual, 2 * X + 2, atol=1e-7)
    # The column that stays bound identifies the rows as the training rows.
    kernel = (model + ld.likelihood(y=lambda b, x, z, e: dist.Delta(b * x + z + e))).given(x=X, z=X)
    np.testing.assert_allclose(predict_y(kernel, draws, x=np.ones(12)), X + 3, atol=1e-7)


def test_kept_parameter_whose_prior_reads_new_rows_is_rejected():
    model = SLOPE + ld.prior(e=lambda b, x: ld.Normal(b * x, 1)) + ld.likelihood(y=lambda e: ld.Normal(e, 1))
    with pytest.raises(ld.ModelError, match="resample='e'"):
        predict_y(model.given(x=X), DRAWS | {"e": np.ones((1, 2, 12))}, x=X + 1)


# A fit with a kernel on other data

GAMES = ld.prior(b=ld.Normal(0, 10).expand([3]))
GAMES += ld.likelihood(y=lambda b, home, away: dist.Delta(b[home] - b[away]))
STRENGTHS = {"b": np.tile([0.0, 10, 30], (1, 4, 1))}


@pytest.mark.parametrize("is_saved", [False, True])
def test_levels_carry_over_from_fit(is_saved):
    fit = ld.Fit(STRENGTHS, kernel=GAMES.given(home=list("abc"), away=list("bca"), y=[-10.0, -20, 30]))
    fit = pickle.loads(pickle.dumps(fit)) if is_saved else fit
    np.testing.assert_allclose(predict_y(GAMES.given(home=["c"], away=["b"]), fit), [20], atol=1e-7)
    np.testing.assert_allclose(predict_y(GAMES, fit, home=["c"], away=["b"]), [20], atol=1e-7)
    result = ld.simulate(GAMES.given(home=["d", "c"], away=["b", "d"]), fit, seed=0)
    new_strength = result["b"][..., 3]
    np.testing.assert_allclose(result["y"], np.stack([new_strength - 10, 30 - new_strength], -1), atol=1e-7)


def test_new_groups_share_an_axis():
    kernel = GAMES.given(home=list("abc"), away=list("bca"), y=np.zeros(3))
    data = {"home": ["z", "a", "z"], "away": ["a", "b", "b"]}
    y = ld.simulate(kernel, STRENGTHS, data=data, resample="b", seed=0)["y"]
    np.testing.assert_allclose(y[..., 0] + y[..., 1], y[..., 2], atol=1e-7)


def test_labels_are_rejected_for_fit_of_codes():
    fit = ld.Fit(STRENGTHS, kernel=GAMES.given(home=[0, 1, 2], away=[1, 2, 0], y=[-10.0, -20, 30]))
    with pytest.raises(ld.DataError, match="sampled with numbers"):
        predict_y(GAMES.given(home=["c"], away=["b"]), fit)


def test_statistics_carry_over_from_fit():
    model = SLOPE + ld.likelihood(y=lambda b, x: ld.Normal(b * (x - x.mean()), NOISE_SCALE))
    fit = ld.Fit({"b": np.full((1, 4), 2.0)}, kernel=model.given(x=X, y=2 * (X - X.mean())))
    np.testing.assert_allclose(predict_y(model.given(x=[9.0]), fit), 2 * (9 - X.mean()), atol=1e-7)
    np.testing.assert_allclose(predict_y(model.given(x=[9.0]), dict(fit)), 0, atol=1e-7)
    saved = pickle.loads(pickle.dumps(fit))
    np.testing.assert_allclose(predict_y(fit.kernel, saved, x=[9.0]), 2 * (9 - X.mean()), atol=1e-7)
    with pytest.raises(ld.DataError, match="training values are not available"):
        predict_y(model.given(x=[9.0]), saved)
    with pytest.raises(ld.DataError, match="another model"):
        predict_y(build_regression(lambda b, x: b + x), fit)


def test_frame_without_required_column_is_rejected():
    model = SLOPE + ld.likelihood(y=lambda b, x, rate: dist.Delta(b * x + rate))
    kernel = model.given(pd.DataFrame({"x": X, "rate": X, "y": X}))
    for frame in {"x": X, "Rate": X}, {"x": [1.0]}:
        with pytest.raises(ld.DataError, match="'rate'"):
            ld.simulate(kernel, DRAWS, data=pd.DataFrame(frame))
    actual = ld.simulate(kernel, DRAWS, data=pd.DataFrame({"x": [1.0], "rate": [3.0], "id": [0]}))["y"]
    np.testing.assert_allclose(actual, 5, atol=1e-7)
