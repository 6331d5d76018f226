import subprocess
import sys

import numpy as np
import pytest
from arviz_stats.base import array_stats
from hypothesis import given
from hypothesis import strategies as st
from scipy.signal import lfilter
from scipy.special import logsumexp

from logdens.results.diagnostics import (
    compute_diagnostics,
    ess_mean,
    get_pareto_limit,
    mcse_mean,
    nested_rhat,
    psis,
    split_rhat,
)


def draw_autoregressive(rho, *shape, seed=0):
    """Stationary chains of unit variance, worth (1 - rho) / (1 + rho) independent draws each."""
    noise = np.random.default_rng(seed).normal(size=shape)
    noise[:, 1:] *= np.sqrt(1 - rho**2)
    return lfilter([1], [1, -rho], noise, axis=1)


@given(st.integers(2, 6), st.integers(5, 150), st.sampled_from([-0.6, 0.5, 0.95]), st.integers(0, 99))
def test_diagnostics_match_arviz_with_ties_and_skew(chains, length, rho, seed):
    draws = np.exp(draw_autoregressive(rho, chains, 2 * length, 2, seed=seed).round(1))
    axes, actual = {"chain_axis": 0, "draw_axis": 1}, compute_diagnostics(draws)
    np.testing.assert_allclose(actual.rhat, array_stats.rhat(draws, **axes), rtol=1e-12)
    np.testing.assert_allclose(actual.ess_bulk, array_stats.ess(draws, **axes), rtol=1e-10)
    np.testing.assert_allclose(actual.ess_tail, array_stats.ess(draws, method="tail", prob=0.05, **axes), rtol=1e-10)
    np.testing.assert_allclose(mcse_mean(draws), array_stats.mcse(draws, **axes), rtol=1e-10)
    odd = draws[:, 1:]
    np.testing.assert_allclose(split_rhat(odd), array_stats.rhat(odd, method="split", **axes), rtol=1e-12)


def test_nested_rhat_matches_arviz():
    draws = draw_autoregressive(0.5, 32, 7)
    assert nested_rhat(draws, 4) == pytest.approx(array_stats.rhat_nested(draws, np.arange(32) % 4, method="identity"))


def test_nested_rhat_detects_initialization_bias_with_one_draw():
    draws = draw_autoregressive(0.0, 2050, 1)
    assert compute_diagnostics(draws, 8).rhat < 1.01
    assert compute_diagnostics(draws + (np.arange(2050) % 8 == 0)[:, None], 8).rhat > 1.03


@pytest.mark.parametrize(("chains", "length"), [(4, 20_000), (1, 80_000), (4096, 4), (1024, 50)])
def test_ess_matches_theory(chains, length):
    lags = np.arange(1, length)
    inflation = 1 + 2 * np.sum((1 - lags / length) * 0.9**lags)
    average = ess_mean(draw_autoregressive(0.9, chains, length, 16)).mean()
    assert average == pytest.approx(chains * length / inflation, rel=0.05)


def test_single_chain_uses_split_rhat():
    draws = draw_autoregressive(0.0, 1, 1000)
    assert compute_diagnostics(draws).rhat < 1.01
    assert compute_diagnostics(draws + np.linspace(0, 2, 1000)).rhat > 1.05


@pytest.mark.parametrize(("shift", "scale"), [(0, 1e-20), (0, 1e100), (1e9, 1e-2)])
def test_diagnostics_are_affine_invariant(shift, scale):
    draws = draw_autoregressive(0.9, 4, 500)
    assert ess_mean(shift + scale * draws) == pytest.approx(ess_mean(draws), rel=1e-4)
    assert split_rhat(shift + scale * draws) == pytest.approx(split_rhat(draws), rel=1e-4)


@pytest.mark.filterwarnings("error")
def test_only_constant_and_non_finite_quantities_give_nan():
    draws = draw_autoregressive(0.0, 4, 200, 6)
    draws[..., 0], draws[..., 1] = 0.0, 1 + 2e-16 * np.sign(draws[..., 1])
    draws[0, 0, 2], draws[1, 5, 3] = np.nan, np.inf
    draws[..., 4] = np.arange(4)[:, None]
    for values in (*compute_diagnostics(draws), split_rhat(draws)):
        assert np.isnan(values[:4]).all()
    assert split_rhat(draws)[4] == np.inf
    assert compute_diagnostics(draws).ess_bulk[5] == compute_diagnostics(draws[..., 5]).ess_bulk
    np.testing.assert_array_equal(mcse_mean(draws)[:4], [0, 0, np.nan, np.nan])


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("shape", [(1, 1), (4, 1), (4, 3), (4, 100, 0)])
def test_too_few_draws_give_nan(shape):
    draws = draw_autoregressive(0.0, *shape)
    for values in (*compute_diagnostics(draws), split_rhat(draws)):
        assert values.shape == shape[2:]
        assert np.isnan(values).all()


def test_blocks_preserve_quantity_order():
    draws = draw_autoregressive(0.0, 4, 100, 50, 40)
    draws[0, :, 47, 3] += 9
    assert np.argwhere(split_rhat(draws) > 1.5).tolist() == [[47, 3]]


@pytest.mark.parametrize("shape", [0.3, 0.9])
def test_pareto_k_is_the_tail_index_of_the_weights(shape):
    weights, k = psis(shape * np.random.default_rng(0).exponential(size=100_000))
    assert k == pytest.approx(shape, abs=0.1)
    assert logsumexp(weights) == pytest.approx(0, abs=1e-12)


@pytest.mark.filterwarnings("error")
def test_psis_classifies_degenerate_weights():
    noise = np.random.default_rng(0).normal(size=1000)
    weights, k = psis(-40 + 1e-14 * noise)
    np.testing.assert_allclose(weights, -np.log(1000))
    assert k == -np.inf
    assert psis(np.where(noise > -1, noise, -np.inf))[1] < 0.7
    for degenerate in (np.r_[noise, np.nan], np.r_[noise, np.inf], noise[:10], np.r_[0.0, np.full(999, -np.inf)]):
        assert psis(degenerate)[1] == np.inf
    assert psis(1e4 * noise)[1] > 1
    assert (get_pareto_limit(100), get_pareto_limit(4000)) == (0.5, 0.7)


def test_diagnostics_do_not_import_arviz():
    script = (
        "import sys, numpy, logdens; fit = logdens.Fit({'x': numpy.arange(40).reshape(2, 20)}); repr(fit.summary());"
        "assert fit.quick_problems() and not {'arviz_stats', 'matplotlib', 'pandas'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
