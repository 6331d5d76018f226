"""Validating the data of each binding, and finding the term that makes a density non-finite."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from logdens.core.errors import DataError, LogdensError, ModelError, format_names
from logdens.core.precision import in_float64, to_numpy
from logdens.distributions.scoring import get_element_mask
from logdens.model import calls, queries
from logdens.model.audit import Audit, evaluate_conditions
from logdens.model.bound import Model
from logdens.model.data import locate_first_true
from logdens.model.label_audit import check_inversions, check_labels
from logdens.model.parameter_layout import ParameterLayout
from logdens.model.scope import Scope
from logdens.tracing.one_shot import OneShotProgram
from logdens.tracing.staging import Staged

_MASK_HINT = "Drop the row, or skip it with .mask() on the likelihood's distribution."


@OneShotProgram
def _find_failed_checks(evaluate_checks: Staged) -> jax.Array:
    return jnp.stack([jnp.any(is_invalid) for is_invalid, _ in evaluate_checks()])


@in_float64
def validate_model(model: Model) -> None:
    """Raise a `DataError` or `ModelError` for any error that does not depend on the parameters."""
    if model.structure.integrals:
        validate_model(model.joint)
        model.verified = model.joint.verified
        for integral in model.structure.integrals.values():
            integral.validate_model(model)
        return
    audit = model.cache_per_shape("audit", lambda: Audit(model))
    check_labels(model)
    check_inversions(model)
    if model.non_finite:
        _check_non_finite(model, audit)
    if audit.checks:
        evaluate_checks = audit.evaluate_checks.bind(model.resident_inputs)
        for check_index in np.flatnonzero(np.asarray(_find_failed_checks(evaluate_checks))).tolist():
            raise audit.create_error(check_index, *map(np.asarray, calls.compute_value(evaluate_checks)[check_index]))
    if model.non_finite:
        _check_non_finite_propagation(model, audit)
    model.verified = audit.verified


def _create_non_finite_error(name: str, data: np.ndarray, is_invalid: np.ndarray, reader: str) -> DataError:
    index, location = locate_first_true(is_invalid)
    description = (
        "a missing value (NaN, None or masked)" if np.isnan(data[index]) else f"an infinite value ({data[index]})"
    )
    return DataError(f"Data {name!r} have {description}{location}, which the {reader} reads. {_MASK_HINT}")


def _broadcast_row_flags(flags: np.ndarray, data: np.ndarray) -> np.ndarray | None:
    """Flags of a term's rows, broadcast to the shape of `data`; None if the two have different rows."""
    if flags.ndim == 0 or flags.shape == data.shape[: flags.ndim]:
        return np.broadcast_to(flags.reshape(flags.shape + (1,) * (data.ndim - flags.ndim)), data.shape)
    return None


class _TermValues[T](NamedTuple):
    """A summand's elementwise log-densities at one point, its constraint violations, and its masks if it has any."""

    log_probs: T
    violations: dict[str, T]
    row_mask: T | None
    element_mask: T | None


def _evaluate_conditions(scope: Scope, z: jax.Array, *, layout: ParameterLayout) -> dict[str, _TermValues[jax.Array]]:
    conditions = evaluate_conditions(scope.set_unconstrained(z, layout), {})
    values = {}
    for term in scope.structure.summands:
        condition, element_mask = conditions[term.name], None
        if condition.mask is not None:
            value = scope.get_observations(term) if term.observes else scope.get_value(term.name)
            element_mask = jnp.broadcast_to(jnp.asarray(get_element_mask(scope.get_distribution(term))), value.shape)
        values[term.name] = _TermValues(
            scope.compute_log_probs(term), condition.violations, condition.mask, element_mask
        )
    return values


def _compute_conditions(model: Model, z: np.ndarray) -> dict[str, _TermValues[np.ndarray]]:
    return jax.tree.map(
        np.asarray, calls.compute_value(model.stage_query(_evaluate_conditions, z, layout=model.layout), z)
    )


def _check_non_finite(model: Model, audit: Audit) -> None:
    """NaN must be masked or tested for, and so must an infinite observation that is not an interval's bound."""
    has_mask = any(metadata.masked for metadata in model.term_metadata.values())
    conditions = _compute_conditions(model, model.create_test_vector()) if has_mask else {}
    for name in model.non_finite:
        data = np.asarray(model.inputs.data[name])
        for term in audit.find_readers(name):
            is_observed = term.observes and term.name == name
            if term not in model.structure.summands or (not is_observed and audit.is_tested_for_nan(name)):
                continue
            metadata = model.term_metadata[term.name]
            allows_infinity = not is_observed or "IntervalCensored" in str(metadata.family)
            is_invalid = np.isnan(data) if allows_infinity else ~np.isfinite(data)
            if metadata.masked:
                *_, row_mask, is_scored = conditions[term.name]
                if is_scored is not None and row_mask is not None and is_scored.shape != data.shape:
                    is_scored = _broadcast_row_flags(np.broadcast_to(row_mask, metadata.shape), data)
                is_invalid &= False if is_scored is None else is_scored
            if is_invalid.any():
                raise _create_non_finite_error(name, data, is_invalid, term.label)


def _evaluate_term_total(scope: Scope, z: jax.Array, *, layout: ParameterLayout, term_name: str) -> jax.Array:
    return scope.set_unconstrained(z, layout).compute_total(scope.structure.terms[term_name])


def _compute_value_and_gradient(model: Model, term: str, z: np.ndarray) -> tuple[float, np.ndarray]:
    total = model.stage_differentiable(_evaluate_term_total, z, layout=model.layout, term_name=term)
    return to_numpy(calls.value_and_grad(total, z))


def _check_non_finite_propagation(model: Model, audit: Audit) -> None:
    """Raise a `DataError` if NaN or infinite data reach the value or the gradient of a term."""
    z = model.create_test_vector()
    conditions = _compute_conditions(model, z)
    for term in model.structure.summands:
        names = [name for name in model.non_finite if term in audit.find_readers(name)]
        if not names:
            continue
        log_probs = conditions[term.name].log_probs
        value, gradient = _compute_value_and_gradient(model, term.name, z)
        # An infinite bound is valid but an infinite covariate is not, and replacing NaN must not change the value.
        is_unaffected = np.isclose(value, model.get_weight(term.name) * log_probs.sum()) and np.isfinite(gradient).all()
        if np.isfinite(log_probs).all() and is_unaffected:
            continue
        for name in names:
            data = np.asarray(model.inputs.data[name])
            rows = _broadcast_row_flags(~np.isfinite(log_probs), data) if not np.isfinite(log_probs).all() else None
            is_invalid = ~np.isfinite(data) & (True if rows is None else rows)
            if is_invalid.any() and not _is_support_violation(data, conditions[term.name]):
                raise _create_non_finite_error(name, data, is_invalid, term.label)


def _is_support_violation(data: np.ndarray, conditions: _TermValues[np.ndarray]) -> bool:
    """Whether a row has zero density at the test point only because its support depends on the parameters."""
    violated = [rule for rule, flags in conditions.violations.items() if flags.any()]
    return not np.isnan(data).any() and bool(violated) and all(rule.startswith("value") for rule in violated)


@in_float64
def create_initialization_error(model: Model, points: np.ndarray) -> LogdensError:
    """The error for a density with no finite value and gradient at any of `points`, shaped `(n, dim)`."""
    z = min(np.asarray(points, np.float64).reshape(len(points), model.dim), key=np.linalg.norm)
    if model.structure.integrals:
        point = calls.compute_value(model.stage_query(queries.constrain_vector, z, layout=model.layout), z)
        errors = (integral.explain_nan(model, point) for integral in model.structure.integrals.values())
        return next(filter(None, errors), None) or create_initialization_error(
            model.joint, np.zeros((len(points), model.joint.dim))
        )
    conditions = _compute_conditions(model, z)
    values = jax.tree.map(
        np.asarray, calls.compute_value(model.stage_query(queries.constrain_vector, z, layout=model.layout), z)
    )
    with np.printoptions(precision=3, threshold=6):
        point_text = ", ".join(
            f"{block.name}={np.array2string(values[block.name])}" for block in model.layout.blocks[:8]
        )
    summary = f"No starting point with a finite density and gradient was found in {len(points)} tries."
    for term in model.structure.summands:
        log_probs = conditions[term.name].log_probs
        if not np.isfinite(log_probs).all():
            index, location = locate_first_true(~np.isfinite(log_probs))
            rules = "".join(
                f" There, the {rule}." for rule, flags in conditions[term.name].violations.items() if flags.any()
            )
            return ModelError(
                f"{summary} The {term.label} is {log_probs[index]}{location} at {point_text}.{rules} "
                "Declare domains that keep the term valid, or give a starting point with init=."
            )
    names = np.array(model.layout.coordinate_names)
    for term in model.structure.summands:
        is_invalid = ~np.isfinite(_compute_value_and_gradient(model, term.name, z)[1])
        if is_invalid.any():
            coordinates = format_names(names[is_invalid][:5].tolist())
            return ModelError(
                f"{summary} The {term.label} has a NaN or infinite gradient in {coordinates} at {point_text}. "
                "Look for sqrt, log or a norm of zero, and for a jnp.where whose unused branch is NaN."
            )
    return ModelError(f"{summary} Give one with init=.")
