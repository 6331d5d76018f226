"""Domains, distributions, and the special functions that keep them accurate."""

# These modules register the converters of NumPyro's classes.
from logdens.distributions import (  # noqa: F401
    censoring,
    closed_form,
    copula,
    corrections,
    folded,
    point_masses,
    power_laws,
    transformed,
)
from logdens.distributions.bounded import Beta, Dirichlet, Uniform
from logdens.distributions.categories import Categorical, Multinomial, OrderedLogistic
from logdens.distributions.counts import NegativeBinomial2, Poisson
from logdens.distributions.domains import Domain, interval, ordered, positive, positive_ordered, real, simplex
from logdens.distributions.flat import Flat
from logdens.distributions.location import Cauchy, Gumbel, Laplace, Logistic, Normal, StudentT
from logdens.distributions.markov import MarkovChain
from logdens.distributions.mixtures import Mixture, MixtureGeneral, MixtureSameFamily
from logdens.distributions.multivariate import LKJCholesky, MultivariateNormal, MultivariateStudentT
from logdens.distributions.ordering import Ordered
from logdens.distributions.scales import Exponential, Gamma, HalfCauchy, HalfNormal, InverseGamma, LogNormal, Weibull
from logdens.distributions.series import AutoRegressive, GaussianRandomWalk
from logdens.distributions.trials import Bernoulli, BetaBinomial, Binomial, Geometric
from logdens.distributions.truncation import Censored, Truncated, TruncatedNormal
from logdens.distributions.weighted import Weighted
from logdens.distributions.zero_sum import ICAR, ZeroSumNormal

__all__ = [
    "ICAR",
    "AutoRegressive",
    "Bernoulli",
    "Beta",
    "BetaBinomial",
    "Binomial",
    "Categorical",
    "Cauchy",
    "Censored",
    "Dirichlet",
    "Domain",
    "Exponential",
    "Flat",
    "Gamma",
    "GaussianRandomWalk",
    "Geometric",
    "Gumbel",
    "HalfCauchy",
    "HalfNormal",
    "InverseGamma",
    "LKJCholesky",
    "Laplace",
    "LogNormal",
    "Logistic",
    "MarkovChain",
    "Mixture",
    "MixtureGeneral",
    "MixtureSameFamily",
    "Multinomial",
    "MultivariateNormal",
    "MultivariateStudentT",
    "NegativeBinomial2",
    "Normal",
    "Ordered",
    "OrderedLogistic",
    "Poisson",
    "StudentT",
    "Truncated",
    "TruncatedNormal",
    "Uniform",
    "Weibull",
    "Weighted",
    "ZeroSumNormal",
    "interval",
    "ordered",
    "positive",
    "positive_ordered",
    "real",
    "simplex",
]
