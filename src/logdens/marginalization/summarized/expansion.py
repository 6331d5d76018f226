"""The expansion of a traced quadratic of the effects into products of sparse linear forms.

The data enter only the coefficients, and the other parameters only the monomials. Which equations are expanded is
decided once for each shape. One small compiled program then computes what they need of each data set.
"""

import enum
import math
from collections.abc import Sequence
from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var

from logdens.marginalization.algebra import EffectAlgebra, is_square, is_validity_mask
from logdens.marginalization.errors import UnsupportedStructureError
from logdens.marginalization.summarized.polynomials import (
    ONE,
    MonomialTable,
    Polynomial,
    add_polynomials,
    concatenate_elements,
)
from logdens.tracing.interpreter import AtomReader, LazyEvaluator, Precomputation, apply_equation
from logdens.tracing.jaxprs import Atom, filter_variables, find_descendants
from logdens.tracing.primitives import find_linear_operands, get_dtype, get_shape, get_size, is_broadcast_or_reshape
from logdens.tracing.staging import stage_function

# A function of the other parameters with up to this many elements may give one atom for each.
_MAX_ATOM_ARRAY_SIZE = 64
# The most elements of the dense Jacobian of an affine equation that has no rule of its own.
_MAX_JACOBIAN_SIZE = 2**18
_ARITHMETIC = {"add", "add_any", "sub", "neg", "mul", "div", "dot_general", "reduce_sum"}
_ACCUMULATING = {"cumsum", "scatter-add"}


class _Rule(enum.Enum):
    ARITHMETIC, REARRANGEMENT, CONVOLUTION, AFFINE = range(4)


class _Step(NamedTuple):
    """An equation, how it is expanded, and those of its operands that are read as polynomials."""

    eqn: JaxprEqn
    rule: _Rule
    operands: Sequence[Atom]


class Product(NamedTuple):
    """The sum over rows of `weight * left * right`. The factors are affine in the effects, and equal if `is_square`.

    In a square, `left` may have further atoms.
    """

    weight: np.ndarray
    left: Polynomial
    right: Polynomial
    is_square: bool


class ExpandedQuadratic(NamedTuple):
    """The sum of `products`, and of the elements of each opaque array times its `opaque_weights`."""

    products: list[Product]
    table: MonomialTable
    opaque_weights: list[np.ndarray]


class QuadraticExpansion:
    """The expansion of `total`, which is proved to be quadratic in `effects`. The inputs of `jaxpr` start with `data`.

    The elements of `effects` are the variables from 1, and those of `atom_arrays` the atoms from 1. `opaque_arrays`
    are larger functions of the other parameters, which are only added to the total. Raises
    `UnsupportedStructureError` if there is no such expansion.
    """

    def __init__(self, jaxpr: Jaxpr, data: Sequence[Var], effects: Sequence[Var], total: Atom) -> None:
        self._effects, self._total = effects, total
        self._with_effects = find_descendants(jaxpr.eqns, effects)
        self._varying = find_descendants(jaxpr.eqns, jaxpr.invars[len(data) :])
        self._steps: list[_Step] = []
        required = dict.fromkeys(filter_variables([total]))
        for eqn in reversed(jaxpr.eqns):
            if any(var in required and var in self._varying for var in eqn.outvars) and (step := self._plan_step(eqn)):
                self._steps.insert(0, step)
                required.update(dict.fromkeys(filter_variables(step.operands)))
        expanded = {*effects, *(var for step in self._steps for var in step.eqn.outvars)}
        leaves = [var for var in required if var not in expanded]
        self._constants = [var for var in leaves if var not in self._varying]
        self.atom_arrays = [var for var in leaves if var in self._varying and get_size(var) <= _MAX_ATOM_ARRAY_SIZE]
        self.opaque_arrays = [var for var in leaves if var in self._varying and var not in self.atom_arrays]
        self._require_additive_opaque_arrays()

        def collect_data(*arrays: jax.Array) -> tuple[list[jax.Array], list[list[jax.Array]]]:
            read = LazyEvaluator(jaxpr.eqns, dict(zip(data, arrays, strict=True)))
            return list(map(read, self._constants)), [_compute_tables(step, read) for step in self._steps]

        self._collection = stage_function(collect_data, *(var.aval for var in data))
        inner = self._collection.code.jaxpr
        self._collect_data = Precomputation(inner.eqns, inner.invars, inner.outvars)

    def expand_total(self, data: Sequence[jax.Array]) -> ExpandedQuadratic:
        """Return the expansion for the arrays `data`."""
        leaves = self._collect_data([*self._collection.arrays, *data])
        constants, tables = jax.tree.unflatten(self._collection.code.result, map(np.asarray, leaves))
        evaluator = _Evaluator(self._with_effects)
        for var, value in zip(self._constants, constants, strict=True):
            evaluator.values[var] = Polynomial.from_slot(value, ONE, ONE)
        for var in self._effects:
            evaluator.values[var] = evaluator.create_variables(get_shape(var))
        opaque_starts = []
        for var in self.opaque_arrays:
            opaque_starts.append(evaluator.variable_count)
            evaluator.values[var] = evaluator.create_variables(get_shape(var))
        for var in self.atom_arrays:
            evaluator.values[var] = evaluator.create_atoms(get_shape(var))
        last_uses = {var: step for step in self._steps for var in filter_variables(step.operands)}
        for step, arrays in zip(self._steps, tables, strict=True):
            evaluator.apply_step(step, arrays)
            for var in {var for var in filter_variables(step.operands) if last_uses[var] is step}:
                del evaluator.values[var]

        total = evaluator.read_polynomial(self._total)

        def select_slots(start: int, size: int) -> Polynomial:
            # A masked row has weight 0, and may hold NaN.
            is_selected = (total.variable >= start) & (total.variable < start + size) & (total.coefficient != 0)
            slots = total.map_arrays(lambda array: array[is_selected])
            return slots._replace(variable=slots.variable - start)

        affine = select_slots(0, 1 + sum(map(get_size, self._effects)))
        ones = Polynomial.from_slot(np.ones(affine.slot_count), ONE, ONE)
        products = [Product(ones.coefficient[:, 0], Polynomial.from_slot(*affine), ones, False)]
        for start, left, right in evaluator.products:
            weight, rows, monomial = select_slots(start, math.prod(left.shape))
            factor = Polynomial.from_slot(np.ones(len(rows)), ONE, monomial)
            weighted = evaluator.table.multiply_polynomials(left.take_elements(rows), factor)
            products.append(Product(weight, weighted, right.take_elements(rows), left is right))
        opaque_weights = []
        for var, start in zip(self.opaque_arrays, opaque_starts, strict=True):
            weight, indices, _ = select_slots(start, get_size(var))
            opaque_weights.append(np.bincount(indices, weight, get_size(var)).reshape(get_shape(var)))
        return ExpandedQuadratic([each for each in products if each.weight.size], evaluator.table, opaque_weights)

    def _plan_step(self, eqn: JaxprEqn) -> _Step | None:
        """Return how to expand `eqn`, or None if its outputs are atoms or opaque."""
        name, output = eqn.primitive.name, eqn.outvars[0]
        is_varying = [not isinstance(atom, Literal) and atom in self._varying for atom in eqn.invars]
        varying = [atom for atom, flag in zip(eqn.invars, is_varying, strict=True) if flag]
        has_effects = output in self._with_effects
        if not has_effects and get_size(output) <= min(_MAX_ATOM_ARRAY_SIZE, sum(map(get_size, varying))):
            return None
        if has_effects and is_validity_mask(eqn):
            # An invalid scale makes its logarithm NaN, and invalid data make a coefficient so.
            return _Step(eqn, _Rule.ARITHMETIC, eqn.invars[1:])
        is_float = np.issubdtype(get_dtype(output), np.floating)
        if is_float and (name in _ARITHMETIC or is_broadcast_or_reshape(eqn)):
            return _Step(eqn, _Rule.ARITHMETIC, eqn.invars)
        if has_effects and is_square(eqn):
            return _Step(eqn, _Rule.ARITHMETIC, eqn.invars[:1])
        indices = find_linear_operands(eqn, is_varying)
        if indices == (0,) and name == "conv_general_dilated":
            return _Step(eqn, _Rule.CONVOLUTION, eqn.invars[:1])
        if indices and name not in {*_ACCUMULATING, "conv_general_dilated"}:
            return _Step(eqn, _Rule.REARRANGEMENT, [eqn.invars[index] for index in indices])
        if not has_effects:
            return None
        algebra = EffectAlgebra([eqn], cast(list[Var], varying))
        is_small = get_size(varying[0]) * sum(map(get_size, eqn.outvars)) <= _MAX_JACOBIAN_SIZE
        if len(varying) == 1 and is_small and all(algebra.get_degree(var) == 1 for var in eqn.outvars):
            return _Step(eqn, _Rule.AFFINE, varying)
        raise UnsupportedStructureError(f"The primitive {name} has no sparse expansion.")

    def _require_additive_opaque_arrays(self) -> None:
        tainted = set(self.opaque_arrays)
        for eqn, _, operands in self._steps:
            if not tainted.isdisjoint(variables := filter_variables(operands)):
                tainted.update(eqn.outvars)
                name, varying_count = eqn.primitive.name, sum(var in self._varying for var in variables)
                is_reciprocal = name == "div" and not self._varying.isdisjoint(filter_variables(operands[1:]))
                if is_square(eqn) or is_reciprocal or (name in ("mul", "dot_general") and varying_count > 1):
                    raise UnsupportedStructureError("A mean or a scale is a nonlinear function of data and parameters.")


def _compute_tables(step: _Step, read: AtomReader) -> list[jax.Array]:
    """Return the arrays that describe a linear equation, from its results for probing operands."""
    eqn, rule, operands = step

    def apply_to(*probes: jax.Array) -> Sequence[jax.Array]:
        pending = list(zip(operands, probes, strict=True))
        arguments = [pending.pop(0)[1] if pending and atom is pending[0][0] else read(atom) for atom in eqn.invars]
        return apply_equation(eqn, arguments)

    if rule is _Rule.ARITHMETIC:
        return []
    # The position of each element in the result of `concatenate_elements`.
    starts = np.cumsum([1, *map(get_size, operands)])
    positions = [
        (float(start) + jnp.arange(get_size(atom), dtype=get_dtype(atom))).reshape(get_shape(atom))
        for atom, start in zip(operands, starts, strict=False)
    ]
    if rule is _Rule.REARRANGEMENT:
        return list(apply_to(*positions))
    if rule is _Rule.AFFINE:
        zeros = jnp.zeros_like(positions[0])
        return [*apply_to(zeros), *jax.jacfwd(lambda flat: apply_to(flat.reshape(zeros.shape)))(zeros.ravel())]
    weights = jnp.asarray(read(eqn.invars[1]))
    # Each weight multiplies at most one element of the operand in each element of the result.
    units = jnp.eye(weights.size).reshape(-1, *weights.shape)
    return [jax.vmap(lambda unit: apply_equation(eqn, [positions[0], unit])[0], out_axes=-1)(units), weights.ravel()]


class _Evaluator:
    """Applies steps to polynomials. Each element of a product of two functions of the effects is a new variable."""

    def __init__(self, with_effects: set[Var]) -> None:
        self.values: dict[Var, Polynomial] = {}
        self.products: list[tuple[int, Polynomial, Polynomial]] = []  # The first variable, and the factors.
        self.table, self.variable_count, self._atom_count = MonomialTable(), 1, 1
        self._with_effects = with_effects

    def create_variables(self, shape: tuple[int, ...]) -> Polynomial:
        start, self.variable_count = self.variable_count, self.variable_count + math.prod(shape)
        return Polynomial.from_slot(np.ones(()), np.arange(start, self.variable_count).reshape(shape), ONE)

    def create_atoms(self, shape: tuple[int, ...]) -> Polynomial:
        start, self._atom_count = self._atom_count, self._atom_count + math.prod(shape)
        monomials = [self.table.intern_monomial([atom]) for atom in range(start, self._atom_count)]
        return Polynomial.from_slot(np.ones(()), ONE, np.reshape(monomials, shape))

    def read_polynomial(self, atom: Atom) -> Polynomial:
        return Polynomial.from_slot(np.asarray(atom.val), ONE, ONE) if isinstance(atom, Literal) else self.values[atom]

    def apply_step(self, step: _Step, tables: Sequence[np.ndarray]) -> None:
        operands, outputs = list(map(self.read_polynomial, step.operands)), step.eqn.outvars
        if step.rule is _Rule.ARITHMETIC:
            results = [self._apply_arithmetic(step.eqn, operands)]
        elif step.rule is _Rule.AFFINE:
            vector = operands[0].reshape_to([get_size(step.operands[0])])
            results = [
                add_polynomials([Polynomial.from_slot(offset, ONE, ONE), self._contract(vector, matrix)], offset.shape)
                for offset, matrix in zip(tables, tables[len(outputs) :], strict=False)
            ]
        else:
            if not all(np.isfinite(each).all() for each in tables):
                raise UnsupportedStructureError("An index is out of range.")
            elements = concatenate_elements(operands)
            results = [elements.take_elements(np.rint(each).astype(int)) for each in tables[: len(outputs)]]
            if step.rule is _Rule.CONVOLUTION:
                results = [self._contract(results[0], tables[1])]
        self.values.update(zip(outputs, results, strict=True))

    def _contract(self, polynomial: Polynomial, weights: np.ndarray) -> Polynomial:
        product = self.table.multiply_polynomials(polynomial, Polynomial.from_slot(weights, ONE, ONE))
        return product.sum_axes([len(product.shape) - 1])

    def _apply_arithmetic(self, eqn: JaxprEqn, operands: list[Polynomial]) -> Polynomial:
        name, shape, first, last = eqn.primitive.name, get_shape(eqn.outvars[0]), operands[0], operands[-1]
        if name in ("sub", "neg"):
            operands[-1] = last._replace(coefficient=-last.coefficient)
        if name in ("add", "add_any", "sub", "neg", "custom_jvp_call"):
            return add_polynomials(operands, shape)
        if name == "reduce_sum":
            return first.sum_axes(eqn.params["axes"])
        if name == "broadcast_in_dim":
            sizes = dict(zip(eqn.params["broadcast_dimensions"], first.shape, strict=True))
            return first.reshape_to([sizes.get(axis, 1) for axis in range(len(shape))]).broadcast_to(shape)
        if is_broadcast_or_reshape(eqn):
            return first.reshape_to(shape)
        if name == "div":
            return self.table.multiply_polynomials(first, self.table.invert_polynomial(last))
        if name == "dot_general":
            first, last = _align_dot_operands(eqn, first, last)
        full_shape = np.broadcast_shapes(first.shape, last.shape)
        if is_square(eqn) or len([var for var in filter_variables(eqn.invars) if var in self._with_effects]) == 2:
            left = first.broadcast_to(full_shape)
            self.products.append((self.variable_count, left, left if first is last else last.broadcast_to(full_shape)))
            product = self.create_variables(full_shape)
        else:
            product = self.table.multiply_polynomials(first, last)
        return product.sum_axes(range(len(shape), len(full_shape)))


def _align_dot_operands(eqn: JaxprEqn, left: Polynomial, right: Polynomial) -> tuple[Polynomial, Polynomial]:
    """Give both operands the axes of the result, then the contracted axes."""
    if left is right and len(left.shape) == 1 and not get_shape(eqn.outvars[0]):
        return left, right
    contracted, batch = eqn.params["dimension_numbers"]
    free = [
        [axis for axis in range(len(each.shape)) if axis not in (*contracted[side], *batch[side])]
        for side, each in enumerate((left, right))
    ]

    def align_operand(operand: Polynomial, side: int) -> Polynomial:
        start = len(batch[0]) + (0 if side else len(free[0]))
        order, new_axes = (*batch[side], *free[side], *contracted[side], -1), range(start, start + len(free[1 - side]))
        return operand.map_arrays(lambda array: np.expand_dims(array.transpose(order), tuple(new_axes)))

    return align_operand(left, 0), align_operand(right, 1)
