"""Random posteriors with 2 to 10 modes of unequal widths and shapes, whose weights and log Z are known.

The prior is an isotropic normal, and the likelihood a mixture whose parameters are data, so each dimension compiles
once. A component is a standard shape, scaled along each axis, reflected in a random plane and shifted. The prior
factorizes along those axes, so each component's integral is a product of one-dimensional quadratures.

Far from the modes the widest component would dominate, and the others would have no basin. Each therefore has a copy
with heavier tails and negligible mass, which makes the basins roughly the Voronoi cells of the centres.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax.scipy.special import logsumexp
from scipy import special, stats

import logdens as ld

DIMS = (1, 2, 5, 10, 20, 50)
PRIOR_SD, MIN_BASIN, MIN_WEIGHT = 10.0, 0.05, 0.02
SHAPES = ("normal",) * 4 + ("student",) * 3 + ("skewed",) * 2 + ("banana",)
STUDENT_DF, SKEW, BEND, TAIL_DF, TAIL_WEIGHT = 5.0, 3.0, 0.4, 2.0, 1e-4
# The log-weight of a component that is not used.
ABSENT = -1e10


class RandomMixture(NamedTuple):
    kernel: ld.Kernel
    data: dict[str, np.ndarray]
    weights: np.ndarray
    log_z: float


def compute_log_student(squared_norm, df, dim, xp):
    constant = special.gammaln((df + dim) / 2) - special.gammaln(df / 2) - dim / 2 * np.log(df * np.pi)
    return constant - (df + dim) / 2 * xp.log1p(squared_norm / df)


def compute_log_skewed(u, xp):
    """The generalized logistic density, with its mode at 0."""
    return -u - (SKEW + 1) * xp.logaddexp(0, -u - np.log(SKEW))


def shift_tail(centres):
    """The centres of the heavy-tailed copies. They offset the prior's slope, so a copy has no maximum of its own."""
    return centres * (1 + TAIL_DF / (TAIL_DF + centres.shape[-1]) / PRIOR_SD**2)


def compute_log_components(x, centres, scales, planes, log_weights, log_tail_weights, xp=np):
    """The log-likelihood of each mode at `x`, which is shaped `(..., dim)`."""
    offsets, dim = x[..., None, :] - centres, centres.shape[1]
    u = (offsets - 2 * (offsets * planes).sum(-1, keepdims=True) * planes) / scales
    squares, normal_constant = (u * u).sum(-1), -dim / 2 * np.log(2 * np.pi)
    bend = BEND * u[..., 9:, 0] ** 2
    bent = squares[..., 9:] + (bend * (bend - 2 * u[..., 9:, 1]) if dim > 1 else 0)
    parts = [
        normal_constant - squares[..., :4] / 2,
        compute_log_student(squares[..., 4:7], STUDENT_DF, dim, xp),
        compute_log_skewed(u[..., 7:9, :], xp).sum(-1),
        normal_constant - bent / 2,
    ]
    cores = xp.concatenate(parts, axis=-1) - xp.log(scales).sum(-1) + log_weights
    tail_squares = ((x[..., None, :] - shift_tail(centres)) ** 2).sum(-1)
    return xp.logaddexp(cores, compute_log_student(tail_squares, TAIL_DF, dim, xp) + log_tail_weights)


def score_mixture(x, centres, scales, planes, log_weights, log_tail_weights):
    return logsumexp(compute_log_components(x, centres, scales, planes, log_weights, log_tail_weights, jnp))


def integrate_student(centre, scale, df):
    """The log of the prior's mean density under a Student-t, which is a scale mixture of normals."""
    log_precision, step = np.linspace(-40, 6, 2000, retstep=True)
    mixing = stats.gamma.logpdf(np.exp(log_precision), df / 2, scale=2 / df) + log_precision
    sds = np.sqrt(PRIOR_SD**2 + scale**2 * np.exp(-log_precision[:, None]))
    return special.logsumexp(mixing + stats.norm.logpdf(centre, 0, sds).sum(1)) + np.log(step)


def integrate_component(shape, centre, scale):
    """The log of the prior's mean density under one component, with `centre` given along the component's axes."""
    if shape == "student":
        return integrate_student(centre, scale, STUDENT_DF)
    u, step = np.linspace(-30, 40, 701, retstep=True)
    log_priors = stats.norm.logpdf(centre + scale * u[:, None], 0, PRIOR_SD)
    if shape == "skewed":
        return special.logsumexp(log_priors + compute_log_skewed(u, np)[:, None] + np.log(step), axis=0).sum()
    sds = np.hypot(PRIOR_SD, scale)
    factors = stats.norm.logpdf(centre, 0, sds)
    if shape == "normal" or len(centre) == 1:
        return factors.sum()
    second = stats.norm.logpdf(centre[1] + scale[1] * BEND * u**2, 0, sds[1])
    return special.logsumexp(stats.norm.logpdf(u) + log_priors[:, 0] + second) + np.log(step) + factors[2:].sum()


def draw_centres(count, dim, rng):
    """Points whose Voronoi cells hold similar shares of the prior."""
    fractions = (np.arange(count) + rng.uniform(0.35, 0.65, count)) / count
    if dim == 1:
        return stats.norm.ppf(fractions, 0, PRIOR_SD)[:, None]
    angles = 2 * np.pi * (fractions + rng.random())
    directions = np.c_[np.cos(angles), np.sin(angles)] if dim == 2 else rng.normal(size=(count, dim))
    return rng.uniform(0.6, 1) * PRIOR_SD * np.sqrt(dim) * directions / np.linalg.norm(directions, axis=1)[:, None]


def generate_mixture(index: int) -> RandomMixture:
    """Posterior number `index`. Each mode's component dominates on at least `MIN_BASIN` of the prior's mass."""
    rng, dim, slot_count = np.random.default_rng(index), DIMS[index % len(DIMS)], len(SHAPES)
    count = rng.integers(2, slot_count + 1)
    prior_draws = rng.normal(0, PRIOR_SD, (1000, dim))
    while True:
        slots, centres = rng.choice(slot_count, count, replace=False), np.zeros((slot_count, dim))
        centres[slots] = draw_centres(count, dim, rng)
        scales = np.exp(
            rng.uniform(np.log(0.005), np.log(0.2), (slot_count, 1)) + rng.uniform(-0.7, 0.7, centres.shape)
        )
        planes = rng.normal(size=centres.shape)
        planes /= np.linalg.norm(planes, axis=1)[:, None]
        reflected = centres - 2 * (centres * planes).sum(1)[:, None] * planes
        masses, log_scale = np.zeros(slot_count), rng.normal(0, 10)
        masses[slots] = MIN_WEIGHT + (1 - count * MIN_WEIGHT) * rng.dirichlet(np.ones(count))
        log_weights, log_tail_weights = np.full((2, slot_count), ABSENT)
        for slot in slots:
            log_integral = integrate_component(SHAPES[slot], reflected[slot], scales[slot])
            log_weights[slot] = log_scale + np.log(masses[slot]) - log_integral
            log_tail_weights[slot] = (
                log_scale + np.log(TAIL_WEIGHT) - integrate_student(shift_tail(centres[slot]), 1.0, TAIL_DF)
            )
        masses[slots] += TAIL_WEIGHT
        arrays = centres, scales, planes, log_weights, log_tail_weights
        basins = np.bincount(compute_log_components(prior_draws, *arrays).argmax(1), minlength=slot_count)
        if basins[slots].min() >= MIN_BASIN * len(prior_draws):
            break
    data = dict(zip(("centres", "scales", "planes", "log_weights", "log_tail_weights"), arrays, strict=True))
    return RandomMixture(MODELS[dim].given(**data), data, masses / masses.sum(), log_scale + np.log(masses.sum()))


def estimate_weights(mixture: RandomMixture, draws: np.ndarray) -> np.ndarray:
    """The mean responsibility of each component for `draws`, whose expectation is its weight."""
    log_components = compute_log_components(draws.reshape(-1, draws.shape[-1]), **mixture.data)
    return special.softmax(log_components, axis=1).mean(0)


MODELS = {
    dim: ld.prior(x=ld.Normal(0, PRIOR_SD).expand([dim])) + ld.log_likelihood(score_mixture, normalized=True)
    for dim in DIMS
}
