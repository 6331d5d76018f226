"""Which time series `simulate` continues beyond their training length, and which such forecasts it refuses."""

from collections.abc import Collection

import numpy as np

from logdens.core.errors import ModelError, format_names
from logdens.results.prediction.conditioning import SERIES_FAMILIES
from logdens.results.prediction.placeholders import find_upstream
from logdens.results.prediction.row_comparison import RowComparison
from logdens.results.prediction.simulate_inputs import SimulationInputs
from logdens.tracing.jaxprs import find_ancestors

_EXTENSION_HINT = "Pass the whole length, or the training rows followed by the new ones."
RECOMPUTE_HINT = "To treat the new data as a separate data set, call ld.simulate(kernel.given(...), dict(fit))."


class Forecast:
    """The time series of a posterior simulation whose steps differ from their training steps.

    Args:
        inputs: The new and the training data.
        rows: The model on each of them.
        drawn: The parameters that are drawn from their priors, and so are not continued.

    Attributes:
        names: The priors and likelihoods to continue from their last values.
    """

    def __init__(self, inputs: SimulationInputs, rows: RowComparison, drawn: Collection[str]) -> None:
        self._inputs, self._rows, self._structure, self._drawn = inputs, rows, inputs.kernel.structure, frozenset(drawn)
        self.names = tuple(name for name in rows.series if name not in drawn and self._has_new_steps(name))

    def _has_new_steps(self, name: str) -> bool:
        """Whether the series `name` changes length, or reads a replaced array that has one row for each step."""
        old, new = self._rows.old.outputs[name]["shapes"], self._rows.new.outputs[name]["shapes"]
        if self._rows.old is self._rows.new and find_upstream(self._structure, name) & self._inputs.replaced:
            raise self._create_error(name, "the model cannot be evaluated on its training data", RECOMPUTE_HINT)
        row_counts = {
            np.shape(self._rows.new_data[each])[self._rows.row_axes[each][0]] for each in self._rows.find_replaced(name)
        }
        return old.event != new.event or not row_counts.isdisjoint(new.event)

    def validate_series(self, random_names: Collection[str]) -> None:
        """Raise a `ModelError` unless the longer model, restricted to the training steps, is the model of the fit.

        `random_names` are the parameters and data that are simulated.
        """
        for name in self.names:
            self._require_continuable(name, set(random_names) - set(self.names))
        for name in (*sorted(self._drawn), *self._structure.observed):
            sources = sorted(find_upstream(self._structure, name).intersection(self.names))
            # The mask of a likelihood does not affect its draws, and may be computed from placeholder data.
            if sources and not (
                self._rows.is_continuation(name, compare_masks=False) or self._rows.is_consistent(name, "arguments")
            ):
                raise self._create_error(
                    sources[0],
                    f"the {self._structure.terms[name].label} would change at the training steps",
                    f"{_EXTENSION_HINT} A step must not depend on the length or on later steps, as it does through "
                    "x.mean() or linspace(0, 1, n).",
                )

    def _require_continuable(self, name: str, random_names: set[str]) -> None:
        rows = self._rows
        ancestors = find_ancestors(rows.new.jaxpr.eqns, rows.new.get_arguments(name))
        # A function may name data of which it reads only the length.
        upstream = {each for each, var in (rows.new.data | rows.new.parameters).items() if var in ancestors}
        old, new = rows.old.outputs[name]["shapes"], rows.new.outputs[name]["shapes"]
        is_observed, family = name in self._structure.observed, rows.new.model.term_metadata[name].family
        restart_hint = RECOMPUTE_HINT if is_observed else f"To draw it from its prior, pass resample={name!r}."
        changed = upstream & self._inputs.replaced - rows.row_axes.keys() - rows.count_names
        if family not in SERIES_FAMILIES:
            reason, hint = f"its family is {family}", "Declare the series itself, and transform it with ld.derived."
        elif not rows.has_training:
            reason = "the training data are not available"
            hint = "Pass the kernel that was sampled, and the new rows in data=."
        elif new.event < old.event:
            reason, hint = f"its length falls from {old.event[0]} to {new.event[0]}", _EXTENSION_HINT
        elif old.batch != new.batch:
            reason, hint = f"its batch shape changes from {old.batch} to {new.batch}", restart_hint
        elif is_observed and not self._has_history(name):
            reason = f"the training values of {name!r} are replaced, missing or not bound"
            hint = f"Bind them all with .given(). If data= holds {name!r}, it must begin with them."
        elif sources := sorted(upstream & random_names | changed):
            reason, hint = f"it depends on {format_names(sources)}, whose training values are not kept", restart_hint
        elif not rows.is_continuation(name):
            reason = "the data or the arguments of its first steps differ from those of the fit"
            hint = f"{_EXTENSION_HINT} {restart_hint}"
        else:
            return
        raise self._create_error(name, reason, hint)

    def _has_history(self, name: str) -> bool:
        """Whether each simulated series of the likelihood `name` has complete training values."""
        if name not in self._inputs.training:
            return False
        history, new = np.asarray(self._inputs.training[name]), np.asarray(self._rows.new_data[name])
        if name in self._inputs.supplied:
            return np.array_equal(history, new[..., : history.shape[-1]])
        return history.shape[:-1] == new.shape[:-1] and not np.isnan(history).any()

    def _create_error(self, name: str, reason: str, hint: str) -> ModelError:
        return ModelError(f"The {self._structure.terms[name].label} cannot be forecast, since {reason}. {hint}")
