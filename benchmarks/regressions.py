"""Small nonlinear models whose posteriors curve, with log Z from an independent method.

Each is `y ~ Normal(design(theta) @ beta, sigma)`. Normal priors let `beta` be integrated in closed form, and a fine
trapezoid grid does the rest. `normalize` is given the whole model.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from scipy import special, stats

import logdens as ld

ROW_COUNT, BETA_SD, THETA_SD = 20, 5.0, 1.5
# The grid's nodes for each theta. They resolve a posterior sd of 0.01 in the first, and of 0.06 in the second.
NODE_COUNTS = (1601, 257)


class RegressionCurve(NamedTuple):
    """`compute_columns(xp, t, *theta)` lists the design's columns. The first theta may locate a steep step."""

    nonlinear_count: int
    compute_columns: Callable


CURVES = {
    "decay": RegressionCurve(1, lambda xp, t, rate: [t**0, xp.exp(-xp.exp(rate) * t)]),
    "saturation": RegressionCurve(1, lambda xp, t, half: [t**0, t / (xp.exp(half) + t)]),
    "power": RegressionCurve(1, lambda xp, t, power: [t**0, (t / 2) ** xp.exp(power)]),
    "growth": RegressionCurve(2, lambda xp, t, middle, rate: [1 + xp.tanh(xp.exp(rate) * (middle - t))]),
    "emax": RegressionCurve(2, lambda xp, t, half, hill: [t**0, 1 + xp.tanh(xp.exp(hill) * (xp.log(t) - half))]),
    "two decays": RegressionCurve(2, lambda xp, t, fast, slow: [xp.exp(-xp.exp(fast) * t), xp.exp(-xp.exp(slow) * t)]),
}


@functools.cache
def _build_model(name):
    curve = CURVES[name]
    linear_count = len(curve.compute_columns(np, np.ones(1), *np.zeros(curve.nonlinear_count)))
    priors = ld.prior(
        beta=ld.Normal(np.zeros(linear_count), BETA_SD),
        theta=ld.Normal(np.zeros(curve.nonlinear_count), THETA_SD),
        sigma=ld.LogNormal(-1.0, 1.0),
    )
    mean = ld.derived(_mean=lambda beta, theta, t: beta @ jnp.array(curve.compute_columns(jnp, t, *theta)))
    return priors + mean + ld.likelihood(y=lambda _mean, sigma: ld.Normal(_mean, sigma))


def generate_regression(name, seed):
    """A kernel of 4 or 5 parameters, and its log Z. The noise is large enough to identify the curve weakly."""
    rng, curve = np.random.default_rng(seed), CURVES[name]
    t = rng.uniform(0.05, 2, ROW_COUNT)
    design = np.array(curve.compute_columns(np, t, *rng.normal(size=curve.nonlinear_count)))
    y = 2 * rng.normal(size=len(design)) @ design + rng.uniform(0.2, 0.6) * rng.normal(size=ROW_COUNT)

    axes = [np.linspace(-6, 6, count) * THETA_SD for count in NODE_COUNTS[: curve.nonlinear_count]]
    theta, log_sigma = np.reshape(np.meshgrid(*axes), (len(axes), -1, 1)), np.linspace(-4, 2.5, 53)
    designs = np.stack(np.broadcast_arrays(*curve.compute_columns(np, t, *theta)), axis=-1)
    left_vectors, singular_values, _ = np.linalg.svd(BETA_SD * designs, full_matrices=False)
    projections, prior = (y @ left_vectors) ** 2, stats.norm.logpdf(theta[..., 0], 0, THETA_SD).sum(0)

    def compute_conditional_log_z(variance):
        variances = variance + singular_values**2
        residual_term = (y @ y - projections.sum(1)) / variance + (ROW_COUNT - len(design)) * np.log(variance)
        return special.logsumexp(prior - ((projections / variances + np.log(variances)).sum(1) + residual_term) / 2)

    log_densities = (
        list(map(compute_conditional_log_z, np.exp(2 * log_sigma)))
        + stats.norm.logpdf(log_sigma, -1, 1)
        - ROW_COUNT * np.log(2 * np.pi) / 2
    )
    cell_volume = np.prod([axis[1] - axis[0] for axis in (*axes, log_sigma)])
    log_z = special.logsumexp(log_densities) + np.log(cell_volume)
    return _build_model(name).given(t=t, y=y), log_z
