"""What `simulate` does when the data differ from the training data, and which such predictions it refuses."""

from collections.abc import Collection
from dataclasses import dataclass, field

import jax
import numpy as np

from logdens.core.errors import DataError, ModelError, format_names
from logdens.model.scope import Inputs
from logdens.results.prediction.forecasting import RECOMPUTE_HINT, Forecast
from logdens.results.prediction.placeholders import find_upstream
from logdens.results.prediction.row_comparison import RowComparison
from logdens.results.prediction.row_dependence import RowAnalysis
from logdens.results.prediction.simulate_inputs import SimulationInputs
from logdens.results.prediction.training_statistics import FrozenTerms, analyze_rows
from logdens.tracing.primitives import get_shape

_MIXING_HINT = (
    "Compute that quantity outside the model and bind it as data, or, to continue a series, pass the training rows "
    f"followed by the new ones. {RECOMPUTE_HINT}"
)
_LATENT_HINT = (
    "For a latent Gaussian process, give the function values a MultivariateNormal prior, which is conditioned on the "
    "training rows. If the rows are the training rows, call ld.simulate(kernel.given(...), dict(fit))."
)
_MIXING_OPERATIONS = {
    "cholesky": "a Cholesky factor",
    "dot_general": "a matrix product over rows",
    "scatter-add": "a sum by group",
    "scan": "a loop over rows",
    "sort": "a sort or a rank",
    "reduce_sum": "a sum or mean over rows that is not a function of data alone",
    "reduce_max": "a maximum or softmax over rows that is not a function of data alone",
}


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Prediction:
    """The changes that new data require in a simulation. The default requires none.

    Attributes:
        frozen: The terms that use training statistics.
        extended_inputs: The training rows followed by the new rows, if any term is conditioned.
        extended_frozen: Like `frozen`, for `extended_inputs`.
        observations: The training data of the conditioned likelihoods.
        conditioned: The likelihoods and priors whose new rows are drawn given their training rows.
        continued: Those of `conditioned` that are time series, whose values begin with the training steps.
    """

    frozen: FrozenTerms | None = None
    extended_inputs: Inputs | None = None
    extended_frozen: FrozenTerms | None = None
    observations: dict[str, np.ndarray] = field(default_factory=dict)
    conditioned: tuple[str, ...] = field(default=(), metadata={"static": True})
    continued: tuple[str, ...] = field(default=(), metadata={"static": True})


class Predictor:
    """Decides how each term is simulated at new rows.

    Args:
        inputs: The new and the training data.
        rows: The model on each of them. The new data need not be validated yet.
        drawn: The parameters that are drawn from their priors.
        is_posterior: Whether other parameters come from draws. If not, there is no fit to be consistent with, so
            only statistics keep their training values.
    """

    def __init__(
        self, inputs: SimulationInputs, rows: RowComparison, drawn: Collection[str], is_posterior: bool
    ) -> None:
        self._inputs, self._rows, self._structure = inputs, rows, inputs.kernel.structure
        self._drawn, self._is_posterior = frozenset(drawn), is_posterior

    def build_prediction(self) -> Prediction:
        """Validate the new data and return what the simulation needs. Raises a `LogdensError` where it is ambiguous."""
        structure = self._structure
        forecast = Forecast(self._inputs, self._rows, self._drawn if self._is_posterior else self._rows.series)
        kept = [name for name in structure.parameters if name not in (*self._drawn, *forecast.names)]
        observed = [name for name in structure.observed if name not in forecast.names]
        latent = [name for name in kept if self._has_row_prior(name)]
        joint = [name for name in observed if self._is_posterior and self._is_joint(name)]
        for name in latent:
            if name not in self._rows.old.outputs or not self._is_joint(name):
                raise self._build_latent_error(name)
        sampled = [*sorted(self._drawn), *latent, *forecast.names, *observed]
        active = [*sampled, *(name for name in structure.derived if name in self._rows.new.outputs)]
        frozen = self._rows.frozen
        self._require_training(frozen.names.intersection(active), active)
        self._validate_data(frozen)
        random_names = {*self._drawn, *latent, *forecast.names, *self._rows.simulated}
        forecast.validate_series(random_names)
        for name in (*latent, *joint):
            self._require_conditionable(name, random_names)
        for name in structure.observed if self._is_posterior else ():
            self._require_no_row_parameter(name, [each for each in kept if each not in latent])
        for name in active if self._is_posterior else ():
            # A derived summary, such as `mean(b * x)`, describes the new rows.
            if name not in (*latent, *joint) and (name in sampled or self._rows.has_row_output(name)):
                self._require_independent_rows(name, frozen)
        extended = self._rows.extended if latent or joint else None
        conditioned = (*latent, *joint, *forecast.names)
        return Prediction(
            frozen if frozen.names else None,
            extended.model.inputs if extended else None,
            self._rows.extended_frozen if extended and self._rows.extended_frozen.names else None,
            {
                name: np.asarray(self._rows.old_data[name], np.float64)
                for name in conditioned
                if name in structure.observed
            },
            conditioned,
            forecast.names,
        )

    def _get_label(self, name: str) -> str:
        term = self._structure.owners.get(name) or self._structure.terms[name]
        return term.label

    def _format_columns(self, name: str) -> str:
        return format_names(self._rows.find_replaced(name))

    def _build_unavailable_error(self, name: str) -> DataError:
        return DataError(
            f"The {self._get_label(name)} depends on all rows of {self._format_columns(name)}, but the training "
            "values are not available. Pass the kernel that was sampled, and the new rows in data=. "
            f"{RECOMPUTE_HINT}"
        )

    def _build_latent_error(self, name: str) -> ModelError:
        return ModelError(
            f"The parameter {name!r} has one element for each training row, so its draws do not apply to the new rows. "
            f"Draw it from its prior with resample={name!r}. {_LATENT_HINT}"
        )

    def _require_training(self, frozen_names: Collection[str], active: Collection[str]) -> None:
        """Raise if a statistic cannot be computed, or if keeping it would discard all the new data."""
        for name in sorted(frozen_names):
            if not self._rows.has_training:
                raise self._build_unavailable_error(name)
            has_effect = self._inputs.replaced - self._rows.row_axes.keys() or self._rows.find_live_arrays(active)
            if name in self._structure.observed and not has_effect and self._rows.find_replaced(name):
                raise ModelError(
                    f"The {self._get_label(name)} reads {self._format_columns(name)} only through a statistic "
                    f"over rows, which keeps its training value, so the new data would have no effect. "
                    f"{RECOMPUTE_HINT}"
                )

    def _validate_data(self, frozen: FrozenTerms) -> None:
        """Run the checks of `Kernel.model`. A statistic of the new rows alone, such as one row's sd, may be invalid."""
        structure, rows = self._structure, self._rows
        has_statistic = frozen.names or any(
            structure.get_dependencies(structure.owners[name]) & rows.simulated for name in structure.parameters
        )
        if has_statistic and rows.old.model.example == rows.new.model.example and self._rows.extended is not None:
            # The new rows come first, so that an error gives their own indices.
            self._rows.concatenate_rows(new_first=True).model  # noqa: B018
        else:
            self._inputs.kernel.model  # noqa: B018

    def _has_row_prior(self, name: str) -> bool:
        """Whether the parameter `name` has an element for each replaced row."""
        shape, term = self._rows.training_shapes[name], self._structure.owners[name]
        has_row_count = not self._rows.row_counts.isdisjoint(shape)
        if shape != get_shape(self._rows.new.parameters[name]):
            return bool(self._rows.find_replaced(name) or self._rows.count_names.intersection(term.function.names))
        if term.raw:
            return has_row_count and bool(self._structure.get_dependencies(term) & self._rows.row_axes.keys())
        dependence = self._rows.get_dependence(name)
        return bool(dependence.axes) and dependence.reads_rows and (has_row_count or not dependence.mixed_by)

    def _is_joint(self, name: str) -> bool:
        """Whether the replaced rows lie along an event axis of the distribution `name`."""
        old, new = self._rows.old.outputs[name]["shapes"], self._rows.new.outputs[name]["shapes"]
        if not old.event or not self._rows.find_replaced(name):
            return False
        if old.event != new.event:
            return True
        row_counts = self._rows.row_counts.intersection(old.event)
        is_pairwise = any(
            len({axis for axis, _ in dependence.axes}) > 1 and not dependence.mixed_by
            for dependence in map(self._rows.analysis.__getitem__, self._rows.old.get_arguments(name))
        )
        return bool(row_counts) and (is_pairwise or row_counts.isdisjoint(old.batch))

    def _require_conditionable(self, name: str, random_names: set[str]) -> None:
        """Raise unless the model on training and new rows together is one normal or Student's t distribution."""
        if not self._rows.has_training:
            raise self._build_unavailable_error(name)
        is_observed = name in self._structure.observed
        if not self._rows.old.outputs[name]["moments"]:
            reason = (
                "that is implemented only for an unmasked MultivariateNormal, MultivariateStudentT or tinygp process"
            )
        elif is_observed and (name not in self._inputs.training or np.isnan(self._rows.old_data[name]).any()):
            reason = f"the training values of {name!r} are not all bound"
        elif upstream := sorted(find_upstream(self._structure, name) & random_names - {name}):
            reason = f"it also depends on {format_names(upstream)}, whose training values are not kept"
        elif self._rows.extended is None:
            reason = (
                "the model cannot be evaluated on the training and new rows together, as when an array has a fixed size"
            )
        elif not self._rows.is_consistent(name, "moments") or not self._rows.is_exchangeable(name):
            reason = "its mean or covariance for a pair of rows depends on their order or on the other rows"
        else:
            return
        hint = RECOMPUTE_HINT if is_observed else f"To draw it from its prior instead, pass resample={name!r}."
        raise ModelError(
            f"The {self._get_label(name)} is a joint distribution over the rows of {self._format_columns(name)}, "
            f"so new rows must be conditioned on the training rows, but {reason}. {hint}"
        )

    def _require_no_row_parameter(self, name: str, kept: Collection[str]) -> None:
        """Raise if the likelihood `name` pairs new rows with the elements of a kept parameter by position."""
        upstream, new = find_upstream(self._structure, name), self._rows.new_data
        unchanged = upstream.intersection(new) - self._inputs.replaced - set(self._structure.observed)
        # A column that stays bound identifies the rows as the training rows.
        counts = self._rows.row_counts - {size for each in unchanged for size in np.shape(new[each])[:1]}
        for parameter in sorted(upstream.intersection(kept)):
            axes = [
                axis for axis, size in enumerate(self._rows.training_shapes[parameter]) if size in counts and size > 1
            ]
            if not axes:
                continue
            analysis = analyze_rows(self._rows.old, {parameter: axes}, self._rows.simulated, (), follow_lookups=False)
            is_aligned = self._find_trailing_axes(name, analysis) & self._find_trailing_axes(name, self._rows.analysis)
            if is_aligned and self._rows.get_dependence(name).reads_rows:
                raise ModelError(
                    f"The {self._get_label(name)} uses one element of {parameter!r} for each training row, so the "
                    f"draws of {parameter!r} do not apply to new rows. Draw it from its prior with "
                    f"resample={parameter!r}. {_LATENT_HINT}"
                )

    def _find_trailing_axes(self, name: str, analysis: RowAnalysis) -> set[int]:
        """The row axes of the arguments of `name`, counted from the last, as broadcasting aligns them."""
        arguments = self._rows.old.get_arguments(name)
        return {axis - len(get_shape(atom)) for atom in arguments for axis, _ in analysis[atom].axes}

    def _require_independent_rows(self, name: str, frozen: FrozenTerms) -> None:
        """Raise if the distribution of a new row depends on which other rows are predicted with it."""
        dependence, replaced = self._rows.get_dependence(name), self._rows.find_replaced(name)
        if dependence.needs_origin and not self._rows.has_training:
            raise self._build_unavailable_error(name)
        for each in replaced if dependence.needs_origin else ():
            if not np.array_equal(np.asarray(self._rows.old_data[each])[0], np.asarray(self._rows.new_data[each])[0]):
                raise DataError(
                    f"The {self._get_label(name)} solves an ODE from the first row of {each!r}, which was "
                    f"{np.asarray(self._rows.old_data[each])[0]} in the training data. "
                    f"Start the new {each!r} with that value."
                )
        if dependence.mixed_by is None and name not in frozen.position_dependent:
            return
        resampled = self._drawn.intersection(find_upstream(self._structure, name))
        # A non-centered latent process whose innovations are resampled is a draw from its prior, as requested.
        if dependence.mixed_by == "cholesky" and any(
            self._rows.row_counts.intersection(self._rows.training_shapes[each]) for each in resampled
        ):
            return
        if not self._rows.has_training:
            raise self._build_unavailable_error(name)
        if self._rows.is_continuation(name) or self._rows.is_consistent(name, "arguments"):
            return
        operation = (
            "the row index or the row count"
            if dependence.mixed_by is None
            else _MIXING_OPERATIONS.get(dependence.mixed_by, dependence.mixed_by)
        )
        hint = _LATENT_HINT if dependence.mixed_by == "cholesky" else _MIXING_HINT
        if name in self._structure.derived:
            hint += f" If nothing needs {name!r}, pass kernel.without({name!r})."
        raise ModelError(
            f"The {self._get_label(name)} makes one row depend on the other rows of {format_names(replaced)}, through "
            f"{operation}, so its value at new rows is ambiguous. {hint}"
        )
