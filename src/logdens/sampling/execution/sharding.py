"""Distribution of a run over devices, with JAX's sharding."""

import numbers
from collections.abc import Sequence
from dataclasses import replace

import jax
import numpy as np
from jax import lax
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jax.typing import ArrayLike

from logdens.model.target import Target
from logdens.sampling.options import OptionError
from logdens.tracing.staging import Staged, stage_function

type DeviceSelection = str | int | jax.Device | Sequence[jax.Device]

_MESH_AXIS_NAME = "devices"


def create_mesh(devices: DeviceSelection) -> Mesh:
    """Return the one-axis mesh of `devices`: "all", a count, one device or a sequence. Raises `OptionError`."""
    available = jax.devices()
    if isinstance(devices, str) and devices == "all":
        devices = available
    elif isinstance(devices, numbers.Integral) and not isinstance(devices, bool):
        if not 1 <= int(devices) <= len(available):
            raise OptionError(f"devices must be from 1 to {len(available)}, the number that JAX has; got {devices}.")
        devices = available[: int(devices)]
    selected = np.array(devices, object).ravel()
    are_devices = all(isinstance(device, jax.Device) for device in selected)
    if not (selected.size and are_devices and len(set(selected)) == selected.size):
        raise OptionError(f'devices must be "all", a count, or distinct devices from jax.devices(); got {devices!r}.')
    return Mesh(selected, (_MESH_AXIS_NAME,))


def create_partition_spec(axis: int | None) -> PartitionSpec:
    """Return the spec that shards `axis` of an array, or replicates the array if `axis` is None."""
    return PartitionSpec() if axis is None else PartitionSpec(*[None] * axis, _MESH_AXIS_NAME)


def put_on_mesh[Tree](tree: Tree, mesh: Mesh, axis: int | None = None) -> Tree:
    """Transfer a pytree that every process holds to `mesh`, sharded along `axis` or replicated."""
    sharding = NamedSharding(mesh, create_partition_spec(axis))

    def put_leaf(leaf: ArrayLike) -> jax.Array:
        array = np.asarray(leaf)
        return jax.make_array_from_callback(array.shape, sharding, lambda index: array[index])

    return jax.tree.map(put_leaf, tree)


def count_data_rows(target: Target) -> int:
    """Return the length of the data's longest axis, which is assumed to index the rows."""
    return max((size for array in target.log_density.arrays for size in np.shape(array)), default=0)


def shard_data_rows(target: Target, mesh: Mesh) -> Target:
    """Return `target` with the rows of its data sharded over `mesh`. XLA then partitions the sums over them.

    A sharded axis must divide evenly, so each array is stored with padding that the program slices off.
    """
    row_count, code = count_data_rows(target), target.log_density.code
    shapes = map(np.shape, target.log_density.arrays)
    row_axes = [shape.index(row_count) if row_count in shape else None for shape in shapes]

    def pad_and_shard(array: ArrayLike, axis: int | None) -> ArrayLike:
        if axis is None:
            return put_on_mesh(array, mesh)
        widths = [(0, -row_count % mesh.size * (index == axis)) for index in range(np.ndim(array))]
        return put_on_mesh(np.pad(np.asarray(array), widths), mesh, axis)

    def evaluate_log_density(arrays: Sequence[jax.Array], position: jax.Array) -> jax.Array:
        unpadded = (
            array if axis is None else lax.slice_in_dim(array, 0, row_count, axis=axis)
            for array, axis in zip(arrays, row_axes, strict=True)
        )
        return Staged(code, tuple(unpadded))(position)

    arrays = list(map(pad_and_shard, target.log_density.arrays, row_axes))
    log_density = stage_function(evaluate_log_density, arrays, np.zeros(target.dim)).bind(arrays)
    return replace(target, log_density=log_density, constrain=put_on_mesh(target.constrain, mesh))
