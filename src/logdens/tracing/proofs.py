"""Properties of a staged function's outputs in terms of its arguments. Its bound arrays are treated as data."""

import jax
import numpy as np
from jax.extend.core import Literal

from logdens.core.precision import to_numpy
from logdens.tracing.affine import AffineDecomposition
from logdens.tracing.features import OFFSET, Feature
from logdens.tracing.interpreter import LazyEvaluator
from logdens.tracing.jaxprs import find_descendants
from logdens.tracing.one_shot import OneShotProgram
from logdens.tracing.primitives import get_shape
from logdens.tracing.staging import Staged


def find_dependencies(function: Staged, output: int = 0) -> list[int]:
    """Return the indices of the argument leaves that the result's leaf at index `output` depends on."""
    jaxpr, value = function.code.jaxpr, function.code.jaxpr.outvars[output]
    arguments = [] if isinstance(value, Literal) else jaxpr.invars[len(function.arrays) :]
    return [index for index, var in enumerate(arguments) if value in find_descendants(jaxpr.eqns, [var])]


def compute_affine_map(function: Staged, output: int = 0) -> tuple[np.ndarray, list[np.ndarray]] | None:
    """Prove that the result's leaf at index `output` is affine in the arguments, or return None.

    Returns the offset, shaped like that leaf, and for each argument a matrix shaped `(*leaf.shape, argument.size)`:
    the leaf is `offset + sum(matrix @ argument.ravel())`. Call it at the precision that `function` was staged at.
    """
    arguments = function.code.jaxpr.invars[len(function.arrays) :]
    decomposition = _decompose_output(function, output)
    if not set(decomposition.features) <= set(map(Feature, arguments)):
        return None
    arrays = to_numpy(_compute_coefficients(function, output=output))
    coefficients = dict(zip(decomposition.feature_axes, arrays, strict=True))
    offset, *matrices = (
        coefficients[feature] if feature in coefficients else np.zeros((*get_shape(decomposition.value), feature.size))
        for feature in (OFFSET, *map(Feature, arguments))
    )
    return offset[..., 0], matrices


def _decompose_output(function: Staged, output: int) -> AffineDecomposition:
    jaxpr = function.code.jaxpr
    arguments = jaxpr.invars[len(function.arrays) :]
    return AffineDecomposition(jaxpr.eqns, arguments, jaxpr.outvars[output], minimize_features=False)


@OneShotProgram
def _compute_coefficients(function: Staged, *, output: int) -> list[jax.Array]:
    jaxpr, decomposition = function.code.jaxpr, _decompose_output(function, output)
    read = LazyEvaluator(jaxpr.eqns, dict(zip(jaxpr.invars, function.arrays, strict=False)))
    by_feature = decomposition.compute_coefficients(read).by_feature
    return [by_feature[feature] for feature in decomposition.feature_axes]
