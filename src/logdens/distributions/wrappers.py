"""The results of `expand`, `to_event` and `mask`."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist

from logdens.core.errors import ModelError
from logdens.distributions.arguments import (
    Array,
    ArrayInput,
    Numeric,
    Shape,
    ShapeLike,
    as_real_array,
    broadcast_named_shapes,
    is_concrete,
)
from logdens.distributions.base import Family, convert_distribution
from logdens.distributions.bijection import ConstrainedPoint
from logdens.distributions.conditions import Violations, merge_violations, reduce_over_event
from logdens.distributions.named_axes import as_named_shape
from logdens.distributions.univariate import Univariate


class DerivedFamily(Family):
    """A distribution built from `base_dist`, whose properness, constant and point masses it inherits."""

    base_dist: Family

    @property
    def is_proper(self) -> bool:
        return self.base_dist.is_proper

    @property
    def constant_known(self) -> bool:
        return self.base_dist.constant_known

    @property
    def has_atoms(self) -> bool:
        return self.base_dist.has_atoms

    def _count_atoms(self, x: jax.Array) -> Numeric:
        return self.base_dist._count_atoms(x)


class DelegatingFamily(DerivedFamily):
    """A distribution that delegates every method it does not override to `base_dist`."""

    @property
    def name(self) -> str:
        return self.base_dist.name

    @property
    def has_enumerate_support(self) -> bool:
        return self.base_dist.has_enumerate_support

    def rsample(self, key: jax.Array, sample_shape: ShapeLike = ()) -> Array:
        return self.sample(key, sample_shape)

    def _compute_log_density(self, point: ConstrainedPoint) -> jax.Array:
        return self.base_dist._compute_log_density(point)

    def _draw_samples(self, key: jax.Array, shape: Shape) -> jax.Array:
        return self.base_dist._draw_samples(key, shape)

    def _find_argument_violations(self, strict: bool) -> Violations:
        return self.base_dist._find_argument_violations(strict)

    def _find_value_violations(self, x: jax.Array, strict: bool) -> Violations:
        return self.base_dist._find_value_violations(x, strict)

    def _get_feasible_value(self) -> Numeric:
        return self.base_dist._get_feasible_value()

    def _sanitize_arguments(self, row_mask: jax.Array) -> Family:
        return self._replace_attributes(base_dist=self.base_dist._sanitize_arguments(row_mask))


class Wrapper(DelegatingFamily):
    """A distribution that gives each element that it scores the log-density of `base_dist`."""


class Expanded(Wrapper, Univariate, dist.ExpandedDistribution, numpyro_class=dist.ExpandedDistribution):
    """Independent copies of a distribution."""

    def __init__(self, base_dist: dist.Distribution, batch_shape: Shape = ()) -> None:
        base = convert_distribution(base_dist)
        self.base_dist = base.base_dist if isinstance(base, Expanded) else base
        self._batch_shape = broadcast_named_shapes(
            "expand", **{base.name: base.batch_shape, "the new batch": tuple(batch_shape)}
        )
        self._event_shape = base.event_shape

    @classmethod
    def _from_numpyro(cls, other: dist.Distribution) -> Family:
        return cls(other.base_dist, other.batch_shape)

    def __repr__(self) -> str:
        return f"{self.base_dist!r}.expand({list(self.batch_shape)})"

    @property
    def has_tails(self) -> bool:
        return self.base_dist.has_tails

    @property
    def is_smooth(self) -> bool:
        return self.base_dist.is_smooth

    def _compute_log_tails(self, x: jax.Array) -> tuple[jax.Array, jax.Array]:
        return self.base_dist._compute_log_tails(x)

    def _compute_point_log_tails(self, point: ConstrainedPoint) -> tuple[jax.Array, jax.Array]:
        return self.base_dist._compute_point_log_tails(point)

    def _get_kink(self) -> jax.Array | None:
        return self.base_dist._get_kink()

    def _compute_log_interval_mass(self, low: jax.Array | None, high: jax.Array | None) -> jax.Array:
        return self.base_dist._compute_log_interval_mass(low, high)

    def _refine_truncated_density(
        self, log_density: jax.Array, point: ConstrainedPoint, low: jax.Array | None, high: jax.Array | None
    ) -> jax.Array:
        return self.base_dist._refine_truncated_density(log_density, point, low, high)

    def _compute_quantile(self, log_p: jax.Array, log_q: jax.Array) -> jax.Array:
        return self.base_dist._compute_quantile(log_p, log_q)

    def _get_search_start(self) -> Numeric:
        return self.base_dist._get_search_start()

    def _select_component(self, index: int) -> Family | None:
        base = self.base_dist._select_component(index) if self.base_dist.batch_shape else self.base_dist
        return None if base is None else base.expand(self.batch_shape[:-1])


class Independent(Wrapper, dist.Independent, numpyro_class=dist.Independent):
    """A distribution whose last batch dimensions make up one observation."""

    _static_fields = ("reinterpreted_batch_ndims",)

    def __init__(self, base_dist: dist.Distribution, reinterpreted_batch_ndims: int) -> None:
        self.base_dist = base = convert_distribution(base_dist)
        split = len(base.batch_shape) - reinterpreted_batch_ndims
        if not 0 <= split <= len(base.batch_shape):
            raise ModelError(
                f"to_event({reinterpreted_batch_ndims}) does not fit {base.name}'s batch shape {base.batch_shape}. "
                "Call `.expand(shape)` first."
            )
        self.reinterpreted_batch_ndims = reinterpreted_batch_ndims
        self._batch_shape, self._event_shape = base.shape()[:split], base.shape()[split:]

    @classmethod
    def _from_numpyro(cls, other: dist.Distribution) -> Family:
        return cls(other.base_dist, other.reinterpreted_batch_ndims)

    def __repr__(self) -> str:
        return f"{self.base_dist!r}.to_event({self.reinterpreted_batch_ndims})"

    def expand(self, batch_shape: ShapeLike | Sequence[int | str]) -> Family:
        if as_named_shape(batch_shape):
            return super().expand(batch_shape)
        count = self.reinterpreted_batch_ndims
        return self.base_dist.expand(super().expand(batch_shape).batch_shape + self.event_shape[:count]).to_event(count)

    def _compute_log_density(self, point: ConstrainedPoint) -> jax.Array:
        log_densities = jnp.broadcast_to(
            self.base_dist._compute_log_density(point), self.base_dist._broadcast_batch_shape(point.value)
        )
        return log_densities.sum(tuple(range(-self.reinterpreted_batch_ndims, 0)))

    def _count_atoms(self, x: jax.Array) -> Numeric:
        counts = jnp.broadcast_to(self.base_dist._count_atoms(x), self.base_dist._broadcast_batch_shape(x))
        return counts.sum(tuple(range(-self.reinterpreted_batch_ndims, 0)))

    def _draw_samples(self, key: jax.Array, shape: Shape) -> jax.Array:
        return self.base_dist._draw_samples(key, shape + self.event_shape[: self.reinterpreted_batch_ndims])

    def _find_argument_violations(self, strict: bool) -> Violations:
        return reduce_over_event(super()._find_argument_violations(strict), self.reinterpreted_batch_ndims)

    def _find_value_violations(self, x: jax.Array, strict: bool) -> Violations:
        return reduce_over_event(super()._find_value_violations(x, strict), self.reinterpreted_batch_ndims)

    def _sanitize_arguments(self, row_mask: jax.Array) -> Family:
        return super()._sanitize_arguments(row_mask.reshape(row_mask.shape + (1,) * self.reinterpreted_batch_ndims))


class Masked(Wrapper, dist.MaskedDistribution, numpyro_class=dist.MaskedDistribution):
    """A distribution that scores only some rows."""

    is_proper = False

    def __init__(self, base_dist: dist.Distribution, mask: ArrayInput) -> None:
        self.base_dist = base = convert_distribution(base_dist)
        self._is_invalid_mask = None
        if not isinstance(mask, jax.core.Tracer) or mask.dtype != bool:
            mask = as_real_array(mask, "A mask")
            if not is_concrete(mask):
                self._is_invalid_mask = (mask != 0) & (mask != 1)
            elif not np.isin(mask, (0, 1)).all():
                raise ModelError("A mask must hold only True and False, with one value for each row.")
            mask = mask != 0
        self._mask = mask
        self._batch_shape = broadcast_named_shapes("mask", **{base.name: base.batch_shape, "the mask": mask.shape})
        self._event_shape = base.event_shape

    @classmethod
    def _from_numpyro(cls, other: dist.Distribution) -> Family:
        return convert_distribution(other.base_dist).mask(other._mask)

    def __repr__(self) -> str:
        return f"{self.base_dist!r}.mask(...)"

    def _compute_log_density(self, point: ConstrainedPoint) -> jax.Array:
        base = self.base_dist._sanitize_arguments(self._mask)
        # A masked value must be finite, or its NaN would reach the gradient. A bijection's value already is.
        if point.log_lower_distance is None:
            row_mask = self._mask.reshape(self._mask.shape + (1,) * self.event_dim)
            point = ConstrainedPoint(jnp.where(row_mask, point.value, base._get_feasible_value()))
        return jnp.where(self._mask, base._compute_log_density(point), 0.0)

    def _find_argument_violations(self, strict: bool) -> Violations:
        violations = {
            rule: is_invalid & self._mask for rule, is_invalid in super()._find_argument_violations(strict).items()
        }
        if self._is_invalid_mask is None:
            return violations
        return merge_violations([violations, {"mask must be boolean or hold only 0 and 1": self._is_invalid_mask}])

    def _find_value_violations(self, x: jax.Array, strict: bool) -> Violations:
        return {rule: is_invalid & self._mask for rule, is_invalid in super()._find_value_violations(x, strict).items()}


def convert_unexpanded(distribution: dist.Distribution) -> Family:
    """Convert `distribution` and remove its `expand`, for a caller that broadcasts it again."""
    family = convert_distribution(distribution)
    return family.base_dist if isinstance(family, Expanded) else family


def unwrap_distribution(distribution: Family) -> Family:
    """The distribution inside any `expand`, `to_event` and `mask`."""
    while isinstance(distribution, Wrapper):
        distribution = distribution.base_dist
    return distribution
