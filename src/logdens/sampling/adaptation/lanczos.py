"""The outlying eigenvectors of a large symmetric matrix, from a fixed number of products with it.

A few hundred draws cannot locate a direction in thousands of dimensions, such as the ridge between an intercept and the
mean of a factor's effects. Products with the Hessian locate it exactly.
"""

from collections.abc import Callable

import numpy as np

# Each isolated eigenvalue takes about five of these products.
PRODUCT_COUNT = 64
# A Ritz vector has converged once its residual is below this fraction of its eigenvalue.
_MAX_RELATIVE_RESIDUAL = 0.1
# An eigenvalue within this factor of 1 is not outlying.
_MIN_EIGENVALUE_RATIO = 2.0
# The Krylov subspace is invariant once a product has a smaller relative component outside it.
_MIN_RELATIVE_REMAINDER = 1e-6


def find_outlying_axes(multiply: Callable[[np.ndarray], np.ndarray], start: np.ndarray) -> np.ndarray:
    """Return as orthonormal rows the eigenvectors far from eigenvalue 1 that the Lanczos method finds from `start`."""
    basis, products = np.zeros((2, PRODUCT_COUNT, len(start)))
    vector, count = start, 0
    while count < PRODUCT_COUNT:
        remainder = vector - basis[:count] @ vector @ basis[:count]
        remainder -= basis[:count] @ remainder @ basis[:count]  # One pass leaves a rounding error that grows.
        if not np.linalg.norm(remainder) > _MIN_RELATIVE_REMAINDER * np.linalg.norm(vector):
            break
        basis[count] = remainder / np.linalg.norm(remainder)
        vector = products[count] = multiply(basis[count])
        count += bool(np.isfinite(vector).all())
    basis, products = basis[:count], products[:count]
    eigenvalues, coefficients = np.linalg.eigh(basis @ products.T)
    axes = coefficients.T @ basis
    residuals = np.linalg.norm(coefficients.T @ products - eigenvalues[:, None] * axes, axis=1)
    is_outlying = (eigenvalues < 1 / _MIN_EIGENVALUE_RATIO) | (eigenvalues > _MIN_EIGENVALUE_RATIO)
    return axes[is_outlying & (residuals < _MAX_RELATIVE_RESIDUAL * np.abs(eigenvalues))]
