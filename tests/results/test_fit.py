import pickle
import sys
from pathlib import Path

import arviz
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
import xarray
from scipy import stats

import logdens as ld
from logdens.core.archive import write_archive

RNG = np.random.default_rng(0)
FRAME = pd.DataFrame({"speaker": ["bo", "ann", "$c^$"] * 8, "y": RNG.normal(size=24)})
FRAME.loc[4, "y"] = np.nan
FRAME["seen"] = FRAME["y"].notna()
MODEL = (
    ld.prior(z=ld.Normal(0, 1).expand([3]), scale=ld.HalfNormal(2))
    + ld.derived(b=lambda z: 0.5 * z, _mean=lambda b, speaker: b[speaker])
    + ld.likelihood(y=lambda _mean, scale, seen: ld.Normal(_mean, scale).mask(seen))
)
KERNEL = MODEL.given(FRAME)
CODES = np.array([2, 1, 0] * 8)


@pytest.fixture(scope="module", name="fit")
def sample_kernel():
    return ld.sample(KERNEL, seed=0)


@pytest.fixture
def close_figures():
    yield
    plt.close("all")


def assert_fits_equal(first, second):
    for part in ("draws", "stats"):
        assert list(getattr(first, part)) == list(getattr(second, part))
        for name, array in getattr(first, part).items():
            np.testing.assert_array_equal(getattr(second, part)[name], array, strict=True)
    for name in ("gradient_calls", "parameters", "settings", "superchains", "labels", "problems"):
        assert getattr(first, name) == getattr(second, name)
    assert str(first.summary()) == str(second.summary())


def test_fit_maps_reported_names_to_draws(fit):
    assert {name: array.shape for name, array in fit.items()} == {
        "z": (4, 1000, 3),
        "scale": (4, 1000),
        "b": (4, 1000, 3),
    }
    assert (fit.parameters, fit.shape, fit.ok) == (("z", "scale"), (4, 1000), True)
    with pytest.raises(KeyError, match="Did you mean 'scale'"):
        fit["scales"]
    with pytest.raises(ld.DataError, match="chains, draws"):
        ld.Fit({"x": [1.0, 2.0]})


def test_summary_rows_use_labels(fit):
    assert fit.summary().rows[:4] == ["z[$c^$]", "z[ann]", "z[bo]", "scale"]
    assert fit.summary()["b[ann]", "mean"] == pytest.approx(fit["b"][..., 1].mean())


def test_apply_resolves_draws_data_private_quantities_and_defaults(fit):
    residuals = fit.apply(lambda y, _mean, scale, power=2: ((y - _mean) / scale) ** power)
    expected = ((FRAME["y"].to_numpy() - fit["b"][..., CODES]) / fit["scale"][..., None]) ** 2
    np.testing.assert_allclose(residuals, expected, rtol=1e-13, strict=True)
    results = fit.apply(lambda b: {"gap": b[0] - b[1], "first": b.argmax() == 0})
    np.testing.assert_array_equal(results["gap"], fit["b"][..., 0] - fit["b"][..., 1])
    np.testing.assert_array_equal(results["first"], fit["b"].argmax(axis=2) == 0, strict=True)


def test_apply_compiles_once_and_uses_new_captured_values(fit, compiles_nothing):
    def apply_weights(weights):
        return fit.apply(lambda z: z @ weights)

    apply_weights(np.ones(3))
    with compiles_nothing():
        np.testing.assert_allclose(apply_weights(np.array([0.0, 0.1, 0.0])), 0.1 * fit["z"][..., 1], rtol=1e-15)


def test_apply_errors_name_the_fix(fit):
    with pytest.raises(ld.ModelError, match=r"takes the argument 'scal'.*Did you mean 'scale'"):
        fit.apply(lambda scal: scal)
    with pytest.raises(ld.ModelError, match=r"Use jax\.numpy"):
        fit.apply(lambda scale: np.log(scale))
    with pytest.raises(ld.ModelError, match=r"jnp\.where"):
        fit.apply(lambda scale: scale if scale > 1 else 0)
    with pytest.raises(ld.ModelError, match="returns None"):
        fit.apply(lambda scale: None)


@pytest.mark.parametrize("index", [3, -4, np.array([0, 3])], ids=str)
def test_apply_rejects_out_of_range_index(fit, index):
    with pytest.raises(ld.ModelError, match="beyond an axis of length 3"):
        fit.apply(lambda b: b[index])
    np.testing.assert_array_equal(fit.apply(lambda b: b[-3]), fit["b"][..., 0])


# One of these 23 rows is influential, which both loos remark on. Any other warning would be about the export.
@pytest.mark.filterwarnings("error::UserWarning", "ignore:.*Pareto")
def test_arviz_summarizes_and_cross_validates_the_export(fit):
    data = fit.to_arviz()
    arviz_result, summary = arviz.summary(data, round_to="none"), fit.summary().to_frame()
    for arviz_column, column in [("mean", "mean"), ("ess_bulk",) * 2, ("r_hat", "rhat"), ("mcse_mean", "mcse")]:
        np.testing.assert_allclose(
            arviz_result.loc[summary.index, arviz_column].astype(float), summary[column], rtol=1e-9
        )
    arviz_result = arviz.loo(data)
    assert ld.loo(KERNEL, fit).elpd == pytest.approx(
        getattr(arviz_result, "elpd", None) or arviz_result.elpd_loo, abs=0.01
    )
    assert ld.loo(KERNEL, data).elpd == ld.loo(KERNEL, fit).elpd


def test_export_contains_statistics_labels_and_unmasked_rows(fit):
    predicted = RNG.normal(size=(4, 1000, 24))
    data, seen = fit.to_arviz(posterior_predictive={"y": predicted}), FRAME["seen"].to_numpy()
    expected = stats.norm(fit["b"][..., CODES], fit["scale"][..., None]).logpdf(FRAME["y"])
    np.testing.assert_allclose(data["log_likelihood"]["y"], expected[..., seen], rtol=1e-12)
    np.testing.assert_array_equal(data["observed_data"]["y"], FRAME["y"][seen])
    np.testing.assert_array_equal(data["observed_data"]["y_dim_0"], np.flatnonzero(seen))
    np.testing.assert_array_equal(data["posterior_predictive"]["y"], predicted[..., seen])
    np.testing.assert_array_equal(data["posterior"]["b"].sel(speaker="bo"), fit["b"][..., 2])
    np.testing.assert_array_equal(data["sample_stats"]["n_steps"], fit.stats["num_steps"])
    assert {"diverging", "energy", "step_size"} <= set(data["sample_stats"].data_vars)
    assert "log_likelihood" not in fit.to_arviz(log_likelihood=False)


def test_export_errors_name_the_cause(monkeypatch):
    with pytest.raises(ld.DataError, match="keeps the name 'draw'"):
        ld.Fit({"draw": np.zeros((2, 3))}).to_arviz()
    monkeypatch.setitem(sys.modules, "xarray", None)
    with pytest.raises(ImportError, match="pip install arviz"):
        ld.Fit({"x": np.zeros((2, 3))}).to_arviz()


def test_save_and_load_round_trip(fit, tmp_path):
    fit.save(tmp_path / "fit.npz")
    loaded = ld.load(tmp_path / "fit.npz")
    assert_fits_equal(fit, loaded)
    loaded.save(tmp_path / "again")
    assert_fits_equal(fit, ld.load(tmp_path / "again"))
    np.testing.assert_array_equal(loaded.apply(lambda scale: -scale), -fit["scale"])
    assert list(loaded.to_arviz()["posterior"]["speaker"]) == ["$c^$", "ann", "bo"]


def test_pickle_round_trip(fit):
    assert_fits_equal(fit, pickle.loads(pickle.dumps(fit)))


def test_load_validates_kernel(fit, tmp_path):
    fit.save(path := tmp_path / "fit.npz")
    with pytest.raises(ld.ModelError, match=r"ld.load\(path, kernel\)"):
        ld.load(path).apply(lambda y: y)
    assert "log_likelihood" in ld.load(path, MODEL.given(FRAME)).to_arviz()
    with pytest.raises(ld.DataError, match="other values of 'y'"):
        ld.load(path, KERNEL.given(y=FRAME["y"] + 1))
    with pytest.raises(ld.DataError, match="parameters shaped"):
        ld.load(path, ld.prior(z=ld.Normal(0, 1)))


def test_unusual_names_dtypes_and_problems_round_trip(tmp_path):
    draws = {"stats/λ": RNG.normal(size=(32, 2)), "file": np.full((32, 2), np.nan, np.float32)}
    draws |= {"": np.ones((32, 2, 0)), "header": np.ones((32, 2), bool)}
    fit = ld.Fit(draws, {"file": np.ones((32, 2), int)}, superchains=4, known_problems=["Bad data."])
    fit.save(tmp_path / "fit.npz")
    assert_fits_equal(fit, ld.load(tmp_path / "fit.npz"))


def test_improper_posterior_is_reported_after_load(tmp_path):
    kernel = ld.log_prior(lambda x: -0.5 * jnp.log1p(x**2), x=ld.real())
    fit = ld.Fit({"x": RNG.normal(size=(4, 1000))}, kernel=kernel)
    fit.save(tmp_path / "fit.npz")
    for each in (fit, ld.load(tmp_path / "fit.npz"), ld.load(tmp_path / "fit.npz", kernel)):
        (problem,) = each.problems
        assert "improper" in problem


def test_format_version_1_loads():
    fit = ld.load(Path(__file__).with_name("fit-v1.npz"))
    np.testing.assert_array_equal(fit["b"], np.arange(12.0).reshape(2, 3, 2) / 8, strict=True)
    np.testing.assert_array_equal(fit.stats["diverging"], np.eye(2, 3, dtype=bool), strict=True)
    assert (fit.parameters, fit.gradient_calls, fit.settings) == (("b",), 42, {"max_tree_depth": 10})
    assert fit.summary().rows == ["b[ann]", "b[bo]", "gap"]
    assert fit.problems[0] == "An example."


def test_newer_or_malformed_file_is_rejected(tmp_path):
    write_archive(tmp_path / "newer", "fit", 2, None, {})
    write_archive(tmp_path / "malformed", "fit", 1, {}, {"draws/x": np.ones((2, 2))})
    with pytest.raises(ld.DataError, match="newer logdens"):
        ld.load(tmp_path / "newer")
    with pytest.raises(ld.DataError, match="damaged"):
        ld.load(tmp_path / "malformed")


def test_plot_shows_traces_and_prior(fit, close_figures):
    figure = fit.plot(["scale", "b[$c^$]"])
    figure.canvas.draw()
    trace, scale, _, b = figure.axes
    np.testing.assert_array_equal([line.get_ydata() for line in trace.lines], fit["scale"])
    for panel, prior in [(scale, stats.halfnorm(0, 2)), (b, stats.norm(0, 0.5))]:
        x, density = panel.lines[0].get_data()
        np.testing.assert_allclose(density, prior.pdf(x), rtol=0.3)


def test_plot_omits_unknown_prior(close_figures):
    kernel = ld.prior(a=ld.Flat(ld.real()), b=lambda a: ld.Normal(a, 1), c=ld.Normal(0, 1), d=ld.Normal(0, 1))
    kernel += ld.log_prior(lambda c: -(c**2))
    draws = {name: RNG.normal(size=(2, 50)) for name in "abc"} | {"d": np.zeros((2, 50))}
    densities = ld.Fit(draws, kernel=kernel).plot().axes[1::2]
    assert [len(panel.lines) for panel in densities] == [0, 0, 0]


@pytest.mark.parametrize(("loc", "scale"), [(np.arange(8), 1), (0, [1, 1, 5]), (np.eye(3), 1), ([0, 1], 1)], ids=str)
def test_draws_without_chain_axis_are_rejected(loc, scale, tmp_path):
    draws = np.random.default_rng(0).normal(loc, scale, size=(1000, *np.broadcast(loc, scale).shape))
    with pytest.raises(ld.DataError, match=r"without a chain axis.*\[None\].*chains=1000"):
        ld.Fit({"b": draws})
    assert ld.Fit({"b": draws[None]}).shape == (1, 1000)
    ld.Fit({"b": draws}, chains=1000).save(tmp_path / "fit.npz")
    assert ld.load(tmp_path / "fit.npz").chains == 1000


@pytest.mark.parametrize("shape", [(1024, 5), (64, 100, 3), (4096, 1)], ids=str)
def test_many_short_chains_are_accepted(shape):
    rng = np.random.default_rng(0)
    draws = {"heavy": rng.standard_cauchy(shape), "flag": rng.random(shape) < 0.3, "constant": np.ones(shape)}
    assert ld.Fit(draws).shape == shape[:2]


def test_kernel_and_dimension_names_identify_the_chain_axis():
    draws = RNG.normal(size=(100, 3))
    with pytest.raises(ld.DataError, match=r"not \(chains, draws, 3\)"):
        ld.Fit({"z": draws}, kernel=KERNEL)
    with pytest.raises(ld.DataError, match="dimensions"):
        ld.Fit(xarray.Dataset({"z": (("z_dim", "sample"), draws.T)}))
    with pytest.raises(ld.DataError, match="chains is 4"):
        ld.Fit({"z": draws}, chains=4)
