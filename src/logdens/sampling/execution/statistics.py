"""The statistics of a completed run, as `fit.stats` reports them."""

import numpy as np

from logdens.sampling.execution.packing import unpack_statistics
from logdens.sampling.execution.run import SamplerRun


def collect_statistics(run: SamplerRun) -> tuple[dict[str, np.ndarray], int]:
    """Return the statistics of the kept iterations, each `(chains, draws)`, and the run's gradient evaluations."""
    thin = run.options.thin
    potential, info = unpack_statistics(run.statistics)
    stats = {
        "diverging": info.diverging,
        "energy": info.energy,
        "step_size": info.step_size,
        "num_steps": info.num_steps,
        "accept_prob": info.accept_prob,
        "log_density": -potential,
    }
    if thin > 1:
        stats = {name: array[:, thin - 1 :: thin].copy() for name, array in stats.items()}
        # Thinning must not hide a divergence, so one in a discarded iteration marks the next draw.
        stats["diverging"] = info.diverging.reshape(run.options.chains, -1, thin).any(axis=2)
    if transition := run.options.get_external_transition(run.target.dim):
        stats = {name: array for name, array in stats.items() if name not in transition.missing_statistics}
    return stats, run.warmup.gradient_calls + int(info.num_steps.sum())
