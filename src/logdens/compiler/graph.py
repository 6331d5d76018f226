"""Pattern matching on the equations of a flat jaxpr."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax.extend.core import JaxprEqn, Literal, Var

from logdens.tracing.interpreter import AtomReader
from logdens.tracing.jaxprs import Atom, find_descendants
from logdens.tracing.primitives import get_shape, get_size, is_broadcast_or_reshape


@dataclass(frozen=True)
class Factorization:
    """An elementwise product: `core`, or 1 if it is None, multiplied by `multipliers` and divided by `divisors`."""

    core: Atom | None
    multipliers: Sequence[Atom]
    divisors: Sequence[Atom]

    @property
    def has_coefficient(self) -> bool:
        return bool(self.multipliers or self.divisors)

    @property
    def has_scalar_core(self) -> bool:
        return self.core is None or get_size(self.core) == 1

    def compute_coefficient(self, read: AtomReader) -> jax.Array | float:
        """Return the product of `multipliers` divided by the product of `divisors`."""
        multipliers, divisors = (
            [read_factor(atom, read) for atom in atoms] for atoms in (self.multipliers, self.divisors)
        )
        product = functools.reduce(jnp.multiply, multipliers) if multipliers else 1.0
        return functools.reduce(jnp.divide, divisors, product)

    def read_core(self, read: AtomReader) -> jax.Array | float:
        """Return the value of `core`."""
        return 1.0 if self.core is None else read_factor(self.core, read)


def read_factor(atom: Atom, read: AtomReader) -> jax.Array:
    """Read an atom that was matched through broadcasts. A single element may have changed rank, so it gets rank 0."""
    return jnp.reshape(read(atom), ()) if get_size(atom) == 1 else read(atom)


class EquationGraph:
    """Flat `equations`, with the producer of each variable and its dependence on `parameters`."""

    def __init__(self, equations: Sequence[JaxprEqn], parameters: Sequence[Var] = ()) -> None:
        self.equations, self.parameters = equations, parameters
        self._varying = find_descendants(equations, parameters)
        self._producers = {var: eqn for eqn in equations for var in eqn.outvars}

    def is_varying(self, atom: Atom | None) -> bool:
        """Return whether `atom` depends on the parameters."""
        return atom is not None and not isinstance(atom, Literal) and atom in self._varying

    def get_source(self, atom: Atom) -> Atom:
        """Return the atom that `atom` is a copy of, or the scalar that it is a broadcast of."""
        source = atom
        while not isinstance(atom, Literal) and (eqn := self._producers.get(atom)) and is_broadcast_or_reshape(eqn):
            atom = eqn.invars[0]
            if get_size(atom) == 1 or (source is eqn.outvars[0] and get_shape(atom) == get_shape(source)):
                source = atom
        return source

    def get_scalar(self, atom: Atom) -> Atom | None:
        """Return the scalar that `atom` is a broadcast of, if there is one."""
        source = self.get_source(atom)
        return source if get_size(source) == 1 else None

    def get_operands(self, atom: Atom, primitive_name: str) -> Sequence[Atom]:
        """Return the operands of the equation that produces `atom`; empty if it applies another primitive."""
        atom = self.get_source(atom)
        eqn = None if isinstance(atom, Literal) else self._producers.get(atom)
        return eqn.invars if eqn and eqn.primitive.name == primitive_name else ()

    def factor_out_data(self, atom: Atom) -> Factorization:
        """Split `atom` into a coefficient that is data and at most one varying core."""
        multipliers, divisors = [], []
        while self.is_varying(atom):
            product, quotient = self.get_operands(atom, "mul"), self.get_operands(atom, "div")
            if product and not all(map(self.is_varying, product)):
                data, atom = sorted(product, key=self.is_varying)
                multipliers.append(data)
            elif quotient and not self.is_varying(quotient[1]):
                atom = quotient[0]
                divisors.append(quotient[1])
            else:
                return Factorization(self.get_source(atom), multipliers, divisors)
        return Factorization(None, [atom], [])
