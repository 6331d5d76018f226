"""A kernel as a density on flat, unconstrained vectors."""

import math
from collections.abc import Callable
from functools import cached_property

import jax
import numpy as np
from numpy.typing import ArrayLike

from logdens.core.aliases import PyTree
from logdens.core.cache import program
from logdens.core.errors import LogdensError, ModelError
from logdens.core.precision import has_tracer, in_float64
from logdens.model import calls, lowering, queries
from logdens.model.array_types import Array, Point
from logdens.model.bound import Model
from logdens.model.failures import annotate_failures
from logdens.model.target import Target
from logdens.model.trees import attach_trees
from logdens.model.validation import create_initialization_error
from logdens.tracing.staging import Staged


@program
def _map_over_batch(function: Staged, points: PyTree, *, batch: tuple[int, ...]) -> PyTree:
    if not batch:
        return function(points)
    rows = jax.tree.map(lambda leaf: leaf.reshape(math.prod(batch), *leaf.shape[len(batch) :]), points)
    return jax.tree.map(lambda leaf: leaf.reshape(batch + leaf.shape[1:]), jax.vmap(function)(rows))


class Density:
    """The log-kernel of a vector `z` of shape `(dim,)`, Jacobian included: the input of an external sampler.

    Calls on concrete values run in float64 and return NumPy values. Under `jit`, `grad` or `vmap` they follow the
    caller's precision. `Kernel.unconstrained` creates it. Each method that takes `z` raises `ModelError` if the
    shape of `z` is wrong.
    """

    def __init__(self, model: Model) -> None:
        self.model = model

    @property
    def dim(self) -> int:
        """The number of unconstrained coordinates."""
        return self.model.dim

    @cached_property
    def names(self) -> list[str]:
        """The name of each coordinate, as in `beta[1]`."""
        return self.model.layout.coordinate_names

    @cached_property
    def initial_position(self) -> np.ndarray | None:
        """The vector of the initial point given to `ld.from_logdensity`, with 0 for other parameters; or else None."""
        position, has_values = np.zeros(self.dim), False
        for block in self.model.layout:
            value = self.model.structure.owners[block.name].initial_values.get(block.name)
            if value is not None and value.shape == block.unconstrained_shape:
                position[block.span], has_values = value.ravel(), True
        return position if has_values else None

    def __call__(self, z: ArrayLike) -> np.float64:
        """Return the scalar log-density at `z`, which has shape `(dim,)`."""
        return self._evaluate_log_density(calls.compute_compiled_value, z)

    def value_and_grad(self, z: ArrayLike) -> tuple[np.float64, np.ndarray]:
        """Return the log-density at `z` and its gradient, of shape `(dim,)`."""
        return self._evaluate_log_density(calls.value_and_grad, z)

    def hessian(self, z: ArrayLike) -> np.ndarray:
        """Return the second derivatives at `z`, of shape `(dim, dim)`."""
        return self._evaluate_log_density(calls.compute_hessian, z)

    def constrain(self, z: ArrayLike) -> dict[str, np.ndarray]:
        """Return the constrained parameters and the derived quantities, by name.

        For `z` of shape `(*batch, dim)`, a quantity of shape `shape` has the shape `(*batch, *shape)`.
        """
        vectors = self._parse_vector(z, batched=True)
        values = calls.run_program(
            lambda *args: _map_over_batch(*args, batch=vectors.shape[:-1]), self._stage_constrain, vectors
        )
        return attach_trees(values, self.model.structure.trees)

    def unconstrain(self, parameters: Point | None = None, /, **keywords: ArrayLike) -> np.ndarray:
        """Return the vectors, of shape `(*batch, dim)`, of constrained values shaped `(*batch, *shape)`.

        Raises:
            ModelError: If a value is missing, has another shape, or lies outside its parameter's domain.
        """
        model = self.model
        point = calls.parse_point(model, parameters, keywords, batched=True)
        batch = next((point[b.name].shape[: point[b.name].ndim - len(b.shape)] for b in model.layout), ())
        z, is_outside = calls.run_program(
            lambda *args: _map_over_batch(*args, batch=batch),
            lambda: model.stage_query(queries.unconstrain_point, model.example, layout=model.layout),
            point,
        )
        for name, flags in is_outside.items():
            if not has_tracer(flags) and flags.any():
                raise ModelError(f"The value of {name!r} lies outside its domain, so it has no unconstrained form.")
        return z

    @cached_property
    @in_float64
    def target(self) -> Target:
        """The density in float64, as the pytree that logdens's own algorithms compile."""
        return Target(self._stage_log_density(), self._stage_constrain(), self.model.layout)

    def explain_nonfinite(self, points: np.ndarray) -> LogdensError:
        """Return an error that names the term whose value or gradient is not finite at `points` `(n, dim)`."""
        return create_initialization_error(self.model, points)

    def __repr__(self) -> str:
        names = ", ".join(self.names[:8]) + (", ..." if self.dim > 8 else "")
        return f"Density(dim={self.dim}, names=[{names}])"

    def _evaluate_log_density(self, operation: Callable[..., PyTree], z: ArrayLike) -> PyTree:
        with annotate_failures(lambda: self.model):
            return calls.run_program(operation, self._stage_log_density, self._parse_vector(z))

    def _stage_log_density(self) -> Staged:
        return self.model.cache_per_binding("log_density", lambda: lowering.lower_log_density(self.model))

    def _stage_constrain(self) -> Staged:
        model = self.model
        return model.cache_per_binding(
            "constrain",
            lambda: model.stage_query(queries.constrain_vector, model.unconstrained_example, layout=model.layout),
        )

    def _parse_vector(self, z: ArrayLike, batched: bool = False) -> Array:
        array = calls.as_floats("z", z)
        if (array.shape[-1:] if batched else array.shape) != (self.dim,):
            raise ModelError(f"z must have shape ({self.dim},), not {array.shape}.")
        return array
