import pickle

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax.experimental.ode import odeint
from scipy import stats

import logdens as ld

Y = np.array([0.2, 0.9, -0.1, 1.0])
TERMS = [
    ld.prior(mu=ld.StudentT(3.0)),
    ld.prior(sigma=ld.HalfCauchy(2.0)),
    ld.likelihood(y=lambda mu, sigma: ld.Normal(mu, sigma)),
]
MODEL = sum(TERMS)
KERNEL = MODEL.given(y=Y)
POINT = {"mu": 0.3, "sigma": 1.1}


def compute_expected_terms(mu, sigma, y=Y):
    return {
        "mu": stats.t.logpdf(mu, 3),
        "sigma": stats.halfcauchy.logpdf(sigma, scale=2),
        "y": stats.norm.logpdf(y, mu, sigma).sum(),
    }


def compute_expected(mu, sigma, y=Y):
    return sum(compute_expected_terms(mu, sigma, y).values())


@given(st.floats(-50, 50), st.floats(1e-3, 1e3))
def test_kernel_equals_sum_of_terms_in_float64(mu, sigma):
    assert not jax.config.jax_enable_x64
    value = KERNEL(mu=mu, sigma=sigma)
    assert type(value) is np.float64
    assert value == pytest.approx(compute_expected(mu, sigma), rel=1e-13)
    assert KERNEL.terms(mu=mu, sigma=sigma) == pytest.approx(compute_expected_terms(mu, sigma), rel=1e-13)


def test_addition_is_commutative():
    assert sum(reversed(TERMS)).given(y=Y)(POINT) == pytest.approx(compute_expected(**POINT), rel=1e-14)


def test_log_ratio_of_raw_terms():
    raw = ld.log_prior(lambda theta: -2 * jnp.log1p(theta**2 / 3), theta=ld.real())
    raw += ld.log_likelihood(lambda theta: -2 * (theta - 0.5) ** 2)
    assert np.exp(raw.log_ratio({"theta": 0.5}, {"theta": 0})) == pytest.approx(1.404827591602476, rel=1e-14)
    assert list(raw.terms(theta=0.0)) == ["theta", "log_likelihood"]


def test_gradient_and_hessian_are_shaped_like_the_point():
    X = np.arange(8.0).reshape(4, 2)
    kernel = ld.prior(beta=ld.Normal(0, 1).expand([2]), a=ld.Normal(0, 2))
    kernel = (kernel + ld.likelihood(y=lambda a, beta, X: ld.Normal(a + X @ beta, 1.0))).given(X=X, y=Y)
    beta = np.array([0.1, -0.2])
    residual = Y - 0.5 - X @ beta
    _, gradient = kernel.value_and_grad(beta=beta, a=0.5)
    hessian = kernel.hessian(beta=beta, a=0.5)
    np.testing.assert_allclose(gradient["beta"], X.T @ residual - beta, rtol=1e-12)
    np.testing.assert_allclose(hessian["beta"]["beta"], -X.T @ X - np.eye(2), rtol=1e-12)
    np.testing.assert_allclose(hessian["a"]["beta"], -X.sum(0), rtol=1e-12)
    assert hessian["a"]["a"] == pytest.approx(-4.25)


def test_hessian_supports_custom_vjp():
    cube = jax.custom_vjp(lambda x: x**3)
    cube.defvjp(lambda x: (x**3, x), lambda x, cotangent: (3 * x**2 * cotangent,))
    assert ld.log_prior(lambda x: cube(x), x=ld.real()).hessian(x=0.5)["x"]["x"] == 3


@pytest.mark.slow
def test_hessian_supports_odeint():
    def solve_decay(rate):
        return odeint(lambda x, t, rate: -rate * x, 1.0, jnp.array([0.0, 2.0]), rate, rtol=1e-10, atol=1e-10)[-1]

    assert ld.log_prior(solve_decay, rate=ld.real()).hessian(rate=0.5)["rate"]["rate"] == pytest.approx(
        4 / np.e, rel=1e-7
    )


def test_pointwise_preserves_row_order():
    y = np.array([1.0, 1.0, 3.0, 1.0])
    np.testing.assert_allclose(MODEL.given(y=y).pointwise(POINT)["y"], stats.norm.logpdf(y, 0.3, 1.1), rtol=1e-14)


def test_point_outside_domain_gives_negative_infinity_and_nan_propagates():
    raw = ld.log_prior(lambda s: -jnp.log(s), s=ld.positive()) + ld.log_likelihood(lambda s: jnp.sqrt(s))
    assert KERNEL(mu=0, sigma=-1) == raw(s=-1) == ld.prior(s=dist.HalfCauchy(1.0))(s=-1) == -np.inf
    assert np.isnan(KERNEL(mu=np.nan, sigma=1))


def test_invalid_parameter_dependent_argument_gives_negative_infinity():
    kernel = (ld.prior(p=ld.Normal(0, 1)) + ld.likelihood(y=lambda p: dist.Bernoulli(p))).given(y=[1, 1])
    assert kernel(p=1.5) == -np.inf


@pytest.mark.parametrize("weight", [0, 0.5, np.float64(0.25), jnp.asarray(2.0)])
def test_tempering_scales_only_its_terms(weight):
    terms = compute_expected_terms(**POINT)
    kernel = (TERMS[0] + TERMS[1] + weight * TERMS[2]).given(y=Y)
    assert kernel(POINT) == pytest.approx(terms["mu"] + terms["sigma"] + float(weight) * terms["y"], rel=1e-14)
    assert (0.5 * (KERNEL * weight))(POINT) == pytest.approx(0.5 * float(weight) * compute_expected(**POINT), rel=1e-14)


def test_zero_weight_removes_likelihood_and_preserves_prior_support():
    kernel = (0 * (ld.prior(top=ld.Exponential(1.0)) + ld.likelihood(y=lambda top: ld.Uniform(0, top)))).given(y=[2.0])
    assert (kernel(top=1.0), kernel(top=-1.0)) == (0, -np.inf)


def test_fix_drops_prior():
    terms = compute_expected_terms(0.0, 1.1)
    assert KERNEL.fix(mu=5).fix(mu=0.0)(sigma=1.1) == pytest.approx(terms["sigma"] + terms["y"], rel=1e-14)
    assert KERNEL.fix(mu=0.0, sigma=1.1)() == pytest.approx(terms["y"], rel=1e-14)


def test_fix_broadcasts_and_accepts_boundary_value():
    model = ld.prior(b=ld.Normal(0, 1).expand([4]), tau=ld.HalfNormal(1.0))
    model += ld.likelihood(y=lambda b, tau: ld.Normal(tau + b[3], 1.0))
    assert model.given(y=Y).fix(b=0.0, tau=0.0)() == pytest.approx(stats.norm.logpdf(Y).sum())


def test_without_allows_replacing_term():
    terms = compute_expected_terms(**POINT)
    swapped = KERNEL.without("mu") + ld.prior(mu=ld.Normal(0, 2))
    assert swapped(POINT) == pytest.approx(stats.norm.logpdf(0.3, 0, 2) + terms["sigma"] + terms["y"], rel=1e-14)
    assert KERNEL(POINT) == pytest.approx(compute_expected(**POINT), rel=1e-14)


def test_duplicate_default_names_get_suffixes_and_keep_weights():
    kernel = ld.prior(x=ld.Flat()) + sum(weight * ld.log_likelihood(lambda x: x) for weight in (1, 2, 3))
    assert kernel.terms(x=1.0) == {"x": 0, "log_likelihood": 1, "log_likelihood_2": 2, "log_likelihood_3": 3}


def test_argument_default_applies_to_unbound_name():
    model = ld.prior(x=lambda scale=2.0: ld.Normal(0, scale))
    assert model(x=1) == pytest.approx(stats.norm.logpdf(1, 0, 2))
    assert model.given(scale=3.0)(x=1) == pytest.approx(stats.norm.logpdf(1, 0, 3))


def test_python_int_sets_shape():
    model = ld.prior(z=lambda size: ld.Normal(0, 1).expand([size]))
    assert [model.given(size=size).parameters for size in (2, 3)] == [{"z": (2,)}, {"z": (3,)}]


def test_custom_distribution_keeps_attributes():
    class Tilted(dist.Distribution):
        support = dist.constraints.unit_interval

        def __init__(self, power):
            self.power = power
            super().__init__()

        def log_prob(self, value):
            return self.power * jnp.log(value)

    assert ld.prior(x=Tilted(3.0).expand([2]))(x=[0.5, 0.5]) == pytest.approx(6 * np.log(0.5))


def test_kernel_supports_jit_vmap_and_grad():
    mus = jnp.array([0.0, 0.5])
    values = jax.jit(jax.vmap(lambda mu: KERNEL(mu=mu, sigma=1.1)))(mus)
    assert values.dtype == np.float32
    np.testing.assert_allclose(values, [compute_expected(mu, 1.1) for mu in (0.0, 0.5)], rtol=1e-5)
    coefficient = jax.grad(jax.jit(KERNEL))(POINT)["mu"]
    assert coefficient == pytest.approx(KERNEL.value_and_grad(POINT)[1]["mu"], rel=1e-4)
    assert jax.jit(lambda: MODEL.given(y=Y)(POINT))() == pytest.approx(compute_expected(**POINT), rel=1e-5)
    with jax.enable_x64(True):
        assert float(jax.jit(KERNEL)(POINT)) == pytest.approx(compute_expected(**POINT), rel=1e-14)


def test_gradient_with_respect_to_data_and_hyperparameters():
    data_gradient = (0.3 - Y) / 1.1**2
    np.testing.assert_allclose(jax.jit(jax.grad(lambda y: MODEL.given(y=y)(POINT)))(Y), data_gradient, rtol=1e-5)
    kernel_gradient = jax.jit(jax.grad(lambda kernel: kernel(POINT), allow_int=True))(KERNEL)
    np.testing.assert_allclose(kernel_gradient.data["y"], data_gradient, rtol=1e-5)
    for build_kernel in (lambda s: ld.prior(x=ld.Normal(0, s)), lambda s: ld.prior(x=lambda: ld.Normal(0, s))):
        assert jax.grad(lambda s, build_kernel=build_kernel: build_kernel(s)(x=1.0))(2.0) == pytest.approx(
            1 / 8 - 1 / 2
        )
    assert jax.jit(jax.grad(lambda t: (t * KERNEL)(POINT)))(0.5) == pytest.approx(compute_expected(**POINT), rel=1e-5)


def build_normal_mean(y):
    return (ld.prior(mu=ld.Normal(0, 1)) + ld.likelihood(y=lambda mu: ld.Normal(mu, 1.0))).given(y=y)


def test_new_data_lambdas_and_hyperparameters_do_not_recompile(compiles_nothing):
    jitted = jax.jit(lambda kernel: kernel(mu=0.0))
    build_normal_mean(Y)(mu=0.0), jitted(build_normal_mean(Y))
    (build_normal_mean(Y).without("mu") + ld.prior(mu=ld.Normal(0, 2)))(mu=0.0)
    with compiles_nothing():
        expected = stats.norm.logpdf([0, *(Y + 1)]).sum()
        assert build_normal_mean(Y + 1)(mu=0.0) == pytest.approx(expected, rel=1e-14)
        assert float(jitted(build_normal_mean(Y + 1))) == pytest.approx(expected, rel=1e-5)
        wider = build_normal_mean(Y + 1).without("mu") + ld.prior(mu=ld.Normal(0, 2.5))
        assert wider(mu=0.0) == pytest.approx(expected - np.log(2.5), rel=1e-14)


def test_outer_jit_distinguishes_captured_values():
    jitted = jax.jit(lambda kernel: kernel(x=1.0))

    def build_kernel(coefficient):
        return ld.log_prior(lambda x: jnp.sum(coefficient * x), x=ld.real())

    assert [float(jitted(build_kernel(coefficient))) for coefficient in (1.0, 2.0, np.ones(3), np.full(3, 2.0))] == [
        1,
        2,
        3,
        6,
    ]


SCALE = 1.0


def get_scale():
    return SCALE


def test_mutating_captured_values_does_not_change_kernel(monkeypatch):
    centre = {"at": np.zeros(1)}
    model = ld.likelihood(y=lambda: ld.Normal(centre["at"][0], get_scale()))
    assert model.given(y=[1.0])() == pytest.approx(stats.norm.logpdf(1))
    monkeypatch.setitem(globals(), "SCALE", 2.0)
    centre["at"] += 5
    assert model.given(y=[1.0, 1.0])() == pytest.approx(2 * stats.norm.logpdf(1))
    assert ld.likelihood(y=lambda: ld.Normal(0, get_scale())).given(y=[1.0])() == pytest.approx(
        stats.norm.logpdf(1, 0, 2)
    )


def test_captured_array_works_in_both_precisions():
    weights = np.array([0.1, 0.2])
    user_function = jax.jit(lambda x: x * weights)
    user_function(1.0)
    kernel = ld.log_prior(lambda x: jnp.sum(x * weights), x=ld.real())
    assert kernel(x=1.0) == 0.1 + 0.2
    assert jax.jit(kernel)({"x": 1.0}).dtype == jax.jit(lambda x: x + weights)(1.0).dtype == np.float32


def test_only_rounded_float32_array_warns_once(recwarn):
    rounded, exact_array = jnp.array([0.1, 0.2]), jnp.zeros(2)
    ld.prior(a=dist.Normal(exact_array, 1.0))(a=[0, 0])
    assert not recwarn
    kernel = ld.prior(b=lambda: ld.Normal(rounded, 1.0))
    kernel(b=[0, 0]), kernel.terms(b=[0, 0])
    ld.prior(c=dist.Normal(rounded, 1.0))
    assert [str(each.message)[:8] for each in recwarn] == ["Term 'b'", "Term 'c'"]


def test_kernel_without_lambdas_is_picklable():
    kernel = ld.prior(x=ld.Normal(0, 2)) + ld.log_likelihood(get_scale)
    assert kernel(x=1.0) == pickle.loads(pickle.dumps(kernel))(x=1.0)


def test_repr_lists_terms_and_html_escapes_names():
    text = repr(KERNEL)
    for part in ("mu ~ StudentT(3, 0, 1)", "sigma ~ HalfCauchy(2)", "y[4] ~ Normal(mu, sigma)", "path"):
        assert part in text
    assert "given(y=" in repr(MODEL)
    html = ld.log_likelihood(lambda: 0.0, name="<script>")._repr_html_()
    assert "&lt;script&gt;" in html and "<script>" not in html
