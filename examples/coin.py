"""A coin lands heads 7 times in 10. Three priors, and three routes to each posterior."""

import logdens as ld

HEADS, TOSSES = 7, 10
PRIORS = {"flat": ld.Beta(1, 1), "fair-minded": ld.Beta(5, 5), "sceptical": ld.Beta(50, 50)}

likelihood = ld.likelihood(heads=lambda p, tosses: ld.Binomial(tosses, p)).given(heads=HEADS, tosses=TOSSES)

# Under a flat prior the mode is the maximum-likelihood value.
best = ld.optimize(ld.prior(p=PRIORS["flat"]) + likelihood)
print(f"{HEADS} heads in {TOSSES} tosses; maximum likelihood: p = {best.params['p']:.4f}\n")

print(f"{'prior':<13}{'route':<13}{'mean':>8}{'sd':>8}{'log Z':>15}")
for name, prior in PRIORS.items():
    kernel = ld.prior(p=prior) + likelihood
    closed, quadrature, fit = ld.conjugate(kernel), ld.normalize(kernel), ld.sample(kernel, seed=0)
    beta = closed.posterior["p"]
    print(f"{name:<13}{'closed form':<13}{beta.mean:8.4f}{beta.variance**0.5:8.4f}{closed.log_z:15.10f}")
    print(f"{'':<13}{'quadrature':<13}{quadrature.mean['p']:8.4f}{quadrature.sd['p']:8.4f}{quadrature.log_z:15.10f}")
    print(f"{'':<13}{'NUTS':<13}{fit['p'].mean():8.4f}{fit['p'].std():8.4f}")
