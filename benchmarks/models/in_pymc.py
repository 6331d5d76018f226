"""The models in PyMC, for nutpie. A function takes the data by name, and is called inside a `pm.Model`."""

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt


def _scan_recurrence(step, first, y, *parameters):
    """The series that starts at `first` and moves on by `step(y[t], series[t], *parameters)`."""
    rest = pytensor.scan(step, pt.as_tensor(y[:-1]), first, list(parameters), strict=True, return_updates=False)
    return pt.concatenate([first[None], rest])


def closure(y, **_):
    pm.Normal("y", pm.StudentT("theta", nu=3, mu=0, sigma=1), 1, observed=y)


def schools(J, y, se):
    mean = pm.Normal("mu", 0, 5) + pm.HalfCauchy("tau", 5) * pm.Normal("z", shape=J)
    pm.Normal("y", mean, se, observed=y)


def kidiq(K, X, y, **_):
    pm.Normal("y", X @ pm.Flat("beta", shape=K), pm.HalfCauchy("sigma", 2.5), observed=y)


def diamonds(K, X, y, **_):
    mean = pm.StudentT("Intercept", nu=3, mu=8, sigma=10) + X @ pm.Normal("b", shape=K)
    pm.Normal("y", mean, pm.HalfStudentT("sigma", nu=3, sigma=10), observed=y)


def autoregression(K, X, y, **_):
    mean = pm.Normal("alpha", 0, 10) + X @ pm.Normal("beta", 0, 10, shape=K)
    pm.Normal("y", mean, pm.HalfCauchy("sigma", 2.5), observed=y)


def garch(y, sigma1, **_):
    def step(value, variance, mu, alpha0, alpha1, beta1):
        return alpha0 + alpha1 * (value - mu) ** 2 + beta1 * variance

    # Beta(1, 2) and a uniform below 1 - alpha1 are together flat on the triangle.
    mu, alpha0, alpha1 = pm.Flat("mu"), pm.HalfFlat("alpha0"), pm.Beta("alpha1", 1, 2)
    beta1 = pm.Uniform("beta1", 0, 1 - alpha1)
    variance = _scan_recurrence(step, pt.constant(sigma1**2, dtype="float64"), y, mu, alpha0, alpha1, beta1)
    pm.Normal("y", mu, pt.sqrt(variance), observed=y)


def gauss_mix(y, **_):
    mu = pm.Normal("mu", 0, 2, shape=2, transform=pm.distributions.transforms.ordered, initval=np.array([-1.0, 1.0]))
    sigma, theta = pm.HalfNormal("sigma", 2, shape=2), pm.Beta("theta", 5, 5)
    first, second = (pm.logp(pm.Normal.dist(mu[k], sigma[k]), y) for k in range(2))
    pm.Potential("y", pt.logaddexp(pt.log(theta) + first, pt.log1p(-theta) + second))


def logistic(K, X, y, **_):
    pm.Bernoulli("y", logit_p=X @ pm.Normal("beta", 0, 5, shape=K), observed=y)


def radon(J, K, X, y, group, **_):
    effects = pm.Normal("mu", 0, 10) + pm.HalfNormal("tau", 1) * pm.Normal("z", shape=J)
    pm.Normal("y", effects[group] + X @ pm.Normal("beta", 0, 10, shape=K), pm.HalfNormal("sigma", 1), observed=y)


def irt(J, K, y):
    theta = pm.Normal("theta", 0, pm.HalfCauchy("sigma_theta", 2), shape=J)
    a = pm.LogNormal("a", 0, pm.HalfCauchy("sigma_a", 2), shape=K, initval=np.ones(K))
    b = pm.Normal("b", pm.Normal("mu_b", 0, 5), pm.HalfCauchy("sigma_b", 2), shape=K)
    pm.Bernoulli("y", logit_p=a[:, None] * (theta - b[:, None]), observed=y)


def poisson(K, X, y, **_):
    pm.Poisson("y", pt.exp(X @ pm.Normal("beta", 0, 2, shape=K)), observed=y)


def student(K, X, y, **_):
    mean = X @ pm.Normal("beta", 0, 5, shape=K)
    pm.StudentT("y", nu=pm.Gamma("nu", 2, 0.1), mu=mean, sigma=pm.HalfNormal("sigma", 2), observed=y)


def grouped_logistic(J, K, X, y, group, **_):
    effects = pm.HalfNormal("tau", 1) * pm.Normal("z", shape=J)
    pm.Bernoulli("y", logit_p=X @ pm.Normal("beta", 0, 2, shape=K) + effects[group], observed=y)


def arma(y, **_):
    def step(value, mean, mu, phi, theta):
        return mu + phi * value + theta * (value - mean)

    mu, phi, theta = pm.Normal("mu", 0, 10), pm.Uniform("phi", -1, 1), pm.Uniform("theta", -1, 1)
    pm.Normal("y", _scan_recurrence(step, mu + phi * mu, y, mu, phi, theta), pm.HalfCauchy("sigma", 2.5), observed=y)


def gp(x, y, **_):
    covariance = pm.HalfNormal("amplitude", 2) ** 2 * pm.gp.cov.ExpQuad(1, pm.InverseGamma("length", 5, 5))
    process = pm.gp.Marginal(cov_func=covariance)
    process.marginal_likelihood("y", x[:, None], y, sigma=pm.HalfNormal("sigma", 1), jitter=0.0)


def ill_conditioned_normal(dim, spread, correlation):
    u = pm.Flat("x", shape=dim) / np.geomspace(1, spread, dim)
    pm.Potential("density", -0.5 * (u[0] ** 2 + pt.sum((u[1:] - correlation * u[:-1]) ** 2) / (1 - correlation**2)))


def heavy_tails(dim, df):
    pm.Potential("density", -0.5 * (df + dim) * pt.log1p(pt.sum(pm.Flat("x", shape=dim) ** 2) / df))


def banana(dim, bend):
    x = pm.Flat("x", shape=dim)
    pm.Potential("density", -0.5 * (x[0] ** 2 + (x[1] - bend * (x[0] ** 2 - 1)) ** 2 + pt.sum(x[2:] ** 2)))


def funnel(dim, scale):
    x = pm.Flat("x", shape=dim)
    pm.Potential("density", -0.5 * ((x[0] / scale) ** 2 + (dim - 1) * x[0] + pt.sum(x[1:] ** 2) * pt.exp(-x[0])))


def mixture(dim, separation, weight):
    x = pm.Flat("x", shape=dim)
    left, right = (-0.5 * (x[0] - centre) ** 2 for centre in (-separation / 2, separation / 2))
    pm.Potential("density", pt.logaddexp(np.log(weight) + left, np.log1p(-weight) + right) - 0.5 * pt.sum(x[1:] ** 2))
