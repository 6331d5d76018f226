import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax.experimental.ode import odeint

import logdens as ld
from logdens.core.errors import ModelError
from logdens.core.precision import in_float64
from logdens.model.parameter_layout import ParameterLayout
from logdens.model.target import Target
from logdens.optimization.curvature import compute_curvature, estimate_curvature_by_differences
from logdens.optimization.lbfgs import TerminationStatus
from logdens.optimization.mode_finder import compute_values_and_gradients, find_initial_points, find_modes
from logdens.tracing.staging import stage_function

STARTS = np.random.default_rng(0).uniform(-2, 2, (6, 3))
LOG_DENSITIES = {
    "normal": lambda x: -jnp.sum(x**2) / 2,
    "heavy": lambda x: -2 * jnp.sum(jnp.log1p(x**2)),
    "kink": lambda x: -jnp.sum(jnp.abs(x)),
    "banana": lambda x: -100 * (x[1] - x[0] ** 2) ** 2 - x[0] ** 2 - x[2] ** 2,
    "steep": lambda x: jnp.sum(x - jnp.exp(x)),
    "undefined": lambda x: jnp.sum(jnp.log1p(x) - x),
    "separated": lambda x: jax.nn.log_sigmoid(x[0]) - x[1] ** 2 - x[2] ** 2,
    "linear": lambda x: x[0] - x[1] ** 2 - x[2] ** 2,
    "funnel": lambda x: -2 * x[0] - jnp.sum(x[1:] ** 2) * jnp.exp(-2 * x[0]) / 2,
    "nowhere": lambda x: jnp.log(-(x @ x)),
}


@in_float64
def stage_target(function, *examples):
    return Target(stage_function(function, *examples), None, ParameterLayout.from_shapes([("z", (3,), (3,))]))


def compute_selected_density(index, centre, matrix, offset, z):
    return jax.lax.switch(index, list(LOG_DENSITIES.values()), matrix @ (z - centre)) + offset


SHARED_TARGET = stage_target(compute_selected_density, 0, np.zeros(3), np.eye(3), 0.0, np.zeros(3))


def build_target(density_name, centre=0.0, scale=1.0, offset=0.0, mixing=0.0):
    """All of these share one compiled program."""
    matrix = (np.eye(3) + mixing) / scale
    arrays = np.array(list(LOG_DENSITIES).index(density_name)), np.zeros(3) + centre, matrix, np.array(offset)
    return Target(SHARED_TARGET.log_density.bind(*arrays), None, SHARED_TARGET.layout)


@pytest.mark.parametrize("density_name", ["normal", "heavy", "kink"])
@given(
    exponents=st.tuples(*[st.integers(-8, 8)] * 3),
    location=st.tuples(*[st.floats(-5, 5)] * 3),
    offset=st.sampled_from([0.0, -1e5, 1e5]),
)
def test_mode_is_found_at_any_scale_and_offset(density_name, exponents, location, offset):
    scale = 10.0 ** np.array(exponents)
    modes = find_modes(build_target(density_name, scale * location, scale, offset), STARTS)
    assert modes.converged.all()
    np.testing.assert_allclose(modes.position / scale, np.tile(location, (6, 1)), atol=1e-4)
    np.testing.assert_allclose(modes.log_density, offset, rtol=0, atol=1e-6)


@pytest.mark.parametrize(
    ("density_name", "scale", "mixing"), [("banana", 1, 0), ("steep", 0.01, 0), ("normal", 1, 1e3)]
)
def test_curved_steep_and_collinear_densities_converge(density_name, scale, mixing):
    modes = find_modes(build_target(density_name, 0.5, scale, mixing=mixing), STARTS)
    assert modes.converged.all()
    np.testing.assert_allclose(modes.position, 0.5, atol=1e-5)


def test_line_search_backtracks_from_nan_and_reports_bad_starts():
    modes = find_modes(build_target("undefined", -1.0, 1e-3), STARTS)
    inside = (STARTS > -1.001).all(1)
    assert 0 < inside.sum() < len(STARTS)
    np.testing.assert_allclose(modes.position[inside], -1, atol=1e-8)
    assert (modes.outcome[~inside] == TerminationStatus.BAD_START).all()
    assert (modes.log_density[~inside] == -np.inf).all()


@pytest.mark.parametrize(("density_name", "budget"), [("separated", 100), ("linear", 100), ("funnel", 700)])
def test_unbounded_density_terminates_early(density_name, budget):
    modes = find_modes(build_target(density_name, 0.3), STARTS, max_steps=100_000)
    assert not modes.converged.any()
    assert modes.gradient_calls < budget * len(STARTS)


def test_one_program_serves_any_number_of_points(compiles_nothing):
    find_modes(build_target("normal"), STARTS)
    points = np.random.default_rng(1).normal(size=(150, 3))
    with compiles_nothing():
        values, gradients = compute_values_and_gradients(build_target("normal"), points)
        assert find_modes(build_target("heavy"), points).converged.all()
    np.testing.assert_allclose(values, -(points**2).sum(1) / 2)
    np.testing.assert_allclose(gradients, -points)


@pytest.mark.parametrize("scale", [1.0, np.array([1e-8, 1, 1e8])])
def test_finite_difference_curvature_needs_no_scale(scale):
    matrix = (np.eye(3) + 0.5) / scale
    result = estimate_curvature_by_differences(
        build_target("heavy", 3 * scale, scale, mixing=0.5), np.zeros(3) + 3 * scale
    )
    np.testing.assert_allclose(result, 4 * matrix.T @ matrix, rtol=1e-4)


def test_curvature_differentiates_ode_solver():
    def log_density(z):
        return odeint(lambda y, t, rate: -rate * y, z[0], jnp.array([0.0, 1.0]), z[1], rtol=1e-10, atol=1e-10)[1]

    expected = np.exp(-0.5) * np.array([[0, 1, 0], [1, -2, 0], [0, 0, 0]])
    np.testing.assert_allclose(
        compute_curvature(stage_target(log_density, np.zeros(3)), [2, 0.5, 0]), expected, atol=1e-7
    )


def test_curvature_falls_back_to_finite_differences():
    @jax.custom_vjp
    def log_density(z):
        return -jnp.sum(z**2)

    def compute_vjp(z, weight):
        return (jax.lax.while_loop(lambda s: s[0] < 2, lambda s: (s[0] + 1, s[1] - weight * z), (0, 0 * z))[1],)

    log_density.defvjp(lambda z: (log_density(z), z), compute_vjp)
    np.testing.assert_allclose(
        compute_curvature(stage_target(log_density, np.zeros(3)), np.ones(3)), 2 * np.eye(3), atol=1e-8
    )


def test_optax_optimizer_converges_or_is_reported(compiles_nothing):
    normal = build_target("normal", 0.5)
    np.testing.assert_allclose(find_modes(normal, STARTS, optimizer=optax.adam(0.1)).position, 0.5, atol=1e-5)
    with compiles_nothing():
        assert not find_modes(normal, STARTS, optimizer=optax.adam(0.1), max_steps=3).converged.any()


class StubDensity:
    def __init__(self, target):
        self.target, self.dim, self.initial_position = target, target.dim, None
        self.model = ld.prior(x=ld.Flat(ld.real(target.dim))).model

    def explain_nonfinite(self, points):
        return ModelError("explained")


def test_find_starts_widens_box_or_raises_density_error():
    starts = find_initial_points(StubDensity(build_target("undefined", 30.0)), 4, np.random.default_rng(0))
    assert starts.shape == (4, 3)
    assert (starts > 29).all()
    with pytest.raises(ModelError, match="explained"):
        find_initial_points(StubDensity(build_target("nowhere")), 4, np.random.default_rng(0))
