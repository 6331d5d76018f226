"""Exact conditional draws of the new rows of a multivariate normal, a Student's t or a time series."""

from collections.abc import Callable, Hashable

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax.scipy.linalg import solve_triangular

from logdens.core.aliases import PyTree
from logdens.distributions.base import Family
from logdens.distributions.markov import MarkovChain
from logdens.distributions.scoring import get_row_mask
from logdens.distributions.series import AutoRegressive, GaussianRandomWalk, TimeSeries
from logdens.distributions.wrappers import unwrap_distribution
from logdens.model.bound import Model
from logdens.model.scope import Scope
from logdens.tracing.jaxprs import extract_jaxpr
from logdens.tracing.staging import Code, Staged

SERIES_FAMILIES = (AutoRegressive.__name__, GaussianRandomWalk.__name__, MarkovChain.__name__)
# The class of `tinygp.GaussianProcess.numpyro_dist()`. tinygp is no dependency, so it is recognized by name.
TINYGP_FAMILY = "TinyDistribution"


def is_joint_family(family: str | None) -> bool:
    """Whether new rows of a term of this family are conditioned on the training rows."""
    return family is not None and ("Multivariate" in family or family == TINYGP_FAMILY)


def trace_without_effects(model: Model, query: Callable[..., PyTree], *examples: PyTree, **static: Hashable) -> Staged:
    """Like `model.trace_query`, without debug callbacks.

    With one, tinygp checks that its inputs are sorted, which the training rows followed by the new ones are not.
    """
    traced = model.trace_query(query, *examples, **static)
    if not traced.code.jaxpr.effects:
        return traced
    traced = model.trace_query(_prepend_array, *examples, query=query, **static)
    jaxpr, result = traced.code.jaxpr, traced.code.result.children()[1]
    code = model.cache_per_shape(
        (trace_without_effects, traced.code),
        lambda: Code(extract_jaxpr(jaxpr.eqns, jaxpr.invars, jaxpr.outvars[1:]), result),
    )
    return Staged(code, traced.arrays)


def _prepend_array(scope: Scope, *args: PyTree, query: Callable[..., PyTree], **static: Hashable) -> PyTree:
    """Tracing attaches the effects to the first output if that is a scalar."""
    return jnp.zeros(0), query(scope, *args, **static)


def get_moments(distribution: Family) -> tuple[jax.Array, jax.Array] | None:
    """The location `(..., rows)` and scale matrix `(..., rows, rows)`, or None if there is no exact conditional."""
    family = unwrap_distribution(distribution)
    base = getattr(family, "inner", family)
    if family.name == TINYGP_FAMILY and get_row_mask(distribution) is None:
        # The kernel itself is evaluated, since a quasiseparable solver's covariance holds only for sorted inputs.
        process = getattr(base, "gp")  # noqa: B009
        return process.loc, process.noise + process.kernel(process.X, process.X)
    families = dist.MultivariateNormal | dist.LowRankMultivariateNormal | dist.MultivariateStudentT
    if not isinstance(base, families) or get_row_mask(distribution) is not None:
        return None
    return jnp.broadcast_to(base.loc, (*base.loc.shape[:-1], *base.event_shape)), jnp.asarray(base.covariance_matrix)


def draw_conditional(key: jax.Array, joint: Family, observed: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    """Draw the trailing rows of `joint`, shaped `shape`, given that its leading rows equal `observed`."""
    moments, count = get_moments(joint), observed.shape[-1]
    assert moments is not None
    loc, covariance = moments
    batch_shape = jnp.broadcast_shapes(loc.shape[:-1], covariance.shape[:-2], observed.shape[:-1])
    factor = jnp.linalg.cholesky(covariance[..., :count, :count])
    weights = solve_triangular(factor, covariance[..., :count, count:], lower=True)
    residual = jnp.broadcast_to(observed - loc[..., :count], (*batch_shape, count))[..., None]
    whitened = solve_triangular(jnp.broadcast_to(factor, (*batch_shape, count, count)), residual, lower=True)
    mean = loc[..., count:] + (weights * whitened).sum(-2)
    # A new row may be determined by the observed ones, and Cholesky fails on the singular covariance that results.
    variances, directions = jnp.linalg.eigh(covariance[..., count:, count:] - weights.mT @ weights)
    normal_key, gamma_key = jax.random.split(key)
    scaled = jnp.sqrt(jnp.maximum(variances, 0.0)) * jax.random.normal(normal_key, shape)
    noise = (directions @ scaled[..., None])[..., 0]
    if isinstance(base := unwrap_distribution(joint), dist.MultivariateStudentT):
        chi_square = 2 * jax.random.gamma(gamma_key, (base.df + count) / 2, shape[:-1])
        noise *= jnp.sqrt((base.df + jnp.square(whitened).sum((-2, -1))) / chi_square)[..., None]
    return mean + noise


def find_series(model: Model) -> list[str]:
    """The terms of `model` whose distribution is a time series, or is built from one."""
    families = {name: str(metadata.family) for name, metadata in model.term_metadata.items()}
    return [name for name, family in families.items() if any(each in family for each in SERIES_FAMILIES)]


def continue_series(key: jax.Array, distribution: Family, history: jax.Array) -> jax.Array:
    """`history`, followed along its last axis by a draw of the remaining steps of the time series `distribution`."""
    series = unwrap_distribution(distribution)
    assert isinstance(series, TimeSeries)
    return jnp.concatenate([history, series._draw_continuation(key, history)], -1)


def resize_series(values: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """A test value of `shape` that begins with `values`. Of two results, the shorter is a prefix of the longer."""
    resized = values[np.ix_(*(np.arange(new) % old for old, new in zip(values.shape, shape, strict=True)))]
    # Exact repetitions could keep the mean or the last value, and so hide that a term depends on them.
    repetitions = np.arange(shape[-1]) // values.shape[-1]
    if np.issubdtype(values.dtype, np.integer):
        return (resized + repetitions) % max(2, values.max() + 1)
    return resized + np.log1p(repetitions)
