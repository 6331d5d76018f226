"""The proof that groups separate."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import logdens as ld
from logdens.marginalization.separability import (
    MULTIPLE_GROUPS,
    NO_GROUP,
    GroupDependence,
    propagate_dependence,
)
from logdens.tracing.jaxprs import flatten_jaxpr

G, H = np.array([0, 0, 1, 2, 3, 3]), np.array([0, 0, 1, 2, 3, 1])
X = np.arange(1.0, 13).reshape(6, 2)
SEPARABLE = {
    "slopes": lambda b: jnp.exp(b[G, 0] + b[G, 1] * X[:, 0]),
    "products": lambda b: jnp.einsum("nk,nk->n", b[G], X) + (X[:2] @ b.T).T[G, 1],
    "rearranged": lambda b: jnp.concatenate([b[::-1, 0], jnp.ones(2), jnp.stack([b, b]).ravel()]),
    "selected": lambda b: jnp.where(X[:, 0] > 4, b[G, 0], jax.nn.softplus(b[H, 1])),
    "scattered": lambda b: jnp.zeros(7).at[np.array([5, 1, 0, 2])].add(jnp.cumsum(b, 1)[:, 1]),
    "scanned": lambda b: jax.lax.scan(lambda state, x: (state * x + b[:, 0], state), jnp.ones(4), X[:, 0])[1][1:],
}
COUPLED = {
    "two lookups": lambda b: b[G, 0] + b[H, 0],
    "centred": lambda b: b - b.mean(0),
    "walk": lambda b: jnp.cumsum(b, 0),
    "neighbours": lambda b: b[1:] - b[:-1],
    "matrix": lambda b: np.ones((3, 4)) @ b,
    "softmax": lambda b: jax.nn.softmax(b, 0),
    "sorted": lambda b: jnp.sort(b[:, 0]),
    "pooled": lambda b: jnp.zeros(2).at[np.array([0, 0, 1, 1])].add(b[:, 0]),
    "scanned": lambda b: jax.lax.scan(lambda state, x: (state + x, state + x), 0.0, b[:, 0])[1],
}


def compute_dependence_and_sparsity(function):
    """Return the inferred group indices, and the groups in which each element has a nonzero gradient."""

    def analyze_function(b):
        jaxpr, constants = flatten_jaxpr(jax.make_jaxpr(function)(b))
        (dependence,) = propagate_dependence(
            jaxpr, [*constants, GroupDependence(jnp.arange(8, dtype=jnp.int32).reshape(4, 2) // 2)]
        )
        return dependence.indices, jnp.any(jax.jacfwd(function)(b) != 0, -1)

    options = {"xla_backend_optimization_level": 0}
    return map(
        np.asarray, jax.jit(analyze_function, compiler_options=options)(np.random.default_rng(0).uniform(size=(4, 2)))
    )


@pytest.mark.parametrize("name", SEPARABLE)
def test_inferred_group_matches_jacobian_sparsity(name):
    indices, sparsity = compute_dependence_and_sparsity(SEPARABLE[name])
    np.testing.assert_array_equal(indices, np.where(sparsity.any(-1), sparsity.argmax(-1), NO_GROUP))


@pytest.mark.parametrize("name", COUPLED)
def test_dependence_on_two_groups_is_detected(name):
    indices, sparsity = compute_dependence_and_sparsity(COUPLED[name])
    assert (indices == MULTIPLE_GROUPS).any() and np.all(indices[sparsity.sum(-1) > 1] == MULTIPLE_GROUPS)


EFFECTS = ld.prior(b=ld.Normal(0, 1).expand([4]))
LIKELIHOOD = ld.likelihood(y=lambda b, g, h: ld.Logistic(b[g], 1.0 + h))


@pytest.mark.parametrize(
    ("model", "groups", "message"),
    [
        (EFFECTS + ld.likelihood(y=lambda b, g: ld.Logistic((b - b.mean())[g])), "g", "likelihood 'y' depends on sev"),
        (ld.prior(b=ld.MultivariateNormal(0, np.eye(4) + 1)) + LIKELIHOOD, "g", "prior 'b' depends on several"),
        (
            ld.log_prior(lambda b: -jnp.sum(jnp.diff(b) ** 2), b=ld.real(4)) + LIKELIHOOD,
            "g",
            "prior 'b' depends on sev",
        ),
        (EFFECTS + LIKELIHOOD, "h", "'h' do not give the groups of 'b'. It is indexed by 'g'"),
    ],
)
def test_non_separable_model_raises(model, groups, message):
    with pytest.raises(ld.ModelError, match=message):
        ld.marginalize(model.given({"y": X[:, 0], "g": G, "h": H}), "b", groups)


def test_data_dependent_separability_is_checked_per_binding():
    model = EFFECTS + ld.likelihood(y=lambda b, g, h: ld.Normal(b[g] + b[h], 1))
    marginal = ld.marginalize(model.given(y=X[:, 0], g=G, h=G), "b")
    with pytest.raises(ld.ModelError, match=r"do not separate.*at row 5"):
        marginal.given(h=H)()


def test_crossed_non_normal_effects_raise():
    model = EFFECTS + ld.prior(c=ld.Normal(0, 1).expand([5]))
    model = (model + ld.likelihood(y=lambda b, c, g, h: ld.Logistic(b[g] + c[h], 1))).given(y=X[:, 0], g=G, h=H)
    with pytest.raises(ld.ModelError, match="crossed"):
        ld.marginalize(model, ["b", "c"])
