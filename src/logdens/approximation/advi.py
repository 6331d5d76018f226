"""Automatic differentiation variational inference (Kucukelbir et al., 2017).

The optimizer works in rounds. Each starts from the last round's average, in coordinates that make that normal a
standard one, so learning rates and the stopping rule are in posterior sds whatever the parameters' units.
"""

import functools
import math
from dataclasses import dataclass
from types import ModuleType
from typing import TYPE_CHECKING, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from logdens.approximation.gaussian import Gaussian, apply_root
from logdens.core.aliases import PyTree
from logdens.core.cache import Program
from logdens.core.compiler_options import HOT_LOOP
from logdens.core.errors import ModelError, warn
from logdens.core.options import create_generator, require_integer, require_optimizer
from logdens.core.precision import in_float64, to_numpy
from logdens.core.tables import Table, format_rounded
from logdens.model.density import Density
from logdens.model.kernel import Kernel, require_kernel
from logdens.optimization.curvature import estimate_curvature_by_differences
from logdens.optimization.mode_finder import compute_values_and_gradients, find_initial_points, find_modes
from logdens.optimization.mode_search import search_modes
from logdens.tracing.staging import Staged, stage_function

if TYPE_CHECKING:
    import optax

# The variational variables, the optimizer state and the running sum of the variables.
type _Carry = tuple[PyTree, PyTree, PyTree]

# A dense factor is used up to this dimension: for a full-rank fit, and to precondition the mean of a mean-field fit.
MAX_DENSE = 1000
_LEARNING_RATE = 0.1
# Each step takes this many draws and their negatives, which cancel the noise in the mean's gradient.
_ANTITHETIC_PAIRS = 4
# A call to the device takes this many steps, or fewer if their noise would exceed this many numbers.
_CALL_STEPS, _CALL_VALUES = 50, 2**18
# A round that moves less than this, in sds, is near the optimum: the next is twice as long, with smaller steps.
_NEAR_OPTIMUM, _STEP_DECAY = 0.5, 0.7
# Without a mode to start from, the first normal is this narrow, so that its draws stay where the density is finite.
_INITIAL_SCALE_FACTOR = 0.1
# Steps skip gradients that are not finite, so this many draws of the result check that the density is finite.
_CHECKED_DRAWS = 128


@dataclass(frozen=True, eq=False, repr=False)
class Variational(Gaussian):
    """The result of `advi`. `steps` counts the optimizer's steps, each of 8 gradients."""

    steps: int

    @property
    def elbo(self) -> float:
        """The evidence lower bound: log Z less the approximation's KL divergence from the posterior."""
        return float(self._log_weights.mean())

    @property
    def elbo_error(self) -> float:
        """The Monte Carlo standard error of `elbo`. It says nothing of the gap to log Z."""
        return float(self._log_weights.std() / math.sqrt(len(self._log_weights)))

    def _build_table(self) -> Table:
        kind = "Full-rank" if self._root.ndim == 2 else "Mean-field"
        elbo = f"{format_rounded(self.elbo, max(self.elbo_error, 1e-4))} ± {max(self.elbo_error, 1e-5):.2g}"
        return self._build_summary_table(f"{kind} ADVI after {self.steps:,} steps: ELBO = {elbo}")


class _Basis(NamedTuple):
    """The current normal, and the root of a covariance along which its location moves."""

    location: np.ndarray
    root: np.ndarray
    mean_root: np.ndarray


@in_float64
def advi(
    kernel: Kernel,
    *,
    seed: int | None = None,
    full_rank: bool = False,
    optimizer: "optax.GradientTransformation | None" = None,
    tol: float = 0.02,
    max_steps: int = 200_000,
) -> Variational:
    """Fit a normal to `kernel.unconstrained()` by maximizing the ELBO.

    - `seed`: the same seed gives the same result.
    - `full_rank`: fit a dense covariance, in up to 1,000 dimensions, instead of independent coordinates.
    - `optimizer`: replaces `optax.adam(0.1)`. Its steps are in posterior sds, and it restarts each round.
    - `tol`: the fit stops when a round of steps, at least twice as long as the last, moves no mean by `tol` sds and no
      sd by that fraction.
    - `max_steps`: the limit on optimizer steps.

    Returns a `Variational` with `.sample(n, seed=)`, `.elbo` and `.pareto_k`. Raises `ModelError` if it has not
    converged after `max_steps`, or if the density is not finite under the fitted normal. Warns if other modes hold over
    1% of the mass, which `.missed_mass` gives.
    """
    import optax

    density, rng = require_kernel(kernel, "advi").unconstrained(), create_generator(seed)
    require_optimizer(optimizer)
    require_integer("max_steps", max_steps)
    if not (isinstance(tol, int | float) and 0 < tol < _NEAR_OPTIMUM):
        raise ValueError(f"tol must be a number between 0 and {_NEAR_OPTIMUM}; got {tol!r}.")
    if not density.dim:
        raise ModelError("The kernel has no free parameters to approximate. Its log Z is kernel().")
    if full_rank and density.dim > MAX_DENSE:
        raise ModelError(f"full_rank=True takes at most {MAX_DENSE:,} coordinates, not {density.dim:,}. Leave it out.")
    basis = _initialize_basis(density, rng, bool(full_rank))
    optimizer = optax.adam(_LEARNING_RATE) if optimizer is None else optimizer
    origin = np.zeros(density.dim), np.zeros(basis.root.shape)
    init = stage_function(optimizer.init, origin)
    try:
        update = stage_function(optimizer.update, origin, init.shapes, origin)
    except TypeError as error:
        raise TypeError("ADVI's gradients are noisy: use an optimizer with no line search, like optax.adam.") from error
    state = jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), init.shapes)
    per_call = max(1, min(_CALL_STEPS, _CALL_VALUES // (_ANTITHETIC_PAIRS * density.dim)))
    call_count, step_scale, steps, is_near = math.ceil(_CALL_STEPS / per_call), 1.0, 0, False
    while steps < max_steps:
        carry, total = (origin, state, origin), call_count * per_call
        for call in range(call_count):
            noise = rng.standard_normal((per_call, _ANTITHETIC_PAIRS, density.dim))
            carry = _run_steps(density.target.log_density, init, update, basis, carry, noise, step_scale, call == 0)
        shift, shape = (part / total for part in to_numpy(carry[2]))
        steps, factor = steps + total, _build_factor(shape, np)
        root = basis.root @ factor if full_rank else basis.root * factor
        basis = _Basis(basis.location + apply_root(basis.mean_root, shift), root, _update_mean_root(basis, root))
        displacement = np.maximum(np.abs(shift), np.linalg.norm(shape.reshape(len(shift), -1), np.inf, axis=1))
        if not np.all(np.abs(root) < 1e100):
            break
        if is_near and displacement.max() < tol:
            fit = Variational(kernel, basis.location, root, _compute_log_volume(root), steps)
            _require_finite_density(fit, rng)
            if description := fit.describe_missed_modes():
                warn(f"{description} Use ld.sample.")
            return fit
        if is_near := displacement.max() < _NEAR_OPTIMUM:
            call_count, step_scale = 2 * call_count, _STEP_DECAY * step_scale
    raise ModelError(
        f"ADVI did not converge in {steps:,} steps: {density.names[displacement.argmax()]!r} still moves by "
        f"{displacement.max():.2g} sds a round. If the posterior is proper, raise max_steps or tol, or use ld.sample."
    )


def _initialize_basis(density: Density, rng: np.random.Generator, full_rank: bool) -> _Basis:
    """The Laplace approximation at the mode with the most mass, or without a mode a narrow normal."""
    target = density.target
    modes = search_modes(density).modes
    if modes:
        location, sds = modes[0].position, modes[0].conditional_sds
    else:
        ascent = find_modes(target, find_initial_points(density, 1, rng), max_steps=10)
        location, sds = ascent.position[0], _INITIAL_SCALE_FACTOR * ascent.scale[0]
    if modes and target.dim <= MAX_DENSE:
        matrix = estimate_curvature_by_differences(target, location, sds)
        if np.isfinite(matrix).all() and np.all(np.diag(matrix) > 0):
            sds = np.diag(matrix) ** -0.5
            eigenvalues, vectors = np.linalg.eigh(matrix * sds * sds[:, None])
            if eigenvalues[0] > 1e-12:
                root = sds[:, None] * np.linalg.qr((vectors / np.sqrt(eigenvalues)).T, mode="r").T
                return _Basis(location, root if full_rank else sds, root)
    root = np.diag(sds) if full_rank else sds
    return _Basis(location, root, root)


def _update_mean_root(basis: _Basis, root: np.ndarray) -> np.ndarray:
    """The mean follows the fitted covariance; in a mean-field fit it keeps the correlations found at the mode."""
    return root if root.ndim == basis.mean_root.ndim else basis.mean_root * (root / basis.root)[:, None]


def _build_factor[Array: (np.ndarray, jax.Array)](shape: Array, xp: ModuleType) -> Array:
    """The root of a covariance from unconstrained values: logs on the diagonal, and below it if they form a matrix."""
    return xp.exp(shape) if shape.ndim == 1 else xp.tril(shape, -1) + xp.diag(xp.exp(xp.diag(shape)))


def _compute_log_volume(root: np.ndarray) -> float:
    return float(np.log(np.abs(root if root.ndim == 1 else np.diag(root))).sum())


def _require_finite_density(fit: Variational, rng: np.random.Generator) -> None:
    noise = rng.standard_normal((_CHECKED_DRAWS, len(fit.location)))
    if not np.isfinite(compute_values_and_gradients(fit._target, fit.location + apply_root(fit._root, noise))[0]).all():
        raise ModelError(
            "The density is not finite at some draws of the fitted normal, so the ELBO is -inf. Declare each "
            "parameter's bounds in its domain, or use ld.sample."
        )


@functools.partial(Program, compiler_options=HOT_LOOP)
def _run_steps(
    log_density: Staged,
    init: Staged,
    update: Staged,
    basis: _Basis,
    carry: _Carry,
    noise: jax.Array,
    step_scale: jax.Array,
    is_first_call: jax.Array,
) -> _Carry:
    """One step for each row of `noise`. The optimizer state is reset if `is_first_call`."""
    dense = basis.root.ndim == 2
    # Adam moves every entry alike, so a long row of the factor would otherwise change far more than a short one.
    damping = np.where(np.eye(len(basis.root)), 1, len(basis.root) ** -0.5) if dense else 1.0

    def compute_loss(variables: tuple[jax.Array, jax.Array], noise: jax.Array) -> jax.Array:
        shift, shape = variables
        factor = _build_factor(shape, jnp)
        shaped = apply_root(factor, noise)
        offsets = apply_root(basis.root, shaped)
        points = basis.location + apply_root(basis.mean_root, shift) + jnp.concatenate([offsets, -offsets])
        # This has mean zero, and cancels the noise in the gradient exactly where the posterior is the current normal.
        control = jnp.sum(noise * shaped) / len(noise) - (jnp.trace(factor) if dense else factor.sum())
        return -(jax.vmap(log_density)(points).mean() + control + (jnp.trace(shape) if dense else shape.sum()))

    def step(carry: _Carry, noise: jax.Array) -> tuple[_Carry, None]:
        variables, state, total = carry
        gradient = jax.tree.map(
            lambda part: jnp.where(jnp.isfinite(part), part, 0), jax.grad(compute_loss)(variables, noise)
        )
        (move, reshape), state = update(gradient, state, variables)
        variables = variables[0] + step_scale * move, variables[1] + step_scale * damping * reshape
        return (variables, state, jax.tree.map(jnp.add, total, variables)), None

    state = jax.tree.map(lambda new, old: jnp.where(is_first_call, new, old), init(carry[0]), carry[1])
    return lax.scan(step, (carry[0], state, carry[2]), noise)[0]
