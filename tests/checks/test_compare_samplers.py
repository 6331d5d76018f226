import functools
import sys

import matplotlib.pyplot as plt
import numpy as np
import pytest
from sampling.algorithms import build_random_walk, build_unadjusted_langevin
from sampling.posteriors import CORRELATED_ROOT, build_normal

import logdens as ld

MEAN = np.array([1.0, -2.0, 3.0])
KERNEL = build_normal(MEAN, CORRELATED_ROOT)
EXACT_DRAWS = {"x": MEAN + np.random.default_rng(0).normal(size=(4, 5000, 3)) @ CORRELATED_ROOT.T}
SAMPLERS = {"walk": build_random_walk, "<$langevin$>": build_unadjusted_langevin}


@pytest.fixture(scope="module")
def comparison():
    return ld.compare_samplers(KERNEL, SAMPLERS, seed=0, reference=EXACT_DRAWS)


def test_unadjusted_langevin_fails_although_its_diagnostics_pass(comparison):
    assert [result.status for result in comparison.values()] == ["passed", "passed", "FAILED"]
    langevin = comparison["<$langevin$>"]
    assert langevin.fit.ok
    assert langevin.fit["x"][..., 0].var() == pytest.approx(4 / 3, rel=0.06)


def test_efficiency_excludes_warmup(comparison):
    for result in comparison.values():
        assert result.fit.shape == (4, 5000)
        assert result.gradient_calls == result.fit.stats["num_steps"][:, 1:].sum()
        summary = result.fit.summary()
        assert result.ess == pytest.approx(np.minimum(summary["x", "ess_bulk"], summary["x", "ess_tail"]).min())
    assert comparison["NUTS"].ess_per_gradient > comparison["walk"].ess_per_gradient
    np.testing.assert_array_equal(comparison["NUTS"].fit["x"], ld.sample(KERNEL, seed=0, draws=5000)["x"])


def test_table_and_plot_show_every_sampler(comparison):
    assert "&lt;$langevin$&gt;" in comparison._repr_html_()
    assert str(comparison).splitlines()[4].endswith("FAILED")
    figure = comparison.plot()
    figure.canvas.draw()
    assert [bar.get_width() for bar in figure.axes[1].patches] == [
        each.ess_per_gradient for each in comparison.values()
    ]
    plt.close(figure)


def test_short_run_is_inconclusive():
    result = ld.compare_samplers(KERNEL, {"walk": build_random_walk}, seed=0, draws=400, reference=EXACT_DRAWS)["walk"]
    assert (result.status, result.passed, result.check) == ("inconclusive", False, None)


def test_nuts_is_the_reference_if_check_has_none(monkeypatch):
    def check_with_reference_only(kernel, fit, reference):
        if reference is None:
            raise ld.NormalizationError("No reference.")
        return ld.check(kernel, fit, reference)

    monkeypatch.setattr(sys.modules[ld.compare_samplers.__module__], "check", check_with_reference_only)
    comparison = ld.compare_samplers(KERNEL, SAMPLERS, seed=0)
    assert [result.status for result in comparison.values()] == ["reference", "passed", "FAILED"]
    assert not comparison["NUTS"].passed and "checked against these draws" in str(comparison)


@pytest.mark.slow
@pytest.mark.parametrize("dim", [3, 30])
def test_default_reference_exposes_bias_and_divergence(dim):
    samplers = {
        name: functools.partial(build_unadjusted_langevin, step_size=size) for name, size in [("a", 0.3), ("b", 3)]
    }
    comparison = ld.compare_samplers(build_normal(np.zeros(dim), np.eye(dim)), samplers, seed=0)
    assert [result.status for result in comparison.values()] == ["passed", "FAILED", "FAILED"]


@pytest.mark.parametrize(
    ("samplers", "options", "message"),
    [
        ([build_random_walk], {}, "dict of functions by name"),
        ({"NUTS": build_random_walk}, {}, "without the name 'NUTS'"),
        ({"walk": 3}, {}, r"samplers\['walk'\].*must be a function"),
        (SAMPLERS, {"min_ess": 100}, "does not take 'min_ess'"),
    ],
)
def test_invalid_arguments_are_rejected(samplers, options, message):
    with pytest.raises(ld.LogdensError, match=message):
        ld.compare_samplers(KERNEL, samplers, **options)


def test_kernel_without_continuous_parameters_is_rejected():
    kernel = ld.prior(z=ld.Bernoulli(0.3))
    with pytest.raises(ld.ModelError, match="Every parameter is discrete"):
        ld.compare_samplers(kernel, SAMPLERS)
    with pytest.raises(ld.ModelError, match="Every parameter is discrete"):
        ld.sample(kernel, sampler=build_random_walk)
