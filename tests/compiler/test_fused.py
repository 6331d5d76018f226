import jax
import jax.numpy as jnp
import mpmath
import numpy as np
import pytest
from compiler.assertions import assert_equal_to_general, build_flat_model, generate_covariates, get_path
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import expit, log_expit

import logdens as ld
from logdens.compiler import fused
from logdens.tracing import coefficients

RNG = np.random.default_rng(1)
REAL, BINARY, COUNTS = RNG.normal(size=300), RNG.integers(2, size=300), RNG.poisson(3, 300)
DATA = generate_covariates() | {"trials": COUNTS + RNG.poisson(1, 300)}
LOGISTIC = build_flat_model(lambda a, beta, X: ld.Bernoulli(logits=a + X @ beta), a=(), beta=(3,))


def build_masked_logistic(beta, X_missing, se, mask):
    return ld.Bernoulli(1 / (1 + jnp.exp(-(X_missing @ beta) - se))).mask(mask)


def build_hierarchical_logistic(u, tau, X, group):
    return ld.Bernoulli(jax.nn.sigmoid(tau * (u[group, 0] + u[group, 1] * X[:, 0])))


def build_normal_mixture(log_weights, mu, sigma):
    return ld.Mixture(ld.Categorical(logits=log_weights), ld.Normal(mu, sigma))


CASES = {
    "masked logistic with an offset": (build_flat_model(build_masked_logistic, beta=(3,)), BINARY),
    "hierarchical logistic": (build_flat_model(build_hierarchical_logistic, u=(12, 2), tau="+"), BINARY),
    "binomial": (build_flat_model(lambda beta, X, trials: ld.Binomial(trials, logits=X @ beta), beta=(3,)), COUNTS),
    "Poisson": (build_flat_model(lambda beta, X, se: ld.Poisson(se * jnp.exp(X @ beta)), beta=(3,)), COUNTS),
    "negative binomial": (
        build_flat_model(lambda beta, size, X: ld.NegativeBinomial2(jnp.exp(X @ beta), size), beta=(3,), size="+"),
        COUNTS,
    ),
    "ordered logistic": (
        build_flat_model(
            lambda beta, step, X: ld.OrderedLogistic(X @ beta, step * np.arange(-1.0, 2)), beta=(3,), step="+"
        ),
        DATA["item"],
    ),
    "Student-t": (
        build_flat_model(
            lambda beta, df, sigma, X, se: ld.StudentT(df, X @ beta, sigma * se), beta=(3,), df="+", sigma="+"
        ),
        REAL,
    ),
    "two normals": (build_flat_model(build_normal_mixture, log_weights=(2,), mu=(2,), sigma="+"), REAL),
}


@pytest.mark.parametrize("name", CASES)
def test_fused_path_matches_general_path(name):
    model, y = CASES[name]
    kernel = model.given(DATA | {"y": y})
    assert get_path(kernel) == "fused, one pass"
    assert_equal_to_general(kernel)
    repeated = model.given({key: values[np.arange(300) % 7] for key, values in (DATA | {"y": y}).items()})
    assert ("300 rows merged to" in get_path(repeated)) == (jax.default_backend() == "cpu")
    assert_equal_to_general(repeated)


def test_non_affine_predictor_is_precomputed():
    model = build_flat_model(
        lambda a, skill, mask: ld.Bernoulli(logits=a[:, None] * skill).mask(mask), a=(10,), skill=(30,)
    )
    kernel = model.given(y=BINARY.reshape(10, 30), mask=DATA["mask"].reshape(10, 30))
    assert get_path(kernel) == "fused"
    assert_equal_to_general(kernel)


@given(seed=st.integers(0, 2**32 - 1), distinct=st.integers(1, 300), size=st.sampled_from([1.0, 1e3, 1e9]))
def test_merged_rows_match_general_path(seed, distinct, size):
    rng = np.random.default_rng(seed)
    X = (size + DATA["X"])[rng.integers(distinct, size=300)]
    assert_equal_to_general(LOGISTIC.given(X=X, y=rng.integers(2, size=300)))


def test_rows_differing_in_small_column_are_not_merged():
    X = np.column_stack([np.full(300, 1e9), 1e-12 * (np.arange(300) % 2), np.zeros(300)])
    assert_equal_to_general(LOGISTIC.given(X=X, y=BINARY), [0, 0, 1e12, 0])


def test_distinct_row_count_does_not_recompile(compiles_nothing):
    LOGISTIC.given(X=DATA["X"], y=BINARY).unconstrained().value_and_grad(np.ones(4))
    with compiles_nothing():
        for distinct in (1, 20, 300):
            X = DATA["X"][np.arange(300) % distinct]
            value, _ = LOGISTIC.given(X=X, y=BINARY).unconstrained().value_and_grad(np.ones(4))
            assert value == pytest.approx(log_expit((2 * BINARY - 1) * (1 + X.sum(1))).sum(), rel=1e-13)


def test_reduction_supports_vmap_and_hessian():
    density = LOGISTIC.given(X=DATA["X"], y=BINARY).unconstrained()
    X, points = np.column_stack([np.ones(300), DATA["X"]]), RNG.normal(size=(2, 4))
    probs = expit(points @ X.T)
    np.testing.assert_allclose(density.hessian(points[0]), -(X.T * probs[0] * (1 - probs[0])) @ X, rtol=1e-11)
    gradients = jax.jit(jax.vmap(jax.grad(density)))(points)
    assert gradients.dtype == np.float32
    np.testing.assert_allclose(gradients, (BINARY - probs) @ X, rtol=1e-4)


def test_unblocked_reduction_matches_general_path():
    model = build_flat_model(
        lambda a, beta, u, X, item: ld.Bernoulli(logits=a + X @ beta + u[item]), a=(), beta=(3,), u=(4,)
    )
    assert_equal_to_general(model.given(DATA | {"y": BINARY}), blocked=False)


def test_large_matrix_is_not_copied(monkeypatch, on_cpu):
    monkeypatch.setattr(fused, "_MIN_UNCOPIED_SIZE", 1)
    X, y = RNG.normal(size=(2001, 3)), RNG.integers(2, size=2001)
    kernel = LOGISTIC.given(X=X, y=y)
    arrays = kernel.unconstrained().target.log_density.arrays
    assert any(np.shares_memory(np.asarray(array), kernel.model.inputs.data["X"]) for array in arrays)
    for data in (X, np.sign(X)):
        value, gradient = LOGISTIC.given(X=data, y=y).unconstrained().value_and_grad(np.ones(4))
        assert value == pytest.approx(log_expit((2 * y - 1) * (1 + data.sum(1))).sum(), rel=1e-13)
        np.testing.assert_allclose(gradient[1:], (y - expit(1 + data.sum(1))) @ data, rtol=1e-11)


def test_sequential_coefficients_match_general_path(monkeypatch):
    monkeypatch.setattr(coefficients, "_MAX_BATCHED_SIZE", 1)
    model = build_flat_model(
        lambda beta, u, X, group: ld.Cauchy(1 + (X * (beta + u[group])).sum(1), 2), beta=(3,), u=(12, 3)
    )
    kernel = model.given(DATA | {"y": REAL})
    assert get_path(kernel) == "fused, one pass"
    assert_equal_to_general(kernel)


def compute_exact_log_pmf(name, count, predictor):
    mean, gamma = mpmath.exp(predictor), mpmath.loggamma
    if name == "Poisson":
        return count * predictor - mean - gamma(count + 1)
    if name == "binomial":
        log_binomial_coefficient = gamma(3 * count + 1) - gamma(count + 1) - gamma(2 * count + 1)
        return log_binomial_coefficient + count * predictor - 3 * count * mpmath.log1p(mean)
    # With a concentration of 1, a negative binomial is geometric.
    return count * predictor - (count + 1) * mpmath.log1p(mean)


@pytest.mark.parametrize("name", ["Poisson", "binomial", "negative binomial"])
def test_counts_near_1e9_match_mpmath(name):
    counts = 10**9 + RNG.integers(-30_000, 30_000, 300)
    predictor = np.log(0.5 if name == "binomial" else 1e9) + 1e-5 * REAL
    data = {"X": np.outer(predictor, [1, 0, 0]), "y": counts, "se": np.ones(300), "trials": 3 * counts}
    density = CASES[name][0].given(data).unconstrained()
    with mpmath.workdps(40):
        expected = mpmath.fsum(
            compute_exact_log_pmf(name, int(y), mpmath.mpf(t)) for y, t in zip(counts, predictor, strict=True)
        )
    assert density(np.eye(density.dim)[0]) == pytest.approx(float(expected), rel=1e-10)


def test_tails_are_finite_and_overflow_gives_negative_infinity():
    density = LOGISTIC.given(X=DATA["X"], y=np.ones(300)).unconstrained()
    assert density.value_and_grad([-1e4, 0, 0, 0])[0] == pytest.approx(-3e6, rel=1e-15)
    assert density.value_and_grad([500.0, 0, 0, 0])[1][0] == pytest.approx(300 * np.exp(-500), rel=1e-12)
    for name in ("Poisson", "negative binomial"):
        density = CASES[name][0].given(DATA | {"y": COUNTS}).unconstrained()
        assert density(1e4 * np.eye(density.dim)[0]) == -np.inf


def test_zero_exposure_uses_fused_path():
    kernel = CASES["Poisson"][0].given(DATA | {"y": COUNTS, "se": np.where(COUNTS == 0, 0.0, DATA["se"])})
    assert get_path(kernel) == "fused, one pass"
    assert_equal_to_general(kernel)
