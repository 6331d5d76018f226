"""The summary table of a fit, with posterior statistics and Monte Carlo errors in separate column groups."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple, overload

import numpy as np

from logdens.core.errors import suggest_name
from logdens.core.tables import MAX_ROWS, Table, Tabular, abbreviate_rows, format_rounded
from logdens.model.draws import flatten_elements
from logdens.model.trees import Trees
from logdens.results.probabilities import StateProbabilities

if TYPE_CHECKING:
    import pandas

# One column of one quantity, shaped like the quantity: a NumPy scalar for a scalar.
type Statistic = np.ndarray | np.float64

_ERROR_COLUMNS = ("mcse", "ess_bulk", "ess_tail", "rhat")
_LEGEND = "sd is how uncertain a quantity is; mcse is how far its mean may be off because the draws are finite."


class QuantitySummary:
    """The statistics of the `draws` of one quantity, whose scalars are named `rows`, computed when first read.

    `compute` maps draws `(chains, draws, scalars)` to `(columns, scalars)`. A discrete parameter has `states`.
    """

    def __init__(
        self,
        draws: np.ndarray,
        rows: Sequence[str],
        compute: Callable[[np.ndarray], np.ndarray],
        states: StateProbabilities | None = None,
    ) -> None:
        self.shape, self.rows, self.states = draws.shape[2:], rows, states
        self._compute = compute
        # The draws are released once the statistics replace them.
        self._source: np.ndarray | _Statistics = flatten_elements(draws)

    def compute_values(self) -> np.ndarray:
        """Return the statistics of every scalar, shaped `(columns, *shape)`."""
        if not isinstance(source := self._source, _Statistics):
            source = self._source = _Statistics(self._compute(source))
        return source.values.reshape(len(source.values), *self.shape)

    def select_rows(self, span: slice) -> np.ndarray:
        """Return the statistics of the scalars in `span`, shaped `(columns, scalars)`."""
        if span == slice(0, len(self.rows)):
            self.compute_values()
        source = self._source
        return source.values[:, span] if isinstance(source, _Statistics) else self._compute(source[..., span])

    def __getstate__(self) -> dict[str, object]:
        self.compute_values()
        return vars(self)


class _Statistics(NamedTuple):
    values: np.ndarray


@dataclass(frozen=True, eq=False, repr=False)
class Summary(Tabular):
    """One row for each scalar of a fit.

    The columns are `mean`, `sd` and quantiles such as `"5%"`, which describe the posterior, and `mcse` (of the mean),
    `ess_bulk`, `ess_tail` and `rhat`, which describe the sampler. `summary["theta"]` is a dict of columns, each shaped
    like `theta`; `summary["theta", "mean"]` is one of them; and a row's own name, `summary["theta[0]"]`, works too.
    The derived quantities of a long summary are computed only as far as they are printed or read.
    """

    quantities: Mapping[str, QuantitySummary]
    columns: Sequence[str]
    title: str = ""
    notes: Sequence[str] = ()
    trees: Trees = field(default_factory=dict)

    @functools.cached_property
    def rows(self) -> list[str]:
        """The name of each row."""
        return [row for quantity in self.quantities.values() for row in quantity.rows]

    @property
    def probabilities(self) -> dict[str, dict[int, Statistic]]:
        """By discrete parameter and by value that was drawn, its posterior probability, shaped like the parameter."""
        return {
            name: {
                int(value): column.reshape(quantity.shape).copy()[()]
                for value, column in zip(quantity.states.values, quantity.states.probabilities.T, strict=True)
            }
            for name, quantity in self.quantities.items()
            if quantity.states
        }

    @overload
    def __getitem__(self, key: str) -> dict[str, Statistic]: ...

    @overload
    def __getitem__(self, key: tuple[str, str]) -> Statistic: ...

    def __getitem__(self, key: str | tuple[str, str]) -> dict[str, Statistic] | Statistic:
        if isinstance(key, tuple):
            name, column = key
            if column not in self.columns:
                raise KeyError(f"The summary has no column {column!r}. {suggest_name(str(column), self.columns)}")
            return self[name][column]
        if key in self.quantities:
            return dict(zip(self.columns, self.quantities[key].compute_values().copy(), strict=True))
        if key in self.trees:
            leaves = {name: self[name] for name in self.trees[key].get_leaf_names(key) if name in self.quantities}
            columns = {column: {name: leaf[column] for name, leaf in leaves.items()} for column in self.columns}
            return {column: self.trees[key].build_result(key, values) for column, values in columns.items()}
        if key in self.rows:
            index = self.rows.index(key)
            return dict(zip(self.columns, np.array(self._select_rows(range(index, index + 1))[0]), strict=True))
        if key in self.columns:
            return {name: self[name][key] for name in self.quantities}
        raise KeyError(f"The summary has no {key!r}. {suggest_name(str(key), [*self.quantities, *self.columns])}")

    def __iter__(self) -> Iterator[str]:
        return iter(self.quantities)

    def column(self, name: str) -> np.ndarray:
        """One column for all rows, shaped `(rows,)`."""
        return np.concatenate([np.empty(0), *(np.ravel(self[quantity, name]) for quantity in self.quantities)])

    def to_dict(self) -> dict[str, list[str] | np.ndarray]:
        """The columns by name, after a first column `name`: what any data frame's constructor takes."""
        return {"name": list(self.rows), **{column: self.column(column) for column in self.columns}}

    def to_frame(self) -> "pandas.DataFrame":
        """A pandas frame, indexed by the rows' names. For polars, use `polars.DataFrame(summary.to_dict())`."""
        import pandas

        return pandas.DataFrame(self.to_dict()).set_index("name")

    def to_text(self) -> str:
        """The printed table with every row, however many."""
        return self._build_table(max_rows=None).to_text()

    def _select_rows(self, span: range) -> list[list[float]]:
        """Return the values in the rows `span`, and compute no others."""
        values, start = [], 0
        for quantity in self.quantities.values():
            stop = start + len(quantity.rows)
            if overlap := range(max(start, span.start), min(stop, span.stop)):
                values += quantity.select_rows(slice(overlap.start - start, overlap.stop - start)).T.tolist()
            start = stop
        return values

    def _build_table(self, max_rows: int | None = MAX_ROWS) -> Table:
        quantities = self.quantities.values()
        extra_columns = ["probabilities"] if any(quantity.states for quantity in quantities) else []

        def format_rows(span: range) -> list[list[str]]:
            rows = zip(span, self._select_rows(span), strict=True)
            return [
                [self.rows[index], *_format_statistics(values), *(self._format_states(index) for _ in extra_columns)]
                for index, values in rows
            ]

        rows = abbreviate_rows(len(self.rows), format_rows, max_rows)
        groups = ("posterior", len(self.columns) - len(_ERROR_COLUMNS)), ("Monte Carlo error", len(_ERROR_COLUMNS))
        header, all_groups = ["", *self.columns, *extra_columns], (*groups, *(("discrete", 1) for _ in extra_columns))
        return Table(header, rows, self.title, [_LEGEND, *self.notes], all_groups, max_rows=None)

    def _format_states(self, index: int) -> str:
        for quantity in self.quantities.values():
            if index < len(quantity.rows):
                break
            index -= len(quantity.rows)
        return quantity.states.format_scalar(index) if quantity.states else ""


def get_column_names(quantiles: Sequence[float]) -> tuple[str, ...]:
    """The columns of a summary with these quantiles, in the order of `compute_statistics`."""
    return ("mean", "sd", *(f"{100 * probability:.10g}%" for probability in quantiles), *_ERROR_COLUMNS)


def _format_statistics(values: Sequence[float]) -> list[str]:
    *posterior, mcse, bulk, tail, rhat = values
    # A heavy tail's sd can far exceed its quantiles, which must keep their digits.
    width = max(posterior[2:], default=0.0) - min(posterior[2:], default=0.0)
    resolution = (min(posterior[1], width) or posterior[1]) / 10
    errors = map(format_rounded, (mcse, bulk, tail, rhat), (mcse, 10, 10, 0.01))
    return [*(format_rounded(value, resolution) for value in posterior), *errors]
