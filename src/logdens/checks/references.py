"""What draws are checked against: one scalar's distribution, from quadrature, tempered SMC or trusted draws."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from types import ModuleType

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from scipy.special import ndtr

from logdens.core.errors import DataError, ImproperError, NormalizationError, format_names
from logdens.evidence.normalize import normalize
from logdens.evidence.posterior import Posterior
from logdens.marginalization.marginalize import add_effect_draws
from logdens.model.draws import DrawsLike, stack_scalars, validate_draws
from logdens.model.kernel import Kernel
from logdens.model.parameter_layout import get_element_names
from logdens.model.scope import Scope
from logdens.quadrature.integrate import MAX_ACCEPTED_ERROR
from logdens.results.diagnostics import ROUNDING_TOLERANCE
from logdens.results.fit import Fit
from logdens.sampling.options import OptionError, SamplerOptions
from logdens.sampling.sample import run_sampler
from logdens.sampling.tempering.errors import TemperingError
from logdens.sampling.transitions.nuts import NutsTransition

PROBABILITIES = np.array([0.05, 0.25, 0.5, 0.75, 0.95])
# Beyond the kurtosis of a t with 10 degrees of freedom, a sample sd is too skewed to test against its standard error.
MAX_KURTOSIS = 4.0
# Five quantiles must reproduce the sd this closely, or a far tail that draws seldom visit contributes to it.
SD_AGREEMENT = 0.005
# The accuracy asked of quadrature. It adds under a tenth to the Monte Carlo error of 4,000 independent draws.
TOLERANCE = 1e-3
# A tempered reference has twice the draws of a default fit. No default seed, which has 32 bits, equals its seed.
_TEMPERING_DRAWS, _TEMPERING_ESS, _TEMPERING_SEED = 2000, 1000, 2**32 + 2**31 + 1

_NODES, _WEIGHTS = np.polynomial.hermite_e.hermegauss(5)


@dataclass(frozen=True, eq=False)
class Reference:
    """A scalar's distribution. `kurtosis` is NaN unless the tails are light enough to test an sd.

    Quadrature gives `pdf` and bounds on its own errors; trusted draws give `draws`, shaped `(chains, draws)`, and if
    they are particles their `runs`.
    """

    mean: float
    sd: float
    kurtosis: float
    quantiles: np.ndarray
    cdf: Callable[[np.ndarray], np.ndarray]
    pdf: Callable[[np.ndarray], np.ndarray] | None = None
    draws: np.ndarray | None = None
    runs: np.ndarray | None = None
    mean_error: float = 0.0
    sd_error: float = 0.0
    cdf_error: float = 0.0

    @property
    def is_constant(self) -> bool:
        return bool(self.sd <= ROUNDING_TOLERANCE * abs(self.mean))

    @property
    def is_light_tailed(self) -> bool:
        return not math.isnan(self.kurtosis)

    @property
    def standardization(self) -> tuple[float, float, bool]:
        """The arguments of `standardize_robustly`: the median, the interquartile range, and `is_light_tailed`."""
        return self.quantiles[2], self.quantiles[3] - self.quantiles[1], self.is_light_tailed


def standardize_robustly(
    x: np.ndarray | jax.Array, median: ArrayLike, width: ArrayLike, is_light_tailed: ArrayLike, numpy: ModuleType = np
) -> np.ndarray:
    """`x` standardized, with heavy tails compressed, so that correlations exist and are stable."""
    standard = (x - median) / width
    return numpy.where(is_light_tailed, standard, numpy.tanh(standard / 2))


@dataclass(frozen=True, eq=False)
class References:
    """Every scalar's reference by name. `correlations(names)` gives that matrix, once standardized, and its error."""

    source: str
    scalars: dict[str, Reference]
    correlations: Callable[[tuple[str, ...]], tuple[np.ndarray, float]]
    marginal_kernel: Kernel | None = None  # Set if effects were integrated out, which `scalars` then omits.


def compute_kernel_references(kernel: Kernel, shapes: Mapping[str, tuple[int, ...]]) -> References:
    """The marginals of the kernel's parameters by quadrature or else by tempered SMC, computed once for its data."""

    def normalize_kernel() -> Posterior:
        try:
            return normalize(kernel, TOLERANCE)
        except NormalizationError as error:
            if error.error is None or not error.error <= MAX_ACCEPTED_ERROR:
                raise
            return normalize(kernel, MAX_ACCEPTED_ERROR)

    def compute_references() -> References:
        try:
            return get_posterior_references(normalize_kernel(), shapes)
        except ImproperError:
            raise
        except NormalizationError as error:
            try:
                return _compute_tempered_references(kernel, shapes)
            except (OptionError, TemperingError) as failure:
                raise NormalizationError(
                    f"Cannot check without trusted draws as reference=. Quadrature failed: {error} Tempered SMC "
                    f"failed: {failure}",
                    error.estimate,
                    error.error,
                ) from error

    return kernel.model.cache_per_binding(References, compute_references)


def _compute_tempered_references(kernel: Kernel, shapes: Mapping[str, tuple[int, ...]]) -> References:
    options = SamplerOptions(_TEMPERING_SEED, draws=_TEMPERING_DRAWS, min_ess=_TEMPERING_ESS, tempering=True)
    fit = run_sampler(kernel, NutsTransition(options.max_tree_depth), options)
    # A reference below `min_ess` is still valid, and only lowers the resolution.
    if problems := replace(fit, settings={}).problems:
        raise TemperingError(problems[0])
    references = get_empirical_references(*stack_scalars(validate_draws(fit, shapes)), get_runs(fit))
    return replace(references, source="tempered SMC")


def get_runs(draws: DrawsLike) -> np.ndarray | None:
    """Each draw's independent run, if `draws` is a tempered `Fit`."""
    return draws.stats.get("run") if isinstance(draws, Fit) else None


def get_posterior_references(posterior: Posterior, shapes: Mapping[str, tuple[int, ...]]) -> References:
    """The marginals of the parameters in `shapes`."""
    kernel, model = posterior.marginal_kernel, posterior.marginal_kernel.model
    if (actual := dict(posterior.kernel.parameters)) != shapes:
        raise DataError(f"The reference has parameters shaped {actual}, but the kernel has {dict(shapes)}.")
    shapes = {name: shape for name, shape in shapes.items() if name in kernel.parameters}
    scalars = {
        label: _build_quadrature_reference(posterior, name, index, label)
        for name, shape in shapes.items()
        for index, label in zip(np.ndindex(shape), get_element_names(name, shape), strict=True)
    }

    @functools.cache
    def compute_correlations(names: tuple[str, ...]) -> tuple[np.ndarray, float]:
        indices = np.array([list(scalars).index(name) for name in names])
        standardizations = np.array([scalars[name].standardization for name in names], float).T
        staged = model.stage_query(
            _compute_products, indices, standardizations, model.example, names=tuple(shapes)
        ).bind(indices, standardizations)
        (means, products), errors = posterior.expect(staged, with_error=True)
        covariance = np.zeros((len(names), len(names)))
        rows, columns = np.triu_indices(len(names))
        covariance[rows, columns] = covariance[columns, rows] = products - means[rows] * means[columns]
        scale = np.sqrt(np.diag(covariance))
        return covariance / np.outer(scale, scale), max(
            2 * errors[1].max() / scale.min() ** 2, math.sqrt(ROUNDING_TOLERANCE)
        )

    return References("quadrature", scalars, compute_correlations, None if kernel is posterior.kernel else kernel)


def draw_conditional_references(
    marginal_kernel: Kernel, draws: Mapping[str, np.ndarray], runs: np.ndarray | None
) -> References:
    """The distributions of `draws` after their integrated effects are redrawn exactly, given their other parameters."""
    redrawn = add_effect_draws(marginal_kernel, draws, 0)
    names, values = stack_scalars({name: redrawn[name] for name in draws})
    if not np.isfinite(values).all():
        raise DataError(
            f"Cannot check: some draws of {format_names(marginal_kernel.parameters)} leave the effects with no "
            "conditional distribution. Look for values outside the parameters' domains."
        )
    return get_empirical_references(names, values, runs)


def get_empirical_references(names: Sequence[str], values: np.ndarray, runs: np.ndarray | None = None) -> References:
    """The empirical distributions of trusted draws shaped `(chains, draws, names)`."""
    draws = dict(zip(names, np.ascontiguousarray(np.moveaxis(values, 2, 0)), strict=True))
    scalars = {name: _build_empirical_reference(scalar, runs) for name, scalar in draws.items()}

    def compute_correlations(selected: tuple[str, ...]) -> tuple[np.ndarray, float]:
        return np.corrcoef(
            [standardize_robustly(draws[name].ravel(), *scalars[name].standardization) for name in selected]
        ), math.sqrt(ROUNDING_TOLERANCE)

    return References("reference draws", scalars, compute_correlations)


def _compute_products(
    scope: Scope,
    indices: jax.Array,
    standardizations: jax.Array,
    parameters: Mapping[str, jax.Array],
    *,
    names: tuple[str, ...],
) -> tuple[ArrayLike, ArrayLike]:
    values = standardize_robustly(
        jnp.concatenate([jnp.ravel(parameters[name]) for name in names])[indices],
        standardizations[0],
        standardizations[1],
        standardizations[2],
        jnp,
    )
    rows, columns = np.triu_indices(len(indices))
    return values, values[rows] * values[columns]


def _build_quadrature_reference(posterior: Posterior, name: str, index: tuple[int, ...], label: str) -> Reference:
    """The marginal of the element `index` of `name`, which is called `label`."""
    mean, sd, mean_error, sd_error = (
        float(np.asarray(moments[name])[index])
        for moments in (posterior.mean, posterior.sd, posterior.mean_error, posterior.sd_error)
    )
    if sd <= ROUNDING_TOLERANCE * abs(mean):
        return Reference(mean, 0.0, np.nan, np.full(len(PROBABILITIES), mean), lambda x: 1.0 * (x >= mean))
    marginal = posterior.marginal(label)
    # A Gauss-Hermite rule on the quantile function gives the moments of the bulk, excluding the far tails.
    bulk, weights = marginal.quantile(ndtr(_NODES)), _WEIGHTS / _WEIGHTS.sum()
    standard = (bulk - mean) / sd
    kurtosis = float(weights @ standard**4)
    is_light_tailed = abs(math.sqrt(weights @ standard**2) - 1) < SD_AGREEMENT and kurtosis < MAX_KURTOSIS
    return Reference(
        mean,
        sd,
        kurtosis if is_light_tailed else np.nan,
        marginal.quantile(PROBABILITIES),
        marginal.cdf,
        marginal.pdf,
        mean_error=mean_error,
        sd_error=sd_error,
        cdf_error=marginal.error,
    )


def _build_empirical_reference(draws: np.ndarray, runs: np.ndarray | None) -> Reference:
    def cdf(x: np.ndarray) -> np.ndarray:
        ordered = np.sort(draws, axis=None)
        return (ordered.searchsorted(x, "left") + ordered.searchsorted(x, "right")) / (2 * ordered.size)

    mean, sd = draws.mean(), draws.std()
    kurtosis = np.mean(np.square(np.square((draws - mean) / sd)))
    kurtosis = kurtosis if kurtosis < MAX_KURTOSIS else np.nan
    return Reference(mean, sd, kurtosis, np.quantile(draws, PROBABILITIES), cdf, draws=draws, runs=runs)
