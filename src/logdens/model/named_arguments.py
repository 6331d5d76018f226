"""A user's function of one point of a posterior, whose arguments are resolved by name like those of a term."""

import keyword
import re
from collections.abc import Callable, Collection, Mapping

import jax
import jax.numpy as jnp

from logdens.core.aliases import PyTree
from logdens.core.errors import LogdensError, ModelError, format_names, suggest_name
from logdens.model.bound import Model
from logdens.model.error_messages import explain_failure
from logdens.model.functions import Function, UserFunction
from logdens.model.label_array import forbid_text_comparison
from logdens.model.label_audit import check_function_labels
from logdens.model.scope import Inputs, Scope
from logdens.model.terms import Term
from logdens.model.trees import Trees
from logdens.model.wrapped_functions import RenamedFunction, bind_trees
from logdens.tracing.indices import find_index_uses
from logdens.tracing.jaxprs import extract_jaxpr, find_descendants
from logdens.tracing.one_shot import OneShotProgram
from logdens.tracing.staging import Staged, stage_function


def wrap_by_name(function: Callable[..., PyTree], caller: str, names: Collection[str], trees: Trees) -> Function:
    """`function`, with its arguments resolved among `names` and `trees`.

    An argument selects a name that is no identifier by `_` in place of each other character: `a_b` selects `"a/b"`.
    """
    wrapped, aliases = UserFunction(function, caller), {}
    for argument in wrapped.names:
        if argument not in names and argument not in trees:
            matches = sorted(name for name in (*names, *trees) if to_identifier(name) == argument)
            if len(matches) > 1:
                raise ModelError(
                    f"The function given to {caller} takes the argument {argument!r}, which could be any of "
                    f"{format_names(matches)}. Rename one with kernel.rename."
                )
            if matches:
                aliases[argument] = matches[0]
    return bind_trees(RenamedFunction(wrapped, aliases), trees)


def to_identifier(name: str) -> str:
    """`name` as a Python identifier: `"a/b"` is `a_b`, `"2x"` is `_2x`, and `"lambda"` is `lambda_`."""
    return re.sub(r"\W|^(?=\d)", "_", name) + "_" * keyword.iskeyword(name)


def list_defined_names(model: Model | None, point: Collection[str]) -> set[str]:
    """The names that a function of `point`, and of `model` if there is one, may take as arguments."""
    if model is None:
        return set(point)
    return {*point, *model.structure.owners, *model.inputs.data, *dict(model.inputs.integers)}


def require_defined(function: Function, caller: str, names: Collection[str], trees: Trees) -> None:
    """Raise a `ModelError` unless each argument of `function` is among `names` or has a default."""
    for name in function.names:
        if name not in names and name not in function.optional:
            raise ModelError(
                f"The function given to {caller} takes the argument {name!r}, which is unknown. "
                f"{suggest_name(name, map(to_identifier, [*names, *trees]))}"
            )


def stage_by_name(
    function: Callable[..., PyTree],
    caller: str,
    model: Model | None,
    point: Mapping[str, PyTree],
    trees: Trees | None = None,
    aliases: Mapping[str, str] | None = None,
) -> Staged:
    """Stage `function` for a dict shaped like `point`. Its other arguments come from `model`, if there is one.

    `trees` describes trees whose leaves are in `point`, beside those of `model`. `aliases` maps the name of an argument
    to the name that holds its value.
    """
    defined_names = list_defined_names(model, point)
    trees = {**(trees or {}), **({} if model is None else model.structure.trees)}
    wrapped = wrap_by_name(function, caller, defined_names, trees)
    require_defined(wrapped, caller, defined_names, trees)
    term = Term(caller, "derived", RenamedFunction(wrapped, aliases) if aliases else wrapped)
    requested = [name for name in term.function.names if name in defined_names]

    def evaluate_at_point(inputs: Inputs, point: dict[str, PyTree]) -> PyTree:
        scope = None if model is None else Scope(model.structure, inputs, model.verified).set_parameters(point)
        arguments = {name: point[name] if scope is None else scope.get_argument(name) for name in requested}
        try:
            with forbid_text_comparison():
                result = term.function(arguments, ())
            if result is None:
                raise TypeError("it returns None, not an array")
            return jax.tree.map(jnp.asarray, result, is_leaf=lambda node: isinstance(node, list))
        except LogdensError as error:
            raise type(error)(f"In the function given to {caller}: {error}") from error
        except Exception as error:
            raise explain_failure(term, error, arguments, () if model is None else model.inputs.data) from error

    inputs = None if model is None else model.resident_inputs
    staged = stage_function(evaluate_at_point, inputs, dict(point)).bind(inputs)
    # A model's masked rows may hold any index, so with a mask only the function's own constants are checked.
    has_mask = model is not None and any(metadata.masked for metadata in model.term_metadata.values())
    _require_in_range(staged, caller, len(staged.arrays) - has_mask * len(jax.tree.leaves(inputs)))
    if model is not None and model.levels:
        check_function_labels(model, staged, caller)
    return staged


def _require_in_range(staged: Staged, caller: str, constant_count: int) -> None:
    """JAX clamps an index that is out of range. Check those that only the first `constant_count` arrays set."""
    jaxpr = staged.code.jaxpr
    parameter_dependents = find_descendants(jaxpr.eqns, jaxpr.invars[constant_count:])
    uses = [use for use in find_index_uses(jaxpr, parameter_dependents) if not use.wraps]
    if not uses:
        return
    operands = extract_jaxpr(jaxpr.eqns, jaxpr.invars[:constant_count], [atom for use in uses for atom in use.operands])

    def flag_out_of_range(*arrays: jax.Array) -> list[jax.Array]:
        values = iter(jax.core.eval_jaxpr(operands, (), *arrays))
        indices = [use.read(*(next(values) for _ in use.operands)) for use in uses]
        return [jnp.any((index < 0) | (index >= use.size)) for index, use in zip(indices, uses, strict=True)]

    arrays = staged.arrays[:constant_count]
    for use, is_out_of_range in zip(
        uses, _run_staged(stage_function(flag_out_of_range, *arrays).bind(arrays)), strict=True
    ):
        if is_out_of_range:
            raise ModelError(
                f"The function given to {caller} indexes beyond an axis of length {use.size}. "
                f"Indices run from 0 to {use.size - 1}."
            )


@OneShotProgram
def _run_staged(function: Staged) -> list[jax.Array]:
    return function()
