"""The models in logdens, written the obvious way. A function takes the data's sizes and returns the unbound model."""

import jax.numpy as jnp

import logdens as ld
from benchmarks.models import hierarchical, hierarchical_held_out
from benchmarks.models.shared_jax import compute_covariance, compute_forecast, compute_volatility
from logdens import targets

HIERARCHICAL_BUILDERS = hierarchical.BUILDERS | hierarchical_held_out.BUILDERS


def build_kernel(model: str, data: dict):
    """The kernel of a model of this module, of `logdens.targets`, or of the hierarchical ones."""
    if model in HIERARCHICAL_BUILDERS:
        return HIERARCHICAL_BUILDERS[model]()
    if model in targets.__all__:
        return getattr(targets, model)(**data).kernel
    return globals()[model](**data).given(data)


def closure(**_):
    return ld.prior(theta=ld.StudentT(3.0)) + ld.likelihood(y=lambda theta: ld.Normal(theta, 1.0))


def schools(J, **_):
    priors = ld.prior(mu=ld.Normal(0, 5), tau=ld.HalfCauchy(5), z=ld.Normal(0, 1).expand([J]))
    return priors + ld.likelihood(y=lambda mu, tau, z, se: ld.Normal(mu + tau * z, se))


def kidiq(K, **_):
    priors = ld.prior(beta=ld.Flat(ld.real(K)), sigma=ld.HalfCauchy(2.5))
    return priors + ld.likelihood(y=lambda beta, sigma, X: ld.Normal(X @ beta, sigma))


def diamonds(K, **_):
    priors = ld.prior(
        Intercept=ld.StudentT(3, 8, 10), b=ld.Normal(0, 1).expand([K]), sigma=ld.Truncated(ld.StudentT(3, 0, 10), low=0)
    )
    return priors + ld.likelihood(y=lambda Intercept, b, sigma, X: ld.Normal(Intercept + X @ b, sigma))


def autoregression(K, **_):
    priors = ld.prior(alpha=ld.Normal(0, 10), beta=ld.Normal(0, 10).expand([K]), sigma=ld.HalfCauchy(2.5))
    return priors + ld.likelihood(y=lambda alpha, beta, sigma, X: ld.Normal(alpha + X @ beta, sigma))


def garch(**_):
    priors = ld.prior(
        mu=ld.Flat(ld.real()),
        alpha0=ld.Flat(ld.positive()),
        alpha1=ld.Flat(ld.interval(0, 1)),
        beta1=lambda alpha1: ld.Flat(ld.interval(0, 1 - alpha1)),
    )
    return priors + ld.derived(_scale=compute_volatility) + ld.likelihood(y=lambda mu, _scale: ld.Normal(mu, _scale))


def gauss_mix(**_):
    def two_normals(theta, mu, sigma):
        return ld.MixtureSameFamily(ld.Categorical(jnp.stack([theta, 1 - theta])), ld.Normal(mu, sigma))

    priors = ld.prior(
        mu=ld.Ordered(ld.Normal(0, 2).expand([2])), sigma=ld.HalfNormal(2).expand([2]), theta=ld.Beta(5, 5)
    )
    return priors + ld.likelihood(y=two_normals)


def logistic(K, **_):
    return ld.prior(beta=ld.Normal(0, 5).expand([K])) + ld.likelihood(y=lambda beta, X: ld.Bernoulli(logits=X @ beta))


def radon(J, K, **_):
    priors = ld.prior(
        mu=ld.Normal(0, 10),
        beta=ld.Normal(0, 10).expand([K]),
        tau=ld.HalfNormal(1),
        sigma=ld.HalfNormal(1),
        z=ld.Normal(0, 1).expand([J]),
    )
    return priors + ld.likelihood(
        y=lambda mu, beta, tau, sigma, z, X, group: ld.Normal(mu + tau * z[group] + X @ beta, sigma)
    )


def irt(J, K, **_):
    priors = ld.prior(
        sigma_theta=ld.HalfCauchy(2),
        sigma_a=ld.HalfCauchy(2),
        sigma_b=ld.HalfCauchy(2),
        mu_b=ld.Normal(0, 5),
        theta=lambda sigma_theta: ld.Normal(0, sigma_theta).expand([J]),
        a=lambda sigma_a: ld.LogNormal(0, sigma_a).expand([K]),
        b=lambda mu_b, sigma_b: ld.Normal(mu_b, sigma_b).expand([K]),
    )
    return priors + ld.likelihood(y=lambda theta, a, b: ld.Bernoulli(logits=a[:, None] * (theta - b[:, None])))


def poisson(K, **_):
    return ld.prior(beta=ld.Normal(0, 2).expand([K])) + ld.likelihood(y=lambda beta, X: ld.Poisson(jnp.exp(X @ beta)))


def student(K, **_):
    priors = ld.prior(beta=ld.Normal(0, 5).expand([K]), sigma=ld.HalfNormal(2), nu=ld.Gamma(2, 0.1))
    return priors + ld.likelihood(y=lambda beta, sigma, nu, X: ld.StudentT(nu, X @ beta, sigma))


def grouped_logistic(J, K, **_):
    priors = ld.prior(beta=ld.Normal(0, 2).expand([K]), tau=ld.HalfNormal(1), z=ld.Normal(0, 1).expand([J]))
    return priors + ld.likelihood(y=lambda beta, tau, z, X, group: ld.Bernoulli(logits=X @ beta + tau * z[group]))


def arma(**_):
    priors = ld.prior(mu=ld.Normal(0, 10), phi=ld.Uniform(-1, 1), theta=ld.Uniform(-1, 1), sigma=ld.HalfCauchy(2.5))
    return priors + ld.derived(_mean=compute_forecast) + ld.likelihood(y=lambda _mean, sigma: ld.Normal(_mean, sigma))


def gp(N, **_):
    priors = ld.prior(length=ld.InverseGamma(5, 5), amplitude=ld.HalfNormal(2), sigma=ld.HalfNormal(1))
    marginal = ld.likelihood(y=lambda _covariance: ld.MultivariateNormal(jnp.zeros(N), _covariance))
    return priors + ld.derived(_covariance=compute_covariance) + marginal
