"""The mode of a kernel over its constrained parameters."""

import contextlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from logdens.core.errors import ModelError
from logdens.core.options import require_optimizer
from logdens.core.precision import in_float64, to_numpy
from logdens.core.tables import Table, Tabular, format_rounded
from logdens.model import calls, lowering
from logdens.model.density import Density
from logdens.model.kernel import Kernel, require_kernel
from logdens.model.parameter_layout import get_element_names
from logdens.model.target import Target
from logdens.model.trees import attach_trees
from logdens.optimization.local_approximation import GAIN_TOLERANCE, Mode
from logdens.optimization.mode_finder import compute_values_and_gradients
from logdens.optimization.mode_refinement import (
    VALUE_TOLERANCE,
    ModeCandidate,
    find_best_candidate,
    find_candidate,
    require_converged,
    verify_mode,
)
from logdens.optimization.mode_search import ModeSearch, search_modes
from logdens.tracing.staging import Staged, stage_function

if TYPE_CHECKING:
    import optax

# Above this dimension a Hessian costs far more than the maximization, whose termination status is then accepted.
_MAX_VERIFIED_DIM = 1000
# On a log or logit scale, a coordinate with this magnitude or sd may be converging to a bound.
_LARGE_COORDINATE = 8.0
# The offsets at which such a coordinate is evaluated. At the last, exp() has underflowed and the bound is reached.
_SCAN_OFFSETS = np.array([1.0, 2, 4, 8, 12, 16, 24, 32, 48, 64, 128, 256, 512, 1024, 2048])
_MAX_ROUNDS = 10
# Such a coordinate is on a plateau if a unit step changes the log-kernel by less than this.
_PLATEAU_TOLERANCE = 1e-5


@dataclass(frozen=True, eq=False, repr=False)
class Optimum(Tabular):
    """`params` holds each parameter at the mode, `derived` the reported derived quantities, and `value` log kappa."""

    params: dict[str, np.ndarray]
    value: float
    derived: dict[str, np.ndarray]

    def _build_table(self) -> Table:
        rows = [
            [label, f"{number:.6g}"]
            for name, array in (self.params | self.derived).items()
            for label, number in zip(get_element_names(name, np.shape(array)), np.ravel(array), strict=True)
        ]
        return Table(["", "mode"], rows, title=f"Mode, where log kappa is {format_rounded(self.value, 1e-5)}")


@in_float64
def optimize(
    kernel: Kernel,
    optimizer: "optax.GradientTransformation | None" = None,
    *,
    init: Mapping[str, ArrayLike] | None = None,
    max_steps: int = 20_000,
) -> Optimum:
    """Maximize log kappa over the constrained parameters, with no Jacobian: under flat priors, maximum likelihood.

    The search is L-BFGS, or any Optax `optimizer`, for at most `max_steps` gradients from each initial point. `init`
    maps each parameter to a value of its shape; by default a search from the prior's draws supplies it. Returns an
    `Optimum`, which may lie on a bound of the domain. Raises `ModelError` if the search does not converge, if the
    kernel increases without limit, or if it is flat along some direction.
    """
    density = require_kernel(kernel, "optimize").unconstrained()
    require_optimizer(optimizer)
    target, model = density.target, density.model
    position = np.zeros(target.dim)
    if target.dim:
        objective, unrestricted = model.cache_per_binding("objective", lambda: _stage_objective(density))

        def maximize_from(source: Mapping[str, ArrayLike] | Mode | ModeSearch) -> tuple[np.ndarray, float]:
            candidate = find_candidate(density, unrestricted, optimizer, source, max_steps)
            return _resolve_bounds(target, objective, candidate)

        if init is None:
            search = search_modes(density, unrestricted)
            position, value = _maximize_globally(search, maximize_from)
        else:
            position, value = maximize_from(init)
    else:
        value = kernel()
    values = _constrain_position(target, position)
    params = {name: values.pop(name) for name in kernel.parameters}
    return Optimum(attach_trees(params, model.structure.trees), float(value), values)


def _maximize_globally(
    search: ModeSearch,
    maximize_from: Callable[[Mode | ModeSearch], tuple[np.ndarray, float]],
) -> tuple[np.ndarray, float]:
    """The highest maximum that `search` leads to, which may lie on a bound.

    If the kernel is unbounded elsewhere, as where a mixture's component collapses onto one row, it is the highest mode.
    """
    mode = max(search.modes, key=lambda mode: mode.log_density, default=None)
    if mode is None:
        return maximize_from(search)
    if search.maxima.log_density.max() > mode.log_density + GAIN_TOLERANCE:
        with contextlib.suppress(ModelError):
            return maximize_from(search)
    return maximize_from(mode)


def _stage_objective(density: Density) -> tuple[Staged, Target]:
    """Log kappa as a function of the fixed coordinates and of the unconstrained vector, and with none fixed."""
    target, model, example = density.target, density.model, np.zeros(density.dim)
    functions = model.cache_per_binding("log_kernel", lambda: lowering.lower_log_kernel(model)), target.constrain
    compute_objective = partial(_compute_objective, names=[block.name for block in model.layout])
    objective = model.cache_per_shape(
        ("objective", *(function.code for function in functions)),
        lambda: stage_function(compute_objective, *functions, example, example),
    ).bind(*functions)
    return objective, _fix_coordinates(target, objective, example + np.nan)


def _compute_objective(
    log_kernel: Staged, constrain: Staged, fixed: jax.Array, z: jax.Array, *, names: list[str]
) -> jax.Array:
    values = constrain(jnp.where(jnp.isnan(fixed), z, fixed))
    return log_kernel({name: values[name] for name in names})


def _fix_coordinates(target: Target, objective: Staged, fixed: np.ndarray) -> Target:
    """The `objective` with each coordinate held at its entry in `fixed`, unless that is NaN."""
    return replace(target, log_density=objective.bind(fixed.copy()))


def _constrain_position(target: Target, position: np.ndarray) -> dict[str, np.ndarray]:
    return to_numpy(calls.compute_value(target.constrain, position))


def _resolve_bounds(target: Target, objective: Staged, candidate: ModeCandidate) -> tuple[np.ndarray, float]:
    """Fix the coordinates that converge to a bound, and verify a maximum over the others.

    Near a bound the unconstrained gradient vanishes for either sign of the constrained one, so values decide.
    """
    unrestricted = _fix_coordinates(target, objective, np.full(target.dim, np.nan))
    for _ in range(_MAX_ROUNDS):
        position, value, fixed = candidate.position.copy(), candidate.value, np.full(target.dim, np.nan)
        is_scanned = (np.maximum(np.abs(position), candidate.scale) > _LARGE_COORDINATE) | (
            target.dim <= _MAX_VERIFIED_DIM
        )
        for axis in np.flatnonzero(is_scanned & _is_transformed(target, position)).tolist():
            position[axis], value, is_at_bound = _scan_axis(unrestricted, position, value, axis)
            fixed[axis] = position[axis] if is_at_bound else np.nan
        start = np.where(np.isnan(fixed), position, candidate.position)
        if np.array_equal(start, candidate.position):
            break
        candidate = find_best_candidate(unrestricted, start)
    restricted = _fix_coordinates(target, objective, fixed)
    if not np.isnan(fixed).all():
        candidate = find_best_candidate(restricted, candidate.position)
    indices = np.flatnonzero(np.isnan(fixed))
    if 0 < len(indices) <= _MAX_VERIFIED_DIM:
        mode = verify_mode(restricted, candidate, indices, exact=False)
        return np.where(np.isnan(fixed), mode.position, fixed), mode.value
    require_converged(restricted, candidate)
    return np.where(np.isnan(fixed), candidate.position, fixed), candidate.value


def _is_transformed(target: Target, position: np.ndarray) -> np.ndarray:
    """Whether each coordinate differs from its constrained value, and so may have a bound."""
    values, is_transformed = _constrain_position(target, position), np.zeros(target.dim, bool)
    for block in target.layout:
        is_transformed[block.span] = not np.array_equal(np.ravel(values[block.name]), position[block.span])
    return is_transformed


def _scan_axis(target: Target, position: np.ndarray, value: float, axis: int) -> tuple[float, float, bool]:
    """The best coordinate along `axis`, the value there, and whether it is at a bound."""
    points = np.tile(position, (2, len(_SCAN_OFFSETS), 1))
    points[..., axis] += np.outer([-1, 1], _SCAN_OFFSETS)
    gains = compute_values_and_gradients(target, points[:, 0])[0] - value
    if np.abs(gains).min() > _PLATEAU_TOLERANCE:
        return position[axis], value, False
    gains = compute_values_and_gradients(target, points.reshape(-1, target.dim))[0].reshape(2, -1) - value
    if gains.max() > VALUE_TOLERANCE:
        return points[..., axis].flat[gains.argmax()], value + gains.max(), False
    # On the bound itself a density may be undefined, or zero because of a tie in an ordered vector.
    is_flat = np.all((gains > -VALUE_TOLERANCE) | np.isneginf(gains), axis=1)
    if is_flat.all() and np.isfinite(gains[:, 0]).all() and not _are_close(target, *points[:, -1], tolerance=1e-9):
        return position[axis], value, False
    for side in np.flatnonzero(is_flat & (gains[::-1, 1] > -_PLATEAU_TOLERANCE)):
        if _are_close(target, *points[side, -2:], tolerance=0):
            finite = np.flatnonzero(np.isfinite(gains[side]))
            if not len(finite):
                return position[axis], value, True
            return points[side, finite[-1], axis], value + gains[side, finite[-1]], True
    return position[axis], value, False


def _are_close(target: Target, first: np.ndarray, second: np.ndarray, *, tolerance: float) -> bool:
    """Whether two unconstrained points map to finite parameters that differ by at most `tolerance`."""
    left, right = _constrain_position(target, first), _constrain_position(target, second)
    with np.errstate(invalid="ignore"):
        return all(np.all(np.abs(left[block.name] - right[block.name]) <= tolerance) for block in target.layout)
