"""The types of the values that a kernel takes and returns."""

from collections.abc import Mapping

import jax
import numpy as np
import numpy.typing as npt

# A NumPy array, or a tracer under the caller's `jit`, `grad` or `vmap`.
type Array = np.ndarray | jax.Array
# Bound data. A Python int is static, so that it can set a shape.
type DataValue = np.ndarray | int
# Constrained parameter values by name.
type Point = Mapping[str, npt.ArrayLike]
