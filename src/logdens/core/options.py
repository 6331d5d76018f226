"""Validation of the counts, seeds and optimizers that algorithms accept."""

from numbers import Integral

import numpy as np

# A user's data or draws may come from `default_rng(seed)` with the same seed; reusing those numbers biases results.
_SEED_SALT = 0x6C6F67


def require_integer(name: str, value: object, minimum: int = 1) -> int:
    """Return the option `name` as an int. Raises unless `value` is an integer of at least `minimum`."""
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise TypeError(f"{name} must be an integer; got {value!r}.")
    if int(value) < minimum:
        raise ValueError(f"{name} must be at least {minimum}; got {value}.")
    return int(value)


def create_generator(seed: int | None) -> np.random.Generator:
    """Return a generator that is seeded by `seed`, or by OS entropy if `seed` is None."""
    return np.random.default_rng(None if seed is None else [require_integer("seed", seed, 0), _SEED_SALT])


def require_optimizer(optimizer: object) -> None:
    """Raise unless `optimizer` is None or has Optax's interface."""
    if optimizer is not None and not (hasattr(optimizer, "init") and hasattr(optimizer, "update")):
        raise TypeError(f"optimizer must be an Optax optimizer, such as optax.adam(0.05); got {optimizer!r}.")
