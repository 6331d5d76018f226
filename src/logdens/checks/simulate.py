"""Draws from the prior predictive and the posterior predictive distributions."""

from collections.abc import Collection, Iterable, Mapping
from typing import Any

import numpy as np
from jax.typing import ArrayLike

from logdens.core.errors import ModelError, format_names, suggest_name
from logdens.core.options import create_generator, require_integer
from logdens.core.precision import in_float64
from logdens.marginalization.discrete.summation import find_discrete_names
from logdens.marginalization.marginalize import add_effect_draws, get_joint_kernel
from logdens.model.draws import get_draws_mapping, pool_chains, split_draws, validate_draws
from logdens.model.kernel import Kernel, require_kernel
from logdens.model.structure import Structure
from logdens.model.trees import attach_trees, expand_names
from logdens.results.prediction.new_data import bind_new_data
from logdens.results.prediction.simulation import build_simulation
from logdens.results.provenance import get_provenance, require_same_model

DEFAULT_PRIOR_DRAW_COUNT = 1000


@in_float64
def simulate(
    kernel: Kernel,
    draws: Mapping[str, ArrayLike] | None = None,
    *,
    n: int | None = None,
    seed: int | None = None,
    data: Any = None,
    resample: str | Iterable[str] = (),
) -> dict[str, np.ndarray]:
    """Simulate each likelihood's data from the prior predictive or the posterior predictive distribution.

    On new data, a statistic over rows, such as `x.mean()`, keeps its training value, labels keep the codes of the fit,
    and the new rows of a multivariate normal or Student's t are conditioned on the training rows. A
    label that the fit has not seen is a new group, whose effects are drawn from their priors given each draw. A
    `GaussianRandomWalk`, `AutoRegressive` or `MarkovChain` that the new data lengthen is continued from its last step.

    Args:
        kernel: The model. Its observations need not be bound.
        draws: A `Fit` or a mapping of `(chains, draws, ...)` arrays. If None, parameters are drawn from their priors.
        n: The number of simulations: 1000 by default without `draws`, and one for each draw with them.
        seed: The random seed.
        data: A mapping or a data frame of covariates that replace the bound ones. The row count may change.
        resample: Parameters to draw from their priors given the other parameters' draws, for known groups too.

    Returns:
        The parameters, the public derived quantities and the simulated data, by name. Arrays are shaped
        `(chains, draws, ...)` if `draws` is given without `n`, and `(n, ...)` otherwise.

    Raises:
        ModelError: A simulated term is raw, tempered or flat, reads the data that it is to simulate, or is ambiguous
            at new rows, as a cumulative sum or a parameter with one element for each training row is.
        DataError: `data` are invalid or lack a column, or `draws` belong to another model.
    """
    rng, joint = create_generator(seed), get_joint_kernel(require_kernel(kernel, "simulate"))
    require_same_model(draws, kernel, "simulate")
    structure, fit = joint.structure, draws
    if draws is not None and structure.trees:
        draws = split_draws(draws, structure.parameters)[0]
    is_incomplete = draws is not None and not set(structure.parameters) <= set(get_draws_mapping(draws))
    if draws is not None and is_incomplete and (joint is not kernel or find_discrete_names(kernel)):
        provenance = get_provenance(draws)
        sampled = kernel if provenance is None or provenance.kernel is None else provenance.kernel
        draws = add_effect_draws(sampled, validate_draws(draws, sampled.parameters), rng)
    count = None if n is None else require_integer("n", n)
    resampled = _parse_resample(structure, resample)
    drawn = structure.parameters if draws is None else resampled
    _require_distributions(joint, drawn)
    simulation = build_simulation(bind_new_data(joint, fit, data, drawn, structure.observed), draws, drawn)
    kept: dict[str, np.ndarray] = {}
    if draws is not None and structure.parameters:
        # If every parameter is resampled, the draws of any one still set the number of simulations.
        available = get_draws_mapping(draws)
        kept = validate_draws(draws, simulation.kept_shapes or dict.fromkeys(filter(available.__contains__, drawn)))
    leading_shape = next((array.shape[:2] for array in kept.values()), (1, count or DEFAULT_PRIOR_DRAW_COUNT))
    has_chain_axis = count is None and bool(kept)
    if kept and count is not None:
        indices = np.resize(rng.permutation(leading_shape[0] * leading_shape[1]), count)
        kept, leading_shape = {name: array[indices][None] for name, array in pool_chains(kept).items()}, (1, count)
    values = simulation.evaluate_draws(kept, leading_shape, rng)
    names = [*structure.parameters, *structure.derived, *structure.observed]
    results = {name: values[name] if has_chain_axis else values[name][0] for name in names if name in values}
    return attach_trees(results, structure.trees)


def _parse_resample(structure: Structure, resample: str | Iterable[str]) -> tuple[str, ...]:
    """The parameters in `resample`, in the order of their declaration."""
    names = expand_names(resample, structure.owners)
    for name in names:
        if name in structure.derived:
            sources = sorted(structure.get_dependencies(structure.owners[name]).intersection(structure.parameters))
            raise ModelError(f"{name!r} is derived. Resample the group-level parameter among {format_names(sources)}.")
        if name not in structure.parameters:
            raise ModelError(
                f"There is no parameter {name!r} to resample. {suggest_name(str(name), structure.parameters)}"
            )
    for name in structure.parameters:
        if name not in names and (parents := structure.get_dependencies(structure.owners[name]).intersection(names)):
            raise ModelError(f"The prior of {name!r} depends on {format_names(sorted(parents))}, so resample it too.")
    return tuple(name for name in structure.parameters if name in names)


def _require_distributions(kernel: Kernel, drawn: Collection[str]) -> None:
    """Raise if a raw term or a weight alters the distribution of anything that is simulated."""
    structure = kernel.structure
    for term in structure.summands:
        affected = {*term.declares, *(structure.get_dependencies(term) if term.raw else ())}
        if term.kind == "prior" and affected.isdisjoint(drawn):
            continue
        if term.raw:
            raise ModelError(
                f"The {term.label} is a raw function, which gives a density but no draws. Write it with ld.{term.kind}."
            )
        if (weight := kernel.inputs.weights.get(term.name, 1)) != 1:
            raise ModelError(
                f"The {term.label} is tempered by {weight:g}, and a power of a density is not its distribution. "
                "Simulate from the untempered kernel."
            )
