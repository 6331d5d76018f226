import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from numpyro.distributions import constraints, transforms
from scipy import stats

import logdens as ld
from logdens.distributions.scoring import (
    compute_log_prob,
    find_violations,
    get_family_name,
    get_prior_support,
    get_row_mask,
    has_known_constant,
    is_proper,
)

NAN = np.nan


class UserPowerLaw(dist.Distribution):
    """A user's class, with an argument that NumPyro's pytree does not know of."""

    support = constraints.unit_interval

    def __init__(self, power):
        self.power = power
        super().__init__(jnp.shape(power))

    def log_prob(self, value):
        return jnp.log(self.power) + (self.power - 1) * jnp.log(value)


class SquaredNormal(ld.Normal):
    def log_prob(self, value):
        return 2 * super().log_prob(value)


@pytest.mark.parametrize(
    ("build", "argument", "x", "rule"),
    [
        (dist.HalfCauchy, 1.0, -1.0, "value must be finite and not negative"),
        (dist.Bernoulli, 1.5, 1, "probs must lie between 0 and 1"),
        (lambda s: ld.Normal(0, s).expand([2]).to_event(1), -1.0, np.zeros(2), "scale must be positive and finite"),
        (ld.Poisson, 1.0, 2.5, "value must be a whole number, 0 or more"),
        (lambda n: ld.Binomial(n, 0.5), 3, 4, "value must be at most total_count"),
        (lambda n: ld.Multinomial(n, [0.5, 0.5]), 3, np.array([1, 1]), "value must sum to total_count"),
        (ld.Categorical, np.array([0.5, 0.5]), 2, "value must be a category index from 0 to 1"),
        (ld.Categorical, np.array([0.5, 0.6]), 0, "probs must be non-negative and sum to 1"),
        (lambda c: ld.OrderedLogistic(0, c), np.array([1.0, 0]), 0, "cutpoints must be increasing"),
        (lambda high: ld.Uniform(1, high), 0.0, 0.5, "low must be below high"),
        (
            lambda s: ld.Mixture([0.5, 0.5], [ld.Normal(), ld.Normal(0, s)]),
            -1.0,
            0.0,
            "component 1's scale must be positive and finite",
        ),
        (lambda s: dist.Pareto(s, 2.0), 2.0, 1.0, "value must lie within the bounds of its support"),
        (lambda mask: ld.Normal().mask(mask), 2, 0.0, "mask must be boolean or hold only 0 and 1"),
        (lambda a: dist.Kumaraswamy(a, 2.0), -1.0, 0.5, "concentration1 must be positive and finite"),
        (lambda r: dist.ZeroInflatedPoisson(0.2, r), -1.0, 1, "rate must be finite and not negative"),
        (UserPowerLaw, 2.0, 1.5, "value must lie between 0 and 1"),
        (
            lambda s: dist.TransformedDistribution(dist.HalfNormal(s), transforms.AffineTransform(1.0, 2.0)),
            1.0,
            0.5,
            "value must lie within the bounds of its support",
        ),
    ],
)
def test_invalid_input_under_jit_gives_negative_infinity_and_violation(build, argument, x, rule, traced):
    log_probs, violations = traced(
        lambda a, x: (compute_log_prob(build(a), x), find_violations(build(a), x)), argument, x
    )
    assert log_probs == -np.inf
    assert violations[rule]


def test_user_log_prob_override_is_used(traced):
    actual = traced(
        lambda: (
            compute_log_prob(UserPowerLaw(2.0).expand([2]), 0.25),
            compute_log_prob(SquaredNormal(0, 1).expand([2]), 0.25),
        )
    )
    np.testing.assert_allclose(actual, [[np.log(0.5)] * 2, [2 * stats.norm.logpdf(0.25)] * 2])


@pytest.mark.parametrize(
    "build",
    [
        lambda p, n: ld.Gamma(n, p),
        lambda p, n: ld.Binomial(n, logits=p),
        lambda p, n: ld.Gumbel(1000 * p + n, 1000 / p).to_event(0),
        lambda p, n: ld.Truncated(ld.Normal(p, 1), low=n - 3),
        lambda p, n: ld.Mixture([0.5, 0.5], [ld.LogNormal(p, n), ld.Exponential(p)]),
        lambda p, n: dist.LogNormal(p, n),
    ],
)
def test_masked_nan_row_contributes_no_value_or_gradient(build, traced):
    def evaluate_both(p, x, n):
        family = lambda p: build(p, n).mask(~jnp.isnan(x))  # noqa: E731
        masked = jax.value_and_grad(lambda p: compute_log_prob(family(p), x).sum())(p)
        return (
            masked,
            jax.value_and_grad(lambda p: compute_log_prob(build(p, n[0]), x[0]))(p),
            find_violations(family(p), x),
        )

    masked, unmasked, violations = traced(evaluate_both, 0.7, np.array([2.0, NAN]), np.array([3.0, NAN]))
    np.testing.assert_allclose(masked, unmasked, rtol=1e-13)
    assert not any(flags.any() for flags in violations.values())


@pytest.mark.parametrize("library", [ld, dist])
def test_derivatives_are_exact_at_zero_logit(library, traced):
    def compute_total(v):
        return compute_log_prob(library.Bernoulli(logits=v), 1) + compute_log_prob(library.Binomial(10, logits=v), 7)

    assert traced(lambda v: (jax.grad(compute_total)(v), jax.hessian(compute_total)(v)), 0.0) == pytest.approx(
        (2.5, -2.75)
    )


@pytest.mark.parametrize(
    ("build", "boundary", "x", "expected"),
    [
        (ld.Poisson, 0.0, 0, (0, -1)),
        (ld.Bernoulli, 0.0, 0, (0, -1)),
        (lambda p: ld.Binomial(5, p), 1.0, 5, (0, 5)),
        (lambda m: ld.NegativeBinomial2(m, 2), 0.0, 0, (0, -1)),
        (ld.Geometric, 1.0, 0, (0, 1)),
        (ld.Exponential, 1.0, 0, (0, 1)),
        (lambda b: ld.Beta(1, b), 1.0, 0, (0, 1)),
        (lambda v: ld.Categorical(logits=[v, -np.inf]), 0.0, 0, (0, 0)),
    ],
)
def test_gradient_is_finite_at_boundary(build, boundary, x, expected, traced):
    assert traced(jax.value_and_grad(lambda p: compute_log_prob(build(p), x)), boundary) == pytest.approx(
        expected, abs=1e-14
    )


def test_concentration_gradient_vanishes_in_poisson_limit(traced):
    gradient = traced(jax.grad(lambda u: compute_log_prob(ld.NegativeBinomial2(3, jnp.exp(u)), 7)), 40.0)
    assert gradient == pytest.approx(0, abs=1e-13)


def test_nan_location_propagates():
    assert np.isnan(ld.Normal(NAN, 1).log_prob(0))


def test_data_rules_are_separate_from_parameter_rules(traced):
    violations = traced(lambda n: find_violations(ld.Binomial(n, 0.5), np.array([2.5, 9])), 4)
    assert violations["value must be a whole number, 0 or more"].tolist() == [True, False]
    assert violations["value must be at most total_count"].tolist() == [False, True]


def test_wrappers_preserve_base_metadata():
    masked = ld.Normal().mask([True, False]).expand([3, 2])
    improper = [ld.Flat().expand([2]), dist.ImproperUniform(constraints.real, (), ()), dist.Unit(0.0), masked]
    assert not any(map(is_proper, improper))
    assert is_proper(dist.Pareto(1.0, 2.0))
    assert not has_known_constant(dist.Unit(0.0))
    assert get_row_mask(masked).tolist() == [True, False]
    assert get_row_mask(ld.Normal()) is None
    assert get_family_name(ld.Truncated(dist.Gamma(1.0), low=1).expand([2]).to_event(1)) == "Truncated(Gamma)"


def test_mixture_support_contains_all_components():
    support = get_prior_support(ld.Mixture([0.5, 0.5], ld.Uniform([0, 2], [1, 5])))
    assert (support.lower_bound, support.upper_bound) == (0, 5)
