"""Timing, memory measurement, version information and table formatting for all benchmarks."""

import json
import os
import platform
import resource
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from importlib import metadata
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
_PACKAGES = ("logdens", "jax", "numpyro", "numpy", "scipy", "blackjax", "nutpie", "pymc", "cmdstanpy")


def time_call(call: Callable[[], Any]) -> tuple[float, Any]:
    """The seconds that one call takes, and its result. JAX arrays in the result are waited for."""
    start = time.perf_counter()
    result = call()
    if "jax" in sys.modules:
        sys.modules["jax"].block_until_ready(result)
    return time.perf_counter() - start, result


def time_warm_calls(call: Callable[[], Any], *, repeats: int = 25, budget: float = 0.5) -> float:
    """The median time of up to `repeats` calls, stopping after `budget` seconds. Make the first call beforehand."""
    times = [time_call(call)[0]]
    while len(times) < repeats and sum(times) < budget:
        times.append(time_call(call)[0])
    return statistics.median(times)


def time_first_and_warm_calls(
    call: Callable[[], Any], *, repeats: int = 25, budget: float = 0.5
) -> tuple[float, float]:
    """The seconds of the first call, compilation included, and the median of later ones."""
    return time_call(call)[0], time_warm_calls(call, repeats=repeats, budget=budget)


def get_peak_megabytes() -> float:
    """The peak memory of this process. It never decreases, so measure each case with `run_in_fresh_process`."""
    if sys.platform == "darwin":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
    # On Linux, getrusage would start from the parent's peak.
    return int(_read_field("/proc/self/status", "VmHWM").split()[0]) * 1024 / 1e6


def run_in_fresh_process(module: str, *arguments: object, timeout: float | None = None, **environment: str) -> Any:
    """Run `python -m module arguments` and return the JSON value on the last line that it prints."""
    command = [sys.executable, "-m", module, *map(str, arguments)]
    done = subprocess.run(
        command, cwd=ROOT, env=os.environ | environment, timeout=timeout, stdout=subprocess.PIPE, text=True, check=True
    )
    return json.loads(done.stdout.splitlines()[-1])


def get_machine_info() -> dict[str, str]:
    """The hardware, and the versions of Python and of the installed packages that benchmarks use."""
    linux = sys.platform == "linux"
    processor = _read_field("/proc/cpuinfo", "model name") if linux else platform.processor()
    cores = len(os.sched_getaffinity(0)) if linux else os.cpu_count()
    found = {"hardware": f"{cores} cores of {processor or platform.machine()}", "python": platform.python_version()}
    return found | {name: dist.version for name in _PACKAGES for dist in metadata.distributions(name=name)}


def format_machine_info(machine_info: Mapping[str, str] | None = None) -> str:
    """`get_machine_info()` as one line, to print above a table."""
    machine_info = dict(machine_info or get_machine_info())
    return f"{machine_info.pop('hardware')}; " + ", ".join(
        f"{name} {version}" for name, version in machine_info.items()
    )


def format_number(value: Any) -> str:
    """A table cell: floats to three significant digits, and a dash for None."""
    if not isinstance(value, float):
        return "-" if value is None else f"{value:,}" if type(value) is int else str(value)
    rounded = float(f"{value:.3g}")
    return f"{rounded:,.0f}" if 1000 <= abs(rounded) < 1e10 else f"{rounded:.3g}"


def format_table(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> str:
    """A Markdown table that is aligned as plain text too: the first column to the left, the others to the right."""
    lines = [list(header), *([format_number(value) for value in row] for row in rows)]
    widths = [max(3, *map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * widths[0], *("-" * (width - 1) + ":" for width in widths[1:])])
    aligned = ([line[0].ljust(widths[0]), *map(str.rjust, line[1:], widths[1:])] for line in lines)
    return "\n".join(f"| {' | '.join(line)} |" for line in aligned)


def _read_field(path: str, name: str) -> str:
    lines = Path(path).read_text().splitlines()
    return next((line.partition(":")[2].strip() for line in lines if line.startswith(name)), "")
