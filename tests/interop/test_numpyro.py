import functools

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro import handlers
from numpyro.contrib.control_flow import scan
from numpyro.infer import Predictive
from numpyro.infer.reparam import LocScaleReparam
from numpyro.infer.util import log_density
from scipy import stats

import logdens as ld

X, Y = np.array([0.1, -0.4, 0.7, 1.3]), np.array([0.2, 0.9, 0.1, 1.0])


def compute_numpyro_log_density(model, point, *args, **kwargs):
    with jax.enable_x64(True):
        args, kwargs = jax.tree.map(lambda leaf: leaf.copy() if isinstance(leaf, np.ndarray) else leaf, (args, kwargs))
        return float(jax.jit(lambda point: log_density(model, args, kwargs, point)[0])(point))


def regression_model(x, y=None, groups=2):
    scale = numpyro.sample("scale", dist.HalfNormal(1.0))
    with numpyro.plate("groups", groups):
        slope = numpyro.sample("slope", dist.Normal(0, scale))
    mean = numpyro.deterministic("mean", slope.sum() * x)
    with numpyro.plate("rows", len(x)):
        numpyro.sample("obs", dist.Normal(mean, 0.5), obs=y)


def handler_model(x, y):
    top = numpyro.sample("top", dist.Exponential(1.0))
    with handlers.scope(prefix="inner"):
        level = numpyro.sample("level", dist.Uniform(0, top), sample_shape=(2,))
    with handlers.mask(mask=x > 0):
        numpyro.sample("y", dist.Normal(level[0], 1.0), obs=y)
    with handlers.scale(scale=0.5):
        shift = numpyro.sample("x", dist.Normal(0, 1))
        numpyro.sample("log_y", dist.Normal(level[1] + shift, 1.0), obs=jnp.log(y))
    numpyro.sample("captured", dist.Poisson(top), obs=np.array([1, 2]))
    numpyro.factor("penalty", -(top**2))


@handlers.reparam(config={"b": LocScaleReparam(0)})
def reparameterized_model(x, y):
    a = numpyro.sample("a", dist.ImproperUniform(dist.constraints.positive, (), ()))
    numpyro.sample("y", dist.Normal(numpyro.sample("b", dist.Normal(1.0, a)) * x, 1.0), obs=y)


def state_space_model(x, y):
    noise = numpyro.sample("noise", dist.HalfNormal(1.0))

    def step(previous, seen):
        state = numpyro.sample("state", dist.Normal(previous, noise))
        numpyro.sample("seen", dist.Normal(state, 1.0), obs=seen)
        return state, None

    scan(step, 0.0, y)


@pytest.mark.parametrize(
    ("model", "point"),
    [
        (regression_model, {"scale": 0.7, "slope": np.array([0.3, -0.1])}),
        (handler_model, {"top": 1.5, "inner/level": np.array([0.3, 1.1]), "x": 0.2}),
        (reparameterized_model, {"a": 0.7, "b_decentered": 0.3}),
        (state_space_model, {"noise": 0.7, "state": np.array([0.3, -0.1, 0.4, 0.8])}),
    ],
)
def test_from_numpyro_preserves_density(model, point):
    kernel = ld.from_numpyro(model, X, y=list(Y))
    assert kernel(point) == pytest.approx(compute_numpyro_log_density(model, point, X, y=Y), rel=1e-13)
    density = kernel.unconstrained()
    assert np.isfinite(density.value_and_grad(density.unconstrain(point))[1]).all()


def test_arguments_can_be_rebound_and_deterministics_are_reported():
    kernel = ld.from_numpyro(regression_model, X, Y, groups=2).given(x=X[:3], y=Y[:3], groups=1)
    point = {"scale": 0.7, "slope": np.array([0.3])}
    np.testing.assert_allclose(kernel.pointwise(point)["y"], stats.norm.logpdf(Y[:3], 0.3 * X[:3], 0.5), rtol=1e-13)
    np.testing.assert_allclose(kernel.unconstrained().constrain([0.0, 0.3])["mean"], 0.3 * X[:3])


def test_subsampling_and_infinite_supports_are_rejected():
    def subsampling_model():
        with numpyro.plate("rows", 10, subsample_size=3):
            numpyro.sample("x", dist.Normal(0, 1))

    with pytest.raises(ld.ModelError, match="'rows' subsamples"):
        ld.from_numpyro(subsampling_model)
    with pytest.raises(ld.ModelError, match=r"'k' is discrete.*infinite"):
        ld.from_numpyro(lambda: numpyro.sample("k", dist.Poisson(1.0)))()


def test_table_shows_the_distributions():
    table = repr(ld.from_numpyro(regression_model, X, Y).rename(scale="tau"))
    for statement in ("tau ~ HalfNormal(1)", "slope[2] ~ Normal(0, tau)", "y[4] ~ Normal(f(slope, x), 0.5)"):
        assert statement in table


def test_enumerated_sites_are_summed_out():
    def mixture_model(y):
        shift = numpyro.sample("shift", dist.Normal(0, 1))
        with numpyro.plate("rows", len(y)):
            z = numpyro.sample("z", dist.Bernoulli(0.3), infer={"enumerate": "parallel"})
            numpyro.sample("y", dist.Normal(jnp.array([0, shift])[z], 1), obs=y)

    expected = stats.norm.logpdf(2) + np.log(0.7 * stats.norm.pdf(Y) + 0.3 * stats.norm.pdf(Y, 2)).sum()
    assert ld.from_numpyro(mixture_model, Y)(shift=2.0) == pytest.approx(expected, rel=1e-13)


@pytest.mark.slow
@pytest.mark.parametrize("uses_scan", [True, False])
def test_hidden_markov_model_is_summed_by_the_forward_algorithm(uses_scan):
    transition, y = np.array([[0.9, 0.1], [0.3, 0.7]]), np.random.default_rng(0).normal(size=30)

    def hidden_markov_model(y):
        shift = numpyro.sample("shift", dist.Normal(0, 1))

        def step(previous, seen, suffix=""):
            state = numpyro.sample(f"z{suffix}", dist.Categorical(jnp.asarray(transition)[previous]))
            numpyro.sample(f"seen{suffix}", dist.Normal(shift * state, 1), obs=seen)
            return state, None

        if uses_scan:
            scan(step, np.int32(0), y)
        else:
            functools.reduce(lambda state, index: step(state, y[index], index)[0], range(len(y)), 0)

    weights = np.array([1.0, 0.0])
    for seen in y:
        weights = weights @ transition * stats.norm.pdf(seen, [0, 2])
    expected = stats.norm.logpdf(2) + np.log(weights.sum())
    assert ld.from_numpyro(hidden_markov_model, y)(shift=2.0) == pytest.approx(expected, rel=1e-12)


def test_observations_broadcast_over_a_plate():
    def repeated_model(y):
        with numpyro.plate("raters", 3, dim=-2), numpyro.plate("rows", len(y), dim=-1):
            numpyro.sample("y", dist.Normal(numpyro.sample("mean", dist.Normal(0, 1)), 1), obs=y)

    mean = np.arange(12.0).reshape(3, 4) / 10
    expected = stats.norm.logpdf(mean).sum() + stats.norm.logpdf(Y, mean).sum()
    assert ld.from_numpyro(repeated_model, Y)(mean=mean) == pytest.approx(expected, rel=1e-13)


def random_walk_model(count, calls):
    calls.append(count)
    level = 0.0
    for index in range(count):
        level = level + jnp.sin(numpyro.sample(f"step{index}", dist.Normal(0, 1)))
        numpyro.sample(f"seen{index}", dist.Normal(level, 1), obs=np.ones(1))


def test_tracing_is_linear_in_the_number_of_sites():
    calls = []
    kernel = ld.from_numpyro(lambda count: random_walk_model(count, calls), 12)
    equations = kernel.unconstrained().target.log_density.code.jaxpr.eqns
    assert len(calls) <= 2
    assert sum(eqn.primitive.name == "sin" for eqn in equations) == 12
    with pytest.raises(ld.DataError, match=r"'seen12', 'step12'.*from_numpyro"):
        kernel.given(count=13).unconstrained()


LINE = (
    ld.prior(b=lambda s: ld.Normal(0, s), s=ld.HalfNormal(1.0))
    + ld.derived(mean=lambda b, x: b * x)
    + ld.likelihood(y=lambda mean, x: ld.Normal(mean, 0.5).mask(~jnp.isnan(x)))
).given(x=X, y=Y)


@pytest.mark.parametrize(
    "kernel",
    [
        LINE,
        0.5 * LINE,
        LINE.without("s") + ld.log_prior(lambda s: -jnp.log(s), s=ld.positive()),
        LINE.given(x=[0.1, np.nan, 0.7, 1.3]),
    ],
    ids=["plain", "tempered", "raw", "missing"],
)
def test_to_numpyro_preserves_density_and_gradient(kernel):
    point = {"b": 0.4, "s": 1.2}
    with jax.enable_x64(True):
        function = jax.value_and_grad(lambda point: log_density(ld.to_numpyro(kernel), (), {}, point)[0])
        value, gradient = jax.tree.map(float, jax.jit(function)(point))
    assert value == pytest.approx(kernel(point), rel=1e-13)
    assert gradient == pytest.approx(kernel.value_and_grad(point)[1], rel=1e-12)


def test_to_numpyro_supports_predictive():
    draws = {"b": np.full(2000, 2.0), "s": np.ones(2000)}
    predicted = Predictive(ld.to_numpyro(LINE), draws)(jax.random.key(0), y=None)
    np.testing.assert_allclose(predicted["y"].mean(0), 2 * X, atol=4 * 0.5 / np.sqrt(2000))
