"""Parameter domains: a constraint and a shape."""

from dataclasses import dataclass
from typing import cast

import jax
import jax.numpy as jnp
import numpy as np
from numpyro.distributions import constraints

from logdens.core.errors import ModelError
from logdens.distributions.arguments import (
    ArrayInput,
    Numeric,
    Shape,
    ShapeLike,
    as_real_array,
    as_shape,
    broadcast_named_shapes,
    get_array_module,
    is_concrete,
)

# The lower and upper bounds of an interval, which may be infinite.
Bounds = tuple[Numeric, Numeric]


class Interval(constraints.interval):
    """An interval whose bounds may be infinite, element by element."""

    def __call__(self, x: jax.Array) -> jax.Array:
        return (x >= self.lower_bound) & (x <= self.upper_bound) & (abs(x) < np.inf)

    def __repr__(self) -> str:
        return f"Interval(lower_bound={self.lower_bound}, upper_bound={self.upper_bound})"

    def feasible_like(self, prototype: jax.Array) -> jax.Array:
        return jnp.broadcast_to(get_interior_point(self.lower_bound, self.upper_bound), jnp.shape(prototype))


class OrderedInterval(constraints.Constraint):
    """Increasing vectors whose elements share an interval. The bounds broadcast against the vector."""

    event_dim = 1

    def __init__(self, lower_bound: Numeric, upper_bound: Numeric) -> None:
        self.lower_bound = lower_bound
        self.upper_bound = upper_bound

    def __call__(self, x: jax.Array) -> jax.Array:
        return constraints.ordered_vector(x) & Interval(self.lower_bound, self.upper_bound)(x).all(-1)

    def __repr__(self) -> str:
        return f"OrderedInterval(lower_bound={self.lower_bound}, upper_bound={self.upper_bound})"

    def feasible_like(self, prototype: jax.Array) -> jax.Array:
        low = get_interior_point(self.lower_bound, self.upper_bound)
        high = get_interior_point(low, self.upper_bound)
        return jnp.broadcast_to(low + (high - low) * np.linspace(0, 1, prototype.shape[-1]), prototype.shape)

    def tree_flatten(self) -> tuple[tuple[Numeric, Numeric], object]:
        return (self.lower_bound, self.upper_bound), (("lower_bound", "upper_bound"), {})


@dataclass(frozen=True, eq=False)
class Domain:
    """The set of values of a parameter.

    Args:
        constraint: A NumPyro constraint.
        shape: The full shape of the parameter, including the event dimensions of `constraint`.

    Raises:
        ModelError: `constraint` is not a constraint, or `shape` has fewer than `constraint.event_dim`
            dimensions.
    """

    constraint: constraints.Constraint
    shape: Shape = ()

    def __post_init__(self) -> None:
        if not isinstance(self.constraint, constraints.Constraint):
            raise ModelError(f"A Domain takes a NumPyro constraint, not {self.constraint!r}.")
        object.__setattr__(self, "shape", as_shape(self.shape, "A domain"))
        if len(self.shape) < self.constraint.event_dim:
            raise ModelError(
                f"The domain {self.constraint} needs a shape with at least {self.constraint.event_dim} "
                "dimension(s). Give one, as in `ld.simplex(3)` or `ld.Domain(constraint, (3, 3))`."
            )

    def __repr__(self) -> str:
        name = next((name for constraint, name in _DOMAIN_NAMES if constraint is self.constraint), None)
        parts = list(map(str, self.shape))
        if name is None and isinstance(self.constraint, constraints.interval):
            bounds = get_bounds(self.constraint) or ()
            name, parts = (
                "interval",
                [f"{b:g}" if np.ndim(b) == 0 and is_concrete(b) else "..." for b in bounds] + parts,
            )
        return f"{name}({', '.join(parts)})" if name else f"Domain({self.constraint}, {self.shape})"


_DOMAIN_NAMES = (
    (constraints.real, "real"),
    (constraints.positive, "positive"),
    (constraints.simplex, "simplex"),
    (constraints.ordered_vector, "ordered"),
    (constraints.positive_ordered_vector, "positive_ordered"),
)


def real(*shape: ShapeLike) -> Domain:
    """Return the domain of real numbers.

    Args:
        *shape: The sizes of the parameter; none for a scalar.

    Raises:
        ModelError: A size is not a non-negative Python int.
    """
    return Domain(constraints.real, _unpack_shape(shape))


def positive(*shape: ShapeLike) -> Domain:
    """Return the domain of positive numbers.

    Args:
        *shape: The sizes of the parameter; none for a scalar.

    Raises:
        ModelError: A size is not a non-negative Python int.
    """
    return Domain(constraints.positive, _unpack_shape(shape))


def interval(low: ArrayInput, high: ArrayInput, *shape: ShapeLike) -> Domain:
    """Return the domain of numbers between `low` and `high`.

    Args:
        low: The lower bound, which may be -inf, or an array that broadcasts with `shape`.
        high: The upper bound, which may be inf, or an array that broadcasts with `shape`.
        *shape: The sizes of the parameter; none for a scalar.

    Raises:
        ModelError: `low` is not below `high`, or the shapes do not broadcast.
    """
    low, high = as_real_array(low, "An interval's low"), as_real_array(high, "An interval's high")
    sizes = broadcast_named_shapes("an interval", low=low.shape, high=high.shape, domain=_unpack_shape(shape))
    if is_concrete(low) and is_concrete(high):
        if not np.all(low < high):
            raise ModelError(f"An interval's low must be below its high, but low is {low} and high is {high}.")
        if np.all(low == 0) and np.all(high == 1):
            return Domain(constraints.unit_interval, sizes)
    return Domain(Interval(low, high), sizes)


def simplex(*shape: ShapeLike) -> Domain:
    """Return the domain of vectors of positive numbers that sum to 1.

    Args:
        *shape: The sizes of the parameter, of which the last is the length of a vector.

    Raises:
        ModelError: `shape` is empty, or a size is not a non-negative Python int.
    """
    return Domain(constraints.simplex, _unpack_shape(shape))


def ordered(*shape: ShapeLike) -> Domain:
    """Return the domain of increasing vectors.

    Args:
        *shape: The sizes of the parameter, of which the last is the length of a vector.

    Raises:
        ModelError: `shape` is empty, or a size is not a non-negative Python int.
    """
    return Domain(constraints.ordered_vector, _unpack_shape(shape))


def positive_ordered(*shape: ShapeLike) -> Domain:
    """Return the domain of increasing vectors of positive numbers.

    Args:
        *shape: The sizes of the parameter, of which the last is the length of a vector.

    Raises:
        ModelError: `shape` is empty, or a size is not a non-negative Python int.
    """
    return Domain(constraints.positive_ordered_vector, _unpack_shape(shape))


def as_domain(domain: Domain | constraints.Constraint) -> Domain:
    """Convert a `Domain` or a NumPyro constraint, whose bounds then give the shape, to a `Domain`."""
    if isinstance(domain, Domain):
        return domain
    if isinstance(domain, constraints.Constraint):
        return Domain(domain, np.broadcast_shapes(*map(np.shape, get_bounds(domain) or ())))
    if any(domain is constructor for constructor in (real, positive, interval, simplex, ordered, positive_ordered)):
        raise ModelError(f"Call the domain: `ld.{domain.__name__}(...)`, not `ld.{domain.__name__}`.")
    raise ModelError(
        f"Expected a domain such as `ld.real()` or `ld.positive(3)`, or a NumPyro constraint, not {domain!r}."
    )


def get_base_constraint(support: constraints.Constraint) -> constraints.Constraint:
    """The constraint inside any `independent` wrappers."""
    return get_base_constraint(support.base_constraint) if isinstance(support, constraints.independent) else support


def get_bounds(support: constraints.Constraint) -> Bounds | None:
    """Return the elementwise bounds of `support` if it is a real or integer interval, and otherwise None."""
    support = get_base_constraint(support)
    if support is constraints.boolean:
        return 0.0, 1.0
    if support is constraints.real or isinstance(support, _INTERVAL_TYPES):
        return getattr(support, "lower_bound", -np.inf), getattr(support, "upper_bound", np.inf)
    return None


_INTERVAL_TYPES = (
    constraints.interval,
    constraints.greater_than,
    constraints.less_than,
    constraints.integer_interval,
    constraints.integer_greater_than,
)


def get_interior_point(low: Numeric, high: Numeric) -> jax.Array:
    """A point strictly between two bounds, either of which may be infinite."""
    xp = get_array_module(low, high)
    has_low, has_high = low > -np.inf, high < np.inf
    low, high = xp.where(has_low, low, 0.0), xp.where(has_high, high, 0.0)
    # A step of 1 alone would be lost on a large bound.
    above, below = low + 1 + abs(low), high - 1 - abs(high)
    return xp.where(has_low, xp.where(has_high, (low + high) / 2, above), xp.where(has_high, below, 0.0))[()]


def _unpack_shape(shape: tuple[ShapeLike, ...]) -> Shape:
    """Accept `real((2, 3))` as well as `real(2, 3)`."""
    return as_shape(shape[0] if len(shape) == 1 else cast(Shape, shape), "A domain")
