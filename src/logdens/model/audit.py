"""The checks that a model's data must pass, derived from its trace once for each data shape."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Var

from logdens.core.errors import DataError, LogdensError, ModelError, format_names
from logdens.distributions.scoring import find_violations, get_row_mask
from logdens.model.bound import Model
from logdens.model.data import locate_first_true
from logdens.model.functions import find_tracers, get_static_data
from logdens.model.missing import is_tested_for_nan
from logdens.model.scope import Scope
from logdens.model.terms import Term
from logdens.tracing.broadcasts import find_outer_products
from logdens.tracing.indices import IndexUse, find_index_uses
from logdens.tracing.jaxprs import Atom, extract_jaxpr, filter_variables, find_descendants
from logdens.tracing.staging import Staged, stage_function

# A fixed value may lie on its domain's boundary. A step of this relative size distinguishes that from outside.
_BOUNDARY_TOLERANCE = 1e-9


@dataclass(frozen=True)
class DataCheck:
    """`compute(*operands)` returns flags of invalid elements and values for `error(location, value)` to report."""

    operands: Sequence[Atom]
    compute: Callable[..., tuple[jax.Array, jax.Array]]
    error: Callable[[str, object], LogdensError]


class TermConditions[T](NamedTuple):
    """What validation reads of one term. `T` is an array, or the variable for it in a jaxpr."""

    outputs: list[T]  # The traced arrays in the result of the term's function.
    violations: dict[str, T]  # For each constraint, which elements violate it.
    mask: T | None = None
    observations: T | None = None


def evaluate_conditions(scope: Scope, parameters: Mapping[str, jax.Array]) -> dict[str, TermConditions[jax.Array]]:
    """The conditions of each term at `parameters`, by name."""
    scope.set_parameters(parameters)
    conditions: dict[str, TermConditions[Any]] = {}
    for term in scope.structure.terms.values():
        if term.kind == "derived" or term.raw:
            result = scope.get_result(term) if term.kind == "derived" or term in scope.structure.summands else None
            conditions[term.name] = TermConditions(find_tracers(result), {})
        elif term in scope.structure.summands:
            distribution = scope.get_distribution(term)
            observations = scope.get_observations(term) if term.observes else None
            mask = get_row_mask(distribution)
            conditions[term.name] = TermConditions(
                find_tracers(distribution),
                {rule: jnp.asarray(flags) for rule, flags in find_violations(distribution, observations).items()},
                None if mask is None else jnp.asarray(mask, bool),
                observations,
            )
    for name in scope.structure.fixed:
        prior, value = scope.get_prior(name), scope.get_value(name)
        steps = (0,) if prior.support.is_discrete else (0, _BOUNDARY_TOLERANCE, -_BOUNDARY_TOLERANCE)
        is_outside = reduce(jnp.logical_and, [~prior.support(value + step * (1 + jnp.abs(value))) for step in steps])
        condition = conditions.setdefault(scope.structure.owners[name].name, TermConditions([], {}))
        condition.violations[f"fixed value of {name!r} must lie in its domain"] = is_outside
    return conditions


class Audit:
    """The checks that depend only on the inputs. `evaluate_checks(inputs)` returns the flags and values of each."""

    def __init__(self, model: Model) -> None:
        traced = model.trace_query(evaluate_conditions, model.example)
        self._jaxpr = jaxpr = traced.code.jaxpr
        self._structure = model.structure
        input_count = len(jaxpr.invars) - len(model.layout)
        inputs = jax.tree.unflatten(jax.tree.structure(model.inputs), jaxpr.invars[len(traced.arrays) : input_count])
        self._data = inputs.data
        self._data_names = {var: name for name, var in inputs.data.items()}
        self._producers = {var: eqn for eqn in jaxpr.eqns for var in eqn.outvars}
        self._parameter_dependents = find_descendants(jaxpr.eqns, jaxpr.invars[input_count:])
        self._conditions = jax.tree.unflatten(traced.code.result, jaxpr.outvars)
        self._sources = {name: self._find_ancestors(condition.outputs) for name, condition in self._conditions.items()}
        self._reject_outer_products(traced.arrays)
        self.verified = {
            name: frozenset(
                rule for rule, flags in condition.violations.items() if self._is_parameter_independent(flags)
            )
            for name, condition in self._conditions.items()
        }
        self.checks = [*self._create_static_data_checks(), *self._create_index_checks(), *self._create_rule_checks()]
        check_jaxpr = extract_jaxpr(
            jaxpr.eqns, jaxpr.invars[:input_count], [atom for check in self.checks for atom in check.operands]
        )

        def evaluate_checks(*arrays: jax.Array) -> list[tuple[jax.Array, jax.Array]]:
            values = iter(jax.core.eval_jaxpr(check_jaxpr, (), *arrays))
            return [check.compute(*(next(values) for _ in check.operands)) for check in self.checks]

        self.evaluate_checks: Staged = stage_function(evaluate_checks, *(var.aval for var in check_jaxpr.invars)).bind(
            traced.arrays
        )

    def create_error(self, check_index: int, is_invalid: np.ndarray, values: np.ndarray) -> LogdensError:
        """The error for a check that failed."""
        index, location = locate_first_true(is_invalid)
        values_to_report = values[index] if values.shape[: is_invalid.ndim] == is_invalid.shape else values
        return self.checks[check_index].error(location, values_to_report.tolist())

    def find_readers(self, name: str) -> list[Term]:
        """The terms that use the data called `name`."""
        terms = [self._structure.terms[term] for term in self._conditions]
        return [term for term in terms if term.name == name or self._data[name] in self._sources[term.name]]

    def is_tested_for_nan(self, name: str) -> bool:
        """Whether the model's functions apply `isnan` or `isfinite` to the data called `name`."""
        outputs = [atom for condition in self._conditions.values() for atom in condition.outputs]
        return is_tested_for_nan(
            extract_jaxpr(self._jaxpr.eqns, self._jaxpr.invars, outputs), self._data[name], self._parameter_dependents
        )

    def _find_dependent_terms(self, value: Atom) -> list[Term]:
        return [self._structure.terms[name] for name, sources in self._sources.items() if value in sources]

    def _is_parameter_independent(self, atom: Atom) -> bool:
        return self._parameter_dependents.isdisjoint(filter_variables([atom]))

    def _find_source_data(self, atoms: Sequence[Atom]) -> list[str]:
        return sorted(self._data_names[var] for var in self._find_ancestors(atoms) if var in self._data_names)

    def _find_ancestors(self, atoms: Sequence[Atom]) -> set[Var]:
        """Like `find_ancestors`, without a pass over all equations, which would be quadratic in the number of terms."""
        ancestors: set[Var] = set()
        pending = filter_variables(atoms)
        while pending:
            if (var := pending.pop()) not in ancestors:
                ancestors.add(var)
                pending += filter_variables(self._producers[var].invars) if var in self._producers else ()
        return ancestors

    def _reject_outer_products(self, constants: Sequence[jax.Array]) -> None:
        """Shapes (n, 1) and (n,) broadcast to n * n terms, which a sum inside the function would hide."""
        for product in find_outer_products(self._jaxpr, constants):
            for term in self._find_dependent_terms(product.result):
                data = [name for name, var in self._data.items() if var in product.column_sources]
                source, rows = f" computed from data {format_names(data)}" if data else "", product.row_count
                raise (DataError if data else ModelError)(
                    f"In the {term.label}, a column of shape ({rows}, 1){source} is broadcast against a vector of "
                    f"shape ({rows},), so each row counts {rows} times. Flatten the column with .ravel(). If all pairs "
                    "are intended, write jnp.ravel(column)[:, None] inside the function."
                )

    def _create_static_data_checks(self) -> list[DataCheck]:
        """Data whose values a function read while it was built must keep those values."""
        checks = {}
        for term in self._structure.terms.values():
            for name, expected in get_static_data(term.function).items():
                if name not in self._data:  # A Python int, which the function compares itself.
                    continue
                compute, error = partial(_find_differences, expected), partial(create_static_data_error, name)
                checks[name] = DataCheck([self._data[name]], compute, error)
        return list(checks.values())

    def _create_rule_checks(self) -> list[DataCheck]:
        checks = []
        for name, condition in self._conditions.items():
            for rule, flags in sorted(condition.violations.items(), key=lambda item: item[0].startswith("value")):
                if rule in self.verified[name]:
                    values_to_report = condition.observations if rule.startswith("value") else flags
                    error = partial(
                        _create_rule_error, self._structure.terms[name], rule, self._find_source_data([flags])
                    )
                    checks.append(DataCheck([flags, values_to_report], lambda flags, values: (flags, values), error))
        return checks

    def _create_index_checks(self) -> list[DataCheck]:
        checks = []
        for use in find_index_uses(self._jaxpr, self._parameter_dependents):
            data = self._find_source_data(use.operands)
            terms = self._find_dependent_terms(use.result)
            if not terms or (use.wraps and not data):
                continue
            masks = [self._conditions[term.name].mask for term in terms if term.kind != "derived"]
            if any(mask is None or not self._is_parameter_independent(mask) for mask in masks):
                masks = []
            error = partial(_create_index_error, terms[0], use.size, data)
            checks.append(DataCheck([*use.operands, *masks], partial(_find_out_of_range, use), error))
        return checks


def _find_differences(expected: np.ndarray, actual: jax.Array) -> tuple[jax.Array, jax.Array]:
    return (actual != expected) & ~(jnp.isnan(actual) & np.isnan(expected)), actual


def create_static_data_error(name: str, location: str, value: object) -> DataError:
    """The error for new values of data that a NumPyro model reads with NumPy or Python."""
    return DataError(
        f"Data {name!r} changed to {value}{location}, but the NumPyro model reads their values with NumPy or Python, "
        "so they are fixed. Call ld.from_numpyro with the new data, or pass what the model computes from them, such "
        "as a number of groups, as an argument."
    )


def _find_out_of_range(use: IndexUse, *operands: jax.Array) -> tuple[jax.Array, jax.Array]:
    index, masks = use.read(*operands[: len(use.operands)]), operands[len(use.operands) :]
    is_invalid = (index < 0) | (index >= use.size)
    if masks and all(mask.shape == is_invalid.shape for mask in masks):
        is_invalid &= reduce(jnp.logical_or, masks)
    return is_invalid, index


def _create_index_error(term: Term, size: int, data: list[str], location: str, index: int) -> LogdensError:
    problem = f"the index {index}{location} on an axis of length {size}, which takes 0 to {size - 1}."
    if not data:
        return ModelError(f"The {term.label} uses {problem} Correct the index, or the shape of what it indexes.")
    hint = (
        "Drop or .mask() the rows that have no group."
        if index < 0
        else "If the codes start at 1, subtract 1, or bind labels; otherwise enlarge what they index."
    )
    return DataError(f"In the {term.label}, data {format_names(data)} give {problem} {hint}")


def _create_rule_error(term: Term, rule: str, data: list[str], location: str, value: object) -> LogdensError:
    if rule.startswith("value"):
        return DataError(
            f"Data {term.name!r} hold {value}{location}, outside the support of the {term.label}: the {rule}. "
            "Correct the data, skip the row with .mask(), or choose another distribution."
        )
    if data:
        return DataError(
            f"In the {term.label}, the {rule}, which data {format_names(data)} violate{location}. Correct them."
        )
    return ModelError(f"In the {term.label}, the {rule}, which is violated{location}. Correct that argument.")
