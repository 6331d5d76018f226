"""Truncated and censored distributions."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from numpyro.distributions import constraints

from logdens.core.errors import ModelError
from logdens.distributions.arguments import (
    ArrayInput,
    Numeric,
    Shape,
    as_operand,
    as_real_array,
    broadcast_named_shapes,
    get_array_module,
    is_concrete,
)
from logdens.distributions.base import CONVERTERS, Family, convert_distribution, reduce_mask, register_converter
from logdens.distributions.bijection import ConstrainedPoint
from logdens.distributions.conditions import Violations, equals_constant, find_constraint_violations, merge_violations
from logdens.distributions.domains import Bounds, Interval
from logdens.distributions.location import Normal
from logdens.distributions.special import log_add_exp
from logdens.distributions.univariate import Univariate


class _BoundedFamily(Univariate):
    """A base distribution and two bounds, each None where it is known to be infinite."""

    base_dist: Univariate

    def __init__(self, base: dist.Distribution, low: ArrayInput | None = None, high: ArrayInput | None = None) -> None:
        class_name, family = type(self).__name__, convert_distribution(base)
        if not family.has_tails or family.has_atoms:
            raise ModelError(
                f"{class_name} needs a distribution with accurate tails and no point mass, but got {family.name}. Use "
                "one of logdens's continuous univariate families, Poisson, NegativeBinomial2, Binomial, Geometric, or "
                f"a mixture or truncation of them, and call `.mask` or `.to_event` after {class_name}, not before."
            )
        self.base_dist = family
        self.low, self.high = (
            _convert_bound(low, -np.inf, f"{class_name}'s low"),
            _convert_bound(high, np.inf, f"{class_name}'s high"),
        )
        shapes = {
            family.name: family.batch_shape,
            "low": getattr(self.low, "shape", ()),
            "high": getattr(self.high, "shape", ()),
        }
        self._batch_shape, self._event_shape = broadcast_named_shapes(class_name, **shapes), ()

    @property
    def name(self) -> str:
        return f"{type(self).__name__}({self.base_dist.name})"

    @constraints.dependent_property(event_dim=0)
    def support(self) -> constraints.Constraint:
        return (constraints.integer_interval if self.base_dist.is_discrete else Interval)(*self._get_bounds())

    def __repr__(self) -> str:
        return type(self).__name__ + super().__repr__().removeprefix(self.name).replace("base=", "", 1)

    def _get_repr_arguments(self) -> dict[str, object]:
        return {"base": self.base_dist, "low": self.low, "high": self.high}

    def _get_bounds(self) -> Bounds:
        low, high = self.base_dist._get_bounds()
        xp = get_array_module(low, high, self.low, self.high)
        is_discrete = self.base_dist.is_discrete
        if self.low is not None:
            low = xp.maximum(low, xp.ceil(self.low) if is_discrete else self.low)
        if self.high is not None:
            high = xp.minimum(high, xp.floor(self.high) if is_discrete else self.high)
        return low, high

    @property
    def is_smooth(self) -> bool:
        return self.base_dist.is_smooth

    def _get_kink(self) -> jax.Array | None:
        return self.base_dist._get_kink()

    @property
    def has_rsample(self) -> bool:
        return not self.is_discrete

    def _get_search_start(self) -> Numeric:
        return self._get_feasible_value()

    def _find_argument_violations(self, strict: bool) -> Violations:
        low, high = self._get_bounds()
        is_nonempty = (low <= high) & (low < np.inf) if self.base_dist.is_discrete else low < high
        own_violations = {
            "low must be below high, with some of the support between them": as_operand(np.True_ ^ is_nonempty)
        }
        return merge_violations([self.base_dist._find_argument_violations(strict), own_violations])

    def _is_beyond_bounds(self, x: jax.Array) -> jax.Array:
        return as_operand(
            (np.False_ if self.low is None else x < self.low) | (np.False_ if self.high is None else x > self.high)
        )

    def _sanitize_arguments(self, row_mask: jax.Array) -> Family:
        bounds = {
            name: jnp.where(reduce_mask(row_mask, bound.shape), bound, infinity)
            for name, infinity in (("low", -np.inf), ("high", np.inf))
            if np.ndim(bound := vars(self)[name])
        }
        return self._replace_attributes(base_dist=self.base_dist._sanitize_arguments(row_mask), **bounds)


def _convert_bound(value: ArrayInput | None, infinity: float, name: str) -> jax.Array | None:
    bound = None if value is None else as_real_array(value, name)
    return None if bound is None or (is_concrete(bound) and bound.ndim == 0 and bound == infinity) else bound


class Truncated(_BoundedFamily):
    """`base`, restricted to values from `low` to `high` and renormalized.

    The bounds may be arrays, which broadcast with the batch shape, and may depend on parameters.

    Args:
        base: A continuous univariate family, `Poisson`, `NegativeBinomial2`, `Binomial`, `Geometric`, or a
            mixture or truncation of them.
        low: The lower bound, inclusive. None or -inf means no bound.
        high: The upper bound, inclusive. None or inf means no bound.

    Raises:
        ModelError: `base` has a point mass or no accurate tails, or the shapes do not broadcast.
    """

    @classmethod
    def _from_numpyro(cls, other: dist.Distribution) -> Family:
        if not convert_distribution(other.base_dist).has_tails:
            return CONVERTERS[dist.Distribution](other)
        return cls(other.base_dist, vars(other).get("low"), vars(other).get("high"))

    def _compute_log_density(self, point: ConstrainedPoint) -> jax.Array:
        point = point.change_bounds(self._get_bounds(), self.base_dist._get_bounds())
        log_density = self.base_dist._compute_log_density(point)
        log_mass = self.base_dist._compute_log_interval_mass(self.low, self.high)
        log_density = log_density - jnp.where(log_mass == -jnp.inf, jnp.inf, log_mass)
        return self.base_dist._refine_truncated_density(log_density, point, self.low, self.high)

    def _compute_interior_log_tails(self, x: jax.Array) -> tuple[jax.Array, jax.Array]:
        log_mass = self.base_dist._compute_log_interval_mass(self.low, self.high)
        log_upper_mass = self.base_dist._compute_log_interval_mass(x + 1 if self.is_discrete else x, self.high)
        return self.base_dist._compute_log_interval_mass(self.low, x) - log_mass, log_upper_mass - log_mass

    def _compute_quantile(self, log_p: jax.Array, log_q: jax.Array) -> jax.Array:
        log_mass = self.base_dist._compute_log_interval_mass(self.low, self.high)
        log_p, log_q = log_p + log_mass, log_q + log_mass
        if self.low is not None:
            log_p = log_add_exp(log_p, self.base_dist._compute_log_tails_before(self.low)[0])
        if self.high is not None:
            log_q = log_add_exp(log_q, self.base_dist._compute_log_tails(self.high)[1])
        return jnp.clip(self.base_dist._compute_quantile(log_p, log_q), *self._get_bounds())

    def _find_value_violations(self, x: jax.Array, strict: bool) -> Violations:
        own_violations = {"value must lie between low and high": self._is_beyond_bounds(x)}
        return merge_violations([self.base_dist._find_value_violations(x, strict), own_violations])


def TruncatedNormal(
    loc: ArrayInput = 0.0,
    scale: ArrayInput = 1.0,
    *,
    low: ArrayInput | None = None,
    high: ArrayInput | None = None,
    validate_args: bool | None = None,
) -> Truncated:
    """`Truncated(Normal(loc, scale), low=low, high=high)`, under NumPyro's name.

    Args:
        loc: The mean before truncation.
        scale: The standard deviation before truncation, positive.
        low: The lower bound, inclusive. None or -inf means no bound.
        high: The upper bound, inclusive. None or inf means no bound.
        validate_args: Ignored, since arguments are always checked.

    Raises:
        ModelError: An argument is not numeric, or the shapes do not broadcast.
    """
    return Truncated(Normal(loc, scale), low, high)


class Censored(_BoundedFamily):
    """`base`, with each value beyond a bound recorded at that bound, where it has the probability of the whole tail.

    The bounds may be arrays, which broadcast with the batch shape: for survival data, `high=np.where(censored,
    time, np.inf)`.

    Args:
        base: A continuous univariate family, `Poisson`, `NegativeBinomial2`, `Binomial`, `Geometric`, or a
            mixture or truncation of them.
        low: The lower bound, inclusive. None or -inf means no bound.
        high: The upper bound, inclusive. None or inf means no bound.

    Raises:
        ModelError: `base` has a point mass or no accurate tails, or the shapes do not broadcast.
    """

    @property
    def has_atoms(self) -> bool:
        return not self.is_discrete

    def _count_atoms(self, x: jax.Array) -> Numeric:
        return 1 if self.is_discrete else (equals_constant(x, self.low) | equals_constant(x, self.high)).astype(int)

    def _compute_log_density(self, point: ConstrainedPoint) -> jax.Array:
        x, base = point.value, self.base_dist
        is_at_high = equals_constant(x, self.high)
        log_density = base._compute_log_density(
            ConstrainedPoint(jnp.where(is_at_high & base._is_outside_support(x), base._get_feasible_value(), x))
        )
        if self.low is not None:
            log_density = jnp.where(equals_constant(x, self.low), base._compute_log_tails(self.low)[0], log_density)
        if self.high is not None:
            log_density = jnp.where(is_at_high, self.base_dist._compute_log_tails_before(self.high)[1], log_density)
        return log_density

    def _compute_log_tails(self, x: jax.Array) -> tuple[jax.Array, jax.Array]:
        low, high = self._get_bounds()
        return self.base_dist._compute_log_tails(jnp.where(x < low, -jnp.inf, jnp.where(x >= high, jnp.inf, x)))

    def _compute_interior_log_tails(self, x: jax.Array) -> tuple[jax.Array, jax.Array]:
        return self._compute_log_tails(x)

    def _compute_quantile(self, log_p: jax.Array, log_q: jax.Array) -> jax.Array:
        return jnp.clip(self.base_dist._compute_quantile(log_p, log_q), *self._get_bounds())

    def _draw_samples(self, key: jax.Array, shape: Shape) -> jax.Array:
        x = self.base_dist._draw_samples(key, shape)
        return jnp.clip(x, self.low, self.high).astype(x.dtype)

    def _find_argument_violations(self, strict: bool) -> Violations:
        low, high = -np.inf if self.low is None else self.low, np.inf if self.high is None else self.high
        own_violations = {"low must be below high": as_operand(np.True_ ^ (low < high))}
        if self.is_discrete:
            own_violations["low and high must be whole numbers"] = (jnp.floor(low) != low) | (jnp.floor(high) != high)
        return merge_violations([self.base_dist._find_argument_violations(strict), own_violations])

    def _find_value_violations(self, x: jax.Array, strict: bool) -> Violations:
        # A lifetime that was censored at 0 is valid, though an event at 0 is not.
        is_at_high = equals_constant(x, self.high)
        base = {
            rule: is_invalid & ~is_at_high
            for rule, is_invalid in self.base_dist._find_value_violations(x, strict).items()
        }
        is_beyond = self._is_beyond_bounds(x) & ~(is_at_high | equals_constant(x, self.low))
        own_violations = {"value must lie between low and high; record a censored value as the bound itself": is_beyond}
        return merge_violations([find_constraint_violations("value", constraints.real, x), base, own_violations])


register_converter(
    Truncated._from_numpyro,
    *(f"{side}Truncated{base}" for side in ("Left", "Right", "TwoSided") for base in ("Distribution", "Gamma")),
)
