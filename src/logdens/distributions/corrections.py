"""Families that use NumPyro's implementation, apart from a missing argument check or an inaccurate formula."""

import math
from typing import NoReturn

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax.scipy.special import i0e, logsumexp

from logdens.core.errors import ModelError
from logdens.distributions.arguments import Shape
from logdens.distributions.base import Family, convert_distribution, register_converter
from logdens.distributions.bijection import ConstrainedPoint
from logdens.distributions.bounded import Uniform
from logdens.distributions.categories import Multinomial
from logdens.distributions.conditions import Violations, merge_violations
from logdens.distributions.counts import NegativeBinomial2
from logdens.distributions.domains import get_bounds
from logdens.distributions.foreign import Foreign
from logdens.distributions.gaussian import normal_log_tails
from logdens.distributions.rejection import sample_by_rejection
from logdens.distributions.special import LOG_SQRT_2PI, log_gamma_ratio

# The midpoint rule on half a period has a relative error of exp(-2 n^2 / curvature) with n nodes: 1e-11 at the limit.
_ANGLE_COUNT, _MAX_CURVATURE = 512, 2e4
_ANGLES = (np.arange(_ANGLE_COUNT) + 0.5) * (math.pi / _ANGLE_COUNT)
# Below this projection the forward recurrence cancels, and this depth of the continued fraction gives 15 digits.
_FRACTION_THRESHOLD, _FRACTION_DEPTH = -4.0, 40


class _Wishart(Foreign):
    """Adds the check of the degrees of freedom, below which NumPyro returns a finite number."""

    def _find_argument_violations(self, strict: bool) -> Violations:
        concentration, minimum = self.inner.concentration, self.event_shape[-1] - 1
        own_violations = {
            f"concentration must be finite and above {minimum}": ~((concentration > minimum) & (concentration < np.inf))
        }
        return merge_violations([super()._find_argument_violations(strict), own_violations])


class _ConditionalAutoregression(Foreign, numpyro_class=dist.CAR):
    """Adds the checks of a dense adjacency matrix, which NumPyro makes only for a NumPy array."""

    def _find_argument_violations(self, strict: bool) -> Violations:
        violations = super()._find_argument_violations(strict)
        if self.inner.is_sparse:
            return violations
        adjacency = self.inner.adj_matrix
        return violations | {
            "adj_matrix must be symmetric": ~jnp.isclose(adjacency, adjacency.swapaxes(-1, -2)).all((-2, -1)),
            "adj_matrix must give every site a neighbour": ~(adjacency.sum(-1) > 0).all(-1),
        }


class _EulerMaruyama(Foreign, numpyro_class=dist.EulerMaruyama):
    """Adds the checks of the initial distribution."""

    def _get_parts(self) -> list[Family]:
        return [convert_distribution(self.inner.init_dist)]

    @property
    def has_atoms(self) -> bool:
        (initial,) = self._get_parts()
        return initial.has_atoms or initial.is_discrete

    def _find_value_violations(self, x: jax.Array, strict: bool) -> Violations:
        (initial,) = self._get_parts()
        first = x[(..., 0, *[slice(None)] * initial.event_dim)]
        own_violations = {
            f"{rule} at the first time": flags for rule, flags in initial._find_value_violations(first, strict).items()
        }
        return super()._find_value_violations(x, strict) | own_violations


class _BetaNegativeBinomial(Foreign):
    """Replaces the sampler, whose Poisson draws are distorted at large rates."""

    def _draw_samples(self, key: jax.Array, shape: Shape) -> jax.Array:
        *odds_keys, count_key = jax.random.split(key, 3)
        concentrations = self.inner.concentration1, self.inner.concentration0
        first, second = (jax.random.loggamma(*pair, shape) for pair in zip(odds_keys, concentrations, strict=True))
        return NegativeBinomial2(self.inner.n * jnp.exp(first - second), self.inner.n)._draw_samples(count_key, shape)


class _DirichletMultinomial(Foreign, numpyro_class=dist.DirichletMultinomial):
    """Replaces the density, which cancels at a large concentration, and the sampler, which needs a concrete total."""

    def _compute_log_density(self, point: ConstrainedPoint) -> jax.Array:
        concentration, counts = jnp.asarray(self.inner.concentration, float), jnp.asarray(point.value)
        total, total_count = concentration.sum(-1, keepdims=True), counts.sum(-1)
        log_multinomial = Multinomial(total_count, concentration / total)._compute_log_density(point)
        return (
            log_multinomial
            + log_gamma_ratio(concentration, counts).sum(-1)
            - log_gamma_ratio(total[..., 0], total_count)
        )

    def _draw_samples(self, key: jax.Array, shape: Shape) -> jax.Array:
        probs_key, count_key = jax.random.split(key)
        probs = jax.random.dirichlet(probs_key, self.inner.concentration, shape)
        return Multinomial(self.inner.total_count, probs)._draw_samples(count_key, shape)


class _SineSkewed(Foreign, numpyro_class=dist.SineSkewed):
    """Adds the check that the base lies on the torus, without which the density is not normalized."""

    def _find_argument_violations(self, strict: bool) -> Violations:
        low, high = get_bounds(self._get_parts()[0].support) or (-np.inf, np.inf)
        is_circular = jnp.isclose(low, -math.pi).all() & jnp.isclose(high, math.pi).all()
        return super()._find_argument_violations(strict) | {"base_dist must have support from -pi to pi": ~is_circular}


class _SineBivariateVonMises(Foreign, numpyro_class=dist.SineBivariateVonMises):
    """Replaces the normalizer and the sampler, neither of which converges at a strong correlation."""

    def _compute_log_marginal(self, phi: jax.typing.ArrayLike) -> jax.Array:
        """The unnormalized log-density of the centred first angle, at the values along the last axis of `phi`."""
        inner = self.inner
        # The integral over the second angle is 2 pi I0(radius).
        radius = jnp.hypot(inner.psi_concentration[..., None], inner.correlation[..., None] * jnp.sin(phi))
        return inner.phi_concentration[..., None] * jnp.cos(phi) + radius + jnp.log(i0e(radius))

    def _compute_log_density(self, point: ConstrainedPoint) -> jax.Array:
        inner = self.inner
        phi, psi = point.value[..., 0] - inner.phi_loc, point.value[..., 1] - inner.psi_loc
        exponent = inner.phi_concentration * jnp.cos(phi) + inner.psi_concentration * jnp.cos(psi)
        log_mass = logsumexp(self._compute_log_marginal(_ANGLES), -1) + math.log(4 * math.pi**2 / _ANGLE_COUNT)
        return exponent + inner.correlation * jnp.sin(phi) * jnp.sin(psi) - log_mass

    def _draw_samples(self, key: jax.Array, shape: Shape) -> jax.Array:
        inner, (phi_key, psi_key) = self.inner, jax.random.split(key)
        # The margin bounds how far the maximum can exceed the values at the nodes.
        log_bound = self._compute_log_marginal(_ANGLES).max(-1) + _MAX_CURVATURE * (math.pi / _ANGLE_COUNT) ** 2 / 8

        def is_accepted(pair: jax.Array) -> jax.Array:
            return jnp.log(pair[..., 1]) < self._compute_log_marginal(pair[..., :1])[..., 0] - log_bound

        proposal = Uniform([-math.pi, 0.0], [math.pi, 1.0]).to_event(1)
        phi = sample_by_rejection(proposal, is_accepted, phi_key, shape)[..., 0]
        sine, cosine = inner.correlation * jnp.sin(phi), inner.psi_concentration
        psi = dist.VonMises(jnp.arctan2(sine, cosine), jnp.hypot(sine, cosine), validate_args=False).sample(psi_key)
        return (jnp.stack([phi + inner.phi_loc, psi + inner.psi_loc], -1) + math.pi) % (2 * math.pi) - math.pi

    def _find_argument_violations(self, strict: bool) -> Violations:
        curvature = self.inner.phi_concentration + jnp.abs(self.inner.correlation)
        rule = f"sum of phi_concentration and |correlation| must be at most {_MAX_CURVATURE:g}"
        return super()._find_argument_violations(strict) | {rule: curvature > _MAX_CURVATURE}


class _ProjectedNormal(Foreign, numpyro_class=dist.ProjectedNormal):
    """Replaces the density, which cancels for directions opposite to a large concentration."""

    def _compute_log_density(self, point: ConstrainedPoint) -> jax.Array:
        dimension, concentration = self.event_shape[0], self.inner.concentration
        if dimension not in (2, 3):
            raise ModelError(f"ProjectedNormal has a density in 2 or 3 dimensions, but concentration has {dimension}.")
        projection = (concentration * point.value).sum(-1)
        perpendicular = jnp.square(concentration - projection[..., None] * point.value).sum(-1)
        return _log_positive_moment(projection, dimension - 1) - 0.5 * perpendicular - (dimension - 1) * LOG_SQRT_2PI


def _log_positive_moment(mean: jax.Array, order: int) -> jax.Array:
    """log E[max(X, 0)^order] for X ~ Normal(mean, 1), as log P(X > 0) plus the log-ratios of successive moments."""
    is_far = mean < _FRACTION_THRESHOLD
    near, far = jnp.where(is_far, 0.0, mean), jnp.where(is_far, mean, _FRACTION_THRESHOLD)
    forward = [near + jnp.exp(-0.5 * near**2 - LOG_SQRT_2PI - normal_log_tails(near)[0])]
    for index in range(1, order):
        forward.append(near + index / forward[-1])
    backward = [jnp.zeros_like(far)]
    for index in range(_FRACTION_DEPTH, 0, -1):
        backward.append(index / (backward[-1] - far))
    return normal_log_tails(mean)[0] + jnp.log(jnp.where(is_far, math.prod(backward[-order:]), math.prod(forward)))


def _reject_polya_gamma(other: dist.Distribution) -> NoReturn:
    raise ModelError(
        "TruncatedPolyaGamma has an approximate density that does not integrate to 1 and differs from its draws. "
        "Write a logistic likelihood with `ld.Bernoulli(logits=...)`, which needs no auxiliary variable."
    )


register_converter(_Wishart, "Wishart", "WishartCholesky", "InverseWishart", "InverseWishartCholesky")
register_converter(_BetaNegativeBinomial, "BetaNegativeBinomial")
register_converter(_reject_polya_gamma, "TruncatedPolyaGamma")
