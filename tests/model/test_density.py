import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import integrate, stats

import logdens as ld

MIXED = (
    ld.prior(a=ld.Beta(2, 3), b=lambda a: ld.Flat(ld.interval(0, 1 - a)), w=ld.Dirichlet(np.ones(3)))
    + ld.log_prior(lambda cuts: -(cuts**2).sum(), cuts=ld.ordered(2))
    + ld.derived(both=lambda a, b: a + b, _hidden=lambda a: a)
).unconstrained()


@pytest.mark.parametrize(
    "prior", [ld.Gamma(2, 3), ld.Beta(0.1, 0.1), ld.Uniform(-1, 4)], ids=["gamma", "beta", "uniform"]
)
def test_prior_integrates_to_one(prior):
    density = ld.prior(x=prior).unconstrained()
    total = integrate.quad(lambda z: np.exp(density([z])), -400, 400, points=[-30, 0, 30], epsabs=1e-12)[0]
    assert total == pytest.approx(1, abs=1e-9)


def test_jacobian_of_parameter_dependent_support():
    density = ld.prior(a=ld.Flat(ld.interval(0, 1)), b=lambda a: ld.Flat(ld.interval(0, 1 - a))).unconstrained()
    axis = np.arange(-30, 30, 0.25)
    with jax.enable_x64(True):
        values = np.asarray(jax.vmap(density)(np.stack(np.meshgrid(axis, axis), -1).reshape(-1, 2)))
    assert np.exp(values).sum() * 0.25**2 == pytest.approx(0.5, abs=1e-10)  # The triangle's area.


def test_tempering_does_not_scale_jacobian():
    density = (0.5 * ld.prior(x=ld.Exponential(1.0))).unconstrained()
    assert density([0.7]) == pytest.approx(-0.5 * np.exp(0.7) + 0.7, rel=1e-14)


def test_coordinates_are_named_in_order_of_declaration():
    assert (MIXED.dim, MIXED.names) == (6, ["a", "b", "w[0]", "w[1]", "cuts[0]", "cuts[1]"])


@given(st.lists(st.floats(-4, 4), min_size=6, max_size=6))
def test_unconstrain_inverts_constrain(z):
    point = MIXED.constrain(z)
    assert set(point) == {"a", "b", "w", "cuts", "both"}
    assert point["both"] < 1 and point["cuts"][0] < point["cuts"][1]
    np.testing.assert_allclose(MIXED.unconstrain(point), z, atol=1e-9)


def test_batches_keep_their_leading_axes():
    z = np.random.default_rng(0).normal(size=(2, 5, 6))
    draws = MIXED.constrain(z)
    assert draws["w"].shape == (2, 5, 3)
    np.testing.assert_allclose(draws["w"][1, 3], MIXED.constrain(z[1, 3])["w"], rtol=1e-14)
    np.testing.assert_allclose(MIXED.unconstrain(draws), z, atol=1e-10)


def test_unconstrained_lognormal_derivatives_equal_normal():
    density = ld.prior(x=ld.LogNormal(np.array([0.0, 1.0]), 2.0)).unconstrained()
    value, gradient = density.value_and_grad([1.0, 1.0])
    assert value == pytest.approx(stats.norm.logpdf(1, [0, 1], 2).sum(), rel=1e-14)
    np.testing.assert_allclose(gradient, [-0.25, 0], atol=1e-14)
    np.testing.assert_allclose(density.hessian([1.0, 1.0]), -np.eye(2) / 4, atol=1e-14)


def test_invalid_points_rejected():
    with pytest.raises(ld.ModelError, match=r"shape \(6,\), not \(5,\)"):
        MIXED(np.zeros(5))
    with pytest.raises(ld.ModelError, match="'b' lies outside its domain"):
        MIXED.unconstrain(a=0.6, b=0.6, w=[0.2, 0.3, 0.5], cuts=[0, 1])
