"""Indices that are affine functions of integer columns, such as `2 * home + side`."""

import itertools
from collections.abc import Collection, Iterator
from typing import NamedTuple


class AffineIndex(NamedTuple):
    """`offset` plus the sum of `stride * column` over the pairs `(stride, column)` in `terms`.

    The column `""` stands for an array that is not a bound integer column.
    """

    terms: tuple[tuple[int, str], ...]
    offset: int = 0

    def multiply_by(self, factor: int) -> "AffineIndex":
        return AffineIndex(tuple((stride * factor, name) for stride, name in self.terms), self.offset * factor)

    def add_index(self, other: "AffineIndex") -> "AffineIndex":
        return AffineIndex(tuple(sorted(self.terms + other.terms)), self.offset + other.offset)

    @property
    def is_mixed_radix(self) -> bool:
        """Whether the strides are positive and distinct, so that each column selects along a dimension of its own."""
        return all(low < high for low, high in itertools.pairwise([0, *(stride for stride, _ in self.terms)]))


class IndexDigit(NamedTuple):
    """A column in a mixed-radix index. The axis reserves `radix` codes for it, `stride` elements apart."""

    name: str
    stride: int
    block: int  # The index's offset in strides. Columns with equal `stride` and `block` select the same elements.
    radix: int
    is_leading: bool  # If not, a code of `radix` or more carries into the next column's digit.


def list_digits(indices: Collection[AffineIndex], axis_size: int) -> Iterator[IndexDigit]:
    """The columns of the mixed-radix `indices` into one axis. An index ends where one with a larger offset starts."""
    for terms, offset in indices:
        for (stride, name), following in itertools.zip_longest(terms, terms[1:]):
            if following:
                radix = following[0] // stride
            else:
                end = min([axis_size, *(other.offset for other in indices if other.offset >= offset + stride)])
                radix = end // stride - offset // stride
            if name:
                yield IndexDigit(name, stride, offset // stride, radix, following is None)
