"""One adapter per sampler. Each module has a class `Adapter` with the methods of `Sampler`."""

from typing import Any, ClassVar, NamedTuple

import numpy as np

from benchmarks.models.hierarchical_peers import MARGINALIZED, draw_marginalized_effects

CHAINS = 4
DRAWS = 1000
# The default of NumPyro, BlackJAX and Stan. logdens and nutpie choose their own.
WARMUP = 1000


class SamplerRun(NamedTuple):
    """Draws by name, shaped `(chains, draws, ...)`; gradient calls, warm-up included; divergences after warm-up."""

    draws: dict[str, np.ndarray]
    gradients: int
    divergences: int
    is_ok: bool | None = None  # The sampler's own verdict, if it gives one.


class Sampler:
    """A model and its data, for one sampler. `compile_model` and `run_sampler` are timed, and `collect_run` is not.

    A hierarchical model has a `form`, and its data hold the `shapes` of its parameters.
    """

    # Versions of programs that the runner's environment lacks.
    versions: ClassVar[dict[str, str]] = {}

    def __init__(self, model: str, data: dict, scratch_directory: str, form: str | None) -> None:
        self.model, self.data, self.scratch_directory, self.form = model, data, scratch_directory, form

    def compile_model(self, metric: str) -> float | None:
        """Compile what `run_sampler` needs for `metric`. A cached build returns the seconds that it took."""
        raise NotImplementedError

    def run_sampler(self, seed: int, timeout: float) -> Any:
        """Warm up and draw, and return when the draws are in memory. No process of it may outlive `timeout` seconds."""
        raise NotImplementedError

    def collect_run(self, result: Any) -> SamplerRun:
        """Put the result of `run_sampler` into the common form."""
        raise NotImplementedError

    def restore_parameters(self, draws: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        """The draws of the published model's parameters, from those of this form."""
        if self.form == MARGINALIZED:
            draws = draws | draw_marginalized_effects(self.model, draws, **self.data)
        return {name: draws[name] for name in self.data["shapes"]} if self.form else draws
