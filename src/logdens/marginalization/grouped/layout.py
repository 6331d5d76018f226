"""The assignment of the effects' elements to groups."""

import itertools
import math
from collections.abc import Mapping
from dataclasses import dataclass

import jax
import jax.numpy as jnp

from logdens.core.errors import format_names
from logdens.marginalization.errors import UnsupportedStructureError

# A product rule in four dimensions needs about 10,000 passes over the rows, even for a nearly normal density.
MAX_DIM = 3


@dataclass(frozen=True)
class EffectLayout:
    """One effect's unconstrained `shape` and its `group_axis`, which is None if each element is a group."""

    name: str
    shape: tuple[int, ...]
    group_axis: int | None

    @property
    def group_count(self) -> int:
        return math.prod(self.shape) if self.group_axis is None else self.shape[self.group_axis]

    @property
    def dim(self) -> int:
        """The number of elements per group."""
        axis = self.group_axis
        return 1 if axis is None else math.prod(self.shape[:axis] + self.shape[axis + 1 :])

    def unpack_columns(self, columns: jax.Array) -> jax.Array:
        """Rearrange `columns`, shaped `(group_count, dim)`, to `shape`."""
        return (columns.T if self.group_axis == 1 else columns).reshape(self.shape)

    def build_group_indices(self) -> jax.Array:
        """Return the group index of each element."""
        return self.unpack_columns(jax.lax.broadcasted_iota(jnp.int32, (self.group_count, self.dim), 0))

    def sum_by_group(self, values: jax.Array) -> jax.Array:
        """Sum `values`, which have the effect's shape, within each group."""
        return (values.T if self.group_axis == 1 else values).reshape(self.group_count, self.dim).sum(1)


class GroupLayout:
    """The packing of effects with these unconstrained `shapes` into one array shaped `(group_count, dim)`.

    It depends only on the shapes. `GroupSeparation` proves that the model factorizes over these groups.
    """

    def __init__(self, shapes: Mapping[str, tuple[int, ...]]) -> None:
        self.effects = tuple(
            EffectLayout(name, tuple(shape), _find_group_axis(shape)) for name, shape in shapes.items()
        )
        self.group_count, self.dim = self.effects[0].group_count, sum(effect.dim for effect in self.effects)
        if any(effect.group_count != self.group_count for effect in self.effects):
            counts = ", ".join(f"{effect.name!r} has {effect.group_count}" for effect in self.effects)
            raise UnsupportedStructureError(
                f"The effects share a term but have different group counts ({counts}), so they are crossed or nested "
                "and do not separate."
            )
        if self.dim > MAX_DIM:
            raise UnsupportedStructureError(
                f"{format_names(shapes)} have {self.dim} effects per group, and at most {MAX_DIM} can be integrated "
                "out by group."
            )

    def unpack_effects(self, u: jax.Array) -> list[jax.Array]:
        """Split `u`, shaped `(group_count, dim)`, into one array per effect."""
        stops = itertools.accumulate(effect.dim for effect in self.effects)
        pairs = zip(self.effects, stops, strict=True)
        return [effect.unpack_columns(u[:, stop - effect.dim : stop]) for effect, stop in pairs]


def _find_group_axis(shape: tuple[int, ...]) -> int | None:
    if len(shape) > 1 and math.prod(shape[1:]) <= MAX_DIM:
        return 0
    return 1 if len(shape) == 2 and shape[0] <= MAX_DIM else None
