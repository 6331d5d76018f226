"""The base class of all distributions, and the conversion of NumPyro's distributions to it."""

import copy
import math
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any, ClassVar, Self, cast

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from numpyro.distributions import constraints
from numpyro.distributions.util import lazy_property

from logdens.core.errors import ModelError
from logdens.distributions.arguments import (
    Array,
    ArrayInput,
    Numeric,
    Shape,
    ShapeLike,
    as_operand,
    as_real_array,
    as_shape,
    broadcast_named_shapes,
    is_concrete,
)
from logdens.distributions.bijection import ConstrainedPoint
from logdens.distributions.conditions import (
    Violations,
    find_constraint_violations,
    get_feasible_value,
    merge_violations,
    union_violations,
)
from logdens.distributions.derivatives import mask_invalid
from logdens.distributions.named_axes import as_named_shape, expand_named
from logdens.distributions.scope import call_compiled, compiled_property

# By NumPyro class, the function that converts an instance to a `Family`.
CONVERTERS: dict[type, Callable[[dist.Distribution], "Family"]] = {}
# By NumPyro class, the family that implements it.
_FAMILY_CLASSES: dict[type, Callable[..., "Family"]] = {}
# A subclass that defines only these attributes has the density and the sampler of its parent.
_DECLARATIVE_ATTRIBUTES = frozenset(
    {"arg_constraints", "reparametrized_params", "pytree_data_fields", "pytree_aux_fields"}
)
# Properties that a family may inherit from its NumPyro parent.
_COMPILED_PROPERTIES = ("mean", "variance", "mode", "probs", "logits")


class Family(dist.Distribution):
    """A NumPyro distribution that keeps its checks under `jit`, and is float64 on concrete values.

    A subclass stores its arguments with `_set_arguments`, and defines `_compute_log_density` and `_draw_samples`. Both
    may assume valid input. The class keyword `numpyro_class` names a NumPyro class whose instances it replaces.
    """

    # The attributes that are auxiliary data of the pytree. All others are children.
    _static_fields: ClassVar[tuple[str, ...]] = ()
    _validate_args = False

    def __init_subclass__(cls, numpyro_class: type | None = None, **kwargs: object) -> None:
        super().__init_subclass__(**kwargs)
        for name in _COMPILED_PROPERTIES:
            inherited = getattr(cls, name, None)
            if isinstance(inherited, property | lazy_property) and inherited is not vars(dist.Distribution).get(name):
                getter = inherited.fget if isinstance(inherited, property) else inherited.wrapped
                setattr(cls, name, compiled_property(cast(Callable[..., jax.Array], getter)))
        if numpyro_class is not None:
            CONVERTERS[numpyro_class], _FAMILY_CLASSES[numpyro_class] = cls._from_numpyro, cls

    @classmethod
    def _from_numpyro(cls, other: dist.Distribution) -> "Family":
        return cls(**{name: getattr(other, name) for name in cls.arg_constraints})

    def _set_arguments(self, event_shape: Shape = (), /, **arguments: ArrayInput) -> None:
        """Store `arguments`, which `arg_constraints` describes, and compute the batch shape."""
        shapes = {}
        for name, argument in arguments.items():
            value = as_real_array(argument, f"{self.name}'s {name}")
            batch_dim = value.ndim - self.arg_constraints[name].event_dim
            if batch_dim < 0:
                raise ModelError(
                    f"{self.name}'s {name} needs at least {value.ndim - batch_dim} dimension(s), but has shape "
                    f"{value.shape}."
                )
            self.__dict__[name], shapes[name] = value, value.shape[:batch_dim]
            if isinstance(argument, jax.Array) and is_concrete(argument) and argument.dtype == np.float32:
                # A model searches its distributions' leaves for float32 arrays, to warn of the lost precision.
                self.__dict__[f"_{name}_as_given"] = argument
        self._batch_shape, self._event_shape = broadcast_named_shapes(self.name, **shapes), event_shape

    def tree_flatten(self) -> tuple[tuple[Any, ...], Any]:
        # NumPyro orders the children by a set, which would change a program's text from one process to the next.
        static = ("_batch_shape", "_event_shape", *self._static_fields)
        names = tuple(sorted(name for name in vars(self) if name not in static))
        return tuple(vars(self)[name] for name in names), (names, tuple((name, vars(self)[name]) for name in static))

    @classmethod
    def tree_unflatten(cls, aux_data: Any, params: Iterable[Any]) -> Self:
        self = object.__new__(cls)
        self.__dict__.update(zip(aux_data[0], params, strict=True), **dict(aux_data[1]))
        return self

    @property
    def name(self) -> str:
        """The family's public name."""
        return type(self).__name__.removesuffix("Logits").removesuffix("Probs")

    # Whether it is a probability distribution, and so may be sampled as a prior.
    @property
    def is_proper(self) -> bool:
        return True

    # Whether the log-density includes its normalizing constant.
    @property
    def constant_known(self) -> bool:
        return True

    # Whether a continuous support has a point mass, which a gradient-based sampler cannot reach.
    @property
    def has_atoms(self) -> bool:
        return False

    # Whether `_compute_log_tails` is accurate in both tails, as truncation and censoring require.
    @property
    def has_tails(self) -> bool:
        return False

    @property
    def batch_shape(self) -> Shape:
        # Read from the arguments, since `vmap` and `scan` change their shapes.
        shapes = [
            value.shape[: value.ndim - self.arg_constraints[name].event_dim] for name, value in self.get_args().items()
        ]
        return np.broadcast_shapes(*shapes) if shapes else self._batch_shape

    def get_args(self) -> dict[str, jax.Array]:
        """The arguments that were given, by name."""
        return {name: value for name, value in vars(self).items() if name in self.arg_constraints}

    def __repr__(self) -> str:
        def format_value(value: object) -> str:
            if isinstance(value, np.ndarray | np.generic) and value.size <= 6:
                array = np.ravel(value) if value.ndim else np.asarray(value)
                return np.array2string(array, separator=", ", formatter={"float_kind": "{:g}".format})
            return f"array{list(getattr(value, 'shape', ()))}" if hasattr(value, "dtype") else repr(value)

        formatted = (
            f"{name.strip('_')}={format_value(value)}"
            for name, value in self._get_repr_arguments().items()
            if value is not None
        )
        return f"{self.name}({', '.join(formatted)})"

    def _get_repr_arguments(self) -> dict[str, object]:
        arguments = self.get_args()
        return {name: arguments[name] for name in self.arg_constraints if name in arguments}

    def log_prob(self, value: ArrayInput, intermediates: object = None) -> Array:
        """Compute the log-density of `value`, which is shaped `(..., *event_shape)`.

        The result has the leading dimensions of `value`, broadcast with `batch_shape`. It is -inf outside the
        support, or where an argument is invalid. Raises `ModelError` if the shapes do not match.
        """
        return call_compiled(Family._compute_log_prob, self, as_real_array(value, "A value"))

    def sample(self, key: jax.Array, sample_shape: ShapeLike = ()) -> Array:
        """Draw an array shaped `sample_shape + batch_shape + event_shape`, with the JAX random `key`.

        Where an argument is invalid, a draw is NaN, or -1 if it is a count.
        """
        return call_compiled(
            Family._draw_checked_samples, self, key, static=(as_shape(sample_shape, "sample") + self.batch_shape,)
        )

    def sample_with_intermediates(self, key: jax.Array, sample_shape: ShapeLike = ()) -> tuple[Array, list[Array]]:
        return self.sample(key, sample_shape), []

    def entropy(self) -> Array:
        """The entropy in nats, by batch element. Raises `NotImplementedError` if NumPyro has no formula for it."""
        return call_compiled(Family._compute_entropy, self)

    def _compute_entropy(self) -> jax.Array:
        return super().entropy()

    def expand(self, batch_shape: ShapeLike | Sequence[int | str]) -> "Family":
        """Return independent copies, broadcast to `batch_shape`. Raises `ModelError` if the shapes conflict.

        In a model, a size may be the name of a column: that axis has one element for each level of the column.
        """
        if axes := as_named_shape(batch_shape):
            return expand_named(self, axes)
        shape = as_shape(cast(ShapeLike, batch_shape), "expand")
        return self if shape == self.batch_shape else _FAMILY_CLASSES[dist.ExpandedDistribution](self, shape)

    def to_event(self, reinterpreted_batch_ndims: int | None = None) -> "Family":
        """Move the last `reinterpreted_batch_ndims` batch dimensions, by default all, to the event shape.

        The log-density is summed over them. Raises `ModelError` if the batch has fewer dimensions.
        """
        count = len(self.batch_shape) if reinterpreted_batch_ndims is None else reinterpreted_batch_ndims
        return _FAMILY_CLASSES[dist.Independent](self, count) if count else self

    def mask(self, mask: ArrayInput) -> "Family":
        """Return a distribution whose log-density is 0, for any value, in the rows where `mask` is false.

        `mask` broadcasts with `batch_shape`. Raises `ModelError` if it is not boolean.
        """
        return self if mask is True else _FAMILY_CLASSES[dist.MaskedDistribution](self, mask)

    def _compute_log_density(self, point: ConstrainedPoint) -> jax.Array:
        """The log-density, broadcastable to the batch shape, for valid arguments and a `point` in the support."""
        raise NotImplementedError

    def _draw_samples(self, key: jax.Array, shape: Shape) -> jax.Array:
        """Independent draws shaped `shape + event_shape`, where the batch shape broadcasts to `shape`."""
        raise NotImplementedError

    def _count_atoms(self, x: jax.Array) -> Numeric:
        """By row, the number of elements of `x`, which is in the support, that lie at a point mass."""
        return math.prod(self.event_shape) if self.is_discrete else 0

    def _compute_log_tails(self, x: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Return log P(X <= x) and log P(X > x)."""
        raise ModelError(f"{self.name} has no cdf. Use a univariate distribution that has one.")

    def _compute_point_log_tails(self, point: ConstrainedPoint) -> tuple[jax.Array, jax.Array]:
        """`_compute_log_tails` at `point`. An override uses its log-distances where the value rounds to a bound."""
        return self._compute_log_tails(point.value)

    def _compute_log_interval_mass(self, low: jax.Array | None, high: jax.Array | None) -> jax.Array:
        """The log-probability of `low` to `high`, both included. None is an infinite bound."""
        raise ModelError(f"{self.name} has no cdf. Use a univariate distribution that has one.")

    def _draw_checked_samples(self, key: jax.Array, shape: Shape) -> jax.Array:
        draws, is_invalid = (
            self._draw_samples(key, shape),
            union_violations(self._find_argument_violations(False).values()),
        )
        if is_invalid is None:
            return draws
        invalid = jnp.nan if jnp.issubdtype(draws.dtype, jnp.floating) else -1
        return jnp.where(is_invalid.reshape(is_invalid.shape + (1,) * self.event_dim), invalid, draws)

    def _find_argument_violations(self, strict: bool) -> Violations:
        """The violated argument rules. Unless `strict`, skip real-valued arguments, whose NaN reaches the result."""
        return merge_violations(
            find_constraint_violations(name, self.arg_constraints[name], value)
            for name, value in self.get_args().items()
            if strict or self.arg_constraints[name] not in (constraints.real, constraints.real_vector)
        )

    def _find_value_violations(self, x: jax.Array, strict: bool) -> Violations:
        """The violated support rules. If `strict`, also reject boundary values with a zero or infinite density."""
        return find_constraint_violations("value", self.support, x)

    def _compute_log_prob(self, x: jax.Array, verified: Collection[str] = ()) -> jax.Array:
        self._broadcast_batch_shape(x)
        return self._compute_checked_log_density(ConstrainedPoint(x), self._find_value_violations(x, False), verified)

    def _compute_checked_log_density(
        self, point: ConstrainedPoint, value_violations: Violations, verified: Collection[str] = ()
    ) -> jax.Array:
        """`_compute_log_density`, or -inf in the rows that violate a rule that is not in `verified`."""
        violations = self._find_argument_violations(False) | value_violations
        is_invalid = union_violations(where for rule, where in violations.items() if rule not in verified)
        log_density = self._compute_log_density(point)
        if is_invalid is not None:
            log_density = mask_invalid(is_invalid, log_density)
        return jnp.broadcast_to(log_density, self._broadcast_batch_shape(point.value))

    def _broadcast_batch_shape(self, x: jax.Array) -> Shape:
        """Return the broadcast of the batch shapes of the distribution and of `x`, and check the event shape."""
        split = max(x.ndim - self.event_dim, 0)
        if x.shape[split:] != self.event_shape:
            raise ModelError(f"{self.name} scores values of shape {self.event_shape}, but got shape {x.shape}.")
        return broadcast_named_shapes(self.name, **{"the distribution": self.batch_shape, "the value": x.shape[:split]})

    def _is_outside_support(self, x: jax.Array) -> jax.Array:
        """The rows where `x` is outside the support."""
        is_invalid = union_violations(self._find_value_violations(x, False).values())
        return as_operand(np.False_) if is_invalid is None else is_invalid

    def _compute_masked_log_density(self, point: ConstrainedPoint, is_outside: jax.Array) -> jax.Array:
        """`_compute_log_density`, or -inf with a finite gradient in the rows that are outside the support."""
        feasible_value = jnp.where(
            is_outside.reshape(is_outside.shape + (1,) * self.event_dim), self._get_feasible_value(), point.value
        )
        return jnp.where(is_outside, -jnp.inf, self._compute_log_density(point._replace(value=feasible_value)))

    def _get_feasible_value(self) -> Numeric:
        """A value in the support, to substitute for masked or invalid values."""
        return get_feasible_value(self.support, self.shape())

    def _replace_attributes(self, **attributes: object) -> Self:
        result = copy.copy(self)
        result.__dict__.update(attributes)
        return result

    def _sanitize_arguments(self, row_mask: jax.Array) -> "Family":
        """Return a copy whose arguments are valid in the rows where `row_mask` is false."""
        replaced = {}
        for name, value in self.get_args().items():
            constraint = self.arg_constraints[name]
            if value.ndim > constraint.event_dim and np.size(value) > 1:
                # Reducing the mask avoids broadcasting an argument that rows share to the shape of the data.
                batch = value.shape[: value.ndim - constraint.event_dim]
                is_used = reduce_mask(row_mask, batch).reshape(batch + (1,) * constraint.event_dim)
                replaced[name] = jnp.where(is_used, value, self._get_feasible_argument(name))
        return self._replace_attributes(**replaced)

    def _get_feasible_argument(self, name: str) -> Numeric:
        return get_feasible_value(self.arg_constraints[name], vars(self)[name].shape)

    def _select_component(self, index: int) -> "Family | None":
        """The distribution at `index` of the last batch dimension, or None if it cannot be indexed."""
        if not (arguments := self.get_args()):
            return None
        for name, value in arguments.items():
            axis = value.ndim - self.arg_constraints[name].event_dim - 1
            if axis >= 0:
                arguments[name] = value[(slice(None),) * axis + (min(index, value.shape[axis] - 1),)]
        return self._replace_attributes(**arguments, _batch_shape=self.batch_shape[:-1])


def reduce_mask(row_mask: jax.Array, shape: Shape) -> jax.Array:
    """Reduce `row_mask` to `shape`: an element is true if any row that it broadcasts to is true."""
    row_mask = jnp.broadcast_to(row_mask, np.broadcast_shapes(row_mask.shape, shape))
    padded = (1,) * (row_mask.ndim - len(shape)) + shape
    return row_mask.any([axis for axis, size in enumerate(padded) if size != row_mask.shape[axis]]).reshape(shape)


def convert_distribution(distribution: dist.Distribution) -> Family:
    """Convert `distribution` to a `Family`. A class with no registered converter is wrapped in `Foreign`."""
    if isinstance(distribution, Family) and type(distribution).log_prob is Family.log_prob:
        return distribution
    if not isinstance(distribution, dist.Distribution):
        raise ModelError(f"Expected a distribution, such as `ld.Normal(0, 1)`, not {distribution!r}.")
    for cls in type(distribution).__mro__:
        if cls in CONVERTERS:
            return CONVERTERS[cls](distribution)
        if any(name not in _DECLARATIVE_ATTRIBUTES and not name.startswith("__") for name in vars(cls)):
            break
    return CONVERTERS[dist.Distribution](distribution)


def register_converter(converter: Callable[[dist.Distribution], Family], *class_names: str) -> None:
    """Use `converter` for each of the named NumPyro classes that the installed release exports."""
    CONVERTERS.update({getattr(dist, name): converter for name in class_names if hasattr(dist, name)})
