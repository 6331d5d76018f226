import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import ndtri
from scipy.stats import rankdata

from logdens.results.ranks import SortedRows


@given(count=st.integers(2, 300), shift=st.sampled_from([0, -1e14, 1e14]), decimals=st.integers(0, 9))
def test_scores_and_quantiles_match_scipy_with_ties_and_close_values(count, shift, decimals):
    values = shift + np.random.default_rng(count).normal(size=(3, count)).round(decimals)
    ordered = SortedRows(values)
    distances = np.abs(values - np.median(values, axis=1, keepdims=True))
    for actual, source in [(ordered.compute_normal_scores(), values), (ordered.compute_folded_scores(), distances)]:
        np.testing.assert_array_equal(actual, ndtri((rankdata(source, axis=1) - 3 / 8) / (count + 1 / 4)))
    probabilities = [0, 0.05, 0.5, 1]
    np.testing.assert_allclose(ordered.get_quantiles(probabilities), np.quantile(values, probabilities, axis=1), 1e-14)
