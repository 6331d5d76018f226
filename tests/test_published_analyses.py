"""Published analyses through the whole workflow, against reference draws, closed forms and lme4."""

import arviz
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from matplotlib import pyplot
from numpyro.distributions import DiscreteUniform
from scipy import special, stats

import logdens as ld
from benchmarks.data import read_posteriordb

pytestmark = pytest.mark.slow

# Explosions in British coal mines in each year from 1851 to 1961 (Jarrett, 1979).
DISASTER_DIGITS = (
    "454014340633402633545314415534252234213221111300101100310322011101010002100011023311211112420014000100000100101"
)


def assert_mean(draws, expected):
    """Assert that the mean of `draws` is within 4 Monte Carlo standard errors of `expected`."""
    summary = ld.Fit({"x": np.asarray(draws, float)}).summary()
    np.testing.assert_array_less(np.abs(summary["x", "mean"] - expected), 4 * summary["x", "mcse"])


def assert_round_trip(kernel, fit, path):
    """Assert that a saved fit has the same summary, a plot, and an ArviZ export with the elpd of `ld.loo`."""
    assert fit.ok
    fit.save(path)
    assert str(ld.load(path).summary()) == str(fit.summary())
    loaded = ld.load(path, kernel)
    figure = loaded.plot(fit.parameters[0])
    figure.canvas.draw()
    assert figure.axes[0].get_title().startswith(fit.parameters[0])
    pyplot.close(figure)
    assert arviz.loo(loaded.to_arviz()).elpd == pytest.approx(ld.loo(kernel, fit).elpd, abs=0.05)


def test_hidden_markov_model_matches_posteriordb(reference_data, tmp_path):
    y = read_posteriordb("data", "hmm_example")["y"]
    chains = read_posteriordb("draws", "hmm_example-hmm_example")

    def stack_reference(name):
        return np.stack([[chain[f"{name}[{index}]"] for chain in chains] for index in (1, 2)], -1)

    kernel = (
        ld.prior(theta=ld.Dirichlet(np.ones((2, 2))), mu=ld.Ordered(ld.Normal(np.array([3.0, 10.0]), 1)))
        + ld.prior(z=lambda theta, time: ld.MarkovChain(np.array([0.5, 0.5]), theta, len(time)))
        + ld.likelihood(y=lambda mu, z: ld.Normal(mu[z], 1))
    ).given(pd.DataFrame({"time": np.arange(100), "y": y}))
    assert_mean(ld.simulate(kernel, seed=0)["y"][None, :, 0], 6.5)

    fit = ld.sample(kernel, seed=0)
    theta = np.stack([stack_reference("theta1"), stack_reference("theta2")], -2)
    assert ld.check(kernel, fit, reference={"theta": theta, "mu": stack_reference("mu")}).passed

    forecast = ld.simulate(kernel, fit, data={"time": np.arange(102)}, seed=0)["y"]
    next_probabilities = np.take_along_axis(fit["theta"], fit["z"][..., -1, None, None], -2)[..., 0, :]
    assert_mean(forecast[..., 100], (next_probabilities * fit["mu"]).sum(-1).mean())
    assert_round_trip(kernel, fit, tmp_path / "hmm.npz")


def integrate_radon(homes):
    """Return log Z and the posterior means of (g0, g1, b, sa, sy), by a grid over the scales and closed forms."""
    county = pd.factorize(homes.county)[0]
    columns = np.column_stack([np.ones(len(homes)), homes.uranium, homes.floor == "first", homes.log_radon])
    sizes, sums = np.bincount(county), pd.DataFrame(columns).groupby(county).sum().to_numpy()
    sa, sy = (grid.reshape(-1, 1) for grid in np.meshgrid(np.arange(0.005, 0.6, 0.01), np.arange(0.6, 0.9, 0.005)))
    shrinkage = sa**2 / (sy**2 + sizes * sa**2)
    gram = (columns.T @ columns - np.einsum("pj,ja,jb->pab", shrinkage, sums, sums)) / sy[..., None] ** 2
    precision = gram[:, :3, :3] + np.eye(3) / 100
    means = np.linalg.solve(precision, gram[:, :3, 3:])[..., 0]
    log_weights = (stats.halfnorm.logpdf(sa) + stats.halfnorm.logpdf(sy))[:, 0] - 0.5 * (
        len(homes) * np.log(2 * np.pi * sy[:, 0] ** 2)
        + np.log1p(sizes * sa**2 / sy**2).sum(1)
        + np.linalg.slogdet(100 * precision)[1]
        + gram[:, 3, 3]
        - (means * gram[:, :3, 3]).sum(1)
    )
    log_z = special.logsumexp(log_weights) + np.log(0.01 * 0.005)
    return log_z, special.softmax(log_weights) @ np.hstack([means, sa, sy])


def test_radon_matches_closed_form(reference_data, tmp_path):
    """Gelman and Hill (2007), section 12.6, on posteriordb's version of the data."""
    data = read_posteriordb("data", "radon_mn")
    homes = pd.DataFrame(
        {
            "county": [f"county {index}" for index in data["county_idx"]],
            "floor": np.where(data["floor_measure"], "first", "basement"),
            "uranium": data["log_uppm"],
            "log_radon": data["log_radon"],
        }
    )
    counties = homes.groupby("county")[["uranium"]].first().sample(frac=1, random_state=0)
    model = (
        ld.prior(g0=ld.Normal(0, 10), g1=ld.Normal(0, 10), b=ld.Normal(0, 10), sa=ld.HalfNormal(1), sy=ld.HalfNormal(1))
        + ld.prior(a=lambda g0, g1, sa, uranium: ld.Normal(g0 + g1 * uranium, sa).expand(["county"]))
        + ld.likelihood(log_radon=lambda a, b, sy, county, floor: ld.Normal(a[county] + b * (floor == "first"), sy))
    )
    kernel = model.given(homes.drop(columns="uranium")).given(counties)
    assert_mean(ld.simulate(kernel, seed=0)["log_radon"][None, :, 0], 0)

    fit = ld.sample(kernel, seed=0)
    log_z, means = integrate_radon(homes)
    assert_mean(np.stack([fit[name] for name in ("g0", "g1", "b", "sa", "sy")], -1), means)

    new_homes = pd.DataFrame(
        {"county": ["county 26", "unseen"], "floor": "first", "uranium": [counties.uranium["county 26"], 0.3]}
    )
    predicted = ld.simulate(kernel, fit, data=new_homes, seed=0)["log_radon"]
    assert_mean(predicted, [fit.summary()["a[county 26]"]["mean"] + means[2], means[:3] @ [1, 0.3, 1]])

    by_county = ld.loo(kernel, fit, groups="county")
    expected = [log_z - integrate_radon(homes[homes.county != county])[0] for county in by_county.groups]
    np.testing.assert_allclose(by_county.pointwise, expected, atol=0.25)
    assert by_county.elpd == pytest.approx(sum(expected), abs=0.5)

    reduced = kernel.fix(g1=0.0)
    reduced_loo = ld.loo(reduced, ld.sample(reduced, seed=0), groups="county")
    assert ld.compare_loo({"no uranium": reduced_loo, "uranium": by_county}).best == "uranium"
    assert_round_trip(kernel, fit, tmp_path / "radon.npz")


def integrate_change_point(coal):
    """Return log Z, each switch year's probability and its two rates' means, by gamma-Poisson conjugacy."""
    is_early = coal.year.to_numpy() < np.arange(1851, 1962)[:, None]
    regimes = np.stack([is_early, ~is_early])
    shapes, rates = 1 + regimes @ coal.disasters.to_numpy(), 1 + regimes.sum(-1)
    log_weights = (special.gammaln(shapes) - shapes * np.log(rates)).sum(0)
    log_z = special.logsumexp(log_weights) - np.log(111) - special.gammaln(coal.disasters + 1).sum()
    return log_z, special.softmax(log_weights), shapes / rates


def test_coal_mining_change_point_matches_closed_form(tmp_path):
    coal = pd.DataFrame({"year": np.arange(1851, 1962), "disasters": list(map(int, DISASTER_DIGITS))})
    assert coal.disasters.sum() == 191
    regime = ld.prior(rate=ld.Exponential(1))
    kernel = (
        regime.add_prefix("early")
        + regime.add_prefix("late")
        + ld.prior(switch=DiscreteUniform(1851, 1961))
        + ld.derived(_rate=lambda year, switch, early_rate, late_rate: jnp.where(year < switch, early_rate, late_rate))
        + ld.likelihood(disasters=lambda _rate: ld.Poisson(_rate))
    ).given(coal)
    assert_mean(ld.simulate(kernel, seed=0)["disasters"][None, :, 50], 1)

    log_z, probabilities, rates = integrate_change_point(coal)
    assert ld.normalize(kernel).log_z == pytest.approx(log_z, abs=1e-6)
    fit = ld.sample(kernel, seed=0)
    assert_mean(np.stack([fit["early_rate"], fit["late_rate"]], -1), rates @ probabilities)
    assert fit.summary().probabilities["switch"][1892] == pytest.approx(probabilities[1892 - 1851], abs=0.025)

    predicted = ld.simulate(kernel, fit, data=pd.DataFrame({"year": [1890, 1970]}), seed=0)["disasters"]
    assert_mean(predicted, np.where(np.array([[1890], [1970]]) < coal.year.to_numpy(), *rates) @ probabilities)
    expected = [log_z - integrate_change_point(coal.drop(index))[0] for index in coal.index]
    np.testing.assert_allclose(ld.loo(kernel, fit).pointwise, expected, atol=0.06)
    assert_round_trip(kernel, fit, tmp_path / "coal.npz")


def test_cbpp_from_sub_models_matches_lme4(reference_data):
    cbpp = pd.read_csv(reference_data / "cbpp.csv").assign(herd=lambda frame: "herd " + frame.herd.astype(str))
    model = ld.prior(
        logit=ld.Flat(ld.real()), sd=ld.Flat(ld.positive()), b=lambda sd: ld.Normal(0, sd).expand([15])
    ) + ld.likelihood(incidence=lambda logit, b, herd, size: ld.Binomial(size, logits=logit + b[herd]))
    kernel = sum(
        model.given(rows).add_prefix(f"period{period}", shared=["sd", "b"]) for period, rows in cbpp.groupby("period")
    )
    estimates = ld.optimize(ld.marginalize(kernel, "b")).params
    logits = np.array([estimates[f"period{period}_logit"] for period in range(1, 5)])
    np.testing.assert_allclose(
        [logits[0], *logits[1:] - logits[0]], [-1.39923, -0.99140, -1.12782, -1.57947], atol=2e-5
    )
    assert estimates["sd"] == pytest.approx(0.64752, abs=2e-5)
