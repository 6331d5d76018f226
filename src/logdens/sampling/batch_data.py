"""The data sets of `sample_many`."""

import contextlib
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from logdens.core.errors import DataError, format_names
from logdens.model.binding import declare_trees
from logdens.model.data import convert_data
from logdens.model.kernel import Kernel, rebind_data
from logdens.model.levels import Levels, infer_levels, merge_levels


class DataSets:
    """Arrays whose first axis runs over data sets, and the model that each data set is bound to."""

    def __init__(self, model: Kernel, data: Mapping[str, Any]) -> None:
        if isinstance(data, Mapping):
            # A list runs over the data sets, so only another container is a tree.
            trees = {name: value for name, value in data.items() if type(value) not in (list, tuple)}
            structure, leaves = declare_trees(model.structure, trees)
            model, data = (
                replace(model, structure=structure),
                {name: data[name] for name in data if name not in trees} | dict(leaves),
            )
        self._columns = _select_columns(model, data)
        self._model = rebind_data(model, levels=_find_shared_levels(model, self._columns))

    def __len__(self) -> int:
        return len(next(iter(self._columns.values())))

    def build_kernel(self, index: int) -> Kernel:
        """The model with data set `index`. Raises a `LogdensError` if that data set is invalid."""
        return self._model.given({name: column[index] for name, column in self._columns.items()})


def _find_shared_levels(model: Kernel, columns: Mapping[str, Any]) -> dict[str, Levels]:
    """For each labelled column that has no levels in `model` yet, the levels of all data sets together."""
    shared = {}
    for name in columns.keys() - model.levels.keys():
        if name in model.structure.axis_names:  # Such integers are labels too.
            values = np.concatenate([np.ravel(each) for each in columns[name]])
            if values.dtype.kind == "i" and np.ndim(columns[name][0]) == 1 and not hasattr(columns[name][0], "cat"):
                shared[name] = infer_levels(np.unique(values).tolist())
                continue
        if isinstance(columns[name], np.ndarray) and columns[name].dtype.kind not in "OUT":
            continue
        levels_by_data_set: dict[tuple[Levels, bool], tuple[str, Levels]] = {}
        for index, values in enumerate(columns[name]):
            with contextlib.suppress(DataError):  # Binding that data set raises the error again.
                if (levels := convert_data(name, values)[1]) is not None:
                    levels_by_data_set.setdefault(
                        (levels, levels.is_declared), (f"{name!r} in data set {index}", levels)
                    )
        if levels_by_data_set:
            shared[name] = merge_levels(dict(levels_by_data_set.values()))
    return shared


def _select_columns(model: Kernel, data: object) -> dict[str, Any]:
    """The data that the model uses, each indexable by position, and all equally long."""
    if not isinstance(data, Mapping) or not data:
        raise DataError("sample_many takes a mapping from names to arrays whose first axis runs over the data sets.")
    model_names = {*model.structure.bindable_names, *model.structure.owners}
    columns = {}
    for name in [name for name in data if name in model_names] or data:
        value = data[name]
        columns[name] = value if isinstance(value, list | tuple) else np.asanyarray(value)
        if getattr(columns[name], "ndim", 1) == 0:
            raise DataError(f"{name!r} has no axis of data sets. Bind what they share with model.given({name}=...).")
    lengths = [len(column) for column in columns.values()]
    if len(set(lengths)) > 1:
        raise DataError(
            f"The first axes of {format_names(columns)} have lengths {lengths}, and must all count the data sets. "
            "Bind the data that all data sets share with model.given beforehand."
        )
    return columns
