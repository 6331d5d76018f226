"""Normal families on a subspace where sums are zero. Their densities are with respect to orthonormal coordinates."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import lax
from numpyro.distributions import biject_to, constraints, transforms

from logdens.core.errors import ModelError
from logdens.distributions.arguments import ArrayInput, Shape, as_shape, require_one_option
from logdens.distributions.base import Family
from logdens.distributions.bijection import ConstrainedPoint
from logdens.distributions.conditions import ROUNDING_TOLERANCE, Violations
from logdens.distributions.foreign import Foreign
from logdens.distributions.graphs import Adjacency, Graph, parse_adjacency, parse_edges
from logdens.distributions.special import LOG_SQRT_2PI


class ZeroSumNormal(Family, numpyro_class=dist.ZeroSumNormal):
    """Independent `Normal(0, scale)` values of shape `event_shape`, conditioned to sum to zero along each axis.

    An array `scale` gives a batch of independent arrays, on the leading axes.
    """

    arg_constraints = {"scale": constraints.positive}  # noqa: RUF012
    reparametrized_params = ["scale"]  # noqa: RUF012

    def __init__(self, scale: ArrayInput, event_shape: int | Shape, *, validate_args: bool | None = None) -> None:
        shape = as_shape(event_shape, "ZeroSumNormal's event_shape")
        if not shape or 0 in shape:
            raise ModelError(f"ZeroSumNormal's event_shape must have one or more positive sizes; got {shape}.")
        self._set_arguments(shape, scale=scale)

    @classmethod
    def _from_numpyro(cls, other: dist.ZeroSumNormal) -> Family:
        # NumPyro broadcasts an array scale over the unconstrained coordinates, which is another distribution.
        return Foreign(other) if np.ndim(other.scale) else cls(other.scale, other.event_shape)

    @property
    def support(self) -> constraints.Constraint:
        return constraints.zero_sum(self.event_dim)

    @property
    def mean(self) -> jax.Array:
        return jnp.zeros(self.shape())

    @property
    def variance(self) -> jax.Array:
        fraction = math.prod(1 - 1 / size for size in self.event_shape)
        return jnp.broadcast_to(fraction * jnp.square(self._event_scale), self.shape())

    @property
    def _event_axes(self) -> tuple[int, ...]:
        return tuple(range(-self.event_dim, 0))

    @property
    def _event_scale(self) -> jax.Array:
        return jnp.expand_dims(self.scale, self._event_axes)

    def _get_repr_arguments(self) -> dict[str, object]:
        return {"scale": self.scale, "event_shape": self.event_shape}

    def _find_value_violations(self, x: jax.Array, strict: bool) -> Violations:
        is_zero = [
            _is_zero_sum(jnp.sum(x, axis, keepdims=True), jnp.abs(x).sum(axis, keepdims=True)).all(self._event_axes)
            for axis in self._event_axes
        ]
        return {"value must sum to zero along each event axis": ~jnp.stack(is_zero).all(0)}

    def _compute_log_density(self, point: ConstrainedPoint) -> jax.Array:
        square = jnp.square(point.value / self._event_scale).sum(self._event_axes)
        return -0.5 * square - math.prod(size - 1 for size in self.event_shape) * (jnp.log(self.scale) + LOG_SQRT_2PI)

    def _draw_samples(self, key: jax.Array, shape: Shape) -> jax.Array:
        noise = jax.random.normal(key, shape + tuple(size - 1 for size in self.event_shape))
        return self._event_scale * biject_to(self.support)(noise)


class ICAR(Family):
    """An intrinsic conditional autoregression: one value for each node of a graph, close to those of its neighbours.

    The log-density is `-sum(weight * (x[i] - x[j]) ** 2) / (2 * scale ** 2)` over the edges, plus its normalizing
    constant. The values of each connected component sum to zero, so a node with no neighbours is 0.

    Give either `adjacency`, a symmetric NumPy or SciPy sparse matrix of weights, or `edges`, node indices of shape
    `(edge_count, 2)` in which a repeated or reversed pair counts once. `num_nodes` is needed only if a node is in no
    edge. The graph is a constant, not data. An array `scale` gives a batch of independent vectors.
    """

    arg_constraints = {"scale": constraints.positive}  # noqa: RUF012
    reparametrized_params = ["scale"]  # noqa: RUF012
    _static_fields = ("_graph",)

    def __init__(
        self,
        scale: ArrayInput,
        adjacency: Adjacency | None = None,
        *,
        edges: ArrayInput | None = None,
        num_nodes: int | None = None,
    ) -> None:
        require_one_option("ICAR", adjacency=adjacency, edges=edges)
        self._graph = parse_adjacency(adjacency, num_nodes) if edges is None else parse_edges(edges, num_nodes)
        self._set_arguments((self._graph.node_count,), scale=scale)

    @property
    def support(self) -> constraints.Constraint:
        return constraints.zero_sum(1) if self._graph.component_count == 1 else ComponentZeroSum(self._graph)

    @property
    def mean(self) -> jax.Array:
        return jnp.zeros(self.shape())

    def _get_repr_arguments(self) -> dict[str, object]:
        return {"scale": self.scale, "edges": self._graph.edges.T, "num_nodes": self._graph.node_count}

    def _find_value_violations(self, x: jax.Array, strict: bool) -> Violations:
        return {"value must sum to zero in each connected component": ~ComponentZeroSum(self._graph)(x)}

    def _compute_log_density(self, point: ConstrainedPoint) -> jax.Array:
        graph, x = self._graph, jnp.asarray(point.value)
        differences = (x[..., graph.edges[0]] - x[..., graph.edges[1]]) / self.scale[..., None]
        square = (jnp.square(differences) * graph.weights.view()).sum(-1)
        return 0.5 * (graph.log_determinant - square) - graph.rank * (jnp.log(self.scale) + LOG_SQRT_2PI)

    def _draw_samples(self, key: jax.Array, shape: Shape) -> jax.Array:
        def substitute_entry(x: jax.Array, entry: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, None]:
            (row, column), value = entry
            return x.at[column].add(-value * x[row]), None

        # Solving L' x = noise / sqrt(D) gives a draw with the anchors at 0, which differs by a shift of each component.
        graph = self._graph
        noise = graph.inverse_root_pivots.view() * jax.random.normal(key, shape + self.event_shape)
        entries = jnp.asarray(graph.factor_indices.view()), jnp.asarray(graph.factor_values.view())
        x = jnp.moveaxis(lax.scan(substitute_entry, jnp.moveaxis(noise, -1, 0), entries)[0], 0, -1)
        means = _sum_components(graph, x) / graph.component_sizes.view()
        return self.scale[..., None] * (x - means[..., graph.components.view()])


class ComponentZeroSum(constraints.Constraint):
    """Vectors with one element for each node of `graph`, which sum to zero in each connected component."""

    event_dim = 1

    def __init__(self, graph: Graph) -> None:
        self.graph = graph

    def __call__(self, x: jax.Array) -> jax.Array:
        return _is_zero_sum(_sum_components(self.graph, x), _sum_components(self.graph, jnp.abs(x))).all(-1)

    def __repr__(self) -> str:
        return f"ComponentZeroSum(component_count={self.graph.component_count})"

    def eq(self, other: object, static: bool = False) -> bool:
        return isinstance(other, ComponentZeroSum) and self.graph == other.graph

    def feasible_like(self, prototype: jax.Array) -> jax.Array:
        return jnp.zeros_like(prototype)

    def tree_flatten(self) -> tuple[tuple[()], tuple[tuple[()], dict[str, Graph]]]:
        return (), ((), {"graph": self.graph})


class _ComponentZeroSumTransform(transforms.Transform):
    """An isometry onto a `ComponentZeroSum`: in each component, the Householder reflection of `ZeroSumTransform`."""

    domain = constraints.real_vector

    def __init__(self, codomain: ComponentZeroSum) -> None:
        self.graph = codomain.graph

    @property
    def codomain(self) -> ComponentZeroSum:
        return ComponentZeroSum(self.graph)

    def __call__(self, x: jax.Array) -> jax.Array:
        graph = self.graph
        padded = jnp.zeros(self.forward_shape(x.shape), x.dtype).at[..., np.flatnonzero(~graph.is_anchor)].set(x)
        sizes = graph.component_sizes[graph.components]
        fractions = 1 / (np.sqrt(sizes) + np.where(graph.is_anchor, 0, sizes))
        return padded - fractions * _sum_components(graph, padded)[..., graph.components.view()]

    def _inverse(self, y: jax.Array) -> jax.Array:
        graph, y = self.graph, jnp.asarray(y)
        anchors, free_nodes = np.flatnonzero(graph.is_anchor), np.flatnonzero(~graph.is_anchor)
        components = graph.components[free_nodes]
        own_anchors = anchors[np.argsort(graph.components[anchors])][components]
        return y[..., free_nodes] - y[..., own_anchors] / (1 + np.sqrt(graph.component_sizes[components]))

    def log_abs_det_jacobian(self, x: jax.Array, y: jax.Array, intermediates: None = None) -> jax.Array:
        return jnp.zeros(x.shape[:-1], x.dtype)

    def forward_shape(self, shape: Shape) -> Shape:
        return (*shape[:-1], self.graph.node_count)

    def inverse_shape(self, shape: Shape) -> Shape:
        return (*shape[:-1], self.graph.rank)

    def tree_flatten(self) -> tuple[tuple[()], tuple[tuple[()], dict[str, Graph]]]:
        return (), ((), {"graph": self.graph})


def _sum_components(graph: Graph, x: jax.Array) -> jax.Array:
    """The sum over each component's nodes, along the last axis."""
    return jnp.zeros((*x.shape[:-1], graph.component_count)).at[..., graph.components.view()].add(x)


def _is_zero_sum(total: jax.Array, absolute_total: jax.Array) -> jax.Array:
    """Whether a sum is zero up to the rounding of stored data, given the sum of its terms' absolute values."""
    return (jnp.abs(total) <= ROUNDING_TOLERANCE * absolute_total) & jnp.isfinite(total)


biject_to.register(ComponentZeroSum, _ComponentZeroSumTransform)
