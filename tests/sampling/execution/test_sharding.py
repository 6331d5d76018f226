import socket

import numpy as np
import pytest
from sampling.posteriors import build_regression, simulate_counts
from sampling.processes import read_result, start_task

import logdens as ld

OPTIONS = {"seed": 0, "chains": 3, "draws": 100, "placement": "threads"}
# The subprocesses spend most of their time compiling.
FAST_COMPILATION = {"XLA_FLAGS": "--xla_backend_optimization_level=0"}
pytestmark = pytest.mark.filterwarnings("ignore::logdens.core.errors.LogdensWarning")


def assert_same_as_on_one_device(result):
    expected = ld.sample(build_regression().given(simulate_counts(0)), **OPTIONS)["slope"]
    for shard in ("chains", "rows"):
        np.testing.assert_allclose(result[shard][0], expected, atol=1e-5)


def sample_on_four_devices(*shards):
    with start_task("sample_on_devices", *shards, JAX_NUM_CPU_DEVICES="4", **FAST_COMPILATION) as process:
        result = read_result(process)
    assert result["devices"] == 4
    return result


def test_chains_and_rows_shard_unevenly_over_four_devices():
    assert_same_as_on_one_device(sample_on_four_devices("chains", "rows"))


@pytest.mark.slow
def test_data_sets_shard_unevenly_over_four_devices():
    data = {name: np.array([simulate_counts(seed)[name] for seed in range(5)]) for name in "xy"}
    expected = [
        fit["slope"] for fit in ld.sample_many(build_regression(), data, **OPTIONS | {"placement": "vectorized"})
    ]
    np.testing.assert_allclose(sample_on_four_devices("data_sets")["data_sets"], expected, atol=1e-5)


@pytest.mark.slow
def test_both_processes_of_a_cluster_receive_the_whole_fit():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        port = listener.getsockname()[1]
    with (
        start_task("sample_in_cluster", port, 0, **FAST_COMPILATION) as first,
        start_task("sample_in_cluster", port, 1, **FAST_COMPILATION) as second,
    ):
        results = read_result(first), read_result(second)
    assert results[0] == results[1]
    assert results[0]["devices"] == 2
    assert_same_as_on_one_device(results[0])
