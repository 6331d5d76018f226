"""How far statistics of draws lie from a reference, in units of their Monte Carlo standard error.

A standard error is the statistic's spread under the reference over the root of the effective sample size. Taking the
spread from the draws instead would let outliers inflate their own standard error.
"""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy.special import ndtr, ndtri, rel_entr, stdtr

from logdens.checks.references import PROBABILITIES, Reference
from logdens.results.diagnostics import are_many_and_short, ess_mean

# For the draws and for the reference, each particle's run if they come from tempered SMC.
type RunPair = tuple[np.ndarray | None, np.ndarray | None]

# Normal scores are cut off at the quantiles 0.001 and 0.999, beyond which neither kind of reference is reliable.
SCORE_LIMIT = 3.09
# An ESS is itself an estimate, worth about one degree of freedom for every five effective draws.
ESS_PER_DEGREE = 5
# Draws of a constant may have passed through float32.
CONSTANT_TOLERANCE = 1e-6

_CLIPPED_MASS = 2 * ndtr(-SCORE_LIMIT)
_BOUNDARY_TERM = 2 * SCORE_LIMIT * math.exp(-(SCORE_LIMIT**2) / 2) / math.sqrt(2 * math.pi)
_SCORE_VARIANCE = 1 - _BOUNDARY_TERM + _CLIPPED_MASS * (SCORE_LIMIT**2 - 1)
_SCORE_KURTOSIS = (
    3 - _BOUNDARY_TERM * (SCORE_LIMIT**2 + 3) + _CLIPPED_MASS * (SCORE_LIMIT**4 - 3)
) / _SCORE_VARIANCE**2


@dataclass(frozen=True)
class StatisticComparison:
    """One statistic of one quantity. `z` is its difference from the reference in Monte Carlo standard errors, on the
    scale of a standard normal; it is NaN for a statistic that is shown but cannot be tested.
    """

    quantity: str
    statistic: str
    draws: float
    reference: float
    z: float
    ess: float


class _Series:
    """A function of a scalar, with the effective sample size of its mean."""

    def __init__(
        self, function: Callable[..., np.ndarray], draws: np.ndarray, reference_draws: np.ndarray | None, runs: RunPair
    ) -> None:
        self.values = function(draws)
        self.reference_values = None if reference_draws is None else function(reference_draws)
        samples = [sample for sample in (self.values, self.reference_values) if sample is not None]
        sizes = np.array([ess_mean(sample, each) for sample, each in zip(samples, runs, strict=False)])
        degrees = [_count_degrees(*arguments) for arguments in zip(samples, sizes, runs, strict=False)]
        # The errors of two samples add, and so do the errors in those errors (Welch).
        self.ess = float(1 / np.sum(1 / sizes))
        self.degrees = float(1 / np.sum((self.ess / sizes) ** 2 / degrees))

    def limit_ess(self, other: "_Series") -> "_Series":
        """Limit the ESS to that of `other`: a chain that seldom reaches a tail overstates how well it mixes there."""
        if not self.ess <= other.ess:
            self.ess, self.degrees = other.ess, other.degrees
        return self

    def compute_z(self, effect: float, reference_error: float = 0.0) -> float:
        """The normal deviate for an `effect`, and an error of the reference, in units of one draw's spread."""
        t = effect / math.sqrt(1 / self.ess + reference_error**2)
        tail = stdtr(max(self.degrees, 1.0), -abs(t))
        return math.copysign(-ndtri(tail), t) if tail > 0 else t


def _count_degrees(sample: np.ndarray, size: float, runs: np.ndarray | None) -> float:
    """The degrees of freedom of `size`, the estimated ESS of `sample`."""
    if runs is not None:
        return min(float(np.count_nonzero(np.diff(runs.ravel()))), size / ESS_PER_DEGREE)
    return len(sample) - 1 if are_many_and_short(*sample.shape[:2]) else size / ESS_PER_DEGREE


def compare_scalar(
    name: str, draws: np.ndarray, reference: Reference, runs: np.ndarray | None = None
) -> tuple[list[StatisticComparison], float]:
    """The comparisons for one scalar's `(chains, draws)`, and the smaller ESS of its centre and its spread.

    `runs` is as in `ess_mean`.
    """
    if reference.is_constant or np.ptp(draws) == 0:
        return _compare_constant(name, draws, reference), np.inf
    reference_draws, create_series = reference.draws, functools.partial(_Series, runs=(runs, reference.runs))

    def compute_scores(x: np.ndarray) -> np.ndarray:
        return np.clip(ndtri(np.clip(reference.cdf(x), 0, 1)), -SCORE_LIMIT, SCORE_LIMIT)

    scores, reference_scores = (
        compute_scores(draws),
        None if reference_draws is None else compute_scores(reference_draws),
    )
    # Draws wholly outside the reference have one score; their own order still tells how well they mix.
    centre = create_series(lambda x: x, scores if np.ptp(scores) else draws, reference_scores)
    spread = create_series(_square_deviations, scores, reference_scores)
    spread = spread.limit_ess(centre) if math.isnan(spread.ess) else spread

    mean, sd = draws.mean(), draws.std()
    z_mean = z_sd = np.nan
    mean_ess = sd_ess = np.nan
    # Trusted draws always have a finite sd, even where the distribution has none.
    if reference.is_light_tailed or (reference_draws is None and math.isfinite(reference.sd)):
        series = create_series(lambda x: x, draws, reference_draws).limit_ess(centre)
        z_mean = series.compute_z((mean - reference.mean) / reference.sd, reference.mean_error / reference.sd)
        mean_ess = series.ess
    if reference.is_light_tailed:
        series = create_series(_square_deviations, draws, reference_draws).limit_ess(spread)
        z_sd = series.compute_z(
            _compute_sd_effect(sd / reference.sd, reference.kurtosis), 2 * reference.sd_error / reference.sd
        )
        sd_ess = series.ess
    rows = [
        StatisticComparison(name, "mean", mean, reference.mean, z_mean, mean_ess),
        StatisticComparison(name, "sd", sd, reference.sd, z_sd, sd_ess),
    ]
    if not reference.is_light_tailed:
        rows += _compare_scores(name, scores, reference_scores, centre, spread, reference.cdf_error)
    for probability, value, expected in zip(
        PROBABILITIES, np.quantile(draws, PROBABILITIES), reference.quantiles, strict=True
    ):
        series = create_series(lambda x, expected=expected: x <= expected, draws, reference_draws)
        fraction = probability if series.reference_values is None else series.reference_values.mean()
        if math.isnan(series.ess) or abs(probability - 0.5) > 0.4:
            series.limit_ess(spread)
        z = np.nan
        if fraction < 1:
            error = reference.cdf_error / math.sqrt(fraction * (1 - fraction))
            z = series.compute_z(-_compute_fraction_effect(series.values.mean(), fraction), error)
        rows.append(StatisticComparison(name, f"{probability:.0%}", value, expected, z, series.ess))
    return rows, float(np.nan_to_num(np.minimum(centre.ess, spread.ess)))


def compare_correlation(
    name: str, pair: np.ndarray, expected: float, error: float, reference_draws: np.ndarray | None, runs: RunPair
) -> StatisticComparison:
    """The comparison for the correlation of `(chains, draws, 2)`, on Fisher's scale."""

    def compute_influence(draws: np.ndarray) -> np.ndarray:
        x, y = np.moveaxis((draws - draws.mean(axis=(0, 1))) / draws.std(axis=(0, 1)), 2, 0)
        r = np.mean(x * y)
        return (x * y - r * (x * x + y * y) / 2) / max(1 - r * r, np.finfo(float).eps)

    series, actual = _Series(compute_influence, pair, reference_draws, runs), compute_correlation(pair)
    # The influence has unit spread for a normal pair. A smaller estimate is more likely sampling noise.
    spread = max(1.0, series.values.std(), 0.0 if series.reference_values is None else series.reference_values.std())
    effect = float(np.arctanh(actual) - np.arctanh(expected)) / spread
    z = series.compute_z(effect, error / (1 - expected**2) / spread) if series.ess > 0 else effect * np.inf
    return StatisticComparison(name, "correlation", actual, expected, z, series.ess)


def compute_correlation(pair: np.ndarray) -> float:
    """The correlation of the two scalars in `(chains, draws, 2)`."""
    return float(np.corrcoef(pair.reshape(-1, 2).T)[0, 1])


def _compare_constant(name: str, draws: np.ndarray, reference: Reference) -> list[StatisticComparison]:
    if not reference.is_constant:
        return [StatisticComparison(name, "sd", 0.0, reference.sd, -np.inf, np.nan)]
    farthest = draws.flat[np.abs(draws - reference.mean).argmax()]
    if math.isclose(farthest, reference.mean, rel_tol=CONSTANT_TOLERANCE, abs_tol=CONSTANT_TOLERANCE):
        return []
    return [
        StatisticComparison(name, "constant", farthest, reference.mean, np.inf * (farthest - reference.mean), np.nan)
    ]


def _compare_scores(
    name: str,
    scores: np.ndarray,
    reference_draws: np.ndarray | None,
    centre: _Series,
    spread: _Series,
    cdf_error: float,
) -> list[StatisticComparison]:
    """Mapped through the reference's cdf and on to a normal, correct draws have every moment, whatever their tails."""
    mean, variance, kurtosis = 0.0, _SCORE_VARIANCE, _SCORE_KURTOSIS
    if reference_draws is not None:
        mean, variance = reference_draws.mean(), reference_draws.var()
        kurtosis = max(np.mean(_square_deviations(reference_draws) ** 2) / variance**2, kurtosis)
    sd, error = math.sqrt(variance), 2 * SCORE_LIMIT * cdf_error
    z_mean = centre.compute_z((scores.mean() - mean) / sd, error)
    z_sd = spread.compute_z(_compute_sd_effect(scores.std() / sd, kurtosis), error)
    return [
        StatisticComparison(name, "score mean", scores.mean(), mean, z_mean, centre.ess),
        StatisticComparison(name, "score sd", scores.std(), sd, z_sd, spread.ess),
    ]


def _square_deviations(x: np.ndarray) -> np.ndarray:
    return np.square(x - x.mean())


# Both effects are signed roots of a likelihood ratio, which stay close to normal where the plain difference is skewed.


def _compute_sd_effect(ratio: float, kurtosis: float) -> float:
    deviance = ratio * ratio - 1 - 2 * math.log(ratio) if 0 < ratio < np.inf else np.inf
    # A two-valued quantity has a kurtosis near 1, and an sd that its mean already decides.
    return math.copysign(math.sqrt(2 * max(deviance, 0.0) / max(kurtosis - 1, 0.5)), ratio - 1)


def _compute_fraction_effect(actual: float, expected: float) -> float:
    divergence = rel_entr(actual, expected) + rel_entr(1 - actual, 1 - expected)
    return math.copysign(math.sqrt(2 * max(divergence, 0.0)), actual - expected)
