"""The interface through which a model evaluates any distribution: logdens's, NumPyro's or a user's subclass.

These functions are meant to be traced, and work at the caller's precision.
"""

from collections.abc import Collection

import jax
import jax.numpy as jnp
import numpyro.distributions as dist
from numpyro.distributions import constraints

from logdens.core.errors import ModelError
from logdens.distributions.arguments import ArrayInput, as_real_array
from logdens.distributions.base import convert_distribution
from logdens.distributions.bijection import constrain_point
from logdens.distributions.conditions import Violations
from logdens.distributions.wrappers import DelegatingFamily, Masked, unwrap_distribution


def get_prior_support(distribution: dist.Distribution) -> constraints.Constraint:
    """The constraint that a prior's bijection maps onto. It can differ from NumPyro's `support`, which may be inexact.

    Raises `ModelError` for a distribution with a point mass, which a continuous parameter cannot have.
    """
    family = convert_distribution(distribution)
    if family.has_atoms:
        raise ModelError(
            f"{family.name} has a point mass, so it cannot be a prior. Use `ld.Truncated` to bound a parameter, "
            "`.fix` to hold it at a value, or `ld.Mixture` in the likelihood to sum over a spike and a slab."
        )
    return family.support


def compute_log_prob(distribution: dist.Distribution, x: ArrayInput, verified: Collection[str] = ()) -> jax.Array:
    """The log-density of each batch element: -inf outside the support or for invalid arguments, 0 where masked.

    `verified` holds keys of `find_violations` that the caller has already checked, which then cost nothing here.
    """
    return convert_distribution(distribution)._compute_log_prob(as_real_array(x, "A value"), verified)


def compute_unconstrained_log_prob(
    distribution: dist.Distribution, u: jax.Array, verified: Collection[str] = ()
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Map `u` onto the support. Return the value, its log-density per batch element, and the summed log Jacobian.

    The density is accurate also where the value has rounded to a bound.
    """
    family = convert_distribution(distribution)
    point, log_jacobian = constrain_point(get_prior_support(family), u)
    return point.value, family._compute_checked_log_density(point, {}, verified), log_jacobian


def find_violations(distribution: dist.Distribution, x: ArrayInput | None = None) -> Violations:
    """By rule, a mask that is true in the unmasked rows that violate it.

    Each mask broadcasts to the batch shape. The rules about `x`, if it is given, start with "value".
    """
    family = convert_distribution(distribution)
    violations = family._find_argument_violations(True)
    return violations if x is None else violations | family._find_value_violations(as_real_array(x, "A value"), True)


def is_point_mass(distribution: dist.Distribution, x: ArrayInput) -> jax.Array:
    """Which elements of `x` are scored by a probability and not by a density. The result broadcasts to `x`."""
    family = unwrap_distribution(convert_distribution(distribution))
    counts = jnp.asarray(family._count_atoms(as_real_array(x, "A value")))
    return (counts > 0).reshape(counts.shape + (1,) * family.event_dim)


def get_row_mask(distribution: dist.Distribution) -> jax.Array | None:
    """Which elements are scored, or None if all are. It broadcasts to the batch shape.

    A mask inside `to_event` gives the rows with any element scored; see `get_element_mask` for the elements.
    """
    family = convert_distribution(distribution)
    mask = get_element_mask(family)
    return None if mask is None else mask.any(tuple(range(-min(family.event_dim, mask.ndim), 0)))


def get_element_mask(distribution: dist.Distribution) -> jax.Array | None:
    """Which elements of a value are scored, or None if all are. It broadcasts to the value's whole shape."""
    family, mask = convert_distribution(distribution), None
    while isinstance(family, DelegatingFamily):
        if isinstance(family, Masked):
            element_mask = family._mask.reshape(family._mask.shape + (1,) * family.event_dim)
            mask = element_mask if mask is None else mask & element_mask
        family = family.base_dist
    return mask


def get_family_name(distribution: dist.Distribution) -> str:
    """The family's name, without `expand`, `to_event` and `mask`: "Normal", "Truncated(Gamma)"."""
    return convert_distribution(distribution).name


def has_known_constant(distribution: dist.Distribution) -> bool:
    """Whether the log-density includes its normalizing constant."""
    return convert_distribution(distribution).constant_known


def is_proper(distribution: dist.Distribution) -> bool:
    """Whether, as a prior, it is a probability distribution."""
    return convert_distribution(distribution).is_proper
