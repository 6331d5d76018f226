import jax.numpy as jnp
import numpy as np
from jax.scipy.special import gammaln

from logdens.compiler.hoisting import HoistedFunction
from logdens.tracing.staging import stage_function


def hoist_data(function, *data):
    staged = stage_function(function, *data, np.float32(0))
    return HoistedFunction(staged.code, 1).bind_data([*staged.arrays, *data])


def get_primitive_names(function):
    return {eqn.primitive.name for eqn in function.code.jaxpr.eqns}


def test_data_only_equations_are_precomputed():
    y = np.arange(1, 6, dtype=np.float32)
    function = hoist_data(lambda y, unused, z: jnp.sum(z * (y - y.mean()) ** 2 - gammaln(y)), y, y)
    assert get_primitive_names(function) == {"mul", "sub", "reduce_sum"}
    assert len(function.arrays) == 2
    np.testing.assert_allclose(function(np.float32(2)), 20 - np.log(288), rtol=1e-6)


def test_broadcasts_and_fusible_large_arrays_are_recomputed():
    large = np.ones(1 << 19, np.float32)
    function = hoist_data(lambda y, scale, z: z * (y - 1) + jnp.full(len(y), jnp.log(scale)), large, np.float32(2))
    assert "log" not in get_primitive_names(function)
    assert [array is large for array in function.arrays if np.size(array) > 1] == [True]
