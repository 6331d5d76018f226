import itertools

import jax
import numpy as np
import pytest

import logdens as ld

START, TRANSITION = np.array([0.2, 0.5, 0.3]), np.array([[0.7, 0.3, 0.0], [0.1, 0.6, 0.3], [0.2, 0.2, 0.6]])


def test_probabilities_and_draws_match_the_product_of_transitions():
    chain, paths = ld.MarkovChain(START, TRANSITION, 3), np.array(list(itertools.product(range(3), repeat=3)))
    expected = START[paths[:, 0]] * TRANSITION[paths[:, :-1], paths[:, 1:]].prod(1)
    np.testing.assert_allclose(np.exp(chain.log_prob(paths)), expected, rtol=1e-14)
    frequencies = np.bincount(chain.sample(jax.random.key(0), (20_000,)) @ [9, 3, 1], minlength=27) / 20_000
    assert np.all(np.abs(frequencies - expected) <= 4.5 * np.sqrt(expected / 20_000))


def test_invalid_arguments_are_refused():
    with pytest.raises(ld.ModelError, match=r"must end in the shape \(2, 2\)"):
        ld.MarkovChain([0.5, 0.5], TRANSITION, 3)
    with pytest.raises(ld.ModelError, match="transition_matrix must be non-negative and sum to 1"):
        ld.prior(z=ld.MarkovChain(START, TRANSITION.T, 3))()
