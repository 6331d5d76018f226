"""The schema of a checkpoint file. Every stored name is a string here, so renaming a field cannot change the format.

Version 1 lacks `release` and `state.stiffness`. Versions 1 and 2 lack `transport`, and the options in
`_OPTION_DEFAULTS`.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from logdens.core.archive import PathLike, create_corruption_error, read_archive, write_archive
from logdens.reparameterization.serialization import decode_transport, encode_transport
from logdens.reparameterization.transport import Transport
from logdens.sampling.adaptation.warmup_state import WarmupPhase, WarmupState
from logdens.sampling.adaptation.whitening import Whitening
from logdens.sampling.transitions.protocol import ChainSnapshot, ChainState, TransitionInfo

ARCHIVE_KIND, FORMAT_VERSION = "checkpoint", 3

# The stored options that a resumed run must repeat. "draws" is stored too, and may change. A file without
# "reparameterize" was sampled as written, and resumes so with either value.
FIXED_OPTION_KEYS = (
    "seed",
    "chains",
    "warmup",
    "target_accept",
    "max_tree_depth",
    "metric",
    "placement",
    "shard",
    "precision",
    "reparameterize",
    "thin",
    "sampler",
)
_OPTION_DEFAULTS = {"reparameterize": None, "thin": 1, "sampler": None}
# Each of these maps a name in the file to a name in the source.
_STATE_FIELDS = {
    "target_accept": "target_accept",
    "gradient_calls": "gradient_calls",
    "cap": "max_step_size",
    "safe_step": "stable_step_size",
    "cuts": "reduction_count",
    "gain": "adaptation_gain",
    "iteration": "iteration",
    "length": "window_length",
    "shallow": "is_truncated",
    "stiffness": "curvature",
}
_PHASES = {
    "search": WarmupPhase.SCALE,
    "learn": WarmupPhase.METRIC,
    "tune": WarmupPhase.STEP_SIZE,
    "done": WarmupPhase.DONE,
}
_WHITENING_FIELDS = {
    "shift": "shift",
    "outer": "outer_scale",
    "basis": "basis",
    "stretch": "stretch",
    "inner": "inner_scale",
}
# The columns that follow the potential in "rows" and in "stats", with the dtypes that they are read as.
_INFO_COLUMNS = {"energy": float, "step_size": float, "accept_prob": float, "num_steps": int, "diverging": bool}
_DRAWS_PREFIX, _AUXILIARY_PREFIX = "draws/", "auxiliary_"
_TRANSPORT_PREFIX = "transport/"


class RunIdentity(NamedTuple):
    """Digests of a run's traced `model`, `data` and `init`. The first two depend on the library `versions`."""

    model: str
    data: str
    init: str
    versions: list[str] | None


class CheckpointContents(NamedTuple):
    """Everything in a checkpoint file.

    Attributes:
        identity: What the run was started with.
        options: The value of "draws" and of each of `FIXED_OPTION_KEYS`. A user's "sampler" is a digest.
        seed: The seed of the chains' random streams.
        warmup: The state, with the chains' current values. Their `auxiliary` is a flat list of arrays.
        completed_count: The number of completed iterations in the current window.
        potential, info, trace, draws: The records of those iterations, shaped `(chains, completed_count, ...)`.
            `draws` are thinned.
        probe_position: The unconstrained positions of the first chains, shaped `(probes, dim)`.
        probe_log_density: The float64 log-density at them.
        transport: The map in whose standardized coordinates all positions lie, if any.
    """

    identity: RunIdentity
    options: Mapping[str, Any]
    seed: int
    warmup: WarmupState
    completed_count: int
    potential: np.ndarray
    info: TransitionInfo[np.ndarray]
    trace: np.ndarray
    draws: Mapping[str, np.ndarray]
    probe_position: np.ndarray
    probe_log_density: np.ndarray
    transport: Transport | None


def write_checkpoint(path: PathLike, contents: CheckpointContents) -> None:
    """Write `contents` to `path` atomically, in the current format."""
    warmup, identity = contents.warmup, contents.identity
    state = {key: getattr(warmup, field) for key, field in _STATE_FIELDS.items()}
    state["phase"] = next(key for key, phase in _PHASES.items() if phase is warmup.phase)
    partition, constants = encode_transport(contents.transport) if contents.transport else (None, {})
    header = {
        "state": state,
        "seed": contents.seed,
        "done": contents.completed_count,
        "options": _select_options(contents.options),
        "model": identity.model,
        "data": identity.data,
        "init": identity.init,
        "release": identity.versions,
        "transport": partition,
    }
    chains, last_info = warmup.chains
    arrays = {
        "rows": np.hstack([chains.position, chains.gradient, _encode_statistics(chains.potential, last_info)]),
        "probe": contents.probe_position,
        "value": contents.probe_log_density,
        **{key: getattr(warmup.whitening, field) for key, field in _WHITENING_FIELDS.items()},
        "stats": _encode_statistics(contents.potential, contents.info),
        "trace": contents.trace,
        **{_DRAWS_PREFIX + name: array for name, array in contents.draws.items()},
        **{_TRANSPORT_PREFIX + name: array for name, array in constants.items()},
        **{f"{_AUXILIARY_PREFIX}{index}": leaf for index, leaf in enumerate(jax.tree.leaves(chains.auxiliary))},
    }
    write_archive(path, ARCHIVE_KIND, FORMAT_VERSION, header, arrays)


def read_checkpoint(path: PathLike) -> CheckpointContents:
    """Read a checkpoint of any format up to the current one. Raises `DataError` for any other file."""
    header, arrays = read_archive(path, ARCHIVE_KIND, FORMAT_VERSION)
    try:
        state = {"stiffness": 0.0} | header["state"]
        whitening = Whitening(**{field: arrays[key] for key, field in _WHITENING_FIELDS.items()})
        dim = len(whitening.shift)
        position, gradient, last_statistics = np.split(arrays["rows"], [dim, 2 * dim], axis=1)
        last_potential, last_info = _decode_statistics(last_statistics)
        auxiliary = [array for key, array in arrays.items() if key.startswith(_AUXILIARY_PREFIX)]
        warmup = WarmupState(
            chains=ChainSnapshot(ChainState(position, gradient, last_potential, auxiliary), last_info),
            whitening=whitening,
            phase=_PHASES[state["phase"]],
            **{field: state[key] for key, field in _STATE_FIELDS.items()},
        )
        potential, info = _decode_statistics(arrays["stats"])
        return CheckpointContents(
            identity=RunIdentity(header["model"], header["data"], header["init"], header.get("release")),
            options=_select_options(_OPTION_DEFAULTS | header["options"]),
            seed=header["seed"],
            warmup=warmup,
            completed_count=header["done"],
            potential=potential,
            info=info,
            trace=arrays["trace"],
            draws=_select_arrays(arrays, _DRAWS_PREFIX),
            probe_position=arrays["probe"],
            probe_log_density=arrays["value"],
            transport=header.get("transport")
            and decode_transport(header["transport"], _select_arrays(arrays, _TRANSPORT_PREFIX)),
        )
    except (KeyError, TypeError, ValueError) as error:
        raise create_corruption_error(path, ARCHIVE_KIND, repr(error)) from error


def _select_arrays(arrays: Mapping[str, np.ndarray], prefix: str) -> dict[str, np.ndarray]:
    return {key.removeprefix(prefix): array for key, array in arrays.items() if key.startswith(prefix)}


def _select_options(options: Mapping[str, Any]) -> dict[str, Any]:
    return {key: options[key] for key in (*FIXED_OPTION_KEYS, "draws")}


def _encode_statistics(potential: np.ndarray, info: TransitionInfo[np.ndarray]) -> np.ndarray:
    return np.stack([potential, *(getattr(info, name) for name in _INFO_COLUMNS)], axis=-1)


def _decode_statistics(array: np.ndarray) -> tuple[np.ndarray, TransitionInfo[np.ndarray]]:
    potential, *columns = np.moveaxis(array, -1, 0)
    fields = {name: column.astype(dtype) for (name, dtype), column in zip(_INFO_COLUMNS.items(), columns, strict=True)}
    return potential, TransitionInfo(**fields)
