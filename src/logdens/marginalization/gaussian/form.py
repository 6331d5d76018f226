"""A concave quadratic f of the effects, and the interface of a factorization of its precision matrix H = -f''."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Jaxpr

from logdens.tracing.primitives import get_size

# The assumed rounding error of one matrix element or sum, in units of the machine epsilon.
ROUNDING_ULPS = 8
# Thresholds are powers of the machine epsilon, since a caller may trace in float32. In float64 this one is 1e-9, and
# a larger error is refined.
TOLERANCE_EXPONENT = 0.57
# Hessian-vector products are batched so that no intermediate array has more elements than this.
_MAX_BATCH_ELEMENTS = 2**20

type Operands = Sequence[jax.Array]


@dataclass(frozen=True, eq=False)
class QuadraticForm:
    """A flat `jaxpr` from operands and a vector of effects to a scalar that is quadratic in the effects.

    Its Hessian is diagonal within the first `diagonal_size` effects. At least one effect follows those, unless
    the whole Hessian `is_tridiagonal`.
    """

    jaxpr: Jaxpr
    diagonal_size: int
    is_tridiagonal: bool

    @property
    def size(self) -> int:
        return get_size(self.jaxpr.invars[-1])

    def __call__(self, operands: Operands, effects: jax.Array) -> jax.Array:
        return jax.core.eval_jaxpr(self.jaxpr, (), *operands, effects)[0]

    def multiply_precision(self, operands: Operands, vectors: jax.Array) -> jax.Array:
        """Return H times each row of `vectors`."""
        _, multiply = jax.linearize(jax.grad(lambda effects: -self(operands, effects)), jnp.zeros(self.size))
        largest_size = max(get_size(var) for eqn in self.jaxpr.eqns for var in eqn.outvars)
        batch_size = max(1, _MAX_BATCH_ELEMENTS // largest_size)
        if batch_size >= len(vectors):
            return jax.vmap(multiply)(vectors)
        return lax.map(jax.checkpoint(multiply), vectors, batch_size=batch_size)


class CovarianceFactor(Protocol):
    """A pytree that represents a square root of the inverse of H."""

    @property
    def log_determinant(self) -> jax.Array:
        """The log-determinant of H."""

    def whiten_gradient(self, gradient: jax.Array) -> jax.Array:
        """Return the gradient with respect to the argument of `scale_noise`."""

    def scale_noise(self, noise: jax.Array) -> jax.Array:
        """Map a standard normal vector to one whose precision is H."""

    def recompute_factor(self, form: QuadraticForm, operands: Operands) -> "CovarianceFactor":
        """Return a factor of the same matrix that is differentiable in `operands`."""


class PrecisionFactorization(NamedTuple):
    """A `factor`, the diagonal of H, and the best estimate of its log-determinant with the `error` of that."""

    factor: CovarianceFactor
    precision_diagonal: jax.Array
    log_determinant: jax.Array
    error: jax.Array


def get_epsilon() -> float:
    """Return the machine epsilon of the current precision."""
    return float(jnp.finfo(jnp.result_type(float)).eps)
