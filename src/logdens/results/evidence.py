"""The estimate of log Z that a tempered fit carries."""

from dataclasses import dataclass

from logdens.core.tables import Table, Tabular, format_rounded
from logdens.model.kernel import Kernel


@dataclass(frozen=True, eq=False, repr=False)
class TemperingEvidence(Tabular):
    """`log_z` of `kernel` with one standard `error`, which is infinite if the estimate cannot be trusted.

    `kernel` is None for a fit that was loaded without one.
    """

    kernel: Kernel | None
    log_z: float
    error: float

    def _build_table(self) -> Table:
        value = format_rounded(self.log_z, min(self.error, 1.0))
        return Table([""], [], f"Tempered SMC: log Z = {value} ± {self.error:.2g} (one standard error)", [])
