import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.scipy.special import logsumexp

import logdens as ld

X = np.array([0.5, 1.0, 2.5])
COLUMN = X[:, None].copy()
DATA = {"x": X, "y": X**2, "design": np.c_[X, -X], "column": COLUMN, "group": np.array([0, 2, 1])}
PRIOR = ld.prior(a=ld.Normal(0, 1).expand([3]), w=ld.Normal(0, 1).expand([2, 1]))


def validate_term(function, **data):
    return (PRIOR + ld.log_likelihood(function, name="raw")).given(DATA | data).unconstrained()


ACCIDENTAL_BROADCASTS = {
    "slice": lambda a, design, y: ld.Normal(a[0] * design[:, :1], 1).log_prob(y),
    "list index": lambda a, design, y: jnp.sum((a[0] * design[:, [0]] - y) ** 2),
    "matrix product": lambda w, design, y: jnp.sum((y - design @ w) ** 2),
    "lookup": lambda w, group, y: jnp.mean((y - w[group // 2]) ** 2),
    "captured": lambda a, y: jnp.sum((y - a[0] * COLUMN) ** 2),
    "reshape": lambda a, y: jnp.sum((y - a.reshape(-1, 1)) ** 2),
    "keepdims": lambda a, design, y: jnp.sum((y - jnp.sum(design * a[:2], 1, keepdims=True)) ** 2),
    "where": lambda a, column, y: jnp.where(y > 1, a[0] * column, 0.0).sum(),
    "logaddexp": lambda a, column: jnp.logaddexp(a, column).sum(),
    "library density": lambda a, column: jax.scipy.stats.norm.logpdf(column, a).sum(),
    "checkpoint": lambda a, column: jax.checkpoint(lambda a, column: jnp.sum(a - column))(a, column),
    "scan": lambda a, column: lax.scan(lambda total, _: (total + jnp.sum(a - column), None), 0.0, length=2)[0],
    "cond": lambda a, column: lax.cond(a[0] > 0, lambda: jnp.sum(a - column), lambda: 0.0),
}
INTENDED_BROADCASTS = {
    "differences": lambda a, x: jnp.sum(a[0] * (x[:, None] - x) ** 2),
    "explicit axes": lambda a, y: jnp.sum((y[:, None] - a) ** 2) + jnp.sum(jnp.expand_dims(y, 1) * a[None, :]),
    "indexed with an axis": lambda a, design: jnp.sum(design[:, 0, None] * a),
    "mixture": lambda a, y: logsumexp(ld.Normal(a, 1).log_prob(y[:, None]), 1),
    "reshaped mixture": lambda a, y: logsumexp(-((y.reshape(-1, 1) - a) ** 2), 1),
    "captured mixture": lambda a: logsumexp(-((X[:, None] - a) ** 2), 1),
    "captured differences": lambda a: jnp.sum((a[0] * X[:, None] - a[0] * X) ** 2),
    "transpose": lambda a, column, design: jnp.sum(a[0] * column - design[:, :1].T),
    "one source": lambda a, design: a[0] * jnp.sum((design[:, :1] - design[:, 0]) ** 2),
    "other length": lambda w, column: jnp.sum(column * w[:, 0]),
    "outer": lambda a, x: jnp.outer(a, x).sum(),
    "vmap": lambda a, x: jax.vmap(lambda value: jnp.sum(value * a))(x),
    "standardized matrix": lambda a, x: (lambda m: (m - m.mean(1, keepdims=True)) * a)(jnp.outer(x, x)).sum(),
}


@pytest.mark.parametrize("function", ACCIDENTAL_BROADCASTS.values(), ids=ACCIDENTAL_BROADCASTS)
def test_accidental_outer_product_is_rejected(function):
    with pytest.raises(ld.LogdensError, match=r"'raw'.*\(3, 1\).*counts 3 times"):
        validate_term(function)


@pytest.mark.parametrize("function", INTENDED_BROADCASTS.values(), ids=INTENDED_BROADCASTS)
def test_intended_outer_product_is_accepted(function):
    assert validate_term(function).dim == 5


def sum_selected(a, group):
    return a[group].sum()


def select_with_custom_jvp(a, group):
    function = jax.custom_jvp(sum_selected)
    function.defjvp(lambda primals, tangents: (sum_selected(*primals), sum_selected(tangents[0], primals[1])))
    return function(a, group)


def select_with_custom_vjp(a, group):
    function = jax.custom_vjp(sum_selected)
    function.defvjp(
        lambda a, group: (sum_selected(a, group), group), lambda group, g: (jnp.zeros(3).at[group].add(g), None)
    )
    return function(a, group)


def select_in_while(a, group):
    return lax.while_loop(lambda s: s[0] < len(group), lambda s: (s[0] + 1, s[1] + a[group[s[0]]]), (0, 0.0))[1]


def write_to_reference(a, group):
    reference = jax.new_ref(jnp.zeros(3))
    reference[group[1]] = a[0]
    return reference[...]


WRAPPED_INDICES = {
    "checkpoint": lambda a, group: jax.checkpoint(sum_selected)(a, group),
    "custom_jvp": select_with_custom_jvp,
    "custom_vjp": select_with_custom_vjp,
    "nested scan": lambda a, group: lax.map(lambda row: lax.map(lambda i: a[i], row), group[None]),
    "scan with unused carry": lambda a, group: lax.scan(lambda count, i: (count + 1, a[i]), 0, group)[1],
    "fori_loop": lambda a, group: lax.fori_loop(0, 3, lambda row, total: total + a[group[row]], 0.0),
    "while": select_in_while,
    "while on a parameter": lambda a, group: lax.while_loop(
        lambda t: t < 1, lambda t: t + sum_selected(a, group), a[0]
    ),
    "cond": lambda a, group: lax.cond(a[0] > 0, sum_selected, lambda a, group: 0.0, a, group),
    "vmap of checkpoint": lambda a, group: jax.vmap(jax.checkpoint(sum_selected), (None, 0))(a, group),
    "reference": write_to_reference,
}


@pytest.mark.parametrize("function", WRAPPED_INDICES.values(), ids=WRAPPED_INDICES)
def test_index_inside_a_wrapper_is_checked(function):
    kernel = (PRIOR + ld.log_likelihood(function, name="raw")).given(DATA)
    assert kernel.unconstrained().dim == 5
    with pytest.raises(ld.DataError, match=r"'raw'.*'group'.*index 7"):
        kernel.given(group=[0, 7, 1]).unconstrained()


def test_loop_counter_beyond_the_axis_is_rejected():
    with pytest.raises(ld.ModelError, match="index 3"):
        validate_term(lambda a: lax.fori_loop(0, 4, lambda row, total: total + a[row], 0.0))


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda a, group: a.at[group].get(mode="clip"), 4.0),
        (lambda a, group: lax.map(lambda i: a.at[i].get(mode="clip"), group), 4.0),
        (lambda a, group: a.at[group].get(mode="fill", fill_value=0.0), 1.5),
        (lambda a, group: lax.map(lambda i: lax.cond(i < 3, lambda: a[i], lambda: 0.0), group), 1.5),
        (lambda a, group: jnp.interp(group, jnp.arange(3.0), a), 4.0),
    ],
    ids=["clip", "scalar clip", "fill", "guarded by cond", "interp"],
)
def test_index_whose_overflow_is_handled_is_accepted(function, expected):
    kernel = (PRIOR + ld.log_likelihood(function, name="raw")).given(group=[0, 7, 1])
    assert kernel.terms(a=X, w=np.zeros((2, 1)))["raw"] == expected
