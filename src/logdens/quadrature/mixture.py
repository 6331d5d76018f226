"""Adaptive importance sampling from a Student-t mixture, for curved posteriors such as a nonlinear regression's.

Each round draws from the mixture, adds components where the weights are largest, and refits it to the weighted points
by EM. Components of low mass are oversampled, so that they extend along thin tails.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy import linalg, special

from logdens.optimization.standardizing_transforms import StandardizingTransform, triangularize_root
from logdens.quadrature.integrand import IntegralEstimate, Integrand
from logdens.quadrature.sobol import SCRAMBLE_COUNT, draw_weighted_points, generate_sobol_estimates

_MAX_POINTS_PER_ROUND, _ROUND_COUNT = 2**14, 20
# Each round adds this many components, except for this many final rounds, which only refit.
_COMPONENTS_PER_ROUND, _REFIT_ONLY_ROUNDS = 4, 4
# Components are sampled in proportion to these powers of their mass: during the fit, and after it.
_FITTING_POWER, _FINAL_POWER = 0.4, 0.75
_MIN_MASS = 1e-12
# A new component has at least this mass, and this fraction of its parent's scale. Its mean is one of this many points.
_INITIAL_MASS, _INITIAL_SCALE, _CANDIDATE_COUNT = 1e-4, 0.7, 256
# A point is uncovered if its weight is this multiple of the mean. A probe mixture this much wider samples such points.
_UNCOVERED_WEIGHT_RATIO, _PROBE_SCALE = 100, 2.5
# Along a thin, curved, heavy tail, the omitted mass is up to about this multiple of what the probe mixture finds.
_UNCOVERED_MASS_FACTOR = 10


@dataclass(frozen=True, eq=False)
class StudentMixture:
    """A `SobolProposal` of `k` Student-t components with 4 degrees of freedom.

    `means` is `(k, dim)`, and `roots` holds lower triangular scale matrices. Components are sampled in proportion to
    `masses**power`.
    """

    masses: np.ndarray
    means: np.ndarray
    roots: np.ndarray
    power: float = _FITTING_POWER

    @property
    def input_dim(self) -> int:
        return 3 + self.means.shape[1]

    @property
    def points_per_input(self) -> int:
        return 1

    @cached_property
    def _probabilities(self) -> np.ndarray:
        return self.masses**self.power / np.sum(self.masses**self.power)

    @cached_property
    def _inverse_roots(self) -> list[np.ndarray]:
        return [linalg.lapack.dtrtri(root, lower=True)[0] for root in self.roots]

    @cached_property
    def _scaled_maxima(self) -> tuple[np.ndarray, float]:
        """Each component's density at its mean, in a unit that avoids overflow, and the log of that unit."""
        dim = self.means.shape[1]
        log_maxima = np.log(self._probabilities) - np.log(np.abs(self.roots.diagonal(0, 1, 2))).sum(1)
        midrange = (log_maxima.max() + log_maxima.min()) / 2
        return np.exp(log_maxima - midrange), midrange + special.gammaln(2 + dim / 2) - dim / 2 * np.log(4 * np.pi)

    def map_uniforms(self, uniforms: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        components = np.searchsorted(np.cumsum(self._probabilities)[:-1], uniforms[0])
        # Minus twice the log of a product of two uniforms is a chi-square of 4 degrees of freedom.
        u = special.ndtri(uniforms[3:]) * np.sqrt(-2 / np.log(uniforms[1] * uniforms[2]))
        points = self.means[components] + np.einsum("nij,jn->ni", self.roots[components], u)
        return points, -self.log_density(points)

    def log_density(self, points: np.ndarray) -> np.ndarray:
        return np.log(self._evaluate_components(points)[0].sum(0)) + self._scaled_maxima[1]

    def _evaluate_components(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each component's term of the scaled density, and its EM precision weight `1 / (1 + distance**2 / 4)`."""
        x, dim = np.ascontiguousarray(points.T), points.shape[1]
        densities, precisions = np.empty((2, len(self.means), len(points)))
        for k, maximum in enumerate(self._scaled_maxima[0]):
            u = self._inverse_roots[k] @ (x - self.means[k, :, None])
            precisions[k] = 4 / (4 + np.einsum("in,in->n", u, u))
            densities[k] = maximum * np.sqrt(precisions[k]) if dim % 2 else maximum
            for _ in range(2 + dim // 2):
                densities[k] *= precisions[k]
        return densities, precisions

    def apply_em_step(self, points: np.ndarray, weights: np.ndarray) -> "StudentMixture":
        """The mixture after one EM step. A component with a small effective sample size gets a small step."""
        (responsibilities, precisions), dim = self._evaluate_components(points), points.shape[1]
        responsibilities *= np.nan_to_num(weights / responsibilities.sum(0), posinf=0)
        masses, means, roots = responsibilities.sum(1), self.means.copy(), self.roots.copy()
        for k in np.flatnonzero(masses > _MIN_MASS**2):
            rows = np.flatnonzero(responsibilities[k] > 1e-3 * masses[k] / len(weights))
            fractions = np.minimum(responsibilities[k, rows] / masses[k], 0.1)
            step_size = 1 / (1 + (dim + 2) * (fractions @ fractions) / fractions.sum() ** 2)
            update_weights = fractions * precisions[k, rows]
            update_weights *= step_size / update_weights.sum()
            u = self._inverse_roots[k] @ (points.take(rows, 0) - means[k]).T
            shift = u @ update_weights
            u -= shift[:, None]
            covariance = (u * update_weights) @ u.T
            covariance += (1 - step_size + 1e-12 * np.trace(covariance)) * np.eye(dim)
            means[k] += roots[k] @ shift
            roots[k] = roots[k] @ np.linalg.cholesky(covariance)
        return StudentMixture(np.fmax(masses, _MIN_MASS), means, roots)

    def add_component(self, points: np.ndarray, log_densities: np.ndarray, weights: np.ndarray) -> "StudentMixture":
        """The mixture with a new component at the point where `log_densities` most exceeds its own log-density."""
        densities = self._evaluate_components(points)[0]
        index = np.argmax(log_densities - np.log(densities.sum(0)))
        return StudentMixture(
            np.append(self.masses, max(weights[index], _INITIAL_MASS)),
            np.vstack([self.means, points[index]]),
            np.vstack([self.roots, _INITIAL_SCALE * self.roots[densities[:, index].argmax(), None]]),
        )


def fit_mixture(integrand: Integrand, transforms: Sequence[StandardizingTransform], budget: float) -> StudentMixture:
    """Fit a mixture in about `budget` evaluations, from one component for each of `transforms`."""
    masses = special.softmax([transform.log_mass for transform in transforms]).clip(_MIN_MASS)
    roots = np.array([triangularize_root(transform.root) for transform in transforms])
    mixture = StudentMixture(masses, np.array([transform.center for transform in transforms]), roots)
    count = int(2 ** np.floor(np.log2(budget / _ROUND_COUNT)).clip(8, np.log2(_MAX_POINTS_PER_ROUND)))
    recent_samples: list[tuple[np.ndarray, np.ndarray]] = []
    for round_index in range(_ROUND_COUNT):
        points, log_weights = draw_weighted_points(integrand, mixture, SCRAMBLE_COUNT + round_index, 0, count)
        is_finite = np.isfinite(log_weights)
        recent_samples = [*recent_samples[-1:], (points[is_finite], log_weights[is_finite])]
        points, log_weights = map(np.concatenate, zip(*recent_samples, strict=True))
        if not len(log_weights):
            continue
        weights, candidates = special.softmax(log_weights), np.argsort(-log_weights)[:_CANDIDATE_COUNT]
        log_densities = integrand.compute_log_densities(points[candidates])
        for _ in range(_COMPONENTS_PER_ROUND * (round_index < _ROUND_COUNT - _REFIT_ONLY_ROUNDS)):
            mixture = mixture.add_component(points[candidates], log_densities, weights[candidates])
        mixture = mixture.apply_em_step(points, weights).apply_em_step(points, weights)
    return replace(mixture, power=_FINAL_POWER)


def generate_mixture_estimates(
    integrand: Integrand, mixture: StudentMixture, budget: float
) -> Iterator[IntegralEstimate]:
    """As `generate_sobol_estimates`, with errors that include the mass beyond the outermost components."""
    probe = replace(mixture, roots=_PROBE_SCALE * mixture.roots, power=0)
    count = int(np.clip(budget / 32, _MAX_POINTS_PER_ROUND / 4, 4 * _MAX_POINTS_PER_ROUND))
    probe_samples = []
    for start in range(0, count, integrand.chunk_size):
        size = min(integrand.chunk_size, count - start)
        points, log_weights = draw_weighted_points(integrand, probe, SCRAMBLE_COUNT + _ROUND_COUNT, start, size)
        mixture_log_weights = log_weights + probe.log_density(points) - mixture.log_density(points)
        probe_samples.append((points, log_weights, mixture_log_weights))
    uncovered_mass = None
    for value, error in generate_sobol_estimates(integrand, mixture, budget):
        if uncovered_mass is None:
            threshold = np.log(_UNCOVERED_WEIGHT_RATIO * value[0])
            uncovered_mass = np.zeros(integrand.size)
            for points, log_weights, mixture_log_weights in probe_samples:
                rows = mixture_log_weights > threshold
                uncovered_mass += np.abs(integrand.compute_terms(points[rows], log_weights[rows])).sum(1)
            uncovered_mass = _UNCOVERED_MASS_FACTOR * uncovered_mass / count
        yield IntegralEstimate(value, error + uncovered_mass)
        if (error < uncovered_mass / 2).all():
            return
