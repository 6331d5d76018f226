"""Default fits of generated crossed designs, by size: `python -m benchmarks.crossed`.

70,000 rows have factors of 3,000 and 1,000 levels, whose row counts are log-normal. Smaller designs keep the ratios.
"""

import argparse
import resource
import time
import warnings

import numpy as np

import logdens as ld
from benchmarks.measure import format_machine_info, format_table, time_call
from logdens.results.diagnostics import compute_diagnostics

HEADER = ["Likelihood", "Rows", "Form", "ok", "ESS", "Gradients", "CPU us/gradient", "Seconds", "Peak MB"]
LIKELIHOODS = ("normal", "logistic")


def build_kernel(likelihood: str, row_count: int) -> ld.Kernel:
    """The centred model with an intercept, a slope and both factors."""
    rng, first_count, second_count = np.random.default_rng(0), row_count * 3 // 70, row_count // 70
    weights = (rng.lognormal(0, 0.7, count) for count in (first_count, second_count))
    i, j = (rng.choice(len(each), row_count, p=each / each.sum()) for each in weights)
    x = rng.normal(size=row_count)
    predictor = 0.5 + 0.3 * x + rng.normal(0, 0.4, first_count)[i] + rng.normal(0, 0.7, second_count)[j]
    model = ld.prior(
        intercept=ld.Normal(0, 5),
        slope=ld.Normal(0, 2),
        sa=ld.HalfNormal(1),
        sb=ld.HalfNormal(1),
        a=lambda sa: ld.Normal(0, sa).expand([first_count]),
        b=lambda sb: ld.Normal(0, sb).expand([second_count]),
    )
    model += ld.derived(_eta=lambda intercept, slope, a, b, x, i, j: intercept + slope * x + a[i] + b[j])
    if likelihood == "normal":
        model += ld.prior(sigma=ld.HalfNormal(2)) + ld.likelihood(y=lambda _eta, sigma: ld.Normal(_eta, sigma))
        return model.given(i=i, j=j, x=x, y=rng.normal(predictor))
    model += ld.likelihood(y=lambda _eta: ld.Bernoulli(logits=_eta))
    return model.given(i=i, j=j, x=x, y=rng.logistic(predictor) > 0)


def measure_fit(likelihood: str, row_count: int) -> list:
    """One row of the table, for a first call. The peak memory is that of the process so far."""
    kernel, cpu_start = build_kernel(likelihood, row_count), time.process_time()
    seconds, fit = time_call(lambda: ld.sample(kernel, seed=0, progress=False))
    cpu_seconds = time.process_time() - cpu_start
    diagnostics = [compute_diagnostics(fit[parameter]) for parameter in fit.parameters]
    return [
        likelihood,
        row_count,
        " + ".join(dict.fromkeys(fit.settings["transported"].values())) or "as written",
        str(fit.ok),
        float(min(np.min([each.ess_bulk, each.ess_tail]) for each in diagnostics)),
        fit.gradient_calls,
        1e6 * cpu_seconds / fit.gradient_calls,
        seconds,
        resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024,
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", nargs="+", type=int, default=[7_000, 70_000])
    parser.add_argument("--likelihoods", nargs="+", choices=LIKELIHOODS, default=LIKELIHOODS)
    options = parser.parse_args()
    warnings.simplefilter("ignore", ld.LogdensWarning)
    rows = []
    for row_count in sorted(options.rows):
        for likelihood in options.likelihoods:
            rows.append(measure_fit(likelihood, row_count))
            print(*rows[-1], sep=", ", flush=True)
    print(f"\n{format_machine_info()}\n\n{format_table(HEADER, rows)}")


if __name__ == "__main__":
    main()
