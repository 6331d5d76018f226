"""The `ModelWriter` for NumPyro."""

from dataclasses import dataclass
from types import ModuleType

import jax
import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist

from benchmarks.models.hierarchical_peers import ModelWriter

_FLAT_SUPPORTS = {"Flat": dist.constraints.real, "HalfFlat": dist.constraints.positive}


@dataclass(kw_only=True)
class NumPyroWriter(ModelWriter):
    xp: ModuleType = jnp

    def add_variable(self, name, family, arguments, shape):
        if family in _FLAT_SUPPORTS:
            return numpyro.sample(name, dist.ImproperUniform(_FLAT_SUPPORTS[family], (), shape))
        return numpyro.sample(name, getattr(dist, family)(*arguments).expand(shape))

    def add_likelihood(self, y, family, *arguments):
        numpyro.sample("observed", getattr(dist, family)(*arguments), obs=y)

    def add_factor(self, name, log_density):
        numpyro.factor(name, log_density)

    def record_value(self, name, value):
        return numpyro.deterministic(name, value)

    def scan_autoregression(self, coefficient, innovations):
        return jax.lax.scan(lambda last, innovation: (coefficient * last + innovation,) * 2, 0.0, innovations)[1]
