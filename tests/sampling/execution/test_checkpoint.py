import os
import shutil
import signal
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest
from sampling.posteriors import CORRELATED_ROOT, build_normal, build_regression, simulate_counts
from sampling.processes import read_result, start_task

import logdens as ld
from logdens.core.archive import read_archive, write_archive
from logdens.sampling.execution import driver
from logdens.sampling.execution.checkpoint import Checkpoint
from logdens.sampling.execution.checkpoint_format import read_checkpoint, write_checkpoint

# Release 0.3.0 wrote the files of format 2 with these data and options. Its uninterrupted run ended at these draws.
STORED_COUNTS = [[3, 0], [1, 2], [4, 1], [1, 0], [5, 2]]
STORED_OPTIONS = {"seed": 7, "chains": 2, "draws": 40, "init": {"rate": [1.0, 2.0]}}
STORED_LAST_DRAWS = [[1.811227712055059, 1.78611425964354], [2.7845336753531797, 1.5914503645946962]]


@pytest.fixture
def checkpoint_path(tmp_path):
    return tmp_path / "run.npz"


@pytest.fixture(scope="module")
def regression_kernel():
    return build_regression().given(simulate_counts(0))


def build_stored_model(total=lambda rate: rate.sum()):
    prior = ld.prior(rate=ld.Gamma(2, 1).expand([2]))
    return prior + ld.derived(total=total) + ld.likelihood(y=lambda rate: ld.Poisson(rate))


def copy_stored_file(version, path):
    shutil.copy(Path(__file__).with_name(f"checkpoint-{version}.npz"), path)


def kill_run_after_3000_draws(path, **environment):
    with start_task("sample_with_checkpoint", path, 3000, **environment) as process:
        assert process.wait(timeout=600) == -signal.SIGKILL
    assert 3000 <= read_checkpoint(path).completed_count < 20_000


def test_killed_run_resumes_in_another_process_to_the_same_draws(regression_kernel, checkpoint_path):
    kill_run_after_3000_draws(checkpoint_path)
    resumed = ld.sample(regression_kernel, draws=20_000, checkpoint=checkpoint_path)
    expected = ld.sample(regression_kernel, seed=5, draws=20_000)
    np.testing.assert_array_equal(resumed["slope"], expected["slope"])
    assert resumed.gradient_calls == expected.gradient_calls


@pytest.mark.slow
def test_killed_run_resumes_from_the_persistent_compilation_cache(regression_kernel, checkpoint_path, tmp_path):
    cache = {"JAX_COMPILATION_CACHE_DIR": str(tmp_path / "cache"), "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0"}
    kill_run_after_3000_draws(checkpoint_path, **cache)
    with start_task("sample_with_checkpoint", checkpoint_path, 10**9, **cache) as process:
        resumed = read_result(process)
    assert resumed["cache_misses"] == 0
    assert any("advance_sequentially" in file.name for file in (tmp_path / "cache").iterdir())
    expected = ld.sample(regression_kernel, seed=5, draws=20_000, placement="threads")
    np.testing.assert_array_equal(resumed["slope"], expected["slope"])


def test_run_interrupted_after_every_slice_gives_the_same_fit(checkpoint_path, monkeypatch):
    kernel = build_normal([1.0, 2.0, 3.0], CORRELATED_ROOT)
    options = {"seed": 0, "draws": 200, "init": {"x": np.zeros(3)}}
    expected = ld.sample(kernel, **options)

    def save_and_interrupt(checkpoint, run):
        checkpoint.save_run(run)
        raise KeyboardInterrupt

    monkeypatch.setattr(Checkpoint, "save_if_due", save_and_interrupt)
    monkeypatch.setattr(driver, "MAX_SLICE_ITERATIONS", 23)
    interrupt_count = 0
    while interrupt_count < 1000:
        try:
            fit = ld.sample(kernel, checkpoint=checkpoint_path, **options)
            break
        except KeyboardInterrupt:
            interrupt_count += 1
    assert interrupt_count > 10
    np.testing.assert_array_equal(fit["x"], expected["x"])
    np.testing.assert_equal(fit.stats, expected.stats)
    assert (fit.gradient_calls, fit.settings) == (expected.gradient_calls, expected.settings)


def test_finished_run_is_reloaded_or_extended_without_its_seed(regression_kernel, checkpoint_path):
    seed = ld.sample(regression_kernel, draws=300, checkpoint=checkpoint_path).settings["seed"]
    expected = ld.sample(regression_kernel, draws=500, seed=seed)["rate"]
    for draw_count in (300, 200, 500):
        fit = ld.sample(regression_kernel, draws=draw_count, checkpoint=checkpoint_path)
        np.testing.assert_array_equal(fit["rate"], expected[:, :draw_count])


def test_checkpoint_of_another_run_is_rejected_and_unchanged(regression_kernel, checkpoint_path):
    kernel = regression_kernel
    ld.sample(kernel, seed=0, checkpoint=checkpoint_path)
    original_bytes = checkpoint_path.read_bytes()
    for other, options, message in [
        (kernel.given(simulate_counts(1)), {}, "other data"),
        (kernel.without("slope") + ld.prior(slope=ld.Normal(0, 2)), {}, "other data or constants|another model"),
        (kernel.without("rate") + ld.derived(rate=lambda slope: 2 * slope), {}, "another model"),
        (kernel, {"seed": 1}, "seed=0, not 1"),
        (kernel, {"chains": 2}, "chains=4, not 2"),
        (kernel, {"init": {"slope": 0.0}}, "another init"),
    ]:
        with pytest.raises(ld.DataError, match=message):
            ld.sample(other, checkpoint=checkpoint_path, **options)
    assert checkpoint_path.read_bytes() == original_bytes


def test_format_1_resumes_only_with_its_own_model(checkpoint_path):
    copy_stored_file("v1", checkpoint_path)
    saved = read_archive(checkpoint_path, "checkpoint", 1)[1]["draws/rate"]
    model = ld.prior(rate=ld.Gamma(2, 1)) + ld.likelihood(y=lambda rate: ld.Poisson(rate))
    kernel = model.given(y=[3, 1, 4, 1, 5])
    for other in (model.given(y=[3, 1, 4, 1, 6]), kernel + ld.derived(twice=lambda rate: 2 * rate)):
        with pytest.raises(ld.DataError, match="another model, or other data"):
            ld.sample(other, checkpoint=checkpoint_path)
    fit = ld.sample(kernel, draws=2000, checkpoint=checkpoint_path)
    np.testing.assert_array_equal(fit["rate"][:, :25], saved)
    assert fit["rate"].mean() == pytest.approx(16 / 6, abs=0.05)


@pytest.mark.filterwarnings("ignore::logdens.core.errors.LogdensWarning")
@pytest.mark.parametrize("version", ["v2-warmup", "v2-sampling"])
def test_format_2_resumes_to_the_draws_of_its_release(checkpoint_path, version):
    """The model traces to another jaxpr than the one that was saved, as it would after an upgrade."""
    copy_stored_file(version, checkpoint_path)
    kernel = build_stored_model(lambda rate: rate[0] + rate[1]).given(y=STORED_COUNTS)
    fit = ld.sample(kernel, checkpoint=checkpoint_path, **STORED_OPTIONS)
    np.testing.assert_allclose(fit["rate"][:, -1], STORED_LAST_DRAWS, rtol=1e-6)
    np.testing.assert_allclose(fit["total"], fit["rate"].sum(axis=2))
    assert (fit.gradient_calls, fit.settings["warmup"]) == (899, 130)


def test_format_2_of_another_release_rejects_other_data_derived_values_and_init(checkpoint_path):
    copy_stored_file("v2-sampling", checkpoint_path)
    for kernel, options, message in [
        (build_stored_model().given(y=np.add(STORED_COUNTS, 1)), {}, "another model, or other data"),
        (build_stored_model(lambda rate: jnp.prod(rate)).given(y=STORED_COUNTS), {}, "another model, or other data"),
        (build_stored_model().given(y=STORED_COUNTS), {"init": {"rate": [1.0, 3.0]}}, "another init"),
    ]:
        with pytest.raises(ld.DataError, match=message):
            ld.sample(kernel, checkpoint=checkpoint_path, **STORED_OPTIONS | options)


@pytest.mark.parametrize("version", ["v2-warmup", "v2-sampling"])
def test_schema_rewrites_a_stored_file_without_loss(checkpoint_path, version):
    copy_stored_file(version, checkpoint_path)
    header, arrays = read_archive(checkpoint_path, "checkpoint", 2)
    write_checkpoint(checkpoint_path, read_checkpoint(checkpoint_path))
    header |= {"transport": None, "options": header["options"] | {"reparameterize": None, "thin": 1, "sampler": None}}
    np.testing.assert_equal(read_archive(checkpoint_path, "checkpoint", 3), (header, arrays))


@pytest.mark.parametrize("key", ["state", "options", "rows", "trace", "probe"])
def test_checkpoint_with_a_missing_entry_is_reported_as_damaged(checkpoint_path, key):
    copy_stored_file("v2-warmup", checkpoint_path)
    header, arrays = read_archive(checkpoint_path, "checkpoint", 2)
    (header if key in header else arrays).pop(key)
    write_archive(checkpoint_path, "checkpoint", 2, header, arrays)
    with pytest.raises(ld.DataError, match=f"damaged.*{key}"):
        read_checkpoint(checkpoint_path)


@pytest.mark.parametrize("contents", [b"", b"my notes"])
def test_other_file_is_never_overwritten(regression_kernel, checkpoint_path, contents):
    checkpoint_path.write_bytes(contents)
    with pytest.raises(ld.DataError, match="not a logdens checkpoint"):
        ld.sample(regression_kernel, checkpoint=checkpoint_path)
    assert checkpoint_path.read_bytes() == contents


def test_partial_file_of_a_killed_write_is_removed(regression_kernel, checkpoint_path, monkeypatch):
    def leave_partial_file(path):
        with monkeypatch.context() as patch:
            patch.setattr(os, "replace", lambda source, target: None)
            patch.setattr(Path, "unlink", lambda path, missing_ok: None)
            write_archive(path, "checkpoint", 3, {}, {})
        return set(path.parent.iterdir())

    of_other_run = leave_partial_file(checkpoint_path.with_name("other.npz"))
    assert len(leave_partial_file(checkpoint_path)) == 2
    ld.sample(regression_kernel, seed=0, checkpoint=checkpoint_path)
    assert set(checkpoint_path.parent.iterdir()) == {checkpoint_path, *of_other_run}
