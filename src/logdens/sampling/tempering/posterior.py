"""A posterior in the coordinates in which it is sampled, with its modes."""

from dataclasses import dataclass

from logdens.core.errors import LogdensError
from logdens.model.kernel import Kernel
from logdens.model.target import Target
from logdens.optimization.mode_search import ModeSearch
from logdens.reparameterization.transport import Transport
from logdens.sampling.execution.placement import Placement
from logdens.sampling.initialization import search_sampled_modes


@dataclass(frozen=True, eq=False)
class SampledPosterior:
    """The posterior of `kernel`, as the parameters of `sampled` in the coordinates of `transport`."""

    kernel: Kernel
    sampled: Kernel
    transport: Transport | None
    placement: Placement

    @property
    def search_target(self) -> Target:
        return self.placement.get_search_target(self.sampled.unconstrained(), self.transport)

    def search_modes(self) -> ModeSearch:
        """Return the mode search, which runs once. Raises `LogdensError` if it finds no finite log-density."""
        return search_sampled_modes(self.sampled.unconstrained(), self.search_target, self.transport)

    def is_multimodal(self) -> bool:
        """Whether several modes with mass are known."""
        try:
            return self.search_modes().is_multimodal
        except LogdensError:
            # Chains can still start from `init`. Without it, initialization raises the same error.
            return False
