"""Three samplers on Neal's funnel, judged against exact draws."""

import warnings

import blackjax
import jax
import jax.numpy as jnp
import numpy as np
from numpyro.infer import MCMC, NUTS

import logdens as ld

CHAINS, DRAWS = 4, 2000
target = ld.targets.funnel(5)
density = target.kernel.unconstrained()
starts = np.random.default_rng(0).uniform(-2, 2, (CHAINS, density.dim))
warnings.simplefilter("ignore", ld.LogdensWarning)  # The table below counts the divergences.


def run_logdens(kernel):
    fit = ld.sample(kernel, seed=0, chains=CHAINS, draws=DRAWS)
    return fit["x"], fit.stats["diverging"].sum()


@jax.enable_x64(True)
def run_numpyro():
    nuts = NUTS(potential_fn=lambda z: -density(z))
    mcmc = MCMC(nuts, num_warmup=1000, num_samples=CHAINS * DRAWS, progress_bar=False)
    mcmc.run(jax.random.key(0), init_params=starts[0])
    return np.asarray(mcmc.get_samples())[None], int(mcmc.get_extra_fields()["diverging"].sum())


@jax.enable_x64(True)
def run_random_walk(thinning=20):
    walk = blackjax.additive_step_random_walk.normal_random_walk(density, 0.5)

    def run_transition(state, key):
        state, _ = walk.step(key, state)
        return state, state.position

    def run_chain(start, keys):
        return jax.lax.scan(run_transition, walk.init(start), keys)[1][thinning * DRAWS :: thinning]

    keys = jax.random.split(jax.random.key(0), (CHAINS, 2 * thinning * DRAWS))
    return np.asarray(jax.jit(jax.vmap(run_chain))(starts, keys)), 0


# The same funnel as a hierarchy of distributions, in which logdens finds the scale and the effects.
hierarchy = ld.prior(
    log_variance=ld.Normal(0, 3), effects=lambda log_variance: ld.Normal(0, jnp.exp(log_variance / 2)).expand([4])
) + ld.derived(x=lambda log_variance, effects: jnp.append(log_variance, effects))
runs = {
    "logdens, raw term": run_logdens(target.kernel),
    "NumPyro NUTS": run_numpyro(),
    "BlackJAX random walk": run_random_walk(),
    "logdens, hierarchy": run_logdens(hierarchy),
}

exact = target.sample((CHAINS, 10 * DRAWS), seed=1)
print(f"{'sampler':<22}{'divergences':>12}{'P(x[0] < -4)':>14}  check")
print(f"{'exact':<22}{'':>12}{np.mean(exact['x'][..., 0] < -4):14.3f}")
for name, (x, divergences) in runs.items():
    try:
        status = "passed" if ld.check(target.kernel, {"x": x}, reference=exact).passed else "failed"
    except ld.DataError:
        status = "too few effective draws to tell"
    print(f"{name:<22}{divergences:12}{np.mean(x[..., 0] < -4):14.3f}  {status}")
