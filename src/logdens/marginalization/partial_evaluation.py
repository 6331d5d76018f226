"""Tracing a function of the effects, with everything that does not depend on them evaluated in the caller's trace."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Jaxpr, Literal

from logdens.compiler.hoisting import split_invariants
from logdens.compiler.links import rewrite_links
from logdens.distributions.derivatives import mask_invalid
from logdens.tracing.interpreter import apply_equation
from logdens.tracing.jaxprs import Atom, extract_jaxpr, flatten_jaxpr
from logdens.tracing.primitives import get_shape


@dataclass(frozen=True, eq=False)
class ResidualFunction:
    """A flat `jaxpr` that takes `operands`, then the arguments. `outputs` is the result's pytree, with its atoms."""

    jaxpr: Jaxpr
    operands: list[jax.Array]
    outputs: Any


def evaluate_partially(function: Callable[..., Any], *examples: jax.Array | jax.ShapeDtypeStruct) -> ResidualFunction:
    """Trace `function`, which may close over tracers, and evaluate what does not depend on its arguments."""
    closed, shapes = jax.make_jaxpr(function, return_shape=True)(*examples)
    jaxpr, constants = flatten_jaxpr(closed, plain=[mask_invalid.fun.__name__])
    jaxpr = rewrite_links(jaxpr)
    # A broadcast is free when fused, and would need an array of its own if hoisted.
    invariants, residual = split_invariants(
        jaxpr, len(examples), lambda eqn, _: eqn.primitive.name == "broadcast_in_dim"
    )
    operands = jax.core.eval_jaxpr(
        extract_jaxpr(jaxpr.eqns, jaxpr.invars[: len(constants)], invariants), (), *constants
    )
    outputs = jax.tree.unflatten(jax.tree.structure(shapes), residual.outvars)
    return ResidualFunction(residual, list(map(jnp.asarray, operands)), outputs)


def expand_inner_products(function: Callable[..., Any]) -> Callable[..., Any]:
    """Return `function` with each `a @ b` of two vectors rewritten as `sum(a * b)`."""

    def evaluate_expanded(*args: jax.Array) -> Any:
        residual = evaluate_partially(function, *args)
        values = dict(zip(residual.jaxpr.invars, [*residual.operands, *args], strict=True))

        def read_atom(atom: Atom) -> jax.Array:
            return atom.val if isinstance(atom, Literal) else values[atom]

        for eqn in residual.jaxpr.eqns:
            operands = list(map(read_atom, eqn.invars))
            if eqn.primitive.name == "dot_general" and jnp.ndim(operands[0]) == 1 and not get_shape(eqn.outvars[0]):
                values[eqn.outvars[0]] = jnp.sum(operands[0] * operands[1])
            else:
                values.update(zip(eqn.outvars, apply_equation(eqn, operands), strict=True))
        return jax.tree.map(read_atom, residual.outputs)

    return evaluate_expanded
