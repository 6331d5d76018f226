import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from scipy import stats

import logdens as ld

GROUP, Y, EFFECT = np.arange(6) % 3, np.linspace(0, 1, 6), np.array([0.1, -0.2, 0.3])


@pytest.mark.parametrize("container", [np.asarray, jnp.asarray])
@pytest.mark.parametrize(
    "count_groups", [lambda g: len(np.unique(g)), lambda g: int(np.max(g)) + 1, lambda g: g.max() + 1]
)
def test_model_reads_its_data(count_groups, container):
    def define_model(group, y, width):
        with numpyro.plate("groups", count_groups(group)):
            effect = numpyro.sample("effect", dist.Normal(0, 1))
        numpyro.sample("obs", dist.Normal(effect[group], width if width > 1 else 1.0), obs=y)

    kernel = ld.from_numpyro(define_model, container(GROUP), Y, 2.0)
    expected = stats.norm.logpdf(EFFECT).sum() + stats.norm.logpdf(2 * Y, EFFECT[GROUP], 2).sum()
    assert kernel.given(pd.DataFrame({"group": GROUP, "y": 2 * Y}))(effect=EFFECT) == pytest.approx(expected)
    for name, value in [("group", GROUP[::-1]), ("group", GROUP[:3]), ("width", 0.5), ("width", 3)]:
        with pytest.raises(ld.DataError, match=f"'{name}' changed.*from_numpyro"):
            kernel.given({name: value})(effect=EFFECT)


def test_model_reads_its_data_with_jax():
    def define_model(group):
        numpyro.sample("effect", dist.Normal(0, 1).expand([int(jnp.max(group)) + 1]))

    assert ld.from_numpyro(define_model, GROUP).parameters == {"effect": (3,)}


def test_model_reads_the_data_that_it_observes():
    def define_model(y, options):
        mean = numpyro.sample("mean", dist.Normal(np.mean(np.asarray(y)), options["scale"]))
        numpyro.sample("obs", dist.Normal(mean, 1), obs=y)

    y, options = Y.copy(), {"scale": 3.0}
    kernel = ld.from_numpyro(define_model, y, options)
    y[:], options["scale"] = 0.0, 9.0
    expected = {"mean": stats.norm.logpdf(0, 0.5, 3), "y": stats.norm.logpdf(Y).sum()}
    assert kernel.terms(mean=0.0) == pytest.approx(expected)
