"""The maximizer that `sample`, `normalize`, `optimize` and `laplace` share, and the search for initial points.

One compiled program per model serves any number of points. Only a user's Optax optimizer compiles another.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from numpy.typing import ArrayLike

from logdens.core.cache import BoundProgram, Program, cache_per_object, program
from logdens.core.compiler_options import FAST_COMPILE, HOT_LOOP, NO_TREE_REDUCTION, SINGLE_THREADED
from logdens.core.devices import CORE_COUNT, get_default_device, has_accelerator
from logdens.core.precision import in_float64
from logdens.core.workers import DISPATCH_SECONDS, run_in_parallel
from logdens.model.density import Density
from logdens.model.target import Target
from logdens.optimization.lbfgs import TerminationStatus, maximize_log_density
from logdens.optimization.starting_points import draw_prior_starts, get_batch_size
from logdens.tracing.cost import estimate_gradient_cost
from logdens.tracing.staging import Staged, stage_function

if TYPE_CHECKING:
    import optax

# Maps `(n, dim)` unconstrained points of a model to the coordinates of a target.
type StartMap = Callable[[np.ndarray], np.ndarray]

# One call transfers at most this many points, and this many elements.
_MAX_BATCH_SIZE, _MAX_BATCH_ELEMENTS = 64, 2**14
# The half-widths of the boxes in which initial points are drawn, in order: Stan's box, then narrower and wider ones.
_BOX_RADII = (2.0, 2.0, 2.0, 0.5, 0.1, 1e-3, 0.0, 6.0, 20.0, 1e2, 1e3, 1e-6, 1e5, 1e-9, 1e8)
_MIN_POINTS_PER_BOX = 16
# If too few of those are valid, up to this many batches of draws from the prior follow.
_PRIOR_BATCH_COUNT = 40
# A user's optimizer is stopped after this many steps with a constant loss.
_MAX_STALLED_STEPS = 16
# A user's optimizer has converged if L-BFGS gains less than this from its result: it is within 0.05 sd of the mode.
_MAX_REMAINING_GAIN = 1e-3
# A maximization takes about this many steps, each with this overhead in nanoseconds beside its gradient.
_TYPICAL_STEPS, _STEP_OVERHEAD = 30, 1000
# Below these nanoseconds per gradient and elements of data, compilation takes far longer than the maximization.
_MAX_CHEAP_COST, _MAX_CHEAP_ELEMENTS = 1e6, 100_000
_single_threaded_program, _quickly_compiled_program, _optimized_program = (
    Program(maximize_log_density, compiler_options=NO_TREE_REDUCTION | options)
    for options in (FAST_COMPILE | SINGLE_THREADED, FAST_COMPILE, HOT_LOOP)
)


@dataclass(frozen=True, eq=False)
class MaximizationResults:
    """The result of a maximization from each of `n` initial points.

    `start`, `position`, `gradient` and `scale` are `(n, dim)`; `scale` approximates each coordinate's conditional sd.
    `log_density` is `(n,)`, and `-inf` for an initial point with no finite value and gradient. `outcome` holds a
    `TerminationStatus` for each point, and `gradient_calls` is the total.
    """

    start: np.ndarray
    position: np.ndarray
    log_density: np.ndarray
    gradient: np.ndarray
    scale: np.ndarray
    outcome: np.ndarray
    gradient_calls: int

    @property
    def converged(self) -> np.ndarray:
        return self.outcome == TerminationStatus.CONVERGED

    def get_sds(self, row: int) -> np.ndarray:
        """`scale[row]`, with 1 where it is not positive and finite."""
        return np.where(np.isfinite(self.scale[row]) & (self.scale[row] > 0), self.scale[row], 1.0)

    def __add__(self, other: "MaximizationResults") -> "MaximizationResults":
        """The concatenation of the rows of both."""
        rows = {name: np.concatenate([own, vars(other)[name]]) for name, own in vars(self).items() if np.ndim(own)}
        return MaximizationResults(**rows, gradient_calls=self.gradient_calls + other.gradient_calls)


@in_float64
def find_modes(
    target: Target,
    starts: ArrayLike,
    *,
    optimizer: "optax.GradientTransformation | None" = None,
    max_steps: int = 1000,
    tolerance: float = 1e-12,
    first_step: np.ndarray | float = 1.0,
) -> MaximizationResults:
    """Maximize `target` from each row of the `(n, dim)` `starts`. A failure is reported in `.outcome`, not raised.

    Each row gets about `max_steps` gradients. It has converged once its estimated squared distance from the mode, in
    sds, is under `tolerance`. A small `first_step`, on each axis, keeps it in its initial basin, and 0 fixes that
    coordinate. An Optax `optimizer` replaces L-BFGS, which then only verifies and refines its result.
    """
    points = np.atleast_2d(np.asarray(starts, float))
    if optimizer is not None:
        return _maximize_with_optimizer(optimizer, target, points, max_steps, tolerance)
    count, dim = points.shape
    maximize, batch_size, cost = _prepare_program(target.log_density, dim, get_default_device())
    results = np.empty((count, 3 * dim + 3))
    seconds = 1e-9 * count * min(1 + max_steps, _TYPICAL_STEPS) * (cost + _STEP_OVERHEAD)
    worker_count = (
        CORE_COUNT if seconds > 2 * DISPATCH_SECONDS and maximize.is_compiled and not has_accelerator() else 1
    )
    # Adjacent rows take similar times, so they are assigned to batches round-robin.
    batch_count = min(count, max(worker_count, -(-count // batch_size)))

    def run_batch(index: int) -> None:
        batch, buffer = points[index::batch_count], np.zeros((batch_size, dim))
        buffer[: len(batch)] = batch
        settings = np.empty(3 + dim)
        settings[:3], settings[3:] = (len(batch), max_steps, tolerance), first_step
        results[index::batch_count] = maximize(buffer, settings)[: len(batch)]

    run_in_parallel(run_batch, range(batch_count), worker_count)
    values, evaluation_counts, statuses = results[:, -3:].T
    return MaximizationResults(
        start=points,
        position=results[:, :dim],
        log_density=np.where(statuses == TerminationStatus.BAD_START, -np.inf, values),
        gradient=results[:, dim : 2 * dim],
        scale=results[:, 2 * dim : 3 * dim],
        outcome=statuses.astype(int),
        gradient_calls=int(evaluation_counts.sum()),
    )


@cache_per_object
def _prepare_program(log_density: Staged, dim: int, device: jax.Device) -> tuple[BoundProgram, int, float]:
    """The maximizer for the default `device`, the number of points in one call, and the cost of a gradient."""
    batch_size, cost = max(1, min(_MAX_BATCH_SIZE, _MAX_BATCH_ELEMENTS // dim)), estimate_gradient_cost(log_density)
    selected = _optimized_program
    if cost < _MAX_CHEAP_COST and sum(map(np.size, log_density.arrays)) < _MAX_CHEAP_ELEMENTS:
        selected = _single_threaded_program if cost < _STEP_OVERHEAD else _quickly_compiled_program
    return BoundProgram(selected, log_density, np.empty((batch_size, dim)), np.empty(3 + dim)), batch_size, cost


def compute_values_and_gradients(target: Target, points: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
    """The `(n,)` log-densities and `(n, dim)` gradients at `points`. A value is `-inf` where either is not finite."""
    result = find_modes(target, points, max_steps=0)
    return result.log_density, result.gradient


def get_centre(density: Density) -> np.ndarray:
    """The user's initial position, or else the origin: each domain's centre, such as the identity correlation."""
    return np.zeros(density.dim) if density.initial_position is None else density.initial_position


def find_initial_points(
    density: Density,
    count: int,
    rng: np.random.Generator,
    target: Target | None = None,
    map_starts: StartMap = np.asarray,
) -> np.ndarray:
    """`(count, dim)` random points at which the density (or `target`) and its gradient are finite.

    They are within 2 of `get_centre` where possible, then in other boxes, and last from the prior, by `map_starts`.
    Raises `density.explain_nonfinite` if there is no such point.
    """
    target = density.target if target is None else target
    centre = get_centre(density)

    def generate_batches() -> Iterator[np.ndarray]:
        for index, radius in enumerate(_BOX_RADII):
            size = max(count, _MIN_POINTS_PER_BOX) if index else count
            yield centre + rng.uniform(-radius, radius, (size, density.dim))
        for _ in range(_PRIOR_BATCH_COUNT):
            yield map_starts(draw_prior_starts(density.model, get_batch_size(density.dim), rng))

    valid, invalid = np.empty((0, target.dim)), []
    for points in generate_batches():
        valid = np.concatenate([valid, points[np.isfinite(compute_values_and_gradients(target, points)[0])]])
        if len(valid) >= count:
            break
        invalid.append(points[:2])
    if not len(valid):
        raise density.explain_nonfinite(np.concatenate(invalid[: len(_BOX_RADII)]))
    return np.resize(valid, (count, target.dim))


def _maximize_with_optimizer(
    optimizer: "optax.GradientTransformation", target: Target, starts: np.ndarray, max_steps: int, tolerance: float
) -> MaximizationResults:
    import optax

    def step(
        log_density: Staged, position: jax.Array, state: optax.OptState
    ) -> tuple[jax.Array, optax.OptState, jax.Array]:
        def compute_loss(position: jax.Array) -> jax.Array:
            return -log_density(position)

        loss, gradient = jax.value_and_grad(compute_loss)(position)
        compute_update = optax.with_extra_args_support(optimizer).update
        update, state = compute_update(gradient, state, position, value=loss, grad=gradient, value_fn=compute_loss)
        return position + update, state, loss

    # Staged, so that an equal optimizer that is constructed again compiles nothing.
    staged_init = stage_function(optimizer.init, starts[0])
    staged_step = stage_function(step, target.log_density, starts[0], staged_init.shapes).bind(target.log_density)
    runs = [_run_optimizer(staged_init, staged_step, start, max_steps) for start in starts]
    positions, losses, step_counts = (np.array(column) for column in zip(*runs, strict=True))
    refined = find_modes(target, positions, tolerance=tolerance)
    with np.errstate(invalid="ignore"):
        is_unconverged = refined.converged & (refined.log_density + losses > _MAX_REMAINING_GAIN)
    return MaximizationResults(
        start=starts,
        position=np.where(is_unconverged[:, None], positions, refined.position),
        log_density=np.where(is_unconverged, -losses, refined.log_density),
        gradient=np.where(
            is_unconverged[:, None], compute_values_and_gradients(target, positions)[1], refined.gradient
        ),
        scale=refined.scale,
        outcome=np.where(is_unconverged, TerminationStatus.OUT_OF_STEPS, refined.outcome),
        gradient_calls=refined.gradient_calls + int(step_counts.sum()) + len(positions),
    )


class _OptimizerLoopState(NamedTuple):
    best_position: jax.Array
    best_loss: jax.Array
    step_count: jax.Array
    position: jax.Array
    optimizer_state: "optax.OptState"
    loss: jax.Array
    stall_count: jax.Array


@program
def _run_optimizer(
    init: Staged, step: Staged, start: jax.Array, max_steps: jax.Array
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Run an optimizer until its loss is constant. Returns its best position, the loss there and the step count."""

    def take_step(state: _OptimizerLoopState) -> _OptimizerLoopState:
        position, optimizer_state, loss = step(state.position, state.optimizer_state)
        return _OptimizerLoopState(
            best_position=jnp.where(loss < state.best_loss, state.position, state.best_position),
            best_loss=jnp.fmin(loss, state.best_loss),
            step_count=state.step_count + 1,
            position=position,
            optimizer_state=optimizer_state,
            loss=loss,
            stall_count=jnp.where(jnp.abs(loss - state.loss) > 1e-14 * (1 + jnp.abs(loss)), 0, state.stall_count + 1),
        )

    def is_running(state: _OptimizerLoopState) -> jax.Array:
        return (state.step_count < max_steps) & (state.stall_count < _MAX_STALLED_STEPS)

    zero, infinity = jnp.asarray(0), jnp.asarray(jnp.inf)
    initial = _OptimizerLoopState(start, infinity, zero, start, init(start), infinity, zero)
    return lax.while_loop(is_running, take_step, initial)[:3]
