"""The processor time and the memory that this process may use, which a container's cgroup can limit."""

import math
import os
from pathlib import Path

from logdens.core.errors import LogdensError

_CGROUP_DIRECTORY = Path("/sys/fs/cgroup")
# Any machine that runs JAX has this much memory, so smaller requests skip the query.
_MIN_HOST_BYTES = 2**28


class MemoryLimitError(LogdensError, MemoryError):
    """A result would not fit in the host's memory."""


def count_cores() -> int:
    """Return the number of cores that this process may run on, at most the container's CPU quota rounded up."""
    count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    limits = _read_limits("cpu.max") or _read_limits("cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us")
    return min(count, math.ceil(limits[0] / limits[1])) if limits else count


def get_host_bytes() -> float:
    """Return the host's memory size, or the container's limit if that is lower."""
    total = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") if hasattr(os, "sysconf") else math.inf
    return min([total, *(_read_limits("memory.max") or _read_limits("memory/memory.limit_in_bytes"))])


def require_memory(byte_count: int, subject: str, advice: str, error: type[LogdensError] = MemoryLimitError) -> None:
    """Raise `error` if `subject`, a plural noun phrase, takes more than the host's memory."""
    if byte_count > _MIN_HOST_BYTES and byte_count > (available := get_host_bytes()):
        raise error(
            f"{subject} take {format_bytes(byte_count)}, and this machine has {format_bytes(available)}. {advice}"
        )


def format_bytes(byte_count: float) -> str:
    """Format a size for a message: `64.0 GB`."""
    return f"{byte_count / 1e9:,.1f} GB"


def _read_limits(*names: str) -> list[int]:
    """Return the numbers in these cgroup files, or none if a file is missing or says "max" or -1 for no limit."""
    try:
        words = [word for name in names for word in (_CGROUP_DIRECTORY / name).read_text().split()]
    except OSError:
        return []
    return list(map(int, words)) if all(word.isdigit() for word in words) else []
