"""Models with known posteriors. Data set their shapes, so that all tests share one compilation of each."""

import jax.numpy as jnp
import numpy as np

import logdens as ld
from logdens.results.diagnostics import mcse_mean

SCHOOLS = {"y": [28, 8, -3, 7, -1, 1, 18, 12], "se": [15, 10, 16, 11, 9, 11, 10, 18]}
CORRELATED_ROOT = np.array([[1.0, 0, 0], [0.99, 0.1, 0], [-2, 1, 0.05]])


def build_normal(mean, root):
    """Return the normal kernel with this `mean` and the covariance `root @ root.T`."""

    def compute_log_density(x, mean, inverse_root):
        return -jnp.sum((inverse_root @ (x - mean)) ** 2) / 2

    kernel = ld.log_prior(compute_log_density, x=ld.real(len(mean)))
    return kernel.given(mean=np.array(mean, float), inverse_root=np.linalg.inv(root))


def build_regression():
    """Return a Poisson regression with one slope and two derived quantities, without its data."""
    return (
        ld.prior(slope=ld.Normal(0, 1))
        + ld.derived(rate=lambda slope: jnp.exp(slope), is_positive=lambda slope: slope > 0)
        + ld.likelihood(y=lambda slope, x: ld.Poisson(jnp.exp(slope * x)))
    )


def simulate_counts(seed, slope=0.5, row_count=41):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=row_count)
    return {"x": x, "y": rng.poisson(np.exp(slope * x))}


def compute_slope_moments(data):
    """Return the posterior mean and sd of the regression's slope, by the trapezoid rule."""
    grid = np.linspace(-4, 4, 8001)
    log_density = -(grid**2) / 2 + grid * (data["x"] @ data["y"]) - np.exp(np.outer(grid, data["x"])).sum(axis=1)
    weights = np.exp(log_density - log_density.max())
    mean = np.average(grid, weights=weights)
    return mean, np.sqrt(np.average((grid - mean) ** 2, weights=weights))


def assert_means(values, expected, max_z_score=4.5):
    """Assert that the means of `values`, shaped `(chains, draws, ...)`, are within Monte Carlo error of `expected`."""
    assert np.all(np.abs(values.mean(axis=(0, 1)) - expected) <= max_z_score * mcse_mean(values))


def assert_moments(draws, mean, sd):
    standardized = (draws - mean) / sd
    assert_means(standardized, 0.0)
    assert_means(standardized**2, 1.0)
    assert np.all(mcse_mean(standardized) < 0.06)
