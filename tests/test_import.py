import subprocess
import sys


def test_import_has_no_side_effects_and_defers_slow_libraries():
    script = """
import os, sys, jax, numpyro
settings, environment = dict(jax.config.values), dict(os.environ)
import logdens
assert {name: jax.config.values[name] for name in settings} == settings
assert dict(os.environ) == environment
assert not {"arviz", "arviz_stats", "matplotlib", "optax", "pandas", "scipy.sparse"} & set(sys.modules)
jax.config.update("jax_num_cpu_devices", 3)  # Raises once a backend has started.
print(len(jax.devices("cpu")))
"""
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout == "3\n"
