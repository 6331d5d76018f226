import matplotlib.pyplot as plt
import numpy as np
import pytest
from scipy import stats
from scipy.signal import lfilter

import logdens as ld
from benchmarks.check_rates import build_models, collect_verdicts

COIN = (ld.prior(p=ld.Beta(1, 1)) + ld.likelihood(heads=lambda p: ld.Binomial(10, p))).given(heads=7)
HEAVY = ld.prior(x=ld.StudentT(1.0))
PAIR = ld.prior(a=ld.Normal(0, 1), b=lambda a: ld.Normal(a, 1)) + ld.derived(gap=lambda a, b: b - a)


def draw_normal(shape=(4, 1000), rho=0.0, seed=0):
    noise = np.random.default_rng(seed).normal(size=shape)
    noise[:, 1:] *= np.sqrt(1 - rho**2)
    return lfilter([1], [1, -rho], noise, axis=1)


def draw_chains(distribution, **options):
    """Autocorrelated chains with exactly this marginal."""
    return distribution.ppf(stats.norm.cdf(draw_normal(**options)))


def draw_coin(**options):
    return {"p": draw_chains(stats.beta(8, 4), **options)}


def draw_pair(seed=0, **options):
    a, gap = draw_normal(seed=2 * seed, **options), draw_normal(seed=2 * seed + 1, **options)
    return {"a": a, "b": a + gap, "gap": gap}


def get_failed_statistics(result):
    return {(row.quantity, row.statistic) for row in result.comparisons if abs(row.z) > result.limit}


@pytest.mark.slow
def test_check_accepts_fits_and_rejects_biased_draws():
    verdicts = collect_verdicts(*build_models()["coin, 7 of 10"], fits=25, wrong_fits=10)
    assert sum(verdicts["correct"]) + sum(verdicts["pairs"]) <= 1
    assert verdicts["Jacobian"] == verdicts["shift"] == verdicts["narrow"] == [1] * 10


@pytest.mark.slow
@pytest.mark.parametrize("name", ["coin, 7 of 10", "mean and scale, 8 rows"])
def test_false_alarm_and_detection_rates(name):
    verdicts = collect_verdicts(*build_models()[name], fits=300, wrong_fits=100)
    assert np.mean(verdicts["correct"]) <= 0.02
    assert min(np.mean(verdicts[fault]) for fault in ("Jacobian", "shift", "narrow")) >= 0.95


@pytest.mark.parametrize("trusted", [False, True], ids=["quadrature", "draws"])
@pytest.mark.parametrize(
    ("kernel", "name", "distribution"),
    [pytest.param(COIN, "p", stats.beta(8, 4), marks=pytest.mark.slow), (HEAVY, "x", stats.cauchy())],
    ids=["p", "x"],
)
def test_z_is_standard_normal_for_correct_autocorrelated_chains(kernel, name, distribution, trusted):
    def compute_z(seed):
        draws, other = ({name: draw_chains(distribution, shape=(2, 1000), rho=0.5, seed=s)} for s in (seed, 999 - seed))
        return [row.z for row in ld.check(kernel, draws, other if trusted else None).comparisons]

    assert np.sqrt(np.nanmean(np.square([compute_z(seed) for seed in range(30)]))) == pytest.approx(1, abs=0.2)


def test_reference_matches_closed_form():
    exact = stats.beta(8, 4)
    expected = [exact.mean(), exact.std(), *exact.ppf([0.05, 0.25, 0.5, 0.75, 0.95])]
    np.testing.assert_allclose([row.reference for row in ld.check(COIN, draw_coin()).comparisons], expected, atol=1e-4)


def test_heavy_tails_are_tested_by_normal_scores():
    draws = draw_chains(stats.cauchy())
    result = ld.check(HEAVY, {"x": draws})
    assert result.passed
    assert [row.statistic for row in result.comparisons if np.isnan(row.z)] == ["mean", "sd"]
    for wrong in (draws + 0.3, 0.8 * draws, draw_chains(stats.t(2))):
        assert not ld.check(HEAVY, {"x": wrong}).passed


@pytest.mark.parametrize("reference", [None, draw_pair(1)], ids=["quadrature", "draws"])
def test_wrong_correlation_fails(reference):
    draws = draw_pair()
    assert ld.check(PAIR, draws, reference).passed
    assert get_failed_statistics(ld.check(PAIR, draws | {"b": draws["b"][::-1]}, reference)) == {
        ("a with b", "correlation")
    }


def test_outlier_does_not_inflate_standard_error():
    draws = draw_pair()
    draws["a"][0, 0] = 1e4
    assert {("a", "mean"), ("a", "sd")} <= get_failed_statistics(ld.check(PAIR, draws))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "draws",
    [
        np.sort(draw_coin()["p"], axis=None).reshape(4, 1000)[:, np.random.default_rng(0).permutation(1000)],
        np.repeat(stats.beta(8, 4).ppf([[0.125], [0.375], [0.625], [0.875]]), 1000, axis=1),
        np.full((4, 1000), 2 / 3),
        draw_coin()["p"] + 5,
        draw_coin()["p"] * 1e200,
        np.log(draw_coin()["p"]) - np.log1p(-draw_coin()["p"]),
    ],
    ids=["each chain in its own quarter", "frozen apart", "frozen", "far off", "overflowing", "unconstrained"],
)
@pytest.mark.parametrize("reference", [None, draw_coin(seed=1)], ids=["quadrature", "draws"])
def test_stuck_or_out_of_range_chains_fail(draws, reference):
    result = ld.check(COIN, {"p": draws}, reference)
    assert not result.passed and not result
    assert "FAILED" in str(result)


@pytest.mark.parametrize("options", [{"shape": (4, 20)}, {"shape": (30, 8)}, {"rho": 0.95}], ids=str)
def test_too_few_effective_draws_raise_rather_than_pass(options):
    with pytest.raises(ld.DataError, match="Cannot check"):
        ld.check(COIN, draw_coin(**options))
    with pytest.raises(ld.DataError, match="Cannot check"):
        ld.check(COIN, draw_coin(), reference=draw_coin(**options))


def test_large_bias_fails_despite_low_ess():
    assert not ld.check(COIN, {"p": draw_coin(rho=0.95)["p"] - 0.15}).passed


@pytest.mark.parametrize("shape", [(1, 2000), (2048, 1), (1024, 6)])
def test_single_chain_and_many_short_chains(shape):
    draws = draw_coin(shape=shape, rho=0.3)
    assert ld.check(COIN, draws).passed
    assert not ld.check(COIN, {"p": draws["p"] - 0.03}).passed


def test_extra_names_and_container_types_are_ignored(compiles_nothing):
    draws = draw_coin()
    expected = ld.check(COIN, draws).comparisons
    with compiles_nothing():
        for same in (draws | {"effects": np.full((4, 1000, 8), np.nan)}, {"p": draws["p"].tolist()}, ld.Fit(draws)):
            assert ld.check(COIN, same).comparisons == expected
    assert ld.check(COIN, draws, ld.normalize(COIN, 1e-3)).comparisons == expected
    assert not ld.check(COIN.given(heads=5), draws).passed


def test_derived_quantity_substitutes_for_parameter_in_reference():
    reference = {name: array for name, array in draw_pair(1).items() if name != "b"}
    assert "holds no 'b', so 'gap' is compared" in str(ld.check(PAIR, draw_pair(), reference))
    assert not ld.check(PAIR, draw_pair() | {"gap": draw_pair()["gap"] + 0.3}, reference).passed
    with pytest.raises(ld.DataError, match=r"In the reference.*no 'b'"):
        ld.check(PAIR, draw_pair(), {"a": reference["a"]})


def test_unconverged_reference_is_rejected():
    with pytest.raises(ld.DataError, match="its own chains disagree"):
        ld.check(COIN, draw_coin(), {"p": draw_coin()["p"] + [[0], [0], [0], [0.3]]})


def test_structural_constants_are_compared_as_constants():
    kernel = ld.prior(L=ld.LKJCholesky(2, 2.0))
    r = 2 * draw_chains(stats.beta(2, 2)) - 1
    factor = np.stack([1 + 0 * r, 0 * r, r, np.sqrt(1 - r**2)], axis=-1).reshape(4, 1000, 2, 2)
    assert ld.check(kernel, {"L": factor}).passed
    assert ("L[0, 1]", "constant") in get_failed_statistics(ld.check(kernel, {"L": factor.swapaxes(2, 3)}))


def test_trusted_draws_locate_a_shift_in_high_dimension():
    kernel = ld.prior(z=ld.Normal(0, 1).expand([40]))
    draws, reference = ({"z": draw_normal((2, 1000, 40), seed=seed)} for seed in (0, 1))
    draws["z"][..., 33] += 0.3
    result = ld.check(kernel, draws, reference)
    assert {quantity for quantity, _ in get_failed_statistics(result)} == {result.worst.quantity} == {"z[33]"}
    assert result.reference == "reference draws"
    assert str(result).splitlines()[2].startswith("z[33]")
    assert "z[33] (differs)" in [panel.get_xlabel() for panel in result.plot().axes]
    plt.close("all")


def test_improper_posterior_raises():
    with pytest.raises(ld.ImproperError):
        ld.check(ld.prior(x=ld.Flat(ld.real())), {"x": draw_normal()})


def test_plot_overlays_histogram_and_density():
    (panel,) = ld.check(COIN, draw_coin()).plot().axes
    x, density = panel.lines[0].get_data()
    np.testing.assert_allclose(density, stats.beta(8, 4).pdf(x), atol=0.01)
    heights, edges, _ = panel.patches[0].get_data()
    assert heights @ np.diff(edges) == pytest.approx(1)
    plt.close("all")


def test_names_are_escaped_in_notebooks():
    html = ld.check(
        ld.prior(**{"<i>": ld.Normal(0, 1)}), {"<i>": draw_normal()}, {"<i>": draw_normal(seed=1)}
    )._repr_html_()
    assert "&lt;i&gt;" in html and "<i>" not in html
