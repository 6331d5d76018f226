import jax
import numpy as np
import pytest
from scipy import special, stats

from logdens.results.diagnostics import ess_mean
from logdens.sampling.tempering.mixture import DEGREES_OF_FREEDOM, build_mixture
from logdens.sampling.tempering.weights import find_next_temperature, resample_runs


@pytest.mark.parametrize("scale", [10.0, 1e12])
def test_next_temperature_keeps_the_ess_fraction_of_the_finite_weights(scale):
    log_ratios = scale * np.random.default_rng(0).normal(size=512)
    log_ratios[:400] = -np.inf
    with jax.enable_x64(True):
        weights = special.softmax(find_next_temperature(log_ratios, 0.0, 0.7) * log_ratios)
        assert find_next_temperature(1e-15 * log_ratios, 0.3, 0.7) == 1
    assert 1 / np.square(weights).sum() == pytest.approx(0.7 * 112, rel=1e-3)


def test_runs_are_resampled_separately_and_in_proportion():
    rng = np.random.default_rng(0)
    log_weights = rng.normal(size=(32, 300)) + 500 * np.arange(32)[:, None]
    log_weights[3], log_weights[4, ::2] = -np.inf, -np.inf
    with jax.enable_x64(True):
        ancestors, log_means = resample_runs(log_weights, rng)
    np.testing.assert_allclose(log_means, special.logsumexp(log_weights, axis=1) - np.log(300))
    np.testing.assert_array_equal(ancestors // 300, np.arange(32).repeat(300))
    counts = np.bincount(ancestors, minlength=log_weights.size).reshape(32, 300)
    assert np.abs(counts[4:] - 300 * special.softmax(log_weights[4:], axis=1)).max() < 1


def test_mixture_density_draws_and_refit_match_scipy():
    rng = np.random.default_rng(0)
    centers, roots = rng.normal(size=(2, 3)), np.tril(rng.normal(size=(2, 3, 3))) + 2 * np.eye(3)
    mixture = build_mixture(centers, roots, np.log([1.0, 3.0]))
    expected = stats.multivariate_t(centers[1], roots[1] @ roots[1].T, DEGREES_OF_FREEDOM)
    points = mixture.draw_component(1, 20_000, rng)
    np.testing.assert_allclose(mixture.compute_log_components(points)[1], np.log(0.75) + expected.logpdf(points))
    assert -expected.logpdf(points).mean() == pytest.approx(expected.entropy(), abs=0.05)
    refitted = mixture.refit_component(1, 3 * points)
    assert np.abs((refitted.centers[1] - 3 * centers[1]) @ refitted.whiteners[1]).max() < 0.05
    np.testing.assert_allclose(3 * refitted.whiteners[1], mixture.whiteners[1], rtol=0.03, atol=1e-12)


def test_ess_of_particles_includes_the_variance_between_runs():
    rng = np.random.default_rng(0)
    runs = np.arange(32).repeat(125).reshape(4, 1000)
    draws = rng.normal(size=(4, 1000, 200)) + 0.15 * rng.normal(size=(32, 200))[runs]
    assert np.median(ess_mean(draws, runs)) == pytest.approx(4000 / (1 + 124 * 0.022), rel=0.1)
