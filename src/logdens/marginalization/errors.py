"""The parts of error handling that the methods of integration share."""

from collections.abc import Mapping

import numpy as np

from logdens.core.errors import ModelError


class UnsupportedStructureError(ModelError):
    """One method of integration does not apply to the effects. Another method may."""


def format_point(point: Mapping[str, np.ndarray]) -> str:
    """Return the first few parameters of `point` with their values, for an error message."""
    with np.printoptions(precision=3, threshold=6):
        return ", ".join(f"{name}={np.array2string(value)}" for name, value in list(point.items())[:8])
