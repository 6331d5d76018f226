"""The amount of work in a jaxpr, counted in array elements. Unlike a timing, it is reproducible."""

from typing import NamedTuple

from jax.extend.core import Jaxpr, jaxprs_in_params

# The assumed iteration count of a loop of unknown length, such as an ODE solver's.
_WHILE_ITERATIONS = 30


class JaxprSize(NamedTuple):
    """The number of elements that one evaluation accesses, and the size of the largest array that it computes.

    If `has_while_loop`, then `element_count` is only an estimate.
    """

    element_count: int
    max_array_size: int
    has_while_loop: bool


def measure_jaxpr(jaxpr: Jaxpr) -> JaxprSize:
    element_count, max_array_size = 1, max([1, *(getattr(atom.aval, "size", 1) for atom in jaxpr.outvars)])
    has_while_loop = False
    for eqn in jaxpr.eqns:
        output_sizes = [getattr(var.aval, "size", 1) for var in eqn.outvars]
        input_sizes = [getattr(atom.aval, "size", 1) for atom in eqn.invars]
        bodies = [measure_jaxpr(body) for body in jaxprs_in_params(eqn.params)]
        # A loop on a plain counter iterates over blocks of data, which its body's inputs already count in full.
        has_unknown_length = eqn.primitive.name == "while" and len(eqn.params["cond_jaxpr"].jaxpr.eqns) > 1
        iterations = _WHILE_ITERATIONS if has_unknown_length else eqn.params.get("length", 1)
        if bodies:
            element_count += iterations * max(body.element_count for body in bodies)
        else:
            element_count += max([1, *output_sizes, *input_sizes])
        max_array_size = max([max_array_size, *output_sizes, *(body.max_array_size for body in bodies)])
        has_while_loop |= eqn.primitive.name == "while" or any(body.has_while_loop for body in bodies)
    return JaxprSize(element_count, max_array_size, has_while_loop)
