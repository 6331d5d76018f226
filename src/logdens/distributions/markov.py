"""A Markov chain on a finite set of states."""

import jax
import jax.numpy as jnp
from jax import lax
from numpyro.distributions import constraints

from logdens.core.errors import ModelError
from logdens.distributions.arguments import ArrayInput
from logdens.distributions.bijection import ConstrainedPoint
from logdens.distributions.columns import select_column
from logdens.distributions.conditions import Violations, is_integer
from logdens.distributions.series import TimeSeries
from logdens.distributions.special import safe_log


class MarkovChain(TimeSeries):
    """A vector of `num_steps` states from 0 to K - 1, each drawn given the one before it.

    As a prior it is summed out by the forward algorithm, which gives a hidden Markov model.

    Args:
        initial_probs: The probabilities of the first state, shaped `(*batch_shape, K)`.
        transition_matrix: Shaped `(*batch_shape, K, K)`. Row i holds the probabilities of the state that follows i.
        num_steps: The length of the chain, a Python int. The event shape is `(num_steps,)`.

    Raises:
        ModelError: `num_steps` is below 1, or the shapes do not match.
    """

    arg_constraints = {  # noqa: RUF012
        "initial_probs": constraints.simplex,
        "transition_matrix": constraints.independent(constraints.simplex, 1),
    }

    def __init__(self, initial_probs: ArrayInput, transition_matrix: ArrayInput, num_steps: int) -> None:
        event_shape = self._parse_event_shape(num_steps)
        self._set_arguments(event_shape, initial_probs=initial_probs, transition_matrix=transition_matrix)
        if self.transition_matrix.shape[-2:] != (self.state_count,) * 2:
            raise ModelError(
                f"MarkovChain's initial_probs have {self.state_count} states, so its transition_matrix must end in the "
                f"shape {(self.state_count,) * 2}; got {self.transition_matrix.shape}."
            )

    @property
    def state_count(self) -> int:
        return self.initial_probs.shape[-1]

    @constraints.dependent_property(is_discrete=True, event_dim=1)
    def support(self) -> constraints.Constraint:
        return constraints.independent(constraints.integer_interval(0, self.state_count - 1), 1)

    def compute_log_tables(self) -> tuple[jax.Array, jax.Array]:
        """Return the logs of both arguments. Those of `initial_probs` are -inf where an argument is invalid."""
        is_invalid = jnp.logical_or(*self._find_argument_violations(False).values())
        return jnp.where(is_invalid[..., None], -jnp.inf, safe_log(self.initial_probs)), safe_log(
            self.transition_matrix
        )

    def compute_step_log_probs(self, states: jax.Array) -> jax.Array:
        """Return the log-probability of each of `states` given the one before it, shaped `(..., num_steps)`."""
        initial, transition = self.compute_log_tables()
        transition = transition.reshape(*transition.shape[:-2], -1)
        pairs = states[..., :-1] * self.state_count + states[..., 1:]
        batch_shape = self._broadcast_batch_shape(states)
        parts = (
            select_column(table[..., None, :] if table.ndim > 1 else table, indices)
            for table, indices in ((initial, states[..., :1]), (transition, pairs))
        )
        return jnp.concatenate([jnp.broadcast_to(part, (*batch_shape, part.shape[-1])) for part in parts], -1)

    def _compute_log_density(self, point: ConstrainedPoint) -> jax.Array:
        return self.compute_step_log_probs(jnp.asarray(point.value)).sum(-1)

    def _find_value_violations(self, x: jax.Array, strict: bool) -> Violations:
        is_valid = is_integer(x) & (x >= 0) & (x < self.state_count)
        return {f"value must hold states from 0 to {self.state_count - 1}": ~is_valid.all(-1)}

    def _draw_continuation(self, key: jax.Array, history: jax.Array) -> jax.Array:
        *shape, history_length = history.shape
        initial, transition = self.compute_log_tables()
        transition = jnp.broadcast_to(transition, (*shape, self.state_count, self.state_count))

        def get_next_log_probs(state: jax.Array) -> jax.Array:
            return jnp.take_along_axis(transition, state[..., None, None], -2)[..., 0, :]

        def draw_step(log_probs: jax.Array, step_key: jax.Array) -> tuple[jax.Array, jax.Array]:
            state = jax.random.categorical(step_key, log_probs).astype(int)
            return get_next_log_probs(state), state

        first = get_next_log_probs(history[..., -1].astype(int)) if history_length else initial
        keys = jax.random.split(key, self.num_steps - history_length)
        return jnp.moveaxis(lax.scan(draw_step, jnp.broadcast_to(first, (*shape, self.state_count)), keys)[1], 0, -1)
