"""A density with the transforms and proposals that cover its mass. Each is fitted once, when a rule first needs it."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from logdens.model.density import Density
from logdens.optimization.standardizing_transforms import StandardizingTransform, compute_log_responsibility
from logdens.quadrature.adaptation import adapt_transforms, fit_coupling
from logdens.quadrature.hermite import MAX_PRODUCT_DIM
from logdens.quadrature.integrand import FactorFunction, Integrand, stage_switching_functions
from logdens.quadrature.mixture import StudentMixture, fit_mixture
from logdens.tracing.staging import Staged

_EPSILON = float(np.finfo(float).eps)
# The fraction of the budget that the fit of a proposal may take.
_FITTING_BUDGET_FRACTION = 1 / 8


@dataclass(eq=False)
class IntegrationRegion:
    """A `density`, a transform for each of its modes, and the `budget` of evaluations for one integral over it.

    With `allow_retry`, an integral whose error is slightly too large is repeated with a larger budget.
    """

    density: Density
    transforms: list[StandardizingTransform]
    budget: float
    allow_retry: bool = True

    @property
    def dim(self) -> int:
        return len(self.transforms[0].mode)

    @cached_property
    def log_reference(self) -> float:
        """An approximation of log Z, which is subtracted from log-densities to avoid overflow."""
        return float(np.logaddexp.reduce([transform.log_mass for transform in self.transforms]))

    @cached_property
    def rounding_error(self) -> float:
        """The error in log Z from rounding of the log-density, and of closely spaced nodes far from zero."""
        # The rounding of a mode's nodes counts in full unless the mode has under a thousandth of the mass.
        node_error = max(
            float(
                np.abs(transform.inverse_root * transform.mode).sum(1).max()
                * min(1, 1e3 * np.exp(transform.log_mass - self.log_reference))
            )
            for transform in self.transforms
        )
        magnitude = 8 + abs(self.transforms[0].mode_log_density) + abs(self.log_reference) / 8
        return _EPSILON * (16 * magnitude + node_error)

    @cached_property
    def coupled_transforms(self) -> list[StandardizingTransform]:
        """The transforms, with coupled axes if there is a single mode and it is a funnel or a banana."""
        if len(self.transforms) == 1 < self.dim:
            return [fit_coupling(self.create_integrand(), self.transforms[0])]
        return self.transforms

    @cached_property
    def adapted_transforms(self) -> list[StandardizingTransform]:
        """The transforms, refitted to weighted points."""
        return adapt_transforms(
            self.create_integrand(), self.coupled_transforms, self.budget * _FITTING_BUDGET_FRACTION
        )

    @property
    def grid_transforms(self) -> list[StandardizingTransform]:
        """The transforms for Gauss-Hermite. The high orders of product grids compensate for an unadapted fit."""
        return self.coupled_transforms if self.dim <= MAX_PRODUCT_DIM else self.adapted_transforms

    @cached_property
    def mixture(self) -> StudentMixture:
        transforms = [*self.transforms, *self.adapted_transforms]
        return fit_mixture(self.create_integrand(), transforms, self.budget * _FITTING_BUDGET_FRACTION)

    @cached_property
    def switching_functions(self) -> list[Staged]:
        """The functions whose zeros locate the density's discontinuities. In one dimension these never converge."""
        staged = stage_switching_functions(self.density.target.log_density, self.dim) if self.dim > 1 else None
        return [] if staged is None else [staged]

    def draw_points(self, count: int) -> tuple[np.ndarray, np.ndarray]:
        """About `count` random points from an approximation of the posterior, and minus the log of their intensity."""
        rng, transforms = np.random.default_rng(0), self.grid_transforms
        size = max(16, count // len(transforms))
        mapped = [transform.map_normal(rng.normal(size=(self.dim, size))) for transform in transforms]
        log_weights = [
            log_weights + compute_log_responsibility(transforms, index, points)
            for index, (points, log_weights) in enumerate(mapped)
        ]
        return np.concatenate([points for points, _ in mapped]), np.concatenate(log_weights)

    def create_integrand(self, factors: FactorFunction | None = None, factor_count: int = 0) -> Integrand:
        return Integrand(self.density.target, self.log_reference, factors, factor_count)
