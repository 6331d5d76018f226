import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pytest
from scipy import special, stats

import logdens as ld
from logdens.model.kernel import rebind_data
from logdens.model.label_array import LabelArray

ARM = ["treated", "control", "placebo", "treated"]
IS_TREATED = np.array([1.0, 0.0, 0.0, 1.0])
SLOPE = ld.prior(b=ld.Flat())
REGRESSION = SLOPE + ld.likelihood(y=lambda b, x: ld.Normal(b * x, 1))
MEANS = ld.prior(b=ld.Flat(ld.real(3)))
B = np.array([1.0, 10.0, 100.0])
GAMES = {"home": ["b", "b", "c"], "away": ["a", "c", "a"]}


def evaluate_rows(function, **data):
    """The values of a function of data, which a raw likelihood returns unchanged."""
    return ld.log_likelihood(function, name="rows").given(**data).pointwise()["rows"]


@pytest.mark.parametrize(
    "function",
    [
        lambda arm: arm == "treated",
        lambda arm: "treated" == arm,  # noqa: SIM300
        lambda arm: np.str_("treated") == arm,
        lambda arm: ~(arm != "treated"),
        lambda arm: (arm[:, None] == np.arange(3))[:, 2],
        lambda arm: jnp.asarray(arm) == "treated",
        lambda arm: (arm[::-1] == "treated")[::-1],
        lambda arm: (arm.reshape(2, 2).T == "treated").T.ravel(),
        lambda arm: (arm[:, None] == np.array(["control", "treated"]))[:, 1],
        lambda arm: arm == arm[0],
        lambda arm: jax.nn.one_hot(arm, 3)[:, 2],
    ],
)
def test_label_comparison(function):
    np.testing.assert_array_equal(evaluate_rows(function, arm=ARM), IS_TREATED)


@pytest.mark.parametrize("function", [lambda dose: dose == 2, lambda dose: np.int64(2) == dose, lambda dose: dose != 1])
def test_numeric_categories_compare_by_label(function):
    np.testing.assert_array_equal(evaluate_rows(function, dose=pd.Categorical([2, 1, 1, 2])), IS_TREATED)


def test_columns_with_different_levels_compare_by_label():
    np.testing.assert_array_equal(evaluate_rows(lambda u, v: u == v, u=list("abc"), v=list("bbd")), [0, 1, 0])
    np.testing.assert_array_equal(evaluate_rows(lambda u, v: jnp.equal(u, v), u=list("abc"), v=list("bbd")), [0, 1, 0])
    np.testing.assert_array_equal(evaluate_rows(lambda arm, name: arm == name, arm=ARM, name="treated"), IS_TREATED)


@pytest.mark.parametrize("arm", [list("baab"), pd.Categorical(list("abba"), list("bac"))])
def test_codes_of_two_levels_or_of_a_declared_order_compare_with_integers(arm):
    np.testing.assert_array_equal(evaluate_rows(lambda arm: arm == 1, arm=arm), IS_TREATED)


def test_declared_order_supports_inequalities():
    size = pd.Categorical(["high", "low", "medium"], ["low", "medium", "high"])
    np.testing.assert_array_equal(evaluate_rows(lambda size: size >= "medium", size=size), [1, 0, 1])


def test_labels_pass_through_derived_quantities_and_apply():
    model = SLOPE + ld.derived(row_arm=lambda arm, subject: arm[subject])
    model += ld.likelihood(y=lambda b, row_arm: ld.Normal(b * (row_arm == "treated"), 1))
    kernel = model.given(arm=ARM, subject=[3, 1], y=[2.0, 0.0])
    assert kernel(b=2.0) == pytest.approx(2 * stats.norm.logpdf(0))
    fit = ld.Fit({"b": np.full((2, 4), 3.0)}, kernel=kernel)
    np.testing.assert_array_equal(fit.apply(lambda b, arm: b * (arm == "treated"))[0, 0], 3 * IS_TREATED)
    with pytest.raises(ld.DataError, match="Did you mean 'treated'"):
        fit.apply(lambda arm: arm == "treatd")
    with pytest.raises(ld.DataError, match="arithmetic"):
        fit.apply(lambda b, arm: b * arm)


def test_same_shape_with_other_levels_is_traced_again():
    model = ld.log_likelihood(lambda arm: arm == "b", name="rows")
    for arm in ["a", "b"], ["c", "b"]:
        kernel = model.given(arm=arm)
        np.testing.assert_array_equal(kernel.pointwise()["rows"], [0, 1])
        np.testing.assert_array_equal(jax.jit(lambda kernel: kernel.pointwise()["rows"])(kernel), [0, 1])


def test_concrete_codes_compare_by_label():
    kernel = ld.log_likelihood(lambda arm: arm == "treated").given(arm=ARM)
    labels = LabelArray(kernel.data["arm"], kernel.model.levels["arm"])
    np.testing.assert_array_equal(labels[1:] == "treated", IS_TREATED[1:])
    np.testing.assert_array_equal(kernel.given(arm=labels[::-1]).data["arm"], [2, 1, 0, 2])


@pytest.mark.parametrize(
    ("function", "x", "message"),
    [
        (lambda x: x == "treatd", ARM, "Did you mean 'treated'"),
        (lambda x: x == 1, ARM, "compared with 1, which is not a level"),
        (lambda x: x != np.int64(1), ARM, "which is not a level"),
        (lambda x: x == 0, pd.Categorical([1, 2]), "not a level"),
        (lambda x: x == 1, ["1", "2"], "not a level"),
        (lambda x: x == "treated", [0, 1], "without labels"),
        (lambda x: jnp.roll(x, 1) == "treated", ARM, "without labels"),
        (lambda x: jax.vmap(lambda label: label != "treated")(x), ARM, "without labels"),
        (lambda x: x > "control", ARM, "no declared order"),
        (lambda x: x > 1, pd.Categorical([1, 2]), "compares those codes"),
        (lambda x: jnp.isin(x, jnp.array([1])), pd.Categorical([1, 2]), "compares those codes"),
        (lambda x: 2 * x, ARM, "arithmetic"),
        (lambda x: x[1:] - x.mean(), ARM, "arithmetic"),
        (lambda x: jnp.where(x, 1.0, 2.0), ARM, "arithmetic"),
        (lambda x: jax.lax.scan(lambda total, code: (total + code, total), 0.0, x)[0], ARM, "arithmetic"),
        (lambda x: 2.0 * x, ["only", "only"], "arithmetic"),
        (lambda x: jnp.where(~x, 1.0, 0.0), [0, 1], "~ turns"),
    ],
)
def test_misused_labels_rejected(function, x, message):
    with pytest.raises(ld.DataError, match=message):
        evaluate_rows(function, x=x)


@pytest.mark.parametrize(
    "x",
    [
        ["0.5%", "1%"],
        ["$1,000", "$20"],
        ["0,13", "0,2"],
        ["2020-01-01", "2021-06-01"],
        ["Jan 3", "Feb 9"],
        ["5 mg", "10 mg"],
        ["1", "2"],
        pd.Categorical([1, 2]),
        pd.Categorical(pd.to_datetime(["2020-01-01", "2021-06-01"])),
    ],
)
def test_two_levels_that_spell_numbers_rejected_in_arithmetic(x):
    with pytest.raises(ld.DataError, match="arithmetic"):
        REGRESSION.given(x=x, y=[0.0, 1.0])(b=1.0)


@pytest.mark.parametrize("x", [["control", "treated"], ["arm1", "arm2"], ["0", "1"], pd.Categorical([False, True])])
def test_two_levels_serve_as_indicator(x):
    assert REGRESSION.given(x=x, y=[0.0, 3.0])(b=3.0) == pytest.approx(2 * stats.norm.logpdf(0))


def test_codes_may_be_combined_into_an_index():
    rows = evaluate_rows(lambda u, v: (10.0 * jnp.arange(6))[2 * u + v], u=list("abc"), v=list("yxy"))
    np.testing.assert_array_equal(rows, [10, 20, 50])


def test_raw_term_scores_labels():
    kernel = (MEANS + ld.log_likelihood(lambda b, y: ld.Categorical(logits=b).log_prob(y))).given(y=list("abc"))
    assert kernel(b=B / 100) == pytest.approx(special.log_softmax(B / 100).sum())


def test_labels_rejected_as_mask():
    model = SLOPE + ld.likelihood(y=lambda b, status: ld.Normal(b, 1).mask(status))
    with pytest.raises(ld.DataError, match="mask"):
        model.given(y=[0.0, 9.0], status=["keep", "skip"])(b=0.0)


BINARY = SLOPE + ld.likelihood(y=lambda b: ld.Bernoulli(logits=b))
ORDINAL = SLOPE + ld.likelihood(y=lambda b: ld.OrderedLogistic(b, np.array([-1.0, 1.0])))
NOMINAL = SLOPE + ld.likelihood(y=lambda b: ld.Categorical(logits=b * jnp.arange(3)))
GRADES = ["low", "medium", "high"]


@pytest.mark.parametrize(
    ("model", "y", "codes"),
    [
        (BINARY, ["yes", "no", "yes"], [1, 0, 1]),
        (BINARY, pd.Categorical(["yes"] * 3, ["no", "yes"]), [1, 1, 1]),
        (ORDINAL, pd.Categorical(["high", "low", "high"], GRADES), [2, 0, 2]),
        (ORDINAL, pl.Series(["high", "low", "high"], dtype=pl.Enum(GRADES)), [2, 0, 2]),
        (ORDINAL, pd.Categorical([3, 1, 2]), [2, 0, 1]),
        (NOMINAL, ["c", "a", "b"], [2, 0, 1]),
    ],
)
def test_labelled_outcome_equals_its_codes(model, y, codes):
    assert model.given(y=y).terms(b=0.4) == model.given(y=codes).terms(b=0.4)


@pytest.mark.parametrize(
    ("model", "y", "message"),
    [
        (BINARY, ["yes"] * 3, "two levels"),
        (BINARY, pd.Categorical([1] * 3), "two levels"),
        (BINARY, pd.Categorical([1, 0, 1], [1, 0]), "would count 0 as 1"),
        (ORDINAL, GRADES, "declared order"),
        (ORDINAL, pd.Series(GRADES, dtype="category"), "declared order"),
        (ORDINAL, pd.Categorical([1, 3, 3]), "2 of the 3 classes"),
        (NOMINAL, ["c", "b", "b"], "2 of the 3 classes"),
    ],
)
def test_ambiguous_outcome_rejected(model, y, message):
    with pytest.raises(ld.DataError, match=message):
        model.given(y=y)(b=0.4)


@pytest.mark.parametrize(
    "difference",
    [
        lambda b, home, away: b[home] - b[away],
        lambda b, home, away: jnp.log(jnp.exp(b / 9))[home] * 9 - jnp.take(b, away),
        lambda b, home, away: (jax.nn.one_hot(home, 3) - jax.nn.one_hot(away, 3)) @ b,
        lambda b, home, away: b[jnp.stack([home, away], 1)] @ jnp.array([1.0, -1.0]),
        lambda b, home, away: (b[:, None] - b)[home, away],
        lambda b, home, away: jax.vmap(lambda i, j: b[i] - b[j])(home, away),
        lambda b, home, away: jax.lax.map(lambda pair: b[pair[0]] - b[pair[1]], (home, away)),
        lambda b, home, away: jax.checkpoint(lambda b, i: b[i])(b, home) - b[away],
        lambda b, home, away: jnp.sort(b)[home] - jnp.sort(b)[away],
        lambda b, home, away: b[home] - b[away] + 1000 * (home == "a"),
    ],
)
def test_columns_that_index_one_axis_share_levels(difference):
    kernel = (MEANS + ld.log_likelihood(difference, name="rows")).given(GAMES)
    assert kernel.levels == {"home": list("abc"), "away": list("abc")}
    np.testing.assert_allclose(kernel.pointwise(b=B)["rows"], [9, -90, 99])


HOME = MEANS + ld.log_likelihood(lambda b, home: b[home], name="first")
AWAY = ld.log_likelihood(lambda b, away: -b[away], name="second")


@pytest.mark.parametrize(
    "build",
    [
        lambda: (HOME + AWAY).given(home=GAMES["home"]).given(away=GAMES["away"]),
        lambda: HOME.given(GAMES) + AWAY.given(GAMES),
        lambda: (HOME + AWAY).given(GAMES) + ld.derived(_home=lambda home: home).given(GAMES),
    ],
)
def test_levels_are_shared_across_calls_and_sums(build):
    kernel = build()
    assert kernel.levels == {"home": list("abc"), "away": list("abc")}
    assert kernel(b=B) == pytest.approx(18)
    assert ld.Fit({"b": np.zeros((2, 4, 3))}, kernel=kernel).labels["b"][0].levels == tuple("abc")


def test_levels_are_shared_before_sizes_are_bound():
    model = ld.prior(b=lambda team_count: ld.Normal(0, 1).expand([team_count]))
    model += ld.likelihood(y=lambda b, home, away: ld.Normal(b[home] - b[away], 1))
    assert model.given(GAMES).levels["home"] == list("abc")


def test_separate_axes_keep_separate_levels():
    model = ld.prior(u=ld.Normal(0, 1).expand([2]), v=ld.Normal(0, 1).expand([2]))
    model += ld.likelihood(y=lambda u, v, home, away: ld.Normal(u[home] + v[away] + (home == away), 1))
    assert model.given(GAMES, y=np.zeros(3)).levels == {"home": ["b", "c"], "away": ["a", "c"]}


def test_declared_order_is_shared_and_must_agree():
    home = pd.Categorical(GAMES["home"], list("cba"))
    kernel = (HOME + AWAY).given(home=home, away=GAMES["away"])
    assert kernel.levels["away"] == list("cba")
    assert pickle.loads(pickle.dumps(kernel.model.levels["away"])).is_declared
    with pytest.raises(ld.DataError, match="declares the order"):
        (HOME + AWAY).given(home=home, away=pd.Categorical(GAMES["away"], list("acb")))
    with pytest.raises(ld.DataError, match="has the label 'z'"):
        (HOME + AWAY).given(home=home, away=list("zaa"))


def test_rebind_uses_given_levels():
    kernel = HOME.given(home=["c"])
    assert rebind_data(kernel, levels={"home": list("abc")})(b=B) == 100
    assert rebind_data(kernel, {"home": ["z", "y"]}, reset=["home"]).levels == {"home": ["y", "z"]}
    with pytest.raises(ld.DataError, match="unseen label 'c'"):
        rebind_data(kernel, levels={"home": list("ab")})


def test_integer_categories_that_look_like_indices_rejected():
    with pytest.raises(ld.DataError, match="integer labels 0, 2"):
        HOME.given(home=pd.Categorical([0, 2]))(b=B)


def test_labels_are_bound_inside_a_transformation():
    model = MEANS + ld.likelihood(y=lambda b, home, away: ld.Normal(b[home] - b[away] * (away != "c"), 1))
    gradient = jax.jit(jax.grad(lambda y: model.given(GAMES, y=y)(b=B)))(jnp.zeros(3))
    np.testing.assert_allclose(gradient, [9, 10, 99], rtol=1e-6)


def test_numeric_categories_compared_with_numeric_column_rejected():
    with pytest.raises(ld.DataError, match="compares those codes"):
        evaluate_rows(lambda dose, limit: dose == limit, dose=pd.Categorical([1, 2]), limit=[1, 1])


CELLS = ld.prior(b=ld.Flat(ld.real(6)))
SIDES = ["left", "right", "right"]


@pytest.mark.parametrize(
    "select",
    [
        lambda b, team, side: b[2 * team + side],
        lambda b, team, side: b[side + team * np.int32(2)],
        lambda b, team, side: b[2 * team + (side == "right")],
        lambda b, team, side: b[2 * (team + 1) + side - 2],
        lambda b, team, side: b.reshape(3, 2).T.ravel()[team + len(b) // 2 * side],
        lambda b, team, side: jax.nn.one_hot(2 * team + side, 6) @ b,
        lambda b, team, side: b[jnp.ravel_multi_index((team, side), (3, 2), mode="clip")],
    ],
)
def test_columns_in_a_computed_index_share_levels(select):
    term = ld.log_likelihood(lambda b, home, away, side: select(b, home, side) - select(b, away, side), name="rows")
    kernel = (CELLS + term).given(GAMES, side=SIDES)
    assert kernel.levels == {"home": list("abc"), "away": list("abc"), "side": ["left", "right"]}
    np.testing.assert_array_equal(kernel.pointwise(b=np.arange(6.0) ** 2)["rows"], [4, -16, 24])


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda u, v: (b := 10.0 * jnp.arange(4))[u] + b[2 + v], [30, 30]),
        (lambda u, v: (10.0 * jnp.arange(3))[u + v], [10, 10]),
        (lambda u, v: (10.0 * jnp.arange(4))[(v.max() + 1) * u + v], [10, 20]),
    ],
)
def test_different_factors_in_one_index_keep_their_levels(function, expected):
    np.testing.assert_array_equal(evaluate_rows(function, u=list("ab"), v=list("yx")), expected)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda b, home, away, n: b[n * home] - b[n * away], "not affine in 'away'"),
        (lambda b, home, away: b[(home + 1) % 6] - b[away], "not affine in 'home'"),
        (lambda b, home, away: jnp.eye(3)[home] @ b[:3] - jnp.eye(3)[away] @ b[:3], "2 levels .* among 3 elements"),
        (lambda b, home, third: b[2 * home + third], "3 levels, but the index .* reserves 2"),
        (lambda b, home, away: (b[:3, None] - b[:3]).ravel()[3 * home + away], "2 levels .* among 3 elements"),
    ],
)
def test_ambiguous_computed_index_rejected(function, message):
    with pytest.raises(ld.DataError, match=message):
        (CELLS + ld.log_likelihood(function)).given(GAMES | {"n": np.int64(2), "third": list("xyz")})(b=np.zeros(6))


def test_unused_elements_require_an_exchangeable_axis_or_declared_levels():
    likelihood = ld.likelihood(y=lambda b, group: ld.Normal(b[group] + (group == "b"), 1))
    data = {"group": ["b", "c"], "y": [11.0, 100.0]}
    exchangeable = ld.prior(z=ld.Normal(0, 1).expand([3])) + ld.derived(b=lambda z: 2 * z) + likelihood
    assert exchangeable.given(data).terms(z=[5, 50, 0])["y"] == pytest.approx(2 * stats.norm.logpdf(0))
    model = ld.prior(b=ld.Normal(B, 1)) + likelihood
    with pytest.raises(ld.DataError, match=r"2 levels \('b', 'c'\) but select among 3 elements"):
        model.given(data)(b=B)
    declared = pd.Categorical(data["group"], list("abc"), ordered=True)
    assert model.given(data, group=declared)(b=B) == pytest.approx(5 * stats.norm.logpdf(0))
