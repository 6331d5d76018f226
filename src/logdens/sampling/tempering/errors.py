"""The error of tempering."""

from logdens.core.errors import LogdensError


class TemperingError(LogdensError):
    """Tempered SMC cannot produce draws of this posterior."""
