"""A limit on BLAS threads, which busy-wait between calls on the cores that the chains need."""

import contextlib
import functools
import sys
import threading
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from threadpoolctl import ThreadpoolController

_lock = threading.Lock()
# One entry per active run. The limit is process-wide, so the first run sets it and the last restores the original.
_restore_callbacks: list[Callable[[], None]] = []


@functools.cache
def _find_blas_libraries(is_scipy_loaded: bool) -> "ThreadpoolController":
    """The search takes milliseconds, so it is repeated only once SciPy's BLAS, which JAX calls, has been loaded."""
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController().select(user_api="blas")


@contextlib.contextmanager
def limit_blas_threads(thread_count: int) -> Iterator[None]:
    """Limit BLAS to `thread_count` threads, and at least one, inside the block."""
    with _lock:
        if _restore_callbacks:
            _restore_callbacks.append(_restore_callbacks[0])
        else:
            libraries = _find_blas_libraries("scipy.linalg" in sys.modules)
            limit = min([thread_count, *(library.num_threads for library in libraries.lib_controllers)])
            _restore_callbacks.append(libraries.limit(limits=max(1, limit)).restore_original_limits)
    try:
        yield
    finally:
        with _lock:
            restore_limits = _restore_callbacks.pop()
            if not _restore_callbacks:
                restore_limits()
