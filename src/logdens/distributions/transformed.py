"""NumPyro's `TransformedDistribution`, with its true support and its base's checks."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import lax
from numpyro.distributions import constraints, transforms

from logdens.core.errors import ModelError
from logdens.distributions.arguments import Numeric, Shape, as_operand, is_concrete
from logdens.distributions.base import Family, convert_distribution, register_converter
from logdens.distributions.bijection import ConstrainedPoint
from logdens.distributions.conditions import Violations, find_constraint_violations, reduce_over_event
from logdens.distributions.domains import Bounds, Interval, get_bounds
from logdens.distributions.univariate import Univariate
from logdens.distributions.wrappers import DerivedFamily

# Transforms that map an interval onto the interval between the images of its bounds.
_MONOTONE_TRANSFORMS = (
    transforms.AffineTransform,
    transforms.ExpTransform,
    transforms.PowerTransform,
    transforms.SigmoidTransform,
    transforms.SoftplusTransform,
)


class Transformed(DerivedFamily, Univariate, numpyro_class=dist.TransformedDistribution):
    """A base distribution, mapped through a list of transforms."""

    has_tails = False
    is_smooth = False

    def __init__(self, other: dist.Distribution) -> None:
        self.base_dist, self._declared_support = convert_distribution(other.base_dist), other.support
        self.transforms = _flatten_transforms(other.transforms)
        self._batch_shape, self._event_shape = tuple(other.batch_shape), tuple(other.event_shape)
        if any(isinstance(transform, transforms.AbsTransform) for transform in self.transforms):
            raise ModelError("AbsTransform is not invertible, so it has no Jacobian. Use FoldedDistribution(base).")
        if self.has_atoms and self.event_dim and not self.base_dist.is_discrete:
            raise ModelError(
                f"{self.name} transforms a vector with point masses, whose Jacobian depends on the value. Transform "
                "the elements and call `.to_event` afterwards."
            )

    @classmethod
    def _from_numpyro(cls, other: dist.Distribution) -> Family:
        return cls(other)

    def __repr__(self) -> str:
        return f"Transformed({self.base_dist!r})"

    @property
    def name(self) -> str:
        return f"Transformed({self.base_dist.name})"

    @property
    def has_atoms(self) -> bool:
        return self.base_dist.has_atoms or self.base_dist.is_discrete

    @property
    def _is_monotone(self) -> bool:
        on_interval = get_bounds(self.base_dist.support) is not None and not self.base_dist.is_discrete
        return on_interval and all(type(transform) in _MONOTONE_TRANSFORMS for transform in self.transforms)

    @constraints.dependent_property
    def support(self) -> constraints.Constraint:
        """NumPyro states the last transform's codomain, which ignores the bounds of the base."""
        if not self._is_monotone:
            return self._declared_support
        bounds = self._propagate_bounds()[-1]
        return constraints.independent(Interval(*bounds), self.event_dim) if self.event_dim else Interval(*bounds)

    def _propagate_bounds(self) -> list[Bounds]:
        """The bounds of the base, and the bounds after each monotone transform."""
        bounds = [get_bounds(self.base_dist.support) or (-np.inf, np.inf)]
        for transform in self.transforms:
            bounds.append(_transform_bounds(transform, *bounds[-1]))
        return bounds

    def _pull_back(self, point: ConstrainedPoint) -> tuple[ConstrainedPoint, jax.Array]:
        """The base's point, and the log Jacobian from it to this one."""
        log_jacobian, event_dim = as_operand(0.0), self.event_dim
        has_distances = point.log_lower_distance is not None and self._is_monotone
        bounds = self._propagate_bounds() if has_distances else []
        for index, transform in reversed(list(enumerate(self.transforms))):
            x = transform.inv(point.value)
            if has_distances and point.log_lower_distance is not None and _is_real_line(*bounds[index]):
                # The value may have overflowed or rounded to a bound; its log-distances from the bounds have not.
                if type(transform) is transforms.ExpTransform:
                    x = point.log_lower_distance
                elif type(transform) is transforms.SigmoidTransform:
                    x = point.log_lower_distance - point.log_distances[1]
            step_jacobian = transform.log_abs_det_jacobian(x, point.value)
            extra_dim = event_dim - transform.codomain.event_dim
            log_jacobian, event_dim = (
                log_jacobian + step_jacobian.sum(tuple(range(-extra_dim, 0))),
                transform.domain.event_dim + extra_dim,
            )
            if (
                point.log_lower_distance is None
                or not has_distances
                or type(transform) is not transforms.AffineTransform
            ):
                point = ConstrainedPoint(x)
            else:
                is_increasing, (above, below) = transform.scale > 0, point.log_distances
                point = ConstrainedPoint(
                    x,
                    jnp.where(is_increasing, above, below) - step_jacobian,
                    jnp.where(is_increasing, below, above) - step_jacobian,
                )
        return point, log_jacobian

    def _compute_log_density(self, point: ConstrainedPoint) -> jax.Array:
        base = self.base_dist
        source, log_jacobian = self._pull_back(point._replace(value=jnp.asarray(point.value)))
        if source.log_lower_distance is not None:
            return base._compute_log_density(source) - log_jacobian
        is_outside = base._is_outside_support(source.value)
        extra_dim = len(base.batch_shape) - len(self.batch_shape)
        log_density = jnp.broadcast_to(
            base._compute_masked_log_density(source, is_outside), base._broadcast_batch_shape(source.value)
        )
        log_density = log_density.sum(tuple(range(-extra_dim, 0)))
        if self.has_atoms:
            # A transform moves a point mass without changing its probability.
            log_jacobian = jnp.where(base._count_atoms(source.value) > 0, 0.0, log_jacobian)
        return jnp.where(log_density == -jnp.inf, log_density, log_density - log_jacobian)

    def _count_atoms(self, x: jax.Array) -> Numeric:
        if not self.has_atoms:
            return 0
        source = self._pull_back(ConstrainedPoint(jnp.asarray(x)))[0].value
        return jnp.where(self.base_dist._is_outside_support(source), 0, self.base_dist._count_atoms(source))

    def _compute_interior_log_tails(self, x: jax.Array) -> tuple[jax.Array, jax.Array]:
        if not self._is_monotone or self.event_dim or self.has_atoms:
            return Family._compute_log_tails(self, x)
        log_cdf, log_sf = self.base_dist._compute_log_tails(self._pull_back(ConstrainedPoint(jnp.asarray(x)))[0].value)
        is_increasing = transforms.ComposeTransform(self.transforms).sign > 0
        return jnp.where(is_increasing, log_cdf, log_sf), jnp.where(is_increasing, log_sf, log_cdf)

    def _draw_samples(self, key: jax.Array, shape: Shape) -> jax.Array:
        x = self.base_dist._draw_samples(key, shape + self.base_dist.batch_shape[len(self.batch_shape) :])
        return transforms.ComposeTransform(self.transforms)(x)

    def _find_argument_violations(self, strict: bool) -> Violations:
        extra_dim = len(self.base_dist.batch_shape) - len(self.batch_shape)
        return reduce_over_event(self.base_dist._find_argument_violations(strict), extra_dim)

    def _find_value_violations(self, x: jax.Array, strict: bool) -> Violations:
        violations = find_constraint_violations("value", self.support, x)
        if self.base_dist.is_discrete:
            source = self._pull_back(ConstrainedPoint(jnp.asarray(x)))[0].value
            violations["value must be the transform of a value in the base's support"] = (
                self.base_dist._is_outside_support(source)
            )
        return violations


def _flatten_transforms(chain: Sequence[transforms.Transform]) -> list[transforms.Transform]:
    return [
        part
        for transform in chain
        for part in (
            _flatten_transforms(transform.parts) if isinstance(transform, transforms.ComposeTransform) else [transform]
        )
    ]


def _is_real_line(low: Numeric, high: Numeric) -> bool:
    return all(is_concrete(bound) and np.all(np.isinf(np.asarray(bound))) for bound in (low, high))


def _transform_bounds(transform: transforms.Transform, low: Numeric, high: Numeric) -> Bounds:
    if _is_real_line(low, high):
        codomain = constraints.real if type(transform) is transforms.AffineTransform else transform.codomain
        return get_bounds(codomain) or (low, high)
    bounds = []
    for bound in (jnp.asarray(low, float), jnp.asarray(high, float)):
        # The derivative of an infinite bound's image, or of a power of 0, would be NaN.
        is_singular = jnp.isinf(bound) | ((bound == 0) & (type(transform) is transforms.PowerTransform))
        bounds.append(
            jnp.where(is_singular, lax.stop_gradient(transform(bound)), transform(jnp.where(is_singular, 1.0, bound)))
        )
    return jnp.minimum(*bounds), jnp.maximum(*bounds)


register_converter(Transformed._from_numpyro, "RelaxedBernoulliLogits")
