import jax
import jax.numpy as jnp
import mpmath as mp
import numpy as np
import pytest

from logdens.distributions import gaussian, special


def get_adjacent_floats(threshold):
    return [np.nextafter(threshold, -np.inf), threshold, np.nextafter(threshold, np.inf)]


CASES = {
    "stirling_remainder": (
        special.stirling_remainder,
        lambda n: mp.loggamma(n + 1) - n * mp.log(n) + n,
        [1e-6, 1, *get_adjacent_floats(8), 1e9],
    ),
    "log_sigmoid": (
        lambda z: special.log_sigmoid_pair(z)[0],
        lambda z: -mp.log1p(mp.exp(-z)),
        [-800, -1e-9, 0, 1e-9, 40],
    ),
    "normal_tail": (
        lambda z: gaussian.normal_log_tails(z)[0],
        lambda z: mp.log(mp.ncdf(z)),
        [-1e4, -12, -1e-9, 0, 1e-9, 13],
    ),
    "upper_tail": (lambda z: gaussian.normal_log_tails(z)[1], lambda z: mp.log(mp.ncdf(-z)), [-13, -1, 0, 3, 1e4]),
    "fast_expm1": (
        special.fast_expm1,
        mp.expm1,
        [-3, *get_adjacent_floats(-1 / 16), 0, 1e-9, *get_adjacent_floats(1 / 16)],
    ),
    "log1p_square": (special.log1p_square, lambda z: mp.log1p(z * z), [0, -2, *get_adjacent_floats(2.0**52)]),
    "log_complement": (
        special.log1mexp,
        lambda v: mp.log(-mp.expm1(v)),
        [-50, *get_adjacent_floats(-np.log(2)), -1e-9],
    ),
    "deviance": (
        lambda mean: special.poisson_deviance(1500.0, mean - 1500, jnp.log(mean / 1500)),
        lambda mean: mean - 1500 - 1500 * mp.log(mean / 1500),
        [1, 1500, 1501, *get_adjacent_floats(1700)],
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_values_and_two_derivatives_match_mpmath_across_branches(name, traced):
    function, exact, points = CASES[name]
    compute_derivatives = lambda x: (function(x), jax.grad(function)(x), jax.grad(jax.grad(function))(x))  # noqa: E731
    actual = traced(jax.vmap(compute_derivatives), np.array(points, float))
    with mp.workdps(60):
        expected = [[float(mp.diff(exact, mp.mpf(x), order)) for x in points] for order in range(3)]
    np.testing.assert_allclose(actual, expected, rtol=1e-11, atol=1e-14)


def test_normal_quantile_inverts_tail_where_probability_underflows(traced):
    z = np.array([-1e5, -50, -37.6, -37.4, -3, 0])
    np.testing.assert_allclose(
        traced(lambda z: gaussian.normal_quantile(gaussian.normal_log_tails(z)[0]), z), z, rtol=1e-13
    )
