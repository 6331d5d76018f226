"""Hierarchical and latent models, most from posteriordb, in the form in which people first write them."""

import functools

import jax.numpy as jnp
import numpy as np

import logdens as ld
from benchmarks.data import read_posteriordb

# The data sets in posteriordb. The other models generate their data.
SOURCES = {
    "schools_centred": "eight_schools",
    "radon_slopes": "radon_mn",
    "pilots": "pilots",
    "election": "election88",
    "peregrines": "GLMM_Poisson_data",
    "lsat": "lsat_data",
    "drivers": "uk_drivers",
    "traffic": "traffic_accident_nyc",
    "motorcycle": "mcycle_gp",
}


def load_data(name):
    return {key: np.asarray(value) for key, value in read_posteriordb("data", SOURCES[name]).items()}


def build_normal_vector(loc, scale, n):
    return ld.Normal(loc, scale).expand([int(n)])


def build_schools():
    raw = load_data("schools_centred")
    model = ld.prior(mu=ld.Normal(0, 5), tau=ld.HalfCauchy(5), theta=lambda mu, tau: build_normal_vector(mu, tau, 8))
    return (model + ld.likelihood(y=lambda theta, se: ld.Normal(theta, se))).given(y=raw["y"], se=raw["sigma"])


def build_radon_slopes():
    raw = load_data("radon_slopes")
    J = raw["J"]
    model = ld.prior(
        sy=ld.HalfNormal(1), sa=ld.HalfNormal(1), sb=ld.HalfNormal(1), ma=ld.Normal(0, 10), mb=ld.Normal(0, 10)
    )
    model += ld.prior(a=lambda ma, sa: build_normal_vector(ma, sa, J), b=lambda mb, sb: build_normal_vector(mb, sb, J))
    model += ld.likelihood(y=lambda a, b, sy, g, x: ld.Normal(a[g] + x * b[g], sy))
    return model.given(y=raw["log_radon"], g=raw["county_idx"] - 1, x=raw["floor_measure"])


def build_pilots():
    raw = load_data("pilots")
    diffuse = ld.Uniform(0, 100)
    model = ld.prior(ma=ld.Normal(0, 1), mb=ld.Normal(0, 1), sa=diffuse, sb=diffuse, sy=diffuse)
    model += ld.prior(
        a=lambda ma, sa: build_normal_vector(10 * ma, sa, raw["n_groups"]),
        b=lambda mb, sb: build_normal_vector(10 * mb, sb, raw["n_scenarios"]),
    )
    model += ld.likelihood(y=lambda a, b, sy, g, h: ld.Normal(a[g] + b[h], sy))
    return model.given(y=raw["y"], g=raw["group_id"] - 1, h=raw["scenario_id"] - 1)


def build_election():
    raw = load_data("election")
    groups = {"a": "age", "b": "edu", "c": "age_edu", "d": "state", "e": "region_full"}
    n = {key: int(raw["n_" + name]) for key, name in groups.items()}
    diffuse = ld.Uniform(0, 100)
    model = ld.prior(beta=build_normal_vector(0, 100, 5), sa=diffuse, sb=diffuse, sc=diffuse, sd=diffuse, se=diffuse)
    model += ld.prior(
        a=lambda sa: build_normal_vector(0, sa, n["a"]),
        b=lambda sb: build_normal_vector(0, sb, n["b"]),
        c=lambda sc: build_normal_vector(0, sc, n["c"]),
        d=lambda sd: build_normal_vector(0, sd, n["d"]),
        e=lambda se: build_normal_vector(0, se, n["e"]),
    )
    model += ld.likelihood(
        y=lambda beta, a, b, c, d, e, X, age, edu, age_edu, state, region_full: ld.Bernoulli(
            logits=X @ beta + a[age] + b[edu] + c[age_edu] + d[state] + e[region_full]
        )
    )
    X = np.c_[np.ones(raw["N"]), raw["black"], raw["female"], raw["v_prev_full"], raw["female"] * raw["black"]]
    return model.given(y=raw["y"], X=X, **{name: raw[name] - 1 for name in groups.values()})


def build_peregrines():
    raw = load_data("peregrines")
    model = ld.prior(alpha=ld.Uniform(-20, 20), beta=ld.Uniform(-10, 10).expand([3]), sigma=ld.Uniform(0, 5))
    model += ld.prior(eps=lambda sigma: build_normal_vector(0, sigma, raw["n"]))
    model += ld.likelihood(C=lambda alpha, beta, eps, X: ld.Poisson(jnp.exp(alpha + X @ beta + eps)))
    return model.given(C=raw["C"], X=raw["year"][:, None] ** np.arange(1, 4))


def build_lsat():
    raw = load_data("lsat")
    r = np.repeat(raw["response"], np.diff(raw["culm"], prepend=0), axis=0)
    model = ld.prior(
        alpha=build_normal_vector(0, 100, 5), theta=build_normal_vector(0, 1, 1000), beta=ld.HalfNormal(100)
    )
    return (
        model + ld.likelihood(r=lambda alpha, theta, beta: ld.Bernoulli(logits=beta * theta[:, None] - alpha))
    ).given(r=r)


def build_drivers():
    raw = load_data("drivers")
    n, y = int(raw["n"]), raw["y"]
    model = ld.prior(mu=ld.Flat(ld.real(n)), season=ld.Flat(ld.real(n)), b=ld.Flat(ld.real(2)))
    model += ld.prior(s=ld.Ordered(ld.Truncated(ld.StudentT(4.0), low=0).expand([3])))
    model += ld.log_prior(lambda mu, s: ld.Normal(0, s[1]).log_prob(jnp.diff(mu)).sum(), name="level")
    model += ld.log_prior(
        lambda season, s: ld.Normal(0, s[0]).log_prob(jnp.convolve(season, jnp.ones(12), "valid")).sum(), name="cycle"
    )
    model += ld.likelihood(y=lambda mu, season, b, s, X: ld.Normal(mu + season + X @ b, s[2]))
    return model.given(y=y, X=np.c_[raw["x"], raw["w"]])


def build_traffic():
    raw = load_data("traffic")
    n, k = int(raw["N"]), float(raw["scaling_factor"])
    model = ld.prior(
        b=ld.Normal(0, 1), sigma=ld.HalfNormal(1), rho=ld.Beta(0.5, 0.5), theta=build_normal_vector(0, 1, n)
    )
    model += ld.log_prior(
        lambda phi, i, j: -0.5 * jnp.sum((phi[i] - phi[j]) ** 2) - 0.5 * (phi.sum() / (0.001 * n)) ** 2, phi=ld.real(n)
    )
    model += ld.likelihood(
        y=lambda b, sigma, rho, theta, phi, E: ld.Poisson(
            E * jnp.exp(b + sigma * (jnp.sqrt(1 - rho) * theta + jnp.sqrt(rho / k) * phi))
        )
    )
    return model.given(y=raw["y"], E=raw["E"], i=raw["node1"] - 1, j=raw["node2"] - 1)


def build_motorcycle():
    """Basis-function Gaussian processes for the mean and for the log scale: posteriordb's accel_gp."""
    raw = load_data("motorcycle")
    t = functools.partial(ld.StudentT, 3.0)

    def compute_spectrum(sd, length, w):
        return sd * (2 * np.pi) ** 0.25 * jnp.sqrt(length) * jnp.exp(-0.25 * (length * w) ** 2)

    model = ld.prior(
        a=t(-13, 36),
        c=t(0, 10),
        sd=ld.Truncated(t(0, 36), low=0).expand([2]),
        length=ld.InverseGamma(1.124909, 0.0177).expand([2]),
    )
    model += ld.prior(u=build_normal_vector(0, 1, raw["NBgp_1"]), v=build_normal_vector(0, 1, raw["NBgp_sigma_1"]))
    model += ld.likelihood(
        Y=lambda a, c, sd, length, u, v, U, V, wu, wv: ld.Normal(
            a + U @ (compute_spectrum(sd[0], length[0], wu) * u),
            jnp.exp(c + V @ (compute_spectrum(sd[1], length[1], wv) * v)),
        )
    )
    return model.given(
        Y=raw["Y"], U=raw["Xgp_1"], V=raw["Xgp_sigma_1"], wu=raw["slambda_1"][:, 0], wv=raw["slambda_sigma_1"][:, 0]
    )


def build_horseshoe():
    rng = np.random.default_rng(1)
    X = rng.normal(size=(100, 50))
    y = X[:, :4] @ [3, -2, 1, 0.5] + rng.normal(size=100)
    model = ld.prior(tau=ld.HalfCauchy(0.1), local=ld.HalfCauchy(1).expand([50]), sigma=ld.HalfNormal(2))
    model += ld.prior(beta=lambda tau, local: ld.Normal(0, tau * local))
    return (model + ld.likelihood(y=lambda beta, sigma, X: ld.Normal(X @ beta, sigma))).given(X=X, y=y)


def build_drifting_counts():
    rng, n = np.random.default_rng(2), 400
    y = rng.poisson(np.exp(1 + np.cumsum(rng.normal(0, 0.05, n))))
    model = ld.prior(step=ld.HalfNormal(0.5)) + ld.likelihood(y=lambda level: ld.Poisson(jnp.exp(level)))
    model += ld.log_prior(
        lambda level, step: ld.Normal(0, 3).log_prob(level[0]) + ld.Normal(level[:-1], step).log_prob(level[1:]).sum(),
        level=ld.real(n),
        normalized=True,
    )
    return model.given(y=y)


def build_rates():
    rng = np.random.default_rng(3)
    trials = rng.integers(5, 60, 70)
    model = ld.prior(
        mean=ld.Beta(1, 1),
        size=ld.LogNormal(3, 1.5),
        p=lambda mean, size: ld.Beta(mean * size, (1 - mean) * size).expand([70]),
    )
    return (model + ld.likelihood(y=lambda p, trials: ld.Binomial(trials, p))).given(
        y=rng.binomial(trials, rng.beta(15, 60, 70)), trials=trials
    )


def prepare_peer_data(name, kernel):
    """The data of `kernel` for `hierarchical_peers`, with the shapes of its parameters."""
    constants = {"scaling_factor": float(load_data("traffic")["scaling_factor"])} if name == "traffic" else {}
    return {key: np.asarray(value) for key, value in kernel.data.items()} | constants | {"shapes": kernel.parameters}


BUILDERS = {
    "schools_centred": build_schools,
    "radon_slopes": build_radon_slopes,
    "pilots": build_pilots,
    "election": build_election,
    "peregrines": build_peregrines,
    "lsat": build_lsat,
    "drivers": build_drivers,
    "traffic": build_traffic,
    "motorcycle": build_motorcycle,
    "horseshoe": build_horseshoe,
    "drifting_counts": build_drifting_counts,
    "rates": build_rates,
}
