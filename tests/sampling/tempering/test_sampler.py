import pickle

import jax.numpy as jnp
import numpy as np
import pytest
from sampling.processes import read_result, start_task
from sampling.squares import MODEL, build_squares, compute_log_z, compute_means
from scipy import integrate, stats

import logdens as ld
from benchmarks import multimodal as studies
from benchmarks.models import multimodal
from logdens.sampling.execution.progress import ProgressBar
from logdens.sampling.tempering import estimation

FOUR_MODES = build_squares(2)


@pytest.fixture(scope="module")
def fit():
    return ld.sample(FOUR_MODES, seed=0)


def assert_matches_exact_answers(fit, kernel):
    assert fit.ok, fit.problems
    assert abs(fit.evidence.log_z - compute_log_z(kernel)) < 4 * fit.evidence.error < 0.2
    summary = fit.summary()["x"]
    np.testing.assert_array_less(np.abs(summary["mean"] - compute_means(kernel)), 4 * summary["mcse"])


def test_default_fit_weighs_known_modes(fit):
    assert_matches_exact_answers(fit, FOUR_MODES)
    assert fit["x"].shape == (4, 1000, 16)
    assert "tempered SMC from 4 modes (probabilities 0.4" in str(fit.summary())
    assert "relabelled" not in str(fit.summary())
    density = FOUR_MODES.unconstrained()
    assert fit.stats["log_density"][2, 7] == pytest.approx(density(fit["x"][2, 7]))


def test_default_fit_weighs_more_modes_than_the_search_lists(fit, compiles_nothing):
    kernel = build_squares(9)
    with compiles_nothing():
        many = ld.sample(kernel, seed=1)
    assert_matches_exact_answers(many, kernel)
    assert "the prior" in str(many.summary())


def test_every_stride_of_a_chain_holds_the_modes_in_proportion(fit):
    is_positive = fit["x"][..., 0] > 0
    for stride in (2, 3, 4):
        assert is_positive[:, ::stride].mean() == pytest.approx(0.697, abs=0.05)


@pytest.mark.filterwarnings("ignore::logdens.core.errors.LogdensWarning")
def test_shape_options_are_respected_and_a_seed_repeats():
    first, second = (ld.sample(FOUR_MODES, seed=3, chains=3, draws=70, thin=2) for _ in range(2))
    assert first["x"].shape == (3, 70, 16)
    np.testing.assert_array_equal(first["x"], second["x"])
    assert ld.sample(FOUR_MODES, seed=3, draws=100, min_ess=1500).find_lowest_ess()[1] >= 1500


def test_evidence_is_saved_and_compared(fit, tmp_path):
    fit.save(tmp_path / "fit.npz")
    loaded = ld.load(tmp_path / "fit.npz")
    for copy in (loaded, pickle.loads(pickle.dumps(fit))):
        assert (copy.evidence.log_z, copy.evidence.error) == (fit.evidence.log_z, fit.evidence.error)
        assert str(copy.summary()) == str(fit.summary())
    other = build_squares(1)
    models = {"two": ld.sample(other, seed=0).evidence, "four": ld.load(tmp_path / "fit.npz", FOUR_MODES).evidence}
    comparison = ld.compare(models)
    error = comparison.log_bayes_factor("two", "four") - compute_log_z(other) + compute_log_z(FOUR_MODES)
    assert abs(error) < 3 * comparison.log_bayes_factor_error("two", "four")
    with pytest.raises(ld.ModelError, match=r"ld.load\(path, kernel\)"):
        ld.compare(models | {"four": loaded.evidence})
    with pytest.raises(ld.ModelError, match="different observed data"):
        ld.compare(models | {"four": build_squares(2, square=3.0)})


def test_imprecise_weights_give_a_problem_and_no_evidence(monkeypatch):
    monkeypatch.setattr(estimation, "_MAX_ERROR", 1e-6)
    monkeypatch.setattr(estimation, "_MAX_SIZE_FACTOR", 1)
    with pytest.warns(ld.LogdensWarning, match="gave imprecise weights"):
        fit = ld.sample(FOUR_MODES, seed=0)
    assert not fit.ok
    with pytest.raises(ld.NormalizationError, match="fit's problems"):
        ld.compare({"first": fit.evidence, "second": fit.evidence})


def test_progress_is_reported_and_an_interrupt_propagates(monkeypatch):
    labels = []

    def record_progress(self, label, completed, total):
        labels.append(label)
        if label == "Tempering":
            raise KeyboardInterrupt

    monkeypatch.setattr(ProgressBar, "report_progress", record_progress)
    with pytest.raises(KeyboardInterrupt):
        ld.sample(FOUR_MODES, seed=0)
    assert labels[0] == "Tuning"


def test_one_mode_is_tempered_only_on_request():
    kernel = build_squares(0)
    assert ld.sample(kernel, seed=0).evidence is None
    assert_matches_exact_answers(ld.sample(kernel, seed=0, tempering=True), kernel)


@pytest.mark.parametrize(
    ("options", "advice"), [({"tempering": False}, "Omit tempering=False"), ({"init": {"x": 1.0}}, "cannot use init=")]
)
def test_chains_on_several_modes_are_not_ok(options, advice):
    with pytest.warns(ld.LogdensWarning, match=f"has 4 modes.*{advice}"):
        assert not ld.sample(FOUR_MODES, seed=0, **options).ok


def test_sample_many_reports_the_data_sets_with_several_modes():
    data = {name: [build_squares(count).data[name] for count in (0, 1)] for name in ("y", "noise")}
    with pytest.warns(ld.LogdensWarning, match="1 of 2 fits.*has 2 modes.*Use ld.sample"):
        assert [fit.ok for fit in ld.sample_many(MODEL, data, seed=0)] == [True, False]


def test_conflicting_options_raise(tmp_path):
    for name, value in {"init": {"x": 1.0}, "checkpoint": tmp_path / "run.npz"}.items():
        with pytest.raises(ld.LogdensError, match=f"cannot use {name}="):
            ld.sample(FOUR_MODES, tempering=True, **{name: value})
    with pytest.raises(ld.LogdensError, match='tempering must be "auto", True or False'):
        ld.sample(FOUR_MODES, tempering="yes")
    with pytest.raises(ld.LogdensError, match="at most 1,000 coordinates"):
        ld.sample(ld.prior(x=ld.Normal(0, 1).expand([1001])), tempering=True)


@pytest.mark.slow
def test_stated_errors_and_ess_are_calibrated():
    for kernel, count in ((FOUR_MODES, 40), (build_squares(9), 12)):
        fits = [ld.sample(kernel, seed=seed) for seed in range(count)]
        z_scores = [(fit.evidence.log_z - compute_log_z(kernel)) / fit.evidence.error for fit in fits]
        assert 0.5 < np.sqrt(np.mean(np.square(z_scores))) < 1.5
        summaries = [fit.summary()["x"] for fit in fits]
        z_scores = [(summary["mean"] - compute_means(kernel)) / summary["mcse"] for summary in summaries]
        assert 0.6 < np.sqrt(np.mean(np.square(z_scores))) < 1.15


@pytest.mark.slow
@pytest.mark.parametrize("name", multimodal.BUILDERS)
def test_reference_models(name):
    kernel, event, probability, log_z = multimodal.BUILDERS[name]()
    fit = ld.sample(kernel, seed=0)
    assert fit.ok
    assert fit.apply(event).mean() == pytest.approx(probability, abs=0.04)
    assert fit.evidence.log_z == pytest.approx(log_z, abs=0.1)


@pytest.mark.slow
@pytest.mark.parametrize("index", [1, 7, 4])
def test_modes_of_unequal_widths_and_shapes(index):
    score = studies.score_mixture_fit(index)
    assert score["ok"] and score["right"]


@pytest.mark.slow
def test_improper_prior_starts_from_a_wide_reference_and_workflow_runs():
    y = np.r_[np.linspace(-1, 1, 10), np.linspace(39, 41, 10) * 1.01]
    kernel = (ld.prior(mu=ld.Flat()) + ld.likelihood(y=lambda mu: ld.StudentT(3.0, mu, 1))).given(y=y)
    grid = np.linspace(-50, 100, 30_001)
    density = np.exp(stats.t.logpdf(y - grid[:, None], 3).sum(1))
    fit = ld.sample(kernel, seed=0)
    assert fit.ok
    assert (fit["mu"] > 20).mean() == pytest.approx(density[grid > 20].sum() / density.sum(), abs=0.03)
    assert abs(fit.evidence.log_z - np.log(integrate.trapezoid(density, grid))) < 4 * fit.evidence.error
    assert fit.to_arviz().posterior["mu"].shape == (4, 1000)
    assert len(fit.plot().axes) == 2


@pytest.mark.slow
def test_mass_without_a_maximum_is_found_from_the_prior():
    """A slab has the same centre as a spike, so the search finds one mode."""

    def score_spike_and_slab(x):
        return jnp.logaddexp(ld.Normal(0, 0.01).log_prob(x).sum(), ld.Normal(0, 1).log_prob(x).sum())

    kernel = ld.prior(x=ld.Normal(0, 2).expand([6])) + ld.log_likelihood(score_spike_and_slab, normalized=True)
    masses = stats.norm.pdf(0, 0, np.hypot(2, [0.01, 1])) ** 6
    fit = ld.sample(kernel, seed=0, tempering=True)
    assert fit.ok
    assert (np.abs(fit["x"]).max(-1) < 0.06).mean() == pytest.approx(masses[0] / masses.sum(), abs=0.03)
    assert abs(fit.evidence.log_z - np.log(masses.sum())) < 4 * fit.evidence.error


@pytest.mark.slow
def test_relabelled_copies_are_named():
    y = np.r_[np.random.default_rng(0).normal(-2, 1, 40), np.random.default_rng(1).normal(3, 1, 20)]

    def score_rows(mu, weight, y):
        return jnp.logaddexp(jnp.log(weight) - (y - mu[0]) ** 2 / 2, jnp.log1p(-weight) - (y - mu[1]) ** 2 / 2)

    kernel = (ld.prior(mu=ld.Normal(0, 5).expand([2]), weight=ld.Beta(2, 2)) + ld.log_likelihood(score_rows)).given(y=y)
    fit = ld.sample(kernel, seed=0)
    assert (fit["mu"][..., 0] < fit["mu"][..., 1]).mean() == pytest.approx(0.5, abs=0.03)
    assert "wrap the prior of 'mu' in ld.Ordered" in str(fit.summary())
    with pytest.warns(ld.LogdensWarning, match="relabelled copies"):
        ld.sample(kernel, seed=0, tempering=False)


@pytest.mark.slow
def test_vectorized_and_sharded_runs_match_threads(fit):
    vectorized = ld.sample(FOUR_MODES, seed=0, placement="vectorized")
    with start_task("temper_on_devices", JAX_NUM_CPU_DEVICES="3") as process:
        sharded = read_result(process)
    assert vectorized.settings["placement"] == "vectorized"
    assert [vectorized.evidence.log_z, sharded["log_z"]] == pytest.approx([fit.evidence.log_z] * 2, abs=1e-6)
    np.testing.assert_allclose([vectorized["x"][0], sharded["x"]], [fit["x"][0]] * 2, atol=1e-6)
