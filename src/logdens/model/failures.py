"""Errors for the exceptions that JAX raises while it differentiates or runs a model. Nothing here runs before one."""

import collections
import contextlib
from collections.abc import Callable, Iterator, Mapping

import jax
import jax.numpy as jnp

from logdens.core.errors import LogdensError, ModelError
from logdens.core.precision import in_float64
from logdens.model.bound import Model
from logdens.model.functions import find_tracers
from logdens.model.scope import Scope

# XLA keeps only the text of an exception in a callback. Each chain's thread may add one.
_callback_failures: collections.deque[ModelError] = collections.deque(maxlen=16)


def record_callback_failure(error: ModelError) -> ModelError:
    """Keep `error`, which a host callback is about to raise, for `annotate_failures`. Returns `error`."""
    _callback_failures.append(error)
    return error


@contextlib.contextmanager
def annotate_failures(get_model: Callable[[], Model]) -> Iterator[None]:
    """Restore the error of a host callback, and name the term of the model that JAX cannot differentiate."""
    try:
        yield
    except (NotImplementedError, TypeError, ValueError, jax.errors.JaxRuntimeError) as error:
        for failure in reversed(list(_callback_failures)):
            if str(failure) in str(error):
                raise ModelError(*failure.args) from failure.__cause__
        if explanation := _explain_derivative_error(get_model, error):
            raise explanation from error
        raise


@in_float64
def _explain_derivative_error(get_model: Callable[[], Model], error: Exception) -> ModelError | None:
    """The error for the first term whose gradient raises the same message as `error`."""
    message = _get_first_line(error)
    try:
        model = get_model().joint
    except LogdensError:
        return None
    structure = model.structure
    # A derived quantity comes first, since the terms that read it fail with it.
    for term in [*(structure.terms[name] for name in structure.derived), *structure.summands]:
        function = model.stage_query(_sum_term_values, model.example, name=term.name)
        try:
            jax.eval_shape(jax.grad(function.__call__), model.example)
        except Exception as term_error:
            if _get_first_line(term_error) == message:
                return ModelError(
                    f"JAX cannot differentiate the {term.label}: {message}. Rewrite it with differentiable functions, "
                    "as with lax.scan in place of while_loop, or wrap a NumPy version in ld.from_callback, which uses "
                    "finite differences."
                )
    return None


def _get_first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0].partition(". ")[0].rstrip(".")


def _sum_term_values(scope: Scope, parameters: Mapping[str, jax.Array], *, name: str) -> jax.Array:
    term = scope.set_parameters(parameters).structure.terms[name]
    values = find_tracers(scope.get_value(name)) if term.kind == "derived" else [scope.compute_total(term)]
    return sum((value.astype(float).sum() for value in values), jnp.zeros(()))
