import jax.numpy as jnp
import numpy as np
import optax
import pytest
from scipy import optimize, stats

import logdens as ld

COIN = ld.prior(p=lambda a: ld.Beta(a, a)) + ld.likelihood(heads=lambda p, tosses: ld.Binomial(tosses, p))
LOGISTIC = ld.prior(beta=ld.Flat(ld.real(3))) + ld.likelihood(y=lambda beta, X: ld.Bernoulli(logits=X @ beta))
RNG = np.random.default_rng(0)
X = np.column_stack([np.ones(40), RNG.normal(size=(40, 2))])
Y = RNG.random(40) < 0.5


def build_coin(heads, tosses, a=1.0):
    return COIN.given(heads=float(heads), tosses=float(tosses), a=a)


@pytest.mark.parametrize(("heads", "tosses"), [(7, 10), (1, 10**9), (0, 10), (10, 10), (0, 10**6)])
def test_flat_prior_gives_sample_proportion_even_on_bound(heads, tosses):
    optimum = ld.optimize(build_coin(heads, tosses))
    assert optimum.params["p"] == pytest.approx(heads / tosses, rel=1e-10, abs=0)
    assert optimum.value == pytest.approx(
        stats.binom.logpmf(heads, tosses, heads / tosses), abs=1e-5 if heads == 1 else 1e-10
    )


def test_optimize_omits_jacobian_and_reuses_compilation(compiles_nothing):
    ld.optimize(build_coin(1, 3))
    with compiles_nothing():
        optimum = ld.optimize(build_coin(7, 10, a=3.0))
    assert optimum.params["p"] == pytest.approx(9 / 14, abs=1e-12)
    assert "0.642857" in repr(optimum)


@pytest.mark.parametrize("heads", [0, 10])
def test_infinite_density_at_bound_has_no_mode(heads):
    with pytest.raises(ld.ModelError, match=r"(?i)no finite mode.*'p'"):
        ld.optimize(build_coin(heads, 10, a=0.5))


def test_constant_kernel_has_no_single_mode():
    with pytest.raises(ld.ModelError, match=r"no single mode.*'p'"):
        ld.optimize(build_coin(0, 0))


@pytest.mark.parametrize("scale", [1.0, 1e-8, 1e8])
def test_logistic_regression_agrees_with_scipy_in_any_units(scale):
    def compute_score(beta):
        return X.T @ (Y - 1 / (1 + np.exp(-X @ beta)))

    units = np.array([1, scale, 1 / scale])
    optimum = ld.optimize(LOGISTIC.given(X=X * units, y=Y))
    np.testing.assert_allclose(optimum.params["beta"] * units, optimize.fsolve(compute_score, np.zeros(3)), rtol=1e-7)


def test_separated_and_collinear_data_are_refused():
    with pytest.raises(ld.ModelError, match=r"no finite mode.*'beta\[1\]' increases"):
        ld.optimize(LOGISTIC.given(X=X, y=X[:, 1] > 0))
    is_rare = np.arange(40) < 5
    with pytest.raises(ld.ModelError, match=r"no finite mode.*'beta\[2\]' increases"):
        ld.optimize(LOGISTIC.given(X=np.column_stack([X[:, :2], is_rare]), y=Y | is_rare))
    with pytest.raises(ld.ModelError, match="no single mode"):
        ld.optimize(LOGISTIC.given(X=np.column_stack([X[:, :2], 2 * X[:, 1]]), y=Y))


def test_custom_optimizer_is_used_and_must_converge():
    assert ld.optimize(build_coin(7, 10), optax.adam(0.05)).params["p"] == pytest.approx(0.7, abs=1e-10)
    with pytest.raises(ld.ModelError, match="did not converge in 2 steps"):
        ld.optimize(build_coin(7, 1000), optax.adam(0.05), max_steps=2)
    with pytest.raises(TypeError, match="Optax"):
        ld.optimize(build_coin(7, 10), "adam")


def test_bounds_kinks_and_several_modes_in_one_kernel():
    kernel = (
        ld.prior(w=ld.Flat(ld.simplex(4)), tau=ld.HalfNormal(1e8), slope=ld.Laplace(0, 1), far=ld.Normal(0, 1))
        + ld.log_prior(lambda m: jnp.logaddexp(-8 * (m - 1) ** 2 + 1, -8 * (m + 1) ** 2), m=ld.real())
        + ld.likelihood(
            counts=lambda w: ld.Multinomial(10, w), y=lambda slope, far: ld.Normal(jnp.stack([slope, far]), 1)
        )
        + ld.derived(twice=lambda far: 2 * far)
    ).given(counts=[0, 7, 3, 0], y=[0.5, 30.0])
    optimum = ld.optimize(kernel)
    np.testing.assert_allclose(optimum.params["w"], [0, 0.7, 0.3, 0], atol=1e-6)
    assert optimum.params["tau"] == 0
    assert [optimum.params["slope"], optimum.params["m"], optimum.derived["twice"]] == pytest.approx(
        [0, 1, 30], abs=1e-5
    )
    assert optimum.value == pytest.approx(kernel(optimum.params), abs=1e-12)
    local = ld.optimize(kernel, init={"w": np.full(4, 0.25), "tau": 1, "slope": 1, "far": 0, "m": -1.1})
    assert local.params["m"] == pytest.approx(-1, abs=1e-5)


def test_funnel_error_names_scale_parameter():
    kernel = ld.prior(mu=ld.Normal(0, 5), tau=ld.HalfCauchy(5), theta=lambda mu, tau: ld.Normal(mu, tau).expand([4]))
    with pytest.raises(ld.ModelError, match=r"(?i)no finite mode.*'tau'"):
        ld.optimize((kernel + ld.likelihood(y=lambda theta: ld.Normal(theta, 10))).given(y=[28, 8, -3, 7]))


def test_kernel_without_parameters_returns_its_value():
    optimum = ld.optimize(build_coin(7, 10).fix(p=0.5))
    assert (optimum.params, optimum.value) == ({}, pytest.approx(stats.binom.logpmf(7, 10, 0.5)))
