"""The data that `simulate` runs on: which of them differ from the training data, and which are yet to be simulated."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from logdens.model.array_types import DataValue
from logdens.model.binding import get_all_data
from logdens.model.data import is_same_data
from logdens.model.kernel import Kernel
from logdens.model.levels import Levels
from logdens.results.prediction.new_data import NewData
from logdens.results.prediction.placeholders import fill_observations, find_upstream, replace_kernel_data


@dataclass(frozen=True)
class SimulationInputs:
    """A kernel that is ready to simulate from, and how its data relate to the training data.

    Attributes:
        kernel: The kernel on the new data, with a value for every likelihood.
        training: The data that the draws belong to, by name.
        replaced: The names whose values differ from the training values, other than those to be simulated.
        unavailable: Those of `replaced` for which `training` holds only a placeholder of the training shape.
        offered: The names whose values the caller gave, or that differ from the training values.
        supplied: The observed names whose values the caller gave.
        relabelled: By column, the training levels that were discarded because every group is drawn anew.
        grown: The training shape of each parameter that has gained elements for new groups.
    """

    kernel: Kernel
    training: Mapping[str, DataValue]
    replaced: frozenset[str]
    unavailable: frozenset[str]
    offered: frozenset[str]
    supplied: frozenset[str]
    relabelled: Mapping[str, Levels]
    grown: Mapping[str, tuple[int, ...]]


def prepare_inputs(bound: NewData) -> SimulationInputs:
    """Compare the new data with the training data, and give each likelihood data of the shape to simulate."""
    kernel, new, offered, relabelled = bound.old, bound.new, bound.offered, bound.relabelled
    structure = kernel.structure
    old_data, new_data = get_all_data(kernel.inputs), get_all_data(new.inputs)
    structure.require_complete([*new_data, *structure.observed])

    supplied = frozenset(offered.intersection(structure.observed))
    simulated = set(structure.observed) - supplied
    training, unavailable = dict(bound.training), bound.unavailable
    replaced = frozenset(
        name
        for name in training.keys() & new_data.keys() - simulated
        if name in relabelled or name in unavailable or not is_same_data(training[name], new_data[name])
    )
    for name in replaced:
        # Integers beside floats are traced differently, so that their statistics could not be matched.
        values = training[name], new_data[name]
        if not any(isinstance(value, int) for value in values) and np.result_type(values[0]) != np.result_type(
            values[1]
        ):
            training[name], new_data[name] = (np.asarray(value, np.result_type(*values)) for value in values)
            new = replace_kernel_data(new, new_data)
    stale = set()
    for name in simulated & new_data.keys():
        covariates = find_upstream(structure, name) & offered
        # Frozen terms are traced with the bound dtype, which must therefore be that of the simulated values.
        if covariates or (replaced and np.asarray(new_data[name]).dtype != float):
            stale.add(name)
        # Arrays come last and so take precedence: an int may be the length of a series that the rows index.
        ordered = sorted(covariates & old_data.keys(), key=lambda other: (np.ndim(old_data[other]) > 0, other))
        for other in ordered if np.ndim(new_data[name]) else ():
            row_count = _count_rows(new_data[other])
            if _count_rows(old_data[other]) == len(old_data[name]) != row_count:
                new_data[name] = np.zeros((row_count, *old_data[name].shape[1:]), old_data[name].dtype)
    if stale or not new_data.keys() >= simulated:
        new = fill_observations(new, new_data, stale)
    return SimulationInputs(
        new, training, replaced, unavailable & replaced, offered | replaced, supplied, relabelled, bound.grown
    )


def _count_rows(value: DataValue) -> int:
    """An array's length, or the size that an int stands for."""
    return value if isinstance(value, int) else len(value) if value.ndim else 1
