"""The transforms from the mode search cover the mass, also where L-BFGS stalls."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import logdens as ld
from benchmarks.integrals import generate_integral
from logdens.optimization.mode_transforms import find_mode_transforms

pytestmark = pytest.mark.usefixtures("optimized_search")


def compute_mass_fractions(dim, seed):
    case = generate_integral(dim, seed)
    with np.errstate(all="ignore"), jax.enable_x64(True):
        return np.exp(
            [transform.log_mass - case.log_z for transform in find_mode_transforms(case.kernel.unconstrained(), 2e5)]
        )


@pytest.mark.slow
def test_heavy_tailed_mode_with_overestimated_scale_gets_its_true_mass():
    assert compute_mass_fractions(3, 50036) == pytest.approx([0.91, 0.09], rel=0.3)


def test_modes_of_tiny_scale_are_found():
    weight = generate_integral(3, 30327).kernel.data["weight"]
    assert compute_mass_fractions(3, 30327) == pytest.approx(np.sort([1, weight])[::-1] / (1 + weight), rel=0.3)


@pytest.mark.parametrize(
    ("dim", "seed"),
    [(2, 60581), (2, 60651), (3, 71011), *(pytest.param(2, seed, marks=pytest.mark.slow) for seed in (60150, 60369))],
)
def test_stall_points_on_curved_ridge_are_not_modes(dim, seed):
    assert (compute_mass_fractions(dim, seed) > 1e-3).sum() == 1


@pytest.mark.parametrize("seed", [60582, pytest.param(60150, marks=pytest.mark.slow)])
def test_banana_with_kinked_ridge_is_integrated(seed):
    case = generate_integral(2, seed)
    posterior = ld.normalize(case.kernel, 1e-5)
    assert abs(posterior.log_z - case.log_z) <= posterior.error


@pytest.mark.slow
def test_long_increasing_ridge_is_not_flagged_as_improper():
    assert compute_mass_fractions(4, 30677).sum() > 0


def test_minor_narrow_mode_gets_its_own_transform():
    def log_density(x):
        return jnp.logaddexp(-(x**2) / 2, np.log(0.1) - ((x - 1) / 0.04) ** 2 / 2)

    posterior = ld.normalize(ld.log_prior(log_density, x=ld.real()))
    assert abs(posterior.log_z - np.log(np.sqrt(2 * np.pi) * 1.004)) <= posterior.error < 1e-10


@pytest.mark.parametrize(("y", "width"), [([0.3], 1e-6), ([1.2], 1e-3), ([2.2], 1e-3), ([1.2, -1.4], 1e-3)])
def test_spike_of_spike_and_slab_prior_is_found(y, width):
    def compute_log_prior(x, width):
        return jnp.logaddexp(ld.Normal(0, 2).log_prob(x), ld.Normal(0, width).log_prob(x)).sum()

    model = ld.log_prior(compute_log_prior, x=ld.real(len(y))) + ld.likelihood(y=lambda x: ld.Normal(x, 0.5))
    posterior = ld.normalize(model.given(y=y, width=width), 1e-3)
    expected = np.logaddexp(*(stats.norm.logpdf(y, 0, np.hypot(sd, 0.5)) for sd in (2, width))).sum()
    assert abs(posterior.log_z - expected) <= posterior.error


@pytest.mark.slow
def test_maximum_rounded_past_discontinuity_gets_nonzero_width():
    assert compute_mass_fractions(8, 30580).sum() > 0.1


def test_too_many_modes_are_refused():
    periodic = ld.log_prior(lambda x: 5 * jnp.cos(x) - (x / 1000) ** 2, x=ld.real())
    with pytest.raises(ld.NormalizationError, match="keeps finding new modes"):
        ld.normalize(periodic)


@pytest.mark.slow
def test_narrow_mode_beyond_the_centre_of_the_prior_is_found():

    centres, widths = np.outer([1, -1], np.linspace(1, 3, 12)) + 1, np.array([1.0, 0.35])

    def score_mixture(x):
        return jnp.logaddexp(
            *(ld.Normal(centre, width).log_prob(x).sum() for centre, width in zip(centres, widths, strict=True))
        )

    kernel = ld.prior(x=ld.Normal(1, 8).expand([12])) + ld.log_likelihood(score_mixture, normalized=True)
    expected = np.logaddexp(*stats.norm.logpdf(centres, 1, np.hypot(8, widths)[:, None]).sum(1))
    posterior = ld.normalize(kernel)
    assert abs(posterior.log_z - expected) <= posterior.error < 0.01
