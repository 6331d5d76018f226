"""`sampler=`: BlackJAX's algorithms and hand-written ones, after the warm-up of NUTS."""

import functools
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from sampling.algorithms import build_random_walk
from sampling.posteriors import (
    CORRELATED_ROOT,
    SCHOOLS,
    assert_moments,
    build_normal,
    build_regression,
    compute_slope_moments,
    simulate_counts,
)

import logdens as ld
from logdens.core.precision import in_float64
from logdens.sampling.transitions.external import ExternalSampler
from logdens.sampling.transitions.protocol import ChainState, TransitionKeys
from logdens.sampling.transitions.splitmix import create_key

MEAN = np.array([1.0, -2.0, 3.0])
POSITION = np.array([0.5, -1.0])


@pytest.fixture(scope="module")
def normal_kernel():
    return build_normal(MEAN, CORRELATED_ROOT)


def assert_normal_draws(fit):
    standardized = (fit["x"] - MEAN) @ np.linalg.inv(CORRELATED_ROOT).T
    assert_moments(standardized, 0.0, 1.0)
    np.testing.assert_allclose(fit.stats["log_density"], -(standardized**2).sum(-1) / 2, atol=1e-9)


@pytest.mark.parametrize("placement", ["threads", pytest.param("vectorized", marks=pytest.mark.slow)])
def test_random_walk_samples_the_posterior(normal_kernel, placement):
    fit = ld.sample(normal_kernel, seed=0, draws=5000, sampler=build_random_walk, placement=placement)
    assert_normal_draws(fit)
    assert fit.ok
    assert fit.settings["sampler"] == "build_random_walk"
    assert fit.stats.keys() == {"diverging", "num_steps", "accept_prob", "log_density"}
    assert np.all(fit.stats["num_steps"] == 1)
    np.testing.assert_array_equal(fit.stats["accept_prob"][:, 1:], np.diff(fit["x"][..., 0]) != 0)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "gradient_count"), [("mala", 1), ("mclmc", 2), ("hmc", 4), ("nuts", None)])
def test_blackjax_algorithm_samples_the_posterior(normal_kernel, name, gradient_count):
    import blackjax

    factory = {
        "mala": lambda log_density: blackjax.mala(log_density, 0.7),
        "mclmc": lambda log_density: blackjax.mclmc(log_density, L=2.0, step_size=0.5),
        "hmc": lambda log_density: blackjax.hmc(log_density, 0.5, jnp.ones(log_density.dim), 4),
        "nuts": lambda log_density: blackjax.nuts(log_density, 0.8, jnp.ones(log_density.dim)),
    }[name]
    fit = ld.sample(normal_kernel, seed=0, draws=4000, sampler=factory)
    assert_normal_draws(fit)
    assert fit.ok
    counts = set(fit.stats["num_steps"].ravel())
    assert counts == {gradient_count} if gradient_count else counts >= {1, 3, 7}


def test_checkpoint_and_extend_continue_the_same_chains(normal_kernel, tmp_path, compiles_nothing):
    sample = functools.partial(ld.sample, normal_kernel, seed=1, thin=20)
    expected = sample(draws=300, sampler=build_random_walk)
    first = sample(draws=200, sampler=build_random_walk, checkpoint=tmp_path / "run.npz")
    with compiles_nothing():
        resumed = sample(
            draws=300, sampler=lambda function: build_random_walk(function), checkpoint=tmp_path / "run.npz"
        )
        np.testing.assert_array_equal(resumed["x"], expected["x"])
        np.testing.assert_array_equal(first.extend(100)["x"], expected["x"])
    for other in (None, functools.partial(build_random_walk, scale=1.0)):
        with pytest.raises(ld.DataError, match="another sampler"):
            sample(sampler=other, checkpoint=tmp_path / "run.npz")


@pytest.mark.slow
@pytest.mark.parametrize("placement", ["threads", "vectorized"])
def test_sample_many_runs_the_sampler_to_min_ess(placement):
    data_sets = [simulate_counts(seed, slope) for seed, slope in enumerate([0.5, -1.0, 0.0])]
    data = {name: [each[name] for each in data_sets] for name in "xy"}
    options = {"sampler": build_random_walk, "thin": 2, "min_ess": 2000, "placement": placement}
    for fit, each in zip(
        ld.sample_many(build_regression(), data, seed=0, draws=300, **options), data_sets, strict=True
    ):
        assert fit.find_lowest_ess()[1] >= 2000
        assert_moments(fit.extend(100)["slope"], *compute_slope_moments(each))


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"precision": "float32"}, {"devices": 1}, {"warmup": 0, "chains": 5}])
def test_sampler_runs_on_a_hierarchical_model(options):
    kernel = (
        ld.prior(mu=ld.Normal(0, 5), tau=ld.HalfNormal(5), theta=lambda mu, tau: ld.Normal(mu, tau).expand([8]))
        + ld.likelihood(y=lambda theta, se: ld.Normal(theta, se))
    ).given(**SCHOOLS)
    fit = ld.sample(kernel, seed=0, sampler=build_random_walk, thin=100, **options)
    assert not fit.known_problems
    assert ld.check(kernel, fit, reference=ld.sample(kernel, seed=1, draws=4000)).passed


class QuarticPotential:
    def __call__(self, position):
        return jnp.sum(position**4) / 4

    def value_and_grad(self, position):
        return jax.value_and_grad(self)(position)


def descend_to_threshold(log_density, position):
    return lax.while_loop(lambda point: log_density(point) < -1e-3, lambda point: point / 2, position)


@pytest.mark.parametrize(
    ("move", "evaluation_count"),
    [
        (lambda function, x: x + function(x), 1),
        (lambda function, x: jax.jit(jax.grad(function))(x), 1),
        (lambda function, x: jax.hessian(function)(x) @ x, 1),
        (lambda function, x: jax.vmap(jax.grad(function), 1)(jnp.outer(x, jnp.arange(3.0))).sum(0), 3),
        (lambda function, x: lax.fori_loop(0, 5, lambda _, y: y + jax.grad(function)(y) / 9, x), 5),
        (lambda function, x: lax.cond(x[0] > 0, lambda: x * function(x) * function(2 * x), lambda: x), 2),
        (descend_to_threshold, 4),
        (lambda function, x: jax.vmap(lambda y: descend_to_threshold(function, y))(jnp.stack([x, x / 2])).sum(0), None),
    ],
)
@in_float64
def test_step_equals_direct_call_and_counts_evaluations(move, evaluation_count):
    def build_algorithm(log_density):
        return SimpleNamespace(init=lambda position: position, step=lambda key, x: (move(log_density, x), None))

    potential, transition = QuarticPotential(), ExternalSampler(build_algorithm).get_transition(2)

    @jax.jit
    def step_both(position):
        keys = TransitionKeys(*[create_key(jnp.uint64(0))] * 2)
        state, info = transition.step(keys, ChainState(position, position, 0.0, [position]), potential, None)
        return state.position, info.num_steps, move(lambda x: -potential(x), position)

    actual, count, expected = step_both(POSITION)
    np.testing.assert_allclose(actual, expected, rtol=1e-14)
    assert evaluation_count in (None, count)


@in_float64
def test_transitions_are_equal_only_if_they_compute_the_same_function():
    scale = np.ones(2)

    def build_algorithm(log_density):
        def init(position, rng_key):
            return {"position": position, "previous": position, "key": rng_key, "count": 0}

        return SimpleNamespace(init=init, step=lambda key, state: (state | {"position": scale * state["previous"]}, {}))

    first, second = (ExternalSampler(build_algorithm).get_transition(2) for _ in range(2))
    scale[0] = 2
    assert first == second != ExternalSampler(build_algorithm).get_transition(2)


def create_factory(init=lambda position: position, step=lambda key, state: (state, None)):
    return lambda log_density: SimpleNamespace(init=init, step=step)


@pytest.mark.parametrize(
    ("sampler", "message"),
    [
        ("mala", "must be a function.*type str"),
        (lambda log_density: None, "without a method init"),
        (lambda log_density, step_size: None, "missing 1 required positional argument: 'step_size'"),
        (lambda log_density: log_density(np.zeros(3)), "only inside the sampler's init and step"),
        (create_factory(step=lambda key, state: state), r"pair \(state, info\)"),
        (create_factory(lambda x: (x, 0.0), lambda key, state: state), "structure that init gives"),
        (create_factory(lambda x: (x + 1, 0.0)), "field named position"),
        (create_factory(lambda x: (x, 0), lambda key, state: ((state[0], 0.5), None)), r"state\[1\].*int64.*float64"),
        (create_factory(step=lambda key, x: (x if x[0] > 0 else -x, None)), "traceable by jax.jit"),
    ],
)
def test_invalid_sampler_is_rejected_before_warmup(normal_kernel, sampler, message):
    with pytest.raises(ld.LogdensError, match=f"(?s){message}"):
        ld.sample(normal_kernel, sampler=sampler)
