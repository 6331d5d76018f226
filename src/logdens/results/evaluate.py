"""A model's quantities at every draw: a user's function, the pointwise log-likelihood, and the prior."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from logdens.core.errors import ModelError
from logdens.core.precision import in_float64
from logdens.distributions.scoring import get_row_mask
from logdens.marginalization.discrete.plan import EliminationPlan
from logdens.marginalization.discrete.summation import get_row_plan, score_held_out_rows
from logdens.marginalization.marginalize import add_effect_draws, get_joint_kernel
from logdens.model.bound import Model
from logdens.model.draws import Draws, DrawsLike, get_draws_mapping, map_draws, validate_draws
from logdens.model.kernel import Kernel
from logdens.model.named_arguments import stage_by_name, wrap_by_name
from logdens.model.scope import Scope

# A prior's density is drawn from 40 of its quantiles, which this many draws give to within a few percent.
PRIOR_DRAW_COUNT = 2**15


@in_float64
def apply(function: Callable[..., Any], draws: Draws, model: Model | None) -> Any:
    """`function` at every draw. It asks by name for draws, and for anything else in `model`."""
    trees = getattr(draws, "trees", {})
    argument_names = wrap_by_name(function, "fit.apply", draws, trees).names
    needs_only_draws = all(name in draws for name in argument_names)
    # A function of data alone still needs one array for the number of draws.
    points = {name: draws[name] for name in [*argument_names, next(iter(draws))]} if needs_only_draws else dict(draws)
    example = {name: array[0, 0] for name, array in points.items()}
    try:
        staged = stage_by_name(function, "fit.apply", None if needs_only_draws else model, example, trees)
    except ModelError as error:
        if model is None and not needs_only_draws:
            error.add_note("A loaded fit knows its data only after ld.load(path, kernel).")
        raise
    return map_draws(staged, points)


def get_joint_draws(kernel: Kernel, draws: DrawsLike) -> tuple[Model, dict[str, np.ndarray]]:
    """The model that scores single rows, which has nothing integrated out, and checked draws of its parameters."""
    joint, draws = get_joint_kernel(kernel), get_draws_mapping(draws)
    if not all(name in draws for name in joint.structure.parameters):
        draws = add_effect_draws(kernel, validate_draws(draws, kernel.parameters), seed=0)
    return joint.model, validate_draws(draws, joint.model.layout.shapes)


def get_pointwise_shapes(model: Model) -> dict[str, tuple[int, ...]]:
    """The shape of each likelihood's values, one for each observation."""
    return {
        term.name: model.term_metadata[term.name].shape
        for term in model.structure.summands
        if term.kind == "likelihood"
    }


@in_float64
def find_scored_rows(model: Model, name: str, draws: Draws) -> np.ndarray:
    """Which observations of a likelihood are not masked, shaped like its values."""
    if not model.term_metadata[name].masked:
        return np.ones(model.term_metadata[name].shape, bool)
    first = {name: array[:1, :1] for name, array in draws.items()}
    return map_draws(model.stage_query(_compute_mask, model.example, name=name), first)[0, 0]


@in_float64
def evaluate_log_likelihood(model: Model, name: str, draws: Draws, rows: np.ndarray | None = None) -> np.ndarray:
    """A likelihood's untempered values, shaped `(chains, draws, ...)`: all, or those at the flat indices `rows`."""
    plan = get_row_plan(model, name)
    if rows is None:
        return map_draws(model.stage_query(_score_term, model.example, name=name, plan=plan), draws)
    return map_draws(model.stage_query(_score_rows, rows, model.example, name=name, plan=plan).bind(rows), draws)


@in_float64
def evaluate_log_priors(model: Model, draws: Draws) -> dict[str, np.ndarray]:
    """Each prior term's values as weighted in the kernel, shaped `(chains, draws, ...)`, without a Jacobian."""
    return map_draws(model.stage_query(_score_priors, model.example), draws)


@in_float64
def sample_prior(model: Model, scalars: Mapping[str, tuple[int, ...]]) -> dict[str, np.ndarray]:
    """Draws from the prior, `(PRIOR_DRAW_COUNT, indices)`, of the flat indices given for each name that has a prior."""
    selections = tuple((name, indices) for name, indices in scalars.items() if _has_prior(model, name))
    if not selections:
        return {}
    seeds = np.arange(PRIOR_DRAW_COUNT)[None]
    try:
        staged = model.stage_query(_sample_prior_once, seeds[0, 0], selections=selections)
    except NotImplementedError:  # A user's own distribution need not have a sampler.
        return {}
    return {name: array[0] for name, array in map_draws(staged, seeds).items()}


def _has_prior(model: Model, name: str) -> bool:
    structure = model.structure
    if name not in structure.owners or name in structure.fixed:
        return name in structure.fixed or name in structure.data_names
    term = structure.owners[name]
    if term.kind == "prior":
        # A raw term that reads a parameter may be part of its prior.
        has_raw_factor = any(
            t.raw and t.kind == "prior" and name in structure.get_dependencies(t) for t in structure.summands
        )
        if term.raw or has_raw_factor or not model.term_metadata[term.name].proper or model.get_weight(term.name) != 1:
            return False
    return all(_has_prior(model, parent) for parent in term.function.names)


def _sample_prior_once(
    scope: Scope, seed: jax.Array, *, selections: tuple[tuple[str, tuple[int, ...]], ...]
) -> dict[str, jax.Array]:
    names = scope.structure.parameters
    keys = dict(zip(names, jax.random.split(jax.random.key(seed), len(names)), strict=True))
    scope.source = lambda name: scope.get_prior(name).sample(keys[name])
    return {name: jnp.ravel(scope.get_value(name))[np.array(indices)] for name, indices in selections}


def _score_term(
    scope: Scope, parameters: Mapping[str, jax.Array], *, name: str, plan: EliminationPlan | None = None
) -> jax.Array:
    return score_held_out_rows(scope.set_parameters(parameters), name, plan)


def _score_priors(scope: Scope, parameters: Mapping[str, jax.Array]) -> dict[str, jax.Array]:
    scope.set_parameters(parameters)
    priors = [term for term in scope.structure.summands if term.kind == "prior"]
    return {term.name: scope.apply_weight(term, scope.compute_log_probs(term)) for term in priors}


def _score_rows(
    scope: Scope, rows: jax.Array, parameters: Mapping[str, jax.Array], *, name: str, plan: EliminationPlan | None
) -> jax.Array:
    return _score_term(scope, parameters, name=name, plan=plan).ravel()[rows]


def _compute_mask(scope: Scope, parameters: Mapping[str, jax.Array], *, name: str) -> jax.Array:
    shape = _score_term(scope, parameters, name=name).shape
    mask = get_row_mask(scope.get_distribution(scope.structure.terms[name]))
    return jnp.broadcast_to(True if mask is None else mask, shape).astype(bool)
