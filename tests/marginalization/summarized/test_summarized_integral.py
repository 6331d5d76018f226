"""The integral from sufficient statistics, against marginal covariances that are written out."""

import jax.numpy as jnp
import mpmath
import numpy as np
import pytest
from scipy import stats

import logdens as ld
from logdens.marginalization.automatic import restore_draws, select_sampled_kernel

RNG = np.random.default_rng(0)
ROW_COUNT = 36
TIME = np.arange(ROW_COUNT)
G, H = RNG.integers(9, size=ROW_COUNT), RNG.integers(4, size=ROW_COUNT)
X, Y = RNG.normal(size=(2, ROW_COUNT))
SAME_G, SAME_H, IDENTITY = (G[:, None] == G) * 1.0, (H[:, None] == H) * 1.0, np.eye(ROW_COUNT)
SCALES = ld.prior(s=ld.Flat(ld.positive()), t=ld.Flat(ld.positive()))
GROUP_EFFECTS = ld.prior(a=lambda t: ld.Normal(0, t).expand([9]))
slow = pytest.mark.slow

CROSSED = (
    SCALES
    + ld.prior(mu=ld.Normal(1, 2), a=lambda mu, t: ld.Normal(mu, t).expand([9]), b=ld.Normal(0, 0.5).expand([4]))
    + ld.likelihood(y=lambda a, b, s, g, h: ld.Normal(a[g] + b[h], s))
).given(y=Y, g=G, h=H)
SEASONAL = (
    SCALES
    + ld.prior(level=ld.Flat(ld.real(ROW_COUNT)), season=ld.Flat(ld.real(ROW_COUNT)))
    + ld.log_prior(lambda level, t: ld.Normal(0, t).log_prob(jnp.diff(level)), name="steps")
    + ld.log_prior(lambda season, t: ld.Normal(0, t / 2).log_prob(jnp.convolve(season, jnp.ones(4), "valid")))
    + ld.likelihood(y=lambda level, season, s: ld.Normal(level + season, s))
).given(y=Y)


def evaluate_marginal(kernel, s, t):
    """The reduced log-kernel, and its gradient in the log scales."""
    value, gradient = select_sampled_kernel(kernel).unconstrained().value_and_grad(np.log([s, t]))
    return value - np.log(s * t), gradient - 1


def compute_log_normal(y, *components):
    """The centred normal log-density, at 60 digits, whose covariance is a sum of `scale**2 * matrix` components."""
    with mpmath.workdps(60):
        covariance = sum(mpmath.mpf(scale) ** 2 * mpmath.matrix(matrix.tolist()) for scale, matrix in components)
        factor = mpmath.cholesky(covariance)
        whitened = []
        for row, value in enumerate(y):
            whitened.append((value - mpmath.fdot(factor[row, :row], whitened)) / factor[row, row])
        deviance = sum(w**2 + mpmath.log(2 * mpmath.pi * factor[i, i] ** 2) for i, w in enumerate(whitened))
        return float(-deviance / 2)


def compute_log_crossed(s, t, y=Y):
    return compute_log_normal(y - 1, (2, 1 + 0 * IDENTITY), (t, SAME_G), (0.5, SAME_H), (s, IDENTITY))


def compute_log_seasonal(s, t, y=Y):
    """Differences at lag 4 remove the flat initial values, whose map to the first 4 means has determinant 4."""
    differences, steps = IDENTITY[4:] - IDENTITY[:-4], np.diff(np.eye(ROW_COUNT - 3), axis=0)
    sums = sum(np.eye(ROW_COUNT - 4, ROW_COUNT - 1, shift) for shift in range(4))
    components = (s, differences @ differences.T), (t, sums @ sums.T + steps @ steps.T / 4)
    return compute_log_normal(differences @ y, *components) - np.log(4)


@pytest.mark.parametrize(("s", "t"), [(0.6, 0.8), (0.6, 1e-12), (0.01, 30.0), (1e5, 1.0)])
def test_crossed_effects_match_mpmath(s, t):
    assert evaluate_marginal(CROSSED, s, t)[0] == pytest.approx(compute_log_crossed(s, t), abs=1e-7)


@pytest.mark.parametrize(("s", "t"), [(0.6, 0.8), (0.6, 1e-12), (1e-4, 0.8)])
def test_seasonal_series_matches_mpmath(s, t):
    assert evaluate_marginal(SEASONAL, s, t)[0] == pytest.approx(compute_log_seasonal(s, t), abs=1e-6)


@pytest.mark.parametrize("kernel", [CROSSED, SEASONAL], ids=["groups", "series"])
def test_gradient_matches_finite_differences(kernel):
    point = np.array([0.6, 0.8])
    above, below = ([evaluate_marginal(kernel, *point * np.exp(h * e))[0] for e in np.eye(2)] for h in (1e-5, -1e-5))
    np.testing.assert_allclose(evaluate_marginal(kernel, *point)[1], np.subtract(above, below) / 2e-5, rtol=1e-7)


def test_new_data_far_from_zero_are_accurate_and_compile_nothing(compiles_nothing):
    evaluate_marginal(SEASONAL.given(y=Y), 1.0, 1.0)
    with compiles_nothing():
        value = evaluate_marginal(SEASONAL.given(y=1e8 - Y), 0.6, 1e-3)[0]
    assert value == pytest.approx(compute_log_seasonal(0.6, 1e-3, 1e8 - Y), abs=1e-6)


def test_local_level_is_accurate_as_either_scale_vanishes():
    walk = ld.log_prior(lambda level, t: ld.Normal(level[:-1], t).log_prob(level[1:]), level=ld.real(ROW_COUNT))
    kernel, steps = (SCALES + walk + ld.likelihood(y=lambda level, s: ld.Normal(level, s))), np.diff(IDENTITY, axis=0)
    for s, t in [(1e-10, 1.0), (1.0, 1e-10)]:
        expected = stats.multivariate_normal(cov=s**2 * steps @ steps.T + t**2 * IDENTITY[1:, 1:]).logpdf(Y[1:])
        assert evaluate_marginal(kernel.given(y=Y.cumsum()), s, t)[0] == pytest.approx(expected, abs=1e-5)


def test_value_lost_to_rounding_is_nan():
    assert np.isnan(evaluate_marginal(SEASONAL, 1e-10, 1.0)[0])


def build_correlated_slopes():
    factor = np.array([[1.0, 0.0], [-0.6, 0.5]])
    effects = ld.prior(b=lambda t: ld.MultivariateNormal(np.zeros(2), scale_tril=t * factor).expand([9]))
    rows = np.column_stack([np.ones(ROW_COUNT), X]) @ factor
    return effects + ld.derived(f=lambda b: b[G, 0] + b[G, 1] * X), 0.64 * SAME_G * (rows @ rows.T)


def build_non_centred_slopes():
    effects = ld.prior(z=ld.Normal(0, 1).expand([3, 9]))
    design = np.column_stack([X, X**2, np.cos(X)])
    mean = ld.derived(f=lambda z, t: jnp.einsum("nk,kn->n", design, (t * jnp.eye(3) @ z)[:, G]))
    return effects + mean, 0.64 * SAME_G * (design @ design.T)


def build_nested():
    parent = np.arange(9) % 3
    effects = ld.prior(c=lambda t: ld.Normal(0, 2 * t).expand([3]), a=lambda c, t: ld.Normal(c[parent], t))
    return effects + ld.derived(f=lambda a: a[G]), 0.64 * (SAME_G + 4 * (parent[G][:, None] == parent[G]))


def build_dense_basis():
    basis = np.cos(X[:, None] * np.arange(40))
    return ld.prior(w=lambda t: ld.Normal(0, t).expand([40])) + ld.derived(
        f=lambda w: basis @ w
    ), 0.64 * basis @ basis.T


def build_cumulative_sum():
    effects = ld.prior(z=ld.Normal(0, 1).expand([9])) + ld.derived(f=lambda z, t: t * jnp.cumsum(z)[G])
    return effects, 0.64 * (1 + np.minimum(G[:, None], G))


def build_autoregression():
    def score_states(f, t):
        return ld.Normal(0, 1 / jnp.sqrt(1 - t**2)).log_prob(f[0]) + ld.Normal(t * f[:-1], 1).log_prob(f[1:]).sum()

    return ld.log_prior(score_states, f=ld.real(ROW_COUNT)), 0.8 ** np.abs(TIME[:, None] - TIME) / 0.36


def build_raw_precision():
    precision = np.eye(9) + 0.3
    constant = np.linalg.slogdet(precision / (2 * np.pi))[1] / 2
    prior = ld.log_prior(lambda w, t: constant - 9 * jnp.log(t) - w @ precision @ w / (2 * t**2), w=ld.real(9))
    return prior + ld.derived(f=lambda w: w[G]), 0.64 * np.linalg.inv(precision)[np.ix_(G, G)]


@pytest.mark.parametrize(
    "build",
    [
        build_correlated_slopes,
        build_dense_basis,
        build_autoregression,
        *(
            pytest.param(each, marks=slow)
            for each in (build_non_centred_slopes, build_nested, build_cumulative_sum, build_raw_precision)
        ),
    ],
)
def test_latent_structure_matches_marginal_covariance(build):
    effects, covariance = build()
    sampled = select_sampled_kernel((SCALES + effects + ld.likelihood(y=lambda f, s: ld.Normal(f, s))).given(y=Y))
    expected = stats.multivariate_normal(cov=covariance + 0.36 * IDENTITY).logpdf(Y)
    assert sampled(s=0.6, t=0.8) == pytest.approx(expected, rel=1e-11)


def test_masks_row_scales_tempering_and_sampled_coefficient():
    rows = np.arange(100) % ROW_COUNT  # Over 64 rows, so that the logs of the scales are one opaque array.
    mask, errors, x, y, g = np.arange(100) % 5 > 0, RNG.uniform(1, 2, 100), X[rows], RNG.normal(size=100), G[rows]
    model = SCALES + GROUP_EFFECTS + ld.prior(b=ld.Cauchy(0, 1))
    model += 0.5 * ld.likelihood(
        y=lambda a, b, s, x, errors, y: ld.Normal(a[g] + b * x, s * errors).mask(~jnp.isnan(y))
    )
    sampled = select_sampled_kernel(
        model.given(y=np.where(mask, y, np.nan), x=np.where(mask, x, np.nan), errors=errors)
    )
    variances = (0.6 * errors[mask]) ** 2
    marginal = stats.multivariate_normal(0.3 * x[mask], 0.64 * (g[mask, None] == g[mask]) + np.diag(2 * variances))
    expected = marginal.logpdf(y[mask]) + np.log(8 * np.pi * variances).sum() / 4 + stats.cauchy.logpdf(0.3)
    assert sampled(s=0.6, t=0.8, b=0.3) == pytest.approx(expected, rel=1e-12)


def get_crossed_conditional():
    design, prior = np.hstack([0 * X[:, None], np.eye(9)[G], np.eye(4)[H]]), np.eye(14)
    prior[1:10, 0] = -1
    prior /= np.repeat([2, 0.8, 0.5], [1, 9, 4])[:, None]
    return np.vstack([design / 0.6, prior]), np.r_[Y / 0.6, 0.5, np.zeros(13)]


def get_seasonal_conditional():
    steps, sums = np.diff(IDENTITY, axis=0), sum(np.eye(ROW_COUNT - 3, ROW_COUNT, shift) for shift in range(4))
    matrix = np.block([[IDENTITY / 0.6, IDENTITY / 0.6], [steps / 0.8, 0 * steps], [0 * sums, sums / 0.4]])
    return matrix, np.r_[Y / 0.6, np.zeros(len(matrix) - ROW_COUNT)]


@pytest.mark.parametrize(
    ("kernel", "get_conditional"), [(CROSSED, get_crossed_conditional), (SEASONAL, get_seasonal_conditional)]
)
def test_draws_and_their_density_match_least_squares(kernel, get_conditional):
    scales = {"s": np.full((1, 2000), 0.6), "t": np.full((1, 2000), 0.8)}
    draws, log_density = restore_draws(kernel, select_sampled_kernel(kernel), scales, np.zeros((1, 2000)), 0)
    effects = np.hstack([draws[name].reshape(2000, -1) for name in kernel.parameters if name not in scales])
    matrix, response = get_conditional()
    conditional = stats.multivariate_normal(np.linalg.lstsq(matrix, response)[0], np.linalg.inv(matrix.T @ matrix))
    # The density is computed from the noise, so this checks each draw's Mahalanobis distance.
    np.testing.assert_allclose(log_density[0], conditional.logpdf(effects), rtol=1e-9)
    whitened = (effects - conditional.mean) @ np.linalg.cholesky(matrix.T @ matrix)
    assert stats.kstest(whitened.ravel(), "norm").pvalue > 0.01


@pytest.mark.parametrize(
    "terms",
    [
        ld.prior(b=ld.Normal(0, 1).expand([2])) + ld.likelihood(y=lambda b, s: ld.Normal(b[0] + b[1] * X, s)),
        GROUP_EFFECTS + ld.likelihood(y=lambda a, s: ld.StudentT(4, a[G], s)),
        GROUP_EFFECTS + ld.likelihood(y=lambda a, s: ld.Normal(jnp.abs(a[G]), s)),
        GROUP_EFFECTS
        + ld.prior(flat=ld.Flat(ld.real(2)))
        + ld.likelihood(y=lambda a, flat, s: ld.Normal(a[G] + flat.sum(), s)),
        GROUP_EFFECTS + ld.prior(m=ld.Cauchy(0, 1)) + ld.likelihood(y=lambda a, m, s: ld.Normal(a[G] + m - 1e8, s)),
        ld.prior(local=ld.HalfCauchy(1).expand([20]), w=lambda t, local: ld.Normal(0, t * local))
        + ld.likelihood(y=lambda w, s: ld.Normal(np.cos(X[:, None] * np.arange(20)) @ w, s)),
        ld.prior(a=lambda t: ld.Normal(0, t).expand([3000]), b=lambda t: ld.Normal(0, t).expand([1000]))
        + ld.likelihood(y=lambda a, b, s: ld.Normal(a[G] + b[H], s)),
        ld.prior(a=lambda t: ld.Normal(0, t).expand([3000]), b=lambda t: ld.Normal(0, t).expand([3000]))
        + ld.likelihood(y=lambda a, b, s: ld.Normal(a[300 * G] + b[900 * H], s)),
    ],
    ids=[
        "regression",
        "student_t",
        "nonlinear",
        "improper",
        "cancelling",
        "horseshoe",
        "large_crossed",
        "equal_crossed",
    ],
)
def test_unsuitable_model_is_sampled_whole(terms):
    kernel = (SCALES + terms).given(y=Y)
    assert select_sampled_kernel(kernel) is kernel
