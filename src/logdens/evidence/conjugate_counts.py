"""The conjugate families whose updates add counts: beta, Dirichlet, gamma and inverse gamma.

Every term multiplies the density of an element `t` by a part of `t**(a - 1) * (1 - t)**(b - 1) * exp(-r * t - s / t)`.
"""

import numpy as np
from numpyro.distributions import Distribution

from logdens import distributions
from logdens.core.errors import ImproperError, ModelError, format_names
from logdens.evidence.conjugate_terms import ConjugacyAnalysis, ConjugateFactor, build_conjugacy_error
from logdens.model.parameter_layout import get_element_names

# By prior family, the set that its parameter ranges over.
FAMILY_DOMAINS = {
    **dict.fromkeys(("Beta", "Uniform", "FlatUnit"), "unit"),
    **dict.fromkeys(("Dirichlet", "FlatSimplex"), "simplex"),
    **dict.fromkeys(("Gamma", "Exponential", "InverseGamma", "FlatPositive"), "positive"),
    **dict.fromkeys(("Normal", "MultivariateNormal", "FlatReal"), "real"),
}
_CONJUGATE_PRIORS = {
    "unit": "a Beta",
    "simplex": "a Dirichlet",
    "positive": "a Gamma or InverseGamma",
    "real": "a Normal",
}


class ConjugateStatistics:
    """`a`, `b`, `r` and `s` for every element of every parameter. `domains` maps each parameter to its domain."""

    def __init__(self, analysis: ConjugacyAnalysis, domains: dict[str, str]) -> None:
        self.analysis, self.domains = analysis, domains
        self.a, self.b = np.ones(analysis.size), np.ones(analysis.size)
        self.decay = {1.0: np.zeros(analysis.size), -1.0: np.zeros(analysis.size)}  # r and s, by the power of t.

    def add_prior(self, factor: ConjugateFactor) -> None:
        """Priors come first, since they set `a` and `b`; adding `a - 1` to 1 would round a tiny `a` away."""
        family, get_constant, weights = factor.family, factor.get_constant, factor.weights
        indices = self.analysis.elements[factor.term.name]

        def temper_shape(shape: np.ndarray) -> np.ndarray:
            return np.where(weights > 0, weights * shape + (1 - weights), 1)

        if family == "Uniform" and (np.any(get_constant("low") != 0) or np.any(get_constant("high") != 1)):
            raise build_conjugacy_error(f"the {factor.term.label} is uniform, but not on (0, 1)")
        if family == "Beta":
            self.a[indices], self.b[indices] = (
                temper_shape(get_constant("concentration1")),
                temper_shape(get_constant("concentration0")),
            )
        if family in ("Dirichlet", "Gamma", "InverseGamma"):
            self.a[indices] = temper_shape(get_constant("concentration") * (-1 if family == "InverseGamma" else 1))
        if family in ("Gamma", "Exponential", "InverseGamma"):
            self.decay[-1 if family == "InverseGamma" else 1][indices] = np.where(
                weights, weights * get_constant("rate"), 0
            )

    def add_likelihood(self, factor: ConjugateFactor) -> None:
        family, weights = factor.family, factor.weights
        y = np.where(weights > 0, factor.get_constant("value"), 0)
        if family in ("BernoulliProbs", "BinomialProbs", "GeometricProbs"):
            trials = factor.get_constant("total_count") if family == "BinomialProbs" else 1
            successes, failures = (1, y) if family == "GeometricProbs" else (y, trials - y)
            indices = self._locate_probabilities(factor, "unit")
            self._accumulate_counts(self.a, indices, weights, successes)
            self._accumulate_counts(self.b, indices, weights, failures)
        elif family in ("CategoricalProbs", "MultinomialProbs"):
            indices = self._locate_probabilities(factor, "simplex")
            if family == "CategoricalProbs":
                rows = np.broadcast_to(indices, (*y.shape, indices.shape[-1]))
                indices, y = np.take_along_axis(rows, y[..., None].astype(int), -1)[..., 0], np.ones(())
            else:
                factor.get_constant("total_count")
            self._accumulate_counts(self.a, indices, weights, y)
        elif family in ("Poisson", "Exponential", "Gamma"):
            shape = factor.get_constant("concentration") if family == "Gamma" else 1
            scale, indices, power = self.get_positive_monomial(
                factor, "rate", (1, -1), "a known multiple of one parameter"
            )
            events, exposure = (y, scale) if family == "Poisson" else (shape, scale * y)
            self.add_rate(indices, power, weights, events, exposure)
        else:
            raise build_family_error(factor)

    def get_positive_monomial(
        self, factor: ConjugateFactor, argument: str, powers: tuple[float, ...], requirement: str
    ) -> tuple[np.ndarray, np.ndarray, float]:
        """`ConjugateFactor.get_monomial`, for an argument whose parameters must be positive."""
        found = factor.get_monomial(argument, powers, requirement)
        self.require_domain(factor, argument, "positive")
        return found

    def add_rate(
        self,
        indices: np.ndarray,
        power: float,
        weights: np.ndarray,
        events: np.ndarray | float,
        exposure: np.ndarray | float,
    ) -> None:
        """Multiply by `x**events * exp(-exposure * x)`, where `x = t**power`."""
        self._accumulate_counts(self.a, indices, weights, power * events)
        self._accumulate_counts(self.decay[power], indices, weights, exposure)

    def require_domain(self, factor: ConjugateFactor, argument: str, domain: str) -> None:
        """Raise unless the parameters in `argument` range over `domain`."""
        if mismatched := [name for name in factor.proofs[argument].parameters if self.domains[name] != domain]:
            raise build_conjugacy_error(
                f"the {argument} of the {factor.term.label} needs {_CONJUGATE_PRIORS[domain]} prior "
                f"on {format_names(mismatched)}"
            )

    def compute_posterior(self, name: str) -> tuple[Distribution, np.ndarray]:
        """A parameter's distribution, and a point in its bulk that does not round to a bound."""
        indices, domain = self.analysis.elements[name], self.domains[name]
        a, b, r, s = self.a[indices], self.b[indices], self.decay[1][indices], self.decay[-1][indices]
        if domain == "unit":
            self._require_proper(name, (a > 0) & (b > 0))
            return distributions.Beta(a, b), (a + 1) / (a + b + 2)
        if domain == "simplex":
            self._require_proper(name, a > 0)
            return distributions.Dirichlet(a), (a + 1) / (a + 1).sum(-1, keepdims=True)
        if np.any(r) and np.any(s):
            raise build_conjugacy_error(
                f"{name!r} enters both as a rate or precision, which takes a Gamma prior, and as a mean or variance, "
                "which takes an InverseGamma"
            )
        if np.any(s):
            self._require_proper(name, (a < 0) & (s > 0))
            return distributions.InverseGamma(-a, s), s / (1 - a)
        self._require_proper(name, (a > 0) & (r > 0))
        return distributions.Gamma(a, r), (a + 1) / r

    def _locate_probabilities(self, factor: ConjugateFactor, domain: str) -> np.ndarray:
        """The parameter element index of each probability. On a simplex, each row must be one complete simplex."""
        requirement = "the parameter itself, or elements picked from it"
        scale, indices, _ = factor.get_monomial("probs", (1,), requirement)
        self.require_domain(factor, "probs", domain)
        exact = np.all(scale == 1)
        if domain == "simplex":
            count, ordered = indices.shape[-1], np.sort(indices, -1)
            rows = [self.analysis.elements[name] for name in factor.proofs["probs"].parameters]
            firsts = np.concatenate([np.ravel(row[..., 0]) for row in rows])
            exact &= all(row.shape[-1] == count for row in rows) and np.isin(ordered[..., 0], firsts).all()
            exact &= np.all(np.diff(ordered) == 1)
        if not exact:
            raise factor.build_argument_error("probs", requirement)
        return indices

    def _accumulate_counts(
        self, totals: np.ndarray, indices: np.ndarray, weights: np.ndarray, amounts: np.ndarray | float
    ) -> None:
        indices, amounts = np.broadcast_arrays(indices, weights * np.where(weights > 0, amounts, 0))
        totals += np.bincount(indices.ravel(), amounts.ravel(), len(totals))

    def _require_proper(self, name: str, proper: np.ndarray) -> None:
        if not np.all(proper):
            element = get_element_names(name, np.shape(proper))[np.argmin(proper)]
            raise ImproperError(f"The posterior of {element!r} is improper. Use a proper prior, or data that bound it.")


def build_family_error(factor: ConjugateFactor) -> ModelError:
    """The error for a term that is in no conjugate pair."""
    family = factor.analysis.model.term_metadata[factor.term.name].family
    if family is None:
        return build_conjugacy_error(f"the {factor.term.label} is a raw function, whose family is unknown")
    return build_conjugacy_error(
        f"the {factor.term.label}, {family} as it is parameterized here, is in no conjugate pair"
    )
