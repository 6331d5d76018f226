"""Turning the effects of a jaxpr into data dependencies, which every analysis already preserves."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import cast

import jax
import jax.numpy as jnp
from jax.custom_batching import sequential_vmap
from jax.extend import source_info_util
from jax.extend.core import Effect, Jaxpr, JaxprEqn, Literal, Var
from jax.typing import ArrayLike

from logdens.core.equation_mapping import map_equations
from logdens.core.errors import ModelError


def discharge_references(closed: Jaxpr) -> Jaxpr:
    """Replace the reads and writes of the references that `closed` creates with pure operations, at any depth."""
    captured = {var for var in closed.constvars if isinstance(var.aval, jax.ref.AbstractRef)}
    for eqn in closed.eqns if captured else ():
        if any(isinstance(atom, Var) and atom in captured for atom in eqn.invars):
            raise ModelError(
                f"The code at {source_info_util.summarize(eqn.source_info)} uses a jax.Ref that was created outside "
                "the term, so the density would depend on mutable state. Call jax.new_ref inside the term's function."
            )
    if not any(map(_is_local_state, closed.effects)):
        return closed
    # JAX applies this pass when it lowers a program, but does not export it.
    from jax._src.state.discharge import discharge_state

    return discharge_state(map_equations(_protect_derivative_rule, closed), lower=False)


def _is_local_state(effect: Effect) -> bool:
    """Whether `effect` only marks a computation that creates references, and is pure when seen from outside."""
    return type(effect).__name__ == "InternalMutableArrayEffect"


def _protect_derivative_rule(eqn: JaxprEqn) -> JaxprEqn:
    """Discharging a `custom_jvp` or `custom_vjp` discards its rule, so its own references are hidden from the pass."""
    if not eqn.primitive.name.startswith("custom_"):
        return eqn
    return eqn.replace(effects={effect for effect in eqn.effects if not _is_local_state(effect)})


def attach_effects(
    equations: Sequence[JaxprEqn], outputs: Sequence[Var | Literal]
) -> tuple[list[JaxprEqn], list[Var | Literal], list[Var]]:
    """The new equations and outputs, and one token for each equation with effects: a zero that depends on it.

    If the first output is a floating-point scalar, as a log-density is, the tokens are added to it. Any jaxpr that is
    extracted for that output then runs the effects.
    """
    rewritten: list[JaxprEqn] = []
    tokens: list[Var] = []

    def append_call(function: Callable[..., ArrayLike], operands: Sequence[Var | Literal]) -> Var:
        (call,) = jax.make_jaxpr(jax.jit(function))(*(atom.aval for atom in operands)).eqns
        rewritten.append(call.replace(invars=list(operands), outvars=[result := Var(call.outvars[0].aval)]))
        return result

    for eqn in equations:
        if eqn.outvars or not eqn.effects:
            rewritten.append(eqn)
        if all(map(_is_local_state, eqn.effects)):
            continue

        def create_token(*operands: jax.Array, eqn: JaxprEqn = eqn) -> float:
            if not eqn.outvars:
                # `vmap` would otherwise unroll a debug callback into one call for each element of the batch.
                bind = partial(eqn.primitive.bind, **eqn.primitive.get_bind_params(eqn.params))
                sequential_vmap(lambda *values: (bind(*values), 0.0)[1])(*jax.lax.stop_gradient(operands))
            return 0.0

        tokens.append(append_call(create_token, eqn.outvars or eqn.invars))
    outputs = list(outputs)
    first = cast(jax.core.ShapedArray, outputs[0].aval) if outputs else None
    if tokens and first is not None and first.shape == () and jnp.issubdtype(first.dtype, jnp.floating):
        outputs[0] = append_call(lambda total, *zeros: sum(zeros, total), [outputs[0], *tokens])
    return rewritten, outputs, tokens
