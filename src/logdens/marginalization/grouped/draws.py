"""Exact draws of every group's effects, by rejection sampling under an envelope estimated at the quadrature nodes."""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from logdens.core.chebyshev import NODE_COUNT
from logdens.marginalization.grouped import panels
from logdens.marginalization.grouped.conditional import ConditionalDensity
from logdens.marginalization.grouped.rule import GroupQuadrature, choose_rule

# Nodes that resolve the density to nine digits underestimate its maximum ratio to the proposal by far less than this.
_LOG_ENVELOPE_MARGIN = math.log(1.25)
# Nodes of lower probability are ignored, so that a tail that is never drawn does not determine the envelope.
_MIN_LOG_PROBABILITY = math.log(1e-14)
_MAX_PROPOSALS = 100_000


class _RejectionState(NamedTuple):
    iteration: jax.Array
    effects: jax.Array
    log_envelope: jax.Array
    is_pending: jax.Array


def draw_by_rejection(conditional: ConditionalDensity, operands: Sequence[jax.Array], key: jax.Array) -> jax.Array:
    """Return one draw from each group's density, shaped `(group_count, dim)`; NaN if the integral is undefined."""
    group_count, dim, rule = conditional.group_count, conditional.dim, choose_rule(conditional, operands)
    log_density = functools.partial(conditional, operands)

    def update_envelope(index: jax.Array, log_envelope: jax.Array) -> jax.Array:
        x, offset = rule.get_node(index)
        value, log_proposal = log_density(rule.gaussians.to_effects(x)), _score_cauchy(x)
        if rule.edges is not None:
            length = (rule.edges[index // NODE_COUNT + 1] - rule.edges[index // NODE_COUNT]).astype(float)
            log_proposal = jnp.where(rule.panel_count > 0, -jnp.log(length * jnp.hypot(1.0, x[:, 0])), log_proposal)
        updated = jnp.maximum(log_envelope, value - log_proposal + _LOG_ENVELOPE_MARGIN)
        return jnp.where(value + offset > _MIN_LOG_PROBABILITY, updated, log_envelope)

    def step(state: _RejectionState) -> _RejectionState:
        uniform = jax.random.uniform(jax.random.fold_in(key, state.iteration), (group_count, dim + 1))
        x, log_proposal = _draw_proposal(rule, uniform[:, 1:])
        proposal = rule.gaussians.to_effects(x)
        log_ratio = log_density(proposal) - log_proposal
        # A ratio above the envelope raises the envelope, and that group is drawn again.
        exceeds_envelope = log_ratio > state.log_envelope
        is_accepted = state.is_pending & ~exceeds_envelope & (jnp.log(uniform[:, 0]) < log_ratio - state.log_envelope)
        return _RejectionState(
            state.iteration + 1,
            jnp.where(is_accepted[:, None], proposal, state.effects),
            jnp.where(exceeds_envelope, log_ratio + _LOG_ENVELOPE_MARGIN, state.log_envelope),
            state.is_pending & ~is_accepted,
        )

    log_envelope = lax.fori_loop(0, rule.node_count, update_envelope, jnp.full(group_count, -jnp.inf))
    effects, is_pending = jnp.full((group_count, dim), jnp.nan), jnp.full(group_count, rule.is_defined)
    initial = _RejectionState(jnp.int32(0), effects, log_envelope, is_pending)
    return lax.while_loop(
        lambda state: state.is_pending.any() & (state.iteration < _MAX_PROPOSALS), step, initial
    ).effects


def _score_cauchy(x: jax.Array) -> jax.Array:
    return -jnp.log(jnp.prod(1 + x**2 / 2, -1))


def _draw_proposal(rule: GroupQuadrature, uniform: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Map `uniform` to standardized Cauchy points or points in a random panel, with their unnormalized log-density."""
    x = math.sqrt(2) * jnp.tan(math.pi * (uniform - 0.5))
    if rule.edges is None:
        return x, _score_cauchy(x)
    panel_index, fraction = jnp.divmod(uniform[:, 0] * rule.panel_count.astype(float), 1.0)
    left, right = jnp.take_along_axis(rule.edges, panel_index.astype(int)[None] + jnp.arange(2)[:, None], 0)
    panel_x, jacobian = panels.map_to_panel(left, right, fraction)
    has_panels = rule.panel_count > 0
    return jnp.where(has_panels, panel_x, x), jnp.where(has_panels, -jnp.log(jacobian), _score_cauchy(x))
