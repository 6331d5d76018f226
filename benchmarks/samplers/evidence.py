"""Other estimators of log Z: BlackJAX's tempered SMC and nested sampler, and nautilus.

Each builder takes a kernel and returns a function from a seed to an estimate and its stated error, or 0 if it states
none. All use logdens's own log-densities, and need JAX's 64-bit mode.
"""

import jax
import jax.numpy as jnp
import numpy as np
from scipy import stats

from logdens.model.lowering import lower_factored_density
from logdens.optimization.starting_points import draw_exact_prior


def build_blackjax_smc(kernel, particle_count=1000, target_ess=0.7, move_count=3, step_count=4, target_accept=0.85):
    """Adaptive tempered SMC in one compiled loop. HMC's diagonal metric and step size are retuned at each stage."""
    import blackjax
    from blackjax.smc import extend_params, resampling

    density = lower_factored_density(kernel.model)

    def take_step(carry):
        key, state, step_size, log_z = carry
        key, step_key = jax.random.split(key)
        parameters = extend_params({"step_size": step_size, "inverse_mass_matrix": state.particles.var(0)})
        algorithm = blackjax.adaptive_tempered_smc(
            density.compute_log_prior,
            density.compute_log_likelihood,
            lambda *args, **options: blackjax.hmc.build_kernel()(*args, **options, num_integration_steps=step_count),
            blackjax.hmc.init,
            parameters,
            resampling.systematic,
            target_ess,
            num_mcmc_steps=move_count,
        )
        state, info = algorithm.step(step_key, state)
        step_size *= jnp.exp(2 * (info.update_info.acceptance_rate.mean() - target_accept))
        return key, state, step_size, log_z + info.log_likelihood_increment

    @jax.jit
    def run(key, particles):
        state = blackjax.adaptive_tempered_smc.init(particles)
        carry = key, state._replace(tempering_param=jnp.zeros(())), jnp.asarray(0.4), jnp.zeros(())
        return jax.lax.while_loop(lambda carry: carry[1].tempering_param < 1, take_step, carry)[3]

    return lambda seed: (float(run(jax.random.key(seed), draw_particles(kernel, particle_count, seed))), 0.0)


def build_blackjax_nested(kernel, live_count=500, deleted_count=100):
    """Nested slice sampling, with the number of inner steps that BlackJAX recommends."""
    import blackjax

    density = lower_factored_density(kernel.model)
    algorithm = blackjax.nss(
        density.compute_log_prior, density.compute_log_likelihood, max(5, 2 * kernel.model.dim), deleted_count
    )

    def take_step(carry):
        key, step_key = jax.random.split(carry[0])
        return key, algorithm.step(step_key, carry[1])[0]

    @jax.jit
    def run(key, particles):
        def is_running(carry):
            return carry[1].integrator.logZ_live - carry[1].integrator.logZ > -3

        integrator = jax.lax.while_loop(is_running, take_step, (key, algorithm.init(particles)))[1].integrator
        return jnp.logaddexp(integrator.logZ, integrator.logZ_live)

    return lambda seed: (float(run(jax.random.key(seed), draw_particles(kernel, live_count, seed))), 0.0)


def build_nautilus(kernel, timeout, live_count=500, network_count=0, batch_size=500):
    """Importance nested sampling until `timeout` seconds or an ESS of 100,000. NaN if it is still exploring then.

    These likelihoods are cheap, so training its neural networks would cost more time than it saves.
    """
    import nautilus

    density, dim = lower_factored_density(kernel.model), kernel.model.dim
    low, centre, high = np.quantile(draw_particles(kernel, 10_000, 0), [0.25, 0.5, 0.75], axis=0)
    # The unit cube maps to a normal that matches the prior, and the likelihood corrects for any difference.
    reference = stats.norm(centre, (high - low) / 1.349)
    evaluate = jax.jit(jax.vmap(lambda z: density.compute_tempered(z, 1.0)))

    def compute_log_likelihood(z):
        values = np.asarray(evaluate(np.resize(z, (batch_size, dim))))[: len(z)]
        return np.nan_to_num(values - reference.logpdf(z).sum(1), nan=-np.inf, neginf=-np.inf)

    def run(seed):
        options = {"n_live": live_count, "n_networks": network_count, "n_batch": batch_size, "vectorized": True}
        sampler = nautilus.Sampler(reference.ppf, compute_log_likelihood, dim, seed=seed, **options)
        sampler.run(n_eff=100_000, discard_exploration=True, timeout=timeout)
        has_estimate = sampler.explored and sampler.log_z is not None
        return (sampler.log_z, sampler.n_eff**-0.5) if has_estimate else (np.nan, np.nan)

    evaluate(np.zeros((batch_size, dim)))
    return run


def draw_particles(kernel, count, seed):
    return draw_exact_prior(kernel.model, count, np.random.default_rng(seed))
