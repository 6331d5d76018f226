"""The `ModelWriter` for PyMC."""

from dataclasses import dataclass
from types import ModuleType

import pymc as pm
import pytensor
import pytensor.tensor as pt

from benchmarks.models.hierarchical_peers import ModelWriter

# The families whose arguments PyMC takes in another order than NumPyro.
_KEYWORDS = {
    "StudentT": ("nu", "mu", "sigma"),
    "BernoulliLogits": ("logit_p",),
    "BetaBinomial": ("alpha", "beta", "n"),
}


def _create_variable(name, family, arguments, **keywords):
    if family in _KEYWORDS:
        arguments, keywords = (), keywords | dict(zip(_KEYWORDS[family], arguments, strict=True))
    return getattr(pm, family.removesuffix("Logits"))(name, *arguments, **keywords)


@dataclass(kw_only=True)
class PyMCWriter(ModelWriter):
    xp: ModuleType = pt

    def add_variable(self, name, family, arguments, shape):
        return _create_variable(name, family, arguments, shape=shape)

    def add_likelihood(self, y, family, *arguments):
        _create_variable("observed", family, arguments, observed=y)

    def add_factor(self, name, log_density):
        pm.Potential(name, log_density)

    def record_value(self, name, value):
        return pm.Deterministic(name, value)

    def scan_autoregression(self, coefficient, innovations):
        def advance(innovation, last, coefficient):
            return coefficient * last + innovation

        return pytensor.scan(advance, innovations, pt.zeros(()), [coefficient], strict=True, return_updates=False)
