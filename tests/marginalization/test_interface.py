"""The `Marginalization` interface: any implementation supplies a kernel's value, conditional draws and error."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import logdens as ld
from logdens.marginalization.marginalize import add_effect_draws, estimate_marginalization_error
from logdens.model.constructors import from_terms
from logdens.model.integrals import Marginalization
from logdens.model.terms import Term

Y = np.array([0.5, -1.0, 3.0])
JOINT = (
    ld.prior(mu=ld.Flat(), b=lambda mu: ld.Normal(mu, 1).expand([3]))
    + ld.likelihood(y=lambda b: ld.Normal(b, 1))
    + ld.derived(doubled=lambda b: 2 * b)
).given(y=Y)


class ClosedFormIntegral(Marginalization):
    """The integral over `b` in `JOINT`, with an arbitrary stated error."""

    def count_factors(self, joint):
        return len(Y)

    def compute_log_factors(self, scope):
        return jax.scipy.stats.norm.logpdf(scope.get_value("y"), scope.get_value("mu"), np.sqrt(2))

    def estimate_error(self, scope):
        return 1e-6 * jnp.abs(scope.get_value("mu"))

    def draw_effects(self, scope, key):
        return {
            "b": (scope.get_value("y") + scope.get_value("mu")) / 2 + np.sqrt(0.5) * jax.random.normal(key, Y.shape)
        }

    def validate_model(self, model):
        pass

    def explain_nan(self, model, parameters):
        return None

    def describe_method(self, model):
        return "closed form"


def marginalize_in_closed_form():
    integral = ClosedFormIntegral(["b"], [term.function for term in JOINT.structure.get_dependent_terms(["b"])])
    return JOINT + from_terms([Term("integral over b", "likelihood", integral, raw=True, normalized=True)])


@pytest.mark.parametrize(
    ("build_kernel", "error"), [(marginalize_in_closed_form, 2e-6), (lambda: ld.marginalize(JOINT, "b"), 0.0)]
)
def test_implementation_supplies_value_draws_and_error(build_kernel, error):
    kernel = build_kernel()
    assert kernel(mu=2.0) == pytest.approx(stats.norm(2, np.sqrt(2)).logpdf(Y).sum(), rel=1e-14)
    np.testing.assert_allclose(estimate_marginalization_error(0.5 * kernel, np.array([[2.0]])), [0.5 * error])
    draws = add_effect_draws(kernel, {"mu": np.full((2, 500), 2.0)}, seed=0)
    assert stats.kstest(((draws["b"] - (Y + 2) / 2) / np.sqrt(0.5)).ravel(), "norm").pvalue > 0.01
    np.testing.assert_array_equal(draws["doubled"], 2 * draws["b"])


@pytest.mark.parametrize("method_name", ["compute_log_factors", "draw_effects", "estimate_error"])
def test_incomplete_implementation_cannot_be_instantiated(method_name):
    methods = {name: getattr(ClosedFormIntegral, name) for name in Marginalization.__abstractmethods__ - {method_name}}
    with pytest.raises(TypeError, match=method_name):
        type("IncompleteIntegral", (Marginalization,), methods)(["b"], [])
