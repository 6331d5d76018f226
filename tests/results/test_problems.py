import numpy as np
import pytest
from scipy.signal import lfilter

import logdens as ld

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def draw_noise(*shape):
    return np.random.default_rng(0).normal(size=shape)


def draw_autocorrelated(*shape):
    return lfilter([1], [1, -0.97], draw_noise(*shape), axis=1)


def replace_at(array, index, value):
    array[index] = value
    return array


@pytest.mark.parametrize(
    "draws",
    [
        draw_noise(4, 1000),
        draw_noise(1, 1000),
        draw_noise(4, 1000) / draw_noise(4, 1000)[::-1],
        np.tril(draw_noise(4, 1000, 2, 2)),
        draw_noise(4, 1000, 3) * 1e-30,
    ],
    ids=["normal", "one chain", "heavy tails", "structural zeros", "tiny"],
)
def test_converged_draws_have_no_problems(draws, recwarn):
    fit = ld.Fit(
        {"x": draws, "simplex_of_one": np.ones((*draws.shape[:2], 1)), "empty": draw_noise(*draws.shape[:2], 0)}
    )
    fit.warn()
    assert (fit.ok, fit.problems, len(recwarn)) == (True, [], 0)


@pytest.mark.parametrize(
    ("draws", "message", "quick"),
    [
        (replace_at(draw_noise(4, 1000, 3), (0, ..., 2), 3 + draw_noise(1000)), "R-hat of x[2] is", True),
        (draw_noise(4, 1000) * [[1], [1], [1], [3]], "R-hat of x is", False),
        (draw_noise(1, 1000) + np.linspace(0, 3, 1000), "R-hat of x is", True),
        (np.ones((4, 1000)) * [[1], [2], [3], [4]], "R-hat of x is", True),
        (np.full((4, 1000, 2), 0.5), "never moved", True),
        (replace_at(draw_noise(4, 1000), (1, 7), np.nan), "NaN or infinite", True),
        (replace_at(draw_noise(4, 1000), (1, 7), np.inf), "NaN or infinite", True),
        (draw_noise(4, 60), "effective sample size of x is only", False),
        (draw_noise(4, 3), "too short to diagnose", False),
        (draw_noise(1, 1), "too short to diagnose", False),
    ],
)
def test_unconverged_draws_report_cause(draws, message, quick):
    fit = ld.Fit({"x": draws})
    assert not fit.ok
    assert message in " ".join(fit.problems)
    assert message in str(fit.summary())
    assert (message in " ".join(fit.quick_problems())) == quick


@pytest.mark.parametrize(
    ("stats", "message"),
    [
        ({"diverging": replace_at(np.zeros((4, 1000), bool), (2, 5), True)}, "1 of 4,000 transitions diverged"),
        ({"num_steps": np.where(draw_noise(4, 1000) > 0, 31, 7)}, "maximum tree depth of 5"),
        ({"energy": draw_autocorrelated(4, 1000)}, "E-BFMI is 0.0"),
    ],
)
def test_sampler_statistics_report_problems(stats, message):
    (problem,) = ld.Fit({"x": draw_noise(4, 1000)}, stats, settings={"max_tree_depth": 5}).problems
    assert message in problem


def test_quick_problems_share_one_warning():
    fit = ld.Fit(
        {"x": draw_autocorrelated(4, 100)}, {"diverging": np.ones((4, 100), bool)}, known_problems=["Bad data."]
    )
    with pytest.warns(ld.LogdensWarning, match=r"Bad data.*diverged.*R-hat") as caught:
        fit.warn()
    assert [warning.filename for warning in caught] == [__file__]


def test_many_short_chains_use_nested_rhat():
    draws = draw_noise(1024, 5)
    assert ld.Fit({"x": draws}, superchains=8).ok
    remembering = ld.Fit({"x": draws + (np.arange(1024) % 8)[:, None] / 4}, superchains=8)
    assert "Nested R-hat of x" in remembering.quick_problems()[0]
    assert "Nested R-hat of x" in remembering.problems[0]


def test_rhat_limit_allows_for_many_parameters():
    fit = ld.Fit({"x": draw_noise(4, 200, 600)})
    assert fit.summary()["x", "rhat"].max() > 1.01
    assert fit.ok


def test_nan_in_derived_quantity_is_not_a_problem():
    fit = ld.Fit({"x": draw_noise(4, 1000), "root": np.where(draw_noise(4, 1000) > 0, 1.0, np.nan)}, parameters=["x"])
    assert fit.ok
    assert np.isnan(fit.summary()["root", "mean"])
