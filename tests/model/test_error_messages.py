import math

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pandas as pd
import polars as pl
import pytest

import logdens as ld

B = ld.prior(b=ld.Normal(0, 1))
LINE = B + ld.likelihood(y=lambda b, x: ld.Normal(b * x, 1.0))
A = ld.prior(a=ld.Normal(0, 1).expand([3]))
GROUPS = A + ld.likelihood(y=lambda a, g: ld.Normal(a[g], 1.0))
COUNTS = B + ld.likelihood(y=lambda b: ld.Poisson(jnp.exp(b)))
COIN = ld.prior(p=ld.Beta(1, 1)) + ld.likelihood(heads=lambda p, n: ld.Binomial(n, p))
V = np.array([0.5, 1.0, 1.5])


def build_raw_kernel(function, **data):
    return (A + ld.log_likelihood(function, name="raw_term")).given(**data)


def sum_in_scan(a, g):
    return jax.lax.scan(lambda total, code: (total + a[code], None), 0.0, g)[0]


DATA_ERRORS = [
    (lambda: LINE.given(x=V, y=V[:, None]), r"'y'.*\(3,\).*\(3, 1\).*ravel"),
    (lambda: LINE.given(x=V[:, None], y=V), r"'y'.*x \(3, 1\).*ravel"),
    (lambda: LINE.given(x=V, y=1.0), "never enlarge"),
    (lambda: LINE.given(x=V, y=V[:2]), r"'y'.*\(3,\).*\(2,\)"),
    (
        lambda: build_raw_kernel(lambda a, x: a * x, x=V[:2]),
        r"Shapes do not match in the likelihood 'raw_term'.*x \(2,\)",
    ),
    (lambda: build_raw_kernel(lambda a, y: -((y - a) ** 2), y=V[:, None]), "'raw_term'.*'y'.*counts 3 times"),
    (
        lambda: build_raw_kernel(lambda a, x, y: -jnp.sum((y - a[0] * x) ** 2), x=V[:, None], y=V),
        "'raw_term'.*'x'.*counts 3 times",
    ),
    (lambda: LINE.given(x=V, y=[1, np.nan, 2]), "'y' have a missing value.*row 1.*mask"),
    (lambda: LINE.given(x=[1, 2, None], y=V), "'x' have a missing value.*row 2.*likelihood 'y'"),
    (lambda: LINE.given(x=V, y=np.ma.array(V, mask=[0, 1, 0])), "missing value.*row 1"),
    (lambda: LINE.given(x=V, y=pd.Series([1, None, 2], dtype="Int64")), "missing value.*row 1"),
    (lambda: LINE.given(x=V, y=pd.Series([True, None, False], dtype="boolean")), "missing value.*row 1"),
    (lambda: LINE.given(x=V, y=pl.Series([1, None, 2])), "missing value.*row 1"),
    (lambda: LINE.given(x=V, y=[1, 2, np.inf]), "'y' have an infinite value.*row 2"),
    (lambda: LINE.given(x=[1, -np.inf, 2], y=V), "'x' have an infinite value.*row 1"),
    (
        lambda: build_raw_kernel(lambda a, x: jnp.where(x > 0, a, 0), x=[1, np.nan, 2]),
        "'x' have a missing value.*row 1",
    ),
    (lambda: build_raw_kernel(lambda a, x: jnp.nansum(a * x), x=[1, np.nan, 2]), "'x' have a missing value.*row 1"),
    (lambda: COUNTS.given(y=[1, 2.5]), "'y' hold 2.5 at row 1"),
    (lambda: COUNTS.given(y=[-1, 2]), "'y' hold -1 at row 0"),
    (lambda: COIN.given(heads=11, n=10), "'heads' hold 11"),
    (lambda: COIN.given(heads=[1, 6], n=[5, 5]), "'heads' hold 6 at row 1"),
    (lambda: (B + ld.likelihood(y=lambda b: dist.LogNormal(b))).given(y=[1.0, -1.0]), "'y' hold -1.0 at row 1"),
    (lambda: (B + ld.likelihood(y=lambda b, se: ld.Normal(b, se))).given(y=V, se=[1, 1, -1]), "scale.*'se'.*row 2"),
    (lambda: GROUPS.given(y=V, g=[1, 2, 3]), "'g'.*index 3 at row 2.*start at 1"),
    (lambda: GROUPS.given(y=V, g=[0, -1, 2]), "'g'.*index -1 at row 1.*no group"),
    (lambda: GROUPS.given(y=V, g=[0.0, 1.0, 2.0]), "indexes with floats, among 'g'"),
    (lambda: build_raw_kernel(lambda a, g: a[g - 1], g=[1, 0]), "index -1 at row 1"),
    (lambda: build_raw_kernel(lambda a, g: jnp.take(a, g), g=[0, 3]), "index 3 at row 1"),
    (lambda: build_raw_kernel(lambda a, g: jax.ops.segment_sum(a, g, 2), g=[1, 1, 2]), "index 2 at row 2"),
    (lambda: build_raw_kernel(lambda a, g: jax.vmap(lambda i: a[i])(g), g=[0, 3]), "index 3 at row 1"),
    (lambda: build_raw_kernel(sum_in_scan, g=[0, 1, 3, 2]), "index 3 at row 2"),
    (lambda: build_raw_kernel(sum_in_scan, g=[0, -1]), "index -1 at row 1"),
    (lambda: GROUPS.given(y=V, g=["a", "b", "c"]).given(g=["a", "a", "d"]), "unseen label 'd' at row 2"),
    (lambda: GROUPS.given(y=V, g=["a", None, "c"]), "missing label at row 1"),
    (lambda: GROUPS.given(y=V, g=pd.Categorical(["a", None, "c"])), "missing label at row 1"),
    (lambda: LINE.given(x=V, y=["0.5", "1", "2"]), "'y' are labels.*Normal cannot score"),
    (lambda: LINE.given(x=["0.5", "1", "2"], y=V), "'x' are labels.*arithmetic"),
    (lambda: LINE.given(x=[0.5, "n/a", 2], y=V), "'x' hold a float at row 0 beside the text 'n/a'"),
    (lambda: LINE.given(x=[[1, 2], [3]], y=V), "rectangular"),
    (lambda: LINE.given(x=np.array(["2020-01-01"], "M8[D]"), y=V), "dtype datetime64"),
    (lambda: LINE.given(x=V, yy=V), "Did you mean 'y'"),
    (lambda: LINE.given(x=V, y=V).given({"Y": V}), "No term uses any of these columns"),
    (lambda: LINE.given(x=V, y=V, b=1.0), r"'b' is a parameter.*fix"),
    (lambda: LINE.given(V), "mapping or a data frame"),
    (lambda: LINE.given(x=V), r"'y' has no data"),
    (lambda: LINE.given(x=V, y=V) + ld.derived(t=lambda x: x).given(x=V + 1), "'x' to different data"),
]

MODEL_ERRORS = [
    (lambda: ld.prior(theta=ld.Normal(0, 1), x=lambda thetta: ld.Normal(thetta, 1)), "'thetta'.*Did you mean 'theta'"),
    (lambda: B + B, "'b' is declared twice"),
    (lambda: B + ld.log_prior(lambda b: b, b=ld.real()), "'b' is declared twice"),
    (lambda: LINE + LINE.without("b"), "'y' is used twice"),
    (lambda: ld.prior(a=lambda c: ld.Normal(c, 1)) + ld.derived(c=lambda a: a), "cycle"),
    (lambda: ld.prior(k=ld.Poisson(3.0)), "'k' is discrete"),
    (lambda: ld.prior(s=lambda: ld.Normal(0, -1.0)), "prior 's'.*scale"),
    (lambda: ld.prior(s=dist.Normal(0, -1.0, validate_args=False)), "prior 's'.*scale"),
    (lambda: build_raw_kernel(lambda a: np.exp(a)), "'raw_term' applies NumPy.*jax.numpy"),
    (lambda: build_raw_kernel(lambda a: a if a[0] > 0 else -a), "'raw_term' applies a Python `if`.*jnp.where"),
    (lambda: build_raw_kernel(lambda a: math.exp(a[0])), "'raw_term'.*`math`"),
    (lambda: build_raw_kernel(lambda a, n: a[:n], n=np.int64(2)), "Python int"),
    (lambda: build_raw_kernel(lambda a: a[3]), "'raw_term'.*(index 3|out of bounds)"),
    (lambda: build_raw_kernel(lambda a: ld.Normal(a, 1)), "use ld.likelihood"),
    (lambda: ld.prior(x=lambda: 1.0), "must return a distribution"),
    (lambda: ld.prior(x=1.0), "needs a distribution"),
    (lambda: B.without("bb"), "Did you mean 'b'"),
    (lambda: B.fix(bb=0), "Did you mean 'b'"),
    (lambda: A.fix(a=[0, 0]), r"shape \(3,\)"),
    (lambda: ld.prior(s=ld.HalfNormal(1.0)).fix(s=-1), "must lie in its domain"),
    (lambda: -1 * B, "non-negative"),
    (lambda: B(bb=0.0), "Did you mean 'b'"),
    (lambda: B(), "No value was given for 'b'"),
    (lambda: B(b=[0.0, 1.0]), r"shape \(\)"),
    (lambda: B(0.5), "by name"),
]


@pytest.mark.parametrize(("build", "message"), DATA_ERRORS, ids=[message for _, message in DATA_ERRORS])
def test_data_error_names_row_and_fix(build, message):
    with pytest.raises(ld.DataError, match=message):
        build().unconstrained()


@pytest.mark.parametrize(("build", "message"), MODEL_ERRORS, ids=[message for _, message in MODEL_ERRORS])
def test_model_error_names_term_and_fix(build, message):
    with pytest.raises(ld.ModelError, match=message):
        build().unconstrained()


def test_indices_are_checked_at_every_binding_and_under_jit():
    kernel = GROUPS.given(y=V, g=[0, 1, 2])
    kernel(a=V)
    with pytest.raises(ld.DataError, match="index 3"):
        jax.jit(lambda a: kernel.given(g=[3, 1, 2])(a=a))(V)


def test_column_against_its_transpose_is_accepted():
    assert build_raw_kernel(lambda x: jnp.sum((x - x.T) ** 2), x=V[:, None]).terms(a=V)["raw_term"] == 3


def test_literal_negative_index_is_accepted():
    assert build_raw_kernel(lambda a: a[-1] + a[jnp.arange(2) - 1].sum()).terms(a=V)["raw_term"] == 3.5


def test_non_finite_density_error_names_term():
    kernel = (B + ld.likelihood(y=lambda b, se: ld.Normal(0, jnp.exp(b) * se))).given(y=V, se=[1, -1, 1])
    with pytest.raises(ld.ModelError, match=r"likelihood 'y' is -inf at row 1.*scale"):
        ld.sample(kernel, seed=0)


def test_nan_gradient_error_names_term_and_parameter():
    kernel = build_raw_kernel(lambda a: jnp.where(a[1] < 1e9, 0.0, jnp.sqrt(a[1] - 1e9)))
    assert "'raw_term' has a NaN or infinite gradient in 'a[1]'" in str(
        kernel.unconstrained().explain_nonfinite(np.zeros((1, 3)))
    )
