import pickle
import time

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import logdens as ld
from logdens.model.lowering import get_computation_paths

Y, OTHER_Y = np.array([0.3, 1.1, -0.4]), np.array([2.0, 1.5, 1.9])
MODEL = (
    ld.prior(m=ld.Normal(0, 2), s=ld.HalfNormal(1))
    + ld.derived(_scale=lambda s: 2 * s)
    + ld.likelihood(y=lambda m, _scale: ld.Normal(m, _scale))
)
GROUPED = (
    ld.prior(tau=ld.HalfNormal(1), b=lambda tau, age: ld.Normal(age, tau).expand(["speaker"]))
    + ld.likelihood(y=lambda b, speaker: ld.Normal(b[speaker], 1))
).given(speaker=["bo", "al", "bo"], y=Y, age=pd.Series([5.0, 3.0], pd.Index(["bo", "al"], name="speaker")))


def test_experiments_share_a_parameter():
    first, second = MODEL.given(y=Y).add_prefix("first", shared=["m"]), MODEL.add_prefix("second", shared="m")
    kernel = (first + second).given(second_y=OTHER_Y)
    assert kernel.terms(m=0.5, first_s=0.7, second_s=0.2) == pytest.approx(
        {
            "m": stats.norm.logpdf(0.5, 0, 2),
            "first_s": stats.halfnorm.logpdf(0.7),
            "first_y": stats.norm.logpdf(Y, 0.5, 1.4).sum(),
            "second_s": stats.halfnorm.logpdf(0.2),
            "second_y": stats.norm.logpdf(OTHER_Y, 0.5, 0.4).sum(),
        }
    )
    assert kernel.structure.derived == ("_first_scale", "_second_scale")
    rows = np.random.default_rng(0).normal(size=2000)
    expected = get_computation_paths(MODEL.given(y=rows).model)["y"]
    assert get_computation_paths(kernel.given(second_y=rows).model)["second_y"] == expected != "general"


def test_rename_swaps_names_and_keeps_weights_and_fixed_values():
    kernel = (0.5 * MODEL.given(y=Y)).fix(s=0.7)
    renamed = kernel.rename({"y": "a/b"}, m="s", s="m")
    assert list(renamed.terms(s=0.5)) == ["s", "a/b"]
    assert list(renamed.terms(s=0.5).values()) == list(kernel.terms(m=0.5).values())
    assert "m = 0.7" in repr(renamed)


def test_shared_raw_prior_counts_once():
    model = ld.log_prior(lambda a, b: -a - b, a=ld.real(), b=ld.real()) + ld.log_prior(lambda a: a)
    model += ld.log_likelihood(lambda a, y: a * y).given(y=3.0)
    kernel = sum(model.add_prefix(prefix, shared=["a", "b"]) for prefix in "pq")
    assert kernel.terms(a=1.0, b=2.0) == {"a, b": -3, "log_prior": 1, "p_log_likelihood": 3, "q_log_likelihood": 3}
    assert list(model.add_prefix("p").structure.terms) == ["p_a, p_b", "p_log_prior", "p_log_likelihood"]


def test_labels_trees_and_integrals_survive():
    marginal = ld.marginalize(GROUPED, "b", groups="speaker")
    renamed = marginal.add_prefix("first").rename(first_b="effect")
    assert list(renamed.structure.integrals) == ["integral over effect"]
    covariance = np.eye(3) + 0.25 * np.array([[1, 0, 1], [0, 1, 0], [1, 0, 1]])
    expected = stats.multivariate_normal([5, 3, 5], covariance).logpdf(Y) + stats.halfnorm.logpdf(0.5)
    assert renamed(first_tau=0.5) == pytest.approx(expected)
    reordered = pd.Series([7.0, 1.0], pd.Index(["bo", "al"], name="first_speaker"))
    assert renamed.given(first_age=reordered).data["first_age"].tolist() == [1, 7]
    fit = ld.Fit({"first_tau": np.ones((2, 4)), "effect": np.zeros((2, 4, 2))}, kernel=renamed)
    assert fit.labels["effect"][0] == ("first_speaker", ("al", "bo"))

    tree = ld.prior(net={"w": ld.Normal(0, 1)}) + ld.log_likelihood(lambda net, batch: net["w"] * batch["x"])
    tree = tree.given(batch={"x": 2.0}).add_prefix("p")
    assert tree.terms(p_net={"w": 3.0})["p_log_likelihood"] == 6
    assert list(tree.data) == ["p_batch.x"]


def test_names_with_other_characters_work_in_apply_and_arviz():
    kernel = MODEL.given(y=Y).rename(m="site/level", s="noise sd", y="site/y")
    fit = ld.Fit({"site/level": np.full((2, 4), 2.0), "noise sd": np.ones((2, 4))}, kernel=kernel)
    assert fit.apply(lambda site_level, noise_sd, site_y: site_level + noise_sd + site_y[0])[0, 0] == 3.3
    exported = fit.to_arviz()
    assert set(exported["posterior"].data_vars) == {"site_level", "noise sd"}
    assert exported["log_likelihood"]["site_y"].shape == (2, 4, 3)
    ambiguous = ld.Fit({"a/b": np.zeros((2, 4)), "a-b": np.zeros((2, 4)), "a_b/": np.zeros((2, 4))})
    with pytest.raises(ld.ModelError, match="any of 'a-b', 'a/b'"):
        ambiguous.apply(lambda a_b: a_b)
    with pytest.raises(ld.DataError, match="cannot become 'a_b'"):
        ld.Fit({"a/b": np.zeros((2, 4)), "a_b": np.zeros((2, 4))}).to_arviz()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: MODEL.rename(mm="level"), "no name 'mm' to rename. Did you mean 'm'"),
        (lambda: MODEL.rename(m="s"), "'m' and 's' would both be called 's'"),
        (lambda: MODEL.rename(m="a", y="a"), "would both be called 'a'"),
        (lambda: MODEL.rename(m=3), "must be a non-empty string"),
        (lambda: MODEL.rename("m"), "keywords or a dict"),
        (lambda: MODEL.add_prefix("p", shared=["mu"]), "no name 'mu' to share"),
        (lambda: MODEL.add_prefix(["m"]), "prefix must be"),
        (lambda: MODEL.add_prefix("p") + MODEL.add_prefix("p"), "'p_m' is declared twice"),
        (lambda: MODEL.add_prefix("p", "m") + 2 * MODEL.add_prefix("q", "m"), "'m' is declared twice"),
        (lambda: GROUPED.add_prefix("p", "b") + GROUPED.add_prefix("q", "b"), "'b' is declared twice"),
    ],
)
def test_invalid_names_are_rejected(call, message):
    with pytest.raises(ld.ModelError, match=message):
        call()


def test_partial_sums_are_independent():
    a, b, c = (ld.prior(**{name: ld.Normal(0, 1)}) for name in "abc")
    partial = a + b
    longer, other = partial + c, partial + ld.prior(c=ld.HalfNormal(1))
    assert [list(each.structure.terms) for each in (longer, partial, other)] == [[*"abc"], [*"ab"], [*"abc"]]
    assert list(pickle.loads(pickle.dumps(c + (a + b))).structure.terms) == [*"cab"]


def test_sum_takes_linear_time():
    term = ld.log_likelihood(lambda m, group: m[group]).given(group=["a", "b"])

    def measure_seconds(count):
        start = time.process_time()
        assert len(sum([term] * count).structure.terms) == count
        return time.process_time() - start

    # A quadratic sum would give a ratio of 64.
    assert min(measure_seconds(1600) for _ in range(2)) < 24 * measure_seconds(200)
