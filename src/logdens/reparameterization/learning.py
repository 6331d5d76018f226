"""Fitting a transport map to a model, in rounds that each expand it around the last one's mode."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from logdens.marginalization.automatic import has_summarized_integral
from logdens.model.density import Density
from logdens.optimization.mode_finder import MaximizationResults, compute_values_and_gradients, find_modes
from logdens.reparameterization.assessment import assess_transport, estimate_steps, fit_marginals
from logdens.reparameterization.composition import standardize_points, transport_target
from logdens.reparameterization.detection import PROBE_VALUE, find_candidates, find_partition, list_segments
from logdens.reparameterization.estimation import build_transport
from logdens.reparameterization.features import evaluate_features
from logdens.reparameterization.increments import find_increasing_segments
from logdens.reparameterization.multipliers import find_multipliers
from logdens.reparameterization.partition import Panel, Partition, build_indicator
from logdens.reparameterization.probing import CurvatureProbe, UnsupportedDerivativeError
from logdens.reparameterization.transport import PanelQuadratic, Quadratic, Transport
from logdens.reparameterization.warping import Warp

# The map is expanded around the mode that the previous map gave, at most this often.
_MAX_ROUNDS = 8
_MAX_SEARCH_STEPS, _SEARCH_TOLERANCE = 200, 1e-4
# A round that moves no standardized coordinate of the mode by this much is the last.
_ROUND_TOLERANCE = 0.1
# With its scale multiplied by this factor a prior dominates any data, so the map's centre is the prior's mode.
_DOMINANT_WEIGHT = 1e3
# A non-centred vector samples well as written while the data explain less than this deviance for each of its elements.
_MIN_DEVIANCE = 8.0
# From this size a map can pay with any data, since a nearly normal posterior takes half the steps or fewer.
_MIN_LARGE_BLOCK_SIZE = 256
# Each warped coordinate takes a profile of 70 gradients.
_MAX_WARPED_DIM = 32

type CandidateCallback = Callable[[Transport | None], object]


def learn_transport(density: Density, on_candidate: CandidateCallback = lambda _: None) -> Transport | None:
    """The transport map for the latent parameters of `density`, or None if the model is best sampled as written.

    The result depends only on the model and its data, and is kept with them. Call this in float64.
    `on_candidate` is called early with a map of the result's likely structure, so that a program can be compiled for it
    in the meantime.
    """
    model = density.model
    if has_summarized_integral(model) and model.dim <= _MAX_WARPED_DIM:
        return model.cache_per_binding("transport", lambda: _learn_warp(density, on_candidate))
    if model.structure.integrals or not (find_candidates(model) or find_multipliers(model)):
        return None
    return model.cache_per_binding("transport", lambda: _learn_transport(density, on_candidate))


@np.errstate(all="ignore")
def _learn_warp(density: Density, on_candidate: CandidateCallback) -> Transport:
    """The map that only warps each coordinate, for the hyperparameters that integrating the effects out has left."""
    segments, start = tuple(list_segments(density.model).values()), np.full(density.dim, PROBE_VALUE)
    partition = Partition(
        segments, (), (), segments, frozenset(), (), False, (), find_increasing_segments(density, segments)
    )
    transport = Transport(partition, partition.split_vector(start), {}, (), Warp.create_identity(density.dim))
    on_candidate(transport)
    # The identity warp compiles the same programs as the fitted one.
    target = transport_target(density.model, density.target, transport)
    modes = find_modes(target, start, max_steps=_MAX_SEARCH_STEPS, tolerance=_SEARCH_TOLERANCE)
    if not modes.converged[0]:
        return transport
    mode = modes.position[0]
    return replace(transport, warp=fit_marginals(target, partition, mode, estimate_steps(target, partition, mode)))


@np.errstate(all="ignore")
def _learn_transport(density: Density, on_candidate: CandidateCallback) -> Transport | None:
    is_centred = bool(find_candidates(density.model))
    reference = prior_mode = np.full(density.dim, PROBE_VALUE)
    if not is_centred:
        on_candidate(None)
        # A non-centred model has a mode as written, and this search uses a program that `sample` would compile anyway.
        modes = find_modes(density.target, reference, max_steps=_MAX_SEARCH_STEPS, tolerance=_SEARCH_TOLERANCE)
        if not _may_gain_from_centring(density, modes):
            return None
        reference = prior_mode = modes.position[0]
    try:
        probe = CurvatureProbe(density.model)
    except UnsupportedDerivativeError:
        return None
    if (partition := find_partition(probe)) is None:
        return None
    for round_index in range(_MAX_ROUNDS):
        transport = build_transport(probe, partition, reference, prior_mode)
        if is_centred and not round_index:
            transport = _decouple_likelihoods(transport)
        if not round_index:
            on_candidate(transport)
        target = transport_target(density.model, density.target, transport)
        start = standardize_points(density.model, transport, reference[None])[0]
        modes = find_modes(target, start, max_steps=_MAX_SEARCH_STEPS, tolerance=_SEARCH_TOLERANCE)
        if not np.isfinite(modes.log_density[0]) or (round_index > 1 and not modes.converged[0]):
            return None
        mode = modes.position[0]
        if round_index and np.abs(mode - start).max() < _ROUND_TOLERANCE:
            return assess_transport(density, target, transport, mode) if modes.converged[0] else None
        features = evaluate_features(probe.model, partition, transport.hold_latent_values(mode))
        reference = np.asarray(transport.map_vector(mode, features)[0])
        # An unbounded density can take the search to where a scale underflows.
        if not all(np.isfinite(array).all() for array in (reference, *features.values())):
            return None
        prior_mode = transport.find_prior_mode(reference, features, _DOMINANT_WEIGHT)
    return None


def _may_gain_from_centring(density: Density, modes: MaximizationResults) -> bool:
    """Whether a non-centred vector is large, or the data dominate its prior at the one point of `modes`."""
    segments, multipliers = list_segments(density.model), find_multipliers(density.model)
    blocks = [segments[name] for name in multipliers]
    if any(block.size >= _MIN_LARGE_BLOCK_SIZE for block in blocks):
        return True
    # Local scales, as in a horseshoe, exist to let the data dominate a few elements.
    if any(segments[scale].size == block.size for block in blocks for scale in multipliers[block.name].parameters):
        return True
    points = [(1 - build_indicator([block], density.dim)) * modes.position[0] for block in blocks]
    deviances = 2 * (modes.log_density[0] - compute_values_and_gradients(density.target, points)[0])
    return bool(np.any(deviances > _MIN_DEVIANCE * np.array([block.size for block in blocks])))


def _decouple_likelihoods(transport: Transport) -> Transport:
    """`transport` with all terms but the latent priors reduced to independent observations at the reference.

    Far from the mode a Hessian may be indefinite and its Newton step huge, but its diagonal is a safe scale.
    """

    def decouple_panel(panel: Panel, part: PanelQuadratic) -> PanelQuadratic:
        return part._replace(
            band=part.band * panel.diagonal_mask, coupling=0 * part.coupling, gradient=0 * part.gradient
        )

    def decouple_quadratic(quadratic: Quadratic) -> Quadratic:
        border = quadratic.border
        if border is not None:
            border = border._replace(precision=np.diag(border.precision.diagonal()), gradient=0 * border.gradient)
        panels = zip(transport.partition.panels, quadratic.panels, strict=True)
        return Quadratic(tuple(part and decouple_panel(panel, part) for panel, part in panels), border)

    pairs = zip(transport.partition.groups, transport.quadratics, strict=True)
    quadratics = (each if group.is_latent_prior else decouple_quadratic(each) for group, each in pairs)
    return replace(transport, quadratics=tuple(quadratics))
