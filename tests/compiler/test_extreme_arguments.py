"""`terms`, `pointwise` and the kernel agree at extreme arguments, and linked likelihoods keep their exact values."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from compiler.assertions import build_flat_model, get_path
from scipy import special

import logdens as ld

RNG, ROW_COUNT = np.random.default_rng(0), 80
COUNTS, REAL, UNIT = RNG.integers(4, size=ROW_COUNT), RNG.normal(size=ROW_COUNT), RNG.uniform(0.1, 0.9, ROW_COUNT)
DATA = {"x": RNG.normal(size=ROW_COUNT), "exposure": np.where(COUNTS + REAL < -1, 0, RNG.uniform(1, 2, ROW_COUNT))}
DATA["exposure"] = np.where(COUNTS > 0, DATA["exposure"] + 0.5, DATA["exposure"])
MASK = RNG.random(ROW_COUNT) < 0.8
EXTREMES = np.array([0, 1e-100, 1e-8, 0.4, 1, 3, 40, 300, 720, 1e4, 1e12, 1e100])
CUTPOINTS = np.array([-1.0, 0.5, 2.0])

# A distribution of two real parameters, and its observations.
CASES = {
    "Bernoulli": (lambda a, b, x, exposure: ld.Bernoulli(jax.nn.sigmoid(a + b * x)), COUNTS % 2),
    "Binomial": (lambda a, b, x, exposure: ld.Binomial(3, 1 / (1 + jnp.exp(a + b * x))), COUNTS),
    "Poisson": (lambda a, b, x, exposure: ld.Poisson(exposure * jnp.exp(a + b * x)), COUNTS),
    "NegativeBinomial2": (lambda a, b, x, exposure: ld.NegativeBinomial2(jnp.exp(a * x) / 2, b), COUNTS),
    "OrderedLogistic": (lambda a, b, x, exposure: ld.OrderedLogistic(a * x, b * CUTPOINTS), COUNTS),
    "StudentT": (lambda a, b, x, exposure: ld.StudentT(b, a * x, b * (1 + exposure)), REAL),
    "Normal": (lambda a, b, x, exposure: ld.Normal(jnp.exp(a) * x, b * (1 + exposure)), REAL),
    "mixture": (lambda a, b, x, exposure: ld.Mixture(np.array([0.3, 0.7]), ld.Normal(jnp.stack([a, -a]), b)), REAL),
    "iid Bernoulli": (lambda a, b, x, exposure: ld.Bernoulli(1 - jax.nn.sigmoid(a)), COUNTS % 2),
    "iid Binomial": (lambda a, b, x, exposure: ld.Binomial(3, jax.nn.sigmoid(a)), COUNTS),
    "iid Poisson": (lambda a, b, x, exposure: ld.Poisson(b * jnp.exp(a) * (1 + exposure)), COUNTS),
    "iid NegativeBinomial2": (lambda a, b, x, exposure: ld.NegativeBinomial2(jnp.exp(a), b), COUNTS),
    "iid Gamma": (lambda a, b, x, exposure: ld.Gamma(a, b), UNIT),
    "iid Beta": (lambda a, b, x, exposure: ld.Beta(a, b), UNIT),
    "iid HalfNormal": (lambda a, b, x, exposure: ld.HalfNormal(a * b), UNIT),
    "iid Uniform": (lambda a, b, x, exposure: ld.Uniform(a, b), UNIT),
}


@pytest.mark.parametrize("name", CASES)
def test_terms_match_kernel_at_extreme_arguments(on_cpu, name):
    build_distribution, y = CASES[name]
    model = build_flat_model(
        lambda a, b, x, exposure, mask: build_distribution(a, b, x, exposure).mask(mask), a=(), b=()
    )
    kernel, rng = (0.5 * model).given(DATA | {"y": y, "mask": MASK}), np.random.default_rng(1)
    assert get_path(kernel) != "general"
    points = rng.choice(EXTREMES, (200, 2)) * rng.choice([-1, 1, 1], (200, 2))
    expected = [sum(kernel.terms(a=a, b=b).values()) for a, b in points]
    actual = [kernel(a=a, b=b) for a, b in points]
    assert not points[~np.isclose(actual, expected, rtol=1e-10, atol=1e-10)].tolist()


def test_fully_masked_rows_ignore_invalid_arguments():
    model = build_flat_model(lambda p, mask: ld.Binomial(3, p).mask(mask), p=())
    assert model.given(y=COUNTS, mask=np.zeros(ROW_COUNT, bool))(p=2.0) == 0


PREDICTORS = np.array([-2000, -720, -200, -40, -1, 0, 2, 40, 200])
OUTCOMES = np.array([1, 0, 1, 1, 0, 1, 1, 0, 0])


def score_bernoulli(t):
    return special.log_expit((2 * OUTCOMES - 1) * t), OUTCOMES - special.expit(t)


def score_poisson(t):
    return OUTCOMES * (t + np.log(3)) - 3 * np.exp(t), OUTCOMES - 3 * np.exp(t)


def score_geometric(t):
    return OUTCOMES * t - (OUTCOMES + 1) * np.logaddexp(0, t), OUTCOMES - (OUTCOMES + 1) * special.expit(t)


LINKS = {
    "sigmoid": (lambda t: dist.Bernoulli(jax.nn.sigmoid(t)), score_bernoulli),
    "odds ratio": (lambda t: ld.Binomial(1, jnp.exp(t) / (jnp.exp(t) + 1)), score_bernoulli),
    "product of exponentials": (lambda t: ld.Poisson(jnp.exp(t / 2) * 6 * jnp.exp(t / 2) / 2), score_poisson),
    "negative binomial": (lambda t: ld.NegativeBinomial2(jnp.exp(t), 1.0), score_geometric),
}


@pytest.mark.parametrize("name", LINKS)
def test_saturated_links_are_exact_without_fast_path(name):
    build_distribution, score_rows = LINKS[name]
    model = ld.prior(t=ld.Flat(ld.real(len(OUTCOMES)))) + ld.derived(_distribution=build_distribution)
    kernel = (model + ld.likelihood(y=lambda _distribution: _distribution)).given(y=OUTCOMES)
    assert get_path(kernel) == "general"
    log_densities, gradient = score_rows(PREDICTORS)
    np.testing.assert_allclose(kernel.pointwise(t=PREDICTORS)["y"], log_densities, rtol=1e-13, atol=1e-70)
    np.testing.assert_allclose(kernel.value_and_grad(t=PREDICTORS)[1]["t"], gradient, rtol=1e-13, atol=1e-15)


@pytest.mark.parametrize(("event_dim", "masked_value"), [(0, np.nan), (1, 5.0)])
def test_saturated_link_skips_masked_rows(event_dim, masked_value):
    model = build_flat_model(lambda b, x, mask: ld.Poisson(jnp.exp(b * x)).mask(mask).to_event(event_dim), b=())
    kernel = model.given(x=[1.0, masked_value, 2.0], y=[2.0, masked_value, 1.0], mask=[True, False, True])
    value, gradient = kernel.value_and_grad(b=-1000.0)
    assert (value, gradient["b"]) == pytest.approx((-4000 - np.log(2), 4), rel=1e-14)


def test_loo_is_finite_at_saturated_sigmoid():
    x, y = np.array([-1.0, 0.5, 1.0, 14.0]), np.array([0, 1, 1, 0])
    draws = {"b": np.random.default_rng(0).normal(4, 0.01, (2, 200))}
    kernel = build_flat_model(lambda b, x: ld.Bernoulli(jax.nn.sigmoid(b * x)), b=()).given(x=x, y=y)
    # With equally weighted posterior draws, importance sampling gives the harmonic mean of each row's likelihood.
    log_likelihoods = special.log_expit((2 * y - 1) * draws["b"].reshape(-1, 1) * x)
    expected = -special.logsumexp(-log_likelihoods, axis=0, b=1 / 400).sum()
    assert ld.loo(kernel, draws).elpd == pytest.approx(expected, abs=0.01)
