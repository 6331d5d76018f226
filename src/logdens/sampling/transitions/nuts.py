"""NumPyro's No-U-Turn sampler as a `Transition`."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from numpyro.infer.hmc import hmc
from numpyro.infer.util import ParamInfo

from logdens.sampling.transitions.nuts_step_size import NUTS_STEP_SIZE_RULE, TRUNCATED_TREE_DEPTH
from logdens.sampling.transitions.protocol import (
    ChainState,
    Potential,
    TransitionInfo,
    TransitionKeys,
    TransitionParameters,
)
from logdens.sampling.transitions.splitmix import draw_normals

# The force scale diverges as the leapfrog nears instability, and multiplies the error due to non-normality.
_MAX_FORCE_SCALE = 1.6


@dataclass(frozen=True)
class NutsTransition:
    """NUTS with a unit mass matrix, whose trajectories take fewer than `2**max_tree_depth` steps."""

    max_tree_depth: int

    step_size_rule = NUTS_STEP_SIZE_RULE

    @property
    def max_num_steps(self) -> int:
        return 2**self.max_tree_depth - 1

    def init(self, position: np.ndarray, gradient: np.ndarray, potential: np.ndarray) -> ChainState[np.ndarray]:
        return ChainState(position, gradient, potential)

    def step(
        self, keys: TransitionKeys, state: ChainState[jax.Array], potential: Potential, parameters: TransitionParameters
    ) -> tuple[ChainState[jax.Array], TransitionInfo[jax.Array]]:
        # On a normal of curvature k, a leapfrog of step h conserves p^2 + k (1 - k h^2 / 4) q^2, not the energy. With
        # the force scaled up and the step scaled down to match, it takes the same path and conserves the energy. The
        # energy itself is not scaled, so the draws are exact for any posterior and any `curvature`.
        step_size = parameters.step_size
        force_scale = 1 / jnp.maximum(1 - parameters.curvature * step_size**2 / 4, 1 / _MAX_FORCE_SCALE)

        @jax.custom_jvp
        def evaluate_potential(position: jax.Array) -> jax.Array:
            return potential(position)

        @evaluate_potential.defjvp
        def scale_force(primals: tuple[jax.Array], tangents: tuple[jax.Array]) -> tuple[jax.Array, jax.Array]:
            value, gradient = potential.value_and_grad(*primals)
            return value, jnp.sum(force_scale * gradient * tangents[0])

        momentum = draw_normals(keys.proposal, len(state.position))
        init_kernel, sample_kernel = hmc(evaluate_potential, algo="NUTS")
        hmc_state = init_kernel(
            ParamInfo(state.position, state.potential, force_scale * state.gradient),
            num_warmup=1,
            step_size=step_size * lax.rsqrt(force_scale),
            adapt_step_size=False,
            adapt_mass_matrix=False,
            max_tree_depth=(min(TRUNCATED_TREE_DEPTH, self.max_tree_depth), self.max_tree_depth),
            rng_key=keys.acceptance,
        )
        # NumPyro applies the first depth in its own warm-up, which is iteration 0 here, and the second after it.
        iteration = (~parameters.is_truncated).astype(int)
        result = sample_kernel(hmc_state._replace(i=iteration, r=momentum, rng_key=keys.acceptance))
        return (
            ChainState(result.z, result.z_grad / force_scale, result.potential_energy),
            TransitionInfo(result.energy, step_size, result.accept_prob, result.num_steps, result.diverging),
        )
