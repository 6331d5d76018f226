"""The sum of kernels, in time that is linear in the number of terms."""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import jax

from logdens.core.errors import DataError, ModelError
from logdens.model.alignment import Columns
from logdens.model.binding import KernelState
from logdens.model.data import is_same_data
from logdens.model.functions import FixedDistribution
from logdens.model.levels import Levels, merge_levels
from logdens.model.scope import Inputs
from logdens.model.structure import Structure
from logdens.model.terms import Term
from logdens.model.trees import TreeSpec
from logdens.model.wrapped_functions import remove_trees, unwrap_function


class _Definition(NamedTuple):
    """A term, and the numbers that a kernel holds for it."""

    term: Term
    inputs: tuple[Any, ...]


class _BoundData(NamedTuple):
    value: Any
    levels: Levels | None


# What each name stands for. A sum whose operands agree on every name is valid, so it can be built when first used.
type NameIndex = dict[tuple[str, str], _Definition | _BoundData | TreeSpec]


def build_name_index(state: KernelState) -> NameIndex:
    """The index of one kernel. Values, likelihoods and other terms have separate namespaces."""
    structure, inputs, columns = state
    index: NameIndex = {("value", name): spec for name, spec in structure.trees.items()}
    index |= {("value", name): _BoundData(value, columns.levels.get(name)) for name, value in columns.data.items()}
    for term in structure.terms.values():
        definition = _get_definition(term, inputs)
        index |= {("value", name): definition for name in term.defines}
        if term.default_name is None:
            index["term", term.name] = definition
    return index


def merge_name_indexes(first: NameIndex, second: NameIndex) -> NameIndex | None:
    """Add the smaller index to the larger, in place. Returns None if they disagree on a name."""
    smaller, larger = sorted((first, second), key=len)
    if not all(_is_same_entry(larger[key], entry) for key, entry in smaller.items() if key in larger):
        return None
    larger.update(smaller)
    return larger


def add_states(states: Sequence[KernelState]) -> KernelState:
    """The sum of kernels, before its columns are aligned.

    Raises:
        ModelError: If two kernels define one name, other than by the same shared term.
        DataError: If two kernels bind one name to different data, or one binds a name that another declares.
    """
    explicit_names = {
        name for state in states for name, term in state.structure.terms.items() if term.default_name is None
    }
    used_names, suffixes = set(explicit_names), defaultdict[str, Iterator[int]](lambda: itertools.count(2))
    definitions: dict[object, list[_Definition]] = defaultdict(list)
    terms: list[Term] = []
    trees: dict[str, TreeSpec] = {}
    total, columns = Inputs({}, {}, {}, {}, ()), Columns({}, {}, {})
    for structure, inputs, operand_columns in states:
        added = []
        for term in structure.terms.values():
            definition = _get_definition(term, inputs)
            # A term with a default name is found by its arguments, since the name may have gained a suffix.
            key = term.defines or (term.name if term.default_name is None else term.function.names)
            if term.kind != "likelihood":
                if any(_is_same_entry(other, definition) for other in definitions[key]):
                    continue
                added.append((key, definition))
            name = term.name
            while term.default_name is not None and name in used_names:
                name = f"{term.default_name}_{next(suffixes[term.default_name])}"
            used_names.add(name)
            terms.append(term if name == term.name else replace(term, name=name))
            if term.name in inputs.weights:
                total.weights[name] = inputs.weights[term.name]
        for key, definition in added:
            definitions[key].append(definition)
        total.constants.update(inputs.constants)
        total.fixed.update(inputs.fixed)
        for name, spec in structure.trees.items():
            if trees.setdefault(name, spec) != spec:
                raise ModelError(f"The two kernels have different trees called {name!r}. Rename one.")
        _add_columns(columns, operand_columns)
    structure = Structure(terms, (name for state in states for name in state.structure.fixed), trees)
    for name in columns.data.keys() & (structure.owners.keys() | trees.keys()):
        raise DataError(f"{name!r} is bound as data in one kernel and declared in the other. Rename one of them.")
    return KernelState(structure, total, columns)


def _add_columns(total: Columns, other: Columns) -> None:
    """Add `other` to `total`, in place. A name that both bind must hold the same values or labels in each."""
    for name in [name for name in other.levels if name in total.levels]:
        sides = {f"{name!r} in the first kernel": total.levels[name], f"{name!r} in the second": other.levels[name]}
        merged = merge_levels(sides)
        total.set_levels(name, merged)
        other.set_levels(name, merged)
    for name, value in other.data.items():
        if name in total.data and not is_same_data(total.data[name], value):
            raise DataError(
                f"The two kernels bind {name!r} to different data. Rename one, or bind the data after adding."
            )
    total.data |= other.data
    total.levels |= other.levels
    total.sources |= other.sources


def _get_definition(term: Term, inputs: Inputs) -> _Definition:
    fixed = [inputs.fixed.get(name) for name in term.declares]
    return _Definition(term, (inputs.constants.get(term.name), inputs.weights.get(term.name), fixed))


def _is_same_entry(first: object, second: object) -> bool:
    """Whether two kernels mean the same by a name: equal data, equal trees, or one shared term."""
    if isinstance(first, _BoundData) and isinstance(second, _BoundData):
        return first.levels == second.levels and is_same_data(first.value, second.value)
    if not (isinstance(first, _Definition) and isinstance(second, _Definition)):
        return isinstance(first, TreeSpec) and first == second
    one, other = first.term, second.term
    function, other_function = unwrap_function(one.function), unwrap_function(other.function)
    return (
        (one.is_shared or other.is_shared)
        and (
            function is other_function or (isinstance(function, FixedDistribution) and function.is_like(other_function))
        )
        and (one.kind, one.defines, one.fixed_elements) == (other.kind, other.defines, other.fixed_elements)
        and remove_trees(one.function).names == remove_trees(other.function).names
        and jax.tree.structure(first.inputs) == jax.tree.structure(second.inputs)  # type: ignore[operator]
        and all(map(is_same_data, jax.tree.leaves(first.inputs), jax.tree.leaves(second.inputs)))
    )
