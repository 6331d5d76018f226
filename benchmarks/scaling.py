"""What a gradient costs on each path, and how time and memory grow with rows, fits and models.

    python -m benchmarks.scaling [gradients rows binding logistic fits models]

`models` compiles 200 samplers, and takes about ten minutes.
"""

import argparse
import gc
import json
import warnings
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

import logdens as ld
from benchmarks.measure import (
    format_machine_info,
    format_table,
    get_peak_megabytes,
    run_in_fresh_process,
    time_call,
    time_warm_calls,
)
from logdens.core.cache import program
from logdens.core.precision import in_float64
from logdens.model import lowering, queries


@program
def _loop_gradients(function, z, count):
    """Gradients in a loop, each at a point that depends on the last, as a sampler takes them."""

    def step(_, carry):
        value, gradient = jax.value_and_grad(function)(carry[0])
        return carry[0] + 1e-300 * gradient, carry[1] + value

    return jax.lax.fori_loop(0, count, step, (z, 0.0))


@in_float64
def measure_microseconds(function, dim):
    z = np.random.default_rng(0).uniform(-0.3, 0.3, dim)
    _loop_gradients(function, z, 1)[1].block_until_ready()
    count = 1
    while time_call(lambda: _loop_gradients(function, z, count))[0] < 0.01:  # noqa: B023
        count *= 4
    return 1e6 * time_warm_calls(lambda: _loop_gradients(function, z, count), repeats=5) / count


def build_regression(likelihood, columns, **priors):
    return ld.prior(beta=ld.Normal(0, 2).expand([columns]), **priors) + ld.likelihood(y=likelihood)


def build_normal_model(columns):
    return build_regression(lambda beta, sigma, X: ld.Normal(X @ beta, sigma), columns, sigma=ld.HalfNormal(2))


def build_logistic_model(columns):
    return build_regression(lambda beta, X: ld.Bernoulli(logits=X @ beta), columns)


def generate_covariates(rows, columns, seed=0):
    """A generator, a matrix, and a linear predictor of about unit variance."""
    generator = np.random.default_rng(seed)
    X = generator.standard_normal((rows, columns))
    return generator, X, X @ generator.normal(0, columns**-0.5, columns)


def generate_normal_data(rows, columns, seed=0):
    generator, X, predictor = generate_covariates(rows, columns, seed)
    return {"X": X, "y": generator.normal(predictor)}


def generate_logistic_data(rows, columns, seed=0):
    generator, X, predictor = generate_covariates(rows, columns, seed)
    return {"X": X, "y": generator.logistic(predictor) > 0}


def build_examples(rows=5000, columns=8, groups=100):
    generator, X, predictor = generate_covariates(rows, columns)
    data = {"X": X, "group": np.sort(generator.integers(groups, size=rows))}
    real, counts = generator.normal(predictor), generator.poisson(np.exp(predictor))
    scale = {"sigma": ld.HalfNormal(2)}
    effects = {"tau": ld.HalfNormal(1), "z": ld.Normal(0, 1).expand([groups])}

    def bind_regression(likelihood, y, **priors):
        return build_regression(likelihood, columns, **priors).given(data | {"y": y})

    shape = ld.prior(shape=ld.HalfNormal(5), rate=ld.HalfNormal(5))
    mixture_prior = ld.prior(weight=ld.Beta(2, 2), mu=ld.Normal(0, 2).expand([2]), **scale)
    return {
        "iid gamma": (shape + ld.likelihood(y=lambda shape, rate: ld.Gamma(shape, rate))).given(y=np.exp(real)),
        "normal": build_normal_model(columns).given(X=X, y=real),
        "normal, groups": bind_regression(
            lambda beta, sigma, tau, z, X, group: ld.Normal(X @ beta + tau * z[group], sigma), real, **scale, **effects
        ),
        "logistic": build_logistic_model(columns).given(X=X, y=real > 0),
        "logistic, binary covariates": build_logistic_model(columns).given(X=1.0 * (X > 0), y=real > 0),
        "logistic, groups": bind_regression(
            lambda beta, tau, z, X, group: ld.Bernoulli(logits=X @ beta + tau * z[group]), real > 0, **effects
        ),
        "binomial": bind_regression(lambda beta, X: ld.Binomial(20, logits=X @ beta), np.minimum(counts, 20)),
        "Poisson": bind_regression(lambda beta, X: ld.Poisson(jnp.exp(X @ beta)), counts),
        "negative binomial": bind_regression(
            lambda beta, sigma, X: ld.NegativeBinomial2(jnp.exp(X @ beta), sigma), counts, **scale
        ),
        "ordered logistic": bind_regression(
            lambda beta, cuts, X: ld.OrderedLogistic(X @ beta, cuts),
            np.minimum(counts, 4),
            cuts=ld.Ordered(ld.Normal(0, 3).expand([4])),
        ),
        "Student-t": bind_regression(lambda beta, sigma, X: ld.StudentT(4, X @ beta, sigma), real, **scale),
        "two normals": (
            mixture_prior
            + ld.likelihood(
                y=lambda weight, mu, sigma: ld.Mixture(jnp.stack([weight, 1 - weight]), ld.Normal(mu, sigma))
            )
        ).given(y=real),
        "gamma, groups": bind_regression(
            lambda beta, tau, z, X, group: ld.Gamma(3, jnp.exp(X @ beta + tau * z[group])), np.exp(real), **effects
        ),
    }


@in_float64
def benchmark_gradients():
    results = []
    for name, kernel in build_examples().items():
        model = kernel.model
        general = model.stage_differentiable(queries.log_density, model.unconstrained_example, layout=model.layout)
        fast_time, general_time = (
            measure_microseconds(each, model.dim) for each in (kernel.unconstrained().target.log_density, general)
        )
        results.append(
            [name, lowering.get_computation_paths(model)["y"], fast_time, general_time, general_time / fast_time]
        )
    return format_table(["5,000 rows", "path", "us per gradient", "as written", "ratio"], results)


def benchmark_rows():
    results, model = [], build_normal_model(10)
    for count in (2_000, 2_000_000):
        data = generate_normal_data(count, 10)
        model.given(data).unconstrained().target  # noqa: B018
        seconds, target = time_call(lambda: model.given(data).unconstrained().target)  # noqa: B023
        results.append([count, measure_microseconds(target.log_density, target.dim), seconds])
    return format_table(["rows of a normal regression on 10", "us per gradient", "seconds to bind"], results)


def benchmark_binding():
    """What the reductions add to binding new data of a known shape."""
    results = []
    for name, kernel in build_examples(rows=200, columns=3, groups=10).items():
        data = dict(kernel.data)
        kernel.unconstrained().target  # noqa: B018
        times = []
        for _ in range(25):
            model = kernel.given(data).model
            times.append(time_call(lambda: in_float64(lowering.lower_log_density)(model))[0])  # noqa: B023
        results.append([name, 1e3 * float(np.median(times))])
    return format_table(["200 rows", "ms to reduce"], results)


def get_resident_megabytes():
    gc.collect()
    return int(Path("/proc/self/statm").read_text().split()[1]) * 4096 / 1e6


def sample_quietly(kernel, **options):
    with warnings.catch_warnings(action="ignore", category=ld.LogdensWarning):
        return ld.sample(kernel, seed=0, progress=False, **options)


def measure_logistic_memory():
    """The interpreter's own memory is its peak after a fit of the same model to a thousand rows."""
    model = build_logistic_model(20)
    sample_quietly(model.given(generate_logistic_data(1000, 20)))
    before = get_peak_megabytes()
    data = generate_logistic_data(1_000_000, 20)
    sample_quietly(model.given(data), draws=10, warmup=20)
    size = sum(array.nbytes for array in data.values()) / 1e6
    return [[size, get_peak_megabytes() - before, (get_peak_megabytes() - before) / size]]


def measure_fits_memory():
    model = build_normal_model(5)
    for count in range(1, 501):
        sample_quietly(model.given(generate_normal_data(20_000, 5, seed=count)), draws=200)
        if count in (1, 10, 100, 200, 300, 400, 500):
            yield [count, get_resident_megabytes()]


def measure_models_memory():
    data = generate_normal_data(200, 3)
    for count in range(1, 201):
        model = build_regression(lambda beta, X, scale=1 + count / 200: ld.Laplace(X @ beta * scale, 1.0), 3)
        sample_quietly(model.given(data), draws=100)
        if count == 1 or count % 20 == 0:
            yield [count, get_resident_megabytes()]


TIME_BENCHMARKS = {"gradients": benchmark_gradients, "rows": benchmark_rows, "binding": benchmark_binding}
MEMORY_BENCHMARKS = {
    "logistic": (measure_logistic_memory, ["MB of data", "peak MB, the caller's copy included", "ratio"]),
    "fits": (measure_fits_memory, ["fits to fresh data", "resident MB"]),
    "models": (measure_models_memory, ["different models", "resident MB"]),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="part", help="all of them by default")
    parser.add_argument("--child", choices=list(MEMORY_BENCHMARKS), help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - {*TIME_BENCHMARKS, *MEMORY_BENCHMARKS}:
        parser.error(f"unknown parts: {', '.join(sorted(unknown))}")
    if arguments.child:
        print(json.dumps(list(MEMORY_BENCHMARKS[arguments.child][0]())))
        return
    print(format_machine_info())
    for part in arguments.parts or [*TIME_BENCHMARKS, *MEMORY_BENCHMARKS]:
        if part in TIME_BENCHMARKS:
            print(f"\n{TIME_BENCHMARKS[part]()}", flush=True)
        else:
            rows = run_in_fresh_process("benchmarks.scaling", "--child", part)
            print(f"\n{format_table(MEMORY_BENCHMARKS[part][1], rows)}", flush=True)


if __name__ == "__main__":
    main()
