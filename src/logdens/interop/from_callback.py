"""NumPy and SciPy functions as differentiable parts of a term."""

import functools
import inspect
import math
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import CustomVJPPrimal, SymbolicZero
from jax.typing import ArrayLike

from logdens.core.aliases import PyTree
from logdens.core.errors import ModelError, format_names
from logdens.core.precision import has_tracer
from logdens.distributions.arguments import Shape, ShapeLike, as_shape
from logdens.interop.finite_differences import estimate_vjp
from logdens.model.failures import record_callback_failure

# A function of float64 and integer NumPy arrays that returns one float64 array.
type _HostFunction = Callable[[Sequence[np.ndarray]], np.ndarray]
# Given the arrays, a cotangent and the indices of some arrays: the gradient in each of those, or None if unavailable.
type _HostVjp = Callable[[Sequence[np.ndarray], np.ndarray, Sequence[int]], Sequence[np.ndarray] | None]

# Chains run on threads, and many of the compiled solvers that such functions call are not re-entrant.
_call_lock = threading.RLock()


def from_callback(
    fn: Callable[..., ArrayLike], gradient: Callable[..., PyTree] | None = None, *, shape: ShapeLike | None = None
) -> Callable[..., jax.Array]:
    """Wrap a NumPy or SciPy function for `log_likelihood`, `log_prior`, `derived`, or a call inside any term.

    `fn` receives float64 or integer NumPy arrays, one call at a time. It must be deterministic, and return `-inf` or
    NaN where it has no value. An `OverflowError` or a `LinAlgError` counts as NaN. Any other exception stops the
    algorithm, as the cause of a `ModelError`.

        ld.log_likelihood(ld.from_callback(lambda mu, y: scipy.stats.skewnorm.logpdf(y, 4, mu)))

    Args:
        fn: A function with named arguments that returns a real scalar or array.
        gradient: A function with the arguments of `fn` that returns its derivatives in the parameters: a dict by name,
            a tuple in the order of the arguments, or one array. Each is shaped like its argument, for the gradient of
            the sum of the result, or is a Jacobian shaped `(*result_shape, *argument_shape)`. By default, central
            differences take two calls of `fn` for each element of a parameter.
        shape: The shape of the result. By default it is found by calling `fn` on placeholder values.

    Returns:
        A function with the name and the arguments of `fn`, which supports `jit`, `vmap` and reverse-mode derivatives.

    Raises:
        ModelError: `fn` or `gradient` is not a function with named arguments.
    """
    try:
        signature = inspect.signature(fn)
    except (TypeError, ValueError) as error:
        raise ModelError(f"ld.from_callback takes a function with named arguments; got {fn!r}.") from error
    if gradient is not None and not callable(gradient):
        raise ModelError(f"gradient must be a function with the arguments of fn, or None; got {gradient!r}.")
    result_shape = None if shape is None else as_shape(shape, "from_callback's shape")

    @functools.wraps(fn)
    def call_function(*args: PyTree, **kwargs: PyTree) -> jax.Array:
        if not has_tracer((args, kwargs)):
            return fn(*args, **kwargs)  # type: ignore[return-value]
        bound = signature.bind(*args, **kwargs)
        call = _HostCall(fn, gradient, bound, result_shape)
        operands = [jnp.asarray(leaf) for leaf in jax.tree.leaves(dict(bound.arguments)) if has_tracer(leaf)]
        vjp = None if gradient is None else call.compute_vjp
        return _call_differentiable(call.compute_value, vjp, call.shape, operands, call)

    return call_function


class _HostCall:
    """One traced call of `fn`. Its methods take the values of the traced arguments; the others are kept."""

    def __init__(
        self,
        fn: Callable[..., ArrayLike],
        gradient: Callable[..., PyTree] | None,
        bound: inspect.BoundArguments,
        shape: Shape | None,
    ) -> None:
        self._fn, self._gradient, self._signature = fn, gradient, bound.signature
        self._label = f"The callback {getattr(fn, '__name__', type(fn).__name__)!r}"
        leaves, self._tree = jax.tree.flatten_with_path(dict(bound.arguments))
        traced = {index: pair for index, pair in enumerate(leaves) if isinstance(pair[1], jax.core.Tracer)}
        self._paths = {index: path for index, (path, _) in traced.items()}
        self._static_leaves = [None if index in traced else leaf for index, (_, leaf) in enumerate(leaves)]
        self.shape = self._infer_shape([leaf for _, leaf in traced.values()]) if shape is None else shape

    def compute_value(self, arrays: Sequence[np.ndarray]) -> np.ndarray:
        """Return the result of `fn`, checked."""
        try:
            value = self._convert_result(self._call_function(self._fn, arrays))
        except (OverflowError, np.linalg.LinAlgError):  # JAX's own functions return an infinity or NaN there.
            return np.full(self.shape, np.nan)
        if value.shape != self.shape:
            raise ModelError(
                f"{self._label} returned the shape {value.shape}, not {self.shape}. Pass shape={value.shape} to "
                "ld.from_callback; the shape must not depend on the parameters."
            )
        return value

    def compute_vjp(
        self, arrays: Sequence[np.ndarray], cotangent: np.ndarray, indices: Sequence[int]
    ) -> list[np.ndarray] | None:
        """Apply the user's gradient. The gradient of a sum gives nothing for a `cotangent` with unequal elements."""
        assert self._gradient is not None
        try:
            result = self._call_function(self._gradient, arrays)
        except (OverflowError, np.linalg.LinAlgError):
            return [np.full(arrays[index].shape, np.nan) for index in indices]
        paths = [list(self._paths.values())[index] for index in indices]
        by_path = dict(jax.tree.leaves_with_path(self._name_derivatives(result, paths), _is_number_list))
        products = []
        for index, path in zip(indices, paths, strict=True):
            name, shape = jax.tree_util.keystr(path, simple=True, separator="."), arrays[index].shape
            if path not in by_path:
                raise ModelError(f"{self._label} has a gradient that returns no derivative in {name!r}. Add it.")
            derivative = self._convert_result(by_path[path])
            if derivative.shape == self.shape + shape:
                products.append(np.tensordot(cotangent, derivative, cotangent.ndim))
            elif derivative.shape != shape:
                raise ModelError(
                    f"{self._label} has a gradient that returns the shape {derivative.shape} for {name!r}. It must be "
                    f"{shape}{f', or {self.shape + shape} for a Jacobian' if self.shape else ''}."
                )
            elif np.ptp(cotangent) == 0:
                products.append(cotangent.flat[0] * derivative)
            else:
                return None
        return products

    def create_error(self, error: Exception, arrays: Sequence[np.ndarray]) -> ModelError:
        """Return the error that reports an exception of the user's function at `arrays`."""
        if isinstance(error, ModelError):
            return ModelError(*error.args)
        with np.printoptions(precision=4, threshold=6, edgeitems=2):
            point = ", ".join(f"{name}={value}" for name, value in self._build_arguments(arrays).arguments.items())
        return ModelError(
            f"{self._label} raised {type(error).__name__}: {str(error).rstrip('.')}. Its arguments were {point}. "
            "Return -inf where it has no value, or declare domains that exclude such points."
        )

    def _name_derivatives(self, result: PyTree, paths: Sequence[jax.tree_util.KeyPath]) -> Mapping[str, PyTree]:
        """The result of the user's gradient by argument name."""
        required = {path[0].key for path in paths}
        all_names = list(self._signature.parameters)
        names = [name for name in all_names if name in required]
        if isinstance(result, Mapping) and (
            len(names) > 1 or names[0] in result or not result.keys().isdisjoint(all_names)
        ):
            return dict(result)
        if len(names) == 1 and not isinstance(result, tuple):
            return {names[0]: result}
        for candidates in (names, all_names):
            if isinstance(result, tuple | list | np.ndarray) and np.iterable(result) and len(result) == len(candidates):
                return dict(zip(candidates, result, strict=True))
        raise ModelError(
            f"{self._label} has a gradient whose result does not match the parameters {format_names(names)}. Return a "
            "dict with those keys."
        )

    def _build_arguments(self, arrays: Sequence[np.ndarray]) -> inspect.BoundArguments:
        # Copies, since the function may write to its arguments. A scalar is a NumPy scalar, which is hashable.
        supplied = {index: np.array(array)[()] for index, array in zip(self._paths, arrays, strict=False)}
        leaves = [supplied.get(index, leaf) for index, leaf in enumerate(self._static_leaves)]
        return inspect.BoundArguments(self._signature, jax.tree.unflatten(self._tree, leaves))

    def _call_function(self, function: Callable[..., Any], arrays: Sequence[np.ndarray]) -> Any:
        arguments = self._build_arguments(arrays)
        with _call_lock, np.errstate(all="ignore"):
            return function(*arguments.args, **arguments.kwargs)

    def _convert_result(self, result: object) -> np.ndarray:
        try:
            return np.asarray(result).astype(np.float64, casting="same_kind")
        except (TypeError, ValueError):
            raise ModelError(f"{self._label} must return real numbers; got {result!r:.80}.") from None

    def _infer_shape(self, operands: Sequence[jax.Array]) -> Shape:
        errors = []
        for integer in (1, 0):
            placeholders = [_create_placeholder(operand, integer) for operand in operands]
            try:
                with jax.core.eval_context():
                    result = self._call_function(self._fn, placeholders)
            except Exception as error:
                errors.append(error)
            else:
                return self._convert_result(result).shape
        raise ModelError(
            f"{self._label} raised {type(errors[0]).__name__}: {str(errors[0]).rstrip('.')}. It was called on "
            "placeholder values, to find the shape of its result. If only those cause this, pass shape= to "
            "ld.from_callback."
        ) from errors[0]


def _is_number_list(node: object) -> bool:
    return isinstance(node, list) and not any(isinstance(leaf, np.ndarray) for leaf in jax.tree.leaves(node))


def _create_placeholder(operand: jax.Array, integer: int) -> np.ndarray:
    """A value that most domains contain: increasing probabilities that sum to 1, or an identity matrix."""
    shape = operand.shape
    if not jnp.issubdtype(operand.dtype, jnp.floating):
        return np.full(shape, integer, operand.dtype)
    if len(shape) > 1 and shape[-1] == shape[-2]:
        return np.broadcast_to(np.eye(shape[-1]), shape)
    if math.prod(shape[-1:]) == 1:
        return np.full(shape, 0.5)
    increasing = np.random.default_rng(0).uniform(0.5, 1, shape).cumsum(-1)
    return increasing / increasing.sum(-1, keepdims=True)


def _call_differentiable(
    function: _HostFunction, vjp: _HostVjp | None, shape: Shape, operands: Sequence[jax.Array], call: _HostCall
) -> jax.Array:
    """Call `function` from a trace. Its derivative is another such call, so it has derivatives of every order."""

    @jax.custom_vjp
    def evaluate_callback(*arrays: jax.Array) -> jax.Array:
        return _call_host(function, shape, arrays, call)

    def run_forward(*primals: CustomVJPPrimal) -> tuple[jax.Array, PyTree]:
        arrays = [primal.value for primal in primals]
        # The indices are dict keys, so that they stay static.
        varied = [index for index, each in enumerate(primals) if each.perturbed and each.value.dtype.kind == "f"]
        return evaluate_callback(*arrays), (arrays, dict.fromkeys(varied))

    def run_backward(residuals: PyTree, cotangent: jax.Array) -> tuple[jax.Array | None, ...]:
        arrays, indices = residuals[0], list(residuals[1])
        if not indices or isinstance(cotangent, SymbolicZero):
            return (None,) * len(arrays)
        sizes = [arrays[index].size for index in indices]
        compute_flat_vjp = functools.partial(_compute_flat_vjp, function, vjp, indices)
        flat = _call_differentiable(compute_flat_vjp, None, (sum(sizes),), [*arrays, cotangent], call)
        parts = dict(zip(indices, jnp.split(flat, np.cumsum(sizes[:-1], dtype=int)), strict=True))
        return tuple(
            parts[index].reshape(array.shape).astype(array.dtype) if index in parts else None
            for index, array in enumerate(arrays)
        )

    evaluate_callback.defvjp(run_forward, run_backward, symbolic_zeros=True)
    return evaluate_callback(*operands)


def _compute_flat_vjp(
    function: _HostFunction, vjp: _HostVjp | None, indices: Sequence[int], operands: Sequence[np.ndarray]
) -> np.ndarray:
    """The gradients in the arrays at `indices`, concatenated. The last of `operands` is the cotangent."""
    *arrays, cotangent = operands
    if vjp is None or (gradients := vjp(arrays, cotangent, indices)) is None:
        value = function(arrays)

        def evaluate_with_array(index: int, array: np.ndarray) -> np.ndarray:
            return function([*arrays[:index], array, *arrays[index + 1 :]])

        gradients = [
            estimate_vjp(functools.partial(evaluate_with_array, i), arrays[i], value, cotangent) for i in indices
        ]
    return np.concatenate([np.ravel(gradient) for gradient in gradients])


def _call_host(function: _HostFunction, shape: Shape, operands: Sequence[jax.Array], call: _HostCall) -> jax.Array:
    """One callback for a whole `vmap` batch, whose axes lead each operand's own."""
    shapes, dtype = [operand.shape for operand in operands], jax.dtypes.canonicalize_dtype(np.float64)

    def evaluate_batch(*batches: jax.Array) -> np.ndarray:
        arrays = [np.asarray(batch, np.float64 if batch.dtype.kind == "f" else None) for batch in batches]
        pairs = list(zip(arrays, shapes, strict=True))
        batch_shape = np.broadcast_shapes(*(array.shape[: array.ndim - len(own)] for array, own in pairs))
        arrays = [np.broadcast_to(array, batch_shape + own) for array, own in pairs]
        results = np.full(batch_shape + shape, np.nan)
        for index in np.ndindex(batch_shape):
            point = [array[*index, ...] for array in arrays]
            try:
                with np.errstate(all="ignore"):
                    results[index] = function(point)
            except Exception as error:
                # A diverging trajectory reaches infinite parameters, which SciPy rejects.
                if all(np.isfinite(array).all() for array in point):
                    raise record_callback_failure(call.create_error(error, point)) from error
        return results.astype(dtype)

    return jax.pure_callback(evaluate_batch, jax.ShapeDtypeStruct(shape, dtype), *operands, vmap_method="expand_dims")
