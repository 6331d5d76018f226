"""A density on flat vectors, in the form that algorithms compile."""

from dataclasses import dataclass, field

import jax

from logdens.model.parameter_layout import ParameterLayout
from logdens.tracing.staging import Staged


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Target:
    """A pytree whose leaves are data, to pass as an argument to a `program`.

    Both functions take one vector of shape `(dim,)`. `log_density` includes the Jacobian. `constrain` returns a dict
    of the constrained parameters and the public derived quantities.
    """

    log_density: Staged
    constrain: Staged
    layout: ParameterLayout = field(metadata={"static": True})

    @property
    def dim(self) -> int:
        return self.layout.dim

    @property
    def names(self) -> list[str]:
        """A name for each coordinate."""
        return self.layout.coordinate_names
