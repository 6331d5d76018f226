"""The `Marginalization` over Gaussian effects that reads sufficient statistics instead of rows."""

import functools
import math
from collections.abc import Iterable, Mapping
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from logdens.core.aliases import TreeStructure
from logdens.core.errors import LogdensError
from logdens.distributions.derivatives import mask_invalid
from logdens.marginalization.batches import HostSampledIntegral, map_sequentially
from logdens.marginalization.effects import EffectScope
from logdens.marginalization.summarized import elimination
from logdens.marginalization.summarized.summary import GaussianSummary
from logdens.marginalization.summarized.terms import GaussianTerms
from logdens.model.bound import Model
from logdens.model.draws import Draws, map_draws
from logdens.model.functions import Function
from logdens.model.scope import Inputs, Scope


class SummarizedIntegral(HostSampledIntegral):
    """The exact integral of `terms`. The constants of the term called `name` are the leaves of a `GaussianSummary`.

    It is valid only with the data that were summarized, and only in float64.
    """

    def __init__(self, name: str, terms: GaussianTerms, covers: Iterable[Function], structure: TreeStructure) -> None:
        super().__init__(terms.effects, covers)
        self._name, self._terms, self._summary_structure = name, terms, structure
        self._sizes = list(map(math.prod, terms.shapes))

    def count_factors(self, joint: Model) -> int:
        return 1

    def compute_log_factors(self, scope: Scope) -> jax.Array:
        summary, (atoms, opaque_arrays, invalid_flags) = self._get_summary(scope.inputs), self._evaluate_atoms(scope)
        value = elimination.compute_log_integral(summary, atoms)[0]
        for weights, array in zip(summary.opaque_weights, opaque_arrays, strict=True):
            value += jnp.sum(jnp.where(weights != 0, weights * array, 0.0))
        return mask_invalid(functools.reduce(jnp.logical_or, invalid_flags, jnp.array(False)), value)[None]

    def estimate_error(self, scope: Scope) -> jax.Array:
        return elimination.compute_log_integral(self._get_summary(scope.inputs), self._evaluate_atoms(scope)[0])[1]

    def draw_effects(self, scope: Scope, key: jax.Array) -> Mapping[str, jax.Array]:
        return self.transform_noise(scope, jax.random.normal(key, (sum(self._sizes),)))[0]

    def draw_batch(self, model: Model, parameters: Draws, rng: np.random.Generator) -> tuple[Draws, np.ndarray]:
        noise = rng.standard_normal((*next(iter(parameters.values())).shape[:2], sum(self._sizes)))
        transform = model.stage_query(_transform_noise, model.example, noise[0, 0], integral=self)
        effects, log_density = map_draws(transform, (parameters, noise))
        return effects, log_density

    def transform_noise(self, scope: Scope, noise: jax.Array) -> tuple[Mapping[str, jax.Array], jax.Array]:
        """Return the draw of the effects for a standard normal vector, and its unconstrained log-density."""
        summary = jax.tree.map(jnp.asarray, self._get_summary(scope.inputs))
        transform = map_sequentially(elimination.transform_noise)
        vector, log_density = transform(summary, self._evaluate_atoms(scope)[0], noise)
        parts = jnp.split(vector, np.cumsum(self._sizes)[:-1])
        arrays = {n: part.reshape(s) for n, part, s in zip(self.effects, parts, self._terms.shapes, strict=True)}
        inner = EffectScope(scope, arrays, self.effects)
        return inner.values, log_density - inner.log_scale

    def validate_model(self, model: Model) -> None:
        """The data were validated with the joint model."""

    def explain_nan(self, model: Model, parameters: Mapping[str, ArrayLike]) -> LogdensError | None:
        return None

    def describe_method(self, model: Model) -> str:
        return f"exact, {sum(self._sizes):,} jointly normal effects"

    def _get_summary(self, inputs: Inputs) -> GaussianSummary[jax.Array]:
        return jax.tree.unflatten(self._summary_structure, inputs.constants[self._name])

    def _evaluate_atoms(self, scope: Scope) -> tuple[jax.Array, list[jax.Array], list[jax.Array]]:
        constants = {name: arrays for name, arrays in scope.inputs.constants.items() if name != self._name}
        return self._terms.evaluate_atoms(scope, replace(scope.inputs, constants=constants))


def _transform_noise(
    scope: Scope, parameters: Mapping[str, jax.Array], noise: jax.Array, *, integral: SummarizedIntegral
) -> tuple[Mapping[str, jax.Array], jax.Array]:
    return integral.transform_noise(scope.set_parameters(parameters), noise)
