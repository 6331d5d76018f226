"""Leaving out groups, and `compare_loo`, against the closed forms of a normal model with random intercepts."""

import pickle

import numpy as np
import pytest
from scipy import stats

import logdens as ld

RNG = np.random.default_rng(0)
CODES = RNG.permutation(np.arange(60) % 12)
SITES = np.array(list("lkjihgfedcba"))[CODES]
Y = 1 + 2 * RNG.normal(size=12)[CODES] + RNG.normal(size=60)
MEMBERSHIP = np.eye(12)[11 - CODES]
POOLED = (ld.prior(mu=ld.Normal(0, 2)) + ld.likelihood(y=lambda mu: ld.Normal(mu, 2.5))).given(y=Y)
HIERARCHY = ld.prior(mu=ld.Normal(0, 2), b=lambda mu: ld.Normal(mu, 2).expand([12]))
HIERARCHICAL = (HIERARCHY + ld.likelihood(y=lambda b, site: ld.Normal(b[site], 1))).given(y=Y, site=SITES)
POOLED_COVARIANCE = 4 + 2.5**2 * np.eye(60)
HIERARCHICAL_COVARIANCE = 4 + 4 * MEMBERSHIP @ MEMBERSHIP.T + np.eye(60)


def draw_posterior(prior_covariance, design, sd):
    covariance = np.linalg.inv(np.linalg.inv(prior_covariance) + design.T @ design / sd**2)
    return np.random.default_rng(1).multivariate_normal(covariance @ design.T @ Y / sd**2, covariance, (4, 1000))


POOLED_DRAWS = {"mu": draw_posterior([[4]], np.ones((60, 1)), 2.5)[..., 0]}
JOINT = draw_posterior(4 + np.diag([0] + [4] * 12), np.c_[np.zeros(60), MEMBERSHIP], 1)
HIERARCHICAL_DRAWS = {"mu": JOINT[..., 0], "b": JOINT[..., 1:]}


def compute_exact_elpd(covariance, labels):
    def compute_log_marginal(rows):
        return stats.multivariate_normal(cov=covariance[np.ix_(rows, rows)]).logpdf(Y[rows])

    total = compute_log_marginal(np.ones(60, bool))
    return np.array([total - compute_log_marginal(labels != label) for label in np.unique(labels)])


@pytest.fixture(scope="module")
def pooled():
    return ld.loo(POOLED, POOLED_DRAWS, groups=SITES)


@pytest.fixture(scope="module")
def hierarchical():
    return ld.loo(HIERARCHICAL, HIERARCHICAL_DRAWS, groups="site")


def test_groups_without_effects_match_closed_form(pooled):
    np.testing.assert_allclose(pooled.pointwise, compute_exact_elpd(POOLED_COVARIANCE, SITES), atol=0.08)
    assert pooled.groups == tuple("abcdefghijkl")


def test_own_effects_are_integrated_out(hierarchical):
    np.testing.assert_allclose(hierarchical.pointwise, compute_exact_elpd(HIERARCHICAL_COVARIANCE, SITES), atol=0.03)
    assert hierarchical.ok and "left out: 'b'" in str(hierarchical)


def test_effects_within_coarser_groups_are_integrated_out():
    result = ld.loo(HIERARCHICAL, HIERARCHICAL_DRAWS, groups=CODES // 2)
    np.testing.assert_allclose(result.pointwise, compute_exact_elpd(HIERARCHICAL_COVARIANCE, CODES // 2), atol=0.05)


@pytest.mark.filterwarnings("ignore::logdens.LogdensWarning")
def test_groups_of_one_row_equal_leave_one_out():
    expected = ld.loo(HIERARCHICAL, HIERARCHICAL_DRAWS).pointwise
    np.testing.assert_allclose(ld.loo(HIERARCHICAL, HIERARCHICAL_DRAWS, groups=range(60)).pointwise, expected)


@pytest.mark.slow
def test_offset_codes_masks_and_marginalized_kernels_give_the_same_result(hierarchical):
    likelihood = ld.likelihood(y=lambda b, site, seen: ld.Normal(b[site - 1], 1).mask(seen))
    data = {"y": np.r_[Y, np.nan], "site": np.r_[12 - CODES, 3], "seen": np.arange(61) < 60}
    kernel = (HIERARCHY + likelihood).given(**data)
    for each, draws in [(kernel, HIERARCHICAL_DRAWS), (ld.marginalize(kernel, "b"), {"mu": JOINT[..., 0]})]:
        np.testing.assert_allclose(ld.loo(each, draws, groups="site").pointwise, hierarchical.pointwise, atol=1e-3)


@pytest.mark.parametrize(
    ("groups", "message"),
    [
        ("sight", "Did you mean 'site'"),
        (CODES[1:], r"shape \(59,\).*'y'"),
        (np.zeros(60), "at least two groups"),
        (np.where(CODES[0] == CODES, np.nan, CODES), "missing label at row 0"),
    ],
)
def test_invalid_groups_are_rejected(groups, message):
    with pytest.raises(ld.DataError, match=message):
        ld.loo(HIERARCHICAL, HIERARCHICAL_DRAWS, groups=groups)


def test_comparison_ranks_models_with_paired_errors(hierarchical):
    # Integer labels put the same groups in the reverse order.
    pooled = pickle.loads(pickle.dumps(ld.loo(POOLED, POOLED_DRAWS, groups=CODES)))
    comparison = ld.compare_loo({"<pooled>": pooled, "hierarchical": hierarchical})
    exact = compute_exact_elpd(POOLED_COVARIANCE, SITES) - compute_exact_elpd(HIERARCHICAL_COVARIANCE, SITES)
    assert list(comparison.elpd) == [comparison.best, "<pooled>"]
    assert comparison.difference == pytest.approx({"hierarchical": 0, "<pooled>": exact.sum()}, abs=0.2)
    assert comparison.difference_error["<pooled>"] == pytest.approx(np.sqrt(12) * exact.std(ddof=1), rel=0.02)
    assert "&lt;pooled&gt;" in comparison._repr_html_() and "Not clearly" not in str(comparison)
    assert "Not clearly worse than 'a'" in str(ld.compare_loo({"a": pooled, "b": pooled}))


def test_comparison_rejects_other_observations_and_groups(pooled):
    shifted = ld.loo(POOLED.given(y=Y + 0.01), POOLED_DRAWS, groups=SITES)
    for other, message in [
        (shifted, "different observed data"),
        (ld.loo(POOLED, POOLED_DRAWS), "same groups"),
        (ld.loo(POOLED, POOLED_DRAWS, groups=np.roll(SITES, 1)), "same groups"),
        (POOLED, "must be a result of ld.loo"),
    ]:
        with pytest.raises(ld.DataError, match=f"'other'.*{message}"):
            ld.compare_loo({"pooled": pooled, "other": other})
    with pytest.raises(ld.DataError, match="at least two results by name"):
        ld.compare_loo([pooled, pooled])


def test_discrete_state_of_each_group_is_summed_out():
    detected = (CODES < 7) & (RNG.random(60) < 0.6)
    prior = ld.prior(p=ld.Beta(2, 2), z=ld.Bernoulli(0.6).expand([12]))
    kernel = (prior + ld.likelihood(y=lambda p, z, site: ld.Bernoulli(p * z[site]))).given(y=detected, site=CODES)
    grid = np.linspace(0.001, 0.999, 999)
    counts = np.bincount(CODES, detected)[:, None]
    site_likelihoods = 0.6 * grid**counts * (1 - grid) ** (5 - counts) + 0.4 * (counts == 0)
    posterior = grid * (1 - grid) * site_likelihoods.prod(axis=0)
    draws = {"p": RNG.choice(grid, (4, 1000), p=posterior / posterior.sum())}
    expected = np.log(posterior.sum() / (posterior / site_likelihoods).sum(axis=1))
    np.testing.assert_allclose(ld.loo(kernel, draws, groups="site").pointwise, expected, atol=0.05)
    with pytest.raises(ld.ModelError, match="depend on the discrete 'z'"):
        ld.loo(kernel, draws, groups=np.arange(60) // 5)


@pytest.mark.slow
def test_independent_discrete_parameters_are_summed_out_by_group():
    prior = ld.prior(mu=ld.Normal(0, 1), z=ld.Bernoulli(0.6).expand([12]))
    model = prior + ld.likelihood(y=lambda mu, z, site: ld.Normal(mu + z[site], 1))
    y, mu = RNG.normal(size=(2, 60)), RNG.normal(-0.6, 0.05, (1, 999))
    kernel = sum(
        model.given(y=each, site=CODES).add_prefix(name, shared=["mu"]) for name, each in zip("ab", y, strict=True)
    )
    rows = stats.norm(mu[0, :, None, None, None] + np.arange(2)).pdf(y[..., None])
    likelihoods = np.stack([rows[:, :, site == CODES].prod(axis=2) @ [0.4, 0.6] for site in range(12)], -1)
    for terms, selected in [("b_y", likelihoods[:, 1]), (None, likelihoods.prod(axis=1))]:
        result = ld.loo(kernel, {"mu": mu}, terms=terms, groups="b_site")
        np.testing.assert_allclose(result.pointwise, -np.log((1 / selected).mean(axis=0)), atol=0.01)
    coupled = (
        prior
        + ld.prior(shift=ld.Bernoulli(0.5))
        + ld.likelihood(y=lambda mu, z, shift, site: ld.Normal(mu + z[site] + shift, 1))
    )
    with pytest.raises(ld.ModelError, match="depend on the discrete 'z'"):
        ld.loo(coupled.given(y=y[0], site=CODES), {"mu": mu}, groups="site")


@pytest.mark.slow
def test_markov_chain_of_each_group_is_summed_out():
    transitions, y = np.array([[0.9, 0.1], [0.3, 0.7]]), RNG.normal(size=(20, 3))
    prior = ld.prior(mu=ld.Normal(0, 1), z=ld.MarkovChain(np.array([0.5, 0.5]), transitions, 3).expand([20]))
    kernel, mu = (
        (prior + ld.likelihood(y=lambda mu, z: ld.Normal(mu + z, 1))).given(y=y),
        RNG.normal(-0.4, 0.1, (1, 999)),
    )
    likelihoods = sum(
        0.5 * transitions[path[:2], path[1:]].prod() * stats.norm(mu.T[..., None] + path).pdf(y).prod(axis=2)
        for path in np.ndindex(2, 2, 2)
    )
    result = ld.loo(kernel, {"mu": mu}, groups=range(20))
    np.testing.assert_allclose(result.pointwise, -np.log((1 / likelihoods).mean(axis=0)), atol=0.01)
