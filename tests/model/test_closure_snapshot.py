import collections
import copy
import dataclasses
import enum
import functools
import logging
import pathlib
import pickle
import sys
import tracemalloc
import types

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pandas as pd
import pytest
from scipy import interpolate, stats

import logdens as ld
from logdens.model import closure_copier

SCALE = 2.0


def build_kernel(get_scale):
    return ld.likelihood(y=lambda: ld.Normal(0, get_scale()))


def assert_scale(kernel, expected, row_count=1):
    assert kernel.given(y=np.ones(row_count))() == pytest.approx(row_count * stats.norm.logpdf(1, 0, expected))


def create_module(source):
    module = types.ModuleType("user_module")
    exec(source, vars(module))
    return module


@dataclasses.dataclass(slots=True)
class Config:
    scale: float

    def get_scale(self):
        return self.scale

    def __call__(self):
        return self.get_scale()


def capture_attribute(owner, get_function=lambda owner: lambda: owner.scale):
    return get_function(owner), lambda: setattr(owner, "scale", 9.0)


def capture_item(container, key):
    return lambda: container[key], lambda: container.__setitem__(key, 9.0)


def capture_helper(wrap):
    module = create_module("scale = 2.0\ndef get_scale(x=1.0): return x * scale")
    get_scale_later = wrap(module.get_scale)
    return lambda: get_scale_later(1.0), lambda: setattr(module, "scale", 9.0)


def capture_frame():
    frame = pd.DataFrame({"scale": [2.0]})
    return lambda: frame["scale"].to_numpy()[0], lambda: frame.loc.__setitem__((0, "scale"), 9.0)


def capture_nested_array():
    config = Config(types.SimpleNamespace(values=np.array([2.0])))
    return lambda: config.get_scale().values[0], lambda: config.scale.values.fill(9.0)


def capture_empty_dict():
    options = {}
    return lambda: options.get("scale", 2.0), lambda: options.update(scale=9.0)


def wrap_in_custom_jvp(function):
    wrapped = jax.custom_jvp(function)
    wrapped.defjvps(lambda tangent, *_: function(tangent))
    return wrapped


CAPTURES = {
    "namespace": lambda: capture_attribute(types.SimpleNamespace(scale=2.0)),
    "instance": lambda: capture_attribute(Config(2.0)),
    "bound method": lambda: capture_attribute(Config(2.0), lambda config: config.get_scale),
    "callable instance": lambda: capture_attribute(Config(2.0), lambda config: config),
    "partial": lambda: capture_attribute(Config(2.0), lambda config: functools.partial(Config.get_scale, config)),
    "module": lambda: capture_attribute(create_module("scale = 2.0")),
    "distribution": lambda: capture_attribute(dist.Normal(0.0, 2.0)),
    "array": lambda: capture_item(np.array([2.0]), 0),
    "defaultdict": lambda: capture_item(collections.defaultdict(float, scale=2.0), "scale"),
    "empty dict": capture_empty_dict,
    "frame": capture_frame,
    "nested array": capture_nested_array,
    "helper of another module": lambda: capture_helper(lambda function: function),
    "jit": lambda: capture_helper(jax.jit),
    "grad": lambda: capture_helper(jax.grad),
    "checkpoint": lambda: capture_helper(jax.checkpoint),
    "custom_jvp": lambda: capture_helper(wrap_in_custom_jvp),
}


@pytest.mark.parametrize("capture", CAPTURES.values(), ids=CAPTURES)
def test_captured_value_is_fixed_when_the_term_is_built(capture):
    get_scale, mutate = capture()
    kernel = build_kernel(get_scale)
    mutate()
    assert_scale(kernel, 2.0)
    assert_scale(copy.deepcopy(kernel), 2.0, row_count=2)
    assert_scale(build_kernel(get_scale), 9.0)


def test_terms_built_in_a_loop_differ_and_show_their_scalars():
    kernels, config = [], types.SimpleNamespace(shift=0.0, unused=7)
    for scale in (1.0, 5.0):
        kernels.append(ld.likelihood(y=lambda: ld.Normal(config.shift, scale)))  # noqa: B023
    assert_scale(kernels[0], 1.0)
    assert_scale(kernels[1], 5.0)
    assert "y captures: scale = 5, config.shift = 0\n" in repr(kernels[1])


def test_names_defined_after_the_term_are_fixed_at_first_use():
    module, config = create_module("def get_scale(): return LATER"), types.SimpleNamespace()
    kernel = build_kernel(lambda: get_scale_later() * config.factor)

    def get_scale_later():
        return module.get_scale()

    module.LATER, config.factor = 2.0, 1.5
    assert_scale(kernel, 3.0)
    module.LATER, config.factor = 9.0, 9.0
    assert_scale(kernel, 3.0, row_count=2)


@pytest.mark.parametrize("name", ["factor", "SCALE"])
def test_changed_state_of_a_class_is_rejected(name, monkeypatch):
    class Model:
        factor = 1.0

        def __call__(self):
            return self.factor * SCALE

    kernel = build_kernel(Model())
    assert_scale(kernel, 2.0)
    monkeypatch.setattr(Model, name, 9.0) if name == "factor" else monkeypatch.setitem(globals(), name, 9.0)
    with pytest.raises(ld.ModelError, match=f"{name}' has changed since the term 'y' was built"):
        assert_scale(kernel, 2.0, row_count=2)


def test_changed_module_that_the_function_imports_is_rejected(monkeypatch):
    def get_scale():
        from user_module import scale

        return scale

    monkeypatch.setitem(sys.modules, "user_module", module := create_module("scale = 2.0"))
    kernel = build_kernel(get_scale)
    assert_scale(kernel, 2.0)
    module.scale = 9.0
    with pytest.raises(ld.ModelError, match=r"'user_module\.scale' has changed"):
        assert_scale(kernel, 2.0, row_count=2)


def test_random_generator_gives_the_same_numbers_in_every_trace():
    generator, key = np.random.default_rng(0), jax.random.key(0)
    kernel = build_kernel(lambda: generator.uniform(1, 2) + 0 * jax.random.normal(key))
    for row_count in (1, 2):
        assert_scale(kernel, np.random.default_rng(0).uniform(1, 2), row_count)


@pytest.mark.parametrize("draw", [lambda: np.random.uniform(1, 2), lambda: stats.uniform(1).rvs()])
def test_global_random_state_is_rejected(draw):
    with pytest.raises(ld.ModelError, match="global random state"):
        assert_scale(build_kernel(draw), 1.5)


def score_with_global():
    return SCALE


def test_unpickling_under_another_global_is_rejected(monkeypatch):
    pickled = pickle.dumps(ld.log_likelihood(score_with_global))
    monkeypatch.setitem(globals(), "SCALE", 9.0)
    with pytest.raises(ld.ModelError, match=r"SCALE = 2\.0"):
        pickle.loads(pickled)


def test_captured_jax_array_takes_a_traced_index():
    config = types.SimpleNamespace(scales=jnp.array([1.0, 2.0]))
    assert_scale(ld.likelihood(y=lambda group: ld.Normal(0, config.scales[group])).given(group=[1]), 2.0)


def test_terms_share_one_copy_of_a_large_array_and_copy_no_frame():
    array, frame = np.ones(10**6), pd.DataFrame({"x": np.ones(10**6)})
    config = types.SimpleNamespace(unused=np.ones(10**6), scale=2.0)
    tracemalloc.start()
    kernels = [build_kernel(lambda: array[0] * frame["x"].iloc[0] * config.scale) for _ in range(10)]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1.5 * array.nbytes
    assert_scale(kernels[0], 2.0)


class Setting(enum.Enum):
    WIDE = 2.0


def build_cycle():
    node = types.SimpleNamespace(scale=2.0, children=[])
    node.children += [node, node.children, {"parent": node}, (node,)]
    return node


def build_linked_list():
    return functools.reduce(lambda tail, _: types.SimpleNamespace(tail=tail, scale=2.0), range(200), None)


def build_equinox_module():
    class Scale(pytest.importorskip("equinox").Module):
        value: np.ndarray

        def __call__(self):
            return self.value[0]

    return Scale(np.array([2.0]))


class Uniform(stats.rv_continuous):
    def _pdf(self, x):
        return 2.0 + 0 * x


ORDINARY_OBJECTS = {
    "scipy subclass": (lambda: Uniform(a=0, b=0.5), lambda family: family.pdf(0.25)),
    "scipy family": (lambda: stats.t, lambda family: 4 * family.cdf(0, 3)),
    "frozen scipy distribution": (lambda: stats.norm(0, 2), lambda frozen: frozen.std()),
    "discrete scipy distribution": (lambda: stats.poisson(2), lambda frozen: frozen.mean()),
    "nested scipy distribution": (lambda: types.SimpleNamespace(dist=stats.norm(0, 2)), lambda own: own.dist.std()),
    "scipy method": (lambda: stats.norm(0, 2).std, lambda method: method()),
    "dict of lambdas": (
        lambda: {"a": lambda: 4 * stats.bernoulli.pmf(1, 0.5), "b": lambda: stats.multivariate_normal.logpdf(0)},
        lambda functions: functions["a"](),
    ),
    "kernel density": (lambda: stats.gaussian_kde([1.0, 3.0]), lambda density: density.dataset.mean()),
    "spline": (lambda: interpolate.CubicSpline([0, 1, 3], [0, 1, 3]), lambda spline: spline(2.0)),
    "B-spline": (lambda: interpolate.make_interp_spline([0, 3], [0, 3], 1), lambda spline: spline(2.0)),
    "grouped frame": (lambda: pd.DataFrame({"g": [0], "x": [2.0]}).groupby("g"), lambda groups: groups.x.sum()[0]),
    "equinox": (build_equinox_module, lambda module: module()),
    "enum": (lambda: Setting.WIDE, lambda setting: setting.value if setting is Setting.WIDE else 0),
    "logger": (lambda: logging.getLogger("ab"), lambda logger: logger.debug("traced") or len(logger.name)),
    "path": (lambda: pathlib.Path("data/2"), lambda path: float(path.name)),
    "cycle": (build_cycle, lambda node: node.children[0].children[2]["parent"].scale),
    "linked list": (build_linked_list, lambda node: node.tail.scale),
}


@pytest.mark.parametrize(("build", "read_scale"), ORDINARY_OBJECTS.values(), ids=ORDINARY_OBJECTS)
def test_copying_an_ordinary_object_takes_few_passes(build, read_scale, monkeypatch):
    captured, passes = build(), []
    copy_selected_names = closure_copier.ClosureCopier._copy_selected_names

    def count_pass(copier):
        passes.append(copier)
        assert passes.count(copier) < 12
        return copy_selected_names(copier)

    monkeypatch.setattr(closure_copier.ClosureCopier, "_copy_selected_names", count_pass)
    kernel = build_kernel(lambda: read_scale(captured))
    assert_scale(kernel, 2.0)
    assert_scale(kernel, 2.0, row_count=2)
