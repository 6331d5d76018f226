"""`compare_loo`: models ranked by their cross-validated predictive accuracy."""

from collections.abc import Mapping
from dataclasses import dataclass

from logdens.checks.loo import Loo
from logdens.core.errors import DataError, LogdensError, format_names
from logdens.core.tables import Table, Tabular, format_rounded

# Below this difference in elpd the normal approximation behind its standard error fails (Sivula et al. 2020).
_MIN_DIFFERENCE = 4.0


@dataclass(frozen=True, eq=False, repr=False)
class LooComparison(Tabular):
    """The result of `compare_loo`. Each attribute is a dict by model name, in descending order of `elpd`.

    Attributes:
        results: The results of `loo`.
        difference: Each model's `elpd` less that of the best.
        difference_error: The standard error of that difference, which pairs the observations.
    """

    results: Mapping[str, Loo]
    difference: Mapping[str, float]
    difference_error: Mapping[str, float]

    @property
    def best(self) -> str:
        """The name of the model with the highest `elpd`."""
        return next(iter(self.results))

    @property
    def elpd(self) -> dict[str, float]:
        return {name: result.elpd for name, result in self.results.items()}

    @property
    def ok(self) -> bool:
        """Whether every model's Pareto k values are within the limit."""
        return all(result.ok for result in self.results.values())

    def _build_table(self) -> Table:
        rows, notes = [], []
        for name, result in self.results.items():
            paired = self.difference[name], self.difference_error[name]
            estimates = [format_rounded(value, 1.0) for value in (*paired, result.elpd, result.error, result.p_loo)]
            rows.append([str(name), *estimates, format_rounded(result.pareto_k.max(), 0.1)])
            notes += [f"{name}: {note}" for note in (*result._describe_unreliable(), *result.notes)]
        others = list(self.results)[1:]
        limits = {name: max(_MIN_DIFFERENCE, 2 * self.difference_error[name]) for name in others}
        if tied := [name for name in others if -self.difference[name] < limits[name]]:
            notes.insert(
                0,
                f"Not clearly worse than {self.best!r}, by a difference under {_MIN_DIFFERENCE:g} or two standard "
                f"errors: {format_names(tied)}.",
            )
        groups = ("difference from the best", 2), ("each model", 4)
        header = ["", "elpd", "error", "elpd", "error", "p_loo", "largest k"]
        return Table(header, rows, self.results[self.best]._title, notes, groups)


def compare_loo(results: Mapping[str, Loo]) -> LooComparison:
    """Rank models by `elpd`, with the paired standard error of each one's difference from the best.

    Args:
        results: At least two results of `ld.loo`, by model name.

    Raises:
        DataError: `results` is no such mapping, or two results differ in their observations or groups.
        ModelError: A likelihood omits a constant that is not provably the same in two results.
    """
    if not isinstance(results, Mapping) or len(results) < 2:
        raise DataError('compare_loo takes a dict of at least two results by name, such as {"a": ld.loo(kernel, fit)}.')
    for name, result in results.items():
        if not isinstance(result, Loo):
            raise DataError(f"results[{name!r}] must be a result of ld.loo; got a {type(result).__name__}.")
    ranked = dict(sorted(results.items(), key=lambda item: -item[1].elpd))
    best, *others = ranked
    difference, error = {best: 0.0}, {best: 0.0}
    for name in others:
        try:
            difference[name], error[name] = ranked[name].difference(ranked[best])
        except LogdensError as cause:
            raise type(cause)(f"Cannot compare {name!r} with {best!r}. {cause}") from cause
    return LooComparison(ranked, difference, error)
