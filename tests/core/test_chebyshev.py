import numpy as np
from numpy.polynomial import chebyshev

from logdens.core.chebyshev import NODE_COUNT, NODES, TO_COEFFICIENTS, WEIGHTS


def test_weights_integrate_monomials_exactly():
    degrees = np.arange(NODE_COUNT + 1)
    expected = (1 + (-1.0) ** degrees) / (degrees + 1)
    np.testing.assert_allclose(NODES ** degrees[:, None] @ WEIGHTS, expected, atol=1e-15)


def test_node_values_give_chebyshev_coefficients():
    expected = np.random.default_rng(0).normal(size=NODE_COUNT)
    np.testing.assert_allclose(chebyshev.chebval(NODES, expected) @ TO_COEFFICIENTS, expected, atol=1e-14)
