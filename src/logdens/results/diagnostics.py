"""Convergence diagnostics of arrays shaped `(chains, draws, ...)`, each returning an array shaped `(...)`.

A quantity that is constant, or has a draw that is not finite, gets NaN. For particles, `runs` holds the ascending
index of each one's independent run, shaped `(chains, draws)`. Every ESS is then at most what the scatter between the
runs implies, which includes any shared ancestry.

R-hat and the ESS are not taken from arviz-stats, although the tests require the same values. It takes a second to
import, loops over the quantities in Python, and cannot share one sort among the statistics. Its R-hat is undefined for
one chain, for one draw per chain, and for superchains of unequal size.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from logdens.core.devices import CORE_COUNT
from logdens.core.workers import run_in_parallel
from logdens.results.autocorrelation import estimate_autocorrelation_times
from logdens.results.ranks import SortedRows

# A function of a block of draws, shaped `(quantities, chains, draws)`, whose result's last axis indexes the quantities.
type _BlockFunction = Callable[[np.ndarray], np.ndarray]

# Splitting fewer draws than this leaves too few lags to estimate an autocorrelation.
MIN_DRAWS = 10
# Autocorrelations are cut off at a chain's length, which overstates the ESS of short chains. With many of them, the
# scatter of the chains' means gives the ESS directly, to within a quarter from 32 chains on.
MANY_CHAINS = 32
SHORT_CHAIN = 200
# A correlation matrix's diagonal is 1 to within a few ulps.
ROUNDING_TOLERANCE = 16 * np.finfo(np.float64).eps
TAIL_PROBABILITIES = (0.05, 0.95)
# Quantities are taken in blocks of this many numbers, so that the working copies stay small.
BLOCK_ELEMENTS = 2**16


class Diagnostics(NamedTuple):
    """The rank-normalized diagnostics of Vehtari et al. (2021)."""

    rhat: np.ndarray
    ess_bulk: np.ndarray
    ess_tail: np.ndarray


def split_rhat(draws: np.ndarray) -> np.ndarray:
    """The classic R-hat between the halves of every chain. It is defined for a single chain too."""
    chains, length, *shape = draws.shape
    half, flat = length // 2, draws.reshape(chains, length, math.prod(shape))
    if half < 2:
        return np.full(shape, np.nan)
    origin, ones = flat[0, 0].astype(np.float64), np.ones(half)
    sums, squares = np.empty((chains, 2, origin.size)), np.zeros(origin.size)
    step = max(1, BLOCK_ELEMENTS // max(1, flat[0].size))
    with np.errstate(all="ignore"):
        for start in range(0, chains, step):
            # Sums of squares about zero would cancel where the mean is far larger than the spread.
            halves = _split_chains(flat[start : start + step] - origin)
            sums[start : start + step] = ones @ halves
            squares += np.einsum("cshq,cshq->q", halves, halves)
        rhat = _compute_rhat_from_sums(sums.reshape(2 * chains, origin.size), squares, half)
        varies = squares / (2 * chains * half) > (ROUNDING_TOLERANCE * origin) ** 2
        return np.where(varies, rhat, np.nan).reshape(shape)


def nested_rhat(draws: np.ndarray, superchains: int) -> np.ndarray:
    """The R-hat of Margossian et al. (2024) for many short chains, where chain `c` began at start `c % superchains`."""
    return _map_quantities(lambda block: _compute_nested_rhat(block, superchains), draws)[0]


def rank_rhat(draws: np.ndarray) -> np.ndarray:
    """The R-hat of `compute_diagnostics` alone."""

    def compute_rhat(block: np.ndarray) -> np.ndarray:
        ordered = SortedRows(block.reshape(len(block), -1))
        return _compute_rank_rhat(ordered, ordered.compute_normal_scores().reshape(block.shape), None)

    return _map_quantities(compute_rhat, draws)[0]


def compute_diagnostics(
    draws: np.ndarray, superchains: int | None = None, runs: np.ndarray | None = None
) -> Diagnostics:
    """Rank-normalized R-hat, nested if `superchains` is given, and the bulk and tail effective sample sizes."""
    return Diagnostics(*_map_quantities(lambda block: _diagnose_block(block, superchains, runs), draws, 3))


def compute_statistics(
    draws: np.ndarray, probabilities: Sequence[float], superchains: int | None = None, runs: np.ndarray | None = None
) -> np.ndarray:
    """Stack the mean, the sd, the quantiles at `probabilities`, the MCSE, the bulk and tail ESS, and R-hat."""

    def summarize_regular(block: np.ndarray) -> np.ndarray:
        rhat, bulk, tail, *quantiles = _diagnose_block(block, superchains, runs, probabilities)
        mean, sd, standardized = _standardize_block(block)
        return np.stack([mean, sd, *quantiles, sd / np.sqrt(_compute_ess(standardized, runs)), bulk, tail, rhat])

    def summarize_degenerate(block: np.ndarray) -> np.ndarray:
        rows, missing = block.reshape(len(block), -1), np.full(len(block), np.nan)
        sd = rows.std(axis=1, ddof=1) if rows.shape[1] > 1 else missing
        quantiles = np.quantile(rows, probabilities, axis=1)
        return np.stack([rows.mean(axis=1), sd, *quantiles, _get_degenerate_mcse(block), missing, missing, missing])

    return _map_quantities(summarize_regular, draws, len(probabilities) + 6, summarize_degenerate)


def ess_mean(draws: np.ndarray, runs: np.ndarray | None = None) -> np.ndarray:
    """The effective sample size for the mean of the values as they are."""
    return _map_quantities(lambda block: _compute_ess(_standardize_block(block)[2], runs), draws)[0]


def mcse_mean(draws: np.ndarray, runs: np.ndarray | None = None) -> np.ndarray:
    """The Monte Carlo standard error of the mean, allowing for autocorrelation. It is 0 for a constant."""

    def compute_mcse(block: np.ndarray) -> np.ndarray:
        _, sd, standardized = _standardize_block(block)
        return sd / np.sqrt(_compute_ess(standardized, runs))

    return _map_quantities(compute_mcse, draws, compute_degenerate=_get_degenerate_mcse)[0]


def psis(log_weights: np.ndarray, relative_ess: float = 1.0) -> tuple[np.ndarray, float]:
    """Pareto-smooth a vector of log importance weights; return them normalized to sum to one, and the Pareto k.

    k is -inf where the largest weights are equal, so that there is no tail, and inf where it cannot be estimated: a
    NaN or infinite weight, or fewer than 25 weights. The weights are then left unsmoothed.
    """
    from arviz_stats.base import array_stats
    from scipy.special import logsumexp

    log_weights = np.asarray(log_weights, np.float64)
    maximum = log_weights.max()
    with np.errstate(all="ignore"):
        if np.isfinite(maximum) and log_weights.size >= 25:
            tail = int(min(log_weights.size / 5, 3 * math.sqrt(log_weights.size / relative_ess)))
            cutoff = np.partition(log_weights, -tail)[-tail]
            if maximum - cutoff <= 1e3 * ROUNDING_TOLERANCE * max(1.0, abs(maximum)):
                return log_weights - logsumexp(log_weights), -np.inf
            if np.isfinite(cutoff):
                # arviz-stats takes negated log-weights, and fits no tail if one is infinite. exp(-1000) is zero too.
                is_zero = np.isneginf(log_weights)
                finite = np.where(is_zero, log_weights[~is_zero].min() - 1000, log_weights)
                smoothed, k = array_stats.psislw(-finite, r_eff=relative_ess)
                if np.isfinite(k) and not np.isnan(smoothed).any():
                    return np.where(is_zero, -np.inf, smoothed), float(k)
        return log_weights - logsumexp(log_weights), np.inf


def get_pareto_limit(count: int) -> float:
    """The largest Pareto k at which `count` smoothed weights can be trusted (Vehtari et al. 2024)."""
    return min(0.7, 1 - 1 / math.log10(max(count, 2)))


def are_many_and_short(chains: int, draws: int) -> bool:
    """Whether chains of this number and length are diagnosed across chains rather than by autocorrelation."""
    return chains >= MANY_CHAINS and draws < SHORT_CHAIN


def _map_quantities(
    compute: _BlockFunction,
    draws: np.ndarray,
    output_count: int = 1,
    compute_degenerate: _BlockFunction | None = None,
) -> np.ndarray:
    """Apply `compute` to blocks of the finite quantities that vary, and `compute_degenerate` to the others."""
    chains, length, *shape = draws.shape
    flat = draws.reshape(chains, length, math.prod(shape))
    results = np.full((output_count, flat.shape[2]), np.nan)
    step = max(1, BLOCK_ELEMENTS // (chains * length))

    def compute_block(start: int) -> None:
        block = np.ascontiguousarray(flat[:, :, start : start + step].transpose(2, 0, 1), np.float64)
        low, high, part = block.min(axis=(1, 2)), block.max(axis=(1, 2)), results[:, start : start + step]
        with np.errstate(all="ignore"):
            # The comparison is false for NaN and for infinities.
            varies = high - low > ROUNDING_TOLERANCE * np.maximum(high, -low)
            if varies.any():
                part[:, varies] = compute(block if varies.all() else block[varies])
            if compute_degenerate and not varies.all():
                part[:, ~varies] = compute_degenerate(block[~varies])

    run_in_parallel(compute_block, range(0, flat.shape[2], step), CORE_COUNT)
    return results.reshape(output_count, *shape)


def _get_degenerate_mcse(block: np.ndarray) -> np.ndarray:
    return np.where(np.isfinite(block).all(axis=(1, 2)), 0.0, np.nan)


def _split_chains(draws: np.ndarray) -> np.ndarray:
    """`(chains, draws, quantities)` as `(chains, 2, draws // 2, quantities)`, without the middle of an odd number."""
    chains, length, quantities = draws.shape
    return (np.delete(draws, length // 2, axis=1) if length % 2 else draws).reshape(chains, 2, length // 2, quantities)


def _compute_nested_rhat(block: np.ndarray, superchains: int) -> np.ndarray:
    quantities, chains, length = block.shape
    group_size = chains // superchains
    nested = block[:, : group_size * superchains].reshape(quantities, group_size, superchains, length)
    means = nested.mean(axis=3)
    within = nested.var(axis=3, ddof=1).mean(axis=(1, 2)) if length > 1 else 0.0
    between_chains = means.var(axis=1, ddof=1).mean(axis=1) if group_size > 1 else 0.0
    return np.sqrt(1 + means.mean(axis=1).var(axis=1, ddof=1) / (within + between_chains))


def _diagnose_block(
    block: np.ndarray, superchains: int | None, runs: np.ndarray | None, probabilities: Sequence[float] = ()
) -> np.ndarray:
    """Stack the fields of `Diagnostics`, and then the quantiles at `probabilities`."""
    ordered = SortedRows(block.reshape(len(block), -1))
    scores = ordered.compute_normal_scores().reshape(block.shape)
    lower, upper, *quantiles = ordered.get_quantiles([*TAIL_PROBABILITIES, *probabilities])
    tails = (_compute_ess((block <= bound[:, None, None]).astype(float), runs) for bound in (lower, upper))
    rhat = _compute_rank_rhat(ordered, scores, superchains)
    return np.stack([rhat, _compute_ess(scores, runs), np.fmin(*tails), *quantiles])


def _compute_rank_rhat(ordered: SortedRows, scores: np.ndarray, superchains: int | None) -> np.ndarray:
    both = scores, ordered.compute_folded_scores().reshape(scores.shape)
    return np.fmax(
        *(_compute_nested_rhat(each, superchains) if superchains else _compute_split_rhat(each) for each in both)
    )


def _compute_split_rhat(scores: np.ndarray) -> np.ndarray:
    halves = _split_block(scores)
    if halves.shape[2] < 2:
        return np.full(len(scores), np.nan)
    return _compute_rhat_from_sums(halves.sum(axis=2).T, np.vecdot(halves, halves).sum(axis=1), halves.shape[2])


def _compute_rhat_from_sums(sums: np.ndarray, squares: np.ndarray, length: int) -> np.ndarray:
    """R-hat from the `sums` of chains of `length` draws, `(chains, quantities)`, and the total of their `squares`."""
    means = sums / length
    within = np.maximum(squares / (len(sums) * length) - (means * means).mean(axis=0), 0) * length / (length - 1)
    return np.sqrt((length - 1) / length + means.var(axis=0, ddof=1) / within)


def _split_block(block: np.ndarray) -> np.ndarray:
    """`(quantities, chains, draws)` as `(quantities, 2 * chains, draws // 2)`."""
    quantities, chains, length = block.shape
    return _split_chains(block.reshape(-1, length, 1)).reshape(quantities, 2 * chains, length // 2)


def _standardize_block(block: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each quantity's mean and sd, and `block` centered and scaled into [-1, 1], where squares cannot overflow."""
    rows = block.reshape(len(block), -1)
    mean = rows.mean(axis=1)
    centered = rows - mean[:, None]
    scale = np.maximum(centered.max(axis=1), -centered.min(axis=1))
    centered /= scale[:, None]
    return mean, scale * np.sqrt(np.vecdot(centered, centered) / (rows.shape[1] - 1)), centered.reshape(block.shape)


def _compute_ess(block: np.ndarray, runs: np.ndarray | None) -> np.ndarray:
    _, chains, length = block.shape
    if are_many_and_short(chains, length):
        count = chains * length
        times = length * block.mean(axis=2).var(axis=1, ddof=1) / block.var(axis=(1, 2), ddof=1)
    elif length >= MIN_DRAWS:
        halves = _split_block(block)
        count, times = halves[0].size, estimate_autocorrelation_times(halves)
    else:
        return np.full(len(block), np.nan)
    # As in Stan, the ESS of antithetic chains is capped, since its estimate is unstable.
    ess = count / np.maximum(times, 1 / math.log10(count))
    return ess if runs is None else np.fmin(ess, _compute_run_ess(block, runs))


def _compute_run_ess(block: np.ndarray, runs: np.ndarray) -> np.ndarray:
    """The ESS from the cluster-robust variance of the mean, at most the number of draws."""
    centered = block.reshape(len(block), -1) - block.mean(axis=(1, 2))[:, None]
    starts = np.flatnonzero(np.diff(runs.ravel(), prepend=-1))
    sums = np.add.reduceat(centered, starts, axis=1)
    inflation = np.vecdot(sums, sums) / np.vecdot(centered, centered) * len(starts) / (len(starts) - 1)
    return runs.size / np.maximum(inflation, 1) if len(starts) > 1 else np.ones(len(block))
