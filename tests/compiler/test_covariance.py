import jax.numpy as jnp
import numpy as np
from compiler.assertions import assert_equal_to_general, build_flat_model, get_path

import logdens as ld

TIMES = np.linspace(0, 5, 16)


def build_gaussian_process(mean, length, noise, skew, t):
    covariance = jnp.exp(-0.5 * ((t[:, None] - t) / length) ** 2)
    return ld.MultivariateNormal(mean * t, covariance + noise * jnp.eye(16) + skew * jnp.eye(16, k=1))


MODEL = build_flat_model(build_gaussian_process, mean=(), length="+", noise=(), skew=())
KERNEL = MODEL.given(t=TIMES, y=np.random.default_rng(0).normal(size=(2, 16)))


def test_closed_form_matches_general_path():
    kernel = KERNEL.fix(skew=0.0)
    assert get_path(kernel) == "closed-form gradient"
    assert_equal_to_general(kernel, [0.3, 0.2, 0.5], [-1, 0.5, 1e-3], tolerance=1e-10)


def test_invalid_covariance_gives_negative_infinity():
    assert KERNEL(mean=0, length=1, noise=-2, skew=0) == KERNEL(mean=0, length=1, noise=2, skew=0.1) == -np.inf
