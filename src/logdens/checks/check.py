"""A test of any sampler's draws against quadrature, tempered SMC, or draws that are trusted."""

import itertools
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np
from scipy.special import ndtri

from logdens.checks.discrepancy import SCORE_LIMIT, StatisticComparison, compare_correlation, compare_scalar
from logdens.checks.references import (
    References,
    compute_kernel_references,
    draw_conditional_references,
    get_empirical_references,
    get_posterior_references,
    get_runs,
    standardize_robustly,
)
from logdens.core import plotting
from logdens.core.errors import DataError, format_names
from logdens.core.precision import in_float64
from logdens.core.scalar_names import select_round_robin
from logdens.core.tables import MAX_ROWS, Table, Tabular, format_count, format_rounded
from logdens.evidence.posterior import Posterior
from logdens.model.draws import DrawsLike, get_draws_mapping, stack_scalars, validate_draws
from logdens.model.kernel import Kernel, require_kernel
from logdens.results.diagnostics import MIN_DRAWS, are_many_and_short, rank_rhat

if TYPE_CHECKING:
    from matplotlib.figure import Figure

# The probability that correct draws fail, divided among all comparisons, with a margin for the error of the ESS.
FALSE_ALARM_RATE = 0.005
# With fewer effective draws, a shift of a third of an sd could well go unseen, and a pass would mean little.
MIN_ESS = 200
# Chains that disagree this much are not all from one posterior. Milder disagreement shows as a small ESS.
MAX_RHAT = 1.1
# The number of pairs grows with the square, so correlations are compared among this many scalars at most.
MAX_CORRELATED_SCALARS = 12


class InconclusiveError(DataError):
    """The draws or the reference are worth too few independent draws for a check."""


@dataclass(frozen=True, eq=False, repr=False)
class Check(Tabular):
    """Whether draws agree with a reference, to within their Monte Carlo error.

    - `comparisons`: each has `.quantity`, `.statistic`, `.draws`, `.reference`, `.ess`, and `.z`, the difference in
      Monte Carlo standard errors.
    - `limit`: the largest `|z|` that passes, given the number of comparisons.
    - `problems`: why the check failed, as sentences.
    - `resolution`: the shift, in sds, that would be caught 19 times in 20 in any one quantity.
    """

    comparisons: tuple[StatisticComparison, ...]
    limit: float
    problems: tuple[str, ...]
    resolution: float
    notes: tuple[str, ...]
    _draws: Mapping[str, np.ndarray]
    _references: References

    @property
    def passed(self) -> bool:
        return not self.problems

    @property
    def reference(self) -> str:
        """What the draws were tested against: "quadrature", "tempered SMC" or "reference draws"."""
        return self._references.source

    def __bool__(self) -> bool:
        return self.passed

    @property
    def worst(self) -> StatisticComparison:
        """The comparison with the largest `|z|`."""
        return max(self.comparisons, key=_get_absolute_z)

    def plot(self, names: str | Iterable[str] | None = None) -> "Figure":
        """A Matplotlib figure of the draws' histograms over the reference, for `names` or for up to 12 scalars."""
        scalars = [name for name, reference in self._references.scalars.items() if not reference.is_constant]
        failed = dict.fromkeys(row.quantity for row in self.comparisons if _get_absolute_z(row) > self.limit)
        if names is None:
            defaults = (scalars[index] for index in plotting.select_scalars(scalars, None))
            names = list(dict.fromkeys([*filter(scalars.__contains__, failed), *defaults]))[: plotting.MAX_PANELS]
        selected = [scalars[index] for index in sorted(plotting.select_scalars(scalars, names))]
        figure, axes = plotting.create_panels(len(selected))
        for name, panel in zip(selected, axes, strict=True):
            reference, (low, high) = self._references.scalars[name], plotting.get_plot_range(self._draws[name])
            low, high = min(low, reference.quantiles[0]), max(high, reference.quantiles[-1])
            plotting.plot_histogram(panel, self._draws[name], low, high, "draws")
            if reference.draws is not None:
                plotting.plot_histogram(
                    panel, reference.draws, low, high, "reference", color=plotting.REFERENCE, lw=1.5
                )
            elif reference.pdf is not None:
                top, grid = panel.get_ylim()[1], np.linspace(low, high, 300)
                panel.plot(grid, reference.pdf(grid), color=plotting.REFERENCE, label="quadrature")
                panel.set_ylim(0, min(panel.get_ylim()[1], 2 * top))
            panel.set_xlabel(plotting.format_label(name) + (" (differs)" if name in failed else ""))
        plotting.add_legend(figure)
        return figure

    def _build_table(self) -> Table:
        shown, notes = list(self.comparisons), [*self.problems, *self.notes]
        if len(shown) > MAX_ROWS:
            shown = sorted(shown, key=_get_absolute_z, reverse=True)[: MAX_ROWS // 4]
            notes.append(f"These are the largest of {len(self.comparisons):,} differences; .comparisons holds all.")
        rows = []
        for row in shown:
            scalar_reference = (
                self._references.scalars.get(row.quantity) if not row.statistic.startswith("score") else None
            )
            resolution = 0.01 if scalar_reference is None else np.ptp(scalar_reference.quantiles) / 50
            values = format_rounded(row.draws, resolution), format_rounded(row.reference, resolution)
            flag = "differs" if _get_absolute_z(row) > self.limit else ""
            rows.append(
                [row.quantity, row.statistic, *values, format_rounded(row.ess, 10), format_rounded(row.z, 1), flag]
            )
        notes.append(f"z is the difference in Monte Carlo standard errors; the limit is {self.limit:.1f}.")
        if self.passed:
            notes.append(f"A shift of {self.resolution:.2f} sd in any quantity would be caught 19 times in 20.")
        title = f"Check {'passed' if self.passed else 'FAILED'} against {self._references.source}"
        return Table(["", "statistic", "draws", "reference", "ess", "z", ""], rows, title, notes)


@in_float64
@np.errstate(all="ignore")
def check(kernel: Kernel, draws: DrawsLike, reference: DrawsLike | Posterior | None = None) -> Check:
    """Test whether `draws` come from the kernel's posterior, by their means, sds, quantiles and correlations.

    Args:
        kernel: The posterior to test against.
        draws: A `Fit`, or a mapping of `(chains, draws, ...)` constrained values from any sampler. Names that are
            not the kernel's parameters are ignored. A `Fit` of another model is tested, not refused.
        reference: Trusted draws in the same form, or a result of `normalize`. The default is quadrature of `kernel`
            or, beyond its reach, tempered SMC, whose own Monte Carlo error is allowed for.

    Raises:
        DataError: No difference is found, but there are too few effective draws to have found one.
        NormalizationError: Neither quadrature nor tempered SMC gives a reference.
    """
    shapes = dict(require_kernel(kernel, "check").parameters)
    notes: list[str] = []
    if reference is not None and not isinstance(reference, Posterior):
        shapes = _get_shared_shapes(kernel, shapes, draws, reference, notes)
    names, values = stack_scalars(arrays := validate_draws(draws, shapes))
    _require_enough_draws("draws", values)
    references, runs = _get_references(kernel, shapes, reference), get_runs(draws)
    scalars = dict(zip(names, np.moveaxis(values, 2, 0), strict=True))

    correlations = _compare_correlations({name: scalars[name] for name in references.scalars}, references, runs)
    if (marginal := references.marginal_kernel) is not None:
        conditional, tested = (
            draw_conditional_references(marginal, arrays, runs),
            {row.quantity for row in correlations},
        )
        correlations += [row for row in _compare_correlations(scalars, conditional, runs) if row.quantity not in tested]
        references = replace(references, scalars=conditional.scalars | references.scalars)
        effects = format_names(name for name in shapes if name not in marginal.parameters)
        notes.append(
            f"Tested against quadrature: {format_names(marginal.parameters)}. Integrated out, and tested against exact "
            f"draws conditional on those: {effects}."
        )

    comparisons, sizes = [], {}
    for name, scalar in scalars.items():
        rows, sizes[name] = compare_scalar(name, np.ascontiguousarray(scalar), references.scalars[name], runs)
        comparisons += rows
    comparisons += correlations
    limit = float(-ndtri(FALSE_ALARM_RATE / 2 / max(1, sum(not math.isnan(row.z) for row in comparisons))))

    problems = [
        f"{description}: the chains disagree with each other." for description in _describe_high_rhat(names, values)
    ]
    if differing := [row for row in comparisons if _get_absolute_z(row) > limit]:
        worst = max(differing, key=_get_absolute_z)
        problems.append(
            f"{len(differing)} of {format_count(len(comparisons), 'statistic')} differ from the reference, "
            f"most of all the {worst.statistic} of {worst.quantity}: {worst.draws:.6g} for {worst.reference:.6g}."
        )
    lowest_ess_name = min(sizes, key=sizes.__getitem__)
    if not problems and not sizes[lowest_ess_name] >= MIN_ESS:
        raise InconclusiveError(
            f"Cannot check: the comparison for {lowest_ess_name} is worth only {sizes[lowest_ess_name]:.0f} "
            f"independent draws, and under {MIN_ESS} a wrong sampler would often pass. Take more draws, or "
            "reparameterize so that they mix faster."
        )
    if any(row.statistic.startswith("score") for row in comparisons):
        notes.append("Where an sd cannot be tested, as with a heavy tail, the draws' normal scores are tested instead.")
    reference_error = max(SCORE_LIMIT * 2 * reference.cdf_error for reference in references.scalars.values())
    resolution = float((limit + ndtri(0.95)) * math.sqrt(1 / sizes[lowest_ess_name] + reference_error**2))
    return Check(tuple(comparisons), limit, tuple(problems), resolution, tuple(notes), scalars, references)


def _get_absolute_z(row: StatisticComparison) -> float:
    return -1.0 if math.isnan(row.z) else abs(row.z)


def _get_shared_shapes(
    kernel: Kernel, shapes: dict[str, tuple[int, ...]], draws: DrawsLike, reference: DrawsLike, notes: list[str]
) -> dict[str, tuple[int, ...]]:
    """What to compare with trusted draws, which may hold a derived quantity in place of a parameter."""
    available, reference_draws = get_draws_mapping(draws), get_draws_mapping(reference)
    reported = kernel.unconstrained().target.constrain.shapes
    derived = {name: aval.shape for name, aval in reported.items() if name not in shapes and name in available}
    derived = {name: shape for name, shape in derived.items() if name in reference_draws}
    missing = [name for name in shapes if name not in reference_draws]
    structure = kernel.model.structure
    read = {
        name
        for each in derived
        if each in structure.owners
        for name in structure.get_dependencies(structure.owners[each])
    }
    if not missing or not read.issuperset(missing):
        return shapes
    notes.append(f"The reference holds no {format_names(missing)}, so {format_names(derived)} is compared instead.")
    return {name: shape for name, shape in shapes.items() if name in reference_draws} | derived


def _get_references(
    kernel: Kernel, shapes: dict[str, tuple[int, ...]], reference: DrawsLike | Posterior | None
) -> References:
    if isinstance(reference, Posterior):
        return get_posterior_references(reference, shapes)
    if reference is None:
        return compute_kernel_references(kernel, shapes)
    try:
        names, values = stack_scalars(validate_draws(reference, shapes))
    except DataError as error:
        raise DataError(f"In the reference: {error}") from error
    _require_enough_draws("reference draws", values)
    for description in _describe_high_rhat(names, values):
        raise InconclusiveError(f"Cannot check: in the reference, {description}, so its own chains disagree.")
    return get_empirical_references(names, values, get_runs(reference))


def _require_enough_draws(description: str, values: np.ndarray) -> None:
    chains, length, scalars = values.shape
    if chains * length < MIN_ESS or (length < MIN_DRAWS and not are_many_and_short(chains, length)):
        raise InconclusiveError(
            f"Cannot check: the {description} are {format_count(chains, 'chain')} of "
            f"{format_count(length, 'draw')}. It takes at least {MIN_ESS} in all, and {MIN_DRAWS} in each of a few "
            "chains, for a wrong sampler to show."
        )
    if not scalars:
        raise DataError("Cannot check: the kernel's parameters are empty.")


def _describe_high_rhat(names: list[str], values: np.ndarray) -> list[str]:
    """Names the scalar whose chains disagree most, if clearly. Their scatter would otherwise pass for a large MCSE."""
    if are_many_and_short(*values.shape[:2]):
        return []
    rhats = rank_rhat(values)
    if not (rhats > MAX_RHAT).any():
        return []
    return [f"R-hat of {names[np.nanargmax(rhats)]} is {np.nanmax(rhats):.2f}"]


def _compare_correlations(
    scalars: Mapping[str, np.ndarray], references: References, runs: np.ndarray | None
) -> list[StatisticComparison]:
    known = references.scalars
    names = [name for name in scalars if not known[name].is_constant and known[name].standardization[1] > 0]
    names = [names[index] for index in select_round_robin(names, MAX_CORRELATED_SCALARS)]
    if len(names) < 2:
        return []
    expected, error = references.correlations(tuple(names))
    actual = np.stack([standardize_robustly(scalars[name], *known[name].standardization) for name in names], axis=2)
    standardized = [
        standardize_robustly(draws, *known[name].standardization)
        for name in names
        if (draws := known[name].draws) is not None
    ]
    reference_draws = np.stack(standardized, axis=2) if standardized else None
    rows = []
    for i, j in itertools.combinations(range(len(names)), 2):
        # Two elements that decide each other, as in a simplex of two, leave nothing to compare.
        if 1 - abs(expected[i, j]) > 10 * error and np.ptp(actual[..., [i, j]], axis=(0, 1)).all():
            pair, other = actual[..., [i, j]], None if reference_draws is None else reference_draws[..., [i, j]]
            rows.append(
                compare_correlation(
                    f"{names[i]} with {names[j]}", pair, expected[i, j], error, other, (runs, known[names[i]].runs)
                )
            )
    return rows
