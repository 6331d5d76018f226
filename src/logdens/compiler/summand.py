"""The input of a fast path, and the protocol that it implements."""

import math
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from numpyro.distributions import Distribution

from logdens.core.aliases import PyTree
from logdens.distributions import MixtureGeneral, MixtureSameFamily, Normal
from logdens.distributions.scoring import compute_log_prob, get_element_mask
from logdens.distributions.weighted import split_weights
from logdens.distributions.wrappers import Expanded
from logdens.tracing.interpreter import AtomReader
from logdens.tracing.jaxprs import Atom
from logdens.tracing.primitives import get_shape

# With fewer elements, a likelihood costs less than the sampler's overhead per step on any path.
_MIN_VALUE_SIZE = 16


class SummandObservations(NamedTuple):
    """A likelihood's value, and its mask and its weights or None."""

    value: jax.Array
    mask: jax.Array | None
    weights: jax.Array | None


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Summand:
    """A likelihood of a built-in family. It is created with tracers as leaves, and analyzed with their jaxpr atoms.

    `total` is the sum of its log-densities, which a fast path replaces. `mask` and `weights` broadcast to `value`.
    """

    family: type[Distribution] = field(metadata={"static": True})
    event_dim: int = field(metadata={"static": True})
    arguments: dict[str, Atom]
    value: Atom
    mask: Atom | None
    total: Atom
    weights: Atom | None = None

    @staticmethod
    def from_distribution(distribution: Distribution, value: jax.Array, total: jax.Array) -> "Summand | None":
        """Describe `distribution` and its observed `value`, or return None if no fast path can apply."""
        base, weights = split_weights(distribution)
        # A user's subclass may override the density.
        if not type(base).__module__.startswith("logdens.distributions.") or value.size < _MIN_VALUE_SIZE:
            return None
        is_mixture = type(base) in (MixtureGeneral, MixtureSameFamily)
        arguments = _get_normal_mixture_arguments(base) if is_mixture else base.get_args()
        leaves: tuple[PyTree, ...] = arguments, value, get_element_mask(distribution), total, weights
        return Summand(type(base), base.event_dim, *leaves)

    @property
    def family_name(self) -> str:
        return self.family.__name__

    @property
    def batch_shape(self) -> tuple[int, ...]:
        """The shape of the log-densities. Each of its elements is one row."""
        return get_shape(self.value)[: len(get_shape(self.value)) - self.event_dim]

    @property
    def row_count(self) -> int:
        return math.prod(self.batch_shape)

    def read_observations(self, read: AtomReader) -> SummandObservations:
        mask, weights = (None if atom is None else read(atom) for atom in (self.mask, self.weights))
        return SummandObservations(read(self.value), mask, weights)

    def get_row_mask(self, observations: SummandObservations) -> np.ndarray:
        """Return which rows are scored, shaped `(row_count,)`."""
        mask = np.asarray(True if self.mask is None else observations.mask, bool)
        return np.broadcast_to(mask, get_shape(self.value)).reshape(self.row_count, -1)[:, 0]

    def get_row_weights(self, observations: SummandObservations) -> np.ndarray:
        """Return the weight of each row, shaped `(row_count,)`. It is 0 for a masked row."""
        row_mask = self.get_row_mask(observations)
        if self.weights is None:
            return row_mask.astype(np.float64)
        return np.where(row_mask, self.broadcast_to_rows(np.asarray(observations.weights, np.float64)), 0.0)

    def broadcast_to_rows(self, values: np.ndarray, *trailing_shape: int) -> np.ndarray:
        """Broadcast `values` to `batch_shape` and flatten to `(row_count, *trailing_shape)`, if possible as a view."""
        values = values.reshape(trailing_shape) if values.size == math.prod(trailing_shape) else values
        return np.broadcast_to(values, (*self.batch_shape, *trailing_shape)).reshape(self.row_count, *trailing_shape)


def _get_normal_mixture_arguments(mixture: Distribution) -> dict[str, jax.Array]:
    """Return the arguments, each shaped `(2,)`, of an unbatched mixture of two normals; empty for other mixtures."""
    is_stacked, count = isinstance(mixture, MixtureSameFamily), mixture.mixture_size
    components = [mixture.component_distribution] if is_stacked else mixture.component_distributions
    components = [each.base_dist if type(each) is Expanded else each for each in components]
    if mixture.batch_shape or count != 2 or any(type(each) is not Normal for each in components):
        return {}
    arguments = {name: jnp.hstack([getattr(each, name) for each in components]) for name in ("loc", "scale")}
    weights = {"log_weight": compute_log_prob(mixture.mixing_distribution, np.arange(count))}
    return {name: jnp.broadcast_to(value, count) for name, value in arguments.items()} | weights


class FastPath(Protocol):
    """A cheaper computation of one summand's total. Its structure depends only on shapes, so new data compile nothing.

    The values passed between the three methods are pytrees of arrays, whose structure each path chooses.
    """

    def collect_data(self, read: AtomReader) -> PyTree:
        """Return what `summarize_data` needs, from atoms that are data. It is compiled, and runs once per binding."""

    def summarize_data(self, data: PyTree) -> tuple[str, PyTree] | None:
        """Return the path's description and a summary of `data`, using NumPy; None to use the general path."""

    def compute_total(self, summary: PyTree, read: AtomReader) -> jax.Array:
        """Return the sum of the log-densities. It is compiled, and runs at every evaluation."""
