import gc
import weakref

import jax
import numpy as np

from logdens.core.cache import cache_per_object
from logdens.core.workers import submit_task
from logdens.tracing.batch_evaluation import evaluate_at_points
from logdens.tracing.staging import stage_function


def test_worker_inherits_default_device_for_one_task():
    def get_device():
        return jax.config.jax_default_device

    with jax.default_device(jax.devices()[0]):
        assert [submit_task(get_device).result() for _ in range(4)] == [jax.devices()[0]] * 4
    assert [submit_task(get_device).result() for _ in range(4)] == [None] * 4


def test_cache_per_object_keys_on_arguments():
    calls, owner = [], stage_function(lambda x: x, 0.0)
    cached = cache_per_object(lambda owner, number: calls.append(number) or -number)
    assert [cached(owner, number) for number in (1, 2, 1)] == [-1, -2, -1]
    assert calls == [1, 2]


def test_batch_evaluation_releases_data():
    with jax.enable_x64(True):
        function = stage_function(lambda data, x: data @ x[0].repeat(5000), np.ones(5000), np.ones(1)).bind(
            np.ones(5000)
        )
    np.testing.assert_allclose(evaluate_at_points(function, np.array([[1.0], [2.0]])), [5000, 10_000])
    data = weakref.ref(function.arrays[0])
    del function
    gc.collect()
    assert data() is None
