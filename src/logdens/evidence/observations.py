"""The observations that a model scores, and whether two models score the same ones."""

from collections.abc import Collection, Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from logdens.core.errors import format_names
from logdens.core.precision import in_float64, to_numpy
from logdens.distributions.scoring import get_element_mask, is_point_mass
from logdens.distributions.weighted import split_weights
from logdens.model import calls
from logdens.model.binding import get_all_data
from logdens.model.bound import Model
from logdens.model.data import is_same_data
from logdens.model.scope import Scope


class ScoredValues(NamedTuple):
    """A likelihood's unmasked values; for each, whether a probability scores it, its trial count or NaN, its weight."""

    values: np.ndarray
    is_discrete: np.ndarray
    trial_counts: np.ndarray
    weights: np.ndarray


class Observations(NamedTuple):
    """The values of each distribution likelihood, and the data that raw likelihoods read, covariates included."""

    scored: dict[str, ScoredValues]
    raw_data: dict[str, np.ndarray]


@in_float64
def get_observations(model: Model, names: Collection[str]) -> Observations:
    """Return the observations of the terms `names` of a model without integrals."""
    structure, data = model.structure, get_all_data(model.inputs)
    point = {name: np.ones(example.shape) for name, example in model.example.items()}
    scored = {}
    for name, parts in to_numpy(
        calls.compute_value(model.stage_query(_describe_likelihoods, model.example), point)
    ).items():
        mask, is_discrete, trial_counts, weights, values = np.broadcast_arrays(*parts, data[name])
        if name in names and mask.any():
            scored[name] = ScoredValues(
                values[mask].astype(float), is_discrete[mask], trial_counts[mask], weights[mask]
            )
    raw_terms = [term for term in structure.summands if term.raw and term.kind == "likelihood" and term.name in names]
    raw_names = {name for term in raw_terms for name in structure.get_dependencies(term)}
    return Observations(scored, {name: np.asarray(values) for name, values in data.items() if name in raw_names})


def describe_mismatch(first: Observations, second: Observations) -> str | None:
    """Return a clause that says how two models' observations differ, or None if they are the same."""
    left, right = dict(first.scored), dict(second.scored)
    for name in list(left):
        # Likelihoods are matched by their values, whatever their names.
        if match := next((other for other in right if not _compare_values(left[name], right[other])), None):
            del left[name], right[match]
    raw = first.raw_data, second.raw_data
    for name in raw[0].keys() & raw[1].keys():
        one, two = raw[0][name], raw[1][name]
        # Design matrices may differ in their columns.
        if one.shape[:1] != two.shape[:1] or (one.shape == two.shape and not is_same_data(one, two)):
            return f"their raw likelihoods read different {name!r} (if it is a covariate, give it two names)"
    for unmatched, other_raw in (left, raw[1]), (right, raw[0]):
        for name in list(unmatched):
            if any(is_same_data(unmatched[name].values, np.ravel(data)) for data in other_raw.values()):
                del unmatched[name]
                raw = other_raw, other_raw
    if bool(raw[0]) != bool(raw[1]) and not (left or right):
        return f"only one has a raw likelihood of {format_names(raw[0] or raw[1])}"
    if raw[0] and raw[1] and not any(is_same_data(one, two) for one in raw[0].values() for two in raw[1].values()):
        return "their raw likelihoods read no data in common"
    if not (left and right):
        return f"only one of them scores {format_names(left or right)}" if left or right else None
    joined = [ScoredValues(*map(np.concatenate, zip(*side.values(), strict=True))) for side in (left, right)]
    if len(left) != len(right):
        # One model splits the rows between likelihoods, as by group, so their order is arbitrary.
        joined = [ScoredValues(*(column[np.lexsort(side[::-1])] for column in side)) for side in joined]
    reason = _compare_values(*joined)
    return reason and f"{format_names(left)} and {format_names(right)} {reason}"


def _compare_values(first: ScoredValues, second: ScoredValues) -> str | None:
    if len(first.values) != len(second.values):
        return f"have {len(first.values):,} and {len(second.values):,} unmasked values"
    if not is_same_data(first.values, second.values):
        return "hold different values, or the same in another order"
    if not is_same_data(first.is_discrete, second.is_discrete):
        return (
            "are scored by a probability in one model, as counts or censored values are, and by a density in the other"
        )
    if np.any(np.abs(first.trial_counts - second.trial_counts) > 0):
        return "are out of different numbers of trials"
    if not is_same_data(first.weights, second.weights):
        return "have different weights"
    return None


def _describe_likelihoods(scope: Scope, parameters: Mapping[str, jax.Array]) -> dict[str, tuple[jax.Array, ...]]:
    """By likelihood: the mask, whether a value is scored by a probability, the number of trials, and the weights."""
    descriptions = {}
    for name in scope.structure.observed:
        distribution = scope.set_parameters(parameters).get_distribution(scope.structure.terms[name])
        base, weights = split_weights(distribution)
        mask, is_discrete = get_element_mask(distribution), is_point_mass(distribution, scope.values[name])
        trial_counts = base.total_count if base.name in ("Binomial", "BetaBinomial") else np.nan
        descriptions[name] = tuple(
            map(
                jnp.asarray,
                (True if mask is None else mask, is_discrete, trial_counts, 1.0 if weights is None else weights),
            )
        )
    return descriptions
