"""`sample`: Markov chain Monte Carlo on one posterior."""

import functools

from jax.sharding import Mesh

from logdens.core.archive import PathLike
from logdens.core.devices import CORE_COUNT
from logdens.core.errors import ModelError
from logdens.core.precision import in_float64
from logdens.marginalization.automatic import select_sampled_kernel
from logdens.model.density import Density
from logdens.model.kernel import Kernel, require_kernel
from logdens.reparameterization.edge_detection import learn_edge_transport
from logdens.reparameterization.learning import CandidateCallback, learn_transport
from logdens.reparameterization.transport import Transport
from logdens.results.fit import Fit
from logdens.sampling.adaptation.metric import MetricEstimator
from logdens.sampling.exact_sampling import sample_exactly
from logdens.sampling.execution.blas import limit_blas_threads
from logdens.sampling.execution.checkpoint import Checkpoint
from logdens.sampling.execution.executors import ExecutorCache
from logdens.sampling.execution.memory import require_host_memory
from logdens.sampling.execution.placement import choose_placement, select_mesh
from logdens.sampling.execution.progress import ProgressBar
from logdens.sampling.execution.run import SamplerRun, start_run
from logdens.sampling.execution.sharding import DeviceSelection
from logdens.sampling.extension import collect_fits
from logdens.sampling.fit_builder import CompletedRun
from logdens.sampling.initialization import InitialValues, initialize_from_values, initialize_near_modes
from logdens.sampling.options import SamplerOptions
from logdens.sampling.tempering.errors import TemperingError
from logdens.sampling.tempering.posterior import SampledPosterior
from logdens.sampling.tempering.selection import explain_no_tempering, report_known_modes, temper_posterior
from logdens.sampling.transitions.external import SamplerFactory, wrap_sampler
from logdens.sampling.transitions.nuts import NutsTransition
from logdens.sampling.transitions.protocol import Transition


@in_float64
def sample(
    kernel: Kernel,
    *,
    seed: int | None = None,
    chains: int = 4,
    draws: int = 1000,
    warmup: int | None = None,
    target_accept: float | None = None,
    max_tree_depth: int = 10,
    metric: str = "auto",
    init: InitialValues | None = None,
    placement: str = "auto",
    devices: DeviceSelection | None = None,
    shard: str = "auto",
    precision: str = "float64",
    reparameterize: bool = True,
    tempering: bool | str = "auto",
    sampler: SamplerFactory | None = None,
    thin: int = 1,
    min_ess: float | None = None,
    checkpoint: PathLike | None = None,
    progress: bool | None = None,
) -> Fit:
    """Draw from a kernel's posterior with NumPyro's NUTS, or with another `sampler`.

    Args:
        kernel: The model, with all its data bound.
        seed: The same seed gives the same draws. By default a random one is used, and kept in `fit.settings`.
        chains: The number of chains.
        draws: The number of draws per chain, after warm-up.
        warmup: The number of warm-up iterations per chain. By default it is adaptive, up to 1,200.
        target_accept: The minimum target acceptance rate, strictly between 0 and 1. By default it is chosen from the
            posterior's shape.
        max_tree_depth: A trajectory takes fewer than `2**max_tree_depth` steps.
        metric: "auto", "diagonal", "low_rank" or "dense".
        init: Initial constrained values by parameter name: one dict, or one per chain. Each is a scalar or has the
            parameter's shape. Omitted parameters start at random.
        placement: "threads", "vectorized" or "auto", which uses threads on a CPU, and on an accelerator vectorizes
            the chains unless the host's threads would be faster.
        devices: "all", a count, or a list from `jax.devices()`.
        shard: What to split among `devices`: "chains", the data's "rows", or "auto", which splits the rows from
            100,000 per device.
        precision: "float64", or "float32" for the log-density and its gradient. The draws are float64 either way.
        reparameterize: Whether to integrate out latent parameters, such as group effects, or to sample them in
            standardized coordinates, where that helps. The draws are in the model's own parameters either way.
        tempering: "auto" uses tempered SMC in place of chains if several modes have mass, True always does, and False
            never. A tempered fit has `fit.evidence`. Chains on several known modes give a fit that is not `ok`.
        sampler: A function from a log-density to an object with `init(position)` and `step(key, state)`, such as
            `lambda log_density: blackjax.mala(log_density, 0.5)`. It replaces NUTS after warm-up, on whitened
            coordinates of shape `(log_density.dim,)` in which the posterior is roughly a standard normal.
        thin: Keep every `thin`-th iteration, so that each chain runs `draws * thin` after warm-up.
        min_ess: Continue beyond `draws` until each parameter has this bulk and tail ESS, up to 100,000 draws per chain.
        checkpoint: A file in which to save the run periodically, and from which to resume if it exists.
        progress: Whether to show a progress bar. By default it appears after 1.5 seconds.

    Returns:
        A `Fit` in which `fit[name]` is shaped `(chains, draws, ...)`, for each parameter and derived quantity.

    Raises:
        ModelError: `kernel` is not a `Kernel`, or has no free parameter.
        DataError: The log-density is not finite at `init`, or `checkpoint` holds another run or a damaged file.
        LogdensError: An option is invalid, no point with a finite log-density is found, or the run exceeds the memory.

    Warns:
        LogdensWarning: Transitions diverged, or the chains clearly disagree. `fit.ok` runs the full diagnostics.
    """
    if not require_kernel(kernel, "sample").parameters and kernel.model.discrete_names and sampler is None:
        return sample_exactly(kernel, SamplerOptions(seed, chains, draws, min_ess=min_ess))
    density = get_sampled_density(kernel)
    file = None if checkpoint is None else Checkpoint(checkpoint, density, init)
    seed = file.seed if file and seed is None else seed
    options = SamplerOptions(
        seed,
        chains,
        draws,
        warmup,
        target_accept,
        max_tree_depth,
        metric,
        placement,
        shard,
        precision,
        reparameterize,
        sampler=wrap_sampler(sampler),
        thin=thin,
        min_ess=min_ess,
        tempering=tempering,
    )
    mesh, transition = select_mesh(options, devices, seed), NutsTransition(options.max_tree_depth)
    fit = run_sampler(kernel, transition, options, init=init, mesh=mesh, checkpoint=file, progress=progress)
    fit.warn()
    return fit


@in_float64
def run_sampler(
    kernel: Kernel,
    transition: Transition,
    options: SamplerOptions,
    *,
    init: InitialValues | None = None,
    mesh: Mesh | None = None,
    checkpoint: Checkpoint | None = None,
    progress: bool | None = None,
) -> Fit:
    """Initialize, warm up and sample `kernel` with any `transition`. The keywords correspond to those of `sample`."""
    with limit_blas_threads(CORE_COUNT // options.chains):
        require_host_memory(get_sampled_density(kernel).target, options)
        select = functools.partial(select_sampled_kernel, kernel)
        sampled = checkpoint.select_kernel(select, options) if checkpoint else select(options.reparameterize)
        density = sampled.unconstrained()
        placement = choose_placement(density, options, mesh)
        executors = ExecutorCache(transition, options, placement)

        def start_compilation(candidate: Transport | None) -> None:
            if not placement.vectorized and options.tempering is not True:
                executors.get_executor(placement.get_target(density, options.precision, candidate))

        learn = functools.partial(choose_transport, density, options, start_compilation)
        transport = checkpoint.select_transport(learn) if checkpoint else learn()
        start_compilation(transport)
        posterior = SampledPosterior(kernel, sampled, transport, placement)
        advice = explain_no_tempering(options, density.dim, init=init, checkpoint=checkpoint, sampler=options.sampler)
        fit = None
        if options.tempering is True:
            fit = temper_posterior(posterior, options, progress)
        elif advice is None and posterior.is_multimodal():
            try:
                fit = temper_posterior(posterior, options, progress)
            except TemperingError as error:
                advice = str(error)
        if fit is None:
            fit = _run_chains(posterior, transition, options, executors, init, checkpoint, progress)
            fit = report_known_modes(fit, posterior, advice)
        executors.wait_until_compiled()
        return fit


def _run_chains(
    posterior: SampledPosterior,
    transition: Transition,
    options: SamplerOptions,
    executors: ExecutorCache,
    init: InitialValues | None,
    checkpoint: Checkpoint | None,
    progress: bool | None,
) -> Fit:
    density, transport, placement = posterior.sampled.unconstrained(), posterior.transport, posterior.placement
    target, search_target = placement.get_target(density, options.precision, transport), posterior.search_target
    estimator = MetricEstimator.from_target(search_target, options.metric)
    resumed_run = checkpoint and checkpoint.resume_run(target, transition, options, estimator)
    executor = executors.get_executor(target)

    def start_new_run() -> SamplerRun:
        rng, count = options.create_rng(), options.initial_point_count
        if init is None:
            points = initialize_near_modes(density, search_target, count, estimator, rng, transport)
        else:
            points = initialize_from_values(density, search_target, transport, init, options.chains, rng)
        return start_run(target, transition, options, estimator, points, rng, transport)

    with ProgressBar(progress, "it") as bar:
        run = resumed_run or start_new_run()
        executor.wait_until_compiled()
        bar.restart_delay()

        def report_and_save() -> None:
            total = run.warmup.iteration + run.length + (0 if run.is_sampling else options.draws * options.thin)
            label = "Sampling" if run.is_sampling else "Warm-up"
            bar.report_progress(label, run.warmup.iteration + run.completed_count, total)
            if checkpoint:
                checkpoint.save_if_due(run)

        outcome = CompletedRun(run, posterior.kernel, posterior.sampled, executor.name, transport)
        return collect_fits([outcome], executor, placement, report_and_save)[0]


def choose_transport(
    density: Density, options: SamplerOptions, on_candidate: CandidateCallback = lambda _: None
) -> Transport | None:
    """Return the transport map of a new run, or None to sample the model as written."""
    if not options.reparameterize:
        return None
    if transport := learn_transport(density, on_candidate):
        return transport
    on_candidate(None)
    return learn_edge_transport(density, choose_placement(density, options, None).get_search_target(density, None))


def get_sampled_density(kernel: Kernel) -> Density:
    """Return the unconstrained density of `kernel`. Raises `ModelError` if it has no free parameter."""
    density = kernel.unconstrained()
    if not density.dim and kernel.model.discrete_names:
        raise ModelError(
            "Every parameter is discrete, so there are no Markov chains to run. ld.sample(kernel) draws them exactly."
        )
    if not density.dim:
        raise ModelError("The kernel has no free parameter to sample. Declare one with ld.prior.")
    return density
