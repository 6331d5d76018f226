"""Evaluation of a traced function with NumPy, for a small computation that would take far longer to compile.

Random primitives ignore their keys and draw from a NumPy generator. A primitive without a NumPy rule runs in JAX.
"""

import functools
from collections.abc import Sequence
from contextvars import ContextVar, copy_context

import jax
import numpy as np
from jax.extend.core import JaxprEqn

from logdens.core.aliases import PyTree
from logdens.core.cache import cache_per_object
from logdens.tracing.interpreter import apply_equation
from logdens.tracing.jaxprs import Atom
from logdens.tracing.numpy_interpreter import NumPyFunction, translate_jaxpr
from logdens.tracing.primitives import get_dtype, get_shape
from logdens.tracing.staging import Code, Staged

# The arguments of the current call, so that a translation serves every call.
_rng: ContextVar[np.random.Generator] = ContextVar("rng")
_max_iterations: ContextVar[int] = ContextVar("max_iterations")


def evaluate_on_host(function: Staged, *args: PyTree, rng: np.random.Generator, max_iterations: int) -> PyTree:
    """`function(*args)` as NumPy arrays. Each `while` loop ends after at most `max_iterations`."""

    @np.errstate(all="ignore")
    def evaluate_function() -> Sequence[np.ndarray]:
        _rng.set(rng)
        _max_iterations.set(max_iterations)
        return _translate_code(function.code)(*function.arrays, *jax.tree.leaves(args))

    return jax.tree.unflatten(function.code.result, copy_context().run(evaluate_function))


@cache_per_object
def _translate_code(code: Code) -> NumPyFunction:
    return translate_jaxpr(code.jaxpr, _select_rule)


def _select_rule(eqn: JaxprEqn) -> NumPyFunction:
    name, params = eqn.primitive.name, eqn.params
    if name == "while":
        condition, body = (translate_jaxpr(params[key], _select_rule) for key in ("cond_jaxpr", "body_jaxpr"))
        return functools.partial(_evaluate_while, eqn, condition, body)
    if all(map(_is_key, eqn.outvars)):
        placeholders = [np.zeros(get_shape(var), np.uint8) for var in eqn.outvars]
        return lambda *_: placeholders
    if name in ("random_bits", "random_unwrap"):
        shape, dtype = get_shape(eqn.outvars[0]), get_dtype(eqn.outvars[0])
        return lambda _: [_rng.get().integers(np.iinfo(dtype).max, size=shape, dtype=dtype, endpoint=True)]
    if name == "random_gamma":
        return functools.partial(_draw_gamma, params["log_space"])
    if name == "sort" and len(eqn.invars) == 1:
        return lambda operand: [np.sort(operand, params["dimension"])]
    return functools.partial(_evaluate_in_jax, eqn)


def _evaluate_while(eqn: JaxprEqn, condition: NumPyFunction, body: NumPyFunction, *operands: np.ndarray) -> PyTree:
    first, second = eqn.params["cond_nconsts"], eqn.params["cond_nconsts"] + eqn.params["body_nconsts"]
    state = list(operands[second:])
    for _ in range(_max_iterations.get()):
        # Under `vmap` the condition has a value for each row of the state.
        (is_running,) = condition(*operands[:first], *state)
        if not is_running.any():
            break
        updated = body(*operands[first:second], *state)
        state = [np.where(is_running.T, new.T, old.T).T for new, old in zip(updated, state, strict=True)]
    return state


def _draw_gamma(is_log: bool, _key: np.ndarray, concentration: np.ndarray) -> list[np.ndarray]:
    # A draw with a small concentration underflows unless it is formed from its log.
    rng, concentration = _rng.get(), np.where(concentration > 0, concentration, np.nan)
    log_draws = np.log(rng.gamma(concentration + 1)) - rng.exponential(size=concentration.shape) / concentration
    return [log_draws if is_log else np.exp(log_draws)]


def _evaluate_in_jax(eqn: JaxprEqn, *operands: np.ndarray) -> PyTree:
    pairs = zip(eqn.invars, operands, strict=True)
    outputs = apply_equation(eqn, [_create_keys(x.shape) if _is_key(atom) else jax.device_put(x) for atom, x in pairs])
    return [np.zeros(x.shape, np.uint8) if _is_key(var) else x for var, x in zip(eqn.outvars, outputs, strict=True)]


def _create_keys(shape: tuple[int, ...]) -> jax.Array:
    seeds = jax.device_put(_rng.get().integers(2**32, size=(*shape, 2), dtype=np.uint32))
    return jax.random.wrap_key_data(seeds, impl="threefry2x32")


def _is_key(atom: Atom) -> bool:
    return not isinstance(getattr(atom.aval, "dtype", np.dtype(bool)), np.dtype)
