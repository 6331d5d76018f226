"""The protocol of a quadrature rule, and the scheduling that its table describes."""

from dataclasses import replace

import jax
import numpy as np
import pytest

from benchmarks.integrals import generate_integral
from logdens.optimization.mode_transforms import find_mode_transforms
from logdens.quadrature.integrand import IntegralEstimate
from logdens.quadrature.integrate import compute_integral
from logdens.quadrature.region import IntegrationRegion
from logdens.quadrature.rules import MAX_DIM, IntegrationProblem, RuleConfig, select_rules

BUDGET = 100_000


@pytest.fixture(autouse=True)
def numerical_context():
    with np.errstate(all="ignore"), jax.enable_x64(True):
        yield


@pytest.fixture(scope="module")
def reference_integral():
    return generate_integral(2, 3)


@pytest.fixture(scope="module")
def integration_region(reference_integral):
    with np.errstate(all="ignore"), jax.enable_x64(True):
        density = reference_integral.kernel.unconstrained()
        return IntegrationRegion(density, find_mode_transforms(density, 1000), BUDGET, allow_retry=False)


def build_problem(integration_region, tolerance):
    return IntegrationProblem(integration_region, integration_region.create_integrand(), np.array([tolerance]))


def build_scripted_config(name, errors, calls, cost=0, **options):
    """A rule that yields the value 1 with each of `errors`, and appends `(name, budget)` to `calls` each time."""

    def generate_estimates(problem, budget):
        for error in errors:
            calls.append((name, budget))
            problem.integrand.evaluation_count += cost
            yield IntegralEstimate(np.ones(1), np.array([error]))

    return RuleConfig(name, generate_estimates, range(1, MAX_DIM + 1), **options)


@pytest.mark.parametrize("config", select_rules(2), ids=lambda config: config.name)
def test_rule_bounds_its_error_within_budget(config, reference_integral, integration_region):
    integrand = integration_region.create_integrand(lambda points: points[:, :1].T, 1)
    estimates = list(config.rule(IntegrationProblem(integration_region, integrand, np.full(2, 1e-4)), BUDGET))
    mean = reference_integral.first_marginal.mean() * reference_integral.scale + reference_integral.shift
    expected = np.exp(reference_integral.log_z - integration_region.log_reference) * np.array([1, mean])
    for value, error in estimates:
        assert (np.abs(value - expected) <= error + integration_region.rounding_error).all()
    assert estimates[-1].error[0] < 0.02 * expected[0]
    assert integrand.evaluation_count < 1.2 * BUDGET


def test_table_lists_each_rule_once_in_every_dimension():
    names = ["Gauss-Hermite", "adaptive panels", "Sobol points", "adaptive mixture"]
    for dim in range(1, MAX_DIM + 1):
        expected = names[:2] if dim == 1 else names if dim <= 3 else [names[0], *names[2:]]
        configs = select_rules(dim)
        assert [config.name for config in configs] == expected
        assert select_rules(dim, first=configs[1]) == configs[1:]


def test_scheduler_stops_at_first_estimate_within_tolerance(integration_region):
    calls = []
    configs = [
        build_scripted_config("coarse", [1e-3], calls, budget_fraction=0.5),
        build_scripted_config("out of reach", [1e-9], calls, reach=1e-2),
        build_scripted_config("fine", [1e-5, 1e-7, 1e-9], calls, error_inflation=2),
        build_scripted_config("unused", [1e-9], calls),
    ]
    result = compute_integral(build_problem(integration_region, 1e-6), configs)
    assert [name for name, _ in calls] == ["coarse", "fine", "fine"]
    assert calls[0][1] == calls[1][1] / 2
    assert (result.config, result.value[0]) == (configs[2], integration_region.log_reference)
    assert result.error[0] == pytest.approx(2e-7, rel=1e-4)


def test_scheduler_abandons_inaccurate_rule_after_trial(integration_region):
    calls = []
    config = build_scripted_config("slow", [0.5] * 10, calls, cost=BUDGET // 50, abandon_error=0.1)
    compute_integral(build_problem(integration_region, 1e-6), [config])
    assert len(calls) == 3


@pytest.mark.parametrize(
    ("error", "tolerance", "expected"), [(1e-3, 1e-8, "primary"), (1e-2, 1e-8, "fallback"), (1e-3, 5e-4, "fallback")]
)
def test_fallback_runs_to_prevent_failure_or_meet_tolerance_in_reach(integration_region, error, tolerance, expected):
    configs = [
        build_scripted_config("primary", [error], []),
        build_scripted_config("fallback", [2e-4], [], reach=1e-4, is_fallback=True),
    ]
    assert compute_integral(build_problem(integration_region, tolerance), configs).config.name == expected


def test_interleaved_rules_alternate_and_best_rule_is_retried(integration_region):
    calls = []
    configs = [build_scripted_config(*row, calls, is_interleaved=True) for row in [("a", [0.02]), ("b", [0.05])]]
    compute_integral(build_problem(replace(integration_region, budget=1e6, allow_retry=True), 1e-3), configs)
    names, budgets = zip(*calls, strict=True)
    assert names == ("a", "b", "a", "b", "a")
    assert budgets[0] == budgets[1] < budgets[2] == budgets[3] == budgets[4] / 4
