"""A model's numerical signature: the values of its terms at a few points.

Unlike a hash of the traced program, it is the same for a rebuilt model, in another process and under another version of
JAX, and it changes with any prior, constant, captured value, fixed value or weight that changes the density.
"""

import zlib
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from logdens.core.errors import DataError
from logdens.core.precision import in_float64
from logdens.distributions.domains import get_bounds
from logdens.model import calls
from logdens.model.bound import Model
from logdens.model.scope import Scope

# By term, a `(points, 3)` array: the sum of the finite values, the sum of their magnitudes, and the non-finite count.
type Signature = dict[str, np.ndarray]

# Relative to the sum of magnitudes. A Cholesky factorization or an ODE solver may lose half of float64's digits, and
# lose them differently on another backend.
TOLERANCE = 1e-8


class DataSpec(NamedTuple):
    """What a saved fit keeps of one data array in order to generate a synthetic one of the same shape and scale."""

    shape: Sequence[int]
    dtype: str
    low: float
    high: float
    is_integral: bool
    is_sorted: bool


@in_float64
def compute_signature(model: Model, points: Mapping[str, np.ndarray]) -> Signature:
    """Evaluate the signature of `model`, which has no integrals, at `points` shaped `(points, *parameter_shape)`."""
    shapes = {name: values.shape[1:] for name, values in points.items()}
    if shapes != (expected := {name: example.shape for name, example in model.example.items()}):
        raise DataError(f"The kernel has parameters shaped {expected}, but the draws are shaped {shapes}.")
    function = model.stage_query(_summarize_terms, model.example)
    point_count = len(next(iter(points.values())))
    # Saved signatures come from XLA, which flushes subnormal numbers to zero where NumPy does not.
    rows = [
        calls.compute_compiled_value(function, {name: points[name][i] for name in points}) for i in range(point_count)
    ]
    return {name: np.stack([row[name] for row in rows]) for name in rows[0]}


def find_changed_terms(expected: Signature, actual: Signature) -> list[str]:
    """Return the terms that make two signatures differ. Terms may be renamed, split or merged if their sum is equal."""
    names = [name for name in expected | actual if not _is_close(expected.get(name, 0.0), actual.get(name, 0.0))]
    totals = (sum(signature.get(name, 0.0) for name in names) for signature in (expected, actual))
    return [] if _is_close(*totals) else names


def describe_data(values: np.ndarray) -> DataSpec:
    """Return the `DataSpec` of `values`. Its bounds are powers of two, so it reveals only an order of magnitude."""
    finite = values[np.isfinite(values)].astype(np.float64)
    low, high = (
        float(np.sign(bound) * np.ldexp(0.5, np.frexp(bound)[1]))
        for bound in (finite.min(initial=0), finite.max(initial=0))
    )
    is_integral, is_sorted = np.all(finite == np.rint(finite)), np.all(finite[1:] >= finite[:-1])
    return DataSpec(values.shape, values.dtype.name, low, high, bool(is_integral), bool(is_sorted))


def synthesize_data(name: str, spec: DataSpec) -> np.ndarray:
    """Generate the array that `spec` describes. Saved signatures depend on its exact values, so do not change them."""
    # A Weyl sequence, since NumPy does not keep its random streams fixed between versions.
    increment = np.sqrt(zlib.crc32(name.encode()) % 1009 + 0.5)
    uniform = np.arange(1, np.prod(spec.shape, dtype=int) + 1) * increment % 1
    values = spec.low + (spec.high - spec.low) * (np.sort(uniform) if spec.is_sorted else uniform)
    return (np.rint(values) if spec.is_integral else values).astype(spec.dtype).reshape(spec.shape)


def _is_close(first: np.ndarray | float, second: np.ndarray | float) -> bool:
    first, second, _ = np.broadcast_arrays(first, second, np.empty((1, 3)))
    tolerance = TOLERANCE * (1 + np.maximum(first[:, 1], second[:, 1]))
    return bool(np.all(np.abs(first[:, 0] - second[:, 0]) <= tolerance) and np.all(first[:, 2] == second[:, 2]))


def _summarize_terms(scope: Scope, parameters: Mapping[str, jax.Array]) -> dict[str, jax.Array]:
    scope.set_parameters(parameters)
    values = {term.label: scope.apply_weight(term, scope.compute_log_probs(term)) for term in scope.structure.summands}
    # A flat or raw prior has the same values on any domain that contains the points.
    for name in scope.structure.parameters:
        support = scope.get_prior(name).support
        low, high = get_bounds(support) or (-np.inf, np.inf)
        excludes_reversed = ~jnp.all(support(jnp.flip(parameters[name]))) if support.event_dim else False
        values[f"domain of {name!r}"] = jnp.mean(jnp.arctan(low) + np.e * jnp.arctan(high)) + excludes_reversed
    return {name: _summarize_values(jnp.asarray(array, float)) for name, array in values.items()}


def _summarize_values(values: jax.Array) -> jax.Array:
    is_finite = jnp.isfinite(values)
    finite = jnp.where(is_finite, values, 0.0)
    return jnp.stack([finite.sum(), jnp.abs(finite).sum(), (~is_finite).astype(float).sum()])
