"""Hessian-vector products of single terms, from which a transport map's structure and constants are read."""

import functools
from collections.abc import Collection

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from logdens.core.cache import BoundProgram, Program
from logdens.core.compiler_options import FAST_COMPILE
from logdens.model import lowering
from logdens.model.bound import Model
from logdens.model.parameter_layout import ParameterLayout
from logdens.model.scope import Scope
from logdens.reparameterization.partition import Panel
from logdens.tracing.staging import Staged

# One call takes this many directions, or fewer if they would exceed this many values.
_MAX_DIRECTIONS, _MAX_VALUES = 64, 2**16


class UnsupportedDerivativeError(Exception):
    """JAX cannot differentiate a term twice, as with a callback that supplies only a gradient."""


class CurvatureProbe:
    """Derivatives of any subset of a model's terms in the unconstrained vector, from one compiled program."""

    def __init__(self, model: Model) -> None:
        self.model, self.dim = model, model.dim
        constrain = model.stage_query(_constrain_vector, model.unconstrained_example, layout=model.layout)
        self._terms = [term.name for term in model.structure.summands]
        self._capacity = max(1, min(_MAX_DIRECTIONS, _MAX_VALUES // self.dim))
        examples = np.zeros(self.dim + len(self._terms) + 1), np.zeros((self._capacity, self.dim))
        functions = lowering.lower_factored_density(model).weighted, constrain
        self._multiply = BoundProgram(_multiply_hessian, functions, *examples)
        try:
            self._multiply(*examples)
        except (NotImplementedError, TypeError, ValueError) as error:
            raise UnsupportedDerivativeError from error

    def multiply_precision(self, terms: Collection[str], point: np.ndarray, directions: np.ndarray) -> np.ndarray:
        """The negative Hessian of `terms` at `point` times each row of `directions`, shaped `(count, dim)`."""
        return self.compute_derivatives(terms, point, directions)[1]

    def measure_band(self, terms: Collection[str], point: np.ndarray, panel: Panel) -> np.ndarray:
        """The stored band of the precision of `terms` on `panel`."""
        return panel.read_band(self.multiply_precision(terms, point, panel.build_directions(self.dim)))

    def compute_derivatives(
        self, terms: Collection[str], point: np.ndarray, directions: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """The gradient of `terms` at `point`, and the result of `multiply_precision`."""
        chunks = np.split(directions, range(self._capacity, len(directions), self._capacity))
        results = [self._run_program(terms, point, chunk)[: 2 + len(chunk)] for chunk in chunks]
        return results[0][0], -np.concatenate([result[2:] for result in results])

    def constrain_point(self, point: np.ndarray) -> np.ndarray:
        """`point` with constrained values for the parameters whose constrained shape is the unconstrained one."""
        return self._run_program((), point, np.zeros((0, self.dim)))[1]

    def _run_program(self, terms: Collection[str], point: np.ndarray, directions: np.ndarray) -> np.ndarray:
        buffer = np.zeros((self._capacity, self.dim))
        buffer[: len(directions)] = directions
        return self._multiply(np.r_[point, [name in terms for name in self._terms], len(directions)], buffer)


def _constrain_vector(scope: Scope, z: jax.Array, *, layout: ParameterLayout) -> jax.Array:
    values = layout.unpack_vector(z)
    scope.set_unconstrained(z, layout)
    return layout.pack_values(
        values | {b.name: scope.get_value(b.name) for b in layout if b.shape == b.unconstrained_shape}
    )


@functools.partial(Program, compiler_options=FAST_COMPILE)
def _multiply_hessian(functions: tuple[Staged, Staged], settings: jax.Array, directions: jax.Array) -> jax.Array:
    """Rows: the gradient, the constrained point, then the products. `settings` holds point, term weights and count."""
    log_density, constrain = functions
    point, weights, count = jnp.split(settings, [directions.shape[1], len(settings) - 1])
    # Reverse over reverse passes through `custom_vjp`, where forward mode raises.
    gradient, pull_back = jax.vjp(lambda z: jax.grad(log_density)(z, weights), point)

    def multiply_row(index: jax.Array, rows: jax.Array) -> jax.Array:
        return lax.dynamic_update_index_in_dim(rows, pull_back(rows[index])[0], index, 0)

    return jnp.vstack([gradient, constrain(point), lax.fori_loop(0, count[0].astype(int), multiply_row, directions)])
