"""`thin`, `min_ess` and `Fit.extend`."""

import pickle

import numpy as np
import pytest
from sampling.posteriors import CORRELATED_ROOT, SCHOOLS, build_normal

import logdens as ld
from logdens.sampling import options


@pytest.fixture(scope="module")
def kernel():
    return build_normal([1.0, -2.0, 3.0], CORRELATED_ROOT)


@pytest.fixture(scope="module")
def long_fit(kernel):
    return ld.sample(kernel, seed=0, draws=2100)


def assert_same_fit(actual, expected):
    np.testing.assert_equal((dict(actual), actual.stats), (dict(expected), expected.stats))
    assert (actual.gradient_calls, actual.settings) == (expected.gradient_calls, expected.settings)


def test_thin_keeps_every_nth_iteration_and_counts_all_gradients(kernel, long_fit, compiles_nothing):
    with compiles_nothing():
        fit = ld.sample(kernel, seed=0, draws=300, thin=7)
    np.testing.assert_array_equal(fit["x"], long_fit["x"][:, 6::7])
    np.testing.assert_equal(fit.stats, {name: array[:, 6::7] for name, array in long_fit.stats.items()})
    assert fit.gradient_calls == long_fit.gradient_calls


@pytest.mark.filterwarnings("ignore::logdens.LogdensWarning")
def test_thin_reports_divergences_of_discarded_iterations():
    kernel = build_normal(np.zeros(3), np.diag([1, 1, 0.01]))
    full, thinned = (
        ld.sample(kernel, seed=0, warmup=0, init={"x": 0.0}, draws=20 // thin, thin=thin) for thin in (1, 5)
    )
    assert full.stats["diverging"].any()
    np.testing.assert_array_equal(thinned.stats["diverging"], full.stats["diverging"].reshape(4, 4, 5).any(axis=2))


def test_extend_equals_a_longer_run(kernel, long_fit, compiles_nothing):
    with compiles_nothing():
        fit = ld.sample(kernel, seed=0)
        assert_same_fit(fit.extend(300).extend(800), long_fit)
        assert_same_fit(fit.extend(1100), long_fit)
    assert fit.shape == (4, 1000)


def test_extend_rejects_invalid_input(long_fit):
    for fit in (pickle.loads(pickle.dumps(long_fit)), ld.Fit(dict(long_fit))):
        with pytest.raises(ld.DataError, match="no chains to continue"):
            fit.extend(10)
    with pytest.raises(ValueError, match="draws must be at least 1"):
        long_fit.extend(0)
    with pytest.raises(ld.LogdensError, match="this machine has"):
        long_fit.extend(10**12)


def test_min_ess_lengthens_the_same_chains_and_resumes(kernel, long_fit, tmp_path):
    fit = ld.sample(kernel, seed=0, draws=5, min_ess=2500, checkpoint=tmp_path / "run.npz")
    summary = fit.summary()
    assert 2500 <= min(summary.column("ess_bulk").min(), summary.column("ess_tail").min()) < 4000
    np.testing.assert_array_equal(fit["x"], long_fit["x"][:, : fit.shape[1]])
    assert fit.settings["draws"] == fit.shape[1]
    assert_same_fit(ld.sample(kernel, draws=5, min_ess=2500, checkpoint=tmp_path / "run.npz"), fit)
    assert ld.sample(kernel, seed=0, min_ess=100).shape == (4, 1000)


def test_min_ess_warns_at_the_limit(kernel, monkeypatch):
    monkeypatch.setattr(options, "_MAX_DRAW_COUNT", 1500)
    with pytest.warns(ld.LogdensWarning, match="min_ess=6,000 was not reached.* after 1,500 draws"):
        fit = ld.sample(kernel, seed=0, min_ess=6000)
    assert not fit.ok
    assert fit.extend(2000).ok


@pytest.mark.parametrize("min_ess", [0, -1, np.nan, "100", True, 1e9])
def test_invalid_min_ess_is_rejected(kernel, min_ess):
    with pytest.raises(ld.LogdensError, match="min_ess must be positive and at most 400,000"):
        ld.sample(kernel, min_ess=min_ess)


@pytest.mark.slow
def test_extend_draws_integrated_effects_with_new_random_numbers():
    kernel = (
        ld.prior(mu=ld.Normal(0, 5), theta=lambda mu: ld.Normal(mu, 10).expand([8]))
        + ld.likelihood(y=lambda theta, se: ld.Normal(theta, se))
    ).given(**SCHOOLS)
    fit = ld.sample(ld.marginalize(kernel, "theta"), seed=0, min_ess=2000)
    theta = fit.extend(fit.shape[1])["theta"]
    np.testing.assert_array_equal(theta[:, : fit.shape[1]], fit["theta"])
    assert abs(np.corrcoef([half.ravel() for half in np.split(theta[..., 0], 2, axis=1)])[0, 1]) < 0.08
