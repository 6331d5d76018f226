"""Vectors restricted to increasing order."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from numpyro.distributions import constraints

from logdens.core.errors import ModelError
from logdens.distributions.arguments import Shape, as_operand, is_concrete
from logdens.distributions.base import Family, convert_distribution
from logdens.distributions.bijection import ConstrainedPoint
from logdens.distributions.conditions import Violations
from logdens.distributions.domains import Bounds, OrderedInterval, get_base_constraint, get_bounds
from logdens.distributions.foreign import Foreign
from logdens.distributions.rejection import sample_by_rejection
from logdens.distributions.special import get_finfo, log1mexp
from logdens.distributions.truncation import Truncated
from logdens.distributions.univariate import Univariate
from logdens.distributions.wrappers import DerivedFamily, Expanded, Independent

# Coupling takes of the order of K^2 steps for K elements, so this limit allows some hundreds of elements.
_MAX_STEP_COUNT = 2**20


class Ordered(DerivedFamily):
    """`base`, restricted to vectors that increase along the last axis.

    For K independent, identical elements, as in `Ordered(Normal(0, 1).expand([K]))`, this is the distribution of K
    sorted draws, with the constant log K!. For any other base this is an unnormalized prior: the density of `base` on
    the ordered vectors. Draws follow `base` conditioned on the order.

    Args:
        base: A continuous distribution of shape `(..., K)`. The last axis becomes the event shape.

    Raises:
        ModelError: `base` is scalar or discrete, its support is not an interval, or it is used as a likelihood
            and its elements are not identical.
    """

    _static_fields = ("_is_identical",)

    def __init__(self, base: dist.Distribution) -> None:
        family = convert_distribution(base)
        if not family.shape() or family.event_dim > 1 or family.is_discrete or get_bounds(family.support) is None:
            raise ModelError(
                f"Ordered needs a vector of continuous values, such as `ld.Normal(0, 1).expand([3])`, not {family!r}."
            )
        self.base_dist = family if family.event_dim else family.to_event(1)
        self._is_identical = _is_iid(self.base_dist)
        self._batch_shape, self._event_shape = self.base_dist.batch_shape, self.base_dist.event_shape

    def __repr__(self) -> str:
        return f"Ordered({self.base_dist!r})".replace(".to_event(1))", ")")

    @property
    def name(self) -> str:
        return f"Ordered({self.base_dist.name})"

    @property
    def constant_known(self) -> bool:
        return self._is_identical

    @constraints.dependent_property(is_discrete=False, event_dim=1)
    def support(self) -> constraints.Constraint:
        base_constraint = get_base_constraint(self.base_dist.support)
        if base_constraint is constraints.real:
            return constraints.ordered_vector
        if base_constraint is constraints.positive:
            return constraints.positive_ordered_vector
        low, high = map(as_operand, self._get_bounds())
        return OrderedInterval(
            low.min(-1, keepdims=True) if np.ndim(low) else low, high.max(-1, keepdims=True) if np.ndim(high) else high
        )

    def _get_bounds(self) -> Bounds:
        return get_bounds(self.base_dist.support) or (-np.inf, np.inf)

    def _compute_log_density(self, point: ConstrainedPoint) -> jax.Array:
        constant = math.lgamma(self.event_shape[0] + 1) if self.constant_known else 0.0
        if all(np.shape(bound)[-1:] in ((), (1,)) for bound in self._get_bounds()):
            return self.base_dist._compute_log_density(point) + constant
        # Elements with bounds of their own fill only part of the support.
        return (
            self.base_dist._compute_masked_log_density(
                ConstrainedPoint(point.value), self.base_dist._is_outside_support(point.value)
            )
            + constant
        )

    def _draw_samples(self, key: jax.Array, shape: Shape) -> jax.Array:
        base = self.base_dist
        if self._is_identical:
            return jnp.sort(base._draw_samples(key, shape), -1)
        if isinstance(base, Independent) and base.base_dist.has_tails and not base.has_atoms:
            return _sample_by_coupling(base.base_dist, key, shape + self.event_shape)
        return sample_by_rejection(base, constraints.ordered_vector, key, shape)

    def _find_argument_violations(self, strict: bool) -> Violations:
        return self.base_dist._find_argument_violations(strict)

    def _find_value_violations(self, x: jax.Array, strict: bool) -> Violations:
        if strict and not self._is_identical:
            raise ModelError(
                f"{self.name} cannot be a likelihood, since its normalizing constant is known only for identical "
                "elements. Build the base with `.expand([K])`, or use the base itself if the data were not selected "
                "by their order."
            )
        return self.base_dist._find_value_violations(x, strict) | {
            "value must be increasing": ~constraints.ordered_vector(x)
        }

    def _sanitize_arguments(self, row_mask: jax.Array) -> Family:
        return self._replace_attributes(base_dist=self.base_dist._sanitize_arguments(row_mask))


def _sample_by_coupling(elements: Univariate, key: jax.Array, shape: Shape) -> jax.Array:
    """Draw independent `elements`, conditioned to increase along the last axis, by coupling from the past.

    A Gibbs update by inversion is monotone in the neighbours, so the chains that start at the lower and upper bounds
    enclose all others, and where they meet is an exact draw (Propp and Wilson, 1996). NaN if they do not meet.
    """
    bounds = jnp.stack([jnp.broadcast_to(jnp.asarray(bound, float), shape) for bound in elements._get_bounds()])
    eps, infinity = get_finfo(bounds).eps, jnp.full((2, *shape[:-1], 1), jnp.inf)
    is_invalid = jnp.isnan(elements.cdf(jnp.zeros(shape))).any(-1, keepdims=True)

    def update_alternate_elements(step: jax.Array, x: jax.Array) -> jax.Array:
        low = jnp.clip(jnp.concatenate([-infinity, x[..., :-1]], -1), *bounds)
        high = jnp.clip(jnp.concatenate([x[..., 1:], infinity], -1), *bounds)
        log_p = jnp.minimum(-jax.random.exponential(jax.random.fold_in(key, -step), shape), -eps)
        log_p = jnp.broadcast_to(log_p, x.shape)
        draws = jnp.where(low < high, Truncated(elements, low, high)._compute_quantile(log_p, log1mexp(log_p)), low)
        return jnp.where(np.arange(shape[-1]) % 2 == step % 2, draws, x)

    def has_coalesced(x: jax.Array) -> jax.Array:
        tolerance = math.sqrt(eps) * jnp.ptp(x[0], -1, keepdims=True) + 64 * shape[-1] * eps * jnp.abs(x[0])
        return (jnp.isfinite(x).all(0) & (x[1] - x[0] <= tolerance)).all(-1, keepdims=True)

    def restart_earlier(state: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        step_count = 2 * state[0]
        return step_count, jax.lax.fori_loop(-step_count, 0, update_alternate_elements, bounds)

    def is_unfinished(state: tuple[jax.Array, jax.Array]) -> jax.Array:
        step_count, x = state
        return ~(has_coalesced(x) | is_invalid).all() & (step_count < _MAX_STEP_COUNT)

    x = jax.lax.while_loop(is_unfinished, restart_earlier, (jnp.asarray(4 * shape[-1] ** 2), bounds))[1]
    return jnp.where(has_coalesced(x) & constraints.ordered_vector(x[0])[..., None], x[0], jnp.nan)


def _is_iid(vector: Family) -> bool:
    """Whether the elements are independent and identical by their shapes, or by concrete arguments."""
    if isinstance(vector, Expanded):
        return _is_iid(vector.base_dist)
    if not isinstance(vector, Independent) or not vector.constant_known:
        return False
    element = vector.base_dist.base_dist if isinstance(vector.base_dist, Expanded) else vector.base_dist
    if element.batch_shape[-1:] in ((), (1,)):
        return True
    leaves = jax.tree.leaves(element)
    constant = (np.size(leaf) == 1 or (is_concrete(leaf) and np.ptp(np.asarray(leaf, float)) == 0) for leaf in leaves)
    return not isinstance(element, Foreign) and all(constant)
