import jax
import jax.numpy as jnp
import numpy as np
import pytest

from logdens.tracing.proofs import compute_affine_map, find_dependencies
from logdens.tracing.staging import stage_function

RNG = np.random.default_rng(0)
X, GROUP = RNG.normal(size=(7, 3)), np.array([0, 2, 1, 1, 0, 2, 2])
A, BETA = np.float64(0.7), np.array([0.3, -1.2, 2.0])


@pytest.fixture(autouse=True)
def enable_float64():
    with jax.enable_x64(True):
        yield


@jax.custom_jvp
def negate_gradient(x):
    return x


negate_gradient.defjvp(lambda primals, tangents: (primals[0], -tangents[0]))


def unpack_coefficients(a, beta):
    first, second, third = beta
    return a + first * X[:, 0] - second * np.log(X[:, 1] ** 2) + third / 4 + 2


AFFINE = {
    "product": lambda a, beta: a + (X - X.mean(0)) @ beta,
    "unpacked": unpack_coefficients,
    "groups": lambda a, beta: jnp.where(X[:, 0] > 0, beta[GROUP], 1 - a) * X[:, 1],
    "rearranged": lambda a, beta: jnp.cumsum(jnp.concatenate([beta[::-1], jnp.ones(2), a[None]])).at[1].add(a),
    "data alone": lambda a, beta: jnp.exp(X),
}
NON_AFFINE = {
    "floor": lambda a, beta: X @ jnp.floor(beta),
    "where": lambda a, beta: jnp.where(X[:, 0] > a, X @ beta, 0),
    "stop_gradient": lambda a, beta: X @ jax.lax.stop_gradient(beta),
    "integer cast": lambda a, beta: X @ beta.astype(int),
    "float32 cast": lambda a, beta: (X @ beta).astype(jnp.float32).astype(jnp.float64),
    "custom derivative": lambda a, beta: negate_gradient(X @ beta),
    "product of parameters": lambda a, beta: a * (X @ beta),
    "division": lambda a, beta: X / a,
    "varying index": lambda a, beta: jnp.asarray(X)[a.astype(int)],
    "filled gather": lambda a, beta: beta.at[GROUP + 1].get(mode="fill", fill_value=3.0),
}


@pytest.mark.parametrize("name", AFFINE)
def test_affine_map_reproduces_function(name):
    offset, (first, second) = compute_affine_map(stage_function(AFFINE[name], A, BETA))
    expected = jax.jit(AFFINE[name])(A, BETA)
    np.testing.assert_allclose(offset + first[..., 0] * A + second @ BETA, expected, rtol=1e-13)


@pytest.mark.parametrize("name", NON_AFFINE)
def test_non_affine_function_has_no_map(name):
    assert compute_affine_map(stage_function(NON_AFFINE[name], A, BETA)) is None


def test_dependencies_are_tracked_per_output():
    function = stage_function(lambda a, beta: (a**2, beta[::-1], a * beta, 1.0), A, BETA)
    assert [find_dependencies(function, output) for output in range(4)] == [[0], [1], [0, 1], []]
