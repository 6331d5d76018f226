"""Leave-one-out cross-validation by Pareto-smoothed importance sampling (Vehtari, Gelman and Gabry 2017)."""

import functools
import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import numpy.typing as npt

from logdens.checks.loo_groups import Grouping, build_grouping, match_groups, score_groups
from logdens.core.errors import DataError, ModelError, format_names, suggest_name, warn
from logdens.core.precision import in_float64
from logdens.core.tables import Table, Tabular, format_count, format_rounded
from logdens.evidence.compare_rules import has_same_constant
from logdens.evidence.observations import Observations, describe_mismatch, get_observations
from logdens.marginalization.marginalize import get_joint_kernel
from logdens.model.bound import Model
from logdens.model.draws import Draws, DrawsLike, flatten_elements
from logdens.model.kernel import Kernel, require_kernel
from logdens.results.diagnostics import ess_mean, get_pareto_limit, psis
from logdens.results.evaluate import evaluate_log_likelihood, find_scored_rows, get_joint_draws, get_pointwise_shapes
from logdens.results.provenance import require_same_posterior

# With fewer draws than this, the Pareto k that can be trusted is under 0.5, and its estimate is mostly noise.
MIN_DRAWS = 100
# Rows are taken in blocks of about 32 MB of values. Each block runs the likelihood again, so their number is capped,
# which keeps time linear in the rows at the price of blocks that are 1/64 of all values.
BLOCK_VALUES = 2**22
MAX_BLOCKS = 64
# The efficiency of the draws only sets the length of the smoothed tail, so a sample of the parameters will do.
ESS_SCALAR_COUNT = 32


class Pointwise(NamedTuple):
    """One likelihood's results, each shaped like its observations, with NaN in masked rows."""

    elpd: np.ndarray
    p_loo: np.ndarray
    pareto_k: np.ndarray


@dataclass(frozen=True, eq=False, repr=False)
class Loo(Tabular):
    """The expected log predictive density of new observations, estimated by leaving out each one in turn.

    - `elpd`, `error`: the estimate, and its standard error over observations.
    - `p_loo`: the effective number of parameters.
    - `pointwise`, `pareto_k`: shaped `(observations,)`, term after term, without masked rows. A k above
      `pareto_limit` marks an observation whose estimate is unreliable; -inf, one that every draw predicts alike.
    - `terms`: the same results by term, shaped like the data.

    If groups were left out, each takes the role of an observation: `terms` has one entry, named like their column, and
    `groups` holds their labels in order.
    """

    terms: Mapping[str, Pointwise]
    pareto_limit: float
    notes: tuple[str, ...] = ()
    _model: Model | None = None
    _unnormalized: tuple[str, ...] = ()
    _grouping: Grouping | None = None

    def __getstate__(self) -> dict[str, object]:
        """A model's functions cannot be pickled, so a pickle keeps its observations instead."""
        return vars(self) | {"_model": None, "_observations": self._observations}

    @property
    def groups(self) -> tuple[object, ...] | None:
        """The label of each group that was left out, or None if single observations were."""
        return None if self._grouping is None else self._grouping.labels

    @property
    def pointwise(self) -> np.ndarray:
        return self._concatenate_field("elpd")

    @property
    def pareto_k(self) -> np.ndarray:
        return self._concatenate_field("pareto_k")

    @property
    def elpd(self) -> float:
        return self.pointwise.sum()

    @property
    def error(self) -> float:
        return _compute_sum_error(self.pointwise)

    @property
    def p_loo(self) -> float:
        return self._concatenate_field("p_loo").sum()

    @property
    def ok(self) -> bool:
        """Whether every Pareto k is within the limit."""
        return bool(np.all(self.pareto_k <= self.pareto_limit))

    def difference(self, other: "Loo") -> tuple[float, float]:
        """Return this `elpd` less that of `other`, and the standard error of the difference.

        The error pairs the observations, and is usually far smaller than either `error`.

        Raises:
            DataError: The results do not score the same observations in the same order, or one scores them by a
                probability and the other by a density.
            ModelError: A likelihood omits a constant that is not provably the same in both results.
        """
        if not isinstance(other, Loo):
            raise DataError(f"other must be a result of ld.loo; got a {type(other).__name__}.")
        paired = self._pair_pointwise(other)
        for name in self._observations.keys() & other._observations.keys():
            if mismatch := describe_mismatch(self._observations[name], other._observations[name]):
                raise DataError(
                    f"The two results are of different observed data: {mismatch}. Bind the same observations to both "
                    "models; for a transformed outcome, transform the distribution instead, as ld.LogNormal does."
                )
        for name in sorted({*self._unnormalized, *other._unnormalized}):
            if not _is_constant_shared(self._model, other._model, name):
                raise ModelError(
                    f"The likelihood {name!r} has an unknown constant, which would shift the difference by any amount, "
                    "and it is not provably the same in both results. Write the term with its constant and pass "
                    "normalized=True to ld.log_likelihood."
                )
        differences = self.pointwise - paired
        return differences.sum(), _compute_sum_error(differences)

    def _pair_pointwise(self, other: "Loo") -> np.ndarray:
        """Return `other.pointwise` in the order of `self.pointwise`. Raises `DataError` if they do not correspond."""
        if self._grouping or other._grouping:
            order = match_groups(self._grouping, other._grouping) if self._grouping and other._grouping else None
            if order is None:
                raise DataError("The two results must leave out the same groups of rows. Pass ld.loo the same groups=.")
            return other.pointwise[order]
        if self.terms.keys() != other.terms.keys() or not all(
            np.array_equal(np.isnan(term_result.elpd), np.isnan(other.terms[name].elpd))
            for name, term_result in self.terms.items()
        ):
            raise DataError("The two results must score the same terms and rows. Choose them with terms= in ld.loo.")
        return Loo({name: other.terms[name] for name in self.terms}, other.pareto_limit).pointwise

    @property
    def _title(self) -> str:
        return f"Leave-one-{'group-' if self._grouping else ''}out cross-validation"

    @cached_property
    def _observations(self) -> dict[str, Observations]:
        names = self._grouping.codes if self._grouping else self.terms
        return {} if self._model is None else {name: get_observations(self._model, [name]) for name in names}

    def _concatenate_field(self, field: str) -> np.ndarray:
        return np.concatenate(
            [getattr(term_result, field)[~np.isnan(term_result.elpd)] for term_result in self.terms.values()]
        )

    def _describe_unreliable(self) -> list[str]:
        if self.ok:
            return []
        name = max(self.terms, key=lambda name: np.nanmax(self.terms[name].pareto_k))
        k = self.terms[name].pareto_k
        index = np.unravel_index(np.nanargmax(k), k.shape)
        row = ", ".join(map(str, index)) if self.groups is None else self.groups[index[0]]
        unit = "observation" if self.groups is None else "group"
        count = int(np.count_nonzero(self.pareto_k > self.pareto_limit))
        return [
            f"Pareto k is above {self.pareto_limit:.2g} for {format_count(count, unit)}, most of all for "
            f"{name}[{row}] ({np.nanmax(k):.2f}), so elpd is unreliable and probably too high. Refit without each such "
            f"{unit}, or use a likelihood with heavier tails."
        ]

    def _build_table(self) -> Table:
        parts = {name: Loo({name: term_result}, self.pareto_limit) for name, term_result in self.terms.items()}
        rows = []
        for name, part in [*parts.items(), *([("(all)", self)] if len(parts) > 1 else [])]:
            estimates = (format_rounded(value, min(part.error, 1.0)) for value in (part.elpd, part.error, part.p_loo))
            rows.append([name, f"{part.pointwise.size:,}", *estimates, format_rounded(part.pareto_k.max(), 0.1)])
        header = ["", "groups" if self._grouping else "observations", "elpd", "error", "p_loo", "largest k"]
        return Table(header, rows, self._title, [*self._describe_unreliable(), *self.notes])


@in_float64
def loo(
    kernel: Kernel,
    draws: DrawsLike,
    *,
    terms: str | Iterable[str] | None = None,
    groups: str | npt.ArrayLike | None = None,
) -> Loo:
    """Estimate how well the model predicts each observation from the others, without refitting.

    Warns if any Pareto k is too large for the estimate to be reliable.

    Args:
        kernel: The model with its data.
        draws: A `Fit` of this model and these data, or a mapping of `(chains, draws, ...)` arrays from any sampler.
        terms: The likelihoods whose unmasked observations are left out in turn. The default is all of them.
        groups: The name of a bound column, or one label for each row. All rows with one label are then left out
            together, and predicted as a new group, whose own effects are integrated over their prior.

    Raises:
        DataError: `draws` are too few or are a `Fit` of another model or other data, or `groups` do not match the rows.
        ModelError: A likelihood has a single value, and so no rows.
    """
    require_same_posterior(draws, require_kernel(kernel, "loo"), "loo")
    model, parameters = get_joint_draws(kernel, draws)
    count = math.prod(next(iter(parameters.values())).shape[:2])
    if count < MIN_DRAWS:
        raise DataError(f"Leave-one-out needs at least {MIN_DRAWS} draws, not {count}.")
    is_scored = {name: find_scored_rows(model, name, parameters) for name in _select_terms(model, terms)}
    is_scored = {name: rows for name, rows in is_scored.items() if rows.any()}
    if sum(map(np.count_nonzero, is_scored.values())) < 2:
        raise DataError("Leave-one-out needs at least two observations that are not masked.")
    relative_ess = _estimate_relative_ess(parameters)
    notes = list(_iterate_notes(model, is_scored))
    if grouping := None if groups is None else build_grouping(model, groups, is_scored):
        values, weighted_values, effects = score_groups(get_joint_kernel(kernel), grouping, parameters)
        labels = (f"{grouping.name}[{label}]" for label in grouping.labels)
        estimates = map(functools.partial(_estimate_held_out, relative_ess), labels, values.T, weighted_values.T)
        results = {grouping.name: Pointwise(*np.transpose(list(estimates)))}
        if effects:
            notes.append(f"Integrated over the prior for each group that is left out: {format_names(effects)}.")
    else:
        results = {name: _leave_out(model, name, rows, parameters, relative_ess) for name, rows in is_scored.items()}
    unnormalized = tuple(name for name in is_scored if not model.term_metadata[name].constant_known)
    result = Loo(results, get_pareto_limit(count), tuple(notes), model, unnormalized, grouping)
    if not result.ok:
        warn(result._describe_unreliable()[0])
    return result


@in_float64
def _is_constant_shared(first: Model | None, second: Model | None, name: str) -> bool:
    """Whether the likelihood `name` provably omits the same constant in both models. A pickled result has no model."""
    if first is None or second is None:
        return False
    structures = first.structure, second.structure
    varying = {each for structure in structures for each in structure.get_dependent_names(structure.parameters)}
    return has_same_constant(first, first.structure.terms[name], second, second.structure.terms[name], varying)


def _select_terms(model: Model, terms: str | Iterable[str] | None) -> list[str]:
    shapes = get_pointwise_shapes(model)
    names = list(shapes if terms is None else [terms] if isinstance(terms, str) else terms)
    if not names:
        raise ModelError("Leave-one-out needs a likelihood. Add one with ld.likelihood or ld.log_likelihood.")
    for name in names:
        if name not in shapes:
            raise ModelError(f"The kernel has no likelihood {name!r}. {suggest_name(name, shapes)}")
        if math.prod(shapes[name]) == 1:
            raise ModelError(
                f"The likelihood {name!r} has a single value, so it has no rows to leave out. Have it give one value "
                "for each observation (no sum, no to_event), or choose other likelihoods with terms=."
            )
    return names


def _estimate_relative_ess(parameters: Draws) -> float:
    sizes = np.concatenate([ess_mean(flatten_elements(array)[..., :ESS_SCALAR_COUNT]) for array in parameters.values()])
    sizes = sizes[np.isfinite(sizes)]
    return float(sizes.mean()) / math.prod(next(iter(parameters.values())).shape[:2]) if sizes.size else 1.0


def _leave_out(model: Model, name: str, is_scored: np.ndarray, parameters: Draws, relative_ess: float) -> Pointwise:
    results = np.full((3, is_scored.size), np.nan)
    weight = model.get_weight(name)
    for row, values in _iterate_rows(model, name, np.flatnonzero(is_scored), parameters):
        label = f"{name}[{', '.join(map(str, np.unravel_index(row, is_scored.shape)))}]"
        weighted_values = weight * values if weight else np.zeros_like(values)
        results[:, row] = _estimate_held_out(relative_ess, label, values, weighted_values)
    return Pointwise(*results.reshape(3, *is_scored.shape))


def _estimate_held_out(
    relative_ess: float, label: str, values: np.ndarray, weighted_values: np.ndarray
) -> tuple[float, float, float]:
    """Return the fields of `Pointwise` from a log-likelihood at every draw, in full and as weighted in the kernel."""
    if not (is_valid := np.isfinite(weighted_values) & (values < np.inf)).all():
        raise DataError(
            f"The log-likelihood of {label} is {values[~is_valid][0]} at some draws, so they are not from this "
            "kernel's posterior. Pass constrained draws of this model and these data."
        )
    # Leaving a row out of a tempered likelihood removes its tempered contribution, but it is predicted in full.
    log_weights, k = psis(-weighted_values, relative_ess)
    elpd = _compute_logsumexp(log_weights + values)
    return elpd, _compute_logsumexp(values) - math.log(values.size) - elpd, k


def _iterate_rows(model: Model, name: str, rows: np.ndarray, parameters: Draws) -> Iterator[tuple[int, np.ndarray]]:
    """Each row with its log-likelihood at every draw."""
    count = math.prod(next(iter(parameters.values())).shape[:2])
    blocks = min(MAX_BLOCKS, math.ceil(rows.size * count / BLOCK_VALUES))
    size = math.ceil(rows.size / blocks)
    for start in range(0, rows.size, size):
        block = rows[start : start + size]
        # The last block is padded with repeats, so that one program serves them all.
        values = evaluate_log_likelihood(model, name, parameters, np.resize(block, size)).reshape(count, size)
        yield from ((row, values[:, index].copy()) for index, row in enumerate(block))
        del values


def _iterate_notes(model: Model, names: Iterable[str]) -> Iterator[str]:
    for term in (model.structure.terms[name] for name in names):
        if term.observes and term.name in model.structure.get_dependencies(term):
            yield (
                f"The {term.label} reads its own data, as a time series does. A row that is left out still informs "
                "the rows that read it, so elpd is not the accuracy of a forecast."
            )
        if not model.term_metadata[term.name].constant_known:
            yield f"The {term.label} is raw, so elpd lacks whatever constant it leaves out."


def _compute_logsumexp(values: np.ndarray) -> float:
    """SciPy's logsumexp spends several times as long on checks as on a few thousand values."""
    maximum = values.max()
    return maximum + math.log(np.exp(values - maximum).sum()) if maximum > -np.inf else maximum


def _compute_sum_error(values: np.ndarray) -> float:
    return np.sqrt(values.size * values.var(ddof=1)) if values.size > 1 else np.float64(np.nan)
