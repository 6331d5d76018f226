import jax
import jax.numpy as jnp
import pytest

import logdens as ld
from logdens.model.axis_labels import find_axis_labels

DATA = {"who": ["b", "a", "c", "a"], "what": ["x", "y", "z", "z"], "nest": [2, 0, 1, 1], "y": [0.0, 1.0, 2.0, 3.0]}
PRIORS = ld.prior(
    u=ld.Normal(0, 1).expand([3]), v=ld.Normal(0, 1).expand([3]), m=ld.Normal(0, 1).expand([3, 3])
) + ld.likelihood(y=lambda _mean: ld.Normal(_mean, 1))


@pytest.mark.parametrize(
    ("mean", "expected"),
    [
        (lambda u, v, who: u[who] + v.sum(), {"u": ("who",)}),
        (lambda u, v, who, what: u[who] + jnp.take(v, what), {"u": ("who",), "v": ("what",)}),
        (lambda m, who, what: m[what, who], {"m": ("what", "who")}),
        (lambda m, who: m[who, 0], {"m": ("who", None)}),
        (lambda m, u, who: (m.T @ u)[who], {"m": (None, "who")}),
        (lambda m, u, who: (jnp.exp(m) * u[:, None])[who].sum(1), {"m": ("who", None), "u": ("who",)}),
        (lambda u, who, nest: u[who[nest]], {"u": ("who",)}),
        (lambda u, who: u[2 - who], {}),
        (lambda u, who: u[jnp.where(who > 1, 0, who)], {"u": ("who",)}),
        (lambda u, who: u[::-1][who], {}),
        (lambda u, who: jnp.roll(u, 1)[who], {}),
        (lambda u, who: jnp.concatenate([jnp.zeros(1), u[:2]])[who], {}),
        (lambda u, v, who: jax.nn.one_hot(who, 3) @ jax.nn.softplus(u) + v[0], {"u": ("who",)}),
    ],
)
def test_only_indexed_axes_are_labelled(mean, expected):
    kernel = (PRIORS + ld.derived(_mean=mean)).given(DATA)
    labels = find_axis_labels(kernel.structure, kernel.inputs, {})
    assert {name: tuple(axis and axis.name for axis in axes) for name, axes in labels.items()} == expected
