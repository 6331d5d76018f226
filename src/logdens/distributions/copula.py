"""NumPyro's `GaussianCopula`, with normal scores that are accurate in both tails."""

import jax
import jax.numpy as jnp
import numpyro.distributions as dist
from numpyro.distributions import constraints

from logdens.core.errors import ModelError
from logdens.distributions.arguments import Shape
from logdens.distributions.base import convert_distribution, register_converter
from logdens.distributions.bijection import ConstrainedPoint
from logdens.distributions.conditions import ROUNDING_TOLERANCE, Violations, merge_violations, reduce_over_event
from logdens.distributions.foreign import Foreign
from logdens.distributions.gaussian import normal_log_tails
from logdens.distributions.location import Normal
from logdens.distributions.matrices import get_diagonal
from logdens.distributions.special import get_finfo
from logdens.distributions.wrappers import DerivedFamily


class GaussianCopula(DerivedFamily):
    """A vector with the continuous marginals `base_dist`, whose normal scores have a given correlation matrix."""

    def __init__(self, other: dist.Distribution) -> None:
        self.base_dist = marginal = convert_distribution(other.marginal_dist)
        if marginal.is_discrete or marginal.has_atoms:
            raise ModelError(f"GaussianCopula needs marginal_dist to have no point mass, but got {marginal.name}.")
        self._normal = convert_distribution(other.base_dist)
        self._foreign = None if marginal.has_tails else Foreign(other)
        self._batch_shape, self._event_shape = tuple(other.batch_shape), tuple(other.event_shape)

    def __repr__(self) -> str:
        return f"GaussianCopula({self.base_dist!r})"

    @property
    def name(self) -> str:
        return f"GaussianCopula({self.base_dist.name})"

    @constraints.dependent_property(is_discrete=False, event_dim=1)
    def support(self) -> constraints.Constraint:
        return constraints.independent(self.base_dist.support, 1)

    def _compute_log_density(self, point: ConstrainedPoint) -> jax.Array:
        log_cdf, log_sf = self.base_dist._compute_point_log_tails(point)
        # On a bound of the support a normal score is infinite, and the difference below would be NaN.
        log_cdf, log_sf = (
            jnp.where(tail == -jnp.inf, jnp.log(get_finfo(tail).tiny), tail) for tail in (log_cdf, log_sf)
        )
        z = Normal()._compute_quantile(log_cdf, log_sf)
        log_ratios = self.base_dist._compute_log_density(point) - Normal()._compute_log_density(ConstrainedPoint(z))
        return self._normal._compute_log_density(ConstrainedPoint(z)) + log_ratios.sum(-1)

    def _draw_samples(self, key: jax.Array, shape: Shape) -> jax.Array:
        if self._foreign is not None:
            return self._foreign._draw_samples(key, shape)
        return self.base_dist._compute_quantile(*normal_log_tails(self._normal._draw_samples(key, shape)))

    def _find_argument_violations(self, strict: bool) -> Violations:
        is_scaled = (jnp.abs(get_diagonal(self._normal.covariance_matrix) - 1) > ROUNDING_TOLERANCE).any(-1)
        correlation = {
            rule.replace("covariance_matrix", "correlation_matrix").replace("scale_tril", "correlation_cholesky"): flags
            for rule, flags in self._normal._find_argument_violations(strict).items()
        }
        own_violations = {"correlation matrix must have a diagonal of 1": is_scaled}
        return merge_violations(
            [reduce_over_event(self.base_dist._find_argument_violations(strict), 1), correlation, own_violations]
        )

    def _find_value_violations(self, x: jax.Array, strict: bool) -> Violations:
        return reduce_over_event(self.base_dist._find_value_violations(x, strict), 1)


register_converter(GaussianCopula, "GaussianCopula", "GaussianCopulaBeta")
