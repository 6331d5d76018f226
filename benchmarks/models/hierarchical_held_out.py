"""Hierarchical models of other shapes than those of `hierarchical`, with generated data. Nothing is tuned on them."""

import jax.numpy as jnp
import numpy as np
from scipy import signal, special

import logdens as ld


def build_classrooms():
    """Pupils in classes in schools, with a normal response."""
    rng = np.random.default_rng(11)
    school, room = np.repeat(np.arange(20), 4), rng.integers(80, size=600)
    x = rng.normal(size=600)
    y = (rng.normal(2, 0.6, 20)[school] + rng.normal(0, 0.25, 80))[room] + 0.5 * x + rng.normal(size=600)
    model = ld.prior(mu=ld.Normal(0, 5), beta=ld.Normal(0, 5), sa=ld.HalfNormal(1), sb=ld.HalfNormal(1))
    model += ld.prior(sy=ld.HalfNormal(2), a=lambda mu, sa: ld.Normal(mu, sa).expand([20]))
    model += ld.prior(b=lambda a, sb, school: ld.Normal(a[school], sb))
    model += ld.likelihood(y=lambda b, beta, sy, room, x: ld.Normal(b[room] + beta * x, sy))
    return model.given(y=y, x=x, room=room, school=school)


def build_correlated_slopes():
    """A logistic regression with a correlated intercept and slope for each of 40 groups."""
    rng = np.random.default_rng(12)
    group, x = rng.integers(40, size=1000), rng.normal(size=1000)
    effects = rng.multivariate_normal([-0.5, 1], [[0.6, 0.15], [0.15, 0.2]], 40)
    y = rng.binomial(1, special.expit(effects[group, 0] + effects[group, 1] * x))

    def build_effect_prior(mu, sd, rho):
        covariance = jnp.outer(sd, sd) * jnp.array([[1, rho], [rho, 1]])
        return ld.MultivariateNormal(mu, covariance).expand([40])

    model = ld.prior(mu=ld.Normal(0, 2).expand([2]), sd=ld.HalfNormal(1).expand([2]), rho=ld.Uniform(-1, 1))
    model += ld.prior(effects=build_effect_prior)
    model += ld.likelihood(y=lambda effects, group, x: ld.Bernoulli(logits=effects[group, 0] + effects[group, 1] * x))
    return model.given(y=y, group=group, x=x)


def build_robust_studies():
    """A meta-analysis of 25 studies with Student-t effects."""
    rng = np.random.default_rng(13)
    se = rng.uniform(0.1, 0.6, 25)
    y = rng.normal(0.3 + 0.15 * rng.standard_t(4, 25), se)
    model = ld.prior(mu=ld.Normal(0, 2), tau=ld.HalfNormal(1))
    model += ld.prior(theta=lambda mu, tau: ld.StudentT(4.0, mu, tau).expand([25]))
    return (model + ld.likelihood(y=lambda theta, se: ld.Normal(theta, se))).given(y=y, se=se)


def build_crossed_counts():
    """Poisson counts in a sparse design of 60 sites by 12 observers."""
    rng = np.random.default_rng(14)
    site, observer = rng.integers(60, size=300), rng.integers(12, size=300)
    y = rng.poisson(np.exp(0.2 + rng.normal(0, 0.5, 60)[site] + rng.normal(0, 0.15, 12)[observer]))
    model = ld.prior(mu=ld.Normal(0, 2), sa=ld.Exponential(1), sb=ld.Exponential(1))
    model += ld.prior(a=lambda sa: ld.Normal(0, sa).expand([60]), b=lambda sb: ld.Normal(0, sb).expand([12]))
    model += ld.likelihood(y=lambda mu, a, b, site, observer: ld.Poisson(jnp.exp(mu + a[site] + b[observer])))
    return model.given(y=y, site=site, observer=observer)


def build_volatility():
    """Stochastic volatility: 300 returns whose log variance is autoregressive."""
    rng = np.random.default_rng(15)
    y = rng.normal(0, np.exp((signal.lfilter([1], [1, -0.9], rng.normal(0, 0.35, 300)) - 1) / 2))
    model = ld.prior(mu=ld.Normal(0, 5), phi=ld.Beta(20, 2), sigma=ld.HalfNormal(1))
    model += ld.prior(h=lambda mu, phi, sigma: ld.AutoRegressive(phi, sigma, 300, loc=mu))
    return (model + ld.likelihood(y=lambda h: ld.Normal(0, jnp.exp(h / 2)))).given(y=y)


BUILDERS = {
    "classrooms": build_classrooms,
    "correlated_slopes": build_correlated_slopes,
    "robust_studies": build_robust_studies,
    "crossed_counts": build_crossed_counts,
    "volatility": build_volatility,
}
