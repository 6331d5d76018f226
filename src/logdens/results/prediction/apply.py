"""A user's function of one draw, evaluated at new data."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from logdens.core.aliases import PyTree
from logdens.core.errors import DataError, ModelError
from logdens.core.options import create_generator
from logdens.core.precision import in_float64
from logdens.marginalization.marginalize import add_effect_draws
from logdens.model.array_types import Array
from logdens.model.binding import build_inputs, declare_trees
from logdens.model.draws import Draws, validate_draws
from logdens.model.frames import read_table
from logdens.model.kernel import Kernel
from logdens.model.named_arguments import list_defined_names, require_defined, stage_by_name, wrap_by_name
from logdens.model.scope import Scope
from logdens.model.structure import Structure
from logdens.model.terms import Term
from logdens.results.prediction.new_data import bind_new_data
from logdens.results.prediction.placeholders import find_upstream
from logdens.results.prediction.simulation import build_simulation

_CALLER = "fit.apply"
_ARGUMENTS = "_arguments of fit.apply"


class _Selection:
    """The function of a term that reads `names`. It returns the value of the first if `returns_value`."""

    optional: frozenset[str] = frozenset()

    def __init__(self, names: Sequence[str], returns_value: bool = False) -> None:
        self.names, self._returns_value = tuple(names), returns_value

    def __call__(self, arguments: Mapping[str, Any], constants: Sequence[Array]) -> Any:
        return arguments[self.names[0]] if self._returns_value else ()


@in_float64
def apply_at_data(
    function: Callable[..., PyTree], draws: Draws, kernel: Kernel | None, data: object, seed: int | None
) -> PyTree:
    """`function` at every one of `draws`, a `Fit` of `kernel`, with the model's quantities as `simulate` gives them."""
    if kernel is None:
        raise DataError("fit.apply(data=) needs the kernel that was sampled. Pass it, as in ld.load(path, kernel).")
    rng, table = create_generator(seed), read_table(data)
    joint = replace(kernel, structure=kernel.structure.joint) if kernel.structure.integrals else kernel
    defined_names = list_defined_names(joint.model, [name for name in table if isinstance(name, str)])
    wrapped = wrap_by_name(function, _CALLER, defined_names, joint.structure.trees)
    require_defined(wrapped, _CALLER, defined_names, joint.structure.trees)
    names = tuple(name for name in wrapped.names if name in defined_names)
    structure = _add_arguments(joint.structure, names)
    if isinstance(data, Mapping):  # The function may take a tree that the model does not have.
        extras = {name: data[name] for name in names if name in data and name not in joint.structure.bindable_names}
        structure = declare_trees(structure, extras)[0]
    needed = find_upstream(structure, _ARGUMENTS, through_likelihoods=False)
    bound = bind_new_data(replace(joint, structure=structure), draws, data, (), structure.data_names - needed)
    _require_known_levels(bound.new, joint)
    # Only a reported quantity is computed with the training statistics, so private ones get a public alias.
    private = [name for name in names if name.startswith("_") and name in structure.derived]
    aliases = {name: f"copy of {name}" for name in private if find_upstream(structure, name) & bound.offered}
    for name in aliases:
        if not joint.model.trace_query(_list_array_value, joint.model.example, name=name).shapes:
            raise ModelError(
                f"{name!r} is not an array, so fit.apply cannot evaluate it at new data. Build it in the function."
            )
    old, new = (_select_terms(each, needed, aliases) for each in (bound.old, bound.new))
    simulation = build_simulation(replace(bound, old=old, new=new), draws, ())
    if any(name not in draws for name in simulation.kept_shapes):
        draws = add_effect_draws(kernel, validate_draws(draws, kernel.parameters), rng)
    kept = validate_draws(draws, simulation.kept_shapes) if simulation.kept_shapes else {}
    staged = stage_by_name(function, _CALLER, simulation.model, simulation.function.shapes[0], aliases=aliases)
    return simulation.compose_function(staged).evaluate_draws(kept, next(iter(draws.values())).shape[:2], rng)


def _add_arguments(structure: Structure, names: tuple[str, ...]) -> Structure:
    """The structure with a term that reads `names`, so that data among them can be bound."""

    def build_structure() -> Structure:
        term = Term(_ARGUMENTS, "derived", _Selection(names))
        return Structure([*structure.terms.values(), term], structure.fixed, structure.trees)

    return structure.traces.get((_add_arguments, names), build_structure)


def _require_known_levels(new: Kernel, sampled: Kernel) -> None:
    for name in new._levels.keys() - sampled.structure.bindable_names:
        raise DataError(
            f"Data {name!r} are labels that the model does not have, so their codes match no parameter. Give them the "
            "name of the model's column, or convert them to numbers."
        )


def _list_array_value(scope: Scope, parameters: Mapping[str, jax.Array], *, name: str) -> list[jax.Array]:
    """A list with one element if the quantity `name` is an array, and otherwise an empty one."""
    value = scope.set_parameters(parameters).get_value(name)
    return [jnp.asarray(value)] if isinstance(value, jax.Array | np.ndarray) else []


def _select_terms(kernel: Kernel, names: Collection[str], aliases: Mapping[str, str]) -> Kernel:
    """The priors, derived quantities and data of `kernel` that define `names`, and the derived `aliases` of some."""
    full = kernel.structure

    def build_structure() -> Structure:
        terms = [term for term in full.terms.values() if any(name in names for name in term.defines)]
        terms += [Term(alias, "derived", _Selection([name], True)) for name, alias in aliases.items()]
        return Structure([*terms, full.terms[_ARGUMENTS]], full.fixed, full.trees)

    structure, columns = full.traces.get((_select_terms, *aliases), build_structure), kernel._copy_columns()
    # The levels are kept, since a column that no remaining term reads may still size an axis.
    columns.data = {name: value for name, value in columns.data.items() if name in structure.bindable_names}
    columns.sources = {name: source for name, source in columns.sources.items() if name in columns.data}
    fixed = {name: value for name, value in kernel.inputs.fixed.items() if name in structure.owners}
    inputs = build_inputs(structure, replace(kernel.inputs, fixed=fixed), columns)
    return Kernel(structure, inputs, columns.levels, columns.sources)
