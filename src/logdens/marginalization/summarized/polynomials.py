"""Arrays of sparse polynomials on the host, in which a traced log-density is expanded.

Each element is a sum of slots, and each slot is a coefficient times one variable times one monomial. A variable is an
effect, or the constant 1. A monomial is a ratio of products of atoms, the scalars that depend on the other parameters.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from logdens.marginalization.errors import UnsupportedStructureError

# The index of the variable 1 and of the monomial 1.
ONE = 0
# This many slots take 320 MB.
_MAX_SLOT_COUNT = 20_000_000
# Each monomial is evaluated with every gradient.
_MAX_MONOMIAL_COUNT = 8192


class Polynomial(NamedTuple):
    """Three arrays shaped `(*shape, slots)`."""

    coefficient: np.ndarray
    variable: np.ndarray
    monomial: np.ndarray

    @staticmethod
    def from_slot(coefficient: np.ndarray, variable: np.ndarray | int, monomial: np.ndarray | int) -> "Polynomial":
        """Return an array with one slot for each element."""
        arrays = np.asarray(coefficient, float), np.asarray(variable, np.int32), np.asarray(monomial, np.int32)
        return Polynomial(*(each[..., None] for each in np.broadcast_arrays(*arrays)))

    @property
    def shape(self) -> tuple[int, ...]:
        return self.coefficient.shape[:-1]

    @property
    def slot_count(self) -> int:
        return int(self.coefficient.shape[-1])

    def map_arrays(self, function: Callable[[np.ndarray], np.ndarray]) -> "Polynomial":
        return Polynomial(*map(function, self))

    def reshape_to(self, shape: Sequence[int]) -> "Polynomial":
        return self.map_arrays(lambda array: array.reshape(*shape, self.slot_count))

    def broadcast_to(self, shape: Sequence[int]) -> "Polynomial":
        _require_supported_size([*shape, self.slot_count])
        return self.map_arrays(lambda array: np.broadcast_to(array, (*shape, self.slot_count)))

    def take_elements(self, indices: np.ndarray) -> "Polynomial":
        """Return the elements at flat `indices`."""
        _require_supported_size([indices.size, self.slot_count])
        return self.reshape_to([math.prod(self.shape)]).map_arrays(lambda array: array[indices])

    def sum_axes(self, axes: Sequence[int]) -> "Polynomial":
        kept = [axis for axis in range(len(self.shape)) if axis not in axes]
        slot_count = self.slot_count * math.prod(self.shape[axis] for axis in axes)
        shape = *(self.shape[axis] for axis in kept), slot_count
        return self.map_arrays(lambda array: array.transpose(*kept, *axes, -1).reshape(shape))


def add_polynomials(summands: Sequence[Polynomial], shape: Sequence[int]) -> Polynomial:
    """Return the sum of `summands`, broadcast to `shape`."""
    _require_supported_size([*shape, sum(each.slot_count for each in summands)])
    arrays = zip(*(each.broadcast_to(shape) for each in summands), strict=True)
    return Polynomial(*(np.concatenate(parts, axis=-1) for parts in arrays))


def concatenate_elements(parts: Sequence[Polynomial]) -> Polynomial:
    """Return a vector of a zero, followed by the elements of all `parts`."""
    sizes = [math.prod(each.shape) for each in parts]
    shape = 1 + sum(sizes), max(each.slot_count for each in parts)
    _require_supported_size(shape)
    result, start = Polynomial(np.zeros(shape), np.zeros(shape, np.int32), np.zeros(shape, np.int32)), 1
    for part, size in zip(parts, sizes, strict=True):
        for target, source in zip(result, part.reshape_to([size]), strict=True):
            target[start : start + size, : part.slot_count] = source
        start += size
    return result


class MonomialTable:
    """The monomials of one expansion. Each is a sorted tuple of atom indices from 1, negated in the denominator."""

    def __init__(self) -> None:
        self.monomials: list[tuple[int, ...]] = [()]
        self._indices: dict[tuple[int, ...], int] = {(): ONE}

    def intern_monomial(self, factors: Sequence[int]) -> int:
        """Return the index of the product of `factors`, which is added if it is new."""
        index = self._indices.setdefault(monomial := tuple(sorted(factors)), len(self.monomials))
        if index == len(self.monomials):
            if index == _MAX_MONOMIAL_COUNT:
                raise UnsupportedStructureError(f"The expansion has over {_MAX_MONOMIAL_COUNT:,} monomials.")
            self.monomials.append(monomial)
        return index

    def multiply_monomials(self, left: np.ndarray, right: np.ndarray) -> np.ndarray:
        """Return the indices of the elementwise products of the monomials with the indices `left` and `right`."""
        if not (left.any() and right.any()):
            return left + right
        (left_values, left_codes), (right_values, right_codes) = map(factorize_indices, (left, right))
        _require_supported_size([len(left_values), len(right_values)])
        pairs, codes = factorize_indices(left_codes * len(right_values) + right_codes)
        factors = zip(left_values[pairs // len(right_values)], right_values[pairs % len(right_values)], strict=True)
        products = [self.intern_monomial(self.monomials[first] + self.monomials[second]) for first, second in factors]
        return np.array(products, np.int32)[codes]

    def multiply_polynomials(self, left: Polynomial, right: Polynomial) -> Polynomial:
        """Return the elementwise product. One of the factors must have no variable."""
        shape = *np.broadcast_shapes(left.shape, right.shape), left.slot_count * right.slot_count
        _require_supported_size(shape)
        left, right = left.map_arrays(lambda array: array[..., None]), right.map_arrays(lambda a: a[..., None, :])
        monomial = self.multiply_monomials(left.monomial, right.monomial)
        product = Polynomial(left.coefficient * right.coefficient, left.variable + right.variable, monomial)
        return product.map_arrays(lambda array: array.reshape(shape))

    def invert_polynomial(self, polynomial: Polynomial) -> Polynomial:
        """Return the reciprocal of a polynomial without variables."""
        if polynomial.slot_count != 1:
            raise UnsupportedStructureError("A denominator is a sum that differs between rows.")
        values, codes = factorize_indices(polynomial.monomial)
        inverses = [self.intern_monomial([-atom for atom in self.monomials[index]]) for index in values]
        return Polynomial(1 / polynomial.coefficient, polynomial.variable, np.array(inverses, np.int32)[codes])

    def build_factor_indices(self, indices: np.ndarray) -> np.ndarray:
        """Return the atoms of the numerators and denominators at `indices`, shaped `(2, factors, monomials)`."""
        sides = [[[abs(a) for a in self.monomials[index] if a * sign > 0] for index in indices] for sign in (1, -1)]
        length = max(1, *(len(atoms) for side in sides for atoms in side))
        padded = [[atoms + [ONE] * (length - len(atoms)) for atoms in side] for side in sides]
        return np.array(padded, np.int32).transpose(0, 2, 1)


def factorize_indices(indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return `np.unique(indices, return_inverse=True)` for small non-negative integers, in linear time."""
    is_present = np.bincount(indices.ravel()) > 0
    return np.flatnonzero(is_present), (np.cumsum(is_present) - 1)[indices]


def _require_supported_size(shape: Sequence[int]) -> None:
    if math.prod(shape) > _MAX_SLOT_COUNT:
        raise UnsupportedStructureError(f"The expansion has over {_MAX_SLOT_COUNT:,} coefficients.")
