"""Centred eight schools: plain NUTS misses the neck of the funnel, and quadrature shows it.

`ld.check` integrates the school effects out, so quadrature can test any sampler's draws. `ld.sample` integrates them
out too, and has no divergences.
"""

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.infer import MCMC, NUTS

import logdens as ld

EFFECTS = np.array([28.0, 8, -3, 7, -1, 1, 18, 12])
ERRORS = np.array([15.0, 10, 16, 11, 9, 11, 10, 18])


def numpyro_model():
    mu, tau = numpyro.sample("mu", dist.Normal(0, 5)), numpyro.sample("tau", dist.HalfCauchy(5))
    theta = numpyro.sample("theta", dist.Normal(mu, tau).expand([8]))
    numpyro.sample("y", dist.Normal(theta, ERRORS), obs=EFFECTS)


centred = (
    ld.prior(mu=ld.Normal(0, 5), tau=ld.HalfCauchy(5), theta=lambda mu, tau: ld.Normal(mu, tau).expand([8]))
    + ld.likelihood(y=lambda theta, se: ld.Normal(theta, se))
).given(y=EFFECTS, se=ERRORS)
print(centred)

mcmc = MCMC(
    NUTS(numpyro_model), num_warmup=1000, num_samples=2000, num_chains=4, chain_method="vectorized", progress_bar=False
)
mcmc.run(jax.random.key(0))
print(f"\nNumPyro's NUTS on the centred model: {mcmc.get_extra_fields()['diverging'].sum()} divergences")
numpyro_check = ld.check(centred, mcmc.get_samples(group_by_chain=True))
print(numpyro_check)

fit = ld.sample(centred, seed=0)
print(f"\nlogdens on the same model: {fit.stats['diverging'].sum()} divergences")
logdens_check = ld.check(centred, fit)
print(logdens_check)
print(f"\nThe fit holds exact draws of the school effects too.\n{fit.summary()}")

assert logdens_check.passed and not numpyro_check.passed
