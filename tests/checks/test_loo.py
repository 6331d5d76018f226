import pickle
import tracemalloc

import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import logdens as ld
from logdens.checks import loo as module

RNG = np.random.default_rng(0)
Y = RNG.normal(1.0, 1.0, size=20)
PRIOR = ld.prior(mu=ld.Normal(0, 2))
LIKELIHOOD = ld.likelihood(y=lambda mu: ld.Normal(mu, 1))
KERNEL = (PRIOR + LIKELIHOOD).given(y=Y)


def compute_posterior(y, weight=1.0):
    precision = 1 / 4 + weight * np.size(y)
    return weight * np.sum(y) / precision, precision**-0.5


def draw_posterior(y, weight=1.0, draws=2000):
    return {"mu": np.random.default_rng(1).normal(*compute_posterior(y, weight), size=(4, draws))}


def compute_exact_loo(y, weight=1.0):
    others = (compute_posterior(np.delete(y, row), weight) for row in range(len(y)))
    return np.array([stats.norm(mean, np.hypot(sd, 1)).logpdf(y[row]) for row, (mean, sd) in enumerate(others)])


@pytest.mark.filterwarnings("error")
def test_loo_matches_closed_form():
    result, exact = ld.loo(KERNEL, draw_posterior(Y)), compute_exact_loo(Y)
    np.testing.assert_allclose(result.pointwise, exact, atol=0.02)
    assert result.elpd == pytest.approx(exact.sum(), abs=0.03)
    assert result.error == pytest.approx(np.sqrt(20) * exact.std(ddof=1), rel=0.01)
    mean, sd = compute_posterior(Y)
    assert result.p_loo == pytest.approx(stats.norm(mean, np.hypot(sd, 1)).logpdf(Y).sum() - exact.sum(), abs=0.03)
    assert result.ok and result.pareto_k.shape == (20,)


@pytest.mark.parametrize("weight", [0.3, 0.0])
def test_tempered_likelihood_matches_closed_form(weight):
    result = ld.loo((PRIOR + weight * LIKELIHOOD).given(y=Y), draw_posterior(Y, weight))
    np.testing.assert_allclose(result.pointwise, compute_exact_loo(Y, weight), atol=0.04)


def test_masked_rows_are_not_observations():
    seen = np.arange(20) % 3 > 0
    kernel = (PRIOR + ld.likelihood(y=lambda mu, seen: ld.Normal(mu, 1).mask(seen))).given(
        y=np.where(seen, Y, np.nan), seen=seen
    )
    result, plain = ld.loo(kernel, draw_posterior(Y[seen])), ld.loo(KERNEL.given(y=Y[seen]), draw_posterior(Y[seen]))
    np.testing.assert_allclose(
        [result.elpd, result.error, *result.pareto_k], [plain.elpd, plain.error, *plain.pareto_k]
    )
    np.testing.assert_array_equal(np.isnan(result.terms["y"].pareto_k), ~seen)
    with pytest.raises(ld.DataError, match="two observations that are not masked"):
        ld.loo(kernel.given(seen=np.zeros(20, bool)), draw_posterior(Y))


def test_several_likelihoods_of_any_shape_add_up():
    raw = ld.log_likelihood(lambda mu, w: -0.5 * (w - mu) ** 2 - 0.5 * jnp.log(2 * jnp.pi), name="<w>")
    kernel, draws = (PRIOR + LIKELIHOOD + raw).given(y=Y[:8], w=Y[8:].reshape(3, 4)), draw_posterior(Y)
    result, unsplit = ld.loo(kernel, draws), ld.loo(KERNEL, draws)
    np.testing.assert_allclose(result.pointwise, unsplit.pointwise)
    np.testing.assert_allclose(result.terms["<w>"].elpd, unsplit.pointwise[8:].reshape(3, 4))
    assert ld.loo(kernel, draws, terms="y").elpd == pytest.approx(unsplit.pointwise[:8].sum())
    assert "(all)" in str(result) and "is raw" in str(result) and "<w>" not in result._repr_html_()
    with pytest.raises(ld.DataError, match="same terms and rows"):
        result.difference(unsplit)


def test_difference_pairs_observations():
    tempered = ld.loo((PRIOR + 0.3 * LIKELIHOOD).given(y=Y), draw_posterior(Y, 0.3))
    differences = compute_exact_loo(Y) - compute_exact_loo(Y, 0.3)
    result = ld.loo(KERNEL, draw_posterior(Y)).difference(tempered)
    np.testing.assert_allclose(result, [differences.sum(), np.sqrt(20) * differences.std(ddof=1)], atol=0.1)


def test_warning_names_outlier():
    y = np.where(np.arange(20) == 7, 40.0, Y)
    with pytest.warns(ld.LogdensWarning, match=r"1 observation, most of all for y\[7\]"):
        assert not ld.loo(KERNEL.given(y=y), draw_posterior(y)).ok


def test_constant_row_is_exact():
    kernel = (PRIOR + ld.likelihood(y=lambda mu, x: ld.Normal(mu * x, 1))).given(y=Y, x=1.0 * (np.arange(20) > 0))
    result = ld.loo(kernel, draw_posterior(Y[1:]))
    assert (result.pointwise[0], result.pareto_k[0]) == (pytest.approx(stats.norm.logpdf(Y[0])), -np.inf)


def test_invalid_arguments_are_rejected():
    draws = draw_posterior(Y)
    with pytest.raises(ld.ModelError, match="'total' has a single value"):
        ld.loo(KERNEL + ld.log_likelihood(lambda mu: -(mu**2), name="total"), draws)
    with pytest.raises(ld.ModelError, match="needs a likelihood"):
        ld.loo(PRIOR, draws)
    with pytest.raises(ld.ModelError, match=r"no likelihood 'yy'\. Did you mean 'y'"):
        ld.loo(KERNEL, draws, terms=["yy"])
    with pytest.raises(ld.DataError, match="at least 100 draws"):
        ld.loo(KERNEL, draw_posterior(Y, draws=10))
    with pytest.raises(ld.DataError, match="other values of 'y'"):
        ld.loo(KERNEL.given(y=Y + 1), ld.Fit(draws, kernel=KERNEL))
    with pytest.raises(ld.DataError, match=r"y\[0\] is -inf at some draws"):
        ld.loo((PRIOR + ld.likelihood(y=lambda mu: ld.Uniform(mu - 1, mu + 1))).given(y=Y + 5), draws)


def test_row_blocks_bound_memory(monkeypatch, compiles_nothing):
    y = RNG.normal(size=401)
    kernel, draws = KERNEL.given(y=y), draw_posterior(y, draws=1000)
    unsplit = ld.loo(kernel, draws)
    monkeypatch.setattr(module, "BLOCK_VALUES", 2**16)
    ld.loo(kernel, draws)
    tracemalloc.start()
    with compiles_nothing():
        result = ld.loo(kernel.given(y=y), draws)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    np.testing.assert_allclose(result.pointwise, unsplit.pointwise, rtol=1e-12)
    assert peak < 401 * 4000 * 8 / 5


def test_marginalized_kernel_is_scored_by_row():
    groups = np.arange(20) % 4
    model = PRIOR + ld.prior(b=ld.Normal(0, 0.5).expand([4]))
    model += ld.likelihood(y=lambda mu, b, groups: ld.Normal(mu + b[groups], 1))
    kernel = ld.marginalize(model.given(y=Y, groups=groups), "b", "groups")
    precision = np.linalg.inv(4 + 0.25 * (groups[:, None] == groups) + np.eye(20))
    exact = stats.norm(0, np.diag(precision) ** -0.5).logpdf(precision @ Y / np.diag(precision))
    mu = RNG.normal(4 * precision.sum(0) @ Y, np.sqrt(4 - 16 * precision.sum()), size=(4, 2000))
    np.testing.assert_allclose(ld.loo(kernel, {"mu": mu}).pointwise, exact, atol=0.04)
    assert ld.Fit({"mu": mu}, kernel=kernel).to_arviz()["log_likelihood"]["y"].shape == (4, 2000, 20)


@pytest.mark.filterwarnings("ignore:Pareto")
def test_difference_requires_same_observations():
    counts, draws = np.arange(20) % 4, draw_posterior(Y, draws=50)
    result = ld.loo(KERNEL.given(y=counts), draws)
    poisson = PRIOR + ld.likelihood(y=lambda mu: ld.Poisson(jnp.exp(mu)))
    raw = PRIOR + ld.log_likelihood(lambda mu, z: -((z - mu) ** 2 + np.log(2 * np.pi)) / 2, name="y", normalized=True)
    assert ld.loo(raw.given(z=counts), draws).difference(result) == pytest.approx((0, 0), abs=1e-10)
    for kernel, reason in [
        (KERNEL.given(y=counts[::-1]), "another order"),
        (KERNEL.given(y=np.log1p(counts)), "different values"),
        (poisson.given(y=counts), "by a probability in one model"),
        (raw.given(z=counts + 1), "different observed data"),
    ]:
        for other in result, pickle.loads(pickle.dumps(result)):
            with pytest.raises(ld.DataError, match=reason):
                ld.loo(kernel, draws).difference(other)


@pytest.mark.filterwarnings("ignore:Pareto")
def test_difference_requires_same_unknown_constant():
    def compute_loo(prior, offset):
        raw = ld.log_likelihood(lambda mu, y: offset - (y - mu) ** 2 / 2, name="y")
        return ld.loo((prior + raw).given(y=Y), draws)

    draws = draw_posterior(Y, draws=50)
    result = compute_loo(PRIOR, 1.0)
    assert result.difference(compute_loo(ld.prior(mu=ld.Normal(0, 3)), 1.0)) == (0, 0)
    for other in compute_loo(PRIOR, 2.0), ld.loo(KERNEL, draws), pickle.loads(pickle.dumps(result)):
        with pytest.raises(ld.ModelError, match="normalized=True"):
            result.difference(other)
