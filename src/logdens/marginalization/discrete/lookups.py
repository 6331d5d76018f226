"""A categorical likelihood whose probabilities are looked up in a table, as in `confusion[rater, z[item]]`.

As written, each row reads, checks and differentiates a whole vector of probabilities for each state. Here the logs are
taken in the table, and each row reads one of them.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.extend.core import JaxprEqn, Var
from jax.lax import GatherScatterMode

from logdens.distributions.base import Family
from logdens.distributions.categories import CategoricalLogits, CategoricalProbs
from logdens.distributions.scoring import get_row_mask
from logdens.distributions.wrappers import unwrap_distribution
from logdens.tracing.jaxprs import Atom
from logdens.tracing.primitives import get_shape, get_size


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class CategoricalRows[T]:
    """A categorical likelihood of valid observations. Its leaves are arrays in a trace, and atoms afterwards."""

    family: type[CategoricalProbs | CategoricalLogits] = field(metadata={"static": True})
    argument: T
    value: T
    mask: T


def describe_categorical(distribution: Family, value: jax.Array) -> CategoricalRows[jax.Array] | None:
    """Return the arrays of a likelihood if it is categorical."""
    base, mask = unwrap_distribution(distribution), get_row_mask(distribution)
    if distribution.event_dim or not isinstance(base, CategoricalProbs | CategoricalLogits):
        return None
    (argument,) = base.get_args().values()
    return CategoricalRows(type(base), argument, value, jnp.asarray(True if mask is None else mask))


class CategoricalLookup(NamedTuple):
    """`atoms` are the table, the observations, the mask, and an index array for each leading axis of the table."""

    family: type[CategoricalProbs | CategoricalLogits]
    atoms: tuple[Atom, ...]

    def compute_log_probs(self, table: jax.Array, value: jax.Array, mask: jax.Array, *indices: jax.Array) -> jax.Array:
        """Return the log-probability of each row, given the values of `atoms`, whose broadcasts may be delayed."""
        distribution = self.family(jnp.broadcast_to(table, get_shape(self.atoms[0])))
        log_probs = distribution._compute_category_log_probs()
        for is_invalid in distribution._find_argument_violations(False).values():
            log_probs = jnp.where(is_invalid[..., None], -jnp.inf, log_probs)
        # An index that is equal in all rows is applied first, so that one gather serves all states.
        log_probs = log_probs[tuple(index.reshape(()) if index.size == 1 else slice(None) for index in indices)]
        coordinates = *(index[..., 0] for index in indices if index.size != 1), value.astype(int)
        flat_indices = jnp.ravel_multi_index(coordinates, log_probs.shape, "clip")
        # Without the barrier, XLA takes the log again in every row.
        return jnp.where(mask, jax.lax.optimization_barrier(log_probs).ravel()[flat_indices], 0.0)


def match_lookup(rows: CategoricalRows[Atom] | None, producers: Mapping[Var, JaxprEqn]) -> CategoricalLookup | None:
    """Return the lookup that computes `rows`, if their argument indexes all but the last axis of a smaller table."""
    gather = rows and isinstance(rows.argument, Var) and producers.get(rows.argument)
    if not rows or not gather or gather.primitive.name != "gather":
        return None
    (table, indices), dimensions = gather.invars, gather.params["dimension_numbers"]
    leading_axes = tuple(range(len(get_shape(table)) - 1))
    joined = producers.get(indices) if isinstance(indices, Var) else None
    is_lookup = (
        dimensions.start_index_map == dimensions.collapsed_slice_dims == leading_axes
        and dimensions.offset_dims == (len(get_shape(rows.argument)) - 1,)
        and gather.params["slice_sizes"][-1] == get_shape(table)[-1]
        and gather.params["mode"] != GatherScatterMode.FILL_OR_DROP
        and get_size(table) < get_size(rows.argument)
    )
    parts = joined.invars if joined and joined.primitive.name == "concatenate" else [indices]
    if not is_lookup or [get_shape(part) for part in parts] != [(*get_shape(indices)[:-1], 1)] * len(leading_axes):
        return None
    return CategoricalLookup(rows.family, (table, rows.value, rows.mask, *parts))
