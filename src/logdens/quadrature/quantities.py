"""Functions of the parameters whose moments or marginals are computed, as functions of the unconstrained vector."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree

from logdens.model.bound import Model
from logdens.model.flat_values import stage_from_constrained, stage_from_unconstrained
from logdens.model.parameter_layout import ParameterLayout
from logdens.model.scope import Scope
from logdens.quadrature.integrand import COMPARISON_PRIMITIVES, stage_switching_functions
from logdens.tracing.batch_evaluation import evaluate_at_points
from logdens.tracing.staging import Staged, stage_function


@dataclass(frozen=True, eq=False)
class Quantity:
    """A vector-valued function of the parameters.

    `function` takes the unconstrained vector. `stage_constrained()` is the same function of a dict of parameters.
    """

    function: Staged
    stage_constrained: Callable[[], Staged]
    model: Model

    @staticmethod
    def from_names(model: Model, names: Sequence[str]) -> "Quantity":
        """The concatenated elements of the parameters and derived quantities `names`."""
        return Quantity(stage_from_unconstrained(model, names), lambda: stage_from_constrained(model, names), model)

    @staticmethod
    def from_function(model: Model, function: Staged) -> "Quantity":
        """The concatenated leaves of `function`, which takes the dict of parameters."""

        def flatten_result(constrain: Staged, function: Staged, z: jax.Array) -> jax.Array:
            return ravel_pytree(jax.tree.map(lambda leaf: jnp.asarray(leaf, float), function(constrain(z))))[0]

        constrain = model.stage_query(_constrain_parameters, model.unconstrained_example, layout=model.layout)
        flattened = stage_function(flatten_result, constrain, function, model.unconstrained_example).bind(
            constrain, function
        )
        return Quantity(flattened, lambda: function, model)

    @property
    def size(self) -> int:
        return self.function.shapes.size

    def __call__(self, points: np.ndarray) -> np.ndarray:
        """The `(size, n)` values at `(n, dim)` `points`."""
        return evaluate_at_points(self.function, points).T

    def differentiate_element(self, index: int, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The `(n,)` values and `(n, dim)` gradients of element `index`."""
        example, key = np.zeros(self.model.dim + 1), (_differentiate_element, self.function.code)
        staged = self.model.cache_per_shape(key, lambda: stage_function(_differentiate_element, self.function, example))
        results = evaluate_at_points(staged.bind(self.function), np.column_stack([points, np.full(len(points), index)]))
        return results[:, 0], results[:, 1:]

    @cached_property
    def switching_functions(self) -> Staged | None:
        """The functions whose zeros locate its discontinuities. None if only the bijections contain comparisons."""
        equations = self.stage_constrained().code.jaxpr.eqns
        has_comparison = any(eqn.primitive.name in COMPARISON_PRIMITIVES for eqn in equations)
        return stage_switching_functions(self.function, self.model.dim) if has_comparison else None


def _differentiate_element(function: Staged, point_and_index: jax.Array) -> jax.Array:
    # The index is an argument, so that all elements share one compiled program.
    value, gradient = jax.value_and_grad(lambda z: function(z)[point_and_index[-1].astype(int)])(point_and_index[:-1])
    return jnp.append(value, gradient)


def _constrain_parameters(scope: Scope, z: jax.Array, *, layout: ParameterLayout) -> dict[str, jax.Array]:
    scope.set_unconstrained(z, layout)
    return {block.name: scope.get_value(block.name) for block in layout}
