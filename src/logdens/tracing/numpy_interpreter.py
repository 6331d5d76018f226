"""The translation of a jaxpr into a function of NumPy arrays."""

import functools
from collections.abc import Callable, Hashable, Sequence

import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, Literal

from logdens.tracing.jaxprs import Atom, flatten_jaxpr
from logdens.tracing.numpy_rules import NUMPY_RULES
from logdens.tracing.primitives import get_dtype, get_size
from logdens.tracing.subcomputations import get_subcomputations

type NumPyFunction = Callable[..., Sequence[np.ndarray]]

_CALL_PRIMITIVES = frozenset({"custom_jvp_call", "custom_vjp_call", "custom_vmap_call", "remat2"})


def translate_jaxpr(closed: Jaxpr, select_other_rule: Callable[[JaxprEqn], NumPyFunction]) -> NumPyFunction:
    """Return a function from the inputs of `closed` to its outputs.

    `select_other_rule` gives the rule of each equation that has none in `NUMPY_RULES`, or whose arrays are empty or
    not numeric. Values of such a dtype are passed on as the rules return them.
    """
    jaxpr, constants = flatten_jaxpr(closed)
    # Each variable and literal that is used has an index in a list of values.
    initial_values: list[np.ndarray | None] = []
    indices: dict[Hashable, int] = {}

    def get_index(atom: Atom) -> int:
        key = object() if isinstance(atom, Literal) else atom
        if key not in indices:
            indices[key] = len(initial_values)
            initial_values.append(np.array(atom.val, get_dtype(atom)) if isinstance(atom, Literal) else None)
        return indices[key]

    steps = [
        (
            _select_rule(eqn, select_other_rule),
            list(map(get_index, eqn.invars)),
            [(get_index(var), get_numeric_dtype(var)) for var in eqn.outvars],
        )
        for eqn in jaxpr.eqns
    ]
    output_indices = list(map(get_index, jaxpr.outvars))
    inputs = [
        (number, indices[var], get_numeric_dtype(var)) for number, var in enumerate(jaxpr.invars) if var in indices
    ]

    def evaluate_jaxpr(*args: np.ndarray) -> Sequence[np.ndarray]:
        arguments, values = (*constants, *args), list(initial_values)
        for number, index, dtype in inputs:
            values[index] = np.asarray(arguments[number], dtype)
        for rule, operand_indices, outputs in steps:
            results = rule(*[values[index] for index in operand_indices])
            for (index, dtype), result in zip(outputs, results, strict=True):
                values[index] = np.asarray(result, dtype)
        return [np.asarray(values[index]) for index in output_indices]

    return evaluate_jaxpr


def get_numeric_dtype(atom: Atom) -> np.dtype | None:
    """Return the dtype of `atom` if it is boolean, integer or real, and None otherwise, as for a random key."""
    dtype = getattr(atom.aval, "dtype", None)
    return dtype if isinstance(dtype, np.dtype) and dtype.kind in "biuf" else None


def _select_rule(eqn: JaxprEqn, select_other_rule: Callable[[JaxprEqn], NumPyFunction]) -> NumPyFunction:
    name = eqn.primitive.name
    if name in _CALL_PRIMITIVES or name == "cond":
        bodies = [translate_jaxpr(body, select_other_rule) for body, _ in get_subcomputations(eqn)]
        return (lambda index, *operands: bodies[int(index)](*operands)) if name == "cond" else bodies[0]
    atoms = *eqn.invars, *eqn.outvars
    if name in NUMPY_RULES and all(get_numeric_dtype(atom) is not None and get_size(atom) for atom in atoms):
        rule = functools.partial(NUMPY_RULES[name], **eqn.params)
        return rule if eqn.primitive.multiple_results else lambda *operands: [rule(*operands)]
    return select_other_rule(eqn)
