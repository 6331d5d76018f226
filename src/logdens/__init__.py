"""Write a posterior as a sum. Get its gradient, its draws, its normalizing constant and a check of the draws."""

# Sampling needs none of these, so they load at first use.
__lazy_modules__ = [
    "logdens.approximation.advi",
    "logdens.approximation.laplace",
    "logdens.checks.calibrate",
    "logdens.checks.check",
    "logdens.checks.compare_loo",
    "logdens.checks.compare_samplers",
    "logdens.checks.loo",
    "logdens.checks.simulate",
    "logdens.evidence.bridge",
    "logdens.evidence.compare",
    "logdens.evidence.conjugate",
    "logdens.evidence.normalize",
    "logdens.evidence.posterior",
    "logdens.interop.from_callback",
    "logdens.interop.from_logdensity",
    "logdens.interop.from_numpyro",
    "logdens.interop.to_numpyro",
]

from logdens import distributions, targets
from logdens.approximation.advi import advi
from logdens.approximation.laplace import laplace
from logdens.checks.calibrate import calibrate
from logdens.checks.check import Check, check
from logdens.checks.compare_loo import compare_loo
from logdens.checks.compare_samplers import compare_samplers
from logdens.checks.loo import Loo, loo
from logdens.checks.simulate import simulate
from logdens.core.errors import DataError, ImproperError, LogdensError, LogdensWarning, ModelError, NormalizationError
from logdens.core.version import __version__ as __version__
from logdens.distributions import *  # noqa: F403
from logdens.evidence.bridge import bridge
from logdens.evidence.compare import compare
from logdens.evidence.conjugate import conjugate
from logdens.evidence.normalize import normalize
from logdens.evidence.posterior import Posterior
from logdens.interop.from_callback import from_callback
from logdens.interop.from_logdensity import from_logdensity
from logdens.interop.from_numpyro import from_numpyro
from logdens.interop.to_numpyro import to_numpyro
from logdens.marginalization.marginalize import marginalize
from logdens.model.constructors import derived, likelihood, log_likelihood, log_prior, prior
from logdens.model.density import Density
from logdens.model.kernel import Kernel
from logdens.optimization.optimize import optimize
from logdens.results.fit import Fit, load
from logdens.results.summary import Summary
from logdens.sampling.batch_sampling import sample_many
from logdens.sampling.sample import sample

__all__ = [
    "Check",
    "DataError",
    "Density",
    "Fit",
    "ImproperError",
    "Kernel",
    "LogdensError",
    "LogdensWarning",
    "Loo",
    "ModelError",
    "NormalizationError",
    "Posterior",
    "Summary",
    "advi",
    "bridge",
    "calibrate",
    "check",
    "compare",
    "compare_loo",
    "compare_samplers",
    "conjugate",
    "derived",
    "from_callback",
    "from_logdensity",
    "from_numpyro",
    "laplace",
    "likelihood",
    "load",
    "log_likelihood",
    "log_prior",
    "loo",
    "marginalize",
    "normalize",
    "optimize",
    "prior",
    "sample",
    "sample_many",
    "simulate",
    "targets",
    "to_numpyro",
]
__all__ += distributions.__all__
