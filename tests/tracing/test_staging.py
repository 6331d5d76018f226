import jax
import jax.numpy as jnp
import numpy as np
import pytest

from logdens.core.cache import Cache, program
from logdens.core.precision import in_float64, is_tracing
from logdens.tracing.staging import stage_function


@program
def compute_gradient(function, x):
    return jax.grad(function)(x)


def create_custom_derivative(value, style):
    if style == "gradient":
        return jax.custom_gradient(lambda x: (x, lambda g: value * g))
    if style == "vjp":
        function = jax.custom_vjp(lambda x: x)
        function.defvjp(lambda x: (x, None), lambda _, g: (value * g,))
        return function
    function = jax.custom_jvp(lambda x: x)
    if style == "jvps":
        function.defjvps(lambda t, out, x: value * t)
    else:
        function.defjvp(lambda p, t: (function(p[0]), value * t[0]))
    return function


@pytest.mark.parametrize("style", ["jvp", "jvps", "vjp", "gradient"])
def test_code_equality_depends_on_derivative_rules(style):
    two, two_copy, three = (stage_function(create_custom_derivative(value, style), 1.0) for value in (2.0, 2.0, 3.0))
    assert two.code == two_copy.code
    assert (compute_gradient(two, 1.0), compute_gradient(three, 1.0)) == (2.0, 3.0)


def test_fingerprint_distinguishes_nested_constants():
    def create_scaled_function(weights):
        inner = jax.jit(lambda x: x * weights)
        return lambda x: inner(x).sum() + jax.lax.fori_loop(0, 2, lambda _, c: c + inner(x).sum(), 0.0)

    assert [compute_gradient(stage_function(create_scaled_function(np.full(2, w)), 1.0), 1.0) for w in (1.0, 2.0)] == [
        6.0,
        12.0,
    ]


def test_fingerprint_distinguishes_callbacks():
    def stage_callback(host):
        return stage_function(lambda x: jax.pure_callback(host, jax.ShapeDtypeStruct((), x.dtype), x), 1.0).code

    assert stage_callback(np.sin) == stage_callback(np.sin) != stage_callback(np.cos)


def test_new_lambda_with_new_arrays_compiles_nothing(compiles_nothing):
    def stage_weighted_sum(weights):
        def compute_sum(x):
            scanned = jax.lax.scan(lambda c, w: (c + w * x, c), 0.0, weights)[0]
            return scanned + 0 * jax.nn.softplus(jax.lax.cond(x > 0, jnp.sin, jax.checkpoint(jnp.cos), x))

        return stage_function(compute_sum, 1.0)

    compute_gradient(stage_weighted_sum(np.ones(3)), 1.0)
    with compiles_nothing():
        assert compute_gradient(stage_weighted_sum(np.arange(3.0) + 1), 1.0) == 6.0


def test_float64_trace_leaves_captured_array_usable_in_float32():
    weights = np.array([0.1, 0.2])
    staged = in_float64(stage_function)(lambda x: x * weights, 1.0)
    assert jax.jit(lambda x: x * weights)(1.0).dtype == np.float32
    assert np.asarray(in_float64(staged)(np.float64(1.0)))[0] == 0.1


def test_is_tracing_detects_every_transformation():
    results = []
    for transform in (lambda f: f, jax.jit, jax.grad, lambda f: lambda x: jax.vmap(f)(jnp.array([x]))):
        transform(lambda x: results.append(is_tracing()) or x)(1.0)
    assert results == [False, True, True, True]


def test_cache_evicts_least_recently_used_entry():
    cache = Cache(2)
    for key in "abac":
        cache.get(key, lambda: "first")
    assert [cache.get(key, lambda: "second") for key in "acb"] == ["first", "first", "second"]
