"""The interpreter of a model: it resolves names and scores terms, inside a trace."""

from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from numpyro.distributions import Distribution

from logdens.compiler.links import score_with_link
from logdens.core.errors import DataError, LogdensError, ModelError, suggest_name
from logdens.distributions import Flat
from logdens.distributions.base import Family, convert_distribution
from logdens.distributions.bijection import constrain
from logdens.distributions.domains import Domain, get_bounds
from logdens.distributions.named_axes import NamedShape, resolve_axes
from logdens.distributions.scoring import compute_log_prob, compute_unconstrained_log_prob
from logdens.model.array_types import Array
from logdens.model.error_messages import broadcasts_to, create_shape_error, explain_failure
from logdens.model.fixed_elements import fix_elements
from logdens.model.label_array import Labelled, UnknownLevels, attach_levels, forbid_text_comparison
from logdens.model.levels import Levels
from logdens.model.parameter_layout import ParameterLayout
from logdens.model.structure import Structure
from logdens.model.terms import Term
from logdens.model.trees import is_node


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Inputs:
    """A model's numeric inputs other than its parameters, by name."""

    data: dict[str, Any]
    constants: dict[str, tuple[Array, ...]]  # The arguments of distributions that are written directly in a term.
    weights: dict[str, Array]  # Of the tempered terms.
    fixed: dict[str, Any]  # A parameter's value, or a tuple with a value for each of its term's `fixed_elements`.
    integers: tuple[tuple[str, int], ...] = field(metadata={"static": True})  # Data that may set a shape.
    levels: tuple[tuple[str, Levels], ...] = field(default=(), metadata={"static": True})  # Of the labelled data.


class Scope:
    """The values of a model's names at one point, each computed on first access.

    First supply the parameters, with `set_parameters`, `set_unconstrained` or the callback `source`. `verified` holds,
    by term, the constraints of its distribution that the inputs are known to satisfy, which scoring therefore skips.
    """

    def __init__(self, structure: Structure, inputs: Inputs, verified: Mapping[str, Collection[str]]) -> None:
        self.verified = verified
        self.structure, self.inputs = structure, inputs
        self.values: dict[str, Any] = {**inputs.data, **dict(inputs.integers)}
        self.source: Callable[[str], jax.Array] | None = None
        self.log_jacobians: dict[str, jax.Array] = {}
        self.named_shapes: dict[str, tuple[NamedShape, tuple[int, ...]]] = {}  # By term, the last one, with its sizes.
        self._converted: dict[str, Family] = {}
        self._levels = dict(inputs.levels)
        self._results: dict[str, Any] = {}
        self._prior_log_probs: dict[str, jax.Array] = {}

    def set_parameters(self, parameters: Mapping[str, Any]) -> "Scope":
        """Set the constrained parameters."""
        self.values.update({name: self._cast_discrete(name, value) for name, value in parameters.items()})
        return self

    def set_unconstrained(self, z: jax.Array, layout: ParameterLayout) -> "Scope":
        """Set the parameters from a flat unconstrained vector, and record their `log_jacobians`.

        A discrete parameter has no coordinates. It gets a placeholder, with which a joint model can be validated.
        """
        unconstrained = layout.unpack_vector(z)

        def constrain_parameter(name: str) -> jax.Array:
            prior, term = self.get_prior(name), self.structure.owners[name]
            if prior.support.is_discrete:
                return _create_placeholder(prior)
            with self.annotate_errors(term):
                if term.raw:
                    value, log_jacobian = constrain(prior.support, unconstrained[name])
                else:
                    value, self._prior_log_probs[name], log_jacobian = compute_unconstrained_log_prob(
                        prior, unconstrained[name], self.verified.get(name, ())
                    )
            self.log_jacobians[name] = log_jacobian
            return value

        self.source = constrain_parameter
        for block in layout:
            self.get_value(block.name)
        return self

    def get_value(self, name: str) -> Any:
        """A parameter, a derived quantity or data."""
        if name not in self.values:
            term = self.structure.owners[name]
            if name in self.structure.marginalized_names:
                raise ModelError(f"{name!r} has no value in a marginalized kernel. Its fits hold draws of it.")
            if term.kind == "derived":
                self.values[name] = self._evaluate_derived(term)
            elif name in self.structure.fixed:
                self.values[name] = self._broadcast_fixed(name)
            else:
                assert self.source is not None
                self.values[name] = self._cast_discrete(name, self.source(name))
        return self.values[name]

    def get_argument(self, name: str) -> Any:
        """`get_value(name)` as a user's function receives it: labelled data compare equal to their labels."""
        return attach_levels(self.get_value(name), self._levels.get(name))

    def get_arguments(self, term: Term) -> dict[str, Any]:
        """What the term's function is called with."""
        names = term.function.names
        return {name: self.get_argument(name) for name in names if name in self.values or name in self.structure.owners}

    def get_result(self, term: Term) -> Any:
        """What the term's function returns."""
        if term.name not in self._results:
            arguments = self.get_arguments(term)
            with self.annotate_errors(term), forbid_text_comparison(), resolve_axes(partial(self._resolve_shape, term)):
                self._results[term.name] = term.function(arguments, self.inputs.constants.get(term.name, ()))
        return self._results[term.name]

    def get_distribution(self, term: Term) -> Distribution:
        """The distribution of a term that is not raw, converted to a logdens family."""
        if term.name in self._converted:
            return self._converted[term.name]
        distribution = self.get_result(term)
        if not isinstance(distribution, Distribution):
            hint = f"For one that returns a log-density, use ld.log_{term.kind}."
            if is_node(distribution):
                hint = (
                    f'For a tree, put a function at each leaf: ld.{term.kind}({term.name}={{"w": lambda scale: ...}}).'
                )
            raise ModelError(f"The function of the {term.label} must return a distribution. {hint}")
        with self.annotate_errors(term):
            self._converted[term.name] = self._fix_elements(term, term.name, convert_distribution(distribution))
        return self._converted[term.name]

    def get_prior(self, name: str) -> Distribution:
        """The distribution that gives a parameter its shape and support; flat where a raw prior declares it.

        It is flat too if it depends on parameters that are summed out, since its density then lies inside the sum.
        """
        term = self.structure.owners[name]
        if not term.raw and not self.structure.marginalized_names.isdisjoint(term.function.names):
            joint = Scope(self.structure.joint, self.inputs, self.verified)
            joint.source = lambda parent: (
                _create_placeholder(joint.get_prior(parent))
                if parent in self.structure.marginalized_names
                else self.get_value(parent)
            )
            return Flat(Domain(joint.get_prior(name).support, joint.get_prior(name).shape()))
        prior = self._fix_elements(term, name, Flat(term.domains[name])) if term.raw else self.get_distribution(term)
        if name not in self.structure.fixed and prior.support.is_discrete:
            self.structure.discrete_names.add(name)
        return prior

    def get_observations(self, term: Term) -> jax.Array:
        """The data that a likelihood scores, checked against its distribution's shape."""
        distribution, data = self.get_distribution(term), jnp.asarray(self.values[term.name])
        shape, event = distribution.shape(), distribution.event_shape
        if not broadcasts_to(shape, data.shape) or data.shape[data.ndim - len(event) :] != event:
            raise create_shape_error(term, shape, data.shape, self.get_arguments(term))
        if not distribution.support.is_discrete:
            return data.astype(float)
        return data.astype(int) if data.dtype == bool else data

    def compute_log_probs(self, term: Term) -> jax.Array:
        """A term's log-density element by element, before tempering."""
        if term.integral:
            return term.integral.compute_log_factors(self)
        if term.raw:
            return self._compute_raw_log_probs(term)
        distribution = self.get_distribution(term)
        value = self.get_observations(term) if term.observes else self.get_value(term.name)
        if term.name in self._prior_log_probs:
            return self._prior_log_probs[term.name]
        with self.annotate_errors(term):
            log_probs = score_with_link(distribution, value, self.verified.get(term.name, ()))
            return jnp.broadcast_to(log_probs, value.shape[: value.ndim - distribution.event_dim])

    def apply_weight(self, term: Term, log_probs: jax.Array) -> jax.Array:
        """`log_probs` times the term's weight."""
        if term.name not in self.inputs.weights:
            return log_probs
        weight, is_zero_density = self.inputs.weights[term.name], jnp.isneginf(log_probs)
        # 0 * -inf is NaN. At weight zero a likelihood vanishes, while a prior keeps its support.
        is_excluded = is_zero_density & ((weight > 0) | (term.kind == "prior"))
        return jnp.where(is_excluded, -jnp.inf, weight * jnp.where(is_zero_density, 0.0, log_probs))

    def compute_total(self, term: Term) -> jax.Array:
        """A term's contribution to the kernel."""
        return self.apply_weight(
            term, term.integral.compute_log_integral(self) if term.integral else jnp.sum(self.compute_log_probs(term))
        )

    def sum_totals(self, totals: Mapping[str, jax.Array]) -> jax.Array:
        """The sum of all `totals`: with the Jacobian after `set_unconstrained`, or else `-inf` outside the domain."""
        total = sum(totals.values(), jnp.asarray(sum(self.log_jacobians.values(), 0.0), float))
        if self.source is not None:
            return total
        # Outside the domain the other terms may be NaN.
        is_outside = has_nan = jnp.asarray(False)
        for name in self.structure.parameters:
            owner = self.structure.owners[name].name  # A raw prior may lie inside an integral.
            log_prior = (
                totals[owner] if owner in totals else jnp.sum(compute_log_prob(self.get_prior(name), self.values[name]))
            )
            is_outside |= jnp.isneginf(log_prior)
            has_nan |= jnp.any(jnp.isnan(self.values[name]))
        return jnp.where(has_nan, jnp.nan, jnp.where(is_outside, -jnp.inf, total))

    def _resolve_shape(self, term: Term, axes: NamedShape) -> tuple[int, ...]:
        shape = tuple(self._get_axis_size(axis) if isinstance(axis, str) else axis for axis in axes)
        self.named_shapes[term.name] = axes, shape
        return shape

    def _get_axis_size(self, name: str) -> int:
        """The number of levels of a column, the number of columns of a matrix, or a static integer."""
        if name in self._levels:
            return len(self._levels[name])
        integers = dict(self.inputs.integers)
        if name in integers:
            return integers[name]
        if name not in self.inputs.data:
            raise DataError(
                f"expand names the axis {name!r}, but no such column is bound. "
                f"{suggest_name(name, [*self._levels, *self.inputs.data])} Bind it with .given({name}=...)."
            )
        if jnp.ndim(self.inputs.data[name]) != 2:
            raise DataError(
                f"expand names the axis {name!r}, but those data are neither labels nor a matrix. Bind them as "
                "strings, as a categorical, or as integers with the name written directly in expand."
            )
        return self.inputs.data[name].shape[1]

    def _fix_elements(self, term: Term, name: str, prior: Family) -> Family:
        # Labels have no positions while only the model's structure is analysed.
        if name not in term.fixed_elements or any(isinstance(each, UnknownLevels) for each in self._levels.values()):
            return prior
        return fix_elements(name, prior, term.fixed_elements[name], self.inputs.fixed[name], self._levels)

    def _cast_discrete(self, name: str, value: Any) -> Any:
        """Draws and points are passed as floats, but a discrete parameter may be used as an index."""
        return jnp.asarray(value).astype(int) if name in self.structure.discrete_names else value

    def _evaluate_derived(self, term: Term) -> Any:
        result = self.get_result(term)
        if term.name.startswith("_"):
            return result
        if isinstance(result, Distribution | dict) or result is None or callable(result):
            raise ModelError(
                f"The {term.label} must be an array, since results report it. Start its name with _ to keep it private."
            )
        with self.annotate_errors(term):
            return result if isinstance(result, int | Labelled) else jnp.asarray(result)

    def _broadcast_fixed(self, name: str) -> jax.Array:
        value, shape = self.inputs.fixed[name], self.get_prior(name).shape()
        if not broadcasts_to(value.shape, shape):
            raise ModelError(f"{name!r} has shape {shape}, but is fixed at a value of shape {value.shape}.")
        return jnp.broadcast_to(value, shape).astype(int if self.get_prior(name).support.is_discrete else float)

    def _compute_raw_log_probs(self, term: Term) -> jax.Array:
        result = self.get_result(term)
        if isinstance(result, Distribution) or result is None:
            description = "None" if result is None else f"a distribution; for that, use ld.{term.kind}"
            raise ModelError(f"The function of the raw {term.label} must return a log-density, not {description}.")
        with self.annotate_errors(term):
            log_probs = jnp.asarray(result, float)
        if self.source is None:
            for name in filter(self.structure.parameters.__contains__, term.domains):
                log_probs = jnp.where(
                    jnp.any(jnp.isneginf(compute_log_prob(self.get_prior(name), self.values[name]))),
                    -jnp.inf,
                    log_probs,
                )
        return log_probs

    @contextmanager
    def annotate_errors(self, term: Term) -> Iterator[None]:
        """Convert an exception inside `term` to a `LogdensError` that names the term."""
        try:
            yield
        except LogdensError as error:
            raise type(error)(f"In the {term.label}: {error}") from error
        except Exception as error:
            arguments = {name: self.values[name] for name in term.function.names if name in self.values}
            raise explain_failure(term, error, arguments, self.inputs.data) from error


def _create_placeholder(prior: Distribution) -> jax.Array:
    """A value for a discrete parameter. The largest, since 0 often makes the data impossible, as in `z * p`."""
    low, high = get_bounds(prior.support) or (0, 0)
    return jnp.broadcast_to(jnp.where(jnp.isfinite(high), high, low), prior.shape())
