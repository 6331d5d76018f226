import pytest
from hypothesis import given
from hypothesis import strategies as st
from sampling.random_walk import RandomWalk

from logdens.sampling.transitions.nuts_step_size import NUTS_STEP_SIZE_RULE


def test_rule_predicts_the_optimal_scaling_of_a_random_walk():
    assert RandomWalk.step_size_rule.predict_step_size(100, 0.234) == pytest.approx(2.38 / 10, rel=1e-3)


@pytest.mark.parametrize("rule", [RandomWalk.step_size_rule, NUTS_STEP_SIZE_RULE])
def test_correction_agrees_with_prediction_and_at_most_doubles(rule):
    step_size = rule.predict_step_size(7, 0.5)
    assert rule.correct_step_size(step_size, 0.5, 0.8) == pytest.approx(rule.predict_step_size(7, 0.8))
    assert rule.correct_step_size(step_size, 1.0, 0.8) == 2 * step_size


@given(st.floats(1e-12, 10), st.integers(2, 1000))
def test_nuts_rounding_never_increases_the_step_size_and_avoids_resonance(step_size, dim):
    rounded = NUTS_STEP_SIZE_RULE.round_down(step_size, dim)
    assert min(step_size, 1.2) / 1.6 < rounded <= step_size
    assert not 0.7 < rounded < 1.0
    assert NUTS_STEP_SIZE_RULE.round_down(rounded, dim) == rounded
