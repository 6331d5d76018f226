import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import logdens as ld

COVARIANCE = np.array([[1.0, 0.6], [0.6, 4.0]])
STUDENT = ld.prior(x=lambda df: ld.StudentT(df, 0.0, 1.0))


@pytest.fixture(scope="module")
def normal_posterior():
    derived = ld.derived(gap=lambda b: b[0] - b[1], ratio=lambda b: (b[0] - 1) / (b[1] + 2), up=lambda b: b[0] > 0)
    return ld.normalize(ld.prior(b=ld.MultivariateNormal(np.array([1.0, -2.0]), COVARIANCE)) + derived)


def test_moments_and_logpdf_match_normal(normal_posterior):
    np.testing.assert_allclose([normal_posterior.mean["b"], normal_posterior.sd["b"]], [[1, -2], [1, 2]], atol=1e-9)
    expected = stats.multivariate_normal([1, -2], COVARIANCE)
    assert normal_posterior.logpdf(b=[0.3, 0.4]) == pytest.approx(expected.logpdf([0.3, 0.4]), abs=1e-9)
    assert set(normal_posterior.mean) == {"b", "gap", "ratio", "up"}
    assert "b[1]" in repr(normal_posterior)


@pytest.mark.parametrize(("name", "expected"), [("b[1]", stats.norm(-2, 2)), ("gap", stats.norm(3, 3.8**0.5))])
def test_elements_and_contrasts_have_exact_marginals(normal_posterior, name, expected):
    marginal, x = normal_posterior.marginal(name), np.array([[-np.inf, -7.0], [0.5, np.inf]])
    assert np.abs(marginal.cdf(x) - expected.cdf(x)).max() <= marginal.error < 1e-8
    np.testing.assert_allclose(marginal.pdf([-20.0, 1.0]), expected.pdf([-20.0, 1.0]), rtol=1e-6)
    assert marginal.quantile(0.025) == pytest.approx(expected.ppf(0.025), abs=1e-7)


def test_ratio_of_normals_is_cauchy_without_mean(normal_posterior):
    marginal, expected = normal_posterior.marginal("ratio"), stats.cauchy(0.15, 0.91**0.5 / 2)
    assert np.abs(marginal.cdf(expected.ppf([0.1, 0.5, 0.7])) - [0.1, 0.5, 0.7]).max() <= marginal.error < 3e-3
    assert np.isnan(normal_posterior.mean["ratio"])


def test_indicator_has_cdf_and_no_pdf(normal_posterior):
    marginal = normal_posterior.marginal("up")
    assert abs(marginal.cdf(0) - stats.norm.cdf(-1)) <= marginal.error
    with pytest.raises(ld.NormalizationError, match="no pdf"):
        marginal.pdf(0)


def test_narrow_event_probabilities_are_within_error(normal_posterior):
    events = normal_posterior.expect(
        lambda b: {"half_plane": b[0] > b[1], "strip": jnp.abs(b[1] - 0.3) < 1e-4}, with_error=True
    )
    expected = {
        "half_plane": stats.norm.cdf(3 / 3.8**0.5),
        "strip": np.diff(stats.norm(-2, 2).cdf([0.2999, 0.3001]))[0],
    }
    for name, probability in expected.items():
        assert abs(events[0][name] - probability) <= events[1][name] < 1e-6


@pytest.mark.parametrize(("df", "mean", "sd"), [(1.0, np.nan, np.nan), (2.0, 0, np.nan), (3.0, 0, 3**0.5)])
def test_moments_that_do_not_exist_are_nan(df, mean, sd):
    posterior = ld.normalize(STUDENT.given(df=df))
    np.testing.assert_allclose([posterior.mean["x"], posterior.sd["x"]], [mean, sd], atol=1e-10)
    assert np.isinf(posterior.sd_error["x"]) == np.isnan(sd)
    assert posterior.marginal("x").quantile(0.999) == pytest.approx(stats.t(df).ppf(0.999), rel=1e-8)


@pytest.mark.parametrize("function", [lambda x: jnp.exp(x), lambda x: 1 / (x - 0.3), lambda x: jnp.log(x)])
def test_undefined_expectation_raises(function):
    with pytest.raises(ld.NormalizationError, match="does not exist"):
        ld.normalize(STUDENT.given(df=300.0)).expect(function)


def test_invalid_marginal_arguments_raise(normal_posterior):
    with pytest.raises(ld.ModelError, match="Did you mean 'gap'"):
        normal_posterior.marginal("gab")
    with pytest.raises(ld.ModelError, match=r"such as 'b\[0\]'"):
        normal_posterior.marginal("b")
    with pytest.raises(ld.DataError, match="between 0 and 1"):
        normal_posterior.marginal("gap").quantile(95)
    with pytest.raises(ld.NormalizationError, match="known only to"):
        normal_posterior.marginal("gap", tol=1e-16)


def test_plot_draws_marginal_densities(normal_posterior):
    pyplot = pytest.importorskip("matplotlib.pyplot")
    figure = normal_posterior.plot()
    x, density = figure.axes[1].lines[0].get_data()
    np.testing.assert_allclose(density, stats.norm(-2, 2).pdf(x), rtol=1e-6)
    pyplot.close(figure)
