"""A kernel: a sum of named terms, and the data bound to it."""

from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from functools import cached_property
from numbers import Number
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, ClassVar

import jax
import numpy as np
from numpy.typing import ArrayLike

from logdens.core.aliases import PyTree
from logdens.core.errors import ModelError, suggest_name
from logdens.core.precision import create_views, has_tracer
from logdens.core.tables import Table, Tabular
from logdens.model import binding, calls, fixing, lowering, queries, renaming, sums
from logdens.model.alignment import Columns
from logdens.model.array_types import Array, DataValue, Point
from logdens.model.axis_audit import check_axes
from logdens.model.binding import KernelState
from logdens.model.bound import Model
from logdens.model.density import Density
from logdens.model.display import describe_kernel
from logdens.model.failures import annotate_failures
from logdens.model.identity import Identity
from logdens.model.levels import Levels, as_levels
from logdens.model.scope import Inputs
from logdens.model.sources import Source, require_consistent_indexes
from logdens.model.structure import Structure
from logdens.model.trees import attach_trees, expand_names, nest_values
from logdens.model.validation import validate_model
from logdens.tracing.staging import Staged


@jax.tree_util.register_pytree_node_class
@dataclass(frozen=True, eq=False, repr=False)
class Kernel(Tabular):
    """An unnormalized log-posterior, log kappa, as an immutable pytree whose leaves are its data and constants.

    Build one with `prior`, `likelihood`, `log_prior`, `log_likelihood` and `derived`, and join them with `+` or `sum`.
    `weight * kernel` tempers every term. A point is a dict of constrained parameters, or keywords. Calls on
    concrete values run in float64 and return NumPy values; under `jit`, `grad` or `vmap` they follow the caller's
    precision. The model and its data are validated at first use, which raises `ModelError` or `DataError`.

    Discrete parameters are summed out, unless a point gives their values.
    """

    structure: Structure
    inputs: Inputs
    _levels: Mapping[str, Levels] = field(default_factory=dict)
    _sources: Mapping[str, Source] = field(default_factory=dict)

    __array_ufunc__ = None  # NumPy then defers `np.float64(0.5) * kernel` to `__rmul__`.
    _sum_discrete_parameters: ClassVar[
        Callable[["Kernel"], "Kernel"]
    ]  # `marginalization.discrete` imports this class and sets it.

    def __post_init__(self) -> None:
        levels = {name: as_levels(labels) for name, labels in self._levels.items()}
        object.__setattr__(self, "_levels", levels)
        object.__setattr__(self, "inputs", replace(self.inputs, levels=tuple(sorted(levels.items()))))

    def given(self, data: object = None, /, **keywords: object) -> "Kernel":
        """Bind data by name, from a mapping or a pandas, polars or PyArrow frame, and from keywords.

        Call again to add or swap data. Unused columns are ignored; an unused keyword is an error. Strings and
        categoricals become codes from 0, with their labels in `levels`. Columns that index one axis share their levels,
        and a table or Series with one row per level is aligned by its key. A Python int that a function takes is
        static, so it can set a shape. A dict or a module is a pytree, whose arrays are data and whose other leaves are
        static.

        Returns:
            A new kernel that holds copies of the data.

        Raises:
            DataError: If a name is unknown, a value is not a rectangular array of numbers or labels, a label is not
                among the column's levels, or `data` replaces only some columns of an earlier frame and has a new
                unused column or another row count.
        """
        structure, inputs, columns = binding.bind_trees_and_data(self._copy_state(), data, keywords)
        return Kernel(structure, inputs, columns.levels, columns.sources)

    def fix(self, values: Point | None = None, /, **keywords: ArrayLike) -> "Kernel":
        """Return a kernel in which the named parameters are constants and their priors are dropped.

        Each value is constrained, and broadcasts to its parameter's shape. A tree may be fixed in part. A key such as
        `"theta[2]"` or `"effect[ann]"` fixes one element: the parameter keeps its shape, with that element constant.

        Raises:
            ModelError: If a name is not a parameter or is integrated out, a label is unknown, or a value is NaN.
        """
        return _build_aligned_kernel(fixing.fix_values(self._copy_state(), {**(values or {}), **keywords}))

    def without(self, *names: str) -> "Kernel":
        """Return a kernel without the terms called `names`, so that others can replace them. Bound data are kept.

        The name of a tree stands for the terms of all its leaves.

        Raises:
            ModelError: If a name is unknown, or is one of several parameters that one term declares.
        """
        terms, owners = self.structure.terms, self.structure.owners
        leaves = expand_names(names, terms.keys() | owners.keys())
        for name in leaves:
            if name not in terms and name in owners and not set(owners[name].declares).issubset(leaves):
                raise ModelError(f"{name!r} shares the term {owners[name].name!r} with others. Drop that term.")
            if name not in terms and name not in owners:
                raise ModelError(f"There is no term {name!r}. {suggest_name(name, terms)}")
        dropped = {name if name in terms else owners[name].name for name in leaves}
        removed = {name for term in dropped for name in (term, *terms[term].defines)}.difference(self.inputs.data)
        trees = {
            name: spec
            for name, spec in self.structure.trees.items()
            if not (leaves := spec.get_leaf_names(name)) or not removed.issuperset(leaves)
        }
        structure = Structure(
            (term for term in terms.values() if term.name not in dropped), self.structure.fixed, trees
        )
        inputs = replace(
            self.inputs,
            constants={name: value for name, value in self.inputs.constants.items() if name not in dropped},
            weights={name: value for name, value in self.inputs.weights.items() if name not in dropped},
            fixed={name: value for name, value in self.inputs.fixed.items() if name in structure.owners},
        )
        return _build_aligned_kernel(KernelState(structure, inputs, self._copy_columns()))

    def rename(self, names: Mapping[str, str] | None = None, /, **keywords: str) -> "Kernel":
        """Return a kernel in which parameters, derived quantities, data and terms have new names.

        All names change at once, so two can be swapped. Data may be renamed before or after they are bound. A prior or
        derived quantity that no new name affects is shared: a sum counts it once, however many copies hold it.

        Args:
            names: The new name for each old one, for names that are not identifiers.
            **keywords: Further new names, as in `rename(m="level")`.

        Raises:
            ModelError: If a name is unknown or is one leaf of a tree, or two names would become equal.
        """
        if not isinstance(names, Mapping | None):
            raise ModelError(f'rename takes keywords or a dict, as in .rename(m="level"); got {names!r}.')
        structure, inputs, columns = renaming.rename_state(self._copy_state(), {**(names or {}), **keywords})
        return Kernel(structure, inputs, columns.levels, columns.sources)

    def add_prefix(self, prefix: str, shared: str | Iterable[str] = ()) -> "Kernel":
        """Return a kernel in which every name outside `shared` has a prefix: `y` becomes `first_y`.

        Copies with different prefixes can be added. They have the names in `shared` in common, and the sum counts the
        prior of a shared parameter once. A private name stays private: `_mean` becomes `_first_mean`.

        Raises:
            ModelError: If a name in `shared` is unknown, or a prefixed name equals a shared one.
        """
        shared = [shared] if isinstance(shared, str) else list(shared)
        return self.rename(renaming.build_prefixed_names(self._copy_state(), prefix, shared))

    def __add__(self, other: "Kernel | int") -> "Kernel":
        if isinstance(other, Number | np.ndarray | jax.Array) and getattr(other, "ndim", 0) == 0:
            if not has_tracer(other) and other == 0:  # The start value of `sum`.
                return self
            raise ModelError("A number is not a term. To shift a kernel, add ld.log_likelihood(lambda: constant).")
        if not isinstance(other, Kernel):
            return NotImplemented
        # Building every partial sum would take quadratic time, so the fields are set when they are first read.
        total = object.__new__(Kernel)
        vars(total)["_operands"] = self, other
        index = sums.merge_name_indexes(self._take_name_index(), other._take_name_index())
        if index is None:
            total._build_sum()  # It merges the levels that differ, or raises the error for the conflict.
        else:
            vars(total)["_name_index"] = index
        return total

    __radd__ = __add__

    if not TYPE_CHECKING:  # A type checker would accept any attribute.

        def __getattr__(self, name: str) -> object:
            if name in ("structure", "inputs", "_levels", "_sources"):
                self._build_sum()
            return object.__getattribute__(self, name)

    def __mul__(self, factor: ArrayLike) -> "Kernel":
        if isinstance(factor, Kernel):
            raise ModelError("Kernels are logarithms: join them with +.")
        weight = calls.as_floats("the tempering weight", factor)
        if weight.ndim or not (has_tracer(weight) or 0 <= weight < np.inf):
            raise ModelError(f"The tempering weight must be a finite, non-negative scalar; got {weight}.")
        weights = {term.name: weight * self.inputs.weights.get(term.name, 1.0) for term in self.structure.summands}
        return Kernel(
            self.structure, replace(self.inputs, weights=self.inputs.weights | weights), self._levels, self._sources
        )

    __rmul__ = __mul__

    def __call__(self, parameters: Point | None = None, /, **keywords: ArrayLike) -> np.float64:
        """Return the scalar log kappa at a point, without a Jacobian; `-inf` outside the domain.

        Args:
            parameters: A constrained value for each parameter, with the shape in `Kernel.parameters`.
            **keywords: Further values, which override those in `parameters`.

        Raises:
            ModelError: If a value is missing, has another shape, or has a name that is no free parameter.
        """
        return self._evaluate_log_kernel(calls.compute_compiled_value, parameters, keywords)

    def value_and_grad(
        self, parameters: Point | None = None, /, **keywords: ArrayLike
    ) -> tuple[np.float64, dict[str, np.ndarray]]:
        """Return log kappa and its gradient: by name, an array or a tree of each parameter's shape."""
        value, gradient = self._evaluate_log_kernel(calls.value_and_grad, parameters, keywords)
        return value, nest_values(gradient, self.structure.trees)

    def hessian(self, parameters: Point | None = None, /, **keywords: ArrayLike) -> dict[str, dict[str, np.ndarray]]:
        """Return the second derivatives at a point: `hessian["a"]["b"]` has the shape `a.shape + b.shape`.

        The leaves of a tree are named by path.
        """
        return self._evaluate_log_kernel(calls.compute_hessian, parameters, keywords)

    def log_ratio(self, p: Point, q: Point) -> np.float64:
        """Return log kappa(p) - log kappa(q) for the points `p` and `q`, in which the normalizing constant cancels."""
        return self(p) - self(q)

    def terms(self, parameters: Point | None = None, /, **keywords: ArrayLike) -> dict[str, np.float64]:
        """Return each term's scalar value at a point, by name. The values include tempering, and sum to log kappa."""
        return self._evaluate_by_term(queries.compute_term_totals, parameters, keywords)

    def pointwise(self, parameters: Point | None = None, /, **keywords: ArrayLike) -> dict[str, np.ndarray]:
        """Return each likelihood's log-densities at a point, by name.

        An array has the shape of the observed data without their event axes, or that of a raw likelihood's result. A
        masked row gives 0.
        """
        return self._evaluate_by_term(queries.compute_pointwise, parameters, keywords)

    def unconstrained(self) -> Density:
        """Return the log-density of flat unconstrained vectors, with the Jacobian, for an external sampler."""
        return self.summed._density

    @property
    def parameters(self) -> dict[str, tuple[int, ...]]:
        """The constrained shape of each parameter that is not fixed, discrete or integrated out, by name or path."""
        discrete_names = self.model.discrete_names
        return {name: shape for name, shape in self.model.layout.shapes.items() if name not in discrete_names}

    @property
    def summed(self) -> "Kernel":
        """The kernel with its discrete parameters summed out, or itself if it has none. Algorithms run on this."""
        return self._summed if self.model.discrete_names else self

    @property
    def data(self) -> Mapping[str, DataValue]:
        """The bound data by name, as read-only arrays or static ints. Labels appear as codes into `levels`."""
        return MappingProxyType(attach_trees(create_views(binding.get_all_data(self.inputs)), self.structure.trees))

    @property
    def levels(self) -> dict[str, list[Hashable]]:
        """For data that were bound as labels, the label of each code. Columns that index one axis share them."""
        return {name: list(labels) for name, labels in self._levels.items()}

    @cached_property
    def model(self) -> Model:
        """The validated model, which logdens's algorithms trace."""
        model = Model(self.structure, jax.tree.map(_convert_leaf, self.inputs), self._levels)
        if not model.is_traced:
            with jax.core.eval_context():
                require_consistent_indexes(self._sources)
                validate_model(model)
                check_axes(model.joint, self._sources)
        return model

    def tree_flatten(self) -> tuple[tuple[Inputs], Identity]:
        return (create_views(self.inputs),), self._identity

    @classmethod
    def tree_unflatten(cls, identity: Identity, children: tuple[Inputs]) -> "Kernel":
        kernel = cls(identity.structure, children[0], identity.levels)
        vars(kernel)["_identity"] = identity  # JAX may put anything in the leaves, so this is not recomputed.
        return kernel

    def __reduce__(self) -> tuple[object, ...]:
        return Kernel, (self.structure, self.inputs, self._levels, self._sources)

    @cached_property
    def _identity(self) -> Identity:
        return Identity(self.structure, self.inputs, self._levels)

    @cached_property
    def _summed(self) -> "Kernel":
        return Kernel._sum_discrete_parameters(self)

    @cached_property
    def _density(self) -> Density:
        return Density(self.model)

    def _take_name_index(self) -> sums.NameIndex:
        """An index of the kernel's names, which the caller may modify."""
        index = vars(self).pop("_name_index", None)
        return sums.build_name_index(self._copy_state()) if index is None else index

    def _build_sum(self) -> None:
        """Set the fields of a sum from its operands, if that has not been done."""
        states, pending = [], list(vars(self).get("_operands", ()))
        while pending:
            kernel = pending.pop()
            if operands := vars(kernel).get("_operands"):
                pending += operands
            else:
                states.append(kernel._copy_state())
        if states:
            vars(self).update(vars(_build_aligned_kernel(sums.add_states(states[::-1]))))
            vars(self).pop("_operands", None)
            vars(self).pop("_name_index", None)

    def _copy_state(self) -> KernelState:
        return KernelState(self.structure, self.inputs, self._copy_columns())

    def _copy_columns(self) -> Columns:
        data = binding.get_all_data(self.inputs)
        return Columns(data, dict(self._levels), {name: self._sources[name] for name in self._sources.keys() & data})

    def _lower_log_kernel(self) -> Staged:
        return self.model.cache_per_binding("log_kernel", lambda: lowering.lower_log_kernel(self.model))

    def _annotate_failures(self) -> AbstractContextManager[None]:
        return annotate_failures(lambda: self.model)

    def _parse_point(self, parameters: Point | None, keywords: Point) -> tuple["Kernel", dict[str, Array]]:
        """The point, and the kernel to evaluate there: the joint one if the point has discrete parameters."""
        names = {*(parameters if isinstance(parameters, Mapping) else ()), *keywords}
        kernel = self.summed if names.isdisjoint(self.model.discrete_names) else self
        point = calls.parse_point(kernel.model, parameters, keywords)
        for name in kernel.model.discrete_names:
            if not has_tracer(point[name]) and np.any(point[name] % 1):
                raise ModelError(f"{name!r} is discrete, so its value must hold whole numbers; got {point[name]}.")
        return kernel, point

    def _evaluate_log_kernel(
        self, operation: Callable[..., PyTree], parameters: Point | None, keywords: Point
    ) -> PyTree:
        kernel, point = self._parse_point(parameters, keywords)
        with self._annotate_failures():
            result = calls.run_program(operation, kernel._lower_log_kernel, point)
        for integral in kernel.structure.integrals.values():
            has_nan = not has_tracer(result) and any(np.isnan(leaf).any() for leaf in jax.tree.leaves(result))
            if has_nan and (error := integral.explain_nan(kernel.model, point)):
                raise error
        return result

    def _evaluate_by_term(
        self, query: Callable[..., PyTree], parameters: Point | None, keywords: Point
    ) -> dict[str, PyTree]:
        kernel, point = self._parse_point(parameters, keywords)
        values = calls.run_program(
            calls.compute_compiled_value, lambda: kernel.model.stage_query(query, kernel.model.example), point
        )
        return {name: values[name] for name in kernel.structure.terms if name in values}

    def _build_table(self) -> Table:
        return describe_kernel(self.structure, self.inputs, self._levels, lambda: self.summed.model)


def rebind_data(
    kernel: Kernel,
    data: object = None,
    *,
    levels: Mapping[str, Sequence[Hashable]] | None = None,
    reset: Collection[str] = (),
    optional: Collection[str] = (),
) -> Kernel:
    """Like `kernel.given(data)`, where `data` hold new rows for results that were computed with `levels`.

    The columns in `levels` get exactly those levels, and those named in `reset` get new ones from `data`. A frame may
    lack the columns named in `optional`. Raises a `DataError` for a label that is not among a column's levels.
    """
    columns = kernel._copy_columns()
    for name, labels in (levels or {}).items():
        if name in columns.levels and name not in reset:
            columns.set_levels(name, as_levels(labels))
        elif name in kernel.structure.data_names:
            columns.levels[name] = as_levels(labels)
    for name in reset:
        columns.levels.pop(name, None)
    inputs = binding.bind_data(kernel.structure, kernel.inputs, columns, data, {}, optional=optional)
    return Kernel(kernel.structure, inputs, columns.levels, columns.sources)


def _build_aligned_kernel(state: KernelState) -> Kernel:
    """A kernel with a new structure, whose terms may index the bound columns in new ways."""
    structure, inputs, columns = state
    return Kernel(structure, binding.build_aligned_inputs(structure, inputs, columns), columns.levels, columns.sources)


def _convert_leaf(leaf: Any) -> Array:
    """A pytree operation may have left Python numbers or narrow JAX arrays in a kernel."""
    if has_tracer(leaf):
        return leaf
    leaf = np.asarray(leaf)
    return leaf.astype(np.float64, copy=False) if leaf.dtype.kind == "f" else leaf


def require_kernel(kernel: object, caller: str) -> Kernel:
    """Return `kernel`, the first argument of `ld.<caller>`. Raises a `ModelError` if it is not a `Kernel`."""
    if not isinstance(kernel, Kernel):
        hint = (
            "ld.from_numpyro converts a NumPyro model"
            if callable(kernel)
            else "build one with ld.prior and ld.likelihood"
        )
        raise ModelError(f"ld.{caller} takes a Kernel, not a {type(kernel).__name__}; {hint}.")
    return kernel
