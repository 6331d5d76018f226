"""Independent draws from a kernel whose parameters are all discrete, which needs no Markov chain."""

import numpy as np

from logdens.core.errors import ImproperError, format_names
from logdens.marginalization.automatic import list_integrated_parameters
from logdens.marginalization.marginalize import add_effect_draws
from logdens.model.kernel import Kernel
from logdens.results.fit import Fit
from logdens.sampling.options import SamplerOptions


def sample_exactly(kernel: Kernel, options: SamplerOptions) -> Fit:
    """Return `options.chains` times `options.draws` exact draws. Raises `ImproperError` if the sum is 0 or NaN."""
    if not np.isfinite(log_z := kernel()):
        raise ImproperError(
            f"The sum over {format_names(kernel.model.discrete_names)} has the logarithm {log_z}, so there is no "
            "posterior. Look for data that are impossible under every value."
        )
    shape = options.chains, max(options.draws, int(np.ceil((options.min_ess or 0) / options.chains)))
    log_density = np.full(shape, log_z)
    # The first array only gives the shape of the batch.
    draws = dict(add_effect_draws(kernel, {"": log_density}, options.create_rng()))
    draws |= {
        name: np.broadcast_to(value, shape + np.shape(value))
        for name, value in kernel.unconstrained().constrain([]).items()
    }
    del draws[""]
    settings: dict[str, object] = {"seed": options.seed, "chains": shape[0], "draws": shape[1], "is_exact": True}
    settings["integrated"] = list_integrated_parameters(kernel, kernel.summed)
    return Fit(
        draws, {"log_density": log_density}, parameters=kernel.structure.parameters, kernel=kernel, settings=settings
    )
