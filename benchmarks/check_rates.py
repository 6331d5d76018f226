"""How often `ld.check` fails correct fits, and how often it catches wrong ones: `python -m benchmarks.check_rates`.

Every fit is a default `ld.sample` with its own seed. The shift and the narrowing are applied to one parameter only.
"""

import argparse
import warnings

import jax.numpy as jnp
import numpy as np

import logdens as ld
from benchmarks.measure import format_table

SHIFT, NARROWING = 0.2, 0.85


def build_models():
    """By name: a kernel, the parameter that the faults touch, and minus its log-Jacobian, if it is constrained."""
    random = np.random.default_rng(0)
    y, x = np.array([0.2, 0.9, -0.1, 1.0, 2.1, -0.6, 0.4, 1.3]), random.normal(1, 1, size=(20, 3))
    normal = ld.likelihood(y=lambda mu, sigma: ld.Normal(mu, sigma))
    regression = ld.prior(beta=ld.Normal(0, 5).expand([3]), sigma=ld.HalfNormal(5))
    regression += ld.likelihood(y=lambda beta, sigma, x: ld.Normal(x @ beta, sigma))
    coin = ld.prior(p=ld.Beta(1, 1)) + ld.likelihood(heads=lambda p: ld.Binomial(10, p))
    closure = ld.prior(theta=ld.StudentT(3.0)) + ld.likelihood(y=lambda theta: ld.Normal(theta, 1))
    counts = ld.prior(rate=ld.Exponential(1)) + ld.likelihood(y=lambda rate: ld.Poisson(rate))

    def log_scale(sigma):
        return -jnp.log(sigma)

    return {
        "closure duration": (closure.given(y=y[:4]), "theta", None),
        "coin, 7 of 10": (coin.given(heads=7), "p", lambda p: -jnp.log(p) - jnp.log1p(-p)),
        "Poisson rate, 3 events": (counts.given(y=[1, 0, 2]), "rate", lambda rate: -jnp.log(rate)),
        "mean and scale, 8 rows": (
            (ld.prior(mu=ld.Normal(0, 10), sigma=ld.HalfCauchy(5)) + normal).given(y=y),
            "sigma",
            log_scale,
        ),
        "regression, 20 x 3": (regression.given(x=x, y=x.sum(1) + random.normal(size=20)), "sigma", log_scale),
        "half-Cauchy, no moments": (ld.prior(sigma=ld.HalfCauchy(1)), "sigma", log_scale),
    }


def perturb_draws(fit, name, posterior):
    """The draws with one parameter shifted, and narrowed. Without moments, the quartiles give its centre and spread."""
    centre, spread = posterior.mean[name], posterior.sd[name]
    if np.isnan(spread):
        low, centre, high = posterior.marginal(name).quantile([0.25, 0.5, 0.75])
        spread = (high - low) / 1.349
    return {**fit, name: fit[name] + SHIFT * spread}, {**fit, name: centre + NARROWING * (fit[name] - centre)}


def run_check(kernel, draws, reference=None):
    """1 for a failed check, 0 for a pass, and NaN where it refused to judge."""
    try:
        return float(not ld.check(kernel, draws, reference).passed)
    except ld.DataError:
        return np.nan


def collect_verdicts(kernel, name, without_jacobian, fits, wrong_fits):
    """Verdicts on correct fits, against quadrature and against each other, and on the three faults."""
    posterior = ld.normalize(kernel, 1e-3)
    verdicts = {key: [] for key in ("correct", "pairs", "Jacobian", "shift", "narrow")}
    wrong_kernel = kernel + ld.log_prior(without_jacobian, name="fault") if without_jacobian else None
    previous = ld.sample(kernel, seed=fits, progress=False)
    for seed in range(fits):
        fit = ld.sample(kernel, seed=seed, progress=False)
        verdicts["correct"].append(run_check(kernel, fit))
        verdicts["pairs"].append(run_check(kernel, fit, previous))
        previous = fit
        if seed < wrong_fits:
            for fault, draws in zip(("shift", "narrow"), perturb_draws(fit, name, posterior), strict=True):
                verdicts[fault].append(run_check(kernel, draws))
            if wrong_kernel is not None:
                verdicts["Jacobian"].append(run_check(kernel, ld.sample(wrong_kernel, seed=seed, progress=False)))
    return verdicts


def format_cell(verdicts):
    refused = int(np.isnan(verdicts).sum())
    return f"{np.nansum(verdicts):.0f} / {len(verdicts)}" + f" ({refused} refused)" * (refused > 0) if verdicts else "-"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--fits", type=int, default=300, help="correct fits of each model")
    parser.add_argument("--wrong-fits", type=int, default=100, help="fits with each fault")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore", ld.LogdensWarning)
    rows = [
        [title, *map(format_cell, collect_verdicts(*case, arguments.fits, arguments.wrong_fits).values())]
        for title, case in build_models().items()
    ]
    header = ["Model", "False alarms", "The same, against another fit", "Jacobian dropped", "0.2 sd off", "15% narrow"]
    print(format_table(header, rows))


if __name__ == "__main__":
    main()
