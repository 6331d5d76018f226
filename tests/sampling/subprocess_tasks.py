"""Tasks that need their own process: `python -m sampling.subprocess_tasks TASK ARGUMENTS` prints one JSON line."""

import json
import os
import signal
import sys

import jax
import jax.monitoring
import numpy as np
from compiler_settings import reduce_optimization
from sampling.posteriors import build_regression, simulate_counts
from sampling.squares import build_squares

import logdens as ld
from logdens.sampling.execution import driver
from logdens.sampling.execution.checkpoint import Checkpoint


def sample_on_devices(*shards):
    """Three chains and 41 rows divide evenly among neither two devices nor four."""
    kernel = build_regression().given(simulate_counts(0))
    options = {"seed": 0, "chains": 3, "draws": 100, "devices": "all"}
    fits = {shard: [ld.sample(kernel, shard=shard, **options)] for shard in shards if shard != "data_sets"}
    if "data_sets" in shards:
        data = {name: np.array([simulate_counts(seed)[name] for seed in range(5)]) for name in "xy"}
        fits["data_sets"] = ld.sample_many(build_regression(), data, **options)
    return {"devices": jax.device_count()} | {shard: [fit["slope"].tolist() for fit in fits[shard]] for shard in shards}


def temper_on_devices():
    fit = ld.sample(build_squares(2), seed=0, devices="all")
    return {"log_z": fit.evidence.log_z, "x": fit["x"][0].tolist()}


def sample_in_cluster(port, process_id):
    address = f"127.0.0.1:{port}"
    jax.distributed.initialize(
        address, 2, int(process_id), cluster_detection_method="deactivate", coordinator_bind_address=address
    )
    return sample_on_devices("chains", "rows")


def sample_with_checkpoint(path, max_draw_count):
    """Sample, and kill this process once `max_draw_count` draws are saved. The result counts compile cache misses."""
    cache_misses = []
    jax.monitoring.register_event_listener(lambda event, **_: cache_misses.append(event.endswith("cache_misses")))

    def save_and_kill(checkpoint, run):
        checkpoint.save_run(run)
        if run.is_sampling and run.completed_count >= int(max_draw_count):
            os.kill(os.getpid(), signal.SIGKILL)

    Checkpoint.save_if_due, driver.MAX_SLICE_ITERATIONS = save_and_kill, 2000
    fit = ld.sample(build_regression().given(simulate_counts(0)), seed=5, draws=20_000, checkpoint=path)
    return {"slope": fit["slope"].tolist(), "gradient_calls": fit.gradient_calls, "cache_misses": sum(cache_misses)}


if __name__ == "__main__":
    reduce_optimization()
    print(json.dumps(globals()[sys.argv[1]](*sys.argv[2:])))
