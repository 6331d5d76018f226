"""The `Marginalization` over Gaussian effects that may be crossed, nested or serially correlated."""

from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from logdens.core.errors import LogdensError, NormalizationError, format_names
from logdens.core.precision import in_float64
from logdens.marginalization.errors import format_point
from logdens.marginalization.gaussian.quadratic import GaussianSolution, compute_log_integral, solve_gaussian
from logdens.marginalization.gaussian.terms import QuadraticTerms
from logdens.model import calls
from logdens.model.bound import Model
from logdens.model.integrals import Marginalization
from logdens.model.scope import Scope


class GaussianIntegral(Marginalization[Model, Scope]):
    """The exact integral over all `effects` at once. It has one factor."""

    def count_factors(self, joint: Model) -> int:
        return 1

    def compute_log_factors(self, scope: Scope) -> jax.Array:
        return _GaussianEvaluation(scope, self.effects).compute_log_integral()[None]

    def estimate_error(self, scope: Scope) -> jax.Array:
        return _GaussianEvaluation(scope, self.effects).solve_system().error

    def draw_effects(self, scope: Scope, key: jax.Array) -> Mapping[str, jax.Array]:
        return _GaussianEvaluation(scope, self.effects).draw_effects(key)

    def validate_model(self, model: Model) -> None:
        self.get_block_sizes(model.joint)

    @in_float64
    def explain_nan(self, model: Model, parameters: Mapping[str, ArrayLike]) -> LogdensError | None:
        point = {name: np.asarray(parameters[name]) for name in model.structure.parameters}
        has_failed = model.stage_query(_has_failed_solution, model.example, effects=self.effects)
        if not calls.compute_value(has_failed, point):
            return None
        return NormalizationError(
            f"The integral over {format_names(self.effects)} is infinite or lost to rounding at "
            f"{format_point(point) or 'the fixed values'}. Either no term constrains some combination of the effects, "
            "as with two flat intercepts, or the model's scales differ by more than about 1e11. Give the effects a "
            "proper prior."
        )

    def describe_method(self, model: Model) -> str:
        return f"exact, {sum(self.get_block_sizes(model.joint)):,} jointly normal effects"

    def get_block_sizes(self, joint: Model) -> tuple[int, int]:
        """Return the orders of the precision matrix's banded and dense blocks, or raise if there is no such form."""
        banded, dense = joint.trace_query(_trace_blocks, joint.example, effects=self.effects).shapes
        return banded.size, dense.size


class _GaussianEvaluation:
    """The integral at the parameters of one scope, inside a trace."""

    def __init__(self, scope: Scope, effects: tuple[str, ...]) -> None:
        self._terms = QuadraticTerms(scope, effects)
        self._form, operands = self._terms.build_form()
        self.value_at_zero = jnp.where(
            self._terms.has_invalid_argument(), -jnp.inf, self._form(operands, jnp.zeros(self._form.size))
        )
        # NaN in a masked row would reach the derivatives as 0 * NaN. Any other NaN shows in `value_at_zero`.
        self._operands = [jnp.where(jnp.isnan(each), jnp.ones_like(each), each) for each in operands]

    def solve_system(self) -> GaussianSolution:
        return solve_gaussian(self._form, self._operands)

    def compute_log_integral(self) -> jax.Array:
        value = compute_log_integral(self._form, self._operands)
        return jnp.where(jnp.isfinite(self.value_at_zero), value, jax.lax.stop_gradient(self.value_at_zero))

    def draw_effects(self, key: jax.Array) -> Mapping[str, jax.Array]:
        solution = self.solve_system()
        vector = solution.mode + solution.factor.scale_noise(jax.random.normal(key, solution.mode.shape))
        is_defined = jnp.isfinite(solution.log_integral + self.value_at_zero)
        return self._terms.constrain_effects(jnp.where(is_defined, vector, jnp.nan))


def _trace_blocks(
    scope: Scope, parameters: Mapping[str, jax.Array], *, effects: tuple[str, ...]
) -> tuple[jax.Array, jax.Array]:
    terms = QuadraticTerms(scope.set_parameters(parameters), effects)
    return jnp.zeros(terms.size - terms.dense_size), jnp.zeros(terms.dense_size)


def _has_failed_solution(scope: Scope, parameters: Mapping[str, jax.Array], *, effects: tuple[str, ...]) -> jax.Array:
    evaluation = _GaussianEvaluation(scope.set_parameters(parameters), effects)
    return jnp.isfinite(evaluation.value_at_zero) & jnp.isnan(evaluation.solve_system().log_integral)
