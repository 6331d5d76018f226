import jax
import jax.numpy as jnp
import numpy as np
import pytest

from logdens.core.errors import DataError
from logdens.model.draws import CHUNK_ELEMENTS, evaluate_chunks, map_draws, pool_chains, stack_scalars, validate_draws
from logdens.tracing.staging import stage_function

DRAWS = {"a": np.arange(6.0).reshape(2, 3), "b": np.arange(12.0).reshape(2, 3, 2)}
SHAPES = {"a": (), "b": (2,)}


@pytest.mark.parametrize("convert", [np.ndarray.tolist, jnp.asarray, lambda x: x.astype(np.int8), np.ma.asarray])
def test_arrays_convert_to_float64_and_extra_names_are_ignored(convert):
    actual = validate_draws({name: convert(array) for name, array in DRAWS.items()} | {"note": "text"}, SHAPES)
    assert list(actual) == ["a", "b"]
    for name, array in actual.items():
        np.testing.assert_array_equal(array, DRAWS[name], strict=True)


@pytest.mark.parametrize(
    ("draws", "message"),
    [
        (DRAWS["a"], "Expected a Fit or a mapping"),
        ({"aa": DRAWS["a"]}, "no 'a'. Did you mean 'aa'"),
        (DRAWS | {"a": np.zeros(6)}, r"shape \(6,\), not \(chains, draws\).*group_by_chain"),
        (DRAWS | {"b": np.zeros((6, 2))}, r"not \(chains, draws, 2\)"),
        (DRAWS | {"a": np.zeros((3, 2))}, r"'b' has \(2, 3\) chains and draws"),
        (DRAWS | {"a": np.zeros((2, 0))}, r"'a' have shape \(2, 0\)"),
        (DRAWS | {"a": [[0, 1, 2], [3, np.nan, 5]]}, "nan at chain 1, draw 1"),
        (DRAWS | {"a": np.ma.masked_equal(DRAWS["a"], 2)}, "chain 0, draw 2"),
        (DRAWS | {"a": [[0, 1, 2], [3]]}, "rectangular"),
        (DRAWS | {"a": DRAWS["a"] * 1j}, "real numbers"),
    ],
)
def test_invalid_draws_are_rejected_by_name(draws, message):
    with pytest.raises(DataError, match=message):
        validate_draws(draws, SHAPES)


def test_draws_flatten_in_order():
    names, values = stack_scalars(DRAWS)
    assert names == ["a", "b[0]", "b[1]"]
    assert values[1, 2].tolist() == [5, 10, 11]
    assert pool_chains(DRAWS)["b"][5].tolist() == [10, 11]


def test_one_program_maps_any_number_of_draws(compiles_nothing):
    with jax.enable_x64(True):
        function = stage_function(lambda x: {"twice": 2 * x, "large": x > 7}, 0.0)
        map_draws(function, np.zeros((1, 3)))
        draws = np.arange(3003.0).reshape(3, 1001) + 1e-12
        with compiles_nothing():
            actual = map_draws(function, draws)
    np.testing.assert_array_equal(actual["twice"], 2 * draws, strict=True)
    np.testing.assert_array_equal(actual["large"], draws > 7, strict=True)


def test_chunks_are_sized_by_the_largest_array_inside_the_function():
    def sum_in_loop(x):
        return jax.lax.fori_loop(0, 1, lambda _, y: jnp.sum(y * jnp.ones(CHUNK_ELEMENTS // 4)), x)

    spans = [span for span, _ in evaluate_chunks(stage_function(sum_in_loop, 0.0), np.ones(10, np.float32))]
    assert spans == [slice(0, 4), slice(4, 8), slice(8, 10)]
