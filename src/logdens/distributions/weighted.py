"""A distribution whose rows have weights."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from numpyro.distributions import constraints

from logdens.distributions.arguments import ArrayInput, Shape, as_real_array, broadcast_named_shapes, is_concrete
from logdens.distributions.base import Family, convert_distribution, reduce_mask
from logdens.distributions.bijection import ConstrainedPoint
from logdens.distributions.conditions import Violations, find_constraint_violations, merge_violations
from logdens.distributions.wrappers import DelegatingFamily, Wrapper


class Weighted(DelegatingFamily):
    """Multiplies each row's log-density by its weight, so that a row of weight 3 counts as three equal rows.

    A row of weight 0 is masked. Log Z is that of the weighted likelihood, `loo` leaves out and scores a row with its
    whole weight, and `simulate` draws each row once from `d`. As a prior it is not normalized.

    Args:
        d: Any distribution.
        weights: Finite, non-negative numbers that broadcast with the batch shape of `d`.

    Raises:
        ModelError: `d` is not a distribution, or the shapes do not broadcast.
    """

    is_proper = False

    def __init__(self, d: dist.Distribution, weights: ArrayInput) -> None:
        base = convert_distribution(d)
        self.weights = as_real_array(weights, "Weighted's weights")
        broadcast_named_shapes("Weighted", **{base.name: base.batch_shape, "the weights": self.weights.shape})
        self.base_dist = base if is_concrete(self.weights) and np.all(self.weights) else base.mask(self.weights != 0)
        self._batch_shape, self._event_shape = self.batch_shape, base.event_shape

    def __repr__(self) -> str:
        return f"Weighted({self.base_dist!r}, ...)"

    @property
    def name(self) -> str:
        return f"Weighted({self.base_dist.name})"

    @property
    def batch_shape(self) -> Shape:
        return np.broadcast_shapes(self.base_dist.batch_shape, self.weights.shape)

    @constraints.dependent_property
    def support(self) -> constraints.Constraint:
        return self.base_dist.support

    def _compute_log_density(self, point: ConstrainedPoint) -> jax.Array:
        return self.weights * self.base_dist._compute_log_density(point)

    def _find_argument_violations(self, strict: bool) -> Violations:
        own = find_constraint_violations("weights", constraints.nonnegative, self.weights)
        return merge_violations([own, super()._find_argument_violations(strict)])

    def _sanitize_arguments(self, row_mask: jax.Array) -> Family:
        weights = jnp.where(reduce_mask(row_mask, self.weights.shape), self.weights, 0.0)
        return super()._sanitize_arguments(row_mask)._replace_attributes(weights=weights)


def split_weights(family: Family) -> tuple[Family, jax.Array | None]:
    """Return the family inside any weights and wrappers, and the weights, which broadcast to a value, or None."""
    weights = None
    while isinstance(family, Wrapper | Weighted):
        if isinstance(family, Weighted):
            own = family.weights.reshape(family.weights.shape + (1,) * family.event_dim)
            weights = own if weights is None else weights * own
        family = family.base_dist
    return family, weights
