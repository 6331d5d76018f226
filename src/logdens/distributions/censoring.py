"""NumPyro's censored distributions, which mark the censored rows with flags. Their draws are not censored."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from numpyro.distributions import constraints

from logdens.core.errors import ModelError
from logdens.distributions.arguments import Numeric, Shape, as_operand, is_concrete
from logdens.distributions.base import Family, register_converter
from logdens.distributions.bijection import ConstrainedPoint
from logdens.distributions.conditions import Violations, merge_violations
from logdens.distributions.domains import Bounds, get_bounds
from logdens.distributions.special import log_add_exp
from logdens.distributions.wrappers import DerivedFamily, convert_unexpanded


class _FlagCensored(DerivedFamily):
    """A univariate base distribution, some of whose observations are known only to lie in an interval."""

    def __init__(self, other: dist.Distribution, *flags: jax.Array) -> None:
        self.base_dist = convert_unexpanded(other.base_dist)
        if self.base_dist.event_shape:
            raise ModelError(
                f"{type(other).__name__} needs a univariate base, but {self.base_dist.name} has event shape "
                f"{self.base_dist.event_shape}. Call `.to_event` after censoring."
            )
        self._flags = tuple(as_operand(np.asarray(flag)) if is_concrete(flag) else flag for flag in flags)
        self._batch_shape, self._event_shape = tuple(other.batch_shape), tuple(other.event_shape)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.base_dist!r})"

    @property
    def name(self) -> str:
        return f"{type(self).__name__}({self.base_dist.name})"

    @property
    def has_atoms(self) -> bool:
        return not self.is_discrete

    @constraints.dependent_property
    def support(self) -> constraints.Constraint:
        return self.base_dist.support

    def _get_base_bounds(self) -> Bounds:
        return get_bounds(self.base_dist.support) or (-np.inf, np.inf)

    def _find_exact_value_violations(self, x: jax.Array, is_exact: jax.Array, strict: bool) -> Violations:
        return {rule: flags & is_exact for rule, flags in self.base_dist._find_value_violations(x, strict).items()}

    def _draw_samples(self, key: jax.Array, shape: Shape) -> jax.Array:
        return self.base_dist._draw_samples(key, shape)

    def _find_argument_violations(self, strict: bool) -> Violations:
        return self.base_dist._find_argument_violations(strict)

    def _get_feasible_value(self) -> Numeric:
        return self.base_dist._get_feasible_value()

    def _sanitize_arguments(self, row_mask: jax.Array) -> Family:
        return self._replace_attributes(base_dist=self.base_dist._sanitize_arguments(row_mask))


class LeftCensored(_FlagCensored):
    """Scores a censored row by P(X <= value), and another row by the base."""

    _tail_index = 0

    @classmethod
    def _from_numpyro(cls, other: dist.Distribution) -> Family:
        return cls(other, other.censored)

    def _compute_log_density(self, point: ConstrainedPoint) -> jax.Array:
        x, base, (is_censored,) = point.value, self.base_dist, self._flags
        log_tail = base._compute_log_tails(x)[self._tail_index]
        return jnp.where(is_censored, log_tail, base._compute_masked_log_density(ConstrainedPoint(x), is_censored))

    def _count_atoms(self, x: jax.Array) -> Numeric:
        return jnp.where(self._flags[0], 1, self.base_dist._count_atoms(x))

    def _find_value_violations(self, x: jax.Array, strict: bool) -> Violations:
        (low, high), (is_censored,) = self._get_base_bounds(), self._flags
        is_outside = is_censored & ~((x >= low) & (x <= high) & (abs(x) < np.inf))
        own_violations = {"value must be finite and within the bounds of the support where it is censored": is_outside}
        return merge_violations([self._find_exact_value_violations(x, ~is_censored, strict), own_violations])


class RightCensored(LeftCensored):
    """Scores a censored row by P(X > value), and another row by the base."""

    _tail_index = 1


class IntervalCensored(_FlagCensored):
    """Scores a pair (lower, upper) by P(lower < X <= upper), or by the base where the two are equal.

    A left-censored row ignores `lower`, a right-censored row ignores `upper`, and a row with both flags is scored by
    the complement of its interval. A draw is an exact observation: a pair of equal values.
    """

    @classmethod
    def _from_numpyro(cls, other: dist.Distribution) -> Family:
        return cls(other, other.left_censored, other.right_censored)

    @constraints.dependent_property
    def support(self) -> constraints.Constraint:
        support = self.base_dist.support
        return constraints.independent(
            jax.tree.map(lambda bound: bound[..., None] if np.ndim(bound) else bound, support), 1
        )

    def _unpack_interval(self, x: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
        """The lower and upper bounds, infinite where they are ignored, and whether the observation is exact."""
        is_left, is_right = self._flags
        lower = jnp.where(is_left & ~is_right, -jnp.inf, x[..., 0])
        upper = jnp.where(is_right & ~is_left, jnp.inf, x[..., 1])
        return lower, upper, (lower == upper) & ~is_left & ~is_right

    def _compute_log_density(self, point: ConstrainedPoint) -> jax.Array:
        base, (lower, upper, is_exact) = self.base_dist, self._unpack_interval(point.value)
        log_exact = base._compute_masked_log_density(ConstrainedPoint(lower), ~is_exact)
        lower, upper = jnp.where(is_exact, -jnp.inf, lower), jnp.where(is_exact, jnp.inf, upper)
        log_mass = base._compute_log_interval_mass(jnp.floor(lower) + 1 if base.is_discrete else lower, upper)
        is_outside = self._flags[0] & self._flags[1]
        if not is_concrete(is_outside) or is_outside.any():
            log_mass = jnp.where(
                is_outside, log_add_exp(base._compute_log_tails(lower)[0], base._compute_log_tails(upper)[1]), log_mass
            )
        return jnp.where(is_exact, log_exact, log_mass)

    def _count_atoms(self, x: jax.Array) -> Numeric:
        lower, _, is_exact = self._unpack_interval(x)
        return jnp.where(is_exact, self.base_dist._count_atoms(lower), 1)

    def _draw_samples(self, key: jax.Array, shape: Shape) -> jax.Array:
        return jnp.stack([super()._draw_samples(key, shape)] * 2, -1)

    def _find_value_violations(self, x: jax.Array, strict: bool) -> Violations:
        (lower, upper, is_exact), (low, high) = self._unpack_interval(x), self._get_base_bounds()
        is_disjoint = ((upper < low) | (lower > high)) & ~(self._flags[0] & self._flags[1])
        own_violations = {
            "value must be a pair (lower, upper) with lower <= upper": ~(lower <= upper),
            "value must be an interval that overlaps the support": is_disjoint,
        }
        return merge_violations([own_violations, self._find_exact_value_violations(lower, is_exact, strict)])

    def _get_feasible_value(self) -> Numeric:
        return jnp.stack([super()._get_feasible_value()] * 2, -1)


register_converter(LeftCensored._from_numpyro, "LeftCensoredDistribution")
register_converter(RightCensored._from_numpyro, "RightCensoredDistribution")
register_converter(IntervalCensored._from_numpyro, "IntervalCensoredDistribution")
