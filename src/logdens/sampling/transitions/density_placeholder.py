"""A placeholder for the log-density, so that a user's sampler is traced once, without any model.

The resulting jaxpr identifies the sampler by what it computes, and not by a Python object whose globals may change.
`substitute_potential` then runs it on a model, and counts the evaluations.
"""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NoReturn

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Primitive, jaxprs_in_params
from jax.interpreters import batching
from jax.typing import ArrayLike

from logdens.marginalization.algebra import find_scan_carry
from logdens.sampling.transitions.protocol import Potential
from logdens.tracing.interpreter import apply_equation
from logdens.tracing.jaxprs import Atom
from logdens.tracing.primitives import get_dtype
from logdens.tracing.subcomputations import get_subcomputations

# The outputs of a jaxpr, and the number of evaluations of the log-density so far.
type _Counted = tuple[list[jax.Array], jax.Array]
type _Body = Callable[[list[jax.Array], jax.Array], _Counted]

# From positions `(..., dim)` to the derivatives up to `order`. Derivative `k` has `k` trailing axes of length `dim`.
_derivatives_p = Primitive("log_density_derivatives")
_derivatives_p.multiple_results = True


@dataclass(frozen=True)
class LogDensity:
    """What a sampler's factory receives: the log-density as a JAX function of a whitened position shaped `(dim,)`."""

    dim: int

    def __call__(self, position: ArrayLike) -> jax.Array:
        position = jnp.asarray(position, float)
        if position.shape != (self.dim,):
            raise ValueError(f"log_density takes a position of shape ({self.dim},); got shape {position.shape}.")
        return _bind_derivatives(0, position)[0]


def substitute_potential(
    jaxpr: Jaxpr, potential: Potential, arguments: Sequence[jax.Array], count: jax.Array
) -> _Counted:
    """Evaluate `jaxpr` with `-potential` for each `LogDensity`, and add the number of positions to `count`."""
    values: dict[Atom, jax.Array] = dict(zip(jaxpr.constvars, map(jnp.asarray, jaxpr.consts), strict=True))
    values.update(zip(jaxpr.invars, arguments, strict=True))

    def read_atom(atom: Atom) -> jax.Array:
        return jnp.asarray(atom.val, get_dtype(atom)) if isinstance(atom, Literal) else values[atom]

    for equation in jaxpr.eqns:
        outputs, count = _evaluate_equation(equation, list(map(read_atom, equation.invars)), potential, count)
        values.update(zip(equation.outvars, outputs, strict=True))
    return list(map(read_atom, jaxpr.outvars)), count


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _bind_derivatives(order: int, position: jax.Array) -> list[jax.Array]:
    return list(_derivatives_p.bind(position, order=order))


@_bind_derivatives.defjvp
def _differentiate_derivatives(
    order: int, primals: tuple[jax.Array], tangents: tuple[jax.Array]
) -> tuple[list[jax.Array], list[jax.Array]]:
    derivatives = _bind_derivatives(order + 1, *primals)
    return derivatives[:-1], [jnp.sum(derivative * tangents[0], -1) for derivative in derivatives[1:]]


@_derivatives_p.def_abstract_eval
def _get_derivative_shapes(position: jax.core.ShapedArray, *, order: int) -> list[jax.core.ShapedArray]:
    batch_shape, event_shape = position.shape[:-1], position.shape[-1:]
    return [jax.core.ShapedArray(batch_shape + event_shape * rank, position.dtype) for rank in range(order + 1)]


@_derivatives_p.def_impl
def _reject_concrete_call(position: jax.Array, *, order: int) -> NoReturn:
    raise TypeError("log_density can be called only inside the sampler's init and step.")


def _batch_derivatives(
    operands: tuple[jax.Array], axes: tuple[int], *, order: int
) -> tuple[Sequence[jax.Array], list[int]]:
    return _derivatives_p.bind(jnp.moveaxis(operands[0], axes[0], 0), order=order), [0] * (order + 1)


batching.primitive_batchers[_derivatives_p] = _batch_derivatives


def _compute_derivatives(potential: Potential, order: int, position: jax.Array) -> list[jax.Array]:
    if position.ndim > 1:
        return jax.vmap(functools.partial(_compute_derivatives, potential, order))(position)
    if order < 2:
        return [-value for value in (potential.value_and_grad(position) if order else [potential(position)])]
    highest = jax.jacfwd(lambda point: _compute_derivatives(potential, order - 1, point)[-1])(position)
    return [*_compute_derivatives(potential, order - 1, position), highest]


def _has_placeholder(equation: JaxprEqn) -> bool:
    bodies = jaxprs_in_params(equation.params)
    return equation.primitive is _derivatives_p or any(_has_placeholder(each) for body in bodies for each in body.eqns)


def _evaluate_equation(
    equation: JaxprEqn, operands: list[jax.Array], potential: Potential, count: jax.Array
) -> _Counted:
    if not _has_placeholder(equation):
        return list(apply_equation(equation, operands)), count
    if equation.primitive is _derivatives_p:
        (position,), order = operands, equation.params["order"]
        return _compute_derivatives(potential, order, position), count + math.prod(position.shape[:-1])
    bodies = [functools.partial(substitute_potential, body, potential) for body, _ in get_subcomputations(equation)]
    if not bodies:
        raise NotImplementedError(f"log_density cannot be called inside {equation.primitive.name}.")
    match equation.primitive.name:
        case "cond":
            return lax.switch(operands[0], bodies, operands[1:], count)
        case "while":
            condition = functools.partial(substitute_potential, equation.params["cond_jaxpr"], potential)
            return _evaluate_while(equation, condition, bodies[0], operands, count)
        case "scan":
            return _evaluate_scan(equation, bodies[0], operands, count)
    return bodies[0](operands, count)


def _evaluate_while(
    equation: JaxprEqn, condition: _Body, body: _Body, operands: list[jax.Array], count: jax.Array
) -> _Counted:
    body_start = equation.params["cond_nconsts"]
    carry_start = body_start + equation.params["body_nconsts"]

    # The condition may evaluate the log-density too, so its result and its count are carried.
    def add_predicate(carry: list[jax.Array], count: jax.Array) -> tuple[jax.Array, _Counted]:
        (predicate,), count = condition(operands[:body_start] + carry, count)
        return predicate, (carry, count)

    def run_iteration(state: tuple[jax.Array, _Counted]) -> tuple[jax.Array, _Counted]:
        predicate, (carry, count) = state
        updated, count = body(operands[body_start:carry_start] + carry, count)
        # The predicate of a loop under `vmap` has batch axes, and an element keeps its value once it is false.
        masks = (lax.broadcast_in_dim(predicate, leaf.shape, range(predicate.ndim)) for leaf in carry)
        return add_predicate(list(map(lax.select, masks, updated, carry)), count)

    return lax.while_loop(lambda state: state[0].any(), run_iteration, add_predicate(operands[carry_start:], count))[1]


def _evaluate_scan(equation: JaxprEqn, body: _Body, operands: list[jax.Array], count: jax.Array) -> _Counted:
    parameters = equation.params
    carry_start, carry_stop = find_scan_carry(equation, parameters["jaxpr"])
    carry_count = carry_stop - carry_start

    def run_iteration(state: _Counted, inputs: list[jax.Array]) -> tuple[_Counted, list[jax.Array]]:
        outputs, count = body(operands[:carry_start] + state[0] + inputs, state[1])
        return (outputs[:carry_count], count), outputs[carry_count:]

    initial, scanned = (operands[carry_start:carry_stop], count), operands[carry_stop:]
    (carry, count), stacked = lax.scan(run_iteration, initial, scanned, parameters["length"], parameters["reverse"])
    return carry + stacked, count
