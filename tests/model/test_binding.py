import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pytest
from scipy import stats

import logdens as ld
from logdens.model.kernel import rebind_data
from logdens.sampling.batch_data import DataSets

REGRESSION = ld.prior(b=ld.Flat()) + ld.likelihood(y=lambda b, x: ld.Normal(b * x, 1))
LOOKUP = ld.log_likelihood(lambda age, speaker: age[speaker], name="rows")
SPEAKER_COUNT, TRIAL_COUNT = 12, 40

PRIORS = ld.prior(b=ld.Normal(0, 1), regional=ld.Normal(0, 1).expand([3]))
TWO_TABLES = (
    PRIORS
    + ld.prior(a=lambda b, regional, age, region: ld.Normal(b * age + regional[region], 1))
    + ld.likelihood(y=lambda a, speaker, partner: ld.Normal(a[speaker] - 0.5 * a[partner], 1))
)
ONE_TABLE = (
    PRIORS
    + ld.prior(a=ld.Flat(ld.real(SPEAKER_COUNT)))
    + ld.likelihood(y=lambda a, speaker, partner: ld.Normal(a[speaker] - 0.5 * a[partner], 1))
    + ld.log_likelihood(
        lambda a, b, regional, age, region, speaker: (
            ld.Normal(b * age + regional[region], 1).log_prob(a[speaker])
            / jnp.bincount(speaker, length=SPEAKER_COUNT)[speaker]
        )
    )
)


def build_arrow_table(columns):
    return pytest.importorskip("pyarrow").table(columns)


def build_categorical_frame(columns):
    frame = pd.DataFrame(columns)
    return frame.astype(dict.fromkeys(frame.select_dtypes(exclude="number"), "category"))


TABLE_BUILDERS = [dict, pd.DataFrame, build_categorical_frame, pl.DataFrame, pl.LazyFrame, build_arrow_table]
ENCODINGS = {
    "codes": lambda codes: codes,
    "identifiers": lambda codes: 100 + 7 * codes,
    "labels": lambda codes: np.array([f"s{code:02}" for code in codes]),
}


@pytest.mark.parametrize("encoding", ENCODINGS)
@pytest.mark.parametrize("seed", range(len(TABLE_BUILDERS)))
def test_density_is_independent_of_data_representation(encoding, seed):
    rng, encode = np.random.default_rng(seed), ENCODINGS[encoding]
    speaker = np.r_[np.arange(SPEAKER_COUNT), rng.integers(SPEAKER_COUNT, size=TRIAL_COUNT - SPEAKER_COUNT)]
    partner, y = rng.integers(3, SPEAKER_COUNT, size=TRIAL_COUNT), rng.normal(size=TRIAL_COUNT)
    age, region = rng.normal(size=SPEAKER_COUNT), rng.permutation(SPEAKER_COUNT) % 3
    a, b, regional = rng.normal(size=SPEAKER_COUNT), rng.normal(), rng.normal(size=3)
    residuals = np.r_[b, regional, a - b * age - regional[region], y - a[speaker] + 0.5 * a[partner]]
    regions = np.array(["east", "north", "west"])[region] if encoding == "labels" else region

    def build_shuffled_table(**columns):
        order = rng.permutation(len(columns["speaker"]))
        return TABLE_BUILDERS[seed]({name: column[order] for name, column in columns.items()})

    trial_columns = {"speaker": encode(speaker), "partner": encode(partner), "y": y}
    trials = build_shuffled_table(**trial_columns)
    speakers = build_shuffled_table(speaker=encode(np.arange(SPEAKER_COUNT)), age=age, region=regions)
    kernels = [TWO_TABLES.given(speakers).given(trials), TWO_TABLES.given(trials).given(speakers)]
    kernels.append(kernels[0].given(speakers).given(build_shuffled_table(**trial_columns)))
    if encoding != "identifiers":
        kernels.append(
            ONE_TABLE.given(build_shuffled_table(**trial_columns, age=age[speaker], region=regions[speaker]))
        )
    for kernel in kernels:
        assert kernel(a=a, b=b, regional=regional) == pytest.approx(stats.norm.logpdf(residuals).sum(), rel=1e-12)


AGES = pd.DataFrame({"speaker": ["cy", "al", "bo"], "age": [30.0, 10.0, 20.0]})
SPEAKERS = ["al", "cy", "cy", "bo"]


@pytest.mark.parametrize(
    "bind",
    [
        lambda: LOOKUP.given(speaker=SPEAKERS, age=AGES.set_index("speaker").age),
        lambda: LOOKUP.given(age=pd.Series({"cy": 30.0, "di": 40.0, "bo": 20.0, "al": 10.0})).given(speaker=SPEAKERS),
        lambda: LOOKUP.given(AGES.set_index("speaker"), speaker=SPEAKERS),
        lambda: LOOKUP.given(AGES.rename(columns={"speaker": "name"}), speaker=SPEAKERS),
        lambda: LOOKUP.given(AGES, speaker=pd.Categorical(SPEAKERS, ["bo", "cy", "al"])),
        lambda: LOOKUP.given(speaker=SPEAKERS, age=[10.0, 20.0, 30.0]),
        lambda: LOOKUP.given(
            speaker=[0, 2, 2, 1], age=pd.Series([30.0, 10.0, 20.0], pd.Index([2, 0, 1], name="speaker"))
        ),
        lambda: LOOKUP.given(speaker=SPEAKERS) + ld.derived(_age=lambda age: age).given(AGES),
    ],
)
def test_rows_are_aligned_by_key(bind):
    np.testing.assert_array_equal(bind().pointwise()["rows"], [10, 30, 30, 20])


def test_keys_from_one_are_aligned():
    kernel = ld.log_likelihood(lambda age, speaker: age[speaker - 1], name="rows").given(AGES.assign(speaker=[3, 1, 2]))
    np.testing.assert_array_equal(kernel.given(speaker=[1, 3, 3, 2]).pointwise()["rows"], [10, 30, 30, 20])


def test_permutation_in_the_same_table_stays_positional():
    kernel = LOOKUP.given(AGES.assign(speaker=[2, 0, 1]))
    np.testing.assert_array_equal(kernel.pointwise()["rows"], [20, 30, 10])
    np.testing.assert_array_equal(kernel.given(speaker=[1, 2, 0]).pointwise()["rows"], [10, 20, 30])


def test_labelled_matrix_is_aligned_on_both_axes():
    distance = pd.DataFrame([[0.0, 1.0], [2.0, 3.0]], ["b", "a"], ["y", "x"])
    kernel = ld.log_likelihood(lambda distance, u, v: distance[u, v], name="rows")
    np.testing.assert_array_equal(
        kernel.given(distance=distance, u=list("ab"), v=list("yx")).pointwise()["rows"], [2, 1]
    )


@pytest.mark.parametrize(
    ("bind", "message"),
    [
        (lambda: LOOKUP.given(speaker=SPEAKERS).given(AGES[:2]), "no row for 'bo'"),
        (lambda: LOOKUP.given(speaker=SPEAKERS, age=pd.Series([1.0, 2.0, 3.0], list("xyz"))), "no row for 'al'"),
        (lambda: LOOKUP.given(speaker=SPEAKERS, age=pd.Series(np.ones(4), SPEAKERS)), "'cy' 2 times"),
        (lambda: LOOKUP.given(speaker=["bo", "cy"], age=[10.0, 20.0, 30.0]), "3 rows exceed the 2 levels"),
        (lambda: LOOKUP.given(AGES).given(speaker=SPEAKERS).given(age=AGES.age.to_numpy()), "reordered by their key"),
    ],
)
def test_unalignable_rows_rejected(bind, message):
    with pytest.raises(ld.DataError, match=message):
        bind()()


FRAME = pd.DataFrame({"x": [1, 2, 3], "y": [2.0, 4.5, 6.0], "note": list("abc")})


@pytest.mark.parametrize(
    ("replacement", "message"),
    [
        (FRAME.rename(columns={"x": "X"}), "lacks 'x'.*new column 'X'"),
        (FRAME.rename(columns={"y": "outcome"}), "lacks 'y'.*new column 'outcome'"),
        (pl.LazyFrame({"y": [1.0]}), "lacks 'x'.*1 rows in place of 3"),
        ({"y": [1.0, 2.0, 3.0], "xx": [0, 0, 0]}, "lacks 'x'"),
    ],
)
def test_incomplete_replacement_rejected(replacement, message):
    with pytest.raises(ld.DataError, match=message):
        REGRESSION.given(FRAME).given(replacement)


def test_partial_replacement_accepted():
    kernel, y = REGRESSION.given(FRAME), [2.0, 4.0, 6.0]
    renamed = FRAME.assign(y=y).rename(columns={"x": "X"})
    for new in kernel.given(FRAME[["note"]].assign(y=y)), kernel.given(y=y), kernel.given(renamed, x=[1, 2, 3]):
        assert new(b=2.0) == pytest.approx(3 * stats.norm.logpdf(0))


def test_permuted_indexes_rejected_and_lags_accepted():
    series = pd.Series([1.0, 2.0, 4.0, 8.0])
    for kernel in REGRESSION.given(x=series[::-1], y=series), REGRESSION.given(FRAME).given(y=FRAME.y[::-1]):
        with pytest.raises(ld.DataError, match="same pandas index in different orders"):
            kernel(b=2.0)
    assert REGRESSION.given(x=series[:-1], y=series[1:])(b=2.0) == pytest.approx(3 * stats.norm.logpdf(0))
    reversed_in_steps = REGRESSION.given(FRAME).given(x=FRAME.x[::-1]).given(y=FRAME.y[::-1])
    assert reversed_in_steps(b=2.0) == pytest.approx(REGRESSION.given(FRAME)(b=2.0))


TIMESTAMPS = (1.7e9 + 5.0 * np.arange(20)).astype(np.float32)


@pytest.mark.parametrize(
    "x",
    [
        TIMESTAMPS,
        TIMESTAMPS[:2],
        pl.Series(TIMESTAMPS),
        pd.Series([*TIMESTAMPS, None], dtype="Float32"),
        np.c_[np.linspace(0, 1e10, 20, dtype=np.float32), TIMESTAMPS],
        pd.DataFrame({"index": np.arange(20.0), "time": TIMESTAMPS}),
    ],
)
def test_coarse_float32_rejected(x):
    with pytest.raises(ld.DataError, match="float32"):
        REGRESSION.given(x=x)


@pytest.mark.parametrize("x", [np.full(9, 0.1), 1e7 + np.arange(9), np.linspace(1.6e9, 1.7e9, 9), [np.nan, 0.1, 0.2]])
def test_fine_float32_accepted(x):
    np.testing.assert_array_equal(REGRESSION.given(x=np.float32(x)).data["x"], np.float32(x))


@pytest.mark.parametrize("build_column", [np.array, list, lambda rows: [pd.Categorical(row) for row in rows]])
def test_data_sets_share_levels(build_column):
    data_sets = DataSets(LOOKUP.given(age=[10.0, 20.0, 30.0]), {"speaker": build_column([list("aba"), list("cbc")])})
    assert data_sets.build_kernel(0).levels == data_sets.build_kernel(1).levels == {"speaker": list("abc")}
    np.testing.assert_array_equal(data_sets.build_kernel(1).pointwise()["rows"], [30, 20, 30])


def test_index_without_repeats_beside_observations_is_no_key():
    model = ld.likelihood(y=lambda age, speaker: ld.Normal(age[speaker], 1))
    kernel = model.given(speaker=["bo", "al"], age=[10.0, 20.0], y=[20.0, 10.0])
    assert kernel.given(speaker=["al"], y=[10.0])() == pytest.approx(stats.norm.logpdf(0))


def test_duplicate_names_of_unused_columns_accepted():
    frame = pd.concat([FRAME, FRAME[["note"]]], axis=1)
    assert REGRESSION.given(frame)(b=2.0) == REGRESSION.given(FRAME)(b=2.0)


def test_unused_keys_are_dropped_if_a_parameter_has_no_element_for_them():
    model = ld.prior(a=ld.Flat(ld.real(2))) + ld.log_likelihood(lambda a, age, speaker: a[speaker] * age[speaker])
    kernel = model.given(speaker=["cy", "bo"], age=AGES.set_index("speaker").age)
    assert (kernel.levels["speaker"], kernel(a=[1.0, 2.0])) == (["bo", "cy"], 80)


def test_rows_are_aligned_once_a_discrete_parameter_is_fixed():
    model = ld.prior(count=ld.Poisson(1)) + ld.log_likelihood(
        lambda count, age, speaker: count * age[speaker], name="rows"
    )
    kernel = model.given(AGES, speaker=SPEAKERS).fix(count=1)
    np.testing.assert_array_equal(kernel.pointwise()["rows"], [10, 30, 30, 20])


def test_mask_values_other_than_zero_and_one_rejected():
    model = ld.likelihood(y=lambda weight: ld.Normal(0, 1).mask(weight))
    assert model.given(y=[0.0, 9.0], weight=[1, 0])() == pytest.approx(stats.norm.logpdf(0))
    with pytest.raises(ld.DataError, match="only 0 and 1"):
        model.given(y=[0.0, 9.0], weight=[2, 0])()


@pytest.mark.parametrize(
    "bind",
    [
        lambda: LOOKUP.given(speaker=[0, 2, 2, 1]).given(pl.DataFrame({"id": [2, 0, 1], "age": AGES.age.tolist()})),
        lambda: LOOKUP.given(AGES.assign(id=[1, 2, 3])[["id", "age"]], speaker=[1, 2, 2, 1]),
        lambda: LOOKUP.given(speaker=[0, 2, 2, 1], age=pd.Series(AGES.age.to_numpy(), pd.Index([2, 0, 1], name="id"))),
    ],
)
def test_integer_key_with_another_name_rejected_if_it_selects_other_rows(bind):
    with pytest.raises(ld.DataError, match="row numbers or values of"):
        bind()()


@pytest.mark.parametrize("key", [[1, 2, 3], [71, 18, 45]])
def test_integer_column_that_agrees_with_row_numbers_or_is_unrelated_accepted(key):
    model = ld.log_likelihood(lambda age, speaker: age[speaker - 1], name="rows")
    kernel = model.given({"id": key, "age": [30.0, 10.0, 20.0]}, speaker=[2, 1, 1, 3])
    np.testing.assert_array_equal(kernel.pointwise()["rows"], [10, 30, 30, 20])


def test_table_sorted_by_its_integer_key_accepted():
    kernel = LOOKUP.given(AGES.assign(id=[2, 0, 1]).sort_values("id")[["id", "age"]], speaker=[0, 2, 2, 1])
    np.testing.assert_array_equal(kernel.pointwise()["rows"], [10, 30, 30, 20])


KINSHIP = pd.DataFrame([[3.0, 1.0, 0.5], [1.0, 2.0, 0.0], [0.5, 0.0, 1.0]], ["cy", "al", "bo"], ["cy", "al", "bo"])


def test_covariance_matrix_is_aligned_with_the_levels():
    model = ld.prior(b=lambda K: ld.MultivariateNormal(0.0, K)) + ld.log_likelihood(lambda b, speaker: b[speaker])
    expected = KINSHIP.sort_index().sort_index(axis=1)
    np.testing.assert_array_equal(model.given(K=KINSHIP, speaker=SPEAKERS).data["K"], expected)


def test_labelled_axis_that_cannot_be_aligned_rejected():
    model = ld.log_likelihood(lambda K, speaker: jnp.linalg.eigh(K)[1][speaker, 0])
    with pytest.raises(ld.DataError, match="labels of 'speaker' in another order"):
        model.given(K=KINSHIP, speaker=SPEAKERS)()


@pytest.mark.parametrize("build_frame", [pd.DataFrame, pl.DataFrame, pl.LazyFrame])
def test_columns_of_a_replaced_matrix_are_matched_by_name(build_frame):
    model = ld.log_likelihood(lambda X: X @ jnp.array([1.0, 10.0]), name="rows")
    kernel, swapped = model.given(X=build_frame({"u": [1.0], "v": [2.0]})), build_frame({"v": [4.0], "u": [3.0]})
    assert rebind_data(kernel, {"X": swapped}).pointwise()["rows"] == [43]
    assert kernel.given(X=build_frame({"u": [1.0], "w": [5.0]})).pointwise()["rows"] == [51]
    with pytest.raises(ld.DataError, match="had the columns 'u', 'v' and now have 'v', 'u'"):
        kernel.given(X=swapped)
    with pytest.raises(ld.DataError, match="now have 'u', 'w'"):
        rebind_data(kernel, {"X": build_frame({"u": [1.0], "w": [5.0]})})
