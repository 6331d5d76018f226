"""The log integral of a summarized quadratic, and draws from it, by elimination of the panel and then the border."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from logdens.marginalization.summarized.factors import BorderFactor, GroupFactor, SeriesFactor
from logdens.marginalization.summarized.summary import Combination, GaussianSummary

# A log integral is NaN if its rounding error exceeds both this and a fraction of its value.
_MAX_ERROR, _MAX_RELATIVE_ERROR = 1e-2, 1e-9
# Up to this size a gather compiles faster as a sum over comparisons, whose gradient needs no loop.
_MAX_COMPARISON_COUNT = 1024


class _System(NamedTuple):
    """The matrix of a summary at given atoms, around one origin. `corner_magnitude` bounds its last element's terms."""

    panel: jax.Array
    border: jax.Array
    corner: jax.Array
    corner_magnitude: jax.Array
    origin_index: jax.Array


def compute_log_integral(summary: GaussianSummary[jax.Array], atoms: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Return the log integral at `atoms`, which start with 1, and its rounding error.

    The value is NaN if it is infinite or inaccurate. The error has no derivative.
    """
    system = _assemble_system(summary, atoms)
    deviance, cancellation = _compute_deviance(system.panel, system.border, system.corner, summary.columns)
    error = lax.stop_gradient(jnp.finfo(deviance.dtype).eps * (cancellation + system.corner_magnitude))
    is_accurate = error < _MAX_ERROR + _MAX_RELATIVE_ERROR * jnp.abs(deviance)
    return -deviance / 2 + jnp.where(is_accurate, 0.0, jnp.nan), error


def transform_noise(
    summary: GaussianSummary[jax.Array], atoms: jax.Array, noise: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Map standard normal `noise` to a draw of the effects at `atoms`, and return it with its log-density."""
    system = _assemble_system(summary, atoms)
    panel, border = _factorize_system(system.panel, system.border, system.corner, summary.columns)
    row_count = panel.pivots.size if panel else 0
    log_determinant = _measure_factors(panel, border, system.border)[0] - border.residual
    log_density = (log_determinant - noise @ noise - len(noise) * math.log(2 * math.pi)) / 2
    if row_count + len(system.border) > len(noise):  # The elements that pinned effects have left get no noise.
        noise = jnp.zeros(row_count + len(system.border)).at[summary.positions].set(noise, unique_indices=True)
    panel_noise, border_noise = jnp.split(noise, [row_count])
    values = border.transform_noise(border_noise)
    origin_count = summary.corner.shape[1]
    pinned = values[len(system.border) + origin_count - summary.loadings.shape[1] : -1]
    weights = jnp.concatenate([pinned, jnp.arange(origin_count) == system.origin_index])
    if panel:
        values = jnp.concatenate([panel.transform_noise(panel_noise, values), values])
    return _take_elements(values, summary.positions) + (summary.loadings * weights).sum(axis=1), log_density


def _take_elements(vector: jax.Array, indices: jax.Array) -> jax.Array:
    if vector.size * indices.size <= _MAX_COMPARISON_COUNT:
        return jnp.where(indices[..., None] == np.arange(len(vector), dtype=np.int32), vector, 0.0).sum(axis=-1)
    return vector.at[indices].get(mode="promise_in_bounds", wrap_negative_indices=False)


def _assemble_system(summary: GaussianSummary[jax.Array], atoms: jax.Array) -> _System:
    """Of two origins, the one with the smaller corner is used, since the elimination cancels most of the corner."""
    numerator, denominator = jnp.unstack(jnp.prod(_take_elements(atoms, summary.factors), axis=1))
    monomials = numerator / denominator
    corners = monomials[:, None] * summary.corner
    magnitudes, has_two_origins = jnp.abs(corners).sum(axis=0), corners.shape[1] == 2
    origin_index = (magnitudes[-1] < magnitudes[0]).astype(int) if has_two_origins else jnp.array(0)

    def assemble_rows(combination: Combination[jax.Array]) -> jax.Array:
        indices, values = combination
        if indices is None:
            rows = jnp.tensordot(monomials[: len(values)], values, 1)
        else:
            rows = jnp.sum(_take_elements(monomials, indices) * values, axis=0)
        if not has_two_origins:
            return rows
        return jnp.concatenate([rows[:, :-2], jnp.where(origin_index, rows[:, -1:], rows[:, -2:-1])], axis=1)

    corner = jnp.where(origin_index, corners[:, -1], corners[:, 0]).sum()
    return _System(assemble_rows(summary.panel), assemble_rows(summary.border), corner, magnitudes.min(), origin_index)


def _factorize_system(
    panel: jax.Array, border: jax.Array, corner: jax.Array, columns: jax.Array
) -> tuple[GroupFactor | SeriesFactor | None, BorderFactor]:
    matrix = jnp.vstack([border, jnp.append(border[:, -1], corner)])
    if not len(panel):
        return None, BorderFactor(matrix)
    factor = SeriesFactor(panel, columns, panel.shape[1] - len(matrix)) if columns.size else GroupFactor(panel)
    return factor, BorderFactor(matrix - factor.schur_update)


def _measure_factors(
    panel: GroupFactor | SeriesFactor | None, border: BorderFactor, border_rows: jax.Array
) -> tuple[jax.Array, jax.Array]:
    pivots, diagonal = border.pivots, jnp.sum(border_rows * np.eye(len(border_rows), border_rows.shape[1]), axis=1)
    log_determinant, cancellation = jnp.log(pivots).sum(), jnp.sum(diagonal / pivots)
    if panel:
        log_determinant += jnp.log(panel.pivots).sum()
        cancellation += jnp.sum(panel.diagonal / panel.pivots)
    return log_determinant + border.residual, cancellation


@jax.custom_jvp
def _compute_deviance(
    panel: jax.Array, border: jax.Array, corner: jax.Array, columns: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Return -2 times the log integral, and the sum of the factors by which the pivots have cancelled."""
    return _measure_factors(*_factorize_system(panel, border, corner, columns), border)


@_compute_deviance.defjvp
def _differentiate_deviance(
    primals: tuple[jax.Array, ...], tangents: tuple[jax.Array, ...]
) -> tuple[tuple[jax.Array, jax.Array], tuple[jax.Array, jax.Array]]:
    panel, border = _factorize_system(*primals)
    moments = border.compute_moments()
    # The constant's column stands for its row too.
    multiplicities = np.r_[np.ones(len(moments) - 1), 2.0]
    tangent = tangents[2] + jnp.sum(moments[:-1] * multiplicities * tangents[1])
    if panel:
        tangent += jnp.sum(panel.compute_gradient(moments) * tangents[0])
    return _measure_factors(panel, border, primals[1]), (tangent, jnp.zeros_like(tangent))
