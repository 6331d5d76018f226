import jax.numpy as jnp
import numpy as np
import pytest

import logdens as ld
from logdens.optimization.improper import diagnose_improper_posterior

LOGISTIC = ld.prior(b=ld.Flat(ld.real(2))) + ld.likelihood(y=lambda b, X: ld.Bernoulli(logits=X @ b))
HALDANE = ld.log_prior(lambda p: -jnp.log(p) - jnp.log1p(-p), p=ld.interval(0, 1)) + ld.likelihood(
    heads=lambda p: ld.Binomial(10, p)
)
POWER = ld.log_prior(lambda x, power, shift: shift - power / 2 * jnp.log1p(jnp.sum(x**2)), x=ld.real(2))
ROWS = np.arange(8.0)


def build_logistic(x, y):
    return LOGISTIC.given(X=np.column_stack([np.ones(8), x]), y=y)


CASES = {
    "a flat axis": (build_logistic(0 * ROWS, ROWS % 2), r"as 'b\[1\]' increases, so"),
    "a flat sum": (build_logistic(0 * ROWS + 0.37, ROWS % 2), r"'b\[\d\]' increases and 'b\[\d\]' decreases"),
    "separation": (build_logistic(ROWS, ROWS > 4), r"'b\[1\]' increases and 'b\[0\]' decreases"),
    "separation but for a tie": (
        build_logistic(ROWS + (ROWS == 4), ROWS > 4),
        r"'b\[1\]' increases and 'b\[0\]' decreases",
    ),
    "no heads": (HALDANE.given(heads=0.0), "'p' decreases"),
    "no tails": (HALDANE.given(heads=10.0), "'p' increases"),
    "a tail of 1 / x": (POWER.given(power=1.0, shift=0.0), r"'x\[0\]' increases"),
    "a tail of 1 / r**2": (POWER.given(power=2.0, shift=0.0), "outwards"),
}


@pytest.mark.parametrize("case", CASES)
def test_improper_error_names_parameter_and_direction(case):
    kernel, message = CASES[case]
    with pytest.raises(ld.ImproperError, match=message):
        ld.normalize(kernel)


def test_zero_kernel_raises_improper_error():
    with pytest.raises(ld.ImproperError, match="zero at every point"):
        ld.normalize(ld.log_prior(lambda x: x - jnp.inf, x=ld.real()))


def test_improper_prior_with_proper_posterior_is_normalized():
    assert ld.normalize(HALDANE.given(heads=3.0)).log_z == pytest.approx(np.log(10 / 21), abs=1e-10)
    assert ld.normalize(POWER.given(power=2.5, shift=0.0)).log_z == pytest.approx(np.log(4 * np.pi), abs=1e-8)


def generate_draws(kernel):
    rng = np.random.default_rng(0)
    return {name: rng.uniform(0.1, 0.9, (2, 50, *shape)) for name, shape in kernel.parameters.items()}


@pytest.mark.parametrize("case", CASES)
def test_impropriety_is_detected_from_bounded_draws(case):
    kernel, _ = CASES[case]
    assert "improper" in diagnose_improper_posterior(kernel, generate_draws(kernel))


def test_proper_posteriors_are_not_flagged():
    funnel = ld.prior(mu=ld.Flat(ld.real()), tau=ld.HalfCauchy(5), z=lambda mu, tau: ld.Normal(mu, tau).expand([60]))
    funnel = (funnel + ld.likelihood(y=lambda z: ld.Cauchy(z, 1))).given(y=np.linspace(-1, 1, 60))
    others = POWER.given(power=2.01, shift=0.0), POWER.given(power=9.0, shift=-1e30), HALDANE.given(heads=1.0)
    for kernel in (funnel, build_logistic(ROWS, ROWS % 2), build_logistic(ROWS * 1e-9, ROWS % 2), *others):
        assert diagnose_improper_posterior(kernel, generate_draws(kernel)) is None
