"""The compiled loops that repeat a transition, in warm-up and in sampling alike.

A transition's random numbers depend only on the seed, the chain and the iteration, so the draws do not depend on how
the work is divided among calls, threads or devices. See `packing` for the arrays that the loops take and return.
"""

import functools
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from logdens.core.cache import Program
from logdens.core.compiler_options import HOT_LOOP, NO_TREE_REDUCTION
from logdens.model.target import Target
from logdens.sampling.adaptation.warmup import adapt_step_size
from logdens.sampling.adaptation.warmup_state import MAX_TRACED_CHAINS
from logdens.sampling.adaptation.whitening import DeviceWhitening
from logdens.sampling.execution.packing import (
    STATISTICS_WIDTH,
    TracedLoopConfig,
    get_draw_packer,
    get_row_packer,
    unpack_config,
)
from logdens.sampling.transitions.protocol import ChainSnapshot, Transition, TransitionKeys, TransitionParameters
from logdens.sampling.transitions.splitmix import create_key, generate_word
from logdens.tracing.staging import Staged

type _Carry = tuple[jax.Array, jax.Array]


class LoopRecords(NamedTuple):
    """The packed output of `advance_vectorized`. Each field leads with the axes `(posteriors, chains, capacity)`.

    `trace` covers only the first `MAX_TRACED_CHAINS` chains.
    """

    statistics: jax.Array
    draws: jax.Array
    trace: jax.Array


@dataclass(frozen=True, eq=False)
class WhitenedPotential:
    """The `Potential` of `log_density` in the coordinates of `whitening`."""

    log_density: Staged
    whitening: DeviceWhitening

    def __call__(self, position: jax.Array) -> jax.Array:
        return -self.log_density(self.whitening.unwhiten_position(position))

    def value_and_grad(self, position: jax.Array) -> tuple[jax.Array, jax.Array]:
        # Reverse mode cannot differentiate the whitening's loop, whose trip count is traced.
        value, gradient = jax.value_and_grad(self.log_density)(self.whitening.unwhiten_position(position))
        return -value, -self.whitening.whiten_gradient(gradient)


@functools.partial(Program, compiler_options=HOT_LOOP | NO_TREE_REDUCTION)
def advance_sequentially(
    target: Target,
    whitening: DeviceWhitening,
    rows: jax.Array,
    packed_config: jax.Array,
    *,
    transition: Transition,
    capacity: int,
) -> jax.Array:
    """Advance the first `chain_count` chains of `rows`, shaped `(chains, width)`, one after another.

    The result has `capacity` records, filled chain by chain. Each holds a row followed by its packed draw.
    """

    def run_chain(carry: _Carry) -> _Carry:
        # The barrier keeps arithmetic on the inputs inside the loop. XLA would hoist each operation into a kernel of
        # its own, which takes 20 ms to compile and a dispatch to its thread pool to run.
        chain_index, inputs = lax.optimization_barrier((carry[0], (target, whitening, rows, packed_config)))
        loop_target, loop_whitening, initial_rows, loop_config = inputs
        config = unpack_config(loop_config)

        def run_iteration(offset: jax.Array, carry: _Carry) -> _Carry:
            row = _advance_row(transition, loop_target, loop_whitening, config, offset, carry[0], chain_index)
            record = jnp.concatenate([row, _constrain_row(transition, loop_target, loop_whitening, row)])
            record_index = chain_index * config.iteration_count + offset
            return row, lax.dynamic_update_index_in_dim(carry[1], record, record_index, 0)

        row = lax.dynamic_index_in_dim(initial_rows, chain_index, keepdims=False)
        return chain_index + 1, lax.fori_loop(0, config.iteration_count, run_iteration, (row, carry[1]))[1]

    def has_next_chain(carry: _Carry) -> jax.Array:
        return carry[0] < unpack_config(packed_config).chain_count

    records = jnp.zeros((capacity, rows.shape[1] + get_draw_packer(target).width))
    return lax.while_loop(has_next_chain, run_chain, (jnp.asarray(0), records))[1]


def advance_vectorized(
    target: Target,
    whitening: DeviceWhitening,
    rows: jax.Array,
    packed_config: jax.Array,
    chain_indices: jax.Array,
    *,
    transition: Transition,
    capacity: int,
    is_stacked: bool,
) -> tuple[jax.Array, LoopRecords]:
    """Advance all chains of all posteriors in lockstep, by at most `capacity` iterations.

    `whitening`, `rows` and `packed_config` lead with an axis of posteriors, and so does `target` if `is_stacked`.
    `chain_indices` has shape `(chains,)`. Returns the final rows, `(posteriors, chains, width)`, and the records.
    """
    packer, chain_count = get_row_packer(transition, target.dim), len(chain_indices)
    traced_count = min(MAX_TRACED_CHAINS, chain_count)

    def advance_posterior(
        offset: jax.Array, target: Target, whitening: DeviceWhitening, rows: jax.Array, packed_config: jax.Array
    ) -> tuple[jax.Array, LoopRecords]:
        config = unpack_config(packed_config)
        advance_rows = jax.vmap(functools.partial(_advance_row, transition, target, whitening, config, offset))
        rows = jnp.where(offset < config.iteration_count, advance_rows(rows, chain_indices), rows)
        draws = jax.vmap(functools.partial(_constrain_row, transition, target, whitening))(rows)
        return rows, LoopRecords(rows[:, packer.statistics_columns], draws, rows[:traced_count, packer.trace_columns])

    def run_iteration(offset: jax.Array, carry: tuple[jax.Array, LoopRecords]) -> tuple[jax.Array, LoopRecords]:
        arguments = whitening, carry[0], packed_config
        if is_stacked:
            new_rows, records = jax.vmap(functools.partial(advance_posterior, offset))(target, *arguments)
        else:
            results = advance_posterior(offset, target, *jax.tree.map(lambda leaf: leaf[0], arguments))
            new_rows, records = jax.tree.map(lambda leaf: leaf[None], results)
        write_record = functools.partial(lax.dynamic_update_index_in_dim, index=offset, axis=2)
        return new_rows, jax.tree.map(write_record, carry[1], records)

    records = LoopRecords(
        statistics=jnp.zeros((len(rows), chain_count, capacity, STATISTICS_WIDTH)),
        draws=jnp.zeros((len(rows), chain_count, capacity, get_draw_packer(target).width)),
        trace=jnp.zeros((len(rows), traced_count, capacity, 2 * target.dim)),
    )
    return lax.fori_loop(0, jnp.max(unpack_config(packed_config).iteration_count), run_iteration, (rows, records))


def _advance_row(
    transition: Transition,
    target: Target,
    whitening: DeviceWhitening,
    config: TracedLoopConfig,
    offset: jax.Array,
    row: jax.Array,
    chain_index: jax.Array,
) -> jax.Array:
    """Apply one transition to `row`. `offset` and `chain_index` count from the call's first iteration and chain."""
    packer = get_row_packer(transition, target.dim)
    state, info = packer.unpack_rows(row)
    iteration = config.first_iteration + offset
    step_size = adapt_step_size(info, config.target_accept, config.adaptation_gain, iteration - config.window_start)
    parameters = TransitionParameters(step_size, config.curvature, config.is_truncated)
    keys = _derive_keys(config.seed, config.first_chain + chain_index, iteration)
    potential = WhitenedPotential(target.log_density, whitening)
    return packer.pack_chain(ChainSnapshot(*transition.step(keys, state, potential, parameters)))


def _derive_keys(seed: jax.Array, chain_index: jax.Array, iteration: jax.Array) -> TransitionKeys:
    stream = generate_word(seed.astype(np.uint64), chain_index.astype(np.uint64))
    acceptance, proposal = (generate_word(stream, 2 * iteration.astype(np.uint64) + index) for index in (0, 1))
    return TransitionKeys(proposal=create_key(proposal), acceptance=create_key(acceptance))


def _constrain_row(transition: Transition, target: Target, whitening: DeviceWhitening, row: jax.Array) -> jax.Array:
    """Return the packed draw at a row's position."""
    position = get_row_packer(transition, target.dim).unpack_rows(row).state.position
    return get_draw_packer(target).pack_tree(target.constrain(whitening.unwhiten_position(position)))
