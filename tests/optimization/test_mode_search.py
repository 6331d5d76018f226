"""The shared mode search, and every entry point on a posterior whose mass lies far from the origin."""

import jax.numpy as jnp
import numpy as np
import pytest
from scipy import signal, special, stats

import logdens as ld
from logdens.optimization.concavity import find_nonconcave_parameters, is_log_concave
from logdens.optimization.mode_search import extend_search, search_modes

pytestmark = pytest.mark.usefixtures("optimized_search")

LOCATION = ld.prior(m=lambda sd: ld.Normal(0, sd)) + ld.likelihood(y=lambda m: ld.StudentT(3.0, m, 1.0))
NOISE = np.random.default_rng(0).normal(size=30)
FAR_Y = NOISE + np.repeat([0, 40], [10, 20])
FAR = LOCATION.given(y=FAR_Y, sd=100.0)
BALANCED_Y = np.r_[NOISE[:15], NOISE[:15] + 100]
BALANCED = LOCATION.given(y=BALANCED_Y, sd=100.0)
GRID = np.linspace(-20, 120, 28001)


def compute_grid_log_masses(y):
    log_densities = stats.norm.logpdf(GRID, 0, 100) + stats.t.logpdf(y[:, None], 3, GRID).sum(0)
    return log_densities + np.log(GRID[1] - GRID[0])


def draw_exactly(y, log_weights=0.0):
    rng, probabilities = np.random.default_rng(0), special.softmax(compute_grid_log_masses(y) + log_weights)
    return {"m": rng.choice(GRID, (4, 1000), p=probabilities) + rng.uniform(-0.0025, 0.0025, (4, 1000))}


def test_every_entry_point_finds_dominant_mode_far_from_origin():
    log_masses = compute_grid_log_masses(FAR_Y)
    fit, posterior, normal = ld.sample(FAR, seed=0), ld.normalize(FAR), ld.laplace(FAR)
    assert fit.ok
    locations = fit["m"].mean(), posterior.mean["m"], ld.optimize(FAR).params["m"], *normal.location
    assert [*locations, *ld.advi(FAR, seed=0).location] == pytest.approx(
        [special.softmax(log_masses) @ GRID] * 5, abs=0.03
    )
    log_zs = ld.bridge(FAR, fit).log_z, posterior.log_z, normal.log_z
    assert log_zs == pytest.approx([special.logsumexp(log_masses)] * 3, abs=0.02)


@pytest.mark.parametrize("placement", ["threads", pytest.param("vectorized", marks=pytest.mark.slow)])
def test_sample_many_finds_dominant_mode_of_each_data_set(placement):
    fits = ld.sample_many(LOCATION.given(sd=100.0), {"y": [FAR_Y, -FAR_Y]}, seed=0, placement=placement)
    assert [fit["m"].mean() for fit in fits] == pytest.approx([39.72, -39.72], abs=0.05)


@pytest.mark.parametrize("sd", [1e3, 1e6])
def test_diffuse_prior_finds_dominant_mode(sd):
    assert search_modes(LOCATION.given(y=FAR_Y, sd=sd).unconstrained()).modes[0].position == pytest.approx(
        39.7, abs=0.1
    )


def test_weights_match_quadrature_and_search_runs_once():
    search = search_modes(BALANCED.unconstrained())
    near_probability = special.softmax(compute_grid_log_masses(BALANCED_Y))[GRID < 50].sum()
    assert search.weights == pytest.approx([near_probability, 1 - near_probability], abs=0.01)
    assert search.is_multimodal and search.is_complete
    assert search_modes(BALANCED.unconstrained()) is search


def test_normal_approximations_report_other_modes():
    with pytest.raises(ld.ModelError, match=r"several modes.*'m'.*36%"):
        ld.laplace(BALANCED)
    local = ld.laplace(BALANCED, init={"m": 0.0})
    assert 0.4 < special.logsumexp(compute_grid_log_masses(BALANCED_Y)) - local.log_z < local.error < 0.6
    assert ld.laplace(FAR, init={"m": 0.0}).error == np.inf
    with pytest.warns(ld.LogdensWarning, match="several modes"):
        assert "several modes" in repr(ld.advi(BALANCED, seed=0))


@pytest.mark.parametrize("log_weight", [0.0, -2.0])
def test_bridge_covers_modes_whatever_their_fractions_of_draws(log_weight):
    result = ld.bridge(BALANCED, draw_exactly(BALANCED_Y, log_weight * (GRID > 50)))
    assert result.log_z == pytest.approx(special.logsumexp(compute_grid_log_masses(BALANCED_Y)), abs=4 * result.error)
    assert result.error < 0.005


@pytest.mark.parametrize(("kernel", "y"), [(FAR, FAR_Y), (BALANCED, BALANCED_Y)])
def test_bridge_refuses_draws_that_miss_mode(kernel, y):
    with pytest.raises(ld.NormalizationError, match=r"draws miss modes.*'m'"):
        ld.bridge(kernel, draw_exactly(y, np.where(GRID > 10, -np.inf, 0)))


def test_funnel_neck_is_not_mode():
    priors = ld.prior(mu=ld.Normal(0, 5), tau=ld.HalfCauchy(5), theta=lambda mu, tau: ld.Normal(mu, tau).expand([4]))
    kernel = (priors + ld.likelihood(y=lambda theta: ld.Normal(theta, 10))).given(y=[28, 8, -3, 7])
    assert not search_modes(kernel.unconstrained()).is_multimodal
    assert all(mode.position[1] > 0 for mode in search_modes(kernel.unconstrained()).modes)


def score_shapes(x, shape):
    """A ring, squares with 2**12 modes, or a normal beside a Student-t of the same mass."""
    student = ld.MultivariateStudentT(3.0, jnp.full(12, 9.0), jnp.eye(12)).log_prob(x)
    pair = jnp.logaddexp(ld.Normal(-9, 1).log_prob(x).sum(), student)
    return jnp.stack([-50 * (x @ x - 9) ** 2, -5 * jnp.sum((x**2 - 2) ** 2), pair])[shape]


SHAPES = ld.prior(x=ld.Normal(0, 30).expand([12])) + ld.log_likelihood(score_shapes)


def test_level_ridge_is_one_mode():
    search = search_modes(SHAPES.given(shape=np.array(0)).unconstrained())
    assert len(search.modes) == 1 and search.is_complete


def test_search_reports_that_new_modes_keep_appearing():
    search = search_modes(SHAPES.given(shape=np.array(1)).unconstrained())
    assert search.is_multimodal and not search.is_complete


def test_heavy_tailed_mode_gets_its_mass():
    density = SHAPES.given(shape=np.array(2)).unconstrained()
    search = extend_search(search_modes(density), density.target, np.full((1, 12), -8.0))
    assert search.weights == pytest.approx([0.5, 0.5], abs=0.06)


@pytest.mark.parametrize(
    ("prior", "likelihood", "expected"),
    [
        (ld.Normal(0, 1), lambda b, x: ld.Bernoulli(logits=b[0] + b[1] * x), True),
        (ld.Laplace(0, 1), lambda b, x: ld.Poisson(x * jnp.exp(b[0] - b[1] * x)), True),
        (ld.Flat(), lambda b, x: ld.Normal(b[x.astype(int) % 2], 2 * x), True),
        (ld.Cauchy(0, 1), lambda b, x: ld.Normal(b[0], 1), False),
        (ld.Flat(ld.positive()), lambda b, x: ld.Normal(b[0], 1), False),
        (ld.Normal(0, 1), lambda b, x: ld.Normal(b[0] * b[1], 1), False),
        (ld.Normal(0, 1), lambda b, x: ld.Normal(b[0], jnp.exp(b[1])), False),
        (ld.Normal(0, 1), lambda b, x: ld.Poisson(jnp.exp(b[0]) + jnp.exp(b[1] * x)), False),
        (ld.Normal(0, 1), lambda b, x: ld.Bernoulli(jnp.sin(b[0] * x) ** 2), False),
        (ld.Normal(0, 1), lambda b, x: ld.Normal(b[0], 1).mask(x > b[1]), False),
    ],
)
def test_log_concavity_proof(prior, likelihood, expected):
    kernel = (ld.prior(b=prior.expand([2])) + ld.likelihood(y=likelihood)).given(y=[0, 1, 1], x=[1.0, 2, 3])
    assert is_log_concave(kernel.model) == expected


@pytest.mark.parametrize(
    ("likelihood", "expected"),
    [
        (lambda b, s, x: ld.Normal(b * x, 2 * s), ("s",)),
        (lambda b, s, x: ld.Poisson(x * jnp.exp(jnp.sqrt(s) * b)), ("s",)),
        (lambda b, s, x: ld.StudentT(3.0, b * x, s), None),
        (lambda b, s, x: ld.Normal(b * b * x, s), None),
        (lambda b, s, x: ld.Normal(x, s + b), None),
        (lambda b, s, x: ld.Normal(b * jnp.sin(s * x), 1), None),
        (lambda b, s, x: ld.Normal(b * x, 2 + jnp.sin(s * x)), None),
    ],
)
def test_conditional_log_concavity_proof(likelihood, expected):
    kernel = ld.prior(b=ld.Normal(0, 1), s=ld.HalfCauchy(1)) + ld.likelihood(y=likelihood)
    assert find_nonconcave_parameters(kernel.given(y=[0, 1, 1], x=[1.0, 2, 3]).model) == expected


@pytest.mark.parametrize(("mean", "sd"), [(10, 0.1), (8, 0.4), (11, 0.05)])
def test_conflict_of_prior_and_data_has_a_mode_at_each_end_of_the_scale(mean, sd):
    y = mean + sd * NOISE[:12]
    kernel = ld.prior(m=ld.Normal(0, 1), s=ld.HalfCauchy(1)) + ld.likelihood(y=lambda m, s: ld.Normal(m, s))
    s = np.geomspace(1e-3, 100, 4000)
    m = y.sum() / (12 + s**2)
    profile = stats.norm.logpdf(m) + np.log(s * stats.halfcauchy.pdf(s)) + stats.norm.logpdf(y[:, None], m, s).sum(0)
    expected = np.log(s[signal.argrelmax(profile)])
    assert len(expected) == 2
    modes = search_modes(kernel.given(y=y).unconstrained()).modes
    assert sorted(mode.position[1] for mode in modes) == pytest.approx(expected, abs=0.01)


@pytest.mark.slow
def test_search_skips_prior_draws_where_callback_raises():
    def score_on_host(m):
        if abs(m) > 200:
            raise RuntimeError("The solver failed.")
        return -((m - 1) ** 2) / 2

    kernel = ld.prior(m=ld.Normal(0, 100)) + ld.log_likelihood(ld.from_callback(score_on_host))
    assert ld.optimize(kernel).params["m"] == pytest.approx(1, abs=1e-3)


@pytest.mark.slow
def test_support_far_from_origin():
    model = ld.prior(center=ld.Normal(3000, 20)) + ld.likelihood(y=lambda center: ld.Uniform(center - 10, center + 10))
    with pytest.warns(ld.LogdensWarning, match="diverged"):
        fit = ld.sample(model.given(y=[2997.0, 3001.0, 3004.0]), seed=0)
    assert fit["center"].mean() == pytest.approx(stats.truncnorm(-6 / 20, 7 / 20, 3000, 20).mean(), abs=0.5)


@pytest.mark.slow
def test_large_correlation_matrix():
    model = ld.prior(L=ld.LKJCholesky(40, 2.0)) + ld.likelihood(y=lambda L: ld.MultivariateNormal(0.0, scale_tril=L))
    assert ld.sample(model.given(y=np.random.default_rng(0).normal(size=(100, 40))), seed=0).ok
