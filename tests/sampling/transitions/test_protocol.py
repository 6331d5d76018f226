"""A transition other than NUTS runs through the same warm-up, loops and checkpoints."""

import numpy as np
import pytest
from sampling.posteriors import CORRELATED_ROOT, assert_moments, build_normal
from sampling.random_walk import RandomWalk

from logdens.core.precision import in_float64
from logdens.sampling.execution.checkpoint import Checkpoint
from logdens.sampling.options import SamplerOptions
from logdens.sampling.sample import run_sampler

MEAN = np.array([1.0, -2.0, 3.0])


@pytest.fixture(scope="module")
def normal_kernel():
    return build_normal(MEAN, CORRELATED_ROOT)


@pytest.mark.parametrize("init", [None, {"x": np.zeros(3)}])
@pytest.mark.parametrize("placement", ["threads", "vectorized"])
def test_random_walk_is_adapted_and_samples_the_posterior(normal_kernel, placement, init):
    fit = run_sampler(normal_kernel, RandomWalk(), SamplerOptions(0, draws=5000, placement=placement), init=init)
    assert_moments((fit["x"] - MEAN) @ np.linalg.inv(CORRELATED_ROOT).T, 0.0, 1.0)
    assert fit.settings["metric"] == "dense"
    assert fit.stats["accept_prob"].mean() == pytest.approx(0.3, abs=0.1)
    assert np.all(fit.stats["num_steps"] == 1)
    assert np.all(fit.stats["energy"] == fit.settings["warmup"] + np.arange(1, 5001))


@in_float64
def test_checkpoint_restores_auxiliary_state(normal_kernel, tmp_path):
    def sample_with_checkpoint(draw_count):
        checkpoint = Checkpoint(tmp_path / "run.npz", normal_kernel.unconstrained(), None)
        return run_sampler(normal_kernel, RandomWalk(), SamplerOptions(0, draws=draw_count), checkpoint=checkpoint)

    sample_with_checkpoint(10)
    resumed, expected = (
        sample_with_checkpoint(30),
        run_sampler(normal_kernel, RandomWalk(), SamplerOptions(0, draws=30)),
    )
    np.testing.assert_array_equal(resumed["x"], expected["x"])
    np.testing.assert_array_equal(resumed.stats["energy"], expected.stats["energy"])
