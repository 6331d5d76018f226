"""Univariate distributions with log-tails, which can be truncated, censored and inverted."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from logdens.core.errors import ModelError
from logdens.distributions.arguments import Array, ArrayInput, Numeric, Shape, as_operand, as_real_array
from logdens.distributions.base import Family
from logdens.distributions.bijection import ConstrainedPoint, constrain, constrain_elementwise, unconstrain
from logdens.distributions.conditions import union_violations
from logdens.distributions.domains import Bounds, get_bounds
from logdens.distributions.scope import call_compiled
from logdens.distributions.special import get_finfo, log1mexp, safe_log, safe_log1m

# Newton's method usually converges within this many steps. After them, every other step bisects the bracket, which
# takes at most 64 bisections.
_NEWTON_STEPS = 20
_MAX_STEPS = _NEWTON_STEPS + 2 * 66


class Univariate(Family):
    """A subclass defines `_compute_interior_log_tails`, and `_compute_quantile` if it has a closed form."""

    @property
    def has_tails(self) -> bool:
        return True

    # Whether the density, apart from `_get_kink`, has no feature finer than its tails, as Simpson's rule requires.
    @property
    def is_smooth(self) -> bool:
        return True

    def cdf(self, value: ArrayInput) -> Array:
        """Return P(X <= value), broadcast with the batch shape. It is NaN where an argument is invalid."""
        return call_compiled(Univariate._compute_cdf, self, as_real_array(value, "A value"))

    def log_cdf(self, value: ArrayInput) -> Array:
        """Return log P(X <= value), accurate far into the tail, and broadcast with the batch shape."""
        return call_compiled(Univariate._compute_checked_log_tails, self, as_real_array(value, "A value"))[0]

    def log_sf(self, value: ArrayInput) -> Array:
        """Return log P(X > value), accurate far into the tail, and broadcast with the batch shape."""
        return call_compiled(Univariate._compute_checked_log_tails, self, as_real_array(value, "A value"))[1]

    def icdf(self, q: ArrayInput) -> Array:
        """Return the smallest value whose `cdf` is at least `q`, broadcast with the batch shape; NaN outside [0, 1]."""
        return call_compiled(Univariate._compute_icdf, self, as_real_array(q, "A probability"))

    def _compute_interior_log_tails(self, x: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Return log P(X <= x) and log P(X > x), for `x` in the interior of the support."""
        raise NotImplementedError

    def _compute_quantile(self, log_p: jax.Array, log_q: jax.Array) -> jax.Array:
        """Return x with log P(X <= x) = `log_p` and log P(X > x) = `log_q`. Either may have rounded to 0."""
        search = _search_integers if self.is_discrete else _search_reals
        log_odds = jnp.broadcast_to(log_p - log_q, self._broadcast_batch_shape(log_p - log_q))
        return search(self, log_odds)

    def _get_search_start(self) -> Numeric:
        """The initial value of the search for a quantile."""
        return self.mean

    def _draw_samples(self, key: jax.Array, shape: Shape) -> jax.Array:
        log_p = -jax.random.exponential(key, shape)
        log_p = jnp.minimum(log_p, -get_finfo(log_p).eps)
        x = self._compute_quantile(log_p, jnp.log(-jnp.expm1(log_p)))
        return x.astype(int) if self.is_discrete else x

    def _get_bounds(self) -> Bounds:
        return get_bounds(self.support) or (-np.inf, np.inf)

    def _compute_log_tails(self, x: jax.Array) -> tuple[jax.Array, jax.Array]:
        """`_compute_interior_log_tails` for any `x`, infinite ones too."""
        low, high = self._get_bounds()
        x = jnp.floor(x) if self.is_discrete else jnp.asarray(x)
        below, above = (x < low) if self.is_discrete else (x <= low), x >= high
        log_cdf, log_sf = self._compute_interior_log_tails(jnp.where(below | above, self._get_feasible_value(), x))
        return (
            jnp.where(below, -jnp.inf, jnp.where(above, 0.0, log_cdf)),
            jnp.where(below, 0.0, jnp.where(above, -jnp.inf, log_sf)),
        )

    def _compute_log_tails_before(self, x: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The log-probabilities of less than `x`, and of `x` or more."""
        return self._compute_log_tails(jnp.ceil(x) - 1 if self.is_discrete else x)

    def _compute_log_interval_mass(self, low: jax.Array | None, high: jax.Array | None) -> jax.Array:
        """The log-probability of `low` to `high`, both included. None is an infinite bound."""
        if low is None:
            return as_operand(0.0) if high is None else self._compute_log_tails(high)[0]
        log_below_low, log_from_low = self._compute_log_tails_before(low)
        if high is None:
            return log_from_low
        log_to_high, log_above_high = self._compute_log_tails(high)
        # Subtracting the two smaller tails loses the fewest digits.
        is_upper = log_from_low < log_to_high
        outer, inner = (
            jnp.where(is_upper, log_from_low, log_to_high),
            jnp.where(is_upper, log_above_high, log_below_low),
        )
        log_fraction = log1mexp(jnp.where(inner == -jnp.inf, -jnp.inf, inner - outer))
        if self.is_discrete or self.has_atoms:
            return outer + log_fraction
        # Below this fraction of a tail, the fourth-order error of Simpson's rule is less than that of the subtraction.
        threshold = float(get_finfo(outer).eps) ** (1 / 6)
        return self._refine_narrow_mass(outer + log_fraction, low, high, log_fraction < np.log(threshold), threshold)

    def _refine_narrow_mass(
        self, log_mass: jax.Array, low: jax.Array, high: jax.Array, is_narrow: jax.Array, threshold: float
    ) -> jax.Array:
        """Replace `log_mass` by Simpson's rule where `is_narrow` and the log-density varies by under `threshold`."""
        if not self.is_smooth:
            return log_mass
        support_low, support_high = self._get_bounds()
        is_inside = (low > support_low) & (high < support_high) & (low < high)

        def apply_simpson(start: jax.Array, stop: jax.Array) -> tuple[jax.Array, jax.Array]:
            width = jnp.where(is_inside, stop - start, 1.0)
            nodes = (
                jnp.where(is_inside, node, self._get_feasible_value()) for node in (start, start + width / 2, stop)
            )
            left, middle, right = (self._compute_log_density(ConstrainedPoint(node)) for node in nodes)
            applies = is_inside & is_narrow & (jnp.abs(left - middle) + jnp.abs(right - middle) < threshold)
            sides = sum(jnp.exp(jnp.where(applies, end - middle, 0.0)) for end in (left, right))
            return applies, middle + jnp.log(width * (4 + sides) / 6)

        if (kink := self._get_kink()) is None:
            return jnp.where(*apply_simpson(low, high), log_mass)
        has_kink = (low < kink) & (kink < high)
        split = jnp.where(has_kink, kink, high)
        (applies, first), (also_applies, second) = (
            apply_simpson(low, split),
            apply_simpson(jnp.where(has_kink, kink, low), high),
        )
        return jnp.where(applies & also_applies, jnp.where(has_kink, jnp.logaddexp(first, second), first), log_mass)

    def _get_kink(self) -> jax.Array | None:
        """The value at which the density is not differentiable, if there is one."""
        return None

    def _refine_truncated_density(
        self, log_density: jax.Array, point: ConstrainedPoint, low: jax.Array | None, high: jax.Array | None
    ) -> jax.Array:
        """Recompute the truncated `log_density` where the gradients of the density and of its mass cancel."""
        return log_density

    def _mask_invalid_rows(self, result: jax.Array) -> jax.Array:
        is_invalid = union_violations(self._find_argument_violations(False).values())
        return jnp.broadcast_to(
            jnp.where(False if is_invalid is None else is_invalid, jnp.nan, result), self._broadcast_batch_shape(result)
        )

    def _require_tails(self) -> None:
        if not self.has_tails:
            raise ModelError(f"{self.name} has no cdf or quantiles.")

    def _compute_checked_log_tails(self, x: jax.Array) -> tuple[jax.Array, ...]:
        self._require_tails()
        return tuple(map(self._mask_invalid_rows, self._compute_log_tails(x)))

    def _compute_cdf(self, x: jax.Array) -> jax.Array:
        return jnp.exp(self._compute_checked_log_tails(x)[0])

    def _compute_icdf(self, q: jax.Array) -> jax.Array:
        self._require_tails()
        low, high = self._get_bounds()
        is_inside = (q > 0) & (q < 1)
        prob = jnp.where(is_inside, q, 0.5)
        x = self._compute_quantile(safe_log(prob), safe_log1m(prob))
        return self._mask_invalid_rows(
            jnp.where(is_inside, x, jnp.where(q == 0, low, jnp.where(q == 1, high, jnp.nan)))
        )


def _search_integers(family: Univariate, log_odds: jax.Array) -> jax.Array:
    """Double until the quantile is bracketed, then bisect."""
    family, log_odds = lax.stop_gradient((family, log_odds))
    low, high = (jnp.broadcast_to(bound, log_odds.shape).astype(log_odds.dtype) for bound in family._get_bounds())
    # Without the tolerance, rounding would send half of the values `icdf(cdf(k))` to k + 1.
    target = log_odds - 1000 * get_finfo(log_odds).eps * (1 + jnp.abs(log_odds))

    def propose_integer(lower: jax.Array, upper: jax.Array) -> tuple[jax.Array, jax.Array]:
        k = jnp.floor(jnp.minimum((lower + upper) / 2, lower + 2 + jnp.abs(lower)))
        return k, (lower < k) & (k < upper)

    def update_bracket(bracket: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        k, is_open = propose_integer(*bracket)
        is_reached = ~(jnp.subtract(*family._compute_log_tails(k)) < target)
        return jnp.where(is_open & ~is_reached, k, bracket[0]), jnp.where(is_open & is_reached, k, bracket[1])

    return lax.while_loop(lambda bracket: propose_integer(*bracket)[1].any(), update_bracket, (low - 1, high))[1]


def _search_reals(family: Univariate, log_odds: jax.Array) -> jax.Array:
    """Newton's method on the log-odds, in the unconstrained coordinate and inside a bracket."""
    constant_family, target = lax.stop_gradient((family, log_odds))
    finfo = get_finfo(target)

    def take_newton_step(state: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        count, u, low, high, is_done = state
        point, log_jacobian = constrain_elementwise(constant_family.support, u)
        log_cdf, log_sf = constant_family._compute_log_tails(point.value)
        residual = log_cdf - log_sf - target
        low, high = jnp.where(residual < 0, u, low), jnp.where(residual < 0, high, u)
        newton = u - residual * jnp.exp(
            log_cdf + log_sf - constant_family._compute_log_density(ConstrainedPoint(point.value)) - log_jacobian
        )
        middle = _bisect_floats(low, high)
        is_inside = (low <= newton) & (newton <= high)
        # Convergence is quadratic, so one more step takes this residual to rounding error.
        is_converged = is_inside & ((jnp.abs(residual) < jnp.sqrt(finfo.eps)) | (newton == u))
        use_newton = is_converged | (is_inside & ((count < _NEWTON_STEPS) | (count % 2 == 0)))
        next_u = jnp.where(is_done, u, jnp.where(use_newton, newton, middle))
        return count + 1, next_u, low, high, is_done | is_converged | (middle <= low) | (middle >= high)

    def solve_newton(_: object, start: jax.Array) -> jax.Array:
        u = jnp.nan_to_num(unconstrain(constant_family.support, start), posinf=0.0, neginf=0.0)
        state: tuple[jax.Array, ...] = (
            as_operand(0),
            u,
            jnp.full_like(u, finfo.min),
            jnp.full_like(u, finfo.max),
            jnp.isnan(target),
        )
        u = lax.while_loop(lambda state: ~state[-1].all() & (state[0] < _MAX_STEPS), take_newton_step, state)[1]
        return constrain(constant_family.support, u)[0]

    def compute_residual(x: jax.Array) -> jax.Array:
        return jnp.subtract(*family._compute_log_tails(x)) - log_odds

    start = jnp.broadcast_to(constant_family._get_search_start(), target.shape).astype(target.dtype)
    return lax.custom_root(compute_residual, start, solve_newton, lambda linear, y: y / linear(jnp.ones_like(y)))


def _bisect_floats(low: jax.Array, high: jax.Array) -> jax.Array:
    """Return the float midway between `low` and `high` in the ordering of all floats."""
    integer = jnp.dtype(f"int{get_finfo(low).bits}")
    ranks = [jnp.where(x < 0, -1, 1) * lax.bitcast_convert_type(jnp.abs(x), integer) for x in (low, high)]
    rank = (ranks[0] >> 1) + (ranks[1] >> 1) + (ranks[0] & ranks[1] & 1)
    return jnp.where(rank < 0, -1, 1) * lax.bitcast_convert_type(jnp.abs(rank), low.dtype)
