"""The errors and warnings that logdens raises."""

import difflib
import os
import sys
import warnings
from collections.abc import Iterable
from types import FrameType

_PACKAGE_DIRECTORY = os.path.dirname(os.path.dirname(__file__)) + os.sep


class LogdensError(Exception):
    """The base class of every error that logdens raises."""


class ModelError(LogdensError):
    """The model is invalid, or does not support the requested operation."""


class DataError(LogdensError):
    """The data, draws or a saved file are invalid, or incompatible with the model or the call."""


class NormalizationError(LogdensError):
    """A normalizing constant could not be computed with a reliable error estimate.

    `estimate` is the last estimate of log Z and `error` its estimated error; each is None if unavailable.
    """

    def __init__(self, message: str, estimate: float | None = None, error: float | None = None) -> None:
        super().__init__(message)
        self.estimate = estimate
        self.error = error


class ImproperError(NormalizationError):
    """The kernel's integral is zero or infinite, so there is no posterior."""


class LogdensWarning(UserWarning):
    """A result was returned, but may be unreliable."""


def warn(message: str) -> None:
    """Issue a `LogdensWarning` that is attributed to the user's call into logdens."""
    frame: FrameType | None = sys._getframe()
    level = outermost = 1
    while frame is not None:
        if frame.f_code.co_filename.startswith(_PACKAGE_DIRECTORY):
            outermost = level
        frame, level = frame.f_back, level + 1
    warnings.warn(message, LogdensWarning, stacklevel=outermost + 1)


def format_names(names: Iterable[object]) -> str:
    """Format `names` for a message: `'a', 'b'`."""
    return ", ".join(repr(name) for name in names) or "none"


def suggest_name(name: str, known: Iterable[str]) -> str:
    """Return a sentence that suggests the closest match to `name` in `known`, or else lists all of `known`."""
    known = sorted(known)
    nearest = difflib.get_close_matches(name, known, n=1)
    return f"Did you mean {nearest[0]!r}?" if nearest else f"Known names: {format_names(known)}."
