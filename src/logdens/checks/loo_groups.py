"""The log-likelihood of whole groups of rows, for leave-one-group-out cross-validation."""

import functools
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
import numpy.typing as npt

from logdens.core.errors import DataError, ModelError, suggest_name
from logdens.marginalization.discrete.plan import AddendIndex, EliminationPlan
from logdens.marginalization.discrete.summation import DiscreteSum
from logdens.marginalization.grouped.integral import GroupedIntegral
from logdens.marginalization.marginalize import marginalize
from logdens.model.bound import Model
from logdens.model.data import convert_data, locate_first_true
from logdens.model.draws import Draws, map_draws
from logdens.model.kernel import Kernel
from logdens.model.label_flow import trace_label_flow
from logdens.model.scope import Scope


class Grouping(NamedTuple):
    """A partition of the observations.

    Attributes:
        name: The name of the column, or "group" for an array.
        labels: The label of each group.
        codes: By likelihood, the group index of each of its values, or -1 for a masked one.
    """

    name: str
    labels: tuple[object, ...]
    codes: Mapping[str, np.ndarray]


class GroupScores(NamedTuple):
    """Each group's log-likelihood, shaped `(draws, groups)`: in full, and as weighted in the kernel.

    `effects` are the parameters that were integrated out of both.
    """

    values: np.ndarray
    weighted_values: np.ndarray
    effects: tuple[str, ...]


def build_grouping(model: Model, groups: str | npt.ArrayLike, is_scored: Mapping[str, np.ndarray]) -> Grouping:
    """Partition the scored rows by the data named `groups`, or by that array of labels. Raises `DataError`."""
    if not isinstance(groups, str):
        name, (values, levels) = "group", convert_data("groups", groups)
    elif groups in model.inputs.data:
        name, values, levels = groups, model.inputs.data[groups], model.levels.get(groups)
    else:
        raise DataError(
            f"groups names {groups!r}, but the model reads no such data. {suggest_name(groups, model.inputs.data)} "
            "For a column that the model does not read, pass its values."
        )
    values = np.asarray(values)
    if (is_missing := np.isnan(values)).any():
        raise DataError(f"groups has a missing label{locate_first_true(is_missing)[1]}.")
    aligned = {}
    for term, rows in is_scored.items():
        if (term_values := _align_with_rows(values, rows.shape)) is None:
            raise DataError(
                f"groups has shape {values.shape}, which does not match exactly one axis of the likelihood {term!r}, "
                f"shaped {rows.shape}. Pass one label for each of its values, or choose likelihoods with terms=."
            )
        aligned[term] = term_values
    used = np.unique(np.concatenate([aligned[term][rows] for term, rows in is_scored.items()]))
    if len(used) < 2:
        raise DataError(f"Leaving out a group needs at least two groups; groups has {len(used)}.")
    codes = {term: np.where(rows, np.searchsorted(used, aligned[term]), -1) for term, rows in is_scored.items()}
    return Grouping(name, tuple(used.tolist() if levels is None else (levels[code] for code in used)), codes)


def match_groups(first: Grouping, second: Grouping) -> np.ndarray | None:
    """Return the index in `second` of each group of `first`, or None if they partition the observations differently."""
    if first.codes.keys() != second.codes.keys() or len(first.labels) != len(second.labels):
        return None
    if not all(np.array_equal(codes < 0, second.codes[name] < 0) for name, codes in first.codes.items()):
        return None
    pairs = [(codes, second.codes[name]) for name, codes in first.codes.items()]
    return _find_owning_groups(pairs, len(first.labels))


def score_groups(joint: Kernel, grouping: Grouping, draws: Draws) -> GroupScores:
    """Evaluate each group's log-likelihood at `draws` of the kernel `joint`, which has nothing integrated out.

    A group's own effects are integrated over their prior where they separate. Given draws of them, the importance
    weights would have to turn their posterior back into their prior, which needs far more draws than a fit has.
    """
    model = joint.model
    parts: list[tuple[np.ndarray, float]] = []
    remaining, effects = dict(grouping.codes), tuple[str, ...]()
    integrate = _score_discrete_groups if model.discrete_names else _integrate_effects
    if integrated := integrate(joint, grouping, draws):
        parts, effects = [(integrated[0], 1)], integrated[1]
        for term in model.structure.get_dependent_terms(effects):
            remaining.pop(term.name, None)
    for name, codes in remaining.items():
        parts.append((_sum_by_group(model, name, codes, grouping, draws), model.get_weight(name)))
    values = functools.reduce(np.add, (part for part, _ in parts))
    weighted_values = sum((weight * part for part, weight in parts if weight), np.zeros_like(values))
    return GroupScores(values, weighted_values, effects)


def _align_with_rows(values: np.ndarray, shape: tuple[int, ...]) -> np.ndarray | None:
    """Broadcast `values` to `shape`, along the one axis of their length, or return None."""
    if values.shape == shape:
        return values
    if values.ndim != 1 or shape.count(len(values)) != 1:
        return None
    return np.broadcast_to(values.reshape([size if size == len(values) else 1 for size in shape]), shape)


def _integrate_effects(joint: Kernel, grouping: Grouping, draws: Draws) -> tuple[np.ndarray, tuple[str, ...]] | None:
    """Return the groups' log integrals over the effects that lie within them, and the effects' names, or None."""
    model, structure = joint.model, joint.structure
    for axis_group in sorted(trace_label_flow(structure, model.inputs).groups, key=lambda each: each.size):
        members = {name for name, _ in axis_group.members}
        effects = tuple(name for name in structure.parameters if name in members)
        if not effects or axis_group.non_affine or not len(axis_group.indices) == len(axis_group.indexers) == 1:
            continue
        ((column, offset),) = axis_group.indexers
        terms = [term.name for term in structure.get_dependent_terms(effects) if term.name not in effects]
        if not (terms and set(terms) <= grouping.codes.keys() and _are_normalized(model, effects, terms)):
            continue
        indices = np.asarray(model.inputs.data[column]) + offset
        pairs = [(_align_with_rows(indices, codes.shape), codes) for codes in map(grouping.codes.__getitem__, terms)]
        aligned = [(term_indices, codes) for term_indices, codes in pairs if term_indices is not None]
        owners = _find_owning_groups(aligned, axis_group.size) if len(aligned) == len(terms) else None
        if owners is None:
            continue
        try:
            marginal = marginalize(joint, effects).model
        except ModelError:
            continue
        ((name, integral),) = marginal.structure.integrals.items()
        if isinstance(integral, GroupedIntegral) and integral.count_factors(model) == len(owners):
            values = _sum_by_group(marginal, name, owners, grouping, draws)
            # The quadrature is NaN where it does not converge.
            if np.isfinite(values).all():
                return values, effects
    return None


def _are_normalized(model: Model, effects: Collection[str], terms: Collection[str]) -> bool:
    """Whether the integral of `terms` over the priors of `effects` is a predictive density."""
    priors = [model.structure.owners[name] for name in effects]
    return all(
        not prior.raw and model.term_metadata[prior.name].proper and model.term_metadata[prior.name].constant_known
        for prior in priors
    ) and all(model.get_weight(name) == 1 for name in (*effects, *terms))


def _find_owning_groups(pairs: Sequence[tuple[np.ndarray, np.ndarray]], size: int) -> np.ndarray | None:
    """Return the group of each index below `size`, or -1, from `pairs` of the rows' indices and group codes.

    Returns None if rows of two groups have the same index.
    """
    indices, codes = np.concatenate([np.stack(pair)[:, pair[1] >= 0] for pair in pairs], axis=1)
    owners = np.full(size, -1)
    owners[indices] = codes
    return owners if np.array_equal(owners[indices], codes) else None


def _score_discrete_groups(
    joint: Kernel, grouping: Grouping, draws: Draws
) -> tuple[np.ndarray, tuple[str, ...]] | None:
    """Like `_integrate_effects`, for the discrete parameters. Raises `ModelError` if they do not lie within groups.

    Conditioning on their draws is no fallback: it would miss every state that a group's rows rule out.
    """
    discrete_names, summed = joint.model.discrete_names, joint.summed.model
    terms = {
        name: [term.name for term in joint.structure.get_dependent_terms([name]) if term.name != name]
        for name in discrete_names
    }
    names = tuple(name for name in discrete_names if not grouping.codes.keys().isdisjoint(terms[name]))
    if not names:
        return None
    ((sum_name, integral),) = summed.structure.integrals.items()
    plan = cast(DiscreteSum, integral).plan
    owners = {root: np.full(plan.factors[root].size, -1) for root in plan.roots}
    for name in names:
        step = next(step for step in plan.steps if step.name == name)
        is_separate = step.result in plan.roots and not step.remainders and max(step.inputs) < len(plan.sources)
        is_valid = is_separate and _are_normalized(joint.model, [name], terms[name])
        plate_owners = _find_plate_owners(plan, name, terms[name], grouping) if is_valid else None
        if plate_owners is None:
            raise ModelError(
                f"Groups cannot be left out, because they depend on the discrete {name!r}. Each of its elements or "
                "chains must be read only by the rows of one group, in selected and untempered likelihoods that read "
                "no other discrete parameter. Omit groups=."
            )
        owners[step.result] = plate_owners
    return _sum_by_group(summed, sum_name, np.concatenate(list(owners.values())), grouping, draws), names


def _find_plate_owners(plan: EliminationPlan, name: str, terms: Sequence[str], grouping: Grouping) -> np.ndarray | None:
    """Return the group of each element or chain of the discrete `name`, or None if `terms` do not give each one."""
    plate, pairs = plan.plates[name], []
    for term in terms:
        if term not in grouping.codes or (source := AddendIndex(term, False, 0)) not in plan.sources:
            return None
        indices = plan.factors[plan.sources.index(source)].indices[name]
        pairs.append((indices // plate.step_count, grouping.codes[term].ravel()))
    return _find_owning_groups(pairs, plate.count // plate.step_count)


def _sum_by_group(model: Model, name: str, codes: np.ndarray, grouping: Grouping, draws: Draws) -> np.ndarray:
    """Return the values of the term `name`, summed by their group `codes`, shaped `(draws, groups)`."""
    group_count, parameters = len(grouping.labels), model.joint.example
    staged = model.stage_query(_sum_rows, codes, parameters, name=name, group_count=group_count)
    return map_draws(staged.bind(codes), draws).reshape(-1, group_count)


def _sum_rows(
    scope: Scope, codes: jax.Array, parameters: Mapping[str, jax.Array], *, name: str, group_count: int
) -> jax.Array:
    scope.set_parameters({each: parameters[each] for each in scope.structure.parameters})
    values = scope.compute_log_probs(scope.structure.terms[name])
    return jax.ops.segment_sum(jnp.ravel(values), codes.ravel(), group_count)
