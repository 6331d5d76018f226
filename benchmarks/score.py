"""Whether a fit counts, and its effective sample size. The comparison is independent of `ld.check`."""

import math
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
from arviz_stats.base import array_stats
from scipy import stats

import logdens as ld
from benchmarks import data, suite
from logdens.results.diagnostics import nested_rhat

MAX_RHAT = 1.02
# The chance that a correct fit is refused, over all its comparisons.
FALSE_POSITIVE_RATE = 1e-3
# A fortieth of four chains is longer than the autocorrelation of any fit that passes R-hat.
BATCHES = 40
# Draws are clipped at these quantiles of the reference, or heavy tails would leave a variance without a standard error.
CLIP = (0.005, 0.995)
QUANTILES = (0.05, 0.5, 0.95)

# Estimates of expectations, and their standard errors.
type Moments = tuple[np.ndarray, np.ndarray | float]


@dataclass(frozen=True)
class Reference:
    """Expectations shaped `(count, quantities)`, and their errors.

    They are the first two moments about `centre` of draws clipped to `limits`, then the probability below each of
    `quantiles`.
    """

    names: tuple[str, ...]
    limits: tuple
    centre: np.ndarray
    quantiles: tuple
    moments: np.ndarray
    errors: np.ndarray | float

    @staticmethod
    def of_draws(draws: Mapping[str, np.ndarray]) -> "Reference":
        flat = stack_columns(draws, draws)
        limits, centre = tuple(np.quantile(flat, CLIP, axis=(0, 1))), flat.mean(axis=(0, 1))
        quantiles = tuple(np.quantile(flat, QUANTILES, axis=(0, 1)))
        return Reference(tuple(draws), limits, centre, quantiles, *_estimate_moments(flat, limits, centre, quantiles))

    @staticmethod
    def of_quadrature(kernel) -> "Reference":
        exact = ld.normalize(kernel, tol=1e-4)
        mean, sd = (np.concatenate([np.ravel(part[name]) for name in exact.mean]) for part in (exact.mean, exact.sd))
        return Reference(tuple(exact.mean), (-np.inf, np.inf), mean, (), np.stack([0 * mean, sd**2]), 0.0)

    def estimate_moments(self, draws: Mapping[str, np.ndarray]) -> Moments:
        """The same expectations from `draws`."""
        return _estimate_moments(stack_columns(draws, self.names), self.limits, self.centre, self.quantiles)

    def compute_distance(self, draws: Mapping[str, np.ndarray]) -> float:
        return compare_moments([(self.moments, self.errors)], [self.estimate_moments(draws)])


def compare_moments(*runs: Sequence[Moments]) -> float:
    """The largest difference between two sets of fits, each pooled, as a fraction of what Monte Carlo error allows."""
    first, second = (np.mean([values for values, _ in fits], axis=0) for fits in runs)
    variance = sum(np.square(errors) / len(fits) ** 2 for fits in runs for _, errors in fits)
    allowed = stats.t.isf(FALSE_POSITIVE_RATE / (2 * first.size), BATCHES - 1)
    return float(np.max(np.abs(first - second) / np.sqrt(variance)) / allowed)


def load_reference(name: str) -> Reference | None:
    """What the fits of a target must agree with, if anything."""
    case = suite.CASES[name]
    if case.reference is None:
        return None
    if case.reference == "quadrature":
        return Reference.of_quadrature(suite.build_kernel(name))
    if case.reference == "exact":
        return Reference.of_draws(getattr(ld.targets, case.model)(**case.data()).sample((4, 2500), seed=0))
    chains = data.read_posteriordb("draws", case.reference)
    elements = defaultdict(list)
    for element in chains[0]:
        elements[re.sub(r"\[.*", "", element)].append([chain[element] for chain in chains])
    draws = {parameter: np.stack(values, axis=-1) for parameter, values in elements.items()}
    if case.model == "schools":
        draws["z"] = (draws.pop("theta") - draws["mu"]) / draws["tau"]
    return Reference.of_draws(draws)


def score_fit(draws: Mapping[str, np.ndarray], reference: Reference | None, superchains: int | None = None) -> dict:
    """The smallest bulk or tail ESS and the largest rank R-hat, the distance from `reference`, and any `failure`.

    Many short chains, of which number `c` began at start `c % superchains`, get the nested R-hat.
    """

    def diagnose_column(values: np.ndarray) -> tuple[float, float]:
        values = np.ascontiguousarray(values, np.float64)
        rhat = nested_rhat(values, superchains) if superchains else array_stats.rhat(values)
        return min(
            array_stats.ess(values, method="bulk"), array_stats.ess(values, method="tail", prob=(0.05, 0.95))
        ), rhat

    with ThreadPoolExecutor() as pool:
        sizes, rhats = zip(*pool.map(diagnose_column, np.moveaxis(stack_columns(draws, draws), -1, 0)), strict=True)
    ess, rhat, distance = (
        float(np.min(sizes)),
        float(np.max(rhats)),
        reference.compute_distance(draws) if reference else None,
    )
    failure = None
    if not rhat < MAX_RHAT:
        failure = f"R-hat {rhat:.3f}"
    elif distance is not None and not distance <= 1:
        failure = f"off the reference by {distance:.2f} times the allowance"
    return {"ess": ess, "rhat": rhat, "distance": distance, "failure": failure}


def stack_columns(draws: Mapping[str, np.ndarray], names) -> np.ndarray:
    """The named parameters side by side, shaped `(chains, draws, quantities)`."""
    return np.concatenate([np.reshape(draws[name], (*draws[name].shape[:2], -1)) for name in names], axis=-1)


def _estimate_moments(flat: np.ndarray, limits: tuple, centre: np.ndarray, quantiles: tuple) -> Moments:
    """The expectations of a `Reference`, and their standard errors by batch means."""
    chains, length, count = flat.shape
    each = math.ceil(BATCHES / chains)
    batches = np.clip(flat[:, length % each :], *limits).reshape(chains * each, -1, count) - centre
    means = np.stack([f.mean(axis=1) for f in (batches, batches**2, *(batches < q - centre for q in quantiles))])
    return means.mean(axis=1), stats.sem(means, axis=1)
