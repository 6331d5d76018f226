"""The jaxprs inside wrappers and control flow, and the operands that they receive."""

from collections.abc import Sequence

from jax.extend.core import Jaxpr, JaxprEqn

from logdens.tracing.jaxprs import Atom

# By primitive, the parameter that holds a jaxpr whose inputs correspond to the equation's operands.
_BODY_PARAMETERS = {
    "jit": "jaxpr",
    "scan": "jaxpr",
    "checkpoint": "jaxpr",
    "remat2": "jaxpr",
    "closed_call": "call_jaxpr",
    "custom_jvp_call": "call_jaxpr",
    "custom_vjp_call": "call_jaxpr",
    "custom_vmap_call": "call",
}


def get_subcomputations(eqn: JaxprEqn) -> list[tuple[Jaxpr, Sequence[Atom]]]:
    """Each jaxpr that computes the outputs of `eqn`, with the operand of `eqn` for each of its inputs."""
    name, parameters = eqn.primitive.name, eqn.params
    if name == "cond":
        return [(branch, eqn.invars[1:]) for branch in parameters["branches"]]
    if name == "while":
        return [(parameters["body_jaxpr"], eqn.invars[parameters["cond_nconsts"] :])]
    return [(parameters[_BODY_PARAMETERS[name]], eqn.invars)] if name in _BODY_PARAMETERS else []
