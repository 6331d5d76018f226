"""Running the functions of `subprocess_tasks.py` in new processes."""

import contextlib
import json
import os
import subprocess
import sys
from pathlib import Path


@contextlib.contextmanager
def start_task(*arguments, **environment):
    """Yield a running subprocess on the CPU, and kill it when the block ends."""
    command = [sys.executable, "-m", "sampling.subprocess_tasks", *map(str, arguments)]
    environment = os.environ | {"JAX_PLATFORMS": "cpu"} | environment
    with subprocess.Popen(command, cwd=Path(__file__).parents[1], env=environment, stdout=subprocess.PIPE) as process:
        try:
            yield process
        finally:
            process.kill()


def read_result(process):
    output = process.communicate(timeout=600)[0]
    assert process.returncode == 0
    return json.loads(output.splitlines()[-1])
