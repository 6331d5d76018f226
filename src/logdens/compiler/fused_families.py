"""The likelihoods that have a row kernel: how each is matched, and what is computed before and after the reduction."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np

from logdens.compiler import row_kernels
from logdens.compiler.blocked_reduction import RowKernel
from logdens.compiler.graph import EquationGraph
from logdens.compiler.links import LogitLink, match_logit_link
from logdens.compiler.summand import Summand
from logdens.core.aliases import PyTree
from logdens.distributions import Normal, StudentT
from logdens.distributions.scoring import compute_log_prob
from logdens.distributions.special import binomial_stirling_remainder, log1mexp, log_or_zero, stirling_remainder
from logdens.tracing.interpreter import AtomReader
from logdens.tracing.jaxprs import Atom
from logdens.tracing.primitives import get_shape, get_size

# Each cutpoint adds a loop over the block, and compilation time.
_MAX_CUTPOINTS = 10

# Sums the row kernel over the rows, given the pytree of parameters that they share.
type _RowSum = Callable[[PyTree], jax.Array]
type _Columns = dict[str, jax.Array]


@dataclass(frozen=True)
class FusedFamily:
    """A likelihood in the form that `FusedPath` evaluates.

    `compute_columns(read)` returns the columns of `kernel`, and under `constant` the part of each log-density that
    depends only on data. `compute_total(sum_rows, row_count, read)` returns the total without those constants.
    `count_kernel` adds a part that depends only on the column `count` and the shared parameters.
    """

    kernel: RowKernel
    predictor: Atom | None
    compute_columns: Callable[[AtomReader], _Columns]
    compute_total: Callable[[_RowSum, jax.Array, AtomReader], jax.Array] = lambda sum_rows, count, read: sum_rows(())
    count_kernel: RowKernel | None = None


def match_fused_family(graph: EquationGraph, summand: Summand) -> FusedFamily | None:
    """Return the fused form of `summand`, if it has one."""
    match = _FAMILY_MATCHERS.get(summand.family_name)
    family = match(graph, summand) if match else None
    return family if family and (family.predictor is None or graph.is_varying(family.predictor)) else None


def _match_logits(graph: EquationGraph, arguments: Mapping[str, Atom]) -> LogitLink | None:
    return LogitLink(arguments["logits"], 1) if "logits" in arguments else match_logit_link(graph, arguments["probs"])


def _match_bernoulli(graph: EquationGraph, summand: Summand) -> FusedFamily | None:
    if not (link := _match_logits(graph, summand.arguments)):
        return None

    def compute_columns(read: AtomReader) -> _Columns:
        return {"sign": link.sign * (2.0 * read(summand.value) - 1)}

    return FusedFamily(row_kernels.reduce_bernoulli, link.predictor, compute_columns)


def _match_binomial(graph: EquationGraph, summand: Summand) -> FusedFamily | None:
    trials = summand.arguments["total_count"]
    if graph.is_varying(trials) or not (link := _match_logits(graph, summand.arguments)):
        return None

    def compute_columns(read: AtomReader) -> _Columns:
        successes = 1.0 * read(summand.value)
        first, second = (successes, read(trials) - successes)[:: link.sign]
        log_trials = log_or_zero(first + second)
        shifts = {"first_shift": log_trials - log_or_zero(first), "second_shift": log_trials - log_or_zero(second)}
        return {"first": first, "second": second, "constant": binomial_stirling_remainder(first, second)} | shifts

    return FusedFamily(row_kernels.reduce_binomial, link.predictor, compute_columns)


def _match_log_linear(
    graph: EquationGraph, summand: Summand, mean: Atom
) -> tuple[Atom, Callable[[AtomReader], _Columns]] | None:
    """Return the predictor and the columns of counts whose `mean` is data multiplied by `exp(predictor)`."""
    factorization = graph.factor_out_data(mean)
    if factorization.core is None or not (operands := graph.get_operands(factorization.core, "exp")):
        return None

    def compute_columns(read: AtomReader) -> _Columns:
        count, exposure = 1.0 * read(summand.value), jnp.asarray(factorization.compute_coefficient(read))
        # A zero exposure is valid for a zero count. Any other that is not positive gives a non-finite shift.
        shift = jnp.log(jnp.where((exposure == 0) & (count == 0), 1.0, exposure)) - log_or_zero(count)
        return {"count": count, "shift": shift} | ({"exposure": exposure} if factorization.has_coefficient else {})

    return operands[0], compute_columns


def _replace_nan(total: jax.Array) -> jax.Array:
    """Return -inf for NaN, which arises from inf - inf or 0 * inf in rows whose general log-density is -inf."""
    return jnp.where(jnp.isnan(total), -jnp.inf, total)


def _match_poisson(graph: EquationGraph, summand: Summand) -> FusedFamily | None:
    if not (match := _match_log_linear(graph, summand, summand.arguments["rate"])):
        return None
    predictor, compute_count_columns = match

    def compute_columns(read: AtomReader) -> _Columns:
        columns = compute_count_columns(read)
        return columns | {"constant": -stirling_remainder(columns["count"])}

    def compute_total(sum_rows: _RowSum, row_count: jax.Array, read: AtomReader) -> jax.Array:
        return _replace_nan(sum_rows(()))

    return FusedFamily(row_kernels.reduce_poisson, predictor, compute_columns, compute_total)


def _score_saturated_negative_binomial(columns: Mapping[str, jax.Array], concentration: jax.Array) -> jax.Array:
    """Return each row's log-probability at a mean equal to its count."""
    return binomial_stirling_remainder(columns["count"], concentration) - jnp.log1p(columns["count"] / concentration)


def _match_negative_binomial(graph: EquationGraph, summand: Summand) -> FusedFamily | None:
    scalar = graph.get_scalar(summand.arguments["concentration"])
    if scalar is None or not (match := _match_log_linear(graph, summand, summand.arguments["mean"])):
        return None

    def compute_total(sum_rows: _RowSum, row_count: jax.Array, read: AtomReader) -> jax.Array:
        concentration = jnp.reshape(read(scalar), ())
        is_valid = (concentration > 0) & (concentration < jnp.inf)
        return jnp.where(is_valid, _replace_nan(sum_rows(concentration)), -jnp.inf)

    count_kernel = row_kernels.AutodiffKernel(_score_saturated_negative_binomial)
    return FusedFamily(row_kernels.reduce_negative_binomial, *match, compute_total, count_kernel)


def _compute_log_widths(columns: Mapping[str, jax.Array], cutpoints: Sequence[jax.Array]) -> jax.Array:
    """Return log(1 - exp(a - b)) for each row's cutpoints: sigmoid(b) - sigmoid(a) over sigmoid(b) sigmoid(-a)."""
    points = jnp.stack(cutpoints)
    is_category = columns["count"][None] == np.arange(1.0, len(points))[:, None]
    return jnp.where(is_category, log1mexp(points[:-1] - points[1:])[:, None], 0.0).sum(0)


def _match_ordinal(graph: EquationGraph, summand: Summand) -> FusedFamily | None:
    cutpoints = summand.arguments["cutpoints"]
    if len(get_shape(cutpoints)) > 1 or not 0 < get_size(cutpoints) <= _MAX_CUTPOINTS:
        return None

    def compute_columns(read: AtomReader) -> _Columns:
        return {"count": 1.0 * read(summand.value)}

    def compute_total(sum_rows: _RowSum, row_count: jax.Array, read: AtomReader) -> jax.Array:
        points = jnp.asarray(read(cutpoints))
        return jnp.where(jnp.any(points[1:] < points[:-1]), -jnp.inf, sum_rows(list(points)))

    predictor, count_kernel = summand.arguments["predictor"], row_kernels.AutodiffKernel(_compute_log_widths)
    return FusedFamily(row_kernels.reduce_ordinal, predictor, compute_columns, compute_total, count_kernel)


def _match_student_t(graph: EquationGraph, summand: Summand) -> FusedFamily | None:
    scale, is_cauchy = graph.factor_out_data(summand.arguments["scale"]), summand.family_name == "Cauchy"
    df_scalar = None if is_cauchy else graph.get_scalar(summand.arguments["df"])
    if not scale.has_scalar_core or (df_scalar is None and not is_cauchy):
        return None

    def compute_columns(read: AtomReader) -> _Columns:
        if not scale.has_coefficient:
            return {"value": read(summand.value)}
        precision = jnp.divide(1, scale.compute_coefficient(read))
        return {"value": read(summand.value), "precision": precision, "constant": jnp.log(precision)}

    def compute_total(sum_rows: _RowSum, row_count: jax.Array, read: AtomReader) -> jax.Array:
        df, shared_scale = 1.0 if df_scalar is None else jnp.reshape(read(df_scalar), ()), scale.read_core(read)
        log_peak = compute_log_prob(StudentT(df, 0.0, shared_scale), 0.0)
        log1p_sum = sum_rows(jnp.asarray(1 / (jnp.sqrt(df) * shared_scale), float))
        return jnp.where(log_peak == -jnp.inf, log_peak, row_count * log_peak - 0.5 * (df + 1) * log1p_sum)

    return FusedFamily(row_kernels.reduce_student_t, summand.arguments["loc"], compute_columns, compute_total)


def _match_normal_mixture(graph: EquationGraph, summand: Summand) -> FusedFamily | None:
    if not summand.arguments:
        return None

    def compute_total(sum_rows: _RowSum, row_count: jax.Array, read: AtomReader) -> jax.Array:
        log_weight, loc, scale = (read(summand.arguments[name]) for name in ("log_weight", "loc", "scale"))
        log_peak = compute_log_prob(Normal(0.0, scale), 0.0)
        is_invalid = jnp.any(log_peak == -jnp.inf) | jnp.all(log_weight == -jnp.inf)
        total = sum_rows((log_weight + log_peak, loc, 1 / scale))
        return jnp.where(is_invalid, -jnp.inf, jnp.where(jnp.isnan(loc).any(), jnp.nan, _replace_nan(total)))

    return FusedFamily(
        row_kernels.reduce_normal_mixture, None, lambda read: {"value": read(summand.value)}, compute_total
    )


_FAMILY_MATCHERS: dict[str, Callable[[EquationGraph, Summand], FusedFamily | None]] = {
    "BernoulliLogits": _match_bernoulli,
    "BernoulliProbs": _match_bernoulli,
    "BinomialLogits": _match_binomial,
    "BinomialProbs": _match_binomial,
    "Poisson": _match_poisson,
    "NegativeBinomial2": _match_negative_binomial,
    "OrderedLogistic": _match_ordinal,
    "StudentT": _match_student_t,
    "Cauchy": _match_student_t,
    "MixtureGeneral": _match_normal_mixture,
    "MixtureSameFamily": _match_normal_mixture,
}
