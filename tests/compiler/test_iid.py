import mpmath
import numpy as np
import pytest
from compiler.assertions import assert_equal_to_general, build_flat_model, get_path
from scipy import special, stats

import logdens as ld

RNG, ROWS = np.random.default_rng(0), 100
DATA = {"mask": RNG.random(ROWS) < 0.8, "size": RNG.integers(9, 12, ROWS)}
SIZE, POSITIVE, COUNTS = DATA["size"], RNG.uniform(0.05, 0.95, ROWS), RNG.integers(4, size=ROWS)
VECTOR = np.array([0.5, 1.0, 2.0])


def score_ordinal(a, b, y):
    return np.log(np.diff(special.expit(np.r_[-np.inf, b * VECTOR - a, np.inf])))[y]


# The distribution of two positive parameters, the data, and their scores by SciPy.
CASES = {
    "Bernoulli": (
        lambda a, b, size: ld.Bernoulli(logits=a),
        COUNTS % 2,
        lambda a, b, y: stats.bernoulli.logpmf(y, special.expit(a)),
    ),
    "Categorical": (
        lambda a, b, size: ld.Categorical(logits=a * VECTOR),
        COUNTS % 2,
        lambda a, b, y: special.log_softmax(a * VECTOR)[y],
    ),
    "OrderedLogistic": (lambda a, b, size: ld.OrderedLogistic(a, b * VECTOR), COUNTS, score_ordinal),
    "Poisson": (lambda a, b, size: ld.Poisson(a * size), COUNTS, lambda a, b, y: stats.poisson.logpmf(y, a * SIZE)),
    "Binomial": (
        lambda a, b, size: ld.Binomial(size, a / (a + b)),
        COUNTS,
        lambda a, b, y: stats.binom.logpmf(y, SIZE, a / (a + b)),
    ),
    "Multinomial": (
        lambda a, b, size: ld.Multinomial(size, logits=a * VECTOR),
        RNG.multinomial(SIZE, VECTOR / 3.5),
        lambda a, b, y: stats.multinomial.logpmf(y, SIZE, special.softmax(a * VECTOR)),
    ),
    "Exponential": (lambda a, b, size: ld.Exponential(a), POSITIVE, lambda a, b, y: stats.expon.logpdf(y, 0, 1 / a)),
    "HalfNormal": (lambda a, b, size: ld.HalfNormal(a), POSITIVE, lambda a, b, y: stats.halfnorm.logpdf(y, 0, a)),
    "Gamma": (lambda a, b, size: ld.Gamma(a, b), POSITIVE, lambda a, b, y: stats.gamma.logpdf(y, a, 0, 1 / b)),
    "InverseGamma": (
        lambda a, b, size: ld.InverseGamma(a, b),
        POSITIVE,
        lambda a, b, y: stats.invgamma.logpdf(y, a, 0, b),
    ),
    "Beta": (lambda a, b, size: ld.Beta(a, b), POSITIVE, lambda a, b, y: stats.beta.logpdf(y, a, b)),
    "Uniform": (lambda a, b, size: ld.Uniform(-a, b), POSITIVE, lambda a, b, y: stats.uniform.logpdf(y, -a, a + b)),
    "Dirichlet": (
        lambda a, b, size: ld.Dirichlet(a * VECTOR),
        RNG.dirichlet(VECTOR, ROWS),
        lambda a, b, y: stats.dirichlet.logpdf(y.T, a * VECTOR),
    ),
    "MultivariateNormal": (
        lambda a, b, size: ld.MultivariateNormal(a * VECTOR, b * np.eye(3) + 1),
        RNG.normal(size=(ROWS, 3)),
        lambda a, b, y: stats.multivariate_normal.logpdf(y, a * VECTOR, b * np.eye(3) + 1),
    ),
    "NegativeBinomial2": (
        lambda a, b, size: ld.NegativeBinomial2(a, b),
        COUNTS,
        lambda a, b, y: stats.nbinom.logpmf(y, b, b / (a + b)),
    ),
    "BetaBinomial": (
        lambda a, b, size: ld.BetaBinomial(a, b, size),
        COUNTS,
        lambda a, b, y: stats.betabinom.logpmf(y, SIZE, a, b),
    ),
}


def build_masked_model(name):
    build_distribution = CASES[name][0]
    return build_flat_model(lambda a, b, size, mask: build_distribution(a, b, size).mask(mask), a="+", b="+")


@pytest.mark.parametrize("name", CASES)
def test_iid_path_matches_scipy(on_cpu, name):
    _, y, score_rows = CASES[name]
    kernel = build_masked_model(name).given(DATA | {"y": y})
    assert get_path(kernel) != "general"
    for z in RNG.normal(size=(5, 2)):
        expected = score_rows(*np.exp(z), y)[DATA["mask"]].sum() + z.sum()
        assert kernel.unconstrained()(z) == pytest.approx(expected, rel=1e-12)


def test_distinct_counts_match_general_derivatives(on_cpu):
    kernel = build_flat_model(lambda a: ld.Geometric(logits=a), a=()).given(y=COUNTS)
    assert get_path(kernel) == "100 rows merged to 4"
    assert_equal_to_general(kernel)


def test_concentrated_gamma_matches_mpmath():
    y, z = RNG.gamma(1e10, 1e-10, ROWS), np.log([1e10, 1e10])
    with mpmath.workdps(40):
        a = mpmath.mpf(np.exp(z[0]))
        rows = (a * mpmath.log(a) - mpmath.loggamma(a) + (a - 1) * mpmath.log(x) - a * x for x in y[DATA["mask"]])
        expected = float(mpmath.fsum(rows)) + z.sum()
    assert build_masked_model("Gamma").given(DATA | {"y": y}).unconstrained()(z) == pytest.approx(expected, rel=1e-10)


def test_pooled_counts_near_1e9_match_mpmath():
    y, z = RNG.poisson(1e8 * SIZE), np.log([1e8, 1])
    with mpmath.workdps(40):
        rates = [mpmath.mpf(np.exp(z[0])) * int(size) for size in SIZE]
        rows = [int(k) * mpmath.log(m) - m - mpmath.loggamma(int(k) + 1) for k, m in zip(y, rates, strict=True)]
        expected = float(mpmath.fsum(np.array(rows)[DATA["mask"]])) + z.sum()
    assert build_masked_model("Poisson").given(DATA | {"y": y}).unconstrained()(z) == pytest.approx(expected, rel=1e-10)
