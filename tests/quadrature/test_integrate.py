"""No stated error may be smaller than the true one."""

import functools

import numpy as np
import pytest

import logdens as ld
from benchmarks.integrals import generate_integral
from logdens.quadrature.integrate import QuadratureResult, merge_results

pytestmark = pytest.mark.usefixtures("optimized_search")

PROBABILITIES = np.array([0.001, 0.03, 0.5, 0.8, 0.99])
slow_case = functools.partial(pytest.param, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("dim", "count", "min_answered", "budget"),
    [
        (1, 30, 30, None),
        (2, 16, 15, 400_000),
        slow_case(1, 150, 150, None),
        slow_case(2, 45, 44, 400_000),
        slow_case(5, 16, 12, 100_000),
    ],
)
def test_generated_integrals_are_within_error(dim, count, min_answered, budget):
    ratios = {}
    for case in (generate_integral(dim, seed) for seed in range(count)):
        try:
            posterior = ld.normalize(case.kernel, budget=budget)
        except ld.NormalizationError as error:
            assert not isinstance(error, ld.ImproperError), case.label
            continue
        ratios[case.label] = abs(posterior.log_z - case.log_z) / posterior.error
        assert dim > 1 or posterior.error < 1e-8, case.label
    assert {label: ratio for label, ratio in ratios.items() if not ratio <= 1} == {}
    assert len(ratios) >= min_answered


@pytest.mark.parametrize(("dim", "count"), [(1, 20), (2, 4), slow_case(1, 40), slow_case(2, 8)])
def test_generated_moments_and_marginals_are_within_error(dim, count):
    for case in (generate_integral(dim, seed) for seed in range(2, count)):
        if (reference := case.first_marginal) is None:
            continue
        posterior = ld.normalize(case.kernel)
        mean, sd = reference.mean() * case.scale + case.shift, reference.std() * case.scale
        for expected, field in ((mean, "mean"), (sd, "sd")):
            actual, error = (getattr(posterior, name)["x"][0] for name in (field, f"{field}_error"))
            assert abs(actual - expected) <= error < np.inf if np.isfinite(expected) else np.isnan(actual), case.label
        marginal = posterior.marginal("x[0]")
        from_cdf = marginal.cdf(reference.ppf(PROBABILITIES) * case.scale + case.shift)
        from_quantile = reference.cdf((marginal.quantile(PROBABILITIES) - case.shift) / case.scale)
        assert np.abs(np.array([from_cdf, from_quantile]) - PROBABILITIES).max() <= marginal.error < 1e-7, case.label


@pytest.mark.parametrize(
    "seed", [1015, 2082, 2139, 3185, 8306, *map(slow_case, [1021, 3033, 3282, 3326, 3369, 7367, 7454, 7615, 7819])]
)
def test_narrow_ridge_or_curved_support_is_integrated(seed):
    case = generate_integral(2, seed)
    posterior = ld.normalize(case.kernel)
    assert abs(posterior.log_z - case.log_z) <= posterior.error < 1e-6


@pytest.mark.parametrize("factor", [1 + 1e-4, *map(slow_case, [1 + 1e-9, 0.7, 1.5])])
def test_extrapolated_tail_error_is_insensitive_to_rounding(factor):
    """The curvature of the ridge changes the rounding of every far node, but not log Z."""
    case = generate_integral(2, 1015)
    posterior = ld.normalize(case.kernel.given(curvature=factor * case.kernel.data["curvature"]))
    assert abs(posterior.log_z - case.log_z) <= posterior.error < 6e-7


@pytest.mark.parametrize("seed", list(map(slow_case, [1045, 1201, 1739, 1795, 1988, 2051])))
def test_ridge_beyond_float_resolution_is_bounded_by_its_tail(seed):
    case = generate_integral(2, seed)
    posterior = ld.normalize(case.kernel)
    assert abs(posterior.log_z - case.log_z) <= posterior.error < 1e-4


@pytest.mark.parametrize(("dim", "seed"), [(2, 7248), (2, 12653), slow_case(4, 10001), slow_case(4, 10013)])
def test_narrow_mode_outside_initial_basins_is_found(dim, seed):
    case = generate_integral(dim, seed)
    posterior = ld.normalize(case.kernel, tol=5e-3)
    assert abs(posterior.log_z - case.log_z) <= posterior.error


def test_two_rules_that_omit_a_mode_do_not_override_one_that_finds_it():
    estimates = [(0.0, np.inf), (-2.1, 0.1), (0.0, 1e-4), (-2.06, 1e-3)]
    results = [QuadratureResult(np.array([value]), np.array([error])) for value, error in estimates]
    merged = functools.reduce(merge_results, results)
    assert abs(merged.value[0]) <= merged.error[0] + 1e-4


@pytest.mark.slow
def test_density_beyond_every_rule_is_refused():
    with pytest.raises(ld.NormalizationError):
        ld.normalize(generate_integral(3, 7103).kernel, budget=4e6)


@pytest.mark.slow
def test_density_at_the_limit_of_the_mixture_is_within_error():
    """The mixture omits 0.5% of the mass. Whether it states under the default 0.01 varies with rounding."""
    case = generate_integral(3, 60022)
    posterior = ld.normalize(case.kernel, 0.05, budget=4e6)
    assert abs(posterior.log_z - case.log_z) <= posterior.error


@pytest.mark.slow
def test_curved_heavy_tail_is_integrated_in_three_dimensions():
    case = generate_integral(3, 14)
    posterior = ld.normalize(case.kernel)
    assert abs(posterior.log_z - case.log_z) <= posterior.error
