import pickle

import numpy as np
import polars
import pytest

import logdens as ld
from logdens.results import fit as fit_module

RNG = np.random.default_rng(0)
DRAWS = {"mu": 1e9 + RNG.normal(size=(4, 500)), "<b>": RNG.gamma(2.0, size=(4, 500, 2, 3))}
FIT = ld.Fit(DRAWS | {"positive": DRAWS["mu"] > 1e9}, parameters=list(DRAWS))


def test_columns_match_statistics_of_draws():
    found = FIT.summary()["<b>"]
    assert list(found) == ["mean", "sd", "5%", "50%", "95%", "mcse", "ess_bulk", "ess_tail", "rhat"]
    np.testing.assert_allclose(found["mean"], DRAWS["<b>"].mean(axis=(0, 1)))
    np.testing.assert_allclose(found["sd"], DRAWS["<b>"].std(axis=(0, 1), ddof=1))
    np.testing.assert_allclose(found["95%"], np.quantile(DRAWS["<b>"], 0.95, axis=(0, 1)))
    np.testing.assert_allclose(found["mcse"], np.sqrt(2 / 2000), rtol=0.15)
    assert FIT.summary()["positive", "mean"] == FIT["positive"].mean()


def test_indexing_forms_agree():
    summary = FIT.summary()
    assert {
        summary["<b>"]["sd"][1, 2],
        summary["<b>", "sd"][1, 2],
        summary["<b>[1, 2]", "sd"],
        summary["sd"]["<b>"][1, 2],
        summary.to_frame().loc["<b>[1, 2]", "sd"],
        polars.DataFrame(summary.to_dict()).filter(name="<b>[1, 2]")["sd"].item(),
    } == {summary.column("sd")[6]}
    assert "mu" in summary and "nu" not in summary
    with pytest.raises(KeyError, match="Did you mean 'mean'"):
        summary["mu", "means"]
    with pytest.raises(KeyError, match="Did you mean 'positive'"):
        summary["positiv"]


def test_table_groups_columns_and_keeps_significant_digits():
    _, groups, header, row, *_ = str(FIT.summary("mu")).splitlines()
    assert [part.strip() for part in groups.split("|")] == ["", "posterior", "Monte Carlo error"]
    assert [part.split()[0] for part in header.split("|")[1:]] == ["mean", "mcse"]
    assert float(row.split()[2]) == pytest.approx(DRAWS["mu"].mean(), abs=0.01)


def test_names_and_quantiles_options():
    summary = FIT.summary(["mu"], quantiles=[0.975, 0.025])
    assert (summary.rows, summary.columns[2:4]) == (["mu"], ("2.5%", "97.5%"))
    assert "sd" in str(FIT.summary(quantiles=[]))
    with pytest.raises(ld.DataError, match="between 0 and 1"):
        FIT.summary(quantiles=[5, 95])


def test_long_summary_is_truncated_only_in_repr():
    summary = ld.Fit({"x": RNG.normal(size=(2, 20, 100))}).summary()
    assert "x[50] " not in str(summary)
    assert "x[50] " in summary.to_text()


@pytest.mark.parametrize("result", [FIT, FIT.summary], ids=["fit", "summary"])
def test_names_are_escaped_in_notebooks(result):
    html = (result() if callable(result) else result)._repr_html_()
    assert "&lt;b&gt;" in html and "<b>" not in html


def test_elements_are_selected_by_name():
    summary = FIT.summary(["<b>[1,2]", "mu", "<b>[0, 0]"])
    assert summary.rows == ["<b>[1, 2]", "mu", "<b>[0, 0]"]
    assert summary["<b>[1,2]"] == summary["<b>[1, 2]"] == pytest.approx(FIT.summary()["<b>[1, 2]"], rel=1e-12)
    with pytest.raises(KeyError, match=r"has shape \(2, 3\), from '<b>\[0, 0\]' to '<b>\[1, 2\]'"):
        FIT.summary("<b>[2, 0]")
    with pytest.raises(KeyError, match=r"Known names.*'mu'"):
        FIT.summary("mu[0]")


def test_printing_computes_only_the_rows_shown(monkeypatch):
    computed = []
    compute_statistics = fit_module.compute_statistics

    def record_size(draws, **options):
        computed.append(draws.shape[2])
        return compute_statistics(draws, **options)

    monkeypatch.setattr(fit_module, "compute_statistics", record_size)
    draws = {"mu": DRAWS["mu"][:, :50], "derived": RNG.normal(size=(4, 50, 500))}
    summary = ld.Fit(draws, parameters=["mu"]).summary()
    last_row = str(summary).splitlines()[63].split()
    assert computed == [1, 29, 30]
    assert summary.to_text().splitlines()[503].split() == last_row
    np.testing.assert_allclose(summary["derived", "mean"], draws["derived"].mean(axis=(0, 1)))
    assert computed == [1, 29, 30, 500]


def test_pickled_summary_holds_no_draws():
    summary = ld.Fit({"mu": DRAWS["mu"], "derived": RNG.normal(size=(4, 500, 100))}, parameters=["mu"]).summary()
    assert len(pickled := pickle.dumps(summary)) < 20_000
    assert pickle.loads(pickled).to_text() == summary.to_text()


@pytest.mark.filterwarnings("error")
def test_degenerate_quantities_keep_their_statistics():
    draws = RNG.normal(size=(4, 500, 3))
    draws[..., 0], draws[0, 0, 1] = 2.0, np.inf
    found = ld.Fit({"x": draws}).summary()["x"]
    np.testing.assert_allclose(found["50%"], np.median(draws, axis=(0, 1)))
    np.testing.assert_allclose(found["mean"], draws.mean(axis=(0, 1)))
    np.testing.assert_array_equal([found["mcse"][:2], found["rhat"][:2]], [[0, np.nan], [np.nan, np.nan]])
