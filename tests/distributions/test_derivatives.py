"""Second derivatives of the densities that define custom first derivatives."""

import jax
import jax.numpy as jnp
import mpmath as mp
import numpy as np
import pytest

import logdens as ld


def compute_binomial(count, p, q):
    return mp.log(mp.binomial(20, count)) + count * mp.log(p) + (20 - count) * mp.log(q)


def compute_sigmoid(z):
    return 1 / (1 + mp.exp(-z))


def compute_gamma(shape, rate, x):
    return shape * mp.log(rate * x) - rate * x - mp.log(x) - mp.loggamma(shape)


def build_ordinal_case(size):
    return (
        lambda m, a, b: ld.OrderedLogistic(m, jnp.hstack([a, b, 9.0 + np.arange(size - 2)])).log_prob(1),
        lambda m, a, b: mp.log(compute_sigmoid(b - m) - compute_sigmoid(a - m)),
        [(0.3, -1, 2), (-1, -1, 2), (2, -1, 2), (40, 1, 1.001)],
    )


CASES = {
    **{
        f"Binomial, {count} by logits": (
            lambda z, count=count: ld.Binomial(20, logits=z).log_prob(count),
            lambda z, count=count: compute_binomial(count, compute_sigmoid(z), compute_sigmoid(-z)),
            [(-800,), (-400,), (-1.6,), (0,), (1.6,), (82,), (400,), (800,)],
        )
        for count in (0, 3, 17, 20)
    },
    "Binomial by probs": (
        lambda p: ld.Binomial(20, p).log_prob(3),
        lambda p: compute_binomial(3, p, 1 - p),
        [(0.15,), (0.9,)],
    ),
    "Poisson": (lambda r: ld.Poisson(r).log_prob(4), lambda r: 4 * mp.log(r) - r - mp.log(24), [(1e-9,), (4,), (90,)]),
    "Gamma": (lambda a, r, x: ld.Gamma(a, r).log_prob(x), compute_gamma, [(0.2, 3, 0.01), (30, 2, 15)]),
    "InverseGamma": (
        lambda a, r, x: ld.InverseGamma(a, r).log_prob(x),
        lambda a, r, x: compute_gamma(a, r, 1 / x) - 2 * mp.log(x),
        [(0.2, 3, 50), (30, 15, 0.5)],
    ),
    "Gumbel": (
        lambda m, s: ld.Gumbel(m, s).log_prob(1.0),
        lambda m, s: (m - 1) / s - mp.exp((m - 1) / s) - mp.log(s),
        [(1, 2), (-30, 0.5), (9, 0.25)],
    ),
    "Multinomial": (
        lambda a, b: ld.Multinomial(6, jnp.hstack([a, b, 1 - a - b])).log_prob(np.array([2, 0, 4])),
        lambda a, b: mp.log(15 * a**2 * (1 - a - b) ** 4),
        [(0.3, 0.1), (0.01, 0.9)],
    ),
    "OrderedLogistic": build_ordinal_case(3),
    "OrderedLogistic, many cutpoints": build_ordinal_case(12),
}


@pytest.mark.parametrize("name", CASES)
def test_value_gradient_and_hessian_match_mpmath(name, traced):
    function, exact, points = CASES[name]
    axes = np.eye(len(points[0]), dtype=int)

    def compute_derivatives(point):
        packed = lambda point: function(*point)  # noqa: E731
        return jnp.hstack([packed(point), jax.grad(packed)(point), jax.hessian(packed)(point).ravel()])

    orders = [0 * axes[0], *axes, *(first + second for first in axes for second in axes)]
    with mp.workdps(60):
        expected = [[float(mp.diff(exact, point, order.tolist())) for order in orders] for point in points]
    np.testing.assert_allclose(
        traced(jax.vmap(compute_derivatives), np.array(points, float)), expected, rtol=1e-10, atol=1e-12
    )


def test_infinite_logit_gives_probability_zero_or_one():
    log_probs = ld.Binomial(np.array([[5], [5], [5], [0]]), logits=[-np.inf, np.inf]).log_prob([[0], [5], [2], [0]])
    np.testing.assert_allclose(log_probs, [[0, -np.inf], [-np.inf, 0], [-np.inf, -np.inf], [0, 0]], atol=1e-15)


def test_large_constant_count_keeps_precision_under_jit():
    count, rates = 1e12 + 7, 1e12 + np.linspace(-3e6, 3e6, 16)
    with jax.enable_x64(True), mp.workdps(60):
        actual = jax.jit(lambda rates: ld.Poisson(rates).log_prob(count))(rates)
        expected = [float(count * mp.log(rate) - mp.mpf(rate) - mp.loggamma(mp.mpf(count) + 1)) for rate in rates]
    np.testing.assert_allclose(actual, expected, rtol=1e-10)
