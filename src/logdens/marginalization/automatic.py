"""What `sample` integrates out by itself, and how the results return to the user's kernel."""

import contextlib
import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

import jax
import numpy as np

from logdens.core.precision import in_float64
from logdens.marginalization.batches import HostSampledIntegral
from logdens.marginalization.errors import UnsupportedStructureError
from logdens.marginalization.grouped.conjugate_integral import ConjugateIntegral, is_conjugate
from logdens.marginalization.latent_blocks import list_latent_blocks
from logdens.marginalization.marginalize import create_integral_term, draw_marginalized, get_integral_name
from logdens.marginalization.summarized.integral import SummarizedIntegral
from logdens.marginalization.summarized.summary import CostLimit, GaussianSummary, may_meet_cost_limit
from logdens.marginalization.summarized.terms import GaussianTerms, find_gaussian_effects
from logdens.model.bound import Model
from logdens.model.functions import Function
from logdens.model.kernel import Kernel
from logdens.model.structure import Structure
from logdens.tracing.cost import estimate_leapfrog_cost

# With a transport map, an effective draw takes up to this many times the gradients that it takes without the effects.
_MAX_GRADIENT_RATIO = 12.0
# A transport map multiplies the time of a leapfrog step by about this much, apart from its factorization.
_TRANSPORT_SLOWDOWN = 2.0
# A latent block of up to this many elements may be left to the chains as written.
_MAX_SAMPLED_BLOCK_SIZE = 4


@in_float64
def select_sampled_kernel(kernel: Kernel, reparameterize: bool = True) -> Kernel:
    """Return the kernel that the chains run on: `kernel`, with effects integrated out where that is exact and cheap.

    Discrete parameters are always summed out. The result has the same data and normalizing constant, and a subset of
    the parameters. It is kept with the data of `kernel`, and must not be bound to others.
    """
    if kernel.summed is not kernel or kernel.model.joint.discrete_names or not reparameterize:
        return kernel.summed
    return kernel.model.cache_per_binding("sampled kernel", lambda: _integrate_effects(kernel)) or kernel


def _integrate_effects(kernel: Kernel) -> Kernel | None:
    """Return the reduced kernel, or None if there is none. The result of `marginalize` keeps its parameters."""
    model, integrals = kernel.model.joint, kernel.structure.integrals
    if not kernel.inputs.weights.keys().isdisjoint(integrals):
        return None
    requested = {name for integral in integrals.values() for name in integral.effects}
    conjugate, gaussian = model.cache_per_shape("exact effects", lambda: _find_exact_effects(model, requested))
    summary = _summarize_data(kernel, gaussian) if gaussian else None
    gaussian = gaussian if summary else ()
    effects = {*conjugate, *gaussian}
    if not effects or (effects != requested if requested else _has_remaining_latent_block(model, effects)):
        return None
    leaves, summary_structure = jax.tree.flatten(summary)

    def create_structure() -> Structure:
        def list_functions(effects: Sequence[str]) -> list[Function]:
            return [term.function for term in model.structure.get_dependent_terms(effects)]

        integrals: list[HostSampledIntegral] = [
            ConjugateIntegral([name], list_functions([name]), ()) for name in conjugate
        ]
        if terms := gaussian and _get_gaussian_terms(model, gaussian):
            name = get_integral_name(gaussian)
            integrals.append(SummarizedIntegral(name, terms, list_functions(gaussian), summary_structure))
        all_terms = [*model.structure.terms.values(), *map(create_integral_term, integrals)]
        return Structure(all_terms, model.structure.fixed, model.structure.trees)

    structure = model.cache_per_shape(("sampled structure", gaussian), create_structure)
    constants = model.inputs.constants | ({get_integral_name(gaussian): tuple(leaves)} if gaussian else {})
    sampled = replace(kernel, structure=structure, inputs=replace(model.inputs, constants=constants))
    # The data are validated already, and a second validation would trace and compile again.
    vars(sampled)["model"] = Model(structure, sampled.inputs, model.levels)
    sampled.model.verified = kernel.model.verified
    return sampled


def _find_exact_effects(model: Model, requested: Collection[str]) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """Return the conjugate latent blocks and the Gaussian effects, or split the `requested` effects into those."""
    names = [name for name in model.structure.parameters if name in (requested or list_latent_blocks(model))]
    conjugate = tuple(name for name in names if is_conjugate(model, name))
    if requested:
        return conjugate, tuple(name for name in names if name not in conjugate)
    return conjugate, find_gaussian_effects(model)


def _has_remaining_latent_block(model: Model, effects: Collection[str]) -> bool:
    """Return whether some other parameter needs a transport map, which a kernel with an integral does not get."""
    return any(
        size > _MAX_SAMPLED_BLOCK_SIZE for name, size in list_latent_blocks(model).items() if name not in effects
    )


def _get_gaussian_terms(model: Model, effects: tuple[str, ...]) -> GaussianTerms | None:
    def create_terms() -> GaussianTerms | None:
        with contextlib.suppress(UnsupportedStructureError):
            return GaussianTerms(model, effects)
        return None

    return model.cache_per_shape((GaussianTerms, effects), create_terms)


def _summarize_data(kernel: Kernel, effects: tuple[str, ...]) -> GaussianSummary[np.ndarray] | None:
    """Return the sufficient statistics, or None if sampling the `effects` is cheaper or more accurate."""
    model, density = kernel.model.joint, kernel.unconstrained()
    shapes = [block.unconstrained_shape for block in model.layout if block.name in effects]
    size, step_cost = sum(map(math.prod, shapes)), estimate_leapfrog_cost(density.target.log_density, density.dim)
    # The integral of `marginalize` factorizes the same matrix, and reads all rows for each of its columns.
    ratio = _MAX_GRADIENT_RATIO if kernel.structure.integrals else min(_MAX_GRADIENT_RATIO, size / (model.dim - size))
    limit = CostLimit(_TRANSPORT_SLOWDOWN * step_cost, ratio)
    if may_meet_cost_limit(shapes, limit) and (terms := _get_gaussian_terms(model, effects)):
        with contextlib.suppress(UnsupportedStructureError):
            return terms.summarize_data(model.inputs, limit)
    return None


def has_summarized_integral(model: Model) -> bool:
    """Return whether `model` is a result of `select_sampled_kernel` whose integrals read statistics instead of rows."""
    return any(isinstance(integral, HostSampledIntegral) for integral in model.structure.integrals.values())


def list_integrated_parameters(kernel: Kernel, sampled: Kernel) -> dict[str, str]:
    """Return the method of integration of each parameter of `kernel` that `sampled` lacks."""
    integrals = sampled.structure.integrals.values()
    methods = {name: each.describe_method(sampled.model) for each in integrals for name in each.effects}
    return {name: methods[name] for name in kernel.structure.parameters if name in methods}


@in_float64
def restore_draws(
    kernel: Kernel,
    sampled: Kernel,
    draws: Mapping[str, np.ndarray],
    log_density: np.ndarray,
    seed: int | np.random.Generator,
) -> tuple[dict[str, np.ndarray], np.ndarray]:
    """Return the draws and the unconstrained log-density of `kernel`, given those of `sampled`.

    All arrays are shaped `(chains, draws, ...)`. The parameters come first, in the order of `kernel`.
    """
    draws, conditional_log_density = draw_marginalized(sampled, draws, seed)
    if sampled.model.dim < kernel.summed.model.dim:
        log_density = log_density + conditional_log_density
    return {name: draws[name] for name in kernel.structure.parameters} | dict(draws), log_density
