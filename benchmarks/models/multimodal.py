"""Posteriors with several modes and known answers."""

import jax.numpy as jnp
import numpy as np
from scipy import special, stats

import logdens as ld


def build_minor_mode():
    """A fifth of the mass lies where a start near the origin does not lead, though the prior covers it."""
    centres, widths, weights = np.zeros((2, 10)), np.array([1.0, 0.95]), np.array([0.6, 0.4])
    centres[0, 0], centres[1, :2] = 1.0, (-9.0, 6.0)

    def score_mixture(x):
        return jnp.logaddexp(
            *(np.log(w) + ld.Normal(c, s).log_prob(x).sum() for c, s, w in zip(centres, widths, weights, strict=True))
        )

    kernel = ld.prior(x=ld.Normal(0, 8).expand([10])) + ld.log_likelihood(score_mixture, normalized=True)
    mass = np.log(weights) + stats.norm.logpdf(centres, 0, np.hypot(8, widths)[:, None]).sum(1)
    return kernel, lambda x: x[0] < -4, special.softmax(mass)[1], special.logsumexp(mass)


def build_signs():
    """Only squares are observed, so 20 parameters have a million modes."""
    kernel = (ld.prior(x=ld.Normal(0.3, 1).expand([20])) + ld.likelihood(y=lambda x: ld.Normal(x**2, 0.3))).given(
        y=np.full(20, 2.0)
    )
    x, step = np.linspace(-6, 6, 24001, retstep=True)
    mass = stats.norm.pdf(x, 0.3) * stats.norm.pdf(2.0, x**2, 0.3) * step
    return kernel, lambda x: x[0] > 0, mass[x > 0].sum() / mass.sum(), 20 * np.log(mass.sum())


def build_aliases():
    """A sinusoid seen about once a night: its frequency has aliases."""
    rng = np.random.default_rng(0)
    t = np.sort(rng.choice(60, 25, replace=False)) + rng.normal(0, 0.015, 25)
    y = np.sin(2 * np.pi * 0.23 * t) + rng.normal(0, 0.4, 25)
    kernel = ld.prior(f=ld.Uniform(0, 2), c=ld.Normal(0, 1).expand([2])) + ld.likelihood(
        y=lambda f, c, t: ld.Normal(c[0] * jnp.sin(2 * np.pi * f * t) + c[1] * jnp.cos(2 * np.pi * f * t), 0.4)
    )
    f = (np.arange(20000) + 0.5) / 10000
    X = np.stack([np.sin(2 * np.pi * f[:, None] * t), np.cos(2 * np.pi * f[:, None] * t)], -1) / 0.4
    precision, score = np.eye(2) + X.mT @ X, X.mT @ (y / 0.4)
    gain = (score * np.linalg.solve(precision, score[..., None])[..., 0]).sum(1) - np.linalg.slogdet(precision)[1]
    mass = stats.norm.logpdf(y, 0, 0.4).sum() + gain / 2 - np.log(len(f))
    return kernel.given(y=y, t=t), lambda f: f < 0.5, special.softmax(mass)[f < 0.5].sum(), special.logsumexp(mass)


def build_flip_flop():
    """One oral dose: absorption and elimination can trade places, and only the priors tell them apart."""
    t = np.array([0.25, 0.5, 1, 2, 3, 5, 7, 9, 12, 24])

    def compute_log_concentration(ka, ke, t, xp):
        return xp.log(ka * (xp.exp(-ke * t) - xp.exp(-ka * t)) / (ka - ke))

    y = compute_log_concentration(1.2, 0.1, t, np) - 1 + np.random.default_rng(1).normal(0, 0.1, 10)
    kernel = ld.prior(ka=ld.LogNormal(-0.7, 1.5), ke=ld.LogNormal(-1.3, 1.5), log_volume=ld.Normal(0, 2))
    kernel += ld.likelihood(
        y=lambda ka, ke, log_volume, t: ld.Normal(compute_log_concentration(ka, ke, t, jnp) - log_volume, 0.1)
    )
    a, step = np.linspace(-4, 2, 1201, retstep=True)
    a, e = np.meshgrid(a, a + step / 2)
    residual = y - compute_log_concentration(np.exp(a)[..., None], np.exp(e)[..., None], t, np)
    mass = stats.multivariate_normal(np.zeros(10), 0.01 * np.eye(10) + 4).logpdf(residual) + 2 * np.log(step)
    mass += stats.norm.logpdf(a, -0.7, 1.5) + stats.norm.logpdf(e, -1.3, 1.5)
    return kernel.given(y=y, t=t), lambda ka, ke: ka > ke, special.softmax(mass)[a > e].sum(), special.logsumexp(mass)


# Each returns a kernel, an event, its exact probability, and the exact log Z.
BUILDERS = {
    "minor_mode": build_minor_mode,
    "signs": build_signs,
    "aliases": build_aliases,
    "flip_flop": build_flip_flop,
}
