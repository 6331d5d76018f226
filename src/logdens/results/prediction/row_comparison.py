"""A model on new data beside the same model on its training data: which axes are rows, and how rows interact."""

import itertools
import math
from collections.abc import Collection, Mapping
from functools import cached_property

import jax
import numpy as np

from logdens.core.errors import LogdensError
from logdens.model import calls, queries
from logdens.model.array_types import DataValue
from logdens.model.binding import get_all_data
from logdens.model.bound import Model
from logdens.model.draws import DrawsLike, get_draws_mapping, validate_draws
from logdens.model.kernel import Kernel
from logdens.results.prediction.conditioning import find_series, resize_series
from logdens.results.prediction.placeholders import build_model, fill_observations, find_upstream, replace_kernel_data
from logdens.results.prediction.row_dependence import Dependence, RowAnalysis, merge_dependences
from logdens.results.prediction.simulate_inputs import SimulationInputs
from logdens.results.prediction.training_statistics import FrozenTerms, TermTrace, analyze_rows, freeze_statistics
from logdens.tracing.primitives import get_shape

# Two evaluations of a row agree within this relative error. It allows for rounding in sums of different lengths.
_RELATIVE_TOLERANCE = 1e-9

type TermOutputs = Mapping[str, Mapping[str, list[np.ndarray]]]


class RowComparison:
    """Traces `model`, which holds the new data of `inputs`, and the same model on the training data.

    `analysis` proves how each term depends on the replaced rows. What it cannot prove, the `is_` methods decide
    numerically, at two probes: a parameter value with no zeros and no ties, and the last of `draws`, where a threshold
    may select another branch.

    Attributes:
        old: The trace on the training rows.
        new: The trace on the new rows.
        has_training: Whether `old` holds the training values, and not placeholders.
        row_axes: For each replaced column, its row axes.
        row_counts: The training lengths of those axes.
        count_names: The integers among the data that changed from a training row count to the new one, or that
            changed and may set the length of a time series.
        series: The terms that are time series.
        simulated: The observed names whose values are simulated.
    """

    def __init__(self, inputs: SimulationInputs, model: Model, draws: DrawsLike | None) -> None:
        self._inputs, self._structure, self._draws = inputs, model.structure, draws
        self.new, self.new_data = TermTrace(model), get_all_data(model.inputs)
        self.simulated = frozenset(self._structure.observed) - inputs.supplied
        self.series = find_series(model)
        self.old_data = self.new_data | dict(inputs.training)
        self.has_training = not inputs.unavailable
        names = {name for name in inputs.replaced if np.ndim(self.old_data[name])}
        self.row_axes = {name: self._find_row_axes(name, names) for name in sorted(names)}
        self._analyze_training()
        if constants := self._find_non_row_arrays():
            self.row_axes = {name: axes for name, axes in self.row_axes.items() if name not in constants}
            self._analyze_training()

    @property
    def training_shapes(self) -> dict[str, tuple[int, ...]]:
        """The shape of each parameter on the training data."""
        return self.old.model.layout.shapes

    def _find_row_axes(self, name: str, replaced: Collection[str]) -> tuple[int, ...]:
        """The axes that change length; otherwise the first that is as long as an observed or replaced column."""
        old, new = np.shape(self.old_data[name]), np.shape(self.new_data[name])
        if len(old) == len(new) and old != new:
            return _find_resized_axes(old, new)
        columns = [*self._structure.observed, *(each for each in replaced if np.ndim(self.old_data[each]) == 1)]
        counts = {size for each in columns for size in np.shape(self.old_data[each])[:1]}
        return (next((axis for axis, size in enumerate(old) if size in counts), 0),)

    def _analyze_training(self) -> None:
        """Trace the model on the training rows. Data without rows, such as a scalar dose, take their new values."""
        old, new = self.old_data, self.new_data
        self._resized = {
            (np.shape(old[name])[axis], np.shape(new[name])[axis])
            for name, axes in self.row_axes.items()
            for axis in axes
            if np.ndim(old[name]) == np.ndim(new[name])
        }
        sources = {source for name in self.series for source in find_upstream(self._structure, name)}
        self._resized |= {
            (old[name], new[name])
            for name in sources & self._inputs.replaced
            if isinstance(old[name], int) and isinstance(new[name], int)
        }
        self.row_counts = {np.shape(old[name])[axis] for name, axes in self.row_axes.items() for axis in axes}
        self.count_names = {
            name for name in new if isinstance(new[name], int) and (old[name], new[name]) in self._resized
        }
        names = {*self.row_axes, *self.count_names, *self._structure.observed}
        reference = {name: old[name] if name in names else value for name, value in new.items()}
        for name in set(self._structure.observed) - self._inputs.training.keys():
            if np.shape(new[name])[:1] in {(count,) for _, count in self._resized}:
                del reference[name]
        try:
            self.old = TermTrace(build_model(fill_observations(self._inputs.kernel, reference)))
        except LogdensError:  # Columns that the training data lack have another row count.
            self.old, self.has_training = self.new, False
        reference = get_all_data(self.old.model.inputs)
        self._data_axes = dict(self.row_axes)
        for name in self.simulated:
            shape = np.shape(reference[name])
            # Without a change of shape, the rows are those of the replaced columns that the likelihood reads.
            counts = {np.shape(old[each])[self.row_axes[each][0]] for each in self.find_replaced(name)}
            leading_axes = (0,) if counts.intersection(shape[:1]) else ()
            self._data_axes[name] = _find_resized_axes(shape, np.shape(new[name])) or leading_axes
        self._observed_counts = {size for name in self._structure.observed for size in np.shape(reference[name])[:1]}
        self.analysis = self._analyze_axes(self._data_axes)

    def _analyze_axes(self, row_axes: Mapping[str, tuple[int, ...]]) -> RowAnalysis:
        return analyze_rows(self.old, row_axes, self.simulated, self.row_counts | self._observed_counts)

    def has_row_output(self, name: str) -> bool:
        """Whether an output of the term `name` has an element for each replaced row."""
        return any(
            get_shape(atom)[axis] in self.row_counts
            for atom in self.old.get_arguments(name)
            for axis, _ in self.analysis[atom].axes
        )

    def get_dependence(self, name: str) -> Dependence:
        return merge_dependences([self.analysis[atom] for atom in self.old.get_arguments(name)])

    def find_live_arrays(self, names: Collection[str]) -> set[str]:
        """The replaced arrays whose rows reach the outputs of the terms `names`."""
        return {source for name in names for _, source in self.get_dependence(name).axes} & self.row_axes.keys()

    def _find_non_row_arrays(self) -> set[str]:
        """Replaced vectors that are no columns, such as `w` in `X @ w`: reducing them gives no statistic."""
        old, new = self.old_data, self.new_data
        live = self.find_live_arrays(self.old.outputs)
        counts = self._observed_counts | {np.shape(old[name])[self.row_axes[name][0]] for name in live}
        return {
            name
            for name, axes in self.row_axes.items()
            if name not in live
            and np.shape(old[name]) == np.shape(new[name])
            and np.shape(old[name])[axes[0]] not in counts
        }

    def find_replaced(self, name: str) -> list[str]:
        """The replaced arrays that the term `name` reads."""
        return sorted(find_upstream(self._structure, name) & self.row_axes.keys())

    @cached_property
    def frozen(self) -> FrozenTerms:
        """The terms on the new rows, with training statistics."""
        return self._freeze_statistics(self.new)

    def _freeze_statistics(self, target: TermTrace) -> FrozenTerms:
        return freeze_statistics(self.old, self._resized_analysis, target, self.new.outputs, self.count_names)

    @cached_property
    def _resized_analysis(self) -> RowAnalysis:
        """`analysis` with the resized axes of parameters as rows, so that a mean over one divides by its new size."""
        axes = {
            name: _find_resized_axes(shape, self.new.model.layout.shapes[name])
            for name, shape in self.training_shapes.items()
        }
        return self._analyze_axes(self._data_axes | axes) if any(axes.values()) else self.analysis

    def concatenate_rows(self, *, new_first: bool) -> Kernel:
        """The kernel on the training and new rows together."""
        old, new = get_all_data(self.old.model.inputs), self.new_data
        data: dict[str, DataValue] = dict(new)
        for name in new:
            pairs = list(zip(np.shape(old[name]), np.shape(new[name]), strict=False))
            axes = self.row_axes.get(name) or [axis for axis, pair in enumerate(pairs) if pair in self._resized]
            if name in self.count_names:
                data[name] = old[name] + new[name]
            elif axes:
                data[name] = np.concatenate([new[name], old[name]] if new_first else [old[name], new[name]], axes[0])
        return replace_kernel_data(self._inputs.kernel, data)

    @cached_property
    def extended(self) -> TermTrace | None:
        """The trace on the training rows followed by the new ones, if the model accepts that row count."""
        try:
            return TermTrace(build_model(self.concatenate_rows(new_first=False)))
        except (LogdensError, ValueError):
            return None

    @cached_property
    def extended_frozen(self) -> FrozenTerms:
        assert self.extended is not None
        return self._freeze_statistics(self.extended)

    @cached_property
    def _probes(self) -> list[dict[str, np.ndarray]]:
        model = self.old.model
        point = np.random.default_rng(0).uniform(-0.5, 0.5, model.dim)
        function = model.stage_query(queries.constrain_vector, point, layout=model.layout)
        generic = jax.tree.map(np.asarray, calls.compute_value(function, point))
        draws = {} if self._draws is None else get_draws_mapping(self._draws)
        shapes = {name: shape for name, shape in self.training_shapes.items() if name in draws}
        # A parameter with elements for new groups keeps its generic value.
        shapes = {name: shape for name, shape in shapes.items() if np.shape(draws[name])[2:] == shape}
        if not shapes:
            return [generic]
        return [generic, generic | {name: array[-1, -1] for name, array in validate_draws(draws, shapes).items()}]

    def _evaluate_terms(self, frozen: FrozenTerms | None, model: Model) -> TermOutputs:
        """The term outputs, stacked over the probes. A parameter with an element for each row is resized."""
        function, outputs = self.old.function if frozen is None else frozen.function, []
        for probe in self._probes:
            parameters = {
                name: resize_series(probe[name], shape) if name in self.series else np.resize(probe[name], shape)
                for name, shape in model.layout.shapes.items()
            }
            outputs.append(calls.compute_value(function, model.inputs, parameters))
        return jax.tree.map(lambda *arrays: np.stack(arrays), *outputs)

    def is_continuation(self, name: str, *, compare_masks: bool = True) -> bool:
        """Whether the new data begin with the training rows, and no row's distribution depends on later rows."""
        for each in self.find_replaced(name):
            if not _is_block(np.asarray(self.old_data[each]), np.asarray(self.new_data[each]), at_end=False):
                return False
        outputs = [self._evaluate_terms(None, self.old.model), self._evaluate_terms(self.frozen, self.new.model)]
        if self.extended is not None:
            # The endpoint of `linspace(0, 1, len(x))` moves with the last row, which only further rows reveal.
            outputs.append(self._evaluate_new_first())
        arguments = (
            [array for array in each[name]["arguments"] if compare_masks or array.dtype != bool] for each in outputs
        )
        return all(_are_blocks(parts, wholes, at_end=False) for parts, wholes in itertools.pairwise(arguments))

    def _evaluate_new_first(self) -> TermOutputs:
        """The term outputs on the new rows followed by the training rows."""
        return self._evaluate_terms(self.extended_frozen, build_model(self.concatenate_rows(new_first=True)))

    def is_consistent(self, name: str, key: str) -> bool:
        """Whether the training rows and the new rows have the same outputs together as they have apart."""
        # Constant placeholders for observations that were never bound would hide a dependence between their rows.
        unbound = find_upstream(self._structure, name) & self.simulated - self._inputs.training.keys()
        if unbound or self.extended is None:
            return False
        extended = self._evaluate_terms(self.extended_frozen, self.extended.model)[name][key]
        old, new = (
            self._evaluate_terms(None, self.old.model)[name][key],
            self._evaluate_terms(self.frozen, self.new.model)[name][key],
        )
        return _are_blocks(old, extended, at_end=False) and _are_blocks(new, extended, at_end=True)

    def is_exchangeable(self, name: str) -> bool:
        """Whether the covariance between training and new rows is the same when the new rows come first."""
        assert self.extended is not None
        first = self._evaluate_terms(self.extended_frozen, self.extended.model)[name]["moments"][1]
        second = self._evaluate_new_first()[name]["moments"][1]
        count = math.prod(self.old.outputs[name]["shapes"].event)
        return _is_block(first, np.roll(second, count, (-2, -1)), at_end=False)


def _find_resized_axes(old_shape: tuple[int, ...], new_shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(axis for axis, (old, new) in enumerate(zip(old_shape, new_shape, strict=False)) if old != new)


def _is_block(part: np.ndarray, whole: np.ndarray, *, at_end: bool) -> bool:
    """Whether `part` equals the leading block of `whole`, or the trailing one if `at_end`."""
    if part.ndim != whole.ndim or np.greater(part.shape, whole.shape).any():
        return False
    block = whole[tuple(slice(-size, None) if at_end else slice(size) for size in part.shape)]
    # One scale for each index of the leading axis, since the probes' outputs may differ by orders of magnitude.
    axes = tuple(range(1, part.ndim))
    scale = np.max(np.abs(part, dtype=float), axes, keepdims=True, initial=0.0, where=np.isfinite(part))
    return np.allclose(part, block, rtol=0.0, atol=_RELATIVE_TOLERANCE * scale, equal_nan=True)


def _are_blocks(parts: list[np.ndarray], wholes: list[np.ndarray], *, at_end: bool) -> bool:
    pairs = zip(parts, wholes, strict=False)
    return len(parts) == len(wholes) and all(_is_block(part, whole, at_end=at_end) for part, whole in pairs)
