import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpyro.distributions import constraints

import logdens as ld
from logdens.distributions.bijection import constrain, get_unconstrained_shape, unconstrain
from logdens.distributions.domains import OrderedInterval, as_domain

INF = np.inf
SUPPORTS = {
    "positive": (constraints.positive, (3,)),
    "below": (constraints.less_than(2.0), (3,)),
    "mixed bounds": (constraints.interval(np.array([-INF, 1, -INF, -1]), np.array([INF, INF, 2, 3])), (4,)),
    "independent": (constraints.independent(constraints.unit_interval, 1), (3,)),
    "ordered": (constraints.ordered_vector, (3,)),
    "positive ordered": (constraints.positive_ordered_vector, (3,)),
    "ordered interval": (OrderedInterval(-1.0, 2.0), (3,)),
    "simplex": (constraints.simplex, (4,)),
    "correlation factor": (constraints.corr_cholesky, (4, 4)),
    "numpyro's": (constraints.lower_cholesky, (2, 2)),
}


@pytest.mark.parametrize("name", SUPPORTS)
def test_bijection_has_correct_range_inverse_and_jacobian(name, traced):
    support, shape = SUPPORTS[name]
    u = np.random.default_rng(0).normal(size=get_unconstrained_shape(support, shape))

    def select_coordinates(x):
        return x[np.tril_indices(shape[0], -int(name == "correlation factor"))] if x.ndim == 2 else x[: u.size]

    def evaluate_all(support, u):
        x, log_jacobian = constrain(support, u)
        gradients = jax.jacrev(lambda u: select_coordinates(constrain(support, u)[0]))(u)
        return support(x), unconstrain(support, x), log_jacobian, gradients

    is_inside, recovered, log_jacobian, gradients = traced(evaluate_all, support, u)
    assert is_inside.all()
    np.testing.assert_allclose(recovered, u, rtol=1e-12)
    assert log_jacobian == pytest.approx(np.linalg.slogdet(gradients)[1], abs=1e-12)


def test_distance_to_each_bound_keeps_relative_precision(traced):
    x = traced(
        lambda u: constrain(constraints.interval(np.array([0, -1]), np.array([1, 0])), u)[0], np.array([-99.0, 99])
    )
    np.testing.assert_allclose(x, [np.exp(-99), -np.exp(-99)], rtol=1e-14)


def test_bound_gradient_is_finite_with_infinite_bound(traced):
    compute_total = lambda low, high: sum(map(jnp.sum, constrain(constraints.interval(low, high), jnp.zeros(2))))  # noqa: E731
    gradients = traced(jax.grad(compute_total, (0, 1)), np.array([0, -INF]), np.array([INF, INF]))
    np.testing.assert_array_equal(gradients, [[1, 0], [0, 0]])


def test_domain_shape_and_repr():
    assert [repr(d) for d in (ld.real(), ld.simplex(2, 3), ld.interval(0, INF, 4))] == [
        "real()",
        "simplex(2, 3)",
        "interval(0, inf, 4)",
    ]
    assert ld.interval([0, 1], 5, 3, 1).shape == (3, 2)
    assert as_domain(constraints.greater_than(np.zeros(3))).shape == (3,)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (ld.simplex, "needs a shape"),
        (lambda: as_domain(constraints.corr_cholesky), "needs a shape"),
        (lambda: as_domain(ld.real), "Call the domain"),
        (lambda: ld.interval(1, 0), "below its high"),
        (lambda: ld.real(2.5), "Python ints"),
        (lambda: get_unconstrained_shape(constraints.boolean, ()), "discrete"),
        (lambda: get_unconstrained_shape(constraints.sphere, (3,)), "no map"),
    ],
)
def test_invalid_domain_raises_model_error(build, message):
    with pytest.raises(ld.ModelError, match=message):
        build()
