"""New rows of a non-centred Gaussian process, `f = cholesky(K(x)) @ z`.

The leading block of a Cholesky factor depends only on the leading rows. The model on the training rows followed by the
new ones, with further elements of `z` drawn from their prior, therefore gives exact conditional draws at the new rows.
"""

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import NamedTuple

import jax
import numpy as np

from logdens.core.errors import DataError, format_names
from logdens.model.array_types import DataValue
from logdens.model.binding import get_all_data
from logdens.model.bound import Model
from logdens.model.data import is_same_data
from logdens.model.kernel import Kernel
from logdens.model.label_flow import trace_label_flow
from logdens.results.prediction import new_groups
from logdens.results.prediction.conditioning import is_joint_family
from logdens.results.prediction.new_data import NewData
from logdens.results.prediction.placeholders import build_model, fill_observations, find_upstream, replace_kernel_data


class AppendedRows(NamedTuple):
    """Data that hold `training_count` training rows and then the new ones, along the axes in `members`."""

    bound: NewData
    members: Collection[tuple[str, int]]
    training_count: int

    def select_new_rows(self, data: Mapping[str, jax.Array], values: Mapping[str, jax.Array]) -> dict[str, jax.Array]:
        """`values`, and those of `data` that have rows, without the training rows."""
        selected = {name: data[name] for name, _ in self.members if name in data} | dict(values)
        for name, axis in self.members:
            if name in selected:
                selected[name] = jax.lax.slice_in_dim(selected[name], self.training_count, None, axis=axis)
        return selected


def append_new_rows(
    bound: NewData, draw_shapes: Mapping[str, tuple[int, ...]], drawn: Collection[str]
) -> AppendedRows | None:
    """The training and the new rows together, if `bound` replaces the inputs of such a process. Otherwise None."""
    structure, new_data = bound.new.structure, get_all_data(bound.new.inputs)
    changed = {
        name for name in bound.offered & bound.training.keys() if not is_same_data(new_data[name], bound.training[name])
    }
    if bound.grown or bound.relabelled or bound.unavailable or not changed - set(structure.observed):
        return None
    # The analysis takes a trace, so it is skipped unless some parameter has as many elements as there were rows.
    sizes_of_draws = {size for name, shape in draw_shapes.items() if name not in drawn for size in shape}
    if all(sizes_of_draws.isdisjoint(np.shape(bound.training[name])[:1]) for name in changed):
        return None
    training = replace_kernel_data(bound.old, new_data | dict(bound.training))
    flow = trace_label_flow(structure, training.inputs)
    if not flow.factor_axes:
        return None
    training = fill_observations(training, get_all_data(training.inputs))
    model, old_data = build_model(training), get_all_data(training.inputs)
    members = next((each for each in flow.factor_axes if _is_process(model, each, changed, drawn)), None)
    # An index into the process would select training rows.
    if members is None or any(not group.members.isdisjoint(members) for group in flow.groups):
        return None
    columns = {name: axis for name, axis in members if name in old_data}
    first = min(changed.intersection(columns))
    old_count, new_count = (np.shape(data[first])[columns[first]] for data in (old_data, new_data))
    # A covariate that stays bound identifies the rows as the training rows.
    has_same_rows = old_count == new_count and not bound.offered.union(structure.observed).issuperset(columns)
    if has_same_rows or any(np.ndim(new_data[name]) for name in changed.difference(columns)):
        return None
    data: dict[str, DataValue] = {
        name: old_count + new_count if isinstance(value, int) and value == old_count else value
        for name, value in old_data.items()
    }
    for name, axis in columns.items():
        if name in structure.observed and name not in bound.offered:
            new_data[name] = np.take(old_data[name], np.zeros(new_count, int), axis)  # A placeholder in the support.
        if np.shape(new_data[name]) != np.shape(np.take(old_data[name], np.zeros(new_count, int), axis)):
            raise DataError(
                f"Data {name!r} have shape {np.shape(new_data[name])}, but the new {first!r} has {new_count} rows. "
                f"Put {name!r} in data, with one entry for each new row."
            )
        data[name] = np.concatenate([old_data[name], new_data[name]], axis)
    sizes = {name: {axis: old_count + new_count} for name, axis in sorted(members) if name in structure.parameters}
    resized = Kernel(new_groups.resize_priors(training, sizes), training.inputs, training._levels)
    subject = f"The process over {format_names(sorted(changed))} cannot be conditioned on the training rows"
    hint = "Give the process itself a MultivariateNormal prior, or draw it from its prior with resample=."
    new_groups.require_same_training_terms(model, build_model(replace_kernel_data(resized, data)), subject, hint)
    # Data without rows, such as a scalar dose, take their new values.
    data |= {name: new_data[name] for name in changed.difference(columns) if data[name] is old_data[name]}
    kernel, grown = replace_kernel_data(resized, data), {name: model.layout.shapes[name] for name in sizes}
    supplied = bound.offered.intersection(structure.observed)
    appended = replace(bound, old=kernel, new=kernel, training=data, offered=supplied, grown=grown)
    return AppendedRows(appended, frozenset(members), old_count)


def _is_process(model: Model, members: Collection[tuple[str, int]], changed: set[str], drawn: Collection[str]) -> bool:
    """Whether `members` are rows that change, with independent innovations that are kept and nothing else joint."""
    structure, names = model.structure, [name for name, _ in members]
    kept = set(structure.parameters).intersection(names).difference(drawn)
    columns = [name for name in names if name in model.inputs.data]
    families = [model.term_metadata[name].family for name in names if name in model.term_metadata]
    # A summary, such as the mean of the process, would cover the training rows too.
    summaries = [name for name in structure.derived if name not in names and not name.startswith("_")]
    return (
        bool(kept and changed.intersection(columns).difference(structure.observed))
        and len(set(columns)) == len(columns)  # A distance matrix lacks the distances between old and new rows.
        and not any(map(is_joint_family, families))
        and all(find_upstream(structure, name).isdisjoint(names) for name in summaries)
    )
