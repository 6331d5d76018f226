import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import logdens as ld
from logdens.core.cache import Program
from logdens.core.compiler_options import UNOPTIMIZED, select_optimization_level
from logdens.core.workers import submit_task


def test_kernel_runs_under_a_mesh_and_strict_promotion():
    x = np.arange(6.0).reshape(3, 2)
    model = ld.prior(b=ld.Normal(0, 1).expand([2])) + ld.likelihood(y=lambda b, x: ld.Normal((b * x).sum(1), 1))
    kernel = model.given(x=x, y=[0, 1, 2])
    expected = stats.norm.logpdf([0, 0, 0, 1, 2]).sum()
    mesh = jax.make_mesh((len(jax.devices()),), ("rows",))
    with jax.set_mesh(mesh), jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        assert kernel(b=np.zeros(2)) == pytest.approx(expected)
        assert kernel.unconstrained()(np.zeros(2)) == pytest.approx(stats.norm.logpdf([0, 0, 0, 1, 2]).sum())
        fit = ld.sample(kernel, seed=0)
        assert jax.sharding.get_mesh() == mesh
    assert fit["b"].mean((0, 1)) == pytest.approx(np.linalg.solve(x.T @ x + np.eye(2), x.T @ [0, 1, 2]), abs=0.1)
    assert sum(kernel.terms(b=np.zeros(2)).values()) == pytest.approx(expected)


@pytest.mark.parametrize("options", [{"xla_no_such_option": True}, {"xla_backend_optimization_level": "high"}])
def test_unsupported_compiler_option_is_dropped(options):
    assert Program(jnp.negative, compiler_options=options)(2.0) == -2
    jitted = Program(jnp.negative, compiler_options=options).get_jitted(2.0)
    submit_task(jitted.lower(2.0).compile).result()
    assert jitted(2.0) == -2


@pytest.mark.parametrize(
    ("function", "size", "is_optimized"),
    [
        (jnp.exp, 100, False),
        (jnp.exp, 10**5, True),
        (lambda x: jax.lax.scan(lambda total, _: (total + x, None), x, length=1000)[0], 100, True),
        (lambda x: jax.lax.fori_loop(0, x[0].astype(int), lambda _, total: total + 1, x), 1, True),
    ],
    ids=["small", "large", "long scan", "unknown iteration count"],
)
def test_optimization_level_follows_the_work(function, size, is_optimized):
    jaxpr = jax.make_jaxpr(function)(np.zeros(size)).jaxpr
    assert select_optimization_level(jaxpr) == ({} if is_optimized else UNOPTIMIZED)
