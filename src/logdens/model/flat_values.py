"""Named parameters and derived quantities, concatenated into one float vector."""

from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp

from logdens.model.bound import Model
from logdens.model.parameter_layout import ParameterLayout
from logdens.model.scope import Scope
from logdens.tracing.staging import Staged


def stage_from_unconstrained(model: Model, names: Sequence[str]) -> Staged:
    """The function from an unconstrained vector to the concatenated elements of `names`."""
    return model.stage_query(
        _flatten_unconstrained, model.unconstrained_example, layout=model.layout, names=tuple(names)
    )


def stage_from_constrained(model: Model, names: Sequence[str]) -> Staged:
    """The function from a dict of parameters to the concatenated elements of `names`."""
    return model.stage_query(_flatten_constrained, model.example, names=tuple(names))


def _flatten_constrained(scope: Scope, parameters: Mapping[str, jax.Array], *, names: Sequence[str]) -> jax.Array:
    scope.set_parameters(parameters)
    return jnp.concatenate([jnp.zeros(0), *(jnp.ravel(scope.get_value(name)).astype(float) for name in names)])


def _flatten_unconstrained(scope: Scope, z: jax.Array, *, layout: ParameterLayout, names: Sequence[str]) -> jax.Array:
    return _flatten_constrained(scope.set_unconstrained(z, layout), {}, names=names)
