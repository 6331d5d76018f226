import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import logdens as ld
from logdens.optimization.mode_finder import compute_values_and_gradients
from logdens.reparameterization.learning import learn_transport
from logdens.sampling import sample as sample_module
from logdens.sampling.execution import driver
from logdens.sampling.execution.checkpoint import Checkpoint

Y, SE = np.array([28.0, 8, -3, 7, -1, 1, 18, 12]), np.array([15.0, 10, 16, 11, 9, 11, 10, 18])
MODEL = ld.prior(mu=ld.Normal(0, 5), tau=ld.HalfCauchy(5), theta=lambda mu, tau: ld.Normal(mu, tau).expand([8]))
# This likelihood is normal to six digits, but `sample` cannot integrate theta out of it.
DF = 1e8
MODEL += ld.likelihood(y=lambda theta, se: ld.StudentT(DF, theta, se))
SCHOOLS = MODEL.given(y=Y, se=SE)
NONCENTRED = ld.prior(mu=ld.Normal(0, 5), tau=ld.HalfCauchy(5), z=ld.Normal(0, 1).expand([8]))
NONCENTRED += ld.likelihood(y=lambda mu, tau, z, se: ld.StudentT(DF, mu + tau * z, se))


def assert_matches_exact_posterior(fit, y=Y):
    """Compare the distribution of tau, down into the funnel's neck, with a grid over its marginal posterior."""
    tau = np.geomspace(1e-4, 3000, 700)
    likelihood = [stats.multivariate_normal(cov=np.diag(SE**2 + value**2) + 25).pdf(y) for value in tau]
    mass = tau * stats.halfcauchy(scale=5).pdf(tau) * likelihood
    probabilities = np.array([0.02, 0.1, 0.5, 0.9])
    quantiles = np.interp(probabilities, (np.cumsum(mass) - mass / 2) / mass.sum(), tau)
    actual = (fit["tau"].reshape(-1, 1) < quantiles).mean(axis=0)
    assert np.all(np.abs(actual - probabilities) < 4 * np.sqrt(probabilities * (1 - probabilities) / 1500))


@pytest.fixture(scope="module")
def schools_fit():
    return ld.sample(SCHOOLS, seed=0)


def test_centred_eight_schools_matches_exact_posterior(schools_fit):
    assert schools_fit.ok
    assert list(schools_fit) == ["mu", "tau", "theta"]
    assert_matches_exact_posterior(schools_fit)


def test_settings_and_summary_name_the_transported_parameters(schools_fit):
    assert schools_fit.settings["transported"] == {"theta": "diagonal"}
    assert "standardized coordinates: theta (diagonal)" in str(schools_fit.summary())


def test_log_density_statistic_is_the_models_own(schools_fit):
    mu, tau, theta = (schools_fit[name][0, 0] for name in ("mu", "tau", "theta"))
    expected = stats.norm.logpdf(mu, 0, 5) + stats.halfcauchy(scale=5).logpdf(tau) + np.log(tau)
    expected += stats.norm.logpdf(theta, mu, tau).sum() + stats.t.logpdf(Y, DF, theta, SE).sum()
    assert schools_fit.stats["log_density"][0, 0] == pytest.approx(expected, abs=1e-6)


def test_new_data_compile_nothing(schools_fit, compiles_nothing):
    with compiles_nothing():
        fits = ld.sample_many(MODEL.given(se=SE), {"y": [Y[::-1], Y / 2]}, seed=0, placement="threads")
    assert_matches_exact_posterior(fits[0], Y[::-1])
    assert_matches_exact_posterior(fits[1], Y / 2)


@pytest.mark.filterwarnings("ignore::logdens.LogdensWarning")
def test_init_is_in_the_models_own_parameters(schools_fit, monkeypatch):
    initial_points = []
    start_run = sample_module.start_run
    monkeypatch.setattr(sample_module, "start_run", lambda *args: initial_points.append(args) or start_run(*args))
    ld.sample(SCHOOLS, seed=0, draws=10, init={"mu": 1.0, "tau": 0.5, "theta": Y})
    target, *_, points, _, _ = initial_points[0]
    with jax.enable_x64(True):
        np.testing.assert_allclose(target.constrain(points.position[0])["theta"], Y, atol=1e-9)


def test_interrupted_run_resumes_with_its_saved_map(schools_fit, tmp_path, monkeypatch):
    def save_and_interrupt(checkpoint, run):
        checkpoint.save_run(run)
        if run.is_sampling:
            raise KeyboardInterrupt

    path = tmp_path / "run.npz"
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Checkpoint, "save_if_due", save_and_interrupt)
        patch.setattr(driver, "MAX_SLICE_ITERATIONS", 100)
        ld.sample(SCHOOLS, seed=0, checkpoint=path)
    with pytest.raises(ld.DataError, match="reparameterize=True, not False"):
        ld.sample(SCHOOLS, seed=0, checkpoint=path, reparameterize=False)
    with pytest.raises(ld.DataError, match="other data"):
        ld.sample(SCHOOLS.given(y=-Y), seed=0, checkpoint=path)
    np.testing.assert_array_equal(ld.sample(SCHOOLS, checkpoint=path)["theta"], schools_fit["theta"])


def test_model_without_a_free_scale_compiles_nothing(compiles_nothing):
    model = ld.prior(sigma=ld.HalfNormal(1), z=ld.Normal(0, 1).expand([8]))
    density = (model + ld.likelihood(y=lambda sigma, z: ld.Normal(z, sigma))).given(y=Y).unconstrained()
    with jax.enable_x64(True), compiles_nothing():
        assert learn_transport(density) is None


def test_noncentred_model_with_weak_data_compiles_only_its_own_gradient(compiles_nothing):
    density = NONCENTRED.given(y=Y, se=SE).unconstrained()
    compute_values_and_gradients(density.target, np.zeros(density.dim))
    with jax.enable_x64(True), compiles_nothing():
        assert learn_transport(density) is None


@pytest.mark.slow
def test_noncentred_model_with_strong_data_matches_exact_posterior():
    fit = ld.sample(NONCENTRED.given(y=20 * Y, se=SE), seed=0)
    assert fit.ok
    assert fit.settings["transported"] == {"z": "diagonal"}
    assert_matches_exact_posterior(fit, 20 * Y)


def test_well_identified_effects_stay_as_written(schools_fit):
    with jax.enable_x64(True):
        assert learn_transport(SCHOOLS.given(se=SE / 100).unconstrained()) is None


def test_term_without_second_derivative_stays_as_written():
    def call_host(function, x, shape):
        return jax.pure_callback(function, jax.ShapeDtypeStruct(shape, x.dtype), x, vmap_method="sequential")

    @jax.custom_jvp
    def score_on_host(x):
        return call_host(lambda x: -0.5 * np.sum(np.square(x)), x, ())

    score_on_host.defjvp(lambda x, dx: (score_on_host(x[0]), jnp.sum(dx[0] * call_host(np.negative, x[0], (8,)))))
    kernel = MODEL.without("y") + ld.log_likelihood(lambda theta: score_on_host(theta))
    with jax.enable_x64(True):
        assert learn_transport(kernel.unconstrained()) is None


def test_reparameterize_must_be_boolean():
    with pytest.raises(ld.LogdensError, match="reparameterize must be True or False"):
        ld.sample(SCHOOLS, reparameterize="no")


@pytest.mark.slow
@pytest.mark.parametrize("options", [{"placement": "vectorized"}, {"devices": "all"}, {"precision": "float32"}])
def test_other_placements_match_exact_posterior(options):
    assert_matches_exact_posterior(ld.sample(SCHOOLS, seed=0, **options))


@pytest.mark.slow
def test_centred_logistic_hierarchy_is_calibrated():
    model = ld.prior(mu=ld.Normal(0, 1), tau=ld.HalfNormal(1), a=lambda mu, tau: ld.Normal(mu, tau).expand([10]))
    model += ld.likelihood(y=lambda a, group: ld.Bernoulli(logits=a[group]))
    assert ld.calibrate(model.given(group=np.arange(60) % 10), seed=0).passed


@pytest.mark.slow
def test_funnel_between_a_latent_mean_and_a_latent_noise_scale_limits_the_step_size():
    rng, x = np.random.default_rng(0), np.linspace(0, 1, 60)
    basis = np.cos(np.pi * np.outer(x, np.arange(8)))
    model = ld.prior(s=ld.HalfNormal(5).expand([2]), u=ld.Normal(0, 1).expand([8]), v=ld.Normal(0, 1).expand([7]))
    model += ld.likelihood(y=lambda s, u, v: ld.Normal(s[0] * (basis @ u), jnp.exp(s[1] * (basis[:, :7] @ v))))
    kernel = model.given(y=rng.normal(basis @ rng.normal(0, 5, 8), np.exp(np.cos(7 * x))))
    fit = ld.sample(kernel, seed=0)
    with jax.enable_x64(True):
        stiffness = learn_transport(kernel.unconstrained()).stiffness
    assert fit.ok
    assert fit.settings["transported"] == {"u": "dense", "v": "dense"}
    assert stiffness > 4
    assert fit.stats["step_size"].max() < 2 / np.sqrt(stiffness)
