"""Simulation-based calibration (Talts et al., 2018), with the log-likelihood as a test quantity (Modrak et al., 2023).

If a parameter is drawn from its prior and data are drawn given it, its rank among exact posterior draws is uniform.
"""

import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, cast

import jax
import numpy as np
from jax.typing import ArrayLike

from logdens.checks.ranks import (
    RANKED_DRAW_COUNT,
    SIGNIFICANCE_LEVEL,
    UniformityTest,
    choose_bin_count,
    compute_bin_limits,
    compute_uniformity_tests,
)
from logdens.checks.simulate import simulate
from logdens.core import plotting
from logdens.core.errors import DataError, ModelError
from logdens.core.options import create_generator, require_integer
from logdens.core.precision import in_float64
from logdens.core.tables import Table, Tabular, format_count
from logdens.marginalization.marginalize import get_joint_kernel
from logdens.model.draws import evaluate_chunks, pool_chains, stack_scalars, validate_draws
from logdens.model.kernel import Kernel, require_kernel
from logdens.model.label_array import LabelArray
from logdens.model.scope import Scope
from logdens.sampling.batch_sampling import sample_many
from logdens.sampling.transitions.external import SamplerError, SamplerFactory

if TYPE_CHECKING:
    from matplotlib.figure import Figure

type Sampler = Callable[..., Mapping[str, ArrayLike]]

# With fewer simulations, only a grossly biased sampler could fail.
MIN_SIMULATION_COUNT = 20
LOG_LIKELIHOOD = "(log-likelihood)"
# Ten draws for each that is ranked leave little autocorrelation.
_DEFAULT_SAMPLE_OPTIONS: dict[str, Any] = {"chains": 2, "draws": 500}
_SAMPLER_NOTE = (
    "calibrate called sampler(kernel, seed=seed), because sampler accepts the keyword seed. To test a factory for "
    "ld.sample, pass sampler=lambda log_density: factory(log_density)."
)


@dataclass(frozen=True, eq=False, repr=False)
class Calibration(Tabular):
    """The result of `calibrate`.

    Attributes:
        ranks: For each parameter, and for `"(log-likelihood)"`, the ranks of the true values among 99 draws: integers
            from 0 to 99, shaped `(n, ...)`.
        unfitted: The number of data sets that gave no draws.
    """

    ranks: dict[str, np.ndarray]
    unfitted: int
    _tests: dict[str, UniformityTest]

    @property
    def passed(self) -> bool:
        """Whether every data set was fitted and every test passed. An exact sampler fails at most 1% of runs."""
        return not self.problems

    @property
    def problems(self) -> list[str]:
        """A sentence for each quantity that failed, and one for the data sets that could not be fitted."""
        fit_problems = (
            [f"{format_count(self.unfitted, 'simulated data set')} could not be fitted."] if self.unfitted else []
        )
        return fit_problems + [
            f"{name}: {test.diagnosis}." for name, test in self._tests.items() if test.p_value < SIGNIFICANCE_LEVEL
        ]

    def plot(self, names: str | Iterable[str] | None = None) -> "Figure":
        """Plot histograms of the ranks over the acceptance band, and return the Matplotlib figure.

        Args:
            names: The quantities to plot. By default, those that failed and then others, up to the panel limit.
        """
        labels, ranks = stack_scalars({name: array[None] for name, array in self.ranks.items()})
        indices, count = plotting.select_scalars(labels, names), ranks.shape[1]
        if names is None:
            failed = [index for index, label in enumerate(labels) if self._tests[label].p_value < SIGNIFICANCE_LEVEL]
            indices = sorted(list(dict.fromkeys(failed + indices))[: plotting.MAX_PANELS])
        figure, axes = plotting.create_panels(len(indices))
        edges = np.linspace(0, RANKED_DRAW_COUNT + 1, choose_bin_count(count) + 1)
        for index, panel in zip(indices, axes, strict=True):
            test = self._tests[labels[index]]
            has_failed = test.p_value < SIGNIFICANCE_LEVEL
            panel.axhspan(*compute_bin_limits(count, len(labels)), color=plotting.CONTEXT, alpha=0.2, linewidth=0)
            color = plotting.REFERENCE if has_failed else plotting.DRAWS
            panel.hist(ranks[0, :, index], edges.tolist(), color=color, edgecolor="white", alpha=0.85)
            panel.axhline(count / choose_bin_count(count), color="black", linewidth=0.8)
            title = plotting.format_label(labels[index]) + (f"\n{test.diagnosis}" if has_failed else "")
            panel.set_title(title, fontsize="medium")
            panel.set(xlabel="rank of the true value", ylabel="simulations", xlim=edges[[0, -1]])
        return figure

    def _build_table(self) -> Table:
        rows = [
            [name, f"{test.location:+.1f}", f"{test.spread:+.1f}", f"{test.p_value:.2g}"]
            for name, test in self._tests.items()
        ]
        count = len(self.ranks[LOG_LIKELIHOOD]) + self.unfitted
        title = f"Calibration {'passed' if self.passed else 'FAILED'} on {count:,} simulated data sets"
        return Table(["", "location z", "spread z", "adjusted p"], rows, title, self.problems[:10])


@in_float64
def calibrate(
    kernel: Kernel,
    *,
    n: int = 200,
    seed: int | None = None,
    sampler: Sampler | SamplerFactory | None = None,
    **options: Any,
) -> Calibration:
    """Simulate `n` data sets from the prior, fit each, and test that the true values rank uniformly among the draws.

    Args:
        kernel: A model that `simulate` can draw from, with at least one parameter and one likelihood.
        n: The number of data sets, at least 20.
        seed: The random seed.
        sampler: The sampler to test, by default `sample_many` with 2 chains of 500 draws. A function that
            accepts `seed` is called as `sampler(kernel, seed=seed, **options)` and returns `(chains, draws, ...)`
            arrays by name. Any other is a factory, as in `ld.sample`. Draws are thinned evenly to 99, so there should
            be several times as many.
        **options: Passed to the sampler.

    Returns:
        The ranks and the tests of their uniformity.

    Raises:
        ModelError: `kernel` cannot be simulated from, or no data set could be fitted.
        DataError: `sampler` returned fewer than 99 draws, or invalid ones.
    """
    structure, rng = require_kernel(kernel, "calibrate").structure, create_generator(seed)
    n = require_integer("n", n, MIN_SIMULATION_COUNT)
    if sampler is not None and not callable(sampler):
        raise SamplerError(f"sampler must be a function of a kernel and a seed, or of a log-density; got {sampler!r}.")
    if sampler is not None and not _accepts_seed(sampler):
        sampler, options = None, options | {"sampler": sampler}
    true_values = simulate(kernel, n=n, seed=int(rng.integers(2**31)))
    observed = get_joint_kernel(kernel).structure.observed
    if not (structure.parameters and observed):
        raise ModelError("Calibration needs a kernel with at least one parameter and one likelihood.")
    data = {name: _copy_missing_values(true_values[name], kernel.data.get(name)) for name in observed}
    # Simulated data are codes, which must not be looked up as labels.
    labelled = {name: LabelArray(data[name], kernel._levels[name]) for name in data.keys() & kernel._levels.keys()}
    shapes = {name: true_values[name].shape[1:] for name in structure.parameters}
    ranks: dict[str, list[np.ndarray]] = {name: [] for name in [*shapes, LOG_LIKELIHOOD]}
    function = None
    for index, fit in enumerate(_generate_fits(kernel, data | labelled, cast("Sampler | None", sampler), rng, options)):
        if fit is None:
            continue
        if function is None:
            model = _bind_data_set(kernel, data | labelled, index).model
            function = model.stage_query(
                _compute_log_likelihood, {name: model.inputs.data[name] for name in data}, model.example
            )
        values = {
            name: np.concatenate([true_values[name][index][None], _thin_draws(array)])
            for name, array in pool_chains(validate_draws(fit, shapes)).items()
        }
        scores = evaluate_chunks(function.bind({name: array[index] for name, array in data.items()}), values)
        values[LOG_LIKELIHOOD] = np.concatenate([chunk for _, chunk in scores])
        for name, array in values.items():
            # Ties, as on the diagonal of a correlation factor, are broken at random.
            is_tied = np.isclose(array[1:], array[0], rtol=1e-14, atol=0)
            ranks[name].append(np.sum((array[1:] < array[0]) & ~is_tied, axis=0) + rng.integers(is_tied.sum(0) + 1))
    if function is None:
        raise ModelError("None of the simulated data sets could be fitted. Try ld.sample on one from ld.simulate.")
    arrays = {name: np.array(rows) for name, rows in ranks.items()}
    labels, table = stack_scalars({name: array[None] for name, array in arrays.items()})
    return Calibration(arrays, n - table.shape[1], dict(zip(labels, compute_uniformity_tests(table[0]), strict=True)))


def _accepts_seed(function: Callable[..., object]) -> bool:
    parameters = inspect.signature(function).parameters.values()
    return any(parameter.name == "seed" or parameter.kind is parameter.VAR_KEYWORD for parameter in parameters)


def _copy_missing_values(simulated: np.ndarray, observed: np.ndarray | int | None) -> np.ndarray:
    """`simulated` with NaN wherever `observed` is missing."""
    return (
        np.where(np.isnan(observed), np.nan, simulated)
        if observed is not None and np.isnan(observed).any()
        else simulated
    )


def _bind_data_set(kernel: Kernel, data: Mapping[str, np.ndarray], index: int) -> Kernel:
    return kernel.given({name: array[index] for name, array in data.items()})


def _generate_fits(
    kernel: Kernel,
    data: dict[str, np.ndarray],
    sampler: Sampler | None,
    rng: np.random.Generator,
    options: dict[str, Any],
) -> Iterator[Mapping[str, ArrayLike] | None]:
    """Each data set's draws, or None where `sample_many` produced no finite draws."""
    if sampler is not None:
        for index in range(len(next(iter(data.values())))):
            try:
                yield sampler(_bind_data_set(kernel, data, index), seed=int(rng.integers(2**31)), **options)
            except (TypeError, AttributeError) as error:
                error.add_note(_SAMPLER_NOTE)
                raise
        return
    for fit in sample_many(kernel, data, seed=int(rng.integers(2**31)), **(_DEFAULT_SAMPLE_OPTIONS | options)):
        yield fit if all(np.isfinite(fit[name]).all() for name in kernel.structure.parameters) else None


def _thin_draws(draws: np.ndarray) -> np.ndarray:
    if len(draws) < RANKED_DRAW_COUNT:
        raise DataError(
            f"Calibration ranks among {RANKED_DRAW_COUNT} draws, but a fit has only {len(draws)}. Increase draws."
        )
    return draws[np.arange(RANKED_DRAW_COUNT) * len(draws) // RANKED_DRAW_COUNT]


def _compute_log_likelihood(
    scope: Scope, data: Mapping[str, jax.Array], parameters: Mapping[str, jax.Array]
) -> ArrayLike:
    """The total log-likelihood. Its rank detects a sampler that ignores the data, whose parameters rank uniformly."""
    scope.set_parameters({**data, **parameters})
    return sum(scope.compute_total(term) for term in scope.structure.summands if term.name not in parameters)
