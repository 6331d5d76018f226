"""The constants of a transport map, measured at one point."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from logdens.reparameterization.features import evaluate_features
from logdens.reparameterization.partition import Partition, TermGroup, build_indicator, join_values, list_indices
from logdens.reparameterization.probing import CurvatureProbe
from logdens.reparameterization.transport import BorderQuadratic, PanelQuadratic, Quadratic, Transport
from logdens.reparameterization.warping import Warp

# The step of the differences in a hyperparameter. Any step is exact for a power law.
FEATURE_STEP = 1e-3
# A larger exponent comes from a curvature that passes through zero.
_MAX_EXPONENT = 4.0
# A unit change of a feature moves a conditional mean by fewer sds than this only through rounding.
_MIN_SLOPE = 1e-4
# The square of a smaller multiplier underflows, so the likelihood's curvature in that element is taken to be 0.
_MIN_MULTIPLIER = 1e-140


class _Expansion(NamedTuple):
    """A group of terms at one value of the hyperparameters. `gradient` and `diagonal` are `(dim,)`."""

    bands: list[np.ndarray | None]
    border_rows: np.ndarray
    gradient: np.ndarray
    diagonal: np.ndarray


class _Step(NamedTuple):
    """A `shift` of the unconstrained vector, and the `features` after it."""

    shift: np.ndarray
    features: Mapping[str, np.ndarray]


@np.errstate(all="ignore")
def build_transport(
    probe: CurvatureProbe, partition: Partition, reference: np.ndarray, prior_mode: np.ndarray
) -> Transport:
    """The map whose quadratics are expanded around the unconstrained vector `reference`.

    The latent priors are expanded at `prior_mode` instead, since they matter most where they dominate the data, and a
    heavy-tailed one has no useful curvature at an outlying effect. The two points share their hyperparameters.
    """
    fitter = _QuadraticFitter(probe, partition, reference)
    points = [prior_mode if group.is_latent_prior else reference for group in partition.groups]
    pairs = list(zip(partition.groups, points, strict=True))
    expansions = [fitter.expand_terms(group, point, fitter.null_step) for group, point in pairs]
    # An element that no term curves would make the factor singular, so it gets unit precision.
    floor = np.where(np.sum([expansion.diagonal for expansion in expansions], axis=0) == 0, 1.0, 0.0)
    quadratics = tuple(
        fitter.fit_quadratic(group, point, expansion, floor)
        for (group, point), expansion in zip(pairs, expansions, strict=True)
    )
    features = dict(fitter.null_step.features)
    for name in (group.terms[0] for group in partition.groups if group.has_shared_precision):
        features[name] = np.linalg.pinv(np.nan_to_num(features[name]), rcond=0, hermitian=True)
    centre = partition.split_vector(np.where(fitter.is_multiplied, 0, reference))
    warp = Warp.create_identity(len(list_indices(partition.hyperparameters)))
    return Transport(partition, centre, features, quadratics, warp)


class _QuadraticFitter:
    """Expands groups of terms around `reference`, and measures how the expansions change with the hyperparameters."""

    def __init__(self, probe: CurvatureProbe, partition: Partition, reference: np.ndarray) -> None:
        self._probe, self._partition, self._reference = probe, partition, reference
        self.is_multiplied = build_indicator(partition.multiplied, probe.dim) > 0
        self.null_step = self._take_step(np.zeros(0, int))
        self._steps = [self._take_step(index) for index in list_indices(partition.hyperparameters)]
        start = join_values(partition.hyperparameters, self.null_step.features)
        changes = [join_values(partition.hyperparameters, step.features) - start for step in self._steps]
        # This converts the changes for the `_steps` to derivatives in the features.
        self._to_features = np.linalg.pinv(np.nan_to_num(changes).reshape(len(start), len(start)))

    def _take_step(self, indices: np.ndarray) -> _Step:
        shift = np.zeros(self._probe.dim)
        shift[indices] = FEATURE_STEP
        return _Step(shift, evaluate_features(self._probe.model, self._partition, self._reference + shift))

    def _invert_multipliers(self, group: TermGroup, step: _Step) -> np.ndarray:
        """The reciprocal of each element's multiplier in `group`, shaped `(dim,)`."""
        multipliers = np.ones(self._probe.dim)
        if not group.is_latent_prior:
            multipliers[self.is_multiplied] = join_values(self._partition.multiplied, step.features)
        return np.where(np.abs(multipliers) > _MIN_MULTIPLIER, 1 / multipliers, 0)

    def expand_terms(self, group: TermGroup, point: np.ndarray, step: _Step) -> _Expansion:
        """The precision at `point` after `step`, and the gradient that it predicts at the map's `x0`.

        Both are in the products of the non-centred parameters with their multipliers, which `step` leaves unchanged.
        """
        partition, dim = self._partition, self._probe.dim
        before, inverse = (self._invert_multipliers(group, each) for each in (self.null_step, step))
        offset, point = self._reference - point, point * np.where(before == 0, 1, inverse / before) + step.shift
        directions = np.vstack([offset[None][: group.is_latent_prior], partition.build_directions(group)])
        gradient, products = self._probe.compute_derivatives(group.terms, point, directions)
        offset_product, products = np.split(products, [int(group.is_latent_prior)])
        bands, rows = partition.read_products(group, products)
        border, diagonal = list_indices(partition.border), np.zeros(dim)
        diagonal[border] = np.abs(rows[np.arange(len(border)), border])
        # The move to `x0 = 0` uses the map's own sparse precision, so that its mean still passes through `point`.
        centre = np.where(self.is_multiplied, point + offset, 0)
        gradient = gradient - offset_product.sum(axis=0) + centre[border] @ rows
        gradient[border] += rows @ np.where(np.isin(np.arange(dim), border), 0, centre)
        scaled: list[np.ndarray | None] = []
        for panel, band in zip(partition.panels, bands, strict=True):
            indices = panel.to_band_order(panel.indices)
            if band is not None:
                gradient[indices] += panel.multiply_band(band, centre[indices])
                diagonal[indices] = np.abs(panel.get_diagonal(band))
            scaled.append(None if band is None else np.asarray(panel.scale_band(band, inverse[indices])))
        return _Expansion(scaled, rows * inverse * inverse[border, None], gradient * inverse, diagonal * inverse**2)

    def _measure_change(
        self, group: TermGroup, point: np.ndarray, base: _Expansion, step: _Step
    ) -> tuple[np.ndarray, np.ndarray]:
        """The changes in `log D` and in `gradient / D^2` from `base` for a `step`."""
        shifted = self.expand_terms(group, point, step)
        before, after = (each.diagonal * (base.diagonal * shifted.diagonal > 0) for each in (base, shifted))
        for panel in self._partition.panels:
            for diagonal in (before, after):
                diagonal[panel.indices] = diagonal[panel.indices].sum(axis=1, keepdims=True)
        limit = _MAX_EXPONENT * FEATURE_STEP
        log_scale = np.where(before > 0, np.clip(np.log(after / before) / 2, -limit, limit), 0)
        return log_scale, (shifted.gradient * np.exp(-2 * log_scale) - base.gradient) * (base.diagonal > 0)

    def fit_quadratic(self, group: TermGroup, point: np.ndarray, base: _Expansion, floor: np.ndarray) -> Quadratic:
        """Add to `base`, the expansion of `group` at `point`, how it changes with each hyperparameter."""
        partition, dim = self._partition, self._probe.dim
        if group.is_traced:
            return Quadratic((None,) * len(partition.panels), None)
        changes = np.zeros((2, len(self._steps), dim))
        names = [segment.name for segment in partition.hyperparameters for _ in range(segment.size)]
        for column, (name, step) in enumerate(zip(names, self._steps, strict=True)):
            if name in group.parameters and not group.has_shared_precision:
                changes[:, column] = self._measure_change(group, point, base, step)
        exponents, slopes = self._to_features @ changes
        coupled = list_indices(partition.coupled)
        # Under a power law the slopes are rounding error, and leaving them out saves their arithmetic.
        has_slopes = np.any(np.abs(slopes[:, coupled]) > _MIN_SLOPE * np.sqrt(base.diagonal[coupled]))
        local_exponents = np.zeros(dim)
        if group.local_scale:
            scale = group.local_scale[1]
            step = self._take_step(scale.indices)
            feature_change = np.mean(step.features[scale.name] - self.null_step.features[scale.name])
            local_exponents = self._measure_change(group, point, base, step)[0] / feature_change

        border, diagonal = list_indices(partition.border), base.diagonal + floor
        panels: list[PanelQuadratic | None] = []
        for panel, band in zip(partition.panels, base.bands, strict=True):
            if band is None:
                panels.append(None)
                continue
            indices, firsts = panel.to_band_order(panel.indices), panel.indices[:, 0]
            band = np.where(panel.diagonal_mask, diagonal[indices][:, None], band)
            coupling = base.border_rows[: None if group.reads_any(partition.border) else 0, indices].swapaxes(0, 1)
            gradient = base.gradient[indices], slopes[:, indices] if has_slopes else None
            panels.append(PanelQuadratic(band, coupling, *gradient, exponents[:, firsts].T, local_exponents[firsts]))
        if not group.reads_any(partition.border):
            return Quadratic(tuple(panels), None)
        precision = base.border_rows[:, border]
        np.fill_diagonal(precision, diagonal[border])
        gradient = base.gradient[border], slopes[:, border] if has_slopes else None
        return Quadratic(tuple(panels), BorderQuadratic(precision, *gradient, exponents[:, border].T))
