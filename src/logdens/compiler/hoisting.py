"""Hoisting: computations that do not depend on a function's arguments run once, instead of with every call."""

from collections.abc import Callable, Sequence

import jax
from jax.extend.core import Jaxpr, JaxprEqn, Var

from logdens.tracing.interpreter import Precomputation
from logdens.tracing.jaxprs import extract_jaxpr, filter_variables, find_descendants
from logdens.tracing.primitives import COMPARISONS, get_size, is_broadcast_or_reshape
from logdens.tracing.staging import Code, Staged

# Cheap primitives that XLA fuses into the loop that consumes their output.
_FUSIBLE = COMPARISONS | {
    *("add", "sub", "neg", "mul", "abs", "min", "max", "integer_pow", "square", "select_n", "convert_element_type"),
    *("and", "or", "not", "is_finite", "iota", "slice", "transpose"),
}
# These materialize their operands, so recomputing an operand saves no memory traffic.
_MATERIALIZING = {"dot_general", "custom_jvp_call", "custom_vjp_call", "scan", "while", "cond"}
# From this element count a stored array is read from main memory, which is slower than fused arithmetic.
_MIN_UNCACHED_SIZE = 1 << 19


def split_invariants(
    jaxpr: Jaxpr, argument_count: int, should_recompute: Callable[[JaxprEqn, bool], bool]
) -> tuple[list[Var], Jaxpr]:
    """Split a flat `jaxpr` at the variables that do not depend on its last `argument_count` inputs.

    Returns those invariant variables, and the residual jaxpr, which takes them and then the arguments. An invariant
    equation stays in the residual jaxpr if it has effects, or if `should_recompute(eqn, is_materialized)` is true.
    """
    arguments = jaxpr.invars[len(jaxpr.invars) - argument_count :]
    effect_outputs = [var for eqn in jaxpr.eqns if eqn.effects for var in eqn.outvars]
    residual = find_descendants(jaxpr.eqns, [*arguments, *effect_outputs])
    required = dict.fromkeys(filter_variables(jaxpr.outvars))
    materialized: set[Var] = set()
    for eqn in reversed(jaxpr.eqns):
        if required.keys().isdisjoint(eqn.outvars):
            continue
        is_materialized = not materialized.isdisjoint(eqn.outvars)
        if eqn.outvars[0] in residual or should_recompute(eqn, is_materialized):
            residual.update(eqn.outvars)
            required.update(dict.fromkeys(filter_variables(eqn.invars)))
            if eqn.primitive.name in _MATERIALIZING or (is_materialized and is_broadcast_or_reshape(eqn)):
                materialized.update(filter_variables(eqn.invars))
    invariants = [var for var in required if var not in residual]
    return invariants, extract_jaxpr(jaxpr.eqns, [*invariants, *arguments], jaxpr.outvars)


class HoistedFunction:
    """A function of data and of `argument_count` arguments, whose invariant part is computed when data are bound."""

    def __init__(self, code: Code, argument_count: int) -> None:
        jaxpr = code.jaxpr
        data = jaxpr.invars[: len(jaxpr.invars) - argument_count]
        source_sizes = _compute_source_sizes(jaxpr.eqns, data)

        def should_recompute(eqn: JaxprEqn, is_materialized: bool) -> bool:
            if is_broadcast_or_reshape(eqn):
                return True
            size = get_size(eqn.outvars[0])
            if eqn.primitive.name == "transpose":
                return size >= _MIN_UNCACHED_SIZE
            saves_memory = source_sizes[eqn.outvars[0]] < size or size >= _MIN_UNCACHED_SIZE
            return eqn.primitive.name in _FUSIBLE and not is_materialized and saves_memory

        invariants, residual = split_invariants(jaxpr, argument_count, should_recompute)
        self._compute_invariants = Precomputation(jaxpr.eqns, data, invariants)
        self._code = Code(residual, code.result)

    def bind_data(self, arrays: Sequence[jax.Array]) -> Staged:
        """Return the function of the arguments for the data `arrays`. It holds only the arrays that it reads."""
        return Staged(self._code, tuple(self._compute_invariants(arrays)))


def _compute_source_sizes(equations: Sequence[JaxprEqn], data: Sequence[Var]) -> dict[Var, int]:
    """Return, for each variable, the size of the largest stored array that fused arithmetic would compute it from."""
    sizes = {var: get_size(var) for var in data}
    for eqn in equations:
        source_size = max((sizes.get(var, 0) for var in filter_variables(eqn.invars)), default=0)
        is_fusible = is_broadcast_or_reshape(eqn) or eqn.primitive.name in _FUSIBLE
        sizes.update({var: min(source_size, get_size(var)) if is_fusible else get_size(var) for var in eqn.outvars})
    return sizes
