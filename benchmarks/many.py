"""Many small regressions: `sample_many` beside BlackJAX and NumPyro. Run `python -m benchmarks.many`.

Every data set gets 4 chains of 1000 draws in float64. The measure is the smallest bulk ESS of each fit, added over the
data sets, per warm second. logdens's time includes binding and checking each data set, and its quick diagnostics.
"""

import argparse
import os
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
from jax.scipy.stats import norm

import logdens as ld
from benchmarks.measure import format_machine_info, format_table, time_call
from logdens.results.diagnostics import compute_diagnostics

ROWS, COLUMNS, CHAINS, WARMUP, DRAWS = 50, 3, 4, 1000, 1000
# The ESS is averaged over this many of the fits, since it takes longer to compute than they do.
SCORED_FIT_COUNT = 25
# The peers take longer, and as long for each data set, so they are timed on a fraction of them.
DATA_SET_FRACTIONS = {"BlackJAX threads": 0.25, "BlackJAX vmap": 0.1, "NumPyro jit_model_args": 0.01}


def generate_data_sets(count, seed):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(count, ROWS, COLUMNS))
    return {"X": X, "y": np.einsum("snk,sk->sn", X, rng.normal(size=(count, COLUMNS))) + rng.normal(size=X.shape[:2])}


def build_logdens_runner(dense):
    model = ld.prior(beta=ld.Normal(0, 5).expand([COLUMNS]), sigma=ld.HalfNormal(2)) + ld.likelihood(
        y=lambda beta, sigma, X: ld.Normal(X @ beta, sigma)
    )
    return lambda data: [(fit["beta"], fit["sigma"]) for fit in ld.sample_many(model, data, seed=0, progress=False)]


def run_blackjax_chain(key, X, y, dense):
    import blackjax

    def log_density(z):
        beta, sigma = z[:-1], jnp.exp(z[-1])
        return norm.logpdf(y, X @ beta, sigma).sum() + norm.logpdf(beta, 0, 5).sum() + norm.logpdf(sigma, 0, 2) + z[-1]

    start, warmup, draws = jax.random.split(key, 3)
    adaptation = blackjax.window_adaptation(
        blackjax.nuts, log_density, is_mass_matrix_diagonal=not dense, adaptation_info_fn=lambda *_: None
    )
    (state, settings), _ = adaptation.run(
        warmup, jax.random.uniform(start, (COLUMNS + 1,), minval=-2, maxval=2), WARMUP
    )
    kernel = blackjax.nuts(log_density, **settings)

    def step(state, key):
        state = kernel.step(key, state)[0]
        return state, state.position

    z = jax.lax.scan(step, state, jax.random.split(draws, DRAWS))[1]
    return z[:, :-1], jnp.exp(z[:, -1])


def build_blackjax_thread_runner(dense):
    @jax.jit
    def fit_data_set(seed, X, y):
        return jax.lax.map(
            lambda key: run_blackjax_chain(key, X, y, dense), jax.random.split(jax.random.key(seed), CHAINS)
        )

    def run_batch(data):
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            return list(
                pool.map(lambda *one: jax.device_get(fit_data_set(*one)), range(len(data["y"])), data["X"], data["y"])
            )

    return run_batch


def build_blackjax_vmap_runner(dense):
    @jax.jit
    def fit_all(X, y):
        chains = jax.vmap(lambda key, X, y: run_blackjax_chain(key, X, y, dense), (0, None, None))
        return jax.vmap(chains)(jax.random.split(jax.random.key(0), (len(y), CHAINS)), X, y)

    return lambda data: list(zip(*jax.device_get(fit_all(data["X"], data["y"])), strict=True))


def build_numpyro_runner(dense):
    def model(X, y):
        beta = numpyro.sample("beta", numpyro.distributions.Normal(0, 5).expand([COLUMNS]))
        sigma = numpyro.sample("sigma", numpyro.distributions.HalfNormal(2))
        numpyro.sample("y", numpyro.distributions.Normal(X @ beta, sigma), obs=y)

    mcmc = numpyro.infer.MCMC(
        numpyro.infer.NUTS(model, dense_mass=dense),
        num_warmup=WARMUP,
        num_samples=DRAWS,
        num_chains=CHAINS,
        chain_method="vectorized",
        jit_model_args=True,
        progress_bar=False,
    )

    def fit_data_set(seed, X, y):
        mcmc.run(jax.random.key(seed), X, y)
        draws = jax.device_get(mcmc.get_samples(group_by_chain=True))
        return draws["beta"], draws["sigma"]

    return lambda data: list(map(fit_data_set, range(len(data["y"])), data["X"], data["y"]))


SAMPLERS = {
    "logdens": (build_logdens_runner, ["auto"]),
    "BlackJAX threads": (build_blackjax_thread_runner, ["diagonal", "dense"]),
    "BlackJAX vmap": (build_blackjax_vmap_runner, ["diagonal"]),
    "NumPyro jit_model_args": (build_numpyro_runner, ["diagonal"]),
}


def measure_sampler(name, metric, count):
    count = max(1, round(count * DATA_SET_FRACTIONS.get(name, 1)))
    run_batch = SAMPLERS[name][0](metric == "dense")
    run_batch(generate_data_sets(count if "vmap" in name else 1, seed=0))
    data = generate_data_sets(count, seed=1)
    seconds, fits = time_call(lambda: run_batch(data))
    ess = np.mean([min(compute_diagnostics(draws).ess_bulk.min() for draws in fit) for fit in fits[:SCORED_FIT_COUNT]])
    return [name, metric, count, 1e3 * seconds / count, float(ess), float(ess * count / seconds)]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sets", type=int, default=1000)
    parser.add_argument("--samplers", nargs="+", choices=SAMPLERS, default=list(SAMPLERS))
    arguments = parser.parse_args()
    jax.config.update("jax_enable_x64", True)
    rows = [
        measure_sampler(name, metric, arguments.sets) for name in arguments.samplers for metric in SAMPLERS[name][1]
    ]
    print(format_machine_info())
    print(format_table(["Sampler", "Metric", "Data sets", "ms each", "ESS each", "ESS/s"], rows))


if __name__ == "__main__":
    main()
