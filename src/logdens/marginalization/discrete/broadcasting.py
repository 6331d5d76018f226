"""An interpreter that delays broadcasts, so that work on an array with equal elements is done once.

Each value has the rank of its variable, and length 1 along the axes on which it is known to be constant. With every
element of `z` set to one state, `log(scale[z])` is then one logarithm, and its gradient needs no scatter over rows.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import Jaxpr, JaxprEqn, Literal

from logdens.marginalization.separability import is_special_function
from logdens.tracing.interpreter import apply_equation
from logdens.tracing.jaxprs import Atom, flatten_jaxpr
from logdens.tracing.primitives import ELEMENTWISE, get_dtype, get_shape, get_size

# Each output element of these is an element of the first operand.
_SELECTIONS = {"reshape", "squeeze", "transpose", "rev", "slice", "dynamic_slice"}


def evaluate_unbroadcast(jaxpr: Jaxpr, inputs: Sequence[jax.Array]) -> list[jax.Array]:
    """Evaluate a flat `jaxpr`. Each of `inputs`, and each output, may have length 1 where its variable is longer."""
    values = dict(zip(jaxpr.invars, inputs, strict=True))

    def read_atom(atom: Atom) -> jax.Array:
        return atom.val if isinstance(atom, Literal) else values[atom]

    for eqn in jaxpr.eqns:
        values.update(zip(eqn.outvars, _evaluate_equation(eqn, list(map(read_atom, eqn.invars))), strict=True))
    return list(map(read_atom, jaxpr.outvars))


def _evaluate_equation(eqn: JaxprEqn, operands: list[jax.Array]) -> Sequence[jax.Array]:
    name, params = eqn.primitive.name, eqn.params
    if name == "broadcast_in_dim" and 0 not in params["shape"]:
        lengths = dict(zip(params["broadcast_dimensions"], np.shape(operands[0]), strict=True))
        return [jnp.reshape(operands[0], [lengths.get(axis, 1) for axis in range(len(params["shape"]))])]
    if all(np.shape(value) == get_shape(atom) for value, atom in zip(operands, eqn.invars, strict=True)):
        return apply_equation(eqn, operands)
    if name in ELEMENTWISE:
        shape = np.broadcast_shapes(*map(np.shape, operands))
        return apply_equation(eqn, [_broadcast(value, shape) if np.ndim(value) else value for value in operands])
    if name in _SELECTIONS and np.size(operands[0]) == 1 and get_size(eqn.outvars[0]):
        return [jnp.reshape(operands[0], (1,) * len(get_shape(eqn.outvars[0])))]
    if name == "gather" and not params["dimension_numbers"].operand_batching_dims:
        array, indices = operands
        is_constant = all(array.shape[axis] == 1 for axis in params["dimension_numbers"].start_index_map)
        if is_constant and params["mode"] != lax.GatherScatterMode.FILL_OR_DROP:
            indices = jnp.zeros((1,) * indices.ndim, indices.dtype)
        indices = _broadcast(indices, (*indices.shape[:-1], get_shape(eqn.invars[1])[-1]))
        return apply_equation(eqn, [_broadcast(array, get_shape(eqn.invars[0])), indices])
    if is_special_function(eqn) and _returns_broadcast_floats(eqn):
        return _call_with_derivative_rule(eqn, operands)
    return apply_equation(eqn, list(map(_broadcast, operands, map(get_shape, eqn.invars))))


def _broadcast(value: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    return value if np.shape(value) == shape else jnp.broadcast_to(value, shape)


def _returns_broadcast_floats(eqn: JaxprEqn) -> bool:
    shape = np.broadcast_shapes(*map(get_shape, eqn.invars))
    return all(get_shape(var) == shape and get_dtype(var).kind == "f" for var in eqn.outvars)


def _call_with_derivative_rule(eqn: JaxprEqn, operands: Sequence[jax.Array]) -> list[jax.Array]:
    """Interpret an elementwise `custom_jvp_call`, and its derivative rule too."""
    avals, shape = [atom.aval for atom in eqn.invars], np.broadcast_shapes(*map(np.shape, operands))

    def interpret_closed(closed: Jaxpr, inputs: Sequence[jax.Array]) -> list[jax.Array]:
        jaxpr, constants = flatten_jaxpr(closed)
        outputs = evaluate_unbroadcast(jaxpr, [*constants, *inputs])
        # A primitive without a rule here gives an output of the full shape, whose elements repeat.
        return [_broadcast(jnp.asarray(output)[tuple(map(slice, shape))], shape) for output in outputs]

    @jax.custom_jvp
    def call_function(*primals: jax.Array) -> list[jax.Array]:
        return interpret_closed(eqn.params["call_jaxpr"], primals)

    def compute_jvp(
        primals: Sequence[jax.Array], tangents: Sequence[jax.Array]
    ) -> tuple[list[jax.Array], list[jax.Array]]:
        active = [index for index, tangent in enumerate(tangents) if not isinstance(tangent, SymbolicZero)]

        def apply_rule(values: Sequence[jax.Array], directions: Sequence[jax.Array]) -> Sequence[jax.Array]:
            def apply_to_active(*varied: jax.Array) -> Sequence[jax.Array]:
                replaced = dict(enumerate(values)) | dict(zip(active, varied, strict=True))
                return apply_equation(eqn, list(replaced.values()))

            return jax.jvp(apply_to_active, [values[index] for index in active], directions)[1]

        rule = jax.make_jaxpr(apply_rule)(avals, [avals[index] for index in active])
        return call_function(*primals), interpret_closed(rule, [*primals, *(tangents[index] for index in active)])

    call_function.defjvp(compute_jvp, symbolic_zeros=True)
    return call_function(*map(jnp.asarray, operands))
