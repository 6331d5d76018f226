import numpy as np
import pytest
from sampling.posteriors import assert_moments, build_regression, compute_slope_moments, simulate_counts

import logdens as ld

DATA_SETS = [simulate_counts(seed, slope) for seed, slope in enumerate([0.5, -1.0, 0.0, 2.0, 0.2, 1.0])]


def stack_data_sets(data_sets):
    return {name: np.array([data_set[name] for data_set in data_sets], float) for name in ("x", "y")}


@pytest.mark.parametrize("placement", ["threads", "vectorized"])
def test_data_sets_are_fitted_independently_and_errors_are_isolated(placement, compiles_nothing):
    data = stack_data_sets(DATA_SETS)
    fits = ld.sample_many(build_regression(), data, seed=0, placement=placement)
    for fit, data_set in zip(fits, DATA_SETS, strict=True):
        assert_moments(fit["slope"], *compute_slope_moments(data_set))
        np.testing.assert_array_equal(fit.kernel.data["y"], data_set["y"])

    data["x"][0, 7] = np.nan
    with compiles_nothing(), pytest.warns(ld.LogdensWarning, match="1 of 6 fits") as warnings:
        fits_with_error = ld.sample_many(build_regression(), data, seed=0, placement=placement)
    assert len(warnings) == 1
    assert np.isnan(fits_with_error[0]["slope"]).all()
    assert not fits_with_error[0].ok
    assert "row 7" in fits_with_error[0].problems[0]
    for before, after in zip(fits[1:], fits_with_error[1:], strict=True):
        np.testing.assert_allclose(after["slope"], before["slope"], atol=1e-9)


def test_equal_data_sets_get_independent_draws_and_may_share_covariates():
    first, second = ld.sample_many(
        build_regression().given(x=DATA_SETS[0]["x"]), {"y": [DATA_SETS[0]["y"]] * 2, "note": "ab"}, seed=0
    )
    assert abs(np.corrcoef(first["slope"].ravel(), second["slope"].ravel())[0, 1]) < 0.08
    assert_moments(second["slope"], *compute_slope_moments(DATA_SETS[0]))


def test_no_data_sets_give_no_fits():
    assert ld.sample_many(build_regression(), {"x": np.empty((0, 41)), "y": np.empty((0, 41))}) == []


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ([1, 2], "takes a mapping"),
        ({"x": 1.0, "y": [[1]]}, "'x' has no axis"),
        ({"x": DATA_SETS[0]["x"], "y": stack_data_sets(DATA_SETS)["y"]}, r"lengths \[41, 6\]"),
        ({"xx": [[1.0]]}, "Did you mean 'x'"),
        ({"y": stack_data_sets(DATA_SETS)["y"]}, "'x'"),
    ],
)
def test_error_in_every_data_set_is_raised(data, message):
    with pytest.raises(ld.LogdensError, match=message):
        ld.sample_many(build_regression(), data, seed=0)
