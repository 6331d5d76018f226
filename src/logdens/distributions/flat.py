"""The improper uniform distribution."""

import jax
import numpy as np
from numpyro.distributions import constraints

from logdens.core.errors import ModelError
from logdens.distributions.arguments import Shape, as_operand
from logdens.distributions.base import Family
from logdens.distributions.bijection import ConstrainedPoint
from logdens.distributions.conditions import Violations
from logdens.distributions.domains import Domain, as_domain, get_bounds, real


class Flat(Family):
    """An improper prior with a log-density of 0.

    It is not normalized, even on a bounded domain, and has no draws. `Uniform` is the normalized form.

    Args:
        domain: A `Domain` or a NumPyro constraint, which gives the support and the shape. By default, `real()`.

    Raises:
        ModelError: `domain` is neither a `Domain` nor a constraint.
    """

    is_proper = False

    def __init__(self, domain: Domain | constraints.Constraint | None = None) -> None:
        domain = as_domain(real() if domain is None else domain)
        split = len(domain.shape) - domain.constraint.event_dim
        self._support = domain.constraint
        self._batch_shape, self._event_shape = domain.shape[:split], domain.shape[split:]

    def __repr__(self) -> str:
        return f"Flat({Domain(self.support, self.shape())})"

    def _compute_log_density(self, point: ConstrainedPoint) -> jax.Array:
        return as_operand(0.0)

    def _draw_samples(self, key: jax.Array, shape: Shape) -> jax.Array:
        raise ModelError("Flat is not a probability distribution, so it has no draws. Use a proper prior.")

    def _find_argument_violations(self, strict: bool) -> Violations:
        bounds = get_bounds(self.support)
        if bounds is None or self.event_dim:
            return {}
        return {"low must be below high": as_operand(np.True_ ^ (bounds[0] < bounds[1]))}
