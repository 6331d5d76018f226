import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from scipy import stats

import logdens as ld
from logdens.core.precision import in_float64

tinygp = pytest.importorskip("tinygp")

X = np.linspace(0, 3, 8)
Y = np.sin(X)
PRIOR = ld.prior(length=ld.LogNormal(0, 1))


def build_process(length, x):
    return tinygp.GaussianProcess(tinygp.kernels.ExpSquared(length), x, diag=0.1).numpyro_dist()


def numpyro_model(x, y):
    numpyro.sample("obs", build_process(numpyro.sample("length", dist.LogNormal(0, 1)), x), obs=y)


@pytest.mark.parametrize(
    "build_kernel",
    [
        lambda: (PRIOR + ld.likelihood(y=in_float64(build_process)(1.5, X.copy()))).given(y=Y),
        lambda: (PRIOR + ld.likelihood(y=build_process)).given(x=X, y=Y),
        lambda: ld.from_numpyro(numpyro_model, X, Y),
    ],
    ids=["direct", "function", "from_numpyro"],
)
def test_distribution_that_cannot_be_flattened_is_scored(build_kernel):
    covariance = np.exp(-0.5 * ((X[:, None] - X) / 1.5) ** 2) + 0.1 * np.eye(len(X))
    expected = stats.multivariate_normal(cov=covariance).logpdf(Y) + stats.lognorm.logpdf(1.5, 1)
    kernel = build_kernel()
    assert kernel.value_and_grad(length=1.5)[0] == pytest.approx(expected, rel=1e-12)
    assert "TinyDistribution" in repr(kernel)
    assert ld.simulate(kernel, {"length": np.ones((1, 4))}, seed=0)["y"].shape == (1, 4, len(X))
