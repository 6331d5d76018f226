"""The automatic selection of effects to integrate out, so that quadrature can integrate the remaining parameters."""

import math

from logdens.core.errors import ModelError
from logdens.marginalization.gaussian.integral import GaussianIntegral
from logdens.marginalization.marginalize import marginalize
from logdens.marginalization.summarized.terms import find_gaussian_effects
from logdens.model.bound import Model
from logdens.model.kernel import Kernel

# Quadrature converges quickly up to this dimension, so a parameter with a fixed prior is then left to it.
_TARGET_DIM = 3
# Quadrature needs thousands of evaluations, and each factorization of this order takes tens of milliseconds.
_MAX_DENSE_SIZE = 500


def find_latent_parameters(model: Model) -> dict[str, str]:
    """Return the array of parameters that each prior scores, if it reads other parameters. This evaluates nothing."""
    structure, sizes, latent = model.structure, _get_sizes(model), {}
    for term in structure.summands:
        names = sorted(sizes.keys() & {*term.declares, *structure.get_dependencies(term)})
        if term.kind == "prior" and len(names) > 1:
            # A raw prior is taken to score its largest argument.
            latent[term.name] = max(names, key=sizes.__getitem__) if term.raw else term.name
    return {term_name: name for term_name, name in latent.items() if sizes.get(name, 0) > 1}


def list_latent_blocks(model: Model) -> dict[str, int]:
    """Return the size of each array in `find_latent_parameters`, in the order of the layout."""
    latent = set(find_latent_parameters(model).values())
    return {name: size for name, size in _get_sizes(model).items() if name in latent}


def _get_sizes(model: Model) -> dict[str, int]:
    return {block.name: math.prod(block.unconstrained_shape) for block in model.layout}


def marginalize_latent_blocks(kernel: Kernel, max_dim: int) -> Kernel | None:
    """Return `kernel` with vector parameters integrated out, largest first, and 1 to `max_dim` coordinates left.

    A vector whose prior reads other parameters is always integrated out if `marginalize` accepts it. Scalars are
    candidates if `sample` would integrate them. Returns None if nothing is accepted or too many coordinates are left.
    """
    structure, sizes = kernel.structure, _get_sizes(kernel.model)
    gaussian = find_gaussian_effects(kernel.model) if not structure.integrals else ()
    candidates = sorted((name for name in sizes if sizes[name] > 1 or name in gaussian), key=lambda name: -sizes[name])
    if sum(size for name, size in sizes.items() if name not in candidates) > max_dim:
        return None
    # An effect can only follow the effects whose priors read it.
    for name in list(candidates):
        readers = [other for other in candidates if name in structure.get_dependencies(structure.owners[other])]
        if readers:
            candidates.insert(max(map(candidates.index, [name, *readers])), candidates.pop(candidates.index(name)))
    reduced, latent = kernel, list_latent_blocks(kernel.model)
    for name in candidates:
        if sizes[name] < reduced.model.dim and (name in latent or reduced.model.dim > _TARGET_DIM):
            try:
                marginal = marginalize(reduced, name)
            except ModelError:
                continue
            reduced = marginal if _is_within_dense_limit(marginal) else reduced
    return reduced if reduced is not kernel and reduced.model.dim <= max_dim else None


def _is_within_dense_limit(kernel: Kernel) -> bool:
    integrals = [each for each in kernel.structure.integrals.values() if isinstance(each, GaussianIntegral)]
    return all(integral.get_block_sizes(kernel.model.joint)[1] <= _MAX_DENSE_SIZE for integral in integrals)
