import numpy as np
import pytest
from sampling.squares import build_squares, draw_exactly

import logdens as ld

KERNEL = build_squares(2)


def test_tempered_reference_passes_exact_draws_and_rejects_a_shift_or_a_missing_mode():
    x = draw_exactly(KERNEL, 0)
    result = ld.check(KERNEL, {"x": x})
    assert result.passed
    assert result.reference == "tempered SMC"
    assert str(result).startswith("Check passed against tempered SMC")
    assert ld.check(KERNEL, {"x": x + 0.2 * (np.arange(16) == 11)}).worst.quantity == "x[11]"
    x[..., 1] = np.abs(x[..., 1])
    result = ld.check(KERNEL, {"x": x})
    assert not result.passed
    assert result.worst.quantity == "x[1]"


def test_kernel_beyond_both_references_requires_trusted_draws():
    kernel = ld.prior(z=ld.Normal(0, 1).expand([1001]))
    with pytest.raises(ld.NormalizationError, match=r"reference=.*at most 14.*at most 1,000"):
        ld.check(kernel, {"z": np.random.default_rng(0).normal(size=(2, 100, 1001))})


@pytest.mark.slow
def test_false_alarm_rate_against_tempered_references():
    failure_count = 0
    for index in range(20):
        kernel = build_squares(1 + index % 4 if index < 16 else 8, square=2 + index / 50)
        failure_count += sum(not ld.check(kernel, {"x": draw_exactly(kernel, 5 * index + seed)}) for seed in range(5))
    assert failure_count <= 2
