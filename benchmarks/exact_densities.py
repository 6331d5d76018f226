"""Textbook log-densities in mpmath, and random test cases for the families.

A case has the layout of `tests/distributions/density-cases.jsonl`.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import mpmath as mp
import numpy as np
from mpmath import exp, log, loggamma, mpf
from numpy.typing import ArrayLike, DTypeLike

import logdens as ld

# An argument of a reference formula.
Real = mpf | float
Nested = Real | list[Real] | list[list[Real]]
Arguments = dict[str, jax.Array]
Case = dict[str, Any]

DIGITS = 80
STEP = mpf(10) ** -25
INTEGER_ARGUMENTS = ("total_count", "dimension")


def log_beta(a: Real, b: Real) -> Real:
    return loggamma(a) + loggamma(b) - loggamma(a + b)


def log_choose(n: Real, k: Real) -> Real:
    return loggamma(n + 1) - loggamma(k + 1) - loggamma(n - k + 1)


def sigmoid(z: Real) -> Real:
    return 1 / (1 + exp(-z))


def binomial_log_density(k: Real, n: Real, p: Real, q: Real) -> Real:
    return log_choose(n, k) + k * log(p) + (n - k) * log(q)


def compute_gamma_tails(a: Real, x: Real) -> tuple[Real, Real]:
    lower = x < a
    tail = mp.gammainc(a, *((0, x) if lower else (x, mp.inf)), regularized=True)
    return (tail, 1 - tail) if lower else (1 - tail, tail)


def compute_beta_tails(a: Real, b: Real, x: Real, y: Real) -> tuple[Real, Real]:
    if x * b > y * a:
        return compute_beta_tails(b, a, y, x)[::-1]
    tail = exp(a * log(x) + b * log(y) - log_beta(a, b)) / a * mp.hyp2f1(a + b, 1, a + 1, x, maxterms=10**6)
    return tail, 1 - tail


def complete_symmetric_tails(z: Real, small: Real) -> tuple[Real, Real]:
    return (small, 1 - small) if z < 0 else (1 - small, small)


def compute_t_tails(x: Real, df: Real, loc: Real, scale: Real) -> tuple[Real, Real]:
    z = (x - loc) / scale
    return complete_symmetric_tails(
        z, compute_beta_tails(df / 2, mpf(0.5), df / (df + z * z), z * z / (df + z * z))[0] / 2
    )


def t_log_density(x: Real, df: Real, loc: Real, scale: Real) -> Real:
    return -log_beta(df / 2, 0.5) - log(df) / 2 - log(scale) - (df + 1) / 2 * mp.log1p(((x - loc) / scale) ** 2 / df)


def normal_log_density(x: Real, loc: Real, scale: Real) -> Real:
    return log(mp.npdf(x, loc, scale))


def compute_normal_tails(x: Real, loc: Real, scale: Real) -> tuple[Real, Real]:
    return mp.ncdf((x - loc) / scale), mp.ncdf((loc - x) / scale)


def compute_hazard_tails(hazard: Real) -> tuple[Real, Real]:
    return -mp.expm1(-hazard), exp(-hazard)


def gamma_log_density(x: Real, a: Real, rate: Real) -> Real:
    return a * log(rate * x) - rate * x - loggamma(a) - log(x)


def ordinal_log_density(k: Real, predictor: Real, cutpoints: list[Real]) -> Real:
    low, high = ([-mp.inf, *cutpoints, mp.inf][int(k) + side] - predictor for side in (0, 1))
    return log(sigmoid(high) - sigmoid(low) if low < 0 else sigmoid(-low) - sigmoid(-high))


def multinomial_log_density(x: list[Real], total: Real, logits: list[Real]) -> Real:
    log_sum = log(mp.fsum(map(exp, logits)))
    return loggamma(total + 1) + sum(k * (v - log_sum) - loggamma(k + 1) for k, v in zip(x, logits, strict=True))


def dirichlet_log_density(x: list[Real], counts: list[Real]) -> Real:
    return loggamma(sum(counts)) + sum((a - 1) * log(v) - loggamma(a) for v, a in zip(x, counts, strict=True))


def multivariate_normal_log_density(x: list[Real], loc: list[Real], factor: list[list[Real]]) -> Real:
    solved: list[Real] = []
    for i, row in enumerate(factor):
        solved.append((x[i] - loc[i] - mp.fdot(row[:i], solved)) / row[i])
    return sum(normal_log_density(z, 0, 1) - log(factor[i][i]) for i, z in enumerate(solved))


def lkj_log_density(x: list[list[Real]], eta: Real) -> Real:
    """The constant is equation 16 of Lewandowski, Kurowicka and Joe (2009)."""
    d, total = len(x), 0
    for k in range(1, d):
        shape = eta + mpf(d - k - 1) / 2
        total += (d - k + 2 * eta - 3) * log(x[k][k]) - (d - k) * (
            (2 * eta - 2 + d - k) * log(2) + log_beta(shape, shape)
        )
    return total


@dataclass(frozen=True)
class ReferenceFamily:
    """`log_density(x, *args)`, `tails(x, *args)`, and `map_to_support(z, *args)`, a value about `z` sd out.

    `ranges` holds each argument's ordinary range and its extreme one, which is drawn log-uniformly.
    """

    ranges: dict[str, tuple[float, ...]]
    log_density: Callable[..., Real]
    map_to_support: Callable[..., float | np.ndarray]
    tails: Callable[..., tuple[Real, Real]] | None = None


LOC, SCALE = (-2, 2, 1e-9, 1e-8), (0.5, 3, 1e-9, 1e9)
SHAPE, TOTAL, LOGIT = (0.5, 20, 1e-4, 1e12), (1, 60, 1, 1e12), (-3, 3, -700, 700)
LOCATION_SCALE = {"loc": LOC, "scale": SCALE}
GAMMA = {"concentration": SHAPE, "rate": SCALE}
BETA = {"concentration1": SHAPE, "concentration0": SHAPE}


def map_to_real(z: float, *args: float) -> float:
    return args[-2] + args[-1] * z


def map_to_positive(z: float, centre: float, shape: float = 1.0) -> float:
    return centre * math.exp(z / math.sqrt(max(shape, 1.0)))


def map_to_count(z: float, mean: float, variance: float, maximum: float = math.inf) -> float:
    return float(min(max(round(mean + z * math.sqrt(max(variance, 1.0))), 0), maximum))


def compute_probability(logit: float) -> float:
    return float(sigmoid(logit))


def map_to_simplex(z: float, weights: np.ndarray) -> np.ndarray:
    """Probabilities near `weights` that sum to exactly 1, in float32 too where they are ordinary."""
    weights_at_z = np.asarray(weights) * np.exp(z / 8 * np.array([1, -1, 0]) / np.sqrt(np.maximum(weights, 1)))
    grid = 2.0 ** (24 if max(weights) < 100 else 52)
    x = np.maximum(np.round(weights_at_z / weights_at_z.sum() * grid), 1) / grid
    x[x.argmax()] += 1 - x.sum()
    return x


def map_to_count_vector(z: float, total: float, logits: np.ndarray) -> np.ndarray:
    weights = np.exp(np.asarray(logits) - max(logits))
    x = np.floor(total * map_to_simplex(z, np.maximum(total * weights / weights.sum(), 1e-9)))
    x[x.argmax()] += total - x.sum()
    return x


def map_to_correlation_factor(z: float, dimension: float, eta: float) -> np.ndarray:
    rows = np.eye(3) + np.tri(3, k=-1) * z / math.sqrt(8 * eta + 8)
    return rows / np.linalg.norm(rows, axis=1, keepdims=True)


FAMILIES = {
    "Normal": ReferenceFamily(LOCATION_SCALE, normal_log_density, map_to_real, compute_normal_tails),
    "HalfNormal": ReferenceFamily(
        {"scale": SCALE},
        lambda x, s: normal_log_density(x, 0, s) + log(2),
        lambda z, s: s * (z + 1 if z > 0 else math.exp(z)),
        lambda x, s: (mp.erf(x / s / mp.sqrt(2)), mp.erfc(x / s / mp.sqrt(2))),
    ),
    "LogNormal": ReferenceFamily(
        {"loc": LOC, "scale": (0.3, 2, 1e-5, 8)},
        lambda x, m, s: normal_log_density(log(x), m, s) - log(x),
        lambda z, m, s: math.exp(m + s * z),
        lambda x, m, s: compute_normal_tails(log(x), m, s),
    ),
    "StudentT": ReferenceFamily({"df": SHAPE} | LOCATION_SCALE, t_log_density, map_to_real, compute_t_tails),
    "Cauchy": ReferenceFamily(
        LOCATION_SCALE,
        lambda x, m, s: t_log_density(x, mpf(1), m, s),
        lambda z, m, s: m + s * math.sinh(z),
        lambda x, m, s: (mp.atan2(s, m - x) / mp.pi, mp.atan2(s, x - m) / mp.pi),
    ),
    "HalfCauchy": ReferenceFamily(
        {"scale": SCALE},
        lambda x, s: t_log_density(x, mpf(1), 0, s) + log(2),
        map_to_positive,
        lambda x, s: (2 * mp.atan2(x, s) / mp.pi, 2 * mp.atan2(s, x) / mp.pi),
    ),
    "Laplace": ReferenceFamily(
        LOCATION_SCALE,
        lambda x, m, s: -abs(x - m) / s - log(2 * s),
        map_to_real,
        lambda x, m, s: complete_symmetric_tails(x - m, exp(-abs(x - m) / s) / 2),
    ),
    "Logistic": ReferenceFamily(
        LOCATION_SCALE,
        lambda x, m, s: log(sigmoid((x - m) / s) * sigmoid((m - x) / s) / s),
        map_to_real,
        lambda x, m, s: (sigmoid((x - m) / s), sigmoid((m - x) / s)),
    ),
    "Gumbel": ReferenceFamily(
        LOCATION_SCALE,
        lambda x, m, s: (m - x) / s - exp((m - x) / s) - log(s),
        lambda z, m, s: m + s * (z if z > 0 else -math.log1p(-z)),
        lambda x, m, s: compute_hazard_tails(exp((m - x) / s))[::-1],
    ),
    "Exponential": ReferenceFamily(
        {"rate": SCALE},
        lambda x, r: log(r) - r * x,
        lambda z, r: (z + 1 if z > 0 else math.exp(z)) / r,
        lambda x, r: compute_hazard_tails(r * x),
    ),
    "Gamma": ReferenceFamily(
        GAMMA,
        gamma_log_density,
        lambda z, a, r: map_to_positive(z, a / r, a) if z < 0 else (a + z * math.sqrt(max(a, 1))) / r,
        lambda x, a, r: compute_gamma_tails(a, r * x),
    ),
    "InverseGamma": ReferenceFamily(
        GAMMA,
        lambda x, a, r: gamma_log_density(1 / x, a, r) - 2 * log(x),
        lambda z, a, r: map_to_positive(z, r / a, a) if z > 0 else r / (a - z * math.sqrt(max(a, 1))),
        lambda x, a, r: compute_gamma_tails(a, r / x)[::-1],
    ),
    "Weibull": ReferenceFamily(
        {"scale": SCALE, "concentration": (0.5, 5, 1e-3, 1e3)},
        lambda x, s, k: log(k / x) + k * log(x / s) - (x / s) ** k,
        lambda z, s, k: s * math.exp((math.log1p(z) if z > 0 else z) / max(k, 0.5)),
        lambda x, s, k: compute_hazard_tails((x / s) ** k),
    ),
    "Uniform": ReferenceFamily(
        {"low": LOC, "high": (3, 5, 1e-7, 1e9)},
        lambda x, a, b: -log(b - a),
        lambda z, a, b: a + (b - a) * compute_probability(z / 4),
        lambda x, a, b: ((x - a) / (b - a), (b - x) / (b - a)),
    ),
    "Beta": ReferenceFamily(
        BETA,
        lambda x, a, b: (a - 1) * log(x) + (b - 1) * log(1 - x) - log_beta(a, b),
        lambda z, a, b: compute_probability(min(math.log(a / b), 5) + min(z, 15) / math.sqrt(max(min(a, b), 1))),
        lambda x, a, b: compute_beta_tails(a, b, x, 1 - x),
    ),
    "Bernoulli": ReferenceFamily(
        {"logits": LOGIT}, lambda x, v: log(sigmoid(v if x else -v)), lambda z, v: float(z > 0)
    ),
    "Binomial": ReferenceFamily(
        {"total_count": TOTAL, "logits": LOGIT},
        lambda x, n, v: binomial_log_density(x, n, sigmoid(v), sigmoid(-v)),
        lambda z, n, v: map_to_count(
            z, n * compute_probability(v), n * compute_probability(v) * compute_probability(-v), n
        ),
    ),
    "Poisson": ReferenceFamily(
        {"rate": SHAPE},
        lambda x, r: x * log(r) - r - loggamma(x + 1),
        lambda z, r: map_to_count(z, r, r),
        lambda x, r: compute_gamma_tails(x + 1, r)[::-1],
    ),
    "NegativeBinomial2": ReferenceFamily(
        {"mean": SHAPE, "concentration": SHAPE},
        lambda x, m, r: binomial_log_density(r, r + x, r / (r + m), m / (r + m)) + log(r / (r + x)),
        lambda z, m, r: map_to_count(z, m, min(m + m * m / r, 1e26)),
    ),
    "BetaBinomial": ReferenceFamily(
        BETA | {"total_count": TOTAL},
        lambda x, a, b, n: log_choose(n, x) + log_beta(a + x, b + n - x) - log_beta(a, b),
        lambda z, a, b, n: map_to_count(z, n * a / (a + b), n * a * b * (a + b + n) / ((a + b) ** 2 * (a + b + 1)), n),
    ),
    "Geometric": ReferenceFamily(
        {"probs": (0.05, 0.9, 1e-12, 0.99)},
        lambda x, p: log(p) + x * log(1 - p),
        lambda z, p: map_to_count(z, 1 / p, 1 / p**2),
    ),
    "Categorical": ReferenceFamily(
        {"logits": (*LOGIT, 3)},
        lambda x, v: v[int(x)] - log(mp.fsum(map(exp, v))),
        lambda z, v: map_to_count(z, 1, 1, 2),
    ),
    "OrderedLogistic": ReferenceFamily(
        {"predictor": LOGIT, "cutpoints": (*LOGIT, 3)},
        ordinal_log_density,
        lambda z, p, cutpoints: map_to_count(z, 1.5, 1, 3),
    ),
    "Multinomial": ReferenceFamily(
        {"total_count": TOTAL, "logits": (*LOGIT, 3)}, multinomial_log_density, map_to_count_vector
    ),
    "Dirichlet": ReferenceFamily({"concentration": (*SHAPE, 3)}, dirichlet_log_density, map_to_simplex),
    "MultivariateNormal": ReferenceFamily(
        {"loc": (*LOC, 3), "scale_tril": (*SCALE, 3, 3)},
        multivariate_normal_log_density,
        lambda z, loc, factor: loc + factor @ (z * np.array([0.6, -0.6, 0.5])),
    ),
    "LKJCholesky": ReferenceFamily(
        {"dimension": (3, 3, 3, 3), "concentration": (0.5, 20, 1e-4, 1e6)},
        lambda x, d, eta: lkj_log_density(x, eta),
        map_to_correlation_factor,
    ),
}
# mpmath's incomplete functions are too slow beyond this shape; the stored cases go further.
LARGEST_WRAPPED_SHAPE = 1e4


def draw_argument(
    rng: np.random.Generator, name: str, ranges: tuple[float, ...], extreme: bool, max_shape: float
) -> np.ndarray:
    (low, high), shape = ranges[2:4] if extreme else ranges[:2], ranges[4:]
    high = min(high, max_shape) if ranges[:4] == SHAPE else high
    if low > 0 and extreme:
        value = np.exp(rng.uniform(np.log(low), np.log(high), shape[:1] + (1,) * len(shape[1:])))
    else:
        value = rng.uniform(low, high, shape[:1] + (1,) * len(shape[1:]))
    if name == "scale_tril":
        value = value * (np.eye(3) + np.tri(3, k=-1) * rng.uniform(-1, 1, shape))
    return np.round(value) if name in INTEGER_ARGUMENTS else np.sort(value) if name == "cutpoints" else value


def compute_exact_log_density(family: str, args: list[Nested], x: Nested, wrap: dict[str, Any] | None) -> Real:
    exact = FAMILIES[family]
    log_density = exact.log_density(x, *args)
    if wrap is None:
        return log_density
    low, high, step = wrap["low"], wrap["high"], int(family == "Poisson")

    def compute_tails(bound: float | None, default: tuple[int, int], shift: int) -> tuple[Real, Real]:
        return default if bound is None or bound - shift < 0 < step else exact.tails(mpf(bound) - shift, *args)

    if wrap["kind"] == "Censored":
        return (
            log(compute_tails(low, (0, 1), 0)[0])
            if x == low
            else log(compute_tails(high, (0, 1), step)[1])
            if x == high
            else log_density
        )
    (below, from_low), (to_high, above) = compute_tails(low, (0, 1), step), compute_tails(high, (1, 0), 0)
    return log_density - log(from_low - above if from_low < to_high else to_high - below)


def convert_to_mpmath(value: ArrayLike, index: tuple[int, ...] | None = None, factor: Real = 1) -> Nested:
    """Nested lists of mpmath numbers, with the one at `index` multiplied by `factor`."""
    numbers = np.vectorize(mpf, otypes=[object])(np.asarray(value, float))
    if index is not None:
        numbers[index] *= factor
    return numbers.tolist()


@mp.workdps(DIGITS)
def make_case(rng: np.random.Generator, family: str, kind: str | None, extreme: bool) -> Case:
    """Ordinary cases lie within 3 sd and are exact in float32; extreme ones lie up to 40 sd out."""
    reference = FAMILIES[family]
    round_value = lambda value: np.asarray(value, float if extreme else np.float32).astype(float)[()]  # noqa: E731
    max_shape = LARGEST_WRAPPED_SHAPE if kind else math.inf
    args = {
        name: round_value(draw_argument(rng, name, ranges, extreme, max_shape))
        for name, ranges in reference.ranges.items()
    }
    z = rng.uniform(-1, 1) * (rng.choice([3, 40]) if extreme else 3)
    width = 10 ** rng.uniform(-4 if extreme else -0.5, 0.3)
    low, x, high = (round_value(reference.map_to_support(z + side * width, *args.values())) for side in (-1, 0, 1))
    wrap = None
    if kind:
        sides = rng.integers(3) if low < high else rng.integers(2)
        wrap = {"kind": kind, "low": None if sides == 0 else low, "high": None if sides == 1 else high}
        x = (
            rng.choice([value for value in (wrap["low"], wrap["high"]) if value is not None])
            if kind == "Censored"
            else x
        )

    def evaluate_log_density(name: str | None = None, *perturbation: tuple[int, ...] | Real) -> Real:
        perturbed = [
            convert_to_mpmath(arg, *perturbation) if key == name else convert_to_mpmath(arg)
            for key, arg in args.items()
        ]
        return compute_exact_log_density(family, perturbed, convert_to_mpmath(x), wrap)

    def compute_derivative(name: str, index: tuple[int, ...]) -> float:
        argument = np.asarray(args[name])[index]
        return (
            float(
                (evaluate_log_density(name, index, 1 + STEP) - evaluate_log_density(name, index, 1 - STEP))
                / (2 * STEP * argument)
            )
            if argument
            else 0.0
        )

    grad = {
        name: np.reshape([compute_derivative(name, index) for index in np.ndindex(np.shape(arg))], np.shape(arg))
        for name, arg in args.items()
        if name not in INTEGER_ARGUMENTS
    }
    return {"family": family, "args": args, "wrap": wrap, "x": x, "logpdf": float(evaluate_log_density()), "grad": grad}


def compute_errors(
    cases: list[Case], dtype: DTypeLike = np.float64, **options: object
) -> tuple[np.ndarray, np.ndarray]:
    """Each case's error in the value and its largest in the gradient, relative to max(1, |exact|).

    The cases share a family, the names of its arguments and a wrapper. `options` go to `jax.jit`.
    """
    first = cases[0]
    stack_field = lambda get_field: np.array([get_field(case) for case in cases], dtype)  # noqa: E731
    args = {
        name: stack_field(lambda case, name=name: case["args"][name]) for name in first["args"] if name != "dimension"
    }
    fixed = {"dimension": 3} if "dimension" in first["args"] else {}
    bounds = {
        side: stack_field(
            lambda case, side=side, infinity=infinity: infinity if case["wrap"][side] is None else case["wrap"][side]
        )
        for side, infinity in ((("low", -np.inf), ("high", np.inf)) if first["wrap"] else ())
    }

    def sum_log_probs(
        differentiated: Arguments, args: Arguments, bounds: Arguments, x: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        family = getattr(ld, first["family"])(**fixed, **args | differentiated)
        log_probs = (getattr(ld, first["wrap"]["kind"])(family, **bounds) if bounds else family).log_prob(x)
        return log_probs.sum(), log_probs

    def compute_relative_error(actual: jax.Array, get_field: Callable[[Case], ArrayLike]) -> np.ndarray:
        expected = np.array([get_field(case) for case in cases], float)
        return (np.abs(np.asarray(actual) - expected) / np.maximum(1, np.abs(expected))).reshape(len(cases), -1).max(1)

    with jax.enable_x64(dtype == np.float64):
        differentiated = {name: args[name] for name in first["grad"]}
        grad, values = jax.jit(jax.grad(sum_log_probs, has_aux=True), **options)(
            differentiated, args, bounds, stack_field(lambda c: c["x"])
        )
    gradient_errors = [
        compute_relative_error(grad[name], lambda case, name=name: case["grad"][name]) for name in differentiated
    ]
    return compute_relative_error(values, lambda case: case["logpdf"]), np.max(gradient_errors, 0)
