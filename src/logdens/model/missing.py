"""Keeping NaN data out of gradients.

A masked row contributes a zero to the gradient, but the chain rule multiplies that zero by the row's covariates, and
0 * NaN is NaN.
"""

import jax
import jax.numpy as jnp
from jax.extend.core import Jaxpr, Var

from logdens.core.aliases import PyTree
from logdens.tracing.jaxprs import extract_jaxpr, filter_variables, find_descendants
from logdens.tracing.staging import Code, stage_function

# Safe to divide by and to take the log of.
_NAN_REPLACEMENT = 1.0


def guard_gradient(code: Code, parameter_count: int) -> Code:
    """Replace NaN where data are first combined with the last `parameter_count` inputs. An earlier `isnan` sees it."""
    jaxpr = code.jaxpr
    data_variables, parameter_variables = (
        jaxpr.invars[: len(jaxpr.invars) - parameter_count],
        jaxpr.invars[len(jaxpr.invars) - parameter_count :],
    )
    parameter_dependents, data_dependents = (
        find_descendants(jaxpr.eqns, parameter_variables),
        find_descendants(jaxpr.eqns, data_variables),
    )
    operands = [
        var
        for eqn in jaxpr.eqns
        if not parameter_dependents.isdisjoint(eqn.outvars)
        for var in filter_variables(eqn.invars)
    ]
    frontier = [
        var
        for var in dict.fromkeys([*operands, *filter_variables(jaxpr.outvars)])
        if var in data_dependents and var not in parameter_dependents
    ]
    before = extract_jaxpr(jaxpr.eqns, data_variables, frontier)
    after = extract_jaxpr(jaxpr.eqns, [*frontier, *parameter_variables], jaxpr.outvars)

    def replace_nan(value: jax.Array) -> jax.Array:
        return (
            jnp.where(jnp.isnan(value), _NAN_REPLACEMENT, value) if jnp.issubdtype(value.dtype, jnp.floating) else value
        )

    def evaluate_guarded(*inputs: jax.Array) -> PyTree:
        operands = jax.core.eval_jaxpr(before, (), *inputs[: len(data_variables)])
        outputs = jax.core.eval_jaxpr(after, (), *map(replace_nan, operands), *inputs[len(data_variables) :])
        return jax.tree.unflatten(code.result, outputs)

    return stage_function(evaluate_guarded, *(var.aval for var in jaxpr.invars)).code


def is_tested_for_nan(jaxpr: Jaxpr, data: Var, parameter_dependents: set[Var]) -> bool:
    """Whether `isnan` or `isfinite` is applied to `data` before they are combined with a parameter."""
    data_dependents = find_descendants(jaxpr.eqns, [data]) - parameter_dependents
    return any(
        (eqn.primitive.name == "is_finite" or (eqn.primitive.name in ("eq", "ne") and eqn.invars[0] is eqn.invars[1]))
        and not data_dependents.isdisjoint(eqn.outvars)
        for eqn in jaxpr.eqns
    )
