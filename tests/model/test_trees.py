import pickle
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import logdens as ld

X, Y = np.array([0.5, -1.0, 2.0]), np.array([0.7, -0.4, 1.9])
NORMAL = ld.Normal(0, 1)
PRIOR = ld.prior(net={"bias": NORMAL, "layers": [NORMAL, ld.Normal(0, 2)], "activation": jnp.negative})
LIKELIHOOD = ld.likelihood(
    y=lambda net, x: ld.Normal(net["bias"] + net["layers"][0] * x + net["activation"](net["layers"][1]) * x**2, 1)
)
KERNEL = (PRIOR + LIKELIHOOD).given(x=X, y=Y)
POINT = {"bias": 0.1, "layers": [0.2, -0.3]}
DESIGN = np.column_stack([np.ones(3), X, -(X**2)])
COVARIANCE = np.linalg.inv(DESIGN.T @ DESIGN + np.diag([1, 1, 0.25]))
MEAN = COVARIANCE @ DESIGN.T @ Y


def get_coefficients(net):
    return np.stack([net["bias"], *net["layers"]], -1)


def build_draws(shape=(2, 50)):
    values = np.random.default_rng(0).multivariate_normal(MEAN, COVARIANCE, shape)
    return {"net": {"bias": values[..., 0], "layers": [values[..., 1], values[..., 2]]}}


def test_density_and_gradient_match_closed_form():
    coefficients = get_coefficients(POINT)
    expected = stats.norm.logpdf(Y, DESIGN @ coefficients).sum() + stats.norm.logpdf(coefficients, 0, [1, 1, 2]).sum()
    assert KERNEL.parameters == {"net.bias": (), "net.layers.0": (), "net.layers.1": ()}
    value, gradient = KERNEL.value_and_grad(net=POINT)
    assert value == pytest.approx(expected, rel=1e-12)
    assert get_coefficients(gradient["net"]) == pytest.approx(np.linalg.solve(COVARIANCE, MEAN - coefficients))
    assert KERNEL.value_and_grad({"net.bias": 0.1, "net.layers": [0.2, -0.3]})[0] == value
    density = KERNEL.unconstrained()
    assert get_coefficients(density.constrain(coefficients)["net"]) == pytest.approx(coefficients)


def test_tree_can_be_fixed_in_part_and_replaced():
    fixed = KERNEL.fix(net={"layers": [None, -0.3]})
    assert list(fixed.parameters) == ["net.bias", "net.layers.0"]
    assert fixed(net=POINT) == pytest.approx(KERNEL(net=POINT) - stats.norm.logpdf(-0.3, 0, 2))
    assert KERNEL.fix(net=0.0).parameters == {}
    assert (KERNEL.without("net.bias") + ld.prior(**{"net.bias": ld.HalfNormal(1)})).parameters.keys() == {
        *KERNEL.parameters
    }
    assert KERNEL.without("net", "y").parameters == {}


def test_leaves_may_be_functions_and_domains():
    hierarchical = ld.prior(scale=ld.HalfNormal(1), w=(lambda scale: ld.Normal(0, scale).expand([2]), lambda x: 2 * x))
    assert hierarchical.parameters == {"scale": (), "w.0": (2,)}
    raw = ld.log_prior(lambda p: -p["scale"] * p["w"].sum(), p={"scale": ld.positive(), "w": ld.real(2)})
    assert raw.terms(p={"scale": 2.0, "w": [1.0, 3.0]}) == {"p": -8}
    assert raw.terms(p={"scale": -2.0, "w": [1.0, 3.0]}) == {"p": -np.inf}
    assert raw.without("p").parameters == {}


@pytest.mark.parametrize(
    "build_tree",
    [
        lambda scale: [ld.Normal(0, scale).expand([2]), ld.Normal(0, scale)],
        lambda scale, count: (ld.Normal(0, scale).expand([count]), ld.Normal(0, scale)),
        lambda scale: {"0": ld.Normal(0, scale).expand(["group"]), "1": ld.Normal(0, scale)},
        lambda scale: [ld.Normal(0, scale).expand(shape) for shape in ([2], [])],
        lambda scale: jax.tree.map(lambda w: ld.Normal(0, scale).expand(w.shape), [np.zeros(2), np.zeros(())]),
    ],
)
def test_function_may_return_tree(build_tree):
    kernel = ld.prior(w=build_tree) + ld.derived(_unused=lambda count, group: 0.0)
    kernel = kernel.given(scale=2.0, count=2, group=["a", "b"])
    assert kernel.parameters == {"w.0": (2,), "w.1": ()}
    assert kernel(w=[X[:2], X[2]]) == pytest.approx(stats.norm.logpdf(X, 0, 2).sum())


class Batch(NamedTuple):
    x: np.ndarray
    group: list
    power: int


def test_data_tree_holds_arrays_labels_and_static_leaves(compiles_nothing):
    model = ld.log_likelihood(lambda batch: jnp.where(batch.group == "b", batch.x**batch.power, 0.0).sum())
    kernel = model.given(batch=Batch(X, ["a", "b", "b"], 2))
    assert kernel() == 5
    assert kernel.levels == {"batch.group": ["a", "b"]}
    np.testing.assert_array_equal(kernel.data["batch"].x, X)
    with compiles_nothing():
        assert model.given({"batch": Batch(2 * X, ["a", "b", "b"], 2)})() == 20
    assert kernel.given(batch=Batch(X, ["a", "b", "b"], 3))() == 7
    with pytest.raises(ld.DataError, match=r"'batch\.x' have a missing value.*row 1"):
        kernel.given(**{"batch.x": [1.0, np.nan, 2.0]})()
    ragged = ld.log_likelihood(lambda parts: sum(part.sum() for part in parts)).given(parts=[X, X[:1]])
    assert ragged() == 2
    assert set(ragged.given(parts=X[:, None]).data) == {"parts"}


def test_likelihood_tree_scores_data_tree():
    kernel = ld.prior(m=NORMAL) + ld.likelihood(y=[lambda m: ld.Normal(m, 1), ld.Poisson(2.0)])
    kernel = kernel.given(y=[X, np.array([1, 0, 4])])
    assert kernel.terms(m=0.0)["y.1"] == pytest.approx(stats.poisson.logpmf([1, 0, 4], 2).sum())


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ld.prior(net={"w": np.zeros(3)}), "'net' needs a distribution.*holds none"),
        (lambda: ld.prior(net={"w": NORMAL, "b": ld.real()}), r"'net\.b' must be a distribution"),
        (lambda: ld.log_prior(lambda p: 0.0, p={"a": ld.real(), "b": ld.real}), r"'p\.b' must be a domain"),
        (lambda: ld.prior(net={"a.b": NORMAL, "a": {"b": NORMAL}}), r"have the path 'net\.a\.b'"),
        (lambda: ld.prior(net=lambda: build_draws()).parameters, "put a function at each leaf"),
        (lambda: PRIOR + ld.prior(net=NORMAL), "'net' is declared twice"),
        (lambda: KERNEL(net={"bias": 0.0}), r"No value was given for 'net\.layers\.0'"),
        (lambda: KERNEL.fix(net={"bais": 0.0}), r"Did you mean 'net\.bias'"),
        (lambda: KERNEL.given(net=POINT), "'net' is a parameter"),
        (lambda: KERNEL.given(y={"a": Y}), "scores one array"),
        (lambda: KERNEL.given(x={"a": 1.0}).parameters, "one value for each label as a Series"),
        (lambda: KERNEL.rename({"net.bias": "b"}), "leaf of the tree 'net'"),
    ],
)
def test_invalid_tree_is_rejected(call, message):
    with pytest.raises(ld.LogdensError, match=message):
        call()


def test_fit_returns_summarizes_and_saves_trees(tmp_path):
    draws = build_draws()
    fit, expected = ld.Fit(draws, kernel=KERNEL), get_coefficients(draws["net"])
    summary = fit.summary("net")
    assert summary.rows == list(fit) == list(KERNEL.parameters)
    assert get_coefficients(summary["net", "mean"]) == pytest.approx(expected.mean((0, 1)))
    assert fit["net"]["activation"] is jnp.negative
    fit.save(tmp_path / "fit.npz")
    for each in fit, ld.load(tmp_path / "fit.npz"), pickle.loads(pickle.dumps(fit)), ld.Fit(draws):
        np.testing.assert_array_equal(get_coefficients(each["net"]), expected)
        np.testing.assert_array_equal(each.apply(lambda net: net["layers"][1]), expected[..., 2])
    assert ld.load(tmp_path / "fit.npz", KERNEL)["net"]["activation"] is jnp.negative


def build_equinox_network():
    equinox = pytest.importorskip("equinox")
    return equinox.nn.MLP(1, 1, 2, 1, activation=lambda x: x**3, key=jax.random.key(0))


def build_flax_network():
    nnx = pytest.importorskip("flax.nnx")
    rngs = nnx.Rngs(0)
    return nnx.Sequential(nnx.Linear(1, 2, rngs=rngs), jnp.tanh, nnx.Linear(2, 1, rngs=rngs))


@pytest.mark.parametrize(
    ("build_network", "path"),
    [
        (build_equinox_network, "net.layers.0.weight"),
        (build_flax_network, "net.layers.0.kernel"),
    ],
)
@pytest.mark.slow
def test_module_is_parameter_data_and_position(build_network, path, tmp_path):
    network = build_network()

    def map_arrays(function, tree):
        return jax.tree.map(lambda leaf: function(leaf) if hasattr(leaf, "shape") else leaf, tree)

    def score_network(net):
        return -((jax.vmap(net)(X[:, None])[:, 0] - Y) ** 2).sum()

    expected = pytest.approx(float(jax.jit(lambda: score_network(network))()), rel=1e-5)
    likelihood = ld.log_likelihood(score_network, name="score")
    kernel = ld.prior(net=map_arrays(lambda w: NORMAL.expand(w.shape), network)) + likelihood
    assert path in kernel.parameters
    assert kernel.terms(net=network)["score"] == expected
    assert likelihood.given(net=network).terms()["score"] == expected
    assert ld.from_logdensity(score_network, network).terms(position=network)["position"] == expected

    fit = ld.Fit({"net": map_arrays(lambda w: np.broadcast_to(w, (2, 3, *w.shape)), network)}, kernel=kernel)
    assert type(fit["net"]) is type(network)
    assert fit.apply(score_network)[1, 2] == expected
    fit.save(tmp_path / "fit.npz")
    attribute = path.rpartition(".")[2]
    np.testing.assert_array_equal(getattr(ld.load(tmp_path / "fit.npz")["net"].layers[0], attribute), fit[path])
    assert type(ld.load(tmp_path / "fit.npz", kernel)["net"]) is type(network)


@pytest.mark.slow
def test_algorithms_take_and_return_trees():
    log_z = stats.multivariate_normal(cov=DESIGN @ np.diag([1, 1, 4]) @ DESIGN.T + np.eye(3)).logpdf(Y)
    fit = ld.sample(KERNEL, seed=0, init={"net": POINT})
    assert get_coefficients(fit["net"]).mean((0, 1)) == pytest.approx(MEAN, abs=0.06)
    assert get_coefficients(ld.optimize(KERNEL, init={"net": POINT}).params["net"]) == pytest.approx(MEAN, abs=1e-6)
    for approximation in ld.laplace(KERNEL), ld.advi(KERNEL, seed=0):
        assert get_coefficients(approximation.sample(4000, seed=0)["net"]).mean(0) == pytest.approx(MEAN, abs=0.08)
    posterior = ld.normalize(KERNEL)
    assert posterior.log_z == pytest.approx(log_z, abs=1e-6)
    assert get_coefficients(posterior.mean["net"]) == pytest.approx(MEAN, abs=1e-6)
    assert posterior.expect(lambda net: net["bias"]) == pytest.approx(MEAN[0], abs=1e-6)
    assert ld.bridge(KERNEL, fit).log_z == pytest.approx(log_z, abs=0.05)
    assert ld.marginalize(KERNEL, "net")() == pytest.approx(log_z, rel=1e-9)
    assert ld.check(KERNEL, build_draws((4, 1000))).passed
    with pytest.warns(ld.LogdensWarning, match="Pareto k"):  # There are as many parameters as rows.
        assert ld.loo(KERNEL, fit).pointwise.shape == (3,)
    assert ld.simulate(KERNEL, fit, data={"x": [1.0]}, seed=0)["net"]["bias"].shape == fit.shape
    assert ld.calibrate(KERNEL, n=40, seed=0).passed
    assert "net.layers.1" in fit.to_arviz()["posterior"]
    assert len(fit.plot("net.layers").axes) == 4
    assert len(fit.extend(10)["net"]["layers"]) == 2

    batched = PRIOR + ld.likelihood(y=lambda net, batch: ld.Normal(net["bias"] * batch["x"], 1))
    fits = ld.sample_many(batched, {"batch": {"x": np.stack([X, -X])}, "y": np.stack([Y, Y])}, seed=0)
    expected = X @ Y / (X @ X + 1)
    assert [fit["net"]["bias"].mean() for fit in fits] == pytest.approx([expected, -expected], abs=0.05)
