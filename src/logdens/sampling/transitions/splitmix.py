"""SplitMix64 as a JAX key type.

NUTS splits a key and draws a uniform at every leapfrog step. JAX's default generator then costs more than a small
model's gradient, to run and to compile. SplitMix64 (Steele, Lea and Flood, 2014) takes two multiplications. It
requires 64-bit types to be enabled.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.random import define_prng_impl

from logdens.distributions.special import evaluate_polynomial

_GOLDEN_GAMMA = np.uint64(0x9E3779B97F4A7C15)
_MIXING_ROUNDS = ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB))
# These Taylor coefficients give 16 digits on [-pi/2, pi/2]. XLA's own sine is a library call for each element.
_SINE_COEFFICIENTS = tuple((-1) ** order / math.factorial(2 * order + 1) for order in range(11))
_HALF_WORD_BITS = np.uint64(32)


def generate_word(state: jax.Array, index: jax.Array | np.ndarray) -> jax.Array:
    """Return the generator's output number `index`, counted from 0, starting from `state`. All are uint64."""
    word = state + (index + np.uint64(1)) * _GOLDEN_GAMMA
    for shift, multiplier in _MIXING_ROUNDS:
        word = (word ^ (word >> np.uint64(shift))) * np.uint64(multiplier)
    return word ^ (word >> np.uint64(31))


def create_key(state: jax.Array) -> jax.Array:
    """Return the JAX key whose stream starts from the uint64 `state`."""
    return jax.random.wrap_key_data(_split_word(state), impl=_SPLITMIX)


def draw_normals(key: jax.Array, count: int) -> jax.Array:
    """Draw `count` standard normals from a SplitMix64 `key`. Box-Muller compiles much faster than JAX's method."""
    state = _join_halves(jax.random.key_data(key))
    words = (generate_word(state, np.arange(first, 2 * count, 2, dtype=np.uint64)) for first in (0, 1))
    # The top 53 bits, as uniforms in (0, 1].
    radial, angular = (((word >> np.uint64(11)).astype(np.int64) + 1) * 2.0**-53 for word in words)
    angle = np.pi * (angular - 0.5)
    return jnp.sqrt(-2 * jnp.log(radial)) * angle * evaluate_polynomial(_SINE_COEFFICIENTS, angle * angle)


def _split_word(word: jax.Array) -> jax.Array:
    return (word[..., None] >> (np.array([0, _HALF_WORD_BITS], np.uint64))).astype(np.uint32)


def _join_halves(halves: jax.Array) -> jax.Array:
    low, high = (lax.index_in_dim(halves, index, keepdims=False).astype(np.uint64) for index in (0, 1))
    return low | (high << _HALF_WORD_BITS)


def _generate_words(halves: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    return generate_word(_join_halves(halves), np.arange(math.prod(shape), dtype=np.uint64)).reshape(shape)


_SPLITMIX = define_prng_impl(
    key_shape=(2,),
    seed=lambda seed: _split_word(seed.astype(np.uint64)),
    split=lambda halves, shape: _split_word(_generate_words(halves, shape)),
    random_bits=lambda halves, width, shape: _generate_words(halves, shape).astype(f"uint{width}"),
    fold_in=lambda halves, data: _split_word(generate_word(_join_halves(halves), jnp.asarray(data, np.uint64))),
    name="splitmix64",
    tag="smx",
)
