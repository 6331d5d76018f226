"""Kernels on other data, with placeholders for the observations that are yet to be simulated."""

from collections.abc import Collection, Mapping
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np

from logdens.core.cache import get_signature
from logdens.core.errors import DataError
from logdens.core.precision import to_numpy
from logdens.model import calls
from logdens.model.array_types import DataValue
from logdens.model.binding import replace_data
from logdens.model.bound import Model
from logdens.model.error_messages import broadcasts_to
from logdens.model.kernel import Kernel
from logdens.model.scope import Scope
from logdens.model.structure import Structure
from logdens.tracing.staging import stage_function


def replace_kernel_data(kernel: Kernel, data: Mapping[str, DataValue]) -> Kernel:
    """`kernel` with exactly these converted `data`, and its own levels."""
    return replace(kernel, inputs=replace_data(kernel.structure, kernel.inputs, data))


def build_model(kernel: Kernel) -> Model:
    """The model of `kernel`, without validating its data."""
    return Model(kernel.structure, kernel.inputs, kernel._levels)


def fill_observations(kernel: Kernel, data: Mapping[str, DataValue], stale: Collection[str] = ()) -> Kernel:
    """`kernel` with `data`, and a value in the support of each likelihood that is in `stale` or has no data."""
    structure, data = kernel.structure, dict(data)
    names = [name for name in sort_observed(structure) if name in stale or name not in data]
    for name in names:
        if name not in data and name in find_upstream(structure, name):
            raise DataError(
                f"The likelihood {name!r} reads its own data, and none are bound. Bind an array of the required shape."
            )
    if names:
        inputs = replace_data(structure, kernel.inputs, data)
        function = structure.traces.get(
            (_compute_placeholders, *names, get_signature(inputs)),
            lambda: stage_function(lambda inputs: _compute_placeholders(Scope(structure, inputs, {}), names), inputs),
        )
        for name, value in to_numpy(calls.compute_value(function, inputs)).items():
            is_missing = name in data and np.shape(data[name]) == np.shape(value) and np.isnan(data[name])
            data[name] = np.where(is_missing, np.nan, value) if np.any(is_missing) else np.asarray(value)
    return replace_kernel_data(kernel, data)


def sort_observed(structure: Structure) -> list[str]:
    """The observed names, each after those that its distribution depends on."""
    observed = set(structure.observed)
    return sorted(structure.observed, key=lambda name: len((find_upstream(structure, name) | {name}) & observed))


def find_upstream(structure: Structure, name: str, *, through_likelihoods: bool = True) -> set[str]:
    """Every name that the term for `name` depends on, through derived quantities, priors and likelihoods."""
    visited: set[str] = set()
    pending = set((structure.owners.get(name) or structure.terms[name]).function.names)
    while pending:
        visited.add(current := pending.pop())
        if current in structure.owners or (through_likelihoods and current in structure.observed):
            pending |= set((structure.owners.get(current) or structure.terms[current]).function.names) - visited
    return visited


def _compute_placeholders(scope: Scope, names: list[str]) -> dict[str, jax.Array]:
    """Data in each likelihood's support, with which the kernel's checks of everything else can run."""
    scope.source = lambda name: jnp.broadcast_to(
        scope.get_prior(name)._get_feasible_value(), scope.get_prior(name).shape()
    )
    for name in names:
        distribution = scope.get_distribution(scope.structure.terms[name])
        own_shape, bound_shape = distribution.shape(), jnp.shape(scope.values.get(name, 0))
        # Independent series keep their number when their length changes.
        bound_shape = bound_shape[: max(len(bound_shape) - distribution.event_dim, 0)] + distribution.event_shape
        shape = bound_shape if broadcasts_to(own_shape, bound_shape) else own_shape
        value = jnp.broadcast_to(distribution._get_feasible_value(), shape)
        scope.values[name] = value.astype(int if distribution.support.is_discrete else float)
    return {name: scope.values[name] for name in names}
