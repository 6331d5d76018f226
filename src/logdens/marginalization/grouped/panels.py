"""Adaptive Clenshaw-Curtis panels for scalar effects on which Gauss-Hermite fails: steep edges, corners, heavy tails.

Each group has its own panels in t, where x = sinh(t). One pass over the rows evaluates one node of every group.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from logdens.core import chebyshev
from logdens.core.chebyshev import NODE_COUNT
from logdens.marginalization.grouped.quadrature_orders import GroupSums

# A corner or a steep edge needs about ten panels.
MAX_PANELS = 80
# A Cauchy distribution has a mass of 1e-17 beyond the outermost edges.
_FIXED_EDGES = (-40.0, -6.0, -3.0, 0.0, 3.0, 6.0, 40.0)
# Each is replaced by a secondary mode, if there is one.
_DEFAULT_EDGES = (-2.0, -1.0, 1.0, 2.0)
_INITIAL_PANEL_COUNT = len(_FIXED_EDGES) + len(_DEFAULT_EDGES) - 1


class _RefinementState(NamedTuple):
    panel_count: jax.Array
    edges: jax.Array
    masses: jax.Array
    errors: jax.Array
    sums: GroupSums


def _build_unit_rule() -> tuple[jax.Array, jax.Array]:
    """Return the nodes and weights on [0, 1]."""
    return jnp.asarray((chebyshev.NODES + 1) / 2), jnp.asarray(chebyshev.WEIGHTS / 2)


def allocate_edges(group_count: int) -> jax.Array:
    """Return zeros for the edges. Float32 suffices, since any edges are valid if adjacent panels share them."""
    return jnp.zeros((MAX_PANELS + 1, group_count), jnp.float32)


def get_node(edges: jax.Array, node_index: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Return one node of each group, shaped `(group_count, 1)`, and its log weight."""
    fractions, weights = _build_unit_rule()
    panel_index, index = node_index // NODE_COUNT, node_index % NODE_COUNT
    x, jacobian = map_to_panel(edges[panel_index], edges[panel_index + 1], fractions[index])
    return x, jnp.log(jacobian * weights[index])


def map_to_panel(left: jax.Array, right: jax.Array, fraction: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Return the point x at `fraction` of each group's panel, and its derivative with respect to `fraction`."""
    left, length = left.astype(float), right.astype(float) - left.astype(float)
    exp_t = jnp.exp(left + length * fraction)
    return (exp_t - 1 / exp_t)[:, None] / 2, length * (exp_t + 1 / exp_t) / 2


def refine_panels(
    density: Callable[[jax.Array], jax.Array],
    group_count: int,
    secondary_modes: jax.Array | None,
    is_enabled: jax.Array,
    is_converged: Callable[[GroupSums], jax.Array],
) -> tuple[jax.Array, jax.Array, GroupSums]:
    """Bisect each group's panel of largest error until `is_converged`. Return the panel count, the edges and the sums.

    `secondary_modes` is shaped `(4, group_count)`, and holds standardized positions or NaN.
    """
    fractions, weights = _build_unit_rule()
    to_last_coefficients = jnp.asarray(chebyshev.TO_COEFFICIENTS.T[-3:].copy())
    panel_indices = jnp.arange(MAX_PANELS)[:, None]
    if secondary_modes is None:
        edges = allocate_edges(group_count) + _pad_edges([*_FIXED_EDGES, *_DEFAULT_EDGES])
    else:
        defaults = np.array(_DEFAULT_EDGES)[:, None]
        added = jnp.where(jnp.isnan(secondary_modes), defaults, jnp.arcsinh(secondary_modes)).astype(jnp.float32)
        edges = allocate_edges(group_count) + _pad_edges(_FIXED_EDGES)
        edges = lax.scan(lambda edges, edge: (_insert_edge(edges, edge), None), edges, added)[0]

    def integrate_panel_pair(state: _RefinementState) -> _RefinementState:
        """Integrate the next two initial panels, or the two halves of the panel of largest error."""
        is_initial = state.panel_count < _INITIAL_PANEL_COUNT
        selected = jnp.where(is_initial, state.panel_count, jnp.argmax(state.errors, 0))[None]

        def get_edge(edges: jax.Array, offset: int) -> jax.Array:
            return jnp.take_along_axis(edges, selected + offset, 0, mode="clip")[0]

        midpoint = (get_edge(state.edges, 0) + get_edge(state.edges, 1)) / 2
        edges = jnp.where(is_initial, state.edges, _insert_edge(state.edges, midpoint))
        ends = jnp.stack([get_edge(edges, offset) for offset in range(3)])

        def evaluate_node(sums: GroupSums, index: jax.Array) -> tuple[GroupSums, jax.Array]:
            side = index // NODE_COUNT
            x, jacobian = map_to_panel(ends[side], ends[side + 1], fractions[index % NODE_COUNT])
            value = density(x) * jacobian
            return sums.extend_bounds(x, value), value

        sums, values = lax.scan(evaluate_node, state.sums, jnp.arange(2 * NODE_COUNT))
        values = values.reshape(2, NODE_COUNT, group_count)
        mass = (weights[None, :, None] * values).sum(1)
        error = jnp.abs((to_last_coefficients[None, ..., None] * values[:, None]).sum(2)).max(1) / 2
        left_tail = jnp.where(ends[:2] == _FIXED_EDGES[0], values[:, 0], 0.0)
        tail_error = left_tail + jnp.where(ends[1:] == _FIXED_EDGES[-1], values[:, -1], 0.0)
        # A jump to zero may move with the parameters, which the gradient omits. Bisection keeps this error.
        jump_error = jnp.where(values.min(1) > 0, 0.0, mass / (ends[1:] - ends[:2]).astype(float))

        def insert_pair(table: jax.Array, pair: jax.Array) -> jax.Array:
            shifted = jnp.where(is_initial, 0.0, jnp.roll(table, 1, 0))
            after = jnp.where(panel_indices == selected + 1, pair[1], shifted)
            return jnp.where(panel_indices < selected, table, jnp.where(panel_indices == selected, pair[0], after))

        masses = insert_pair(state.masses, mass)
        errors = insert_pair(state.errors, jnp.fmax(error + tail_error, jump_error))
        sums = sums._replace(mass=masses.sum(0), error=errors.sum(0))
        return _RefinementState(state.panel_count + 1 + is_initial.astype(jnp.int32), edges, masses, errors, sums)

    def should_continue(state: _RefinementState) -> jax.Array:
        can_refine = (state.panel_count < MAX_PANELS) & ~is_converged(state.sums)
        return is_enabled & ((state.panel_count < _INITIAL_PANEL_COUNT) | can_refine)

    zeros = jnp.zeros((MAX_PANELS, group_count))
    initial = _RefinementState(jnp.int32(0), edges, zeros, zeros, GroupSums.create_empty(group_count, 1))
    final = lax.while_loop(should_continue, integrate_panel_pair, initial)
    return final.panel_count, final.edges, final.sums


def _pad_edges(edges: Sequence[float]) -> np.ndarray:
    return np.pad(np.sort(np.array(edges, np.float32)), (0, MAX_PANELS + 1 - len(edges)), "edge")[:, None]


def _insert_edge(edges: jax.Array, edge: jax.Array) -> jax.Array:
    """Insert one `edge` per group into sorted `edges`, and drop the last row, which is padding."""
    return jnp.maximum(jnp.concatenate([edges[:1], edges[:-1]]), jnp.minimum(edges, edge[None]))
