"""A derivative of a marginalized kernel is exact or raises, if the effects pass through a branch."""

import jax.numpy as jnp
import numpy as np
import pytest
from scipy import integrate, stats

import logdens as ld

PRIOR = ld.prior(c=ld.Flat(), b=ld.Normal(0, 1).expand([2]))


def test_moving_jump_has_value_but_no_gradient():
    model = PRIOR + ld.log_likelihood(lambda b, c: jnp.where(b**2 > c**2, -1.0, 0.0))
    kernel, outside = ld.marginalize(model, "b"), 2 * stats.norm.sf(0.7)
    assert kernel(c=0.7) == pytest.approx(2 * np.log(1 - outside + outside / np.e), abs=1e-7)
    with pytest.raises(ld.ModelError, match=r"no gradient.*discontinuous"):
        kernel.value_and_grad(c=0.7)


def test_fixed_jump_has_exact_gradient():
    kernel = ld.marginalize(PRIOR + ld.log_likelihood(lambda b, c: jnp.where(b > 0.3, c, 0.0)), "b")
    upper = stats.norm.sf(0.3) * np.exp(0.7)
    assert kernel.value_and_grad(c=0.7)[1]["c"] == pytest.approx(2 * upper / (upper + stats.norm.cdf(0.3)), abs=1e-7)


@pytest.mark.slow
def test_moving_corner_has_gradient_but_no_hessian():
    kernel = ld.marginalize(PRIOR + ld.log_likelihood(lambda b, c: jnp.where(b > c, c - b, 0.0)), "b")
    upper = integrate.quad(lambda b: stats.norm.pdf(b) * np.exp(0.7 - b), 0.7, np.inf)[0]
    assert kernel.value_and_grad(c=0.7)[1]["c"] == pytest.approx(2 * upper / (upper + stats.norm.cdf(0.7)), abs=1e-3)
    with pytest.raises(ld.ModelError, match="no second derivative"):
        kernel.hessian(c=0.7)
