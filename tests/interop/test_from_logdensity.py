import jax.numpy as jnp
import numpy as np
import pytest

import logdens as ld


def compute_log_density(position):
    """A gamma density on values above 100, and a standard normal one."""
    excess = position["level"] - 100
    return 2 * jnp.log(excess) - excess - (position["w"] ** 2).sum() / 2


KERNEL = ld.from_logdensity(compute_log_density, {"level": 103, "w": [0.5, -0.5]})


def test_position_gives_structure_and_initial_point():
    assert KERNEL.parameters == {"position.level": (), "position.w": (2,)}
    assert KERNEL.unconstrained().initial_position.tolist() == [103, 0.5, -0.5]
    assert KERNEL.terms(position={"level": 101.0, "w": np.ones(2)}) == {"position": -2}
    assert ld.from_logdensity(lambda x: -x @ x, [0, 0]).rename(position="x").parameters == {"x": (2,)}


@pytest.mark.slow
def test_algorithms_start_at_position():
    assert ld.optimize(KERNEL).params["position"]["level"] == pytest.approx(102)
    with pytest.warns(ld.LogdensWarning, match="diverge"):  # The density is NaN below 100.
        fit = ld.sample(KERNEL, seed=0)
    assert fit["position"]["level"].mean() == pytest.approx(103, abs=0.2)


@pytest.mark.parametrize(
    ("function", "position", "message"),
    [
        (np.zeros(2), jnp.sum, "takes a function"),
        (jnp.sum, {"name": "text"}, "must hold a number"),
        (jnp.sum, {"a": np.nan}, r"'position\.a' must be finite"),
        (lambda x: -(x**2), np.zeros(2), r"one scalar.*\(2,\)"),
    ],
)
def test_invalid_arguments_are_rejected(function, position, message):
    with pytest.raises(ld.ModelError, match=message):
        ld.from_logdensity(function, position).unconstrained()
