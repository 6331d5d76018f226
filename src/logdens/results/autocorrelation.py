"""Geyer's initial monotone sequence estimator of the autocorrelation time, for many quantities at once."""

import numpy as np

# The sequence usually ends within a few lags. Up to 32 of them cost less by direct sums than by an FFT.
_DIRECT_LAG_COUNTS = (12, 32)


def estimate_autocorrelation_times(chains: np.ndarray) -> np.ndarray:
    """Return the time of each quantity in `chains`, shaped `(quantities, chains, length)`, as Stan and ArviZ do.

    It needs at least 2 chains of 4 draws. A constant gets NaN.
    """
    quantity_count, _, length = chains.shape
    means = chains.mean(axis=2)
    centered, between = chains - means[..., None], means.var(axis=1, ddof=1)
    times, pending = np.empty(quantity_count), np.arange(quantity_count)
    max_lag_count = (length - 1) // 2 * 2
    for lag_count in [*(count for count in _DIRECT_LAG_COUNTS if count < max_lag_count), max_lag_count]:
        covariances = _compute_autocovariances(centered, lag_count)
        variance = covariances[:, :1]
        correlations = 1 - (variance * length / (length - 1) - covariances) / (variance + between[pending, None])
        correlations[:, 0] = 1
        times[pending], is_unfinished = _sum_initial_sequence(correlations)
        if not is_unfinished.any():
            break
        pending, centered = pending[is_unfinished], centered[is_unfinished]
    return times


def _compute_autocovariances(centered: np.ndarray, lag_count: int) -> np.ndarray:
    """Return the chains' mean autocovariances, shaped `(quantities, lag_count)`."""
    _, chain_count, length = centered.shape
    if lag_count <= _DIRECT_LAG_COUNTS[-1]:
        products = [np.vecdot(centered[..., lag:], centered[..., : length - lag]) for lag in range(lag_count)]
        return np.sum(products, axis=2).T / (chain_count * length)
    padded_length = 1 << (2 * length - 1).bit_length()
    spectrum = np.fft.rfft(centered, padded_length)
    power = (spectrum.real**2 + spectrum.imag**2).sum(axis=1)
    return np.fft.irfft(power, padded_length)[:, :lag_count] / (chain_count * length)


def _sum_initial_sequence(correlations: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the time from each row's pairs of lags before the first that is not positive, and whether none is."""
    even = correlations[:, ::2]
    pairs = even + correlations[:, 1::2]
    envelope = np.minimum.accumulate(pairs, axis=1)
    is_included = envelope[:, :-1] > 0
    last = np.arange(len(pairs)), is_included.sum(axis=1)
    # The even lag of the last pair reduces the variance of the estimate for antithetic chains.
    remainder = np.where(pairs[last] >= 0, even[last], np.maximum(even[last], 0))
    times = 2 * envelope[:, :-1].sum(axis=1, where=is_included) - 1 + remainder
    return np.where(np.isnan(pairs[:, 0]), np.nan, times), envelope[:, -1] > 0
