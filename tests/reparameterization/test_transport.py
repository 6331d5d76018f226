"""The map itself, evaluated in NumPy, against dense Gaussian conditionals."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import logdens as ld
from logdens.reparameterization.detection import PROBE_VALUE, find_partition
from logdens.reparameterization.estimation import build_transport
from logdens.reparameterization.features import evaluate_features
from logdens.reparameterization.partition import list_indices
from logdens.reparameterization.probing import CurvatureProbe
from logdens.reparameterization.serialization import decode_transport, encode_transport

RNG = np.random.default_rng(0)
ROWS, COLUMNS, X, Y = RNG.integers(6, size=24), RNG.integers(4, size=24), RNG.normal(size=24), RNG.normal(3, 1, 24)
SCALES = ld.prior(s=ld.HalfNormal(1).expand([3]))


def build_crossed():
    model = ld.prior(m=ld.Normal(0, 2), a=lambda m, s: ld.Normal(m, s[0]).expand([6]))
    model += ld.prior(b=lambda s: ld.Normal(0, s[1]).expand([4]))
    model += ld.likelihood(y=lambda a, b, s: ld.Normal(a[ROWS] + b[COLUMNS], s[2]))
    return (
        model,
        np.c_[np.zeros(24), np.eye(6)[ROWS], np.eye(4)[COLUMNS]],
        {"a": "diagonal", "b": "dense", "m": "dense"},
    )


def build_slopes():
    model = ld.prior(a=lambda s: ld.Normal(1, s[0]).expand([6]), b=lambda s: ld.Normal(0, s[1]).expand([6]))
    model += ld.likelihood(y=lambda a, b, s: ld.Normal(a[ROWS] + b[ROWS] * X, s[2]))
    return model, np.c_[np.eye(6)[ROWS], np.eye(6)[ROWS] * X[:, None]], dict.fromkeys("ab", "block-diagonal")


def build_factor(s, xp):
    return xp.array([[s[0], 0], [0.7 * s[0], s[1]]])


def build_correlated():
    model = ld.prior(
        b=lambda s: ld.MultivariateNormal(np.array([1.0, -1]), scale_tril=build_factor(s, jnp)).expand([6])
    )
    model += ld.likelihood(y=lambda b, s: ld.Normal(b[ROWS, 0] + b[ROWS, 1] * X, s[2]))
    design = np.stack([np.eye(6)[ROWS], np.eye(6)[ROWS] * X[:, None]], axis=-1).reshape(24, 12)
    return model, design, {"b": "block-diagonal"}


def build_series():
    model = ld.log_prior(lambda level, s: -0.5 * jnp.sum((jnp.diff(level, 2) / s[0]) ** 2), level=ld.real(24))
    return model + ld.likelihood(y=lambda level, s: ld.Normal(level, s[2])), np.eye(24), {"level": "banded"}


def build_autoregression():
    def score_series(level, m, s):
        return -0.5 * jnp.sum(((level[1:] - m - s[1] / 3 * (level[:-1] - m)) / s[0]) ** 2)

    model = ld.prior(m=ld.Normal(0, 2)) + ld.log_prior(score_series, level=ld.real(24))
    return model + ld.likelihood(y=lambda level, s: ld.Normal(level, s[2])), np.eye(24), {"level": "banded"}


def build_covariance(s, xp):
    return s[0] ** 2 * xp.exp(-np.abs(X[:6, None] - X[:6]) / s[1])


def build_process():
    model = ld.prior(f=lambda s: ld.MultivariateNormal(np.ones(6), build_covariance(s, jnp)))
    return model + ld.likelihood(y=lambda f, s: ld.Normal(f[ROWS], s[2])), np.eye(6)[ROWS], {"f": "dense"}


BASIS = np.cos(np.outer(X, np.arange(5)))


def compute_spectrum(s, xp):
    return s[0] * s[2] * xp.exp(-((s[1] * np.arange(5)) ** 2) / 20)


def build_noncentred():
    """A basis with a spectrum, crossed with a factor. The noise scale is part of the spectrum too."""
    model = ld.prior(a=ld.Normal(0, 1).expand([6]), b=ld.Normal(0, 1).expand([5]))
    model += ld.likelihood(y=lambda a, b, s: ld.Normal(s[1] * a[ROWS] + BASIS @ (compute_spectrum(s, jnp) * b), s[2]))
    return (
        model,
        lambda s: np.c_[s[1] * np.eye(6)[ROWS], BASIS * compute_spectrum(s, np)],
        {"a": "diagonal", "b": "dense"},
    )


def build_basis():
    model = ld.prior(b=ld.Normal(0, 1).expand([5]))
    model += ld.likelihood(y=lambda b, s: ld.Normal(BASIS @ (compute_spectrum(s, jnp) * b), s[2]))
    return model, lambda s: BASIS * compute_spectrum(s, np), {"b": "dense"}


def compute_prior_terms(name, s):
    """The prior's precision matrix, and its product with the prior's mean."""
    if size := {"build_noncentred": 11, "build_basis": 5}.get(name):
        return np.eye(size), np.zeros(size)
    if name == "build_crossed":
        rows = np.vstack([np.eye(11)[:1] / 2, (np.eye(11)[1:7] - np.eye(11)[0]) / s[0], np.eye(11)[7:] / s[1]])
        return rows.T @ rows, np.zeros(11)
    if name == "build_slopes":
        return np.diag(np.repeat(s[:2] ** -2, 6)), np.repeat([s[0] ** -2, 0], 6)
    if name == "build_correlated":
        precision = np.kron(np.eye(6), np.linalg.inv(build_factor(s, np) @ build_factor(s, np).T))
        return precision, precision @ np.tile([1, -1], 6)
    if name == "build_process":
        precision = np.linalg.inv(build_covariance(s, np))
        return precision, precision.sum(axis=1)
    if name == "build_autoregression":  # At m = PROBE_VALUE + 1.
        rows = (np.eye(24)[1:] - s[1] / 3 * np.eye(24)[:-1]) / s[0]
        return rows.T @ rows, rows.T @ rows.sum(axis=1) * (PROBE_VALUE + 1)
    differences = np.diff(np.eye(24), 2, axis=0) / s[0]
    return differences.T @ differences, np.zeros(24)


@pytest.fixture(
    scope="module",
    params=[
        build_crossed,
        build_slopes,
        build_correlated,
        build_series,
        build_autoregression,
        build_process,
        build_noncentred,
        build_basis,
    ],
)
def case(request):
    model, design, forms = request.param()
    with jax.enable_x64(True):
        probe = CurvatureProbe((SCALES + model).given(y=Y).model)
        point = np.full(probe.dim, PROBE_VALUE)
        transport = build_transport(probe, find_partition(probe), point, point)
        point[:3] = [-2.0, 0.8, -0.5]  # Far from the point of the expansion.
        features = evaluate_features(probe.model, transport.partition, transport.hold_latent_values(point))
    return request.param.__name__, design, forms, transport, point, features


def test_map_standardizes_gaussian_effects_at_any_scales(case):
    name, design, forms, transport, point, features = case
    assert transport.forms == forms
    indices, s = np.sort(list_indices(transport.partition.standardized)), np.exp(point[:3])
    precision, information = compute_prior_terms(name, s)
    design = design(s) if callable(design) else design
    precision = precision + design.T @ design / s[2] ** 2
    origin = np.r_[point[:3], np.full(len(point) - 3, PROBE_VALUE + 1)]
    origin[indices] = 0
    mean, log_jacobian = transport.map_vector(origin, features)
    root = np.array([transport.map_vector(origin + axis, features)[0] - mean for axis in np.eye(len(point))[indices]])
    np.testing.assert_allclose(
        mean[indices], np.linalg.solve(precision, information + design.T @ Y / s[2] ** 2), atol=1e-6
    )
    np.testing.assert_allclose(root[:, indices] @ precision @ root[:, indices].T, np.eye(len(indices)), atol=1e-6)
    assert log_jacobian == pytest.approx(np.linalg.slogdet(root[:, indices])[1], abs=1e-9)


def test_inverse_restores_the_vector(case):
    *_, transport, point, features = case
    mapped = transport.map_vector(point, features)[0]
    np.testing.assert_allclose(transport.map_vector(mapped, features, inverse=True)[0], point, atol=1e-10)


def test_decoded_map_is_identical(case):
    *_, transport, point, features = case
    warp = transport.warp._replace(slopes=transport.warp.slopes * np.linspace(3, 0.5, 5)[:, None])
    transport = replace(transport, warp=warp, stiffness=7.0)
    decoded = decode_transport(*encode_transport(transport))
    assert decoded.stiffness == 7
    np.testing.assert_equal(decoded.warp_vector(point), transport.warp_vector(point))
    np.testing.assert_equal(decoded.map_vector(point, features), transport.map_vector(point, features))
