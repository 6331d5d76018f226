"""Selection of a quadrature rule at one value of the parameters. Nothing here is differentiated."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from logdens.core.chebyshev import NODE_COUNT
from logdens.marginalization.grouped import panels, quadrature_orders
from logdens.marginalization.grouped.conditional import ConditionalDensity
from logdens.marginalization.grouped.conditional_modes import GroupGaussians, find_modes
from logdens.marginalization.grouped.quadrature_orders import GroupSums

# The tolerance per group, by dimension. It applies to the order before the one that is used.
_GROUP_TOLERANCES = {1: 1e-8, 2: 1e-7, 3: 1e-6}
# Below this group count a pass is cheap, and the tolerance is tighter.
_SMALL_GROUP_COUNT = 200
# After the last rule, a total error within this multiple of the tolerance is accepted, up to `_MAX_ERROR`.
_ACCEPTED_TOLERANCE_RATIO, _MAX_ERROR = 100, 1e-3
# A mean error above this at low orders does not converge by the highest order, so panels are used immediately.
_PANEL_ERROR_THRESHOLD = 1e-4
# The rounding error of a group's log-density, in units in the last place.
_ROUNDING_ULPS = 64
# A secondary mode needs panels if it is this many standard deviations away, where low orders have no node, and has at
# least this log mass relative to the primary mode.
_MIN_MODE_DISTANCE, _MIN_LOG_MASS_RATIO = 3.0, -25.0
# Widens a bounding box, since a node may be rounded differently when it is recomputed.
_BOUND_MARGIN = 1.0001


class GroupQuadrature(NamedTuple):
    """Nodes for every group: the product rule at `order_index`, or if `panel_count` is not 0, panels between `edges`.

    `log_integral` and `error` are by group. Every log integral is NaN unless the total error is accepted.
    """

    gaussians: GroupGaussians
    order_index: jax.Array
    panel_count: jax.Array
    edges: jax.Array | None
    lower: jax.Array
    upper: jax.Array
    log_integral: jax.Array
    error: jax.Array

    @property
    def is_defined(self) -> jax.Array:
        return ~jnp.isnan(self.log_integral).any()

    @property
    def node_count(self) -> jax.Array:
        """The number of nodes per group; 0 if the integral is undefined."""
        product_count = quadrature_orders.count_nodes(self.lower.shape[1], self.order_index)
        count = jnp.where(self.panel_count > 0, self.panel_count * NODE_COUNT, product_count)
        return jnp.where(self.is_defined, count, 0)

    def get_node(self, index: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Return each group's standardized node `x`, and the offset that turns its log-density into a log probability.

        A node of negligible mass is moved to the mode, where derivatives are finite, and has probability 0.
        """
        x, log_weight = quadrature_orders.get_node(self.lower.shape[1], self.order_index, index)
        x = x[None]
        if self.edges is not None:
            panel_x, panel_log_weight = panels.get_node(self.edges, index)
            x = jnp.where(self.panel_count > 0, panel_x, x)
            log_weight = jnp.where(self.panel_count > 0, panel_log_weight, log_weight)
        is_inside = jnp.all((x >= _BOUND_MARGIN * self.lower) & (x <= _BOUND_MARGIN * self.upper), -1)
        offset = log_weight + self.gaussians.log_determinant - self.log_integral
        return jnp.where(is_inside[:, None], x, 0.0), jnp.where(is_inside, offset, -jnp.inf)


def choose_rule(conditional: ConditionalDensity, operands: Sequence[jax.Array]) -> GroupQuadrature:
    """Find each group's mode, and refine the rule until the sum of the groups' errors meets the tolerance."""
    group_count, dim = conditional.group_count, conditional.dim
    gaussians, candidates = find_modes(conditional, operands)
    mode_log_density = gaussians.mode_log_density
    effective_count = max(group_count * min(group_count / _SMALL_GROUP_COUNT, 1), 1)
    tolerance = min(_GROUP_TOLERANCES[dim] * effective_count, _MAX_ERROR)
    rounding_error = _ROUNDING_ULPS * jnp.finfo(mode_log_density.dtype).eps * (1 + jnp.abs(mode_log_density))
    has_no_mode = ~jnp.isfinite(mode_log_density).all()

    def compute_density(x: jax.Array) -> jax.Array:
        u = gaussians.to_effects(x)
        log_density = conditional.apply_fast_path(lambda density: density(operands, u), operands, u)
        value = jnp.exp(log_density - mode_log_density)
        return jnp.where(jnp.isnan(value), 0.0, value)  # In the far tails, overflow gives inf - inf.

    def sum_errors(sums: GroupSums) -> jax.Array:
        return jnp.sum(jnp.maximum(sums.error / sums.mass - rounding_error, 0.0))

    def is_converged(sums: GroupSums) -> jax.Array:
        return has_no_mode | (sum_errors(sums) <= tolerance)

    def should_stop(sums: GroupSums) -> jax.Array:
        if dim > 1:
            return is_converged(sums)
        return is_converged(sums) | (sum_errors(sums) > _PANEL_ERROR_THRESHOLD * group_count)

    secondary_modes, required_extent = None, jnp.zeros(group_count)
    if candidates is not None:
        positions = gaussians.to_standardized(candidates.mode)
        distance = jnp.abs(positions).max(-1)
        log_mass_ratio = candidates.log_integral - gaussians.log_integral[None]
        is_secondary = (distance > _MIN_MODE_DISTANCE) & (log_mass_ratio > _MIN_LOG_MASS_RATIO)
        secondary_modes = jnp.where(is_secondary, positions[..., 0], jnp.nan)
        required_extent = jnp.where(is_secondary, distance + _MIN_MODE_DISTANCE, 0.0).max(0)
    order_index, sums = quadrature_orders.increase_order(
        compute_density, group_count, dim, required_extent, should_stop
    )
    panel_count, edges = jnp.int32(0), None
    if dim == 1:
        needs_panels = ~is_converged(sums) | (jnp.any(required_extent > 0) & ~has_no_mode)
        # Under `vmap` both branches run, so the loop receives the predicate too.
        panel_count, edges, sums = lax.cond(
            needs_panels,
            lambda: panels.refine_panels(compute_density, group_count, secondary_modes, needs_panels, is_converged),
            lambda: (jnp.int32(0), panels.allocate_edges(group_count), sums),
        )
    is_accepted = sum_errors(sums) <= min(_ACCEPTED_TOLERANCE_RATIO * tolerance, _MAX_ERROR)
    log_integral = jnp.where(is_accepted, mode_log_density + gaussians.log_determinant + jnp.log(sums.mass), jnp.nan)
    return GroupQuadrature(
        gaussians, order_index, panel_count, edges, sums.lower, sums.upper, log_integral, sums.error / sums.mass
    )
