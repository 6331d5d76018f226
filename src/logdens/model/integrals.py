"""The interface of a term that integrates parameters out. `ld.marginalize` creates such terms."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from typing import Self

import jax
from jax.typing import ArrayLike

from logdens.core.errors import LogdensError
from logdens.model.functions import Function
from logdens.model.wrapped_functions import remove_trees


class Marginalization[ModelT, ScopeT](ABC):
    """The function of a term that replaces all terms that read `effects`, with those parameters integrated out.

    The replaced terms stay in the structure, so removing this term restores the joint model. `covers` holds their
    functions, which identify them across renaming.

    Implementations subclass `Marginalization[Model, Scope]`. Both contain terms, so they are type parameters.
    Methods that take a scope run inside a trace, at that scope's values of the remaining parameters.
    """

    names: tuple[str, ...] = ()
    optional: frozenset[str] = frozenset()

    def __init__(self, effects: Iterable[str], covers: Iterable[Function]) -> None:
        self.effects, self.covered_functions = tuple(effects), frozenset(map(remove_trees, covers))

    def __call__(self, arguments: Mapping[str, object], constants: Sequence[object]) -> Self:
        return self

    def rename_names(self, new_names: Mapping[str, str], new_functions: Mapping[Function, Function]) -> Self:
        """Return a copy for a renamed model. It maps each attribute that is a tuple of names or another integral."""
        renamed = copy.copy(self)
        for attribute, value in vars(self).items():
            if isinstance(value, Marginalization):
                setattr(renamed, attribute, value.rename_names(new_names, new_functions))
            elif isinstance(value, tuple) and all(isinstance(name, str) for name in value):
                setattr(renamed, attribute, tuple(new_names.get(name, name) for name in value))
        renamed.covered_functions = frozenset(new_functions.get(each, each) for each in self.covered_functions)
        return renamed

    @abstractmethod
    def count_factors(self, joint: ModelT) -> int:
        """Return the number of independent factors of the integral."""

    @abstractmethod
    def compute_log_factors(self, scope: ScopeT) -> jax.Array:
        """Return the log of each factor, shaped `(count,)`."""

    def compute_log_integral(self, scope: ScopeT) -> jax.Array:
        """Return the log of the integral. Override this if it has a cheaper gradient than the sum of the factors."""
        return self.compute_log_factors(scope).sum()

    @abstractmethod
    def estimate_error(self, scope: ScopeT) -> jax.Array:
        """Return a scalar bound on the absolute error of `compute_log_integral`; 0 if it is exact."""

    @abstractmethod
    def draw_effects(self, scope: ScopeT, key: jax.Array) -> Mapping[str, jax.Array]:
        """Return one draw of the constrained `effects`, by name, from their conditional posterior."""

    @abstractmethod
    def validate_model(self, model: ModelT) -> None:
        """Raise a `LogdensError` unless the integral can be computed with the data of `model`."""

    @abstractmethod
    def explain_nan(self, model: ModelT, parameters: Mapping[str, ArrayLike]) -> LogdensError | None:
        """Return the error to raise if the integral causes a NaN value or derivative at `parameters`, or None."""

    @abstractmethod
    def describe_method(self, model: ModelT) -> str:
        """Return the method of integration, for the kernel's `repr`."""
