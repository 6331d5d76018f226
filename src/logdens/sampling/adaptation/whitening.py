"""The linear change of coordinates that replaces a mass matrix."""

import functools
from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

# Up to this dimension, one product with the full matrix is as fast as a loop over its directions.
MAX_SMALL_DIM = 32
# A whitening holds at most this many values (32 MB), which allows a dense one in 2,048 dimensions.
_MAX_VALUE_COUNT = 2**22


def get_max_rank(dim: int) -> int:
    """Return the largest number of directions that a whitening in `dim` dimensions can stretch."""
    return min(dim, max(4, _MAX_VALUE_COUNT // dim))


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class MatrixWhitening:
    """A small whitening for compiled code. `rows`, shaped `(dim + 1, dim)`, holds the matrix and then the shift."""

    rows: jax.Array | np.ndarray

    def unwhiten_position(self, position: jax.Array) -> jax.Array:
        """Map a whitened point of shape `(dim,)` to unconstrained coordinates."""
        return self.rows[-1] + position @ self.rows[:-1]

    def whiten_gradient(self, gradient: jax.Array) -> jax.Array:
        """Map a gradient of shape `(dim,)` from unconstrained to whitened coordinates."""
        return jnp.matmul(self.rows[:-1], gradient)


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class BlockedWhitening:
    """A large whitening for compiled code, with the methods of `MatrixWhitening`.

    `vectors` stacks the shift, the outer scale and the inner scale. `basis` and `excess_stretch` (the stretch minus 1)
    are split into blocks, of which only the first `block_count` are read, so one program serves every rank.
    """

    vectors: jax.Array | np.ndarray
    basis: jax.Array | np.ndarray
    excess_stretch: jax.Array | np.ndarray
    block_count: jax.Array | np.int64

    def unwhiten_position(self, position: jax.Array) -> jax.Array:
        return self.vectors[0] + self.vectors[1] * self._apply_stretch(self.vectors[2] * position)

    def whiten_gradient(self, gradient: jax.Array) -> jax.Array:
        return self.vectors[2] * self._apply_stretch(self.vectors[1] * gradient)

    def _apply_stretch(self, vector: jax.Array) -> jax.Array:
        def add_block(index: jax.Array, total: jax.Array) -> jax.Array:
            read_block = functools.partial(lax.dynamic_index_in_dim, index=index, keepdims=False)
            basis = read_block(self.basis)
            return total + (read_block(self.excess_stretch) * (basis @ vector)) @ basis

        return lax.fori_loop(0, self.block_count, add_block, vector)


type DeviceWhitening = MatrixWhitening | BlockedWhitening


@dataclass(frozen=True, eq=False)
class Whitening:
    """The map `z = shift + outer_scale * S(inner_scale * u)` from whitened `u` to unconstrained `z`, on the host.

    `S` multiplies the component along each orthonormal row of `basis`, shaped `(rank, dim)`, by its entry of
    `stretch`. Rank 0 is a diagonal metric and rank `dim` a dense one. The methods take arrays shaped `(..., dim)`.
    """

    shift: np.ndarray
    outer_scale: np.ndarray
    basis: np.ndarray
    stretch: np.ndarray
    inner_scale: np.ndarray

    @staticmethod
    def from_diagonal(shift: np.ndarray, scale: np.ndarray) -> "Whitening":
        """Return the map `z = shift + scale * u`."""
        return Whitening(shift, scale, np.empty((0, len(shift))), np.empty(0), np.ones(len(shift)))

    @property
    def kind(self) -> str:
        """The name of the metric: "diagonal", "low_rank" or "dense"."""
        rank, dim = self.basis.shape
        return "diagonal" if not rank else "dense" if rank == dim else "low_rank"

    def rescale_axes(self, factor: np.ndarray) -> "Whitening":
        """Return the whitening in which each whitened axis is `factor` times as long."""
        return replace(self, inner_scale=self.inner_scale * factor)

    def whiten_points(self, position: np.ndarray, gradient: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Map points `z`, and a function's gradients at them, to whitened coordinates."""
        return (
            self._apply_stretch((position - self.shift) / self.outer_scale, 1 / self.stretch) / self.inner_scale,
            self._apply_stretch(gradient * self.outer_scale, self.stretch) * self.inner_scale,
        )

    def unwhiten_points(self, position: np.ndarray, gradient: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Invert `whiten_points`."""
        gradient = self._apply_stretch(gradient / self.inner_scale, 1 / self.stretch) / self.outer_scale
        return self.unwhiten_position(position), gradient

    def unwhiten_position(self, position: np.ndarray) -> np.ndarray:
        """Map whitened points `u` to `z`."""
        return self.shift + self.outer_scale * self._apply_stretch(position * self.inner_scale, self.stretch)

    def to_device_form(self, max_matrix_dim: int, block_size: int) -> DeviceWhitening:
        """Return the pytree that compiled programs take, whose shapes do not depend on the rank.

        It is one matrix up to `max_matrix_dim` dimensions, and otherwise blocks of `block_size` directions.
        """
        rank, dim = self.basis.shape
        if dim <= max_matrix_dim:
            matrix = self.outer_scale * self._apply_stretch(np.diag(self.inner_scale), self.stretch)
            return MatrixWhitening(np.concatenate([matrix, self.shift[None]]))
        padded_rank = -(-get_max_rank(dim) // block_size) * block_size
        basis, excess_stretch = np.zeros((padded_rank, dim)), np.zeros(padded_rank)
        basis[:rank], excess_stretch[:rank] = self.basis, self.stretch - 1
        return BlockedWhitening(
            np.stack([self.shift, self.outer_scale, self.inner_scale]),
            basis.reshape(-1, block_size, dim),
            excess_stretch.reshape(-1, block_size),
            np.int64(-(-rank // block_size)),
        )

    def _apply_stretch(self, vectors: np.ndarray, stretch: np.ndarray) -> np.ndarray:
        return vectors + (vectors @ self.basis.T * (stretch - 1)) @ self.basis if len(stretch) else vectors
