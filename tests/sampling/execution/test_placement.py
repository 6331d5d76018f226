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
from logdens.core.precision import in_float64
from logdens.sampling.execution import driver, memory, placement, vectorized
from logdens.sampling.options import SamplerOptions


@pytest.fixture(scope="module")
def regression_kernel():
    return build_regression().given(simulate_counts(0))


def test_few_cheap_chains_run_on_the_host_despite_an_accelerator(regression_kernel, monkeypatch):
    def is_vectorized(data_set_count=1, **options):
        return placement.choose_placement(
            regression_kernel.unconstrained(), SamplerOptions(0, **options), None, data_set_count
        ).vectorized

    monkeypatch.setattr(placement, "has_accelerator", lambda: False)
    assert not is_vectorized(chains=1024)
    monkeypatch.setattr(placement, "has_accelerator", lambda: True)
    monkeypatch.setattr(placement, "get_host_device", lambda: jax.local_devices(backend="cpu")[0])
    assert [is_vectorized(), is_vectorized(chains=1024, placement="threads")] == [False, False]
    assert [is_vectorized(chains=1024), is_vectorized(data_set_count=10**6), is_vectorized(placement="vectorized")] == [
        True
    ] * 3
    fit = ld.sample(regression_kernel, seed=0)
    assert fit.settings["placement"] == "threads"
    assert_moments(fit["slope"], *compute_slope_moments(simulate_counts(0)))
    assert_moments(
        ld.sample(regression_kernel, seed=0, placement="vectorized")["slope"],
        *compute_slope_moments(simulate_counts(0)),
    )


def test_vectorized_draws_match_threaded_draws(regression_kernel, monkeypatch):
    threaded = ld.sample(regression_kernel, seed=0, placement="threads")
    fit = ld.sample(regression_kernel, seed=0, placement="vectorized")
    assert (threaded.settings["placement"], fit.settings["placement"]) == ("threads", "vectorized")
    np.testing.assert_allclose(fit["rate"][:, :20], threaded["rate"][:, :20], rtol=1e-6)
    assert_moments(fit["slope"], *compute_slope_moments(simulate_counts(0)))
    monkeypatch.setattr(driver, "MAX_SLICE_ITERATIONS", 37)
    np.testing.assert_array_equal(ld.sample(regression_kernel, seed=0, placement="vectorized")["slope"], fit["slope"])


def test_many_short_chains_pool_warmup_and_use_nested_rhat(monkeypatch):
    monkeypatch.setattr(vectorized, "_MAX_MATRIX_DIM", 2)  # This selects the blocked whitening of large models.
    monkeypatch.setattr(vectorized, "_WHITENING_BLOCK_SIZE", 2)
    root = CORRELATED_ROOT
    for init in (None, {"x": [5.0, 5.0, 5.0]}):
        fit = ld.sample(build_normal(np.zeros(3), root), seed=0, chains=512, draws=8, placement="vectorized", init=init)
        assert fit["x"].shape == (512, 8, 3)
        assert_moments(fit["x"] @ np.linalg.inv(root).T, 0.0, 1.0)
        assert fit.superchains == 8
        assert fit.ok
        assert fit.stats["num_steps"].max() <= 31
    with pytest.warns(ld.LogdensWarning, match="Nested R-hat"):
        ld.sample(
            build_normal(np.zeros(3), 100 * root),
            seed=0,
            chains=512,
            draws=8,
            placement="vectorized",
            warmup=0,
            metric="diagonal",
        )


def test_program_exceeding_device_memory_is_rejected(regression_kernel, monkeypatch):
    monkeypatch.setattr(memory, "get_device_bytes", lambda device: 1000)
    with pytest.raises(ld.LogdensError, match=r"Running 4 chains at once takes .* GB"):
        ld.sample(regression_kernel, seed=0, placement="vectorized")


@pytest.mark.parametrize("behavior", ["missing", "returns_none", "unimplemented"])
def test_backend_without_memory_analysis_gives_the_same_draws(regression_kernel, monkeypatch, behavior):
    def analyze_memory(executable):
        if behavior == "unimplemented":
            raise NotImplementedError

    expected = ld.sample(regression_kernel, seed=0, draws=200, placement="vectorized")
    if behavior == "missing":
        monkeypatch.delattr(jax.stages.Compiled, "memory_analysis")
    else:
        monkeypatch.setattr(jax.stages.Compiled, "memory_analysis", analyze_memory)
    fit = ld.sample(regression_kernel, seed=0, draws=200, placement="vectorized")
    np.testing.assert_array_equal(fit["slope"], expected["slope"])


def test_float32_draws_have_posterior_moments(regression_kernel):
    fit = ld.sample(regression_kernel, seed=0, precision="float32")
    assert fit["slope"].dtype == np.float64
    assert_moments(fit["slope"], *compute_slope_moments(simulate_counts(0)))
    assert ld.check(regression_kernel, fit).passed
    assert fit.ok


def test_float32_rounding_that_biases_the_draws_is_a_problem():
    kernel = ld.log_prior(lambda x: -0.5 * (x - 1e7) ** 2, x=ld.real())
    with pytest.warns(ld.LogdensWarning, match="changes the gradient"):
        assert not ld.sample(kernel, seed=0, draws=200, precision="float32").ok


@in_float64
def test_float32_uses_float64_sums_and_highest_precision_products():
    rng = np.random.default_rng(0)
    model = ld.log_likelihood(lambda b, X: -((X @ b - 3) ** 2), normalized=True) + ld.prior(b=ld.Flat(ld.real(2)))
    X = rng.normal(size=(200_000, 2)).astype(np.float32)
    density = model.given(X=X).unconstrained()
    log_density = placement.Placement(False).get_target(density, "float32").log_density
    lowered = jax.jit(lambda function, z: jax.value_and_grad(function)(z)).lower(log_density, np.zeros(2))
    products = [line for line in lowered.as_text().splitlines() if "dot_general" in line]
    assert products
    assert all("HIGHEST" in line and "f64" not in line for line in products)
    executable = lowered.compile()
    for z in rng.normal(size=(5, 2)).astype(np.float32).astype(float) / 16:
        value, gradient = executable(log_density, z)
        # The spacing of float32 values is 0.125 here.
        assert value == pytest.approx(-np.sum((X @ z - 3) ** 2), abs=0.005)
        np.testing.assert_allclose(gradient, -2 * (X @ z - 3) @ X, atol=2.0)
