"""How much does the prior's scale matter? The scale is data, so the sweep compiles once."""

import time

import numpy as np

import logdens as ld

model = ld.prior(theta=lambda scale: ld.StudentT(3.0, 0.0, scale)) + ld.likelihood(
    y=lambda theta: ld.Normal(theta, 1.0)
)
model = model.given(y=[0.2, 0.9, -0.1, 1.0])
null = model.given(scale=1.0).fix(theta=0.0)()

print(f"{'scale':>6}{'mean':>8}{'sd':>8}{'P(theta > 0)':>14}{'Bayes factor':>14}{'seconds':>9}")
for scale in (0.1, 0.3, 1.0, 3.0, 10.0, 30.0):
    start = time.perf_counter()
    kernel = model.given(scale=scale)
    theta, factor = ld.sample(kernel, seed=0)["theta"], np.exp(ld.normalize(kernel).log_z - null)
    seconds = time.perf_counter() - start
    print(f"{scale:6}{theta.mean():8.2f}{theta.std():8.2f}{np.mean(theta > 0):14.2f}{factor:14.3f}{seconds:9.3f}")
print("\nThe posterior settles as the prior widens; the Bayes factor against theta = 0 never does.")
