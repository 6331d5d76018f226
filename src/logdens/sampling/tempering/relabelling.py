"""Detection of modes that differ only in the order of a mixture's components."""

import numpy as np

from logdens.core.errors import format_names
from logdens.model.draws import map_draws
from logdens.model.target import Target
from logdens.optimization.mode_search import ModeSearch

# Copies agree in log-density to this many nats, and in their sorted values to this many sds.
_LOG_DENSITY_TOLERANCE, _SD_TOLERANCE = 0.01, 0.2
# A mode's sds in constrained units are estimated from this many draws of its approximation.
_DRAW_COUNT = 16


def describe_relabelling(target: Target, search: ModeSearch) -> str:
    """Return sentences on the relabelled copies of the best mode of `target`, or "" if there are none."""
    modes = search.significant_modes
    modes = tuple(mode for mode in modes if abs(mode.log_density - modes[0].log_density) < _LOG_DENSITY_TOLERANCE)
    if len(modes) < 2:
        return ""
    noise = np.random.default_rng(0).standard_normal((1 + _DRAW_COUNT, target.dim))
    noise[0] = 0
    draws = map_draws(target.constrain, np.array([mode.unwhiten_points(noise) for mode in modes]))
    names = np.array([block.name for block in target.layout for _ in range(draws[block.name][0, 0].size)])
    values = np.concatenate([draws[block.name].reshape(len(modes), len(noise), -1) for block in target.layout], axis=2)
    own, tolerances = values[0, 0], _SD_TOLERANCE * values[0, 1:].std(axis=0)
    for other in values[1:, 0]:
        moved = np.flatnonzero(np.abs(own - other) > tolerances)
        is_match = np.abs(own[moved, None] - other[moved]) <= tolerances[moved, None]
        permuted = moved[is_match.any(axis=1) & is_match.any(axis=0)]
        # Not every value is exchanged: a scalar weight is replaced by its complement.
        if not len(permuted) or 3 * len(permuted) < 2 * len(moved):
            continue
        best = permuted[(np.abs(own - other)[permuted] / tolerances[permuted]).argmax()]
        # Elements that share a value, as when each has a free sign, are not the components of a mixture.
        if np.count_nonzero((names == names[best]) & (np.abs(own - own[best]) <= tolerances[best])) > 1:
            continue
        name = str(names[best])
        subject = f"the prior of {name!r}"
        if len(target.layout.shapes[name]) != 1:
            subject = f"the prior of a vector that holds one value of {name!r} for each component"
        return (
            f"Some modes are relabelled copies of each other, with the values of "
            f"{format_names(dict.fromkeys(names[permuted].tolist()))} exchanged, so the summary of one element mixes "
            f"the components. To remove the copies, wrap {subject} in ld.Ordered."
        )
    return ""
