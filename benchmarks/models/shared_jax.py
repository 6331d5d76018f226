"""Plain JAX functions that the logdens and the NumPyro models have in common."""

import jax
import jax.numpy as jnp


def compute_volatility(mu, alpha0, alpha1, beta1, y, sigma1):
    def step(variance, value):
        return alpha0 + alpha1 * (value - mu) ** 2 + beta1 * variance, variance

    return jnp.sqrt(jax.lax.scan(step, sigma1**2, y)[1])


def compute_forecast(mu, phi, theta, y):
    def step(mean, value):
        return mu + phi * value + theta * (value - mean), mean

    return jax.lax.scan(step, mu + phi * mu, y)[1]


def compute_covariance(length, amplitude, sigma, x):
    return amplitude**2 * jnp.exp(-0.5 * ((x[:, None] - x) / length) ** 2) + sigma**2 * jnp.eye(len(x))
