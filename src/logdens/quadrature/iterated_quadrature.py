"""Iterated integration by adaptive panels, one axis inside another, in up to three dimensions."""

import functools
from collections.abc import Iterator, Sequence

import numpy as np

from logdens.core.chebyshev import NODE_COUNT
from logdens.optimization.standardizing_transforms import StandardizingTransform, triangularize_root
from logdens.quadrature.integrand import Integrand
from logdens.quadrature.panels import (
    BREAKPOINTS,
    MAX_COORDINATE,
    LineIntegrals,
    PanelValues,
    integrate_lines,
    to_coordinate,
    to_distance,
)
from logdens.tracing.batch_evaluation import evaluate_at_points
from logdens.tracing.staging import Staged

# A mode, or a ridge on the tail of another, is detectable only at nearby nodes. So lines are tiled with probe panels
# of this width, to two panels past the known modes, if the budget allows this many points on each axis.
_PROBE_WIDTH, _MIN_POINTS_FOR_PROBES = to_coordinate(BREAKPOINTS[-1]), 300
# The evaluations on each axis that the coarsest pass takes.
_MIN_POINTS_PER_AXIS = 70
_MAX_PASSES = 6


class IteratedQuadrature:
    """The iterated integral of `integrand` along the axes of `transforms[0]`, in at most `budget` evaluations."""

    def __init__(
        self,
        integrand: Integrand,
        transforms: Sequence[StandardizingTransform],
        switching_functions: Sequence[Staged],
        budget: float,
    ) -> None:
        self.integrand, self.transform, self.switching_functions = integrand, transforms[0], switching_functions
        self.budget, self.evaluation_limit = budget, integrand.evaluation_count + budget
        self.dim = len(self.transform.center)
        self.means = [self.transform.whiten_points(other.center[None])[:, 0] for other in transforms]
        roots = (self.transform.whiten_points(self.transform.center + other.root.T) for other in transforms[1:])
        self.roots = [np.eye(self.dim), *map(triangularize_root, roots)]
        # A mode's tail may matter up to the image of 8 sds under its warp.
        extents = (np.abs(other.apply_warp(np.array([[-8.0, 8.0]]))[0]).max() for other in transforms)
        self.radii = np.array([max(BREAKPOINTS[-1], extent) for extent in extents])

    def generate_passes(self, tolerance: np.ndarray) -> Iterator[LineIntegrals]:
        """Integrals of decreasing error, within the budget. Each pass takes the integrals' scale from the previous one.

        There are none if the budget does not cover one mode's initial panels, or a third of those of all modes.
        """
        dim, means = self.dim, np.array(self.means)
        panel_counts = [(np.diff(self._compute_breakpoints(means[:, :axis])) > 0).sum(1) for axis in range(dim)]
        if max(_MIN_POINTS_PER_AXIS**dim, np.prod(panel_counts, axis=0).max() * NODE_COUNT**dim / 3) >= self.budget:
            return
        scale, best_ratio = np.ones(len(tolerance)), np.inf
        min_tolerance = 0.0 if dim == 1 else 1e-3 if dim == 2 else 1e-2
        for pass_index in range(_MAX_PASSES):
            initial_count = self.integrand.evaluation_count
            pass_tolerance = np.maximum(tolerance / (dim + pass_index), min_tolerance)
            result = self._integrate_remaining_axes(np.empty((1, 0)), np.zeros(1), pass_tolerance, scale[:, None])
            scale = np.fmax(np.abs(result.value[:, 0]), result.value[0, 0])
            if dim > 1:  # A low ridge on the tail of another is undetectable below the tolerance of the pass.
                result = result._replace(error=np.maximum(result.error, (pass_tolerance * scale)[:, None]))
            error_ratio = np.nanmax(np.append(result.error[:, 0] / scale / tolerance, 0))
            is_stalled = pass_index and not error_ratio < best_ratio / 2 and min_tolerance < tolerance.min()
            if pass_index == 0 or error_ratio < best_ratio:
                best_ratio = error_ratio
                yield result
            count = self.integrand.evaluation_count
            remaining_passes = (self.evaluation_limit - count) / (count - initial_count)
            if remaining_passes < 1.5 or not scale[0] < np.inf or is_stalled:
                return
            # The cost of a kink grows by about half on each axis for every two digits.
            min_tolerance *= min(0.1, remaining_passes ** (-6 / dim))

    def integrate_slices(self, t: np.ndarray, tolerance: float) -> np.ndarray:
        """The integral over all axes but the first, at each `t` on the first axis, to a relative `tolerance`."""
        self.evaluation_limit = self.integrand.evaluation_count + self.budget
        arguments = np.empty((1, 0)), np.zeros(1), np.array([tolerance]), np.zeros((1, 1))
        return self._evaluate_panels(*arguments, np.zeros(len(t), int), t[:, None]).values[0, :, 0]

    def _has_budget(self) -> bool:
        return self.integrand.evaluation_count < self.evaluation_limit

    def _integrate_remaining_axes(
        self, prefix: np.ndarray, log_jacobian: np.ndarray, tolerance: np.ndarray, min_scale: np.ndarray
    ) -> LineIntegrals:
        """The integral over the remaining axes, with the leading coordinates fixed at each row of `prefix`."""
        evaluate_panels = functools.partial(self._evaluate_panels, prefix, log_jacobian, tolerance, min_scale)
        breakpoints = self._compute_breakpoints(prefix)
        if self.budget > _MIN_POINTS_FOR_PROBES**self.dim:
            breakpoints = _add_probe_panels(breakpoints, prefix)
        return integrate_lines(evaluate_panels, breakpoints, tolerance, min_scale, self._has_budget, prefix.size > 0)

    def _evaluate_panels(
        self,
        prefix: np.ndarray,
        outer_log_jacobian: np.ndarray,
        tolerance: np.ndarray,
        min_scale: np.ndarray,
        line: np.ndarray,
        t: np.ndarray,
    ) -> PanelValues:
        """The integrand, or its integral over the later axes, at the nodes `t` of the lines through `prefix[line]`."""
        x, log_jacobian = to_distance(t)
        log_jacobian += outer_log_jacobian[line, None]
        if prefix.shape[1] + 1 == self.dim:
            return self._evaluate_innermost(prefix[line], x, log_jacobian)
        inner_prefix = np.column_stack([np.repeat(prefix[line], t.shape[1], axis=0), x.ravel()])
        # The allowed absolute error is divided among the inner lines by weights that integrate to one.
        inner_scale = (min_scale[:, line, None] / (np.pi * (1 + t**2))).reshape(len(min_scale), -1)
        chunk_size = max(1, self.integrand.chunk_size // (32 * len(self.means)))
        chunks = (slice(start, start + chunk_size) for start in range(0, len(inner_prefix), chunk_size))
        results = [
            self._integrate_remaining_axes(
                inner_prefix[chunk], log_jacobian.ravel()[chunk], tolerance, inner_scale[:, chunk]
            )
            for chunk in chunks
        ]
        values, errors = np.concatenate([result[:2] for result in results], axis=-1).reshape(2, -1, *t.shape)
        # Where an integral has underflowed, the maximum on its line still indicates the direction of the ridge.
        max_log_values = np.concatenate([result.max_log_value for result in results]).reshape(t.shape)
        log_values = np.where(values[0] > 1e-200, np.log(values[0]), max_log_values)
        is_unresolved = np.concatenate([result.is_unresolved for result in results]).reshape(t.shape)
        return PanelValues(log_values, values, errors, None, is_unresolved)

    def _evaluate_innermost(self, prefix: np.ndarray, x: np.ndarray, log_jacobian: np.ndarray) -> PanelValues:
        root = self.transform.root
        origins = self.transform.center[:, None] + root[:, :-1] @ prefix.T
        points = (origins[..., None] + root[:, -1, None, None] * x).reshape(len(root), -1).T
        log_values = self.integrand.compute_log_densities(points) + log_jacobian.ravel() + self.transform.log_volume
        values = self.integrand.compute_terms(points, log_values).reshape(-1, *x.shape)
        switching = [
            evaluate_at_points(function, points).T.reshape(-1, *x.shape) for function in self.switching_functions
        ]
        return PanelValues(log_values.reshape(x.shape), values, None, np.concatenate(switching) if switching else None)

    def _compute_breakpoints(self, prefix: np.ndarray) -> np.ndarray:
        """The initial panels of each line: around the conditional mean of every mode that is near the line."""
        axis = prefix.shape[1]
        positions, norms = [], []
        for mean, root in zip(self.means, self.roots, strict=True):
            z_scores = (prefix - mean[:axis]) @ np.linalg.inv(root[:axis, :axis]).T
            conditional_means = mean[axis] + z_scores @ root[axis, :axis]
            positions.append(conditional_means[:, None] + abs(root[axis, axis]) * BREAKPOINTS)
            norms.append(np.linalg.norm(z_scores, axis=1))
        breakpoints, distances = to_coordinate(np.array(positions)), np.array(norms)
        nearest = breakpoints[distances.argmin(0), np.arange(len(prefix))]
        is_distant = distances > 2 * self.radii[:, None]
        return np.sort(np.hstack(list(np.where(is_distant[..., None], nearest, breakpoints))), axis=1)


def _add_probe_panels(breakpoints: np.ndarray, prefix: np.ndarray) -> np.ndarray:
    """`breakpoints` with a lattice that extends past the modes, and past where a parabolic ridge crosses each line."""
    extents = np.maximum(np.abs(breakpoints).max(1), 2 * to_coordinate(np.abs(prefix).max(1, initial=0)))
    counts = np.minimum(np.round(extents / _PROBE_WIDTH) + 2, MAX_COORDINATE // _PROBE_WIDTH)[:, None]
    lattice = _PROBE_WIDTH * np.clip(np.arange(-counts.max(), counts.max() + 1), -counts, counts)
    return np.sort(np.hstack([breakpoints, lattice]), axis=1)
