"""Log Z from posterior draws, by bridge sampling (Meng and Wong, 1996) with warp III (Meng and Schilling, 2002).

The first half of each chain fits a normal proposal. The second half and as many proposal draws make the bridge. Several
modes divide the space into cells, and each cell gets its own bridge.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy import special

from logdens.core.errors import DataError, ImproperError, ModelError, NormalizationError
from logdens.core.options import create_generator
from logdens.core.precision import in_float64
from logdens.core.tables import Table, Tabular, format_count, format_rounded
from logdens.evidence.bridge_cells import MIN_DRAWS, ModeCell, divide_draws
from logdens.evidence.bridge_censoring import impute_censored
from logdens.evidence.bridge_proposal import BridgeProposal, fit_proposal
from logdens.marginalization.automatic import select_sampled_kernel
from logdens.marginalization.marginalize import estimate_marginalization_error
from logdens.model.draws import DrawsLike, get_parameter_shapes, validate_draws
from logdens.model.kernel import Kernel, require_kernel
from logdens.model.target import Target
from logdens.optimization.improper import diagnose_improper_posterior
from logdens.reparameterization.composition import standardize_points
from logdens.results.diagnostics import are_many_and_short, mcse_mean, split_rhat
from logdens.results.provenance import require_same_posterior
from logdens.sampling.execution.placement import Placement
from logdens.sampling.options import SamplerOptions
from logdens.sampling.sample import choose_transport
from logdens.sampling.tempering.posterior import SampledPosterior
from logdens.tracing.batch_evaluation import evaluate_at_points

MIN_LENGTH = 20
# The standard error comes from a linearization. Beyond this, too few draws overlap for it to hold.
MAX_ERROR = 0.2
# Chains that disagree by more than this have not shown the relative mass of the regions that they visit.
MAX_RHAT = 1.1
# Correct draws disagree with the kernel by this many standard errors less than once in ten thousand times.
MAX_Z_SCORE = 5.0
_BLOCK_VALUES = 2**21
# The error of integrated effects is averaged over this many draws.
_INNER_POINTS = 50


@dataclass(frozen=True, eq=False, repr=False)
class Bridge(Tabular):
    """`log_z` with one standard `error`. `overlap`, from 0 to 1, is how closely the proposal matched the posterior."""

    kernel: Kernel
    log_z: float
    error: float
    overlap: float

    def _build_table(self) -> Table:
        title = (
            f"Bridge sampling: log Z = {format_rounded(self.log_z, self.error)} ± {self.error:.2g} (one standard error)"
        )
        return Table([""], [], title, [f"The proposal's overlap with the posterior is {self.overlap:.2f}."])


@in_float64
def bridge(kernel: Kernel, draws: DrawsLike, *, seed: int | None = 0) -> Bridge:
    """Estimate log Z in any dimension from posterior draws.

    It works in the coordinates that `sample` uses, with effects integrated out or standardized, and covers every mode
    that the mode search or the draws reach.

    Args:
        kernel: The kernel to integrate.
        draws: A `Fit` of this model and these data, or a mapping of `(chains, draws, ...)` arrays from any sampler.
        seed: Seeds the draws from the proposal.

    Returns:
        `log_z` with one standard `error`, which allows for autocorrelation.

    Raises:
        DataError: `draws` are too few, or are a `Fit` of another model or other data.
        ImproperError: The posterior is improper.
        NormalizationError: The proposal overlaps the posterior too little, the chains disagree, or the draws do not
            follow this kernel; the error then carries the estimate. Or the draws miss a known mode.
    """
    rng = create_generator(seed)
    require_same_posterior(draws, require_kernel(kernel, "bridge"), "bridge")
    sampled = select_sampled_kernel(kernel)
    if not (density := sampled.unconstrained()).dim:
        return Bridge(kernel, float(sampled()), 0.0, 1.0)
    arrays = validate_draws(draws, get_parameter_shapes(density.target))
    z = _unconstrain_draws(sampled, arrays, rng)
    if reason := diagnose_improper_posterior(sampled, arrays):
        raise ImproperError(reason)
    transport = choose_transport(density, SamplerOptions(seed=0))
    posterior = SampledPosterior(kernel, sampled, transport, Placement(vectorized=False))
    target, points = posterior.search_target, z.reshape(-1, density.dim)
    standardized = standardize_points(density.model, posterior.transport, points) if posterior.transport else points
    cells = divide_draws(posterior, standardized.reshape(z.shape))
    estimates = [_estimate_cell(target, cell, rng) for cell in cells.sampled]
    log_masses, errors, overlaps, _, _ = zip(*estimates, strict=True)
    weights = special.softmax(log_masses)
    log_z = float(special.logsumexp(log_masses)) + cells.log_correction
    error, overlap = math.hypot(*weights * errors, cells.correction_error), float(weights @ overlaps)

    def build_error(reason: str) -> NormalizationError:
        return NormalizationError(f"Bridge sampling cannot be trusted here: {reason}", log_z, error)

    if (rhat := np.max([estimate.rhat for estimate in estimates], axis=0)).max() > MAX_RHAT:
        raise build_error(
            f"{density.names[rhat.argmax()]!r} has an R-hat of {rhat.max():.2f}. Run the chains until they mix."
        )
    if not error <= MAX_ERROR:
        raise build_error(
            f"the overlap of the posterior with a normal proposal is only {overlap:.2g}. Take more draws, write "
            "hierarchical effects as scale * z, or remove them with ld.marginalize."
        )
    if (z_score := max(estimate.z_score for estimate in estimates)) > MAX_Z_SCORE:
        raise build_error(
            f"the draws disagree with this kernel's density by {z_score:.0f} standard errors. They come from another "
            "model or other data, or from a sampler that is biased."
        )
    inner_errors = estimate_marginalization_error(sampled, points[:: len(points) // _INNER_POINTS])
    return Bridge(kernel, log_z, error + (0.0 if inner_errors is None else float(inner_errors.mean())), overlap)


class _CellEstimate(NamedTuple):
    """The results of `_solve_bridge` for one cell, and the R-hat of each coordinate there."""

    log_mass: float
    error: float
    overlap: float
    z_score: float
    rhat: np.ndarray


def _estimate_cell(target: Target, cell: ModeCell, rng: np.random.Generator) -> _CellEstimate:
    z, half = cell.draws, cell.draws.shape[1] // 2
    proposal = fit_proposal(z[:, :half], target.names)
    bridge_draws = z[:, half:].reshape(-1, target.dim)
    at_draws, at_proposals = [], []
    for block in np.array_split(bridge_draws, math.ceil(bridge_draws.size / _BLOCK_VALUES)):
        at_draws.append(_compute_log_ratios(target, cell, proposal, block, is_posterior=True))
        proposed = proposal.sample(len(block), rng)
        at_proposals.append(_compute_log_ratios(target, cell, proposal, proposed, is_posterior=False))
    solution = _solve_bridge(np.concatenate(at_draws).reshape(len(z), -1), np.concatenate(at_proposals))
    rhat = np.ones(target.dim) if are_many_and_short(*z.shape[:2]) else np.nan_to_num(split_rhat(z))
    return _CellEstimate(*solution, rhat)


def _unconstrain_draws(kernel: Kernel, arrays: dict[str, np.ndarray], rng: np.random.Generator) -> np.ndarray:
    chains, length = next(iter(arrays.values())).shape[:2]
    if chains * length < MIN_DRAWS or length < MIN_LENGTH:
        raise DataError(
            f"Bridge sampling needs {MIN_DRAWS} draws in chains of at least {MIN_LENGTH}, but got "
            f"{format_count(chains, 'chain')} of {length}. Draws are shaped (chains, draws, ...)."
        )
    density = kernel.unconstrained()
    try:
        z = density.unconstrain(arrays)
    except ModelError as error:
        raise DataError(f"The draws are not of this kernel. {error} Pass constrained values.") from error
    if (is_undefined := np.isnan(z).any(axis=(0, 1))).any():
        raise DataError(
            f"Some draws of {density.names[is_undefined.argmax()]!r} have no unconstrained value, because several "
            "elements have rounded onto one bound. Use ld.normalize, or declare the parameter on a log or logit scale."
        )
    return impute_censored(density, z.reshape(-1, density.dim), rng).reshape(z.shape)


def _compute_log_ratios(
    target: Target, cell: ModeCell, proposal: BridgeProposal, points: np.ndarray, is_posterior: bool
) -> np.ndarray:
    """The log of the density in `cell`, averaged with its mirror image to remove skew, over the proposal's density."""
    pairs = np.concatenate([points, 2 * proposal.mean - points])
    values = evaluate_at_points(target.log_density, pairs)
    direct, mirrored = np.split(np.where(np.isnan(values) | ~cell.contains_points(pairs), -np.inf, values), 2)
    if is_posterior and not np.isfinite(direct).all():
        raise DataError("The kernel is zero or undefined at some draws, so they come from another model or other data.")
    return np.logaddexp(direct, mirrored) - math.log(2) - proposal.log_density(points)


def _solve_bridge(at_draws: np.ndarray, at_proposals: np.ndarray) -> tuple[float, float, float, float]:
    """Log Z, its standard error, the overlap, and the draws' z-score, from `(chains, draws)` and `(n,)` ratios."""
    from scipy.optimize import brentq

    offset = float(np.median(at_draws))
    at_draws, at_proposals = at_draws - offset, at_proposals - offset
    # The optimal bridge weighs the two samples by their effective sizes.
    mcse = float(mcse_mean(special.expit(-at_draws)))
    log_size_ratio = (
        math.log(np.clip(special.expit(-at_draws).var() / mcse**2 / at_draws.size, 1e-3, 1)) if mcse > 0 else 0.0
    )

    def compute_weights(log_z: float) -> tuple[np.ndarray, np.ndarray]:
        return special.expit(log_z - at_draws - log_size_ratio), special.expit(
            at_proposals - log_z + log_size_ratio
        ) / math.exp(log_size_ratio)

    def compute_residual(log_z: float) -> float:
        draw_weights, proposal_weights = compute_weights(log_z)
        return float(draw_weights.mean() - proposal_weights.mean())

    if not np.isfinite(at_proposals.max()):
        return offset, math.inf, 0.0, 0.0
    ratios = np.append(at_draws, at_proposals.max())
    # Each term is within 1e-17 of its limit 40 beyond the outermost ratio.
    log_z = brentq(compute_residual, ratios.min() - 40, ratios.max() + 40, xtol=1e-13, maxiter=5000)
    draw_weights, proposal_weights = compute_weights(log_z)
    mean_weight = draw_weights.mean()
    if not mean_weight > 1e-100:
        return offset + log_z, math.inf, 0.0, 0.0

    def compute_standard_error(draw_factor: np.ndarray | float, proposal_factor: np.ndarray | float) -> float:
        return math.sqrt(
            mcse_mean(draw_weights * draw_factor) ** 2
            + np.var(proposal_weights * proposal_factor) / proposal_weights.size
        )

    # Both weighted samples follow one density, so they must agree on the mean of any function: here, of the weights.
    weighted_mean = np.mean(draw_weights**2) / mean_weight
    factors = draw_weights - weighted_mean, special.expit(log_z - at_proposals - log_size_ratio) - weighted_mean
    z_score = abs(np.mean(proposal_weights * factors[1])) / (compute_standard_error(*factors) + 1e-9 * mean_weight)
    return (
        offset + log_z,
        compute_standard_error(1, 1) / mean_weight,
        min(1.0, mean_weight * (1 + math.exp(log_size_ratio))),
        z_score,
    )
