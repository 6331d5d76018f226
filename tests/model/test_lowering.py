import jax
import numpy as np
import pytest
from scipy import stats

import logdens as ld
from logdens.model.lowering import lower_factored_density

RANDOM = np.random.default_rng(0)


def build_regression():
    return ld.prior(beta=ld.Normal(0, 1).expand([2])) + ld.likelihood(
        y=lambda beta, X: ld.Normal(X @ beta, 1.0), passed=lambda beta, X: ld.Bernoulli(logits=X @ beta)
    )


def generate_data(rows):
    return {"X": RANDOM.normal(size=(rows, 2)), "y": RANDOM.normal(size=rows), "passed": RANDOM.random(rows) < 0.5}


def test_repr_names_each_terms_path():
    lines = repr(build_regression().given(generate_data(100))).splitlines()
    for term, path in {"beta": "general", "y": "sufficient statistics (QR)", "passed": "fused, one pass"}.items():
        assert any(line.startswith(f"{term}[") and line.rstrip().endswith(path) for line in lines)


def test_rebuilt_model_with_new_data_compiles_nothing(compiles_nothing):
    build_regression().given(generate_data(100)).unconstrained().value_and_grad(np.ones(2))
    new = generate_data(100)
    with compiles_nothing():
        value, _ = build_regression().given(new).unconstrained().value_and_grad(np.zeros(2))
    assert value == pytest.approx(stats.norm.logpdf([0, 0, *new["y"]]).sum() - 100 * np.log(2), rel=1e-13)


def test_normal_regression_keeps_no_rows():
    model = build_regression().without("passed")
    targets = [model.given(generate_data(rows)).unconstrained().target for rows in (100, 10_000)]
    assert jax.tree.map(np.shape, targets[0].log_density.arrays) == jax.tree.map(
        np.shape, targets[1].log_density.arrays
    )


def test_traced_data_take_the_general_path_and_have_gradients():
    model, given = build_regression().without("passed"), generate_data(100)
    gradient = jax.jit(jax.grad(lambda y: model.given(X=given["X"], y=y)(beta=np.zeros(2))))(given["y"])
    np.testing.assert_allclose(gradient, -given["y"], rtol=1e-6)


def test_family_subclass_takes_general_path():
    class AbsoluteError(ld.Normal):
        def _compute_log_density(self, point):
            return -abs(point.value - self.loc)

    y = RANDOM.normal(size=100)
    kernel = (ld.prior(mu=ld.Flat(ld.real())) + ld.likelihood(y=lambda mu: AbsoluteError(mu, 1.0))).given(y=y)
    assert kernel(mu=0.0) == pytest.approx(-np.abs(y).sum(), rel=1e-13)


def test_factored_density_separates_prior_and_likelihood_at_any_temperature(compiles_nothing):
    model = ld.prior(beta=ld.Normal(0, 1).expand([2]), sigma=ld.HalfNormal(2))
    model += ld.likelihood(y=lambda beta, sigma, X: ld.Normal(X @ beta, sigma))
    data, z = generate_data(1000), np.array([0.3, -0.2, 0.4])
    log_prior = stats.norm.logpdf(z[:2]).sum() + stats.halfnorm(scale=2).logpdf(np.exp(z[2])) + z[2]
    log_likelihood = stats.norm.logpdf(data["y"], data["X"] @ z[:2], np.exp(z[2])).sum()
    with jax.enable_x64(True):
        factored = lower_factored_density(model.given(data).model)
        assert all(1000 not in np.shape(array) for array in factored.weighted.arrays)  # Sufficient statistics.
        assert jax.jit(factored.compute_log_prior)(z) == pytest.approx(log_prior, rel=1e-12)
        assert jax.jit(factored.compute_log_likelihood)(z) == pytest.approx(log_likelihood, rel=1e-12)
        compute_tempered = jax.jit(factored.compute_tempered)
        compute_tempered(z, 1.0)
        with compiles_nothing():
            tempered = float(compute_tempered(z, 0.25))
    assert tempered == pytest.approx(log_prior + 0.25 * log_likelihood, rel=1e-12)


def test_likelihood_of_minus_infinity_vanishes_at_inverse_temperature_zero():
    kernel = (ld.prior(a=ld.Normal(0, 1)) + ld.likelihood(y=lambda a: ld.Uniform(a, a + 1))).given(y=[5.0])
    with jax.enable_x64(True):
        compute_tempered = jax.jit(lower_factored_density(kernel.model).compute_tempered)
        values = [float(compute_tempered(np.zeros(1), inverse_temperature)) for inverse_temperature in (0.0, 0.5)]
    assert values == pytest.approx([stats.norm.logpdf(0), -np.inf])
