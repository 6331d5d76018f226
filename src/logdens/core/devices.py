"""The CPU core count and the JAX devices."""

import jax
import jax.extend.backend

from logdens.core.resources import count_cores

CORE_COUNT = count_cores()


def get_default_device() -> jax.Device:
    """Return the current default device, which a `jax.default_device` context can override."""
    return jax.extend.backend.get_default_device()


def has_accelerator() -> bool:
    return get_default_device().platform != "cpu"


def get_host_device() -> jax.Device | None:
    """Return the CPU device, or None if it is already the default or `jax_platforms` excludes it."""
    if has_accelerator() and "cpu" in (jax.config.values["jax_platforms"] or "cpu"):
        return jax.local_devices(backend="cpu")[0]
    return None
