import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import logdens as ld

Y = np.array([0.2, 0.9, -0.1, 1.0, 1 + 1e-12])
PRIOR = ld.prior(mu=ld.Normal(0, 2), sigma=ld.LogNormal(0, 1))
NATIVE = (PRIOR + ld.likelihood(y=lambda mu, sigma: ld.Normal(mu, sigma))).given(y=Y)


def score_rows(mu, y, sigma):
    return stats.norm.logpdf(y, mu, sigma)


def compute_jacobians(mu, y, sigma):
    return {"mu": (y - mu) / sigma**2, "sigma": (y - mu) ** 2 / sigma**3 - 1 / sigma}


def compute_total_gradients(mu, y, sigma):
    return tuple(map(np.sum, compute_jacobians(mu, y, sigma).values()))


def build_kernel(function, gradient=None, **options):
    return (PRIOR + ld.log_likelihood(ld.from_callback(function, gradient, **options), normalized=True)).given(y=Y)


KERNEL = build_kernel(score_rows)


@pytest.mark.parametrize(
    ("gradient", "tolerance"), [(None, 1e-7), (compute_jacobians, 1e-13), (compute_total_gradients, 1e-13)]
)
def test_value_and_gradient_match_the_native_model(gradient, tolerance):
    kernel = build_kernel(score_rows, gradient) if gradient else KERNEL
    for point in ({"mu": 0.3, "sigma": 0.7}, {"mu": 0.9, "sigma": 2e-6}):
        (value, derivatives), expected = kernel.value_and_grad(point), NATIVE.value_and_grad(point)
        assert value == pytest.approx(expected[0], rel=1e-14)
        assert derivatives == pytest.approx(expected[1], rel=tolerance)


def test_vmap_and_second_derivatives():
    points, density = np.array([[0.3, -0.2], [0.1, 0.4]]), KERNEL.unconstrained()
    with jax.enable_x64(True):
        np.testing.assert_allclose(jax.vmap(density)(points), list(map(NATIVE.unconstrained(), points)), rtol=1e-14)
    np.testing.assert_allclose(density.hessian(points[0]), NATIVE.unconstrained().hessian(points[0]), rtol=1e-4)


def test_gradient_of_a_sum_is_not_applied_to_unequal_weights():
    square = ld.from_callback(lambda a: a**2, lambda a: 2 * a)
    kernel = ld.log_prior(lambda a: square(a) @ np.array([1.0, 3.0]), a=ld.real(2))
    np.testing.assert_allclose(kernel.value_and_grad(a=[1.0, 2.0])[1]["a"], [2, 12], rtol=1e-9)


def test_exception_of_the_function_is_the_cause_of_the_error():
    def score_small_means(mu):
        if mu > 5:
            raise KeyError("no such mean")
        return -math.exp(-1000 * mu)

    kernel = build_kernel(lambda mu, y: score_small_means(mu))
    with pytest.raises(ld.ModelError, match=r"KeyError: 'no such mean'.*mu=6") as caught:
        kernel(mu=6.0, sigma=1.0)
    assert isinstance(caught.value.__cause__, KeyError)
    assert np.isnan(kernel(mu=-1.0, sigma=1.0))


@pytest.mark.parametrize(
    ("function", "gradient", "message"),
    [
        (lambda mu, y: 1 / 0, None, "ZeroDivisionError.*shape="),
        (lambda mu, y: None, None, "must return real numbers"),
        (lambda mu, y: y[y > 0.3] * mu, None, r"returned the shape \(3,\).*shape=\(3,\)"),
        (score_rows, lambda mu, y, sigma: {"mu": 1.0}, "no derivative in 'sigma'"),
        (score_rows, lambda mu, y, sigma: (1.0, y[:2]), r"shape \(2,\) for 'sigma'"),
    ],
)
def test_invalid_callback_is_explained(function, gradient, message):
    with pytest.raises(ld.ModelError, match=message):
        build_kernel(function, gradient).value_and_grad(mu=0.0, sigma=1.0)


@pytest.mark.parametrize(
    "function",
    [
        lambda mu: jax.lax.while_loop(lambda x: x < 3, lambda x: x + 1, mu),
        lambda mu: jax.pure_callback(np.sin, jax.ShapeDtypeStruct((), mu.dtype), mu, vmap_method="sequential"),
        lambda mu: stats.norm.logpdf(mu),
    ],
)
def test_term_that_jax_cannot_differentiate_is_named(function):
    kernel = PRIOR + ld.derived(level=function) + ld.log_likelihood(lambda level: -(level**2))
    for evaluate in (lambda: kernel.value_and_grad(mu=0.0, sigma=1.0), lambda: ld.optimize(kernel)):
        with pytest.raises(ld.ModelError, match=r"derived quantity 'level'.*from_callback"):
            evaluate()


@pytest.mark.slow
def test_algorithms_match_the_native_model():
    kernel = build_kernel(lambda mu, y, sigma: -0.5 * ((y - mu) / sigma) ** 2 - np.log(sigma * np.sqrt(2 * np.pi)))
    expected = ld.normalize(NATIVE)
    assert ld.normalize(kernel, tol=1e-4).log_z == pytest.approx(expected.log_z, abs=1e-4)
    assert ld.laplace(kernel).log_z == pytest.approx(ld.laplace(NATIVE).log_z, abs=1e-4)
    assert ld.check(kernel, ld.sample(kernel, seed=0, chains=2, draws=500), expected).passed


def build_growth_kernel(solver_name):
    diffrax = pytest.importorskip("diffrax")

    def solve_growth(rate):
        term, controller = diffrax.ODETerm(lambda t, x, rate: rate * x**2), diffrax.PIDController(1e-8, 1e-8)
        solver = getattr(diffrax, solver_name)()
        return diffrax.diffeqsolve(
            term, solver, 0, 1, None, 1.0, rate, stepsize_controller=controller, max_steps=256
        ).ys

    # The solution is 1 / (1 - rate * t), which has a pole before t = 1 unless the rate is below 1.
    model = ld.prior(rate=ld.Normal(0, 3)) + ld.likelihood(y=lambda size: ld.Normal(size, 0.1))
    return (model + ld.derived(size=f) for f in (solve_growth, lambda rate: jnp.where(rate < 1, 1 / (1 - rate), 0)))


@pytest.mark.slow
@pytest.mark.parametrize("solver_name", ["Tsit5", "Kvaerno3"])
def test_failed_ode_solve_rejects_only_its_own_point(solver_name):
    kernel, exact = (each.given(y=[2.0]) for each in build_growth_kernel(solver_name))
    with jax.enable_x64(True):
        values, gradients = jax.vmap(jax.value_and_grad(kernel.unconstrained()))(np.array([[0.4], [2.0]]))
    np.testing.assert_allclose(values, [exact(rate=0.4), np.nan], rtol=1e-4)
    assert gradients[0, 0] == pytest.approx(exact.value_and_grad(rate=0.4)[1]["rate"], rel=1e-4)
    if solver_name == "Tsit5":
        assert ld.normalize(kernel, tol=1e-4).log_z == pytest.approx(ld.normalize(exact).log_z, abs=1e-4)
