"""Maximum likelihood for binary mixed models: `ld.optimize` of the marginalized kernel, beside lme4's `glmer`.

    python -m benchmarks.mixed [--groups 300 10000] [--unequal 100000]

The peer is optional (Debian's r-cran-lme4). It runs with the fewest nodes that give its estimates to a hundredth of a
standard error and its log-likelihood to 0.01, with the faster of two optimizers, and without its closing Hessian.
The ratio is to that run; the time under `glmer`'s default control, with the same nodes, is shown too.
"""

import argparse
import json
import shutil
import subprocess
import tempfile
from pathlib import Path

import numpy as np

import logdens as ld
from benchmarks.measure import (
    format_machine_info,
    format_table,
    get_peak_megabytes,
    run_in_fresh_process,
    time_call,
    time_first_and_warm_calls,
    time_warm_calls,
)

BETA, SD, ROWS_PER_GROUP = np.array([-0.5, 1.0, 0.5]), 1.0, 10
ESTIMATE_TOLERANCE, LIKELIHOOD_TOLERANCE = 0.01, 0.01
NODES, OPTIMIZERS = (1, 3, 5, 7, 9, 11, 15, 25), ("nloptwrap", "bobyqa")
# A fit that takes longer than this is timed once: loading and R's own warm-up are then negligible.
REPEAT_BELOW_SECONDS = 3

GLMER = f"""
suppressMessages(library(lme4))
arguments <- commandArgs(TRUE)
rows <- read.csv(arguments[1])
control <- if (arguments[3] == "default") glmerControl() else
  glmerControl(optimizer = arguments[3], calc.derivs = FALSE)
run <- function() system.time(fit <<- glmer(
  y ~ x1 + x2 + (1 | group), rows, binomial, nAGQ = as.integer(arguments[2]), control = control))[["elapsed"]]
first <- run()
warm <- if (first < {REPEAT_BELOW_SECONDS}) median(replicate(3, run())) else first
cat(format(c(first, warm, logLik(fit), fixef(fit), getME(fit, "theta")), digits = 15))
"""


def generate_data(groups, unequal=False):
    """Ten rows in each group; or, if `unequal`, from none to tens of thousands, and about five on average."""
    rng = np.random.default_rng(groups)
    sizes = np.minimum(rng.pareto(1.15, groups), groups / 2).astype(int) if unequal else ROWS_PER_GROUP
    group = rng.permutation(np.repeat(np.arange(groups), sizes))
    X = np.column_stack([np.ones(len(group)), rng.normal(size=(len(group), 2))])
    logits = X @ BETA + rng.normal(0, SD, groups)[group]
    return {"y": (rng.logistic(size=len(group)) < logits).astype(int), "X": X, "group": group, "count": groups}


def build_model():
    joint = ld.prior(
        beta=ld.Flat(ld.real(3)), sd=ld.Flat(ld.positive()), b=lambda sd, count: ld.Normal(0, sd).expand([count])
    ) + ld.likelihood(y=lambda beta, b, X, group: ld.Bernoulli(logits=X @ beta + b[group]))
    return ld.marginalize(joint, "b", groups="group")


def time_fit(groups):
    """Every call binds, checks and sorts the data afresh, as `glmer` does."""
    data, marginal = generate_data(groups), build_model()
    first, best = time_call(lambda: ld.optimize(marginal.given(data)))
    warm = time_warm_calls(lambda: ld.optimize(marginal.given(data)), repeats=9, budget=3)
    kernel, estimates = marginal.given(data), np.append(best.params["beta"], best.params["sd"])

    def compute_gradient(point):
        return np.append(*kernel.value_and_grad(beta=point[:3], sd=point[3])[1].values())

    hessian = (
        np.array([compute_gradient(estimates + step) - compute_gradient(estimates - step) for step in 1e-4 * np.eye(4)])
        / 2e-4
    )
    return {
        "first": first,
        "warm": warm,
        "value": best.value,
        "estimates": estimates.tolist(),
        "errors": np.sqrt(np.diag(np.linalg.inv(-hessian))).tolist(),
    }


def time_gradient(groups):
    data = generate_data(groups, unequal=True)
    marginal = build_model().given(data)
    first, warm = time_first_and_warm_calls(lambda: marginal.value_and_grad(beta=BETA, sd=SD), repeats=3)
    rows = len(data["y"])
    return [groups, rows, int(np.bincount(data["group"]).max()), first, warm, 1e6 * warm / rows, get_peak_megabytes()]


def has_lme4():
    command = ["Rscript", "-e", "library(lme4)"]
    return shutil.which("Rscript") is not None and subprocess.run(command, capture_output=True).returncode == 0


def run_glmer(data, nodes, optimizer):
    """The first and warm seconds, the log-likelihood and the estimates."""
    with tempfile.TemporaryDirectory() as directory:
        rows, script = Path(directory, "rows.csv"), Path(directory, "fit.R")
        columns = np.column_stack([data["y"], data["X"][:, 1:], data["group"]])
        np.savetxt(rows, columns, delimiter=",", header="y,x1,x2,group", comments="")
        script.write_text(GLMER)
        process = subprocess.run(["Rscript", script, rows, str(nodes), optimizer], stdout=subprocess.PIPE, check=True)
    first, warm, value, *estimates = map(float, process.stdout.split())
    return {"nodes": nodes, "first": first, "warm": warm, "value": value, "estimates": estimates}


def are_estimates_equal(glmer_fit, logdens_fit):
    distance = np.abs(np.subtract(glmer_fit["estimates"], logdens_fit["estimates"]) / logdens_fit["errors"]).max()
    return distance < ESTIMATE_TOLERANCE and abs(glmer_fit["value"] - logdens_fit["value"]) < LIKELIHOOD_TOLERANCE


def find_fastest_glmer(data, logdens_fit):
    for nodes in NODES:
        if fits := [
            fit
            for optimizer in OPTIMIZERS
            if are_estimates_equal(fit := run_glmer(data, nodes, optimizer), logdens_fit)
        ]:
            return min(fits, key=lambda fit: fit["warm"])
    raise RuntimeError("glmer and logdens disagree at every number of nodes.")


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--groups", type=int, nargs="*", default=[300, 10_000])
    parser.add_argument("--unequal", type=int, nargs="*", default=[1000, 10_000, 100_000])
    parser.add_argument("--worker", choices=["fit", "gradient"], help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.worker:
        print(json.dumps({"fit": time_fit, "gradient": time_gradient}[options.worker](*options.groups)))
        return
    print(format_machine_info())
    has_peer, rows = has_lme4(), []
    if not has_peer:
        print("lme4 is not installed: skipped")
    for groups in options.groups:
        logdens_fit = run_in_fresh_process("benchmarks.mixed", "--worker", "fit", "--groups", groups)
        glmer_fit = find_fastest_glmer(generate_data(groups), logdens_fit) if has_peer else {}
        ratio = glmer_fit["warm"] / logdens_fit["warm"] if has_peer else None
        default = run_glmer(generate_data(groups), glmer_fit["nodes"], "default")["warm"] if has_peer else None
        rows.append(
            [
                groups,
                logdens_fit["first"],
                logdens_fit["warm"],
                *map(glmer_fit.get, ("nodes", "first", "warm")),
                ratio,
                default,
            ]
        )
    peers = ["glmer nodes", "glmer first s", "glmer warm s", "warm ratio", "glmer's defaults s"]
    print(format_table(["groups", "first s", "warm s", *peers], rows))
    rows = [
        run_in_fresh_process("benchmarks.mixed", "--worker", "gradient", "--groups", each) for each in options.unequal
    ]
    print(format_table(["groups", "rows", "largest group", "first s", "gradient s", "us per row", "peak MB"], rows))


if __name__ == "__main__":
    main()
