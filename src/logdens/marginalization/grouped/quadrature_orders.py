"""Product rules of increasing order, in each group's standardized coordinates."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

# By dimension: Gauss-Hermite orders, then the orders of trapezoid rules on a sinh scale, which cover heavy tails.
_HERMITE_ORDERS = {1: (12, 16, 22, 30, 42, 58), 2: (7, 10, 14, 20, 28, 40, 56, 80), 3: (5, 7, 10, 14, 20, 28, 40)}
_TRAPEZOID_ORDERS = {1: (), 2: (121, 181, 271), 3: (57, 79)}
# A moment detects two orders whose integrals agree by chance. It converges more slowly, so it gets a small weight.
_MOMENT_WEIGHT = 0.01
# A node below this mass, relative to the mode, contributes to no derivative, and its derivatives may overflow.
_NEGLIGIBLE_MASS = 1e-30


class GroupSums(NamedTuple):
    """For each group: the standardized integral, its error, and the bounding box of the nodes of significant mass."""

    mass: jax.Array
    error: jax.Array
    lower: jax.Array
    upper: jax.Array

    @staticmethod
    def create_empty(group_count: int, dim: int) -> "GroupSums":
        zeros, bounds = jnp.zeros(group_count), jnp.zeros((group_count, dim))
        return GroupSums(zeros, zeros, bounds, bounds)

    def extend_bounds(self, x: jax.Array, node_mass: jax.Array) -> "GroupSums":
        """Extend the bounding boxes to the node `x`, for the groups in which `node_mass` is significant."""
        is_significant, x = (node_mass > _NEGLIGIBLE_MASS)[:, None], jnp.atleast_2d(x)
        return self._replace(
            lower=jnp.where(is_significant, jnp.minimum(self.lower, x), self.lower),
            upper=jnp.where(is_significant, jnp.maximum(self.upper, x), self.upper),
        )


type _OrderState = tuple[jax.Array, GroupSums, jax.Array]


@functools.cache
def _build_rules(dim: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return each rule's order, and its nodes and log weights for Lebesgue measure, padded with zeros."""
    from scipy.special import roots_hermitenorm

    rules = [(x, np.log(w) + x**2 / 2) for x, w in map(roots_hermitenorm, _HERMITE_ORDERS[dim])]
    for order in _TRAPEZOID_ORDERS[dim]:
        t, spacing = np.linspace(-1, 1, order, retstep=True)
        # The quintic term extends the outer nodes into the tails, further at each order.
        linear, quintic = 4.0, order / 20
        argument = linear * t + quintic * t**5
        rules.append((np.sinh(argument), np.log(spacing * (linear + 5 * quintic * t**4) * np.cosh(argument))))
    orders = np.array([len(x) for x, _ in rules], np.int32)
    nodes, log_weights = np.zeros((2, len(rules), int(orders.max())))
    for index, rule in enumerate(rules):
        nodes[index, : orders[index]], log_weights[index, : orders[index]] = rule
    return orders, nodes, log_weights


def count_nodes(dim: int, order_index: jax.Array) -> jax.Array:
    """Return the node count of the product rule at `order_index`."""
    return jnp.asarray(_build_rules(dim)[0].copy())[order_index] ** dim


def get_node(dim: int, order_index: jax.Array, node_index: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Return one node of the product rule at `order_index`, shaped `(dim,)`, and its log weight."""
    orders, nodes, log_weights = (jnp.asarray(array.copy()) for array in _build_rules(dim))
    indices = [node_index // orders[order_index] ** axis % orders[order_index] for axis in range(dim)]
    log_weight = jnp.asarray(sum(log_weights[order_index, index] for index in indices))
    return jnp.stack([nodes[order_index, index] for index in indices]), log_weight


def increase_order(
    density: Callable[[jax.Array], jax.Array],
    group_count: int,
    dim: int,
    required_extent: jax.Array,
    should_stop: Callable[[GroupSums], jax.Array],
) -> tuple[jax.Array, GroupSums]:
    """Integrate `density` at increasing orders until `should_stop`; return the last order's index and its sums.

    The error is infinite for a group whose `required_extent` exceeds the outermost node.
    """
    orders, nodes, _ = _build_rules(dim)
    empty = GroupSums.create_empty(group_count, dim)

    def apply_next_rule(state: _OrderState) -> _OrderState:
        previous_index, previous, previous_moment = state
        order_index = previous_index + 1

        def add_node(node_index: jax.Array, carry: tuple[GroupSums, jax.Array]) -> tuple[GroupSums, jax.Array]:
            (sums, moment), (x, log_weight) = carry, get_node(dim, order_index, node_index)
            node_mass = density(x) * jnp.exp(log_weight)
            # The test function is bounded because heavy tails have no moments.
            test_value = jnp.sum(x + x**2) / (1 + jnp.sum(x**2) / 100)
            return sums._replace(mass=sums.mass + node_mass).extend_bounds(
                x, node_mass
            ), moment + node_mass * test_value

        sums, moment = lax.fori_loop(0, count_nodes(dim, order_index), add_node, (empty, empty.mass))
        error = jnp.maximum(jnp.abs(sums.mass - previous.mass), _MOMENT_WEIGHT * jnp.abs(moment - previous_moment))
        error = jnp.where(jnp.asarray(nodes.max(1))[order_index] < required_extent, jnp.inf, error)
        return order_index, sums._replace(error=error), moment

    def should_continue(state: _OrderState) -> jax.Array:
        order_index, sums, _ = state
        return (order_index < 1) | ((order_index < len(orders) - 1) & ~should_stop(sums))

    return lax.while_loop(should_continue, apply_next_rule, (jnp.int32(-1), empty, empty.mass))[:2]
