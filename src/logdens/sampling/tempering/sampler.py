"""A `Fit` by tempered SMC. Importing this module imports BlackJAX."""

import itertools
import math

import numpy as np

from logdens.core.devices import get_host_device, has_accelerator
from logdens.core.tables import format_count
from logdens.marginalization.automatic import restore_draws
from logdens.marginalization.marginalize import estimate_marginalization_error
from logdens.model.draws import map_draws
from logdens.optimization.starting_points import draw_prior_starts
from logdens.reparameterization.composition import LOG_JACOBIAN_KEY, standardize_points
from logdens.results.fit import Fit
from logdens.results.problems import ESS_SUFFICIENT
from logdens.sampling.execution.blas import limit_blas_threads
from logdens.sampling.execution.placement import Placement
from logdens.sampling.execution.progress import ProgressBar
from logdens.sampling.fit_builder import build_settings
from logdens.sampling.options import SamplerOptions
from logdens.sampling.tempering.estimation import RUN_COUNT, PosteriorEstimate, estimate_posterior
from logdens.sampling.tempering.mover import ParticleMover
from logdens.sampling.tempering.paths import GlobalStart, create_prior_start, create_reference_start
from logdens.sampling.tempering.planning import TemperingPlan, plan_paths
from logdens.sampling.tempering.posterior import SampledPosterior
from logdens.sampling.tempering.relabelling import describe_relabelling

# A wide reference is fitted to this many initial points.
_START_COUNT = 64
# Runs target an ESS of this multiple of the required one, since the estimate of an ESS from their scatter is noisy.
_ESS_MARGIN = 2.0
# The error of integrated effects is averaged over this many draws.
_INNER_POINT_COUNT = 50
# The summary lists the probabilities of at most this many modes.
_MAX_LISTED_COUNT = 6


def run_tempering(posterior: SampledPosterior, options: SamplerOptions, progress: bool | None = None) -> Fit:
    """Sample `posterior` by tempered SMC, in float64. Raises `TemperingError` if no path reaches it."""
    rng, search, placement = options.create_rng(), posterior.search_modes(), _choose_placement(posterior, options)
    min_ess = _ESS_MARGIN * (options.min_ess or min(ESS_SUFFICIENT, options.chains * options.draws / 10))
    draw_count = max(options.draws, math.ceil(2 * min_ess / options.chains) if options.min_ess else 0)
    start = _create_global_start(posterior, placement, rng)
    mover = ParticleMover(start.density, posterior.search_target.dim, placement)
    with limit_blas_threads(1), ProgressBar(progress, "stage") as bar:
        stages = itertools.count(1)

        def report_pilot() -> None:
            if (completed := next(stages)) == 1:
                bar.restart_delay()
            # The number of stages is unknown, which tqdm shows for a total of 0.
            bar.report_progress("Tuning", completed, 0)

        plan = plan_paths(mover, posterior.search_target, start, search, rng, report_pilot)
        estimate = estimate_posterior(
            mover,
            plan,
            (options.chains, draw_count * options.thin),
            min_ess,
            rng,
            lambda completed, total: bar.report_progress("Tempering", completed, total),
        )
    estimate = estimate._replace(
        **{name: getattr(estimate, name)[:, :: options.thin] for name in ("position", "log_density", "run")}
    )
    kernel, sampled = posterior.kernel, posterior.sampled
    draws = map_draws(posterior.search_target.constrain, estimate.position)
    log_density = estimate.log_density - draws.pop(LOG_JACOBIAN_KEY, 0.0)
    draws, log_density = restore_draws(kernel, sampled, draws, log_density, rng)
    points = estimate.position.reshape(-1, estimate.position.shape[-1])
    inner_errors = estimate_marginalization_error(sampled, points[:: -(-len(points) // _INNER_POINT_COUNT)])
    error = estimate.error + (0.0 if inner_errors is None else float(inner_errors.mean()))
    relabelling = describe_relabelling(posterior.search_target, plan.search)

    settings = build_settings(options, kernel, sampled, posterior.transport)
    settings.update(
        draws=draw_count,
        precision="float64",
        placement="vectorized" if placement.vectorized else "threads",
        tempered={
            "log_z": estimate.log_z,
            "error": error,
            "runs": RUN_COUNT,
            "particles": estimate.particle_count,
            "mode_weights": sorted(estimate.mode_weights.tolist(), reverse=True),
            "notes": list(filter(None, [_describe_run(plan, start, estimate), relabelling])),
        },
    )
    advice = relabelling or "Take more draws, which adds particles, or narrow the priors or constrain the parameters."
    return Fit(
        draws,
        {"log_density": log_density, "run": estimate.run},
        gradient_calls=plan.search.gradient_calls + mover.gradient_calls,
        parameters=list(kernel.parameters),
        kernel=kernel,
        settings=settings,
        known_problems=[f"Tempering gave imprecise weights for the modes: {estimate.failure}. {advice}"]
        if estimate.failure
        else [],
    )


def _choose_placement(posterior: SampledPosterior, options: SamplerOptions) -> Placement:
    """Thousands of particles fill an accelerator even where a few chains would run faster on the host."""
    if options.placement == "threads":
        return Placement(False, chain_device=get_host_device())
    mesh = posterior.placement.mesh
    return Placement(mesh is not None or options.placement == "vectorized" or has_accelerator(), mesh)


def _create_global_start(posterior: SampledPosterior, placement: Placement, rng: np.random.Generator) -> GlobalStart:
    density, transport = posterior.sampled.unconstrained(), posterior.transport
    # A transport map standardizes the posterior, and distorts the prior.
    if transport is None and (start := create_prior_start(density.model, rng)):
        return start
    points = draw_prior_starts(density.model, _START_COUNT, rng)
    with np.errstate(all="ignore"):
        points = standardize_points(density.model, transport, points) if transport else points
    return create_reference_start(placement.get_target(density, "float64", transport), points)


def _describe_run(plan: TemperingPlan, start: GlobalStart, estimate: PosteriorEstimate) -> str:
    origins = []
    if weights := sorted(estimate.mode_weights, reverse=True):
        listed = ", ".join(f"{weight:.2g}" for weight in weights[:_MAX_LISTED_COUNT])
        suffix = f" (probabilities {listed}{', ...' * (len(weights) > _MAX_LISTED_COUNT)})"
        origins.append(format_count(len(weights), "mode") + suffix * (len(weights) > 1))
    if plan.global_pilot:
        origins.append("the prior" if start.prior_model else "a wide reference")
    return (
        f"Sampled by tempered SMC from {' and '.join(origins)}, in {RUN_COUNT} independent runs of "
        f"{estimate.particle_count:,} particles. fit.evidence has log Z."
    )
