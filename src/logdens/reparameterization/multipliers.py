"""Finding non-centred parameters in a model's trace: vectors that are multiplied by a function of other parameters.

In `U @ (spectrum(length) * z)` the multiplier of `z` is `spectrum(length)`, and in `s * (r * x + (1 - r) * z)[group]`
it is `s * (1 - r)`. The likelihood reads only the product, so its curvature in the product is nearly constant.
"""

import functools
import math
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.extend.core import JaxprEqn, Var

from logdens.model import lowering
from logdens.model.bound import Model
from logdens.tracing.interpreter import LazyEvaluator
from logdens.tracing.jaxprs import filter_variables, find_descendants
from logdens.tracing.primitives import ELEMENTWISE, find_linear_operands, get_shape, get_size, is_broadcast_or_reshape
from logdens.tracing.staging import Staged, stage_function


class _Factor(NamedTuple):
    """The `value` that multiplies or divides a variable of `shape`. It is a scalar, or broadcasts to that shape."""

    value: Var
    shape: tuple[int, ...]
    is_divisor: bool


class _ProductChain(NamedTuple):
    """The `factors` between a parameter and a variable. If `is_aligned`, their elements correspond in C order."""

    factors: tuple[_Factor, ...]
    is_aligned: bool


class Multiplier(NamedTuple):
    """The `factors` that multiply a parameter, and the `parameters` that those depend on."""

    factors: tuple[_Factor, ...]
    parameters: frozenset[str]


def find_multipliers(model: Model) -> dict[str, Multiplier]:
    """By name, the multiplier of each vector whose prior reads no other parameter. This reuses an existing trace."""
    structure = model.structure
    dependent = {
        name
        for term in structure.summands
        if term.kind == "prior"
        and len(read := {*term.declares, *structure.get_dependencies(term)}.intersection(structure.parameters)) > 1
        for name in read
    }
    vectors = [block.name for block in model.layout if math.prod(block.shape) > 1 and block.name not in dependent]
    if not vectors or len(model.layout) < 2:
        return {}
    traced = lowering.stage_summands(model)
    return model.cache_per_shape(("multipliers", traced.code), lambda: _analyze_trace(model, traced, vectors))


def stage_multipliers(model: Model, names: Collection[str]) -> Staged:
    """The multipliers of the parameters `names`, in their shapes, as a function of the unconstrained vector."""
    traced, multipliers = lowering.stage_summands(model), find_multipliers(model)
    jaxpr, shapes = traced.code.jaxpr, model.layout.shapes

    def compute_multipliers(arrays: Sequence[jax.Array], z: jax.Array) -> dict[str, jax.Array]:
        read = LazyEvaluator(jaxpr.eqns, dict(zip(jaxpr.invars, [*arrays, z], strict=True)))
        products = {}
        for name in sorted(names):
            products[name] = jnp.ones(shapes[name])
            for value, shape, is_divisor in multipliers[name].factors:
                factor = jnp.broadcast_to(read(value), shape).reshape(shapes[name] if math.prod(shape) > 1 else ())
                products[name] = products[name] / factor if is_divisor else products[name] * factor
        return products

    create = functools.partial(stage_function, compute_multipliers, traced.arrays, model.unconstrained_example)
    return model.cache_per_shape(("staged multipliers", traced.code, frozenset(names)), create).bind(traced.arrays)


def are_orthogonal(model: Model, first: Collection[str], second: Collection[str]) -> bool:
    """Whether two sets of parameters reach only different arguments of the likelihoods, such as a mean and a scale.

    Their observed cross curvature is then noise around the Fisher information's, and can make a precision indefinite.
    """
    traced = lowering.stage_summands(model)
    jaxpr, sources = traced.code.jaxpr, _find_sources(model, traced)
    summands = jax.tree.unflatten(traced.code.result, jaxpr.outvars)[1].values()
    arguments = set(filter_variables(jax.tree.leaves([summand.arguments for summand in summands if summand])))
    reached = [arguments & find_descendants(jaxpr.eqns, [sources[name] for name in each]) for each in (first, second)]
    return all(reached) and reached[0].isdisjoint(reached[1])


def _find_sources(model: Model, traced: Staged) -> dict[str, Var]:
    """By parameter, the variable that holds its piece of the unconstrained vector."""
    jaxpr = traced.code.jaxpr
    split = next(eqn for eqn in jaxpr.eqns if jaxpr.invars[-1] in filter_variables(eqn.invars))
    return dict(zip((block.name for block in model.layout), split.outvars, strict=True))


def _analyze_trace(model: Model, traced: Staged, vectors: Sequence[str]) -> dict[str, Multiplier]:
    equations, sources = traced.code.jaxpr.eqns, _find_sources(model, traced)
    descendants = {name: find_descendants(equations, [source]) for name, source in sources.items()}
    linear = _find_linear_variables(equations, [sources[name] for name in vectors], descendants)
    multipliers = {}
    for name in vectors:
        factors = _trace_factors(equations, sources[name], linear)
        parameters = frozenset(each for each in sources if any(factor.value in descendants[each] for factor in factors))
        # Of two vectors that multiply each other, the longer one is the latent variable.
        if (
            factors
            and name not in parameters
            and all(get_size(sources[p]) <= get_size(sources[name]) for p in parameters)
        ):
            multipliers[name] = Multiplier(factors, parameters)
    scales = {name for multiplier in multipliers.values() for name in multiplier.parameters}
    return {name: multiplier for name, multiplier in multipliers.items() if name not in scales}


class _LinearVariables(NamedTuple):
    """The variables that are `homogeneous` of degree 1 in the vectors, and those `varying` with any parameter."""

    homogeneous: set[Var]
    varying: set[Var]


def _find_linear_variables(
    equations: Sequence[JaxprEqn], sources: Sequence[Var], descendants: Mapping[str, set[Var]]
) -> _LinearVariables:
    homogeneous = set(sources)
    for eqn in equations:
        is_homogeneous = [isinstance(atom, Var) and atom in homogeneous for atom in eqn.invars]
        if not any(is_homogeneous):
            continue
        # Adding anything else ends the product: in `(y - X @ b) / sigma`, `sigma` is no multiplier of `b`.
        is_sum = eqn.primitive.name in ("add", "sub")
        if eqn.primitive.name == "mul" or (
            all(is_homogeneous) if is_sum else find_linear_operands(eqn, is_homogeneous)
        ):
            homogeneous.update(eqn.outvars)
    return _LinearVariables(homogeneous, set().union(*descendants.values()))


def _trace_factors(equations: Sequence[JaxprEqn], source: Var, linear: _LinearVariables) -> tuple[_Factor, ...]:
    """The factors that are common to all the uses of `source` that have any."""
    paths, ends = {source: _ProductChain((), True)}, []
    scalars: dict[Var, Var] = {}  # The scalar that each variable is a broadcast of.
    for eqn in equations:
        for operand in filter_variables(eqn.invars) if is_broadcast_or_reshape(eqn) else ():
            if get_size(operand) == 1 or operand in scalars:
                scalars[eqn.outvars[0]] = scalars.get(operand, operand)
        for index, atom in enumerate(eqn.invars):
            if not isinstance(atom, Var) or (path := paths.get(atom)) is None:
                continue
            output, name = eqn.outvars[0], eqn.primitive.name
            is_aligned = path.is_aligned and get_size(output) == get_size(source)
            is_aligned &= name in ELEMENTWISE or is_broadcast_or_reshape(eqn)
            factors: tuple[_Factor, ...] | None = (
                path.factors if output in linear.homogeneous and get_size(output) > 1 else None
            )
            others = [other for other in filter_variables(eqn.invars) if other in linear.varying and other is not atom]
            if factors is not None and others and name in ("mul", "div", "dot_general", "conv_general_dilated"):
                other = scalars.get(others[0], others[0])
                is_scalar = get_size(other) == 1
                is_factor = name in ("mul", "div") and (is_scalar or is_aligned) and not (name == "div" and index)
                shape = (1,) * len(get_shape(other)) if is_scalar else get_shape(output)
                factors = (*factors, _Factor(other, shape, name == "div")) if is_factor else None
            if factors is None or paths.get(output, _ProductChain(factors, False)).factors != factors:
                ends.append(path.factors)
            else:
                paths |= dict.fromkeys(eqn.outvars, _ProductChain(factors, is_aligned))
    ends = [factors for factors in ends if factors]
    return tuple(factor for factor in ends[0] if all(factor in factors for factors in ends)) if ends else ()
