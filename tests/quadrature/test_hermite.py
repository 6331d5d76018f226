import numpy as np
import pytest

from logdens.optimization.standardizing_transforms import AxisCoupling, StandardizingTransform
from logdens.quadrature.hermite import generate_hermite_estimates


def build_transform(dim, skew=0.0, tail_weight=1e-6, coupling=None):
    zeros = np.zeros(dim)
    return StandardizingTransform(zeros, 0.0, zeros, np.eye(dim), zeros + skew, zeros + tail_weight, 0.0, 0.0, coupling)


def build_coupled_transform(dim, rng):
    coupling = AxisCoupling(rng.normal(size=(dim - 1, 5)), rng.normal(size=(dim - 1, 4)), rng.normal(size=dim - 1))
    return build_transform(dim, 0.4, 0.5, coupling)


@pytest.mark.parametrize("dim", [3, 4, 9])
def test_grids_are_exact_on_polynomials(dim):
    def sum_monomials(x, log_weights):
        weights = np.exp(log_weights - (x**2 + np.log(2 * np.pi)).sum(1) / 2)
        return np.array([x[:, 0] ** 0, x[:, 0] * x[:, 1], x[:, 0] ** 4 * x[:, 1] ** 2 * x[:, -1] ** 2]) @ weights

    *_, last = generate_hermite_estimates(sum_monomials, [build_transform(dim)], 10_000)
    np.testing.assert_allclose(last.value, [1, 0, 3], atol=1e-8)


@pytest.mark.parametrize("dim", [2, 3])
def test_coupled_product_grid_matches_pointwise_map(dim):
    rng = np.random.default_rng(dim)
    transform, u = build_coupled_transform(dim, rng).change_basis(rng.normal(size=(dim, dim))), rng.normal(size=7)
    nodes = np.reshape(np.meshgrid(u[3:], *[u[:3]] * (dim - 1), indexing="ij"), (dim, -1))
    grid = transform.map_product_grid(*transform.apply_warp(u[None]), slice(3, 7), slice(3))
    for actual, expected in zip(grid, transform.map_normal(nodes), strict=True):
        np.testing.assert_allclose(actual, expected, rtol=1e-12, atol=1e-12)


def test_transform_log_density_matches_its_weights():
    rng = np.random.default_rng(0)
    transform = build_coupled_transform(3, rng)
    points, log_weights = transform.map_normal(rng.normal(size=(3, 50)))
    np.testing.assert_allclose(transform.log_density(points), -log_weights, atol=1e-9)
