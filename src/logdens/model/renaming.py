"""Renaming the parameters, derived quantities, data and terms of a kernel."""

import functools
from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace

from logdens.core.errors import ModelError, suggest_name
from logdens.model.alignment import Columns
from logdens.model.binding import KernelState, build_inputs
from logdens.model.fixed_elements import LabelIndex
from logdens.model.functions import Function
from logdens.model.scope import Inputs
from logdens.model.sources import Source, SourceTable
from logdens.model.structure import Structure
from logdens.model.terms import Term
from logdens.model.wrapped_functions import RenamedFunction, remove_trees


def build_prefixed_names(state: KernelState, prefix: str, shared: Collection[str]) -> dict[str, str]:
    """The new name of everything outside `shared`. A private name stays private: `_f` becomes `_prefix_f`."""
    if not isinstance(prefix, str) or not prefix:
        raise ModelError(f"prefix must be a non-empty string; got {prefix!r}.")
    structure, names = state.structure, _list_names(state)
    _require_known_names(structure, shared, names, "share")
    kept = {*shared, *(leaf for name in shared for leaf in structure.get_leaf_names(name))}
    for term in structure.terms.values():
        # An integral, and a raw term with a default name, are named after their parameters.
        if term.integral or (term.raw and term.kind == "prior" and _reads_only(term, kept)):
            kept.add(term.name)
    return {name: f"_{prefix}{name}" if name[0] == "_" else f"{prefix}_{name}" for name in names if name not in kept}


def rename_state(state: KernelState, requested: Mapping[str, str]) -> KernelState:
    """The kernel with each name in `requested` replaced, all at once.

    Raises:
        ModelError: If a name is unknown, a new name is not a string, or two names would become equal.
    """
    structure, inputs, columns = state
    new_names = _complete_names(state, requested)

    def rename_keys[V](values: Mapping[str, V]) -> dict[str, V]:
        return {new_names.get(name, name): value for name, value in values.items()}

    functions: dict[Function, Function] = {
        (function := remove_trees(term.function)): RenamedFunction(function, new_names)
        for term in structure.terms.values()
        if not term.integral
    }
    terms = [_rename_term(term, new_names, functions) for term in structure.terms.values()]
    renamed = Structure(terms, (new_names.get(name, name) for name in structure.fixed), rename_keys(structure.trees))
    weights = {
        new.name: inputs.weights[old] for old, new in zip(structure.terms, terms, strict=True) if old in inputs.weights
    }
    sources = _rename_sources(columns.sources, new_names)
    columns = Columns(rename_keys(columns.data), rename_keys(columns.levels), rename_keys(sources))
    inputs = Inputs({}, rename_keys(inputs.constants), weights, rename_keys(inputs.fixed), ())
    return KernelState(renamed, build_inputs(renamed, inputs, columns), columns)


def _list_names(state: KernelState) -> dict[str, None]:
    """Every name that can be renamed. A tree stands for its leaves."""
    structure = state.structure
    leaves = {leaf for name in structure.trees for leaf in structure.get_leaf_names(name)}
    terms = [name for name, term in structure.terms.items() if not _is_named_after_parameters(term)]
    names = [*structure.trees, *structure.owners, *sorted(structure.bindable_names), *state.columns.data, *terms]
    return dict.fromkeys(name for name in names if name not in leaves)


def _is_named_after_parameters(term: Term) -> bool:
    """Whether the term is a raw prior with a default name such as `"a, b"`."""
    return term.default_name is not None and ", " in term.name


def _require_known_names(structure: Structure, names: Iterable[str], known: Collection[str], verb: str) -> None:
    for name in names:
        if name in known:
            continue
        for tree in structure.trees:
            if name in structure.get_leaf_names(tree):
                raise ModelError(f"{name!r} is a leaf of the tree {tree!r}. You can {verb} only the whole tree.")
        raise ModelError(f"There is no name {name!r} to {verb}. {suggest_name(str(name), known)}")


def _complete_names(state: KernelState, requested: Mapping[str, str]) -> dict[str, str]:
    """`requested`, validated, with the new names of the leaves of its trees."""
    structure, names = state.structure, _list_names(state)
    _require_known_names(structure, requested, names, "rename")
    new_names: dict[str, str] = {}
    for name, new_name in requested.items():
        if not isinstance(new_name, str) or not new_name:
            raise ModelError(f"The new name of {name!r} must be a non-empty string; got {new_name!r}.")
        if new_name != name:
            leaves = structure.get_leaf_names(name)
            new_names |= {old: new_name + old.removeprefix(name) for old in [name, *leaves]}
    old_names: dict[str, str] = {}
    for name in [*names, *(leaf for tree in structure.trees for leaf in structure.get_leaf_names(tree))]:
        new_name = new_names.get(name, name)
        if (other := old_names.setdefault(new_name, name)) != name:
            raise ModelError(
                f"{other!r} and {name!r} would both be called {new_name!r}. Choose another name, or rename both."
            )
    return new_names


def _reads_only(term: Term, names: Collection[str]) -> bool:
    return all(name in names for name in (*term.defines, *term.function.names))


def _rename_term(term: Term, new_names: Mapping[str, str], functions: Mapping[Function, Function]) -> Term:
    def rename_list(text: str) -> str:
        return new_names.get(text) or ", ".join(new_names.get(name, name) for name in text.split(", "))

    if term.integral:
        integral = term.integral.rename_names(new_names, functions)
        name = term.name
        if term.name.endswith(effects := ", ".join(term.integral.effects)):
            name = term.name.removesuffix(effects) + ", ".join(integral.effects)
        return replace(term, name=new_names.get(term.name, name), function=integral)

    def rename_index(index: int | LabelIndex) -> int | LabelIndex:
        return (
            index._replace(column=new_names.get(index.column, index.column)) if isinstance(index, LabelIndex) else index
        )

    name = rename_list(term.name)
    return replace(
        term,
        name=name,
        function=functions[remove_trees(term.function)],
        domains={new_names.get(each, each): domain for each, domain in term.domains.items()},
        default_name=term.default_name and (term.default_name if name == term.name else name),
        is_shared=term.kind != "likelihood" and new_names.keys().isdisjoint([*term.defines, *term.function.names]),
        initial_values={new_names.get(each, each): value for each, value in term.initial_values.items()},
        fixed_elements={
            new_names.get(each, each): tuple(tuple(map(rename_index, index)) for index in indices)
            for each, indices in term.fixed_elements.items()
        },
    )


def _rename_sources(sources: Mapping[str, Source], new_names: Mapping[str, str]) -> dict[str, Source]:
    """Rename the key columns and pandas indexes, which alignment matches with columns by name."""

    @functools.cache  # Columns of one table keep one table object, by which they are recognized.
    def rename_table(table: SourceTable) -> SourceTable:
        names = {name: new_names.get(name, name) if isinstance(name, str) else name for name in table.column_names}
        keys = {names[name]: key for name, key in table.keys.items()}
        return replace(table, column_names=frozenset(names.values()), keys=keys)

    return {
        name: replace(
            source,
            table=rename_table(source.table),
            indexes=tuple(
                index.rename(new_names[index.name]) if index.name in new_names else index for index in source.indexes
            ),
        )
        for name, source in sources.items()
    }
