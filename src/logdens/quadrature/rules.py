"""The protocol of a quadrature rule, and the table of each rule's reach and budget."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol

import numpy as np

from logdens.quadrature.hermite import MAX_PRODUCT_DIM, generate_hermite_estimates
from logdens.quadrature.integrand import IntegralEstimate, Integrand
from logdens.quadrature.iterated_quadrature import IteratedQuadrature
from logdens.quadrature.mixture import generate_mixture_estimates
from logdens.quadrature.region import IntegrationRegion
from logdens.quadrature.sobol import SobolProposal, TransformProposal, generate_sobol_estimates
from logdens.tracing.staging import Staged

MAX_DIM = 14
# The smallest errors that Sobol points usually attain: in log Z, and in the cdf of a marginal.
SOBOL_REACH, SOBOL_CDF_REACH = 1e-4, 5e-4


class IntegrationProblem(NamedTuple):
    """An `integrand` over a `region`, and the relative `tolerance` of each of its integrals.

    The zeros of `switching_functions`, if given, locate discontinuities of the integrand's factors.
    """

    region: IntegrationRegion
    integrand: Integrand
    tolerance: np.ndarray
    switching_functions: Staged | None = None


class QuadratureRule(Protocol):
    """A method of integration."""

    def __call__(self, problem: IntegrationProblem, budget: float) -> Iterator[IntegralEstimate]:
        """Yield successive estimates of `problem.integrand`, in about `budget` evaluations in total.

        Each error must bound the true error, and is infinite where the rule has no bound. A rule that cannot handle
        the problem yields nothing. The caller stops iterating once an estimate suffices, so work must be lazy.
        """


def integrate_by_hermite(problem: IntegrationProblem, budget: float) -> Iterator[IntegralEstimate]:
    region, integrand, tolerance, _ = problem
    growth_powers = 2 * (np.arange(integrand.size) > 0)
    return generate_hermite_estimates(
        integrand.compute_weighted_sum, region.grid_transforms, budget, growth_powers, tolerance[0]
    )


def integrate_by_panels(problem: IntegrationProblem, budget: float) -> Iterator[IntegralEstimate]:
    region, integrand, tolerance, factor_switching = problem
    switching_functions = region.switching_functions + ([] if factor_switching is None else [factor_switching])
    for result in IteratedQuadrature(integrand, region.transforms, switching_functions, budget).generate_passes(
        tolerance
    ):
        yield IntegralEstimate(result.value[:, 0], result.error[:, 0])


def integrate_by_sobol(problem: IntegrationProblem, budget: float) -> Iterator[IntegralEstimate]:
    return generate_sobol_estimates(problem.integrand, _build_transform_proposal(problem.region), budget)


def integrate_by_mixture(problem: IntegrationProblem, budget: float) -> Iterator[IntegralEstimate]:
    return generate_mixture_estimates(problem.integrand, problem.region.mixture, budget)


def _build_transform_proposal(region: IntegrationRegion) -> SobolProposal:
    return TransformProposal(region.adapted_transforms)


def _get_mixture_proposal(region: IntegrationRegion) -> SobolProposal:
    return region.mixture


@dataclass(frozen=True)
class RuleConfig:
    """A row of `RULES`: where a rule applies, and how it is scheduled.

    Attributes:
        name: The value of `Posterior.method`.
        rule: The method of integration.
        dims: The dimensions in which this row applies.
        budget_fraction: The fraction of an integral's budget that the rule receives.
        reach: The smallest error that the rule usually attains. It is skipped if the error is already smaller.
        abandon_error: The rule is stopped if the error in log Z exceeds this after a trial.
        error_inflation: The factor that multiplies the rule's errors.
        retry_fraction: A retry runs if an error exceeds this fraction of the largest acceptable error.
        requires_smoothness: It is skipped for discontinuous factors, and its success shows a smooth density.
        is_interleaved: For a loose tolerance, it runs on small budgets in turn with the others before its full budget.
        is_fallback: It is expensive to set up, and runs only after the others have failed.
        get_proposal: The proposal for sampled marginals of a density that this rule has integrated.
        proposal_omits_mass: That proposal may omit as much mass as the error in log Z.
    """

    name: str
    rule: QuadratureRule
    dims: range
    budget_fraction: float = 1.0
    reach: float = 0.0
    abandon_error: float = math.inf
    error_inflation: float = 1.0
    retry_fraction: float = 1 / 3
    requires_smoothness: bool = False
    is_interleaved: bool = False
    is_fallback: bool = False
    get_proposal: Callable[[IntegrationRegion], SobolProposal] = _build_transform_proposal
    proposal_omits_mass: bool = False


_LOW_DIMS, _HIGH_DIMS = range(1, MAX_PRODUCT_DIM + 1), range(MAX_PRODUCT_DIM + 1, MAX_DIM + 1)
_HERMITE = RuleConfig("Gauss-Hermite", integrate_by_hermite, _LOW_DIMS, requires_smoothness=True)
_SOBOL = RuleConfig("Sobol points", integrate_by_sobol, _LOW_DIMS[1:], budget_fraction=1 / 2, reach=SOBOL_REACH)
PANELS = RuleConfig("adaptive panels", integrate_by_panels, _LOW_DIMS)

# In each dimension, the rows that apply are tried in this order.
RULES = (
    replace(_HERMITE, budget_fraction=1 / 4, abandon_error=1e-3),
    PANELS,
    # A density on which the panels fail has thin, curved tails, whose mass Sobol points sample too rarely to measure.
    replace(_SOBOL, abandon_error=0.5, error_inflation=5),
    # In many dimensions either rule may be the first to meet a loose tolerance.
    replace(_HERMITE, dims=_HIGH_DIMS, abandon_error=3e-2, is_interleaved=True),
    replace(_SOBOL, dims=_HIGH_DIMS, abandon_error=0.1, is_interleaved=True),
    # The mixture takes seconds to fit, and gives at most three or four digits.
    RuleConfig(
        "adaptive mixture",
        integrate_by_mixture,
        range(2, MAX_DIM + 1),
        budget_fraction=1 / 2,
        reach=SOBOL_REACH,
        retry_fraction=0.8,
        is_fallback=True,
        get_proposal=_get_mixture_proposal,
        proposal_omits_mass=True,
    ),
)


def select_rules(dim: int, first: RuleConfig | None = None) -> list[RuleConfig]:
    """The rows of `RULES` that apply in `dim` dimensions, starting at `first` if it is given."""
    return [config for config in RULES[0 if first is None else RULES.index(first) :] if dim in config.dims]
