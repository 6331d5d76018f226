"""NumPyro's distributions with a point mass: `Delta`, and the zero-inflated and hurdle wrappers."""

import math
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from numpyro.distributions import constraints

from logdens.distributions.arguments import (
    Array,
    ArrayInput,
    Numeric,
    Shape,
    as_real_array,
    broadcast_named_shapes,
    get_array_module,
    is_concrete,
)
from logdens.distributions.base import Family, register_converter
from logdens.distributions.bijection import ConstrainedPoint
from logdens.distributions.conditions import Violations, equals_constant, merge_violations
from logdens.distributions.counts import NegativeBinomial2, Poisson
from logdens.distributions.domains import Interval, get_bounds
from logdens.distributions.rejection import sample_by_rejection
from logdens.distributions.scope import call_compiled
from logdens.distributions.special import log1mexp, log_add_exp
from logdens.distributions.trials import BernoulliLogits, BernoulliProbs
from logdens.distributions.truncation import Truncated
from logdens.distributions.univariate import Univariate
from logdens.distributions.wrappers import DerivedFamily, convert_unexpanded


class Delta(Univariate, numpyro_class=dist.Delta):
    """A point mass at `v`, whose log-probability is `log_density`."""

    arg_constraints: ClassVar[dict[str, constraints.Constraint]] = {
        "v": constraints.real,
        "log_density": constraints.real,
    }
    support = constraints.real
    has_atoms = True
    has_tails = False

    def __init__(self, v: ArrayInput, log_density: ArrayInput = 0.0) -> None:
        self._set_arguments(v=v, log_density=log_density)

    @classmethod
    def _from_numpyro(cls, other: dist.Distribution) -> Family:
        per_element = as_real_array(other.log_density, "Delta's log_density")[(..., *[None] * other.event_dim)]
        return cls(other.v, per_element / math.prod(other.event_shape)).to_event(other.event_dim)

    @property
    def mean(self) -> Array:
        return self.v

    @property
    def variance(self) -> Array:
        return np.zeros(self.batch_shape)

    def _compute_log_density(self, point: ConstrainedPoint) -> jax.Array:
        return jnp.where(equals_constant(point.value, self.v), self.log_density, -jnp.inf)

    def _count_atoms(self, x: jax.Array) -> Numeric:
        return 1

    def _compute_log_tails(self, x: jax.Array) -> tuple[jax.Array, jax.Array]:
        return jnp.where(x >= self.v, 0.0, -jnp.inf), jnp.where(x >= self.v, -jnp.inf, 0.0)

    def _draw_samples(self, key: jax.Array, shape: Shape) -> jax.Array:
        return jnp.broadcast_to(self.v, shape)

    def _find_value_violations(self, x: jax.Array, strict: bool) -> Violations:
        return {"value must equal the position of the point mass": ~equals_constant(x, self.v)}

    def _get_feasible_value(self) -> Numeric:
        return self.v


class ZeroInflated(DerivedFamily, Univariate):
    """0 where the Bernoulli variable `gate` is 1, and otherwise a draw from `base`, which may be 0 too."""

    is_smooth = False

    def __init__(self, base: Family, gate: BernoulliProbs | BernoulliLogits, batch_shape: Shape) -> None:
        self.base_dist, self._gate = base, gate
        self._batch_shape = broadcast_named_shapes(
            self.name, base=base.batch_shape, gate=gate.batch_shape, batch=batch_shape
        )
        self._event_shape = ()

    @classmethod
    def _from_numpyro(cls, other: dist.Distribution) -> Family:
        logits = vars(other).get("gate_logits")
        gate = BernoulliProbs(other.gate) if logits is None else BernoulliLogits(logits)
        return cls(convert_unexpanded(other.base_dist), gate, other.batch_shape)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.base_dist!r}, gate={self._gate!r})"

    @property
    def name(self) -> str:
        return f"{type(self).__name__}({self.base_dist.name})"

    @property
    def has_atoms(self) -> bool:
        return not self.is_discrete

    @property
    def has_tails(self) -> bool:
        return self.is_discrete and self.base_dist.has_tails

    @constraints.dependent_property(event_dim=0)
    def support(self) -> constraints.Constraint:
        """The smallest interval that contains 0 and the support of the base."""
        support = self.base_dist.support
        if support is constraints.nonnegative_integer:
            return support
        low, high = get_bounds(support) or (-np.inf, np.inf)
        xp = get_array_module(low, high)
        interval = constraints.integer_interval if support.is_discrete else Interval
        return interval(xp.minimum(low, 0), xp.maximum(high, 0))

    @property
    def mean(self) -> Array:
        return self._compute_moment(self.base_dist.mean)

    @property
    def variance(self) -> Array:
        return self._compute_moment(self.base_dist.variance + self.base_dist.mean**2) - self.mean**2

    def _compute_moment(self, base_moment: jax.Array) -> jax.Array:
        return (1 - self._gate.probs) * base_moment

    def _is_base_atom(self, x: jax.Array) -> jax.Array:
        return ~self.base_dist._is_outside_support(x) & (jnp.asarray(self.base_dist._count_atoms(x)) > 0)

    def _count_atoms(self, x: jax.Array) -> Numeric:
        return jnp.where(x == 0, 1, self.base_dist._count_atoms(x))

    def _compute_log_density(self, point: ConstrainedPoint) -> jax.Array:
        x, (log_gate, log_complement) = point.value, self._gate._compute_log_prob_pair()
        log_base = log_complement + self.base_dist._compute_masked_log_density(
            ConstrainedPoint(x), (x == 0) & ~self._is_base_atom(x)
        )
        return log_add_exp(jnp.where(x == 0, log_gate, -jnp.inf), log_base)

    def _get_base_tails(self, x: jax.Array) -> tuple[jax.Array, jax.Array]:
        return self.base_dist._compute_log_tails(x)

    def _compute_log_tails(self, x: jax.Array) -> tuple[jax.Array, jax.Array]:
        (log_gate, log_complement), (log_cdf, log_sf) = self._gate._compute_log_prob_pair(), self._get_base_tails(x)
        return (
            log_add_exp(jnp.where(x >= 0, log_gate, -jnp.inf), log_complement + log_cdf),
            log_add_exp(jnp.where(x >= 0, -jnp.inf, log_gate), log_complement + log_sf),
        )

    def _draw_base(self, key: jax.Array, shape: Shape) -> jax.Array:
        return self.base_dist._draw_samples(key, shape)

    def _draw_samples(self, key: jax.Array, shape: Shape) -> jax.Array:
        gate_key, base_key = jax.random.split(key)
        return jnp.where(self._gate._draw_samples(gate_key, shape) == 1, 0, self._draw_base(base_key, shape))

    def _find_argument_violations(self, strict: bool) -> Violations:
        gate = {
            rule.replace("probs", "gate").replace("logits", "gate_logits"): flags
            for rule, flags in self._gate._find_argument_violations(strict).items()
        }
        return merge_violations([gate, self.base_dist._find_argument_violations(strict)])

    def _find_value_violations(self, x: jax.Array, strict: bool) -> Violations:
        return {rule: flags & (x != 0) for rule, flags in self.base_dist._find_value_violations(x, strict).items()}

    def _get_feasible_value(self) -> Numeric:
        return self.base_dist._get_feasible_value()

    def _sanitize_arguments(self, row_mask: jax.Array) -> Family:
        return self._replace_attributes(
            base_dist=self.base_dist._sanitize_arguments(row_mask), _gate=self._gate._sanitize_arguments(row_mask)
        )


class Hurdle(ZeroInflated):
    """0 where the Bernoulli variable `gate` is 1, and otherwise a draw from `base` conditioned to be nonzero."""

    @property
    def _is_count_with_tails(self) -> bool:
        low = (get_bounds(self.base_dist.support) or (-np.inf,))[0]
        return self.has_tails and is_concrete(low) and bool(np.all(low >= 0))

    def _compute_log_nonzero_mass(self) -> Numeric:
        base, zero = self.base_dist, jnp.zeros(())
        if not (base.is_discrete or base.has_atoms):
            return 0.0
        # These two have log P(0) to full relative precision, so its complement is accurate, and cheaper than a tail.
        if self._is_count_with_tails and not isinstance(base, Poisson | NegativeBinomial2):
            return base._compute_log_tails(zero)[1]
        return log1mexp(base._compute_masked_log_density(ConstrainedPoint(zero), ~self._is_base_atom(zero)))

    def _compute_moment(self, base_moment: jax.Array) -> jax.Array:
        return super()._compute_moment(base_moment) / call_compiled(Hurdle._compute_nonzero_mass, self)

    def _compute_nonzero_mass(self) -> jax.Array:
        return jnp.exp(self._compute_log_nonzero_mass())

    def _compute_log_density(self, point: ConstrainedPoint) -> jax.Array:
        x, (log_gate, log_complement) = point.value, self._gate._compute_log_prob_pair()
        log_mass = self._compute_log_nonzero_mass()
        log_base = self.base_dist._compute_masked_log_density(ConstrainedPoint(x), x == 0) - jnp.where(
            log_mass == -jnp.inf, jnp.inf, log_mass
        )
        return jnp.where(x == 0, log_gate, log_complement + log_base)

    def _get_base_tails(self, x: jax.Array) -> tuple[jax.Array, jax.Array]:
        log_cdf, log_sf = self.base_dist._compute_log_tails(x)
        if not (self.base_dist.is_discrete or self.base_dist.has_atoms):
            return log_cdf, log_sf
        log_tail = jnp.where(x >= 0, log_sf, log_cdf) - self._compute_log_nonzero_mass()
        log_complement = log1mexp(log_tail)
        return jnp.where(x >= 0, log_complement, log_tail), jnp.where(x >= 0, log_tail, log_complement)

    def _draw_base(self, key: jax.Array, shape: Shape) -> jax.Array:
        if self._is_count_with_tails:
            return Truncated(self.base_dist, low=1)._draw_samples(key, shape)
        if self.base_dist.is_discrete or self.base_dist.has_atoms:
            return sample_by_rejection(self.base_dist, lambda x: x != 0, key, shape)
        return self.base_dist._draw_samples(key, shape)


register_converter(ZeroInflated._from_numpyro, "ZeroInflatedProbs", "ZeroInflatedLogits", "ZeroInflatedPoisson")
register_converter(
    Hurdle._from_numpyro, "HurdleProbs", "HurdleLogits", "HurdlePoisson", "HurdleGamma", "HurdleLogNormal"
)
