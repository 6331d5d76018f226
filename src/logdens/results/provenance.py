"""The model and the data that a fit was sampled from, and the checks that a kernel matches them."""

import hashlib
import math
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any, Self

import jax
import numpy as np

from logdens.core.errors import DataError, LogdensError, format_names
from logdens.marginalization.marginalize import add_effect_draws
from logdens.model.binding import get_all_data, replace_data
from logdens.model.bound import Model
from logdens.model.draws import pool_chains
from logdens.model.kernel import Kernel
from logdens.model.levels import Levels
from logdens.results.signature import (
    DataSpec,
    Signature,
    compute_signature,
    describe_data,
    find_changed_terms,
    synthesize_data,
)

# Different analytic densities almost surely differ at any one draw.
SPACED_POINT_COUNT = 4
# Densities that differ in a threshold or a clipping bound may do so only in a tail. The limit bounds the file size.
MAX_EXTREME_POINT_COUNT = 16

type JsonLabel = str | int | float


class Provenance:
    """The identity of a fit's model and data, computed from its kernel on first use or read from a file.

    Attributes:
        kernel: The kernel that was sampled; None for a fit that was saved or pickled.
        has_signature: False for a file that records the data alone.
    """

    def __init__(self, kernel: Kernel | None, draws: Mapping[str, np.ndarray]) -> None:
        self.kernel, self._draws = kernel, draws
        self.has_signature = kernel is not None

    @classmethod
    def from_json(cls, data_digests: dict[str, str], record: Mapping[str, Any] | None) -> Self:
        """Restore the provenance whose `data_digests` and `to_json` result were saved."""
        provenance = cls(None, {})
        vars(provenance).update(data_digests=data_digests, levels={}, matrix_columns={})
        if record is not None:
            vars(provenance).update(
                has_signature=True,
                levels=record["levels"],
                integers=record["integers"],
                matrix_columns={name: tuple(each) for name, each in record.get("matrix_columns", {}).items()},
                data_specs={name: DataSpec(**spec) for name, spec in record["data_specs"].items()},
                **{
                    key: {name: np.array(values, np.float64) for name, values in record[key].items()}
                    for key in ("points", "signature", "synthetic_signature")
                },
            )
        return provenance

    def to_json(self) -> dict[str, Any] | None:
        """Return the record of the model, in which NumPy arrays are the only values that are not JSON types."""
        if not self.has_signature:
            return None
        keys = "levels", "integers", "matrix_columns", "points", "signature", "synthetic_signature"
        data_specs = {name: spec._asdict() for name, spec in self.data_specs.items()}
        return {key: getattr(self, key) for key in keys} | {"data_specs": data_specs}

    def __reduce__(self) -> tuple[Any, ...]:
        return Provenance.from_json, (self.data_digests, self.to_json())

    @cached_property
    def data_digests(self) -> dict[str, str]:
        """A hash of each data array, by name."""
        return _hash_data(self._joint)

    @cached_property
    def levels(self) -> dict[str, list[JsonLabel]]:
        """The label of each code, for the data that were bound as labels."""
        return _get_json_levels(self._joint)

    @cached_property
    def integers(self) -> dict[str, int]:
        """The static integers among the data."""
        return dict(self._joint.inputs.integers)

    @cached_property
    def matrix_columns(self) -> dict[str, tuple[str, ...]]:
        """The column names of each frame that is bound as one matrix and matched by position."""
        sources = self._joint._sources.items()
        return {name: each.column_names for name, each in sources if each.column_names and 1 not in each.row_keys}

    @cached_property
    def data_specs(self) -> dict[str, DataSpec]:
        """The shape and scale of each data array."""
        return {name: describe_data(np.asarray(values)) for name, values in self._joint.inputs.data.items()}

    @cached_property
    def points(self) -> dict[str, np.ndarray]:
        """Evenly spaced and extreme draws of the joint model's parameters, shaped `(points, ...)`."""
        assert self.kernel is not None
        leading_shape = next(iter(self._draws.values())).shape[:2]
        draw_count, names = math.prod(leading_shape), self._joint.structure.parameters
        arrays = sorted((self._draws[name] for name in names if name in self._draws), key=np.size)
        extremes = [
            find_index(array) // (array.size // draw_count)
            for array in arrays
            if array.size
            for find_index in (np.argmin, np.argmax)
        ]
        spaced = np.linspace(0, draw_count - 1, SPACED_POINT_COUNT).astype(int)
        indices = np.unravel_index([[*spaced, *extremes[:MAX_EXTREME_POINT_COUNT]]], leading_shape)
        draws: Mapping[str, np.ndarray] = {name: self._draws[name][indices] for name in names if name in self._draws}
        if len(draws) < len(names):
            draws = add_effect_draws(self.kernel, draws, seed=0)
        return pool_chains({name: np.asarray(draws[name], np.float64) for name in names})

    @cached_property
    def signature(self) -> Signature:
        """The signature on the real data."""
        assert self.kernel is not None
        return self.evaluate_signature(self.kernel)

    @cached_property
    def synthetic_signature(self) -> Signature:
        """The signature on synthetic data, which identifies the model where the real data are not available."""
        assert self.kernel is not None
        try:
            return self.evaluate_signature(self.kernel, self.synthesize_data())
        except (jax.errors.JaxRuntimeError, ValueError):  # JAX raises either if a callback rejects the synthetic data.
            return {}

    def synthesize_data(self) -> dict[str, np.ndarray]:
        """Generate the data of `synthetic_signature`."""
        return {name: synthesize_data(name, spec) for name, spec in self.data_specs.items()}

    def evaluate_signature(self, kernel: Kernel, data: Mapping[str, np.ndarray] | None = None) -> Signature:
        """Evaluate the signature of `kernel` at `points`: on its own data, or on `data` that are coded as the fit's."""
        joint = _remove_integrals(kernel)
        inputs = joint.inputs
        if data is not None:
            inputs = replace_data(joint.structure, inputs, {**get_all_data(inputs), **data, **self.integers})
            inputs = replace(inputs, levels=tuple(sorted((dict(inputs.levels) | self.restore_levels(kernel)).items())))
        signature = compute_signature(Model(joint.structure, inputs, {}), self.points)
        point_count = len(next(iter(self.points.values())))
        for name in kernel.structure.integrals:
            # The joint model does not contain the weight of an integral that is tempered as a whole.
            signature[name] = np.tile([kernel.inputs.weights.get(name, 1.0) - 1, 0.0, 0.0], (point_count, 1))
        return signature

    def restore_levels(self, kernel: Kernel) -> dict[str, Levels]:
        """Return the fit's levels. A label that a file holds as text, such as a date, takes its type from `kernel`."""
        if self.kernel is not None:
            return dict(self.kernel.inputs.levels)
        originals = {name: {to_json_label(label): label for label in labels} for name, labels in kernel.levels.items()}
        return {
            name: Levels(originals.get(name, {}).get(label, label) for label in labels)
            for name, labels in self.levels.items()
        }

    @cached_property
    def _joint(self) -> Kernel:
        assert self.kernel is not None
        return _remove_integrals(self.kernel)


def get_provenance(draws: object) -> Provenance | None:
    """Return the provenance of a `Fit` whose kernel is or was known, and None for any other draws."""
    provenance = getattr(draws, "provenance", None)
    return provenance if isinstance(provenance, Provenance) else None


def find_changed_data(draws: object, kernel: Kernel) -> list[str]:
    """Return the names of the data that both a `Fit` and `kernel` have bound, with different values or labels."""
    provenance = get_provenance(draws)
    if provenance is None or provenance.kernel is kernel:
        return []
    pairs = (provenance.data_digests, _hash_data(kernel)), (provenance.levels, _get_json_levels(kernel))
    changed = {name for old, new in pairs for name in old.keys() & new.keys() if old[name] != new[name]}
    return sorted(changed & kernel.structure.data_names)


def require_same_model(draws: object, kernel: Kernel, caller: str) -> None:
    """Raise `DataError` if `draws` is a `Fit` of another model than `kernel`'s, whatever data `kernel` holds.

    `kernel` may hold other rows or labels, lack its observations, and have effects integrated out. It may also add
    what leaves the posterior of the sampled parameters unchanged: derived quantities, likelihoods without data, and
    parameters that only those use. `caller` names the public function in the message.
    """
    provenance = get_provenance(draws)
    if provenance is None or not provenance.has_signature or _has_same_terms(provenance.kernel, kernel):
        return
    if provenance.kernel is not None:
        expected, data = provenance.signature, provenance.kernel.inputs.data
    elif provenance.data_digests.items() <= _hash_data(kernel).items():
        expected, data = provenance.signature, kernel.inputs.data
    else:
        expected, data = provenance.synthetic_signature, provenance.synthesize_data()
    if expected:
        _require_signature(provenance, expected, _remove_predictive_terms(kernel, provenance), data, caller)


def require_same_posterior(draws: object, kernel: Kernel, caller: str) -> None:
    """Raise `DataError` if `draws` is a `Fit` of another model or of other data than `kernel`'s.

    Effects may be integrated out of either kernel. `caller` names the public function in the message.
    """
    provenance = get_provenance(draws)
    if provenance is None or provenance.kernel is kernel:
        return
    if changed := find_changed_data(draws, kernel):
        raise DataError(
            f"ld.{caller}: the fit was sampled with other values of {format_names(changed)} than the kernel holds. "
            "Pass the kernel that was sampled, or sample this one."
        )
    # Data that only one kernel binds may replace the default value of a term's argument.
    has_same_data = provenance.data_digests.keys() == get_all_data(kernel.inputs).keys()
    if provenance.has_signature and not (has_same_data and _has_same_terms(provenance.kernel, kernel)):
        _require_signature(provenance, provenance.signature, kernel, None, caller)


def to_json_label(label: object) -> JsonLabel:
    """Convert a label to the value that a saved file holds."""
    label = label.item() if isinstance(label, np.generic) else label
    return label if isinstance(label, str | int | float) else str(label)


def _require_signature(
    provenance: Provenance, expected: Signature, kernel: Kernel, data: Mapping[str, np.ndarray] | None, caller: str
) -> None:
    def build_error(difference: str) -> DataError:
        return DataError(
            f"ld.{caller}: the fit was sampled from another model: {difference}. Pass the kernel that was sampled, or "
            "sample this one. To use the draws with a different model on purpose, pass dict(fit)."
        )

    names = kernel.structure.joint.parameters
    if set(names) != provenance.points.keys():
        raise build_error(
            f"it has the parameters {format_names(provenance.points)}, and the kernel has {format_names(names)}"
        )
    try:
        actual = provenance.evaluate_signature(kernel, data)
    except LogdensError as error:
        raise build_error(f"the kernel cannot be evaluated on its draws and data ({error})") from error
    if changed := find_changed_terms(expected, actual):
        raise build_error(
            f"the kernel differs in the {', the '.join(changed)} (in a distribution, a constant, a captured or fixed "
            "value, or a weight)"
        )


def _has_same_terms(sampled: Kernel | None, kernel: Kernel) -> bool:
    """Whether the kernels share their term objects and all numbers but the data, which needs no evaluation."""
    if sampled is None or sampled.structure.joint.terms != kernel.structure.joint.terms:
        return False
    first, second = (
        dict(jax.tree.leaves_with_path((each.inputs.constants, each.inputs.weights, each.inputs.fixed)))
        for each in (sampled, kernel)
    )
    return first.keys() == second.keys() and all(np.array_equal(first[path], second[path]) for path in first)


def _remove_integrals(kernel: Kernel) -> Kernel:
    return kernel.without(*kernel.structure.integrals) if kernel.structure.integrals else kernel


def _remove_predictive_terms(kernel: Kernel, provenance: Provenance) -> Kernel:
    """Drop the terms that only generate new quantities, and therefore integrate to one."""
    structure = kernel.structure.joint
    has_values = {*provenance.points, *provenance.data_digests, *get_all_data(kernel.inputs)}
    required = [term for term in structure.summands if term.raw or term.name in has_values]
    used = {name for term in required for name in (term.name, *structure.get_dependencies(term))}
    used |= {
        name for fixed in structure.fixed for name in (fixed, *structure.get_dependencies(structure.owners[fixed]))
    }
    unused = [name for name, term in structure.terms.items() if name not in used and not term.raw]
    return kernel.without(*unused) if unused else kernel


def _hash_data(kernel: Kernel) -> dict[str, str]:
    """Hash each data array. Equal numbers have equal hashes, whatever their dtype."""
    arrays = (
        (name, np.ascontiguousarray(values, "<f8").ravel()) for name, values in get_all_data(kernel.inputs).items()
    )
    return {name: hashlib.blake2b(values.data, digest_size=16).hexdigest() for name, values in arrays}


def _get_json_levels(kernel: Kernel) -> dict[str, list[JsonLabel]]:
    return {name: list(map(to_json_label, levels)) for name, levels in kernel.levels.items()}
