"""Gaussian time series: a random walk and an autoregression, whose precision matrices are banded."""

import jax
import jax.numpy as jnp
import numpyro.distributions as dist
from jax import lax
from numpyro.distributions import constraints

from logdens.core.errors import ModelError
from logdens.distributions.arguments import ArrayInput, Shape, as_real_array, as_shape
from logdens.distributions.base import Family
from logdens.distributions.bijection import ConstrainedPoint
from logdens.distributions.conditions import Violations
from logdens.distributions.special import LOG_SQRT_2PI


class TimeSeries(Family):
    """A family of vectors in which each step is drawn given the steps before it."""

    support = constraints.real_vector

    @property
    def name(self) -> str:
        """The name of the series family, by which forecasts recognize a user's subclass too."""
        return next(cls.__name__ for cls in type(self).__mro__ if TimeSeries in cls.__bases__)

    @property
    def num_steps(self) -> int:
        return self.event_shape[0]

    def _parse_event_shape(self, num_steps: int) -> Shape:
        shape = as_shape((num_steps,), f"{self.name}'s num_steps")
        if shape == (0,):
            raise ModelError(f"{self.name}'s num_steps must be at least 1; got 0.")
        return shape

    def _get_repr_arguments(self) -> dict[str, object]:
        return super()._get_repr_arguments() | {"num_steps": self.num_steps}

    def _draw_samples(self, key: jax.Array, shape: Shape) -> jax.Array:
        return self._draw_continuation(key, jnp.zeros((*shape, 0)))

    def _draw_continuation(self, key: jax.Array, history: jax.Array) -> jax.Array:
        """Draw the steps that follow `history`, which is shaped `(*batch_shape, step_count)`."""
        raise NotImplementedError


class GaussianRandomWalk(TimeSeries, dist.GaussianRandomWalk, numpyro_class=dist.GaussianRandomWalk):
    """A vector of `num_steps` values: `x[0] ~ Normal(0, scale)` and `x[t] ~ Normal(x[t - 1], scale)`.

    An array `scale` gives a batch of independent walks, with the steps on the last axis.
    """

    def __init__(self, scale: ArrayInput = 1.0, num_steps: int = 1, *, validate_args: bool | None = None) -> None:
        self._set_arguments(self._parse_event_shape(num_steps), scale=scale)

    @classmethod
    def _from_numpyro(cls, other: dist.GaussianRandomWalk) -> Family:
        return cls(other.scale, other.event_shape[0])

    def _compute_log_density(self, point: ConstrainedPoint) -> jax.Array:
        x = jnp.asarray(point.value)
        first = _score_innovations(x[..., :1], self.scale)
        return first + _score_innovations(x[..., 1:] - x[..., :-1], self.scale)

    def _draw_continuation(self, key: jax.Array, history: jax.Array) -> jax.Array:
        noise = jax.random.normal(key, (*history.shape[:-1], self.num_steps - history.shape[-1]))
        walk = self.scale[..., None] * jnp.cumsum(noise, -1)
        return history[..., -1:] + walk if history.shape[-1] else walk


class AutoRegressive(TimeSeries):
    """An autoregression of order p: `d[t] ~ Normal(sum(coefficients[j] * d[t - 1 - j]), scale)`, where `d = x - loc`.

    `coefficients` is a scalar for order 1, or has the p lags on its last axis. `loc` is a scalar, or has the
    `num_steps` steps on its last axis. Any other axes, and those of the scales, give a batch of independent series.

    The first p values follow the stationary distribution, so non-stationary coefficients are invalid. With
    `initial_scale` they are independent `Normal(loc, initial_scale)` instead, and any coefficients are valid.
    """

    arg_constraints = {  # noqa: RUF012
        "coefficients": constraints.real_vector,
        "scale": constraints.positive,
        "loc": constraints.real_vector,
        "initial_scale": constraints.positive,
    }
    reparametrized_params = list(arg_constraints)  # noqa: RUF012

    def __init__(
        self,
        coefficients: ArrayInput,
        scale: ArrayInput,
        num_steps: int,
        *,
        loc: ArrayInput = 0.0,
        initial_scale: ArrayInput | None = None,
    ) -> None:
        event_shape = self._parse_event_shape(num_steps)
        vectors = {"coefficients": coefficients, "loc": loc}
        for name, value in vectors.items():
            if not (array := as_real_array(value, f"AutoRegressive's {name}")).ndim:
                vectors[name] = array[None]
        optional = {} if initial_scale is None else {"initial_scale": initial_scale}
        self._set_arguments(event_shape, scale=scale, **vectors, **optional)
        if not self.order:
            raise ModelError("AutoRegressive's coefficients must have at least one lag on their last axis; got none.")
        if self.loc.shape[-1] not in (1, self.num_steps):
            raise ModelError(
                f"AutoRegressive's loc has shape {self.loc.shape}, but its last axis must have length 1 or "
                f"num_steps={self.num_steps}. For one mean per series of a batch, pass loc[..., None]."
            )

    @property
    def order(self) -> int:
        return self.coefficients.shape[-1]

    @property
    def _is_stationary(self) -> bool:
        return "initial_scale" not in vars(self)

    @property
    def mean(self) -> jax.Array:
        return jnp.broadcast_to(self.loc, self.shape())

    @property
    def variance(self) -> jax.Array:
        def advance_covariance(covariance: jax.Array, step: jax.Array) -> tuple[jax.Array, jax.Array]:
            lagged = (covariance * coefficients[step][..., None, :]).sum(-1)
            variance = (lagged * coefficients[step]).sum(-1, keepdims=True) + jnp.square(scales[step])[..., None]
            first_row = jnp.concatenate([variance, lagged[..., :-1]], -1)[..., None, :]
            other_rows = jnp.concatenate([lagged[..., :-1, None], covariance[..., :-1, :-1]], -1)
            return jnp.concatenate([first_row, other_rows], -2), variance[..., 0]

        coefficients, scales = self._stack_conditionals()
        initial = jnp.zeros((*self.batch_shape, self.order, self.order))
        steps = jnp.minimum(jnp.arange(self.num_steps), self.order)
        return jnp.moveaxis(lax.scan(advance_covariance, initial, steps)[1], 0, -1)

    def _compute_conditionals(self) -> list[tuple[jax.Array, jax.Array]]:
        """For each step t from 0 to p, its coefficients on the t steps before it, and its conditional scale."""
        coefficients, scale = jnp.asarray(self.coefficients), jnp.asarray(self.scale)
        conditionals = [(coefficients, scale)]
        for _ in range(self.order):
            if self._is_stationary:
                # The Levinson-Durbin recursion in reverse. The last coefficient is a partial autocorrelation.
                partial, rest = coefficients[..., -1:], coefficients[..., :-1]
                variance_ratio = (1 - partial) * (1 + partial)
                coefficients = (rest + partial * rest[..., ::-1]) / variance_ratio
                scale = scale / jnp.sqrt(variance_ratio[..., 0])
            else:
                coefficients, scale = coefficients[..., :0], jnp.asarray(self.initial_scale)
            conditionals.append((coefficients, scale))
        return conditionals[::-1]

    def _stack_conditionals(self) -> tuple[jax.Array, jax.Array]:
        """The conditionals as arrays shaped `(p + 1, *batch_shape, p)` and `(p + 1, *batch_shape)`."""
        zeros, conditionals = jnp.zeros((*self.batch_shape, self.order)), self._compute_conditionals()
        coefficients = [zeros.at[..., : each.shape[-1]].set(each) for each, _ in conditionals]
        return jnp.stack(coefficients), jnp.stack([zeros[..., 0] + scale for _, scale in conditionals])

    def _find_argument_violations(self, strict: bool) -> Violations:
        violations = super()._find_argument_violations(strict)
        if self._is_stationary:
            is_inside = [jnp.abs(each[..., -1]) < 1 for each, _ in self._compute_conditionals()[1:]]
            violations["coefficients must be stationary unless initial_scale is given"] = ~jnp.stack(is_inside).all(0)
        return violations

    def _compute_log_density(self, point: ConstrainedPoint) -> jax.Array:
        deviations, log_density = jnp.asarray(point.value) - self.loc, jnp.zeros(())
        for start, (coefficients, scale) in enumerate(self._compute_conditionals()[: self.num_steps]):
            stop = self.num_steps if start == self.order else start + 1
            innovations = deviations[..., start:stop]
            for lag in range(1, coefficients.shape[-1] + 1):
                innovations -= coefficients[..., lag - 1 : lag] * deviations[..., start - lag : stop - lag]
            log_density += _score_innovations(innovations, scale)
        return log_density

    def _draw_continuation(self, key: jax.Array, history: jax.Array) -> jax.Array:
        def advance_state(lagged: jax.Array, inputs: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
            step, noise = inputs
            deviation = (coefficients[step] * lagged).sum(-1) + scales[step] * noise
            return jnp.concatenate([deviation[..., None], lagged[..., :-1]], -1), deviation

        *shape, count = history.shape
        coefficients, scales = self._stack_conditionals()
        loc = jnp.broadcast_to(self.loc, (*shape, self.num_steps))
        latest = (history - loc[..., :count])[..., ::-1][..., : self.order]
        initial = jnp.zeros((*shape, self.order)).at[..., :count].set(latest)
        steps = jnp.minimum(jnp.arange(count, self.num_steps), self.order)
        deviations = lax.scan(advance_state, initial, (steps, jax.random.normal(key, (len(steps), *shape))))[1]
        return loc[..., count:] + jnp.moveaxis(deviations, 0, -1)


def _score_innovations(innovations: jax.Array, scale: jax.Array) -> jax.Array:
    """The log-density of independent `Normal(0, scale)` values along the last axis of `innovations`."""
    square = jnp.square(innovations / scale[..., None]).sum(-1)
    return -0.5 * square - innovations.shape[-1] * (jnp.log(scale) + LOG_SQRT_2PI)
