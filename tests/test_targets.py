import math

import jax
import mpmath
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import logdens as ld
from logdens import targets


def funnel(x, scale):
    return stats.norm.logpdf(x[:, 0], 0, scale) + stats.norm.logpdf(x[:, 1:], 0, np.exp(x[:, :1] / 2)).sum(axis=1)


def banana(x, bend):
    mean = np.zeros_like(x)
    mean[:, 1:2] = bend * (x[:, :1] ** 2 - 1)
    return stats.norm.logpdf(x, mean).sum(axis=1)


def ill_conditioned_normal(x, spread, correlation):
    index, scales = np.arange(x.shape[1]), np.geomspace(1, spread, x.shape[1])
    return stats.multivariate_normal(cov=correlation ** abs(index[:, None] - index) * np.outer(scales, scales)).logpdf(
        x
    )


def heavy_tails(x, df):
    return stats.multivariate_t(np.zeros(x.shape[1]), df=df).logpdf(x)


def mixture(x, separation, weight):
    first = weight * stats.norm.pdf(x[:, 0], -separation / 2) + (1 - weight) * stats.norm.pdf(x[:, 0], separation / 2)
    return np.log(first) + stats.norm.logpdf(x[:, 1:]).sum(axis=1)


SETTINGS = {
    funnel: {"scale": 1.5},
    banana: {"bend": -0.7},
    ill_conditioned_normal: {"spread": 50.0, "correlation": -0.8},
    heavy_tails: {"df": 1.0},
    mixture: {"separation": 5.0, "weight": 0.2},
}
parametrize_oracle = pytest.mark.parametrize("oracle", SETTINGS, ids=lambda oracle: oracle.__name__)


def build_target(oracle, dim):
    return getattr(targets, oracle.__name__)(dim, **SETTINGS[oracle])


@parametrize_oracle
@pytest.mark.parametrize("dim", [1, 4])
def test_normalized_kernel_matches_scipy(oracle, dim):
    target = build_target(oracle, dim)
    points = target.sample(5, seed=0)["x"]
    actual = [target.kernel(x=x) - target.log_z for x in points]
    np.testing.assert_allclose(actual, oracle(points, **SETTINGS[oracle]), rtol=1e-12, atol=1e-12)


@parametrize_oracle
def test_draws_satisfy_stein_identity(oracle):
    # E[f(x) grad log p(x) + grad f(x)] = 0 for every bounded f only if the draws follow p.
    target = build_target(oracle, 3)
    x = target.sample(200_000, seed=1)["x"]
    with jax.enable_x64(True):
        score = np.asarray(jax.jit(jax.vmap(jax.grad(lambda x: target.kernel(x=x))))(x))
    width = np.median(abs(x), axis=0)
    f = np.tanh(x / width)
    residuals = f[:, :, None] * score[:, None, :] + np.eye(3) * ((1 - f**2) / width)[:, None, :]
    assert np.max(abs(residuals.mean(axis=0)) / stats.sem(residuals)) < 4


def test_mixture_mode_weights():
    left = np.sum(targets.mixture(separation=20, weight=0.3).sample(100_000, seed=0)["x"][:, 0] < 0)
    assert stats.binomtest(left, 100_000, 0.3).pvalue > 1e-3


@given(st.integers(1, 5000), st.floats(-2, 12))
def test_student_t_log_z_precision(dim, exponent):
    df = 10.0**exponent
    with mpmath.workdps(50):
        half = mpmath.mpf(df) / 2
        exact = mpmath.loggamma(half) - mpmath.loggamma(half + dim / 2) + dim / 2 * mpmath.log(df * mpmath.pi)
    assert targets.heavy_tails(dim, df=df).log_z == pytest.approx(float(exact), rel=1e-9)


def test_draws_are_reproducible_and_shaped():
    target = targets.funnel(3)
    draws = target.sample((2, 5), seed=4)["x"]
    assert draws.shape == (2, 5, 3)
    assert np.array_equal(draws.reshape(10, 3), target.sample(10, seed=4)["x"])
    assert not np.array_equal(draws, target.sample((2, 5), seed=5)["x"])


@pytest.mark.parametrize(
    ("create_target", "name", "value"),
    [
        (targets.funnel, "dim", 0),
        (targets.funnel, "dim", 2.5),
        (targets.funnel, "scale", 0),
        (targets.banana, "bend", math.nan),
        (targets.ill_conditioned_normal, "correlation", 1),
        (targets.heavy_tails, "df", math.inf),
        (targets.mixture, "weight", "half"),
    ],
)
def test_invalid_setting_error_names_parameter(create_target, name, value):
    with pytest.raises(ld.ModelError, match=f"^{name} must"):
        create_target(**{name: value})
