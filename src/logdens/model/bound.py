"""A model bound to its data, with its cached traces and metadata."""

from collections.abc import Callable, Collection, Hashable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Jaxpr

from logdens.compiler.links import rewrite_links
from logdens.core.aliases import PyTree
from logdens.core.cache import get_signature
from logdens.core.precision import create_views, float64_scope, has_tracer, is_x64, standard_promotion
from logdens.distributions.bijection import get_unconstrained_shape
from logdens.distributions.scoring import get_family_name, get_row_mask, has_known_constant, is_proper
from logdens.model.array_types import Array
from logdens.model.functions import find_tracers
from logdens.model.levels import Levels
from logdens.model.missing import guard_gradient
from logdens.model.parameter_layout import ParameterLayout, Shape
from logdens.model.scope import Inputs, Scope
from logdens.model.structure import Structure
from logdens.tracing.runtime_checks import mask_runtime_checks
from logdens.tracing.staging import Staged, get_abstract_values, stage_function

# Smaller arrays cost less to transfer with each call than to keep on the device.
_MIN_RESIDENT_SIZE = 4096


@dataclass(frozen=True)
class TermMetadata:
    """The properties of a summand that depend only on shapes.

    A raw term's `family` is None, and a likelihood is `proper`.
    """

    family: str | None
    shape: tuple[int, ...]  # Of its elementwise log-densities.
    constant_known: bool
    proper: bool
    masked: bool


@dataclass(frozen=True)
class _ModelMetadata:
    layout: ParameterLayout
    term_metadata: dict[str, TermMetadata]
    captures_tracer: bool


class Model:
    """A complete structure and its inputs. Traces are shared between all models of one structure and data shape."""

    def __init__(self, structure: Structure, inputs: Inputs, levels: Mapping[str, Levels]) -> None:
        structure.require_complete([*inputs.data, *dict(inputs.integers)])
        self.structure, self.inputs, self.levels = structure, inputs, levels
        self.verified: Mapping[str, Collection[str]] = {}  # Set once the inputs have been validated.
        self._memoized: dict[Hashable, Any] = {}

    def cache_per_shape[V](self, key: Hashable, create: Callable[[], V]) -> V:
        """Create a value once for this structure, data shape and precision. It must not reference the data."""
        shapes = self._get_memoized("signature", lambda: get_signature(self.inputs))
        return self.structure.traces.get((key, shapes), create)

    def cache_per_binding[V](self, key: Hashable, create: Callable[[], V]) -> V:
        """Create a value once for these data and this precision, outside the caller's trace if possible."""
        if self.is_traced:
            return create()

        def create_eagerly() -> V:
            with jax.core.eval_context():
                return create()

        return self._get_memoized(key, create_eagerly)

    def _get_memoized[V](self, key: Hashable, create: Callable[[], V]) -> V:
        key = key, is_x64()
        if key not in self._memoized:
            self._memoized[key] = create()
        return self._memoized[key]

    def trace_query(self, build: Callable[..., PyTree], *examples: PyTree, **static: Hashable) -> Staged:
        """`build(scope, *args, **static)` as a function of `(inputs, *args)`, for `args` shaped like `examples`.

        `build` keys the cache, so it is a module-level function.
        """

        def evaluate_query(inputs: Inputs, *args: PyTree) -> PyTree:
            return build(Scope(self.structure, inputs, self.verified), *args, **static)

        def rewrite_jaxpr(jaxpr: Jaxpr) -> Jaxpr:
            return mask_runtime_checks(rewrite_links(jaxpr), len(jax.tree.leaves(examples)))

        key = build, tuple(static.items()), get_signature(examples), bool(self.verified)
        return self.cache_per_shape(
            key, lambda: stage_function(evaluate_query, self.inputs, *examples, rewrite=rewrite_jaxpr)
        )

    def stage_query(self, build: Callable[..., PyTree], *examples: PyTree, **static: Hashable) -> Staged:
        """Like `trace_query`, with this model's inputs bound."""
        if self.structure.integrals and self.has_missing:  # An integral takes gradients of its own.
            return self.stage_differentiable(build, *examples, **static)
        return self.trace_query(build, *examples, **static).bind(self.resident_inputs)

    def stage_differentiable(self, build: Callable[..., PyTree], *examples: PyTree, **static: Hashable) -> Staged:
        """Like `stage_query`, for a log-density: NaN in masked rows reaches neither its value nor its gradient."""
        if not self.has_missing:
            return self.stage_query(build, *examples, **static)
        traced = self.trace_query(build, *examples, **static)
        guarded_code = self.cache_per_shape(
            traced.code, lambda: guard_gradient(traced.code, len(jax.tree.leaves(examples)))
        )
        return Staged(guarded_code, traced.arrays).bind(self.resident_inputs)

    @property
    def joint(self) -> "Model":
        """The model with nothing integrated out, on the same inputs."""
        return self._joint if self.structure.integrals else self

    @cached_property
    def _joint(self) -> "Model":
        return Model(self.structure.joint, self.inputs, self.levels)

    @property
    def resident_inputs(self) -> Inputs:
        """The inputs, with the large arrays on the default device."""
        if self.structure.integrals:
            return self.joint.resident_inputs

        def put_on_device(leaf: Array) -> Array:
            return jax.device_put(create_views(leaf)) if leaf.size >= _MIN_RESIDENT_SIZE else leaf

        return self.cache_per_binding("resident", lambda: jax.tree.map(put_on_device, self.inputs))

    @cached_property
    def non_finite(self) -> tuple[str, ...]:
        """The names of the data that hold NaN or an infinity."""
        with np.errstate(all="ignore"):
            arrays = {name: value for name, value in self.inputs.data.items() if not has_tracer(value)}
            # A sum needs no array of flags, and is finite only if every element is.
            return tuple(name for name, value in arrays.items() if not np.isfinite(np.sum(np.asarray(value))))

    @cached_property
    def has_missing(self) -> bool:
        """Whether any data hold NaN."""
        return any(np.isnan(np.asarray(self.inputs.data[name])).any() for name in self.non_finite)

    @cached_property
    def is_traced(self) -> bool:
        """Whether the model's inputs or captured values are traced by the caller, as under `jax.grad` of its data."""
        return has_tracer(self.inputs) or self._metadata.captures_tracer

    @property
    def layout(self) -> ParameterLayout:
        """The sampled parameters, in the order of their declaration."""
        return self._metadata.layout

    @property
    def discrete_names(self) -> tuple[str, ...]:
        """The discrete parameters that are not summed out. They are in `layout`, with no unconstrained coordinates."""
        return tuple(block.name for block in self.layout if block.name in self.joint.structure.discrete_names)

    @property
    def term_metadata(self) -> Mapping[str, TermMetadata]:
        """By name, for the summands and for the terms inside integrals."""
        return self._metadata.term_metadata

    @property
    def dim(self) -> int:
        return self.layout.dim

    @property
    def example(self) -> dict[str, jax.ShapeDtypeStruct]:
        """The shapes of the constrained parameters."""
        return {block.name: jax.ShapeDtypeStruct(block.shape, np.float64) for block in self.layout}

    @property
    def unconstrained_example(self) -> jax.ShapeDtypeStruct:
        """The shape of the unconstrained vector."""
        return jax.ShapeDtypeStruct((self.dim,), np.float64)

    def create_test_vector(self) -> np.ndarray:
        """A fixed unconstrained vector without zeros or equal elements, which could hide an error."""
        return np.random.default_rng(0).uniform(-0.5, 0.5, self.dim)

    def get_weight(self, term: str) -> float:
        """The factor by which a term is tempered."""
        return float(self.inputs.weights.get(term, 1.0))

    @cached_property
    def _metadata(self) -> _ModelMetadata:
        if self.structure.integrals:
            return _remove_effects(self.joint._metadata, self)
        with standard_promotion() if has_tracer(self.inputs) else float64_scope():
            return self.cache_per_shape("metadata", lambda: _trace_metadata(self.structure, self.inputs))


def _remove_effects(joint: _ModelMetadata, model: Model) -> _ModelMetadata:
    """The metadata of a model with integrals, from that of its joint model."""
    structure, metadata = model.structure, dict(joint.term_metadata)
    blocks = [block for block in joint.layout if block.name in structure.parameters]
    layout = ParameterLayout.from_shapes((block.name, block.shape, block.unconstrained_shape) for block in blocks)
    for name, integral in structure.integrals.items():
        absorbed = [metadata[term.name] for term in structure.get_dependent_terms(integral.effects)]
        is_constant_known, proper = all(each.constant_known for each in absorbed), all(each.proper for each in absorbed)
        metadata[name] = TermMetadata(None, (integral.count_factors(model.joint),), is_constant_known, proper, False)
    return _ModelMetadata(layout, metadata, joint.captures_tracer)


def _trace_metadata(structure: Structure, inputs: Inputs) -> _ModelMetadata:
    """Evaluate every term once on abstract values."""
    shapes: list[tuple[str, Shape, Shape]] = []
    metadata: dict[str, TermMetadata] = {}

    def inspect_terms(inputs: Inputs, scalar: jax.Array) -> list[jax.core.Tracer]:
        scope = Scope(structure, inputs, {})
        scope.source = lambda name: jnp.broadcast_to(scalar, scope.get_prior(name).shape())
        for name in structure.parameters:
            prior = scope.get_prior(name)
            with scope.annotate_errors(structure.owners[name]):
                is_discrete = prior.support.is_discrete
                unconstrained_shape = (0,) if is_discrete else get_unconstrained_shape(prior.support, prior.shape())
            shapes.append((name, prior.shape(), tuple(unconstrained_shape)))
        for term in structure.summands:
            if term.raw:
                is_normalized = term.normalized and not term.fixed_elements
                proper = term.normalized or term.kind == "likelihood"
                metadata[term.name] = TermMetadata(
                    None, scope.compute_log_probs(term).shape, is_normalized, proper, False
                )
                continue
            distribution = scope.get_distribution(term)
            value = scope.get_observations(term) if term.observes else scope.get_value(term.name)
            metadata[term.name] = TermMetadata(
                get_family_name(distribution),
                value.shape[: value.ndim - distribution.event_dim],
                term.observes or has_known_constant(distribution),
                term.observes or is_proper(distribution),
                get_row_mask(distribution) is not None,
            )
        # Returning them makes a tracer that they hold a constant of the trace, though nothing is computed from it.
        values = [*map(scope.get_prior, structure.parameters), *map(scope.get_value, structure.owners)]
        values += [scope.get_distribution(term) for term in structure.summands if not term.raw]
        return find_tracers(values)

    closed = jax.make_jaxpr(inspect_terms)(*get_abstract_values((inputs, 0.0)))
    return _ModelMetadata(ParameterLayout.from_shapes(shapes), metadata, has_tracer(closed.consts))
