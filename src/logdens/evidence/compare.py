"""Bayes factors and model probabilities."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Real
from typing import Protocol

import numpy as np

from logdens.core.errors import ModelError, NormalizationError, format_names, suggest_name
from logdens.core.precision import in_float64
from logdens.core.tables import Table, Tabular, format_rounded
from logdens.evidence.compare_rules import require_comparable
from logdens.evidence.conjugate import conjugate
from logdens.evidence.normalize import normalize
from logdens.marginalization.marginalize import get_joint_kernel
from logdens.model.kernel import Kernel
from logdens.results.evidence import TemperingEvidence


class Evidence(Protocol):
    """A kernel's log Z with its error: `fit.evidence`, or what `normalize`, `conjugate`, `laplace` or `bridge` give."""

    @property
    def kernel(self) -> Kernel | None: ...

    @property
    def log_z(self) -> float: ...

    @property
    def error(self) -> float: ...


@dataclass(frozen=True, eq=False, repr=False)
class Comparison(Tabular):
    """The result of `compare`. Each field maps the models' names to numbers; `results` holds what gave each log Z."""

    log_z: dict[str, float]
    log_z_error: dict[str, float]
    probability: dict[str, float]
    probability_error: dict[str, float]
    results: dict[str, Evidence]

    def log_bayes_factor(self, first: str, second: str) -> float:
        """Log Z of `first` less that of `second`: positive where the data favour `first`."""
        self._require_models(first, second)
        return self.log_z[first] - self.log_z[second]

    def log_bayes_factor_error(self, first: str, second: str) -> float:
        """The sum of the two models' errors."""
        self._require_models(first, second)
        return 0.0 if first == second else self.log_z_error[first] + self.log_z_error[second]

    def _require_models(self, *names: str) -> None:
        for name in names:
            if name not in self.log_z:
                raise ModelError(f"There is no model {name!r}. {suggest_name(str(name), map(str, self.log_z))}")

    def _build_table(self) -> Table:
        names = sorted(self.log_z, key=lambda name: -self.probability[name])
        rows = [
            [
                str(name),
                format_rounded(
                    self.log_bayes_factor(name, names[0]), max(self.log_bayes_factor_error(name, names[0]), 1e-3)
                ),
                f"{self.log_bayes_factor_error(name, names[0]):.1g}",
                f"{self.probability[name]:.4g}",
                f"{self.probability_error[name]:.1g}",
            ]
            for name in names
        ]
        groups = [(f"log Bayes factor against {names[0]}", 2), ("probability", 2)]
        return Table(["model", "value", "error", "value", "error"], rows, groups=groups)


@in_float64
def compare(models: Mapping[str, Kernel | Evidence], *, prior: Mapping[str, float] | None = None) -> Comparison:
    """Compare models of the same data by their marginal likelihoods.

    Args:
        models: By name, a kernel, which `conjugate` or else `normalize` integrates, or a result of those, of `bridge`
            or of `laplace`, or the `evidence` of a tempered fit.
        prior: By name, each model's positive prior weight. The default is equal weights.

    Returns:
        Each model's log Z and posterior probability with their errors, and the log Bayes factors.

    Raises:
        ModelError: The models score different observations, or a term is raw, improper or tempered and its unknown
            constant is not provably the same in every model.
        NormalizationError: A log Z has no finite error.
    """
    if not isinstance(models, Mapping) or len(models) < 2:
        raise ModelError('ld.compare takes two or more models by name: {"null": kernel, "effect": other}.')
    log_prior = _get_log_prior(models, prior)
    require_comparable({name: get_joint_kernel(_get_kernel(name, model)) for name, model in models.items()})
    results = {name: _get_evidence(name, model) for name, model in models.items()}
    log_z, errors = (np.array([getattr(result, key) for result in results.values()]) for key in ("log_z", "error"))
    probability = _compute_softmax(log_z + log_prior)
    # A probability moves furthest when its own log Z errs one way and all the others' the other.
    perturbations = np.where(np.eye(len(models)), errors, -errors)
    extremes = np.array([np.diag(_compute_softmax(log_z + log_prior + sign * perturbations)) for sign in (1, -1)])
    columns = log_z, errors, probability, np.abs(extremes - probability).max(0)
    by_name = [dict(zip(models, column.tolist(), strict=True)) for column in columns]
    return Comparison(by_name[0], by_name[1], by_name[2], by_name[3], results)


def _compute_softmax(log_weights: np.ndarray) -> np.ndarray:
    return np.exp(log_weights - np.logaddexp.reduce(log_weights, axis=-1, keepdims=True))


def _get_log_prior(models: Mapping[str, Kernel | Evidence], prior: Mapping[str, float] | None) -> np.ndarray:
    if prior is None:
        return np.zeros(len(models))
    if not isinstance(prior, Mapping) or prior.keys() != models.keys():
        raise ValueError(f"prior must map exactly the models' names, {format_names(models)}, to weights.")
    if not all(isinstance(weight, Real) and 0 < float(weight) < math.inf for weight in prior.values()):
        raise ValueError(f"The weights in prior must be positive numbers, not {dict(prior)}.")
    return np.log([prior[name] for name in models])


def _get_kernel(name: str, model: Kernel | Evidence) -> Kernel:
    if isinstance(model, Kernel):
        return model
    kernel = getattr(model, "kernel", None)
    if isinstance(model, TemperingEvidence) and kernel is None:
        raise ModelError(f"The evidence of model {name!r} has no kernel to compare. Use ld.load(path, kernel).")
    if not (hasattr(model, "log_z") and isinstance(kernel, Kernel)):
        raise ModelError(
            f"Model {name!r} is a {type(model).__name__}, which has no log Z. Pass a kernel, the result of "
            "ld.normalize, ld.conjugate, ld.laplace or ld.bridge(kernel, fit), or ld.sample(kernel, tempering=True)"
            ".evidence."
        )
    return kernel


def _get_evidence(name: str, model: Kernel | Evidence) -> Evidence:
    try:
        result = _integrate_kernel(model) if isinstance(model, Kernel) else model
    except NormalizationError as error:
        raise type(error)(f"In model {name!r}: {error}", error.estimate, error.error) from error
    if not math.isfinite(result.log_z + result.error):
        fix = "See its fit's problems." if isinstance(result, TemperingEvidence) else "Use ld.normalize or ld.bridge."
        raise NormalizationError(
            f"The log Z of model {name!r} has no finite error, so it cannot be trusted. {fix}", result.log_z
        )
    return result


def _integrate_kernel(kernel: Kernel) -> Evidence:
    try:
        return conjugate(kernel)
    except ModelError:
        pass
    return normalize(kernel)
