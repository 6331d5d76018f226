"""64-bit arguments and results for host callbacks.

XLA runs a callback on one of its own threads, where `jax.enable_x64` is off, so JAX rounds the arguments and results to
32 bits. Each 64-bit value therefore is passed as two uint32 words.
"""

from collections.abc import Callable, Sequence
from typing import cast

import jax
import numpy as np
from jax.core import ShapedArray
from jax.extend.core import JaxprEqn
from jax.typing import ArrayLike

from logdens.core.aliases import PyTree
from logdens.core.equation_mapping import map_equations

CALLBACK_PRIMITIVES = frozenset({"pure_callback", "io_callback", "debug_callback"})

type _Callback = Callable[..., Sequence[ArrayLike] | None]


def contains_callbacks(tree: PyTree) -> bool:
    """Whether any node of `tree` is a traced function whose `has_callbacks` is true."""

    def has_callbacks(node: PyTree) -> bool:
        return hasattr(type(node), "has_callbacks") and node.has_callbacks

    return any(map(has_callbacks, jax.tree.leaves(tree, is_leaf=has_callbacks)))


def call_with_64_bit_callbacks(function: Callable[[], PyTree]) -> PyTree:
    """Evaluate `function` inside a trace, with every callback rewritten, including those of derivative rules."""
    closed, shapes = jax.make_jaxpr(function, return_shape=True)()
    outputs = jax.core.eval_jaxpr(map_equations(_rewrite_equation, closed.jaxpr), closed.consts)
    return jax.tree.unflatten(jax.tree.structure(shapes), outputs)


def _rewrite_equation(eqn: JaxprEqn) -> JaxprEqn:
    if eqn.primitive.name not in CALLBACK_PRIMITIVES:
        return eqn
    inputs = [cast(ShapedArray, atom.aval) for atom in eqn.invars]
    outputs = [cast(ShapedArray, var.aval) for var in eqn.outvars]
    if not any(map(_is_64_bit, [*inputs, *outputs])):
        return eqn
    parameters = eqn.params | {"callback": _wrap_callback(eqn.params["callback"], inputs, outputs)}
    if "result_avals" in parameters:
        parameters["result_avals"] = tuple(
            ShapedArray((*aval.shape, 2), np.uint32) if _is_64_bit(aval) else aval for aval in outputs
        )

    def call_host(*operands: jax.Array) -> list[jax.Array]:
        words = [jax.lax.bitcast_convert_type(x, np.uint32) if _is_64_bit(x) else x for x in operands]
        results = zip(eqn.primitive.bind(*words, **parameters), outputs, strict=True)
        return [jax.lax.bitcast_convert_type(x, aval.dtype) if _is_64_bit(aval) else x for x, aval in results]

    def compute_jvp(primals: Sequence[jax.Array], tangents: Sequence[jax.Array]) -> PyTree:
        return jax.jvp(lambda *operands: eqn.primitive.bind(*operands, **eqn.params), primals, tangents)

    # A bitcast has a zero derivative, which would replace the error that JAX raises for a callback without a rule.
    guarded = jax.custom_jvp(call_host)
    guarded.defjvp(compute_jvp)
    (call,) = jax.make_jaxpr(jax.jit(guarded if outputs else call_host))(*inputs).eqns
    return call.replace(invars=eqn.invars, outvars=eqn.outvars)


def _wrap_callback(callback: _Callback, inputs: Sequence[ShapedArray], outputs: Sequence[ShapedArray]) -> _Callback:
    def decode_operand(words: jax.Array, aval: ShapedArray) -> jax.Array:
        return jax.device_put(np.ascontiguousarray(words).view(aval.dtype)[..., 0]) if _is_64_bit(aval) else words

    def encode_result(result: ArrayLike, aval: ShapedArray) -> ArrayLike:
        if not _is_64_bit(aval):
            return result
        return np.asarray(result).astype(aval.dtype, order="C", casting="safe")[..., None].view(np.uint32)

    def run_callback(*operands: jax.Array) -> list[ArrayLike]:
        with jax.enable_x64(True):
            results = callback(*map(decode_operand, operands, inputs))
            return [encode_result(result, aval) for result, aval in zip(results or (), outputs, strict=True)]

    return run_callback


def _is_64_bit(value: ShapedArray | jax.Array) -> bool:
    return value.dtype in (np.float64, np.int64, np.uint64)
