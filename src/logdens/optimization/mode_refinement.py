"""A verified mode: the best of several maximizations, refined by Newton's method and tested along every axis."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from jax.typing import ArrayLike

from logdens.core.errors import ModelError
from logdens.core.options import require_integer, require_optimizer
from logdens.model.density import Density
from logdens.model.target import Target
from logdens.optimization.curvature import compute_curvature, estimate_curvature_by_differences
from logdens.optimization.lbfgs import TerminationStatus
from logdens.optimization.local_approximation import LOCAL_FIRST_STEP, Mode
from logdens.optimization.mode_finder import MaximizationResults, compute_values_and_gradients, find_modes
from logdens.optimization.mode_search import ModeSearch

if TYPE_CHECKING:
    import optax

# Log-densities that differ by less than this count as equal.
VALUE_TOLERANCE = 1e-7
# The maximizations that ended highest are repeated at full precision. A converged one counts as this much higher.
_REPEATED_COUNT, _CONVERGENCE_PREFERENCE = 2, 1e-3
# A known mode is approached from this many sds.
_START_DISTANCE = 0.3
_MAX_RESTARTS = 8
# Newton's method stops after this many steps, or after one whose squared length in sds is below this.
_MAX_NEWTON_STEPS, _NEWTON_TOLERANCE = 4, 1e-22
# With the Hessian scaled to a unit diagonal, an eigenvalue below this is rounding.
_SINGULAR_EIGENVALUE = 1e-14
# An eigenvalue above this is far larger than the error of finite differences.
_MIN_DIFFERENCED_EIGENVALUE = 1e-6
# One sd from a normal's mode the log-density has decreased by 0.5. A smaller decrease than this is no strict maximum.
_MIN_DECREASE = 1e-3
# At a smooth mode Newton's step predicts less gain than this; at a kink the gradient never vanishes.
_STATIONARY_GAIN = 1e-8


class ModeCandidate(NamedTuple):
    """One row of `MaximizationResults`."""

    position: np.ndarray
    value: float
    gradient: np.ndarray
    scale: np.ndarray
    status: int


@dataclass(frozen=True, eq=False)
class VerifiedMode:
    """A local maximum. If it is `smooth`, `root @ root.T` inverts the curvature, and `log_volume` is `log det root`."""

    position: np.ndarray
    value: float
    root: np.ndarray
    log_volume: float
    is_smooth: bool


class _PrincipalAxes(NamedTuple):
    """The columns of `root` are one sd long, by ascending curvature.

    `inverse_condition` is the ratio of the extreme eigenvalues at a unit diagonal, and NaN if a coordinate has no
    curvature, as at a kink.
    """

    root: np.ndarray
    log_volume: float
    inverse_condition: float


def find_best_candidate(target: Target, starts: np.ndarray) -> ModeCandidate:
    """The best result of the maximizations from `starts`."""
    return _select_best(find_modes(target, starts))


def _select_best(modes: MaximizationResults) -> ModeCandidate:
    """The row with the largest value; among equal values, one that has converged."""
    best = np.argmax(modes.log_density + VALUE_TOLERANCE * modes.converged)
    columns = modes.position, modes.log_density, modes.gradient, modes.scale, modes.outcome
    return ModeCandidate(*(column[best] for column in columns))


def _select_starts(
    density: Density, target: Target, source: Mapping[str, ArrayLike] | Mode | ModeSearch
) -> tuple[np.ndarray, np.ndarray | float]:
    """The `(n, dim)` initial points, and their first step: a user's values, near a mode, or those that led highest."""
    if isinstance(source, Mode):
        # Convergence is relative to the distance from the start, which therefore cannot be the mode itself.
        offset = np.full((1, density.dim), _START_DISTANCE / np.sqrt(density.dim))
        starts = source.unwhiten_points(np.concatenate([offset, -offset, 0 * offset]))
        is_inside = np.isfinite(compute_values_and_gradients(target, starts)[0])
        return starts[is_inside.argmax(), None], LOCAL_FIRST_STEP * source.conditional_sds
    if isinstance(source, ModeSearch):
        values = source.maxima.log_density + _CONVERGENCE_PREFERENCE * source.maxima.converged
        return source.maxima.start[np.argsort(-values, kind="stable")[:_REPEATED_COUNT]], 1.0
    starts = density.unconstrain(source).reshape(-1, density.dim)
    if not np.isfinite(starts).all():
        raise ModelError("init must be finite, and inside each parameter's domain rather than on a bound.")
    return starts, 1.0


def find_candidate(
    density: Density,
    target: Target,
    optimizer: "optax.GradientTransformation | None",
    source: Mapping[str, ArrayLike] | Mode | ModeSearch,
    max_steps: int,
) -> ModeCandidate:
    """The best maximization by `optimizer` from the starts of `source`. Raises `ModelError` if it is unfinished."""
    require_optimizer(optimizer)
    max_steps, (starts, first_step) = require_integer("max_steps", max_steps), _select_starts(density, target, source)
    candidate = _select_best(
        find_modes(target, starts, optimizer=optimizer, max_steps=max_steps, first_step=first_step)
    )
    if candidate.status == TerminationStatus.BAD_START:
        raise density.explain_nonfinite(starts)
    if candidate.status == TerminationStatus.OUT_OF_STEPS:
        raise ModelError(
            f"The search for a mode did not converge in {max_steps:,} steps. Raise max_steps"
            + (", or change the optimizer's learning rate." if optimizer is not None else ", or centre the covariates.")
            + " If the kernel increases without limit, there is no finite mode."
        )
    return candidate


def verify_mode(target: Target, candidate: ModeCandidate, indices: np.ndarray, exact: bool = True) -> VerifiedMode:
    """The maximum over the coordinates `indices` at or beyond `candidate`. Raises `ModelError` unless it is isolated.

    Unless `exact`, finite differences give the curvature of a well-conditioned mode, and no Hessian is compiled.
    """
    for _ in range(_MAX_RESTARTS):
        require_converged(target, candidate)
        candidate, (root, log_volume, inverse_condition) = _refine_by_newton(target, candidate, indices, exact)
        steps = np.concatenate([root.T, -root.T])
        decreases = candidate.value - compute_values_and_gradients(target, candidate.position + steps)[0]
        is_stationary = bool(np.sum((candidate.gradient @ root) ** 2) < _STATIONARY_GAIN)
        is_well_conditioned = is_stationary and inverse_condition > _MIN_DIFFERENCED_EIGENVALUE
        if not exact and not (is_well_conditioned and decreases.min() > _MIN_DECREASE):
            exact = True
        elif decreases.min() < -VALUE_TOLERANCE:
            candidate = find_best_candidate(target, candidate.position + steps[decreases.argmin()])
        elif decreases.min() < _MIN_DECREASE:
            index = decreases.argmin()
            if decreases[(index + len(indices)) % len(decreases)] < _MIN_DECREASE:
                raise _build_flat_error(target, steps[index], candidate.scale)
            raise _build_unbounded_error(target, steps[index])
        elif is_stationary and inverse_condition <= _SINGULAR_EIGENVALUE:
            raise _build_flat_error(target, root[:, 0], candidate.scale)
        else:
            is_smooth = is_stationary and inverse_condition > _SINGULAR_EIGENVALUE
            return VerifiedMode(candidate.position, float(candidate.value), root, log_volume, is_smooth)
    raise _build_unbounded_error(target, candidate.position)


def _refine_by_newton(
    target: Target, candidate: ModeCandidate, indices: np.ndarray, exact: bool
) -> tuple[ModeCandidate, _PrincipalAxes]:
    """Take Newton steps while they improve `candidate`. Also returns the principal axes of the last step."""
    for step in range(_MAX_NEWTON_STEPS):
        if exact:
            axes = _compute_principal_axes(compute_curvature(target, candidate.position), candidate.scale, indices)
        elif not step:
            curvature = estimate_curvature_by_differences(target, candidate.position, candidate.scale)
            axes = _compute_principal_axes(curvature, candidate.scale, indices)
        whitened_gradient = candidate.gradient @ axes.root
        position, squared_norm = (
            candidate.position + axes.root @ whitened_gradient,
            whitened_gradient @ whitened_gradient,
        )
        (value,), (gradient,) = compute_values_and_gradients(target, position)
        # The last digits of the position affect the gradient, but no longer the value.
        if not (value >= candidate.value - VALUE_TOLERANCE and np.sum((gradient @ axes.root) ** 2) < squared_norm):
            break
        candidate = candidate._replace(position=position, value=value, gradient=gradient)
        if squared_norm < _NEWTON_TOLERANCE:
            break
    return candidate, axes


def require_converged(target: Target, candidate: ModeCandidate) -> None:
    """Raise a `ModelError` with the cause unless `candidate` has converged."""
    if candidate.status == TerminationStatus.STALLED:
        raise ModelError(
            "No finite mode was found: the maximization stalled while the kernel was still increasing, with the "
            f"largest magnitude in {_format_dominant_names(target, candidate.position)}. Where a group-level scale can "
            "shrink to zero, write the effects as scale * z or use ld.marginalize. Where the kernel jumps to -inf, "
            "declare that bound in the parameter's domain. A density that is infinite at a bound has no mode; "
            "ld.sample needs none."
        )
    if candidate.status != TerminationStatus.CONVERGED:
        raise _build_unbounded_error(target, candidate.position)


def _compute_principal_axes(curvature: np.ndarray, scale: np.ndarray, indices: np.ndarray) -> _PrincipalAxes:
    matrix = np.nan_to_num(curvature[np.ix_(indices, indices)], nan=0, posinf=0, neginf=0)
    diagonal = np.abs(np.diag(matrix))
    sds = np.divide(1, np.sqrt(diagonal), where=diagonal > 0, out=scale[indices].copy())
    eigenvalues, eigenvectors = np.linalg.eigh(matrix * sds * sds[:, None])
    min_eigenvalue = _SINGULAR_EIGENVALUE * max(eigenvalues[-1], 1)
    lengths = np.maximum(np.abs(eigenvalues), min_eigenvalue) ** -0.5
    root = np.zeros((len(scale), len(indices)))
    root[indices] = sds[:, None] * eigenvectors * lengths
    inverse_condition = eigenvalues[0] * _SINGULAR_EIGENVALUE / min_eigenvalue if diagonal.all() else np.nan
    return _PrincipalAxes(root, float(np.log(sds).sum() + np.log(lengths).sum()), float(inverse_condition))


def _format_dominant_names(target: Target, direction: np.ndarray) -> str:
    """The names of the largest components of `direction`."""
    magnitudes, names = np.abs(direction), target.names
    largest = np.argsort(-magnitudes)[:3]
    return " and ".join(repr(names[index]) for index in largest if magnitudes[index] >= 0.2 * magnitudes.max())


def _build_unbounded_error(target: Target, direction: np.ndarray) -> ModelError:
    index = np.abs(direction).argmax()
    name, trend = target.names[index], "increases" if direction[index] > 0 else "decreases"
    return ModelError(
        f"There is no finite mode: the kernel keeps increasing as {name!r} {trend}. "
        "Separated data and a density that is infinite at a bound both cause this. Add or tighten a prior."
    )


def _build_flat_error(target: Target, direction: np.ndarray, scale: np.ndarray) -> ModelError:
    names = _format_dominant_names(target, direction / scale)
    return ModelError(
        f"There is no single mode: to within rounding, the kernel is flat along {names}. "
        "Add a prior, drop a redundant parameter, or centre covariates that lie far from zero."
    )
