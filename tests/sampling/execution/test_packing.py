import jax
import numpy as np
from sampling.random_walk import RandomWalk, WalkCounters

from logdens.core.precision import in_float64
from logdens.sampling.execution import packing
from logdens.sampling.transitions.protocol import ChainSnapshot, ChainState, TransitionInfo


def assert_trees_equal(actual, expected):
    jax.tree.map(lambda left, right: np.testing.assert_array_equal(left, right, strict=True), actual, expected)


@in_float64
def test_tree_round_trip_preserves_shapes_and_dtypes():
    rng = np.random.default_rng(0)
    tree = {"matrix": rng.normal(size=(5, 2, 3)), "empty": np.zeros((5, 0)), "flag": rng.random((5, 1)) < 0.5}
    tree["count"] = np.arange(5)
    packer = packing.TreePacker(jax.tree.map(lambda leaf: leaf[0], tree))
    packed = packer.pack_batch(tree, (5,))
    assert packed.shape == (5, packer.width) == (5, 8)
    assert_trees_equal(packer.unpack_tree(packed), tree)
    np.testing.assert_array_equal(jax.jit(jax.vmap(packer.pack_tree))(tree), packed)


def test_row_columns_hold_the_trace_and_the_statistics():
    position, gradient = np.random.default_rng(0).normal(size=(2, 2, 3))
    potential, energy, step_size, accept_prob = np.random.default_rng(1).random((4, 2))
    info = TransitionInfo(energy, step_size, accept_prob, np.array([3, 7]), np.array([True, False]))
    chains = ChainSnapshot(ChainState(position, gradient, potential, WalkCounters(np.array([11, 12]))), info)
    packer = packing.get_row_packer(RandomWalk(), 3)
    rows = packer.pack_chains(chains)
    assert_trees_equal(packer.unpack_rows(rows), chains)
    assert_trees_equal(rows[:, packer.trace_columns], np.hstack([position, gradient]))
    assert_trees_equal(packing.unpack_statistics(rows[:, packer.statistics_columns]), (potential, info))
    assert_trees_equal(packing.pack_statistics(potential, info), rows[:, packer.statistics_columns])


@in_float64
def test_config_round_trip_is_exact_for_the_largest_seed():
    config = packing.LoopConfig(packing.SEED_LIMIT - 1, 1, 2, 3, 4, 5, 0.5, 0.8, True, 0.25)
    assert_trees_equal(packing.unpack_config(packing.pack_config(config)), jax.tree.map(np.asarray, config))
