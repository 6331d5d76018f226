import jax
import jax.numpy as jnp
import mpmath
import numpy as np
import numpyro.distributions as dist
import pytest
from compiler.assertions import assert_equal_to_general, build_flat_model, generate_covariates, get_path
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import logdens as ld

DATA = generate_covariates() | {"y": np.random.default_rng(1).normal(size=300)}
QR, GROUPED = "sufficient statistics (QR)", "sufficient statistics (QR, 12 groups)"
REGRESSION = build_flat_model(lambda a, beta, sigma, X: ld.Normal(a + X @ beta, sigma), a=(), beta=(3,), sigma="+")


def build_crossed_regression(u, v, tau, sigma, X, group, item):
    return ld.Normal(tau * (u[group, 0] + u[group, 1] * X[:, 0]) + v[item], sigma)


def build_autoregression(mu, phi, series):
    return ld.Normal(mu + phi[0] * (series[1:-1] - mu) + phi[1] * (series[:-2] - mu), 1.0)


CASES = {
    "masked, tempered, with an offset and known scales": (
        0.5
        * build_flat_model(
            lambda beta, sigma, X_missing, se, mask: dist.Normal(X_missing @ beta + se, sigma * se).mask(mask),
            beta=(3,),
            sigma="+",
        ),
        {"y": np.where(DATA["mask"], DATA["y"], np.nan)},
        QR,
    ),
    "iid log-normal": (build_flat_model(lambda mu, se: ld.LogNormal(mu, se), mu=()), {"y": np.exp(DATA["y"])}, QR),
    "lags": (build_flat_model(build_autoregression, mu=(), phi=(2,)), {"series": DATA["y"], "y": DATA["y"][2:]}, QR),
    "several responses": (
        build_flat_model(lambda beta, X: ld.Normal(X @ beta, 2.0).to_event(1), beta=(3, 2)),
        {"y": np.cos(DATA["X"][:, :2])},
        QR,
    ),
    "crossed groups with slopes": (
        build_flat_model(build_crossed_regression, u=(12, 2), v=(4,), tau="+", sigma="+"),
        {},
        GROUPED,
    ),
    "groups along a last axis": (
        build_flat_model(lambda u, X, group: ld.Normal(jnp.einsum("nk,kn->n", X, u[:, group]), 1.0), u=(3, 12)),
        {},
        GROUPED,
    ),
    "groups that mix rows": (
        build_flat_model(lambda u, group: ld.Normal(jnp.diff(u[group]), 2.0), u=(12,)),
        {"y": DATA["y"][1:]},
        QR,
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_qr_path_matches_general_path(name):
    model, data, expected = CASES[name]
    kernel = model.given(DATA | data)
    assert get_path(kernel) == expected
    assert_equal_to_general(kernel)


@given(seed=st.integers(0, 2**32 - 1), rank=st.integers(0, 3), size=st.sampled_from([1e-6, 1.0, 1e6]))
def test_collinear_columns_match_general_path(seed, rank, size):
    rng = np.random.default_rng(seed)
    X = size * rng.normal(size=(300, rank)) @ rng.integers(-1, 2, size=(rank, 3))
    kernel = REGRESSION.given(X=X, y=rng.normal(size=300))
    assert get_path(kernel) == QR
    assert_equal_to_general(kernel)


@given(seed=st.integers(0, 2**32 - 1), nonempty_count=st.integers(1, 12))
def test_empty_and_underdetermined_groups_match_general_path(seed, nonempty_count):
    rng = np.random.default_rng(seed)
    group = rng.choice(12, 300, p=np.pad(rng.dirichlet(np.full(nonempty_count, 0.2)), (0, 12 - nonempty_count)))
    kernel = CASES["crossed groups with slopes"][0].given(DATA | {"group": group})
    assert get_path(kernel) == GROUPED
    assert_equal_to_general(kernel)


def test_covariates_near_1e9_match_mpmath():
    X = 1e9 + DATA["X"]
    y = X[:, 0] + DATA["y"]
    with mpmath.workdps(40):
        rows = [mpmath.log(mpmath.npdf(value, 0.25 + mpmath.mpf(x), 2)) for value, x in zip(y, X[:, 0], strict=True)]
        expected = float(mpmath.fsum(rows))
    assert REGRESSION.given(X=X, y=y)(a=0.25, beta=[1, 0, 0], sigma=2) == pytest.approx(expected, rel=1e-13)


def test_zero_rows_give_prior():
    assert REGRESSION.given(X=np.zeros((0, 3)), y=np.zeros(0))(a=1, beta=np.ones(3), sigma=2) == 0
    model = CASES["masked, tempered, with an offset and known scales"][0]
    assert_equal_to_general(model.given(DATA | {"mask": np.zeros(300, bool)}))


def test_invalid_scale_or_infinite_mean_gives_negative_infinity():
    kernel = build_flat_model(lambda a, sigma, se: ld.Normal(jnp.exp(a) * se, sigma), a=(), sigma=()).given(DATA)
    assert get_path(kernel) == QR
    assert [kernel(a=0, sigma=-1), kernel(a=0, sigma=0), kernel(a=800, sigma=1)] == [-np.inf] * 3


@jax.custom_jvp
def double_gradient(x):
    return x


double_gradient.defjvp(lambda primals, tangents: (primals[0], 2 * tangents[0]))

NON_AFFINE_FUNCTIONS = {
    "floor": jnp.floor,
    "where": lambda mean: jnp.where(mean > 0, mean, 0),
    "stop_gradient": jax.lax.stop_gradient,
    "cast": lambda mean: mean.astype(jnp.float32).astype(float),
    "custom derivative": double_gradient,
}


@pytest.mark.parametrize("name", NON_AFFINE_FUNCTIONS)
def test_non_affine_mean_uses_general_path(name):
    model = build_flat_model(lambda beta, X: ld.Normal(NON_AFFINE_FUNCTIONS[name](X @ beta), 1.0), beta=(3,))
    assert get_path(model.given(DATA)) == "general"


def test_non_affine_coefficients_become_features():
    def compute_mean(beta, X):
        return sum(X @ transform(beta) for transform in NON_AFFINE_FUNCTIONS.values())

    kernel = build_flat_model(lambda beta, X: ld.Normal(compute_mean(beta, X), 1.0), beta=(3,)).given(DATA)
    assert get_path(kernel) == QR
    assert_equal_to_general(kernel, tolerance=1e-6)  # One of them rounds the gradient to float32.


def test_many_groups_use_linear_memory():
    groups, rng = 100_000, np.random.default_rng(0)
    data = {"group": rng.integers(groups, size=300_000), "y": rng.normal(size=300_000)}
    kernel = build_flat_model(lambda u, group: ld.Normal(u[group], 1.0), u=(groups,)).given(data)
    u = rng.normal(size=groups)
    value, gradient = kernel.unconstrained().value_and_grad(u)
    residuals = data["y"] - u[data["group"]]
    assert value == pytest.approx(-0.5 * np.sum(residuals**2 + np.log(2 * np.pi)), rel=1e-12)
    np.testing.assert_allclose(gradient, np.bincount(data["group"], residuals, groups), atol=1e-12)
    assert sum(array.size for array in kernel.unconstrained().target.log_density.arrays) < 5 * groups


@pytest.mark.parametrize("family", [ld.Normal, ld.Cauchy])
def test_unread_table_element_may_be_nan(family):
    def build_padded_lookup(u, group, mask):
        return family(jnp.concatenate([jnp.array([np.nan]), u])[group + 1], 1.0).mask(mask)

    kernel, u = build_flat_model(build_padded_lookup, u=(12,)).given(DATA), np.linspace(-1, 1, 12)
    scores = (stats.norm if family is ld.Normal else stats.cauchy).logpdf(DATA["y"], u[DATA["group"]])
    assert get_path(kernel) != "general"
    assert kernel.unconstrained()(u) == pytest.approx(scores[DATA["mask"]].sum(), rel=1e-13)
