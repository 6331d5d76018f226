import numpy as np
import pytest
from scipy import integrate

from logdens.core.chebyshev import NODES
from logdens.quadrature.tail_bounds import bound_tail, extrapolate_tail, forecast_tail

TAILS = {
    "exponential": lambda t: np.exp(-0.9 * t),
    "decreasing rate": lambda t: t**-2.0,
    "two rates": lambda t: np.exp(-1.5 * (t - 15)) + 0.1 * np.exp(-0.4 * (t - 15)),
    "increasing rate": lambda t: np.exp(-(t**2) / 20),
    "truncated": lambda t: np.exp(-0.9 * t) * (t < 16.5),
}


@pytest.mark.parametrize("name", TAILS)
@pytest.mark.parametrize("side", [-1, 1])
def test_extrapolated_tail_is_within_error(name, side):
    function, half_width = TAILS[name], np.array([0.75])
    noise = 1 + 0.002 * np.random.default_rng(0).uniform(-1, 1, len(NODES))
    values = (function(14.25 + side * 0.75 * NODES) * noise)[None, None]
    bound = bound_tail(values, np.log(values[0]), np.array([side]), half_width)[0]
    forecast = forecast_tail(values, 0.002 * values, np.array([side]), half_width)
    measured = integrate.quad(function, 15, 16.5, epsabs=0)[0]
    expected = measured + integrate.quad(function, 16.5, np.inf, epsabs=0)[0]
    value, error = extrapolate_tail(forecast, bound, function(15.0), 2 * half_width, measured, 0.0)
    assert abs(value.item() - expected) <= error.item()
    if name == "exponential":
        assert error.item() < 0.35 * expected
