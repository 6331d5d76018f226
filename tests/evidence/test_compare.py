import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from scipy import special

import logdens as ld
from logdens.evidence.compare_rules import require_comparable

SLEEP = [1.2, 2.4, 1.3, 1.3, 0, 1, 1.8, 0.8, 4.6, 1.4]
COIN = ld.prior(p=ld.Beta(1, 1)) + ld.likelihood(heads=lambda p, tosses: ld.Binomial(tosses, p))
FLAT = COIN.given(heads=7.0, tosses=10.0)
NORMAL = ld.prior(mu=ld.Normal(0, 1))
ROWS = ld.likelihood(y=lambda mu: ld.Normal(mu, 1))
Y = np.array([1.0, 0, 2, 4])
PLAIN = (NORMAL + ROWS).given(y=Y)


def build_t_test(effect, power=1):
    return (
        ld.log_prior(lambda v: -power * jnp.log(v), v=ld.positive())
        + ld.prior(delta=effect)
        + ld.likelihood(d=lambda delta, v: ld.Normal(delta * jnp.sqrt(v), jnp.sqrt(v)))
    ).given(d=SLEEP)


def test_shared_improper_prior_cancels_in_t_test():
    either = build_t_test(ld.Cauchy(0, 2**-0.5))
    result = ld.compare(
        {"either": either, "longer": build_t_test(ld.HalfCauchy(2**-0.5)), "none": either.fix(delta=0.0)}
    )
    factors = np.exp([result.log_bayes_factor(name, "none") for name in ("either", "longer")])
    assert factors == pytest.approx([17.258880, 34.416936], abs=2e-6)
    assert result.probability["none"] == pytest.approx(1 / (1 + factors.sum()))
    assert 0 < result.log_bayes_factor_error("either", "none") < 1e-5
    assert 0 < result.probability_error["none"] < 1e-5
    with pytest.raises(ld.ModelError, match=r"'either'.*prior 'v'.*unknown constant.*'other' does not"):
        ld.compare({"either": either, "other": build_t_test(ld.Cauchy(0, 1), power=2)})


def test_kernels_and_results_with_prior_weights():
    result = ld.compare({"fair": FLAT.fix(p=0.5), "any": ld.conjugate(FLAT)}, prior={"fair": 3, "any": 1})
    factor = special.comb(10, 7) / 2**10 * 11
    assert result.log_bayes_factor("fair", "any") == pytest.approx(np.log(factor), abs=1e-12)
    assert result.probability["fair"] == pytest.approx(3 * factor / (3 * factor + 1))
    assert "log Bayes factor against fair" in repr(result)
    with pytest.raises(ld.ModelError, match="Did you mean 'fair'"):
        result.log_bayes_factor("fare", "any")


def test_approximation_error_propagates_to_bayes_factor():
    draws = {"p": np.random.default_rng(0).beta(8, 4, (4, 500))}
    result = ld.compare({"exact": FLAT, "laplace": ld.laplace(FLAT), "bridge": ld.bridge(FLAT, draws)})
    for name, errors in ("laplace", 1), ("bridge", 3):
        assert (
            0
            < abs(result.log_bayes_factor(name, "exact"))
            < errors * result.log_bayes_factor_error(name, "exact")
            < 0.1
        )


def test_renamed_split_or_masked_rows_are_accepted():
    halves = ld.likelihood(a=lambda mu: ld.Normal(mu, 1), b=lambda mu: ld.Normal(mu, 1))
    masked = ld.likelihood(z=lambda mu, z: ld.Normal(mu, 1).mask(~jnp.isnan(z)))
    models = {"split": (NORMAL + halves).given(a=Y[2:], b=Y[:2]), "masked": (NORMAL + masked).given(z=[*Y, np.nan])}
    assert list(ld.compare({"plain": PLAIN, **models}).probability.values()) == pytest.approx([1 / 3] * 3)


def build_raw_likelihood(**options):
    return ld.log_likelihood(lambda mu, y: -((y - mu) ** 2 + np.log(2 * np.pi)) / 2, **options)


def test_normalized_or_shared_raw_likelihood_is_accepted():
    normalized_kernel = (NORMAL + build_raw_likelihood(normalized=True)).given(y=Y)
    assert ld.compare({"raw": normalized_kernel, "plain": PLAIN}).log_bayes_factor("raw", "plain") == pytest.approx(
        0, abs=1e-8
    )
    shared = ld.compare(
        {
            "free": (NORMAL + build_raw_likelihood()).given(y=Y),
            "zero": (NORMAL + build_raw_likelihood()).given(y=Y).fix(mu=0),
        }
    )
    assert shared.log_bayes_factor("free", "zero") == pytest.approx(4.9 - np.log(5) / 2, abs=1e-8)


@pytest.mark.parametrize(
    ("first", "second", "reason"),
    [
        (PLAIN, (NORMAL + build_raw_likelihood()).given(y=Y), "unknown constant"),
        (
            (NORMAL + build_raw_likelihood()).given(y=Y),
            (NORMAL + build_raw_likelihood()).given(y=Y + 1),
            "unknown constant",
        ),
        (PLAIN, (ld.prior(mu=ld.Flat()) + ROWS).given(y=Y), "improper"),
        (PLAIN, (0.5 * NORMAL + ROWS).given(y=Y), "prior 'mu' is tempered by 0.5"),
        (PLAIN, (NORMAL + 2 * ROWS).given(y=Y), "likelihood 'y' is tempered by 2"),
        (PLAIN, PLAIN.given(y=Y + 1), "different values"),
        (PLAIN, NORMAL, "only one of them scores 'y'"),
        (PLAIN, (NORMAL + build_raw_likelihood(normalized=True)).given(y=Y + 1), "different observed data"),
        (PLAIN, (NORMAL + ld.likelihood(y=lambda mu, y: ld.Normal(mu, 1).mask(y < 4))).given(y=Y), "4 and 3 unmasked"),
        (PLAIN, (NORMAL + ld.likelihood(y=lambda mu: ld.Poisson(jnp.exp(mu)))).given(y=Y), "by a probability in one"),
        (PLAIN, (NORMAL + ld.likelihood(y=lambda mu: ld.Censored(ld.Normal(mu), high=4))).given(y=Y), "censored"),
        (
            PLAIN,
            (NORMAL + ld.likelihood(y=lambda mu: ld.Mixture([0.5, 0.5], [dist.Delta(0.0), ld.Normal(mu)]))).given(y=Y),
            "by a probability in one",
        ),
        (FLAT, FLAT.given(tosses=20.0), "numbers of trials"),
        (FLAT, -2.4, "float, which has no log Z"),
    ],
)
def test_incomparable_models_are_rejected(first, second, reason):
    with pytest.raises(ld.ModelError, match=reason):
        ld.compare({"first": first, "second": second})


def test_results_of_different_data_are_rejected():
    with pytest.raises(ld.ModelError, match="different observed data"):
        ld.compare({"first": ld.conjugate(PLAIN), "second": ld.conjugate(PLAIN.given(y=Y + 1))})


RAW_PRIOR = ld.log_prior(lambda mu, scale: -0.5 * (mu / scale) ** 2, mu=ld.real())
SCALE_PRIOR = ld.prior(scale=ld.HalfNormal(1))
RAW_ROWS = ld.log_likelihood(lambda mu, scale, y: -0.5 * ((y - mu) / scale) ** 2)


@pytest.mark.parametrize("shared", [RAW_PRIOR + ROWS, NORMAL + RAW_ROWS], ids=["prior", "likelihood"])
def test_constant_that_depends_on_a_constant_argument_does_not_cancel(shared):
    kernel = shared.given(y=Y)
    for bind_scale in (
        lambda scale: (kernel + SCALE_PRIOR).fix(scale=scale),
        lambda scale: kernel.given(scale=scale),
        lambda scale: kernel + ld.derived(scale=lambda: scale),
        lambda scale: (kernel + ld.derived(scale=lambda width: 2 * width)).given(width=scale),
    ):
        require_comparable({"first": bind_scale(1.0), "second": bind_scale(1.0)})
        with pytest.raises(ld.ModelError, match=r"unknown constant.*same values or priors of .*'scale'"):
            ld.compare({"narrow": bind_scale(1.0), "wide": bind_scale(100.0)})


def test_constant_of_a_raw_prior_depends_on_the_priors_upstream():
    def build_kernel(width, noise=1.0):
        priors = ld.prior(top=ld.HalfNormal(width), scale=lambda top: ld.HalfNormal(top))
        return (RAW_PRIOR + priors + ld.likelihood(y=lambda mu: ld.Normal(mu, noise))).given(y=Y)

    kernel = build_kernel(1.0)
    require_comparable({"first": kernel, "second": build_kernel(1.0, noise=2.0)})
    for other in build_kernel(9.0), kernel.fix(scale=1.0), kernel.fix(top=1.0):
        with pytest.raises(ld.ModelError, match="unknown constant"):
            ld.compare({"first": kernel, "second": other})


def test_constant_of_a_partly_fixed_joint_prior_depends_on_the_fixed_value():
    joint = ld.log_prior(
        lambda mu, a: -(mu**2 + a**2) / 2 - np.log(2 * np.pi), mu=ld.real(), a=ld.real(), normalized=True
    )
    kernel = (joint + ROWS).given(y=Y)
    with pytest.raises(ld.ModelError, match="some of its parameters are fixed"):
        ld.compare({"first": kernel.fix(a=0.0), "second": kernel.fix(a=3.0)})


def test_raw_likelihood_cancels_for_any_argument_that_one_model_varies():
    kernel = (NORMAL + build_raw_likelihood()).given(y=Y)
    result = ld.compare({"free": kernel, "zero": kernel.fix(mu=0.0), "one": kernel.fix(mu=1.0)})
    assert result.log_bayes_factor("one", "zero") == pytest.approx(Y.sum() - len(Y) / 2)
