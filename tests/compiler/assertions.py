"""Assertions that a lowered log-density equals the general path, and models to apply them to."""

import jax
import numpy as np

import logdens as ld
from logdens.core.cache import Program
from logdens.model import lowering, queries


def _compute_derivatives(function, z, direction):
    return jax.jvp(jax.value_and_grad(function), (z,), (direction,))


# Compilation dominates the run time of these tests.
compute_derivatives = Program(_compute_derivatives, compiler_options={"xla_backend_optimization_level": 0})


def stage_general_path(model):
    return model.stage_differentiable(queries.log_density, model.unconstrained_example, layout=model.layout)


def get_path(kernel, term="y"):
    with jax.enable_x64(True):
        return lowering.get_computation_paths(kernel.model)[term]


def assert_equal_to_general(kernel, *points, tolerance=1e-11, **options):
    """Value, gradient and Hessian agree at `points`, or else at zero and at a random point."""
    model, rng = kernel.model, np.random.default_rng(1)
    with jax.enable_x64(True):
        functions = lowering.lower_log_density(model, **options), stage_general_path(model)
        for z in points or (np.zeros(model.dim), rng.normal(0, 0.7, model.dim)):
            z = np.asarray(z, float)
            # Two matrices that agree on random directions are equal.
            for direction in rng.normal(size=(2, model.dim)):
                actual, expected = (
                    jax.tree.leaves(compute_derivatives(function, z, direction)) for function in functions
                )
                for actual_leaf, expected_leaf in zip(actual, expected, strict=True):
                    assert np.isfinite(expected_leaf).all()
                    atol = tolerance * max(1, np.abs(expected_leaf).max())
                    np.testing.assert_allclose(actual_leaf, expected_leaf, rtol=0, atol=atol)


def build_flat_model(likelihood, **shapes):
    """A likelihood of `y` under flat priors. A shape of "+" is a positive scalar."""
    priors = {name: ld.Flat(ld.positive() if shape == "+" else ld.real(*shape)) for name, shape in shapes.items()}
    return ld.prior(**priors) + ld.likelihood(y=likelihood)


def generate_covariates(rows=300, seed=0):
    """Columns for regressions, with NaN in `X_missing` wherever `mask` is false."""
    rng = np.random.default_rng(seed)
    X, mask = rng.normal(size=(rows, 3)), rng.random(rows) < 0.8
    groups = {"group": rng.integers(12, size=rows), "item": rng.integers(4, size=rows)}
    X_missing = np.where(mask[:, None], X, np.nan)
    return {"X": X, "mask": mask, "X_missing": X_missing, "se": rng.uniform(0.5, 2, rows), **groups}
