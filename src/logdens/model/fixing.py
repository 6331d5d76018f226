"""Fixing parameters, or single elements of them, at constants."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from logdens.core.errors import ModelError, suggest_name
from logdens.core.precision import has_tracer
from logdens.model import calls
from logdens.model.axis_labels import AxisLabels, find_axis_labels
from logdens.model.binding import KernelState
from logdens.model.fixed_elements import ElementIndex, LabelIndex
from logdens.model.functions import get_axis_names
from logdens.model.levels import Levels
from logdens.model.structure import Structure

_INTEGER = re.compile(r"-?[0-9]+")


def fix_values(state: KernelState, values: Mapping[str, Any]) -> KernelState:
    """The kernel of `Kernel.fix`, before its columns are aligned. It keeps its structure if only values change."""
    structure, inputs, columns = state
    parameter_names = [*structure.parameters, *structure.fixed]
    terms, fixed, whole_names = dict(structure.terms), dict(inputs.fixed), set(structure.fixed)
    for key, given in structure.flatten_values(values).items():
        value = calls.as_floats(key, given)
        name = key if key in structure.owners else str(key).partition("[")[0]
        if name in structure.marginalized_names:
            raise ModelError(f"{name!r} is integrated out. Fix it in the kernel that ld.marginalize was given.")
        if name not in parameter_names or (name != key and not key.endswith("]")):
            raise ModelError(f"There is no parameter {key!r} to fix. {suggest_name(name, parameter_names)}")
        if not has_tracer(value) and np.isnan(np.asarray(value)).any():
            raise ModelError(f"{key!r} cannot be fixed at NaN.")
        term = terms[structure.owners[name].name]
        fixed_elements = {each: indices for each, indices in term.fixed_elements.items() if each != name}
        if name == key:
            fixed[name] = value
            whole_names.add(name)
        elif name in whole_names:
            raise ModelError(f"All of {name!r} is fixed already. To change {key}, call .fix({name}=...) again.")
        else:
            elements = dict(zip(term.fixed_elements.get(name, ()), fixed.get(name, ()), strict=True))
            index = _parse_index(state, name, key[len(name) + 1 : -1])
            elements.pop(index, None)  # Where indices overlap, the last one applies.
            elements[index] = value
            fixed_elements[name], fixed[name] = tuple(elements), tuple(elements.values())
        if fixed_elements != term.fixed_elements:
            terms[term.name] = replace(term, fixed_elements=fixed_elements)
    if whole_names != structure.fixed or terms != structure.terms:
        structure = Structure(terms.values(), whole_names, structure.trees)
    return KernelState(structure, replace(inputs, fixed=fixed), columns)


def _parse_index(state: KernelState, name: str, text: str) -> ElementIndex:
    """The index in `name[text]`, whose parts are labels or positions, as in the rows of a summary."""
    structure, inputs, columns = state
    if unbound := get_axis_names(structure.owners[name].function).difference(columns.data):
        raise ModelError(f"Bind {min(unbound)!r} before fixing {name}[{text}], since its levels label {name!r}.")
    axes = find_axis_labels(structure, inputs, columns.sources).get(name, ())
    parts = [text] if len(axes) == 1 else text.split(",")
    return tuple(
        _parse_part(f"{name}[{text}]", part.strip(), axes[axis] if axis < len(axes) else None, columns.levels)
        for axis, part in enumerate(parts)
    )


def _parse_part(element: str, part: str, axis: AxisLabels | None, levels: Mapping[str, Levels]) -> int | LabelIndex:
    is_integer = _INTEGER.fullmatch(part) is not None
    if axis is None:
        if not is_integer:
            raise ModelError(
                f"Cannot fix {element}: {part!r} is not an integer, and no bound column labels that axis. Bind the "
                "data first, or give the position."
            )
        return int(part)
    positions = {str(label).strip(): position for position, label in enumerate(axis.levels)}
    position = positions.get(part, positions.get(part.strip("'\"")))
    # Where any label is an integer, a position could be mistaken for a label.
    if position is None and is_integer and not any(map(_INTEGER.fullmatch, positions)):
        return int(part)
    if position is None:
        hint = axis.levels.suggest_label(part)
        raise ModelError(f"Cannot fix {element}: {part!r} is not a label of {axis.name!r}. {hint}")
    return LabelIndex(axis.name, axis.levels[position]) if axis.name in levels else position
