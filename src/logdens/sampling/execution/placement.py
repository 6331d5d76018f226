"""The choice of executor and devices for a run."""

import math
from dataclasses import dataclass, replace

import jax
from jax.sharding import Mesh

from logdens.core.devices import CORE_COUNT, get_host_device, has_accelerator
from logdens.marginalization.automatic import has_summarized_integral
from logdens.model import lowering
from logdens.model.density import Density
from logdens.model.target import Target
from logdens.reparameterization.composition import transport_target
from logdens.reparameterization.transport import Transport
from logdens.results.diagnostics import MANY_CHAINS
from logdens.sampling.execution.float32 import wrap_in_float64
from logdens.sampling.execution.sharding import DeviceSelection, count_data_rows, create_mesh
from logdens.sampling.options import OptionError, SamplerOptions
from logdens.tracing.cost import estimate_leapfrog_cost

# From this many rows per device, a gradient takes longer than the all-reduce of its partial sums.
_MIN_ROWS_PER_DEVICE = 100_000
# However small the model, kernel launches make a leapfrog step on a GPU take about this long.
_ACCELERATOR_STEP_NANOSECONDS = 1e5
# The same for one step of the mode search.
_ACCELERATOR_SEARCH_STEP_NANOSECONDS = 3e5


@dataclass(frozen=True)
class Placement:
    """Where and how chains run.

    Attributes:
        vectorized: Whether the chains run in lockstep rather than on threads.
        mesh: The devices of a vectorized run, or None for the default device.
        shard_rows: Whether `mesh` shards the data's rows.
        chain_device: The CPU, if the chains run there although the default device is an accelerator.
        search_device: The same for the mode search.
    """

    vectorized: bool
    mesh: Mesh | None = None
    shard_rows: bool = False
    chain_device: jax.Device | None = None
    search_device: jax.Device | None = None

    def get_target(self, density: Density, precision: str, transport: Transport | None = None) -> Target:
        """Return the target that the chains run on. `precision` applies only to the model's own log-density."""
        target = self._get_model_target(density, precision)
        if transport is None:
            return target

        def compose_target() -> Target:
            composed = transport_target(density.model, target, transport)
            return composed if self.chain_device is None else jax.device_put(composed, self.chain_device)

        return density.model.cache_per_binding((target, transport), compose_target)

    def _get_model_target(self, density: Density, precision: str) -> Target:
        # Sufficient statistics need float64, and read no rows for float32 to speed up.
        is_float64 = precision == "float64" or has_summarized_integral(density.model)
        if is_float64 and not self.shard_rows and self.chain_device is None:
            return density.target

        def lower_target() -> Target:
            # A loop over blocks of rows suits a CPU, but would need all the rows on every device.
            blocked = False if self.shard_rows else True if self.chain_device else None
            # Float32 products would otherwise keep only three digits on a recent GPU.
            with jax.default_matmul_precision(None if is_float64 else "highest"):
                with jax.enable_x64(is_float64):
                    log_density = lowering.lower_log_density(density.model, blocked=blocked)
                log_density = log_density if is_float64 else wrap_in_float64(log_density, density.dim)
            target = replace(density.target, log_density=log_density)
            return target if self.chain_device is None else jax.device_put(target, self.chain_device)

        return density.model.cache_per_binding(
            ("sampled", is_float64, self.shard_rows, self.chain_device), lower_target
        )

    def get_search_target(self, density: Density, transport: Transport | None) -> Target:
        """Return the target that initialization runs on: in float64, and on one device."""
        placement = replace(self, shard_rows=False, chain_device=self.chain_device or self.search_device)
        return placement.get_target(density, "float64", transport)


def select_mesh(options: SamplerOptions, devices: DeviceSelection | None, user_seed: int | None) -> Mesh | None:
    """Return the mesh of `devices`, or None without any. Raises `OptionError` if the options conflict with it."""
    if devices is None:
        if options.shard != "auto":
            raise OptionError(f'shard="{options.shard}" needs devices= as well.')
        return None
    if options.placement == "threads":
        raise OptionError('placement="threads" runs on one device. Omit either placement= or devices=.')
    mesh = create_mesh(devices)
    if mesh.is_multi_process and user_seed is None:
        raise OptionError("Every process of a cluster must pass the same seed; got seed=None.")
    return mesh


def choose_placement(
    density: Density, options: SamplerOptions, mesh: Mesh | None, data_set_count: int = 1
) -> Placement:
    """Choose threads on a CPU. On an accelerator, vectorize unless the chains are few and cheap enough for the host."""
    host, step_cost = get_host_device(), estimate_leapfrog_cost(density.target.log_density, density.dim)
    search_device = host if step_cost < _ACCELERATOR_SEARCH_STEP_NANOSECONDS else None
    if mesh is not None:
        is_large = (
            data_set_count == 1 < mesh.size and count_data_rows(density.target) >= _MIN_ROWS_PER_DEVICE * mesh.size
        )
        shard_rows = options.shard == "rows" or (options.shard == "auto" and is_large)
        return Placement(True, mesh, shard_rows, search_device=search_device)
    host_cost = step_cost * math.ceil(options.chains * data_set_count / CORE_COUNT)
    is_host_faster = host is not None and options.chains < MANY_CHAINS and host_cost < _ACCELERATOR_STEP_NANOSECONDS
    if options.placement == "threads" or (options.placement == "auto" and (is_host_faster or not has_accelerator())):
        return Placement(False, chain_device=host)
    return Placement(True, search_device=search_device)
