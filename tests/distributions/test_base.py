import pickle

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from numpyro.contrib.control_flow import scan
from numpyro.infer.util import log_density, potential_energy
from scipy import stats

import logdens as ld


def build_examples():
    return [
        ld.Normal([0, 1], np.float32(2)).expand([3, 2]).to_event(1),
        ld.Beta(pd.Series([1, 2], index=[5, 9], dtype="Int64"), 3).mask([True, False]),
        ld.Binomial(10, logits=0.5),
        ld.MultivariateNormal([0, 0], [[2, 1], [1, 2]]),
        ld.LKJCholesky(3, 2),
        ld.Mixture([0.5, 0.5], ld.StudentT(3, [0, 1])),
        ld.Censored(ld.Truncated(ld.Gamma(2), low=1), high=[3, np.inf]),
        ld.Ordered(ld.HalfCauchy(1).expand([3])),
        ld.Flat(ld.interval(0, 2, 3)),
    ]


def test_construction_compiles_nothing_and_stores_float64(compiles_nothing):
    with compiles_nothing():
        leaves = jax.tree.leaves(build_examples())
    assert {leaf.dtype.name for leaf in leaves} == {"float64", "bool"}
    assert all(isinstance(leaf, np.ndarray | np.generic) for leaf in leaves)


def test_pytree_and_pickle_round_trips():
    for family in build_examples():
        for copy in (jax.tree.map(lambda leaf: leaf, family), pickle.loads(pickle.dumps(family))):
            assert (repr(copy), copy.shape()) == (repr(family), family.shape())


def test_repr_matches_constructor_call():
    assert repr(ld.Truncated(ld.Normal(0, 2.5), low=[0, 1])) == "Truncated(Normal(loc=0, scale=2.5), low=[0, 1])"
    assert repr(ld.Bernoulli(logits=np.zeros(50)).expand([2, 50])) == "Bernoulli(logits=array[50]).expand([2, 50])"


def test_concrete_methods_return_float64_when_x64_is_disabled(compiles_nothing):
    family, reference = ld.Beta(2e6, 3e6), stats.beta(2e6, 3e6)
    actual = family.log_prob(0.4), family.cdf(0.4001), family.mean, family.variance
    assert all(type(value) is np.float64 for value in actual)
    assert actual == pytest.approx((reference.logpdf(0.4), reference.cdf(0.4001), 0.4, reference.var()), rel=1e-8)
    with compiles_nothing():
        ld.Beta(1, 2).log_prob(0.3)


def test_traced_methods_use_caller_precision_without_side_effects():
    family = ld.Normal(np.array([0.1, 0.2]), 1)
    assert jax.jit(lambda: family.log_prob(0.3))().dtype == np.float32
    assert jax.grad(lambda x: family.log_prob(x).sum())(0.3).dtype == np.float32
    np.testing.assert_allclose(family.log_prob(0.3), stats.norm.logpdf(0.3, [0.1, 0.2]), rtol=1e-15)


@pytest.mark.parametrize(
    ("family", "reference"),
    [
        (ld.BetaBinomial(2, 3, 10), stats.betabinom(10, 2, 3)),
        (ld.NegativeBinomial2(4, 2), stats.nbinom(2, 1 / 3)),
        (ld.Binomial(10, logits=0).expand([1]), stats.binom(10, 0.5)),
        (ld.InverseGamma(4, 2), stats.invgamma(4, scale=2)),
        (ld.StudentT(5, 1, 2), stats.t(5, 1, 2)),
        (ld.Mixture([0.5, 0.5], ld.Uniform([0, 1], [1, 2])), stats.uniform(0, 2)),
    ],
    ids=lambda value: getattr(value, "name", ""),
)
def test_moments_match_scipy(family, reference, traced):
    np.testing.assert_allclose(np.ravel(traced(lambda d: (d.mean, d.variance), family)), reference.stats(), rtol=1e-13)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: ld.Normal([0, 1, 2], [1, 2]), r"loc has shape \(3,\), scale has shape \(2,\)"),
        (lambda: ld.Normal("a"), "must be a number"),
        (lambda: ld.Normal(lambda mu: mu), "put all of it in a function"),
        (lambda: ld.Normal([[1], [1, 2]]), "must be a number"),
        (ld.Bernoulli, "exactly one of probs= or logits="),
        (lambda: ld.Dirichlet(1), "at least 1 dimension"),
        (lambda: ld.MultivariateNormal([0, 0], np.eye(3)), "one row for each element"),
        (lambda: ld.LKJCholesky(1), "dimension"),
        (lambda: ld.Mixture([0.5, 0.5], [ld.Normal()]), "2 weights for 1 components"),
        (lambda: ld.Normal([0, 1]).expand([3]), "do not broadcast"),
        (lambda: ld.Normal().to_event(1), "expand"),
        (lambda: ld.Normal().mask([0, 2]), "True and False"),
        (lambda: ld.Flat().sample(jax.random.key(0)), "no draws"),
        (lambda: ld.BetaBinomial(1, 1, 3).expand([2]).cdf(1), "no cdf"),
        (lambda: ld.Dirichlet([1, 1]).log_prob([0.2, 0.3, 0.5]), r"shape \(2,\)"),
    ],
)
def test_invalid_call_raises_model_error(build, message):
    with pytest.raises(ld.ModelError, match=message):
        build()


def test_distribution_is_valid_vmap_input_and_output(traced):
    def evaluate_both(loc):
        return jax.vmap(lambda d: d.log_prob(0.0))(ld.Normal(loc, 1 + loc)), jax.vmap(ld.Normal)(loc, 1 + loc).log_prob(
            0.0
        )

    loc = np.arange(3.0)
    np.testing.assert_allclose(traced(evaluate_both, loc), [stats.norm.logpdf(0, loc, 1 + loc)] * 2)


def test_invalid_argument_gives_sentinel_draw(traced):
    draws = traced(
        lambda key: (ld.Normal(0, [1, -1]).sample(key), ld.Bernoulli([1, 1.5]).sample(key)), jax.random.key(0)
    )
    assert np.isnan(draws[0]).tolist() == [False, True]
    assert draws[1].tolist() == [1, -1]


def test_float32_argument_is_promoted_and_model_warns():
    family = ld.Normal(jax.device_put(np.float32([1 / 3])), 1)
    assert family.loc.dtype == np.float64
    with pytest.warns(ld.LogdensWarning, match="'mu' holds a float32"):
        ld.prior(mu=family)


def test_distributions_work_in_numpyro_model(traced):
    def run_model(library, y):
        scale = numpyro.sample("scale", library.HalfNormal(2.0))
        with numpyro.plate("groups", 2):
            loc = numpyro.sample("loc", library.TruncatedNormal(0.0, 1.0, low=-1.0))
        numpyro.sample("y", library.StudentT(3.0, loc, scale).to_event(1), obs=y)

        def sample_step(previous, observed):
            return numpyro.sample("path", library.Normal(previous, scale), obs=observed), None

        scan(sample_step, 0.0, y)

    def evaluate_all(unconstrained, y):
        draws = numpyro.handlers.trace(numpyro.handlers.seed(run_model, 0)).get_trace(ld, y)
        energies = [
            jax.value_and_grad(lambda p, library=library: potential_energy(run_model, (library, y), {}, p))(
                unconstrained
            )
            for library in (ld, dist)
        ]
        return draws["loc"]["value"], energies, log_density(run_model, (ld, y), {}, unconstrained)[0]

    loc, (actual, expected), log_density_outside = traced(
        evaluate_all, {"scale": 0.3, "loc": np.array([-2.0, 1])}, np.array([0.5, 1.5])
    )
    assert loc.shape == (2,)
    np.testing.assert_allclose(np.hstack(jax.tree.leaves(actual)), np.hstack(jax.tree.leaves(expected)), rtol=1e-12)
    assert log_density_outside == -np.inf


def test_biject_to_accepts_partly_infinite_bounds(traced):
    transform = dist.biject_to(ld.Truncated(ld.Normal(), low=[-np.inf, 1], high=[0, np.inf]).support)
    np.testing.assert_allclose(traced(lambda: transform(jnp.zeros(2))), [-1, 2])
