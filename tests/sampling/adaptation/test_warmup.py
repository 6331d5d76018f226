"""The warm-up functions on synthetic windows, without a transition or a compiled loop."""

import copy

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sampling.posteriors import CORRELATED_ROOT
from sampling.random_walk import RandomWalk

from logdens.core.precision import in_float64
from logdens.sampling.adaptation.metric import MetricEstimator
from logdens.sampling.adaptation.warmup import adapt_step_size, init_warmup, update_warmup
from logdens.sampling.adaptation.warmup_state import WarmupConfig, WarmupPhase, WarmupWindow
from logdens.sampling.adaptation.whitening import Whitening
from logdens.sampling.transitions.protocol import ChainState, TransitionInfo

CONFIG = WarmupConfig(3, 4, MetricEstimator("auto", 1e3), RandomWalk.step_size_rule)
POINTS = np.random.default_rng(0).normal(size=(4, 3))


def create_state(config=CONFIG, is_gaussian=False):
    chains = ChainState(POINTS, POINTS, (POINTS**2).sum(axis=1) / 2)
    return init_warmup(config, chains, Whitening.from_diagonal(np.zeros(3), np.ones(3)), is_gaussian, 7)


def simulate_window(state, root, diverging=False):
    """Return independent draws of the normal with covariance `root @ root.T`, at the target acceptance rate."""
    shape = (4, state.window_length)
    noise = np.random.default_rng(state.iteration).normal(size=(*shape, 3))
    trace = np.concatenate(state.whitening.whiten_points(noise @ root.T, noise @ np.linalg.inv(root)), axis=2)
    potential, step_size = (noise**2).sum(axis=2) / 2, np.broadcast_to(state.chains.info.step_size[:, None], shape)
    accept_prob = np.full(shape, state.target_accept)
    info = TransitionInfo(potential, step_size, accept_prob, np.ones(shape, int), np.full(shape, diverging))
    return WarmupWindow(trace, potential, info)


def complete_warmup(config, root, diverging=False):
    states = [create_state(config)]
    while states[-1].phase is not WarmupPhase.DONE:
        states.append(update_warmup(config, states[-1], simulate_window(states[-1], root, diverging)))
    return states


def test_warmup_learns_the_covariance_without_moving_the_chains():
    states = complete_warmup(CONFIG, CORRELATED_ROOT)
    assert list(dict.fromkeys(state.phase for state in states)) == [
        WarmupPhase.SCALE,
        WarmupPhase.METRIC,
        WarmupPhase.DONE,
    ]
    final = states[-1]
    images = final.whitening.unwhiten_position(np.eye(3)) - final.whitening.shift
    np.testing.assert_allclose(np.linalg.svd(images @ np.linalg.inv(CORRELATED_ROOT).T)[1], 1, rtol=0.01)
    chains = final.chains.state
    np.testing.assert_allclose(final.whitening.unwhiten_points(chains.position, chains.gradient), [POINTS] * 2)
    assert final.gradient_calls == 7 + 4 * final.iteration


def test_update_is_deterministic_and_does_not_mutate_its_arguments():
    def get_leaves(state):
        return jax.tree.leaves(state._replace(whitening=vars(state.whitening)))

    for state in complete_warmup(CONFIG, CORRELATED_ROOT, diverging=True)[:-1]:
        window = simulate_window(state, CORRELATED_ROOT, diverging=True)
        original_state, original_window = copy.deepcopy((state, window))
        first, second = (update_warmup(CONFIG, state, window) for _ in range(2))
        np.testing.assert_equal(get_leaves(first), get_leaves(second))
        np.testing.assert_equal(get_leaves(state), get_leaves(original_state))
        np.testing.assert_equal(jax.tree.leaves(window), jax.tree.leaves(original_window))


def test_standard_normal_needs_one_window():
    state = create_state(is_gaussian=True)
    state = update_warmup(CONFIG, state, simulate_window(state, np.eye(3)))
    assert (state.phase, state.iteration, state.adaptation_gain) == (WarmupPhase.DONE, 40, 0.0)


def test_diffusive_chains_that_still_drift_get_another_window():
    state = create_state(is_gaussian=True)
    window = simulate_window(state, np.eye(3))
    window = window._replace(potential=window.potential + np.linspace(1000, 0, state.window_length))
    assert update_warmup(CONFIG, state, window).phase is WarmupPhase.METRIC


def test_divergences_reduce_the_step_size_in_three_windows():
    states = complete_warmup(CONFIG, np.eye(3), diverging=True)
    step_sizes = np.array([state.chains.info.step_size[0] for state in states if state.phase is WarmupPhase.STEP_SIZE])
    np.testing.assert_allclose(step_sizes[1:] / step_sizes[:-1], [0.7] * 3)


@given(st.integers(0, 1500), st.booleans())
def test_explicit_iteration_count_is_exact(iteration_count, diverging):
    final = complete_warmup(CONFIG._replace(iteration_count=iteration_count), CORRELATED_ROOT, diverging)[-1]
    assert (final.iteration, final.adaptation_gain) == (iteration_count, 0.0)


@in_float64
def test_step_size_follows_the_acceptance_rate_with_a_decaying_gain():
    info = TransitionInfo(0.0, 0.5, 0.9, 1, False)
    assert adapt_step_size(info, 0.8, 2.0, 0) == pytest.approx(0.5 * np.exp(0.2))
    assert adapt_step_size(info, 0.8, 2.0, 4) == pytest.approx(0.5 * np.exp(0.1))
    assert adapt_step_size(info, 0.8, 0.0, 0) == 0.5
