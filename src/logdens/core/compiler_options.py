"""XLA's optimization level, chosen from a program's expected work, and other options that programs request.

The level changes the rounding of results, so it depends only on the program and never on timings or earlier calls.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
from jax.extend.core import Jaxpr

from logdens.core.aliases import PyTree
from logdens.core.jaxpr_size import measure_jaxpr
from logdens.core.precision import in_float64

type CompilerOptions = dict[str, str | int | bool]

_LEVEL = "xla_backend_optimization_level"
# Halves the compilation time, and multiplies the time of arithmetic by up to 25.
UNOPTIMIZED: CompilerOptions = {_LEVEL: 0}
# Reduces compilation time by about 20%, and increases run time by up to a third.
FAST_COMPILE: CompilerOptions = {_LEVEL: 1}
# XLA's default level, for a loop that must keep it if `XLA_FLAGS` lowers the level of other programs.
HOT_LOOP: CompilerOptions = {_LEVEL: 3}
# On a CPU, XLA rewrites a sum of over 32 elements as windowed sums, which it does not vectorize.
NO_TREE_REDUCTION: CompilerOptions = {"xla_disable_hlo_passes": "tree_reduction_rewriter"}
# The program runs on the caller's thread. Dispatch to XLA's thread pool costs more than a small call, but large
# matrix products are slower without it.
SINGLE_THREADED: CompilerOptions = {"xla_cpu_multi_thread_eigen": False}

# Unoptimized code accesses this many elements in about the time of the Python around one call, so optimization would
# not repay its compilation at any number of calls.
_MAX_UNOPTIMIZED_ELEMENTS = 10_000


def select_optimization_level(jaxpr: Jaxpr) -> CompilerOptions:
    """Return `UNOPTIMIZED` if one evaluation of `jaxpr` is known to do little work, and otherwise XLA's default."""
    size = measure_jaxpr(jaxpr)
    return {} if size.has_while_loop or size.element_count > _MAX_UNOPTIMIZED_ELEMENTS else UNOPTIMIZED


class DeferredCompilation(NamedTuple):
    """A lowered program, whose `compile()` may be called on any thread."""

    compile: Callable[[], jax.stages.Compiled]


class TunedJit:
    """A `jax.jit` for arguments of one signature, outside any trace.

    Unless `compiler_options` has an optimization level, it gets that of `select_optimization_level`. The options affect
    only speed and rounding, and are dropped if the backend does not support them. `nested` is the `jax.jit` without
    them, for calls inside a trace.
    """

    def __init__(
        self, function: Callable[..., PyTree], compiler_options: CompilerOptions | None = None, **options: Any
    ) -> None:
        self.nested = jax.jit(function, **options)
        self._function, self._compiler_options, self._options = function, compiler_options or {}, options
        self._selected: jax.stages.Wrapped | None = None

    def __call__(self, *args: PyTree) -> PyTree:
        jitted = self._select_jitted(args)
        return self._run_with_fallback(lambda: jitted(*args), lambda: self.nested(*args))

    def lower(self, *args: PyTree) -> DeferredCompilation:
        """Trace and lower on this thread, like `jax.jit(function).lower`."""
        compile_tuned = self._select_jitted(args).lower(*args).compile
        compile_default = in_float64(lambda: self.nested.lower(*args).compile())
        return DeferredCompilation(lambda: self._run_with_fallback(compile_tuned, compile_default))

    def _select_jitted(self, args: tuple[PyTree, ...]) -> jax.stages.Wrapped:
        if self._selected is None:
            compiler_options = self._compiler_options
            if _LEVEL not in compiler_options:
                # JAX caches the trace by function, so the second `jit` does not repeat it.
                compiler_options = compiler_options | select_optimization_level(self.nested.trace(*args).jaxpr.jaxpr)
            self._selected = jax.jit(self._function, compiler_options=compiler_options, **self._options)
        return self._selected

    def _run_with_fallback[R](self, run_tuned: Callable[[], R], run_default: Callable[[], R]) -> R:
        try:
            return run_tuned()
        except jax.errors.JaxRuntimeError as error:
            # XLA reports "No such compile option" for an unknown name, and "While setting option" for a bad value.
            if "option" not in str(error).partition("\n")[0]:
                raise
        self._selected = self.nested
        return run_default()
