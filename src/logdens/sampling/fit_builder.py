"""The construction of a `Fit` from Markov chains, and the settings that a tempered one shares with it."""

import dataclasses
from typing import Any, NamedTuple

import numpy as np

from logdens.marginalization.automatic import list_integrated_parameters, restore_draws
from logdens.marginalization.latent_blocks import list_latent_blocks
from logdens.model.kernel import Kernel
from logdens.optimization.mode_finder import compute_values_and_gradients
from logdens.reparameterization.composition import LOG_JACOBIAN_KEY
from logdens.reparameterization.transport import Transport
from logdens.results.angles import list_angles
from logdens.results.fit import Continuation, Fit
from logdens.sampling.execution.placement import Placement
from logdens.sampling.execution.run import SamplerRun
from logdens.sampling.execution.statistics import collect_statistics
from logdens.sampling.options import SamplerOptions

# A bias of this many posterior sds is a few Monte Carlo errors of a default fit.
_MAX_FLOAT32_ERROR = 0.05
_CHECKED_CHAIN_COUNT = 8


class CompletedRun(NamedTuple):
    """A `run` of `kernel` that has all its draws. Its chains ran on `sampled`, with the executor `placement`."""

    run: SamplerRun
    kernel: Kernel
    sampled: Kernel
    placement: str
    transport: Transport | None


class FailedRun(NamedTuple):
    """The `problem` that prevented a run, and a `template` fit with the names and shapes that it would have had."""

    problem: str
    template: Fit


def build_fit(outcome: CompletedRun | FailedRun, continuation: Continuation | None = None) -> Fit:
    """Return the `Fit` of a run, with draws of any marginalized parameters. A failed run has NaN draws."""
    if isinstance(outcome, FailedRun):
        return Fit(
            {name: np.broadcast_to(np.nan, array.shape) for name, array in outcome.template.items()},
            {
                name: np.broadcast_to(np.nan if array.dtype == float else array.dtype.type(0), array.shape)
                for name, array in outcome.template.stats.items()
            },
            parameters=outcome.template.parameters,
            known_problems=(outcome.problem,),
        )
    run, kernel, sampled, placement, transport = outcome
    draws = dict(run.draws)
    log_jacobian = draws.pop(LOG_JACOBIAN_KEY, 0.0)
    stats, gradient_calls = collect_statistics(run)
    # An extension starts at a later iteration, and so draws its effects from another stream.
    rng = np.random.default_rng([run.seed, run.warmup.iteration])
    draws, stats["log_density"] = restore_draws(kernel, sampled, draws, stats["log_density"] - log_jacobian, rng)
    settings = build_settings(run.options, kernel, sampled, transport)
    settings.update(
        warmup=run.warmup.iteration,
        target_accept=run.warmup.target_accept,
        metric=run.warmup.whitening.kind,
        placement=placement,
        sampler=run.options.sampler and run.options.sampler.name,
    )
    return Fit(
        draws,
        stats,
        gradient_calls=gradient_calls,
        parameters=list(kernel.parameters),
        kernel=kernel,
        settings=settings,
        superchains=run.options.superchains,
        known_problems=_check_float32_accuracy(outcome) if run.options.precision == "float32" else (),
        continuation=continuation,
    )


def build_settings(
    options: SamplerOptions, kernel: Kernel, sampled: Kernel, transport: Transport | None
) -> dict[str, Any]:
    """Return the `options` by name, and how the parameters of `kernel` were sampled."""
    return {field.name: getattr(options, field.name) for field in dataclasses.fields(options)} | {
        "integrated": list_integrated_parameters(kernel, sampled),
        "angles": list_angles(kernel.model),
        "transported": transport.forms if transport else {},
        "has_latent_blocks": bool(list_latent_blocks(sampled.model)),
    }


def _check_float32_accuracy(outcome: CompletedRun) -> list[str]:
    """Compare the chains' last gradients with float64. In whitened coordinates the difference is a bias in sds."""
    state = outcome.run.get_current_state()
    chains = state.chains.state
    position = state.whitening.unwhiten_position(chains.position[:_CHECKED_CHAIN_COUNT])

    def compute_gradient(precision: str) -> np.ndarray:
        target = Placement(vectorized=False).get_target(outcome.sampled.unconstrained(), precision, outcome.transport)
        return state.whitening.whiten_points(position, -compute_values_and_gradients(target, position)[1])[1]

    # A user's sampler does not update the gradient in the chains' state.
    actual = compute_gradient("float32") if outcome.run.options.sampler else chains.gradient[:_CHECKED_CHAIN_COUNT]
    error = np.abs(actual - compute_gradient("float64")).mean(axis=0).max()
    if error <= _MAX_FLOAT32_ERROR:
        return []
    return [
        f'precision="float32" changes the gradient by the equivalent of {error:.2g} posterior sds, so the draws may be '
        'biased. Use precision="float64", or centre and scale the data.'
    ]
