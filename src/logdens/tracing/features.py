"""The data types of an affine decomposition."""

from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
from jax.extend.core import JaxprEqn, Var

from logdens.tracing.interpreter import AtomReader
from logdens.tracing.jaxprs import Atom
from logdens.tracing.primitives import get_shape, get_size

# A scalar variable and its exponent, 1 or -1.
type ScalarFactor = tuple[Var, int]


@dataclass(frozen=True)
class TableLookup:
    """A gather from a table of group effects, at `indices` that are data. `axis` is the table's group axis."""

    output: Var
    indices: Atom
    axis: int


@dataclass(frozen=True)
class Feature:
    """The variable `var`, or 1 if it is None, multiplied by scalar `factors`."""

    var: Var | None
    factors: tuple[ScalarFactor, ...] = ()
    lookup: TableLookup | None = None

    @property
    def size(self) -> int:
        return 1 if self.var is None else get_size(self.var)

    @property
    def group_count(self) -> int:
        return get_shape(self.var)[self.lookup.axis] if self.var is not None and self.lookup else 1

    @property
    def column_count(self) -> int:
        """The number of coefficients per row."""
        return self.size // self.group_count

    def scale_by(self, factor: ScalarFactor | None) -> "Feature":
        """Return the feature multiplied by `factor`, or unchanged if that is None."""
        return replace(self, factors=(*self.factors, factor)) if factor else self

    def compute_value(self, read: AtomReader) -> jax.Array:
        """Return the value, shaped `(column_count,)`, or `(column_count, group_count)` for a lookup."""
        value = jnp.ones(()) if self.var is None else read(self.var)
        for scalar, exponent in self.factors:
            value = value * read(scalar).reshape(()) if exponent > 0 else value / read(scalar).reshape(())
        if self.lookup:
            return jnp.moveaxis(value, self.lookup.axis, -1).reshape(self.column_count, self.group_count)
        return value.reshape(self.column_count)


OFFSET = Feature(None)

# The features of a variable. A lookup maps to the variable's axis that is aligned with the indices; others map to None.
type FeatureAxes = dict[Feature, int | None]


@dataclass(frozen=True)
class LinearStep:
    """An equation that is linear in the operands at `operand_indices`, scales one by `factor`, or is a lookup."""

    eqn: JaxprEqn
    operand_indices: tuple[int, ...] = ()
    factor: ScalarFactor | None = None
    lookup_feature: Feature | None = None
