import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import logdens as ld

X = np.linspace(-1, 2, 7)
PRIOR = ld.prior(b=ld.Normal(0, 1))


def write_directly(reference, values):
    reference[...] = values


def write_in_scan(reference, values):
    jax.lax.fori_loop(0, len(values), lambda i, _: jax.ref.set(reference, i, values[i]), None)


def write_in_cond(reference, values):
    jax.lax.cond(values[0] < 1e9, lambda: write_directly(reference, values), lambda: None)


def build_term(write):
    def score_rows(b, x):
        reference = jax.new_ref(jnp.zeros(len(x)))
        write(reference, b * x)
        return -jnp.sum((reference[...] - 1) ** 2)

    return score_rows


def wrap_in_scan(function):
    return lambda b, x: jax.lax.map(lambda b: function(b, x), b[None])[0]


@pytest.mark.parametrize(
    "function",
    [
        *map(build_term, [write_directly, write_in_scan, write_in_cond, jax.jit(write_directly)]),
        *(wrap(build_term(write_directly)) for wrap in (jax.jit, jax.checkpoint, wrap_in_scan)),
    ],
)
def test_writes_to_references_reach_value_and_gradient(function):
    value, gradient = (ld.prior(b=ld.Flat()) + ld.log_likelihood(function)).given(x=X).value_and_grad(b=0.3)
    assert (value, gradient["b"]) == pytest.approx((-np.sum((0.3 * X - 1) ** 2), -2 * (0.3 * X - 1) @ X), rel=1e-13)


def test_custom_derivative_survives_a_reference_in_its_function():
    def copy_value(b):
        reference = jax.new_ref(0.0)
        reference[...] = b
        return reference[...]

    function = jax.custom_vjp(copy_value)
    function.defvjp(lambda b: (copy_value(b), None), lambda _, g: (3 * g,))
    value, gradient = ld.log_prior(lambda b: function(b), b=ld.real()).value_and_grad(b=0.3)
    assert (value, gradient["b"]) == (0.3, 3)


def test_reference_created_outside_the_term_is_rejected():
    reference = jax.new_ref(jnp.zeros(()))
    with pytest.raises(ld.ModelError, match=r"jax\.new_ref inside"):
        (PRIOR + ld.log_likelihood(lambda b: b * reference[...]))(b=1.0)


@pytest.mark.parametrize("x", [np.tile(X, 300), np.r_[X, np.nan]], ids=["fast path", "missing data"])
def test_debug_print_runs_once_per_evaluation(x, capsys):
    def build_distribution(b, x):
        jax.debug.print("slope {}", b)
        return ld.Normal(b * x, 1).mask(~jnp.isnan(x))

    kernel = (PRIOR + ld.likelihood(y=build_distribution)).given(x=x, y=np.ones(len(x)))
    assert kernel(b=0.5) == pytest.approx(stats.norm.logpdf(0.5) + np.nansum(stats.norm.logpdf(1, 0.5 * x)))
    for evaluate in (kernel, kernel.value_and_grad, kernel.terms, kernel.pointwise):
        capsys.readouterr()
        evaluate(b=0.25)
        jax.effects_barrier()
        assert capsys.readouterr().out == "slope 0.25\n"


def call_host(function, value):
    return jax.pure_callback(function, jax.ShapeDtypeStruct((), value.dtype), value, vmap_method="sequential")


def test_sample_runs_references_and_float64_callbacks():
    recorded = []

    @jax.custom_jvp
    def score_on_host(b):
        return call_host(lambda b: -0.5 * (np.float64(b) - 1) ** 2, b)

    score_on_host.defjvp(lambda x, dx: (score_on_host(x[0]), dx[0] * call_host(lambda b: 1 - np.float64(b), x[0])))

    def compute_log_likelihood(b):
        jax.debug.callback(lambda b: recorded.append(b.dtype), b)
        reference = jax.new_ref(0.0)
        reference[...] = score_on_host(b)
        return reference[...]

    kernel = PRIOR + ld.log_likelihood(compute_log_likelihood)
    assert kernel.value_and_grad(b=0.1)[1]["b"] == pytest.approx(0.8, rel=1e-14)
    assert ld.sample(kernel, seed=0, chains=2, warmup=150, draws=250)["b"].mean() == pytest.approx(0.5, abs=0.15)
    assert len(recorded) > 500 and set(recorded) == {np.dtype(np.float64)}


def test_callback_without_derivative_rule_is_not_differentiated_as_zero():
    kernel = PRIOR + ld.log_likelihood(lambda b: call_host(np.sin, b))
    with jax.enable_x64(True), pytest.raises(ld.ModelError, match="do not support JVP"):
        jax.grad(lambda b: kernel(b=b))(0.1)
