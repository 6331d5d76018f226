"""The layout of a model's parameters in the flat unconstrained vector."""

import math
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from types import ModuleType

import jax
import jax.numpy as jnp
import numpy as np

type Shape = tuple[int, ...]


@dataclass(frozen=True)
class ParameterBlock:
    """One parameter: its constrained and unconstrained shapes, and the index of its first unconstrained element."""

    name: str
    shape: Shape
    unconstrained_shape: Shape
    start: int

    @property
    def span(self) -> slice:
        """The parameter's slice of the flat vector."""
        return slice(self.start, self.start + math.prod(self.unconstrained_shape))


@dataclass(frozen=True)
class ParameterLayout:
    """The parameters in the order of their declaration, each in C order. Iterating yields the `blocks`."""

    blocks: tuple[ParameterBlock, ...]

    @classmethod
    def from_shapes(cls, parameters: Iterable[tuple[str, Shape, Shape]]) -> "ParameterLayout":
        """The layout of `parameters`, each given as its name, shape and unconstrained shape."""
        blocks: list[ParameterBlock] = []
        for name, shape, unconstrained_shape in parameters:
            blocks.append(ParameterBlock(name, shape, unconstrained_shape, blocks[-1].span.stop if blocks else 0))
        return cls(tuple(blocks))

    def __iter__(self) -> Iterator[ParameterBlock]:
        return iter(self.blocks)

    def __len__(self) -> int:
        return len(self.blocks)

    @property
    def dim(self) -> int:
        """The length of the flat vector."""
        return self.blocks[-1].span.stop if self.blocks else 0

    @property
    def shapes(self) -> dict[str, Shape]:
        """The constrained shape of each parameter."""
        return {block.name: block.shape for block in self}

    @property
    def coordinate_names(self) -> list[str]:
        """A name for each coordinate of the flat vector, as in `beta[1]`."""
        return [name for block in self for name in get_element_names(block.name, block.unconstrained_shape)]

    def build_mask(self, names: Collection[str]) -> np.ndarray:
        """Whether each element of the flat vector belongs to one of the parameters `names`."""
        sizes = [math.prod(block.unconstrained_shape) for block in self]
        return np.repeat([block.name in names for block in self], sizes)

    def unpack_vector[Array: np.ndarray | jax.Array](self, vector: Array) -> dict[str, Array]:
        """Each parameter's unconstrained array, from a `vector` of shape `(dim,)`."""
        # The gradient of one split is one concatenation, where that of many slices is a sum of padded vectors.
        xp: ModuleType = np if isinstance(vector, np.ndarray) else jnp
        pieces = xp.split(vector, [block.start for block in self.blocks[1:]]) if self.blocks else []
        return {block.name: piece.reshape(block.unconstrained_shape) for block, piece in zip(self, pieces, strict=True)}

    def pack_values[Array: np.ndarray | jax.Array](self, values: Mapping[str, Array]) -> Array:
        """The inverse of `unpack_vector`."""
        pieces = [values[block.name].ravel() for block in self]
        xp: ModuleType = jnp if any(isinstance(piece, jax.Array) for piece in pieces) else np
        return xp.concatenate(pieces) if pieces else xp.zeros(0)


def get_element_names(name: str, shape: Shape) -> list[str]:
    """`beta[0]`, `beta[1]`, ... in C order. A scalar keeps its bare name."""
    return [f"{name}[{', '.join(map(str, index))}]" for index in np.ndindex(shape)] if shape else [name]
