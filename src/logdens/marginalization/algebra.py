"""Algebraic properties of a traced function of the effects: polynomial degree, sums and smoothness."""

import math
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var

from logdens.distributions.derivatives import mask_invalid
from logdens.tracing.jaxprs import Atom, filter_variables, find_ancestors, flatten_jaxpr
from logdens.tracing.primitives import find_linear_operands, get_shape


class ScaledGather(NamedTuple):
    """A `gather` of the effects, multiplied by scalar `factors` that do not depend on them."""

    eqn: JaxprEqn
    factors: list[Atom]


class EffectAlgebra:
    """Properties of the variables of flat `equations`, as functions of `effects`.

    A mapping gives the degree of each input, which is otherwise 1. With `fold_finiteness`, a test that a polynomial is
    finite has degree 0: at finite effects its result depends only on the coefficients. A variable of degree 0 may then
    be computed from the effects.
    """

    def __init__(
        self, equations: Sequence[JaxprEqn], effects: Sequence[Var] | Mapping[Var, float], fold_finiteness: bool = False
    ) -> None:
        self._equations, self._fold_finiteness = equations, fold_finiteness
        self._producers = {var: eqn for eqn in equations for var in eqn.outvars}
        self._degrees: dict[Var, float] = dict(effects) if isinstance(effects, Mapping) else dict.fromkeys(effects, 1)
        self._sums: set[Var] = set()  # Linear functions of a sum over elements.
        for eqn in equations:
            degrees = [self.get_degree(atom) for atom in eqn.invars]
            if any(degrees):
                self._analyze_equation(eqn, degrees)

    def get_degree(self, atom: Atom) -> float:
        """Return an upper bound on the polynomial degree; infinity if `atom` is not proved to be a polynomial."""
        return 0 if isinstance(atom, Literal) else self._degrees.get(atom, 0)

    def is_log_affine(self, atom: Atom) -> bool:
        """Return whether `atom` is a constant multiplied by the exponential of an affine function."""
        eqn = None if isinstance(atom, Literal) else self._producers.get(atom)
        if eqn is None:
            return False
        if eqn.primitive.name == "exp":
            return self.get_degree(eqn.invars[0]) <= 1
        factors = filter(self.get_degree, eqn.invars)
        return eqn.primitive.name in ("mul", "div", "gather") and all(map(self.is_log_affine, factors))

    def match_gather(self, atom: Atom) -> ScaledGather | None:
        """Match `atom` with a constant plus a scaled gather."""
        factors: list[Atom] = []
        while not isinstance(atom, Literal) and (eqn := self._producers.get(atom)) is not None:
            name, varying = eqn.primitive.name, list(filter(self.get_degree, eqn.invars))
            if len(varying) != 1 or (get_shape(varying[0]) != get_shape(atom) and name != "gather"):
                break
            if name == "gather":
                return ScaledGather(eqn, factors) if varying[0] is eqn.invars[0] else None
            if name == "mul" and not all(map(get_shape, eqn.invars)):
                factors += [operand for operand in eqn.invars if not get_shape(operand)]
            elif name != "add" and not (name == "sub" and varying[0] is eqn.invars[0]):
                break
            atom = varying[0]
        return None

    def find_applications(self, primitive_names: Collection[str], atoms: Sequence[Atom]) -> list[Var]:
        """Return the ancestors of `atoms` that result from applying one of these primitives to the effects."""
        required = find_ancestors(self._equations, atoms)
        outputs = (var for eqn in self._equations if eqn.primitive.name in primitive_names for var in eqn.outvars)
        return [var for var in outputs if var in required and self.get_degree(var)]

    def find_summands(self, total: Atom) -> list[Atom]:
        """Return the arrays that `total` is an affine function of, before they are summed."""
        summands: list[Atom] = []
        visited, pending = set(), [total]
        while pending:
            atom = pending.pop()
            if not isinstance(atom, Literal) and self.get_degree(atom) and atom not in visited:
                visited.add(atom)
                if atom in self._sums:
                    pending += self._producers[atom].invars
                else:
                    summands.append(atom)
        return summands

    def _analyze_equation(self, eqn: JaxprEqn, degrees: list[float]) -> None:
        name, degree = eqn.primitive.name, math.inf
        if find_linear_operands(eqn, [each > 0 for each in degrees]) is not None:
            degree = max(degrees)
            if name in ("reduce_sum", "dot_general") or not self._sums.isdisjoint(filter_variables(eqn.invars)):
                self._sums.update(eqn.outvars)
        elif name in ("mul", "dot_general"):
            degree = sum(degrees)
        elif is_square(eqn):
            degree = 2 * degrees[0]
        elif name in ("triangular_solve", "custom_linear_solve") and not any(degrees[:-1]):
            degree = degrees[-1]  # The last operand is the right-hand side.
        elif name == "is_finite" and self._fold_finiteness and degrees[0] < math.inf:
            degree = 0
        elif is_validity_mask(eqn) and not degrees[0]:
            degree = degrees[1]
        elif name == "scan":
            self._degrees.update(
                zip(eqn.outvars, _compute_scan_degrees(eqn, degrees, self._fold_finiteness), strict=True)
            )
            return
        self._degrees.update(dict.fromkeys(eqn.outvars, degree))


def find_scan_carry(eqn: JaxprEqn, body: Jaxpr) -> tuple[int, int]:
    """Return the start and stop of the carry among the operands of a `scan`, whose flattened body is `body`."""

    def count_equal_ranks(outer: Sequence[Atom], inner: Sequence[Atom]) -> int:
        return sum(len(get_shape(a)) == len(get_shape(b)) for a, b in zip(outer, inner, strict=True))

    # Scanned inputs and stacked outputs have one more axis outside the body, and the carry directly precedes them.
    stop = count_equal_ranks(eqn.invars, body.invars[-len(eqn.invars) :])
    return stop - count_equal_ranks(eqn.outvars, body.outvars), stop


def is_validity_mask(eqn: JaxprEqn) -> bool:
    """Return whether `eqn` calls `mask_invalid`, whose operands are a flag and a log-density."""
    is_call = eqn.primitive.name == "custom_jvp_call"
    return is_call and eqn.params["call_jaxpr"].jaxpr.debug_info.func_name == mask_invalid.fun.__name__


def is_square(eqn: JaxprEqn) -> bool:
    """Return whether `eqn` squares its first operand."""
    name, exponent = eqn.primitive.name, eqn.invars[-1]
    if name == "pow":
        return isinstance(exponent, Literal) and not get_shape(exponent) and bool(exponent.val == 2)
    return name == "square" or (name == "integer_pow" and eqn.params["y"] == 2)


def _compute_scan_degrees(eqn: JaxprEqn, input_degrees: list[float], fold_finiteness: bool) -> list[float]:
    """Return the degrees of a `scan`'s outputs, at the fixed point of the degrees of its carry."""
    body, _ = flatten_jaxpr(eqn.params["jaxpr"])
    (start, stop), degrees = find_scan_carry(eqn, body), list(input_degrees)
    while True:
        algebra = EffectAlgebra(
            body.eqns, dict(zip(body.invars[-len(degrees) :], degrees, strict=True)), fold_finiteness
        )
        outputs = [degree if degree <= 2 else math.inf for degree in map(algebra.get_degree, body.outvars)]
        carry = list(map(max, degrees[start:stop], outputs))
        if carry == degrees[start:stop]:
            # Every output is computed from all operands, which degree 0 would deny.
            return [max(degree, 1) for degree in carry + outputs[len(carry) :]]
        degrees[start:stop] = carry
