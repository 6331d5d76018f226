"""The `Marginalization` over one conjugate vector that `sample` uses: the cheapest form of the closed-form integral."""

from collections.abc import Mapping

import jax
import numpy as np

from logdens.marginalization.batches import HostSampledIntegral
from logdens.marginalization.grouped.conjugate_pairs import ConjugateEvaluation, match_conjugate_pair
from logdens.marginalization.grouped.integral import GroupedIntegral
from logdens.model.bound import Model
from logdens.model.draws import Draws, map_draws
from logdens.model.scope import Scope


class ConjugateIntegral(GroupedIntegral, HostSampledIntegral):
    """The integral over one vector for which `is_conjugate` is true."""

    def compute_log_integral(self, scope: Scope) -> jax.Array:
        return _create_evaluation(scope, self.effects).compute_from_statistics()

    def draw_batch(self, model: Model, parameters: Draws, rng: np.random.Generator) -> tuple[Draws, np.ndarray]:
        describe_posterior = model.stage_query(_describe_posterior, model.example, effects=self.effects)
        first, second, log_normalizer = map_draws(describe_posterior, parameters)
        limits = np.finfo(np.float64)
        # A draw that has rounded to a bound would have no unconstrained value.
        if model.term_metadata[self.effects[0]].family == "Beta":
            values = rng.beta(first, second).clip(limits.tiny, 1 - limits.epsneg)
            second_statistic = np.log1p(-values)
        else:
            values = np.maximum(rng.standard_gamma(first) / second, limits.tiny)
            second_statistic = -values
        log_kernel = np.vecdot(first, np.log(values)) + np.vecdot(second, second_statistic)
        return {self.effects[0]: values}, log_kernel - log_normalizer

    def describe_method(self, model: Model) -> str:
        return f"exact, conjugate {model.term_metadata[self.effects[0]].family} prior"


def is_conjugate(model: Model, name: str) -> bool:
    """Return whether the vector `name` of a joint `model` is proved conjugate to all terms that read it."""
    if name not in model.term_metadata or model.term_metadata[name].family not in ("Beta", "Gamma"):
        return False
    return bool(model.trace_query(_describe_posterior, model.example, effects=(name,)).shapes)


def _create_evaluation(scope: Scope, effects: tuple[str, ...]) -> ConjugateEvaluation:
    evaluation = match_conjugate_pair(scope, effects)
    assert evaluation is not None
    return evaluation


def _describe_posterior(
    scope: Scope, parameters: Mapping[str, jax.Array], *, effects: tuple[str, ...]
) -> tuple[jax.Array, ...]:
    evaluation = match_conjugate_pair(scope.set_parameters(parameters), effects)
    return evaluation.describe_posterior() if evaluation else ()
