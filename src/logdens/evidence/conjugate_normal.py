"""Normal terms whose means are linear in normal parameters, with scales that are known or share one precision.

Priors and likelihoods alike are rows of one least-squares problem, solved by QR because X'X would lose digits.
"""

import inspect
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist

from logdens import distributions
from logdens.core.errors import ImproperError, format_names
from logdens.evidence.conjugate_counts import ConjugateStatistics
from logdens.evidence.conjugate_terms import ConjugateFactor, build_conjugacy_error
from logdens.model.parameter_layout import get_element_names

# The design matrix is dense, and so is the posterior's covariance: at most 2 GB and 32 MB.
MAX_DESIGN_VALUES, MAX_COEFFICIENTS = 2**28, 2000
# By argument that sets the scale of a normal, its power of the standard deviation.
_SCALE_POWERS = {"scale": 1, "scale_tril": 1, "covariance_matrix": 2, "precision_matrix": -2}
# Rows join the QR in blocks of this many numbers, which stay in the cache.
_BLOCK_VALUES = 2**16
# A column with less than this fraction of its norm outside the span of the others is linearly dependent.
_RANK_TOLERANCE = 1e-13


@dataclass(frozen=True)
class NormalRegression:
    """The posterior of some coefficients: `whitener @ (coefficients - mean) * sqrt(precision)` is standard normal.

    `whitener` is lower triangular. The precision is 1, or element `element` of the parameter `scale` to the `power`.
    """

    shapes: dict[str, tuple[int, ...]]
    mean: np.ndarray
    whitener: np.ndarray
    scale: str | None = None
    element: int = 0
    power: float = 1.0

    @property
    def spans(self) -> dict[str, slice]:
        return _compute_spans(self.shapes)

    def get_precision(self, values: Mapping[str, Any]) -> Any:
        return 1.0 if self.scale is None else values[self.scale].ravel()[self.element] ** self.power

    def log_density_at_mean(self, values: Mapping[str, np.ndarray]) -> float:
        per_axis = math.log(self.get_precision(values) / (2 * math.pi)) / 2
        return float(np.log(np.diag(self.whitener)).sum() + len(self.mean) * per_axis)

    def compute_marginals(self, others: Mapping[str, dist.Distribution]) -> dict[str, dist.Distribution]:
        """Each parameter's own posterior, given those of the `others`."""
        root, found = _solve_triangular(self.whitener), {}
        for name, span in self.spans.items():
            shape = self.shapes[name]
            mean, sds = self.mean[span].reshape(shape), np.linalg.norm(root[span], axis=1).reshape(shape)
            tril = _compute_r_factor(root[span].T).T
            if self.scale is not None:
                a, b = (np.ravel(getattr(others[self.scale], key))[self.element] for key in ("concentration", "rate"))
                family, scale_value = (
                    (distributions.MultivariateStudentT, tril) if len(shape) == 1 else (distributions.StudentT, sds)
                )
                found[name] = family(2 * a, mean, scale_value * math.sqrt(b / a))
            elif len(shape) == 1:
                found[name] = distributions.MultivariateNormal(mean, scale_tril=tril)
            else:
                found[name] = distributions.Normal(mean, sds)
        return found

    def build_conditional(self, name: str) -> Callable[..., dist.Distribution]:
        """A function, as `prior` takes, for one parameter's posterior given the precision and those before it."""
        span, shape, names = self.spans[name], self.shapes[name], list(self.shapes)
        earlier, root = names[: names.index(name)], _solve_triangular(self.whitener[span, span])
        coefficients, centre = -root @ self.whitener[span, : span.start], self.mean[: span.start]
        mean, precision = self.mean[span], self.get_precision

        def build_posterior(**values: jax.Array) -> dist.Distribution:
            given = jnp.concatenate([jnp.zeros(0), *(values[other].ravel() for other in earlier)])
            loc, tril = mean + coefficients @ (given - centre), root * precision(values) ** -0.5
            if not shape:
                return distributions.Normal(loc[0], tril[0, 0])
            flat = distributions.MultivariateNormal(loc, scale_tril=tril)
            reshape = dist.transforms.ReshapeTransform(shape, loc.shape)
            return flat if len(shape) == 1 else dist.TransformedDistribution(flat, reshape)

        argument_names = [*earlier, *([self.scale] if self.scale else [])]
        signature = inspect.Signature(
            [inspect.Parameter(other, inspect.Parameter.KEYWORD_ONLY) for other in argument_names]
        )
        vars(build_posterior)["__signature__"] = signature
        return build_posterior


def solve_regressions(factors: list[ConjugateFactor], statistics: ConjugateStatistics) -> list[NormalRegression]:
    """Solve each set of coefficients that `factors` connect, and add their residuals to `statistics`."""
    groups = [{name} for name, domain in statistics.domains.items() if domain == "real"]
    for factor in factors:
        statistics.require_domain(factor, "loc", "real")
        joined = [group for group in groups if group & factor.parameters]
        if joined:
            groups = [group for group in groups if group not in joined] + [set().union(*joined)]
        else:
            rows, weights, indices, power = _standardize_rows(factor, statistics, {})
            statistics.add_rate(indices, power, weights, 0.5, rows[:, 0] ** 2 / 2)
    return [
        _solve_regression([factor for factor in factors if group & factor.parameters], statistics, group)
        for group in groups
    ]


def _solve_regression(
    factors: list[ConjugateFactor], statistics: ConjugateStatistics, group: set[str]
) -> NormalRegression:
    analysis = statistics.analysis
    shapes = {name: shape for name, shape in analysis.shapes.items() if name in group}
    size = sum(map(math.prod, shapes.values()))
    longest = max((factor.weights.size for factor in factors), default=0)
    if size > MAX_COEFFICIENTS or size * longest > MAX_DESIGN_VALUES:
        raise build_conjugacy_error(
            f"{size:,} coefficients ({format_names(shapes)}) by {longest:,} rows make too large a matrix"
        )
    triangle, total, scales = np.zeros((size + 1, size + 1)), 0.0, set()
    step = max(_BLOCK_VALUES // (size + 1), 4 * size)
    for factor in factors:
        rows, weights, indices, power = _standardize_rows(factor, statistics, shapes)
        total += weights.sum()
        scales |= {(int(element), power) for element in np.unique(indices[weights > 0])}
        for start in range(0, len(rows), step):
            part = slice(start, start + step)
            block = np.where(weights[part, None] > 0, rows[part], 0) * np.sqrt(weights[part, None])
            triangle = _compute_r_factor(np.concatenate([triangle, block]))
    if len(scales) > 1:
        raise build_conjugacy_error(
            f"the normal terms in {format_names(shapes)}, priors included, must all have known scales, or all have "
            "known multiples of one unknown scale"
        )
    whitener, target = triangle[:size, :size][::-1, ::-1], triangle[:size, size][::-1]
    is_dependent = np.diag(whitener) <= _RANK_TOLERANCE * np.linalg.norm(whitener, axis=0)
    if is_dependent.any():
        names = [label for name, shape in shapes.items() for label in get_element_names(name, shape)]
        raise ImproperError(
            f"The posterior is improper: it is flat along {names[is_dependent.argmax()]!r}, alone or with other "
            "coefficients. Use a proper prior, or drop a redundant column."
        )
    mean = _solve_triangular(whitener, target)
    element, power = scales.pop() if scales else (-1, 0.0)
    if element < 0:
        return NormalRegression(shapes, mean, whitener)
    statistics.add_rate(np.asarray(element), power, np.ones(()), (total - size) / 2, triangle[size, size] ** 2 / 2)
    owner = next(name for name, numbers in analysis.elements.items() if element in numbers)
    return NormalRegression(shapes, mean, whitener, owner, element - analysis.elements[owner].flat[0], power)


def _standardize_rows(
    factor: ConjugateFactor, statistics: ConjugateStatistics, shapes: dict[str, tuple[int, ...]]
) -> tuple[np.ndarray, np.ndarray, np.ndarray, float]:
    """A term's standardized rows, `[design with its columns reversed | target]`, and each row's weight.

    Also, for each row, the element whose `power` is its precision; -1 where the scale is known.
    """
    weights, spans = factor.weights, _compute_spans(shapes)
    argument = next(name for name in _SCALE_POWERS if name in factor.proofs)
    if factor.proofs[argument].parameters:
        requirement = "a known multiple of precision**-0.5 or of variance**0.5"
        scale_value, indices, power = statistics.get_positive_monomial(
            factor, argument, (_SCALE_POWERS[argument] / 2, -_SCALE_POWERS[argument] / 2), requirement
        )
        power *= -2 / _SCALE_POWERS[argument]
        if argument != "scale":
            used = np.unique(indices[scale_value != 0])
            if len(used) > 1:
                raise factor.build_argument_error(argument, requirement)
            indices = used[0]
    else:
        scale_value, indices, power = factor.get_constant(argument), np.array(-1), 0.0
    offset, matrices = factor.get_affine_map("loc")
    rows = np.zeros((*weights.shape, sum(map(math.prod, shapes.values())) + 1))
    design = rows[..., :-1][..., ::-1]
    for name, matrix in matrices.items():
        design[..., spans[name]] = matrix
    if factor.term.observes:
        rows[..., -1] = factor.get_constant("value") - offset
    else:
        design[..., spans[factor.term.name]] -= np.eye(weights.size).reshape(*weights.shape, -1)
        rows[..., -1] = -offset
    with np.errstate(all="ignore"):  # Masked rows may hold anything.
        if argument == "scale":
            rows /= scale_value[..., None]
        else:
            root = scale_value if argument == "scale_tril" else np.linalg.cholesky(scale_value)
            rows = np.swapaxes(root, -1, -2) @ rows if argument == "precision_matrix" else np.linalg.solve(root, rows)
    return rows.reshape(-1, rows.shape[-1]), weights.ravel(), np.broadcast_to(indices, weights.shape).ravel(), power


def _compute_spans(shapes: dict[str, tuple[int, ...]]) -> dict[str, slice]:
    ends = np.cumsum([math.prod(shape) for shape in shapes.values()], dtype=int).tolist()
    return {name: slice(end - math.prod(shapes[name]), end) for name, end in zip(shapes, ends, strict=True)}


def _compute_r_factor(rows: np.ndarray) -> np.ndarray:
    """The R of a QR decomposition, with no negative number on its diagonal."""
    triangle = np.linalg.qr(rows, mode="r")
    return triangle * np.where(np.diag(triangle) < 0, -1, 1)[:, None]


def _solve_triangular(lower: np.ndarray, right: np.ndarray | None = None) -> np.ndarray:
    """The inverse of a lower triangular matrix, times `right` if that is given."""
    from scipy.linalg import solve_triangular

    return solve_triangular(lower, np.eye(len(lower)) if right is None else right, lower=True)
