"""A thread pool for the CPU's cores. A compiled call releases the GIL, and XLA runs its loops on one core."""

import functools
import os
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor

import jax

from logdens.core.devices import CORE_COUNT
from logdens.core.precision import in_float64

# The approximate latency of submitting a task to another thread and receiving its result.
DISPATCH_SECONDS = 3e-4


@functools.cache
def _get_pool(process_id: int) -> ThreadPoolExecutor:
    """Return the pool of this process. A forked child does not inherit its parent's threads."""
    return ThreadPoolExecutor(CORE_COUNT, "logdens")


def submit_task[R](function: Callable[..., R], *args: object) -> Future[R]:
    """Call `function` on a worker thread, with 64-bit types enabled and this thread's default device."""
    return _get_pool(os.getpid()).submit(_run_on_device, jax.config.jax_default_device, function, *args)


@in_float64
def _run_on_device[R](device: jax.Device | str | None, function: Callable[..., R], *args: object) -> R:
    with jax.default_device(device):
        return function(*args)


def run_in_parallel[T](function: Callable[[T], None], items: Iterable[T], max_workers: int) -> None:
    """Call `function` on each item, on up to `max_workers` threads including this one. An exception stops them all."""
    queue = list(items)[::-1]

    def process_queue() -> None:
        try:
            while queue:
                try:
                    item = queue.pop()
                except IndexError:
                    return
                function(item)
        finally:
            queue.clear()

    futures = [submit_task(process_queue) for _ in range(min(max_workers, len(queue)) - 1)]
    process_queue()
    for future in futures:
        if not future.cancel():
            future.result()
