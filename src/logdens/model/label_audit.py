"""Rejecting models that use the codes of labels as numbers, masks or ambiguous outcomes."""

from collections.abc import Callable, Mapping

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Jaxpr, Var

from logdens.core.errors import DataError, format_names
from logdens.model.alignment import find_sharing_columns
from logdens.model.audit import evaluate_conditions
from logdens.model.axis_audit import check_computed_indices
from logdens.model.bound import Model
from logdens.model.label_flow import Indexer, LabelFlow, trace_function_flow, trace_label_flow
from logdens.model.levels import Levels, format_labels
from logdens.model.scope import Scope
from logdens.tracing.jaxprs import find_ancestors
from logdens.tracing.staging import Staged

_DECLARATION_HINT = "pd.Categorical(values, categories, ordered=True) or a polars Enum, bound to the model without data"


def check_labels(model: Model) -> None:
    """Raise a `DataError` if the model scores labels, or computes with them, in a way that depends on their codes."""
    levels = {
        name: column_levels
        for name, column_levels in model.levels.items()
        if name in model.inputs.data and column_levels
    }
    if not levels:
        return
    for name in levels.keys() & model.structure.observed:
        _check_outcome(model, name, levels[name])
    flow = trace_label_flow(model.structure, model.inputs)
    for name in levels:
        _check_uses(flow, name, levels, lambda term: model.structure.terms[term].label)
    check_computed_indices(flow, levels)


def check_function_labels(model: Model, function: Staged, caller: str) -> None:
    """Like `check_labels`, for a user's function whose last bound arrays are the model's inputs."""
    data = get_data_variables(model, function.code.jaxpr, len(function.arrays))
    levels = {name: column_levels for name, column_levels in model.levels.items() if name in data and column_levels}
    flow = trace_function_flow(function.code.jaxpr, {data[name]: name for name in levels}, caller)
    for name in levels:
        _check_uses(flow, name, levels, "function given to {}".format)
    check_computed_indices(flow, levels)
    for names in find_sharing_columns(flow, levels):
        if len({levels[name] for name in names}) > 1:
            raise DataError(
                f"The function given to {caller} indexes one axis with {format_names(sorted(names))}, whose "
                "levels differ. Declare the same categories for each."
            )


def get_data_variables(model: Model, jaxpr: Jaxpr, end: int) -> dict[str, Var]:
    """The variable of each column, in a jaxpr whose inputs before position `end` are the model's."""
    leaves, tree = jax.tree.flatten(model.inputs)
    return jax.tree.unflatten(tree, jaxpr.invars[end - len(leaves) : end]).data


def _check_outcome(model: Model, name: str, levels: Levels) -> None:
    family = str(model.term_metadata[name].family)
    subject = f"Data {name!r} are labels ({format_labels(levels)})"
    if "Bernoulli" in family:
        if len(levels) != 2 and (len(levels) > 2 or levels.is_text or levels.hides_numbers):
            raise DataError(
                f"{subject}, but the likelihood's {family} needs exactly two levels, of which the second is the "
                f"success. Bind booleans, as in values == {levels[-1]!r}, or declare both levels with "
                f"{_DECLARATION_HINT}."
            )
        if levels.hides_numbers and set(map(str, levels)) in ({"0", "1"}, {"0.0", "1.0"}, {"False", "True"}):
            raise DataError(f"{subject}, so the likelihood's {family} would count {levels[1]!r} as 1. Bind booleans.")
        return
    is_ordinal = "Ordered" in family
    if not is_ordinal and "Categorical" not in family:
        raise DataError(f"{subject}, which the likelihood's {family} cannot score. Convert them to numbers.")
    if levels.is_declared:
        return
    if is_ordinal and levels.is_text:
        raise DataError(
            f"{subject} in alphabetical order, but the likelihood's {family} needs a declared order. "
            f"Use {_DECLARATION_HINT}."
        )
    class_count = model.trace_query(_get_class_scores, model.example, name=name).shapes.shape[0]
    if len(levels) < class_count and (levels.is_text or levels.hides_numbers):
        raise DataError(
            f"{subject}, which are {len(levels)} of the {class_count} classes of the likelihood's {family}, and it is "
            f"unknown which. Declare all levels with {_DECLARATION_HINT}."
        )


def _get_class_scores(scope: Scope, parameters: Mapping[str, jax.Array], *, name: str) -> jax.Array:
    """An array with one element for each class of a categorical likelihood."""
    distribution = scope.set_parameters(parameters).get_distribution(scope.structure.terms[name])
    while not hasattr(distribution, "probs") and hasattr(distribution, "base_dist"):
        distribution = distribution.base_dist
    return jnp.zeros(jnp.shape(getattr(distribution, "probs", jnp.zeros(0)))[-1])


def _check_uses(
    flow: LabelFlow, name: str, all_levels: Mapping[str, Levels], describe_term: Callable[[str], str]
) -> None:
    levels = all_levels[name]

    def describe_use(terms: Mapping[str, str]) -> str:
        label = describe_term(terms[name])
        return f"Data {name!r} are labels ({format_labels(levels)}) with codes 0, 1, ..., but the {label}"

    if name in flow.masks and not levels.has_numeric_codes:
        raise DataError(
            f"{describe_use(flow.masks)} uses them as a mask. Write {name} == {levels[0]!r}, or bind bools."
        )
    if name in flow.arithmetic and not levels.allows_arithmetic:
        raise DataError(f"{describe_use(flow.arithmetic)} does arithmetic on them. {_suggest_encoding(name, levels)}")
    for group in flow.groups:
        is_partial = Indexer(name, 0) in group.indexers and len(levels) < group.size and not levels.is_declared
        if is_partial and levels.hides_numbers and all(label in range(group.size + 1) for label in levels):
            raise DataError(
                f"Data {name!r} have the integer labels {format_labels(levels)}, whose codes 0 to {len(levels) - 1} "
                f"index an axis of length {group.size}. Bind integers, or list every category."
            )
    comparisons = {
        column_levels: term_name
        for names, term_name in flow.compared_columns
        if names - all_levels.keys()
        for column_levels in names
    }
    comparisons |= flow.code_comparisons
    if name in comparisons and levels.hides_numbers:
        raise DataError(
            f"{describe_use(comparisons)} compares those codes with a number. Compare the column itself, as "
            f"in {name} == {levels[-1]!r}, or convert it to numbers."
        )


def _suggest_encoding(name: str, levels: Levels) -> str:
    """The fix for arithmetic on the labelled column `name`."""
    if levels.hides_numbers:
        return "Convert them to numbers."
    return (
        f"Index a parameter with them, as in b[{name}], compare them, as in {name} == {levels[-1]!r}, or bind numbers."
    )


def check_inversions(model: Model) -> None:
    """Raise a `DataError` for `~` on integer data, which gives -1 and -2 where True and False are meant."""
    if not any(jnp.issubdtype(value.dtype, np.integer) for value in model.inputs.data.values()):
        return

    def find_inverted_columns() -> list[str]:
        jaxpr = model.trace_query(evaluate_conditions, model.example).code.jaxpr
        data = get_data_variables(model, jaxpr, len(jaxpr.invars) - len(model.layout))
        equations = [eqn for eqn in jaxpr.eqns if eqn.outvars and _is_signed(eqn.outvars[0])]
        sources = find_ancestors(equations, [eqn.invars[0] for eqn in equations if eqn.primitive.name == "not"])
        return [name for name, var in data.items() if var in sources and _is_signed(var)]

    for name in model.cache_per_shape(check_inversions, find_inverted_columns):
        raise DataError(
            f"Data {name!r} are integers, so ~ turns 0 and 1 into -1 and -2, which both count as true. "
            f"Write {name} == 0, or bind booleans."
        )


def _is_signed(var: Var) -> bool:
    return jnp.issubdtype(getattr(var.aval, "dtype", bool), np.signedinteger)
