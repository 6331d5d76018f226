"""Checks, before any sampling, that a run fits in host and device memory."""

import jax

from logdens.core.resources import format_bytes, get_host_bytes, require_memory
from logdens.model.target import Target
from logdens.sampling.execution.packing import STATISTICS_WIDTH, get_draw_packer
from logdens.sampling.options import OptionError, SamplerOptions


def get_device_bytes(device: jax.Device) -> float:
    """Return JAX's memory limit on `device`. A CPU reports none, and has the host's."""
    return (device.memory_stats() or {}).get("bytes_limit") or get_host_bytes()


def require_host_memory(target: Target, options: SamplerOptions, fit_count: int = 1) -> None:
    """Raise `OptionError` if the draws and statistics of `fit_count` fits exceed the host's memory."""
    draw_width, chain_count = get_draw_packer(target).width, fit_count * options.chains
    require_memory(
        fit_count * options.draws * _get_draw_bytes(target, options),
        f"{chain_count:,} chains of {options.draws:,} draws of {draw_width:,} values",
        "Pass a lower value of chains, draws or thin, or omit a large derived quantity from the results by starting "
        "its name with an underscore.",
        OptionError,
    )


def get_max_draw_count(target: Target, options: SamplerOptions) -> float:
    """Return the number of draws per chain that fill the host's memory."""
    return get_host_bytes() / _get_draw_bytes(target, options)


def _get_draw_bytes(target: Target, options: SamplerOptions) -> int:
    """Return the size of one draw of every chain. The statistics are kept for the discarded iterations too."""
    return 8 * options.chains * (get_draw_packer(target).width + (1 + options.thin) * STATISTICS_WIDTH)


def require_device_memory(executable: jax.stages.Compiled, device: jax.Device, chain_count: int) -> None:
    """Raise `OptionError` if `executable` exceeds the memory of `device`, where the backend can report its usage."""
    try:
        usage = executable.memory_analysis()
    except (AttributeError, NotImplementedError, jax.errors.JaxRuntimeError):
        usage = None
    if usage is None:
        return
    required = usage.argument_size_in_bytes + usage.output_size_in_bytes + usage.temp_size_in_bytes
    if required > (available := get_device_bytes(device)):
        raise OptionError(
            f"Running {chain_count:,} chains at once takes {format_bytes(required)}, and the device has "
            f'{format_bytes(available)}. Reduce chains, pass more devices, or use precision="float32".'
        )
