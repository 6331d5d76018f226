"""Derivatives of the log integrals, as expectations over the rule's nodes.

For a group's log-density f, the gradient of its log integral is E[f'] and the Hessian is E[f''] + Cov(f'). The node
count is dynamic, and JAX cannot reverse such a loop, so these are custom derivatives. They store nothing per node.
"""

import functools
from collections.abc import Callable, Sequence
from typing import NoReturn

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import SymbolicZero
from jax.typing import ArrayLike

from logdens.marginalization.grouped.conditional import ConditionalDensity
from logdens.marginalization.grouped.rule import GroupQuadrature
from logdens.marginalization.grouped.smoothness import has_discontinuity

type _Operands = list[jax.Array]
type _Indices = tuple[int, ...]
type _Arguments = tuple[GroupQuadrature, _Operands]
# Each group's log probability of one node, as a function of the differentiated operands.
type _LogProbability = Callable[[_Operands], jax.Array]


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def sum_log_integrals(conditional: ConditionalDensity, rule: GroupQuadrature, operands: _Operands) -> jax.Array:
    """Return the sum of the rule's log integrals. It is twice differentiable in `operands`, in either mode."""
    return jnp.sum(rule.log_integral)


@functools.partial(sum_log_integrals.defjvp, symbolic_zeros=True)
def _sum_log_integrals_jvp(
    conditional: ConditionalDensity, primals: _Arguments, tangents: _Arguments
) -> tuple[jax.Array, jax.Array]:
    indices = _find_nonzero_tangents(tangents[1])
    value, gradients = sum_log_integrals(conditional, *primals), _compute_gradients(conditional, indices, *primals)
    products = (jnp.sum(gradient * tangents[1][index]) for index, gradient in zip(indices, gradients, strict=True))
    return value, sum(products, jnp.zeros_like(value))


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def get_log_integrals(conditional: ConditionalDensity, rule: GroupQuadrature, operands: _Operands) -> jax.Array:
    """Return each group's log integral. It is once differentiable in `operands`, in reverse mode."""
    return rule.log_integral


def _get_log_integrals_forward(
    conditional: ConditionalDensity, rule: GroupQuadrature, operands: _Operands
) -> tuple[jax.Array, _Arguments]:
    return rule.log_integral, (rule, operands)


def _get_log_integrals_backward(
    conditional: ConditionalDensity, residuals: _Arguments, cotangent: jax.Array
) -> tuple[None, list[jax.Array | None]]:
    rule, operands = residuals
    indices = tuple(index for index, operand in enumerate(operands) if jnp.issubdtype(operand.dtype, jnp.floating))
    gradients = _integrate_gradients(conditional, indices, rule, _forbid_derivative(operands), cotangent)
    by_index = dict(zip(indices, gradients, strict=True))
    return None, [by_index.get(index) for index in range(len(operands))]


get_log_integrals.defvjp(_get_log_integrals_forward, _get_log_integrals_backward)


def _find_nonzero_tangents(tangents: Sequence[jax.Array | SymbolicZero]) -> _Indices:
    return tuple(
        index
        for index, tangent in enumerate(tangents)
        if not isinstance(tangent, SymbolicZero) and jnp.issubdtype(tangent.dtype, jnp.floating)
    )


def _sum_over_nodes[T](
    conditional: ConditionalDensity,
    indices: _Indices,
    rule: GroupQuadrature,
    operands: _Operands,
    compute_summand: Callable[[_LogProbability, _Operands], T],
    example: T,
) -> T:
    """Sum `compute_summand(log_probability, values)`, shaped like `example`, for the operand `values` at `indices`."""

    def add_node(density: ConditionalDensity, node_index: jax.Array, sums: T) -> T:
        x, offset = rule.get_node(node_index)

        def compute_log_probability(values: _Operands) -> jax.Array:
            replacements = dict(zip(indices, values, strict=True))
            replaced = [replacements.get(index, operand) for index, operand in enumerate(operands)]
            return density(replaced, rule.gaussians.to_effects(x)) + offset

        summand = compute_summand(compute_log_probability, [operands[index] for index in indices])
        return jax.tree.map(jnp.add, sums, summand)

    initial = jax.tree.map(lambda leaf: jnp.full_like(leaf, jnp.where(rule.is_defined, 0.0, jnp.nan)), example)
    node_count, bounds = rule.node_count, map(rule.gaussians.to_effects, (rule.lower, rule.upper))
    return conditional.apply_fast_path(
        lambda density: lax.fori_loop(0, node_count, functools.partial(add_node, density), initial), operands, *bounds
    )


def _to_probability(log_probability: jax.Array) -> jax.Array:
    return jnp.where(jnp.isnan(log_probability), 0.0, jnp.exp(log_probability))


def _integrate_gradients(
    conditional: ConditionalDensity, indices: _Indices, rule: GroupQuadrature, operands: _Operands, weights: ArrayLike
) -> _Operands:
    """Return the gradient of the log integrals' weighted sum in the operands at `indices`; NaN if a jump moves."""

    def compute_summand(log_probability: _LogProbability, values: _Operands) -> _Operands:
        value, pullback = jax.vjp(log_probability, values)
        return pullback(weights * _to_probability(value))[0]

    gradients = _sum_over_nodes(conditional, indices, rule, operands, compute_summand, [operands[i] for i in indices])
    if not conditional.depends_on_operands(conditional.outputs.jumps, indices):
        return gradients
    has_jump = has_discontinuity(conditional, rule, operands, derivative_order=0)
    return [jnp.where(has_jump, jnp.nan, gradient) for gradient in gradients]


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _compute_gradients(
    conditional: ConditionalDensity, indices: _Indices, rule: GroupQuadrature, operands: _Operands
) -> _Operands:
    return _integrate_gradients(conditional, indices, rule, operands, 1.0)


@functools.partial(_compute_gradients.defjvp, symbolic_zeros=True)
def _compute_gradients_jvp(
    conditional: ConditionalDensity, indices: _Indices, primals: _Arguments, tangents: _Arguments
) -> tuple[_Operands, _Operands]:
    rule, operands = primals[0], _forbid_derivative(primals[1])
    tangent_indices = _find_nonzero_tangents(tangents[1])
    all_indices = tuple(sorted({*indices, *tangent_indices}))
    # A moving corner adds a point mass to f'', which no node detects. A low-order rule converges only without one.
    is_undefined = conditional.has_corner & ((rule.panel_count > 0) | (conditional.dim > 1))
    for order, atoms in enumerate((conditional.outputs.jumps, conditional.outputs.corners)):
        if conditional.depends_on_operands(atoms, all_indices):
            is_undefined |= has_discontinuity(conditional, rule, operands, order)

    def multiply_hessian(_: object, direction: _Operands) -> _Operands:
        def compute_mean_summand(log_probability: _LogProbability, values: _Operands) -> jax.Array:
            value, derivative = jax.jvp(log_probability, (values,), (direction,))
            return _to_probability(value) * derivative

        mean = _sum_over_nodes(conditional, all_indices, rule, operands, compute_mean_summand, rule.log_integral)

        def compute_product_summand(log_probability: _LogProbability, values: _Operands) -> _Operands:
            (value, derivative), pullback = jax.vjp(lambda at: jax.jvp(log_probability, (at,), (direction,)), values)
            return pullback((_to_probability(value) * (derivative - mean), _to_probability(value)))[0]

        products = _sum_over_nodes(conditional, all_indices, rule, operands, compute_product_summand, direction)
        return [jnp.where(is_undefined, jnp.nan, product) for product in products]

    direction = [tangents[1][i] if i in tangent_indices else jnp.zeros_like(operands[i]) for i in all_indices]
    # This is JAX's public way to declare a linear map symmetric, so that it can be transposed despite its loop.
    products = lax.custom_linear_solve(lambda vector: vector, direction, multiply_hessian, symmetric=True)
    return _compute_gradients(conditional, indices, *primals), [products[all_indices.index(i)] for i in indices]


@jax.custom_jvp
def _forbid_derivative(operands: _Operands) -> _Operands:
    """The identity, for a computation whose automatic derivative would be wrong."""
    return operands


@_forbid_derivative.defjvp
def _forbid_derivative_jvp(primals: object, tangents: object) -> NoReturn:
    raise NotImplementedError("A marginalized kernel is differentiable twice, and its pointwise values once.")
