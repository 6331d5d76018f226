"""Hard shapes with known answers, for experiments with samplers and normalizers.

Each function returns a `KnownTarget` in any dimension, with one parameter `x` of shape `(dim,)`::

    target = ld.targets.funnel(10)
    fit = ld.sample(target.kernel, seed=0)
    ld.check(target.kernel, fit, reference=target.sample((4, 1000), seed=1))

The kernels leave their constants out, so a normalizer has something to find.
"""

import math
import numbers
from collections.abc import Callable
from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
import numpy as np

from logdens.core.errors import ModelError
from logdens.distributions import real
from logdens.model.constructors import log_prior
from logdens.model.kernel import Kernel

__all__ = ["KnownTarget", "banana", "funnel", "heavy_tails", "ill_conditioned_normal", "mixture"]

_LOG_ROOT_TAU = 0.5 * math.log(math.tau)

# Takes standard normal draws shaped (..., dim), and the generator that made them, to draws of a target.
_DrawTransform = Callable[[np.ndarray, np.random.Generator], np.ndarray]


@dataclass(frozen=True, eq=False)
class KnownTarget:
    """A `kernel` over one parameter `x` of shape `(dim,)`, the exact log of its integral, and exact draws."""

    name: str
    dim: int
    log_z: float
    kernel: Kernel = field(repr=False)
    _transform_draws: _DrawTransform = field(repr=False)

    def sample(self, n: int | tuple[int, ...], *, seed: int) -> dict[str, np.ndarray]:
        """Independent draws, as `{"x": array}` shaped `(n, dim)`; `n=(chains, draws)` gives the shape of a fit."""
        generator = np.random.default_rng(seed)
        return {"x": self._transform_draws(generator.standard_normal((*np.atleast_1d(n), self.dim)), generator)}


def funnel(dim: int = 10, *, scale: float = 3.0) -> KnownTarget:
    """Neal's funnel: `x[0] ~ N(0, scale)` is the log variance of the other coordinates, which are normal around 0.

    No one step size suits both the neck and the mouth, and the mode lies far down the neck, away from the mass.
    """
    dim, scale = _validate_dimension(dim), _validate_open_interval("scale", scale, 0, math.inf)

    def log_density(x: jax.Array) -> jax.Array:
        return -0.5 * ((x[0] / scale) ** 2 + (dim - 1) * x[0] + jnp.sum((x[1:] * jnp.exp(-x[0] / 2)) ** 2))

    def transform_draws(x: np.ndarray, _: np.random.Generator) -> np.ndarray:
        x[..., :1] *= scale
        x[..., 1:] *= np.exp(x[..., :1] / 2)
        return x

    return _build_target("funnel", dim, log_density, dim * _LOG_ROOT_TAU + math.log(scale), transform_draws)


def banana(dim: int = 2, *, bend: float = 1.0) -> KnownTarget:
    """A standard normal bent along a parabola: `x[1] ~ N(bend * (x[0]**2 - 1), 1)`.

    The coordinates are uncorrelated, so no linear change of variables straightens it.
    """
    dim, bend = _validate_dimension(dim), _validate_open_interval("bend", bend, -math.inf, math.inf)
    curvatures = bend * (np.arange(dim) == 1)

    def log_density(x: jax.Array) -> jax.Array:
        return -0.5 * jnp.sum((x - curvatures * (x[0] ** 2 - 1)) ** 2)

    return _build_target(
        "banana", dim, log_density, dim * _LOG_ROOT_TAU, lambda x, _: x + curvatures * (x[..., :1] ** 2 - 1)
    )


def ill_conditioned_normal(dim: int = 100, *, spread: float = 1000.0, correlation: float = 0.5) -> KnownTarget:
    """A normal around 0 whose standard deviations rise geometrically from 1 to `spread`.

    Coordinates `k` apart have correlation `correlation**k`, which a diagonal metric cannot remove. A gradient costs
    time in proportion to `dim`.
    """
    dim, correlation = _validate_dimension(dim), _validate_open_interval("correlation", correlation, -1, 1)
    scales = np.geomspace(1.0, _validate_open_interval("spread", spread, 0, math.inf), dim)
    innovation = math.sqrt((1 - correlation) * (1 + correlation))

    def log_density(x: jax.Array) -> jax.Array:
        standard = x / scales
        return -0.5 * (standard[0] ** 2 + jnp.sum(((standard[1:] - correlation * standard[:-1]) / innovation) ** 2))

    def transform_draws(x: np.ndarray, _: np.random.Generator) -> np.ndarray:
        for index in range(1, dim):
            x[..., index] = correlation * x[..., index - 1] + innovation * x[..., index]
        return x * scales

    log_z = dim * _LOG_ROOT_TAU + np.log(scales).sum() + (dim - 1) * math.log(innovation)
    return _build_target("ill_conditioned_normal", dim, log_density, log_z, transform_draws)


def heavy_tails(dim: int = 10, *, df: float = 3.0) -> KnownTarget:
    """The standard multivariate Student-t. Moments of order `df` and above do not exist; `df=1` is the Cauchy."""
    from scipy.special import betaln

    dim, df = _validate_dimension(dim), _validate_open_interval("df", df, 0, math.inf)

    def log_density(x: jax.Array) -> jax.Array:
        return -0.5 * (df + dim) * jnp.log1p(jnp.sum(x**2) / df)

    def transform_draws(x: np.ndarray, generator: np.random.Generator) -> np.ndarray:
        return x * np.sqrt(df / generator.chisquare(df, (*x.shape[:-1], 1)))

    # lgamma(df / 2) - lgamma((df + dim) / 2) cancels for a large df; betaln does not.
    log_z = betaln(df / 2, dim / 2) - math.lgamma(dim / 2) + dim / 2 * math.log(df * math.pi)
    return _build_target("heavy_tails", dim, log_density, log_z, transform_draws)


def mixture(dim: int = 2, *, separation: float = 8.0, weight: float = 0.3) -> KnownTarget:
    """Two unit normals, centred at `x[0] = -separation / 2` with mass `weight` and at `+separation / 2` with the rest.

    At the default separation a NUTS chain seldom crosses from one to the other.
    """
    dim, weight = _validate_dimension(dim), _validate_open_interval("weight", weight, 0, 1)
    centre = _validate_open_interval("separation", separation, -math.inf, math.inf) / 2

    def log_density(x: jax.Array) -> jax.Array:
        left, right = math.log(weight) - (x[0] + centre) ** 2 / 2, math.log1p(-weight) - (x[0] - centre) ** 2 / 2
        return jnp.logaddexp(left, right) - jnp.sum(x[1:] ** 2) / 2

    def transform_draws(x: np.ndarray, generator: np.random.Generator) -> np.ndarray:
        x[..., 0] += np.where(generator.random(x.shape[:-1]) < weight, -centre, centre)
        return x

    return _build_target("mixture", dim, log_density, dim * _LOG_ROOT_TAU, transform_draws)


def _build_target(
    name: str, dim: int, log_density: Callable[[jax.Array], jax.Array], log_z: float, transform_draws: _DrawTransform
) -> KnownTarget:
    return KnownTarget(name, dim, float(log_z), log_prior(log_density, name=name, x=real(dim)), transform_draws)


def _validate_dimension(dim: int) -> int:
    if isinstance(dim, bool) or not isinstance(dim, numbers.Integral) or dim < 1:
        raise ModelError(f"dim must be a positive integer; got {dim!r}.")
    return int(dim)


def _validate_open_interval(name: str, value: float, low: float, high: float) -> float:
    if not isinstance(value, numbers.Real) or not low < float(value) < high:
        raise ModelError(f"{name} must be a number strictly between {low} and {high}; got {value!r}.")
    return float(value)
