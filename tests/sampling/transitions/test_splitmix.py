import jax
import numpy as np
from scipy import stats

from logdens.core.precision import in_float64
from logdens.sampling.transitions import splitmix

MASK = 2**64 - 1


def generate_reference(state, count):
    """Yield SplitMix64's outputs sequentially, in Python integers."""
    for _ in range(count):
        state = word = (state + 0x9E3779B97F4A7C15) & MASK
        word = (word ^ word >> 30) * 0xBF58476D1CE4E5B9 & MASK
        word = (word ^ word >> 27) * 0x94D049BB133111EB & MASK
        yield word ^ word >> 31


@in_float64
def test_key_reproduces_the_reference_sequence():
    bits = jax.jit(lambda state: jax.random.bits(splitmix.create_key(state), (5,), np.uint64))
    for state in (0, 1234567, MASK):
        assert bits(np.uint64(state)).tolist() == list(generate_reference(state, 5))


@in_float64
def test_split_keys_give_independent_uniforms():
    def step(key, _):
        key, left, right = jax.random.split(key, 3)
        return key, (jax.random.uniform(left), jax.random.uniform(right))

    draw_pairs = jax.jit(lambda state: jax.lax.scan(step, splitmix.create_key(state), length=100_000)[1])
    left, right = map(np.asarray, draw_pairs(np.uint64(0)))
    for first, second in ((left, right), (left[1:], left[:-1]), (left[1:], right[:-1])):
        cells = np.histogram2d(first, second, bins=30, range=[(0, 1)] * 2)[0]
        assert 1e-3 < stats.chisquare(cells.ravel()).pvalue < 1 - 1e-3


def test_normals_are_independent_and_standard():
    with jax.enable_x64(True):
        draws = np.asarray(splitmix.draw_normals(splitmix.create_key(np.uint64(11)), 400_000))
    assert stats.kstest(draws, "norm").pvalue > 0.001
    for values in (draws, draws**2):
        assert abs(np.corrcoef(values[1:], values[:-1])[0, 1]) < 0.006
