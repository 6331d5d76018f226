"""The models in NumPyro, which BlackJAX samples too. A function takes the data by name."""

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from numpyro import factor, sample
from numpyro.distributions import constraints

from benchmarks.models.shared_jax import compute_covariance, compute_forecast, compute_volatility


def _sample_flat(name, *shape, support=constraints.real):
    return sample(name, dist.ImproperUniform(support, (), shape))


def _sample_normals(name, scale, size, loc=0.0):
    return sample(name, dist.Normal(loc, scale).expand([size]))


def closure(y, **_):
    sample("y", dist.Normal(sample("theta", dist.StudentT(3.0)), 1.0), obs=y)


def schools(J, y, se):
    mu, tau = sample("mu", dist.Normal(0, 5)), sample("tau", dist.HalfCauchy(5))
    sample("y", dist.Normal(mu + tau * _sample_normals("z", 1, J), se), obs=y)


def kidiq(K, X, y, **_):
    sample("y", dist.Normal(X @ _sample_flat("beta", K), sample("sigma", dist.HalfCauchy(2.5))), obs=y)


def diamonds(K, X, y, **_):
    intercept = sample("Intercept", dist.StudentT(3, 8, 10))
    sigma = sample("sigma", dist.FoldedDistribution(dist.StudentT(3, 0, 10)))
    sample("y", dist.Normal(intercept + X @ _sample_normals("b", 1, K), sigma), obs=y)


def autoregression(K, X, y, **_):
    mean = sample("alpha", dist.Normal(0, 10)) + X @ _sample_normals("beta", 10, K)
    sample("y", dist.Normal(mean, sample("sigma", dist.HalfCauchy(2.5))), obs=y)


def garch(y, sigma1, **_):
    mu, alpha0 = _sample_flat("mu"), _sample_flat("alpha0", support=constraints.positive)
    # These two are together flat on the triangle. NumPyro would miss that an ImproperUniform's bound moves.
    alpha1 = sample("alpha1", dist.Beta(1, 2))
    beta1 = sample("beta1", dist.Uniform(0, 1 - alpha1))
    sample("y", dist.Normal(mu, compute_volatility(mu, alpha0, alpha1, beta1, y, sigma1)), obs=y)


def gauss_mix(y, **_):
    mu = sample("mu", dist.ImproperUniform(constraints.ordered_vector, (), (2,)))
    sigma, theta = sample("sigma", dist.HalfNormal(2).expand([2])), sample("theta", dist.Beta(5, 5))
    first, second = (dist.Normal(mu[k], sigma[k]).log_prob(y) for k in range(2))
    factor("mu_prior", dist.Normal(0, 2).log_prob(mu))
    factor("y", jnp.logaddexp(jnp.log(theta) + first, jnp.log1p(-theta) + second))


def logistic(K, X, y, **_):
    sample("y", dist.Bernoulli(logits=X @ _sample_normals("beta", 5, K)), obs=y)


def radon(J, K, X, y, group, **_):
    effects = sample("mu", dist.Normal(0, 10)) + sample("tau", dist.HalfNormal(1)) * _sample_normals("z", 1, J)
    sample(
        "y",
        dist.Normal(effects[group] + X @ _sample_normals("beta", 10, K), sample("sigma", dist.HalfNormal(1))),
        obs=y,
    )


def irt(J, K, y):
    theta = _sample_normals("theta", sample("sigma_theta", dist.HalfCauchy(2)), J)
    a = sample("a", dist.LogNormal(0, sample("sigma_a", dist.HalfCauchy(2))).expand([K]))
    b = _sample_normals("b", sample("sigma_b", dist.HalfCauchy(2)), K, loc=sample("mu_b", dist.Normal(0, 5)))
    sample("y", dist.Bernoulli(logits=a[:, None] * (theta - b[:, None])), obs=y)


def poisson(K, X, y, **_):
    sample("y", dist.Poisson(jnp.exp(X @ _sample_normals("beta", 2, K))), obs=y)


def student(K, X, y, **_):
    nu, sigma = sample("nu", dist.Gamma(2, 0.1)), sample("sigma", dist.HalfNormal(2))
    # StudentT broadcasts df against a vector location, and would then take two log-gammas a row.
    factor("y", dist.StudentT(nu, 0.0, sigma).log_prob(y - X @ _sample_normals("beta", 5, K)))


def grouped_logistic(J, K, X, y, group, **_):
    effects = sample("tau", dist.HalfNormal(1)) * _sample_normals("z", 1, J)
    sample("y", dist.Bernoulli(logits=X @ _sample_normals("beta", 2, K) + effects[group]), obs=y)


def arma(y, **_):
    mu, phi, theta = (
        sample("mu", dist.Normal(0, 10)),
        sample("phi", dist.Uniform(-1, 1)),
        sample("theta", dist.Uniform(-1, 1)),
    )
    sample("y", dist.Normal(compute_forecast(mu, phi, theta, y), sample("sigma", dist.HalfCauchy(2.5))), obs=y)


def gp(x, y, **_):
    length, amplitude = sample("length", dist.InverseGamma(5, 5)), sample("amplitude", dist.HalfNormal(2))
    matrix = compute_covariance(length, amplitude, sample("sigma", dist.HalfNormal(1)), x)
    sample("y", dist.MultivariateNormal(0.0, matrix), obs=y)


def ill_conditioned_normal(dim, spread, correlation):
    u = _sample_flat("x", dim) / np.geomspace(1, spread, dim)
    factor("density", -0.5 * (u[0] ** 2 + jnp.sum((u[1:] - correlation * u[:-1]) ** 2) / (1 - correlation**2)))


def heavy_tails(dim, df):
    factor("density", -0.5 * (df + dim) * jnp.log1p(jnp.sum(_sample_flat("x", dim) ** 2) / df))


def banana(dim, bend):
    x = _sample_flat("x", dim)
    factor("density", -0.5 * (x[0] ** 2 + (x[1] - bend * (x[0] ** 2 - 1)) ** 2 + jnp.sum(x[2:] ** 2)))


def funnel(dim, scale):
    x = _sample_flat("x", dim)
    factor("density", dist.Normal(0, scale).log_prob(x[0]) + dist.Normal(0, jnp.exp(x[0] / 2)).log_prob(x[1:]).sum())


def mixture(dim, separation, weight):
    x = _sample_flat("x", dim)
    left, right = (-0.5 * (x[0] - centre) ** 2 for centre in (-separation / 2, separation / 2))
    factor("density", jnp.logaddexp(np.log(weight) + left, np.log1p(-weight) + right) - 0.5 * jnp.sum(x[1:] ** 2))
