import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special, stats

import logdens as ld
from logdens.core.precision import in_float64
from logdens.sampling.transitions.nuts import NutsTransition
from logdens.sampling.transitions.protocol import TransitionKeys, TransitionParameters
from logdens.sampling.transitions.splitmix import create_key

CHAIN_LENGTH = 200_000


class LogGammaPotential:
    """The potential of the logarithms of independent Gamma(4, 1) variables, multiplied by 2 to nearly whiten them."""

    def __call__(self, position):
        return jnp.sum(jnp.exp(position / 2) - 2 * position)

    def value_and_grad(self, position):
        return self(position), jnp.exp(position / 2) / 2 - 2


@jax.jit
def scan_transitions(state, parameters, length):
    def run_iteration(index, carry):
        keys = TransitionKeys(*jax.random.split(jax.random.fold_in(create_key(jnp.uint64(0)), index)))
        result = NutsTransition(7).step(keys, carry[0], LogGammaPotential(), parameters)
        return result[0], jax.tree.map(lambda buffer, value: buffer.at[index].set(value), carry[1], result)

    shapes = jax.eval_shape(
        lambda key: NutsTransition(7).step(TransitionKeys(key, key), state, LogGammaPotential(), parameters),
        create_key(jnp.uint64(0)),
    )
    buffers = jax.tree.map(lambda shape: jnp.zeros((CHAIN_LENGTH, *shape.shape), shape.dtype), shapes)
    return jax.lax.fori_loop(0, length, run_iteration, (state, buffers))[1]


@in_float64
def run_chain(length, step_size, curvature=0.0, is_truncated=False):
    """Return the states and the infos of `length` transitions, with one compilation for all arguments."""
    position = np.full(3, 2.5)
    value, gradient = LogGammaPotential().value_and_grad(position)
    chains = NutsTransition(7).init(position[None], np.asarray(gradient)[None], np.asarray(value)[None])
    parameters = TransitionParameters(np.float64(step_size), np.float64(curvature), np.bool_(is_truncated))
    results = scan_transitions(jax.tree.map(lambda leaf: leaf[0], chains), parameters, length)
    return jax.tree.map(lambda leaf: np.asarray(leaf)[:length], results)


def test_force_scaling_preserves_a_non_normal_posterior():
    log_values = run_chain(CHAIN_LENGTH, step_size=0.9, curvature=1.8)[0].position / 2
    assert log_values.mean() == pytest.approx(special.digamma(4), abs=0.004)
    assert log_values.var() == pytest.approx(special.polygamma(1, 4), rel=0.015)
    assert stats.kstest(log_values[::20].ravel(), stats.loggamma(4).cdf).pvalue > 0.001


def test_state_holds_the_unscaled_potential_and_gradient():
    state, info = run_chain(50, step_size=0.9, curvature=1.8)
    np.testing.assert_allclose(state.potential, (np.exp(state.position / 2) - 2 * state.position).sum(axis=1))
    np.testing.assert_allclose(state.gradient, np.exp(state.position / 2) / 2 - 2, atol=1e-12)
    assert np.all(info.energy >= state.potential)
    assert np.all(info.step_size == 0.9)


def test_info_reports_truncation_and_divergence():
    transition = NutsTransition(7)
    assert run_chain(20, step_size=1e-3)[1].num_steps.max() == transition.max_num_steps == 127
    truncated = run_chain(20, step_size=1e-3, is_truncated=True)[1]
    assert truncated.num_steps.max() == transition.step_size_rule.truncated_num_steps == 31
    assert not truncated.diverging.any()
    assert run_chain(20, step_size=100.0)[1].diverging.all()


def test_high_dimensional_normal_conserves_energy_and_takes_three_steps():
    fit = ld.sample(ld.prior(x=ld.Normal(0, 1).expand([150])), seed=0)
    assert fit.stats["accept_prob"].mean() > 0.9
    assert fit.stats["num_steps"].mean() < 3.1
    assert fit["x"].var() == pytest.approx(1, abs=0.015)
