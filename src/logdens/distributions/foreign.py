"""Distributions with no implementation here, wrapped with the checks that NumPyro drops under `jit`."""

from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import lax
from numpyro.distributions import constraints

from logdens.core.errors import ModelError
from logdens.distributions.arguments import Array, Numeric, Shape
from logdens.distributions.base import Family, convert_distribution
from logdens.distributions.bijection import ConstrainedPoint
from logdens.distributions.conditions import Violations, find_constraint_violations, merge_violations, reduce_over_event
from logdens.distributions.domains import get_base_constraint
from logdens.distributions.scope import Opaque
from logdens.distributions.special import get_finfo, safe_log, safe_log1m
from logdens.distributions.univariate import Univariate

# NumPyro's classes with a point mass, which a user's subclass inherits.
_ATOMIC_CLASS_NAMES = frozenset(
    {"Delta", "HurdleProbs", "LeftCensoredDistribution", "RightCensoredDistribution", "IntervalCensoredDistribution"}
)


@jax.tree_util.register_pytree_node_class
class _AttributePytree:
    """Flattens a distribution by its attributes, since its own `tree_flatten` may omit some or be invalid."""

    def __init__(self, distribution: dist.Distribution) -> None:
        self.distribution = distribution

    def tree_flatten(self) -> tuple[list[Any], Any]:
        leaves, structure = jax.tree.flatten(vars(self.distribution), is_leaf=_is_foreign)
        leaves = [_AttributePytree(leaf) if _is_foreign(leaf) else leaf for leaf in leaves]
        is_child = [isinstance(leaf, _AttributePytree | jax.Array | np.ndarray | np.floating) for leaf in leaves]
        children = [leaf for leaf, flag in zip(leaves, is_child, strict=True) if flag]
        # None marks the position of a child: it is never a leaf.
        constants = tuple(None if flag else leaf for leaf, flag in zip(leaves, is_child, strict=True))
        return children, (type(self.distribution), structure, constants)

    @classmethod
    def tree_unflatten(cls, aux_data: Any, children: Iterable[Any]) -> dist.Distribution:
        distribution_class, structure, constants = aux_data
        remaining, distribution = iter(children), object.__new__(distribution_class)
        vars(distribution).update(structure.unflatten(next(remaining) if leaf is None else leaf for leaf in constants))
        return distribution


def _is_foreign(node: object) -> bool:
    return isinstance(node, dist.Distribution) and not isinstance(node, Family)


class Foreign(Univariate, Opaque, numpyro_class=dist.Distribution):
    """One of NumPyro's distributions, or a user's subclass, scored by its own `log_prob`."""

    has_tails = False
    is_smooth = False

    def __init__(self, inner: dist.Distribution) -> None:
        if inner.support is None or constraints.is_dependent(inner.support):
            raise ModelError(
                f"{type(inner).__name__} does not state its support. Give the class one, such as "
                "`support = numpyro.distributions.constraints.real`."
            )
        self.inner = inner
        self._batch_shape, self._event_shape = tuple(inner.batch_shape), tuple(inner.event_shape)

    @classmethod
    def _from_numpyro(cls, other: dist.Distribution) -> Family:
        return cls(other)

    def tree_flatten(self) -> tuple[tuple[Any, ...], Any]:
        children, aux_data = super().tree_flatten()
        return tuple(_AttributePytree(child) if child is self.inner else child for child in children), aux_data

    def __repr__(self) -> str:
        return f"{self.name}(...)"

    @property
    def name(self) -> str:
        return type(self.inner).__name__

    @property
    def support(self) -> constraints.Constraint:
        return self.inner.support

    @property
    def is_proper(self) -> bool:
        is_improper = isinstance(self.inner, dist.ImproperUniform | dist.Unit)
        return not is_improper and all(part.is_proper for part in self._get_parts())

    @property
    def constant_known(self) -> bool:
        return not isinstance(self.inner, dist.Unit) and all(part.constant_known for part in self._get_parts())

    @property
    def has_atoms(self) -> bool:
        inherits_atoms = any(cls.__name__ in _ATOMIC_CLASS_NAMES for cls in type(self.inner).__mro__)
        return not self.is_discrete and (inherits_atoms or "Censored" in self.name)

    def _count_atoms(self, x: jax.Array) -> Numeric:
        if self.has_atoms:
            raise ModelError(
                f"The positions of the point masses of {self.name} are unknown. Write it as `ld.Mixture` with a "
                "`Delta` component, or as `ld.Censored`."
            )
        return super()._count_atoms(x)

    @property
    def mean(self) -> Array:
        return self.inner.mean

    @property
    def variance(self) -> Array:
        return self.inner.variance

    def _get_parts(self) -> list[Family]:
        base = getattr(self.inner, "base_dist", None)
        return [convert_distribution(base)] if isinstance(base, dist.Distribution) else []

    def _compute_log_density(self, point: ConstrainedPoint) -> jax.Array:
        return self.inner.log_prob(point.value.astype(int) if self.support.is_discrete else jnp.asarray(point.value))

    def _compute_interior_log_tails(self, x: jax.Array) -> tuple[jax.Array, jax.Array]:
        try:
            cdf = self.inner.cdf(x)
        except NotImplementedError:
            return Family._compute_log_tails(self, x)
        # The upper tail is NaN where 1 - cdf has lost more than two thirds of its digits.
        is_resolved = 1 - cdf > get_finfo(cdf).eps ** (2 / 3)
        return safe_log(cdf), jnp.where(is_resolved, safe_log1m(cdf), jnp.nan)

    def _draw_samples(self, key: jax.Array, shape: Shape) -> jax.Array:
        return self.inner.expand(shape).sample(key)

    def _find_argument_violations(self, strict: bool) -> Violations:
        groups = []
        for name, constraint in self.inner.arg_constraints.items():
            value = vars(self.inner).get(name)
            if value is None or constraints.is_dependent(constraint) or isinstance(value, dist.Distribution):
                continue
            value = lax.stop_gradient(jnp.asarray(value, float))
            if get_base_constraint(constraint) is not constraints.real:
                groups.append(find_constraint_violations(name, constraint, value))
            elif strict:
                # An unknown family may allow a real argument to be infinite.
                groups.append(reduce_over_event({f"{name} must not be NaN": jnp.isnan(value)}, constraint.event_dim))
        groups += [part._find_argument_violations(strict) for part in self._get_parts()]
        # The shape of an argument need not align with the batch, so such a mask is reduced to a scalar.
        return {
            rule: is_invalid if self._broadcasts_to_batch(is_invalid.shape) else is_invalid.any()
            for rule, is_invalid in merge_violations(groups).items()
        }

    def _broadcasts_to_batch(self, shape: Shape) -> bool:
        pairs = zip(shape[::-1], self.batch_shape[::-1], strict=False)
        return len(shape) <= len(self.batch_shape) and all(size in (1, batch) for size, batch in pairs)

    def _find_value_violations(self, x: jax.Array, strict: bool) -> Violations:
        violations = find_constraint_violations("value", self.support, x)
        return reduce_over_event(violations, max(self.event_dim - self.support.event_dim, 0))
