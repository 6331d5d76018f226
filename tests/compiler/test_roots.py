import jax
import jax.numpy as jnp
import numpy as np

import logdens as ld
from logdens.compiler.roots import replace_half_powers
from logdens.tracing.staging import Staged, stage_function


def find_powers(function):
    return [eqn for eqn in function.code.jaxpr.eqns if eqn.primitive.name == "pow"]


def test_only_literal_half_powers_are_replaced():
    x = np.array([1e-300, 0.3, 4.0, 1e200])
    with jax.enable_x64(True):
        original = stage_function(lambda x: jnp.stack([x**0.5, x**-0.5, x**0.25, 0.5**x]), x)
        rewritten = Staged(replace_half_powers(original.code), original.arrays)
        assert len(find_powers(rewritten)) == 2
        np.testing.assert_allclose(rewritten(x), [np.sqrt(x), 1 / np.sqrt(x), x**0.25, 0.5**x], rtol=1e-15)


def test_precision_parameterization_has_no_pow_and_exact_derivatives():
    kernel = ld.prior(tau=ld.Gamma(2.0, 3.0)) + ld.likelihood(y=lambda tau: ld.Normal(0.0, tau**-0.5))
    density, tau = kernel.given(y=[1.0, -2.0]).unconstrained(), np.exp(0.4)
    assert not find_powers(density.target.log_density)
    value, gradient = density.value_and_grad([0.4])
    np.testing.assert_allclose(value, np.log(9 / (2 * np.pi)) + 3 * 0.4 - 5.5 * tau, rtol=1e-14)
    np.testing.assert_allclose([gradient[0], density.hessian([0.4])[0, 0]], [3 - 5.5 * tau, -5.5 * tau], rtol=1e-14)
