import contextlib
import gc
import os
from pathlib import Path

import jax.monitoring
import pytest
from compiler_settings import optimize_search, reduce_optimization
from hypothesis import find, settings, strategies

reduce_optimization()

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")

_compiled = []


def _record_compilation(event, duration, **details):
    if event == "/jax/core/compile/backend_compile_duration":
        _compiled.append(details.get("fun_name"))


jax.monitoring.register_event_duration_secs_listener(_record_compilation)


def pytest_collection_finish():
    # Hypothesis registers its generators at first use, and warns if `gc.get_referrers` is empty, as after a freeze.
    find(strategies.none(), lambda _: True)
    # Tracing creates many short-lived objects, and each full collection would traverse every imported library.
    gc.freeze()
    gc.set_threshold(50_000)


@pytest.fixture(scope="module")
def optimized_search():
    """For modules whose searches take longer to run than to compile."""
    with optimize_search():
        yield


@pytest.fixture
def compiles_nothing():
    """A context manager that fails if XLA compiles anything inside it, or loads it from the persistent cache."""

    @contextlib.contextmanager
    def assert_no_compilation():
        before = len(_compiled)
        yield
        assert _compiled[before:] == []

    return assert_no_compilation


@pytest.fixture(scope="session")
def reference_data():
    """The directory of third-party data sets, which the repository cannot hold."""
    if not os.environ.get("LOGDENS_DATA"):
        pytest.skip("set LOGDENS_DATA to the directory of third-party data sets; see CONTRIBUTING.md")
    return Path(os.environ["LOGDENS_DATA"])
