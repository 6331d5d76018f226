"""The static part of a kernel's pytree."""

from collections.abc import Hashable, Mapping

import jax

from logdens.core.errors import LogdensError
from logdens.model import queries
from logdens.model.bound import Model
from logdens.model.levels import Levels
from logdens.model.scope import Inputs, Scope
from logdens.model.structure import Structure
from logdens.tracing.fingerprint import compute_array_key


def _evaluate_all_queries(scope: Scope, parameters: Mapping[str, jax.Array]) -> tuple[dict[str, jax.Array], ...]:
    return (
        queries.compute_term_totals(scope, parameters),
        queries.compute_pointwise(scope, {}),
        queries.get_reported_values(scope, {}),
    )


class Identity:
    """Equal for kernels that compute the same, so that a caller's `jit` does not retrace on new lambdas."""

    def __init__(self, structure: Structure, inputs: Inputs, levels: Mapping[str, Levels]) -> None:
        self.structure, self.levels = structure, levels
        self._structure_key = (
            tuple(
                (term.name, term.kind, term.raw, term.normalized, term.function.names)
                for term in structure.terms.values()
            ),
            structure.fixed,
            tuple(levels.items()),
        )
        self._computation_key = _get_computation_key(structure, inputs)

    def __hash__(self) -> int:
        return hash(self._structure_key[:2])

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Identity) or self._structure_key != other._structure_key:
            return False
        return self.structure is other.structure or self._computation_key == other._computation_key


def _get_computation_key(structure: Structure, inputs: Inputs) -> Hashable:
    def trace_key() -> Hashable:
        traced = model.trace_query(_evaluate_all_queries, model.example)
        return traced.code, tuple(map(compute_array_key, traced.arrays))

    try:
        model = Model(structure, inputs, {})
        return model.cache_per_shape("computation_key", trace_key)
    except LogdensError:
        # A kernel that cannot be traced yet, as when data are unbound, is equal only to its own copies.
        return object()
