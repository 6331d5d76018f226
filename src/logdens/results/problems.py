"""The rules that say why a fit cannot be trusted, each as a sentence with its fix."""

import math
from collections.abc import Callable, Mapping

import numpy as np

from logdens.model.draws import Draws
from logdens.model.parameter_layout import get_element_names
from logdens.results.diagnostics import MIN_DRAWS, Diagnostics, are_many_and_short, nested_rhat, split_rhat

# The limits of Vehtari et al. (2021): under 100 effective draws a chain, R-hat and the ESS are themselves unreliable.
RHAT_LIMIT = 1.01
ESS_PER_CHAIN = 100
ESS_SUFFICIENT = 400
# The classic R-hat is noisier on skewed draws, so the automatic warning has a higher limit.
QUICK_RHAT_LIMIT = 1.05
# Below this, momentum resampling cannot carry a chain through the posterior's energy levels (Betancourt 2016).
BFMI_LIMIT = 0.3
# The E-BFMI of fewer energies than this is too noisy to judge.
BFMI_MIN_DRAWS = 100
# A few long trajectories are harmless; beyond this fraction, the limit on depth is what stops the chains from mixing.
MAX_SATURATED_FRACTION = 0.05


def get_rhat_limit(scalar_count: int) -> float:
    """1.01, widened beyond 100 quantities, among which chance alone would pass it: 1.02 for 10,000."""
    return 1 + (RHAT_LIMIT - 1) * max(1.0, math.log10(max(scalar_count, 1)) / 2)


def get_ess_limit(chains: int) -> int:
    """The smallest effective sample size that is accepted."""
    return min(ESS_SUFFICIENT, ESS_PER_CHAIN * chains)


def check_divergences(stats: Draws, settings: Mapping[str, object]) -> list[str]:
    """Any divergence means that part of the posterior may have been missed."""
    count = np.count_nonzero(stats.get("diverging", 0))
    if not count:
        return []
    advice = "Reduce the sampler's step size" if settings.get("sampler") else "Raise target_accept"
    has_latent_blocks = settings.get("has_latent_blocks", True)
    if has_latent_blocks and settings.get("reparameterize") is False:
        advice += ", or omit reparameterize=False if the model has group effects"
    elif has_latent_blocks and not (settings.get("transported") or settings.get("integrated")):
        advice += ". If one parameter sets the scale of others, write those in non-centred form or marginalize them"
    return [f"{count:,} of {stats['diverging'].size:,} transitions diverged, so the draws may be biased. {advice}."]


def check_trajectories(stats: Draws, max_tree_depth: int | None) -> list[str]:
    """Trajectories that were cut short, and energies that change too slowly."""
    problems = []
    if max_tree_depth is not None and "num_steps" in stats:
        fraction = np.mean(stats["num_steps"] >= 2**max_tree_depth - 1)
        if fraction > MAX_SATURATED_FRACTION:
            problems.append(
                f"{fraction:.0%} of transitions reached the maximum tree depth of {max_tree_depth}. Raise "
                "max_tree_depth, or rescale or reparameterize the model."
            )
    if "energy" in stats and stats["energy"].shape[1] >= BFMI_MIN_DRAWS:
        with np.errstate(all="ignore"):
            squared_jumps, variances = (
                np.mean(np.diff(stats["energy"]) ** 2, axis=1),
                np.var(stats["energy"], axis=1, ddof=1),
            )
            # The median chain, since among thousands some would fall below the limit by chance.
            bfmi = np.median(squared_jumps / variances)
        if bfmi < BFMI_LIMIT:
            problems.append(
                f"E-BFMI is {bfmi:.2f}, below {BFMI_LIMIT}: the chains cannot explore the tails. Reparameterize a "
                "funnel or a heavy tail."
            )
    return problems


def check_quick_rhat(parameters: Draws, superchains: int | None) -> list[str]:
    """Chains that clearly disagree, never moved, or left the finite numbers."""
    rhats = {
        name: nested_rhat(array, superchains) if superchains else split_rhat(array)
        for name, array in parameters.items()
    }
    problems = check_values({name: parameters[name] for name, rhat in rhats.items() if np.isnan(rhat).any()})
    return problems + _check_rhat(rhats, QUICK_RHAT_LIMIT, "Nested" if superchains else "Split")


def check_values(parameters: Draws) -> list[str]:
    """Draws that are not finite, or that are all the same."""
    if non_finite := [name for name, array in parameters.items() if not np.isfinite(array).all()]:
        return [f"Some draws of {non_finite[0]!r} are NaN or infinite. The posterior may be improper."]
    for name, array in parameters.items():
        # A simplex or a correlation matrix of size one is constant by definition.
        is_trivial = array.size == 0 or (array.shape[2:][-1:] == (1,) and (array == 1).all())
        if not is_trivial and array.size > array[0, 0].size and (array == array[0, 0]).all():
            return [f"Every draw of {name!r} is the same: the chains never moved. Look for a NaN or infinite gradient."]
    return []


def check_diagnostics(
    diagnostics: Mapping[str, Diagnostics], shape: tuple[int, int], superchains: int | None
) -> list[str]:
    """Rank-normalized R-hat and effective sample sizes that miss their limits, for `shape` chains and draws."""
    chains, length = shape
    if length < MIN_DRAWS and not are_many_and_short(chains, length):
        return [f"Chains of fewer than {MIN_DRAWS} draws are too short to diagnose. Take more draws."]
    rhats = {name: values.rhat for name, values in diagnostics.items()}
    limit = get_rhat_limit(sum(rhat.size for rhat in rhats.values()))
    problems = _check_rhat(rhats, limit, "Nested" if superchains else "Rank-normalized")
    sizes = _get_lower_ess(diagnostics)
    if lowest := _find_worst(sizes, lambda size: get_ess_limit(chains) - size):
        name, size, suffix = lowest
        problems.append(
            f"The effective sample size of {name} is only {size:.0f}, below {get_ess_limit(chains)}{suffix}. "
            "Take more draws, or reparameterize."
        )
    return problems


def find_lowest_ess(diagnostics: Mapping[str, Diagnostics]) -> tuple[str, float]:
    """The scalar with the lowest bulk or tail ESS, and that value. It is 1 if no scalar has one, as in stuck chains."""
    sizes = _get_lower_ess(diagnostics)
    lowest = _find_worst(sizes, np.reciprocal)
    return (lowest[0], float(lowest[1])) if lowest else (next(iter(sizes)), 1.0)


def check_min_ess(name: str, ess: float, min_ess: float, draw_count: int) -> list[str]:
    """A lowest `ess`, that of the scalar `name`, which is below the requested `min_ess`."""
    if ess >= min_ess:
        return []
    return [
        f"min_ess={min_ess:,.0f} was not reached: the effective sample size of {name} is {ess:,.0f} after "
        f"{draw_count:,} draws per chain, and it would take about {draw_count * min_ess / ess:,.0f}. Reparameterize, "
        "or raise chains or thin, or call fit.extend."
    ]


def _get_lower_ess(diagnostics: Mapping[str, Diagnostics]) -> dict[str, np.ndarray]:
    return {name: np.fmin(values.ess_bulk, values.ess_tail) for name, values in diagnostics.items()}


def _check_rhat(rhats: Draws, limit: float, kind: str) -> list[str]:
    if not (highest := _find_worst(rhats, lambda rhat: rhat - limit)):
        return []
    name, rhat, suffix = highest
    return [
        f"{kind} R-hat of {name} is {rhat:.3f}, above {limit:.4g}{suffix}: the chains disagree. Run them for "
        "longer, and look for several modes or a parameter that the data do not identify."
    ]


def _find_worst(values: Draws, excess: Callable[[np.ndarray], np.ndarray]) -> tuple[str, float, str] | None:
    """The scalar with the largest positive excess: its name, its value, and a suffix with how many others have one."""
    if not any((excess(array) > 0).any() for array in values.values()):
        return None
    flat = np.concatenate([array.ravel() for array in values.values()])
    index, other_count = int(np.nanargmax(excess(flat))), np.count_nonzero(excess(flat) > 0) - 1
    names = [label for name, array in values.items() for label in get_element_names(name, array.shape)]
    return names[index], flat[index], f" (as for {other_count:,} more)" if other_count else ""
