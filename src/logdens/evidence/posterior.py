"""The result of `normalize`."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cached_property
from typing import TYPE_CHECKING, Any, Self

import jax
import numpy as np
from jax.typing import ArrayLike

from logdens.core.errors import DataError, ModelError, NormalizationError, format_names, suggest_name
from logdens.core.plotting import REFERENCE, create_panels, format_label, select_scalars
from logdens.core.precision import in_float64
from logdens.core.tables import MAX_ROWS, Table, Tabular, format_rounded
from logdens.evidence.marginals import EmpiricalMarginal, Marginal
from logdens.evidence.moments import MomentEstimates, compute_moments
from logdens.evidence.slicing import MarginalBuilder
from logdens.model.kernel import Kernel
from logdens.model.named_arguments import stage_by_name
from logdens.model.parameter_layout import get_element_names
from logdens.quadrature.integrate import MAX_ACCEPTED_ERROR, QuadratureResult
from logdens.quadrature.quantities import Quantity
from logdens.quadrature.region import IntegrationRegion
from logdens.quadrature.rules import select_rules
from logdens.tracing.staging import Staged

if TYPE_CHECKING:
    from matplotlib.figure import Figure

# The default tolerance of a marginal's cdf in 1, 2, 3 and more dimensions. Each takes about 70 integrals over slices.
_MARGINAL_TOLERANCES = (1e-12, 1e-8, 1e-6, 1e-5)


def validate_tolerance(tol: float | None) -> float | None:
    """`tol` as a float, or None. Raises `DataError` unless it is a scalar between 0 and 1."""
    if tol is not None and (isinstance(tol, bool | str) or np.ndim(tol) or not 0 < tol < 1):
        raise DataError(f"tol must be a number between 0 and 1, or None; got {tol!r}.")
    return None if tol is None else float(tol)


class Posterior(Tabular):
    """A normalized kernel, as `normalize` returns it.

    Moments map each parameter and derived quantity to an array of its shape, and are computed when first read. A moment
    that does not exist, or whose error exceeds 1% of the quantity's scale, is NaN with an infinite error.
    Effects that are integrated out have no moments or marginals, and asking for them raises `ModelError`.
    """

    def __init__(
        self,
        kernel: Kernel,
        region: IntegrationRegion | None,
        result: QuadratureResult,
        tolerance: float,
        marginalization_error: float,
    ) -> None:
        self._kernel, self._region, self._result = kernel, region, result
        self._joint_kernel = kernel
        self._marginalization_error = marginalization_error
        # If log Z exhausted the budget before it met the tolerance, every moment would too.
        self._tolerance = (
            tolerance if result.error[0] <= tolerance else min(10 * float(result.error[0]), MAX_ACCEPTED_ERROR / 3)
        )
        self._moments: dict[tuple[str, ...], MomentEstimates] = {}
        self._marginals: dict[str, Marginal] = {}

    @property
    def kernel(self) -> Kernel:
        """The kernel that was given to `normalize`."""
        return self._joint_kernel

    @property
    def marginal_kernel(self) -> Kernel:
        """The kernel that quadrature integrated: `kernel`, less any effects that `normalize` integrated out first."""
        return self._kernel

    def attach_joint_kernel(self, kernel: Kernel) -> Self:
        """Record that `marginal_kernel` is `kernel` with effects integrated out, and return this posterior."""
        self._joint_kernel = kernel
        return self

    @property
    def log_z(self) -> float:
        """The log of the kernel's integral."""
        return self._result.value[0]

    @property
    def error(self) -> float:
        """A bound on the absolute error of `log_z`."""
        return self._result.error[0] + self._marginalization_error

    @property
    def method(self) -> str:
        """The name of the rule that gave `log_z`."""
        return "no free parameter" if self._result.config is None else self._result.config.name

    @property
    def evaluations(self) -> int:
        """The number of points that all rules evaluated for `log_z`."""
        return self._result.evaluation_count

    @property
    def mean(self) -> Mapping[str, np.ndarray]:
        """The posterior means, by name."""
        return _LazyMoments(self, "mean")

    @property
    def sd(self) -> Mapping[str, np.ndarray]:
        """The posterior standard deviations, by name."""
        return _LazyMoments(self, "sd")

    @property
    def mean_error(self) -> Mapping[str, np.ndarray]:
        """Bounds on the absolute errors of `mean`."""
        return _LazyMoments(self, "mean_error")

    @property
    def sd_error(self) -> Mapping[str, np.ndarray]:
        """Bounds on the absolute errors of `sd`."""
        return _LazyMoments(self, "sd_error")

    @property
    def names(self) -> list[str]:
        """The name of every scalar that `marginal` accepts: `"mu"`, `"beta[0]"`, ..."""
        return [label for name, shape in self._shapes.items() for label in get_element_names(name, shape)]

    def logpdf(
        self, parameters: Mapping[str, ArrayLike] | None = None, /, **more: ArrayLike
    ) -> np.float64 | np.ndarray | jax.Array:
        """The normalized log-density at constrained parameters, given as the mapping `parameters` or as keywords."""
        return self.kernel(parameters, **more) - self.log_z

    @in_float64
    @np.errstate(all="ignore")
    def expect(self, function: Callable[..., Any], tol: float | None = None, *, with_error: bool = False) -> Any:
        """The posterior mean of a JAX `function` whose argument names select parameters, derived quantities and data.

        `function` may be discontinuous, as `lambda theta: theta > 0` is, and may return any pytree of arrays. The
        result has the same structure, and with `with_error` it is the pair of value and error bound. `tol` is an
        absolute error that must be met. Without it the tolerance is that of `log_z` times the function's scale, and an
        error of up to 1% of that scale is accepted. Raises `NormalizationError` if the expectation does not exist or
        its error is too large.
        """
        tol, model = validate_tolerance(tol), self._kernel.model
        staged = function if isinstance(function, Staged) else stage_by_name(function, "expect", model, model.example)
        quantity = Quantity.from_function(model, staged)
        moments = self._compute_moments(quantity, self._tolerance, with_sd=False)
        if tol is not None and np.isfinite(moments.mean).all() and (moments.mean_error > tol).any():
            relative_tolerance = tol / max(moments.scale.max(), np.abs(moments.mean).max()) / 2
            moments = self._compute_moments(quantity, relative_tolerance, with_sd=False)
        if not np.isfinite(moments.mean).all():
            raise NormalizationError(
                "This expectation does not exist, or its error exceeds 1%: the function may grow faster than the "
                "posterior's tail decays, or be undefined where there is mass. Use a bounded function, or quantiles."
            )
        if tol is not None and (error := moments.mean_error.max(initial=0)) > tol:
            raise NormalizationError(f"The expectation is known only to {error:.1e}, not to tol={tol:g}.", error=error)
        avals, structure = jax.tree.flatten(staged.shapes)
        offsets = np.cumsum([aval.size for aval in avals])[:-1]
        value, error = (
            jax.tree.unflatten(
                structure,
                [leaf.reshape(aval.shape)[()] for leaf, aval in zip(np.split(flat, offsets), avals, strict=True)],
            )
            for flat in (moments.mean, moments.mean_error)
        )
        return (value, error) if with_error else value

    @in_float64
    @np.errstate(all="ignore")
    def marginal(self, name: str, tol: float | None = None) -> Marginal:
        """The `Marginal` of the scalar parameter or derived quantity `name`, or of an element such as `"beta[1]"`.

        `tol` is an absolute error in the cdf that must be met; without it, up to 1e-2 is accepted. Raises
        `NormalizationError` if the error is larger, and `ModelError` if `name` is not in `names`.
        """
        tol, (group, index) = validate_tolerance(tol), self._locate_element(name)
        if name not in self._marginals or self._marginals[name].error > (tol or MAX_ACCEPTED_ERROR):
            quantity = Quantity.from_names(self._kernel.model, group)
            if self._region is None:
                marginal: Marginal = EmpiricalMarginal(name, 0.0, quantity(np.zeros((1, 0)))[index], np.ones(1))
            else:
                default = _MARGINAL_TOLERANCES[min(self._region.dim, len(_MARGINAL_TOLERANCES)) - 1]
                tolerance = tol or max(self._tolerance, default)
                marginal = self._marginal_builder.build_marginal(name, quantity, index, tolerance, tol is not None)
            marginal.error += self._marginalization_error
            if not marginal.error <= (tol or MAX_ACCEPTED_ERROR):
                raise NormalizationError(
                    f"The cdf of {name!r} is known only to {marginal.error:.1e}, not to {tol or MAX_ACCEPTED_ERROR:g}. "
                    "Pass a larger budget to ld.normalize, or use ld.sample.",
                    error=marginal.error,
                )
            self._marginals[name] = marginal
        return self._marginals[name]

    def plot(self, names: str | Iterable[str] | None = None) -> "Figure":
        """A Matplotlib figure of the marginal densities of `names`, or by default of up to 12 of the parameters."""
        available = self.names if names is not None else self._parameter_labels
        if not available:
            raise ModelError("Every parameter is fixed, so there is no density to plot.")
        indices = select_scalars(available, names)
        figure, axes = create_panels(len(indices))
        for index, panel in zip(indices, axes, strict=True):
            marginal = self.marginal(available[index])
            minimum, low, high, maximum = marginal.quantile([0.001, 0.25, 0.75, 0.999])
            panel.set(xlabel=format_label(marginal.name), yticks=[])
            if low == high:
                panel.axvline(low, color=REFERENCE)
                continue
            # The range is limited to 5 interquartile ranges, since a heavy tail would compress the bulk.
            x = np.linspace(max(minimum, low - 5 * (high - low)), min(maximum, high + 5 * (high - low)), 300)
            density = marginal.pdf(x)
            panel.fill_between(x, density, color=REFERENCE, alpha=0.15, linewidth=0)
            panel.plot(x, density, color=REFERENCE)
            panel.set_ylim(bottom=0)
        return figure

    def _build_table(self) -> Table:
        columns = [
            np.concatenate([np.zeros(0), *(np.ravel(moments[name]) for name in self._parameter_names)])
            for moments in (self.mean, self.sd)
        ]
        rows = [
            [label, *(format_rounded(value, sd / 100) for value in (mean, sd))]
            for label, mean, sd in zip(self._parameter_labels, *columns, strict=True)
        ]
        digits = int(np.clip(-math.floor(math.log10(self.error)), 2, 12))
        title = f"Posterior: log Z = {self.log_z:.{digits}f}, error < {self.error:.1e} ({self.method})"
        notes = ["-: does not exist, or its error exceeds 1%."] * any(np.isnan(column).any() for column in columns)
        if effects := [name for name in self.kernel.parameters if name not in self._kernel.parameters]:
            notes.append(f"Integrated out before quadrature: {format_names(effects)}.")
        return Table(["", "mean", "sd"], rows, title, notes, max_rows=MAX_ROWS)

    @cached_property
    def _shapes(self) -> dict[str, tuple[int, ...]]:
        shapes = self._kernel.unconstrained().target.constrain.shapes
        return {name: shapes[name].shape for name in dict.fromkeys([*self._parameter_names, *shapes])}

    @property
    def _parameter_names(self) -> tuple[str, ...]:
        return tuple(block.name for block in self._kernel.model.layout)

    @property
    def _parameter_labels(self) -> list[str]:
        return [label for name in self._parameter_names for label in get_element_names(name, self._shapes[name])]

    @cached_property
    def _marginal_builder(self) -> MarginalBuilder:
        assert self._region is not None
        return MarginalBuilder(self._region, self._result)

    def _require_not_marginalized(self, name: str) -> None:
        if name in self._kernel.structure.marginalized_names:
            raise ModelError(
                f"{name!r} is integrated out, so quadrature gives moments and marginals only of "
                f"{format_names(self._shapes)}. ld.sample(posterior.marginal_kernel) gives draws of {name!r}."
            )

    def _locate_name(self, name: str) -> tuple[tuple[str, ...], int]:
        """The names that are integrated together with `name`, and its offset among their elements."""
        group = self._parameter_names if name in self._parameter_names else (name,)
        return group, sum(math.prod(self._shapes[other]) for other in group[: group.index(name)])

    def _locate_element(self, label: str) -> tuple[tuple[str, ...], int]:
        name = str(label).partition("[")[0]
        self._require_not_marginalized(name)
        if name not in self._shapes:
            raise ModelError(f"There is no parameter or derived quantity {name!r}. {suggest_name(name, self._shapes)}")
        labels = [element.replace(" ", "") for element in get_element_names(name, self._shapes[name])]
        if label.replace(" ", "") not in labels:
            hint = f"name one element, such as {labels[0]!r}" if labels and self._shapes[name] else "it takes no index"
            raise ModelError(f"A marginal is of one scalar, and {name!r} has shape {self._shapes[name]}: {hint}.")
        group, offset = self._locate_name(name)
        return group, offset + labels.index(label.replace(" ", ""))

    @in_float64
    @np.errstate(all="ignore")
    def _get_moment(self, field: str, name: str) -> np.ndarray:
        self._require_not_marginalized(name)
        shape = self._shapes[name]
        group, offset = self._locate_name(name)
        if group not in self._moments:
            quantity = Quantity.from_names(self._kernel.model, group)
            self._moments[group] = self._compute_moments(quantity, self._tolerance, with_sd=True)
        return getattr(self._moments[group], field)[offset : offset + math.prod(shape)].reshape(shape).copy()[()]

    def _compute_moments(self, quantity: Quantity, tolerance: float, with_sd: bool) -> MomentEstimates:
        if self._region is None:
            zeros = np.zeros(quantity.size)
            return MomentEstimates(quantity(np.zeros((1, 0)))[:, 0], zeros, zeros, zeros, zeros + 1)
        configs = select_rules(self._region.dim, first=self._result.config)
        moments = compute_moments(self._region, quantity, tolerance, configs, with_sd)
        extra_error = 4 * self._marginalization_error * np.fmax(moments.scale, moments.sd)
        return moments._replace(mean_error=moments.mean_error + extra_error, sd_error=moments.sd_error + extra_error)


class _LazyMoments(Mapping[str, np.ndarray]):
    """One field of `MomentEstimates`, computed for a name when it is first read."""

    def __init__(self, posterior: Posterior, field: str) -> None:
        self._posterior, self._field = posterior, field

    def __getitem__(self, name: str) -> np.ndarray:
        if spec := self._posterior.kernel.structure.trees.get(name):
            return spec.build_result(name, self)
        return self._posterior._get_moment(self._field, name)

    def __contains__(self, name: object) -> bool:
        return name in self._posterior._shapes

    def __iter__(self) -> Iterator[str]:
        return iter(self._posterior._shapes)

    def __len__(self) -> int:
        return len(self._posterior._shapes)

    def __repr__(self) -> str:
        return repr(dict(self))
