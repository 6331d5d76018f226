"""Programs that run about once for each binding of data. NumPy evaluates small ones faster than XLA compiles them."""

import weakref
from collections.abc import Callable, Hashable
from typing import NoReturn

import jax
import numpy as np
from jax.extend.core import JaxprEqn

from logdens.core.aliases import PyTree
from logdens.core.cache import Program
from logdens.core.compiler_options import TunedJit
from logdens.core.jaxpr_size import measure_jaxpr
from logdens.core.precision import create_views, is_tracing
from logdens.tracing.jaxprs import flatten_jaxpr
from logdens.tracing.numpy_interpreter import translate_jaxpr

# NumPy accesses this many elements in about a millisecond. Compiling even a trivial program takes 25 times as long.
_MAX_ELEMENT_COUNT = 500_000

_interpreters: weakref.WeakKeyDictionary[TunedJit, Callable[..., PyTree] | None] = weakref.WeakKeyDictionary()


class _UnsupportedError(Exception):
    """A jaxpr has a primitive or a dtype that has no NumPy rule."""


class OneShotProgram(Program):
    """A `Program` that NumPy evaluates if it is small and has only the primitives of `NUMPY_RULES`.

    The results are then NumPy arrays. They may differ from XLA's by rounding, but every call takes the same path.
    """

    def __call__(self, *args: PyTree, **static: Hashable) -> PyTree:
        if is_tracing():
            return super().__call__(*args, **static)
        jitted = self.get_jitted(*args, **static)
        if jitted not in _interpreters:
            _interpreters[jitted] = create_interpreter(jitted.nested.trace(*create_views(args)))
        interpret = _interpreters[jitted]
        return jitted(*create_views(args)) if interpret is None else interpret(*args)


def create_interpreter(traced: jax.stages.Traced) -> Callable[..., PyTree] | None:
    """Return a NumPy implementation of the `traced` function, or None if XLA should evaluate it."""
    if traced.jaxpr.effects or measure_jaxpr(flatten_jaxpr(traced.jaxpr)[0]).element_count > _MAX_ELEMENT_COUNT:
        return None
    try:
        evaluate = translate_jaxpr(traced.jaxpr, _reject_equation)
    except _UnsupportedError:
        return None
    structure = jax.tree.structure(traced.out_info)

    @np.errstate(all="ignore")
    def interpret_program(*args: PyTree) -> PyTree:
        return jax.tree.unflatten(structure, map(np.array, evaluate(*jax.tree.leaves(args))))

    return interpret_program


def _reject_equation(eqn: JaxprEqn) -> NoReturn:
    raise _UnsupportedError
