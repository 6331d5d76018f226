"""Finding a model's latent parameters and their hyperparameters, and arranging them for a transport map.

The findings are numerical and need no proof, because a transport map is exact for any partition.
"""

import math
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from logdens.marginalization.latent_blocks import find_latent_parameters
from logdens.model.bound import Model
from logdens.reparameterization.estimation import FEATURE_STEP
from logdens.reparameterization.features import has_shared_precision
from logdens.reparameterization.multipliers import are_orthogonal, find_multipliers
from logdens.reparameterization.partition import Panel, Partition, Segment, TermGroup, build_indicator
from logdens.reparameterization.probing import CurvatureProbe
from logdens.reparameterization.sparsity import MAX_COMPONENTS, MAX_DENSE_SIZE, ROUNDING, fit_panels

# Every coordinate of the probed point. Effects then equal their mean, and no correlation is at a stationary point.
PROBE_VALUE = 0.3
# A hyperparameter changes the log of a curvature by at least this much per unit.
_MIN_EXPONENT = 0.05
# The map's cost grows with the square of the border's size.
_MAX_BORDER = 64
# The most multiplications of a Schur complement.
_MAX_SCHUR_COST = 2**19
# Each element of a hyperparameter takes its own probes, and a column of every term's exponents.
_MAX_HYPERPARAMETER_SIZE = 32
# The most Hessian products with a prior that the map takes at each evaluation.
_MAX_TRACED_DIRECTIONS = 16
# At this distance from 0 a bounded parameter is at its bound.
_SATURATED = 40.0


def list_term_parameters(model: Model) -> dict[str, frozenset[str]]:
    """For each summand, the parameters that it declares or reads."""
    structure = model.structure
    names = frozenset(structure.parameters)
    return {term.name: names & {*term.declares, *structure.get_dependencies(term)} for term in structure.summands}


def list_segments(model: Model) -> dict[str, Segment]:
    """The parameters by name. One with too many components per group counts as a flat vector."""
    segments = {}
    for block in model.layout:
        shape, size = block.unconstrained_shape, math.prod(block.unconstrained_shape)
        shape = (size,) if size > MAX_COMPONENTS * max(shape or (1,)) else shape
        segments[block.name] = Segment.from_shape(block.name, shape, block.start)
    return segments


def find_candidates(model: Model) -> dict[str, Segment]:
    """For each prior of a vector that reads other parameters, that vector. This evaluates nothing."""
    segments = list_segments(model)
    return {term: segments[name] for term, name in find_latent_parameters(model).items()}


class _Roles(NamedTuple):
    """The latent parameter of each of the `priors`, and the other terms that read one, called the `likelihoods`.

    `scales` change the curvature of either. `local` holds, by prior, a latent parameter and its local scale.
    """

    priors: dict[str, Segment]
    likelihoods: list[str]
    multiplied: tuple[Segment, ...]
    scales: set[Segment]
    local: dict[str, tuple[Segment, Segment]]
    positive: frozenset[str]


@np.errstate(all="ignore")
def find_partition(probe: CurvatureProbe) -> Partition | None:
    """The cheapest partition that fits the model's curvature, or None if no parameter is latent."""
    segments, reads = tuple(list_segments(probe.model).values()), list_term_parameters(probe.model)
    point, noise = np.full(probe.dim, PROBE_VALUE), np.random.default_rng(1).standard_normal(probe.dim)
    roles = _assign_roles(probe, point, noise)
    shared = roles.scales - {scale for _, scale in roles.local.values()}
    hyperparameters = tuple(each for each in segments if each in shared and each.size <= _MAX_HYPERPARAMETER_SIZE)
    if not roles.priors or not (hyperparameters or roles.local or roles.multiplied):
        return None

    latents = [each for each in segments if each in roles.priors.values()]
    neighbours = {name for term in (*roles.priors, *roles.likelihoods) for name in reads[term]}
    locations = [each for each in segments if each.name in neighbours and each not in (*latents, *roles.scales)]
    locations.sort(key=lambda each: each.size)
    ends = np.cumsum([each.size for each in locations])
    border = tuple(each for each, end in zip(locations, ends, strict=True) if end <= _MAX_BORDER)
    fitted, correlated = _arrange_panels(probe, point, noise, latents, roles)
    main, rest = fitted[0], tuple(each for panel in fitted[1:] for each in panel.segments)
    size = sum(each.size for each in (*border, *rest))
    is_joint = (
        main.is_exact
        and bool(rest)
        and not correlated
        and size <= _MAX_BORDER
        and main.indices.size * size**2 <= _MAX_SCHUR_COST
        and not any(latent in rest for latent, _ in roles.local.values())
        and not are_orthogonal(probe.model, [each.name for each in main.segments], [each.name for each in rest])
    )
    panels, border = ((main,), (*rest, *border)) if is_joint else (tuple(fitted), border)
    partition = Partition(segments, panels, border, hyperparameters, roles.positive, (), is_joint, roles.multiplied)

    groups, constant = [], []
    for term, parameters in reads.items():
        group = TermGroup((term,), parameters, term in roles.priors, roles.local.get(term), term in correlated)
        if not group.reads_any(partition.coupled):
            continue
        if group.is_latent_prior or group.reads_any(hyperparameters):
            groups.append(replace(group, is_traced=_needs_tracing(probe, partition, group, point, noise)))
        else:
            constant.append(term)
    if constant:
        groups.append(TermGroup(tuple(constant), frozenset().union(*(reads[term] for term in constant)), False))
    return replace(partition, groups=tuple(groups))


def _assign_roles(probe: CurvatureProbe, point: np.ndarray, noise: np.ndarray) -> _Roles:
    model = probe.model
    segments, reads, candidates = list_segments(model), list_term_parameters(model), find_candidates(model)

    def select_scales(terms: Collection[str], latent: Sequence[Segment], names: Collection[str]) -> list[Segment]:
        """Those of the parameters `names` that change the curvature of `terms` in `latent`."""
        direction = noise * build_indicator(latent, probe.dim)
        others = [each for each in segments.values() if each.name in names and each not in latent]
        shifts = [0.0, *(FEATURE_STEP * build_indicator([each], probe.dim) for each in others)]
        base, *shifted = (probe.multiply_precision(terms, point + s, direction[None])[0] @ direction for s in shifts)
        exponents = np.abs(np.log(np.array(shifted) / base)) / FEATURE_STEP
        return [each for each, exponent in zip(others, exponents, strict=True) if _MIN_EXPONENT < exponent < np.inf]

    prior_scales = {term: select_scales([term], [latent], reads[term]) for term, latent in candidates.items()}
    scales = {each for found in prior_scales.values() for each in found}
    priors = {term: latent for term, latent in candidates.items() if prior_scales[term] and latent not in scales}
    local = {t: (latent, each) for t, latent in priors.items() for each in prior_scales[t] if each.size == latent.size}
    multiplied = []
    for name, multiplier in find_multipliers(model).items():
        if not any(latent.name in multiplier.parameters for latent in priors.values()):
            multiplied.append(segments[name])
            scales.update(segments[each] for each in multiplier.parameters)
    terms = model.structure.terms
    priors |= {t: each for each in multiplied for t in reads if terms[t].kind == "prior" and each.name in reads[t]}
    latents = list(priors.values())
    likelihoods = [term for term in reads if term not in priors and any(each.name in reads[term] for each in latents)]
    lowest = np.minimum(*(probe.constrain_point(np.full(probe.dim, end)) for end in (-_SATURATED, _SATURATED)))
    positive = frozenset(name for name, each in segments.items() if np.all(lowest[each.indices] >= 0))
    scales.update(select_scales(likelihoods, latents, positive & {name for t in likelihoods for name in reads[t]}))
    return _Roles(priors, likelihoods, tuple(multiplied), scales, local, positive)


def _arrange_panels(
    probe: CurvatureProbe, point: np.ndarray, noise: np.ndarray, latents: Sequence[Segment], roles: _Roles
) -> tuple[list[Panel], set[str]]:
    """The panels, the largest first, and the priors that enter with their exact precision matrix."""
    sparse = {latent for latent, _ in roles.local.values()}
    sparse.update(each for each in roles.multiplied if any(scale.size == each.size for scale in roles.scales))
    normal = {
        term: latent
        for term, latent in roles.priors.items()
        if latent not in roles.multiplied and has_shared_precision(probe.model, term)
    }
    vectors = [each for each in normal.values() if len(each.shape) == 1 and each.size <= MAX_DENSE_SIZE]
    remaining = [each for each in latents if each not in vectors]
    panels = fit_panels(probe, point, noise, remaining, sparse, list(roles.priors), roles.likelihoods)
    matrices = [each.segments[0] for each in panels if len(each.segments) == 1 and each.form == "block-diagonal"]
    panels += [Panel((each,), lag_count=each.size - 1, probe_period=each.size) for each in vectors]
    correlated = {term for term, latent in normal.items() if latent in vectors or latent in matrices}
    return sorted(panels, key=lambda panel: -panel.indices.size), correlated


def _needs_tracing(
    probe: CurvatureProbe, partition: Partition, group: TermGroup, point: np.ndarray, noise: np.ndarray
) -> bool:
    """Whether `group` is a normal prior whose precision changes with the hyperparameters by more than a scale."""
    panels = [panel for panel in partition.panels if group.reads_any(panel.segments)]
    if (
        not (group.is_latent_prior and group.reads_any(partition.hyperparameters))
        or group.local_scale
        or group.has_shared_precision
        or not all(panel.is_exact for panel in panels)
        or len(partition.build_directions(group)) > _MAX_TRACED_DIRECTIONS
    ):
        return False
    shifts = [noise / 4 * build_indicator(each, probe.dim) for each in (partition.coupled, partition.hyperparameters)]
    is_scaled = True
    for panel in panels:
        band, moved, shifted = (probe.measure_band(group.terms, point + shift, panel) for shift in (0, *shifts))
        tolerance = ROUNDING * np.abs(band).max()
        if not np.abs(moved - band).max() <= tolerance:
            return False
        before, after = (panel.from_band_order(panel.get_diagonal(each)).sum(axis=1) for each in (band, shifted))
        scales = np.broadcast_to(np.sqrt(np.where(after > 0, before / after, 1))[:, None], panel.indices.shape)
        is_scaled &= np.abs(panel.scale_band(shifted, panel.to_band_order(scales)) - band).max() <= tolerance
    return not is_scaled
