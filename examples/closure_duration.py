"""Is a stop's closure longer in one context than in another? Four speakers' contrasts, under a Student-t prior."""

import jax.numpy as jnp
import numpy as np

import logdens as ld

# The kernel as one would write it on paper, with every constant dropped.
kappa = ld.log_prior(lambda theta: -2 * jnp.log1p(theta**2 / 3), theta=ld.real()) + ld.log_likelihood(
    lambda theta: -2 * (theta - 0.5) ** 2
)
print(f"kappa(0.5) / kappa(0) = {np.exp(kappa.log_ratio({'theta': 0.5}, {'theta': 0.0})):.10f}")
print(f"Z of kappa            = {np.exp(ld.normalize(kappa).log_z):.10f}\n")

# The same posterior from distributions, whose constants make Z the marginal likelihood.
model = ld.prior(theta=ld.StudentT(3.0)) + ld.likelihood(y=lambda theta: ld.Normal(theta, 1.0))
kernel = model.given(y=[0.2, 0.9, -0.1, 1.0])
exact = ld.normalize(kernel)
fit = ld.sample(kernel, seed=0)
check = ld.check(kernel, fit)

print(kernel, exact, fit.summary(), check, sep="\n\n")
print(f"\nP(theta > 0) = {1 - exact.marginal('theta').cdf(0.0):.6f}")
