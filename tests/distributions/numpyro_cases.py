"""One case for each distribution class that NumPyro exports, with an independent log-density."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from numpyro.distributions import constraints, transforms
from scipy import integrate, special, stats


class Case(NamedTuple):
    """`build(valid)` scores `value` as `expected` and `outside` as -inf. `build(invalid)` breaks an argument rule."""

    build: Callable
    value: object
    expected: object  # A number, or a frozen SciPy distribution.
    outside: object = np.inf
    valid: float = 2.0
    invalid: float = -1.0
    # "normalized", "improper", or "refused" for a discrete support, a point mass or a support with no bijection.
    prior: str = "normalized"


def build_likelihood_case(build, value, expected, outside=-1, **options):
    return Case(build, value, expected, outside, prior="refused", **options)


COVARIANCE = np.array([[2.0, 0.6], [0.6, 1.0]])
FACTOR = np.linalg.cholesky(COVARIANCE)
CORRELATION = np.array([[1.0, 0.6], [0.6, 1.0]])
ADJACENCY = np.array([[0.0, 1.0], [1.0, 0.0]])
PAIR, NAN_PAIR = np.array([0.3, -0.5]), np.array([0.3, np.nan])
INDEFINITE = np.array([[1.0, 2.0], [2.0, 1.0]])
# The log Jacobian from a 2 x 2 Cholesky factor to its matrix.
FACTOR_JACOBIAN = np.log(4 * FACTOR[0, 0] ** 2 * FACTOR[1, 1])
WEIGHTS = np.array([0.3, 0.7])
GATE = special.expit(2)


def compute_normal(covariance, value=PAIR):
    return stats.multivariate_normal(np.zeros(2), covariance).logpdf(value)


def compute_truncated(base, low, high, value):
    return base.logpdf(value) - np.log(base.cdf(high) - base.cdf(low))


def compute_copula(marginal, value):
    z = stats.norm.isf(marginal.sf(value))
    return compute_normal(CORRELATION, z) + (marginal.logpdf(value) - stats.norm.logpdf(z)).sum()


def compute_sine_von_mises(first, second, correlation, value):
    def compute_exponent(phi, psi):
        return first * np.cos(phi) + second * np.cos(psi) + correlation * np.sin(phi) * np.sin(psi)

    angles = np.linspace(-np.pi, np.pi, 200, endpoint=False)
    log_mass = special.logsumexp(compute_exponent(angles, angles[:, None])) + 2 * np.log(2 * np.pi / 200)
    return compute_exponent(*value) - log_mass


def compute_projected_normal(concentration, direction):
    projection, dimension = np.dot(concentration, direction), len(direction)
    mass = integrate.quad(lambda r: r ** (dimension - 1) * np.exp(r * projection - r * r / 2), 0, 50, epsabs=0)[0]
    return np.log(mass) + stats.norm.logpdf(concentration).sum()


UNIT = {"valid": 0.3, "invalid": 1.5}
LOGIT = {"invalid": np.nan}

CASES = {
    "AsymmetricLaplace": Case(lambda a: dist.AsymmetricLaplace(1.0, 3.0, a), 0.3, stats.laplace_asymmetric(2, 1, 3)),
    "AsymmetricLaplaceQuantile": Case(
        lambda a: dist.AsymmetricLaplaceQuantile(1.0, 2.0, a), 4.0, np.log(0.21 / 2) - 0.3 * 1.5, **UNIT
    ),
    "BernoulliLogits": build_likelihood_case(dist.BernoulliLogits, 1, np.log(GATE), 2, **LOGIT),
    "BernoulliProbs": build_likelihood_case(dist.BernoulliProbs, 0, np.log(0.7), 2, **UNIT),
    "Beta": Case(lambda a: dist.Beta(a, 0.2), 0.3, stats.beta(2, 0.2), 1.5),
    "BetaBinomial": build_likelihood_case(lambda a: dist.BetaBinomial(a, 3.0, 9), 4, stats.betabinom(9, 2, 3), 10),
    "BetaNegativeBinomial": build_likelihood_case(
        lambda a: dist.BetaNegativeBinomial(a, 5.0, 3.0), 4, stats.betanbinom(3, 5, 2)
    ),
    "BetaProportion": Case(lambda a: dist.BetaProportion(a, 10.0), 0.4, stats.beta(3, 7), 1.5, **UNIT),
    "BinomialLogits": build_likelihood_case(lambda a: dist.BinomialLogits(a, 9), 4, stats.binom(9, GATE), 10, **LOGIT),
    "BinomialProbs": build_likelihood_case(lambda a: dist.BinomialProbs(a, 9), 4, stats.binom(9, 0.3), 10, **UNIT),
    "CAR": Case(
        lambda a: dist.CAR(0.0, 0.5, 2.0, jnp.array([[0.0, 1.0], [a, 0.0]])),
        PAIR,
        compute_normal(np.linalg.inv(2 * (np.eye(2) - 0.5 * ADJACENCY))),
        NAN_PAIR,
        valid=1.0,
        invalid=2.0,
    ),
    "CategoricalLogits": build_likelihood_case(
        lambda a: dist.CategoricalLogits(jnp.array([0, a])), 1, np.log(GATE), 2, **LOGIT
    ),
    "CategoricalProbs": build_likelihood_case(
        lambda a: dist.CategoricalProbs(jnp.array([0.7, a])), 1, np.log(0.3), 2, **UNIT
    ),
    "Cauchy": Case(lambda a: dist.Cauchy(1.0, a), 0.3, stats.cauchy(1, 2)),
    "Chi2": Case(dist.Chi2, 0.3, stats.chi2(2), -1.0),
    "CirculantNormal": Case(
        lambda a: dist.CirculantNormal(jnp.zeros(2), jnp.array([a, 0.6])),
        PAIR,
        compute_normal([[2, 0.6], [0.6, 2]]),
        NAN_PAIR,
        invalid=0.1,
    ),
    "Dagum": Case(lambda a: dist.Dagum(a, 3.0, 1.5), 0.3, stats.burr(3, 2, scale=1.5), -1.0),
    "Delta": Case(dist.Delta, 2.0, 0.0, 1.0, prior="refused", **LOGIT),
    "Dirichlet": Case(lambda a: dist.Dirichlet(jnp.array([a, 3.0])), WEIGHTS, stats.dirichlet([2, 3]), PAIR),
    "DirichletMultinomial": build_likelihood_case(
        lambda a: dist.DirichletMultinomial(jnp.array([a, 3.0]), 9), [4, 5], stats.betabinom(9, 2, 3).logpmf(4), [4, 4]
    ),
    "DiscreteUniform": build_likelihood_case(lambda a: dist.DiscreteUniform(0, a), 1, -np.log(3), 3, invalid=2.5),
    "DoublyTruncatedPowerLaw": Case(
        lambda a: dist.DoublyTruncatedPowerLaw(-2.5, 1.0, a), 1.5, stats.truncpareto(1.5, 2), 3.0, invalid=0.5
    ),
    "EulerMaruyama": Case(
        lambda a: dist.EulerMaruyama(jnp.array([0.0, 1.0]), lambda x, t: (-0.5 * x, 1.0), dist.Normal(0.0, a)),
        PAIR,
        stats.norm.logpdf(0.3, 0, 2) + stats.norm.logpdf(-0.5, 0.15),
        NAN_PAIR,
    ),
    "ExpandedDistribution": Case(lambda a: dist.Gamma(a).expand([1]), [0.3], stats.gamma(2), [-1.0]),
    "Exponential": Case(dist.Exponential, 0.3, stats.expon(scale=0.5), -1.0),
    "FoldedDistribution": Case(
        lambda a: dist.FoldedDistribution(dist.Normal(1.0, a)), 0.0, stats.foldnorm(0.5, scale=2), -1.0
    ),
    "Gamma": Case(lambda a: dist.Gamma(0.01, a), 0.3, stats.gamma(0.01, scale=0.5), -1.0),
    "GammaPoisson": build_likelihood_case(lambda a: dist.GammaPoisson(3.0, a), 4, stats.nbinom(3, 2 / 3)),
    "GaussianCopula": Case(
        lambda a: dist.GaussianCopula(dist.Exponential(a), CORRELATION),
        [0.3, 40.0],
        compute_copula(stats.expon(scale=0.5), np.array([0.3, 40.0])),
        PAIR,
    ),
    "GaussianCopulaBeta": Case(
        lambda a: dist.GaussianCopulaBeta(a, 0.2, CORRELATION),
        WEIGHTS,
        compute_copula(stats.beta(2, 0.2), WEIGHTS),
        PAIR,
    ),
    "GaussianRandomWalk": Case(
        lambda a: dist.GaussianRandomWalk(a, 2), PAIR, compute_normal([[4, 4], [4, 8]]), NAN_PAIR
    ),
    "GaussianStateSpace": Case(
        lambda a: dist.GaussianStateSpace(2, jnp.full((1, 1), 0.5), jnp.full((1, 1), a)),
        PAIR[:, None],
        compute_normal([[2, 1], [1, 2.5]]),
        NAN_PAIR[:, None],
    ),
    "GeometricLogits": build_likelihood_case(dist.GeometricLogits, 4, stats.geom(GATE, loc=-1), **LOGIT),
    "GeometricProbs": build_likelihood_case(dist.GeometricProbs, 4, stats.geom(0.3, loc=-1), **UNIT),
    "Gompertz": Case(lambda a: dist.Gompertz(0.5, a), 0.3, stats.gompertz(0.5, scale=0.5), -1.0),
    "Gumbel": Case(lambda a: dist.Gumbel(1.0, a), 0.3, stats.gumbel_r(1, 2)),
    "HalfCauchy": Case(dist.HalfCauchy, 0.3, stats.halfcauchy(scale=2), -1.0),
    "HalfNormal": Case(dist.HalfNormal, 0.3, stats.halfnorm(scale=2), -1.0),
    "HurdleGamma": build_likelihood_case(
        lambda a: dist.HurdleGamma(a, 2.0), 0.4, np.log(0.7) + stats.gamma.logpdf(0.4, 2), **UNIT
    ),
    "HurdleLogNormal": build_likelihood_case(lambda a: dist.HurdleLogNormal(0.3, 0.0, a), 0.0, np.log(0.3)),
    "HurdleLogits": build_likelihood_case(
        lambda a: dist.HurdleLogits(dist.BetaBinomial(a, 3.0, 9), 2.0),
        4,
        np.log((1 - GATE) * stats.betabinom.pmf(4, 9, 2, 3) / stats.betabinom.sf(0, 9, 2, 3)),
        10,
    ),
    "HurdlePoisson": build_likelihood_case(
        lambda a: dist.HurdlePoisson(0.3, a), 4, np.log(0.7 * stats.poisson.pmf(4, 2) / stats.poisson.sf(0, 2))
    ),
    "HurdleProbs": build_likelihood_case(
        lambda a: dist.HurdleProbs(dist.Binomial(9, a), 0.3),
        4,
        np.log(0.7 * stats.binom.pmf(4, 9, 0.3) / stats.binom.sf(0, 9, 0.3)),
        **UNIT,
    ),
    "ImproperUniform": Case(
        lambda a: dist.ImproperUniform(constraints.positive, (), ()), 0.3, 0.0, -1.0, invalid=None, prior="improper"
    ),
    "Independent": Case(lambda a: dist.Normal(0.0, a).expand([2]).to_event(1), PAIR, compute_normal([4, 4]), NAN_PAIR),
    "IntervalCensoredDistribution": build_likelihood_case(
        lambda a: dist.IntervalCensoredDistribution(dist.Exponential(a), False, False),
        [30.0, 31.0],
        -60 + np.log(-np.expm1(-2)),
        [2.0, 1.0],
    ),
    "InverseGamma": Case(lambda a: dist.InverseGamma(3.0, a), 0.3, stats.invgamma(3, scale=2), -1.0),
    "InverseWishart": Case(
        lambda a: dist.InverseWishart(a, CORRELATION), COVARIANCE, stats.invwishart(9, CORRELATION), INDEFINITE, 9, 0.5
    ),
    "InverseWishartCholesky": Case(
        lambda a: dist.InverseWishartCholesky(a, CORRELATION),
        FACTOR,
        stats.invwishart(9, CORRELATION).logpdf(COVARIANCE) + FACTOR_JACOBIAN,
        COVARIANCE,
        9,
        0.5,
    ),
    "Kumaraswamy": Case(lambda a: dist.Kumaraswamy(a, 0.1), 0.3, np.log(0.2 * 0.3 * 0.91**-0.9), 1.5),
    "LKJ": Case(lambda a: dist.LKJ(2, a), CORRELATION, stats.beta(2, 2, -1, 2).logpdf(0.6), COVARIANCE),
    "LKJCholesky": Case(
        lambda a: dist.LKJCholesky(2, a), np.linalg.cholesky(CORRELATION), stats.beta(2, 2, -1, 2).logpdf(0.6), FACTOR
    ),
    "Laplace": Case(lambda a: dist.Laplace(0.0, a), 0.3, stats.laplace(0, 2)),
    "LeftCensoredDistribution": build_likelihood_case(
        lambda a: dist.LeftCensoredDistribution(dist.Normal(0.0, a), True), -90.0, stats.norm.logcdf(-45), np.inf
    ),
    "LeftTruncatedDistribution": Case(
        lambda a: dist.TruncatedNormal(0.0, a, low=1.0), 1.5, stats.truncnorm(0.5, np.inf, 0, 2), 0.3
    ),
    "LeftTruncatedGamma": Case(
        lambda a: dist.TruncatedGamma(a, low=1.0), 1.5, compute_truncated(stats.gamma(2), 1, np.inf, 1.5), 0.3
    ),
    "Levy": Case(lambda a: dist.Levy(1.0, a), 1.5, stats.levy(1, 2), 0.3),
    "LogNormal": Case(lambda a: dist.LogNormal(0.0, a), 0.3, stats.lognorm(2), -1.0),
    "LogUniform": Case(lambda a: dist.LogUniform(1.0, a), 1.5, stats.loguniform(1, 2), 3.0, invalid=0.5),
    "Logistic": Case(lambda a: dist.Logistic(1.0, a), 0.3, stats.logistic(1, 2)),
    "LowRankMultivariateNormal": Case(
        lambda a: dist.LowRankMultivariateNormal(jnp.zeros(2), jnp.ones((2, 1)), jnp.array([a, 1.0])),
        PAIR,
        compute_normal([[3, 1], [1, 2]]),
        NAN_PAIR,
    ),
    "LowerTruncatedPowerLaw": Case(
        lambda a: dist.LowerTruncatedPowerLaw(-a, 1.0), 1.5, stats.pareto(1), 0.3, invalid=0.5
    ),
    "MaskedDistribution": Case(
        lambda a: dist.Gamma(a).mask(jnp.array(True)), 0.3, stats.gamma(2), -1.0, prior="improper"
    ),
    "MatrixNormal": Case(
        lambda a: dist.MatrixNormal(jnp.zeros((2, 1)), FACTOR, jnp.full((1, 1), a)),
        PAIR[:, None],
        compute_normal(4 * COVARIANCE),
        NAN_PAIR[:, None],
    ),
    "MixtureGeneral": build_likelihood_case(
        lambda a: dist.MixtureGeneral(
            dist.Categorical(WEIGHTS), [dist.Delta(0.0), dist.Exponential(a)], support=constraints.nonnegative
        ),
        0.0,
        np.log(0.3),
    ),
    "MixtureSameFamily": Case(
        lambda a: dist.MixtureSameFamily(dist.Categorical(WEIGHTS), dist.Normal(PAIR, a)),
        1.0,
        np.log(WEIGHTS @ stats.norm.pdf(1, PAIR, 2)),
    ),
    "MultinomialLogits": build_likelihood_case(
        lambda a: dist.MultinomialLogits(jnp.array([a, 0.0]), 9),
        [4, 5],
        stats.binom.logpmf(4, 9, GATE),
        [4, 4],
        **LOGIT,
    ),
    "MultinomialProbs": build_likelihood_case(
        lambda a: dist.MultinomialProbs(jnp.array([a, 0.7]), 9), [4, 5], stats.binom.logpmf(4, 9, 0.3), [4, 4], **UNIT
    ),
    "MultivariateNormal": Case(
        lambda a: dist.MultivariateNormal(0.0, a * COVARIANCE), PAIR, compute_normal(2 * COVARIANCE), NAN_PAIR
    ),
    "MultivariateStudentT": Case(
        lambda a: dist.MultivariateStudentT(a, 0.0, FACTOR),
        PAIR,
        stats.multivariate_t(np.zeros(2), COVARIANCE, 9),
        NAN_PAIR,
        valid=9.0,
    ),
    "NegativeBinomial2": build_likelihood_case(lambda a: dist.NegativeBinomial2(a, 3.0), 4, stats.nbinom(3, 0.6)),
    "NegativeBinomialLogits": build_likelihood_case(
        lambda a: dist.NegativeBinomialLogits(a, 2.0), 4, stats.nbinom(2, 1 - GATE)
    ),
    "NegativeBinomialProbs": build_likelihood_case(
        lambda a: dist.NegativeBinomialProbs(3.0, a), 4, stats.nbinom(3, 0.7), **UNIT
    ),
    "Normal": Case(lambda a: dist.Normal(1.0, a), 0.3, stats.norm(1, 2)),
    "OrderedLogistic": build_likelihood_case(
        lambda a: dist.OrderedLogistic(0.0, jnp.array([0.0, a])), 1, np.log(GATE - 0.5), 3
    ),
    "Pareto": Case(lambda a: dist.Pareto(a, 0.01), 2.0, stats.pareto(0.01, scale=2), 1.0),
    "Poisson": build_likelihood_case(dist.Poisson, 4, stats.poisson(2), 0.5),
    "ProjectedNormal": build_likelihood_case(
        lambda a: dist.ProjectedNormal(jnp.array([a, 1.0])),
        [-0.8, 0.6],
        compute_projected_normal([12, 1], [-0.8, 0.6]),
        PAIR,
        valid=12.0,
        **LOGIT,
    ),
    "RelaxedBernoulliLogits": Case(
        lambda a: dist.RelaxedBernoulliLogits(a, 1.0),
        0.3,
        stats.logistic.logpdf(special.logit(0.3), 10, 10) - np.log(0.21),
        1.5,
        valid=0.1,
    ),
    "RightCensoredDistribution": build_likelihood_case(
        lambda a: dist.RightCensoredDistribution(dist.Gompertz(a, 1.0), True), 5.0, -2 * np.expm1(5)
    ),
    "RightTruncatedDistribution": Case(
        lambda a: dist.TruncatedDistribution(dist.SoftLaplace(0.0, a), high=1.0),
        0.3,
        compute_truncated(stats.hypsecant(0, 2), -np.inf, 1, 0.3),
        1.5,
    ),
    "RightTruncatedGamma": Case(
        lambda a: dist.TruncatedGamma(a, high=1.0), 0.3, compute_truncated(stats.gamma(2), 0, 1, 0.3), 1.5
    ),
    "SineBivariateVonMises": Case(
        lambda a: dist.SineBivariateVonMises(0.0, 0.0, a, 1.0, 150.0),
        PAIR,
        compute_sine_von_mises(2, 1, 150, PAIR),
        [0.0, 4.0],
    ),
    "SineSkewed": Case(
        lambda a: dist.SineSkewed(dist.VonMises(jnp.zeros(1), 2.0).to_event(1), jnp.full(1, a)),
        [0.4],
        stats.vonmises.logpdf(0.4, 2) + np.log1p(0.3 * np.sin(0.4)),
        [4.0],
        **UNIT,
    ),
    "SoftLaplace": Case(lambda a: dist.SoftLaplace(1.0, a), 0.3, stats.hypsecant(1, 2)),
    "StudentT": Case(lambda a: dist.StudentT(a, 1.0, 3.0), 0.3, stats.t(2, 1, 3)),
    "TransformedDistribution": Case(
        lambda a: dist.TransformedDistribution(dist.Cauchy(0.0, a), transforms.ExpTransform()),
        0.3,
        stats.cauchy.logpdf(np.log(0.3), 0, 2) - np.log(0.3),
        -1.0,
    ),
    "TwoSidedTruncatedDistribution": Case(
        lambda a: dist.TruncatedNormal(low=1.0, high=a), 1.5, stats.truncnorm(1, 2), 0.3
    ),
    "TwoSidedTruncatedGamma": Case(
        lambda a: dist.TruncatedGamma(3.0, low=1.0, high=a), 1.5, compute_truncated(stats.gamma(3), 1, 2, 1.5), 0.3
    ),
    "Uniform": Case(lambda a: dist.Uniform(0.0, a), 0.3, stats.uniform(0, 2), 3.0),
    "Unit": Case(dist.Unit, [], 2.0, None, prior="improper", **LOGIT),
    "VonMises": Case(lambda a: dist.VonMises(1.0, a), 0.3, stats.vonmises(2, 1), 4.0),
    "Weibull": Case(lambda a: dist.Weibull(3.0, a), 0.3, stats.weibull_min(2, scale=3), -1.0),
    "Wishart": Case(
        lambda a: dist.Wishart(a, CORRELATION), COVARIANCE, stats.wishart(9, CORRELATION), INDEFINITE, 9, 0.5
    ),
    "WishartCholesky": Case(
        lambda a: dist.WishartCholesky(a, CORRELATION),
        FACTOR,
        stats.wishart(9, CORRELATION).logpdf(COVARIANCE) + FACTOR_JACOBIAN,
        COVARIANCE,
        9,
        0.5,
    ),
    "ZeroInflatedLogits": build_likelihood_case(
        lambda a: dist.ZeroInflatedLogits(dist.Binomial(9, a), 2.0), 0, np.log(GATE + (1 - GATE) * 0.7**9), 10, **UNIT
    ),
    "ZeroInflatedPoisson": build_likelihood_case(
        lambda a: dist.ZeroInflatedPoisson(a, 2.0), 4, np.log(0.7 * stats.poisson.pmf(4, 2)), **UNIT
    ),
    "ZeroInflatedProbs": build_likelihood_case(
        lambda a: dist.ZeroInflatedProbs(dist.NegativeBinomial2(a, 3.0), 0.3), 0, np.log(0.3 + 0.7 * 0.6**3)
    ),
    # The density is with respect to orthonormal coordinates of the subspace.
    "ZeroSumNormal": Case(lambda a: dist.ZeroSumNormal(a, (2,)), [1.0, -1.0], stats.norm.logpdf(2**0.5, 0, 2), PAIR),
}
# The abstract base class, and a class that is refused in every role.
OTHER_CLASS_NAMES = {"Distribution", "TruncatedPolyaGamma"}
