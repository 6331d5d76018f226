"""The ways to divide a discrete parameter into the variables of a factor graph."""

import itertools
import math
from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
import numpy as np


@dataclass(frozen=True)
class Plate:
    """A discrete parameter as `count` variables with `state_count` states each.

    A variable is one element, or one joint value of the elements along `coupled_axes`. With a `time_axis`, the
    variables along it form a chain, and are numbered with that axis last. `values` holds every element's support.
    """

    name: str
    shape: tuple[int, ...]
    values: range
    coupled_axes: tuple[int, ...] = ()
    time_axis: int | None = None

    @property
    def coupled_size(self) -> int:
        """The number of elements in one variable."""
        return math.prod(self.shape[axis] for axis in self.coupled_axes)

    @property
    def state_count(self) -> int:
        return len(self.values) ** self.coupled_size

    @property
    def count(self) -> int:
        return math.prod(self._variable_shape)

    @property
    def step_count(self) -> int:
        """The number of consecutive variables that are summed out together: the length of a chain, or 1."""
        return 1 if self.time_axis is None else self.shape[self.time_axis]

    @property
    def _variable_shape(self) -> tuple[int, ...]:
        return tuple(1 if axis in self.coupled_axes else size for axis, size in enumerate(self.shape))

    def get_labels(self) -> np.ndarray:
        """Return the index of each element's variable, shaped like the parameter."""
        return np.broadcast_to(self.arrange_variables(np.arange(self.count)), self.shape)

    def arrange_variables[Array: (np.ndarray, jax.Array)](self, by_variable: Array) -> Array:
        """Reshape an array of shape `(count,)` so that it broadcasts to the parameter."""
        if self.time_axis is None:
            return by_variable.reshape(self._variable_shape)
        order = [*(axis for axis in range(len(self.shape)) if axis != self.time_axis), self.time_axis]
        return by_variable.reshape([self.shape[axis] for axis in order]).transpose(np.argsort(order).tolist())

    def decode_states(self, states: jax.Array) -> jax.Array:
        """Return the parameter's values for `states`, which have its rank and broadcast to it, as the result does."""
        if self.coupled_axes:
            shape = [size if axis in self.coupled_axes else 1 for axis, size in enumerate(self.shape)]
            digits = jnp.arange(self.coupled_size).reshape(shape)
            states = states // len(self.values) ** digits % len(self.values)
        return self.values.start + states

    def list_alternatives(self) -> list["Plate"]:
        """Return every division of the parameter, in order of increasing cost."""
        elementwise = replace(self, coupled_axes=(), time_axis=None)
        axes = [axis for axis, size in enumerate(self.shape) if size > 1]
        subsets = [subset for count in range(len(axes)) for subset in itertools.combinations(axes, count + 1)]
        return [
            elementwise,
            *(replace(elementwise, time_axis=axis) for axis in reversed(axes)),
            *sorted((replace(elementwise, coupled_axes=axes) for axes in subsets), key=lambda each: each.coupled_size),
        ]
