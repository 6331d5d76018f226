"""The scheduling of quadrature rules, and the combination of their estimates into one result with an error bound."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from logdens.quadrature.integrand import IntegralEstimate
from logdens.quadrature.nonfinite_regions import bound_lost_mass
from logdens.quadrature.rules import IntegrationProblem, RuleConfig

# The largest error that is returned, unless the caller's `tol` allows more.
MAX_ACCEPTED_ERROR = 1e-2
# The budgets on which interleaved rules run before their full budget.
_INTERLEAVED_BUDGETS = (3e5, 2.2e6)
# The most evaluations in a trial, after which a rule is compared with its `abandon_error`.
_MAX_TRIAL_EVALUATIONS = 2e5
# A retry multiplies the budget by this, and is not attempted for errors above this.
_RETRY_BUDGET_FACTOR, _MAX_RETRY_ERROR = 4, 30 * MAX_ACCEPTED_ERROR


@dataclass(frozen=True, eq=False)
class QuadratureResult:
    """Log Z followed by each factor's expectation, their errors, and the rule that gave log Z.

    `nonfinite_point` is a point where the density could not be computed, if that accounts for much of the error.
    `log_z_lower_bound` is the largest lower bound on log Z that any rule has given.
    """

    value: np.ndarray
    error: np.ndarray
    config: RuleConfig | None = None
    evaluation_count: int = 0
    nonfinite_point: np.ndarray | None = None
    log_z_lower_bound: float = -np.inf

    def meets_tolerance(self, tolerance: np.ndarray) -> bool:
        """Whether each integral diverges or is within its `tolerance`, which is relative for expectations above 1."""
        scales = np.append(1, np.maximum(1, np.abs(self.value[1:])))
        return bool(((self.error <= tolerance * scales) | np.isnan(self.value)).all())


def compute_integral(problem: IntegrationProblem, configs: Sequence[RuleConfig]) -> QuadratureResult:
    """Run the rules of `configs` in order, until the result meets `problem.tolerance` or the budget is exhausted.

    The errors of the result include rounding, and the mass where the integrand could not be computed.
    """
    region, integrand = problem.region, problem.integrand
    tolerance = np.maximum(problem.tolerance - region.rounding_error, 4 * region.rounding_error)
    best = _schedule_rules(problem._replace(tolerance=tolerance), configs)

    lost_mass, nonfinite_point = bound_lost_mass(region.density, integrand, region.transforms)
    lost_mass *= np.exp(region.log_reference - best.value[0]) if np.isfinite(best.error[0]) else 1
    magnitudes = np.append(0, np.abs(best.value[1:]))
    error = best.error + lost_mass + magnitudes * lost_mass[0] + region.rounding_error * (1 + magnitudes)
    nonfinite_point = nonfinite_point if lost_mass[0] > min(MAX_ACCEPTED_ERROR, 0.1 * best.error[0]) else None
    return QuadratureResult(
        best.value, np.fmin(error, np.inf), best.config, integrand.evaluation_count, nonfinite_point
    )


def _schedule_rules(problem: IntegrationProblem, configs: Sequence[RuleConfig]) -> QuadratureResult:
    region, integrand, tolerance, _ = problem
    best = QuadratureResult(np.zeros(integrand.size), np.full(integrand.size, np.inf))
    # Each factor costs about as much as 1/64 of an evaluation of the density.
    budget = region.budget / (1 + integrand.size / 64)

    interleaved = [config for config in configs if config.is_interleaved]
    is_loose = bool(interleaved) and all(tolerance[0] > config.reach / 2 for config in interleaved)
    small_budgets = [size for size in _INTERLEAVED_BUDGETS if is_loose and size < budget / 2]
    schedule = [(config, size) for size in small_budgets for config in interleaved]
    schedule += [(config, budget) for config in configs if not config.is_fallback]
    for config, size in schedule:
        if not best.meets_tolerance(tolerance if small_budgets else np.maximum(tolerance, config.reach)):
            best = _run_rule(config, problem, size, best)
    for config in configs:
        # A fallback is run to meet a tolerance within its reach, or else to prevent a failure.
        if config.is_fallback and best.error[0] > (
            tolerance[0] if tolerance[0] > config.reach else MAX_ACCEPTED_ERROR / 3
        ):
            best = _run_rule(config, problem, budget, best)

    if region.allow_retry and best.config is not None:
        acceptable_error = MAX_ACCEPTED_ERROR * best.config.retry_fraction
        retry = problem._replace(tolerance=np.maximum(tolerance, acceptable_error))
        is_marginal = ((best.error > acceptable_error) & (best.error < _MAX_RETRY_ERROR)).any()
        if is_marginal and not best.meets_tolerance(retry.tolerance):
            best = _run_rule(best.config, retry, _RETRY_BUDGET_FACTOR * budget, best)
    return best


def _run_rule(
    config: RuleConfig, problem: IntegrationProblem, budget: float, best: QuadratureResult
) -> QuadratureResult:
    """`best`, merged with the last estimate of one rule."""
    region, integrand, tolerance, switching_functions = problem
    if config.requires_smoothness and switching_functions is not None:
        return best
    trial_end = integrand.evaluation_count + max(min(budget / 20, _MAX_TRIAL_EVALUATIONS), 12 * region.dim**3)
    merged = best
    for value, error in config.rule(problem, budget * config.budget_fraction):
        estimate = IntegralEstimate(value, config.error_inflation * error)
        merged = merge_results(best, _normalize_estimate(estimate, region.log_reference, config))
        is_abandoned = integrand.evaluation_count > trial_end and merged.error[0] > config.abandon_error
        if merged.meets_tolerance(tolerance) or is_abandoned:
            break
    return merged


def _normalize_estimate(estimate: IntegralEstimate, log_reference: float, config: RuleConfig) -> QuadratureResult:
    """Log Z and the expectations, from the integrals of the density and of its products with the factors."""
    mass, mass_error = estimate.value[0], estimate.error[0]
    values = estimate.value / mass
    errors = (estimate.error + np.abs(values) * mass_error) / (mass - mass_error)
    values[0], errors[0] = log_reference + np.log(mass), -np.log1p(-mass_error / mass)
    if not 0 <= mass_error < mass < np.inf:
        errors[:] = np.inf
        values = np.where(np.isnan(estimate.value), np.nan, np.nan_to_num(values, posinf=0, neginf=0))
    return QuadratureResult(values, np.fmin(errors, np.inf), config)


def merge_results(old: QuadratureResult, new: QuadratureResult) -> QuadratureResult:
    """The more accurate of each pair of integrals. Inconsistent pairs get an error that covers both; NaN propagates."""
    is_better = new.error <= old.error
    difference, error = np.abs(new.value - old.value), np.minimum(old.error, new.error)
    error = np.where(difference > old.error + new.error, difference + np.maximum(old.error, new.error), error)
    value = np.where(np.isnan(difference), np.nan, np.where(is_better, new.value, old.value))
    # Rules can omit mass but cannot add any, so two that agree do not override one that has found more.
    lower_bound = float(np.fmax(old.log_z_lower_bound, new.value[0] - new.error[0]))
    error[0] = np.fmax(error[0], lower_bound - value[0])
    config = new.config if is_better[0] else old.config
    return QuadratureResult(value, np.where(np.isnan(difference), np.inf, error), config, log_z_lower_bound=lower_bound)
