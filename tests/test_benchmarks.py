"""The benchmark's validation of fits and aggregation of scores."""

import jax
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree

from benchmarks import contest, report, score, suite
from benchmarks.gpu import jobs
from benchmarks.measure import ROOT
from benchmarks.models import in_numpyro
from benchmarks.models.hierarchical_peers import MARGINALIZED
from benchmarks.samplers.threaded import flatten_model, get_model


def draw_normal(seed, shape=(4, 1000, 3)):
    return np.random.default_rng(seed).standard_normal(shape)


REFERENCE = score.Reference.of_draws({"x": draw_normal(0, (10, 1000, 3))})


def test_correct_autocorrelated_draws_match_reference():
    x = draw_normal(1, (200, 4, 1000, 3))
    for t in range(1, 1000):
        x[:, :, t] = 0.6 * x[:, :, t - 1] + 0.8 * x[:, :, t]
    assert sum(REFERENCE.compute_distance({"x": fit}) > 1 for fit in x) <= 1


@pytest.mark.parametrize(
    ("shift", "scale", "failure"),
    [
        ([0, 0, 0.15], 1, "off the reference"),
        (0, [1, 0.9, 1], "off the reference"),
        (np.eye(4)[:, :1, None], 1, "R-hat"),
    ],
)
def test_shifted_narrow_or_unmixed_fit_is_rejected(shift, scale, failure):
    assert score.score_fit({"x": draw_normal(2)}, REFERENCE)["failure"] is None
    assert score.score_fit({"x": draw_normal(2) * scale + shift}, REFERENCE)["failure"].startswith(failure)


def build_record(*rates):
    counts = {"seconds": 1.0, "gradients": 10, "divergences": 0, "megabytes": 1.0}
    fits = [{"ess": rate or 1e9, "failure": None if rate else "R-hat 2", **counts} for rate in rates]
    return {"fits": {"diagonal": fits}, "metric": "diagonal", "problems": {}, "first_call": 1.0}


def test_report_scores_failed_fits_as_zero_and_lists_exclusions():
    def build_entry(linear_normal, **samplers):
        return {"group": "main", "linear_normal": linear_normal, "reference": "exact", "samplers": samplers}

    targets = {
        "a": build_entry(True, logdens=build_record(32.0), numpyro=build_record(1.0), stan=build_record(0, 0, 5.0)),
        "b": build_entry(False, logdens=build_record(2.0), numpyro=build_record(1.0), stan=build_record(4.0)),
        "c": build_entry(
            False, logdens=build_record(0), numpyro=build_record(1.0), stan={"skipped": "cmdstanpy is not installed"}
        ),
    }
    text = report.format_markdown({"targets": targets, "seeds": 3, "machine": {"hardware": "any"}})
    assert "4 times the best peer in geometric mean, and 0.5 without the linear-normal ones. Behind on: b." in text
    assert "has no fit that counts: c." in text
    assert "a, Stan: 2 of 3 fits failed" in text
    assert "Stan was skipped: cmdstanpy is not installed" in text


def test_missing_peer_is_skipped(tmp_path, monkeypatch):
    (tmp_path / "cmdstanpy.py").write_text("raise ModuleNotFoundError(name='cmdstanpy')")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    outcome = contest.measure_sampler(
        "stan", contest.Problem("closure", {}, 1), None, contest.Limits(1, 1, 1), str(tmp_path)
    )
    assert outcome == {"skipped": "cmdstanpy is not installed"}


def test_every_model_exists_in_every_language():
    models, directory = (
        {case.model for case in suite.CASES.values() if not any(case.forms)},
        ROOT / "benchmarks" / "models",
    )
    assert models <= set(vars(in_numpyro))
    assert all(f"def {model}(" in (directory / "in_pymc.py").read_text() for model in models)
    assert models == {path.stem for path in (directory / "stan").iterdir()}


@pytest.mark.slow
@pytest.mark.parametrize("name", suite.HIERARCHICAL | suite.HIERARCHICAL_HELD_OUT)
def test_every_form_of_hierarchical_model_has_same_posterior(name):
    """Up to a constant, a form's log-density is the kernel's plus the log-Jacobian of the map between them."""
    case = suite.CASES[name]
    if not case.is_available():
        pytest.skip("needs posteriordb")
    kernel, data = suite.build_kernel(name), case.data()
    for form in set(case.forms) - {MARGINALIZED}:
        with jax.enable_x64():
            differences = compute_log_density_differences(kernel, get_model(case.model, form), data)
        assert differences[0] == pytest.approx(differences[1], abs=1e-6), form


def compute_log_density_differences(kernel, model, data):
    start, potential, constrain = flatten_model(model, data, jax.random.key(0))

    def get_parameters(z):
        return {name: constrain(z)[name] for name in kernel.parameters}

    evaluate = jax.jit(
        lambda z: (potential(z), get_parameters(z), jax.jacfwd(lambda z: ravel_pytree(get_parameters(z))[0])(z))
    )
    outputs = (evaluate(scale * start) for scale in (0.1, -0.2))
    return [float(value) + kernel(point) + np.linalg.slogdet(jacobian)[1] for value, point, jacobian in outputs]


def test_accelerator_float32_check_passes_on_any_device():
    outcome = jobs.check_gradient("logistic 200x3", "float32")
    assert outcome["passed"]
    assert outcome["error"] > 1e-10
