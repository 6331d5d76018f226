"""NumPyro's `FoldedDistribution`: the absolute value of a continuous variable."""

import jax
import jax.numpy as jnp
import numpyro.distributions as dist
from numpyro.distributions import constraints

from logdens.core.errors import ModelError
from logdens.distributions.arguments import Shape
from logdens.distributions.base import Family, convert_distribution
from logdens.distributions.bijection import ConstrainedPoint
from logdens.distributions.conditions import Violations, find_constraint_violations
from logdens.distributions.special import log_add_exp
from logdens.distributions.univariate import Univariate
from logdens.distributions.wrappers import DerivedFamily


class Folded(DerivedFamily, Univariate, numpyro_class=dist.FoldedDistribution):
    """The distribution of |X|, where X follows `base`."""

    support = constraints.positive
    has_tails = False
    is_smooth = False

    def __init__(self, base: dist.Distribution) -> None:
        self.base_dist = family = convert_distribution(base)
        if family.is_discrete or family.has_atoms:
            raise ModelError(f"FoldedDistribution needs a base with no point mass, but got {family.name}.")
        self._batch_shape, self._event_shape = family.batch_shape, ()

    @classmethod
    def _from_numpyro(cls, other: dist.Distribution) -> Family:
        # NumPyro merges the transforms of a transformed base into its own, before the final AbsTransform.
        *inner_transforms, _ = other.transforms
        return cls(
            dist.TransformedDistribution(other.base_dist, inner_transforms) if inner_transforms else other.base_dist
        )

    def __repr__(self) -> str:
        return f"Folded({self.base_dist!r})"

    @property
    def name(self) -> str:
        return f"Folded({self.base_dist.name})"

    def _compute_log_density(self, point: ConstrainedPoint) -> jax.Array:
        base = self.base_dist
        return log_add_exp(
            *(
                base._compute_masked_log_density(ConstrainedPoint(x), base._is_outside_support(x))
                for x in (point.value, -point.value)
            )
        )

    def _compute_interior_log_tails(self, x: jax.Array) -> tuple[jax.Array, jax.Array]:
        base = self.base_dist
        return base._compute_log_interval_mass(-x, x), log_add_exp(
            base._compute_log_tails(-x)[0], base._compute_log_tails(x)[1]
        )

    def _draw_samples(self, key: jax.Array, shape: Shape) -> jax.Array:
        return jnp.abs(self.base_dist._draw_samples(key, shape))

    def _find_argument_violations(self, strict: bool) -> Violations:
        return self.base_dist._find_argument_violations(strict)

    def _find_value_violations(self, x: jax.Array, strict: bool) -> Violations:
        is_outside = self.base_dist._is_outside_support(x) & self.base_dist._is_outside_support(-x)
        return find_constraint_violations("value", constraints.nonnegative, x) | {
            "value or its negative must be in the base's support": is_outside
        }

    def _sanitize_arguments(self, row_mask: jax.Array) -> Family:
        return self._replace_attributes(base_dist=self.base_dist._sanitize_arguments(row_mask))
