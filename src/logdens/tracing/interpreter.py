"""Partial evaluation of flat jaxprs."""

from collections.abc import Callable, Mapping, Sequence
from typing import cast

import jax
import numpy as np
from jax.extend.core import JaxprEqn, Literal, Var

from logdens.core.cache import Cache
from logdens.tracing.jaxprs import Atom, extract_jaxpr, filter_variables
from logdens.tracing.one_shot import OneShotProgram
from logdens.tracing.primitives import get_size
from logdens.tracing.staging import Staged

type AtomReader = Callable[[Atom], jax.Array]

# A precomputation on fewer elements keeps its last result, keyed by the bytes of its inputs.
_MAX_CACHED_SIZE = 20_000


def apply_equation(eqn: JaxprEqn, operands: Sequence[jax.Array]) -> Sequence[jax.Array]:
    """Evaluate one equation on `operands`, and return its outputs."""
    outputs = eqn.primitive.bind(*operands, **eqn.primitive.get_bind_params(eqn.params))
    return outputs if eqn.primitive.multiple_results else [outputs]


class LazyEvaluator:
    """An `AtomReader` that computes atoms of flat `equations` on demand from `values`, and memoizes them there."""

    def __init__(self, equations: Sequence[JaxprEqn], values: Mapping[Var, jax.Array]) -> None:
        self.values = dict(values)
        self._equations = equations
        self._producer_indices = {var: index for index, eqn in enumerate(equations) for var in eqn.outvars}

    def __call__(self, atom: Atom) -> jax.Array:
        if isinstance(atom, Literal):
            return cast(jax.Array, atom.val)
        indices: set[int] = set()
        inputs: dict[Var, jax.Array] = {}
        pending = [atom]
        while pending:
            var = pending.pop()
            if var in self.values:
                inputs[var] = self.values[var]
            elif (index := self._producer_indices[var]) not in indices:
                indices.add(index)
                pending += filter_variables(self._equations[index].invars)
        if indices:
            required = [self._equations[index] for index in sorted(indices)]
            outputs = [var for eqn in required for var in eqn.outvars]
            results = jax.core.eval_jaxpr(extract_jaxpr(required, list(inputs), outputs), (), *inputs.values())
            self.values.update(zip(outputs, results, strict=True))
        return self.values[atom]


@OneShotProgram
def _call_staged(function: Staged) -> Sequence[jax.Array]:
    return function()


def _evaluate_on_device(function: Staged) -> Sequence[jax.Array]:
    """The results of `function`. A NumPy array would be transferred again in each call that reads it."""
    return [jax.device_put(array) if isinstance(array, np.ndarray) else array for array in _call_staged(function)]


class Precomputation:
    """A function from data `inputs` to `outputs` of flat `equations`. Inputs pass through without a copy."""

    def __init__(self, equations: Sequence[JaxprEqn], inputs: Sequence[Var], outputs: Sequence[Atom]) -> None:
        self._inputs, self._outputs = inputs, outputs
        input_set = set(inputs)
        self._computed_outputs = [var for var in dict.fromkeys(filter_variables(outputs)) if var not in input_set]
        required = extract_jaxpr(equations, inputs, self._computed_outputs).eqns
        operands = {var for eqn in required for var in filter_variables(eqn.invars)}
        self._used_inputs = [var for var in inputs if var in operands]
        self._code = Staged.from_jaxpr(extract_jaxpr(required, self._used_inputs, self._computed_outputs)).code
        size = sum(map(get_size, [*self._used_inputs, *(var for eqn in required for var in eqn.outvars)]))
        self._is_small = size < _MAX_CACHED_SIZE
        self._result_cache: Cache[Sequence[jax.Array]] = Cache(1)

    def __call__(self, arrays: Sequence[jax.Array]) -> list[jax.Array]:
        values = dict(zip(self._inputs, arrays, strict=True))
        if self._computed_outputs:
            results = self._compute_outputs([values[var] for var in self._used_inputs])
            values.update(zip(self._computed_outputs, results, strict=True))
        return [atom.val if isinstance(atom, Literal) else values[atom] for atom in self._outputs]

    def _compute_outputs(self, arrays: Sequence[jax.Array]) -> Sequence[jax.Array]:
        function = Staged(self._code, tuple(arrays))
        is_on_host = all(isinstance(array, np.ndarray | np.generic) for array in arrays)
        if not (self._is_small and is_on_host):
            return _evaluate_on_device(function)
        # Often the only inputs are the priors' constants, which do not change between data sets.
        key = tuple(np.asarray(array).tobytes() for array in arrays)
        return self._result_cache.get(key, lambda: _evaluate_on_device(function))
