"""Bounded caches, and the cache of compiled programs."""

import functools
import itertools
import threading
import weakref
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Any

import jax
import numpy as np
from jax.typing import ArrayLike

from logdens.core.aliases import PyTree
from logdens.core.callbacks import call_with_64_bit_callbacks, contains_callbacks
from logdens.core.compiler_options import TunedJit
from logdens.core.precision import create_views, is_tracing, is_x64, standard_promotion

# One model uses up to about ten programs of a few megabytes each.
MAX_PROGRAMS = 128
# A `BoundProgram` keeps a device copy of each array with at most this many elements.
_MAX_RESIDENT_SIZE = 4096
# `jax.device_put` takes as long as passing a small NumPy array to this many calls.
_CALLS_PER_COPY = 50


class Cache[V]:
    """A thread-safe mapping that evicts the least recently used entry when it exceeds `max_size` entries."""

    def __init__(self, max_size: int) -> None:
        self._max_size = max_size
        self._entries: OrderedDict[Hashable, V] = OrderedDict()
        self._lock = threading.Lock()

    def get(self, key: Hashable, create: Callable[[], V]) -> V:
        """Return the entry for `key`, calling `create` on a cache miss."""
        with self._lock:
            if key in self._entries:
                self._entries.move_to_end(key)
                return self._entries[key]
        value = create()
        with self._lock:
            value = self._entries.setdefault(key, value)
            if len(self._entries) > self._max_size:
                self._entries.popitem(last=False)
        return value

    def __reduce__(self) -> tuple[type, tuple[int]]:
        return Cache, (self._max_size,)


_programs: Cache[TunedJit] = Cache(MAX_PROGRAMS)
# The results of `Program.get_jitted` that are compiled. Concurrent calls of any other would each compile it.
compiled_programs: weakref.WeakSet[TunedJit] = weakref.WeakSet()


def cache_per_object[V](create: Callable[..., V]) -> Callable[..., V]:
    """Cache `create(owner, *arguments)` for the lifetime of `owner`. The result must not refer to `owner`."""
    results: weakref.WeakKeyDictionary[object, dict[Hashable, V]] = weakref.WeakKeyDictionary()

    @functools.wraps(create)
    def get_or_create(owner: object, *arguments: Hashable) -> V:
        by_arguments = results.setdefault(owner, {})
        if arguments in by_arguments:
            return by_arguments[arguments]
        return by_arguments.setdefault(arguments, create(owner, *arguments))

    return get_or_create


def get_signature(tree: PyTree) -> Hashable:
    """Return the cache key of a trace: the structure of `tree`, its leaves' shapes and dtypes, and the precision."""
    leaves, structure = jax.tree.flatten(tree)
    leaf_types: tuple[object, ...] = tuple(
        (leaf.shape, leaf.dtype) if hasattr(leaf, "dtype") else type(leaf) for leaf in leaves
    )
    return structure, leaf_types, is_x64()


class Program:
    """A function that is compiled on demand and kept in the bounded cache. See `program`."""

    def __init__(self, function: Callable[..., PyTree], **options: Any) -> None:
        self._function = function
        self._options = options
        functools.update_wrapper(self, function)

    def get_jitted(self, *args: PyTree, **static: Hashable) -> TunedJit:
        """Return the `jax.jit` for these arguments. Call it with `args` only."""
        return self._get_jitted(get_signature(args), static)

    def _get_jitted(self, signature: Hashable, static: dict[str, Hashable]) -> TunedJit:
        def create_jitted() -> TunedJit:
            # JAX's own caches hold this wrapper weakly, so evicting it frees the executable.
            def call_function(*args: PyTree) -> PyTree:
                call = functools.partial(self._function, *args, **static)
                with standard_promotion():
                    return call_with_64_bit_callbacks(call) if contains_callbacks(args) else call()

            call_function.__name__ = self._function.__name__
            return TunedJit(call_function, **self._options)

        return _programs.get((self, signature, tuple(static.items())), create_jitted)

    def __call__(self, *args: PyTree, **static: Hashable) -> PyTree:
        jitted = self.get_jitted(*args, **static)
        return (jitted.nested if is_tracing() else jitted)(*create_views(args))


class BoundProgram:
    """A program with its first argument fixed, and the others shaped like `examples`, at the current precision.

    A small call spends most of its time on flattening and converting that argument, which this class stops doing
    once the calls have repaid a copy on the device.
    """

    def __init__(self, program: Program, fixed_argument: PyTree, *examples: PyTree) -> None:
        self._program, self._signature = program, get_signature((fixed_argument, *examples))
        self._fixed_argument, self._call_counter = create_views(fixed_argument), itertools.count(1)

    @property
    def is_compiled(self) -> bool:
        return self._program._get_jitted(self._signature, {}) in compiled_programs

    def __call__(self, *args: PyTree) -> np.ndarray:
        if next(self._call_counter) == _CALLS_PER_COPY:
            self._fixed_argument = jax.tree.map(_put_if_small, self._fixed_argument)
        jitted = self._program._get_jitted(self._signature, {})
        result = np.asarray(jitted(self._fixed_argument, *args))
        compiled_programs.add(jitted)
        return result


def _put_if_small(leaf: ArrayLike) -> ArrayLike:
    return leaf if isinstance(leaf, jax.Array) or np.size(leaf) > _MAX_RESIDENT_SIZE else jax.device_put(leaf)


def program(function: Callable[..., PyTree]) -> Program:
    """`jax.jit` with a bounded cache: positional arguments are traced pytrees, and keywords are static.

    Use it on module-level functions, and pass them models as `Staged` functions. `Program(function, **options)` takes
    the options of `jax.jit`. See `TunedJit` for the optimization level.
    """
    return Program(function)
