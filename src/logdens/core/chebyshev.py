"""The Clenshaw-Curtis rule on [-1, 1] that every adaptive panel quadrature uses.

Both endpoints are nodes, so no discontinuity can lie undetected between the last node of a panel and its boundary.
The arrays are shared: pass a copy to JAX, which caches an array object's converted dtype while a trace refers to it.
"""

import numpy as np
from numpy.polynomial import chebyshev

NODE_COUNT = 17
# Chebyshev points of the second kind, ascending.
NODES: np.ndarray = chebyshev.chebpts2(NODE_COUNT)
# `values @ TO_COEFFICIENTS` are the Chebyshev coefficients, by ascending degree, of the interpolant at `NODES`.
TO_COEFFICIENTS: np.ndarray = np.linalg.inv(chebyshev.chebvander(NODES, NODE_COUNT - 1)).T
# `values @ WEIGHTS` is the integral of that interpolant.
WEIGHTS: np.ndarray = TO_COEFFICIENTS @ [0 if degree % 2 else 2 / (1 - degree**2) for degree in range(NODE_COUNT)]
