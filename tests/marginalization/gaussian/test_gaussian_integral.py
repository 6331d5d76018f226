"""The exact integral over coupled normal effects, against marginal covariances that are written out."""

import jax
import jax.numpy as jnp
import mpmath
import numpy as np
import pytest
from scipy import stats

import logdens as ld
from logdens.marginalization.gaussian import form
from logdens.marginalization.gaussian.integral import GaussianIntegral
from logdens.marginalization.marginalize import add_effect_draws, estimate_marginalization_error

RNG = np.random.default_rng(0)
ROW_COUNT = 24
G, H = RNG.integers(6, size=ROW_COUNT), RNG.integers(4, size=ROW_COUNT)
X, Y = RNG.normal(size=(2, ROW_COUNT))
SAME_G, SAME_H, IDENTITY = (G[:, None] == G) * 1.0, (H[:, None] == H) * 1.0, np.eye(ROW_COUNT)
TIME = np.arange(ROW_COUNT)
POSITIVE = ld.Flat(ld.positive())

CROSSED_MODEL = (
    ld.prior(mu=ld.Flat(ld.real()), sa=POSITIVE, sb=POSITIVE, sy=POSITIVE)
    + ld.prior(b=lambda sb: ld.Normal(0, sb).expand([4]), a=lambda mu, sa: ld.Normal(mu, sa).expand([6]))
    + ld.likelihood(y=lambda a, b, sy, g, h: ld.Normal(a[g] + b[h], sy))
)
CROSSED = ld.marginalize(CROSSED_MODEL.given(y=Y, g=G, h=H), ["b", "a"])
POINT = {"mu": 0.3, "sa": 0.8, "sb": 1.7, "sy": 0.6}
SERIES = ld.marginalize(
    (
        ld.prior(step=POSITIVE)
        + ld.log_prior(lambda level, step: ld.Normal(level[:-1], step).log_prob(level[1:]), level=ld.real(ROW_COUNT))
        + ld.likelihood(y=lambda level: ld.Normal(level, 1))
    ).given(y=Y),
    "level",
)


def compute_log_normal(y, *components):
    """The centred normal log-density, at 80 digits, whose covariance is a sum of `scale**2 * matrix` components."""
    with mpmath.workdps(80):
        covariance = sum(mpmath.mpf(scale) ** 2 * mpmath.matrix(matrix.tolist()) for scale, matrix in components)
        vector = mpmath.matrix(y.tolist())
        distance = (vector.T * mpmath.lu_solve(covariance, vector))[0]
        return float(-(distance + mpmath.log(mpmath.det(2 * mpmath.pi * covariance))) / 2)


def compute_log_crossed(mu, sa, sb, sy, y=Y):
    return compute_log_normal(y - mu, (sa, SAME_G), (sb, SAME_H), (sy, IDENTITY))


@pytest.mark.parametrize(
    "changes", [{}, {"sa": 1e-200}, {"sa": 1e-12, "sb": 1e-9}, {"sa": 1e4, "sb": 1e4}, {"sa": 1e8, "sb": 1e9}]
)
def test_crossed_effects_are_within_stated_error(changes):
    point = POINT | changes
    (error,) = estimate_marginalization_error(CROSSED, CROSSED.unconstrained().unconstrain(point)[None])
    assert abs(CROSSED(point) - compute_log_crossed(**point)) <= error < 1e-11 + 1e-13 * point["sb"]


@pytest.mark.slow
def test_crossed_derivatives_match_dense_formula():
    def compute_dense(z):
        sa, sb, sy = jnp.exp(2 * z[1:])
        covariance = sa * SAME_G + sb * SAME_H + sy * IDENTITY
        return jax.scipy.stats.multivariate_normal.logpdf(Y, jnp.full(ROW_COUNT, z[0]), covariance) + z[1:].sum()

    z, density = np.array([0.3, -0.5, 0.4, -0.2]), CROSSED.unconstrained()
    with jax.enable_x64():
        gradient, hessian = jax.jit(lambda z: (jax.grad(compute_dense)(z), jax.hessian(compute_dense)(z)))(z)
    np.testing.assert_allclose(density.value_and_grad(z)[1], gradient, rtol=1e-10)
    np.testing.assert_allclose(density.hessian(z), hessian, rtol=1e-9)


def test_largest_factor_is_eliminated_as_diagonal():
    assert CROSSED.structure.integrals["integral over b, a"].get_block_sizes(CROSSED.model.joint) == (6, 4)
    assert "exact, 10 jointly normal effects" in repr(CROSSED)


def test_new_data_and_unbound_kernels_do_not_recompile(compiles_nothing):
    CROSSED.given(y=Y)(POINT)  # The program that validated CROSSED itself may have left the bounded cache.
    with compiles_nothing():
        rebound = CROSSED.given(y=-Y)(POINT)
    assert rebound == pytest.approx(compute_log_crossed(**POINT, y=-Y), rel=1e-13)
    assert ld.marginalize(CROSSED_MODEL, ["b", "a"]).given(y=-Y, g=G, h=H)(POINT) == rebound


def test_invalid_scale_is_negative_infinity():
    assert CROSSED(POINT | {"sa": -1.0}) == CROSSED(POINT | {"sy": -1.0}) == -np.inf


def test_draws_have_conditional_mean_and_covariance():
    draws = add_effect_draws(CROSSED, {name: np.full((1, 4000), value) for name, value in POINT.items()}, 0)
    design, prior_precision = np.hstack([np.eye(6)[G], np.eye(4)[H]]), np.repeat([0.8**-2, 1.7**-2], [6, 4])
    precision = np.diag(prior_precision) + design.T @ design / 0.36
    mean = np.linalg.solve(precision, prior_precision * np.repeat([0.3, 0], [6, 4]) + design.T @ Y / 0.36)
    whitened = (np.hstack([draws["a"][0], draws["b"][0]]) - mean) @ np.linalg.cholesky(precision)
    assert stats.kstest(whitened.ravel(), "norm").pvalue > 0.01
    np.testing.assert_allclose(whitened.T @ whitened / 4000, np.eye(10), atol=0.08)


@pytest.mark.parametrize(("step", "offset"), [(0.5, 0), (1e-4, 0), (1e-9, 0), (1e6, 0), (0.5, 1e9)])
def test_random_walk_is_within_stated_error(step, offset):
    """With a flat initial level, the marginal is the density of the differences of the data."""
    y, differences = Y + offset, np.diff(IDENTITY, axis=0)
    expected = compute_log_normal(np.diff(y), (step, np.eye(ROW_COUNT - 1)), (1, differences @ differences.T))
    (error,) = estimate_marginalization_error(SERIES.given(y=y), np.log([[step]]))
    assert abs(SERIES.given(y=y)(step=step) - expected) <= error < 1e-11 + 1e-13 * (offset + 1 / step)


def test_unresolvable_scale_raises():
    with pytest.raises(ld.NormalizationError, match=r"lost to rounding at step=1\.e-15"):
        SERIES(step=1e-15)


def test_long_autoregression_is_tridiagonal_and_matches_kalman_filter():
    y = np.random.default_rng(1).normal(size=5000)

    def score_states(x, phi):
        return ld.Normal(0, 1).log_prob(x[0]) + ld.Normal(phi * x[:-1], 0.5).log_prob(x[1:]).sum()

    def run_filter(phi):
        mean, variance, total = 0.0, 1.0, 0.0
        for value in y:
            total -= ((value - mean) ** 2 / (variance + 1) + np.log(2 * np.pi * (variance + 1))) / 2
            gain = variance / (variance + 1)
            mean, variance = phi * (mean + gain * (value - mean)), phi**2 * gain + 0.25
        return total

    model = ld.log_prior(score_states, x=ld.real(5000), phi=ld.real()) + ld.likelihood(y=lambda x: ld.Normal(x, 1))
    marginal = ld.marginalize(model.given(y=y), "x")
    for phi in (-0.9, 0.6):
        value, gradient = marginal.value_and_grad(phi=phi)
        assert value == pytest.approx(run_filter(phi), rel=1e-12)
        assert gradient["phi"] == pytest.approx(run_filter(phi + 1e-20j).imag * 1e20, rel=1e-9)


@pytest.mark.parametrize(
    ("compute_residuals", "expected"),
    [
        (lambda x, index: jnp.diff(x), (6, 0)),
        (lambda x, index: jnp.diff(x, 2), (0, 6)),
        (lambda x, index: x - jnp.roll(x, 1), (0, 6)),
        (lambda x, index: x[index] - x[index + 1], (0, 6)),
    ],
)
def test_tridiagonal_form_requires_proof_for_all_data(compute_residuals, expected):
    model = ld.log_prior(lambda x, index: -x @ x - jnp.sum(compute_residuals(x, index) ** 2), x=ld.real(6))
    assert GaussianIntegral(["x"], []).get_block_sizes(model.given(index=np.arange(5)).model) == expected


def build_nested():
    school = np.array([0, 0, 1, 1, 1, 2])
    model = ld.prior(
        mu=ld.Normal(0, 2), c=lambda mu: ld.Normal(mu, 0.5).expand([3]), b=lambda c, s: ld.Normal(c[school], s)
    )
    covariance = 4 + 0.25 * (school[G][:, None] == school[G]) + 0.49 * SAME_G
    return model + ld.derived(f=lambda b: b[G]), ["b", "c", "mu"], covariance


def build_basis_with_raw_penalty():
    basis, penalty = np.cos(X[:, None] * np.arange(7)), np.eye(7) + 0.3
    constant = np.linalg.slogdet(penalty / (2 * np.pi))[1] / 2
    model = ld.log_prior(lambda w, s: constant - 7 * jnp.log(s) - w @ penalty @ w / (2 * s**2.0), w=ld.real(7))
    return model + ld.derived(f=lambda w: basis @ w), "w", 0.49 * basis @ np.linalg.solve(penalty, basis.T)


def build_gaussian_process():
    matrix = np.exp(-np.abs(X[:, None] - X))
    return ld.prior(f=lambda s: ld.MultivariateNormal(0, s * matrix)), "f", 0.7 * matrix


def build_raw_gaussian_process():
    matrix = np.exp(-np.abs(X[:, None] - X))
    model = ld.log_prior(lambda f, s: ld.MultivariateNormal(0, s * matrix).log_prob(f), f=ld.real(ROW_COUNT))
    return model, "f", 0.7 * matrix


def build_autoregression_by_scan():
    model = ld.prior(z=ld.Normal(0, 1).expand([ROW_COUNT]))
    model += ld.derived(f=lambda z, s: jax.lax.scan(lambda state, noise: (s * state + noise,) * 2, 0.0, z)[1])
    factor = np.tril(0.7 ** np.abs(TIME[:, None] - TIME))
    return model, "z", factor @ factor.T


@pytest.mark.parametrize(
    "build",
    [
        build_nested,
        build_basis_with_raw_penalty,
        pytest.param(build_gaussian_process, marks=pytest.mark.slow),
        pytest.param(build_raw_gaussian_process, marks=pytest.mark.slow),
        build_autoregression_by_scan,
    ],
)
def test_latent_structure_matches_marginal_covariance(build):
    model, effects, covariance = build()
    model = (ld.prior(s=POSITIVE) + model + ld.likelihood(y=lambda f: ld.Normal(f, 1))).given(y=Y)
    expected = stats.multivariate_normal(cov=covariance + IDENTITY).logpdf(Y)
    assert ld.marginalize(model, effects)(s=0.7) == pytest.approx(expected, rel=1e-12)


def test_masks_weights_and_batched_products(monkeypatch):
    monkeypatch.setattr(form, "_MAX_BATCH_ELEMENTS", 2 * ROW_COUNT)
    mask = TIME % 5 > 0
    model = ld.prior(s=POSITIVE, a=ld.Normal(0, 1).expand([6])) + 0.5 * ld.prior(
        b=lambda s: ld.Normal(0, s).expand([4])
    )
    model += 3 * ld.likelihood(y=lambda a, b, x, mask: ld.Normal(a[G] + x * b[H], 1).mask(mask))
    model = model.given(y=np.where(mask, Y, np.nan), x=np.where(mask, X, np.nan), mask=mask)

    def compute_expected(s):
        covariance = (SAME_G + 2 * s**2 * SAME_H * np.outer(X, X) + IDENTITY / 3)[np.ix_(mask, mask)]
        constant = np.log(8 * np.pi * s**2) - mask.sum() * np.log(2 * np.pi * 3**0.5)
        return stats.multivariate_normal(cov=covariance).logpdf(Y[mask]) + constant

    value, gradient = ld.marginalize(model, ["a", "b"]).value_and_grad(s=0.7)
    assert value == pytest.approx(compute_expected(0.7), rel=1e-12)
    assert gradient["s"] == pytest.approx((compute_expected(0.70001) - compute_expected(0.69999)) / 2e-5, rel=1e-7)


def test_improper_direction_raises():
    model = ld.prior(s=POSITIVE, a=ld.Flat(ld.real(6)), b=ld.Flat(ld.real(4)))
    model += ld.likelihood(y=lambda a, b, s: ld.Normal(a[G] + b[H], s * np.exp(X)))
    marginal = ld.marginalize(model.given(y=Y), ["a", "b"])
    for s in (0.1, 0.7, 1.0, 33.0):
        with pytest.raises(ld.NormalizationError, match="proper prior"):
            marginal(s=s)


@pytest.mark.parametrize(
    "transform",
    [jnp.abs, jnp.round, jax.lax.stop_gradient, lambda f: f * f, lambda f: jnp.where(f > 1e6, 0, f), jnp.cumprod],
)
def test_nonlinear_mean_is_refused(transform):
    model = ld.prior(z=ld.Normal(0, 1).expand([ROW_COUNT])) + ld.likelihood(
        y=lambda z: ld.Normal(transform(z.cumsum()))
    )
    with pytest.raises(ld.ModelError, match=r"do not separate.*likelihood 'y' is not proved"):
        ld.marginalize(model.given(y=Y), "z")


def test_too_many_coupled_effects_are_refused():
    model = ld.prior(a=ld.Normal(0, 1).expand([2001]), b=ld.Normal(0, 1).expand([3000]))
    with pytest.raises(ld.ModelError, match=r"order 2,001.*1 to 2,000"):
        ld.marginalize((model + ld.likelihood(y=lambda a, b: ld.Normal(a[G] + b[H], 1))).given(y=Y), ["a", "b"])
