"""Whether `sample` tempers, and what a fit must report if it does not."""

from dataclasses import replace

from logdens.results.fit import Fit
from logdens.sampling.options import OptionError, SamplerOptions
from logdens.sampling.tempering.posterior import SampledPosterior
from logdens.sampling.tempering.relabelling import describe_relabelling

# The dense matrices of the moves and the modes take time and memory in proportion to the square of the dimension.
MAX_DIM = 1000


def explain_no_tempering(options: SamplerOptions, dim: int, **chain_options: object) -> str | None:
    """Return why tempering is ruled out, with the fix, or None. `chain_options` apply only to Markov chains.

    Raises `OptionError` if tempering is both required and ruled out.
    """
    reason = None
    if options.tempering is False:
        reason = "Omit tempering=False."
    elif dim > MAX_DIM:
        reason = (
            f"Tempering takes at most {MAX_DIM:,} coordinates, and the model has {dim:,}. Constrain it to one mode."
        )
    elif names := [name for name, value in chain_options.items() if value is not None]:
        reason = f"Tempering cannot use {names[0]}=, which applies to Markov chains. Omit it."
    if reason and options.tempering is True:
        raise OptionError(reason)
    return reason


def temper_posterior(posterior: SampledPosterior, options: SamplerOptions, progress: bool | None = None) -> Fit:
    """Return a fit by tempered SMC. Raises `TemperingError` if no path reaches the posterior."""
    # BlackJAX is slow to import.
    from logdens.sampling.tempering.sampler import run_tempering

    return run_tempering(posterior, options, progress)


def report_known_modes(fit: Fit, posterior: SampledPosterior, advice: str | None) -> Fit:
    """Return the `fit` of Markov chains, with a problem that includes `advice` if `posterior` has several modes."""
    if not posterior.is_multimodal():
        return fit
    search = posterior.search_modes()
    count = f"{'' if search.is_complete else 'at least '}{len(search.significant_modes)}"
    sentences = [
        f"The posterior has {count} modes, and Markov chains do not estimate their weights reliably.",
        advice,
        describe_relabelling(posterior.search_target, search),
    ]
    return replace(fit, known_problems=[*fit.known_problems, " ".join(filter(None, sentences))])
