"""A process of its own for a measurement, which the runner commands and can stop."""

import importlib
import multiprocessing
import os
import resource
import subprocess
import sys
import traceback
import warnings
from functools import partial
from multiprocessing.connection import Connection

from benchmarks.measure import ROOT, get_peak_megabytes, time_call

# Imports are not timed, but must end too.
IMPORT_TIMEOUT = 120.0
# A sampler that stops its own processes at the limit gets this long to do so.
GRACE_SECONDS = 0.5


class Worker:
    """The runner's end. A request raises what the worker raised, or `TimeoutError`; close the worker then."""

    def __init__(self, python: str = sys.executable, **variables: str) -> None:
        self._connection, theirs = multiprocessing.Pipe()
        environment = os.environ | variables | {"JAX_ENABLE_COMPILATION_CACHE": "false"}
        with theirs:
            command = [python, "-m", __name__, str(theirs.fileno())]
            self._process = subprocess.Popen(command, cwd=ROOT, env=environment, pass_fds=[theirs.fileno()])

    def send_request(self, timeout: float, *request):
        """The worker's answer to a request of `_serve_requests`, within `timeout` seconds."""
        self._connection.send(request)
        if not self._connection.poll(timeout + GRACE_SECONDS):
            raise TimeoutError
        answer = self._connection.recv()
        if isinstance(answer, Exception):
            raise answer
        return answer

    def close(self) -> None:
        self._process.kill()
        self._process.wait()
        self._connection.close()


def _serve_requests(connection: Connection) -> None:
    while True:
        try:
            match connection.recv():
                case "call", module, function, keywords:
                    connection.send(getattr(importlib.import_module(module), function)(**keywords))
                case "load", sampler, *arguments:
                    adapter = importlib.import_module(f"benchmarks.samplers.{sampler}").Adapter(*arguments)
                    connection.send(adapter.versions)
                case "prepare", metric:
                    seconds, recorded = time_call(partial(adapter.compile_model, metric))
                    connection.send(recorded or seconds)
                case "run", seed, timeout:
                    seconds, result = time_call(partial(adapter.run_sampler, seed, timeout))
                    connection.send((seconds, _get_peak_megabytes()))
                case ("collect",):
                    connection.send(adapter.collect_run(result))
                    del result
        except EOFError:
            return
        except (ModuleNotFoundError, TimeoutError) as error:
            connection.send(error)
        except Exception as error:
            # The sampler's own exception class may not be importable at the other end.
            connection.send(RuntimeError(f"{type(error).__name__}: {error}\n{traceback.format_exc(limit=-6)}"))


def _get_peak_megabytes() -> float:
    """The largest process so far: Stan samples in children."""
    children = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return max(get_peak_megabytes(), children / 1e6)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    _serve_requests(Connection(int(sys.argv[1])))
