"""The validated options of a run."""

import numbers
import secrets
from dataclasses import dataclass

import numpy as np

from logdens.core.errors import LogdensError, suggest_name
from logdens.core.options import require_integer
from logdens.results.diagnostics import are_many_and_short
from logdens.sampling.transitions.external import ExternalSampler, ExternalTransition

_CHOICES = {
    "metric": ("auto", "diagonal", "low_rank", "dense"),
    "placement": ("auto", "threads", "vectorized"),
    "shard": ("auto", "chains", "rows"),
    "precision": ("float64", "float32"),
}
_MINIMUMS = {"seed": 0, "chains": 1, "draws": 1, "warmup": 0, "max_tree_depth": 1, "thin": 1}
# A trajectory of 2**30 steps would take hours.
_MAX_TREE_DEPTH = 30
# The mode search runs from at most this many points. Further chains share them.
_MAX_INITIAL_POINT_COUNT = 8
# `min_ess` lengthens each chain to at most this many draws, which is 100 default fits.
_MAX_DRAW_COUNT = 100_000


class OptionError(LogdensError, ValueError):
    """An argument of the sampler is invalid, or requires more memory or devices than are available."""


@dataclass(frozen=True)
class SamplerOptions:
    """The options of `sample`, under the same names. Construction raises for an invalid value."""

    seed: int | None
    chains: int = 4
    draws: int = 1000
    warmup: int | None = None
    target_accept: float | None = None
    max_tree_depth: int = 10
    metric: str = "auto"
    placement: str = "auto"
    shard: str = "auto"
    precision: str = "float64"
    reparameterize: bool = True
    sampler: ExternalSampler | None = None
    thin: int = 1
    min_ess: float | None = None
    tempering: bool | str = "auto"

    def __post_init__(self) -> None:
        if self.seed is None:
            object.__setattr__(self, "seed", secrets.randbits(32))
        for name, minimum in _MINIMUMS.items():
            if name != "warmup" or self.warmup is not None:
                object.__setattr__(self, name, require_integer(name, getattr(self, name), minimum))
        if self.max_tree_depth > _MAX_TREE_DEPTH:
            raise OptionError(f"max_tree_depth must be at most {_MAX_TREE_DEPTH}; got {self.max_tree_depth}.")
        if self.target_accept is not None:
            if not (isinstance(self.target_accept, numbers.Real) and 0 < self.target_accept < 1):
                raise OptionError(f"target_accept must be strictly between 0 and 1; got {self.target_accept!r}.")
            object.__setattr__(self, "target_accept", float(self.target_accept))
        if self.min_ess is not None:
            limit = self.chains * self.draw_limit
            if isinstance(self.min_ess, bool) or not (
                isinstance(self.min_ess, numbers.Real) and 0 < self.min_ess <= limit
            ):
                raise OptionError(
                    f"min_ess must be positive and at most {limit:,}, since it lengthens {self.chains} chains to at "
                    f"most {self.draw_limit:,} draws each; got {self.min_ess!r}."
                )
            object.__setattr__(self, "min_ess", float(self.min_ess))
        if not isinstance(self.reparameterize, bool):
            raise OptionError(f"reparameterize must be True or False; got {self.reparameterize!r}.")
        if not (isinstance(self.tempering, bool) or self.tempering == "auto"):
            raise OptionError(f'tempering must be "auto", True or False; got {self.tempering!r}.')
        for name, choices in _CHOICES.items():
            if (value := getattr(self, name)) not in choices:
                raise OptionError(f"Unknown {name} {value!r}. {suggest_name(str(value), choices)}")

    @property
    def initial_point_count(self) -> int:
        """The number of distinct initial points. Chain `c` starts at point `c % initial_point_count`."""
        return min(self.chains, _MAX_INITIAL_POINT_COUNT)

    @property
    def superchains(self) -> int | None:
        """The number of groups for the nested R-hat, or None if the chains are long enough for the ordinary one."""
        return self.initial_point_count if are_many_and_short(self.chains, self.draws) else None

    @property
    def draw_limit(self) -> int:
        """The largest number of draws per chain that `min_ess` takes."""
        return max(self.draws, _MAX_DRAW_COUNT)

    def get_external_transition(self, dim: int) -> ExternalTransition | None:
        """Return the transition of `sampler` in `dim` dimensions, or None for NUTS."""
        return None if self.sampler is None else self.sampler.get_transition(dim)

    def create_rng(self, *spawn_key: int) -> np.random.Generator:
        """Return the host's generator for a run. In a batch, `spawn_key` is the index of the data set."""
        return np.random.default_rng(np.random.SeedSequence(self.seed, spawn_key=spawn_key))
