"""Export of a fit to ArviZ's format, an xarray `DataTree`."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np
import numpy.typing as npt

from logdens.core.errors import DataError, warn
from logdens.core.resources import require_memory
from logdens.model.bound import Model
from logdens.model.draws import Draws
from logdens.model.kernel import Kernel
from logdens.results.elements import Labels
from logdens.results.evaluate import (
    evaluate_log_likelihood,
    evaluate_log_priors,
    find_scored_rows,
    get_joint_draws,
    get_pointwise_shapes,
)

if TYPE_CHECKING:
    import xarray

_SAMPLE_DIMS = ("chain", "draw")
_ARVIZ_STATS = {"num_steps": "n_steps", "accept_prob": "acceptance_rate", "log_density": "lp"}


def build_data_tree(
    draws: Draws,
    stats: Draws,
    labels: Mapping[str, Sequence[Labels | None]],
    kernel: Kernel | None,
    pointwise: bool,
    predictive: Mapping[str, npt.ArrayLike] | None,
) -> "xarray.DataTree":
    """Build the result of `Fit.to_arviz` from the fit's fields. `pointwise` includes the log-likelihood."""
    try:
        import xarray
    except ImportError as error:
        raise ImportError("to_arviz needs ArviZ: pip install arviz.") from error
    if reserved := [name for name in _SAMPLE_DIMS if name in draws]:
        raise DataError(f"ArviZ keeps the name {reserved[0]!r} for an axis. Rename that quantity.")

    leading_shape = next(iter(draws.values())).shape[:2]
    predicted = {name: np.asarray(array) for name, array in (predictive or {}).items() if name not in draws}
    if any(array.shape[:2] != leading_shape for array in predicted.values()):
        raise DataError("posterior_predictive needs one simulation for each draw: use ld.simulate(kernel, fit).")
    stats = {_ARVIZ_STATS.get(name, name): array for name, array in stats.items()}
    groups = {
        "posterior": {name: _wrap_draws(name, array, labels.get(name, ())) for name, array in draws.items()},
        "sample_stats": {name: _wrap_draws(name, array) for name, array in stats.items()},
        "posterior_predictive": {name: _wrap_draws(name, array) for name, array in predicted.items()},
    }
    if kernel is not None:
        model, parameters = get_joint_draws(kernel, draws)
        _add_observations(groups, model, parameters, pointwise)
        groups["log_prior"] = {
            # A multivariate prior has no values along the last axes of its parameter.
            name: _wrap_draws(name, array, labels.get(name, ())[: array.ndim - 2])
            for name, array in evaluate_log_priors(model, parameters).items()
        }
    attributes = {"inference_library": "logdens"}
    datasets = {
        group: _remove_slashes(xarray.Dataset(arrays, attrs=attributes)) for group, arrays in groups.items() if arrays
    }
    return xarray.DataTree.from_dict(datasets)


def _remove_slashes(dataset: "xarray.Dataset") -> "xarray.Dataset":
    """A `DataTree` reads "/" as a path separator, so `"a/b"` becomes `"a_b"`."""
    new_names = {name: str(name).replace("/", "_") for name in dataset.variables if "/" in str(name)}
    counts = Counter(new_names.get(name, name) for name in dataset.variables)
    for name, new_name in new_names.items():
        if counts[new_name] > 1:
            raise DataError(f"ArviZ allows no '/' in a name, and {name!r} cannot become {new_name!r}. Rename one.")
    return dataset.rename(new_names)


def _add_observations(
    groups: dict[str, dict[str, "xarray.DataArray"]], model: Model, parameters: Draws, pointwise: bool
) -> None:
    """Masked rows are left out, since ArviZ would count them; the rest keep their row numbers as coordinates."""
    observed, scored = groups.setdefault("observed_data", {}), groups.setdefault("log_likelihood", {})
    row_masks = {name: find_scored_rows(model, name, parameters) for name in get_pointwise_shapes(model)}
    if pointwise:
        draw_count = math.prod(next(iter(parameters.values())).shape[:2])
        row_count = sum(map(np.count_nonzero, row_masks.values()))
        subject = f"The log-likelihoods of {row_count:,} rows at {draw_count:,} draws"
        advice = "Pass log_likelihood=False; ld.loo needs little memory, and works without them."
        require_memory(8 * draw_count * int(row_count), subject, advice)
    for name, row_mask in row_masks.items():
        rows = None if row_mask.all() else np.flatnonzero(row_mask)
        if name in model.structure.observed:
            data = np.asarray(model.inputs.data.get(name, dict(model.inputs.integers).get(name)))
            observed[name] = _wrap_array(name, data if rows is None else data[row_mask], (), (), rows)
            predicted = groups["posterior_predictive"].get(name)
            if rows is not None and predicted is not None and predicted.shape[2:] == data.shape:
                groups["posterior_predictive"][name] = _wrap_draws(name, predicted.values[:, :, row_mask], rows=rows)
        if pointwise and row_mask.any():
            if model.get_weight(name) != 1:
                warn(f"The likelihood {name!r} is tempered, which ArviZ's loo cannot allow for. Use ld.loo.")
            scored[name] = _wrap_draws(name, evaluate_log_likelihood(model, name, parameters, rows), rows=rows)
    scalar_names = [name for name in scored if not row_masks[name].ndim]
    if len(scored) - len(scalar_names) == 1:
        # `arviz.loo` and `arviz.compare` need `var_name` unless the group has exactly one variable.
        groups["scalar_log_likelihood"] = {name: scored.pop(name) for name in scalar_names}


def _wrap_draws(
    name: str, values: np.ndarray, labels: Sequence[Labels | None] = (), rows: np.ndarray | None = None
) -> "xarray.DataArray":
    return _wrap_array(name, values, _SAMPLE_DIMS, labels, rows)


def _wrap_array(
    name: str, values: np.ndarray, leading: tuple[str, ...], labels: Sequence[Labels | None], rows: np.ndarray | None
) -> "xarray.DataArray":
    import xarray

    coordinates: dict[str, np.ndarray] = {
        dim: np.arange(size) for dim, size in zip(leading, values.shape, strict=False)
    }
    for axis, size in enumerate(values.shape[len(leading) :]):
        dim, coordinate = f"{name}_dim_{axis}", rows if axis == 0 and rows is not None else np.arange(size)
        if labels and (axis_labels := labels[axis]):
            dim, coordinate = dim if axis_labels.name in coordinates else axis_labels.name, np.array(axis_labels.levels)
        coordinates[dim] = coordinate
    return xarray.DataArray(values, coordinates, tuple(coordinates))
