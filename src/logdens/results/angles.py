"""Parameters that are angles, whose statistics must not depend on where the circle is cut."""

import numpy as np
from numpyro.distributions import constraints

from logdens.model.bound import Model

_CIRCULAR_FAMILIES = ("VonMises", "SineSkewed")


def list_angles(model: Model) -> list[str]:
    """The parameters that have a circular prior, or that a raw prior declares as circular."""
    angles = []
    for name in model.structure.parameters:
        term = model.structure.owners[name]
        if term.raw:
            is_angle = term.domains[name].constraint is constraints.circular
        else:
            is_angle = any(family in str(model.term_metadata[name].family) for family in _CIRCULAR_FAMILIES)
        angles += [name] * is_angle
    return angles


def unwrap_angles(draws: np.ndarray) -> np.ndarray:
    """`(chains, draws, ...)` angles, each shifted by whole turns to within pi of its element's circular mean."""
    centre = np.arctan2(np.sin(draws).mean(axis=(0, 1)), np.cos(draws).mean(axis=(0, 1)))
    return draws - 2 * np.pi * np.round((draws - centre) / (2 * np.pi))
