"""A user's sampler with BlackJAX's interface, as a `Transition` for the sampling phase."""

import inspect
import math
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np

from logdens.core.aliases import PyTree
from logdens.core.cache import Cache
from logdens.core.errors import LogdensError
from logdens.sampling.transitions.density_placeholder import LogDensity, substitute_potential
from logdens.sampling.transitions.nuts_step_size import NUTS_STEP_SIZE_RULE
from logdens.sampling.transitions.protocol import (
    ChainState,
    Potential,
    TransitionInfo,
    TransitionKeys,
    TransitionParameters,
)
from logdens.sampling.transitions.splitmix import create_key
from logdens.tracing.fingerprint import compute_array_key
from logdens.tracing.staging import Staged, stage_function

_INTERFACE = (
    "sampler must be a function from log_density to an object with init(position) -> state and step(key, state) -> "
    "(state, info), such as lambda log_density: blackjax.mala(log_density, 0.5)."
)


class SamplingAlgorithm(Protocol):
    """A sampler for one log-density. `init` may take a key as its second argument."""

    @property
    def init(self) -> Callable[..., PyTree]: ...

    @property
    def step(self) -> Callable[[jax.Array, PyTree], tuple[PyTree, PyTree]]: ...


type SamplerFactory = Callable[[LogDensity], SamplingAlgorithm]


class SamplerError(LogdensError, TypeError):
    """A user's sampler does not follow the interface, or raised an exception while it was traced."""


@dataclass(frozen=True)
class ExternalTransition:
    """A traced `SamplingAlgorithm`, whose state's leaves are `ChainState.auxiliary`. Warm-up never runs it.

    Attributes:
        staged_init: From a key and a position to the leaves.
        staged_step: From a key and the leaves to the new leaves, the position and the reported values.
        identity: Equal for two algorithms only if they compute the same functions.
    """

    staged_init: Staged = field(compare=False)
    staged_step: Staged = field(compare=False)
    identity: Hashable

    # Only warm-up reads these.
    step_size_rule = NUTS_STEP_SIZE_RULE
    max_num_steps = 1

    @property
    def missing_statistics(self) -> set[str]:
        """The fields of `TransitionInfo` that the algorithm does not report, which `step` fills with NaN."""
        return {"step_size", "energy"} - self.staged_step.shapes[2].keys()

    def init(self, position: np.ndarray, gradient: np.ndarray, potential: np.ndarray) -> ChainState[np.ndarray]:
        """Return states whose `auxiliary` holds zeros, to be replaced by the results of `init_auxiliary`."""
        leaves = [np.zeros((len(position), *aval.shape), aval.dtype) for aval in self.staged_init.shapes]
        return ChainState(position, gradient, potential, leaves)

    def init_auxiliary(self, key: jax.Array, position: jax.Array, potential: Potential) -> list[jax.Array]:
        """Run the algorithm's `init` for one chain, in compiled code."""
        return _call_with_potential(self.staged_init, potential, key, position)[0]

    def step(
        self, keys: TransitionKeys, state: ChainState[jax.Array], potential: Potential, parameters: TransitionParameters
    ) -> tuple[ChainState[jax.Array], TransitionInfo[jax.Array]]:
        result, evaluation_count = _call_with_potential(self.staged_step, potential, keys.proposal, state.auxiliary)
        leaves, position, reported = result
        new_potential = -reported["log_density"] if "log_density" in reported else potential(position)
        info = TransitionInfo(
            energy=reported.get("energy", jnp.asarray(jnp.nan)),
            step_size=jnp.asarray(jnp.nan),
            accept_prob=reported.get("accept_prob", jnp.any(position != state.position)),
            num_steps=evaluation_count,
            diverging=reported["diverging"] | ~jnp.isfinite(new_potential),
        )
        return ChainState(position, state.gradient, new_potential, leaves), info


class ExternalSampler:
    """The `sampler=` option: a `factory`, which is traced once for each dimension."""

    def __init__(self, factory: SamplerFactory) -> None:
        if not callable(factory):
            raise SamplerError(f"{_INTERFACE} Got an object of type {type(factory).__name__}.")
        self.name: str = getattr(factory, "__name__", type(factory).__name__)
        self._factory = factory
        self._transitions: Cache[ExternalTransition] = Cache(8)

    def get_transition(self, dim: int) -> ExternalTransition:
        """Return the transition in `dim` dimensions. Raises `SamplerError`."""
        try:
            return self._transitions.get(dim, lambda: _trace_algorithm(self._factory(LogDensity(dim)), dim))
        except SamplerError:
            raise
        except Exception as error:
            raise SamplerError(
                f"The sampler failed for positions of shape ({dim},) with {type(error).__name__}: {error}\n"
                f"{_INTERFACE} Both methods must be traceable by jax.jit, and log_density.dim is the dimension."
            ) from error


def wrap_sampler(factory: SamplerFactory | None) -> ExternalSampler | None:
    """Return the option for the user's `sampler=`. Raises `SamplerError` unless it is None or a function."""
    return None if factory is None else ExternalSampler(factory)


def _call_with_potential(function: Staged, potential: Potential, *arguments: PyTree) -> tuple[PyTree, jax.Array]:
    operands = [*map(jnp.asarray, function.arrays), *jax.tree.leaves(arguments)]
    outputs, count = substitute_potential(function.code.jaxpr, potential, operands, jnp.zeros((), int))
    return jax.tree.unflatten(function.code.result, outputs), count


def _trace_algorithm(algorithm: SamplingAlgorithm, dim: int) -> ExternalTransition:
    if missing := [name for name in ("init", "step") if not callable(getattr(algorithm, name, None))]:
        raise SamplerError(f"{_INTERFACE} It returned a {type(algorithm).__name__} without a method {missing[0]}.")
    layouts: list[_StateLayout] = []

    def init_leaves(key: jax.Array, position: jax.Array) -> list[jax.Array]:
        state = algorithm.init(position, **dict.fromkeys(_find_key_parameter(algorithm.init), key))
        layouts.append(_StateLayout(state, position))
        return layouts[0].encode_state(state)

    def step_leaves(key: jax.Array, leaves: list[jax.Array]) -> tuple[list[jax.Array], jax.Array, dict[str, jax.Array]]:
        result = algorithm.step(key, layouts[0].decode_state(leaves))
        if not (isinstance(result, tuple) and len(result) == 2):
            raise SamplerError("The sampler's step must return a pair (state, info). info may be None.")
        leaves = layouts[0].encode_state(result[0])
        return leaves, leaves[layouts[0].position_index], _read_reported_values(*result)

    key = jax.eval_shape(create_key, np.uint64(0))
    staged_init = stage_function(init_leaves, key, np.zeros(dim))
    staged_step = stage_function(step_leaves, key, staged_init.shapes)
    constants = map(compute_array_key, (*staged_init.arrays, *staged_step.arrays))
    return ExternalTransition(staged_init, staged_step, (staged_init.code, staged_step.code, *constants))


def _find_key_parameter(init: Callable[..., PyTree]) -> list[str]:
    """Return the name of the second parameter if it takes a key: if it is required, or is named like a key."""
    return [
        parameter.name
        for parameter in list(inspect.signature(init).parameters.values())[1:2]
        if parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
        and (parameter.default is parameter.empty or "key" in parameter.name or "rng" in parameter.name)
    ]


class _StateLayout:
    """Converts between states like `state`, which `init` made from `position`, and lists of numeric arrays."""

    def __init__(self, state: PyTree, position: jax.Array) -> None:
        leaves, self._structure = jax.tree.flatten(state)
        named = _get_field(state, "position")
        indices = [index for index, leaf in enumerate(leaves) if leaf is (position if named is None else named)]
        if len(indices) != 1 and named is not None:
            paths = [jax.tree_util.keystr(path, simple=True) for path, _ in jax.tree.leaves_with_path(state)]
            indices = [index for index in indices if paths[index] == "position"]
        if len(indices) != 1 or jnp.shape(leaves[indices[0]]) != position.shape:
            raise SamplerError(
                f"The sampler's state must be a pytree with a field named position, of shape {position.shape}; init "
                f"returned {self._structure}."
            )
        self.position_index = indices[0]
        self._types = [jax.typeof(jnp.asarray(leaf)) for leaf in leaves]
        self._key_types = {index: jax.random.key_impl(leaf) for index, leaf in enumerate(leaves) if _is_key(leaf)}

    def encode_state(self, state: PyTree) -> list[jax.Array]:
        if (structure := jax.tree.structure(state)) != self._structure:  # type: ignore[operator]
            raise SamplerError(
                f"The sampler's step must return a pair (state, info) whose state has the structure that init gives, "
                f"{self._structure}; got {structure}."
            )
        leaves = []
        for (path, leaf), expected in zip(jax.tree.leaves_with_path(state), self._types, strict=True):
            leaf = jnp.asarray(leaf)
            is_lossless = leaf.dtype == expected.dtype or jnp.can_cast(leaf.dtype, expected.dtype)
            if leaf.shape != expected.shape or not is_lossless or jnp.issubdtype(leaf.dtype, jnp.complexfloating):
                raise SamplerError(
                    f"The sampler's state{jax.tree_util.keystr(path)} must be real and keep its type, but init gives "
                    f"{expected.dtype}{list(expected.shape)} and step gives {leaf.dtype}{list(leaf.shape)}."
                )
            leaves.append(jax.random.key_data(leaf) if _is_key(leaf) else leaf.astype(expected.dtype))
        return leaves

    def decode_state(self, leaves: list[jax.Array]) -> PyTree:
        keys = {index: jax.random.wrap_key_data(leaves[index], impl=impl) for index, impl in self._key_types.items()}
        return jax.tree.unflatten(self._structure, [keys.get(index, leaf) for index, leaf in enumerate(leaves)])


def _is_key(leaf: PyTree) -> bool:
    return isinstance(leaf, jax.Array) and jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def _get_field(tree: PyTree, *names: str) -> Any:
    """Return the first of `names` that is an attribute or a key of `tree`, or None."""
    values = (tree.get(name) if isinstance(tree, Mapping) else getattr(tree, name, None) for name in names)
    return next((value for value in values if value is not None), None)


def _read_reported_values(state: PyTree, info: PyTree) -> dict[str, jax.Array]:
    """Return the scalars that `state` and `info` hold under BlackJAX's names or ours, by their name in `fit.stats`."""
    fields = {
        "log_density": _get_field(state, "logdensity", "log_density"),
        "accept_prob": _get_field(info, "acceptance_rate", "accept_prob"),
        "energy": _get_field(info, "energy"),
        "diverging": _get_field(info, "is_divergent", "diverging"),
        "is_finite": _get_field(info, "nonans"),
    }
    values = {name: jnp.asarray(value) for name, value in fields.items() if value is not None}
    values = {name: value.reshape(()) for name, value in values.items() if math.prod(value.shape) == 1}
    is_invalid = jnp.logical_not(values.pop("is_finite", True))
    return values | {"diverging": jnp.logical_or(values.get("diverging", False), is_invalid)}
