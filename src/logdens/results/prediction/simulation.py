"""One simulation of a model on new data, as a staged function of one draw and a seed."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

from logdens.core.aliases import PyTree
from logdens.core.errors import DataError, ModelError, format_names
from logdens.distributions.base import Family
from logdens.distributions.scoring import find_violations, get_element_mask
from logdens.distributions.wrappers import unwrap_distribution
from logdens.model import queries
from logdens.model.bound import Model
from logdens.model.draws import DrawsLike, get_draws_mapping, map_draws
from logdens.model.kernel import Kernel
from logdens.model.label_audit import get_data_variables
from logdens.model.scope import Scope
from logdens.model.structure import Structure
from logdens.results.prediction.conditioning import (
    continue_series,
    draw_conditional,
    is_joint_family,
    trace_without_effects,
)
from logdens.results.prediction.latent_process import append_new_rows
from logdens.results.prediction.new_data import NewData
from logdens.results.prediction.new_groups import join_draws
from logdens.results.prediction.placeholders import build_model, sort_observed
from logdens.results.prediction.predictor import Prediction, Predictor
from logdens.results.prediction.row_comparison import RowComparison
from logdens.results.prediction.simulate_inputs import SimulationInputs, prepare_inputs
from logdens.results.prediction.training_statistics import PredictionScope
from logdens.tracing.jaxprs import find_ancestors, find_descendants
from logdens.tracing.primitives import get_shape
from logdens.tracing.staging import Staged, stage_function

_NAN_DRAW = "sampler must not return NaN"

type _Failures = dict[str, dict[str, jax.Array]]


@dataclass(frozen=True)
class Simulation:
    """The simulation of `model`, which holds the new data, given draws of the parameters in `kept_shapes`.

    `function` maps one draw and a seed to the values by name, and by term to whether each constraint is violated.
    """

    model: Model
    function: Staged
    kept_shapes: dict[str, tuple[int, ...]]

    def evaluate_draws(
        self, draws: Mapping[str, np.ndarray], leading_shape: tuple[int, ...], rng: np.random.Generator
    ) -> PyTree:
        """The values for `draws`, shaped `(*leading_shape, ...)`. Raises `ModelError` if a distribution is invalid."""
        seeds = rng.integers(2**32, size=(*leading_shape, 2), dtype=np.uint32)
        points = {name: draws[name] for name in self.kept_shapes}, seeds
        advice = "Pass ld.simulate a smaller number of simulations as n=, or pass fewer rows as data=."
        values, failures = map_draws(self.function, points, advice)
        _require_valid_draws(self.model.structure, failures)
        return values

    def compose_function(self, function: Staged) -> "Simulation":
        """The simulation whose values are the results of `function` on those of this one."""
        example = _get_example(self.kept_shapes), np.zeros(2, np.uint32)
        composed = stage_function(_apply_to_values, self.function, function, *example)
        return replace(self, function=composed.bind(self.function, function))


def _apply_to_values(simulate_once: Staged, function: Staged, *arguments: PyTree) -> tuple[PyTree, _Failures]:
    values, failures = simulate_once(*arguments)
    return function(values), failures


def _get_example(shapes: Mapping[str, tuple[int, ...]]) -> dict[str, jax.ShapeDtypeStruct]:
    return {name: jax.ShapeDtypeStruct(shape, np.float64) for name, shape in shapes.items()}


def build_simulation(bound: NewData, draws: DrawsLike | None, drawn: Collection[str]) -> Simulation:
    """Validate the data of `bound` and stage the simulation. The parameters in `drawn` come from their priors."""
    arrays = {} if draws is None else get_draws_mapping(draws)
    draw_shapes = {name: np.shape(arrays[name])[2:] for name in bound.new.structure.parameters if name in arrays}
    if appended := append_new_rows(bound, draw_shapes, drawn):
        simulation = build_simulation(appended.bound, draws, drawn)
        data = simulation.model.inputs.data
        select_rows = stage_function(appended.select_new_rows, data, simulation.function.shapes[0])
        return simulation.compose_function(select_rows.bind(data))
    inputs = prepare_inputs(bound)
    if draws is not None and inputs.offered and not inputs.replaced and _has_multivariate_likelihood(inputs.kernel):
        # New rows of a Gaussian process are conditioned also where their covariates equal the training ones.
        inputs = replace(inputs, replaced=inputs.offered.intersection(inputs.kernel.inputs.data, inputs.training))
    if inputs.replaced:
        model = build_model(inputs.kernel)
        rows = RowComparison(inputs, model, draws)
        prediction = Predictor(inputs, rows, drawn, is_posterior=draws is not None).build_prediction()
        training_shapes = rows.training_shapes
    else:
        model, prediction, training_shapes = inputs.kernel.model, Prediction(), {}
    shapes = model.layout.shapes
    grown = tuple(name for name in inputs.grown if name in shapes and name not in drawn)
    _require_normalized(model, drawn, grown)
    shapes |= {name: training_shapes[name] for name in prediction.conditioned if name in shapes}
    shapes |= {name: inputs.grown[name] for name in grown}
    kept_shapes = {name: shape for name, shape in shapes.items() if name not in drawn}
    example = _get_example(kept_shapes), np.zeros(2, np.uint32)
    trace_query = partial(trace_without_effects, model) if prediction.conditioned else model.trace_query
    function = trace_query(_simulate_once, prediction, *example, supplied=inputs.supplied, grown=grown)
    function = function.bind(model.resident_inputs)
    _require_no_leakage(model, function, (*drawn, *grown), inputs.supplied)
    _require_new_groups(model, function, inputs, len(kept_shapes))
    return Simulation(model, function.bind(prediction), kept_shapes)


def _has_multivariate_likelihood(kernel: Kernel) -> bool:
    return any(is_joint_family(kernel.model.term_metadata[name].family) for name in kernel.structure.observed)


def _require_normalized(model: Model, drawn: Collection[str], grown: Collection[str]) -> None:
    """Raise unless ancestral draws of the parameters in `drawn`, and of new elements in `grown`, follow the prior."""
    structure = model.structure
    for name in (*drawn, *grown):
        metadata = model.term_metadata[name]
        if not metadata.proper:
            raise ModelError(
                f"The prior {name!r} ({metadata.family}) is flat or masked, so it has no draws. Use a proper prior, or "
                "pass posterior draws."
            )
        parents = structure.get_dependencies(structure.owners[name]).intersection(drawn)
        if parents and not metadata.constant_known:
            raise ModelError(
                f"The prior {name!r} ({metadata.family}) is not normalized, and the constant that it omits depends on "
                f"{format_names(sorted(parents))}, whose draws would be wrong. Use a normalized prior, or pass draws."
            )


def _require_valid_draws(structure: Structure, failures: Mapping[str, Mapping[str, np.ndarray]]) -> None:
    """Raise if any flag is set in `failures`, which holds one for each term, constraint and simulation."""
    for name, constraints in failures.items():
        # An invalid argument also makes the draw NaN, and is the more useful of the two messages.
        for constraint, flags in sorted(constraints.items(), key=lambda item: item[0] == _NAN_DRAW):
            if flags.any():
                raise ModelError(
                    f"In the {structure.terms[name].label}, the {constraint}, which {flags.sum():,} of {flags.size:,} "
                    "simulations violate. Give the parameters priors or domains that keep the distribution valid."
                )


def _simulate_once(
    scope: Scope,
    prediction: Prediction,
    kept: Mapping[str, jax.Array],
    seed: jax.Array,
    *,
    supplied: frozenset[str],
    grown: tuple[str, ...],
) -> tuple[dict[str, jax.Array], _Failures]:
    """One simulation's values, and by term whether each constraint is violated.

    Terms read `supplied` data as bound. The parameters in `grown` have new elements beyond those in `kept`.
    """
    structure, failures = scope.structure, {}
    scope = PredictionScope(structure, scope.inputs, prediction.frozen)
    key = jax.random.wrap_key_data(seed, impl="threefry2x32")

    def draw_term(name: str, shape: tuple[int, ...] | None = None) -> jax.Array:
        term = structure.terms[name]
        distribution, term_key = (
            scope.get_distribution(term),
            jax.random.fold_in(key, list(structure.terms).index(name)),
        )
        shape = distribution.shape() if shape is None else shape
        failures[name] = {constraint: jnp.any(flags) for constraint, flags in find_violations(distribution).items()}
        if (
            term.observes
            and not distribution.constant_known
            and structure.get_dependencies(term) & set(structure.parameters)
        ):
            raise ModelError(
                f"The {term.label} ({distribution.name}) omits a normalizing constant that depends on the parameters, "
                "so it is not the distribution of its data. Use a normalized likelihood."
            )
        observed = kept.get(name, prediction.observations.get(name))
        if name in prediction.continued:
            value = continue_series(term_key, distribution, jnp.asarray(observed))
        elif name in prediction.conditioned:
            assert prediction.extended_inputs is not None
            extended = PredictionScope(structure, prediction.extended_inputs, prediction.extended_frozen)
            extended.source = scope.get_value
            value = draw_conditional(term_key, extended.get_distribution(term), jnp.asarray(observed), shape)
        else:
            try:
                value = _draw_unmasked(distribution, term_key, shape)
            except NotImplementedError:
                raise ModelError(f"The {term.label} has a distribution with no sampler.") from None
            value = join_draws(kept[name], value) if name in grown else value
        if get_element_mask(distribution) is None:
            failures[name][_NAN_DRAW] = jnp.isnan(value).any()
        return value

    unconditioned = {name: value for name, value in kept.items() if name not in (*prediction.conditioned, *grown)}
    scope.set_parameters(unconditioned).source = draw_term
    simulated = {}
    for name in sort_observed(structure):
        simulated[name] = draw_term(name, jnp.shape(scope.values[name]))
        if name not in supplied:
            scope.values[name] = simulated[name]
    parameters = {name: scope.get_value(name) for name in structure.parameters}
    # A new scope, since a derived quantity may have been computed before the data that it reads were simulated.
    reported = queries.get_reported_values(Scope(structure, scope.inputs, {}).set_parameters(simulated), parameters)
    return reported | scope.compute_frozen_derived() | simulated, failures


def _draw_unmasked(distribution: Family, key: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    """Draw every row. A masked row is NaN if its arguments are invalid, as they are after a missing covariate."""
    base = unwrap_distribution(distribution)
    value = base.expand(shape[: len(shape) - base.event_dim]).sample(key)
    for flags in () if get_element_mask(distribution) is None else find_violations(base).values():
        value = jnp.where(jnp.reshape(flags, jnp.shape(flags) + (1,) * base.event_dim), jnp.nan, value)
    return jnp.asarray(value)


def _require_no_leakage(model: Model, function: Staged, drawn: Collection[str], supplied: Collection[str]) -> None:
    """Raise if a simulated value is computed from observations. Their shape, and a mask of their NaN, may be read."""
    jaxpr = function.code.jaxpr
    variables, outputs = (
        get_data_variables(model, jaxpr, len(function.arrays)),
        jax.tree.unflatten(function.code.result, jaxpr.outvars)[0],
    )
    for name in (*drawn, *sort_observed(model.structure)):
        sources = find_ancestors(jaxpr.eqns, [outputs[name]])
        for observed in model.structure.observed:
            if variables.get(observed) in sources and (observed == name or observed not in supplied):
                raise ModelError(
                    f"The {model.structure.terms[name].label} reads the observed {observed!r}, so simulating from it "
                    "would leak the real data into the simulated. If they serve as a covariate, bind a copy under "
                    "another name."
                )


def _require_new_groups(model: Model, function: Staged, inputs: SimulationInputs, kept_count: int) -> None:
    """Raise if a column of new groups indexes an array that still belongs to the training groups."""
    jaxpr = function.code.jaxpr
    variables = get_data_variables(model, jaxpr, len(function.arrays))
    for column, levels in inputs.relabelled.items():
        indices = find_descendants(jaxpr.eqns, [variables[column]])
        tables = [eqn.invars[0] for eqn in jaxpr.eqns if eqn.primitive.name == "gather" and eqn.invars[1] in indices]
        sources = find_ancestors(jaxpr.eqns, tables) if tables else set(jaxpr.invars)
        unchanged = dict.fromkeys(jaxpr.invars[-1 - kept_count : -1], "a parameter that is not resampled")
        unchanged |= {var: f"data {name!r}" for name, var in variables.items() if name not in inputs.offered}
        stale = [label for var, label in unchanged.items() if var in sources and len(levels) in get_shape(var)]
        if stale or not tables:
            raise DataError(
                f"Data {column!r} have labels beyond {format_names(levels[:5])}, but the model indexes "
                f"{stale[0] if stale else 'no resampled parameter'} by them. For new groups, name every group-level "
                "parameter in resample, and put the group-level covariates in data."
            )
