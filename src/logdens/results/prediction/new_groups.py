"""Adding levels that a fit has not seen to a model: longer group-level parameters, and more group-level data."""

from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from numpyro.distributions import Distribution

from logdens.core.errors import DataError, LogdensError, ModelError, format_names
from logdens.core.precision import to_numpy
from logdens.distributions.base import Family, convert_distribution
from logdens.distributions.scoring import compute_log_prob
from logdens.distributions.wrappers import Independent, convert_unexpanded
from logdens.model import calls, queries
from logdens.model.alignment import find_sharing_columns, is_custom_index
from logdens.model.array_types import Array, DataValue
from logdens.model.bound import Model
from logdens.model.data import convert_data
from logdens.model.fixed_elements import PartlyFixed
from logdens.model.frames import DataFrameColumns, count_rows, get_indexes
from logdens.model.functions import Function
from logdens.model.kernel import Kernel
from logdens.model.label_flow import AxisGroup, Indexer, LabelFlow
from logdens.model.levels import Levels, format_labels
from logdens.model.scope import Scope
from logdens.model.structure import Structure
from logdens.model.wrapped_functions import WrappedFunction, remove_trees


class GroupAxis(NamedTuple):
    """The axes that the labelled `columns` index with one set of levels, and the labels that new data add to those."""

    columns: frozenset[str]
    levels: Levels
    new_labels: tuple[Hashable, ...]
    groups: list[AxisGroup]

    @property
    def extended_levels(self) -> Levels:
        """The levels with the new labels last, so that the known labels keep their codes."""
        return Levels((*self.levels, *self.new_labels)) if self.new_labels else self.levels

    def list_members(self, names: Collection[str]) -> list[tuple[str, int]]:
        """Those of `names` that lie along these axes, each with its axis."""
        return sorted(member for group in self.groups for member in group.members if member[0] in names)


def find_new_labels(name: str, value: object, levels: Levels) -> tuple[Hashable, ...]:
    """The labels in the column `value` that are not among `levels`, in order of appearance."""
    try:
        convert_data(name, value, levels)
        return ()
    except DataError:
        codes, own_levels = convert_data(name, value)
    items = np.ravel(codes)
    items = items[np.sort(np.unique(items, return_index=True)[1])].tolist()
    labels = items if own_levels is None else [own_levels[code] for code in items]
    return tuple(label for label in labels if label not in levels.codes)


def find_group_axes(
    flow: LabelFlow, levels: Mapping[str, Levels], new_labels: Mapping[str, Sequence[Hashable]]
) -> list[GroupAxis]:
    """One `GroupAxis` for each set of columns in `levels` that share their levels."""
    sharing = find_sharing_columns(flow, levels)
    axes = []
    for names in [*sharing, *({name} for name in sorted(set(levels).difference(*sharing)))]:
        groups = [group for group in flow.groups if any(Indexer(name, 0) in group.indexers for name in names)]
        labels = tuple(dict.fromkeys(label for name in sorted(names) for label in new_labels.get(name, ())))
        axes.append(GroupAxis(frozenset(names), levels[min(names)], labels, groups))
    return axes


def require_distinct_labels(axis: GroupAxis) -> None:
    """Raise a `DataError` if a new label is more likely a known one in another type or spelling than a new group."""

    def normalize_label(label: Hashable) -> str:
        return str(label).strip().casefold().removesuffix(".0")

    known = {normalize_label(label): label for label in axis.levels}
    subject = f"Data {format_names(sorted(axis.columns))} have the unseen label"
    for label in axis.new_labels:
        if normalize_label(label) in known:
            raise DataError(
                f"{subject} {label!r}, which differs from the level {known[normalize_label(label)]!r} only in case, "
                "spacing or type. Correct it, or give the new group a distinct label."
            )
        if isinstance(label, str) != axis.levels.is_text or label != label:
            raise DataError(f"{subject} {label!r}, but the levels are {format_labels(axis.levels)}. Convert it.")


def read_group_values(
    name: str, axis: GroupAxis, table: Mapping[str, Any], row_count: int, levels: Levels | None
) -> tuple[np.ndarray, np.ndarray] | None:
    """The codes of the groups for which `table` gives the group-level data `name`, and the value for each.

    The values are keyed by a pandas index, or stand beside the groups' labels row by row. Returns None for an array
    that may be in the order of the `row_count` known levels, and for data without a key.
    """
    if name not in table:
        return None
    value, extended = table[name], axis.extended_levels
    index = next(iter(get_indexes(value)), None)
    columns = [each for each in sorted(axis.columns) if each in table and count_rows(table[each]) == count_rows(value)]
    is_frame = isinstance(table, DataFrameColumns)
    if not is_frame and index is not None and is_custom_index(index) and np.any(extended.find_codes(index) >= 0):
        codes = extended.find_codes(index)
    elif len(columns) == 1 and (is_frame or axis.new_labels or count_rows(value) != row_count):
        codes = np.asarray(convert_data(columns[0], table[columns[0]], extended)[0])
    else:
        return None
    values = np.asarray(convert_data(name, value, levels)[0])[codes >= 0]
    codes, first_rows, inverse = np.unique(codes[codes >= 0], return_index=True, return_inverse=True)
    is_equal = (values == values[first_rows][inverse]) | (values != values)
    if not is_equal.all():
        label = extended[codes[inverse[np.argwhere(~is_equal)[0, 0]]]]
        raise DataError(f"Data {name!r} have one value for each group, but the rows of {label!r} hold different ones.")
    return codes, values[first_rows]


def extend_group_data(
    name: str, axis: GroupAxis, known: DataValue, given: tuple[np.ndarray, np.ndarray] | None
) -> np.ndarray:
    """The group-level data `known`, followed by the `given` row for each new label."""
    known, (codes, values) = np.asarray(known), given or (np.zeros(0, int), np.asarray(known)[:0])
    if missing := sorted(set(range(len(axis.levels), len(axis.extended_levels))).difference(codes.tolist())):
        raise DataError(
            f"Data {name!r} have one row for each level of {min(axis.columns)!r}, but none for the unseen label "
            f"{axis.extended_levels[missing[0]]!r}. Put {name!r} in data, as a column beside {min(axis.columns)!r} or "
            "as a Series indexed by label."
        )
    if values.shape[1:] != known.shape[1:]:
        raise DataError(
            f"A row of data {name!r} has shape {known.shape[1:]}, but the new ones have {values.shape[1:]}."
        )
    return np.concatenate([known[: len(axis.levels)], values[codes >= len(axis.levels)]])


class _ResizedFunction(WrappedFunction):
    """A prior's function, with each batch axis in `sizes` expanded to at least that size."""

    def __init__(self, function: Function, sizes: Mapping[int, int]) -> None:
        super().__init__(function)
        self._sizes = sizes

    def __call__(self, arguments: Mapping[str, Any], constants: Sequence[Array]) -> Family:
        prior = _remove_event_axes(self.function(arguments, constants))
        if max(self._sizes) >= len(prior.batch_shape):
            raise ModelError(f"its {prior.name} distribution is joint over the groups")
        shape = [max(size, self._sizes.get(axis, 0)) for axis, size in enumerate(prior.batch_shape)]
        return convert_unexpanded(prior).expand(shape)


def _remove_event_axes(distribution: Distribution) -> Family:
    """`distribution` without the `to_event` around it, and with no element fixed."""
    family = convert_distribution(distribution)
    while isinstance(family, Independent | PartlyFixed):
        family = family.base_dist
    return family


def resize_priors(kernel: Kernel, sizes: Mapping[str, Mapping[int, int]]) -> Structure:
    """The structure of `kernel`, with at least the `sizes` that are given by parameter and axis.

    Raises:
        ModelError: If a raw or tempered term is part of the prior of such a parameter, which then has no draws.
    """
    structure = kernel.structure
    for term in structure.get_dependent_terms(sizes):
        is_tempered = term.name in sizes and kernel.inputs.weights.get(term.name, 1) != 1
        if term.kind == "prior" and (term.raw or is_tempered):
            raise ModelError(
                f"New elements of {format_names(sizes)} are drawn from the prior, but the {term.label} is "
                f"{'a raw function' if term.raw else 'tempered'}. Write it as a distribution, with ld.prior."
            )

    def build_structure() -> Structure:
        terms = [
            replace(term, function=_ResizedFunction(remove_trees(term.function), sizes[name]))
            if name in sizes
            else term
            for name, term in structure.terms.items()
        ]
        return Structure(terms, structure.fixed, structure.trees)

    key = resize_priors, tuple((name, *axes.items()) for name, axes in sizes.items())
    return structure.traces.get(key, build_structure)


def require_same_training_terms(original: Model, extended: Model, subject: str, hint: str) -> None:
    """Raise a `DataError` unless the elements that `extended` adds leave those of each term of `original` unchanged.

    They change them through a statistic, such as `b - b.mean()`. The message starts with `subject`.
    """
    try:
        z = extended.create_test_vector()
        values = calls.compute_value(extended.stage_query(queries.constrain_vector, z, layout=extended.layout), z)
        point = {name: np.asarray(values[name], np.float64) for name in extended.layout.shapes}
        actual = to_numpy(calls.compute_value(extended.stage_query(_score_elements, extended.example), point))
    except LogdensError as error:
        raise DataError(f"{subject}. {str(error).rstrip('.')}. {hint}") from error
    point = {name: _get_leading_block(point[name], shape) for name, shape in original.layout.shapes.items()}
    for name, expected in to_numpy(
        calls.compute_value(original.stage_query(_score_elements, original.example), point)
    ).items():
        if not np.allclose(_get_leading_block(actual[name], np.shape(expected)), expected, 1e-9, 1e-12, equal_nan=True):
            raise DataError(
                f"{subject}: that would change the {original.structure.terms[name].label} on the training data, as a "
                f"mean over groups or rows does. Compute statistics of data outside the model. {hint}"
            )


def _get_leading_block(array: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    return array[tuple(map(slice, shape))]


def _score_elements(scope: Scope, parameters: Mapping[str, jax.Array]) -> dict[str, jax.Array]:
    """Each summand's log-densities, with a prior's independent elements scored separately."""
    scope.set_parameters(parameters)
    return {
        term.name: compute_log_prob(_remove_event_axes(scope.get_distribution(term)), scope.get_value(term.name))
        if term.kind == "prior" and not term.raw
        else scope.compute_log_probs(term)
        for term in scope.structure.summands
    }


def join_draws(known: jax.Array, drawn: jax.Array) -> jax.Array:
    """`drawn`, with its leading block replaced by the draw `known` of the training groups."""
    return jnp.asarray(drawn).at[tuple(map(slice, known.shape))].set(known.astype(drawn.dtype))
