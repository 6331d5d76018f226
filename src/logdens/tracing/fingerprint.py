"""A key that is equal for two jaxprs only if they compute the same function, derivatives included.

The printed jaxpr is insufficient: it omits derivative rules, callbacks and the constants of inner jaxprs.
"""

import hashlib
import os
from collections.abc import Hashable, Sequence

import jax
import numpy as np
import numpyro
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, Primitive

from logdens.core.callbacks import CALLBACK_PRIMITIVES
from logdens.tracing.jaxprs import Atom, extract_jaxpr, filter_variables
from logdens.tracing.primitives import get_dtype

# A derivative rule from these packages is identified by its source location.
_LIBRARY_DIRECTORIES = (
    *(os.path.dirname(module.__file__ or "") + os.sep for module in (jax, numpyro)),
    os.path.dirname(os.path.dirname(__file__)) + os.sep,
)
# JAX's wrappers around a user's rule (`defjvps`, `custom_gradient`) are defined in this file.
_WRAPPER_FILENAME = "custom_derivatives.py"
_RULE_PARAMETERS = {"custom_jvp_call": "jvp_jaxpr_fun", "custom_vjp_call": "bwd"}
# Gradients and Hessians are the only derivatives that logdens takes.
_MAX_DERIVATIVE_ORDER = 2


def compute_fingerprint(jaxpr: Jaxpr, max_order: int = _MAX_DERIVATIVE_ORDER) -> Hashable:
    """Return the key of `jaxpr`, including users' derivative rules up to order `max_order`."""
    var_indices = {var: index for index, var in enumerate([*jaxpr.constvars, *jaxpr.invars])}

    def get_atom_key(atom: Atom) -> Hashable:
        return (atom.aval, compute_array_key(atom.val)) if isinstance(atom, Literal) else var_indices[atom]

    parts: list[Hashable] = [tuple(var.aval for var in var_indices)]
    var_count = len(var_indices)
    for eqn in jaxpr.eqns:
        parts.append((eqn.primitive, tuple(map(get_atom_key, eqn.invars)), _get_parameters_key(eqn, max_order)))
        for var in eqn.outvars:
            var_indices[var], var_count = var_count, var_count + 1
    return (*parts, tuple(map(get_atom_key, jaxpr.outvars)))


def mentions_callback(key: Hashable) -> bool:
    """Whether the jaxpr with this fingerprint has a host callback, at any depth or in a user's derivative rule."""
    if type(key) is tuple:
        return any(map(mentions_callback, key))
    return isinstance(key, Primitive) and key.name in CALLBACK_PRIMITIVES


def compute_array_key(value: object) -> Hashable:
    """A key for the contents of an array."""
    if isinstance(value, jax.core.Tracer):
        return object()
    if isinstance(value, jax.Array) and jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key):
        value = jax.random.key_data(value)
    array = np.asarray(value, order="C")
    return array.dtype.str, array.shape, hashlib.blake2b(array.data, digest_size=16).digest()


def _get_parameters_key(eqn: JaxprEqn, max_order: int) -> Hashable:
    if eqn.primitive.name == "custom_vmap_call":  # A batching rule computes the same values as the call.
        return _get_value_key(eqn.params["call"], max_order)
    if eqn.primitive.name not in _RULE_PARAMETERS:
        return tuple((name, _get_value_key(value, max_order)) for name, value in eqn.params.items())
    primal = eqn.params["call_jaxpr"]
    sources = (
        primal.jaxpr.debug_info.func_src_info,
        eqn.params[_RULE_PARAMETERS[eqn.primitive.name]].debug_info.func_src_info,
    )
    in_library = all(
        source.partition(" at ")[2].startswith(_LIBRARY_DIRECTORIES) and _WRAPPER_FILENAME not in source
        for source in sources
    )
    return _get_value_key(primal, max_order), sources if in_library or not max_order else _get_derivative_key(
        eqn, max_order - 1
    )


def _get_derivative_key(eqn: JaxprEqn, max_order: int) -> Hashable:
    """Return the key of a user's derivative rule, which is the fingerprint of its VJP."""
    inputs = list(dict.fromkeys(filter_variables(eqn.invars)))
    call = extract_jaxpr([eqn], inputs, eqn.outvars)
    constants = filter_variables(eqn.invars[: eqn.params["num_consts"]])
    differentiable = [
        var for var in inputs if var not in constants and jax.dtypes.issubdtype(get_dtype(var), np.inexact)
    ]

    def evaluate_vjp(*operands: jax.Array) -> tuple[Sequence[jax.Array], Sequence[jax.Array]]:
        values = dict(zip(inputs, operands, strict=True))

        def evaluate_primal(*primals: jax.Array) -> list[jax.Array]:
            outputs = jax.core.eval_jaxpr(
                call, (), *(values | dict(zip(differentiable, primals, strict=True))).values()
            )
            return [output for output in outputs if jax.dtypes.issubdtype(output.dtype, np.inexact)]

        outputs, pullback = jax.vjp(evaluate_primal, *(values[var] for var in differentiable))
        return outputs, pullback(outputs)

    try:
        return _get_value_key(jax.make_jaxpr(evaluate_vjp)(*(var.aval for var in inputs)), max_order)
    except Exception:
        # A rule that cannot be traced here may never be used. A unique key prevents sharing its program.
        return object()


def _get_value_key(value: object, max_order: int) -> Hashable:
    if isinstance(value, ClosedJaxpr):
        return compute_fingerprint(value.jaxpr, max_order), tuple(map(compute_array_key, value.consts))
    if isinstance(value, Jaxpr):
        return compute_fingerprint(value, max_order)
    if isinstance(value, tuple | list) and type(value).__iter__ in (tuple.__iter__, list.__iter__):
        return type(value), tuple(_get_value_key(item, max_order) for item in value)
    if isinstance(value, np.ndarray):
        return compute_array_key(value)
    # This includes callbacks, which compare by identity.
    return value if isinstance(value, Hashable) else object()
