"""The choice between the grouped and the Gaussian integral, for a kernel whose data are not bound yet."""

from collections.abc import Iterable, Mapping

import jax
from jax.typing import ArrayLike

from logdens.core.errors import LogdensError
from logdens.marginalization.errors import UnsupportedStructureError
from logdens.marginalization.gaussian.integral import GaussianIntegral
from logdens.marginalization.grouped.integral import GroupedIntegral
from logdens.model.bound import Model
from logdens.model.functions import Function
from logdens.model.integrals import Marginalization
from logdens.model.scope import Scope


class DeferredIntegral(Marginalization[Model, Scope]):
    """An integral whose method is selected for each shape of the data, since traces cannot depend on their values.

    The method is the Gaussian one if it applies and the groups may be coupled. A single name in `index_names` declares
    that the likelihoods separate, which the grouped method then checks at every binding.
    """

    def __init__(self, effects: Iterable[str], covers: Iterable[Function], index_names: Iterable[str]) -> None:
        super().__init__(effects, covers)
        self.index_names = tuple(index_names)
        self._grouped = GroupedIntegral(self.effects, self.covered_functions, self.index_names)
        self._gaussian = GaussianIntegral(self.effects, self.covered_functions)

    def count_factors(self, joint: Model) -> int:
        return self._select_method(joint).count_factors(joint)

    def compute_log_factors(self, scope: Scope) -> jax.Array:
        return self._select_method(_build_joint(scope)).compute_log_factors(scope)

    def compute_log_integral(self, scope: Scope) -> jax.Array:
        return self._select_method(_build_joint(scope)).compute_log_integral(scope)

    def estimate_error(self, scope: Scope) -> jax.Array:
        return self._select_method(_build_joint(scope)).estimate_error(scope)

    def draw_effects(self, scope: Scope, key: jax.Array) -> Mapping[str, jax.Array]:
        return self._select_method(_build_joint(scope)).draw_effects(scope, key)

    def validate_model(self, model: Model) -> None:
        self._select_method(model.joint).validate_model(model)

    def explain_nan(self, model: Model, parameters: Mapping[str, ArrayLike]) -> LogdensError | None:
        return self._select_method(model.joint).explain_nan(model, parameters)

    def describe_method(self, model: Model) -> str:
        return self._select_method(model.joint).describe_method(model)

    def _select_method(self, joint: Model) -> Marginalization[Model, Scope]:
        def select_once() -> Marginalization[Model, Scope]:
            try:
                self._gaussian.get_block_sizes(joint)
            except UnsupportedStructureError:
                return self._grouped
            try:
                terms = self._grouped.find_unproved_terms(joint)
            except UnsupportedStructureError:
                return self._gaussian
            may_be_coupled = any(term.kind == "prior" or len(self.index_names) != 1 for term in terms)
            return self._gaussian if may_be_coupled else self._grouped

        return joint.cache_per_shape(self, select_once)


def _build_joint(scope: Scope) -> Model:
    return Model(scope.structure.joint, scope.inputs, {})
