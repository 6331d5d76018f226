"""Every call of an analysis, first and warm, on small and large models: `python -m benchmarks.workflow`.

The calls of one size run in order in one process, so a first call pays for compiling and for any import that no
earlier call made. Fits are 4 chains of 1,000 draws.
"""

import argparse
import functools
import json
import tempfile
import time
import timeit
import warnings
from pathlib import Path

import blackjax
import jax.numpy as jnp
import matplotlib.pyplot
import numpy as np
import numpyro
import pandas as pd

import logdens as ld
from benchmarks.measure import (
    format_machine_info,
    format_table,
    get_peak_megabytes,
    run_in_fresh_process,
    time_first_and_warm_calls,
)

SIZES = {"small": (100, 3), "large": (10_000, 20)}


def build_regression(rows, columns):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(rows, columns))
    y = x @ rng.normal(size=columns) + rng.normal(size=rows)
    model = ld.prior(beta=ld.Normal(0, 2).expand([columns]), sigma=ld.LogNormal(0, 0.5))
    return (model + ld.likelihood(y=lambda beta, sigma, x: ld.Normal(x @ beta, sigma))).given(x=x, y=y)


def numpyro_regression(x, y):
    distributions = numpyro.distributions
    beta = numpyro.sample("beta", distributions.Normal(0, 2).expand([x.shape[1]]))
    sigma = numpyro.sample("sigma", distributions.LogNormal(0, 0.5))
    with numpyro.plate("rows", len(y)):
        numpyro.sample("y", distributions.Normal(x @ beta, sigma), obs=y)


def create_regression_calls(size, output_directory):
    kernel, path = build_regression(*SIZES[size]), Path(output_directory) / "fit.npz"
    x, y = kernel.data["x"], kernel.data["y"]
    fit, reference_fit = (ld.sample(kernel, seed=seed, progress=False) for seed in (0, 1))
    fit.save(path)
    known_scale = kernel.fix(sigma=1.0)

    def create_fit():
        return ld.Fit(fit.draws, fit.stats, kernel=kernel)

    def evaluate_converted_model():
        return ld.from_numpyro(numpyro_regression, x, y)({name: array[0, 0] for name, array in fit.items()})

    calls = {
        "summary": lambda: str(create_fit().summary()),
        "apply": lambda: fit.apply(lambda beta, x, y: 1 - (y - x @ beta).var() / y.var()),
        "save": lambda: create_fit().save(path),
        "load": lambda: ld.load(path),
        "to_arviz": fit.to_arviz,
        "loo": lambda: ld.loo(kernel, fit),
        "check, by quadrature": lambda: ld.check(kernel.given(y=y), fit),
        "check, by reference": lambda: ld.check(kernel, fit, reference_fit),
        "simulate, prior": lambda: ld.simulate(kernel, n=1000, seed=0),
        "simulate, posterior": lambda: ld.simulate(kernel, fit, seed=0),
        "optimize": lambda: ld.optimize(kernel),
        "laplace": lambda: ld.laplace(kernel).pareto_k,
        "advi": lambda: ld.advi(kernel, seed=0).pareto_k,
        "bridge": lambda: ld.bridge(kernel, fit),
        "conjugate": lambda: ld.conjugate(known_scale.given(y=y)),
        "from_numpyro, and one value": evaluate_converted_model,
        "calibrate, 100 data sets": lambda: ld.calibrate(kernel, n=100, seed=0, progress=False),
    }
    if size == "large":
        del calls["check, by quadrature"]
    return calls


def create_random_fit(kernel):
    """A fit with positive random draws, for the calls whose time does not depend on the values."""
    rng = np.random.default_rng(0)
    return ld.Fit(
        {name: rng.uniform(0.5, 1, (4, 1000, *shape)) for name, shape in kernel.parameters.items()}, kernel=kernel
    )


def create_submodel_calls(size, output_directory):
    """20 or 200 experiments that share their coefficients."""
    experiment, count = build_regression(*SIZES["small"]), {"small": 20, "large": 200}[size]
    copies = [experiment.add_prefix(f"run{index}", shared=["beta"]) for index in range(count)]
    total = sum(copies)
    return {
        "add_prefix": lambda: total.add_prefix("study"),
        "rename": lambda: total.rename(beta="slope"),
        "sum of experiments": lambda: sum(copies).structure,
        "sum of experiments, and validation": lambda: sum(copies).parameters,
    }


def create_tree_calls(size, output_directory):
    """A network of 2 or 20 layers with 10 units each."""
    (row_count, _), depth = SIZES[size], {"small": 2, "large": 20}[size]
    x, path = np.random.default_rng(0).normal(size=(row_count, 10)), Path(output_directory) / "tree.npz"
    position = [{"weight": np.eye(10), "bias": np.zeros(10)} for _ in range(depth)]

    def predict_outputs(net, x):
        for layer in net:
            x = jnp.tanh(x @ layer["weight"] + layer["bias"])
        return x.sum(1)

    def build_kernel():
        layers = [{name: ld.Normal(0, 1).expand(array.shape) for name, array in layer.items()} for layer in position]
        likelihood = ld.likelihood(y=lambda net, batch: ld.Normal(predict_outputs(net, batch["x"]), 1))
        return (ld.prior(net=layers) + likelihood).given(batch={"x": x}, y=x[:, 0])

    def evaluate_plain_function():
        return ld.from_logdensity(lambda net: predict_outputs(net, x).sum(), position)(position=position)

    def save_and_load():
        fit.save(path)
        return ld.load(path)["net"]

    fit = create_random_fit(build_kernel())
    return {
        "tree prior, and one gradient": lambda: build_kernel().value_and_grad(net=position),
        "tree of draws": lambda: fit["net"],
        "tree fit, save and load": save_and_load,
        "from_logdensity, and one value": evaluate_plain_function,
    }


def create_prediction_calls(size, output_directory):
    """A regression with one group for every 10 rows, and a Gaussian process on 20 or 200 points."""
    (row_count, column_count), rng = SIZES[size], np.random.default_rng(0)
    design = pd.DataFrame(rng.normal(size=(row_count, column_count))).add_prefix("x")
    data = {"X": design, "group": [f"g{row // 10}" for row in range(row_count)], "y": rng.normal(size=row_count)}
    model = ld.prior(beta=ld.Normal(0, 2).expand(["X"]), tau=ld.HalfNormal(1))
    model += ld.prior(effect=lambda tau: ld.Normal(0, tau).expand(["group"]))
    model += ld.derived(_mean=lambda beta, effect, X, group: X @ beta + effect[group])
    model += ld.likelihood(y=lambda _mean: ld.Normal(_mean, 1))
    kernel = model.given(data)
    fit, new_rows = create_random_fit(kernel), {"X": design.iloc[:50, ::-1], "group": ["g0", "new"] * 25}

    def build_process(length, x):
        return ld.MultivariateNormal(0 * x, jnp.exp(-abs(x[:, None] - x) / length) + 0.1 * jnp.eye(len(x)))

    x = np.linspace(0, 10, {"small": 20, "large": 200}[size])
    process = (ld.prior(length=ld.LogNormal(0, 1)) + ld.likelihood(y=build_process)).given(x=x, y=np.sin(x))
    process_fit = create_random_fit(process)
    return {
        "given, with named axes": lambda: model.given(data).parameters,
        "fix, one element": lambda: kernel.fix({"effect[g0]": 0.0}).parameters,
        "simulate, known and new groups": lambda: ld.simulate(kernel, fit, data=new_rows, seed=0),
        "simulate, Gaussian process": lambda: ld.simulate(process, process_fit, data={"x": x[:10] + 0.1}, seed=0),
        "apply, at new data": lambda: fit.apply(lambda _mean: _mean, data=new_rows, seed=0),
    }


def create_sampler_calls(size, output_directory):
    """Other samplers, longer runs and comparisons, on the regression."""
    matplotlib.use("agg")
    kernel = build_regression(*SIZES[size])
    sample = functools.partial(ld.sample, kernel, progress=False)
    fit, reference_fit = sample(seed=0), sample(seed=1)
    get_loos = functools.cache(lambda: {"a": ld.loo(kernel, fit), "b": ld.loo(kernel, reference_fit)})
    get_fitted = functools.cache(lambda: fit.apply(lambda beta, x: x @ beta))

    def build_mala(log_density):
        return blackjax.mala(log_density, log_density.dim ** (-1 / 3))

    def summarize_fitted_values():
        return ld.Fit({**fit, "fitted": get_fitted()}, parameters=fit.parameters).summary()

    def render_pairs():
        figure = fit.plot_pairs(["beta[0]", "beta[1]", "sigma"])
        figure.canvas.draw()
        matplotlib.pyplot.close(figure)

    return {
        "sample, MALA thinned by 5": lambda: sample(seed=0, sampler=build_mala, thin=5),
        "sample, min_ess=10000": lambda: sample(seed=0, min_ess=10_000),
        "extend by 1,000": lambda: fit.extend(1000, progress=False),
        "compare_samplers": lambda: ld.compare_samplers(
            kernel, {"MALA": build_mala}, seed=0, reference=reference_fit, progress=False
        ),
        "summary of a value per row, printed": lambda: str(summarize_fitted_values()),
        "summary of a value per row, to_dict": lambda: summarize_fitted_values().to_dict(),
        "loo, 20 groups": lambda: ld.loo(kernel, fit, groups=np.arange(SIZES[size][0]) % 20),
        "compare_loo, first with two loo calls": lambda: str(ld.compare_loo(get_loos())),
        "plot_pairs": render_pairs,
    }


def create_likelihood_calls(size, output_directory):
    """A mixture with a discrete assignment for each row, weighted rows, and a likelihood in NumPy."""
    row_count, rng = SIZES[size][0], np.random.default_rng(0)
    y = rng.normal(rng.choice([-2, 2], row_count))
    mixture = ld.prior(mu=ld.Ordered(ld.Normal(0, 5).expand([2])), z=ld.Bernoulli(0.5).expand([row_count]))
    mixture += ld.likelihood(y=lambda mu, z: ld.Normal(mu[z], 1))
    location = ld.prior(mu=ld.Normal(0, 5))
    weighted = location + ld.likelihood(y=lambda mu, weights: ld.Weighted(ld.Normal(mu, 1), weights))
    callback = location + ld.log_likelihood(ld.from_callback(lambda mu, y: -np.sum((y - mu) ** 2) / 2))
    return {
        "sample, discrete assignments": lambda: ld.sample(mixture.given(y=y), seed=0, progress=False),
        "sample, Weighted": lambda: ld.sample(weighted.given(y=y, weights=np.abs(y)), seed=0, progress=False),
        "optimize, from_callback": lambda: ld.optimize(callback.given(y=y)),
    }


# Each takes a size and a directory, and returns calls by name. A call recreates whatever a kernel or a fit would cache.
CALL_FACTORIES = (
    create_regression_calls,
    create_submodel_calls,
    create_tree_calls,
    create_prediction_calls,
    create_sampler_calls,
    create_likelihood_calls,
)


def measure_times(size, prefixes):
    with tempfile.TemporaryDirectory() as output_directory:
        selected = {
            name: call
            for create_calls in CALL_FACTORIES
            for name, call in create_calls(size, output_directory).items()
            if not prefixes or name.startswith(tuple(prefixes))
        }
        return {name: time_first_and_warm_calls(call) for name, call in selected.items()}


def measure_memory(name):
    """The megabytes of one call's result on the large model, and the increase of the process's peak memory."""
    import arviz  # noqa: F401  (its own memory is not the call's)

    kernel = build_regression(*SIZES["large"])
    fit = ld.sample(kernel, seed=0, progress=False)
    call, size = {
        "loo": (functools.partial(ld.loo, kernel, fit), lambda result: 3 * result.pointwise.nbytes),
        "to_arviz": (fit.to_arviz, lambda result: result["log_likelihood"]["y"].nbytes),
        "apply": (functools.partial(fit.apply, lambda beta, x: x @ beta), lambda result: result.nbytes),
        "simulate": (functools.partial(ld.simulate, kernel, fit, seed=0), lambda result: result["y"].nbytes),
    }[name]
    before = get_peak_megabytes()
    result = call()
    return size(result) / 1e6, get_peak_megabytes() - before


def measure_binding(row_count=1_000_000, level_count=1_000, repeat_count=3):
    """The least CPU seconds that `given` takes for two columns of labels that index one axis, by container."""
    import polars as pl

    model = ld.prior(skill=ld.Normal(0, 1).expand([level_count]))
    model += ld.likelihood(y=lambda skill, home, away: ld.Normal(skill[home] - skill[away], 1))
    rng = np.random.default_rng(0)
    labels = np.array([f"team{index}" for index in range(level_count)])
    arrays = {name: rng.choice(labels, row_count) for name in ("home", "away")} | {"y": rng.normal(size=row_count)}
    tables = {
        "list": arrays | {name: arrays[name].tolist() for name in ("home", "away")},
        "NumPy str": arrays,
        "pandas str": pd.DataFrame(arrays),
        "pandas categorical": pd.DataFrame(arrays).astype({"home": "category", "away": "category"}),
        "polars": pl.DataFrame(arrays),
    }
    return {
        name: min(
            timeit.repeat(functools.partial(model.given, data), timer=time.process_time, number=1, repeat=repeat_count)
        )
        for name, data in tables.items()
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prefixes", nargs="*", help="time only the calls whose names have these prefixes")
    parser.add_argument("--size", choices=SIZES, help="time one size in this process, and print JSON")
    parser.add_argument("--memory", help="measure one call's memory in this process, and print JSON")
    parser.add_argument("--binding", action="store_true", help="time only the binding of labelled rows")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore", ld.LogdensWarning)
    if arguments.size or arguments.memory:
        print(
            json.dumps(
                measure_memory(arguments.memory)
                if arguments.memory
                else measure_times(arguments.size, arguments.prefixes)
            )
        )
        return
    binding = format_table(["CPU seconds", "given, a million labelled rows"], [*map(list, measure_binding().items())])
    if arguments.binding:
        print(binding)
        return
    run_child = functools.partial(run_in_fresh_process, "benchmarks.workflow")
    small, large = (run_child("--size", size, *arguments.prefixes) for size in SIZES)
    rows = [[name, *(seconds for times in (small, large) for seconds in times.get(name, [None] * 2))] for name in small]
    print(format_machine_info(), end="\n\n")
    print(format_table(["Seconds", "small, first", "small, warm", "large, first", "large, warm"], rows), end="\n\n")
    rows = [[name, *run_child("--memory", name)] for name in ("loo", "to_arviz", "apply", "simulate")]
    print(format_table(["Megabytes, large", "result", "increase of peak memory"], rows), binding, sep="\n\n")


if __name__ == "__main__":
    main()
