"""A transport map as JSON and arrays, for a checkpoint. Every stored name is a string here."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from logdens.reparameterization.edge_warping import EdgeWarp
from logdens.reparameterization.partition import Panel, Partition, Segment, TermGroup
from logdens.reparameterization.transport import BorderQuadratic, PanelQuadratic, Quadratic, Transport
from logdens.reparameterization.warping import Warp

# The stored names of the fields of `PanelQuadratic`, `BorderQuadratic`, `Warp` and `EdgeWarp`, in order.
_PANEL_KEYS = ("band", "coupling", "gradient", "slopes", "exponents", "local_exponents")
_BORDER_KEYS = ("precision", "gradient", "slopes", "exponents")
_WARP_KEYS = ("centre", "unit", "slopes")
_EDGE_WARP_KEYS = ("rotation", "edge", "unit")


def encode_transport(transport: Transport) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    """The JSON-serializable partition, and the constants by name. A constant that is None is omitted."""
    partition = transport.partition
    header = {
        "segments": [[each.name, each.shape, each.start] for each in partition.segments],
        "panels": [
            {"segments": _list_names(each.segments), "lag_count": each.lag_count, "probe_period": each.probe_period}
            for each in partition.panels
        ],
        "border": _list_names(partition.border),
        "hyperparameters": _list_names(partition.hyperparameters),
        "log_scaled": sorted(partition.log_scaled),
        "groups": [
            {
                "terms": group.terms,
                "parameters": sorted(group.parameters),
                "is_latent_prior": group.is_latent_prior,
                "has_shared_precision": group.has_shared_precision,
                "is_traced": group.is_traced,
                "local_scale": group.local_scale and _list_names(group.local_scale),
            }
            for group in partition.groups
        ],
        "is_joint": partition.is_joint,
        "multiplied": _list_names(partition.multiplied),
        "increasing": _list_names(partition.increasing),
    }
    arrays = {f"reference/{name}": value for name, value in transport.reference.items()}
    arrays |= {f"features/{name}": value for name, value in transport.reference_features.items()}
    warp_keys = _WARP_KEYS if isinstance(transport.warp, Warp) else _EDGE_WARP_KEYS
    arrays |= {f"warp/{key}": value for key, value in zip(warp_keys, transport.warp, strict=True)}
    arrays["stiffness"] = np.asarray(transport.stiffness)
    for index, quadratic in enumerate(transport.quadratics):
        parts = [(str(number), _PANEL_KEYS, panel) for number, panel in enumerate(quadratic.panels)]
        for prefix, keys, part in [*parts, ("border", _BORDER_KEYS, quadratic.border)]:
            fields = zip(keys, part, strict=True) if part else ()
            arrays |= {f"{index}/{prefix}/{key}": value for key, value in fields if value is not None}
    return header, {name: np.asarray(value) for name, value in arrays.items()}


def decode_transport(header: Mapping[str, Any], arrays: Mapping[str, np.ndarray]) -> Transport:
    """The inverse of `encode_transport`. Raises `KeyError`, `TypeError` or `ValueError` for other input."""
    segments = {name: Segment.from_shape(name, tuple(shape), start) for name, shape, start in header["segments"]}

    def select_segments(names: Iterable[str]) -> tuple[Segment, ...]:
        return tuple(segments[name] for name in names)

    def decode_group(group: Mapping[str, Any]) -> TermGroup:
        local = group["local_scale"] and (segments[group["local_scale"][0]], segments[group["local_scale"][1]])
        return TermGroup(
            tuple(group["terms"]),
            frozenset(group["parameters"]),
            group["is_latent_prior"],
            local,
            group["has_shared_precision"],
            group["is_traced"],
        )

    def decode_part[Part](kind: type[Part], prefix: str, keys: tuple[str, ...]) -> Part | None:
        return kind(*(arrays.get(f"{prefix}/{key}") for key in keys)) if f"{prefix}/{keys[0]}" in arrays else None

    partition = Partition(
        segments=tuple(segments.values()),
        panels=tuple(
            Panel(select_segments(panel["segments"]), panel["lag_count"], panel["probe_period"])
            for panel in header["panels"]
        ),
        border=select_segments(header["border"]),
        hyperparameters=select_segments(header["hyperparameters"]),
        log_scaled=frozenset(header["log_scaled"]),
        groups=tuple(map(decode_group, header["groups"])),
        is_joint=header["is_joint"],
        multiplied=select_segments(header["multiplied"]),
        increasing=select_segments(header["increasing"]),
    )
    quadratics = tuple(
        Quadratic(
            tuple(decode_part(PanelQuadratic, f"{index}/{each}", _PANEL_KEYS) for each in range(len(partition.panels))),
            decode_part(BorderQuadratic, f"{index}/border", _BORDER_KEYS),
        )
        for index in range(len(partition.groups))
    )
    reference = {name: arrays[f"reference/{name}"] for name in segments}
    features = {key.removeprefix("features/"): array for key, array in arrays.items() if key.startswith("features/")}
    warp_class, warp_keys = (EdgeWarp, _EDGE_WARP_KEYS) if "warp/edge" in arrays else (Warp, _WARP_KEYS)
    warp = warp_class(*(arrays[f"warp/{key}"] for key in warp_keys))
    return Transport(partition, reference, features, quadratics, warp, float(arrays["stiffness"]))


def _list_names(segments: Iterable[Segment]) -> list[str]:
    return [segment.name for segment in segments]
