"""Equinox's runtime checks as NaN results, where they depend on a function's arguments.

Diffrax, Optimistix and Lineax raise an exception when a solve fails, as it may at any far trial point of a search. With
NaN the algorithms reject that point. A check of the data alone still raises.
"""

from collections.abc import Collection, Sequence

import jax
import jax.numpy as jnp
from jax.extend.core import Jaxpr, JaxprEqn, Var, jaxprs_in_params

from logdens.tracing.jaxprs import filter_variables, find_descendants

# The primitives whose bodies are rewritten too.
_CALLS = ("jit", "scan")


def mask_runtime_checks(jaxpr: Jaxpr, argument_count: int) -> Jaxpr:
    """Rewrite the checks that depend on the last `argument_count` inputs of a flat `jaxpr`."""
    return _rewrite_jaxpr(jaxpr, jaxpr.invars[len(jaxpr.invars) - argument_count :]) if _has_checks(jaxpr) else jaxpr


def _has_checks(jaxpr: Jaxpr) -> bool:
    return any(
        eqn.primitive.name == "unvmap_any" or (eqn.primitive.name in _CALLS and _has_checks(eqn.params["jaxpr"]))
        for eqn in jaxpr.eqns
    )


def _rewrite_jaxpr(jaxpr: Jaxpr, arguments: Collection[Var]) -> Jaxpr:
    varying = find_descendants(jaxpr.eqns, arguments)
    # Equinox reduces a predicate over all `vmap` axes, so one failure would invalidate a whole batch of points.
    predicates = {eqn.outvars[0]: eqn.invars[0] for eqn in jaxpr.eqns if eqn.primitive.name == "unvmap_any"}

    def rewrite_equation(eqn: JaxprEqn) -> JaxprEqn:
        operands = [var for var in filter_variables(eqn.invars) if var in varying]
        if operands and eqn.primitive.name in _CALLS:
            body = eqn.params["jaxpr"]
            return eqn.replace(params=eqn.params | {"jaxpr": _rewrite_jaxpr(body, body.invars)})
        predicate = next((predicates[var] for var in operands if var in predicates), None)
        if predicate is None or eqn.primitive.name != "custom_jvp_call" or not _raises_error(eqn):
            return eqn
        inputs = [predicate, *eqn.invars[eqn.params["num_consts"] :][: len(eqn.outvars)]]
        (call,) = jax.make_jaxpr(jax.jit(_mask_values))(*(atom.aval for atom in inputs)).eqns
        return call.replace(invars=inputs, outvars=eqn.outvars)

    return jaxpr.replace(eqns=list(map(rewrite_equation, jaxpr.eqns)))


def _raises_error(eqn: JaxprEqn) -> bool:
    """Whether `eqn` is `equinox.error_if`, which returns its leading operands unless it calls back to raise."""
    return any(
        inner.primitive.name == "pure_callback"
        and inner.params["callback"].callback_func.__module__ == "equinox._errors"
        for conditional in eqn.params["call_jaxpr"].eqns
        if conditional.primitive.name == "cond"
        for branch in jaxprs_in_params(conditional.params)
        for inner in branch.eqns
    )


def _mask_values(has_failed: jax.Array, *values: jax.Array) -> Sequence[jax.Array]:
    return [
        jnp.where(jnp.any(has_failed), jnp.nan, value) if jnp.issubdtype(value.dtype, jnp.floating) else jnp.copy(value)
        for value in values
    ]
