"""The transport map: an affine change of the latent variables that depends on the hyperparameters.

Around a reference point `x0`, each group of terms is approximated by a quadratic in the latent variables, with
precision `D A D` and gradient `D^2 (g + B f)`. Here `f` is the change in the hyperparameters' features, and the
diagonal `D = exp(E f)`. With `H = L L'` the sum of the precisions and `r` that of the gradients, the map is

    x = x0 + inverse(H) r + inverse(L') u,    with log-Jacobian -log det L.

A normal prior that follows no such power law, like an autoregression, is differentiated at each evaluation instead.
A non-centred parameter has `x0 = 0`, and the likelihood's quadratic is in its product with its multiplier `M(h)`. That
makes the precision `M D A D M`, and the gradient `M D^2 (g + B f)`.

The map is the non-centred form where the priors dominate `H`, and the centred form where the data do. Since
it is a bijection for any constants, a poor approximation costs efficiency and never accuracy.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import jax
import numpy as np

from logdens.reparameterization import banded
from logdens.reparameterization.arrays import Array, get_namespace, replace_value
from logdens.reparameterization.edge_warping import EdgeWarp
from logdens.reparameterization.factors import BandFactor, DenseFactor, Factor
from logdens.reparameterization.increments import map_increments
from logdens.reparameterization.partition import Panel, Partition, TermGroup, join_values, list_indices, split_values
from logdens.reparameterization.warping import Warp

# Squares of the scale factors, times any plausible curvature, stay within the range of float32.
_MAX_LOG_SCALE = 30.0
# A Schur complement's rounding error is below this fraction of the diagonal, which is added to keep it definite.
_RELATIVE_JITTER = 1e-13


class PanelQuadratic(NamedTuple):
    """A group of terms on one panel. `n` and `batch` are those of `Panel.to_band_order`."""

    band: Array  # (n, band_width, batch); see `Panel.is_dense`
    coupling: Array  # (n, border size, batch); the size is 0 if the terms read no border parameter
    gradient: Array  # (n, batch)
    slopes: Array | None  # B, (features, n, batch); None if it is zero
    exponents: Array  # (components, features)
    local_exponents: Array  # (components,), of `TermGroup.local_scale`


class BorderQuadratic(NamedTuple):
    """A group of terms on the border."""

    precision: Array  # (size, size)
    gradient: Array  # (size,)
    slopes: Array | None  # (features, size)
    exponents: Array  # (size, features)


class Quadratic(NamedTuple):
    """The approximation of one `TermGroup`. A part that its terms do not read is None."""

    panels: tuple[PanelQuadratic | None, ...]
    border: BorderQuadratic | None


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Transport:
    """A bijection of unconstrained vectors, as a pytree of its constants.

    `reference` holds each parameter at the point of the expansion, and `reference_features` the hyperparameters'
    features there, or for a shared precision matrix its inverse. `warp_vector` is applied first, then `map_vector`.
    """

    partition: Partition = field(metadata={"static": True})
    reference: Mapping[str, Array]
    reference_features: Mapping[str, Array]
    quadratics: tuple[Quadratic, ...]
    warp: Warp | EdgeWarp
    # The factor by which the curvature in one panel can grow in the tails of the others. It limits the step size.
    stiffness: float = 1.0

    @property
    def forms(self) -> dict[str, str]:
        """For each standardized parameter, the form of its precision matrix."""
        partition = self.partition
        forms = {segment.name: panel.form for panel in partition.panels for segment in panel.segments}
        return forms | {segment.name: "dense" for segment in partition.border if partition.is_joint}

    def warp_vector(self, vector: Array) -> tuple[Array, Array]:
        """`vector` with its hyperparameters mapped to the model's unconstrained values, and the log-Jacobian."""
        values, segments = self.partition.split_vector(vector), self.partition.hyperparameters
        warped, log_jacobian = self.warp.map_values(join_values(segments, values))
        values |= split_values(segments, warped)
        for segment in self.partition.increasing:
            values[segment.name], increments_log_jacobian = map_increments(values[segment.name])
            log_jacobian += increments_log_jacobian
        return join_values(self.partition.segments, values), log_jacobian

    def hold_latent_values(self, vector: Array) -> Array:
        """`vector` with the panels and the border at the reference, from which to compute features.

        A hyperparameter's support may depend on those, and the map is a bijection only if the features do not.
        """
        held = {segment.name: self.reference[segment.name] for segment in self.partition.coupled}
        return join_values(self.partition.segments, self.partition.split_vector(vector) | held)

    def compute_diagonal(self, features: Mapping[str, Array]) -> np.ndarray:
        """The diagonal of the precision at `features`, shaped `(dim,)`. It is 1 for an unchanged element."""
        scaled, diagonal = self._scale_quadratics(features, 1.0), np.ones(len(list_indices(self.partition.segments)))
        for index, panel in enumerate(self.partition.panels):
            band = _add_all([each.compute_band(index) for each in scaled if index in each.panels])
            diagonal[panel.to_band_order(panel.indices)] = panel.get_diagonal(band)
        if self.partition.is_joint:
            parts = [each.compute_border()[0].diagonal() for each in scaled if each.border]
            diagonal[list_indices(self.partition.border)] = _add_all(parts)
        return diagonal

    def find_prior_mode(self, point: np.ndarray, features: Mapping[str, Array], prior_weight: float) -> np.ndarray:
        """`point` with the panels at their conditional mean, with the latent priors' `D` times `prior_weight`."""
        centred = point.copy()
        centred[list_indices(tuple(segment for panel in self.partition.panels for segment in panel.segments))] = 0
        conditional = replace(self, partition=replace(self.partition, is_joint=False))
        return np.asarray(conditional.map_vector(centred, features, prior_weight=prior_weight)[0])

    def _scale_quadratics(self, features: Mapping[str, Array], prior_weight: float) -> list["_ScaledQuadratic"]:
        reference = self.reference_features
        changes = {each.name: features[each.name] - reference[each.name] for each in self.partition.scales}
        multipliers = {each.name: features[each.name].reshape(each.shape) for each in self.partition.multiplied}
        scaled = []
        for group, quadratic in zip(self.partition.groups, self.quadratics, strict=True):
            if group.is_traced:
                quadratic = _read_quadratic(self.partition, group, features[group.terms[0]])
            weight, factors = (prior_weight, {}) if group.is_latent_prior else (1.0, multipliers)
            each = _ScaledQuadratic(self.partition, group, quadratic, changes, factors, weight)
            if group.has_shared_precision:
                each.set_precision(prior_weight**2 * features[group.terms[0]], reference[group.terms[0]])
            scaled.append(each)
        return scaled

    def map_vector(
        self, vector: Array, features: Mapping[str, Array], *, inverse: bool = False, prior_weight: float = 1.0
    ) -> tuple[Array, Array]:
        """The model's unconstrained vector for a standardized `vector`, or the `inverse`, and the log-Jacobian.

        `features` are those of the hyperparameters in `vector`, which the map leaves unchanged.
        """
        xp, partition = get_namespace(vector), self.partition
        values = partition.split_vector(vector)
        scaled = self._scale_quadratics(features, prior_weight)
        offset = join_values(partition.border, values) - join_values(partition.border, self.reference)
        parts = [[each for each in scaled if index in each.panels] for index in range(len(partition.panels))]
        bands = [_add_all([each.compute_band(index) for each in readers]) for index, readers in enumerate(parts)]
        factors: list[DenseFactor | BandFactor] = [
            DenseFactor(band[..., 0]) if panel.is_dense else BandFactor(band)
            for panel, band in zip(partition.panels, bands, strict=True)
        ]
        gradients = [
            _add_all([each.compute_gradient(index) for each in readers]) for index, readers in enumerate(parts)
        ]
        log_jacobian = -_add_all([factor.log_determinant for factor in factors])
        if partition.is_joint:
            coupling = _add_all([each.compute_coupling(0) for each in parts[0] if each.border])
            solved = factors[0].solve_lower(xp.concatenate([gradients[0][:, None], coupling], axis=1))
            border_factor, mean = _eliminate_panel(solved, [each for each in scaled if each.border])
            centre = join_values(partition.border, self.reference)
            border = _apply_factor(
                border_factor, mean, join_values(partition.border, values)[:, None], centre[:, None], inverse
            )
            offset = offset if inverse else border[:, 0] - centre
            values |= split_values(partition.border, border[:, 0])
            log_jacobian -= border_factor.log_determinant
            means = [solved[:, 0] - (solved[:, 1:] * offset[None, :, None]).sum(axis=1)]
        else:
            means = []
            for index, (factor, gradient, readers) in enumerate(zip(factors, gradients, parts, strict=True)):
                shifts = [each.multiply_coupling(index, offset) for each in readers if each.border]
                means.append(factor.solve_lower(_add_all([gradient, *shifts])[:, None])[:, 0])
        for panel, factor, mean in zip(partition.panels, factors, means, strict=True):
            given, centre = (panel.to_band_order(panel.gather_matrix(each)) for each in (values, self.reference))
            values |= panel.split_matrix(panel.from_band_order(_apply_factor(factor, mean, given, centre, inverse)))
        return join_values(partition.segments, values), log_jacobian


class _ScaledQuadratic:
    """One group's quadratic at given features. A panel is named by its `index`, and results are in its band order."""

    def __init__(
        self,
        partition: Partition,
        group: TermGroup,
        quadratic: Quadratic,
        changes: Mapping[str, Array],
        multipliers: Mapping[str, Array],
        weight: float,
    ) -> None:
        self.panels = {index: part for index, part in enumerate(quadratic.panels) if part is not None}
        self.border, self._layouts = quadratic.border, partition.panels
        self._precision: Array | None = None
        self._reference_covariance: Array = np.zeros(0)
        self._change = join_values(partition.hyperparameters, changes)
        xp = get_namespace(next(iter({**changes, **multipliers}.values()), self._change))

        def compute_scale(exponents: Array, local: Array | None = None) -> Array:
            log_scale = xp.zeros((len(exponents), 1))
            if group.reads_any(partition.hyperparameters) and not group.is_traced:
                log_scale = (exponents * self._change[None]).sum(axis=1, keepdims=True)
            log_scale = log_scale if local is None else log_scale + local
            scale = xp.exp(replace_value(log_scale, xp.clip(log_scale, -_MAX_LOG_SCALE, _MAX_LOG_SCALE)))
            return scale if weight == 1 else weight * scale

        def compute_panel_scale(panel: Panel, part: PanelQuadratic) -> Array:
            local = None
            if group.local_scale and group.local_scale[0] in panel.segments:
                latent, scale = group.local_scale
                values = {segment.name: xp.zeros(segment.shape) for segment in panel.segments}
                values[latent.name] = changes[scale.name].reshape(latent.shape)
                local = part.local_exponents[:, None] * panel.gather_matrix(values)
            scales = compute_scale(part.exponents, local)
            # Without lags a scale that all groups share stays one number, which broadcasts along the batch.
            return panel.to_band_order(xp.broadcast_to(scales, panel.indices.shape)) if panel.lag_count else scales

        self._scales = {
            index: compute_panel_scale(partition.panels[index], part) for index, part in self.panels.items()
        }
        self._border_scale = compute_scale(self.border.exponents)[:, 0] if self.border else xp.zeros(0)
        if group.has_shared_precision:
            self._border_scale = xp.ones_like(self._border_scale)

        # `_scales` are `M D`, and `_gradient_scales` are `M D^2`.
        self._gradient_scales = {index: scale**2 for index, scale in self._scales.items()}
        self._border_gradient_scale = self._border_scale**2
        values = {each.name: multipliers.get(each.name, xp.ones(each.shape)) for each in partition.coupled}
        for index, panel in enumerate(partition.panels):
            if index in self.panels and any(each.name in multipliers for each in panel.segments):
                multiplier = panel.to_band_order(panel.gather_matrix(values))
                self._scales[index] = self._scales[index] * multiplier
                self._gradient_scales[index] = self._gradient_scales[index] * multiplier
        if self.border and any(each.name in multipliers for each in partition.border):
            multiplier = join_values(partition.border, values)
            self._border_scale = self._border_scale * multiplier
            self._border_gradient_scale = self._border_gradient_scale * multiplier

    def set_precision(self, precision: Array, reference_covariance: Array) -> None:
        """Use `precision` for every group in place of `D A D`, with the same conditional mean as at the reference."""
        self._precision = precision
        self._reference_covariance = reference_covariance

    def _scale_gradient(self, gradient: Array, scale: Array) -> Array:
        if self._precision is None:
            return scale * gradient
        return self._precision @ (self._reference_covariance @ gradient)

    def compute_band(self, index: int) -> Array:
        if self._precision is not None:
            is_dense = self._layouts[index].is_dense
            band = self._precision[..., None] if is_dense else banded.convert_to_band(self._precision)
            return get_namespace(band).broadcast_to(band, self.panels[index].band.shape)
        return self._layouts[index].scale_band(self.panels[index].band, self._scales[index])

    def compute_gradient(self, index: int) -> Array:
        return self._scale_gradient(self._shift_gradient(self.panels[index]), self._gradient_scales[index])

    def compute_coupling(self, index: int) -> Array:
        scales = self._scales[index][:, None] * self._border_scale[None, :, None]
        return self.panels[index].coupling * scales

    def multiply_coupling(self, index: int, offset: Array) -> Array:
        """The change in the panel's gradient for an `offset` of the border."""
        weights = (self._border_scale * offset)[None, :, None]
        return -self._scale_gradient((self.panels[index].coupling * weights).sum(axis=1), self._scales[index])

    def compute_border(self) -> tuple[Array, Array]:
        """The border's precision and gradient."""
        assert self.border is not None
        border, scale = self.border, self._border_scale
        return border.precision * scale[:, None] * scale[None], self._border_gradient_scale * self._shift_gradient(
            border
        )

    def _shift_gradient(self, part: PanelQuadratic | BorderQuadratic) -> Array:
        if part.slopes is None:
            return part.gradient
        return part.gradient + (part.slopes * self._change.reshape(-1, *[1] * part.gradient.ndim)).sum(axis=0)


def _read_quadratic(partition: Partition, group: TermGroup, derivatives: Array) -> Quadratic:
    """The exact quadratic of a traced group. `derivatives` stacks its gradient and its precision's products."""
    bands, rows = partition.read_products(group, derivatives[1:])
    has_border, panels = group.reads_any(partition.border), []
    for panel, band in zip(partition.panels, bands, strict=True):
        coupling = panel.gather_rows(rows[: None if has_border else 0]).swapaxes(0, 1)
        gradient, exponents = panel.gather_rows(derivatives[:1])[0], np.zeros((panel.component_count, 0))
        panels.append(None if band is None else PanelQuadratic(band, coupling, gradient, None, exponents, exponents))
    if not has_border:
        return Quadratic(tuple(panels), None)
    xp = get_namespace(derivatives)
    block = xp.concatenate([xp.concatenate([derivatives[:1], rows])[:, each.span] for each in partition.border], axis=1)
    return Quadratic(tuple(panels), BorderQuadratic(block[1:], block[0], None, np.zeros((len(rows), 0))))


def _eliminate_panel(solved: Array, quadratics: list[_ScaledQuadratic]) -> tuple[DenseFactor, Array]:
    """The factor `L` of the border's Schur complement, and `inverse(L)` times its gradient.

    `solved` holds the panel's gradient and coupling, each times the inverse of the panel's factor.
    """
    xp = get_namespace(solved)
    precision, gradient = (
        _add_all(parts) for parts in zip(*(each.compute_border() for each in quadratics), strict=True)
    )
    columns = xp.moveaxis(solved, 1, 0).reshape(solved.shape[1], -1)
    products = columns[1:] @ columns.T
    factor = DenseFactor(precision * (1 + _RELATIVE_JITTER * np.eye(len(precision))) - products[:, 1:])
    return factor, factor.solve_lower((gradient - products[:, 0])[:, None, None])[:, 0]


def _apply_factor(factor: Factor, mean: Array, given: Array, centre: Array, inverse: bool) -> Array:
    if inverse:
        return factor.multiply_upper(given - centre) - mean
    return centre + factor.solve_upper(mean + given)


def _add_all(arrays: list[Array] | tuple[Array, ...]) -> Array:
    return sum(arrays[1:], arrays[0])
