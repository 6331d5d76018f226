"""A posterior that factorizes, whose data set the number of modes, so that one compiled program serves every case."""

import numpy as np
from scipy import stats

import logdens as ld

DIM, PRIOR_MEAN = 16, 0.3
MODEL = ld.prior(x=ld.Normal(PRIOR_MEAN, 1).expand([DIM])) + ld.likelihood(y=lambda x, noise: ld.Normal(x**2, noise))
GRID, STEP = np.linspace(-7, 7, 14_001, retstep=True)


def build_squares(bimodal_count, square=2.0):
    """The kernel with `2**bimodal_count` modes. The sign of each of the first `bimodal_count` elements is uncertain."""
    return MODEL.given(y=np.full(DIM, square), noise=np.where(np.arange(DIM) < bimodal_count, 0.3, 10.0))


def compute_masses(kernel):
    """Each element's unnormalized posterior mass at `GRID`, shaped `(DIM, len(GRID))`."""
    y, noise = (np.asarray(kernel.data[name])[:, None] for name in ("y", "noise"))
    return stats.norm.pdf(GRID, PRIOR_MEAN) * stats.norm.pdf(y, GRID**2, noise) * STEP


def compute_log_z(kernel):
    return np.log(compute_masses(kernel).sum(1)).sum()


def compute_means(kernel):
    masses = compute_masses(kernel)
    return masses @ GRID / masses.sum(1)


def draw_exactly(kernel, seed, shape=(4, 1000)):
    cumulative = compute_masses(kernel).cumsum(1)
    uniforms = np.random.default_rng(seed).random((DIM, *shape))
    return np.stack([np.interp(u * c[-1], c, GRID + STEP / 2) for u, c in zip(uniforms, cumulative, strict=True)], -1)
