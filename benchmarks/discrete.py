"""The gradient of a kernel with discrete parameters, beside a hand-written `logsumexp` or forward pass.

    python -m benchmarks.discrete [--rows 100 10000] [--models mixture hmm] [--seconds 0.2]

Both gradients run in a compiled loop, as in a sampler, and alternate. The table gives the least time of each.
"""

import argparse
import time
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy import special, stats

import logdens as ld
from benchmarks.measure import format_machine_info, format_table

STATE_COUNT, VISIT_COUNT, ANNOTATOR_COUNT, ROUND_COUNT = 3, 4, 5, 5


class Pair(NamedTuple):
    """One model with flat priors on real parameters: as a kernel, and as a function of its vector and its data.

    `by_hand` scores the rows in each state. `simplified` also uses algebra that holds for this model only.
    """

    kernel: ld.Kernel
    by_hand: Callable[..., jax.Array]
    simplified: Callable[..., jax.Array] | None = None


def declare_flat(**shapes: tuple[int, ...]) -> ld.Kernel:
    return ld.prior(**{name: ld.Flat(ld.real(shape)) for name, shape in shapes.items()})


def build_mixture(rows: int, rng: np.random.Generator) -> Pair:
    model = declare_flat(logits=(STATE_COUNT,), mean=(STATE_COUNT,), log_sd=(STATE_COUNT,))
    model += ld.prior(z=lambda logits: ld.Categorical(logits=logits).expand([rows]))
    model += ld.likelihood(y=lambda z, mean, log_sd: ld.Normal(mean[z], jnp.exp(log_sd)[z]))

    def by_hand(vector: jax.Array, y: jax.Array) -> jax.Array:
        logits, mean, log_sd = vector.reshape(3, -1)
        terms = jax.nn.log_softmax(logits) + stats.norm.logpdf(y[:, None], mean, jnp.exp(log_sd))
        return special.logsumexp(terms, 1).sum()

    return Pair(model.given(y=rng.normal(size=rows)), by_hand)


def build_occupancy(rows: int, rng: np.random.Generator) -> Pair:
    model = declare_flat(b=(2,), a=()) + ld.prior(z=lambda b, x: ld.Bernoulli(logits=b[0] + b[1] * x))
    model += ld.likelihood(y=lambda z, a: ld.Bernoulli(z[:, None] * jax.nn.sigmoid(a)))

    def by_hand(vector: jax.Array, x: jax.Array, y: jax.Array) -> jax.Array:
        logit, a = vector[0] + vector[1] * x, vector[2]
        by_state = jnp.array([[0.0, -jnp.inf], jax.nn.log_sigmoid(jnp.array([-a, a]))])[..., None, None]
        visits = jnp.where(y, by_state[:, 1], by_state[:, 0]).sum(-1)
        return special.logsumexp(jax.nn.log_sigmoid(jnp.stack([-logit, logit])) + visits, 0).sum()

    def simplified(vector: jax.Array, x: jax.Array, y: jax.Array) -> jax.Array:
        logit, a = vector[0] + vector[1] * x, vector[2]
        present = jax.nn.log_sigmoid(logit) + jnp.where(y, jax.nn.log_sigmoid(a), jax.nn.log_sigmoid(-a)).sum(1)
        return jnp.logaddexp(present, jnp.where(y.any(1), -jnp.inf, jax.nn.log_sigmoid(-logit))).sum()

    sites = rows // VISIT_COUNT
    return Pair(
        model.given(x=rng.normal(size=sites), y=rng.binomial(1, 0.2, (sites, VISIT_COUNT))), by_hand, simplified
    )


def build_annotators(rows: int, rng: np.random.Generator) -> Pair:
    items, shape = rows // ANNOTATOR_COUNT, (ANNOTATOR_COUNT, STATE_COUNT, STATE_COUNT)
    model = declare_flat(logits=(STATE_COUNT,), confusion=shape)
    model += ld.prior(z=lambda logits: ld.Categorical(logits=logits).expand([items]))
    model += ld.likelihood(
        y=lambda z, confusion, item, rater: ld.Categorical(jax.nn.softmax(confusion)[rater, z[item]])
    )

    def by_hand(vector: jax.Array, item: jax.Array, rater: jax.Array, y: jax.Array) -> jax.Array:
        terms = jax.nn.log_softmax(vector[STATE_COUNT:].reshape(shape))[rater, :, y]
        totals = jax.nn.log_softmax(vector[:STATE_COUNT]) + jax.ops.segment_sum(terms, item, items)
        return special.logsumexp(totals, 1).sum()

    sizes = {"item": items, "rater": ANNOTATOR_COUNT, "y": STATE_COUNT}
    return Pair(model.given({name: rng.integers(size, size=rows) for name, size in sizes.items()}), by_hand)


def build_change_point(rows: int, rng: np.random.Generator) -> Pair:
    steps = min(rows, 500)
    model = declare_flat(log_rate=(2,)) + ld.prior(switch=ld.Categorical(logits=np.zeros(steps)))
    model += ld.likelihood(y=lambda switch, log_rate, t: ld.Poisson(jnp.where(t < switch, *jnp.exp(log_rate))))

    def by_hand(vector: jax.Array, t: jax.Array, y: jax.Array) -> jax.Array:
        rates = jnp.where(t < t[:, None], *jnp.exp(vector))
        return special.logsumexp(stats.poisson.logpmf(y, rates).sum(1)) - np.log(steps)

    def simplified(vector: jax.Array, t: jax.Array, y: jax.Array) -> jax.Array:
        early, late = stats.poisson.logpmf(y, jnp.exp(vector)[:, None])
        return special.logsumexp(jnp.where(t < t[:, None], early, late).sum(1)) - np.log(steps)

    return Pair(model.given(t=np.arange(steps), y=rng.poisson(2, steps)), by_hand, simplified)


def build_hmm(rows: int, rng: np.random.Generator) -> Pair:
    start = np.full(STATE_COUNT, 1 / STATE_COUNT)
    model = declare_flat(logits=(STATE_COUNT, STATE_COUNT), mean=(STATE_COUNT,))
    model += ld.prior(z=lambda logits: ld.MarkovChain(start, jax.nn.softmax(logits), rows))
    model += ld.likelihood(y=lambda z, mean: ld.Normal(mean[z], 1.0))

    def by_hand(vector: jax.Array, y: jax.Array) -> jax.Array:
        transition = jax.nn.log_softmax(vector[:-STATE_COUNT].reshape(STATE_COUNT, -1))
        emissions = stats.norm.logpdf(y[:, None], vector[-STATE_COUNT:])

        def advance(weights: jax.Array, emission: jax.Array) -> tuple[jax.Array, None]:
            return special.logsumexp(weights[:, None] + transition, 0) + emission, None

        return special.logsumexp(jax.lax.scan(advance, np.log(start) + emissions[0], emissions[1:])[0])

    return Pair(model.given(y=rng.normal(size=rows)), by_hand)


MODELS = {
    "mixture": build_mixture,
    "occupancy": build_occupancy,
    "annotators": build_annotators,
    "change_point": build_change_point,
    "hmm": build_hmm,
}


@jax.jit
def repeat_gradient(function: Callable[[jax.Array], jax.Array], point: jax.Array, count: int) -> jax.Array:
    """Return the last of `count` values and gradients. Each point depends on the previous result."""

    def step(_: int, previous: jax.Array) -> jax.Array:
        value, gradient = jax.value_and_grad(function)(point + 1e-300 * (previous[1:] + previous[0]))
        return jnp.append(value, gradient)

    return jax.lax.fori_loop(0, count, step, jnp.zeros(len(point) + 1))


def measure_pair(pair: Pair, seconds: float) -> list[float]:
    """Return the seconds per gradient of the kernel and of the hand-written functions, which must agree."""
    target, data = pair.kernel.unconstrained().target, dict(pair.kernel.data)
    written = [jax.tree_util.Partial(function, **data) for function in pair[1:] if function]
    functions = jax.device_put([target.log_density, *written])
    point = jnp.asarray(np.random.default_rng(0).normal(0, 0.5, target.dim))
    actual, *expected = (repeat_gradient(function, point, 1) for function in functions)
    np.testing.assert_allclose(expected, [actual] * len(expected), rtol=1e-8, atol=1e-8)

    def time_gradient(function: Callable[[jax.Array], jax.Array], count: int) -> float:
        start = time.perf_counter()
        repeat_gradient(function, point, count).block_until_ready()
        return (time.perf_counter() - start) / count

    count = max(3, int(seconds / ROUND_COUNT / time_gradient(functions[1], 10)))
    return np.min([[time_gradient(each, count) for each in functions] for _ in range(ROUND_COUNT)], 0).tolist()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[100, 10_000])
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--seconds", type=float, default=0.2)
    options, table = parser.parse_args(), []
    with jax.enable_x64(True):
        for name in options.models:
            for rows in options.rows:
                pair = MODELS[name](rows, np.random.default_rng(0))
                summed, by_hand, *simplified = measure_pair(pair, options.seconds)
                times = f"{summed * 1e6:,.1f}", f"{by_hand * 1e6:,.1f}", f"{summed / by_hand:.2f}"
                table.append([name, f"{pair.kernel.data['y'].size:,}", *times])
                table[-1].append(f"{summed / simplified[0]:.2f}" if simplified else "")
    print(format_machine_info())
    print(format_table(["model", "rows", "logdens (µs)", "by hand (µs)", "ratio", "ratio to simplified"], table))


if __name__ == "__main__":
    main()
