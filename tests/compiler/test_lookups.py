import jax
import jax.numpy as jnp
import numpy as np
from compiler.assertions import assert_equal_to_general, build_flat_model, generate_covariates, get_path

import logdens as ld

DATA = generate_covariates(rows=40)


def compute_scale(u, group, item):
    return jnp.exp(u[group, 0] + jnp.take(u[:, 1], item) + u[0].at[item].get(mode="fill", fill_value=0.5))


MODEL = build_flat_model(lambda u, group, item: ld.Laplace(0, compute_scale(u, group, item)), u=(12, 4))
KERNEL = MODEL.given(DATA | {"y": DATA["se"]})


def test_lookups_match_gathers(on_cpu):
    assert get_path(KERNEL) == "general"
    assert_equal_to_general(KERNEL)


def test_unbatched_lookup_gradient_has_no_scatter(on_cpu):
    gradient, z = jax.grad(KERNEL.unconstrained()), np.linspace(-1, 1, 48)
    assert "stablehlo.scatter" not in jax.jit(gradient).lower(z).as_text()
    expected = KERNEL.unconstrained().value_and_grad(z)[1]
    np.testing.assert_allclose(jax.jit(jax.vmap(gradient))(np.stack([z, z]))[1], expected, rtol=1e-4, atol=1e-4)
