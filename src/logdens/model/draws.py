"""Draws from any sampler as validated arrays, and functions evaluated at every draw in bounded memory."""

import math
from collections.abc import Collection, Iterator, Mapping
from typing import Any, Protocol

import jax
import numpy as np
import numpy.typing as npt

from logdens.core.aliases import PyTree
from logdens.core.cache import program
from logdens.core.errors import DataError, suggest_name
from logdens.core.jaxpr_size import measure_jaxpr
from logdens.core.resources import require_memory
from logdens.model.parameter_layout import get_element_names
from logdens.model.target import Target
from logdens.model.trees import TreeSpec, flatten_values, is_array_tree, split_array_tree
from logdens.tracing.staging import Staged


class PosteriorContainer(Protocol):
    """An ArviZ result, whose `posterior` group holds the draws."""

    @property
    def posterior(self) -> object: ...


# Arrays shaped `(chains, draws, ...)` by name, and the forms in which a user may pass them.
type Draws = Mapping[str, np.ndarray]
type DrawsLike = Mapping[str, npt.ArrayLike] | PosteriorContainer

# The most numbers in one intermediate array of a chunk: 4 MB, which stays in a CPU's cache.
CHUNK_ELEMENTS = 2**19
# Small functions run in chunks of this size whatever the number of draws, so that one program serves every fit.
MAX_CHUNK = 1024
# The probability that `require_chain_axis` rejects the draws of independent, stationary chains.
CHAIN_AXIS_FALSE_ALARM_RATE = 1e-6

_LAYOUT_HINT = (
    "Draws are shaped (chains, draws, ...): for one chain or independent draws add an axis with [None], and in NumPyro "
    "use get_samples(group_by_chain=True)."
)


def get_parameter_shapes(target: Target) -> dict[str, tuple[int, ...]]:
    """The constrained shape of each parameter, in the order of the flat vector."""
    return target.layout.shapes


def get_draws_mapping(draws: object) -> Mapping[str, Any]:
    """The draws by name in a `Fit`, a dict, or an ArviZ result. A tree of draws is replaced by its leaves."""
    return split_draws(draws)[0]


def split_draws(draws: object, leaf_names: Collection[str] = ()) -> tuple[Mapping[str, Any], dict[str, TreeSpec]]:
    """Like `get_draws_mapping`, with the spec of each tree that has no leaf among `leaf_names`.

    Only `leaf_names` can show that a list of arrays of one shape is a tree, and not a list of chains.
    """
    draws = getattr(draws, "posterior", draws)
    draws = getattr(draws, "data_vars", draws)
    if not isinstance(draws, Mapping):
        raise DataError(
            f"Expected a Fit or a mapping from names to draws, but got a {type(draws).__name__}. {_LAYOUT_HINT}"
        )
    trees = dict(getattr(draws, "trees", {}))
    if (flat := flatten_values(draws, leaf_names)) is not draws:  # A tree's other leaves are its constants.
        draws = {name: value for name, value in flat.items() if name in leaf_names or name in draws}
    if any(map(_is_tree_of_draws, draws.values())):
        nested, draws = draws, dict[str, Any]()
        for name, value in nested.items():
            if _is_tree_of_draws(value):
                leaves, trees[name] = split_array_tree(name, value)
                draws.update(leaves)
            else:
                draws[name] = value
    for name, array in draws.items():
        dims = tuple(getattr(array, "dims", ()))
        if dims[:2] != ("chain", "draw") and not {"chain", "draw", "sample"}.isdisjoint(dims):
            raise DataError(
                f"The draws of {name!r} have the dimensions {dims}, not ('chain', 'draw', ...). {_LAYOUT_HINT}"
            )
    return draws, trees


def _is_tree_of_draws(value: object) -> bool:
    """Arrays of different lengths in a list are taken to be chains, which is an error."""
    is_chain_list = type(value) is list and all(hasattr(each, "shape") and each.ndim < 2 for each in value)
    return is_array_tree(value) and not is_chain_list


def validate_draws(
    draws: DrawsLike, shapes: Mapping[str, tuple[int, ...] | None] | None = None
) -> dict[str, np.ndarray]:
    """Finite float64 arrays shaped `(chains, draws, *shape)`: those named in `shapes`, or all that `draws` holds."""
    mapping = split_draws(draws, shapes or ())[0]
    arrays = {}
    for name in mapping if shapes is None else shapes:
        if name not in mapping:
            raise DataError(f"The draws hold no {name!r}. {suggest_name(name, map(str, mapping))}")
        arrays[name] = _convert_array(name, mapping[name], None if shapes is None else shapes[name])
    require_aligned(arrays)
    return arrays


def require_aligned(arrays: Draws) -> None:
    """Raise unless there are arrays, and they all begin with the same two axes, neither of them empty."""
    if not arrays:
        raise DataError("There are no quantities to take draws of.")
    first = next(iter(arrays))
    for name, array in arrays.items():
        if array.ndim < 2 or 0 in array.shape[:2]:
            raise DataError(f"The draws of {name!r} have shape {array.shape}. {_LAYOUT_HINT}")
        if array.shape[:2] != arrays[first].shape[:2]:
            sizes = f"{name!r} has {array.shape[:2]} chains and draws, but {first!r} has {arrays[first].shape[:2]}"
            raise DataError(f"{sizes}. {_LAYOUT_HINT}")


def require_shape(name: str, array: np.ndarray, shape: tuple[int, ...] | None) -> None:
    """Raise unless `array` is shaped `(chains, draws, *shape)`. A `shape` of None stands for any."""
    if array.ndim < 2 or (shape is not None and array.shape[2:] != shape):
        expected = ", ".join(["chains", "draws", *map(str, ["..."] if shape is None else shape)])
        raise DataError(f"The draws of {name!r} have shape {array.shape}, not ({expected}). {_LAYOUT_HINT}")


def require_chain_axis(arrays: Draws) -> None:
    """Raise if aligned `arrays` of unknown shapes are `(draws, elements, ...)` and not `(chains, draws, ...)`.

    Chains have the same distribution at every index of the second axis, and the elements of a vector in general do not.
    Hoeffding's inequality bounds how far the fraction of independent chains below a quartile can deviate by chance.
    """
    chain_count, draw_count = next(iter(arrays.values())).shape[:2]
    quartiles = 0.25, 0.5, 0.75
    test_count = len(quartiles) * draw_count * len(arrays)
    max_deviation = math.sqrt(math.log(2 * test_count / CHAIN_AXIS_FALSE_ALARM_RATE) / (2 * chain_count))
    for name, array in arrays.items():
        if max_deviation >= 1 or not array.size or array.dtype.kind not in "biuf":
            continue
        # The last element, since the first of a triangular factor is often constant.
        values = flatten_elements(array)[..., -1].astype(np.float64)
        is_below = values <= np.quantile(values, quartiles, method="lower")[:, None, None]
        fractions = is_below.mean(axis=1)
        if np.abs(fractions - fractions.mean(axis=1, keepdims=True)).max() > max_deviation:
            raise DataError(
                f"The draws of {name!r} have shape {array.shape} and their distribution varies along axis 1, so they "
                f"seem to be {chain_count:,} draws of an array, without a chain axis. {_LAYOUT_HINT} If they are "
                f"{chain_count:,} chains, these have not converged; pass chains={chain_count} to diagnose them."
            )


def _convert_array(name: str, values: npt.ArrayLike, shape: tuple[int, ...] | None) -> np.ndarray:
    try:
        array = np.ma.filled(np.asanyarray(values).astype(np.float64, casting="same_kind", copy=False), np.nan)
    except (TypeError, ValueError) as error:
        raise DataError(f"The draws of {name!r} are not a rectangular array of real numbers. {_LAYOUT_HINT}") from error
    require_shape(name, array, shape)
    is_finite = np.isfinite(array)
    if not is_finite.all():
        chain, draw, *_ = index = np.unravel_index(is_finite.argmin(), array.shape)
        raise DataError(f"{name!r} is {array[index]} at chain {chain}, draw {draw}. Draws must be finite.")
    return array


def pool_chains(draws: Draws) -> dict[str, np.ndarray]:
    """Join the chains: `(chains, draws, ...)` becomes `(chains * draws, ...)`."""
    return {name: array.reshape(math.prod(array.shape[:2]), *array.shape[2:]) for name, array in draws.items()}


def flatten_elements(array: np.ndarray) -> np.ndarray:
    """A view of `(chains, draws, ...)` as `(chains, draws, elements)`."""
    return array.reshape(*array.shape[:2], math.prod(array.shape[2:]))


def stack_scalars(draws: Draws) -> tuple[list[str], np.ndarray]:
    """The name of every scalar in `draws`, and their values shaped `(chains, draws, scalars)`."""
    names = [label for name, array in draws.items() for label in get_element_names(name, array.shape[2:])]
    return names, np.concatenate([flatten_elements(array) for array in draws.values()], axis=2, dtype=np.float64)


def evaluate_chunks(function: Staged, points: PyTree) -> Iterator[tuple[slice, PyTree]]:
    """Evaluate `function` along the leading axis of the pytree `points`, and yield each chunk's slice and result."""
    count = len(jax.tree.leaves(points)[0])
    size = min(MAX_CHUNK, max(1, CHUNK_ELEMENTS // measure_jaxpr(function.code.jaxpr).max_array_size))
    function = jax.device_put(function)
    for start in range(0, count, size):
        span = slice(start, min(start + size, count))
        # The last chunk repeats its last point, so that every chunk has one shape.
        rows = np.minimum(np.arange(start, start + size), count - 1)
        result = _evaluate_batch(function, jax.tree.map(lambda leaf, rows=rows: leaf[rows], points))
        yield span, jax.tree.map(lambda leaf, length=span.stop - start: np.asarray(leaf)[:length], result)


def map_draws(function: Staged, draws: PyTree, memory_advice: str = "Use fewer draws or fewer rows.") -> PyTree:
    """Evaluate `function` at every draw of a pytree of `(chains, draws, ...)` arrays, with little memory beyond the
    result, whose leaves are NumPy arrays shaped `(chains, draws, ...)`. Call it at the precision of the trace.

    Raises `MemoryLimitError`, with `memory_advice`, if the result exceeds the host's memory.
    """
    leading = jax.tree.leaves(draws)[0].shape[:2]
    count = math.prod(leading)
    avals = jax.tree.leaves(function.shapes)
    subject = f"{count:,} draws of {sum(aval.size for aval in avals):,} values"
    require_memory(count * sum(aval.size * aval.dtype.itemsize for aval in avals), subject, memory_advice)
    points = jax.tree.map(lambda leaf: leaf.reshape(count, *leaf.shape[2:]), draws)
    results = jax.tree.map(lambda aval: np.empty((count, *aval.shape), aval.dtype), function.shapes)
    for span, chunk in evaluate_chunks(function, points):
        for output, part in zip(jax.tree.leaves(results), jax.tree.leaves(chunk), strict=True):
            output[span] = part
    return jax.tree.map(lambda output: output.reshape(*leading, *output.shape[1:]), results)


@program
def _evaluate_batch(function: Staged, points: PyTree) -> PyTree:
    return jax.vmap(function)(points)
