"""Changes of variables under which the mass around one mode is close to a standard normal.

A transform maps `u` to `z = center + root @ x(u)`. On each axis, the warp `x = sinh(tail_weight * g) / tail_weight`
makes the tails heavier, and `g = u + skew * (sqrt(u**2 + 9) - 3)` makes one tail heavier than the other.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from scipy import special
from scipy.linalg import lapack

from logdens.model.target import Target
from logdens.optimization.mode_finder import compute_values_and_gradients
from logdens.tracing.batch_evaluation import evaluate_at_points

# The skew takes effect over this many sds. It is also the distance to the warp's poles, which slow Gauss-Hermite.
_SKEW_RADIUS = 3.0
_MIN_TAIL_WEIGHT, _PROPOSAL_TAIL_WEIGHT = 1e-6, 0.15
# Curvature is measured by a secant of this many sds, so that a kink contributes the width that it gives the density.
_SECANT_STEP = 0.25
# Whitening has converged once all log curvatures are this close to zero: the sds are right within a factor of 3.
_LOG_CURVATURE_TOLERANCE = 2.2
# A heavy tail is scale-free, so a far too large initial sd survives whitening and needs many rounds to shrink.
_MAX_ROUNDS, _MAX_SHRINKING_ROUNDS = 12, 200
# In a corner of the support an axis has zero width, and its column of `root` must stay nonzero.
_MIN_AXIS_LENGTH = 1e-150
# A profile along an axis is evaluated at these distances, in sds, and integrated on a grid that is 8 times as fine.
_PROFILE_GRID, _FINE_GRID = (np.sinh(np.linspace(-9, 9, count)) for count in (73, 577))
_Z_SCORES = np.arange(-4.0, 4.5)


class AxisCoupling(NamedTuple):
    """The dependence of the other axes on the first, as in a banana or a funnel: `x -> mean + sd * (x + offset)`.

    `mean_coefficients` and `log_sd_coefficients` have a row for each dependent axis, and multiply `compute_features`.
    """

    mean_coefficients: np.ndarray
    log_sd_coefficients: np.ndarray
    offsets: np.ndarray

    @staticmethod
    def compute_features(u: np.ndarray, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The regressors of the means and of the log sds, where the first axis is at `u` and `x`."""
        sigmoid = u / np.sqrt(2 + u**2)
        ones, squared_sigmoid = np.ones_like(u), sigmoid**2
        return np.array([ones, x, x**2, sigmoid, squared_sigmoid]), np.array([ones, u, sigmoid, squared_sigmoid])

    def compute_conditionals(self, u: np.ndarray, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The means and log sds of the dependent axes, where the first axis is at `u` and `x`."""
        mean_features, sd_features = self.compute_features(u, x)
        return self.mean_coefficients @ mean_features, self.log_sd_coefficients @ sd_features


@dataclass(frozen=True, eq=False)
class StandardizingTransform:
    """The map from standard normal `u` to the mass around `mode`.

    `root` is `(dim, axes)`, and `log_volume` is its log determinant. `log_mass` approximates log Z of this mode alone.
    """

    mode: np.ndarray
    mode_log_density: float
    center: np.ndarray
    root: np.ndarray
    skew: np.ndarray
    tail_weight: np.ndarray
    log_volume: float
    log_mass: float
    coupling: AxisCoupling | None = None

    def apply_warp(self, u: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """`x(u)` and minus the log of its density, both `(axes, n)`, for standard normal `u` of `(axes or 1, n)`."""
        x, derivative = _compute_warp(u, self.skew[:, None], self.tail_weight[:, None])
        return x, np.log(derivative) + (u**2 + np.log(2 * np.pi)) / 2

    def invert_warp(self, x: np.ndarray) -> np.ndarray:
        """`u(x)`, for as many leading axes as `x` has rows."""
        skew, tail_weight = self.skew[: len(x), None], self.tail_weight[: len(x), None]
        shifted = np.arcsinh(tail_weight * x) / tail_weight + skew * _SKEW_RADIUS
        return (shifted - skew * np.sqrt(shifted**2 + (1 - skew**2) * _SKEW_RADIUS**2)) / (1 - skew**2)

    def map_warped(self, x: np.ndarray, log_weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The `(n, dim)` points at `x`, and their `(n,)` `log_weights` with the log Jacobian added."""
        if self.coupling is not None:
            dependent, log_jacobian = self._apply_coupling(x[0], x[1:])
            x, log_weights = np.vstack([x[0], dependent]), log_weights + log_jacobian
        return (self.root @ x + self.center[:, None]).T, log_weights + self.log_volume

    def map_product_grid(
        self, x: np.ndarray, log_weights: np.ndarray, first_nodes: slice, other_nodes: slice
    ) -> tuple[np.ndarray, np.ndarray]:
        """`map_warped` on the Cartesian product of `x[0, first_nodes]` and each row of `x[1:, other_nodes]`."""
        first, dependent = x[0, first_nodes], x[1:, None, other_nodes]
        grid_log_weights = log_weights[0, first_nodes] + self.log_volume
        if self.coupling is not None:
            dependent, log_jacobian = self._apply_coupling(first, dependent)
            grid_log_weights = grid_log_weights + log_jacobian
        points = (self.center[:, None] + self.root[:, :1] * first)[..., None]
        for column, nodes, axis_log_weights in zip(
            self.root.T[1:], dependent, log_weights[1:, other_nodes], strict=True
        ):
            points = (points[..., None] + (column[:, None, None] * nodes)[:, :, None]).reshape(*points.shape[:2], -1)
            grid_log_weights = np.add.outer(grid_log_weights, axis_log_weights)
        return points.reshape(len(points), -1).T, grid_log_weights.ravel()

    def _apply_coupling(self, first: np.ndarray, dependent: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The `(axes - 1, n or 1, ...)` `dependent` coordinates given the `first` axis, and the log Jacobian."""
        assert self.coupling is not None
        means, log_sds = self.coupling.compute_conditionals(self.invert_warp(first[None])[0], first)
        coupled = means.T + np.exp(log_sds.T) * (dependent.T + self.coupling.offsets)
        return coupled.T, log_sds.sum(0)

    def map_normal(self, u: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The `(n, dim)` points for `u` of `(axes, n)`, and minus `log_density` at them."""
        x, log_weights = self.apply_warp(u)
        return self.map_warped(x, log_weights.sum(0))

    def whiten_points(self, points: np.ndarray) -> np.ndarray:
        """The `(axes, n)` coordinates of `points` in the basis `root`."""
        return self.inverse_root @ (points - self.center).T

    @functools.cached_property
    def inverse_root(self) -> np.ndarray:
        sds = np.abs(self.root).max(1)  # Without this scaling, parameters of very different magnitudes lose digits.
        return np.linalg.inv(self.root / sds[:, None]) / sds

    def log_density(self, points: np.ndarray) -> np.ndarray:
        """The log-density of `z` at `points` when `u` is standard normal."""
        x, log_volume = self.whiten_points(points), np.full(len(points), self.log_volume)
        if self.coupling is not None:
            means, log_sds = self.coupling.compute_conditionals(self.invert_warp(x[:1])[0], x[0])
            x[1:] = (x[1:] - means) / np.exp(log_sds) - self.coupling.offsets[:, None]
            log_volume += log_sds.sum(0)
        return -log_volume - self.apply_warp(self.invert_warp(x))[1].sum(0)

    def fit_quantiles(self, z_scores: np.ndarray, quantiles: np.ndarray) -> "StandardizingTransform":
        """The uncoupled transform with these axis directions whose `x(z_scores)` is closest to `quantiles`."""
        median, scale, skew, tail_weight = fit_warps(z_scores, quantiles)
        return replace(
            self,
            center=self.center + self.root @ median,
            root=self.root * scale,
            skew=skew,
            tail_weight=tail_weight,
            log_volume=self.log_volume + np.log(scale).sum(),
            coupling=None,
        )

    def change_basis(self, matrix: np.ndarray) -> "StandardizingTransform":
        """The transform with the axes `root @ matrix`."""
        return replace(self, root=self.root @ matrix, log_volume=self.log_volume + np.linalg.slogdet(matrix)[1])

    def widen_tails(self) -> "StandardizingTransform":
        """The transform with heavier tails, which keeps importance weights bounded."""
        # The first axis of a coupled transform is unchanged, since the other axes depend on its warp.
        is_conditioning_axis = (np.arange(len(self.skew)) == 0) & (self.coupling is not None)
        increments = np.where(is_conditioning_axis, 0, _PROPOSAL_TAIL_WEIGHT)
        return replace(self, tail_weight=np.hypot(self.tail_weight, increments))


def _compute_warp(u: np.ndarray, skew: np.ndarray, tail_weight: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """`x(u)` and its derivative."""
    radius = np.sqrt(u**2 + _SKEW_RADIUS**2)
    angle = tail_weight * (u + skew * (radius - _SKEW_RADIUS))
    return np.sinh(angle) / tail_weight, np.cosh(angle) * (1 + skew * u / radius)


_CANDIDATE_SKEWS, _CANDIDATE_TAIL_WEIGHTS = (
    grid.ravel()
    for grid in np.meshgrid(0.8 * np.linspace(-1, 1, 33) * np.abs(np.linspace(-1, 1, 33)), np.linspace(0, 1.5, 22) ** 2)
)
_CANDIDATE_TAIL_WEIGHTS = np.maximum(_CANDIDATE_TAIL_WEIGHTS, _MIN_TAIL_WEIGHT)


@functools.cache
def _tabulate_warps(z_scores: tuple[float, ...]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each candidate warp at `z_scores`, as a column; their squares; and the finite-difference matrix of `z_scores`."""
    warps = _compute_warp(np.array(z_scores)[:, None], _CANDIDATE_SKEWS, _CANDIDATE_TAIL_WEIGHTS)[0]
    return warps, warps**2, np.gradient(np.eye(len(z_scores)), z_scores, axis=1)


def fit_warps(z_scores: np.ndarray, quantiles: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """The median, scale, skew and tail weight that fit each row of `quantiles`, at `z_scores` symmetric about 0."""
    median = quantiles[:, len(z_scores) // 2]
    warps, squares, differences = _tabulate_warps(tuple(z_scores))
    derivatives = np.maximum(quantiles @ differences, 1e-3 * (quantiles[:, -1:] - quantiles[:, :1]))
    weights = np.exp(-(z_scores**2) / 8) / derivatives**2  # The residuals are measured in `u`.
    products = (weights * (quantiles - median[:, None])) @ warps
    scales = products / (weights @ squares)
    best = np.argmax(scales * products, axis=1)
    scale = np.fmax(scales[np.arange(len(best)), best], 1e-3)
    return median, scale, _CANDIDATE_SKEWS[best], _CANDIDATE_TAIL_WEIGHTS[best]


def build_reflection(normal: np.ndarray) -> np.ndarray:
    """The signed Householder reflection whose first column is the unit vector `normal`."""
    sign = 1.0 if normal[0] > 0 else -1.0
    vector = normal + sign * np.eye(len(normal))[0]
    return sign * (2 * np.outer(vector, vector) / (vector @ vector) - np.eye(len(normal)))


def triangularize_root(root: np.ndarray) -> np.ndarray:
    """A lower triangular square root of `root @ root.T`."""
    return np.tril(lapack.dgeqrf(root.T)[0].T)


def compute_log_responsibility(
    transforms: Sequence[StandardizingTransform], index: int, points: np.ndarray
) -> np.ndarray:
    """The log responsibility of `transforms[index]` for `points`, in the mixture of all `transforms`."""
    if len(transforms) == 1:
        return np.zeros(len(points))
    log_joint = np.array([transform.log_mass + transform.log_density(points) for transform in transforms])
    log_joint = np.where(np.isnan(log_joint), -np.inf, log_joint)
    return log_joint[index] - np.logaddexp.reduce(log_joint, axis=0)


def estimate_covariance_root(target: Target, mode: np.ndarray, scale: np.ndarray) -> np.ndarray:
    """A lower triangular square root of the inverse curvature at `mode`, from the initial sds `scale`.

    Each round measures the curvature in the basis of the previous round, so that strong correlations lose no digits.
    """
    root = np.diag(scale)
    for round_index in range(_MAX_ROUNDS if len(mode) > 1 else 0):
        values, gradients = compute_values_and_gradients(
            target, mode + _SECANT_STEP * np.concatenate([root.T, -root.T])
        )
        forward, backward = np.where(np.isfinite(values)[:, None], gradients, np.nan).reshape(2, len(mode), -1)
        matrix = (backward - forward) @ root / (2 * _SECANT_STEP)
        leaves_support = ~np.isfinite(matrix).all(1)
        if leaves_support.any():
            root = root * np.where(leaves_support & (round_index < 4), 0.1, 1)
            continue
        curvatures, axes = np.linalg.eigh(matrix + matrix.T)
        curvatures = np.abs(curvatures / 2).clip(1e-6, 1e6)
        # Undamped steps cycle on a density that is flatter at its mode than a normal.
        root = triangularize_root(root @ axes * curvatures ** (-0.5 if round_index < 4 else -0.25))
        if np.abs(np.log(curvatures)).max() < _LOG_CURVATURE_TOLERANCE:
            break
    return root


def fit_profile_transform(
    target: Target, mode: np.ndarray, mode_log_density: float, root: np.ndarray, log_volume: float
) -> StandardizingTransform:
    """The transform that matches the density's profile through `mode` along each column of `root`."""
    axis_count = root.shape[1]
    for round_index in range(_MAX_SHRINKING_ROUNDS):
        points = mode + _PROFILE_GRID[:, None] * root.T[:, None]
        log_densities = evaluate_at_points(target.log_density, points.reshape(-1, len(mode))).reshape(axis_count, -1)
        quantiles, integrals = _integrate_profiles(mode_log_density - log_densities)
        sds = np.maximum((quantiles[:, 5] - quantiles[:, 3]) / 2, _MIN_AXIS_LENGTH / np.abs(root).max(0))
        if np.abs(np.log(sds)).max() < np.log(4):
            break
        root, log_volume = root * sds, log_volume + np.log(sds).sum()
        quantiles, integrals = quantiles / sds[:, None], np.ones(axis_count)
        if round_index + 1 >= _MAX_ROUNDS and not sds.min() < 1 / 4:
            break
    log_mass = mode_log_density + log_volume + float(np.log(integrals).sum())
    skew, tail_weight = np.zeros(axis_count), np.full(axis_count, _MIN_TAIL_WEIGHT)
    affine = StandardizingTransform(mode, mode_log_density, mode, root, skew, tail_weight, log_volume, log_mass)
    return affine.fit_quantiles(_Z_SCORES, quantiles)


def _integrate_profiles(energies: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The quantiles at `_Z_SCORES` and the integral of each row of `exp(-energies)`, up to its first local minima."""
    center_index = energies.shape[1] // 2
    halves = np.array([energies[:, center_index::-1], energies[:, center_index:]])
    halves = np.where(np.isfinite(halves), halves, 1e4).clip(0, 1e4)
    halves[..., 0] = 0  # Rounding may put a mode that lies on the boundary of the support outside it.
    halves[np.logical_or.accumulate(halves < np.maximum.accumulate(halves, axis=2) - 0.01, axis=2)] = 1e4
    # The signed square root of the energy is linear for a normal, so a coarse profile interpolates well.
    signed_roots = np.sqrt(np.hstack([halves[0, :, :0:-1], halves[1]])) * np.sign(_PROFILE_GRID)
    fine_energies = np.square([np.interp(_FINE_GRID, _PROFILE_GRID, row) for row in signed_roots])
    densities = np.exp(-np.minimum(fine_energies, 600))
    cumulative = np.zeros_like(densities)
    cumulative[:, 1:] = np.cumsum((densities[:, 1:] + densities[:, :-1]) * np.diff(_FINE_GRID) / 2, axis=1)
    z_scores = special.ndtri((cumulative / cumulative[:, -1:]).clip(1e-12, 1 - 1e-12))
    return np.array([np.interp(_Z_SCORES, row, _FINE_GRID) for row in z_scores]), cumulative[:, -1]
