"""Proofs that a value is affine in a low-dimensional function of the parameters.

The value is decomposed into a sum of features, each multiplied by a coefficient that depends only on data. In
`mu + sa * z[county] + b * x` the features are `mu`, `sa * z` and `b`. The output of an equation that is not on the
allow-list becomes a feature itself.
"""

from collections.abc import Iterable, Sequence
from typing import cast

from jax.extend.core import JaxprEqn, Literal, Var

from logdens.tracing.coefficients import Coefficients, compute_coefficients
from logdens.tracing.features import OFFSET, Feature, FeatureAxes, LinearStep, TableLookup
from logdens.tracing.interpreter import AtomReader
from logdens.tracing.jaxprs import Atom, filter_variables, find_ancestors, find_descendants
from logdens.tracing.primitives import (
    count_operations,
    find_linear_operands,
    get_dtype,
    get_mapped_axis,
    get_shape,
    get_size,
    is_broadcast_or_reshape,
)


class AffineDecomposition:
    """The decomposition of one `value` of flat `equations`. Whatever does not depend on `parameters` is data.

    With `minimize_features` false, the features are the parameters themselves wherever possible. With `use_lookups`, a
    table that is indexed by data is represented by a group index and a few coefficients per row.
    """

    def __init__(
        self,
        equations: Sequence[JaxprEqn],
        parameters: Iterable[Var],
        value: Atom,
        *,
        minimize_features: bool = True,
        use_lookups: bool = False,
    ) -> None:
        self.value = value
        self._minimize_features, self._use_lookups = minimize_features, use_lookups
        self._varying = find_descendants(equations, parameters)
        self._feature_axes: dict[Var, FeatureAxes] = {}
        self._scalar_sources: dict[Var, Var] = {}
        required = find_ancestors(equations, [value])
        steps = [
            self._analyze_equation(eqn)
            for eqn in equations
            if eqn.outvars and eqn.outvars[0] in self._varying and not required.isdisjoint(eqn.outvars)
        ]
        self._steps: list[LinearStep] = []
        reachable = set(filter_variables([value]))
        for step in reversed(steps):
            if step and not reachable.isdisjoint(step.eqn.outvars):
                self._steps.insert(0, step)
                reachable.update(filter_variables(step.eqn.invars[index] for index in step.operand_indices))
        self.feature_axes = self._get_feature_axes(value)

    @property
    def features(self) -> list[Feature]:
        """The features that depend on the parameters."""
        return [feature for feature in self.feature_axes if feature != OFFSET]

    @property
    def cost(self) -> int:
        """The estimated operation count of the decomposed equations."""
        return sum(count_operations(step.eqn) for step in self._steps)

    def compute_coefficients(self, read: AtomReader) -> Coefficients:
        """Return each feature's coefficients, and each lookup's group indices."""
        return compute_coefficients(self._steps, self._get_feature_axes, self.value, read)

    def _get_feature_axes(self, atom: Atom) -> FeatureAxes:
        if isinstance(atom, Literal) or atom not in self._varying:
            return {OFFSET: None}
        return self._feature_axes.get(atom) or {Feature(atom): None}

    def _analyze_equation(self, eqn: JaxprEqn) -> LinearStep | None:
        """Record the features of the outputs of `eqn`, or return None if the outputs are features themselves."""
        varying = [not isinstance(atom, Literal) and atom in self._varying for atom in eqn.invars]
        scalars = [
            self._get_scalar_source(cast(Var, atom)) if is_varying else None
            for atom, is_varying in zip(eqn.invars, varying, strict=True)
        ]
        name = eqn.primitive.name
        if is_broadcast_or_reshape(eqn) and scalars[0]:
            self._scalar_sources[eqn.outvars[0]] = scalars[0]
        feature_axes: FeatureAxes = {}
        if (operand_indices := find_linear_operands(eqn, varying)) is not None:
            step = LinearStep(eqn, operand_indices)
            if self._use_lookups and (match := _match_lookup(eqn)):
                step, feature_axes = LinearStep(eqn, lookup_feature=match[0]), {match[0]: match[1]}
        elif (
            not self._minimize_features
            or name not in ("mul", "div")
            or len({get_dtype(atom) for atom in (*eqn.invars, *eqn.outvars)}) > 1
        ):
            return None
        elif scalars[1]:
            step = LinearStep(eqn, (0,), (scalars[1], 1 if name == "mul" else -1))
        elif name == "mul" and scalars[0]:
            step = LinearStep(eqn, (1,), (scalars[0], 1))
        else:
            return None
        for index in step.operand_indices:
            for feature, axis in self._get_feature_axes(eqn.invars[index]).items():
                mapped_axis = None if axis is None else get_mapped_axis(eqn, index, axis)
                is_consistent = feature_axes.setdefault(feature.scale_by(step.factor), mapped_axis) == mapped_axis
                if not is_consistent or (mapped_axis is None) != (axis is None):
                    return None
        # An output that is no larger than its features is the better feature.
        feature_size = sum(feature.size for feature in feature_axes if feature != OFFSET)
        if self._minimize_features and get_size(eqn.outvars[0]) <= feature_size:
            return None
        self._feature_axes.update(dict.fromkeys(eqn.outvars, feature_axes))
        return step

    def _get_scalar_source(self, var: Var) -> Var | None:
        """Return the scalar that `var` is a broadcast of, if there is one."""
        return self._scalar_sources.get(var, var if get_size(var) == 1 else None)


def _match_lookup(eqn: JaxprEqn) -> tuple[Feature, int] | None:
    """Return the feature and the output's row axis, if `eqn` gathers one group of a table for each row."""
    if eqn.primitive.name != "gather":
        return None
    (table, indices), dimensions = eqn.invars, eqn.params["dimension_numbers"]
    row_axes = [axis for axis in range(len(get_shape(eqn.outvars[0]))) if axis not in dimensions.offset_dims]
    indexed_axes = [axis for axis in dimensions.start_index_map if eqn.params["slice_sizes"][axis] == 1]
    if len(row_axes) != 1 or not indexed_axes or dimensions.operand_batching_dims or isinstance(table, Literal):
        return None
    lookup = TableLookup(eqn.outvars[0], indices, max(indexed_axes, key=get_shape(table).__getitem__))
    return Feature(table, lookup=lookup), row_axes[0]
