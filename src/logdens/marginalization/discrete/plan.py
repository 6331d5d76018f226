"""The factor graph of the discrete parameters, and an order in which to eliminate its variables.

A factor is a table with one axis for each plate that it reads, and a last axis of elements. Each element reads at most
one variable of each plate, or two consecutive ones of a chain. Setting all variables of a plate to one state at a time
therefore gives the whole table.
"""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from logdens.core.errors import ModelError, format_names
from logdens.marginalization.discrete.analysis import DiscreteAnalysis
from logdens.marginalization.discrete.terms import DiscreteTerms
from logdens.marginalization.discrete.variables import Plate
from logdens.marginalization.separability import MULTIPLE_GROUPS, NO_GROUP
from logdens.model.bound import Model
from logdens.tracing.primitives import get_size

# Coupled elements are enumerated up to this many joint values: 16 binary ones.
MAX_COUPLED_STATES = 2**16
# One gradient holds several arrays of this size, 1 GB each.
MAX_TABLE_SIZE = 2**27
# A table with up to this many states for each element is a small multiple of the data, whatever its size.
_MAX_UNLIMITED_STATES = 16


class FactorAxis(NamedTuple):
    """The states of a plate's variable, or with `lag` 1 those of the variable before it in its chain."""

    name: str
    lag: int = 0


@dataclass(frozen=True, eq=False)
class LogFactor:
    """The axes of a table, and by plate the variable that each of its `size` elements reads, or `NO_GROUP`."""

    axes: tuple[FactorAxis, ...]
    indices: Mapping[str, np.ndarray]
    size: int


class AddendIndex(NamedTuple):
    """The addend of a term that a factor tabulates: an index into `DiscreteTerms.get_addends(term_name, is_split)`."""

    term_name: str
    is_split: bool
    addend_index: int


@dataclass(frozen=True, eq=False)
class EliminationStep:
    """The elimination of one plate from the factors numbered `inputs`, which gives the factor `result`.

    `remainders` maps an input to the factor of its elements that do not read the plate.
    """

    name: str
    inputs: tuple[int, ...]
    result: int
    remainders: Mapping[int, int]


@dataclass(frozen=True, eq=False)
class EliminationPlan:
    """How to compute the sum. The first `factors` tabulate `sources`, and `steps` create the others.

    `chain_priors` are the `MarkovChain` terms that enter the forward algorithm directly. The logs of the sum's
    independent parts are the elements of the factors numbered `roots`.
    """

    plates: Mapping[str, Plate]
    chain_priors: tuple[str, ...]
    sources: Sequence[AddendIndex]
    factors: Sequence[LogFactor]
    steps: Sequence[EliminationStep]
    roots: Sequence[int]


class _ElementReads(NamedTuple):
    """The variable of one plate that each element of an addend reads, and whether it may read the previous one too."""

    indices: np.ndarray
    has_lag: bool = False


def plan_sum(joint: Model, names: tuple[str, ...]) -> EliminationPlan:
    """Return a plan to sum the discrete parameters `names` out of `joint`. Raises `ModelError` if there is none."""
    traced = DiscreteTerms(joint, names)
    analysis = DiscreteAnalysis(joint, traced)
    plates = [Plate(name, joint.layout.shapes[name], analysis.compute_range(name)) for name in names]
    analysis.require_fixed_supports()
    analysis.require_indices_in_range()
    return _Planner(joint, traced, analysis).search_plans(plates)


class _Planner:
    def __init__(self, joint: Model, traced: DiscreteTerms, analysis: DiscreteAnalysis) -> None:
        self._terms, self._traced, self._analysis = joint.structure.terms, traced, analysis
        self._atoms = {
            AddendIndex(term_name, is_split, index): addend.array
            for term_name in traced.outputs
            for is_split in (False, True)
            for index, addend in enumerate(traced.get_addends(term_name, is_split))
        }

    def search_plans(self, elementwise: Sequence[Plate]) -> EliminationPlan:
        """Divide each parameter as finely as its terms allow, and couple more elements until elimination succeeds."""
        chosen = {plate.name: self._select_plate(plate.list_alternatives()) for plate in elementwise}
        while True:
            plates = {name: plate for name, (plate, _) in chosen.items()}
            plan = self._eliminate_plates(plates, {name: reads for name, (_, reads) in chosen.items()})
            if isinstance(plan, EliminationPlan):
                break
            wholes = [plates[name].list_alternatives()[-1] for name in plan if plates[name].count > 1]
            whole = min(wholes, key=lambda plate: plate.coupled_size * math.log(len(plate.values)))
            cause = f"the terms link elements of {format_names(plan)} in a grid, not in nested groups"
            _require_enumerable(whole, cause)
            chosen[whole.name] = self._select_plate([whole])
        for name in plates:
            for source in self._analysis.get_bound_sources(name):
                if plates[source].coupled_axes or plates[source].time_axis is not None:
                    raise ModelError(
                        f"The bounds of the discrete {name!r} depend on {source!r}, whose elements are coupled, so "
                        f"they cannot be enumerated. Give {name!r} constant bounds."
                    )
        return plan

    def _has_chain_prior(self, plate: Plate) -> bool:
        outputs = self._traced.outputs.get(plate.name)
        if outputs is None or outputs.chain is None or plate.time_axis != len(plate.shape) - 1:
            return False
        return not self._traced.find_discrete_sources(*outputs.chain)

    def _select_plate(self, alternatives: Sequence[Plate]) -> tuple[Plate, dict[AddendIndex, _ElementReads | None]]:
        """The first division in which no addend couples variables, and what each addend reads of it."""
        coupling: list[str] = []
        for plate in alternatives:
            if coupling:
                _require_enumerable(plate, f"the {self._terms[coupling[0]].label} couples its elements")
            reads = self._find_reads(plate)
            coupling = [source.term_name for source, each in reads.items() if each is None and source.is_split]
            coupling.sort(key=lambda name: name == plate.name)
            if not coupling:
                break
        return plate, reads

    def _find_reads(self, plate: Plate) -> dict[AddendIndex, _ElementReads | None]:
        """What each addend reads of `plate`, or None where it couples variables."""

        def propagate_labels(labels: np.ndarray) -> list[np.ndarray]:
            return self._analysis.propagate_labels(plate.name, labels, list(self._atoms.values()))

        labels = plate.get_labels()
        reads = {
            source: None if (indices == MULTIPLE_GROUPS).any() else _ElementReads(indices)
            for source, indices in zip(self._atoms, propagate_labels(labels), strict=True)
        }
        if plate.time_axis is not None:
            by_parity = [
                propagate_labels(np.where(labels % plate.step_count % 2 == n, labels, NO_GROUP)) for n in (0, 1)
            ]
            for source, even, odd in zip(self._atoms, *by_parity, strict=True):
                previous, current = np.minimum(even, odd), np.maximum(even, odd)
                is_pair = (current == previous + 1) & (current % plate.step_count > 0)
                if reads[source] is None and np.all((previous == NO_GROUP) | (is_pair & (previous >= 0))):
                    reads[source] = _ElementReads(current, has_lag=True)
        return reads

    def _eliminate_plates(
        self, plates: Mapping[str, Plate], reads: Mapping[str, Mapping[AddendIndex, _ElementReads | None]]
    ) -> EliminationPlan | list[str]:
        """A plan by greedy elimination, or the plates that remain when none can be eliminated."""
        chain_priors = tuple(name for name, plate in plates.items() if self._has_chain_prior(plate))

        def needs_split(term_name: str) -> bool:
            rows = [each[AddendIndex(term_name, False, 0)] for each in reads.values()]
            return any(each is None or each.has_lag for each in rows)

        is_split = {name: needs_split(name) for name in self._traced.outputs if name not in chain_priors}
        sources = [source for source in self._atoms if is_split.get(source.term_name) == source.is_split]
        factors = []
        for source in sources:
            used = {name: each for name in plates if (each := reads[name][source]) and (each.indices >= 0).any()}
            axes = tuple(FactorAxis(name, lag) for name, each in used.items() for lag in range(1 + each.has_lag))
            indices = {name: each.indices for name, each in used.items()}
            factors.append(LogFactor(axes, indices, get_size(self._atoms[source])))
            _require_table_size(plates, axes, factors[-1].size, f"The {self._terms[source.term_name].label}")
        active, remaining, steps = list(range(len(factors))), list(plates), []
        while remaining:
            inputs = {name: tuple(index for index in active if name in factors[index].indices) for name in remaining}
            results = {name: _merge_factors(plates[name], [factors[i] for i in inputs[name]]) for name in remaining}
            candidates = {name: result for name, result in results.items() if result}
            if not candidates:
                return remaining
            name = min(
                candidates, key=lambda name: _count_states(plates, candidates[name].axes) * candidates[name].size
            )
            own_axes = [FactorAxis(name)] * (1 if plates[name].time_axis is None else 2)
            _require_table_size(
                plates, [*candidates[name].axes, *own_axes], plates[name].count, f"The sum over {name!r}"
            )
            first_new, remainders = len(factors), {}
            factors.append(candidates[name])
            for index in inputs[name]:
                if (factors[index].indices[name] == NO_GROUP).any():
                    remainders[index] = len(factors)
                    factors.append(_get_remainder(factors[index], name))
            steps.append(EliminationStep(name, inputs[name], first_new, remainders))
            active = [*(index for index in active if index not in inputs[name]), *range(first_new, len(factors))]
            remaining.remove(name)
        return EliminationPlan(plates, chain_priors, sources, factors, steps, active)


def _merge_factors(plate: Plate, factors: Sequence[LogFactor]) -> LogFactor | None:
    """The factor left by summing out `plate`; None if one of its variables or chains meets two of another plate's."""
    size = plate.count // plate.step_count
    pairs = [
        (name, factor.indices[plate.name][is_linked] // plate.step_count, indices[is_linked])
        for factor in factors
        for name, indices in factor.indices.items()
        if name != plate.name
        for is_linked in [(indices >= 0) & (factor.indices[plate.name] >= 0)]
    ]
    parents = {name: np.full(size, NO_GROUP) for name, _, _ in pairs}
    for name, groups, indices in pairs:
        parents[name][groups] = indices
    if not all(np.array_equal(parents[name][groups], indices) for name, groups, indices in pairs):
        return None
    axes = dict.fromkeys(axis for factor in factors for axis in factor.axes if axis.name != plate.name)
    return LogFactor(tuple(axes), parents, size)


def _get_remainder(factor: LogFactor, name: str) -> LogFactor:
    is_kept = factor.indices[name] == NO_GROUP
    indices = {other: np.where(is_kept, each, NO_GROUP) for other, each in factor.indices.items() if other != name}
    return LogFactor(tuple(axis for axis in factor.axes if axis.name != name), indices, factor.size)


def _count_states(plates: Mapping[str, Plate], axes: Collection[FactorAxis]) -> int:
    return math.prod(plates[axis.name].state_count for axis in axes)


def _require_enumerable(plate: Plate, cause: str) -> None:
    digit_count = plate.coupled_size * math.log10(len(plate.values))
    if plate.coupled_axes and digit_count > math.log10(MAX_COUPLED_STATES) + 1e-9:
        size = f"{plate.state_count:,}" if digit_count < 15 else f"about 10^{digit_count:.0f}"
        raise ModelError(
            f"The sum over the discrete {plate.name!r} does not factor, because {cause}. It has "
            f"{len(plate.values)}^{plate.coupled_size} terms ({size}), and the limit is {MAX_COUPLED_STATES:,}. "
            "Let each row read one element, or two consecutive ones, or use a continuous parameter."
        )


def _require_table_size(plates: Mapping[str, Plate], axes: Collection[FactorAxis], size: int, subject: str) -> None:
    state_count = _count_states(plates, axes)
    if state_count > _MAX_UNLIMITED_STATES and state_count * size > MAX_TABLE_SIZE:
        names = format_names(dict.fromkeys(axis.name for axis in axes))
        raise ModelError(
            f"{subject} needs {state_count:,} values of the discrete {names} for each of {size:,} elements, which is "
            f"{state_count * size:,} terms; the limit is {MAX_TABLE_SIZE:,}. Narrow the supports, or aggregate rows."
        )
