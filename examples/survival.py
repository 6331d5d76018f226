"""Weibull survival times, censored at each patient's last visit: does the treatment prolong them?"""

import jax.numpy as jnp
import numpy as np

import logdens as ld

# Simulated data: the treatment multiplies survival times by exp(0.5).
rng = np.random.default_rng(2)
treated = rng.random(200) < 0.5
last_visit = rng.uniform(6, 24, 200)
months = np.minimum(np.exp(2.3 + 0.5 * treated) * rng.weibull(1.5, 200), last_visit)


def build_survival_distribution(baseline, effect, shape, treated, last_visit):
    # A time that equals its bound is scored by the probability of surviving beyond it.
    return ld.Censored(ld.Weibull(jnp.exp(baseline + effect * treated), shape), high=last_visit)


model = ld.prior(baseline=ld.Normal(2, 2), effect=ld.Normal(0, 1), shape=ld.LogNormal(0, 0.5))
kernel = (model + ld.likelihood(months=build_survival_distribution)).given(
    months=months, treated=treated, last_visit=last_visit
)

fit = ld.sample(kernel, seed=0)
print(f"{np.sum(months == last_visit)} of {len(months)} times are censored.")
print(fit.summary(), ld.check(kernel, fit), ld.compare({"effect": kernel, "none": kernel.fix(effect=0.0)}), sep="\n\n")
