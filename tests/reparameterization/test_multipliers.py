import jax
import jax.numpy as jnp
import numpy as np
import pytest

import logdens as ld
from logdens.reparameterization.multipliers import are_orthogonal, find_multipliers, stage_multipliers
from logdens.tracing.host_evaluation import evaluate_on_host

GROUP, X = np.arange(20) % 4, np.random.default_rng(0).normal(size=(20, 4))
PRIORS = ld.prior(s=ld.HalfNormal(1), r=ld.Normal(0, 1), z=ld.Normal(0, 1).expand([4]), w=ld.Normal(0, 1).expand([4]))
S, R = 2.0, 0.3


def build_model(compute_mean, compute_scale=lambda s, w: s):
    likelihood = ld.likelihood(y=lambda s, r, z, w: ld.Normal(compute_mean(s, r, z, w), compute_scale(s, w)))
    return (PRIORS + likelihood).given(y=np.ones(20)).model


@pytest.mark.parametrize(
    ("compute_mean", "expected"),
    [
        (lambda s, r, z, w: r + s * z[GROUP], {"z": S}),
        (lambda s, r, z, w: X @ (z / s) + w[GROUP], {"z": 1 / S}),
        (lambda s, r, z, w: s * (r * z + (1 - r) * w)[GROUP], {"z": S * R, "w": S * (1 - R)}),
        (lambda s, r, z, w: X @ (jnp.exp(-r * np.arange(4)) * z), {"z": np.exp(-R * np.arange(4))}),
        (lambda s, r, z, w: r * jnp.cumsum(z)[GROUP] * X[:, 0], {"z": R}),
        (lambda s, r, z, w: r + X @ z + w[GROUP], {}),
        (lambda s, r, z, w: s * (r + z[GROUP]), {}),
        (lambda s, r, z, w: s * jnp.tanh(z)[GROUP], {}),
        (lambda s, r, z, w: (z * w)[GROUP], {}),
        (lambda s, r, z, w: s * z[GROUP] + r * (X @ z), {}),
    ],
)
def test_multipliers_are_the_factors_of_the_whole_vector(compute_mean, expected):
    with jax.enable_x64(True):
        model = build_model(compute_mean)
        assert set(find_multipliers(model)) == set(expected)
        point = np.r_[np.log(S), R, np.ones(8)]
        actual = evaluate_on_host(stage_multipliers(model, expected), point, rng=None, max_iterations=0)
    for name, value in expected.items():
        np.testing.assert_allclose(actual[name], np.broadcast_to(value, 4))


def test_effects_on_the_mean_and_on_the_scale_are_orthogonal():
    with jax.enable_x64(True):
        assert are_orthogonal(build_model(lambda s, r, z, w: X @ z, lambda s, w: jnp.exp(X @ w)), ["z"], ["w"])
        assert not are_orthogonal(build_model(lambda s, r, z, w: X @ z + w[GROUP]), ["z"], ["w"])
