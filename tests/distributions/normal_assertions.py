import numpy as np


def assert_normal_draws(draws, mean, covariance):
    """The first two moments of `draws`, shaped `(count, size)`, are within 4.5 standard errors of the given ones."""
    deviations, variances = draws - mean, np.diag(covariance)
    limit = 4.5 / np.sqrt(len(draws))
    np.testing.assert_array_less(np.abs(deviations.mean(0)), limit * np.sqrt(np.abs(variances)) + 1e-12)
    errors = np.sqrt(np.abs(np.outer(variances, variances) + covariance**2))
    np.testing.assert_array_less(np.abs(deviations.T @ deviations / len(draws) - covariance), limit * errors + 1e-12)
