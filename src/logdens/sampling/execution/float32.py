"""A log-density computed in float32, for a sampler that works in float64."""

from functools import partial
from typing import cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var

from logdens.tracing.jaxprs import extract_jaxpr, filter_variables
from logdens.tracing.staging import Staged, stage_function

# The primitives that accumulate the rows' terms into the total. They accept operands of either precision.
_ACCUMULATION_PRIMITIVES = frozenset(
    {"reduce_sum", "add", "sub", "mul", "neg", "select_n", "reshape", "squeeze", "broadcast_in_dim"}
)


def wrap_in_float64(log_density: Staged, dim: int) -> Staged:
    """Return the float32 `log_density` as a function from float64 `(dim,)` to float64, with its data on the device."""
    inputs = zip(log_density.arrays, log_density.code.jaxpr.invars, strict=False)
    arrays = tuple(jax.device_put(array.astype(_get_aval(variable).dtype)) for array, variable in inputs)
    log_density = Staged(log_density.code, arrays)
    with jax.enable_x64(False):
        value_and_grad = stage_function(lambda function, z: jax.value_and_grad(function)(z), log_density, np.zeros(dim))
    value_and_grad = value_and_grad.bind(log_density)
    return stage_function(_evaluate_value, value_and_grad, np.zeros(dim)).bind(value_and_grad)


@jax.custom_jvp
def _evaluate_value(value_and_grad: Staged, position: jax.Array) -> jax.Array:
    return _evaluate_in_mixed_precision(value_and_grad, position)[0]


@partial(_evaluate_value.defjvp, symbolic_zeros=True)
def _evaluate_jvp(primals: tuple[Staged, jax.Array], tangents: tuple[Staged, jax.Array]) -> tuple[jax.Array, jax.Array]:
    value, gradient = _evaluate_in_mixed_precision(*primals)
    return value, jnp.sum(gradient * tangents[1])


def _evaluate_in_mixed_precision(value_and_grad: Staged, position: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Take the final sums in float64, since float32 rounds a total over ten million rows to the nearest 0.5."""
    jaxpr = value_and_grad.code.jaxpr
    sum_equations, summands = _find_final_sums(jaxpr)
    float32_part = extract_jaxpr(jaxpr.eqns, jaxpr.invars, [jaxpr.outvars[1], *summands])
    gradient, *values = jax.core.eval_jaxpr(float32_part, (), *value_and_grad.arrays, position.astype(np.float32))
    environment = dict(zip(summands, values, strict=True))

    def read_as_float64(atom: Var | Literal) -> jax.Array:
        value, dtype = atom.val if isinstance(atom, Literal) else environment[atom], _get_aval(atom).dtype
        return jnp.asarray(value, np.float64 if dtype == np.float32 else dtype)

    for equation in sum_equations:
        operands = map(read_as_float64, equation.invars)
        environment[equation.outvars[0]] = equation.primitive.bind(*operands, **equation.params)
    return read_as_float64(jaxpr.outvars[0]), gradient.astype(np.float64)


def _find_final_sums(jaxpr: Jaxpr) -> tuple[list[JaxprEqn], list[Var]]:
    """Return the equations that only accumulate scalars into the first output, and their input variables."""
    equations, summands = [], dict.fromkeys(filter_variables(jaxpr.outvars[:1]))
    for equation in reversed(jaxpr.eqns):
        if equation.primitive.name not in _ACCUMULATION_PRIMITIVES or (result := equation.outvars[0]) not in summands:
            continue
        if _get_aval(result).size == 1 and _get_aval(result).dtype == np.float32:
            del summands[result]
            summands.update(dict.fromkeys(filter_variables(equation.invars)))
            equations.append(equation)
    return equations[::-1], list(summands)


def _get_aval(atom: Var | Literal) -> jax.core.ShapedArray:
    return cast(jax.core.ShapedArray, atom.aval)
