"""Fast paths for rows that share their parameters, which reduce them to a few weighted observations.

The family itself scores those observations, so they have its accuracy and its argument checks.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from logdens.compiler.blocked_reduction import ROWS_PER_LANE, BlockedRows, reduce_rows
from logdens.compiler.design import are_finite
from logdens.compiler.graph import EquationGraph, Factorization
from logdens.compiler.links import LogLink, match_log_link, score_with_link
from logdens.compiler.row_kernels import AutodiffKernel
from logdens.compiler.row_layout import build_blocked_rows, merge_duplicates
from logdens.compiler.summand import FastPath, Summand, SummandObservations
from logdens.distributions.scoring import compute_log_prob
from logdens.tracing.interpreter import AtomReader
from logdens.tracing.jaxprs import Atom
from logdens.tracing.primitives import get_shape

_DESCRIPTION = "sufficient statistics"


def _compute_log_ratio(values: np.ndarray, mean: np.ndarray, difference: np.ndarray) -> np.ndarray:
    """Return log(values / mean), given `difference = values - mean`. A ratio near 1 would lose digits to rounding."""
    return np.where(difference > -mean / 2, np.log1p(difference / mean), np.log(values) - np.log(mean))


class _CentredStatistic(NamedTuple):
    """A natural parameter as a function of the arguments, and its statistic at y minus the statistic at the mean m.

    Without centring, their product cancels against the normalizing constant when the concentration is large.
    """

    compute_parameter: Callable[..., jax.Array]
    compute_statistic: Callable[[np.ndarray, np.ndarray], np.ndarray]


_LINEAR = _CentredStatistic(lambda rate, **_: -rate, lambda y, m: y - m)
_LOG = _CentredStatistic(lambda concentration, **_: concentration - 1, lambda y, m: _compute_log_ratio(y, m, y - m))
_EXPONENTIAL_FAMILIES: dict[str, Sequence[_CentredStatistic]] = {
    "Exponential": [_LINEAR],
    "Gamma": [_LINEAR, _LOG],
    "Dirichlet": [_LOG],
    "HalfNormal": [_CentredStatistic(lambda scale: -0.5 / scale**2, lambda y, m: (y - m) * (y + m))],
    "InverseGamma": [
        _CentredStatistic(lambda concentration, rate: -concentration - 1, _LOG.compute_statistic),
        _CentredStatistic(lambda concentration, rate: rate, lambda y, m: (y - m) / y / m),
    ],
    "Beta": [
        _CentredStatistic(lambda concentration1, **_: concentration1 - 1, _LOG.compute_statistic),
        _CentredStatistic(
            lambda concentration0, **_: concentration0 - 1, lambda y, m: _compute_log_ratio(1 - y, 1 - m, m - y)
        ),
    ],
}
_CATEGORICAL = ("BernoulliProbs", "BernoulliLogits", "CategoricalProbs", "CategoricalLogits", "OrderedLogistic")
_POOLED_COUNTS = ("BinomialProbs", "BinomialLogits", "MultinomialProbs", "MultinomialLogits")
_OTHER_COUNTS = ("NegativeBinomial2", "BetaBinomial", "GeometricProbs", "GeometricLogits")
_FAMILY_NAMES = {
    *_EXPONENTIAL_FAMILIES,
    *_CATEGORICAL,
    *_POOLED_COUNTS,
    *_OTHER_COUNTS,
    "Uniform",
    "MultivariateNormal",
}


def match_iid(graph: EquationGraph, summand: Summand, use_blocks: bool) -> FastPath | None:
    """Match a summand whose rows differ only in their values, and in their exposures or trial counts."""
    name, arguments = summand.family_name, dict(summand.arguments)
    if summand.weights is not None:
        return None
    if name == "Poisson":
        rate = graph.factor_out_data(arguments["rate"])
        return PooledCountsPath(summand, {}, rate) if rate.has_scalar_core else None
    trials = arguments.pop("total_count", None)
    if name not in _FAMILY_NAMES or graph.is_varying(trials) or summand.row_count == 1:
        return None
    shared: dict[str, Atom] = {}
    for argument_name, atom in arguments.items():
        event_dim = summand.family.arg_constraints[argument_name].event_dim
        source = atom if event_dim else graph.get_scalar(atom)
        if source is None or (event_dim and len(get_shape(source)) != event_dim):
            return None
        shared[argument_name] = source
    if name in _POOLED_COUNTS and trials is not None:
        return PooledCountsPath(summand, shared, Factorization(None, [trials], []))
    if name in _OTHER_COUNTS:
        link = match_log_link(graph, shared["mean"]) if name == "NegativeBinomial2" else None
        return (
            DistinctCountsPath(summand, shared, link) if use_blocks and summand.row_count >= 4 * ROWS_PER_LANE else None
        )
    if name == "MultivariateNormal":
        return ScatterMatrixPath(summand, shared) if summand.row_count > 2 * get_shape(summand.value)[-1] else None
    return WeightedPointsPath(summand, shared)


@dataclass(frozen=True)
class _SharedArgumentsPath:
    summand: Summand
    shared: Mapping[str, Atom]

    def select_values(self, observations: SummandObservations) -> np.ndarray:
        """Return the values of the rows that are scored."""
        value = np.asarray(observations.value, np.float64)
        rows = value.reshape(self.summand.row_count, *value.shape[len(self.summand.batch_shape) :])
        return rows if self.summand.mask is None else rows[self.summand.get_row_mask(observations)]

    def read_arguments(self, read: AtomReader) -> dict[str, jax.Array]:
        constraints = self.summand.family.arg_constraints
        values = {name: jnp.asarray(read(atom), float) for name, atom in self.shared.items()}
        return {name: value if constraints[name].event_dim else value.reshape(()) for name, value in values.items()}


class WeightedPointsPath(_SharedArgumentsPath):
    """Keeps the count of each category, the two extremes, or the mean and the statistics of an exponential family."""

    def collect_data(self, read: AtomReader) -> SummandObservations:
        return self.summand.read_observations(read)

    def summarize_data(self, data: SummandObservations) -> tuple[str, list[np.ndarray]] | None:
        values, name = self.select_values(data), self.summand.family_name
        statistics = []
        if not len(values):
            return None
        if name in _CATEGORICAL:
            size = max((get_shape(atom)[-1] for atom in self.shared.values() if get_shape(atom)), default=1)
            size = 2 if name.startswith("Bernoulli") else size + (name == "OrderedLogistic")
            points, weights = np.arange(size), np.bincount(values.astype(int), minlength=size)
        elif name == "Uniform":
            points, weights = np.array([values.min(), values.max()]), np.array([len(values) - 1, 1])
        else:
            points, weights = values.mean(0, keepdims=True), np.array([len(values)])
            statistics = [each.compute_statistic(values, points).sum(0) for each in _EXPONENTIAL_FAMILIES[name]]
        summary = [points.astype(np.float64), weights.astype(np.float64), *statistics]
        return (_DESCRIPTION, summary) if are_finite(summary) else None

    def compute_total(self, summary: Sequence[jax.Array], read: AtomReader) -> jax.Array:
        (points, weights, *statistics), arguments = summary, self.read_arguments(read)
        log_densities = score_with_link(self.summand.family(**arguments), points)
        total = jnp.sum(weights * jnp.where(weights > 0, log_densities, 0.0))
        pairs = zip(_EXPONENTIAL_FAMILIES.get(self.summand.family_name, ()), statistics, strict=True)
        correction = sum(jnp.sum(each.compute_parameter(**arguments) * statistic) for each, statistic in pairs)
        return jnp.where(total == -jnp.inf, total, total + correction)


@dataclass(frozen=True)
class PooledCountsPath(_SharedArgumentsPath):
    """Sums the counts to one count of the same family, whose exposure or trial count is the sum of `exposures`."""

    exposures: Factorization

    def collect_data(self, read: AtomReader) -> list[jax.Array]:
        summand, family = self.summand, self.summand.family
        value = 1.0 * read(summand.value)
        mask = jnp.broadcast_to(True if summand.mask is None else read(summand.mask), value.shape)
        value, mask = jnp.where(mask, value, 0.0), mask[..., 0] if summand.event_dim else mask
        exposures = jnp.where(mask, self.exposures.compute_coefficient(read), 0.0)
        count, exposure = value.sum(tuple(range(mask.ndim))), exposures.sum()
        # The difference does not depend on the parameters. It is evaluated near their estimate to avoid cancellation.
        if summand.family_name == "Poisson":
            rate = (count + 1) / exposure
            constant = compute_log_prob(family(rate * exposures), value).sum() - compute_log_prob(
                family(rate * exposure), count
            )
        else:
            probs = (count + 1) / (exposure + max(count.size, 2))
            logits = jnp.log(probs) - (0 if summand.event_dim else jnp.log((exposure - count + 1) / (exposure + 2)))
            estimate = logits if summand.family_name.endswith("Logits") else probs
            constant = compute_log_prob(family(estimate, exposures), value).sum() - compute_log_prob(
                family(estimate, exposure), count
            )
        return [count, exposure, constant]

    def summarize_data(self, data: list[np.ndarray]) -> tuple[str, list[np.ndarray]] | None:
        # With every row masked the total is 0 even for invalid arguments, which the pooled count would not give.
        return (_DESCRIPTION, data) if are_finite(data) and data[1] != 0 else None

    def compute_total(self, summary: Sequence[jax.Array], read: AtomReader) -> jax.Array:
        count, exposure, constant = summary
        if self.summand.family_name == "Poisson":
            distribution = self.summand.family(exposure * self.exposures.read_core(read))
        else:
            distribution = self.summand.family(**self.read_arguments(read), total_count=exposure)
        return score_with_link(distribution, count) + constant


class ScatterMatrixPath(_SharedArgumentsPath):
    """Keeps the R factor of a column of ones and the normal vectors' deviations from their mean."""

    def collect_data(self, read: AtomReader) -> SummandObservations:
        return self.summand.read_observations(read)

    def summarize_data(self, data: SummandObservations) -> tuple[str, list[ArrayLike]] | None:
        values = self.select_values(data)
        if not len(values) or not are_finite([values]):
            return None
        mean, width = values.mean(0), values.shape[1] + 1
        factor = np.linalg.qr(np.column_stack([np.ones(len(values)), values - mean]), mode="r")
        padded = np.pad(factor, [(0, width + 1 - len(factor)), (0, 0)])
        return f"{_DESCRIPTION} (QR)", [mean, padded, np.float64(len(values))]

    def compute_total(self, summary: Sequence[jax.Array], read: AtomReader) -> jax.Array:
        (mean, factor, row_count), arguments = summary, self.read_arguments(read)
        deviations = factor[:, :1] * (mean - arguments.pop("loc"))[None] + factor[:, 1:]
        log_densities = compute_log_prob(self.summand.family(**arguments), deviations)
        # The last row is zero, so it gives the normalizing constant of each eliminated row.
        log_peak = log_densities[-1]
        return jnp.where(log_peak == -jnp.inf, -jnp.inf, log_densities.sum() + (row_count - len(factor)) * log_peak)


@dataclass(frozen=True)
class DistinctCountsPath(_SharedArgumentsPath):
    """Scores each distinct row once, for counts that have no sufficient statistic of fixed size."""

    mean_link: LogLink | None

    def collect_data(self, read: AtomReader) -> tuple[SummandObservations, dict[str, jax.Array]]:
        row_arguments = {name: read(atom) for name, atom in self.summand.arguments.items() if name not in self.shared}
        return self.summand.read_observations(read), row_arguments | {"value": read(self.summand.value)}

    def summarize_data(
        self, data: tuple[SummandObservations, dict[str, np.ndarray]]
    ) -> tuple[str, tuple[BlockedRows, ArrayLike]]:
        summand, row_count, row_mask = self.summand, self.summand.row_count, self.summand.get_row_mask(data[0])
        columns = {name: np.where(row_mask, summand.broadcast_to_rows(each), 0.0) for name, each in data[1].items()}
        value_sum = columns["value"].sum()
        columns, weights = merge_duplicates(columns, row_mask)
        description = f"{row_count} rows merged to {len(weights)}" if len(weights) < row_count else "fused"
        return description, (build_blocked_rows(weights, row_count, columns, (), ROWS_PER_LANE), value_sum)

    def compute_total(self, summary: tuple[BlockedRows, jax.Array], read: AtomReader) -> jax.Array:
        def score_rows(columns: Mapping[str, jax.Array], shared: Mapping[str, jax.Array]) -> jax.Array:
            row_arguments = {name: values for name, values in columns.items() if name != "value"}
            return compute_log_prob(self.summand.family(**shared, **row_arguments), columns["value"])

        (rows, value_sum), arguments = summary, self.read_arguments(read)
        if self.mean_link is None:
            return reduce_rows(AutodiffKernel(score_rows), ([], arguments), rows)
        # `stabilize_links` does not enter the loop, so the link is applied here.
        arguments["mean"], log_ratio = self.mean_link.clamp_mean(arguments["mean"], read)
        correction = value_sum * jnp.where(value_sum > 0, log_ratio, 0.0)
        return reduce_rows(AutodiffKernel(score_rows), ([], arguments), rows) + correction
