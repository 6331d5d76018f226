"""The data-independent structure of a model: its terms, and the dependencies between their names."""

import graphlib
from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any

from logdens.core.cache import Cache
from logdens.core.errors import DataError, ModelError, format_names, suggest_name
from logdens.model.functions import get_axis_names
from logdens.model.integrals import Marginalization
from logdens.model.terms import Term
from logdens.model.trees import Trees, flatten_values
from logdens.model.wrapped_functions import bind_trees, get_trees, remove_trees

# Each data shape and precision takes about ten traces.
MAX_TRACES = 96


class Structure:
    """Terms, fixed names and trees. Kernels that differ only in their inputs share one, and with it their traces.

    `trees` holds the parameters and data that are pytrees, by default those that the terms already take. Everything
    else refers to their leaves, by path.
    """

    def __init__(self, terms: Iterable[Term], fixed: Iterable[str] = (), trees: Trees | None = None) -> None:
        terms = list(terms)
        if trees is None:
            trees = {name: spec for term in terms for name, spec in get_trees(term.function).items()}
        self.trees = dict(trees)
        self.terms: dict[str, Term] = {}
        self.owners: dict[str, Term] = {}  # Parameters and derived quantities, with the term that defines each.
        for term in terms:
            function = bind_trees(term.function, self.trees)
            self._add_term(term if function is term.function else replace(term, function=function))
        self.fixed = frozenset(name for name in fixed if name in self.owners)
        # A prior is dropped once every parameter that it declares is fixed.
        self._scored = tuple(
            term
            for term in self.terms.values()
            if term.kind != "derived" and not (term.declares and self.fixed.issuperset(term.declares))
        )
        self.integrals = {name: term.integral for name, term in self.terms.items() if term.integral}
        # Names without a value: parameters that are integrated out, and the quantities derived from them.
        self.marginalized_names = self.get_dependent_names(
            name for integral in self.integrals.values() for name in integral.effects
        )
        owners = {name: term for name, term in self.owners.items() if name not in self.marginalized_names}
        self.derived = tuple(name for name, term in owners.items() if term.kind == "derived")
        self.parameters = tuple(name for name in owners if owners[name].kind != "derived" and name not in self.fixed)
        absorbed = set(self.get_dependent_terms(self.marginalized_names))
        self.summands = tuple(term for term in self._scored if term not in absorbed)  # The terms of the sum.
        self.observed = tuple(term.name for term in self._scored if term.observes)
        self.argument_names = frozenset(name for term in self.terms.values() for name in term.function.names)
        self.data_names = self.argument_names.difference(self.owners).union(self.observed)
        # The columns that size an axis. A model may name one without taking it as an argument.
        self.axis_names = frozenset(name for term in self.terms.values() for name in get_axis_names(term.function))
        self.bindable_names = self.data_names | self.axis_names.difference(self.owners)
        self.traces: Cache[Any] = Cache(MAX_TRACES)
        # The parameters with a discrete prior. Only a trace shows them, so `Scope.get_prior` records them here.
        self.discrete_names: set[str] = set()

    def _add_term(self, term: Term) -> None:
        for name in term.defines:
            if name in self.trees:
                raise ModelError(f"{name!r} is declared twice, as a tree and by the {term.label}. Rename one.")
            if name in self.owners:
                raise ModelError(
                    f"{name!r} is declared twice, by the {self.owners[name].label} and by the {term.label}. "
                    f"Rename one, or drop the first with .without({self.owners[name].name!r})."
                )
            self.owners[name] = term
        if (other := self.terms.get(term.name)) is not None:
            raise ModelError(
                f"The name {term.name!r} is used twice, by a {other.kind} and a {term.kind} term. "
                f"Rename one, or drop the first with .without({term.name!r})."
            )
        self.terms[term.name] = term

    def get_leaf_names(self, name: str) -> list[str]:
        """The leaves of the tree called `name`; none if it is not a tree."""
        return self.trees[name].get_leaf_names(name) if name in self.trees else []

    def flatten_values(self, values: Mapping[str, Any]) -> Mapping[str, Any]:
        """A user's values by name, with each of the model's trees replaced by those leaves that are not constants."""
        if not self.trees:
            return values
        flat = flatten_values(values, {name + path for name, spec in self.trees.items() for path in spec.paths})
        constants = {name + path for name, spec in self.trees.items() for path in spec.constants}
        return {name: value for name, value in flat.items() if name not in constants}

    def replace_trees(self, trees: Trees) -> "Structure":
        """The structure with other `trees`. Equal trees give one structure, so that binding them traces nothing."""
        if trees == self.trees:
            return self
        return self.traces.get(frozenset(trees.items()), lambda: Structure(self.terms.values(), self.fixed, trees))

    def get_dependencies(self, term: Term) -> frozenset[str]:
        """The names that a term uses, directly or through derived quantities."""
        names = set(term.function.names)
        return frozenset(
            names.union(*(self.get_dependencies(self.owners[name]) for name in names.intersection(self.derived)))
        )

    def get_dependent_names(self, names: Iterable[str]) -> frozenset[str]:
        """`names`, and the quantities that are derived from them."""
        closure, derived = set(names), [term for term in self.terms.values() if term.kind == "derived"]
        while dependents := {term.name for term in derived if not closure.isdisjoint(term.function.names)} - closure:
            closure |= dependents
        return frozenset(closure)

    def get_dependent_terms(self, names: Iterable[str]) -> tuple[Term, ...]:
        """The scored terms that declare or use any of these parameters, also inside an integral."""
        closure = self.get_dependent_names(names)
        return tuple(term for term in self._scored if not closure.isdisjoint([*term.declares, *term.function.names]))

    @cached_property
    def joint(self) -> "Structure":
        """The structure with nothing integrated out."""
        return Structure((term for term in self.terms.values() if not term.integral), self.fixed, self.trees)

    def require_complete(self, data: Collection[str]) -> None:
        """Raise unless every name resolves, with `data` bound, and nothing depends on itself."""
        defined_names = {*self.owners, *data}
        for term in self.terms.values():
            for name in term.function.names:
                if name not in defined_names and name not in term.function.optional:
                    raise ModelError(
                        f"The {term.label} takes {name!r}, which is no parameter, derived quantity or bound data. "
                        f"{suggest_name(name, defined_names)} If it is data, bind it with .given({name}=...)."
                    )
        for name, integral in self.integrals.items():
            self._require_covered(name, integral)
        for name in self.observed:
            if name in self.owners:
                raise ModelError(f"The likelihood {name!r} scores data, but {name!r} is a parameter. Rename one.")
            if name not in data:
                raise DataError(f"The likelihood {name!r} has no data. Bind them with .given({name}=...).")
        # A raw prior reads the parameters that it declares, but their values do not depend on it.
        graph = {name: term.function.names for name, term in self.owners.items() if not term.raw}
        try:
            graphlib.TopologicalSorter(graph).prepare()
        except graphlib.CycleError as error:
            path = " -> ".join(error.args[1])
            raise ModelError(
                f"The definitions of {format_names(dict.fromkeys(error.args[1]))} form a cycle ({path}). "
                "Define one of them without the others, or write the joint prior with ld.log_prior."
            ) from None

    def _require_covered(self, name: str, integral: Marginalization) -> None:
        hint = f"Change the model before ld.marginalize; .without({name!r}) undoes it."
        for effect in integral.effects:
            if effect not in self.owners:
                raise ModelError(f"The prior of {effect!r} was dropped, but {effect!r} is integrated out. {hint}")
        for term in self.get_dependent_terms(integral.effects):
            if remove_trees(term.function) not in integral.covered_functions:
                raise ModelError(
                    f"The {term.label} uses {format_names(integral.effects)}, which was integrated out before the "
                    f"term was added. {hint}"
                )
