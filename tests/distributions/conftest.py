import jax
import numpy as np
import pytest


@pytest.fixture
def traced():
    """Call a function under `jit` in float64, compiled without LLVM's optimizations, which take most of the time.

    Calls of one function with arguments of the same structure share a compilation, also across tests.
    """

    def call_jitted(function, *args):
        with jax.enable_x64(True):
            result = jax.jit(function, compiler_options={"xla_backend_optimization_level": 0})(*args)
        return jax.tree.map(np.asarray, result)

    return call_jitted
