"""Properties of JAX primitives: which are elementwise, in which operands they are linear, and how they map axes.

The tables are allow-lists. A constant Jacobian does not prove linearity: `floor`, `stop_gradient` and casts have one.
"""

import math
from collections.abc import Sequence
from typing import cast

import numpy as np
from jax.core import ShapedArray
from jax.extend.core import JaxprEqn

from logdens.tracing.jaxprs import Atom

COMPARISONS = frozenset({"eq", "ne", "lt", "le", "gt", "ge"})
# Each output element depends only on the operands' elements at the same index.
ELEMENTWISE = COMPARISONS | {
    *("add", "add_any", "sub", "neg", "mul", "div", "rem", "pow", "integer_pow", "square", "one_minus_square"),
    *("sqrt", "rsqrt", "cbrt", "exp", "exp2", "expm1", "log", "log2", "log1p", "logistic"),
    *("sin", "cos", "tan", "asin", "acos", "atan", "atan2", "sinh", "cosh", "tanh", "asinh", "acosh", "atanh"),
    *("erf", "erfc", "erf_inv", "lgamma", "digamma", "polygamma", "zeta", "igamma", "igammac"),
    *("bessel_i0e", "bessel_i1e", "regularized_incomplete_beta"),
    *("abs", "sign", "max", "min", "clamp", "floor", "ceil", "round", "nextafter", "select_n"),
    *("is_finite", "and", "or", "xor", "not"),
    *("convert_element_type", "copy", "stop_gradient"),
}

_BROADCAST_OR_RESHAPE = {"broadcast_in_dim", "reshape", "squeeze", "copy"}
_JOINTLY_LINEAR = {
    *_BROADCAST_OR_RESHAPE,
    *("add", "add_any", "sub", "neg", "reduce_sum", "cumsum", "convert_element_type"),
    *("concatenate", "stack", "tile", "pad", "transpose", "rev", "slice", "split", "unstack"),
}
_LINEAR_OPERAND_INDICES = {
    "div": (0,),
    "gather": (0,),
    "dynamic_slice": (0,),
    "dynamic_update_slice": (0, 1),
    "scatter-add": (0, 2),
    "scatter": (0, 2),
}
_BILINEAR = {"mul", "dot_general", "conv_general_dilated"}

# The cost of one gathered or scattered element in arithmetic operations: neither it nor its gradient is vectorized.
_INDEXED_ELEMENT_COST = 5


def get_shape(atom: Atom) -> tuple[int, ...]:
    """Return the shape of an atom, or `()` if it is no array, such as a token."""
    return tuple(getattr(atom.aval, "shape", ()))


def get_size(atom: Atom) -> int:
    """Return the element count of an array-valued atom."""
    return math.prod(get_shape(atom))


def get_dtype(atom: Atom) -> np.dtype:
    """Return the dtype of an array-valued atom."""
    return cast(ShapedArray, atom.aval).dtype


def count_operations(eqn: JaxprEqn) -> int:
    """Estimate the arithmetic operations of a linear equation. A vectorized multiply-add counts as one."""
    name, output_size = eqn.primitive.name, get_size(eqn.outvars[0])
    if name == "dot_general":
        contracted_axes = eqn.params["dimension_numbers"][0][0]
        return output_size * math.prod(get_shape(eqn.invars[0])[axis] for axis in contracted_axes)
    if name == "gather" or name.startswith("scatter"):
        return _INDEXED_ELEMENT_COST * output_size
    return 0 if is_broadcast_or_reshape(eqn) else max(output_size, get_size(eqn.invars[0]))


def find_linear_operands(eqn: JaxprEqn, varying: Sequence[bool]) -> tuple[int, ...] | None:
    """Return the indices of the operands in which `eqn` is jointly linear; None if a `varying` one is not included."""
    name, operand_count = eqn.primitive.name, len(eqn.invars)
    if name in _JOINTLY_LINEAR:
        indices = tuple(range(operand_count))
    elif name == "select_n":
        indices = tuple(range(1, operand_count))
    elif name in _BILINEAR:
        indices = (0,) if varying[0] else (1,)
    else:
        indices = _LINEAR_OPERAND_INDICES.get(name, ())
    fill_value = eqn.params.get("fill_value")
    if not indices or (fill_value is not None and fill_value != 0 and not np.isnan(fill_value)):
        return None
    dtypes = {get_dtype(atom) for atom in (*eqn.outvars, *(eqn.invars[index] for index in indices))}
    if len(dtypes) > 1 or not np.issubdtype(dtypes.pop(), np.floating):
        return None
    return indices if all(index in indices for index in range(operand_count) if varying[index]) else None


def is_broadcast_or_reshape(eqn: JaxprEqn) -> bool:
    """Return whether `eqn` only broadcasts, reshapes or copies its operand, preserving element order and values."""
    if eqn.primitive.name == "convert_element_type":
        return get_dtype(eqn.invars[0]) == get_dtype(eqn.outvars[0])
    if eqn.primitive.name == "reshape":
        return eqn.params["dimensions"] is None
    return eqn.primitive.name in _BROADCAST_OR_RESHAPE


def get_mapped_axis(eqn: JaxprEqn, operand_index: int, axis: int) -> int | None:
    """Return the output axis whose entry i depends only on entry i along `axis` of one operand, or None."""
    name, params = eqn.primitive.name, eqn.params
    input_shape, output_shape = get_shape(eqn.invars[operand_index]), get_shape(eqn.outvars[0])

    def remove_axes(axes: Sequence[int]) -> int | None:
        return None if axis in axes else axis - sum(other < axis for other in axes)

    mapped: int | None = None
    if name in ELEMENTWISE or name == "slice":
        mapped = axis
    elif name == "broadcast_in_dim":
        mapped = params["broadcast_dimensions"][axis]
    elif name == "transpose":
        mapped = list(params["permutation"]).index(axis)
    elif name == "squeeze":
        mapped = remove_axes(params["dimensions"])
    elif name == "reduce_sum":
        mapped = remove_axes(params["axes"])
    elif name == "unstack":
        mapped = remove_axes([params["axis"]])
    elif name == "reshape" and is_broadcast_or_reshape(eqn) and axis == 0 and output_shape:
        mapped = 0
    elif name == "dot_general":
        contracted, batch = params["dimension_numbers"]
        if axis in batch[operand_index]:
            mapped = list(batch[operand_index]).index(axis)
        elif (free_axis := remove_axes([*contracted[operand_index], *batch[operand_index]])) is not None:
            left_axis_count = len(get_shape(eqn.invars[0])) - len(contracted[0])
            mapped = free_axis + (left_axis_count if operand_index else len(batch[0]))
    return mapped if mapped is not None and output_shape[mapped] == input_shape[axis] else None
