import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special, stats

import logdens as ld
from benchmarks.regressions import generate_regression
from logdens.quadrature.mixture import StudentMixture

pytestmark = pytest.mark.usefixtures("optimized_search")


@pytest.mark.parametrize("dim", [2, 5])
def test_mixture_draws_match_its_log_density(dim):
    rng, scales = np.random.default_rng(dim), np.geomspace(1e-8, 1e8, dim)
    masses, means = np.array([0.7, 0.2, 0.1]), rng.normal(size=(3, dim))
    roots = np.eye(dim) + np.tril(rng.normal(size=(3, dim, dim)), -1) / 3
    mixture = StudentMixture(masses, means * scales, roots * scales[:, None], power=1)
    points, log_weights = mixture.map_uniforms(rng.random((mixture.input_dim, 20_000)))
    x = points / scales
    component_log_densities = [
        stats.multivariate_t(mean, root @ root.T, 4).logpdf(x) for mean, root in zip(means, roots, strict=True)
    ]
    np.testing.assert_allclose(
        log_weights, -special.logsumexp(component_log_densities, 0, masses[:, None]), rtol=1e-10, atol=1e-10
    )
    sds = np.linalg.norm(roots[:, -1], axis=1)
    assert (
        stats.kstest(x[:, -1], lambda value: stats.t.cdf(value[:, None], 4, means[:, -1], sds) @ masses).pvalue > 0.01
    )


def test_curved_regression_posterior_uses_mixture():
    kernel, log_z = generate_regression("decay", 4)
    posterior = ld.normalize(kernel, budget=1e6)
    assert posterior.method == "adaptive mixture"
    assert abs(posterior.log_z - log_z) <= posterior.error


@pytest.mark.slow
def test_change_point_respects_budget_and_has_moments():
    rng = np.random.default_rng(2)
    t = np.sort(rng.uniform(0, 2, 8))
    y = np.exp(-t) + 0.3 * rng.normal(size=8)
    priors = ld.prior(a=ld.Normal(0, 2), b=ld.Normal(0, 2), c=ld.Uniform(0, 2))
    model = priors + ld.likelihood(y=lambda a, b, c, t: ld.Normal(jnp.where(t < c, a, b), 0.3))
    posterior = ld.normalize(model.given(t=t, y=y), budget=6e5)

    edges, earlier = np.concatenate([[0], t, [2]]), np.arange(8) < np.arange(9)[:, None]
    evidence = [stats.multivariate_normal(cov=0.09 * np.eye(8) + 4 * (s == s[:, None])).pdf(y) for s in earlier]
    interval_masses = evidence * np.diff(edges) / 2
    assert abs(posterior.log_z - np.log(interval_masses.sum())) <= posterior.error
    assert posterior.evaluations < 3 * 6e5
    mean = interval_masses @ (edges[1:] + edges[:-1]) / 2 / interval_masses.sum()
    estimate, error = posterior.expect(lambda c: c, with_error=True)
    assert abs(estimate - mean) <= error


@pytest.mark.parametrize("power", [0.7, pytest.param(0.5, marks=pytest.mark.slow)])
def test_thin_curved_heavy_tail_is_refused(power):
    """With the first power its mass is infinite. With the second, an eighth of it lies past 100."""
    ridge = ld.log_prior(lambda x, power: -((x[1] - x[0] ** 2) ** 2) - power * jnp.log1p(x[0] ** 2), x=ld.real(2))
    with pytest.raises(ld.NormalizationError):
        ld.normalize((ridge + ld.prior(others=ld.Normal(np.zeros(2), 1))).given(power=power), budget=3e5)
