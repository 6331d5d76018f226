"""The normal approximation at the mode of the unconstrained density."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
from jax.typing import ArrayLike

from logdens.approximation.gaussian import IMPORTANCE_DRAWS, Gaussian
from logdens.core.errors import ModelError
from logdens.core.precision import in_float64
from logdens.core.tables import Table, format_rounded
from logdens.model.kernel import Kernel, require_kernel
from logdens.optimization.local_approximation import Mode
from logdens.optimization.mode_refinement import (
    find_candidate,
    verify_mode,
)
from logdens.optimization.mode_search import ModeSearch, search_modes
from logdens.results.diagnostics import get_pareto_limit, psis

if TYPE_CHECKING:
    import optax

# The covariance is dense: at this size it takes 128 MB, and its decomposition several seconds.
MAX_DIM = 4000
# Tails this heavy keep the weights that check log Z bounded for most posteriors.
_CHECKING_DF = 4.0
_STANDARD_ERRORS = 3.0
# If other modes hold more than this, their approximate masses do not bound the error.
_MAX_BOUNDED_MASS = 0.5


@dataclass(frozen=True, eq=False, repr=False)
class LaplaceApproximation(Gaussian):
    """The result of `laplace`. `log_z` is the log of the approximation's own integral."""

    log_z: float

    @cached_property
    def error(self) -> float:
        """The estimated error of `log_z`: its distance from an importance-sampling estimate, plus three of that
        estimate's standard errors and the effect of `missed_mass`. It is infinite where the importance weights cannot
        be trusted.
        """
        log_weights = self._compute_log_weights(_CHECKING_DF) - self.log_z
        if psis(log_weights)[1] > get_pareto_limit(IMPORTANCE_DRAWS) or self.missed_mass > _MAX_BOUNDED_MASS:
            return math.inf
        weights = np.exp(log_weights - log_weights.max())
        noise = weights.std() / weights.mean() / math.sqrt(len(weights))
        distance = abs(log_weights.max() + math.log(weights.mean()))
        return float(distance + _STANDARD_ERRORS * noise - math.log1p(-self.missed_mass))

    def _build_table(self) -> Table:
        return self._build_summary_table(
            f"Laplace approximation: log Z = {format_rounded(self.log_z, self.error)} ± {self.error:.2g}"
        )


@in_float64
def laplace(
    kernel: Kernel,
    optimizer: "optax.GradientTransformation | None" = None,
    *,
    init: Mapping[str, ArrayLike] | None = None,
    max_steps: int = 20_000,
) -> LaplaceApproximation:
    """Approximate the posterior by the normal that matches the mode and curvature of `kernel.unconstrained()`.

    That density includes the Jacobian, so its mode is not that of `optimize`, whose `optimizer`, `init` and
    `max_steps` it shares.

    Returns a `LaplaceApproximation` with `.sample(n, seed=)`, `.log_z` with its `.error`, and `.pareto_k`. Raises
    `ModelError` unless there is a finite, smooth mode in at most 4,000 dimensions. Without `init`, it also raises if
    other modes hold over 1% of the mass.
    """
    density = require_kernel(kernel, "laplace").unconstrained()
    if density.dim > MAX_DIM:
        raise ModelError(
            f"ld.laplace holds a dense covariance, for at most {MAX_DIM:,} coordinates, and this kernel has "
            f"{density.dim:,}. Use ld.advi or ld.sample, or remove group effects with ld.marginalize."
        )
    if not density.dim:
        return LaplaceApproximation(kernel, np.zeros(0), np.zeros(0), 0.0, float(kernel()))
    target = density.target
    source: Mapping[str, ArrayLike] | Mode | ModeSearch
    if init is None:
        search = search_modes(density)
        source = search.modes[0] if search.modes else search
    else:
        source = init
    mode = verify_mode(target, find_candidate(density, target, optimizer, source, max_steps), np.arange(target.dim))
    if not mode.is_smooth:
        raise ModelError(
            "The density has a kink or no curvature at its mode, as under a Laplace prior, so the Hessian there says "
            "nothing of the posterior's width. Use ld.normalize, ld.advi or ld.sample."
        )
    log_z = mode.value + mode.log_volume + target.dim / 2 * math.log(2 * math.pi)
    approximation = LaplaceApproximation(kernel, mode.position, mode.root, mode.log_volume, log_z)
    if init is None and (description := approximation.describe_missed_modes()):
        raise ModelError(f"{description} Use ld.sample or ld.normalize, or pass init= to approximate one mode alone.")
    return approximation
