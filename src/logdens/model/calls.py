"""Calling a traced function on a user's values, at the caller's precision or in float64."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import cast

import jax
import jax.numpy as jnp
import numpy as np

from logdens.core.aliases import PyTree
from logdens.core.cache import program
from logdens.core.errors import ModelError, format_names, suggest_name
from logdens.core.precision import float64_scope, has_tracer, is_tracing, standard_promotion, to_numpy
from logdens.model.array_types import Array, Point
from logdens.model.bound import Model
from logdens.tracing.one_shot import OneShotProgram
from logdens.tracing.staging import Staged

# Rows of a Hessian that are computed together: each takes a gradient's memory.
_HESSIAN_BATCH_SIZE = 8


@OneShotProgram
def compute_value(function: Staged, *args: PyTree) -> PyTree:
    """For a query that runs once or a few times for each binding."""
    return function(*args)


@program
def compute_compiled_value(function: Staged, *args: PyTree) -> PyTree:
    """For a call that a user may repeat many times."""
    return function(*args)


@program
def value_and_grad(function: Staged, point: PyTree) -> PyTree:
    return jax.value_and_grad(function)(point)


@program
def compute_hessian(function: Staged, point: PyTree) -> PyTree:
    """For each leaf of `point`, a tree like `point` of second derivatives."""
    # Reverse over reverse passes through `custom_vjp` and `odeint`, where `jax.hessian` raises.
    _, pullback = jax.vjp(jax.grad(function), point)
    leaves, tree = jax.tree.flatten(point)
    end_indices = np.cumsum([leaf.size for leaf in leaves])

    def compute_row(index: jax.Array) -> PyTree:
        basis_vector = (jnp.arange(end_indices[-1]) == index).astype(float)
        cotangents = [
            cotangent.reshape(leaf.shape)
            for cotangent, leaf in zip(jnp.split(basis_vector, end_indices[:-1]), leaves, strict=True)
        ]
        return pullback(jax.tree.unflatten(tree, cotangents))[0]

    def slice_block(leaf: jax.Array, end: int) -> PyTree:
        return jax.tree.map(lambda part: part[end - leaf.size : end].reshape(leaf.shape + part.shape[1:]), rows)

    if not leaves:
        return point
    rows = jax.lax.map(
        compute_row,
        jnp.arange(end_indices[-1]),
        batch_size=_HESSIAN_BATCH_SIZE if end_indices[-1] <= _HESSIAN_BATCH_SIZE else None,
    )
    return jax.tree.unflatten(tree, map(slice_block, leaves, end_indices))


def get_precision_scope() -> AbstractContextManager[object]:
    """Float64, unless the caller is tracing, and so has chosen a precision already."""
    return standard_promotion() if is_tracing() else float64_scope()


def run_program(operation: Callable[..., PyTree], function: Callable[[], Staged], *points: PyTree) -> PyTree:
    """Apply a program to `function()` and `points`. The result is NumPy unless the caller is tracing."""
    with get_precision_scope():
        floats = jax.tree.map(lambda leaf: leaf.astype(float) if has_tracer(leaf) else leaf, points)
        return to_numpy(operation(function(), *floats))


def as_floats(name: str, value: object) -> Array:
    """A float64 array of a user's numbers, or a JAX array if they are being traced."""
    if has_tracer(value):
        return jnp.asarray(cast(jax.Array, value))
    try:
        return np.asarray(value).astype(np.float64, casting="same_kind")
    except (TypeError, ValueError) as error:
        raise ModelError(f"The value of {name!r} must be an array of real numbers, not {value!r}.") from error


def parse_point(model: Model, parameters: Point | None, keywords: Point, batched: bool = False) -> dict[str, Array]:
    """The model's parameters from a user's dict and keywords, validated. Derived quantities among them are ignored."""
    structure = model.structure
    if parameters is not None and not isinstance(parameters, Mapping):
        raise ModelError(
            f"Pass the parameters ({format_names(structure.parameters)}) by name, as keywords or in a dict. "
            "For a function of a flat vector, use kernel.unconstrained()."
        )
    values = {**structure.flatten_values(parameters or {}), **structure.flatten_values(keywords)}
    # A whole tree may be given although some of its leaves are fixed.
    values = {
        name: value
        for name, value in values.items()
        if name not in structure.fixed or name in keywords or name in (parameters or {})
    }
    for name in values:
        if name in structure.fixed:
            raise ModelError(f"{name!r} is fixed. Leave it out, or call .fix({name}=...) again.")
        if name in structure.data_names:
            raise ModelError(f"{name!r} is data, not a parameter. Bind it with .given({name}=...).")
        if name not in structure.owners:
            raise ModelError(f"There is no parameter {name!r}. {suggest_name(name, structure.parameters)}")
    if missing := [name for name in structure.parameters if name not in values]:
        raise ModelError(f"No value was given for {format_names(missing)}.")
    arrays = {name: as_floats(name, values[name]) for name in structure.parameters}
    first = model.layout.blocks[0] if batched and model.layout else None
    batch = arrays[first.name].shape[: max(arrays[first.name].ndim - len(first.shape), 0)] if first else ()
    for block in model.layout:
        if arrays[block.name].shape != batch + block.shape:
            raise ModelError(
                f"The parameter {block.name!r} has shape {batch + block.shape}, but its value has shape "
                f"{arrays[block.name].shape}. For many points at once, use jax.vmap."
            )
    return arrays
