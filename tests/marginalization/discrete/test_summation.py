"""Sums over discrete parameters, against the enumeration of a density that is written with NumPy and SciPy."""

import itertools
from collections import namedtuple

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from scipy import special, stats

import logdens as ld
from logdens.marginalization.marginalize import add_effect_draws
from logdens.results.evaluate import evaluate_log_likelihood

Y, COUNTS = np.array([-1.2, 0.3, 1.9, 2.4]), np.array([4, 0, 2, 1])
GROUP, LEVELS = np.array([1, 0, 1, 2]), np.array([-1.0, 0.5, 2.0])
START, TRANSITION = np.array([0.2, 0.5, 0.3]), np.array([[0.7, 0.3, 0.0], [0.1, 0.6, 0.3], [0.2, 0.2, 0.6]])
RATER, LABEL = np.repeat([0, 1], 4), np.array([2, 0, 1, 1, 0, 0, 1, 2])
SWITCH = np.array([[0.8, 0.2], [0.4, 0.6]])
UNIT = ld.prior(p=ld.Uniform(0, 1))
normal, bernoulli = stats.norm.logpdf, stats.bernoulli.logpmf

# `supports` holds the shape and the values of each discrete parameter, and `log_joint(p, **values)` the addends.
Case = namedtuple("Case", ["kernel", "supports", "log_joint"])


def score_path(z, start, transition):
    return np.log(start[z[..., 0]]).sum() + np.log(transition[z[..., :-1], z[..., 1:]]).sum()


def create_case(priors, terms, supports, log_joint, **data):
    return Case((UNIT + ld.prior(**priors) + terms).given(data), supports, log_joint)


CASES = {
    "mixture": create_case(
        {"z": lambda p: ld.Categorical(jnp.array([p / 2, p / 2, 1 - p])).expand([4])},
        ld.derived(mean=lambda z, levels: levels[z]) + ld.likelihood(y=lambda mean, p: ld.Normal(mean, 1 + p)),
        {"z": (4, range(3))},
        lambda p, z: [np.log([p / 2, p / 2, 1 - p])[z], normal(Y, LEVELS[z], 1 + p)],
        y=Y,
        levels=LEVELS,
    ),
    "change point": create_case(
        {"first": dist.DiscreteUniform(1, 3), "second": lambda first: dist.DiscreteUniform(first, 4)},
        ld.likelihood(y=lambda first, second, p, t: ld.Poisson(jnp.where((t >= first) & (t < second), p, 3.0))),
        {"first": ((), range(1, 4)), "second": ((), range(1, 5))},
        lambda p, first, second: [
            -np.log(3) + stats.randint.logpmf(second, first, 5),
            stats.poisson.logpmf(COUNTS, np.where((np.arange(4) >= first) & (np.arange(4) < second), p, 3)),
        ],
        y=COUNTS,
        t=np.arange(4),
    ),
    "occupancy": create_case(
        {"z": ld.Bernoulli(0.6).expand([4])},
        ld.likelihood(y=lambda z, p, site: ld.Bernoulli(z[site] * p).mask(site != 2)),
        {"z": (4, range(2))},
        lambda p, z: [bernoulli(z, 0.6), bernoulli([1, 0, 0], z[GROUP[:3]] * p)],
        y=[1, 0, 0, np.nan],
        site=GROUP,
    ),
    "abundance": create_case(
        {"n": lambda p: ld.Truncated(ld.Poisson(5 * p), high=6).expand([2])},
        ld.likelihood(y=lambda n, p: ld.Binomial(n, p * jnp.array([[1.0], [0.5]]))),
        {"n": (2, range(7))},
        lambda p, n: [
            stats.poisson.logpmf(n, 5 * p) - stats.poisson.logcdf(6, 5 * p),
            stats.binom.logpmf(COUNTS.reshape(2, 2), n, [[p], [p / 2]]),
        ],
        y=COUNTS.reshape(2, 2),
    ),
    "annotators": create_case(
        {"z": ld.Categorical(START).expand([3])},
        ld.likelihood(
            y=lambda z, p, item, rater: ld.Categorical(
                jnp.stack([TRANSITION, p * TRANSITION + (1 - p) / 3])[rater, z[item]]
            )
        ),
        {"z": (3, range(3))},
        lambda p, z: [
            np.log(START[z]),
            np.log(np.stack([TRANSITION, p * TRANSITION + (1 - p) / 3])[RATER, z[np.tile(GROUP, 2)], LABEL]),
        ],
        y=LABEL,
        item=np.tile(GROUP, 2),
        rater=RATER,
    ),
    "spike and slab": Case(
        ld.prior(z=ld.Bernoulli(0.3), p=lambda z: ld.Beta(1 + 9 * z, 2)),
        {"z": ((), range(2))},
        lambda p, z: [bernoulli(z, 0.3), stats.beta.logpdf(p, 1 + 9 * z, 2)],
    ),
    "nested groups": create_case(
        {"a": ld.Bernoulli(0.3).expand([3]), "b": lambda a, g, p: ld.Bernoulli(p * (1 + a[g]) / 2)},
        ld.likelihood(y=lambda a, b, g: ld.Normal(jnp.concatenate([b[:3] + a[g[:3]], a[:1]]), 1)),
        {"a": (3, range(2)), "b": (4, range(2))},
        lambda p, a, b: [
            bernoulli(a, 0.3),
            bernoulli(b, p * (1 + a[GROUP]) / 2),
            normal(Y, np.r_[b[:3] + a[GROUP[:3]], a[0]]),
        ],
        y=Y,
        g=GROUP,
    ),
    "crossed groups": create_case(
        {"a": ld.Bernoulli(0.3).expand([2]), "b": ld.Bernoulli(0.8).expand([2])},
        ld.likelihood(y=lambda a, b, p: ld.Normal(a[:, None] * p + b, 1)),
        {"a": (2, range(2)), "b": (2, range(2))},
        lambda p, a, b: [bernoulli(a, 0.3), bernoulli(b, 0.8), normal(Y.reshape(2, 2), a[:, None] * p + b)],
        y=Y.reshape(2, 2),
    ),
    "coupled features": create_case(
        {"z": ld.Bernoulli(0.4).expand([2, 3]).to_event(1)},
        ld.likelihood(y=lambda z, p, x: ld.Normal(z @ (p * x), 1)),
        {"z": ((2, 3), range(2))},
        lambda p, z: [bernoulli(z, 0.4), normal(Y[:2], z @ (p * LEVELS))],
        y=Y[:2],
        x=LEVELS,
    ),
    "hidden Markov model": create_case(
        {"z": lambda p: ld.MarkovChain(START, p * TRANSITION + (1 - p) * jnp.eye(3), 4)},
        ld.likelihood(y=lambda z, p, levels: ld.Normal(levels[z], p)),
        {"z": (4, range(3))},
        lambda p, z: [score_path(z, START, p * TRANSITION + (1 - p) * np.eye(3)), normal(Y, LEVELS[z], p)],
        y=Y,
        levels=LEVELS,
    ),
    "chains with a shared scalar": create_case(
        {"c": ld.Bernoulli(0.3), "z": ld.MarkovChain(np.array([[0.5, 0.5], [0.1, 0.9]]), SWITCH, 3)},
        ld.likelihood(y=lambda z, c, p: ld.Normal(z[:, 1:] + c * p, 1)),
        {"c": ((), range(2)), "z": ((2, 3), range(2))},
        lambda p, c, z: [
            bernoulli(c, 0.3) + score_path(z[0], [0.5, 0.5], SWITCH) + score_path(z[1], [0.1, 0.9], SWITCH),
            normal(Y.reshape(2, 2), z[:, 1:] + c * p),
        ],
        y=Y.reshape(2, 2),
    ),
    "chain that depends on a scalar": create_case(
        {"c": ld.Bernoulli(0.3), "z": lambda c: ld.MarkovChain(SWITCH[0], jnp.where(c, SWITCH, SWITCH[::-1]), 5)},
        ld.likelihood(y=lambda z, p: ld.Normal(2 * z[1:] - p * z[:-1], 1)),
        {"c": ((), range(2)), "z": (5, range(2))},
        lambda p, c, z: [
            bernoulli(c, 0.3) + score_path(z, SWITCH[0], SWITCH if c else SWITCH[::-1]),
            normal(Y, 2 * z[1:] - p * z[:-1]),
        ],
        y=Y,
    ),
    "raw sums": create_case(
        {"z": ld.Bernoulli(0.5).expand([4])},
        0.5 * ld.log_likelihood(lambda z, p, y: p * jnp.sum(z[1:] == z[:-1]) - jnp.sum((y - z) ** 2) + p),
        {"z": (4, range(2))},
        lambda p, z: [bernoulli(z, 0.5), (p * np.sum(z[1:] == z[:-1]) - np.sum((Y - z) ** 2) + p) / 2],
        y=Y,
    ),
}
FAST_CASES = ["mixture", "occupancy", "hidden Markov model"]
CASE_NAMES = [pytest.param(name, marks=() if name in FAST_CASES else pytest.mark.slow) for name in CASES]


def enumerate_joint(case, p):
    """Return every joint value of the discrete parameters, and its log-density."""
    axes = [
        [np.reshape(values, shape) for values in itertools.product(support, repeat=np.prod(shape, dtype=int))]
        for shape, support in case.supports.values()
    ]
    points = [dict(zip(case.supports, values, strict=True)) for values in itertools.product(*axes)]
    with np.errstate(divide="ignore"):
        return points, np.array([sum(map(np.sum, case.log_joint(p, **point))) for point in points])


@pytest.mark.parametrize("name", CASE_NAMES)
def test_sum_and_gradient_match_enumeration(name):
    case, step = CASES[name], 1e-5
    below, expected, above = (special.logsumexp(enumerate_joint(case, 0.6 + offset)[1]) for offset in (-step, 0, step))
    value, gradient = case.kernel.value_and_grad(p=0.6)
    assert value == pytest.approx(expected, rel=1e-12)
    assert gradient["p"] == pytest.approx((above - below) / (2 * step), rel=1e-7)


@pytest.mark.parametrize("name", CASE_NAMES)
def test_conditional_draws_match_enumeration(name):
    case, count = CASES[name], 20_000
    draws = add_effect_draws(case.kernel, {"p": np.full((1, count), 0.6)}, seed=0)
    points, log_densities = enumerate_joint(case, 0.6)
    rows = np.column_stack([draws[name].reshape(count, -1) for name in case.supports])
    assert rows.dtype.kind == "i"
    observed = np.array([(rows == np.concatenate([*map(np.ravel, point.values())])).all(1).sum() for point in points])
    assert observed.sum() == count
    tails = stats.binom(count, special.softmax(log_densities))
    assert min(tails.cdf(observed).min(), tails.sf(observed - 1).min()) > 1e-4 / len(points)


@pytest.mark.parametrize("name", ["occupancy", pytest.param("hidden Markov model", marks=pytest.mark.slow)])
def test_held_out_rows_match_enumeration(name):
    case = CASES[name]
    points, log_densities = enumerate_joint(case, 0.6)
    with np.errstate(divide="ignore"):
        priors, rows = zip(*(case.log_joint(0.6, **point) for point in points), strict=True)
    priors, rows = np.reshape(priors, (len(points), -1)).sum(1), np.array(rows)
    others = [special.logsumexp(priors + np.delete(rows, index, 1).sum(1)) for index in range(rows.shape[1])]
    actual = evaluate_log_likelihood(
        case.kernel.model, "y", add_effect_draws(case.kernel, {"p": np.full((1, 1), 0.6)}, 0)
    )
    np.testing.assert_allclose(actual[0, 0, : len(others)], special.logsumexp(log_densities) - others, rtol=1e-12)


def test_point_with_discrete_values_gives_the_joint_density():
    case, z = CASES["mixture"], np.array([0, 1, 2, 2])
    assert case.kernel.parameters == {"p": ()}
    assert case.kernel(p=0.6, z=z) == pytest.approx(np.sum(case.log_joint(0.6, z)), rel=1e-13)
    assert ld.marginalize(case.kernel, "z") is case.kernel
    assert "z: 4 sums of 3 states" in repr(case.kernel)
    with pytest.raises(ld.ModelError, match="whole numbers"):
        case.kernel(p=0.6, z=z / 2)


def test_new_index_data_are_planned_again():
    kernel = CASES["occupancy"].kernel
    expected = np.log(0.6 * 0.5**3)
    assert kernel.given(site=[0, 0, 0, 2])(p=0.5) == pytest.approx(expected, rel=1e-13)
    with pytest.raises(ld.ModelError, match="planned for other data"):
        kernel.summed.given(site=[0, 0, 0, 2])(p=0.5)


BITS = ld.prior(z=ld.Bernoulli(0.5).expand([40]))


@pytest.mark.parametrize(
    ("kernel", "message"),
    [
        (
            BITS + ld.likelihood(y=lambda z: ld.Normal(z.sum(), 1)),
            r"likelihood 'y' couples.*2\^40 terms \(1,099,511,627,776",
        ),
        (
            BITS + ld.prior(w=ld.Bernoulli(0.5).expand([30])) + ld.log_likelihood(lambda z, w, y: z[:, None] * w),
            r"in a grid.*2\^30 terms",
        ),
        (
            ld.prior(a=dist.DiscreteUniform(0, 9999), b=dist.DiscreteUniform(0, 9999))
            + ld.likelihood(y=lambda a, b: ld.Normal(a - b, 1)),
            "400,000,000 terms",
        ),
        (ld.prior(z=ld.Geometric(0.5)) + ld.likelihood(y=lambda z: ld.Normal(z, 1)), "infinite.*Truncated"),
        (
            ld.prior(z=ld.Multinomial(3, START)) + ld.likelihood(y=lambda z: ld.Normal(z[0], 1)),
            "not a range of integers",
        ),
        (
            BITS + ld.prior(a=lambda z: ld.Uniform(0, 1 + z[0])) + ld.likelihood(y=ld.Normal(0, 1)),
            "support of 'a' depends",
        ),
        (
            ld.prior(z=ld.Categorical(START).expand([4])) + ld.likelihood(y=lambda z, y: ld.Normal(y[:2][z], 1)),
            "index 2 on an axis of length 2",
        ),
    ],
    ids=["coupled", "crossed", "large table", "infinite", "counts", "varying support", "index"],
)
def test_invalid_sum_is_refused(kernel, message):
    with pytest.raises(ld.ModelError, match=message):
        kernel.given(y=Y).unconstrained()


@pytest.mark.slow
def test_argument_that_is_invalid_in_one_state_is_named():
    kernel = (UNIT + BITS + ld.likelihood(y=lambda z, p: ld.Normal(0, p * z[:4]))).given(y=Y)
    with pytest.raises(ld.ModelError, match=r"likelihood 'y', the scale must be positive.*discrete 'z'"):
        kernel.value_and_grad(p=0.5)


@pytest.mark.slow
def test_mask_that_depends_on_the_state_couples_no_rows():
    y = np.tile(Y, 20).reshape(40, 2)
    model = UNIT + BITS + ld.likelihood(y=lambda z, p: ld.Normal(p * jnp.array([1, 2]), 1).mask(z[:, None] == 1))
    expected = np.log(0.5 + 0.5 * np.exp(normal(y, [0.6, 1.2]).sum(1))).sum()
    assert model.given(y=y)(p=0.6) == pytest.approx(expected, rel=1e-13)
