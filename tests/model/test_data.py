from decimal import Decimal

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pandas as pd
import polars as pl
import pytest
from scipy import stats

import logdens as ld

COUNTS = ld.prior(b=ld.Flat()) + ld.likelihood(y=lambda b, x: ld.Poisson(jnp.exp(b * x)))
X, Y = [1, 0, 1], [1, 0, 1]
EXPECTED = stats.poisson.logpmf(Y, np.exp(0.3 * np.array(X))).sum()
GROUPS = ld.prior(a=ld.Flat(ld.real(3))) + ld.likelihood(y=lambda a, group: ld.Normal(a[group], 1.0))
A = np.array([0.0, 1.0, 2.0])

FORMS = {
    "tuple": tuple,
    "bool": lambda v: np.array(v, bool),
    "uint8": lambda v: np.array(v, np.uint8),
    "float32": lambda v: np.array(v, np.float32),
    "big-endian": lambda v: np.array(v, ">f8"),
    "decimal": lambda v: [Decimal(each) for each in v],
    "jax": jnp.array,
    "unmasked": np.ma.array,
    "series": lambda v: pd.Series(v, index=[7, 3, 5]),
    "Int64": lambda v: pd.Series(v, dtype="Int64"),
    "boolean": lambda v: pd.Series(v, dtype="boolean"),
    "object": lambda v: pd.Series(v, dtype=object),
    "polars": pl.Series,
}


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_density_is_independent_of_container_and_dtype(form):
    assert COUNTS.given(x=form(X), y=form(Y))(b=0.3) == pytest.approx(EXPECTED, rel=1e-14)


@pytest.mark.parametrize("table", [dict, pd.DataFrame, pl.DataFrame])
def test_unused_columns_are_ignored(table):
    data = table({"x": X, "y": Y, "note": ["a", None, "c"]})
    assert COUNTS.given(data)(b=0.3) == pytest.approx(EXPECTED, rel=1e-14)


def test_mixed_dtype_frame_binds_as_matrix():
    frame = pd.DataFrame({"a": pd.array([1, 2], "Int64"), "b": [True, False], "c": [0.5, 1.5]})
    kernel = ld.log_likelihood(lambda X: X.sum()).given(X=frame)
    assert kernel() == 6


def test_given_copies_data_and_does_not_mutate_kernel():
    y = np.array(Y, float)
    kernel = COUNTS.given(x=X, y=y)
    y += 1
    kernel.given(y=[4, 4, 4])(b=0.3)
    assert kernel(b=0.3) == pytest.approx(EXPECTED, rel=1e-14)


def test_zero_rows_give_the_prior():
    model = ld.prior(a=ld.Normal(0, 1).expand([3])) + GROUPS.without("a")
    assert model.given(y=[], group=[])(a=A) == pytest.approx(stats.norm.logpdf(A).sum())


@pytest.mark.parametrize(
    ("column", "levels"),
    [
        (["c", "a", "b"], ["a", "b", "c"]),
        (pl.Series(["c", "a", "b"], dtype=pl.Categorical), ["a", "b", "c"]),
        (pd.Series(["c", "a", "b"], dtype="string"), ["a", "b", "c"]),
        (pd.Categorical(["x", "z", "y"], categories=["z", "y", "x"]), ["z", "y", "x"]),
        (pl.Series(["x", "z", "y"], dtype=pl.Enum(["z", "y", "x"])), ["z", "y", "x"]),
        (pd.Series([30, 10, 20], dtype="category"), [10, 20, 30]),
    ],
)
def test_rebinding_preserves_label_codes(column, levels):
    kernel = GROUPS.given(group=column, y=[2.0, 0.0, 1.0])
    assert kernel.levels == {"group": levels}
    assert kernel(a=A) == pytest.approx(3 * stats.norm.logpdf(0))
    again = kernel.given(group=[levels[2]] * 3, y=[2.0] * 3)
    assert (again.levels, again(a=A)) == (kernel.levels, kernel(a=A))


def test_masked_rows_contribute_zero_for_any_values():
    model = ld.prior(a=ld.Flat(ld.real(3)), b=ld.Flat())
    model += ld.likelihood(y=lambda a, b, g, x, y: ld.Normal(a[g] + b * x, 1.0).mask(jnp.isfinite(x + y) & (g >= 0)))
    kernel = model.given(x=[2.0, None, 1.0, 1.0], y=[1.0, 1.0, np.nan, 1.0], g=[0, 1, 2, -1])
    value, gradient = kernel.value_and_grad(a=A, b=0.0)
    assert value == pytest.approx(stats.norm.logpdf(1))
    assert [*gradient["a"], gradient["b"]] == pytest.approx([1, 0, 0, 2])
    assert kernel.unconstrained().value_and_grad([*A, 0.0])[1] == pytest.approx([1, 0, 0, 2])
    assert kernel.pointwise(a=A, b=0.0)["y"] == pytest.approx([value, 0, 0, 0])


def test_mask_bound_as_data():
    model = ld.prior(b=ld.Flat()) + ld.likelihood(y=lambda b, X, ok: ld.Normal(X.sum(1) * b, 1.0).mask(ok))
    kernel = model.given(X=[[1.0, 1.0], [np.nan, 0.0]], y=[1.0, np.inf], ok=[True, False])
    assert kernel.value_and_grad(b=0.0)[1]["b"] == pytest.approx(2)
    with pytest.raises(ld.DataError, match=r"'X' have a missing value .* at row 1"):
        kernel.given(y=[1.0, 1.0], ok=[True, True])(b=0.0)


def test_derived_quantity_imputes_missing_covariates():
    model = (
        ld.prior(guess=ld.Flat(ld.real(1)), b=ld.Flat())
        + ld.derived(filled=lambda x, guess: x.at[jnp.nonzero(jnp.isnan(x), size=1)].set(guess))
        + ld.likelihood(y=lambda filled, b: ld.Normal(b * filled, 1.0))
    )
    _, gradient = model.given(x=[np.nan, 1.0], y=[7.0, 2.0]).value_and_grad(guess=[3.0], b=2.0)
    assert (gradient["guess"][0], gradient["b"]) == pytest.approx((2, 3))


def test_infinite_censoring_bound_accepted():
    model = ld.prior(mu=ld.Flat()) + ld.likelihood(y=lambda mu, top: ld.Censored(ld.Normal(mu, 1.0), high=top))
    expected = stats.norm.logpdf(0.5) + stats.norm.logsf(1)
    assert model.given(y=[0.5, 1.0], top=[np.inf, 1.0])(mu=0.0) == pytest.approx(expected)


def test_mask_inside_event_skips_missing_elements():
    model = ld.prior(b=ld.Flat()) + ld.likelihood(y=lambda b, x, ok: ld.Normal(b * x, 1).mask(ok).to_event(1))
    kernel = model.given(x=[1.0, np.nan], y=[1.0, np.nan], ok=[True, False])
    assert kernel(b=0.0) == pytest.approx(stats.norm.logpdf(1))
    with pytest.raises(ld.DataError, match="missing value"):
        kernel.given(ok=[True, True])(b=0.0)


def test_censoring_interval_may_be_unbounded():
    model = ld.prior(b=ld.Flat())
    model += ld.likelihood(y=lambda b: dist.IntervalCensoredDistribution(ld.Normal(b, 1), False, True))
    assert model.given(y=[[2.0, np.inf]])(b=0.0) == pytest.approx(stats.norm.logsf(2))
