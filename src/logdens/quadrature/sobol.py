"""Importance sampling at scrambled Sobol points, which requires no smoothness.

Sixteen independent scrambles give the error. It is a statistical bound that fails about once in 50,000 integrals.
"""

import functools
from collections.abc import Iterator, Sequence
from typing import Protocol

import numpy as np
from scipy import special

from logdens.optimization.standardizing_transforms import StandardizingTransform, compute_log_responsibility
from logdens.quadrature.integrand import IntegralEstimate, Integrand

SCRAMBLE_COUNT = 16
_STANDARD_ERROR_MULTIPLE = 6.2
_INITIAL_COUNT, _BLOCK_SIZE = 2**8, 2**12
# The tail of the weights is estimated from this many of the largest, each the maximum of a run of consecutive points.
_TAIL_SIZE, _RUN_LENGTH = 128, 8
# This fraction of the points comes from a defensive component, whose sds are larger by this over sqrt(dim).
_DEFENSIVE_FRACTION, _DEFENSIVE_WIDENING = 1 / 16, 1.2
# The mean of weights with a larger Pareto shape than this cannot be estimated from a sample.
_MAX_PARETO_SHAPE = 0.8


class SobolProposal(Protocol):
    """An importance distribution, as a map from the unit cube."""

    @property
    def input_dim(self) -> int:
        """The dimension of the unit cube."""

    @property
    def points_per_input(self) -> int:
        """The number of points that each input generates."""

    def map_uniforms(self, uniforms: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The `points_per_input * n` points for `(input_dim, n)` `uniforms`, and minus the log of their intensity."""


class TransformProposal:
    """The `SobolProposal` that draws equally many points from each of `transforms`."""

    def __init__(self, transforms: Sequence[StandardizingTransform]) -> None:
        self.transforms = [transform.widen_tails() for transform in transforms]
        self.input_dim, self.points_per_input = len(transforms[0].center) + 1, len(transforms)

    def map_uniforms(self, uniforms: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        dim = self.input_dim - 1
        # The defensive component covers heavy tails that are not aligned with an axis.
        scale = 1 + _DEFENSIVE_WIDENING / np.sqrt(dim)
        u = special.ndtri(uniforms[:dim]) * np.where(uniforms[dim] < _DEFENSIVE_FRACTION, scale, 1)
        log_density_ratio = np.logaddexp(
            np.log1p(-_DEFENSIVE_FRACTION),
            (u**2).sum(0) / 2 * (1 - scale**-2) + np.log(_DEFENSIVE_FRACTION / scale**dim),
        )
        mapped = [transform.map_normal(u) for transform in self.transforms]
        log_weights = [
            log_weights - log_density_ratio + compute_log_responsibility(self.transforms, index, points)
            for index, (points, log_weights) in enumerate(mapped)
        ]
        return np.concatenate([points for points, _ in mapped]), np.concatenate(log_weights)


def _generate_uniforms(dim: int, scramble: int, start: int, count: int) -> np.ndarray:
    """The `(dim, count)` points of one `scramble` in the unit cube, from index `start`."""
    blocks = range(start // _BLOCK_SIZE, -(-(start + count) // _BLOCK_SIZE))
    integers = np.hstack([_generate_block(dim, scramble, block) for block in blocks])
    return (integers[:, start % _BLOCK_SIZE :][:, :count] + 0.5) / 2**30


@functools.lru_cache(maxsize=64)
def _generate_block(dim: int, scramble: int, block: int) -> np.ndarray:
    from scipy.stats import qmc

    engine = qmc.Sobol(dim, bits=30, rng=scramble)
    points = (engine.fast_forward(block * _BLOCK_SIZE) if block else engine).random(_BLOCK_SIZE)
    return (points.T * 2**30).astype(np.uint32)


def draw_weighted_points(
    integrand: Integrand, proposal: SobolProposal, scramble: int, start: int, count: int
) -> tuple[np.ndarray, np.ndarray]:
    """The points of `count` inputs, and the logs of weights whose sum estimates `count` times the integral."""
    points, log_weights = proposal.map_uniforms(_generate_uniforms(proposal.input_dim, scramble, start, count))
    return points, integrand.compute_log_densities(points) + log_weights


def generate_sobol_estimates(
    integrand: Integrand, proposal: SobolProposal, budget: float
) -> Iterator[IntegralEstimate]:
    """Estimates that double the number of points each time, until the next would exceed `budget` points."""
    sums, largest_terms = np.zeros((SCRAMBLE_COUNT, integrand.size)), np.zeros((integrand.size, _TAIL_SIZE))
    previous_count, count = 0, _INITIAL_COUNT
    step = max(1, min(_BLOCK_SIZE, integrand.chunk_size // proposal.points_per_input))
    while count * SCRAMBLE_COUNT * proposal.points_per_input <= budget or not previous_count:
        for scramble in range(SCRAMBLE_COUNT):
            for start in range(previous_count, count, step):
                sample = draw_weighted_points(integrand, proposal, scramble, start, min(step, count - start))
                terms = integrand.compute_terms(*sample)
                sums[scramble] += terms.sum(1)
                run_maxima = np.maximum.reduceat(np.abs(terms), np.arange(0, terms.shape[1], _RUN_LENGTH), axis=1)
                largest_terms = np.partition(np.hstack([largest_terms, run_maxima]), -_TAIL_SIZE)[:, -_TAIL_SIZE:]
        yield IntegralEstimate(sums.mean(0) / count, bound_sampling_error(sums, largest_terms) / count)
        previous_count, count = count, 2 * count


def bound_sampling_error(sums: np.ndarray, terms: np.ndarray) -> np.ndarray:
    """The error of the mean of the `(SCRAMBLE_COUNT, k)` `sums`, given at least the largest of their `terms`."""
    largest = np.sort(np.partition(terms, -_TAIL_SIZE)[:, -_TAIL_SIZE:])
    maxima = largest[:, -1]
    # The Hill estimator of the Pareto shape. A heavy tail holds mass that the sample has not yet reached.
    shapes = np.nan_to_num(np.log(largest / largest[:, :1]).mean(1), posinf=1.0)
    tail_error = np.where(shapes < _MAX_PARETO_SHAPE, maxima * (1 + 10 * shapes / (1 - shapes)), np.inf)
    # An event that contains few points or none may still have the weight of several points.
    rare_event_error = 12 * maxima[0]
    tail_error = rare_event_error + np.where(maxima < 100 * maxima[0], np.minimum(tail_error, 40 * maxima), tail_error)
    tail_error = tail_error if shapes[0] < _MAX_PARETO_SHAPE else np.full_like(tail_error, np.inf)
    return _STANDARD_ERROR_MULTIPLE * sums.std(0, ddof=1) / np.sqrt(SCRAMBLE_COUNT) + tail_error / SCRAMBLE_COUNT
