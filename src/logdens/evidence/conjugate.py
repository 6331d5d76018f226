"""Posteriors and log Z in closed form, for kernels that are proved to be conjugate."""

import math
from dataclasses import dataclass

from numpyro.distributions import Distribution

from logdens.core.errors import ImproperError
from logdens.core.precision import in_float64
from logdens.core.tables import Table, Tabular
from logdens.evidence.conjugate_counts import FAMILY_DOMAINS, ConjugateStatistics, build_family_error
from logdens.evidence.conjugate_normal import NormalRegression, solve_regressions
from logdens.evidence.conjugate_terms import ConjugacyAnalysis, build_conjugacy_error
from logdens.model.constructors import prior
from logdens.model.kernel import Kernel, require_kernel

_NORMAL = ("Normal", "MultivariateNormal")


@dataclass(frozen=True, eq=False, repr=False)
class Conjugate(Tabular):
    """The result of `conjugate`. `posterior` maps each parameter to its own, marginal, distribution."""

    kernel: Kernel
    log_z: float
    posterior: dict[str, Distribution]
    _regressions: tuple[NormalRegression, ...]

    @property
    def error(self) -> float:
        """The error of `log_z`: 0, since a closed form has rounding error only."""
        return 0.0

    def as_prior(self) -> Kernel:
        """The joint posterior as a kernel of priors, with the dependence between parameters that `posterior` omits.

        Add a likelihood of further data to update again. The steps' `log_z` add up to that of all the data.
        """
        joint = {
            name: regression.build_conditional(name) for regression in self._regressions for name in regression.shapes
        }
        return prior(**(self.posterior | joint))

    def _build_table(self) -> Table:
        lines = [f"{name} ~ {distribution!r}" for name, distribution in self.posterior.items()]
        if any(len(regression.shapes) > 1 or regression.scale for regression in self._regressions):
            lines.append("These are marginals of parameters that depend on each other; .as_prior() is the joint.")
        return Table([""], [], f"Closed form: log Z = {self.log_z:.10g}", lines)


@in_float64
def conjugate(kernel: Kernel) -> Conjugate:
    """The exact posterior and log Z of a conjugate kernel.

    The pairs are beta with Bernoulli, binomial or geometric; Dirichlet with categorical or multinomial; gamma with a
    Poisson, exponential or gamma rate; and normal means that are linear in normal parameters, with scales that are
    known or are multiples of one gamma precision or inverse-gamma variance. Flat priors, masks, tempering, indexing by
    group and any number of likelihoods are allowed. The structure is proved from the traced functions; no sampling or
    quadrature is involved.

    Returns a `Conjugate` with `.log_z`, `.posterior` and `.as_prior()`. Raises `ModelError` if `kernel` is not proved
    conjugate, and `ImproperError` if its posterior is improper.
    """
    if require_kernel(kernel, "conjugate").summed.structure.integrals:
        raise build_conjugacy_error("the kernel has effects that are integrated out")
    analysis = ConjugacyAnalysis(kernel.model)
    factors = analysis.factors
    for factor in factors:
        if factor.family == "other" or (factor.term.kind == "prior" and factor.family not in FAMILY_DOMAINS):
            raise build_family_error(factor)
    priors = {factor.term.name: factor for factor in factors if factor.term.kind == "prior"}
    statistics = ConjugateStatistics(analysis, {name: FAMILY_DOMAINS[priors[name].family] for name in analysis.shapes})
    for factor in priors.values():
        statistics.add_prior(factor)
    for factor in factors:
        if factor.term.observes and factor.family not in _NORMAL:
            statistics.add_likelihood(factor)
    regressions = solve_regressions([factor for factor in factors if factor.family in _NORMAL], statistics)

    posterior, point, log_posterior = {}, {}, 0.0
    for name in (name for name, domain in statistics.domains.items() if domain != "real"):
        posterior[name], point[name] = statistics.compute_posterior(name)
        log_posterior += posterior[name].log_prob(point[name]).sum()
    for regression in regressions:
        posterior |= regression.compute_marginals(posterior)
        point |= {
            name: regression.mean[span].reshape(regression.shapes[name]) for name, span in regression.spans.items()
        }
        log_posterior += regression.log_density_at_mean(point)
    # Z is kappa over the posterior density at any point, so every constant comes from the densities themselves.
    log_z = float(kernel(point) - log_posterior)
    if not math.isfinite(log_z):
        raise ImproperError(f"Log Z is {log_z}, so there is no posterior. Look for such a term with kernel.terms().")
    return Conjugate(kernel, log_z, {name: posterior[name] for name in analysis.shapes}, tuple(regressions))
