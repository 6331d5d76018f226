import signal
import threading

import jax
import numpy as np
import pytest
from sampling.posteriors import (
    CORRELATED_ROOT,
    assert_moments,
    build_normal,
    build_regression,
    compute_slope_moments,
    simulate_counts,
)

import logdens as ld
from logdens.sampling.execution import driver, threads
from logdens.sampling.execution.run import SamplerRun

MEAN = np.array([1.0, -2.0, 3.0])


@pytest.fixture(scope="module")
def regression_kernel():
    return build_regression().given(simulate_counts(0))


def test_fit_has_posterior_moments_in_float64_with_x64_disabled(regression_kernel):
    fit = ld.sample(regression_kernel, seed=0)
    assert not jax.config.jax_enable_x64
    assert list(fit) == ["slope", "is_positive", "rate"]
    assert (fit["slope"].shape, fit["slope"].dtype, fit["is_positive"].dtype) == ((4, 1000), np.float64, bool)
    np.testing.assert_allclose(fit["rate"], np.exp(fit["slope"]), rtol=1e-14)
    assert_moments(fit["slope"], *compute_slope_moments(simulate_counts(0)))
    assert fit.ok


def test_stats_match_the_draws(regression_kernel):
    fit = ld.sample(regression_kernel, seed=0, chains=2, draws=50)
    assert {array.shape for array in fit.stats.values()} == {(2, 50)}
    assert fit.stats["log_density"][1, 7] == pytest.approx(regression_kernel(slope=fit["slope"][1, 7]), rel=1e-12)
    assert np.all(fit.stats["energy"] >= -fit.stats["log_density"])
    assert np.ptp(fit.stats["step_size"]) == 0
    assert fit.gradient_calls > fit.stats["num_steps"].sum() + 2 * fit.settings["warmup"]


def test_draws_do_not_depend_on_threads_or_slices(regression_kernel, monkeypatch):
    def draw_slopes(seed=3):
        return ld.sample(regression_kernel, seed=seed, chains=5, draws=1100)["slope"]

    expected = draw_slopes()
    monkeypatch.setattr(threads, "DISPATCH_SECONDS", np.inf)
    np.testing.assert_array_equal(draw_slopes(), expected)
    monkeypatch.setattr(threads, "DISPATCH_SECONDS", 0.0)
    monkeypatch.setattr(driver, "MAX_SLICE_ITERATIONS", 37)
    np.testing.assert_array_equal(draw_slopes(), expected)
    assert not np.isin(draw_slopes(seed=4), expected).any()
    assert not np.isin(expected[0], expected[1:]).any()


def test_unseeded_fit_is_reproducible_from_its_settings(regression_kernel):
    first, second = ld.sample(regression_kernel), ld.sample(regression_kernel)
    assert first["slope"][0, 0] != second["slope"][0, 0]
    np.testing.assert_array_equal(ld.sample(regression_kernel, seed=first.settings["seed"])["slope"], first["slope"])


def test_new_data_lambdas_and_options_do_not_recompile(regression_kernel, compiles_nothing):
    ld.sample(regression_kernel, seed=0)
    with compiles_nothing():
        ld.sample(regression_kernel, seed=1)
        ld.sample(regression_kernel.given(simulate_counts(1)), seed=1)
        ld.sample(
            build_regression().given(simulate_counts(2)), seed=1, chains=7, draws=333, warmup=200, target_accept=0.9
        )


@pytest.mark.filterwarnings("ignore::logdens.core.errors.LogdensWarning")
@pytest.mark.parametrize("warmup", [0, 1, 7, 30, 100, 333, 2000])
@pytest.mark.parametrize("init", [None, {"slope": 0.0}])
def test_explicit_warmup_length_is_exact(regression_kernel, warmup, init):
    fit = ld.sample(regression_kernel, seed=0, warmup=warmup, init=init)
    assert fit.settings["warmup"] == warmup
    if warmup >= 30:
        assert_moments(fit["slope"], *compute_slope_moments(simulate_counts(0)))


@pytest.mark.parametrize("target", [0.8, 0.95, 0.99])
def test_acceptance_rate_reaches_target_accept(target):
    accept = ld.sample(build_normal(MEAN, CORRELATED_ROOT), seed=0, target_accept=target).stats["accept_prob"].mean()
    assert 0.25 < (1 - accept) / (1 - target) < 1.3


@pytest.mark.parametrize("chains", [1, 2, 4, 9])
@pytest.mark.parametrize("metric", ["auto", "diagonal", "low_rank", "dense"])
def test_every_metric_samples_a_correlated_normal(metric, chains):
    fit = ld.sample(build_normal(MEAN, CORRELATED_ROOT), seed=0, metric=metric, chains=chains, draws=20_000 // chains)
    assert_moments(fit["x"], MEAN, np.linalg.norm(CORRELATED_ROOT, axis=1))
    assert (fit.settings["metric"] == "diagonal") == (metric == "diagonal")


def test_init_takes_constrained_values_for_all_chains_or_per_chain():
    wide_kernel = build_normal(np.zeros(3), 1e6 * np.eye(3))
    options = {"seed": 0, "chains": 2, "draws": 1, "warmup": 0}
    assert np.abs(ld.sample(wide_kernel, init={"x": [1e5] * 3}, **options)["x"] - 1e5).max() < 1e4
    per_chain = ld.sample(wide_kernel, init=[{"x": [1e5] * 3}, {"x": [-1e5] * 3}], **options)["x"]
    assert np.abs(per_chain - [[[1e5]], [[-1e5]]]).max() < 1e4


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"chains": 0}, "chains must be at least 1"),
        ({"draws": 10.5}, "draws must be an integer"),
        ({"warmup": -1}, "warmup must be at least 0"),
        ({"seed": "a"}, "seed must be an integer"),
        ({"target_accept": 1.0}, "strictly between"),
        ({"max_tree_depth": 99}, "at most 30"),
        ({"metric": "diag"}, "Did you mean 'diagonal'"),
        ({"placement": "gpu"}, "Unknown placement 'gpu'"),
        ({"precision": "half"}, "Unknown precision"),
        ({"devices": 99}, "JAX has"),
        ({"devices": ["cpu"]}, "distinct devices"),
        ({"devices": 1, "placement": "threads"}, "runs on one device"),
        ({"shard": "rows"}, "needs devices"),
        ({"checkpoint": True}, "path of a file"),
        ({"init": 0.5}, "init must be a dict"),
        ({"init": [{"slope": 0.0}]}, "1 dicts for 4 chains"),
        ({"init": {"slop": 0.0}}, "Did you mean 'slope'"),
        ({"init": {"slope": [0.0, 1.0]}}, "slope.*shape"),
        ({"init": {"slope": 1e4}}, "cannot start at its init"),
        ({"chains": 4096, "draws": 10**9}, "take .* GB, and this machine has"),
    ],
)
def test_invalid_option_is_named_in_the_error(regression_kernel, options, message):
    with pytest.raises((ld.LogdensError, TypeError, ValueError), match=message):
        ld.sample(regression_kernel, **options)


def test_sample_requires_a_kernel_with_a_free_parameter(regression_kernel):
    with pytest.raises(ld.ModelError, match="no free parameter"):
        ld.sample(regression_kernel.fix(slope=0.0))
    with pytest.raises(ld.ModelError, match="takes a Kernel"):
        ld.sample(lambda: None)


def test_progress_bar_appears_on_request_or_after_the_delay(regression_kernel, capsys, monkeypatch):
    ld.sample(regression_kernel, seed=0, progress=True)
    assert "100%" in capsys.readouterr().err
    monkeypatch.setattr("logdens.sampling.execution.progress._DEFAULT_DELAY_SECONDS", 1e6)
    ld.sample(regression_kernel, seed=0)
    assert not capsys.readouterr().err
    monkeypatch.setattr("logdens.sampling.execution.progress._DEFAULT_DELAY_SECONDS", 0.0)
    ld.sample(regression_kernel, seed=0, progress=False)
    assert not capsys.readouterr().err
    ld.sample(regression_kernel, seed=0)
    assert "Sampling" in capsys.readouterr().err


def test_keyboard_interrupt_stops_every_chain(regression_kernel, monkeypatch, request):
    # A shell's background job starts with SIGINT ignored.
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, inherited))
    record_counts, store_records = [], SamplerRun.store_records

    def interrupt_and_store(run, first_chain, offset, stats, values):
        record_counts.append(stats.shape[0] * stats.shape[1])
        if run.is_sampling and threading.current_thread() is threading.main_thread():
            signal.raise_signal(signal.SIGINT)
        store_records(run, first_chain, offset, stats, values)

    monkeypatch.setattr(SamplerRun, "store_records", interrupt_and_store)
    with pytest.raises(KeyboardInterrupt):
        ld.sample(regression_kernel, seed=0, draws=10**6, progress=False)
    monkeypatch.undo()
    assert ld.sample(regression_kernel, seed=0).ok
    assert sum(record_counts) < 10**6
