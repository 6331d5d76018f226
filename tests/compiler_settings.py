"""The compiler settings of the tests. They change rounding, so the tests' subprocesses share them."""

import contextlib
import os
from unittest import mock

import jax

from logdens.core.compiler_options import FAST_COMPILE, UNOPTIMIZED
from logdens.optimization import mode_finder

_SEARCH_OPTIONS = mode_finder._single_threaded_program._options["compiler_options"]


def reduce_optimization():
    # Most programs here run once on little data, so LLVM's optimizations would only double their compilation time.
    # The samplers' and integrators' loops request their level explicitly, and run as they do for users.
    os.environ["XLA_FLAGS"] = f"--xla_backend_optimization_level=0 {os.environ.get('XLA_FLAGS', '')}"
    # The same holds for the mode search of a model with a cheap gradient, which most tests compile.
    _SEARCH_OPTIONS.update(UNOPTIMIZED)
    # Source locations in compiled programs serve only profilers, and slow down lowering.
    jax.config.update("jax_traceback_in_locations_limit", 0)


@contextlib.contextmanager
def optimize_search():
    """Compile the mode search as it is for users."""
    with mock.patch.dict(_SEARCH_OPTIONS, FAST_COMPILE):
        yield
