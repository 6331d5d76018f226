"""Cost estimates in nanoseconds on one CPU core, computed from a model's jaxpr.

Decisions that affect the draws use these estimates and never a timing, so that a seed always gives the same draws.
"""

import math

from jax.extend.core import Jaxpr, jaxprs_in_params

from logdens.core.cache import MAX_PROGRAMS, Cache
from logdens.core.callbacks import CALLBACK_PRIMITIVES
from logdens.tracing.staging import Staged

# Measured on an AMD EPYC: per element of an operation and its derivative, and per leapfrog step of NUTS itself.
_ARITHMETIC_COST, _MULTIPLY_ADD_COST, _TRANSCENDENTAL_COST = 0.3, 0.4, 5.0
_STEP_COST, _STEP_COST_PER_DIMENSION = 120.0, 5.0
_TRANSCENDENTAL_PRIMITIVES = frozenset(
    {"exp", "expm1", "log", "log1p", "logistic", "tanh", "pow", "lgamma", "erf", "erfc", "sin", "cos"}
)
_CUBIC_PRIMITIVES = frozenset({"cholesky", "eigh", "lu", "qr", "svd"})
# A lower bound for a call to Python.
_CALLBACK_COST = 50_000.0
# The assumed iteration count of a `while_loop`.
_WHILE_ITERATIONS = 20
_costs: Cache[float] = Cache(MAX_PROGRAMS)


def estimate_gradient_cost(log_density: Staged) -> float:
    """Estimate the cost of one value and gradient of `log_density`."""
    return _costs.get(log_density.code, lambda: _estimate_cost(log_density.code.jaxpr))


def estimate_leapfrog_cost(log_density: Staged, dim: int) -> float:
    """Estimate the cost of one leapfrog step with a diagonal metric in `dim` dimensions, including the gradient."""
    return estimate_gradient_cost(log_density) + _STEP_COST + _STEP_COST_PER_DIMENSION * dim


def estimate_direction_cost(dim: int) -> float:
    """Estimate the cost per leapfrog step of one direction of a low-rank metric."""
    return 2 * _MULTIPLY_ADD_COST * dim


def _estimate_cost(jaxpr: Jaxpr) -> float:
    total = 0.0
    for eqn in jaxpr.eqns:
        name = eqn.primitive.name
        shapes: list[tuple[int, ...]] = [getattr(atom.aval, "shape", ()) for atom in (*eqn.invars, *eqn.outvars)]
        sizes = [math.prod(shape) for shape in shapes]
        if bodies := list(jaxprs_in_params(eqn.params)):
            iterations = eqn.params.get("length", _WHILE_ITERATIONS if name == "while" else 1)
            total += iterations * sum(map(_estimate_cost, bodies))
        elif name in CALLBACK_PRIMITIVES:
            total += _CALLBACK_COST
        elif name == "dot_general":
            total += _MULTIPLY_ADD_COST * math.sqrt(math.prod(sizes))
        elif name in _CUBIC_PRIMITIVES:
            total += _MULTIPLY_ADD_COST * sizes[0] * shapes[0][-1]
        elif sizes:
            total += (_TRANSCENDENTAL_COST if name in _TRANSCENDENTAL_PRIMITIVES else _ARITHMETIC_COST) * sizes[-1]
    return total
