"""Default fits of posteriors with several modes: `python -m benchmarks.multimodal STUDY`.

`weights` fits random mixtures with known weights and log Z. `speed` compares the time for a given error in log Z with
that of other estimators. `unimodal` runs the mode search on the other benchmarks' models, none of which should temper.
"""

import argparse
import functools
import itertools
import multiprocessing
import time
import warnings
from concurrent.futures import ProcessPoolExecutor

import jax
import numpy as np

import logdens as ld
from benchmarks import suite
from benchmarks.measure import format_machine_info, format_table
from benchmarks.models import multimodal, random_mixtures
from benchmarks.samplers import evidence
from logdens.marginalization.automatic import select_sampled_kernel
from logdens.reparameterization.learning import learn_transport
from logdens.sampling.execution.placement import Placement
from logdens.sampling.tempering.posterior import SampledPosterior

# A fit is wrong if a mode's weight is off by this much or by half of itself, or if log Z is off by this much.
MAX_WEIGHT_ERROR, MAX_LOG_Z_ERROR = 0.03, 0.2
# Times are scaled to this root-mean-square error in log Z, taking the squared error to be inversely proportional.
REFERENCE_ERROR = 0.05


def score_mixture_fit(index: int) -> dict[str, float]:
    mixture = random_mixtures.generate_mixture(index)
    start = time.process_time()
    fit = ld.sample(mixture.kernel, seed=index, progress=False)
    seconds = time.process_time() - start
    errors = np.abs(random_mixtures.estimate_weights(mixture, fit["x"]) - mixture.weights)
    error, stated = (fit.evidence.log_z - mixture.log_z, fit.evidence.error) if fit.evidence else (np.nan, np.nan)
    is_right = (errors <= np.minimum(MAX_WEIGHT_ERROR, mixture.weights / 2 + 1e-6)).all()
    return {
        "dim": fit["x"].shape[-1],
        "modes": np.count_nonzero(mixture.weights),
        "ok": fit.ok,
        "right": bool(is_right and not abs(error) > MAX_LOG_Z_ERROR),
        "weight error": errors.max(),
        "error": error,
        "stated": stated,
        "seconds": seconds,
    }


def score_mixture_fits(indices: list[int], verbose: bool) -> list[dict[str, float]]:
    warnings.simplefilter("ignore", ld.LogdensWarning)
    scores = []
    for index in indices:
        scores.append(score := score_mixture_fit(index))
        if verbose or not (score["ok"] and score["right"]):
            print(index, *(f"{name} {value:.3g}" for name, value in score.items()), sep=", ", flush=True)
    return scores


def run_weights_study(options: argparse.Namespace) -> None:
    indices, dims = range(options.first, options.first + options.count), random_mixtures.DIMS
    # Each dimension is compiled once, in one process, and the slowest starts first.
    jobs = [[index for index in indices if dims[index % len(dims)] == dim] for dim in sorted(options.dims)[::-1]]
    with ProcessPoolExecutor(options.processes, multiprocessing.get_context("spawn")) as pool:
        results = pool.map(functools.partial(score_mixture_fits, verbose=options.verbose), jobs)
        scores = [score for result in results for score in result]
    columns = {name: np.array([score[name] for score in scores]) for name in scores[0]}
    groups = {str(dim): columns["dim"] == dim for dim in np.unique(columns["dim"])} | {"all": columns["dim"] > 0}
    rows = []
    for label, selected in groups.items():
        _, _, ok, right, weight_error, error, stated, seconds = (column[selected] for column in columns.values())
        counts = (
            len(ok),
            (ok & right).sum(),
            (ok & ~right).sum(),
            (np.isfinite(stated) & (abs(error) <= 2.5 * stated)).sum(),
        )
        errors = weight_error.max(), np.sqrt(np.nanmean(error**2)), np.median(seconds)
        rows.append([label, *map(int, counts), *map(float, errors)])
    header = ["Dimensions", "Fits", "ok and right", "ok and wrong", "log Z within 2.5 errors"]
    print(format_table([*header, "Largest weight error", "RMS error of log Z", "Median CPU s"], rows))


def measure_estimator(estimate, exact: float, budget: float, is_compiled: bool = True) -> list:
    """The number of runs in `budget` seconds, their CPU time and RMS error, and the time for `REFERENCE_ERROR`.

    A few runs can be close by chance, so the error is at least the stated one.
    """
    if is_compiled:
        estimate(0)
    errors, start, deadline = [], time.process_time(), time.perf_counter() + budget
    for seed in itertools.count(1):
        log_z, stated = estimate(seed)
        errors.append((log_z - exact, stated))
        if time.perf_counter() > deadline:
            break
    seconds, error = (time.process_time() - start) / len(errors), float(np.sqrt(np.square(errors).mean(0).max()))
    return [len(errors), seconds, error, seconds * (error / REFERENCE_ERROR) ** 2]


def run_speed_study(options: argparse.Namespace) -> None:
    rows, fit_rows = [], []
    for name in options.models:
        kernel, event, probability, log_z = multimodal.BUILDERS[name]()
        fits = []

        def estimate_log_z(seed, kernel=kernel, fits=fits):
            # A new binding repeats the mode search, which is otherwise kept with the data.
            fits.append(ld.sample(kernel.given(**kernel.data), seed=seed, progress=False))
            return fits[-1].evidence.log_z, fits[-1].evidence.error

        rows.append([name, "logdens", *measure_estimator(estimate_log_z, log_z, 2 * options.budget)])
        print(*rows[-1], sep=", ", flush=True)
        largest_error = max(abs(fit.evidence.log_z - log_z) for fit in fits)
        largest_deviation = max(abs(fit.apply(event).mean() - probability) for fit in fits)
        fit_rows.append([name, f"{sum(fit.ok for fit in fits)} / {len(fits)}", largest_error, largest_deviation])
        builders = {
            "BlackJAX SMC, 3 moves": evidence.build_blackjax_smc,
            "BlackJAX SMC, 6 moves": functools.partial(evidence.build_blackjax_smc, move_count=6, step_count=8),
            "BlackJAX nested": evidence.build_blackjax_nested,
            "nautilus": functools.partial(evidence.build_nautilus, timeout=3 * options.budget),
        }
        for label in filter(lambda label: options.peer in label, builders):
            with jax.enable_x64(True):
                measured = measure_estimator(builders[label](kernel), log_z, options.budget, label != "nautilus")
            rows.append([name, label, *measured])
            print(*rows[-1], sep=", ", flush=True)
    header = ["Model", "Estimator", "Runs", "CPU s per run", "RMS error of log Z", f"CPU s for ±{REFERENCE_ERROR}"]
    print(f"\n{format_table(header, rows)}\n")
    print(format_table(["Model", "ok", "Largest error of log Z", "Largest error of the event's probability"], fit_rows))


def run_unimodal_study(options: argparse.Namespace) -> None:
    names = [name for name, case in suite.CASES.items() if case.model != "mixture"]
    builders = {name: functools.partial(suite.build_kernel, name) for name in names}
    rows = []
    for name, build_kernel in builders.items():
        with jax.enable_x64(True):
            sampled = select_sampled_kernel(kernel := build_kernel())
            posterior = SampledPosterior(kernel, sampled, learn_transport(sampled.unconstrained()), Placement(False))
            rows.append([name, len(posterior.search_modes().modes), "yes" if posterior.is_multimodal() else "no"])
        print(*rows[-1], sep=", ", flush=True)
    print(f"\n{format_table(['Model', 'Maxima', 'Tempers'], rows)}")


def main() -> None:
    studies = {"weights": run_weights_study, "speed": run_speed_study, "unimodal": run_unimodal_study}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("study", choices=studies)
    parser.add_argument("--count", type=int, default=200, help="random mixtures (default: 200)")
    parser.add_argument("--first", type=int, default=0, help="the index of the first random mixture")
    parser.add_argument("--dims", type=int, nargs="+", choices=random_mixtures.DIMS, default=random_mixtures.DIMS)
    parser.add_argument("--processes", type=int, default=2)
    parser.add_argument("--verbose", action="store_true", help="print every mixture's result, not only the failures")
    parser.add_argument("--models", nargs="+", choices=multimodal.BUILDERS, default=list(multimodal.BUILDERS))
    parser.add_argument("--budget", type=float, default=5.0, help="seconds of warm runs per estimator (default: 5)")
    parser.add_argument("--peer", default="", help="run only the other estimators whose name contains this")
    options = parser.parse_args()
    warnings.simplefilter("ignore", ld.LogdensWarning)
    print(f"{format_machine_info()}\n")
    studies[options.study](options)


if __name__ == "__main__":
    main()
