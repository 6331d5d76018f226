import jax
import numpy as np

import logdens as ld
from logdens.reparameterization.detection import list_segments
from logdens.reparameterization.increments import compute_log_increments, find_increasing_segments, map_increments


def test_only_vectors_with_one_lower_bound_are_found():
    scales = ld.HalfNormal(1).expand([3])
    density = ld.prior(a=scales, b=ld.Ordered(ld.Normal(0, 1).expand([3])), c=ld.Ordered(scales)).unconstrained()
    with jax.enable_x64():
        found = find_increasing_segments(density, tuple(list_segments(density.model).values()))
    assert [segment.name for segment in found] == ["c"]


def test_map_gives_cumulative_sums_with_its_jacobian():
    log_increments = np.array([-9.0, 0.5, -2.0])
    with jax.enable_x64():
        evaluate = jax.jit(lambda u: (map_increments(u), jax.jacfwd(lambda u: map_increments(u)[0])(u)))
        (point, log_jacobian), jacobian = jax.tree.map(np.asarray, evaluate(log_increments))
    values = np.exp(np.cumsum([point[0], *np.exp(point[1:])]))
    np.testing.assert_allclose(values, np.cumsum(np.exp(log_increments)), rtol=1e-12)
    np.testing.assert_allclose(log_jacobian, np.linalg.slogdet(jacobian)[1], rtol=1e-12)
    np.testing.assert_allclose(compute_log_increments(point[None])[0], log_increments, rtol=1e-12)
