import datetime
import pickle
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

import logdens as ld
from logdens.results.provenance import require_same_model, require_same_posterior

RNG = np.random.default_rng(0)
DATA = {"x": np.arange(12) * 7 % 12 / 4 - 1, "y": np.arange(12) / 8, "arm": ["a", "b", "c"] * 4}
NEW_ROWS = {"x": [0.5, 7.0], "arm": ["c", "b"]}
DRAWS = {"b": RNG.normal(size=(2, 120)), "u": RNG.normal(size=(2, 120, 3)), "c": RNG.uniform(size=(2, 120))}


def build_model(prior_scale=100.0, offset=0.0, sigma=1.0, weight=1.0, family=ld.Normal, domain=None):
    model = ld.prior(b=ld.Normal(0, prior_scale), u=ld.Normal(0, 1).expand([3]), sigma=ld.HalfNormal(1))
    model += ld.log_prior(lambda c: -(c**2), c=domain or ld.positive())
    model += weight * ld.likelihood(y=lambda b, u, sigma, x, arm: family(offset + b * x + u[arm], sigma))
    return model.fix(sigma=sigma)


KERNEL = build_model().given(DATA)
CHANGES = [
    ({"prior_scale": 101.0}, "prior 'b'"),
    ({"offset": 0.01}, "likelihood 'y'"),
    ({"sigma": 1.01}, "likelihood 'y'"),
    ({"weight": 0.99}, "likelihood 'y'"),
    ({"family": ld.Laplace}, "likelihood 'y'"),
    ({"domain": ld.real()}, "domain of 'c'"),
]


@pytest.fixture(scope="module")
def saved_path(tmp_path_factory):
    path = tmp_path_factory.mktemp("fits") / "fit.npz"
    ld.Fit(DRAWS, kernel=KERNEL).save(path)
    return path


@pytest.fixture(scope="module")
def restored_fits(saved_path):
    fit = ld.Fit(DRAWS, kernel=KERNEL)
    # The stored file keeps signatures comparable across processes and across versions of JAX and logdens.
    stored = ld.load(Path(__file__).with_name("fit-v1-signature.npz"))
    return fit, ld.load(saved_path), pickle.loads(pickle.dumps(fit)), stored


def test_rebuilt_model_is_accepted(restored_fits):
    model = build_model()
    for fit in restored_fits:
        require_same_posterior(fit, model.given(DATA), "loo")
        for kernel in model, model.given(DATA), model.given(NEW_ROWS), KERNEL.given(NEW_ROWS):
            require_same_model(fit, kernel, "simulate")


@pytest.mark.parametrize(("change", "term"), CHANGES, ids=[next(iter(change)) for change, _ in CHANGES])
def test_changed_model_is_rejected(restored_fits, change, term):
    model = build_model(**change)
    for fit in restored_fits:
        with pytest.raises(ld.DataError, match=f"another model.*{term}"):
            require_same_posterior(fit, model.given(DATA), "loo")
        with pytest.raises(ld.DataError, match=f"another model.*{term}"):
            require_same_model(fit, model.given(NEW_ROWS), "simulate")
    require_same_posterior(dict(restored_fits[0]), model.given(DATA), "loo")


@pytest.mark.parametrize("name", ["b", "u"])
def test_model_that_differs_only_in_a_tail_is_rejected(name):
    def bind_clipped(**bounds):
        model = ld.prior(b=ld.Normal(0, 1), u=ld.Normal(0, 1).expand([3]))
        model += ld.likelihood(y=lambda b, u: ld.Normal(jnp.clip(b, bounds.get("b")) + jnp.clip(u, bounds.get("u")), 1))
        return model.given(y=np.zeros(3))

    fit = pickle.loads(pickle.dumps(ld.Fit({each: DRAWS[each] for each in "bu"}, kernel=bind_clipped())))
    with pytest.raises(ld.DataError, match="differs in the likelihood 'y'"):
        require_same_posterior(fit, bind_clipped(**{name: np.sort(DRAWS[name], axis=None)[1]}), "loo")


def test_changed_numbers_under_shared_terms_are_rejected(restored_fits):
    for kernel in KERNEL.fix(sigma=2.0), 0.5 * KERNEL, KERNEL.fix(b=0.0), KERNEL + ld.log_prior(lambda b: -(b**2)):
        with pytest.raises(ld.DataError, match="another model"):
            require_same_model(restored_fits[0], kernel, "simulate")


@pytest.mark.parametrize("change", [{"x": DATA["x"] + 1e-9}, {"arm": ["a", "b", "d"] * 4}], ids=["values", "labels"])
def test_changed_data_are_rejected(restored_fits, change):
    for fit in restored_fits:
        with pytest.raises(ld.DataError, match=f"other values of '{next(iter(change))}'"):
            require_same_posterior(fit, build_model().given(DATA | change), "loo")


def test_public_functions_check_the_model(restored_fits, saved_path):
    other = KERNEL.fix(sigma=2.0)
    for function in ld.loo, ld.bridge:
        with pytest.raises(ld.DataError, match=f"ld.{function.__name__}: .*another model"):
            function(other, restored_fits[0])
    with pytest.raises(ld.DataError, match=r"ld\.load: .*another model"):
        ld.load(saved_path, other)
    assert ld.load(saved_path, KERNEL).kernel is KERNEL


def test_predictive_terms_are_accepted_until_they_have_data(restored_fits):
    extended = KERNEL + ld.prior(v=ld.Normal(0, 1)) + ld.derived(total=lambda v, w: v + w)
    extended += ld.likelihood(z=lambda b, total: ld.Normal(b + total, 1))
    for fit in restored_fits:
        require_same_model(fit, extended, "simulate")
        with pytest.raises(ld.DataError, match="another model"):
            require_same_model(fit, extended.given(z=0.0, w=1.0), "simulate")


def test_equal_density_written_differently_is_accepted():
    prior, draws = ld.prior(b=ld.Normal(0, 1)), {"b": DRAWS["b"]}
    fit = ld.Fit(draws, kernel=(prior + ld.likelihood(y=lambda b: ld.Normal(b, 1))).given(y=DATA["y"]))
    raw = prior + ld.log_likelihood(lambda b, z: -((z - b) ** 2 + jnp.log(2 * np.pi)) / 2)
    require_same_posterior(fit, raw.given(z=DATA["y"]), "bridge")
    with pytest.raises(ld.DataError, match="another model"):
        require_same_posterior(fit, raw.given(z=DATA["x"]), "bridge")


def test_joint_and_marginalized_kernels_share_fits():
    marginal = ld.marginalize(build_model().given(DATA), "u", groups="arm")
    marginal_fit = ld.Fit({name: DRAWS[name] for name in "bc"}, kernel=marginal)
    require_same_posterior(ld.Fit(DRAWS, kernel=KERNEL), marginal, "bridge")
    require_same_posterior(marginal_fit, KERNEL, "loo")
    with pytest.raises(ld.DataError, match="another model"):
        require_same_posterior(marginal_fit, KERNEL.fix(sigma=2.0), "loo")


def test_same_terms_need_no_evaluation(compiles_nothing):
    fit = ld.Fit(DRAWS, kernel=KERNEL)
    KERNEL.given(DATA).unconstrained()  # Compiles the validation of data, which may have left the bounded cache.
    with compiles_nothing():
        require_same_model(fit, KERNEL.given(NEW_ROWS), "simulate")
        require_same_posterior(fit, KERNEL.given(DATA), "loo")
    assert "signature" not in vars(fit.provenance)


@pytest.mark.filterwarnings("ignore:Pareto")
def test_file_written_by_release_0_3_0_loads(tmp_path):
    model = ld.prior(effect=ld.Normal(0, 2).expand([3]), sigma=ld.HalfNormal(2))
    model += ld.likelihood(y=lambda effect, sigma, speaker: ld.Normal(effect[speaker], sigma))
    kernel = model.given(speaker=["bo", "ann", "cy"] * 4, y=np.arange(12) / 8)
    path = Path(__file__).with_name("fit-v1-labels.npz")
    ld.load(path).save(tmp_path / "copy.npz")
    for fit in ld.load(path), ld.load(path, kernel), ld.load(tmp_path / "copy.npz"):
        assert fit.summary().rows == ["effect[ann]", "effect[bo]", "effect[cy]", "sigma", "contrast"]
        assert fit.summary()["effect[bo]", "mean"] == pytest.approx(0.54043726)
        assert (fit.gradient_calls, fit.settings["warmup"], len(fit.stats)) == (2608, 200, 6)
        assert ld.loo(kernel, fit).elpd == pytest.approx(-10.808963776285339)
        with pytest.raises(ld.DataError, match="other values of 'y'"):
            ld.loo(kernel.given(y=np.ones(12)), fit)


def test_model_that_rejects_synthetic_data_can_be_saved(tmp_path):
    def validate_design(x):
        if not np.array_equal(x, DATA["x"]):
            raise ValueError("x is not the design.")
        return x

    def build_likelihood(b, x):
        return ld.Normal(b * jax.pure_callback(validate_design, jax.ShapeDtypeStruct(x.shape, x.dtype), x), 1)

    kernel = (ld.prior(b=ld.Normal(0, 1)) + ld.likelihood(y=build_likelihood)).given(x=DATA["x"], y=DATA["y"])
    ld.Fit({"b": DRAWS["b"]}, kernel=kernel).save(tmp_path / "fit.npz")
    assert ld.load(tmp_path / "fit.npz", kernel).provenance.synthetic_signature == {}
    with pytest.raises(ld.DataError, match="another model"):
        ld.load(tmp_path / "fit.npz", 0.5 * kernel)


def test_data_that_override_a_default_argument_are_compared():
    model = ld.prior(b=ld.Normal(0, 1)) + ld.likelihood(y=lambda b, power=2: ld.Normal(b**power, 1))
    default, overridden = model.given(y=DATA["y"]), model.given(y=DATA["y"], power=3)
    for sampled, other in (default, overridden), (overridden, default):
        with pytest.raises(ld.DataError, match="another model"):
            require_same_posterior(ld.Fit({"b": DRAWS["b"]}, kernel=sampled), other, "loo")


@pytest.mark.parametrize("labels", [["a", "b", "c"], [datetime.date(2020, 1, day) for day in (1, 2, 3)]], ids=str)
def test_label_comparisons_use_the_levels_of_the_fit(labels):
    def bind_model(treated, arm):
        model = ld.prior(b=ld.Normal(0, 1)) + ld.likelihood(y=lambda b, arm: ld.Normal(b * (arm == treated), 1))
        return model.given(arm=pd.Categorical(arm), y=DATA["y"][: len(arm)])

    live = ld.Fit({"b": DRAWS["b"]}, kernel=bind_model(labels[1], labels * 4))
    for fit in live, pickle.loads(pickle.dumps(live)):
        require_same_model(fit, bind_model(labels[1], labels[1:]), "simulate")
        with pytest.raises(ld.DataError, match="differs in the likelihood 'y'"):
            require_same_model(fit, bind_model(labels[2], labels[1:]), "simulate")
