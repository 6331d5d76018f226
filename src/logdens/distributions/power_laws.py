"""NumPyro's families whose density is a power of the value, between two bounds."""

from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from numpyro.distributions import constraints

from logdens.distributions.arguments import ArrayInput, Numeric
from logdens.distributions.bijection import ConstrainedPoint
from logdens.distributions.conditions import Violations
from logdens.distributions.domains import Bounds, Interval
from logdens.distributions.special import clipped_exp, evaluate_polynomial, get_finfo, log1mexp, log_add_exp
from logdens.distributions.univariate import Univariate

# Below this magnitude of z, these coefficients of log((exp(z) - 1) / z) reach float64's rounding error.
_SERIES_THRESHOLD, _SERIES_COEFFICIENTS = 0.01, (0.0, 1 / 2, 1 / 24, 0.0, -1 / 2880)


def _compute_log_integral(power: Numeric, low: Numeric, high: Numeric) -> jax.Array:
    """The log of the integral of x^(power - 1) from `low`, which may be 0, to `high`, which may be infinite."""
    is_bounded = (low > 0) & (high < np.inf)
    low, high = jnp.where(low > 0, low, 1.0), jnp.where(high < np.inf, high, 1.0)
    span = jnp.log1p(jnp.where(is_bounded, high - low, 1.0) / low)
    # The closed form is 0 / 0 at a power of 0.
    is_small = is_bounded & (jnp.abs(power * span) < _SERIES_THRESHOLD)
    series = (
        power * jnp.log(low)
        + jnp.log(span)
        + evaluate_polynomial(_SERIES_COEFFICIENTS, jnp.where(is_small, power * span, 0.0))
    )
    magnitude = jnp.where(is_small, 1.0, jnp.abs(power))
    log_fraction = jnp.where(is_bounded, log1mexp(-magnitude * span), 0.0)
    return jnp.where(
        is_small, series, power * jnp.log(jnp.where(power > 0, high, low)) + log_fraction - jnp.log(magnitude)
    )


class _PowerLaw(Univariate):
    """The density proportional to x^(power - 1). A subclass defines `_get_power` and `_get_bounds`."""

    has_rsample = True

    def _get_power(self) -> Numeric:
        raise NotImplementedError

    @constraints.dependent_property(is_discrete=False, event_dim=0)
    def support(self) -> constraints.Constraint:
        return Interval(*self._get_bounds())

    def _compute_log_density(self, point: ConstrainedPoint) -> jax.Array:
        power, (low, high) = self._get_power(), self._get_bounds()
        if point.log_lower_distance is None:
            log_x = jnp.log(jnp.where((point.value == 0) & (power == 1), 1.0, point.value))
        else:
            # A power near 0 has mass where the value overflows or underflows.
            log_x = log_add_exp(
                jnp.where(low > 0, jnp.log(jnp.where(low > 0, low, 1.0)), -jnp.inf), point.log_lower_distance
            )
        return (power - 1) * log_x - _compute_log_integral(power, low, high)

    def _compute_interior_log_tails(self, x: jax.Array) -> tuple[jax.Array, jax.Array]:
        power, (low, high) = self._get_power(), self._get_bounds()
        log_total = _compute_log_integral(power, low, high)
        return _compute_log_integral(power, low, x) - log_total, _compute_log_integral(power, x, high) - log_total

    def _compute_quantile(self, log_p: jax.Array, log_q: jax.Array) -> jax.Array:
        power, (low, high) = self._get_power(), self._get_bounds()
        log_low, log_high = jnp.log(low), jnp.log(high)
        is_uniform = jnp.abs(power * (log_high - log_low)) < jnp.sqrt(get_finfo(log_p).eps)
        log_x = log_add_exp(power * log_low + log_q, power * log_high + log_p) / jnp.where(is_uniform, 1.0, power)
        log_x = jnp.where(is_uniform, log_low * jnp.exp(log_q) + log_high * jnp.exp(log_p), log_x)
        return jnp.clip(clipped_exp(log_x), low, high)

    def _get_search_start(self) -> Numeric:
        return self._get_feasible_value()

    def _find_argument_violations(self, strict: bool) -> Violations:
        violations = super()._find_argument_violations(strict)
        return violations | {"low must be below high": self.low >= self.high} if "high" in vars(self) else violations

    def _get_feasible_argument(self, name: str) -> Numeric:
        return 2.0 if name == "high" else super()._get_feasible_argument(name)


class Pareto(_PowerLaw, dist.Pareto, numpyro_class=dist.Pareto):
    """The distribution that exceeds x >= `scale` with probability (scale / x)^alpha."""

    def __init__(self, scale: ArrayInput, alpha: ArrayInput) -> None:
        self._set_arguments(scale=scale, alpha=alpha)

    def _get_power(self) -> Numeric:
        return -self.alpha

    def _get_bounds(self) -> Bounds:
        return self.scale, np.inf


class LogUniform(_PowerLaw, dist.LogUniform, numpyro_class=dist.LogUniform):
    """The density proportional to 1 / x, from `low` to `high`."""

    def __init__(self, low: ArrayInput, high: ArrayInput) -> None:
        self._set_arguments(low=low, high=high)

    def _get_power(self) -> Numeric:
        return 0.0

    def _get_bounds(self) -> Bounds:
        return self.low, self.high


class LowerTruncatedPowerLaw(_PowerLaw, dist.LowerTruncatedPowerLaw, numpyro_class=dist.LowerTruncatedPowerLaw):
    """The density proportional to x^alpha, above `low`, for `alpha` below -1."""

    def __init__(self, alpha: ArrayInput, low: ArrayInput) -> None:
        self._set_arguments(alpha=alpha, low=low)

    def _get_power(self) -> Numeric:
        return self.alpha + 1

    def _get_bounds(self) -> Bounds:
        return self.low, np.inf


class DoublyTruncatedPowerLaw(_PowerLaw, dist.DoublyTruncatedPowerLaw, numpyro_class=dist.DoublyTruncatedPowerLaw):
    """The density proportional to x^alpha, from `low` to `high`."""

    arg_constraints: ClassVar[dict[str, constraints.Constraint]] = {
        "alpha": constraints.real,
        "low": constraints.nonnegative,
        "high": constraints.positive,
    }

    def __init__(self, alpha: ArrayInput, low: ArrayInput, high: ArrayInput) -> None:
        self._set_arguments(alpha=alpha, low=low, high=high)

    def _get_power(self) -> Numeric:
        return self.alpha + 1

    def _get_bounds(self) -> Bounds:
        return self.low, self.high

    def _find_argument_violations(self, strict: bool) -> Violations:
        is_divergent = (self.low == 0) & (self.alpha <= -1)
        return super()._find_argument_violations(strict) | {"alpha must exceed -1 where low is 0": is_divergent}
