import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from scipy import integrate, stats

import logdens as ld
from logdens.distributions.base import convert_distribution
from logdens.distributions.bijection import get_unconstrained_shape, unconstrain
from logdens.distributions.scoring import (
    compute_log_prob,
    compute_unconstrained_log_prob,
    find_violations,
    get_prior_support,
    is_proper,
)
from tests.distributions.numpyro_cases import CASES, OTHER_CLASS_NAMES

NORMALIZED = [name for name, case in CASES.items() if case.prior == "normalized"]
DRAW_COUNT = 4000


def test_every_exported_class_has_a_case():
    exported = {
        name for name, cls in vars(dist).items() if isinstance(cls, type) and issubclass(cls, dist.Distribution)
    }
    assert exported == set(CASES) | OTHER_CLASS_NAMES


@pytest.mark.parametrize("name", CASES)
def test_likelihood_matches_reference_and_rejects_invalid_input(name, traced):
    case = CASES[name]

    def evaluate_row(argument, value):
        distribution = case.build(argument)
        assert type(distribution) is getattr(dist, name)
        flags = [jnp.any(flags) for flags in find_violations(distribution, value).values()]
        return compute_log_prob(distribution, value).sum(), jnp.any(jnp.array(flags))

    rows = [(case.valid, case.value), (case.valid, case.outside), (case.invalid, case.value)]
    rows = [row for row in rows if row[0] is not None and row[1] is not None]
    results = [traced(evaluate_row, np.array(argument, float), np.array(value, float)) for argument, value in rows]
    log_probs, is_flagged = map(np.array, zip(*results, strict=True))
    expected = case.expected
    if hasattr(expected, "rvs"):
        expected = (getattr(expected, "logpmf", None) or expected.logpdf)(case.value)
    np.testing.assert_allclose(log_probs[0], expected, rtol=1e-11)
    assert not np.any(log_probs[1:] > -np.inf)
    assert is_flagged.tolist() == [False] + [True] * (len(log_probs) - 1)


@pytest.mark.parametrize("name", [name for name in CASES if name not in NORMALIZED])
def test_prior_is_refused_or_marked_improper(name):
    case = CASES[name]

    def get_coordinate_shape(argument):
        prior = case.build(argument)
        return get_unconstrained_shape(get_prior_support(prior), prior.shape())

    if case.prior == "improper":
        assert not jax.eval_shape(lambda a: jnp.zeros(int(is_proper(case.build(a)))), case.valid).size
    else:
        with pytest.raises(ld.ModelError, match=r"point mass|discrete|no map"):
            jax.eval_shape(get_coordinate_shape, case.valid)


def test_polya_gamma_is_refused():
    with pytest.raises(ld.ModelError, match="does not integrate to 1"):
        compute_log_prob(dist.TruncatedPolyaGamma(), 0.3)


@pytest.mark.slow
@pytest.mark.parametrize("name", NORMALIZED)
def test_prior_integrates_to_one_and_draws_follow_it(name, traced):
    case = CASES[name]
    with jax.enable_x64(True):
        prior = convert_distribution(case.build(jnp.asarray(float(case.valid))))
    shape = get_unconstrained_shape(prior.support, prior.shape())
    dimension = int(np.prod(shape))
    limit, count = {1: (20, 400_001), 2: (6, 901), 3: (3.5, 141)}[dimension]
    axis = np.linspace(-limit, limit, count)
    grid = np.stack(np.meshgrid(*[axis] * dimension, indexing="ij"), -1).reshape(-1, dimension)

    def compute_log_density(u):
        _, log_density, log_jacobian = compute_unconstrained_log_prob(prior, u.reshape(shape))
        return log_density.sum() + log_jacobian

    log_density = traced(jax.vmap(compute_log_density), np.sinh(grid))
    # A value that overflows, or a matrix that is singular after rounding, may score NaN; the total bounds their mass.
    mass = (np.nan_to_num(np.exp(log_density)) * np.cosh(grid).prod(-1)).reshape((count,) * dimension)
    step = axis[1] - axis[0]
    assert mass.sum() * step**dimension == pytest.approx(1, abs=1e-6)

    draws = traced(lambda key: unconstrain(prior.support, prior.sample(key, (DRAW_COUNT,))), jax.random.key(0))
    for index, column in enumerate(draws.reshape(DRAW_COUNT, -1).T):
        marginal = np.moveaxis(mass, index, 0).reshape(count, -1).sum(1) * step ** (dimension - 1)
        quantiles = np.interp(np.arcsinh(column), axis, integrate.cumulative_simpson(marginal, x=axis, initial=0))
        # Draws in the extreme tails may have rounded to a bound, so counts in wide bins are compared.
        counts = np.histogram(quantiles, [-np.inf, 0.2, 0.4, 0.6, 0.8, np.inf])[0]
        assert stats.chisquare(counts).pvalue > 1e-4
