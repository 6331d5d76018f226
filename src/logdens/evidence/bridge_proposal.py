"""A normal fitted to draws, in any dimension: its correlations are shrunk as far as held-out draws favour."""

import math
from dataclasses import dataclass, replace

import numpy as np

from logdens.core.errors import DataError

# The weights of the identity that are tried in the correlation matrix. Collinear regressions need the tiny ones.
_SHRINKAGES = np.concatenate([10.0 ** np.arange(-16, -1.5, 0.5), np.linspace(0.02, 1, 50)])


@dataclass(frozen=True, eq=False)
class BridgeProposal:
    """Standardized by `mean` and `sd`, it has `variances` along the rows of `axes`, which are shrunk towards one."""

    mean: np.ndarray
    sd: np.ndarray
    axes: np.ndarray
    variances: np.ndarray
    shrinkage: float = 1.0

    @property
    def _shrunk_variances(self) -> np.ndarray:
        return (1 - self.shrinkage) * self.variances + self.shrinkage

    def sample(self, count: int, rng: np.random.Generator) -> np.ndarray:
        noise, residual_sd = rng.standard_normal((count, len(self.mean))), math.sqrt(self.shrinkage)
        return self.mean + self.sd * (
            residual_sd * noise + (noise @ self.axes.T * (np.sqrt(self._shrunk_variances) - residual_sd)) @ self.axes
        )

    def log_density(self, points: np.ndarray) -> np.ndarray:
        return self._compute_log_density(*self._compute_squared_distances(points))

    def _compute_squared_distances(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The squared distances along each axis, and in all other directions together."""
        standard = (points - self.mean) / self.sd
        axis_distances = standard @ self.axes.T
        if len(self.axes) == len(self.mean):
            return axis_distances**2, np.zeros(len(points))
        return axis_distances**2, np.sum((standard - axis_distances @ self.axes) ** 2, axis=1)

    def _compute_log_density(self, axis_distances: np.ndarray, residual_distances: np.ndarray) -> np.ndarray:
        dim = len(self.mean)
        log_determinant = np.log(self._shrunk_variances).sum() + (dim - len(self.axes)) * math.log(self.shrinkage)
        distances = axis_distances @ (1 / self._shrunk_variances) + residual_distances / self.shrinkage
        return -(distances + log_determinant + dim * math.log(2 * math.pi)) / 2 - np.log(self.sd).sum()


def fit_proposal(draws: np.ndarray, names: list[str]) -> BridgeProposal:
    """The proposal for `(chains, draws, dim)`. The last third of each chain chooses the shrinkage."""
    split, dim = 2 * draws.shape[1] // 3, draws.shape[2]
    trial = _fit_unshrunk(draws[:, :split].reshape(-1, dim), names)
    axis_distances, residual_distances = (
        part.mean(0) for part in trial._compute_squared_distances(draws[:, split:].reshape(-1, dim))
    )
    best = max(
        _SHRINKAGES,
        key=lambda shrinkage: float(
            replace(trial, shrinkage=shrinkage)._compute_log_density(axis_distances, residual_distances)
        ),
    )
    if best == 1:
        points = draws.reshape(-1, dim)
        return BridgeProposal(points.mean(0), points.std(0), np.zeros((0, dim)), np.zeros(0))
    return replace(_fit_unshrunk(draws.reshape(-1, dim), names), shrinkage=best)


def _fit_unshrunk(points: np.ndarray, names: list[str]) -> BridgeProposal:
    mean, sd = points.mean(0), points.std(0)
    if not np.ptp(points, axis=0).all():
        raise DataError(f"The draws of {names[np.ptp(points, axis=0).argmin()]!r} do not move. Sample again.")
    # From the points rather than their covariance, whose small eigenvalues would be rounding.
    _, singular, axes = np.linalg.svd((points - mean) / sd, full_matrices=False)
    return BridgeProposal(mean, sd, axes, singular**2 / len(points))
