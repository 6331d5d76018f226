import jax
import pytest


@pytest.fixture
def on_cpu():
    """Select the CPU, for the paths that only it uses."""
    with jax.default_device(jax.devices("cpu")[0]):
        yield
