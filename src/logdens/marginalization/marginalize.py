"""`marginalize`, and the operations that other algorithms need on a marginalized kernel."""

from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from logdens.core.errors import ModelError, format_names, suggest_name
from logdens.core.precision import in_float64
from logdens.marginalization.batches import HostSampledIntegral
from logdens.marginalization.discrete.summation import find_discrete_names
from logdens.marginalization.errors import UnsupportedStructureError
from logdens.marginalization.gaussian.integral import GaussianIntegral
from logdens.marginalization.grouped.integral import GroupedIntegral
from logdens.marginalization.selection import DeferredIntegral
from logdens.model import queries
from logdens.model.bound import Model
from logdens.model.constructors import from_terms
from logdens.model.draws import map_draws
from logdens.model.integrals import Marginalization
from logdens.model.kernel import Kernel, require_kernel
from logdens.model.parameter_layout import ParameterLayout
from logdens.model.scope import Scope
from logdens.model.structure import Structure
from logdens.model.terms import Term
from logdens.model.trees import expand_names


@in_float64
def marginalize(kernel: Kernel, effects: str | Sequence[str], groups: str | Sequence[str] | None = None) -> Kernel:
    """Integrate effects out of a kernel.

    Effects that separate into groups are integrated one group at a time: exactly for normal, beta-binomial and
    gamma-Poisson models, and otherwise by an adaptive Gauss-Hermite rule whose order increases until it converges.
    Crossed, nested or serially correlated effects are integrated jointly and exactly, if every term that reads them is
    normal and linear in them. Discrete parameters are accepted too, but every kernel already sums them out.

    Args:
        kernel: The joint kernel. If its data are not bound yet, it is checked at first use.
        effects: The names of the parameters to integrate out. To separate into groups, each is shaped `(groups,)`,
            `(groups, k)` or `(k, groups)`, with up to 3 elements per group in all.
        groups: The names of the index data, as `"herd"` in `b[herd]`, which are checked against the model if the
            effects separate. Omit it when row i uses `b[i]`.

    Returns:
        A kernel of the remaining parameters. Its fits also hold exact conditional draws of `effects`.

    Raises:
        ModelError: If `effects` are not free parameters, if they neither separate nor are jointly normal, if they need
            a dense matrix of order above 2,000, or if `groups` do not index them.
    """
    structure = require_kernel(kernel, "marginalize").structure
    effect_names = expand_names(_parse_names(effects, "effects"), structure.owners)
    index_names = [] if groups is None else _parse_names(groups, "groups")
    for name in effect_names:
        _require_parameter(structure, name)
    is_bound = structure.data_names <= kernel.data.keys()
    if not (effect_names := [name for name in effect_names if name not in find_discrete_names(kernel)]):
        if is_bound:
            kernel.unconstrained()
        return kernel
    # Effects that share a term can only be integrated out together.
    for term_name, existing in structure.integrals.items():
        if not set(structure.get_dependent_terms(existing.effects)).isdisjoint(
            structure.get_dependent_terms(effect_names)
        ):
            _require_untempered(kernel, term_name)
            kernel, effect_names = kernel.without(term_name), [*existing.effects, *effect_names]
            if isinstance(existing, GroupedIntegral | DeferredIntegral):
                index_names = [*existing.index_names, *index_names]
    covered_terms = structure.get_dependent_terms(effect_names)
    for term in covered_terms:
        if term.kind == "prior" and not term.raw and term.name not in effect_names:
            raise ModelError(
                f"The {term.label} depends on {format_names(effect_names)}, which therefore cannot be integrated "
                f"out alone. Write {term.name!r} in non-centred form, with ld.derived, or integrate it out too."
            )
    covers = [term.function for term in covered_terms]
    if not is_bound:
        return _add_integral(kernel, DeferredIntegral(effect_names, covers, index_names))
    reasons = []
    for integral in (GroupedIntegral(effect_names, covers, index_names), GaussianIntegral(effect_names, covers)):
        try:
            marginal = _add_integral(kernel, integral)
            marginal.unconstrained()
        except UnsupportedStructureError as error:
            reasons.append(str(error))
        else:
            return marginal
    raise ModelError(f"{' '.join(reasons)} Integrate out fewer effects, or sample the kernel without ld.marginalize.")


def get_joint_kernel(kernel: Kernel) -> Kernel:
    """Return `kernel` with no parameter integrated out. It has the same data and the same normalizing constant."""
    for name in kernel.structure.integrals:
        _require_untempered(kernel, name)
    return kernel.without(*kernel.structure.integrals) if kernel.structure.integrals else kernel


def add_effect_draws(
    kernel: Kernel,
    draws: Mapping[str, np.ndarray],
    seed: int | Sequence[int] | np.random.SeedSequence | np.random.Generator | None,
) -> Mapping[str, np.ndarray]:
    """Return `draws`, shaped `(chains, draws, ...)`, with the integrated effects and the quantities derived from them.

    Each added draw is exact, conditional on the corresponding draw of the parameters.
    """
    return draw_marginalized(kernel, draws, seed)[0]


@in_float64
def draw_marginalized(
    kernel: Kernel,
    draws: Mapping[str, np.ndarray],
    seed: int | Sequence[int] | np.random.SeedSequence | np.random.Generator | None,
) -> tuple[Mapping[str, np.ndarray], np.ndarray | float]:
    """Return the result of `add_effect_draws`, and the sum of the log-densities that `draw_batch` gives."""
    if not (kernel := kernel.summed).structure.integrals:
        return draws, 0.0
    model = kernel.model
    batch_shape = next(iter(draws.values())).shape[:2]
    rng, effects, log_density = np.random.default_rng(seed), dict[str, np.ndarray](), np.zeros(batch_shape)
    key_data = rng.integers(2**32, size=(*batch_shape, 2), dtype=np.uint32)
    parameters = {name: np.asarray(draws[name], np.float64) for name in model.structure.parameters}
    for integral in model.structure.integrals.values():
        if isinstance(integral, HostSampledIntegral):
            batch, batch_log_density = integral.draw_batch(model, parameters, rng)
            effects, log_density = effects | dict(batch), log_density + batch_log_density
    if any(not name.startswith("_") for name in model.structure.marginalized_names - effects.keys()) or not effects:
        examples = {name: array[0, 0] for name, array in effects.items()}
        draw_values = model.stage_query(_draw_marginalized_values, model.example, examples, key_data[0, 0])
        effects |= map_draws(draw_values, (parameters, effects, key_data))
    return {**draws, **effects}, log_density


@in_float64
def estimate_marginalization_error(kernel: Kernel, points: np.ndarray) -> np.ndarray | None:
    """Bound the integrals' error in the log-density at unconstrained `points`, shaped `(n, dim)`.

    Returns an array shaped `(n,)`, or None if `kernel` has no integral.
    """
    if not kernel.structure.integrals:
        return None
    model = kernel.summed.model
    return map_draws(
        model.stage_query(_estimate_total_error, model.unconstrained_example, layout=model.layout), points[None]
    )[0]


def get_integral_name(effects: Sequence[str]) -> str:
    """Return the name of the term that integrates over `effects`."""
    return f"integral over {', '.join(effects)}"


def create_integral_term(integral: Marginalization[Model, Scope]) -> Term:
    """Return the term that replaces those that read the effects of `integral`."""
    return Term(get_integral_name(integral.effects), "likelihood", integral, raw=True, normalized=True)


def _add_integral(kernel: Kernel, integral: Marginalization[Model, Scope]) -> Kernel:
    return kernel + from_terms([create_integral_term(integral)])


def _estimate_total_error(scope: Scope, z: jax.Array, *, layout: ParameterLayout) -> jax.Array:
    scope.set_unconstrained(z, layout)
    integrals, weights = scope.structure.integrals, scope.inputs.weights
    return jnp.asarray(sum(weights.get(name, 1.0) * integrals[name].estimate_error(scope) for name in integrals))


def _draw_marginalized_values(
    scope: Scope, parameters: Mapping[str, jax.Array], drawn: Mapping[str, jax.Array], key_data: jax.Array
) -> dict[str, jax.Array]:
    scope.set_parameters(parameters)
    key = jax.random.wrap_key_data(key_data, impl="threefry2x32")
    effects = dict(drawn)
    for index, integral in enumerate(scope.structure.integrals.values()):
        if not drawn.keys() >= set(integral.effects):
            effects.update(integral.draw_effects(scope, jax.random.fold_in(key, index)))
    values = queries.get_reported_values(
        Scope(scope.structure.joint, scope.inputs, scope.verified), {**parameters, **effects}
    )
    return {name: value for name, value in values.items() if name in scope.structure.marginalized_names - drawn.keys()}


def _parse_names(value: object, argument_name: str) -> list[str]:
    names = list(value) if isinstance(value, list | tuple) else [value]
    if not names or not all(isinstance(name, str) for name in names):
        raise ModelError(
            f"{argument_name} must be given by name, as in ld.marginalize(kernel, 'b', groups='herd'); got {value!r}."
        )
    return list(dict.fromkeys(map(str, names)))


def _require_parameter(structure: Structure, name: str) -> None:
    if name in structure.derived:
        sources = [each for each in structure.parameters if each in structure.get_dependencies(structure.owners[name])]
        raise ModelError(f"{name!r} is derived. Integrate out a parameter that it depends on: {format_names(sources)}.")
    if name in structure.marginalized_names or name in structure.fixed:
        raise ModelError(f"{name!r} is already {'fixed' if name in structure.fixed else 'integrated out'}.")
    if name not in structure.parameters:
        raise ModelError(f"There is no parameter {name!r} to integrate out. {suggest_name(name, structure.parameters)}")


def _require_untempered(kernel: Kernel, term_name: str) -> None:
    if kernel.inputs.weights.get(term_name, 1) != 1:
        raise ModelError(
            f"The {term_name} is tempered as a whole, so it has no joint model. "
            "Temper the terms first, and call ld.marginalize on the result."
        )
