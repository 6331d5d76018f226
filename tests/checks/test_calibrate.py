import functools

import numpy as np
import pandas as pd
import pytest
from matplotlib import pyplot
from sampling.algorithms import build_random_walk, build_unadjusted_langevin

import logdens as ld
from logdens.checks.ranks import SIGNIFICANCE_LEVEL, compute_uniformity_tests

KERNEL = (ld.prior(mu=ld.Normal(0, 1)) + ld.likelihood(y=lambda mu: ld.Normal(mu, 1))).given(y=np.zeros(3))


def sample_exact(kernel, seed, shift=0.0, scale_factor=1.0):
    return {"mu": kernel.data["y"].sum() / 4 + np.random.default_rng(seed).normal(shift, scale_factor, (1, 99)) / 2}


def test_default_sampler_passes_and_compiles_once(compiles_nothing):
    result = ld.calibrate(KERNEL, n=60, seed=0, progress=False)
    assert result.passed
    assert result.ranks["mu"].shape == (60,)
    assert "passed on 60" in repr(result)
    with compiles_nothing():
        ld.calibrate(KERNEL, n=20, seed=1, progress=False)


def test_exact_sampler_passes():
    assert ld.calibrate(KERNEL, seed=0, sampler=sample_exact).passed


@pytest.mark.parametrize(
    ("options", "diagnosis"),
    [
        ({"shift": 0.4}, "too high"),
        ({"shift": -0.4}, "too low"),
        ({"scale_factor": 0.7}, "too narrow"),
        ({"scale_factor": 1.4}, "too wide"),
    ],
)
def test_biased_sampler_fails_with_diagnosis(options, diagnosis):
    result = ld.calibrate(KERNEL, seed=0, sampler=sample_exact, **options)
    assert not result.passed
    assert f"mu: the draws are {diagnosis}." in result.problems


def test_log_likelihood_rank_detects_ignored_data():
    result = ld.calibrate(KERNEL, seed=0, sampler=lambda kernel, seed: sample_exact(KERNEL, seed, scale_factor=2.0))
    assert [problem.split(":")[0] for problem in result.problems] == ["(log-likelihood)"]
    figure = result.plot()
    assert [panel.get_title().split("\n")[0] for panel in figure.axes] == ["mu", "(log-likelihood)"]
    pyplot.close(figure)


@pytest.mark.parametrize(
    ("count", "quantity_count"),
    [(20, 2), pytest.param(200, 10, marks=pytest.mark.slow), pytest.param(1000, 3, marks=pytest.mark.slow)],
)
def test_false_positive_rate_is_bounded(count, quantity_count):
    rng = np.random.default_rng(0)
    tests = [compute_uniformity_tests(rng.integers(100, size=(count, quantity_count))) for _ in range(1000)]
    assert sum(min(test.p_value for test in run) < SIGNIFICANCE_LEVEL for run in tests) <= 15


def test_invalid_arguments_are_rejected():
    with pytest.raises(ValueError, match="n must be at least 20"):
        ld.calibrate(KERNEL, n=5)
    with pytest.raises(ld.DataError, match="only 50"):
        ld.calibrate(KERNEL, sampler=lambda kernel, seed: {"mu": np.zeros((1, 50))})
    with pytest.raises(ld.ModelError, match="tempered"):
        ld.calibrate(0.5 * KERNEL)


def test_labelled_observations_keep_their_codes():
    model = ld.prior(p=ld.Beta(1, 1)) + ld.likelihood(y=lambda p: ld.Bernoulli(p))
    kernel = model.given(y=pd.Categorical([2, 1, 2], categories=[1, 2]))

    def sample_beta(kernel, seed):
        success_count = np.sum(np.asarray(kernel.data["y"]))
        return {"p": np.random.default_rng(seed).beta(1 + success_count, 4 - success_count, (1, 99))}

    assert ld.calibrate(kernel, n=40, seed=0, sampler=sample_beta).passed


@pytest.mark.slow
@pytest.mark.parametrize(
    ("factory", "is_exact"),
    [(build_random_walk, True), (functools.partial(build_unadjusted_langevin, step_size=1.3), False)],
)
def test_sampler_factory_is_calibrated(factory, is_exact):
    assert ld.calibrate(KERNEL, seed=0, sampler=factory, thin=2, progress=False).passed == is_exact


def test_factory_with_variadic_keywords_gets_an_explanation():
    with pytest.raises(TypeError, match=r"pass sampler=lambda log_density"):
        ld.calibrate(KERNEL, n=20, sampler=lambda log_density, **options: build_random_walk(log_density, **options))
