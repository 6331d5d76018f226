"""The distribution of one scalar, as `Posterior.marginal` returns it."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.polynomial import chebyshev
from numpy.typing import ArrayLike
from scipy import special

from logdens.core.chebyshev import NODES, TO_COEFFICIENTS
from logdens.core.errors import DataError, NormalizationError
from logdens.core.precision import in_float64
from logdens.quadrature.panels import MAX_COORDINATE

# Maps the panel coordinate `t` to a function's values and derivatives.
type DifferentiableFunction = Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]]
# Maps `t` to the unnormalized marginal density, by integration over each slice.
type SliceIntegrator = Callable[[np.ndarray], np.ndarray]

_EPSILON = float(np.finfo(float).eps)
_MAX_NEWTON_STEPS = 80


class Marginal(ABC):
    """The posterior distribution of the scalar called `name`.

    `error` bounds the absolute error of `cdf`, and so that of the probability below a `quantile`. The methods take a
    number or an array, and return the same shape.
    """

    name: str
    error: float

    def pdf(self, x: ArrayLike) -> np.ndarray:
        """The density at the constrained values `x`. Raises `NormalizationError` if the scalar has point masses."""
        return _apply_elementwise(self._compute_pdf, x)

    def cdf(self, x: ArrayLike) -> np.ndarray:
        """The probability of a value that is at most `x`."""
        return _apply_elementwise(self._compute_cdf, x)

    def quantile(self, p: ArrayLike) -> np.ndarray:
        """The value that has probability `p` below it. Raises `DataError` unless `0 < p < 1`."""
        if not np.all((np.asarray(p) > 0) & (np.asarray(p) < 1)):
            raise DataError(f"p must be strictly between 0 and 1; got {p!s}.")
        return _apply_elementwise(self._compute_quantile, p)

    def __repr__(self) -> str:
        low, median, high = self.quantile([0.05, 0.5, 0.95])
        return f"Marginal({self.name}: median {median:.4g}, 90% in [{low:.4g}, {high:.4g}], cdf error {self.error:.1e})"

    @abstractmethod
    def _compute_pdf(self, x: np.ndarray) -> np.ndarray: ...

    @abstractmethod
    def _compute_cdf(self, x: np.ndarray) -> np.ndarray: ...

    @abstractmethod
    def _compute_quantile(self, p: np.ndarray) -> np.ndarray: ...


@in_float64
@np.errstate(all="ignore")
def _apply_elementwise(function: Callable[[np.ndarray], np.ndarray], x: ArrayLike) -> np.ndarray:
    """`function` of a vector, applied to the entries of `x` that are not NaN."""
    array = np.asarray(x, float)
    results, is_number = np.full(array.shape, np.nan), ~np.isnan(array)
    if is_number.any():
        results[is_number] = function(array[is_number])
    return results[()]


class PolynomialMarginal(Marginal):
    """The marginal of `evaluate_scalar(t)`, which increases with `t`. The density of `t` is polynomial on `panels`.

    `integrate_slices(t)` recomputes that density in tails where the polynomial has no correct digit.
    """

    def __init__(
        self,
        name: str,
        error: float,
        panels: np.ndarray,
        evaluate_scalar: DifferentiableFunction,
        integrate_slices: SliceIntegrator,
    ) -> None:
        self.name, self._evaluate_scalar, self._integrate_slices = name, evaluate_scalar, integrate_slices
        low, high, *_ = (panels := panels[np.argsort(panels[:, 0])]).T
        self._breakpoints = np.append(low, high[-1])
        self._midpoints, self._half_widths = (high + low) / 2, (high - low) / 2
        self._pdf_coefficients = (panels[:, 2:] @ TO_COEFFICIENTS).T
        self._cdf_coefficients = chebyshev.chebint(self._pdf_coefficients, lbnd=-1) * self._half_widths
        self._cumulative_mass = np.append(0, np.cumsum(self._cdf_coefficients.sum(0)))
        self._mass = self._cumulative_mass[-1]
        nodes = (self._midpoints[:, None] + self._half_widths[:, None] * NODES[:-1]).ravel()
        offsets = np.geomspace(1e-3, MAX_COORDINATE, 24)
        self._grid = np.concatenate([low[0] - offsets[::-1], nodes, high[-1:], high[-1] + offsets])
        self._grid_cdf = np.maximum.accumulate(self._evaluate_distribution(self._grid)[0])
        values, median_index = evaluate_scalar(self._grid)[0], np.searchsorted(self._grid_cdf, 0.5)
        lower, upper = np.fmin.accumulate(values[median_index::-1])[:0:-1], np.fmax.accumulate(values[median_index:])
        self._grid_values = monotone = np.concatenate([lower, upper])
        # Where the scalar stops increasing, in a far tail, the mass beyond is assigned to wrong values.
        is_reversed = ~(np.abs(values - monotone) <= 16 * _EPSILON * np.abs(monotone)) & (values != monotone)
        self.error = float(error + 2 * np.diff(self._grid_cdf)[is_reversed[1:] | is_reversed[:-1]].sum())

    def _evaluate_distribution(self, t: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The cdf and the density of `t`."""
        panel, x = self._locate_panel(t)
        cdf = self._cumulative_mass[panel] + chebyshev.chebval(x, self._cdf_coefficients[:, panel], tensor=False)
        return cdf / self._mass, chebyshev.chebval(x, self._pdf_coefficients[:, panel], tensor=False) / self._mass

    def _locate_panel(self, t: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The index of the panel that contains each `t`, and its position there in [-1, 1]."""
        panel = np.clip(np.searchsorted(self._breakpoints, t) - 1, 0, len(self._half_widths) - 1)
        return panel, np.clip((t - self._midpoints[panel]) / self._half_widths[panel], -1, 1)

    def _compute_cdf(self, x: np.ndarray) -> np.ndarray:
        t = _invert_increasing(self._evaluate_scalar, x, self._grid, self._grid_values)
        cdf = self._evaluate_distribution(t)[0].clip(0, 1)
        return np.where(x >= self._grid_values[-1], 1.0, np.where(x <= self._grid_values[0], 0.0, cdf))

    def _compute_pdf(self, x: np.ndarray) -> np.ndarray:
        is_inside = (x > self._grid_values[0]) & (x < self._grid_values[-1])
        t = _invert_increasing(self._evaluate_scalar, x, self._grid, self._grid_values)
        density = self._evaluate_distribution(t)[1]
        fit_error = np.abs(self._pdf_coefficients[-4:]).sum(0)[self._locate_panel(t)[0]] / self._mass
        min_density = np.clip(1e-2 / self.error, 1e3, 1e9) * fit_error
        is_inaccurate = is_inside & ((density < min_density) | (t < self._breakpoints[0]) | (t > self._breakpoints[-1]))
        if is_inaccurate.any():
            density[is_inaccurate] = self._integrate_slices(t[is_inaccurate]) / self._mass
        return np.where(is_inside & (density > 0), density / self._evaluate_scalar(t)[1], 0.0)

    def _compute_quantile(self, p: np.ndarray) -> np.ndarray:
        return self._evaluate_scalar(_invert_increasing(self._evaluate_distribution, p, self._grid, self._grid_cdf))[0]


def _invert_increasing(
    function: DifferentiableFunction, targets: np.ndarray, grid: np.ndarray, grid_values: np.ndarray
) -> np.ndarray:
    """Solve `function(t) == targets` by a bracketed Newton's method. `function` is `grid_values` on `grid`."""
    cell = np.clip(np.searchsorted(grid_values, targets, "right") - 1, 0, len(grid) - 2)
    low, high = grid[cell], grid[cell + 1]
    fraction = np.nan_to_num((targets - grid_values[cell]) / np.diff(grid_values)[cell], nan=0.5).clip(0, 1)
    roots, rows = (
        low + fraction * (high - low),
        np.flatnonzero((targets > grid_values[0]) & (targets < grid_values[-1])),
    )
    for step in range(_MAX_NEWTON_STEPS):
        if not len(rows):
            break
        t = roots[rows]
        values, derivatives = function(t)
        residuals = values - targets[rows]
        low[rows], high[rows] = np.where(residuals <= 0, t, low[rows]), np.where(residuals <= 0, high[rows], t)
        newton = t - residuals / derivatives
        # Newton's method converges slowly on an exponential, so every third late step bisects.
        use_newton = (newton >= low[rows]) & (newton <= high[rows]) & (step < 6 or step % 3 > 0)
        is_converged = np.abs(residuals) <= 2 * _EPSILON * np.abs(values).clip(max=1e300)
        roots[rows] = np.where(is_converged, t, np.where(use_newton, newton, (low[rows] + high[rows]) / 2))
        rows = rows[~is_converged & (np.abs(roots[rows] - t) > 1e-14 * (1 + np.abs(t)))]
    return roots


@dataclass(eq=False, repr=False)
class EmpiricalMarginal(Marginal):
    """The sorted `values` of weighted points, and the `cumulative` probability up to and including each."""

    name: str
    error: float
    values: np.ndarray
    cumulative: np.ndarray

    def _compute_cdf(self, x: np.ndarray) -> np.ndarray:
        return np.append(0, self.cumulative)[np.searchsorted(self.values, x, "right")]

    def _compute_quantile(self, p: np.ndarray) -> np.ndarray:
        return self.values[np.searchsorted(self.cumulative, p).clip(max=len(self.values) - 1)]

    def _compute_pdf(self, x: np.ndarray) -> np.ndarray:
        """A finite difference of quantiles in the normal score, with a bandwidth that decreases with the error."""
        if (np.diff(self._compute_quantile(np.linspace(0.001, 0.999, 200))) == 0).any():
            raise NormalizationError(f"{self.name!r} takes single values with positive probability, so it has no pdf.")
        z_scores, bandwidth = special.ndtri(self._compute_cdf(x)), float(np.clip(self.error**0.3, 0.05, 0.3))
        probabilities = special.ndtr(z_scores + np.array([[-bandwidth], [bandwidth]]))
        derivatives = np.diff(self._compute_quantile(probabilities), axis=0)[0] / (2 * bandwidth)
        return np.where(derivatives > 0, np.exp(-(z_scores**2) / 2) / np.sqrt(2 * np.pi) / derivatives, 0.0)
