"""Flat jaxprs, and the operations on them that every analysis uses.

A flat jaxpr has no constants of its own, no references and no dead equations. Its only calls to `jit` are those that
`attach_effects` creates.
"""

from collections.abc import Collection, Iterable, Sequence

import jax
from jax.extend.core import DebugInfo, Jaxpr, JaxprEqn, Literal, Var

from logdens.tracing.effects import attach_effects, discharge_references

type Atom = Var | Literal


def flatten_jaxpr(
    closed: Jaxpr, plain: Collection[str] = (), *, keep_effects: bool = False
) -> tuple[Jaxpr, list[jax.Array]]:
    """Inline every `jit` of a closed jaxpr. The constants that remain in use become its leading inputs.

    The `custom_jvp` functions named in `plain` are inlined too, without their custom derivatives. Writes to
    references are always preserved. Other effects that no output depends on, such as printing, need `keep_effects`.
    """
    closed = discharge_references(closed)
    constants: dict[Var, jax.Array] = {}
    equations: list[JaxprEqn] = []

    def inline_jaxpr(inner: Jaxpr, operands: Sequence[Atom]) -> list[Atom]:
        renamed: dict[Var, Atom] = dict(zip(inner.jaxpr.invars, operands, strict=True))

        def rename_atom(atom: Atom) -> Atom:
            return atom if isinstance(atom, Literal) else renamed[atom]

        for var, value in zip(inner.jaxpr.constvars, inner.consts, strict=True):
            renamed[var] = lifted = Var(var.aval)
            constants[lifted] = value
        for eqn in inner.jaxpr.eqns:
            inputs = [rename_atom(atom) for atom in eqn.invars]
            if eqn.primitive.name == "jit":
                outputs = inline_jaxpr(eqn.params["jaxpr"], inputs)
            elif eqn.primitive.name == "custom_jvp_call" and _get_function_name(eqn.params["call_jaxpr"]) in plain:
                outputs = inline_jaxpr(eqn.params["call_jaxpr"], inputs)
            else:
                equations.append(eqn.replace(invars=inputs, outvars=[Var(var.aval) for var in eqn.outvars]))
                outputs = list(equations[-1].outvars)
            renamed.update(zip(eqn.outvars, outputs, strict=True))
        return [rename_atom(atom) for atom in inner.jaxpr.outvars]

    inputs = [Var(var.aval) for var in closed.jaxpr.invars]
    outputs = inline_jaxpr(closed, inputs)
    tokens: list[Var] = []
    if keep_effects and any(eqn.effects for eqn in equations):
        equations, outputs, tokens = attach_effects(equations, outputs)
    required = find_ancestors(equations, [*outputs, *tokens])
    used = {var: value for var, value in constants.items() if var in required}
    constants.clear()  # `inline_jaxpr` refers to itself, and that cycle would keep the user's arrays alive.
    jaxpr = extract_jaxpr(equations, [*used, *inputs], [*outputs, *tokens])
    return jaxpr.replace(outvars=outputs) if tokens else jaxpr, list(used.values())


def _get_function_name(closed: Jaxpr) -> str:
    return closed.jaxpr.debug_info.func_name


def filter_variables(atoms: Iterable[Atom]) -> list[Var]:
    """The atoms that are not literals."""
    return [atom for atom in atoms if not isinstance(atom, Literal)]


def find_ancestors(equations: Sequence[JaxprEqn], outputs: Iterable[Atom], stop: Iterable[Var] = ()) -> set[Var]:
    """The variables that `outputs` are computed from, themselves included. The search ends at `stop`."""
    required, known = set(filter_variables(outputs)), set(stop)
    for eqn in reversed(equations):
        if any(var in required and var not in known for var in eqn.outvars):
            required.update(filter_variables(eqn.invars))
    return required


def find_descendants(equations: Sequence[JaxprEqn], sources: Iterable[Var]) -> set[Var]:
    """The variables that depend on `sources`, themselves included."""
    descendants = set(sources)
    for eqn in equations:
        if not descendants.isdisjoint(filter_variables(eqn.invars)):
            descendants.update(eqn.outvars)
    return descendants


def extract_jaxpr(equations: Sequence[JaxprEqn], inputs: Sequence[Var], outputs: Sequence[Atom]) -> Jaxpr:
    """The jaxpr that computes `outputs` from `inputs`, which may be any variables of `equations`."""
    known = set(inputs)
    required = find_ancestors(equations, outputs, known) - known
    retained = [eqn for eqn in equations if not required.isdisjoint(eqn.outvars)]
    effects = frozenset(effect for eqn in retained for effect in eqn.effects)
    info = DebugInfo("logdens", "logdens", None, None)
    return Jaxpr((), list(inputs), list(outputs), retained, effects, info)
