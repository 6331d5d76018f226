"""The measurements. Each runs in a worker, on that process's default device, and returns figures by name."""

import contextlib
import functools
import math
import pickle
from collections.abc import Iterator
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
from scipy.special import expit

import logdens as ld
from benchmarks import data, measure, score, suite
from benchmarks.models import in_logdens
from benchmarks.samplers import DRAWS, SamplerRun
from benchmarks.samplers.numpyro import Adapter
from benchmarks.samplers.threaded import flatten_model, get_model
from logdens.sampling.execution.placement import Placement

# Of a gradient's norm. Products rounded to TF32 miss by about 3e-4.
GRADIENT_TOLERANCE = {"float64": 1e-11, "float32": 2e-5}
# Half of NumPyro's usual warm-up is enough on these targets, and raises its ESS per second.
NUMPYRO_WARMUP = 500
# More chains than this are run short, from a few shared starts, and judged by the nested R-hat.
FEW_CHAINS, SHORT_DRAWS, STARTS = 64, 250, 8
# A reference of this many chains is good to about 0.02 sd. A sharper one would refuse NUTS's own small bias.
REFERENCE_CHAINS = 16


def describe_device() -> dict:
    """Describe the machine, and have the device load its libraries before anything is timed."""
    device = (jnp.ones((64, 64)) @ jnp.ones((64, 64))).block_until_ready().device
    return {"platform": device.platform, "facts": measure.get_machine_info() | {"device": device.device_kind}}


@functools.lru_cache(maxsize=2)
def _load_problem(target: str) -> tuple[str, dict]:
    """The model and data of "logistic ROWSxCOLUMNS", or of a target of the suite."""
    if target in suite.CASES:
        return suite.CASES[target].model, suite.CASES[target].data()
    return "logistic", data.generate_logistic(*map(int, target.split()[1].split("x")))


@functools.lru_cache(maxsize=1)
def _build_kernel(target: str):
    return in_logdens.build_kernel(*_load_problem(target))


def _build_log_density(target: str, precision: str):
    """The function that NUTS runs on. It takes and returns float64 at either precision."""
    with jax.enable_x64(True):
        return Placement(vectorized=True).get_target(_build_kernel(target).unconstrained(), precision).log_density


@contextlib.contextmanager
def _plain_jax(target: str, precision: str) -> Iterator[tuple[dict, dict]]:
    """Work at `precision`, without TF32, as a peer. Yields the data as arrays on the device, and as sizes."""
    values = _load_problem(target)[1]
    sizes = {name: value for name, value in values.items() if not isinstance(value, np.ndarray)}
    x64, highest = jax.enable_x64(precision == "float64"), jax.default_matmul_precision("highest")
    with x64, highest, numpyro.validation_enabled(False):
        yield {name: jnp.asarray(value.view()) for name, value in values.items() if name not in sizes}, sizes


def check_gradient(target: str, precision: str) -> dict:
    """A batch of gradients, as vectorized chains take them, against NumPy."""
    X, y = (_load_problem(target)[1][name] for name in "Xy")
    points = np.random.default_rng(0).normal(0, 0.2, (64, X.shape[1]))
    exact = (y - expit(points @ X.T)) @ X - points / 25
    log_density = _build_log_density(target, precision)
    with jax.enable_x64(True):
        found = np.asarray(jax.jit(lambda f, z: jax.vmap(jax.grad(f))(z))(log_density, points))
    error = float(np.linalg.norm(found - exact) / np.linalg.norm(exact))
    return {"passed": error < GRADIENT_TOLERANCE[precision], "error": error}


def check_quadrature(target: str) -> dict:
    """log Z of the closure model, against 30-digit quadrature of its kernel times the data's constant."""
    y = _load_problem(target)[1]["y"]
    exact = math.log(0.361621611374320384) - 2 * math.log(math.tau) - np.sum((y - y.mean()) ** 2) / 2
    error = float(abs(ld.normalize(_build_kernel(target)).log_z - exact))
    return {"passed": error < 1e-7, "error": error}


def check_draws(target: str, precision: str, placement: str) -> dict:
    fit = ld.sample(_build_kernel(target), seed=0, precision=precision, placement=placement, progress=False)
    return {"passed": bool(ld.check(_build_kernel(target), fit).passed and fit.ok)}


def time_gradient(target: str, precision: str) -> dict:
    """Microseconds of a value and gradient in logdens and in NumPyro, and of reading the design matrix once."""

    def time_step(step, operand) -> float:
        start = jnp.full(_load_problem(target)[1]["K"], 0.01, float)
        # Steps follow each other on the device, as in a sampler, so that no dispatch is timed.
        loop = jax.jit(lambda operand, count: jax.lax.fori_loop(0, count, lambda _, z: step(operand, z), start))
        pilot = measure.time_first_and_warm_calls(lambda: loop(operand, 2), repeats=2)[1] / 2
        count = int(np.clip(0.05 / pilot, 2, 1000))
        return 1e6 * measure.time_warm_calls(lambda: loop(operand, count), repeats=5, budget=0.3) / count

    def take_step(function, z):
        value, derivative = jax.value_and_grad(function)(z)
        return z + 1e-12 * (derivative + value)

    log_density = _build_log_density(target, precision)
    with jax.enable_x64(True):
        logdens_us = time_step(take_step, log_density)
    with _plain_jax(target, precision) as (arrays, sizes):
        numpyro_us = time_step(
            lambda arrays, z: take_step(
                flatten_model(get_model("logistic", None), arrays | sizes, jax.random.key(0))[1], z
            ),
            arrays,
        )
        # Which of a reduction and a product reads faster depends on the device.
        passes = (lambda X, z: z + 1e-12 * jnp.maximum(X, z[0]).sum(), lambda X, z: z + 1e-12 * jnp.abs(X @ z).sum())
        read = min(time_step(one_pass, arrays["X"]) for one_pass in passes)
    return {"logdens_us": logdens_us, "numpyro_us": numpyro_us, "read_us": read}


def time_logdens(target: str, chains: int, precision: str, scratch_directory: str, placement: str) -> dict:
    _load_problem(target)  # Generating the data is not timed.
    options = {"chains": chains, "draws": _get_draw_count(chains), "precision": precision, "placement": placement}
    first = measure.time_call(lambda: ld.sample(_build_kernel(target), progress=False, seed=0, **options))[0]
    seconds, fit = measure.time_call(lambda: ld.sample(_build_kernel(target), progress=False, seed=1, **options))
    run = SamplerRun(dict(fit), int(fit.gradient_calls), int(fit.stats["diverging"].sum()))
    return _score_run(target, run, first, seconds, scratch_directory)


def time_numpyro(target: str, chains: int, precision: str, metric: str, scratch_directory: str) -> dict:
    """NumPyro's NUTS under `vmap`, as its `chain_method="vectorized"`, but compiled once as a whole."""

    def run_chain(arrays, number):
        start_key = jax.random.key(number % STARTS)
        start, potential, constrain = flatten_model(
            get_model(_load_problem(target)[0], None), arrays | sizes, start_key
        )
        key = jax.random.key(STARTS + number)
        positions, *counts = Adapter.run_chain(key, potential, start, metric, NUMPYRO_WARMUP, _get_draw_count(chains))
        return jax.vmap(constrain)(positions), *counts

    with _plain_jax(target, precision) as (arrays, sizes):
        numbers = jnp.arange(chains)
        compiling, compiled = measure.time_call(
            lambda: jax.jit(jax.vmap(run_chain, (None, 0))).lower(arrays, numbers).compile()
        )
        seconds, (draws, gradients, divergences) = measure.time_call(lambda: jax.device_get(compiled(arrays, numbers)))
    run = SamplerRun(draws, int(gradients.sum()), int(divergences.sum()))
    return _score_run(target, run, compiling + seconds, seconds, scratch_directory)


def time_quadrature(target: str) -> dict:
    kernel = _build_kernel(target)
    first = measure.time_call(lambda: ld.normalize(kernel))[0]
    # A new binding, so that nothing found by the first call is reused but the compiled programs.
    kernel = kernel.given(_load_problem(target)[1])
    kernel.unconstrained()
    seconds, exact = measure.time_call(lambda: ld.normalize(kernel))
    return {"first_call": first, "seconds": seconds, "log_z": float(exact.log_z), "error": float(exact.error)}


def _get_draw_count(chains: int) -> int:
    return DRAWS if chains <= FEW_CHAINS else SHORT_DRAWS


def _score_run(target: str, run: SamplerRun, first: float, seconds: float, scratch_directory: str) -> dict:
    """The first fit of a target that counts is the reference for the others, whatever their device or precision."""
    chains, path = len(next(iter(run.draws.values()))), Path(scratch_directory) / f"{target}.pickle"
    reference = pickle.loads(path.read_bytes()) if path.exists() else None
    outcome = score.score_fit(run.draws, reference, STARTS if chains > FEW_CHAINS else None)
    if reference is None and not outcome["failure"]:
        some = {name: values[:REFERENCE_CHAINS] for name, values in run.draws.items()}
        path.write_bytes(pickle.dumps(score.Reference.of_draws(some)))
    return {
        "first_call": first,
        "seconds": seconds,
        "gradients": run.gradients,
        "divergences": run.divergences,
    } | outcome
