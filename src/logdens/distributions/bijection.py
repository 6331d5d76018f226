"""Maps from unconstrained arrays onto a support.

NumPyro's `biject_to` serves every support but those where it fails at an infinite bound or rounds away the distance to
a bound. Every map of an interval is increasing.
"""

import math
from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from numpyro.distributions import biject_to, constraints, transforms

from logdens.core.errors import ModelError
from logdens.distributions.arguments import Numeric, Shape, as_operand, is_concrete
from logdens.distributions.domains import Bounds, Interval, OrderedInterval, get_base_constraint, get_bounds
from logdens.distributions.special import LOG_2, log_sigmoid_pair, sigmoid_pair


class ConstrainedPoint(NamedTuple):
    """A value and, if a bijection produced it, its log-distances from the bounds, which stay accurate at a bound.

    On a simplex `log_lower_distance` is the log of each element, and on a correlation factor the log of the diagonal.
    """

    value: jax.Array
    log_lower_distance: jax.Array | None = None
    log_upper_distance: jax.Array | None = None

    @property
    def log_distances(self) -> tuple[jax.Array, jax.Array]:
        """The lower and upper log-distances, for a point on an interval whose `log_lower_distance` is not None."""
        return cast(tuple[jax.Array, jax.Array], (self.log_lower_distance, self.log_upper_distance))

    def compute_log_value(self) -> jax.Array:
        """The log of a value whose lower bound is 0."""
        return jnp.log(self.value) if self.log_lower_distance is None else self.log_lower_distance

    def change_bounds(self, old_bounds: Bounds, new_bounds: Bounds) -> "ConstrainedPoint":
        """Return the point with its distances measured from `new_bounds` instead of `old_bounds`."""
        if self.log_lower_distance is None:
            return self

        def select_log_distance(
            log_distance: jax.Array, is_same_bound: jax.Array | bool, distance: jax.Array
        ) -> jax.Array:
            is_positive_finite = (distance > 0) & (distance < np.inf)
            return jnp.where(
                is_same_bound, log_distance, jnp.log(jnp.where(is_same_bound | ~is_positive_finite, 1.0, distance))
            )

        return ConstrainedPoint(
            self.value,
            select_log_distance(self.log_distances[0], old_bounds[0] == new_bounds[0], self.value - new_bounds[0]),
            select_log_distance(self.log_distances[1], old_bounds[1] == new_bounds[1], new_bounds[1] - self.value),
        )


def get_unconstrained_shape(support: constraints.Constraint, shape: Shape) -> Shape:
    """Return the shape of the unconstrained array that maps to a value of `shape` in `support`."""
    if _get_interval_bounds(support) or _get_ordered_bounds(support):
        return tuple(shape)
    return tuple(_get_transform(support).inverse_shape(tuple(shape)))


def constrain(support: constraints.Constraint, u: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Map `u` onto `support`. Return the value and the log Jacobian, summed to a scalar."""
    point, log_jacobian = constrain_point(support, u)
    return point.value, log_jacobian


def constrain_point(support: constraints.Constraint, u: jax.Array) -> tuple[ConstrainedPoint, jax.Array]:
    """`constrain`, returning the value as a `ConstrainedPoint`."""
    point, log_jacobian = constrain_elementwise(get_base_constraint(support), u)
    return point, jnp.sum(log_jacobian)


def unconstrain(support: constraints.Constraint, x: jax.Array) -> jax.Array:
    """The inverse of `constrain`. A value outside an interval gives NaN, and one on its bound is infinite."""
    if bounds := _get_interval_bounds(support):
        return _unconstrain_interval(x, *bounds)
    if bounds := _get_ordered_bounds(support):
        return transforms.OrderedTransform().inv(_unconstrain_interval(x, *bounds))
    if get_base_constraint(support) is constraints.simplex:
        # A reversed cumulative sum avoids 1 - cumsum, which cancels.
        remainder = jnp.cumsum(x[..., :0:-1], -1)[..., ::-1]
        return jnp.log(x[..., :-1]) - jnp.log(remainder) + _compute_stick_breaking_offsets(remainder.shape[-1])
    if get_base_constraint(support) is constraints.corr_cholesky:
        # The same holds for the norm of the rest of a row.
        rows, columns = np.tril_indices(x.shape[-1], -1)
        remainder = jnp.cumsum(jnp.tril(x)[..., ::-1] ** 2, -1)[..., ::-1]
        return jnp.arcsinh(x[..., rows, columns] / jnp.sqrt(remainder[..., rows, columns + 1]))
    return _get_transform(support).inv(x)


def constrain_elementwise(support: constraints.Constraint, u: jax.Array) -> tuple[ConstrainedPoint, jax.Array]:
    """`constrain_point` for a support that is not `independent`, with the terms of the log Jacobian left unsummed."""
    if bounds := _get_interval_bounds(support):
        return _constrain_interval(u, *bounds)
    if bounds := _get_ordered_bounds(support):
        increasing = jnp.cumsum(jnp.concatenate([u[..., :1], jnp.exp(u[..., 1:])], -1), -1)
        point, log_jacobian = _constrain_interval(increasing, *bounds)
        return point, jnp.sum(jnp.broadcast_to(log_jacobian, u.shape), -1) + jnp.sum(u[..., 1:], -1)
    if support is constraints.simplex:
        return _constrain_simplex(u)
    if support is constraints.corr_cholesky:
        return _constrain_correlation_factor(u)
    transform = _get_transform(support)
    x = transform(u)
    return ConstrainedPoint(x), transform.log_abs_det_jacobian(u, x)


def _get_interval_bounds(support: constraints.Constraint) -> Bounds | None:
    return None if support.is_discrete else get_bounds(support)


def _get_ordered_bounds(support: constraints.Constraint) -> Bounds | None:
    support = get_base_constraint(support)
    if isinstance(support, OrderedInterval):
        return support.lower_bound, support.upper_bound
    if support is constraints.ordered_vector:
        return -np.inf, np.inf
    return (0.0, np.inf) if support is constraints.positive_ordered_vector else None


def _get_transform(support: constraints.Constraint) -> transforms.Transform:
    if support.is_discrete:
        raise ModelError(
            "A parameter must be continuous, but this support is discrete. Sum the discrete parameter out, for "
            "example with `ld.Mixture`."
        )
    try:
        return biject_to(get_base_constraint(support))
    except NotImplementedError:
        raise ModelError(
            f"The support {support} has no map from unconstrained values. Declare a parameter on another domain and "
            "transform it with `ld.derived`."
        ) from None


def _is_finite(bound: Numeric) -> jax.Array | bool:
    """Whether `bound` is finite: a Python bool if all elements agree, so that only one branch is traced."""
    if not is_concrete(bound):
        return jnp.isfinite(bound)
    finite = np.isfinite(np.asarray(bound))
    return as_operand(finite) if finite.any() != finite.all() else bool(finite.all())


def _select_branch(condition: jax.Array | bool, on_true: Numeric, on_false: Numeric) -> jax.Array:
    if isinstance(condition, bool):
        return as_operand(on_true if condition else on_false)
    return jnp.where(condition, on_true, on_false)


def _logical_and(first: jax.Array | bool, second: jax.Array | bool) -> jax.Array | bool:
    return False if first is False or second is False else first & second


def _add_offset(x: jax.Array, offset: Numeric) -> jax.Array:
    return x if is_concrete(offset) and not np.any(np.asarray(offset)) else x + offset


def _constrain_interval(u: jax.Array, low: Numeric, high: Numeric) -> tuple[ConstrainedPoint, jax.Array]:
    has_low, has_high = _is_finite(low), _is_finite(high)
    if has_low is False and has_high is False:
        return ConstrainedPoint(u), as_operand(0.0)
    low, high = _select_branch(has_low, low, 0.0), _select_branch(has_high, high, 0.0)
    is_bounded = _logical_and(has_low, has_high)
    if is_bounded is True:
        return _constrain_finite_interval(u, low, high)
    log_distance = _select_branch(has_low, u, _select_branch(has_high, -u, 0.0))
    distance = jnp.exp(_select_branch(is_bounded, 0.0, log_distance))
    point = ConstrainedPoint(
        _select_branch(has_low, _add_offset(distance, low), _select_branch(has_high, high - distance, u)),
        log_distance,
        log_distance,
    )
    if is_bounded is False:
        return point, log_distance
    bounded_point, log_jacobian = _constrain_finite_interval(
        u, low, _select_branch(is_bounded, high, low + 1 + abs(low))
    )
    pairs = zip((bounded_point.value, *bounded_point.log_distances), (point.value, *point.log_distances), strict=True)
    selected = ConstrainedPoint(*(_select_branch(is_bounded, *pair) for pair in pairs))
    return selected, _select_branch(is_bounded, log_jacobian, log_distance)


def _constrain_finite_interval(u: jax.Array, low: Numeric, high: Numeric) -> tuple[ConstrainedPoint, jax.Array]:
    width = high - low
    # Where parameters make the width non-positive, the Jacobian is 0.
    log_width = np.log(width) if is_concrete(width) and np.all(width > 0) else jnp.log(jnp.maximum(width, 0.0))
    (p, q), (log_p, log_q) = sigmoid_pair(u), log_sigmoid_pair(u)
    # An offset from the nearer bound keeps its relative precision, and never rounds past that bound.
    x = jnp.where(u > 0, high - width * q, _add_offset(width * p, low))
    log_lower_distance = _add_offset(log_p, log_width)
    return ConstrainedPoint(x, log_lower_distance, _add_offset(log_q, log_width)), log_lower_distance + log_q


def _unconstrain_interval(x: jax.Array, low: Numeric, high: Numeric) -> jax.Array:
    has_low, has_high = _is_finite(low), _is_finite(high)
    if has_low is False and has_high is False:
        return x
    u = jnp.log(_select_branch(has_low, x - low, 1.0)) - jnp.log(_select_branch(has_high, high - x, 1.0))
    return _select_branch(has_low, u, _select_branch(has_high, u, x))


def _compute_stick_breaking_offsets(count: int) -> jax.Array:
    """The shifts that put u = 0 at the centre of the simplex."""
    return np.log(np.arange(count, 0.0, -1))


def _pad_last_axis(x: jax.Array, before: int, after: int) -> jax.Array:
    return jnp.pad(x, [(0, 0)] * (x.ndim - 1) + [(before, after)])


def _constrain_simplex(u: jax.Array) -> tuple[ConstrainedPoint, jax.Array]:
    log_fraction, log_remainder = log_sigmoid_pair(u - _compute_stick_breaking_offsets(u.shape[-1]))
    log_x = _pad_last_axis(log_fraction, 0, 1) + _pad_last_axis(jnp.cumsum(log_remainder, -1), 1, 0)
    return ConstrainedPoint(jnp.exp(log_x), log_x), log_x


def _constrain_correlation_factor(u: jax.Array) -> tuple[ConstrainedPoint, jax.Array]:
    size = (1 + math.isqrt(1 + 8 * u.shape[-1])) // 2
    ends = np.cumsum(np.arange(size))
    rows = [jnp.zeros((*u.shape[:-1], size), u.dtype)]
    rows += [_pad_last_axis(u[..., ends[row - 1] : ends[row]], 0, size - row) for row in range(1, size)]
    angles, lower_mask = jnp.stack(rows, -2), np.tri(size, k=-1)
    # sech is the fraction of a row's norm that remains after each partial correlation; 1 - tanh^2 would round to 0.
    log_sech = lower_mask * (LOG_2 + 0.5 * sum(log_sigmoid_pair(2 * angles)))
    log_remainder = _pad_last_axis(jnp.cumsum(log_sech[..., :-1], -1), 1, 0)
    factor = (jnp.tanh(angles) + np.eye(size)) * jnp.exp(log_remainder)
    return ConstrainedPoint(factor, log_remainder[..., -1]), as_operand(2 * log_sech + lower_mask * log_remainder)


class _IntervalTransform(transforms.Transform):
    """The map onto an `Interval`, for NumPyro's own samplers."""

    sign = 1

    def __init__(self, support: Interval) -> None:
        self.support = support

    @property
    def codomain(self) -> Interval:
        return self.support

    def __call__(self, x: jax.Array) -> jax.Array:
        return constrain_elementwise(self.support, x)[0].value

    def _inverse(self, y: jax.Array) -> jax.Array:
        return unconstrain(self.support, y)

    def log_abs_det_jacobian(self, x: jax.Array, y: jax.Array, intermediates: object = None) -> jax.Array:
        return jnp.broadcast_to(constrain_elementwise(self.support, x)[1], jnp.shape(y))

    def tree_flatten(self) -> tuple[tuple[Interval], object]:
        return (self.support,), (("support",), {})


biject_to.register(Interval, _IntervalTransform)
biject_to.register(
    OrderedInterval,
    lambda support: transforms.ComposeTransform(
        [transforms.OrderedTransform(), _IntervalTransform(Interval(support.lower_bound, support.upper_bound))]
    ),
)
