"""Selection and application of the fast paths of a traced log-density."""

from collections.abc import Callable, Sequence

import jax
import numpy as np

from logdens.compiler.covariance import match_covariance
from logdens.compiler.fused import match_fused
from logdens.compiler.graph import EquationGraph
from logdens.compiler.hoisting import HoistedFunction
from logdens.compiler.iid import match_iid
from logdens.compiler.links import stabilize_links
from logdens.compiler.lookups import evaluate_lookup, is_lookup
from logdens.compiler.normal import match_normal_regression
from logdens.compiler.roots import replace_half_powers
from logdens.compiler.summand import FastPath, Summand
from logdens.core.aliases import PyTree
from logdens.core.cache import Cache, get_signature
from logdens.tracing.interpreter import LazyEvaluator, Precomputation
from logdens.tracing.jaxprs import extract_jaxpr
from logdens.tracing.staging import Code, Staged, stage_function

# In order of preference. Each takes the graph, a summand and whether to use loops over blocks of rows.
_MATCHERS: Sequence[Callable[[EquationGraph, Summand, bool], FastPath | None]] = (
    match_normal_regression,
    match_iid,
    match_fused,
    match_covariance,
)
# Ordinary data need one variant of a plan. The others are for NaN, and for data that a fast path declines.
_MAX_VARIANTS = 8
# Smaller arrays cost less to transfer with each call than to put on the device once.
_MIN_RESIDENT_SIZE = 4096

# Rewrites a function, given the number of its trailing inputs that must be left as they are.
type CodeTransform = Callable[[Code, int], Code]


class FastPathPlan:
    """The fast paths of one traced function, which apply to all data of its shapes.

    The first `data_count` inputs of `code` are data, and the others parameters. It returns a scalar, and by name the
    `Summand` of each total that the scalar depends on. `use_blocks` selects the loops that suit a CPU.
    """

    def __init__(self, code: Code, data_count: int, use_blocks: bool) -> None:
        self._jaxpr = jaxpr = code.jaxpr
        self._data, self._parameters = jaxpr.invars[:data_count], jaxpr.invars[data_count:]
        self._output, self._summands = jax.tree.unflatten(code.result, jaxpr.outvars)
        self._variants: Cache[tuple[Sequence[jax.Array], HoistedFunction]] = Cache(_MAX_VARIANTS)
        self._paths: dict[str, FastPath] = {}
        graph = EquationGraph(jaxpr.eqns, self._parameters)
        for name, summand in self._summands.items():
            if (
                summand
                and graph.is_varying(summand.total)
                and not any(map(graph.is_varying, (summand.mask, summand.weights)))
            ):
                candidates = (match(graph, summand, use_blocks) for match in _MATCHERS)
                if path := next(filter(None, candidates), None):
                    self._paths[name] = path
        self._lookups = [
            eqn
            for eqn in jaxpr.eqns
            if use_blocks and is_lookup(eqn) and graph.is_varying(eqn.invars[0]) and not graph.is_varying(eqn.invars[1])
        ]

        def collect_data(*arrays: jax.Array) -> dict[str, PyTree]:
            read = LazyEvaluator(jaxpr.eqns, dict(zip(self._data, arrays, strict=True)))
            return {name: path.collect_data(read) for name, path in self._paths.items()}

        self._collection = stage_function(collect_data, *(var.aval for var in self._data))
        inner = self._collection.code.jaxpr
        self._collect_data = Precomputation(inner.eqns, inner.invars, inner.outvars)

    def summarize_data(self, arrays: Sequence[jax.Array]) -> tuple[dict[str, str], dict[str, PyTree]]:
        """Return, by name, the description and the summary of each fast path that accepts the data `arrays`."""
        leaves = self._collect_data([*self._collection.arrays, *arrays])
        data = jax.tree.unflatten(self._collection.code.result, map(np.asarray, leaves))
        descriptions, summaries = {}, {}
        with np.errstate(all="ignore"):
            for name, path in self._paths.items():
                if result := path.summarize_data(data[name]):
                    descriptions[name], summaries[name] = result[0], jax.tree.map(_put_if_large, result[1])
        return descriptions, summaries

    def bind_data(
        self, arrays: Sequence[jax.Array], summaries: dict[str, PyTree], transform: CodeTransform | None = None
    ) -> Staged:
        """Return the scalar as a function of the parameters. `transform` rewrites the code that reads `arrays`."""
        key = get_signature(summaries), transform
        constants, hoisted = self._variants.get(key, lambda: self._build_variant(summaries, transform))
        return hoisted.bind_data([*constants, *arrays, *jax.tree.leaves(summaries)])

    def _build_variant(
        self, summaries: dict[str, PyTree], transform: CodeTransform | None
    ) -> tuple[Sequence[jax.Array], HoistedFunction]:
        def compute_output(
            data: list[jax.Array], summaries: dict[str, PyTree], parameters: list[jax.Array]
        ) -> jax.Array:
            read = LazyEvaluator(self._jaxpr.eqns, dict(zip(self._jaxpr.invars, [*data, *parameters], strict=True)))
            for eqn in self._lookups:
                read.values[eqn.outvars[0]] = evaluate_lookup(eqn, read)
            for name, summary in summaries.items():
                read.values[self._summands[name].total] = self._paths[name].compute_total(summary, read)
            return read(self._output)

        if summaries or self._lookups:
            data, parameters = ([var.aval for var in inputs] for inputs in (self._data, self._parameters))
            function = stabilize_links(stage_function(compute_output, data, summaries, parameters))
        else:
            general = extract_jaxpr(self._jaxpr.eqns, self._jaxpr.invars, [self._output])
            function = Staged(Code(general, jax.tree.structure(0)), ())
        code = replace_half_powers(function.code)
        code = transform(code, len(jax.tree.leaves(summaries)) + len(self._parameters)) if transform else code
        return function.arrays, HoistedFunction(code, len(self._parameters))


def _put_if_large(array: np.ndarray) -> jax.Array | np.ndarray:
    array = np.asarray(array, jax.dtypes.canonicalize_dtype(array.dtype), order="C")
    return jax.device_put(array) if array.size >= _MIN_RESIDENT_SIZE else array
