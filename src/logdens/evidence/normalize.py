"""The normalizing constant of a kernel, by quadrature."""

import numbers

import jax
import numpy as np
from scipy import special

from logdens.core.errors import DataError, ImproperError, NormalizationError, format_names
from logdens.core.precision import in_float64
from logdens.evidence.posterior import Posterior, validate_tolerance
from logdens.marginalization.automatic import select_sampled_kernel
from logdens.marginalization.latent_blocks import marginalize_latent_blocks
from logdens.marginalization.marginalize import estimate_marginalization_error
from logdens.model.density import Density
from logdens.model.kernel import Kernel, require_kernel
from logdens.optimization.mode_search import search_modes
from logdens.optimization.mode_transforms import find_mode_transforms
from logdens.quadrature.integrate import MAX_ACCEPTED_ERROR, QuadratureResult, compute_integral
from logdens.quadrature.region import IntegrationRegion
from logdens.quadrature.rules import MAX_DIM, IntegrationProblem, select_rules
from logdens.tracing.batch_evaluation import estimate_cost, select_device

# In one dimension four more digits cost only a few hundred evaluations.
_DEFAULT_TOLERANCE, _DEFAULT_TOLERANCE_1D = 1e-8, 1e-12
# The default budget is `_TOTAL_COST` over the cost of one evaluation: a few seconds on one core. It is clipped to
# these limits, of which the lower is multiplied by the square of the dimension.
_TOTAL_COST, _MIN_BUDGET, _MAX_BUDGET = 4e9, 2000, 4_000_000
# An explicit `tol` multiplies the default budget by this.
_EXPLICIT_TOLERANCE_FACTOR = 8
# Adaptive rules can resolve a funnel in up to this many dimensions.
_MAX_FUNNEL_DIM = 6


@in_float64
@np.errstate(all="ignore")
def normalize(kernel: Kernel, tol: float | None = None, *, budget: int | None = None) -> Posterior:
    """Integrate a kernel of up to 14 unconstrained parameters: log Z with a bound on its error, moments and marginals.

    Adaptive Gauss-Hermite is tried first, centred on each mode that a search from the prior's draws finds. Adaptive
    panels, Sobol points and an adaptive mixture are used where it converges too slowly. Returns a `Posterior`.

    If the kernel has more parameters, or its quadrature fails, its vectors of effects are first integrated out as by
    `marginalize`. Log Z is still that of `kernel`, and moments and marginals are those of the remaining parameters.

    `tol` is an absolute error in log Z that must be met. Without it the tolerance is 1e-8, or 1e-12 for one parameter,
    and an error of up to 1e-2 is returned if the budget is exhausted. `budget` is the approximate maximum number of
    evaluations for one integral. It defaults to 4 million, or fewer for an expensive kernel, and to 8 times that with
    `tol`.

    Raises `ImproperError` if Z is zero or infinite, `NormalizationError` with the last `.estimate` and `.error` if the
    tolerance is not met, and `DataError` if `tol` or `budget` is invalid.
    """
    kernel = require_kernel(kernel, "normalize").summed
    model, tol = kernel.model, validate_tolerance(tol)
    if budget is not None and not (isinstance(budget, numbers.Real) and 1000 <= budget < np.inf):
        raise DataError(f"budget must be a finite number of evaluations, at least 1000; got {budget!r}.")
    try:
        if _has_exact_funnel(kernel):
            raise NormalizationError("The joint density is a funnel without a mode.")
        return _integrate_all_parameters(kernel, tol, budget)
    except NormalizationError as joint_error:
        if (marginal := marginalize_latent_blocks(kernel, MAX_DIM)) is None:
            raise
        try:
            return _integrate_all_parameters(marginal, tol, budget).attach_joint_kernel(kernel)
        except NormalizationError as error:
            if model.dim <= MAX_DIM and _get_rank(joint_error) <= _get_rank(error) and not _has_exact_funnel(kernel):
                raise joint_error from None
            effects = format_names(name for name in kernel.parameters if name not in marginal.parameters)
            raise type(error)(f"With {effects} integrated out: {error}", error.estimate, error.error) from None


def _has_exact_funnel(kernel: Kernel) -> bool:
    """Whether quadrature would exhaust its budget on effects that have an exact integral."""
    dim = kernel.model.dim
    has_exact_effects = _MAX_FUNNEL_DIM < dim <= MAX_DIM and select_sampled_kernel(kernel).model.dim < dim
    return has_exact_effects and not search_modes(kernel.unconstrained()).modes


def _get_rank(error: NormalizationError) -> float:
    """Order refusals by how informative they are: an improper posterior first, and then by the error of log Z."""
    return -np.inf if isinstance(error, ImproperError) else np.inf if error.error is None else error.error


def _integrate_all_parameters(kernel: Kernel, tol: float | None, budget: int | None) -> Posterior:
    model = kernel.model
    if model.dim > MAX_DIM:
        raise NormalizationError(
            f"Quadrature supports at most {MAX_DIM} parameters, and this kernel has {model.dim}. Integrate effects out "
            "with ld.marginalize, or estimate log Z from draws with ld.bridge."
        )
    if model.dim == 0:
        return _normalize_constant_kernel(kernel, kernel.unconstrained())
    # It has the same parameters, and computes the integrals from sufficient statistics where it can.
    evaluated = select_sampled_kernel(kernel) if kernel.structure.integrals else kernel
    density = evaluated.unconstrained()
    cost = estimate_cost(density.target.log_density)
    default_budget = float(np.clip(_TOTAL_COST / cost, _MIN_BUDGET * model.dim**2, _MAX_BUDGET))
    with jax.default_device(select_device(density.target.log_density)):
        transforms = find_mode_transforms(density, (budget or default_budget) / 20)
    default_budget *= 1 if tol is None else _EXPLICIT_TOLERANCE_FACTOR
    region = IntegrationRegion(density, transforms, budget or default_budget, allow_retry=budget is None)
    tolerance = tol or (_DEFAULT_TOLERANCE_1D if model.dim == 1 else _DEFAULT_TOLERANCE)
    problem = IntegrationProblem(region, region.create_integrand(), np.array([tolerance]))
    result = compute_integral(problem, select_rules(model.dim))
    posterior = Posterior(kernel, region, result, tolerance, _estimate_marginalization_error(evaluated, region))
    if not posterior.error <= (tol or MAX_ACCEPTED_ERROR):
        raise _build_tolerance_error(kernel, region, result, posterior.error, tol or MAX_ACCEPTED_ERROR)
    return posterior


def _estimate_marginalization_error(kernel: Kernel, region: IntegrationRegion) -> float:
    """The error in log Z from a marginalized kernel's inner integrals: twice their approximate posterior mean error."""
    if not kernel.structure.integrals:
        return 0.0
    points, log_weights = region.draw_points(64)
    errors = estimate_marginalization_error(kernel, points)
    weights = special.softmax(log_weights + region.create_integrand().compute_log_densities(points))
    return 2 * float(np.sum(errors * weights, where=weights > 0))


def _normalize_constant_kernel(kernel: Kernel, density: Density) -> Posterior:
    value = density(np.zeros(0))
    if not np.isfinite(value):
        cause = density.explain_nonfinite(np.zeros((1, 0)))
        raise ImproperError(f"The kernel is zero at its fixed values. {cause}") if value == -np.inf else cause
    result = QuadratureResult(np.array([value]), np.array([16 * np.spacing(8 + abs(value))]), evaluation_count=1)
    errors = estimate_marginalization_error(kernel, np.zeros((1, 0)))
    return Posterior(kernel, None, result, _DEFAULT_TOLERANCE, 0.0 if errors is None else float(errors[0]))


def _build_tolerance_error(
    kernel: Kernel, region: IntegrationRegion, result: QuadratureResult, error: float, tolerance: float
) -> NormalizationError:
    estimate, transform = float(result.value[0]) if np.isfinite(result.value[0]) else None, region.transforms[0]
    status = f"log Z is {estimate:.6g} within {error:.1e}" if np.isfinite(error) else "log Z has not converged"
    if result.nonfinite_point is not None:
        offsets = (result.nonfinite_point - transform.mode) / np.abs(transform.root).max(1)
        axis = int(np.abs(offsets).argmax())
        direction = "increases" if offsets[axis] > 0 else "decreases"
        point = region.density.constrain(result.nonfinite_point)
        terms = kernel.terms({name: point[name] for name in kernel.parameters})
        subject = next((f"The term {name!r}" for name, value in terms.items() if not np.isfinite(value)), "The kernel")
        advice = (
            f"{subject} stops being finite as {region.density.names[axis]!r} {direction}, where there is still mass. "
            "The posterior may be improper. If not, declare the parameter's true domain, return -inf outside it, or "
            "use a distribution instead of a raw term that rounds near a bound."
        )
    elif error > 2 * result.error[0]:
        advice = "Most of the error comes from the integrals of ld.marginalize: pass a larger tol."
    elif tolerance < 10 * region.rounding_error < 1e-3:
        advice = f"Rounding alone contributes {region.rounding_error:.1e}: pass a larger tol."
    elif error < 3 * MAX_ACCEPTED_ERROR:
        advice = "Raise tol or budget, integrate group effects out with ld.marginalize, or use ld.bridge on draws."
    else:
        advice = (
            "The posterior is improper or far from normal, as a centred hierarchical model's is. Use proper priors, "
            "reparameterize, integrate group effects out with ld.marginalize, or use ld.bridge on draws."
        )
    summary = f"After {result.evaluation_count:,} evaluations {status}, but an error under {tolerance:g} is required."
    return NormalizationError(f"{summary} {advice}", estimate, float(error))
