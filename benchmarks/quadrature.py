"""`normalize` beside SciPy on radiata pine, and a study of its stated errors on generated integrals.

python -m benchmarks.quadrature radiata.csv
python -m benchmarks.quadrature --errors 100 --dims 2 3 [--only bent]
python -m benchmarks.quadrature --regressions 10
python -m benchmarks.quadrature --modes 80 --dims 4 8 12 [--prior]
"""

import argparse
import functools
import itertools
import math

import jax
import numpy as np
from scipy import integrate

import logdens as ld
from benchmarks.integrals import add_covering_prior, generate_integral
from benchmarks.measure import format_machine_info, format_table, time_call, time_warm_calls
from benchmarks.regressions import CURVES, generate_regression
from logdens.optimization.mode_transforms import find_mode_transforms

RADIATA_LOG_Z = {"x": -310.1282855367, "z": -301.7046021344}
ACCURACY, REPEAT_COUNT = 1e-8, 9
# SciPy is given the mode, the sds, and a box of this many sds, which just contains the mass.
BOX_RADIUS = 9.0
# No test uses a seed this large.
FIRST_SEED = 100_000
STUDY_COLUMNS = ["integrals", "refused", "outside", "largest true / stated", "median stated", "median s"]


def build_radiata_kernel(y, covariate):
    priors = ld.prior(
        a=lambda tau: ld.Normal(3000.0, (0.06 * tau) ** -0.5),
        b=lambda tau: ld.Normal(185.0, (6 * tau) ** -0.5),
        tau=ld.Gamma(3.0, 180000.0),
    )
    likelihood = ld.likelihood(y=lambda a, b, tau, c: ld.Normal(a + b * c, tau**-0.5))
    return (priors + likelihood).given(y=y, c=covariate - covariate.mean())


def build_scipy_integrators(y, covariate):
    """SciPy's integrators as functions from a relative tolerance to log Z."""
    c, power = covariate - covariate.mean(), len(y) / 2 + 4
    constant = 3 * math.log(180000) + math.log(0.3) - (power - 3) * math.log(2 * math.pi)

    def compute_rate(a, b):
        residuals = y - np.asarray(a)[..., None] - np.asarray(b)[..., None] * c
        return 180000 + 0.03 * (a - 3000) ** 2 + 3 * (b - 185) ** 2 + np.einsum("...i,...i", residuals, residuals) / 2

    precisions = np.array([len(y) + 0.06, c @ c + 6])
    a, b = np.array([y.sum() + 180, c @ y + 1110]) / precisions
    tau = power / compute_rate(a, b)
    sds = np.append(tau * precisions, power) ** -0.5
    offset = constant + power * (math.log(tau) - 1) + np.log(sds).sum()

    def compute_density(u, v, w):
        return np.exp(
            power * (sds[2] * w + 1) - tau * np.exp(sds[2] * w) * compute_rate(a + sds[0] * u, b + sds[1] * v)
        )

    def build_cubature(rule):
        def compute_log_z(tol):
            result = integrate.cubature(
                lambda x: compute_density(*x.T), [-BOX_RADIUS] * 3, [BOX_RADIUS] * 3, rule=rule, rtol=tol
            )
            return offset + math.log(result.estimate)

        return compute_log_z

    def integrate_by_nquad(tol):
        return offset + math.log(
            integrate.nquad(compute_density, [(-BOX_RADIUS, BOX_RADIUS)] * 3, opts={"epsabs": tol, "epsrel": tol})[0]
        )

    return {
        "cubature, gk21": build_cubature("gk21"),
        "cubature, gk15": build_cubature("gk15"),
        "nquad": integrate_by_nquad,
    }


def benchmark_radiata(path):
    data = np.genfromtxt(path, delimiter=",", names=True)
    kernel, exact = build_radiata_kernel(data["y"], data["x"]), RADIATA_LOG_Z["x"]
    integrators = {"logdens": lambda tol: ld.normalize(kernel, tol).log_z} | build_scipy_integrators(
        data["y"], data["x"]
    )
    first_seconds, values, loosest_tolerances, times = {}, {}, {}, {}
    for name, log_z in integrators.items():
        first_seconds[name], values[name] = time_call(functools.partial(log_z, ACCURACY))
        # A looser tolerance may already be accurate enough.
        loosest_tolerances[name] = next(tol for tol in 10.0 ** -np.arange(2, 9) if abs(log_z(tol) - exact) < ACCURACY)
    # Repeats are interleaved, so that changes in machine load affect all integrators. `nquad` needs only one.
    for repeat, name in itertools.product(range(REPEAT_COUNT), integrators):
        if repeat == 0 or name != "nquad":
            calls = (functools.partial(integrators[name], tol) for tol in (ACCURACY, loosest_tolerances[name]))
            times.setdefault(name, []).append([time_warm_calls(call, budget=0.2) for call in calls])
    rows, baseline = [], np.median(times["logdens"], axis=0)
    for name in integrators:
        default_seconds, tuned_seconds = np.median(times[name], axis=0)
        rows.append(
            [
                name,
                first_seconds[name],
                default_seconds,
                f"{abs(values[name] - exact):.0e}",
                default_seconds / baseline[0],
            ]
        )
        rows[-1] += [f"{loosest_tolerances[name]:.0e}", tuned_seconds, tuned_seconds / baseline[1]]
    print(format_table(["", "first s", "warm s", "true error", "ratio", "loosest tol", "warm s", "ratio"], rows))


def summarize_errors(cases):
    """A row of the table, for triples of a label, a kernel and its log Z."""
    results = []
    for label, kernel, log_z in cases:
        try:
            seconds, posterior = time_call(lambda kernel=kernel: ld.normalize(kernel))
            results.append([abs(posterior.log_z - log_z) / posterior.error, posterior.error, seconds])
            if results[-1][0] > 1:
                print(f"{label}: off by {posterior.log_z - log_z:.1e}, not {posterior.error:.1e}")
        except ld.NormalizationError:
            results.append([np.nan] * 3)
    ratios, stated_errors, seconds = np.transpose(results)
    counts = len(results), int(np.isnan(ratios).sum()), int((ratios > 1).sum())
    return [*counts, np.nanmax(ratios), f"{np.nanmedian(stated_errors):.0e}", np.nanmedian(seconds)]


def report_errors(count, dims, only):
    rows = []
    for dim in dims:
        cases = (generate_integral(dim, seed) for seed in itertools.count(FIRST_SEED))
        selected = itertools.islice((case for case in cases if only in case.label), count)
        rows.append([dim, *summarize_errors((case.label, case.kernel, case.log_z) for case in selected)])
    print(format_table(["parameters", *STUDY_COLUMNS], rows))


def report_regressions(count):
    seeds = range(FIRST_SEED, FIRST_SEED + count)
    rows = [
        [name, *summarize_errors((f"{name} {seed}", *generate_regression(name, seed)) for seed in seeds)]
        for name in CURVES
    ]
    print(format_table(["curve", *STUDY_COLUMNS], rows))


def report_missed_modes(count, dims, has_prior):
    """How often the search, with its default settings, finds only one of two modes that are 10 to 30 units apart."""
    rows = []
    for dim in dims:
        cases = (generate_integral(dim, seed) for seed in itertools.count(FIRST_SEED))
        pairs = (
            case for case in cases if "mixed" in case.label and np.linalg.norm(case.kernel.data["separation"]) > 10
        )
        results = []
        for case in itertools.islice(pairs, count):
            kernel = add_covering_prior(case.kernel) if has_prior else case.kernel
            try:
                with np.errstate(all="ignore"), jax.enable_x64(True):
                    results.append(len(find_mode_transforms(kernel.unconstrained(), 2e5)))
            except ld.NormalizationError:
                results.append(0)
        rows.append([dim, count, results.count(0), results.count(1)])
    print(format_table(["parameters", "pairs", "refused", "one mode found"], rows))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("radiata", nargs="?", help="the radiata pine data, a CSV file with columns y and x")
    parser.add_argument("--errors", type=int, help="the number of integrals in each dimension")
    parser.add_argument("--modes", type=int, help="the number of pairs of modes to search for in each dimension")
    parser.add_argument("--prior", action="store_true", help="put each pair of modes under a prior that covers both")
    parser.add_argument("--regressions", type=int, help="the number of data sets for each nonlinear regression")
    parser.add_argument("--only", choices=["bent", "mixed"], default="", help="bananas, or mixtures")
    parser.add_argument("--dims", type=int, nargs="+", default=[1, 2, 3, 6, 12])
    options = parser.parse_args()
    if options.only == "bent" and 1 in options.dims:
        parser.error("a banana has 2 dimensions or more: give --dims")
    print(format_machine_info())
    if options.radiata:
        benchmark_radiata(options.radiata)
    if options.modes:
        report_missed_modes(options.modes, options.dims, options.prior)
    if options.regressions:
        report_regressions(options.regressions)
    if options.errors or not (options.radiata or options.modes or options.regressions):
        report_errors(options.errors or 20, options.dims, options.only)
