"""The evaluation of an integral at many draws."""

from abc import abstractmethod
from collections.abc import Callable

import jax
import numpy as np

from logdens.core.devices import has_accelerator
from logdens.model.bound import Model
from logdens.model.draws import Draws
from logdens.model.integrals import Marginalization
from logdens.model.scope import Scope


class HostSampledIntegral(Marginalization[Model, Scope]):
    """An integral that draws with NumPy, since JAX's generators take longer to compile and to run on a CPU."""

    @abstractmethod
    def draw_batch(self, model: Model, parameters: Draws, rng: np.random.Generator) -> tuple[Draws, np.ndarray]:
        """Return one draw of the effects for each draw of the `parameters`, all shaped `(chains, draws, ...)`.

        The second result is the conditional log-density of the effects' unconstrained values.
        """


def map_sequentially[T](function: Callable[..., T]) -> Callable[..., T]:
    """Make `vmap` a loop on a CPU, where a batch of small loops or matrix products is slower than each in turn."""
    return function if has_accelerator() else jax.custom_batching.sequential_vmap(lambda *args: function(*args))
