"""Mixtures of multivariate Student-t distributions, at which tempering paths start."""

import math
from typing import NamedTuple

import numpy as np

from logdens.reparameterization.arrays import Array, get_namespace

# Tails heavier than those of most posteriors keep the importance weights bounded.
DEGREES_OF_FREEDOM = 6.0
# That of one coordinate of a standard t with those degrees of freedom.
_MEAN_ABSOLUTE_DEVIATION = 0.92


class ReferenceMixture(NamedTuple):
    """`count` components in `dim` dimensions. A draw of one is `center + u @ inverse(whitener)` for a standard t `u`.

    Attributes:
        centers: Shape `(count, dim)`.
        whiteners: Shape `(count, dim, dim)`.
        log_weights: Shape `(count,)`, normalized.
        log_heights: Each weighted component's log-density at its center, shape `(count,)`.
    """

    centers: np.ndarray
    whiteners: np.ndarray
    log_weights: np.ndarray
    log_heights: np.ndarray

    def draw_component(self, index: int, count: int, rng: np.random.Generator) -> np.ndarray:
        """Return `(count, dim)` independent draws of component `index`."""
        radii = np.sqrt(DEGREES_OF_FREEDOM / rng.chisquare(DEGREES_OF_FREEDOM, (count, 1)))
        standard = radii * rng.standard_normal((count, self.centers.shape[1]))
        return self.centers[index] + standard @ np.linalg.inv(self.whiteners[index])

    def refit_component(self, index: int, points: np.ndarray) -> "ReferenceMixture":
        """Return the mixture with component `index` shifted, and scaled along its axes, to match `(n, dim)` points."""
        centers, roots = self.centers.copy(), np.linalg.inv(self.whiteners).mT
        whitened = (points - centers[index]) @ self.whiteners[index]
        shift = np.median(whitened, axis=0)
        scales = np.abs(whitened - shift).mean(axis=0) / _MEAN_ABSOLUTE_DEVIATION
        centers[index] += roots[index] @ shift
        roots[index] *= np.where(scales > 0, scales, 1.0)
        return build_mixture(centers, roots, self.log_weights)

    def compute_log_components(self, points: np.ndarray) -> np.ndarray:
        """Return the `(count, n)` log-densities of the weighted components at the `(n, dim)` `points`."""
        rows = zip(self.centers, self.whiteners, self.log_heights, strict=True)
        return np.array([height + compute_log_kernel((points - center) @ matrix) for center, matrix, height in rows])


def build_mixture(centers: np.ndarray, roots: np.ndarray, log_masses: np.ndarray) -> ReferenceMixture:
    """Return the mixture with scale matrices `root @ root.T`, and weights in proportion to `exp(log_masses)`."""
    dim, log_weights = centers.shape[1], log_masses - np.logaddexp.reduce(log_masses)
    log_constant = math.lgamma((DEGREES_OF_FREEDOM + dim) / 2) - math.lgamma(DEGREES_OF_FREEDOM / 2)
    log_constant -= dim / 2 * math.log(DEGREES_OF_FREEDOM * math.pi)
    log_heights = log_weights + log_constant - np.linalg.slogdet(roots)[1]
    return ReferenceMixture(centers, np.linalg.inv(roots).mT, log_weights, log_heights)


def compute_log_kernel(whitened: Array) -> Array:
    """Return the standard t log-density of `whitened`, shaped `(..., dim)`, less its value at the origin."""
    return _compute_radial_kernel((whitened * whitened).sum(axis=-1), whitened.shape[-1])


def compute_log_kernel_and_gradient(offset: Array, precision: Array) -> tuple[Array, Array]:
    """Return `compute_log_kernel` and its gradient at `offset` from the center, with one product by `precision`."""
    product, dim = offset @ precision, len(offset)
    squared_norm = (offset * product).sum()
    gradient = -(DEGREES_OF_FREEDOM + dim) / (DEGREES_OF_FREEDOM + squared_norm) * product
    return _compute_radial_kernel(squared_norm, dim), gradient


def _compute_radial_kernel(squared_norm: Array, dim: int) -> Array:
    return -(DEGREES_OF_FREEDOM + dim) / 2 * get_namespace(squared_norm).log1p(squared_norm / DEGREES_OF_FREEDOM)
