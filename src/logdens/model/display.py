"""The table that a kernel's `repr` shows."""

from collections.abc import Callable, Mapping

import jax
import numpy as np
from numpyro.distributions import Distribution

from logdens.core.errors import LogdensError
from logdens.core.precision import float64_scope, has_tracer
from logdens.core.tables import Table, format_count
from logdens.distributions.base import convert_distribution
from logdens.distributions.named_axes import NamedExpansion
from logdens.distributions.scoring import get_family_name
from logdens.model import lowering
from logdens.model.array_types import DataValue
from logdens.model.binding import get_all_data
from logdens.model.bound import Model
from logdens.model.fixed_elements import format_element
from logdens.model.functions import FixedDistribution, UserFunction
from logdens.model.levels import Levels
from logdens.model.scope import Inputs
from logdens.model.structure import Structure
from logdens.model.terms import Term
from logdens.model.wrapped_functions import remove_trees, unwrap_function

_MAX_CAPTURED_SCALARS = 8


def describe_kernel(
    structure: Structure, inputs: Inputs, levels: Mapping[str, Levels], get_model: Callable[[], Model]
) -> Table:
    """One row for each term. A kernel that cannot be used yet is shown too, with the reason."""
    data = get_all_data(inputs)
    notes = []
    if data:
        notes.append("data: " + ", ".join(_format_data(name, value, levels.get(name)) for name, value in data.items()))
    notes += filter(None, (_describe_captured_scalars(term, structure, data) for term in structure.terms.values()))
    model, paths = None, {}
    try:
        if all(hasattr(leaf, "dtype") for leaf in jax.tree.leaves(inputs)):
            with float64_scope():
                model = get_model()
                structure, paths = model.structure, lowering.get_computation_paths(model)
    except LogdensError as error:
        notes.append(f"not ready: {error}")
    rows = []
    for term in structure.terms.values():
        if term.kind == "derived":
            rows.append([f"{term.name} = {_format_call('f', term)}", "derived", ""])
        elif term.integral:
            rows.append(
                [term.name, _format_role(term, inputs, model), term.integral.describe_method(model) if model else ""]
            )
        elif term in structure.get_dependent_terms(structure.marginalized_names):
            joint = model and model.joint
            rows.append(
                [_format_statement(term, inputs, joint), _format_role(term, inputs, joint), "inside the integral"]
            )
        elif term in structure.summands:
            rows.append(
                [_format_statement(term, inputs, model), _format_role(term, inputs, model), paths.get(term.name, "")]
            )
    for name, value in inputs.fixed.items():
        indices = structure.owners[name].fixed_elements.get(name)
        pairs = (
            zip((format_element(name, index) for index in indices), value, strict=True) if indices else [(name, value)]
        )
        rows += [[f"{element} = {_format_number(each)}", "fixed", ""] for element, each in pairs]
    title = f"Kernel of {format_count(len(structure.parameters), 'parameter')}"
    title += f" in {format_count(model.dim, 'dimension')}" if model else ""
    return Table(["term", "role", "path" if paths else ""], rows, title=title, notes=notes)


def _describe_captured_scalars(term: Term, structure: Structure, data: Mapping[str, DataValue]) -> str:
    if not isinstance(function := unwrap_function(term.function), UserFunction):
        return ""
    # A default argument is unused where data or a parameter has its name.
    pairs = zip(function.names, remove_trees(term.function).names, strict=True)
    overridden = {own for own, name in pairs if name in data or name in structure.owners} & function.optional
    scalars = function.snapshot.scalars
    formatted = [f"{path} = {_format_number(value)}" for path, value in scalars.items() if path not in overridden]
    if len(formatted) > _MAX_CAPTURED_SCALARS:
        formatted[_MAX_CAPTURED_SCALARS:] = ["..."]
    return f"{term.name} captures: {', '.join(formatted)}" if formatted else ""


def _format_shape(name: str, shape: tuple[int, ...]) -> str:
    return f"{name}[{', '.join(map(str, shape))}]" if shape else name


def _format_number(value: object) -> str:
    shape = getattr(value, "shape", ())
    if shape or has_tracer(value) or not isinstance(value, int | float | np.generic | np.ndarray | jax.Array):
        return _format_shape("array", shape)
    return f"{float(value):g}"


def _format_data(name: str, value: DataValue, labels: Levels | None) -> str:
    shape = getattr(value, "shape", ())
    formatted = _format_shape(name, shape) if shape else f"{name} = {_format_number(value)}"
    return formatted if labels is None else f"{formatted} ({format_count(len(labels), 'level')})"


def _format_call(function: str, term: Term) -> str:
    names, declared = remove_trees(term.function).names, unwrap_function(term.function)
    if (arguments := getattr(declared, "shown_arguments", None)) is not None:
        renamed = dict(zip(declared.names, names, strict=True))
        names = tuple(_format_argument(argument, renamed) for argument in arguments)
    return f"{function}({', '.join(names)})"


def _format_argument(argument: object, names: Mapping[str, str]) -> str:
    """A constant, a name, or a function of a list of names. `names` maps each to its name in the kernel."""
    if isinstance(argument, list):
        return f"f({', '.join(names[name] for name in argument)})"
    return names[argument] if isinstance(argument, str) else _format_number(argument)


def _format_statement(term: Term, inputs: Inputs, model: Model | None) -> str:
    shapes = {name: getattr(value, "shape", ()) for name, value in inputs.data.items()}
    shapes |= model.layout.shapes if model else {}
    if term.raw:
        declared = (f"{name} in {domain!r}" for name, domain in term.domains.items())
        return ", ".join([f"{term.name}: {_format_call('f', term)}", *declared])
    if isinstance(unwrap_function(term.function), FixedDistribution):
        result = term.function({}, inputs.constants[term.name])
        distribution = _format_distribution(
            convert_distribution(result.base if isinstance(result, NamedExpansion) else result)
        )
    else:
        distribution = _format_call(str(model.term_metadata[term.name].family) if model else "f", term)
    return f"{_format_shape(term.name, shapes.get(term.name, ()))} ~ {distribution}"


def _format_distribution(distribution: Distribution) -> str:
    """`Normal(0, 5)`, with the arguments of the innermost family."""
    inner = distribution
    while not inner.arg_constraints and hasattr(inner, "base_dist"):
        inner = inner.base_dist
    values = [getattr(inner, name, None) for name in inner.arg_constraints if name in vars(inner)]
    return (
        f"{get_family_name(distribution)}({', '.join(_format_number(value) for value in values if value is not None)})"
    )


def _format_role(term: Term, inputs: Inputs, model: Model | None) -> str:
    qualifiers = [
        term.kind,
        *([f"times {_format_number(inputs.weights[term.name])}"] if term.name in inputs.weights else []),
    ]
    if (term.raw and not term.normalized) or (
        model and not (model.term_metadata[term.name].constant_known and model.term_metadata[term.name].proper)
    ):
        qualifiers.append("unnormalized")
    return ", ".join(qualifiers)
