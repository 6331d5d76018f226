"""The conversion between named state and the flat float64 arrays that cross the compiled boundary.

Each array argument or result of a compiled call costs microseconds, as much as a transition of a small model. So the
loops take and return a few packed arrays, and only this module knows their columns.
"""

import functools
import math
from types import EllipsisType
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from logdens.core.cache import cache_per_object
from logdens.model.target import Target
from logdens.sampling.transitions.protocol import ChainSnapshot, ChainState, Transition, TransitionInfo
from logdens.tracing.staging import Code, Staged


class TreePacker:
    """Converts between pytrees like `example`, whose leaves have `shape` and `dtype`, and vectors of length `width`."""

    def __init__(self, example: Any) -> None:
        leaves, self._structure = jax.tree.flatten(example)
        self._indices: list[tuple[EllipsisType, int | slice]] = []
        self.width = 0
        for leaf in leaves:
            stop = self.width + math.prod(leaf.shape)
            self._indices.append((..., slice(self.width, stop) if leaf.shape else self.width))
            self.width = stop
        # Most leaves are float64 scalars or vectors, which indexing alone converts.
        self._shapes = {index: leaf.shape for index, leaf in enumerate(leaves) if len(leaf.shape) > 1}
        self._dtypes = {index: leaf.dtype for index, leaf in enumerate(leaves) if leaf.dtype != np.float64}

    def pack_tree(self, tree: Any) -> jax.Array:
        """Pack one pytree into shape `(width,)`, in compiled code."""
        return jnp.hstack([jnp.ravel(leaf).astype(float) for leaf in jax.tree.leaves(tree)])

    def pack_batch(self, tree: Any, batch_shape: tuple[int, ...]) -> np.ndarray:
        """Pack a pytree whose leaves lead with `batch_shape` into shape `(*batch_shape, width)`, on the host."""
        packed = np.empty((*batch_shape, self.width))
        leaves = jax.tree.leaves(tree)
        for index, shape in self._shapes.items():
            leaves[index] = leaves[index].reshape(*batch_shape, math.prod(shape))
        for columns, leaf in zip(self._indices, leaves, strict=True):
            packed[columns] = leaf
        return packed

    def unpack_tree(self, packed: jax.Array | np.ndarray) -> Any:
        """Unpack shape `(..., width)` into a pytree with the same leading axes. Float64 leaves may be views."""
        leaves = [packed[columns] for columns in self._indices]
        for index, shape in self._shapes.items():
            leaves[index] = leaves[index].reshape(packed.shape[:-1] + shape)
        for index, dtype in self._dtypes.items():
            leaves[index] = leaves[index].astype(dtype)
        return jax.tree.unflatten(self._structure, leaves)


class LoopConfig[Integer, Real, Flag](NamedTuple):
    """The scalar arguments of one call of a compiled loop. Integers are exact in float64 up to `2**53`.

    Attributes:
        seed: The seed of the chains' random streams.
        first_chain: The index in the run of the call's first chain.
        chain_count: The number of chains to advance.
        first_iteration: The index of the call's first iteration, counted from the start of warm-up.
        iteration_count: The number of transitions per chain.
        window_start: The index of the current window's first iteration.
        adaptation_gain, target_accept, is_truncated, curvature: See `WarmupState`.
    """

    seed: Integer
    first_chain: Integer
    chain_count: Integer
    first_iteration: Integer
    iteration_count: Integer
    window_start: Integer
    adaptation_gain: Real
    target_accept: Real
    is_truncated: Flag
    curvature: Real


type TracedLoopConfig = LoopConfig[jax.Array, jax.Array, jax.Array]

SEED_LIMIT = 2**53
_INTEGER, _REAL, _FLAG = np.int64(0), np.float64(0), np.False_
_CONFIG_PACKER = TreePacker(LoopConfig(*(_INTEGER,) * 6, _REAL, _REAL, _FLAG, _REAL))
CONFIG_WIDTH = _CONFIG_PACKER.width
_INFO_EXAMPLE = TransitionInfo[np.generic](_REAL, _REAL, _REAL, _INTEGER, _FLAG)
_STATISTICS_PACKER = TreePacker((_REAL, _INFO_EXAMPLE))
STATISTICS_WIDTH = _STATISTICS_PACKER.width
NUM_STEPS_COLUMN = 1 + TransitionInfo._fields.index("num_steps")


def pack_config(config: LoopConfig[int, float, bool]) -> np.ndarray:
    """Pack `config` into shape `(CONFIG_WIDTH,)`."""
    return np.array(config, float)


def unpack_config(packed: jax.Array) -> TracedLoopConfig:
    """Unpack shape `(..., CONFIG_WIDTH)`, in compiled code."""
    return _CONFIG_PACKER.unpack_tree(packed)


def pack_statistics(potential: np.ndarray, info: TransitionInfo[np.ndarray]) -> np.ndarray:
    """Invert `unpack_statistics`."""
    return _STATISTICS_PACKER.pack_batch((potential, info), potential.shape)


def unpack_statistics(packed: np.ndarray) -> tuple[np.ndarray, TransitionInfo[np.ndarray]]:
    """Unpack the `statistics_columns` of rows, shaped `(..., STATISTICS_WIDTH)`, into the potential and the info."""
    return _STATISTICS_PACKER.unpack_tree(packed)


def get_draw_packer(target: Target) -> TreePacker:
    """Return the packer of one draw: the dict of parameters and derived quantities from `target.constrain`."""
    return _create_result_packer(target.constrain.code)


@cache_per_object
def _create_result_packer(code: Code) -> TreePacker:
    return TreePacker(Staged(code, ()).shapes)


class RowPacker:
    """Packs the `ChainSnapshot` of each chain into one row of length `width`.

    Attributes:
        trace_columns: The position and the gradient, as in `WarmupWindow.trace`.
        statistics_columns: The input of `unpack_statistics`.
        auxiliary_structure: The pytree structure of `ChainState.auxiliary`.
    """

    def __init__(self, transition: Transition, dim: int) -> None:
        example = transition.init(np.zeros((1, dim)), np.zeros((1, dim)), np.zeros(1))
        example = jax.tree.map(lambda leaf: leaf[0], example)
        self._packer = TreePacker(_order_fields(ChainSnapshot(example, _INFO_EXAMPLE)))
        self.width = self._packer.width
        self.trace_columns = slice(0, 2 * dim)
        self.statistics_columns = slice(self.width - STATISTICS_WIDTH, self.width)
        self.auxiliary_structure = jax.tree.structure(example.auxiliary)

    def pack_chain(self, chain: ChainSnapshot[jax.Array]) -> jax.Array:
        """Pack one chain into shape `(width,)`, in compiled code."""
        return self._packer.pack_tree(_order_fields(chain))

    def pack_chains(self, chains: ChainSnapshot[np.ndarray]) -> np.ndarray:
        """Pack a batch of chains into a new array of shape `(chains, width)`, on the host."""
        return self._packer.pack_batch(_order_fields(chains), chains.state.potential.shape)

    def unpack_rows[Array: (jax.Array, np.ndarray)](self, rows: Array) -> ChainSnapshot[Array]:
        """Unpack shape `(..., width)`."""
        position, gradient, auxiliary, potential, info = self._packer.unpack_tree(rows)
        return ChainSnapshot(ChainState(position, gradient, potential, auxiliary), info)


@functools.lru_cache(maxsize=64)
def get_row_packer(transition: Transition, dim: int) -> RowPacker:
    """Return the cached `RowPacker` of `transition` in `dim` dimensions."""
    return RowPacker(transition, dim)


def _order_fields(chain: ChainSnapshot[Any]) -> tuple[Any, ...]:
    """Return the fields in column order, in which the trace and the statistics are each contiguous."""
    return chain.state.position, chain.state.gradient, chain.state.auxiliary, chain.state.potential, chain.info
