"""The sparsity of a precision matrix on the latent parameters, read from Hessian-vector products."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import replace

import numpy as np

from logdens.reparameterization.partition import Panel, Segment, build_indicator
from logdens.reparameterization.probing import CurvatureProbe

# The map's cost grows with the square of each of these sizes.
MAX_COMPONENTS, _MAX_BAND_WIDTH = 8, 32
# A vector this long is dense only if its correlation matrix in the likelihood has at least this condition number.
MAX_DENSE_SIZE, _MIN_CONDITION_NUMBER = 128, 100.0
# Where groups are coupled beyond the band, groups this far apart share a probe.
_ALIASED_PERIOD = 128
# A fast path leaves rounding errors below this fraction of the largest entry where the precision matrix has zeros.
ROUNDING = 1e-9


def fit_panels(
    probe: CurvatureProbe,
    point: np.ndarray,
    noise: np.ndarray,
    latents: Sequence[Segment],
    sparse: Collection[Segment],
    priors: Sequence[str],
    likelihoods: Sequence[str],
) -> list[Panel]:
    """The latent parameters as panels. Those of one length share a panel if its band is exact.

    Local scales shrink most elements of the `sparse` ones, which leaves little coupling.
    """

    def fit_exact_panel(segments: Sequence[Segment], terms: Sequence[str] = (*priors, *likelihoods)) -> Panel | None:
        panel = Panel(tuple(segments))
        panel = replace(panel, lag_count=_find_lag_count(probe, terms, point, panel))
        panel = replace(panel, probe_period=2 * panel.lag_count + 2 if panel.lag_count else 1)
        is_affordable = panel.component_count <= MAX_COMPONENTS and panel.band_width <= _MAX_BAND_WIDTH
        return panel if is_affordable and _is_band_exact(probe, terms, point, noise, panel) else None

    def fit_truncated_panel(segment: Segment) -> Panel:
        panel = Panel((segment,), probe_period=_ALIASED_PERIOD, is_exact=False)
        dense = replace(panel, lag_count=segment.group_count - 1, is_exact=True)
        is_affordable = segment.size <= MAX_DENSE_SIZE and segment not in sparse
        if segment.size <= _MAX_BAND_WIDTH or (is_affordable and _is_collinear(probe, likelihoods, point, dense)):
            return dense
        series = replace(panel, lag_count=_find_lag_count(probe, priors, point, panel))
        return series if series.band_width <= _MAX_BAND_WIDTH else panel

    by_length = defaultdict(list)
    for segment in latents:
        by_length[segment.group_count].append(segment)
    panels = []
    for segments in by_length.values():
        shared = fit_exact_panel(segments) if len(segments) > 1 else None
        # Crossed factors of equal length are coupled throughout, and each is diagonal by itself.
        if shared is not None and 2 * shared.lag_count < shared.group_count // 2:
            panels.append(shared)
        elif len(segments) > 1 and (paired := fit_exact_panel(segments, likelihoods)) and not paired.lag_count:
            # Only a prior, as on a graph, couples the groups.
            panels.append(replace(paired, probe_period=_ALIASED_PERIOD, is_exact=False))
        else:
            panels += [fit_exact_panel([each]) or fit_truncated_panel(each) for each in segments]
    return panels


def _find_lag_count(probe: CurvatureProbe, terms: Collection[str], point: np.ndarray, panel: Panel) -> int:
    """The largest distance from the middle group to a group that `terms` couple it to."""
    indices, middle = panel.indices, panel.group_count // 2
    directions = np.zeros((len(indices), probe.dim))
    directions[np.arange(len(indices)), indices[:, middle]] = 1
    magnitudes = np.abs(probe.multiply_precision(terms, point, directions)[:, indices]).max(axis=(0, 1))
    coupled = np.flatnonzero(magnitudes > ROUNDING * magnitudes.max())
    return int(np.abs(coupled - middle).max(initial=0))


def _is_band_exact(
    probe: CurvatureProbe, terms: Collection[str], point: np.ndarray, noise: np.ndarray, panel: Panel
) -> bool:
    """Whether the panel's band reproduces the precision matrix's product with a random vector."""
    band, indices = probe.measure_band(terms, point, panel), panel.to_band_order(panel.indices)
    product = panel.multiply_band(band, noise[indices])
    direction = noise * build_indicator(panel.segments, probe.dim)
    expected = probe.multiply_precision(terms, point, direction[None])[0, indices]
    return bool(np.abs(product - expected).max() <= ROUNDING * np.abs(band).max())


def _is_collinear(probe: CurvatureProbe, terms: Collection[str], point: np.ndarray, panel: Panel) -> bool:
    """Whether the precision of `terms` on a dense `panel` is far from diagonal, as for a spline basis."""
    precision = probe.measure_band(terms, point, panel)[..., 0]
    is_curved = precision.diagonal() > 0
    scale = precision.diagonal()[is_curved] ** -0.5
    eigenvalues = np.linalg.eigvalsh(np.nan_to_num(precision[np.ix_(is_curved, is_curved)] * scale * scale[:, None]))
    return bool(eigenvalues.size and eigenvalues[-1] > _MIN_CONDITION_NUMBER * eigenvalues[0])
