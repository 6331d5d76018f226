"""Finite mixtures."""

import functools
import operator
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from numpyro.distributions import constraints

from logdens.core.errors import ModelError
from logdens.distributions.arguments import (
    Array,
    ArrayInput,
    Numeric,
    Shape,
    as_operand,
    as_real_array,
    broadcast_named_shapes,
    get_array_module,
)
from logdens.distributions.base import Family, convert_distribution
from logdens.distributions.bijection import ConstrainedPoint
from logdens.distributions.categories import CategoricalFamily, CategoricalProbs
from logdens.distributions.conditions import Violations, reduce_over_event, union_violations
from logdens.distributions.domains import Interval, get_base_constraint, get_bounds
from logdens.distributions.scope import call_compiled
from logdens.distributions.special import get_finite_shift, log_sum_exp, safe_log
from logdens.distributions.univariate import Univariate

# Up to this many components of one family are scored one by one: a short last axis does not vectorize.
_MAX_UNROLLED_COMPONENTS = 6


class _Mixture(Univariate):
    """A subclass defines `_get_components`. If `_is_stacked`, its one component has them on its last batch axis."""

    _mixing_distribution: CategoricalFamily
    _is_stacked: bool
    is_smooth = False

    def _set_mixing_distribution(self, mixing: dist.Distribution | ArrayInput, size: int, **shapes: Shape) -> None:
        mixing = convert_distribution(mixing) if isinstance(mixing, dist.Distribution) else CategoricalProbs(mixing)
        if not isinstance(mixing, CategoricalFamily):
            raise ModelError(f"A mixture's weights must be an array or a Categorical, not {mixing!r}.")
        if mixing.size != size:
            raise ModelError(f"A mixture has {mixing.size} weights for {size} components.")
        self._mixing_distribution = mixing
        self._batch_shape = broadcast_named_shapes("a mixture", **{"the weights' batch": mixing.batch_shape}, **shapes)
        self._event_shape = self._get_components()[0].event_shape

    def _get_components(self) -> list[Family]:
        raise NotImplementedError

    def _sum_weighted_terms(self, terms: list[jax.Array]) -> jax.Array:
        """Return log(sum(weight * exp(term))) over the components."""
        log_weights = self._mixing_distribution._compute_category_log_probs()
        if not self._is_stacked:
            return log_sum_exp([log_weights[..., index] + term for index, term in enumerate(terms)])
        weighted = log_weights + terms[0]
        shift = get_finite_shift(weighted.max(-1))
        return shift + safe_log(jnp.exp(weighted - shift[..., None]).sum(-1))

    def _add_component_axis(self, x: Numeric) -> jax.Array:
        """Insert a component axis into `x` if the components are stacked."""
        return jnp.expand_dims(x, -1 - self.event_dim) if self._is_stacked else as_operand(x)

    @property
    def _mixture_size(self) -> int:
        return self._mixing_distribution.size

    @property
    def name(self) -> str:
        return f"Mixture({', '.join(dict.fromkeys(component.name for component in self._get_components()))})"

    @property
    def is_proper(self) -> bool:
        return all(component.is_proper for component in self._get_components())

    @property
    def constant_known(self) -> bool:
        return all(component.constant_known for component in self._get_components())

    @property
    def has_atoms(self) -> bool:
        return not self.is_discrete and any(
            component.has_atoms or component.is_discrete for component in self._get_components()
        )

    @property
    def has_tails(self) -> bool:
        return all(component.has_tails for component in self._get_components())

    @property
    def is_discrete(self) -> bool:
        return all(component.is_discrete for component in self._get_components())

    @constraints.dependent_property
    def support(self) -> constraints.Constraint:
        """The components' support, or else the smallest interval that holds all of theirs."""
        supports = [component.support for component in self._get_components()]
        bounds = [pair for pair in map(get_bounds, supports) if pair is not None]
        if self._has_common_support() or len(bounds) < len(supports):
            return supports[0]
        xp = get_array_module(*jax.tree.leaves(bounds))
        low = functools.reduce(xp.minimum, [pair[0] for pair in bounds])
        high = functools.reduce(xp.maximum, [pair[1] for pair in bounds])
        if self._is_stacked:
            low = as_operand(low).min(self.mixture_dim) if np.ndim(low) > self.event_dim else low
            high = as_operand(high).max(self.mixture_dim) if np.ndim(high) > self.event_dim else high
        hull = (constraints.integer_interval if self.is_discrete else Interval)(low, high)
        return constraints.independent(hull, self.event_dim) if self.event_dim else hull

    def _has_common_support(self) -> bool:
        first, *rest = (get_base_constraint(component.support) for component in self._get_components())
        return not self.has_atoms and not jax.tree.leaves(first) and all(other is first for other in rest)

    def component_log_probs(self, value: ArrayInput) -> Array:
        """Each component's log-density at `value` plus its log-weight, shaped `(..., K)` for K components."""
        return call_compiled(_Mixture._compute_component_log_probs, self, as_real_array(value, "A value"))

    def _compute_component_log_probs(self, x: jax.Array) -> jax.Array:
        log_probs = [component._compute_log_prob(self._add_component_axis(x)) for component in self._get_components()]
        if self.has_atoms:
            log_probs = [
                jnp.where(flags, -jnp.inf, each) for flags, each in zip(self._find_excluded(x), log_probs, strict=True)
            ]
        stacked = log_probs[0] if self._is_stacked else jnp.stack(jnp.broadcast_arrays(*log_probs), -1)
        return self._mixing_distribution._compute_category_log_probs() + stacked

    def _count_atoms(self, x: jax.Array) -> Numeric:
        return self._count_component_atoms(x)[1] if self.has_atoms else super()._count_atoms(x)

    def _count_component_atoms(self, x: jax.Array) -> tuple[list[jax.Array], jax.Array]:
        """Each component's `_count_atoms`, which is -1 outside its support, and their maximum."""
        x = self._add_component_axis(x)
        counts = [
            jnp.broadcast_to(
                jnp.where(component._is_outside_support(x), -1, component._count_atoms(x)),
                component._broadcast_batch_shape(x),
            )
            for component in self._get_components()
        ]
        return counts, counts[0].max(-1) if self._is_stacked else functools.reduce(jnp.maximum, counts)

    def _find_excluded(self, x: jax.Array) -> list[jax.Array]:
        """By component, the rows where it contributes nothing: a density has probability 0 at another's point mass."""
        counts, maximum = self._count_component_atoms(x)
        return [count < jnp.maximum(maximum[..., None] if self._is_stacked else maximum, 0) for count in counts]

    def _compute_log_density(self, point: ConstrainedPoint) -> jax.Array:
        if self.has_atoms:
            pairs = zip(self._get_components(), self._find_excluded(point.value), strict=True)
            return self._sum_weighted_terms(
                [
                    component._compute_masked_log_density(
                        ConstrainedPoint(self._add_component_axis(point.value)), flags
                    )
                    for component, flags in pairs
                ]
            )
        components, point = self._get_components(), jax.tree.map(self._add_component_axis, point)
        if self._has_common_support():
            # Only at 0 can families on the same support differ in what they accept.
            has_same_boundary = (
                get_base_constraint(self.support) is not constraints.positive
                or len({component.name for component in components}) == 1
            )
            if has_same_boundary or point.log_lower_distance is not None:
                return self._sum_weighted_terms([component._compute_log_density(point) for component in components])
        return self._sum_weighted_terms(
            [self._compute_component_log_density(component, point) for component in components]
        )

    def _compute_component_log_density(self, component: Family, point: ConstrainedPoint) -> jax.Array:
        is_outside, bounds, hull = (
            component._is_outside_support(point.value),
            get_bounds(component.support),
            get_bounds(self.support),
        )
        if point.log_lower_distance is None or bounds is None or hull is None or self.event_dim:
            return component._compute_masked_log_density(ConstrainedPoint(point.value), is_outside)
        hull = (self._add_component_axis(hull[0]), self._add_component_axis(hull[1]))
        # A value that has rounded onto a bound of the mixture is still inside the components that have that bound.
        is_rounded = ((point.value == hull[0]) & (bounds[0] == hull[0])) | (
            (point.value == hull[1]) & (bounds[1] == hull[1])
        )
        return component._compute_masked_log_density(point.change_bounds(hull, bounds), is_outside & ~is_rounded)

    def _compute_log_tails(self, x: jax.Array) -> tuple[jax.Array, jax.Array]:
        # A point mass may lie on a bound of the support, where the default gives a cdf of 0.
        return self._compute_interior_log_tails(x) if self.has_atoms else super()._compute_log_tails(x)

    def _refine_narrow_mass(
        self, log_mass: jax.Array, low: jax.Array, high: jax.Array, is_narrow: jax.Array, threshold: float
    ) -> jax.Array:
        low, high = self._add_component_axis(low), self._add_component_axis(high)
        return jnp.where(
            is_narrow,
            self._sum_weighted_terms(
                [component._compute_log_interval_mass(low, high) for component in self._get_components()]
            ),
            log_mass,
        )

    def _compute_interior_log_tails(self, x: jax.Array) -> tuple[jax.Array, jax.Array]:
        tails = [component._compute_log_tails(self._add_component_axis(x)) for component in self._get_components()]
        return self._sum_weighted_terms([tail[0] for tail in tails]), self._sum_weighted_terms(
            [tail[1] for tail in tails]
        )

    def _get_search_start(self) -> Numeric:
        centre = self._get_components()[0]._get_search_start()
        return centre[..., 0] if self._is_stacked and np.ndim(centre) else centre

    def _draw_samples(self, key: jax.Array, shape: Shape) -> jax.Array:
        choice_key, *keys = jax.random.split(key, 1 + len(self._get_components()))
        if self._is_stacked:
            draws = self._get_components()[0]._draw_samples(keys[0], (*shape, self._mixture_size))
        else:
            draws = jnp.stack(
                [component._draw_samples(k, shape) for component, k in zip(self._get_components(), keys, strict=True)],
                len(shape),
            )
        choice = self._mixing_distribution._draw_samples(choice_key, shape).reshape(shape + (1,) * (1 + self.event_dim))
        return jnp.take_along_axis(draws, choice, len(shape)).squeeze(len(shape))

    def _find_argument_violations(self, strict: bool) -> Violations:
        violations = {
            f"the weights' {rule}": is_invalid
            for rule, is_invalid in self._mixing_distribution._find_argument_violations(strict).items()
        }
        for index, component in enumerate(self._get_components()):
            owner = "the components'" if self._is_stacked else f"component {index}'s"
            own_violations = reduce_over_event(component._find_argument_violations(strict), int(self._is_stacked))
            violations |= {f"{owner} {rule}": is_invalid for rule, is_invalid in own_violations.items()}
        return violations

    def _find_value_violations(self, x: jax.Array, strict: bool) -> Violations:
        components = self._get_components()
        if self._has_common_support() and len({component.name for component in components}) == 1:
            return reduce_over_event(
                components[0]._find_value_violations(self._add_component_axis(x), strict), int(self._is_stacked)
            )
        outside = [
            union_violations(component._find_value_violations(self._add_component_axis(x), strict).values())
            for component in components
        ]
        masks = [mask for mask in outside if mask is not None]
        is_invalid = as_operand(np.False_) if len(masks) < len(outside) else functools.reduce(operator.and_, masks)
        return {
            "value must be in the support of some component": is_invalid.all(-1)
            if self._is_stacked and is_invalid.ndim
            else is_invalid
        }


class MixtureGeneral(_Mixture, dist.MixtureGeneral, numpyro_class=dist.MixtureGeneral):
    """A mixture of a list of distributions, whose families and supports may differ.

    Args:
        mixing_distribution: A `Categorical` over K components, or its probabilities, shaped `(..., K)`.
        component_distributions: K distributions with one event shape, whose batch shapes broadcast.
        support: Ignored. The support is the components', or the smallest interval that contains all of theirs.
        validate_args: Ignored, since arguments are always checked.

    Raises:
        ModelError: The number of weights is not K, the batch shapes do not broadcast, or the event shapes or
            the kinds of support differ.
    """

    _is_stacked = False

    def __init__(
        self,
        mixing_distribution: dist.Distribution | ArrayInput,
        component_distributions: Sequence[dist.Distribution],
        *,
        support: constraints.Constraint | None = None,
        validate_args: bool | None = None,
    ) -> None:
        if not isinstance(component_distributions, list | tuple) or not component_distributions:
            raise ModelError("A mixture's components must be a list of distributions, or one batched distribution.")
        self._component_distributions = components = [
            convert_distribution(component) for component in component_distributions
        ]
        if len({component.event_shape for component in components}) > 1:
            raise ModelError(
                f"A mixture's components differ in event shape: {[component.event_shape for component in components]}."
            )
        kinds = {
            Interval if get_bounds(component.support) else type(get_base_constraint(component.support))
            for component in components
        }
        if len(kinds) > 1:
            raise ModelError(f"The components of {self.name} have incompatible kinds of support.")
        self._set_mixing_distribution(
            mixing_distribution, len(components), **{f"component {i}": p.batch_shape for i, p in enumerate(components)}
        )

    @classmethod
    def _from_numpyro(cls, other: dist.Distribution) -> Family:
        return cls(other.mixing_distribution, other.component_distributions)

    def __repr__(self) -> str:
        return f"Mixture({self._mixing_distribution!r}, {self._component_distributions!r})"

    def _get_components(self) -> list[Family]:
        return self._component_distributions

    def _sanitize_arguments(self, row_mask: jax.Array) -> Family:
        components = [component._sanitize_arguments(row_mask) for component in self._get_components()]
        return self._replace_attributes(
            _mixing_distribution=self._mixing_distribution._sanitize_arguments(row_mask),
            _component_distributions=components,
        )


class MixtureSameFamily(_Mixture, dist.MixtureSameFamily, numpyro_class=dist.MixtureSameFamily):
    """A mixture whose components lie along the last batch axis of one distribution.

    Args:
        mixing_distribution: A `Categorical` over K components, or its probabilities, shaped `(..., K)`.
        component_distribution: A distribution with batch shape `(..., K)`.
        validate_args: Ignored, since arguments are always checked.

    Raises:
        ModelError: The number of weights is not K, the batch shapes do not broadcast, or
            `component_distribution` has no batch axis.
    """

    _is_stacked = True

    def __init__(
        self,
        mixing_distribution: dist.Distribution | ArrayInput,
        component_distribution: dist.Distribution,
        *,
        validate_args: bool | None = None,
    ) -> None:
        self._component_distribution = component = convert_distribution(component_distribution)
        if not component.batch_shape:
            raise ModelError(f"A mixture needs its components along the last batch axis, but {component!r} has none.")
        self._set_mixing_distribution(
            mixing_distribution, component.batch_shape[-1], **{"the components' batch": component.batch_shape[:-1]}
        )

    @classmethod
    def _from_numpyro(cls, other: dist.Distribution) -> Family:
        return cls(other.mixing_distribution, other.component_distribution)

    def __repr__(self) -> str:
        return f"Mixture({self._mixing_distribution!r}, {self._component_distribution!r})"

    def _get_components(self) -> list[Family]:
        return [self._component_distribution]

    def _compute_log_density(self, point: ConstrainedPoint) -> jax.Array:
        if self._mixture_size <= _MAX_UNROLLED_COMPONENTS:
            components = [self._component_distribution._select_component(index) for index in range(self._mixture_size)]
            if components[0] is not None:
                return MixtureGeneral(self._mixing_distribution, components)._compute_log_density(point)
        return super()._compute_log_density(point)

    def _sanitize_arguments(self, row_mask: jax.Array) -> Family:
        component = self._component_distribution._sanitize_arguments(row_mask[..., None])
        return self._replace_attributes(
            _mixing_distribution=self._mixing_distribution._sanitize_arguments(row_mask),
            _component_distribution=component,
        )


def Mixture(
    mixing_distribution: dist.Distribution | ArrayInput,
    component_distributions: dist.Distribution | Sequence[dist.Distribution],
    *,
    validate_args: bool | None = None,
) -> Family:
    """A finite mixture.

    Args:
        mixing_distribution: A `Categorical` over K components, or its probabilities, shaped `(..., K)`.
        component_distributions: A list of K distributions, or one distribution with batch shape `(..., K)`.
        validate_args: Ignored, since arguments are always checked.

    Returns:
        A `MixtureGeneral` for a list, and otherwise a `MixtureSameFamily`, with the event shape of the
        components.

    Raises:
        ModelError: The number of weights is not K, the batch shapes do not broadcast, or the event shapes or
            the kinds of support differ.
    """
    is_stacked = isinstance(component_distributions, dist.Distribution)
    return (MixtureSameFamily if is_stacked else MixtureGeneral)(mixing_distribution, component_distributions)
