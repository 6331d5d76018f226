import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import logdens as ld
from logdens.model.parameter_layout import ParameterLayout

LAYOUT = ParameterLayout.from_shapes([("z", (), ()), ("empty", (0,), (0,)), ("w", (3,), (2,)), ("m", (2, 2), (2, 2))])


def test_blocks_are_contiguous_in_declaration_order():
    assert [block.span for block in LAYOUT] == [slice(0, 1), slice(1, 1), slice(1, 3), slice(3, 7)]
    assert (len(LAYOUT), LAYOUT.dim) == (4, 7)
    assert LAYOUT.shapes == {"z": (), "empty": (0,), "w": (3,), "m": (2, 2)}
    assert LAYOUT.coordinate_names == ["z", "w[0]", "w[1]", "m[0, 0]", "m[0, 1]", "m[1, 0]", "m[1, 1]"]


@pytest.mark.parametrize(("transform", "array_type"), [(lambda function: function, np.ndarray), (jax.jit, jax.Array)])
def test_unpack_uses_c_order_and_preserves_array_type(transform, array_type):
    values = transform(LAYOUT.unpack_vector)(np.arange(7.0))
    assert jax.tree.map(lambda leaf: leaf.tolist(), values) == {"z": 0, "empty": [], "w": [1, 2], "m": [[3, 4], [5, 6]]}
    vector = transform(LAYOUT.pack_values)(values)
    assert isinstance(vector, array_type) and isinstance(values["m"], array_type)
    np.testing.assert_array_equal(vector, np.arange(7))


@given(st.lists(st.lists(st.integers(0, 3), max_size=3).map(tuple), max_size=4))
def test_pack_inverts_unpack(shapes):
    layout = ParameterLayout.from_shapes((f"p{index}", shape, shape) for index, shape in enumerate(shapes))
    vector = np.arange(float(layout.dim))
    values = layout.unpack_vector(vector)
    assert [value.shape for value in values.values()] == shapes
    np.testing.assert_array_equal(layout.pack_values(values), vector, strict=True)


def test_model_layout_excludes_fixed_parameters_and_is_hashable():
    kernel = ld.prior(w=ld.Dirichlet(np.ones(3)), scale=ld.HalfNormal(1), z=ld.Normal(0, 1)).fix(scale=1.0)
    assert {kernel.model.layout} == {ParameterLayout.from_shapes([("w", (3,), (2,)), ("z", (), ())])}
