"""The unnormalized log-density of each group's effects given the other parameters, vectorized over groups."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.extend.core import Jaxpr
from jax.typing import ArrayLike

from logdens.tracing.jaxprs import Atom, extract_jaxpr, filter_variables, find_descendants


class ConditionalOutputs[T](NamedTuple):
    """The outputs of a `ConditionalDensity`: arrays while it is traced, and atoms of the jaxpr afterwards.

    The log-densities are shaped `(group_count,)`. `fast_path`, if there is one, holds a cheaper equivalent of
    `log_likelihood` and a scalar that says whether it is valid. `jumps` and `corners` are the intermediate values
    that may be discontinuous in the effects, or have a discontinuous derivative.
    """

    log_prior: T
    log_likelihood: T
    fast_path: tuple[T, T] | None
    jumps: Sequence[T]
    corners: Sequence[T]


@dataclass(frozen=True, eq=False)
class ConditionalDensity:
    """A function of `operands`, which hold data and parameters, and of effects `u` shaped `(group_count, dim)`.

    Each group's value depends only on its row of `u`. `is_quadratic` and `is_concave` are true only where proved.
    `has_corner` means that `abs`, `maximum` or a similar function is applied to the effects.
    """

    jaxpr: Jaxpr
    outputs: ConditionalOutputs[Atom]
    group_count: int
    dim: int
    is_quadratic: bool
    is_concave: bool
    has_corner: bool

    def __call__(self, operands: Sequence[jax.Array], u: jax.Array, prior_weight: ArrayLike = 1.0) -> jax.Array:
        """Return the log-density of each group, shaped `(group_count,)`."""
        log_prior, log_likelihood = self._evaluate_atoms(self.outputs[:2], operands, u)
        return log_prior * prior_weight + log_likelihood

    def apply_fast_path[T](
        self, compute: Callable[["ConditionalDensity"], T], operands: Sequence[jax.Array], *bounds: jax.Array
    ) -> T:
        """Return `compute(self)`, using the fast path if there is one that is valid for all effects between `bounds`.

        The branch encloses `compute` because the derivative of a `cond` allocates arrays for the branch not taken.
        """
        if self.outputs.fast_path is None:
            return compute(self)
        log_likelihood, validity = self.outputs.fast_path
        fast = replace(self, outputs=self.outputs._replace(log_likelihood=log_likelihood, fast_path=None))
        is_valid = jnp.all(jnp.stack([self._evaluate_atoms([validity], operands, u)[0] for u in bounds]))
        return jax.lax.cond(is_valid, lambda: compute(fast), lambda: compute(self))

    def depends_on_operands(self, atoms: Sequence[Atom], operand_indices: Iterable[int]) -> bool:
        """Return whether any of `atoms` depends on an operand at `operand_indices`."""
        sources = [self.jaxpr.invars[index] for index in operand_indices]
        return bool(atoms) and not find_descendants(self.jaxpr.eqns, sources).isdisjoint(filter_variables(atoms))

    def _evaluate_atoms(self, atoms: Sequence[Atom], operands: Sequence[jax.Array], u: jax.Array) -> list[jax.Array]:
        return jax.core.eval_jaxpr(extract_jaxpr(self.jaxpr.eqns, self.jaxpr.invars, atoms), (), *operands, u)
