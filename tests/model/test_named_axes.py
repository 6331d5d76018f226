import numpy as np
import pandas as pd
import pytest
from scipy import stats

import logdens as ld
from logdens.model.axis_names import find_axis_names

Y = np.array([0.3, 1.1, -0.4, 0.9])
SPEAKERS = ["cy", "al", "bo", "al"]
MODEL = ld.prior(tau=ld.HalfNormal(1), b=lambda tau: ld.Normal(0, tau).expand(["speaker"])) + ld.likelihood(
    y=lambda b, speaker: ld.Normal(b[speaker], 1)
)
KERNEL = MODEL.given(speaker=SPEAKERS, y=Y)
B = np.array([0.5, -1.0, 2.0])


def get_row_names(kernel):
    draws = {name: np.ones((2, 4, *shape)) for name, shape in kernel.parameters.items()}
    fit = ld.Fit(draws, kernel=kernel)
    return {name: [axis and list(axis.levels) for axis in axes] for name, axes in fit.labels.items()}


@pytest.mark.parametrize("speakers", [SPEAKERS, [305, 7, 12, 7], pd.Categorical(SPEAKERS)])
def test_column_sizes_and_labels_axis(speakers):
    kernel = MODEL.given(speaker=speakers, y=Y)
    assert kernel.terms(tau=1.0, b=B)["y"] == pytest.approx(stats.norm.logpdf(Y, B[[2, 0, 1, 0]]).sum())
    assert get_row_names(kernel) == {"b": [sorted(set(speakers))]}


def test_axes_need_no_indexing_term():
    kernel = ld.prior(m=ld.Normal(0, 1).expand([2, "item"]), w=ld.Dirichlet(np.ones(2)).expand("item"))
    kernel = kernel.given(item=["u", "v", "w", "v"])
    assert kernel.parameters == {"m": (2, 3), "w": (3, 2)}
    assert get_row_names(kernel) == {"m": [None, [*"uvw"]], "w": [[*"uvw"], None]}
    assert "m[2, 3] ~ Normal(0, 1)" in repr(kernel)


COLUMN, COLUMNS, NORMAL = "item", ["age", "dose"], ld.Normal(0, 1)


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda x: NORMAL.expand([len(x), "speaker", COLUMN]), {"speaker", "item"}),
        (lambda: NORMAL.expand(batch_shape=("a", "b", "c")), {"a", "b", "c"}),
        (lambda: NORMAL.expand([*COLUMNS, 2]).mask("other"), {"age", "dose"}),
        (lambda: NORMAL.expand([len(COLUMNS)]), set()),
        (lambda batch: NORMAL.expand([batch["count"], batch[COLUMN].size]), set()),
    ],
)
def test_only_sizes_count_as_axis_names(function, expected):
    assert find_axis_names(function) == expected


def test_columns_on_one_axis_share_integer_levels():
    model = ld.prior(skill=ld.Normal(0, 1).expand(["home"]))
    model += ld.likelihood(y=lambda skill, home, away: ld.Normal(skill[home] - skill[away], 1))
    kernel = model.given(home=[1, 1, 2, 2], away=[2, 3, 3, 1], y=Y)
    assert kernel.levels == {"home": [1, 2, 3], "away": [1, 2, 3]}
    assert kernel.terms(skill=B)["y"] == pytest.approx(stats.norm.logpdf(Y, B[[0, 0, 1, 1]] - B[[1, 2, 2, 0]]).sum())


def test_group_level_table_adds_levels():
    model = MODEL.without("b") + ld.prior(b=lambda tau, age: ld.Normal(age, tau).expand(["speaker"]))
    speakers = pd.DataFrame({"speaker": ["di", "cy", "al", "bo"], "age": [4.0, 3, 1, 2]})
    for kernel in (
        model.given(speakers).given({"speaker": SPEAKERS, "y": Y}),
        model.given(speaker=SPEAKERS, y=Y).given(speakers),
    ):
        assert kernel.parameters["b"] == (4,)
        assert kernel.data["age"].tolist() == [1, 2, 3, 4]


def test_rows_that_are_the_groups_keep_their_labels():
    model = ld.prior(theta=ld.Normal(0, 1).expand(["school"])) + ld.likelihood(y=lambda theta: ld.Normal(theta, 1))
    kernel = model.given(school=["c", "a", "b"], y=Y[:3])
    assert get_row_names(kernel) == {"theta": [["c", "a", "b"]]}
    assert kernel.data["y"].tolist() == Y[:3].tolist()
    assert kernel.given(pd.DataFrame({"school": ["a", "b", "c"], "y": [1, 2, 3.0]})).data["y"].tolist() == [3, 1, 2]
    with pytest.raises(ld.DataError, match="not in the order of its levels"):
        kernel.given(school=["a", "b", "c"], y=Y[:3]).unconstrained()


def test_design_frame_labels_coefficients():
    design = pd.DataFrame({"one": 1.0, "dose": [0.0, 1, 2, 3]})
    priors = ld.prior(beta=ld.Normal(0, 1).expand(["X"]), other=ld.Normal(0, 1).expand([2]))
    kernel = (priors + ld.likelihood(y=lambda beta, X: ld.Normal(X @ beta, 1))).given(X=design, y=Y)
    assert get_row_names(kernel) == {"beta": [["one", "dose"]]}
    second = ld.likelihood(z=lambda beta, W: ld.Normal(W @ beta, 1)).given(W=design[["dose", "one"]], z=Y)
    with pytest.raises(ld.DataError, match="pairs them by position"):
        (kernel + second).unconstrained()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ld.prior(b=ld.Normal(0, 1).expand(["speakr"])).parameters, "no such column is bound"),
        (lambda: ld.prior(b=ld.Normal(0, 1).expand(["x"])).given(x=Y).parameters, "neither labels nor a matrix"),
        (lambda: ld.Normal(0, 1).expand(["speaker"]).to_event(), "known only inside a model"),
    ],
)
def test_invalid_axis_is_rejected(call, message):
    with pytest.raises(ld.LogdensError, match=message):
        call()
