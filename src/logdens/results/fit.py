"""The draws of a sampler, with their diagnostics, exports and persistence."""

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np
import numpy.typing as npt

from logdens.core.archive import PathLike, create_corruption_error, read_archive, write_archive
from logdens.core.errors import DataError, suggest_name, warn
from logdens.core.options import require_integer
from logdens.core.tables import MAX_ROWS, Table, Tabular, format_count
from logdens.model.axis_labels import find_axis_labels
from logdens.model.bound import Model
from logdens.model.draws import (
    flatten_elements,
    require_aligned,
    require_chain_axis,
    require_shape,
    split_draws,
)
from logdens.model.kernel import Kernel, require_kernel
from logdens.model.trees import Trees, attach_trees, describe_trees, expand_names, restore_trees
from logdens.results import problems as rules
from logdens.results.angles import unwrap_angles
from logdens.results.diagnostics import Diagnostics, compute_diagnostics, compute_statistics
from logdens.results.elements import Labels, find_element, get_row_names
from logdens.results.evaluate import apply
from logdens.results.evidence import TemperingEvidence
from logdens.results.export import build_data_tree
from logdens.results.prediction.apply import apply_at_data
from logdens.results.probabilities import count_states
from logdens.results.provenance import Provenance, require_same_posterior, to_json_label
from logdens.results.summary import QuantitySummary, Summary, get_column_names

if TYPE_CHECKING:
    import xarray
    from matplotlib.figure import Figure

FORMAT_VERSION = 1


class Continuation(Protocol):
    """The state in which a sampler left its chains."""

    def extend_fit(self, fit: "Fit", draw_count: int, progress: bool | None) -> "Fit":
        """Return `fit`, whose chains these are, with `draw_count` more draws in each."""


@dataclass(frozen=True, eq=False, repr=False)
class Fit(Tabular, Mapping[str, np.ndarray]):
    """A mapping from each parameter and derived quantity to its draws, shaped `(chains, draws, ...)`.

    `ld.sample` returns one, and `Fit(draws)` wraps any other sampler's mapping of draws. The keys name the leaves of
    a pytree by path, as in `"net.layers.0"`, and `fit["net"]` is the tree of their draws.

    Attributes:
        draws: The arrays, by name.
        stats: What the sampler recorded, each `(chains, draws)`: `"diverging"`, `"energy"`, `"num_steps"` and so on.
        gradient_calls: The number of gradient evaluations, warm-up included.
        parameters: The names that were sampled, as opposed to derived. `ok` and `problems` cover these.
        kernel: The kernel that was sampled, if known.
        settings: The sampler's options.
        chains: The number of chains. Pass it to confirm that the first axis of `draws` indexes chains.
        superchains: If not None, chain `c` began at initial point `c % superchains`, and R-hat is nested.
        known_problems: The problems that the sampler itself found.
        continuation: What `extend` needs. It is not saved or pickled.

    Raises:
        DataError: The arrays do not share their first two axes, or have no chain axis.
    """

    draws: Mapping[str, np.ndarray]
    stats: Mapping[str, np.ndarray] = field(default_factory=dict)
    _: KW_ONLY
    gradient_calls: int = 0
    parameters: Sequence[str] = ()
    kernel: Kernel | None = None
    settings: Mapping[str, Any] = field(default_factory=dict)
    chains: int | None = None
    superchains: int | None = None
    known_problems: Sequence[str] = ()
    continuation: Continuation | None = None

    __eq__ = object.__eq__
    __hash__ = object.__hash__

    def __post_init__(self) -> None:
        structure = self.kernel.structure if isinstance(self.kernel, Kernel) else None
        mapping, trees = split_draws(self.draws, structure.owners if structure else ())
        draws, stats = ({name: np.asarray(array) for name, array in part.items()} for part in (mapping, self.stats))
        require_aligned(draws)
        chain_count = len(next(iter(draws.values())))
        if self.chains not in (None, chain_count):
            raise DataError(f"chains is {self.chains}, but the first axis of the draws has length {chain_count}.")
        has_named_chains = any("chain" in getattr(array, "dims", ()) for array in mapping.values())
        if not (self.chains or stats or self.superchains or has_named_chains or isinstance(mapping, Fit)):
            if self.kernel is None:
                require_chain_axis(draws)
            else:
                for name, shape in require_kernel(self.kernel, "Fit").parameters.items():
                    if name not in draws:
                        raise DataError(f"The draws lack the kernel's parameter {name!r}. {suggest_name(name, draws)}")
                    require_shape(name, draws[name], shape)
        draws = attach_trees(draws, trees | (structure.trees if structure else {}))
        vars(self).update(draws=draws, stats=stats, parameters=tuple(self.parameters or draws), chains=chain_count)

    def __getstate__(self) -> dict[str, Any]:
        """A kernel's functions cannot be pickled, so a pickle or a copy keeps what a saved file does."""
        persistent = {"labels": self.labels, "known_problems": self._persistent_problems, "provenance": self.provenance}
        return vars(self) | persistent | {"kernel": None, "_model": None, "continuation": None}

    def __getitem__(self, name: str) -> Any:
        if name not in self:
            raise KeyError(f"The fit has no {name!r}. {suggest_name(str(name), [*self.draws, *self.trees])}")
        return self.draws[name]

    def __contains__(self, name: object) -> bool:
        return name in self.draws or name in self.trees

    def __iter__(self) -> Iterator[str]:
        return iter(self.draws)

    def __len__(self) -> int:
        return len(self.draws)

    @property
    def trees(self) -> Trees:
        """The structure of each parameter that is a pytree, by name."""
        return getattr(self.draws, "trees", {})

    @property
    def shape(self) -> tuple[int, int]:
        """The number of chains, and of draws in each."""
        chains, draws = next(iter(self.draws.values())).shape[:2]
        return chains, draws

    @property
    def ok(self) -> bool:
        """Whether there are no `problems`. This covers the sampler, not how well the model fits the data."""
        return not self.problems

    @property
    def problems(self) -> list[str]:
        """Every reason not to trust the draws, each as a sentence with its fix. Computed when first asked for.

        The reasons are an improper posterior, divergences, draws that are not finite or never moved, a rank-normalized
        R-hat above 1.01, too few effective draws, a saturated tree depth, and a low E-BFMI.
        """
        if self.settings.get("is_exact"):
            return []
        diagnostics = {name: self._get_diagnostics(name) for name in self.parameters}
        return [
            *self._persistent_problems,
            *rules.check_divergences(self.stats, self.settings),
            *rules.check_values(self._parameter_draws),
            *rules.check_diagnostics(diagnostics, self.shape, self.superchains),
            *self._check_min_ess(),
            *rules.check_trajectories(self.stats, self._max_tree_depth),
        ]

    @property
    def evidence(self) -> TemperingEvidence | None:
        """After tempering, `.log_z` and its standard `.error`, which `ld.compare` takes. Otherwise None."""
        if not (tempered := self.settings.get("tempered")):
            return None
        error = np.inf if self._persistent_problems else tempered["error"]
        return TemperingEvidence(self.kernel, tempered["log_z"], error)

    def quick_problems(self) -> list[str]:
        """The problems that are cheap to detect: divergences, and a split R-hat that clearly fails."""
        if self.settings.get("is_exact"):
            return []
        problems = rules.check_divergences(self.stats, self.settings) + rules.check_quick_rhat(
            self._parameter_draws, self.superchains
        )
        return [*self.known_problems, *problems, *self._check_min_ess()]

    def find_lowest_ess(self) -> tuple[str, float]:
        """The name and the value of the lowest bulk or tail ESS among the parameters, integrated ones included."""
        names = self.parameters if self._model is None else self._model.structure.parameters
        return rules.find_lowest_ess(
            {name: self._get_diagnostics(name) for name in names if name in self and not self._is_discrete(name)}
        )

    def extend(self, draws: int, *, progress: bool | None = None) -> "Fit":
        """Return a new `Fit` with `draws` more draws per chain, continuing where the chains stopped.

        Args:
            draws: The number of draws to add to each chain. There is no further warm-up.
            progress: As in `ld.sample`.

        Raises:
            DataError: The fit has no chains to continue, as after loading or pickling.
        """
        draws = require_integer("draws", draws)
        if self.continuation is None:
            raise DataError(
                "This fit has no chains to continue: the sampler's state is not saved, pickled or copied, and only a "
                "run of Markov chains has one. Call ld.sample with more draws; with checkpoint= it resumes a saved run."
            )
        fit = self.continuation.extend_fit(self, draws, progress)
        fit.warn()
        return fit

    def warn(self) -> None:
        """Issue one `LogdensWarning` that lists the quick problems, if there are any."""
        if problems := self.quick_problems():
            warn(" ".join([*problems, "See fit.problems for the full diagnostics."]))

    @functools.cached_property
    def labels(self) -> Mapping[str, tuple[Labels | None, ...]]:
        """For each quantity that a column or a design frame labels: each axis's `.name` and `.levels`, or None."""
        if self.kernel is None or self._model is None:
            return {}
        return {
            name: tuple(axis and Labels(axis.name, tuple(map(to_json_label, axis.levels))) for axis in axes)
            for name, axes in find_axis_labels(self.kernel.structure, self._model.inputs, self.kernel._sources).items()
            if name in self
        }

    def summary(
        self, names: str | Iterable[str] | None = None, *, quantiles: Sequence[float] = (0.05, 0.5, 0.95)
    ) -> Summary:
        """Tabulate each scalar's posterior mean, sd and quantiles, beside its MCSE, ESS and R-hat.

        Args:
            names: Quantities such as `"beta"`, or elements such as `"beta[0]"`. The default is all quantities.
            quantiles: The probabilities of the quantile columns.

        Raises:
            DataError: `quantiles` is not a list of probabilities.
            KeyError: The fit has no quantity or element of one of the `names`.
        """
        names = list(self.draws if names is None else dict.fromkeys(expand_names(names, self.draws)))
        if np.ndim(quantiles) != 1 or not all(0 <= probability <= 1 for probability in quantiles):
            raise DataError(f"quantiles must be a list of probabilities between 0 and 1, not {quantiles}.")
        quantiles = sorted(set(quantiles))
        quantities = self._summarize_quantities(names, quantiles)
        notes = [f"Problem: {problem}" for problem in self.problems]
        if tempered := self.settings.get("tempered"):
            notes[:0] = tempered["notes"]
        if forms := self.settings.get("transported"):
            listed = ", ".join(f"{name} ({form})" for name, form in forms.items())
            notes.insert(0, f"Sampled in standardized coordinates: {listed}.")
        if methods := self.settings.get("integrated"):
            notes.insert(0, f"Integrated out, then drawn from the exact conditional: {', '.join(methods)}.")
        if angles := self.settings.get("angles"):
            notes.insert(0, f"Angles, summarized within pi of their circular mean: {', '.join(angles)}.")
        return Summary(quantities, get_column_names(quantiles), self._title, notes, self.trees)

    def apply(self, function: Callable[..., Any], *, data: Any = None, seed: int | None = None) -> Any:
        """Evaluate a JAX function of one draw at every draw; the result is shaped `(chains, draws, ...)`.

        Args:
            function: Its argument names select parameters, derived quantities or data, as those of a term do. It
                returns an array, or a dict or tuple of arrays. The argument `a_b` selects a name such as `"a/b"`.
            data: A mapping or a data frame that replaces bound data, or adds some that only `function` takes. The
                model's quantities are computed on it as in `ld.simulate`.
            seed: The random seed, for the effects of new groups and the values of a latent process at new rows.

        Raises:
            ModelError: An argument name is unknown, an index is out of range, or `function` cannot be traced.
        """
        if data is not None:
            return apply_at_data(function, self, self.kernel, data, seed)
        return apply(function, self.draws, self._model)

    def to_arviz(
        self, *, log_likelihood: bool = True, posterior_predictive: Mapping[str, npt.ArrayLike] | None = None
    ) -> "xarray.DataTree":
        """Export the draws with their labels, the sample statistics, the log prior and the observed data, for ArviZ.

        Args:
            log_likelihood: Whether to include the pointwise log-likelihood, which takes 8 bytes for each row and draw.
            posterior_predictive: The result of `ld.simulate(kernel, fit)`.

        Raises:
            DataError: A quantity is named "chain" or "draw", or `posterior_predictive` is not `(chains, draws, ...)`.
            LogdensError: The log-likelihood would exceed the memory.
        """
        stats = dict(self.stats)
        if self._max_tree_depth is not None and "num_steps" in stats:
            # A tree of depth d has from 2**(d - 1) to 2**d - 1 steps.
            stats["tree_depth"] = np.frexp(stats["num_steps"])[1].astype(int)
        return build_data_tree(self.draws, stats, self.labels, self.kernel, log_likelihood, posterior_predictive)

    def plot(self, names: str | Iterable[str] | None = None) -> "Figure":
        """Plot each scalar's trace beside its prior and posterior.

        Args:
            names: Quantities such as `"beta"` or elements such as `"beta[0]"`. The default is up to 12 parameters.
        """
        from logdens.results.plotting import plot_draws

        draws = self._parameter_draws if names is None else self.draws
        return plot_draws(draws, self.labels, self.stats.get("diverging"), self._model, names)

    def plot_pairs(self, names: str | Iterable[str] | None = None) -> "Figure":
        """Plot the draws of each pair of scalars against each other, with divergent transitions marked.

        Args:
            names: Quantities or elements, as for `plot`, with 2 to 12 scalars in all. By default, up to 6 parameters.

        Raises:
            DataError: A name is unknown, or there are too few or too many scalars.
        """
        from logdens.results.plotting import plot_pairs

        draws = self._parameter_draws if names is None else self.draws
        return plot_pairs(draws, self.labels, self.stats.get("diverging"), names)

    def save(self, path: PathLike) -> None:
        """Write everything but the kernel to one `.npz` file at exactly `path`, atomically. `ld.load` reads it."""
        contents = {
            "parameters": self.parameters,
            "gradient_calls": self.gradient_calls,
            "settings": dict(self.settings),
            "superchains": self.superchains,
            "known_problems": self._persistent_problems,
            "labels": self.labels,
            "trees": describe_trees(self.trees),
            "data": self.provenance and self.provenance.data_digests,
            "model": self.provenance and self.provenance.to_json(),
        }
        arrays = {f"{part}/{name}": array for part in ("draws", "stats") for name, array in vars(self)[part].items()}
        write_archive(path, "fit", FORMAT_VERSION, contents, arrays)

    @functools.cached_property
    def _model(self) -> Model | None:
        """The model of everything that the fit holds, integrated effects included, or None."""
        if self.kernel is None:
            return None
        integrals = self.kernel.structure.integrals
        return (self.kernel.without(*integrals) if integrals else self.kernel).model

    @property
    def _parameter_draws(self) -> dict[str, np.ndarray]:
        return {name: self[name] for name in self.parameters}

    @functools.cached_property
    def _persistent_problems(self) -> list[str]:
        """The problems that the draws and statistics alone do not show, and that a saved file must therefore hold."""
        from logdens.optimization.improper import diagnose_improper_posterior

        has_finite_draws = any(np.isfinite(array).any() for array in self._parameter_draws.values())
        improper = (
            diagnose_improper_posterior(self.kernel, self._parameter_draws)
            if self.kernel is not None and has_finite_draws
            else None
        )
        return list(dict.fromkeys(filter(None, [improper, *self.known_problems])))

    @functools.cached_property
    def provenance(self) -> Provenance | None:
        """The identity of the model and the data that were sampled, or None if no kernel was ever known."""
        return None if self.kernel is None else Provenance(self.kernel, self.draws)

    @functools.cached_property
    def _diagnostics_cache(self) -> dict[str, Diagnostics]:
        return {}

    @property
    def _title(self) -> str:
        return f"{format_count(self.shape[0], 'chain')} of {format_count(self.shape[1], 'draw')}"

    @property
    def _max_tree_depth(self) -> int | None:
        """The limit of NUTS, or None if another sampler made the draws."""
        return None if self.settings.get("sampler") else self.settings.get("max_tree_depth")

    def _check_min_ess(self) -> list[str]:
        min_ess = self.settings.get("min_ess")
        return [] if min_ess is None else rules.check_min_ess(*self.find_lowest_ess(), min_ess, self.shape[1])

    def _summarize_quantities(self, names: Sequence[str], quantiles: Sequence[float]) -> dict[str, QuantitySummary]:
        compute = functools.partial(
            compute_statistics, probabilities=quantiles, superchains=self.superchains, runs=self.stats.get("run")
        )
        quantities = {}
        for name in names:
            if name in self:
                array = self._get_summarized_draws(name)
                rows = get_row_names(name, self[name].shape[2:], self.labels.get(name, ()))
            else:
                element = find_element(name, self.draws, self.labels)
                array, rows = flatten_elements(self._get_summarized_draws(element.name)), [element.title]
                array = array[..., element.flat_index]
            states = count_states(array) if self._is_discrete(name if name in self else element.name) else None
            quantities[name] = QuantitySummary(array, rows, compute, states)
        is_short = sum(len(quantity.rows) for quantity in quantities.values()) <= MAX_ROWS
        for name, quantity in quantities.items():
            # `problems` needs the diagnostics of every parameter, and the other columns share their sort.
            if is_short or name in self.parameters:
                *_, ess_bulk, ess_tail, rhat = quantity.compute_values()
                self._diagnostics_cache[name] = Diagnostics(rhat, ess_bulk, ess_tail)
        return quantities

    def _is_discrete(self, name: str) -> bool:
        return name in (self.settings.get("integrated") or ()) and self[name].dtype.kind == "i"

    def _get_diagnostics(self, name: str) -> Diagnostics:
        if name not in self._diagnostics_cache:
            draws = self._get_summarized_draws(name)
            self._diagnostics_cache[name] = compute_diagnostics(draws, self.superchains, self.stats.get("run"))
        return self._diagnostics_cache[name]

    def _get_summarized_draws(self, name: str) -> np.ndarray:
        return unwrap_angles(self[name]) if name in self.settings.get("angles", ()) else self[name]

    def _build_table(self) -> Table:
        kinds = {
            name: "parameter" if name in self.parameters or self._is_discrete(name) else "derived" for name in self
        }
        rows = [[name, kinds[name], str(array.shape[2:])] for name, array in self.items()]
        notes = [f"Problem: {problem}" for problem in self.quick_problems()]
        return Table(["", "kind", "shape"], rows, f"Fit: {self._title}", [*notes, "See .summary() and .problems."])


def load(path: PathLike, kernel: Kernel | None = None) -> Fit:
    """Read a fit that `Fit.save` wrote.

    Args:
        path: The file, which holds no code and no data.
        kernel: The kernel that was sampled, for what needs it: the observed data and log-likelihood in `to_arviz`, the
            prior in `plot`, and data in `apply`.

    Raises:
        DataError: The file is damaged or from a newer logdens, or `kernel` is of another model or other data.
    """
    contents, arrays = read_archive(path, "fit", FORMAT_VERSION)
    try:
        parts: dict[str, dict[str, np.ndarray]] = {"draws": {}, "stats": {}}
        for key, array in arrays.items():
            part, _, name = key.partition("/")
            parts[part][name] = array
        parts["draws"] = restore_trees(parts["draws"], contents.get("trees", {}))
        fields = ("parameters", "gradient_calls", "settings", "superchains", "known_problems")
        chain_count = len(parts["draws"][contents["parameters"][0]])
        fit = Fit(parts["draws"], parts["stats"], chains=chain_count, **{name: contents[name] for name in fields})
        labels = {
            name: tuple(axis and Labels(axis[0], tuple(axis[1])) for axis in axes)
            for name, axes in contents["labels"].items()
        }
        shapes = {name: fit[name].shape[2:] for name in fit.parameters}
        if contents["data"] is not None:
            vars(fit).update(provenance=Provenance.from_json(contents["data"], contents.get("model")))
    except (AttributeError, DataError, IndexError, KeyError, TypeError, ValueError) as error:
        raise create_corruption_error(path, "fit", error) from error
    if kernel is not None:
        expected = dict(require_kernel(kernel, "load").parameters)
        if not expected.items() <= {name: array.shape[2:] for name, array in fit.items()}.items():
            raise DataError(f"The kernel has parameters shaped {expected}, but the saved fit has {shapes}.")
        require_same_posterior(fit, kernel, "load")
        fit = replace(fit, kernel=kernel)
    vars(fit).update(labels=labels)
    return fit
