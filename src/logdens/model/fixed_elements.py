"""The prior of a parameter of which some elements are fixed. It keeps its shape, and has fewer free coordinates."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from numpyro.distributions import biject_to, constraints, transforms

from logdens.core.errors import ModelError
from logdens.distributions.arguments import Shape
from logdens.distributions.base import Family
from logdens.distributions.bijection import ConstrainedPoint, constrain_elementwise, unconstrain
from logdens.distributions.conditions import Violations, get_feasible_value
from logdens.distributions.domains import get_base_constraint, get_bounds
from logdens.distributions.wrappers import DerivedFamily, Independent
from logdens.model.array_types import Array
from logdens.model.levels import Levels

# A value that was stored in float32 still counts as the fixed one.
_RELATIVE_TOLERANCE = 1e-6


class LabelIndex(NamedTuple):
    """The element for `label` on an axis that `column` indexes. Its position changes if the column gains levels."""

    column: str
    label: Hashable


# An index along each of the leading axes of a parameter.
type ElementIndex = tuple[int | LabelIndex, ...]


def format_element(name: str, index: ElementIndex) -> str:
    """`theta[2]`, or `b[ann, 0]`."""
    return f"{name}[{', '.join(str(each.label if isinstance(each, LabelIndex) else each) for each in index)}]"


def fix_elements(
    name: str, prior: Family, indices: Sequence[ElementIndex], values: Sequence[Array], levels: Mapping[str, Levels]
) -> Family:
    """The `prior` of the parameter `name`, given that its elements at `indices` equal `values`."""
    if prior.support.is_discrete or get_bounds(prior.support) is None:
        raise ModelError(
            f"Single elements of {name!r} cannot be fixed, since its domain ({prior.support}) is discrete or couples "
            "its elements. Fix all of it, or declare the other elements as a parameter and build it with ld.derived."
        )
    is_fixed, fixed_values = np.zeros(prior.shape(), bool), jnp.zeros(prior.shape())
    for index, value in zip(indices, values, strict=True):
        element, positions = format_element(name, index), tuple(_find_position(each, levels) for each in index)
        try:
            shape = is_fixed[positions].shape
        except IndexError:
            raise ModelError(f"There is no element {element} to fix: {name!r} has shape {prior.shape()}.") from None
        if value.shape not in ((), shape):
            raise ModelError(f"{element} has shape {shape}, but is fixed at a value of shape {value.shape}.")
        is_fixed[positions], fixed_values = True, fixed_values.at[positions].set(value)
    if is_fixed.all():
        raise ModelError(f"Every element of {name!r} is fixed. Fix it as a whole, with .fix({name}=...).")
    while isinstance(prior, Independent):
        prior = prior.base_dist
    return PartlyFixed(prior, is_fixed, fixed_values)


def _find_position(index: int | LabelIndex, levels: Mapping[str, Levels]) -> int:
    if not isinstance(index, LabelIndex):
        return index
    if index.column not in levels or index.label not in levels[index.column].codes:
        raise ModelError(
            f"The element for {index.label!r} is fixed, but that is no longer a level of {index.column!r}."
        )
    return levels[index.column].codes[index.label]


class PartlyFixed(DerivedFamily):
    """`base_dist`, with the elements where `is_fixed` held at `values`. The whole array is one event.

    A batch element that is entirely fixed is not scored. One that is partly fixed keeps its joint density, which is
    proportional to the conditional density of its other elements.
    """

    _static_fields = ("_fixed_indices",)

    def __init__(self, base_dist: Family, is_fixed: np.ndarray, values: jax.Array) -> None:
        self.base_dist, self._values = base_dist, values
        self._fixed_indices = tuple(np.flatnonzero(is_fixed).tolist())
        self._batch_shape, self._event_shape = (), is_fixed.shape

    @property
    def name(self) -> str:
        return f"PartlyFixed({self.base_dist.name})"

    @property
    def support(self) -> "_PartlyFixedSupport":
        return _PartlyFixedSupport(get_base_constraint(self.base_dist.support), self._is_fixed, self._values)

    @property
    def constant_known(self) -> bool:
        return self.base_dist.constant_known and self._has_whole_events

    @property
    def _is_fixed(self) -> np.ndarray:
        return np.isin(np.arange(np.prod(self._event_shape)), self._fixed_indices).reshape(self._event_shape)

    @property
    def _is_event_fixed(self) -> np.ndarray:
        """Where an event of `base_dist` is entirely fixed, with its event axes kept."""
        return self._is_fixed.all(tuple(range(-self.base_dist.event_dim, 0)), keepdims=True)

    @property
    def _has_whole_events(self) -> bool:
        return bool(np.all(self._is_event_fixed == self._is_fixed))

    def _compute_log_density(self, point: ConstrainedPoint) -> jax.Array:
        base, is_dropped = self.base_dist, self._is_event_fixed
        # A fixed value may lie on a bound, where the gradient of the density is not finite.
        log_densities = base._compute_log_prob(jnp.where(is_dropped, base._get_feasible_value(), point.value))
        log_densities = jnp.where(is_dropped.reshape(base.batch_shape), 0.0, log_densities)
        return log_densities.sum(tuple(range(-len(base.batch_shape), 0)))

    def _draw_samples(self, key: jax.Array, shape: Shape) -> jax.Array:
        if not self._has_whole_events:
            raise NotImplementedError
        return jnp.where(self._is_fixed, self._values, self.base_dist.sample(key, shape))

    def _find_argument_violations(self, strict: bool) -> Violations:
        low, high = get_bounds(self.base_dist.support) or (-np.inf, np.inf)
        is_outside = self._is_fixed & ((self._values < low) | (self._values > high) | jnp.isinf(self._values))
        violations = self.base_dist._find_argument_violations(strict)
        violations |= {"fixed elements must lie in the domain": jnp.asarray(is_outside)} if strict else {}
        return {rule: jnp.any(flags) for rule, flags in violations.items()}


class _PartlyFixedSupport(constraints.Constraint):
    """The arrays that equal `values` where `is_fixed`, and satisfy the elementwise `constraint` elsewhere."""

    def __init__(self, constraint: constraints.Constraint, is_fixed: np.ndarray, values: jax.Array) -> None:
        self.constraint, self.is_fixed, self.values = constraint, is_fixed, values

    @property
    def event_dim(self) -> int:
        return self.is_fixed.ndim

    def __call__(self, x: jax.Array) -> jax.Array:
        is_equal = jnp.isclose(x, self.values, _RELATIVE_TOLERANCE, 0)
        return jnp.where(self.is_fixed, is_equal, self.constraint(x)).all(tuple(range(-self.event_dim, 0)))

    def feasible_like(self, prototype: jax.Array) -> jax.Array:
        value = jnp.where(self.is_fixed, self.values, get_feasible_value(self.constraint, self.is_fixed.shape))
        return jnp.broadcast_to(value, jnp.shape(prototype))

    def tree_flatten(self) -> tuple[tuple[Any, ...], Any]:
        return (self.constraint, self.values), (("constraint", "values"), {"is_fixed": self.is_fixed})


class _PartlyFixedTransform(transforms.Transform):
    """The map from a vector with one coordinate for each free element onto `support`."""

    domain = constraints.real_vector

    def __init__(self, support: _PartlyFixedSupport) -> None:
        self.support = support

    @property
    def codomain(self) -> _PartlyFixedSupport:
        return self.support

    def __call__(self, x: jax.Array) -> jax.Array:
        return jnp.where(self.support.is_fixed, self.support.values, self._constrain_all(x)[0].value)

    def _inverse(self, y: jax.Array) -> jax.Array:
        return unconstrain(self.support.constraint, y)[..., ~self.support.is_fixed]

    def log_abs_det_jacobian(self, x: jax.Array, y: jax.Array, intermediates: object = None) -> jax.Array:
        log_jacobians = jnp.broadcast_to(self._constrain_all(x)[1], y.shape)
        return jnp.where(self.support.is_fixed, 0.0, log_jacobians).sum(tuple(range(-self.support.event_dim, 0)))

    def _constrain_all(self, x: jax.Array) -> tuple[ConstrainedPoint, jax.Array]:
        """Constrain every element, with the fixed ones at the coordinate 0."""
        padded = jnp.zeros(self.forward_shape(x.shape), x.dtype).at[..., ~self.support.is_fixed].set(x)
        return constrain_elementwise(self.support.constraint, padded)

    def forward_shape(self, shape: Shape) -> Shape:
        return shape[:-1] + self.support.is_fixed.shape

    def inverse_shape(self, shape: Shape) -> Shape:
        return (*shape[: len(shape) - self.support.event_dim], int(np.sum(~self.support.is_fixed)))

    def tree_flatten(self) -> tuple[tuple[_PartlyFixedSupport], Any]:
        return (self.support,), (("support",), {})


biject_to.register(_PartlyFixedSupport, _PartlyFixedTransform)
