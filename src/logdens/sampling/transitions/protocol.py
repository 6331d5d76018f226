"""The interface between a Markov transition and the rest of the sampler.

The state types are generic in their array type. Inside a compiled loop they hold the `jax.Array`s of one chain, with
the shapes documented here. On the host they hold `np.ndarray`s with leading batch axes.
"""

from collections.abc import Hashable
from typing import Any, NamedTuple, Protocol

import jax
import numpy as np

from logdens.sampling.transitions.step_size import StepSizeRule


class ChainState[Array](NamedTuple):
    """The state of a chain, in whitened coordinates.

    Attributes:
        position: Shape `(dim,)`.
        gradient: The gradient of the potential at `position`, shape `(dim,)`. Warm-up estimates the metric from it.
        potential: The negative log-density at `position`, a scalar.
        auxiliary: A pytree of further arrays that the transition carries from step to step. It is stored in float64
            between steps, and is not transformed when warm-up changes the whitening.
    """

    position: Array
    gradient: Array
    potential: Array
    auxiliary: Any = ()


class TransitionInfo[Array](NamedTuple):
    """Scalar diagnostics of one transition, which `fit.stats` reports under the same names.

    Attributes:
        energy: The Hamiltonian of the new state, or its potential if the transition has no momentum.
        step_size: The step size that was used.
        accept_prob: The mean acceptance probability, to which warm-up adapts the step size.
        num_steps: The number of gradient evaluations, a positive integer.
        diverging: Whether the integrator diverged, a boolean.
    """

    energy: Array
    step_size: Array
    accept_prob: Array
    num_steps: Array
    diverging: Array


class ChainSnapshot[Array](NamedTuple):
    """A chain's `state`, and the `info` of the transition that produced it, from which the next step size follows."""

    state: ChainState[Array]
    info: TransitionInfo[Array]


class TransitionKeys(NamedTuple):
    """Two independent PRNG keys for one transition, which may split either further."""

    proposal: jax.Array
    acceptance: jax.Array


class TransitionParameters(NamedTuple):
    """The scalars that warm-up adapts. A transition must leave the posterior invariant for any values of them.

    Attributes:
        step_size: A positive length in whitened coordinates.
        curvature: The potential's mean curvature times `StepSizeRule.get_curvature_weight`; 0 if it is unknown.
        is_truncated: Whether to stop after `StepSizeRule.truncated_num_steps` gradient evaluations.
    """

    step_size: jax.Array
    curvature: jax.Array
    is_truncated: jax.Array


class Potential(Protocol):
    """The negative log-density, as a function of a whitened `position` of shape `(dim,)`."""

    def __call__(self, position: jax.Array) -> jax.Array:
        """Return the value. Do not differentiate this call: use `value_and_grad`."""

    def value_and_grad(self, position: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Return the value and the gradient."""


class Transition(Hashable, Protocol):
    """A Markov kernel. It must be hashable, since equal transitions share their compiled loops."""

    @property
    def step_size_rule(self) -> StepSizeRule:
        """How warm-up chooses this transition's step size."""

    @property
    def max_num_steps(self) -> int:
        """The largest number of gradient evaluations in one `step`."""

    def init(self, position: np.ndarray, gradient: np.ndarray, potential: np.ndarray) -> ChainState[np.ndarray]:
        """Return the initial states, on the host. Each argument and each result has a leading axis of chains."""

    def step(
        self, keys: TransitionKeys, state: ChainState[jax.Array], potential: Potential, parameters: TransitionParameters
    ) -> tuple[ChainState[jax.Array], TransitionInfo[jax.Array]]:
        """Advance one chain by one transition. This is a pure function that runs under `jit` and `vmap`."""
