import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.scipy import special

from logdens.tracing.jaxprs import flatten_jaxpr
from logdens.tracing.numpy_rules import NUMPY_RULES
from logdens.tracing.one_shot import OneShotProgram, create_interpreter

FLOATS = np.array([np.nan, -np.inf, np.inf, 0, -2, -2.5, 0.3, 1, 1 + 2**-24, 7.7, 3.5e38, 1e-38, 1e300, -1e30])
INTEGERS = np.array([0, -7, 7, 3, -3, 1, -1, 2, 0, 5, 100, -100, 4, 6])
TENSOR = np.random.default_rng(0).normal(size=(3, 4, 5))
INDICES = np.array([[2, -1, 7], [0, -9, 2], [1, 3, 3]])


def apply_elementwise(x, n):
    unary = [lax.neg, lax.square, lax.sqrt, lax.rsqrt, lax.exp, lax.expm1, lax.log, lax.log1p, lax.logistic, lax.tanh]
    unary += [lax.atan, lax.asinh, lax.erf, lax.erfc, lax.abs, lax.sign, lax.floor, lax.ceil, lax.is_finite]
    unary += [lax.stop_gradient, jnp.copy, lax.optimization_barrier, jax.nn.softplus, jax.checkpoint(lax.exp)]
    unary += [lax.sinh, lax.cosh, lax.asin, lax.acos, lax.acosh, lax.atanh, lax.erf_inv]
    binary = [lax.add, lax.sub, lax.mul, lax.div, lax.rem, lax.max, lax.min]
    binary += [lax.eq, lax.ne, lax.lt, lax.le, lax.gt, lax.ge]
    return [
        [function(x) for function in unary],
        [function(operand[:, None], operand[None]) for function in binary for operand in (x, n)],
        [x.astype(dtype) for dtype in (int, np.int32, np.uint8, bool)],
        [x ** x[:, None], x**-3, n**2, lax.clamp(-1.0, x, 2.0), special.gammaln(abs(x) + 3), jnp.sin(n), jnp.cos(n)],
        [n & 3, n | 3, n ^ 3, ~n, ~(n > 0), jnp.where(n > 0, x, 1), lax.select_n(abs(n) % 3, x, -x, 2 * x)],
        [jnp.tan(n), lax.atan2(x[:, None], x[None]), lax.nextafter(x, 2.0), lax.shift_right_logical(n, abs(n))],
        [lax.bitcast_convert_type(n, dtype) for dtype in (np.uint64, np.int32)],
        [lax.bitcast_convert_type(n.astype(np.int32).reshape(7, 2), np.int64)],
        [lax.reduce_precision(x, 8, 23), jax.grad(lambda x: jnp.sum(x * x))(x)],
    ]


def apply_structural(a, indices):
    def index_arrays(a, mode):
        rows = indices[0]
        selections = [rows, (slice(None), indices), (rows, slice(1, 3), rows), (..., rows[2]), (rows[:, None], rows)]
        gathered = [a.at[selection].get(mode=mode) for selection in selections]
        added = [a.at[key].add(part + 1, mode=mode) for key, part in zip(selections, gathered, strict=True)]
        return gathered, added, a.at[rows].set(1.0, mode=mode), jax.vmap(lambda a, i: a.at[i].add(1.0))(a, indices)

    return [
        [index_arrays(a, mode) for mode in ("fill", "clip")],
        [jnp.take_along_axis(a[0, :3], indices, 1), indices.at[indices[0]].get(mode="fill")],
        [lax.dynamic_slice(a, tuple(indices[0]), (2, 2, 2)), a[1:, ::2, 3], a[::-1], a.transpose(1, 2, 0)],
        [a.sum((0, 2)), a.prod(1), a.max(0), a.min(), (a > 0).any(1), (a > -2).all(), indices.sum()],
        [a.cumsum(1), lax.cumsum(a, 2, reverse=True), lax.reshape(a, (5, 12), (2, 0, 1)), jnp.eye(3)],
        [a.cumprod(0), lax.cumlogsumexp(a, 1), a.argmax(1), lax.pad(a, 9.0, [(1, 2, 0), (-1, 0, 2), (0, -2, 1)])],
        [lax.broadcast_in_dim(a, (5, 2, 3, 4), (2, 3, 0)), lax.broadcast_in_dim(a[:1, :, 0], (6, 2, 4), (0, 2))],
        [jnp.concatenate([a, a], 1), jnp.stack([a, -a], 2), jnp.split(a, [1, 3], 2), jnp.unstack(a, axis=1)],
        [jnp.einsum("ijk,ljk->jli", a, a), a @ a[0, 0], jnp.einsum("ij,kl->ijkl", a[0], indices)],
        [lax.switch(indices[0, 2], [jnp.sin, jnp.cos], a), lax.cond(indices[0, 1] > 0, jnp.sin, jnp.negative, a)],
    ]


CASES = [(apply_elementwise, (FLOATS, INTEGERS)), (apply_structural, (TENSOR, INDICES))]


@pytest.mark.parametrize(("function", "args"), CASES)
@jax.enable_x64(True)
def test_numpy_rules_match_xla(function, args):
    jitted = jax.jit(function)
    actual, expected = create_interpreter(jitted.trace(*args))(*args), jitted(*args)
    for (path, value), reference in zip(jax.tree.leaves_with_path(actual), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(value, reference, rtol=1e-13, atol=1e-300, strict=True, err_msg=str(path))


@jax.enable_x64(True)
def test_every_rule_is_compared_with_xla():
    jaxprs = [flatten_jaxpr(jax.make_jaxpr(function)(*args))[0] for function, args in CASES]
    assert set(NUMPY_RULES) <= {eqn.primitive.name for jaxpr in jaxprs for eqn in jaxpr.eqns}


def test_small_program_compiles_nothing_and_copies_its_results(compiles_nothing):
    values = np.arange(3, dtype=np.float32)
    with compiles_nothing():
        result = OneShotProgram(lambda x: {"same": x, "total": jnp.sum(x**2)})(values)
    values[0] = 9
    assert result["same"].tolist() == [0, 1, 2]
    assert result["total"] == 5


@pytest.mark.parametrize(
    "function",
    [
        jnp.sort,
        lambda x: jnp.sum(x[:, None] * jnp.ones(10**6), 1) / 10**6,
        lambda x: (jax.debug.callback(lambda _: None, x), x)[1],
    ],
    ids=["no rule", "large", "effect"],
)
def test_other_programs_run_on_xla(function):
    result = OneShotProgram(function)(np.arange(3.0))
    assert isinstance(result, jax.Array)
    assert result.tolist() == [0, 1, 2]
