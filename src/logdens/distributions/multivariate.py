"""Families of correlated vectors, and of their correlations."""

import math
import operator

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import lax
from numpyro.distributions import constraints

from logdens.core.errors import ModelError
from logdens.distributions.arguments import (
    ArrayInput,
    Numeric,
    Shape,
    as_operand,
    as_real_array,
    replace_infinity,
    require_one_option,
)
from logdens.distributions.base import Family
from logdens.distributions.bijection import ConstrainedPoint, constrain
from logdens.distributions.conditions import ROUNDING_TOLERANCE, Violations, find_constraint_violations
from logdens.distributions.matrices import compute_cholesky, compute_squared_mahalanobis, get_diagonal, multiply_vector
from logdens.distributions.scope import compiled_property
from logdens.distributions.special import LOG_SQRT_2PI, log_gamma_ratio

_MATRIX_NAMES = ("covariance_matrix", "precision_matrix", "scale_tril")


def _transpose_matrix(matrix: jax.Array) -> jax.Array:
    return jnp.swapaxes(matrix, -1, -2)


class _Elliptical(Family):
    """A family with a vector `loc` and one of the three matrices. The other two are computed on access."""

    def _set_matrix(self, loc: ArrayInput, name: str, matrix: ArrayInput | None, **others: ArrayInput) -> None:
        loc, matrix = as_real_array(loc, f"{self.name}'s loc"), as_real_array(matrix, f"{self.name}'s {name}")
        loc = loc if loc.ndim else loc[None]
        if matrix.ndim < 2 or matrix.shape[-2] != matrix.shape[-1] or loc.shape[-1] not in (1, matrix.shape[-1]):
            raise ModelError(
                f"{self.name} needs a square {name} with one row for each element of loc, but {name} has shape "
                f"{matrix.shape} and loc has shape {loc.shape}."
            )
        self._set_arguments(matrix.shape[-1:], loc=loc, **{name: matrix}, **others)

    @property
    def _matrix_name(self) -> str:
        return next(name for name in _MATRIX_NAMES if name in vars(self))

    @compiled_property
    def scale_tril(self) -> jax.Array:
        return compute_cholesky(self.covariance_matrix)

    @compiled_property
    def covariance_matrix(self) -> jax.Array:
        if self._matrix_name == "precision_matrix":
            return jnp.linalg.inv(self.precision_matrix)
        return jnp.matmul(self.scale_tril, _transpose_matrix(self.scale_tril), precision="highest")

    @compiled_property
    def precision_matrix(self) -> jax.Array:
        inverse = jnp.linalg.inv(self.scale_tril)
        return jnp.matmul(_transpose_matrix(inverse), inverse, precision="highest")

    def _compute_mahalanobis(self, x: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The squared Mahalanobis distance, and the log of the scale's determinant, which is NaN if there is none."""
        if self._matrix_name != "precision_matrix":
            factor = self.scale_tril
            return compute_squared_mahalanobis(factor, x - self.loc), jnp.log(get_diagonal(factor)).sum(-1)
        factor = compute_cholesky(self.precision_matrix)
        whitened = multiply_vector(_transpose_matrix(factor), x - self.loc)
        return jnp.square(whitened).sum(-1), -jnp.log(get_diagonal(factor)).sum(-1)

    def _draw_centered_normal(self, key: jax.Array, shape: Shape) -> jax.Array:
        noise = jax.random.normal(key, shape + self.event_shape)
        return multiply_vector(self.scale_tril, noise)

    def _find_argument_violations(self, strict: bool) -> Violations:
        if self._matrix_name == "scale_tril":
            return super()._find_argument_violations(strict)
        matrix = lax.stop_gradient(vars(self)[self._matrix_name])
        scales = jnp.sqrt(jnp.abs(get_diagonal(matrix)))
        tolerance = ROUNDING_TOLERANCE * scales[..., :, None] * scales[..., None, :]
        violations = {
            f"{self._matrix_name} must be symmetric": (jnp.abs(matrix - _transpose_matrix(matrix)) > tolerance).any(
                (-2, -1)
            )
        }
        if strict:
            violations[f"{self._matrix_name} must be positive definite"] = ~(
                get_diagonal(compute_cholesky(matrix)) > 0
            ).all(-1)
            violations |= find_constraint_violations("loc", constraints.real_vector, self.loc)
        return violations

    def _get_feasible_argument(self, name: str) -> Numeric:
        return (
            as_operand(np.eye(self.event_shape[0])) if name in _MATRIX_NAMES else super()._get_feasible_argument(name)
        )


class MultivariateNormal(_Elliptical, dist.MultivariateNormal, numpyro_class=dist.MultivariateNormal):
    """The multivariate normal distribution.

    Exactly one matrix must be given. The event shape is `(D,)`, and the leading dimensions broadcast to the
    batch shape.

    Args:
        loc: The mean, a scalar or shaped `(..., D)`.
        covariance_matrix: A symmetric positive definite matrix, shaped `(..., D, D)`.
        precision_matrix: The inverse of the covariance.
        scale_tril: The lower Cholesky factor of the covariance.
        validate_args: Ignored, since arguments are always checked.

    Raises:
        ModelError: Not exactly one matrix is given, or its shape does not match `loc`.
    """

    def __init__(
        self,
        loc: ArrayInput = 0.0,
        covariance_matrix: ArrayInput | None = None,
        precision_matrix: ArrayInput | None = None,
        scale_tril: ArrayInput | None = None,
        *,
        validate_args: bool | None = None,
    ) -> None:
        matrices = dict(zip(_MATRIX_NAMES, (covariance_matrix, precision_matrix, scale_tril), strict=True))
        name = require_one_option(self.name, **matrices)
        self._set_matrix(loc, name, matrices[name])

    @classmethod
    def _from_numpyro(cls, other: dist.Distribution) -> Family:
        name = next(name for name in _MATRIX_NAMES if vars(other).get(name) is not None)
        return cls(other.loc, **{name: vars(other)[name]})

    def _compute_log_density(self, point: ConstrainedPoint) -> jax.Array:
        squared_distance, log_scale = self._compute_mahalanobis(point.value)
        return jnp.where(
            jnp.isfinite(log_scale),
            -0.5 * squared_distance - (log_scale + self.event_shape[0] * LOG_SQRT_2PI),
            -jnp.inf,
        )

    def _draw_samples(self, key: jax.Array, shape: Shape) -> jax.Array:
        return self.loc + self._draw_centered_normal(key, shape)


class MultivariateStudentT(_Elliptical, dist.MultivariateStudentT, numpyro_class=dist.MultivariateStudentT):
    """The multivariate Student's t distribution.

    The event shape is `(D,)`, and the leading dimensions broadcast to the batch shape.

    Args:
        df: The degrees of freedom, positive. At inf the distribution is normal.
        loc: The location, a scalar or shaped `(..., D)`.
        scale_tril: The lower Cholesky factor of the scale matrix, shaped `(..., D, D)`. It is required.
        validate_args: Ignored, since arguments are always checked.

    Raises:
        ModelError: `scale_tril` is missing, or its shape does not match `loc`.
    """

    def __init__(
        self,
        df: ArrayInput,
        loc: ArrayInput = 0.0,
        scale_tril: ArrayInput | None = None,
        *,
        validate_args: bool | None = None,
    ) -> None:
        self._set_matrix(loc, "scale_tril", scale_tril, df=replace_infinity(df, "MultivariateStudentT's df"))

    def _compute_log_density(self, point: ConstrainedPoint) -> jax.Array:
        squared_distance, log_scale = self._compute_mahalanobis(point.value)
        size = self.event_shape[0]
        constant = log_gamma_ratio(self.df / 2, size / 2) - size * LOG_SQRT_2PI
        return constant - log_scale - (self.df + size) / 2 * jnp.log1p(squared_distance / self.df)

    def _draw_samples(self, key: jax.Array, shape: Shape) -> jax.Array:
        noise_key, chi_key = jax.random.split(key)
        multiplier = jnp.exp((jnp.log(self.df / 2) - jax.random.loggamma(chi_key, self.df / 2, shape)) / 2)
        return self.loc + multiplier[..., None] * self._draw_centered_normal(noise_key, shape)


class LKJCholesky(Family, dist.LKJCholesky, numpyro_class=dist.LKJCholesky):
    """The lower Cholesky factor of a correlation matrix R with density proportional to det(R)^(concentration - 1).

    Args:
        dimension: The size of R. The event shape is `(dimension, dimension)`.
        concentration: Positive; its shape is the batch shape. At 1 the distribution of R is uniform.
        sample_method: Ignored; draws use the vine method.
        validate_args: Ignored, since arguments are always checked.

    Raises:
        ModelError: `dimension` is not a Python int of 2 or more.
    """

    def __init__(
        self,
        dimension: int,
        concentration: ArrayInput = 1.0,
        sample_method: str = "onion",
        *,
        validate_args: bool | None = None,
    ) -> None:
        if not isinstance(dimension, int | np.integer) or dimension < 2:
            raise ModelError(f"LKJCholesky's dimension must be a Python int of 2 or more, not {dimension!r}.")
        self._set_arguments((operator.index(dimension),) * 2, concentration=concentration)

    @classmethod
    def _from_numpyro(cls, other: dist.Distribution) -> Family:
        return cls(other.dimension, other.concentration)

    @property
    def dimension(self) -> int:
        return self.event_shape[0]

    def _get_repr_arguments(self) -> dict[str, object]:
        return {"dimension": self.dimension, "concentration": self.concentration}

    def _compute_log_density(self, point: ConstrainedPoint) -> jax.Array:
        log_diagonal = (
            jnp.log(get_diagonal(point.value)) if point.log_lower_distance is None else point.log_lower_distance
        )
        row = np.arange(1.0, self.dimension)
        # Row i lies on a hemisphere in i + 1 dimensions, with a power of its last element as its density.
        row = row.reshape((-1,) + (1,) * self.concentration.ndim)
        shifted_shape = self.concentration + (self.dimension - 1) / 2
        shape = self.concentration + (self.dimension - 1 - row) / 2
        constant = log_gamma_ratio(shape, as_operand(row / 2), shifted_shape) + row / 2 * (
            jnp.log(shape) - math.log(math.pi)
        )
        log_entries = log_diagonal[..., 1:]
        powers = ((self.dimension - 3 - row.ravel()) * log_entries).sum(-1)
        return constant.sum(0) + 2 * self.concentration * log_entries.sum(-1) + powers

    def _draw_samples(self, key: jax.Array, shape: Shape) -> jax.Array:
        # The partial correlations are independent, and each is a symmetric beta variable on (-1, 1).
        columns = np.tril_indices(self.dimension, -1)[1]
        shapes = self.concentration[..., None] + (self.dimension - 2 - columns) / 2
        first, second = jax.random.loggamma(key, shapes, (2, *shape, len(columns)))
        return constrain(constraints.corr_cholesky, (first - second) / 2)[0]
