"""Float64, and the other JAX settings that logdens relies on, without a global switch."""

import contextlib
import functools
from collections.abc import Callable, Iterator

import jax
import jax.extend
import numpy as np

from logdens.core.aliases import PyTree


@contextlib.contextmanager
def standard_promotion() -> Iterator[None]:
    """Use NumPy's rank and dtype promotion, even if the caller has selected JAX's strict modes."""
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        yield


@contextlib.contextmanager
def float64_scope() -> Iterator[None]:
    """Enable 64-bit types and standard promotion on this thread, and suspend the caller's `jax.set_mesh`.

    Traces are cached and shared with worker threads, so they must not refer to one thread's mesh.
    """
    keeps_mesh = jax.sharding.get_abstract_mesh().empty or is_tracing()  # A trace cannot change its mesh.
    with jax.enable_x64(True), standard_promotion(), contextlib.nullcontext() if keeps_mesh else jax.set_mesh(None):
        yield


def in_float64[**P, R](function: Callable[P, R]) -> Callable[P, R]:
    """Run `function` in `float64_scope`. The scope is per thread, so wrap a worker's function too.

    If its first argument is a kernel, that kernel also annotates the exceptions that JAX raises.
    """

    @functools.wraps(function)
    def call_in_scope(*args: P.args, **kwargs: P.kwargs) -> R:
        annotate_failures = getattr(type(args[0]), "_annotate_failures", None) if args else None
        with float64_scope(), annotate_failures(args[0]) if annotate_failures else contextlib.nullcontext():
            return function(*args, **kwargs)

    return call_in_scope


def is_x64() -> bool:
    """Whether 64-bit types are enabled on this thread."""
    return jax.dtypes.canonicalize_dtype(np.float64) == np.float64


def has_tracer(tree: PyTree) -> bool:
    """Whether any leaf is being traced by `jit`, `grad` or `vmap`."""
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def is_tracing() -> bool:
    """Whether the caller is inside a JAX transformation, where even concrete arguments may give tracers."""
    current = jax.extend.core.get_opaque_trace_state()
    with jax.core.eval_context():
        return bool(current != jax.extend.core.get_opaque_trace_state())


def create_views(tree: PyTree) -> PyTree:
    """Return `tree` with a new view of each NumPy array.

    JAX caches an array object's converted dtype while a trace refers to that object, even if the precision changes.
    A new view has no cache entry.
    """
    return jax.tree.map(lambda leaf: leaf.view() if isinstance(leaf, np.ndarray) else leaf, tree)


def to_numpy(tree: PyTree) -> PyTree:
    """Copy the arrays of `tree` to the host, as NumPy scalars and writable arrays. Tracers are returned unchanged."""
    return jax.tree.map(lambda leaf: leaf if isinstance(leaf, jax.core.Tracer) else np.array(leaf)[()], tree)
