"""Each family's speed beside NumPyro's, and its accuracy against mpmath.

python -m benchmarks.families speed [FAMILY ...]
python -m benchmarks.families accuracy [FAMILY ...]
"""

import argparse
from collections.abc import Callable
from functools import partial
from types import ModuleType

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax.nn import sigmoid, softmax
from jax.typing import ArrayLike

import logdens as ld
from benchmarks import exact_densities as exact
from benchmarks.measure import format_machine_info, format_table, time_call
from logdens.compiler.hoisting import HoistedFunction
from logdens.core.precision import in_float64
from logdens.distributions.scoring import compute_log_prob, find_violations
from logdens.tracing.staging import stage_function

LogDensity = Callable[[jax.Array], jax.Array]

CATEGORY_OFFSETS = np.array([-1.0, 0.0, 0.5, 1.0])
FACTOR = np.array([[1.0, 0, 0], [0.3, 0.9, 0], [-0.2, 0.4, 0.8]])


def build_truncated(lib: ModuleType, base: dist.Distribution, **bounds: float) -> dist.Distribution:
    return (ld.Truncated if lib is ld else dist.TruncatedDistribution)(base, **bounds)


def build_censored(lib: ModuleType, base: dist.Distribution, y: jax.Array) -> dist.Distribution:
    return ld.Censored(base, high=1.5) if lib is ld else dist.RightCensoredDistribution(base, y >= 1.5)


def stack_pair(first: jax.Array, second: jax.Array) -> jax.Array:
    return jnp.stack(jnp.broadcast_arrays(first, second), -1)


# Each takes the library, a predictor (one number, or one for each row), a positive parameter and the data.
MODELS: dict[str, Callable[[ModuleType, jax.Array, jax.Array, jax.Array], dist.Distribution]] = {
    "Normal": lambda lib, m, s, y: lib.Normal(m, s),
    "HalfNormal": lambda lib, m, s, y: lib.HalfNormal(jnp.exp(m)),
    "LogNormal": lambda lib, m, s, y: lib.LogNormal(m, s),
    "StudentT, fixed df": lambda lib, m, s, y: lib.StudentT(4.0, m, s),
    "StudentT": lambda lib, m, s, y: lib.StudentT(3 * s, m, s),
    "Cauchy": lambda lib, m, s, y: lib.Cauchy(m, s),
    "HalfCauchy": lambda lib, m, s, y: lib.HalfCauchy(jnp.exp(m)),
    "Laplace": lambda lib, m, s, y: lib.Laplace(m, s),
    "Logistic": lambda lib, m, s, y: lib.Logistic(m, s),
    "Gumbel": lambda lib, m, s, y: lib.Gumbel(m, s),
    "Exponential": lambda lib, m, s, y: lib.Exponential(jnp.exp(m)),
    "Gamma": lambda lib, m, s, y: lib.Gamma(s, jnp.exp(m)),
    "InverseGamma": lambda lib, m, s, y: lib.InverseGamma(s, jnp.exp(m)),
    "Weibull": lambda lib, m, s, y: lib.Weibull(jnp.exp(m), s),
    "Uniform": lambda lib, m, s, y: lib.Uniform(-9 - jnp.exp(m), 9 * s),
    "Beta": lambda lib, m, s, y: lib.Beta(5 * s * sigmoid(m), 5 * s * sigmoid(-m)),
    "Bernoulli, logits": lambda lib, m, s, y: lib.Bernoulli(logits=m),
    "Bernoulli, probs": lambda lib, m, s, y: lib.Bernoulli(sigmoid(m)),
    "Binomial, logits": lambda lib, m, s, y: lib.Binomial(20, logits=m),
    "Binomial, probs": lambda lib, m, s, y: lib.Binomial(20, sigmoid(m)),
    "Poisson": lambda lib, m, s, y: lib.Poisson(jnp.exp(m + 1)),
    "NegativeBinomial2": lambda lib, m, s, y: lib.NegativeBinomial2(jnp.exp(m + 1), s),
    "BetaBinomial": lambda lib, m, s, y: lib.BetaBinomial(s * sigmoid(m), s * sigmoid(-m), 20),
    "Geometric": lambda lib, m, s, y: lib.Geometric(logits=m),
    "Categorical": lambda lib, m, s, y: lib.Categorical(logits=m[..., None] * CATEGORY_OFFSETS),
    "OrderedLogistic": lambda lib, m, s, y: lib.OrderedLogistic(m, s * CATEGORY_OFFSETS),
    "Multinomial": lambda lib, m, s, y: lib.Multinomial(20, softmax(m[..., None] * CATEGORY_OFFSETS)),
    "Dirichlet": lambda lib, m, s, y: lib.Dirichlet(s * jnp.exp(m[..., None] * CATEGORY_OFFSETS)),
    "MultivariateNormal": lambda lib, m, s, y: lib.MultivariateNormal(
        m[..., None] * CATEGORY_OFFSETS[1:], scale_tril=s * FACTOR
    ),
    "LKJCholesky": lambda lib, m, s, y: lib.LKJCholesky(3, jnp.exp(m)),
    "Mixture of 2 normals": lambda lib, m, s, y: lib.MixtureSameFamily(
        lib.Categorical(stack_pair(sigmoid(s), sigmoid(-s))), lib.Normal(stack_pair(m, -m), stack_pair(s, 2 * s))
    ),
    "Truncated normal": lambda lib, m, s, y: build_truncated(lib, lib.Normal(m, s), low=0.0),
    "Truncated normal, 2 bounds": lambda lib, m, s, y: build_truncated(lib, lib.Normal(m, s), low=0.0, high=3.0),
    "Truncated t, fixed df": lambda lib, m, s, y: build_truncated(lib, lib.StudentT(4.0, m, s), low=0.0),
    "Censored normal": lambda lib, m, s, y: build_censored(lib, lib.Normal(m, s), y),
    "Censored Weibull": lambda lib, m, s, y: build_censored(lib, lib.Weibull(jnp.exp(m), s), y),
    "Censored gamma": lambda lib, m, s, y: build_censored(lib, lib.Gamma(s, jnp.exp(m)), y),
}
THETA = np.array([0.2, 0.5, 0.3])
ROW_COUNTS = (10, 1_000_000)
# Gradients are timed inside a compiled loop, as NUTS runs them, for about this long.
MIN_LOOP_SECONDS = 0.05


def build_distribution(
    name: str, lib: ModuleType, per_row: bool, theta: ArrayLike, x: jax.Array | None, y: jax.Array | None
) -> dist.Distribution:
    return MODELS[name](lib, theta[0] + theta[1] * x if per_row else theta[0], jnp.exp(theta[2]), y)


@jax.jit
def run_gradient_loop(density: LogDensity, step_count: int) -> jax.Array:
    def take_step(_: jax.Array, state: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        value, gradient = jax.value_and_grad(density)(state[0])
        return state[0] + 1e-12 * gradient / (1 + jnp.abs(value)), value

    return jax.lax.fori_loop(0, step_count, take_step, (THETA, 0.0))[1]


def measure_step_seconds(densities: list[LogDensity], row_count: int) -> list[float]:
    """The time of one more step of each loop, which excludes hoisted work and first-touch page faults."""

    def time_loop(density: LogDensity, step_count: int) -> float:
        return time_call(partial(run_gradient_loop, density, step_count))[0]

    step_counts = []
    for density in densities:
        step_count = 3 + 2000 // row_count
        while time_loop(density, step_count) - time_loop(density, 1) < MIN_LOOP_SECONDS:
            step_count *= 3
        step_counts.append(step_count)
    # The measurements are interleaved, so that a change in machine load affects both.
    pairs = list(zip(densities, step_counts, strict=True))
    times = np.min(
        [[(time_loop(density, 1), time_loop(density, step_count)) for density, step_count in pairs] for _ in range(3)],
        0,
    )
    return list(np.diff(times)[:, 0] / (np.array(step_counts) - 1))


def stage_densities(name: str, per_row: bool, x: np.ndarray, y: np.ndarray) -> list[LogDensity]:
    """logdens's density as a model's general path runs it, and NumPyro's with validation disabled."""

    def evaluate_logdens(x: jax.Array, y: jax.Array, theta: jax.Array) -> jax.Array:
        family = build_distribution(name, ld, per_row, theta, x, y)
        checked = [rule for rule in find_violations(family, y) if rule.startswith("value") and name != "Uniform"]
        return compute_log_prob(family, y, checked).sum()

    def evaluate_numpyro(x: jax.Array, y: jax.Array, theta: jax.Array) -> jax.Array:
        with dist.distribution.validation_enabled(False):
            return build_distribution(name, dist, per_row, theta, x, y).log_prob(y).sum()

    staged = stage_function(evaluate_logdens, x, y, THETA)
    hoisted = HoistedFunction(staged.code, 1).bind_data([*staged.arrays, x, y])
    return jax.device_put([hoisted, stage_function(evaluate_numpyro, x, y, THETA).bind(x, y)])


@in_float64
def measure_speed(name: str, per_row: bool) -> list[str | float]:
    """For each size, logdens's nanoseconds per row, and the ratio of its time to NumPyro's."""
    rng, row = np.random.default_rng(0), [name]
    draws = np.asarray(
        jax.jit(lambda key: build_distribution(name, ld, False, THETA, None, None).sample(key, (1000,)))(
            jax.random.key(0)
        )
    )
    draws = draws / 2 if name == "Uniform" else draws
    for row_count in ROW_COUNTS:
        x, y = rng.normal(size=row_count), draws[rng.integers(1000, size=row_count)]
        densities = stage_densities(name, per_row, x, y)
        np.testing.assert_allclose(*(run_gradient_loop(density, 1) for density in densities), rtol=1e-6)
        logdens_seconds, numpyro_seconds = measure_step_seconds(densities, row_count)
        row += [logdens_seconds / row_count * 1e9, f"{logdens_seconds / numpyro_seconds:.2f}"]
    return row


def measure_accuracy(name: str, kind: str | None, count: int) -> list[str | float]:
    """The largest errors of value and gradient: in float64 on every case, and in float32 on the ordinary ones."""
    rng = np.random.default_rng(1)
    ordinary, extreme = (
        [exact.make_case(rng, name, kind, is_extreme) for _ in range(count)] for is_extreme in (False, True)
    )
    errors = [*exact.compute_errors(ordinary + extreme), *exact.compute_errors(ordinary, np.float32)]
    return [f"{kind}({name})" if kind else name, *(f"{error.max():.0e}" for error in errors)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("study", choices=["speed", "accuracy"])
    parser.add_argument("families", nargs="*")
    parser.add_argument("--cases", type=int, default=60, help="ordinary cases for each family, and as many extreme")
    parser.add_argument("--shared", action="store_true", help="time one set of parameters for all rows")
    options = parser.parse_args()
    print(format_machine_info())
    if options.study == "speed":
        header = ["Family", "10 rows: ns a row", "over NumPyro", "1e6 rows: ns a row", "over NumPyro"]
        print(format_table(header, [measure_speed(name, not options.shared) for name in options.families or MODELS]))
        return
    names = options.families or exact.FAMILIES
    rows = [measure_accuracy(name, None, options.cases) for name in names]
    rows += [measure_accuracy(name, "Truncated", options.cases // 4) for name in names if exact.FAMILIES[name].tails]
    print(format_table(["Family", "float64 value", "gradient", "float32 value", "gradient"], rows))


if __name__ == "__main__":
    main()
