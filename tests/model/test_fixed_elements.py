import numpy as np
import pytest
from scipy import stats

import logdens as ld

Y = np.array([3, 1, 4, 0])
MODEL = ld.prior(rate=ld.Gamma(2, 1).expand(["site"])) + ld.likelihood(y=lambda rate, site: ld.Poisson(rate[site]))
KERNEL = MODEL.given(site=["b", "c", "b", "d"], y=Y)
FIXED = KERNEL.fix({"rate[c]": 2.5})
VECTOR = ld.prior(theta=ld.MultivariateNormal(np.zeros(2), np.array([[1, 0.8], [0.8, 1]])))


def test_fixed_element_loses_its_prior_and_its_coordinate(compiles_nothing):
    density, z = FIXED.unconstrained(), np.array([0.3, -0.2])
    rate = np.array([np.exp(0.3), 2.5, np.exp(-0.2)])
    expected = stats.gamma.logpdf(np.exp(z), 2).sum() + stats.poisson.logpmf(Y, rate[[0, 1, 0, 2]]).sum()
    assert density(z) == pytest.approx(expected + z.sum(), rel=1e-12)
    assert density.constrain(z)["rate"] == pytest.approx(rate)
    assert density.unconstrain(rate=rate) == pytest.approx(z)
    assert FIXED.terms(rate=rate + 1)["rate"] == -np.inf
    assert "rate[c] = 2.5" in repr(FIXED)
    with compiles_nothing():
        assert FIXED.fix({"rate[c]": 1.0}).unconstrained()(z) == pytest.approx(density(z) + 1.5 - np.log(2.5))


def test_label_keeps_its_element_when_levels_change():
    other = ld.likelihood(z=lambda rate, place: ld.Poisson(rate[place])).given(place=["a"], z=[1])
    kernel = (FIXED + other).add_prefix("p")
    assert kernel.unconstrained().constrain(np.zeros(3))["p_rate"].tolist() == [1, 1, 2.5, 1]


def test_rows_positions_and_raw_priors():
    matrix = ld.log_prior(lambda m: -m.sum(), m=ld.positive(2, 2)).fix({"m[0]": [0.0, 4.0], "m[-1, 1]": 3})
    assert matrix.unconstrained().constrain([0.0])["m"].tolist() == [[0, 4], [1, 3]]
    assert matrix.fix(m=1.0).parameters == {}


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: KERNEL.fix({"rate[e]": 1}), "'e' is not a label of 'site'"),
        (lambda: KERNEL.fix({"rate[3]": 1}).unconstrained(), r"no element rate\[3\]"),
        (lambda: KERNEL.fix({"rate[b]": -1}).unconstrained(), "fixed elements must lie in the domain"),
        (lambda: KERNEL.fix({"rate[b]": [1, 2]}).unconstrained(), r"has shape \(\)"),
        (lambda: MODEL.fix({"rate[b]": 1}), "Bind 'site' before"),
        (lambda: KERNEL.fix(rate=1.0).fix({"rate[b]": 1}), "fixed already"),
        (lambda: VECTOR.fix({"theta[a]": 1}), "'a' is not an integer"),
        (lambda: VECTOR.fix({"theta[0]": 1, "theta[1]": 1}).unconstrained(), "Every element"),
        (lambda: ld.prior(p=ld.Dirichlet(np.ones(3))).fix({"p[0]": 0.2}).unconstrained(), "couples its elements"),
    ],
)
def test_invalid_element_is_rejected(call, message):
    with pytest.raises(ld.ModelError, match=message):
        call()


@pytest.mark.slow
def test_algorithms_match_conjugate_posterior():
    log_z = stats.nbinom.logpmf([7, 0], 2, [1 / 3, 1 / 2]).sum() + stats.binom.logpmf(3, 7, 0.5)
    log_z += stats.poisson.logpmf(1, 2.5)
    fit = ld.sample(FIXED, seed=0)
    assert fit.ok
    assert fit.summary()["rate", "mean"] == pytest.approx([3, 2.5, 1], abs=0.06)
    assert ld.optimize(FIXED).params["rate"] == pytest.approx([8 / 3, 2.5, 0.5], abs=1e-5)
    assert ld.normalize(FIXED).log_z == pytest.approx(log_z, abs=1e-6)
    assert ld.bridge(FIXED, fit).log_z == pytest.approx(log_z, abs=0.03)
    assert ld.check(FIXED, fit).passed
    assert np.all(ld.simulate(FIXED, n=5, seed=0)["rate"][:, 1] == 2.5)
    normal = ld.prior(m=ld.Normal(0, 1), b=lambda m: ld.Normal(m, 2).expand([3])).fix({"b[1]": 5.0})
    normal += ld.likelihood(y=lambda b: ld.Normal(b, 1)).given(y=Y[:3])
    expected = stats.norm.logpdf([1, *Y[:3]], [0, 1, 5, 1], np.sqrt([1, 5, 1, 5])).sum()
    assert ld.marginalize(normal, "b")(m=1.0) == pytest.approx(expected, rel=1e-10)
    conditional = ld.normalize(VECTOR.fix({"theta[0]": 1.0}))
    assert [conditional.mean["theta"][1], conditional.sd["theta"][1]] == pytest.approx([0.8, 0.6], abs=1e-5)
