"""NumPyro's constraints as readable rules, and masks of the rows that violate them."""

import functools
import operator
import re
from collections.abc import Iterable

import jax
import jax.numpy as jnp
import numpy as np
from numpyro.distributions import constraints

from logdens.distributions.arguments import Numeric, Shape, as_operand, get_array_module, is_concrete
from logdens.distributions.columns import all_columns, sum_columns
from logdens.distributions.domains import OrderedInterval, get_base_constraint, get_bounds, get_interior_point

# By rule, such as "scale must be positive", a mask that is true where the rule is violated.
Violations = dict[str, jax.Array]

# The largest error of probabilities and correlations that were stored in float32, or rounded to six decimals.
ROUNDING_TOLERANCE = 1e-5


def merge_violations(groups: Iterable[Violations]) -> Violations:
    """Merge `groups`. A rule that occurs twice is violated where either mask is true."""
    merged: Violations = {}
    for violations in groups:
        for rule, is_invalid in violations.items():
            merged[rule] = merged[rule] | is_invalid if rule in merged else is_invalid
    return merged


def union_violations(masks: Iterable[jax.Array]) -> jax.Array | None:
    """Return the elementwise OR of `masks`, or None if all are concrete and false."""
    possible_masks = [is_invalid for is_invalid in masks if not is_concrete(is_invalid) or np.any(is_invalid)]
    return functools.reduce(operator.or_, possible_masks) if possible_masks else None


def reduce_over_event(violations: Violations, event_dim: int) -> Violations:
    """Reduce each mask with `any` over its last `event_dim` dimensions."""
    if not event_dim:
        return violations
    return {
        rule: is_invalid.any(tuple(range(-min(event_dim, is_invalid.ndim), 0)))
        for rule, is_invalid in violations.items()
    }


def find_constraint_violations(name: str, constraint: constraints.Constraint, value: jax.Array) -> Violations:
    """Find where `value` violates `constraint`. Rules on the value alone are separate from rules on the bounds."""
    base_constraint = get_base_constraint(constraint)
    conditions = {
        f"{name} must {rule}": ~is_satisfied
        for rule, is_satisfied in _evaluate_conditions(base_constraint, value).items()
    }
    return reduce_over_event(conditions, constraint.event_dim - base_constraint.event_dim)


def is_integer(value: jax.Array) -> jax.Array:
    """Whether each element of `value` is a finite integer."""
    xp = get_array_module(value)
    return (xp.floor(value) == value) & xp.isfinite(value)


def equals_constant(x: jax.Array, constant: jax.Array | None) -> jax.Array:
    """Whether `x` equals `constant`, or is that non-integer constant rounded to float32. False for None."""
    if constant is None:
        return as_operand(np.False_)
    rounded = jax.lax.reduce_precision(jax.lax.stop_gradient(jnp.asarray(constant)), exponent_bits=8, mantissa_bits=23)
    return (x == constant) | ((x == rounded) & (jnp.floor(x) != x))


def get_feasible_value(constraint: constraints.Constraint, shape: Shape) -> Numeric:
    """Return a value that satisfies `constraint` and broadcasts to `shape`, or to the shape of the bounds."""
    base_constraint = get_base_constraint(constraint)
    if bounds := get_bounds(base_constraint):
        return bounds[0] if base_constraint.is_discrete else get_interior_point(*bounds)
    return base_constraint.feasible_like(jnp.zeros(shape))


def _evaluate_conditions(constraint: constraints.Constraint, value: jax.Array) -> dict[str, jax.Array]:
    xp = get_array_module(value)
    if constraint is constraints.real:
        return {"be finite": xp.isfinite(value)}
    if constraint is constraints.positive:
        return {"be positive and finite": (value > 0) & (value < np.inf)}
    if constraint is constraints.nonnegative:
        return {"be finite and not negative": (value >= 0) & (value < np.inf)}
    if constraint is constraints.boolean:
        return {"be 0 or 1": (value == 0) | (value == 1)}
    if constraint is constraints.nonnegative_integer:
        return {"be a whole number, 0 or more": is_integer(value) & (value >= 0)}
    if constraint is constraints.simplex:
        return {
            "be non-negative and sum to 1": all_columns(value >= 0) & (abs(sum_columns(value) - 1) < ROUNDING_TOLERANCE)
        }
    if constraint is constraints.corr_cholesky:
        unit_rows = (abs((value * value).sum(-1) - 1) < ROUNDING_TOLERANCE).all(-1)
        return {"be the lower Cholesky factor of a correlation matrix": unit_rows & _is_cholesky_factor(value)}
    if constraint is constraints.lower_cholesky:
        return {"be lower triangular with a positive diagonal": _is_cholesky_factor(value)}
    if constraint is constraints.ordered_vector:
        return {"be increasing": constraint(value) & xp.isfinite(value).all(-1)}
    if isinstance(constraint, OrderedInterval) or constraint is constraints.positive_ordered_vector:
        return {"be increasing and within its bounds": constraint(value)}
    if bounds := get_bounds(constraint):
        type_condition = (
            {"be a whole number": is_integer(value)} if constraint.is_discrete else {"be finite": xp.isfinite(value)}
        )
        # NumPyro's constraints pick NumPy by the value alone, which fails on traced bounds.
        checked = value if all(map(is_concrete, bounds)) else jnp.asarray(value)
        return type_condition | {f"lie {_format_bounds(*bounds)}": constraint(checked)}
    constraint_name = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", type(constraint).__name__.strip("_")).lower()
    return {f"meet the constraint '{constraint_name}'": constraint(jnp.asarray(value))}


def _is_cholesky_factor(matrix: jax.Array) -> jax.Array:
    size = matrix.shape[-1]
    diagonal, below = np.eye(size, dtype=bool), np.tri(size, k=-1, dtype=bool)
    return as_operand(
        ((below | diagonal | (matrix == 0)) & (~diagonal | (matrix > 0)) & (abs(matrix) < np.inf)).all((-2, -1))
    )


def _format_bounds(low: Numeric, high: Numeric) -> str:
    if not all(is_concrete(bound) and np.ndim(bound) == 0 for bound in (low, high)):
        return "within the bounds of its support"
    if low == -np.inf:
        return f"below {float(high):g}"
    return f"above {float(low):g}" if high == np.inf else f"between {float(low):g} and {float(high):g}"
