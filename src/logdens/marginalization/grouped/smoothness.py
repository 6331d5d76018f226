"""Detection of jumps and corners in a group's density, by integration by parts.

A derivative of the integral is computed as an integral of derivatives, which omits the contribution of a jump, or for
the second derivative of a corner, that moves with the parameters. For a density p without jumps and a smooth h, the
integral of (h p)' is zero (Stein's identity), and without corners so is that of (h p')'.
"""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax

from logdens.marginalization.grouped.conditional import ConditionalDensity
from logdens.marginalization.grouped.conditional_modes import compute_group_derivatives
from logdens.marginalization.grouped.rule import GroupQuadrature

# Relative to the integral of the absolute value. The rule is refined for the density, so next to a discontinuity of
# a higher derivative it integrates these functions to only about four digits.
_RESIDUAL_TOLERANCE = 1e-3


def has_discontinuity(
    conditional: ConditionalDensity, rule: GroupQuadrature, operands: Sequence[jax.Array], derivative_order: int
) -> jax.Array:
    """Return whether some group's density (`derivative_order` 0) or its gradient (1) is discontinuous."""
    rule, operands = lax.stop_gradient((rule, operands))

    def add_node(index: jax.Array, sums: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        x, offset = rule.get_node(index)
        u = rule.gaussians.to_effects(x)
        value, gradient, curvature = compute_group_derivatives(functools.partial(conditional, operands), u)
        # The function that is tested for jumps, and its derivative along each axis, both divided by the density.
        function, derivative = jnp.ones_like(gradient), gradient
        if derivative_order:
            function, derivative = gradient, gradient**2 - jnp.diagonal(curvature, axis1=-2, axis2=-1)
        # h = 1 alone would miss two jumps that cancel, as in a symmetric density.
        residuals = jnp.stack([derivative, (u - rule.gaussians.mode) * derivative + function])
        probability = jnp.exp(value + offset)[None, :, None]
        residuals = jnp.where(probability > 0, probability * residuals, 0.0)
        return sums[0] + residuals, sums[1] + jnp.abs(residuals)

    zeros = jnp.zeros((2, conditional.group_count, conditional.dim))
    residuals, magnitudes = lax.fori_loop(0, rule.node_count, add_node, (zeros, zeros))
    return jnp.any(jnp.abs(residuals) > _RESIDUAL_TOLERANCE * magnitudes)
