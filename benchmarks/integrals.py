"""Generated integrals with known answers, for testing the errors that `normalize` states.

Each is a product of one-dimensional densities, curved, sheared, scaled and shifted, and sometimes mixed with a copy
of itself. All of that is data, so one compiled program serves each dimension.
"""

import functools
import itertools
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy import special as jsp
from scipy import special, stats

import logdens as ld


@dataclass(frozen=True)
class UnivariateFamily:
    """A log-density of `(x, a)`, the range of `a`, and SciPy's distribution or else the log of its integral."""

    log_density: object
    parameter_range: tuple[float, float]
    reference: object


def _compute_lasso_log_integral(a):
    halves = (special.log_ndtr(sign * a - 1) + 0.5 - sign * a for sign in (1, -1))
    return np.logaddexp(*halves) + np.log(2 * np.pi) / 2


FAMILIES = {
    "normal": UnivariateFamily(lambda x, a: -((x / a) ** 2) / 2, (0.5, 2), lambda a: stats.norm(0, a)),
    "student": UnivariateFamily(lambda x, a: -(a + 1) / 2 * jnp.log1p(x**2 / a), (0.6, 40), stats.t),
    "log-gamma": UnivariateFamily(lambda x, a: a * x - jnp.exp(x), (0.05, 60), stats.loggamma),
    "logit-beta": UnivariateFamily(lambda x, a: -x - (a + 1) * jnp.logaddexp(0, -x), (0.1, 20), stats.genlogistic),
    "skew-normal": UnivariateFamily(lambda x, a: -(x**2) / 2 + jsp.log_ndtr(a * x), (0.5, 12), stats.skewnorm),
    "laplace": UnivariateFamily(lambda x, a: jnp.minimum(-x * a, x / a), (0.4, 2.5), stats.laplace_asymmetric),
    "power": UnivariateFamily(lambda x, a: -((x**2 + 1e-300) ** (a / 2)), (0.7, 8), stats.gennorm),
    "lasso": UnivariateFamily(lambda x, a: -((x - a) ** 2) / 2 - jnp.abs(x), (0.2, 7), _compute_lasso_log_integral),
    "cut": UnivariateFamily(
        lambda x, a: jnp.where(x > -a, -(x**2) / 2, -jnp.inf), (0.3, 6), lambda a: stats.truncnorm(-a, np.inf)
    ),
}
SMOOTH_FAMILIES = list(FAMILIES)[:5]


@dataclass(frozen=True)
class GeneratedIntegral:
    """`first_marginal` is the distribution of `(x[0] - shift) / scale`, where SciPy has it."""

    label: str
    kernel: ld.Kernel
    log_z: float
    first_marginal: object
    shift: float
    scale: float


@functools.cache
def _build_model(dim, has_prior=False):
    branches = [family.log_density for family in FAMILIES.values()]

    def compute_component(y, family_indices, shape_parameters, curvature):
        y = y - curvature * jnp.roll(y, 1) ** 2
        return lax.scan(
            lambda total, row: (total + lax.switch(row[0], branches, *row[1:]), None),
            0.0,
            (family_indices, y, shape_parameters),
        )[0]

    def log_density(
        x, shift, inverse, family_indices, shape_parameters, curvature, separation, scale_ratio, weight, offset
    ):
        y = inverse @ (x - shift)

        def compute_mixture():
            log_densities = jnp.stack(
                [
                    compute_component(y, family_indices, shape_parameters, curvature),
                    compute_component((y - separation) / scale_ratio, family_indices, shape_parameters, curvature),
                ]
            )
            return jsp.logsumexp(log_densities + jnp.log(jnp.stack([1.0, weight / scale_ratio**dim])))

        return offset + lax.cond(
            weight > 0, compute_mixture, lambda: compute_component(y, family_indices, shape_parameters, curvature)
        )

    if has_prior:
        return ld.prior(x=lambda mean, root: ld.MultivariateNormal(mean, scale_tril=root)) + ld.log_likelihood(
            log_density
        )
    return ld.log_prior(log_density, x=ld.real(dim))


def add_covering_prior(kernel):
    """The density of a mixed `kernel` as a likelihood, under a normal prior whose mean is one sd from both modes."""
    data = kernel.data
    root = np.tril(np.linalg.inv(data["inverse"] / np.diag(data["inverse"]))) / np.diag(data["inverse"])[:, None]
    mean, sd = data["shift"] + root @ data["separation"] / 2, np.linalg.norm(data["separation"]) / 2
    return _build_model(len(mean), has_prior=True).given(data, mean=mean, root=sd * root)


def generate_integral(dim, seed):
    """One integral. Above three dimensions, most coordinates are close to normal."""
    rng = np.random.default_rng([dim, seed])
    names = rng.choice(list(FAMILIES) if dim == 1 or rng.random() < 0.4 else SMOOTH_FAMILIES, dim)
    shape_parameters = np.array([np.exp(rng.uniform(*np.log(FAMILIES[name].parameter_range))) for name in names])
    for axis in rng.permutation(dim)[3:]:
        names[axis], shape_parameters[axis] = rng.choice(["student", "log-gamma"]), rng.uniform(15, 60)
    reference = [FAMILIES[name].reference(a) for name, a in zip(names, shape_parameters, strict=True)]
    with jax.enable_x64(True):
        log_z = sum(
            answer if np.isscalar(answer) else float(FAMILIES[name].log_density(0.25, a)) - answer.logpdf(0.25)
            for name, a, answer in zip(names, shape_parameters, reference, strict=True)
        )
    scales = 10 ** rng.uniform(-8, 8, dim) if rng.random() < 0.3 else np.exp(rng.normal(size=dim))
    root = scales[:, None] * (np.eye(dim) + np.tril(rng.normal(size=(dim, dim)), -1) * rng.choice([0, 0.5, 3 / dim]))
    curvature = np.zeros(dim)
    if dim > 1 and rng.random() < 0.3:
        curvature[1] = 10 ** rng.uniform(-2, 1 if dim == 2 else 0 if dim == 3 else -1)
    weight = 10 ** rng.uniform(-2, 2) if rng.random() < 0.2 else 0.0
    separation = rng.normal(size=dim)
    shift, offset = scales * rng.normal(size=dim), rng.choice([0, -50, 700, -1e5])
    inverse = np.linalg.inv(root / scales[:, None]) / scales
    data = {
        "shift": shift,
        "inverse": inverse,
        "shape_parameters": shape_parameters,
        "curvature": curvature,
        "weight": weight,
        "offset": offset,
    }
    data |= {
        "family_indices": np.array([list(FAMILIES).index(name) for name in names]),
        "scale_ratio": np.exp(rng.uniform(-1, 1)),
    }
    kernel = _build_model(dim).given(data, separation=separation / np.linalg.norm(separation) * rng.uniform(2, 30))
    descriptions = [f"{name}({a:.2g})" for name, a in zip(names, shape_parameters, strict=True)][:4]
    label = " ".join(
        [
            f"{dim}-{seed}",
            *descriptions,
            *itertools.compress([f"bent {curvature.max():.2g}", "mixed"], [curvature.any(), weight]),
        ]
    )
    first_marginal = None if weight or np.isscalar(reference[0]) else reference[0]
    return GeneratedIntegral(
        label, kernel, log_z + np.log(scales).sum() + np.log1p(weight) + offset, first_marginal, shift[0], scales[0]
    )
