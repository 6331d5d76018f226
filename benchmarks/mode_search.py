"""The cost of the mode search on the benchmark's targets, and how often it misses a mode.

python -m benchmarks.mode_search --cost [--targets eight_schools garch] [--no-fits]
python -m benchmarks.mode_search --misses 2000 --dims 2 10 50
"""

import argparse
import functools
import time
import warnings

import jax
import jax.numpy as jnp
import numpy as np
from scipy import stats

import logdens as ld
from benchmarks import suite
from benchmarks.measure import format_machine_info, format_table, time_call
from logdens.marginalization.automatic import select_sampled_kernel
from logdens.optimization.mode_search import search_modes
from logdens.reparameterization.learning import learn_transport
from logdens.sampling.execution.placement import Placement
from logdens.sampling.tempering.posterior import SampledPosterior

BASIN_MASS = 0.05
REPEAT_COUNT = 3


def time_search(kernel):
    """The search on a new binding of the data, and its seconds of wall-clock and of processor time."""
    kernel = kernel.given(kernel.data)
    with jax.enable_x64(True):
        sampled = select_sampled_kernel(kernel)
        posterior = SampledPosterior(kernel, sampled, learn_transport(sampled.unconstrained()), Placement(False))
        jax.block_until_ready(posterior.search_target)
        start = time.process_time()
        seconds, search = time_call(posterior.search_modes)
    return search, seconds, time.process_time() - start


def report_costs(names, with_fits):
    """A warm fit reuses the search of its binding, so the share applies to the first fit of new data."""
    rows = []
    for name in names:
        kernel = suite.build_kernel(name)
        search, seconds, processor_seconds = min((time_search(kernel) for _ in range(2)), key=lambda run: run[1])
        counts = [len(search.maxima.position), len(search.modes), len(search.significant_modes), search.gradient_calls]
        rows.append([name, *counts, 1e3 * seconds, 1e3 * processor_seconds])
        if with_fits:
            runs = [time_call(functools.partial(ld.sample, kernel, seed=seed)) for seed in range(REPEAT_COUNT)]
            fit_seconds, fit = min(runs, key=lambda run: run[0])
            rows[-1] += [1e3 * fit_seconds, f"{seconds / fit_seconds:.0%}", str(bool(fit.settings.get("tempered")))]
    columns = ["target", "starts", "modes", "with mass", "gradients", "search ms", "processor ms"]
    print(format_table(columns + ["warm fit ms", "share", "tempered"] * with_fits, rows))


def score_two_modes(x, direction, boundary):
    """Unit normals on either side of the plane `x @ direction == boundary`, which divides their basins."""
    offsets = x - (boundary + jnp.array([[-4.0], [4.0]])) * direction
    return jax.nn.logsumexp(-(offsets**2).sum(axis=1) / 2)


def report_misses(count, dims):
    """Each posterior has a mode whose basin holds `BASIN_MASS` of the prior, in a random direction."""
    rows = []
    for dim in dims:
        model = ld.prior(x=lambda sd: ld.Normal(0, sd).expand([dim])) + ld.log_likelihood(score_two_modes)  # noqa: B023
        rng, miss_count, sd = np.random.default_rng(dim), 0, 100.0
        for direction in stats.uniform_direction(dim).rvs(count, rng):
            kernel = model.given(sd=sd, direction=direction, boundary=sd * stats.norm.isf(BASIN_MASS))
            miss_count += len(search_modes(kernel.unconstrained()).modes) < 2
        rows.append([dim, count, miss_count])
    print(format_table(["parameters", "posteriors", "mode missed"], rows))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--cost", action="store_true", help="time the search on the benchmark's targets")
    parser.add_argument("--targets", nargs="+", choices=suite.CASES, help="by default the main and held-out ones")
    parser.add_argument("--no-fits", action="store_true", help="time the search alone")
    parser.add_argument("--misses", type=int, help="the number of posteriors in each dimension")
    parser.add_argument("--dims", type=int, nargs="+", default=[2, 10, 50])
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    print(format_machine_info())
    if options.cost:
        available = [name for name, case in (suite.MAIN | suite.HELD_OUT).items() if case.is_available()]
        report_costs(options.targets or available, not options.no_fits)
    if options.misses:
        report_misses(options.misses, options.dims)
