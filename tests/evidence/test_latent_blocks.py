"""`normalize`, `check` and `compare` integrate latent blocks out by themselves."""

from typing import NamedTuple

import numpy as np
import pytest
from scipy import integrate, special, stats

import logdens as ld


class Hierarchy(NamedTuple):
    """A model of `y ~ N(design @ x, noise)` with `x ~ N(0, covariance)`, where x concatenates the effects in `sizes`.

    `compute_covariances` maps the positive hyperparameters in `priors` to `covariance` and `noise`.
    """

    kernel: ld.Kernel
    y: np.ndarray
    design: np.ndarray
    sizes: dict
    priors: dict
    compute_covariances: object

    def compute_log_marginal(self, logs):
        """The log-density of the data and of the logs of the hyperparameters, which are shaped `(n, len(priors))`."""
        covariance, noise = self.compute_covariances(*np.exp(logs).T[..., None, None])
        total = self.design @ covariance @ self.design.T + noise
        distance = np.linalg.solve(total, self.y) @ self.y
        log_prior = sum(prior.logpdf(np.exp(x)) + x for prior, x in zip(self.priors.values(), logs.T, strict=True))
        return log_prior - (distance + np.linalg.slogdet(2 * np.pi * total)[1]) / 2

    def draw_posterior(self, grid, log_weights):
        """Independent draws: hyperparameters from the cells of a fine `grid`, and effects by Matheron's rule."""
        rng, width = np.random.default_rng(1), np.diff(np.unique(grid[:, 0]))[0]
        logs = grid[rng.choice(len(grid), 2000, p=special.softmax(log_weights))]
        scales = np.exp(logs + width * rng.uniform(-0.5, 0.5, logs.shape))
        covariance, noise = self.compute_covariances(*scales.T[..., None, None])
        x, errors = (
            np.linalg.cholesky(each) @ rng.normal(size=(2000, each.shape[-1], 1)) for each in (covariance, noise)
        )
        residuals = self.y[:, None] - self.design @ x - errors
        x += covariance @ self.design.T @ np.linalg.solve(self.design @ covariance @ self.design.T + noise, residuals)
        effects = np.split(x[..., 0], np.cumsum(list(self.sizes.values()))[:-1], axis=1)
        draws = dict(zip([*self.priors, *self.sizes], [*scales.T, *effects], strict=True))
        return {name: value.reshape(2, 1000, *self.kernel.parameters[name]) for name, value in draws.items()}


def build_schools():
    y, se = np.array([28.0, 8, -3, 7, -1, 1, 18, 12]), np.array([15.0, 10, 16, 11, 9, 11, 10, 18])
    model = ld.prior(mu=ld.Normal(0, 5), tau=ld.HalfCauchy(5), theta=lambda mu, tau: ld.Normal(mu, tau).expand([8]))
    kernel = (model + ld.likelihood(y=lambda theta, se: ld.Normal(theta, se))).given(y=y, se=se)
    covariances = lambda tau: (25 + tau**2 * np.diag(np.arange(9) > 0), np.diag(se**2))  # noqa: E731
    return Hierarchy(kernel, y, np.eye(9)[1:], {"mu": 1, "theta": 8}, {"tau": stats.halfcauchy(0, 5)}, covariances)


def build_crossed():
    g, h = np.arange(27) % 9, np.arange(27) % 5
    y = np.random.default_rng(2).normal(np.sin(g) + np.cos(2 * h), 0.5)
    model = ld.prior(sa=ld.HalfNormal(1), sb=ld.HalfNormal(1))
    model += ld.prior(a=lambda sa: ld.Normal(0, sa).expand([9]), b=lambda sb: ld.Normal(0, sb).expand([5]))
    kernel = (model + ld.likelihood(y=lambda a, b, g, h: ld.Normal(a[g] + b[h], 0.5))).given(y=y, g=g, h=h)

    def compute_covariances(sa, sb):
        return np.where(np.arange(14) < 9, sa, sb) ** 2 * np.eye(14), np.eye(27) / 4

    design, priors = np.hstack([np.eye(9)[g], np.eye(5)[h]]), {"sa": stats.halfnorm(), "sb": stats.halfnorm()}
    return Hierarchy(kernel, y, design, {"a": 9, "b": 5}, priors, compute_covariances)


def build_local_level():
    rng, time = np.random.default_rng(3), np.arange(30)
    y = rng.normal(rng.normal(0, 0.3, 30).cumsum(), 0.5)

    def score_level(level, step):
        return ld.Normal(0, 3).log_prob(level[0]) + ld.Normal(level[:-1], step).log_prob(level[1:]).sum()

    model = ld.prior(step=ld.HalfNormal(1), sigma=ld.HalfNormal(1))
    model += ld.log_prior(score_level, level=ld.real(30), normalized=True)
    kernel = (model + ld.likelihood(y=lambda level, sigma: ld.Normal(level, sigma))).given(y=y)

    def compute_covariances(step, sigma):
        return 9 + step**2 * np.minimum.outer(time, time), sigma**2 * np.eye(30)

    priors = {"step": stats.halfnorm(), "sigma": stats.halfnorm()}
    return Hierarchy(kernel, y, np.eye(30), {"level": 30}, priors, compute_covariances)


def build_local_level_with_known_noise():
    model = build_local_level()
    return model._replace(
        kernel=model.kernel.fix(sigma=0.5),
        priors={"step": stats.halfnorm()},
        compute_covariances=lambda step: model.compute_covariances(step, 0.5),
    )


@pytest.mark.parametrize(
    "build",
    [
        pytest.param(build_schools, marks=pytest.mark.slow),
        pytest.param(build_crossed, marks=pytest.mark.slow),
        pytest.param(build_local_level, marks=pytest.mark.slow),
        build_local_level_with_known_noise,
    ],
)
def test_log_z_moments_and_check_match_closed_form(build):
    model = build()
    dim, (first, *_), (*_, effect) = len(model.priors), model.priors, model.sizes
    axis = np.arange(-20, 10 if dim == 1 else 2, 0.1)
    grid = np.stack(np.meshgrid(*[axis] * dim), -1).reshape(-1, dim)
    grid = grid[grid.max(1) > (-3 if dim > 1 else -np.inf)]  # Both scales cannot be small.
    log_weights = model.compute_log_marginal(grid) + dim * np.log(0.1)
    posterior = ld.normalize(model.kernel)
    assert posterior.kernel is model.kernel
    grid_error = 1e-7  # The grid omits scales below exp(-20).
    assert abs(posterior.log_z - special.logsumexp(log_weights)) <= posterior.error + grid_error
    mean = special.softmax(log_weights) @ np.exp(grid[:, 0])
    assert abs(posterior.mean[first] - mean) <= posterior.mean_error[first] + grid_error
    assert f"{effect!r}." in repr(posterior)
    for read in (posterior.mean.__getitem__, posterior.marginal):
        with pytest.raises(ld.ModelError, match=f"{effect!r} is integrated out"):
            read(effect)

    draws = model.draw_posterior(grid, log_weights)
    result = ld.check(model.kernel, draws, posterior)
    assert result.passed and f"{effect!r}." in result.notes[0]
    assert not ld.check(model.kernel, draws | {first: 1.3 * draws[first]}, posterior).passed
    shifted = draws[effect] + 0.3 * draws[effect].std((0, 1)) * (np.arange(model.sizes[effect]) == 3)
    failed = ld.check(model.kernel, draws | {effect: shifted}, posterior)
    assert not failed.passed and failed.worst.quantity == f"{effect}[3]"


@pytest.mark.slow
def test_compare_integrates_non_centred_binomial_effects():
    successes = np.random.default_rng(4).binomial(10, special.expit(np.linspace(-2, 2, 16)))
    model = ld.prior(sd=ld.HalfNormal(2), z=ld.Normal(0, 1).expand([16]))
    model += ld.likelihood(y=lambda sd, z: ld.Binomial(10, logits=sd * z))
    pooled = ld.prior(p=ld.Beta(1, 1)) + ld.likelihood(y=lambda p: ld.Binomial(10, p))
    z = np.linspace(-9, 9, 2001)[:, None]

    def compute_density(sd):
        rows = integrate.trapezoid(stats.binom.pmf(successes, 10, special.expit(sd * z)) * stats.norm.pdf(z), z, axis=0)
        return rows.prod() * stats.halfnorm.pdf(sd, 0, 2)

    comparison = ld.compare({"varying": model.given(y=successes), "pooled": pooled.given(y=successes)})
    expected = np.log(integrate.quad(compute_density, 0, 15, epsabs=0)[0])
    assert comparison.log_z["varying"] == pytest.approx(expected, abs=1e-6)


def test_coupled_non_normal_effects_are_refused():
    model = ld.prior(sd=ld.HalfNormal(1), z=ld.Normal(0, 1).expand([20]))
    model += ld.likelihood(y=lambda sd, z: ld.Bernoulli(logits=sd * z.cumsum()))
    with pytest.raises(ld.NormalizationError, match=r"at most 14 parameters.*bridge"):
        ld.normalize(model.given(y=np.arange(20) % 2))
