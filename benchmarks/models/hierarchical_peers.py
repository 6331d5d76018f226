"""The hierarchical models for the peers, written once for NumPyro and PyMC, in each of their forms.

A model takes a `ModelWriter` and the data by name. Its parameters have the names and shapes of the logdens model.
"""

from collections.abc import Callable
from dataclasses import dataclass
from types import ModuleType

import numpy as np

PUBLISHED, NON_CENTRED, MARGINALIZED = "published", "non-centred", "marginalized"
# An expert's forms come first. The models that are published in an expert's form have no other.
_SPECIAL_FORMS = dict.fromkeys(("lsat", "traffic", "motorcycle"), (PUBLISHED,)) | {
    "schools_centred": (MARGINALIZED, NON_CENTRED, PUBLISHED),
    "rates": (MARGINALIZED, PUBLISHED),
}


def list_forms(model: str) -> tuple[str, ...]:
    return _SPECIAL_FORMS.get(model, (NON_CENTRED, PUBLISHED))


@dataclass
class ModelWriter:
    """Adds terms to a model of one library, whose array namespace is `xp`. Families have NumPyro's arguments."""

    xp: ModuleType
    form: str
    shapes: dict[str, tuple[int, ...]]

    def add_variable(self, name: str, family: str, arguments: tuple, shape: tuple[int, ...]):
        raise NotImplementedError

    def add_likelihood(self, y, family: str, *arguments) -> None:
        raise NotImplementedError

    def add_factor(self, name: str, log_density) -> None:
        raise NotImplementedError

    def record_value(self, name: str, value):
        raise NotImplementedError

    def scan_autoregression(self, coefficient, innovations):
        """The series with `x[t] = coefficient * x[t - 1] + innovations[t]`, from zero."""
        raise NotImplementedError

    def add_prior(self, name: str, family: str, *arguments):
        return self.add_variable(name, family, arguments, self.shapes[name])

    def add_noise(self, name: str, family: str = "Normal", *arguments):
        """The standard variable from which the parameter `name` is computed."""
        return self.add_variable(f"{name}_raw", family, (*arguments, 0.0, 1.0), self.shapes[name])

    def add_effects(self, name: str, loc, scale, family: str = "Normal", *arguments):
        if self.form == PUBLISHED:
            return self.add_prior(name, family, *arguments, loc, scale)
        return self.record_value(name, loc + scale * self.add_noise(name, family, *arguments))

    def add_normal_factor(self, name: str, residuals, scale) -> None:
        self.add_factor(name, -((residuals / scale) ** 2 / 2 + self.xp.log(scale)).sum())


def schools_centred(m, y, se):
    mu, tau = m.add_prior("mu", "Normal", 0, 5), m.add_prior("tau", "HalfCauchy", 5)
    if m.form == MARGINALIZED:
        m.add_likelihood(y, "Normal", mu, m.xp.sqrt(tau**2 + se**2))
    else:
        m.add_likelihood(y, "Normal", m.add_effects("theta", mu, tau), se)


def radon_slopes(m, y, g, x):
    sy, sa, sb = (m.add_prior(name, "HalfNormal", 1) for name in ("sy", "sa", "sb"))
    a = m.add_effects("a", m.add_prior("ma", "Normal", 0, 10), sa)
    b = m.add_effects("b", m.add_prior("mb", "Normal", 0, 10), sb)
    m.add_likelihood(y, "Normal", a[g] + x * b[g], sy)


def pilots(m, y, g, h):
    sy, sa, sb = (m.add_prior(name, "Uniform", 0, 100) for name in ("sy", "sa", "sb"))
    a = m.add_effects("a", 10 * m.add_prior("ma", "Normal", 0, 1), sa)
    b = m.add_effects("b", 10 * m.add_prior("mb", "Normal", 0, 1), sb)
    m.add_likelihood(y, "Normal", a[g] + b[h], sy)


def election(m, y, X, age, edu, age_edu, state, region_full):
    logits = X @ m.add_prior("beta", "Normal", 0, 100)
    for name, index in zip("abcde", (age, edu, age_edu, state, region_full), strict=True):
        logits += m.add_effects(name, 0, m.add_prior(f"s{name}", "Uniform", 0, 100))[index]
    m.add_likelihood(y, "BernoulliLogits", logits)


def peregrines(m, C, X):
    trend = m.add_prior("alpha", "Uniform", -20, 20) + X @ m.add_prior("beta", "Uniform", -10, 10)
    m.add_likelihood(C, "Poisson", m.xp.exp(trend + m.add_effects("eps", 0, m.add_prior("sigma", "Uniform", 0, 5))))


def lsat(m, r):
    ability = m.add_prior("beta", "HalfNormal", 100) * m.add_prior("theta", "Normal", 0, 1)
    m.add_likelihood(r, "BernoulliLogits", ability[:, None] - m.add_prior("alpha", "Normal", 0, 100))


def drivers(m, y, X):
    xp, count = m.xp, len(y)
    s = m.record_value("s", xp.cumsum(m.add_variable("s_steps", "HalfFlat", (), (3,))))
    m.add_factor("scales", -2.5 * xp.log1p(s**2 / 4).sum())
    if m.form == PUBLISHED:
        mu, season = m.add_prior("mu", "Flat"), m.add_prior("season", "Flat")
        totals = xp.cumsum(xp.concatenate([xp.zeros(1), season]))
        m.add_normal_factor("level", mu[1:] - mu[:-1], s[1])
        m.add_normal_factor("cycle", totals[12:] - totals[:-12], s[0])
    else:
        steps, shocks = (m.add_variable(f"z{lag}", "Normal", (0, 1), (count - lag,)) for lag in (1, 11))
        first = m.add_variable("first", "Flat", (), (12,))
        mu = m.record_value("mu", xp.cumsum(xp.concatenate([first[:1], s[1] * steps])))
        # Differences of the moving sums are differences at lag 12, which a sum down each month's column inverts.
        sums = xp.concatenate([xp.cumsum(first[1:]), s[0] * shocks])
        differences = xp.concatenate([sums[:1], sums[1:] - sums[:-1]])
        season = m.record_value("season", xp.cumsum(differences.reshape((count // 12, 12)), axis=0).ravel())
    m.add_likelihood(y, "Normal", mu + season + X @ m.add_prior("b", "Flat"), s[2])


def traffic(m, y, E, i, j, scaling_factor):
    xp, phi, rho = m.xp, m.add_prior("phi", "Flat"), m.add_prior("rho", "Beta", 0.5, 0.5)
    m.add_factor("neighbours", -(((phi[i] - phi[j]) ** 2).sum() + (phi.sum() / (0.001 * len(y))) ** 2) / 2)
    noise = xp.sqrt(1 - rho) * m.add_prior("theta", "Normal", 0, 1) + xp.sqrt(rho / scaling_factor) * phi
    log_risk = m.add_prior("b", "Normal", 0, 1) + m.add_prior("sigma", "HalfNormal", 1) * noise
    m.add_likelihood(y, "Poisson", E * xp.exp(log_risk))


def motorcycle(m, Y, U, V, wu, wv):
    xp, sd, length = m.xp, m.add_prior("sd", "HalfFlat"), m.add_prior("length", "InverseGamma", 1.124909, 0.0177)
    m.add_factor("scales", -2 * xp.log1p((sd / 36) ** 2 / 3).sum())

    def add_weights(name, index, w):
        spectrum = sd[index] * (2 * np.pi) ** 0.25 * xp.sqrt(length[index]) * xp.exp(-0.25 * (length[index] * w) ** 2)
        return spectrum * m.add_prior(name, "Normal", 0, 1)

    mean = m.add_prior("a", "StudentT", 3, -13, 36) + U @ add_weights("u", 0, wu)
    m.add_likelihood(Y, "Normal", mean, xp.exp(m.add_prior("c", "StudentT", 3, 0, 10) + V @ add_weights("v", 1, wv)))


def horseshoe(m, X, y):
    beta = m.add_effects("beta", 0, m.add_prior("tau", "HalfCauchy", 0.1) * m.add_prior("local", "HalfCauchy", 1))
    m.add_likelihood(y, "Normal", X @ beta, m.add_prior("sigma", "HalfNormal", 2))


def drifting_counts(m, y):
    xp, step = m.xp, m.add_prior("step", "HalfNormal", 0.5)
    if m.form == PUBLISHED:
        level = m.add_prior("level", "Flat")
        m.add_factor("start", -((level[0] / 3) ** 2) / 2)
        m.add_normal_factor("walk", level[1:] - level[:-1], step)
    else:
        noise = m.add_noise("level")
        level = m.record_value("level", xp.cumsum(xp.concatenate([3 * noise[:1], step * noise[1:]])))
    m.add_likelihood(y, "Poisson", xp.exp(level))


def rates(m, y, trials):
    mean, size = m.add_prior("mean", "Beta", 1, 1), m.add_prior("size", "LogNormal", 3, 1.5)
    if m.form == MARGINALIZED:
        m.add_likelihood(y, "BetaBinomial", mean * size, (1 - mean) * size, trials)
    else:
        m.add_likelihood(y, "Binomial", trials, m.add_prior("p", "Beta", mean * size, (1 - mean) * size))


def classrooms(m, y, x, room, school):
    a = m.add_effects("a", m.add_prior("mu", "Normal", 0, 5), m.add_prior("sa", "HalfNormal", 1))
    b = m.add_effects("b", a[school], m.add_prior("sb", "HalfNormal", 1))
    m.add_likelihood(y, "Normal", b[room] + m.add_prior("beta", "Normal", 0, 5) * x, m.add_prior("sy", "HalfNormal", 2))


def correlated_slopes(m, y, group, x):
    xp, rho = m.xp, m.add_prior("rho", "Uniform", -1, 1)
    mu, sd, rest = m.add_prior("mu", "Normal", 0, 2), m.add_prior("sd", "HalfNormal", 1), m.xp.sqrt(1 - rho**2)
    if m.form == PUBLISHED:
        effects = m.add_prior("effects", "Flat")
        offsets = effects - mu
        m.add_normal_factor("intercepts", offsets[:, 0], sd[0])
        m.add_normal_factor("slopes", offsets[:, 1] - rho * sd[1] / sd[0] * offsets[:, 0], rest * sd[1])
    else:
        z = m.add_noise("effects")
        effects = m.record_value("effects", mu + sd * xp.stack([z[:, 0], rho * z[:, 0] + rest * z[:, 1]], axis=1))
    m.add_likelihood(y, "BernoulliLogits", effects[:, 0][group] + effects[:, 1][group] * x)


def robust_studies(m, y, se):
    mu, tau = m.add_prior("mu", "Normal", 0, 2), m.add_prior("tau", "HalfNormal", 1)
    m.add_likelihood(y, "Normal", m.add_effects("theta", mu, tau, "StudentT", 4), se)


def crossed_counts(m, y, site, observer):
    a, b = (m.add_effects(name, 0, m.add_prior(f"s{name}", "Exponential", 1)) for name in "ab")
    m.add_likelihood(y, "Poisson", m.xp.exp(m.add_prior("mu", "Normal", 0, 2) + a[site] + b[observer]))


def volatility(m, y):
    xp, mu, phi = m.xp, m.add_prior("mu", "Normal", 0, 5), m.add_prior("phi", "Beta", 20, 2)
    sigma = m.add_prior("sigma", "HalfNormal", 1)
    stationary_sd = sigma / xp.sqrt(1 - phi**2)
    if m.form == PUBLISHED:
        h = m.add_prior("h", "Flat")
        m.add_normal_factor("start", h[:1] - mu, stationary_sd)
        m.add_normal_factor("steps", h[1:] - mu - phi * (h[:-1] - mu), sigma)
    else:
        z = m.add_noise("h")
        h = m.record_value("h", mu + m.scan_autoregression(phi, xp.concatenate([stationary_sd * z[:1], sigma * z[1:]])))
    m.add_likelihood(y, "Normal", 0, xp.exp(h / 2))


def write_model(create_writer: Callable[..., ModelWriter], model: str, form: str, shapes: dict, **data) -> None:
    globals()[model](create_writer(form=form, shapes=shapes), **data)


def draw_marginalized_effects(model: str, draws: dict, y, se=None, trials=None, **_) -> dict[str, np.ndarray]:
    """Exact draws of the effects that the marginalized form of `model` leaves out."""
    rng, values = np.random.default_rng(0), {name: value[..., None] for name, value in draws.items()}
    if model == "rates":
        mean, size = values["mean"], values["size"]
        return {"p": rng.beta(mean * size + y, (1 - mean) * size + trials - y)}
    weight = values["tau"] ** 2 / (values["tau"] ** 2 + se**2)
    return {"theta": rng.normal(weight * y + (1 - weight) * values["mu"], np.sqrt(weight) * se)}
