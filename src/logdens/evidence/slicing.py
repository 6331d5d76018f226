"""The computation of a marginal distribution.

A scalar that increases with one linear combination of the coordinates has hyperplanes as level sets, so its density is
an integral over each such slice. That covers nearly all parameters, and contrasts. Any other scalar gets the weighted
empirical distribution of its values at Sobol points.
"""

from collections.abc import Iterator

import numpy as np

from logdens.evidence.marginals import EmpiricalMarginal, Marginal, PolynomialMarginal, SliceIntegrator
from logdens.optimization.standardizing_transforms import (
    StandardizingTransform,
    build_reflection,
    fit_profile_transform,
)
from logdens.quadrature.hermite import generate_hermite_estimates
from logdens.quadrature.integrand import CHUNK_SIZE, IntegralEstimate, Integrand
from logdens.quadrature.integrate import MAX_ACCEPTED_ERROR, QuadratureResult
from logdens.quadrature.iterated_quadrature import IteratedQuadrature
from logdens.quadrature.nonfinite_regions import bound_lost_mass
from logdens.quadrature.panels import (
    BREAKPOINTS,
    LineIntegrals,
    PanelValues,
    integrate_lines,
    to_coordinate,
    to_distance,
)
from logdens.quadrature.quantities import Quantity
from logdens.quadrature.region import IntegrationRegion
from logdens.quadrature.rules import PANELS, SOBOL_CDF_REACH
from logdens.quadrature.sobol import SCRAMBLE_COUNT, bound_sampling_error, draw_weighted_points

_DEFAULT_POINT_COUNT = 2**17
# The error of an empirical cdf is estimated at the boundaries of this many bins of equal probability.
_BIN_COUNT = 128


class MarginalBuilder:
    """Builds the marginals of one posterior, and caches the Sobol points that they share."""

    def __init__(self, region: IntegrationRegion, result: QuadratureResult) -> None:
        assert result.config is not None
        self.region, self.result, self.config = region, result, result.config
        self._sample: tuple[np.ndarray, np.ndarray] | None = None

    def build_marginal(self, name: str, quantity: Quantity, index: int, tolerance: float, is_strict: bool) -> Marginal:
        """The most accurate marginal of element `index` of `quantity` within the budget, refined to `tolerance`.

        Unless `is_strict`, a somewhat larger error also ends the refinement.
        """
        candidates: list[Marginal] = []
        if self.region.dim in PANELS.dims or tolerance <= SOBOL_CDF_REACH:
            for marginal in self._generate_sliced_marginals(name, quantity, index, tolerance):
                candidates.append(marginal)
                if marginal.error < (tolerance if is_strict else max(tolerance, min(100 * tolerance, 1e-6))):
                    return marginal
        max_count = np.clip(self.region.budget / 2, _DEFAULT_POINT_COUNT / 4, 8 * _DEFAULT_POINT_COUNT)
        count = _DEFAULT_POINT_COUNT // 8 if is_strict else _DEFAULT_POINT_COUNT
        sampling_tolerance = tolerance if is_strict else max(tolerance, SOBOL_CDF_REACH)
        while not any(candidate.error < sampling_tolerance for candidate in candidates):
            candidates.append(self._sample_marginal(name, quantity, index, min(count, max_count)))
            if count >= max_count or (
                not is_strict and any(candidate.error < MAX_ACCEPTED_ERROR for candidate in candidates)
            ):
                break
            count *= 4
        return min(candidates, key=lambda candidate: candidate.error)

    def _generate_sliced_marginals(
        self, name: str, quantity: Quantity, index: int, tolerance: float
    ) -> Iterator[PolynomialMarginal]:
        region, transform = self.region, _align_transform(self.region, quantity, index)
        if transform is None:
            return
        first_axis = transform.root[:, 0]

        def evaluate_element(t: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            x, log_jacobian = to_distance(t)
            values, gradients = quantity.differentiate_element(index, transform.center + x[:, None] * first_axis)
            return values, gradients @ first_axis * np.exp(log_jacobian)

        def create_marginal(integrand: Integrand, line: LineIntegrals, slices: SliceIntegrator) -> PolynomialMarginal:
            mass, lost_mass = line.value[0, 0], bound_lost_mass(region.density, integrand, region.transforms)[0][0]
            discrepancy = np.abs(np.log(mass) + region.log_reference - self.result.value[0]) - self.result.error[0]
            error = np.nan_to_num((line.error[0, 0] + lost_mass) / mass + 2 * np.maximum(discrepancy, 0), nan=np.inf)
            return PolynomialMarginal(name, float(error) + region.rounding_error, line.panels, evaluate_element, slices)

        tolerance = max(tolerance / 2, 4 * region.rounding_error)
        if region.dim > 1 and len(region.transforms) == 1 and self.config.requires_smoothness:
            integrand = region.create_integrand()
            yield create_marginal(
                integrand, *_integrate_hermite_slices(integrand, transform, tolerance, region.budget / 2)
            )
        if region.dim in PANELS.dims:
            integrand, transforms = region.create_integrand(), [transform, *region.transforms[1:]]
            quadrature = IteratedQuadrature(integrand, transforms, region.switching_functions, region.budget)
            for line in list(quadrature.generate_passes(np.array([tolerance])))[-1:]:
                yield create_marginal(integrand, line, lambda t: quadrature.integrate_slices(t, max(tolerance, 1e-6)))

    def _get_sample(self, count: float) -> tuple[np.ndarray, np.ndarray]:
        """At least about `count` Sobol points, and their normalized `(SCRAMBLE_COUNT, n)` weights."""
        proposal = self.config.get_proposal(self.region)
        input_count = 2 ** max(8, int(np.log2(count / SCRAMBLE_COUNT / proposal.points_per_input)))
        if self._sample is None or self._sample[1].shape[1] < input_count * proposal.points_per_input:
            samples = [
                draw_weighted_points(self.region.create_integrand(), proposal, scramble, 0, input_count)
                for scramble in range(SCRAMBLE_COUNT)
            ]
            log_weights = np.array([log_weights for _, log_weights in samples])
            weights = np.exp(log_weights - log_weights.max())
            self._sample = np.concatenate([points for points, _ in samples]), weights / weights.sum()
        return self._sample

    def _sample_marginal(self, name: str, quantity: Quantity, index: int, count: float) -> EmpiricalMarginal:
        points, weights = self._get_sample(count)
        step = max(1, 64 * CHUNK_SIZE // quantity.size)
        values = np.concatenate(
            [quantity(points[start : start + step])[index] for start in range(0, len(points), step)]
        )
        order = np.argsort(values)
        cumulative = np.cumsum(weights.ravel()[order])
        bins = np.empty(len(order), int)
        last_tied = np.searchsorted(values[order], values[order], "right") - 1
        bins[order] = (cumulative[last_tied] * _BIN_COUNT).clip(0, _BIN_COUNT - 1)
        rows = zip(bins.reshape(weights.shape), weights, strict=True)
        scramble_cdfs = np.cumsum([np.bincount(*row, _BIN_COUNT) for row in rows], 1)
        residuals = SCRAMBLE_COUNT * (scramble_cdfs - scramble_cdfs.sum(0) * scramble_cdfs[:, -1:])
        error = bound_sampling_error(residuals, SCRAMBLE_COUNT * weights.reshape(1, -1)).max()
        error += weights.ravel()[np.isnan(values)].sum()
        error += self.result.error[0] * (self.result.nonfinite_point is not None or self.config.proposal_omits_mass)
        return EmpiricalMarginal(name, float(error), values[order], cumulative / cumulative[-1])


def _align_transform(region: IntegrationRegion, quantity: Quantity, index: int) -> StandardizingTransform | None:
    """The first transform, rotated so that the element is an increasing function of its first axis alone, or None."""
    transform = region.transforms[0]
    points = region.draw_points(128)[0]
    values, gradients = quantity.differentiate_element(index, points)
    gradients = gradients @ transform.root
    norms = np.hypot.reduce(np.abs(gradients), axis=1)
    # Far from the origin, a bijection's derivative underflows or overflows.
    is_usable = ((norms > 1e-200) & (norms < 1e200)) | (np.abs(points).max(1) < 30)
    values, gradients, norms = values[is_usable], gradients[is_usable], norms[is_usable]
    if not (is_usable.any() and np.isfinite(values + norms).all() and (norms > 0).all()):
        return None
    normal = gradients[0] / norms[0]
    if np.abs(gradients / norms[:, None] - normal).max() > 1e-9:
        return None
    aligned = transform.change_basis(build_reflection(normal))
    # Gradients do not reveal a discontinuity, so values must also equal those at their projections on the first axis.
    points = np.concatenate([points, transform.center + 2.5 * (points - transform.center)])
    projections = transform.center + aligned.whiten_points(points)[0, :, None] * aligned.root[:, 0]
    original, projected = np.split(quantity.differentiate_element(index, np.concatenate([points, projections]))[0], 2)
    return (
        aligned if np.allclose(original, projected, rtol=1e-9, atol=1e-9 * np.median(norms), equal_nan=True) else None
    )


def _integrate_hermite_slices(
    integrand: Integrand, transform: StandardizingTransform, tolerance: float, budget: float
) -> tuple[LineIntegrals, SliceIntegrator]:
    """Adaptive panels along the first axis of `transform`, with Gauss-Hermite on the other axes."""
    slice_transform = fit_profile_transform(
        integrand.target, transform.mode, transform.mode_log_density, transform.root[:, 1:], transform.log_volume
    )
    offset = transform.whiten_points(slice_transform.center[None])[0, 0]

    def integrate_slices(t: np.ndarray, slice_budget: float, relative_tolerance: float = 0.0) -> IntegralEstimate:
        x, log_jacobian = to_distance(t)
        shifts = (x - offset)[:, None, None] * transform.root[:, 0]

        def sum_slices(points: np.ndarray, log_weights: np.ndarray) -> np.ndarray:
            step, sums = max(1, 4 * CHUNK_SIZE // len(points)), []
            for start in range(0, len(t), step):
                shifted = (shifts[start : start + step] + points).reshape(-1, points.shape[1])
                log_densities = integrand.compute_log_densities(shifted).reshape(-1, len(points))
                sums.append(np.exp(log_densities + log_weights).sum(1))
            return np.concatenate(sums) * np.exp(log_jacobian)

        for estimate in generate_hermite_estimates(sum_slices, [slice_transform], slice_budget / len(t)):
            if (estimate.error <= (relative_tolerance * estimate.value if relative_tolerance else tolerance / 2)).all():
                break
        return estimate

    def evaluate_panels(line: np.ndarray, t: np.ndarray) -> PanelValues:
        estimate = integrate_slices(t.ravel(), max(budget - integrand.evaluation_count, budget / 4))
        values, errors = (array.reshape(1, *t.shape) for array in estimate)
        return PanelValues(np.zeros(t.shape), values, errors)

    def has_budget() -> bool:
        return integrand.evaluation_count < 2 * budget

    breakpoints = to_coordinate(BREAKPOINTS)[None]
    line = integrate_lines(evaluate_panels, breakpoints, np.array([tolerance]), np.ones((1, 1)), has_budget)
    return line, lambda t: integrate_slices(t, budget, 1e-4).value
