"""`compare_samplers`: the efficiency and the correctness of several samplers on one posterior."""

import functools
import time
import warnings
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from logdens.checks.check import Check, InconclusiveError, check
from logdens.core import plotting
from logdens.core.errors import ImproperError, LogdensWarning, NormalizationError, format_names
from logdens.core.options import require_integer
from logdens.core.precision import in_float64
from logdens.core.tables import Table, Tabular, format_rounded
from logdens.evidence.posterior import Posterior
from logdens.model.draws import DrawsLike
from logdens.model.kernel import Kernel, require_kernel
from logdens.results.fit import Fit
from logdens.results.problems import check_values
from logdens.sampling.options import OptionError, SamplerOptions
from logdens.sampling.sample import get_sampled_density, sample
from logdens.sampling.transitions.external import SamplerError, SamplerFactory

if TYPE_CHECKING:
    from matplotlib.figure import Figure

BASELINE = "NUTS"
# The options of `sample` that would give the samplers different run lengths, or no Markov chains.
_EXCLUDED_OPTIONS = ("sampler", "min_ess", "checkpoint", "tempering")
_STATUS_COLORS = {"passed": plotting.DRAWS, "FAILED": plotting.REFERENCE}

type _Reference = DrawsLike | Posterior | None


@dataclass(frozen=True, eq=False)
class SamplerResult:
    """How one sampler did. Warm-up and compilation count neither in the time nor in the gradients.

    Attributes:
        fit: Its draws.
        ess: The lowest bulk or tail effective sample size among the parameters.
        seconds: The wall-clock time of the draws.
        gradient_calls: The evaluations of the log-density for the draws, with or without the gradient.
        check: The result of `ld.check`, or None if it could not be run.
        status: "passed", "FAILED", "inconclusive" for too few effective draws, or "reference" for NUTS if the others
            are checked against it.
        note: The reason for any status but "passed".
    """

    fit: Fit
    ess: float
    seconds: float
    gradient_calls: int
    check: Check | None
    status: str
    note: str

    @property
    def passed(self) -> bool:
        return self.status == "passed"

    @property
    def ess_per_second(self) -> float:
        return self.ess / self.seconds

    @property
    def ess_per_gradient(self) -> float:
        return self.ess / max(1, self.gradient_calls)


@dataclass(frozen=True, eq=False, repr=False)
class SamplerComparison(Tabular, Mapping[str, SamplerResult]):
    """A mapping from each sampler's name to its `SamplerResult`, starting with "NUTS"."""

    results: Mapping[str, SamplerResult]

    def __getitem__(self, name: str) -> SamplerResult:
        return self.results[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self.results)

    def __len__(self) -> int:
        return len(self.results)

    def plot(self) -> "Figure":
        """Plot each sampler's ESS per second and per gradient as bars, coloured by the result of the check."""
        figure, axes = plotting.create_panels(2, size=(4.6, 1.4 + 0.5 * len(self)))
        for panel, field in zip(axes, ("ess_per_second", "ess_per_gradient"), strict=True):
            for index, result in enumerate(self.values()):
                value, color = getattr(result, field), _STATUS_COLORS.get(result.status, plotting.CONTEXT)
                bars = panel.barh(index, value, color=color, label=f"check: {result.status}")
                panel.bar_label(bars, [_format_rate(value)], padding=3)
            names = [plotting.format_label(str(name)) if panel is axes[0] else "" for name in self]
            panel.set_yticks(range(len(self)), names)
            panel.set_xlabel(field.replace("_", " ").replace("ess", "ESS"))
            panel.margins(x=0.3)
            panel.invert_yaxis()
        plotting.add_legend(figure)
        return figure

    def _build_table(self) -> Table:
        baseline, rows = self[BASELINE], []
        for name, result in self.items():
            rates = result.ess_per_second, result.ess_per_second / baseline.ess_per_second, result.ess_per_gradient
            acceptance = format_rounded(result.fit.stats["accept_prob"].mean(), 0.1)
            rows.append([str(name), f"{result.ess:,.0f}", *map(_format_rate, rates), acceptance, result.status])
        notes = [f"{name}: {result.note}" for name, result in self.items() if result.note]
        notes.append("ESS is the lowest bulk or tail value of any parameter. Warm-up and compilation are not counted.")
        header = ["", "ESS", "per second", "vs NUTS", "per gradient", "acceptance", "check"]
        return Table(header, rows, f"Samplers: {baseline.fit._title} each", notes)


@in_float64
def compare_samplers(
    kernel: Kernel,
    samplers: Mapping[str, SamplerFactory],
    *,
    draws: int = 5000,
    seed: int | None = None,
    reference: _Reference = None,
    **options: Any,
) -> SamplerComparison:
    """Run NUTS and each of `samplers` from the same warm-up, time them, and test their draws with `ld.check`.

    Args:
        kernel: The model, with all its data bound.
        samplers: By name, what `ld.sample` takes as `sampler`.
        draws: The number of draws per chain. More draws expose a smaller bias.
        seed: The random seed of every run.
        reference: As in `ld.check`. The default is its own reference, or the draws of NUTS where it has none.
        **options: Further options of `ld.sample`, such as `chains` and `thin`.

    Raises:
        LogdensError: `samplers` or an option is invalid, or a sampler cannot be traced.
    """
    get_sampled_density(require_kernel(kernel, "compare_samplers"))
    if not isinstance(samplers, Mapping) or not samplers or BASELINE in samplers or None in samplers.values():
        raise OptionError(
            f'samplers must be a non-empty dict of functions by name, such as {{"mala": factory}}, without the name '
            f"{BASELINE!r} of the baseline."
        )
    if excluded := [name for name in _EXCLUDED_OPTIONS if name in options]:
        raise OptionError(f"compare_samplers does not take {format_names(excluded)}; it runs chains of equal length.")
    draws = require_integer("draws", draws, 2)
    start = functools.partial(sample, kernel, seed=SamplerOptions(seed).seed, draws=1, tempering=False, **options)
    with warnings.catch_warnings():
        # Each result's note reports what matters, and `fit.problems` the rest.
        warnings.simplefilter("ignore", LogdensWarning)
        # Every sampler is traced and compiled before any is timed.
        started = {name: _start_sampler(start, name, factory) for name, factory in samplers.items()}
        started = {BASELINE: start()} | started
        runs = {name: _time_draws(fit, draws - 1, options.get("progress")) for name, fit in started.items()}
    verdicts = {}
    try:
        verdicts[BASELINE] = _check_draws(kernel, runs[BASELINE][0], reference)
    except ImproperError:
        raise
    except NormalizationError:
        reference = runs[BASELINE][0]
        caveat = f" They are not reliable. {reference.problems[0]}" if reference.problems else ""
        note = f"Quadrature and tempered SMC fail, so the others are checked against these draws.{caveat}"
        verdicts[BASELINE] = None, "reference", note
    verdicts |= {name: _check_draws(kernel, runs[name][0], reference) for name in samplers}
    return SamplerComparison(
        {
            name: SamplerResult(fit, fit.find_lowest_ess()[1], seconds, gradient_calls, *verdicts[name])
            for name, (fit, seconds, gradient_calls) in runs.items()
        }
    )


def _start_sampler(start: Callable[..., Fit], name: str, factory: SamplerFactory) -> Fit:
    try:
        return start(sampler=factory)
    except SamplerError as error:
        raise SamplerError(f"In samplers[{name!r}]: {error}") from error


def _time_draws(fit: Fit, draw_count: int, progress: bool | None) -> tuple[Fit, float, int]:
    """Return `fit` with `draw_count` more draws, and the seconds and the gradient evaluations that they took."""
    assert fit.continuation is not None
    start_time = time.perf_counter()
    extended = fit.continuation.extend_fit(fit, draw_count, progress)
    return extended, time.perf_counter() - start_time, extended.gradient_calls - fit.gradient_calls


def _check_draws(kernel: Kernel, fit: Fit, reference: _Reference) -> tuple[Check | None, str, str]:
    """Return the last three fields of a `SamplerResult`."""
    if problems := check_values({name: fit[name] for name in fit.parameters}):
        return None, "FAILED", problems[0]
    try:
        result = check(kernel, fit, reference)
    except InconclusiveError as error:
        return None, "inconclusive", str(error)
    return result, "passed" if result.passed else "FAILED", " ".join(result.problems)


def _format_rate(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
